"""The interactive shell of `sqltree sql`."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from sqltree.catalog.schema import CATALOG_SCHEMA
from sqltree.catalog.store import Catalog
from sqltree.cli.completion import SqlCompleter
from sqltree.cli.outputs import write_text_file
from sqltree.cli.result_printer import OUTPUT_FORMATS, ResultPrinter
from sqltree.dmx.parsing.tokenizer import is_script_complete
from sqltree.dmx.result import make_table_result
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.sources.output_files import check_output_file

_HISTORY_PATH = "~/.sqltree_history"
_COMMANDS = (".help", ".tables", ".tree", ".report", ".format", ".quit")
_HELP_TEXT = """\
End a statement with a semicolon. Tab completes a word, Ctrl-C stops a statement, and Ctrl-D exits.

  CREATE MINING MODEL m PREDICT y AS SELECT * FROM t;
  SELECT *, PredictProbability(y, 'yes') FROM m NATURAL PREDICTION JOIN u;
  EVALUATE MINING MODEL m ON u;
  SELECT * FROM m.CONTENT;
  SELECT * FROM sqltree.importance(m);
  SHOW MINING MODELS;

  .tables                           list the tables and views
  .tree MODEL                       print a model's trees; MODEL can be m@3
  .report MODEL FILE.html [SOURCE]  write a model's report, evaluated on SOURCE
  .format table|csv|json            choose how rows are printed
  .help  .quit"""


@dataclass
class SqlShell:
    """An interactive shell for SQL statements and dot commands such as `.help`. `printer` runs the SQL and prints the
    results.
    """

    printer: ResultPrinter

    def run_loop(self) -> None:
        """Prompt for input until `.quit` or end of file. Errors and Ctrl-C end only the current statement."""
        key_bindings = KeyBindings()
        key_bindings.add("enter")(self._handle_enter_key)
        prompt_session: PromptSession[str] = PromptSession(
            "sqltree> ",
            multiline=True,
            prompt_continuation="     ... ",
            history=_open_history(),
            key_bindings=key_bindings,
            completer=SqlCompleter(self.printer.db, _COMMANDS),
            complete_while_typing=False,
        )
        click.echo("Mining statements and ordinary SQL. Type .help for help.", err=True)
        while True:
            try:
                input_text = prompt_session.prompt().strip()
                if input_text.rstrip(";") in (".quit", ".exit"):
                    return
                self._run_input(input_text)
            except EOFError:
                return
            except KeyboardInterrupt:
                click.echo("Interrupted.", err=True)
            except (SqltreeError, OSError) as error:
                click.echo(f"Error: {error}", err=True)

    def _handle_enter_key(self, event: KeyPressEvent) -> None:
        """Submit the input if it is a dot command or a complete statement, and otherwise start a new line."""
        input_text = event.current_buffer.text
        with suppress(SqltreeError):  # the input exceeds a limit; submitting it reports the error
            if not (
                input_text.lstrip().startswith(".")
                or is_script_complete(input_text, self.printer.db.engine.dialect)
            ):
                event.current_buffer.insert_text("\n")
                return
        event.current_buffer.validate_and_handle()

    def _run_input(self, input_text: str) -> None:
        command_name, _, command_argument = input_text.rstrip(";").partition(" ")
        command_argument = command_argument.strip()
        if not command_name.startswith("."):
            self.printer.run_script(input_text)
        elif command_name == ".help":
            click.echo(_HELP_TEXT)
        elif command_name == ".tables":
            self._print_tables()
        elif command_name == ".report":
            self._write_report(command_argument)
        elif command_name == ".tree":
            self._print_saved_model(command_argument)
        elif command_name == ".format":
            if command_argument not in OUTPUT_FORMATS:
                raise make_not_found_error("format", command_argument, OUTPUT_FORMATS)
            self.printer.output_format = command_argument
        else:
            raise make_not_found_error("command", command_name, _COMMANDS)

    def _print_tables(self) -> None:
        engine = self.printer.db.engine
        rows = sorted(
            (relation.schema, relation.name, "table" if relation.is_table else "view")
            for relation in engine.list_relations()
            if relation.schema != CATALOG_SCHEMA
        )
        self.printer.print_result(
            make_table_result(engine, dict.fromkeys(("schema", "name", "type"), "VARCHAR"), rows)
        )

    def _print_saved_model(self, reference: str) -> None:
        """Print the saved model `reference`: one tree, rule set or ensemble for each of its target columns."""
        db = self.printer.db
        catalog = Catalog(db.engine)
        for target_name in catalog.get_version(*catalog.split_reference(reference)).targets:
            click.echo(f"{db.load(reference, target=target_name)}\n")

    def _write_report(self, argument_text: str) -> None:
        """Write the report that `argument_text` asks for: a model, an HTML file and an optional source."""
        db, arguments = self.printer.db, []
        with suppress(ValueError):  # an unclosed quote
            arguments = shlex.split(argument_text)
        if len(arguments) not in (2, 3) or not arguments[1].lower().endswith((".html", ".htm")):
            raise SqltreeError(
                "Write .report MODEL FILE.html, and then optionally a table, a file or a quoted query."
            )
        reference, output_path, *sources = arguments
        check_output_file(db.engine, output_path, sources)
        model = db.load(reference)
        report = db.report(model, sources[0]) if sources else model.report(dialect=db.engine.dialect.name)
        write_text_file(output_path, report.html)
        click.echo(f"Wrote {output_path}.", err=True)


def _open_history() -> History:
    """Return the history stored at `_HISTORY_PATH`, or an in-memory history if that file is not writable."""
    history_path = Path(_HISTORY_PATH).expanduser()
    with suppress(OSError):
        history_path.touch(mode=0o600)  # statements can contain private values
        return FileHistory(history_path)
    click.echo(f"Cannot write {_HISTORY_PATH}, so this session's history will not be kept.", err=True)
    return InMemoryHistory()
