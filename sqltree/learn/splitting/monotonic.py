"""Monotonic constraints: the prediction may only increase, or only decrease, with a feature.

A split on a constrained feature puts a bound at the midpoint of its children's responses, and the bound applies to
all their descendants. The response is the mean of a numeric target, or the last class's probability. If the positive
class (the option `label`) is the first class, the directions in `parameters.monotone` are already negated.
"""

from collections.abc import Sequence

import numpy as np

from sqltree.learn.arrays import Bools, Floats, Ints
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.tree_node import TreeNode


def get_monotonic_directions(parameters: TrainingParameters, bin_mappers: Sequence[BinMapper]) -> list[int]:
    """Return each feature's constraint: 1 for increasing, -1 for decreasing, 0 for none."""
    return [(parameters.monotone or {}).get(mapper.feature.name, 0) for mapper in bin_mappers]


def reject_non_monotonic_splits(
    context: SplitContext,
    pair_indices: Ints,
    gain: Floats,
    left_stats: Floats,
    right_stats: Floats,
    has_threshold: Bools,
) -> None:
    """Set `gain` to -inf, in place, for the candidate splits whose two predictions violate a monotonic constraint or
    their node's bounds.

    The arrays have one item per candidate along their last axis; `pair_indices` has its (node, feature) index.
    `has_threshold` is False for a candidate that only separates missing or special values, whose sides may be in
    either order. Also updates `context.violates_monotone`.
    """
    node_indices, feature_indices = np.divmod(pair_indices, context.feature_count)
    lower_bound, upper_bound = np.array([node.response_bounds for node in context.nodes]).T[:, node_indices]
    left_response = context.objective.compute_response(left_stats)
    right_response = context.objective.compute_response(right_stats)
    feature_directions = np.array(get_monotonic_directions(context.parameters, context.bin_mappers))
    required_direction = np.where(has_threshold, feature_directions[feature_indices], 0)
    is_within_bounds = (np.minimum(left_response, right_response) >= lower_bound) & (
        np.maximum(left_response, right_response) <= upper_bound
    )
    is_rejected = ~(is_within_bounds & (required_direction * (right_response - left_response) >= 0))
    min_gain = np.maximum(context.gain_tolerance, context.parameters.min_gain * context.node_weight)
    context.violates_monotone[pair_indices[is_rejected & (gain > min_gain[node_indices])]] = True
    gain[is_rejected] = -np.inf


def propagate_response_bounds(
    node: TreeNode, monotonic_direction: int, child_responses: Sequence[float]
) -> None:
    """Copy the prediction bounds of `node` to its children. A monotonic split divides the range at the midpoint of
    `child_responses`, the children's predictions.

    `monotonic_direction` is the split feature's constraint: 1 for increasing, -1 for decreasing, 0 for none.
    """
    assert node.split
    lower_bound, upper_bound = node.response_bounds
    for child in node.children:
        child.response_bounds = node.response_bounds
    if monotonic_direction and node.split.range_ends:
        midpoint = min(max(sum(child_responses) / 2, lower_bound), upper_bound)
        low_branch, high_branch = node.split.range_branches[::monotonic_direction]
        node.children[low_branch].response_bounds = (lower_bound, midpoint)
        node.children[high_branch].response_bounds = (midpoint, upper_bound)


def clip_estimates_to_bounds(
    root: TreeNode, monotonic_directions: Sequence[int], objective: Objective
) -> None:
    """Clip every node's `leaf_value` in place, so that the final tree is monotonic.

    `monotonic_directions` has each feature's constraint: 1, -1 or 0. Shrinkage, or adding the validation rows, can
    move a value past the bounds that held during growth.
    """
    for node in root.iter_nodes():
        if node.leaf_value is None:
            node.leaf_value = objective.compute_leaf_value(node.stats)
    for node in root.iter_nodes():
        assert node.leaf_value is not None
        clipped_response = float(np.clip(node.leaf_value[-1], *node.response_bounds))
        node.leaf_value = np.array(
            [clipped_response] if len(node.leaf_value) == 1 else [1 - clipped_response, clipped_response]
        )
        if node.split:
            child_responses = [
                float(child.leaf_value[-1]) for child in node.children if child.leaf_value is not None
            ]
            propagate_response_bounds(node, monotonic_directions[node.split.feature_index], child_responses)
