"""The entry points of evaluation: one or several models on a labelled source."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

lazy import pandas as pd

from sqltree.compile.decisions import DecisionRule
from sqltree.compile.intervals import get_calibration
from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError
from sqltree.evaluation.classification import ClassificationReport
from sqltree.evaluation.classification_queries import aggregate_classification
from sqltree.evaluation.paired_difference import build_difference_columns, find_key_name
from sqltree.evaluation.regression_queries import aggregate_regression
from sqltree.evaluation.result import Evaluation, build_comparison_table
from sqltree.keywords import check_option_names
from sqltree.learn.cost_matrix import apply_costs
from sqltree.learn.parameters import TrainingParameters, parse_options
from sqltree.model.model_data import ModelData, bind_related_sources, get_positive_class
from sqltree.model.schema import Target, find_value_index
from sqltree.scoring.decision_options import DECISION_OPTIONS, resolve_decision_rule
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.scoring.unseen_values import warn_of_unseen_values
from sqltree.sources.related import open_model_inputs
from sqltree.sources.resolution import open_source
from sqltree.sources.source import Source, describe_source
from sqltree.sources.weights import resolve_weight_name

_CLASSIFICATION_OPTIONS = ("label", "priors", *DECISION_OPTIONS, "decide")
_OPTIONS = ("weight", "interval", *_CLASSIFICATION_OPTIONS)


def evaluate_model(engine: Engine, model: ModelData, data: object, **options: Any) -> Evaluation:
    """Return the model's metrics on `data`, such as a table name, a query, a file path or a data frame.

    The options `weight`, `label`, `priors`, `loss` and `profit` default to the model's own; `weight=False` and
    `priors="observed"` disable weights and priors. `label` is the positive class for precision, lift and the curves.
    With `threshold`, `profit` or `loss`, the metrics are those of the decisions that `predict` makes with them, except
    that a matrix of numbers over the model's own decisions is applied to the model's own predictions unless `decide`.
    `interval` is the level of the prediction intervals whose coverage and width are measured, by default 0.9.
    """
    _check_is_model(model, "evaluate takes a Model first and a source second")
    model = bind_related_sources(model, options.pop("related", None))
    with open_source(engine, data) as source:
        return evaluate_source(engine, model, source, validate_options(options))


def compare_models(
    engine: Engine, models: Mapping[str, ModelData], data: object, **options: Any
) -> pd.DataFrame:
    """Evaluate each of the named `models` on `data`, and return a data frame with one row per model and one column
    per metric, and then the main metrics' differences from the first model, with confidence intervals.
    """
    with _open_evaluations(engine, models, data, options) as (source, evaluations):
        rule = None
        if any(options.get(name) is not None for name in DECISION_OPTIONS):
            rule = _resolve_rule(engine, evaluations[0].model, source, validate_options(options))
        differences = build_difference_columns(engine, source, evaluations, rule)
    return build_comparison_table("model", list(models), evaluations).join(differences)


def evaluate_models(
    engine: Engine, models: Mapping[str, ModelData], data: object, **options: Any
) -> dict[str, Evaluation]:
    """Evaluate each of the named `models` on the same rows, with the same weights, priors and positive class."""
    with _open_evaluations(engine, models, data, options) as (_, evaluations):
        return dict(zip(models, evaluations, strict=True))


@contextmanager
def _open_evaluations(
    engine: Engine, models: Mapping[str, ModelData], data: object, options: dict[str, Any]
) -> Iterator[tuple[Source, list[Evaluation]]]:
    """Yield a source with the rows of `data`, and the evaluation of each of `models` on it."""
    usage_message = "compare takes {name: Model} first and a source second"
    if not isinstance(models, Mapping) or not models:
        raise SqltreeError(f"{usage_message}, with at least one model.")
    for model in models.values():
        _check_is_model(model, usage_message)
    if len({(model.target.name.lower(), model.target.is_regression) for model in models.values()}) > 1:
        target_descriptions = ", ".join(
            f"{model_name!r} predicts {_describe_target(model.target)}"
            for model_name, model in models.items()
        )
        raise SqltreeError(f"Models side by side must predict the same thing, but {target_descriptions}.")
    related = options.pop("related", None)
    models = {name: bind_related_sources(model, related, *models.values()) for name, model in models.items()}
    options = validate_options(options)
    with open_source(engine, data) as source, TempTableScope(engine) as temp_tables:
        options = _resolve_shared_options(list(models.values()), source, options)
        if not (source.is_rescannable or source.text_columns or source.frame) and len(models) > 1:
            source = _materialize_source(temp_tables, source, list(models.values()), options)
        yield source, [evaluate_source(engine, model, source, options) for model in models.values()]


def evaluate_source(
    engine: Engine,
    model: ModelData,
    source: Source,
    options: Mapping[str, Any],
    min_confidence: float | None = None,
) -> Evaluation:
    """Return the model's metrics on an open `source`.

    `options` are those of `evaluate_model`, none of them None. If scores must be binned, no bin mixes rows whose
    highest probabilities are on different sides of `min_confidence`.
    """
    try:
        source.get_column(model.target.name)
    except SqltreeError as error:
        raise SqltreeError(f"{error} Evaluating needs the target; without it, use predict.") from None
    with open_model_inputs(engine, model, source, with_target=True) as model_inputs:
        return _aggregate_metrics(engine, model, model_inputs, options, min_confidence)


def _aggregate_metrics(
    engine: Engine, model: ModelData, source: Source, options: Mapping[str, Any], min_confidence: float | None
) -> Evaluation:
    scored_rows = ScoredRows(engine, model, source, options.get("weight"))
    source.check_inferred_types([scored_rows.weight_name] if scored_rows.weight_name else [])
    if model.target.is_regression:
        if inapplicable_options := [
            option_name for option_name in _CLASSIFICATION_OPTIONS if option_name in options
        ]:
            raise SqltreeError(
                f"{' and '.join(inapplicable_options)} needs classes, but the model predicts "
                f"{_describe_target(model.target)}. Leave it out."
            )
        return _add_warnings(aggregate_regression(scored_rows, options.get("interval")), scored_rows)
    if "interval" in options:
        get_calibration(model)  # raises, since the model has classes
    with engine.open_operation_scope():
        rule = _resolve_rule(engine, model, source, options)
        report = aggregate_classification(scored_rows, rule, min_confidence)
    if not options.get("decide"):
        report = report.restore_model_predictions()
    report = _add_warnings(report, scored_rows)
    if "label" not in options:
        return report
    class_index = find_value_index(
        options["label"], report.classes, "class", f"the target {model.target.name!r}"
    )
    return replace(report, label=report.classes[class_index])


def _add_warnings[Report: Evaluation](report: Report, scored_rows: ScoredRows) -> Report:
    """Warn of any column of `scored_rows` whose values are mostly unseen, and return `report` with those messages."""
    engine, model, source = scored_rows.engine, scored_rows.model, scored_rows.source
    has_unseen_classes = isinstance(report, ClassificationReport) and report.classes != model.target.classes
    return replace(
        report, warnings=warn_of_unseen_values(engine, model, source, with_target=has_unseen_classes)
    )


def _describe_target(target: Target) -> str:
    return f"the {'number' if target.is_regression else 'class'} {target.name!r}"


def _check_is_model(model: object, usage_message: str) -> None:
    if not isinstance(model, ModelData):
        raise SqltreeError(
            f"{usage_message}, and a {type(model).__name__} is not a Model. db.load(name) returns a saved one."
        )


def validate_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` without those that are None. Raise `SqltreeError` for an unknown name."""
    check_option_names(options, _OPTIONS, "evaluation option")
    return {
        option_name: option_value for option_name, option_value in options.items() if option_value is not None
    }


def _resolve_shared_options(
    models: Sequence[ModelData], source: Source, options: dict[str, Any]
) -> dict[str, Any]:
    """Return `options` with defaults for `weight`, `priors` and `label` (the positive class) that all
    `models` share.

    Raise `SqltreeError` if the models would use different weight columns.
    """
    weight_names = {resolve_weight_name(model, source, options.get("weight")) for model in models}
    if len(weight_names) > 1:
        raise SqltreeError(
            f"Only some of the models were trained with the weight {max(filter(None, weight_names))!r}. "
            "Give weight=<column>, or weight=False to count each row once."
        )
    default_options: dict[str, Any] = {"weight": weight_names.pop() or False}
    if len({model.target.priors for model in models}) > 1:
        default_options["priors"] = "observed"
    if classes := models[0].target.classes:
        trained_positive_classes = [model.label for model in models if model.label is not None]
        for positive_class in (*trained_positive_classes, classes[get_positive_class(models[0])], *classes):
            if all(positive_class in model.target.classes for model in models):
                default_options["label"] = positive_class
                break
    return default_options | options


def _materialize_source(
    temp_tables: TempTableScope, source: Source, models: Sequence[ModelData], options: Mapping[str, Any]
) -> Source:
    """Copy the columns that `models` and `options` read to a temporary table, and return that table as a source.

    All models then see the same rows, even if `source` is a nondeterministic query. A connection that cannot create
    the table reads `source` again for each model.
    """
    engine = temp_tables.engine
    used_column_names = {column.name.lower() for model in models for column in model.used_input_columns}
    used_column_names |= {models[0].target.name.lower(), (options["weight"] or "").lower()}
    used_column_names |= {model.exposure_name.lower() for model in models if model.exposure_name}
    used_column_names.add((find_key_name(source, models) or "").lower())
    if not models[0].target.is_regression:
        used_column_names |= set(
            map(str.lower, _resolve_rule(engine, models[0], source, options).column_names)
        )
    select_list = ", ".join(
        engine.dialect.quote_identifier(column.name)
        for column in source.columns
        if column.name.lower() in used_column_names
    )
    relation_sql, _ = temp_tables.cache_query(
        "copied_rows", f"SELECT {select_list or '1 AS placeholder'} FROM {source.sql} AS source_rows"
    )
    copy = describe_source(engine, relation_sql, source.description, is_rescannable=True)
    return replace(copy, dependencies=source.dependencies)


def _resolve_rule(
    engine: Engine, model: ModelData, source: Source, options: Mapping[str, Any]
) -> DecisionRule:
    """Return the decision rule of `options`. Its target has the priors of `options`, by default the model's."""
    # Without a threshold, `label` may be a class that training did not see.
    rule_options = options if "threshold" in options else {**options, "label": None}
    rule = resolve_decision_rule(model, rule_options, source, engine.dialect)
    if "priors" not in options:
        return rule
    uses_observed_priors = isinstance(options["priors"], str) and options["priors"].lower() == "observed"
    parameters = TrainingParameters(
        **parse_options({"priors": None if uses_observed_priors else options["priors"]})
    )
    return replace(rule, target=replace(rule.target, priors=apply_costs(model.target, parameters).priors))
