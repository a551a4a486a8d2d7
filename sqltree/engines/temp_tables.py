"""Temporary tables that are dropped when the operation that created them ends."""

from contextlib import ExitStack
from itertools import count
from operator import methodcaller
from secrets import token_hex
from typing import Self

from sqltree.engines.base import Engine

_MAX_CONSTANT_TABLES = 64


def make_unique_name(suffix: str) -> str:
    """Return an identifier of the form `sqltree_<random hex>_<suffix>`."""
    return f"sqltree_{token_hex(4)}_{suffix}"


class TempTableScope:
    """A context manager that creates temporary tables for one operation, such as a fit.

    On exit it drops those tables and restores the engine's settings.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._name_prefix = make_unique_name("")
        self._table_counter = count()
        self._table_names: list[str] = []
        self._constant_tables: dict[str, str] = {}  # by the subquery that they store
        self._exit_stack = ExitStack()

    def create_table(self, purpose: str, query: str) -> tuple[str, int]:
        """Store the result of `query` in a new temporary table, and return the table's name and row count.

        `purpose`, such as "folds", becomes part of the generated name.
        """
        table_name = f"{self._name_prefix}{purpose}_{next(self._table_counter)}"
        # Before the statement, since Ctrl-C can arrive just after it completes.
        self._table_names.append(table_name)
        return table_name, self.engine.create_temp_table(table_name, query)

    def cache_query(self, purpose: str, query: str) -> tuple[str, int]:
        """Return an unaliased relation with the result of `query`, and its row count.

        It is a temporary table if the connection may create one, and otherwise a subquery that each use runs again.
        """
        if self.engine.can_create_temp_tables():
            return self.create_table(purpose, query)
        relation_sql = f"(\n{query}\n)"
        [(row_count,)] = self.engine.fetch_all(f"SELECT count(*) FROM {relation_sql} AS {purpose}")
        return relation_sql, row_count

    def cache_constant_table(self, purpose: str, subquery: str) -> str:
        """Return a relation with the few constant rows of the parenthesized `subquery`, which many statements read.

        Each distinct subquery is stored once: a table is faster to plan, and has statistics.
        """
        if subquery not in self._constant_tables and len(self._constant_tables) < _MAX_CONSTANT_TABLES:
            query = f"SELECT * FROM {subquery} AS {purpose}"
            self._constant_tables[subquery], _ = self.create_table(purpose, query)
        return self._constant_tables.get(subquery, subquery)

    def drop_table(self, name: str) -> None:
        """Drop the table `name` if this scope created it. Ignore any other name."""
        if name in self._table_names:
            self.engine.drop_temp_table(name)
            self._table_names.remove(name)

    def transfer_tables(self, owner: object) -> None:
        """Keep this scope's tables after it exits, until the first API call after `owner` is garbage-collected."""
        while self._table_names:
            self.engine.guard.release_after(
                owner, methodcaller("try_drop_temp_table", self._table_names.pop())
            )

    def apply_training_settings(self) -> None:
        """Tune the database's query planner for sqltree's training queries, until this `TempTableScope` exits.

        The settings can slow down other queries, so the user's source query must run before this call.
        """
        self._exit_stack.enter_context(self.engine.apply_training_settings())

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(self.engine.open_operation_scope())
        return self

    def __exit__(self, *exc_info: object) -> None:
        # An ExitStack runs the remaining callbacks even if Ctrl-C interrupts one of them.
        with self._exit_stack, ExitStack() as drop_stack:
            while self._table_names:
                drop_stack.callback(self.engine.try_drop_temp_table, self._table_names.pop())
