"""Writing query results to files atomically, with CSV text escaped against spreadsheet formula injection."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

lazy import pandas as pd

from sqltree.engines.base import EmbeddedEngine, Engine
from sqltree.engines.factory import open_in_memory_engine
from sqltree.errors import EngineError, SqltreeError
from sqltree.sources.files.formula_escaping import build_escape_sql, escape_name
from sqltree.sources.files.options import FileFormat, detect_file_format
from sqltree.sql.dialects import EMBEDDED_DIALECT

# The column types that the embedded engine can restore from the text of a server's values.
_PARSABLE_TYPES = r"BOOLEAN|\w+INT|INTEGER|FLOAT|DOUBLE|DECIMAL\(([12]?\d|3[0-8]),\s?\d+\)|DATE|TIME[A-Z ]*"


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, and move that file to `path` if the block raises no exception."""
    final_path = Path(path).expanduser().resolve()
    try:
        with TemporaryDirectory(dir=final_path.parent, prefix=".sqltree-") as directory:
            temporary_path = Path(directory, Path(path).name)
            yield temporary_path
            with temporary_path.open("rb+") as written_file:
                os.fsync(written_file.fileno())  # otherwise a power failure could leave an empty file
            if final_path.exists():
                shutil.copymode(final_path, temporary_path)
            temporary_path.replace(final_path)
    except OSError as error:
        raise SqltreeError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror}. Check its directory and the free space on its disk."
        ) from error


def get_output_format(path: str) -> FileFormat:
    """Return the format that the extension of `path` indicates. Raise if sqltree cannot write it."""
    file_format = detect_file_format(path)
    if file_format is None or file_format is FileFormat.WORKBOOK:
        raise SqltreeError(
            f"Cannot write rows in the format of {path!r}. Use .csv, .tsv, .jsonl or .parquet."
        )
    return file_format


def write_query_to_file(
    engine: Engine, query: str, path: str | os.PathLike[str], verbatim: bool = False
) -> None:
    """Write the rows of `query` to `path` in the format of its extension, replacing any existing file.

    In a CSV, text that a spreadsheet would run as a formula gets a leading apostrophe, unless `verbatim`.
    """
    path = os.fspath(path)
    get_output_format(path)  # fail before a temporary directory is created
    with write_atomically(path) as temporary_path:
        try:
            if isinstance(engine, EmbeddedEngine):
                engine.fetch_all(_build_copy_statement(engine, query, str(temporary_path), verbatim))
            else:  # COPY on a server would write to the server's disk
                _write_server_rows(engine, query, str(temporary_path), verbatim)
        except EngineError as error:
            raise EngineError(str(error).replace(str(temporary_path), path), error.sql) from error


def _write_server_rows(engine: Engine, query: str, path: str, verbatim: bool) -> None:
    """Fetch the rows of `query` in batches, and write them to `path` through an in-memory database.

    The file is then formatted identically whichever engine ran the query.
    """
    column_definitions = ", ".join(
        f"{EMBEDDED_DIALECT.quote_identifier(name)} {_choose_local_type(sql_type)}"
        for name, sql_type in engine.describe_query(query)
    )
    spill_directory = EMBEDDED_DIALECT.quote_string(f"{path}.spill")
    with closing(open_in_memory_engine()) as local_engine:
        local_engine.fetch_all(
            f"SET temp_directory = {spill_directory}; CREATE TABLE fetched ({column_definitions})"
        )
        for batch in engine.fetch_batches(query):
            text_rows = [[None if value is None else str(value) for value in row] for row in batch]
            local_engine.register("batch", pd.DataFrame(text_rows, dtype=object))
            local_engine.fetch_all("INSERT INTO fetched FROM batch")
        local_engine.fetch_all(_build_copy_statement(local_engine, "FROM fetched", path, verbatim))


def _choose_local_type(sql_type: str) -> str:
    """Return the DuckDB column type in which to stage values fetched from a server's column of `sql_type`."""
    if sql_type == "DECIMAL":  # of unspecified precision
        return "DOUBLE"
    return sql_type if re.fullmatch(_PARSABLE_TYPES, sql_type) else "VARCHAR"


def _build_copy_statement(engine: Engine, query: str, path: str, verbatim: bool) -> str:
    """Return a COPY statement that writes the rows of `query` to `path` in the format of its extension."""
    file_format = get_output_format(path)
    if file_format is FileFormat.PARQUET:
        options = "FORMAT parquet"
    elif file_format is FileFormat.JSON:
        is_array = re.search(r"\.json(\.\w+)?$", path, re.IGNORECASE)
        options = "FORMAT json, ARRAY true" if is_array else "FORMAT json"
    else:
        delimiter = "\t" if re.search(r"\.tsv(\.\w+)?$", path, re.IGNORECASE) else ","
        options = f"FORMAT csv, HEADER, DELIMITER '{delimiter}'"
        if not verbatim:
            select_list = ", ".join(
                _escape_csv_formulas(name, sql_type) for name, sql_type in engine.describe_query(query)
            )
            query = f"SELECT {select_list} FROM (\n{query}\n)"
    return f"COPY (\n{query}\n) TO {EMBEDDED_DIALECT.quote_string(path)} ({options})"


def _escape_csv_formulas(name: str, sql_type: str) -> str:
    """Return a select item that escapes formula-like text in the name and the values of the column `name`."""
    value_sql = EMBEDDED_DIALECT.quote_identifier(name)
    if sql_type.startswith(("VARCHAR", "ENUM")):
        value_sql = build_escape_sql(f"CAST({value_sql} AS VARCHAR)")
    return f"{value_sql} AS {EMBEDDED_DIALECT.quote_identifier(escape_name(name))}"
