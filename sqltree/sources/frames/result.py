"""The result of an operation that returns rows of a data frame, such as `predict` or `split`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

lazy import pandas as pd

from sqltree.sources.result import Result


class FrameResult(Result):
    """A result whose query selects the columns of the frame `_frame` first, and also its row numbers.

    The row numbers are hidden from the caller. `df` uses them to take the frame's rows from the frame itself.
    """

    @cached_property
    def sql(self) -> str:
        with self._engine.lock_connection():
            return self._drop_row_number(self._sql)

    @contextmanager
    def open_query(self) -> Iterator[str]:
        with self._open_execution() as query:
            yield self._drop_row_number(query)

    def df(self) -> pd.DataFrame:
        """Run the query and return its rows as a pandas data frame, with the source's order, index and dtypes."""
        frame = self._frame
        assert frame
        with self._open_execution() as query:
            added_names = self._describe_names(query)[frame.table.num_columns :]
            fetched_rows = self._engine.fetch_df(
                self._select_columns(query, [*frame.rewritten_names, *added_names])
            )
        return frame.merge_rows(fetched_rows)

    def _drop_row_number(self, query: str) -> str:
        assert self._frame
        names = [name for name in self._describe_names(query) if name != self._frame.row_number_name]
        return self._select_columns(query, names)

    def _describe_names(self, query: str) -> list[str]:
        return [name for name, _ in self._engine.describe_query(query)]

    def _select_columns(self, query: str, names: Sequence[str]) -> str:
        select_list = ", ".join(map(self._engine.dialect.quote_identifier, names))
        return f"SELECT {select_list} FROM (\n{query}\n) AS numbered_rows"
