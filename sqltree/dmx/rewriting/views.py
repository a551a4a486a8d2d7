"""Views over queries that have mining syntax."""

from collections.abc import Sequence

from sqltree.dmx.parsing.tokenizer import Token, get_keys
from sqltree.errors import SqltreeError

_VIEW_MODIFIERS = frozenset(["OR", "REPLACE", "GLOBAL", "TEMP", "TEMPORARY", "MATERIALIZED"])


def find_view_query(tokens: list[Token]) -> list[Token]:
    """Return the tokens of the query in the statement `tokens` if it is a CREATE VIEW, and otherwise none."""
    keys = get_keys(tokens)
    if [key for key in keys if key not in _VIEW_MODIFIERS][:2] != ["CREATE", "VIEW"] or "AS" not in keys:
        return []
    # WITH [NO] DATA or WITH [LOCAL] CHECK OPTION can follow the query.
    has_suffix = keys[-1] in ("DATA", "OPTION") and "WITH" in keys[-4:]
    query_end = keys.index("WITH", max(len(keys) - 4, 0)) if has_suffix else len(keys)
    return tokens[keys.index("AS") + 1 : query_end]


def check_view_functions(constant_functions: Sequence[str]) -> None:
    """Raise SqltreeError if a view's query has `constant_functions`, table functions whose rows are computed once."""
    if constant_functions:
        raise SqltreeError(
            f"A view over {constant_functions[0]} would keep today's rows when its source or model changes. "
            "Store them in a table."
        )
