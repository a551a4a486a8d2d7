"""Compute the bin edges of a numeric feature. An edge is the inclusive upper bound of its bin."""

import math
from collections.abc import Collection, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from sqltree.engines.base import Engine
from sqltree.learn.arrays import Floats, Ints
from sqltree.learn.bin_mapper import find_shortest_threshold
from sqltree.learn.quantiles import QUANTILE_TOLERANCE, find_quantile_indices
from sqltree.model.schema import DataType
from sqltree.model.split import Bound


def compute_quantile_edges(
    values: Sequence[Any], weights: Floats, bin_count: int, data_type: DataType
) -> list[Any]:
    """Return the edges of up to `bin_count` bins of about equal weight, given ascending distinct `values`.

    A value with more than a bin's share of the weight gets a bin of its own.
    """
    bin_end_indices = _find_bin_ends(weights, bin_count)
    rounding_margins = np.zeros_like(bin_end_indices)
    if bin_count > 64:  # an edge may move by a tenth of the values of a bin, to reach a rounder number
        bin_sizes = np.diff(bin_end_indices, prepend=-1, append=len(values) - 1)
        rounding_margins = np.minimum(bin_sizes[:-1], bin_sizes[1:]) // 10
    return [
        find_shortest_threshold(
            values[bin_end_index - rounding_margin], values[bin_end_index + 1 + rounding_margin], data_type
        )
        for bin_end_index, rounding_margin in zip(
            bin_end_indices.tolist(), rounding_margins.tolist(), strict=True
        )
    ]


def _find_bin_ends(weights: Floats, bin_count: int) -> Ints:
    """Divide sorted values with `weights` into up to `bin_count` bins, and return each bin's last index, except the
    final one.

    A value with at least 1 / `bin_count` of the weight gets its own bin. The other bins take equal shares of the
    remaining weight.
    """
    cumulative_weights = np.cumsum(weights)
    is_heavy = weights >= cumulative_weights[-1] / bin_count
    heavy_indices = np.flatnonzero(is_heavy)
    if not len(heavy_indices):
        return find_quantile_indices(cumulative_weights, bin_count)
    cumulative_light_weights = np.cumsum(np.where(is_heavy, 0, weights))
    end_indices: list[int] = []
    start_index = 0
    while len(end_indices) < bin_count - 1 and start_index < len(weights) - 1:
        remaining_heavy_indices = heavy_indices[np.searchsorted(heavy_indices, start_index) :]
        if len(remaining_heavy_indices) and remaining_heavy_indices[0] == start_index:
            end_index = start_index
        else:
            binned_weight = cumulative_light_weights[start_index - 1] if start_index else 0.0
            light_bin_count = max(bin_count - len(end_indices) - len(remaining_heavy_indices), 1)
            bin_weight = (cumulative_light_weights[-1] - binned_weight) / light_bin_count
            end_weight = binned_weight + bin_weight * (1 - QUANTILE_TOLERANCE)
            end_index = max(int(np.searchsorted(cumulative_light_weights, end_weight)), start_index)
            if len(remaining_heavy_indices):
                end_index = min(end_index, int(remaining_heavy_indices[0]) - 1)
        if end_index >= len(weights) - 1:
            break
        end_indices.append(end_index)
        start_index = end_index + 1
    return np.array(end_indices, dtype=np.int64)


def compute_equal_width_edges(minimum: Any, maximum: Any, bin_count: int) -> list[Any]:
    """Return the distinct edges `minimum` + i * (`maximum` - `minimum`) / `bin_count`, in the type of `minimum`.

    Integer and decimal edges are rounded down to the precision of the column.
    """
    exact_minimum, exact_maximum = Fraction(str(minimum)), Fraction(str(maximum))
    exact_edges = [
        exact_minimum + (exact_maximum - exact_minimum) * edge_number / bin_count
        for edge_number in range(1, bin_count)
    ]
    if isinstance(minimum, Decimal):
        decimal_places = -int(minimum.as_tuple().exponent)
        return sorted(
            {Decimal(f"{math.floor(edge * 10**decimal_places)}e-{decimal_places}") for edge in exact_edges}
        )
    return sorted({float(edge) if isinstance(minimum, float) else math.floor(edge) for edge in exact_edges})


def add_forced_edges(
    engine: Engine, relation_sql: str, column: str, edges: Sequence[Any], thresholds: Collection[Bound]
) -> list[Any]:
    """Return the sorted bin `edges`, extended so that each user-specified threshold falls between two bins of
    `column`.

    A forced split then divides the rows exactly as written. An added edge is the largest value in `relation_sql` that
    satisfies the threshold, so it has the column's own type.
    """
    all_edges = set(edges)
    new_thresholds = [bound for bound in thresholds if bound.strict or bound.value not in all_edges]
    if not new_thresholds:
        return list(edges)
    aggregates = ", ".join(
        f"max(CASE WHEN {column} {'<' if bound.strict else '<='} "
        f"{engine.dialect.format_literal(bound.value, DataType.FLOAT)} THEN {column} END)"
        for bound in new_thresholds
    )
    [largest_values] = engine.fetch_all(f"SELECT {aggregates} FROM {relation_sql} AS staged")
    for bound, largest_value in zip(new_thresholds, largest_values, strict=True):
        edges_below = (
            edge for edge in all_edges if edge < bound.value or (edge == bound.value and not bound.strict)
        )
        if largest_value is not None and not any(largest_value <= edge for edge in edges_below):
            all_edges.add(largest_value)
    return sorted(all_edges)
