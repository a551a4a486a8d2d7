"""The values that a query aggregates over the exits that a row reaches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sqltree.compile.tables.routing import Indices
from sqltree.compile.tables.storage import ModelTable

NO_MINIMUM = 2**31 - 1  # in a column of minimums, the value of an exit that does not count


@dataclass(frozen=True, eq=False)
class ExitTable:
    """Columns, by name, with a value for each exit of a routing table. Each gives one result for a scored row.

    Attributes:
        sums: The result is the sum of the values at the row's exits, each times the row's weight there.
        minimums: The result is the smallest value at the row's exits.
    """

    sums: Mapping[str, NDArray[np.float64]]
    minimums: Mapping[str, Indices] = field(default_factory=dict)

    @property
    def column_names(self) -> list[str]:
        return [*self.minimums, *self.sums]

    def merge_columns(self, other: ExitTable) -> ExitTable:
        """Return a table with the columns of both this one and `other`."""
        return ExitTable({**self.sums, **other.sums}, {**self.minimums, **other.minimums})

    @cached_property
    def table(self) -> ModelTable:
        """The columns, after the column `exit_index`."""
        exit_count = len([*self.minimums.values(), *self.sums.values()][0])
        return ModelTable(
            "exits",
            {
                "exit_index": ("INTEGER", range(exit_count)),
                **{name: ("INTEGER", values) for name, values in self.minimums.items()},
                **{name: ("DOUBLE", values) for name, values in self.sums.items()},
            },
        )
