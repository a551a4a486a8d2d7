"""Confidence intervals for the difference between two models' metrics on the same rows.

Each difference is a weighted mean of one term per row, exactly or to first order, so its variance is a sum of squared
deviations of those terms. For the AUC the term is the row's placement, which gives DeLong's variance.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

lazy import pandas as pd

from sqltree.compile.decisions import DecisionRule, compile_has_null_payoff
from sqltree.compile.naming import find_unused_prefix
from sqltree.engines.base import Engine
from sqltree.evaluation.classification import ClassificationReport
from sqltree.evaluation.classification_counts import MIN_PROBABILITY
from sqltree.evaluation.regression_queries import build_loss_sql
from sqltree.evaluation.result import Evaluation
from sqltree.learn.regression_losses import resolve_regression_loss
from sqltree.model.model_data import ModelData
from sqltree.scoring.predict import get_column_names
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.sources.coercion import coerce_input_types
from sqltree.sources.related import open_model_inputs
from sqltree.sources.source import Source, describe_source
from sqltree.sql.dialects import EngineDialect, format_select_list

_NORMAL_QUANTILE = NormalDist().inv_cdf(0.975)  # for a 95% interval
_ROUNDING_TOLERANCE = 1e-12  # relative to the metric


class Interval(NamedTuple):
    """An estimate with the bounds of its 95% confidence interval."""

    estimate: float
    lower: float
    upper: float


def _list_compared_metrics(
    baseline: Evaluation, challenger: Evaluation, has_decision_options: bool
) -> list[str]:
    """Return the names of the metrics whose difference gets an interval."""
    reports = (baseline, challenger)
    if not isinstance(baseline, ClassificationReport):
        loss, other_loss = (resolve_regression_loss(report.model.options) for report in reports)
        return list(dict.fromkeys([baseline.loss_name if loss == other_loss else "rmse", "rmse", "mae"]))
    metric_names = ["log_loss"]
    if not has_decision_options and all(report.model.target.decisions_are_classes for report in reports):
        metric_names.append("accuracy")
    if all(len(report.model.target.classes) == 2 for report in reports):
        metric_names.append("auc")
    return metric_names


def compute_paired_differences(
    engine: Engine, source: Source, baseline: Evaluation, challenger: Evaluation, rule: DecisionRule | None
) -> dict[str, Interval]:
    """Return, by metric name, the metric of `challenger` minus that of `baseline`. Both were evaluated on `source`.

    `rule` is that of the evaluations' threshold or matrix, or None if they had neither.
    """
    reports, metric_names = (
        (baseline, challenger),
        _list_compared_metrics(baseline, challenger, rule is not None),
    )
    intervals = dict.fromkeys(metric_names, Interval(math.nan, math.nan, math.nan))
    # DeLong's variance needs rows of both classes, and of no other.
    if "auc" in metric_names and any(
        len(report.classes) != 2 or math.isnan(report.auc) for report in reports
    ):
        metric_names.remove("auc")
    differences = {name: getattr(challenger, name) - getattr(baseline, name) for name in metric_names}
    key_name = find_key_name(source, [baseline.model, challenger.model])
    with engine.open_operation_scope(), ExitStack() as exit_stack:
        terms_sql = _build_terms_relation(engine, exit_stack, source, reports, metric_names, key_name, rule)
        query = _build_variance_query(engine.dialect, terms_sql, differences, key_name is not None)
        [(unit_count, *square_sums)] = engine.fetch_all(query)
    correction = float(unit_count) / (float(unit_count) - 1) if unit_count > 1 else math.nan
    margins = (_NORMAL_QUANTILE * math.sqrt(square_sum * correction) for square_sum in square_sums)
    for (name, difference), margin in zip(differences.items(), margins, strict=True):
        # The order of a sum must not make one of two equal models the better.
        tolerance = _ROUNDING_TOLERANCE * abs(getattr(baseline, name))
        values = (difference, difference - margin, difference + margin)
        intervals[name] = Interval(*(0.0 if abs(value) < tolerance else value for value in values))
    return intervals


def build_difference_columns(
    engine: Engine, source: Source, evaluations: Sequence[Evaluation], rule: DecisionRule | None
) -> pd.DataFrame:
    """Return a row for each of `evaluations`, with `<metric>_difference` from the first and its `_lower` and `_upper`
    bounds. The first row is NaN. The other arguments are as in `compute_paired_differences`.
    """
    baseline, *challengers = evaluations
    rows: list[dict[str, float]] = [{}]
    for challenger in challengers:
        intervals = compute_paired_differences(engine, source, baseline, challenger, rule)
        rows.append(
            {
                f"{name}_difference{suffix}": value
                for name, interval in intervals.items()
                for suffix, value in zip(("", "_lower", "_upper"), interval, strict=True)
            }
        )
    return pd.DataFrame(rows, dtype=float)


def find_key_name(source: Source, models: Sequence[ModelData]) -> str | None:
    """Return the column of `source` whose equal values marked dependent rows in training any of `models`, or None."""
    key_names = (model.validation.key for model in models if model.validation and model.validation.key)
    return next((column.name for column in map(source.find_column, key_names) if column), None)


def _build_terms_relation(
    engine: Engine,
    exit_stack: ExitStack,
    source: Source,
    evaluations: Sequence[Evaluation],
    metric_names: Sequence[str],
    key_name: str | None,
    rule: DecisionRule | None,
) -> str:
    """Return an aliased relation with a row for each evaluated row of `source`.

    Its columns are `unit` (the key), `weight` (a share of the total), `frequency`, `is_positive`, and
    `<metric>_<index>`, the row's term under the model of each of `evaluations`. It lasts until `exit_stack` closes.
    """
    dialect, baseline = engine.dialect, evaluations[0]
    prefix = find_unused_prefix(get_column_names(source))
    for evaluation in evaluations:  # the cells of a text file can only be parsed before the first projection
        source = coerce_input_types(engine, evaluation.model, source, with_target=True)
    term_names: list[str] = []
    for index, evaluation in enumerate(evaluations):
        model_inputs = exit_stack.enter_context(
            open_model_inputs(engine, evaluation.model, source, with_target=True)
        )
        rows = ScoredRows(engine, evaluation.model, model_inputs, evaluation.weight or False)
        terms = {f"{name}_{index}": _build_term(rows, evaluation, name) for name in metric_names}
        if evaluation is baseline:
            terms |= _build_weight_columns(rows, baseline, rule) | {
                "unit": dialect.quote_identifier(key_name) if key_name else "0"
            }
        term_names += terms
        select_items = [dialect.quote_identifier(column.name) for column in source.columns]
        select_items += (f"{sql} AS {prefix}{name}" for name, sql in terms.items())
        query = dialect.prevent_inlining(f"SELECT {', '.join(select_items)} FROM {rows.from_clause}")
        scored_source = describe_source(engine, f"({query})", source.description, is_rescannable=False)
        source = replace(
            scored_source, original_names=source.original_names, dependencies=source.dependencies
        )
    select_list = format_select_list({name: prefix + name for name in term_names})
    return f"(SELECT {select_list} FROM {source.sql} AS scored WHERE {prefix}weight > 0) AS terms"


def _build_term(rows: ScoredRows, evaluation: Evaluation, metric_name: str) -> str:
    """Return SQL for a row's term, whose weighted mean is the metric. For "auc" it is the row's score."""
    dialect, plan = rows.engine.dialect, rows.plan
    if metric_name == "accuracy":
        prediction_sql = f"({plan.render_expression(plan.compile_prediction())})"
        return f"CASE WHEN {prediction_sql} = {rows.target_sql} THEN 1 ELSE 0 END"
    if isinstance(evaluation, ClassificationReport):
        if metric_name == "auc":
            return plan.render_expression(plan.compile_probability(evaluation.label))
        when_clauses = " ".join(
            f"WHEN {plan.render_expression(rows.compile_is_class(index))} THEN {plan.render_expression(probability)}"
            for index, probability in enumerate(plan.compile_class_probabilities())
        )
        probability_sql = f"CASE {when_clauses} ELSE 0 END"
        return (
            f"-ln({dialect.build_greatest([probability_sql, dialect.format_double(float(MIN_PROBABILITY))])})"
        )
    predicted_sql, actual_sql = (
        f"({rows.build_expected_target_sql()})",
        dialect.cast(rows.target_sql, "DOUBLE"),
    )
    if metric_name not in ("rmse", "mae"):
        return build_loss_sql(rows, actual_sql, predicted_sql, rows.exposure_sql or "1")
    error_sql = f"{predicted_sql} - {actual_sql}"
    if metric_name == "mae":
        return f"abs({error_sql})"
    # The first-order expansion of the square root around the mean squared error.
    half_rmse_sql = dialect.format_double(evaluation.rmse / 2)
    return f"power({error_sql}, 2) / {dialect.format_double(2 * evaluation.rmse or 1.0)} + {half_rmse_sql}"


def _build_weight_columns(
    rows: ScoredRows, evaluation: Evaluation, rule: DecisionRule | None
) -> dict[str, str]:
    """Return the SQL of `weight`, `frequency` and `is_positive`. A row that `evaluation` left out has no weight."""
    format_double = rows.engine.dialect.format_double
    row_weight_sql = rows.weight_sql or "1"
    factor_sql, is_positive_sql = "1", "0"
    if isinstance(evaluation, ClassificationReport):
        classes = evaluation.model.target.classes
        predicates = [
            rows.plan.render_expression(rows.compile_is_class(index)) for index in range(len(classes))
        ]
        when_clauses = " ".join(
            f"WHEN {predicate} THEN {format_double(float(factor))}"
            for predicate, factor in zip(predicates, evaluation._prior_factors, strict=False)
        )
        factor_sql = f"CASE {when_clauses} ELSE 1 END"
        if evaluation.label in classes:
            is_positive_sql = f"CASE WHEN {predicates[classes.index(evaluation.label)]} THEN 1 ELSE 0 END"
    is_evaluated_sql = f"{rows.target_sql} IS NOT NULL AND {rows.exposure_sql or 1} IS NOT NULL"
    if rule and rule.has_row_payoffs:
        is_evaluated_sql += f" AND NOT ({rows.plan.render_expression(compile_has_null_payoff(rule))})"
    return {
        "weight": (
            f"CASE WHEN {is_evaluated_sql} THEN {row_weight_sql} * {factor_sql} / {format_double(evaluation.rows)} END"
        ),
        "frequency": row_weight_sql if rows.has_frequency_weights else "1",
        "is_positive": is_positive_sql,
    }


def _build_variance_query(
    dialect: EngineDialect, terms_sql: str, differences: dict[str, float], has_key: bool
) -> str:
    """Return a query on `terms_sql` for the number of independent units, and then the variance of each of
    `differences`. With `has_key`, the rows that share a `unit` are one unit.
    """
    deviation_sql = {
        name: f"weight * ({name}_1 - {name}_0 - ({dialect.format_double(difference)}))"
        for name, difference in differences.items()
    }
    if "auc" in differences:
        deviation_sql["auc"] = _build_auc_deviation(dialect.format_double(differences["auc"]))
    deviations_sql = (
        f"(SELECT unit, frequency, {format_select_list(deviation_sql)} FROM {terms_sql}) AS deviations"
    )
    row_sums = ["sum(frequency)", *(f"sum({name} * {name} / frequency)" for name in differences)]
    if not has_key:
        return f"SELECT {', '.join(row_sums)} FROM {deviations_sql}"
    unit_sums = ["1", *(f"power(sum({name}), 2)" for name in differences)]
    sum_sql_by_name = {  # each row that has no key is a unit of its own
        f"sum_{index}": f"CASE WHEN unit IS NULL THEN {row_sum} ELSE {unit_sum} END"
        for index, (row_sum, unit_sum) in enumerate(zip(row_sums, unit_sums, strict=True))
    }
    return (
        f"SELECT {', '.join(f'sum({name})' for name in sum_sql_by_name)} "
        f"FROM (SELECT {format_select_list(sum_sql_by_name)} FROM {deviations_sql} GROUP BY unit) AS units"
    )


def _build_auc_deviation(difference_sql: str) -> str:
    """Return SQL for a row's weighted deviation from the AUC difference `difference_sql`."""
    positive_sql, negative_sql = "weight * is_positive", "weight * (1 - is_positive)"

    def build_share_difference(weight_sql: str) -> str:
        """Return SQL for the change in the share of `weight_sql` that is scored below the row. Ties count half."""
        baseline_sql, challenger_sql = (
            f"sum({weight_sql}) OVER (ORDER BY {score}) - sum({weight_sql}) OVER (PARTITION BY {score}) / 2"
            for score in ("auc_0", "auc_1")
        )
        return f"({challenger_sql} - ({baseline_sql})) / sum({weight_sql}) OVER ()"

    return (
        f"CASE WHEN is_positive = 1 THEN ({build_share_difference(negative_sql)} - ({difference_sql})) "
        f"/ sum({positive_sql}) OVER () "
        f"ELSE (-{build_share_difference(positive_sql)} - ({difference_sql})) / sum({negative_sql}) OVER () END * weight"
    )
