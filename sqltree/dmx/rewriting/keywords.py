"""The SQL keywords that end an item of a FROM clause, and the parser of such an item's alias."""

from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.rewriting.relations import resolve_identifier

# fmt: off
CLAUSE_KEYWORDS = frozenset([
    "SELECT", "WHERE", "GROUP", "HAVING", "WINDOW", "QUALIFY", "ORDER", "LIMIT", "OFFSET", "FETCH", "RETURNING",
])
_JOIN_KEYWORDS = frozenset([
    ",", "JOIN", "NATURAL", "INNER", "LEFT", "RIGHT", "FULL", "CROSS", "SEMI", "ANTI", "ASOF", "POSITIONAL",
])
# fmt: on
ON_TERMINATORS = CLAUSE_KEYWORDS | _JOIN_KEYWORDS
NON_TABLE_KEYWORDS = ON_TERMINATORS | {"ON", "USING", "TABLESAMPLE", "PIVOT", "UNPIVOT", "FROM"}
_NON_ALIAS_KEYWORDS = NON_TABLE_KEYWORDS | {"PREDICTION"}


def parse_alias(stream: TokenStream) -> str | None:
    """Parse an optional `[AS] alias`."""
    has_as_keyword = stream.accept_keys("AS")
    token = stream.peek_token()
    if token is None or not token.is_name or (token.key in _NON_ALIAS_KEYWORDS and not has_as_keyword):
        return None
    stream.index += 1
    return resolve_identifier(token, stream.statement.dialect)
