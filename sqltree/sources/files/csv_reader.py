"""Reading a CSV file as a relation of text columns.

Only empty rows are dropped silently. A malformed line is an error unless a `File` option says how to treat it.
"""

from glob import escape
from typing import NamedTuple

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.sources.files.csv_sniffer import (
    EMPTY_FILE_MESSAGE,
    RAW_TEXT_OPTIONS,
    CsvLayout,
    detect_csv_layout,
)
from sqltree.sources.files.formula_escaping import build_unescape_sql, unescape_name
from sqltree.sources.files.options import File, format_option_usage

_MAX_REJECTED_LINES = 10_000
_TOTALS_ROW_LABEL_PATTERN = r"(?i)\s*(grand |sub-?)?totals?:?\s*"
# Values of `error_type` in DuckDB's table `reject_errors`.
_TOO_FEW_FIELDS = "MISSING COLUMNS"
_TOO_MANY_FIELDS = "TOO MANY COLUMNS"
_INVALID_ENCODING = "INVALID ENCODING"

MALFORMED_CSV_MESSAGE = (
    "It has a stray quote, or it is compressed or remote and has mixed line endings. Correct it."
)
ENCODING_HINT = (
    f"Name its encoding: {format_option_usage('encoding', 'cp1252')} for a CSV from Excel, "
    "or 'utf-16' for its Unicode text."
)


class MalformedCsvError(SqltreeError):
    """DuckDB's parser stopped at a stray quote, at mixed line endings, or at a byte-order mark before a quote."""


class CsvTable(NamedTuple):
    """A CSV file as a SQL relation in which every column is text."""

    sql: str
    header_fields: dict[str, str]  # by column name, in order: the text from which the name was made
    layout: CsvLayout
    notes: tuple[str, ...]  # messages for the user about skipped lines


class _CsvValidation(NamedTuple):
    """The result of scanning a whole CSV file: whether it has empty or malformed rows, and each column's non-NULL
    count.
    """

    has_empty_rows: bool
    has_rejected_lines: bool
    has_leading_apostrophes: bool
    non_null_counts: list[int]  # by column index
    notes: tuple[str, ...]


def read_csv_table(engine: Engine, file: File, location: str, is_pattern: bool) -> CsvTable:
    """Validate the CSV file or glob pattern at `location`, and return it as a relation of text columns.

    `engine` must be a separate connection, because DuckDB creates its tables of rejected lines there.
    """
    dialect = engine.dialect
    location_sql = dialect.quote_string(location)
    first_path = engine.fetch_all(f"SELECT min(file) FROM glob({location_sql})")[0][0] if is_pattern else None
    layout = detect_csv_layout(engine, file, escape(first_path) if first_path else location)
    reader_arguments = (
        f"{location_sql}, delim = {dialect.quote_string(layout.delimiter)}, skip = {layout.skip_count}, "
        f"header = {not file.names}, {RAW_TEXT_OPTIONS}"
    )
    if file.names and len(file.names) != len(layout.header):
        raise SqltreeError(f"It has {len(layout.header)} columns, but names lists {len(file.names)}.")
    if file.ragged == "pad":
        reader_arguments += ", null_padding = true, parallel = false"
    validation = _validate_lines(engine, file, layout, reader_arguments)

    # With auto-detection on, columns are matched by name: across files, and when a view's file is replaced.
    # A single file must not gain or lose values because its directory has a name such as year=2024.
    reader_arguments += ", hive_types_autocast = false" if is_pattern else ", hive_partitioning = false"
    if validation.has_rejected_lines:
        reader_arguments += ", ignore_errors = true"
    if file.names:
        reader_arguments += f", names = [{', '.join(map(dialect.quote_string, file.names))}]"
    if layout.quotes_text:  # the text "NA" would be quoted, so an unquoted NA is a missing value
        reader_arguments += ", nullstr = 'NA', allow_quoted_nulls = false"
    reader_sql = f"read_csv({reader_arguments})"
    column_names = [name for name, _ in engine.describe_query(f"FROM {reader_sql}")]
    field_count = len(layout.header)
    if len(column_names) < field_count or (len(column_names) > field_count and not is_pattern):
        raise MalformedCsvError(MALFORMED_CSV_MESSAGE)

    # An unnamed column gets the name that pandas gives it, by which training recognizes a row index as a key.
    # If it is also empty, it comes from a trailing delimiter and is dropped.
    unnamed_indices = {
        column_index
        for column_index, header_field in enumerate(file.names or layout.header)
        if not header_field.strip()
    }
    columns = {
        f"Unnamed: {column_index}"
        if column_index in unnamed_indices
        else unescape_name(name): dialect.quote_identifier(name)
        for column_index, name in enumerate(column_names)
        if column_index not in unnamed_indices or validation.non_null_counts[column_index]
    }
    if not columns:
        raise SqltreeError(EMPTY_FILE_MESSAGE)
    quoted_columns = [dialect.quote_identifier(name) for name in column_names[:field_count]]
    header_field_by_column = dict(zip(quoted_columns, layout.header, strict=True))
    header_fields = {
        name: header_field_by_column.get(quoted_column, name) for name, quoted_column in columns.items()
    }
    cells_sql = quoted_columns
    if layout.quotes_text:  # NULL stands for NA, which does not make a row empty, and an empty field is ''
        cells_sql = [f"coalesce({quoted_column}, 'NA')" for quoted_column in quoted_columns]
        columns = {name: f"nullif({quoted_column}, '')" for name, quoted_column in columns.items()}
    predicates = [_build_nonempty_predicate(cells_sql)] if validation.has_empty_rows else []
    if file.totals == "skip":
        predicates.append(f"NOT {_build_total_predicate(quoted_columns[0])}")
    if validation.has_leading_apostrophes:
        columns = {name: build_unescape_sql(quoted_column) for name, quoted_column in columns.items()}
    select_list = ", ".join(
        f"{quoted_column} AS {dialect.quote_identifier(name)}" for name, quoted_column in columns.items()
    )
    where_clause = f" WHERE {' AND '.join(predicates)}" if predicates else ""
    relation_sql = f"(SELECT {select_list} FROM {reader_sql}{where_clause})"
    return CsvTable(relation_sql, header_fields, layout, validation.notes)


def _validate_lines(engine: Engine, file: File, layout: CsvLayout, reader_arguments: str) -> _CsvValidation:
    """Scan the CSV file once, and return whether it has empty or rejected rows, and each column's non-NULL count.

    `reader_arguments` is the argument list of DuckDB's `read_csv`. Raise SqltreeError for a malformed line or a
    single row of totals, unless an option of `file` says how to treat it.
    """
    column_aliases = [f"column_{column_index}" for column_index in range(len(layout.header))]
    column_types = ", ".join(f"{column_alias}: 'VARCHAR'" for column_alias in column_aliases)
    rejects_limit = 0 if file.ragged == "skip" else _MAX_REJECTED_LINES
    # DuckDB checks each line's field count against the header only if auto-detection is off.
    strict_options = (
        f"auto_detect = false, columns = {{{column_types}}}, store_rejects = true, "
        f"rejects_limit = {rejects_limit}, hive_partitioning = false"
    )
    is_totals_row_sql = _build_total_predicate(column_aliases[0])
    has_apostrophe_sql = (
        f"list_contains([{', '.join(f'ascii({alias})' for alias in column_aliases)}], ascii(''''))"
    )
    [(empty_row_count, totals_row_count, total_label, has_leading_apostrophes, *non_null_counts)] = (
        engine.fetch_all(
            f"SELECT count_if(NOT {_build_nonempty_predicate(column_aliases)}), count_if({is_totals_row_sql}), "
            f"min({column_aliases[0]}) FILTER ({is_totals_row_sql}), bool_or({has_apostrophe_sql}), count(COLUMNS(*)) "
            f"FROM read_csv({reader_arguments}, {strict_options})"
        )
    )
    has_rejected_lines, notes = _check_rejected_lines(engine, file, layout)
    if totals_row_count == 1 and not file.totals:
        raise SqltreeError(
            f"One row starts with {total_label!r}. If it sums the others, pass "
            f"{format_option_usage('totals', 'skip')}; if it is data, 'keep'."
        )
    return _CsvValidation(
        bool(empty_row_count), has_rejected_lines, bool(has_leading_apostrophes), non_null_counts, notes
    )


def _build_nonempty_predicate(columns_sql: list[str]) -> str:
    """Return a predicate that is true if any of the text columns `columns_sql` is not blank."""
    # The test on the first cell avoids the concatenation for almost every row.
    return (
        f"CASE WHEN {columns_sql[0]} >= '!' THEN true ELSE trim(concat({', '.join(columns_sql)})) <> '' END"
    )


def _build_total_predicate(column_sql: str) -> str:
    """Return a predicate that is true if the text column `column_sql` is a label such as `Total` or `Subtotal`."""
    return f"coalesce(regexp_full_match({column_sql}, '{_TOTALS_ROW_LABEL_PATTERN}'), false)"


def _check_rejected_lines(engine: Engine, file: File, layout: CsvLayout) -> tuple[bool, tuple[str, ...]]:
    """Check the lines that DuckDB rejected in the most recent `read_csv` on `engine`.

    Return whether there were any, and messages about those that the option `file.ragged` skips. Raise SqltreeError
    for the first one that is neither blank nor skipped.
    """
    blank_characters = engine.dialect.quote_string(" \t\n\r" + layout.delimiter)
    is_blank_sql = f"trim(csv_line, {blank_characters}) = ''"
    rejections = engine.fetch_all(
        f"SELECT CASE WHEN NOT {is_blank_sql} THEN CAST(error_type AS VARCHAR) END, count(DISTINCT (file_id, line)), "
        "min((file_path, line, csv_line, error_message)) "
        "FROM reject_errors JOIN reject_scans USING (scan_id, file_id) GROUP BY 1 ORDER BY 3 ASC"
    )
    skips_ragged_lines = file.ragged == "skip"
    skipped_count = 0
    for error_type, line_count, (path, line_number, line, reason) in rejections:
        # Blank lines (no `error_type`) are ignored, unless they may have filled the table and hidden others.
        if error_type is None and (
            line_count < _MAX_REJECTED_LINES / len(layout.header) or skips_ragged_lines
        ):
            continue
        has_wrong_length = error_type in (_TOO_FEW_FIELDS, _TOO_MANY_FIELDS)
        if has_wrong_length and skips_ragged_lines:
            skipped_count += line_count
            continue
        line_description = f"Line {line_number} of {path!r}" if "*" in file.name else f"Line {line_number}"
        excerpt = repr(line.strip("\r\n")[:80])
        if error_type == _INVALID_ENCODING:
            raise SqltreeError(f"{line_description} is not UTF-8. {ENCODING_HINT}")
        if error_type and not has_wrong_length:
            raise SqltreeError(
                f"{line_description}, {excerpt}, cannot be read ({reason.rstrip('.')}). Look for a stray quote."
            )
        is_too_long = error_type == _TOO_MANY_FIELDS
        pad_hint = "" if is_too_long else ", or fill them with NULL with 'pad'"
        raise SqltreeError(
            f"{line_description}, {excerpt}, has {'more' if is_too_long else 'fewer'} fields than the "
            f"{len(layout.header)} that line {layout.skip_count + 1} names. Correct it, or leave such lines out "
            f"with {format_option_usage('ragged', 'skip')}{pad_hint}. If the names are on another line, pass "
            f"{format_option_usage('skip', 1)}, with the number of lines above them."
        )
    note = f"Lines of the wrong length were left out of {file.name!r}: {skipped_count:,}."
    return bool(rejections), (note,) if skipped_count else ()
