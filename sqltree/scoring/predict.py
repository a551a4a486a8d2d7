"""`predict` and `explain`: lazy queries that append a model's outputs to the columns of a source."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral

from sqlglot import exp

from sqltree.compile.decisions import compile_decision_outputs, compile_expected_profits
from sqltree.compile.forms.selection import ScoringForm, choose_form
from sqltree.compile.intervals import compile_interval_bounds
from sqltree.compile.naming import find_unused_prefix
from sqltree.compile.outputs import EXPECTED_TOTAL
from sqltree.compile.predicates import InputResolver
from sqltree.compile.scoring_plan import ScoringPlan, plan_query
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData, get_positive_class, resolve_label
from sqltree.model.rule_set import RuleSet
from sqltree.scoring.decision_options import resolve_decision_rule
from sqltree.scoring.row_estimate import estimate_row_count
from sqltree.scoring.unseen_values import warn_of_unseen_values
from sqltree.sources.coercion import (
    check_input_types,
    coerce_input_types,
    list_required_columns,
    restore_boolean_columns,
)
from sqltree.sources.exposure import get_exposure_column
from sqltree.sources.frames.result import FrameResult
from sqltree.sources.related import attach_related_features
from sqltree.sources.resolution import resolve_source
from sqltree.sources.result import Result
from sqltree.sources.source import Source, add_raw_text_copies
from sqltree.sql.builders import make_cast, make_column
from sqltree.sql.features import compile_feature
from sqltree.text.rule_table import format_node_rules
lazy from sqltree.compile.explanation import ExplanationOptions, compile_explanation

_DEFAULT_REASON_COUNT = 3
_MAX_REASON_COUNT = 10


def predict_source(
    engine: Engine,
    model: ModelData,
    data: object,
    probabilities: bool = False,
    label: object = None,
    decision_options: Mapping[str, object] | None = None,
    expected_profit: bool = False,
    interval: float | None = None,
) -> Result:
    """Return a lazy query for the columns of `data` and the model's prediction, leaf and probability.

    `data` is a table name, query, file path or data frame. `probabilities` adds one column per class. `label` is the
    class whose probability is in the column `probability`, overriding the model's positive class.
    `decision_options` may have a `threshold`, `profit` or `loss` that chooses the prediction. `expected_profit` adds
    one column per decision, and `interval` the bounds of the prediction interval of that level.
    """
    if label is not None:
        model = replace(model, label=resolve_label(model, label))

    def build_query(source: Source) -> str:
        column_names = get_column_names(source)
        scoring_plan = plan_query(
            model,
            engine.dialect,
            make_source_resolver(source),
            find_unused_prefix(column_names),
            form=choose_source_form(engine, model, source),
        )
        outputs = scoring_plan.compile_outputs(probabilities)
        if model.exposure_name and source.find_column(model.exposure_name):
            outputs[EXPECTED_TOTAL] = _compile_expected_total(scoring_plan, source)
        if interval is not None:
            outputs |= compile_interval_bounds(scoring_plan, interval)
        has_decision_options = any(value is not None for value in (decision_options or {}).values())
        if has_decision_options or expected_profit:
            rule = resolve_decision_rule(model, decision_options or {}, source, engine.dialect)
            outputs |= compile_decision_outputs(scoring_plan, rule) if has_decision_options else {}
            outputs |= compile_expected_profits(scoring_plan, rule) if expected_profit else {}
        return scoring_plan.build_query(source.sql, column_names, outputs)

    return build_lazy_result(engine, model, data, build_query, keeps_rows=True)


def explain_source(
    engine: Engine, model: ModelData, data: object, label: object, reasons: int | None
) -> Result:
    """Return a lazy query for the columns of `data`, the model's outputs, and each row's explanation, which ends with the
    values of any related features.

    `label` is the class to explain: by default the positive class given in training, or without one the predicted
    class. `reasons` is the number of columns that list the most influential features.
    """
    explanation_options = _resolve_explanation_options(model, label, reasons)

    def build_query(source: Source) -> str:
        column_names = get_column_names(source)
        scoring_plan, output_columns = compile_explanation(
            model,
            engine.dialect,
            explanation_options,
            make_source_resolver(source),
            find_unused_prefix(column_names),
            partial(estimate_row_count, engine, source),
        )
        related_values = {
            derivation.format_name(): make_column(derivation.output_column.name)
            for derivation in model.related_derivations
        }
        return scoring_plan.build_query(source.sql, column_names, {**output_columns, **related_values})

    return build_lazy_result(engine, model, data, build_query, keeps_rows=True)


def build_lazy_result(
    engine: Engine,
    model: ModelData,
    data: object,
    build_query: Callable[[Source], str],
    keeps_rows: bool = False,
) -> Result:
    """Open `data` as a source, and return the SQL that `build_query` makes from it as an unexecuted `Result`.

    `keeps_rows` says that the SQL selects each row of the source with all its columns. The source then has
    the model's input types, and reading the result warns of unseen values. The result owns the source's
    resources, which are released immediately if `build_query` raises.
    """
    source = resolve_source(engine, data, with_row_numbers=keeps_rows)
    try:
        scored_source, raw_text = source, None
        if keeps_rows:
            input_names = [
                source.get_column(column.name).name for column in list_required_columns(model, source)
            ]
            scored_source, raw_text = add_raw_text_copies(engine, source, [*input_names, model.target.name])
            scored_source = coerce_input_types(engine, model, scored_source.expose_hidden_columns())
        sql = build_query(
            attach_related_features(engine, model, scored_source) if keeps_rows else scored_source
        )
        if keeps_rows:
            sql = restore_boolean_columns(engine, model, source, sql)
    except BaseException:
        source.release_resources(engine)
        raise
    # A mistyped column is accepted while it holds only NULL. A view also reads future rows, so it is stricter.
    check_view_types = None if source.text_columns else partial(check_input_types, model, source)
    frame = source.frame if keeps_rows else None

    def check_rows() -> None:
        if keeps_rows:
            warn_of_unseen_values(engine, model, scored_source)

    return (FrameResult if frame else Result)(
        engine, sql, source, check_view_types, check_rows=check_rows, frame=frame, raw_text=raw_text
    )


def choose_source_form(
    engine: Engine, model: ModelData, source: Source, traces_fallbacks: bool = False
) -> ScoringForm:
    """Return the fastest form in which to score all rows of `source` with `model`, as `choose_form` does."""
    return choose_form(
        model,
        engine.dialect,
        allow_joins=True,
        estimate_row_count=partial(estimate_row_count, engine, source),
        traces_fallbacks=traces_fallbacks,
    )


def make_source_resolver(source: Source) -> InputResolver:
    """Return a function that maps a feature to its SQL expression over the columns of `source`.

    Column names are written in the source's letter case, as PostgreSQL requires.
    """
    source = source.expose_hidden_columns()
    return lambda feature: compile_feature(
        feature, lambda column: make_column(source.get_column(column.name).name)
    )


def _compile_expected_total(scoring_plan: ScoringPlan, source: Source) -> exp.Expr:
    """Return SQL for the rate that `scoring_plan` predicts, times the model's exposure column in `source`."""
    assert scoring_plan.model.exposure_name
    exposure_column = get_exposure_column(source, scoring_plan.model.exposure_name)
    exposure = make_cast(make_column(exposure_column.name), "DOUBLE")
    return exp.Mul(this=exp.Paren(this=scoring_plan.compile_prediction()), expression=exposure)


def get_column_names(source: Source) -> list[str]:
    return [column.name for column in source.columns]


def _resolve_explanation_options(
    model: ModelData, explained_class: object, requested_reason_count: int | None
) -> ExplanationOptions:
    """Return the options for `explain`: the class to explain, the number of top contributing features to list, and
    rule texts.

    None selects a default. Raise `SqltreeError` if `explained_class` or `requested_reason_count` is invalid for
    `model`.
    """
    target = model.target
    if requested_reason_count is not None and (
        isinstance(requested_reason_count, bool)
        or not isinstance(requested_reason_count, Integral)
        or not 0 <= requested_reason_count <= _MAX_REASON_COUNT
    ):
        raise SqltreeError(
            f"reasons must be a whole number from 0 to {_MAX_REASON_COUNT}, not {requested_reason_count!r}."
        )
    if requested_reason_count and isinstance(model.body, RuleSet):
        raise SqltreeError(
            "A rule set has no contributions to rank: each row is explained by its rule. Leave reasons out."
        )
    class_index: int | None
    if resolve_label(model, explained_class) is not None:
        class_index = target.get_class_index(explained_class)
    elif target.is_regression:
        class_index = 0
    elif model.label is None and target.decisions_are_classes:
        class_index = None
    else:
        class_index = get_positive_class(model)
    reason_count = _DEFAULT_REASON_COUNT if requested_reason_count is None else int(requested_reason_count)
    rule_texts = format_node_rules(model) if model.has_single_leaf else {}
    return ExplanationOptions(class_index, reason_count, rule_texts)
