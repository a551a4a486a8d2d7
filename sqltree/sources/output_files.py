"""Checking that an output file can be written without replacing an input or a database."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from glob import glob
from itertools import chain
from pathlib import Path

from sqltree.engines.base import Engine
from sqltree.engines.writers.factory import create_writer
from sqltree.errors import SqltreeError
from sqltree.sources.files.options import File, is_file_name
from sqltree.sources.resolution import open_source

# The arguments that name what an operation reads: paths, glob patterns, tables, views or queries. None is skipped.
type InputArguments = Iterable[str | File | None]


def check_output_file(
    engine: Engine, output_name: str, inputs: InputArguments = (), may_replace_data: bool = False
) -> None:
    """Raise SqltreeError if the file `output_name` cannot be written, holds an open database, or is read by `inputs`.

    Also raise if it is an existing data or database file, unless `may_replace_data`.
    """
    output_path = Path(output_name).expanduser().resolve()
    directory = output_path.parent
    if not directory.is_dir():
        raise SqltreeError(f"Cannot write {output_name!r}: the directory {str(directory)!r} does not exist.")
    if not os.access(directory, os.W_OK):
        raise SqltreeError(f"Cannot write {output_name!r}: the directory {str(directory)!r} is read-only.")
    if os.path.exists(output_name) and not output_path.is_file():
        raise SqltreeError(f"Cannot write {output_name!r}: it is not a regular file. Choose another name.")
    if file_role := _find_file_role(engine, output_path, inputs, may_replace_data):
        raise SqltreeError(
            f"The output {output_name!r} is {file_role}, and would be lost. Choose another name."
        )


def _find_file_role(engine: Engine, path: Path, inputs: InputArguments, may_replace_data: bool) -> str | None:
    """Return a description of the role that protects the resolved `path` from being written, or None."""
    if any(
        _is_same_file(path, database_file) for database_file in create_writer(engine).list_database_files()
    ):
        return "an open database"
    if not path.exists():
        return None
    for input_path in chain.from_iterable(
        _list_input_paths(engine, argument) for argument in inputs if argument
    ):
        # An input such as sales.parquet can be a directory of part files.
        protected_paths = [path, *path.parents] if is_file_name(input_path) else [path]
        if any(_is_same_file(protected_path, input_path) for protected_path in protected_paths):
            return "also an input"
    is_data_file = path.suffix.lower() in (".duckdb", ".db") or (
        is_file_name(path.name) and path.suffix.lower() != ".json"
    )
    return "a data file" if is_data_file and not may_replace_data else None


def _list_input_paths(engine: Engine, argument: str | File) -> list[str]:
    """Return the paths that `argument` matches, and the files that it reads as a view or query."""
    pattern = os.path.expanduser(argument)
    matched_paths = [pattern] if os.path.exists(pattern) else glob(pattern, recursive=True)
    if matched_paths and not engine.find_relation([pattern]):
        return matched_paths
    with ExitStack() as exit_stack:
        try:
            source = exit_stack.enter_context(open_source(engine, argument))
        except SqltreeError:
            return matched_paths  # a model, or an invalid source that the operation itself reports
        return matched_paths + create_writer(engine).list_input_files(
            f"SELECT * FROM {source.sql} AS source_rows"
        )


def _is_same_file(resolved_path: Path, other_path: str) -> bool:
    """Return whether the two paths name one file, which need not exist."""
    if resolved_path.exists() and os.path.exists(other_path):
        return resolved_path.samefile(other_path)
    return resolved_path == Path(other_path).resolve()
