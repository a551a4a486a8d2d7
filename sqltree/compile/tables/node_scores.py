"""The amounts that a model's nodes add to a row's raw scores."""

import numpy as np
from numpy.typing import NDArray

from sqltree.compile.tables.caching import cache_per_object
from sqltree.compile.tables.exit_table import NO_MINIMUM, ExitTable
from sqltree.compile.tables.routing import RoutingTable
from sqltree.model.ensemble import Ensemble, Link
from sqltree.model.model_data import ModelData

LEAF_COLUMN = "leaf"


def list_score_names(model: ModelData) -> list[str]:
    """Return a column name for each raw score: one for each class, or a single one."""
    body = model.body
    score_count = len(body.initial_scores if isinstance(body, Ensemble) else body.root.estimate)
    return [f"score_{index}" for index in range(score_count)]


def list_summed_scores(model: ModelData) -> dict[int, str]:
    """Return the names of the raw scores that are summed over nodes, by index.

    That is all of them, unless they are an ensemble's two probabilities: the first is then 1 minus the second.
    """
    score_names = dict(enumerate(list_score_names(model)))
    if isinstance(model.body, Ensemble) and model.body.link is Link.IDENTITY and len(score_names) == 2:
        del score_names[0]
    return score_names


@cache_per_object
def get_score_table(model: ModelData, routing: RoutingTable) -> ExitTable:
    """Return the columns that give a row's `list_summed_scores` and, unless `model` is an ensemble, its leaf."""
    node_scores, leaf_ids = compute_node_scores(model), routing.exit_nodes.copy()
    leaf_ids[routing.fallback_exits] = NO_MINIMUM
    if isinstance(model.body, Ensemble):
        node_scores[: len(model.trees[0].nodes)] += model.body.initial_scores
    exit_scores = routing.compute_exit_values(node_scores)
    return ExitTable(
        {name: exit_scores[:, index] for index, name in list_summed_scores(model).items()},
        {LEAF_COLUMN: leaf_ids} if model.has_single_leaf else {},
    )


def compute_node_scores(model: ModelData) -> NDArray[np.float64]:
    """Return an array of shape (node count, score count): each node's term in an ensemble, and otherwise its estimate."""
    body = model.body
    if not isinstance(body, Ensemble):
        return np.array([node.estimate for node in body.nodes], dtype=np.float64)
    score_terms = [
        body.compute_score_terms(tree_index, node, model.target)
        for tree_index, tree in enumerate(body.trees)
        for node in tree.nodes
    ]
    return np.array(score_terms, dtype=np.float64).reshape(-1, len(body.initial_scores))
