"""Measure each feature's minimum and maximum, and whether it has missing values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqltree.engines.base import Engine
from sqltree.model.schema import DataType, Feature, FeatureType
from sqltree.training.preprocessing.columns import compile_training_value

_AGGREGATE_BATCH_SIZE = 1500  # PostgreSQL selects at most 1,664 values


@dataclass(frozen=True)
class ColumnStatistics:
    """Whether a column has NULL or NaN values, and its range. The range is None for non-numeric features."""

    has_missing: bool
    minimum: Any = None
    maximum: Any = None

    @property
    def has_nan(self) -> bool:
        return _is_nan(self.maximum)  # every engine sorts NaN above all numbers

    def covers_values(self, other: ColumnStatistics) -> bool:
        """Return whether `other` lies within this range, and has NULL or NaN values only if this column does."""
        if (other.has_missing and not self.has_missing) or (other.has_nan and not self.has_nan):
            return False
        if self.minimum is None or other.minimum is None:
            return other.minimum is None
        return not (other.minimum < self.minimum or other.maximum > self.maximum)


class ColumnProfiler:
    """Computes `ColumnStatistics` for `features`, which are keyed by their column names in `relation_sql`.

    `has_min_max_statistics` is whether the engine can get the relation's minima and maxima without a scan.
    """

    def __init__(
        self, engine: Engine, relation_sql: str, features: Mapping[str, Feature], has_min_max_statistics: bool
    ) -> None:
        self._engine, self._relation_sql = engine, relation_sql
        self._has_min_max_statistics = has_min_max_statistics
        self._count_aggregates: list[str] = []
        self._range_aggregates: list[str] = []  # each feature's minimum and maximum, alternating
        dialect = engine.dialect
        for name, feature in features.items():
            value_sql, range_aggregates = name, ["NULL", "NULL"]
            if feature.data_type is DataType.FLOAT:  # not normalized, so that the maximum reveals NaN
                range_aggregates = [
                    dialect.cast(f"min({name})", "DOUBLE"),
                    dialect.cast(f"max({name})", "DOUBLE"),
                ]
            elif feature.feature_type is FeatureType.NUMERIC:
                value_sql = compile_training_value(dialect, name, feature.data_type)
                range_aggregates = [f"min({value_sql})", f"max({value_sql})"]
            self._count_aggregates.append(f"count({value_sql})")
            self._range_aggregates += range_aggregates

    def profile_columns(self, target_sql: str) -> tuple[int, int, tuple[ColumnStatistics, ...]]:
        """Return the row count, the number of rows where `target_sql` is not NULL, and each feature's statistics."""
        # DuckDB uses table statistics only if they answer the whole query, and they cannot count non-NULL values.
        row_count, (target_count, *non_null_counts), min_max_values = self._fetch_aggregates(
            [f"count({target_sql})", *self._count_aggregates], separately=self._has_min_max_statistics
        )
        return row_count, target_count, _build_statistics(row_count, non_null_counts, min_max_values)

    def matches_statistics(self, expected: Sequence[ColumnStatistics]) -> bool:
        """Query the relation again, and return whether no feature has values outside its `expected` range or new
        NULLs.
        """
        if not expected:
            return True
        count_aggregates = [
            "count(*)" if statistics.has_missing else aggregate
            for statistics, aggregate in zip(expected, self._count_aggregates, strict=True)
        ]
        current_statistics = _build_statistics(*self._fetch_aggregates(count_aggregates, separately=False))
        return all(map(ColumnStatistics.covers_values, expected, current_statistics, strict=True))

    def _fetch_aggregates(
        self, count_aggregates: list[str], separately: bool
    ) -> tuple[int, list[Any], list[Any]]:
        """Return the row count, the values of `count_aggregates`, and the alternating minima and maxima.

        If `separately`, counts and ranges are fetched by different statements.
        """
        select_lists = [count_aggregates + self._range_aggregates]
        if separately:
            select_lists = [count_aggregates, self._range_aggregates]
        aggregate_values: list[Any] = []
        for aggregates in select_lists:
            for batch_start in range(0, len(aggregates), _AGGREGATE_BATCH_SIZE):
                batch_select_list = ", ".join(aggregates[batch_start : batch_start + _AGGREGATE_BATCH_SIZE])
                [(row_count, *batch_values)] = self._engine.fetch_all(
                    f"SELECT count(*), {batch_select_list} FROM {self._relation_sql} AS selected"
                )
                aggregate_values += batch_values
        return row_count, aggregate_values[: len(count_aggregates)], aggregate_values[len(count_aggregates) :]


def _build_statistics(
    row_count: int, non_null_counts: Sequence[int], min_max_values: Sequence[Any]
) -> tuple[ColumnStatistics, ...]:
    return tuple(
        ColumnStatistics(non_null_count < row_count or _is_nan(maximum), minimum, maximum)
        for non_null_count, minimum, maximum in zip(
            non_null_counts, min_max_values[::2], min_max_values[1::2], strict=True
        )
    )


def _is_nan(value: object) -> bool:
    return value != value
