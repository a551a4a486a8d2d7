"""The hashes that identify an encoded row in every random draw, whatever the row order and the target's unit.

A numeric target's value is never hashed, since it changes with its unit. Its rank stands for it, or, where ranking
all the rows would be slow, its position in the target's range.

Changing any hash expression changes the models that a given seed produces.
"""

from sqltree.sql.dialects import EngineDialect
from sqltree.training.preprocessing.bit_packing import EncodedTable

MIN_DISTINCT_FRACTION = 0.6  # with fewer distinct rows, identical rows may not simply share a hash

_TARGET_POSITION_COUNT = 2**20
_ROUNDING_OFFSET = 0.318309886  # keeps round numbers away from the boundaries between positions


def compile_hash_fold(dialect: EngineDialect, columns_sql: str, seed: int, fold_count: int) -> str:
    """Return SQL for a fold index below `fold_count`, from a hash of the comma-separated `columns_sql` and `seed`."""
    return f"CAST({dialect.hash_values_twice(columns_sql, str(seed))} % {fold_count} AS INTEGER)"


def compile_target_position(dialect: EngineDialect, target_range: tuple[float, float] | None) -> str:
    """Return SQL that quantizes `target` to an integer from 0 to 2^20 over `target_range`, or `target` itself if that
    is None.
    """
    if target_range is None:
        return "target"
    minimum, maximum = target_range
    range_fraction_sql = (
        f"({dialect.cast('target', 'DOUBLE')} - {dialect.format_double(minimum)}) "
        f"/ {dialect.format_double(maximum - minimum or 1.0)}"
    )
    return f"CAST(floor({range_fraction_sql} * {_TARGET_POSITION_COUNT} + {dialect.format_double(_ROUNDING_OFFSET)}) AS BIGINT)"


def format_ascending_order(columns: str) -> str:
    """Return an ORDER BY list for the comma-separated `columns` that overrides the connection's default order."""
    return ", ".join(f"{column} ASC NULLS LAST" for column in columns.split(", "))


def compile_row_rank(table: EncodedTable, partition_columns: str, order_columns: str) -> str:
    """Return SQL that numbers the rows with equal `partition_columns` by `order_columns`, and then by any date.

    Validation rows are numbered apart. Rows that tie must be interchangeable, so that row order has no effect.
    """
    validation_item = ", is_validation" if table.has_validation else ""
    date_item = ", date_value" if table.has_date else ""
    return (
        f"row_number() OVER (PARTITION BY {partition_columns}{validation_item} "
        f"ORDER BY {format_ascending_order(order_columns + date_item)})"
    )


def compile_target_key(table: EncodedTable) -> str:
    """Return SQL for a scale-independent substitute for `target`, in a query grouped by packed features and `target`.

    It is the class itself, or a numeric target's rank among the rows with equal features.
    """
    if table.target_range is None:
        return "target"
    return compile_row_rank(table, table.word_columns, table.target_columns)


def has_sample_weights(table: EncodedTable) -> bool:
    """Return whether `table` has sample weights, not frequency weights, and no rows grouped by `unit_hash`."""
    return table.is_weighted and table.keeps_rows_whole and not table.has_unit_hash


def compile_observation_key(table: EncodedTable) -> str:
    """Return comma-separated SQL that is unique per row of a weighted `table`: its packed features and a row number."""
    row_rank = compile_row_rank(table, table.word_columns, f"{table.target_columns}, weight")
    return f"{table.word_columns}, {row_rank}"
