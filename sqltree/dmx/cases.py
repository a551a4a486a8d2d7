"""SQL for the cases of a mining structure.

In DMX, the cases are a stored copy of the structure's source rows in the declared column types. Each is
flagged as a training case or a test case.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sqltree.dmx.definitions import (
    SQL_TYPE_BY_DMX_TYPE,
    MiningColumn,
    ModelDefinition,
    StructureDefinition,
    get_mining_column,
)
from sqltree.dmx.records import NestedTable
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError
from sqltree.learn.parameters import parse_options
from sqltree.sources.source import describe_source
from sqltree.sql.dialects import EngineDialect, format_select_list
from sqltree.training.queries.row_splitter import RowSplitter, ShuffledUnits
from sqltree.training.unit_inference import infer_validation_unit

IS_TEST_COLUMN = "sqltree_is_test"  # a column of the cases tables in released catalogs
CUMULATIVE_COUNT_COLUMN = "sqltree_row_index"


def check_unique_names(column_names: Sequence[str]) -> None:
    """Raise `SqltreeError` if `column_names` repeats a name, ignoring case, or includes a reserved internal column."""
    used_names = {IS_TEST_COLUMN, CUMULATIVE_COUNT_COLUMN}
    for name in column_names:
        if name.lower() in used_names:
            raise SqltreeError(f"The column {name!r} is named twice. Name it once.")
        used_names.add(name.lower())


def check_column_names(columns: Sequence[MiningColumn]) -> None:
    """Raise `SqltreeError` if a name is repeated among `columns`, or within one of their nested tables."""
    for table_columns in (columns, *(column.nested_columns for column in columns)):
        check_unique_names([column.name for column in table_columns])


def shuffle_cases(
    temp_tables: TempTableScope, relation_sql: str, seed: int, model_definitions: Sequence[ModelDefinition]
) -> ShuffledUnits:
    """Return SQL that orders the rows of `relation_sql` at random by `seed`, keeping together the rows of one entity,
    such as a customer.

    The entity is identified by the first `key` parameter among `model_definitions`, and is otherwise inferred.
    `relation_sql` must be safe to scan more than once.
    """
    source = describe_source(temp_tables.engine, relation_sql, "the cases", is_rescannable=True)
    options_with_key = (
        options for options in map(read_row_grouping_options, model_definitions) if "key" in options
    )
    options = {"key": next(options_with_key, {}).get("key")}
    validation_unit = infer_validation_unit(temp_tables, source, options)
    return RowSplitter(temp_tables, source, seed, validation_unit).shuffle_units()


def get_structure_column_name(model_definition: ModelDefinition, model_column_name: str) -> str:
    """Return the mining structure's name for the column that `model_definition` calls `model_column_name`, which may
    be an alias.
    """
    column = get_mining_column(model_definition.columns, model_column_name, "the model")
    return column.structure_column or column.name


def read_row_grouping_options(model_definition: ModelDefinition) -> dict[str, Any]:
    """Return the options of `model_definition` that determine how rows are grouped for validation: `key`, `date`,
    `weight` and `weight_type`.

    Column aliases in their values are replaced by the mining structure's column names.
    """
    using_parameters = model_definition.using.parameters
    options = parse_options(
        {
            option_name: using_parameters.get(option_name)
            for option_name in ("key", "date", "weight", "weight_type")
        }
    )
    return {
        option_name: get_structure_column_name(model_definition, option_value)
        if option_name != "weight_type" and option_value
        else option_value
        for option_name, option_value in options.items()
    }


def build_null_case_relation(definition: StructureDefinition, dialect: EngineDialect) -> str:
    """Return a subquery with one row of typed NULLs in the columns of `definition`, and a false test-set flag.

    It lets the database validate a model's FILTER condition before any data is loaded.
    """
    null_select_list = ", ".join(
        f"{_build_null(column, dialect)} AS {dialect.quote_identifier(column.name)}"
        for column in definition.columns
    )
    return f"(SELECT {null_select_list}, false AS {IS_TEST_COLUMN})"


def _build_null(column: MiningColumn, dialect: EngineDialect) -> str:
    if not column.nested_columns:
        return dialect.cast("NULL", SQL_TYPE_BY_DMX_TYPE[column.dmx_type])
    field_types = {
        dialect.quote_identifier(name): sql_type for name, sql_type in column.record_type.fields.items()
    }
    return f"CAST(NULL AS {dialect.get_record_array_type(field_types)})"


def read_structure_column(column: MiningColumn, dialect: EngineDialect) -> str:
    """Return SQL for a model's `column` from the structure's cases. A nested table has the rows that pass its filter."""
    column_sql = dialect.quote_identifier(column.structure_column or column.name)
    if not column.filter_sql:
        return column_sql
    return NestedTable(column_sql, column.record_type).filter_records(column.filter_sql, dialect).sql


def build_model_cases_query(
    definition: ModelDefinition,
    cases_relation: str,
    dialect: EngineDialect,
    condition: str = "true",
    extra_columns: Mapping[str, str] = frozendict(),
) -> str:
    """Return a query for the rows of `cases_relation`, a mining structure's stored data, that satisfy the SQL
    `condition` and the model's FILTER clause.

    It selects the columns of `definition`, under the model's names for them. It also selects `extra_columns`, SQL over
    the structure's columns by name.
    """
    columns = {
        dialect.quote_identifier(column.name): read_structure_column(column, dialect)
        for column in definition.columns
    }
    return (
        f"SELECT {format_select_list({**columns, **extra_columns})} FROM {cases_relation} AS sqltree_cases "
        f"WHERE {condition} AND {definition.filter_sql or 'true'}"
    )
