"""The commands that create, copy and drop mining models and structures. Each returns its status message.

A command finishes all its training before it writes to the catalog, so a failure changes nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

from sqltree.catalog.schema import MiningStructure, ModelVersion
from sqltree.catalog.store import Catalog
from sqltree.dmx import cases
from sqltree.dmx.commands import model_columns, training
from sqltree.dmx.commands.model_versions import save_model, train_declared_model, train_short_form_model
from sqltree.dmx.commands.parameters import list_ignored_hints
from sqltree.dmx.definitions import (
    MiningColumn,
    ModelDefinition,
    StructureDefinition,
    read_structure_definition,
    read_trainable_definition,
)
from sqltree.dmx.parsing import ast
from sqltree.dmx.parsing.tokenizer import get_source_text
from sqltree.dmx.rewriting.query import QueryRewriter
from sqltree.dmx.stored_queries import check_parameter_sources, get_stored_source
from sqltree.errors import EngineError, SqltreeError

_REPLACE_REMEDY = "Use CREATE OR REPLACE, which keeps it as an earlier version, or DROP MINING MODEL."
_RENAME_REMEDY = "Choose another name, or DROP MINING MODEL."


def create_short_form_model(
    catalog: Catalog, command: ast.CreateShortFormModel, rewriter: QueryRewriter
) -> str:
    """Train a model on the source of `command`, and save it."""
    cases.check_unique_names(command.target_names)
    with catalog.begin_transaction() as transaction:
        transaction.check_name_available(command.name, _REPLACE_REMEDY, command.replace)
        query = rewriter.rewrite_source(command.source)
        model_version = ModelVersion(
            command.name, command.target_names, source=get_source_text(command.source.tokens)
        )
        model_version = train_short_form_model(catalog, model_version, command.using, query)
        return save_model(transaction, rewriter, model_version, command.replace, command.release)


def create_model(catalog: Catalog, command: ast.CreateModel, rewriter: QueryRewriter) -> str:
    """Save an untrained model, and a new mining structure `<model>_Structure` for its columns."""
    with catalog.begin_transaction() as transaction:
        transaction.check_name_available(command.name, _REPLACE_REMEDY, command.replace)
        structure = MiningStructure(
            f"{command.name}_Structure", StructureDefinition(command.columns).to_dict(), is_implicit=True
        )
        for existing_structure in catalog.list_structures(structure.name):
            model_names = {name.lower() for name in catalog.list_model_names(existing_structure.name)}
            if not existing_structure.is_implicit or model_names - {command.name.lower()}:
                raise SqltreeError(
                    f"The mining model {command.name!r} needs a structure named {existing_structure.name!r}, which is "
                    "in use. Choose another name, or DROP MINING STRUCTURE."
                )
            structure = replace(structure, name=existing_structure.name)
        model_version = _declare_model(catalog, rewriter, command, structure, command.columns)
        transaction.save_structure(structure)
        message = save_model(transaction, rewriter, model_version, command.replace)
    return "\n".join([message, *_list_notes(model_version)])


def create_structure(catalog: Catalog, command: ast.CreateStructure) -> str:
    """Save a mining structure that has no cases yet."""
    cases.check_column_names(command.definition.columns)
    if existing_structures := catalog.list_structures(command.name):
        raise SqltreeError(
            f"There is already a mining structure {existing_structures[0].name!r}. Choose another name, or DROP MINING "
            "STRUCTURE."
        )
    with catalog.begin_transaction() as transaction:
        transaction.save_structure(MiningStructure(command.name, command.definition.to_dict()))
    return f"Created the mining structure {command.name!r}."


def add_model(catalog: Catalog, command: ast.AddModel, rewriter: QueryRewriter) -> str:
    """Save an untrained model that reads columns of an existing structure."""
    structure = catalog.get_structure(command.structure_name)
    columns = model_columns.select_columns(rewriter, structure, command.columns)
    with catalog.begin_transaction() as transaction:
        transaction.check_name_available(command.name, _RENAME_REMEDY)
        model_version = _declare_model(catalog, rewriter, command, structure, columns)
        message = save_model(transaction, rewriter, model_version, replace_existing=False)
    return "\n".join([message, *_list_notes(model_version)])


def copy_model(catalog: Catalog, command: ast.CopyModel, rewriter: QueryRewriter) -> str:
    """Create a model with the columns or source query of an existing model and a new USING clause.

    The copy is trained now, unless the original is an untrained model of a structure.
    """
    original_version = catalog.get_version(command.original_name, load_models=False)
    original_definition = read_trainable_definition(original_version)
    with catalog.begin_transaction() as transaction:
        transaction.check_name_available(command.name, _RENAME_REMEDY)
        if original_version.structure:
            structure = catalog.get_structure(original_version.structure)
            model_version = _declare_model(catalog, rewriter, command, structure, original_definition.columns)
            definition = read_trainable_definition(model_version)
            definition = replace(
                definition,
                filter_sql=definition.filter_sql or original_definition.filter_sql,
                allows_drillthrough=definition.allows_drillthrough or original_definition.allows_drillthrough,
            )
            model_version = replace(model_version, definition=definition.to_dict())
            if original_version.is_trained:
                model_version = train_declared_model(
                    catalog, model_version, structure.cases_table, structure.source
                )
        elif command.with_clause != ast.ModelWithClause():
            raise SqltreeError(
                f"DRILLTHROUGH and FILTER need a structure, and {original_version.name!r} has none."
            )
        else:
            model_version = ModelVersion(
                command.name, original_version.targets, source=original_version.source
            )
            query = get_stored_source(catalog.engine.dialect, original_version)
            model_version = train_short_form_model(catalog, model_version, command.using, query)
        return save_model(transaction, rewriter, model_version, replace_existing=False)


def _declare_model(
    catalog: Catalog,
    rewriter: QueryRewriter,
    command: ast.CreateModel | ast.AddModel | ast.CopyModel,
    structure: MiningStructure,
    columns: Sequence[MiningColumn],
) -> ModelVersion:
    """Return an untrained, unsaved model that reads `columns` of `structure`.

    Its name and its USING and WITH clauses come from `command`. Raise if the columns or clauses are invalid.
    """
    structure_definition = read_structure_definition(structure)
    filter_sql = None
    if filter_group := command.with_clause.filter_group:
        filter_sql = model_columns.build_case_filter(rewriter, filter_group, structure_definition, columns)
    check_parameter_sources(catalog.engine.dialect, command.using)
    definition = ModelDefinition(
        command.using,
        tuple(columns),
        allows_drillthrough=command.with_clause.allows_drillthrough,
        filter_sql=filter_sql,
        has_declared_types=True,
    )
    training.validate_model_definition(command.name, definition)
    null_row_sql = cases.build_null_case_relation(structure_definition, catalog.engine.dialect)
    try:
        catalog.engine.describe_query(
            cases.build_model_cases_query(definition, null_row_sql, catalog.engine.dialect)
        )
    except EngineError as error:
        raise EngineError(
            f"The FILTER does not fit the structure {structure.name!r}: {error}", error.sql
        ) from error
    return ModelVersion(
        command.name, definition.target_names, structure=structure.name, definition=definition.to_dict()
    )


def drop_model_or_structure(catalog: Catalog, command: ast.DropObject) -> str:
    """Drop a model, or a structure with all its models."""
    is_model = command.object_type == "MODEL"
    if is_model:
        object_exists = catalog.find_version(command.name, load_models=False) is not None
    else:
        object_exists = bool(catalog.list_structures(command.name))
    if command.if_exists and not object_exists:
        return f"There is no mining {command.object_type.lower()} {command.name!r} to drop."
    with catalog.begin_transaction() as transaction:
        if is_model:
            transaction.drop_model(command.name)
            return f"Dropped the mining model {command.name!r}."
        structure = catalog.get_structure(command.name)
        model_names = catalog.list_model_names(structure.name)
        for model_name in model_names:
            transaction.drop_model(model_name)
        transaction.drop_structure(structure.name)
    dropped_models_text = "".join(f", the model {model_name!r}" for model_name in model_names)
    return f"Dropped the mining structure {structure.name!r}{dropped_models_text}."


def _list_notes(model_version: ModelVersion) -> list[str]:
    """Return a note for each hint of a model that was just declared which has no effect."""
    definition = read_trainable_definition(model_version)
    return list_ignored_hints(definition.columns, definition.using)
