"""The report's tabs that show evaluations: Accuracy, Gains and lift, ROC, Calibration, Profit and Comparison.

`evaluations` always maps each model's name to its evaluation. A chart has a line for every model, and
most tables describe the first.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from sqltree.evaluation.classification import ClassificationReport
from sqltree.evaluation.regression import RegressionReport
from sqltree.evaluation.result import Evaluation
from sqltree.learn.regression_losses import PinballLoss, resolve_regression_loss
from sqltree.report.html.charts import ChartAxis, ChartLine, draw_chart
from sqltree.report.html.components import ChartBlock, ReportTab, TableBlock, TableCell, make_number_cell
from sqltree.report.html.metric_tables import build_model_comparison, has_gains, iter_accuracy_blocks
from sqltree.text.formatting import (
    drop_rounding_error,
    escape_control_characters,
    format_count,
    format_label,
    format_percent,
    format_significant,
)

_TOP_FRACTIONS = np.arange(1, 101) / 100
_TOP_FRACTION_AXIS = ChartAxis("Rows taken, highest prediction first", is_percent=True)
_RANDOM_DIAGONAL = ChartLine("At random", (0, 1), (0, 1), is_reference=True)


def iter_evaluation_tabs(evaluations: Mapping[str, Evaluation], data_note: str) -> Iterator[ReportTab]:
    """Yield the tabs that apply to `evaluations`. `data_note` says on which rows they were computed."""
    evaluations = {escape_control_characters(name): evaluation for name, evaluation in evaluations.items()}
    classifications = {
        name: item for name, item in evaluations.items() if isinstance(item, ClassificationReport)
    }
    regressions = {name: item for name, item in evaluations.items() if isinstance(item, RegressionReport)}
    yield ReportTab("Accuracy", list(iter_accuracy_blocks(_get_first(evaluations))), data_note)
    if gains_blocks := _build_gains_blocks(evaluations):
        yield ReportTab("Gains and lift", gains_blocks, data_note)
    if classifications:
        if np.isfinite(_get_first(classifications).ks):
            yield ReportTab("ROC", [_draw_roc_curve(classifications)], data_note)
        yield ReportTab("Calibration", _build_calibration_blocks(classifications), data_note)
        if profit_evaluations := {
            name: item for name, item in classifications.items() if _has_profit_curve(item)
        }:
            yield ReportTab("Profit", _build_profit_blocks(profit_evaluations), data_note)
    # A quantile is not meant to equal the mean of the actual values.
    if regressions and not isinstance(
        resolve_regression_loss(_get_first(regressions).model.options), PinballLoss
    ):
        yield ReportTab("Calibration", [_draw_actual_against_predicted(regressions)], data_note)
    if len(evaluations) > 1:
        yield ReportTab("Comparison", [build_model_comparison(evaluations)], data_note)


def _get_first[T: Evaluation](evaluations: Mapping[str, T]) -> T:
    return next(iter(evaluations.values()))


def _describe_positives(evaluation: Evaluation) -> str:
    """Return a caption phrase for the rows of the positive class, or for the sum of a regression target."""
    target_name = escape_control_characters(evaluation.model.target.name)
    if isinstance(evaluation, ClassificationReport):
        return f"the rows whose {target_name} is {format_label(evaluation.label)}"
    return f"the total {target_name}"


def _build_gains_blocks(evaluations: Mapping[str, Evaluation]) -> list[ChartBlock | TableBlock]:
    """Return the cumulative gains chart, the lift chart and a decile table for each model, if gains are defined."""
    first_evaluation = _get_first(evaluations)
    if not has_gains(first_evaluation):
        return []

    def list_values(format_value: Callable[[Evaluation], str]) -> str:
        if len(evaluations) == 1:
            return format_value(first_evaluation)
        return ", ".join(f"{format_value(evaluation)} ({name})" for name, evaluation in evaluations.items())

    top_gains = list_values(lambda evaluation: format_percent(evaluation.gain_at(0.2)))
    top_lifts = list_values(lambda evaluation: f"{evaluation.lift_at(0.1):,.2f}")
    gains_by_model = {
        name: np.array([evaluation.gain_at(top_fraction) for top_fraction in _TOP_FRACTIONS])
        for name, evaluation in evaluations.items()
    }
    gains_lines = [
        ChartLine(name, [0, *_TOP_FRACTIONS], [0, *gains]) for name, gains in gains_by_model.items()
    ]
    gains_chart = draw_chart(
        "Cumulative gains",
        f"The top 20% of rows hold {top_gains} of {_describe_positives(first_evaluation)}.",
        _TOP_FRACTION_AXIS,
        ChartAxis("Share found", is_percent=True),
        [*gains_lines, _RANDOM_DIAGONAL],
    )
    lift_lines = [
        ChartLine(name, _TOP_FRACTIONS, gains / _TOP_FRACTIONS) for name, gains in gains_by_model.items()
    ]
    lift_chart = draw_chart(
        "Lift",
        f"The top 10% of rows are {top_lifts} times as rich as rows taken at random.",
        _TOP_FRACTION_AXIS,
        ChartAxis("Lift"),
        [*lift_lines, ChartLine("At random", (0, 1), (1, 1), is_reference=True)],
    )
    tables = [
        _build_decile_table("By tenths" if len(evaluations) == 1 else f"By tenths: {name}", evaluation)
        for name, evaluation in evaluations.items()
    ]
    return [gains_chart, lift_chart, *tables]


def _build_decile_table(title: str, evaluation: Evaluation) -> TableBlock:
    is_classification = isinstance(evaluation, ClassificationReport)
    rows = [
        [
            TableCell(f"Top {top_fraction:.0%}"),
            make_number_cell(row_count, format_count(round(row_count, 1))),
            make_number_cell(
                rate_or_mean,
                format_percent(rate_or_mean) if is_classification else format_significant(rate_or_mean),
            ),
            make_number_cell(lift, f"{lift:,.2f}"),
            make_number_cell(gain, format_percent(gain), bar_fraction=gain),
        ]
        for top_fraction, row_count, rate_or_mean, lift, gain in evaluation.lift.itertuples(index=False)
    ]
    headers = ["Rows taken", "Rows", "Rate" if is_classification else "Mean", "Lift", "Share found"]
    return TableBlock(title, "", headers, rows, is_wide=True)


def _draw_roc_curve(evaluations: Mapping[str, ClassificationReport]) -> ChartBlock:
    lines = []
    for name, evaluation in evaluations.items():
        curve = evaluation.roc
        x, y = curve["false_positive_rate"].to_numpy(), curve["true_positive_rate"].to_numpy()
        lines.append(ChartLine(f"{name} (AUC {np.trapezoid(y, x):.3f})", x, y))
    positives_description = _describe_positives(_get_first(evaluations))
    return draw_chart(
        "ROC curve",
        f"How well the model tells {positives_description} from the rest. Nearer the top left corner is better.",
        ChartAxis("False positive rate", is_percent=True),
        ChartAxis("True positive rate", is_percent=True),
        [*lines, _RANDOM_DIAGONAL],
    )


def _build_calibration_blocks(
    evaluations: Mapping[str, ClassificationReport],
) -> list[ChartBlock | TableBlock]:
    """Return the reliability diagram of the positive class, and its table."""
    first_evaluation = _get_first(evaluations)
    # Ten bins would put all predictions for a rare class into one, so more than 5 must lie below the maximum.
    max_probability = first_evaluation.calibration_in(1000)["high"].max()
    bin_count = next((count for count in (10, 20, 50, 100, 200, 500) if max_probability * count > 5), 1000)
    calibration_tables = {
        name: evaluation.calibration_in(bin_count) for name, evaluation in evaluations.items()
    }
    lines = [
        ChartLine(name, frame["predicted"].to_numpy(), frame["observed"].to_numpy(), has_markers=True)
        for name, frame in calibration_tables.items()
    ]
    axis_limit = min(1.05 * max(max(*line.x, *line.y) for line in lines), 1) or 1
    chart = draw_chart(
        "Calibration",
        f"Whether {_describe_positives(first_evaluation)} are as common as the model says.",
        ChartAxis("Predicted probability", is_percent=True),
        ChartAxis("Observed rate", is_percent=True),
        [*lines, ChartLine("Perfect", (0, axis_limit), (0, axis_limit), is_reference=True)],
    )
    rows = [
        [
            TableCell(f"{100 * low:g}% to {100 * high:g}%"),
            make_number_cell(row_count, format_count(row_count)),
            *(make_number_cell(rate, format_percent(rate)) for rate in rates),
        ]
        for low, high, row_count, *rates in next(iter(calibration_tables.values())).itertuples(index=False)
    ]
    description = "A band with few rows can stray from the line by chance."
    return [chart, TableBlock("By band", description, ["Probability", "Rows", "Predicted", "Observed"], rows)]


def _draw_actual_against_predicted(evaluations: Mapping[str, RegressionReport]) -> ChartBlock:
    """Return a chart of the mean actual value against the mean prediction, in up to 20 quantile bins."""
    lines = []
    for name, evaluation in evaluations.items():
        prediction_order = np.argsort(evaluation.predictions)
        weights, predictions = (
            evaluation.group_weights[prediction_order],
            evaluation.predictions[prediction_order],
        )
        quantiles = (weights.cumsum() - weights / 2) / evaluation.rows
        _, bin_indices = np.unique((quantiles * 20).astype(int), return_inverse=True)
        bin_weights = np.bincount(bin_indices, weights)
        mean_predictions = np.bincount(bin_indices, weights * predictions) / bin_weights
        mean_errors = np.bincount(bin_indices, evaluation.error_sums[prediction_order]) / bin_weights
        lines.append(ChartLine(name, mean_predictions, mean_predictions - mean_errors, has_markers=True))
    prediction_range = min(line.x[0] for line in lines), max(line.x[-1] for line in lines)
    return draw_chart(
        "Actual against predicted",
        "The mean of each, in up to twenty bands of rows.",
        ChartAxis("Predicted"),
        ChartAxis("Actual"),
        [*lines, ChartLine("Perfect", prediction_range, prediction_range, is_reference=True)],
    )


def _has_profit_curve(evaluation: ClassificationReport) -> bool:
    """Return whether `evaluation` has a payoff matrix with several decisions that covers its positive class."""
    target = evaluation.target
    return evaluation.has_payoffs and len(target.decisions) > 1 and evaluation.label in target.classes


def _build_profit_blocks(evaluations: Mapping[str, ClassificationReport]) -> list[ChartBlock | TableBlock]:
    """Return the chart of total profit by the fraction of rows selected, and a table of each model's peak."""
    lines, rows, peaks = [], [], []
    for name, evaluation in evaluations.items():
        curve = evaluation.profit_curve()
        selected_fractions, profits = curve["top"].to_numpy(), curve["profit"].to_numpy()
        best_fraction, max_profit = selected_fractions[profits.argmax()], profits.max()
        peaks.append((best_fraction, max_profit))
        lines.append(ChartLine(name, selected_fractions, profits))
        profit_cells = [
            make_number_cell(profit, format_significant(drop_rounding_error(profit, abs(profits).max())))
            for profit in (max_profit, profits[0], profits[-1])
        ]
        rows.append(
            [TableCell(name), make_number_cell(best_fraction, format_percent(best_fraction)), *profit_cells]
        )
    positives_description = _describe_positives(_get_first(evaluations))
    chart = draw_chart(
        "Profit",
        f"Those taken get the decision that pays best for {positives_description}; the others get the best alternative.",
        ChartAxis("Rows taken, most profitable first", is_percent=True),
        ChartAxis("Total profit"),
        lines,
        highlight=peaks[0],
    )
    headers = ["Model", "Rows taken", "Profit", "Taking none", "Taking all"]
    return [chart, TableBlock("At the peak", "A loss is shown as a negative profit.", headers, rows)]
