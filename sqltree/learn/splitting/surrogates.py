"""Surrogate splits as in rpart: for each other feature, the split that best predicts the primary split."""

import numpy as np

from sqltree.learn.arrays import WEIGHT_TOLERANCE, Floats, Ints, Segments
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.tree_node import NO_BRANCH, SurrogateSplit
from sqltree.model.schema import FeatureType

_MAX_SURROGATE_CATEGORIES = 16


def find_surrogates(context: SplitContext, left_weight: Floats, right_weight: Floats) -> None:
    """Append to each node's `surrogates` the splits on other features that best reproduce the node's own split.

    A surrogate must agree on more row weight than sending every row to the heavier branch does. Every node of
    `context` must have a binary split. `left_weight` and `right_weight` have, for each non-empty histogram bin, the
    row weight that the node's split sends left and right.
    """
    entry_bin = context.histogram.entry_bin
    pair_count = len(context.gain)
    feature_count = context.feature_count
    agreeing_weight, entry_branch = np.zeros(pair_count), np.full(len(entry_bin), NO_BRANCH)
    for find_surrogate, bin_mask in (
        (_find_numeric_surrogates, context.is_ordered_entry),
        (_find_categorical_surrogates, ~context.is_ordered_entry),
    ):
        if len(entry_indices := np.flatnonzero(bin_mask & (entry_bin > 0))):
            pair_ranges = Segments(context.entry_segment[entry_indices])
            agreeing_weight[pair_ranges.ids], entry_branch[entry_indices] = find_surrogate(
                pair_ranges, left_weight[entry_indices], right_weight[entry_indices]
            )

    first_pair_indices = np.arange(len(context.nodes)) * feature_count
    primary_features = np.array([node.split.feature_index for node in context.nodes if node.split])
    agreeing_weight[first_pair_indices + primary_features] = 0
    sample_size = context.parameters.effective_sample_size
    is_excluded = [_has_too_many_categories(mapper, sample_size) for mapper in context.bin_mappers]
    agreeing_weight[np.tile(is_excluded, len(context.nodes))] = 0
    ranked_features = np.argsort(-agreeing_weight.reshape(-1, feature_count), kind="stable")
    ranked_pair_indices = ranked_features[:, : context.parameters.surrogates] + first_pair_indices[:, None]
    side_weights = [
        np.bincount(context.entry_segment, weight, pair_count)[::feature_count]
        for weight in (left_weight, right_weight)
    ]
    minority_weight, majority_weight = np.sort(side_weights, axis=0)
    selected_pair_indices = ranked_pair_indices[
        agreeing_weight[ranked_pair_indices] > majority_weight[:, None] + WEIGHT_TOLERANCE
    ]

    node_indices = selected_pair_indices // feature_count
    agreement = agreeing_weight[selected_pair_indices] / (minority_weight + majority_weight)[node_indices]
    adjusted_agreement = (
        agreeing_weight[selected_pair_indices] - majority_weight[node_indices]
    ) / minority_weight[node_indices]
    splits = context.build_splits(selected_pair_indices, entry_branch)
    surrogates = map(SurrogateSplit, splits, agreement.tolist(), adjusted_agreement.tolist(), strict=True)
    for node_index, surrogate in zip(node_indices.tolist(), surrogates, strict=True):
        context.nodes[node_index].surrogates.append(surrogate)


def _has_too_many_categories(mapper: BinMapper, sample_size: float) -> bool:
    """Return whether a feature has too many categories to be a surrogate, in a table of `sample_size` observations.

    Such a feature often agrees with a split by chance, and its surrogate would copy its values, such as names or e-mail
    addresses, into the model.
    """
    category_count = len(mapper.values) + len(mapper.pooled_categories)
    is_numeric = mapper.feature.feature_type is FeatureType.NUMERIC
    return not is_numeric and category_count > min(_MAX_SURROGATE_CATEGORIES, sample_size / 2)


def _find_numeric_surrogates(
    pair_ranges: Segments, left_weight: Floats, right_weight: Floats
) -> tuple[Floats, Ints]:
    """Find, for each (node, feature) pair, the threshold and direction that agree most with the node's primary split.

    `left_weight` and `right_weight` are the weights that the primary split sends each way from each bin, and
    `pair_ranges` groups the bins by pair. Returns each pair's agreeing weight and each bin's branch. Each side must
    have two rows.
    """
    left_weight_below = pair_ranges.compute_cumsum(left_weight)
    right_weight_below = pair_ranges.compute_cumsum(right_weight)
    # The agreeing weight if values up to the threshold go left. The opposite direction agrees on the rest.
    forward_agreement = (
        left_weight_below
        + pair_ranges.broadcast_values(right_weight_below[pair_ranges.last_indices])
        - right_weight_below
    )
    weight_below = left_weight_below + right_weight_below
    total_weight = pair_ranges.broadcast_values(weight_below[pair_ranges.last_indices])
    is_valid = np.minimum(weight_below, total_weight - weight_below) >= 2 - WEIGHT_TOLERANCE
    agreeing_weight = np.where(is_valid, np.maximum(forward_agreement, total_weight - forward_agreement), 0.0)
    best_weight = pair_ranges.reduce_max(agreeing_weight)
    best_point_indices = pair_ranges.find_first(
        agreeing_weight >= pair_ranges.broadcast_values(best_weight - WEIGHT_TOLERANCE)
    )
    is_reversed = 2 * forward_agreement[best_point_indices] < total_weight[best_point_indices]
    return best_weight, (
        pair_ranges.mask_after(best_point_indices) ^ pair_ranges.broadcast_values(is_reversed)
    ).astype(np.int64)


def _find_categorical_surrogates(
    pair_ranges: Segments, left_weight: Floats, right_weight: Floats
) -> tuple[Floats, Ints]:
    """Assign each category the side to which the primary split sends more of its weight; on a tie, the heavier side.

    `pair_ranges` groups the categories by (node, feature) pair. Returns each pair's agreeing weight and each
    category's branch.
    """
    tie_branch = pair_ranges.broadcast_values(
        pair_ranges.reduce_sum(left_weight) <= pair_ranges.reduce_sum(right_weight)
    )
    branches = np.where(
        left_weight + right_weight > 0,
        np.where(left_weight == right_weight, tie_branch, right_weight > left_weight),
        NO_BRANCH,
    )
    return pair_ranges.reduce_sum(np.maximum(left_weight, right_weight)), branches.astype(np.int64)
