"""A model's nested tables as related tables.

Each value of a nested table's KEY gives the feature `exists(table where key = value)`, and each other column gives
`max(table.column where key = value)`, which is the column's value in that row.
"""

from collections.abc import Mapping
from typing import Any

from sqltree.dmx.definitions import MiningColumn, ModelDefinition
from sqltree.dmx.records import NestedTable, RecordType, find_source_record_type
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData, bind_related_sources
from sqltree.model.related import (
    Aggregate,
    AggregateFunction,
    Related,
    RelatedDerivation,
    RelatedTable,
    RowFilter,
)
from sqltree.model.schema import DataType, Feature, InputColumn
from sqltree.sources.coercion import cast_input_value
from sqltree.sources.source import Column, Source
from sqltree.sql.dialects import EngineDialect, format_select_list

_DEFAULT_MAX_ATTRIBUTES = 255
_MAX_ATTRIBUTES = 600  # of related features in one fit


def find_nested_derivation(feature: Feature) -> RelatedDerivation | None:
    """Return the derivation of `feature` if it is an attribute of a nested table, and otherwise None."""
    derivation = feature.derivation
    if (
        not isinstance(derivation, RelatedDerivation)
        or derivation.table.relation
        or derivation.table.timeline
    ):
        return None
    is_attribute = derivation.filter and derivation.function in (
        AggregateFunction.EXISTS,
        AggregateFunction.MAX,
    )
    return derivation if is_attribute else None


def list_nested_tables(model: ModelData) -> list[RelatedTable]:
    """Return the nested tables of which `model` has an attribute, whether or not it splits on one."""
    return list(
        {derivation.table: None for derivation in map(find_nested_derivation, model.features) if derivation}
    )


def build_nested_rows_query(
    cases_query: str,
    table_name: str,
    record_type: RecordType,
    case_columns: Mapping[str, str],
    dialect: EngineDialect,
) -> str:
    """Return a query for the rows of the nested table `table_name` of `cases_query`.

    `case_columns` has the case's columns to select too, by their names in the result.
    """
    quote = dialect.quote_identifier
    table = NestedTable(quote(table_name), record_type)
    columns = {quote(name): quote(case_name) for name, case_name in case_columns.items()} | {
        quote(name): table.extract_field("sqltree_position", field_name, dialect)
        for name, field_name in record_type.field_by_name.items()
    }
    positions_sql = dialect.build_series("1", f"({dialect.count_records(table.sql)} + 1)")
    inner_columns = ", ".join(map(quote, [*case_columns.values(), table_name]))
    return (
        f"SELECT {format_select_list(columns)} FROM "
        f"(SELECT {inner_columns}, {positions_sql} AS sqltree_position FROM ({cases_query}) AS cases) AS positions"
    )


def add_related_options(
    engine: Engine, definition: ModelDefinition, cases_query: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the training `options` with the nested tables of `definition`, in `cases_query`, as related tables.

    The tables share MAXIMUM_INPUT_ATTRIBUTES equally, and each keeps its most frequent keys.
    """
    tables = definition.nested_tables
    max_attributes = definition.using.parameters.get("maximum_input_attributes", _DEFAULT_MAX_ATTRIBUTES)
    max_attributes = min(max_attributes or _MAX_ATTRIBUTES, _MAX_ATTRIBUTES)
    related, categorical_names = {}, list(options["categorical"])
    for table in tables:
        case_keys = {_name_related_key(table, key.name): key.name for key in definition.key_columns}
        query = build_nested_rows_query(cases_query, table.name, table.record_type, case_keys, engine.dialect)
        value_columns = [column for column in table.nested_columns if _has_value_attributes(column)]
        key_limit = max(max_attributes // (len(tables) * (1 + len(value_columns))), 1)
        filters = [
            (table.nested_key.name, key) for key in _list_frequent_keys(engine, query, table, key_limit)
        ]
        aggregates = [Aggregate("exists", where=row_filter) for row_filter in filters]
        for column in value_columns:
            aggregates += [Aggregate("max", column.name, row_filter) for row_filter in filters]
            if column.content_type in ("DISCRETE", "CYCLICAL"):
                categorical_names += [_name_attribute(table, column, key) for _, key in filters]
        if aggregates:
            on = {case_name: name for name, case_name in case_keys.items()}
            related[table.name] = Related(query, on, time=False, aggregates=aggregates)
    return {**options, "related": related, "categorical": categorical_names} if related else dict(options)


def _has_value_attributes(column: MiningColumn) -> bool:
    return column.content_type not in ("KEY", "IGNORE") and not column.is_existence_only


def _name_related_key(table: MiningColumn, key_name: str) -> str:
    """Return the name of the case's KEY column `key_name` among the rows of `table`, whose own columns come first."""
    return f"case_{key_name}" if table.record_type.find_field(key_name) else key_name


def _name_attribute(table: MiningColumn, column: MiningColumn, key: Any) -> str:
    """Return the name of the feature for `column` in the row of `table` that has `key`. It depends on no type."""
    return RelatedDerivation(
        RelatedTable(table.name, None, (), ()),
        AggregateFunction.MAX,
        InputColumn(column.name, DataType.TEXT),
        RowFilter(InputColumn(table.nested_key.name, DataType.TEXT), key),
    ).format_name()


def _list_frequent_keys(engine: Engine, rows_query: str, table: MiningColumn, limit: int) -> list[Any]:
    """Return the `limit` most frequent values of the KEY of `table`, whose rows `rows_query` selects."""
    dialect, key = engine.dialect, table.nested_key
    key_sql = dialect.quote_identifier(key.name)
    if key.dmx_type == "TEXT":
        key_sql = dialect.normalize_value(key_sql, DataType.TEXT)
    key_rows = engine.fetch_all(
        f"SELECT {key_sql} FROM ({rows_query}) AS nested_rows GROUP BY 1 ORDER BY count(*) DESC, 1 ASC LIMIT {limit}"
    )
    return [value for (value,) in key_rows]


def bind_nested_tables(engine: Engine, model: ModelData, source: Source, source_text: str) -> ModelData:
    """Return `model` with the nested tables of `source`, which `source_text` opens, as its related tables."""
    queries = {}
    for table in set(list_nested_tables(model)) & set(model.related_tables):
        columns = list_nested_columns(model, table)
        source_column = source.get_column(table.name)
        record_type = resolve_record_type(
            source_column, find_source_record_type(source_text, table.name), columns
        )
        case_keys = {
            key.name: source.get_column(case_key.name).name
            for key, case_key in zip(table.keys, table.case_keys, strict=True)
        }
        queries[table.name] = build_nested_rows_query(
            f"SELECT * FROM {source.sql} AS source_rows",
            source_column.name,
            record_type.rename_fields({column.name: column.name for column in columns}),
            case_keys,
            engine.dialect,
        )
    return bind_related_sources(model, queries) if queries else model


def list_nested_columns(model: ModelData, table: RelatedTable) -> list[InputColumn]:
    """Return the columns of the nested `table` that the splits of `model` read."""
    derivations = (derivation for derivation in model.related_derivations if derivation.table == table)
    return list(dict.fromkeys(*derivation.value_columns for derivation in derivations))


def resolve_record_type(
    column: Column, known_type: RecordType | None, fields: list[InputColumn]
) -> RecordType:
    """Return the type of the source's nested table `column`: `known_type`, or else one with the model's `fields`."""
    if column.data_type:
        raise SqltreeError(
            f"The column {column.name!r} is {column.sql_type}, and the model has a nested table of that name. "
            "Give its rows with SHAPE {...} APPEND (...)."
        )
    return known_type or RecordType.from_data_types({field.name: field.data_type for field in fields})


def build_attribute_sql(derivation: RelatedDerivation, table: NestedTable, dialect: EngineDialect) -> str:
    """Return SQL for the attribute `derivation` of one case, from the array that holds its nested `table`."""
    assert derivation.filter
    record_type, key = table.record_type, derivation.filter.column

    def read_column(column: InputColumn) -> str:
        field_name = record_type.get_field(column.name)
        source_type = Column(field_name, record_type.fields[field_name]).data_type
        value_sql = cast_input_value(
            record_type.read_field(field_name, dialect), source_type, column.data_type, dialect
        )
        return dialect.normalize_value(value_sql, column.data_type)

    condition_sql = f"{read_column(key)} = {dialect.format_literal(derivation.filter.value, key.data_type)}"
    if derivation.column is None:
        return table.filter_records(condition_sql, dialect).build_exists_predicate(dialect)
    value_sql, value_type = (
        read_column(derivation.column),
        RecordType.from_data_types({"value": derivation.data_type}),
    )
    values_sql = dialect.select_records(
        table.sql,
        {dialect.quote_identifier("value"): value_sql},
        f"{condition_sql} AND {value_sql} IS NOT NULL",
    )
    largest_sql = dialect.sort_records(values_sql, value_type.read_field("value", dialect), True, 1)
    return NestedTable(largest_sql, value_type).extract_field("1", "value", dialect)
