"""The engine for PostgreSQL, using psycopg 3."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

import duckdb
import psycopg
from numpy.typing import NDArray
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
lazy import pandas as pd

from sqltree.engines.base import FETCH_BATCH_SIZE, RelationInfo, ServerEngine
from sqltree.engines.postgres_adapters import LOADERS, convert_column_type, convert_to_numpy
from sqltree.engines.postgres_connection import (
    cancel_on_interrupt,
    open_connection,
    open_savepoint,
    translate_errors,
)
from sqltree.engines.postgres_tables import GENERATED_NAME_PATTERN, PooledTempTables, TempTables
from sqltree.errors import EngineError
from sqltree.sql.dialects.postgres import POSTGRES

_MIN_ROWS_FOR_PARALLEL_SCAN = 200_000
# The output formats that psycopg can parse. "ISO" leaves the order of day and month in input as it was.
_FORMAT_SETTINGS = {"client_encoding": "UTF8", "DateStyle": "ISO", "IntervalStyle": "postgres"}
_OPERATION_SETTINGS = {
    **_FORMAT_SETTINGS,
    "extra_float_digits": "3",
    "jit": "off",  # compiling a tree's CASE takes far longer than evaluating it
    "enable_memoize": "off",  # its cache key has a column for each comparison in a CASE, and at most 1,664
}
_TRAINING_PLANNER_SETTINGS = {
    "enable_nestloop": "off",  # every join is a lookup in a small table that has no statistics
    "enable_mergejoin": "off",
    "enable_sort": "off",
    "parallel_tuple_cost": "0.01",
    "join_collapse_limit": "1",
    "work_mem": "64MB",
}
_LEADING_COMMENTS = r"(?is)(\s|--[^\n]*|/\*.*?\*/)*+"
_SESSION_CONTROL_PATTERN = re.compile(
    rf"{_LEADING_COMMENTS}(begin|start|commit|end|rollback|abort|savepoint|release|prepare|set|reset)\b"
)
_QUERY_PATTERN = re.compile(rf"{_LEADING_COMMENTS}(\(|(select|with|values|table)\b)")

_BPCHAR_TYPE_OID = 1042  # the type CHAR(n)


class CursorResult(NamedTuple):
    """The fully fetched result of one statement."""

    columns: list[psycopg.Column]
    rows: list[tuple[Any, ...]]
    row_count: int  # rows returned or written


class PostgresEngine(ServerEngine):
    """Executes statements on a psycopg connection. `close` closes it only if `owns_connection`.

    With `read_only`, every write is refused except to sqltree's own temporary tables. No setting outlasts a
    transaction, since a connection pooler would pass it on to other clients.
    """

    dialect = POSTGRES

    def __init__(
        self, connection: psycopg.Connection[Any], owns_connection: bool = False, read_only: bool = False
    ) -> None:
        super().__init__()
        self.connection = connection
        self.read_only = read_only
        self._owns_connection = owns_connection
        self._in_scope = False  # true inside `_open_scope`
        self._in_own_transaction = False  # true if that scope began the transaction
        # A role for reading often has default_transaction_read_only, which would forbid temporary tables.
        self._overrides_access_mode = read_only and not self._fetch_value("pg_is_in_recovery()")

    @classmethod
    def open_database(cls, url: str, read_only: bool) -> Self:
        """Return an engine connected to the postgresql:// `url`."""
        return cls(open_connection(url), owns_connection=True, read_only=read_only)

    def close(self) -> None:
        if self._owns_connection:
            self.connection.close()

    def _translate_errors(self, sql: str) -> AbstractContextManager[None]:
        return translate_errors(self.connection, sql)

    # Executing statements

    @contextmanager
    def _open_cursor(self, sql: str, may_write: bool = False) -> Iterator[psycopg.Cursor[tuple[Any, ...]]]:
        """Yield a cursor on which the caller executes `sql`, in a savepoint if a transaction is open.

        `may_write` marks a statement on sqltree's temporary tables, which `read_only` does not restrict.
        """
        needs_savepoint = not (
            self._is_autocommitting()
            or _SESSION_CONTROL_PATTERN.match(sql)
            or (self._in_own_transaction and may_write)
        )
        with (
            psycopg.Cursor(self.connection, row_factory=tuple_row) as cursor,
            open_savepoint(self.connection, self.read_only and not may_write)
            if needs_savepoint
            else nullcontext(),
            cancel_on_interrupt(self.connection),
        ):
            for type_name, loader in LOADERS.items():
                cursor.adapters.register_loader(type_name, loader)
            yield cursor

    def execute_statement(self, sql: str, may_write: bool = False) -> CursorResult:
        """Execute `sql` in the current scope, if any, and return its result. See `_open_cursor` for `may_write`."""

        def fetch_result(statement: str) -> CursorResult:
            with self._open_cursor(statement, may_write) as cursor:
                cursor.execute(statement, prepare=False)
                result_columns = cursor.description
                return CursorResult(
                    result_columns or [], cursor.fetchall() if result_columns else [], cursor.rowcount
                )

        return self._run_statement(sql, fetch_result)

    def _fetch_value(self, expression_sql: str) -> Any:
        """Return the value of `expression_sql`, as sqltree's statements on temporary tables would see it."""
        return self.execute_statement(f"SELECT {expression_sql}", may_write=True).rows[0][0]

    @contextmanager
    def _prepare_statement(self, sql: str) -> Iterator[None]:
        """Open an operation scope for the statement `sql` if it needs one, and create the tables that it reads."""
        reads_temp_table = GENERATED_NAME_PATTERN.search(sql)
        if _SESSION_CONTROL_PATTERN.match(sql) or not (
            self.read_only or reads_temp_table or (_QUERY_PATTERN.match(sql) and self._has_other_formats())
        ):
            yield
            return
        with self.open_operation_scope():
            self._temp_tables.restore_tables(sql)
            yield

    def _has_other_formats(self) -> bool:
        """Return whether the session's output formats differ from `_FORMAT_SETTINGS`."""
        with self._translate_errors("SHOW"):
            return not all(
                (self.connection.info.parameter_status(setting_name) or "").split(",")[0] == setting_value
                for setting_name, setting_value in _FORMAT_SETTINGS.items()
            )

    def _fetch_result(self, sql: str) -> CursorResult:
        with self._prepare_statement(sql):
            return self.execute_statement(sql)

    def fetch_all(self, sql: str) -> list[tuple[Any, ...]]:
        return self._fetch_result(sql).rows

    def fetch_numpy(self, sql: str) -> list[NDArray[Any]]:
        cursor_result = self._fetch_result(sql)
        values_by_column = (
            zip(*cursor_result.rows, strict=True) if cursor_result.rows else [()] * len(cursor_result.columns)
        )
        return [convert_to_numpy(column_values) for column_values in values_by_column]

    def fetch_df(self, sql: str) -> pd.DataFrame:
        cursor_result = self._fetch_result(sql)
        column_names = [column.name for column in cursor_result.columns]
        return pd.DataFrame.from_records(cursor_result.rows, columns=column_names, coerce_float=True)

    def fetch_batches(self, query: str) -> Iterator[list[tuple[Any, ...]]]:
        with (
            self._prepare_statement(query),
            self._translate_errors(query),
            self._open_cursor(query) as cursor,
        ):
            row_stream = self._run_statement(query, cursor.stream)
            try:
                while row_batch := list(islice(row_stream, FETCH_BATCH_SIZE)):
                    yield row_batch
            finally:
                row_stream.close()  # type: ignore[attr-defined]

    def execute_in_transaction(self, statements: Sequence[str]) -> None:
        # The scope's first statement begins the caller's transaction, if any, so that only the caller commits.
        with self.open_operation_scope(), self._translate_errors("COMMIT"):
            self._temp_tables.restore_tables("\n".join(statements))
            with self.connection.transaction():
                for statement in statements:
                    self.fetch_all(statement)

    # Inspecting SQL and the catalog

    def describe_query(self, query: str) -> list[tuple[str, str]]:
        result_columns = self._fetch_result(f"SELECT * FROM (\n{query}\n) AS described LIMIT 0").columns
        type_oids = ", ".join(str(column.type_code) for column in result_columns) or "0"
        type_rows = self.fetch_all(
            "SELECT oid, CASE WHEN typcategory = 'A' THEN format_type(oid, NULL) ELSE typname END, typcategory "
            f"FROM pg_catalog.pg_type WHERE oid IN ({type_oids})"
        )
        types_by_oid = {oid: (type_name, type_category) for oid, type_name, type_category in type_rows}
        return [
            (column.name, convert_column_type(column, *types_by_oid[column.type_code]))
            for column in result_columns
        ]

    def find_padded_columns(self, relation_sql: str) -> list[str]:
        result_columns = self._fetch_result(f"SELECT * FROM {relation_sql} AS source_rows LIMIT 0").columns
        return [column.name for column in result_columns if column.type_code == _BPCHAR_TYPE_OID]

    def list_relations(self) -> list[RelationInfo]:
        catalog_rows = self.fetch_all(
            "SELECT current_database(), nspname, relname, relkind IN ('r', 'p', 'm') FROM pg_catalog.pg_class "
            "JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace WHERE relkind IN ('r', 'p', 'm', 'v', 'f') "
            "AND nspname NOT IN ('pg_catalog', 'information_schema') AND NOT pg_is_other_temp_schema(n.oid)"
        )
        return [RelationInfo(*catalog_row) for catalog_row in catalog_rows]

    def find_relation(self, parts: Sequence[str]) -> tuple[list[str], bool] | None:
        for candidate_name_parts in (list(parts), [name_part.lower() for name_part in parts]):
            name_sql = self.dialect.quote_string(self.dialect.quote_qualified_name(candidate_name_parts))
            for (is_table,) in self.fetch_all(
                f"SELECT relkind IN ('r', 'p', 'm') FROM pg_catalog.pg_class WHERE oid = to_regclass({name_sql})"
            ):
                return candidate_name_parts, is_table
        return None

    # Data frames and temporary tables

    @cached_property
    def _temp_tables(self) -> TempTables:
        # A pooler gives its client a process id of its own making, to route cancel requests.
        is_pooled = self._fetch_value("pg_backend_pid()") != self.connection.info.backend_pid
        return PooledTempTables(self) if is_pooled else TempTables(self)

    def can_create_temp_tables(self) -> bool:
        with self.open_operation_scope():
            return bool(
                self._fetch_value(
                    "current_setting('transaction_read_only') = 'off' "
                    "AND has_database_privilege(current_database(), 'TEMPORARY')"
                )
            )

    def _upload_relation(self, name: str, relation: duckdb.DuckDBPyRelation) -> None:
        # PostgreSQL has no anonymous record type for a column.
        sql_types = [
            "JSON" if re.search(r"STRUCT\(|MAP\(", str(column_type)) else str(column_type)
            for column_type in relation.types
        ]
        null_select_list = ", ".join(
            f"{self.dialect.cast('NULL', sql_type)} AS {self.dialect.quote_identifier(column_name)}"
            for column_name, sql_type in zip(relation.columns, sql_types, strict=True)
        )
        # Without the package pytz, DuckDB can fetch a value with a time zone only as text.
        fetch_select_list = ", ".join(
            f"#{column_position}::{'VARCHAR' if 'ZONE' in sql_type else sql_type}"
            for column_position, sql_type in enumerate(sql_types, 1)
        )
        rows = relation.select(fetch_select_list).fetchall()
        with self.open_operation_scope():
            try:
                self._temp_tables.upload_table(name, f"SELECT {null_select_list} LIMIT 0", rows)
            except BaseException:
                self.try_drop_temp_table(name)
                raise

    def copy_rows(self, table: str, rows: Iterable[tuple[Any, ...]]) -> None:
        """Append `rows` to the temporary `table`."""

        def write_rows(statement: str) -> None:
            with (
                self._open_cursor(statement, may_write=True) as cursor,
                cursor.copy(statement) as copy_writer,
            ):
                for row in rows:
                    copy_writer.write_row(row)

        self._run_statement(f"COPY {table} FROM STDIN", write_rows)

    def create_temp_table(self, name: str, query: str) -> int:
        with self.open_operation_scope():
            self._temp_tables.restore_tables(query)
            return self._temp_tables.create_table(name, query)

    def drop_temp_table(self, name: str) -> None:
        with self.open_operation_scope():
            self._temp_tables.drop_table(name)

    # Transactions and settings

    def _is_autocommitting(self) -> bool:
        """Return whether the next statement would run in a transaction of its own."""
        return (
            self.connection.autocommit and self.connection.info.transaction_status is TransactionStatus.IDLE
        )

    @contextmanager
    def _open_scope(self, isolation_level: str) -> Iterator[None]:
        """Run the `with` block with `_OPERATION_SETTINGS`, in one transaction. A nested scope does nothing.

        Unless the caller manages the transaction, it is a new one with `isolation_level`. A connection pooler keeps
        the same server connection until it ends.
        """
        if self._in_scope:
            yield
            return
        access_mode_sql = " READ WRITE" if self._overrides_access_mode else ""
        begin_sql = f"BEGIN ISOLATION LEVEL {isolation_level}{access_mode_sql}"
        try:
            self._in_scope, self._in_own_transaction = True, self._is_autocommitting()
            with self._open_transaction(begin_sql) if self._in_own_transaction else nullcontext():
                with self._override_settings(_OPERATION_SETTINGS):
                    temp_tables = self._temp_tables
                    try:
                        yield
                    except BaseException:
                        with suppress(EngineError):
                            temp_tables.end_scope()
                        raise
                    has_changed_tables = temp_tables.end_scope()
                if self.read_only and self._in_own_transaction and not has_changed_tables:
                    self.fetch_all("ROLLBACK AND CHAIN")  # leaves an empty transaction to commit
        finally:
            self._in_scope = self._in_own_transaction = False

    def open_operation_scope(self) -> AbstractContextManager[None]:
        return self._open_scope("REPEATABLE READ")

    @contextmanager
    def hold_lock(self, key: str) -> Iterator[bool]:
        # Under READ COMMITTED, the block sees what the lock's previous holder committed.
        with self._open_scope("READ COMMITTED"):
            self.fetch_all(
                f"SELECT pg_advisory_xact_lock(hashtextextended({self.dialect.quote_string(key)}, 0))"
            )
            yield True

    def apply_training_settings(self) -> AbstractContextManager[None]:
        return self._override_settings(_TRAINING_PLANNER_SETTINGS)

    @contextmanager
    def apply_aggregation_settings(self, row_count: int) -> Iterator[None]:
        """Inside the `with` block, make `create_temp_table` create UNLOGGED instead of TEMPORARY tables if
        `row_count` is large.

        PostgreSQL's parallel workers cannot read temporary tables. The unlogged tables are created and dropped inside
        sqltree's own transaction, so other connections never see them, and they are rolled back if the connection is
        lost.
        """
        if (
            self._in_own_transaction
            and row_count >= _MIN_ROWS_FOR_PARALLEL_SCAN
            and self._fetch_value(
                "has_schema_privilege(current_schema(), 'CREATE') AND NOT starts_with(current_schema(), 'pg_')"
            )
        ):
            self._temp_tables.persistence = "UNLOGGED"
        try:
            yield
        finally:
            self._temp_tables.persistence = "TEMPORARY"

    def has_repeatable_reads(self) -> bool:
        return self.fetch_all("SHOW transaction_isolation") in ([("repeatable read",)], [("serializable",)])

    def _read_settings(self, names: Iterable[str]) -> Sequence[str]:
        select_list = ", ".join(f"current_setting('{setting_name}')" for setting_name in names)
        [values] = self.fetch_all(f"SELECT {select_list}")
        # With the client encoding SQL_ASCII, psycopg returns text as bytes.
        return [value.decode() if isinstance(value, bytes) else value for value in values]

    def _write_settings(self, settings: Mapping[str, str | None]) -> None:
        set_config_calls = (
            f"set_config('{setting_name}', '{setting_value}', true)"
            for setting_name, setting_value in settings.items()
        )
        self.fetch_all("SELECT " + ", ".join(set_config_calls))
