"""Creates the `Engine` for a path, URL or connection object. A driver is imported only when it is used."""

import os
import re
from weakref import WeakKeyDictionary

import duckdb

from sqltree.engines.base import EmbeddedEngine, Engine
from sqltree.engines.connection_guard import ConnectionGuard
from sqltree.engines.duckdb import DuckDBEngine
from sqltree.errors import SqltreeError
lazy from sqltree.engines.postgres import PostgresEngine
lazy from sqltree.engines.spark import SparkEngine

_SUPPORTED_DATABASES_HINT = (
    "Give a DuckDB file or connection, a postgresql:// URL, a psycopg 3 connection or a SparkSession."
)
# Sessions on the same connection share its lock and its queue of pending releases.
_guards_by_connection: WeakKeyDictionary[object, ConnectionGuard[Engine]] = WeakKeyDictionary()


def is_server_url(database: object) -> bool:
    """Return whether `database` is a server's URL or connection string. Never print one: it may hold a password."""
    return isinstance(database, str) and bool(
        re.match(r"\s*(postgres|jdbc:|sc:)[\w+]*:?//|.*\bpassword\s*=", database, re.IGNORECASE)
    )


def open_engine(database: object = None, read_only: bool = False) -> Engine:
    """Return an engine for `database`: None (in memory), a file path, a URL, a connection or a SparkSession."""
    if database is None or (isinstance(database, str | os.PathLike) and not is_server_url(database)):
        return DuckDBEngine.open_database(os.fspath(database or ":memory:"), read_only)
    if isinstance(database, str):
        return _open_postgres_engine(database, read_only)
    if read_only:
        raise SqltreeError("read_only needs a file or a URL. A connection of yours stays as you opened it.")
    engine = _wrap_connection(database)
    engine.guard = _guards_by_connection.setdefault(database, engine.guard)
    return engine


def _wrap_connection(database: object) -> Engine:
    """Return an engine for `database`, a connection or SparkSession that the caller opened."""
    if isinstance(database, duckdb.DuckDBPyConnection):
        return DuckDBEngine(database)
    # Classes are compared by package and name, since isinstance would import the optional drivers.
    package_and_class_names = {
        (cls.__module__.partition(".")[0], cls.__name__) for cls in type(database).__mro__
    }
    if ("psycopg", "Connection") in package_and_class_names:
        return PostgresEngine(database)  # type: ignore[arg-type]
    if ("pyspark", "SparkSession") in package_and_class_names:
        return SparkEngine(database)  # type: ignore[arg-type]
    raise SqltreeError(f"Cannot connect to a {type(database).__name__}. {_SUPPORTED_DATABASES_HINT}")


def open_in_memory_engine() -> EmbeddedEngine:
    """Return an engine on a new, private in-memory database. The caller must close it."""
    return DuckDBEngine.open_database(":memory:", read_only=False)


def _open_postgres_engine(url: str, read_only: bool) -> Engine:
    if not url.startswith(("postgresql://", "postgres://")):
        raise SqltreeError(f"Cannot connect to this kind of address. {_SUPPORTED_DATABASES_HINT}")
    try:
        engine_class = PostgresEngine  # triggers the lazy import
    except ImportError as error:
        raise SqltreeError(
            "PostgreSQL needs psycopg 3. Install sqltree with its extra `postgres`."
        ) from error
    return engine_class.open_database(url, read_only)
