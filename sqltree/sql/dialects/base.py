"""The `Dialect` base class: identifiers, literals, casts and the expressions that a compiled model needs."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cache, lru_cache
from typing import ClassVar, NamedTuple

import sqlglot
from sqlglot import exp
from sqlglot.generator import Generator

from sqltree.errors import SqltreeError
from sqltree.model.schema import DataType, DatePart, TextNormalization, Value

_FINITE_TEMPORAL_VALUE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d:)[\d:. T]*")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_SUBMICROSECOND_DIGITS = re.compile(r"(?<=\.\d{6})\d+")
_LOWERCASE_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SHORT_DECIMAL = re.compile(r"-?[\d.]{1,16}")  # at most 15 digits and a point
_MAX_UNTYPED_DECIMAL_PRECISION = 18
_MAX_FUNCTION_ARGUMENTS = 100  # SQLite accepts 127, and SQL Server 254
_QUOTE_CACHE_SIZE = 2**14  # a tree repeats a few column names and labels at thousands of nodes
CREATE_INDEX_TEMPLATE = "CREATE INDEX {1}_index ON {0}{1} ({2})"


class SizeLimit(NamedTuple):
    """The `maximum` size of SQL that a database accepts, and a `description` of its origin for error messages."""

    maximum: int
    description: str


class Dialect:
    """Writes SQL text for one database. The defaults are standard SQL; a subclass overrides what differs.

    Instances are stateless. Parameters that end in `_sql` are SQL text, and `sql_type` is always DuckDB's
    name for a type. In a template, `{0}` and `{1}` are the SQL text of the operands.
    """

    name: ClassVar[str]  # the value of the public `dialect` parameter
    display_name: ClassVar[str]
    sqlglot_name: ClassVar[str]

    # The maximum CASE depth of a compiled tree. It leaves room for CASEs around the tree and in its conditions.
    max_case_depth: ClassVar[int | None] = None
    query_byte_limit: ClassVar[SizeLimit | None] = None
    expression_operand_limit: ClassVar[SizeLimit | None] = None  # operands are column references and literals
    join_limit: ClassVar[SizeLimit | None] = None
    max_identifier_bytes: ClassVar[int] = 2**16
    # A regular expression that matches within any name that a table's column cannot have, even in quotes.
    invalid_column_name_pattern: ClassVar[str] = r"\x00"
    star_exclude_keyword: ClassVar[str | None] = None  # as in `SELECT * EXCLUDE (a)`; None if unsupported
    has_infinite_dates: ClassVar[bool] = False
    casts_labels: ClassVar[bool] = False  # whether a predicted label is cast to the target column's type

    # Translations of DuckDB's type names, for those that sqlglot translates incorrectly.
    type_overrides: ClassVar[Mapping[str, str]] = {}
    # See `normalize_value`.
    normalization_templates: ClassVar[Mapping[DataType, str]] = {}
    # See `normalize_text`. A dialect omits a normalization for which its engine has no function.
    text_normalization_templates: ClassVar[Mapping[TextNormalization, str]] = {
        TextNormalization.TRIM: "NULLIF(TRIM({0}), '')"
    }
    # If set, a CHAR(n) value keeps its padding in a cast or a join, and ignores it only when compared with a literal.
    keeps_char_padding: ClassVar[bool] = False
    # The data types whose literals are normalized too before a comparison.
    normalized_literal_types: ClassVar[tuple[DataType, ...]] = ()
    # The operators for which `NaN operator number` is true. The default is IEEE 754.
    nan_matching_operators: ClassVar[tuple[str, ...]] = ("<>",)
    # Whether a float column of either width is compared with an untyped literal, such as 0.1, in double precision.
    compares_floats_as_doubles: ClassVar[bool] = False
    uuid_text_template: ClassVar[str] = "{0}"  # see `normalize_uuid`

    boolean_literals: ClassVar[tuple[str, str]] = ("FALSE", "TRUE")
    infinity_template: ClassVar[str] = "CAST('{0}Infinity' AS DOUBLE)"  # the operand is "-" or ""
    temporal_literal_templates: ClassVar[Mapping[DataType, str]] = {
        DataType.DATE: "DATE '{0}'",
        DataType.TIME: "TIME '{0}'",
        DataType.TIMESTAMP: "TIMESTAMP '{0}'",
        DataType.TIMESTAMP_TZ: "TIMESTAMP '{0}+00:00'",
    }

    # Converts a column of each type to a value from which `date_part_templates` read the same fields in every
    # session. For a zoned timestamp those are the fields in UTC.
    date_part_operand_templates: ClassVar[Mapping[DataType, str]] = {}
    # Each gives an integer in the range that `DatePart` documents, and needs no parentheses in a comparison.
    date_part_templates: ClassVar[Mapping[DatePart, str]]

    array_template: ClassVar[str | None] = None  # None if compiled models do not use arrays in this dialect
    array_element_template: ClassVar[str] = "{0}[{1}]"  # 1-based
    array_position_template: ClassVar[str] = "ARRAY_POSITION({0}, {1})"  # 1-based; NULL if absent
    boolean_predicate_template: ClassVar[str] = "{0}"  # converts a boolean value to a predicate
    greatest_template: ClassVar[str] = "GREATEST({0})"
    least_template: ClassVar[str] = "LEAST({0})"
    nearest_integer_template: ClassVar[str] = "CAST(FLOOR({0} + 0.5) AS BIGINT)"
    exp_template: ClassVar[str] = "EXP({0})"
    remainder_template: ClassVar[str] = "({0} % {1})"
    # Wraps a numeric expression that is too large for the database's code generator.
    disable_codegen_template: ClassVar[str] = "({0})"

    table_engine_sql: ClassVar[str] = ""  # follows the column list of an exported CREATE TABLE
    # The operands are a schema with its dot (or ""), a table and its columns. None if joins gain nothing from an index.
    create_index_template: ClassVar[str | None] = None

    def create_generator(self, pretty: bool = False) -> Generator:
        """Return a new sqlglot generator for this dialect, which indents its output if `pretty`."""
        return sqlglot.Dialect.get_or_raise(self.sqlglot_name).generator(pretty=pretty)

    # Identifiers and types

    def quote_identifier(self, name: str) -> str:
        return _quote_identifier(self, name)

    def quote_qualified_name(self, parts: Iterable[str]) -> str:
        """Quote each of `parts`, such as a schema name and a table name, and join them with dots."""
        return ".".join(map(self.quote_identifier, parts))

    def get_type_name(self, sql_type: str) -> str:
        """Translate DuckDB's type name `sql_type` to this dialect."""
        return self.type_overrides.get(sql_type) or _translate_type_name(sql_type, self.sqlglot_name)

    def cast(self, value_sql: str, sql_type: str) -> str:
        """Return a CAST of `value_sql` to this dialect's equivalent of DuckDB's type `sql_type`."""
        return f"CAST({value_sql} AS {self.get_type_name(sql_type)})"

    def try_cast(self, value_sql: str, sql_type: str) -> str:
        """Return a cast to `sql_type` that yields NULL for a value that cannot be converted."""
        return f"TRY_{self.cast(value_sql, sql_type)}"

    def cast_label(self, label_sql: str, sql_type: str) -> str:
        """Return SQL that casts the predicted class `label_sql` to the target column's type `sql_type`.

        A dialect whose `casts_labels` is false returns `label_sql` unchanged.
        """
        return self.cast(label_sql, sql_type) if self.casts_labels else label_sql

    # Literals

    def quote_string(self, text: str) -> str:
        return _quote_string(self, text)

    def format_literal(self, value: Value, data_type: DataType) -> str:
        """Return an exact SQL literal for `value`. A string becomes a date or time literal if `data_type` is
        temporal.
        """
        if isinstance(value, bool):
            return self.boolean_literals[value]
        if isinstance(value, float):
            return self.format_double(float(value))
        if isinstance(value, int):
            return str(value) if abs(value) < 2**63 else self._format_wide_integer(value)
        if isinstance(value, Decimal):
            decimal_text = format(value, "f")
            integer_part, _, fractional_digits = decimal_text.lstrip("-0").partition(".")
            return self._format_decimal(
                decimal_text, max(len(integer_part + fractional_digits), 1), len(fractional_digits)
            )
        return self._format_temporal(value, data_type) if data_type.is_temporal else self.quote_string(value)

    def format_double(self, value: float) -> str:
        """Return a literal that the database parses as exactly the DOUBLE `value`."""
        if math.isinf(value):
            return self.infinity_template.format("-" if value < 0 else "")
        float_text = repr(value)
        return float_text if "e" in float_text else f"{float_text}e0"  # without an exponent it is a DECIMAL

    def _format_wide_integer(self, value: int) -> str:
        """Return a literal for an integer outside the range of BIGINT."""
        return self.format_literal(Decimal(value), DataType.DECIMAL)

    def _format_decimal(self, digits: str, precision: int, scale: int) -> str:
        if precision <= _MAX_UNTYPED_DECIMAL_PRECISION:
            return digits
        return f"CAST('{digits}' AS DECIMAL({precision}, {scale}))"

    def _format_temporal(self, iso_value: str, data_type: DataType) -> str:
        if data_type not in self.temporal_literal_templates:
            # The dialect has no nanosecond timestamps. Truncating a threshold to microseconds is exact, since
            # no value of a microsecond column lies between the two.
            iso_value, data_type = _SUBMICROSECOND_DIGITS.sub("", iso_value), DataType.TIMESTAMP
        if not (self.has_infinite_dates or _FINITE_TEMPORAL_VALUE.fullmatch(iso_value)):
            raise self._make_unsupported_error(f"the {data_type} {iso_value!r}")
        if data_type not in (DataType.DATE, DataType.TIME) and _ISO_DATE.fullmatch(iso_value):
            iso_value += " 00:00:00"  # required by MySQL, and before a time zone offset
        return self.temporal_literal_templates[data_type].format(iso_value)

    def _make_unsupported_error(self, value_description: str) -> SqltreeError:
        return SqltreeError(
            f"The model needs {value_description}, which {self.display_name} cannot hold. Train it without such "
            "values, or choose another dialect."
        )

    # Comparisons

    def normalize_value(self, value_sql: str, data_type: DataType) -> str:
        """Wrap `value_sql` so that NaN becomes NULL and text is compared by bytes, ignoring its collation."""
        return self.normalization_templates.get(data_type, "{0}").format(value_sql)

    def normalize_text(self, text_sql: str, normalizations: Sequence[TextNormalization]) -> str:
        """Return SQL that applies `normalizations` to `text_sql`, in order."""
        for normalization in normalizations:
            text_sql = self.text_normalization_templates.get(normalization, "{0}").format(text_sql)
        return text_sql

    def normalize_uuid(self, value_sql: str, constants: Iterable[Value]) -> str:
        """Wrap `value_sql` so that a UUID column becomes lowercase text, if all of `constants` are UUIDs.

        A model records a UUID column as text, so only the constants that it is compared with reveal its type.
        """
        are_uuids = all(isinstance(value, str) and _LOWERCASE_UUID.fullmatch(value) for value in constants)
        return self.uuid_text_template.format(value_sql) if are_uuids else value_sql

    def build_comparison(self, value_sql: str, operator: str, constant: Value, data_type: DataType) -> str:
        """Return the predicate `value_sql operator constant`, with `constant` written as a literal of `data_type`.

        The caller must already have applied `normalize_value` (NaN to NULL, binary collation) to `value_sql`.
        """
        is_untyped = self.compares_floats_as_doubles and is_short_decimal(constant)
        literal = str(constant) if is_untyped else self._format_compared_literal(constant, data_type)
        return f"{self.normalize_uuid(value_sql, [constant])} {operator} {literal}"

    def build_in_predicate(
        self, value_sql: str, constants: Sequence[Value], data_type: DataType, negated: bool = False
    ) -> str:
        """Return `value_sql IN (constants)`, or NOT IN if `negated`.

        The caller must already have applied `normalize_value` (NaN to NULL, binary collation) to `value_sql`.
        """
        literals = ", ".join(self._format_compared_literal(constant, data_type) for constant in constants)
        return f"{self.normalize_uuid(value_sql, constants)} {'NOT IN' if negated else 'IN'} ({literals})"

    def weigh_in_list(self, constant_count: int) -> int:
        """Return how many operands an IN list of `constant_count` constants adds toward `expression_operand_limit`."""
        return constant_count

    def build_raw_comparison(self, raw_sql: str, operator: str, constant: Value, data_type: DataType) -> str:
        """Return `build_comparison` for the unnormalized value `raw_sql`, with only the normalization that
        `operator` needs. The predicate is valid only in a WHEN clause.
        """
        if not data_type.is_numeric or operator in self.nan_matching_operators:
            raw_sql = self.normalize_value(raw_sql, data_type)
        return self.build_comparison(raw_sql, operator, constant, data_type)

    def build_raw_in_predicate(
        self, raw_sql: str, constants: Sequence[Value], data_type: DataType, negated: bool
    ) -> str:
        """Return `build_in_predicate` for the unnormalized value `raw_sql`."""
        return self.build_in_predicate(
            self.normalize_value(raw_sql, data_type), constants, data_type, negated
        )

    def _format_compared_literal(self, constant: Value, data_type: DataType) -> str:
        literal = self.format_literal(constant, data_type)
        if data_type in self.normalized_literal_types:
            return self.normalize_value(literal, data_type)
        return literal

    # Dates

    def extract_date_part(self, part: DatePart, value_sql: str, data_type: DataType) -> str:
        """Return SQL for `part` of `value_sql`, a date or timestamp of `data_type`, whatever the session's settings."""
        operand_sql = self.date_part_operand_templates.get(data_type, "{0}").format(value_sql)
        return self.date_part_templates[part].format(operand_sql)

    # Arrays and selection among values

    def build_array(self, elements_sql: Iterable[str]) -> str:
        if self.array_template is None:
            raise self._make_unsupported_error("a list")
        return self.array_template.format(", ".join(elements_sql))

    def format_double_array(self, values: Sequence[float]) -> str:
        return self.build_array(map(self.format_double, values))

    def get_array_element(self, array_sql: str, position_sql: str) -> str:
        """Return SQL for the element of `array_sql` at the 1-based position `position_sql`."""
        return self.array_element_template.format(array_sql, position_sql)

    def build_choice(self, choices_sql: Sequence[str], position_sql: str) -> str:
        """Return SQL that evaluates to the item of `choices_sql` at the 1-based position `position_sql`."""
        # Preferred, since a database may evaluate the operand of a CASE once per WHEN.
        if self.array_template:
            return self.get_array_element(self.build_array(choices_sql), position_sql)
        when_clauses = " ".join(
            f"WHEN {position} THEN {choice}" for position, choice in enumerate(choices_sql, 1)
        )
        return f"CASE {position_sql} {when_clauses} END"

    def build_constant_lookup(
        self, values: Sequence[Value | None], data_type: DataType, position_sql: str
    ) -> str:
        """Return SQL that evaluates to the item of `values` at the 1-based position `position_sql`."""
        literals = ["NULL" if value is None else self.format_literal(value, data_type) for value in values]
        return self.build_choice(literals, position_sql)

    def build_greatest(self, values_sql: Sequence[str]) -> str:
        return _build_nested_calls(self.greatest_template, values_sql)

    def build_least(self, values_sql: Sequence[str]) -> str:
        return _build_nested_calls(self.least_template, values_sql)

    def build_star_exclude(self, quoted_names: Iterable[str]) -> str:
        """Return the select item for all columns except `quoted_names`. Requires `star_exclude_keyword`."""
        assert self.star_exclude_keyword
        return f"* {self.star_exclude_keyword} ({', '.join(quoted_names)})"

    # Exported tables

    def build_constant_rows(self, column_types: Mapping[str, str], rows: Sequence[Sequence[Value]]) -> str:
        """Return the source of an INSERT of `rows`. They have no NULL, and none of `column_types` is temporal."""
        rows_sql = (", ".join(self.format_literal(value, DataType.TEXT) for value in row) for row in rows)
        return f"VALUES\n({'),\n('.join(rows_sql)})"


def is_short_decimal(value: Value) -> bool:
    """Return whether `value` is a float that is unchanged when its text is parsed as a DECIMAL and cast to DOUBLE."""
    return isinstance(value, float) and bool(_SHORT_DECIMAL.fullmatch(str(value)))


def _build_nested_calls(template: str, arguments: Sequence[str]) -> str:
    """Return SQL that applies an associative function, given as a `template` such as "LEAST({0})", to `arguments`.

    Calls are nested so that none has more than `_MAX_FUNCTION_ARGUMENTS`. A single argument is returned unchanged.
    """
    while len(arguments) > _MAX_FUNCTION_ARGUMENTS:
        inner_call = template.format(", ".join(arguments[:_MAX_FUNCTION_ARGUMENTS]))
        arguments = [inner_call, *arguments[_MAX_FUNCTION_ARGUMENTS:]]
    return template.format(", ".join(arguments)) if len(arguments) > 1 else arguments[0]


@cache
def _get_shared_generator(dialect: Dialect) -> Generator:
    return dialect.create_generator()


@lru_cache(_QUOTE_CACHE_SIZE)
def _quote_identifier(dialect: Dialect, name: str) -> str:
    return _get_shared_generator(dialect).sql(exp.Identifier(this=name, quoted=True))


@lru_cache(_QUOTE_CACHE_SIZE)
def _quote_string(dialect: Dialect, text: str) -> str:
    return _get_shared_generator(dialect).sql(exp.Literal.string(text))


@cache
def _translate_type_name(sql_type: str, sqlglot_name: str) -> str:
    return exp.DataType.build(sql_type, dialect="duckdb").sql(sqlglot_name)
