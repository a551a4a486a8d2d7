"""The option `max_leaves`: best-first growth, and the best subtree of a given size."""

import heapq
import math

import numpy as np

from sqltree.learn.arrays import Floats
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.pruning.cost_complexity import compute_pruning_gains
from sqltree.learn.pruning.tree_arrays import TreeArrays
from sqltree.learn.tree_node import TreeNode
from sqltree.model.tree import StopReason

# A tree that `prune_to_max_leaves` will cut back is grown larger, since a weak split can lead to strong ones.
_GROWN_SPLITS_PER_KEPT_LEAF = 8
_MIN_GROWN_SPLITS = 255


def limit_growth(root: TreeNode, parameters: TrainingParameters) -> None:
    """Remove in place the splits under `root` that best-first growth would not reach with `parameters.max_leaves`.

    Starting from the root, it keeps the split with the highest adjusted gain among those whose parent was kept. A
    split that loses to the nodes grown so far would also lose to deeper ones, so calling this after each level gives
    the tree of LightGBM's leaf-wise growth, with one scan a level instead of one a leaf.
    """
    if not parameters.max_leaves:
        return
    max_split_count = parameters.max_leaves - 1
    if not parameters.samples_rows_per_tree:
        max_split_count = max(_GROWN_SPLITS_PER_KEPT_LEAF * parameters.max_leaves, _MIN_GROWN_SPLITS)
    nodes = list(root.iter_nodes())
    sort_keys = {
        node: (-math.inf if node.is_forced else -node.adjusted_gain, node_index)
        for node_index, node in enumerate(nodes)
    }
    candidates = [sort_keys[root]] if root.split else []
    for _ in range(max_split_count):
        if not candidates:
            break
        _, node_index = heapq.heappop(candidates)
        for child in nodes[node_index].children:
            if child.split:
                heapq.heappush(candidates, sort_keys[child])
    for _, node_index in candidates:
        for node in list(nodes[node_index].iter_nodes()):
            node.make_leaf(StopReason.MAX_LEAVES)


def prune_to_max_leaves(root: TreeNode, objective: Objective, max_leaves: int | None) -> None:
    """If the tree at `root` has more than `max_leaves` leaves, prune it in place to the subtree of at most that size
    with the highest total gain (Bohanec and Bratko 1994). Forced splits are kept, even beyond the limit.
    """
    if not max_leaves or root.count_leaves() <= max_leaves:
        return
    tree = TreeArrays(root)
    gain_by_node = tree.map_to_nodes(compute_pruning_gains(tree, objective))
    gain_tolerance = float(objective.compute_gain_tolerance(root.stats))
    forced_leaf_count = 1 + sum(len(node.children) - 1 for node in tree.nodes if node.is_forced)
    max_leaves = max(max_leaves, forced_leaf_count)

    # Item k of each array is the highest total gain with exactly k leaves, or -inf. A node's i-th prefix array covers
    # its split and its first i children.
    best_gains: dict[TreeNode, Floats] = {}
    prefix_gains: dict[TreeNode, list[Floats]] = {}
    for node in reversed(tree.nodes):
        prefix_gains[node] = prefixes = [np.array([gain_by_node[node]])]
        for child in node.children:
            prefixes.append(_convolve_max_plus(prefixes[-1], best_gains[child])[: max_leaves + 1])
        best_gains[node] = prefixes[-1].copy() if node.children else np.full(2, -np.inf)
        if not node.is_forced:
            best_gains[node][1] = 0.0

    def find_first_best(gains: Floats) -> int:
        return int(np.argmax(gains >= gains.max() - gain_tolerance))

    stack = [(root, find_first_best(best_gains[root]))]
    while stack:
        node, leaf_count = stack.pop()
        if node.children and leaf_count == 1:
            node.make_leaf(StopReason.MAX_LEAVES)
        for child, prefix in reversed(list(zip(node.children, prefix_gains[node], strict=False))):
            counts = np.arange(
                max(leaf_count + 1 - len(prefix), 0), min(leaf_count + 1, len(best_gains[child]))
            )
            child_leaf_count = counts[
                find_first_best(best_gains[child][counts] + prefix[leaf_count - counts])
            ]
            stack.append((child, int(child_leaf_count)))
            leaf_count -= int(child_leaf_count)


def _convolve_max_plus(first: Floats, second: Floats) -> Floats:
    """Return the array whose item k is the maximum of `first[i] + second[k - i]`."""
    shorter, longer = sorted((first, second), key=len)
    result = np.full(len(first) + len(second) - 1, -np.inf)
    for offset, value in enumerate(shorter.tolist()):
        window = result[offset : offset + len(longer)]
        np.maximum(window, longer + value, out=window)
    return result
