"""Bound the number of rows for which gradient boosting keeps scores, however large the table.

A very large table is encoded only in part, and boosting keeps scores for a smaller pool of those rows, which it redraws
now and then. Both draws keep one row in k at k times its weight, where k is a whole number that is smaller for a heavy
row and for a rare target value.
"""

from dataclasses import dataclass, replace

import numpy as np

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.arrays import Floats
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.sql.dialects import EngineDialect
from sqltree.training.preprocessing.bit_packing import EncodedTable, RowEncoder
from sqltree.training.queries.fragments import compile_stat_sums
from sqltree.training.queries.histograms import merge_class_groups
from sqltree.training.queries.subsample import compile_content_hash

# A round's time grows with its rows times its features, so a narrow table can afford more rows.
_ROUND_VALUE_COUNT = 2_000_000
_MIN_ROUND_ROW_COUNT, _MAX_ROUND_ROW_COUNT = 100_000, 200_000
_POOL_TO_ROUND_RATIO = 2.5
_MIN_ROUNDS_PER_DRAW = 34
_MAX_WEIGHT_ERROR = 0.01  # of an encoded sample's total weight, relative to the table's
_VALIDATION_FRACTION = 0.2  # the most validation rows in a draw, relative to its training rows
_POOL_SEED = -1  # distinct from every round's index


@dataclass(frozen=True)
class RowPool:
    """Draws about `row_count` of the encoded rows, from which each tree draws at most about `round_row_count`.

    `target_stats` are the sums of `objective` over the training rows.
    """

    dialect: EngineDialect
    objective: Objective
    target_stats: Floats
    encoded_row_count: int
    round_row_count: int

    @property
    def row_count(self) -> float:
        return _POOL_TO_ROUND_RATIO * self.round_row_count

    def describe_sampling(self) -> str:
        """Return the model's note about this sampling."""
        return (
            f"Each tree was grown on at most about {self.round_row_count:,} rows, drawn by the size of their "
            "gradients, so its counts are estimates. row_sample=1 uses every row."
        )

    def find_draw_index(self, round_count: int) -> int | None:
        """Return the index of the draw that starts after `round_count` rounds, or None if the current one continues."""
        if self.encoded_row_count <= self.row_count:
            return None
        first_rounds = _list_first_rounds(round_count + 1)
        return len(first_rounds) - 1 if first_rounds[-1] == round_count else None

    def build_draw_query(
        self, rows_query: str, columns: str, draw_index: int, validation_weight: float
    ) -> str:
        """Return a query for `columns` and the scaled `weight` of the rows of `rows_query` in the draw `draw_index`.

        Consecutive draws take different training rows, but the same validation rows, so that their losses compare.
        `validation_weight` is the total weight of those that there are to draw from.
        """
        if self.encoded_row_count <= self.row_count:
            return rows_query
        training_interval_sql, validation_interval_sql = (
            _compile_sampling_interval(
                self.dialect, self.objective, self.target_stats, "target", weight_per_row
            )
            for weight_per_row in (
                self.objective.compute_node_weight(self.target_stats) / self.row_count,
                max(validation_weight, 1) / (_VALIDATION_FRACTION * self.row_count),
            )
        )
        interval_sql = (
            f"CASE WHEN is_validation THEN {validation_interval_sql} ELSE {training_interval_sql} END"
        )
        position_sql = _compile_random_integer(self.dialect, "row_hash", _POOL_SEED)
        return (
            f"SELECT {columns}, weight * sampling_interval AS weight\n"
            f"FROM (SELECT *, {interval_sql} AS sampling_interval FROM ({rows_query}) AS all_rows) AS candidates\n"
            f"WHERE ({position_sql} + CASE WHEN is_validation THEN 0 ELSE {draw_index} END) % sampling_interval = 0"
        )


def try_create_pool(
    dialect: EngineDialect,
    table: EncodedTable,
    objective: Objective,
    target_stats: Floats,
    parameters: TrainingParameters,
) -> RowPool | None:
    """Return the pool for boosting on `table`, or None if `parameters` need all the rows or sampling would not pay."""
    round_row_count = _choose_round_row_count(len(table.bin_mappers))
    if not parameters.samples_by_gradient or table.row_count < 2 * round_row_count:
        return None
    return RowPool(dialect, objective, target_stats, table.row_count, round_row_count)


def try_encode_sample(
    temp_tables: TempTableScope, encoder: RowEncoder, parameters: TrainingParameters
) -> EncodedTable | None:
    """Encode enough of the staged training rows for every draw of the pool, weighted to stand for all of them, and
    every validation row.

    Return None if `parameters` need all the rows, if the table is too small for that to pay, or if it has so many
    identical rows, which are drawn together, that the sample does not represent it.
    """
    engine, dialect, staged = temp_tables.engine, temp_tables.engine.dialect, encoder.staged
    pool_row_count = _POOL_TO_ROUND_RATIO * _choose_round_row_count(len(encoder.encodings))
    sample_size = pool_row_count * (len(_list_first_rounds(parameters.n_trees or 1)) + 1)
    if not parameters.samples_by_gradient or staged.training_row_count < 1.5 * sample_size:
        return None
    objective, (_, target_join) = encoder.target_encoding.objective, encoder.compile_target()
    target_stats = _sum_target_statistics(engine, encoder)

    encoded_target_sql = "classes.class_index" if target_join else dialect.cast("target", "DOUBLE")
    interval_sql = _compile_sampling_interval(
        dialect, objective, target_stats, encoded_target_sql, staged.training_weight / sample_size
    )
    extra_columns = [*staged.unit_columns, *(["is_validation"] if staged.has_validation else [])]
    columns = ", ".join([*encoder.feature_columns, staged.target_columns, *extra_columns])
    position_sql = _compile_random_integer(dialect, compile_content_hash(dialect, encoder), parameters.seed)
    sample_sql = (
        f"(SELECT {columns}, {dialect.cast('weight * sampling_interval', 'DOUBLE')} AS weight FROM (\n"
        f"SELECT staged.*, CASE WHEN is_validation THEN 1 ELSE {interval_sql} END AS sampling_interval "
        f"FROM {staged.relation_sql} AS staged{target_join}) AS candidates\n"
        f"WHERE {position_sql} % sampling_interval = 0)"
    )
    table, row_count = encoder.create_encoded_table(sample_sql, [*extra_columns, "weight"])
    [(total_weight,)] = engine.fetch_all(f"SELECT sum(weight) FROM {table}")
    if abs((total_weight or 0) / staged.total_weight - 1) > _MAX_WEIGHT_ERROR:
        temp_tables.drop_table(table)
        return None
    return replace(
        encoder.describe_table(table, row_count),
        is_weighted=True,
        keeps_rows_whole=True,
        source_stats=target_stats,
    )


def _choose_round_row_count(feature_count: int) -> int:
    affordable_row_count = round(_ROUND_VALUE_COUNT // max(feature_count, 1), -4)
    return min(max(affordable_row_count, _MIN_ROUND_ROW_COUNT), _MAX_ROUND_ROW_COUNT)


def _sum_target_statistics(engine: Engine, encoder: RowEncoder) -> Floats:
    """Return the objective's sums over the staged training rows."""
    if class_row_counts := encoder.target_encoding.class_row_counts:
        return np.array(class_row_counts)
    objective, (target_item, target_join) = encoder.target_encoding.objective, encoder.compile_target()
    weight_sql = "weight" if encoder.staged.is_weighted else None
    target_keys, *sums = engine.fetch_numpy(
        f"SELECT {objective.compile_row_key('0', 'target')} AS target_key, "
        f"{compile_stat_sums(objective.compile_row_statistics('target', weight_sql, engine.dialect))}\n"
        f"FROM (SELECT {target_item}, weight FROM {encoder.staged.relation_sql} AS staged{target_join} "
        "WHERE NOT is_validation) AS targets GROUP BY 1"
    )
    return merge_class_groups(objective, target_keys, 0 * target_keys, 1, sums)[1][:, 0]


def _list_first_rounds(round_count: int) -> list[int]:
    """Return the index of the first round of each draw of the pool, in a fit of `round_count` rounds.

    A new draw is scored by all the earlier trees, so the intervals grow, which keeps the total cost linear.
    """
    first_rounds, round_index = [], 0
    while round_index < round_count:
        first_rounds.append(round_index)
        round_index += max(_MIN_ROUNDS_PER_DRAW, round_index // 2)
    return first_rounds


def _compile_sampling_interval(
    dialect: EngineDialect, objective: Objective, target_stats: Floats, target_sql: str, weight_per_row: float
) -> str:
    """Return SQL for the whole number k such that drawing a row with probability 1 / k gives about one row for each
    `weight_per_row` of the rows' weight.

    Half of those are drawn in proportion to `weight`, and half in proportion to the weighted rarity of `target_sql`.
    """
    rarity_sql = objective.compile_target_rarity(target_stats, target_sql, dialect)
    scale_sql = dialect.format_double(2 * weight_per_row)
    interval_sql = f"{scale_sql} / greatest(weight * (1 + {rarity_sql}), {scale_sql} / {2**20})"
    return f"greatest(CAST(floor({interval_sql} + 0.5) AS INTEGER), 1)"


def _compile_random_integer(dialect: EngineDialect, hash_sql: str, seed: int) -> str:
    """Return SQL for an INTEGER in [0, 2**30) that depends only on `hash_sql` and `seed`."""
    return f"CAST({dialect.hash_values_twice(hash_sql, str(seed))} % {2**30} AS INTEGER)"
