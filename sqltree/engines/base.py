"""The `Engine` interface to a database connection, and base classes for embedded and server databases."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, ClassVar, NamedTuple

import duckdb
from numpy.typing import NDArray
from sqlglot import TokenType
from sqlglot.errors import SqlglotError
lazy import pandas as pd

from sqltree.engines.connection_guard import ConnectionGuard
from sqltree.engines.write_detection import contains_write
from sqltree.errors import EngineError, SqltreeError
from sqltree.sql.dialects import EngineDialect

FETCH_BATCH_SIZE = 2048  # rows

_QUERY_START_WORDS = {"select", "with", "values", "table", "from", "("}
# By DuckDB's type id, the type in which a data frame's column is uploaded to a server.
_UPLOAD_TYPES = {
    "enum": "VARCHAR",
    "null": "VARCHAR",
    "utinyint": "SMALLINT",
    "usmallint": "INTEGER",
    "uinteger": "BIGINT",
    "ubigint": "DECIMAL(20, 0)",
}

logger = logging.getLogger("sqltree.sql")


class RelationInfo(NamedTuple):
    """A table or view in the database."""

    catalog: str
    schema: str
    name: str
    is_table: bool


class Engine(ABC):
    """A database connection that executes SQL text unchanged. The attribute `dialect` generates SQL in this
    database's syntax.

    Every database error is raised as an `EngineError` that carries the statement. Column types are reported by
    DuckDB's type names on every engine.
    """

    dialect: ClassVar[EngineDialect]
    has_snapshots: ClassVar[bool] = True  # whether the database can isolate reads from concurrent writes

    def __init__(self) -> None:
        self._traces: dict[int, list[str]] = {}  # by the id of the list
        self.guard: ConnectionGuard[Engine] = ConnectionGuard()

    def lock_connection(self) -> AbstractContextManager[None]:
        """Return a reentrant context manager that gives this thread the connection for one API call.

        On entry it drops the temporary relations of the results that have been garbage-collected.
        """
        return self.guard.acquire(self)

    @contextmanager
    def trace_statements(self) -> Iterator[list[str]]:
        """Yield a list that collects the text of every statement executed inside the `with` block."""
        traced_statements: list[str] = []
        self._traces[id(traced_statements)] = traced_statements
        try:
            yield traced_statements
        finally:
            del self._traces[id(traced_statements)]

    def _run_statement[T](self, sql: str, execute: Callable[[str], T]) -> T:
        """Return `execute(sql)`, where `execute` calls the database driver. A driver error is raised as an
        `EngineError`.

        `sql` is also logged with its duration, and appended to the list of each active `trace_statements` block.
        """
        for statement_log in list(self._traces.values()):
            statement_log.append(sql)
        start_time = time.perf_counter()
        try:
            with self._translate_errors(sql):
                return execute(sql)
        finally:
            logger.debug("%s; -- %.3f s", sql, time.perf_counter() - start_time)

    @abstractmethod
    def _translate_errors(self, sql: str) -> AbstractContextManager[None]:
        """Return a context manager that re-raises the driver's exceptions as an `EngineError` for `sql`."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection, unless the caller supplied it."""

    # Executing statements

    @abstractmethod
    def fetch_all(self, sql: str) -> list[tuple[Any, ...]]:
        """Execute any statement to completion and return its rows, if it has any."""

    @abstractmethod
    def fetch_numpy(self, sql: str) -> list[NDArray[Any]]:
        """Execute a query and return one array per column. The result must contain no NULL."""

    @abstractmethod
    def fetch_df(self, sql: str) -> pd.DataFrame:
        """Execute a statement and return its result as a pandas DataFrame."""

    @abstractmethod
    def fetch_batches(self, query: str) -> Iterator[list[tuple[Any, ...]]]:
        """Yield the rows of `query` in lists of at most `FETCH_BATCH_SIZE`.

        No other statement may run until the iterator is exhausted or closed.
        """

    @abstractmethod
    def execute_in_transaction(self, statements: Sequence[str]) -> None:
        """Execute `statements` atomically. If the caller has an open transaction, they become part of it."""

    # Inspecting SQL and the catalog

    @abstractmethod
    def is_query(self, text: str) -> bool:
        """Return whether `text` is exactly one read-only statement that can be used as a subquery."""

    def check_query(self, text: str) -> None:
        """Raise `SqltreeError` unless `text` is exactly one read-only statement that can be used as a subquery."""
        if not self.is_query(text):
            raise SqltreeError(f"A source must be one SELECT, and {text[:80]!r} is not.")

    @abstractmethod
    def find_syntax_error(self, text: str) -> tuple[int, str] | None:
        """Return the character offset and message of a syntax error in `text`, or None if none is located."""

    @abstractmethod
    def describe_query(self, query: str) -> list[tuple[str, str]]:
        """Return the (name, type) of each column of `query` without reading rows.

        An error does not abort the caller's transaction.
        """

    def find_padded_columns(self, relation_sql: str) -> list[str]:
        """Return the names of the columns of `relation_sql` whose type, CHAR(n), pads values with spaces."""
        return []

    @abstractmethod
    def list_relations(self) -> list[RelationInfo]:
        """Return the user's tables and views, including temporary ones."""

    @abstractmethod
    def find_relation(self, parts: Sequence[str]) -> tuple[list[str], bool] | None:
        """Look up a table or view by `parts`, the components of its qualified name, such as ["schema", "table"].

        Return (name components, is_table), with the components in the letter case that works when quoted, or None if
        the relation does not exist.
        """

    def fetch_view_query(self, view: RelationInfo) -> str | None:
        """Return the query that defines `view`, or None if it is unavailable or calls a function that a user defined."""
        return None

    def allows_file_access(self) -> bool:
        """Return False if the connection's settings forbid statements to read or write local files."""
        return True

    # Data frames and temporary tables

    @abstractmethod
    def register(self, name: str, frame: object) -> None:
        """Make the data frame `frame` available to queries as the temporary relation `name`."""

    @abstractmethod
    def unregister(self, name: str) -> None:
        """Remove the temporary relation `name`, which exposes a registered data frame. Ignore database errors."""

    def can_rescan_frame(self, frame: object) -> bool:
        """Return whether the data frame `frame` should be queried in place instead of being copied to a temporary
        table.

        That requires repeated scans to return the same rows, and to be faster than making the copy.
        """
        return False

    def can_create_temp_tables(self) -> bool:
        """Return False if the connection may not create temporary tables, as on a standby server."""
        return True

    @abstractmethod
    def create_temp_table(self, name: str, query: str) -> int:
        """Store the result of `query` in the temporary table `name`, and return its row count."""

    def drop_temp_table(self, name: str) -> None:
        self.fetch_all(f"DROP TABLE IF EXISTS {name}")

    def try_drop_temp_table(self, name: str) -> None:
        """Drop the temporary table `name`, ignoring database errors.

        An aborted transaction or a lost connection removes the table anyway.
        """
        with suppress(EngineError):
            self.drop_temp_table(name)

    # Transactions and settings. Each context manager restores the previous settings on exit.

    def open_operation_scope(self) -> AbstractContextManager[None]:
        """Return a context manager that prepares the connection for one API call, such as a fit or a prediction.

        A subclass may open a transaction, and apply settings that are also safe for the user's own queries. By
        default it does nothing.
        """
        return nullcontext()

    def apply_training_settings(self) -> AbstractContextManager[None]:
        """Return a context manager that tunes the database's query planner for sqltree's training queries.

        The settings can slow down other queries. Enter it inside `open_operation_scope`, once the user's source query
        has run.
        """
        return nullcontext()

    def apply_aggregation_settings(self, row_count: int) -> AbstractContextManager[None]:
        """Return a context manager with settings for fast GROUP BY queries on a table of `row_count` rows."""
        return nullcontext()

    def open_snapshot(self) -> AbstractContextManager[bool]:
        """Return a context manager in which writes by other connections are invisible, if the engine allows.

        Its value is whether it may see later writes than an earlier snapshot of the same operation did.
        """
        return nullcontext(False)

    def hold_lock(self, key: str) -> AbstractContextManager[bool]:
        """Return a context manager that excludes other connections which ask for `key`, until this one commits.

        Its value is False if the database has no such locks. If it is True, earlier reads may be out of date.
        """
        return nullcontext(False)

    def has_repeatable_reads(self) -> bool:
        """Return whether repeated scans of a table see the same rows. If not, training must copy the table first."""
        return True

    @contextmanager
    def _open_transaction(self, begin_statement: str) -> Iterator[None]:
        """Execute `begin_statement`, then commit at the end of the `with` block, or roll back on an exception."""
        try:
            self.fetch_all(begin_statement)
            yield
            self.fetch_all("COMMIT")
        except BaseException:
            with suppress(EngineError):
                self.fetch_all("ROLLBACK")
            raise


class EmbeddedEngine(Engine):
    """An engine that runs inside this process, and whose SQL can therefore read and write local files."""

    @abstractmethod
    def open_side_connection(self) -> AbstractContextManager[EmbeddedEngine]:
        """Return a context manager for a second connection, whose errors cannot abort the caller's transaction."""


class ServerEngine(Engine):
    """An engine whose database runs in another process, so that data frames must be uploaded to it."""

    def is_query(self, text: str) -> bool:
        try:
            tokens = self.dialect.tokenize_sql(text)
        except SqlglotError as error:
            raise EngineError(f"Cannot read the statement: {error}", text) from error
        while tokens and tokens[-1].token_type is TokenType.SEMICOLON:
            tokens.pop()
        return (
            bool(tokens)
            and tokens[0].text.lower() in _QUERY_START_WORDS
            and all(token.token_type is not TokenType.SEMICOLON for token in tokens)
            and not contains_write(tokens)
        )

    def find_syntax_error(self, text: str) -> tuple[int, str] | None:
        return None  # the server's own error message shows the position

    def register(self, name: str, frame: object) -> None:
        with _open_frame_relation(name, frame) as relation:
            self._upload_relation(name, relation)

    def unregister(self, name: str) -> None:
        self.try_drop_temp_table(name)

    @abstractmethod
    def _upload_relation(self, name: str, relation: duckdb.DuckDBPyRelation) -> None:
        """Copy the rows of the in-process DuckDB `relation` to a new temporary table `name` on the server."""

    @contextmanager
    def _override_settings(self, settings: Mapping[str, str]) -> Iterator[None]:
        """Apply `settings` inside the `with` block, and restore the previous values afterwards."""
        previous_settings = dict(zip(settings, self._read_settings(settings), strict=True))
        try:
            self._write_settings(settings)
            yield
        finally:
            with suppress(EngineError):
                self._write_settings(previous_settings)

    @abstractmethod
    def _read_settings(self, names: Iterable[str]) -> Sequence[str | None]:
        """Return the current value of each setting in `names`, or None for one that is unset."""

    @abstractmethod
    def _write_settings(self, settings: Mapping[str, str | None]) -> None: ...


@contextmanager
def _open_frame_relation(view_name: str, frame: object) -> Iterator[duckdb.DuckDBPyRelation]:
    """Yield the data frame `frame` as an in-process DuckDB relation, so that its columns get the same types on every
    engine.

    The frame is registered as `view_name`. A column whose type a server lacks is cast by `_UPLOAD_TYPES`.
    """
    with duckdb.connect() as connection:
        try:
            connection.register(view_name, frame)
            relation = connection.sql(f"SELECT * FROM {view_name}")
            column_expressions = (
                f"CAST(#{column_position} AS {_UPLOAD_TYPES[column_type.id]})"
                if column_type.id in _UPLOAD_TYPES
                else f"#{column_position}"
                for column_position, column_type in enumerate(relation.types, 1)
            )
            yield relation.select(
                *(
                    duckdb.SQLExpression(column_sql).alias(column_name)
                    for column_sql, column_name in zip(column_expressions, relation.columns, strict=True)
                )
            )
        except duckdb.Error as error:
            raise EngineError(str(error), view_name) from error
