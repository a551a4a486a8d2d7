"""Binary splits of unordered categories into two subsets."""

import numpy as np

from sqltree.learn.arrays import Floats, Ints, Segments, divide_or_zero
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.numeric import scan_split_points

_POWER_ITERATIONS = 8
_MAX_LOCAL_SEARCH_PASSES = 10


def find_subset_splits(context: SplitContext, training_weight: float) -> None:
    """Store in `context` the best two-subset split of every categorical feature at every node.

    The result is exact for a numeric or two-class target. With more classes, every subset is tried if the node
    has at most `exact_subsets` categories, whose default depends on `training_weight`, the total weight of the
    training rows. Above that limit, a principal-component order and a local search give an approximation.
    """
    is_category_bin = ~context.is_ordered_entry & context.is_assignable_entry
    if context.objective.has_scalar_response:
        # A split point of this order is the best of all subsets (Fisher 1958; Breiman et al. 1984).
        scan_split_points(context, sort_by_response(context, np.flatnonzero(is_category_bin)))
        return
    # A high-cardinality feature has a lower limit, since very many deep nodes reach each category count.
    max_exhaustive_categories = [
        context.parameters.exact_subsets
        or (20 if training_weight <= 50_000 and mapper.bin_count <= 33 else 12)
        for mapper in context.bin_mappers
    ]
    category_counts = np.bincount(context.entry_segment[is_category_bin], minlength=len(context.gain))
    exceeds_limit = category_counts > np.tile(max_exhaustive_categories, len(context.nodes))
    for pair_indices, entry_indices in context.group_pairs_by_bin_count(
        is_category_bin & ~exceeds_limit[context.entry_segment]
    ):
        batch_size = max(_get_subset_batch_size(context) >> (entry_indices.shape[1] - 1), 1)
        for batch_start in range(0, len(pair_indices), batch_size):
            batch_slice = slice(batch_start, batch_start + batch_size)
            _search_all_subsets(context, pair_indices[batch_slice], entry_indices[batch_slice])
    if exceeds_limit.any():
        entry_indices = np.flatnonzero(is_category_bin & exceeds_limit[context.entry_segment])
        scan_split_points(context, sort_by_response(context, entry_indices))
        has_split = np.isfinite(context.gain[context.entry_segment[entry_indices]])
        _refine_by_local_search(context, entry_indices[has_split])


def sort_by_response(context: SplitContext, entry_indices: Ints) -> Ints:
    """Return `entry_indices` (indices into `context.histogram`) sorted within each (node, feature) pair, so that
    categories with similar targets are adjacent.

    The key is the mean of a numeric target, or the first class's proportion for two classes. With more classes it is
    the first principal component of the class proportions (Coppersmith, Hong and Hosking 1999).
    """
    if not len(entry_indices):
        return entry_indices
    objective, category_stats = context.objective, context.get_entry_stats(entry_indices)
    pair_indices = context.entry_segment[entry_indices]
    if objective.has_scalar_response:
        node_indices = pair_indices // context.feature_count
        node_std = np.sqrt(np.maximum(context.node_impurity, 0) / context.node_weight)
        sort_keys = objective.compute_category_order(
            category_stats, context.node_response[node_indices], node_std[node_indices]
        )
    else:
        sort_keys = _project_on_principal_component(
            Segments(pair_indices), objective.apply_class_weights(category_stats)
        )
    return entry_indices[np.lexsort((sort_keys, pair_indices))]


def _project_on_principal_component(pair_ranges: Segments, class_weights: Floats) -> Floats:
    """Return each category's class proportions projected on the first principal component of its (node, feature)
    pair.

    `class_weights` has shape (class_count, category_count), and `pair_ranges` groups its columns by pair.
    """
    category_weight = class_weights.sum(axis=0)
    mean_proportions = divide_or_zero(
        pair_ranges.reduce_sum(class_weights), pair_ranges.reduce_sum(category_weight)
    )
    centered_proportions = divide_or_zero(class_weights, category_weight) - pair_ranges.broadcast_values(
        mean_proportions
    )
    weighted_squared_distance = category_weight * (centered_proportions**2).sum(axis=0)
    # The power iteration starts from the category that deviates most from the mean.
    axis = centered_proportions.take(
        pair_ranges.find_first(
            weighted_squared_distance
            == pair_ranges.broadcast_values(pair_ranges.reduce_max(weighted_squared_distance))
        ),
        axis=1,
    )
    for _ in range(_POWER_ITERATIONS):
        axis = pair_ranges.reduce_sum(
            centered_proportions
            * (category_weight * (centered_proportions * pair_ranges.broadcast_values(axis)).sum(axis=0))
        )
        axis = divide_or_zero(axis, np.linalg.norm(axis, axis=0))
    return np.asarray((centered_proportions * pair_ranges.broadcast_values(axis)).sum(axis=0))


def _get_subset_batch_size(context: SplitContext) -> int:
    """Return how many subsets to score per batch: the gains fit the CPU cache, and the statistics 4 MB."""
    return min(2**14, 2**19 // context.objective.stat_count)


def _decode_gray_subsets(subset_indices: Ints, category_count: int) -> Ints:
    """Return the 0/1 membership, with shape (len(subset_indices), category_count), of subsets in Gray-code order.

    rpart enumerates subsets in this order, so ties are broken as it breaks them.
    """
    gray_codes = subset_indices ^ (subset_indices >> 1)
    return np.asarray(gray_codes[:, None] >> np.arange(category_count) & 1)


def _sum_all_subsets(category_stats: Floats) -> Floats:
    """Sum `category_stats`, of shape (..., n), over each of the 2**n subsets of its last axis, in Gray-code order."""
    category_count = category_stats.shape[-1]
    subset_masks = _decode_gray_subsets(np.arange(1 << category_count), category_count)
    return np.asarray(category_stats @ subset_masks.T.astype(float))


def _search_all_subsets(context: SplitContext, pair_indices: Ints, entry_indices: Ints) -> None:
    """Score every two-subset partition of the categories of each (node, feature) pair, and store the best in
    `context`.

    `entry_indices` locates each pair's categories in `context.histogram`, with shape (len(pair_indices),
    category_count). A subset is the union of a subset of the low half of the categories and one of the high half, so
    only the halves are enumerated. The last category is never in the subset, which skips mirror images.
    """
    category_stats, category_count = context.histogram.stats[:, entry_indices], entry_indices.shape[1]
    total_stats, low_category_count = category_stats.sum(axis=2, keepdims=True), category_count // 2
    low_subsets = _sum_all_subsets(category_stats[..., :low_category_count])
    high_subsets = _sum_all_subsets(category_stats[..., low_category_count:-1])
    low_complements = category_stats[..., :low_category_count].sum(axis=2, keepdims=True) - low_subsets
    high_complements = category_stats[..., low_category_count:].sum(axis=2, keepdims=True) - high_subsets
    parent_impurity = context.objective.compute_impurity(total_stats)[..., None]
    gain_tolerance = context.gain_tolerance[pair_indices // context.feature_count]
    best_gain, best_subset = np.full(len(pair_indices), -np.inf), np.zeros(len(pair_indices), dtype=np.int64)
    # A Gray code enumerates its low bits forward and backward in turn. An even block always starts forward.
    block_size = max(_get_subset_batch_size(context) >> (low_category_count + 1), 1) * 2
    for block_start in range(0, high_subsets.shape[2], block_size):
        block_slice = slice(block_start, block_start + block_size)
        gain = parent_impurity - _compute_union_impurity(context, high_subsets[..., block_slice], low_subsets)
        gain -= _compute_union_impurity(context, high_complements[..., block_slice], low_complements)
        gain[:, 1::2] = gain[:, 1::2, ::-1]
        gain = gain.reshape(len(pair_indices), -1)
        block_best_gain = gain.max(axis=1)
        improved_indices = np.flatnonzero(block_best_gain > best_gain + gain_tolerance)
        subset_offsets = np.argmax(
            gain[improved_indices] >= (block_best_gain - gain_tolerance)[improved_indices, None], axis=1
        )
        best_gain[improved_indices] = gain[improved_indices, subset_offsets]
        best_subset[improved_indices] = (block_start << low_category_count) + subset_offsets
    has_split, subset_membership = np.isfinite(best_gain), _decode_gray_subsets(best_subset, category_count)
    context.gain[pair_indices] = _compute_binary_gain(
        context, (category_stats * subset_membership).sum(axis=2), total_stats[..., 0]
    )
    context.entry_branch[entry_indices[has_split]] = subset_membership[has_split] == 0


def _compute_union_impurity(
    context: SplitContext, first_subset_stats: Floats, second_subset_stats: Floats
) -> Floats:
    """Return the impurity of every union of a first and a second category subset; inf if its weight is under
    `min_leaf`.

    The inputs are class weights of shapes (class_count, k, m) and (class_count, k, n), for k (node, feature) pairs.
    The result has shape (k, m, n).
    """
    objective = context.objective
    if objective.is_in_bits:
        impurity = objective.compute_impurity(_add_outer(first_subset_stats, second_subset_stats))
    else:  # Gini's sum of squares is |a|² + 2a·b + |b|², so one matrix product sums over the classes
        first_weighted = objective.apply_class_weights(first_subset_stats)
        second_weighted = objective.apply_class_weights(second_subset_stats)
        square_sums = 2 * first_weighted.transpose(1, 2, 0) @ second_weighted.swapaxes(0, 1)
        square_sums += _add_outer(
            (first_weighted * first_weighted).sum(axis=0), (second_weighted * second_weighted).sum(axis=0)
        )
        total_weight = _add_outer(
            objective.compute_weight(first_weighted), objective.compute_weight(second_weighted)
        )
        impurity = total_weight - divide_or_zero(square_sums, total_weight)
    union_weight = _add_outer(
        objective.compute_weight(first_subset_stats), objective.compute_weight(second_subset_stats)
    )
    impurity[union_weight < context.min_branch_weight] = np.inf
    return impurity


def _add_outer(first: Floats, second: Floats) -> Floats:
    """Return the outer sum over the last axis: shapes (..., m) and (..., n) give (..., m, n)."""
    return first[..., None] + second[..., None, :]


def _compute_binary_gain(context: SplitContext, side_stats: Floats, total_stats: Floats) -> Floats:
    """Return the gain of splitting `side_stats` off `total_stats`; -inf if either side is under `min_leaf`."""
    objective, other_stats = context.objective, total_stats - side_stats
    smaller_weight = np.minimum(objective.compute_weight(side_stats), objective.compute_weight(other_stats))
    gain = (
        objective.compute_impurity(total_stats)
        - objective.compute_impurity(side_stats)
        - objective.compute_impurity(other_stats)
    )
    return np.where(smaller_weight >= context.min_branch_weight, gain, -np.inf)


def _refine_by_local_search(context: SplitContext, entry_indices: Ints) -> None:
    """Improve the binary splits stored in `context` by moving categories to the other branch.

    `entry_indices` locates the categories in `context.histogram`. Each pass moves all categories whose move alone would
    raise the gain, or only the best one if that gains more.
    """
    for _ in range(_MAX_LOCAL_SEARCH_PASSES):
        if not len(entry_indices):
            return
        pair_ranges = Segments(context.entry_segment[entry_indices])
        category_stats = context.get_entry_stats(entry_indices)
        category_branches = context.entry_branch[entry_indices]
        total_stats = pair_ranges.reduce_sum(category_stats)
        gain_to_beat = (
            context.gain[pair_ranges.ids] + context.gain_tolerance[pair_ranges.ids // context.feature_count]
        )
        right_stats_after_move = pair_ranges.broadcast_values(
            pair_ranges.reduce_sum(category_stats * category_branches)
        ) + category_stats * (1 - 2 * category_branches)
        move_gain = _compute_binary_gain(
            context, right_stats_after_move, pair_ranges.broadcast_values(total_stats)
        )
        is_improving = move_gain > pair_ranges.broadcast_values(gain_to_beat)
        best_move_gain = pair_ranges.reduce_max(move_gain)
        combined_move_gain = _compute_binary_gain(
            context, pair_ranges.reduce_sum(category_stats * (category_branches ^ is_improving)), total_stats
        )
        best_move_indices = pair_ranges.find_first(move_gain == pair_ranges.broadcast_values(best_move_gain))
        is_best_move = np.arange(len(entry_indices)) == pair_ranges.broadcast_values(best_move_indices)
        is_moved = is_improving & (
            is_best_move | pair_ranges.broadcast_values(combined_move_gain >= best_move_gain)
        )
        context.entry_branch[entry_indices] = category_branches ^ is_moved
        has_improved = best_move_gain > gain_to_beat
        context.gain[pair_ranges.ids[has_improved]] = np.maximum(best_move_gain, combined_move_gain)[
            has_improved
        ]
        entry_indices = entry_indices[pair_ranges.broadcast_values(has_improved)]
