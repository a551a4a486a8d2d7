"""Compilation of a tree to nested CASE expressions, and of a rule set to one flat CASE expression.

Under fractional routing (C4.5's treatment of missing values), a row that matches no branch of a split goes down
every branch with a fraction of its weight. The result for such a row is a weighted mean over several nodes.
"""

from collections.abc import Callable

from sqlglot import exp

from sqltree.compile.predicates import (
    BranchPredicates,
    InputResolver,
    cache_normalized_inputs,
    compile_condition,
    resolve_by_name,
)
from sqltree.gc_tuning import raise_gc_threshold
from sqltree.model.rule_set import Rule, RuleSet
from sqltree.model.schema import DataType, Value
from sqltree.model.split import Destination, MissingPolicy
from sqltree.model.tree import Node, Tree
from sqltree.sql.builders import (
    make_column,
    make_constant_lookup,
    make_constant_predicate,
    make_double,
    make_integer,
    make_literal,
)
from sqltree.sql.expressions import combine_terms, make_case, make_conditional_term

type NodeModel = Tree | RuleSet  # a model that assigns each row to one node


def compile_node_id(node_model: NodeModel, resolve_input: InputResolver) -> exp.Expr:
    """Return a SQL expression for the id of the row's leaf or first matching rule.

    A row whose NULL or unseen value stops it at an internal node, or sends it down every branch there, gets that
    node's id. `resolve_input` returns the SQL of a feature's value.
    """
    return compile_case(node_model, lambda node: make_integer(node.id), resolve_input)


def compile_node_position(leaf_column: str) -> exp.Expr:
    """Return SQL for the 0-based node id in the column `leaf_column` plus 1, for indexing a 1-based SQL array."""
    return combine_terms(exp.Add, [make_column(leaf_column), make_integer(1)])


def compile_node_mean(
    node_model: NodeModel,
    get_value: Callable[[Node], float],
    resolve_input: InputResolver,
    leaf_column: str | None = None,
) -> exp.Expr:
    """Return a SQL expression for `get_value(node)` at the node where a row ends.

    A row whose missing value sends it down several branches gets the weighted mean over its nodes. `leaf_column`
    names a column that already holds the node id, if there is one.
    """
    return compile_node_value(
        node_model,
        lambda node: float(get_value(node)),
        DataType.FLOAT,
        lambda tree: compile_fractional_sum(tree, get_value, resolve_input),
        resolve_input,
        leaf_column,
    )


def compile_node_value(
    node_model: NodeModel,
    get_value: Callable[[Node], Value],
    data_type: DataType,
    compile_fractional_value: Callable[[Tree], exp.Expr],
    resolve_input: InputResolver,
    leaf_column: str | None,
) -> exp.Expr:
    """Return a SQL expression for `get_value(node)`, a constant of `data_type`, at the node where a row ends.

    The value is looked up by the node id in `leaf_column` if that is given. The slower expression from
    `compile_fractional_value` is evaluated only for rows that a missing value sends down several branches.
    """
    if leaf_column:
        node_values = [
            None if node.split and node.split.has_fractional_routing else get_value(node)
            for node in node_model.nodes
        ]
        single_path_value = make_constant_lookup(node_values, data_type, compile_node_position(leaf_column))
    else:
        single_path_value = compile_case(
            node_model,
            lambda node: make_literal(get_value(node), data_type),
            resolve_input,
            null_if_fractional=True,
        )
    if isinstance(node_model, Tree) and node_model.has_fractional_routing:
        return exp.Coalesce(this=single_path_value, expressions=[compile_fractional_value(node_model)])
    return single_path_value


@raise_gc_threshold()
def compile_case(
    node_model: NodeModel,
    compile_result: Callable[[Node], exp.Expr],
    resolve_input: InputResolver,
    null_if_fractional: bool = False,
) -> exp.Expr:
    """Return a CASE expression that routes each row to a node and evaluates to `compile_result(node)`.

    A row that a split sends down every branch gets the result of that split's node, or NULL if `null_if_fractional`.
    """
    if isinstance(node_model, RuleSet):
        return compile_first_match(node_model, compile_result, resolve_input)
    resolve_input = cache_normalized_inputs(resolve_input)

    def compile_subtree(node: Node) -> exp.Expr:
        split = node.split
        if split is None:
            return compile_result(node)

        def compile_destination(destination: Destination) -> exp.Expr:
            if isinstance(destination, int):
                return compile_subtree(node_model.nodes[node.children[destination]])
            if null_if_fractional and destination is MissingPolicy.FRACTIONAL:
                return exp.Null()
            return compile_result(node)

        branch_predicates = BranchPredicates(split, resolve_input)
        else_result = compile_destination(split.unseen_destination)
        case_arms = []
        for destination in branch_predicates.arm_indices:
            if destination == split.unseen_destination:
                continue
            branch_result = compile_destination(destination)
            # Omitting the arms that equal ELSE folds a subtree whose leaves all agree into a constant.
            if not _is_same_constant(branch_result, else_result):
                case_arms.append((branch_predicates.compile_predicate([destination]), branch_result))
        return make_case(case_arms, else_result)

    return compile_subtree(node_model.root)


def _is_same_constant(first_expression: exp.Expr, second_expression: exp.Expr) -> bool:
    """Return whether two expressions are the same constant.

    sqlglot's `==` is unsuitable, because it compares hashes and hash(-1) == hash(-2).
    """
    return (
        type(first_expression) is type(second_expression)
        and first_expression.is_leaf()
        and first_expression.args == second_expression.args
    )


@raise_gc_threshold()
def compile_fractional_sum(
    tree: Tree, get_value: Callable[[Node], float], resolve_input: InputResolver
) -> exp.Expr:
    """Return SQL for the weighted mean of `get_value(node)` over the nodes where a row ends.

    As in C4.5, a missing value can send a row down every branch of a split, each weighted by its fraction of the
    training rows.
    """
    resolve_input = cache_normalized_inputs(resolve_input)
    zero, one = make_double(0), make_double(1)

    def compile_subtree(node: Node) -> exp.Expr | None:
        """Return the sum over the subtree, or None if it is always 0 and can be omitted."""
        split = node.split
        if split is None:
            return make_double(get_value(node)) if get_value(node) else None
        sum_terms, branch_predicates = [], BranchPredicates(split, resolve_input)
        branches = zip(tree.get_children(node), tree.compute_branch_fractions(node), strict=True)
        for branch_index, (child, branch_fraction) in enumerate(branches):
            if (subtree_sum := compile_subtree(child)) is None:
                continue
            if split.has_fractional_routing:
                matches_branch = compile_condition(split.branches[branch_index], resolve_input)
                branch_factor = make_case([(matches_branch, one)], make_double(branch_fraction))
                subtree_sum = combine_terms(exp.Mul, [branch_factor, subtree_sum])
            enters_branch = branch_predicates.compile_predicate([branch_index, MissingPolicy.FRACTIONAL])
            sum_terms.append(make_conditional_term(enters_branch, subtree_sum, zero))
        if is_terminal_node(node) and get_value(node):
            stops_at_node = branch_predicates.compile_predicate([MissingPolicy.STOP_AT_NODE])
            sum_terms.append(make_conditional_term(stops_at_node, make_double(get_value(node)), zero))
        return combine_terms(exp.Add, sum_terms) if sum_terms else None

    return compile_subtree(tree.root) or zero


def is_terminal_node(node: Node) -> bool:
    """Return whether a row can end at `node`: it is a leaf, or its split stops NULL or unseen values."""
    split = node.split
    return split is None or MissingPolicy.STOP_AT_NODE in (
        split.missing_destination,
        split.unseen_destination,
    )


def compile_first_match(
    rule_set: RuleSet,
    compile_result: Callable[[Node], exp.Expr],
    resolve_input: InputResolver = resolve_by_name,
) -> exp.Expr:
    """Return a SQL CASE that finds the first rule that a row matches, and evaluates to `compile_result(rule.node)`."""
    case_arms = [
        (compile_rule(rule, resolve_input), compile_result(rule.node)) for rule in rule_set.rules[:-1]
    ]
    return make_case(case_arms, compile_result(rule_set.default_rule.node))


def compile_rule(rule: Rule, resolve_input: InputResolver = resolve_by_name) -> exp.Expr:
    """Return a predicate that is true for the rows that satisfy all the conditions of `rule`."""
    condition_predicates = [compile_condition(condition, resolve_input) for condition in rule.conditions]
    return (
        combine_terms(exp.And, condition_predicates)
        if condition_predicates
        else make_constant_predicate(True)
    )


def compile_exclusive_rule(rule_set: RuleSet, rule: Rule) -> exp.Expr:
    """Return a predicate that is true for the rows that match `rule` and no earlier rule of `rule_set`."""
    earlier_arms = [
        (compile_rule(earlier_rule), make_integer(0)) for earlier_rule in rule_set.rules[: rule.node.id]
    ]
    if not earlier_arms:
        return compile_rule(rule)
    matches_no_earlier_rule = exp.EQ(
        this=make_case(earlier_arms, make_integer(1)), expression=make_integer(1)
    )
    return (
        combine_terms(exp.And, [compile_rule(rule), matches_no_earlier_rule])
        if rule.conditions
        else matches_no_earlier_rule
    )
