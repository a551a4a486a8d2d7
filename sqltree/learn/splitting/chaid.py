"""CHAID (Kass 1980): merge categories that do not differ significantly, and score the split by its p-value."""

import math
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np

from sqltree.learn.arrays import WEIGHT_TOLERANCE, Bools, Floats, Ints, concatenate_ranges, sum_by_group
from sqltree.learn.objectives import Objective
from sqltree.learn.splitting.categorical import sort_by_response
from sqltree.learn.splitting.category_merging import (
    AgglomerativeMerger,
    iter_index_batches,
    renumber_groups,
)
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.significance import (
    SignificanceTest,
    compute_log_bonferroni_multiplier,
    create_significance_test,
)

# Merging takes quadratic time, so with more categories than this, those of similar response start in one group.
_MAX_INITIAL_GROUPS = 64
# Segments are scored in bands of ascending category count. The cheap ones let many expensive ones be skipped.
_CATEGORY_COUNT_RANGE_EDGES = (1, 16, 32, _MAX_INITIAL_GROUPS)


class _ChaidScores(NamedTuple):
    """The significance test results of CHAID splits, one item per (node, feature) pair. The logarithms are natural."""

    statistic: Floats
    dof: Floats
    log_unadjusted_p_value: Floats
    log_adjusted_p: Floats


class _NodeFeatureBatch:
    """The category statistics of a batch of (node, feature) pairs, `segments`, before CHAID merges their categories.

    `stats` has shape (stat_count, max_groups, len(segments)), padded with empty groups. `entries` are the categories'
    histogram indices; `entry_rows` gives each one's index in `segments`, and `entry_groups` its initial group.
    """

    def __init__(self, context: SplitContext, segments: Ints, initial_groups: Ints) -> None:
        first_entry_indices = context.segment_starts[segments]
        self.segments = segments
        self.category_counts = context.segment_sizes[segments]
        self.is_ordered = context.is_ordered_entry[first_entry_indices]
        self.has_floating = self.is_ordered & (context.histogram.entry_bin[first_entry_indices] == 0)
        self.entries = concatenate_ranges(first_entry_indices, self.category_counts)
        self.entry_rows = np.arange(len(first_entry_indices)).repeat(self.category_counts)
        self.entry_groups = initial_groups[self.entries]
        self._entry_stats = context.get_entry_stats(self.entries)
        self.stats = self.sum_by_label(self.entry_groups)

    def sum_by_label(self, labels: Ints) -> Floats:
        """Sum the target statistics of the categories by group, where `labels` has each category's group index.

        The result has shape (stat_count, max_groups, number of (node, feature) pairs in the batch).
        """
        max_groups, pair_count = int(self.entry_groups.max()) + 1, len(self.segments)
        group_stats = sum_by_group(
            self.entry_rows * max_groups + labels, self._entry_stats, pair_count * max_groups
        )
        return group_stats.reshape(-1, pair_count, max_groups).swapaxes(1, 2)


class _SignificanceMerger(AgglomerativeMerger):
    """Clusters categories for CHAID by merging the two groups whose targets differ least significantly (the highest
    p-value).
    """

    def __init__(self, objective: Objective, test: SignificanceTest, batch: _NodeFeatureBatch) -> None:
        self._test = test
        super().__init__(objective, batch.stats.swapaxes(1, 2), batch.is_ordered, batch.has_floating)

    def _compute_similarity(self, first: Ints, second: Ints) -> Floats:
        return self._test.compute_similarity(
            self._get_group_stats(first), self._get_group_stats(second)
        ).round(10)


def find_chaid_splits(context: SplitContext) -> None:
    """Store in `context` the CHAID partition, gain and test results of every feature at every node.

    A feature is skipped if it provably can be neither the node's split nor one of the recorded runner-up splits.
    """
    significance_test, category_counts = create_significance_test(context.objective), context.segment_sizes
    stat_count = context.objective.stat_count
    initial_groups = _assign_initial_groups(context)
    needs_scoring = np.full(len(category_counts), True)
    score_table = np.zeros((len(_ChaidScores._fields), len(category_counts)))
    scores = _ChaidScores(*score_table)  # views of the table's rows
    for min_size_exclusive, max_size in pairwise(_CATEGORY_COUNT_RANGE_EDGES):
        pairs_in_size_range = np.flatnonzero(
            (category_counts > min_size_exclusive)
            & (np.minimum(category_counts, _MAX_INITIAL_GROUPS) <= max_size)
        )
        if min_size_exclusive > 1:
            for pair_indices in iter_index_batches(pairs_in_size_range, max_size * stat_count):
                pair_batch = _NodeFeatureBatch(context, pair_indices, initial_groups)
                needs_scoring[pair_indices] = _mask_features_worth_scoring(
                    context, significance_test, pair_batch, scores.log_adjusted_p
                )
        for pair_indices in iter_index_batches(
            pairs_in_size_range[needs_scoring[pairs_in_size_range]], max_size * max(max_size, stat_count)
        ):
            pair_batch = _NodeFeatureBatch(context, pair_indices, initial_groups)
            score_table[:, pair_indices] = _partition_batch(context, significance_test, pair_batch)
    context.scores = {
        context.objective.significance_test: scores.statistic,
        "degrees_of_freedom": scores.dof,
        "raw_p": np.exp(scores.log_unadjusted_p_value),
        "p": np.exp(scores.log_adjusted_p),
        "log10_p": scores.log_adjusted_p / math.log(10),
    }


def _assign_initial_groups(context: SplitContext) -> Ints:
    """Return the group in which each non-empty histogram bin starts CHAID's merging, numbered per (node, feature)
    pair.

    Every bin has its own group, unless its pair has more than `_MAX_INITIAL_GROUPS` bins.
    """
    category_counts = context.segment_sizes[context.entry_segment]
    category_ranks = np.arange(len(category_counts)) - context.segment_starts[context.entry_segment]
    exceeds_limit = category_counts > _MAX_INITIAL_GROUPS
    if (needs_sorting := exceeds_limit & ~context.is_ordered_entry).any():
        entry_indices = np.flatnonzero(needs_sorting)
        category_ranks[sort_by_response(context, entry_indices)] = category_ranks[entry_indices].copy()
    # The first category, which may be the floating one, keeps a group of its own.
    coarse_ranks = 1 + (category_ranks - 1) * (_MAX_INITIAL_GROUPS - 1) // np.maximum(category_counts - 1, 1)
    return np.asarray(np.where(exceeds_limit & (category_ranks > 0), coarse_ranks, category_ranks))


def _mask_features_worth_scoring(
    context: SplitContext,
    significance_test: SignificanceTest,
    batch: _NodeFeatureBatch,
    log_adjusted_p: Floats,
) -> Bools:
    """Return a mask of the (node, feature) pairs in `batch` that could still be their node's best or runner-up split.

    `log_adjusted_p` has the results so far, one per pair of `context`. Merging never increases the variation between
    groups, and c unordered categories form r groups in at least r^(c - r) ways. Together these give a lower bound on
    the adjusted p-value of any partition.
    """
    parameters = context.parameters
    node_indices, feature_indices = np.divmod(batch.segments, context.feature_count)
    min_weight = max(parameters.min_leaf - WEIGHT_TOLERANCE, WEIGHT_TOLERANCE)
    max_groups = np.minimum(
        batch.category_counts, context.node_weight[node_indices] / min_weight + WEIGHT_TOLERANCE
    )
    group_counts = np.arange(2, min(int(max_groups.max()), _MAX_INITIAL_GROUPS) + 1)[:, None]
    log_unadjusted_p_value = significance_test.compute_log_p_value(
        significance_test.compare_groups(batch.stats, group_counts)
    )
    has_bonferroni_multiplier = ~batch.is_ordered & (parameters.bonferroni and not parameters.exhaustive)
    log_multiplier = np.where(has_bonferroni_multiplier, batch.category_counts - group_counts, 0) * np.log(
        group_counts
    )
    log_p_bounds = log_unadjusted_p_value * (1 + WEIGHT_TOLERANCE) - WEIGHT_TOLERANCE + log_multiplier
    min_log_p = log_p_bounds.min(axis=0, where=group_counts <= max_groups, initial=0)[:, None]

    known_log_p = np.where(np.isfinite(context.gain), log_adjusted_p, np.inf).reshape(
        -1, context.feature_count
    )
    known_log_p = known_log_p[node_indices]
    is_earlier_feature = np.arange(context.feature_count) < feature_indices[:, None]
    better_feature_count = np.where(
        is_earlier_feature, known_log_p <= min_log_p, known_log_p < min_log_p
    ).sum(axis=1)
    competitor_count = np.where(context.records_competitors[node_indices], parameters.competitors, 0)
    # A forced split may name any feature, and at a root every feature is checked for target leakage.
    needs_all_features = np.array([bool(node.forced_split) or not node.depth for node in context.nodes])
    return np.asarray((better_feature_count <= competitor_count) | needs_all_features[node_indices])


def _partition_batch(
    context: SplitContext, significance_test: SignificanceTest, batch: _NodeFeatureBatch
) -> _ChaidScores:
    """Merge the categories of `batch`, store the branches and gains in `context`, and return the test results."""
    objective, parameters = context.objective, context.parameters
    category_branches = _merge_groups(context, significance_test, batch)[batch.entry_rows, batch.entry_groups]
    context.entry_branch[batch.entries] = category_branches
    branch_stats = batch.sum_by_label(category_branches)
    branch_counts = (objective.compute_weight(branch_stats) > 0).sum(axis=0)
    node_response = context.node_response[batch.segments // context.feature_count]
    parent_cost = objective.compute_split_cost(branch_stats.sum(axis=1), node_response)
    gain = parent_cost - objective.compute_split_cost(branch_stats, node_response).sum(axis=0)
    context.gain[batch.segments] = np.where(branch_counts > 1, gain, -np.inf)

    test_statistic = significance_test.compare_groups(branch_stats)
    log_unadjusted_p_value = significance_test.compute_log_p_value(test_statistic)
    log_multiplier = np.zeros(len(branch_counts))
    is_adjusted = (branch_counts > 1) & parameters.bonferroni
    bonferroni_arguments = (
        values[is_adjusted].tolist()
        for values in (batch.category_counts, branch_counts, batch.is_ordered, batch.has_floating)
    )
    log_multiplier[is_adjusted] = list(
        map(compute_log_bonferroni_multiplier, *bonferroni_arguments, repeat(parameters.exhaustive))
    )
    return _ChaidScores(
        test_statistic.value,
        test_statistic.dof,
        log_unadjusted_p_value,
        np.minimum(log_multiplier + log_unadjusted_p_value, 0),
    )


def _merge_groups(
    context: SplitContext, significance_test: SignificanceTest, batch: _NodeFeatureBatch
) -> Ints:
    """Merge categories by CHAID, and return each initial group's branch, with shape (node-feature pairs, max_groups).

    Merging continues while a pair's p-value exceeds `alpha_merge`, a group is under `min_leaf`, or there are more
    than `max_branches` groups. Exhaustive CHAID merges down to two groups, and keeps the most significant grouping.
    """
    parameters, merger = context.parameters, _SignificanceMerger(context.objective, significance_test, batch)
    similarity_threshold = significance_test.convert_to_similarity(parameters.alpha_merge)
    active_problem_indices = np.arange(len(batch.segments))
    best_labels, best_log_p = np.zeros_like(merger.labels), np.full(len(active_problem_indices), np.inf)
    while len(active_problem_indices):
        group_counts = merger.group_counts[active_problem_indices]
        smallest_group, smallest_weight = merger.find_smallest_group(active_problem_indices)
        has_small_group = smallest_weight < parameters.min_leaf - WEIGHT_TOLERANCE
        is_valid = ~has_small_group & (group_counts <= (parameters.max_branches or _MAX_INITIAL_GROUPS))
        most_similar_group, similarity = merger.find_most_similar_pair(active_problem_indices)
        has_similar_pair = (similarity > similarity_threshold) & (group_counts > 2)
        if parameters.exhaustive:
            log_p = significance_test.compute_log_p_value(
                significance_test.compare_groups(merger.stats[:, active_problem_indices].swapaxes(1, 2))
            )
            is_best = is_valid & (log_p <= best_log_p[active_problem_indices])
            best_log_p[active_problem_indices[is_best]] = log_p[is_best]
            should_continue = group_counts > 2
        else:
            is_best = is_valid & ~has_similar_pair
            should_continue = ~is_best & (group_counts > 2)
        best_labels[active_problem_indices[is_best]] = merger.labels[active_problem_indices[is_best]]
        # Once no pair is similar, a group under min_leaf merges with its most similar group.
        groups_to_merge = np.where(has_small_group & ~has_similar_pair, smallest_group, most_similar_group)
        active_problem_indices = active_problem_indices[should_continue]
        merger.merge_with_nearest(active_problem_indices, groups_to_merge[should_continue])
    return renumber_groups(best_labels)
