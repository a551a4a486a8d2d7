"""Aggregates of the rows before each case's date, without a join of cases to rows, which is quadratic in a key's rows.

The bounds of all windows divide each key's timeline into segments. One sort assigns the rows to segments, and a GROUP BY
aggregates each segment. A count or sum in a window is then the difference of two running totals. For a minimum or
maximum, the timeline is also divided into blocks of the window's length, so that a window is the end of one block
and the start of the next (van Herk 1992).
"""

from collections.abc import Sequence
from typing import override

from sqltree.compile.related.aggregator import Aggregator
from sqltree.compile.related.rows import (
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_SECOND,
    RelatedRows,
    round_down,
)
from sqltree.model.related import AggregateFunction, RelatedDerivation
from sqltree.model.schema import DataType

# Values of the column `entry_type`. A positive value numbers a distinct count, whose changes the entry records.
_BOUND, _ROW = -1, 0
_EARLIER_SEGMENTS = "ORDER BY segment_start NULLS FIRST ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
_LATER_SEGMENTS = "ORDER BY segment_start DESC ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW"


class TimelineAggregator(Aggregator):
    """Aggregates a table with times. Compiling the outputs collects the intermediate columns that they read."""

    def __init__(
        self, rows: RelatedRows, derivations: Sequence[RelatedDerivation], lookups_name: str
    ) -> None:
        super().__init__(rows, derivations, lookups_name)
        assert rows.table.timeline
        self._timeline = rows.table.timeline
        # Each maps SQL to the name of its column.
        self._segment_columns: dict[str, str] = {}
        self._total_columns: dict[str, str] = {}
        self._last_columns: dict[str, str] = {}
        self._distinct_counts: list[tuple[str, int]] = []  # a value's SQL, and a window's length or 0
        self._offsets = {0}  # from a cutoff back to each bound at which totals are read
        self._block_lengths: set[int] = set()

    def build_query(self) -> str:
        outputs_sql, rows = self._compile_outputs(), self._rows
        totals_name = f"{self._lookups_name}_totals"
        joins = [
            f"LEFT JOIN {totals_name} AS bound_{offset} ON {rows.match_keys('lookups', f'bound_{offset}')} "
            f"AND bound_{offset}.segment_start = lookups.cutoff - {offset}"
            for offset in sorted(self._offsets)
        ]
        if self._last_columns:
            joins.append(self._build_last_row_join(totals_name))
        return "\n".join(
            [
                f"WITH {totals_name} AS (\n{self._build_totals_query()}\n)",
                f"SELECT lookups.*,\n  {outputs_sql}\nFROM {self._lookups_name} AS lookups",
                *joins,
            ]
        )

    @override
    def _compile_derivation(self, derivation: RelatedDerivation) -> str:
        function, dialect = derivation.function, self._dialect
        if function is AggregateFunction.LAST:
            assert derivation.column
            self._get_last_time_column()
            last_sql = f"MAX({self._rows.value_names[derivation.column]})"
            return f"last_rows.{_get_column_name(self._last_columns, last_sql, 'last')}"
        if function not in (AggregateFunction.SINCE_FIRST, AggregateFunction.SINCE_LAST):
            return super()._compile_derivation(derivation)
        function_name = "MIN" if function is AggregateFunction.SINCE_FIRST else "MAX"
        time_sql = self._aggregate(function_name, self._apply_filter(derivation, "row_time"), None)
        elapsed_sql = f"(lookups.cutoff - {time_sql})"
        if self._timeline.has_periods:
            return elapsed_sql
        if derivation.data_type is DataType.INTEGER:
            return dialect.integer_divide(elapsed_sql, MICROSECONDS_PER_DAY)
        return f"{dialect.cast(elapsed_sql, 'DOUBLE')} / {MICROSECONDS_PER_DAY}"

    def _aggregate(self, function_name: str, value_sql: str, window: int | None) -> str:
        segment_sql = f"{function_name}(CASE WHEN entry_type = {_ROW} THEN {value_sql} END)"
        length = self._get_length(window)
        self._offsets.add(length)
        if function_name in ("COUNT", "SUM"):
            total_name = self._get_running_sum_column(segment_sql, is_count=function_name == "COUNT")
            total_sql = f"bound_0.{total_name}"
            return f"({total_sql} - bound_{length}.{total_name})" if length else total_sql
        if not length:
            return f"bound_0.{self._get_running_extreme_column(function_name, segment_sql)}"
        self._block_lengths.add(length)
        head_name, tail_name = (
            self._get_running_extreme_column(function_name, segment_sql, frame_sql, length)
            for frame_sql in (_EARLIER_SEGMENTS, _LATER_SEGMENTS)
        )
        combiner_name = "LEAST" if function_name == "MIN" else "GREATEST"
        return f"{combiner_name}(bound_0.{head_name}, bound_{length}.{tail_name})"

    def _count_distinct(self, value_sql: str, window: int | None) -> str:
        self._distinct_counts.append((value_sql, self._get_length(window)))
        segment_sql = f"SUM(CASE WHEN entry_type = {len(self._distinct_counts)} THEN count_change END)"
        return f"bound_0.{self._get_running_sum_column(segment_sql, is_count=True)}"

    def _get_length(self, window: int | None) -> int:
        """Return the length of `window` in the unit of `row_time`, or 0 for no window."""
        return (window or 0) * (1 if self._timeline.has_periods else MICROSECONDS_PER_SECOND)

    def _get_running_sum_column(self, segment_sql: str, is_count: bool) -> str:
        """Return the name of the total of the aggregate `segment_sql` over the segments before a bound."""
        segment_name = _get_column_name(self._segment_columns, segment_sql, "segment")
        window_sql = f"PARTITION BY {self._rows.keys_sql} {_EARLIER_SEGMENTS}"
        total_sql = f"COALESCE(SUM({segment_name}) OVER ({window_sql}), 0)"
        total_sql = self._dialect.cast(total_sql, "BIGINT") if is_count else total_sql
        return _get_column_name(self._total_columns, total_sql, "total")

    def _get_running_extreme_column(
        self, function_name: str, segment_sql: str, frame_sql: str = _EARLIER_SEGMENTS, block_length: int = 0
    ) -> str:
        """Return the name of the MIN or MAX of `segment_sql` over `frame_sql`, within a block if it has a length."""
        segment_name = _get_column_name(self._segment_columns, segment_sql, "segment")
        partition_sql = self._rows.keys_sql
        if block_length:
            partition_sql += f", {round_down('segment_start', block_length)}"
        total_sql = f"{function_name}({segment_name}) OVER (PARTITION BY {partition_sql} {frame_sql})"
        return _get_column_name(self._total_columns, total_sql, "total")

    def _get_last_time_column(self) -> str:
        """Return the name of the time of the latest row before a bound."""
        return self._get_running_extreme_column(
            "MAX", f"MAX(CASE WHEN entry_type = {_ROW} THEN row_time END)"
        )

    def _build_totals_query(self) -> str:
        """Return a query with the keys, `segment_start` and the running totals at each bound."""
        keys_sql = self._rows.keys_sql
        # The default frame includes peers, so a row at a bound belongs to the segment that starts there.
        assigned_sql = (
            f"(SELECT *, MAX(CASE WHEN entry_type = {_BOUND} THEN row_time END) "
            f"OVER (PARTITION BY {keys_sql} ORDER BY row_time) AS segment_start\n"
            f"FROM ({self._build_entries_query()}) AS entries)"
        )
        segments_sql = (
            f"(SELECT {keys_sql}, segment_start,\n  {_format_columns(self._segment_columns)}\n"
            f"FROM {assigned_sql} AS assigned_entries GROUP BY {keys_sql}, segment_start)"
        )
        return (
            f"SELECT {keys_sql}, segment_start,\n  {_format_columns(self._total_columns)}\n"
            f"FROM {segments_sql} AS segments"
        )

    def _build_entries_query(self) -> str:
        """Return the union of the rows, the bounds of the segments, and the changes of each distinct count."""
        keys_sql, value_names = self._rows.keys_sql, self._rows.value_names.values()
        nulls_sql = ", NULL" * len(value_names)
        bounds_sql = [
            *(f"cutoff - {offset}" for offset in sorted(self._offsets)),
            *(round_down("cutoff", length) for length in sorted(self._block_lengths)),
        ]
        queries = [
            f"SELECT {keys_sql}, row_time, {_ROW} AS entry_type, 0 AS count_change"
            f"{''.join(f', {name}' for name in value_names)} FROM {self._visible_rows_sql} AS visible_rows",
            *(
                f"SELECT {keys_sql}, {bound_sql}, {_BOUND}, 0{nulls_sql} FROM {self._lookups_name}"
                for bound_sql in bounds_sql
            ),
            *(
                f"SELECT {keys_sql}, change_time, {entry_type}, count_change{nulls_sql} "
                f"FROM ({self._build_changes_query(*distinct_count)}) AS changes"
                for entry_type, distinct_count in enumerate(self._distinct_counts, 1)
            ),
        ]
        return "\nUNION ALL ".join(queries)

    def _build_changes_query(self, value_sql: str, length: int) -> str:
        """Return a query for each `change_time` after which the distinct count of `value_sql`, in a window of `length`
        or 0 for none, changes by `count_change`.
        """
        keys_sql = self._rows.keys_sql
        from_clause = f"FROM {self._visible_rows_sql} AS visible_rows WHERE {value_sql} IS NOT NULL"
        if not length:
            return (
                f"SELECT {keys_sql}, MIN(row_time) AS change_time, 1 AS count_change {from_clause} "
                f"GROUP BY {keys_sql}, {value_sql}"
            )
        # A value enters the count with the first of a run of rows at most `length` apart, and leaves after the last.
        window_sql = f"OVER (PARTITION BY {keys_sql}, {value_sql} ORDER BY row_time)"
        return (
            f"SELECT {keys_sql}, row_time + CASE WHEN count_change = 1 THEN 0 ELSE {length} END AS change_time, "
            f"count_change FROM (SELECT {keys_sql}, row_time, row_time - LAG(row_time) {window_sql} AS gap_before, "
            f"LEAD(row_time) {window_sql} - row_time AS gap_after {from_clause}) AS gaps\n"
            "CROSS JOIN (VALUES (1), (-1)) AS signs (count_change) "
            f"WHERE COALESCE(CASE WHEN count_change = 1 THEN gap_before ELSE gap_after END > {length}, TRUE)"
        )

    def _build_last_row_join(self, totals_name: str) -> str:
        """Return the join that adds `last_rows`, the values of the latest rows before each cutoff."""
        rows, time_name = self._rows, self._get_last_time_column()
        return (
            f"LEFT JOIN (SELECT {rows.keys_sql}, row_time, {_format_columns(self._last_columns)} "
            f"FROM {self._visible_rows_sql} AS visible_rows\n"
            f"WHERE EXISTS (SELECT 1 FROM {totals_name} AS totals WHERE {rows.match_keys('totals', 'visible_rows')} "
            f"AND totals.{time_name} = visible_rows.row_time) GROUP BY {rows.keys_sql}, row_time) AS last_rows\n"
            f"ON {rows.match_keys('lookups', 'last_rows')} AND last_rows.row_time = bound_0.{time_name}"
        )


def _get_column_name(names_by_sql: dict[str, str], value_sql: str, prefix: str) -> str:
    """Return the name of `value_sql` in `names_by_sql`, after adding one that starts with `prefix` if it is absent."""
    return names_by_sql.setdefault(value_sql, f"{prefix}_{len(names_by_sql)}")


def _format_columns(names_by_sql: dict[str, str]) -> str:
    return ",\n  ".join(f"{value_sql} AS {name}" for value_sql, name in names_by_sql.items())
