"""Quantiles of weighted values, for the bins of a numeric feature and the score bins of drift monitoring."""

import numpy as np

from sqltree.learn.arrays import Floats, Ints

# A cumulative weight that falls short of a quantile by this fraction, through rounding, still reaches it.
QUANTILE_TOLERANCE = 1e-9


def find_quantile_indices(cumulative_weights: Floats, bin_count: int) -> Ints:
    """Divide sorted values into at most `bin_count` bins of about equal weight.

    `cumulative_weights[i]` is the total weight of the values up to and including index i. Returns the index of
    the last value of each bin except the last bin. A value that spans several quantiles ends only one bin.
    """
    quantile_weights = cumulative_weights[-1] * (1 - QUANTILE_TOLERANCE) * np.arange(1, bin_count) / bin_count
    bin_end_indices = np.unique(np.searchsorted(cumulative_weights, quantile_weights))
    return np.asarray(bin_end_indices[bin_end_indices < len(cumulative_weights) - 1])
