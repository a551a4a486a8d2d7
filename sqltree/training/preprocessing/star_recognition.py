"""Recognize a star or snowflake join: a large source with columns that depend on one row of a small table.

Where the facts are a table that joins each dimension on one integer key, they are read in place. In any other join, a
dimension's row is identified by the id under which it is stored, which the user's query is made to return. The
database then evaluates every condition as written, so that no key needs to be unique or of a particular type.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import TypeGuard

from sqlglot import exp
from sqlglot.errors import SqlglotError

from sqltree.engines.base import Engine
from sqltree.errors import EngineError
from sqltree.model.schema import DataType
from sqltree.scoring.row_estimate import estimate_row_count
from sqltree.sources.source import Source, describe_source
from sqltree.training.preprocessing.star_lineage import (
    JoinedTable,
    Lineage,
    list_table_aliases,
    trace_lineage,
)
from sqltree.training.preprocessing.star_query import SelectChain, parse_select_chain

FACT_KEY_SQL = "used_keys.fact_key"
MIN_FACT_ROWS = 100_000  # by the planner's estimate
_MIN_FACTS_PER_DIMENSION_ROW = 2
_MAX_KEY_RANGE = 1_000_000  # up to this, DuckDB joins by indexing an array
_MAX_QUERY_LENGTH = 100_000  # characters; a longer query, such as a model's, is slow to parse


@dataclass(frozen=True)
class Dimension:
    """The source's columns that are a function of the facts' integer column `key_column`.

    Attributes:
        unused_key: An INTEGER just below every key.
        joins_sql: Left joins that find at most one row for the key `FACT_KEY_SQL`.
        column_expressions: SQL for the columns by name, which reads that row.
    """

    key_column: str
    unused_key: int
    joins_sql: str
    column_expressions: Mapping[str, str]


@dataclass(frozen=True)
class StarJoin:
    """A source as `dimensions` and `facts_sql`, which has the source's rows with its other columns and the keys.

    `is_rescannable` says that a second scan of `facts_sql` is cheap and returns the same rows.
    """

    facts_sql: str
    dimensions: tuple[Dimension, ...]
    is_rescannable: bool


def recognize_star_join(engine: Engine, source: Source, column_names: Sequence[str]) -> StarJoin | None:
    """Return the columns `column_names` of `source` as a star join.

    Return None if no dimension supplies any of them, if `source` is too small to gain, or if its SQL is not understood.
    """
    if not engine.dialect.stored_row_id_column or source.is_rescannable or source.file_scan or source.frame:
        return None
    if len(source.sql) > _MAX_QUERY_LENGTH:
        return None
    if (fact_count := estimate_row_count(engine, source) or 0) < MIN_FACT_ROWS:
        return None
    catalog = engine.list_relations()
    try:
        chain = parse_select_chain(engine, source.sql, catalog)
        if not any(select.args["joins"] for select in chain.selects):
            return None
        lineage = trace_lineage(engine, catalog, chain.selects, [column.name for column in source.columns])
    except SqlglotError, EngineError, RecursionError:
        return None
    planner = _StarPlanner(engine, source, column_names, lineage, fact_count)
    return planner.plan_by_keys() or planner.plan_by_row_ids(chain)


class _StarPlanner:
    """Divides the columns `column_names` of `source`, which has about `fact_count` rows, among facts and dimensions."""

    def __init__(
        self, engine: Engine, source: Source, column_names: Sequence[str], lineage: Lineage, fact_count: int
    ) -> None:
        self._engine, self._dialect, self._source = engine, engine.dialect, source
        self._column_names, self._lineage = column_names, lineage
        self._max_dimension_rows = min(fact_count / _MIN_FACTS_PER_DIMENSION_ROW, _MAX_KEY_RANGE)
        self._expressions_by_table = {
            table: self._compile_columns(table) for table in lineage.tables if table
        }

    def plan_by_keys(self) -> StarJoin | None:
        """Return a star join that reads the fact table in place, or None unless that gives exactly the source's rows.

        Each column must come from one table and each filter from the facts. Each join must compare one unique integer
        key with a column of an earlier table, and drop no fact.
        """
        lineage, expressions_by_table = self._lineage, self._expressions_by_table
        if sum(map(len, expressions_by_table.values())) < len(self._column_names) or None in lineage.tables:
            return None
        fact_table, *other_tables = expressions_by_table
        filters = [condition for condition in lineage.filters if condition]
        if len(filters) < len(lineage.filters) or any(
            list_table_aliases(condition) - {fact_table.alias} for condition in filters
        ):
            return None
        select_items = [
            f"{sql} AS {self._dialect.quote_identifier(name)}"
            for name, sql in expressions_by_table[fact_table].items()
        ]
        dimensions = []
        # By table alias: the facts' key, and the joins that lead from it.
        paths: dict[str, tuple[str, str]] = {}
        for table, condition in zip(other_tables, lineage.join_conditions, strict=True):
            if not (key_pair := self._find_key_pair(table, condition)):
                return None
            primary_key_sql, foreign_key_sql = map(self._generate_sql, key_pair)
            if key_pair[1].table == fact_table.alias:
                fact_key_sql, joins_sql, foreign_key_sql = foreign_key_sql, "", FACT_KEY_SQL
            else:
                fact_key_sql, joins_sql = paths[key_pair[1].table]
            joins_sql += _format_left_join(table, f"{primary_key_sql} = {foreign_key_sql}")
            paths[table.alias] = fact_key_sql, joins_sql
            min_key = self._fetch_min_key(fact_table, fact_key_sql)
            if min_key is None or not self._is_small_and_unique(table, primary_key_sql):
                return None
            if expressions_by_table[table]:
                select_items.append(f"{fact_key_sql} AS {table.alias}")
                dimensions.append(Dimension(table.alias, min_key - 1, joins_sql, expressions_by_table[table]))
        facts_sql = (
            f"(SELECT {', '.join(select_items)} {_format_from_clause(fact_table)} "
            f"WHERE {' AND '.join(map(self._generate_sql, filters)) or 'true'})"
        )
        if not dimensions or not self._describe_relation(facts_sql):
            return None
        [(keeps_all_facts,)] = self._engine.fetch_all(
            f"SELECT (SELECT count(*) FROM {facts_sql} AS facts) = (SELECT count(*) FROM {self._source.sql} AS joined)"
        )
        return StarJoin(facts_sql, tuple(dimensions), is_rescannable=True) if keeps_all_facts else None

    def plan_by_row_ids(self, chain: SelectChain) -> StarJoin | None:
        """Return a star join that runs the user's query, `chain`, with the row id of each small table as its key."""
        row_id, dimensions = self._dialect.stored_row_id_column, []
        items_by_select: list[list[str]] = [[] for _ in chain.selects]
        for table, expressions in self._expressions_by_table.items():
            row_id_sql = f"{table.alias}.{row_id}"
            if (
                not expressions
                or any(column.name.lower() == row_id for column in table.columns)
                or not self._is_small_and_unique(table, row_id_sql)
                or (min_key := self._fetch_min_key(table, row_id_sql)) is None
            ):
                continue
            joins_sql = _format_left_join(table, f"{row_id_sql} = {FACT_KEY_SQL}")
            dimensions.append(Dimension(table.alias, min_key - 1, joins_sql, expressions))
            written_row_id_sql = f"{self._dialect.quote_identifier(table.written_alias)}.{row_id}"
            items_by_select[table.select_index].append(f"{written_row_id_sql} AS {table.alias}")
            for outer_items in items_by_select[: table.select_index]:
                outer_items.append(table.alias)
        if not dimensions or not (
            facts := self._describe_relation(chain.add_select_items(self._engine, items_by_select))
        ):
            return None
        key_columns = tuple(dimension.key_column for dimension in dimensions)
        if [column for column in facts.columns if not column.name.startswith(key_columns)] != [
            *self._source.columns
        ]:
            return None
        return StarJoin(facts.sql, tuple(dimensions), is_rescannable=False)

    def _compile_columns(self, table: JoinedTable) -> dict[str, str]:
        """Return SQL by name for the requested columns that read only `table`, and have the source's types."""
        expressions = {
            name: self._generate_sql(expression)
            for name in self._column_names
            if (expression := self._lineage.columns.get(name.lower()))
            and list_table_aliases(expression) == {table.alias}
        }
        relation = expressions and self._describe_relation(
            f"(SELECT {', '.join(expressions.values())} {_format_from_clause(table)})"
        )
        return {
            name: sql
            for (name, sql), column in zip(
                expressions.items(), relation.columns if relation else (), strict=False
            )
            if column.sql_type == self._source.get_column(name).sql_type
        }

    def _find_key_pair(
        self, table: JoinedTable, condition: exp.Expr | None
    ) -> tuple[exp.Column, exp.Column] | None:
        """Return a column of `table` and one of an earlier table, if both are integers and `condition` equates them."""
        equality = condition and condition.unnest()
        if not isinstance(equality, exp.EQ):
            return None
        tables = list(self._expressions_by_table)
        for primary_key, foreign_key in permutations(
            side.unnest() for side in (equality.left, equality.right)
        ):
            if _is_integer_column(primary_key, [table]) and _is_integer_column(
                foreign_key, tables[: tables.index(table)]
            ):
                return primary_key, foreign_key
        return None

    def _is_small_and_unique(self, table: JoinedTable, key_sql: str) -> bool:
        """Return whether `table` has few rows beside the facts, no two of which have the same `key_sql`."""
        keys = self._describe_relation(f"(SELECT {key_sql} AS row_key {_format_from_clause(table)})")
        if not keys or (estimate_row_count(self._engine, keys) or 0) > self._max_dimension_rows:
            return False
        query = f"SELECT count(row_key) = count(DISTINCT row_key) FROM {keys.sql} AS row_keys"
        return self._engine.fetch_all(query) == [(True,)]

    def _fetch_min_key(self, table: JoinedTable, key_sql: str) -> int | None:
        """Return the least `key_sql` of `table`, or None unless the keys are INTEGERs within `_MAX_KEY_RANGE`."""
        [(minimum, maximum)] = self._engine.fetch_all(
            f"SELECT min({key_sql}), max({key_sql}) {_format_from_clause(table)}"
        )
        if minimum is None or max(-minimum, maximum) >= 2**31 or maximum - minimum >= _MAX_KEY_RANGE:
            return None
        return int(minimum)

    def _describe_relation(self, relation_sql: str) -> Source | None:
        """Return the generated `relation_sql` as a source, or None if the database cannot bind it."""
        try:
            return describe_source(self._engine, relation_sql, "the join", is_rescannable=False)
        except EngineError:
            return None

    def _generate_sql(self, expression: exp.Expr) -> str:
        return expression.sql(self._dialect.sqlglot_name)


def _is_integer_column(expression: exp.Expr, tables: Sequence[JoinedTable]) -> TypeGuard[exp.Column]:
    return isinstance(expression, exp.Column) and any(
        (table.alias, column.name, column.data_type) == (expression.table, expression.name, DataType.INTEGER)
        for table in tables
        for column in table.columns
    )


def _format_from_clause(table: JoinedTable) -> str:
    return f"FROM {table.table_sql} AS {table.alias}"


def _format_left_join(table: JoinedTable, condition_sql: str) -> str:
    return f"\nLEFT JOIN {table.table_sql} AS {table.alias} ON {condition_sql}"
