"""The commands that retrain, activate and drop a model's versions. Each returns its status message."""

from dataclasses import replace

from sqltree.catalog.schema import ModelVersion
from sqltree.catalog.store import Catalog
from sqltree.dmx.commands.model_versions import save_model, train_declared_model, train_short_form_model
from sqltree.dmx.commands.structures import list_structure_models, load_cases
from sqltree.dmx.definitions import read_model_definition
from sqltree.dmx.parsing import ast
from sqltree.dmx.parsing.clauses import check_flat_source
from sqltree.dmx.parsing.tokenizer import get_output_sql, get_source_text
from sqltree.dmx.rewriting.query import QueryRewriter
from sqltree.dmx.stored_queries import get_stored_source
from sqltree.errors import SqltreeError
from sqltree.sources.resolution import open_source
from sqltree.training.interactive import replay_training


def retrain_model(catalog: Catalog, command: ast.RetrainModel, rewriter: QueryRewriter) -> str:
    """Train a new version with the options of the one that `command` names, on its stored source or on another."""
    model_version = catalog.get_version(command.name, command.version, load_models=False)
    if model_version.structure:
        return _retrain_structure_models(catalog, command, rewriter, model_version, model_version.structure)
    definition = read_model_definition(model_version)
    if definition.has_declared_types:
        raise SqltreeError(
            f"The mining model {model_version.name!r} was imported without its declared columns."
        )
    with catalog.begin_transaction() as transaction:
        if command.source:
            source = rewriter.rewrite_source(check_flat_source(command.source))
            model_version = replace(model_version, source=get_source_text(command.source.tokens))
        else:
            source = get_stored_source(catalog.engine.dialect, model_version)
        if definition.source_query or definition.is_query_withheld:
            model_version = train_short_form_model(catalog, model_version, definition.using, source)
        else:  # saved from Python or imported, so only the models have the options
            old_models = catalog.get_version(command.name, model_version.version).get_trained_models()
            models = tuple(replay_training(catalog.engine, model, source, {}) for model in old_models)
            model_version = replace(model_version, target_models=models, source=source, definition=None)
            catalog.invalidate_cache()
        return save_model(transaction, rewriter, model_version, True, command.release)


def _retrain_structure_models(
    catalog: Catalog,
    command: ast.RetrainModel,
    rewriter: QueryRewriter,
    model_version: ModelVersion,
    structure_name: str,
) -> str:
    """Read new cases into the structure of `model_version`, and train a new version of that model on them.

    The structure's other trained models get an inactive one: their predictions stay as they are, and each still has a
    version that has not seen the new holdout.
    """
    structure = catalog.get_structure(structure_name)
    inactive_release = replace(command.release, activate=False, test_source=None)
    releases = [(model_version, command.release)] + [
        (version, inactive_release)
        for version in list_structure_models(catalog, structure)
        if version.is_trained and version.name != model_version.name
    ]
    with load_cases(catalog, rewriter, structure, command, model_version) as cases:
        messages = [cases.message]
        for version, release in releases:
            trained_version = train_declared_model(catalog, version, cases.table, cases.source_text)
            messages.append(save_model(cases.transaction, rewriter, trained_version, True, release))
    return "\n".join(messages)


def activate_version(catalog: Catalog, command: ast.ActivateVersion, rewriter: QueryRewriter) -> str:
    """Activate the version that `command` names, unless its condition is false or NULL."""
    # Resolved first, so that a version which another client saves meanwhile is not activated untested.
    model_version = catalog.get_version(command.name, command.version, load_models=False)
    description = f"version {model_version.version} of {model_version.name!r}"
    if command.condition:
        rewriter.rewrite_query(command.condition)
        rewriter.check_syntax(command.condition, "SELECT ")
        condition_sql = rewriter.placeholders.expand_sql(get_output_sql(command.condition))
        with open_source(catalog.engine, f"SELECT 1 AS is_met WHERE (\n{condition_sql}\n)") as source:
            if not catalog.engine.fetch_all(f"SELECT * FROM {source.sql} AS condition_rows"):
                return f"Did not activate {description}: the condition is not true."
    with catalog.begin_transaction() as transaction:
        transaction.activate_version(model_version.name, model_version.version)
    return f"Activated {description}."


def drop_version(catalog: Catalog, command: ast.DropVersion) -> str:
    """Drop the inactive version that `command` names."""
    if command.if_exists and not catalog.find_version(command.name, command.version, load_models=False):
        return f"There is no version {command.version} of {command.name!r} to drop."
    with catalog.begin_transaction() as transaction:
        model_version = transaction.drop_version(command.name, command.version)
    return f"Dropped version {model_version.version} of {model_version.name!r}."
