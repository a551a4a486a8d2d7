"""The PMML fields that compute derived features from input columns."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element

from sqltree.export.pmml.elements import (
    get_pmml_type,
    make_apply,
    make_constant,
    make_double_constant,
    make_element,
    make_field_ref,
)
from sqltree.model.schema import DatePart, DatePartDerivation, Feature, TextNormalization

_DAYS_BEFORE_1970 = 719_468  # from 0000-03-01, a Wednesday
_DAYS_IN_400_YEARS = 146_097
_DAYS_IN_4_YEARS = 1461
_DAYS_FROM_MARCH_THROUGH_JULY = 153


def get_field_name(feature: Feature) -> str:
    """Return the name of the PMML field that holds the value of `feature`."""
    return f"trim({feature.name})" if TextNormalization.TRIM in feature.text_normalizations else feature.name


def iter_feature_fields(features: Iterable[Feature]) -> Iterator[Element]:
    """Yield a PMML `DerivedField` for each of `features` that is a date part or trimmed text."""
    for feature in features:
        if feature.derivation:
            yield _build_date_part_field(feature)
        elif TextNormalization.TRIM in feature.text_normalizations:
            yield _build_trimmed_field(feature)


def _build_trimmed_field(feature: Feature) -> Element:
    """Return the PMML `DerivedField` that trims the text column of `feature`, and is missing where that is blank."""
    trimmed_text = make_apply("trimBlanks", make_field_ref(feature.name))
    # trimBlanks rejects a missing argument
    is_known = make_apply("isNotMissing", make_field_ref(feature.name))
    is_nonblank = make_apply("notEqual", trimmed_text, make_constant("", "string"))
    return make_element(
        "DerivedField",
        make_apply("if", is_known, make_apply("if", is_nonblank, trimmed_text)),
        name=get_field_name(feature),
        optype="categorical",
        dataType="string",
    )


def _build_date_part_field(feature: Feature) -> Element:
    """Return the PMML `DerivedField` that computes `feature`, a date part such as the month, from its input column."""
    assert isinstance(feature.derivation, DatePartDerivation)
    # JPMML's date functions reject a missing argument. An `if` without a third argument gives a missing value.
    is_known = make_apply("isNotMissing", make_field_ref(feature.derivation.column.name))
    return make_element(
        "DerivedField",
        make_apply("if", is_known, _build_date_part(feature.derivation)),
        name=feature.name,
        optype="continuous",
        dataType=get_pmml_type(feature.data_type),
    )


def _build_date_part(derivation: DatePartDerivation) -> Element:
    """Return a PMML expression for the hour, weekday or month. It is arithmetic, since `formatDatetime` depends on
    the time zone.
    """
    column = make_field_ref(derivation.column.name)
    if derivation.part is DatePart.HOUR:
        return _floor_divide(make_apply("dateSecondsSinceMidnight", column), 3600)
    epoch_days = make_apply("dateDaysSinceYear", column, make_constant("1970", "integer"))
    # Not negative, so `modulo` is portable.
    days_since_year_zero = _apply_operator("+", epoch_days, _DAYS_BEFORE_1970)
    if derivation.part is DatePart.DAY_OF_WEEK:
        return _wrap_to_cycle(days_since_year_zero, first_position=3, cycle_length=7)
    # Neri and Schneider's calendar algorithm, in which a year starts in March and ends with any leap day.
    day_of_century = _compute_day_of_period(days_since_year_zero, _DAYS_IN_400_YEARS)
    day_of_year = _compute_day_of_period(day_of_century, _DAYS_IN_4_YEARS)
    months_since_march = _floor_divide(_multiply_add(day_of_year, 5, 2), _DAYS_FROM_MARCH_THROUGH_JULY)
    return _wrap_to_cycle(months_since_march, first_position=3, cycle_length=12)


def _compute_day_of_period(day_count: Element, days_in_four_periods: int) -> Element:
    """Return a PMML expression for the 0-based day within a year or century, given the day count `days`.

    `days_in_four_periods` is the length of four such periods, the last of which has one extra day.
    """
    return _floor_divide(_apply_operator("modulo", _multiply_add(day_count, 4, 3), days_in_four_periods), 4)


def _wrap_to_cycle(step_count: Element, first_position: int, cycle_length: int) -> Element:
    """Return a PMML expression for the position, from 1 to `cycle_length`, that is `step_count` after
    `first_position`.

    The position wraps around, as weekdays and months do.
    """
    zero_based_position = _apply_operator(
        "modulo", _apply_operator("+", step_count, first_position - 1), cycle_length
    )
    return _apply_operator("+", zero_based_position, 1)


def _multiply_add(operand: Element, factor: int, addend: int) -> Element:
    return _apply_operator("+", _apply_operator("*", operand, factor), addend)


def _floor_divide(dividend: Element, divisor: int) -> Element:
    return make_apply("floor", _apply_operator("/", dividend, divisor))


def _apply_operator(operator: str, left_operand: Element, constant: int) -> Element:
    return make_apply(operator, left_operand, make_double_constant(constant))
