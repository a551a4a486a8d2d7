"""The results that `Session.sql` returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

lazy import pandas as pd

from sqltree.compile.naming import assign_output_names
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.model.schema import format_value
from sqltree.sources.resolution import open_source
from sqltree.sources.result import Result
from sqltree.sql.dialects import EngineDialect, format_select_list


class StatementResult(Result):
    """The result of one statement: a query that runs when it is used, or a mining command's `message`."""

    def __init__(
        self,
        engine: Engine,
        sql: str,
        message: str | None = None,
        has_rows: bool = True,
        check_view: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(engine, sql, check_view=check_view)
        self.message = message
        self.has_rows = has_rows

    @contextmanager
    def open_query(self) -> Iterator[str]:
        """Yield a query for the result's rows, with duplicate column names numbered."""
        with self._open_execution() as query:
            column_names = [name for name, _ in self._engine.describe_query(query)]
            positional_aliases = [f"column_{index}" for index in range(len(column_names))]
            output_columns = assign_output_names(
                (), zip(column_names, positional_aliases, strict=True), self._engine.dialect
            )
            yield (
                f"SELECT {format_select_list(output_columns)} "
                f"FROM (\n{query}\n) AS result_rows ({', '.join(positional_aliases)})"
            )

    def __repr__(self) -> str:
        return self.message or super().__repr__()


class MaterializedResult(StatementResult):
    """The result of an SQL statement other than a query. The constructor runs it and keeps any returned rows."""

    def __init__(self, engine: Engine, sql: str) -> None:
        self._result_frame = engine.fetch_df(sql)
        super().__init__(
            engine, sql, has_rows=not engine.dialect.is_status_result(list(self._result_frame.columns))
        )

    def df(self) -> pd.DataFrame:
        return self._result_frame.copy()

    @contextmanager
    def open_query(self) -> Iterator[str]:
        with self._engine.lock_connection(), open_source(self._engine, self._result_frame) as source:
            yield f"SELECT * FROM {source.sql} AS result_rows"

    def to_table(self, name: str, replace: bool = False) -> None:
        with self.open_query() as query:
            Result(self._engine, query).to_table(name, replace)

    def to_view(self, name: str, replace: bool = False) -> None:
        raise SqltreeError(f"The view {name!r} needs a query, and this statement is not one. Use to_table.")

    def __repr__(self) -> str:
        return repr(self._result_frame) if self.has_rows else "<sqltree: the statement has run>"


def make_message_result(engine: Engine, message: str) -> StatementResult:
    """Return the result of a mining command that only reports `message`."""
    sql = f"SELECT {engine.dialect.quote_string(message)} AS message"
    return StatementResult(engine, sql, message, has_rows=False)


def make_table_result(
    engine: Engine, column_types: Mapping[str, str], rows: Sequence[Sequence[Any]]
) -> StatementResult:
    """Return a result with the constant `rows`. `column_types` maps each column's name to its SQL type."""
    type_and_values_by_column = {
        engine.dialect.quote_identifier(column_name): (sql_type, [row[column_index] for row in rows])
        for column_index, (column_name, sql_type) in enumerate(column_types.items())
    }
    return StatementResult(
        engine, f"SELECT * FROM {engine.dialect.build_inline_table(type_and_values_by_column)} AS result_rows"
    )


def build_frame_query(dialect: EngineDialect, frame: pd.DataFrame) -> str:
    """Return a query for the rows of `frame` as constants, with NULL for NaN."""
    columns = {dialect.quote_identifier(str(name)): _convert_column(column) for name, column in frame.items()}
    return f"SELECT * FROM {dialect.build_inline_table(columns)} AS result_rows"


def _convert_column(column: pd.Series[Any]) -> tuple[str, list[Any]]:
    """Return the SQL type of `column`, and its values as that type. Anything but numbers and booleans becomes text."""
    values = [
        None if is_null else value for value, is_null in zip(column.tolist(), column.isna(), strict=True)
    ]
    value_types = {type(value) for value in values if value is not None}
    if value_types == {bool} or pd.api.types.is_bool_dtype(column):
        return "BOOLEAN", values
    if value_types == {int} or pd.api.types.is_integer_dtype(column):
        return "BIGINT", values
    if (value_types and value_types <= {int, float}) or pd.api.types.is_float_dtype(column):
        return "DOUBLE", values
    return "VARCHAR", [None if value is None else format_value(value) for value in values]
