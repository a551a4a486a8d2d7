"""Formatting of names, numbers, tables and split conditions for display."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from rich.cells import cell_len

from sqltree.model.model_data import ModelData
from sqltree.model.rule_set import Rule
from sqltree.model.schema import DataType, DatePart, DatePartDerivation, Feature, Value, format_value
from sqltree.model.split import Bound, Condition, InSet, Interval, Split
from sqltree.text.date_parts import format_date_part_condition

MAX_LISTED_VALUES = 8
_MAX_LIST_WIDTH = 56  # in characters, of the values that a truncated list shows
_ROUNDING_TOLERANCE = 1e-11
_MAX_COLUMN_WIDTH = 72  # a longer cell overflows, and does not widen its column


def escape_control_characters(text: str) -> str:
    """Return `text` with unprintable characters escaped, so that user data cannot inject terminal codes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_identifier(name: str) -> str:
    """Return a column name for display, in double quotes unless it is a valid identifier."""
    return name if name.isidentifier() else '"{}"'.format(escape_control_characters(name).replace('"', '""'))


def format_feature(feature: Feature) -> str:
    """Return a feature's name for display. A date part is shown as `month(column)`, with only the column name quoted
    if necessary.
    """
    derivation = feature.derivation
    if derivation:
        return escape_control_characters(derivation.format_name(format_identifier))
    return format_identifier(feature.name)


def format_label(value: Value) -> str:
    """Return a class or decision label for display. The empty string is shown as ''."""
    return escape_control_characters(format_value(value)) or "''"


def format_list(items: Sequence[str], max_items: int | None) -> str:
    """Join `items` with commas, replacing those after the first `max_items` with "... N more" if N is at least 2."""
    if max_items is None or len(items) <= max_items + 1:
        return ", ".join(items)
    return f"{', '.join(items[:max_items])}, ... {len(items) - max_items:,} more"


def format_count(count: float) -> str:
    """Format a row count, which may be fractional because of weights, without trailing zeros."""
    return f"{count:.2g}" if 0 < count < 0.01 else f"{count:,.2f}".rstrip("0").rstrip(".")


def format_quantity(count: float, singular: str, plural: str) -> str:
    """Return `count` followed by the `singular` or `plural` noun, such as "1 row" or "2 rows"."""
    return f"{format_count(count)} {singular if count == 1 else plural}"


def drop_rounding_error(number: float, scale: float = 1.0) -> float:
    """Return `number`, or 0 if it is only the rounding error of arithmetic on numbers of the size `scale`."""
    return 0.0 if abs(number) <= _ROUNDING_TOLERANCE * abs(scale) else number


def format_fixed(number: float) -> str:
    """Format `number` with four decimals from 0.001 to 1,000, so that a column aligns, and otherwise as
    `format_significant` does.
    """
    return f"{number:z.4f}" if number == 0 or 0.001 <= abs(number) < 1000 else format_significant(number)


def format_significant(number: float) -> str:
    """Format `number` with six significant digits, as an integer from 1e5 to 1e15, or with four digits below 0.001."""
    if 0 < abs(number) < 0.001:
        return f"{number:.4g}"
    return f"{number:,.0f}" if 1e5 <= abs(number) < 1e15 else f"{number:z,.6g}"


def format_for_range(number: float, range_width: float) -> str:
    """Format `number` with enough decimals to resolve about 1% of `range_width`, the span of the values displayed
    with it.
    """
    decimal_count = max(2 - math.floor(math.log10(range_width)), 0) if 0 < range_width < math.inf else 2
    return (
        f"{number:z,.{decimal_count}f}"
        if decimal_count <= 8 and abs(number) < 1e15
        else format_significant(number)
    )


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with one decimal, or with two significant digits below 0.1%."""
    fraction = drop_rounding_error(fraction)
    return f"{100 * fraction:.2g}%" if 0 < fraction < 0.001 else f"{fraction:z.1%}"


def align_columns(rows: Sequence[Sequence[str]], right_aligned: Iterable[int] = ()) -> list[list[str]]:
    """Return `rows` with each cell padded to its column's terminal width.

    `right_aligned` has the indices of the columns to pad on the left.
    """
    right_aligned = set(right_aligned)
    column_widths = [min(max(map(cell_len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]

    def pad_cell(column_index: int, cell: str) -> str:
        padding = " " * (column_widths[column_index] - cell_len(cell))
        return padding + cell if column_index in right_aligned else cell + padding

    return [[pad_cell(column_index, cell) for column_index, cell in enumerate(row)] for row in rows]


def format_table(rows: Sequence[Sequence[str]], right_aligned: Iterable[int] = ()) -> str:
    """Return `rows` as lines of aligned columns. `right_aligned` has the indices of right-aligned columns."""
    return "\n".join("  ".join(row).rstrip() for row in align_columns(rows, right_aligned))


def drop_empty_columns(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return `rows` without the columns in which every cell below the header row is empty."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def format_literal(value: Value, data_type: DataType) -> str:
    """Format `value` for a displayed condition. Strings are quoted, so that 'NULL' differs from NULL."""
    if isinstance(value, float) and _has_float32_origin(value) and float(np.float32(value)) == value:
        return str(float(str(np.float32(value)))).removesuffix(".0")
    if data_type is DataType.TIMESTAMP_TZ:
        return f"{format_label(value)} UTC"
    if data_type is DataType.TEXT and value:
        return "'{}'".format(format_label(value).replace("'", "''"))
    return format_label(value)


def _has_float32_origin(number: float) -> bool:
    """Return whether `number` looks like a float32, or the midpoint of two, that was widened to a double.

    Such a number has more than 13 decimal digits, although its lowest 20 mantissa bits are zero.
    """
    if not 1e-37 < abs(number) < 1e38 or float(f"{number:.13g}") == number:
        return False
    return not number.is_integer() and int(np.float64(number).view(np.int64)) % 2**20 == 0


def _round_bound_to_float32(bound: Bound) -> Bound:
    """Return a split threshold that lies between two adjacent float32 values as the one of them that prints shorter.

    The result partitions all float32 values exactly as `bound` does. Any other bound is returned unchanged.
    """
    threshold = bound.value
    if not (isinstance(threshold, float) and _has_float32_origin(threshold)):
        return bound
    nearest_float32 = np.float32(threshold)
    if float(nearest_float32) == threshold:
        return bound
    opposite_neighbor = np.nextafter(
        nearest_float32, np.float32(np.inf if float(nearest_float32) < threshold else -np.inf)
    )
    shortest_threshold = float(
        min(nearest_float32, opposite_neighbor, key=lambda neighbor: len(str(neighbor)))
    )
    return Bound(shortest_threshold, strict=shortest_threshold > threshold)


def format_condition(condition: Condition, max_values: int | None = MAX_LISTED_VALUES) -> str:
    """Return `condition` as SQL-like text. Unless `max_values` is None, a list is cut to that many values, or fewer
    if they are long.
    """
    feature = condition.feature
    derivation = feature.derivation
    if isinstance(derivation, DatePartDerivation) and (
        isinstance(condition, InSet) or derivation.part is not DatePart.HOUR
    ):
        return format_date_part_condition(condition, derivation.part, format_feature(feature))
    if isinstance(condition, Interval):
        condition_text = _format_bounds(condition)
        if condition.excluded_codes:
            exclusion_text = _format_in_set(
                InSet(feature, condition.excluded_codes, negated=True), max_values
            )
            condition_text = f"{condition_text} and {exclusion_text}" if condition_text else exclusion_text
        if condition.included_codes:
            condition_text = f"({condition_text} or {_format_in_set(InSet(feature, condition.included_codes), max_values)})"
    elif condition.values or condition.negated:
        condition_text = _format_in_set(condition, max_values)
    else:
        return f"{format_feature(feature)} IS NULL" if condition.includes_missing else "false"
    if not condition_text:
        return "true" if condition.includes_missing else f"{format_feature(feature)} IS NOT NULL"
    return f"{condition_text} or NULL" if condition.includes_missing else condition_text


def _format_bounds(interval: Interval) -> str:
    """Return the comparisons of `interval`, such as "0 < x <= 9", or "" if it has no bounds."""
    feature_name, data_type = format_feature(interval.feature), interval.feature.data_type
    lower_bound, upper_bound = (
        bound and _round_bound_to_float32(bound) for bound in (interval.low, interval.high)
    )
    if not upper_bound:
        return (
            f"{feature_name} {'>=' if lower_bound.strict else '>'} {format_literal(lower_bound.value, data_type)}"
            if lower_bound
            else ""
        )
    upper_comparison = (
        f"{feature_name} {'<' if upper_bound.strict else '<='} {format_literal(upper_bound.value, data_type)}"
    )
    return (
        f"{format_literal(lower_bound.value, data_type)} {'<=' if lower_bound.strict else '<'} {upper_comparison}"
        if lower_bound
        else upper_comparison
    )


def _format_in_set(condition: InSet, max_values: int | None) -> str:
    """Return `condition` as an equality or an IN list, or "" if it has no values."""
    feature_name = format_feature(condition.feature)
    value_texts = [format_literal(value, condition.feature.data_type) for value in condition.values]
    if not value_texts:
        return ""
    if len(value_texts) == 1:
        return f"{feature_name} {'<>' if condition.negated else '='} {value_texts[0]}"
    if max_values is not None:
        list_widths = accumulate(cell_len(value_text) + len(", ") for value_text in value_texts[:max_values])
        max_values = max(sum(list_width <= _MAX_LIST_WIDTH for list_width in list_widths), 1)
    return (
        f"{feature_name} {'NOT IN' if condition.negated else 'IN'} ({format_list(value_texts, max_values)})"
    )


def format_branch(split: Split, branch: int, max_values: int | None = MAX_LISTED_VALUES) -> str:
    """Return the condition of the branch at the index `branch`, with "or NULL" if every NULL takes it."""
    condition_text = format_condition(split.branches[branch], max_values)
    is_null_branch = split.missing_destination == branch and not (
        split.surrogates or split.has_missing_branch
    )
    return f"{condition_text} or NULL" if is_null_branch else condition_text


def format_model_branch(
    model: ModelData, split: Split, branch: int, max_values: int | None = MAX_LISTED_VALUES
) -> str:
    """Return the text of `format_branch`, without "or NULL" if no training row of `model` lacked the feature."""
    if model.may_have_had_nulls(split.feature):
        return format_branch(split, branch, max_values)
    return format_condition(split.branches[branch], max_values)


def format_model_rule(model: ModelData, rule: Rule, max_values: int | None = MAX_LISTED_VALUES) -> str:
    """Return the text of `format_rule`, without "or NULL" for the features that no training row of `model` lacked."""
    conditions = (
        condition
        if model.may_have_had_nulls(condition.feature)
        else replace(condition, includes_missing=False)
        for condition in rule.conditions
    )
    return format_rule(conditions, max_values)


def format_conjunction(condition_texts: Iterable[str]) -> str:
    """Join formatted conditions with AND, parenthesizing those that end in "or NULL"."""
    condition_list = list(condition_texts)
    return " AND ".join(
        f"({condition_text})"
        if condition_text.endswith(" or NULL") and len(condition_list) > 1
        else condition_text
        for condition_text in condition_list
    )


def format_rule(conditions: Iterable[Condition], max_values: int | None = MAX_LISTED_VALUES) -> str:
    """Return a rule's `conditions` joined with AND, or "otherwise" for the default rule, which has none."""
    condition_texts = (format_condition(condition, max_values) for condition in conditions)
    return format_conjunction(condition_texts) or "otherwise"
