"""Bootstrap samples and out-of-bag predictions for random forests, in SQL."""

import math
from dataclasses import replace
from itertools import accumulate

import numpy as np

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.arrays import Bools, Floats
from sqltree.learn.dataset import RowPartition
from sqltree.learn.histogram import Histogram
from sqltree.learn.objectives import Objective, compute_quantization_step, quantize_sql
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.partition_plan import PartitionPlan
from sqltree.model.model_data import ModelData, get_positive_class
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.dataset import SqlDataset
from sqltree.training.queries.fragments import compile_stat_items
from sqltree.training.queries.predictions import build_prediction_query
from sqltree.training.queries.row_sampling import get_sampling_hash_column

_MAX_BOOTSTRAP_COPIES = 8  # of one row in one bootstrap sample
_MAX_VALUES_PER_LEVEL = (
    6_000_000  # rows times features over a batch of trees, which bounds its histograms' size
)
_MAX_OUT_OF_BAG_ROWS = 20_000
_IN_BAG_ROW_COUNT = (
    500  # rows that all the trees predict, for the distribution of the forest's training scores
)
_MIN_DRAWN_ROW_GROUPS = (
    1000  # a tree that would draw fewer keys draws more, and a fraction of the rows of each
)


class SqlBootstrapDataset(SqlDataset):
    """Draws each tree's Poisson bootstrap sample of a random forest in SQL, and computes the out-of-bag error.

    `sampling_rows` has the binned rows with a random hash each. That hash and the tree index decide how many copies
    of the row the tree gets. Duplicates and rows of one entity are drawn together. The out-of-bag error is estimated
    on a fixed sample of the rows, or of `validation_rows` if given, which are in no tree's sample.
    """

    def __init__(
        self,
        temp_tables: TempTableScope,
        sampling_rows: EncodedTable,
        objective: Objective,
        parameters: TrainingParameters,
        validation_rows: EncodedTable | None = None,
    ) -> None:
        assert parameters.row_sample and parameters.feature_sample and parameters.n_trees
        mean_copies, self._tree_count = parameters.row_sample, parameters.n_trees
        if sampling_rows.has_unit_hash and mean_copies < 1:
            [(unit_count,)] = temp_tables.engine.fetch_all(
                f"SELECT count(DISTINCT unit_hash) FROM {sampling_rows.relation_sql}"
            )
            mean_copies = min(max(mean_copies, _MIN_DRAWN_ROW_GROUPS / unit_count), 1)
        self._row_fraction = parameters.row_sample / mean_copies  # of the rows of each unit that is drawn
        rows_per_tree = max(sampling_rows.row_count * self._row_fraction * -math.expm1(-mean_copies), 1)
        values_per_tree = rows_per_tree * max(parameters.feature_sample * len(sampling_rows.bin_mappers), 4)
        self.tree_batch_size = min(max(int(_MAX_VALUES_PER_LEVEL / values_per_tree), 1), self._tree_count)
        # Larger quantization steps keep the sums exact even if the largest value is drawn most often.
        super().__init__(
            temp_tables,
            replace(sampling_rows, row_count=int(rows_per_tree * self.tree_batch_size)),
            objective.scale_steps(_MAX_BOOTSTRAP_COPIES // 2),
        )
        poisson_cdf = accumulate(
            math.exp(-mean_copies) * mean_copies**copy_count / math.factorial(copy_count)
            for copy_count in range(_MAX_BOOTSTRAP_COPIES)
        )
        hash_range = self._dialect.hash_range
        # A row whose `bootstrap_hash` is below `_hash_limits[n]` has at most n copies.
        self._hash_limits = [
            min(int(probability * hash_range), hash_range - 1) for probability in poisson_cdf
        ]
        evaluation_rows = validation_rows or sampling_rows
        self._out_of_bag_filter = (
            "" if validation_rows else f" WHERE bootstrap_hash < {self._hash_limits[0]} OR row_id < 0"
        )
        is_sampled = self._dialect.build_sample_predicate(
            min(_MAX_OUT_OF_BAG_ROWS / evaluation_rows.row_count, 1), "row_hash"
        )
        row_id_sql = "row_number() OVER (ORDER BY row_hash ASC)"
        # A negative `row_id` marks a second copy of a row, which every tree predicts.
        self._evaluation_table, _ = temp_tables.create_table(
            "out_of_bag_rows",
            f"SELECT *, row_sign * row_index AS row_id FROM (SELECT *, {row_id_sql} AS row_index "
            f"FROM {evaluation_rows.relation_sql} WHERE {is_sampled}) AS sampled_rows\n"
            f"JOIN (SELECT 1 AS row_sign UNION ALL SELECT -1) AS signs ON row_sign = 1 OR row_index <= {_IN_BAG_ROW_COUNT}",
        )
        self._vote_tables: list[str] = []
        self._max_vote = 0.0

    def sample_bootstrap(self, tree_indices: range) -> RowPartition:
        word_columns = self._table.word_columns
        when_clauses = " ".join(
            f"WHEN bootstrap_hash < {hash_limit} THEN {copy_count}"
            for copy_count, hash_limit in enumerate(self._hash_limits[1:], 1)
        )
        is_drawn = f"bootstrap_hash >= {self._hash_limits[0]}"
        if self._row_fraction < 1:
            row_hash = self._dialect.hash_values("row_hash", "tree_index")
            is_drawn += f" AND {self._dialect.build_sample_predicate(self._row_fraction, row_hash)}"
        sampled_sql = (
            f"(SELECT node_key, {word_columns}, {self._table.target_columns}, weight * CASE {when_clauses} "
            f"ELSE {_MAX_BOOTSTRAP_COPIES} END AS weight\n"
            f"FROM {self._cross_join_trees(self._table.relation_sql, tree_indices)} AS tree_rows "
            f"WHERE {is_drawn})"
        )
        stat_expressions = self._compile_row_statistics(is_weighted=True)
        query = f"SELECT node_key, {word_columns}{compile_stat_items(stat_expressions)} FROM {sampled_sql} AS sampled"
        return self._materialize_rows(query, stat_expressions, len(tree_indices))

    def build_feature_histograms(self, rows: RowPartition, feature_mask: Bools) -> Histogram:
        return self._histogram_builder.build_for_selected_features(rows, feature_mask)

    def predict_out_of_bag(self, tree_indices: range, plan: PartitionPlan, leaf_values: Floats) -> None:
        dialect, root_count = self._dialect, len(tree_indices)
        # Routing preserves only the statistic columns, so the row id is passed as one.
        out_of_bag_sql = (
            f"(SELECT node_key, {self._table.word_columns}, row_id AS stat_0 "
            f"FROM {self._cross_join_trees(self._evaluation_table, tree_indices)} AS tree_rows"
            f"{self._out_of_bag_filter})"
        )
        root_rows = RowPartition(out_of_bag_sql, ("stat_0",), root_count, 0)
        leaf_rows = self.route_to_leaves(root_rows, plan, range(root_count), root_count + len(leaf_values))
        leaf_indices, class_indices, votes = self.objective.list_leaf_votes(leaf_values)
        max_vote = float(np.abs(votes).max())
        self._max_vote = max(self._max_vote, max_vote)
        leaf_votes = dialect.build_inline_table(
            {
                "node_index": ("INTEGER", leaf_indices + root_count),
                "class_index": ("INTEGER", class_indices),
                "vote": ("DOUBLE", votes),
            }
        )
        vote_sql = quantize_sql("vote", compute_quantization_step(max_vote * root_count), dialect)
        table, _ = self._temp_tables.create_table(
            "votes",
            f"SELECT stat_0 AS voted_row_id, class_index, sum({vote_sql}) AS vote_sum, count(*) AS vote_count\n"
            f"FROM {leaf_rows.relation_sql} AS node_rows JOIN {leaf_votes} AS leaf_votes "
            f"ON {dialect.integer_divide('node_key', self.objective.key_class_count)} = node_index GROUP BY 1, 2",
        )
        self._vote_tables.append(table)
        self.release_rows(leaf_rows)

    def compute_out_of_bag_error(self) -> float | None:
        dialect, objective = self._dialect, self.objective
        votes_sql = self._sum_votes()
        predictions_sql, error_sql = objective.compile_out_of_bag_error(votes_sql, "target", dialect)
        error_step = compute_quantization_step(objective.compute_out_of_bag_error_bound(self._max_vote))
        [(total_weight, total_error)] = self._engine.fetch_all(
            f"SELECT sum({quantize_sql('weight', objective.weight_step, dialect)}), "
            f"sum({quantize_sql(f'weight * {error_sql}', error_step, dialect)})\n"
            f"FROM {self._evaluation_table} JOIN {predictions_sql} AS predictions ON row_id = voted_row_id WHERE row_id > 0"
        )
        return total_error / total_weight if total_weight else None

    def compute_out_of_bag_brier_score(self, prior_weights: Floats) -> float | None:
        """Return the mean Brier score of a classifier's out-of-bag probabilities, or None if no row has any.

        The weight of each row of class c is multiplied by `prior_weights[c]`.
        """
        dialect, weight_step = self._dialect, self.objective.weight_step
        scores_query = (
            "SELECT target, weight, 1 - 2 * sum(CASE WHEN class_index = target THEN vote_sum ELSE 0 END) / sum(vote_sum) "
            "+ sum(vote_sum * vote_sum) / (sum(vote_sum) * sum(vote_sum)) AS brier_score\n"
            f"FROM {self._evaluation_table} JOIN {self._sum_votes()} AS votes ON row_id = voted_row_id "
            "WHERE row_id > 0 GROUP BY row_id, target, weight"
        )
        class_indices, weights, losses = self._engine.fetch_numpy(
            f"SELECT target, sum({quantize_sql('weight', weight_step, dialect)}) AS total_weight, "
            f"sum({quantize_sql('weight * brier_score', 2 * weight_step, dialect)}) AS total_loss\n"
            f"FROM ({scores_query}) AS row_scores GROUP BY target ORDER BY target ASC"
        )
        factors = prior_weights[class_indices.astype(np.int64)]
        return float(factors @ losses / total_weight) if (total_weight := factors @ weights) else None

    def build_prediction_query(self, model: ModelData) -> str:
        """Return the query for the out-of-bag predictions of the forest `model`, and for a sample of its own."""
        if model.target.is_regression:
            _, _, [vote_for_zero] = self.objective.list_leaf_votes(np.zeros((1, 1)))
            mean_sql = (
                f"sum(vote_sum) / sum(vote_count) - {self._dialect.format_double(float(vote_for_zero))}"
            )
        else:
            class_vote_sql = f"CASE WHEN class_index = {get_positive_class(model)} THEN vote_sum ELSE 0 END"
            mean_sql = f"sum({class_vote_sql}) / sum(vote_sum)"
        means_sql = (
            f"(SELECT voted_row_id, {mean_sql} AS mean_vote FROM {self._sum_votes()} AS votes GROUP BY 1)"
        )
        from_sql = f"{self._evaluation_table} JOIN {means_sql} AS means ON row_id = voted_row_id"
        return build_prediction_query(self._table, from_sql, "mean_vote", "row_id > 0")

    def _sum_votes(self) -> str:
        """Return a relation with the `vote_sum` and `vote_count` of all the trees, by `voted_row_id` and `class_index`."""
        all_votes = " UNION ALL ".join(f"SELECT * FROM {table}" for table in self._vote_tables)
        vote_sql = quantize_sql(
            "vote_sum", compute_quantization_step(self._max_vote * self._tree_count), self._dialect
        )
        return (
            f"(SELECT voted_row_id, class_index, sum({vote_sql}) AS vote_sum, sum(vote_count) AS vote_count "
            f"FROM ({all_votes}) AS batch_votes GROUP BY 1, 2)"
        )

    def _cross_join_trees(self, table: str, tree_indices: range) -> str:
        """Return a relation with each row of `table` once per tree of `tree_indices`.

        It adds `node_key`, which encodes the tree's root node and the row's class, and `bootstrap_hash`, the random
        integer that decides the row's number of copies in that tree.
        """
        tree_table_sql = self._dialect.build_inline_table({"tree_index": ("INTEGER", tree_indices)})
        key_sql = self.objective.compile_row_key(f"(tree_index - {tree_indices.start})", "target")
        hash_sql = self._dialect.hash_values_twice(get_sampling_hash_column(self._table), "tree_index")
        return (
            f"(SELECT *, {key_sql} AS node_key, {hash_sql} AS bootstrap_hash "
            f"FROM {table} CROSS JOIN {tree_table_sql} AS trees)"
        )
