"""Bayesian averaging over the thresholds of a numeric feature.

The threshold with the highest gain is a noisy estimate, and its gain overrates a feature that has many thresholds.
Instead, a threshold is given a uniform prior over the node's range of values, and exp(gain / temperature) as its
likelihood. The split takes the posterior median, and the feature is ranked by the marginal likelihood. That favors a
wide gap between the two sides, and a gain that does not depend on the exact threshold.
"""

import numpy as np

from sqltree.learn.arrays import Floats, Ints, Segments, divide_or_zero
from sqltree.learn.splitting.context import SplitContext

# The temperature is this fraction of the best gain, from 1 nat to a limit. It exceeds 1 nat because one step seldom
# describes a feature's effect, and has a limit so that a large node takes nearly the highest gain.
_TEMPERATURE_GAIN_FRACTION = 0.2
_MAX_TEMPERATURE_NATS = 20
_MAX_FORGONE_NATS = 5  # by the median against the best threshold, if the split leaves all the impurity
# The penalty is at most the log of the threshold count plus this fraction of the gain, or it would hide a sharp
# effect in the tail of a feature.
_MAX_PENALTY_GAIN_FRACTION = 0.3


def average_thresholds(
    context: SplitContext, pair_ranges: Segments, entry_indices: Ints, gain: Floats, best_indices: Ints
) -> Ints:
    """Return the index into `gain` of each (node, feature) pair's posterior median threshold, and store in
    `context.threshold_penalty` its gain less the pair's log marginal likelihood, in the units of gain.

    `gain` is that of a split after each of the histogram's `entry_indices`, which `pair_ranges` groups by pair, and
    `best_indices` locate its maxima. A pair keeps that index if it has no gain, or if it separates only NULL or
    special values.
    """
    node_indices = pair_ranges.ids // context.feature_count
    is_averaged = (gain[best_indices] > context.gain_tolerance[node_indices]) & (
        best_indices != pair_ranges.last_indices
    )
    best_gain = np.where(is_averaged, gain[best_indices], 0.0)
    gain_per_nat = np.maximum(context.gain_per_nat[node_indices], 1e-300)
    temperature = np.clip(
        _TEMPERATURE_GAIN_FRACTION * best_gain, gain_per_nat, _MAX_TEMPERATURE_NATS * gain_per_nat
    )

    positions = np.concatenate([mapper.prior_positions for mapper in context.bin_mappers])[
        context.histogram.entry_global_bin[entry_indices]
    ]
    prior = np.diff(positions, append=0.0)
    prior[pair_ranges.last_indices] = 0
    gain_shortfall = np.maximum(pair_ranges.broadcast_values(best_gain) - gain, 0)
    posterior = prior * np.exp(-gain_shortfall / pair_ranges.broadcast_values(temperature))
    posterior_sums = pair_ranges.reduce_sum(posterior)

    # A split that leaves little impurity determines its threshold precisely.
    remaining_fraction = 1 - divide_or_zero(best_gain, context.node_impurity[node_indices])
    max_shortfall = (
        _MAX_FORGONE_NATS * gain_per_nat * remaining_fraction.clip(0) + context.gain_tolerance[node_indices]
    )
    eligible_indices = np.flatnonzero(gain_shortfall <= pair_ranges.broadcast_values(max_shortfall))
    half_sums = pair_ranges.broadcast_values(posterior_sums * (0.5 - 1e-6))
    median_indices = pair_ranges.find_first(pair_ranges.compute_cumsum(posterior) >= half_sums)[is_averaged]
    # From the median, move toward the best threshold until one is eligible.
    chosen_indices = best_indices.copy()
    chosen_indices[is_averaged] = eligible_indices[
        np.where(
            median_indices <= best_indices[is_averaged],
            eligible_indices.searchsorted(median_indices),
            eligible_indices.searchsorted(median_indices, side="right") - 1,
        )
    ]

    likelihood_ratio = divide_or_zero(posterior_sums, pair_ranges.reduce_sum(prior))
    penalty = np.minimum(
        -temperature * np.log(np.maximum(likelihood_ratio, 1e-300)),
        _MAX_PENALTY_GAIN_FRACTION * best_gain + gain_per_nat * np.log(np.maximum(pair_ranges.sizes - 1, 1)),
    )
    context.threshold_penalty[pair_ranges.ids] = np.where(
        is_averaged, penalty - gain_shortfall[chosen_indices], 0
    )
    return chosen_indices
