"""Conditions on one feature, and the splits that are built from them.

A condition is true or false for every row, never unknown. "Missing" means NULL or NaN.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from sqltree.model.schema import DataType, DatePartDerivation, Feature, Value


@dataclass(frozen=True)
class Bound:
    """A threshold. It separates `x <= value` from `x > value` or, if `strict`, `x < value` from `x >= value`."""

    value: Value
    strict: bool = False


@dataclass(frozen=True)
class Interval:
    """The condition that a feature lies above `low` and below `high`. With neither, any known value passes.

    Special codes (sentinel values such as -9 for "refused") ignore the bounds: `included_codes` always pass
    and `excluded_codes` always fail.
    """

    feature: Feature
    low: Bound | None = None
    high: Bound | None = None
    includes_missing: bool = False
    included_codes: tuple[Value, ...] = ()
    excluded_codes: tuple[Value, ...] = ()

    def is_within_bounds(self, value: Any) -> bool:
        """Return whether `value` lies between `low` and `high`, ignoring `included_codes` and `excluded_codes`."""
        low, high = self.low, self.high
        is_above_low = not low or value > low.value or (low.strict and value == low.value)
        return bool(
            is_above_low and (not high or value < high.value or (not high.strict and value == high.value))
        )

    def assign_special_codes(self, codes: Iterable[Value], passing_codes: Collection[Value]) -> Interval:
        """Return this interval with its special codes (sentinel values that ignore the bounds) replaced.

        Of `codes`, those in `passing_codes` satisfy the returned condition and the others fail it.
        """
        overridden_codes = [code for code in codes if self.is_within_bounds(code) != (code in passing_codes)]
        if not (overridden_codes or self.included_codes or self.excluded_codes):
            return self
        return replace(
            self,
            included_codes=tuple(code for code in overridden_codes if code in passing_codes),
            excluded_codes=tuple(code for code in overridden_codes if code not in passing_codes),
        )


@dataclass(frozen=True)
class InSet:
    """The condition `feature IN values`, or `NOT IN` if `negated`. Missing values pass if `includes_missing`."""

    feature: Feature
    values: tuple[Value, ...] = ()
    negated: bool = False
    includes_missing: bool = False


Condition = Interval | InSet
ConditionTransform = Callable[[Condition], Condition]


def make_missing_condition(feature: Feature) -> InSet:
    """Return the condition that `feature` is missing."""
    return InSet(feature, includes_missing=True)


def negate_condition(condition: Condition) -> tuple[Condition, ...]:
    """Return disjoint conditions whose union holds exactly where `condition` does not."""
    includes_missing = not condition.includes_missing
    if isinstance(condition, InSet):
        return (replace(condition, negated=not condition.negated, includes_missing=includes_missing),)
    feature, low, high = condition.feature, condition.low, condition.high
    special_codes = condition.included_codes + condition.excluded_codes
    passing_codes = condition.excluded_codes
    if low and high:
        lower_interval = Interval(feature, high=low, includes_missing=includes_missing)
        upper_interval = Interval(feature, low=high)
        return lower_interval.assign_special_codes(
            special_codes, passing_codes
        ), upper_interval.assign_special_codes(special_codes, ())
    if low or high:
        opposite_interval = Interval(feature, low=high, high=low, includes_missing=includes_missing)
        return (opposite_interval.assign_special_codes(special_codes, passing_codes),)
    return (InSet(feature, passing_codes, includes_missing=includes_missing),)


class MissingPolicy(Enum):
    """How a split handles a missing or unseen value that it does not send to one child."""

    FRACTIONAL = "blend"  # C4.5: the row goes to every child, weighted by the child's share of training rows
    STOP_AT_NODE = "stay"  # the row gets the prediction of the split's own node


# A branch index, or a policy.
Destination = int | MissingPolicy


@dataclass(frozen=True)
class CaseArm:
    """One WHEN of a split's CASE expression, or its ELSE if `condition` is None.

    A row that matches `condition` and no earlier WHEN goes to `destination`, a branch index or a `MissingPolicy`.
    """

    condition: Condition | None
    destination: Destination


@dataclass(frozen=True)
class Surrogate:
    """A CART surrogate split, which routes the rows that the primary binary split cannot.

    Attributes:
        branches: One condition for each child of the primary split.
        agreement: The fraction of rows that it sends to the same child as the primary split.
        adjusted_agreement: The improvement in agreement over the majority rule, from 0 to 1 (rpart's `adj`).
    """

    branches: tuple[Condition, ...]
    agreement: float
    adjusted_agreement: float


@dataclass(frozen=True)
class Split:
    """The routing of rows from a node to its children.

    Attributes:
        branches: Disjoint conditions on one feature, one for each child.
        missing_destination: Where a missing value goes if no branch or surrogate matches the row.
        unseen_destination: The same, for a category that no training row had at this node.
        surrogates: Tried in order for a row that matches no branch.
        improvement: The decrease in impurity, summed over the node's training rows.
    """

    branches: tuple[Condition, ...]
    missing_destination: Destination
    unseen_destination: Destination
    surrogates: tuple[Surrogate, ...] = ()
    improvement: float = 0.0

    @property
    def feature(self) -> Feature:
        return self.branches[0].feature

    @property
    def has_fractional_routing(self) -> bool:
        return MissingPolicy.FRACTIONAL in (self.missing_destination, self.unseen_destination)

    @property
    def has_missing_branch(self) -> bool:
        """Whether the condition of some branch accepts a missing value."""
        return any(branch.includes_missing for branch in self.branches)

    def build_case_arms(self) -> list[CaseArm]:
        """Return the split's routing as the ordered WHEN clauses of a SQL CASE, each a condition and its destination.

        The order is: the split's own branches, those of its surrogate splits, missing values, and the ELSE for unseen
        values.
        """
        branch_sets = [self.branches, *(surrogate.branches for surrogate in self.surrogates)]
        case_arms = [
            CaseArm(condition, branch_index)
            for branches in branch_sets
            for branch_index, condition in enumerate(branches)
        ]
        if self.missing_destination != self.unseen_destination and not self.has_missing_branch:
            case_arms.append(CaseArm(make_missing_condition(self.feature), self.missing_destination))
        return [*case_arms, CaseArm(None, self.unseen_destination)]

    def map_conditions(self, transform: ConditionTransform) -> Split:
        """Return a copy with `transform` applied to every condition, including those of the surrogates."""
        surrogates = tuple(
            replace(surrogate, branches=tuple(map(transform, surrogate.branches)))
            for surrogate in self.surrogates
        )
        return replace(self, branches=tuple(map(transform, self.branches)), surrogates=surrogates)


@dataclass(frozen=True)
class CandidateSplit:
    """One feature's best split at a node.

    Attributes:
        scores: The value of each split statistic, by name.
        category_counts: The number of categories in each branch, if `branches` omit the categories themselves.
    """

    branches: tuple[Condition, ...]
    scores: dict[str, float]
    category_counts: tuple[int, ...] = ()

    @property
    def feature(self) -> Feature:
        return self.branches[0].feature

    def omit_categories(self) -> CandidateSplit:
        """Return a copy that counts the categories of each branch and does not list them: no prediction needs them.

        Thresholds, booleans and date parts are kept.
        """
        branches = [branch for branch in self.branches if isinstance(branch, InSet)]
        feature = self.feature
        is_date_part = isinstance(feature.derivation, DatePartDerivation)
        if len(branches) < len(self.branches) or is_date_part or feature.data_type is DataType.BOOLEAN:
            return self
        return replace(
            self,
            branches=tuple(replace(branch, values=()) for branch in branches),
            category_counts=tuple(len(branch.values) for branch in branches),
        )
