"""Converting pandas, Polars and Arrow columns to the Arrow types that every engine reads."""

import math
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from numbers import Real
from typing import Any

lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa

from sqltree.model.schema import format_value


def read_arrow_table(user_frame: Any) -> pa.Table | None:
    """Return the rows of a Polars or Arrow frame as an Arrow table, or None for any other `user_frame`.

    A lazy frame or a stream is read to its end, since a source is scanned more than once.
    """
    library_name, class_name = type(user_frame).__module__.partition(".")[0], type(user_frame).__name__
    if library_name == "polars" and class_name in ("DataFrame", "LazyFrame"):
        wide_integer_types = dict.fromkeys((pl.Int128, pl.UInt128), pl.Decimal(38, 0))  # Arrow has neither
        return user_frame.lazy().cast(wide_integer_types).collect().to_arrow()
    if isinstance(user_frame, pa.Table | pa.RecordBatch | pa.RecordBatchReader):
        return pa.table(user_frame)
    return None


def convert_series(series: pd.Series[Any]) -> pa.Array | pa.ChunkedArray:
    """Return a pandas column as an Arrow array, typed from all its values, with NaN as NULL.

    A period becomes its start time. Intervals, such as the categories of `pd.cut`, become text. Values that have no
    common type become floats if they are all numbers, and otherwise text.
    """
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = series.cat.codes.to_numpy()
        categories = pa.chunked_array(convert_series(dtype.categories.to_series())).combine_chunks()
        return pa.DictionaryArray.from_arrays(codes, categories, mask=codes < 0, ordered=bool(dtype.ordered))
    if isinstance(dtype, pd.SparseDtype):
        series = series.astype(dtype.subtype)
    elif isinstance(dtype, pd.PeriodDtype):
        series = series.dt.start_time
    elif pd.api.types.is_object_dtype(dtype):
        series = _unify_objects(series)
    if not isinstance(series.dtype, pd.IntervalDtype):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(series, from_pandas=True)
    if all(isinstance(value, Real | Decimal) for value in series.dropna()):
        return pa.array(series.to_numpy(float, na_value=math.nan), from_pandas=True)
    return pa.array(
        series.astype(object).map(format_value, na_action="ignore"), pa.string(), from_pandas=True
    )


def _unify_objects(series: pd.Series[Any]) -> pd.Series[Any]:
    """Return a column of Python objects in a type that holds them all.

    Arrow would refuse integers beyond 64 bits, and truncate timestamps among dates.
    """
    inferred_type = pd.api.types.infer_dtype(series.dropna())
    if inferred_type == "integer" and max(map(abs, series.dropna())) >= 2**63:
        return series.map(lambda value: Decimal(int(value)), na_action="ignore")
    if inferred_type == "date" and any(isinstance(value, datetime) for value in series.dropna()):
        return pd.to_datetime(series)
    return series


def convert_array(array: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return `array`, cast if its type is a half float, a 256-bit decimal, or a time or zoned timestamp in nanoseconds."""
    return array.cast(_choose_supported_type(array.type), safe=False)


def _choose_supported_type(arrow_type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(arrow_type):
        value_type = _choose_supported_type(arrow_type.value_type)
        return pa.dictionary(arrow_type.index_type, value_type, arrow_type.ordered)
    if pa.types.is_float16(arrow_type):
        return pa.float32()
    if pa.types.is_decimal256(arrow_type):
        return pa.float64()
    if pa.types.is_time64(arrow_type):
        return pa.time64("us")
    if pa.types.is_timestamp(arrow_type) and arrow_type.tz:
        return pa.timestamp("us", arrow_type.tz)
    return arrow_type


def convert_to_pandas(table: pa.Table) -> pd.DataFrame:
    """Return `table` as a pandas frame. Integers and booleans with NULLs get nullable dtypes, which keep them exact."""
    columns = [
        column.to_pandas(types_mapper=pd.ArrowDtype).convert_dtypes()
        if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type))
        else column.to_pandas(date_as_object=False)
        for column in table.columns
    ]
    frame: pd.DataFrame = pd.concat(columns, axis=1)
    return frame.set_axis(table.column_names, axis=1)
