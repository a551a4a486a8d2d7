"""`refresh`: new counts and predictions for a model's splits, and the validation summary of the new rows."""

from dataclasses import replace
from typing import Any

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.objectives.quantization import round_significant
from sqltree.model.model_data import ModelData
from sqltree.model.validation_summary import ValidationSummary, WeightType
from sqltree.scoring.feature_drift import recount_distributions
from sqltree.scoring.refit import open_refit_rows, refit_leaves
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.sources.weights import build_weight_sql, get_weight_column
from sqltree.training.unit_inference import infer_validation_unit


def refresh_model(engine: Engine, model: ModelData, data: object, weight: str | bool | None) -> ModelData:
    """Return a copy of a tree or rule set whose counts, predictions and `validation` describe the rows of `data`.

    `weight` is a column name, False for no weights, or None for the model's own weight column.
    """
    with open_refit_rows(engine, model, data, weight) as rows:
        refitted_model = refit_leaves(rows)
        return replace(
            refitted_model,
            validation=_summarize_validation(rows, refitted_model.root.row_count),
            distributions=recount_distributions(rows),
        )


def _summarize_validation(rows: ScoredRows, total_weight: float) -> ValidationSummary:
    """Return the weight type, entity key and effective sample size inferred from `rows`, with the model's date
    column.
    """
    model, source = rows.model, rows.source
    column_names = {column.name.lower() for column in source.columns}
    feature_names = [column.name for column in model.input_columns if column.name.lower() in column_names]
    with TempTableScope(rows.engine) as temp_tables:
        validation_unit = infer_validation_unit(
            temp_tables, source, _inherit_weight_and_key_options(rows), model.target.name, feature_names
        )
    has_sample_weights = validation_unit.weight_type is WeightType.SAMPLE
    sample_size = _compute_kish_sample_size(rows, total_weight) if has_sample_weights else total_weight
    return ValidationSummary(
        effective_sample_size=sample_size / validation_unit.design_effect,
        weight=rows.weight_name,
        weight_type=validation_unit.weight_type,
        key=validation_unit.key,
        groups_duplicates=bool(validation_unit.duplicate_columns),
        date=model.validation.date if model.validation else None,
    )


def _inherit_weight_and_key_options(rows: ScoredRows) -> dict[str, Any]:
    """Return `weight`, `weight_type` and `key` options that repeat the model's own, where the columns of `rows`
    support them.
    """
    model, previous_summary = rows.model, rows.model.validation
    options: dict[str, Any] = {"key": False} if model.options.get("key") is False else {}
    if rows.weight_name:
        options["weight"] = rows.weight_name
        if (
            previous_summary
            and previous_summary.weight
            and previous_summary.weight.lower() == rows.weight_name.lower()
        ):
            options["weight_type"] = previous_summary.weight_type
    if previous_summary and previous_summary.key and _has_distinct_values(rows, previous_summary.key):
        options["key"] = previous_summary.key
    return options


def _has_distinct_values(rows: ScoredRows, column_name: str) -> bool:
    """Return whether the source has the column `column_name`, with at least two values in rows that have a target."""
    for column in rows.source.columns:
        if column.data_type and column.name.lower() == column_name.lower():
            column_sql = rows.engine.dialect.quote_identifier(column.name)
            distinct_value_rows = rows.engine.fetch_all(
                f"SELECT DISTINCT {column_sql} FROM {rows.source.sql} AS source_rows "
                f"WHERE {rows.target_sql} IS NOT NULL LIMIT 2"
            )
            return len(distinct_value_rows) == 2
    return False


def _compute_kish_sample_size(rows: ScoredRows, total_weight: float) -> float:
    """Return (sum of weights)^2 / (sum of squared weights) of the rows with a target, to 9 significant digits."""
    assert rows.weight_name
    dialect = rows.engine.dialect
    weight_sql = build_weight_sql(get_weight_column(rows.source, rows.weight_name), dialect)
    weight_fraction_sql = (
        f"({weight_sql} / {dialect.format_double(total_weight)})"  # so that no square overflows
    )
    [(square_sum,)] = rows.engine.fetch_all(
        f"SELECT sum({weight_fraction_sql} * {weight_fraction_sql}) FROM {rows.source.sql} AS source_rows "
        f"WHERE {rows.target_sql} IS NOT NULL"
    )
    return round_significant(1 / square_sum, 9)
