"""SQL fragments for the statistic columns and bit fields of rows, shared by the training queries."""

from collections.abc import Sequence

import numpy as np

from sqltree.sql.dialects import EngineDialect, InlineColumns
from sqltree.training.preprocessing.bit_packing import BitField

UNIT_WEIGHT = "1"  # the statistic of an unweighted row, which is counted instead of being stored
PACKED_STATISTICS = (
    "packed_stats"  # a BIGINT column with all of a row's statistics, which the objective unpacks
)


def name_stat_columns(stat_expressions: Sequence[str]) -> tuple[str, ...]:
    """Return the column name `stat_<i>` for each of `stat_expressions`, except that `UNIT_WEIGHT`, which is not stored,
    and `PACKED_STATISTICS` are unchanged.
    """
    return tuple(
        expression if expression in (UNIT_WEIGHT, PACKED_STATISTICS) else f"stat_{stat_index}"
        for stat_index, expression in enumerate(stat_expressions)
    )


def compile_stat_items(stat_expressions: Sequence[str]) -> str:
    """Return select items, each preceded by a comma, that give the statistics the names of `name_stat_columns`."""
    return "".join(
        f", {expression} AS {column_name}"
        for expression, column_name in zip(stat_expressions, name_stat_columns(stat_expressions), strict=True)
        if expression != UNIT_WEIGHT
    )


def compile_stat_sums(stat_expressions: Sequence[str]) -> str:
    """Return a select list that sums the statistics as `sum_0`, `sum_1`, and so on."""
    special_sums = {UNIT_WEIGHT: "count(*)", PACKED_STATISTICS: f"CAST(sum({PACKED_STATISTICS}) AS BIGINT)"}
    return ", ".join(
        f"{special_sums.get(expression, f'sum({expression})')} AS sum_{stat_index}"
        for stat_index, expression in enumerate(stat_expressions)
    )


def compile_field_selector(dialect: EngineDialect, fields: Sequence[BitField]) -> tuple[InlineColumns, str]:
    """Return the columns of a constant table with one row per bit field, and SQL that extracts the joined field's
    value.

    The table has a shift, and a mask for every bit-packed BIGINT column, which is 0 except for the field's own
    column. That is faster than a CASE.
    """
    packed_column_indices = sorted({bit_field.word_index for bit_field in fields if bit_field.bit_count}) or [
        0
    ]
    field_column_indices, bit_offsets, field_bitmasks = (
        np.array([(bit_field.word_index, bit_field.shift, bit_field.mask) for bit_field in fields], np.int64)
        .reshape(-1, 3)
        .T
    )
    columns = {"shift": (dialect.shift_amount_type, bit_offsets)}
    for mask_index, word_index in enumerate(packed_column_indices):
        columns[f"mask_{mask_index}"] = (
            "BIGINT",
            np.where(field_column_indices == word_index, field_bitmasks << bit_offsets, 0),
        )
    masked_columns_sql = " | ".join(
        f"(word_{word_index} & mask_{mask_index})"
        for mask_index, word_index in enumerate(packed_column_indices)
    )
    return columns, f"(({masked_columns_sql}) >> shift)"
