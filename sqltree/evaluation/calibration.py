"""`calibrate`: residual quantiles for a model's prediction intervals, from a source with the target."""

import math
from dataclasses import replace

import numpy as np

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.evaluation.cross_validation import cross_validate
from sqltree.learn.residual_quantiles import MIN_SAMPLE_SIZE, PredictionSample, calibrate_intervals
from sqltree.model.model_data import ModelData
from sqltree.scoring.prediction_sample import fetch_prediction_samples
from sqltree.scoring.scored_rows import ScoredRows, open_scored_rows
from sqltree.sources.source import Source
lazy from sqltree.training.related.replay import declare_related_tables

_FOLD_COUNT = 5


def calibrate_model(engine: Engine, model: ModelData, data: object, weight: str | bool | None) -> ModelData:
    """Return a copy of the regression `model` with the residual quantiles of the rows of `data`.

    If those are the model's training rows, the residuals come from cross-validation with its options. `weight` is a
    column name, False for no weights, or None for the model's own weight column.
    """
    if not model.target.is_regression:
        raise SqltreeError(
            f"calibrate is for intervals around a number, and the model predicts the class {model.target.name!r}."
        )
    with open_scored_rows(engine, model, data, weight) as rows:
        total_weight, square_weight_sum, mean_target, min_target = _fetch_totals(rows)
        observation_weight = 1.0 if rows.has_frequency_weights else square_weight_sum / total_weight
        is_training_source = (
            not model.is_imported
            and math.isclose(total_weight, model.root.row_count, rel_tol=1e-6)
            and math.isclose(mean_target, model.root.observed_mean, rel_tol=1e-6, abs_tol=1e-12)
        )
        samples = [] if is_training_source else [_fetch_sample(rows, observation_weight)]

    def add_fold_sample(fold_model: ModelData, test_source: Source) -> None:
        with open_scored_rows(engine, fold_model, test_source, weight) as fold_rows:
            samples.append(_fetch_sample(fold_rows, observation_weight))

    if is_training_source:
        options = model.options | {"task": "regression"}
        if "related" in options:
            options["related"] = declare_related_tables(engine, model) or None
        cross_validate(
            engine, data, model.target.name, _FOLD_COUNT, options, lambda fitted: fitted, add_fold_sample
        )
    was_negative = model.calibration is not None and model.calibration.floor is None
    calibration = calibrate_intervals(
        PredictionSample(*np.concatenate(samples, axis=1)),
        is_non_negative=min_target >= 0 and not was_negative,
    )
    if not calibration:
        raise _make_too_few_rows_error(rows)
    return replace(model, calibration=calibration)


def _select_usable_rows(rows: ScoredRows, select_list: str, from_clause: str) -> str:
    """Return a query for `select_list` over the rows of `from_clause` that have a target, a weight and any exposure."""
    return (
        f"SELECT {select_list} FROM {from_clause} WHERE {rows.target_sql} IS NOT NULL "
        f"AND {rows.weight_sql or 1} > 0 AND {rows.exposure_sql or 1} > 0"
    )


def _fetch_totals(rows: ScoredRows) -> tuple[float, float, float, float]:
    """Return the sum of the weights and of their squares, the mean target per unit of exposure, and the least target."""
    dialect = rows.engine.dialect
    weight_sql, target_sql = (
        dialect.cast(rows.weight_sql or "1", "DOUBLE"),
        dialect.cast(rows.target_sql, "DOUBLE"),
    )
    aggregates = (
        f"sum({weight_sql}), sum({weight_sql} * {weight_sql}), "
        f"sum({weight_sql} * {target_sql}) / sum({weight_sql} * {rows.exposure_sql or 1}), min({target_sql})"
    )
    [(total_weight, square_weight_sum, mean_target, min_target)] = rows.engine.fetch_all(
        _select_usable_rows(rows, aggregates, f"{rows.source.sql} AS source_rows")
    )
    if total_weight is None:
        raise _make_too_few_rows_error(rows)
    if not math.isfinite(mean_target):
        raise SqltreeError(
            f"The target {rows.model.target.name!r} in {rows.source.description} holds infinite values. "
            "Filter them out in a query."
        )
    return total_weight, square_weight_sum, mean_target, min_target


def _fetch_sample(rows: ScoredRows, observation_weight: float) -> PredictionSample:
    """Return a bounded sample of the predictions and targets of `rows`, both multiplied by any exposure."""
    dialect = rows.engine.dialect
    values_query = _select_usable_rows(
        rows,
        f"{rows.build_expected_target_sql()}, {dialect.cast(rows.target_sql, 'DOUBLE')}, "
        f"({rows.weight_sql or 1}) / {dialect.format_double(observation_weight)}",
        rows.from_clause,
    )
    query = (
        f"SELECT *, true AS is_held_out, 1 AS exposure, {dialect.hash_values('prediction', 'target')} AS row_hash "
        f"FROM ({values_query}) AS scored (prediction, target, weight)"
    )
    return fetch_prediction_samples(rows.engine, query, 1.0)[1]


def _make_too_few_rows_error(rows: ScoredRows) -> SqltreeError:
    return SqltreeError(
        f"calibrate needs at least {MIN_SAMPLE_SIZE} rows with the target {rows.model.target.name!r}, "
        f"and {rows.source.description} has fewer."
    )
