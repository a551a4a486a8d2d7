"""Parsers for the clauses that several mining commands share: parameters, filters, versions and sources."""

from collections.abc import Callable
from typing import Any

from sqltree.catalog.schema import VERSION_ALIASES, VersionSelector
from sqltree.dmx.definitions import UsingClause
from sqltree.dmx.parsing.ast import ModelWithClause, ShapeChild, ShapeClause, SourceClause
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import NAME_TOKEN_TYPES, TokenType, get_keys, retokenize_as_list
from sqltree.errors import SqltreeError
from sqltree.model.schema import format_value

EXPECTED_MODEL_NAME = "the name of a mining model"
QUERY_START_KEYWORDS = ("SELECT", "WITH", "FROM", "VALUES", "PIVOT", "UNPIVOT")


def parse_model_reference(stream: TokenStream) -> tuple[str, VersionSelector]:
    """Parse `MINING MODEL name [version]`."""
    stream.expect_keys("MINING", "MODEL")
    return stream.read_name(EXPECTED_MODEL_NAME), parse_version(stream)


def parse_using_clause(stream: TokenStream) -> UsingClause:
    """Parse `USING algorithm [(name = value, ...)]`."""
    stream.expect_keys("USING")
    algorithm = stream.read_name("an algorithm")
    return UsingClause(algorithm, parse_parameters(stream) if stream.matches_keys("(") else {})


def parse_parameters(stream: TokenStream) -> dict[str, Any]:
    """Parse `(name = value, ...)`, and return the values by lowercase name."""
    parameters: dict[str, Any] = {}
    if not (argument_stream := stream.enter_group()).is_at_end:
        for parameter_name, parameter_value in argument_stream.read_comma_separated(_parse_parameter):
            if parameter_name.lower() in parameters:
                raise SqltreeError(f"The parameter {parameter_name} is given twice. Give it once.")
            parameters[parameter_name.lower()] = parameter_value
    return parameters


def _parse_parameter(stream: TokenStream) -> tuple[str, Any]:
    name = stream.read_name("a parameter")
    stream.expect_keys("=")
    # Analysis Services lists this parameter's default with no value.
    is_empty = name.upper() == "FORCE_REGRESSOR" and (stream.is_at_end or stream.next_key == ",")
    return name, None if is_empty else parse_value(stream)


def parse_value(stream: TokenStream) -> Any:
    """Parse a literal, a name (returned as a string), a list in round or square brackets, or `{key: value}`."""
    token = stream.peek_token()
    if token and token.type is TokenType.BRACKETED_NAME and "," in token.text:
        stream.index += 1
        list_group = retokenize_as_list(token, stream.statement.dialect)
        return parse_value(TokenStream(stream.statement, [list_group]))
    if stream.next_key in ("(", "["):
        element_stream = stream.enter_group(stream.next_key)
        return [] if element_stream.is_at_end else list(element_stream.read_comma_separated(parse_value))
    if stream.matches_keys("{"):
        return parse_mapping(stream, parse_value)
    if stream.next_key in ("TRUE", "FALSE"):
        return stream.read_keyword(("TRUE", "FALSE")) == "TRUE"
    if stream.accept_keys("NULL"):
        return None
    if stream.matches_keys("-") or stream.matches_type(TokenType.NUMBER):
        return stream.read_number("a number", -1e308, 1e308)
    return parse_string_or_name(stream, "a value")


def parse_mapping[T](stream: TokenStream, parse_item: Callable[[TokenStream], T]) -> dict[str, T]:
    """Parse `{key: item, ...}`, and return the items by the text of their keys."""

    def parse_pair(pair_stream: TokenStream) -> tuple[str, T]:
        key = format_value(parse_value(pair_stream))
        pair_stream.expect_keys(":")
        return key, parse_item(pair_stream)

    return dict(stream.enter_group("{").read_comma_separated(parse_pair))


def parse_string_or_name(stream: TokenStream, expected_description: str) -> str:
    """Parse a string literal or a name, and return it unquoted.

    If neither comes next, raise a syntax error that describes the required input as `expected_description`.
    """
    if stream.matches_type(TokenType.STRING):
        return stream.read_string(expected_description)
    return stream.read_name(expected_description)


def parse_with_clause(stream: TokenStream) -> ModelWithClause:
    """Parse `[WITH DRILLTHROUGH] [{, | WITH} FILTER (condition)]`."""
    allows_drillthrough = stream.accept_keys("WITH", "DRILLTHROUGH")
    if not (stream.accept_keys(",") or stream.accept_keys("WITH")):
        return ModelWithClause(allows_drillthrough)
    if not stream.accept_keys("FILTER"):
        raise stream.make_syntax_error("FILTER" if allows_drillthrough else "DRILLTHROUGH or FILTER")
    return ModelWithClause(allows_drillthrough, stream.read_group())


def matches_version(stream: TokenStream) -> bool:
    """Return whether `stream` continues with a version, as opposed to an alias called `version`."""
    return stream.next_key in ("@", "VERSION") and (
        stream.matches_type(TokenType.NUMBER, lookahead=1) or stream.peek_key(1).lower() in VERSION_ALIASES
    )


def parse_version(stream: TokenStream) -> VersionSelector:
    """Parse an optional `{@ | VERSION} {number | LATEST | PREVIOUS}`. Return None if the clause is absent."""
    if not (stream.accept_keys("@") or stream.accept_keys("VERSION")):
        return None
    if (alias := stream.next_key.lower()) in VERSION_ALIASES:
        stream.index += 1
        return alias
    return stream.read_integer("a version number, LATEST or PREVIOUS", 1, 2**31 - 1)


def parse_source(stream: TokenStream) -> SourceClause:
    """Parse a source of rows: a table, a table function, a file path, a parenthesized query, OPENQUERY or SHAPE.

    Any clauses after the source are left in `stream`.
    """
    start_index = stream.index
    if stream.matches_keys("OPENROWSET", "("):
        raise stream.make_unsupported_error("OPENROWSET", "Give a table, a query or OPENQUERY.")
    if stream.matches_keys("SHAPE", "{"):
        shape = _parse_shape(stream)
        return SourceClause("shape", stream.get_tokens_since(start_index), shape=shape)
    if stream.accept_keys("OPENQUERY"):
        argument_stream = stream.enter_group()
        argument_stream.read_token("a data source", *NAME_TOKEN_TYPES, TokenType.STRING)
        argument_stream.expect_keys(",")
        query = argument_stream.read_string("a query")
        argument_stream.expect_end("')'")
        return SourceClause("openquery", stream.get_tokens_since(start_index), query)
    if stream.matches_keys("("):
        return SourceClause("parenthesized", [stream.read_group()])
    if stream.matches_type(TokenType.STRING):
        path = stream.read_string("a file")
        return SourceClause("file", stream.get_tokens_since(start_index), path)
    stream.read_name("a table, a (query) or OPENQUERY")
    while stream.accept_keys("."):
        stream.read_name("a table")
    if stream.matches_keys("("):
        stream.read_group()
        return SourceClause("function", stream.get_tokens_since(start_index))
    return SourceClause("table", stream.get_tokens_since(start_index))


def _parse_shape(stream: TokenStream) -> ShapeClause:
    """Parse `SHAPE {source} APPEND child [[,] child ...]`."""
    stream.expect_keys("SHAPE")
    parent = _parse_braced_source(stream)
    stream.expect_keys("APPEND")
    children = [_parse_shape_child(stream)]
    while _matches_shape_child(stream, 0) or (stream.next_key == "," and _matches_shape_child(stream, 1)):
        stream.accept_keys(",")
        children.append(_parse_shape_child(stream))
    return ShapeClause(parent, tuple(children))


def _matches_shape_child(stream: TokenStream, lookahead: int) -> bool:
    token = stream.peek_token(lookahead)
    return token is not None and get_keys([token, *token.children[:1]]) == ["(", "{"]


def _parse_shape_child(stream: TokenStream) -> ShapeChild:
    """Parse `({source} RELATE parent_column TO child_column, ...) AS name`."""

    def parse_relation(relation_stream: TokenStream) -> tuple[str, str]:
        parent_name = parse_string_or_name(relation_stream, "a column of the parent")
        relation_stream.expect_keys("TO")
        return parent_name, parse_string_or_name(relation_stream, "a column of the child")

    child_stream = stream.enter_group()
    source = _parse_braced_source(child_stream)
    child_stream.expect_keys("RELATE")
    relations = child_stream.read_comma_separated(parse_relation)
    stream.expect_keys("AS")
    return ShapeChild(source, relations, stream.read_name("the name of the nested table"))


def _parse_braced_source(stream: TokenStream) -> SourceClause:
    source_stream = stream.enter_group("{")
    if source_stream.matches_keys("SHAPE", "{"):
        raise source_stream.make_unsupported_error(
            "A SHAPE inside a SHAPE", "Give each nested table after one APPEND."
        )
    source = parse_final_source(source_stream)
    source_stream.expect_end("'}'")
    return source


def parse_final_source(stream: TokenStream) -> SourceClause:
    """Parse a source of rows (a table, a file or a query) at the end of a statement, where a query needs no
    parentheses.
    """
    if stream.next_key in QUERY_START_KEYWORDS or (stream.matches_keys("(") and stream.peek_token(1)):
        return SourceClause("query", stream.read_remaining())
    return parse_source(stream)


def check_flat_source(source: SourceClause) -> SourceClause:
    """Return `source`, on which a model without declared columns trains. Raise SqltreeError if it is a SHAPE."""
    if source.shape:
        raise SqltreeError(
            "SHAPE is not supported for a model without declared columns. Declare a TABLE column."
        )
    return source
