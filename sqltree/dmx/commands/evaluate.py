"""EVALUATE MINING MODEL."""

from collections.abc import Mapping
from typing import Any

from sqltree.catalog.store import Catalog
from sqltree.dmx.definitions import ModelDefinition, read_model_definition
from sqltree.dmx.nested_tables import bind_nested_tables
from sqltree.dmx.parsing.ast import EvaluateModel
from sqltree.dmx.result import StatementResult, make_table_result
from sqltree.dmx.saved_model import SavedModel, build_declared_query
from sqltree.engines.base import Engine
from sqltree.evaluation.evaluate import evaluate_source, validate_options
from sqltree.evaluation.result import Evaluation
from sqltree.model.model_data import ModelData, bind_related_sources
from sqltree.sources.resolution import open_source
from sqltree.sources.source import describe_source


def evaluate_mining_model(
    catalog: Catalog, command: EvaluateModel, source_text: str | None
) -> StatementResult:
    """Evaluate the model that `command` names, and return a result with a row for each metric.

    `source_text` is a query, table or file, or None for the held-out test rows of the model's structure. The result
    has a `target` column only if the model has several targets.
    """
    model_version = catalog.get_version(command.name, command.version)
    definition = read_model_definition(model_version)
    models = model_version.get_trained_models()
    source_text = source_text or SavedModel(catalog, model_version).build_holdout_query()
    metric_rows = []
    for model in models:
        metrics = evaluate_target(
            catalog.engine, model, definition, source_text, options=command.options
        ).get_metrics()
        metric_rows += [(model.target.name, *metric) for metric in metrics.items()]
    metric_columns = {"measure": "VARCHAR", "value": "DOUBLE"}
    if len(models) > 1:
        return make_table_result(catalog.engine, {"target": "VARCHAR"} | metric_columns, metric_rows)
    return make_table_result(catalog.engine, metric_columns, [row[1:] for row in metric_rows])


def evaluate_target(
    engine: Engine,
    model: ModelData,
    definition: ModelDefinition,
    source_text: str,
    threshold: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Return the evaluation report of `model` on `source_text`, a query, table or file. If scores are binned, no bin
    spans the probability `threshold`. `options` are those of `Session.evaluate`.

    If `definition` declares column types, the source is cast to them and its target is discretized as in training.
    """
    options = dict(options or {})
    model = bind_related_sources(model, options.pop("related", None))
    with open_source(engine, source_text) as source:
        model = bind_nested_tables(engine, model, source, source_text)
        if definition.has_declared_types:
            query = build_declared_query(engine, model, definition, source)
            source = describe_source(engine, f"({query})", source.description, is_rescannable=False)
        return evaluate_source(engine, model, source, validate_options(options), threshold)
