"""Parsers that validate the values of training options.

A parser takes the option's name and a value, either a Python object or the text that a command line gives. It
returns the value in canonical form, or raises `SqltreeError`.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from sqltree.errors import SqltreeError, make_not_found_error

type OptionParser = Callable[[str, Any], Any]

_MAX_SPECIAL_VALUES_PER_COLUMN = 6
_MAX_BINS = 4096


def _make_value_error(option_name: str, value: object, expected_description: str) -> SqltreeError:
    return SqltreeError(f"The option {option_name} must be {expected_description}, not {value!r}.")


def make_number_parser(minimum: float, maximum: float = math.inf, integer: bool = False) -> OptionParser:
    """Return a parser of finite numbers in [minimum, maximum]. It returns integral values as `int`."""
    number_description = "a whole number" if integer else "a number"
    expected_description = (
        f"{number_description} from {minimum} to {maximum}"
        if maximum < math.inf
        else f"{number_description} of at least {minimum}"
    )

    def parse_number(option_name: str, option_value: Any) -> float:
        try:
            parsed_number = float(option_value)
        except TypeError, ValueError, OverflowError:
            parsed_number = math.nan
        is_in_range = minimum <= parsed_number <= maximum and math.isfinite(parsed_number)
        if isinstance(option_value, bool) or not is_in_range or (integer and parsed_number % 1):
            raise _make_value_error(option_name, option_value, expected_description)
        return parsed_number if parsed_number % 1 else int(parsed_number)

    return parse_number


def make_choice_parser(*choices: str) -> OptionParser:
    """Return a case-insensitive parser of one of the lowercase `choices`."""

    def parse_choice(option_name: str, option_value: Any) -> str:
        lowercase_value = str(option_value).lower()
        if lowercase_value not in choices:
            raise make_not_found_error(f"{option_name} setting", option_value, choices)
        return lowercase_value

    return parse_choice


def parse_boolean(option_name: str, option_value: Any) -> bool:
    if str(option_value).lower() not in ("true", "false"):
        raise _make_value_error(option_name, option_value, "true or false")
    return str(option_value).lower() == "true"


def parse_string(option_name: str, option_value: Any) -> str:
    if not isinstance(option_value, str):
        raise _make_value_error(option_name, option_value, "text")
    return option_value


def parse_key(option_name: str, option_value: Any) -> str | bool:
    """Parse the `key` option: the name of a column that identifies an entity (such as a customer), or False (also the
    text "false") to disable detecting one.
    """
    if str(option_value).lower() == "false":
        return False
    if not isinstance(option_value, str):
        raise _make_value_error(option_name, option_value, "the name of one column, or False")
    return option_value


def parse_label(option_name: str, option_value: Any) -> Any:
    """Return `option_value` as one class label, converting a NumPy scalar to a Python object; raise SqltreeError for
    a collection.
    """
    if isinstance(option_value, Iterable) and not isinstance(option_value, str):
        raise _make_value_error(option_name, option_value, "one class")
    return option_value.item() if hasattr(option_value, "item") else option_value


def parse_list(option_name: str, option_value: Any) -> tuple[Any, ...]:
    """Parse an iterable or a JSON array. Any other string is a list of one element."""
    option_value = decode_json(option_name, option_value)
    if isinstance(option_value, str):
        return (option_value,)
    if not isinstance(option_value, Iterable) or isinstance(option_value, Mapping):
        raise _make_value_error(option_name, option_value, "a list")
    return tuple(option_value)


def parse_ordinal_columns(option_name: str, option_value: Any) -> dict[str, tuple[Any, ...]]:
    """Parse {column: [lowest, ..., highest]} or a list of columns into {column: ordered values}. An empty tuple means
    the column's natural sort order.
    """
    option_value = decode_json(option_name, option_value)
    if isinstance(option_value, Mapping):
        return {
            column: parse_list(option_name, value_order or ()) for column, value_order in option_value.items()
        }
    return dict.fromkeys(parse_list(option_name, option_value), ())


def parse_priors(option_name: str, option_value: Any) -> dict[Any, float] | str:
    """Return "balanced" or a {class: prior} dictionary; raise SqltreeError, naming the option `option_name`, for anything
    else.
    """
    if isinstance(option_value, str) and option_value.lower() == "balanced":
        return "balanced"
    return _parse_mapping(option_name, option_value, parse_finite_number, "'balanced' or {class: share}")


def parse_finite_number(option_name: str, value: Any) -> float:
    """Return the entry `value` of a list or mapping as a float; raise SqltreeError unless it is a finite number."""
    if not isinstance(value, Real) or not math.isfinite(value):
        raise _make_value_error(option_name, value, "made of finite numbers")
    return float(value)


def parse_cost_matrix(
    option_name: str, option_value: Any, parse_entry: OptionParser = parse_finite_number
) -> dict[Any, dict[Any, Any]]:
    """Return a mapping or JSON text as {actual class: {decision: loss or profit}}; raise SqltreeError if malformed."""
    expected_format = "{actual class: {decision: value}}"
    return _parse_mapping(
        option_name,
        option_value,
        lambda option_name, amount_by_decision: _parse_mapping(
            option_name, amount_by_decision, parse_entry, expected_format
        ),
        expected_format,
    )


def parse_special_values(option_name: str, option_value: Any) -> dict[str, tuple[float, ...]]:
    """Parse {column: code or [code, ...]} into each column's distinct, ascending sentinel codes, such as -9 for no
    record.
    """

    def parse_codes(option_name: str, sentinel_codes: Any) -> tuple[float, ...]:
        code_list = parse_list(
            option_name, [sentinel_codes] if isinstance(sentinel_codes, Real) else sentinel_codes
        )
        distinct_codes = {parse_finite_number(option_name, sentinel_code) for sentinel_code in code_list}
        if len(distinct_codes) > _MAX_SPECIAL_VALUES_PER_COLUMN:
            raise _make_value_error(
                option_name, sentinel_codes, f"at most {_MAX_SPECIAL_VALUES_PER_COLUMN} codes for a column"
            )
        return tuple(sorted(distinct_codes))

    return _parse_mapping(option_name, option_value, parse_codes, "{column: [code, ...]}")


def parse_monotonic_constraints(option_name: str, option_value: Any) -> dict[str, int]:
    """Return a mapping or JSON text as {column: 1 (increasing) or -1 (decreasing)}; raise SqltreeError if malformed."""

    def parse_direction(option_name: str, direction: Any) -> int:
        if direction not in (1, -1):
            raise _make_value_error(option_name, direction, "1 (rising) or -1 (falling) for each column")
        return int(direction)

    return _parse_mapping(option_name, option_value, parse_direction, "{column: 1 or -1}")


def parse_bins(option_name: str, option_value: Any) -> Any:
    """Return the `bins` option as "auto", "exact" or an integer bin count from 2 to 4096; raise SqltreeError for
    anything else.
    """
    if str(option_value).lower() in ("auto", "exact"):
        return str(option_value).lower()
    try:
        return make_number_parser(2, _MAX_BINS, integer=True)(option_name, option_value)
    except SqltreeError:
        raise _make_value_error(
            option_name, option_value, f"'auto', 'exact' or a whole number from 2 to {_MAX_BINS}"
        ) from None


def decode_json(option_name: str, option_value: Any) -> Any:
    """Decode `option_value` if it is the text of a JSON object or array; otherwise return it unchanged."""
    if not (isinstance(option_value, str) and option_value.lstrip().startswith(("{", "["))):
        return option_value
    try:
        return json.loads(option_value)
    except ValueError as error:
        raise _make_value_error(option_name, option_value, f"valid JSON ({error})") from error


def _parse_mapping(
    option_name: str, option_value: Any, parse_item: OptionParser, expected_format: str
) -> dict[Any, Any]:
    """Parse a mapping or a JSON object, applying `parse_item` to its values. `expected_format` is for the error message."""
    option_value = decode_json(option_name, option_value)
    if not isinstance(option_value, Mapping):
        raise _make_value_error(option_name, option_value, expected_format)
    return {key: parse_item(option_name, item_value) for key, item_value in option_value.items()}
