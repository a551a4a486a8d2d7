"""Choosing which columns of a text file a PREDICTION JOIN passes through as they were written."""

from collections import Counter
from collections.abc import Collection
from itertools import pairwise, takewhile

from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import TokenType, iter_tokens, split_tokens
from sqltree.engines.base import Engine
from sqltree.sources.files.text_columns import replace_columns_sql
from sqltree.sources.source import Source


def build_passthrough_relation(
    engine: Engine, source: Source, stream: TokenStream, input_names: Collection[str]
) -> str:
    """Return the SQL of `source`, with a text file's column left as text if parsing would rewrite it, as 250.10.

    The models' lower-case `input_names` are always parsed, and so is any column with which the statement computes.
    `stream` has the tokens of the SELECT that reads `source`.
    """
    text_columns, tokens = source.text_columns, list(iter_tokens(stream.statement.tokens))
    has_positional_order = any(
        token.key == "BY" and (next_token.type is TokenType.NUMBER or next_token.key == "ALL")
        for token, next_token in pairwise(tokens)
    )
    if not text_columns or has_positional_order:
        return source.sql
    use_counts = Counter(token.value.lower() for token in tokens if token.is_name)
    for name, alias in _list_plain_select_items(stream):
        if alias is None or alias == name or use_counts[alias] == 1:
            use_counts[name] -= 1 + (alias == name)
    unread_names = [
        name
        for name in text_columns.inferred_types
        if name.lower() not in input_names and not use_counts[name.lower()]
    ]
    raw_names = text_columns.find_rewritten_columns(engine, unread_names)
    expressions = {name: sql for name, sql in text_columns.expressions.items() if name not in raw_names}
    return replace_columns_sql(text_columns.raw_sql, expressions)


def _list_plain_select_items(stream: TokenStream) -> list[tuple[str, str | None]]:
    """Return the lower-case name and alias of each select item of the form `[table.]name [AS alias]`."""
    plain_items: list[tuple[str, str | None]] = []
    select_tokens = list(takewhile(lambda token: token.key != "FROM", stream.tokens))
    for item_tokens in split_tokens(select_tokens, ","):
        words = [token.value.lower() if token.is_name else token.key for token in item_tokens]
        match words[1:] if words[:1] == ["select"] else words:
            case [name] | [_, ".", name]:
                plain_items.append((name, None))
            case [name, "as", alias] | [_, ".", name, "as", alias]:
                plain_items.append((name, alias))
    return plain_items
