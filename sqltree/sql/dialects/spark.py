"""The SQL dialect of Spark 4, in ANSI mode."""

# ruff: noqa: RUF012 (the base class declares these attributes as ClassVar)

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence

from sqltree.model.schema import DataType, DatePart, Value
from sqltree.sql.dialects.engine_dialect import (
    NAIVE_TIMESTAMP_TYPES,
    RECORD_VARIABLE,
    UNSIGNED_TO_SIGNED_TYPES,
    WIDE_INTEGER_TYPES,
    ColumnExpressions,
    ColumnValues,
    EngineDialect,
    InlineColumns,
    TraversalStyle,
    convert_to_list,
    format_select_list,
    order_arrays_for_sorting,
)

# The characters that a string literal can hold only as an escape sequence, and the $ that begins a variable.
_ESCAPED_CHARACTER = re.compile(r"(['\\\x00-\x1f]|\$(?=\{))")


class SparkDialect(EngineDialect):
    """SQL for Spark, which has no transactions and in which every scan and shuffle is expensive."""

    name = sqlglot_name = "spark"
    display_name = "Spark"

    invalid_column_name_pattern = r"[\s\x00,;{}()=]"  # in Delta tables
    star_exclude_keyword = "EXCEPT"
    casts_labels = True
    keeps_char_padding = True
    type_overrides = (
        {"UUID": "STRING", "TIME": "TIME", **UNSIGNED_TO_SIGNED_TYPES}
        | dict.fromkeys(WIDE_INTEGER_TYPES, "DECIMAL(38, 0)")
        | dict.fromkeys(NAIVE_TIMESTAMP_TYPES, "TIMESTAMP_NTZ")
    )
    normalization_templates = {
        DataType.FLOAT: "NANVL({0}, NULL)",
        DataType.TEXT: "CAST({0} AS STRING) COLLATE UTF8_BINARY",  # on Databricks, a cast keeps the collation
    }
    nan_matching_operators = ("<>", ">", ">=")
    compares_floats_as_doubles = True
    temporal_literal_templates = {
        **EngineDialect.temporal_literal_templates,
        DataType.TIMESTAMP: "TIMESTAMP_NTZ '{0}'",
    }
    date_part_operand_templates = {
        # Spark's conversion functions go through the session's local time, which repeats when daylight saving ends.
        DataType.TIMESTAMP_TZ: (
            "TIMESTAMP_NTZ '1970-01-01 00:00:00' + UNIX_SECONDS(CAST({0} AS TIMESTAMP_LTZ)) * INTERVAL '1' SECOND"
        ),
    }
    date_part_templates = {
        DatePart.HOUR: "HOUR({0})",
        DatePart.DAY_OF_WEEK: "(WEEKDAY({0}) + 1)",
        DatePart.MONTH: "MONTH({0})",
    }
    array_template = "ARRAY({0})"
    array_element_template = "ELEMENT_AT({0}, CAST({1} AS INT))"
    array_position_template = "NULLIF(ARRAY_POSITION({0}, {1}), 0)"
    # Adds a zero for which Spark has no code generator, which disables whole-stage code generation. Spark then
    # generates many small Java methods, instead of running out of memory on one large method.
    disable_codegen_template = "({0} + ARRAY_SORT(ARRAY(0), (a, b) -> 0)[0])"

    materialization_threshold = math.inf
    traversal_style = TraversalStyle.LAMBDAS
    integer_division_operator = "DIV"
    # Without column mapping, Delta refuses a column name with a space or a comma. Other formats ignore the property.
    table_properties_sql = " TBLPROPERTIES ('delta.columnMapping.mode' = 'name')"
    row_id_sql = "monotonically_increasing_id()"  # a window function would move all rows to one executor
    time_zone_sql = "current_timezone()"
    string_pattern = r"""[rR]'[^']*'|[rR]"[^"]*"|(?P<escaped>['"])(?:\\.|(?P=escaped){2}|(?!(?P=escaped)).)*+(?P=escaped)"""
    quoted_identifier_pattern = r"`(?:[^`]|``)*+`"
    unclosed_quote_pattern = r"""(?:['"`]|/\*).*"""

    # Quoting. Spark substitutes ${name} anywhere in a statement before parsing it, so the $ must be escaped.

    def quote_string(self, text: str) -> str:
        """Return a constant expression for `text` that has no escape sequence, since the setting
        spark.sql.parser.escapedStringLiterals changes what those mean.
        """
        parts_sql = [
            f"chr({ord(part)})" if part_index % 2 else f"'{part}'"
            for part_index, part in enumerate(_ESCAPED_CHARACTER.split(text))
            if part
        ]
        return f"concat({', '.join(parts_sql)})" if len(parts_sql) > 1 else "".join(parts_sql) or "''"

    def quote_identifier(self, name: str) -> str:
        return self.quote_qualified_name([name])

    def quote_qualified_name(self, parts: Iterable[str]) -> str:
        quoted_name = ".".join(map(super().quote_identifier, parts))
        if "${" not in quoted_name:
            return quoted_name
        # An alias accepts only literals here, and Spark concatenates adjacent ones.
        return f"IDENTIFIER({super().quote_string(quoted_name)})".replace("${", "$' '{")

    # Comparisons. Spark pads the constants for a CHAR(n) column only if the column is compared without a cast.

    def build_raw_comparison(self, raw_sql: str, operator: str, constant: Value, data_type: DataType) -> str:
        if data_type is not DataType.TEXT:
            return super().build_raw_comparison(raw_sql, operator, constant, data_type)
        return f"{raw_sql} {operator} {self._format_binary_string(constant)}"

    def build_raw_in_predicate(
        self, raw_sql: str, constants: Sequence[Value], data_type: DataType, negated: bool
    ) -> str:
        if data_type is not DataType.TEXT:
            return super().build_raw_in_predicate(raw_sql, constants, data_type, negated)
        literals = ", ".join(map(self._format_binary_string, constants))
        return f"{raw_sql} {'NOT IN' if negated else 'IN'} ({literals})"

    def _format_binary_string(self, text: Value) -> str:
        """Return a literal for `text` whose explicit collation overrides that of the column it is compared with."""
        return f"{self.format_literal(text, DataType.TEXT)} COLLATE UTF8_BINARY"

    # Scalar expressions

    def round_to_integer(self, value_sql: str) -> str:
        return f"CAST(rint({value_sql}) AS INTEGER)"

    def extract_interval_seconds(self, interval_sql: str) -> str:
        return f"CAST(CAST({interval_sql} AS DECIMAL(25, 6)) AS DOUBLE)"

    def extract_epoch_days(self, date_sql: str) -> str:
        return f"unix_date({date_sql})"

    def extract_epoch_microseconds(self, value_sql: str, zoned: bool) -> str:
        if zoned:
            return f"unix_micros({value_sql})"
        # unix_micros would interpret the value in the session's time zone.
        seconds_sql = f"CAST({value_sql} - TIMESTAMP_NTZ '1970-01-01 00:00:00' AS INTERVAL SECOND)"
        return f"CAST(CAST({seconds_sql} AS DECIMAL(19, 6)) * 1000000 AS BIGINT)"

    def extract_local_microseconds(self, zoned_sql: str, time_zone: str) -> str:
        return f"unix_micros(from_utc_timestamp({zoned_sql}, {self.quote_string(time_zone)}))"

    def build_error_call(self, message_sql: str) -> str:
        return f"raise_error({message_sql})"

    def count_range_matches(self, variable: str, stop_sql: str, condition_sql: str) -> str:
        predicate = f"{variable} -> {variable} < {stop_sql} AND {condition_sql}"
        return f"size(filter(sequence(0, {stop_sql}), {predicate}))"

    def hash_values(self, *values_sql: str) -> str:
        # The leading 1 decorrelates this from the hash inside approx_count_distinct, whose estimate on a hash
        # sample would otherwise be biased.
        return f"(xxhash64(1, {', '.join(values_sql)}) & {self.hash_range - 1})"

    # Relations

    def build_constant_array(self, sql_type: str, values: ColumnValues) -> str:
        value_strings = [None if value is None else str(value) for value in convert_to_list(values)]
        json_text = json.dumps(value_strings, separators=(",", ":"))
        # Hexadecimal protects text from backslash escapes and from the substitution of ${name}.
        json_sql = (
            f"CAST(X'{json_text.encode().hex()}' AS STRING)" if sql_type == "VARCHAR" else f"'{json_text}'"
        )
        return f"CAST(from_json({json_sql}, 'ARRAY<STRING>') AS ARRAY<{self.get_type_name(sql_type)}>)"

    def build_inline_table(self, columns: InlineColumns) -> str:
        arrays = (self.build_constant_array(*column) for column in columns.values())
        return f"(SELECT * FROM inline(arrays_zip({', '.join(arrays)})) AS inline({', '.join(columns)}))"

    def build_series(self, start_sql: str, stop_sql: str) -> str:
        sequence_sql = f"sequence(CAST({start_sql} AS BIGINT), {stop_sql} - 1)"
        return f"explode(CASE WHEN {stop_sql} > {start_sql} THEN {sequence_sql} END)"

    def build_histogram_query(
        self, relation_sql: str, key_column: str, bins_sql: Sequence[str], aggregates_sql: str
    ) -> str:
        # UNION ALL would need a scan and a shuffle per item of bins_sql. This needs one of each, and groups by
        # a single BIGINT: (key * len(bins_sql) + bundle) << 32 | bin.
        key_stride = len(bins_sql) << 32
        bin_offsets_sql = ", ".join(
            f"{bin_expression_index << 32} + {bin_sql}"
            for bin_expression_index, bin_sql in enumerate(bins_sql)
        )
        # Unless it is quoted, the word `array` makes Spark's lexer misread a later >>.
        exploded_relation = (
            f"(SELECT *, explode(`array`({bin_offsets_sql})) AS bin_offset FROM {relation_sql})"
        )
        keyed_relation = (
            f"(SELECT *, {key_column} * {key_stride}L + bin_offset AS group_key FROM {exploded_relation})"
        )
        return (
            f"SELECT int((group_key >> 32) % {len(bins_sql)}) AS bundle, "
            f"int(group_key DIV {key_stride}) AS {key_column}, int(group_key & {2**32 - 1}) AS code, "
            f"{aggregates_sql} FROM {keyed_relation} GROUP BY group_key"
        )

    # Arrays of records

    def get_record_array_type(self, field_types: Mapping[str, str]) -> str:
        fields = (f"{name}: {self.get_type_name(sql_type)}" for name, sql_type in field_types.items())
        return f"ARRAY<STRUCT<{', '.join(fields)}>>"

    def parse_record_array(self, json_sql: str, field_types: Mapping[str, str]) -> str:
        return f"from_json({json_sql}, '{self.get_record_array_type(field_types)}')"

    def build_sorted_record_array(self, field_arrays: Mapping[str, str], sort_field: str, length: int) -> str:
        arrays_sql, field_indices = order_arrays_for_sorting(
            field_arrays, sort_field, f"sequence({length}, 1)"
        )
        fields_sql = ", ".join(
            f"entry.`{field_index}` AS {name}" for name, field_index in field_indices.items()
        )
        return f"transform(sort_array(arrays_zip({', '.join(arrays_sql)}), false), entry -> struct({fields_sql}))"

    def count_records(self, records_sql: str) -> str:
        return f"size({records_sql})"

    def extract_record_field(
        self, records_sql: str, position_sql: str, field_name: str, type_name: str
    ) -> str:
        return f"try_element_at({records_sql}, CAST({position_sql} AS INT)).{field_name}"

    def select_records(self, records_sql: str, fields: ColumnExpressions, condition_sql: str = "true") -> str:
        filtered_sql = f"filter({records_sql}, {RECORD_VARIABLE} -> {condition_sql})"
        return f"transform({filtered_sql}, {RECORD_VARIABLE} -> struct({format_select_list(fields)}))"

    def sort_records(self, records_sql: str, key_sql: str, is_descending: bool, limit: int) -> str:
        index_sql = "-sqltree_index" if is_descending else "sqltree_index"
        entry_sql = f"struct({key_sql} AS sort_key, {index_sql} AS tie_breaker, {RECORD_VARIABLE} AS record)"
        entries_sql = f"transform({records_sql}, ({RECORD_VARIABLE}, sqltree_index) -> {entry_sql})"
        return f"transform(slice(sort_array({entries_sql}, {not is_descending}), 1, {limit}), entry -> entry.record)"

    def aggregate_records(self, fields: ColumnExpressions) -> str:
        return f"sort_array(collect_list(struct({format_select_list(fields)})))"

    # Statements. Tables have the session's default format: Parquet in Apache Spark, and Delta on Databricks. Parquet
    # has no DELETE and Delta has no DROP PARTITION, but both can overwrite a partition with no rows.

    def build_table_suffix(self, partition_column: str, primary_key: str | None = None) -> str:
        return f"\n) PARTITIONED BY ({partition_column})"

    def build_delete_statements(
        self, table: str, column_count: int, partition_column: str, values_sql: Sequence[str]
    ) -> list[str]:
        empty_query = f"SELECT {', '.join(['NULL'] * (column_count - 1))} WHERE FALSE"
        return [
            f"INSERT OVERWRITE {table} PARTITION ({partition_column} = {value_sql}) {empty_query}"
            for value_sql in values_sql
        ]


SPARK = SparkDialect()
