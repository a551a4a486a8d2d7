"""The sources that the catalog stores so that a model can be trained again, none of which may hold a credential."""

from sqltree.catalog.redaction import contains_credential, is_redacted, strip_comments
from sqltree.catalog.schema import ModelVersion
from sqltree.dmx.definitions import UsingClause, read_model_definition
from sqltree.dmx.parsing.tokenizer import (
    Token,
    get_keys,
    get_output_sql,
    iter_tokens,
    tokenize_statement,
    wrap_output,
)
from sqltree.errors import SqltreeError
from sqltree.learn.parameters import parse_options
from sqltree.sql.dialects import EngineDialect


def sanitize_query(dialect: EngineDialect, query: str) -> str | None:
    """Return `query` without comments, for the catalog to store, or None if it seems to contain a credential."""
    return None if contains_credential(query, dialect) else strip_comments(query, dialect)


def reject_credentials(dialect: EngineDialect, clause_description: str, sql: str) -> None:
    """Raise SqltreeError if `sql`, which is about to be stored in the catalog, seems to contain a credential.
    `clause_description` names it in the message.
    """
    if sql and contains_credential(sql, dialect):
        raise SqltreeError(
            f"{clause_description} would be kept in the catalog, and seems to hold a password, key or token. "
            "Put that in a view, and name the view."
        )


def check_parameter_sources(dialect: EngineDialect, using: UsingClause) -> None:
    """Raise SqltreeError if a source in the parameter `validation` or `related` seems to contain a credential."""
    reject_credentials(dialect, "The validation source", str(using.parameters.get("validation", "")))
    related_tables = parse_options({"related": using.parameters.get("related")}).get("related", {})
    for name, related in related_tables.items():
        reject_credentials(dialect, f"The source of the related table {name!r}", str(related.source))


def get_stored_source(dialect: EngineDialect, model_version: ModelVersion) -> str:
    """Return the table name, path or query on which `model_version`, which has no structure, was trained.

    Raise SqltreeError if the catalog does not have it in full.
    """
    if query := read_model_definition(model_version).source_query:
        return add_missing_subquery_aliases(query, dialect)
    if model_version.definition or not model_version.source or is_redacted(model_version.source):
        raise SqltreeError(
            f"Version {model_version.version} of the mining model {model_version.name!r} has no stored source: it was "
            "imported, or trained on a data frame, or its source seemed to hold a password, key or token. Give a source."
        )
    return model_version.source


def add_missing_subquery_aliases(stored_query: str, dialect: EngineDialect) -> str:
    """Return `stored_query` with an alias after each subquery that ends a `SELECT ... FROM (subquery)`.

    Existing catalogs hold sources that sqltree wrapped in this form without an alias, which PostgreSQL 15
    requires. A table name, a file path or a query that needs no alias is returned unchanged.
    """
    try:
        tokens = tokenize_statement(stored_query, dialect, allow_bracketed_names=False).tokens
    except SqltreeError:  # it contains a model's SQL and exceeds the tokenizer's limits
        return stored_query
    is_changed = False
    for select_tokens in (tokens, *(token.children for token in iter_tokens(tokens))):
        token_keys = get_keys(select_tokens)
        if (
            token_keys[:1] == ["SELECT"]
            and token_keys[-2:] == ["FROM", "("]
            and token_keys[-3] != "DISTINCT"
            and _is_subquery(select_tokens[-1])
        ):
            wrap_output(select_tokens, suffix=" AS source_rows")
            is_changed = True
    return get_output_sql(tokens) if is_changed else stored_query


def _is_subquery(group_token: Token) -> bool:
    """Return whether the parentheses `group_token` hold a query. An alias on a join would hide its tables' names."""
    token_keys = get_keys(group_token.children)
    if token_keys == ["("]:
        return _is_subquery(group_token.children[0])
    return not {"SELECT", "VALUES", "TABLE", "FROM", "UNION", "EXCEPT", "INTERSECT"}.isdisjoint(token_keys)
