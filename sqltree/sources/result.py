"""The lazy query result that `predict`, `explain`, `drift`, `split` and `sql` return."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

lazy import pandas as pd

from sqltree.engines.base import Engine
from sqltree.engines.writers.base import RelationType
from sqltree.engines.writers.factory import create_writer
from sqltree.errors import SqltreeError
from sqltree.keywords import KeywordChecked
from sqltree.sources.files.options import FileFormat, detect_file_format
from sqltree.sources.files.raw_text import RawTextCopies
from sqltree.sources.files.writer import write_query_to_file
from sqltree.sources.frames.frame import Frame
from sqltree.sources.source import LazyQuery, Source, split_qualified_name


class Result(LazyQuery, KeywordChecked):
    """A query that has not run yet. Its text is `sql`, and it can be the input of another operation.

    `source` is the relation that the query reads. Its temporary view or file is removed by the first call on the
    connection after the result is garbage-collected. The optional callback `check_view` runs before `to_view`, and
    `check_rows` before the rows are read. Each can raise an error.
    """

    def __init__(
        self,
        engine: Engine,
        sql: str,
        source: Source | None = None,
        check_view: Callable[[], None] | None = None,
        *,
        check_rows: Callable[[], None] | None = None,
        frame: Frame | None = None,
        raw_text: RawTextCopies | None = None,
    ) -> None:
        super().__init__(engine, sql, bool(source and source.is_temporary), frame, raw_text)
        self._source = source  # keeps alive the result that the source reads, if any
        self._check_view = check_view
        self._check_rows = check_rows
        self.view_aliases: list[str] = []  # table aliases by which the catalog recognizes a view of the query
        if source:
            engine.guard.release_after(self, dataclasses.replace(source, lazy_query=None).release_resources)

    @contextmanager
    def _open_execution(self, for_csv: bool = False) -> Iterator[str]:
        """Lock and prepare the connection, run `check_rows`, and yield the query to execute.

        With `for_csv`, the query has the cells of a text file as they were written.
        """
        with self._engine.lock_connection(), self._engine.open_operation_scope():
            if self._check_rows:
                self._check_rows()
            if not self._raw_text:
                yield self._sql
            elif for_csv:
                yield self._raw_text.build_csv_query(self._sql)
            else:
                yield self._raw_text.build_table_query(self._sql)

    def open_query(self) -> AbstractContextManager[str]:
        """Return a context manager that yields a query for the rows, with unique column names, to run inside it."""
        return self._open_execution()

    def open_file_query(self, path: str | os.PathLike[str]) -> AbstractContextManager[str]:
        """Return a context manager like that of `open_query`, for rows that will be written to the file `path`."""
        if self._raw_text and detect_file_format(os.fspath(path)) is FileFormat.CSV:
            return self._open_execution(for_csv=True)
        return self.open_query()

    def df(self) -> pd.DataFrame:
        """Run the query and return its rows as a pandas data frame."""
        with self._open_execution() as query:
            return self._engine.fetch_df(query)

    def to_table(self, name: str, replace: bool = False) -> None:
        """Store the rows in a new table `name`. With `replace`, an existing table of that name is replaced."""
        with self.open_query() as query:
            self._write_relation("TABLE", name, query, replace)

    def to_view(self, name: str, replace: bool = False) -> None:
        """Create a view `name` of the query. With `replace`, an existing view of that name is replaced."""
        if self._reads_temporary_data:
            raise SqltreeError(f"The view {name!r} would outlive the temporary data it reads. Use to_table.")
        with self._engine.lock_connection(), self._engine.open_operation_scope():
            if self._check_view:
                self._check_view()
            query = self.sql
            for alias in self.view_aliases:
                query = f"SELECT * FROM (\n{query}\n) AS {alias}"
            self._write_relation("VIEW", name, query, replace)

    def to_file(self, path: str | os.PathLike[str], verbatim: bool = False) -> None:
        """Stream the rows to a new Parquet, CSV or JSON file, which is written atomically.

        In a CSV, text that a spreadsheet would run as a formula gets a leading apostrophe, unless `verbatim`.
        """
        if os.path.lexists(os.path.expanduser(path)):
            raise SqltreeError(f"The file {os.fspath(path)!r} exists. Remove it, or choose another name.")
        with self.open_file_query(path) as query:
            write_query_to_file(self._engine, query, path, verbatim)

    def _write_relation(self, relation_type: RelationType, name: str, query: str, replace: bool) -> None:
        if not (isinstance(name, str) and name):
            raise SqltreeError(f"The name of a {relation_type.lower()} must be some text, not {name!r}.")
        create_writer(self._engine).write_relation(
            relation_type, name, split_qualified_name(name), query, replace
        )

    def __repr__(self) -> str:
        return "<sqltree result: use .df(), .to_table(name), .to_view(name), .to_file(path) or .sql>"
