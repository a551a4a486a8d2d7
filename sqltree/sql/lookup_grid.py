"""Find a value's bin in SQL with one array lookup and one comparison, instead of a binary search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sqltree.sql.dialects import Dialect

CACHE_SIZED_CELL_COUNT = 2**12  # an array of this length stays in the processor's cache
_MAX_CELL_COUNT = 2**16


@dataclass(frozen=True)
class BinLookupGrid:
    """A uniform grid over a monotonic transform of a feature, so fine that each cell has at most one bin edge.

    An array maps each cell to its nearest edge, and comparing the value with that edge gives the exact bin.

    Attributes:
        origin: The transform is applied to d = value - `origin`.
        sqrt_count: The number of square roots taken of |d|, from 0 to 2, which evens out a skewed feature.
        log_offset: If not 0, the transform is log(1 + |d| / `log_offset`), for many orders of magnitude.
        scale: The number of cells per unit of the transformed value.
        first_cell: The lowest cell; smaller values are clamped to it.
        last_cell: The highest cell; larger values are clamped to it.
    """

    origin: float
    sqrt_count: int = 0
    log_offset: float = 0.0
    scale: float = 1.0
    first_cell: int = 0
    last_cell: int = 0

    @classmethod
    def from_edges(cls, edges: Sequence[Any], minimum: float, maximum: float) -> BinLookupGrid | None:
        """Return a lookup grid with at most one of the ascending bin `edges` per cell, for values from `minimum` to
        `maximum`.

        Return None if there are fewer than two edges, or if no transform separates them within `_MAX_CELL_COUNT`
        cells.
        """
        edge_values = np.array(edges, dtype=float)
        if len(edge_values) < 2 or not np.abs(edge_values).max() < 1e150:
            return None
        edge_gaps = np.diff(edge_values)
        # Too close to distinguish as doubles.
        if (edge_gaps <= np.abs(edge_values[1:]) * 1e-13 + 1e-150).any():
            return None
        densest_point = float(edge_values[edge_gaps.argmin()])
        transforms = [cls(0.0 if np.abs(edge_values).max() < 1e6 * edge_gaps.min() else densest_point)]
        if 0 <= edge_values[0] - minimum < edge_values[-1] - edge_values[0]:
            # Slightly below the minimum, because the engine may round a DECIMAL to the next lower double.
            transforms.append(cls(minimum - abs(minimum) * 1e-15, sqrt_count=1))
        transforms += [
            cls(densest_point, sqrt_count=2),
            cls(densest_point, log_offset=16 * float(edge_gaps.min())),
        ]

        # Prefer the cheapest transform whose array fits the cache, and otherwise the shortest array.
        grids = []
        for transform in transforms:
            if np.diff(transform._compute_positions(edge_values)).min() > 0:
                grids.append(grid := transform._scale_to_edges(edge_values, minimum, maximum))
                if grid._cell_span <= CACHE_SIZED_CELL_COUNT:
                    return grid
        usable_grids = [grid for grid in grids if grid._cell_span < _MAX_CELL_COUNT]
        return min(usable_grids, key=lambda grid: grid._cell_span, default=None)

    def compile_position(self, value_sql: str, minimum: float, maximum: float, dialect: Dialect) -> str:
        """Return SQL for a DOUBLE whose nearest integer is the cell of `value_sql`.

        The value must lie between `minimum` and `maximum`, which decide whether clamping is needed.
        """
        distance_sql = dialect.cast(value_sql, "DOUBLE")
        if self.origin:
            distance_sql = f"({distance_sql} - {dialect.format_double(self.origin)})"
        if self.log_offset:
            log_offset_sql, log_of_offset = map(
                dialect.format_double, (self.log_offset, math.log(self.log_offset))
            )
            transformed_sql = (
                f"sign({distance_sql}) * (ln(abs({distance_sql}) + {log_offset_sql}) - {log_of_offset})"
            )
        elif self.sqrt_count == 2:
            transformed_sql = f"sign({distance_sql}) * sqrt(sqrt(abs({distance_sql})))"
        elif self.sqrt_count == 1:
            transformed_sql = f"sqrt({distance_sql})"
        else:
            transformed_sql = distance_sql
        position_sql = f"{transformed_sql} * {dialect.format_double(self.scale)}"
        min_position, max_position = self._compute_positions(np.array([minimum, maximum])).tolist()
        # The comparisons are negated so that a NaN bound also causes clamping.
        if not min_position >= self.first_cell:
            position_sql = f"greatest({position_sql}, {self.first_cell})"
        if not max_position <= self.last_cell:
            position_sql = f"least({position_sql}, {self.last_cell})"
        return position_sql

    def find_nearest_edges(self, edges: Sequence[Any]) -> NDArray[np.intp]:
        """Return, for each cell from `first_cell` to `last_cell`, the index of the only edge that can lie in it."""
        edge_coordinates = self._compute_positions(np.array(edges, dtype=float))
        midpoints = (edge_coordinates[:-1] + edge_coordinates[1:]) / 2
        return np.searchsorted(midpoints, np.arange(self.first_cell, self.last_cell + 1))

    @property
    def _cell_span(self) -> int:
        return self.last_cell - self.first_cell

    def _scale_to_edges(self, edges: NDArray[np.float64], minimum: float, maximum: float) -> BinLookupGrid:
        """Return a copy of this grid, scaled so that the two closest bin `edges` are 1.25 cells apart.

        Its cells cover all `edges`, and also the feature's `minimum` and `maximum` where those are nearby.
        """
        grid = replace(self, scale=1.25 / float(np.diff(self._compute_positions(edges)).min()))
        first_edge_position, last_edge_position, min_position, max_position = grid._compute_positions(
            np.array([edges[0], edges[-1], minimum, maximum])
        ).tolist()
        # Extending the grid to a nearby minimum or maximum avoids clamping at that end.
        lowest_position = (
            min_position
            if first_edge_position - min_position < CACHE_SIZED_CELL_COUNT / 4
            else first_edge_position
        )
        highest_position = (
            max_position
            if max_position - last_edge_position < CACHE_SIZED_CELL_COUNT / 4
            else last_edge_position
        )
        return replace(
            grid, first_cell=math.floor(lowest_position) - 1, last_cell=math.ceil(highest_position) + 1
        )

    def _compute_positions(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the fractional grid cell coordinate of each of `values`, without clamping to the grid's ends."""
        distance_from_origin = values.clip(-1e150, 1e150) - self.origin
        if self.log_offset:
            transformed_distance = np.log1p(np.abs(distance_from_origin) / self.log_offset)
        else:
            transformed_distance = np.abs(distance_from_origin) ** (0.5**self.sqrt_count)
        return np.asarray(np.sign(distance_from_origin) * transformed_distance * self.scale)
