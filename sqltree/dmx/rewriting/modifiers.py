"""The DMX keywords that may follow SELECT: FLATTENED and `TOP n`."""

from dataclasses import dataclass, field

from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import Statement, Token, TokenType, iter_tokens


@dataclass
class SelectModifiers:
    """The modifiers of one SELECT, and their `tokens`."""

    is_flattened: bool = False
    top_row_count: int | None = None
    tokens: list[Token] = field(default_factory=list)


def remove_modifiers(statement: Statement, tokens: list[Token]) -> SelectModifiers:
    """Remove the DMX keywords FLATTENED and `TOP n` after SELECT from the SQL of `tokens`, in place, and return
    what they specify.
    """
    stream, modifiers = TokenStream(statement, tokens), SelectModifiers()
    if not stream.accept_keys("SELECT"):
        return modifiers
    # Before a comma or FROM, `flattened` is a column name.
    if stream.peek_key(1) not in (",", "FROM") and stream.accept_keys("FLATTENED"):
        modifiers.is_flattened = True
        modifiers.tokens += stream.get_tokens_since(1)
    stream.accept_keys("DISTINCT")
    top_keyword_index = stream.index
    # In `top (5) FROM` and `top (5), x`, it is a function.
    has_bracketed_count = stream.peek_key(1) == "(" and stream.peek_key(2) not in (",", "FROM", "AS")
    if (stream.matches_type(TokenType.NUMBER, lookahead=1) or has_bracketed_count) and stream.accept_keys(
        "TOP"
    ):
        count_stream = stream.enter_group() if has_bracketed_count else stream
        modifiers.top_row_count = count_stream.read_integer("an integer number of rows")
        if has_bracketed_count:
            count_stream.expect_end("')'")
        if stream.matches_keys("PERCENT") or stream.matches_keys("WITH", "TIES"):
            raise stream.make_unsupported_error("TOP with PERCENT or WITH TIES", "Give a number of rows.")
        modifiers.tokens += stream.get_tokens_since(top_keyword_index)
    for token in iter_tokens(modifiers.tokens):
        token.output = ""
    return modifiers
