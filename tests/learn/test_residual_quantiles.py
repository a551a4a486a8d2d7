"""The bins of the prediction in which held-out residuals are summarized."""

import numpy as np

from sqltree.learn.residual_quantiles import PredictionSample, calibrate_intervals


def test_leaf_that_one_fold_overpredicted_gets_no_bin_of_its_own():
    predictions, rates = np.repeat([[0.2, 0.75, 1.2, 4.0], [0.2, 1.0, 0.1, 4.0]], 300, axis=1)
    targets, ones = np.random.default_rng(0).poisson(rates), np.ones(len(rates))
    calibration = calibrate_intervals(PredictionSample(predictions, targets, ones, ones), True)
    _, upper_ratio = calibration.compute_residual_bounds(0.9)[np.searchsorted(calibration.edges, 1.2)]
    assert 1.2 * (1 + upper_ratio) >= 3  # the 90th percentile of a Poisson count of mean 1.2
