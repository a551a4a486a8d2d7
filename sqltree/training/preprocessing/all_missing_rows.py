"""Test whether the rows in which every feature is missing predict the target. No surrogate split can route them."""

from collections.abc import Sequence

from sqltree.engines.base import Engine
from sqltree.training.preprocessing.staging import StagedRows, compile_weight_sum

_CHI_SQUARE_CRITICAL_VALUE = 15  # of chi-square with one degree of freedom, at p = 0.0001


def are_all_missing_rows_predictive(
    engine: Engine, staged: StagedRows, is_regression: bool, min_explained_fraction: float
) -> bool:
    """Return whether a split between the rows with all features NULL and the other rows is statistically significant.

    The split must also remove `min_explained_fraction` of the target's variance or Gini impurity.
    """
    if not all(statistics.has_missing for statistics in staged.feature_statistics):
        return False
    is_all_missing_sql = " AND ".join(
        f"feature_{index} IS NULL" for index in range(len(staged.feature_statistics))
    )
    from_clause = (
        f"FROM (SELECT target, weight, {is_all_missing_sql} AS is_all_missing "
        f"FROM {staged.relation_sql} AS staged WHERE NOT is_validation) AS flagged"
    )
    if is_regression:
        explained_fraction = _compute_variance_fraction(engine, from_clause)
    else:
        explained_fraction = _compute_gini_fraction(engine, from_clause, staged.is_weighted)
    return explained_fraction >= max(
        min_explained_fraction, _CHI_SQUARE_CRITICAL_VALUE / staged.training_weight
    )


def _compute_variance_fraction(engine: Engine, from_clause: str) -> float:
    """Return the fraction of the variance of `target` that the column `is_all_missing` explains."""
    target_sql = engine.dialect.cast("target", "DOUBLE")
    [(min_target,)] = engine.fetch_all(f"SELECT min({target_sql}) {from_clause}")
    deviation_sql = f"({target_sql} - {engine.dialect.format_double(min_target)})"
    group_sums = engine.fetch_all(
        f"SELECT {engine.dialect.cast('sum(weight)', 'DOUBLE')}, sum(weight * {deviation_sql}), "
        f"sum(weight * {deviation_sql} * {deviation_sql}) {from_clause} GROUP BY is_all_missing"
    )
    total_weight, total_sum, square_sum = map(sum, zip(*group_sums, strict=True))
    mean_term = total_sum * total_sum / total_weight
    explained_square_sum = (
        sum(group_sum * group_sum / weight for weight, group_sum, _ in group_sums) - mean_term
    )
    return float(explained_square_sum / (square_sum - mean_term)) if square_sum > mean_term else 0.0


def _compute_gini_fraction(engine: Engine, from_clause: str, is_weighted: bool) -> float:
    """Return the fraction of the Gini impurity of `target` that the column `is_all_missing` explains."""
    weight_sums_sql = (
        f"coalesce({compile_weight_sum(engine.dialect, is_weighted, predicate)}, 0)"
        for predicate in ("is_all_missing", "NOT is_all_missing")
    )
    branch_weights_by_class = engine.fetch_all(
        f"SELECT {', '.join(weight_sums_sql)} {from_clause} GROUP BY target"
    )
    root_impurity = _compute_gini_impurity([sum(weights) for weights in branch_weights_by_class])
    branch_impurity = sum(
        _compute_gini_impurity(weights) for weights in zip(*branch_weights_by_class, strict=True)
    )
    return 1 - branch_impurity / root_impurity if root_impurity else 0.0


def _compute_gini_impurity(class_weights: Sequence[float]) -> float:
    total_weight = sum(class_weights)
    return (
        total_weight - sum(weight * weight for weight in class_weights) / total_weight
        if total_weight
        else 0.0
    )
