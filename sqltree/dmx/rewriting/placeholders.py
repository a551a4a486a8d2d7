"""Placeholders, which with a cache keep a model's large SQL from being compiled or parsed more than once."""

import re
from itertools import count
from secrets import token_hex

from sqltree.catalog.lru_cache import LRUCache


class Placeholders:
    """Substitutes a constant of the same SQL type for each model expression of one statement, and restores it later.

    The database takes as long to parse and bind a large tree as to score a million rows. So a statement is validated
    with placeholders, and the real expressions are substituted only for execution.
    """

    def __init__(self, sql_cache: LRUCache) -> None:
        self.sql_cache = sql_cache  # compiled expressions and scoring plans, shared between statements
        self._prefix_numbers = count()
        self._placeholder_tag = token_hex(8)
        self._deferred_sql: list[str] = []

    def make_column_prefix(self) -> str:
        """Return a prefix for internal column names that differs from all others of this statement."""
        return f"sqltree_{next(self._prefix_numbers)}_"

    def defer_sql(self, sql: str, constant_sql: str) -> str:
        """Store `sql` and return a placeholder for it: `constant_sql` between two marker comments.

        `expand_sql` later replaces the placeholder with `sql`.
        """
        marker_comment = f"/*{self._placeholder_tag} {len(self._deferred_sql)}*/"
        self._deferred_sql.append(sql)
        return f"{marker_comment}{constant_sql}{marker_comment}"

    def expand_sql(self, sql: str) -> str:
        """Return `sql` with each placeholder replaced by the SQL that it stands for."""
        placeholder_pattern = rf"(?s)(/\*{self._placeholder_tag} (\d+)\*/).*?\1"
        # Placeholders nest, as in PredictProbability(y, Predict(y)).
        return re.sub(
            placeholder_pattern, lambda match: self.expand_sql(self._deferred_sql[int(match[2])]), sql
        )
