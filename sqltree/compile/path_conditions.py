"""The conditions on the path to each node of a tree, merged into one clause per feature.

The constants in a tree's splits partition a feature's domain into regions: NULL, each constant, and the open
intervals between the constants. A condition is a set of regions, stored as a bitmask, so merging two conditions
is an exact bitwise AND.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlglot import exp

from sqltree.compile.predicates import compile_branch_predicate, compile_condition
from sqltree.compile.tables.feature_bins import get_sort_key
from sqltree.model.schema import DataType, Feature, Value
from sqltree.model.split import Bound, Condition, Destination, InSet, Interval, MissingPolicy, Split
from sqltree.model.tree import Node, Tree
from sqltree.sql.builders import make_constant_predicate
from sqltree.sql.expressions import combine_terms

_NULL_VALUE_BITMASK = 1
_MAX_OBSERVED_VALUES = 12  # a longer list of categories is replaced by its complement, if that is shorter


class PathStep(NamedTuple):
    """A split on the path to a node, and its outcomes (branch indices or missing-value policies) that lead to that
    node.
    """

    split: Split
    destinations: tuple[Destination, ...]


@dataclass(frozen=True)
class FeatureClause:
    """The conditions on one feature along the path from the root to a node, merged into one test.

    A row passes if it satisfies one of `direct_conditions`. It also passes if it satisfies one of
    `surrogate_conditions` (the values, such as NULL, that surrogate splits route) and each split in `surrogate_steps`
    sends it along the path.
    """

    direct_conditions: tuple[Condition, ...]
    surrogate_conditions: tuple[Condition, ...] = ()
    surrogate_steps: tuple[PathStep, ...] = ()


@dataclass(frozen=True)
class NodePath:
    """A tree node, and the conditions on its path from the root, merged into one clause per feature.

    A row ends at the node if and only if it satisfies all the `clauses`. `observed_clauses` omit the values that
    only a split's fallback sends there and that training did not see, and so describe the node's training rows.
    """

    node: Node
    clauses: tuple[FeatureClause, ...]
    observed_clauses: tuple[FeatureClause, ...]


def iter_node_paths(
    tree: Tree, may_have_had_nulls: Callable[[Feature], bool] = lambda feature: True
) -> Iterator[NodePath]:
    """Yield each node at which a row can end, with the merged conditions on its path from the root.

    These are the leaves, and the internal nodes where a missing or unseen value stops or goes down every branch.
    `may_have_had_nulls` says whether a feature can have been NULL in training.
    """
    feature_domains = _build_feature_domains(tree)

    def extend_path(reachable_by_feature: _PathState, path_step: PathStep) -> _PathState:
        feature = path_step.split.feature
        reachable_values = reachable_by_feature.get(
            feature, _ReachableValues(feature_domains[feature].full_mask)
        )
        return reachable_by_feature | {
            feature: reachable_values.restrict_by_split(path_step, feature_domains[feature])
        }

    def build_node_path(node: Node, reachable_by_feature: _PathState) -> NodePath:
        clauses = tuple(
            reachable_values.build_clause(feature_domains[feature])
            for feature, reachable_values in reachable_by_feature.items()
        )
        if node.split:  # only fallbacks end here
            return NodePath(node, clauses, clauses)
        observed_clauses = tuple(
            reachable_values.restrict_to_observed(
                feature_domains[feature], may_have_had_nulls(feature)
            ).build_clause(feature_domains[feature])
            for feature, reachable_values in reachable_by_feature.items()
        )
        return NodePath(node, clauses, observed_clauses)

    def visit_subtree(node: Node, reachable_by_feature: _PathState) -> Iterator[NodePath]:
        if node.split is None:
            yield build_node_path(node, reachable_by_feature)
            return
        values_stopping_at_node = extend_path(
            reachable_by_feature, PathStep(node.split, tuple(MissingPolicy))
        )
        if all(reachable_values.mask for reachable_values in values_stopping_at_node.values()):
            yield build_node_path(node, values_stopping_at_node)
        for branch_index, child in enumerate(tree.get_children(node)):
            yield from visit_subtree(
                child, extend_path(reachable_by_feature, PathStep(node.split, (branch_index,)))
            )

    return visit_subtree(tree.root, {})


def compile_path_predicate(path: NodePath) -> exp.Expr:
    """Return a predicate that is true for exactly the rows that end at `path.node`, and false or NULL for others."""
    clause_predicates = []
    for clause in path.clauses:
        or_predicates = [compile_condition(condition) for condition in clause.direct_conditions]
        if clause.surrogate_conditions:
            uses_surrogates = combine_terms(
                exp.Or, [compile_condition(condition) for condition in clause.surrogate_conditions]
            )
            step_predicates = [
                compile_branch_predicate(path_step.split, path_step.destinations)
                for path_step in clause.surrogate_steps
            ]
            or_predicates.append(combine_terms(exp.And, [uses_surrogates, *step_predicates]))
        clause_predicates.append(
            combine_terms(exp.Or, or_predicates) if or_predicates else make_constant_predicate(False)
        )
    return combine_terms(exp.And, clause_predicates) if clause_predicates else make_constant_predicate(True)


class _FeatureDomain:
    """Converts between conditions on one feature and bitmasks that represent sets of the feature's values.

    The thresholds and categories in the tree's splits ("constants") partition the values. Bit 0 stands for NULL, bit
    2i + 2 for the i-th smallest constant, and the odd bits for the open intervals around the constants.
    """

    def __init__(self, feature: Feature, split_constants: Iterable[Value]) -> None:
        self._feature = feature
        is_boolean = feature.data_type is DataType.BOOLEAN
        self._constants = sorted(
            {False, True} if is_boolean else set(split_constants),
            key=lambda value: get_sort_key(value, feature),
        )
        self._bit_index_by_constant = {
            constant: 2 * constant_index + 2 for constant_index, constant in enumerate(self._constants)
        }
        self._bit_count = 2 * len(self._constants) + 2
        constant_mask = self._encode_constants(self._constants)
        self._interval_mask = 0 if is_boolean else _make_range_mask(1, self._bit_count) & ~constant_mask
        self._non_null_mask = constant_mask | self._interval_mask
        self.full_mask = self._non_null_mask | _NULL_VALUE_BITMASK

    def encode_condition(self, condition: Condition) -> int:
        """Return the set of feature values that satisfy `condition`, as a bitmask."""
        if isinstance(condition, InSet):
            value_mask = self._encode_constants(condition.values)
            if condition.negated:
                value_mask = ~value_mask
        else:
            low, high = condition.low, condition.high
            start_bit = self._bit_index_by_constant[low.value] + (0 if low.strict else 1) if low else 1
            stop_bit = (
                self._bit_index_by_constant[high.value] + (0 if high.strict else 1)
                if high
                else self._bit_count
            )
            value_mask = _make_range_mask(start_bit, stop_bit) & ~self._encode_constants(
                condition.excluded_codes
            )
            value_mask |= self._encode_constants(condition.included_codes)
        value_mask &= self._non_null_mask
        return value_mask | _NULL_VALUE_BITMASK if condition.includes_missing else value_mask

    def decode_conditions(self, value_mask: int) -> tuple[Condition, ...]:
        """Return the fewest conditions whose OR is true for exactly the set of feature values in `value_mask`."""
        feature, open_intervals_mask = self._feature, value_mask & self._interval_mask
        conditions: list[Condition] = []
        if open_intervals_mask and open_intervals_mask == self._interval_mask:
            conditions.append(
                InSet(feature, self._decode_constants(self._non_null_mask & ~value_mask), negated=True)
            )
        else:
            # Join adjacent open intervals across the constant between them, and add the endpoints that are in mask.
            constants_between_intervals_mask = open_intervals_mask << 1 & open_intervals_mask >> 1
            interval_endpoints_mask = (
                (open_intervals_mask << 1 | open_intervals_mask >> 1) & value_mask & ~_NULL_VALUE_BITMASK
            )
            covered_mask = open_intervals_mask | constants_between_intervals_mask | interval_endpoints_mask
            # Alternately a run's start and its stop.
            boundary_bit_indices = _iter_set_bits(covered_mask ^ covered_mask << 1)
            conditions += [
                self._decode_interval(start_bit, stop_bit, value_mask)
                for start_bit, stop_bit in zip(boundary_bit_indices, boundary_bit_indices, strict=True)
            ]
            if isolated_constants := self._decode_constants(value_mask & ~covered_mask):
                conditions.append(InSet(feature, isolated_constants))
        if value_mask & _NULL_VALUE_BITMASK:
            last_condition = conditions.pop() if conditions else InSet(feature)
            conditions.append(replace(last_condition, includes_missing=True))
        return tuple(conditions)

    def _decode_interval(self, start_bit: int, stop_bit: int, value_mask: int) -> Interval:
        """Return the `Interval` of feature values that the bits `start_bit` to `stop_bit - 1` stand for.

        In ascending order, even bits stand for the tree's split thresholds and odd bits for the open ranges around
        them. A threshold whose bit is clear in `value_mask` is excluded from the interval.
        """
        low = Bound(self._constants[start_bit // 2 - 1], strict=start_bit % 2 == 0) if start_bit > 1 else None
        high = (
            Bound(self._constants[stop_bit // 2 - 1], strict=stop_bit % 2 == 0)
            if stop_bit < self._bit_count
            else None
        )
        excluded_constants = self._decode_constants(_make_range_mask(start_bit, stop_bit) & ~value_mask)
        return Interval(self._feature, low, high, excluded_codes=excluded_constants)

    def _encode_constants(self, values: Iterable[Value]) -> int:
        return sum({1 << self._bit_index_by_constant[value] for value in values})

    def _decode_constants(self, value_mask: int) -> tuple[Value, ...]:
        bit_indices = _iter_set_bits(value_mask & ~self._interval_mask & ~_NULL_VALUE_BITMASK)
        return tuple(self._constants[bit_index // 2 - 1] for bit_index in bit_indices)


@dataclass(frozen=True)
class _ReachableValues:
    """The set of values of one feature with which a row can reach a node, as a `mask` of its `_FeatureDomain`."""

    mask: int
    # Each step on this feature so far, with the bitmask of the regions that it routes by surrogate splits.
    surrogate_masks: tuple[tuple[PathStep, int], ...] = ()

    def restrict_by_split(self, step: PathStep, feature_domain: _FeatureDomain) -> _ReachableValues:
        """Return a copy restricted to the feature values that the split of `step` can send to `step.destinations`."""
        unmatched_mask, reachable_mask, surrogate_mask = self.mask, 0, 0
        for case_arm in step.split.build_case_arms():
            if case_arm.condition and case_arm.condition.feature != step.split.feature:
                matched_mask = surrogate_mask = unmatched_mask
            else:
                matched_mask = (
                    unmatched_mask & feature_domain.encode_condition(case_arm.condition)
                    if case_arm.condition
                    else unmatched_mask
                )
                unmatched_mask &= ~matched_mask
            if case_arm.destination in step.destinations:
                reachable_mask |= matched_mask
        return _ReachableValues(reachable_mask, (*self.surrogate_masks, (step, surrogate_mask)))

    def restrict_to_observed(self, feature_domain: _FeatureDomain, keeps_null: bool) -> _ReachableValues:
        """Return a copy with only the values that every branch on the path names, and NULL if `keeps_null`.

        If none is left, as in a branch for values that training did not see, return this set unchanged.
        """
        reachable_mask = self.mask if keeps_null else self.mask & ~_NULL_VALUE_BITMASK
        named_mask = reachable_mask
        for (split, (branch_index, *_)), _surrogate_mask in self.surrogate_masks:
            assert isinstance(branch_index, int)
            named_mask &= feature_domain.encode_condition(split.branches[branch_index]) | _NULL_VALUE_BITMASK
        excluded_count = (feature_domain.full_mask & ~reachable_mask).bit_count()
        is_long_list = named_mask.bit_count() > max(_MAX_OBSERVED_VALUES, excluded_count)
        return replace(self, mask=(reachable_mask if is_long_list else named_mask) or self.mask)

    def build_clause(self, feature_domain: _FeatureDomain) -> FeatureClause:
        """Return this set of feature values as conditions, listing separately the values that surrogate splits route.

        `feature_domain` converts the set's bitmask to conditions.
        """
        combined_surrogate_mask, surrogate_steps = 0, []
        for path_step, surrogate_mask in self.surrogate_masks:
            if surrogate_mask & self.mask:
                combined_surrogate_mask |= surrogate_mask & self.mask
                surrogate_steps.append(path_step)
        direct_conditions = feature_domain.decode_conditions(self.mask & ~combined_surrogate_mask)
        return FeatureClause(
            direct_conditions,
            feature_domain.decode_conditions(combined_surrogate_mask),
            tuple(surrogate_steps),
        )


type _PathState = dict[Feature, _ReachableValues]


def _build_feature_domains(tree: Tree) -> dict[Feature, _FeatureDomain]:
    constants_by_feature: dict[Feature, list[Value]] = defaultdict(list)
    for branch in (*node.split.branches for node in tree.nodes if node.split):
        if isinstance(branch, InSet):
            constants_by_feature[branch.feature] += branch.values
        else:
            constants_by_feature[branch.feature] += [
                bound.value for bound in (branch.low, branch.high) if bound
            ]
            constants_by_feature[branch.feature] += branch.included_codes + branch.excluded_codes
    return {
        feature: _FeatureDomain(feature, split_constants)
        for feature, split_constants in constants_by_feature.items()
    }


def _make_range_mask(start_bit: int, stop_bit: int) -> int:
    """Return an integer in which the bits `start_bit` to `stop_bit - 1` are set."""
    return max((1 << stop_bit) - (1 << start_bit), 0)


def _iter_set_bits(mask: int) -> Iterator[int]:
    """Yield the indices of the set bits of `mask`, lowest first."""
    while mask:
        lowest_bit = mask & -mask
        yield lowest_bit.bit_length() - 1
        mask ^= lowest_bit
