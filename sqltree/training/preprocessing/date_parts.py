"""Choose the parts of date and timestamp columns that become derived features."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqltree.engines.base import Engine
from sqltree.model.schema import DataType, DatePart, DatePartDerivation, Feature, InputColumn
from sqltree.sources.source import Source
from sqltree.sql.features import build_feature_sql
from sqltree.training.preprocessing.columns import MAX_FEATURES, ColumnRoles, compile_training_value

_MIN_DAYS_FOR_MONTH = 699  # from the first to the last of 24 monthly dates, so that every month occurs twice
_MIN_DAYS_PER_MONTH = 28
_COLUMN_BATCH_SIZE = 100  # PostgreSQL selects at most 1,664 values
_EPOCH_UNITS_PER_DAY = {
    DataType.DATE: 1,
    DataType.TIMESTAMP: 86_400 * 10**6,
    DataType.TIMESTAMP_TZ: 86_400 * 10**6,
    DataType.TIMESTAMP_NS: 86_400 * 10**9,
}


def select_date_parts(engine: Engine, source: Source, roles: ColumnRoles) -> list[Feature]:
    """Return the optional date-part features of `roles` (hour, weekday, month) that vary and recur in `source`.

    A part whose values do not recur only identifies a period of the training data. That holds for the month in less
    than two years of data, and for the day of the week of monthly or yearly snapshots.
    """
    parts_by_column: dict[InputColumn, list[Feature]] = {}
    for feature in roles.optional_date_parts:
        parts_by_column.setdefault(feature.input_columns[0], []).append(feature)
    columns, selected_parts = list(parts_by_column), []
    target_sql = engine.dialect.quote_identifier(roles.target.name)
    for batch_start in range(0, len(columns), _COLUMN_BATCH_SIZE):
        aggregates_by_column = {
            column: _compile_aggregates(engine, column, parts_by_column[column])
            for column in columns[batch_start : batch_start + _COLUMN_BATCH_SIZE]
        }
        select_list = ", ".join(
            sql for aggregates in aggregates_by_column.values() for sql in aggregates.values()
        )
        [aggregate_row] = engine.fetch_all(
            f"SELECT {select_list} FROM {source.sql} AS source_rows WHERE {target_sql} IS NOT NULL"
        )
        aggregate_values = iter(aggregate_row)
        for column, aggregates in aggregates_by_column.items():
            statistics = {name: next(aggregate_values) for name in aggregates}
            selected_parts += [
                part_feature
                for part_feature in parts_by_column[column]
                if _is_cyclic(part_feature, statistics)
            ]
    return selected_parts[: MAX_FEATURES - len(roles.features)]


def _compile_aggregates(
    engine: Engine, column: InputColumn, part_features: Sequence[Feature]
) -> dict[str, str]:
    """Return SQL aggregates of the date `column` by name: `row_count` (non-NULL rows), `day_count` (distinct days),
    `day_range` (days from first to last), and max - min of each derived feature in `part_features`.
    """
    dialect, column_sql = engine.dialect, engine.dialect.quote_identifier(column.name)
    epoch_sql = compile_training_value(dialect, column.name, column.data_type)
    day_sql = f"floor({dialect.cast(epoch_sql, 'DOUBLE')} / {_EPOCH_UNITS_PER_DAY[column.data_type]})"
    aggregates = {
        "row_count": f"count({column_sql})",
        "day_count": f"count(DISTINCT {day_sql})",
        "day_range": f"max({day_sql}) - min({day_sql})",
    }
    for part_feature in part_features:
        part_sql = build_feature_sql(part_feature, dialect, lambda _: column_sql)
        aggregates[part_feature.name] = f"max({part_sql}) - min({part_sql})"
    return aggregates


def _is_cyclic(feature: Feature, statistics: Mapping[str, Any]) -> bool:
    """Return whether the date part `feature` varies and recurs, given its column's counts and ranges in `statistics`."""
    assert isinstance(feature.derivation, DatePartDerivation)
    if not statistics[feature.name]:
        return False
    day_count, day_range = statistics["day_count"], statistics["day_range"]
    if feature.derivation.part is DatePart.MONTH:
        return bool(day_range >= _MIN_DAYS_FOR_MONTH)
    if feature.derivation.part is DatePart.DAY_OF_WEEK:
        is_monthly = day_range >= _MIN_DAYS_PER_MONTH * (day_count - 1)
        return not (is_monthly and statistics["row_count"] >= 2 * day_count)
    return True
