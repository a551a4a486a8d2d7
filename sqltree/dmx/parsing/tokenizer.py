"""Splits a script into statements of nested tokens, and edits the SQL that the tokens produce.

Mining statements embed SQL that only the database has to understand. Replacing the output of single tokens,
instead of regenerating SQL from a parse tree, leaves all other text exactly as it was typed and keeps the
source positions for error messages.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache

from sqltree.dmx.errors import ScriptSyntaxError
from sqltree.errors import SqltreeError
from sqltree.sql.dialects import EngineDialect

MAX_TOKENS_PER_STATEMENT = 250_000
MAX_BRACKET_NESTING_DEPTH = 150

# fmt: off
KEYWORDS_BEFORE_OPERAND = frozenset([
    "SELECT", "DISTINCT", "ALL", "WHERE", "HAVING", "QUALIFY", "BY", "ON", "AND", "OR", "NOT", "IN", "LIKE",
    "ILIKE", "BETWEEN", "CASE", "WHEN", "THEN", "ELSE", "FLATTENED", "GLOB", "TO",
])
# fmt: on
_KEYWORDS_BEFORE_NAME = KEYWORDS_BEFORE_OPERAND | {"FROM", "JOIN", "AS", "INTO", "MODEL", "STRUCTURE"}

_WHITESPACE_AND_LINE_COMMENTS = re.compile(r"(?:\s+|--[^\n\r]*)*")
_DMX_COMMENT = re.compile(r"//[^\n\r]*")
# Inside a mining statement, // is a comment only at the start of a line, and not before a number.
_DMX_COMMENT_LINE = re.compile(r"//(?![ \t]*[0-9])([^\n\r]*)")
_GO_LINE = re.compile(r"GO(?=[ \t]*(?:--[^\n]*)?\r?(?:\n|\Z))(?!\s*(?:[,.)]|FROM\b))", re.IGNORECASE)
_BLOCK_COMMENT_DELIMITER = re.compile(r"/\*|\*/")
# [name], unless the content starts like a list of strings, numbers, lists or structs.
_BRACKETED_NAME_PATTERN = re.compile(r"\[(?!\s*(?:['\[\]{]|[-+]?[0-9.]+\s*[],:]))(?:[^]\n]|]])++]")
_BACKSLASH_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}


class TokenType(Enum):
    """The lexical category of a token."""

    WORD = auto()  # a keyword or an unquoted name
    QUOTED_NAME = auto()  # "a name"
    BRACKETED_NAME = auto()  # [a name]
    STRING = auto()
    NUMBER = auto()
    SYMBOL = auto()
    GROUP = auto()  # an opening bracket, ( [ or {, which holds the enclosed tokens as its children
    UNCLOSED = auto()  # a quote or block comment that is never closed, up to the end of the script


NAME_TOKEN_TYPES = (TokenType.WORD, TokenType.QUOTED_NAME, TokenType.BRACKETED_NAME)


@dataclass(eq=False, slots=True)
class Token:
    """One lexical unit of a statement, with its source text and the SQL to send in its place."""

    type: TokenType
    text: str  # as typed
    start: int  # offset in the script
    leading_text: str  # the whitespace and comments before the token
    output: str  # what the database receives; equal to `text` until the token is rewritten
    children: list[Token] = field(default_factory=list)  # of a GROUP
    closing_bracket: Token | None = None  # of a GROUP; None if the group is never closed
    has_backslash_escapes: bool = False  # of a STRING

    @property
    def key(self) -> str:
        """The text to compare with keywords and symbols: in upper case, and empty for literals and quoted names."""
        return self.text.upper() if self.type in (TokenType.WORD, TokenType.SYMBOL, TokenType.GROUP) else ""

    @property
    def is_name(self) -> bool:
        return self.type in NAME_TOKEN_TYPES

    @property
    def value(self) -> str:
        """The text with its quotes removed and its escape sequences decoded."""
        text = self.text
        if self.type not in (TokenType.QUOTED_NAME, TokenType.BRACKETED_NAME, TokenType.STRING):
            return text
        if text[0] == "$":
            dollar_tag_length = text.index("$", 1) + 1
            return text[dollar_tag_length:-dollar_tag_length]
        quote_character = text[-1]
        unquoted_text = text[2:-1] if text[0].isalpha() else text[1:-1]  # E'...' and R'...' have a prefix
        if self.has_backslash_escapes:
            return _decode_escapes(unquoted_text, quote_character)
        return unquoted_text.replace(quote_character * 2, quote_character)


def _decode_escapes(literal_text: str, quote_character: str) -> str:
    """Decode the backslash escapes and the doubled `quote_character` characters in the content of a string literal."""

    def decode_match(match: re.Match[str]) -> str:
        code_point, character = match.groups()
        if code_point:
            return chr(int(code_point, 16))
        return _BACKSLASH_ESCAPES.get(character, character or quote_character)

    return re.sub(rf"(?s)\\(?:u([0-9a-fA-F]{{4}})|(.))|{quote_character * 2}", decode_match, literal_text)


@dataclass(frozen=True)
class Statement:
    """The top-level tokens of one statement, and its position in the script."""

    script: str
    dialect: EngineDialect
    tokens: list[Token]
    end: int  # offset just after the last token
    next_start: int  # offset at which the next statement may begin
    is_terminated: bool  # whether a semicolon or GO ends it

    def format_position(self, token: Token | None) -> str:
        """Return "line L, column C" for `token`, or for the end of the statement if it is None."""
        return _format_offset(self.script, token.start if token else self.end)

    def make_syntax_error(self, expected: str, found: Token | None) -> ScriptSyntaxError:
        """Return an error saying that `expected` was required at `found` (None: the end of the statement)."""
        found_text = repr(found.text[:40]) if found else "the end of the statement"
        return ScriptSyntaxError(
            f"Syntax error at {self.format_position(found)}: expected {expected}, but found {found_text}."
        )


def _format_offset(script: str, script_offset: int) -> str:
    line_number = script.count("\n", 0, script_offset) + 1
    column_number = script_offset - script.rfind("\n", 0, script_offset)
    return f"line {line_number}, column {column_number}"


def tokenize_statement(
    script: str, dialect: EngineDialect, script_offset: int = 0, allow_bracketed_names: bool = True
) -> Statement:
    """Return the statement of `script` that starts at `script_offset` and ends at the next semicolon or GO.

    With `allow_bracketed_names`, it is read as a mining statement: `[text]` is a quoted name where it could be one, and
    a line can be a `//` comment. Only the limits on token count and nesting depth are checked.
    """
    top_level_tokens: list[Token] = []
    open_bracket_tokens: list[Token] = []
    token, previous_token_end, token_count = None, script_offset, 0
    while comment_match := _DMX_COMMENT.match(
        script, _skip_whitespace_and_comments(script, previous_token_end)
    ):
        previous_token_end = comment_match.end()
    terminator_length = 0
    while True:
        token_start, leading_text = _read_leading_text(script, previous_token_end, allow_bracketed_names)
        if token_start == len(script):
            break
        if script[token_start] == ";" or (
            not open_bracket_tokens and _is_go(script, token_start, token, leading_text)
        ):
            terminator_length = 1 if script[token_start] == ";" else len("GO")
            break
        may_be_bracketed_name = allow_bracketed_names and not _is_subscript_position(token, token_start)
        token = _read_token(script, dialect, token_start, leading_text, may_be_bracketed_name)
        previous_token_end = token_start + len(token.text)
        token_count += 1
        if token_count > MAX_TOKENS_PER_STATEMENT:
            raise SqltreeError(
                f"The statement at {_format_offset(script, top_level_tokens[0].start)} has more than "
                f"{MAX_TOKENS_PER_STATEMENT:,} tokens. Split it up, or load its values from a file."
            )
        if open_bracket_tokens and token.text == _CLOSING_BRACKETS[open_bracket_tokens[-1].text]:
            open_bracket_tokens.pop().closing_bracket = token
            continue
        (open_bracket_tokens[-1].children if open_bracket_tokens else top_level_tokens).append(token)
        if token.type is TokenType.GROUP:
            open_bracket_tokens.append(token)
            if len(open_bracket_tokens) > MAX_BRACKET_NESTING_DEPTH:
                raise SqltreeError(
                    f"The brackets at {_format_offset(script, token_start)} are nested more than "
                    f"{MAX_BRACKET_NESTING_DEPTH} deep. Split the statement up."
                )
    return Statement(
        script,
        dialect,
        top_level_tokens,
        previous_token_end,
        token_start + terminator_length,
        is_terminated=terminator_length > 0,
    )


def _read_leading_text(script: str, start_offset: int, allow_dmx_comments: bool) -> tuple[int, str]:
    """Return the offset of the first token from `start_offset`, and the text before it with `//` comments as `--`."""
    leading_text = ""
    while True:
        token_start = _skip_whitespace_and_comments(script, start_offset)
        leading_text += script[start_offset:token_start]
        starts_line = leading_text.rstrip(" \t").endswith("\n")
        comment_match = allow_dmx_comments and starts_line and _DMX_COMMENT_LINE.match(script, token_start)
        if not comment_match:
            return token_start, leading_text
        leading_text += f"--{comment_match[1]}"
        start_offset = comment_match.end()


def _is_go(script: str, offset: int, previous_token: Token | None, leading_text: str) -> bool:
    """Return whether the script has the batch separator GO at `offset`, alone on its line and not as a name."""
    if previous_token is not None:
        is_operator = (
            previous_token.type is TokenType.SYMBOL and previous_token.text not in _CLOSING_BRACKETS.values()
        )
        if "\n" not in leading_text or is_operator or previous_token.key in _KEYWORDS_BEFORE_NAME:
            return False
    return _GO_LINE.match(script, offset) is not None


@cache
def _compile_token_pattern(dialect: EngineDialect) -> re.Pattern[str]:
    """Return a pattern that matches any one token. Its outer groups are named after `TokenType` members."""
    return re.compile(
        rf"""(?P<STRING>{dialect.string_pattern})
          | (?P<QUOTED_NAME>{dialect.quoted_identifier_pattern})
          | (?P<UNCLOSED>{dialect.unclosed_quote_pattern})
          | (?P<NUMBER>(?:[0-9][0-9_]*(?:\.(?![A-DF-Za-df-z]))?[0-9_]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
          | (?P<WORD>[A-Za-z_\x80-\U0010ffff][\w$\x80-\U0010ffff]*)
          | (?P<GROUP>[(\[{{])
          | (?P<SYMBOL>::|:=|=>|<=|>=|!=|<>|.)""",
        re.VERBOSE | re.DOTALL,
    )


def _read_token(
    script: str, dialect: EngineDialect, start_offset: int, leading_text: str, may_be_bracketed_name: bool
) -> Token:
    if may_be_bracketed_name and (name_match := _BRACKETED_NAME_PATTERN.match(script, start_offset)):
        return Token(TokenType.BRACKETED_NAME, name_match[0], start_offset, leading_text, name_match[0])
    token_match = _compile_token_pattern(dialect).match(script, start_offset)
    assert token_match and token_match.lastgroup  # SYMBOL matches any character
    token = Token(
        TokenType[token_match.lastgroup], token_match[0], start_offset, leading_text, token_match[0]
    )
    token.has_backslash_escapes = token.type is TokenType.STRING and bool(token_match["escaped"])
    return token


def _skip_whitespace_and_comments(script: str, script_offset: int) -> int:
    """Return the character index in `script` of the first token at or after `script_offset`. An unclosed block
    comment counts as a token.
    """
    while whitespace_match := _WHITESPACE_AND_LINE_COMMENTS.match(script, script_offset):
        script_offset = whitespace_match.end()
        comment_end = (
            _find_block_comment_end(script, script_offset) if script.startswith("/*", script_offset) else None
        )
        if comment_end is None:
            break
        script_offset = comment_end
    return script_offset


def _find_block_comment_end(script: str, comment_start: int) -> int | None:
    """Return the offset after the block comment at `comment_start`, or None if it is unclosed. Block comments nest."""
    nesting_depth = 0
    for delimiter_match in _BLOCK_COMMENT_DELIMITER.finditer(script, comment_start):
        nesting_depth += 1 if delimiter_match[0] == "/*" else -1
        if nesting_depth == 0:
            return delimiter_match.end()
    return None


def _is_subscript_position(previous_token: Token | None, bracket_offset: int) -> bool:
    """Return whether a `[` at the character index `bracket_offset` directly follows an operand that ends with
    `previous_token`, as in `tags[i]`.
    """
    if previous_token is None or previous_token.start + len(previous_token.text) < bracket_offset:
        return False
    if previous_token.type in (TokenType.SYMBOL, TokenType.GROUP):
        return previous_token.text in _CLOSING_BRACKETS.values()
    return previous_token.key not in _KEYWORDS_BEFORE_NAME


def is_script_complete(script: str, dialect: EngineDialect) -> bool:
    """Return whether every statement of `script` is terminated by a semicolon."""
    statement_start = 0
    while True:
        # Mining statements and ordinary SQL read square brackets differently, so either reading may apply.
        tokenizations = [
            tokenize_statement(script, dialect, statement_start, allow_bracketed_names)
            for allow_bracketed_names in (True, False)
        ]
        terminated_statements = [statement for statement in tokenizations if statement.is_terminated]
        if not terminated_statements:
            return not tokenizations[0].tokens
        statement_start = terminated_statements[0].next_start


def retokenize_as_list(bracketed_name: Token, dialect: EngineDialect) -> Token:
    """Tokenize `bracketed_name`, such as `[a, b]`, again as a list literal, and return the token that holds the list."""
    list_token = tokenize_statement(bracketed_name.text, dialect, allow_bracketed_names=False).tokens[0]
    for token in iter_tokens([list_token]):
        token.start += bracketed_name.start
    return list_token


def iter_tokens(tokens: Sequence[Token]) -> Iterator[Token]:
    """Yield `tokens` and all nested tokens, closing brackets included, in source order."""
    pending_tokens = list(reversed(tokens))
    while pending_tokens:
        token = pending_tokens.pop()
        yield token
        if token.closing_bracket:
            pending_tokens.append(token.closing_bracket)
        pending_tokens.extend(reversed(token.children))


def get_keys(tokens: Sequence[Token]) -> list[str]:
    """Return the upper-case text of each of `tokens`, with an empty string for a literal or a quoted name.

    Tokens nested in brackets are not included.
    """
    return [token.key for token in tokens]


def split_tokens(tokens: Sequence[Token], *separators: str) -> list[list[Token]]:
    """Split `tokens` at each keyword or symbol in `separators`, like `str.split`, but never inside brackets."""
    token_lists: list[list[Token]] = [[]]
    for token in tokens:
        if token.key in separators:
            token_lists.append([])
        else:
            token_lists[-1].append(token)
    return token_lists


def get_source_text(tokens: Sequence[Token]) -> str:
    """Return `tokens` as the user typed them."""
    text = "".join(token.leading_text + token.text for token in iter_tokens(tokens))
    return text.removeprefix(tokens[0].leading_text) if tokens else ""


def get_output_sql(tokens: Sequence[Token]) -> str:
    """Return the SQL to send to the database for `tokens`: their joined `output` text, which includes any rewrites."""
    sql = "".join(token.leading_text + token.output for token in iter_tokens(tokens))
    return sql.removeprefix(tokens[0].leading_text) if tokens else ""


def replace_output(tokens: Sequence[Token], sql: str) -> None:
    """Make `sql` the text that is sent to the database instead of `tokens` and the tokens nested in them. The tokens
    are modified in place.
    """
    for token in iter_tokens(tokens):
        token.output = ""
    tokens[0].output = sql


def wrap_output(tokens: Sequence[Token], prefix: str = "", suffix: str = "") -> None:
    """Rewrite `tokens` in place, so that their output SQL starts with `prefix` and ends with `suffix`."""
    tokens[0].output = prefix + tokens[0].output
    (tokens[-1].closing_bracket or tokens[-1]).output += suffix
