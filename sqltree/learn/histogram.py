"""Sparse histograms of an objective's statistics by node, feature and bin.

A global bin index numbers the bins of all features consecutively: the feature's offset plus its bin index. An
entry is one non-empty global bin of one node. A segment is the entries of one feature at one node.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sqltree.learn.arrays import Floats, Ints, Segments, concatenate_ranges, find_indices, sum_by_group
from sqltree.learn.objectives import Objective


class NodeHistogram(NamedTuple):
    """One node's sparse histogram: its non-empty bins, ascending and numbered across all features, and their
    statistics.

    `stats` has shape (stat_count, len(global_bins)).
    """

    global_bins: Ints
    stats: Floats


@dataclass(frozen=True)
class Histogram:
    """The sparse histograms of several nodes, as one sorted list of entries: the non-empty (node, feature, bin)
    cells.

    Attributes:
        feature_offsets: Each feature's first index in a numbering of all features' bins (the global bin index),
            followed by `total_bin_count`.
        keys: For each entry, node index * `total_bin_count` + global bin index, in ascending order.
        stats: The objective's sums over each entry's rows, of shape (stat_count, entries).
    """

    objective: Objective
    feature_offsets: Ints
    keys: Ints
    stats: Floats

    @classmethod
    def from_nodes(
        cls, objective: Objective, feature_offsets: Ints, nodes: Sequence[NodeHistogram]
    ) -> Histogram:
        """Concatenate per-node histograms, giving `nodes[i]` the node index i."""
        keys = np.concatenate([node.global_bins for node in nodes])
        keys += np.repeat(
            np.arange(len(nodes)) * feature_offsets[-1], [len(node.global_bins) for node in nodes]
        )
        return cls(objective, feature_offsets, keys, np.concatenate([node.stats for node in nodes], axis=1))

    @property
    def total_bin_count(self) -> int:
        return int(self.feature_offsets[-1])

    @cached_property
    def entry_node(self) -> Ints:
        """The node index of each non-empty bin, parallel to `keys`."""
        return self.keys // self.total_bin_count

    @cached_property
    def entry_global_bin(self) -> Ints:
        """The index of each non-empty bin in the numbering of all features' bins, parallel to `keys`."""
        return self.keys - self.entry_node * self.total_bin_count

    @cached_property
    def entry_bin(self) -> Ints:
        """The index of each non-empty bin within its own feature, parallel to `keys`."""
        node_count = int(self.keys[-1]) // self.total_bin_count + 1 if len(self.keys) else 0
        feature_first_keys = (
            np.arange(node_count)[:, None] * self.total_bin_count + self.feature_offsets[:-1]
        ).ravel()
        bins_per_node_feature = np.diff(self.find_segment_starts(node_count), append=len(self.keys))
        return self.keys - feature_first_keys.repeat(bins_per_node_feature)

    @cached_property
    def entry_weight(self) -> Floats:
        """The total row weight in each non-empty bin, parallel to `keys`."""
        return self.objective.compute_weight(self.stats)

    def find_segment_starts(self, node_count: int, min_bin: Ints | int = 0) -> Ints:
        """Return, for each (node, feature) pair in node-major order, the index in the sorted `keys` at which its
        non-empty bins from `min_bin` upward start.
        """
        first_keys = np.arange(node_count)[:, None] * self.total_bin_count + (
            self.feature_offsets[:-1] + min_bin
        )
        return np.searchsorted(self.keys, first_keys.ravel())

    def count_non_empty_bins(self, node_count: int) -> Ints:
        """Return the number of non-empty bins of each node, over all features."""
        return np.diff(self._find_node_boundaries(node_count))

    def _find_node_boundaries(self, node_count: int) -> Ints:
        """Return `node_count` + 1 indices into `keys`, such that node i's bins lie from the i-th up to the next."""
        return np.searchsorted(self.keys, np.arange(node_count + 1) * self.total_bin_count)

    def split_by_node(self, node_count: int) -> list[NodeHistogram]:
        """Return the histogram of each of the first `node_count` nodes; their stats are views of this one's."""
        node_boundaries = self._find_node_boundaries(node_count)
        global_bins = np.repeat(np.arange(node_count) * -self.total_bin_count, np.diff(node_boundaries))
        global_bins += self.keys[: node_boundaries[-1]]
        return [
            NodeHistogram(global_bins[node_start:node_stop], self.stats[:, node_start:node_stop])
            for node_start, node_stop in pairwise(node_boundaries.tolist())
        ]

    def compute_node_totals(self, node_count: int) -> Floats:
        """Return each node's total statistics, of shape (stat_count, node_count), by summing the bins of its first
        feature.
        """
        node_indices = np.flatnonzero(self.count_non_empty_bins(node_count))
        node_start_indices = self._find_node_boundaries(node_count)[node_indices]
        node_first_keys = node_indices * self.total_bin_count
        next_feature_indices = np.searchsorted(
            self.feature_offsets, self.keys[node_start_indices] - node_first_keys, side="right"
        )
        first_feature_bin_counts = (
            np.searchsorted(self.keys, node_first_keys + self.feature_offsets[next_feature_indices])
            - node_start_indices
        )
        first_feature_stats = self.stats.take(
            concatenate_ranges(node_start_indices, first_feature_bin_counts), axis=1
        )
        return sum_by_group(
            np.repeat(node_indices, first_feature_bin_counts), first_feature_stats, node_count
        )

    def add_histogram(self, other: Histogram) -> Histogram:
        """Return a new histogram whose statistics in each (node, feature, bin) cell are the sum of this one's and
        `other`'s.
        """
        keys, stats = np.append(self.keys, other.keys), np.append(self.stats, other.stats, axis=1)
        return Histogram(
            self.objective, self.feature_offsets, *sum_histogram_cells(self.objective, keys, stats)
        )

    def subtract_histograms(self, subsets: Sequence[NodeHistogram], node_indices: Sequence[int]) -> Histogram:
        """Subtract `subsets[i]`, a histogram of some of the rows of node `node_indices[i]`, from that node's
        histogram.

        Returns a histogram of the bins that still have weight. This histogram's `stats` are overwritten.
        """
        subtrahend = self.from_nodes(self.objective, self.feature_offsets, subsets)
        key_shifts = (np.array(node_indices) - np.arange(len(subsets))) * self.total_bin_count
        keys = subtrahend.keys + key_shifts.repeat([len(subset.global_bins) for subset in subsets])
        matching_key_indices = find_indices(self.keys, keys)
        for minuend_stat, subtrahend_stat in zip(self.stats, subtrahend.stats, strict=True):
            np.subtract.at(minuend_stat, matching_key_indices, subtrahend_stat)
        non_empty_indices = np.flatnonzero(self.objective.compute_weight(self.stats) > 0)
        return replace(
            self, keys=self.keys.take(non_empty_indices), stats=self.stats.take(non_empty_indices, axis=1)
        )

    def get_subset_bin_weights(self, subset: Histogram) -> Floats:
        """Return, for each non-empty bin of this histogram, its row weight in `subset` (0 if absent), a histogram of
        some of the same rows.
        """
        subset_weights = np.zeros(len(self.keys))
        subset_weights[find_indices(self.keys, subset.keys)] = subset.entry_weight
        return subset_weights


def sum_histogram_cells(
    objective: Objective, keys: Ints, sums: Sequence[Floats] | Floats
) -> tuple[Ints, Floats]:
    """Build sparse histogram arrays by adding up the columns of `sums` that have the same key.

    `sums` has either one row per statistic, with `keys` identifying (node, bin) cells, or a single row of class
    weights, with each key equal to cell key * class count + class index.

    Returns the ascending keys of the cells that have weight, and their statistics, of shape (stat_count, cells).
    """
    class_count = objective.stat_count // len(sums)
    cell_count = int(keys.max(initial=0)) // class_count + 1
    distinct_keys = None
    # Too sparse for a dense array: renumber the keys consecutively.
    if cell_count * class_count > 8 * len(keys):
        sort_order = np.argsort(keys)
        sorted_keys, keys = keys.take(sort_order), np.empty_like(sort_order)
        equal_key_runs = Segments(sorted_keys // class_count)
        cell_count, distinct_keys = len(equal_key_runs.ids), equal_key_runs.ids
        keys[sort_order] = sorted_keys + equal_key_runs.broadcast_values(
            (np.arange(cell_count) - distinct_keys) * class_count
        )
    if class_count == 1:
        stats = sum_by_group(keys, sums, cell_count)
    else:
        class_weights = np.bincount(keys, sums[0], cell_count * class_count).astype(float, copy=False)
        stats = class_weights.reshape(cell_count, class_count).T
    non_empty_indices = np.flatnonzero(objective.compute_weight(stats) > 0)
    cell_keys = non_empty_indices if distinct_keys is None else distinct_keys.take(non_empty_indices)
    return cell_keys, np.array([stat_values[non_empty_indices] for stat_values in stats])
