"""Rendering of the printed model as Rich text, with colors and a bar for each node."""

from collections.abc import Sequence

from rich.text import Text

from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData
from sqltree.report.node_style import BLUE, BarSegment, build_node_views, tint_color
from sqltree.text.footnotes import iter_footnotes
from sqltree.text.model import build_outline, describe_model, format_heading
from sqltree.text.tree_selection import select_displayed_tree

_BAR_WIDTH = 10  # in characters
# Substitutes for the palette's colors that are illegible on a dark background.
_TERMINAL_COLORS = {"#000000": "default", BLUE: tint_color(BLUE, 0.8)}


def render_terminal(model: ModelData, tree_index: int | None = None) -> Text:
    """Return the printed form of `model` as Rich text, with colors and a bar for each node.

    An ensemble shows the tree at `tree_index`, or its summary if that is None. User data is never parsed as markup.
    """
    if isinstance(model.body, Ensemble) and tree_index is None:
        summary_text = Text(describe_model(model))
        summary_text.stylize("bold", 0, summary_text.plain.index("\n"))
        return summary_text
    displayed_model = select_displayed_tree(model, tree_index)
    headers, *outline_rows = build_outline(displayed_model)
    # A rule set's root has a view and no row.
    node_views = build_node_views(displayed_model)[-len(outline_rows) :]
    lines = [Text(format_heading(model, tree_index), "bold"), Text()]
    lines.append(Text("  ".join([*headers[:-1], " " * _BAR_WIDTH, headers[-1]]), "dim"))
    for (node_id, branch_text, row_count, prediction, *statistic_cells, last_cell), node_view in zip(
        outline_rows, node_views, strict=True
    ):
        condition_text = branch_text.lstrip("│├└─ ")
        font_weight = "" if node_view.children else " bold"
        cells = [
            Text(node_id, "dim"),
            Text.assemble((branch_text.removesuffix(condition_text), "dim"), condition_text),
            Text(row_count),
            Text(prediction, _get_terminal_color(node_view.style.color) + font_weight),
            *map(Text, statistic_cells),
            _draw_bar(node_view.style.bar, has_mean_marker=node_view.node.variance is not None),
            Text(last_cell, "dim" if node_view.node.stop_reason else ""),
        ]
        lines.append(Text("  ").join(cells))
    lines += [Text(), *(Text(footnote, "dim") for footnote in iter_footnotes(model))]
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines)


def _get_terminal_color(color: str) -> str:
    return _TERMINAL_COLORS.get(color, color)


def _draw_bar(bar_segments: Sequence[BarSegment], has_mean_marker: bool) -> Text:
    """Return a bar of `_BAR_WIDTH` characters with the colored spans `bar_segments`.

    If `has_mean_marker`, the last span marks a regression node's mean, and is drawn as a dot.
    """
    bar_characters = [Text("·", "dim")] * _BAR_WIDTH
    for start_fraction, width_fraction, color in bar_segments:
        for character_index in range(
            round(start_fraction * _BAR_WIDTH),
            min(round((start_fraction + width_fraction) * _BAR_WIDTH), _BAR_WIDTH),
        ):
            bar_characters[character_index] = Text(
                "─" if has_mean_marker else "■", _get_terminal_color(color)
            )
    if has_mean_marker:
        mean_marker = bar_segments[-1]
        bar_characters[int(mean_marker.start * _BAR_WIDTH)] = Text(
            "●", _get_terminal_color(mean_marker.color)
        )
    return Text().join(bar_characters)
