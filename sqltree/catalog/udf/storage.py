"""The tables of a large model, stored in the catalog's schema for its SQL functions to read.

Each class is a `TableStorage` that collects, in `statements`, the DDL of whatever a scoring plan asks for.
"""

from sqltree.catalog.schema import CATALOG_SCHEMA
from sqltree.compile.tables.storage import InlineStorage, ModelTable
from sqltree.sql.dialects import EngineDialect

# A smaller table stays in the function's text, so that a wide model needs few tables.
_MAX_INLINE_VALUES = 200


class RelationStorage(InlineStorage):
    """Stores each relation as a table whose name starts with `object_prefix`."""

    def __init__(self, object_prefix: str) -> None:
        self._object_prefix = object_prefix
        self._statement_by_table: dict[str, str] = {}

    @property
    def statements(self) -> list[str]:
        return list(self._statement_by_table.values())

    def build_relation(self, table: ModelTable, dialect: EngineDialect) -> str:
        inline_sql = super().build_relation(table, dialect)
        if sum(len(values) for _, values in table.columns.values()) <= _MAX_INLINE_VALUES:
            return inline_sql
        table_name = f"{CATALOG_SCHEMA}.{self._object_prefix}_{table.name}"
        self._statement_by_table[table_name] = (
            f"CREATE TABLE {table_name} AS SELECT * FROM {inline_sql} AS model_rows"
        )
        return dialect.build_lookup_relation(table_name, list(table.columns))


class PostgresArrayStorage(InlineStorage):
    """Stores each array as an IMMUTABLE function whose name starts with `object_prefix`.

    A session parses the array once, and the planner treats it as a constant. Unlike the rows of a table, a function
    is also visible to a query whose snapshot is older than the activation.
    """

    def __init__(self, object_prefix: str) -> None:
        self._object_prefix = object_prefix
        self._call_by_array: dict[tuple[str, str], str] = {}  # by table name and column name
        self.statements: list[str] = []

    def build_array(self, table: ModelTable, column_name: str, dialect: EngineDialect) -> str:
        array_key = (table.name, column_name)
        if array_key not in self._call_by_array:
            call_sql = f"{CATALOG_SCHEMA}.{self._object_prefix}_array_{len(self.statements)}()"
            sql_type, _ = table.columns[column_name]
            body = f"BEGIN RETURN {super().build_array(table, column_name, dialect)}; END"
            self._call_by_array[array_key] = call_sql
            self.statements.append(
                f"CREATE FUNCTION {call_sql} RETURNS {dialect.get_type_name(sql_type)}[] "
                f"LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS {dialect.quote_string(body)}"
            )
        return self._call_by_array[array_key]
