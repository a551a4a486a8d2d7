"""Creation of child nodes from the splits that a search has chosen."""

import math
from collections.abc import Sequence

import numpy as np

from sqltree.learn.arrays import WEIGHT_TOLERANCE, Floats, Ints, concatenate_ranges
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.monotonic import get_monotonic_directions, propagate_response_bounds
from sqltree.learn.tree_node import NO_BRANCH, TreeNode
from sqltree.model.split import MissingPolicy


def create_children(context: SplitContext, pair_indices: Ints, is_subsample: bool) -> None:
    """Split nodes of `context` in place: set each one's split, children, and destinations for missing and unseen
    values.

    `pair_indices` has one item for each node to split: node index * feature count + index of the chosen feature.
    `is_subsample` says that the nodes hold only a sample of the training rows.
    """
    # For each segment, one column per branch and then one for the rows that no branch takes.
    branch_stats, column_counts = context.compute_branch_stats(pair_indices)
    unassigned_columns = np.cumsum(column_counts) - 1
    first_columns = unassigned_columns - (column_counts - 1)
    if context.parameters.missing == "surrogate":
        _order_branches(context, pair_indices, branch_stats, first_columns)
    elif context.parameters.missing == "fractional":
        branch_weights = context.objective.compute_weight(branch_stats).copy()
        branch_weights[unassigned_columns] = 0
        branch_weight_fractions = branch_weights / np.add.reduceat(branch_weights, first_columns).repeat(
            column_counts
        )
        branch_stats += (
            branch_stats[:, unassigned_columns].repeat(column_counts, axis=1) * branch_weight_fractions
        )
    child_stats: list[Floats] = list(branch_stats.T.copy())
    for split, pair_index, first_column, unassigned_column, gain, selection_bias in zip(
        context.build_splits(pair_indices),
        pair_indices.tolist(),
        first_columns.tolist(),
        unassigned_columns.tolist(),
        context.gain[pair_indices].tolist(),
        context.selection_bias[pair_indices].tolist(),
        strict=True,
    ):
        node = context.nodes[pair_index // context.feature_count]
        node.split, node.improvement, node.adjusted_gain = split, gain, gain - selection_bias
        _attach_children(context, node, child_stats[first_column:unassigned_column])
        _set_missing_and_unseen_destinations(context, node, is_subsample)


def _order_branches(
    context: SplitContext, pair_indices: Ints, branch_stats: Floats, first_columns: Ints
) -> None:
    """Swap the branches of binary splits in place so that the lower mean target comes first, as rpart does.

    Each of `pair_indices` identifies a split, as node index * feature count + feature index. Modifies the branch
    of each bin in `context`, and `branch_stats`, in which `first_columns` gives each split's left branch. A split
    whose branches the user forced is not changed.
    """
    branch_sort_keys = context.objective.compute_branch_order(branch_stats)
    is_unforced = [pair_index not in context.forced_splits for pair_index in pair_indices.tolist()]
    swapped_split_indices = np.flatnonzero(
        (branch_sort_keys[first_columns] >= branch_sort_keys[first_columns + 1]) & is_unforced
    )
    swapped_entry_indices = concatenate_ranges(
        context.segment_starts[pair_indices[swapped_split_indices]],
        context.segment_sizes[pair_indices[swapped_split_indices]],
    )
    has_branch = context.entry_branch[swapped_entry_indices] != NO_BRANCH
    assigned_entry_indices = swapped_entry_indices[has_branch]
    context.entry_branch[assigned_entry_indices] ^= 1
    left_columns = first_columns[swapped_split_indices]
    branch_stats[:, left_columns], branch_stats[:, left_columns + 1] = (
        branch_stats[:, left_columns + 1],
        branch_stats[:, left_columns],
    )


def _attach_children(context: SplitContext, node: TreeNode, child_stats: list[Floats]) -> None:
    """Set `node.children` to one new node per item of `child_stats`, each inheriting the pruning limits, user-forced
    splits and monotonic bounds that apply to it.
    """
    assert node.split
    objective, alpha_upper_bound = context.objective, node.alpha_upper_bound
    if node.ccp_alpha:
        alpha_upper_bound = min(float(objective.compute_risk(node.stats)), alpha_upper_bound) - node.ccp_alpha
    node.children = [
        TreeNode(
            stats,
            node.depth + 1,
            ccp_alpha=node.ccp_alpha,
            alpha_upper_bound=alpha_upper_bound,
            parameters=node.parameters,
        )
        for stats in child_stats
    ]
    if node.forced_split:
        for branch, child in enumerate(node.children):
            child.forced_split, child.alpha_upper_bound = node.forced_split.get_child(branch), math.inf
    if context.parameters.monotone:
        monotonic_direction = get_monotonic_directions(context.parameters, context.bin_mappers)[
            node.split.feature_index
        ]
        propagate_response_bounds(
            node, monotonic_direction, objective.compute_response(np.array(child_stats).T).tolist()
        )


def _set_missing_and_unseen_destinations(context: SplitContext, node: TreeNode, is_subsample: bool) -> None:
    """Set the branch or policy by which `node` routes missing values, and values absent from its training rows.

    `is_subsample` says that `node` holds only a sample of the training rows.
    """
    assert node.split
    parameters = context.parameters
    child_weights = [context.objective.compute_node_weight(child.stats) for child in node.children]
    # J48 gives an unseen category an empty leaf, which predicts as its parent does.
    stops_unseen_values = (
        parameters.splits == "per_value" and not context.bin_mappers[node.split.feature_index].is_ordered
    )
    if parameters.missing == "fractional":
        node.missing_destination = MissingPolicy.FRACTIONAL
        node.unseen_destination = (
            MissingPolicy.STOP_AT_NODE if stops_unseen_values else MissingPolicy.FRACTIONAL
        )
    elif parameters.missing == "surrogate":
        set_majority_fallback(node, child_weights, is_subsample)
    else:
        node.unseen_destination = (
            MissingPolicy.STOP_AT_NODE if stops_unseen_values else _find_largest_branch(child_weights)
        )
        node.missing_destination = (
            node.unseen_destination if node.split.missing_branch == NO_BRANCH else node.split.missing_branch
        )
        if node.forced_split and node.forced_split.default_branch is not None:
            node.unseen_destination = node.forced_split.default_branch


def set_majority_fallback(node: TreeNode, child_weights: Sequence[float], is_subsample: bool) -> None:
    """Make `node` send missing and unseen values to the child with the larger of the two `child_weights`; on a tie,
    such rows stop at `node`.

    If `is_subsample`, the weights come from a row sample and a tie is due to chance, so it selects the first child.
    """
    is_tie = abs(child_weights[0] - child_weights[1]) <= WEIGHT_TOLERANCE and not is_subsample
    node.missing_destination = node.unseen_destination = (
        MissingPolicy.STOP_AT_NODE if is_tie else _find_largest_branch(child_weights)
    )


def _find_largest_branch(child_weights: Sequence[float]) -> int:
    """Return the index of the first weight that is within tolerance of the maximum."""
    min_tied_weight = max(child_weights) - WEIGHT_TOLERANCE
    return next(
        branch_index for branch_index, weight in enumerate(child_weights) if weight >= min_tied_weight
    )
