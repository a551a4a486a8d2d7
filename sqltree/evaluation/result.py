"""`Evaluation`, the base class of classification and regression reports, and the formatting of metrics."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.evaluation.ranking import Ranking, divide_or_nan
from sqltree.keywords import KeywordChecked
from sqltree.learn.arrays import Floats
from sqltree.model.model_data import ModelData, compute_retained_sum
from sqltree.model.tree import Node
from sqltree.text.formatting import (
    drop_rounding_error,
    format_count,
    format_fixed,
    format_identifier,
    format_label,
    format_table,
)
from sqltree.text.model import format_headline

_UNITLESS_DIFFERENCES = ("r2", "kappa", "gini", "gini_coefficient")  # can be 0 only up to rounding
_PRINTED_DECILES = [0, 1, 4, 9]  # the rows of `lift` for the top 10%, 20%, 50% and 100%


class UnknownMetricError(SqltreeError, AttributeError):
    """Raised for a metric that an evaluation lacks. It is also an AttributeError, so that `hasattr` works."""


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(KeywordChecked, ABC):
    """A model's metrics on a set of rows. `print` shows the main metrics, and each is an attribute.

    The arrays, here and in the subclasses, have one element per group of rows with the same leaf and scores.
    """

    model: ModelData
    weight: str | None  # the name of the weight column
    rows_left_out: dict[str, int]  # by reason
    group_leaves: NDArray[np.int64]
    group_weights: Floats
    warnings: tuple[str, ...] = field(default=(), kw_only=True)  # about columns with mostly unseen values

    @property
    def rows(self) -> float:
        """The total weight of the evaluated rows, which is their number if they are unweighted."""
        return float(self.group_weights.sum())

    @abstractmethod
    def get_metrics(self) -> dict[str, float]:
        """Return the main metrics, by attribute name."""

    def summary(self) -> pd.DataFrame:
        """Return the main metrics as a data frame with the columns `measure` and `value`."""
        metrics = self.get_metrics()
        return pd.DataFrame({"measure": list(metrics), "value": list(metrics.values())})

    def gain_at(self, top: float, by: str = "prediction") -> float:
        """Return the share of all positives (or of the target's sum) in the highest-ranked fraction `top` of the
        rows.

        `by` is the ranking score: "prediction" or, for a classifier, "probability" or "profit".
        """
        if not (isinstance(top, Real) and 0 < top <= 1):
            raise SqltreeError(f"top must be a share above 0 and up to 1, such as 0.1, not {top!r}.")
        ranking = self._rank_rows(by)
        return float(divide_or_nan(ranking.interpolate_positives(top), ranking.positives[-1]))

    def lift_at(self, top: float, by: str = "prediction") -> float:
        """Return the positive rate (or mean target) of the `top` share of rows, divided by that of all rows."""
        return self.gain_at(top, by) / top

    @property
    def lift(self) -> pd.DataFrame:
        """Cumulative lift and gain by decile, highest predictions first."""
        ranking, top_shares = self._rank_rows("prediction"), np.arange(1, 11) / 10
        cumulative_positives = np.array(
            [ranking.interpolate_positives(top_share) for top_share in top_shares]
        )
        cumulative_weights = top_shares * ranking.total_weight
        cumulative_gains = divide_or_nan(cumulative_positives, ranking.positives[-1])
        mean_column = "mean" if self.model.target.is_regression else "rate"
        return pd.DataFrame(
            {
                "top": top_shares,
                "rows": cumulative_weights,
                mean_column: cumulative_positives / cumulative_weights,
                "lift": cumulative_gains / top_shares,
                "gain": cumulative_gains,
            }
        )

    @property
    def leaves(self) -> pd.DataFrame:
        """Training and evaluation statistics for each leaf or rule, and each internal node at which a row ended."""
        node_weights = self._sum_by_node(self.group_weights)
        nodes = [node for node in self._nodes if node_weights[node.id] or not node.children]
        node_ids = [node.id for node in nodes]
        training_weights = np.array(
            [
                compute_retained_sum(self.model, node, lambda counted_node: counted_node.row_count)
                if node.children
                else node.row_count
                for node in nodes
            ]
        )
        count_columns = {
            "leaf": node_ids,
            "training_rows": training_weights,
            "rows": node_weights[node_ids],
            "training_share": training_weights / self.model.root.row_count,
            "share": node_weights[node_ids] / self.rows,
        }
        return pd.DataFrame(count_columns | self._compute_leaf_columns(nodes))

    def get_method_notes(self) -> list[str]:
        """Return sentences that describe how the rows were weighted."""
        return [f"Rows are weighted by {format_identifier(self.weight)}."] if self.weight else []

    def get_notes(self) -> list[str]:
        """Return the sentences that are printed below the metrics."""
        return [*self.warnings, *self.get_method_notes(), *format_excluded_rows(self.rows_left_out)]

    @abstractmethod
    def _rank_rows(self, by: str) -> Ranking:
        """Return cumulative totals of the rows in descending order of the score that `by` names, such as "prediction"
        or "profit".
        """

    @abstractmethod
    def _compute_leaf_columns(self, nodes: list[Node]) -> dict[str, Any]:
        """Return training and evaluation metrics, such as accuracy or RMSE, by column name, with one value for each
        of `nodes`.
        """

    @abstractmethod
    def _format_tables(self) -> Iterable[str]:
        """Return the tables that are printed between the metrics and the notes."""

    @property
    def _printed_lift(self) -> pd.DataFrame:
        deciles = self.lift.iloc[_PRINTED_DECILES]
        return deciles.assign(top=deciles["top"].map("{:.0%}".format))

    @property
    def _nodes(self) -> tuple[Node, ...]:
        if not self.model.has_single_leaf:
            raise SqltreeError(
                f"A {self.model.algorithm} model gives a row no single leaf, so there are no statistics by leaf. "
                "See lift, or train one tree."
            )
        return self.model.nodes

    def _sum_by_node(self, group_values: Floats) -> Floats:
        """Sum `group_values`, one per group of equally scored rows, by leaf. Return an array indexed by node id."""
        return np.asarray(np.bincount(self.group_leaves, group_values, len(self._nodes)))

    def _compute_node_means(self, group_sums: Floats, nodes: list[Node]) -> Floats:
        """Return a weighted mean for each of `nodes`: `group_sums` summed over the node's rows, divided by their
        weight.

        `group_sums` has one weighted sum per group of equally scored rows. A node without rows gets NaN.
        """
        node_means = divide_or_nan(self._sum_by_node(group_sums), self._sum_by_node(self.group_weights))
        return np.asarray(node_means[[node.id for node in nodes]])

    def __str__(self) -> str:
        metric_rows = [
            [format_metric_name(metric_name), format_metric(metric_name, metric_value)]
            for metric_name, metric_value in self.get_metrics().items()
        ]
        sections = [
            f"Evaluation of the {format_headline(self.model)}",
            format_table(metric_rows, right_aligned=[1]),
            *self._format_tables(),
            "\n".join(self.get_notes()),
        ]
        return "\n\n".join(filter(None, sections))

    def __repr__(self) -> str:
        leading_metrics = list(self.get_metrics().items())[:3]
        metric_texts = (
            f"{metric_name} {format_metric(metric_name, metric_value)}"
            for metric_name, metric_value in leading_metrics
        )
        return f"<Evaluation: {', '.join(metric_texts)}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in (metrics := self.get_metrics()):  # such as poisson_deviance, which only one objective has
            return metrics[name]
        task = "regression" if self.model.target.is_regression else "classification"
        error = make_not_found_error("measure", name, metrics, f"a {task} model's evaluation")
        raise UnknownMetricError(str(error))


def build_comparison_table(
    name_column: str, names: Sequence[object], evaluations: Sequence[Evaluation]
) -> pd.DataFrame:
    """Return a data frame with one row per evaluation: its name in `name_column`, its leaf count, and its metrics."""
    metric_rows = [
        {"leaves": evaluation.model.n_leaves, **evaluation.get_metrics()} for evaluation in evaluations
    ]
    metric_names = dict.fromkeys(*metric_row for metric_row in metric_rows)
    metric_columns = {
        metric_name: [metric_row.get(metric_name, math.nan) for metric_row in metric_rows]
        for metric_name in metric_names
    }
    return pd.DataFrame({name_column: names} | metric_columns)


def format_metric_name(name: str) -> str:
    """Return the printed name of the metric `name`, which is itself unless that could be taken for another metric."""
    return "Gini impurity" if name == "gini" else name


def format_metric(name: str, value: float) -> str:
    """Format the metric `name` as a count or a fixed-point number, or as "-" if it is NaN."""
    if math.isnan(value):
        return "-"
    is_count = name.endswith(("rows", "leaves")) or isinstance(value, int)
    if is_count:
        return format_count(value)
    return format_fixed(drop_rounding_error(value) if name in _UNITLESS_DIFFERENCES else value)


def format_excluded_rows(rows_left_out: Mapping[str, int]) -> list[str]:
    """Return a sentence such as "Rows left out: 3 (no target)." for each reason and row count in `rows_left_out`."""
    return [f"Rows left out: {row_count:,} ({reason})." for reason, row_count in rows_left_out.items()]


def format_metric_table(table: pd.DataFrame) -> str:
    """Format as aligned text a data frame whose first column labels the rows, and whose others are metrics."""

    def format_row_label(value: Any) -> str:
        return f"{value:.6g}" if isinstance(value, float) else format_label(value)

    header = list(map(format_label, table.columns))
    text_rows = [
        [format_row_label(label), *map(format_metric, header[1:], metric_values, strict=True)]
        for label, *metric_values in table.itertuples(index=False)
    ]
    return format_table([header, *text_rows], right_aligned=range(1, len(header)))
