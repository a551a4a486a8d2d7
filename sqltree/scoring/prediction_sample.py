"""A bounded, weighted sample of the pairs of prediction and target in a query."""

import numpy as np

from sqltree.engines.base import Engine
from sqltree.learn.arrays import Bools
from sqltree.learn.residual_quantiles import PredictionSample

MAX_SAMPLE_GROUPS = 10_000
_HASH_MODULUS = 2**30


def fetch_prediction_samples(
    engine: Engine, query: str, observation_weight: float
) -> tuple[PredictionSample, PredictionSample]:
    """Return a sample of the rows of `query` that fitted the model, and one of its held-out rows.

    `query` has the columns `is_held_out`, `prediction`, `target`, `exposure`, `weight` and `row_hash`.
    `observation_weight` is the weight of one independent row. Equal rows are merged, and each sample takes the groups of
    highest priority (Duffield et al. 2007), so that a frequent value is never left out whole.
    """
    dialect = engine.dialect
    uniform_sql = f"(1 + {dialect.hash_values_twice('row_hash', '-2')} % {_HASH_MODULUS})"
    is_held_out, *columns = engine.fetch_numpy(
        f"""SELECT is_held_out, prediction, target, exposure, total_weight, priority FROM (
  SELECT *, row_number() OVER (
    PARTITION BY is_held_out ORDER BY priority DESC, prediction ASC, target ASC, exposure ASC) AS priority_rank FROM (
    SELECT *, total_weight * {_HASH_MODULUS} / {uniform_sql} AS priority FROM (
      SELECT is_held_out, row_hash, prediction, {dialect.cast("target", "DOUBLE")} AS target, exposure,
        {dialect.cast("sum(CAST(weight AS DECIMAL(38, 15)))", "DOUBLE")} AS total_weight
      FROM ({query}) AS predicted_rows GROUP BY 1, 2, 3, 4, 5) AS merged_rows WHERE total_weight > 0) AS prioritized
) AS ranked WHERE priority_rank <= {MAX_SAMPLE_GROUPS}"""
    )
    all_rows = np.array(columns, dtype=float)

    def build_sample(is_selected: Bools) -> PredictionSample:
        rows = all_rows[:, is_selected]
        predictions, targets, exposures, weights, priorities = rows[:, np.lexsort(rows[::-1])]
        threshold = priorities.min() if len(priorities) == MAX_SAMPLE_GROUPS else 0.0
        counts = np.maximum(weights, threshold) / max(threshold, observation_weight)
        return PredictionSample(predictions, targets, exposures, counts)

    return build_sample(~is_held_out.astype(bool)), build_sample(is_held_out.astype(bool))
