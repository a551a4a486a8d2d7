"""Parses a table function in a FROM clause, and computes the query that replaces it."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from sqltree.catalog.store import Catalog
from sqltree.dmx.parsing import clauses
from sqltree.dmx.parsing.ast import SourceClause
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.result import build_frame_query
from sqltree.dmx.saved_model import SavedModel
from sqltree.dmx.table_functions import TABLE_FUNCTIONS
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.keywords import check_option_names

_SOURCE_OPTIONS = ("baseline", "validation")


class ComputedRelation(NamedTuple):
    """The query that replaces a table function. `is_constant` says that it holds rows that were computed already."""

    query: str
    is_constant: bool
    version_ids: list[str]  # of the model arguments


def accept_function_name(stream: TokenStream) -> str | None:
    """If `stream` continues with the name of a table function, consume it and return its key in `TABLE_FUNCTIONS`."""
    dot_offset = 2 if stream.next_key == "$" else 1
    if stream.peek_key(dot_offset) != ".":
        return None
    name_tokens = stream.tokens[stream.index : stream.index + dot_offset + 2]
    name = "".join(token.value for token in name_tokens).lower()
    has_arguments = stream.peek_key(len(name_tokens)) == "("
    if name.startswith("sqltree.") and not has_arguments:
        return None  # a table in a schema or database of that name
    if name in TABLE_FUNCTIONS:
        stream.index += len(name_tokens)
        return name
    if name.startswith("$system."):
        raise SqltreeError(
            f"The schema rowset {name} is not supported. "
            f"Use {', '.join(key for key in TABLE_FUNCTIONS if key.startswith('$'))}."
        )
    if name == "sqltree.predict":
        raise SqltreeError("There is no sqltree.predict. Write FROM model NATURAL PREDICTION JOIN source.")
    if name.startswith("sqltree."):
        raise make_not_found_error("table function", name, TABLE_FUNCTIONS)
    return None


def call_table_function(
    catalog: Catalog, name: str, stream: TokenStream, resolve_source: Callable[[SourceClause], str]
) -> ComputedRelation:
    """Consume any parenthesized arguments from `stream`, and call the table function `name` with them.

    `resolve_source` returns a source argument as a table name, a path or a query.
    """
    function = TABLE_FUNCTIONS[name]
    arguments: list[Any] = []
    options: dict[str, Any] = {}

    def parse_argument(argument_stream: TokenStream) -> None:
        if argument_stream.peek_key(1) in ("=", ":=", "=>"):
            option_name = argument_stream.read_name("an option").lower()
            argument_stream.index += 1
            if option_name in options:
                raise SqltreeError(f"The option {option_name} of {name} is given twice. Give it once.")
            options[option_name] = parse_typed_value(
                "source" if option_name in _SOURCE_OPTIONS else "", argument_stream
            )
        elif options or len(arguments) == len(function.parameters):
            raise argument_stream.make_syntax_error("option = value")
        else:
            arguments.append(parse_typed_value(function.parameters[len(arguments)], argument_stream))

    def parse_typed_value(parameter: str, argument_stream: TokenStream) -> Any:
        if parameter == "model":
            model_name = clauses.parse_string_or_name(argument_stream, clauses.EXPECTED_MODEL_NAME)
            return catalog.get_version(model_name, clauses.parse_version(argument_stream))
        if parameter == "source":
            return resolve_source(clauses.parse_source(argument_stream))
        return clauses.parse_value(argument_stream)

    if stream.matches_keys("(") and not (argument_stream := stream.enter_group()).is_at_end:
        argument_stream.read_comma_separated(parse_argument)
    required_count = len(function.parameters) - len(function.compute.__defaults__ or ())
    if len(arguments) < required_count:
        raise SqltreeError(f"{name} needs the arguments ({', '.join(function.parameters[:required_count])}).")
    target = options.pop("target", None) if "model" in function.parameters else None
    arguments = [
        SavedModel(catalog, argument, target) if parameter == "model" else argument
        for parameter, argument in zip(function.parameters, arguments, strict=False)
    ]
    if not function.compute.__code__.co_flags & inspect.CO_VARKEYWORDS:
        check_option_names(options, function.compute.__kwdefaults__ or (), container=name)
    rows = function.compute(catalog, *arguments, **options)
    version_ids = [argument.version.id for argument in arguments if isinstance(argument, SavedModel)]
    if isinstance(rows, str):
        return ComputedRelation(rows, False, version_ids)
    return ComputedRelation(build_frame_query(catalog.engine.dialect, rows), True, version_ids)
