"""Conversion of PostgreSQL's result values and column types to Python, NumPy and DuckDB's type names."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import psycopg
from numpy.typing import NDArray
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.types.datetime import DateLoader, TimestampLoader, TimestamptzLoader
from psycopg.types.numeric import NumericLoader

_DUCKDB_TYPE_NAMES = {
    "int2": "SMALLINT",
    "int4": "INTEGER",
    "int8": "BIGINT",
    "float4": "FLOAT",
    "float8": "DOUBLE",
    "numeric": "DECIMAL",
    "bool": "BOOLEAN",
    "timestamptz": "TIMESTAMP WITH TIME ZONE",
}
_TEXT_TYPE_CATEGORIES = ("S", "E")  # pg_type.typcategory of strings and enums
_BC_VALUE = re.compile(r"(\S+)(.*) BC")  # a date, and any time


def _make_temporal_loader(base_loader: type[Loader], min_value: object, max_value: object) -> type[Loader]:
    """Return a subclass of the psycopg `base_loader` that also reads the values outside the range of Python's type.

    As in DuckDB's client, -infinity becomes `min_value`, infinity `max_value`, and any other such value text.
    """
    value_by_infinity_literal = {b"-infinity": min_value, b"infinity": max_value}

    def load_value(self: Loader, raw_bytes: Buffer) -> Any:
        try:
            return value_by_infinity_literal.get(bytes(raw_bytes)) or base_loader.load(self, raw_bytes)
        except psycopg.DataError:
            return _BC_VALUE.sub(r"\1 (BC)\2", bytes(raw_bytes).decode())

    return type(base_loader.__name__, (base_loader,), {"load": load_value})


class _NumericLoader(NumericLoader):
    """Reads an infinite `numeric` as a float, the form in which a model holds an infinity."""

    def load(self, data: Buffer) -> Any:
        value = super().load(data)
        return float(value) if value.is_infinite() else value


# By PostgreSQL type name.
LOADERS: dict[str, type[Loader]] = {
    "date": _make_temporal_loader(DateLoader, date.min, date.max),
    "timestamp": _make_temporal_loader(TimestampLoader, datetime.min, datetime.max),
    "timestamptz": _make_temporal_loader(
        TimestamptzLoader, datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
    ),
    "numeric": _NumericLoader,
}


def convert_column_type(column: psycopg.Column, type_name: str, type_category: str) -> str:
    """Return DuckDB's name for the type of `column`, given that type's name and category in pg_type."""
    if type_category in _TEXT_TYPE_CATEGORIES:
        return "VARCHAR"
    sql_type = _DUCKDB_TYPE_NAMES.get(type_name, type_name.upper())
    if sql_type == "DECIMAL" and column.precision:
        return f"DECIMAL({column.precision},{column.scale})"
    return sql_type


def convert_to_numpy(column_values: Sequence[Any]) -> NDArray[Any]:
    """Convert one fetched column to an array. Strings become objects, and decimals become floats."""
    if not column_values:
        return np.zeros(0, dtype=np.int64)
    return np.array(
        column_values, dtype={str: object, Decimal: float, float: float}.get(type(column_values[0]))
    )
