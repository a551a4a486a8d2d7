"""Train on a large table by encoding only a hash sample, and other rows when the learner requests them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.aggregation import aggregate_node_totals
from sqltree.learn.arrays import WEIGHT_TOLERANCE, Floats
from sqltree.learn.dataset import NO_FOLD, RowPartition, make_source_changed_error
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.subsampling import can_finish_on_subsample, supports_subsampling
from sqltree.learn.tree_node import TreeNode
from sqltree.sql.dialects import EngineDialect
from sqltree.training.preprocessing.bit_packing import EncodedTable, RowEncoder
from sqltree.training.preprocessing.staging import StagedRows
from sqltree.training.queries.dataset import SqlDataset
from sqltree.training.queries.folds import VALIDATION_FOLD, FoldedRows
from sqltree.training.queries.forward_folds import plan_forward_folds
from sqltree.training.queries.fragments import compile_stat_items, name_stat_columns
from sqltree.training.queries.leaf_assignment import RawRowPredicates, compile_leaf_assignment
from sqltree.training.queries.row_hashing import (
    MIN_DISTINCT_FRACTION,
    compile_hash_fold,
    compile_target_position,
)

MIN_ROWS_TO_SUBSAMPLE = 800_000
_MAX_SAMPLE_FRACTION = 0.25
_MAX_SAMPLE_ROWS = 1_250_000
_MAX_HASHED_FEATURES = 12  # those with the most bins, which are enough to distinguish the rows of most tables
_MAX_WEIGHT_TO_MEAN_RATIO = 10  # of the largest row weight to the mean
_MIN_SAMPLED_ROW_GROUPS = 2000  # keys or sets of copies, each of which is sampled whole
# These suffice to choose a tree's size and shrinkage, which saves a pass over the table for further validation rows.
_MIN_VALIDATION_OBSERVATIONS = 50_000
_MIN_VALIDATION_MINORITY_OBSERVATIONS = 2000


def try_subsample(
    temp_tables: TempTableScope, encoder: RowEncoder, parameters: TrainingParameters
) -> SubsampledDataset | None:
    """Encode a hash sample of the staged rows, and return a dataset for training on it.

    Returns None if `parameters` require all rows, or if the rows are too few, too uneven in weight or too
    often duplicated for a representative sample.
    """
    engine, dialect, staged = temp_tables.engine, temp_tables.engine.dialect, encoder.staged
    sample_fraction = min(_MAX_SAMPLE_FRACTION, _MAX_SAMPLE_ROWS / staged.row_count)
    min_row_count = MIN_ROWS_TO_SUBSAMPLE
    if not can_finish_on_subsample(parameters, sample_fraction * staged.row_count):
        min_row_count *= 10  # all rows must be encoded eventually, so sampling pays only on a larger table
    if (
        staged.row_count < min_row_count
        or staged.max_weight > _MAX_WEIGHT_TO_MEAN_RATIO * _compute_mean_weight(staged)
        or staged.has_validation
        or not supports_subsampling(parameters)
    ):
        return None

    fold_sql = compile_hash_fold(dialect, "row_hash", parameters.seed, parameters.folds)
    folded_sql = (
        f"(SELECT *, {fold_sql} AS fold "
        f"FROM (SELECT *, {_compile_row_hash(dialect, encoder)} AS row_hash FROM {staged.relation_sql} AS staged) AS hashed)"
    )
    extra_columns = ["row_hash", *staged.unit_columns]
    if staged.is_weighted:
        extra_columns.append("weight")
    if parameters.uses_validation_rows:
        extra_columns.append("fold")
    is_sampled = dialect.build_sample_predicate(sample_fraction, "row_hash")
    table, row_count = encoder.create_encoded_table(
        f"(SELECT * FROM {folded_sql} AS folded WHERE {is_sampled})", extra_columns
    )
    [(distinct_count,)] = engine.fetch_all(f"SELECT {dialect.approx_count_distinct('row_hash')} FROM {table}")
    relative_size_error = abs(row_count / (sample_fraction * staged.row_count) - 1)
    if staged.has_unit_hash:  # units of very uneven sizes distort the sample's size
        is_representative = relative_size_error <= 0.1 and distinct_count >= _MIN_SAMPLED_ROW_GROUPS
    else:  # identical rows are sampled together, so many of them distort its size or its number of hashes
        is_representative = (
            relative_size_error <= 0.02 and distinct_count >= MIN_DISTINCT_FRACTION * row_count
        )
    if not is_representative:
        temp_tables.drop_table(table)
        return None

    sample = encoder.describe_table(table, row_count)
    folds = FoldedRows(table, sample.is_weighted)
    if parameters.uses_validation_rows and (
        forward_folds := plan_forward_folds(engine, sample, parameters.folds, is_holdout=True)
    ):
        folds = FoldedRows(forward_folds.add_period_column(table), sample.is_weighted, forward_folds)
        folded_sql = forward_folds.add_period_column(folded_sql)
    dataset = SubsampledDataset(
        temp_tables, encoder, sample, folds, folded_sql, parameters.observation_weight
    )
    if parameters.prune == "auto" and not folds.forward_folds:
        dataset.try_validate_on_subsample(is_sampled)
    return dataset


def _compute_mean_weight(staged: StagedRows) -> float:
    return staged.total_weight / staged.row_count if staged.is_weighted else 1.0


def _compile_row_hash(dialect: EngineDialect, encoder: RowEncoder) -> str:
    """Return SQL for the hash that decides a row's fold and whether the row is in the subsample."""
    if encoder.staged.has_unit_hash:
        return "unit_hash"
    return compile_content_hash(dialect, encoder)


def compile_content_hash(dialect: EngineDialect, encoder: RowEncoder) -> str:
    """Return SQL for a hash of a staged row's values that depends neither on row order nor on the target's unit."""
    indices_by_bin_count = sorted(
        encoder.encodings, key=lambda feature_index: -encoder.encodings[feature_index].bin_mapper.bin_count
    )
    return dialect.hash_values(
        *(f"feature_{feature_index}" for feature_index in indices_by_bin_count[:_MAX_HASHED_FEATURES]),
        compile_target_position(dialect, encoder.target_encoding.target_range),
    )


class SubsampledDataset(SqlDataset):
    """A dataset for a large table that bins only a hash sample, and other rows when the learner requests them.

    It also implements `sqltree.learn.dataset.Subsampler`, which documents the added methods. `sample` is the binned
    subsample, and `folds` are its folds. `folded_sql` is a relation of all the unbinned rows, with the same fold
    columns. `observation_weight` is the row weight that counts as one sample in statistical tests: 1, or more if rows
    are correlated.
    """

    def __init__(
        self,
        temp_tables: TempTableScope,
        encoder: RowEncoder,
        sample: EncodedTable,
        folds: FoldedRows,
        folded_sql: str,
        observation_weight: float,
    ) -> None:
        super().__init__(temp_tables, sample, encoder.target_encoding.objective, folds)
        self.subsampler = self
        self.sample_fraction = sample.row_count / encoder.staged.row_count
        self._mean_row_weight = _compute_mean_weight(encoder.staged)
        self.observation_weight = max(observation_weight, self._mean_row_weight)  # a row is sampled whole
        self._encoder, self._staged, self._folded_sql = encoder, encoder.staged, folded_sql
        self._stat_expressions = self._compile_row_statistics(encoder.staged.is_weighted)
        self._staged_columns = [*encoder.feature_columns, encoder.staged.target_columns, "weight"]
        self._prefetched_validation_rows: RowPartition | None = None
        self._sampled_validation_stats: Floats | None = None  # set if only the subsample has validation rows

    def try_validate_on_subsample(self, is_sampled_sql: str) -> None:
        """If the subsample has enough validation rows, make all the other rows of the table training rows.

        `is_sampled_sql` is the predicate that selects the subsample from the unbinned rows.
        """
        stats = aggregate_node_totals(self, super().select_rows([VALIDATION_FOLD], inside=True), 1)
        stats_in_observations = stats / self.observation_weight
        minority_weight = self.objective.compute_minority_weight(stats_in_observations)
        if self.objective.compute_weight(stats_in_observations)[0] < _MIN_VALIDATION_OBSERVATIONS or (
            minority_weight is not None and minority_weight[0] < _MIN_VALIDATION_MINORITY_OBSERVATIONS
        ):
            return
        self._sampled_validation_stats = stats
        self._folded_sql = (
            f"(SELECT {', '.join(self._staged_columns)}, CASE WHEN {is_sampled_sql} THEN fold ELSE {NO_FOLD} END "
            f"AS fold FROM {self._folded_sql} AS hash_folds)"
        )

    def select_subsample(self, fold: int) -> RowPartition:
        return super().select_rows([fold], inside=False)

    def select_rows(self, folds: Sequence[int], inside: bool) -> RowPartition:
        """Encode all the table's rows that are inside, or outside, the single fold in `folds`."""
        [fold] = folds
        if inside and fold != NO_FOLD and self._sampled_validation_stats is not None:
            return super().select_rows(folds, inside)
        if inside and self._prefetched_validation_rows:
            rows, self._prefetched_validation_rows = self._prefetched_validation_rows, None
            return rows
        staged_sql = self._select_staged_rows(fold, inside)
        return self._encode_rows(f"(SELECT *, 0 AS node_index FROM {staged_sql} AS staged)", 1)

    @contextmanager
    def open_snapshot(self, fold: int, root_stats: Floats) -> Iterator[None]:
        with self._engine.open_snapshot() as is_later_than_statistics:
            if is_later_than_statistics:
                self._staged.check_source_unchanged()
            yield
            validation_rows = None if fold == NO_FOLD else self.select_rows([fold], inside=True)
            self._prefetched_validation_rows = validation_rows
        # A row with a new value has no bin, so its weight would be missing from the total. Forward folds need not
        # cover all the rows, but then the tree that is grown on all of them detects it.
        if validation_rows and not self.forward_fold_count:
            validation_stats = aggregate_node_totals(self, validation_rows, 1)[:, 0]
            total_weight = self.objective.compute_node_weight(root_stats + validation_stats)
            expected_weight = self._mean_row_weight * self._staged.row_count
            if abs(total_weight - expected_weight) > self._mean_row_weight / 2 + WEIGHT_TOLERANCE:
                raise make_source_changed_error()

    def aggregate_by_leaf(self, fold: int, root: TreeNode, leaves: Sequence[TreeNode]) -> Floats:
        class_row_counts = self._encoder.target_encoding.class_row_counts
        if not root.split and fold == NO_FOLD and class_row_counts:
            return np.array([class_row_counts]).T
        if not root.split and class_row_counts and self._sampled_validation_stats is not None:
            return np.asarray(np.array([class_row_counts]).T - self._sampled_validation_stats)
        predicate_writer, leaf_indices = RawRowPredicates(self._dialect, self._encoder), _index_leaves(leaves)
        node_count = len(leaves) + 1  # the extra node collects the rows of all other leaves
        node_sql = compile_leaf_assignment(
            root, predicate_writer, lambda leaf: leaf_indices.get(leaf, str(len(leaves)))
        )
        target_select_item, target_join = self._encoder.compile_target()
        staged_sql = predicate_writer.join_flag_columns(
            self._select_staged_rows(fold, inside=False), self._staged_columns
        )
        assigned_sql = (
            f"(SELECT {node_sql} AS node_index, {target_select_item}, weight "
            f"FROM {staged_sql} AS staged{target_join})"
        )
        # With a narrow key, DuckDB aggregates in an array instead of a hash table.
        key_type = "SMALLINT" if node_count * self.objective.key_class_count < 2**15 else "INTEGER"
        key_sql = self._dialect.cast(self.objective.compile_row_key("node_index", "target"), key_type)
        keyed_sql = (
            f"(SELECT {key_sql} AS node_key{compile_stat_items(self._stat_expressions)} "
            f"FROM {assigned_sql} AS assigned)"
        )
        rows = RowPartition(keyed_sql, name_stat_columns(self._stat_expressions), node_count, 0)
        return aggregate_node_totals(self, rows, node_count)[:, :-1]

    def select_leaf_rows(self, fold: int, root: TreeNode, leaves: Sequence[TreeNode]) -> RowPartition:
        predicate_writer, leaf_indices = RawRowPredicates(self._dialect, self._encoder), _index_leaves(leaves)
        is_selected = compile_leaf_assignment(
            root, predicate_writer, lambda leaf: "TRUE" if leaf in leaf_indices else "FALSE"
        )
        node_sql = compile_leaf_assignment(root, predicate_writer, leaf_indices.get)
        staged_sql = predicate_writer.join_flag_columns(
            self._select_staged_rows(fold, inside=False), self._staged_columns
        )
        return self._encode_rows(
            f"(SELECT {', '.join(self._staged_columns)}, {node_sql} AS node_index "
            f"FROM {staged_sql} AS staged WHERE {is_selected})",
            len(leaves),
        )

    def _select_staged_rows(self, fold: int, inside: bool) -> str:
        _, where_clause = self._compile_fold_filter([fold], inside)
        return f"(SELECT {', '.join(self._staged_columns)} FROM {self._folded_sql} AS folded{where_clause})"

    def _encode_rows(self, relation_sql: str, node_count: int) -> RowPartition:
        """Bin and bit-pack the rows of `relation_sql` into a temporary table, and return them partitioned by node.

        Each row's node is its column `node_index`, which is below `node_count`.
        """
        select_list = (
            f"{self.objective.compile_row_key('node_index', 'target')} AS node_key, "
            f"{self._table.word_columns}{compile_stat_items(self._stat_expressions)}"
        )
        extra_columns = ["node_index", "weight"] if self._staged.is_weighted else ["node_index"]
        table, row_count = self._encoder.create_encoded_table(relation_sql, extra_columns, select_list)
        return RowPartition(table, name_stat_columns(self._stat_expressions), node_count, row_count, (table,))


def _index_leaves(leaves: Sequence[TreeNode]) -> dict[TreeNode, str]:
    """Return each leaf's index in `leaves`, as an SQL literal."""
    return {leaf: str(index) for index, leaf in enumerate(leaves)}
