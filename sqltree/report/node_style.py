"""The labels, colors and bar of each drawn node, shared by the HTML, SVG, DOT and terminal renderers."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import NamedTuple

from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData, NodeOutput
from sqltree.model.rule_set import RuleSet
from sqltree.model.tree import Node, Tree
from sqltree.text.formatting import (
    format_for_range,
    format_identifier,
    format_label,
    format_model_branch,
    format_model_rule,
    format_percent,
    format_quantity,
)
from sqltree.text.node import choose_displayed_class

# The Okabe-Ito palette, whose colors are distinguishable under the common forms of color blindness.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#000000")
BLUE, ORANGE = PALETTE[:2]
GRAY = "#9aa5b1"

_MAX_CONDITION_LENGTH = 400
_MAX_LABEL_LENGTH = 60


class BarSegment(NamedTuple):
    """A colored part of a node's bar. `start` and `width` are fractions of the bar's length."""

    start: float
    width: float
    color: str


class LegendEntry(NamedTuple):
    """A color, and the text that says what it encodes."""

    color: str
    label: str


@dataclass(frozen=True)
class NodeStyle:
    """How a node's prediction is displayed.

    Attributes:
        prediction: The formatted prediction.
        detail: The observed percentage of the positive or predicted class, or the word "predicted".
        color: The color of the link from the node's parent.
        fill: The background color.
        bar: The class distribution, the mean and its deviation, or the score increment.
        observation: The observed mean and standard deviation of a regression node.
    """

    prediction: str
    detail: str
    color: str
    fill: str
    bar: tuple[BarSegment, ...]
    observation: str = ""

    @property
    def full_detail(self) -> str:
        """The detail and the observation, for a renderer that has one line for both."""
        return ", ".join(filter(None, (self.detail, self.observation)))


@dataclass(frozen=True)
class NodeView:
    """A node prepared for drawing.

    Attributes:
        name: A title such as "Node 3" or "Rule 0".
        condition: The text of the branch or rule that leads to the node, truncated if long.
        children: The indices of the drawn children in the list of views, in which parents come first.
        leaf_count: The number of leaves in the node's subtree, including those that are not drawn.
    """

    node: Node
    name: str
    condition: str
    style: NodeStyle
    children: tuple[int, ...] = ()
    leaf_count: int = 1

    @property
    def row_count_text(self) -> str:
        return format_quantity(round(self.node.row_count, 1) or self.node.row_count, "row", "rows")

    @property
    def truncation_text(self) -> str:
        """A label such as "+12 leaves" if the node's children are not drawn, and otherwise ""."""
        is_truncated = self.node.children and not self.children
        return f"+{format_quantity(self.leaf_count, 'leaf', 'leaves')}" if is_truncated else ""


def assign_class_colors(model: ModelData) -> list[str]:
    """Return a color for each class. If the classes outnumber the palette, the rarest all get gray."""
    class_counts = model.root.class_counts
    colored_class_indices = list(range(len(class_counts)))
    if len(class_counts) > len(PALETTE):
        colored_class_indices = sorted(
            sorted(colored_class_indices, key=lambda class_index: -class_counts[class_index])[
                : len(PALETTE) - 1
            ]
        )
    colors_by_class_index = dict(zip(colored_class_indices, PALETTE, strict=False))
    return [colors_by_class_index.get(class_index, GRAY) for class_index in range(len(class_counts))]


def tint_color(color: str, strength: float) -> str:
    """Mix the "#rrggbb" `color` with white. A `strength` of 0 gives white, and 1 gives `color`."""
    rgb_channels = bytes.fromhex(color[1:])
    return "#" + bytes(round(255 - strength * (255 - channel)) for channel in rgb_channels).hex()


def build_legend(model: ModelData) -> list[LegendEntry]:
    """Return the legend for the node colors of a single tree or a rule set."""
    if model.node_output is NodeOutput.SCORE_INCREMENT:
        return [LegendEntry(ORANGE, "lowers"), LegendEntry(BLUE, "raises")]
    if model.node_output is NodeOutput.MEAN:
        return [
            LegendEntry(BLUE, "observed mean"),
            LegendEntry(tint_color(BLUE, 0.5), "one standard deviation each way"),
        ]
    legend_entries = [
        LegendEntry(color, _truncate_text(format_label(label), _MAX_LABEL_LENGTH))
        for color, label in zip(assign_class_colors(model), model.target.classes, strict=True)
        if color != GRAY
    ]
    if gray_class_count := len(model.target.classes) - len(legend_entries):
        legend_entries.append(LegendEntry(GRAY, f"{gray_class_count} other classes"))
    return legend_entries


def build_node_views(model: ModelData, max_depth: int | None = None) -> list[NodeView]:
    """Return the text, colors and bar to draw for each node of a single tree down to `max_depth`, parents first.

    A rule set is drawn as a root with one child for each rule.
    """
    if max_depth is not None and not (isinstance(max_depth, Integral) and max_depth >= 0):
        raise SqltreeError(f"max_depth must be a whole number of at least 0, not {max_depth!r}.")
    get_style: Callable[[Node], NodeStyle]
    if model.node_output is NodeOutput.PROBABILITIES:
        get_style = partial(_build_class_style, model, assign_class_colors(model))
    elif model.node_output is NodeOutput.MEAN:
        get_style = partial(_build_mean_style, model.exposure_name, _ValueRange.from_tree(model.tree))
    else:
        get_style = partial(_build_increment_style, _ValueRange.from_tree(model.tree))
    if isinstance(model.body, RuleSet):
        return _build_rule_views(model, model.body, get_style)
    return _build_tree_views(model, max_depth, get_style)


def _build_rule_views(
    model: ModelData, rule_set: RuleSet, get_style: Callable[[Node], NodeStyle]
) -> list[NodeView]:
    root, rule_count = rule_set.root, len(rule_set.rules)
    child_view_indices = tuple(range(1, rule_count + 1))
    node_views = [NodeView(root, "All rows", "all rows", get_style(root), child_view_indices, rule_count)]
    for rule in rule_set.rules:
        rule_title = f"Rule {rule.node.id}"
        condition_text = _truncate_text(
            f"{rule_title}: {format_model_rule(model, rule)}", _MAX_CONDITION_LENGTH
        )
        node_views.append(NodeView(rule.node, rule_title, condition_text, get_style(rule.node)))
    return node_views


def _build_tree_views(
    model: ModelData, max_depth: int | None, get_style: Callable[[Node], NodeStyle]
) -> list[NodeView]:
    tree = model.tree
    drawn_nodes = [node for node in tree.nodes if max_depth is None or tree.depths[node.id] <= max_depth]
    view_indices = {node.id: view_index for view_index, node in enumerate(drawn_nodes)}
    leaf_counts: dict[int, int] = {}
    for node in reversed(tree.nodes):
        leaf_counts[node.id] = sum(leaf_counts[child_id] for child_id in node.children) or 1
    condition_texts = {0: "all rows"}
    for node in drawn_nodes:
        if node.split:
            condition_texts |= {
                child_id: format_model_branch(model, node.split, branch_index)
                for branch_index, child_id in enumerate(node.children)
            }
    return [
        NodeView(
            node,
            name=f"Node {node.id}",
            condition=_truncate_text(condition_texts[node.id], _MAX_CONDITION_LENGTH),
            style=get_style(node),
            children=tuple(view_indices[child_id] for child_id in node.children if child_id in view_indices),
            leaf_count=leaf_counts[node.id],
        )
        for node in drawn_nodes
    ]


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _make_bar_segment(start_fraction: float, width_fraction: float, color: str) -> BarSegment:
    return BarSegment(round(start_fraction, 3), round(width_fraction, 3), color)


def _build_class_style(model: ModelData, class_colors: list[str], node: Node) -> NodeStyle:
    """Return the style of a classification node, whose bar stacks the observed class proportions."""
    target = model.target
    class_proportions, predicted_class_index = node.observed_estimate, target.choose_class(node.estimate)
    widths_by_color: dict[str, float] = defaultdict(float)  # the gray classes share the last segment
    for color, proportion in sorted(
        zip(class_colors, class_proportions, strict=True),
        key=lambda color_and_proportion: color_and_proportion[0] == GRAY,
    ):
        widths_by_color[color] += proportion
    bar_segments, start_fraction = [], 0.0
    for color, width_fraction in widths_by_color.items():
        bar_segments.append(_make_bar_segment(start_fraction, width_fraction, color))
        start_fraction += width_fraction
    displayed_class_index = choose_displayed_class(model, node)
    percentage_text = format_percent(class_proportions[displayed_class_index])
    if model.label is not None or not target.decisions_are_classes:
        percentage_text = (
            f"{_truncate_text(format_label(target.classes[displayed_class_index]), _MAX_LABEL_LENGTH)} "
            f"{percentage_text}"
        )
    return NodeStyle(
        prediction=_truncate_text(format_label(model.get_prediction(node)), _MAX_LABEL_LENGTH),
        detail=percentage_text if node.row_count else "",
        color=class_colors[predicted_class_index],
        fill=tint_color(
            class_colors[predicted_class_index], 0.04 + 0.16 * class_proportions[predicted_class_index] ** 2
        ),
        bar=tuple(bar_segment for bar_segment in bar_segments if bar_segment.width),
    )


@dataclass(frozen=True)
class _ValueRange:
    """The range of the predictions at a regression tree's nodes, so that all nodes' bars are drawn on one scale.

    `band_low` and `band_high` are the extremes of each observed mean minus or plus the node's standard deviation.
    """

    minimum: float
    maximum: float
    band_low: float
    band_high: float

    @classmethod
    def from_tree(cls, tree: Tree) -> _ValueRange:
        return cls(
            minimum=min(node.value for node in tree.nodes),
            maximum=max(node.value for node in tree.nodes),
            band_low=min(node.observed_mean - (node.standard_deviation or 0) for node in tree.nodes),
            band_high=max(node.observed_mean + (node.standard_deviation or 0) for node in tree.nodes),
        )

    @property
    def width(self) -> float:
        """The span of the node predictions. If that is 0, their absolute value or 1, so that it is a safe divisor."""
        return self.maximum - self.minimum or abs(self.maximum) or 1.0


def _build_mean_style(exposure_name: str | None, value_range: _ValueRange, node: Node) -> NodeStyle:
    """Return the style of a regression node, whose bar marks the observed mean and one standard deviation each way."""
    mean, standard_deviation = node.observed_mean, node.standard_deviation or 0
    scale_min, scale_max = value_range.band_low, value_range.band_high
    center_fraction, half_width = (
        ((mean - scale_min) / (scale_max - scale_min), standard_deviation / (scale_max - scale_min))
        if scale_max > scale_min
        else (0.5, 0)
    )
    deviation_band = _make_bar_segment(center_fraction - half_width, 2 * half_width, tint_color(BLUE, 0.5))
    mean_marker = _make_bar_segment(center_fraction * 0.975, 0.025, BLUE)
    mean_text, deviation_text = (
        format_for_range(number, value_range.width) for number in (mean, standard_deviation)
    )
    return NodeStyle(
        prediction=format_for_range(node.value, value_range.width),
        detail=f"predicted per {format_identifier(exposure_name)}" if exposure_name else "predicted",
        observation=f"mean {mean_text} ± {deviation_text}" if node.row_count else "",
        color=BLUE,
        fill=tint_color(BLUE, 0.02 + 0.28 * (node.value - value_range.minimum) / value_range.width),
        bar=(deviation_band, mean_marker),
    )


def _build_increment_style(value_range: _ValueRange, node: Node) -> NodeStyle:
    """Return the style of a boosted tree's node, whose bar extends from the center: right for a positive value, left
    for a negative.
    """
    relative_magnitude = abs(node.value) / (max(-value_range.minimum, value_range.maximum) or 1.0)
    sign_prefix, color, bar_start_fraction = (
        ("+", BLUE, 0.5) if node.value >= 0 else ("", ORANGE, 0.5 - relative_magnitude / 2)
    )
    return NodeStyle(
        prediction=sign_prefix + format_for_range(node.value, value_range.width),
        detail="",
        color=color,
        fill=tint_color(color, 0.3 * relative_magnitude),
        bar=(_make_bar_segment(bar_start_fraction, relative_magnitude / 2, color),),
    )
