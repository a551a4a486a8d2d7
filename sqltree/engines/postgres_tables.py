"""PostgreSQL's temporary tables: reusing them in a long transaction, and rebuilding them behind a pooler."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import psycopg

from sqltree.errors import EngineError, SqltreeError
lazy from sqltree.engines.postgres import PostgresEngine

type Persistence = Literal["TEMPORARY", "UNLOGGED"]
type _Layout = tuple[object, ...]  # a table's persistence, then the name and type of each column

# A dropped table keeps its locks until the transaction ends, and the server's lock table is small. After this many
# drops, tables are reused. The limit is higher for unlogged tables, since INSERT has no parallel plan.
_MAX_DROP_COUNTS = {"TEMPORARY": 16, "UNLOGGED": 128}
_MAX_TABLE_COLUMNS = 900  # a row has at most 8,160 bytes, and training widens most values to 8 bytes
# A result does not describe collations, so only tables of these types are known to be interchangeable.
_REUSABLE_TYPE_OIDS = {
    psycopg.postgres.types[type_name].oid
    for type_name in ("bool", "int2", "int4", "int8", "float4", "float8", "numeric")
}
GENERATED_NAME_PATTERN = re.compile(r"\bsqltree_[0-9a-f]{8}_\w+")


class TempTables:
    """Creates and drops the temporary tables of `engine`, inside its operation scope.

    The engine calls `end_scope` before the outermost scope's transaction ends.
    """

    def __init__(self, engine: PostgresEngine) -> None:
        self._engine = engine
        self.persistence: Persistence = "TEMPORARY"  # of the tables that `create_table` makes
        # The tables that the current scope has created and not dropped. The layout is None unless it is reusable.
        self._layout_by_name: dict[str, _Layout | None] = {}
        self._empty_names_by_layout: defaultdict[_Layout, list[str]] = defaultdict(list)
        self._wide_names: set[str] = set()  # see `_create_wide_table`
        self._drop_count = 0
        self._has_dropped_older_table = False

    def create_table(self, name: str, query: str) -> int:
        """Store the result of `query` in the new table `name`, and return its row count."""
        execute_statement = self._engine.execute_statement
        # Only CREATE needs a read-write transaction. With read_only, the user's query runs apart from it.
        may_write = not self._engine.read_only or self.persistence == "UNLOGGED"
        columns = execute_statement(f"SELECT * FROM (\n{query}\n) AS described LIMIT 0", may_write).columns
        if len(columns) > _MAX_TABLE_COLUMNS:
            return self._create_wide_table(name, query, [column.name for column in columns], may_write)
        layout = self._find_reusable_layout(columns)
        create_sql = f"CREATE {self.persistence} TABLE {name} AS\n{query}"
        if layout and (empty_names := self._empty_names_by_layout[layout]):
            execute_statement(f"ALTER TABLE {empty_names[-1]} RENAME TO {name}", may_write=True)
            empty_names.pop()
        elif may_write:
            row_count = execute_statement(create_sql, may_write=True).row_count
            self._layout_by_name[name] = layout
            return row_count
        else:
            execute_statement(f"{create_sql}\nWITH NO DATA", may_write=True)
        self._layout_by_name[name] = layout
        return execute_statement(f"INSERT INTO {name}\n{query}", may_write=may_write).row_count

    def _create_wide_table(self, name: str, query: str, column_names: list[str], may_write: bool) -> int:
        """Store half of `column_names`, the columns of `query`, in each of two tables, and join them in the view `name`.

        Return the row count. `may_write` is whether `query` may run in a read-write transaction.
        """
        execute_statement = self._engine.execute_statement
        quoted_names = list(map(self._engine.dialect.quote_identifier, column_names))
        half_count = len(quoted_names) // 2
        left_query, right_query = (
            f"SELECT sqltree_row, {', '.join(half_names)} FROM numbered"
            for half_names in (quoted_names[:half_count], quoted_names[half_count:])
        )
        with_clause = (
            f"WITH numbered AS (SELECT row_number() OVER () AS sqltree_row, * FROM (\n{query}\n) AS wide)"
        )
        execute_statement(
            f"CREATE {self.persistence} TABLE {name}_left AS {with_clause} {left_query} WITH NO DATA;\n"
            f"CREATE {self.persistence} TABLE {name}_right AS {with_clause} {right_query} WITH NO DATA;\n"
            f"CREATE TEMPORARY VIEW {name} AS SELECT {', '.join(quoted_names)} "
            f"FROM {name}_left JOIN {name}_right USING (sqltree_row)",
            may_write=True,
        )
        self._layout_by_name[name] = None
        self._wide_names.add(name)
        return execute_statement(
            f"{with_clause},\ninserted AS (INSERT INTO {name}_left {left_query})\nINSERT INTO {name}_right {right_query}",
            may_write,
        ).row_count

    def _find_reusable_layout(self, columns: Sequence[psycopg.Column]) -> _Layout | None:
        """Return the layout of a new table with `columns`, or None if that table is not to be reused."""
        if self._drop_count < _MAX_DROP_COUNTS[self.persistence] or any(
            column.type_code not in _REUSABLE_TYPE_OIDS for column in columns
        ):
            return None
        return self.persistence, *((column.name, column.type_display) for column in columns)

    def upload_table(self, name: str, empty_query: str, rows: Sequence[tuple[Any, ...]]) -> None:
        """Store `rows` in the new table `name`, which has the columns of `empty_query`."""
        self._engine.execute_statement(f"CREATE TEMPORARY TABLE {name} AS {empty_query}", may_write=True)
        self._layout_by_name[name] = None
        self._engine.copy_rows(name, rows)

    def drop_table(self, name: str) -> None:
        """Drop the table `name` if it exists, or empty it and keep it for reuse until the scope ends."""
        table_list = name
        if name in self._wide_names:
            self._wide_names.remove(name)
            self._engine.execute_statement(f"DROP VIEW IF EXISTS {name}", may_write=True)
            table_list = f"{name}_left, {name}_right"
        drop_sql = f"DROP TABLE IF EXISTS {table_list}"
        if name not in self._layout_by_name:
            self._has_dropped_older_table = True
        elif layout := self._layout_by_name.pop(name):
            self._empty_names_by_layout[layout].append(name)
            drop_sql = f"TRUNCATE {name}"
        else:
            self._drop_count += 1
            # DROP frees disk space only at commit. TRUNCATE frees it at once, for a table that was created in
            # this transaction outside any savepoint.
            drop_sql = f"TRUNCATE {table_list}; {drop_sql}"
        self._engine.execute_statement(drop_sql, may_write=True)

    def restore_tables(self, sql: str) -> None:
        """Create the tables that `sql` reads and that did not outlast an earlier scope."""

    def end_scope(self) -> bool:
        """Drop the tables that were kept for reuse. Return whether the scope changed the set of existing tables."""
        empty_names = [name for names in self._empty_names_by_layout.values() for name in names]
        has_changed = bool(self._layout_by_name) or self._has_dropped_older_table
        self._layout_by_name.clear()
        self._empty_names_by_layout.clear()
        self._drop_count, self._has_dropped_older_table = 0, False
        if empty_names:
            with suppress(EngineError):  # the rollback of an aborted transaction drops them
                self._engine.execute_statement(f"DROP TABLE {', '.join(empty_names)}", may_write=True)
        return has_changed


@dataclass
class _TableDefinition:
    """How to create a table again: `create` makes it, once the tables in `inputs` exist."""

    create: Callable[[], object]
    inputs: dict[str, _TableDefinition]
    reads_database: bool  # if so, its rows can differ the next time
    checksum: tuple[Any, ...] | None = None


class PooledTempTables(TempTables):
    """Temporary tables behind a connection pooler, which may run each transaction on another server connection.

    A table that remained after a transaction would be lost to this client and visible to others. So every table is
    dropped when the scope ends, and a later scope that reads it creates it again from its definition.
    """

    def __init__(self, engine: PostgresEngine) -> None:
        super().__init__(engine)
        self._definition_by_name: dict[str, _TableDefinition] = {}

    def create_table(self, name: str, query: str) -> int:
        create = partial(super().create_table, name, query)
        row_count = create()
        inputs = self._find_definitions(query)
        self._definition_by_name[name] = _TableDefinition(create, inputs, reads_database=True)
        return row_count

    def upload_table(self, name: str, empty_query: str, rows: Sequence[tuple[Any, ...]]) -> None:
        upload = partial(super().upload_table, name, empty_query, rows)
        upload()
        self._definition_by_name[name] = _TableDefinition(upload, {}, reads_database=False)

    def drop_table(self, name: str) -> None:
        self._definition_by_name.pop(name, None)
        if name in self._layout_by_name:
            super().drop_table(name)

    def restore_tables(self, sql: str) -> None:
        for name, definition in self._find_definitions(sql).items():
            self._restore_table(name, definition)

    def _find_definitions(self, sql: str) -> dict[str, _TableDefinition]:
        """Return the definition of each table that `sql` names, by the table's name."""
        names = filter(self._definition_by_name.__contains__, GENERATED_NAME_PATTERN.findall(sql))
        return {name: self._definition_by_name[name] for name in names}

    def _restore_table(self, name: str, definition: _TableDefinition) -> None:
        """Create the table `name` unless it exists. Raise SqltreeError if its rows are not those it first had."""
        if name in self._layout_by_name:
            return
        for input_name, input_definition in definition.inputs.items():
            self._restore_table(input_name, input_definition)
        definition.create()
        if definition.checksum and definition.checksum != self._compute_checksum(name):
            super().drop_table(name)
            raise SqltreeError(
                "The source's rows have changed since it was split. Through a connection pooler, each use of a split "
                "reads its source again. Split a table that does not change, or connect to the server directly."
            )

    def _compute_checksum(self, name: str) -> tuple[Any, ...]:
        """Return the row count of the table `name` and a hash of its rows that does not depend on their order."""
        query = f"SELECT count(*), sum(hashtextextended(CAST(ROW({name}.*) AS TEXT), 0)) FROM {name}"
        return self._engine.execute_statement(query).rows[0]

    def end_scope(self) -> bool:
        try:
            for name in list(self._layout_by_name):
                definition = self._definition_by_name.get(name)
                if definition and definition.reads_database and not definition.checksum:
                    definition.checksum = self._compute_checksum(name)
                super().drop_table(name)
        finally:
            super().end_scope()
        return False
