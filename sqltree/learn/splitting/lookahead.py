"""Lookahead splits: zero-gain splits of an exactly balanced node, as in XOR, that expose an interaction below.

A lookahead split is provisional. After growth it is removed unless its subtrees differ.
"""

from collections.abc import Sequence

import numpy as np

from sqltree.learn.arrays import Ints
from sqltree.learn.objectives import Objective
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.monotonic import get_monotonic_directions
from sqltree.learn.tree_node import NO_FEATURE, BinSplit, TreeNode
from sqltree.model.tree import StopReason

# Consecutive lookahead splits stop once they have this many leaves, which suffices for the parity of 12 bits.
_MAX_LOOKAHEAD_LEAF_COUNT = 2048


def select_lookahead_features(context: SplitContext) -> Ints:
    """Return, for each node, the feature to split on despite zero gain, to expose an interaction such as XOR; or
    NO_FEATURE.

    A node gets one if at least two features can split it and every gain is zero. The feature with the fewest
    non-empty bins is chosen, since it becomes constant in the fewest levels. `context.gain` must be unpenalized.
    """
    parameters, node_count = context.parameters, len(context.nodes)
    if parameters.prune not in ("none", "auto") or parameters.min_gain or parameters.in_column_order:
        return np.full(node_count, NO_FEATURE)
    gain, gain_tolerance = context.gain.reshape(node_count, -1), context.gain_tolerance[:, None]
    has_no_gain = (gain <= gain_tolerance).all(axis=1)
    if not has_no_gain.any():
        return np.full(node_count, NO_FEATURE)
    is_zero_gain_candidate = np.abs(gain) <= gain_tolerance
    allows_lookahead = (is_zero_gain_candidate.sum(axis=1) >= 2) & has_no_gain
    for node_index in np.flatnonzero(allows_lookahead).tolist():
        node = context.nodes[node_index]
        allows_lookahead[node_index] = (
            node.depth + 2 <= parameters.max_depth
            and node.lookahead_width < _MAX_LOOKAHEAD_LEAF_COUNT
            and not node.forced_split
        )
    if parameters.monotone:  # a split on a constrained feature would confine both subtrees to one side
        is_zero_gain_candidate &= np.equal(get_monotonic_directions(parameters, context.bin_mappers), 0)
    bin_counts = np.where(is_zero_gain_candidate, context.segment_sizes.reshape(node_count, -1), np.inf)
    return np.where(
        allows_lookahead & is_zero_gain_candidate.any(axis=1), bin_counts.argmin(axis=1), NO_FEATURE
    )


def remove_redundant_splits(lookahead_nodes: Sequence[TreeNode], objective: Objective) -> None:
    """Remove in place each zero-gain split of `lookahead_nodes` that has no split below it, or whose subtrees are
    equivalent.

    In `lookahead_nodes`, a node must come after its ancestors.
    """
    for node in reversed(lookahead_nodes):
        if not any(child.split for child in node.children):
            node.make_leaf(StopReason.NO_GAIN)
        elif all(_are_equivalent(node.children[0], child, objective) for child in node.children[1:]):
            _merge_subtrees(node, objective)


def _are_equivalent(first_root: TreeNode, second_root: TreeNode, objective: Objective) -> bool:
    """Return whether two subtrees have the same splits, and the same statistics per unit of weight."""
    # The traversals end together, because equal splits have equal numbers of children.
    return all(
        _build_routing_key(first_node) == _build_routing_key(second_node)
        and np.allclose(
            first_node.stats * objective.compute_node_weight(second_node.stats),
            second_node.stats * objective.compute_node_weight(first_node.stats),
            rtol=1e-9,
            atol=0,
        )
        for first_node, second_node in zip(first_root.iter_nodes(), second_root.iter_nodes(), strict=True)
    )


def _build_routing_key(node: TreeNode) -> list[object]:
    """Return a value that is equal for two nodes if they send every row to the same branch."""
    if not node.split:
        return []
    splits: list[BinSplit] = [node.split, *(surrogate.split for surrogate in node.surrogates)]
    split_keys = [
        (
            split.feature_index,
            split.listed_bins.tolist(),
            split.listed_branches.tolist(),
            split.range_branches,
            split.range_ends,
        )
        for split in splits
    ]
    return [node.missing_destination, node.unseen_destination, *split_keys]


def _merge_subtrees(node: TreeNode, objective: Objective) -> None:
    """Replace the split of `node` by its first child's subtree, which takes the rows of all its children."""
    first_child = node.children[0]
    child_weights = [objective.compute_node_weight(child.stats) for child in node.children]
    if not np.isclose(sum(child_weights), objective.compute_node_weight(node.stats), rtol=1e-9, atol=0):
        return  # some rows stop at `node`, and the merged subtree would not count them
    for kept_node, *merged_nodes in zip(*(child.iter_nodes() for child in node.children), strict=True):
        added_gain = sum(merged_node.improvement for merged_node in merged_nodes)
        kept_node.stats = kept_node.stats + sum(merged_node.stats for merged_node in merged_nodes)
        kept_node.improvement += added_gain
        kept_node.adjusted_gain += added_gain
        kept_node.depth -= 1
    node.split = first_child.split
    node.children = first_child.children
    node.surrogates = first_child.surrogates
    node.missing_destination = first_child.missing_destination
    node.unseen_destination = first_child.unseen_destination
    node.candidates = first_child.candidates
    node.ruled_out = first_child.ruled_out
    node.improvement, node.adjusted_gain = first_child.improvement, first_child.adjusted_gain
