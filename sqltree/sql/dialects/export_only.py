"""Dialects of the databases to which a model can be exported as SQL, but in which sqltree does not train."""

# ruff: noqa: RUF012 (the base class declares these attributes as ClassVar)

import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import ClassVar

from sqltree.model.schema import TIMESTAMP_TYPES, DataType, DatePart, Value, format_value
from sqltree.sql.dialects.base import CREATE_INDEX_TEMPLATE, Dialect, SizeLimit

_MAX_DOUBLE_TEMPLATE = f"{{0}}{sys.float_info.max}"  # replaces infinity where a column cannot store it

# SQLite's date functions keep only milliseconds. So the time zone offset is applied to the whole seconds, and
# the fraction is appended afterwards.
_SQLITE_OFFSET_TEMPLATE = (
    "LTRIM(SUBSTR({0}, 20), '.0123456789') || SUBSTR(':00', 1, 3 * ({0} GLOB '*:*[+-][0-9][0-9]'))"
)
_SQLITE_WHOLE_SECONDS_TEMPLATE = f"SUBSTR({{0}}, 1, 19) || {_SQLITE_OFFSET_TEMPLATE}"
_SQLITE_TIMESTAMP_TEMPLATE = (
    f"DATETIME({_SQLITE_WHOLE_SECONDS_TEMPLATE}) || PRINTF('%.9f', '0' || SUBSTR({{0}}, 20))"
)


class SQLiteDialect(Dialect):
    """SQL for SQLite, which stores temporal values as ISO text and decimals as floats."""

    name = sqlglot_name = "sqlite"
    display_name = "SQLite"

    # Before SQLite 3.46, 18 nested CASEs fill the parser's stack.
    max_case_depth: ClassVar[int | None] = 4
    normalization_templates = {
        DataType.TEXT: "CAST({0} AS TEXT) COLLATE BINARY",
        DataType.DATE: "DATE({0})",
        DataType.TIME: "TIME(SUBSTR({0}, 1, 8)) || PRINTF('%.9f', '0' || SUBSTR({0}, 9))",
        **dict.fromkeys(TIMESTAMP_TYPES, _SQLITE_TIMESTAMP_TEMPLATE),
    }
    normalized_literal_types: ClassVar[tuple[DataType, ...]] = (DataType.TIME, *TIMESTAMP_TYPES)
    infinity_template = "{0}9e999"
    temporal_literal_templates = {data_type: "'{0}'" for data_type in DataType if data_type.is_temporal}
    date_part_operand_templates = dict.fromkeys(TIMESTAMP_TYPES, _SQLITE_WHOLE_SECONDS_TEMPLATE)
    date_part_templates = {
        DatePart.HOUR: "CAST(STRFTIME('%H', {0}) AS INTEGER)",
        DatePart.DAY_OF_WEEK: "((STRFTIME('%w', {0}) + 6) % 7 + 1)",
        DatePart.MONTH: "CAST(STRFTIME('%m', {0}) AS INTEGER)",
    }
    greatest_template = "MAX({0})"
    least_template = "MIN({0})"
    nearest_integer_template = "CAST(ROUND({0}) AS INTEGER)"
    create_index_template = "CREATE INDEX {0}{1}_index ON {1} ({2})"

    def quote_identifier(self, name: str) -> str:
        return f"`{name.replace('`', '``')}`"  # in double quotes, an unknown column is parsed as a string

    def quote_string(self, text: str) -> str:
        if "\0" in text:
            return f"({' || CHAR(0) || '.join(map(self.quote_string, text.split(chr(0))))})"
        return super().quote_string(text)

    def format_double(self, value: float) -> str:
        # SQLite parses a few numbers inexactly in their shortest form, but none with 17 digits.
        if math.isinf(value):
            return super().format_double(value)
        return repr(value) if len(repr(value)) < 8 else f"{value:.17e}"

    def _format_decimal(self, digits: str, precision: int, scale: int) -> str:
        return digits if scale == 0 else self.format_double(float(digits))


class ClickHouseDialect(Dialect):
    """SQL for ClickHouse, which uses conversion functions for typed literals."""

    name = sqlglot_name = "clickhouse"
    display_name = "ClickHouse"

    query_byte_limit = SizeLimit(262_144, "the default of max_query_size")
    star_exclude_keyword = "EXCEPT"
    normalization_templates = {
        DataType.FLOAT: "if(isNaN({0}), NULL, toFloat64({0}))",
        DataType.TEXT: "toString({0})",
    }
    infinity_template = "{0}inf"
    temporal_literal_templates = {
        DataType.DATE: "toDate32('{0}')",
        DataType.TIME: "CAST('{0}' AS Time64(6))",
        DataType.TIMESTAMP: "toDateTime64('{0}', 6, 'UTC')",
        DataType.TIMESTAMP_NS: "toDateTime64('{0}', 9, 'UTC')",
        DataType.TIMESTAMP_TZ: "toDateTime64('{0}', 6, 'UTC')",
    }
    date_part_operand_templates = dict.fromkeys(TIMESTAMP_TYPES, "toTimeZone({0}, 'UTC')")
    date_part_templates = {
        DatePart.HOUR: "toHour({0})",
        DatePart.DAY_OF_WEEK: "toDayOfWeek({0})",
        DatePart.MONTH: "toMonth({0})",
    }
    array_template = "[{0}]"
    array_element_template = "arrayElement({0}, {1})"
    exp_template = "pow(e(), {0})"  # ClickHouse's exp is approximate
    nearest_integer_template = "toInt64(round({0}))"
    table_engine_sql = " ENGINE = MergeTree ORDER BY tuple()"

    def format_double(self, value: float) -> str:
        return repr(value)

    def _format_wide_integer(self, value: int) -> str:
        return f"toInt256('{value}')"

    def _format_decimal(self, digits: str, precision: int, scale: int) -> str:
        return f"toDecimal256('{digits}', {scale})"  # narrower decimals overflow in comparisons


class SQLServerDialect(Dialect):
    """SQL for SQL Server, which has no boolean literals and limits CASE nesting."""

    name = "sqlserver"
    sqlglot_name = "tsql"
    display_name = "SQL Server"

    max_case_depth = 4  # SQL Server's limit is 10
    expression_operand_limit = SizeLimit(65_535, "error 8632")
    max_identifier_bytes = 128
    invalid_column_name_pattern = r"\x00| \Z"  # trailing spaces are ignored, so two names could collide
    type_overrides = {"VARCHAR": "NVARCHAR(MAX)"}
    # Even a binary collation ignores trailing spaces, so a character is appended.
    normalization_templates = {
        DataType.TEXT: "(CAST({0} AS NVARCHAR(MAX)) + N'|') COLLATE Latin1_General_100_BIN2"
    }
    normalized_literal_types = (DataType.TEXT,)
    uuid_text_template = "LOWER({0})"  # a UNIQUEIDENTIFIER is cast to uppercase text
    boolean_literals = ("0", "1")
    boolean_predicate_template = "{0} = 1"
    infinity_template = _MAX_DOUBLE_TEMPLATE
    temporal_literal_templates = {
        DataType.DATE: "CAST('{0}' AS DATE)",
        DataType.TIME: "CAST('{0}' AS TIME)",
        DataType.TIMESTAMP: "CAST('{0}' AS DATETIME2)",
        DataType.TIMESTAMP_TZ: "CAST('{0} +00:00' AS DATETIMEOFFSET)",
    }
    date_part_operand_templates = {DataType.TIMESTAMP_TZ: "CAST(SWITCHOFFSET({0}, '+00:00') AS DATETIME2)"}
    date_part_templates = {
        DatePart.HOUR: "DATEPART(HOUR, {0})",
        # DATEPART(WEEKDAY) depends on SET DATEFIRST, so days are counted from the earliest date, a Monday.
        DatePart.DAY_OF_WEEK: "(DATEDIFF(DAY, CAST('0001-01-01' AS DATE), {0}) % 7 + 1)",
        DatePart.MONTH: "DATEPART(MONTH, {0})",
    }
    create_index_template = "CREATE CLUSTERED INDEX {1}_index ON {0}{1} ({2})"

    def quote_string(self, text: str) -> str:
        # SQL Server removes a backslash followed by a line break, and sqlcmd substitutes $(name). Splitting the
        # literal in the middle of those sequences prevents both.
        text_fragments = re.split(r"(?<=\\)(?=[\r\n])|(?<=\$)(?=\()", text)
        literals = ["N" + Dialect.quote_string(self, text_fragment) for text_fragment in text_fragments]
        return f"({' + '.join(literals)})" if len(literals) > 1 else literals[0]


class MySQLDialect(Dialect):
    """SQL for MySQL, in which text is compared as binary utf8mb4."""

    name = sqlglot_name = "mysql"
    display_name = "MySQL"

    max_identifier_bytes = 64
    type_overrides = {"VARCHAR": "VARCHAR(255) CHARACTER SET utf8mb4"}
    invalid_column_name_pattern = r"[\x00\U00010000-\U0010ffff]|\s\Z"
    normalization_templates = {
        DataType.TEXT: "CAST(CONVERT({0} USING utf8mb4) AS BINARY)",
        # MySQL would compare in the session's local time, which repeats an hour when daylight saving ends.
        # CAST with AT TIME ZONE would drop the fraction of a second.
        DataType.TIMESTAMP_TZ: "(TIMESTAMP '1970-01-01 00:00:00' + INTERVAL UNIX_TIMESTAMP({0}) SECOND)",
    }
    compares_floats_as_doubles = True
    infinity_template = _MAX_DOUBLE_TEMPLATE
    temporal_literal_templates = {
        **Dialect.temporal_literal_templates,
        DataType.TIMESTAMP_TZ: "TIMESTAMP '{0}'",
    }
    date_part_operand_templates = {DataType.TIMESTAMP_TZ: "CAST({0} AT TIME ZONE '+00:00' AS DATETIME(6))"}
    date_part_templates = {
        DatePart.HOUR: "HOUR({0})",
        DatePart.DAY_OF_WEEK: "(WEEKDAY({0}) + 1)",
        DatePart.MONTH: "MONTH({0})",
    }
    nearest_integer_template = "CAST(ROUND({0}) AS SIGNED)"
    create_index_template = CREATE_INDEX_TEMPLATE

    def quote_string(self, text: str) -> str:
        if re.search(r"[\\\0-\x1f]", text):  # escape sequences depend on the mode NO_BACKSLASH_ESCAPES
            return f"_utf8mb4 X'{text.encode().hex()}'"
        return "_utf8mb4" + super().quote_string(text)


class SnowflakeDialect(Dialect):
    """SQL for Snowflake, in which an empty collation makes text comparison binary."""

    name = sqlglot_name = "snowflake"
    display_name = "Snowflake"

    max_identifier_bytes = 255
    star_exclude_keyword = "EXCLUDE"
    nan_matching_operators = ("<>", ">", ">=")
    normalization_templates = {
        DataType.FLOAT: "NULLIF({0}, 'NaN'::DOUBLE)",
        DataType.TEXT: "COLLATE(CAST({0} AS VARCHAR), '')",
    }
    temporal_literal_templates = {
        DataType.DATE: "CAST('{0}' AS DATE)",
        DataType.TIME: "CAST('{0}' AS TIME)",
        DataType.TIMESTAMP: "CAST('{0}' AS TIMESTAMP_NTZ)",
        DataType.TIMESTAMP_NS: "CAST('{0}' AS TIMESTAMP_NTZ(9))",
        DataType.TIMESTAMP_TZ: "CAST('{0} +00:00' AS TIMESTAMP_TZ)",
    }
    date_part_operand_templates = {DataType.TIMESTAMP_TZ: "CONVERT_TIMEZONE('UTC', {0})"}
    date_part_templates = {
        DatePart.HOUR: "HOUR({0})",
        DatePart.DAY_OF_WEEK: "DAYOFWEEKISO({0})",
        DatePart.MONTH: "MONTH({0})",
    }

    def quote_identifier(self, name: str) -> str:
        # Snowflake stores a name that needs no quotes in upper case, and quoted names are case-sensitive.
        needs_no_quotes = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_$]*", name)
        return super().quote_identifier(name.upper() if needs_no_quotes else name)

    def format_double(self, value: float) -> str:
        return f"'{value!r}'::DOUBLE"  # even 0.1e0 is a NUMBER


class BigQueryDialect(Dialect):
    """SQL for BigQuery, which calls a timestamp without a time zone DATETIME."""

    name = sqlglot_name = "bigquery"
    display_name = "BigQuery"

    query_byte_limit = SizeLimit(1_000_000, "the maximum query length, 1 MB")
    max_identifier_bytes = 300
    invalid_column_name_pattern = r"[^A-Za-z0-9_]"
    star_exclude_keyword = "EXCEPT"
    normalization_templates = {
        DataType.FLOAT: "IF(IS_NAN({0}), NULL, {0})",
        DataType.TEXT: "COLLATE(CAST({0} AS STRING), '')",
    }
    infinity_template = "CAST('{0}inf' AS FLOAT64)"
    temporal_literal_templates = {**Dialect.temporal_literal_templates, DataType.TIMESTAMP: "DATETIME '{0}'"}
    date_part_operand_templates = {DataType.TIMESTAMP_TZ: "DATETIME({0}, 'UTC')"}
    date_part_templates = {
        DatePart.HOUR: "EXTRACT(HOUR FROM {0})",
        DatePart.DAY_OF_WEEK: "(MOD(EXTRACT(DAYOFWEEK FROM {0}) + 5, 7) + 1)",
        DatePart.MONTH: "EXTRACT(MONTH FROM {0})",
    }
    array_template = "[{0}]"
    array_element_template = "{0}[ORDINAL({1})]"
    remainder_template = "MOD({0}, {1})"

    def format_double(self, value: float) -> str:
        return super().format_double(value) if math.isinf(value) else repr(value)

    def _format_decimal(self, digits: str, precision: int, scale: int) -> str:
        return f"BIGNUMERIC '{digits}'"


class TrinoDialect(Dialect):
    """SQL for Trino, whose TIMESTAMP literals have nanosecond precision."""

    name = sqlglot_name = "trino"
    display_name = "Trino"

    query_byte_limit = SizeLimit(1_000_000, "the default of query.max-length")
    expression_operand_limit = SizeLimit(1400, "measured to stay within the JVM's 64 KB method limit")
    join_limit = SizeLimit(140, "to stay within the default of query.max-stage-count, 150")
    invalid_column_name_pattern = r"[\x00,]| \Z"  # in the Hive connector
    # Text is not cast, since Trino has no collations and a cast would keep the padding of a CHAR(n) column.
    normalization_templates = {DataType.FLOAT: "IF(IS_NAN({0}), NULL, {0})"}
    uuid_text_template = "CAST({0} AS VARCHAR)"
    temporal_literal_templates = {
        **Dialect.temporal_literal_templates,
        DataType.TIMESTAMP_NS: "TIMESTAMP '{0}'",
    }
    date_part_operand_templates = {DataType.TIMESTAMP_TZ: "{0} AT TIME ZONE 'UTC'"}
    date_part_templates = {
        DatePart.HOUR: "HOUR({0})",
        DatePart.DAY_OF_WEEK: "DAY_OF_WEEK({0})",
        DatePart.MONTH: "MONTH({0})",
    }

    def weigh_in_list(self, constant_count: int) -> int:
        # Trino generates bytecode for each constant of a short list, and looks up a set for a long one.
        return 3 * constant_count if constant_count < 8 else 3

    def build_constant_rows(self, column_types: Mapping[str, str], rows: Sequence[Sequence[Value]]) -> str:
        # Trino takes seconds to plan a thousand rows of VALUES, so the rows are one JSON string.
        json_text = json.dumps([list(map(format_value, row)) for row in rows], ensure_ascii=False)
        fields = ", ".join(
            f"{name} {self.get_type_name(sql_type)}" for name, sql_type in column_types.items()
        )
        return f"SELECT * FROM UNNEST(CAST(JSON {self.quote_string(json_text)} AS ARRAY(ROW({fields}))))"


EXPORT_ONLY_DIALECTS = (
    SQLiteDialect(),
    ClickHouseDialect(),
    SQLServerDialect(),
    MySQLDialect(),
    SnowflakeDialect(),
    BigQueryDialect(),
    TrinoDialect(),
)
