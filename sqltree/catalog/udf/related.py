"""What the SQL functions of DuckDB and PostgreSQL share for a model that reads related tables.

Only its table function scores. The scalar functions exist too, so that activating a version keeps their names, and
raise an error that names the table function.
"""

from collections.abc import Mapping

from sqltree.catalog.udf.base import TABLE_FUNCTION_SUFFIX, TargetFunctions
from sqltree.compile.related.query import plan_related_join
from sqltree.model.model_data import ModelData
from sqltree.sql.dialects import EngineDialect


def build_scalar_error(functions: TargetFunctions, dialect: EngineDialect) -> str:
    """Return an expression, usable as a DOUBLE, that fails with the advice to call the table function."""
    message_sql = dialect.quote_string(
        f"The model reads the related table {functions.model.related_tables[0].name}, which a scalar function "
        f"cannot join. Use the table function {functions.names[TABLE_FUNCTION_SUFFIX]}."
    )
    return dialect.build_error_call(f"concat({message_sql})")


def build_unnamed_table_error(model: ModelData, dialect: EngineDialect) -> str | None:
    """Return an expression that fails if `model` does not store the name of one of its related tables, or else None."""
    for table in model.related_tables:
        if not table.relation:
            message_sql = dialect.quote_string(
                f"The related table {table.name} was a query, file or data frame, which a stored model does not "
                "hold. Train on a table or view, or use predict with related=."
            )
            return dialect.build_error_call(f"concat({message_sql})")
    return None


def join_related_tables(
    model: ModelData, dialect: EngineDialect, cases_sql: str, relations: Mapping[str, str] | None = None
) -> str:
    """Return a subquery that adds the related features of `model` to the unaliased `cases_sql`.

    `relations` has the SQL of each related table, by default its stored name.
    """
    relations = relations or {
        table.name: dialect.quote_qualified_name(table.relation or ()) for table in model.related_tables
    }
    return f"({plan_related_join(dialect, model.related_derivations, cases_sql, relations).build_query()})"
