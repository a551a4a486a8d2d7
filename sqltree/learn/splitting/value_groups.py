"""C5.0's value groups: merge categories pairwise, and keep the grouping with the highest gain ratio."""

from functools import cache

import numpy as np

from sqltree.learn.arrays import (
    WEIGHT_TOLERANCE,
    Floats,
    Ints,
    Segments,
    compute_x_log_x,
    concatenate_ranges,
    divide_or_zero,
    sum_by_group,
)
from sqltree.learn.objectives import Objective
from sqltree.learn.splitting.categorical import sort_by_response
from sqltree.learn.splitting.category_merging import (
    AgglomerativeMerger,
    iter_index_batches,
    renumber_groups,
)
from sqltree.learn.splitting.context import SplitContext

# Merging takes quadratic time, so with more categories than this, those of similar response start in one group.
_MAX_INITIAL_GROUPS = 32


def find_value_group_splits(context: SplitContext) -> None:
    """Store in `context` a split with one branch per group of categories, for every categorical feature."""
    entry_indices = np.flatnonzero(~context.is_ordered_entry & context.is_assignable_entry)
    if not len(entry_indices):
        return
    pair_ranges = Segments(context.entry_segment[entry_indices])
    exceeds_limit = pair_ranges.broadcast_values(pair_ranges.sizes > _MAX_INITIAL_GROUPS)
    entry_indices[exceeds_limit] = sort_by_response(context, entry_indices[exceeds_limit])
    group_counts = np.minimum(pair_ranges.sizes, _MAX_INITIAL_GROUPS)
    category_ranks = np.arange(len(entry_indices)) - pair_ranges.broadcast_values(pair_ranges.starts)
    initial_groups = (
        category_ranks
        * pair_ranges.broadcast_values(group_counts)
        // pair_ranges.broadcast_values(pair_ranges.sizes)
    )
    # Segments are batched by their group count rounded up to a power of two, and padded with empty groups.
    padded_sizes = np.where(group_counts > 1, 2 ** np.ceil(np.log2(group_counts)).astype(np.int64), 0)
    for padded_size in np.unique(padded_sizes[padded_sizes > 0]).tolist():
        floats_per_pair = padded_size * max(padded_size, context.objective.stat_count)
        for batch_pairs in iter_index_batches(np.flatnonzero(padded_sizes == padded_size), floats_per_pair):
            batch_indices = np.arange(len(batch_pairs)).repeat(pair_ranges.sizes[batch_pairs])
            bin_offsets = concatenate_ranges(pair_ranges.starts[batch_pairs], pair_ranges.sizes[batch_pairs])
            batch_entry_indices, category_groups = entry_indices[bin_offsets], initial_groups[bin_offsets]
            group_stats = sum_by_group(
                batch_indices * padded_size + category_groups,
                context.get_entry_stats(batch_entry_indices),
                len(batch_pairs) * padded_size,
            )
            gain, group_branches = _find_best_grouping(
                context,
                pair_ranges.ids[batch_pairs],
                group_stats.reshape(-1, len(batch_pairs), padded_size),
                pair_ranges.sizes[batch_pairs],
            )
            context.gain[pair_ranges.ids[batch_pairs]] = gain
            context.entry_branch[batch_entry_indices] = group_branches[batch_indices, category_groups]


def _find_best_grouping(
    context: SplitContext, pair_indices: Ints, stats: Floats, category_counts: Ints
) -> tuple[Floats, Ints]:
    """Merge the category groups of each (node, feature) pair down to two, keeping the grouping with the best gain
    ratio.

    `stats` has shape (class_count, len(pair_indices), max_groups). Returns each pair's gain in bits, less the
    minimum-description-length penalty for its grouping, and the branch of each initial group, with shape
    (len(pair_indices), max_groups).
    """
    objective = context.objective
    node_weight = context.node_weight[pair_indices // context.feature_count]
    missing_weight_x_log_x = compute_x_log_x(np.maximum(node_weight - stats.sum(axis=(0, 2)), 0))
    group_impurity = objective.compute_impurity(stats)
    parent_impurity = objective.compute_impurity(stats.sum(axis=2))
    mdl_penalty = _compute_grouping_penalties(1 << int(category_counts.max()).bit_length())[category_counts]
    best_ratio, best_gain = np.zeros(len(pair_indices)), np.full(len(pair_indices), -np.inf)
    best_labels = np.tile(np.arange(stats.shape[2], dtype=np.int8), (len(pair_indices), 1))

    # A merge never raises the gain, so a segment stops once its gain is below the penalty.
    min_gain = -WEIGHT_TOLERANCE * node_weight
    context.fails_mdl_penalty[pair_indices] = (
        parent_impurity - group_impurity.sum(axis=1) - mdl_penalty < min_gain
    )
    viable_indices = np.flatnonzero(~context.fails_mdl_penalty[pair_indices])
    merger = _ImpurityMerger(objective, stats[:, viable_indices], group_impurity[viable_indices])
    problem_indices = np.arange(len(viable_indices))
    while len(problem_indices):
        active_indices = viable_indices[problem_indices]
        group_weights = objective.compute_weight(merger.stats.take(problem_indices, axis=1))
        gain = (
            parent_impurity[active_indices]
            - merger.group_impurity[problem_indices].sum(axis=1)
            - mdl_penalty[active_indices]
        )
        split_information = (
            compute_x_log_x(node_weight[active_indices])
            - compute_x_log_x(group_weights).sum(axis=1)
            - missing_weight_x_log_x[active_indices]
        )
        gain_ratio = divide_or_zero(gain, np.maximum(split_information, WEIGHT_TOLERANCE))
        is_valid = (group_weights >= context.min_branch_weight).sum(axis=1) >= 2
        # A tie goes to fewer groups.
        is_better = is_valid & (gain_ratio >= best_ratio[active_indices] - 1e-10)
        penalized_indices = active_indices[is_valid & (gain < 0)]
        context.fails_mdl_penalty[pair_indices[penalized_indices]] = True
        improved_indices = active_indices[is_better]
        best_ratio[improved_indices], best_gain[improved_indices] = gain_ratio[is_better], gain[is_better]
        best_labels[improved_indices] = merger.labels[problem_indices[is_better]]
        problem_indices = problem_indices[
            (gain >= min_gain[active_indices]) & (merger.group_counts[problem_indices] > 2)
        ]
        groups_to_merge, _ = merger.find_most_similar_pair(problem_indices)
        merger.merge_with_nearest(problem_indices, groups_to_merge)
    return best_gain, renumber_groups(best_labels)


class _ImpurityMerger(AgglomerativeMerger):
    """Clusters categories by merging the two groups whose union adds the least impurity per unit of row weight."""

    def __init__(self, objective: Objective, stats: Floats, group_impurity: Floats) -> None:
        self.group_impurity = group_impurity.copy()
        self._segment_weight = np.repeat(np.maximum(stats.sum(axis=(0, 2)), 1e-300), stats.shape[2])
        all_false = np.full(len(group_impurity), False)
        super().__init__(objective, stats, is_ordered=all_false, has_floating=all_false)

    def _compute_similarity(self, first: Ints, second: Ints) -> Floats:
        merged_impurity = self.objective.compute_impurity(
            self._get_group_stats(first) + self._get_group_stats(second)
        )
        impurity_increase = (
            merged_impurity - self.group_impurity.take(second) - self.group_impurity.take(first)
        )
        return np.asarray(-(impurity_increase / self._segment_weight[first]).round(11))

    def _update_cached_values(self, kept: Ints, removed: Ints) -> None:
        self.group_impurity.put(kept, self.objective.compute_impurity(self._get_group_stats(kept)))
        self.group_impurity.put(removed, 0)


@cache
def _compute_grouping_penalties(table_size: int) -> Floats:
    """Return a table of MDL penalties in bits, indexed by category count, up to `table_size` exclusive.

    The penalty is log2 of the number of partitions into 2 to `_MAX_INITIAL_GROUPS` groups, a sum of Stirling
    numbers of the second kind. It is the analog of C4.5's threshold penalty, and is 0 up to three categories.
    """
    penalties = np.zeros(table_size)
    log_stirling = np.append(0.0, np.full(_MAX_INITIAL_GROUPS, -np.inf))  # indexed by group count
    log_group_counts = np.log2(np.arange(1, len(log_stirling)))
    for category_count in range(1, table_size):
        log_stirling = np.append(
            -np.inf, np.logaddexp2(log_stirling[1:] + log_group_counts, log_stirling[:-1])
        )
        penalties[category_count] = np.logaddexp2.reduce(log_stirling[2:]) if category_count > 3 else 0
    return penalties
