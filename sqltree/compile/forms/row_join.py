"""Scoring by joins, and how the results are attached to the source's rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sqltree.compile.forms.context import FormContext
from sqltree.compile.tables.node_table import get_category_table
from sqltree.compile.tables.storage import ModelTable
from sqltree.sql.dialects import EngineDialect

# Selects what identifies a source row in a query that carries columns: its number, or else all its columns.
CARRIED_COLUMNS_SQL = "COLUMNS('^row_(id$|column_)')"

# Estimates for the planner. That of the source exceeds any that it derives for the results from the other.
_PROBE_ROW_COUNT, _SOURCE_ROW_COUNT = 10**12, 10**18
_SUM_BITS = 120  # of the 127 in a HUGEINT
_MAX_SCALE_EXPONENT = 1000  # a DOUBLE overflows at 2**1024


@dataclass(frozen=True)
class RowJoin:
    """A query that computes columns for each row of a source, and the SQL that joins it to that source.

    Attributes:
        prefix: The start of the names of the added columns and of the CTEs.
        inputs_sql: The expressions that are read from the source.
        query: Reads them from `<prefix>inputs`, as `input_0` and so on, and selects `row_id` and `column_names`.
        carries_columns: Whether `query` selects `CARRIED_COLUMNS_SQL` instead of `row_id`, and never groups by it.
    """

    prefix: str
    inputs_sql: Sequence[str]
    query: str
    column_names: Sequence[str]
    carries_columns: bool = False

    @property
    def added_columns(self) -> list[str]:
        return [self.prefix + name for name in self.column_names]

    def build_wrapper(self, alias: str, keeps_order: bool) -> tuple[str, str]:
        """Return the SQL before and after a relation, named `alias`, that makes a subquery with the added columns.

        Without `keeps_order` the rows are not sorted and, if `carries_columns`, they are neither numbered nor stored.
        """
        prefix = self.prefix
        inputs_sql = ", ".join(f"{sql} AS input_{index}" for index, sql in enumerate(self.inputs_sql))
        added_columns_sql = ", ".join(f"results.{name} AS {prefix}{name}" for name in self.column_names)
        if self.carries_columns and not keeps_order:
            return (
                f"(WITH {prefix}inputs AS (SELECT COLUMNS('(?s).+') AS 'row_column_\\0', {inputs_sql} FROM ",
                f" AS {alias})\nSELECT COLUMNS('(?s)^row_column_(.+)') AS '\\1', {added_columns_sql}\n"
                f"FROM ({self.query}) AS results)",
            )
        source_sql = declare_probe_side(f"SELECT * FROM {prefix}source", f"{prefix}row_id", _SOURCE_ROW_COUNT)
        # Materializing evaluates a volatile source once, and gives both readers the same row numbers.
        return (
            f"(WITH {prefix}source AS MATERIALIZED (SELECT *, row_number() OVER () AS {prefix}row_id FROM ",
            f" AS {alias}),\n"
            f"{prefix}inputs AS (SELECT {prefix}row_id AS row_id, {inputs_sql} FROM {prefix}source AS {alias})\n"
            f"SELECT source_rows.* EXCLUDE ({prefix}row_id), {added_columns_sql}\n"
            f"FROM {source_sql} AS source_rows\n"
            f"JOIN ({self.query}) AS results ON results.row_id = source_rows.{prefix}row_id"
            + ("\nORDER BY results.row_id ASC)" if keeps_order else ")"),
        )


def make_row_join(context: FormContext, query: str, carries_columns: bool = False) -> RowJoin:
    """Return the join of `query`, which selects the columns of `context.exits`."""
    return RowJoin(
        context.prefix, context.render_inputs(), query, context.exits.column_names, carries_columns
    )


def join_categories(context: FormContext) -> tuple[str, list[str | None]]:
    """Return a FROM clause of the inputs, and for each feature the SQL of its category's position, or None if it has
    no categories.
    """
    from_clause = f"{context.prefix}inputs"
    positions_sql: list[str | None] = []
    for index, bins in enumerate(context.routing.feature_bins):
        positions_sql.append(f"categories_{index}.bin" if bins.values else None)
        if bins.values:
            from_clause += (
                f"\nLEFT JOIN {context.read_relation(get_category_table(bins, index))} AS categories_{index} "
                f"ON input_{index} = categories_{index}.category"
            )
    return from_clause, positions_sql


def read_lookup_table(context: FormContext, table: ModelTable) -> str:
    """Return a subquery of `table`, whose first column is its row index, for the build side of a join."""
    (key_column, (_, keys)), *_ = table.columns.items()
    return (
        f"(SELECT * REPLACE ({declare_range(key_column, 0, len(keys) - 1)} AS {key_column}) "
        f"FROM {context.read_relation(table)})"
    )


def aggregate_exits(context: FormContext, relation_sql: str, exit_index_sql: str) -> str:
    """Return a query for `row_id` and the results of `context.exits`.

    `relation_sql` has a row for each exit that a source row reaches, with the columns `row_id` and, if the model has
    forks, `weight`. `exit_index_sql` is the index of that exit.
    """
    exits, routing, dialect = context.exits, context.routing, context.dialect
    has_forks = len(routing.fork_exits) > 0
    exits_sql = read_lookup_table(context, exits.table)
    from_clause = f"{relation_sql} JOIN {exits_sql} ON exit_index = {exit_index_sql}"
    if len(routing.roots) == 1 and not has_forks:
        return f"SELECT {CARRIED_COLUMNS_SQL}, {', '.join(exits.column_names)} FROM {from_clause}"
    aggregates = [f"min({name}) AS {name}" for name in exits.minimums]
    for name, values in exits.sums.items():
        term_sql = f"{name} * weight" if has_forks else name
        sum_sql = build_exact_sum(term_sql, np.abs(values).max(), len(routing.roots), dialect)
        aggregates.append(f"{sum_sql} AS {name}")
    return f"SELECT row_id, {', '.join(aggregates)} FROM {from_clause}\nGROUP BY row_id"


def build_exact_sum(term_sql: str, max_value: float, tree_count: int, dialect: EngineDialect) -> str:
    """Return an aggregate for the sum of the DOUBLE `term_sql`, to which each tree adds at most `max_value` in size.

    It adds 128-bit integers, since a sum of doubles depends on the order in which threads add them.
    """
    scale_exponent = _SUM_BITS - math.frexp(max_value)[1] - tree_count.bit_length()
    scale_sql = dialect.format_double(2.0 ** min(scale_exponent, _MAX_SCALE_EXPONENT))
    return f"CAST(sum(CAST(({term_sql}) * {scale_sql} AS HUGEINT)) AS DOUBLE) / {scale_sql}"


def declare_probe_side(query: str, key_column: str = "row_id", row_count: int = _PROBE_ROW_COUNT) -> str:
    """Return a subquery with the rows of `query`, whose number the planner takes to be `row_count`. It gains the
    BIGINT column `key_column` if it lacks that.

    Joins then build their hash tables on the model's tables and stream these rows, however wrong the planner's estimate
    for the source is. The added operand is empty, but the planner cannot evaluate its LIMIT.
    """
    return f"({query}\nUNION ALL BY NAME (SELECT range AS {key_column} FROM range({row_count}) LIMIT (SELECT 0)))"


def declare_range(integer_sql: str, minimum: int, maximum: int) -> str:
    """Return an expression that equals `integer_sql`, and from which the planner infers its `minimum` and `maximum`.

    A join on such a key indexes an array, several times faster than it probes a hash table.
    """
    return f"(abs(({integer_sql} + {-minimum}) % {maximum - minimum + 1}) - {-minimum})"
