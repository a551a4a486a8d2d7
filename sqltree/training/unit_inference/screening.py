"""Recognize a large source of independent rows by reading a few of its columns, where a sample would read all."""

from collections.abc import Sequence

from sqltree.engines.base import Engine
from sqltree.model.schema import DataType
from sqltree.sources.source import Column
from sqltree.training.unit_inference.keys import MAX_ROWS_PER_KEY
from sqltree.training.unit_inference.sample import MAX_HASHED_FLOATS, MIN_SAMPLED_GROUPS, UsableRows

_PREFIX_ROWS = 100_000
_MAX_SMALL_SOURCE_ROWS = 500_000
_MAX_ROWS_PER_KEY_IF_LARGE = 300  # a column with more is not worth a scan of every column
_MAX_DISTINCT_COUNT_ERROR_RATIO = 1.4  # between an approximate distinct count and the exact one


def has_distinct_measurements(engine: Engine, rows: UsableRows, features: Sequence[Column]) -> bool:
    """Return whether the first float `features` are distinct in 98% of sampled rows, which rules out duplicated or
    aggregated rows.
    """
    dialect = rows.dialect
    float_columns = [
        dialect.quote_identifier(column.name) for column in features if column.data_type is DataType.FLOAT
    ]
    if not float_columns:
        return False
    for tested_columns in dict.fromkeys([tuple(float_columns[:1]), tuple(float_columns[:MAX_HASHED_FLOATS])]):
        has_fraction_sql = " OR ".join(
            f"{column_sql} <> floor({column_sql})" for column_sql in tested_columns
        )
        [(row_count, distinct_count)] = engine.fetch_all(
            f"SELECT count(*), count(DISTINCT CASE WHEN {has_fraction_sql} THEN {dialect.hash_values(*tested_columns)} END) "
            f"FROM {rows.source.sql} AS source_rows "
            f"WHERE {dialect.build_sample_predicate(rows.sample_fraction, *tested_columns)}"
        )
        if distinct_count >= max(0.98 * row_count, MIN_SAMPLED_GROUPS):
            return True
    return False


def may_have_key(engine: Engine, rows: UsableRows, candidates: Sequence[Column]) -> bool:
    """Return whether any text or integer column of `candidates` has a mean row count per value that suits an entity
    key.

    Integer ranges and the first `_PREFIX_ROWS` rows eliminate low-cardinality columns before the full scan.
    """
    dialect, source_sql = rows.dialect, rows.source.sql
    is_large = rows.row_count > _MAX_SMALL_SOURCE_ROWS
    max_rows_per_key = _MAX_ROWS_PER_KEY_IF_LARGE if is_large else MAX_ROWS_PER_KEY

    def estimate_rows_per_value(columns: Sequence[Column], relation_sql: str) -> dict[Column, float]:
        if not columns:
            return {}
        quoted_names = (dialect.quote_identifier(column.name) for column in columns)
        aggregates = ", ".join(
            f"count({name}), {dialect.approx_count_distinct(name)}" for name in quoted_names
        )
        [non_null_and_distinct_counts] = engine.fetch_all(
            f"SELECT {aggregates} FROM {relation_sql} AS source_rows"
        )
        return {
            column: non_null_and_distinct_counts[2 * column_index]
            / max(non_null_and_distinct_counts[2 * column_index + 1], 1)
            for column_index, column in enumerate(columns)
        }

    columns = [column for column in candidates if column.data_type is DataType.TEXT]
    if integer_columns := [column for column in candidates if column.data_type is DataType.INTEGER]:
        quoted_names = (dialect.quote_identifier(column.name) for column in integer_columns)
        range_aggregates = ", ".join(f"min({name}), max({name})" for name in quoted_names)
        [min_max_values] = engine.fetch_all(f"SELECT {range_aggregates} FROM {source_sql} AS source_rows")
        columns += [
            column
            for column, minimum, maximum in zip(
                integer_columns, min_max_values[::2], min_max_values[1::2], strict=True
            )
            if minimum is not None and (maximum - minimum + 1) * max_rows_per_key >= rows.row_count
        ]
    max_estimated_rows_per_value = _MAX_DISTINCT_COUNT_ERROR_RATIO * max_rows_per_key
    if is_large:  # a value has no fewer rows in the source than in any part of it
        rows_per_value_estimates = estimate_rows_per_value(
            columns, f"(SELECT * FROM {source_sql} AS source_rows LIMIT {_PREFIX_ROWS})"
        )
        columns = [
            column for column in columns if rows_per_value_estimates[column] <= max_estimated_rows_per_value
        ]
    rows_per_value_estimates = estimate_rows_per_value(columns, source_sql)
    return any(
        _MAX_DISTINCT_COUNT_ERROR_RATIO < rows_per_value <= max_estimated_rows_per_value
        for rows_per_value in rows_per_value_estimates.values()
    )
