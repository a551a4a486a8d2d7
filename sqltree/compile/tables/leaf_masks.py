"""Leaf masks: for each feature, bin and tree, a bit for each leaf whose path allows that bin.

The AND of a row's masks over all features leaves one bit in each tree (Lucchese and others, 2015).
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sqltree.compile.tables.caching import cache_per_object
from sqltree.compile.tables.routing import RoutingTable
from sqltree.compile.tables.storage import ModelTable

_WORD_BITS = 64
# Planning time grows with the columns of a query, and each further group of trees repeats its joins.
_MAX_GROUP_TREES = 34


@dataclass(frozen=True)
class MaskLayout:
    """The arrangement of trees in `group_count` groups of `word_count` words, in which each tree has `tree_bits` bits."""

    tree_bits: int
    word_count: int
    group_count: int

    @property
    def trees_per_word(self) -> int:
        return _WORD_BITS // self.tree_bits

    @property
    def trees_per_group(self) -> int:
        return self.word_count * self.trees_per_word


@cache_per_object
def find_mask_layout(routing: RoutingTable) -> MaskLayout | None:
    """Return the layout of the masks of `routing`. Return None if a tree has too many leaves for a word, or if a leaf's
    path is not one conjunction, because of a surrogate or a fork.
    """
    tree_bits = int(np.diff(routing.tree_exit_offsets).max())
    if (
        tree_bits > _WORD_BITS
        or len(routing.exit_nodes) != len(routing.term_exits)
        or len(routing.fork_exits)
    ):
        return None
    _, edge_targets = np.unique(np.stack([routing.route_states, routing.route_targets]), axis=1)
    if len(np.unique(edge_targets)) < len(edge_targets):
        return None
    trees_per_word, tree_count = _WORD_BITS // tree_bits, len(routing.roots)
    group_count = math.ceil(tree_count / _MAX_GROUP_TREES)
    return MaskLayout(tree_bits, math.ceil(tree_count / group_count / trees_per_word), group_count)


class LeafMasks:
    """The mask tables of a routing table.

    Attributes:
        masks: One table for each feature. The row `mask_key = bin * group_count + group` has the words `mask_<i>`.
        groups: For each `tree_group`, the column `first_exit_<j>` has the exit of the lowest bit of its tree `j`. For a
            tree that only fills the last group, that is the number of exits.
    """

    def __init__(self, routing: RoutingTable, layout: MaskLayout) -> None:
        tree_count, group_count = len(routing.roots), layout.group_count
        padding = (0, group_count * layout.trees_per_group - tree_count)
        exit_counts = np.diff(routing.tree_exit_offsets)
        all_leaves = ~np.uint64(0) >> (_WORD_BITS - np.pad(exit_counts, padding, constant_values=1)).astype(
            np.uint64
        )
        route_masks = _compute_route_masks(routing)
        route_trees = np.searchsorted(routing.tree_state_offsets, routing.route_states, side="right") - 1
        route_features = routing.state_features[routing.route_states]
        shifts = np.arange(layout.trees_per_word, dtype=np.uint64) * np.uint64(layout.tree_bits)
        self.masks = []
        for feature_index, bins in enumerate(routing.feature_bins):
            routes = np.flatnonzero(route_features == feature_index)
            # A state's routes cover its bins in order, so repeating each for its bins gives one row for each state.
            routes = routes.repeat(routing.route_high_bins[routes] - routing.route_low_bins[routes] + 1)
            bin_routes = routes.reshape(-1, bins.missing_bin + 1)
            tree_masks = np.tile(all_leaves[:, None], bins.missing_bin + 1)
            np.bitwise_and.at(tree_masks, route_trees[bin_routes[:, 0]], route_masks[bin_routes])
            words = (tree_masks.T.reshape(-1, layout.word_count, len(shifts)) << shifts).sum(axis=2)
            mask_columns = {f"mask_{index}": ("UBIGINT", column) for index, column in enumerate(words.T)}
            self.masks.append(
                ModelTable(
                    f"masks_{feature_index}", {"mask_key": ("INTEGER", range(len(words))), **mask_columns}
                )
            )
        first_exits = np.pad(routing.tree_exit_offsets[:-1], padding, constant_values=len(routing.exit_nodes))
        exit_columns = {
            f"first_exit_{index}": ("INTEGER", column)
            for index, column in enumerate(first_exits.reshape(group_count, -1).T)
        }
        self.groups = ModelTable("groups", {"tree_group": ("INTEGER", range(group_count)), **exit_columns})


@cache_per_object
def get_leaf_masks(routing: RoutingTable, layout: MaskLayout) -> LeafMasks:
    """Return the mask tables of `routing` in its `layout`."""
    return LeafMasks(routing, layout)


def _compute_route_masks(routing: RoutingTable) -> NDArray[np.uint64]:
    """Return a mask for each route, without the bits of the leaves that only its state's other routes lead to."""
    exit_offsets, states, targets = routing.tree_exit_offsets, routing.route_states, routing.route_targets
    bit_indices = np.arange(len(routing.exit_nodes)) - exit_offsets[:-1].repeat(np.diff(exit_offsets))
    # The leaves below each target. A negative index counts from the end, where the exits are.
    leaves = np.zeros(len(routing.state_features) + len(bit_indices), dtype=np.uint64)
    leaves[~np.arange(len(bit_indices))] = np.uint64(1) << bit_indices.astype(np.uint64)
    for _ in range(routing.max_step_count):
        np.bitwise_or.at(leaves, states, leaves[targets])
    return ~leaves[states] | leaves[targets]
