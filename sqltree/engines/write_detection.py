"""Telling a query from a statement that writes, by its tokens."""

from collections.abc import Sequence

from sqlglot import Token, TokenType

_WRITE_KEYWORDS = {TokenType.INSERT, TokenType.UPDATE, TokenType.DELETE, TokenType.MERGE}
_WORDS_BEFORE_TABLE = {"WITH", "RECURSIVE", ",", "FROM", "TABLE"}
_TYPES_BEFORE_NAME = {TokenType.ALIAS, TokenType.DOT}


def contains_write(tokens: Sequence[Token]) -> bool:
    """Return whether the statement `tokens`, which begins like a query, writes rows or locks them for an update.

    INSERT, UPDATE, DELETE and MERGE are also valid names. They count only where a statement can begin.
    """
    # For each open parenthesis, and first for the whole statement: whether a statement can still begin in it.
    expects_statement = [True]
    token_types = [token.token_type for token in tokens]
    for index, token_type in enumerate(token_types):
        previous_type = token_types[index - 1] if index else None
        previous_word = tokens[index - 1].text.upper() if index else ""
        if token_type is TokenType.L_PAREN:
            expects_statement.append(previous_word in ("AS", "MATERIALIZED"))
        elif token_type is TokenType.R_PAREN and len(expects_statement) > 1:
            expects_statement.pop()
        elif token_type in (TokenType.SELECT, TokenType.VALUES, TokenType.ORDER_BY):
            expects_statement[-1] = False
        elif previous_type in _TYPES_BEFORE_NAME:
            continue
        elif (
            token_type is TokenType.INTO
            or (token_type is TokenType.UPDATE and previous_word in ("FOR", "KEY"))
            or (
                token_type in _WRITE_KEYWORDS
                and expects_statement[-1]
                and previous_word not in _WORDS_BEFORE_TABLE
            )
        ):
            return True
    return False
