"""The mapping between a feature's bin indices and its values, and the placement of thresholds between bins."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal, localcontext
from functools import cached_property
from typing import Any

import numpy as np

from sqltree.learn.arrays import Floats
from sqltree.model.schema import DataType, Feature, FeatureType, Value
from sqltree.model.split import Bound

_HIGH_PRECISION = Context(prec=80)
_J48_VALUE_TOLERANCE = 1e-5
_PRIOR_TAIL_FRACTION = 0.02  # of the distinct values at each end, which may be outliers
_PRIOR_INDEX_WEIGHT = 0.02

# Temporal values are learned as integer counts of a unit since 1970-01-01 ("epoch units").
_EPOCH_UNITS = {DataType.DATE: "D", DataType.TIMESTAMP_NS: "ns"}  # microseconds for the other types
_CALENDAR_UNITS = ("Y", "M", "D", "h", "m", "s", "ms", "us", "ns")
_MICROSECONDS_PER_DAY = 86_400_000_000
# The epoch values that stand for -infinity and infinity: the nearest outside the years 1 to 9999, if the type has them.
_INFINITY_MICROSECONDS = (-719_162 * _MICROSECONDS_PER_DAY - 1, 2_932_897 * _MICROSECONDS_PER_DAY)
INFINITY_EPOCH_VALUES = {
    DataType.DATE: (-719_163, 2_932_897),
    DataType.TIMESTAMP: _INFINITY_MICROSECONDS,
    DataType.TIMESTAMP_TZ: _INFINITY_MICROSECONDS,
    DataType.TIMESTAMP_NS: (-(9 * 10**18), 9 * 10**18),
}


@dataclass(frozen=True)
class BinMapper:
    """Maps one feature's bin indices back to its values.

    Bin 0 holds missing values. One bin for each special value follows, and then the regular bins.

    Attributes:
        values: The value of each regular bin or, if `is_binned`, the upper edge of each regular bin but the
            last. Temporal values are in epoch units.
        is_binned: Whether a regular bin holds a range of values instead of a single value.
        special_values: Numeric codes that lie outside the feature's order, such as -9 for "no record".
        pooled_categories: Rare categories, which share one additional bin at the end.
        has_missing: False if the feature is known to have no missing value.
    """

    feature: Feature
    values: Sequence[Any]
    is_binned: bool = False
    special_values: tuple[Value, ...] = ()
    pooled_categories: tuple[Any, ...] = ()
    has_missing: bool = True

    @cached_property
    def first_regular_bin(self) -> int:
        return 1 + len(self.special_values)

    @cached_property
    def bin_count(self) -> int:
        has_extra_bin = self.is_binned or bool(self.pooled_categories)
        return self.first_regular_bin + len(self.values) + int(has_extra_bin)

    @cached_property
    def is_ordered(self) -> bool:
        return self.feature.feature_type is not FeatureType.CATEGORICAL

    @cached_property
    def bin_positions(self) -> Floats:
        """Each bin's position on the feature's axis: its value for a non-integer numeric feature with one value per
        bin, and otherwise its bin index.
        """
        feature = self.feature
        if (
            self.is_binned
            or feature.feature_type is not FeatureType.NUMERIC
            or feature.data_type is DataType.INTEGER
        ):
            return np.arange(self.bin_count, dtype=float)
        return np.concatenate([np.zeros(self.first_regular_bin), np.array(self.values, dtype=float)])

    @cached_property
    def prior_positions(self) -> Floats:
        """Each bin's position on an ascending scale, over which the prior of a threshold is uniform.

        It is linear in the value, with outliers winsorized, or for binned or ordinal values in the bin index.
        """
        positions = np.linspace(0, 1, self.bin_count)
        if self.is_binned or self.feature.feature_type is not FeatureType.NUMERIC or len(self.values) < 3:
            return positions
        values = np.array(self.values, dtype=float).clip(-1e300, 1e300)
        tail_size = math.ceil(_PRIOR_TAIL_FRACTION * len(values))
        low, high = values[tail_size], values[-1 - tail_size]
        positions *= _PRIOR_INDEX_WEIGHT  # so that winsorized values remain distinct
        if high > low:
            positions[self.first_regular_bin :] += (values.clip(2 * low - high, 2 * high - low) - low) / (
                high - low
            )
        return positions

    @cached_property
    def value_tolerance(self) -> float:
        """The largest difference at which C4.5's threshold search treats two values of this feature as equal.

        It is 1e-5, as in Weka's J48. If that is half or more of the median gap between adjacent values, as with
        coordinates in degrees, it is 1e-5 times that gap.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            adjacent_value_gaps = np.diff(self.bin_positions[self.first_regular_bin :])
        median_gap = (
            float(np.sort(adjacent_value_gaps)[(len(adjacent_value_gaps) - 1) // 2])
            if len(adjacent_value_gaps)
            else math.inf
        )
        return _J48_VALUE_TOLERANCE * (median_gap if median_gap <= 2 * _J48_VALUE_TOLERANCE else 1)

    @cached_property
    def _labels(self) -> list[Value]:
        """The feature value of each bin, by bin index, followed by the rare categories that share the last bin.

        Temporal values are ISO 8601 text. Index 0, the missing-value bin, holds a placeholder.
        """
        bin_values = (*self.values, *self.pooled_categories)
        return ["", *(epoch_to_iso(value, self.feature.data_type) for value in bin_values)]

    def get_bin_values(self, bin_indices: Sequence[int]) -> tuple[Value, ...]:
        """Return the values in the ascending, non-missing `bin_indices` of a categorical or ordinal feature."""
        value_by_bin = self._labels
        # The pooled bin's own label is the first pooled category.
        other_pooled_categories = (
            value_by_bin[len(self.values) + 2 :] if bin_indices and bin_indices[-1] > len(self.values) else []
        )
        return (*map(value_by_bin.__getitem__, bin_indices), *other_pooled_categories)

    def compute_threshold(
        self, left_bin: int, right_bin: int, threshold_rule: str
    ) -> tuple[int, Bound | None]:
        """Place a threshold between two bins that are adjacent among a node's non-empty bins.

        `threshold_rule` selects the threshold between the two values: "midpoint", an "observed" value, the "shortest" decimal,
        or the shortest in the "central" half. Returns the last bin on the left of the threshold, and the threshold
        itself, which is None for an ordinal feature.
        """
        middle_bin = (left_bin + right_bin - 1) // 2
        data_type, first_regular_bin = self.feature.data_type, self.first_regular_bin
        if self.feature.feature_type is FeatureType.ORDINAL:
            return middle_bin, None
        if self.is_binned:
            return middle_bin, Bound(epoch_to_iso(self.values[middle_bin - first_regular_bin], data_type))
        left_value = self.values[left_bin - first_regular_bin]
        right_value = self.values[right_bin - first_regular_bin]
        if data_type is DataType.DECIMAL and (math.isinf(left_value) or math.isinf(right_value)):
            # The other rules compute a midpoint, and a decimal's infinity is a float.
            threshold_rule = "shortest"
        is_strict_bound = threshold_rule == "midpoint" and data_type.is_numeric
        if is_strict_bound:
            threshold = _compute_typed_midpoint(left_value, right_value)
        elif threshold_rule == "observed":
            # J48 allows a tenth of its tolerance for thresholds in every other comparison.
            tolerance = self.value_tolerance / 10 if data_type is DataType.FLOAT else 0
            threshold = self.values[
                bisect_right(self.values, _compute_midpoint(left_value, right_value) + tolerance) - 1
            ]
            threshold = threshold if left_value <= threshold < right_value else left_value
        elif threshold_rule == "central":
            threshold = find_shortest_threshold(
                *_narrow_to_middle_half(left_value, right_value, data_type), data_type
            )
        else:
            threshold = find_shortest_threshold(left_value, right_value, data_type)
        last_left_bin = (
            (bisect_left if is_strict_bound else bisect_right)(self.values, threshold) - 1 + first_regular_bin
        )
        return last_left_bin, Bound(epoch_to_iso(threshold, data_type), is_strict_bound)


def epoch_to_iso(value: Any, data_type: DataType) -> Value:
    """Convert a temporal `value` (days, microseconds or nanoseconds since 1970) to ISO 8601 text.

    If `data_type` is not temporal, return `value` unchanged.
    """
    if not data_type.is_temporal:
        return value  # type: ignore[no-any-return]
    if value in INFINITY_EPOCH_VALUES.get(data_type, ()):
        return "infinity" if value > 0 else "-infinity"
    if data_type is DataType.TIME and value == _MICROSECONDS_PER_DAY:
        return "24:00:00"
    epoch_unit = _EPOCH_UNITS.get(data_type, "us")
    date_text, _, time_text = str(np.datetime64(value, epoch_unit)).partition("T")  # type: ignore[call-overload]
    time_text = time_text.rstrip("0").rstrip(".")
    return time_text if data_type is DataType.TIME else f"{date_text} {time_text}".strip()


def iso_to_epoch(text: str, data_type: DataType) -> int:
    """Convert ISO 8601 `text` to days (DATE), nanoseconds (TIMESTAMP_NS) or microseconds since 1970 UTC."""
    timestamp = (
        datetime.combine(date(1970, 1, 1), time.fromisoformat(text))
        if data_type is DataType.TIME
        else datetime.fromisoformat(text)
    )
    if timestamp.tzinfo:
        timestamp = timestamp.astimezone(UTC).replace(tzinfo=None)
    elif data_type is DataType.TIMESTAMP_NS:  # datetime drops the last three digits
        return int(np.datetime64(text, "ns").astype(np.int64))
    epoch_unit = _EPOCH_UNITS.get(data_type, "us")
    return int(np.datetime64(timestamp).astype(f"datetime64[{epoch_unit}]").astype(np.int64))


def find_shortest_threshold(low: Any, high: Any, data_type: DataType) -> Any:
    """Return the value in [low, high) with the fewest significant digits; of several, the nearest to the middle.

    For a temporal type, prefer the start of a year, then of a month, and so on.
    """
    if data_type.is_temporal:
        epoch_unit = _EPOCH_UNITS.get(data_type, "us")
        midpoint_time = np.datetime64((low + high) // 2, epoch_unit)  # type: ignore[call-overload]
        for calendar_unit in _CALENDAR_UNITS:
            period_start = midpoint_time.astype(f"datetime64[{calendar_unit}]")
            for period_boundary in period_start + np.array([0, 1], f"timedelta64[{calendar_unit}]"):
                threshold = int(period_boundary.astype(midpoint_time.dtype).astype(np.int64))
                if low <= threshold < high:
                    return low if threshold in INFINITY_EPOCH_VALUES.get(data_type, ()) else threshold
    if math.isinf(low) or math.isinf(high):
        return low
    if data_type is DataType.FLOAT and 1e-9 * max(-low, high, 1) < high - low < 1e9:
        return _find_shortest_float(low, high)
    return _find_shortest_decimal(low, high, data_type)


def _find_shortest_decimal(low: Any, high: Any, data_type: DataType) -> Any:
    """Return the number in the finite interval [low, high) with the fewest significant digits, in exact arithmetic."""
    decimal_context = _HIGH_PRECISION
    exact_low, exact_high = Decimal(str(low)), Decimal(str(high))
    midpoint = decimal_context.divide(decimal_context.add(exact_low, exact_high), 2)
    width_exponent = decimal_context.subtract(exact_high, exact_low).adjusted()
    # The interval holds at most one multiple of the next power of ten, so no shorter value is missed.
    for step_exponent in (width_exponent + 1, width_exponent, width_exponent - 1):
        rounding_step = Decimal(1).scaleb(step_exponent)
        rounded_down = midpoint.quantize(rounding_step, ROUND_FLOOR, decimal_context)
        rounded_up = decimal_context.add(rounded_down, rounding_step)
        for rounded_middle in (
            (rounded_down, rounded_up)
            if 2 * decimal_context.subtract(midpoint, rounded_down) <= rounding_step
            else (rounded_up, rounded_down)
        ):
            threshold = (
                Decimal(format(rounded_middle.normalize(decimal_context), "f"))
                if data_type is DataType.DECIMAL
                else type(low)(rounded_middle)
            )
            if low <= threshold < high:
                return float(threshold) + 0.0 if data_type is DataType.FLOAT else threshold
    return low


def _find_shortest_float(low: float, high: float) -> float:
    """Return the float in [low, high) with the fewest digits. The interval must be far wider than its rounding error."""
    midpoint = (low + high) / 2 - (high - low) * 1e-6
    decimal_places = -math.floor(math.log10(high - low) + 1e-6) - 1
    while not low <= (threshold := round(midpoint, decimal_places)) < high:
        decimal_places += 1
    return threshold + 0.0


def _narrow_to_middle_half(low: Any, high: Any, data_type: DataType) -> tuple[Any, Any]:
    """Return the middle half of [low, high), where a threshold divides unseen values more evenly.

    Returns the whole interval if it is too narrow or infinite.
    """
    with localcontext(_HIGH_PRECISION):
        quarter_width = (high - low) / 4 if data_type is DataType.FLOAT else (high - low) // 4
        if quarter_width and low <= low + quarter_width < high - quarter_width <= high:
            return low + quarter_width, high - quarter_width
    return low, high


def _compute_midpoint(low: Any, high: Any) -> Any:
    """Return the mean of `low` and `high`: a float for floats, and otherwise an exact Decimal."""
    if isinstance(low, float):
        # Decimal arithmetic makes the midpoint of 0.1 and 0.7 equal 0.4, not the adjacent double.
        return float((Decimal(repr(low)) + Decimal(repr(high))) / 2) if math.isfinite(high - low) else low
    return _HIGH_PRECISION.divide(_HIGH_PRECISION.add(low, high), 2)


def _compute_typed_midpoint(low: Any, high: Any) -> Any:
    """Return a threshold in (low, high] at about the midpoint, in a type that every database compares exactly with
    the column.
    """
    midpoint = _compute_midpoint(low, high)
    if isinstance(low, int):
        if max(-low, high) < 2**51 and midpoint % 1:
            return float(midpoint)
        return math.ceil(midpoint)
    if isinstance(low, Decimal):
        return midpoint.quantize(low, ROUND_CEILING, _HIGH_PRECISION)
    return midpoint if low < midpoint <= high else high
