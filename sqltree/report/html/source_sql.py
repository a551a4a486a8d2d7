"""The FROM item of a node's SQL: the training source, where showing it reveals nothing private."""

import re
from pathlib import PurePath

from sqltree.sources.files.options import is_file_name
from sqltree.sources.source import split_qualified_name
from sqltree.sql.dialects import DEFAULT_DIALECT_NAME, Dialect

PLACEHOLDER_TABLE = "<your_table>"
_MAX_QUERY_LENGTH = 500
_QUERY_PATTERN = re.compile(r"[\s(]*(select|from|with)\s", re.IGNORECASE)
# A report is shared, and a string, a comment or a list of values can hold rows or a credential.
_PRIVATE_TEXT_PATTERN = re.compile(r"['$;\[]|--|/\*|://|\bvalues\b", re.IGNORECASE)


def build_source_sql(source_text: str | None, dialect: Dialect) -> str:
    """Return a FROM item for the table name, file path or query `source_text`, or else a placeholder.

    An absolute path loses its directories. A query that may hold private text gives the placeholder.
    """
    if not source_text or _PRIVATE_TEXT_PATTERN.search(source_text):
        return PLACEHOLDER_TABLE
    if _QUERY_PATTERN.match(source_text):
        has_quoted_string = '"' in source_text and not dialect.quote_identifier("").startswith('"')
        is_shown = len(source_text) <= _MAX_QUERY_LENGTH and not has_quoted_string
        return f"({source_text}) AS training_rows" if is_shown else PLACEHOLDER_TABLE
    if is_file_name(source_text):
        path = PurePath(source_text)
        path_sql = dialect.quote_string(path.name if path.is_absolute() else source_text)
        return path_sql if dialect.name == DEFAULT_DIALECT_NAME else PLACEHOLDER_TABLE
    name_parts = split_qualified_name(source_text)
    # As typed, a plain name is resolved with the database's own rules for letter case.
    is_plain_name = all(part.isidentifier() for part in name_parts)
    return source_text if is_plain_name else dialect.quote_qualified_name(name_parts)
