"""Export of a model as a SQL script, which creates the model's tables and then queries them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched

from sqltree.errors import SqltreeError
from sqltree.export.tables.query import TableExport
from sqltree.export.tables.table import ExportTable
from sqltree.model.model_data import ModelData
from sqltree.sql.dialects import Dialect

_MAX_INSERT_ROWS = 1000  # SQL Server's limit
_MAX_INSERT_VALUES = 20_000  # keeps a statement well within the 1 MB that BigQuery and Trino accept


@dataclass(frozen=True, repr=False)
class SqlScript:
    """A model as SQL. Run `statements` once to create its tables, and `query` to score. `str` gives both as a script."""

    statements: tuple[str, ...]
    query: str

    def __str__(self) -> str:
        return ";\n\n".join([*self.statements, self.query]) + ";"

    def __repr__(self) -> str:
        return f"<sqltree.SqlScript: {len(self.statements):,} statements and a query>"


def export_sql_script(
    model: ModelData,
    source: str,
    dialect: Dialect,
    probabilities: bool,
    interval: float | None,
    schema: str | None,
    check_limits: bool,
) -> SqlScript:
    """Return the script that creates the tables of `model` in `schema`, and scores the table or view `source`.

    `probabilities`, `interval` and `check_limits` are as in `TableExport.build_query`.
    """
    source_sql = _quote_dotted_name("source", source, dialect)
    schema_prefix = "" if schema is None else f"{_quote_dotted_name('schema', schema, dialect)}."
    table_export = TableExport(model, dialect)
    query = table_export.build_query(
        source_sql, lambda name: schema_prefix + name, probabilities, interval, check_limits
    )
    statements = (
        *_iter_table_statements(schema_prefix, name, table, dialect)
        for name, table in table_export.tables.items()
    )
    return SqlScript(tuple(statements), query)


def _quote_dotted_name(parameter: str, name: str, dialect: Dialect) -> str:
    """Quote each part of `name`, the value of `parameter`. Raise `SqltreeError` unless it is a plain dotted name."""
    if not isinstance(name, str) or not all(name.split(".")) or set(name) & set('"`[]()*'):
        raise SqltreeError(
            f"{parameter} must be a name without quotes, with dots between its parts, not {name!r}."
        )
    return dialect.quote_qualified_name(name.split("."))


def _iter_table_statements(
    schema_prefix: str, name: str, table: ExportTable, dialect: Dialect
) -> Iterator[str]:
    """Yield the statements that create `table` as `name` after `schema_prefix`, replacing an earlier copy."""
    table_sql = schema_prefix + name
    columns = (
        f"{column} {dialect.get_type_name(sql_type)}" for column, sql_type in table.column_types.items()
    )
    yield f"DROP TABLE IF EXISTS {table_sql}"
    yield f"CREATE TABLE {table_sql} ({', '.join(columns)}){dialect.table_engine_sql}"
    batch_size = min(_MAX_INSERT_ROWS, _MAX_INSERT_VALUES // len(table.column_types))
    for rows in batched(table.rows, batch_size, strict=False):
        yield f"INSERT INTO {table_sql} {dialect.build_constant_rows(table.column_types, rows)}"
    if table.index_columns and dialect.create_index_template:
        yield dialect.create_index_template.format(schema_prefix, name, ", ".join(table.index_columns))
