"""Formatting of conditions on date parts, such as `day_of_week(ordered_at) IN (Sat, Sun)`."""

from itertools import groupby

from sqltree.model.schema import DatePart
from sqltree.model.split import Condition, InSet

_MIN_RANGE_LENGTH = 3  # a run of this many consecutive values is written "first to last"

# English names, whatever the process's locale.
_DAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_MONTH_NAMES = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_VALUE_NAMES = {
    DatePart.HOUR: {hour: str(hour) for hour in range(24)},
    DatePart.DAY_OF_WEEK: dict(enumerate(_DAY_NAMES, 1)),
    DatePart.MONTH: dict(enumerate(_MONTH_NAMES, 1)),
}


def format_date_part_condition(condition: Condition, date_part: DatePart, feature_name: str) -> str:
    """Return `condition` as a list of the matching hours, weekdays or months, such as "month(d) IN (Jan to Mar)".

    `feature_name` is already formatted for display.
    """
    value_names = _VALUE_NAMES[date_part]
    consecutive_runs = [
        [value_names[date_part_value] for date_part_value in run_values]
        for is_match, run_values in groupby(
            value_names, lambda date_part_value: _matches_value(condition, date_part_value)
        )
        if is_match
    ]
    match_count = sum(map(len, consecutive_runs))
    if match_count == 0:
        return f"{feature_name} IS NULL" if condition.includes_missing else "false"
    if match_count == len(value_names):
        return "true" if condition.includes_missing else f"{feature_name} IS NOT NULL"
    value_list_text = ", ".join(
        f"{run_names[0]} to {run_names[-1]}" if len(run_names) >= _MIN_RANGE_LENGTH else ", ".join(run_names)
        for run_names in consecutive_runs
    )
    condition_text = (
        f"{feature_name} = {value_list_text}"
        if match_count == 1
        else f"{feature_name} IN ({value_list_text})"
    )
    return f"{condition_text} or NULL" if condition.includes_missing else condition_text


def _matches_value(condition: Condition, date_part_value: int) -> bool:
    """Return whether `date_part_value`, the number of an hour, weekday or month, satisfies `condition`."""
    if isinstance(condition, InSet):
        return (date_part_value in condition.values) != condition.negated
    if date_part_value in condition.included_codes:
        return True
    return date_part_value not in condition.excluded_codes and condition.is_within_bounds(date_part_value)
