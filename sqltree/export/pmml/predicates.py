"""Conversion of split conditions to PMML predicates and expressions.

As in SQL, a predicate is true for the rows that satisfy it, and either false or unknown for the others.
"""

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from sqltree.export.pmml.derivations import get_field_name
from sqltree.export.pmml.elements import (
    format_compared_value,
    get_pmml_type,
    make_apply,
    make_constant,
    make_element,
    make_field_ref,
)
from sqltree.model.schema import DataType, Feature, Value
from sqltree.model.split import CaseArm, Condition, InSet, Interval, Split, negate_condition

# Scorers disagree on how they read any other text from an Array or a Constant.
_PORTABLE_TEXT_PATTERN = re.compile(r"[\w.+-]+( [\w.+-]+)*")


def combine_predicates(operator: str, predicates: Sequence[Element]) -> Element:
    """Join `predicates` with `operator`, "and" or "or", flattening nested uses of the same operator."""
    if not predicates:
        return make_element("True" if operator == "and" else "False")
    if len(predicates) == 1:
        return predicates[0]
    operands = [
        *(predicate if predicate.get("booleanOperator") == operator else [predicate])
        for predicate in predicates
    ]
    return make_element("CompoundPredicate", *operands, booleanOperator=operator)


def build_predicate(condition: Condition) -> Element:
    """Return a predicate that is true for exactly the rows that satisfy `condition`."""
    feature = condition.feature
    alternatives = []
    if isinstance(condition, Interval):
        alternatives.append(_build_range_predicate(condition))
        alternatives += [
            _make_simple_predicate(feature, "equal", special_value)
            for special_value in condition.included_codes
        ]
    elif condition.values:
        alternatives.append(_build_set_predicate(condition))
    elif condition.negated:
        alternatives.append(_make_simple_predicate(feature, "isNotMissing"))
    if condition.includes_missing:
        alternatives.append(_make_simple_predicate(feature, "isMissing"))
    return combine_predicates("or", alternatives)


def _make_simple_predicate(feature: Feature, operator: str, value: Value | None = None) -> Element:
    value_text = None if value is None else format_compared_value(value, feature)
    return make_element("SimplePredicate", field=get_field_name(feature), operator=operator, value=value_text)


def _build_range_predicate(interval: Interval) -> Element:
    """Return a PMML predicate for the values within the bounds of `interval`, except its excluded special values."""
    feature, predicates = interval.feature, []
    if lower_bound := interval.low:
        operator = "greaterOrEqual" if lower_bound.strict else "greaterThan"
        predicates.append(_make_simple_predicate(feature, operator, lower_bound.value))
    if upper_bound := interval.high:
        operator = "lessThan" if upper_bound.strict else "lessOrEqual"
        predicates.append(_make_simple_predicate(feature, operator, upper_bound.value))
    predicates += [
        _make_simple_predicate(feature, "notEqual", special_value)
        for special_value in interval.excluded_codes
    ]
    return combine_predicates("and", predicates or [_make_simple_predicate(feature, "isNotMissing")])


def _build_set_predicate(condition: InSet) -> Element:
    feature, categories, is_negated = condition.feature, condition.values, condition.negated
    if (
        len(categories) > 1
        and feature.data_type is DataType.TEXT
        and all(_PORTABLE_TEXT_PATTERN.fullmatch(str(category)) for category in categories)
    ):
        array_text = " ".join(f'"{category}"' for category in categories)
        array = make_element("Array", text=array_text, n=len(categories), type="string")
        operator = "isNotIn" if is_negated else "isIn"
        return make_element(
            "SimpleSetPredicate", array, field=get_field_name(feature), booleanOperator=operator
        )
    predicates = [
        _make_simple_predicate(feature, "notEqual" if is_negated else "equal", category)
        for category in categories
    ]
    return combine_predicates("and" if is_negated else "or", predicates)


def build_branch_predicates(split: Split) -> list[Element]:
    """Return one predicate per branch of `split`, which is true for the rows routed to that branch."""
    *arms, default_arm = split.build_case_arms()
    return [
        _build_branch_predicate(branch_index, arms, default_arm, arms_overlap=bool(split.surrogates))
        for branch_index in range(len(split.branches))
    ]


def _build_branch_predicate(
    branch_index: int, case_arms: list[CaseArm], default_arm: CaseArm, arms_overlap: bool
) -> Element:
    """Return a PMML predicate that is true for the rows that a split sends to the branch `branch_index`.

    As in a SQL CASE, a row follows the first of `case_arms` whose condition it satisfies, or else `default_arm`.
    `arms_overlap` says that a row may satisfy several. PMML has no NOT, so an earlier arm to another branch is
    excluded by negating its condition.
    """
    is_default_branch = default_arm.destination == branch_index
    predicate = make_element("True") if is_default_branch else None
    for arm in reversed(case_arms):
        assert arm.condition
        if arm.destination == branch_index:
            if predicate is None:
                predicate = build_predicate(arm.condition)
            elif predicate.tag != "True":
                predicate = combine_predicates("or", [build_predicate(arm.condition), predicate])
        elif predicate is not None and (arms_overlap or is_default_branch):
            negation = combine_predicates(
                "or",
                [build_predicate(negated_condition) for negated_condition in negate_condition(arm.condition)],
            )
            predicate = (
                negation if predicate.tag == "True" else combine_predicates("and", [negation, predicate])
            )
    assert predicate is not None
    return predicate


def build_condition_expression(condition: Condition) -> Element:
    """Return `condition` as a boolean PMML expression, which is never missing, for use in a derived field."""
    return make_apply(
        "if",
        make_apply("isMissing", make_field_ref(get_field_name(condition.feature))),
        make_constant(str(condition.includes_missing).lower(), "boolean"),
        _convert_to_expression(build_predicate(condition), condition),
    )


def _convert_to_expression(predicate: Element, condition: Condition) -> Element:
    """Convert the PMML `predicate` element to an equivalent boolean PMML expression, as a derived field requires.

    `condition` is the split condition from which `predicate` was built, and supplies the feature and categories.
    """
    feature = condition.feature
    field_ref = make_field_ref(get_field_name(feature))
    if predicate.tag == "CompoundPredicate":
        operands = (_convert_to_expression(operand, condition) for operand in predicate)
        return make_apply(predicate.attrib["booleanOperator"], *operands)
    if predicate.tag == "SimpleSetPredicate":
        assert isinstance(condition, InSet)
        category_constants = (make_constant(str(value), "string") for value in condition.values)
        return make_apply(predicate.attrib["booleanOperator"], field_ref, *category_constants)
    if predicate.tag == "False":
        return make_constant("false", "boolean")
    operator, value_text = predicate.attrib["operator"], predicate.get("value")
    if value_text is None:
        return make_apply(operator, field_ref)
    if feature.data_type is DataType.TEXT and not _PORTABLE_TEXT_PATTERN.fullmatch(value_text):
        # A scorer may trim whitespace from a Constant, so both operands are enclosed in delimiters.
        delimiter = make_constant("|", "string")
        delimited_field = make_apply("concat", delimiter, field_ref, delimiter)
        return make_apply(operator, delimited_field, make_constant(f"|{value_text}|", "string"))
    return make_apply(operator, field_ref, make_constant(value_text, get_pmml_type(feature.data_type)))
