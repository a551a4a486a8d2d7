"""The "derivation" of a feature that aggregates related rows. It holds names and enumerated values, and never SQL."""

from typing import Any

from sqltree.model.related import AggregateFunction, RelatedDerivation, RelatedTable, RowFilter, Timeline
from sqltree.model.schema import TIMESTAMP_TYPES, DataType, InputColumn
from sqltree.model.serialization.scalars import (
    check_condition,
    check_keys,
    check_type,
    read_list,
    read_optional,
    read_string,
    read_value,
    write_value,
)

RELATED_TYPE = "related"


def write_input_column(column: InputColumn) -> dict[str, object]:
    return {"name": column.name, "kind": column.data_type}


def read_input_column(column_json: Any) -> InputColumn:
    check_keys(column_json, ("name", "kind"))
    return InputColumn(read_string(column_json["name"]), DataType(column_json["kind"]))


def write_related_derivation(derivation: RelatedDerivation) -> dict[str, object]:
    row_filter = derivation.filter
    return {
        "type": RELATED_TYPE,
        "table": _write_table(derivation.table),
        "function": derivation.function,
        "column": derivation.column and write_input_column(derivation.column),
        "filter": row_filter
        and {"column": write_input_column(row_filter.column), "value": write_value(row_filter.value)},
        "window": derivation.window,
        "scale": derivation.scale,
    }


def _write_table(table: RelatedTable) -> dict[str, object]:
    timeline = table.timeline
    return {
        "name": table.name,
        "relation": table.relation,
        "case_keys": list(map(write_input_column, table.case_keys)),
        "keys": list(map(write_input_column, table.keys)),
        "timeline": timeline
        and {
            "date": write_input_column(timeline.date),
            "time": write_input_column(timeline.time),
            "daily": timeline.is_daily,
            "time_zone": timeline.time_zone,
        },
    }


def read_related_derivation(derivation_json: Any) -> RelatedDerivation:
    """Parse `derivation_json`. Raise ValueError if it is not a derivation that can be computed."""
    check_keys(derivation_json, ("type", "table", "function", "column", "filter", "window", "scale"))
    derivation = RelatedDerivation(
        _read_table(derivation_json["table"]),
        AggregateFunction(derivation_json["function"]),
        read_optional(read_input_column, derivation_json["column"]),
        read_optional(_read_filter, derivation_json["filter"]),
        read_optional(lambda window: check_type(int, window), derivation_json["window"]),
        check_type(int, derivation_json["scale"]),
    )
    if reason := derivation.find_error():
        raise ValueError(reason)
    return derivation


def _read_filter(filter_json: Any) -> RowFilter:
    check_keys(filter_json, ("column", "value"))
    column = read_input_column(filter_json["column"])
    return RowFilter(column, read_value(filter_json["value"], column.data_type))


def _read_table(table_json: Any) -> RelatedTable:
    check_keys(table_json, ("name", "relation", "case_keys", "keys", "timeline"))
    table = RelatedTable(
        read_string(table_json["name"]),
        read_optional(lambda parts: read_list(read_string, parts), table_json["relation"]),
        read_list(read_input_column, table_json["case_keys"]),
        read_list(read_input_column, table_json["keys"]),
        read_optional(_read_timeline, table_json["timeline"]),
    )
    check_condition(0 < len(table.keys) == len(table.case_keys), "a related table's keys are not paired")
    check_condition(table.relation is None or 0 < len(table.relation) <= 3, "a relation's name is invalid")
    return table


def _read_timeline(timeline_json: Any) -> Timeline:
    check_keys(timeline_json, ("date", "time", "daily", "time_zone"))
    date, time = read_input_column(timeline_json["date"]), read_input_column(timeline_json["time"])
    data_types = {date.data_type, time.data_type}
    check_condition(
        data_types == {DataType.INTEGER} or data_types <= {DataType.DATE, *TIMESTAMP_TYPES},
        "a related table's time cannot be compared with the date",
    )
    time_zone = read_optional(read_string, timeline_json["time_zone"])
    return Timeline(date, time, check_type(bool, timeline_json["daily"]), time_zone)
