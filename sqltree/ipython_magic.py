"""The `%%sqltree` cell magic, which runs mining statements and SQL in an IPython notebook."""

from typing import Any

lazy import pandas as pd
lazy from IPython.core.error import UsageError
lazy from IPython.core.interactiveshell import InteractiveShell

from sqltree.errors import SqltreeError
from sqltree.session import Session, connect


class _CellRunner:
    """Runs `%%sqltree` notebook cells, reusing the previous cell's database session unless a cell names another."""

    def __init__(self, user_namespace: dict[str, Any]) -> None:
        self._user_namespace = user_namespace
        self._session: Session | None = None

    def run_cell(self, line: str, cell: str) -> pd.DataFrame | None:
        """Run the cell's statements, and return the last one's rows as a data frame.

        `%%sqltree db` uses the session or DuckDB connection in the variable `db`, as do all later cells. Until
        then, cells share an in-memory database. `%%sqltree -> name` assigns the rows to the variable `name`.
        """
        session_variable, arrow_separator, output_variable = (
            argument_text.strip() for argument_text in line.partition("->")
        )
        try:
            if arrow_separator and not output_variable.isidentifier():
                raise SqltreeError(
                    f"{output_variable!r} cannot name a variable. Write %%sqltree [session] [-> name]."
                )
            statement_result = self._select_session(session_variable).statements.run_script(
                cell, on_message=print
            )
            result_frame = statement_result.df() if statement_result.has_rows or output_variable else None
        except SqltreeError as error:
            raise UsageError(str(error)) from None  # IPython shows it without a traceback
        if not output_variable:
            return result_frame
        self._user_namespace[output_variable] = result_frame
        return None

    def _select_session(self, variable_name: str) -> Session:
        """Return the session for the current cell, and keep it for later cells.

        That is the session or connection in the notebook variable `variable_name`. If `variable_name` is empty, it is
        the previous cell's session, or at first a new in-memory one.
        """
        if variable_name:
            session_or_connection = self._user_namespace.get(variable_name)
            if session_or_connection is None:
                raise SqltreeError(
                    f"There is no variable {variable_name!r}. Make one with db = sqltree.connect(...)."
                )
            self._session = (
                session_or_connection
                if isinstance(session_or_connection, Session)
                else connect(session_or_connection)
            )
        if self._session is None:
            self._session = connect()
        return self._session


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Register `%%sqltree` with `shell`. IPython calls this for `%load_ext sqltree`."""
    cell_runner = _CellRunner(shell.user_ns)

    # IPython sets attributes, so not a bound method
    def run_cell(line: str, cell: str) -> pd.DataFrame | None:
        return cell_runner.run_cell(line, cell)

    run_cell.__doc__ = cell_runner.run_cell.__doc__  # shown by `%%sqltree?`
    shell.register_magic_function(run_cell, magic_kind="cell", magic_name="sqltree")
