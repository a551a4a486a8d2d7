"""Pruning methods that replace a subtree by a leaf wherever the leaf's error is no higher."""

import numpy as np

from sqltree.learn.arrays import Floats
from sqltree.learn.objectives import Objective
from sqltree.learn.pruning.tree_arrays import TreeArrays
from sqltree.learn.tree_node import TreeNode
from sqltree.model.tree import StopReason


def collapse_subtrees(root: TreeNode, objective: Objective) -> None:
    """Replace by a leaf, from the root down, every subtree that does not lower the training risk (C4.5)."""
    tree = TreeArrays(root)
    leaf_risk = tree.map_to_nodes(objective.compute_risk(tree.stats))
    subtree_risk = dict(leaf_risk)
    for node in reversed(tree.nodes):
        if node.children:
            subtree_risk[node] = sum(subtree_risk[child] for child in node.children)
    for node in root.iter_nodes():
        if node.children and subtree_risk[node] >= leaf_risk[node] - 1e-3:
            node.make_leaf(StopReason.COLLAPSED)


def prune_by_reduced_error(
    root: TreeNode, validation_stats: dict[TreeNode, Floats], objective: Objective
) -> None:
    """Keep a subtree only if its validation loss is lower than a leaf's (reduced-error pruning, Quinlan 1987).

    `validation_stats` has the statistics of the held-out rows that reach each node.
    """
    tree = TreeArrays(root)
    leaf_values, reaching_stats = objective.compute_leaf_value(tree.stats), tree.stack_stats(validation_stats)
    _prune_bottom_up(
        tree,
        objective.compute_validation_loss(leaf_values, reaching_stats),
        objective.compute_validation_loss(leaf_values, tree.subtract_children(reaching_stats)),
    )


def prune_by_minimum_error(
    root: TreeNode, objective: Objective, m: float | None, observation_weight: float = 1.0
) -> None:
    """Keep a subtree only if its expected error is lower than a leaf's (minimum-error pruning; classification only).

    Class probabilities use Laplace's estimate if `m` is None (Niblett and Bratko 1986). Otherwise they use the
    m-estimate, which adds `m` pseudo-counts in the root's class proportions (Cestnik and Bratko 1991).
    `observation_weight` is the row weight that counts as one sample, and so as one pseudo-count.
    """
    tree, cost_matrix = TreeArrays(root), objective.cost_matrix
    pseudo_counts = np.ones(len(root.stats)) if m is None else m * objective.compute_leaf_value(root.stats)
    smoothed_counts = tree.stats.T * cost_matrix.prior_weights + pseudo_counts * observation_weight
    error_rate = (smoothed_counts / smoothed_counts.sum(axis=1, keepdims=True) @ cost_matrix.loss).min(axis=1)
    reaching_weight = cost_matrix.prior_weights @ tree.stats
    stopping_weight = cost_matrix.prior_weights @ tree.subtract_children(tree.stats)
    _prune_bottom_up(tree, error_rate * reaching_weight, error_rate * stopping_weight)


def _prune_bottom_up(tree: TreeArrays, leaf_errors: Floats, internal_errors: Floats) -> None:
    """Make a leaf of every node whose pruned subtree does not have a lower error than the node itself.

    `leaf_errors` is each node's error on all its rows, and `internal_errors` on the rows that no child takes.
    Both have shape (node_count,).
    """
    best_error, internal_error = tree.map_to_nodes(leaf_errors), tree.map_to_nodes(internal_errors)
    for node in reversed(tree.nodes):
        if node.children:
            subtree_error = internal_error[node] + sum(best_error[child] for child in node.children)
            if subtree_error < best_error[node] * (1 - 1e-9):
                best_error[node] = subtree_error
            else:
                node.make_leaf(StopReason.PRUNED)
