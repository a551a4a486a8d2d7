"""Writing a command's rows or model to stdout, a file or the database, without overwriting its inputs."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
lazy from rich.console import Console

from sqltree.catalog.store import Catalog
from sqltree.cli.inputs import open_session
from sqltree.cli.options import CommandFunction, share_file_options
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.session import Session
from sqltree.sources.files.options import File
from sqltree.sources.files.writer import get_output_format, write_atomically, write_query_to_file
from sqltree.sources.output_files import InputArguments, check_output_file
from sqltree.sources.result import Result
from sqltree.text.model import describe_model
from sqltree.trained_model import Model
lazy from sqltree.report.terminal import render_terminal


@dataclass(frozen=True)
class RowOutput:
    """The destination of a command's rows: the file `path`, the database table `table`, or else stdout.

    `replace` allows replacing an existing table. `verbatim` turns off the escaping of CSV text that looks like a
    spreadsheet formula.
    """

    path: str | None
    table: str | None
    replace: bool
    verbatim: bool

    @contextmanager
    def open_session(self, database: str | None, inputs: InputArguments) -> Iterator[Session]:
        """Validate the output flags and yield a session on `database`, which is writable only if `table` is set.

        Raise SqltreeError if the flags conflict, or if `path` would overwrite one of `inputs`, the command's sources.
        """
        if self.table is not None and (database is None or self.path):
            raise SqltreeError("--table writes to a database, so it needs --db and cannot go with --out.")
        if self.replace and self.table is None:
            raise SqltreeError("--replace has a meaning only with --table.")
        if self.path:
            get_output_format(self.path)  # raises for an unsupported extension
        with open_session(database, writable=self.table is not None) as db:
            if self.path:
                check_output_file(db.engine, self.path, inputs, may_replace_data=True)
            yield db

    def write_rows(self, db: Session, result: Result) -> None:
        if self.table is not None:
            result.to_table(self.table, self.replace)
        elif self.path:
            with result.open_file_query(self.path) as query:
                write_query_to_file(db.engine, query, self.path, self.verbatim)
        else:
            with write_to_stdout("csv") as csv_path:
                result.to_file(csv_path, self.verbatim)


@dataclass(frozen=True)
class ModelOutput:
    """Where a command stores its model: in the JSON file `path`, and in the database as `saved_name`, each if set.

    `replace` allows replacing a saved model of the same name. The other fields are those of `Session.save`, with
    `test_source` as the rows of the evaluation.
    """

    path: str | None
    saved_name: str | None
    replace: bool
    is_inactive: bool
    comment: str | None
    test_source: str | None

    @contextmanager
    def open_session(self, database: str | None, inputs: InputArguments) -> Iterator[Session]:
        """Validate the output flags and yield a session on `database`, which is writable only if `saved_name` is
        set.

        Raise SqltreeError if the flags conflict, if `saved_name` is in use, or if `path` would overwrite one of
        `inputs`, the command's sources.
        """
        if self.saved_name is not None and database is None:
            raise SqltreeError(
                "--save keeps the model in a database, so it needs --db. For a file, use --out."
            )
        save_flags = {
            "--replace": self.replace,
            "--inactive": self.is_inactive,
            "--comment": self.comment,
            "--evaluate-on": self.test_source,
        }
        for flag, value in save_flags.items():
            if value and self.saved_name is None:
                raise SqltreeError(f"{flag} has a meaning only with --save.")
        with open_session(database, writable=self.saved_name is not None) as db:
            if self.path:
                check_output_file(db.engine, self.path, [*inputs, self.test_source])
            if self.saved_name and not self.replace and Catalog(db.engine).list_versions(self.saved_name):
                raise SqltreeError(
                    f"There is already a mining model {self.saved_name!r}. Add --replace, which keeps it as an "
                    "earlier version."
                )
            yield db

    def write_model(self, db: Session, model: Model, source: str | File | None = None) -> None:
        """Write `model` to the JSON file `path` and save it in `db` as `saved_name`, each if set.

        `test_source` is read with the file options of `source`, the training rows. The model is then printed to stdout,
        even if writing or saving fails.
        """
        test_source = share_file_options(source, self.test_source)
        try:
            if self.path:
                write_text_file(self.path, model.to_json() + "\n")
            if self.saved_name is not None:
                version = db.save(
                    self.saved_name,
                    model,
                    self.replace,
                    activate=not self.is_inactive,
                    comment=self.comment,
                    evaluation=db.evaluate(model, test_source) if test_source else None,
                )
                if self.is_inactive:
                    click.echo(f"Saved as {self.saved_name}@{version}, which is not active.", err=True)
        finally:
            print_model(model)


def add_row_output_options(command: CommandFunction) -> CommandFunction:
    """Add --out, --table, --replace and --verbatim. `command` receives them as `output`, a `RowOutput`."""

    @click.option(
        "--out", metavar="FILE", help="Write a .csv, .tsv, .jsonl or .parquet file, not CSV to stdout."
    )
    @click.option("--table", metavar="NAME", help="Create this table in --db, not CSV to stdout.")
    @click.option("--replace", is_flag=True, help="Let --table replace a table of the same name.")
    @click.option(
        "--verbatim", is_flag=True, help="In CSV, put no apostrophe before text that looks like a formula."
    )
    @wraps(command)
    def call_with_output(
        out: str | None, table: str | None, replace: bool, verbatim: bool, **arguments: Any
    ) -> Any:
        return command(output=RowOutput(out, table, replace, verbatim), **arguments)

    return call_with_output


def add_model_output_options(command: CommandFunction) -> CommandFunction:
    """Add --out, --save and its flags. `command` receives them as `output`, a `ModelOutput`."""

    @click.option("--out", metavar="FILE", help="Write the model to this JSON file.")
    @click.option("--save", metavar="NAME", help="Save the model in --db under this name.")
    @click.option("--replace", is_flag=True, help="Let --save replace a model of the same name.")
    @click.option("--inactive", is_flag=True, help="Save a version without making it the active one.")
    @click.option("--comment", metavar="TEXT", help="Keep this note with the saved version.")
    @click.option(
        "--evaluate-on", metavar="SOURCE", help="Keep the metrics on these rows with the saved version."
    )
    @wraps(command)
    def call_with_output(**arguments: Any) -> Any:
        flag_values = map(arguments.pop, ("out", "save", "replace", "inactive", "comment", "evaluate_on"))
        output = ModelOutput(*flag_values)
        return command(output=output, **arguments)

    return call_with_output


@contextmanager
def write_to_stdout(extension: str) -> Iterator[Path]:
    """Yield a temporary path with `extension`, and copy that file to stdout, so rows look as in any output file."""
    with TemporaryDirectory(prefix="sqltree-") as temporary_directory:
        path = Path(temporary_directory, f"rows.{extension}")
        yield path
        sys.stdout.flush()
        with path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def write_text_file(path: str | Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8 and with its line breaks unchanged."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def print_model(model: ModelData, tree_index: int | None = None) -> None:
    """Print `model`, or one tree of an ensemble: in color on a terminal, and otherwise as plain text."""
    console = Console(soft_wrap=True)
    if console.is_terminal and not console.no_color:
        console.print(render_terminal(model, tree_index))
    else:
        click.echo(describe_model(model, tree_index))
