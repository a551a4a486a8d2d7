"""Resolve a `Related` declaration against its source, and refuse one through which a case could see its future."""

import re
from collections.abc import Sequence
from dataclasses import replace

from sqltree.compile.related.rows import MICROSECONDS_PER_DAY, compile_time
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.model.related import Related, RelatedTable, Timeline
from sqltree.model.schema import TIMESTAMP_TYPES, DataType, InputColumn
from sqltree.sources.coercion import get_type_family, parse_text_columns
from sqltree.sources.source import Column, Source
from sqltree.training.preprocessing.columns import ColumnRoles

_DATE_TYPES = (DataType.DATE, *TIMESTAMP_TYPES)
_TIME_NAME_PATTERN = re.compile(
    r"(?i)(^(season|quarter|month|week|day|period|time)|(^|[\W_])(year|date|timestamp|epoch|ts|at))"
    r"(_?(id|key|no|num|number))?$"
)
_IDENTIFIER_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(id|key|uuid|guid|pk|sk|fk|code|no|number|zip|sku))$|[a-z](Id|ID|Key|Code|No|Number)$"
)
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([ T].*)?")


def resolve_table(
    engine: Engine, cases: Source, roles: ColumnRoles, name: str, related: Related, source: Source
) -> tuple[RelatedTable, Source]:
    """Return the table that the parsed declaration `related` describes, and its open `source` with a text file's keys
    read as those of `cases`.
    """
    assert isinstance(related.on, dict)
    case_keys = [cases.get_column(column_name) for column_name in related.on]
    key_types = dict(zip(related.on.values(), (column.data_type for column in case_keys), strict=True))
    source = parse_text_columns(engine, source, key_types)
    keys = [source.get_column(column_name) for column_name in related.on.values()]
    for case_key, key in zip(case_keys, keys, strict=True):
        if case_key == roles.target:
            raise SqltreeError(f"The related table {name!r} is joined on the target {case_key.name!r}.")
        if not key.data_type or get_type_family(key.data_type) != get_type_family(case_key.data_type):
            raise SqltreeError(
                f"The related table {name!r} cannot be joined: {case_key.name!r} in {cases.description} is "
                f"{case_key.sql_type}, and {key.name!r} in {source.description} is {key.sql_type}. Cast one in a query."
            )
    if related.time is None:
        _check_no_undeclared_time(engine, cases, roles, name, source, keys)
    timeline = _resolve_timeline(engine, roles, name, source, related.time) if related.time else None
    case_inputs, inputs = (tuple(map(convert_column, columns)) for columns in (case_keys, keys))
    return RelatedTable(name, source.name_parts, case_inputs, inputs, timeline), source


def convert_column(column: Column) -> InputColumn:
    """Return `column` as a model stores it. Raise SqltreeError if no model can read its type."""
    if not column.data_type:
        raise SqltreeError(
            f"The column {column.name!r} is {column.sql_type}, which a model cannot read. Cast it."
        )
    return InputColumn(column.name, column.data_type)


def has_identifier_name(column_name: str) -> bool:
    """Return whether a number with `column_name`, such as product_id, is a label and not a quantity."""
    return bool(_IDENTIFIER_NAME_PATTERN.search(column_name))


def has_time_name(column_name: str) -> bool:
    """Return whether a number with `column_name`, such as yearID or date_key, is a point in time."""
    return bool(_TIME_NAME_PATTERN.search(column_name))


def is_iso_date(value: object) -> bool:
    """Return whether `value` is the text of a date or timestamp."""
    return isinstance(value, str) and bool(_ISO_DATE_PATTERN.fullmatch(value))


def _check_no_undeclared_time(
    engine: Engine, cases: Source, roles: ColumnRoles, name: str, source: Source, keys: Sequence[Column]
) -> None:
    """Raise SqltreeError if both `cases` and `source`, which is declared without `time`, have a date."""
    date = roles.date or next((column for column in cases.columns if column.data_type in _DATE_TYPES), None)
    if not date:
        return
    columns = [column for column in source.columns if column not in keys]
    time_columns = (
        [column for column in columns if column.data_type in _DATE_TYPES]
        or [
            column
            for column in columns
            if get_type_family(column.data_type) == "number"
            and (has_time_name(column.name) or column.name.lower() == date.name.lower())
        ]
        or _find_text_dates(engine, source, columns)
    )
    if time_columns:
        names = " and ".join(repr(column.name) for column in time_columns)
        date_hint = "" if roles.date else f" and date={date.name!r}"
        raise SqltreeError(
            f"The cases have the date {date.name!r}, and the related table {name!r} has {names}, so a case could see "
            f"rows from its future. Declare time={time_columns[0].name!r}{date_hint}, or time=False if every row "
            "is known in advance."
        )


def _find_text_dates(engine: Engine, source: Source, columns: Sequence[Column]) -> list[Column]:
    """Return those of `columns` whose greatest value is the text of a date."""
    dialect = engine.dialect
    text_columns = [column for column in columns if column.data_type is DataType.TEXT]
    if not text_columns:
        return []
    maximums_sql = ", ".join(
        f"MAX({dialect.normalize_value(dialect.quote_identifier(column.name), DataType.TEXT)})"
        for column in text_columns
    )
    [maximums] = engine.fetch_all(f"SELECT {maximums_sql} FROM {source.sql} AS source_rows")
    return [column for column, maximum in zip(text_columns, maximums, strict=True) if is_iso_date(maximum)]


def _resolve_timeline(
    engine: Engine, roles: ColumnRoles, name: str, source: Source, time_name: str
) -> Timeline:
    time, date = source.get_column(time_name), roles.date
    if not date:
        raise SqltreeError(
            f"The related table {name!r} has time={time.name!r}, so each case needs a date, before which it sees "
            "the rows. Name that column with date=."
        )
    data_types = {date.data_type, time.data_type}
    if data_types != {DataType.INTEGER} and not data_types <= {*_DATE_TYPES}:
        raise SqltreeError(
            f"time={time.name!r} of the related table {name!r} is {time.sql_type}, and date={date.name!r} is "
            f"{date.sql_type}. Both must be dates or timestamps, or both integer periods. Cast one in a query."
        )
    dialect, timeline = engine.dialect, Timeline(convert_column(date), convert_column(time))
    if timeline.has_periods:
        return timeline
    if len(data_types) == 2 and DataType.TIMESTAMP_TZ in data_types:
        # The user's own SQL, which defined the target, compared the two columns in the session's time zone.
        [(time_zone,)] = engine.fetch_all(f"SELECT {dialect.time_zone_sql}")
        timeline = replace(timeline, time_zone=time_zone)
    time_sql = compile_time(dialect, timeline, timeline.time, dialect.quote_identifier(time.name))
    is_daily = time.data_type is DataType.DATE or not engine.fetch_all(
        f"SELECT 1 FROM {source.sql} AS source_rows WHERE {time_sql} % {MICROSECONDS_PER_DAY} <> 0 LIMIT 1"
    )
    return replace(timeline, is_daily=is_daily)
