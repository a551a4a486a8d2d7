"""The SQL dialect of PostgreSQL 15 and later."""

# ruff: noqa: RUF012 (the base class declares these attributes as ClassVar)

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from sqltree.model.schema import DataType, DatePart, TextNormalization
from sqltree.sql.dialects.base import CREATE_INDEX_TEMPLATE, is_short_decimal
from sqltree.sql.dialects.engine_dialect import (
    NAIVE_TIMESTAMP_TYPES,
    RECORD_VARIABLE,
    UNSIGNED_TO_SIGNED_TYPES,
    WIDE_INTEGER_TYPES,
    ColumnExpressions,
    ColumnValues,
    EngineDialect,
    InlineColumns,
    ScoringCosts,
    convert_to_list,
    format_select_list,
)

_YEAR_BEFORE_1 = re.compile(r"(-\d+|0000)(-\d\d-\d\d)(.*)")  # in ISO 8601, whose year 0 is 1 BC


class PostgresDialect(EngineDialect):
    """SQL for PostgreSQL, which has no unsigned integers and limits identifiers to 63 bytes."""

    name = sqlglot_name = "postgres"
    display_name = "PostgreSQL"

    has_infinite_dates = True
    casts_labels = True
    type_overrides = (
        {"TINYINT": "SMALLINT", "DECIMAL": "NUMERIC", **UNSIGNED_TO_SIGNED_TYPES}
        | dict.fromkeys(WIDE_INTEGER_TYPES, "NUMERIC")
        | dict.fromkeys(NAIVE_TIMESTAMP_TYPES, "TIMESTAMP")
    )
    normalization_templates = {
        DataType.FLOAT: "NULLIF({0}, 'NaN'::FLOAT8)",
        DataType.DECIMAL: "NULLIF({0}, 'NaN'::NUMERIC)",
        DataType.TEXT: 'CAST({0} AS TEXT) COLLATE "C"',
    }
    nan_matching_operators = ("<>", ">", ">=")
    compares_floats_as_doubles = True
    text_normalization_templates = {
        TextNormalization.TRIM: "NULLIF(TRIM(CAST({0} AS TEXT)), '')",  # TRIM does not accept an enum
        TextNormalization.NFC: "NORMALIZE(CAST({0} AS TEXT))",
    }
    temporal_literal_templates = {
        **EngineDialect.temporal_literal_templates,
        DataType.TIMESTAMP_TZ: "TIMESTAMPTZ '{0}+00'",
    }
    date_part_operand_templates = {
        DataType.DATE: "CAST({0} AS DATE)",
        DataType.TIMESTAMP: "CAST({0} AS TIMESTAMP)",
        DataType.TIMESTAMP_NS: "CAST({0} AS TIMESTAMP)",
        DataType.TIMESTAMP_TZ: "CAST({0} AS TIMESTAMPTZ) AT TIME ZONE 'UTC'",
    }
    date_part_templates = {
        DatePart.HOUR: "CAST(EXTRACT(HOUR FROM {0}) AS INTEGER)",
        DatePart.DAY_OF_WEEK: "CAST(EXTRACT(ISODOW FROM {0}) AS INTEGER)",
        DatePart.MONTH: "CAST(EXTRACT(MONTH FROM {0}) AS INTEGER)",
    }
    array_template = "ARRAY[{0}]"
    array_element_template = "({0})[{1}]"
    create_index_template = CREATE_INDEX_TEMPLATE

    has_null_safe_hash_join = False
    materialization_threshold = 200_000
    scoring_costs = ScoringCosts(case_planning=30, case_condition=0, table_step=0.4)
    row_estimate_pattern = r"Plan Rows\W+(\d+)"
    integer_division_operator = "/"
    max_identifier_bytes = 63
    folds_unquoted_names = True

    # Compiled models

    def try_cast(self, value_sql: str, sql_type: str) -> str:
        """Return a plain CAST, which raises an error for an invalid value: PostgreSQL has no TRY_CAST."""
        return self.cast(value_sql, sql_type)

    def quote_string(self, text: str) -> str:
        if "\0" in text:
            raise self._make_unsupported_error(f"the NUL character in {text!r}")
        literal = "'{}'".format(text.replace("'", "''"))
        # Only in an E string is a backslash independent of the setting standard_conforming_strings.
        return "E" + literal.replace("\\", "\\\\") if "\\" in text else literal

    def format_double(self, value: float) -> str:
        # Without a cast, even 0.1e0 is a NUMERIC.
        return f"{value!r}::FLOAT8" if is_short_decimal(value) else f"'{value!r}'::FLOAT8"

    def _format_temporal(self, iso_value: str, data_type: DataType) -> str:
        if date_match := _YEAR_BEFORE_1.fullmatch(iso_value):
            year, month_and_day, time_text = date_match.groups()
            iso_value = f"{1 - int(year):04}{month_and_day} BC{time_text or ' 00:00:00'}"
        return super()._format_temporal(iso_value, data_type)

    # Scalar expressions

    def format_computed_double(self, value: float) -> str:
        return self.format_double(float(value))

    def count_set_bits(self, value_sql: str) -> str:
        return f"bit_count(CAST({value_sql} AS BIT(64)))"

    def approx_count_distinct(self, value_sql: str) -> str:
        return f"count(DISTINCT {value_sql})"

    def count_edges_below(self, value_sql: str, sql_type: str, edges: Sequence[Any]) -> str:
        # width_bucket counts the edges <= the value. Negating both gives the edges >= the value, which is the
        # complement of the result. Integers use ~, which also reverses the order and cannot overflow.
        if sql_type == "BIGINT":
            negated_sql = f"~CAST({value_sql} AS BIGINT)"
            negated_edges = [~edge for edge in edges]
        else:
            negated_sql = f"-{value_sql}"
            negated_edges = [edge.copy_negate() if isinstance(edge, Decimal) else -edge for edge in edges]
        edges_sql = self.build_constant_array(sql_type, negated_edges[::-1])
        return f"({len(edges)} - width_bucket({negated_sql}, {edges_sql}))"

    def extract_epoch_microseconds(self, value_sql: str, zoned: bool) -> str:
        return f"CAST(extract(epoch FROM {value_sql}) * 1000000 AS BIGINT)"

    def build_error_call(self, message_sql: str) -> str:
        return f"CAST({message_sql} AS FLOAT8)"  # the error of the failed cast quotes the message

    def count_range_matches(self, variable: str, stop_sql: str, condition_sql: str) -> str:
        return (
            f"(SELECT count(*) FROM generate_series(0, {stop_sql} - 1) AS {variable} WHERE {condition_sql})"
        )

    def hash_values(self, *values_sql: str) -> str:
        return f"(hash_record_extended(ROW({', '.join(values_sql)}), 1) & {self.hash_range - 1})"

    def hash_values_twice(self, *values_sql: str) -> str:
        # This equals the hash of a record with one BIGINT, without the cost of building the record.
        return f"(hashint8extended({self.hash_values(*values_sql)}, 1) & {self.hash_range - 1})"

    # Relations

    def build_constant_array(self, sql_type: str, values: ColumnValues) -> str:
        format_element = _quote_array_element if sql_type == "VARCHAR" else str
        elements = ",".join(
            "NULL" if value is None else format_element(value) for value in convert_to_list(values)
        )
        return f"CAST({self.quote_string(f'{{{elements}}}')} AS {self.get_type_name(sql_type)}[])"

    def build_inline_table(self, columns: InlineColumns) -> str:
        arrays = (self.build_constant_array(*column) for column in columns.values())
        return f"(SELECT * FROM unnest({', '.join(arrays)}) AS inline({', '.join(columns)}))"

    def build_series(self, start_sql: str, stop_sql: str) -> str:
        return f"generate_series(CAST({start_sql} AS BIGINT), {stop_sql} - 1)"

    def prevent_inlining(self, query: str) -> str:
        return f"{query} OFFSET 0"

    def build_projection_wrapper(
        self, projections: Sequence[ColumnExpressions], alias: str
    ) -> tuple[str, str]:
        # OFFSET 0 stops the planner from inlining an expression at each use. With LATERAL, filters can still
        # be pushed down to the relation.
        lateral_joins_sql = "".join(
            f"\nCROSS JOIN LATERAL (SELECT {format_select_list(projection)} OFFSET 0) AS sqltree_layer_{projection_index}"
            for projection_index, projection in enumerate(projections)
        )
        return "", f" AS {alias}{lateral_joins_sql}"

    # Arrays of records are JSONB, since a column can store an array of records only under a named type.

    def get_record_array_type(self, field_types: Mapping[str, str]) -> str:
        return "JSONB"

    def parse_record_array(self, json_sql: str, field_types: Mapping[str, str]) -> str:
        return f"CAST({json_sql} AS JSONB)"

    def build_sorted_record_array(self, field_arrays: Mapping[str, str], sort_field: str, length: int) -> str:
        ordinal_column = "sqltree_ordinal"
        return (
            f"(SELECT jsonb_agg(to_jsonb(entry) - '{ordinal_column}' ORDER BY entry.{sort_field} DESC, entry.{ordinal_column}) "
            f"FROM unnest({', '.join(field_arrays.values())}) WITH ORDINALITY "
            f"AS entry ({', '.join(field_arrays)}, {ordinal_column}))"
        )

    def count_records(self, records_sql: str) -> str:
        return f"jsonb_array_length({records_sql})"

    def extract_record_field(
        self, records_sql: str, position_sql: str, field_name: str, type_name: str
    ) -> str:
        record_sql = f"{records_sql} -> CAST({position_sql} - 1 AS INTEGER)"
        return f"CAST({record_sql} ->> {self._format_json_key(field_name)} AS {type_name})"

    def read_record_field(self, field_name: str, sql_type: str) -> str:
        return self.cast(f"{RECORD_VARIABLE} ->> {self._format_json_key(field_name)}", sql_type)

    def select_records(self, records_sql: str, fields: ColumnExpressions, condition_sql: str = "true") -> str:
        return (
            f"(SELECT coalesce(jsonb_agg({self._build_record(fields)} ORDER BY sqltree_index), '[]') "
            f"FROM {_expand_records(records_sql)} WHERE {condition_sql})"
        )

    def sort_records(self, records_sql: str, key_sql: str, is_descending: bool, limit: int) -> str:
        order_sql = f"{key_sql} {'DESC' if is_descending else 'ASC'}, sqltree_index"
        return (
            f"to_jsonb(ARRAY(SELECT {RECORD_VARIABLE} FROM {_expand_records(records_sql)} "
            f"ORDER BY {order_sql} LIMIT {limit}))"
        )

    def aggregate_records(self, fields: ColumnExpressions) -> str:
        return f"jsonb_agg({self._build_record(fields)} ORDER BY {self._build_record(fields)})"

    def _build_record(self, fields: ColumnExpressions) -> str:
        arguments = (f"{self._format_json_key(name)}, {sql}" for name, sql in fields.items())
        return f"jsonb_build_object({', '.join(arguments)})"

    def _format_json_key(self, field_name: str) -> str:
        """Convert the quoted identifier `field_name` to a string literal."""
        return self.quote_string(field_name[1:-1].replace('""', '"'))


def _expand_records(records_sql: str) -> str:
    """Return a FROM item with each record of the JSONB array `records_sql` and its index."""
    return f"jsonb_array_elements({records_sql}) WITH ORDINALITY AS entry ({RECORD_VARIABLE}, sqltree_index)"


def _quote_array_element(text: str) -> str:
    """Quote `text` as an element of PostgreSQL's array input syntax, as in `{"a","b"}`."""
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"'))


POSTGRES = PostgresDialect()
