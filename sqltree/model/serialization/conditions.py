"""The document's "tests" table. An entry holds the conditions of one split, and nodes refer to it by index.

An entry has one of three forms:

    [feature, "<=", 3.5, missing]              a threshold, with the operator of the first branch
    [feature, "in", [[0, 2], [1]], missing]    for each branch, indices into the feature's list in "values"
    [feature, "any", [{...}, {...}], -1]       anything else, with one object for each condition

`feature` is an index into "features". `missing` is the index of the branch that takes missing values, or -1.
"""

import math
from collections.abc import Sequence
from typing import Any

from sqltree.model.schema import Feature, Value
from sqltree.model.serialization.scalars import (
    check_condition,
    check_type,
    get_by_index,
    read_list,
    read_value,
    write_value,
    write_values,
)
from sqltree.model.split import Bound, Condition, InSet, Interval

# The conditions of one split, one for each branch.
SplitConditions = tuple[Condition, ...]

# For each operator: whether its bound is an upper bound, and `Bound.strict`.
_BOUND_BY_OPERATOR = {"<=": (True, False), "<": (True, True), ">": (False, False), ">=": (False, True)}
_OPERATOR_BY_BOUND = {bound: operator for operator, bound in _BOUND_BY_OPERATOR.items()}


class ConditionTableWriter:
    """Collects the conditions of a model's splits into two tables of its JSON document.

    `entries` (the key "tests") has the conditions of each split, and `values` has each feature's category values.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        self.entries: list[object] = []
        self._feature_indices = {feature.name: index for index, feature in enumerate(features)}
        self._value_indices: list[dict[Value, int]] = [{} for _ in features]
        self._entry_indices: dict[object, int] = {}

    @property
    def values(self) -> list[list[object]]:
        """For each feature, the distinct JSON-encoded values that its IN conditions refer to by index."""
        return [write_values(value_indices) for value_indices in self._value_indices]

    def add_split(self, conditions: SplitConditions) -> int:
        """Add one split's branch `conditions` to the table of serialized splits, and return its index in that table.

        A threshold or IN split that equals an earlier one reuses its index.
        """
        feature_index = self._feature_indices[conditions[0].feature.name]
        missing_branch_indices = [
            branch_index for branch_index, condition in enumerate(conditions) if condition.includes_missing
        ]
        compact_form = None
        if len(missing_branch_indices) <= 1:
            compact_form = _encode_threshold_split(conditions) or self._encode_in_split(
                conditions, feature_index
            )
        if compact_form is None:
            self.entries.append((feature_index, "any", list(map(_write_condition, conditions)), -1))
            return len(self.entries) - 1
        encoded_split = (
            feature_index,
            *compact_form,
            missing_branch_indices[0] if missing_branch_indices else -1,
        )
        split_index = self._entry_indices.setdefault(encoded_split, len(self.entries))
        if split_index == len(self.entries):
            self.entries.append(encoded_split)
        return split_index

    def _encode_in_split(self, conditions: SplitConditions, feature_index: int) -> tuple[str, object] | None:
        """Return `("in", each branch's value indices)`, or None unless every condition is a non-negated IN.

        Values that the feature's value table lacks are added to it.
        """
        value_indices, value_sets = self._value_indices[feature_index], []
        for condition in conditions:
            if not isinstance(condition, InSet) or condition.negated:
                return None
            try:  # the fast path, for values that are all in the table already
                value_sets.append(tuple(map(value_indices.__getitem__, condition.values)))
            except KeyError:
                value_sets.append(
                    tuple(value_indices.setdefault(value, len(value_indices)) for value in condition.values)
                )
        return "in", tuple(value_sets)


def _encode_threshold_split(conditions: SplitConditions) -> tuple[str, object] | None:
    """Return the first branch's operator and the threshold, or None unless this is a plain threshold split."""
    if len(conditions) != 2:
        return None
    first_branch, second_branch = conditions
    if not (isinstance(first_branch, Interval) and isinstance(second_branch, Interval)):
        return None
    lower_interval, upper_interval = (
        (first_branch, second_branch) if first_branch.high else (second_branch, first_branch)
    )
    bound = lower_interval.high
    if (
        not bound
        or lower_interval.low
        or upper_interval.high
        or (upper_interval.low is not bound and upper_interval.low != bound)
    ):
        return None
    is_json_scalar = isinstance(bound.value, int | str) or (
        isinstance(bound.value, float) and math.isfinite(bound.value)
    )
    has_special_codes = (
        first_branch.included_codes
        or first_branch.excluded_codes
        or second_branch.included_codes
        or second_branch.excluded_codes
    )
    if not is_json_scalar or has_special_codes:
        return None
    return _OPERATOR_BY_BOUND[lower_interval is first_branch, bound.strict], bound.value


def _write_condition(condition: Condition) -> dict[str, object]:
    condition_json: dict[str, object] = {"or_missing": True} if condition.includes_missing else {}
    if isinstance(condition, InSet):
        return condition_json | {"not_in" if condition.negated else "in": write_values(condition.values)}
    for key, special_codes in (("plus", condition.included_codes), ("minus", condition.excluded_codes)):
        if special_codes:
            condition_json[key] = write_values(special_codes)
    for bound, is_upper_bound in ((condition.low, False), (condition.high, True)):
        if bound:
            condition_json[_OPERATOR_BY_BOUND[is_upper_bound, bound.strict]] = write_value(bound.value)
    return condition_json


def read_condition_table(
    splits_json: Any, features: tuple[Feature, ...], value_lists: Any
) -> tuple[SplitConditions, ...]:
    """Decode the JSON document's table of splits, `splits_json`, into one tuple of branch conditions for each split.

    `value_lists` has each feature's category values, to which IN conditions refer by index.
    """
    check_condition(
        len(check_type(list, value_lists)) == len(features), "the listed values do not match the features"
    )
    # Dicts and not lists, so that a negative index is an error.
    values_by_feature = [
        {
            value_index: read_value(item_json, feature.data_type)
            for value_index, item_json in enumerate(check_type(list, values_json))
        }
        for feature, values_json in zip(features, value_lists, strict=True)
    ]

    def read_entry(split_json: Any) -> SplitConditions:
        feature_index, split_form, threshold_or_branches, missing_branch_index = check_type(list, split_json)
        feature = get_by_index(features, feature_index, "feature")
        missing_branch_index = check_type(int, missing_branch_index)
        if check_type(str, split_form) in _BOUND_BY_OPERATOR:
            is_upper_bound, strict = _BOUND_BY_OPERATOR[split_form]
            bound = Bound(read_value(threshold_or_branches, feature.data_type), strict)
            low, high = (None, bound) if is_upper_bound else (bound, None)
            return (
                Interval(feature, low, high, includes_missing=missing_branch_index == 0),
                Interval(feature, high, low, includes_missing=missing_branch_index == 1),
            )
        check_condition(check_type(list, threshold_or_branches), "a split has no branches")
        if split_form == "any":
            return read_list(lambda item_json: _read_condition(item_json, feature), threshold_or_branches)
        check_condition(split_form == "in", "a test has an unknown form")
        get_value = values_by_feature[feature_index].__getitem__
        try:
            return tuple(
                InSet(
                    feature,
                    read_list(get_value, value_indices),
                    includes_missing=missing_branch_index == branch_index,
                )
                for branch_index, value_indices in enumerate(threshold_or_branches)
            )
        except KeyError, TypeError:
            raise ValueError(f"a test names a value that {feature.name!r} does not list") from None

    return read_list(read_entry, splits_json)


def _read_condition(condition_json: Any, feature: Feature) -> Condition:
    includes_missing = check_type(bool, check_type(dict, condition_json).get("or_missing", False))
    condition_keys = condition_json.keys() - {"or_missing"}

    def read_values(key: str) -> tuple[Value, ...]:
        return read_list(lambda value: read_value(value, feature.data_type), condition_json.get(key, []))

    if condition_keys in ({"in"}, {"not_in"}):
        [key] = condition_keys
        return InSet(feature, read_values(key), key == "not_in", includes_missing)
    bounds = {
        "high" if is_upper_bound else "low": Bound(
            read_value(condition_json[operator], feature.data_type), strict
        )
        for operator, (is_upper_bound, strict) in _BOUND_BY_OPERATOR.items()
        if operator in condition_keys
    }
    check_condition(
        len(condition_keys - {"plus", "minus"}) == len(bounds),
        "a condition is neither an interval nor a set of values",
    )
    included_codes, excluded_codes = read_values("plus"), read_values("minus")
    check_condition(
        bounds or excluded_codes or not included_codes, "a condition adds special codes to every value"
    )
    return Interval(
        feature, bounds.get("low"), bounds.get("high"), includes_missing, included_codes, excluded_codes
    )
