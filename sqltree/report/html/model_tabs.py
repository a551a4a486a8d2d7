"""The report's tabs that need only the model: Segments, Ensemble, Importance, Pruning and About."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sqltree.model.attribution import compute_importances
from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import Value
from sqltree.report.html.charts import ChartAxis, ChartLine, draw_chart
from sqltree.report.html.components import (
    ChartBlock,
    NotesBlock,
    ReportTab,
    TableBlock,
    TableCell,
    make_number_cell,
)
from sqltree.report.node_style import BLUE, tint_color
from sqltree.text.footnotes import iter_footnotes
from sqltree.text.formatting import (
    escape_control_characters,
    format_count,
    format_for_range,
    format_label,
    format_percent,
)
from sqltree.text.model import (
    build_cp_table,
    format_headline,
    format_history_name,
    format_tree_role,
    get_final_error,
    group_trees_by_round,
    iter_aggregation_notes,
)
from sqltree.text.rule_table import iter_segments

_MAX_LISTED_TREES = 500
# Their values are not shown: `validation` is a path or a query that may contain rows, and `guide` is long.
_HIDDEN_OPTIONS = ("validation", "guide")


def iter_model_tabs(model: ModelData, label: Value | None) -> Iterator[ReportTab]:
    """Yield the report tabs that need only the model: its trees or leaves, feature importance, and any pruning table.

    `label` is the class whose rate the table of leaves shows.
    """
    if isinstance(model.body, Ensemble):
        yield _build_ensemble_tab(model, model.body)
    else:
        yield _build_segments_tab(model, label)
    yield _build_importance_tab(model)
    if len(model.subtrees) > 1:
        yield _build_pruning_tab(model)


def build_about_tab(model: ModelData, has_evaluation: bool) -> ReportTab:
    """Return the tab with the model's summary, footnotes and training options."""
    lines = [format_headline(model), *iter_aggregation_notes(model), *iter_footnotes(model)]
    if not has_evaluation:
        lines.append("To see accuracy, gains and the other curves, make the report with test rows.")
    summary = NotesBlock("The model", lines)
    rows = [
        [TableCell(escape_control_characters(name)), TableCell(_format_option(name, value))]
        for name, value in model.options.items()
    ]
    options = TableBlock("Training options", "All others had their defaults.", ["Option", "Value"], rows)
    return ReportTab("About", [summary, options] if rows else [summary])


def _format_option(name: str, value: object) -> str:
    if name in _HIDDEN_OPTIONS:
        return "given"
    return escape_control_characters(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )


def _build_segments_tab(model: ModelData, label: Value | None) -> ReportTab:
    """Return the report tab with a sortable table of each leaf or rule: conditions, size, rate or mean, interval and
    lift.

    `label` is the class whose rate is shown.
    """
    segments = [
        segment.statistics
        for segment in iter_segments(model, label)
        if segment.statistics["rows"] or not segment.node.children
    ]
    is_rule_set, is_regression = isinstance(model.body, RuleSet), model.target.is_regression
    response_key = "mean" if is_regression else "rate"
    has_common_label = label is not None or len(model.target.classes) == 2
    if not is_rule_set:
        sort_key = response_key if is_regression or has_common_label else "rows"
        segments.sort(
            key=lambda segment: (-segment[sort_key] if segment["rows"] else np.inf, -segment["rows"])
        )
    rates_or_means = [segment[response_key] for segment in segments if segment["rows"]]
    bar_min, bar_max = min(*rates_or_means, 0), max(*rates_or_means, 0)
    format_response = (
        partial(format_for_range, range_width=max(rates_or_means) - min(rates_or_means))
        if is_regression
        else format_percent
    )

    def build_row(segment: dict[str, Any]) -> list[TableCell]:
        node_id, prediction, rate_or_mean = segment["leaf"], segment["prediction"], segment[response_key]
        if is_regression:
            prediction_cell = make_number_cell(prediction, format_response(prediction))
        else:
            prediction_cell = TableCell("a blend" if prediction is None else format_label(prediction))
        return [
            # In a drawn rule set, index 0 is the root and the rules follow.
            TableCell(str(node_id), node_id, node_index=node_id + 1 if is_rule_set else node_id),
            TableCell(segment["rule"]),
            prediction_cell,
            make_number_cell(segment["rows"], format_count(segment["rows"])),
            make_number_cell(segment["share"], format_percent(segment["share"])),
            make_number_cell(
                rate_or_mean,
                format_response(rate_or_mean),
                (rate_or_mean - bar_min) / (bar_max - bar_min or 1),
            ),
            make_number_cell(
                segment["low"], f"{format_response(segment['low'])} to {format_response(segment['high'])}"
            ),
            make_number_cell(segment["lift"], f"{segment['lift']:,.2f}"),
        ]

    rate_header = f"Rate of {format_label(segments[0]['label'])}" if has_common_label else "Rate of its class"
    headers = ["Rule" if is_rule_set else "Node", "Conditions", "Predicts", "Rows", "Of all rows"]
    headers += ["Mean" if is_regression else rate_header, "95% interval", "Lift"]
    description = (
        f"Lift is the segment's {response_key} divided by that of all rows. "
        "Choose a title to sort, or a number to see the node."
    )
    rows = list(map(build_row, segments))
    table = TableBlock(
        "Segments of the training rows", description, headers, rows, is_wide=True, is_sortable=True
    )
    return ReportTab("Segments", [table])


def _build_importance_tab(model: ModelData) -> ReportTab:
    importances = compute_importances(model)
    rows = [
        [
            TableCell(escape_control_characters(name)),
            make_number_cell(share, format_percent(share), share / (importances[0].share or 1)),
            make_number_cell(importance, format_for_range(importance, importances[0].importance / 10)),
        ]
        for name, importance, share in importances
    ]
    description = (
        "The training rows that are decided by a rule that tests the feature."
        if isinstance(model.body, RuleSet)
        else "How much of the model's improvement each feature gives, in splits and as a surrogate."
    )
    table = TableBlock(
        "Feature importance", description, ["Feature", "Share", "Importance"], rows, is_wide=True
    )
    return ReportTab("Importance", [table])


def _build_pruning_tab(model: ModelData) -> ReportTab:
    """Return the tab with the cost-complexity pruning sequence, as a chart and as a table."""
    headers, *text_rows = build_cp_table(model, chosen_marker="chosen")
    rows = [
        [TableCell(text, 0, fill=tint_color(BLUE, 0.18) if subtree.is_chosen else "") for text in text_row]
        for text_row, subtree in zip(text_rows, model.subtrees, strict=True)
    ]
    headers = [header if header == "cp" else header.capitalize() for header in headers]
    table = TableBlock("Subtrees", "The trees that pruning chose among.", headers, rows)
    return ReportTab("Pruning", [_draw_pruning_chart(model), table])


def _draw_pruning_chart(model: ModelData) -> ChartBlock:
    """Return the chart of training and validation error by the number of leaves."""
    subtrees = sorted(model.subtrees, key=lambda subtree: subtree.leaf_count)
    leaf_counts = [subtree.leaf_count for subtree in subtrees]
    training_errors = np.array([subtree.training_error for subtree in subtrees])
    validation_errors = np.array([subtree.validation_error for subtree in subtrees], dtype=float)
    standard_errors = np.array([subtree.standard_error for subtree in subtrees], dtype=float)
    lines = []
    if np.isfinite(validation_errors).any():
        band_text = ", one standard error each way" if np.isfinite(standard_errors).any() else ""
        line_name = f"Held-out rows{band_text}"
        lines.append(
            ChartLine(line_name, leaf_counts, validation_errors, has_markers=True, y_error=standard_errors)
        )
    lines.append(ChartLine("Training rows", leaf_counts, training_errors, has_markers=True))
    chosen_points = (
        (subtree.leaf_count, error)
        for subtree, error in zip(subtrees, lines[0].y, strict=True)
        if subtree.is_chosen
    )
    return draw_chart(
        "Error by size of tree",
        "More leaves always fit the training rows better, but not new ones. The ring marks the tree that was kept.",
        ChartAxis("Leaves", is_integer=True, is_logarithmic=leaf_counts[-1] > 40 * leaf_counts[0]),
        ChartAxis("Mean error"),
        lines,
        highlight=next(chosen_points, None),
    )


def _build_ensemble_tab(model: ModelData, ensemble: Ensemble) -> ReportTab:
    """Return the tab with a table of the ensemble's trees, after its learning curve if it has one."""
    rows = []
    for tree_index, tree in enumerate(ensemble.trees[:_MAX_LISTED_TREES]):
        number_cells = [
            make_number_cell(cell_value, format_count(cell_value))
            for cell_value in (tree_index, len(tree.leaves), tree.depth)
        ]
        root_feature = escape_control_characters(tree.root.split.feature.name) if tree.root.split else ""
        rows.append([*number_cells, TableCell(root_feature), TableCell(format_tree_role(model, tree_index))])
    table = TableBlock(
        "Trees" if len(rows) == len(ensemble.trees) else f"The first {len(rows)} trees",
        " ".join(iter_aggregation_notes(model)),
        ["Tree", "Leaves", "Depth", "First split", "Part"],
        rows,
        is_sortable=True,
    )
    chart = _draw_learning_curve(model, ensemble)
    return ReportTab("Ensemble", [chart, table] if chart else [table])


def _draw_learning_curve(model: ModelData, ensemble: Ensemble) -> ChartBlock | None:
    """Return a chart of the held-out error by round, else of a boosted model's gain by round, else None."""
    history, rounds = ensemble.held_out, group_trees_by_round(model)
    x_axis = ChartAxis("Rounds" if ensemble.is_additive else "Trees", is_integer=True)
    if history and len(history.errors) > 1:
        return draw_chart(
            "Learning curve",
            "The error on rows that the trees did not see. The ring marks the model that was kept.",
            x_axis,
            ChartAxis("Error"),
            [ChartLine(format_history_name(history), range(1, len(history.errors) + 1), history.errors)],
            highlight=(min(len(rounds), len(history.errors)), get_final_error(model, history)),
        )
    if ensemble.is_additive and len(rounds) > 1:
        gains = [sum(split.improvement for tree in trees for split in tree.splits) for trees in rounds]
        return draw_chart(
            "Learning curve",
            "What each round's splits gained on the training rows. No rows were held out to show the error.",
            x_axis,
            ChartAxis("Gain"),
            [ChartLine("Training rows", range(1, len(gains) + 1), gains)],
        )
    return None
