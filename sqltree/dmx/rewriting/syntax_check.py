"""Has the database parse rewritten SQL, and reports its syntax errors at positions in the user's own text."""

from collections.abc import Sequence

from sqltree.dmx.errors import EngineSyntaxError
from sqltree.dmx.parsing.tokenizer import Statement, Token, TokenType, get_output_sql, iter_tokens
from sqltree.dmx.rewriting.scope import is_operand_position
from sqltree.engines.base import Engine
from sqltree.errors import EngineError


def check_output_syntax(
    engine: Engine, statement: Statement, tokens: Sequence[Token], sql_prefix: str
) -> bool:
    """Have the database parse `sql_prefix` followed by the rewritten SQL of `tokens`, and return whether that is a query.

    If it does not parse, raise `EngineSyntaxError` with the line and column in the original `statement`.
    """
    sql = sql_prefix + get_output_sql(tokens)
    try:
        return engine.is_query(sql)
    except EngineError as error:
        if syntax_error := engine.find_syntax_error(sql):
            error_offset, database_message = syntax_error
            message = _format_syntax_error(
                statement, tokens, error_offset - len(sql_prefix), database_message
            )
            raise EngineSyntaxError(message, sql) from error
        raise


def _format_syntax_error(
    statement: Statement, tokens: Sequence[Token], error_offset: int, database_message: str
) -> str:
    """Return a syntax error message with the line and column in the user's script.

    `database_message` is the database's message, and `error_offset` is its character offset in the rewritten SQL of `tokens`.
    """
    preceding_tokens: list[Token] = []
    error_token, output_end_offset = None, -len(tokens[0].leading_text)
    for token in iter_tokens(tokens):
        output_end_offset += len(token.leading_text + token.output)
        if token.output and output_end_offset > error_offset and "end of input" not in database_message:
            error_token = token
            break
        preceding_tokens.append(token)
    if error_token and error_token.type is TokenType.UNCLOSED:
        return str(statement.make_syntax_error("this quote or comment to close", error_token))
    if not database_message.startswith("syntax error"):  # the database has a more specific explanation
        return f"Syntax error at {statement.format_position(error_token)}: {database_message}"
    return str(statement.make_syntax_error(_describe_expected_input(preceding_tokens), error_token))


def _describe_expected_input(preceding_tokens: Sequence[Token]) -> str:
    """Return a description, such as "an expression", of what could validly follow `preceding_tokens`."""
    if not preceding_tokens:
        return "a statement"
    last_token_text = preceding_tokens[-1].key
    if len(preceding_tokens) == 1 and last_token_text in ("CREATE", "ALTER", "DROP", "INSERT", "DELETE"):
        return f"a keyword that can follow {last_token_text}"
    if last_token_text in ("FROM", "JOIN"):
        return "a table or a (query)"
    if last_token_text == "(" or (
        last_token_text not in (")", "]", "}", "*") and is_operand_position(preceding_tokens)
    ):
        return "an expression"
    return "an operator, a comma, a closing bracket or the next clause"
