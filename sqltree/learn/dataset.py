"""The protocols through which the learner requests aggregates of the training rows.

`sqltree.training.queries` implements them in SQL. `Dataset` serves every tree. The others add what one
algorithm needs: `Subsampler` for large tables, `BootstrapDataset` for random forests, `ScoreTable` for
gradient boosting and `ReweightedDataset` for C5.0 boosting. Rule sets use
`sqltree.learn.rules.predicates.RuleCoverage`.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from sqltree.errors import SqltreeError
from sqltree.learn.arrays import Bools, Floats, Ints
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.histogram import Histogram
from sqltree.learn.objectives import Objective
from sqltree.learn.partition_plan import PartitionPlan
from sqltree.learn.tree_node import TreeNode

NO_FOLD = -1  # a fold that contains no row, so that all rows are outside it

type LeafValues = Mapping[TreeNode, float]
"""The score increment of each node of gradient boosting trees, with the learning rate applied."""


def make_source_changed_error() -> SqltreeError:
    """Return the error to raise when the training table's rows changed between two queries of one fit."""
    return SqltreeError(
        "The source changed while it was read. Train again, inside a transaction or on a copy."
    )


@dataclass(frozen=True)
class RowPartition:
    """A handle to rows in the database, each assigned to a node index. Only a `Dataset` reads its fields.

    Attributes:
        relation_sql: A table name or parenthesized query, without an alias.
        stat_expressions: SQL for each statistic that a row carries; "1" for the weight of unweighted rows.
        node_count: An exclusive upper bound on the rows' node indices.
        row_count: The number of rows, or an estimate of it, for choosing query plans.
        temp_tables: The temporary tables that `Dataset.release_rows` drops.
        is_routed_in_query: Whether each scan of `relation_sql` computes the rows' nodes again.
    """

    relation_sql: str
    stat_expressions: tuple[str, ...]
    node_count: int
    row_count: int
    temp_tables: tuple[str, ...] = ()
    is_routed_in_query: bool = False


@dataclass(frozen=True)
class NodeStatistics:
    """The objective's statistics (such as class weights), summed by tree node and by pattern of missing values.

    A row's pattern is a bitmask that records which splits on its path found its value missing. The arrays have one
    item per distinct (node index, bitmask) pair, sorted by node. `stats` has shape (stat_count, pair_count).
    """

    node_indices: Ints
    missing_masks: Ints
    stats: Floats


class Dataset(Protocol):
    """Binned training rows that the database can assign to nodes, move down trees and aggregate."""

    @property
    def bin_mappers(self) -> Sequence[BinMapper]:
        """One mapper per feature, by feature index."""

    @property
    def objective(self) -> Objective:
        """The objective that defines which statistics are summed (such as class weights), without a split criterion
        or costs set.
        """

    @property
    def subsampler(self) -> Subsampler | None:
        """The provider of a row sample from which a large table's splits near the root are chosen, or None to use all
        rows.
        """

    @property
    def forward_fold_count(self) -> int:
        """The number of forward-chaining (time series) validation folds, or 0 if the folds are not ordered by date."""

    def create_partition_plan(self, split_count: int, /) -> PartitionPlan:
        """Return an empty row-routing table, laid out efficiently for about `split_count` splits on this dataset's
        rows.
        """

    def select_rows(self, folds: Sequence[int], inside: bool) -> RowPartition:
        """Return a handle that assigns to node i the rows inside fold `folds[i]` or, if not `inside`, those outside
        it.
        """

    def build_histograms(self, rows: RowPartition, node_count: int, /) -> Histogram:
        """Return the histograms of all features at the nodes whose index is below `node_count`."""

    def partition_rows(self, rows: RowPartition, plan: PartitionPlan, /) -> RowPartition:
        """Move `rows` down one level by the splits in `plan`, and return a handle to the rows at their new nodes."""

    def route_from_roots(
        self, rows: RowPartition, roots: Sequence[TreeNode], node_indices: Mapping[TreeNode, int], /
    ) -> RowPartition:
        """Return a handle to the rows that reach one of the leaves in `node_indices`, at that leaf's index.

        `rows` has the rows of `roots[i]` at node i, and must outlive the result. No statement runs. The trees must
        have no surrogates and no fractional routing, and the target no classes.
        """

    def route_to_leaves(
        self, rows: RowPartition, plan: PartitionPlan, start_nodes: Sequence[int], node_count: int, /
    ) -> RowPartition:
        """Move the rows at `start_nodes` through the splits in `plan`, and return a handle to those rows at their
        final nodes.

        Node indices below `node_count` are final. A row at a higher index is between two splits and keeps moving.
        """

    def aggregate_by_node(self, rows: RowPartition, plan: PartitionPlan, /) -> NodeStatistics:
        """Move `rows` through the splits in `plan`, and return the objective's statistics summed at every node they
        visit.
        """

    def union_rows(self, rows: RowPartition, other_rows: RowPartition, /) -> RowPartition:
        """Return a handle to `rows` and `other_rows` together. Releasing the result drops the temporary tables of
        both.
        """

    def release_rows(self, rows: RowPartition, /) -> None:
        """Drop the temporary tables of `rows`, which must not be used afterwards."""


class Subsampler(Protocol):
    """Access to a random sample of a large table, and to the full table once a tree has been grown on the sample.

    The `fold` argument of each method is the validation fold whose rows are left out.
    """

    @property
    def sample_fraction(self) -> float:
        """The fraction of the rows that the subsample contains."""

    @property
    def observation_weight(self) -> float:
        """The mean row weight in the subsample that counts as one observation, such as 4 if every row is stored four
        times.
        """

    def select_subsample(self, fold: int, /) -> RowPartition:
        """Return a uniform hash sample of the rows outside `fold`, assigned to node 0."""

    def aggregate_by_leaf(self, fold: int, root: TreeNode, leaves: Sequence[TreeNode], /) -> Floats:
        """Route every row outside `fold` down from `root`, and return the objective's statistics summed at each of
        `leaves`.

        The result has shape (stat_count, len(leaves)).
        """

    def select_leaf_rows(self, fold: int, root: TreeNode, leaves: Sequence[TreeNode], /) -> RowPartition:
        """Route every row outside `fold` down from `root`, and return a handle with the rows of `leaves[i]` at node
        i.
        """

    def open_snapshot(self, fold: int, root_stats: Floats, /) -> AbstractContextManager[None]:
        """Return a context manager within which all reads, including that of the held-out `fold`, see one table
        snapshot.

        `root_stats` are the training rows' summed statistics from an earlier read, for detecting that the source has
        changed.
        """


class BootstrapDataset(Dataset, Protocol):
    """A dataset from which each tree of a random forest draws its own bootstrap sample."""

    @property
    def tree_batch_size(self) -> int:
        """The number of trees to grow together, sharing each scan."""

    def sample_bootstrap(self, tree_indices: range, /) -> RowPartition:
        """Return a handle to the trees' bootstrap samples, in which the rows drawn for tree `tree_indices[i]` have
        node index i.
        """

    def build_feature_histograms(self, rows: RowPartition, feature_mask: Bools, /) -> Histogram:
        """Return the histogram of feature f at node i wherever `feature_mask[i, f]` is True."""

    def predict_out_of_bag(self, tree_indices: range, plan: PartitionPlan, leaf_values: Floats, /) -> None:
        """Record each tree's predictions for the rows outside its bootstrap sample.

        `plan` holds the trees' splits. In its node numbering, tree `tree_indices[i]` starts at node i, and node
        `len(tree_indices) + j` is the leaf that predicts `leaf_values[j]`.
        """

    def compute_out_of_bag_error(self) -> float | None:
        """Return the mean error of the averaged out-of-bag predictions, or None if no row has one."""


@dataclass(frozen=True)
class BoostingRound:
    """The input of one round of gradient boosting.

    Attributes:
        dataset: Aggregates gradients and hessians; its objective is a `SecondOrderLoss`.
        rows: The rows sampled for this round, with the gradients of score i at node i.
        root_stats: The summed statistics of each score's rows, of shape (3, scores), where they are already known.
        observation_weight: The row weight that counts as one independent observation in `rows`.
        validation_sums: The total loss before this round, and the total weight, of each ensemble's validation rows.
            The shape is (2, ensembles).
    """

    dataset: Dataset
    rows: RowPartition
    root_stats: Floats | None
    observation_weight: float
    validation_sums: Floats

    def compute_validation_losses(self, trial_count: int) -> list[float]:
        """Return the mean validation loss of each of `trial_count` equal runs of consecutive ensembles, or [] if there
        are no validation rows.
        """
        losses, weights = self.validation_sums.reshape(2, trial_count, -1).sum(axis=2)
        return list((losses / weights).tolist()) if weights.all() else []


class ScoreTable(Protocol):
    """The current gradient boosting scores of every row, in each of the ensembles that are grown together.

    Scores are numbered consecutively: all those of the first ensemble, then those of the second, and so on.
    """

    @property
    def grown_folds(self) -> Sequence[int]:
        """For each boosting ensemble trained in parallel, the fold left out of its training rows. In a fit, the first
        ensemble becomes the model; any others only measure validation loss.
        """

    def initialize_scores(self, base_scores: Sequence[float], /) -> None:
        """Set every row's raw boosting scores (such as log odds per class) to their starting values, the i-th to
        `base_scores[i]`.
        """

    def add_trees(self, roots: Sequence[TreeNode], leaf_values: LeafValues, /) -> None:
        """Route each row down the tree `roots[i]`, and add the `leaf_values` item of the node it reaches to its i-th
        raw boosting score.
        """

    def compute_residual_quantiles(self, roots: Sequence[TreeNode], level: float, /) -> dict[TreeNode, float]:
        """Return the quantile at `level` of the target minus the i-th score, for the training rows at each leaf of the
        tree `roots[i]`. A leaf without rows is omitted.
        """

    def compute_balanced_base_score(self, tree_count: int, /) -> float:
        """Return the base score with which the first `tree_count` trees of the first ensemble, which has a log link,
        predict the rows' observed total, as `BoostingLoss.compile_totals` defines it.
        """

    def prepare_round(self, round_index: int, feature_indices: Sequence[int], /) -> BoostingRound:
        """Return the input of boosting round `round_index`: its sampled rows with gradients at the current scores,
        and the validation loss so far.

        The round's dataset has only the features `feature_indices`, renumbered from 0, as do the trees that are added next.
        """


class ReweightedDataset(Protocol):
    """Rows for C5.0 boosting, each of which has an original weight and a current weight."""

    @property
    def dataset(self) -> Dataset:
        """The rows with their current weights."""

    def scale_class_weights(self, factors: Floats, /) -> None:
        """Multiply the original and the current weight of every row of class c by `factors[c]`."""

    def aggregate_leaf_weights(self, plan: PartitionPlan, leaf_count: int, /) -> tuple[Floats, Floats]:
        """Route all rows through the splits in `plan`, and return the sums of their current and of their original
        weights.

        `plan` numbers the leaves from 0 and gives the root the index `leaf_count`. Both results have shape (classes,
        leaves).
        """

    def update_weights(self, current_factors: Floats, original_factors: Floats, /) -> None:
        """Set each row's current weight to current factor * current weight + original factor * original weight.

        Both factor arrays have shape (classes, leaves), and are indexed by the row's class and by the leaf that it
        reached in the last `aggregate_leaf_weights` call.
        """
