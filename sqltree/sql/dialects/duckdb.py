"""The SQL dialect of DuckDB. Exported SQL and stored macros also run on DuckDB 1.5."""

# ruff: noqa: RUF012 (the base class declares these attributes as ClassVar)

import json
from collections.abc import Mapping, Sequence

import numpy as np

from sqltree.model.schema import DataType, DatePart, TextNormalization, Value
from sqltree.sql.dialects.base import is_short_decimal
from sqltree.sql.dialects.engine_dialect import (
    RECORD_VARIABLE,
    ColumnExpressions,
    ColumnValues,
    EngineDialect,
    InlineColumns,
    ScoringCosts,
    TraversalStyle,
    convert_to_list,
    order_arrays_for_sorting,
)

_MAX_TEXT_IN_LIST_LENGTH = 12
# Parquet statistics ignore NaN, and DuckDB would evaluate NULLIF, <> or isnan from those statistics.
_IS_NOT_NAN = "IS DISTINCT FROM 'NaN'::DOUBLE"


class DuckDBDialect(EngineDialect):
    """SQL for DuckDB, which has native lists and structs, cheap hash joins and unsigned 64-bit hashes."""

    name = sqlglot_name = "duckdb"
    display_name = "DuckDB"

    star_exclude_keyword = "EXCLUDE"
    has_infinite_dates = True
    casts_labels = True
    normalization_templates = {
        DataType.FLOAT: f"IF({{0}} {_IS_NOT_NAN}, {{0}}, NULL)",
        DataType.TEXT: 'CAST({0} AS TEXT) COLLATE "binary"',
    }
    text_normalization_templates = {
        **EngineDialect.text_normalization_templates,
        TextNormalization.NFC: "NFC_NORMALIZE({0})",
    }
    temporal_literal_templates = {
        **EngineDialect.temporal_literal_templates,
        DataType.TIMESTAMP_NS: "TIMESTAMP_NS '{0}'",
        DataType.TIMESTAMP_TZ: "TIMESTAMPTZ '{0}+00'",
    }
    date_part_operand_templates = {
        # A model reads any of these types, and a cast would round 23:59:59.999999999 to the next day.
        # COALESCE gives an untyped NULL a type, without which EPOCH_US is ambiguous.
        **dict.fromkeys(
            (DataType.DATE, DataType.TIMESTAMP, DataType.TIMESTAMP_NS),
            "MAKE_TIMESTAMP(EPOCH_US(COALESCE({0}, CAST(NULL AS DATE))))",
        ),
        # AT TIME ZONE would call the ICU extension for each row, which is many times slower.
        DataType.TIMESTAMP_TZ: "MAKE_TIMESTAMP(EPOCH_US(CAST({0} AS TIMESTAMPTZ)))",
    }
    date_part_templates = {
        DatePart.HOUR: "HOUR({0})",
        DatePart.DAY_OF_WEEK: "ISODOW({0})",
        DatePart.MONTH: "MONTH({0})",
    }
    array_template = "[{0}]"
    array_element_template = "LIST_EXTRACT({0}, {1})"
    array_position_template = "LIST_POSITION({0}, {1})"
    nearest_integer_template = "CAST({0} AS BIGINT)"

    has_fast_recursive_cte = True
    has_cheap_joins = True
    has_min_max_statistics = True
    materialization_threshold = 2_000_000
    scoring_costs = ScoringCosts(case_planning=130, case_condition=0.003, table_step=0.08)
    row_estimate_pattern = r"Estimated Cardinality\W+(\d+)"
    traversal_style = TraversalStyle.JOINS
    integer_division_operator = "//"
    shift_amount_type = "BIGINT"
    stored_row_id_column = "rowid"
    hash_range = 2**64
    status_column_names = ("Count", "Success")

    # Compiled models

    def quote_string(self, text: str) -> str:
        if "\0" in text:  # DuckDB 1.x ends the statement at a NUL character
            return f"({' || CHR(0) || '.join(map(self.quote_string, text.split(chr(0))))})"
        return super().quote_string(text)

    def format_double(self, value: float) -> str:
        # A FLOAT column is compared with 0.1 in single precision, and 0.1e0 loses its exponent in a stored macro.
        return f"{value!r}::DOUBLE" if is_short_decimal(value) else f"'{value!r}'::DOUBLE"

    def _format_wide_integer(self, value: int) -> str:
        return str(value)

    def normalize_float_in_macro(self, value_sql: str) -> str:
        """Convert NaN to NULL inside a stored macro, where DuckDB 2.0 would store IF as a function that 1.5 lacks."""
        return f"CASE WHEN {value_sql} {_IS_NOT_NAN} THEN {value_sql} END"

    def extract_struct_field(self, struct_name: str, field_name: str) -> str:
        """Return SQL that reads `field_name` from the struct column or parameter `struct_name`. Both are unquoted."""
        return f"STRUCT_EXTRACT({self.quote_identifier(struct_name)}, {self.quote_string(field_name)})"

    def build_raw_comparison(self, raw_sql: str, operator: str, constant: Value, data_type: DataType) -> str:
        if data_type is not DataType.FLOAT:
            return super().build_raw_comparison(raw_sql, operator, constant, data_type)
        # In a WHERE clause, the Parquet reader would evaluate even this test from the statistics.
        return f"{self.build_comparison(raw_sql, operator, constant, data_type)} AND {raw_sql} {_IS_NOT_NAN}"

    def build_in_predicate(
        self, value_sql: str, constants: Sequence[Value], data_type: DataType, negated: bool = False
    ) -> str:
        if negated or data_type is not DataType.TEXT or len(constants) <= _MAX_TEXT_IN_LIST_LENGTH:
            return super().build_in_predicate(value_sql, constants, data_type, negated)
        array_sql = self.build_array(self.format_literal(constant, data_type) for constant in constants)
        return f"LIST_POSITION({array_sql}, {value_sql}) > 0"  # several times faster than IN inside a CASE

    def format_double_array(self, values: Sequence[Value | None]) -> str:
        # One string parses much faster than a literal per value.
        elements = ", ".join("NULL" if value is None else repr(float(value)) for value in values)
        return f"CAST('[{elements}]' AS DOUBLE[])"

    def build_constant_lookup(
        self, values: Sequence[Value | None], data_type: DataType, position_sql: str
    ) -> str:
        if data_type is DataType.FLOAT:
            return self.get_array_element(self.format_double_array(values), position_sql)
        return super().build_constant_lookup(values, data_type, position_sql)

    # Scalar expressions

    def extract_epoch_microseconds(self, value_sql: str, zoned: bool) -> str:
        return f"epoch_us({value_sql})"

    def build_error_call(self, message_sql: str) -> str:
        return f"error({message_sql})"

    def count_range_matches(self, variable: str, stop_sql: str, condition_sql: str) -> str:
        return f"len(list_filter(range({stop_sql}), lambda {variable}: {condition_sql}))"

    def hash_values(self, *values_sql: str) -> str:
        return f"hash({', '.join(values_sql)})"

    def _format_hash(self, value: int) -> str:
        # Without the cast, a comparison would widen both sides to 128 bits.
        return f"CAST({value} AS UBIGINT)"

    # Relations

    def build_constant_array(self, sql_type: str, values: ColumnValues) -> str:
        return _cast_string_to_list(_format_list_string(sql_type, values), sql_type)

    def build_inline_table(self, columns: InlineColumns) -> str:
        # Reading the strings from VALUES defers their parsing to run time, as in `build_array_row`.
        literals, select_items = [], []
        for name, (sql_type, values) in columns.items():
            if isinstance(values, range):
                literals.append(str(values.start))
                list_sql = f"range({name}, {values.stop}, {values.step})"
            elif isinstance(values, np.ndarray) and values.size and values.dtype.kind in "iuf":
                literals.append("'{}'".format(",".join(map(str, values.tolist()))))
                list_sql = f"string_split({name}, ',')"  # twice as fast as a cast to a list
            else:
                literals.append(_format_list_string(sql_type, values))
                list_sql = _cast_string_to_list(name, sql_type)
            select_items.append(f"CAST(unnest({list_sql}) AS {sql_type}) AS {name}")
        return f"(SELECT {', '.join(select_items)} FROM (VALUES ({', '.join(literals)})) AS literals ({', '.join(columns)}))"

    def build_array_row(self, columns: InlineColumns) -> str:
        # Reading the strings from VALUES defers the casts to run time. Constant folding would allocate an
        # object per element.
        list_literals = ", ".join(_format_list_string(*column) for column in columns.values())
        select_list = ", ".join(
            f"{_cast_string_to_list(name, sql_type)} AS {name}" for name, (sql_type, _) in columns.items()
        )
        return (
            f"(SELECT {select_list} FROM (VALUES ({list_literals})) AS list_strings ({', '.join(columns)}))"
        )

    def build_series(self, start_sql: str, stop_sql: str) -> str:
        return f"unnest(range({start_sql}, {stop_sql}))"

    def build_lookup_relation(self, table: str, column_names: Sequence[str]) -> str:
        # Aggregating to one row of lists lowers the cardinality estimate, so the planner keeps the join order.
        select_list = ", ".join(f"unnest(list({name})) AS {name}" for name in column_names)
        return f"(SELECT {select_list} FROM {table})"

    def prevent_filter_pushdown(self, query: str) -> str:
        return f"{query} OFFSET 0"

    # Arrays of records

    def get_record_array_type(self, field_types: Mapping[str, str]) -> str:
        return f"STRUCT({', '.join(f'{name} {sql_type}' for name, sql_type in field_types.items())})[]"

    def parse_record_array(self, json_sql: str, field_types: Mapping[str, str]) -> str:
        return f"CAST(CAST({json_sql} AS JSON) AS {self.get_record_array_type(field_types)})"

    def build_sorted_record_array(self, field_arrays: Mapping[str, str], sort_field: str, length: int) -> str:
        arrays_sql, field_indices = order_arrays_for_sorting(
            field_arrays, sort_field, f"range({length}, 0, -1)"
        )
        fields_sql = ", ".join(
            f"{name} := entry[{field_index + 1}]" for name, field_index in field_indices.items()
        )
        sorted_tuples_sql = f"list_sort(list_zip({', '.join(arrays_sql)}), 'DESC', 'NULLS LAST')"
        return f"list_transform({sorted_tuples_sql}, lambda entry: struct_pack({fields_sql}))"

    def count_records(self, records_sql: str) -> str:
        return f"len({records_sql})"

    def extract_record_field(
        self, records_sql: str, position_sql: str, field_name: str, type_name: str
    ) -> str:
        return f"list_extract({records_sql}, {position_sql}).{field_name}"

    def select_records(self, records_sql: str, fields: ColumnExpressions, condition_sql: str = "true") -> str:
        filtered_sql = f"list_filter({records_sql}, lambda {RECORD_VARIABLE}: {condition_sql})"
        return f"list_transform({filtered_sql}, lambda {RECORD_VARIABLE}: {_build_record(fields)})"

    def sort_records(self, records_sql: str, key_sql: str, is_descending: bool, limit: int) -> str:
        sign, order = ("-", "DESC") if is_descending else ("", "ASC")
        entry_sql = f"row({key_sql}, {sign}sqltree_index, {RECORD_VARIABLE})"
        entries_sql = f"list_transform({records_sql}, lambda {RECORD_VARIABLE}, sqltree_index: {entry_sql})"
        return f"list_transform(list_sort({entries_sql}, '{order}')[:{limit}], lambda entry: entry[3])"

    def aggregate_records(self, fields: ColumnExpressions) -> str:
        return f"list_sort(list({_build_record(fields)}))"


def _build_record(fields: ColumnExpressions) -> str:
    return f"struct_pack({', '.join(f'{name} := {sql}' for name, sql in fields.items())})"


def _format_list_string(sql_type: str, values: ColumnValues) -> str:
    """Return a string literal that contains `values`: JSON for VARCHAR, and DuckDB's list syntax otherwise."""
    if sql_type == "VARCHAR":
        return "'{}'".format(json.dumps(convert_to_list(values)).replace("'", "''"))
    return "'[{}]'".format(",".join(map(str, convert_to_list(values))).replace("None", "NULL"))


def _cast_string_to_list(string_sql: str, sql_type: str) -> str:
    """Return SQL that parses `string_sql` as a list of `sql_type`: from JSON for VARCHAR, else from DuckDB's list
    syntax.
    """
    source_sql = f"CAST({string_sql} AS JSON)" if sql_type == "VARCHAR" else string_sql
    return f"CAST({source_sql} AS {sql_type}[])"


DUCKDB = DuckDBDialect()
