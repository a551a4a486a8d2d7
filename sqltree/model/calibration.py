"""The distribution of a regression model's held-out residuals, from which prediction intervals of any level derive."""

from bisect import bisect_left
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from sqltree.errors import SqltreeError

_LOWER_LEVELS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4)
QUANTILE_LEVELS = (*_LOWER_LEVELS, 0.5, *(1 - level for level in reversed(_LOWER_LEVELS)))
"""The levels of the stored residual quantiles. They are part of the JSON format."""

_TAIL_SLOPE_SPAN = 1.5  # in logits; a tail is extrapolated with its mean slope over this distance
_MIN_LEVEL = 1e-12


@dataclass(frozen=True)
class IntervalCalibration:
    """Quantiles of the residuals of held-out rows, in bins of the prediction.

    A residual is `target - base`, divided by `base` if `is_relative`. `base` is the prediction, or `floor` if that is
    greater.

    Attributes:
        sample_size: The effective number of held-out rows.
        edges: The ascending, inclusive upper edge of each bin but the last.
        quantiles: For each bin, the residual at each of `QUANTILE_LEVELS`.
        floor: None if the target can be negative. It is positive if `is_relative`.
    """

    sample_size: float
    edges: tuple[float, ...]
    quantiles: tuple[tuple[float, ...], ...]
    floor: float | None
    is_relative: bool

    def compute_residual_bounds(self, level: float) -> list[tuple[float, float]]:
        """Return, for each bin, the lowest and highest residual of an interval that holds the fraction `level`.

        The two tails are equal, unless the interval would then exclude the prediction, or start at a target of 0.
        """
        return [self._compute_bin_bounds(quantiles, level) for quantiles in self.quantiles]

    def _compute_bin_bounds(self, quantiles: tuple[float, ...], level: float) -> tuple[float, float]:
        def get_residual(quantile_level: float) -> float:
            return float(
                interpolate_quantiles(
                    np.array([quantile_level]), np.array(QUANTILE_LEVELS), np.array(quantiles)
                )[0]
            )

        start_level = (1 - level) / 2
        if get_residual(start_level) > 0 or get_residual(start_level + level) < 0:
            index = min(max(bisect_left(quantiles, 0), 1), len(quantiles) - 1)
            neighbors = slice(index - 1, index + 1)
            prediction_level = float(np.interp(0, quantiles[neighbors], QUANTILE_LEVELS[neighbors]))
            start_level = min(max(start_level, prediction_level - level), prediction_level)
        lower_residual = min(get_residual(start_level), 0.0)
        if self.is_relative and lower_residual <= -1:  # no row is below 0, so the upper tail takes all misses
            lower_residual, start_level = -1.0, 0.0
        return lower_residual, max(get_residual(start_level + level), 0.0)


def interpolate_quantiles(
    levels: NDArray[np.float64], known_levels: NDArray[np.float64], known_quantiles: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the quantiles at `levels`, given those at the ascending `known_levels`.

    They are linear in the logit of the level, which continues each tail as an exponential one.
    """
    logits, known_logits = _compute_logits(levels), _compute_logits(known_levels)
    first_logit, last_logit = known_logits[0], known_logits[-1]
    inner_low, inner_high = np.interp(
        [first_logit + _TAIL_SLOPE_SPAN, last_logit - _TAIL_SLOPE_SPAN], known_logits, known_quantiles
    )
    tail_terms = (inner_low - known_quantiles[0]) * np.minimum(logits - first_logit, 0)
    tail_terms += (known_quantiles[-1] - inner_high) * np.maximum(logits - last_logit, 0)
    return np.asarray(np.interp(logits, known_logits, known_quantiles) + tail_terms / _TAIL_SLOPE_SPAN)


def check_interval_level(level: object) -> float:
    """Return the option `interval` as a float. Raise `SqltreeError` unless it is a number between 0 and 1."""
    if isinstance(level, bool) or not isinstance(level, Real) or not 0 < float(level) < 1:
        raise SqltreeError(f"interval must be a number between 0 and 1, such as 0.9, not {level!r}.")
    return float(level)


def _compute_logits(levels: NDArray[np.float64]) -> NDArray[np.float64]:
    clipped_levels = np.clip(levels, _MIN_LEVEL, 1 - _MIN_LEVEL)
    return np.asarray(np.log(clipped_levels / (1 - clipped_levels)))
