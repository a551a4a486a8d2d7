"""Conversion of scalars and lists to and from JSON types. Every reader raises ValueError on invalid input."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from typing import Any

from sqltree.model.schema import DataType, Value

_DECIMAL_PATTERN = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")
_TEMPORAL_PATTERN = re.compile(r"-?infinity|[-+0-9:. T]+(\(BC\)[0-9:. ]*)?")


def write_value(value: Value | None) -> object:
    """Return `value` as a JSON type. Decimals and non-finite floats become objects such as `{"float": "inf"}`."""
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(float(value))}
    return {"decimal": format(value, "f")} if isinstance(value, Decimal) else value


def write_values(values: Iterable[Value | None]) -> list[object]:
    return list(map(write_value, values))


def write_weights(weights: Iterable[float]) -> list[float]:
    """Return `weights` with integral values converted to int, which is shorter in JSON."""
    return [weight if weight % 1 or weight > 1e15 else int(weight) for weight in weights]


def check_condition(condition: object, message: str) -> None:
    """Raise ValueError with `message` if `condition` is falsy."""
    if not condition:
        raise ValueError(message)


def check_type[T](expected_type: type[T], json_value: Any) -> T:
    """Return `json_value`, or raise ValueError unless its type is exactly `expected_type` (a bool is not an int)."""
    if type(json_value) is not expected_type:
        raise ValueError(f"expected a value of type {expected_type.__name__}, not {json_value!r:.40}")
    return json_value


def check_keys(json_value: Any, known_keys: Collection[str]) -> None:
    """Raise ValueError unless `json_value` is a dict with no key outside `known_keys`."""
    for key in check_type(dict, json_value):
        check_condition(key in known_keys, f"the key {key!r:.40} is unknown")


def read_list[T](read_item: Callable[[Any], T], json_list: Any) -> tuple[T, ...]:
    return tuple(map(read_item, check_type(list, json_list)))


def read_optional[T](read_item: Callable[[Any], T], json_value: Any) -> T | None:
    return None if json_value is None else read_item(json_value)


def get_by_index[T](table: list[T] | tuple[T, ...], index: Any, item_description: str) -> T:
    """Return `table[index]`, or raise ValueError, naming `item_description`, unless `index` is an int in range."""
    if type(index) is not int or not 0 <= index < len(table):
        raise ValueError(f"there is no {item_description} number {index!r:.40}")
    return table[index]


def read_string(json_value: Any) -> str:
    check_type(str, json_value).encode()  # rejects unpaired surrogates, which JSON escapes can express
    return str(json_value)


def read_number(json_value: Any) -> float:
    """Return the JSON number `json_value`, or the infinity or NaN in an object such as `{"float": "inf"}`.

    An int is returned unconverted, to keep every digit. Raise ValueError for anything else.
    """
    if type(json_value) is float or (type(json_value) is int and abs(json_value) < 2**128):
        return json_value
    if isinstance(json_value, dict) and json_value.get("float") in ("inf", "-inf", "nan"):
        return float(json_value["float"])
    return check_type(float, json_value)


def read_finite_float(json_value: Any) -> float:
    return read_finite_floats([json_value])[0]


def read_finite_floats(json_list: Any) -> tuple[float, ...]:
    error_message = "a count or an estimate is not a finite number"
    check_condition(set(map(type, check_type(list, json_list))) <= {int, float}, error_message)
    numbers = tuple(map(float, json_list))
    check_condition(all(map(math.isfinite, numbers)), error_message)
    return numbers


def read_value(json_value: Any, data_type: DataType) -> Value:
    """Return `json_value` as a value of `data_type` that is safe to write as a SQL literal, or raise ValueError."""
    if data_type is DataType.BOOLEAN:
        return check_type(bool, json_value)
    if not data_type.is_numeric:
        text = read_string(json_value)
        is_valid = data_type is DataType.TEXT or _TEMPORAL_PATTERN.fullmatch(text)
        check_condition(is_valid, f"{text!r:.40} is not a {data_type}")
        return text
    if isinstance(json_value, dict) and "decimal" in json_value:
        text = read_string(json_value["decimal"])
        check_condition(_DECIMAL_PATTERN.fullmatch(text), f"{text!r:.40} is not a decimal")
        return Decimal(text)
    numeric_value = read_number(json_value)
    check_condition(not math.isnan(numeric_value), "NaN is used as a value")
    return numeric_value
