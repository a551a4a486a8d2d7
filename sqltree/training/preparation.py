"""The steps before a fit: select the columns, stage the rows, and choose the bins."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError
from sqltree.learn.cost_matrix import apply_costs
from sqltree.learn.parameters import TrainingParameters, parse_options
from sqltree.learn.presets import resolve_parameters
from sqltree.sources.coercion import cast_frame_columns, parse_text_columns
from sqltree.sources.resolution import open_source
from sqltree.sources.source import Source
from sqltree.sources.target_domain import check_target_domain
from sqltree.training.algorithms import ProgressCallback, ignore_progress
from sqltree.training.prepared_source import (
    PreparedSource,
    adjust_for_clustered_rows,
    get_min_all_missing_weight,
)
from sqltree.training.preprocessing.bin_encoder import BinEncoder
from sqltree.training.preprocessing.bit_packing import RowEncoder
from sqltree.training.preprocessing.columns import (
    ENTITY_KEY_REASON,
    ColumnRoles,
    assign_column_roles,
    include_date_parts,
    resolve_column_names,
)
from sqltree.training.preprocessing.date_parts import select_date_parts
from sqltree.training.preprocessing.feature_encoding import FeatureEncoding
from sqltree.training.preprocessing.frame_dtypes import apply_frame_dtypes
from sqltree.training.preprocessing.row_identifiers import RowIdentifierDetector
from sqltree.training.preprocessing.selected_rows import SelectedRows
from sqltree.training.preprocessing.staging import RowStager, StagedRows
from sqltree.training.preprocessing.target import (
    TargetEncoding,
    encode_classification_target,
    encode_regression_target,
    infer_is_regression,
)
from sqltree.training.preprocessing.text_features import normalize_text_columns, parse_categorical_codes
from sqltree.training.preprocessing.value_counts import ValueCounter
from sqltree.training.unit_inference import infer_validation_unit, list_key_candidates
from sqltree.training.validation_unit import ValidationUnit
lazy from sqltree.training.related.features import RelatedFeatureBuilder

MAX_GROUPS = 1000  # distinct values of the column that the option `by` names


@contextmanager
def prepare_source(
    engine: Engine,
    source: object,
    target_name: str,
    options: Mapping[str, Any],
    progress: ProgressCallback = ignore_progress,
    unit: ValidationUnit | None = None,
    max_unscreened_cases: int = 0,
) -> Iterator[PreparedSource]:
    """Stage and bin the rows of `source`, and yield them. The other arguments are those of `train_model`.

    Aggregates of related tables are screened only if `source` has more than `max_unscreened_cases` rows. On exit,
    temporary tables are dropped and the engine's settings are restored.
    """
    options = parse_options(options)
    with ExitStack() as exit_stack:
        progress("reading", 0.0)
        training_source = exit_stack.enter_context(open_source(engine, source))
        validation_source = None
        if "validation" in options:
            validation_source = exit_stack.enter_context(open_source(engine, options["validation"]))
        options = user_options = resolve_column_names(training_source, options)
        training_source, options, dtype_notes = apply_frame_dtypes(
            engine, training_source, target_name, options
        )
        training_source = parse_categorical_codes(engine, training_source, options)
        column_roles = assign_column_roles(training_source, target_name, options)
        training_source, column_roles.features = normalize_text_columns(engine, training_source, column_roles)
        declared_unit_names = [column.name for column in (column_roles.key, column_roles.date) if column]
        source_notes = training_source.check_inferred_types(column_roles.column_names + declared_unit_names)
        if validation_source:
            validation_source = _coerce_validation_source(
                engine, validation_source, training_source, column_roles
            )

        temp_tables = exit_stack.enter_context(TempTableScope(engine))
        # Related features depend only on a case's own columns, so only those decide which rows share a fold.
        unit_names = declared_unit_names + _list_fold_grouping_columns(training_source, options, unit)
        case_names = {column.name for column in training_source.columns}
        if options.get("related"):
            related = RelatedFeatureBuilder(
                exit_stack,
                temp_tables,
                training_source,
                column_roles,
                options,
                partial(prepare_source, engine),
                max_unscreened_cases,
            )
            training_source, source_notes = related.cases, (*source_notes, *related.notes)
            validation_source = validation_source and related.extend_validation(validation_source)
            column_roles.features += related.features
        # The snapshot must end first: settings can be restored only after a failed read is rolled back.
        settings_scope = exit_stack.enter_context(ExitStack())
        snapshot_scope = exit_stack.enter_context(ExitStack())
        snapshot_scope.enter_context(engine.open_snapshot())
        selected_rows = SelectedRows(
            temp_tables, training_source, validation_source, column_roles.column_names, unit_names
        )
        temp_tables.apply_training_settings()
        target_sql = selected_rows.compile_column(column_roles.target.name)
        is_regression = infer_is_regression(
            engine, column_roles.target, target_sql, selected_rows.relation_sql, options
        )
        parameters = resolve_parameters(options, is_regression)

        training_rows = selected_rows.describe_training_rows()
        for checked_rows in filter(None, (training_rows, validation_source)):
            check_target_domain(engine, checked_rows, column_roles.target.name, options)
        date_parts = (
            select_date_parts(engine, training_rows, column_roles) if parameters.derives_date_parts else []
        )
        column_roles = include_date_parts(training_source, column_roles, date_parts, options)
        row_stager = RowStager(engine, selected_rows, column_roles)
        unit = unit or infer_validation_unit(
            temp_tables,
            replace(
                training_rows,
                columns=tuple(each for each in training_rows.columns if each.name in case_names),
            ),
            options,
            column_roles.target.name,
            [name for name in column_roles.feature_column_names if name in case_names],
            None if validation_source else row_stager.row_count,
        )
        staged_rows = row_stager.stage_rows(unit, get_min_all_missing_weight(parameters))

        value_counter = ValueCounter(engine, staged_rows, column_roles.features)
        exclusion_reasons_by_index = (
            _find_identifier_features(engine, staged_rows, column_roles, unit, value_counter)
            if parameters.drops_keys
            else {}
        )
        parameters = adjust_for_clustered_rows(parameters, unit, staged_rows)
        target_encoding = _encode_target(engine, staged_rows, column_roles, parameters, is_regression)
        target = target_encoding.target if is_regression else apply_costs(target_encoding.target, parameters)
        positive_class = (
            None if parameters.label is None else target.classes[target.get_class_index(parameters.label)]
        )

        progress("encoding", 0.1)
        bin_encoder = BinEncoder(temp_tables, staged_rows, column_roles.features, value_counter, parameters)
        encodings = bin_encoder.encode_features(
            [index for index in range(len(column_roles.features)) if index not in exclusion_reasons_by_index]
        )
        _check_group_count(encodings, parameters)
        settings_scope.enter_context(engine.apply_aggregation_settings(staged_rows.row_count))
        excluded_key_columns = {
            column_roles.features[feature_index].name: reason
            for feature_index, reason in exclusion_reasons_by_index.items()
        }
        yield PreparedSource(
            temp_tables,
            RowEncoder(temp_tables, staged_rows, encodings, target_encoding),
            unit,
            options,
            target,
            positive_class,
            original_target_name=training_source.original_names.get(target.name, target.name),
            declared_ordinal_names=tuple(user_options.get("ordinal", ())),
            excluded_columns=column_roles.excluded_columns | excluded_key_columns,
            notes=(*source_notes, *dtype_notes),
            snapshot_scope=snapshot_scope,
            training_rows=training_rows,
        )


def _coerce_validation_source(
    engine: Engine, validation_source: Source, training_source: Source, roles: ColumnRoles
) -> Source:
    """Return `validation_source` with the column types and text normalizations of `training_source`."""
    data_types = {name: training_source.get_column(name).data_type for name in roles.column_names}
    validation_source = parse_text_columns(engine, validation_source, data_types)
    validation_source = cast_frame_columns(engine, validation_source, data_types)
    if not validation_source.text_columns:
        validation_source, _ = normalize_text_columns(engine, validation_source, roles)
    return validation_source


def _list_fold_grouping_columns(
    source: Source, options: Mapping[str, Any], validation_unit: ValidationUnit | None
) -> list[str]:
    """Return the names of the columns whose equal values put rows in one fold under `validation_unit`.

    If that is None, return the columns of `source` to search for an entity key, or none if `options` set `key`.
    """
    if validation_unit:
        return list(validation_unit.column_names)
    return [] if "key" in options else list_key_candidates(source)


def _find_identifier_features(
    engine: Engine,
    staged_rows: StagedRows,
    column_roles: ColumnRoles,
    validation_unit: ValidationUnit,
    value_counter: ValueCounter,
) -> dict[int, str]:
    """Return the features to exclude because they only identify an entity or a row, as a mapping from feature index
    to the reason shown to the user.
    """
    non_key_indices = [
        feature_index
        for feature_index, feature in enumerate(column_roles.features)
        if feature.name not in validation_unit.identifier_columns
    ]
    if not non_key_indices:
        return {}
    exclusion_reasons = {
        feature_index: ENTITY_KEY_REASON
        for feature_index in range(len(column_roles.features))
        if feature_index not in non_key_indices
    }
    detector = RowIdentifierDetector(engine, staged_rows, column_roles.features, non_key_indices)
    return exclusion_reasons | detector.find_identifiers(value_counter, column_roles.declared_names)


def _encode_target(
    engine: Engine,
    staged_rows: StagedRows,
    roles: ColumnRoles,
    parameters: TrainingParameters,
    is_regression: bool,
) -> TargetEncoding:
    if is_regression:
        return encode_regression_target(engine, staged_rows, roles.target, parameters)
    class_order = (parameters.ordinal or {}).get(roles.target.name)
    return encode_classification_target(engine, staged_rows, roles.target, class_order)


def _check_group_count(encodings: Mapping[int, FeatureEncoding], parameters: TrainingParameters) -> None:
    for encoding in encodings.values():
        group_count = len(encoding.bin_mapper.values)
        if encoding.bin_mapper.feature.name == parameters.by and group_count > MAX_GROUPS:
            raise SqltreeError(
                f"by={parameters.by!r} makes {group_count:,} groups, and the most is {MAX_GROUPS:,}. "
                "Group its values, or leave it among the features."
            )
