"""Sequential access to tokens for a recursive-descent parser."""

from collections.abc import Callable, Collection, Sequence

from sqltree.dmx.errors import ScriptSyntaxError
from sqltree.dmx.parsing.tokenizer import NAME_TOKEN_TYPES, Statement, Token, TokenType, get_keys
from sqltree.errors import SqltreeError

_MAX_EXACT_INTEGER = 2**53  # a double represents every integer up to this one
_MAX_INTEGER_DIGITS = 39  # a longer literal is read as a float


class TokenStream:
    """A read position in a list of tokens, with the methods that a recursive-descent parser needs.

    The `read_*` and `expect_*` methods consume tokens or raise a syntax error. Their `expected_description` parameter
    describes the required input for that error, as in "a column name".
    """

    def __init__(
        self, statement: Statement, tokens: Sequence[Token], closing_bracket: Token | None = None
    ) -> None:
        """Start reading at the first of `tokens`, which are part of `statement`.

        If `tokens` are the contents of a bracket pair, a syntax error at their end is reported at `closing_bracket`.
        """
        self.statement = statement
        self.tokens = tokens
        self.index = 0
        self._closing_bracket = closing_bracket

    @property
    def next_key(self) -> str:
        """The next token's upper-case text if it is an unquoted word or a symbol, or else an empty string."""
        return self.peek_key()

    @property
    def is_at_end(self) -> bool:
        return self.index >= len(self.tokens)

    def peek_token(self, lookahead: int = 0) -> Token | None:
        """Return the token `lookahead` positions after the next one, or None beyond the end."""
        token_index = self.index + lookahead
        return self.tokens[token_index] if token_index < len(self.tokens) else None

    def peek_key(self, lookahead: int = 0) -> str:
        """Return the upper-case text of the token `lookahead` positions after the next one, without consuming it.

        The result is an empty string for a literal or a quoted name, and beyond the end of the stream.
        """
        token = self.peek_token(lookahead)
        return token.key if token else ""

    def get_tokens_since(self, start_index: int) -> list[Token]:
        """Return the tokens from `start_index` up to, but not including, the next unread token."""
        return list(self.tokens[start_index : self.index])

    def matches_keys(self, *keys: str) -> bool:
        """Return whether the next tokens are this sequence of keywords or symbols."""
        return tuple(get_keys(self.tokens[self.index : self.index + len(keys)])) == keys

    def matches_type(self, *token_types: TokenType, lookahead: int = 0) -> bool:
        """Return whether the token `lookahead` positions after the next one has one of `token_types`."""
        token = self.peek_token(lookahead)
        return token is not None and token.type in token_types

    def matches_name(self) -> bool:
        """Return whether the next token is a word, a quoted name or a bracketed name."""
        return self.matches_type(*NAME_TOKEN_TYPES)

    def accept_keys(self, *keys: str) -> bool:
        """Consume this sequence of keywords or symbols if it comes next, and return whether it did."""
        if not self.matches_keys(*keys):
            return False
        self.index += len(keys)
        return True

    def expect_keys(self, *keys: str) -> None:
        """Consume `keys`, a sequence of keywords or symbols, or raise a syntax error at the first that is missing."""
        for key in keys:
            if not self.accept_keys(key):
                raise self.make_syntax_error(key if key.isalpha() else repr(key))

    def expect_end(self, expected_description: str = "the end of the statement") -> None:
        """Raise a syntax error if any token is left. The message says that `expected_description` was expected there."""
        if not self.is_at_end:
            raise self.make_syntax_error(expected_description)

    def read_keyword(self, allowed_keywords: Collection[str], expected_description: str = "") -> str:
        """Consume and return the next keyword, or raise a syntax error if it is not in `allowed_keywords`.
        `expected_description`, such as "a type", is used in the message.
        """
        keyword = self.next_key
        if keyword not in allowed_keywords:
            *leading_choices, last_choice = allowed_keywords
            alternatives_text = f"{', '.join(leading_choices)} or {last_choice}"
            raise self.make_syntax_error(
                f"{expected_description} ({alternatives_text})" if expected_description else alternatives_text
            )
        self.index += 1
        return keyword

    def read_token(self, expected_description: str, *token_types: TokenType) -> Token:
        """Consume and return the next token if it has one of `token_types`, or raise a syntax error saying that
        `expected_description` was expected.
        """
        if not self.matches_type(*token_types):
            raise self.make_syntax_error(expected_description)
        self.index += 1
        return self.tokens[self.index - 1]

    def read_name(self, expected_description: str) -> str:
        """Consume a non-empty name and return it without quotes or brackets, or raise a syntax error saying that
        `expected_description` was expected.
        """
        token = self.peek_token()
        if token and (not token.value or "\0" in token.value):
            raise self.make_syntax_error(expected_description)
        return self.read_token(expected_description, *NAME_TOKEN_TYPES).value

    def read_string(self, expected: str) -> str:
        """Consume a string literal and return its value, or raise a syntax error saying that `expected` was expected."""
        return self.read_token(f"{expected} in single quotes", TokenType.STRING).value

    def read_number(self, expected: str, minimum: float, maximum: float, integer_only: bool = False) -> float:
        """Consume and return a number from `minimum` to `maximum`, as an int if it is written as one.

        Any other input, or a fraction if `integer_only` is set, raises a syntax error that cites `expected`.
        """
        start_index = self.index
        sign = -1 if self.accept_keys("-") else 1
        number_text = self.read_token(expected, TokenType.NUMBER).text.replace("_", "")
        number = sign * (
            int(number_text)
            if number_text.isdigit() and len(number_text) <= _MAX_INTEGER_DIGITS
            else float(number_text)
        )
        if not minimum <= number <= maximum or (integer_only and number % 1):
            self.index = start_index
            raise self.make_syntax_error(expected)
        return number

    def read_integer(
        self, expected_description: str, minimum: int = 0, maximum: int = _MAX_EXACT_INTEGER
    ) -> int:
        """Consume and return an integer from `minimum` to `maximum`, or raise a syntax error saying that
        `expected_description` was expected.
        """
        return int(self.read_number(expected_description, minimum, maximum, integer_only=True))

    def read_group(self, opening_bracket: str = "(") -> Token:
        """Consume and return the token that holds a bracket pair and its contents.

        Raise a syntax error if `opening_bracket` does not come next or is never closed.
        """
        if not self.matches_keys(opening_bracket):
            raise self.make_syntax_error(repr(opening_bracket))
        group_token = self.read_token(repr(opening_bracket), TokenType.GROUP)
        if group_token.closing_bracket is None:
            position_text = self.statement.format_position(group_token)
            raise self.statement.make_syntax_error(
                f"the {opening_bracket!r} at {position_text} to close", None
            )
        return group_token

    def enter_group(self, opening_bracket: str = "(") -> TokenStream:
        """Consume a bracket pair that starts with `opening_bracket`, and return a new stream of the tokens inside it."""
        group_token = self.read_group(opening_bracket)
        return TokenStream(self.statement, group_token.children, group_token.closing_bracket)

    def read_comma_separated[T](self, parse_item: Callable[[TokenStream], T]) -> tuple[T, ...]:
        """Consume the rest of the stream as one or more comma-separated items, and return them."""
        items = [parse_item(self)]
        while self.accept_keys(","):
            items.append(parse_item(self))
        self.expect_end("',' or a closing bracket")
        return tuple(items)

    def read_remaining(self) -> list[Token]:
        """Consume and return all the tokens that are left."""
        start_index, self.index = self.index, len(self.tokens)
        return self.get_tokens_since(start_index)

    def make_syntax_error(self, expected: str) -> ScriptSyntaxError:
        """Return an error saying that `expected` was required at the next token."""
        return self.statement.make_syntax_error(expected, self.peek_token() or self._closing_bracket)

    def make_unsupported_error(self, feature_description: str, remedy_text: str) -> SqltreeError:
        """Return an error saying that the DMX `feature_description` at the next token is not supported, followed by the advice
        `remedy_text`.
        """
        position_text = self.statement.format_position(self.peek_token())
        return SqltreeError(f"{feature_description} is not supported (at {position_text}). {remedy_text}")
