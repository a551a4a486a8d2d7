"""Rows ranked by a score, from which ROC, precision-recall, gain and profit curves are computed."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sqltree.learn.arrays import Floats


def divide_or_nan(numerator: Any, denominator: Any) -> Any:
    """Divide scalars or arrays elementwise, giving NaN where `denominator` is 0."""
    return numerator / np.where(denominator == 0, math.nan, denominator)


@dataclass(frozen=True)
class Ranking:
    """Cumulative totals of the rows whose score is at least each threshold. Curves are linear between thresholds.

    The arrays have one element per threshold. Thresholds descend from infinity, where the totals are 0.
    """

    thresholds: Floats
    positives: Floats  # the weight of the positive class, or the sum of a numeric target or of profit
    weights: Floats

    @classmethod
    def from_groups(cls, scores: Floats, positives: Floats, weights: Floats) -> Self:
        """Return the cumulative totals of groups of rows in descending order of score, merging ties.

        Each array has one element per group: its score, its positive-class weight (or target or profit sum), and its
        total weight.
        """
        has_weight = weights > 0
        negated_thresholds, threshold_indices = np.unique(-scores[has_weight], return_inverse=True)

        def accumulate_values(group_values: Floats) -> Floats:
            return np.append(0.0, np.bincount(threshold_indices, group_values[has_weight]).cumsum())

        return cls(
            np.append(math.inf, -negated_thresholds), accumulate_values(positives), accumulate_values(weights)
        )

    @property
    def negatives(self) -> Floats:
        return self.weights - self.positives

    @property
    def weight_shares(self) -> Floats:
        return np.asarray(self.weights / self.weights[-1])

    @property
    def total_weight(self) -> float:
        return float(self.weights[-1])

    def interpolate_positives(self, top_share: float) -> float:
        """Return the positive-class weight (or target or profit sum) in the highest-scoring `top_share` (0 to 1) of
        the total weight.
        """
        return float(np.interp(top_share, self.weight_shares, self.positives))

    @property
    def true_positive_rates(self) -> Floats:
        return np.asarray(divide_or_nan(self.positives, self.positives[-1]))

    @property
    def false_positive_rates(self) -> Floats:
        return np.asarray(divide_or_nan(self.negatives, self.negatives[-1]))

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.true_positive_rates, self.false_positive_rates))

    @property
    def tied_pair_share(self) -> float:
        """The share of the pairs of a positive and a negative row in which both have the same score."""
        return float(np.diff(self.true_positive_rates) @ np.diff(self.false_positive_rates))

    @property
    def ks(self) -> float:
        """The Kolmogorov-Smirnov distance between the scores of the positives and those of the negatives."""
        return float(np.abs(self.true_positive_rates - self.false_positive_rates).max())

    @property
    def average_precision(self) -> float:
        precisions = self.positives[1:] / self.weights[1:]
        return float(np.diff(self.true_positive_rates) @ precisions)
