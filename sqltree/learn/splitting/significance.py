"""The significance tests of CHAID: Pearson's chi-square for classes, and the ANOVA F test for a numeric target.

P-values are natural logarithms, so that they do not underflow on large tables.
"""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from sqltree.learn.arrays import Floats, Ints, divide_or_zero
from sqltree.learn.objectives import Objective

_MIN_DIRECT_P_VALUE = 1e-280  # below this, a continued fraction gives the logarithm
_CONTINUED_FRACTION_TERMS = 60


class SignificanceStatistic(NamedTuple):
    """Test statistics with their degrees of freedom. Only the F test reads `residual_dof`, its denominator's."""

    value: Floats
    dof: Floats
    residual_dof: Floats | float = 0.0


class SignificanceTest(ABC):
    """A vectorized test of the null hypothesis that several groups of rows have the same target distribution."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    @abstractmethod
    def compare_groups(self, group_stats: Floats, group_count: Ints | None = None) -> SignificanceStatistic:
        """Return one statistic per test, for `group_stats` of shape (stat_count, max_groups, test_count).

        The degrees of freedom count the non-empty groups, unless `group_count` overrides their number.
        """

    @abstractmethod
    def _compare_pair(self, first: Floats, second: Floats) -> SignificanceStatistic:
        """Return the test statistic that compares each pair of row groups, whose target sums have shape (stat_count,
        pair_count).
        """

    @abstractmethod
    def _compute_p_value(self, value: Floats, dof: Floats, residual_dof: Floats) -> Floats:
        """Return the upper-tail probability of `value`, which may underflow to 0."""

    @abstractmethod
    def _compute_log_tail(self, value: Floats, dof: Floats, residual_dof: Floats) -> Floats:
        """Return the log of the upper-tail probability of a `value` so large that the probability may underflow."""

    def compute_log_p_value(self, statistic: SignificanceStatistic) -> Floats:
        """Return the natural log of each p-value; 0 where the statistic or its degrees of freedom are 0."""
        test_statistic, dof, residual_dof = np.broadcast_arrays(*statistic)
        is_testable = (dof > 0) & (test_statistic > 0)
        p_value = np.ones(test_statistic.shape)
        p_value[is_testable] = self._compute_p_value(
            test_statistic[is_testable], dof[is_testable], residual_dof[is_testable]
        )
        log_p = np.log(np.maximum(p_value, _MIN_DIRECT_P_VALUE))
        if (is_near_underflow := p_value < _MIN_DIRECT_P_VALUE).any():
            log_p[is_near_underflow] = self._compute_log_tail(
                test_statistic[is_near_underflow], dof[is_near_underflow], residual_dof[is_near_underflow]
            )
        return np.asarray(log_p)

    def compute_similarity(self, first: Floats, second: Floats) -> Floats:
        """Return a score that increases with the p-value of the difference between two row groups; by default the log
        p-value.

        `first` and `second` are the groups' target sums, with shape (stat_count, pair_count).
        """
        return self.compute_log_p_value(self._compare_pair(first, second))

    def convert_to_similarity(self, p_value: float) -> float:
        """Convert `p_value` to the scale on which pairs of groups are ranked for merging; by default its logarithm."""
        return math.log(max(p_value, 1e-300))

    def _count_dof(self, weights: Floats, group_count: Ints | None = None) -> Floats:
        """Return the degrees of freedom: the number of groups minus 1.

        If `group_count` is None, the groups are the positive `weights` along axis 0.
        """
        return (
            np.asarray((weights > 0).sum(axis=0) if group_count is None else group_count, dtype=np.float64)
            - 1
        )


class ChiSquareTest(SignificanceTest):
    """Pearson's chi-square test of independence between group and class. Absent classes are ignored."""

    def compare_groups(self, group_stats: Floats, group_count: Ints | None = None) -> SignificanceStatistic:
        weights, class_totals = self._objective.compute_weight(group_stats), group_stats.sum(axis=1)
        expected_counts = class_totals[:, None] * divide_or_zero(
            weights, self._objective.compute_weight(class_totals)
        )
        chi_square = divide_or_zero((group_stats - expected_counts) ** 2, expected_counts).sum(axis=(0, 1))
        dof = self._count_dof(weights, group_count) * self._count_dof(class_totals)
        return SignificanceStatistic(chi_square, dof)

    def _compare_pair(self, first: Floats, second: Floats) -> SignificanceStatistic:
        dof = self._count_dof(first + second)
        return SignificanceStatistic(_compute_pair_chi_square(first, second), dof)

    def _compute_p_value(self, value: Floats, dof: Floats, residual_dof: Floats) -> Floats:
        return special.chdtrc(dof, value)

    def _compute_log_tail(self, value: Floats, dof: Floats, residual_dof: Floats) -> Floats:
        return _compute_log_gamma_tail(dof / 2, value / 2)


class _TwoClassChiSquareTest(ChiSquareTest):
    """The chi-square test for two classes, which ranks pairs of groups by the negated statistic instead of a p-value.

    The order is the same, because every pair has one degree of freedom.
    """

    def compute_similarity(self, first: Floats, second: Floats) -> Floats:
        return -_compute_pair_chi_square(first, second)

    def convert_to_similarity(self, p_value: float) -> float:
        return -float(special.chdtri(1.0, p_value))


class FTest(SignificanceTest):
    """The one-way ANOVA F test of equal group means. The objective's impurity is the sum of squared deviations."""

    def compare_groups(self, group_stats: Floats, group_count: Ints | None = None) -> SignificanceStatistic:
        objective = self._objective
        group_weights, total_stats = objective.compute_weight(group_stats), group_stats.sum(axis=1)
        dof = self._count_dof(group_weights, group_count)
        residual_dof = np.maximum(objective.compute_weight(total_stats) - (dof + 1), 0)
        group_mean_deviations = objective.compute_response(group_stats) - objective.compute_response(
            total_stats
        )
        between_sum_of_squares = (group_weights * group_mean_deviations**2).sum(axis=0)
        within_sum_of_squares = np.maximum(
            objective.compute_impurity(group_stats).sum(axis=0), 1e-15 * between_sum_of_squares
        )
        f_value = divide_or_zero(between_sum_of_squares * residual_dof, within_sum_of_squares * dof)
        return SignificanceStatistic(
            f_value * (objective.compute_impurity(total_stats) > 0), dof, residual_dof
        )

    def _compare_pair(self, first: Floats, second: Floats) -> SignificanceStatistic:
        return self.compare_groups(np.stack([first, second], axis=1))

    def _compute_p_value(self, value: Floats, dof: Floats, residual_dof: Floats) -> Floats:
        return special.fdtrc(dof, residual_dof, value)

    def _compute_log_tail(self, value: Floats, dof: Floats, residual_dof: Floats) -> Floats:
        return _compute_log_beta_tail(residual_dof / 2, dof / 2, residual_dof / (residual_dof + dof * value))


def create_significance_test(objective: Objective) -> SignificanceTest:
    """Return CHAID's test for `objective`: the F test for a numeric target, and the chi-square test for classes."""
    if objective.significance_test == "f":
        return FTest(objective)
    return _TwoClassChiSquareTest(objective) if objective.stat_count == 2 else ChiSquareTest(objective)


def _compute_pair_chi_square(first_class_weights: Floats, second_class_weights: Floats) -> Floats:
    """Return Pearson's chi-square for pairs of groups, from class weights of shape (class_count, pair_count).

    For class weights a and b with totals A and B, it is the sum over the classes of (a/A - b/B)² AB / (a + b).
    """
    first_total, second_total = first_class_weights.sum(axis=0), second_class_weights.sum(axis=0)
    proportion_differences = first_class_weights / first_total - second_class_weights / second_total
    return np.asarray(
        divide_or_zero(
            proportion_differences * proportion_differences, first_class_weights + second_class_weights
        ).sum(axis=0)
        * first_total
        * second_total
    )


def _compute_log_gamma_tail(a: Floats, x: Floats) -> Floats:
    """Return log Q(a, x), the regularized upper incomplete gamma function, by Legendre's continued fraction.

    It converges quickly for `x` far above `a`.
    """
    continued_fraction = np.zeros_like(x)
    for n in range(_CONTINUED_FRACTION_TERMS, 0, -1):
        continued_fraction = n * (n - a) / (x + 2 * n + 1 - a - continued_fraction)
    return np.asarray(a * np.log(x) - x - special.gammaln(a) - np.log(x + 1 - a - continued_fraction))


def _compute_log_beta_tail(a: Floats, b: Floats, z: Floats) -> Floats:
    """Return log I_z(a, b), the regularized incomplete beta function, by its continued fraction.

    It converges quickly for `z` far below the mean, a / (a + b).
    """
    continued_fraction = np.ones_like(z)
    for n in range(_CONTINUED_FRACTION_TERMS, -1, -1):
        continued_fraction = (
            1 - (a + n) * (a + b + n) * z / ((a + 2 * n) * (a + 2 * n + 1)) / continued_fraction
        )
        if n:
            continued_fraction = 1 + n * (b - n) * z / ((a + 2 * n - 1) * (a + 2 * n)) / continued_fraction
    return np.asarray(
        a * np.log(z) + b * np.log1p(-z) - np.log(a) - special.betaln(a, b) - np.log(continued_fraction)
    )


@lru_cache(maxsize=4096)
def compute_log_bonferroni_multiplier(
    category_count: int, group_count: int, is_ordered: bool, has_floating: bool, is_exhaustive: bool
) -> float:
    """Return the log of the number of ways to merge `category_count` categories into `group_count` groups.

    The three cases are those of Kass (1980): unordered, ordered, and ordered with a floating (missing) category.
    Exhaustive CHAID counts the pairs examined while merging down to two groups (Biggs, de Ville and Suen 1991).
    """
    c, r = category_count, group_count
    if is_exhaustive:
        return math.log(c * (c - 1) // 2 if is_ordered or c == 2 else c * (c * c - 1) // 2)
    if has_floating:
        return math.log(math.comb(c - 2, r - 2) + r * math.comb(c - 2, r - 1))
    if is_ordered:
        return math.log(math.comb(c - 1, r - 1))
    return math.log(sum((-1) ** i * math.comb(r, i) * (r - i) ** c for i in range(r)) // math.factorial(r))
