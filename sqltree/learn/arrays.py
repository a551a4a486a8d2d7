"""NumPy type aliases, and the vectorized array operations that the learner shares."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# Absolute tolerance for comparing sums of row weights, so that ten rows of weight 0.1 count as one row.
WEIGHT_TOLERANCE = 1e-6


def divide_or_zero(numerator: Floats, denominator: Floats | Ints | float) -> Floats:
    """Divide elementwise by a non-negative `denominator`, returning 0 for 0 / 0 (a group without rows)."""
    return np.asarray(numerator / np.maximum(denominator, 1e-300))


def _evaluate_x_log_x(values: Floats) -> Floats:
    return np.asarray(values * np.log2(np.maximum(values, 1e-300)))


_X_LOG_X_TABLE = _evaluate_x_log_x(np.arange(2.0**15))


def compute_x_log_x(values: Floats) -> Floats:
    """Return x * log2(x) for each element, and 0 where x is 0."""
    # For large arrays of small integers, a table lookup is three times as fast as a logarithm.
    if np.size(values) > 2000 and values.max() < len(_X_LOG_X_TABLE):
        integer_values = values.astype(np.int32)
        if (integer_values == values).all():
            return _X_LOG_X_TABLE.take(integer_values)
    return _evaluate_x_log_x(values)


def find_indices(sorted_keys: Ints, keys: Ints) -> Ints:
    """Return the index in `sorted_keys` of each of `keys`; the index of an absent key is arbitrary."""
    if not len(sorted_keys) or sorted_keys[-1] > 8 * (len(sorted_keys) + len(keys)):
        return np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    index_by_key = np.zeros(sorted_keys[-1] + 1, dtype=np.int64)
    index_by_key[sorted_keys] = np.arange(len(sorted_keys))
    return index_by_key.take(keys, mode="clip")


def concatenate_ranges(starts: Ints, sizes: Ints) -> Ints:
    """Return the concatenation of `range(starts[i], starts[i] + sizes[i])` for every i."""
    indices = (starts - (sizes.cumsum() - sizes)).repeat(sizes)
    indices += np.arange(len(indices))
    return indices


def find_true_runs(mask: Bools) -> list[tuple[int, int]]:
    """Return the half-open (start, stop) index range of each run of consecutive True values in `mask`."""
    padded_mask = np.concatenate(([False], mask, [False]))
    run_boundaries = (padded_mask[1:] != padded_mask[:-1]).nonzero()[0].tolist()
    return list(zip(run_boundaries[::2], run_boundaries[1::2], strict=True))


def sum_by_group(group_indices: Ints, stats: Sequence[Floats] | Floats, group_count: int) -> Floats:
    """Sum the columns of `stats` that share a group index, returning shape (len(stats), group_count)."""
    return np.array(
        [np.bincount(group_indices, stat_values, group_count) for stat_values in stats], dtype=float
    )


class Segments:
    """The runs of equal values in a sorted integer array, with per-run (segmented) reductions.

    Attributes, each with one element per segment:
        ids: The value that the segment's elements share.
        starts, last_indices: The indices of its first and last element.
        sizes: Its number of elements.
    """

    def __init__(self, sorted_ids: Ints) -> None:
        is_run_boundary = np.ones(len(sorted_ids) + 1, dtype=bool)
        np.not_equal(sorted_ids[1:], sorted_ids[:-1], out=is_run_boundary[1:-1])
        run_boundaries = is_run_boundary.nonzero()[0]
        self.starts = run_boundaries[:-1]
        self.last_indices = run_boundaries[1:] - 1
        self.sizes = run_boundaries[1:] - run_boundaries[:-1]
        self.ids = sorted_ids[self.starts]

    def broadcast_values[Scalar: np.generic](self, values: NDArray[Scalar]) -> NDArray[Scalar]:
        """Expand `values` from one per run of equal ids to one per array element, by repeating along the last axis."""
        return values.repeat(self.sizes, axis=-1)

    def reduce_sum(self, values: Floats) -> Floats:
        """Return the sum of `values` within each run of equal ids, along the last axis."""
        return np.add.reduceat(values, self.starts, axis=-1)

    def reduce_max(self, values: Floats) -> Floats:
        """Return the maximum of `values` within each run of equal ids."""
        return np.maximum.reduceat(values, self.starts)

    def find_first(self, mask: Bools) -> Ints:
        """Return the index of the first True of `mask` in each run of equal ids; an index past the run's end if it
        has none.
        """
        true_indices = np.concatenate((mask.nonzero()[0], [len(mask)]))
        return true_indices[true_indices.searchsorted(self.starts)]

    def mask_after(self, cut_indices: Ints) -> Bools:
        """Return a boolean mask that is True, within the i-th run of equal ids, after the array index `cut_indices[i]`."""
        false_true_lengths = np.array(
            [cut_indices + 1 - self.starts, self.last_indices - cut_indices]
        ).T.ravel()
        return (np.arange(len(false_true_lengths)) % 2 == 1).repeat(false_true_lengths)

    def compute_cumsum(self, values: Floats) -> Floats:
        """Return the cumulative sum of `values` along the last axis, restarted at each run of equal ids."""
        # Subtracting each segment's total from the next segment's first value restarts the sum exactly.
        increments = values.copy()
        increments[..., self.starts[1:]] -= self.reduce_sum(values)[..., :-1]
        return np.cumsum(increments, axis=-1, out=increments)
