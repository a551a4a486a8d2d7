"""Select the rows that a fit can use, with normalized values under fixed column names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.learn.dataset import make_source_changed_error
from sqltree.model.exclusion_reasons import (
    ALL_FEATURES_NULL,
    NO_EXPOSURE,
    NULL_TARGET,
    NULL_WEIGHT,
    ZERO_WEIGHT,
)
from sqltree.model.schema import DataType
from sqltree.model.validation_summary import WeightType
from sqltree.sources.exposure import build_exposure_sql
from sqltree.sources.weights import validate_weights
from sqltree.sql.dialects import Dialect
from sqltree.training.preprocessing.column_statistics import ColumnProfiler, ColumnStatistics
from sqltree.training.preprocessing.columns import ColumnRoles, compile_training_value
from sqltree.training.preprocessing.sample_weights import compute_weight_scale
from sqltree.training.preprocessing.selected_rows import SelectedRows
from sqltree.training.preprocessing.staged_dimensions import DimensionStager, StagedDimension
from sqltree.training.preprocessing.value_ranges import check_date_range
from sqltree.training.validation_unit import ValidationUnit, compile_value_hash


@dataclass(frozen=True)
class StagedRows:
    """The usable training and validation rows, as a subquery, with their summary statistics.

    Attributes:
        relation_sql: Has the columns `feature_0`, `feature_1`, ..., `target`, `weight` and `is_validation`.
        single_feature_relations: For each feature, the same rows with only that feature and `weight`. For a
            wide table, this is much less SQL to parse. For a dimension's feature, it is that dimension's table.
        dimensions_by_feature: By feature index, the dimension of a star join that determines the feature.
        training_row_count: Like `row_count`, but without the rows of a validation source.
        training_weight: Like `total_weight`, but without the rows of a validation source.
        weight_scale: The user's weight for a staged `weight` of 1. It is 1 unless `has_sample_weights`.
        excluded_row_counts: The number of unusable training rows, by reason.
        profiler: Set if other connections can change the rows during the fit.
        keeps_rows_whole: Whether a row's weight must not be divided among folds or samples.
        has_unit_hash: Whether there is a BIGINT column `unit_hash`, equal in rows that must share a fold.
        has_date: Whether there is a BIGINT column `date_value`, which orders the rows in time.
        has_exposure: Whether there is a positive DOUBLE column `exposure`. `target` is then a rate per unit of it.
    """

    relation_sql: str
    single_feature_relations: tuple[str, ...]
    dimensions_by_feature: Mapping[int, StagedDimension]
    row_count: int
    total_weight: float
    max_weight: float
    training_row_count: int
    training_weight: float
    weight_scale: float
    is_weighted: bool
    has_sample_weights: bool
    has_validation: bool
    feature_statistics: tuple[ColumnStatistics, ...]
    excluded_row_counts: dict[str, int]
    profiler: ColumnProfiler | None
    keeps_rows_whole: bool
    has_unit_hash: bool
    has_date: bool
    has_exposure: bool

    @property
    def target_columns(self) -> str:
        """The comma-separated names of `target` and any `exposure`, which the objective reads together."""
        return format_target_columns(self.has_exposure)

    @property
    def unit_columns(self) -> tuple[str, ...]:
        """The names of the optional columns that determine folds, `unit_hash` and `date_value`, where the rows have
        them.
        """
        return list_unit_columns(self.has_unit_hash, self.has_date)

    def check_source_unchanged(self) -> None:
        """Raise `SqltreeError` if the source has changed, so that a feature has a value outside its profiled range."""
        expected = [
            statistics
            for feature_index, statistics in enumerate(self.feature_statistics)
            if feature_index not in self.dimensions_by_feature  # a dimension is a copy
        ]
        if self.profiler and not self.profiler.matches_statistics(expected):
            raise make_source_changed_error()


class _RowGroup(NamedTuple):
    """Aggregates of the rows with one exclusion reason, which is None for usable rows."""

    exclusion_reason: str | None
    is_validation: bool
    row_count: int
    total_weight: float
    min_weight: float = 1.0
    max_weight: float = 1.0


def list_unit_columns(has_unit_hash: bool, has_date: bool) -> tuple[str, ...]:
    """Return the names of the optional columns that determine folds: `unit_hash` if `has_unit_hash`, `date_value` if
    `has_date`.
    """
    is_present = {"unit_hash": has_unit_hash, "date_value": has_date}
    return tuple(name for name in is_present if is_present[name])


def format_target_columns(has_exposure: bool) -> str:
    """Return the comma-separated names of the column `target` and, if `has_exposure`, the column `exposure`."""
    return "target, exposure" if has_exposure else "target"


def compile_weight_sum(dialect: Dialect, is_weighted: bool, predicate: str | None = None) -> str:
    """Return a DOUBLE aggregate of the column `weight`, or of the row count if not `is_weighted`.

    Only rows that satisfy `predicate` count. Weights are summed as decimals, so that row order has no effect.
    """
    aggregate = _compile_exact_weight_sum(is_weighted)
    return dialect.cast(f"{aggregate} FILTER (WHERE {predicate})" if predicate else aggregate, "DOUBLE")


def _compile_exact_weight_sum(is_weighted: bool) -> str:
    return "sum(CAST(weight AS DECIMAL(38, 15)))" if is_weighted else "count(*)"


class RowStager:
    """Filters the `selected` rows to those usable for training, and normalizes their values under fixed column names.

    `roles` names the features, target, weight and date. The constructor queries each feature's range, and sets
    `row_count`, which includes the validation rows and the unusable rows.
    """

    def __init__(self, engine: Engine, selected: SelectedRows, roles: ColumnRoles) -> None:
        self._engine, self._dialect = engine, engine.dialect
        self._selected, self._roles = selected, roles
        self._relation_sql = selected.select_features(roles.features)
        self._target_sql = selected.compile_column(roles.target.name)
        self._weight_sql = "1"
        if roles.weight:
            self._weight_sql = self._dialect.cast(selected.compile_column(roles.weight.name), "DOUBLE")
        self._dimension_stager = DimensionStager(selected, roles.features)
        fact_features = self._dimension_stager.fact_features
        self._profiler = selected.create_profiler(
            selected.select_feature_subset(fact_features.values(), [roles.target.name]),
            fact_features.values(),
        )
        is_decimal_target = roles.target.data_type is DataType.DECIMAL  # which can be NaN in PostgreSQL
        self.row_count, self._target_count, fact_statistics = self._profiler.profile_columns(
            self._target_sql if is_decimal_target else selected.get_alias(roles.target.name)
        )
        statistics_by_index = self._dimension_stager.profile_features()
        statistics_by_index |= zip(fact_features, fact_statistics, strict=True)
        self._feature_statistics = tuple(statistics for _, statistics in sorted(statistics_by_index.items()))
        check_date_range(engine, self._relation_sql, selected.get_alias(roles.target.name), roles.target)
        for feature, statistics in zip(roles.features, self._feature_statistics, strict=True):
            check_date_range(
                engine, self._relation_sql, selected.get_alias(feature.name), feature, statistics
            )
        self._feature_values = [
            compile_training_value(
                self._dialect, selected.get_alias(feature.name), feature.data_type, statistics.has_nan
            )
            for feature, statistics in zip(roles.features, self._feature_statistics, strict=True)
        ]

    def stage_rows(self, unit: ValidationUnit, min_all_missing_weight: float) -> StagedRows:
        """Validate the weights and dates, and return the usable rows as a subquery with their statistics.

        `unit` says which rows must share a fold, and what the weights mean. Rows with a NULL target, or a NULL or
        zero weight, are excluded. So are the rows in which every feature is missing, if together they weigh less than
        `min_all_missing_weight`.
        """
        roles, selected_rows = self._roles, self._selected
        exclusion_predicates = {NULL_TARGET: f"{self._target_sql} IS NULL"}  # reason: predicate
        if roles.weight:
            exclusion_predicates[NULL_WEIGHT] = f"{self._weight_sql} IS NULL"
            exclusion_predicates[ZERO_WEIGHT] = f"{self._weight_sql} = 0"
        target_items = [f"{self._target_sql} AS target"]
        if roles.exposure:
            exposure_sql = build_exposure_sql(selected_rows.get_alias(roles.exposure.name), self._dialect)
            exclusion_predicates[NO_EXPOSURE] = f"{exposure_sql} IS NULL"
            target_items = [f"{self._target_sql} / {exposure_sql} AS target", f"{exposure_sql} AS exposure"]
        target_or_weight_exclusion = " OR ".join(exclusion_predicates.values())
        if min_all_missing_weight and all(statistics.has_missing for statistics in self._feature_statistics):
            exclusion_predicates[ALL_FEATURES_NULL] = " AND ".join(
                f"{feature_value_sql} IS NULL" for feature_value_sql in self._feature_values
            )
        may_have_null_target = self._target_count < self.row_count or roles.target.data_type is DataType.FLOAT
        if (
            not self.row_count
            or may_have_null_target
            or len(exclusion_predicates) > 1
            or selected_rows.has_validation
        ):
            exclusion_groups = self._aggregate_by_exclusion(exclusion_predicates)
        else:
            exclusion_groups = [_RowGroup(None, False, self.row_count, self.row_count)]
        has_sample_weights = unit.weight_type is WeightType.SAMPLE
        if any(
            (exclusion_group.exclusion_reason, exclusion_group.is_validation) == (ALL_FEATURES_NULL, False)
            and (exclusion_group.row_count if has_sample_weights else exclusion_group.total_weight)
            >= min_all_missing_weight
            for exclusion_group in exclusion_groups
        ):
            del exclusion_predicates[ALL_FEATURES_NULL]
            exclusion_groups = self._aggregate_by_exclusion(exclusion_predicates)
        usable_groups = [
            exclusion_group for exclusion_group in exclusion_groups if not exclusion_group.exclusion_reason
        ]
        excluded_row_counts = {
            exclusion_group.exclusion_reason: exclusion_group.row_count
            for exclusion_group in exclusion_groups
            if exclusion_group.exclusion_reason and not exclusion_group.is_validation
        }
        self._check_rows_remain(usable_groups, excluded_row_counts)

        where_clause = single_feature_where_clause = ""
        if len(usable_groups) < len(exclusion_groups):
            where_clause = f" WHERE {_compile_exclusion_code(exclusion_predicates)} = 0"
            single_feature_where_clause = f" WHERE NOT coalesce({target_or_weight_exclusion}, false)"
        from_clause = f"FROM {self._relation_sql} AS selected{where_clause}"
        training_from_clause = f"{from_clause} {'AND' if where_clause else 'WHERE'} NOT is_validation"
        self._check_dates(training_from_clause)
        training_group = usable_groups[0]
        weight_sql, weight_scale, training_weight = self._weight_sql, 1.0, training_group.total_weight
        if has_sample_weights:
            weight_sql, weight_scale, training_weight = self._rescale_weights(
                usable_groups, training_from_clause
            )

        feature_select_items = [
            f"{feature_value_sql} AS feature_{feature_index}"
            for feature_index, feature_value_sql in enumerate(self._feature_values)
        ]
        select_items = [
            *feature_select_items,
            *target_items,
            f"{weight_sql} AS weight",
            "is_validation",
            *self._dimension_stager.key_columns,
        ]
        if unit.has_clustered_rows:
            select_items.append(f"{self._compile_unit_hash(unit)} AS unit_hash")
        if roles.date:  # the rows of a validation source need no date
            date_sql = self._dialect.cast(selected_rows.compile_column(roles.date.name), "BIGINT")
            select_items.append(f"coalesce({date_sql}, 0) AS date_value")
        target_and_weight_names = [
            column.name for column in (roles.target, roles.weight, roles.exposure) if column
        ]
        relation_sql = f"(SELECT {', '.join(select_items)} {from_clause})"
        is_weighted = weight_sql != "1"
        dimensions_by_feature = self._dimension_stager.create_tables(
            feature_select_items,
            relation_sql if where_clause or is_weighted else None,
            _compile_exact_weight_sum(is_weighted),
        )
        return StagedRows(
            relation_sql=relation_sql,
            single_feature_relations=tuple(
                dimensions_by_feature[feature_index].table
                if feature_index in dimensions_by_feature
                else f"(SELECT {feature_select_items[feature_index]}, {weight_sql} AS weight FROM "
                f"{selected_rows.select_feature_subset([feature], target_and_weight_names)} "
                f"AS selected{single_feature_where_clause})"
                for feature_index, feature in enumerate(roles.features)
            ),
            dimensions_by_feature=dimensions_by_feature,
            row_count=sum(exclusion_group.row_count for exclusion_group in usable_groups),
            total_weight=round(
                sum(exclusion_group.total_weight for exclusion_group in usable_groups) / weight_scale, 6
            ),
            max_weight=max(exclusion_group.max_weight for exclusion_group in usable_groups) / weight_scale,
            training_row_count=training_group.row_count,
            training_weight=round(training_weight, 6),
            weight_scale=weight_scale,
            is_weighted=is_weighted,
            has_sample_weights=has_sample_weights,
            has_validation=selected_rows.has_validation,
            feature_statistics=self._feature_statistics,
            excluded_row_counts=excluded_row_counts,
            profiler=self._profiler if selected_rows.reads_user_table else None,
            keeps_rows_whole=unit.keeps_rows_whole,
            has_unit_hash=unit.has_clustered_rows,
            has_date=bool(roles.date),
            has_exposure=bool(roles.exposure),
        )

    def _rescale_weights(
        self, usable_groups: Sequence[_RowGroup], training_from_clause: str
    ) -> tuple[str, float, float]:
        """Return SQL for a sample weight rescaled to sum to Kish's effective sample size, the divisor used, and that
        size.

        `usable_groups` has the weight statistics of the training rows, then of any validation rows. Equal weights
        become the constant 1, which gives exactly the unweighted fit.
        """
        row_count, max_weight = usable_groups[0].row_count, usable_groups[0].max_weight
        if all(group.min_weight == group.max_weight == max_weight for group in usable_groups):
            return "1", max_weight, row_count
        weight_divisor, effective_sample_size = compute_weight_scale(
            self._engine, self._weight_sql, training_from_clause, row_count, max_weight
        )
        return (
            f"({self._weight_sql} / {self._dialect.format_double(weight_divisor)})",
            weight_divisor,
            effective_sample_size,
        )

    def _compile_unit_hash(self, validation_unit: ValidationUnit) -> str:
        """Return SQL for a hash that is equal for rows that must share a fold. A row with a NULL key hashes its
        features.
        """
        grouping_values = [self._selected.compile_column(name) for name in validation_unit.column_names]
        unit_hash = compile_value_hash(self._dialect, grouping_values)
        if validation_unit.key is None:
            return unit_hash
        row_hash = compile_value_hash(self._dialect, self._feature_values)
        return f"CASE WHEN {grouping_values[0]} IS NULL THEN {row_hash} ELSE {unit_hash} END"

    def _check_dates(self, training_from_clause: str) -> None:
        """Raise if the option `date` is set and a usable training row has no date."""
        if not (date := self._roles.date):
            return
        [(null_count,)] = self._engine.fetch_all(
            f"SELECT count(*) {training_from_clause} AND {self._selected.get_alias(date.name)} IS NULL"
        )
        if null_count:
            raise SqltreeError(
                f"The date {date.name!r} is NULL in {null_count:,} of the rows of "
                f"{self._selected.source.description}. Fill those in, or filter them out."
            )

    def _aggregate_by_exclusion(self, exclusions: Mapping[str, str]) -> list[_RowGroup]:
        """Return the row count and weight statistics for each pair of exclusion reason and `is_validation`.

        `exclusions` maps each reason to its SQL predicate. Raise `SqltreeError` if a row with a target has an invalid
        weight.
        """
        weight, weight_sql = self._roles.weight, self._weight_sql
        aggregates = "count(*)"
        if weight:
            aggregates += f", min({weight_sql}), max({weight_sql}), sum({weight_sql})"
        grouped_rows = self._engine.fetch_all(
            f"SELECT {_compile_exclusion_code(exclusions)}, is_validation, {aggregates} "
            f"FROM {self._relation_sql} AS selected GROUP BY 1, 2 ORDER BY 1 ASC, 2 ASC"
        )
        reasons = [None, *exclusions]
        exclusion_groups = []
        for exclusion_code, is_validation, row_count, *weight_aggregates in grouped_rows:
            reason = reasons[exclusion_code]
            if not weight:
                exclusion_groups.append(_RowGroup(reason, is_validation, row_count, row_count))
                continue
            min_weight, max_weight, total_weight = weight_aggregates
            if reason != NULL_TARGET:
                validate_weights(
                    weight.name,
                    self._selected.source.description,
                    min_weight,
                    max_weight,
                )
            exclusion_groups.append(
                _RowGroup(reason, is_validation, row_count, total_weight, min_weight, max_weight)
            )
        return exclusion_groups

    def _check_rows_remain(
        self, usable_groups: Sequence[_RowGroup], exclusion_reasons: Iterable[str]
    ) -> None:
        """Raise if there are no usable training rows, or a validation source has no usable rows."""
        if all(group.is_validation for group in usable_groups):
            null_target = f"the target {self._roles.target.name!r} is NULL"
            causes = " or ".join(
                null_target if reason == NULL_TARGET else reason for reason in exclusion_reasons
            )
            raise SqltreeError(
                f"There is nothing to learn from {self._selected.source.description}: "
                + (f"in every row {causes}." if causes else "it is empty, with no rows.")
            )
        if self._selected.has_validation and not any(group.is_validation for group in usable_groups):
            raise SqltreeError("The validation source has no rows with a target.")


def _compile_exclusion_code(exclusions: Mapping[str, str]) -> str:
    """Return SQL for the 1-based position of the first predicate of `exclusions` that is true, or 0 if none is."""
    when_clauses = " ".join(
        f"WHEN {predicate} THEN {exclusion_code}"
        for exclusion_code, predicate in enumerate(exclusions.values(), 1)
    )
    return f"CASE {when_clauses} ELSE 0 END"
