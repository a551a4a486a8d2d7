"""Estimate how many rows of one entity carry the information of one independent row."""

from sqltree.engines.base import Engine
from sqltree.sources.source import Column
from sqltree.sources.weights import build_weight_sql
from sqltree.training.unit_inference.sample import UsableRows

_MAX_RANKED_ROWS = 200_000
_MIN_SAMPLED_KEYS = 20


def compute_key_design_effect(engine: Engine, rows: UsableRows, key: Column, has_frequencies: bool) -> float:
    """Return Kish's design effect `1 + (m - 1) * r` for rows clustered by `key`: how many rows carry the information
    of one independent row. It is 1 without a target.

    `m` is the mean number of rows that share a random row's `key` value, or their weight if `has_frequencies`. `r` is
    the intraclass correlation of the target's ranks. A large source is sampled by key.
    """
    if rows.target is None:
        return 1.0
    dialect, key_sql = rows.dialect, rows.compile_value(key)
    row_weight_sql = build_weight_sql(rows.weight, dialect) if rows.weight and has_frequencies else "1"
    rank_sql = dialect.cast(f"rank() OVER (ORDER BY {rows.compile_value(rows.target)} ASC)", "DOUBLE")

    def fetch_sums(*predicates: str) -> list[float]:
        [sums] = engine.fetch_all(
            f"""SELECT count(entity), sum(CASE WHEN entity IS NULL THEN size ELSE size * size END), sum(size),
  sum(row_count), sum(rank_sum), sum(square_sum), sum(row_count - 1) FILTER (WHERE entity IS NOT NULL),
  sum(square_sum - rank_sum * rank_sum / row_count) FILTER (WHERE entity IS NOT NULL)
FROM (
  SELECT entity, count(*) AS row_count, {dialect.cast("sum(row_size)", "DOUBLE")} AS size,
    sum(target_rank) AS rank_sum, sum(target_rank * target_rank) AS square_sum
  FROM (SELECT {key_sql} AS entity, {row_weight_sql} AS row_size, {rank_sql} AS target_rank
    {rows.build_from_clause(*predicates)}) AS ranked
  GROUP BY entity) AS entities"""
        )
        return [float(fetched_sum or 0) for fetched_sum in sums]

    sums = [0.0]
    if rows.row_count > _MAX_RANKED_ROWS:
        is_sampled = dialect.build_sample_predicate(_MAX_RANKED_ROWS / rows.row_count, key_sql)
        sums = fetch_sums(is_sampled, f"{key_sql} IS NOT NULL")
    if sums[0] < _MIN_SAMPLED_KEYS:
        sums = fetch_sums()
    (
        _,
        squared_size_sum,
        total_size,
        row_count,
        rank_sum,
        square_sum,
        within_entity_dof,
        within_entity_square_sum,
    ) = sums
    if not total_size:
        return 1.0
    rank_variance = (square_sum - rank_sum**2 / row_count) / max(row_count - 1, 1)
    intraclass_correlation = (
        1 - within_entity_square_sum / within_entity_dof / rank_variance
        if within_entity_dof and rank_variance > 0
        else 1.0
    )
    return max(1 + (squared_size_sum / total_size - 1) * min(max(intraclass_correlation, 0.0), 1.0), 1.0)
