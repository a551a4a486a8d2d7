"""The calibration of prediction intervals: quantiles of held-out residuals, in bins of the prediction.

This is split conformal prediction with Mondrian categories (Vovk et al. 2005; Boström and Johansson 2020). The range
of predictions is divided only where the residuals' distribution changes significantly, so that a small sample is not
spread over many bins.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sqltree.learn.arrays import Floats
from sqltree.learn.objectives.quantization import round_significant
from sqltree.model.calibration import QUANTILE_LEVELS, IntervalCalibration, interpolate_quantiles

MIN_SAMPLE_SIZE = 10  # held-out observations; fewer give no calibration

_MIN_BIN_SIZE = 80  # observations
_MAX_BIN_COUNT = 24
_MAX_CANDIDATE_EDGES = 64
_RESIDUAL_CLASS_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
_MIN_G_STATISTIC = 24  # the best of many edges exceeds this by chance about once in 100 times
# If at least this fraction of the targets is 0, residuals are relative, so that a bound can be exactly 0.
_MIN_ZERO_FRACTION = 0.025
# With a skewed target, a small error in the mean moves an absolute lower bound past many rows, so ties go to relative.
_RELATIVE_G_MARGIN = 10
_FLOOR_FRACTION = 0.05  # of the median positive prediction or target
_MIN_MISORDER_Z_SCORE = 3
_STORED_DIGITS = 4


class PredictionSample(NamedTuple):
    """Groups of equal rows in ascending order of prediction, with the number of observations in each.

    Predictions and targets are per unit of exposure, which is 1 for a model without one.
    """

    predictions: Floats
    targets: Floats
    exposures: Floats
    counts: Floats


class _Residuals(NamedTuple):
    """Residuals in ascending order of prediction, with the target and the number of observations of each."""

    predictions: Floats
    targets: Floats
    values: Floats
    counts: Floats

    def select_rows(self, rows: slice) -> _Residuals:
        return _Residuals(*(column[rows] for column in self))


def calibrate_intervals(sample: PredictionSample, is_non_negative: bool) -> IntervalCalibration | None:
    """Return the residual quantiles of the held-out `sample`, or None if it is smaller than `MIN_SAMPLE_SIZE`.

    `is_non_negative` says that the target is never below 0. Its residuals are then relative to the prediction if it is
    often 0, or unless that makes their distribution depend clearly more on the prediction.
    """
    order = np.argsort(sample.predictions * sample.exposures, kind="stable")
    predictions, targets = (
        rates[order] * sample.exposures[order] for rates in (sample.predictions, sample.targets)
    )
    counts = sample.counts[order]
    if (sample_size := float(counts.sum())) < MIN_SAMPLE_SIZE:
        return None
    min_bin_size = max(_MIN_BIN_SIZE, sample_size / _MAX_BIN_COUNT)
    floor, is_relative = (0.0 if is_non_negative else None), False
    residuals = _Residuals(
        predictions, targets, targets - (predictions if floor is None else np.maximum(predictions, 0)), counts
    )
    if is_non_negative and targets.any():
        positive_values = predictions[predictions > 0] if predictions[-1] > 0 else targets[targets > 0]
        relative_floor = round_significant(
            _FLOOR_FRACTION * float(np.median(positive_values)), _STORED_DIGITS
        )
        relative_residuals = residuals._replace(values=targets / np.maximum(predictions, relative_floor) - 1)
        if counts[targets == 0].sum() >= _MIN_ZERO_FRACTION * sample_size or (
            _find_best_edge(relative_residuals, sample_size / 10)[0]
            < _find_best_edge(residuals, sample_size / 10)[0] + _RELATIVE_G_MARGIN
        ):
            floor, is_relative, residuals = relative_floor, True, relative_residuals
    bins = _merge_misordered_bins(_divide_into_bins(residuals, min_bin_size))
    return IntervalCalibration(
        sample_size=round_significant(sample_size, _STORED_DIGITS + 2),
        edges=tuple(
            round_significant((lower_bin.predictions[-1] + upper_bin.predictions[0]) / 2)
            for lower_bin, upper_bin in pairwise(bins)
        ),
        quantiles=tuple(_compute_stored_quantiles(residual_bin) for residual_bin in bins),
        floor=floor,
        is_relative=is_relative,
    )


def _divide_into_bins(residuals: _Residuals, min_bin_size: float) -> list[_Residuals]:
    """Divide `residuals` recursively at the predictions where their distribution changes significantly."""
    g_statistic, edge_index = _find_best_edge(residuals, min_bin_size)
    if g_statistic < _MIN_G_STATISTIC:
        return [residuals]
    return [
        *_divide_into_bins(residuals.select_rows(slice(edge_index)), min_bin_size),
        *_divide_into_bins(residuals.select_rows(slice(edge_index, None)), min_bin_size),
    ]


def _merge_misordered_bins(bins: list[_Residuals]) -> list[_Residuals]:
    """Merge each of `bins` with the previous one if its mean target is significantly lower.

    Such a bin holds the error of one fold's tree, which the final model does not share.
    """
    merged_bins: list[_Residuals] = []
    for residual_bin in bins:
        merged_bins.append(residual_bin)
        while len(merged_bins) > 1 and _has_lower_mean_target(merged_bins[-1], merged_bins[-2]):
            merged_bins[-2:] = [_Residuals(*map(np.concatenate, zip(*merged_bins[-2:], strict=True)))]
    return merged_bins


def _has_lower_mean_target(first: _Residuals, second: _Residuals) -> bool:
    """Return whether the mean target of `first` is below that of `second` by `_MIN_MISORDER_Z_SCORE` standard errors."""
    means, variances = [], []
    for _, targets, _, counts in (first, second):
        means.append(np.average(targets, weights=counts))
        variances.append(np.average((targets - means[-1]) ** 2, weights=counts) / counts.sum())
    return bool(means[1] - means[0] > _MIN_MISORDER_Z_SCORE * np.sqrt(sum(variances)))


def _find_best_edge(residuals: _Residuals, min_bin_size: float) -> tuple[float, int]:
    """Return the highest G statistic of any division of `residuals` by prediction, and the first index on its right.

    The statistic compares the two sides' counts in the classes that `_RESIDUAL_CLASS_LEVELS` separate. It is 0 if no
    division leaves `min_bin_size` observations on each side.
    """
    predictions, _, values, counts = residuals
    cumulative_counts = np.cumsum(counts)
    is_large_enough = np.minimum(cumulative_counts, cumulative_counts[-1] - cumulative_counts) >= min_bin_size
    last_left_indices = np.flatnonzero((np.diff(predictions) > 0) & is_large_enough[:-1])
    if not len(last_left_indices):
        return 0.0, 0
    if len(last_left_indices) > _MAX_CANDIDATE_EDGES:
        # The widest gap in each run of candidates, so that an edge does not divide one leaf's estimates in all folds.
        gaps = np.diff(predictions)
        runs = np.array_split(last_left_indices, _MAX_CANDIDATE_EDGES)
        last_left_indices = np.array([run[gaps[run].argmax()] for run in runs])
    class_edges = np.quantile(values, _RESIDUAL_CLASS_LEVELS, weights=counts, method="inverted_cdf")
    class_count, segment_count = len(class_edges) + 1, len(last_left_indices) + 1
    segment_indices = np.searchsorted(last_left_indices, np.arange(len(values)))
    cell_indices = segment_indices * class_count + np.searchsorted(class_edges, values)
    left_counts = (
        np.bincount(cell_indices, counts, segment_count * class_count).reshape(-1, class_count).cumsum(0)
    )
    log_likelihoods = _compute_log_likelihoods(left_counts) + _compute_log_likelihoods(
        left_counts[-1] - left_counts
    )
    best_index = int(log_likelihoods[:-1].round(6).argmax())
    g_statistic = 2 * float(log_likelihoods[best_index] - log_likelihoods[-1])
    return round(g_statistic, 6), int(last_left_indices[best_index]) + 1


def _compute_log_likelihoods(class_counts: Floats) -> Floats:
    """Return the multinomial log likelihood of each row of `class_counts`, under its own class proportions."""
    positive_counts = np.maximum(class_counts, 1e-300)
    return np.asarray(
        (class_counts * np.log(positive_counts / positive_counts.sum(axis=1)[:, None])).sum(axis=1)
    )


def _compute_stored_quantiles(residuals: _Residuals) -> tuple[float, ...]:
    """Return the quantiles of `residuals` at `QUANTILE_LEVELS`, rounded away from 0 so that a bound keeps its ties.

    The i-th of n residuals has the level i / (n + 1), the probability that a further one is below it.
    """
    order = np.argsort(residuals.values, kind="stable")
    values, counts = residuals.values[order], residuals.counts[order]
    stop_ranks, half_widths = np.cumsum(counts), np.minimum(counts, 1) / 2
    ranks = np.column_stack([stop_ranks - counts + half_widths, stop_ranks - half_widths]).ravel() + 0.5
    quantiles = interpolate_quantiles(
        np.array(QUANTILE_LEVELS), np.maximum.accumulate(ranks) / (stop_ranks[-1] + 1), values.repeat(2)
    )
    outward_factor = 1 + 5.1 * 10.0**-_STORED_DIGITS
    return tuple(
        sorted(round_significant(value * outward_factor, _STORED_DIGITS) for value in quantiles.tolist())
    )
