"""Text formats of numbers, dates and missing values, each with SQL that recognizes and parses it."""

from dataclasses import dataclass

from sqltree.sql.dialects import EMBEDDED_DIALECT

_NA_VALUE_LIST = (
    r",NA,na,N/A,n/a,NULL,null,None,NaN,nan,<NA>,?,.,\N,#N/A,#DIV/0!,#VALUE!,#REF!,#NUM!,#NAME?,#NULL!"
)
NA_VALUES = frozenset(_NA_VALUE_LIST.split(","))


def build_na_to_null_sql(cell_sql: str) -> str:
    """Return SQL that trims the text `cell_sql`, and gives NULL if it is empty or a marker such as `NA`."""
    # DuckDB would plan an IN list of this length as a join, one for each column.
    is_na = f"list_contains(string_split('{_NA_VALUE_LIST}', ','), trim({cell_sql}))"
    return f"CASE WHEN NOT {is_na} THEN trim({cell_sql}) END"


@dataclass(frozen=True)
class ValueFormat:
    """One way of writing values of `sql_type` as text, such as `1.234,5` or `03/04/2020`."""

    sql_type: str
    pattern: str  # a regular expression that matches every value in full
    # SQL that converts the trimmed text `{value}` to `sql_type`, or to NULL on failure. Empty means TRY_CAST.
    cast_template: str = ""
    decimal_mark: str = ""  # for numbers
    date_format: str = ""  # for dates, in strptime syntax

    def build_match_sql(self, value_sql: str) -> str:
        """Return a predicate that is true if the text `value_sql` is a valid value in this format."""
        matches_pattern = f"regexp_full_match({value_sql}, {EMBEDDED_DIALECT.quote_string(self.pattern)})"
        if self.sql_type in ("VARCHAR", "DOUBLE", "BOOLEAN"):  # the cast cannot fail if the pattern matches
            return matches_pattern
        return (
            f"CASE WHEN {matches_pattern} THEN {self._build_try_cast(value_sql)} IS NOT NULL ELSE false END"
        )

    def build_parse_sql(self, cell_sql: str, is_clean: bool) -> str:
        """Return SQL that converts the raw text `cell_sql` to `sql_type`.

        `is_clean` means that no cell has padding or an NA marker. The SQL raises an error for an unparsable
        value, which a view can encounter after its file has changed.
        """
        if is_clean and not self.cast_template:
            return f"CAST({cell_sql} AS {self.sql_type})"
        trimmed_sql = build_na_to_null_sql(cell_sql)
        # The built-in cast ignores padding, so only a custom cast needs the trimmed text.
        parsed_sql = self._build_try_cast(trimmed_sql if self.cast_template else cell_sql)
        if self.sql_type == "DOUBLE":
            parsed_sql = f"nullif({parsed_sql}, 'NaN')"
        return f"coalesce({parsed_sql}, CAST({trimmed_sql} AS {self.sql_type}))"

    def _build_try_cast(self, value_sql: str) -> str:
        if self.cast_template:
            return self.cast_template.replace("{value}", value_sql)
        return f"TRY_CAST({value_sql} AS {self.sql_type})"


_INTEGER_PATTERN = "(0|[1-9][0-9]*)"  # 007 is an identifier, not a number
_DATE_PATTERN = "[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}"
_TIME_PATTERN = "[0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.][0-9]+)?)?"
_OR_INFINITY_PATTERN = "|-?infinity"


def _build_float_pattern(decimal_mark: str) -> str:
    """Return a regular expression for floating-point numbers written with `decimal_mark`."""
    return f"[-+]?(({_INTEGER_PATTERN}([{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)([eE][-+]?[0-9]+)?|(?i:inf|infinity))"


POINT_FLOAT = ValueFormat("DOUBLE", _build_float_pattern("."), decimal_mark=".")
COMMA_FLOAT = ValueFormat(
    "DOUBLE", _build_float_pattern(","), "TRY_CAST(replace({value}, ',', '.') AS DOUBLE)", decimal_mark=","
)
NUMERIC_CODE = ValueFormat("VARCHAR", "[0-9]+([.][0-9]+)?")  # such as the diagnosis code 038.9

# Formats that do not depend on the locale, in order of preference. yes/no and T/F remain text.
UNAMBIGUOUS_FORMATS = (
    ValueFormat("BOOLEAN", "(?i)true|false"),
    ValueFormat("BIGINT", f"[-+]?{_INTEGER_PATTERN}"),
    ValueFormat("VARCHAR", "[-+]?[0-9]+"),  # digits with leading zeros, or too many for a BIGINT
    ValueFormat("DATE", _DATE_PATTERN + _OR_INFINITY_PATTERN),
    ValueFormat("TIMESTAMP", f"{_DATE_PATTERN}([ T]{_TIME_PATTERN})?{_OR_INFINITY_PATTERN}"),
    ValueFormat(
        "TIMESTAMPTZ",
        f"{_DATE_PATTERN}[ T]{_TIME_PATTERN}(Z| UTC|[-+][0-9]{{2}}(:?[0-9]{{2}})?){_OR_INFINITY_PATTERN}",
    ),
    ValueFormat("TIME", _TIME_PATTERN),
)


def _build_decorated_number_formats(decimal_mark: str) -> list[ValueFormat]:
    """Return formats for numbers with thousands separators, a currency symbol or a percent sign, and `decimal_mark`.

    Each currency has its own format, so a column that mixes currencies remains text.
    """
    thousands_separator_pattern = rf"[{'.' if decimal_mark == ',' else ','}' \x{{a0}}\x{{202f}}]"
    grouped_integer_pattern = f"[1-9][0-9]{{0,2}}({thousands_separator_pattern}[0-9]{{3}})+"
    number_pattern = f"({grouped_integer_pattern}|{_INTEGER_PATTERN})([{decimal_mark}][0-9]+)?"
    digits_sql = f"replace(regexp_replace({{value}}, '[^-0-9{decimal_mark}]', '', 'g'), ',', '.')"
    optional_space_pattern = r"[ \x{a0}]?"
    currency_symbols = "€$£" if decimal_mark == "." else "€"  # in $3,750 the comma always separates thousands
    currency_patterns = [
        f"-?([{currency_symbol}]{optional_space_pattern}-?)?{number_pattern}({optional_space_pattern}[{currency_symbol}])?"
        for currency_symbol in currency_symbols
    ]
    return [
        *(
            ValueFormat("DOUBLE", pattern, f"TRY_CAST({digits_sql} AS DOUBLE)", decimal_mark)
            for pattern in (f"-?{number_pattern}", *currency_patterns)
        ),
        ValueFormat(
            "DOUBLE",
            f"-?{number_pattern}{optional_space_pattern}%",
            f"TRY_CAST({digits_sql} || 'e-2' AS DOUBLE)",
            decimal_mark,
        ),
    ]


# Simplest first.
NUMBER_FORMATS = (
    POINT_FLOAT,
    COMMA_FLOAT,
    *_build_decorated_number_formats("."),
    *_build_decorated_number_formats(","),
)

_TIME_SUFFIXES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
# Without these patterns, strptime would read the year of 1/2/20 as 20 AD, and the version 1.2.20 as a date.
_DATE_FORMATS_BY_PATTERN = {
    "[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}": "%d/%m/%Y|%m/%d/%Y|%d-%m-%Y|%m-%d-%Y|%d.%m.%Y|%m.%d.%Y",
    "[0-9]{1,2}/[0-9]{1,2}/[0-9]{2}": "%d/%m/%y|%m/%d/%y|%y/%m/%d",
    "[0-9]{2}[-.][0-9]{2}[-.][0-9]{2}": "%d-%m-%y|%m-%d-%y|%y-%m-%d|%d.%m.%y|%m.%d.%y",
    "[0-9]{4}[.][0-9]{1,2}[.][0-9]{1,2}": "%Y.%m.%d",
    "[0-9]{1,2}[- ]?[A-Za-z]{3,9}[- ]?[0-9]{4}": "%d %b %Y|%d-%b-%Y|%d%b%Y|%d %B %Y",
    "[0-9]{1,2}-[A-Za-z]{3}-[0-9]{2}": "%d-%b-%y",
    "[A-Za-z]{3,9} [0-9]{1,2}, [0-9]{4}": "%b %d, %Y|%B %d, %Y",
}


def build_date_format(date_format: str, pattern: str = ".*") -> ValueFormat:
    """Return the format of dates that match `pattern` and the strptime format `date_format`.

    A time of day may follow the date, unless `date_format` already includes one.
    """
    time_suffixes = [""] if "%M" in date_format else _TIME_SUFFIXES
    formats_sql = ", ".join(
        EMBEDDED_DIALECT.quote_string(date_format + time_suffix) for time_suffix in time_suffixes
    )
    return ValueFormat(
        "TIMESTAMP", f"{pattern}( .*)?", f"try_strptime({{value}}, [{formats_sql}])", date_format=date_format
    )


DATE_FORMATS = tuple(
    build_date_format(date_format, pattern)
    for pattern, date_formats in _DATE_FORMATS_BY_PATTERN.items()
    for date_format in date_formats.split("|")
)

# The remaining formats are never used for parsing. They only count the values that have some property.
RESEMBLES_DATE = ValueFormat("VARCHAR", f"({'|'.join(_DATE_FORMATS_BY_PATTERN)})( .*)?")
# Text that was probably meant as a number or a date, such as (12), 39.1 mm or 3 avr. 2020.
RESEMBLES_NUMBER_OR_DATE = ValueFormat(
    "VARCHAR",
    r"[-+($€£¥ ]*[0-9][0-9,.' \x{a0}\x{202f}]*([%)$€£¥]| [A-Za-z]{1,3})?|"
    r"([0-9]{1,4}[-/. ]([0-9]{1,2}|[^ -@]{3,9}[.]?)[-/. ]|[^ -@]{3,9} [0-9]{1,2}, )[0-9]{2,4}([ T][-+0-9:. APMZ]+)?",
)
CONTAINS_POINT = ValueFormat("VARCHAR", ".*[.].*")
CONTAINS_COMMA = ValueFormat("VARCHAR", ".*,.*")
CONTAINS_TIME = ValueFormat("VARCHAR", ".*[0-9]:[0-9].*")

# The formats against which every column is tested. `DATE_FORMATS` are tested only where needed.
BASE_FORMATS = (
    *UNAMBIGUOUS_FORMATS,
    *NUMBER_FORMATS,
    NUMERIC_CODE,
    RESEMBLES_NUMBER_OR_DATE,
    CONTAINS_POINT,
    CONTAINS_COMMA,
    CONTAINS_TIME,
)
