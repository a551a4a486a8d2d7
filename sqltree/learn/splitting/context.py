"""The inputs and results of the split search for a batch of nodes, as flat arrays.

An *entry* is one non-empty (node, feature, bin) of the sparse histogram. Bin 0 holds missing values.
A *segment* is all entries of one feature at one node; its index is `node_index * feature_count + feature_index`.
*Statistics* (`stats`) are an objective's sums over rows, always with shape (stat_count, ...).
A *gain* is a node's impurity minus its children's, summed over rows and not averaged.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from sqltree.learn.arrays import (
    WEIGHT_TOLERANCE,
    Bools,
    Floats,
    Ints,
    Segments,
    concatenate_ranges,
    sum_by_group,
)
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.histogram import Histogram
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.tree_node import NO_BRANCH, BinSplit, TreeNode, build_bin_splits


class SplitContext:
    """The histogram of a batch of nodes, and the best partition found so far for each node and feature.

    A *segment* is one (node, feature) pair, with the index node_index * feature_count + feature_index. An *entry* is
    one non-empty histogram bin of a segment.

    Attributes of shape (node_count,):
        node_weight, node_impurity, node_response: the objective's values for all rows of the node.
        node_class_count: the number of classes that have rows in the node; 2 for a numeric target.
        gain_tolerance: gains that differ by no more than this are tied.
        records_competitors: whether the node stores its competing splits. Set by the caller.

    Attributes of shape (segment_count,):
        segment_starts, segment_sizes: the range of entries. `segment_starts` has one more item, the entry count.
        is_ordered_segment: whether the feature is numeric or ordinal.
        gain: the gain of the best partition; -inf where the feature cannot split the node.
        threshold_count: the number of valid split points that the best one was chosen from.
        selection_bias: the part of `gain` that choosing among many partitions would give on noise.
        threshold_penalty: what averaging over thresholds subtracts from `gain` when the features are ranked.
        scores: one such array for each named score that is stored with a competing split.

    Attributes of shape (entry_count,):
        entry_segment: the segment index.
        entry_branch: the branch in the segment's best partition, or NO_BRANCH.
        is_ordered_entry: whether the feature is numeric or ordinal.
        is_assignable_entry: False for the missing bin if the search does not assign it a branch.
    """

    def __init__(
        self,
        nodes: Sequence[TreeNode],
        histogram: Histogram,
        bin_mappers: Sequence[BinMapper],
        objective: Objective,
        parameters: TrainingParameters,
    ) -> None:
        self.nodes = nodes
        self.histogram = histogram
        self.bin_mappers = bin_mappers
        self.objective = objective
        self.parameters = parameters
        self.feature_count = len(bin_mappers)
        self.assigns_missing = parameters.missing in ("learned", "branch")
        self.uses_c45_rules = parameters.criterion == "gain_ratio" and objective.supports_c45_corrections
        self.averages_thresholds = (
            parameters.prune == "auto"
            and parameters.correct_selection_bias
            and parameters.criterion != "gain_ratio"
        )
        # Positive even for min_leaf=0, so that an empty branch is never valid.
        self.min_branch_weight = max(parameters.min_leaf - WEIGHT_TOLERANCE, 1e-300)
        self.observation_weight = parameters.observation_weight  # the caller replaces it for a subsample
        # A forest sets them; see `estimate_noise_fractions`.
        self.noise_fractions = np.ones(self.feature_count)

        node_count, non_empty_bin_count = len(nodes), len(histogram.keys)
        self.node_stats = node_stats = histogram.compute_node_totals(node_count)
        self.node_weight = objective.compute_weight(node_stats)
        self.node_impurity = objective.compute_impurity(node_stats)
        self.node_response = objective.compute_response(node_stats)
        self.node_class_count = objective.count_present_classes(node_stats)
        self.gain_tolerance = objective.compute_gain_tolerance(node_stats)
        self.records_competitors = np.full(node_count, False)
        self.is_lookahead = np.full(node_count, False)

        pair_count = node_count * self.feature_count
        self.segment_starts = np.append(histogram.find_segment_starts(node_count), non_empty_bin_count)
        self.segment_sizes = self.segment_starts[1:] - self.segment_starts[:-1]
        self.is_ordered_segment = np.array([mapper.is_ordered for mapper in bin_mappers] * node_count)
        self.gain = np.full(pair_count, -np.inf)
        self.threshold_count = np.zeros(pair_count)
        self.selection_bias = np.zeros(pair_count)
        self.threshold_penalty = np.zeros(pair_count)
        self.scores: dict[str, Floats] = {}
        self.is_noise = np.full(pair_count, False)
        self.violates_monotone = np.full(pair_count, False)
        self.fails_c45_min_weight = np.full(pair_count, False)
        self.has_below_average_gain = np.full(pair_count, False)
        self.fails_mdl_penalty = np.full(pair_count, False)
        self.forced_splits: dict[int, BinSplit] = {}  # by segment index, where the user gave the branches

        self.entry_segment = np.repeat(np.arange(pair_count), self.segment_sizes)
        self.entry_branch = np.full(non_empty_bin_count, NO_BRANCH)
        self.is_ordered_entry = np.repeat(self.is_ordered_segment, self.segment_sizes)
        self.is_assignable_entry = (
            np.full(non_empty_bin_count, True) if self.assigns_missing else histogram.entry_bin > 0
        )

    @cached_property
    def gain_per_nat(self) -> Floats:
        """For each node, the impurity reduction that corresponds to a log-likelihood increase of 1 (one nat)."""
        if self.objective.is_in_bits:
            return np.full(len(self.nodes), self.observation_weight / math.log(2))
        impurity_per_row = self.objective.compute_dispersion(self.node_stats) * self.observation_weight
        return np.asarray(2 * impurity_per_row / np.maximum(self.node_class_count - 1, 1))

    @cached_property
    def category_counts(self) -> Ints:
        """The number of categories that each (node, feature) pair assigns to branches; 0 for an ordered feature."""
        return np.where(self.is_ordered_segment, 0, self.count_assignable_bins())

    def get_histogram_slice(self, pair_index: int) -> slice:
        """Return the slice of the histogram arrays that holds the non-empty bins of one feature at one node.

        `pair_index` is node_index * feature_count + feature_index.
        """
        return slice(self.segment_starts[pair_index], self.segment_starts[pair_index + 1])

    def get_entry_stats(self, entry_indices: Ints) -> Floats:
        """Return the target sums (such as class weights) at `entry_indices` of the sparse histogram, with shape
        (stat_count, len(entry_indices)).
        """
        return self.histogram.stats.take(entry_indices, axis=1)

    def count_assignable_bins(self) -> Ints:
        """Return the number of non-empty bins per (node, feature) pair. The bin of missing values counts only if the
        search assigns it a branch.
        """
        if self.assigns_missing:
            return self.segment_sizes
        return np.asarray(self.segment_starts[1:] - self.histogram.find_segment_starts(len(self.nodes), 1))

    def group_pairs_by_bin_count(self, bin_mask: Bools) -> Iterator[tuple[Ints, Ints]]:
        """Group the (node, feature) pairs by how many of their histogram bins `bin_mask` selects, if at least two.

        Yields, for each such count, the pairs' indices, of shape (n,), and their bins' histogram indices, of shape
        (n, count).
        """
        entry_indices = np.flatnonzero(bin_mask)
        pair_ranges = Segments(self.entry_segment[entry_indices])
        for selected_bin_count in np.unique(pair_ranges.sizes[pair_ranges.sizes > 1]):
            has_selected_bin_count = pair_ranges.sizes == selected_bin_count
            yield (
                pair_ranges.ids[has_selected_bin_count],
                entry_indices[
                    pair_ranges.starts[has_selected_bin_count, None] + np.arange(selected_bin_count)
                ],
            )

    def compute_branch_stats(self, pair_indices: Ints) -> tuple[Floats, Ints]:
        """Sum the target statistics by branch for the best split of each (node, feature) pair in `pair_indices`.

        Returns the sums, with shape (stat_count, total columns), and each pair's number of columns: one for each
        branch, then one for the bins that no branch takes.
        """
        entry_indices = concatenate_ranges(
            self.segment_starts[pair_indices], self.segment_sizes[pair_indices]
        )
        pair_ranges, bin_branches = (
            Segments(self.entry_segment[entry_indices]),
            self.entry_branch[entry_indices],
        )
        column_counts = np.maximum.reduceat(bin_branches, pair_ranges.starts) + 2
        column_offsets = np.where(
            bin_branches == NO_BRANCH, pair_ranges.broadcast_values(column_counts - 1), bin_branches
        )
        column_indices = (
            pair_ranges.broadcast_values(np.cumsum(column_counts) - column_counts) + column_offsets
        )
        return sum_by_group(
            column_indices, self.get_entry_stats(entry_indices), int(column_counts.sum())
        ), column_counts

    def compute_partition_gain(self, pair_index: int, branch_stats: Floats) -> float:
        """Return the impurity reduction of a split whose branches have `branch_stats`, of shape (stat_count,
        branch_count).

        `pair_index` is the split's node_index * feature_count + feature_index.
        """
        node_response = self.node_response[pair_index // self.feature_count]
        parent_cost = self.objective.compute_split_cost(branch_stats.sum(axis=1), node_response)
        return float(parent_cost - self.objective.compute_split_cost(branch_stats, node_response).sum())

    def build_splits(self, pair_indices: Ints, entry_branch: Ints | None = None) -> list[BinSplit]:
        """Return a BinSplit for each (node, feature) pair in `pair_indices`: the split that the user forced, or else
        the best one found.

        If `entry_branch`, the branch of every non-empty histogram bin, is given, build the splits that it describes
        instead.
        """
        histogram, bin_counts = self.histogram, self.segment_sizes[pair_indices]
        node_indices, feature_indices = np.divmod(pair_indices, self.feature_count)
        entry_indices = concatenate_ranges(self.segment_starts[pair_indices], bin_counts)
        first_bin_keys = node_indices * histogram.total_bin_count + histogram.feature_offsets[feature_indices]
        feature_bins = histogram.keys[entry_indices] - first_bin_keys.repeat(bin_counts)
        bin_branches = (self.entry_branch if entry_branch is None else entry_branch)[entry_indices]
        mappers = [self.bin_mappers[index] for index in feature_indices.tolist()]
        splits = build_bin_splits(
            feature_indices.tolist(),
            mappers,
            bin_counts,
            feature_bins,
            bin_branches,
            self.parameters.threshold,
        )
        if entry_branch is not None:
            return splits
        return [
            self.forced_splits.get(pair_index, split)
            for pair_index, split in zip(pair_indices.tolist(), splits, strict=True)
        ]
