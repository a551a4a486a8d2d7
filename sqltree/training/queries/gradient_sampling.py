"""Draw a fixed number of rows for one boosting round, each with a probability that rises with its gradient.

A drawn row counts as the inverse of its probability, so every sum stays unbiased. This is minimal variance sampling
(Ibragimov and Gusev 2019), with a probability that is linear in the gradient so that one aggregate sets its scale.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.arrays import Floats, divide_or_zero
from sqltree.learn.dataset import RowPartition
from sqltree.learn.objectives import PackedSecondOrderLoss, SecondOrderLoss
from sqltree.sql.dialects import EngineDialect
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.fragments import PACKED_STATISTICS, compile_stat_sums
from sqltree.training.queries.leaf_assignment import select_by_root_index

# The part of the sample that is drawn in proportion to each quantity. The last two bound the factor by which a
# row with a small gradient is scaled up.
_GRADIENT_FRACTION, _HESSIAN_FRACTION, _WEIGHT_FRACTION = 0.7, 0.2, 0.1


class GradientSums[T](NamedTuple):
    """The total weight of some rows in boosting, and their weighted sums; or the SQL of one row's terms."""

    weight: T
    gradient: T
    hessian: T
    absolute_gradient: T
    squared_gradient: T
    loss: T


class GradientSample(NamedTuple):
    """The rows drawn for one round, with those of score i at node i.

    Attributes:
        objective: The objective that unpacks the rows' statistics.
        root_stats: The statistics of each score's rows, with shape (3, scores).
        observation_weight: The factor by which sampling increases the variance of a sum of gradients.
    """

    rows: RowPartition
    objective: PackedSecondOrderLoss
    root_stats: Floats
    observation_weight: float


def sample_by_gradient(
    temp_tables: TempTableScope,
    score_table: str,
    features: EncodedTable,
    root_sums: Sequence[GradientSums[float]],
    exact_objective: SecondOrderLoss,
    round_index: int,
    sample_size: int,
) -> GradientSample:
    """Store the sample of the training rows of `score_table` that the round `round_index` draws for each score.

    `root_sums[i]` are the sums over the training rows of score i, of which at most about `sample_size` are drawn.
    The sample has the bit-packed columns of `features`.
    """
    dialect = temp_tables.engine.dialect
    totals = GradientSums(*np.array(root_sums).T)
    objective = PackedSecondOrderLoss.from_totals(
        exact_objective, totals.weight.max(), totals.absolute_gradient.max(), totals.hessian.max()
    )
    probability_sql = select_by_root_index(
        "root_index", [_compile_probability(sums, sample_size, dialect) for sums in root_sums]
    )
    round_hash = dialect.hash_values_twice("row_hash", str(round_index))
    candidates_query = (
        f"SELECT root_index, {features.word_columns}, weight, gradient, hessian, "
        f"least({probability_sql}, 1) AS probability, "
        f"{dialect.cast(round_hash, 'DOUBLE')} / {dialect.format_double(float(dialect.hash_range))} AS draw\n"
        f"FROM {score_table} WHERE NOT is_validation"
    )
    # Given that the row is drawn, draw / probability is uniform in [0, 1), and so serves for stochastic rounding.
    packed_sql = objective.compile_packed_statistics(
        "weight / probability",
        "gradient / probability",
        "hessian / probability",
        "draw / probability",
        dialect,
    )
    table, row_count = temp_tables.create_table(
        "gradients",
        f"SELECT root_index AS node_key, {features.word_columns}, {packed_sql} AS {PACKED_STATISTICS}\n"
        f"FROM ({dialect.prevent_inlining(candidates_query)}) AS candidates WHERE draw < probability",
    )

    gradient_sql = objective.compile_gradient_units(PACKED_STATISTICS)
    root_indices, packed_sums, squared_unit_sums = temp_tables.engine.fetch_numpy(
        f"SELECT node_key, {compile_stat_sums([PACKED_STATISTICS])}, "
        f"CAST(sum({gradient_sql} * {gradient_sql}) AS BIGINT) AS squared_sum FROM {table} GROUP BY 1"
    )
    root_stats = np.zeros((objective.stat_count, len(root_sums)))
    root_stats[:, root_indices] = objective.unpack_sums([packed_sums])
    squared_gradient_sum = squared_unit_sums.sum() * objective.gradient_step**2
    return GradientSample(
        RowPartition(table, (PACKED_STATISTICS,), len(root_sums), row_count, (table,)),
        objective,
        root_stats,
        observation_weight=float(divide_or_zero(squared_gradient_sum, totals.squared_gradient.sum())),
    )


def _compile_probability(sums: GradientSums[float], sample_size: int, dialect: EngineDialect) -> str:
    """Return SQL for a value of each row that adds up to `sample_size` over the rows whose totals are `sums`."""
    terms = (
        ("abs(gradient)", _GRADIENT_FRACTION, sums.absolute_gradient),
        ("hessian", _HESSIAN_FRACTION, sums.hessian),
        ("weight", _WEIGHT_FRACTION, sums.weight),
    )
    return " + ".join(
        f"{dialect.format_computed_double(fraction * sample_size / total if total else 0.0)} * {term_sql}"
        for term_sql, fraction, total in terms
    )
