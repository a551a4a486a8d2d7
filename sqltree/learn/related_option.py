"""The parser of the training option `related`."""

from collections.abc import Mapping
from typing import Any

from sqltree.errors import SqltreeError
from sqltree.learn.option_parsers import (
    decode_json,
    make_choice_parser,
    make_number_parser,
    parse_key,
    parse_label,
    parse_list,
    parse_string,
)
from sqltree.model.related import Aggregate, AggregateFunction, Related


def parse_related(option_name: str, option_value: Any) -> dict[str, Related]:
    """Parse {name: `Related`, or a mapping of its arguments}, or the same as JSON. `source` defaults to the name.

    In the result, `on` is a dict from the case's columns to the related ones.
    """
    declarations = decode_json(option_name, option_value)
    if not isinstance(declarations, Mapping) or not all(
        name and isinstance(name, str) for name in declarations
    ):
        raise SqltreeError(
            f"The option {option_name} must be {{name: sqltree.Related(source, on=, time=)}}, or JSON such as "
            '{"orders": {"source": "orders", "on": "customer_id", "time": "ordered_at"}}.'
        )
    return {name: _parse_declaration(name, declaration) for name, declaration in declarations.items()}


def _parse_declaration(name: str, declaration: Any) -> Related:
    if isinstance(declaration, Mapping):
        declaration = Related(**{"source": name, "on": (), **declaration})
    if not isinstance(declaration, Related):
        raise SqltreeError(
            f"The related table {name!r} must be a sqltree.Related(source, on=, time=), "
            f"not a {type(declaration).__name__}."
        )
    on, time, aggregates = declaration.on, declaration.time, declaration.aggregates
    pairs = on.items() if isinstance(on, Mapping) else ((column, column) for column in parse_list("on", on))
    keys = {parse_string("on", case_key): parse_string("on", key) for case_key, key in pairs}
    if not keys:
        raise SqltreeError(f"The related table {name!r} needs on, the column that joins it to the cases.")
    return Related(
        declaration.source,
        keys,
        None if time is None else parse_key("time", time),  # type: ignore[arg-type]
        None if aggregates is None else tuple(map(_parse_aggregate, parse_list("aggregates", aggregates))),
    )


def _parse_aggregate(aggregate: Any) -> Aggregate:
    if isinstance(aggregate, Mapping):
        arguments: dict[str, Any] = {"function": None, **aggregate}
        aggregate = Aggregate(**arguments)
    if not isinstance(aggregate, Aggregate):
        raise SqltreeError(f"Each of aggregates must be a sqltree.Aggregate, not {aggregate!r}.")
    where = None if aggregate.where is None else parse_list("where", aggregate.where)
    if where is not None and len(where) != 2:
        raise SqltreeError(f"where must be a (column, value) pair, not {aggregate.where!r}.")
    return Aggregate(
        make_choice_parser(*AggregateFunction)("function", aggregate.function),
        None if aggregate.column is None else parse_string("column", aggregate.column),
        (parse_string("where", where[0]), parse_label("where", where[1])) if where else None,
        None if aggregate.window is None else make_number_parser(0)("window", aggregate.window),
    )
