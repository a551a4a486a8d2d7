"""Splits with more than two branches, scored by an impurity criterion."""

import numpy as np

from sqltree.learn.arrays import WEIGHT_TOLERANCE, Bools, Floats, Ints, Segments, sum_by_group
from sqltree.learn.splitting.categorical import sort_by_response
from sqltree.learn.splitting.context import SplitContext

_MAX_SPLIT_POINTS = 256  # the dynamic program is quadratic in the number of candidate split points


def find_per_value_splits(context: SplitContext) -> None:
    """Store in `context` a split with one branch per category (ID3, C4.5) for every categorical feature.

    At least two categories must reach `min_leaf`. Except under C4.5's rules, smaller categories are pooled.
    """
    entry_indices = np.flatnonzero(~context.is_ordered_entry & context.is_assignable_entry)
    if not len(entry_indices):
        return
    pair_ranges = Segments(context.entry_segment[entry_indices])
    node_response = context.node_response[pair_ranges.ids // context.feature_count]
    gain = _compute_multiway_gain(context, pair_ranges, context.get_entry_stats(entry_indices), node_response)
    reaches_min_leaf = (
        context.histogram.entry_weight[entry_indices] >= context.parameters.min_leaf - WEIGHT_TOLERANCE
    )
    large_category_count = pair_ranges.reduce_sum(reaches_min_leaf.astype(float))
    # The missing bin is a segment's first entry and gets its last branch, so the branches rotate by one.
    has_missing = context.histogram.entry_bin[entry_indices[pair_ranges.starts]] == 0
    category_ranks = np.arange(len(entry_indices)) - pair_ranges.broadcast_values(pair_ranges.starts)
    context.entry_branch[entry_indices] = (
        category_ranks - pair_ranges.broadcast_values(has_missing)
    ) % pair_ranges.broadcast_values(pair_ranges.sizes)
    context.gain[pair_ranges.ids] = np.where(large_category_count >= 2, gain, -np.inf)
    if context.uses_c45_rules:
        return
    needs_pooling = pair_ranges.broadcast_values(
        (large_category_count < pair_ranges.sizes) & (large_category_count > 0)
    )
    if needs_pooling.any():
        _pool_small_categories(context, entry_indices[needs_pooling], reaches_min_leaf[needs_pooling])


def _compute_multiway_gain(
    context: SplitContext, split_ranges: Segments, branch_stats: Floats, node_response: Floats
) -> Floats:
    """Return the impurity reduction of each split. `branch_stats` has one column per branch, and `split_ranges`
    groups its columns by split.
    """
    objective = context.objective
    parent_cost = objective.compute_split_cost(split_ranges.reduce_sum(branch_stats), node_response)
    return parent_cost - split_ranges.reduce_sum(
        objective.compute_split_cost(branch_stats, split_ranges.broadcast_values(node_response))
    )


def _pool_small_categories(context: SplitContext, entry_indices: Ints, reaches_min_leaf: Bools) -> None:
    """Put the categories under `min_leaf` in one last branch, and store the new branches and gains in `context`.

    `entry_indices` locates the categories in `context.histogram`. If the pooled branch would also be under `min_leaf`,
    it joins the smallest category that reaches `min_leaf`.
    """
    pair_ranges = Segments(context.entry_segment[entry_indices])
    category_weights = context.histogram.entry_weight[entry_indices]
    category_branches = pair_ranges.compute_cumsum(reaches_min_leaf.astype(float)).astype(np.int64) - 1
    large_category_count = category_branches[pair_ranges.last_indices] + 1
    negated_weights = np.where(reaches_min_leaf, -category_weights, -np.inf)
    is_smallest = negated_weights == pair_ranges.broadcast_values(pair_ranges.reduce_max(negated_weights))
    smallest_branch = category_branches[pair_ranges.find_first(is_smallest)]
    pool_weight = pair_ranges.reduce_sum(np.where(reaches_min_leaf, 0.0, category_weights))
    has_pool_branch = pool_weight >= context.parameters.min_leaf - WEIGHT_TOLERANCE
    pool_branch = np.where(has_pool_branch, large_category_count, smallest_branch)
    category_branches = np.where(
        reaches_min_leaf, category_branches, pair_ranges.broadcast_values(pool_branch)
    )

    branch_counts = large_category_count + has_pool_branch
    split_ranges = Segments(np.arange(len(branch_counts)).repeat(branch_counts))
    branch_stats = sum_by_group(
        pair_ranges.broadcast_values(split_ranges.starts) + category_branches,
        context.get_entry_stats(entry_indices),
        int(branch_counts.sum()),
    )
    node_response = context.node_response[pair_ranges.ids // context.feature_count]
    gain = _compute_multiway_gain(context, split_ranges, branch_stats, node_response)
    context.gain[pair_ranges.ids] = np.where(branch_counts > 1, gain, -np.inf)
    context.entry_branch[entry_indices] = category_branches


def find_multiway_splits(context: SplitContext, max_branches: int, include_categorical: bool) -> None:
    """Store in `context` the best split of every numeric or ordinal feature into at most `max_branches` intervals.

    With `include_categorical`, also split each categorical feature, with its categories sorted by their target
    values.
    """
    ordered_entry_indices = np.flatnonzero(context.is_ordered_entry & (context.histogram.entry_bin > 0))
    _search_intervals(context, ordered_entry_indices, max_branches)
    if include_categorical:
        categorical_entry_indices = np.flatnonzero(~context.is_ordered_entry & context.is_assignable_entry)
        _search_intervals(context, sort_by_response(context, categorical_entry_indices), max_branches)


def _search_intervals(context: SplitContext, entry_indices: Ints, max_branches: int) -> None:
    """Store in `context` the best split of each (node, feature) pair into at most `max_branches` ranges of
    consecutive bins.

    `entry_indices` locates the bins in `context.histogram`, in scan order. An ordered feature's missing values are
    tried in each range, and as a branch of their own.
    """
    pair_ranges = Segments(context.entry_segment[entry_indices])
    for pair_index, range_start, range_stop in zip(
        pair_ranges.ids, pair_ranges.starts, pair_ranges.last_indices + 1, strict=True
    ):
        pair_entry_indices = entry_indices[range_start:range_stop]
        first_bin_index = context.segment_starts[pair_index]
        node_response = context.node_response[pair_index // context.feature_count]
        bin_stats = context.get_entry_stats(pair_entry_indices)
        partitions = _find_optimal_partitions(context, bin_stats, node_response, max_branches)
        has_missing = (
            context.is_ordered_entry[first_bin_index] and context.histogram.entry_bin[first_bin_index] == 0
        )
        if context.assigns_missing and has_missing:
            pair_entry_indices = np.append(first_bin_index, pair_entry_indices)
            partitions = [
                np.append(missing_branch, bin_branches)
                for bin_branches in partitions
                for missing_branch in range(min(bin_branches[-1] + 2, max_branches))
            ]
        context.gain[pair_index] = -np.inf
        for bin_branches in partitions:
            _update_best_partition(context, pair_entry_indices, bin_branches)


def _find_optimal_partitions(
    context: SplitContext, stats: Floats, node_response: Floats, max_branches: int
) -> list[Ints]:
    """Find the best partition of ordered bins into 1, 2, ... `max_branches` intervals by dynamic programming.

    `stats` has shape (stat_count, bin_count). Returns, for each interval count that `min_leaf` allows, the
    interval index of every bin. Above `_MAX_SPLIT_POINTS` bins, the candidate split points are evenly spaced
    ones plus the best binary split point.
    """
    objective, bin_count = context.objective, stats.shape[1]
    cumulative_stats = np.concatenate([np.zeros((len(stats), 1)), np.cumsum(stats, axis=1)], axis=1)
    split_points = np.arange(bin_count + 1)
    if bin_count > _MAX_SPLIT_POINTS:
        left_cost = objective.compute_split_cost(cumulative_stats, node_response)
        right_cost = objective.compute_split_cost(cumulative_stats[:, -1:] - cumulative_stats, node_response)
        evenly_spaced_points = np.linspace(0, bin_count, _MAX_SPLIT_POINTS).astype(int)
        split_points = np.union1d(evenly_spaced_points, np.argmin(left_cost + right_cost))
    cumulative_stats = cumulative_stats.take(split_points, axis=1)
    cumulative_weights = objective.compute_weight(cumulative_stats)
    is_valid = cumulative_weights[:, None] - cumulative_weights >= context.min_branch_weight
    interval_ends, interval_starts = np.divmod(np.flatnonzero(is_valid), len(split_points))
    interval_cost = np.full(is_valid.shape, np.inf)  # indexed by [end point, start point]
    interval_stats = cumulative_stats.take(interval_ends, axis=1) - cumulative_stats.take(
        interval_starts, axis=1
    )
    interval_cost[is_valid] = objective.compute_split_cost(interval_stats, node_response)

    prefix_cost, backpointers = interval_cost[:, 0], []
    partitions = [np.zeros(bin_count, dtype=np.int64)]
    for _ in range(min(max_branches, bin_count) - 1):
        extended_cost = interval_cost + prefix_cost
        backpointers.append(extended_cost.argmin(axis=1))
        prefix_cost = extended_cost[np.arange(len(split_points)), backpointers[-1]]
        if np.isfinite(prefix_cost[-1]):
            boundary_indices = [len(split_points) - 1]
            for previous_point in reversed(backpointers):
                boundary_indices.append(previous_point[boundary_indices[-1]])
            partitions.append(
                np.searchsorted(split_points[boundary_indices[:0:-1]], np.arange(bin_count), side="right")
            )
    return partitions


def _update_best_partition(context: SplitContext, entry_indices: Ints, bin_branches: Ints) -> None:
    """Store a candidate split in `context` if it meets `min_leaf` and beats the best gain for its node and feature.

    The split sends the histogram bin `entry_indices[i]` to `bin_branches[i]`.
    """
    objective, pair_index = context.objective, context.entry_segment[entry_indices[0]]
    branch_stats = sum_by_group(
        bin_branches, context.get_entry_stats(entry_indices), int(bin_branches.max()) + 1
    )
    min_weight = objective.compute_weight(branch_stats).min()
    if branch_stats.shape[1] < 2 or min_weight < context.parameters.min_leaf - WEIGHT_TOLERANCE:
        return
    gain = context.compute_partition_gain(pair_index, branch_stats)
    if gain > context.gain[pair_index] + context.gain_tolerance[pair_index // context.feature_count]:
        context.gain[pair_index], context.entry_branch[entry_indices] = gain, bin_branches
