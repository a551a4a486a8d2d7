"""The splits of LightGBM and XGBoost, which test numbers, and their conversion to conditions on column values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqltree.errors import SqltreeError
from sqltree.model.schema import DataType, Feature, FeatureType, Value
from sqltree.model.split import Bound, InSet, Interval, Split, Surrogate, make_missing_condition

_MAX_LISTED_CATEGORIES = 64  # with more, one branch is a NOT IN, so that a split does not repeat them all
_DATA_TYPES: dict[type, DataType] = {
    bool: DataType.BOOLEAN,
    int: DataType.INTEGER,
    float: DataType.FLOAT,
    str: DataType.TEXT,
}


@dataclass(frozen=True)
class EncodedFeature:
    """A feature, with the column values that the library encodes as 0, 1, 2 and so on, if it encodes any."""

    feature: Feature
    categories: tuple[Value, ...] = ()


@dataclass(frozen=True)
class ThresholdRule:
    """Sends a number below `threshold` to branch 0, and any other to branch 1.

    NULL and NaN go to `missing_branch`, and so do the numbers between the two bounds of `missing_range`.
    """

    threshold: Bound
    missing_branch: int
    missing_range: tuple[Bound, Bound] | None = None

    @property
    def unseen_branch(self) -> int:
        """The branch of a category that has no code, which the libraries encode as NaN."""
        return self.missing_branch

    def choose_branch(self, code: int) -> int:
        if self.missing_range:
            low, high = self.missing_range
            if _is_above(code, low) and not _is_above(code, high):
                return self.missing_branch
        return int(_is_above(code, self.threshold))


@dataclass(frozen=True)
class CategoryRule:
    """Sends the category `codes` to branch 0, NULL and NaN to `missing_branch`, and any other value to branch 1."""

    codes: frozenset[int]
    missing_branch: int

    @property
    def unseen_branch(self) -> int:
        return 1

    def choose_branch(self, code: int) -> int:
        return int(code not in self.codes)


type SplitRule = ThresholdRule | CategoryRule


def _is_above(number: float, bound: Bound) -> bool:
    return number > float(bound.value) or (bound.strict and number == bound.value)


def infer_data_type(values: Sequence[object], description: str) -> DataType:
    """Return the type of the categories or classes `values`. `description` names them in the error if they have none."""
    value_types = set(map(type, values))
    if len(value_types) != 1 or not value_types <= _DATA_TYPES.keys():
        type_names = " and ".join(sorted(value_type.__name__ for value_type in value_types))
        raise SqltreeError(
            f"The {description} are of type {type_names}. They must all be text, integers, floats or booleans."
        )
    return _DATA_TYPES[value_types.pop()]


def make_encoded_feature(name: str, categories: Sequence[Value], is_categorical: bool) -> EncodedFeature:
    """Return the feature for the column `name`. Without `categories`, it holds numbers, or codes if `is_categorical`."""
    data_type = infer_data_type(categories, f"categories of {name!r}") if categories else DataType.FLOAT
    feature_type = FeatureType.CATEGORICAL if is_categorical or categories else FeatureType.NUMERIC
    return EncodedFeature(Feature(name, data_type, feature_type), tuple(categories))


def build_split(encoded_feature: EncodedFeature, rule: SplitRule, gain: float) -> Split:
    """Return the split that routes every value of a column as `rule` routes its encoding."""
    feature = encoded_feature.feature
    if encoded_feature.categories:
        split = _build_category_split(feature, encoded_feature.categories, rule)
    elif isinstance(rule, CategoryRule):
        listed = InSet(feature, tuple(map(float, sorted(rule.codes))))
        split = Split((listed, replace(listed, negated=True)), rule.missing_branch, rule.unseen_branch)
    elif rule.missing_range:
        split = _build_missing_range_split(feature, rule.threshold, rule.missing_branch, *rule.missing_range)
    else:
        split = _build_threshold_split(feature, rule.threshold, rule.missing_branch)
    return replace(split, improvement=gain)


def _build_category_split(feature: Feature, categories: Sequence[Value], rule: SplitRule) -> Split:
    if isinstance(rule, CategoryRule) and len(categories) > _MAX_LISTED_CATEGORIES:
        listed = InSet(
            feature, tuple(categories[code] for code in sorted(rule.codes) if 0 <= code < len(categories))
        )
        return Split((listed, replace(listed, negated=True)), rule.missing_branch, rule.unseen_branch)
    branch_values: tuple[list[Value], list[Value]] = [], []
    for code, category in enumerate(categories):
        branch_values[rule.choose_branch(code)].append(category)
    branches = tuple(InSet(feature, tuple(values)) for values in branch_values)
    return Split(branches, rule.missing_branch, rule.unseen_branch)


def _build_threshold_split(feature: Feature, threshold: Bound, missing_branch: int) -> Split:
    if threshold == Bound(math.inf) and missing_branch == 1:
        return Split((Interval(feature), make_missing_condition(feature)), missing_branch, missing_branch)
    branches = Interval(feature, high=threshold), Interval(feature, low=threshold)
    return Split(branches, missing_branch, missing_branch)


def _build_missing_range_split(
    feature: Feature, threshold: Bound, missing_branch: int, low: Bound, high: Bound
) -> Split:
    """Return a split at `threshold` in which the numbers from `low` to `high` also go to `missing_branch`.

    If that range cuts the other branch in two, a surrogate split holds the part beyond it.
    """
    threshold_value, low_value, high_value = (float(bound.value) for bound in (threshold, low, high))
    if low_value <= threshold_value <= high_value:
        return _build_threshold_split(feature, low if missing_branch else high, missing_branch)
    if missing_branch == (threshold_value < low_value):
        return _build_threshold_split(feature, threshold, missing_branch)
    missing_range = Interval(feature, low, high)
    if missing_branch:
        branches = Interval(feature, high, threshold), Interval(feature, low=threshold, includes_missing=True)
        other_branches = Interval(feature, high=low), missing_range
    else:
        branches = Interval(feature, high=threshold, includes_missing=True), Interval(feature, threshold, low)
        other_branches = missing_range, Interval(feature, low=high)
    return Split(branches, missing_branch, missing_branch, (Surrogate(other_branches, 1.0, 0.0),))
