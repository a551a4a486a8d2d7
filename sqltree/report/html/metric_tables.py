"""The report's tables of evaluation metrics: confusion matrix, per-class metrics and model comparison."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
lazy import pandas as pd

from sqltree.evaluation.classification import ClassificationReport
from sqltree.evaluation.result import Evaluation, format_metric
from sqltree.report.html.components import NotesBlock, TableBlock, TableCell, make_number_cell
from sqltree.report.node_style import BLUE, ORANGE, tint_color
from sqltree.text.formatting import (
    escape_control_characters,
    format_count,
    format_label,
    format_percent,
)

_MAX_CONFUSION_CLASSES = 30
_METRIC_TITLES = {
    "auc": "AUC",
    "brier": "Brier score",
    "f1": "F1",
    "gini": "Gini impurity",
    "ks": "KS",
    "macro_f1": "Macro F1",
    "mae": "Mean absolute error",
    "mse": "Mean squared error",
    "r2": "R²",
    "rmse": "RMSE",
}
_PERCENT_SUFFIXES = ("accuracy", "precision", "recall", "rate", "gain", "coverage")
_NON_PERCENT_METRICS = ("average_precision",)
_COMPARED_TOP_FRACTIONS = (0.1, 0.2)
_HIGHER_IS_BETTER_SUFFIXES = (
    "accuracy",
    "auc",
    "r2",
    "f1",
    "kappa",
    "precision",
    "recall",
    "ks",
    "mean",
    "profit",
    "gini_coefficient",
    "gain",
    "lift",
)
_LOWER_IS_BETTER_SUFFIXES = ("loss", "deviance", "brier", "mse", "mae", "error")


def format_metric_title(name: str) -> str:
    """Return the display title of the metric `name`, such as "Log loss" for "log_loss"."""
    return _METRIC_TITLES.get(name, name.replace("_", " ").capitalize())


def make_metric_cell(name: str, value: float, fill: str = "") -> TableCell:
    """Return a cell with `value` in the number format that suits the metric `name`."""
    if name.endswith(_PERCENT_SUFFIXES) and name not in _NON_PERCENT_METRICS:
        text = format_percent(value)
    elif name.endswith("lift"):
        text = f"{value:,.2f}"
    else:
        text = format_metric(name, value)
    return make_number_cell(value, text, fill=fill)


def iter_accuracy_blocks(evaluation: Evaluation) -> Iterator[TableBlock | NotesBlock]:
    """Yield the contents of the Accuracy tab: any tables by class, the overall metrics, and notes."""
    if isinstance(evaluation, ClassificationReport):
        if len(evaluation.classes) <= _MAX_CONFUSION_CLASSES:
            description = "Rows by their actual class (down) and the predicted one (across). Blue is right, orange is wrong."
            yield _build_crosstab("Confusion matrix", description, evaluation.confusion, marks_errors=True)
        yield _build_per_class_table(evaluation.per_class)
        if not evaluation.target.decisions_are_classes:
            description = "Rows by their actual class (down) and the decision taken (across)."
            yield _build_crosstab("Decisions", description, evaluation.decisions, marks_errors=False)
    rows = [
        [TableCell(format_metric_title(name)), make_metric_cell(name, value)]
        for name, value in evaluation.get_metrics().items()
        if not math.isnan(value)
    ]
    yield TableBlock("Measures", "", ["Measure", "Value"], rows)
    if notes := evaluation.get_notes():
        yield NotesBlock("Notes", notes)


def _build_crosstab(title: str, description: str, frame: pd.DataFrame, marks_errors: bool) -> TableBlock:
    """Return a table of the counts in `frame`, each shaded by its share of its row's total.

    Cells are blue, except that `marks_errors` makes those off the diagonal orange.
    """
    rows = []
    for row_index, (label, *counts) in enumerate(frame.itertuples()):
        row_total, cells = sum(counts) or 1, [TableCell(format_label(label))]
        for column_index, count in enumerate(counts):
            color = ORANGE if marks_errors and column_index != row_index else BLUE
            fill = tint_color(color, 0.08 + 0.37 * count / row_total) if count else ""
            cells.append(make_number_cell(count, format_count(count), fill=fill))
        rows.append(cells)
    headers = ["Actual", *map(format_label, frame.columns)]
    return TableBlock(title, description, headers, rows, is_wide=len(frame.columns) > 5)


def _build_per_class_table(frame: pd.DataFrame) -> TableBlock:
    metric_names = list(frame.columns[1:])
    rows = [
        [TableCell(format_label(label)), *map(make_metric_cell, metric_names, values, strict=True)]
        for label, *values in frame.itertuples(index=False)
    ]
    description = (
        "Precision is the share of a class's predictions that are right; recall, of its rows that are found."
    )
    return TableBlock("By class", description, ["Class", *map(format_metric_title, metric_names)], rows)


def build_model_comparison(evaluations: Mapping[str, Evaluation]) -> TableBlock:
    """Return a table with a row per metric and a column per named evaluation, with each best value shaded."""
    metrics_by_model = [
        {"leaves": evaluation.model.n_leaves, **evaluation.get_metrics(), **_compute_top_metrics(evaluation)}
        for evaluation in evaluations.values()
    ]
    rows = []
    for metric_name in dict.fromkeys(*metrics for metrics in metrics_by_model):
        metric_values = [metrics.get(metric_name, math.nan) for metrics in metrics_by_model]
        best_value = _find_best_value(metric_name, metric_values)
        cells = [
            make_metric_cell(metric_name, value, tint_color(BLUE, 0.18) if value == best_value else "")
            for value in metric_values
        ]
        rows.append([TableCell(format_metric_title(metric_name)), *cells])
    description = "All on the same rows. The best of each measure is shaded."
    headers = ["Measure", *map(escape_control_characters, evaluations)]
    return TableBlock("Models compared", description, headers, rows, is_wide=True)


def has_gains(evaluation: Evaluation) -> bool:
    """Return whether gains are defined: there are positives, and no decile's target sum is negative."""
    return bool((np.diff(evaluation.lift["gain"], prepend=0) >= -1e-9).all())


def _compute_top_metrics(evaluation: Evaluation) -> dict[str, float]:
    """Return the gain and the lift of the highest-ranked rows, by names such as "top_10%_gain"."""
    metrics = {}
    for top_fraction in _COMPARED_TOP_FRACTIONS if has_gains(evaluation) else ():
        metrics[f"top_{top_fraction:.0%}_gain"] = evaluation.gain_at(top_fraction)
        metrics[f"top_{top_fraction:.0%}_lift"] = evaluation.lift_at(top_fraction)
    return metrics


def _find_best_value(metric_name: str, values: list[float]) -> float | None:
    """Return the best of `values`, or None if they are all equal or the metric has no better direction."""
    distinct_values = {value for value in values if not math.isnan(value)}
    if not distinct_values or math.isclose(min(distinct_values), max(distinct_values)):
        return None
    if metric_name.endswith(_HIGHER_IS_BETTER_SUFFIXES):
        return max(distinct_values)
    return min(distinct_values) if metric_name.endswith(_LOWER_IS_BETTER_SUFFIXES) else None
