"""The dialect of `Model.predict_row`: SQLite over one row of bound parameters.

SQLite has no decimal, 128-bit integer or temporal type. Here both the parameters and the model's constants are
encoded as text that sorts in the order of the values, so every comparison is exact.
"""

# ruff: noqa: RUF012 (the base class declares these attributes as ClassVar)

import math
import re
import sqlite3
import unicodedata
from collections.abc import Callable
from decimal import ROUND_UP, Context, Decimal
from typing import Any

from sqltree.model.schema import DataType, TextNormalization, Value
from sqltree.sql.dialects.export_only import SQLiteDialect

_NEGATIVE_INFINITY_KEY, _POSITIVE_INFINITY_KEY = "-", "z"  # these sort before and after every digit
_NUMBER_OFFSET = 10**40  # exceeds every DECIMAL and HUGEINT, so that adding it gives a positive number
_NUMBER_QUANTUM = Decimal("1e-40")
_NUMBER_WIDTH = 82  # in characters: 41 digits, the decimal point and 40 digits
_NUMBER_CONTEXT = Context(prec=_NUMBER_WIDTH, rounding=ROUND_UP)  # so that a tiny float stays distinct from 0
_TIMESTAMP_PADDING = "0000-00-00 00:00:00.000000000"
_TIME_PADDING = "00:00:00.000000000"
_FINITE_DATE = re.compile(r"\d{4}-\d\d-\d\d[\d:. T]*")


class BoundRowDialect(SQLiteDialect):
    """SQL for SQLite, in which each input is a parameter that `encode_value` has converted."""

    # Flattened CASEs repeat their predicates and run many times slower. From 3.46 the parser's stack can grow.
    max_case_depth = None if sqlite3.sqlite_version_info >= (3, 46) else 5
    normalization_templates = {}
    normalized_literal_types = ()
    text_normalization_templates = {
        **SQLiteDialect.text_normalization_templates,
        TextNormalization.NFC: "NFC_NORMALIZE({0})",
    }
    # Without the fraction of a second, which SQLite would round.
    date_part_operand_templates = {
        data_type: "SUBSTR({0}, 1, 19)" for data_type in DataType if data_type.is_temporal
    }
    date_part_templates = {
        date_part: f"ENCODE_NUMBER({template})"
        for date_part, template in SQLiteDialect.date_part_templates.items()
    }

    def encode_value(self, value: Value, data_type: DataType) -> Value:
        """Return the form in which `value`, a parameter or a constant, is compared in a column of `data_type`."""
        if data_type is DataType.FLOAT:
            return float(value)
        if data_type.is_numeric:
            return _encode_number(value)
        if data_type is DataType.TIME:
            return str(value) + _TIME_PADDING[len(str(value)) :]
        return _encode_timestamp(str(value)) if data_type.is_temporal else value

    def _format_compared_literal(self, constant: Value, data_type: DataType) -> str:
        return self.format_literal(self.encode_value(constant, data_type), DataType.TEXT)


def _encode_number(value: Value) -> str:
    """Return fixed-width text that sorts in the order of the number `value`."""
    number = Decimal(str(value))
    if number.copy_abs() >= _NUMBER_OFFSET:
        return _NEGATIVE_INFINITY_KEY if number < 0 else _POSITIVE_INFINITY_KEY
    positive_number = _NUMBER_CONTEXT.add(_NUMBER_CONTEXT.quantize(number, _NUMBER_QUANTUM), _NUMBER_OFFSET)
    return format(positive_number, "f").zfill(_NUMBER_WIDTH)


def _encode_timestamp(iso_value: str) -> str:
    """Return the date or timestamp `iso_value` with nanosecond digits.

    A constant outside the years 1 to 9999 is encoded as an infinity, since no Python date lies beyond it.
    """
    if not _FINITE_DATE.fullmatch(iso_value):
        is_before_year_1 = iso_value.startswith("-") or "BC" in iso_value
        return _NEGATIVE_INFINITY_KEY if is_before_year_1 else _POSITIVE_INFINITY_KEY
    return iso_value.replace("T", " ") + _TIMESTAMP_PADDING[len(iso_value) :]


BOUND_ROW = BoundRowDialect()
# The one-argument functions that the dialect's SQL calls. SQLite's own EXP is a compile-time option.
BOUND_ROW_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "EXP": math.exp,
    "NFC_NORMALIZE": lambda text: text and unicodedata.normalize("NFC", text),
    "ENCODE_NUMBER": lambda number: None if number is None else _encode_number(number),
}
