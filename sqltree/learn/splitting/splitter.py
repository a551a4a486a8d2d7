"""Run the split search that the parameters select, rank the features at each node, and record the ranking."""

import math

import numpy as np

from sqltree.learn.arrays import (
    WEIGHT_TOLERANCE,
    Bools,
    Floats,
    Ints,
    compute_x_log_x,
    divide_or_zero,
    sum_by_group,
)
from sqltree.learn.objectives.quantization import round_significant
from sqltree.learn.splitting.categorical import find_subset_splits
from sqltree.learn.splitting.chaid import find_chaid_splits
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.lookahead import select_lookahead_features
from sqltree.learn.splitting.multiway import find_multiway_splits, find_per_value_splits
from sqltree.learn.splitting.numeric import find_threshold_splits
from sqltree.learn.splitting.selection_bias import (
    compute_ancestor_gain_bonus,
    compute_cardinality_penalty,
    compute_ensemble_noise_gain,
    estimate_boosting_noise_gain,
)
from sqltree.learn.splitting.value_groups import find_value_group_splits
from sqltree.learn.tree_node import NO_BRANCH, NO_FEATURE

MIN_ROWS_TO_DETECT_LEAKAGE = 30
_LEAKAGE_MAX_QUANTILES = 64
_LEAKAGE_MAX_IMPURITY_FRACTION = 0.02


def find_best_splits(context: SplitContext, training_weight: float) -> tuple[Ints, Floats]:
    """Store the best partition of every feature at every node in `context`, and choose each node's feature.

    `training_weight` is the total weight of the training rows. Returns the chosen feature indices, with shape
    (node_count,) and NO_FEATURE where no split qualifies, and the ranking scores, with shape
    (node_count, feature_count), where higher is better and -inf means that the feature cannot split the node.
    """
    parameters = context.parameters
    if parameters.tests_significance:
        find_chaid_splits(context)
        return _select_by_p_value(context)

    _find_impurity_splits(context, training_weight)
    lookahead_features = select_lookahead_features(context)
    node_weight_by_pair = np.repeat(context.node_weight, context.feature_count)
    if context.uses_c45_rules:  # the MDL penalty for choosing one threshold among many (Quinlan 1996)
        context.gain -= np.log2(np.maximum(context.threshold_count, 1)) * context.is_ordered_segment
        has_no_gain = context.gain <= WEIGHT_TOLERANCE * node_weight_by_pair
        context.gain[context.is_ordered_segment & has_no_gain] = -np.inf
    context.is_lookahead = lookahead_features != NO_FEATURE
    _reshape_by_node(context, context.gain)[
        context.is_lookahead, lookahead_features[context.is_lookahead]
    ] = 0
    context.scores = {"gain": context.gain / node_weight_by_pair}
    chosen_features, feature_scores = _select_by_gain(context, training_weight)
    return np.where(context.is_lookahead, lookahead_features, chosen_features), feature_scores


def _select_by_gain(context: SplitContext, training_weight: float) -> tuple[Ints, Floats]:
    """Return each node's best feature index by impurity gain, or NO_FEATURE, and the ranking scores with shape
    (node_count, feature_count).

    `training_weight` is the total weight of the training rows.
    """
    parameters = context.parameters
    gain, gain_tolerance = _reshape_by_node(context, context.gain), context.gain_tolerance
    is_eligible = gain >= (parameters.min_gain * context.node_weight - gain_tolerance)[:, None]
    if parameters.in_column_order:
        feature_scores = np.where(np.isfinite(gain), -np.arange(context.feature_count), -np.inf)
        return _select_first_best(feature_scores, is_eligible, np.zeros(len(feature_scores))), feature_scores
    is_eligible &= gain > gain_tolerance[:, None]
    if parameters.criterion == "gain_ratio":
        return _select_by_gain_ratio(context, is_eligible, training_weight)
    feature_scores = gain
    if parameters.correct_selection_bias:
        context.selection_bias = compute_cardinality_penalty(context)
        if parameters.ensemble:
            noise_gain = compute_ensemble_noise_gain(context)
            estimated_gain = estimate_boosting_noise_gain(context, context.selection_bias)
            context.selection_bias = np.maximum(context.selection_bias, noise_gain)
            is_estimated = ~np.isnan(estimated_gain)
            noise_gain[is_estimated] = context.selection_bias[is_estimated] = estimated_gain[is_estimated]
            context.is_noise = is_eligible.ravel() & (context.gain < noise_gain)
            is_eligible &= ~context.is_noise.reshape(is_eligible.shape)
        feature_scores = gain - _reshape_by_node(context, context.selection_bias)
        feature_scores += compute_ancestor_gain_bonus(context, feature_scores)
        feature_scores -= _reshape_by_node(context, context.threshold_penalty)
        # The adjusted gain's stored key.
        context.scores["merit"] = (feature_scores / context.node_weight[:, None]).ravel()
    return _select_first_best(feature_scores, is_eligible, gain_tolerance), feature_scores


def _find_impurity_splits(context: SplitContext, training_weight: float) -> None:
    """Store in `context` the best impurity-based split of every feature at every node.

    The options `splits` and `max_branches` select the search. `training_weight` is the total weight of the training
    rows.
    """
    split_method, max_branches = context.parameters.splits, context.parameters.max_branches or 2
    if max_branches > 2:
        find_multiway_splits(context, max_branches, include_categorical=split_method == "grouped")
    else:
        find_threshold_splits(context)
    if split_method == "per_value":
        find_per_value_splits(context)
    elif split_method == "merged":
        find_value_group_splits(context)
    elif max_branches == 2:
        find_subset_splits(context, training_weight)
    if split_method != "grouped" and context.parameters.max_leaves:
        _regroup_wide_splits(context, context.parameters.max_leaves, training_weight)


def _regroup_wide_splits(context: SplitContext, max_leaves: int, training_weight: float) -> None:
    """Replace in `context` each categorical split that has more than `max_leaves` branches by the feature's best
    binary split.
    """
    branch_counts = np.maximum.reduceat(context.entry_branch, context.segment_starts[:-1]) + 1
    is_kept = context.is_ordered_segment | (branch_counts <= max_leaves)
    if is_kept.all():
        return
    gain, entry_branch = context.gain.copy(), context.entry_branch.copy()
    context.gain[:] = -np.inf
    find_subset_splits(context, training_weight)
    np.copyto(context.gain, gain, where=is_kept)
    np.copyto(context.entry_branch, entry_branch, where=is_kept[context.entry_segment])


def _reshape_by_node(context: SplitContext, values: Floats) -> Floats:
    """Reshape the flat `values`, one per (node, feature) pair, to (node_count, feature_count)."""
    return values.reshape(-1, context.feature_count)


def _select_first_best(scores: Floats, is_eligible: Bools, tolerance: Floats) -> Ints:
    """Return each node's first eligible feature whose score is within `tolerance` of the best, or NO_FEATURE.

    `scores` and `is_eligible` have shape (node_count, feature_count); `tolerance` has shape (node_count,).
    """
    scores = np.where(is_eligible, scores, -np.inf)
    best_scores = scores.max(axis=1)
    return np.where(
        np.isfinite(best_scores), np.argmax(scores >= (best_scores - tolerance)[:, None], axis=1), NO_FEATURE
    )


def _select_by_p_value(context: SplitContext) -> tuple[Ints, Floats]:
    """Choose each node's feature with the lowest adjusted p-value, if that is at most `alpha` (CHAID).

    Returns each node's feature index or NO_FEATURE, and -log10(p) with shape (node_count, feature_count).
    """
    feature_scores = _reshape_by_node(
        context, np.where(np.isfinite(context.gain), -context.scores["log10_p"], -np.inf)
    )
    is_significant = feature_scores >= -math.log10(max(context.parameters.alpha, 1e-300))
    return _select_first_best(
        feature_scores, is_significant, 1e-10 * np.maximum(feature_scores.max(axis=1), 0)
    ), feature_scores


def _select_by_gain_ratio(
    context: SplitContext, is_eligible: Bools, training_weight: float
) -> tuple[Ints, Floats]:
    """Choose each node's eligible feature with the highest gain ratio among those with at least the average gain
    (C4.5).

    Returns each node's feature index or NO_FEATURE, and the gain ratios with shape (node_count, feature_count).
    """
    split_information = _reshape_by_node(context, _compute_split_information(context))
    can_split = np.isfinite(_reshape_by_node(context, context.gain))
    gain = np.where(can_split, _reshape_by_node(context, context.scores["gain"]), 0.0)
    gain_ratio = divide_or_zero(gain, split_information) * (split_information > WEIGHT_TOLERANCE)
    context.scores |= {"split_information": split_information.ravel(), "gain_ratio": gain_ratio.ravel()}

    # J48 excludes high-cardinality features from the average, unless there are no others.
    is_high_cardinality = np.array(
        [
            not mapper.is_ordered and mapper.bin_count - 1 >= 0.3 * training_weight - WEIGHT_TOLERANCE
            for mapper in context.bin_mappers
        ]
    )
    is_averaged = can_split & (~is_high_cardinality | is_high_cardinality.all())
    average_gain = divide_or_zero((gain * is_averaged).sum(axis=1), is_averaged.sum(axis=1))
    # J48's tolerances are in bits; for a numeric target they are fractions of the node's variance.
    tolerance_scale = context.objective.compute_gain_scale(context.node_impurity, context.node_weight)
    reaches_average = gain >= (average_gain - 1e-3 * tolerance_scale)[:, None]
    context.has_below_average_gain = (can_split & ~reaches_average).ravel()
    is_eligible = is_eligible & is_averaged.any(axis=1)[:, None] & reaches_average
    chosen_features, best_ratio = np.full(len(tolerance_scale), NO_FEATURE), np.zeros(len(tolerance_scale))
    for feature_index in range(context.feature_count):
        feature_ratio = gain_ratio[:, feature_index]
        is_better = is_eligible[:, feature_index] & (
            feature_ratio > best_ratio + WEIGHT_TOLERANCE * tolerance_scale
        )
        chosen_features[is_better], best_ratio[is_better] = feature_index, feature_ratio[is_better]
    return chosen_features, np.where(can_split, gain_ratio, -np.inf)


def _compute_split_information(context: SplitContext) -> Floats:
    """Return C4.5's split information for each (node, feature) pair: the entropy of its branch weights, in bits per
    row.

    Bins with NO_BRANCH count as one more branch, as C4.5 counts missing values.
    """
    # A segment has no more branches than entries, so its branch sums fit in its own range of entry indices.
    bin_counts, bin_branches = context.segment_sizes, context.entry_branch
    branch_offsets = np.where(bin_branches == NO_BRANCH, (bin_counts - 1).repeat(bin_counts), bin_branches)
    branch_sum_indices = context.segment_starts[:-1].repeat(bin_counts) + branch_offsets
    branch_weight = np.bincount(branch_sum_indices, context.histogram.entry_weight, len(bin_branches))
    non_empty_branches = np.flatnonzero(branch_weight > 0)
    node_weight_by_pair = np.repeat(context.node_weight, context.feature_count)
    branch_x_log_x_sums = np.bincount(
        context.entry_segment[non_empty_branches],
        compute_x_log_x(branch_weight[non_empty_branches].astype(float)),
        len(node_weight_by_pair),
    )
    return np.asarray((compute_x_log_x(node_weight_by_pair) - branch_x_log_x_sums) / node_weight_by_pair)


def record_competing_splits(context: SplitContext, chosen_features: Ints, scores: Floats) -> None:
    """Append each node's chosen split, then the best splits on up to `parameters.competitors` other features, to
    `node.candidates`.

    `chosen_features` has each node's feature index, and `scores`, of shape (node_count, feature_count), ranks the
    other features. Only the nodes marked in `context.records_competitors` are changed.
    """
    competitor_count, feature_count = context.parameters.competitors, context.feature_count
    node_indices = np.flatnonzero(context.records_competitors)
    is_chosen = np.arange(feature_count) == chosen_features[node_indices, None]
    sort_keys = np.where(is_chosen, np.inf, scores[node_indices])
    ranked_features = np.argsort(-sort_keys, kind="stable")[:, : competitor_count + 1]
    recorded_counts = np.minimum((sort_keys > -np.inf).sum(axis=1), competitor_count + is_chosen.any(axis=1))
    pair_indices = (node_indices[:, None] * feature_count + ranked_features)[
        np.arange(ranked_features.shape[1]) < recorded_counts[:, None]
    ]
    named_scores = [
        (score_name, score_values[pair_indices].tolist())
        for score_name, score_values in context.scores.items()
    ]
    for split_index, (pair_index, split) in enumerate(
        zip(pair_indices.tolist(), context.build_splits(pair_indices), strict=True)
    ):
        split_scores = {
            score_name: round_significant(score_values[split_index], 10)
            for score_name, score_values in named_scores
            if not math.isnan(score_values[split_index])
        }
        context.nodes[pair_index // feature_count].candidates.append((split, split_scores))


def find_leaking_features(context: SplitContext) -> list[str]:
    """Return the names of the features that alone remove nearly all impurity, a sign of target leakage.

    Examines the first node of `context`, which should be the root. Call it after `find_best_splits`.
    """
    total_weight, root_impurity = context.node_weight[0], context.node_impurity[0]
    observation_count = total_weight / context.parameters.observation_weight
    if observation_count < MIN_ROWS_TO_DETECT_LEAKAGE:
        return []
    leaking_names = []
    for feature_index, mapper in enumerate(context.bin_mappers):
        histogram_slice = context.get_histogram_slice(feature_index)
        stats = context.histogram.stats[:, histogram_slice]
        bin_weights = context.histogram.entry_weight[histogram_slice]
        if mapper.is_ordered:
            quantile_count = min(_LEAKAGE_MAX_QUANTILES, int(observation_count / 10))
            quantile_indices = (
                (np.cumsum(bin_weights) - bin_weights) * quantile_count / total_weight
            ).astype(np.int64)
            stats = sum_by_group(quantile_indices, stats, quantile_count)
        remaining_impurity = root_impurity - context.gain[feature_index]
        # With fewer observations per group, any feature would fit the target.
        if stats.shape[1] <= observation_count / 5:
            remaining_impurity = min(context.objective.compute_impurity(stats).sum(), remaining_impurity)
        if remaining_impurity <= _LEAKAGE_MAX_IMPURITY_FRACTION * root_impurity:
            leaking_names.append(mapper.feature.name)
    return leaking_names
