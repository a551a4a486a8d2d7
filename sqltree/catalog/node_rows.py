"""Converting a model's nodes to rows of the catalog's `nodes` table."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from sqltree.model.model_data import ModelData, select_tree
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import format_value
from sqltree.model.tree import Node
from sqltree.text.formatting import format_branch, format_conjunction, format_rule

type NodeRow = dict[str, Any]  # values by column name

# PostgreSQL refuses a \u escape in a database whose encoding is SQL_ASCII.
_COMPACT_JSON = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False)


def build_node_rows(model: ModelData) -> list[NodeRow]:
    """Return the rows of the catalog's `nodes` table for `model`: one per tree node, or per rule of a rule set."""
    model_body = model.body
    if isinstance(model_body, RuleSet):
        rule_texts = (format_rule(rule.conditions, None) for rule in model_body.rules)
        return [
            {
                "tree": None,
                "parent": None,
                "depth": 0,
                "test": rule_text,
                "path": rule_text,
                **node_statistics,
            }
            for node_statistics, rule_text in zip(
                _iter_node_statistics(model, model_body.nodes), rule_texts, strict=True
            )
        ]
    if model.has_single_leaf:
        return list(_iter_tree_rows(model, tree_index=None))
    return [
        *_iter_tree_rows(select_tree(model, tree_index), tree_index) for tree_index in range(len(model.trees))
    ]


def _iter_tree_rows(model: ModelData, tree_index: int | None) -> Iterator[NodeRow]:
    """Yield a row of the catalog's `nodes` table for each node of the single tree in `model`.

    `tree_index` is the tree's index in an ensemble, or None. An ensemble's rows have None as their "path" (the
    conditions from the root), which would be many times larger than the model.
    """
    nodes = model.tree.nodes
    ancestry_by_node_id: dict[int, NodeRow] = {0: {"parent": None, "depth": 0, "test": None, "path": None}}
    for node, node_statistics in zip(nodes, _iter_node_statistics(model, nodes), strict=True):
        node_ancestry = ancestry_by_node_id.pop(node.id)
        for branch_index, child_id in enumerate(node.children):
            assert node.split
            branch_condition = format_branch(node.split, branch_index, None)
            path_condition = (
                format_conjunction(filter(None, (node_ancestry["path"], branch_condition)))
                if tree_index is None
                else None
            )
            ancestry_by_node_id[child_id] = {
                "parent": node.id,
                "depth": node_ancestry["depth"] + 1,
                "test": branch_condition,
                "path": path_condition,
            }
        yield {"tree": tree_index, **node_ancestry, **node_statistics}


def _iter_node_statistics(model: ModelData, nodes: Iterable[Node]) -> Iterator[NodeRow]:
    """Yield a dict for each of `nodes`: its id, child count, row count, prediction, target distribution and stop
    reason.
    """
    class_labels = list(map(format_value, model.node_classes))
    for node in nodes:
        prediction = format_value(model.get_prediction(node))
        distribution_tuples = list(zip(class_labels, node.class_counts, node.estimate, strict=False))
        if not distribution_tuples:  # the node predicts a number
            distribution_tuples = [(prediction, node.row_count, 1.0)]
        distribution = [
            {
                "ATTRIBUTE_VALUE": target_value,
                "SUPPORT": row_count,
                "PROBABILITY": probability,
                "VARIANCE": node.variance,
            }
            for target_value, row_count, probability in distribution_tuples
        ]
        yield {
            "node": node.id,
            "children": len(node.children),
            "rows": node.row_count,
            "prediction": prediction,
            "distribution": _COMPACT_JSON.encode(distribution),
            "leaf_because": node.stop_reason.value if node.stop_reason else None,
        }
