"""The lines below a printed model, which the report's About tab also shows."""

import math
from collections import defaultdict
from collections.abc import Iterator

from sqltree.model.model_data import ModelData
from sqltree.model.related import RelatedTable
from sqltree.model.schema import DataType, DatePartDerivation
from sqltree.model.split import MissingPolicy
from sqltree.model.validation_summary import WeightType
from sqltree.text.formatting import (
    escape_control_characters,
    format_count,
    format_feature,
    format_identifier,
    format_label,
    format_list,
    format_percent,
    format_quantity,
)

_MAX_LISTED_ITEMS = 40
_WEIGHT_DESCRIPTIONS = {
    WeightType.SAMPLE: "sample weights: each row is one observation",
    WeightType.FREQUENCY: "frequency weights: each is a number of observations",
}


def iter_footnotes(model: ModelData) -> Iterator[str]:
    """Yield the lines printed below a model: its features, target, validation, NULL handling, exclusions and training
    notes.
    """
    yield from _iter_feature_footnotes(model)
    yield from _iter_target_footnotes(model)
    yield from _iter_validation_footnotes(model)
    splits = model.body.splits
    if any(split.surrogates and not split.has_missing_branch for split in splits):
        yield "A NULL follows the surrogate splits, which each node's description lists."
    if any(split.missing_destination is MissingPolicy.FRACTIONAL for split in splits):
        yield "A NULL goes down every branch, each by its share of the rows."
    for column_name, reason in model.columns_left_out.items():
        yield f"Column left out: {format_identifier(column_name)} ({escape_control_characters(reason)})"
    for reason, row_count in model.rows_left_out.items():
        yield f"{format_quantity(row_count, 'row', 'rows')} left out: {escape_control_characters(reason)}"
    for note in model.notes:
        yield f"Note: {escape_control_characters(note)}"


def format_effective_sample_size(model: ModelData) -> str | None:
    """Return the model's effective sample size, or None if it is unknown or equals the root's row count."""
    validation_summary = model.validation
    if validation_summary is None or math.isclose(
        validation_summary.effective_sample_size, model.root.row_count
    ):
        return None
    return format_count(
        round(validation_summary.effective_sample_size) or validation_summary.effective_sample_size
    )


def _iter_feature_footnotes(model: ModelData) -> Iterator[str]:
    """Yield one line per feature type that lists its features, then one for the time-zone-aware columns whose date
    parts use UTC, and one for each related table.
    """
    names_by_type = defaultdict(list)
    for feature in model.features:
        names_by_type[feature.feature_type].append(format_feature(feature))
    for feature_type, feature_names in names_by_type.items():
        yield f"{feature_type.capitalize()} features: {format_list(feature_names, _MAX_LISTED_ITEMS)}"
    date_part_source_columns = dict.fromkeys(
        *feature.input_columns
        for feature in model.features
        if isinstance(feature.derivation, DatePartDerivation)
    )
    if zoned_timestamp_names := [
        format_identifier(column.name)
        for column in date_part_source_columns
        if column.data_type is DataType.TIMESTAMP_TZ
    ]:
        yield f"Date parts in UTC: {format_list(zoned_timestamp_names, _MAX_LISTED_ITEMS)}"
    yield from map(_describe_related_table, model.related_tables)


def _describe_related_table(table: RelatedTable) -> str:
    conditions = [
        f"{format_identifier(key.name)} = the case's {format_identifier(case_key.name)}"
        for key, case_key in zip(table.keys, table.case_keys, strict=True)
    ]
    if timeline := table.timeline:
        conditions.append(
            f"{format_identifier(timeline.time.name)} < {format_identifier(timeline.date.name)}"
        )
    return f"Related table {format_identifier(table.name)}: the rows where {' and '.join(conditions)}"


def _iter_target_footnotes(model: ModelData) -> Iterator[str]:
    """Yield the positive class, each monotonic constraint with the class that it refers to, and the priors."""
    target = model.target
    if model.label is not None:
        yield f"Positive class: {format_label(model.label)}"
    for feature_name, monotonic_direction in model.options.get("monotone", {}).items():
        if target.is_regression:
            output_description = "the prediction"
        else:
            output_description = (
                "the probability of "
                f"{format_label(target.classes[-1] if model.label is None else model.label)}"
            )
        forbidden_change = "falls" if monotonic_direction > 0 else "rises"
        yield f"Monotone: {output_description} never {forbidden_change} as {format_identifier(feature_name)} rises"
    if target.priors:
        prior_texts = [
            f"{format_label(label)} {format_percent(prior)}"
            for label, prior in zip(target.classes, target.priors, strict=True)
        ]
        yield f"Priors: {format_list(prior_texts, _MAX_LISTED_ITEMS)}"


def _iter_validation_footnotes(model: ModelData) -> Iterator[str]:
    """Yield lines on the weight column, the key or duplicates that share a fold, the date column, and the effective
    sample size.
    """
    validation_summary = model.validation
    if validation_summary is None:
        return
    if validation_summary.weight and validation_summary.weight_type:
        yield f"Weight: {format_identifier(validation_summary.weight)} ({_WEIGHT_DESCRIPTIONS[validation_summary.weight_type]})"
    if validation_summary.key:
        yield f"Key: {format_identifier(validation_summary.key)} (rows with the same value share a fold)"
    if validation_summary.groups_duplicates:
        yield "Duplicate rows share a fold."
    if validation_summary.date:
        yield f"Date: {format_identifier(validation_summary.date)} (orders the rows for validation)"
    if sample_size_text := format_effective_sample_size(model):
        yield f"Effective sample size: {sample_size_text}"
