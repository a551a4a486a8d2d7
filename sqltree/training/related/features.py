"""The step of a fit that adds aggregates of related tables to its sources and features."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from sqltree.compile.related.query import group_by_table
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.model.related import (
    SECONDS_PER_DAY,
    SUMMING_FUNCTIONS,
    Aggregate,
    AggregateFunction,
    Related,
    RelatedDerivation,
    RelatedTable,
    RowFilter,
)
from sqltree.model.schema import DataType, Feature, FeatureType, InputColumn, format_value
from sqltree.model.serialization.scalars import read_value, write_value
from sqltree.sources.coercion import coerce_columns
from sqltree.sources.related import add_output_columns, select_related_columns
from sqltree.sources.resolution import open_source
from sqltree.sources.source import Source, describe_source
from sqltree.training.preprocessing.columns import (
    ColumnRoles,
    check_feature_options,
    choose_feature_type,
    compile_training_value,
    list_related_names,
)
from sqltree.training.preprocessing.target import infer_is_regression
from sqltree.training.related.candidates import select_candidates
from sqltree.training.related.profile import TableProfile
from sqltree.training.related.screening import (
    MAX_SCREENED_CASES,
    MAX_SURVIVORS,
    SourcePreparer,
    sample_cases,
    screen_candidates,
)
from sqltree.training.related.tables import convert_column, has_identifier_name, resolve_table

MAX_CANDIDATES = 400
MAX_DECLARED_AGGREGATES = 600  # a row of a PostgreSQL table holds about 1,000 numbers
_JOIN_KEY_REASON = "an identifier: it joins a related table"


class RelatedFeatureBuilder:
    """Derives features for `cases` from the tables of the parsed option `related`.

    `exit_stack` releases the related sources. A join key that is only an identifier is removed from `roles.features`.
    With at most `max_unscreened_cases` cases, every candidate is kept.

    Attributes:
        cases: The cases, with a column for each of `features`.
        features: The aggregates that the options ask for, and the candidates that survived screening.
        notes: Remarks for the user about the screening.
    """

    def __init__(
        self,
        exit_stack: ExitStack,
        temp_tables: TempTableScope,
        cases: Source,
        roles: ColumnRoles,
        options: Mapping[str, Any],
        prepare_source: SourcePreparer,
        max_unscreened_cases: int,
    ) -> None:
        self._temp_tables, self._engine = temp_tables, temp_tables.engine
        self._roles, self._options = roles, options
        self._related_names = list_related_names(cases, options)
        self._sources: dict[str, Source] = {}
        self.notes: list[str] = []
        self.cases = self._store_rows(cases, "cases")
        declared: list[RelatedDerivation] = []
        profiles = []
        for name, related in options["related"].items():
            source = exit_stack.enter_context(open_source(self._engine, related.source))
            profile = self._profile_table(name, related, source)
            if related.aggregates is None:
                profiles.append(profile)
            declared += (
                self._resolve_aggregate(profile, aggregate) for aggregate in related.aggregates or ()
            )
        if len(declared := list(dict.fromkeys(declared))) > MAX_DECLARED_AGGREGATES:
            raise SqltreeError(
                f"related lists {len(declared):,} aggregates, and a fit takes {MAX_DECLARED_AGGREGATES}."
            )
        candidates = self._apply_name_options([*declared, *select_candidates(profiles, MAX_CANDIDATES)])
        required = {*declared, *(each for each in candidates if each.format_name() in roles.declared_names)}
        _exclude_join_identifiers(roles, candidates)
        [(case_count,)] = self._engine.fetch_all(f"SELECT count(*) FROM {self.cases.sql} AS cases")
        if len(candidates) > len(required) + MAX_SURVIVORS and case_count > max_unscreened_cases:
            self._derivations = self._screen_candidates(candidates, required, case_count, prepare_source)
        else:
            self._derivations, self.cases = candidates, self._compute_columns(self.cases, candidates)
        self.features = [
            Feature(name, each.data_type, choose_feature_type(name, each.data_type, options), each)
            for name, each in ((derivation.format_name(), derivation) for derivation in self._derivations)
        ]
        check_feature_options([*roles.features, *self.features], options)

    def extend_validation(self, validation: Source) -> Source:
        """Return the source `validation` with a column for each of `features`."""
        case_columns = [
            column for table in group_by_table(self._derivations) for column in table.case_columns
        ]
        return self._compute_columns(
            coerce_columns(self._engine, validation, case_columns), self._derivations
        )

    def _store_rows(self, source: Source, purpose: str) -> Source:
        """Return `source`, or a temporary copy if a second scan would be slow or could return other rows."""
        if source.is_rescannable:
            return source
        table_name, _ = self._temp_tables.create_table(purpose, f"SELECT * FROM {source.sql} AS source_rows")
        stored_source = describe_source(self._engine, table_name, source.description, is_rescannable=True)
        return replace(stored_source, original_names=source.original_names)

    def _compute_columns(self, cases: Source, derivations: Sequence[RelatedDerivation]) -> Source:
        """Return a temporary table of `cases` with the output columns of `derivations`.

        Each related table has a statement of its own, which bounds the memory.
        """
        for table, table_derivations in group_by_table(derivations).items():
            relation_sql = select_related_columns(self._engine, self._sources[table.name], table_derivations)
            cases = add_output_columns(self._engine, cases, table_derivations, {table.name: relation_sql})
            cases = self._store_rows(cases, "aggregates")
        return cases

    def _profile_table(self, name: str, related: Related, source: Source) -> TableProfile:
        table, source = resolve_table(self._engine, self.cases, self._roles, name, related, source)
        if related.aggregates is None:
            columns = self._list_value_columns(table, source)
        else:
            names = [each.column for each in related.aggregates if each.function in SUMMING_FUNCTIONS]
            columns = [convert_column(source.get_column(name)) for name in dict.fromkeys(filter(None, names))]
        time_columns = [table.timeline.time] if table.timeline else []
        self.notes += source.check_inferred_types(
            each.name for each in (*table.keys, *time_columns, *columns)
        )
        self._sources[name] = source = self._store_rows(source, "related")
        profile = TableProfile(self._temp_tables, self.cases, table, source.sql, columns)
        if not profile.row_count:
            conditions = [
                f"{key.name!r} equals the case's {case_key.name!r}"
                for key, case_key in zip(table.keys, table.case_keys, strict=True)
            ]
            if table.timeline:
                conditions.append(f"{table.timeline.time.name!r} is before its {table.timeline.date.name!r}")
            raise SqltreeError(f"The related table {name!r} has no row in which {' and '.join(conditions)}.")
        return profile

    def _list_value_columns(self, table: RelatedTable, source: Source) -> list[InputColumn]:
        """Return the columns of `source` from which to generate candidates.

        Other dates, such as that of a cancellation, may have been written after the row's time. Without times, a
        column with the target's name may hold the case's own target.
        """
        prefix = f"{table.name}.".lower()
        omitted_names = {
            *(key.name for key in table.keys),
            *(
                source.get_column(name[len(prefix) :]).name
                for name in self._options.get("exclude", ())
                if name in self._related_names and name.lower().startswith(prefix)
            ),
        }
        if table.timeline:
            omitted_names.add(table.timeline.time.name)
        elif target_column := source.find_column(self._roles.target.name):
            omitted_names.add(target_column.name)
        return [
            InputColumn(column.name, column.data_type)
            for column in source.columns
            if column.data_type and not column.data_type.is_temporal and column.name not in omitted_names
        ]

    def _resolve_aggregate(self, profile: TableProfile, aggregate: Aggregate) -> RelatedDerivation:
        table, window = profile.table, aggregate.window
        source, function = self._sources[table.name], AggregateFunction(aggregate.function)
        column = convert_column(source.get_column(aggregate.column)) if aggregate.column else None
        row_filter = None
        if aggregate.where:
            filter_column, value = convert_column(source.get_column(aggregate.where[0])), aggregate.where[1]
            is_text = filter_column.data_type is DataType.TEXT or filter_column.data_type.is_temporal
            try:
                value = read_value(
                    format_value(value) if is_text else write_value(value), filter_column.data_type
                )
            except ValueError as error:
                raise SqltreeError(
                    f"Cannot compare {filter_column.name!r} with {value!r}: {error}."
                ) from error
            row_filter = RowFilter(filter_column, value)
        if window is not None:
            window = round(
                window if table.timeline and table.timeline.has_periods else window * SECONDS_PER_DAY
            )
        scale = profile.columns[column].scale if column and function in SUMMING_FUNCTIONS else 0
        derivation = RelatedDerivation(table, function, column, row_filter, window, scale)
        if reason := derivation.find_error():
            raise SqltreeError(f"Cannot derive {function} from the related table {table.name!r}: {reason}.")
        return derivation

    def _apply_name_options(self, candidates: Sequence[RelatedDerivation]) -> list[RelatedDerivation]:
        """Return the `candidates` that the options `features` and `exclude` leave, and that no column is named after."""
        candidates_by_name = {candidate.format_name(): candidate for candidate in candidates}
        excluded_names = self._options.get("exclude", ())
        for name in self._related_names:
            if name not in candidates_by_name and name not in excluded_names:
                raise make_not_found_error("column or related feature", name, candidates_by_name)
        listed_names = [name for name in self._options.get("features", ()) if name in self._related_names]
        return [
            candidate
            for name, candidate in candidates_by_name.items()
            if (not listed_names or name in self._roles.declared_names)
            and name not in excluded_names
            and not self.cases.find_column(name)
        ]

    def _screen_candidates(
        self,
        candidates: Sequence[RelatedDerivation],
        required: set[RelatedDerivation],
        case_count: int,
        prepare_source: SourcePreparer,
    ) -> list[RelatedDerivation]:
        """Return the `candidates` that are `required` or survive screening, and add their columns to `cases`."""
        engine, cases, target = self._engine, self.cases, self._roles.target
        assert target.data_type
        target_sql = compile_training_value(engine.dialect, target.name, target.data_type)
        is_regression = infer_is_regression(engine, target, target_sql, cases.sql, self._options)
        is_sampled = case_count > MAX_SCREENED_CASES
        sample = sample_cases(self._temp_tables, cases, self._roles, is_regression) if is_sampled else cases
        sample = self._compute_columns(sample, candidates)
        kept = required | screen_candidates(
            prepare_source, sample, candidates, self._roles, self._options, is_regression
        )
        survivors = [candidate for candidate in candidates if candidate in kept]
        self.cases = self._compute_columns(cases, survivors) if is_sampled else sample
        self.notes.append(
            f"Screening by gain on {min(case_count, MAX_SCREENED_CASES):,} rows kept {len(survivors)} of "
            f"{len(candidates)} aggregates of related rows."
        )
        return survivors


def _exclude_join_identifiers(roles: ColumnRoles, candidates: Sequence[RelatedDerivation]) -> None:
    """Move the numeric join keys that are named like identifiers from the features of `roles` to its excluded columns."""
    key_names = {key.name for table in group_by_table(candidates) for key in table.case_keys}
    for feature in list(roles.features):
        is_identifier = feature.feature_type is FeatureType.NUMERIC and has_identifier_name(feature.name)
        if is_identifier and feature.name in key_names - roles.declared_names:
            roles.features.remove(feature)
            roles.excluded_columns[feature.name] = _JOIN_KEY_REASON
