"""The objective for regression by least squares."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self, override

import numpy as np

from sqltree.learn.arrays import Floats, Ints, divide_or_zero
from sqltree.learn.objectives.base import NodeSummary
from sqltree.learn.objectives.boosting_losses import BoostingLoss, SquaredErrorLoss
from sqltree.learn.objectives.numeric import NumericObjective
from sqltree.learn.objectives.quantization import (
    compute_sum_bound,
    quantize_sql,
    round_significant,
    round_to_error,
)
from sqltree.sql.dialects import Dialect


@dataclass(frozen=True)
class SquaredError(NumericObjective):
    """Least-squares regression. The statistics are the sums of w, w * d and w * d², where d = target - `center`.

    `sum_steps` and `square_steps` are the quantization steps of w * d and w * d². Where outliers make one
    step too coarse, each has a second, finer step, and a second statistic holds the rounding remainder of the
    first. Responses and leaf values are relative to `center`. The sums are read from `first_sum_index` on.
    """

    center: float
    weight_step: float
    sum_steps: tuple[float, ...]
    square_steps: tuple[float, ...]
    first_sum_index: int = field(default=1, kw_only=True)
    stat_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stat_count", len(self.quantization_steps) + self.first_sum_index - 1)

    def _get_deviation_sum(self, stats: Floats) -> Floats:
        sum_stat_index = self.first_sum_index
        return np.asarray(
            stats[sum_stat_index]
            if len(self.sum_steps) == 1
            else stats[sum_stat_index] + stats[sum_stat_index + 1]
        )

    @override
    def compute_response(self, stats: Floats) -> Floats:
        """Return the mean target of each node or bin (a column of `stats`), relative to `center`, the constant
        subtracted from all targets.
        """
        return divide_or_zero(self._get_deviation_sum(stats), stats[0] + (stats[0] <= 0))

    @override
    def compute_explained_loss(self, stats: Floats, node_response: Floats) -> Floats:
        return np.asarray(stats[0] * (self.compute_response(stats) - node_response) ** 2)

    @override
    def compute_impurity(self, stats: Floats) -> Floats:
        """Return the sum of squared deviations from the mean, or 0 where it is within the rounding error."""
        square_stat_index = self.first_sum_index + len(self.sum_steps)
        square_sum = np.asarray(
            stats[square_stat_index : square_stat_index + len(self.square_steps)].sum(axis=0)
        )
        centered_mean = self.compute_response(stats)
        deviance = square_sum - centered_mean * self._get_deviation_sum(stats)
        rounding_error_per_row = self.square_steps[-1] + 2 * np.abs(centered_mean) * self.sum_steps[-1]
        return np.where(deviance > stats[0] * rounding_error_per_row + 1e-15 * square_sum, deviance, 0.0)

    @property
    @override
    def quantization_steps(self) -> tuple[float, ...]:
        return (self.weight_step, *self.sum_steps, *self.square_steps)

    @override
    def compile_row_statistics(self, target_sql: str, weight_sql: str | None, dialect: Dialect) -> list[str]:
        quantized_weight_sql = self._compile_weight(weight_sql, dialect)
        deviation_sql = f"({target_sql} - {dialect.format_double(self.center)})"
        statistic_expressions = [quantized_weight_sql]
        for term_sql, quantization_steps in (
            (deviation_sql, self.sum_steps),
            (f"{deviation_sql} * {deviation_sql}", self.square_steps),
        ):
            remainder_sql = term_sql if weight_sql is None else f"{quantized_weight_sql} * ({term_sql})"
            for quantization_step in quantization_steps:
                statistic_expressions.append(quantize_sql(remainder_sql, quantization_step, dialect))
                remainder_sql = f"({remainder_sql} - {statistic_expressions[-1]})"
        return statistic_expressions

    @override
    def summarize_nodes(self, stats: Floats, leaf_values: Sequence[Floats | None]) -> list[NodeSummary]:
        centered_means = self.compute_response(stats).tolist()
        deviances = self.compute_impurity(stats).tolist()
        summaries = []
        for weight, centered_mean, deviance, leaf_value in zip(
            stats[0].tolist(), centered_means, deviances, leaf_values, strict=True
        ):
            mean, variance = self._convert_to_mean(centered_mean), round_significant(deviance / weight)
            if leaf_value is None:
                summaries.append(NodeSummary((mean,), (), variance))
            else:
                summaries.append(NodeSummary((self._convert_to_mean(leaf_value[0]),), (), variance, mean))
        return summaries

    def _convert_to_mean(self, centered_mean: float) -> float:
        """Return the mean target in its original units, `centered_mean` + `center`, without the digits that are
        rounding noise.
        """
        mean = self.center + float(centered_mean)
        return round_to_error(mean, max(self.sum_steps[-1], 4e-16 * (abs(mean) + abs(self.center))))

    @override
    def create_boosting_loss(self) -> BoostingLoss:
        return SquaredErrorLoss(
            compute_sum_bound(self.square_steps[0]),
            lambda stats: self.center + float(self.compute_response(stats)),
        )

    @override
    def compile_target_rarity(self, stats: Floats, target_sql: str, dialect: Dialect) -> str:
        """Return SQL for the square of the target's z-score."""
        if not (variance := float(self.compute_row_variance(stats))):
            return "1"
        deviation_sql = (
            f"({target_sql} - {dialect.format_double(self.center + float(self.compute_response(stats)))})"
        )
        return f"{deviation_sql} * {deviation_sql} / {dialect.format_double(variance)}"

    @override
    def scale_steps(self, factor: int) -> Self:
        return replace(
            self,
            weight_step=self.weight_step * factor,
            sum_steps=tuple(quantization_step * factor for quantization_step in self.sum_steps),
            square_steps=tuple(quantization_step * factor for quantization_step in self.square_steps),
        )

    @override
    def list_leaf_votes(self, leaf_values: Floats) -> tuple[Ints, Ints, Floats]:
        leaf_count = len(leaf_values)
        return np.arange(leaf_count), np.zeros(leaf_count, dtype=np.int64), leaf_values[:, 0] - self.center

    @override
    def compile_out_of_bag_error(self, votes_sql: str, target_sql: str, dialect: Dialect) -> tuple[str, str]:
        mean_prediction_sql = f"vote_sum / {dialect.cast('vote_count', 'DOUBLE')}"
        residual_sql = f"({target_sql} - {dialect.format_double(self.center)} - {mean_prediction_sql})"
        return votes_sql, f"{residual_sql} * {residual_sql}"

    @override
    def compute_out_of_bag_error_bound(self, max_vote: float) -> float:
        # (d - vote)² <= 2 * (d² + vote²), and no mean of votes exceeds the largest vote.
        return 2 * compute_sum_bound(self.square_steps[0] + self.weight_step * max_vote**2)
