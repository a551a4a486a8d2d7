"""Escaping CSV text that a spreadsheet would run as a formula, and reversing that when the file is read.

The escape is a leading apostrophe. Formula-like text that already starts with apostrophes gets one more, so that
unescaping restores every value. The patterns are valid both in Python and in DuckDB.
"""

import re

from sqltree.sql.dialects import EMBEDDED_DIALECT

_FORMULA_PATTERN = r"^'*([\t\r]|\s*[-=+@].)"
_SIGNED_NUMBER_PATTERN = r"'*\s*[-+]([$€£]?[0-9.,][0-9., ]*([eE][-+]?[0-9]+)?[%$€£]?|(?i:inf|infinity))\s*"


def escape_name(name: str) -> str:
    """Return the column name `name`, with a leading apostrophe if it resembles a formula."""
    return f"'{name}" if re.search(_FORMULA_PATTERN, name, re.DOTALL) else name


def unescape_name(name: str) -> str:
    """Return the column name from which `escape_name` made `name`."""
    return name.removeprefix("'") if re.search(_FORMULA_PATTERN, name, re.DOTALL) else name


def build_escape_sql(text_sql: str) -> str:
    """Return SQL that prefixes an apostrophe to `text_sql` if it resembles a formula. A signed number does not."""
    return f"CASE WHEN {_build_formula_predicate(text_sql)} THEN '''' || {text_sql} ELSE {text_sql} END"


def build_unescape_sql(text_sql: str) -> str:
    """Return SQL that removes from `text_sql` the apostrophe that `build_escape_sql` adds."""
    is_escaped_sql = f"starts_with({text_sql}, '''') AND {_build_formula_predicate(text_sql)}"
    return f"CASE WHEN {is_escaped_sql} THEN substr({text_sql}, 2) ELSE {text_sql} END"


def _build_formula_predicate(text_sql: str) -> str:
    formula_sql, number_sql = map(EMBEDDED_DIALECT.quote_string, (_FORMULA_PATTERN, _SIGNED_NUMBER_PATTERN))
    return (
        f"regexp_matches({text_sql}, {formula_sql}, 's') AND NOT regexp_full_match({text_sql}, {number_sql})"
    )
