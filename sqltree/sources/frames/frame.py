"""A data frame as an Arrow table for the engine, with the index, dtypes and exact names that SQL cannot represent."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from sqltree.compile.naming import deduplicate_name, find_unused_prefix
from sqltree.errors import SqltreeError
from sqltree.sources.frames.conversion import (
    convert_array,
    convert_series,
    convert_to_pandas,
    read_arrow_table,
)

# A number that a DOUBLE holds, or a blank. A leading zero or more than 15 digits marks a code, not a quantity.
_NUMBER_OR_BLANK_PATTERN = r"^ *([-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?)? *$"


@dataclass(frozen=True, eq=False)
class Frame:
    """The user's frame, `original`, as pandas or Arrow, and its conversion, `table`, with the same rows and columns.

    The column names of `table` are unique in SQL. `labels` has the original names as text. `rewritten_names` are
    the columns whose values a query has changed, as `split` does when it divides weights.
    """

    original: pd.DataFrame | pa.Table
    table: pa.Table
    labels: tuple[str, ...]
    rewritten_names: frozenset[str] = frozenset()

    @property
    def row_number_name(self) -> str:
        """An unused column name for the 0-based position of each row."""
        return f"{find_unused_prefix(self.table.column_names)}row_number"

    @property
    def ambiguous_labels(self) -> dict[str, str]:
        """The original name, by SQL name, of each column whose name another column has too, ignoring letter case."""
        label_counts = Counter(map(str.lower, self.labels))
        return {
            name: label
            for name, label in zip(self.table.column_names, self.labels, strict=True)
            if label_counts[label.lower()] > 1
        }

    def add_row_numbers(self) -> pa.Table:
        """Return `table` with a last column, `row_number_name`."""
        return self.table.append_column(self.row_number_name, pa.array(np.arange(self.table.num_rows)))

    def merge_rows(self, fetched_rows: pd.DataFrame) -> pd.DataFrame:
        """Return the original rows that `fetched_rows` numbers, in their original order, with its other columns.

        The index, names and dtypes are the original's. A column in `rewritten_names` takes the fetched values.
        """
        fetched_rows = fetched_rows.sort_values(self.row_number_name, kind="stable", ignore_index=True)
        row_numbers = fetched_rows.pop(self.row_number_name).to_numpy(np.int64)
        if isinstance(self.original, pd.DataFrame):
            rows = self.original.take(row_numbers)
        else:
            rows = convert_to_pandas(self.original).take(row_numbers).reset_index(drop=True)
        fetched_rows.index = rows.index
        for name in self.rewritten_names:
            column_index = self.table.column_names.index(name)
            rows.isetitem(column_index, fetched_rows.pop(name).astype(rows.dtypes.iloc[column_index]).array)
        return pd.concat([rows, fetched_rows], axis=1) if len(fetched_rows.columns) else rows

    def get_categories(self, name: str) -> tuple[list[Any], bool] | None:
        """Return the categories of the column `name` and whether they are ordered, or None if it is not categorical."""
        column = self.table[name]
        if not pa.types.is_dictionary(column.type):
            return None
        return column.combine_chunks().dictionary.to_pylist(), column.type.ordered

    def has_object_dtype(self, name: str) -> bool:
        """Return whether the column `name` holds Python objects, so that its type depends on which rows are present."""
        return isinstance(self.original, pd.DataFrame) and pd.api.types.is_object_dtype(
            self.original.dtypes.iloc[self.table.column_names.index(name)]
        )

    def has_upcast_integers(self, name: str) -> bool:
        """Return whether the float column `name` has NULLs and otherwise integers, as pandas stores such integers."""
        if not (pa.types.is_floating(self.table[name].type) and self.table[name].null_count):
            return False
        values = self.table[name].drop_null().to_numpy()
        return bool(((values == np.floor(values)) & (abs(values) < 2**53)).all())

    def list_non_numbers(self, name: str, row_limit: int | None = None) -> list[str]:
        """Return those of the first `row_limit` values of the text column `name` that are not numbers, blanks or NULL."""
        texts = self.table[name].slice(0, row_limit).cast(pa.large_string())
        is_number = pc.match_substring_regex(texts, _NUMBER_OR_BLANK_PATTERN)
        non_numbers: list[str] = texts.filter(pc.invert(is_number)).to_pylist()
        return non_numbers

    def list_distinct_texts(self, name: str) -> list[str]:
        """Return the distinct values of the text column `name`, without NULL and without surrounding spaces."""
        texts = self.table[name].drop_null().cast(pa.large_string())
        distinct_texts: list[str] = pc.utf8_trim(texts.unique(), " ").unique().to_pylist()
        return distinct_texts


def convert_frame(user_frame: object) -> Frame | None:
    """Return the `Frame` for a pandas, Polars or Arrow frame, or None for any other `user_frame`.

    Raise `SqltreeError` if it has no columns, or text that is not valid Unicode.
    """
    if isinstance(user_frame, pd.DataFrame):
        original = user_frame.copy(deep=False)  # copy-on-write then isolates it from the caller's edits
        labels = tuple(map(str, original.columns))
        arrays = [_convert_column(label, series) for label, series in original.items()]
    elif (arrow_table := read_arrow_table(user_frame)) is not None:
        original, labels, arrays = arrow_table, tuple(arrow_table.column_names), arrow_table.columns
    else:
        return None
    if not labels:
        raise SqltreeError("The data frame has no columns.")
    return Frame(original, pa.table(list(map(convert_array, arrays)), names=assign_sql_names(labels)), labels)


def _convert_column(label: object, series: pd.Series[Any]) -> pa.Array | pa.ChunkedArray:
    try:
        return convert_series(series)
    except ValueError as error:
        raise SqltreeError(f"Cannot read the column {label!r} of the data frame: {error}") from error


def assign_sql_names(labels: Sequence[str]) -> list[str]:
    """Return `labels` as names that differ in SQL, which ignores letter case. A repeated one gets a numeric suffix."""
    reserved_names, used_names, sql_names = {"", *map(str.lower, labels)}, {""}, []
    for label in labels:
        is_taken = label.lower() in used_names
        sql_names.append(deduplicate_name(label or "column", reserved_names) if is_taken else label)
        used_names.add(label.lower())
    return sql_names
