"""TUNE MINING MODEL, which searches for the best options, saves that model, and returns the trials."""

from sqltree.catalog.schema import ModelVersion
from sqltree.catalog.store import Catalog
from sqltree.dmx.commands.model_versions import attach_short_form_models, save_model
from sqltree.dmx.commands.training import ignore_progress, resolve_short_form_options
from sqltree.dmx.definitions import UsingClause
from sqltree.dmx.parsing import ast
from sqltree.dmx.parsing.tokenizer import get_source_text
from sqltree.dmx.result import StatementResult, build_frame_query
from sqltree.dmx.rewriting.query import QueryRewriter
from sqltree.dmx.stored_queries import check_parameter_sources
from sqltree.training.tuning.search import tune_model

_REPLACE_REMEDY = "Use TUNE OR REPLACE, which keeps it as an earlier version, or DROP MINING MODEL."


def tune_mining_model(catalog: Catalog, command: ast.TuneModel, rewriter: QueryRewriter) -> StatementResult:
    """Tune a model on the command's source, and save it with the best options added to its USING clause, so
    that INSERT INTO trains it again with them.
    """
    engine, query = catalog.engine, rewriter.rewrite_source(command.source)
    options = resolve_short_form_options(engine, command.using, query, command.target_name)
    check_parameter_sources(engine.dialect, command.using)
    with catalog.begin_transaction() as transaction:
        transaction.check_name_available(command.name, _REPLACE_REMEDY, command.replace)
        search = tune_model(
            engine, query, command.target_name, options, command.space, command.trial_count, ignore_progress
        )
        tuned_options = {
            name: value for name, value in search.best_options.items() if options.get(name) is None
        }
        using = UsingClause(command.using.algorithm, command.using.parameters | tuned_options)
        model_version = ModelVersion(
            command.name, (command.target_name,), source=get_source_text(command.source.tokens)
        )
        model_version = attach_short_form_models(catalog, model_version, using, query, (search.model,))
        message = save_model(transaction, rewriter, model_version, command.replace, command.release)
    trials_query = build_frame_query(engine.dialect, search.trials)
    return StatementResult(engine, trials_query, message)
