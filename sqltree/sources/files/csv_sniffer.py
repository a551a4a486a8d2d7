"""Detecting the delimiter and the header line of a CSV file."""

import csv
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.sources.files.options import File, FileFormat

# If these were auto-detected, DuckDB would treat "#2,b" as a comment and strip the apostrophes from 'b'.
RAW_TEXT_OPTIONS = """all_varchar = true, comment = '', quote = '"', escape = '"', sample_size = 100"""
_UNSPLIT_LINE_OPTIONS = (
    "auto_detect = false, columns = {line: 'VARCHAR'}, header = false, delim = chr(1), quote = '', escape = '', "
    "strict_mode = false, parallel = false, hive_partitioning = false"
)
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 30
EMPTY_FILE_MESSAGE = "It is empty. A table needs a line of column names, then rows."


class CsvLayout(NamedTuple):
    """A CSV file's delimiter, the number of rows above its header, and the header's fields."""

    delimiter: str
    skip_count: int
    header: list[str]  # the first row's fields if the option `names` is set
    quotes_text: bool  # the header is fully quoted and the rows have quotes too, as in a file that R wrote


def detect_csv_layout(engine: Engine, file: File, location: str) -> CsvLayout:
    """Return the layout of the CSV file at `location`, using `file.skip`, `file.names` and `file.delimiter` if set.

    The header is the first line that looks like one, or else the first non-blank line. The delimiter is
    detected again for each candidate line, because a title above the header can contain a different one.
    """
    first_line_index = file.skip or 0
    lines = [
        (line or "").replace("\r", " ") + "\n"
        for (line,) in engine.fetch_all(
            f"FROM read_csv({engine.dialect.quote_string(location)}, {_UNSPLIT_LINE_OPTIONS}, "
            f"skip = {first_line_index}) LIMIT {2 * _MAX_TITLE_LINES}"
        )
    ]
    nonblank_indices = [
        line_index for line_index, line in enumerate(lines[: _MAX_TITLE_LINES + 1]) if line.strip()
    ]
    if not nonblank_indices:
        raise SqltreeError(EMPTY_FILE_MESSAGE)
    layouts = []
    for line_index in nonblank_indices if file.skip is None and not file.names else nonblank_indices[:1]:
        delimiter = "," if file.format is FileFormat.WORKBOOK else file.delimiter
        if delimiter is None:
            delimiter = _detect_delimiter(engine, location, lines[line_index], first_line_index + line_index)
        header, *data_rows = _parse_lines(lines[line_index:], delimiter)
        # DuckDB's `skip` counts rows, and a quoted title can span several lines.
        skip_count = first_line_index + len(_parse_lines(lines[:line_index], delimiter))
        quoted_header = delimiter.join(f'"{header_field}"' for header_field in header)
        quotes_text = lines[line_index].strip() == quoted_header and '"' in "".join(lines[line_index + 1 :])
        layouts.append(CsvLayout(delimiter, skip_count, header, quotes_text))
        if _is_header(header, data_rows):
            return layouts[-1]
    return layouts[0]


def _detect_delimiter(engine: Engine, location: str, line: str, line_index: int) -> str:
    """Return the delimiter of `line`, running DuckDB's sniffer from `line_index` if it has several candidates."""
    candidate_delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in line]
    if len(candidate_delimiters) <= 1:
        return candidate_delimiters[0] if candidate_delimiters else ","
    options = f"skip = {line_index}, ignore_errors = true, {RAW_TEXT_OPTIONS}"
    query = f"SELECT Delimiter FROM sniff_csv({engine.dialect.quote_string(location)}, {options})"
    return str(engine.fetch_all(query)[0][0])


def _parse_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    """Split `lines` into rows of fields."""
    try:
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " "))
    except csv.Error:  # a field exceeds 128 kB; it cannot be a column name, so it can be truncated
        return _parse_lines([line[:1000] + "\n" for line in lines], delimiter)


def _is_header(fields: Sequence[str], data_rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the line `fields` looks like the header of `data_rows`, as opposed to a title.

    It must be non-blank in at least two thirds of the columns that are non-blank in most rows, ignoring the first.
    """
    nonblank_indices_by_row = list(filter(None, map(_find_nonblank_indices, data_rows)))
    nonblank_count_by_column = Counter(chain(*nonblank_indices_by_row))
    populated_column_indices = {
        column_index
        for column_index, nonblank_count in nonblank_count_by_column.items()
        if 2 * nonblank_count > len(nonblank_indices_by_row)
    }
    named_column_indices = _find_nonblank_indices(fields)
    return bool(nonblank_indices_by_row and named_column_indices) and 3 * len(
        named_column_indices & populated_column_indices
    ) >= 2 * len(populated_column_indices)


def _find_nonblank_indices(fields: Sequence[str]) -> set[int]:
    """Return the indices of the non-blank fields, except 0: a row index column often has no name."""
    return {
        field_index for field_index, field_text in enumerate(fields) if field_index and field_text.strip()
    }
