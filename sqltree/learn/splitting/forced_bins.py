"""Translate the branches of a forced split, which the user gives as feature values, into bin indices."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.learn.arrays import Ints
from sqltree.learn.bin_mapper import BinMapper, epoch_to_iso, iso_to_epoch
from sqltree.learn.tree_node import NO_BRANCH, BinSplit, build_bin_splits
from sqltree.model.forced_splits import ForcedBranch, ForcedSplit
from sqltree.model.schema import DataType, Feature, FeatureType, format_value
from sqltree.model.split import Bound


def parse_feature_value(value: object, feature: Feature) -> Any:
    """Convert a user's `value`, or its text, to the type that the bins of `feature` hold.

    Dates and times become integer days, microseconds or nanoseconds since 1970. Raises SqltreeError if the value does
    not fit the feature's type.
    """
    data_type, value_text = feature.data_type, format_value(value)
    try:
        if data_type is DataType.TEXT:
            return value_text
        if data_type is DataType.BOOLEAN:
            return {"true": True, "false": False}[value_text.lower()]
        if data_type.is_temporal:
            return iso_to_epoch(value_text, data_type)
        if not (decimal_value := Decimal(value_text)).is_nan():
            if data_type is DataType.FLOAT or decimal_value.is_infinite():
                return float(decimal_value)
            if data_type is DataType.DECIMAL:
                return decimal_value
            return int(decimal_value) if decimal_value == int(decimal_value) else float(decimal_value)
    except KeyError, ValueError, InvalidOperation:
        pass
    raise SqltreeError(
        f"The column {feature.name!r} holds {data_type} values, and {value_text!r} is not one."
    )


def _parse_bound(bound: Bound, feature: Feature) -> Bound:
    return Bound(parse_feature_value(bound.value, feature), bound.strict)


def collect_forced_thresholds(root_split: ForcedSplit | None, feature: Feature) -> set[Bound]:
    """Return every threshold on `feature` in `root_split` and its descendants; dates and times as integers since
    1970.
    """
    if root_split is None:
        return set()
    return {
        _parse_bound(bound, feature)
        for split in root_split.iter_splits()
        if split.column is not None and split.column.lower() == feature.name.lower()
        for branch in split.branches
        for bound in (branch.low, branch.high)
        if bound
    }


class BranchInterval(NamedTuple):
    """The interval of a numeric feature that goes to `branch`. A bound of None means unbounded."""

    branch: int
    low: Bound | None
    high: Bound | None


@dataclass(frozen=True)
class BinAssignment:
    """The branch that a user-forced split gives to each histogram bin of one feature.

    `bin_branches` has shape (bin_count,), with NO_BRANCH for a bin that the split does not mention. `intervals` has
    the branches' value ranges in ascending order, and is empty unless the feature is numeric.
    """

    bin_branches: Ints
    intervals: tuple[BranchInterval, ...] = ()

    def build_split(
        self, feature_index: int, mapper: BinMapper, kept_branches: Sequence[int], threshold_rule: str
    ) -> BinSplit:
        """Return a BinSplit with only `kept_branches`, renumbered from 0. A dropped interval joins the next one."""
        # The last item maps NO_BRANCH.
        renumbered_branches = np.full(int(self.bin_branches.max()) + 2, NO_BRANCH)
        renumbered_branches[list(kept_branches)] = range(len(kept_branches))
        bin_branches = renumbered_branches[self.bin_branches]
        discrete_bin_branches = bin_branches[: mapper.first_regular_bin] if self.intervals else bin_branches
        listed_bins = np.flatnonzero(discrete_bin_branches != NO_BRANCH)
        if mapper.feature.feature_type is FeatureType.ORDINAL:
            ordered_branches = bin_branches[listed_bins[listed_bins > 0]]
            contiguous_range_count = np.count_nonzero(np.diff(ordered_branches)) + 1
            # Every branch is one contiguous range.
            if contiguous_range_count == len(set(ordered_branches.tolist())):
                bin_counts = np.array([len(listed_bins)])
                [split] = build_bin_splits(
                    [feature_index],
                    [mapper],
                    bin_counts,
                    listed_bins,
                    bin_branches[listed_bins],
                    threshold_rule,
                )
                return split
        intervals = [interval for interval in self.intervals if interval.branch in kept_branches]
        thresholds = [interval.high for interval in intervals[:-1] if interval.high]
        return BinSplit(
            feature_index=feature_index,
            branch_count=len(kept_branches),
            listed_bins=listed_bins,
            listed_branches=bin_branches[listed_bins],
            range_branches=tuple(kept_branches.index(interval.branch) for interval in intervals),
            range_ends=tuple(_find_last_numeric_bin(bound, mapper) for bound in thresholds),
            thresholds=tuple(
                Bound(epoch_to_iso(bound.value, mapper.feature.data_type), bound.strict)
                for bound in thresholds
            ),
        )


def assign_bins_to_branches(branches: Sequence[ForcedBranch], mapper: BinMapper) -> BinAssignment:
    """Map each bin of a feature to the forced branch that takes it.

    Raises SqltreeError if the branches overlap, leave a gap between intervals, or do not suit the feature's type.
    """
    bin_branches = np.full(mapper.bin_count, NO_BRANCH)
    intervals: tuple[BranchInterval, ...] = ()
    if mapper.feature.feature_type is FeatureType.NUMERIC:
        intervals = _build_intervals(branches, mapper.feature)
        for interval in reversed(intervals):
            stop_bin = _find_last_numeric_bin(interval.high, mapper) + 1 if interval.high else None
            bin_branches[mapper.first_regular_bin : stop_bin] = interval.branch
        bin_index_by_value = {value: bin_index for bin_index, value in enumerate(mapper.special_values, 1)}
    else:
        categories = (*mapper.values, *mapper.pooled_categories)  # the pooled ones share the last bin
        bin_index_by_value = {
            value: min(list_index, mapper.bin_count - 1) for list_index, value in enumerate(categories, 1)
        }
    for branch_index, branch in enumerate(branches):
        for bin_index, value in _list_branch_bins(branch, mapper, bin_index_by_value):
            if bin_branches[bin_index] not in (NO_BRANCH, branch_index):
                conflict_reason = (
                    "min_category pools it with a value" if bin_index > len(mapper.values) else "it is also"
                )
                raise SqltreeError(
                    f"The split on {mapper.feature.name!r} cannot assign {repr(value) if bin_index else 'NULL'}: "
                    f"{conflict_reason} in another branch."
                )
            bin_branches[bin_index] = branch_index
    if default_branches := [list_index for list_index, branch in enumerate(branches) if branch.is_default]:
        regular_branches = bin_branches[mapper.first_regular_bin :]
        regular_branches[regular_branches == NO_BRANCH] = default_branches[0]
    return BinAssignment(bin_branches, intervals)


def _list_branch_bins(
    branch: ForcedBranch, mapper: BinMapper, bin_index_by_value: dict[Any, int]
) -> list[tuple[int, Any]]:
    """Return (bin index, value) for each value that `branch` lists, or covers with an ordinal range.

    A category that is not in `bin_index_by_value` is skipped, because the split may later be applied to rows that
    have it.
    """
    feature = mapper.feature
    bin_value_pairs = [
        (0 if value is None else bin_index_by_value.get(parse_feature_value(value, feature)), value)
        for value in branch.values
    ]
    if feature.feature_type is FeatureType.NUMERIC:
        for bin_index, value in bin_value_pairs:
            if bin_index is None:
                raise SqltreeError(
                    f"The column {feature.name!r} is split by thresholds, so {format_value(value)} cannot be in a "
                    "group. Give a threshold, or declare the column categorical or the value special."
                )
    elif branch.low or branch.high:
        if feature.feature_type is FeatureType.CATEGORICAL:
            raise SqltreeError(
                f"The column {feature.name!r} has no order, so it takes no threshold. Give groups of its values."
            )
        start_bin = _find_last_ordinal_bin(branch.low, feature, bin_index_by_value) + 1 if branch.low else 1
        stop_bin = (
            _find_last_ordinal_bin(branch.high, feature, bin_index_by_value) + 1
            if branch.high
            else mapper.bin_count
        )
        bin_value_pairs += [
            (bin_index, mapper.values[bin_index - 1]) for bin_index in range(start_bin, stop_bin)
        ]
    return [(bin_index, value) for bin_index, value in bin_value_pairs if bin_index is not None]


def _build_intervals(branches: Sequence[ForcedBranch], feature: Feature) -> tuple[BranchInterval, ...]:
    """Return the branches' intervals on a numeric feature, in ascending order and with parsed bounds.

    If no branch has a bound, the default branch, if any, takes all values. Raises SqltreeError unless the
    intervals cover every value exactly once.
    """

    def get_sort_key(interval: BranchInterval) -> tuple[bool, Any, bool]:
        return (True, interval.low.value, not interval.low.strict) if interval.low else (False, 0, False)

    intervals = [
        BranchInterval(
            branch_index,
            _parse_bound(branch.low, feature) if branch.low else None,
            _parse_bound(branch.high, feature) if branch.high else None,
        )
        for branch_index, branch in enumerate(branches)
        if branch.low or branch.high
    ]
    if not intervals:
        default_intervals = [
            BranchInterval(branch_index, None, None)
            for branch_index, branch in enumerate(branches)
            if branch.is_default
        ]
        return tuple(default_intervals[:1])
    intervals.sort(key=get_sort_key)
    is_contiguous = all(
        lower_interval.high and lower_interval.high == upper_interval.low
        for lower_interval, upper_interval in pairwise(intervals)
    )
    if intervals[0].low or intervals[-1].high or not is_contiguous:
        raise SqltreeError(
            f"The ranges of the split on {feature.name!r} must cover all its values once. "
            "Give its thresholds in ascending order."
        )
    return tuple(intervals)


def _find_last_ordinal_bin(bound: Bound, feature: Feature, bin_index_by_value: dict[Any, int]) -> int:
    """Return the last bin of an ordinal feature on the low side of `bound`, which must be one of its values."""
    bin_index = bin_index_by_value.get(parse_feature_value(bound.value, feature))
    if bin_index is None:
        known_values = (format_value(epoch_to_iso(value, feature.data_type)) for value in bin_index_by_value)
        raise make_not_found_error("value", bound.value, known_values, f"the column {feature.name!r}")
    return bin_index - 1 if bound.strict else bin_index


def _find_last_numeric_bin(bound: Bound, mapper: BinMapper) -> int:
    """Return the last bin of a numeric feature on the low side of `bound`.

    Binning adds an edge at every forced threshold, so no bin has values on both sides.
    """
    bisect = bisect_left if bound.strict else bisect_right
    return bisect(mapper.values, bound.value) - 1 + mapper.first_regular_bin
