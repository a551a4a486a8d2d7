"""`Session.report`: the queries that evaluate models and measure drift on a source, and the page with their results."""

from collections.abc import Mapping
from typing import Any

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.evaluation.evaluate import evaluate_models, validate_options
from sqltree.evaluation.training_rows import matches_training_rows
from sqltree.model.model_data import ModelData, bind_related_sources
from sqltree.report.html.page import Report, build_report
from sqltree.scoring.drift import DriftOptions, compute_drift


def build_evaluated_report(
    engine: Engine,
    models: Mapping[str, ModelData],
    data: object,
    drift_options: DriftOptions,
    evaluation_options: Mapping[str, Any],
    **page_options: Any,
) -> Report:
    """Return the report of the first of the named `models`, with the evaluations of them all on `data`.

    If `drift_options` have a period, it has a Drift tab, and `data` needs no target. `page_options` are keyword
    arguments of `build_report`.
    """
    if not models:
        raise SqltreeError("report takes a Model, or {name: Model} with at least one model.")
    model, *other_models = models.values()
    options = dict(evaluation_options)
    model = bind_related_sources(model, options.pop("related", None), *other_models)
    validate_options(options)
    drift = None
    if drift_options.period is not None:
        drift = compute_drift(engine, model, data, drift_options).df()
    elif drift_options.every is not None or drift_options.baseline is not None:
        raise SqltreeError("every and baseline are for the Drift tab, which needs period.")
    evaluations, is_training_source = None, False
    if drift is None or ("labelled" in drift and drift["labelled"].any()):
        evaluations = evaluate_models(engine, models, data, **evaluation_options)
        is_training_source = matches_training_rows(engine, next(iter(evaluations.values())), data)
    return build_report(
        model,
        evaluations,
        label=drift_options.label,
        drift=drift,
        period_unit=drift_options.every,
        is_training_source=is_training_source,
        **page_options,
    )
