"""Removing passwords, keys and tokens from the source description that the catalog stores with a model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlglot import Token, TokenType
from sqlglot.errors import SqlglotError

from sqltree.sources.files.options import is_file_name
from sqltree.sql.dialects import EngineDialect

_REDACTION_PLACEHOLDER = "..."

_SECRET_KEYWORDS = (
    r"passw|pwd|secret|token|credential|(?:access|account|api|encryption|footer|private)_?key|authorization"
)
# In a URL, the user information, the query string and the fragment can all contain a credential.
_SECRET_TEXT_PATTERN = re.compile(
    rf"://.*[@?#]|\?[\w.-]+=|jdbc:|(?:{_SECRET_KEYWORDS})\w*[\"'\s]*[=:]|bearer\s", re.IGNORECASE | re.DOTALL
)
_SECRET_NAME_PATTERN = re.compile(_SECRET_KEYWORDS, re.IGNORECASE)
_LOOKBEHIND_TOKEN_COUNT = 3  # from a column's name to its value, as in `password = E'x'`
# Scalar functions that connect to another system or take a key.
_SENSITIVE_FUNCTION_PATTERN = re.compile(
    r"dblink|crypt|hmac|http|remote|odbc|^(?:postgres|mysql|mssql)_", re.IGNORECASE
)
_SERIES_FUNCTIONS = {"RANGE", "GENERATE_SERIES"}  # built-in table functions whose arguments are bounds
_FUNCTIONS_WITH_FROM = {"EXTRACT", "OVERLAY", "SUBSTRING", "TRIM"}

_TABLE_KEYWORDS = {"JOIN", "APPLY", "LATERAL", "TABLE", "PIVOT", "UNPIVOT", "DESCRIBE", "SUMMARIZE"}
_KEYWORDS_AFTER_FROM_CLAUSE = {
    *("SELECT", "WITH", "VALUES", "WHERE", "GROUP BY", "HAVING", "WINDOW", "QUALIFY", "ORDER BY", "LIMIT")
}


def redact_credentials(source_text: str, dialect: EngineDialect) -> str:
    """Return `source_text` (a table name, path or query) without SQL comments and possible credentials.

    A literal that may be a credential becomes '...'. A URL loses its user information, query string and fragment.
    """
    return _rewrite_source(source_text, dialect, redact=True)


def strip_comments(source_text: str, dialect: EngineDialect) -> str:
    """Return the table name, path or query `source_text` without SQL comments."""
    return _rewrite_source(source_text, dialect, redact=False)


def contains_credential(source_text: str, dialect: EngineDialect) -> bool:
    """Return whether the table name, path or query `source_text` may contain a password, key or token outside
    comments.
    """
    return redact_credentials(source_text, dialect) != strip_comments(source_text, dialect)


def is_redacted(source_text: str) -> bool:
    """Return whether `redact_credentials` may have removed anything to give `source_text`."""
    return _REDACTION_PLACEHOLDER in source_text or "://" in source_text


def _rewrite_source(source_text: str, dialect: EngineDialect, redact: bool) -> str:
    """Return `source_text` (a table name, path or query) without SQL comments, and also without possible credentials
    if `redact`.
    """
    if re.match(r"\s*[\w+.-]+:(//|\S*\?)", source_text):
        return re.sub(r"(?s)(?<=://).*@|[?#].*", "", source_text) if redact else source_text
    if is_file_name(source_text) and not re.search(r"['\"$]", source_text):
        return source_text
    try:
        tokens = dialect.tokenize_sql(source_text)
    except SqlglotError:  # a path with an unmatched quote
        return _REDACTION_PLACEHOLDER if redact and _SECRET_TEXT_PATTERN.search(source_text) else source_text
    token_texts = [source_text[token.start : token.end + 1] for token in tokens]
    if redact:
        for token_index in list(_iter_secret_indices(tokens, token_texts)):
            token_texts[token_index] = f"'{_REDACTION_PLACEHOLDER}'"
    output_fragments, previous_token_end = [], 0
    for token, token_text in zip(tokens, token_texts, strict=True):
        separator = source_text[previous_token_end : token.start]  # anything but white space is a comment
        output_fragments += [" " if separator.strip() else separator, token_text]
        previous_token_end = token.end + 1
    return "".join(output_fragments).strip()


@dataclass
class _Scope:
    """The state of the scan inside one pair of parentheses, or outside all of them."""

    function_name: str = ""  # the word before the opening parenthesis
    is_from_clause: bool = True
    is_sensitive_call: bool = False  # inside the arguments of a table function or a sensitive scalar function
    is_named_argument: bool = False  # inside the value of `name := value`


def _iter_secret_indices(tokens: Sequence[Token], token_texts: Sequence[str]) -> Iterator[int]:
    """Yield the indices of the `tokens` that may be credentials. `token_texts` has each token as it was written.

    Those are every literal argument of a table function except a file path, the strings in any named argument or after
    a name such as `password`, and any quoted text that resembles a connection string.
    """
    words = [" ".join(text.upper().split()) for text in token_texts]
    scopes, last_secret_index = [_Scope()], None
    for index, (token, word) in enumerate(zip(tokens, words, strict=True)):
        scope, previous_word = scopes[-1], words[index - 1] if index else ""
        if word == "(":
            scopes.append(_open_scope(scope, words, index))
        elif word == ")" and len(scopes) > 1:
            scopes.pop()
        elif word in (":=", "=>"):
            scope.is_named_argument = True
        elif word == "," and len(scopes) > 1:
            scope.is_named_argument = scopes[-2].is_named_argument
        elif word == "FROM":
            is_operator = words[max(index - 2, 0) : index] in (["IS", "DISTINCT"], ["NOT", "DISTINCT"])
            scope.is_from_clause |= not is_operator and scope.function_name not in _FUNCTIONS_WITH_FROM
        elif word in _KEYWORDS_AFTER_FROM_CLAUSE and previous_word not in (".", "AS"):
            scope.is_from_clause &= words[index + 1 : index + 2] == ["ORDINALITY"]
        elif token.token_type is TokenType.NUMBER:
            if scope.is_sensitive_call:
                yield index
        elif word[-1:] in "'\"$`":  # a string or a quoted identifier
            if token.token_type is TokenType.IDENTIFIER:
                # DuckDB reads an unqualified quoted identifier in a table function's arguments as a string.
                is_secret = scope.is_sensitive_call and "." not in words[index - 1 : index + 2]
            elif scope.is_sensitive_call:
                is_secret = scope.is_named_argument or not _is_file_argument(token, scope)
            else:
                is_secret = (
                    scope.is_named_argument
                    or (previous_word == "||" and last_secret_index == index - 2)
                    or any(
                        map(
                            _SECRET_NAME_PATTERN.search,
                            words[max(index - _LOOKBEHIND_TOKEN_COUNT, 0) : index],
                        )
                    )
                )
            if is_secret or _SECRET_TEXT_PATTERN.search(token.text):
                last_secret_index = index
                yield index


def _open_scope(outer_scope: _Scope, words: Sequence[str], index: int) -> _Scope:
    """Return the scope that the parenthesis `words[index]` opens inside `outer_scope`."""
    function_name, name_index = words[index - 1] if index else "", index - 1
    while name_index > 1 and words[name_index - 1] == ".":
        name_index -= 2
    opens_table = _is_table_position(outer_scope, words, index)
    is_table_function = (
        not opens_table
        and function_name not in _SERIES_FUNCTIONS | _KEYWORDS_AFTER_FROM_CLAUSE
        and _is_table_position(outer_scope, words, name_index)
    )
    is_sensitive_call = is_table_function or bool(_SENSITIVE_FUNCTION_PATTERN.search(function_name))
    return _Scope(
        function_name,
        is_from_clause=opens_table,
        is_sensitive_call=outer_scope.is_sensitive_call or is_sensitive_call,
        is_named_argument=outer_scope.is_named_argument,
    )


def _is_table_position(scope: _Scope, words: Sequence[str], index: int) -> bool:
    """Return whether a table, subquery or table function can start at `words[index]`, which is inside `scope`."""
    if index <= 0:
        return True
    previous_word = words[index - 1]
    if previous_word in ("FROM", ",", "(", ":"):
        return scope.is_from_clause
    return previous_word in _TABLE_KEYWORDS or previous_word == "{"  # a brace opens a source of SHAPE


def _is_file_argument(token: Token, scope: _Scope) -> bool:
    """Return whether the string `token` is the path of a data file that is passed directly to a `read_*` function."""
    return scope.function_name.startswith("READ_") and is_file_name(token.text)
