"""Checks exported SQL against the size limits of its database."""

import re
from collections.abc import Iterable

from sqltree.errors import SqltreeError
from sqltree.sql.dialects.base import Dialect, SizeLimit

# A string, an identifier in double quotes or brackets, or a number.
_OPERAND_PATTERN = re.compile(
    r"""'(?:[^']|'')*+'|"(?:[^"]|"")*+"|\[(?:[^]]|]])*+]|\b\d[\d.]*(?:e[+-]?\d+)?"""
)
_IN_LIST_PATTERN = re.compile(r" IN \(([^()]*)\)")
_TABLE_EXPORT_HINT = (
    "Export the model as tables and a short query: to_sql_script or to_dbt_seeds, or on the command line "
    "--source or --seeds."
)


def check_size_limits(
    query: str, expressions_sql: Iterable[str], dialect: Dialect, hint: str = _TABLE_EXPORT_HINT
) -> None:
    """Raise `SqltreeError` if `query` or one of its `expressions_sql` is too large for `dialect`.

    `hint` is the sentence of the message that says how to avoid the limit.
    """

    def check_size(size: int, unit: str, limit: SizeLimit) -> None:
        if size > limit.maximum:
            raise SqltreeError(
                f"The model's SQL has {size:,} {unit}, and the limit for {dialect.display_name} is "
                f"{limit.maximum:,} ({limit.description}). {hint} If your server accepts more, pass "
                "check_limits=False or --no-check-limits."
            )

    if dialect.query_byte_limit:
        check_size(len(query.encode()), "bytes", dialect.query_byte_limit)
    if dialect.join_limit:
        check_size(_OPERAND_PATTERN.sub("", query).count(" JOIN "), "joins", dialect.join_limit)
    if dialect.expression_operand_limit:
        operand_count = max(_count_operands(sql, dialect) for sql in expressions_sql)
        check_size(
            operand_count, "identifiers and constants in one expression", dialect.expression_operand_limit
        )


def _count_operands(sql: str, dialect: Dialect) -> int:
    """Return the number of identifiers and constants in `sql`, with its IN lists weighted as `dialect` does."""
    masked_sql = _OPERAND_PATTERN.sub("?", sql)
    list_lengths = [in_list.count("?") for in_list in _IN_LIST_PATTERN.findall(masked_sql)]
    return masked_sql.count("?") - sum(list_lengths) + sum(map(dialect.weigh_in_list, list_lengths))
