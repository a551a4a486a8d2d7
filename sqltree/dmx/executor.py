"""Runs a script of mining commands, prediction queries and ordinary SQL, one statement at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

from sqltree.catalog.lru_cache import LRUCache
from sqltree.catalog.store import Catalog
from sqltree.dmx.commands import ddl, dml, import_export, releases, show
from sqltree.dmx.errors import ScriptSyntaxError
from sqltree.dmx.parsing import ast
from sqltree.dmx.parsing.parser import parse_command
from sqltree.dmx.parsing.tokenizer import Statement, get_output_sql, tokenize_statement, wrap_output
from sqltree.dmx.result import MaterializedResult, StatementResult, make_message_result
from sqltree.dmx.rewriting.placeholders import Placeholders
from sqltree.dmx.rewriting.query import QueryRewriter
from sqltree.dmx.rewriting.relations import is_relation
from sqltree.dmx.rewriting.views import check_view_functions, find_view_query
from sqltree.errors import SqltreeError
lazy from sqltree.dmx.commands.accuracy import measure_accuracy
lazy from sqltree.dmx.commands.cross_validation import cross_validate_models
lazy from sqltree.dmx.commands.evaluate import evaluate_mining_model
lazy from sqltree.dmx.commands.tuning import tune_mining_model

_MAX_SQL_CACHE_ENTRIES = 64


class ScriptRunner:
    """Runs scripts of mining commands and SQL statements on the database that holds a model catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._engine = catalog.engine
        self._sql_cache = LRUCache(_MAX_SQL_CACHE_ENTRIES)  # so that a repeated query compiles no model again

    def run_script(self, script: str, on_message: Callable[[str], None] | None = None) -> StatementResult:
        """Run `script` and return its last statement's result. `on_message` receives each status message."""
        with self._engine.lock_connection():
            for statement_result, is_last in self.iter_results(script):
                if on_message and statement_result.message:
                    on_message(statement_result.message)
                if is_last:
                    return statement_result
                if statement_result.has_rows and not isinstance(statement_result, MaterializedResult):
                    # The rows are not needed, but a query can have side effects or fail.
                    for _ in self._engine.fetch_batches(statement_result.sql):
                        pass
        raise SqltreeError("There is no statement to run.")

    def iter_results(self, script: str) -> Iterator[tuple[StatementResult, bool]]:
        """Run the statements of `script` in order, and yield `(result, is_last_statement)` for each.

        A query runs only when its result is used. Any other statement runs before its result is yielded.
        """
        _check_script_text(script)
        script = script.removeprefix("\ufeff")
        statement, is_first = self._read_next_statement(script, 0), True
        while statement.tokens:
            first_token = statement.tokens[0]
            try:
                with self._catalog.cache_reads():
                    statement_result = self._run_mining_statement(statement)
                if statement_result is None:
                    # In ordinary SQL, square brackets quote nothing, so the statement may end elsewhere.
                    statement = tokenize_statement(
                        script, self._engine.dialect, first_token.start, allow_bracketed_names=False
                    )
                    statement_result = self._run_sql(self._create_rewriter(statement))
            except RecursionError:
                raise SqltreeError("The statement is nested too deeply. Split it up.") from None
            except ScriptSyntaxError:
                raise  # its message has a position already
            except SqltreeError as error:
                if not is_first or self._read_next_statement(script, statement.next_start).tokens:
                    error.args = (f"In the statement at {statement.format_position(first_token)}: {error}",)
                raise
            statement, is_first = self._read_next_statement(script, statement.next_start), False
            yield statement_result, not statement.tokens

    def _read_next_statement(self, script: str, script_offset: int) -> Statement:
        """Return the first non-empty statement of `script` from the character index `script_offset`, or an empty
        statement if there is none.
        """
        while True:
            statement = tokenize_statement(script, self._engine.dialect, script_offset)
            if statement.tokens or not statement.is_terminated:
                return statement
            script_offset = statement.next_start

    def _create_rewriter(self, statement: Statement) -> QueryRewriter:
        return QueryRewriter(self._catalog, Placeholders(self._sql_cache), statement)

    def _run_mining_statement(self, statement: Statement) -> StatementResult | None:
        """Run a mining command or SQL that refers to a model. Return None, running nothing, for other SQL."""
        rewriter = self._create_rewriter(statement)
        if command := parse_command(statement, self._resolve_object_type):
            return self._run_command(command, rewriter)
        self._check_unambiguous(statement)
        rewriter.rewrite_query(statement.tokens)
        return self._run_sql(rewriter) if rewriter.has_found_model else None

    def _check_unambiguous(self, statement: Statement) -> None:
        """Raise SqltreeError if `statement`, an INSERT or DELETE of a table, is also a valid mining command."""
        try:
            command = parse_command(statement, lambda name, _: self._find_object_type(name))
        except SqltreeError:
            return  # the syntax is only SQL's, or this user cannot read the catalog
        if isinstance(command, ast.InsertInto | ast.DeleteFrom):
            keywords = "INSERT INTO" if isinstance(command, ast.InsertInto) else "DELETE FROM"
            name_text = statement.tokens[2].text
            raise SqltreeError(
                f"{command.name!r} is both a table and a mining {command.object_type.lower()}. Write {keywords} MINING "
                f"{command.object_type} {name_text}, or for the table {keywords} <schema>.{name_text}."
            )

    def _resolve_object_type(self, name: str, suffixes: Sequence[str]) -> ast.MiningObjectType | None:
        """Return the type of the mining object `name`, or None if there is none or `name.suffixes` is a table."""
        return (
            None if not name or is_relation(self._engine, name, *suffixes) else self._find_object_type(name)
        )

    def _find_object_type(self, name: str) -> ast.MiningObjectType | None:
        """Return "MODEL" or "STRUCTURE" if the catalog has a mining model or structure called `name`, or else None."""
        if self._catalog.find_version(name, load_models=False):
            return "MODEL"
        return "STRUCTURE" if self._catalog.list_structures(name) else None

    def _run_sql(self, rewriter: QueryRewriter) -> StatementResult:
        """Run the statement that `rewriter` has translated from DMX to ordinary SQL, and return its result.

        A query is only validated here. It runs when the returned result is read.
        """
        tokens = rewriter.statement.tokens
        is_query = rewriter.check_syntax(tokens)
        check_view = partial(check_view_functions, rewriter.constant_functions)
        if query_tokens := find_view_query(tokens):
            check_view()
            for alias in rewriter.frozen_aliases:
                wrap_output(query_tokens, "SELECT * FROM (", f") AS {alias}")
        sql = get_output_sql(tokens)
        if not is_query or tokens[0].key == "PRAGMA":
            with self._engine.open_operation_scope() if rewriter.has_found_model else nullcontext():
                return MaterializedResult(self._engine, rewriter.placeholders.expand_sql(sql))
        self._engine.describe_query(sql)  # reports an unknown table or column now
        result = StatementResult(self._engine, rewriter.placeholders.expand_sql(sql), check_view=check_view)
        result.view_aliases = sorted(rewriter.frozen_aliases)
        return result

    def _run_command(self, command: ast.Command, rewriter: QueryRewriter) -> StatementResult:
        catalog = self._catalog
        match command:
            case ast.ShowModels():
                return show.show_models(catalog, command)
            case ast.ShowStructures():
                return show.show_structures(catalog)
            case ast.EvaluateModel():
                source = rewriter.rewrite_source(command.source) if command.source else None
                return evaluate_mining_model(catalog, command, source)
            case ast.TuneModel():
                return tune_mining_model(catalog, command, rewriter)
            case ast.CrossValidateModels():
                return cross_validate_models(catalog, command)
            case ast.MeasureAccuracy():
                return measure_accuracy(catalog, command)
        return make_message_result(self._engine, _run_message_command(catalog, command, rewriter))


def _run_message_command(catalog: Catalog, command: ast.MessageCommand, rewriter: QueryRewriter) -> str:
    """Run a command that returns no rows, and return its status message."""
    match command:
        case ast.CreateShortFormModel():
            return ddl.create_short_form_model(catalog, command, rewriter)
        case ast.CreateModel():
            return ddl.create_model(catalog, command, rewriter)
        case ast.CreateStructure():
            return ddl.create_structure(catalog, command)
        case ast.AddModel():
            return ddl.add_model(catalog, command, rewriter)
        case ast.CopyModel():
            return ddl.copy_model(catalog, command, rewriter)
        case ast.DropObject():
            return ddl.drop_model_or_structure(catalog, command)
        case ast.InsertInto():
            return dml.insert_cases(catalog, command, rewriter)
        case ast.DeleteFrom():
            return dml.reset_model_or_structure(catalog, command)
        case ast.RetrainModel():
            return releases.retrain_model(catalog, command, rewriter)
        case ast.ActivateVersion():
            return releases.activate_version(catalog, command, rewriter)
        case ast.DropVersion():
            return releases.drop_version(catalog, command)
        case ast.ExportModel():
            return import_export.export_model(catalog, command)
        case ast.ImportModel():
            return import_export.import_model(catalog, command, rewriter)


def _check_script_text(script: object) -> None:
    """Raise unless `script` is a string that a database driver can encode."""
    if not isinstance(script, str):
        raise SqltreeError(f"A statement is text, not a {type(script).__name__}.")
    if any("\ud800" <= character <= "\udfff" or character == "\0" for character in set(script)):
        raise SqltreeError(
            "The statement contains a NUL or an invalid Unicode character. Save it as UTF-8, and write chr(0)."
        )
