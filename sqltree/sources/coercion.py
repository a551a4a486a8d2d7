"""Converting a source's columns to the types on which a model was trained.

There are two policies. `coerce_input_types` is strict: it rejects a column that holds another family of types.
`cast_input_columns` and `cast_input_value` cast whatever can be cast, as DMX does for declared columns.
"""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, InputColumn, Target
from sqltree.model.split import InSet
from sqltree.sources.source import Source, build_replacing_select, describe_source
from sqltree.sql.dialects import Dialect

# The SQL type, by DuckDB's name, to which an input of each data type is cast.
SQL_TYPES = {data_type: data_type.upper() for data_type in DataType} | {
    DataType.FLOAT: "DOUBLE",
    DataType.INTEGER: "DOUBLE",
    DataType.DECIMAL: "DOUBLE",
    DataType.TEXT: "VARCHAR",
    DataType.TIMESTAMP_TZ: "TIMESTAMPTZ",
}


def get_type_family(data_type: DataType | None) -> str | None:
    """Return the name of the group of mutually comparable types to which `data_type` belongs.

    That is "number" for numeric types, "datetime" for dates and timestamps without a time zone, and otherwise
    `data_type` itself.
    """
    if data_type and data_type.is_numeric:
        return "number"
    if data_type in (DataType.DATE, DataType.TIMESTAMP, DataType.TIMESTAMP_NS):
        return "datetime"
    return data_type


def coerce_input_types(engine: Engine, model: ModelData, source: Source, with_target: bool = False) -> Source:
    """Return `source` with the input columns of `model`, and its target if `with_target`, in the training types.

    The columns of a text file are parsed as those types, and a column that is entirely NULL is cast. Raise
    SqltreeError if a required column is absent or has an incompatible type.
    """
    required_columns: list[InputColumn | Target] = [*list_required_columns(model, source)]
    if with_target:
        required_columns.append(model.target)
    source = _parse_text_columns_for_model(engine, source, model, required_columns)
    source = cast_frame_columns(
        engine, source, {column.name: column.data_type for column in required_columns}
    )
    source.check_inferred_types(
        source.get_column(required_column.name).name for required_column in required_columns
    )
    boolean_casts = {
        column.name: engine.dialect.cast(engine.dialect.quote_identifier(column.name), "INTEGER")
        for column in map(source.get_column, _find_booleans_read_as_numbers(model, source, required_columns))
    }
    source = replace_columns(engine, source, boolean_casts)
    source = _trim_padded_columns(engine, source, model, required_columns)
    source = replace_columns(engine, source, _build_column_replacements(engine, source, required_columns))
    check_input_types(model, source)
    return source


def coerce_columns(engine: Engine, source: Source, columns: Collection[InputColumn]) -> Source:
    """Return `source` with `columns` in the types that they had in training, as `coerce_input_types` does."""
    data_types = {column.name: column.data_type for column in columns}
    source = cast_frame_columns(engine, parse_text_columns(engine, source, data_types), data_types)
    source.check_inferred_types(source.get_column(name).name for name in data_types)
    source = replace_columns(engine, source, _build_column_replacements(engine, source, columns))
    for column in columns:
        _check_column_type(source, column)
    return source


def find_absent_date(model: ModelData, source: Source) -> InputColumn | None:
    """Return the column of the date before which the cases of `model` see related rows, if `source` lacks it."""
    dates = (table.timeline.date for table in model.related_tables if table.timeline)
    return next((date for date in dates if not source.find_column(date.name)), None)


def list_required_columns(model: ModelData, source: Source) -> list[InputColumn]:
    """Return the columns that `model` reads from `source`. The cases' date has a default, and may be absent."""
    absent_date = find_absent_date(model, source)
    return [column for column in model.used_input_columns if column != absent_date]


def restore_boolean_columns(engine: Engine, model: ModelData, source: Source, query: str) -> str:
    """Return `query`, which selects the coerced columns of `source`, with those that became 0 and 1 boolean again."""
    dialect = engine.dialect
    names = _find_booleans_read_as_numbers(model, source, model.used_input_columns)
    casts = {
        column.name: dialect.cast(dialect.quote_identifier(column.name), "BOOLEAN")
        for column in map(source.get_column, names)
    }
    if not casts:
        return query
    result = describe_source(engine, f"({query})", source.description, is_rescannable=False)
    return build_replacing_select(engine, result, casts)


def _find_booleans_read_as_numbers(
    model: ModelData, source: Source, model_columns: Iterable[InputColumn | Target]
) -> list[str]:
    """Return the names of the numeric `model_columns` that are boolean in `source`, if `model` is imported.

    Its library read them as 0 and 1, and did not record their type.
    """
    if not model.is_imported:
        return []
    return [
        column.name
        for column in model_columns
        if column.data_type.is_numeric and source.get_column(column.name).data_type is DataType.BOOLEAN
    ]


def replace_columns(engine: Engine, source: Source, replacement_sql_by_column: Mapping[str, str]) -> Source:
    """Return `source` with each column that `replacement_sql_by_column` names replaced by that SQL expression."""
    if not replacement_sql_by_column:
        return source
    relation_sql = f"({build_replacing_select(engine, source, replacement_sql_by_column)})"
    columns = describe_source(engine, relation_sql, source.description, is_rescannable=False).columns
    return replace(source, sql=relation_sql, columns=columns)


def cast_frame_columns(engine: Engine, source: Source, data_types: Mapping[str, DataType | None]) -> Source:
    """Return `source` with the columns whose type in a data frame is open to interpretation cast to `data_types`.

    An interval becomes seconds, and a frame's text becomes numbers with blanks as NULL. Python integers become text,
    which they are in a column that also holds text. Raise SqltreeError for text that is not a number.
    """
    dialect, frame, cast_sql_by_column = engine.dialect, source.frame, {}
    for column_name, data_type in data_types.items():
        column = source.get_column(column_name)
        name, column_sql = column.name, dialect.quote_identifier(column.name)
        is_numeric = get_type_family(data_type) == "number"
        if is_numeric and column.sql_type.startswith("INTERVAL"):
            cast_sql_by_column[name] = dialect.extract_interval_seconds(column_sql)
        elif not (frame and name in frame.table.column_names):
            continue
        elif is_numeric and column.data_type is DataType.TEXT:
            if non_numbers := frame.list_non_numbers(name):
                raise SqltreeError(
                    f"The column {name!r} in {source.description} holds {non_numbers[0]!r}, but the model was trained "
                    "on numbers. Convert it with pd.to_numeric(..., errors='coerce')."
                )
            cast_sql_by_column[name] = dialect.cast(f"NULLIF(TRIM({column_sql}), '')", "DOUBLE")
        elif (
            data_type is DataType.TEXT
            and column.data_type is DataType.INTEGER
            and frame.has_object_dtype(name)
        ):
            cast_sql_by_column[name] = dialect.cast(column_sql, "VARCHAR")
    return replace_columns(engine, source, cast_sql_by_column)


def _build_column_replacements(
    engine: Engine, source: Source, model_columns: Iterable[InputColumn | Target]
) -> dict[str, str]:
    """Return a SQL expression, by column name, for each column of `source` that must be converted to match
    `model_columns`.

    An all-NULL column of an incompatible type becomes a NULL of the model's type. In a numeric column, NaN becomes
    NULL unless the model's SQL already treats NaN as missing.
    """
    dialect = engine.dialect
    replacement_sql_by_column = {}
    for model_column in model_columns:
        source_column = source.get_column(model_column.name)
        value_sql = column_sql = dialect.quote_identifier(source_column.name)
        if source_column.data_type and source_column.data_type.is_numeric:
            value_sql = dialect.normalize_value(column_sql, source_column.data_type)
        if get_type_family(source_column.data_type) != get_type_family(model_column.data_type):
            non_null_probe_query = (
                f"SELECT 1 FROM {source.sql} AS source_rows WHERE {value_sql} IS NOT NULL LIMIT 1"
            )
            if not engine.fetch_all(non_null_probe_query):
                replacement_sql_by_column[source_column.name] = build_typed_null(
                    model_column.data_type, dialect
                )
        elif value_sql != column_sql and not _model_handles_nan(
            source_column.data_type, model_column.data_type
        ):
            replacement_sql_by_column[source_column.name] = value_sql
    return replacement_sql_by_column


def _model_handles_nan(source_type: DataType | None, model_type: DataType) -> bool:
    """Return whether the SQL for a feature of `model_type` treats any NaN of `source_type` as missing.

    A model's SQL tests for NaN only if the training column's type could hold one.
    """
    return model_type in (source_type, DataType.FLOAT)


def check_input_types(model: ModelData, source: Source) -> None:
    """Raise SqltreeError if `source` lacks a column that `model` reads, or has it in an incompatible type."""
    for model_input in list_required_columns(model, source):
        source_column = source.get_column(model_input.name)
        if source_column.name == model.target.name != model_input.name:
            raise SqltreeError(
                f"There is no column {model_input.name!r} in {source.description}, only the target {source_column.name!r}."
            )
        _check_column_type(source, model_input)


def _check_column_type(source: Source, model_input: InputColumn) -> None:
    source_column = source.get_column(model_input.name)
    is_untyped_null = source_column.sql_type == '"NULL"'
    if not is_untyped_null and get_type_family(source_column.data_type) != get_type_family(
        model_input.data_type
    ):
        raise SqltreeError(
            f"The column {source_column.name!r} in {source.description} is {source_column.sql_type}, but the model was "
            f"trained on {model_input.data_type} values. Cast it in a query."
        )


def cast_input_columns(engine: Engine, model: ModelData, source: Source, with_target: bool = True) -> str:
    """Return a SELECT of all the columns of `source`, with the used inputs, and the target if `with_target`, cast to
    `model`'s types.
    """
    dialect = engine.dialect
    model_columns: list[InputColumn | Target] = [
        *model.used_input_columns,
        *([model.target] if with_target else []),
    ]
    source = _parse_text_columns_for_model(engine, source, model, model_columns)
    cast_sql_by_column = {}
    for model_column in model_columns:
        source_column = source.get_column(model_column.name)
        cast_sql_by_column[source_column.name] = cast_input_value(
            dialect.quote_identifier(source_column.name),
            source_column.data_type,
            model_column.data_type,
            dialect,
        )
    return build_replacing_select(engine, source, cast_sql_by_column)


def cast_input_value(
    value_sql: str, source_type: DataType | None, model_type: DataType, dialect: Dialect
) -> str:
    """Return SQL that casts `value_sql` from `source_type` to `model_type`, the type on which a model was trained.

    The cast is omitted if the two types are already comparable. NaN becomes NULL unless the model's SQL handles it.
    """
    if source_type and source_type.is_numeric and not _model_handles_nan(source_type, model_type):
        value_sql = dialect.normalize_value(value_sql, source_type)
    if source_type is DataType.TIMESTAMP_TZ and get_type_family(model_type) == "datetime":
        # So that date parts and comparisons read the same local time.
        return dialect.cast(value_sql, "TIMESTAMP")
    is_comparable = (
        source_type is not None
        and source_type.is_numeric == model_type.is_numeric
        and source_type.is_temporal == model_type.is_temporal
        and model_type not in (DataType.TEXT, DataType.BOOLEAN)
    )
    if source_type is model_type or is_comparable:
        return value_sql
    return cast_value(value_sql, source_type, SQL_TYPES[model_type], dialect)


def cast_value(value_sql: str, source_type: DataType | None, sql_type: str, dialect: Dialect) -> str:
    """Return SQL that casts `value_sql`, of `source_type`, to `sql_type` (given by DuckDB's name)."""
    # PostgreSQL has no cast between a boolean and any numeric type but INTEGER.
    if source_type and source_type.is_numeric and sql_type == "BOOLEAN":
        return f"({value_sql} <> 0)"
    if source_type is DataType.BOOLEAN and sql_type in ("BIGINT", "DOUBLE"):
        value_sql = f"CAST({value_sql} AS INTEGER)"
    return dialect.cast(value_sql, sql_type)


def build_typed_null(data_type: DataType, dialect: Dialect) -> str:
    """Return SQL for a NULL that can be compared with values of `data_type`."""
    return dialect.cast("NULL", SQL_TYPES[data_type])


def parse_text_columns(
    engine: Engine,
    source: Source,
    data_types: Mapping[str, DataType | None],
    verbatim_names: Collection[str] = (),
) -> Source:
    """Return `source`, if it is a text file such as a CSV, with columns parsed as `data_types` instead of their
    inferred types.

    `data_types` maps column names to types, where None keeps the inferred type. Text is trimmed, except in the
    columns `verbatim_names`. Any other source is returned unchanged.
    """
    text_columns = source.text_columns
    if not text_columns:
        return source
    for column_name, data_type in data_types.items():
        source_column = source.get_column(column_name)
        if data_type is None or source_column.name not in text_columns.expressions:
            continue
        if data_type is DataType.TEXT:
            text_columns = text_columns.parse_as_text(
                source_column.name, verbatim=column_name in verbatim_names
            )
        elif get_type_family(source_column.data_type) != get_type_family(data_type) or (
            data_type is DataType.TIMESTAMP_NS and text_columns.has_unambiguous_format(source_column.name)
        ):
            text_columns = text_columns.parse_as_type(engine, source_column.name, SQL_TYPES[data_type])
    if text_columns.sql == source.sql:
        return source
    parsed_columns = describe_source(
        engine, text_columns.sql, source.description, is_rescannable=False
    ).columns
    return replace(source, sql=text_columns.sql, columns=parsed_columns, text_columns=text_columns)


def _parse_text_columns_for_model(
    engine: Engine, source: Source, model: ModelData, model_columns: Collection[InputColumn | Target]
) -> Source:
    """Return `source` with `model_columns` parsed as the types that `model` expects, if `source` is a text file."""
    if not source.text_columns:
        return source
    data_type_by_column = {model_column.name: model_column.data_type for model_column in model_columns}
    data_type_by_column |= dict.fromkeys(
        _find_booleans_read_as_numbers(model, source, model_columns), DataType.BOOLEAN
    )
    return parse_text_columns(engine, source, data_type_by_column, _find_verbatim_columns(model))


def _trim_padded_columns(
    engine: Engine, source: Source, model: ModelData, model_columns: Iterable[InputColumn | Target]
) -> Source:
    """Return `source` without the padding of those `model_columns` that are CHAR(n), unless `model` has it too."""
    text_names = {
        source.get_column(model_column.name).name: model_column.name
        for model_column in model_columns
        if model_column.data_type is DataType.TEXT
    }
    if not (text_names and engine.dialect.keeps_char_padding):
        return source
    replacements = {
        name: f"RTRIM({engine.dialect.quote_identifier(name)})"
        for name in engine.find_padded_columns(source.sql)
        if name in text_names and text_names[name] not in _find_verbatim_columns(model)
    }
    return replace_columns(engine, source, replacements)


def _find_verbatim_columns(model: ModelData) -> set[str]:
    """Return the names of the columns whose text must be read without trimming or Unicode normalization.

    In these, `model` has a category such as ' Private' that would no longer match after such cleaning.
    """
    categories_by_feature = [
        (condition.feature.name, condition.values)
        for condition in model.body.conditions
        if isinstance(condition, InSet)
    ]
    return {
        column_name
        for column_name, category_values in [
            *categories_by_feature,
            (model.target.name, model.target.classes),
        ]
        for category in category_values
        if isinstance(category, str) and category != unicodedata.normalize("NFC", category.strip())
    }
