"""The association of each feature with the target, computed from the histogram of all the rows.

An *entry* is a non-empty bin of that histogram. Entries are merged into the few *bins* that the user sees.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import isotonic_regression

from sqltree.learn.arrays import WEIGHT_TOLERANCE, Floats, Ints
from sqltree.learn.bin_mapper import BinMapper

_EMPTY_CELL_PSEUDO_COUNT = 0.5  # added to both classes of a bin that lacks one


def assign_bins(
    mapper: BinMapper, entry_bins: Ints, entry_weights: Floats, max_bins: int, min_category_weight: float
) -> Ints:
    """Return the bin of each of one feature's entries, numbered consecutively from 0.

    `entry_bins` are the entries' ascending indices in `mapper`. An ordered feature gets at most `max_bins` quantile
    bins. Each category gets a bin, but those below `min_category_weight` share one. A bin for each special value
    follows, and the bin for NULL is last.
    """
    is_regular = entry_bins >= mapper.first_regular_bin
    weights = entry_weights[is_regular]
    regular_keys = np.arange(len(weights))
    if not mapper.is_ordered:
        regular_keys[weights < min_category_weight - WEIGHT_TOLERANCE] = len(weights)
    elif len(weights) > max_bins:
        mid_ranks = (np.cumsum(weights) - weights / 2) / weights.sum()
        regular_keys = (mid_ranks * max_bins).astype(np.int64)
    sort_keys = max(len(weights), max_bins) + np.where(entry_bins > 0, entry_bins, mapper.first_regular_bin)
    sort_keys[is_regular] = regular_keys
    return np.unique(sort_keys, return_inverse=True)[1]


def pool_non_monotonic_bins(
    weights: Floats, sums: Floats, ordered_bin_count: int, directions: Sequence[int]
) -> Ints:
    """Return each bin's index after merging adjacent ones until their mean, `sums / weights`, is monotonic.

    Only the first `ordered_bin_count` bins are merged. Of `directions`, 1 for increasing and -1 for decreasing, the
    one with the lower squared error is used.
    """
    ordered_weights = weights[:ordered_bin_count]
    means = sums[:ordered_bin_count] / ordered_weights
    fits = [
        isotonic_regression(means, weights=ordered_weights, increasing=direction > 0)
        for direction in directions
    ]
    best_fit = min(fits, key=lambda fit: ordered_weights @ (means - fit.x) ** 2)
    starts_new_bin = np.arange(len(weights)) >= ordered_bin_count
    starts_new_bin[best_fit.blocks[:-1]] = True
    return np.cumsum(starts_new_bin) - 1


@dataclass(frozen=True)
class BinnedTarget:
    """A numeric target, or the 0/1 indicator of one class, summed over each bin of one feature.

    Attributes:
        weights, sums: The rows' total weight and the weighted sum of the target, by bin.
        total_deviance: The target's sum of squared deviations over all the rows.
        observation_weight: The row weight that counts as one independent observation.
    """

    weights: Floats
    sums: Floats
    total_deviance: float
    observation_weight: float

    @property
    def means(self) -> Floats:
        return self.sums / self.weights

    def compute_r_squared(self) -> float:
        """Return the fraction of the target's variance that the bins' means explain."""
        deviations = self.means - self.sums.sum() / self.weights.sum()
        return min(float(self.weights @ deviations**2) / self.total_deviance, 1.0)

    def compute_reliability(self) -> float:
        """Return the fraction of the variance between the bins that exceeds its expectation on noise, from 0 to 1."""
        observation_count = self.weights.sum() / self.observation_weight
        chi_square = max(observation_count - 1, 0) * self.compute_r_squared()
        return float(max(chi_square - (len(self.weights) - 1), 0) / chi_square) if chi_square > 0 else 0.0

    def compute_evidence(self) -> tuple[Floats, Floats]:
        """Return each bin's weight of evidence for the class, and its term of the information value."""
        counts = np.array([self.sums, self.weights - self.sums])
        class_totals = counts.sum(axis=1, keepdims=True)
        counts += _EMPTY_CELL_PSEUDO_COUNT * self.observation_weight * (counts.min(axis=0) <= 0)
        positive_shares, negative_shares = counts / class_totals
        evidence = np.log(positive_shares / negative_shares)
        return evidence, (positive_shares - negative_shares) * evidence

    def compute_auc(self) -> float:
        """Return the area under the ROC curve when each row is scored by its bin's rate of the class."""
        order = np.argsort(self.means)
        positives, negatives = self.sums[order], (self.weights - self.sums)[order]
        return float(positives @ (np.cumsum(negatives) - negatives / 2) / (positives.sum() * negatives.sum()))
