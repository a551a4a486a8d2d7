"""Recomputation of a model's node counts and predictions from new rows, keeping its splits or rules."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from sqltree.compile.case_expression import compile_rule
from sqltree.compile.predicates import compile_indicator
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.learn.arrays import Floats
from sqltree.learn.cost_matrix import CostMatrix
from sqltree.learn.objectives.tweedie import ZERO_RATE_FRACTION
from sqltree.learn.regression_losses import PinballLoss, TweedieDeviance, resolve_regression_loss
from sqltree.model.exclusion_reasons import NULL_TARGET
from sqltree.model.model_data import ModelBody, ModelData
from sqltree.model.rule_set import Rule, RuleSet
from sqltree.model.tree import Node, Tree
from sqltree.scoring.node_quantiles import fetch_node_quantiles
from sqltree.scoring.scored_rows import ScoredRows, open_scored_rows
from sqltree.sources.target_domain import check_target_domain
from sqltree.sql.builders import make_integer
from sqltree.sql.expressions import make_case

_UNKNOWN_CLASS = -1  # the class index of a target value that the model lacks
_MOMENT_COUNT = 4  # weight, exposure, sum and sum of squares


@dataclass(frozen=True)
class _NodeSums:
    """Target statistics of the new rows on which a model is refitted, summed by node and by rule.

    The statistics are the weight of each class or, for regression, the weight, the exposure (which is the weight if
    the model has none), and the exposure-weighted sum and sum of squares of the deviation from `_get_center`.
    """

    by_node: Floats  # (node_count, stat_count), of the rows that end at each node
    by_rule: Floats  # (rule_count, stat_count), of the rows that match each rule, even after an earlier one
    null_target_count: int


@contextmanager
def open_refit_rows(
    engine: Engine, model: ModelData, data: object, weight: str | bool | None
) -> Iterator[ScoredRows]:
    """Open `data`, validate its weights, and yield its rows routed through `model`, for recomputing leaf predictions.

    `weight` is a column name, False for no weights, or None for the training weight column if present. Raise
    `SqltreeError` for an ensemble or a model with monotonic constraints.
    """
    if not model.has_single_leaf:
        raise SqltreeError(
            "An ensemble cannot be refreshed, since each tree was fitted to rows drawn or weighted for it. "
            + ("Train and import it again." if model.is_imported else "Use replay, which trains it again.")
        )
    if model.options.get("monotone"):
        raise SqltreeError(
            "New leaf values could break the monotone constraints. Use replay, which keeps them."
        )
    with open_scored_rows(engine, model, data, weight, expand_fractional_rows=True) as scored_rows:
        check_target_domain(engine, scored_rows.source, model.target.name, model.options)
        yield scored_rows


def refit_leaves(scored_rows: ScoredRows) -> ModelData:
    """Return a copy of the tree or rule set `scored_rows.model`, with node counts and predictions recomputed from
    those rows.

    A node that receives no rows keeps its prediction. Raise `SqltreeError` if no row has a target.
    """
    model, body = scored_rows.model, scored_rows.model.body
    node_sums = _aggregate_by_node(scored_rows, body.rules if isinstance(body, RuleSet) else ())
    node_stats, root_stats = node_sums.by_node, node_sums.by_node.sum(axis=0)
    if not (root_stats[0] if model.target.is_regression else root_stats.sum()):
        raise SqltreeError(
            f"There is nothing to learn from {scored_rows.source.description}: no row has a target."
        )
    for node in reversed(model.nodes):
        node_stats[node.id] += node_stats[list(node.children)].sum(axis=0)
    refitted_nodes = [_refit_node(model, node, node_stats[node.id], root_stats) for node in model.nodes]
    refitted_nodes = _apply_objective(scored_rows, refitted_nodes)
    new_body: ModelBody
    if isinstance(body, RuleSet):
        rules = tuple(
            Rule(rule.conditions, node, tuple(covered_counts))
            for rule, node, covered_counts in zip(
                body.rules, refitted_nodes, node_sums.by_rule.tolist(), strict=True
            )
        )
        new_body = replace(body, rules=rules, root=_refit_node(model, body.root, root_stats, root_stats))
    else:
        new_body = Tree(tuple(refitted_nodes))
    notes = [
        "The counts and predictions were refreshed. The splits and their importance come from earlier rows."
    ]
    if empty_leaf_ids := [str(node.id) for node in refitted_nodes if not (node.row_count or node.children)]:
        notes.append(f"These leaves got no rows, and keep their predictions: {', '.join(empty_leaf_ids)}.")
    rows_left_out = {NULL_TARGET: node_sums.null_target_count} if node_sums.null_target_count else {}
    return replace(
        model, body=new_body, subtrees=(), rows_left_out=rows_left_out, notes=tuple(notes), calibration=None
    )


def refit_estimates(scored_rows: ScoredRows) -> Tree:
    """Return the regression tree of `scored_rows.model`, with only its nodes' predictions, means and variances
    recomputed from those rows.
    """
    node_pairs = zip(scored_rows.model.tree.nodes, refit_leaves(scored_rows).tree.nodes, strict=True)
    return Tree(
        tuple(
            replace(node, estimate=refitted.estimate, mean=refitted.mean, variance=refitted.variance)
            for node, refitted in node_pairs
        )
    )


def _apply_objective(scored_rows: ScoredRows, nodes: list[Node]) -> list[Node]:
    """Return `nodes`, which predict the means of `scored_rows`, with the predictions of the model's objective: a
    quantile, or a rate that is never 0.
    """
    values: dict[int, float] = {}
    match resolve_regression_loss(scored_rows.model.options):
        case PinballLoss(level=level):
            values = fetch_node_quantiles(scored_rows, level)
        case TweedieDeviance():
            min_rate = ZERO_RATE_FRACTION * (nodes[0].value or scored_rows.model.root.value)
            values = {node.id: min_rate for node in nodes if node.value <= 0}
    return [
        replace(node, estimate=(values[node.id],), mean=node.value) if node.id in values else node
        for node in nodes
    ]


def recount_nodes(engine: Engine, model: ModelData, data: object) -> ModelData:
    """Return a copy of a tree whose node counts are computed from `data`, and whose predictions are unchanged."""

    def copy_counts(original_node: Node, refitted_node: Node) -> Node:
        return replace(
            original_node,
            row_count=refitted_node.row_count,
            class_counts=refitted_node.class_counts,
            variance=refitted_node.variance,
            mean=refitted_node.observed_mean if model.target.is_regression else None,
        )

    with open_refit_rows(engine, model, data, None) as scored_rows:
        refitted_tree = refit_leaves(scored_rows).tree
    recounted_nodes = map(copy_counts, model.tree.nodes, refitted_tree.nodes, strict=True)
    return replace(model, body=Tree(tuple(recounted_nodes)))


def _aggregate_by_node(scored_rows: ScoredRows, rules: Sequence[Rule]) -> _NodeSums:
    """Return the class weights, or the regression target's moments, of `scored_rows` at each node and for each of
    `rules`.

    This runs one query. Raise `SqltreeError` if the target has an unknown class or an infinite value.
    """
    model, target, dialect = scored_rows.model, scored_rows.model.target, scored_rows.engine.dialect
    target_sql, aggregate_expressions = scored_rows.target_sql, [scored_rows.build_weighted_count()]
    if target.is_regression:
        class_index_sql, unknown_class_sql = "CAST(0 AS INTEGER)", dialect.cast("NULL", "VARCHAR")
        exposure_sql = scored_rows.exposure_sql or dialect.cast("1", "DOUBLE")
        target_sql = f"({dialect.cast(target_sql, 'DOUBLE')} / {exposure_sql})"
        deviation_sql = f"({target_sql} - {dialect.format_double(_get_center(model))})"
        aggregate_expressions += [
            scored_rows.build_weighted_sum(exposure_sql),
            scored_rows.build_weighted_sum(f"{exposure_sql} * {deviation_sql}"),
            scored_rows.build_weighted_sum(f"{exposure_sql} * {deviation_sql} * {deviation_sql}"),
        ]
    else:
        case_branches = [
            (scored_rows.compile_is_class(known_class_index), make_integer(known_class_index))
            for known_class_index in range(len(target.classes))
        ]
        class_index_sql = scored_rows.plan.render_expression(
            make_case(case_branches, make_integer(_UNKNOWN_CLASS))
        )
        unknown_class_sql = f"CASE WHEN {class_index_sql} < 0 THEN {dialect.cast(target_sql, 'VARCHAR')} END"
        for rule in rules:
            matches_rule = compile_indicator(compile_rule(rule, scored_rows.resolve_input))
            aggregate_expressions.append(
                scored_rows.build_weighted_count(scored_rows.plan.render_expression(matches_rule))
            )
    fetched_groups = scored_rows.engine.fetch_all(
        f"SELECT {scored_rows.node_column}, CASE WHEN {target_sql} IS NOT NULL THEN {class_index_sql} END, "
        f"{scored_rows.build_row_count()}, MIN({unknown_class_sql}), {', '.join(aggregate_expressions)}\n"
        f"FROM {scored_rows.from_clause}\nGROUP BY 1, 2"
    )
    stat_count = _MOMENT_COUNT if target.is_regression else len(target.classes)
    node_sums, rule_sums = np.zeros((len(model.nodes), stat_count)), np.zeros((len(rules), stat_count))
    null_target_counts = []
    for node_id, class_index, row_count, unknown_class, *group_sums in fetched_groups:
        if class_index is None:
            null_target_counts.append(row_count)
        elif class_index == _UNKNOWN_CLASS:
            raise SqltreeError(
                f"The target {target.name!r} in {scored_rows.source.description} holds {unknown_class!r}, a class that "
                "the model lacks. Filter it out in a query, or use replay."
            )
        elif target.is_regression:
            node_sums[node_id] = group_sums
        else:
            node_sums[node_id, class_index] = group_sums[0]
            rule_sums[:, class_index] += group_sums[1:]
    if not np.isfinite(node_sums).all():
        raise SqltreeError(
            f"The target {target.name!r} in {scored_rows.source.description} holds infinite values. "
            "Filter them out in a query."
        )
    return _NodeSums(node_sums, rule_sums, round(sum(null_target_counts)))


def _refit_node(model: ModelData, node: Node, node_stats: Floats, root_stats: Floats) -> Node:
    """Return `node` with its counts and prediction recomputed from `node_stats`. A node without rows keeps its
    prediction.

    `node_stats` has the class weights or, for regression, the four sums that `_NodeSums` describes.
    `root_stats` has the same for all rows, and is used to apply class priors.
    """
    node = replace(node, candidates=(), ruled_out=(), complexity=None, mean=None)
    if model.target.is_regression:
        total_weight, exposure, deviation_sum, square_sum = node_stats.tolist()
        if not total_weight:
            return replace(node, row_count=0.0, variance=None)
        mean = _get_center(model) + deviation_sum / exposure
        variance = max(square_sum / exposure - (deviation_sum / exposure) ** 2, 0.0)
        return replace(
            node,
            row_count=_round_sum(total_weight),
            estimate=(float(f"{mean:.15g}"),),
            variance=_round_sum(variance),
        )
    class_counts = tuple(map(_round_sum, node_stats.tolist()))
    estimate = node.estimate
    if any(class_counts):
        cost_matrix = CostMatrix.from_target(model.target, root_stats)
        estimate = tuple(cost_matrix.compute_probabilities(np.array(class_counts)).tolist())
    return replace(
        node, row_count=_round_sum(sum(class_counts)), class_counts=class_counts, estimate=estimate
    )


def _get_center(model: ModelData) -> float:
    """Return the value that is subtracted from a regression target before it is summed: the root's prediction, or 0 for
    a count or amount, so that targets of 0 have a mean of exactly 0.
    """
    return (
        0.0
        if isinstance(resolve_regression_loss(model.options), TweedieDeviance)
        else float(model.root.value)
    )


def _round_sum(value: float) -> float:
    """Round to 12 significant digits. The later digits of a floating-point sum depend on the order of the rows."""
    return float(f"{value:.12g}")
