"""INSERT INTO and DELETE FROM, which train and reset mining models and structures. Each returns its status message.

INSERT INTO finishes all its training before it writes to the catalog, so a failure changes nothing.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from sqltree.catalog.schema import ModelVersion
from sqltree.catalog.store import Catalog
from sqltree.dmx.case_loading import match_columns_by_position
from sqltree.dmx.commands.model_versions import save_model, train_declared_model, train_short_form_model
from sqltree.dmx.commands.structures import list_structure_models, load_cases
from sqltree.dmx.definitions import read_trainable_definition
from sqltree.dmx.parsing import ast
from sqltree.dmx.parsing.clauses import check_flat_source
from sqltree.dmx.parsing.tokenizer import get_source_text
from sqltree.dmx.rewriting.query import QueryRewriter
from sqltree.dmx.stored_queries import get_stored_source
from sqltree.errors import SqltreeError
from sqltree.sources.resolution import open_source
from sqltree.sources.source import Source
from sqltree.sql.dialects import EngineDialect, format_select_list


def insert_cases(catalog: Catalog, command: ast.InsertInto, rewriter: QueryRewriter) -> str:
    """Load training rows and train models. Raise SqltreeError if that would overwrite a trained model or its cases."""
    model_version, structure_name = None, command.name
    if command.object_type == "MODEL":
        model_version = catalog.get_version(command.name, load_models=False)
        if model_version.is_trained:
            raise SqltreeError(
                f"The mining model {model_version.name!r} is trained. DELETE FROM MINING MODEL empties it."
            )
        if not model_version.structure:
            return _insert_into_short_form_model(catalog, command, rewriter, model_version)
        structure_name = model_version.structure
    structure = catalog.get_structure(structure_name)
    versions = list_structure_models(catalog, structure)
    untrained_versions = [version for version in versions if not version.is_trained]
    # Inserting into a model replaces the cases of its implicit structure, unless a trained model uses them.
    may_replace_cases = model_version and structure.is_implicit and untrained_versions == versions
    if structure.cases_table_name and command.source and not may_replace_cases:
        raise SqltreeError(
            f"The mining structure {structure.name!r} has its cases. DELETE FROM MINING STRUCTURE empties it; "
            "INSERT INTO with no source trains a new model on them."
        )
    with ExitStack() as exit_stack:
        if structure.cases_table_name and not command.source and untrained_versions:
            transaction = exit_stack.enter_context(catalog.begin_transaction())
            cases_table, source_text, messages = structure.cases_table, structure.source, []
            versions = [model_version] if model_version else untrained_versions
        else:
            transaction, cases_table, source_text, load_message = exit_stack.enter_context(
                load_cases(catalog, rewriter, structure, command, model_version)
            )
            messages = [load_message]
        for version in versions:
            trained_version = train_declared_model(catalog, version, cases_table, source_text)
            messages.append(save_model(transaction, rewriter, trained_version, replace_existing=True))
    return "\n".join(messages)


def _insert_into_short_form_model(
    catalog: Catalog, command: ast.InsertInto, rewriter: QueryRewriter, model_version: ModelVersion
) -> str:
    """Train `model_version`, which DELETE FROM has reset, on the source of `command` or else on its stored one."""
    engine, using = catalog.engine, read_trainable_definition(model_version).using
    with catalog.begin_transaction() as transaction, ExitStack() as exit_stack:
        if command.source:
            query = rewriter.rewrite_source(check_flat_source(command.source))
            model_version = replace(model_version, source=get_source_text(command.source.tokens))
        else:
            query = get_stored_source(engine.dialect, model_version)
        if command.column_names:
            source = exit_stack.enter_context(open_source(engine, query))
            query = _rename_columns(source, command.column_names, engine.dialect)
        model_version = train_short_form_model(catalog, model_version, using, query)
        return save_model(transaction, rewriter, model_version, replace_existing=True)


def _rename_columns(source: Source, column_names: Sequence[str | None], dialect: EngineDialect) -> str:
    """Return a query for `source` with its columns renamed by position. None drops a column."""
    source_names = match_columns_by_position(
        [column.name for column in source.columns], column_names, source.description
    )
    source.check_inferred_types(source_names.values())
    quote = dialect.quote_identifier
    select_list = format_select_list({quote(new): quote(old) for new, old in source_names.items()})
    return f"SELECT {select_list or 'NULL'} FROM {source.sql} AS source_rows"


def reset_model_or_structure(catalog: Catalog, command: ast.DeleteFrom) -> str:
    """Reset a model to untrained, or delete a structure's cases and, unless `.CASES` follows, reset its models."""
    with catalog.begin_transaction() as transaction:
        if command.object_type == "MODEL":
            versions = [catalog.get_version(command.name, load_models=False)]
        else:
            structure = catalog.get_structure(command.name)
            transaction.save_structure(replace(structure, source=None))
            if command.keeps_models:
                return f"Deleted the cases of the mining structure {structure.name!r}. Its models are kept."
            versions = list_structure_models(catalog, structure)
        for version in versions:
            definition = replace(read_trainable_definition(version), bucket_edges={})
            transaction.save_version(replace(version, definition=definition.to_dict()), replace_existing=True)
    return f"Emptied the mining {command.object_type.lower()} {command.name!r}. Earlier versions are kept."
