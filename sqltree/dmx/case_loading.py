"""Copies the source of an INSERT to a table of cases, in the types that the structure declares."""

from collections.abc import Mapping, Sequence

from sqltree.catalog.schema import MiningStructure, ModelVersion
from sqltree.dmx.cases import IS_TEST_COLUMN, check_unique_names, shuffle_cases
from sqltree.dmx.definitions import (
    SQL_TYPE_BY_DMX_TYPE,
    MiningColumn,
    ModelDefinition,
    SourceBinding,
    StructureDefinition,
    get_mining_column,
    read_model_definition,
    read_structure_definition,
)
from sqltree.dmx.nested_tables import resolve_record_type
from sqltree.dmx.parsing.ast import InsertInto
from sqltree.dmx.records import NestedTable, RecordType, find_source_record_type
from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import EngineError, SqltreeError
from sqltree.model.schema import DataType
from sqltree.sources.coercion import cast_value, parse_text_columns
from sqltree.sources.source import Column, Source
from sqltree.sql.dialects import EngineDialect


def match_columns_by_position(
    source_names: Sequence[str], column_names: Sequence[str | None], source_description: str
) -> dict[str, str]:
    """Map each name in INSERT's `column_names` to the one of `source_names` at the same index.

    A None in `column_names` (SKIP) ignores that source column. Raise if the counts differ or a name is repeated.
    """
    if len(column_names) != len(source_names):
        raise SqltreeError(
            f"INSERT lists {len(column_names)} columns, and {source_description} has {len(source_names)}: "
            f"{', '.join(source_names)}. They are matched by position; write SKIP for one to ignore."
        )
    check_unique_names([name for name in column_names if name])
    return {name: source_name for name, source_name in zip(column_names, source_names, strict=True) if name}


def bind_source(
    command: InsertInto | None,
    structure: MiningStructure,
    model_version: ModelVersion | None,
    source: Source,
    query: str,
) -> SourceBinding:
    """Return the column of `source`, which `query` opens, that supplies each column of `structure`.

    The column list of `command` is matched by position, and may use the aliases of `model_version`. Without a list,
    columns are matched by name. Without `command`, they are matched as by the last INSERT.
    """
    definition = read_structure_definition(structure)
    if not command and definition.binding:
        return _refresh_binding(definition.binding, query)
    structure_columns = definition.columns
    model_columns = read_model_definition(model_version).columns if model_version else ()

    def resolve_name(name: str) -> str:
        column = get_mining_column(
            [*model_columns, *structure_columns], name, f"the mining structure {structure.name!r}"
        )
        return column.structure_column or column.name

    source_columns = {column.name: column.name for column in structure_columns}
    if command and command.column_names:
        source_columns = match_columns_by_position(
            [column.name for column in source.columns],
            [name and resolve_name(name) for name in command.column_names],
            source.description,
        )
    _check_columns_supplied(
        [column for column in structure_columns if column.content_type != "KEY"], source_columns
    )
    nested_lists = command.nested_column_names if command else {}
    nested_names = {resolve_name(name): names for name, names in nested_lists.items()}
    record_types = {}
    for column in structure_columns:
        if column.nested_columns:
            source_column = source.get_column(source_columns[column.name])
            known_type = find_source_record_type(query, source_column.name) or column.record_type
            record_type = resolve_record_type(source_column, known_type, [])
            record_types[column.name] = _bind_nested_table(column, record_type, nested_names.get(column.name))
        elif column.name in nested_names:
            raise SqltreeError(
                f"The column {column.name!r} is not a nested table. Leave out the list after it."
            )
    return SourceBinding(query, source_columns, record_types)


def _refresh_binding(binding: SourceBinding, query: str) -> SourceBinding:
    """Return the column names of `binding`, with the types that the nested tables of `query` have now."""
    record_types = dict(binding.record_types)
    for name, stored_type in binding.record_types.items():
        if record_type := find_source_record_type(query, binding.source_columns[name]):
            record_types[name] = record_type.rename_fields(stored_type.synonyms)
    return SourceBinding(query, binding.source_columns, record_types)


def _bind_nested_table(
    table: MiningColumn, record_type: RecordType, names: Sequence[str | None] | None
) -> RecordType:
    """Return the source's `record_type` with its fields under the names that `table` declares, by position in `names`
    or else by name.
    """
    source_names = {column.name: column.name for column in table.nested_columns}
    if names:
        description = f"the nested table {table.name!r}"
        declared_names = [
            name and get_mining_column(table.nested_columns, name, description).name for name in names
        ]
        source_names = match_columns_by_position(
            list(record_type.fields), declared_names, f"the source of {description}"
        )
    _check_columns_supplied(table.nested_columns, source_names)
    return record_type.rename_fields(source_names)


def _check_columns_supplied(columns: Sequence[MiningColumn], source_names: Mapping[str, str]) -> None:
    for column in columns:
        if column.name not in source_names:
            raise SqltreeError(f"INSERT gives no values for the column {column.name!r}. Add it to the list.")


def create_cases_table(
    temp_tables: TempTableScope,
    definition: StructureDefinition,
    source: Source,
    binding: SourceBinding,
    model_definitions: Sequence[ModelDefinition],
) -> str:
    """Copy `source` to a temporary table, cast to the types that `definition` declares, and return the table's name.

    An added boolean column flags the rows that are held out at random as the test set; a `key` parameter in
    `model_definitions` keeps rows with the same key together. A KEY column that `binding` omits is NULL.
    """
    dialect, source_column_by_name = temp_tables.engine.dialect, binding.source_columns
    text_source_names = [
        source_column_by_name[column.name]
        for column in definition.columns
        if column.dmx_type == "TEXT" and column.name in source_column_by_name
    ]
    source = parse_text_columns(temp_tables.engine, source, dict.fromkeys(text_source_names, DataType.TEXT))
    source.check_inferred_types(source.get_column(name).name for name in source_column_by_name.values())
    typed_select_list = ", ".join(
        _read_declared_column(column, source, binding, dialect) for column in definition.columns
    )
    column_list = ", ".join(dialect.quote_identifier(column.name) for column in definition.columns)
    relation_sql = (
        f"(SELECT * FROM (SELECT {typed_select_list} "
        f"FROM {source.sql} AS source_rows) AS typed_rows ({column_list}))"
    )
    holdout_limits = []
    if definition.holdout_case_count is not None:
        holdout_limits.append(str(definition.holdout_case_count))
    if definition.holdout_percent is not None:
        holdout_percent_sql = dialect.cast(str(definition.holdout_percent), "DOUBLE")
        holdout_limits.append(f"floor(count(*) OVER () * {holdout_percent_sql} / 100)")
    try:
        is_test_sql = "false"
        if holdout_limits:
            typed_table, _ = temp_tables.create_table(
                "typed_cases", f"SELECT * FROM {relation_sql} AS case_rows"
            )
            shuffled_cases = shuffle_cases(temp_tables, typed_table, definition.seed, model_definitions)
            relation_sql = shuffled_cases.relation_sql
            is_test_sql = " AND ".join(
                f"{shuffled_cases.cumulative_row_count_sql} <= {holdout_limit}"
                for holdout_limit in holdout_limits
            )
        table_name, _ = temp_tables.create_table(
            "cases",
            f"SELECT {column_list}, {is_test_sql} AS {IS_TEST_COLUMN} FROM {relation_sql} AS case_rows",
        )
    except EngineError as error:
        raise EngineError(
            f"Cannot read {source.description} in the declared types: {error}", error.sql
        ) from error
    _check_constraints(temp_tables.engine, definition, table_name)
    return table_name


def _read_declared_column(
    column: MiningColumn, source: Source, binding: SourceBinding, dialect: EngineDialect
) -> str:
    """Return SQL for the declared `column` from `source`. A nested row whose KEY is NULL is dropped."""
    if column.name not in binding.source_columns:
        return _cast_to_declared_type(column, "NULL", None, dialect)
    source_column = source.get_column(binding.source_columns[column.name])
    value_sql = dialect.quote_identifier(source_column.name)
    if not column.nested_columns:
        if column.dmx_type == "DATE" and source_column.data_type and source_column.data_type.is_temporal:
            return value_sql
        return _cast_to_declared_type(column, value_sql, source_column.data_type, dialect)
    record_type, fields = binding.record_types[column.name], {}
    for nested_column in column.nested_columns:
        field_name = record_type.get_field(nested_column.name)
        data_type = Column(field_name, record_type.fields[field_name]).data_type
        fields[dialect.quote_identifier(nested_column.name)] = _cast_to_declared_type(
            nested_column, record_type.read_field(field_name, dialect), data_type, dialect
        )
    key_sql = record_type.read_field(record_type.get_field(column.nested_key.name), dialect)
    return dialect.select_records(value_sql, fields, f"{key_sql} IS NOT NULL")


def _cast_to_declared_type(
    column: MiningColumn, value_sql: str, data_type: DataType | None, dialect: EngineDialect
) -> str:
    """Return SQL for `value_sql`, of `data_type`, in the declared type of `column`."""
    if data_type and data_type.is_numeric:
        value_sql = dialect.normalize_value(value_sql, data_type)
    cast_sql = cast_value(value_sql, data_type, SQL_TYPE_BY_DMX_TYPE[column.dmx_type], dialect)
    if column.dmx_type != "LONG" or data_type in (None, DataType.INTEGER, DataType.BOOLEAN):
        return cast_sql
    # A cast to BIGINT would silently round a fraction.
    double_sql = dialect.cast(value_sql, "DOUBLE")
    error_call = dialect.build_error_call(
        f"concat({value_sql}, ' is not a whole number. Declare its column DOUBLE, not LONG.')"
    )
    return (
        f"CASE WHEN {double_sql} <> floor({double_sql}) THEN CAST({error_call} AS BIGINT) ELSE {cast_sql} END"
    )


def _check_constraints(engine: Engine, definition: StructureDefinition, cases_table: str) -> None:
    """Raise SqltreeError for a NULL in a NOT NULL column, or if the KEY does not identify a case with nested tables."""
    dialect, quote = engine.dialect, engine.dialect.quote_identifier
    null_predicates = {}
    for column in definition.columns:
        if "NOT NULL" in column.flags:
            null_predicates[column.name] = f"{quote(column.name)} IS NULL"
        for nested_column in column.nested_columns:
            if "NOT NULL" in nested_column.flags:
                null_rows = NestedTable(quote(column.name), column.record_type).filter_records(
                    f"{column.record_type.read_field(nested_column.name, dialect)} IS NULL", dialect
                )
                null_predicates[nested_column.name] = null_rows.build_exists_predicate(dialect)
    for name, predicate_sql in null_predicates.items():
        if engine.fetch_all(f"SELECT 1 FROM {cases_table} WHERE {predicate_sql} LIMIT 1"):
            raise SqltreeError(f"The column {name!r} is NOT NULL, and the source has a NULL in it.")
    if any(column.nested_columns for column in definition.columns):
        keys = [quote(column.name) for column in definition.columns if column.content_type == "KEY"]
        has_null_sql = " OR ".join(f"{key} IS NULL" for key in keys)
        for key_values in engine.fetch_all(
            f"SELECT {', '.join(keys)} FROM {cases_table} GROUP BY {', '.join(keys)} "
            f"HAVING count(*) > 1 OR {has_null_sql} LIMIT 1"
        ):
            problem = (
                "is NULL" if None in key_values else f"has the value {', '.join(map(str, key_values))} twice"
            )
            raise SqltreeError(
                f"The KEY must identify each case that has a nested table, but {', '.join(keys)} {problem}."
            )
