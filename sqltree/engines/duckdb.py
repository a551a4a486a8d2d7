"""The engine for DuckDB 2."""

import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, Self

import duckdb
import numpy as np
from numpy.typing import NDArray
from sqlglot import TokenType
lazy import pandas as pd
lazy import pyarrow as pa

from sqltree.engines.base import FETCH_BATCH_SIZE, EmbeddedEngine, RelationInfo
from sqltree.errors import EngineError, SqltreeError
from sqltree.sql.dialects.duckdb import DUCKDB

# DuckDB 1.5 cannot open a file in the storage format that 2.0 writes by default.
_STORAGE_VERSION = "v1.5.0"
_RESCAN_MIN_ROWS_PER_COLUMN = 5000  # with fewer, binding a data frame for each scan is slower than one copy
_REMEDIES_BY_ERROR_PATTERN = {
    "No space left|File too large|max_temp_directory_size|Disk quota": (
        "The disk is full. Free some space, or point the setting temp_directory at a disk that has more."
    ),
    "Out of Memory": "Raise the setting memory_limit, lower the setting threads, or use fewer columns.",
    "Could not set lock": (
        "The database is open in another process. Close it there, or open it read-only in both."
    ),
}


class DuckDBEngine(EmbeddedEngine):
    """Executes statements on a DuckDB connection. `close` closes it only if `owns_connection`."""

    dialect = DUCKDB

    def __init__(self, connection: duckdb.DuckDBPyConnection, owns_connection: bool = False) -> None:
        super().__init__()
        self.connection = connection
        self._owns_connection = owns_connection
        self._executor = ThreadPoolExecutor(1)

    @classmethod
    def open_database(cls, path: str, read_only: bool) -> Self:
        """Connect to the database file `path`, or to ":memory:". A missing file is created unless `read_only`."""
        try:
            if not (read_only or path.startswith(":memory:") or os.path.exists(os.path.expanduser(path))):
                # A separate connection creates the file: other connections in this process can share a
                # database only if they have the same configuration.
                duckdb.connect(path, config={"storage_compatibility_version": _STORAGE_VERSION}).close()
            connection = duckdb.connect(path, read_only=read_only)
        except duckdb.Error as error:
            raise SqltreeError(f"Cannot open the database {path!r}: {_format_error(error)}") from None
        _disable_progress_bar(connection)
        return cls(connection, owns_connection=True)

    @contextmanager
    def open_side_connection(self) -> Iterator[DuckDBEngine]:
        with self._translate_errors(""):
            cursor = self.connection.cursor()
        with cursor:
            _disable_progress_bar(cursor)
            side_engine = DuckDBEngine(cursor)
            side_engine._traces = self._traces
            yield side_engine

    def close(self) -> None:
        if self._owns_connection:
            self.connection.close()

    def _run_statement[T](self, sql: str, execute: Callable[[str], T]) -> T:
        """Return `execute(sql)`, called in a worker thread so that the main thread receives Ctrl-C immediately.

        DuckDB 2.0 checks for signals only between tasks, and one task can be an entire table scan.
        """

        def execute_in_worker(statement: str) -> T:
            statement_future = self._executor.submit(execute, statement)
            try:
                return statement_future.result()
            finally:
                # An interrupt aborts the caller's transaction, so the statement first gets 0.1 s to finish.
                while not statement_future.done() and not wait([statement_future], timeout=0.1).done:
                    self.connection.interrupt()

        main_thread = threading.main_thread()
        # After the main thread has ended, as in an atexit handler, an executor accepts no work.
        uses_worker = threading.current_thread() is main_thread and main_thread.is_alive()
        return super()._run_statement(sql, execute_in_worker if uses_worker else execute)

    @contextmanager
    def _translate_errors(self, sql: str) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            raise EngineError(_format_error(error), sql) from None  # the cause quotes the statement
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # how DuckDB reports Ctrl-C
                raise KeyboardInterrupt from None
            raise

    # Executing statements

    def fetch_all(self, sql: str) -> list[tuple[Any, ...]]:
        return self._run_statement(sql, lambda statement: self.connection.execute(statement).fetchall())

    def fetch_numpy(self, sql: str) -> list[NDArray[Any]]:
        arrays_by_column = self._run_statement(
            sql, lambda statement: self.connection.execute(statement).fetchnumpy()
        )
        return [np.asarray(column_values) for column_values in arrays_by_column.values()]

    def fetch_df(self, sql: str) -> pd.DataFrame:
        return self._run_statement(sql, lambda statement: self.connection.execute(statement).df())

    def fetch_batches(self, query: str) -> Iterator[list[tuple[Any, ...]]]:
        cursor = self._run_statement(query, self.connection.execute)
        try:
            with self._translate_errors(query):
                while row_batch := cursor.fetchmany(FETCH_BATCH_SIZE):
                    yield row_batch
        except GeneratorExit:
            self.connection.execute("SELECT 1").fetchall()  # a partly fetched result blocks the connection
            raise

    def execute_in_transaction(self, statements: Sequence[str]) -> None:
        with self.open_atomic_block():
            for statement in statements:
                self.fetch_all(statement)

    @contextmanager
    def open_atomic_block(self) -> Iterator[None]:
        """Commit all the statements of the `with` block or none, as part of the caller's transaction if one is open."""
        if not self._is_in_transaction():
            with self._open_transaction("BEGIN"):
                yield
            return
        try:
            yield
        except BaseException:
            # DuckDB has no savepoints. Only aborting the caller's transaction prevents a partial commit.
            with suppress(EngineError):
                self.fetch_all("SELECT error('a change was interrupted')")
            raise

    # Inspecting SQL and the catalog

    def is_query(self, text: str) -> bool:
        with self._translate_errors(text):
            statement_types = [statement.type for statement in self.connection.extract_statements(text)]
        return statement_types == [duckdb.StatementType.SELECT]

    def find_syntax_error(self, text: str) -> tuple[int, str] | None:
        with duckdb.connect(config={"errors_as_json": True}) as connection:
            try:
                # DuckDB reports byte offsets, which equal character offsets only in ASCII.
                connection.extract_statements(re.sub(r"[^\x01-\x7f]", "x", text))
            except duckdb.Error as error:
                json_match = re.search(r"\{.*\}", str(error), re.DOTALL)
                error_details = json.loads(json_match[0], strict=False) if json_match else {}
                if "position" in error_details and error_details["exception_type"] == "Parser":
                    return int(error_details["position"]), error_details["exception_message"]
        return None

    def describe_query(self, query: str) -> list[tuple[str, str]]:
        with self._translate_errors(query):
            relation = self.connection.sql(query)
            return list(zip(relation.columns, map(str, relation.types), strict=True))

    def list_relations(self) -> list[RelationInfo]:
        catalog_rows = self.fetch_all(
            "SELECT database_name, schema_name, table_name, true FROM duckdb_tables() UNION ALL "
            "SELECT database_name, schema_name, view_name, false FROM duckdb_views() WHERE NOT internal"
        )
        return [RelationInfo(*catalog_row) for catalog_row in catalog_rows]

    def find_relation(self, parts: Sequence[str]) -> tuple[list[str], bool] | None:
        matching_relations = [
            relation for relation in self.list_relations() if relation.name.lower() == parts[-1].lower()
        ]
        return (
            (list(parts), all(relation.is_table for relation in matching_relations))
            if matching_relations
            else None
        )

    def fetch_view_query(self, view: RelationInfo) -> str | None:
        name_sql = ", ".join(map(self.dialect.quote_string, view[:3]))
        for (statement,) in self.fetch_all(
            f"SELECT sql FROM duckdb_views() WHERE (database_name, schema_name, view_name) = ({name_sql}) "
            "AND NOT EXISTS (FROM duckdb_functions() WHERE NOT internal AND contains(lower(sql), lower(function_name)))"
        ):
            for token in self.dialect.tokenize_sql(statement):
                if token.token_type is TokenType.ALIAS:
                    return str(statement[token.end + 1 :].removesuffix(";"))
        return None

    def list_referenced_tables(self, query: str) -> set[str]:
        """Return the names of the tables in `query` and in its views and macros, qualified as they are written."""
        with self._translate_errors(query):
            return self.connection.get_table_names(query, qualified=True)

    def is_configuration_locked(self) -> bool:
        """Return whether the setting lock_configuration forbids changing other settings."""
        return self.fetch_all("SELECT current_setting('lock_configuration')") == [(True,)]

    def allows_file_access(self) -> bool:
        return self.fetch_all("SELECT current_setting('enable_external_access')") == [(True,)]

    # Data frames and temporary tables

    def register(self, name: str, frame: object) -> None:
        with self._translate_errors(name):
            self.connection.register(name, frame)

    def unregister(self, name: str) -> None:
        with suppress(duckdb.Error):  # the connection may be closed, or its transaction aborted
            self.connection.unregister(name)

    def can_rescan_frame(self, frame: object) -> bool:
        return isinstance(frame, pa.Table) and frame.num_rows > _RESCAN_MIN_ROWS_PER_COLUMN * max(
            frame.num_columns, 20
        )

    def create_temp_table(self, name: str, query: str) -> int:
        [(row_count,)] = self.fetch_all(f"CREATE TEMPORARY TABLE {name} AS\n{query}")
        return int(row_count)

    # Transactions and settings

    def _is_in_transaction(self) -> bool:
        """Return whether a transaction is open, by testing whether two consecutive statements have the same
        transaction id.
        """
        with self._translate_errors(""):
            first_txid, second_txid = (
                self.connection.execute("SELECT txid_current()").fetchall() for _ in range(2)
            )
        return first_txid == second_txid

    @contextmanager
    def open_snapshot(self) -> Iterator[bool]:
        if self._is_in_transaction():
            yield False
            return
        with self._open_transaction("BEGIN"):
            yield True

    @contextmanager
    def apply_aggregation_settings(self, row_count: int) -> Iterator[None]:
        # A perfect hash table is an array indexed by the group key. It is the fastest GROUP BY as long as the
        # array is small relative to the table.
        [(previous_perfect_hash_key_bits,)] = self.fetch_all("SELECT current_setting('perfect_ht_threshold')")
        perfect_hash_key_bits = min(row_count.bit_length() - 2, 20)
        if perfect_hash_key_bits <= previous_perfect_hash_key_bits or self.is_configuration_locked():
            yield
            return
        try:
            self.fetch_all(f"SET perfect_ht_threshold = {perfect_hash_key_bits}")
            yield
        finally:
            with suppress(EngineError):
                self.fetch_all(f"SET perfect_ht_threshold = {previous_perfect_hash_key_bits}")


def _disable_progress_bar(connection: duckdb.DuckDBPyConnection) -> None:
    """Stop `connection` from printing progress to stdout, unless the setting lock_configuration forbids the change."""
    with suppress(duckdb.InvalidInputException):
        connection.execute("SET enable_progress_bar = false").fetchall()


def _format_error(error: duckdb.Error) -> str:
    """Return DuckDB's message without its excerpt of the statement, followed by a remedy if one is known."""
    message = str(error).split("\n\nLINE ")[0]
    for error_pattern, remedy_text in _REMEDIES_BY_ERROR_PATTERN.items():
        if re.search(error_pattern, message):
            return f"{message.splitlines()[0].rstrip('.')}. {remedy_text}"
    return message
