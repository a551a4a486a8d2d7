"""Binary splits by a cumulative scan over ordered bins: numeric values, or categories sorted by response."""

import numpy as np

from sqltree.learn.arrays import WEIGHT_TOLERANCE, Floats, Ints, Segments, concatenate_ranges
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.monotonic import reject_non_monotonic_splits
from sqltree.learn.splitting.threshold_averaging import average_thresholds


def find_threshold_splits(context: SplitContext) -> None:
    """Store in `context` the best threshold split of every numeric and ordinal feature at every node.

    Missing values and special values (sentinel codes that the user declared) have no position in the order, and may
    join either side.
    """
    histogram, node_count = context.histogram, len(context.nodes)
    pair_starts, pair_stops = context.segment_starts[:-1], context.segment_starts[1:]
    first_regular_bins = np.array([mapper.first_regular_bin for mapper in context.bin_mappers])
    regular_bin_starts = histogram.find_segment_starts(node_count, first_regular_bins)
    special_bin_starts = (
        pair_starts if context.assigns_missing else histogram.find_segment_starts(node_count, 1)
    )
    is_searched = context.is_ordered_segment & (regular_bin_starts < pair_stops)
    regular_entry_indices = concatenate_ranges(
        regular_bin_starts, np.where(is_searched, pair_stops - regular_bin_starts, 0)
    )
    special_entry_indices = concatenate_ranges(
        special_bin_starts, np.where(is_searched, regular_bin_starts - special_bin_starts, 0)
    )
    scan_split_points(context, regular_entry_indices, special_entry_indices, is_threshold=True)


def scan_split_points(
    context: SplitContext,
    entry_indices: Ints,
    special_entry_indices: Ints | None = None,
    is_threshold: bool = False,
) -> None:
    """Evaluate a binary split after each histogram bin, and store the best for each (node, feature) pair in
    `context`.

    `entry_indices` locates the bins in `context.histogram`, grouped by pair and in scan order. `special_entry_indices`
    locates the bins of missing values and sentinel codes; every assignment of those bins to the two sides is tried.
    `is_threshold` says that the order is the feature's own, so that C4.5's rules for thresholds can apply.
    """
    if not len(entry_indices):
        return
    objective, parameters = context.objective, context.parameters
    pair_ranges = Segments(context.entry_segment[entry_indices])
    node_indices = pair_ranges.ids // context.feature_count
    node_response, gain_tolerance = context.node_response[node_indices], context.gain_tolerance[node_indices]
    node_response_by_bin = pair_ranges.broadcast_values(node_response)
    stats_below = pair_ranges.compute_cumsum(context.get_entry_stats(entry_indices))
    regular_stats = stats_below.take(pair_ranges.last_indices, axis=1)
    stats_above = pair_ranges.broadcast_values(regular_stats) - stats_below

    special_entry_indices = entry_indices[:0] if special_entry_indices is None else special_entry_indices
    special_pair_indices = np.searchsorted(pair_ranges.ids, context.entry_segment[special_entry_indices])
    special_bins = (
        context.histogram.entry_bin[special_entry_indices]
        if len(special_entry_indices)
        else special_entry_indices
    )
    special_bin_count = special_bins.max(initial=-1) + 1
    special_stats = np.zeros((special_bin_count, objective.stat_count, len(node_indices)))
    special_stats[special_bins, :, special_pair_indices] = context.get_entry_stats(special_entry_indices).T
    parent_cost = objective.compute_split_cost(regular_stats + special_stats.sum(axis=0), node_response)
    has_missing_branch = np.zeros(len(node_indices), dtype=bool)
    if parameters.missing == "branch" and special_bin_count:
        has_missing_branch = objective.compute_weight(special_stats[0]) >= context.min_branch_weight
        parent_cost -= objective.compute_split_cost(special_stats[0] * has_missing_branch, node_response)
        special_stats[0] *= ~has_missing_branch

    uses_c45_rules = is_threshold and context.uses_c45_rules
    if uses_c45_rules:
        min_weight = _compute_c45_min_weight(context, objective.compute_weight(regular_stats))
    else:
        min_weight = np.full(len(node_indices), context.min_branch_weight)

    def compute_gains(left_stats: Floats, right_stats: Floats) -> Floats:
        """Return the gain at each split point, -inf where it is invalid, from the two sides' statistics."""
        gain = pair_ranges.broadcast_values(parent_cost)
        gain -= objective.compute_split_cost(left_stats, node_response_by_bin)
        gain -= objective.compute_split_cost(right_stats, node_response_by_bin)
        smaller_weight = np.minimum(
            objective.compute_weight(left_stats), objective.compute_weight(right_stats)
        )
        is_too_small = smaller_weight < pair_ranges.broadcast_values(min_weight)
        np.putmask(gain, is_too_small, -np.inf)
        if uses_c45_rules:
            is_rejected = is_too_small & (smaller_weight >= context.min_branch_weight)
            context.fails_c45_min_weight[context.entry_segment[entry_indices[is_rejected]]] = True
        if parameters.monotone:
            has_threshold = objective.compute_weight(stats_above) > 0
            reject_non_monotonic_splits(
                context, context.entry_segment[entry_indices], gain, left_stats, right_stats, has_threshold
            )
        return gain

    # Bit b of a mask sends special bin b to the right. The search starts from mask 0, with all on the left.
    left_stats = (
        stats_below + pair_ranges.broadcast_values(special_stats.sum(axis=0))
        if special_bin_count
        else stats_below
    )
    gain = compute_gains(left_stats, stats_above)
    best_special_bin_masks = np.zeros(len(entry_indices), dtype=np.int64)
    for special_bin_mask in range(1, 2**special_bin_count):
        goes_right = (special_bin_mask >> np.arange(special_bin_count)) & 1 == 1
        left_stats = stats_below
        if not goes_right.all():
            left_stats = left_stats + pair_ranges.broadcast_values(special_stats[~goes_right].sum(axis=0))
        gain_with_mask = compute_gains(
            left_stats, stats_above + pair_ranges.broadcast_values(special_stats[goes_right].sum(axis=0))
        )
        is_better = gain_with_mask > gain + pair_ranges.broadcast_values(gain_tolerance)
        np.putmask(gain, is_better, gain_with_mask)
        np.putmask(best_special_bin_masks, is_better, special_bin_mask)
    if uses_c45_rules:
        _reject_close_values(context, pair_ranges, entry_indices, gain)
    if has_missing_branch.any():  # the last split point stands for NULL against all other values
        is_valid = has_missing_branch & (objective.compute_weight(regular_stats) >= min_weight)
        missing_gain = parent_cost - objective.compute_split_cost(regular_stats, node_response)
        gain[pair_ranges.last_indices[is_valid]] = missing_gain[is_valid]

    best_gain = pair_ranges.reduce_max(gain)
    is_tied = gain >= pair_ranges.broadcast_values(best_gain - gain_tolerance)
    if uses_c45_rules:
        best_point_indices = _find_j48_best_points(
            pair_ranges, gain, WEIGHT_TOLERANCE * context.node_weight[node_indices]
        )
    else:
        best_point_indices = pair_ranges.find_first(is_tied)
    # J48 and rpart take the lowest of tied thresholds, but they make no split that has no gain.
    balances_ties = (parameters.balances_ties and not uses_c45_rules) | (best_gain <= gain_tolerance)
    tied_point_indices = np.flatnonzero(
        is_tied & pair_ranges.broadcast_values(balances_ties & np.isfinite(best_gain))
    )
    if len(tied_point_indices):
        balanced_point_indices = tied_point_indices[
            _find_balanced_points(
                context,
                entry_indices[tied_point_indices],
                stats_below[:, tied_point_indices],
                stats_above[:, tied_point_indices],
            )
        ]
        best_point_indices[np.searchsorted(pair_ranges.last_indices, balanced_point_indices)] = (
            balanced_point_indices
        )
    if has_missing_branch.any():  # on a tie, prefer the split with no threshold
        omits_threshold = has_missing_branch & (gain[pair_ranges.last_indices] >= best_gain - gain_tolerance)
        best_point_indices = np.where(omits_threshold, pair_ranges.last_indices, best_point_indices)
    if is_threshold and context.averages_thresholds:
        best_point_indices = average_thresholds(context, pair_ranges, entry_indices, gain, best_point_indices)

    context.gain[pair_ranges.ids] = gain[best_point_indices]
    context.threshold_count[pair_ranges.ids] = np.add.reduceat(
        gain > -np.inf, pair_ranges.starts, dtype=np.int32
    )
    context.entry_branch[entry_indices] = pair_ranges.mask_after(best_point_indices)
    missing_branch = np.where(best_point_indices == pair_ranges.last_indices, 1, 2)
    context.entry_branch[special_entry_indices] = np.where(
        has_missing_branch[special_pair_indices],
        missing_branch[special_pair_indices],
        best_special_bin_masks[best_point_indices][special_pair_indices] >> special_bins & 1,
    )


def _compute_c45_min_weight(context: SplitContext, known_weight: Floats) -> Floats:
    """Return the minimum weight of each side of a threshold in C4.5, less the weight tolerance.

    It is a tenth of `known_weight` (the non-missing rows) per class, at most 25 and at least `min_leaf`.
    """
    min_leaf = context.parameters.min_leaf
    tenth_of_class_weight = 0.1 * known_weight / context.objective.stat_count
    min_weight = np.where(
        tenth_of_class_weight <= min_leaf + WEIGHT_TOLERANCE,
        min_leaf,
        np.minimum(tenth_of_class_weight, max(25, min_leaf)),
    )
    return np.maximum(min_weight - WEIGHT_TOLERANCE, 1e-300)


def _find_balanced_points(
    context: SplitContext, tied_entry_indices: Ints, stats_below: Floats, stats_above: Floats
) -> Ints:
    """Return, per (node, feature) pair, the index into `tied_entry_indices` of the first split point that divides the
    row weight most evenly.

    The split points are tied in gain. Taking the lowest threshold instead would split off one class per level, until
    `max_depth`.
    """
    pair_ranges = Segments(context.entry_segment[tied_entry_indices])
    compute_weight = context.objective.compute_weight
    smaller_weight = np.minimum(compute_weight(stats_below), compute_weight(stats_above))
    max_weight = pair_ranges.broadcast_values(pair_ranges.reduce_max(smaller_weight))
    return pair_ranges.find_first(smaller_weight >= max_weight - WEIGHT_TOLERANCE)


def _reject_close_values(
    context: SplitContext, pair_ranges: Segments, entry_indices: Ints, gain: Floats
) -> None:
    """Set `gain` to -inf, in place, at thresholds between values within their feature's `value_tolerance`, as Weka's
    J48 does.

    A (node, feature) pair is exempt if it has no other threshold, or if a rejected one beats all the others by more
    than the MDL penalty for a threshold: such a difference between values is not rounding error.
    """
    mappers = context.bin_mappers
    bin_values = np.concatenate([mapper.bin_positions for mapper in mappers])[
        context.histogram.entry_global_bin[entry_indices]
    ]
    value_tolerance = np.array([mapper.value_tolerance for mapper in mappers])[
        pair_ranges.ids % context.feature_count
    ]
    is_close_to_next_value = ~(
        bin_values + pair_ranges.broadcast_values(value_tolerance) < np.roll(bin_values, -1)
    )
    is_close_to_next_value[pair_ranges.last_indices] = False
    if not is_close_to_next_value.any():
        return
    mdl_penalty = np.log2(np.maximum(pair_ranges.reduce_sum((gain > -np.inf).astype(float)), 1))
    is_exempt = (
        pair_ranges.reduce_max(gain)
        > pair_ranges.reduce_max(np.where(is_close_to_next_value, -np.inf, gain)) + mdl_penalty
    )
    gain[is_close_to_next_value & ~pair_ranges.broadcast_values(is_exempt)] = -np.inf


def _find_j48_best_points(pair_ranges: Segments, gain: Floats, gain_margin: Floats) -> Ints:
    """Return the index into `gain` of the best split point of each (node, feature) pair, resolving near ties as
    Weka's J48 does.

    `pair_ranges` groups `gain` by pair. J48 scans in ascending order, and replaces its best point only when the gain
    is higher by more than `gain_margin` (one value per pair). That loop runs here only where a near tie could change
    the result.
    """
    best_gain = pair_ranges.reduce_max(gain)
    best_point_indices = pair_ranges.find_first(gain >= pair_ranges.broadcast_values(best_gain - gain_margin))
    has_near_tie = (
        pair_ranges.find_first(gain >= pair_ranges.broadcast_values(best_gain - 2 * gain_margin))
        < best_point_indices
    )
    for pair_index in np.flatnonzero(has_near_tie):
        pair_start = pair_ranges.starts[pair_index]
        pair_gains = gain[pair_start : pair_ranges.last_indices[pair_index] + 1]
        accepted_gain = -np.inf
        for point_offset in np.flatnonzero(pair_gains == np.maximum.accumulate(pair_gains)):
            if pair_gains[point_offset] > accepted_gain + gain_margin[pair_index]:
                accepted_gain = pair_gains[point_offset]
                best_point_indices[pair_index] = pair_start + point_offset
    return best_point_indices
