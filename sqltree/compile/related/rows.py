"""The rows of a related table and the cases that they belong to, as relations with generated column names.

The columns are `key_0`, `key_1`, ..., `value_0`, `value_1`, ..., and the times `row_time` and `cutoff`, which are
BIGINT microseconds or periods. A case sees the rows with its keys and with `row_time < cutoff`.
"""

from collections.abc import Callable, Iterable, Sequence

from sqltree.model.related import SECONDS_PER_DAY, RelatedTable, RowFilter, Timeline
from sqltree.model.schema import DataType, InputColumn
from sqltree.sql.dialects import EngineDialect
from sqltree.sql.dialects.engine_dialect import format_select_list

MICROSECONDS_PER_SECOND = 10**6
MICROSECONDS_PER_DAY = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND

type ColumnReader = Callable[[InputColumn], str]  # returns the SQL of a column


class RelatedRows:
    """SQL for the `value_columns` of the related `table`, whose rows are in the unaliased `relation_sql`."""

    def __init__(
        self,
        dialect: EngineDialect,
        table: RelatedTable,
        relation_sql: str,
        value_columns: Iterable[InputColumn],
    ) -> None:
        self.dialect, self.table, self._relation_sql = dialect, table, relation_sql
        self.key_names = [f"key_{index}" for index in range(len(table.keys))]
        self.keys_sql = ", ".join(self.key_names)
        self.value_names = {
            column: f"value_{index}" for index, column in enumerate(dict.fromkeys(value_columns))
        }

    def compile_case_values(self, read_column: ColumnReader) -> dict[str, str]:
        """Return the SQL of a case's keys and cutoff, by generated name."""
        values_sql = self._compile_keys(self.table.case_keys, read_column)
        if timeline := self.table.timeline:
            date_sql = compile_time(self.dialect, timeline, timeline.date, read_column(timeline.date))
            values_sql["cutoff"] = (
                round_down(date_sql, MICROSECONDS_PER_DAY) if timeline.is_daily else date_sql
            )
        return values_sql

    def build_lookup_query(self, cases_sql: str, read_column: ColumnReader) -> str:
        """Return a query for the distinct keys and cutoffs, without NULLs, of the unaliased `cases_sql`."""
        values_sql = self.compile_case_values(read_column)
        return (
            f"SELECT DISTINCT * FROM (SELECT {format_select_list(values_sql)} FROM {cases_sql} AS cases) AS lookups "
            f"WHERE {' AND '.join(f'{name} IS NOT NULL' for name in values_sql)}"
        )

    def build_visible_rows(self, lookups_sql: str) -> str:
        """Return a subquery for the rows that some case sees. `lookups_sql` has the result of `build_lookup_query`."""
        dialect, timeline = self.dialect, self.table.timeline

        def read_column(column: InputColumn) -> str:
            return dialect.quote_identifier(column.name)

        values_sql = self._compile_keys(self.table.keys, read_column)
        condition_sql = self.match_keys("related_rows", "lookups")
        if timeline:
            values_sql["row_time"] = compile_time(
                dialect, timeline, timeline.time, read_column(timeline.time)
            )
            condition_sql += " AND row_time < last_cutoff"
            lookups_sql = (
                f"(SELECT {self.keys_sql}, MAX(cutoff) AS last_cutoff FROM {lookups_sql} AS lookups "
                f"GROUP BY {self.keys_sql})"
            )
        for column, name in self.value_names.items():
            values_sql[name] = _compile_value(dialect, read_column(column), column.data_type)
        return (
            f"(SELECT related_rows.* FROM (SELECT {format_select_list(values_sql)} "
            f"FROM {self._relation_sql} AS source_rows) AS related_rows\n"
            f"JOIN {lookups_sql} AS lookups ON {condition_sql})"
        )

    def match_keys(self, left_alias: str, right_alias: str) -> str:
        """Return the condition that two relations have equal keys."""
        return " AND ".join(f"{left_alias}.{name} = {right_alias}.{name}" for name in self.key_names)

    def compile_filter(self, row_filter: RowFilter) -> str:
        """Return the condition that a row passes `row_filter`."""
        data_type, value = row_filter.column.data_type, row_filter.value
        if data_type is DataType.BOOLEAN:
            literal_sql = str(int(value))
        elif data_type in (DataType.FLOAT, DataType.DECIMAL):
            literal_sql = self.dialect.format_literal(float(value), DataType.FLOAT)
        else:
            literal_sql = self.dialect.format_literal(value, data_type)
        return f"{self.value_names[row_filter.column]} = {literal_sql}"

    def _compile_keys(self, columns: Sequence[InputColumn], read_column: ColumnReader) -> dict[str, str]:
        return {
            name: self.dialect.normalize_value(read_column(column), column.data_type)
            for name, column in zip(self.key_names, columns, strict=True)
        }


def compile_time(dialect: EngineDialect, timeline: Timeline, column: InputColumn, column_sql: str) -> str:
    """Return SQL for the date or time `column` of `timeline` as a BIGINT, which is NULL for an infinite date."""
    if timeline.has_periods:
        return dialect.cast(column_sql, "BIGINT")
    if column.data_type is not DataType.TIMESTAMP_TZ:
        column_sql = dialect.cast(column_sql, "TIMESTAMP")
        time_sql = dialect.extract_epoch_microseconds(column_sql, zoned=False)
    elif timeline.time_zone:
        time_sql = dialect.extract_local_microseconds(column_sql, timeline.time_zone)
    else:
        time_sql = dialect.extract_epoch_microseconds(column_sql, zoned=True)
    return f"CASE WHEN isfinite({column_sql}) THEN {time_sql} END" if dialect.has_infinite_dates else time_sql


def round_down(integer_sql: str, step: int) -> str:
    """Return SQL for the greatest multiple of `step` that is at most `integer_sql`, which may be negative."""
    return f"({integer_sql} - ({integer_sql} % {step} + {step}) % {step})"


def _compile_value(dialect: EngineDialect, column_sql: str, data_type: DataType) -> str:
    """Return SQL for a value as it is aggregated: a boolean is 0 or 1, a fraction a DOUBLE, and NaN is NULL."""
    if data_type is DataType.BOOLEAN:
        return dialect.cast(column_sql, "INTEGER")
    value_sql = dialect.normalize_value(column_sql, data_type)
    return dialect.cast(value_sql, "DOUBLE") if data_type in (DataType.FLOAT, DataType.DECIMAL) else value_sql
