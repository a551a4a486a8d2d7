"""`EngineDialect`: the additional SQL for a database in which sqltree trains, scores and stores models."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import numpy as np
import sqlglot
from numpy.typing import NDArray
from sqlglot import Token

from sqltree.sql.dialects.base import Dialect

type ColumnValues = Sequence[Any] | NDArray[Any]
type InlineColumns = Mapping[str, tuple[str, ColumnValues]]  # column name: (DuckDB type name, values)
type ColumnExpressions = Mapping[str, str]  # quoted column name: SQL expression

# DuckDB types that PostgreSQL and Spark lack, for their `type_overrides`.
UNSIGNED_TO_SIGNED_TYPES = {"UTINYINT": "SMALLINT", "USMALLINT": "INTEGER", "UINTEGER": "BIGINT"}
WIDE_INTEGER_TYPES = ("UBIGINT", "HUGEINT", "UHUGEINT")
NAIVE_TIMESTAMP_TYPES = ("TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS")

RECORD_VARIABLE = "sqltree_record"  # the current element of an array of records

_NAME_OR_NUMBER = re.compile(r"[\w.]+")


class TraversalStyle(Enum):
    """How an engine best loops over the nodes of a model that is stored as a table."""

    JOINS = auto()  # vectorized joins over all rows, whose order is then restored
    SUBQUERY = auto()  # a correlated recursive subquery over arrays
    LAMBDAS = auto()  # higher-order functions over arrays


class ScoringCosts(NamedTuple):
    """Measured times, in microseconds, from which a large model's CASE or its node table is chosen."""

    case_planning: float  # for each condition, once
    case_condition: float  # for each condition and row, where a batch of rows visits all of a CASE
    table_step: float  # for each row and level of a tree


class EngineDialect(Dialect, ABC):
    """The dialect of a database in which sqltree trains and stores models: query fragments and query planner
    properties.

    A relation (`relation_sql`, or a returned subquery) is a table name or a parenthesized query without an alias. The
    caller that puts it after FROM or JOIN adds the alias, which PostgreSQL 15 requires.
    """

    # Planner properties, which select among equivalent queries.
    has_fast_recursive_cte: ClassVar[bool] = False  # WITH RECURSIVE is efficient on many rows
    has_null_safe_hash_join: ClassVar[bool] = True  # a join on IS NOT DISTINCT FROM is a hash join
    has_cheap_joins: ClassVar[bool] = False  # a join to a small table is faster than IN lists
    has_min_max_statistics: ClassVar[bool] = False  # min and max of a table's column need no scan
    # The number of aggregated values above which filtered rows are first copied to a temporary table.
    materialization_threshold: ClassVar[float]
    traversal_style: ClassVar[TraversalStyle] = TraversalStyle.SUBQUERY
    max_case_size: ClassVar[int] = 2000  # conditions; a larger model can be scored from tables
    scoring_costs: ClassVar[ScoringCosts | None] = None
    # Its first match in the result of EXPLAIN (FORMAT JSON) has the estimated row count as a group.
    row_estimate_pattern: ClassVar[str | None] = None

    integer_division_operator: ClassVar[str]
    shift_amount_type: ClassVar[str] = "INTEGER"  # the type of the right operand of >>
    row_id_sql: ClassVar[str] = "row_number() OVER ()"  # unique per row, but not necessarily consecutive
    # The pseudocolumn that numbers a table's stored rows from 0. Set only if star joins are best left normalized.
    stored_row_id_column: ClassVar[str | None] = None
    time_zone_sql: ClassVar[str] = "current_setting('TimeZone')"  # the name of the session's time zone
    hash_range: ClassVar[int] = 2**63  # the exclusive upper bound of `hash_values`

    # If set, unquoted identifiers are converted to lowercase and quoted identifiers are case-sensitive.
    folds_unquoted_names: ClassVar[bool] = False
    # Follows the name in a CREATE TABLE AS whose columns have the user's names.
    table_properties_sql: ClassVar[str] = ""
    status_column_names: ClassVar[tuple[str, ...]] = ()  # see `is_status_result`

    # Regular expressions for a tokenizer, which must compile them with re.DOTALL. In `string_pattern`, the
    # group `escaped` matches if a backslash is an escape character in that string literal.
    string_pattern: ClassVar[str] = (
        r"(?P<escaped>[eE])'(?:[^'\\]|\\.|'')*+'|'(?:[^']|'')*+'|(?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag)"
    )
    quoted_identifier_pattern: ClassVar[str] = r'"(?:[^"]|"")*+"'
    unclosed_quote_pattern: ClassVar[str] = r"""(?:['"]|/\*|\$(?:[^\W\d]\w*)?\$).*"""  # or unclosed comment

    def tokenize_sql(self, sql: str) -> list[Token]:
        """Return sqlglot's tokens for `sql`. Raises `SqlglotError` if it cannot be tokenized."""
        return sqlglot.tokenize(sql, self.sqlglot_name)

    # Scalar expressions

    def integer_divide(self, dividend_sql: str | int, divisor_sql: str | int) -> str:
        """Return parenthesized SQL for the quotient of two integers, truncated toward zero."""
        return f"({_parenthesize_operand(dividend_sql)} {self.integer_division_operator} {_parenthesize_operand(divisor_sql)})"

    def format_computed_double(self, value: float) -> str:
        """Return the DOUBLE constant that is fastest to plan for the finite `value`. It is not for stored SQL."""
        return np.format_float_scientific(value, trim="0")

    def round_to_integer(self, value_sql: str) -> str:
        """Return SQL for the INTEGER nearest to the DOUBLE `value_sql`."""
        return f"CAST({value_sql} AS INTEGER)"

    def count_set_bits(self, value_sql: str) -> str:
        """Return SQL for the number of 1 bits in the BIGINT `value_sql`."""
        return f"bit_count({value_sql})"

    def approx_count_distinct(self, value_sql: str) -> str:
        """Return an aggregate that estimates the number of distinct values of `value_sql`."""
        return f"approx_count_distinct({value_sql})"

    def count_edges_below(self, value_sql: str, sql_type: str, edges: Sequence[Any]) -> str | None:
        """Return SQL for the number of ascending bin `edges`, of type `sql_type`, that are below `value_sql`.

        Returns None if the database has no binary search function.
        """
        return None

    def extract_interval_seconds(self, interval_sql: str) -> str:
        """Return SQL for the length of `interval_sql` in seconds, as a DOUBLE."""
        return self.cast(f"EXTRACT(EPOCH FROM {interval_sql})", "DOUBLE")

    def extract_epoch_days(self, date_sql: str) -> str:
        """Return SQL for the number of days from 1970-01-01 to `date_sql`."""
        return f"({date_sql} - DATE '1970-01-01')"

    @abstractmethod
    def extract_epoch_microseconds(self, value_sql: str, zoned: bool) -> str:
        """Return SQL for a timestamp's microseconds since 1970, or a time's microseconds since midnight.

        `zoned` is whether the type has a time zone. The result is independent of the session's time zone.
        """

    def extract_local_microseconds(self, zoned_sql: str, time_zone: str) -> str:
        """Return SQL for the microseconds since 1970 of the local time, in `time_zone`, of a zoned timestamp."""
        local_sql = f"timezone({self.quote_string(time_zone)}, {zoned_sql})"
        return self.extract_epoch_microseconds(local_sql, zoned=False)

    def extract_epoch_nanoseconds(self, timestamp_sql: str) -> str:
        """Return SQL for the nanoseconds since 1970 of a TIMESTAMP_NS, a type that only DuckDB has."""
        return f"epoch_ns({timestamp_sql})"

    @abstractmethod
    def build_error_call(self, message_sql: str) -> str:
        """Return an expression, usable as a DOUBLE, that fails the query with the text `message_sql`."""

    @abstractmethod
    def count_range_matches(self, variable: str, stop_sql: str, condition_sql: str) -> str:
        """Return SQL that counts the values of `variable` in [0, `stop_sql`) that satisfy `condition_sql`."""

    # Hashing

    @abstractmethod
    def hash_values(self, *values_sql: str) -> str:
        """Return SQL for a deterministic hash of the values in [0, `hash_range`). It differs between databases."""

    def hash_values_twice(self, *values_sql: str) -> str:
        """Return SQL for the hash of the hash of the values. Use it when one of them is a seed or a counter.

        In DuckDB, `hash(x, 1)` and `hash(x, 2)` are strongly correlated. The second hash makes them independent.
        """
        return self.hash_values(self.hash_values(*values_sql))

    def build_sample_predicate(self, sample_fraction: float, *values_sql: str) -> str:
        """Return a predicate on the hash of `values_sql` that is true for about `sample_fraction` of the distinct
        values.
        """
        return (
            f"{self.hash_values(*values_sql)} <= {self._format_hash(self._compute_max_hash(sample_fraction))}"
        )

    def _compute_max_hash(self, sample_fraction: float) -> int:
        return min(int(self.hash_range * sample_fraction), self.hash_range - 1)

    def _format_hash(self, value: int) -> str:
        return str(value)

    # Relations

    @abstractmethod
    def build_constant_array(self, sql_type: str, values: ColumnValues) -> str:
        """Return SQL for a constant array of `values` with the element type `sql_type`.

        It is written as a cast of one string, which parses much faster than a literal per value.
        """

    @abstractmethod
    def build_inline_table(self, columns: InlineColumns) -> str:
        """Return a subquery whose rows are the constant `columns`, which must have equal lengths."""

    def build_array_row(self, columns: InlineColumns) -> str | None:
        """Return a one-row subquery with each of the constant `columns` as an array.

        Return None, as this default does, in a dialect where joining to such a row is slow.
        """
        return None

    @abstractmethod
    def build_series(self, start_sql: str, stop_sql: str) -> str:
        """Return a SELECT-list expression that expands each row into one row per BIGINT in [`start_sql`, `stop_sql`).

        It evaluates to that integer, and cannot be nested in another expression.
        """

    def build_lookup_relation(self, table: str, column_names: Sequence[str]) -> str:
        """Return a relation with `column_names` of the temporary `table`, for the build side of a hash join."""
        return table

    def prevent_inlining(self, query: str) -> str:
        """Return `query` such that an outer query evaluates each of its columns once per row, however often it reads it."""
        return query

    def prevent_filter_pushdown(self, query: str) -> str:
        """Return `query` such that an outer filter on one of its columns does not evaluate that column again."""
        return self.prevent_inlining(query)

    def build_histogram_query(
        self, relation_sql: str, key_column: str, bins_sql: Sequence[str], aggregates_sql: str
    ) -> str:
        """Return a query that groups `relation_sql` by `key_column` and each expression of `bins_sql` in turn.

        Its columns are `bundle` (the index into `bins_sql`), `key_column`, `code` (that expression's value),
        and the comma-separated `aggregates_sql`.
        """
        return "\nUNION ALL ".join(
            f"SELECT {bin_expression_index} AS bundle, {key_column}, {bin_sql} AS code, {aggregates_sql} "
            f"FROM {relation_sql} AS binned GROUP BY 2, 3"
            for bin_expression_index, bin_sql in enumerate(bins_sql)
        )

    def add_projections(
        self, relation_sql: str, projections: Sequence[ColumnExpressions], alias: str = "sqltree_rows"
    ) -> str:
        """Return a FROM item, named `alias`, with the columns of the table or subquery `relation_sql` plus computed
        columns.

        Each of `projections` maps quoted column names to SQL expressions, which are evaluated once per row and may
        refer to the columns of earlier projections.
        """
        prefix, suffix = self.build_projection_wrapper(projections, alias)
        return f"{prefix}{relation_sql}{suffix}"

    def build_projection_wrapper(
        self, projections: Sequence[ColumnExpressions], alias: str
    ) -> tuple[str, str]:
        """Return the SQL prefix and suffix that turn a relation into a FROM item with the extra columns
        `projections`.

        The relation is named `alias`. Each projection may refer to the columns of earlier ones.
        """
        prefix, suffix = "", f" AS {alias}"
        for projection in projections:
            prefix = f"(SELECT *, {format_select_list(projection)}\nFROM {prefix}"
            suffix = f"{suffix}) AS {alias}"
        return prefix, suffix

    # Arrays of records, which represent the nested tables of DMX. Field names are already quoted.

    @abstractmethod
    def get_record_array_type(self, field_types: Mapping[str, str]) -> str:
        """Return the column type for an array of records. `field_types` maps field names to DuckDB types."""

    @abstractmethod
    def parse_record_array(self, json_sql: str, field_types: Mapping[str, str]) -> str:
        """Return SQL that converts the JSON text `json_sql` to an array of records with `field_types`."""

    @abstractmethod
    def build_sorted_record_array(self, field_arrays: Mapping[str, str], sort_field: str, length: int) -> str:
        """Return SQL that zips arrays into an array of records, in descending order of `sort_field`.

        `field_arrays` maps each field name to the SQL of an array with `length` elements. The sort is stable.
        """

    @abstractmethod
    def count_records(self, records_sql: str) -> str:
        """Return SQL for the length of the record array `records_sql`."""

    @abstractmethod
    def extract_record_field(
        self, records_sql: str, position_sql: str, field_name: str, type_name: str
    ) -> str:
        """Return SQL for one field of the record at the 1-based `position_sql`, or NULL past the array's end.

        `type_name` is the field's type in this dialect.
        """

    def read_record_field(self, field_name: str, sql_type: str) -> str:
        """Return SQL for a field of the current record, for the arguments of `select_records` and `sort_records`."""
        return f"{RECORD_VARIABLE}.{field_name}"

    @abstractmethod
    def select_records(self, records_sql: str, fields: ColumnExpressions, condition_sql: str = "true") -> str:
        """Return SQL for an array with a record of `fields` for each of `records_sql` that meets `condition_sql`."""

    @abstractmethod
    def sort_records(self, records_sql: str, key_sql: str, is_descending: bool, limit: int) -> str:
        """Return SQL for the first `limit` of `records_sql` in the order of `key_sql`. The sort is stable."""

    @abstractmethod
    def aggregate_records(self, fields: ColumnExpressions) -> str:
        """Return an aggregate that collects a record of `fields` from each row, into an array sorted by value."""

    # Statements

    def build_table_suffix(self, partition_column: str, primary_key: str | None = None) -> str:
        """Return the end of a CREATE TABLE statement, after its last column definition.

        It declares `primary_key` where the database supports one. A database without DELETE partitions the table by
        `partition_column` instead, so that rows can be deleted by that column.
        """
        return f",\n    PRIMARY KEY ({primary_key})\n)" if primary_key else "\n)"

    def build_delete_statements(
        self, table: str, column_count: int, partition_column: str, values_sql: Sequence[str]
    ) -> list[str]:
        """Return statements that delete the rows of `table` whose `partition_column` is in `values_sql`.

        `column_count` is the number of columns of `table`.
        """
        return [f"DELETE FROM {table} WHERE {partition_column} IN ({', '.join(values_sql)})"]

    def is_status_result(self, column_names: Sequence[str]) -> bool:
        """Return whether a result with `column_names` is a status, such as an INSERT's row count, and not data."""
        return not column_names or (len(column_names) == 1 and column_names[0] in self.status_column_names)


def format_select_list(columns: ColumnExpressions) -> str:
    """Return `expression AS name` for each of `columns`, separated by commas."""
    return ", ".join(f"{expression} AS {name}" for name, expression in columns.items())


def convert_to_list(values: ColumnValues) -> Sequence[Any]:
    """Convert a NumPy array to a list of Python scalars. Return any other sequence unchanged."""
    return values.tolist() if isinstance(values, np.ndarray) else values


def order_arrays_for_sorting(
    field_arrays: Mapping[str, str], sort_field: str, tie_breaker_sql: str
) -> tuple[list[str], dict[str, int]]:
    """Order arrays so that their zipped tuples sort by `sort_field` and then by the array `tie_breaker_sql`.

    Returns the SQL of the arrays to zip, and the 0-based index of each field in a tuple.
    """
    other_fields = [field_name for field_name in field_arrays if field_name != sort_field]
    arrays_sql = [
        field_arrays[sort_field],
        tie_breaker_sql,
        *(field_arrays[field_name] for field_name in other_fields),
    ]
    return arrays_sql, {
        field_name: 0 if field_name == sort_field else 2 + other_fields.index(field_name)
        for field_name in field_arrays
    }


def _parenthesize_operand(operand_sql: str | int) -> str:
    text = str(operand_sql)
    return text if _NAME_OR_NUMBER.fullmatch(text) else f"({text})"
