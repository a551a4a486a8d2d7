"""The queries that sum a regression model's errors by prediction, for a `RegressionReport`."""

import numpy as np

from sqltree.compile.intervals import DEFAULT_INTERVAL, compile_interval_bounds
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError
from sqltree.evaluation.grouping import build_group_query, build_merge_query, can_fetch_groups, filter_groups
from sqltree.evaluation.regression import (
    BinnedErrorStatistics,
    IntervalSums,
    RegressionReport,
    compute_within_group_squares,
)
from sqltree.learn.arrays import Floats
from sqltree.learn.regression_losses import resolve_regression_loss
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.sources.target_domain import check_target_domain

_PREDICTION_BIN_COUNT = 2**14


def aggregate_regression(rows: ScoredRows, interval: float | None = None) -> RegressionReport:
    """Sum the prediction errors of `rows` in the database, in one scan, and return the regression metrics report.

    `interval` is the level of the prediction intervals to measure: by default 0.9, if the model has any.
    """
    dialect = rows.engine.dialect
    check_target_domain(rows.engine, rows.source, rows.model.target.name, rows.model.options)
    input_sql_by_name = {
        "actual": dialect.cast(rows.target_sql, "DOUBLE"),
        "predicted": rows.plan.render_expression(rows.plan.compile_prediction()),
        "exposure": "1",
    }
    if exposure_sql := rows.exposure_sql:  # a row without one counts as having no target
        input_sql_by_name = {
            "actual": f"CASE WHEN {exposure_sql} IS NOT NULL THEN {input_sql_by_name['actual']} END",
            "predicted": f"({input_sql_by_name['predicted']}) * coalesce({exposure_sql}, 1)",
            "exposure": exposure_sql,
        }
    output_sql_by_name = {  # in the order of the fields of RegressionReport
        "total_weight": dialect.cast("sum(weight)", "DOUBLE"),
        "predicted": "predicted",
        "error_sum": "sum(weight * (predicted - actual))",
        "absolute_sum": "sum(weight * abs(predicted - actual))",
        "square_sum": "sum(weight * (predicted - actual) * (predicted - actual))",
        "min_actual": "min(actual)",
        "max_actual": "max(actual)",
        "exposure_sum": dialect.cast("sum(weight * exposure)", "DOUBLE"),
        "loss_sum": f"sum(weight * {build_loss_sql(rows, 'actual', 'predicted', 'exposure')})",
    }
    if interval is None and rows.model.calibration:
        interval = DEFAULT_INTERVAL
    bounds_sql = ["0", "0"]
    if interval is not None:
        bounds_sql = list(
            map(rows.plan.render_expression, compile_interval_bounds(rows.plan, interval).values())
        )
    input_sql_by_name["lower_bound"], input_sql_by_name["upper_bound"] = bounds_sql
    output_sql_by_name |= {
        "covered_sum": "sum(CASE WHEN actual BETWEEN lower_bound AND upper_bound THEN weight ELSE 0 END)",
        "width_sum": "sum(weight * (upper_bound - lower_bound))",
    }
    group_query = build_group_query(
        rows, input_sql_by_name, ["predicted", "actual IS NULL"], output_sql_by_name
    )
    with TempTableScope(rows.engine) as temp_tables:
        if rows.exposure_sql or not rows.has_outputs_by_leaf:
            scores_table, group_count = temp_tables.cache_query("scores", group_query)
            if not can_fetch_groups(group_count):
                return _aggregate_in_bins(rows, scores_table, interval)
            group_query = f"SELECT * FROM {scores_table} AS scores"
        (leaf_ids, *group_statistics, covered_sums, width_sums), rows_left_out = _fetch_group_columns(
            rows, group_query
        )
    return RegressionReport(
        rows.model,
        rows.weight_name,
        rows_left_out,
        leaf_ids.astype(int),
        *group_statistics,
        intervals=_sum_intervals(interval, covered_sums, width_sums),
    )


def build_loss_sql(rows: ScoredRows, actual_sql: str, predicted_sql: str, exposure_sql: str) -> str:
    """Return SQL for a row's loss under the objective of the model of `rows`. `predicted_sql` includes the exposure."""
    loss = resolve_regression_loss(rows.model.options)
    if loss is None:
        return f"({predicted_sql} - {actual_sql}) * ({predicted_sql} - {actual_sql})"
    actual_rate_sql, predicted_rate_sql = (f"({sql} / {exposure_sql})" for sql in (actual_sql, predicted_sql))
    return f"{exposure_sql} * {loss.compile_loss(actual_rate_sql, predicted_rate_sql, rows.engine.dialect)}"


def _sum_intervals(level: float | None, covered_sums: Floats, width_sums: Floats) -> IntervalSums | None:
    return None if level is None else IntervalSums(level, float(covered_sums.sum()), float(width_sums.sum()))


def _fetch_group_columns(scored_rows: ScoredRows, query: str) -> tuple[list[Floats], dict[str, int]]:
    """Run the GROUP BY `query`, and return its result as one array per column, and the excluded row counts by reason.

    Groups with a NULL target or no weight are excluded. Raise `SqltreeError` if a value is not finite.
    """
    usable_groups, rows_left_out = filter_groups(scored_rows, scored_rows.engine.fetch_all(query))
    group_matrix = np.array(sorted(usable_groups), dtype=float)
    if not np.isfinite(group_matrix).all():
        raise SqltreeError(
            f"The target {scored_rows.model.target.name!r} in {scored_rows.source.description} holds infinite or enormous "
            "values, which have no finite error. Filter them out in a query."
        )
    return list(group_matrix.T), rows_left_out


def _aggregate_in_bins(
    scored_rows: ScoredRows, scores_table: str, interval: float | None
) -> RegressionReport:
    """Return the regression report after merging the error sums in `scores_table` into equal-width bins of the
    prediction.

    `scores_table` has one row per distinct prediction. Binning makes only the lift approximate.
    """
    dialect = scored_rows.engine.dialect
    [(min_prediction, max_prediction)] = scored_rows.engine.fetch_all(
        f"SELECT min(predicted), max(predicted) FROM {scores_table} AS scores"
    )
    first_edge_sql = dialect.format_double(float(min_prediction))
    bin_width_sql = dialect.format_double(
        float((max_prediction - min_prediction) / _PREDICTION_BIN_COUNT or 1)
    )
    binned_relation = (
        f"(SELECT *, {first_edge_sql} + {bin_width_sql} * floor((predicted "
        f"- {first_edge_sql}) / {bin_width_sql}) AS bin_edge FROM {scores_table} AS scores)"
    )
    # Sums relative to the bin's edge keep the precision that sums of the squared target would lose.
    edge_distance_sql = "(predicted - bin_edge)"
    select_expressions = [
        "sum(total_weight)",
        f"bin_edge + sum(total_weight * {edge_distance_sql}) / nullif(sum(total_weight), 0)",
        "sum(error_sum)",
        "sum(absolute_sum)",
        "sum(square_sum)",
        "min(min_actual)",
        "max(max_actual)",
        "sum(exposure_sum)",
        "sum(loss_sum)",
        "max(greatest(max_actual - predicted, predicted - min_actual))",
        f"sum(error_sum - total_weight * {edge_distance_sql})",
        f"sum(square_sum - 2 * error_sum * {edge_distance_sql} + total_weight * {edge_distance_sql} * {edge_distance_sql})",
        "sum(covered_sum)",
        "sum(width_sum)",
    ]
    (*bin_columns, covered_sums, width_sums), rows_left_out = _fetch_group_columns(
        scored_rows, build_merge_query(binned_relation, ["bin_edge"], select_expressions)
    )
    leaf_ids, bin_weights, *bin_statistics, max_errors, edge_error_sums, edge_square_sums = bin_columns
    within_group_squares = compute_within_group_squares(edge_square_sums, edge_error_sums, bin_weights)
    return RegressionReport(
        scored_rows.model,
        scored_rows.weight_name,
        rows_left_out,
        leaf_ids.astype(int),
        bin_weights,
        *bin_statistics,
        binned=BinnedErrorStatistics(float(max_errors.max()), within_group_squares),
        intervals=_sum_intervals(interval, covered_sums, width_sums),
    )
