"""The reduction of training histograms to the few buckets that a model keeps for drift monitoring."""

import math
from bisect import bisect_left
from collections.abc import Collection

import numpy as np

from sqltree.learn.arrays import Floats
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.objectives.quantization import round_significant
from sqltree.learn.quantiles import find_quantile_indices
from sqltree.model.distributions import FeatureDistribution
from sqltree.model.schema import FeatureType, Value

BUCKET_COUNT = 10
MAX_CATEGORY_BUCKETS = 20

_MIN_BUCKET_WEIGHT = 10  # so that no edge or count describes a few rows
_MIN_CATEGORY_SHARE = 0.01
_EDGE_RANK_TOLERANCE = 0.01  # the fraction of the rows by which an edge may move to a shorter number
_COUNT_DIGITS = 9


def summarize_feature(
    mapper: BinMapper, bin_weights: Floats, known_categories: Collection[Value]
) -> FeatureDistribution:
    """Return the distribution of the feature of `mapper`, whose rows have the weights `bin_weights` by bin index.

    A numeric feature gets about its deciles. Any other gets its most frequent values among `known_categories`.
    """
    if mapper.feature.feature_type is FeatureType.NUMERIC:
        values, counts = _summarize_numbers(mapper, bin_weights)
    else:
        values, counts = _summarize_categories(mapper, bin_weights, known_categories)
    return FeatureDistribution(tuple(values), round_counts([float(bin_weights[0]), *counts]))


def round_counts(counts: Collection[float]) -> tuple[float, ...]:
    """Return `counts` without the digits that depend on the order of summation."""
    return tuple(round_significant(count, _COUNT_DIGITS) for count in counts)


def choose_score_edges(scores: Floats, weights: Floats, min_step: float) -> tuple[float, ...]:
    """Return the edges of at most `BUCKET_COUNT` bands of the ascending `scores`, near their weighted deciles.

    Edges are half-way between multiples of a round step of at least `min_step`. Bands are then never so narrow that the
    small difference between two estimates of one score, such as a forest's and its out-of-bag one,
    moves most of their rows.
    """
    deciles = scores[find_quantile_indices(np.cumsum(weights), BUCKET_COUNT)]
    deviation = math.sqrt(np.average((scores - np.average(scores, weights=weights)) ** 2, weights=weights))
    if not len(deciles) or scores[0] == scores[-1] or not deviation:
        return ()
    step = round_significant(max(deviation / 4, min_step), 1)
    edges = (np.unique(np.floor(deciles / step + 0.5 + 1e-9)) + 0.5) * step
    return tuple(round_significant(edge) for edge in edges[edges < scores[-1]].tolist())


def _summarize_numbers(mapper: BinMapper, bin_weights: Floats) -> tuple[list[Value], list[float]]:
    first_bin = mapper.first_regular_bin
    # Element i is the weight of i bins.
    cumulative_weights = np.cumsum(np.append(0.0, bin_weights[first_bin:]))
    total_weight = float(cumulative_weights[-1])
    bucket_count = int(min(BUCKET_COUNT, total_weight // _MIN_BUCKET_WEIGHT))
    bin_counts = find_quantile_indices(cumulative_weights, bucket_count).tolist() if bucket_count else []
    if bucket_count and cumulative_weights[-1] - cumulative_weights[-2] > total_weight / bucket_count:
        bin_counts.append(len(cumulative_weights) - 2)  # a frequent maximum gets a bucket of its own
    edges: list[Value] = []
    edge_weights = [0.0]
    for weight in cumulative_weights[bin_counts].tolist():
        tolerance = _EDGE_RANK_TOLERANCE * total_weight
        left_count = max(int(np.searchsorted(cumulative_weights, weight - tolerance)), 1)
        right_count = int(np.searchsorted(cumulative_weights[:-1], weight + tolerance, side="right"))
        if left_count >= right_count:
            continue
        last_bin, bound = mapper.compute_threshold(
            first_bin + left_count - 1, first_bin + right_count - 1, "shortest"
        )
        edge_weight = float(cumulative_weights[last_bin - first_bin + 1])
        if bound and edge_weights[-1] < edge_weight < total_weight:
            edges.append(bound.value)
            edge_weights.append(edge_weight)
    counts = np.diff([*edge_weights, total_weight]).tolist()
    for bin_index, special_value in enumerate(mapper.special_values, 1):
        counts[bisect_left(edges, special_value)] += float(bin_weights[bin_index])
    return edges, counts


def _summarize_categories(
    mapper: BinMapper, bin_weights: Floats, known_categories: Collection[Value]
) -> tuple[list[Value], list[float]]:
    own_bin_weights = bin_weights[1 : len(mapper.values) + 1]  # without the bin of pooled categories
    frequent_bins = 1 + np.flatnonzero(own_bin_weights >= _MIN_CATEGORY_SHARE * bin_weights.sum())
    category_bins = [
        bin_index
        for bin_index in sorted(frequent_bins.tolist(), key=lambda bin_index: -bin_weights[bin_index])
        if mapper.get_bin_values([bin_index])[0] in known_categories
    ][:MAX_CATEGORY_BUCKETS]
    if mapper.is_ordered:
        category_bins.sort()
    other_weight = float(np.delete(bin_weights, [0, *category_bins]).sum())
    categories = [mapper.get_bin_values([bin_index])[0] for bin_index in category_bins]
    return categories, [*bin_weights[category_bins].tolist(), other_weight]
