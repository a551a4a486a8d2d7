"""The bins of a feature for scoring: ranges of values that no condition of a model tells apart."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sqltree.model.schema import DataType, Feature, Value
from sqltree.model.split import Bound, Condition, InSet

_LEADING_NUMBER = re.compile(r"(-?(?:\d+|infinity))(.*)")
_MAX_EXACT_INTEGER = 2**53  # of a DOUBLE


@dataclass(frozen=True, eq=False)
class FeatureBins:
    """The mapping from the values of `feature` to bin indices. The last bin, `missing_bin`, is for NULL and NaN.

    Attributes:
        values: The categories of a text feature, ascending. A value's bin is its 1-based position, or 0 if it is absent.
        bounds: The thresholds of any other feature, ascending. A value's bin is the number of them that it passes,
            where `x` passes a strict bound if `x >= value`, and any other if `x > value`.
    """

    feature: Feature
    values: tuple[Value, ...] = ()
    bounds: tuple[Bound, ...] = ()

    @classmethod
    def from_conditions(cls, conditions: Sequence[Condition]) -> Self:
        """Return the bins on each of which all `conditions`, which test one feature, are constant."""
        feature = conditions[0].feature
        listed_values: set[Any] = set()
        thresholds: set[tuple[Value, bool]] = set()
        for condition in conditions:
            if isinstance(condition, InSet):
                listed_values.update(condition.values)
                continue
            listed_values.update(condition.included_codes, condition.excluded_codes)
            for bound in (condition.low, condition.high):
                if bound:
                    thresholds.add((bound.value, bound.strict))
        if feature.data_type is DataType.TEXT:
            return cls(feature, values=tuple(sorted(listed_values)))
        thresholds.update((value, is_strict) for value in listed_values for is_strict in (True, False))
        sorted_thresholds = sorted(thresholds, key=lambda pair: (get_sort_key(pair[0], feature), not pair[1]))
        return cls(feature, bounds=tuple(Bound(*threshold) for threshold in sorted_thresholds))

    @property
    def is_text(self) -> bool:
        return self.feature.data_type is DataType.TEXT

    @cached_property
    def missing_bin(self) -> int:
        return len(self.values or self.bounds) + 1

    @cached_property
    def double_thresholds(self) -> NDArray[np.float64] | None:
        """For each of `bounds`, the number `t` such that `x` passes it if `CAST(x AS DOUBLE) > t`.

        It is None if the feature's values cannot be compared exactly as doubles.
        """
        if self.feature.data_type not in (DataType.FLOAT, DataType.INTEGER):
            return None
        thresholds = np.array([float(bound.value) for bound in self.bounds])
        is_strict = np.array([bound.strict for bound in self.bounds], dtype=bool)
        if self.feature.data_type is DataType.INTEGER and (np.abs(thresholds) >= _MAX_EXACT_INTEGER).any():
            return None
        if (thresholds[is_strict] == -math.inf).any():
            return None
        return np.where(is_strict, np.nextafter(thresholds, -math.inf), thresholds)

    def find_bin_ranges(self, condition: Condition) -> tuple[list[int], list[int]]:
        """Return the starts and the exclusive stops of ranges that cover the bins where `condition` is true."""
        missing_bin = self.missing_bin
        if isinstance(condition, InSet):
            included_values, excluded_values = condition.values, condition.values[:0]
            starts, stops = [], []
            if condition.negated:
                included_values, excluded_values = excluded_values, included_values
                starts, stops = [0], [missing_bin]
        else:
            included_values, excluded_values = condition.included_codes, condition.excluded_codes
            low, high = condition.low, condition.high
            starts = [self._first_bins[low.value, low.strict] if low else 0]
            stops = [self._first_bins[high.value, high.strict] if high else missing_bin]
        if excluded_values:
            excluded_bins = sorted(
                bin_index
                for value in excluded_values
                if starts[0] <= (bin_index := self._value_bins[value]) < stops[0]
            )
            starts, stops = [*starts, *(index + 1 for index in excluded_bins)], [*excluded_bins, *stops]
        if included_values:
            included_bins = list(map(self._value_bins.__getitem__, included_values))
            starts += included_bins
            stops += [bin_index + 1 for bin_index in included_bins]
        if condition.includes_missing:
            starts.append(missing_bin)
            stops.append(missing_bin + 1)
        return starts, stops

    @cached_property
    def _first_bins(self) -> dict[tuple[Value, bool], int]:
        """The first bin that passes each bound, by the bound's value and strictness."""
        return {(bound.value, bound.strict): index for index, bound in enumerate(self.bounds, 1)}

    @cached_property
    def _value_bins(self) -> dict[Value, int]:
        """The bin of each value that a condition lists."""
        if self.is_text:
            return {value: index for index, value in enumerate(self.values, 1)}
        return {bound.value: index for index, bound in enumerate(self.bounds, 1) if bound.strict}


def get_sort_key(value: Value, feature: Feature) -> Any:
    """Return a key that sorts `value` among the constants of `feature`.

    A temporal value is ISO 8601 text, which can be infinite, have a year that is BC or of any length, and omit
    trailing zeros.
    """
    if not feature.data_type.is_temporal:
        return value
    [(year_or_hour, remainder)] = _LEADING_NUMBER.findall(str(value))
    leading_number = 1 - float(year_or_hour) if "(BC)" in remainder else float(year_or_hour)
    return leading_number, remainder.replace(" (BC)", "").replace("T", " ").rstrip("0:. ")
