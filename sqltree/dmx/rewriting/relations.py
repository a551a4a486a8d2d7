"""Name resolution for the ordinary tables and common table expressions in a mining query."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqltree.dmx.parsing.tokenizer import Token, TokenType, get_output_sql
from sqltree.engines.base import Engine
from sqltree.errors import EngineError
from sqltree.sql.dialects import EngineDialect


@dataclass(frozen=True)
class Cte:
    """A common table expression. `tokens` span `name AS (query)`."""

    name: str
    tokens: Sequence[Token]
    is_recursive: bool


def prepend_ctes(ctes: Sequence[Cte], query: str) -> str:
    """Return `query` with the definitions of `ctes`, so that it can run apart from its statement."""
    for cte in reversed(ctes):
        keyword = "WITH RECURSIVE" if cte.is_recursive else "WITH"
        query = f"{keyword} {get_output_sql(cte.tokens)}\nSELECT * FROM ({query}) AS inner_query"
    return query


def is_relation(engine: Engine, *name_parts: str) -> bool:
    """Return whether the qualified name `name_parts` refers to a readable table or view."""
    relation = engine.find_relation(name_parts)
    if relation is None:
        return False
    resolved_parts, _ = relation
    return find_column_names(engine, engine.dialect.quote_qualified_name(resolved_parts)) is not None


def find_column_names(engine: Engine, relation_sql: str) -> list[str] | None:
    """Return the column names of an unaliased table or subquery, or None if the database rejects it."""
    try:
        return [name for name, _ in engine.describe_query(f"SELECT * FROM {relation_sql} AS described")]
    except EngineError:
        return None


def resolve_identifier(token: Token, dialect: EngineDialect) -> str:
    """Return the name in `token` without quotes, in lower case if it is unquoted and the database lower-cases such
    names.
    """
    return (
        token.value.lower() if token.type is TokenType.WORD and dialect.folds_unquoted_names else token.value
    )


def resolve_table_name(engine: Engine, name_tokens: Sequence[Token]) -> list[str]:
    """Return the unquoted parts of a qualified table name.

    On a database that lower-cases unquoted names, a [bracketed] name is looked up as written and then in lower case.
    """
    name_parts = [resolve_identifier(token, engine.dialect) for token in name_tokens]
    has_brackets = any(token.type is TokenType.BRACKETED_NAME for token in name_tokens)
    if (
        has_brackets
        and engine.dialect.folds_unquoted_names
        and (relation := engine.find_relation(name_parts))
    ):
        name_parts, _ = relation
    return name_parts
