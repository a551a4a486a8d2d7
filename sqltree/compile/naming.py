"""Names for generated columns that do not collide with existing columns. SQL names are case-insensitive."""

from collections.abc import Iterable

from sqltree.sql.dialects import Dialect

INTERNAL_PREFIX = "sqltree_"
_SUFFIX_BYTES = 4  # reserved for the suffix that deduplicate_name appends


def deduplicate_name(name: str, used_names: set[str]) -> str:
    """Return the first of `name`, `name_1`, `name_2`, ... that is not in `used_names`, and add it to that set.

    `used_names` holds lowercase names.
    """
    unique_name, numeric_suffix = name, 0
    while unique_name.lower() in used_names:
        numeric_suffix += 1
        unique_name = f"{name}_{numeric_suffix}"
    used_names.add(unique_name.lower())
    return unique_name


def find_unused_prefix(names: Iterable[str], prefix: str = INTERNAL_PREFIX) -> str:
    """Return `prefix`, extended with underscores until none of `names` starts with it."""
    lowercase_names = [name.lower() for name in names]
    while any(name.startswith(prefix) for name in lowercase_names):
        prefix += "_"
    return prefix


def assign_output_names(
    existing_names: Iterable[str], outputs: Iterable[tuple[str, str]], dialect: Dialect
) -> dict[str, str]:
    """Map a unique, quoted column name to the SQL of each `(name, sql)` pair in `outputs`.

    A name that is in `existing_names`, or that an earlier output has, gets a numeric suffix.
    """
    used_names = {name.lower() for name in existing_names}
    max_name_bytes = dialect.max_identifier_bytes - _SUFFIX_BYTES
    sql_by_quoted_name = {}
    for name, sql in outputs:
        if len(name.encode()) > max_name_bytes:  # the server's own truncation could make two names equal
            name = name.encode()[:max_name_bytes].decode(errors="ignore")
        sql_by_quoted_name[dialect.quote_identifier(deduplicate_name(name, used_names))] = sql
    return sql_by_quoted_name
