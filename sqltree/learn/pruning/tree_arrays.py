"""An array view of a tree, for computing a quantity at all nodes at once."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from sqltree.learn.arrays import Floats, Ints, sum_by_group
from sqltree.learn.tree_node import TreeNode


class TreeArrays:
    """A snapshot of a tree's nodes in depth-first order. Every array has the nodes along its last axis.

    `stats` holds the training statistics, with shape (stat_count, node_count). The properties are cached on first
    use, so create a new instance after changing the tree.
    """

    def __init__(self, root: TreeNode) -> None:
        self.root = root
        self.nodes = list(root.iter_nodes())
        self.stats: Floats = np.array([node.stats for node in self.nodes]).T

    @cached_property
    def parent_indices(self) -> Ints:
        """The index of each node's parent. The root, at index 0, is its own parent."""
        parent_index_by_node = {
            child: index for index, node in enumerate(self.nodes) for child in node.children
        }
        return np.array([parent_index_by_node.get(node, 0) for node in self.nodes])

    @cached_property
    def effective_alphas(self) -> Floats:
        """The cost-complexity alpha at which each node's split is pruned: -inf for a leaf, inf if forced."""
        return np.array([_get_effective_alpha(node) for node in self.nodes])

    def stack_stats(self, stats_by_node: dict[TreeNode, Floats]) -> Floats:
        """Return the nodes' vectors from `stats_by_node` as one array of shape (stat_count, node_count)."""
        return np.array([stats_by_node[node] for node in self.nodes]).T

    def map_to_nodes(self, values: Floats) -> dict[TreeNode, float]:
        """Return `values`, of shape (node_count,), as a dictionary keyed by node."""
        return dict(zip(self.nodes, values.tolist(), strict=True))

    def subtract_children(self, stats: Floats) -> Floats:
        """Return each node's `stats` minus the sum of its children's: the statistics of the rows that reach the node
        but no child.
        """
        return stats - sum_by_group(self.parent_indices[1:], stats[:, 1:], len(self.nodes))

    def compute_risk_reduction(self, risks: Floats) -> Floats:
        """Return each node's risk minus its children's, at least 0, and rounded so that equal values tie."""
        return np.asarray(np.maximum(self.subtract_children(risks[None])[0], 0).round(9))

    def sum_over_subtrees(
        self, alphas: Floats, leaf_values: Floats, internal_values: Floats | float = 0.0
    ) -> Floats:
        """Sum a per-node quantity over the tree as it would be pruned at each of the ascending cost-complexity
        `alphas`.

        A node contributes `leaf_values` where it is a leaf of the pruned tree, and `internal_values` where it is
        split. Both have shape (..., node_count); the result has shape (..., len(alphas)).
        """
        # A node is internal below its own effective alpha, and a leaf from there up to its parent's.
        first_leaf_alpha_index = np.searchsorted(alphas, self.effective_alphas)
        first_removed_alpha_index = first_leaf_alpha_index[self.parent_indices]
        first_removed_alpha_index[0] = len(alphas)
        sum_change_by_alpha = np.zeros((len(alphas) + 1, *leaf_values.shape[:-1]))
        sum_change_by_alpha[0] = np.broadcast_to(internal_values, leaf_values.shape).sum(axis=-1)
        np.add.at(sum_change_by_alpha, first_leaf_alpha_index, (leaf_values - internal_values).T)
        np.subtract.at(sum_change_by_alpha, first_removed_alpha_index, leaf_values.T)
        return np.asarray(np.cumsum(sum_change_by_alpha, axis=0)[:-1].T)

    def copy_pruned_tree(self, alpha: float, leaf_values: Floats | None = None) -> TreeNode:
        """Return the root of a copy of the tree, pruned at the cost-complexity `alpha`.

        `leaf_values`, of shape (output_count, node_count), override the nodes' own predictions.
        """
        node_indices = {node: index for index, node in enumerate(self.nodes)}

        def copy_subtree(node: TreeNode) -> TreeNode:
            index = node_indices[node]
            is_split = self.effective_alphas[index] > alpha
            return replace(
                node,
                split=node.split if is_split else None,
                children=[copy_subtree(child) for child in node.children if is_split],
                leaf_value=None if leaf_values is None else leaf_values[:, index],
            )

        return copy_subtree(self.root)

    def count_leaves(self, alphas: Floats) -> Floats:
        """Return the number of leaves in the pruned subtree at each of the ascending `alphas`."""
        return self.sum_over_subtrees(alphas, np.ones(len(self.nodes)))


def _get_effective_alpha(node: TreeNode) -> float:
    if node.is_forced:
        return math.inf
    return (node.effective_alpha or 0.0) if node.children else -math.inf
