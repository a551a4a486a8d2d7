"""Resolving the user's `source` argument (a table, view, query, file or data frame) to a SQL relation."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sqlglot import TokenType
from sqlglot.errors import SqlglotError

from sqltree.engines.base import Engine
from sqltree.engines.factory import is_server_url
from sqltree.engines.temp_tables import make_unique_name
from sqltree.errors import EngineError, SqltreeError, make_not_found_error
from sqltree.sources.files.options import File, is_file_name
from sqltree.sources.files.reader import scan_file
from sqltree.sources.frames.frame import Frame, convert_frame
from sqltree.sources.source import LazyQuery, Source, describe_source, split_qualified_name

_QUERY_START_PATTERN = re.compile(
    r"\s*(\(|--|/\*|(select|with|from|values|pivot|unpivot|table)[\s(*])", re.IGNORECASE
)
_SUPPORTED_SOURCES_HINT = (
    "Give a table or view name, a SELECT, a file path, or a pandas, Polars or Arrow frame."
)


@contextmanager
def open_source(engine: Engine, user_source: object, with_row_numbers: bool = False) -> Iterator[Source]:
    """Yield the `Source` for `user_source` (a table name, query, path or data frame), and release it on exit.

    `with_row_numbers` is as for `resolve_source`. Raise SqltreeError if the source is a file that changed during the block.
    """
    source = resolve_source(engine, user_source, with_row_numbers)
    try:
        yield source
    except Exception:
        _check_file_unchanged(source)  # a modified file is the likely cause of the exception
        raise
    else:
        _check_file_unchanged(source)
    finally:
        source.release_resources(engine)


def _check_file_unchanged(source: Source) -> None:
    # A file is scanned several times, and transactions do not isolate it from writers.
    if source.file_scan and source.file_scan.has_changed():
        raise SqltreeError(
            f"Something changed {source.description} while it was being read. Try again once nothing writes to it."
        )


def resolve_source(engine: Engine, user_source: object, with_row_numbers: bool = False) -> Source:
    """Return the `Source` for a table or view name, a query, a path, a `LazyQuery`, a data frame or a `Source`.

    With `with_row_numbers`, the rows of a data frame get a hidden column of row numbers. The caller must call
    `release_resources` on the result.
    """
    if isinstance(user_source, Source):
        return replace(user_source, dependencies=[])
    if isinstance(user_source, os.PathLike):
        return _resolve_file(engine, user_source if isinstance(user_source, File) else File(user_source))
    if isinstance(user_source, LazyQuery):
        return _resolve_lazy_query(engine, user_source, with_row_numbers)
    if isinstance(user_source, str):
        return _resolve_string_source(engine, user_source)
    return _resolve_frame(engine, user_source, with_row_numbers)


def _resolve_string_source(engine: Engine, source_text: str) -> Source:
    """Return the `Source` for `source_text`, tried as an exact table name, a file name, a query and a qualified name,
    in that order.

    Raise SqltreeError if it is none of these, or if it is a server's URL.
    """
    is_query = _QUERY_START_PATTERN.match(source_text)
    # Checked first, so that no traced statement shows a password.
    if not is_query and is_server_url(source_text):
        raise SqltreeError("A server's address is not a source. Give it to connect (--db), and name a table.")
    if "\n" not in source_text and (relation_match := engine.find_relation([source_text])):
        return _resolve_relation(engine, *relation_match)
    if is_file_name(source_text) and (os.path.isfile(source_text) or not is_query):
        return _resolve_file(engine, File(source_text))
    if is_query:
        return _resolve_query(engine, source_text)
    if relation_match := engine.find_relation(split_qualified_name(source_text)):
        return _resolve_relation(engine, *relation_match)
    if os.path.isfile(source_text):
        return _resolve_file(engine, File(source_text))
    raise _make_missing_relation_error(engine, source_text)


def _resolve_relation(engine: Engine, name_parts: list[str], is_table: bool) -> Source:
    description = f"the {'table' if is_table else 'view'} {'.'.join(name_parts)!r}"
    relation_sql = engine.dialect.quote_qualified_name(name_parts)
    source = describe_source(engine, relation_sql, description, is_rescannable=is_table)
    return replace(source, name_parts=tuple(name_parts))


def _make_missing_relation_error(engine: Engine, source_text: str) -> SqltreeError:
    relation_name = ".".join(split_qualified_name(source_text))
    if existing_relations := engine.list_relations():
        return make_not_found_error(
            "table or view", relation_name, (existing_name for _, _, existing_name, _ in existing_relations)
        )
    return SqltreeError(
        f"There is no table or view {relation_name!r}: the database has none. Open the one that holds "
        "it (--db on the command line), or give a SELECT or a .csv or .parquet file."
    )


def _resolve_query(engine: Engine, query: str) -> Source:
    """Return a source for a single SELECT statement, dropping its semicolon and any trailing comment."""
    engine.check_query(query)
    try:
        tokens = engine.dialect.tokenize_sql(query)
    except SqlglotError as error:
        raise SqltreeError(f"Cannot read the query: {error}") from error
    statement_end_offset = next(
        (token.start for token in tokens if token.token_type is TokenType.SEMICOLON), len(query)
    )
    return describe_source(engine, f"(\n{query[:statement_end_offset]}\n)", "the query", is_rescannable=False)


def _resolve_file(engine: Engine, file: File) -> Source:
    file_scan = scan_file(engine, file)
    description = f"the file {file.name!r}"
    if file_scan.header_line > 1:
        description += f" (with column names on line {file_scan.header_line})"
    source = describe_source(engine, file_scan.sql, description, is_rescannable=not file_scan.text_columns)
    return replace(source, file_scan=file_scan, text_columns=file_scan.text_columns)


def _resolve_lazy_query(engine: Engine, lazy_query: LazyQuery, with_row_numbers: bool) -> Source:
    if lazy_query._engine is not engine:
        raise SqltreeError("This result belongs to another session. Use it there, or pass its .df().")
    if lazy_query._raw_text:
        text_columns = lazy_query._raw_text.build_text_columns(lazy_query._sql)
        source = describe_source(engine, text_columns.sql, "the result", is_rescannable=False)
        return replace(source, lazy_query=lazy_query, text_columns=text_columns)
    query = lazy_query._sql if with_row_numbers else lazy_query.sql
    source = describe_source(engine, f"(\n{query}\n)", "the result", is_rescannable=False)
    return _attach_frame(replace(source, lazy_query=lazy_query), lazy_query._frame)


def _resolve_frame(engine: Engine, user_frame: object, with_row_numbers: bool) -> Source:
    """Return the `Source` for a pandas, Polars or Arrow frame, or for an object of the engine's own, such as a Spark
    DataFrame.
    """
    if user_frame is None:
        raise SqltreeError(f"The source is None. {_SUPPORTED_SOURCES_HINT}")
    view_name, relation = make_unique_name("frame"), user_frame
    if frame := convert_frame(user_frame):
        relation = frame.add_row_numbers() if with_row_numbers else frame.table
    try:
        engine.register(view_name, relation)
    except EngineError as error:
        raise SqltreeError(
            f"Cannot read this {type(user_frame).__name__} as a source ({str(error).splitlines()[0]}). "
            f"{_SUPPORTED_SOURCES_HINT}"
        ) from error
    try:
        source = describe_source(engine, view_name, "the data frame", engine.can_rescan_frame(relation))
    except BaseException:
        engine.unregister(view_name)
        raise
    return _attach_frame(replace(source, frame_view=view_name), frame)


def _attach_frame(source: Source, frame: Frame | None) -> Source:
    """Return `source` with the exact names of `frame`, from which its rows come, and with any row numbers hidden."""
    if not frame:
        return source
    columns_by_name = {column.name: column for column in source.columns}
    row_number_column = columns_by_name.pop(frame.row_number_name, None)
    return replace(
        source,
        columns=tuple(columns_by_name.values()),
        frame=frame,
        hidden_columns=(row_number_column,) if row_number_column else (),
        original_names=frame.ambiguous_labels,
    )
