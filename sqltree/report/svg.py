"""Rendering of a tree as SVG. The layout is left to right, which fits wide splits and long labels.

All lengths are in pixels.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from sqltree.model.model_data import ModelData
from sqltree.report.node_style import LegendEntry, NodeView, build_legend, build_node_views
from sqltree.report.templates import render_template
from sqltree.report.text_metrics import estimate_text_width, wrap_text
from sqltree.text.model import format_heading
from sqltree.text.tree_selection import select_displayed_tree

_FONT_SIZE = 13
_LINE_HEIGHT = 17
_PADDING = 10
_MARGIN = 20
_ROW_GAP = 8
_COLUMN_GAP = 56
_MAX_CONDITION_WIDTH = 300
_MIN_IMAGE_WIDTH = 520


@dataclass
class _NodeBox:
    """The rectangle of one node, with its condition wrapped into `lines`. (x, y) is the top left corner."""

    view: NodeView
    lines: list[str]
    x: int = 0
    y: int = 0
    width: int = 0

    @property
    def height(self) -> int:
        return _LINE_HEIGHT * (len(self.lines) + 1) + 24

    @property
    def center_y(self) -> float:
        return self.y + self.height / 2

    @property
    def min_width(self) -> int:
        """The smallest width that fits the box's text."""
        style = self.view.style
        prediction_width = estimate_text_width(style.prediction, _FONT_SIZE, bold=True)
        detail_width = estimate_text_width(f" {style.full_detail}    {self.view.row_count_text}", _FONT_SIZE)
        line_widths = [estimate_text_width(line, _FONT_SIZE) for line in self.lines]
        return math.ceil(max(prediction_width + detail_width, *line_widths)) + 2 * _PADDING


class _PositionedLegendEntry(NamedTuple):
    x: int
    y: int
    color: str
    label: str


def render_svg(model: ModelData, max_depth: int | None = None, tree_index: int | None = None) -> str:
    """Return an SVG document of the tree down to `max_depth`. An ensemble needs a `tree_index`."""
    displayed_model = select_displayed_tree(model, tree_index)
    node_boxes = [
        _NodeBox(view, wrap_text(view.condition, _FONT_SIZE, _MAX_CONDITION_WIDTH))
        for view in build_node_views(displayed_model, max_depth)
    ]
    _assign_x_positions(node_boxes)
    right_edge = max(
        box.x + box.width + estimate_text_width(f"  {box.view.truncation_text}", _FONT_SIZE)
        for box in node_boxes
    )
    image_width = max(math.ceil(right_edge), _MIN_IMAGE_WIDTH) + _MARGIN
    content_width = image_width - 2 * _MARGIN
    title_lines = [
        *wrap_text(line, 16, content_width) for line in format_heading(model, tree_index).splitlines()
    ]
    legend_entries = _position_legend(
        build_legend(displayed_model), _MARGIN + 20 * len(title_lines) + 4, content_width
    )
    bottom_edge = _assign_y_positions(node_boxes, node_boxes[0], top=legend_entries[-1].y + 28)
    parent_child_links = [
        (
            parent_box,
            node_boxes[child_index],
            round(1.5 + 16 * node_boxes[child_index].view.node.row_count / displayed_model.root.row_count, 1),
        )
        for parent_box in node_boxes
        for child_index in parent_box.view.children
    ]
    return render_template(
        "tree.svg",
        width=image_width,
        height=bottom_edge - _ROW_GAP + _MARGIN,
        title_lines=title_lines,
        legend=legend_entries,
        boxes=node_boxes,
        links=parent_child_links,
        font_size=_FONT_SIZE,
        line_height=_LINE_HEIGHT,
        padding=_PADDING,
        margin=_MARGIN,
    )


def _assign_x_positions(boxes: list[_NodeBox]) -> None:
    """Set `x` and `width` of `boxes` in place, so that the nodes of each tree depth form a column of equal
    width.
    """
    boxes_by_depth, depths_by_box_index = defaultdict(list), {0: 0}
    for box_index, box in enumerate(boxes):
        boxes_by_depth[depths_by_box_index[box_index]].append(box)
        depths_by_box_index |= dict.fromkeys(box.view.children, depths_by_box_index[box_index] + 1)
    column_left_edge = _MARGIN
    for column_boxes in boxes_by_depth.values():
        column_width = max(box.min_width for box in column_boxes)
        for box in column_boxes:
            box.x, box.width = column_left_edge, column_width
        column_left_edge += column_width + _COLUMN_GAP


def _assign_y_positions(boxes: list[_NodeBox], box: _NodeBox, top: int) -> int:
    """Set `y` in place for `box` and its descendants in `boxes`, from `top` down, centering each parent on its
    children.

    Return the y coordinate at which the next subtree can start.
    """
    child_boxes = [boxes[child] for child in box.view.children]
    bottom_y = top
    for child in child_boxes:
        bottom_y = _assign_y_positions(boxes, child, bottom_y)
    box.y = top
    if child_boxes:
        box.y = max(top, round((child_boxes[0].center_y + child_boxes[-1].center_y - box.height) / 2))
    return max(bottom_y, box.y + box.height + _ROW_GAP)


def _position_legend(
    legend_entries: list[LegendEntry], top_y: int, max_width: int
) -> list[_PositionedLegendEntry]:
    """Return `legend_entries` with pixel coordinates, in lines that start at `top_y` and wrap at `max_width`."""
    positioned_entries, line_width = [], 0
    for color, label in legend_entries:
        entry_width = math.ceil(estimate_text_width(label, _FONT_SIZE)) + 32
        if line_width and line_width + entry_width > max_width:
            top_y, line_width = top_y + _LINE_HEIGHT + 2, 0
        positioned_entries.append(_PositionedLegendEntry(_MARGIN + line_width, top_y, color, label))
        line_width += entry_width
    return positioned_entries
