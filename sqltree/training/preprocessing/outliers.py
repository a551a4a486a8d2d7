"""Detect a numeric target whose variance comes largely from a few rows, and bound their influence on a tree."""

import math
from typing import NamedTuple

from sqltree.engines.base import Engine
from sqltree.learn.objectives import Objective, WinsorizedSquaredError
from sqltree.training.preprocessing.staging import StagedRows

# No observation may hold more than 1 / outlier_limit of the winsorized sum of squares, so there are fewer than
# outlier_limit outliers. That limit is at most this count, and at most this fraction of the observations, which
# puts the bounds at least 5 standard deviations from the mean.
_MAX_OUTLIER_COUNT = 50
_MAX_OUTLIER_FRACTION = 0.04
_MIN_OUTLIER_SHARE = 0.2  # outliers that hold less of the sum of squares are left as they are
_MAX_ITERATIONS = 20


class _TargetSummary(NamedTuple):
    """The weighted statistics of the target values in a range. `square_sum` is taken about `mean`."""

    weight: float
    mean: float
    square_sum: float
    minimum: float
    maximum: float


def winsorize_objective(
    engine: Engine, staged: StagedRows, objective: Objective, observation_weight: float
) -> Objective:
    """Return `objective`, or a squared error with the target clipped (winsorized) if the target of `staged` has
    outliers.

    The outliers are the values beyond the threshold of adaptive Huber regression (Wang, Zheng, Zhou and Zhou 2021),
    which is found by iterative clipping. It grows with the square root of the sample size, so a large table keeps all
    but its most extreme values. `observation_weight` is the row weight that counts as one sample: 1, or more if rows
    are correlated.
    """
    total_summary = inlier_summary = _summarize_target(engine, staged, "TRUE")
    max_outlier_weight = min(
        _MAX_OUTLIER_COUNT * observation_weight, _MAX_OUTLIER_FRACTION * total_summary.weight
    )
    for _ in range(_MAX_ITERATIONS):
        remaining_weight = max_outlier_weight - (total_summary.weight - inlier_summary.weight)
        if remaining_weight <= 0:
            break
        # The factor keeps rounding errors from deciding about a value that lies exactly on the threshold.
        clip_radius = math.sqrt(inlier_summary.square_sum / remaining_weight) * (1 + 1e-7)
        lower_bound, upper_bound = (
            max(inlier_summary.mean - clip_radius, inlier_summary.minimum),
            min(inlier_summary.mean + clip_radius, inlier_summary.maximum),
        )
        if (lower_bound, upper_bound) == (
            inlier_summary.minimum,
            inlier_summary.maximum,
        ) or lower_bound >= upper_bound:
            break
        bounds_sql = " AND ".join(map(engine.dialect.format_double, (lower_bound, upper_bound)))
        clipped_summary = _summarize_target(
            engine, staged, f"{engine.dialect.cast('target', 'DOUBLE')} BETWEEN {bounds_sql}"
        )
        # The remaining outliers are all the variation that there is.
        if clipped_summary.minimum == clipped_summary.maximum:
            break
        inlier_summary = clipped_summary
    if inlier_summary.square_sum >= (1 - _MIN_OUTLIER_SHARE) * total_summary.square_sum:
        return objective
    # The bounds are values of the target, so they do not depend on the order in which the sums were taken.
    lower_bound, upper_bound = inlier_summary.minimum, inlier_summary.maximum
    square_sum = (
        total_summary.square_sum
        + total_summary.weight * (total_summary.mean - (lower_bound + upper_bound) / 2) ** 2
    )
    return WinsorizedSquaredError.from_bounds(
        lower_bound, upper_bound, total_summary.weight, staged.row_count, square_sum
    )


def _summarize_target(engine: Engine, staged_rows: StagedRows, predicate_sql: str) -> _TargetSummary:
    """Return the total weight, weighted mean, sum of squared deviations, minimum and maximum of the target in the
    rows that satisfy `predicate_sql`. At least one row must satisfy it.
    """
    cast = engine.dialect.cast
    rows_sql = (
        f"(SELECT {cast('target', 'DOUBLE')} AS target, {cast('weight', 'DOUBLE')} AS weight "
        f"FROM {staged_rows.relation_sql} AS staged WHERE {predicate_sql}) AS targets"
    )
    [aggregate_values] = engine.fetch_all(
        "SELECT sum(weight), min(target_mean), sum(weight * (target - target_mean) * (target - target_mean)), "
        f"min(target), max(target) FROM {rows_sql} "
        f"CROSS JOIN (SELECT sum(weight * target) / sum(weight) AS target_mean FROM {rows_sql}) AS means"
    )
    return _TargetSummary(*aggregate_values)
