"""The nodes of the level being grown, with their rows and histograms."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from sqltree.learn.dataset import RowPartition
from sqltree.learn.histogram import Histogram
from sqltree.learn.tree_node import TreeNode
from sqltree.model.split import MissingPolicy

# A histogram entry takes one value for its key and one for each statistic.
_MAX_HISTOGRAM_VALUES_PER_FETCH = 12_000_000  # bounds memory; fetching a batch needs several times as many
_MAX_HISTOGRAM_VALUES_PER_SEARCH = 400_000  # keeps the split search within the CPU cache


class Frontier:
    """The nodes of one level, with their rows and a histogram for each.

    Histograms are kept per node, so that a wide level can be searched in cache-sized blocks and expanded in
    memory-sized batches. `node_indices` gives each node's index in `rows`.
    """

    def __init__(self, node_indices: dict[TreeNode, int], rows: RowPartition, histogram: Histogram) -> None:
        self.node_indices, self.rows = node_indices, rows
        self._objective, self._feature_offsets = histogram.objective, histogram.feature_offsets
        node_histograms = histogram.split_by_node(max(node_indices.values()) + 1)
        self._histograms = {node: node_histograms[node_index] for node, node_index in node_indices.items()}

    def gather_histograms(self, nodes: Iterable[TreeNode]) -> Histogram:
        """Return one histogram in which the i-th of `nodes` has the node index i."""
        node_histograms = [self._histograms[node] for node in nodes]
        return Histogram.from_nodes(self._objective, self._feature_offsets, node_histograms)

    def iter_blocks(self, nodes: list[TreeNode]) -> Iterator[tuple[list[TreeNode], Histogram]]:
        """Yield `nodes` in consecutive blocks that fit the CPU cache, each with its histogram."""
        non_empty_bin_counts = [len(self._histograms[node].global_bins) for node in nodes]
        for node_block in self._split_nodes_into_chunks(
            nodes, non_empty_bin_counts, _MAX_HISTOGRAM_VALUES_PER_SEARCH
        ):
            yield node_block, self.gather_histograms(node_block)

    def split_into_batches(self, parents: list[TreeNode]) -> list[list[TreeNode]]:
        """Divide `parents` into consecutive batches whose children's histograms fit in memory."""
        return self._split_nodes_into_chunks(
            parents, list(map(self._estimate_child_bin_count, parents)), _MAX_HISTOGRAM_VALUES_PER_FETCH
        )

    def _estimate_child_bin_count(self, node: TreeNode) -> float:
        """Estimate an upper bound on the total number of non-empty histogram bins in the children of `node`.

        A child has no more non-empty bins than its parent, nor more than its row count times the feature count. The
        second bound does not hold if rows with a missing value go to every child.
        """
        global_bins, bin_stats = self._histograms[node]
        if len(node.children) == 2:
            return 2 * len(global_bins)
        assert node.split
        max_bin_count = len(node.children) * len(global_bins)
        missing_bin = self._feature_offsets[node.split.feature_index]
        if node.missing_destination is MissingPolicy.FRACTIONAL and missing_bin in global_bins:
            return max_bin_count
        return min(max_bin_count, 2 * len(global_bins) + self._objective.compute_weight(bin_stats).sum())

    def _split_nodes_into_chunks(
        self, nodes: list[TreeNode], non_empty_bin_counts: Sequence[float], max_value_count: int
    ) -> list[list[TreeNode]]:
        """Divide `nodes` into the fewest consecutive, similarly sized chunks whose histograms hold about `max_value_count`
        numbers.

        `non_empty_bin_counts` is the number of non-empty histogram bins to count for each node.
        """
        if not nodes:
            return []
        cumulative_value_counts = np.cumsum(non_empty_bin_counts, dtype=np.int64) * (
            self._objective.stat_count + 1
        )
        chunk_count = max(math.ceil(cumulative_value_counts[-1] / max_value_count), 1)
        chunk_limits = np.arange(1, chunk_count + 1) * cumulative_value_counts[-1] // chunk_count
        chunk_stop_indices = np.searchsorted(cumulative_value_counts, chunk_limits, side="right")
        return [
            nodes[chunk_start:chunk_stop]
            for chunk_start, chunk_stop in pairwise([0, *chunk_stop_indices.tolist()])
            if chunk_start < chunk_stop
        ]

    def subtract_sibling_histograms(
        self, parent_level: Frontier, children_by_parent: Mapping[TreeNode, Sequence[TreeNode]]
    ) -> None:
        """Compute and store the histogram of the first child listed for each parent, as the parent's histogram (from
        `parent_level`) minus those of the other listed children.
        """
        for parents, parent_histogram in parent_level.iter_blocks(list(children_by_parent)):
            parent_index_by_sibling = {
                sibling: parent_index
                for parent_index, parent in enumerate(parents)
                for sibling in children_by_parent[parent][1:]
            }
            derived_histogram = parent_histogram.subtract_histograms(
                [self._histograms[sibling] for sibling in parent_index_by_sibling],
                list(parent_index_by_sibling.values()),
            )
            derived_children = (children_by_parent[parent][0] for parent in parents)
            self._histograms.update(
                zip(derived_children, derived_histogram.split_by_node(len(parents)), strict=True)
            )

    def add_rows(self, all_rows: RowPartition, added_histogram: Histogram) -> None:
        """Replace `self.rows` with its superset `all_rows`, and add the new rows' `added_histogram` to the nodes'
        histograms.
        """
        self.rows = all_rows
        added_frontier = Frontier(self.node_indices, all_rows, added_histogram)
        changed_nodes = [
            node for node, histogram in added_frontier._histograms.items() if len(histogram.global_bins)
        ]
        for node_block, histogram in self.iter_blocks(changed_nodes):
            summed_histogram = histogram.add_histogram(added_frontier.gather_histograms(node_block))
            self._histograms.update(
                zip(node_block, summed_histogram.split_by_node(len(node_block)), strict=True)
            )
