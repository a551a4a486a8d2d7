"""The training options that a model stores, from which `replay` trains it again."""

from collections.abc import Collection, Mapping
from typing import Any

from sqltree.model.schema import format_value


def select_stored_options(options: Mapping[str, Any], ordinal_names: Collection[str]) -> dict[str, Any]:
    """Return the `options` that a model stores, as JSON types.

    `ordinal` keeps only the columns `ordinal_names`, since a data frame adds every value of its ordered columns to it.
    `validation` is omitted: it may be a data frame, or a query that contains credentials. For the same reason,
    `related` keeps only the tables' names.
    """
    orders = {name: order for name, order in options.get("ordinal", {}).items() if name in ordinal_names}
    if "related" in options:
        options = {**options, "related": tuple(options["related"])}
    return {
        name: _convert_to_json_types(orders if name == "ordinal" else value)
        for name, value in options.items()
        if name not in ("validation", "guide") and (name != "ordinal" or orders)
    }


def _convert_to_json_types(option_value: Any) -> Any:
    """Recursively convert an option's value to dicts, lists, numbers and strings."""
    if isinstance(option_value, Mapping):
        return {
            format_value(key): _convert_to_json_types(nested_value)
            for key, nested_value in option_value.items()
        }
    if isinstance(option_value, tuple):
        return [_convert_to_json_types(nested_value) for nested_value in option_value]
    return option_value if isinstance(option_value, str | int | float) else format_value(option_value)
