"""The JSON from which the report's script draws the trees. All displayed numbers are formatted here."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData, NodeOutput
from sqltree.model.rule_set import RuleSet
from sqltree.model.tree import Node, Tree
from sqltree.report.html.node_sql import build_branch_sql
from sqltree.report.node_style import NodeView, assign_class_colors, build_node_views
from sqltree.sql.dialects import Dialect
from sqltree.text.formatting import (
    format_count,
    format_label,
    format_model_branch,
    format_model_rule,
    format_percent,
)
from sqltree.text.model import format_tree_title
from sqltree.text.node import (
    build_candidate_rows,
    build_surrogate_rows,
    format_expected_payoffs,
    format_impurity,
    format_node_cells,
    format_rule_coverage,
    format_stop_reason,
    iter_split_notes,
)
from sqltree.text.split_choice import format_choice_reason, has_chosen_candidate, list_ruled_out_features
from sqltree.text.tree_selection import select_displayed_tree

_MAX_DEFAULT_TREES = 50
_MAX_ENSEMBLE_NODES = 5000
_MAX_CANDIDATES = 8
_MAX_TABLE_CLASSES = 12

JsonObject = dict[str, Any]


def build_tree_data(model: ModelData, tree_indices: Sequence[int], dialect: Dialect) -> list[JsonObject]:
    """Return an object with the keys "title" and "nodes" for each tree to draw.

    A single tree or rule set is complete. An ensemble gives the trees at `tree_indices`, by default its first
    ones, truncated in depth so that together they have at most `_MAX_ENSEMBLE_NODES` nodes.
    """
    if not isinstance(model.body, Ensemble):
        displayed_model = select_displayed_tree(model, tree_indices[0] if tree_indices else None)
        return [{"title": "", "nodes": _serialize_nodes(displayed_model, None, dialect)}]
    # Reserve 7 nodes for each branch of the root, which has one branch per group in a model trained with `by`.
    max_tree_count = _MAX_ENSEMBLE_NODES // (1 + 7 * max(len(tree.root.children) for tree in model.trees))
    default_indices = range(min(len(model.trees), _MAX_DEFAULT_TREES, max_tree_count or 1))
    drawn_tree_indices = list(dict.fromkeys(tree_indices or default_indices))
    trees = []
    for tree_index in drawn_tree_indices:
        displayed_model = select_displayed_tree(model, tree_index)
        max_depth = _find_max_depth(displayed_model.tree, _MAX_ENSEMBLE_NODES // len(drawn_tree_indices))
        nodes = _serialize_nodes(displayed_model, max_depth, dialect)
        trees.append({"title": format_tree_title(model, tree_index), "nodes": nodes})
    return trees


def _find_max_depth(tree: Tree, max_nodes: int) -> int:
    """Return the greatest depth down to which `tree` has at most `max_nodes` nodes, and at least 0."""
    cumulative_counts = accumulate(count for _, count in sorted(Counter(tree.depths).items()))
    return max(sum(count <= max_nodes for count in cumulative_counts) - 1, 0)


def _serialize_nodes(model: ModelData, max_depth: int | None, dialect: Dialect) -> list[JsonObject]:
    root, *descendants = build_node_views(model, max_depth)
    return [
        _serialize_node(model, root),
        *(_serialize_node(model, view) | _serialize_branch(model, view, dialect) for view in descendants),
    ]


def _serialize_node(model: ModelData, view: NodeView) -> JsonObject:
    """Return the JSON object from which the report draws a node's box and fills its details panel."""
    node, style = view.node, view.style
    properties = {
        "name": view.name,
        "condition": view.condition,
        "prediction": style.prediction,
        "id": node.id,
        "detail": style.detail,
        "observation": style.observation,
        "color": style.color,
        "fill": style.fill,
        "bar": style.bar,
        "rows": view.row_count_text,
        "share": round(node.row_count / model.root.row_count, 4),
        "children": view.children,
        "leafCount": view.leaf_count,
        "truncation": view.truncation_text,
        "statistics": _list_statistics(model, node),
        "tables": _build_tables(model, node),
        "notes": _list_notes(model, view),
    }
    if node.class_counts:
        properties["rates"] = {
            class_index: (float(f"{rate:.4g}"), format_percent(rate))
            for class_index, rate in enumerate(node.observed_estimate)
            if rate
        }
    return properties


def _serialize_branch(model: ModelData, view: NodeView, dialect: Dialect) -> JsonObject:
    """Return the JSON properties that select a node's rows: its branch's SQL, or its rule's index.

    "fullCondition" is added if the condition shown in the node's box is truncated.
    """
    body, node = model.body, view.node
    properties: JsonObject = {}
    if isinstance(body, RuleSet):
        properties["ruleIndex"] = node.id
        condition = format_model_rule(model, body.rules[node.id], max_values=None)
    else:
        properties |= build_branch_sql(model.tree, node, dialect)
        split, branch = model.tree.get_path(node)[-1]
        condition = format_model_branch(model, split, branch, max_values=None)
    if condition != view.condition:
        properties["fullCondition"] = condition
    return properties


def _list_statistics(model: ModelData, node: Node) -> list[tuple[str, str]]:
    """Return the (name, formatted value) pairs at the top of the node's details panel."""
    cells = format_node_cells(model, node)
    statistics = [
        ("Rows", cells["rows"]),
        ("Of all rows", format_percent(node.row_count / model.root.row_count)),
    ]
    if model.node_output is NodeOutput.SCORE_INCREMENT:
        return [*statistics, ("Step", cells["step"])]
    statistics.append(("Predicts", cells["predicts"]))
    if model.node_output is NodeOutput.MEAN:
        statistics += [("Observed mean", cells["observed"]), ("Std dev", cells["std dev"])]
    return statistics


def _build_tables(model: ModelData, node: Node) -> list[JsonObject]:
    """Return the tables of the node's details panel: its classes, candidate splits, ruled-out features and surrogates."""
    tables = [_build_class_table(model, node)] if node.class_counts else []
    if node.candidates:
        tables.append(
            {
                "title": "Competing splits" if node.split else "Splits considered",
                "rows": build_candidate_rows(node, omits_log_p=True)[: _MAX_CANDIDATES + 1],
                "isStacked": True,
                "isFirstChosen": has_chosen_candidate(node),
                "caption": format_choice_reason(model, node),
            }
        )
    if node.ruled_out:
        tables.append(
            {"title": "Ruled out", "rows": [[], *([line] for line in list_ruled_out_features(node))]}
        )
    if node.split and node.split.surrogates:
        tables.append({"title": "Surrogates", "rows": build_surrogate_rows(node, node.split)})
    return tables


def _build_class_table(model: ModelData, node: Node) -> JsonObject:
    """Return the table of the node's most frequent classes, in descending order of frequency."""
    classes, rates, colors = model.target.classes, node.observed_estimate, assign_class_colors(model)
    ranked_indices = sorted(range(len(classes)), key=lambda class_index: -rates[class_index])
    listed_class_indices = [
        class_index for class_index in ranked_indices if rates[class_index] or len(classes) == 2
    ][:_MAX_TABLE_CLASSES]
    rows = [["class", "rows", "observed", "probability"]]
    for class_index in listed_class_indices:
        percentages = map(format_percent, (rates[class_index], node.estimate[class_index]))
        rows.append(
            [format_label(classes[class_index]), format_count(node.class_counts[class_index]), *percentages]
        )
    return {
        "title": "Classes" if len(listed_class_indices) < _MAX_TABLE_CLASSES else "Commonest classes",
        "rows": rows if node.has_adjusted_estimate else [row[:3] for row in rows],
        "colors": [colors[class_index] for class_index in listed_class_indices],
    }


def _list_notes(model: ModelData, view: NodeView) -> list[str]:
    """Return the sentences at the bottom of the node's details panel."""
    body, node, notes = model.body, view.node, []
    if model.node_output is NodeOutput.PROBABILITIES:
        if model.target.payoff:
            notes.append(f"{format_expected_payoffs(model, node)}.")
        notes.append(f"Impurity: {format_impurity(model, node)}.")
    if isinstance(body, RuleSet):
        if not view.children:  # the root has children, and is not a rule
            notes.append(format_rule_coverage(body.rules[node.id]))
    elif node.split:
        notes += iter_split_notes(node, node.split)
    elif node.stop_reason:
        notes.append(f"{format_stop_reason(node.stop_reason)}.")
    if view.truncation_text:
        notes.append("The tree goes on below. A report that asks for this tree alone shows more of it.")
    return notes
