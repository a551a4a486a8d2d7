"""Reduces the nesting depth of CASE expressions, for databases that limit it."""

from collections.abc import Iterator

from sqlglot import exp

from sqltree.sql.expressions import combine_terms, is_conditional_term, make_case


def flatten_nested_cases(node: exp.Expr, max_depth: int) -> exp.Expr:
    """Return an expression equivalent to `node` with each decision tree's CASE expressions nested at most `max_depth`
    deep.

    Several levels become one CASE by joining their predicates with AND. The SQL text grows by at most a factor of the
    number of merged levels. `node` may be modified in place.
    """
    if is_conditional_term(node):  # each level also nests a sum and a product, so it counts twice
        return _flatten_sum(node, -(-_compute_case_depth(node) // (max_depth // 2)))
    if isinstance(node, exp.Case):
        return _flatten_case(node, -(-_compute_case_depth(node) // max_depth), max_depth)
    # The operands of a dialect call do not record their parent, so each argument is replaced by its key.
    for key, argument in list(node.args.items()):
        if isinstance(argument, exp.Expr):
            node.set(key, flatten_nested_cases(argument, max_depth))
        elif isinstance(argument, list):
            node.set(key, [flatten_nested_cases(operand, max_depth) for operand in argument])
    return node


def _compute_case_depth(node: exp.Expr | None) -> int:
    """Return the CASE nesting depth of `node`. A CASE in an ELSE adds no depth, since its WHEN clauses can be
    appended.
    """
    if isinstance(node, exp.Case):
        result_depth = max(_compute_case_depth(when_clause.args["true"]) for when_clause in node.args["ifs"])
        return max(1 + result_depth, _compute_case_depth(node.args.get("default")))
    if isinstance(node, exp.Add | exp.Mul | exp.Paren):
        return max(map(_compute_case_depth, node.iter_expressions()))
    return 0


def _flatten_case(node: exp.Expr, levels_per_case: int, max_depth: int) -> exp.Expr:
    """Return the nested CASE `node` with every `levels_per_case` levels merged into one, by ANDing their predicates.

    The first true WHEN wins, so no predicate is negated. Other subexpressions are flattened to `max_depth`.
    """
    if not isinstance(node, exp.Case):
        return flatten_nested_cases(node, max_depth)

    def iter_arms(node: exp.Expr, predicates: list[exp.Expr]) -> Iterator[tuple[list[exp.Expr], exp.Expr]]:
        while isinstance(node, exp.Case) and len(predicates) < levels_per_case:
            for when_clause in node.args["ifs"]:
                yield from iter_arms(
                    when_clause.args["true"], [*predicates, flatten_nested_cases(when_clause.this, max_depth)]
                )
            node = node.args.get("default") or exp.Null()
        yield predicates, _flatten_case(node, levels_per_case, max_depth)

    *case_arms, (_, default) = iter_arms(node, [])
    return make_case(
        [(combine_terms(exp.And, predicates), then_expression) for predicates, then_expression in case_arms],
        default,
    )


def _flatten_sum(node: exp.Expr, levels_per_case: int) -> exp.Expr:
    """Flatten `node`, a nested sum of `CASE WHEN predicate THEN value ELSE 0 END` terms, by merging every
    `levels_per_case` levels.

    In the returned sum, a merged term has the AND of the nested predicates, and the product of the factors that
    enclosed it.
    """

    def iter_terms(
        node: exp.Expr, predicates: list[exp.Expr], factors: list[exp.Expr], zero: exp.Expr | None
    ) -> Iterator[exp.Expr]:
        node = node.unnest()
        if len(predicates) < levels_per_case and isinstance(node, exp.Add):
            yield from iter_terms(node.left, predicates, factors, zero)
            yield from iter_terms(node.right, predicates, factors, zero)
        elif len(predicates) < levels_per_case and is_conditional_term(node):
            (when_clause,) = node.args["ifs"]
            yield from iter_terms(
                when_clause.args["true"], [*predicates, when_clause.this], factors, node.args["default"]
            )
        elif isinstance(node, exp.Mul):
            yield from iter_terms(node.right, predicates, [*factors, node.left], zero)
        elif predicates:
            predicate = combine_terms(exp.And, predicates)
            product = combine_terms(exp.Mul, [*factors, _flatten_sum(node, levels_per_case)])
            yield make_case([(predicate, product)], zero)
        else:
            yield node

    sum_expression = combine_terms(exp.Add, list(iter_terms(node, [], [], None)))
    return exp.Paren(this=sum_expression) if isinstance(sum_expression, exp.Add) else sum_expression
