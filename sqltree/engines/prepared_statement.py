"""A query that the standard library's SQLite compiles once, and then runs with no session or table."""

import sqlite3
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from sqltree.errors import EngineError
from sqltree.sql.dialects.bound_row import BOUND_ROW_FUNCTIONS


class PreparedStatement:
    """A one-row SELECT in `BoundRowDialect` with named parameters. Calls from several threads are serialized."""

    def __init__(self, sql: str) -> None:
        self._sql = sql
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        for function_name, function in BOUND_ROW_FUNCTIONS.items():
            self._connection.create_function(function_name, 1, function, deterministic=True)

    def fetch_row(self, parameters: Mapping[str, object]) -> tuple[Any, ...]:
        """Return the query's row for `parameters`. The first call compiles it into the connection's statement cache."""
        try:
            with self._lock:
                [row] = self._connection.execute(self._sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise EngineError(f"SQLite cannot run the model: {error}. Use db.predict.", self._sql) from error
        return tuple(row)
