"""The table that `Model.rules` returns: one row of statistics and SQL for each rule, or each node at which rows can
end.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from sqlglot import exp
lazy import pandas as pd
lazy from scipy.special import ndtri, stdtrit

from sqltree.compile.case_expression import compile_exclusive_rule
from sqltree.compile.naming import assign_output_names
from sqltree.compile.path_conditions import NodePath, compile_path_predicate, iter_node_paths
from sqltree.errors import SqltreeError
from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import (
    ModelData,
    NodeOutput,
    compute_retained_sum,
    get_positive_class,
    resolve_label,
)
from sqltree.model.related import RelatedDerivation
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import Value
from sqltree.model.split import Condition, InSet
from sqltree.model.tree import Node
from sqltree.sql.builders import render_sql
from sqltree.sql.dialects import Dialect
from sqltree.text.formatting import format_condition, format_model_rule
from sqltree.text.tree_selection import select_displayed_tree


class _TerminalNodeKind(Enum):
    """Why rows end at a node. The values appear in the table's `kind` column."""

    LEAF = "leaf"
    FRACTIONAL = "blend"  # an inner node whose split sends them down every branch
    STOP_AT_NODE = "stay"  # an inner node whose split sends them down no branch
    RULE = "rule"
    DEFAULT_RULE = "default"


@dataclass(frozen=True)
class _TerminalNode:
    """A node at which rows can end, with the rule text for those rows and a function that compiles their SQL
    predicate.
    """

    node: Node
    kind: _TerminalNodeKind
    rule_text: str
    compile_predicate: Callable[[], exp.Expr]


@dataclass(frozen=True)
class Segment:
    """The rows that end at one node of a tree, or at one rule, with their statistics and SQL predicate.

    Attributes:
        statistics: The rule text, prediction, row count and rate or mean, by column name of the rule table.
        compile_predicate: Returns the SQL predicate that selects the rows. It is deferred because it is slow.
    """

    node: Node
    statistics: dict[str, Any]
    compile_predicate: Callable[[], exp.Expr]


def build_rule_table(
    model: ModelData, label: object, confidence: float, dialect: Dialect, tree_index: int | None = None
) -> pd.DataFrame:
    """Return a data frame with one row per rule or node where rows end: its statistics, and its SQL in `where`.

    Rates are of the class `label`, with intervals at the level `confidence`. An ensemble's table starts with a column
    `tree`, and covers all trees unless `tree_index` is given.
    """
    is_ensemble = isinstance(model.body, Ensemble)
    tree_indices = range(len(model.trees)) if is_ensemble and tree_index is None else [tree_index]
    derivations = model.related_derivations
    table_rows = [
        ({"tree": current_tree_index} if is_ensemble else {})
        | node_summary.statistics
        | {
            "where": _name_related_columns(
                render_sql(node_summary.compile_predicate(), dialect), derivations, dialect
            )
        }
        for current_tree_index in tree_indices
        for node_summary in iter_segments(
            select_displayed_tree(model, current_tree_index), resolve_label(model, label), confidence
        )
    ]
    rule_table = pd.DataFrame(table_rows)
    if "label" in rule_table and model.body.has_fractional_routing:
        # A fractional segment predicts None, for which pandas would convert integer classes to floats.
        rule_table["prediction"] = pd.Series([row["prediction"] for row in table_rows], dtype=object)
    return rule_table


def iter_segments(
    model: ModelData, label: Value | None = None, confidence: float = 0.95
) -> Iterator[Segment]:
    """Yield the statistics and SQL predicate of each node where rows end (leaves first), or of each rule in order.

    `label` is the class whose rate is reported, by default the positive class or else each node's predicted class.
    `confidence` is the level of the intervals, which use each node's share of the effective sample size.
    """
    if not (isinstance(confidence, float) and 0 < confidence < 1):
        raise SqltreeError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence!r}.")
    upper_quantile = (1 + confidence) / 2
    prediction_column = "step" if model.node_output is NodeOutput.SCORE_INCREMENT else "prediction"
    for terminal_node in _iter_terminal_nodes(model):
        node, is_fractional = terminal_node.node, terminal_node.kind is _TerminalNodeKind.FRACTIONAL
        row_count = compute_retained_sum(model, node, lambda summed_node: summed_node.row_count)
        node_statistics = {
            "leaf": node.id,
            "kind": terminal_node.kind.value,
            "rule": terminal_node.rule_text,
            prediction_column: None if is_fractional else model.get_prediction(node),
            "rows": row_count,
            "share": row_count / model.root.row_count,
        }
        if model.node_output is NodeOutput.PROBABILITIES:
            class_index = _choose_reported_class(model, node, label)
            node_statistics |= _compute_rate_statistics(model, node, row_count, upper_quantile, class_index)
            node_statistics["probability"] = math.nan if is_fractional else node.estimate[class_index]
        elif model.node_output is NodeOutput.MEAN:
            node_statistics |= _compute_mean_statistics(model, node, row_count, upper_quantile)
        yield Segment(node, node_statistics, terminal_node.compile_predicate)


def format_node_rules(model: ModelData) -> dict[int, str]:
    """Return the rule text of each node at which a row can end, keyed by node id."""
    return {terminal_node.node.id: terminal_node.rule_text for terminal_node in _iter_terminal_nodes(model)}


def _iter_terminal_nodes(model: ModelData) -> Iterator[_TerminalNode]:
    if isinstance(body := model.body, RuleSet):
        for rule in body.rules:
            node_kind = _TerminalNodeKind.RULE if rule.conditions else _TerminalNodeKind.DEFAULT_RULE
            rule_text = format_model_rule(model, rule, max_values=None)
            yield _TerminalNode(rule.node, node_kind, rule_text, partial(compile_exclusive_rule, body, rule))
        return
    for node_path in sorted(
        iter_node_paths(model.tree, model.may_have_had_nulls),
        key=lambda node_path: bool(node_path.node.children),
    ):
        node_kind = _get_terminal_node_kind(node_path.node)
        yield _TerminalNode(
            node_path.node, node_kind, _format_path(node_path), partial(compile_path_predicate, node_path)
        )


def _get_terminal_node_kind(node: Node) -> _TerminalNodeKind:
    if node.split is None:
        return _TerminalNodeKind.LEAF
    return (
        _TerminalNodeKind.FRACTIONAL if node.split.has_fractional_routing else _TerminalNodeKind.STOP_AT_NODE
    )


def _choose_reported_class(model: ModelData, node: Node, requested_class: Value | None) -> int:
    """Return the index of `requested_class`, else of the model's positive class if it has one, else of the class that
    `node` predicts.
    """
    if requested_class is not None:
        return model.target.get_class_index(requested_class)
    if model.label is not None or len(model.target.classes) == 2:
        return get_positive_class(model)
    return model.target.choose_class(node.estimate)


def _compute_sample_size(model: ModelData, row_count: float) -> float:
    """Return the sample size for a confidence interval over training rows whose total weight is `row_count`.

    It is `row_count` scaled by the model's ratio of effective sample size to total weight, if that is known.
    """
    if model.validation is None:
        return row_count
    return row_count * (model.validation.effective_sample_size / model.root.row_count)


def _compute_rate_statistics(
    model: ModelData, node: Node, row_count: float, upper_quantile: float, class_index: int
) -> dict[str, Any]:
    """Return the rate of class `class_index` among the rows that end at `node`, its Wilson interval, and its lift.

    `row_count` is those rows' weight. `upper_quantile` is 0.975 for a 95% interval.
    """
    class_rate = lower_bound = upper_bound = math.nan
    if row_count > 0:
        class_weight = compute_retained_sum(
            model, node, lambda summed_node: summed_node.class_counts[class_index]
        )
        class_rate = min(class_weight / row_count, 1.0)
        # z^2 / n
        z_squared_over_n = float(ndtri(upper_quantile)) ** 2 / _compute_sample_size(model, row_count)
        interval_center = class_rate + z_squared_over_n / 2
        half_width = math.sqrt(z_squared_over_n * class_rate * (1 - class_rate) + z_squared_over_n**2 / 4)
        lower_bound = (interval_center - half_width) / (1 + z_squared_over_n) if class_rate > 0 else 0.0
        upper_bound = (interval_center + half_width) / (1 + z_squared_over_n) if class_rate < 1 else 1.0
    overall_rate = model.root.class_counts[class_index] / model.root.row_count
    lift = class_rate / overall_rate if overall_rate else math.nan
    return {
        "label": model.target.classes[class_index],
        "rate": class_rate,
        "low": lower_bound,
        "high": upper_bound,
        "lift": lift,
    }


def _compute_mean_statistics(
    model: ModelData, node: Node, row_count: float, upper_quantile: float
) -> dict[str, Any]:
    """Return the mean target of the rows that end at `node`, its Student's t interval, and its lift.

    `row_count` is those rows' weight. `upper_quantile` is 0.975 for a 95% interval.
    """
    target_mean = half_width = math.nan
    if row_count > 0:
        target_sum = compute_retained_sum(
            model, node, lambda summed_node: summed_node.row_count * summed_node.observed_mean
        )
        target_mean = target_sum / row_count
    degrees_of_freedom = round(_compute_sample_size(model, row_count), 9) - 1
    if degrees_of_freedom >= 1 and node.variance is not None and not node.children:
        standard_error = math.sqrt(max(node.variance, 0) / degrees_of_freedom)
        half_width = float(stdtrit(degrees_of_freedom, upper_quantile)) * standard_error
    overall_mean = model.root.observed_mean
    lift = target_mean / overall_mean if overall_mean else math.nan
    return {
        "mean": target_mean,
        "low": target_mean - half_width,
        "high": target_mean + half_width,
        "lift": lift,
    }


def _format_path(path: NodePath) -> str:
    """Return text for the split conditions from the root to a node, merged into one clause per feature and joined
    with AND.
    """
    clause_texts = []
    for clause in path.observed_clauses:
        alternative_texts = [
            format_condition(condition, max_values=None) for condition in clause.direct_conditions
        ]
        omit_column = bool(alternative_texts)
        for condition in clause.surrogate_conditions:
            alternative_texts.append(f"{_format_surrogate_condition(condition, omit_column)} by surrogates")
        is_disjunction = len(alternative_texts) > 1 or any(
            clause_text.endswith(" or NULL") for clause_text in alternative_texts
        )
        clause_text = " or ".join(alternative_texts) or "false"
        clause_texts.append(f"({clause_text})" if is_disjunction and len(path.clauses) > 1 else clause_text)
    return " AND ".join(clause_texts) or "all rows"


def _format_surrogate_condition(condition: Condition, omit_column_name: bool) -> str:
    """Return text for `condition`, which matches the missing or unseen values that a split routes by surrogate
    splits.

    With `omit_column_name`, the text is just "NULL" or "NULL/unseen" where possible.
    """
    if omit_column_name and isinstance(condition, InSet) and condition.includes_missing:
        if condition.negated:
            return "NULL/unseen"
        if not condition.values:
            return "NULL"
    return format_condition(condition, max_values=None)


def _name_related_columns(sql: str, derivations: Sequence[RelatedDerivation], dialect: Dialect) -> str:
    """Return `sql` reading each of `derivations` under its feature's name, as `explain` returns it."""
    for derivation in derivations:
        [quoted_name] = assign_output_names((), [(derivation.format_name(), "")], dialect)
        sql = sql.replace(dialect.quote_identifier(derivation.output_column.name), quoted_name)
    return sql
