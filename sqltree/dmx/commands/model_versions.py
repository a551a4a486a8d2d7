"""Trains a catalog `ModelVersion` from its definition, and saves it."""

from dataclasses import replace

from sqltree.catalog.releases import convert_metrics
from sqltree.catalog.schema import ModelVersion, Release
from sqltree.catalog.store import Catalog
from sqltree.catalog.transaction import CatalogTransaction
from sqltree.dmx import cases
from sqltree.dmx.commands import training
from sqltree.dmx.definitions import (
    ModelDefinition,
    UsingClause,
    read_model_definition,
    read_trainable_definition,
)
from sqltree.dmx.parsing.ast import DEFAULT_RELEASE_CLAUSE, ReleaseClause
from sqltree.dmx.rewriting.query import QueryRewriter
from sqltree.dmx.stored_queries import check_parameter_sources, sanitize_query
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.text.model import format_headline
from sqltree.training.pipeline import train_model
lazy from sqltree.dmx.commands.evaluate import evaluate_target


def save_model(
    transaction: CatalogTransaction,
    rewriter: QueryRewriter,
    model_version: ModelVersion,
    replace_existing: bool,
    clause: ReleaseClause = DEFAULT_RELEASE_CLAUSE,
) -> str:
    """Queue the save of `model_version` as `clause` says, after evaluating it on the clause's source, and return the
    status message.
    """
    metrics: dict[str, float | None] = {}
    if clause.test_source:
        test_source = rewriter.rewrite_source(clause.test_source)
        definition = read_model_definition(model_version)
        for model in model_version.target_models:
            prefix = f"{model.target.name}." if len(model_version.targets) > 1 else ""
            evaluation = evaluate_target(transaction.engine, model, definition, test_source)
            metrics |= convert_metrics(
                (prefix + name, value) for name, value in evaluation.get_metrics().items()
            )
    release = Release(clause.activate, clause.comment, metrics or None)
    version_number = transaction.save_version(model_version, replace_existing, release)
    if not model_version.target_models:
        return f"Created the mining model {model_version.name!r}. INSERT INTO trains it."
    headlines = "; ".join(map(format_headline, model_version.target_models))
    message = f"Saved {model_version.name!r}, version {version_number}: {headlines}."
    notes = [f"Note: {note}" for model in model_version.target_models for note in model.notes]
    return "\n".join([message if clause.activate else f"{message} It is not active.", *notes])


def train_short_form_model(
    catalog: Catalog, model_version: ModelVersion, using: UsingClause, query: str
) -> ModelVersion:
    """Return `model_version` with a model for each target, trained on `query`: a query, table or file."""
    check_parameter_sources(catalog.engine.dialect, using)
    target_models = []
    for target_name in model_version.targets:
        options = training.resolve_short_form_options(catalog.engine, using, query, target_name)
        target_models.append(
            train_model(catalog.engine, query, target_name, options, training.ignore_progress)
        )
    return attach_short_form_models(catalog, model_version, using, query, tuple(target_models))


def attach_short_form_models(
    catalog: Catalog,
    model_version: ModelVersion,
    using: UsingClause,
    query: str,
    target_models: tuple[ModelData, ...],
) -> ModelVersion:
    """Return `model_version` with `target_models`, which `using` trained on `query`.

    The stored definition omits the query if it seems to contain a credential.
    """
    catalog.invalidate_cache()
    stored_query = sanitize_query(catalog.engine.dialect, query)
    definition = ModelDefinition(using, source_query=stored_query, is_query_withheld=stored_query is None)
    return replace(
        model_version,
        targets=tuple(target_model.target.name for target_model in target_models),
        target_models=target_models,
        definition=definition.to_dict(),
    )


def train_declared_model(
    catalog: Catalog, model_version: ModelVersion, cases_table: str, source_text: str | None
) -> ModelVersion:
    """Return `model_version` trained on the rows of `cases_table` that are not held out for testing.

    `source_text` is recorded in the result as the origin of those rows.
    """
    definition = read_trainable_definition(model_version)
    training_query = cases.build_model_cases_query(
        definition, cases_table, catalog.engine.dialect, f"NOT {cases.IS_TEST_COLUMN}"
    )
    try:
        definition, target_models = training.train_declared_models(
            catalog.engine, definition, training_query, model_version.targets
        )
    except SqltreeError as error:
        raise SqltreeError(f"Cannot train the mining model {model_version.name!r}. {error}") from error
    catalog.invalidate_cache()
    return replace(
        model_version, target_models=target_models, source=source_text, definition=definition.to_dict()
    )
