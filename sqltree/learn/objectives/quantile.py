"""The objective and the boosting loss for a quantile, including the median, and SQL for weighted quantiles."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import override

import numpy as np

from sqltree.learn.arrays import Floats, Ints, divide_or_zero
from sqltree.learn.objectives.base import NodeSummary
from sqltree.learn.objectives.boosting_losses import BoostingLoss, LossDerivatives, ScoreColumns
from sqltree.learn.objectives.numeric import NumericObjective
from sqltree.learn.objectives.quantization import compute_sum_bound, round_significant
from sqltree.learn.regression_losses import PinballLoss
from sqltree.model.ensemble import Link
from sqltree.sql.dialects import Dialect

LEVEL_TOLERANCE = 1e-12  # a cumulative fraction of the weight this close to a quantile's level equals it


@dataclass(frozen=True, eq=False)
class Quantile(NumericObjective):
    """Regression by the pinball `loss`. No fixed set of sums determines a quantile, so each target is rounded to the
    nearest of the ascending `bin_values`, and the statistics are the weights of those bins.

    The loss, the responses and the leaf values are on the scale of `compressed_values`, which equal `bin_values`
    except that far outliers are moved inwards. `deviation_bound` is at least the target's mean absolute deviation.
    """

    loss: PinballLoss
    bin_values: Floats
    compressed_values: Floats
    deviation_bound: float
    weight_step: float
    stat_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stat_count", len(self.bin_values))

    @property
    @override
    def error_metric_name(self) -> str:
        return self.loss.metric_name

    @override
    def compute_weight(self, stats: Floats) -> Floats:
        return np.asarray(stats.sum(axis=0))

    @override
    def compute_node_weight(self, stats: Floats) -> float:
        return float(stats.sum())

    def _find_quantile_bins(self, stats: Floats) -> Ints:
        """Return the index of the bin that contains the quantile of each group of rows (a column of `stats`)."""
        cumulative_weights = np.cumsum(stats, axis=0)
        return np.asarray(
            (cumulative_weights < (self.loss.level - LEVEL_TOLERANCE) * cumulative_weights[-1]).sum(axis=0)
        ).clip(max=self.stat_count - 1)

    @override
    def compute_response(self, stats: Floats) -> Floats:
        return np.asarray(self.compressed_values[self._find_quantile_bins(stats)])

    @override
    def compute_impurity(self, stats: Floats) -> Floats:
        """Return the lowest loss that any bin's value has as the prediction, which is the loss of the quantile."""
        values = self.compressed_values
        loss_matrix = self.loss.compute_loss(values, values[:, None])  # indexed [predicted bin, actual bin]
        return np.asarray(np.tensordot(loss_matrix, stats, axes=1).min(axis=0))

    @override
    def compute_explained_loss(self, stats: Floats, node_response: Floats) -> Floats:
        return self.compute_validation_loss(np.asarray(node_response)[None], stats) - self.compute_impurity(
            stats
        )

    @override
    def compute_split_cost(self, stats: Floats, node_response: Floats) -> Floats:
        return self.compute_impurity(stats)

    @override
    def compute_category_order(self, stats: Floats, node_response: Floats, node_std: Floats) -> Floats:
        """Return the index of each category's quantile bin, with ties broken by its mean bin index."""
        bin_positions = np.arange(self.stat_count) / self.stat_count
        mean_positions = divide_or_zero(
            np.tensordot(bin_positions, stats, axes=1), self.compute_weight(stats)
        )
        return np.round(self._find_quantile_bins(stats) + mean_positions, 10)

    @override
    def compute_row_variance(self, stats: Floats) -> Floats:
        """Return 0, which disables shrinkage toward the parent: a leaf predicts the quantile of its own rows."""
        return np.zeros(stats.shape[1:])

    @override
    def compute_validation_loss(self, leaf_values: Floats, stats: Floats) -> Floats:
        bin_losses = (
            weights * self.loss.compute_loss(value, leaf_values[0])
            for value, weights in zip(self.compressed_values, stats, strict=True)
        )
        return np.asarray(sum(bin_losses))

    @override
    def calibrate_leaf_values(self, leaf_values: Floats, leaf_stats: Floats) -> None:
        """Do nothing, since the mean of the leaves' quantiles need not be the root's."""

    @property
    @override
    def key_class_count(self) -> int:
        return self.stat_count

    @property
    @override
    def quantization_steps(self) -> tuple[float, ...]:
        return (self.weight_step,)

    @override
    def compile_row_key(self, node_sql: str, target_sql: str) -> str:
        def compile_bin_index(start: int, stop: int) -> str:
            if stop - start == 1:
                return str(start)
            middle = (start + stop) // 2
            # Off the midpoint, so that rounding does not decide the bin of a whole number between two values.
            edge = np.interp(0.5001, (0, 1), self.bin_values[middle - 1 : middle + 1])
            return (
                f"CASE WHEN {target_sql} <= {edge:.17e} THEN {compile_bin_index(start, middle)} "
                f"ELSE {compile_bin_index(middle, stop)} END"
            )

        return f"{node_sql} * {self.stat_count} + {compile_bin_index(0, self.stat_count)}"

    @override
    def compile_row_statistics(self, target_sql: str, weight_sql: str | None, dialect: Dialect) -> list[str]:
        return [self._compile_weight(weight_sql, dialect)]

    def expand_value(self, compressed_value: float) -> float:
        """Convert a response or leaf value to the target's own scale."""
        return float(np.interp(compressed_value, self.compressed_values, self.bin_values))

    @override
    def summarize_nodes(self, stats: Floats, leaf_values: Sequence[Floats | None]) -> list[NodeSummary]:
        """Return each node's quantile, variance and mean, computed from the targets rounded to `bin_values`."""
        proportions = divide_or_zero(stats, self.compute_weight(stats))
        means = self.bin_values @ proportions
        variances = (proportions * (self.bin_values[:, None] - means) ** 2).sum(axis=0)
        return [
            NodeSummary(
                (round_significant(self.expand_value(response if leaf_value is None else leaf_value[0])),),
                variance=round_significant(variance),
                observed_mean=round_significant(mean),
            )
            for leaf_value, response, variance, mean in zip(
                leaf_values, self.compute_response(stats), variances, means, strict=True
            )
        ]

    @override
    def create_boosting_loss(self) -> BoostingLoss:
        return QuantileLoss(
            compute_sum_bound(self.weight_step),
            self,
            loss_scale=self.deviation_bound,
            quantile_level=self.loss.level,
        )

    @override
    def compile_target_rarity(self, stats: Floats, target_sql: str, dialect: Dialect) -> str:
        return "1"


@dataclass(frozen=True)
class QuantileLoss(BoostingLoss):
    """The pinball loss of `objective`. Its gradient is constant on each side of the score, and it has no hessian."""

    objective: Quantile

    link = Link.IDENTITY

    @property
    @override
    def metric_name(self) -> str:
        return self.objective.loss.metric_name

    @override
    def compute_base_scores(self, stats: Floats) -> Floats:
        return np.array([self.objective.expand_value(float(self.objective.compute_response(stats)))])

    @override
    def compile_derivatives(self, columns: ScoreColumns, dialect: Dialect) -> LossDerivatives:
        loss, target_sql, score_sql = self.objective.loss, columns.target, columns.score
        return LossDerivatives(
            loss=f"{loss.compile_loss(target_sql, score_sql, dialect)} / {dialect.format_double(self.loss_scale)}",
            negative_gradient=(
                f"CASE WHEN {target_sql} > {score_sql} THEN {dialect.format_double(loss.level)} "
                f"WHEN {target_sql} < {score_sql} THEN {dialect.format_double(loss.level - 1)} ELSE 0 END"
            ),
            hessian=None,
        )


def compress_outliers(values: Floats, lower: float, upper: float) -> Floats:
    """Return `values`, with each one's distance outside [`lower`, `upper`] reduced to less than half that interval's
    width. Their order is kept.
    """
    max_excess, clipped_values = (upper - lower) / 2, np.clip(values, lower, upper)
    if not max_excess:
        return values
    excess = values - clipped_values
    return np.asarray(clipped_values + max_excess * excess / (max_excess + np.abs(excess)))


def build_cumulative_fraction_query(rows_query: str, dialect: Dialect) -> str:
    """Return `rows_query` with the column `cumulative_fraction` added: the fraction of the `weight` of a row's
    `node_index` whose `value` is at most the row's. The weights must be positive, and sum exactly.
    """
    cumulative_weight_sql, total_weight_sql = (
        dialect.cast(f"sum(weight) OVER (PARTITION BY node_index{order_clause})", "DOUBLE")
        for order_clause in (" ORDER BY value ASC", "")
    )
    return (
        f"SELECT *, {cumulative_weight_sql} / {total_weight_sql} AS cumulative_fraction "
        f"FROM ({rows_query}) AS weighted_values"
    )


def build_quantile_query(rows_query: str, level: float, dialect: Dialect) -> str:
    """Return a query for each `node_index` of `rows_query` and the quantile at `level` of its `value`, by `weight`.

    Where a range of values has the lowest pinball loss, as for the median of an even count, it gives the midpoint.
    """
    lower_sql, upper_sql = (
        f"min(CASE WHEN cumulative_fraction >= {dialect.format_double(level + offset)} THEN value END)"
        for offset in (-LEVEL_TOLERANCE, LEVEL_TOLERANCE)
    )
    return (
        f"SELECT node_index, ({lower_sql} + {upper_sql}) / 2 AS quantile_value\n"
        f"FROM ({build_cumulative_fraction_query(rows_query, dialect)}) AS ranked_values GROUP BY node_index"
    )
