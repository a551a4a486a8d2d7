"""The scores, gradients and hessians of gradient boosting, kept in a temporary table."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.arrays import Floats
from sqltree.learn.dataset import BoostingRound, LeafValues, RowPartition
from sqltree.learn.objectives import (
    Objective,
    ScoreColumns,
    SecondOrderLoss,
    compute_quantization_step,
    quantize_sql,
)
from sqltree.learn.objectives.quantization import compute_sum_bound
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.tree_node import TreeNode
from sqltree.model.ensemble import Ensemble, Link
from sqltree.model.model_data import ModelData, get_positive_class
from sqltree.scoring.prediction_sample import MAX_SAMPLE_GROUPS
from sqltree.sql.dialects import format_select_list
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.dataset import SqlDataset
from sqltree.training.queries.folds import FoldedRows
from sqltree.training.queries.fragments import (
    UNIT_WEIGHT,
    compile_stat_items,
    compile_stat_sums,
    name_stat_columns,
)
from sqltree.training.queries.gradient_sampling import GradientSums, sample_by_gradient
from sqltree.training.queries.leaf_assignment import EncodedRowPredicates, compile_forest_assignment
from sqltree.training.queries.predictions import build_prediction_query
from sqltree.training.queries.residual_quantiles import fetch_residual_quantiles
from sqltree.training.queries.row_pool import RowPool
from sqltree.training.queries.row_sampling import get_sampling_hash_column

_MAX_LOSS_GROWTH = 2**10  # the factor by which the loss may exceed its initial bound and still sum exactly
_NO_SUMS = GradientSums(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
_RESCORING_BATCH_SIZE = 12  # rounds per statement; a longer sum takes more time per tree


class SqlScoreTable:
    """The raw scores of gradient boosting, in a temporary table with one row per training row and score (multiclass
    has a score per class).

    It implements `sqltree.learn.dataset.ScoreTable`. `sampling_rows` has the binned rows with their sampling hashes,
    and the target's `objective` determines the loss. One ensemble is trained for each of `grown_folds`, the fold that
    it leaves out. `folds` has the rows with their folds, and is required unless `grown_folds` is only `NO_FOLD`. The
    column `root_index` numbers the scores of all the ensembles.

    With a `pool`, the table holds only the pool's current draw, from which each round samples by gradient.
    """

    def __init__(
        self,
        temp_tables: TempTableScope,
        sampling_rows: EncodedTable,
        objective: Objective,
        parameters: TrainingParameters,
        folds: FoldedRows | None,
        grown_folds: Sequence[int],
        pool: RowPool | None = None,
    ) -> None:
        self._folds, self.grown_folds, self._pool = folds, grown_folds, pool
        self._temp_tables, self._engine, self._dialect = (
            temp_tables,
            temp_tables.engine,
            temp_tables.engine.dialect,
        )
        self._units, self._parameters = sampling_rows, parameters
        self._loss = objective.create_boosting_loss()
        self._root_count = self._loss.score_count * len(grown_folds)
        score_index_sql = f"(root_index % {self._loss.score_count})"
        self._score_columns = ScoreColumns("target", score_index_sql, "score", "prediction")
        self._weight_step = objective.weight_step  # also the hessians' step
        max_weight_sum, max_squared_gradient_sum = (
            compute_sum_bound(self._weight_step),
            self._loss.squared_gradient_bound,
        )
        self._gradient_step = compute_quantization_step(
            4 * math.sqrt(max_weight_sum) * math.sqrt(max_squared_gradient_sum)
        )
        self._loss_step = compute_quantization_step(_MAX_LOSS_GROWTH * max_squared_gradient_sum)
        self._weight_sql = "weight" if sampling_rows.is_weighted or pool else UNIT_WEIGHT
        hash_columns = ", ".join(dict.fromkeys(["row_hash", get_sampling_hash_column(sampling_rows)]))
        self._row_columns = (
            f"root_index, {sampling_rows.word_columns}, {sampling_rows.target_columns}, {hash_columns}"
        )
        self._static_columns = f"{self._row_columns}, is_validation, weight"

        self._table, self._row_count = "", 0
        self._base_scores: Sequence[float] = ()
        self._increments_sql: list[str] = []  # each round's addition to the scores, for scoring a new pool
        self._round_features = sampling_rows  # the features that the current round's trees may split on
        self._round_predicates = EncodedRowPredicates(sampling_rows)

    def initialize_scores(self, base_scores: Sequence[float]) -> None:
        self._base_scores = base_scores
        self._replace_table(self._build_initial_query(draw_index=0))

    def add_trees(self, roots: Sequence[TreeNode], leaf_values: LeafValues) -> None:
        increment_sql = compile_forest_assignment(
            roots,
            "root_index",
            self._round_predicates,
            lambda node: self._dialect.format_computed_double(leaf_values[node]),
        )
        self._increments_sql.append(increment_sql)

        draw_index = self._pool.find_draw_index(len(self._increments_sql)) if self._pool else None
        if draw_index is None:
            self._replace_table(self._build_update_query(self._table, [increment_sql]))
            return
        relation_sql = f"({self._build_initial_query(draw_index)})"
        for increments_sql in batched(self._increments_sql, _RESCORING_BATCH_SIZE, strict=False):
            self._replace_table(self._build_update_query(relation_sql, increments_sql))
            relation_sql = self._table

    def prepare_round(self, round_index: int, feature_indices: Sequence[int]) -> BoostingRound:
        self._round_features = self._units.select_features(feature_indices)
        training_sums, validation_sums = self._fetch_sums()
        # Only the first ensemble's rows set the dispersion, so that the others have no effect on its trees.
        model_sums = _add_sums(training_sums[: self._loss.score_count])
        objective = SecondOrderLoss(
            weight_step=self._weight_step,
            gradient_step=self._gradient_step,
            hessian_step=self._weight_step,
            l2=self._parameters.l2,
            dispersion=max(model_sums.squared_gradient, self._loss_step)
            / max(model_sums.hessian, self._weight_step),
        )
        # A row has a loss term for each score, and its weight is counted once per score.
        score_count = self._loss.score_count
        score_sums = np.array(
            [(sums.loss * self._loss.loss_scale, sums.weight / score_count) for sums in validation_sums]
        ).T
        ensemble_sums = score_sums.reshape(2, -1, score_count).sum(axis=2)

        observation_weight, root_stats = self._parameters.observation_weight, None
        if self._pool:
            sample = sample_by_gradient(
                self._temp_tables,
                self._table,
                self._round_features,
                training_sums,
                objective,
                round_index,
                self._pool.round_row_count,
            )
            observation_weight = max(observation_weight, sample.observation_weight)
            # A leaf's value is only as certain as its sampled rows, however many rows they stand for.
            objective = replace(sample.objective, l2=max(objective.l2, observation_weight))
            rows, root_stats = sample.rows, sample.root_stats
        elif (sample_fraction := self._parameters.row_sample or 1) < 1:
            rows = self._sample_uniformly(sample_fraction, round_index)
        else:
            rows, root_stats = self._select_training_rows(), _stack_root_stats(training_sums)
        dataset = SqlDataset(self._temp_tables, self._round_features, objective)
        self._round_predicates = dataset.predicate_writer  # it keeps those that it compiles during growth
        return BoostingRound(dataset, rows, root_stats, observation_weight, ensemble_sums)

    def build_prediction_query(self, model: ModelData) -> str:
        """Return the query for the validation rows' predictions after the rounds that `model` kept, and for those of a
        sample of its training rows.
        """
        assert isinstance(model.body, Ensemble)
        dialect, ensemble, score_count = self._dialect, model.body, self._loss.score_count
        discarded_sql = self._compile_discarded_rounds(len(ensemble.trees) // score_count)
        prior_shifts_sql = dialect.build_choice(
            [
                dialect.format_double(stored - grown)
                for stored, grown in zip(ensemble.base_score, self._base_scores, strict=False)
            ],
            f"{self._score_columns.score_index} + 1",
        )
        is_sampled = dialect.build_sample_predicate(
            MAX_SAMPLE_GROUPS * self._root_count / self._row_count, "row_hash"
        )
        query = (
            f"SELECT {self._static_columns}, score + {prior_shifts_sql}{discarded_sql} AS score FROM {self._table}\n"
            f"WHERE is_validation OR (root_index < {score_count} AND {is_sampled})"
        )
        prediction_sql, where_clause = "exp(score)" if ensemble.link is Link.LOG else "score", ""
        if not model.target.is_regression:
            query, class_index = self._add_predictions(query), get_positive_class(model)
            prediction_sql = "1 - prediction" if (score_count, class_index) == (1, 0) else "prediction"
            where_clause = f" WHERE {self._score_columns.score_index} = {class_index % score_count}"
        return build_prediction_query(
            self._units, f"({query}) AS scores{where_clause}", prediction_sql, "is_validation"
        )

    def compute_residual_quantiles(self, roots: Sequence[TreeNode], level: float) -> dict[TreeNode, float]:
        rows_per_weight = self._row_count / (sum(float(root.stats[0]) for root in roots) or 1)
        return fetch_residual_quantiles(
            self._engine,
            self._table,
            self._round_predicates,
            roots,
            level,
            lambda node: rows_per_weight * float(node.stats[0]),
            len(self._increments_sql),
        )

    def compute_balanced_base_score(self, tree_count: int) -> float:
        source_filter = " AND NOT is_validation" if self._units.has_validation else ""
        query = self._add_predictions(
            f"SELECT {self._static_columns}, score{self._compile_discarded_rounds(tree_count)} AS score "
            f"FROM {self._table} WHERE root_index = 0{source_filter}"
        )
        aggregates = ", ".join(
            f"sum({self._quantize_sql(f'weight * {total_sql}', 4 * self._weight_step)})"
            for total_sql in self._loss.compile_totals(self._score_columns, self._dialect)
        )
        [(observed, predicted)] = self._engine.fetch_all(f"SELECT {aggregates} FROM ({query}) AS predictions")
        return self._base_scores[0] + math.log(observed / predicted if observed and predicted else 1)

    def _compile_discarded_rounds(self, kept_round_count: int) -> str:
        """Return SQL terms that subtract from a score the increments of all rounds after `kept_round_count`."""
        return "".join(f"\n- {increment_sql}" for increment_sql in self._increments_sql[kept_round_count:])

    def drop_scores(self) -> None:
        """Drop the score table, after the last round."""
        self._temp_tables.drop_table(self._table)

    def _select_training_rows(self, *predicates: str) -> RowPartition:
        """Return the training rows that satisfy the SQL `predicates` as a subquery, with those of score i at node i."""
        if self._folds:
            predicates = ("NOT is_validation", *predicates)
        where_clause = f" WHERE {' AND '.join(predicates)}" if predicates else ""
        stat_expressions = [self._weight_sql, "gradient", "hessian"]
        query = (
            f"SELECT root_index AS node_key, {self._round_features.word_columns}"
            f"{compile_stat_items(stat_expressions)} FROM {self._table}{where_clause}"
        )
        return RowPartition(
            f"({query})", name_stat_columns(stat_expressions), self._root_count, self._row_count
        )

    def _sample_uniformly(self, sample_fraction: float, round_index: int) -> RowPartition:
        """Store the training rows of the `sample_fraction` of the validation units that `round_index` draws."""
        round_hash = self._dialect.hash_values(get_sampling_hash_column(self._units), str(round_index))
        rows = self._select_training_rows(self._dialect.build_sample_predicate(sample_fraction, round_hash))
        table, row_count = self._temp_tables.create_table(
            "gradients", f"SELECT * FROM {rows.relation_sql} AS sampled_rows"
        )
        return replace(rows, relation_sql=table, row_count=row_count, temp_tables=(table,))

    def _fetch_sums(self) -> tuple[list[GradientSums[float]], list[GradientSums[float]]]:
        """Return the sums over the training rows of each score, and those over its validation rows."""
        terms_sql = {  # each takes time to plan, so a sum that this fit does not read stays 0
            "weight": self._weight_sql,
            "gradient": "gradient",
            "hessian": "hessian",
            "squared_gradient": self._quantize_sql(
                "gradient * gradient / nullif(weight, 0)", self._loss_step
            ),
        }
        if self._pool:
            terms_sql["absolute_gradient"] = "abs(gradient)"
        if self._folds:
            terms_sql["loss"] = "loss"
        training_sums, validation_sums = [_NO_SUMS] * self._root_count, [_NO_SUMS] * self._root_count
        for root_index, is_validation, *sums in self._engine.fetch_all(
            f"SELECT root_index, is_validation, {compile_stat_sums(list(terms_sql.values()))} "
            f"FROM {self._table} GROUP BY 1, 2"
        ):
            (validation_sums if is_validation else training_sums)[root_index] = _NO_SUMS._replace(
                **{name: float(total or 0) for name, total in zip(terms_sql, sums, strict=True)}
            )
        return training_sums, validation_sums

    def _build_initial_query(self, draw_index: int) -> str:
        """Return a query for the rows at their base scores. With a pool, it selects the draw `draw_index`."""
        root_indices, score_count = range(self._root_count), self._loss.score_count
        base_table = self._dialect.build_inline_table(
            {
                "root_index": ("INTEGER", root_indices),
                "validation_fold": (
                    "INTEGER",
                    [self.grown_folds[root_index // score_count] for root_index in root_indices],
                ),
                "score": ("DOUBLE", self._base_scores),
            }
        )
        relation_sql, is_validation_sql, where_clause = self._units.relation_sql, "false", ""
        if self._folds:
            relation_sql = self._folds.relation_sql
            is_validation_sql = self._folds.compile_predicate("validation_fold", inside=True)
            where_clause = f" WHERE {is_validation_sql} OR {self._folds.compile_predicate('validation_fold', inside=False)}"
        query = (
            f"SELECT {self._row_columns}, {is_validation_sql} AS is_validation, "
            f"{self._quantize_sql('weight', self._weight_step)} AS weight, score "
            f"FROM {relation_sql} AS units CROSS JOIN {base_table} AS base_scores{where_clause}"
        )
        if not self._pool:
            return query
        [(validation_weight,)] = self._engine.fetch_all(
            f"SELECT coalesce(sum(weight), 0) FROM ({query}) AS all_rows WHERE is_validation"
        )
        columns = f"{self._row_columns}, is_validation, score"
        return self._pool.build_draw_query(query, columns, draw_index, validation_weight / score_count)

    def _build_update_query(self, relation_sql: str, increments_sql: Sequence[str]) -> str:
        """Return a query for the rows of `relation_sql`, with each of `increments_sql` added to their scores."""
        return (
            f"SELECT {self._static_columns}, score + {'\n+ '.join(increments_sql)} AS score\n"
            f"FROM {relation_sql} AS previous_scores"
        )

    def _add_predictions(self, scores_query: str) -> str:
        """Return `scores_query` with the column `prediction` added, if the loss needs one."""
        return self._loss.compile_predictions(
            f"SELECT * FROM ({self._dialect.prevent_inlining(scores_query)}) AS new_scores",
            self._score_columns,
            f"{self._static_columns}, score",
            f"row_hash, {self._units.word_columns}, target, root_index - {self._score_columns.score_index}",
            self._dialect,
        )

    def _replace_table(self, scores_query: str) -> None:
        """Replace the score table by the result of `scores_query`, with the loss's weighted derivatives at its scores."""
        carried_columns, predictions_query = (
            f"{self._static_columns}, score",
            self._add_predictions(scores_query),
        )
        loss_sql, gradient_sql, hessian_sql = self._loss.compile_derivatives(
            self._score_columns, self._dialect
        )
        derived_columns = {
            "gradient": self._quantize_sql(f"weight * {gradient_sql}", self._gradient_step),
            "hessian": self._quantize_sql(f"weight * {hessian_sql}", self._weight_step)
            if hessian_sql
            else "weight",
        }
        if self._folds:
            weighted_loss_sql = self._quantize_sql(f"weight * ({loss_sql})", self._loss_step)
            derived_columns["loss"] = f"CASE WHEN is_validation THEN {weighted_loss_sql} ELSE 0 END"
        previous_table = self._table
        self._table, self._row_count = self._temp_tables.create_table(
            "scores",
            f"SELECT {carried_columns}, {format_select_list(derived_columns)} "
            f"FROM ({self._dialect.prevent_inlining(predictions_query)}) AS predictions",
        )
        self._temp_tables.drop_table(previous_table)

    def _quantize_sql(self, value_sql: str, quantization_step: float) -> str:
        return quantize_sql(value_sql, quantization_step, self._dialect)


def _add_sums(partial_sums: Iterable[GradientSums[float]]) -> GradientSums[float]:
    return GradientSums(*map(math.fsum, zip(*partial_sums, strict=True)))


def _stack_root_stats(root_sums: Sequence[GradientSums[float]]) -> Floats:
    """Return the statistics of `SecondOrderLoss` for each of `root_sums`, with shape (3, len(root_sums))."""
    return np.array([(sums.weight, sums.gradient, sums.hessian) for sums in root_sums]).T
