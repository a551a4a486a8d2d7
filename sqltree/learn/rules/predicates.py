"""Rule conditions as sets of bins, their packing into bit masks, and the counts that rules need from the data.

Conditions are packed into *words* of up to 63. For each row and word, the dataset stores an integer with one bit
set for each condition that the row fails. All conditions of a rule are in one word, so a rule is a bit mask,
and a row matches the rule if its integer has no bit in common with the mask.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from sqltree.learn.arrays import Bools, Floats, Ints
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.tree_node import NO_BRANCH, TreeNode
from sqltree.model.schema import FeatureType
from sqltree.model.split import Bound, Condition, InSet, Interval

WORD_BITS = 63  # the bits of a non-negative BIGINT


@dataclass(frozen=True)
class BinCondition:
    """A branch of a split, as the set of one feature's bins that satisfy it. Equality compares only those bins.

    `low` and `high` are the thresholds of a numeric branch. `accepts_unseen` says whether a category that was
    absent from the node during training satisfies the condition.
    """

    feature_index: int
    packed_bins: bytes
    low: Bound | None = field(compare=False)
    high: Bound | None = field(compare=False)
    accepts_unseen: bool = field(compare=False)

    def get_bin_mask(self, mapper: BinMapper) -> Bools:
        """Return whether each bin satisfies the condition, with shape (bin_count,)."""
        return np.unpackbits(np.frombuffer(self.packed_bins, np.uint8), count=mapper.bin_count).astype(bool)

    def is_subset_of(self, other: BinCondition) -> bool:
        """Return whether every row that satisfies this condition also satisfies `other`."""
        if self.feature_index != other.feature_index:
            return False
        return not int.from_bytes(self.packed_bins) & ~int.from_bytes(other.packed_bins)


class RuleMask(NamedTuple):
    """A rule as a bitmask: `word_index` selects a group of up to 63 conditions, and `bits` marks those that the rule
    has.
    """

    word_index: int
    bits: int


@dataclass(frozen=True)
class FailedConditionCounts:
    """Class weights of rows, grouped by rule and by the set of that rule's conditions that the rows fail.

    `rule_indices` is ascending, `failed_bits` is parallel to it, and `stats` has shape (class_count, group_count).
    """

    rule_indices: Ints
    failed_bits: Ints
    stats: Floats


@dataclass(frozen=True)
class RuleOverlaps:
    """Class weights of groups of rows that match the same set of rules.

    Group `group_indices[i]` matches rule `rule_indices[i]`. `stats` has shape (class_count, group_count).
    """

    group_indices: Ints
    rule_indices: Ints
    stats: Floats


class RuleCoverage(Protocol):
    """Counts the training rows that match rules, each given as a bitmask over a fixed list of conditions."""

    def count_failed_conditions(self, rules: Sequence[RuleMask], max_failed: int) -> FailedConditionCounts:
        """Count, for each rule, the rows that fail at most `max_failed` of its conditions."""

    def count_overlaps(self, rules: Sequence[RuleMask]) -> RuleOverlaps:
        """Group the rows by the set of `rules` that they match. A large table is sampled to limit the groups."""

    def count_first_matches(self, rules: Sequence[RuleMask]) -> Floats:
        """Return the class weights of the rows whose first match is each rule, with shape (class_count, len(rules)).

        The last rule must match every row.
        """


def pack_conditions(
    rules: Sequence[Sequence[BinCondition]],
) -> tuple[list[list[BinCondition]], list[RuleMask]]:
    """Pack the conditions of `rules` into groups of up to 63, one per bit of a BIGINT, with each rule inside one
    group.

    Returns each group's conditions and each rule's bitmask. Packing is greedy: leaf paths in depth-first order share
    most conditions, so many fit in one group.
    """
    condition_groups: list[dict[BinCondition, int]] = [{}]  # each maps a condition to its bit index
    rule_masks = []
    for conditions in rules:
        if len(condition_groups[-1].keys() | set(conditions)) > WORD_BITS:
            condition_groups.append({})
        bit_indices = {
            condition_groups[-1].setdefault(condition, len(condition_groups[-1])) for condition in conditions
        }
        rule_masks.append(
            RuleMask(len(condition_groups) - 1, sum(1 << bit_index for bit_index in bit_indices))
        )
    return [list(condition_group) for condition_group in condition_groups], rule_masks


def iter_leaf_paths(
    root: TreeNode, bin_mappers: Sequence[BinMapper], choose_decision: Callable[[TreeNode], int]
) -> Iterator[tuple[int, list[BinCondition]]]:
    """Yield, for each leaf, the decision (such as the predicted class) that `choose_decision` gives it, and the
    conditions on its path from the root.

    A condition is omitted if a later one implies it. Sibling leaves under a categorical split that have the same
    decision are yielded as one path.
    """
    stack: list[tuple[TreeNode, list[BinCondition]]] = [(root, [])]
    while stack:
        node, path = stack.pop()
        if node.split is None:
            yield choose_decision(node), path
            continue
        mapper = bin_mappers[node.split.feature_index]
        branch_groups: dict[TreeNode | int, list[int]] = {}
        for branch, child in enumerate(node.children):
            group_key = child if child.children or mapper.is_ordered else choose_decision(child)
            branch_groups.setdefault(group_key, []).append(branch)
        for branches in reversed(branch_groups.values()):
            condition = _build_bin_condition(node, branches, mapper)
            child_path = [
                *(
                    earlier_condition
                    for earlier_condition in path
                    if not condition.is_subset_of(earlier_condition)
                ),
                condition,
            ]
            stack.append((node.children[branches[0]], child_path))


def _build_bin_condition(node: TreeNode, branches: list[int], mapper: BinMapper) -> BinCondition:
    """Return the condition that a row takes one of the `branches` of the split of `node`.

    A missing value satisfies it only if the split assigns missing values to one of these branches. A value that
    is divided fractionally, or that stops at the node, satisfies no branch's condition.
    """
    split = node.split
    assert split
    bin_branches, accepts_unseen = split.map_bins_to_branches(mapper), node.unseen_destination in branches
    bin_mask = np.where(bin_branches == NO_BRANCH, accepts_unseen, np.isin(bin_branches, branches))
    bin_mask[0] = split.missing_branch in branches
    lower_bound = upper_bound = None
    if split.thresholds and branches[0] in split.range_branches:
        range_index = split.range_branches.index(branches[0])
        lower_bound, upper_bound = (None, *split.thresholds, None)[range_index : range_index + 2]
    return BinCondition(
        split.feature_index, np.packbits(bin_mask).tobytes(), lower_bound, upper_bound, accepts_unseen
    )


def merge_conditions(path: Sequence[BinCondition], bin_mappers: Sequence[BinMapper]) -> tuple[Condition, ...]:
    """Convert the bin conditions of `path` to conditions on feature values, one for each feature."""
    conditions_by_feature: dict[int, list[BinCondition]] = {}
    for condition in path:
        conditions_by_feature.setdefault(condition.feature_index, []).append(condition)
    return tuple(
        _intersect_conditions(conditions, bin_mappers[feature_index])
        for feature_index, conditions in conditions_by_feature.items()
    )


def _intersect_conditions(conditions: Sequence[BinCondition], mapper: BinMapper) -> Condition:
    """Return one interval or set of feature values that is the conjunction of `conditions`, which are on one feature
    and ordered from the root down.
    """
    bin_mask = np.logical_and.reduce([condition.get_bin_mask(mapper) for condition in conditions])
    feature, includes_missing = mapper.feature, bool(bin_mask[0])
    if feature.feature_type is FeatureType.NUMERIC:
        special_values = tuple(
            value for bin_index, value in enumerate(mapper.special_values, 1) if bin_mask[bin_index]
        )
        if not bin_mask[mapper.first_regular_bin :].any():
            return InSet(feature, special_values, includes_missing=includes_missing)
        # The last bound on a path is the tightest.
        lower_bound = next((condition.low for condition in reversed(conditions) if condition.low), None)
        upper_bound = next((condition.high for condition in reversed(conditions) if condition.high), None)
        return Interval(feature, lower_bound, upper_bound, includes_missing).assign_special_codes(
            mapper.special_values, special_values
        )
    # Values are counted, since the pooled bin holds many.
    included_values, excluded_values = (
        mapper.get_bin_values((np.flatnonzero(mask) + 1).tolist()) for mask in (bin_mask[1:], ~bin_mask[1:])
    )
    is_negated = len(excluded_values) < len(included_values) and all(
        condition.accepts_unseen for condition in conditions
    )
    return InSet(feature, excluded_values if is_negated else included_values, is_negated, includes_missing)
