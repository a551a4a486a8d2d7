"""Give encoded rows the hashes from which forests and gradient boosting draw a sample for each tree."""

from dataclasses import replace

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.objectives import Objective
from sqltree.sql.dialects import EngineDialect
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.preprocessing.staging import compile_weight_sum
from sqltree.training.queries.folds import compile_known_target_filter
from sqltree.training.queries.row_hashing import (
    compile_observation_key,
    compile_row_rank,
    compile_target_key,
    has_sample_weights,
)

_MIN_EXPANDED_ROW_COUNT = 50_000  # a table with fewer distinct rows may still expand to this many units


def create_sampling_table(
    temp_tables: TempTableScope, table: EncodedTable, objective: Objective, total_weight: float, seed: int
) -> EncodedTable:
    """Return a copy of `table` prepared for row sampling, with a random `row_hash`, a `weight` and `is_validation`.

    Duplicates and the rows of one key share a `unit_hash`, and are drawn together. A row with a sample weight is
    drawn whole. Any other weight is drawn as that many rows.
    """
    dialect, rows_sql = temp_tables.engine.dialect, table.relation_sql
    if table.has_validation:
        rows_sql = f"(SELECT * FROM {rows_sql} AS encoded{compile_known_target_filter(objective)})"
    known_target_rows = replace(table, relation_sql=rows_sql)
    if table.has_unit_hash:
        query = _build_clustered_query(dialect, known_target_rows, seed)
    elif has_sample_weights(table):
        query = _build_weighted_row_query(dialect, known_target_rows, seed)
    else:
        return _expand_weights(temp_tables, known_target_rows, total_weight, seed)
    sampling_table, row_count = temp_tables.create_table("sampling_units", query)
    return replace(table, relation_sql=sampling_table, row_count=row_count, is_weighted=True)


def get_sampling_hash_column(sampling_rows: EncodedTable) -> str:
    """Return the name of the hash column by which rows are sampled: `unit_hash` if rows are grouped, else `row_hash`."""
    return "unit_hash" if sampling_rows.has_unit_hash else "row_hash"


def _list_row_columns(table: EncodedTable) -> str:
    """Return the comma-separated names of the bit-packed feature columns, `target` and any `date_value`."""
    columns = f"{table.word_columns}, {table.target_columns}"
    return f"{columns}, date_value" if table.has_date else columns


def _compile_validation_flag(table: EncodedTable) -> str:
    return "is_validation" if table.has_validation else "false"


def _build_merging_query(dialect: EngineDialect, table: EncodedTable, columns: str, key_item: str) -> str:
    """Return a query that groups `table` by `columns`, adding `is_validation`, `total_weight` and the SELECT item
    `key_item`.
    """
    group_columns = f"{columns}, is_validation" if table.has_validation else columns
    return (
        f"SELECT {columns}, {_compile_validation_flag(table)} AS is_validation, {key_item}, "
        f"{compile_weight_sum(dialect, table.is_weighted)} AS total_weight "
        f"FROM {table.relation_sql} AS encoded GROUP BY {group_columns}"
    )


def _build_clustered_query(dialect: EngineDialect, table: EncodedTable, seed: int) -> str:
    """Return a query that merges identical rows with equal `unit_hash`, adds a `row_hash`, and rehashes `unit_hash`
    with `seed`.
    """
    columns, row_rank = (
        _list_row_columns(table),
        compile_row_rank(table, "unit_hash", f"{table.word_columns}, {table.target_columns}"),
    )
    merged_query = _build_merging_query(dialect, table, f"unit_hash, {columns}", f"{row_rank} AS row_rank")
    row_hash = dialect.hash_values_twice(
        "merged.unit_hash", "CASE WHEN is_validation THEN -row_rank ELSE row_rank END", str(seed)
    )
    return (
        f"SELECT {columns}, is_validation, total_weight AS weight, {row_hash} AS row_hash, "
        f"{dialect.hash_values_twice('merged.unit_hash', str(seed))} AS unit_hash\nFROM ({merged_query}) AS merged"
    )


def _build_weighted_row_query(dialect: EngineDialect, table: EncodedTable, seed: int) -> str:
    """Return a query for every row of `table` with its undivided weight, and a `row_hash` that depends on `seed`."""
    validation_sql = _compile_validation_flag(table)
    row_hash = dialect.hash_values_twice(compile_observation_key(table), validation_sql, str(seed))
    return (
        f"SELECT {_list_row_columns(table)}, {validation_sql} AS is_validation, weight, {row_hash} AS row_hash "
        f"FROM {table.relation_sql} AS encoded"
    )


def _expand_weights(
    temp_tables: TempTableScope, table: EncodedTable, total_weight: float, seed: int
) -> EncodedTable:
    """Return a table in which identical rows are merged, and then split into rows of about weight 1 with their own
    `row_hash`.

    The weight per row is greater if `total_weight` would otherwise give too many rows.
    """
    dialect, columns = temp_tables.engine.dialect, _list_row_columns(table)
    distinct_table, distinct_count = temp_tables.create_table(
        "distinct_rows",
        _build_merging_query(dialect, table, columns, f"{compile_target_key(table)} AS target_key"),
    )
    weight_per_row = float(max(total_weight // max(distinct_count, _MIN_EXPANDED_ROW_COUNT), 1))
    copy_count_sql = (
        "CASE WHEN is_validation THEN 1 "
        f"ELSE greatest(CAST(ceil(total_weight / {dialect.format_double(weight_per_row)}) AS BIGINT), 1) END"
    )
    content_hash = dialect.hash_values(table.word_columns, "target_key", *table.unit_columns)
    row_hash = dialect.hash_values_twice(
        content_hash, "CASE WHEN is_validation THEN -1 ELSE unit_index END", str(seed)
    )
    sampling_table, row_count = temp_tables.create_table(
        "sampling_units",
        f"SELECT {columns}, is_validation, total_weight / unit_count AS weight, {row_hash} AS row_hash\n"
        f"FROM (SELECT *, {dialect.build_series('0', 'unit_count')} AS unit_index "
        f"FROM (SELECT *, {copy_count_sql} AS unit_count FROM {distinct_table}) AS distinct_rows) AS units",
    )
    temp_tables.drop_table(distinct_table)
    is_weighted = table.is_weighted or table.has_validation or weight_per_row > 1
    return replace(table, relation_sql=sampling_table, row_count=row_count, is_weighted=is_weighted)
