"""The SQL of the population stability index (PSI), over as many buckets as a period's size supports."""

from collections.abc import Iterable, Sequence

import numpy as np

from sqltree.learn.reference_histograms import BUCKET_COUNT
from sqltree.scoring.scored_rows import ScoredRows

SHIFTED_PSI = 0.25  # by convention
UNMERGED_POSITION = -1.0

_EMPTY_BUCKET_SHARE = "1e-4"  # replaces a share of 0, which would make the PSI infinite
_MIN_EXPECTED_ROWS = 3  # a bucket in which fewer are expected is often empty by chance
_MAX_CHANCE_PSI = 0.03  # chance alone gives a mean PSI of (buckets - 1) / sample size
_MIN_FREEMAN_TUKEY_STATISTIC = 20  # chance exceeds this about once in 5,000 times over four buckets


def compute_positions(weights: Sequence[float]) -> list[float]:
    """Return the middle of each bucket's range in the cumulative distribution of `weights`, from 0 to below 1."""
    cumulative_weights = np.cumsum(weights)
    positions = (cumulative_weights - np.array(weights) / 2) / (cumulative_weights[-1] or 1)
    return list(np.minimum(positions, 1 - 1e-9).tolist())


def build_sample_size_sql(rows: ScoredRows, weight_sql: str, square_sql: str, reference_size: float) -> str:
    """Return SQL for 1 / (1 / n + 1 / `reference_size`), the sample size of a comparison between two samples.

    n is the effective size of rows whose weights sum to `weight_sql`, and their squares to `square_sql`.
    """
    inverse_size_sql = (
        f"1 / {weight_sql}" if rows.has_frequency_weights else f"{square_sql} / {weight_sql} / {weight_sql}"
    )
    return f"1 / ({inverse_size_sql} + {rows.engine.dialect.format_double(1 / reference_size)})"


def build_psi_term_sql() -> str:
    """Return SQL for a bucket's term of the PSI, over the columns `share`, `reference_share` and `sample_size`."""
    share_sql, reference_sql = (
        f"COALESCE(NULLIF({name}, 0), {_EMPTY_BUCKET_SHARE})" for name in ("share", "reference_share")
    )
    return (
        f"CASE WHEN share = 0 AND reference_share * sample_size < {_MIN_EXPECTED_ROWS} THEN 0 "
        f"ELSE ({share_sql} - {reference_sql}) * LN({share_sql} / {reference_sql}) END"
    )


def build_psi_query(share_relations: Iterable[str]) -> str:
    """Return a query for the `psi` of each `period` and `variable`, and `is_shifted`: whether it is high beyond chance.

    Each of `share_relations` has a row for every period, variable and `bucket`, with its `share`, its `reference_share`
    and the period's `sample_size`. If the variable's `bucket_count` is too high for that size, adjacent buckets are
    merged into bands of about equal reference share by their `bucket_position`, unless that is `UNMERGED_POSITION`.
    """
    columns = "period, variable, bucket, bucket_position, bucket_count, share, reference_share, sample_size"
    shares_sql = "\nUNION ALL ".join(f"SELECT {columns} FROM {relation}" for relation in share_relations)
    return f"""SELECT period, variable, psi, psi > {SHIFTED_PSI}
  AND statistic > {_MIN_FREEMAN_TUKEY_STATISTIC} AS is_shifted FROM (
  SELECT period, variable, SUM({build_psi_term_sql()}) AS psi,
    4 * SUM(sample_size * POWER(SQRT(share) - SQRT(reference_share), 2)) AS statistic FROM (
    SELECT period, variable, SUM(share) AS share, SUM(reference_share) AS reference_share,
      MIN(sample_size) AS sample_size FROM (
      SELECT *, CASE WHEN bucket_position < 0 OR bucket_count <= max_band_count THEN -1 - bucket
        ELSE FLOOR(bucket_position * LEAST(max_band_count, {BUCKET_COUNT})) END AS band FROM (
        SELECT *, GREATEST(FLOOR(1.000001 + {_MAX_CHANCE_PSI} * sample_size), 2) AS max_band_count FROM ({shares_sql}) AS shares
      ) AS sized) AS banded GROUP BY period, variable, band) AS bands GROUP BY period, variable) AS indices"""
