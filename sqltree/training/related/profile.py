"""Bounded summaries of the related rows that the cases see, from which the candidate features are chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from sqltree.compile.related.rows import RelatedRows
from sqltree.engines.temp_tables import TempTableScope
from sqltree.model.related import MAX_SCALE, RelatedTable
from sqltree.model.schema import DataType, InputColumn, Value
from sqltree.sources.source import Source
from sqltree.training.validation_unit import compile_value_hash

_SAMPLE_ROW_COUNT = 50_000
_SIGNIFICANT_DIGITS = 11  # that a sum keeps of a value of typical magnitude
_COLUMN_BATCH_SIZE = 200  # PostgreSQL selects at most 1,664 values


@dataclass(frozen=True)
class ColumnProfile:
    """Statistics of the non-NULL values of `column` in the sample. `scale` is that of `RelatedDerivation`."""

    column: InputColumn
    value_count: int
    distinct_count: int
    minimum: Value | None
    maximum: Value | None
    scale: int


class TableProfile:
    """Statistics of the `columns` of the related `table`, in `relation_sql`, over the rows that some row of `cases` sees.

    Attributes:
        row_count: The number of those rows.
        sample_row_count: The number of them in the hash sample, which `columns` describe.
    """

    def __init__(
        self,
        temp_tables: TempTableScope,
        cases: Source,
        table: RelatedTable,
        relation_sql: str,
        columns: Sequence[InputColumn],
    ) -> None:
        self.table, self._engine = table, temp_tables.engine
        dialect = self._engine.dialect
        self._rows = rows = RelatedRows(dialect, table, relation_sql, columns)
        self._lookups_name, _ = temp_tables.create_table(
            "lookups",
            rows.build_lookup_query(cases.sql, lambda column: dialect.quote_identifier(column.name)),
        )
        from_clause = f"FROM {rows.build_visible_rows(self._lookups_name)} AS visible_rows"
        [(self.row_count,)] = self._engine.fetch_all(f"SELECT count(*) {from_clause}")
        if self.row_count > _SAMPLE_ROW_COUNT:
            names = [*rows.key_names, *(["row_time"] if table.timeline else []), *rows.value_names.values()]
            from_clause += " WHERE " + dialect.build_sample_predicate(
                _SAMPLE_ROW_COUNT / self.row_count, compile_value_hash(dialect, names)
            )
        self._sample_name, self.sample_row_count = temp_tables.create_table(
            "sample", f"SELECT * {from_clause}"
        )
        self.columns: dict[InputColumn, ColumnProfile] = {}
        for column_batch in batched(columns, _COLUMN_BATCH_SIZE, strict=False):
            self._profile_columns(column_batch)

    def count_keys(self) -> int:
        """Return the number of distinct keys among the cases."""
        [(key_count,)] = self._engine.fetch_all(
            f"SELECT count(*) FROM (SELECT DISTINCT {self._rows.keys_sql} FROM {self._lookups_name}) AS case_keys"
        )
        return int(key_count)

    def measure_times(self) -> tuple[int, int]:
        """Return the time span of the rows, and the number of distinct times in it.

        The span runs to the latest case, and omits the earliest 1% of the rows, where placeholder dates are.
        """
        [(span, time_count)] = self._engine.fetch_all(
            f"SELECT (SELECT MAX(cutoff) FROM {self._lookups_name}) - MIN(row_time), count(DISTINCT row_time) "
            f"FROM (SELECT row_time FROM {self._sample_name} ORDER BY row_time DESC "
            f"LIMIT {self.sample_row_count - self.sample_row_count // 100}) AS later_rows"
        )
        return int(span or 0), time_count

    def count_frequent_values(self, column: InputColumn, max_count: int) -> dict[Value, int]:
        """Return the sample's row count for at most `max_count` values of `column`, the most frequent first."""
        name = self._rows.value_names[column]
        return dict(
            self._engine.fetch_all(
                f"SELECT {name}, count(*) FROM {self._sample_name} WHERE {name} IS NOT NULL "
                f"GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {max_count}"
            )
        )

    def _profile_columns(self, columns: Sequence[InputColumn]) -> None:
        dialect, aggregates = self._engine.dialect, []
        for column in columns:
            name, digits_sql = self._rows.value_names[column], "0"
            if column.data_type.is_numeric:
                magnitude_sql = f"ABS({dialect.cast(name, 'DOUBLE')})"
                digits_sql = f"CASE WHEN {magnitude_sql} BETWEEN 1e-300 AND 1e300 THEN FLOOR(LOG10({magnitude_sql})) END"
            extreme_sql = dialect.cast(name, "VARCHAR") if column.data_type.is_temporal else name
            aggregates.append(
                f"count({name}), count(DISTINCT {name}), MIN({extreme_sql}), MAX({extreme_sql}), AVG({digits_sql})"
            )
        [row] = self._engine.fetch_all(f"SELECT {', '.join(aggregates)} FROM {self._sample_name}")
        for index, column in enumerate(columns):
            value_count, distinct_count, minimum, maximum, mean_digits = row[5 * index : 5 * index + 5]
            scale = min(max(_SIGNIFICANT_DIGITS - round(mean_digits or 0), -MAX_SCALE), MAX_SCALE)
            if column.data_type is DataType.INTEGER:
                scale = max(scale, 0)
            self.columns[column] = ColumnProfile(column, value_count, distinct_count, minimum, maximum, scale)
