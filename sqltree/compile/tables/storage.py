"""A model's tables, and where a scoring query finds them."""

from dataclasses import dataclass
from typing import Protocol

from sqltree.compile.tables.caching import cache_per_object
from sqltree.sql.dialects import EngineDialect, InlineColumns


@dataclass(frozen=True, eq=False)
class ModelTable:
    """Named, typed columns of equal length, without NULL. `name` is unique among the tables of one scoring plan."""

    name: str
    columns: InlineColumns


class TableStorage(Protocol):
    """Gives the SQL that reads a model's table. A plan calls it for each table while the plan is built."""

    def build_array(self, table: ModelTable, column_name: str, dialect: EngineDialect) -> str:
        """Return SQL for one column of `table` as an array in row order, which a query evaluates only once."""

    def build_relation(self, table: ModelTable, dialect: EngineDialect) -> str:
        """Return a table name or a parenthesized query with the rows of `table`."""


class InlineStorage:
    """Writes tables into the query as string literals, so that it is self-contained and needs no write access."""

    def build_array(self, table: ModelTable, column_name: str, dialect: EngineDialect) -> str:
        return _format_array(table, column_name, dialect)

    def build_relation(self, table: ModelTable, dialect: EngineDialect) -> str:
        return _format_relation(table, dialect)


@cache_per_object
def _format_array(table: ModelTable, column_name: str, dialect: EngineDialect) -> str:
    return dialect.build_constant_array(*table.columns[column_name])


@cache_per_object
def _format_relation(table: ModelTable, dialect: EngineDialect) -> str:
    return dialect.build_inline_table(table.columns)


INLINE_STORAGE = InlineStorage()
