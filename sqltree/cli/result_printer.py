"""Printing the results of `sqltree sql` to stdout as a text table, CSV or JSON."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

from sqltree.catalog.version_rows import parse_json_object
from sqltree.cli.outputs import write_to_stdout
from sqltree.dmx.commands.show import ModelListing
from sqltree.dmx.result import StatementResult
from sqltree.model.schema import DataType
from sqltree.session import Session
from sqltree.sources.files.writer import write_query_to_file
from sqltree.sources.source import Column, Source, build_replacing_select, describe_source
from sqltree.sql.dialects import Dialect
from sqltree.text.formatting import escape_control_characters

OUTPUT_FORMATS = ("table", "csv", "json")

_LISTED_METRICS = ("accuracy", "auc", "rmse", "r2")

# In terminal cells.
_MIN_COLUMN_WIDTH = 6
_COLUMN_GAP_WIDTH = 3
_NON_TERMINAL_CONSOLE_WIDTH = 10_000


@dataclass
class ResultPrinter:
    """Runs scripts in the session `db`, and prints their rows to stdout and their messages to stderr."""

    db: Session
    output_format: str  # one of `OUTPUT_FORMATS`
    max_rows: int  # applies only to a table; 0 means no limit
    verbatim: bool = False  # in CSV, do not escape text that looks like a spreadsheet formula

    def run_script(self, script: str) -> None:
        """Run the statements of `script` in order, printing each result before the next statement runs."""
        for statement_result, _ in self.db.statements.iter_results(script):
            self.print_result(statement_result)

    def print_result(self, result: StatementResult) -> None:
        """Print any message of `result`, and any rows."""
        if result.message:
            click.echo(result.message, err=True)
        if result.has_rows and self.output_format == "table":
            self._print_table(result)
        elif result.has_rows:
            with write_to_stdout(self.output_format) as path:
                if self.output_format == "csv":
                    result.to_file(path, self.verbatim)
                else:
                    self._write_json(result, path)

    def _describe_result(self, query: str) -> Source:
        return describe_source(self.db.engine, f"({query})", "the result", is_rescannable=False)

    def _print_table(self, result: StatementResult) -> None:
        engine = self.db.engine
        dialect = engine.dialect
        # One more row reveals truncation.
        limit_clause = f" LIMIT {self.max_rows + 1}" if self.max_rows else ""
        with result.open_query() as query:
            result_source = self._describe_result(query)
            text_cast_sql_by_column = {
                column.name: dialect.cast(dialect.quote_identifier(column.name), "VARCHAR")
                for column in result_source.columns
            }
            fetched_rows = engine.fetch_all(
                build_replacing_select(engine, result_source, text_cast_sql_by_column) + limit_clause
            )
        printed_rows = fetched_rows[: self.max_rows or None]
        if isinstance(result, ModelListing):
            printed_rows = [(*row[:-1], _summarize_evaluation(row[-1])) for row in printed_rows]
        _print_rows(result_source.columns, printed_rows)
        if len(fetched_rows) > len(printed_rows):
            click.echo(f"(the first {len(printed_rows):,} rows; --max-rows 0 shows all)\n")
        else:
            click.echo(f"({len(fetched_rows):,} {'row' if len(fetched_rows) == 1 else 'rows'})\n")

    def _write_json(self, result: StatementResult, path: Path) -> None:
        """Write `result` to `path` with null for NaN and infinity, which JSON cannot represent."""
        engine = self.db.engine
        with result.open_query() as query:
            result_source = self._describe_result(query)
            finite_value_sql_by_column = {
                column.name: _build_finite_or_null_sql(column, engine.dialect)
                for column in result_source.columns
                if column.data_type is DataType.FLOAT
            }
            write_query_to_file(
                engine, build_replacing_select(engine, result_source, finite_value_sql_by_column), path
            )


def _summarize_evaluation(evaluation_json: str | None) -> str | None:
    """Return the main metrics of a saved evaluation as short text. With several targets, a name has a prefix."""
    metric_texts = [
        f"{name} {value:.4g}"
        for name, value in parse_json_object(evaluation_json).items()
        if name.rpartition(".")[2] in _LISTED_METRICS and value is not None
    ]
    return ", ".join(metric_texts) or evaluation_json


def _build_finite_or_null_sql(column: Column, dialect: Dialect) -> str:
    column_sql = dialect.quote_identifier(column.name)
    return f"CASE WHEN abs({column_sql}) < {dialect.format_double(math.inf)} THEN {column_sql} END"


def _print_rows(columns: Sequence[Column], rows: Sequence[tuple[str | None, ...]]) -> None:
    """Print `rows` as a table, or as one name-value list per row if the terminal is too narrow for that."""
    console = Console(width=None if sys.stdout.isatty() else _NON_TERMINAL_CONSOLE_WIDTH)
    headers = [Text(escape_control_characters(column.name), style="bold") for column in columns]
    min_table_width = (
        sum(max(header.cell_len, _MIN_COLUMN_WIDTH) + _COLUMN_GAP_WIDTH for header in headers)
        - _COLUMN_GAP_WIDTH
    )
    if rows and min_table_width > console.width:
        for row in rows:
            name_value_grid = Table.grid(padding=(0, 2))
            name_value_grid.add_column(no_wrap=True)
            name_value_grid.add_column(overflow="fold")
            for header, cell_text in zip(headers, row, strict=True):
                name_value_grid.add_row(header, _format_cell(cell_text))
            console.print(name_value_grid, "")
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, header in zip(columns, headers, strict=True):
        is_numeric = column.data_type and column.data_type.is_numeric
        table.add_column(header, justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    console.print(table)


def _format_cell(value: str | None) -> Text:
    if value is None:
        return Text("NULL", style="dim")
    return Text("\n".join(map(escape_control_characters, value.split("\n"))))
