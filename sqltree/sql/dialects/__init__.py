"""One `Dialect` object per supported database, and lookup by name."""

from sqltree.errors import make_not_found_error
from sqltree.sql.dialects.base import Dialect
from sqltree.sql.dialects.duckdb import DUCKDB
from sqltree.sql.dialects.engine_dialect import (
    ColumnExpressions,
    ColumnValues,
    EngineDialect,
    InlineColumns,
    format_select_list,
)
from sqltree.sql.dialects.export_only import EXPORT_ONLY_DIALECTS
from sqltree.sql.dialects.postgres import POSTGRES
from sqltree.sql.dialects.spark import SPARK

__all__ = [
    "DEFAULT_DIALECT_NAME",
    "DIALECTS",
    "EMBEDDED_DIALECT",
    "ColumnExpressions",
    "ColumnValues",
    "Dialect",
    "EngineDialect",
    "InlineColumns",
    "format_select_list",
    "get_dialect",
]

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (DUCKDB, POSTGRES, SPARK, *EXPORT_ONLY_DIALECTS)
}
DEFAULT_DIALECT_NAME = DUCKDB.name
EMBEDDED_DIALECT: EngineDialect = DUCKDB  # the dialect of the in-process engine, which reads and writes files

_NAME_ALIASES = {"postgresql": "postgres", "tsql": "sqlserver", "mssql": "sqlserver"}


def get_dialect(name: str) -> Dialect:
    """Return the dialect called `name`, ignoring case. Raise `SqltreeError` if there is none."""
    lowercase_name = str(name).lower()
    if dialect := DIALECTS.get(_NAME_ALIASES.get(lowercase_name, lowercase_name)):
        return dialect
    raise make_not_found_error("dialect", name, DIALECTS)
