"""The SQL that maps a staged feature's value to its bin index."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sqltree.learn.bin_mapper import BinMapper
from sqltree.model.schema import DataType, Value
from sqltree.sql.dialects import EngineDialect, InlineColumns
from sqltree.sql.lookup_grid import CACHE_SIZED_CELL_COUNT, BinLookupGrid
from sqltree.training.preprocessing.column_statistics import ColumnStatistics
from sqltree.training.preprocessing.value_counts import EXACT_SQL_TYPES

# The placeholders of `FeatureEncoding.sql_template`.
_LOOKUP_RESULT = "{lookup_result}"
MULTIPLIER = "{multiplier}"


@dataclass(frozen=True)
class FeatureEncoding:
    """A feature's bins, and the SQL that computes a staged row's bin index.

    Attributes:
        sql_template: The bin index times a multiplier, with the placeholders that `compile_shifted_bin` fills.
        lookup_sql: A relation that maps each `value` of the feature, and NULL, to its `bin_index`.
        bin_column_sql: An expression to select first as `bin_<feature index>`, for `sql_template` to read.
        arrays: The constant arrays that `bin_column_sql` reads, by column name.
    """

    bin_mapper: BinMapper
    sql_template: str = _LOOKUP_RESULT
    lookup_sql: str | None = None
    bin_column_sql: str | None = None
    arrays: InlineColumns = field(default_factory=dict)

    def compile_shifted_bin(self, multiplier_sql: str, lookup_result_sql: str) -> str:
        """Return SQL for a row's bin index times `multiplier_sql`, the power of two that shifts it to its bit field.

        `lookup_result_sql` is that product as read from the feature's joined lookup table, used if it has one.
        """
        # str.format would fail on the braces of PostgreSQL's array literals.
        return self.sql_template.replace(_LOOKUP_RESULT, lookup_result_sql).replace(
            MULTIPLIER, multiplier_sql
        )


class EdgeSearchCompiler:
    """Builds the SQL that finds a value among bin edges, for the numeric feature `feature_index` with `statistics`."""

    def __init__(self, dialect: EngineDialect, feature_index: int, statistics: ColumnStatistics) -> None:
        self._dialect, self._feature_index, self._statistics = dialect, feature_index, statistics

    def compile_encoding(self, mapper: BinMapper, edges: list[Any]) -> FeatureEncoding:
        """Return the encoding of `mapper`, which has `edges`, by the engine's search function, an array lookup or else
        nested CASEs.
        """
        column, statistics = f"feature_{self._feature_index}", self._statistics
        edge_type = choose_storage_type(mapper.feature.data_type, edges)
        if edge_count_sql := self._dialect.count_edges_below(column, edge_type, edges):
            return FeatureEncoding(
                mapper, f"coalesce({mapper.first_regular_bin} + {edge_count_sql}, 0) * {MULTIPLIER}"
            )

        value_sql, bin_sql = column, f"bin_{self._feature_index}"
        if statistics.has_missing:
            # NULL would slow every operator, so it is replaced by a valid value whose bin is then multiplied by 0.
            value_sql = f"coalesce({column}, {self._format_number(statistics.minimum or 0)})"
            bin_sql += f" * CAST({column} IS NOT NULL AS BIGINT)"
        if (array_lookup := self._compile_array_lookup(value_sql, edges, edge_type)) is None:
            binary_search_sql = self._compile_binary_search(column, edges, mapper.first_regular_bin)
            return FeatureEncoding(
                mapper, f"CASE WHEN {column} IS NULL THEN 0 ELSE {binary_search_sql} END * {MULTIPLIER}"
            )
        bin_column_sql, arrays = array_lookup
        if mapper.special_values:
            bin_column_sql += f" + {len(mapper.special_values)}"
        return FeatureEncoding(
            mapper, f"{bin_sql} * {MULTIPLIER}", bin_column_sql=bin_column_sql, arrays=arrays
        )

    def _compile_array_lookup(
        self, value_sql: str, edges: list[Any], edge_type: str
    ) -> tuple[str, InlineColumns] | None:
        """Return SQL that finds the 1-based bin of `value_sql` among the bin `edges` by indexing constant arrays, and
        those arrays by name.

        Return None if no array of acceptable length separates the edges. `edge_type` is the SQL type of `edges`.
        """
        feature_index, statistics = self._feature_index, self._statistics
        minimum, maximum = statistics.minimum or 0, statistics.maximum or 0
        cell_array_name, edge_array_name = f"cell_bins_{feature_index}", f"edges_{feature_index}"
        is_integer = isinstance(statistics.minimum, int)
        if is_integer and maximum - minimum < CACHE_SIZED_CELL_COUNT and abs(minimum) < 2**52:
            bin_by_integer = (
                np.searchsorted(np.array(edges, dtype=float), np.arange(minimum, maximum + 1)) + 1
            )
            arrays: InlineColumns = {cell_array_name: ("BIGINT", bin_by_integer)}
            array_index_sql = f"CAST(CAST({value_sql} AS BIGINT) - ({minimum - 1}) AS INTEGER)"
            return self._compile_array_element(arrays, cell_array_name, array_index_sql), arrays
        if (lookup_grid := BinLookupGrid.from_edges(edges, float(minimum), float(maximum))) is None:
            return None
        arrays = {
            cell_array_name: ("BIGINT", lookup_grid.find_nearest_edges(edges) + 1),
            edge_array_name: (edge_type, edges),
        }
        array_index_sql = lookup_grid.compile_position(
            value_sql, float(minimum), float(maximum), self._dialect
        )
        cell_sql = f"{self._dialect.round_to_integer(array_index_sql)} + {1 - lookup_grid.first_cell}"
        edge_number_sql = self._compile_array_element(arrays, cell_array_name, cell_sql)
        edge_sql = self._compile_array_element(arrays, edge_array_name, edge_number_sql)
        return f"{edge_number_sql} + CAST({value_sql} > {edge_sql} AS BIGINT)", arrays

    def _compile_array_element(self, arrays: InlineColumns, array_name: str, array_index_sql: str) -> str:
        # DuckDB rebuilds an array literal for each batch of rows, but not an array that comes from a join.
        array_sql = (
            array_name
            if self._dialect.has_cheap_joins
            else self._dialect.build_constant_array(*arrays[array_name])
        )
        return self._dialect.get_array_element(array_sql, array_index_sql)

    def _compile_binary_search(self, column: str, edges: Sequence[Any], first_bin: int) -> str:
        """Return nested CASEs that give `first_bin` plus the number of `edges` below `column`."""
        if not edges:
            return str(first_bin)
        middle_index = len(edges) // 2
        lower_half_sql = self._compile_binary_search(column, edges[:middle_index], first_bin)
        upper_half_sql = self._compile_binary_search(
            column, edges[middle_index + 1 :], first_bin + middle_index + 1
        )
        return (
            f"CASE WHEN {column} <= {self._format_number(edges[middle_index])} "
            f"THEN {lower_half_sql} ELSE {upper_half_sql} END"
        )

    def _format_number(self, value: Value) -> str:
        return self._dialect.format_literal(value, DataType.FLOAT)


def choose_storage_type(data_type: DataType, values: Sequence[Any]) -> str:
    """Return the name of a DuckDB type that represents all `values` exactly. Dates and times are given as integers."""
    if data_type is DataType.DECIMAL:
        if math.inf in values or -math.inf in values:
            return "DECIMAL"  # of unspecified precision, the only kind that holds an infinity
        decimal_places = max((max(-value.as_tuple().exponent, 0) for value in values), default=0)
        integer_digits = max((max(value.adjusted() + 1, 0) for value in values if value), default=0)
        return f"DECIMAL({max(integer_digits + decimal_places, 1)}, {decimal_places})"
    if data_type in EXACT_SQL_TYPES:
        return EXACT_SQL_TYPES[data_type]
    return "BIGINT" if all(abs(value) < 2**63 for value in values) else "HUGEINT"
