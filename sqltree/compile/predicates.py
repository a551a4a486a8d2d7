"""Compilation of conditions and split branches to SQL predicates.

A predicate is true for the rows that match, and false or NULL for all other rows.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache

from sqlglot import exp

from sqltree.model.schema import DataType, Feature, FeatureType, Target, Value
from sqltree.model.split import Condition, Destination, InSet, Interval, Split, negate_condition
from sqltree.sql.builders import (
    make_boolean_predicate,
    make_column,
    make_comparison,
    make_constant_predicate,
    make_in_predicate,
    make_integer,
    make_is_null,
    make_literal,
    mark_normalized,
    normalize_for_comparison,
)
from sqltree.sql.expressions import combine_terms, make_case
from sqltree.sql.features import compile_feature

# Returns the SQL of a feature's value: a column, a function parameter or a struct field, with any derivation applied.
type InputResolver = Callable[[Feature], exp.Expr]


def resolve_by_name(feature: Feature) -> exp.Expr:
    """Return the feature's value, read from unqualified columns that have their training names."""
    return compile_feature(feature, lambda column: make_column(column.name))


def cache_normalized_inputs(resolve_input: InputResolver) -> InputResolver:
    """Wrap `resolve_input` so that each feature's expression is normalized (NaN to NULL, binary collation) and
    cached.

    Rendering mutates sqlglot nodes, so use the returned function for one SQL expression only.
    """
    return cache(
        lambda feature: mark_normalized(normalize_for_comparison(resolve_input(feature), feature.data_type))
    )


def compile_condition(condition: Condition, resolve_input: InputResolver = resolve_by_name) -> exp.Expr:
    """Return a predicate that is true for the rows that satisfy `condition`."""
    feature, data_type = condition.feature, condition.feature.data_type
    feature_value = normalize_for_comparison(resolve_input(feature), data_type)

    def compare_value(operator: str, constant: Value) -> exp.Expr:
        return make_comparison(feature_value, operator, constant, data_type)

    conjuncts: list[exp.Expr] = []
    if isinstance(condition, Interval):
        if lower_bound := condition.low:
            conjuncts.append(compare_value(">=" if lower_bound.strict else ">", lower_bound.value))
        if upper_bound := condition.high:
            conjuncts.append(compare_value("<" if upper_bound.strict else "<=", upper_bound.value))
        if condition.excluded_codes:
            exclusion_condition = InSet(feature, condition.excluded_codes, negated=True)
            conjuncts.append(compile_condition(exclusion_condition, resolve_input))
        if condition.included_codes:
            is_included = compile_condition(InSet(feature, condition.included_codes), resolve_input)
            conjuncts = [combine_terms(exp.Or, [combine_terms(exp.And, conjuncts), is_included])]
    elif len(condition.values) == 1:
        conjuncts.append(compare_value("<>" if condition.negated else "=", condition.values[0]))
    elif condition.values:
        conjuncts.append(make_in_predicate(feature_value, condition.values, data_type, condition.negated))
    elif not condition.negated:
        return make_is_null(feature_value) if condition.includes_missing else make_constant_predicate(False)
    predicate = combine_terms(exp.And, conjuncts) if conjuncts else exp.Not(this=make_is_null(feature_value))
    if condition.includes_missing:
        return combine_terms(exp.Or, [predicate, make_is_null(feature_value)])
    return predicate


def compile_class_predicate(
    target: Target, class_index: int, column_name: str, resolve_input: InputResolver = resolve_by_name
) -> exp.Expr:
    """Return a predicate that is true where the column `column_name` equals `target.classes[class_index]`."""
    feature = Feature(column_name, target.data_type, FeatureType.CATEGORICAL)
    return compile_condition(InSet(feature, (target.classes[class_index],)), resolve_input)


def compile_indicator(predicate: exp.Expr) -> exp.Expr:
    """Return an expression that is 1 where `predicate` is true and NULL elsewhere, for use in COUNT."""
    return make_case([(predicate, make_integer(1))], None)


def compile_branch_predicate(
    split: Split, destinations: Collection[Destination], resolve_input: InputResolver = resolve_by_name
) -> exp.Expr:
    """Return a SQL predicate that is true for the rows that `split` routes to one of `destinations` (branch indices
    or missing-value policies).
    """
    return BranchPredicates(split, resolve_input).compile_predicate(destinations)


class BranchPredicates:
    """Builds the SQL predicates that select the rows which one split sends to given branches.

    A multiway split can have thousands of conditions, so they are indexed by destination once.
    """

    def __init__(self, split: Split, resolve_input: InputResolver) -> None:
        self._split, self._resolve_input = split, resolve_input
        *self._arms, _else_arm = split.build_case_arms()
        self.arm_indices: dict[Destination, list[int]] = {}
        for arm_index, arm in enumerate(self._arms):
            self.arm_indices.setdefault(arm.destination, []).append(arm_index)

    def compile_predicate(self, destinations: Collection[Destination]) -> exp.Expr:
        """Return a SQL predicate that is true for the rows that the split routes to one of `destinations` (branch
        indices or missing-value policies).
        """
        split = self._split
        includes_else_destination = split.unseen_destination in destinations
        if split.surrogates:
            relevant_arms = self._arms
        else:
            # Without surrogates the arms are disjoint, so an arm with the same result as ELSE is redundant.
            relevant_destinations = (
                self.arm_indices.keys() - set(destinations) if includes_else_destination else destinations
            )
            arm_indices = sorted(
                *self.arm_indices.get(destination, ()) for destination in relevant_destinations
            )
            relevant_arms = [self._arms[arm_index] for arm_index in arm_indices]
        condition_result_pairs = [
            (arm.condition, arm.destination in destinations) for arm in relevant_arms if arm.condition
        ]
        while condition_result_pairs and condition_result_pairs[-1][1] == includes_else_destination:
            condition_result_pairs.pop()
        if not condition_result_pairs:
            return make_constant_predicate(includes_else_destination)
        if not split.surrogates:
            conditions = _merge_null_condition([condition for condition, _ in condition_result_pairs])
            if not includes_else_destination:
                return self._compile_disjunction(conditions)
            if len(conditions) == 1:
                return self._compile_disjunction(negate_condition(conditions[0]))
        boolean_literals = {value: make_literal(value, DataType.BOOLEAN) for value in (False, True)}
        case_arms = [
            (compile_condition(condition, self._resolve_input), boolean_literals[arm_result])
            for condition, arm_result in condition_result_pairs
        ]
        return make_boolean_predicate(make_case(case_arms, boolean_literals[includes_else_destination]))

    def _compile_disjunction(self, conditions: Collection[Condition]) -> exp.Expr:
        return combine_terms(
            exp.Or, [compile_condition(condition, self._resolve_input) for condition in conditions]
        )


def _merge_null_condition(conditions: list[Condition]) -> list[Condition]:
    """Merge the pair `[condition, IS NULL]` into one condition. Return any other list unchanged."""
    last_condition = conditions[-1]
    if (
        len(conditions) == 2
        and isinstance(last_condition, InSet)
        and last_condition.includes_missing
        and not last_condition.values
    ):
        return [replace(conditions[0], includes_missing=True)]
    return conditions
