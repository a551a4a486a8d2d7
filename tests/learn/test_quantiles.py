"""Quantile indices of weighted values."""

import numpy as np
import pytest

from sqltree.learn.quantiles import find_quantile_indices


@pytest.mark.parametrize("weight", [1, 0.1, 1 / 3])
def test_equal_weights_give_equal_bins_despite_rounding(weight):
    assert find_quantile_indices(np.cumsum(np.full(20, weight)), 10).tolist() == list(range(1, 19, 2))


def test_heavy_value_ends_only_one_bin():
    assert find_quantile_indices(np.cumsum([1.0, 97.0, 1.0, 1.0]), 10).tolist() == [1]
    assert find_quantile_indices(np.cumsum([1.0, 99.0]), 10).tolist() == []
