"""The report's Drift tab: stability indices and accuracy by period."""

import datetime as dt
from collections.abc import Iterator, Sequence
from itertools import compress
from numbers import Real

import numpy as np
lazy import pandas as pd

from sqltree.report.html.charts import ChartAxis, ChartLine, draw_chart
from sqltree.report.html.components import (
    ChartBlock,
    NotesBlock,
    ReportTab,
    TableBlock,
    TableCell,
    make_number_cell,
)
from sqltree.report.html.metric_tables import format_metric_title, make_metric_cell
from sqltree.report.node_style import ORANGE, tint_color
from sqltree.scoring.stability_index import SHIFTED_PSI
from sqltree.text.formatting import (
    escape_control_characters,
    format_count,
    format_fixed,
    format_list,
    format_percent,
    format_quantity,
)

_MAX_PERIODS = 120
_MAX_TABLE_COLUMNS = 9  # periods in the table by column
_MAX_LISTED_PERIODS = 6
_STABLE_PSI = 0.1
_PSI_PREFIX = "psi_"
_ISO_LENGTH_BY_UNIT = {"day": 10, "week": 10, "month": 7, "year": 4}


def build_drift_tab(drift: pd.DataFrame, period_unit: str | None, is_regression: bool) -> ReportTab:
    """Return the tab for `drift`, the result of `Session.drift` with a period, and with `period_unit` as `every`."""
    rows_text = format_quantity(drift["rows"].sum(), "row", "rows")
    data_note = f"Measured on {rows_text} in {format_quantity(len(drift), 'period', 'periods')}."
    if len(drift) > _MAX_PERIODS:
        data_note += f" The last {_MAX_PERIODS} are shown."
    drift = drift.tail(_MAX_PERIODS).reset_index(drop=True)
    period_names = [_format_period(period, period_unit or "month") for period in drift["period"]]
    blocks: list[TableBlock | ChartBlock | NotesBlock] = []
    if "drifted" in drift and period_names:
        blocks += [_build_alarm_notes(drift, period_names), _build_column_table(drift, period_names)]
    if len(drift) > 1:
        blocks += _iter_charts(drift, period_names, is_regression)
    if period_names:
        blocks.append(_build_period_table(drift, period_names, is_regression))
    return ReportTab("Drift", blocks, data_note)


def _format_period(period: object, unit: str) -> str:
    """Return the text of `period`, such as "2013-04". A date is the start of a period whose length is `unit`."""
    if pd.isna(period) is True:
        return "NULL"
    if isinstance(period, dt.date):
        if unit == "quarter":
            return f"{period.year} Q{(period.month + 2) // 3}"
        return period.isoformat()[: _ISO_LENGTH_BY_UNIT[unit]]
    return escape_control_characters(f"{period:.15g}" if isinstance(period, float) else str(period))


def _list_feature_names(drift: pd.DataFrame) -> list[str]:
    """Return the names of the features with an index, the one with the highest in any period first."""
    maxima = drift[[name for name in drift.columns if name.startswith(_PSI_PREFIX)]].max()
    return [
        name.removeprefix(_PSI_PREFIX) for name in maxima.sort_values(ascending=False, kind="stable").index
    ]


def _list_shift_flags(drift: pd.DataFrame, feature_name: str) -> list[bool]:
    """Return, for each period, whether its `drifted` lists the feature."""
    return [f", {feature_name}, " in f", {names}, " for names in drift["drifted"].fillna("")]


def _build_alarm_notes(drift: pd.DataFrame, period_names: Sequence[str]) -> NotesBlock:
    lines = []
    for feature_name in _list_feature_names(drift):
        flags = _list_shift_flags(drift, feature_name)
        shifted_names, name = list(compress(period_names, flags)), escape_control_characters(feature_name)
        if all(flags):
            lines.append(f"{name} has shifted in every period.")
        elif shifted_names:
            period_list = format_list(shifted_names, _MAX_LISTED_PERIODS)
            lines.append(
                f"{name} has shifted in {len(shifted_names)} of {len(flags)} periods: {period_list}."
            )
    description = f"Those with an index above {SHIFTED_PSI} that chance does not explain."
    return NotesBlock("Shifted columns", lines or ["No column has shifted."], description, is_wide=True)


def _make_psi_cell(psi: float, is_shifted: bool) -> TableCell:
    fill = tint_color(ORANGE, 0.6 if is_shifted else 0.15) if psi > _STABLE_PSI else ""
    return make_number_cell(psi, f"{psi:.2f}", fill=fill)


def _build_column_table(drift: pd.DataFrame, period_names: Sequence[str]) -> TableBlock:
    """Return a table with a row for each feature, and a column for each of the last periods, the latest first."""
    recent = drift.iloc[::-1].head(_MAX_TABLE_COLUMNS)
    rows = [
        [
            TableCell(escape_control_characters(name)),
            *map(_make_psi_cell, recent[_PSI_PREFIX + name], _list_shift_flags(recent, name), strict=True),
        ]
        for name in _list_feature_names(drift)
    ]
    order_text = (
        "latest period first" if len(recent) == len(drift) else f"in the latest {len(recent)} periods"
    )
    description = (
        f"The population stability index of each column that the model reads, {order_text}. Under {_STABLE_PSI} "
        "is stable, and a dark cell has shifted."
    )
    headers = ["Column", *(period_names[index] for index in recent.index)]
    return TableBlock("Stability by column", description, headers, rows, is_wide=True)


def _iter_charts(
    drift: pd.DataFrame, period_names: Sequence[str], is_regression: bool
) -> Iterator[ChartBlock]:
    # Text from the source must stay out of the SVG, so periods that are not dates or numbers are numbered.
    has_safe_names = all(isinstance(period, dt.date | Real) for period in drift["period"].dropna())
    tick_labels = period_names if has_safe_names else [str(index + 1) for index in range(len(drift))]
    x_axis = ChartAxis(
        "Period" if has_safe_names else "Period, in the table's order",
        is_integer=True,
        tick_labels=tick_labels,
    )
    x = list(range(len(drift)))

    def make_line(name: str, column_name: str) -> ChartLine:
        return ChartLine(name, x, drift[column_name].to_numpy(float), has_markers=True)

    threshold_line = ChartLine(
        f"Shifted above {SHIFTED_PSI}", [0, x[-1]], [SHIFTED_PSI] * 2, is_reference=True
    )
    yield draw_chart(
        "Stability of the predictions",
        "The index over the model's leaves, or over bands of its score.",
        x_axis,
        ChartAxis("Population stability index"),
        [make_line("Index", "psi"), threshold_line],
    )
    mean_lines = [make_line("Predicted", "predicted")]
    if "actual" in drift and drift["labelled"].any():
        labelled_lines = [make_line("Expected", "expected"), make_line("Actual", "actual")]
        # Where every row has a label, the mean prediction is the expected value.
        is_fully_labelled = np.allclose(drift["predicted"].to_numpy(float), drift["expected"].to_numpy(float))
        mean_lines = labelled_lines if is_fully_labelled else labelled_lines + mean_lines
    mean_axis = (
        ChartAxis("Mean") if is_regression else ChartAxis("Rate of the positive class", is_percent=True)
    )
    yield draw_chart(
        "Outcome", "The model's mean prediction, and the mean of any labels.", x_axis, mean_axis, mean_lines
    )
    for metric_name in drift.columns.intersection(["auc", "rmse"]):
        title = format_metric_title(metric_name)
        yield draw_chart(
            title,
            "On each period's labelled rows.",
            x_axis,
            ChartAxis(title),
            [make_line(title, metric_name)],
        )


def _build_period_table(drift: pd.DataFrame, period_names: Sequence[str], is_regression: bool) -> TableBlock:
    format_mean = format_fixed if is_regression else format_percent
    cells_by_header = {
        "Period": list(map(TableCell, period_names)),
        "Rows": [make_number_cell(row_count, format_count(row_count)) for row_count in drift["rows"]],
        "Index": [_make_psi_cell(psi, psi > SHIFTED_PSI) for psi in drift["psi"]],
    }
    for name in drift.columns.intersection(["predicted", "actual", "expected"]):
        cells_by_header[name.capitalize()] = [
            make_number_cell(mean, format_mean(mean)) for mean in drift[name].astype(float)
        ]
    for name in drift.columns.intersection(["auc", "rmse"]):
        cells_by_header[format_metric_title(name)] = [
            make_metric_cell(name, value) for value in drift[name].astype(float)
        ]
    description = "Expected is the mean prediction of the labelled rows." if "expected" in drift else ""
    return TableBlock(
        "By period", description, list(cells_by_header), list(zip(*cells_by_header.values(), strict=True))
    )
