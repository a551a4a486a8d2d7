"""Corrections for selection bias: the best of many candidate splits has a positive gain even on pure noise.

Each correction is derived in nats of log-likelihood, where the gain of one split on noise is half a chi-square
variable, and is then converted to the units of the split criterion.
"""

import math
from collections.abc import Sequence

import numpy as np

from sqltree.learn.arrays import Floats, divide_or_zero
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.splitting.context import SplitContext

# A categorical feature with more degrees of freedom than this has high cardinality. Fitting its noise also raises
# the error on new rows, so each further category costs additional nats.
_LOW_CARDINALITY_MAX_DOF = 15
_PENALTY_NATS_PER_EXCESS_CATEGORY = 0.25
_F_RATIO_STANDARD_ERRORS = 3


def compute_cardinality_penalty(context: SplitContext) -> Floats:
    """Return, for each (node, feature) pair, the gain that choosing the best subset of categories adds on pure noise.

    It is half the log of the number of two-subset partitions, in nats, and 0 for an ordered feature.
    """
    dof = np.maximum(context.category_counts - 1, 1)
    log_partition_count = dof * math.log(2) + np.log1p(-(0.5**dof))  # log(2**dof - 1)
    penalty_nats = 0.5 * log_partition_count + _PENALTY_NATS_PER_EXCESS_CATEGORY * np.maximum(
        dof - _LOW_CARDINALITY_MAX_DOF, 0
    )
    return np.asarray(penalty_nats * np.repeat(context.gain_per_nat, context.feature_count))


def compute_ensemble_noise_gain(context: SplitContext) -> Floats:
    """Return, for each (node, feature) pair, the gain that a high-cardinality feature must exceed to be split on in
    an ensemble.

    No pruning removes an ensemble's splits on noise, so the limit is stricter than a single tree's penalty: each
    category costs as much at a small node as at the root, and the variance from the bootstrap, priors and unequal
    classes is included. The limit is scaled by the fraction of the feature's variance that is noise, and is 0 for
    other features.
    """
    excess_dof_fraction = compute_excess_dof_fractions(context.bin_mappers) * context.noise_fractions
    if not excess_dof_fraction.any():
        return np.zeros(len(context.gain))
    gain_per_nat = context.gain_per_nat * _compute_class_overdispersion(context)
    if context.parameters.ensemble == "forest":
        # A row's count in the bootstrap is Poisson with mean row_sample, so E[count²] / E[count] is this factor.
        gain_per_nat *= 1 + (context.parameters.row_sample or 1)
    gain_per_dof = np.outer(
        gain_per_nat, excess_dof_fraction * (math.log(2) / 2 + _PENALTY_NATS_PER_EXCESS_CATEGORY)
    )
    return np.asarray(gain_per_dof.ravel() * np.maximum(context.category_counts - 1, 0))


def estimate_boosting_noise_gain(context: SplitContext, cardinality_penalty: Floats) -> Floats:
    """Return, for each (node, feature) pair with many categories, the part of a boosted split's gain that is noise.

    That is the gain divided by the F ratio between the categories at the node, with a margin. Boosting takes a short
    step, and so profits from an effect that is too weak to pay a fixed penalty per category. The result is at most
    `cardinality_penalty`. It is NaN for other pairs, and unless the objective is that of boosting.
    """
    noise_gain = np.full(len(context.gain), np.nan)
    is_estimated = (context.category_counts - 1 > _LOW_CARDINALITY_MAX_DOF) & np.isfinite(context.gain)
    if context.parameters.ensemble != "boosting" or not is_estimated.any():
        return noise_gain
    entry_indices = np.flatnonzero(is_estimated[context.entry_segment])
    pair_indices = context.entry_segment[entry_indices]
    bin_deviations = context.objective.compute_bin_deviations(
        context.get_entry_stats(entry_indices), context.node_response[pair_indices // context.feature_count]
    )
    if bin_deviations:
        deviation, dof = (np.bincount(pair_indices, terms, len(context.gain)) for terms in bin_deviations)
        chi_square_limit = dof + _F_RATIO_STANDARD_ERRORS * np.sqrt(2 * dof)
        noise_deviation = chi_square_limit * np.repeat(context.gain_per_nat, context.feature_count) / 2
        noise_gain[is_estimated] = (context.gain[is_estimated] * noise_deviation[is_estimated]) / np.maximum(
            deviation, noise_deviation / 2
        )[is_estimated]
    # With just over `_LOW_CARDINALITY_MAX_DOF` categories, the margin would exceed a single tree's penalty.
    return np.asarray(np.minimum(noise_gain, cardinality_penalty))


def compute_excess_dof_fractions(bin_mappers: Sequence[BinMapper]) -> Floats:
    """Return the fraction of each feature's degrees of freedom above `_LOW_CARDINALITY_MAX_DOF`; 0 if ordered."""
    dof = np.array([1 if mapper.is_ordered else max(mapper.bin_count - 2, 1) for mapper in bin_mappers])
    return np.asarray(np.maximum(1 - _LOW_CARDINALITY_MAX_DOF / dof, 0))


def estimate_noise_fractions(context: SplitContext) -> Floats:
    """Return the fraction of the variance between each feature's bins that noise explains, as (feature_count,).

    It is the reciprocal of the F ratio, less two standard errors, and at most 1. `context` must hold one node,
    and an objective without class weights whose impurity is Gini impurity or variance.
    """
    feature_gains = np.array(
        [
            context.compute_partition_gain(
                feature_index, context.histogram.stats[:, context.get_histogram_slice(feature_index)]
            )
            for feature_index in range(context.feature_count)
        ]
    )
    dof = np.maximum(context.segment_sizes - 1, 1)
    impurity_per_observation = (
        context.objective.compute_dispersion(context.node_stats) * context.observation_weight
    )
    if not impurity_per_observation[0] > 0:
        return np.ones(context.feature_count)
    f_ratio = feature_gains / (dof * impurity_per_observation)
    return np.asarray(1 / np.maximum(f_ratio - 2 * np.sqrt(2 / dof), 1))


def _compute_class_overdispersion(context: SplitContext) -> Floats:
    """Return the factor by which the gain on noise exceeds that of unweighted, equally frequent classes.

    The result has shape (node_count,). It derives from the covariance matrix of a row's weighted class
    indicators, whose dominant eigenvalue is approximated by tr(M²) / tr(M) (Satterthwaite 1946).
    """
    objective, stats = context.objective, context.node_stats
    if objective.compute_minority_weight(stats) is None:  # there are no classes
        return np.ones(len(context.nodes))
    weighted_stats = objective.apply_class_weights(stats)
    weighted_total = weighted_stats.sum(axis=0)
    proportions = divide_or_zero(weighted_stats, weighted_total)
    gini = 1 - (proportions**2).sum(axis=0)
    # M is the sum over classes c of moments[c] * v vᵀ, where v is c's indicator minus `proportions`.
    # The inner product of the v of classes c and d is (c == d) - offsets[c] - offsets[d].
    class_second_moments = proportions * divide_or_zero(weighted_stats, stats)
    inner_product_offsets = proportions - (1 - gini) / 2
    trace = (class_second_moments * (1 - 2 * inner_product_offsets)).sum(axis=0)
    if objective.is_in_bits:
        return divide_or_zero(trace, gini)
    squared_trace = (
        2 * class_second_moments.sum(axis=0) * (class_second_moments * inner_product_offsets**2).sum(axis=0)
        + 2 * (class_second_moments * inner_product_offsets).sum(axis=0) ** 2
        + (class_second_moments**2 * (1 - 4 * inner_product_offsets)).sum(axis=0)
    )
    assumed_eigenvalue = (
        context.node_impurity / context.node_weight / np.maximum(context.node_class_count - 1, 1)
    )
    return divide_or_zero(np.maximum(squared_trace, 0), trace * assumed_eigenvalue)


def compute_null_gain_threshold(context: SplitContext) -> Floats:
    """Return a gain that each node's best feature rarely exceeds on pure noise, with shape (node_count,).

    Compare it with gains from which the penalty for a feature's number of categories has been subtracted.
    """
    threshold_count = np.maximum(context.threshold_count.reshape(-1, context.feature_count).max(axis=1), 1)
    threshold_nats = (
        1 + math.log(context.feature_count) + np.log(threshold_count) / 2 + (context.node_class_count - 1) / 2
    )
    return np.asarray(threshold_nats * context.gain_per_nat)


def compute_ancestor_gain_bonus(context: SplitContext, adjusted_gain: Floats) -> Floats:
    """Return a small amount to add to the gain of the features that had a high gain at each node's ancestors.

    The bonus is worth at most 1 in log-likelihood. Ancestors have more rows, so it breaks the near ties of small
    nodes. `adjusted_gain` (corrected for selection bias) and the result have shape (node_count, feature_count). Also
    updates each `node.ancestor_gain`, a moving average of the relative gains, for the node's children to inherit.
    """
    zero_gains = np.zeros(context.feature_count)
    inherited_gains = np.array(
        [zero_gains if node.ancestor_gain is None else node.ancestor_gain for node in context.nodes]
    )
    updated_gains = (inherited_gains + _normalize_by_row_maximum(np.maximum(adjusted_gain, 0))) / 2
    for node, ancestor_gain in zip(context.nodes, updated_gains, strict=True):
        node.ancestor_gain = ancestor_gain
    return np.asarray(context.gain_per_nat[:, None] * _normalize_by_row_maximum(inherited_gains))


def _normalize_by_row_maximum(values: Floats) -> Floats:
    return divide_or_zero(values, values.max(axis=1, keepdims=True))
