"""Agglomerative clustering of categories, vectorized over many independent problems. CHAID and C5.0 both use it.

A *problem* is the categories of one feature at one node, and is one row of the arrays. A *group* is a cluster of
categories, identified by the index of one member. A *flat index* is `problem * max_groups + group`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sqltree.learn.arrays import Bools, Floats, Ints
from sqltree.learn.objectives import Objective

_MAX_FLOATS_PER_BATCH = 2**20  # similarities or statistics in memory at once
_MAX_FLOATS_PER_BLOCK = 2**14  # statistics compared at once, few enough for the CPU cache


def iter_index_batches(indices: Ints, floats_per_index: int) -> Iterator[Ints]:
    """Yield consecutive slices of `indices`, sized so that a batch needs about 2**20 floats at `floats_per_index`
    each.
    """
    batch_size = max(_MAX_FLOATS_PER_BATCH // floats_per_index, 1)
    return (
        indices[batch_start : batch_start + batch_size] for batch_start in range(0, len(indices), batch_size)
    )


def renumber_groups(labels: NDArray[np.int8]) -> Ints:
    """Return the 2-D cluster `labels` renumbered within each row to consecutive integers from 0, keeping their order."""
    is_used = np.zeros(labels.shape, dtype=np.int64)
    np.put_along_axis(is_used, labels, 1, axis=1)  # padding comes last, so it shifts no label
    return np.asarray(np.take_along_axis(np.cumsum(is_used, axis=1) - 1, labels, axis=1))


class AgglomerativeMerger(ABC):
    """Agglomerative clustering of categories into groups, for many independent problems (one feature at one node) at
    once.

    A subclass defines the similarity of two groups. `stats` has shape (stat_count, problem_count, max_groups), with
    each problem padded at its end by empty groups. In a problem marked `is_ordered`, only adjacent groups may merge.
    In one marked `has_floating`, group 0 (the missing values, which Kass calls the floating category) may merge with
    any group.

    The attribute `stats` holds the statistics of the current groups, and zero for a group that was merged into
    another. `group_counts` is each problem's number of non-empty groups. `labels` is the current group of each
    initial group, with shape (problem_count, max_groups).
    """

    def __init__(self, objective: Objective, stats: Floats, is_ordered: Bools, has_floating: Bools) -> None:
        self.objective = objective
        self.stats = stats.copy()
        self._flat_stats = self.stats.reshape(len(stats), -1)
        self._max_groups = stats.shape[2]
        self._is_ordered = is_ordered
        self._has_floating = has_floating.copy()
        weights = objective.compute_weight(self.stats)
        self._weights = np.where(weights > 0, weights, np.inf)  # so that an empty group is never the smallest
        self.group_counts = (weights > 0).sum(axis=1)
        self.labels = np.tile(np.arange(self._max_groups, dtype=np.int8), (len(weights), 1))
        self._matrix = _SimilarityMatrix(self._compute_initial_similarities())

    @abstractmethod
    def _compute_similarity(self, first: Ints, second: Ints) -> Floats:
        """Return the similarity of the category groups `first[i]` and `second[i]`, rounded so that
        equal pairs tie.

        Both are flat indices into an array of shape (problem_count, max_groups).
        """

    def _update_cached_values(self, kept: Ints, removed: Ints) -> None:  # noqa: B027
        """Let a subclass update its per-group cache after the category group `removed[i]` merges into `kept[i]`.

        Both are flat indices into an array of shape (problem_count, max_groups).
        """

    def _get_group_stats(self, flat_indices: Ints) -> Floats:
        return self._flat_stats.take(flat_indices, axis=1)

    def find_smallest_group(self, problem_indices: Ints) -> tuple[Ints, Floats]:
        """Return the index and weight of the lowest-weight non-empty category group in each of the given clustering
        problems.
        """
        group_indices = self._weights.take(problem_indices, axis=0).argmin(axis=1)
        return group_indices, self._weights[problem_indices, group_indices]

    def find_most_similar_pair(self, problem_indices: Ints) -> tuple[Ints, Floats]:
        """Find the two most similar category groups in each given clustering problem; return the lower group's index
        and the similarity.
        """
        return self._matrix.find_most_similar_pair(problem_indices)

    def merge_with_nearest(self, problem_indices: Ints, group_indices: Ints) -> None:
        """In clustering problem `problem_indices[i]`, merge group `group_indices[i]` in place with the most similar
        group that it may join.
        """
        nearest_groups = self._matrix.find_nearest_neighbors(problem_indices, group_indices)
        lower_groups = np.minimum(group_indices, nearest_groups)
        upper_groups = np.maximum(group_indices, nearest_groups)
        # The floating category takes its neighbor's position in the order. Otherwise the lower index is kept.
        merges_missing_bin = self._has_floating[problem_indices] & (lower_groups == 0)
        kept_groups = np.where(merges_missing_bin, upper_groups, lower_groups)
        removed_groups = np.where(merges_missing_bin, lower_groups, upper_groups)
        self._has_floating[problem_indices[merges_missing_bin]] = False

        kept_flat_indices = problem_indices * self._max_groups + kept_groups
        removed_flat_indices = problem_indices * self._max_groups + removed_groups
        group_weights = self._weights.ravel()
        self._flat_stats[:, kept_flat_indices] = self._get_group_stats(
            kept_flat_indices
        ) + self._get_group_stats(removed_flat_indices)
        group_weights[kept_flat_indices] += group_weights[removed_flat_indices]
        self._flat_stats[:, removed_flat_indices], group_weights[removed_flat_indices] = 0, np.inf
        self.group_counts[problem_indices] -= 1
        labels = self.labels.take(problem_indices, axis=0)
        self.labels[problem_indices] = (
            labels
            + (labels == removed_groups[:, None]) * (kept_groups - removed_groups).astype(np.int8)[:, None]
        )
        self._update_cached_values(kept_flat_indices, removed_flat_indices)
        self._matrix.record_merge(
            problem_indices,
            kept_groups,
            removed_groups,
            self._compute_similarities_to(problem_indices, kept_groups),
        )

    def _compute_initial_similarities(self) -> Floats:
        """Return the similarity of every two category groups, with shape (problem_count, max_groups, max_groups);
        -inf where they may not merge.
        """
        max_groups = self._max_groups
        similarities = np.full((len(self.group_counts), max_groups, max_groups), -np.inf)
        lower_groups, upper_groups = np.nonzero(np.arange(max_groups)[:, None] < np.arange(max_groups))
        is_adjacent = upper_groups == lower_groups + 1
        for problem_mask, may_merge in (
            (~self._is_ordered, upper_groups > lower_groups),
            (self._is_ordered & ~self._has_floating, is_adjacent),
            (self._has_floating, is_adjacent | (lower_groups == 0)),
        ):
            problem_indices = np.flatnonzero(problem_mask)[:, None]
            pair_exists = upper_groups[may_merge] < self.group_counts[problem_indices]
            first_indices = problem_indices * max_groups + lower_groups[may_merge]
            second_indices = problem_indices * max_groups + upper_groups[may_merge]
            pair_similarities = np.full(pair_exists.shape, -np.inf)
            pair_similarities[pair_exists] = self._compute_similarity_in_blocks(
                first_indices[pair_exists], second_indices[pair_exists]
            )
            similarities.put(first_indices * max_groups + upper_groups[may_merge], pair_similarities)
            similarities.put(second_indices * max_groups + lower_groups[may_merge], pair_similarities)
        return similarities

    def _compute_similarities_to(self, problem_indices: Ints, group_indices: Ints) -> Floats:
        """Return the similarity of group `group_indices[i]` to every group of the clustering problem
        `problem_indices[i]`.

        The result has shape (len(problem_indices), max_groups), with -inf where the two may not merge. The given
        group must not be the unmerged group of missing values.
        """
        batch_indices, max_groups = np.arange(len(problem_indices)), self._max_groups
        may_merge = self._weights.take(problem_indices, axis=0) < np.inf
        if (is_ordered := self._is_ordered[problem_indices]).any():
            group_ranks = np.cumsum(may_merge, axis=1, dtype=np.int8)
            may_merge &= (
                np.abs(group_ranks - group_ranks[batch_indices, group_indices, None]) == 1
            ) | ~is_ordered[:, None]
            may_merge[:, 0] |= self._has_floating[problem_indices]
        may_merge[batch_indices, group_indices] = False
        pair_indices = np.flatnonzero(may_merge)
        pair_batch_indices = pair_indices // max_groups
        similarities = np.full(may_merge.size, -np.inf)
        similarities[pair_indices] = self._compute_similarity_in_blocks(
            (problem_indices * max_groups + group_indices)[pair_batch_indices],
            pair_indices + ((problem_indices - batch_indices) * max_groups)[pair_batch_indices],
        )
        return similarities.reshape(may_merge.shape)

    def _compute_similarity_in_blocks(self, first_groups: Ints, second_groups: Ints) -> Floats:
        similarities = np.empty(len(first_groups))
        block_size = max(_MAX_FLOATS_PER_BLOCK // len(self.stats), 1)
        for block_start in range(0, len(first_groups), block_size):
            block_slice = slice(block_start, block_start + block_size)
            similarities[block_slice] = self._compute_similarity(
                first_groups[block_slice], second_groups[block_slice]
            )
        return similarities


class _SimilarityMatrix:
    """The pairwise similarities of category groups in many clustering problems, with shape (problem_count,
    max_groups, max_groups).

    A pair that may not merge has -inf. Each group's maximum similarity is cached (Anderberg 1973), so a merge rescans
    a few groups and not the whole matrix. Ties go to the lowest group index.
    """

    def __init__(self, similarities: Floats) -> None:
        self._max_groups = similarities.shape[1]
        self._values = similarities.reshape(-1, self._max_groups)  # indexed by [flat index, other group]
        self._maxima = _compute_row_maxima(self._values)

    def find_most_similar_pair(self, problem_indices: Ints) -> tuple[Ints, Floats]:
        """Find the two most similar category groups in each given clustering problem; return the lower group's index
        and the similarity.
        """
        group_indices = (
            self._maxima.reshape(-1, self._max_groups).take(problem_indices, axis=0).argmax(axis=1)
        )
        return group_indices, self._maxima[problem_indices * self._max_groups + group_indices]

    def find_nearest_neighbors(self, problem_indices: Ints, group_indices: Ints) -> Ints:
        """Return the index of the group that is most similar to `group_indices[i]` in clustering problem
        `problem_indices[i]`.
        """
        return np.asarray(
            self._values.take(problem_indices * self._max_groups + group_indices, axis=0).argmax(axis=1)
        )

    def record_merge(
        self, problem_indices: Ints, kept_groups: Ints, removed_groups: Ints, similarities: Floats
    ) -> None:
        """Update the matrix and its cached maxima after `removed_groups[i]` merges into `kept_groups[i]` in
        clustering problem `problem_indices[i]`.

        `similarities`, of shape (len(problem_indices), max_groups), compares each merged group with the others in its
        problem.
        """
        max_groups = self._max_groups
        matrix = self._values
        problem_offsets = problem_indices * self._max_groups
        kept_flat_indices = problem_offsets + kept_groups
        removed_flat_indices = problem_offsets + removed_groups
        old_similarities = np.maximum(
            matrix.take(kept_flat_indices, axis=0), matrix.take(removed_flat_indices, axis=0)
        )
        affected_pairs = np.flatnonzero(np.maximum(old_similarities, similarities) > -np.inf)
        batch_indices = affected_pairs // max_groups
        other_flat_indices = (
            affected_pairs + (problem_offsets - np.arange(len(problem_indices)) * max_groups)[batch_indices]
        )
        new_similarities = similarities.take(affected_pairs)
        matrix.ravel()[other_flat_indices * max_groups + removed_groups[batch_indices]] = -np.inf
        matrix.ravel()[other_flat_indices * max_groups + kept_groups[batch_indices]] = new_similarities
        matrix[kept_flat_indices], matrix[removed_flat_indices] = similarities, -np.inf

        old_maxima = self._maxima[other_flat_indices]
        self._maxima[other_flat_indices] = np.maximum(old_maxima, new_similarities)
        lost_maximum = (old_similarities.take(affected_pairs) == old_maxima) & (new_similarities < old_maxima)
        stale_indices = np.append(other_flat_indices[lost_maximum], kept_flat_indices)
        self._maxima[stale_indices] = _compute_row_maxima(matrix.take(stale_indices, axis=0))
        self._maxima[removed_flat_indices] = -np.inf


def _compute_row_maxima(values: Floats) -> Floats:
    """Return `values.max(axis=1)`. On short rows, indexing by `argmax` is faster."""
    return np.asarray(values[np.arange(len(values)), values.argmax(axis=1)])
