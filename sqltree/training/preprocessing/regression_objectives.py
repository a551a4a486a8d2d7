"""Summarize a numeric target to build its objective, for a loss other than squared error."""

import math

import numpy as np

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.learn.objectives import compute_quantization_step, quantize_sql
from sqltree.learn.objectives.quantile import Quantile, compress_outliers
from sqltree.learn.objectives.quantization import compute_sum_bound
from sqltree.learn.objectives.tweedie import Tweedie
from sqltree.learn.regression_losses import PinballLoss, TweedieDeviance
from sqltree.training.preprocessing.staging import StagedRows, compile_weight_sum

_TARGET_BIN_COUNT = 64
# A target is a far outlier if it lies this many times the width of the central range outside that range.
_OUTLIER_DISTANCE = 3
_CENTRAL_LEVELS = (0.2, 0.8)  # widened to include the quantile that is fitted


def create_tweedie_objective(
    engine: Engine, staged: StagedRows, target_name: str, loss: TweedieDeviance, has_rpart_prior: bool
) -> Tweedie:
    """Return the objective of `loss` for the rows `staged`. `has_rpart_prior` adds one event to each leaf, with the
    exposure in which one is expected.

    Raise `SqltreeError` if the target `target_name` is 0 in every training row.
    """
    dialect = engine.dialect
    rows_sql = (
        f"(SELECT {dialect.cast('target', 'DOUBLE')} AS target, {dialect.cast('weight', 'DOUBLE')} AS weight, "
        f"{'exposure' if staged.has_exposure else '1'} AS exposure, is_validation "
        f"FROM {staged.relation_sql} AS staged) AS targets"
    )
    terms_sql = ("weight", "weight * exposure", "weight * exposure * target")
    [sum_bounds] = engine.fetch_all(
        f"SELECT {', '.join(f'sum({term})' for term in terms_sql)} FROM {rows_sql}"
    )
    weight_step, exposure_step, rate_step = steps = [compute_quantization_step(bound) for bound in sum_bounds]
    exact_sums_sql = ", ".join(
        f"sum(CASE WHEN NOT is_validation THEN {quantize_sql(term_sql, step, dialect)} END)"
        for term_sql, step in zip(
            (*terms_sql, "CASE WHEN target = 0 THEN weight ELSE 0 END"), (*steps, weight_step), strict=True
        )
    )
    deviance_sql = loss.compile_loss("target", dialect.format_double(sum_bounds[2] / sum_bounds[1]), dialect)
    [(weight, exposure, total, zero_weight, square_sum, deviance, squared_total_sum)] = engine.fetch_all(
        f"SELECT {exact_sums_sql}, sum(weight * exposure * target * target), sum(weight * exposure * {deviance_sql}), "
        f"sum(weight * (exposure * target) * (exposure * target)) FROM {rows_sql}"
    )
    if not total or zero_weight == weight:
        raise SqltreeError(
            f"The target {target_name!r} is 0 in every row, and objective={loss.objective!r} needs a positive mean."
        )
    mean = total / exposure
    return Tweedie(
        loss,
        mean,
        mean_exposure=exposure / weight,
        rows_per_event=-1 / math.log(zero_weight / weight) if zero_weight else 0.0,
        prior_exposure=1 / mean if has_rpart_prior else 0.0,
        weight_step=weight_step,
        exposure_step=exposure_step if staged.has_exposure else None,
        rate_step=rate_step,
        square_step=compute_quantization_step(square_sum),
        # The second term makes the step cover the rounding error of the rates as well.
        deviance_step=compute_quantization_step(deviance + exposure * mean ** (2 - loss.power)),
        squared_total_bound=compute_sum_bound(compute_quantization_step(squared_total_sum)),
    )


def create_quantile_objective(engine: Engine, staged: StagedRows, loss: PinballLoss) -> Quantile:
    """Return the objective of `loss` for the rows `staged`, with bins at up to `_TARGET_BIN_COUNT` target values.

    The values are quantiles at cosine-spaced levels, which are denser in the tails. A repeated value counts as the
    square root of its weight, so that a frequent one, such as 0, leaves bins for the others.
    """
    dialect = engine.dialect
    target_sql, from_clause = dialect.cast("target", "DOUBLE"), f"FROM {staged.relation_sql} AS staged"
    distinct_query = (
        f"SELECT {target_sql} AS value, ceil(sqrt({compile_weight_sum(dialect, staged.is_weighted)})) AS mass "
        f"{from_clause} WHERE NOT is_validation GROUP BY 1"
    )
    cumulative_mass_sql = dialect.cast("sum(mass) OVER (ORDER BY value ASC)", "DOUBLE")
    ranked_query = (
        f"SELECT value, {cumulative_mass_sql} / sum(mass) OVER () AS cumulative_fraction, "
        f"count(*) OVER () AS distinct_count FROM ({distinct_query}) AS distinct_targets"
    )
    level_index_sql = f"floor(acos(1 - 2 * cumulative_fraction) * {dialect.format_double((_TARGET_BIN_COUNT - 0.5) / math.pi)})"
    bin_rows = engine.fetch_all(
        f"SELECT min(value), min(cumulative_fraction) FROM ({ranked_query}) AS ranked_targets "
        f"GROUP BY CASE WHEN distinct_count <= {_TARGET_BIN_COUNT} THEN value ELSE {level_index_sql} END"
    )
    bin_values, levels = np.array(sorted(bin_rows), dtype=float).T
    lower, upper = bin_values[
        np.searchsorted(
            levels, (min(loss.level, _CENTRAL_LEVELS[0]), max(loss.level, _CENTRAL_LEVELS[1]))
        ).clip(max=len(levels) - 1)
    ].tolist()
    margin = _OUTLIER_DISTANCE * (upper - lower)
    [(total_weight, deviation_sum)] = engine.fetch_all(
        f"SELECT {dialect.cast('sum(weight)', 'DOUBLE')}, "
        f"sum(weight * abs({target_sql} - {dialect.format_double(lower)})) {from_clause}"
    )
    return Quantile(
        loss,
        bin_values,
        compress_outliers(bin_values, lower - margin, upper + margin),
        deviation_bound=compute_sum_bound(compute_quantization_step(deviation_sum / total_weight)),
        weight_step=compute_quantization_step(total_weight),
    )
