"""The objective for least-squares regression on a target with outliers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, override

import numpy as np

from sqltree.learn.arrays import Floats
from sqltree.learn.objectives.base import NodeSummary
from sqltree.learn.objectives.quantization import compute_quantization_step, compute_quantization_steps
from sqltree.learn.objectives.squared_error import SquaredError
from sqltree.sql.dialects import Dialect

_MIN_EXCESS_SCALE = 1e-6  # keeps the excess per unit of scale finite


@dataclass(frozen=True)
class WinsorizedSquaredError(SquaredError):
    """Least squares on a softly winsorized target, so that a few rows cannot decide the splits or the tree's size.

    Values from `lower` to `upper` are unchanged. A value at distance x outside them moves to distance
    r * x / (r + x), where r = `upper` - `lower`, which is bounded and keeps the order of the outliers.

    The inherited statistics describe the winsorized target. Those of `original`, without its weight, follow
    them and describe the target itself. This objective serves a single tree, not an ensemble.
    """

    lower: float
    upper: float
    original: SquaredError

    @classmethod
    def from_bounds(
        cls, lower: float, upper: float, total_weight: float, row_count: int, square_sum: float
    ) -> Self:
        """Build the objective that compresses target values outside [`lower`, `upper`], for `row_count` rows of
        `total_weight`.

        `square_sum` is the weighted sum of the original target's squared deviations from the bounds' midpoint.
        """

        def compute_steps(max_square_sum: float) -> tuple[tuple[float, ...], tuple[float, ...]]:
            max_sum = math.sqrt(total_weight * max_square_sum)
            return compute_quantization_steps(max_sum, row_count), compute_quantization_steps(
                max_square_sum, row_count
            )

        center, weight_step = (lower + upper) / 2, compute_quantization_step(total_weight)
        sum_steps, square_steps = compute_steps(total_weight * (1.5 * (upper - lower)) ** 2)
        unwinsorized_objective = SquaredError(
            center,
            weight_step,
            *compute_steps(square_sum),
            first_sum_index=1 + len(sum_steps) + len(square_steps),
        )
        return cls(center, weight_step, sum_steps, square_steps, lower, upper, unwinsorized_objective)

    @property
    @override
    def unwinsorized(self) -> SquaredError:
        return self.original

    @property
    @override
    def quantization_steps(self) -> tuple[float, ...]:
        return (*super().quantization_steps, *self.original.quantization_steps[1:])

    @override
    def compile_row_statistics(self, target_sql: str, weight_sql: str | None, dialect: Dialect) -> list[str]:
        lower_sql, upper_sql, width_sql = map(
            dialect.format_double, (self.lower, self.upper, self.upper - self.lower)
        )
        winsorized_sql = (
            f"CASE WHEN {target_sql} > {upper_sql} THEN {upper_sql} + "
            f"{width_sql} / (1 + {width_sql} / ({target_sql} - {upper_sql})) "
            f"WHEN {target_sql} < {lower_sql} THEN {lower_sql} - "
            f"{width_sql} / (1 + {width_sql} / ({lower_sql} - {target_sql})) "
            f"ELSE {target_sql} END"
        )
        return [
            *super().compile_row_statistics(winsorized_sql, weight_sql, dialect),
            *self.original.compile_row_statistics(target_sql, weight_sql, dialect)[1:],
        ]

    @override
    def compute_excess_scale(self, stats: Floats) -> Floats:
        return self._compute_distances_from_bound(self.compute_response(stats), stats[:, 0])

    @override
    def calibrate_leaf_values(self, leaf_values: Floats, leaf_stats: Floats) -> None:
        """Shift the non-root `leaf_values` in place, each by its excess scale, until their mean is the root's."""
        scales = self._compute_distances_from_bound(leaf_values[0], leaf_stats.sum(axis=1))
        mean_error = leaf_values[0, 0] - np.average(leaf_values[0], weights=leaf_stats[0])
        leaf_values[0, 1:] += mean_error * scales[1:] / np.average(scales, weights=leaf_stats[0])

    def _compute_distances_from_bound(self, centered_means: Floats, root_stats: Floats) -> Floats:
        """Return each mean's distance from the bound opposite to the outliers, relative to half the bounds' range.

        For a skewed amount that starts at 0, this is proportional to the mean, as the size of its outliers is.
        """
        has_high_outliers = self.original.compute_response(root_stats) >= self.compute_response(root_stats)
        relative_means = centered_means / ((self.upper - self.lower) / 2)
        distances = 1 + relative_means if has_high_outliers else 1 - relative_means
        return np.asarray(np.maximum(distances, _MIN_EXCESS_SCALE))

    @override
    def summarize_nodes(self, stats: Floats, leaf_values: Sequence[Floats | None]) -> list[NodeSummary]:
        """Return each node's prediction, mean and variance for the original target values, not the winsorized ones."""
        return self.original.summarize_nodes(stats, leaf_values)
