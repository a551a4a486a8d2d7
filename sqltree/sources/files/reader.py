"""Turning a file, directory or glob pattern into a SQL relation that preserves every row and value."""

import os
import re
import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from glob import escape, glob
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from sqltree.engines.base import EmbeddedEngine, Engine
from sqltree.errors import EngineError, SqltreeError, make_not_found_error
from sqltree.model.schema import DataType
from sqltree.sources.files.column_profiling import infer_column_types, is_data_row
from sqltree.sources.files.conversion import convert_sheet_to_csv, convert_to_utf8
from sqltree.sources.files.csv_reader import (
    ENCODING_HINT,
    MALFORMED_CSV_MESSAGE,
    MalformedCsvError,
    read_csv_table,
)
from sqltree.sources.files.options import File, FileFormat, format_option_usage
from sqltree.sources.files.text_columns import TextColumns, replace_columns_sql

# Regular expressions for DuckDB's error messages, each with the message that replaces it.
_READ_ERROR_MESSAGES = {
    "maximum line size": "A line is longer than 2 MB. Look for a stray quote, or use Parquet.",
    "utf-?(8|16)|unicode": f"It is not UTF-8. {ENCODING_HINT}",
    "byte order mark": f"It starts with a byte-order mark. Pass {format_option_usage('encoding', 'utf-8-sig')}.",
    "state machine|parsing dialect": MALFORMED_CSV_MESSAGE,
}


class FileFingerprint(NamedTuple):
    """File metadata that changes when the file is modified or replaced."""

    size: int
    modified_ns: int
    inode: int


@dataclass(frozen=True)
class FileScan:
    """A SQL relation that reads one or more files, with their inferred column types, warnings and change
    fingerprints.
    """

    sql: str
    text_columns: TextColumns | None = None  # None for Parquet, which stores its column types
    header_line: int = 1  # counted from 1
    notes: tuple[str, ...] = ()  # messages for the user
    pattern: str = ""  # the glob pattern of local files that are read in place
    fingerprints: dict[str, FileFingerprint] = field(default_factory=dict)  # by path matching `pattern`
    remove_copy: Callable[[], object] | None = None  # deletes the converted copy that `sql` reads, if any

    def has_changed(self) -> bool:
        """Return whether a matching file has been added, removed or modified since `scan_file` ran."""
        return bool(self.pattern) and _fingerprint_files(self.pattern) != self.fingerprints


def scan_file(engine: Engine, file: File) -> FileScan:
    """Inspect and validate `file`, and return a relation that reads it with typed columns."""
    if not isinstance(engine, EmbeddedEngine):
        raise SqltreeError(
            f"Only DuckDB reads files. Load {file.name!r} into a table of this database, or pass it as a data frame."
        )
    if "://" in file.name:
        return _scan_location(engine, file, file.name, is_pattern="*" in file.name)
    path = os.path.abspath(os.path.expanduser(file.name))
    is_pattern = not os.path.isfile(path)
    location = path if is_pattern else escape(path)  # an existing sales[1].csv is a name, not a pattern
    if os.path.isdir(path):  # a directory of part files, as Spark writes a table
        location = os.path.join(escape(path), "**", f"*{Path(path).suffix}")
    fingerprints = _fingerprint_files(location)
    if not fingerprints:
        sibling_pattern = Path(file.name).parent / f"*{Path(file.name).suffix}"
        raise make_not_found_error("file", file.name, sorted(glob(str(sibling_pattern))))
    if not any(fingerprint.size for fingerprint in fingerprints.values()):
        raise SqltreeError(f"The file {file.name!r} is empty. It needs column names, then rows.")
    if file.encoding or file.format is FileFormat.WORKBOOK:
        return _scan_converted_copies(engine, file, sorted(fingerprints))
    try:
        file_scan = _scan_location(engine, file, location, is_pattern)
    except MalformedCsvError:
        if path.lower().endswith((".gz", ".zst")):
            raise
        # DuckDB accepts mixed line endings only with `strict_mode = false`, which silently drops surplus fields.
        return _scan_converted_copies(engine, replace(file, encoding="utf-8-sig"), sorted(fingerprints))
    return replace(file_scan, fingerprints=fingerprints, pattern=location)


def _fingerprint_files(pattern: str) -> dict[str, FileFingerprint]:
    stat_by_path = {path: os.stat(path) for path in glob(pattern, recursive=True) if os.path.isfile(path)}
    return {
        path: FileFingerprint(stat.st_size, stat.st_mtime_ns, stat.st_ino)
        for path, stat in stat_by_path.items()
    }


def _scan_converted_copies(engine: EmbeddedEngine, file: File, paths: list[str]) -> FileScan:
    """Convert each of `paths` to UTF-8 text in a temporary directory, and return a scan of the copies."""
    directory = mkdtemp(prefix="sqltree-")
    remove_copy = weakref.finalize(engine, shutil.rmtree, directory, ignore_errors=True)
    convert_file = convert_sheet_to_csv if file.format is FileFormat.WORKBOOK else convert_to_utf8
    try:
        for file_index, path in enumerate(paths):
            with _translate_read_errors(path if len(paths) > 1 else file.name):
                convert_file(file, path, Path(directory, f"{file_index:06}"))
        file_scan = _scan_location(engine, file, os.path.join(escape(directory), "*"), is_pattern=True)
        return replace(file_scan, remove_copy=remove_copy)
    except BaseException:
        remove_copy()
        raise


def _scan_location(engine: EmbeddedEngine, file: File, location: str, is_pattern: bool) -> FileScan:
    """Return a scan of the path, glob pattern or URL `location`, using the format and options of `file`.

    The inspection runs on a separate connection, so a malformed file cannot abort the user's transaction.
    """
    file_format = file.format
    with _translate_read_errors(file.name), engine.open_side_connection() as side_engine:
        if file_format is FileFormat.PARQUET:
            return _scan_parquet(side_engine, location, is_pattern)
        if file_format is FileFormat.JSON:
            return _scan_json(side_engine, file, location)
        return _scan_csv(side_engine, file, location, is_pattern)


def _scan_parquet(engine: Engine, location: str, is_pattern: bool) -> FileScan:
    """Return a relation that reads the Parquet data at `location` (a glob if `is_pattern`), with NaN mapped to NULL."""
    dialect = engine.dialect
    # Parquet statistics omit NaN, so DuckDB would optimize away every test for it. With `can_have_nan`
    # it returns NaN for max(x) instead, even if there is none, unless x is wrapped in NULLIF.
    multi_file_option = "union_by_name = true" if is_pattern else "hive_partitioning = false"
    reader_sql = f"read_parquet({dialect.quote_string(location)}, can_have_nan = true, {multi_file_option})"
    replacements = {
        name: dialect.normalize_value(dialect.quote_identifier(name), DataType.FLOAT)
        for name, sql_type in engine.describe_query(f"FROM {reader_sql}")
        if sql_type in ("FLOAT", "DOUBLE")
    }
    return FileScan(replace_columns_sql(reader_sql, replacements))


def _scan_json(engine: Engine, file: File, location: str) -> FileScan:
    """Return a scan of JSON records whose scalar fields are read as text and then typed like CSV columns.

    DuckDB's own inference would guess date formats, and would not recognize "NA" in a numeric field.
    """
    dialect = engine.dialect
    reader_arguments = f"{dialect.quote_string(location)}, records = true, hive_partitioning = false"
    full_scan_options = (
        "sample_size = -1, maximum_sample_files = -1, map_inference_threshold = -1, "
        "field_appearance_threshold = 0"
    )
    json_types = dict(engine.describe_query(f"FROM read_json({reader_arguments}, {full_scan_options})"))
    sql_types = {
        name: sql_type if re.search(r"^(STRUCT|MAP)|\]$", sql_type) else "VARCHAR"
        for name, sql_type in json_types.items()
    }
    column_types = ", ".join(
        f"{dialect.quote_string(name)}: {dialect.quote_string(sql_type)}"
        for name, sql_type in sql_types.items()
    )
    reader_sql = f"read_json({reader_arguments}, format = 'auto', columns = {{{column_types}}})"
    scalar_names = [name for name, sql_type in sql_types.items() if sql_type == "VARCHAR"]
    text_columns = infer_column_types(engine, file, reader_sql, scalar_names)
    string_names = frozenset(name for name in scalar_names if json_types[name] == "VARCHAR")
    text_columns = replace(text_columns, json_string_names=string_names)
    # DuckDB adds a suffix to a key that differs from another only in letter case, and then reads it as NULL.
    for name in sql_types:
        json_key = re.sub(r"_\d+$", "", name)
        may_be_renamed = json_key not in sql_types and json_key.lower() in map(str.lower, sql_types)
        count_query = f"SELECT count({dialect.quote_identifier(name)}) FROM {reader_sql}"
        if may_be_renamed and engine.fetch_all(count_query) == [(0,)]:
            raise SqltreeError(f"It has the key {json_key!r} in more than one letter case. Spell it one way.")
    return FileScan(text_columns.sql, text_columns)


def _scan_csv(engine: Engine, file: File, location: str, is_pattern: bool) -> FileScan:
    table = read_csv_table(engine, file, location, is_pattern)
    text_columns = infer_column_types(
        engine, file, table.sql, list(table.header_fields), table.layout.delimiter
    )
    if file.skip is None and not file.names and is_data_row(engine, text_columns, table.header_fields):
        raise SqltreeError(
            f"Line {table.layout.skip_count + 1}, {table.layout.delimiter.join(table.layout.header)!r:.80}, holds "
            "values, so the file seems to have no header. Name its columns with sqltree.File(..., names=[...]) "
            f"[--names, once for each]; or if those are the names, pass {format_option_usage('skip', table.layout.skip_count)}."
        )
    return FileScan(text_columns.sql, text_columns, table.layout.skip_count + 1, table.notes)


@contextmanager
def _translate_read_errors(file_name: str) -> Iterator[None]:
    """Re-raise errors from the block with a message that names `file_name`."""
    try:
        yield
    except EngineError as error:
        message = _summarize_read_error(str(error))
        if message == MALFORMED_CSV_MESSAGE:
            raise MalformedCsvError(f"Cannot read the file {file_name!r}. {message}") from error
        raise EngineError(f"Cannot read the file {file_name!r}. {message}", error.sql) from error
    except (SqltreeError, OSError) as error:
        error_type = MalformedCsvError if isinstance(error, MalformedCsvError) else SqltreeError
        raise error_type(f"Cannot read the file {file_name!r}. {error}") from error


def _summarize_read_error(message: str) -> str:
    """Shorten DuckDB's error `message` to its cause, without the list of reader settings that follows."""
    cause = re.split(r"\n+(?:Possible (?:fixes|Solution)|The search space|  file ?=)", message)[0]
    cause = re.sub(r"Original Line: .*\n?", "", cause)
    cause_without_paths = re.sub(r'"[^"]*"', "", cause)
    for pattern, replacement in _READ_ERROR_MESSAGES.items():
        if re.search(pattern, cause_without_paths, re.IGNORECASE):
            return replacement
    if "schema mismatch" in cause.lower():
        return f"Every file needs the columns of the first. {' '.join(cause.split('If you')[0].split())}"
    return " ".join(line[:300].rstrip(" .") + "." for line in cause.splitlines()[:4] if line)
