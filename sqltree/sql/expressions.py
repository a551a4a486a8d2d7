"""Constructors for CASE expressions and for long chains of one operator, which make up most of a compiled model."""

from collections.abc import Sequence

from sqlglot import exp

_MAX_TERMS_PER_GROUP = 16  # terms joined by one operator without parentheses
_IS_CONDITIONAL_TERM_KEY = "is_conditional_term"


def combine_terms(operator: type[exp.Binary], terms: Sequence[exp.Expr]) -> exp.Expr:
    """Join `terms` with the associative `operator`, in nested groups, since databases limit expression depth."""
    if len(terms) > _MAX_TERMS_PER_GROUP:
        group_starts = range(0, len(terms), _MAX_TERMS_PER_GROUP)
        grouped_expressions = [
            combine_terms(operator, terms[group_start : group_start + _MAX_TERMS_PER_GROUP])
            for group_start in group_starts
        ]
        return combine_terms(operator, grouped_expressions)
    if len(terms) == 1:
        return terms[0]
    low_precedence_types = (exp.Connector, exp.Add, exp.Sub)
    chained_expression, *remaining_terms = (
        exp.Paren(this=term) if isinstance(term, low_precedence_types) else term for term in terms
    )
    for term in remaining_terms:
        chained_expression = operator(this=chained_expression, expression=term)
    return chained_expression


def make_case(arms: Sequence[tuple[exp.Expr, exp.Expr]], default: exp.Expr | None) -> exp.Expr:
    """Return a CASE with one WHEN per (predicate, result) of `arms`, and `default` as its ELSE."""
    if not arms:
        return default or exp.Null()
    when_clauses = [exp.If(this=predicate, true=then_expression) for predicate, then_expression in arms]
    if isinstance(default, exp.Case) and not is_conditional_term(default):
        # Merge the CASE in the ELSE into this one: DuckDB has a fixed cost per CASE and batch of rows.
        when_clauses, default = when_clauses + default.args["ifs"], default.args["default"]
    return exp.Case(ifs=when_clauses, default=default)


def make_conditional_term(predicate: exp.Expr, value: exp.Expr, zero: exp.Expr) -> exp.Expr:
    """Return `CASE WHEN predicate THEN value ELSE zero END`, marked as a term of a sum so that CASE flattening can
    merge it.
    """
    case_expression = make_case([(predicate, value)], zero)
    case_expression.meta[_IS_CONDITIONAL_TERM_KEY] = True
    return case_expression


def is_conditional_term(node: exp.Expr) -> bool:
    """Return whether `node` is a `CASE WHEN predicate THEN value ELSE 0 END` that is marked as a term of a sum."""
    return isinstance(node, exp.Case) and _IS_CONDITIONAL_TERM_KEY in node.meta
