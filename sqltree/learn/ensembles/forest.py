"""Random forests (Breiman 2001). A batch of trees shares each scan, and a node aggregates only its sampled features."""

from collections.abc import Callable, Sequence
from typing import override

import numpy as np

from sqltree.learn.arrays import Bools, Floats
from sqltree.learn.dataset import NO_FOLD, BootstrapDataset, RowPartition
from sqltree.learn.expansion import ExpansionStrategy, NodeBatch
from sqltree.learn.frontier import Frontier
from sqltree.learn.groups import find_by_column_index, recompute_root_stats_from_children
from sqltree.learn.grower import TreeGrower
from sqltree.learn.objectives.quantization import round_significant
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.partition_plan import PartitionPlanBuilder, build_prediction_plan
from sqltree.learn.root_statistics import RootStatistics
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.monotonic import clip_estimates_to_bounds, get_monotonic_directions
from sqltree.learn.splitting.selection_bias import compute_excess_dof_fractions, estimate_noise_fractions
from sqltree.learn.stopping import StoppingRules
from sqltree.learn.tree_builder import build_tree
from sqltree.learn.tree_node import TreeNode
from sqltree.model.ensemble import Aggregation, Ensemble, ValidationHistory
from sqltree.model.schema import Target
from sqltree.model.tree import StopReason, Tree


def fit_forest(
    dataset: BootstrapDataset,
    target: Target,
    parameters: TrainingParameters,
    root_statistics: RootStatistics,
    on_batch: Callable[[int], None],
) -> Ensemble:
    """Fit `n_trees` trees in batches, calling `on_batch` with the number of trees completed before each batch."""
    assert parameters.n_trees
    objective = root_statistics.objective
    noise_fractions = _compute_noise_fractions(dataset, parameters)
    trees: list[Tree] = []
    for first_tree_index in range(0, parameters.n_trees, dataset.tree_batch_size):
        on_batch(first_tree_index)
        tree_indices = range(
            first_tree_index, min(first_tree_index + dataset.tree_batch_size, parameters.n_trees)
        )
        grower = TreeGrower(
            dataset,
            target,
            parameters,
            [NO_FOLD] * len(tree_indices),
            dataset.sample_bootstrap(tree_indices),
            objective=objective,
            expansion=FeatureSubsamplingExpansion(
                dataset,
                parameters,
                np.random.default_rng([parameters.seed, first_tree_index]),
                noise_fractions,
            ),
        )
        grower.grow_trees()
        for root in grower.roots:
            if not objective.compute_weight(root.stats):  # a table of a few rows can give an empty sample
                root.stats = root_statistics.stats
            elif parameters.by:
                recompute_root_stats_from_children(root, objective)
            if parameters.monotone:
                clip_estimates_to_bounds(
                    root, get_monotonic_directions(parameters, dataset.bin_mappers), objective
                )
        batch_trees = [build_tree(root, dataset.bin_mappers, objective) for root in grower.roots]
        _predict_out_of_bag(dataset, tree_indices, grower.roots, batch_trees)
        trees += batch_trees

    validation_history = None
    if (out_of_bag_error := dataset.compute_out_of_bag_error()) is not None:
        validation_history = ValidationHistory(
            "out of bag", objective.error_metric_name, (round_significant(out_of_bag_error, 10),)
        )
    return Ensemble(tuple(trees), Aggregation.MEAN, root_statistics.root, held_out=validation_history)


def _compute_noise_fractions(dataset: BootstrapDataset, parameters: TrainingParameters) -> Floats:
    """Return, per feature, the fraction of the target's variance between bins that noise explains, estimated on all
    rows.

    If no feature has high cardinality, the query is skipped and every fraction is 1.
    """
    if not compute_excess_dof_fractions(dataset.bin_mappers).any():
        return np.ones(len(dataset.bin_mappers))
    rows = dataset.select_rows([NO_FOLD], inside=False)
    histogram = dataset.build_histograms(rows, 1)
    dataset.release_rows(rows)
    root = TreeNode(histogram.compute_node_totals(1)[:, 0])
    return estimate_noise_fractions(
        SplitContext([root], histogram, dataset.bin_mappers, dataset.objective, parameters)
    )


def _predict_out_of_bag(
    dataset: BootstrapDataset, tree_indices: range, roots: Sequence[TreeNode], trees: Sequence[Tree]
) -> None:
    """Have `dataset` record the out-of-bag predictions of `trees`, which were built from `roots`."""
    learner_model_node_pairs = [
        *zip(root.iter_nodes(), tree.nodes, strict=True) for root, tree in zip(roots, trees, strict=True)
    ]
    leaf_values = {
        node: model_node.estimate for node, model_node in learner_model_node_pairs if not node.split
    }
    # Rows enter at placeholder nodes, because a root that is a leaf must be numbered among the leaves.
    placeholder_roots = [TreeNode(root.stats) for root in roots]
    nodes = [*placeholder_roots, *leaf_values, *(node for node, _ in learner_model_node_pairs if node.split)]
    routing_plan = build_prediction_plan(nodes, dataset.bin_mappers, dataset.objective)
    node_indices = {node: node_index for node_index, node in enumerate(nodes)}
    for placeholder_index, root in enumerate(roots):
        routing_plan.forward_rows(placeholder_index, node_indices[root])
    dataset.predict_out_of_bag(tree_indices, routing_plan, np.array(list(leaf_values.values())))


class FeatureSubsamplingExpansion(ExpansionStrategy):
    """Builds each node's histograms for a random subset of the features, of relative size `feature_sample`.

    A child samples other features than its parent, so no histogram can be derived by subtraction. A node
    is searched again at the next level, with a new sample, if its sampled features all turn out to be constant,
    or if it has no split because a high-cardinality feature was rejected as noise.
    """

    def __init__(
        self,
        dataset: BootstrapDataset,
        parameters: TrainingParameters,
        rng: np.random.Generator,
        noise_fractions: Floats,
    ) -> None:
        self._dataset, self._parameters, self._rng = dataset, parameters, rng
        self._noise_fractions = noise_fractions
        # All have shape (nodes of the current level, features).
        self._is_sampled = np.zeros((0, 0), dtype=bool)
        self._is_constant = np.zeros((0, 0), dtype=bool)  # in the histograms of the node or of an ancestor
        self._is_rejected = np.zeros((0, 0), dtype=bool)  # in an earlier sample at the node itself

    @override
    def start_growth(
        self, nodes: list[TreeNode], rows: RowPartition, stopping: StoppingRules
    ) -> NodeBatch | None:
        bin_mappers = self._dataset.bin_mappers
        self._is_constant = np.zeros((len(nodes), len(bin_mappers)), dtype=bool)
        self._is_rejected = np.zeros_like(self._is_constant)
        if self._parameters.by:
            self._is_constant[:, find_by_column_index(bin_mappers, self._parameters.by)] = True
        for node_index in np.flatnonzero(self._is_constant.all(axis=1)).tolist():
            nodes[node_index].stop_reason = StopReason.IDENTICAL
        node_indices = {node: node_index for node_index, node in enumerate(nodes) if stopping.can_split(node)}
        if not node_indices:
            self._dataset.release_rows(rows)
            return None
        return self._build_sampled_feature_histograms(node_indices, rows)

    @override
    def prepare_search(self, context: SplitContext) -> None:
        context.noise_fractions = self._noise_fractions

    @override
    def record_search(self, frontier: Frontier, context: SplitContext) -> None:
        """Record which features the split search in `context` found constant at each node.

        Where a node stays unsplit and a feature was rejected as noise, also exclude the features just tried from its
        next random sample.
        """
        frontier_indices = [frontier.node_indices[node] for node in context.nodes]
        self._is_constant[frontier_indices] |= context.segment_sizes.reshape(len(frontier_indices), -1) == 1
        for node_index in np.unique(np.flatnonzero(context.is_noise) // context.feature_count).tolist():
            if not context.nodes[node_index].split:
                frontier_index = frontier_indices[node_index]
                self._is_rejected[frontier_index] |= (
                    self._is_sampled[frontier_index] & ~self._is_constant[frontier_index]
                )

    @override
    def select_parents(self, searched: NodeBatch) -> list[list[TreeNode]]:
        """Return all the `searched` nodes as one batch to expand.

        A node whose sampled features were all constant has its stop reason cleared, so that it samples again, unless
        every feature is constant there.
        """
        is_excluded = self._is_constant | self._is_rejected
        has_no_usable_sampled_feature = ~(self._is_sampled & ~is_excluded).any(axis=1)
        for node, node_index in searched.frontier.node_indices.items():
            if has_no_usable_sampled_feature[node_index]:
                stop_reason = (
                    StopReason.NO_GAIN if self._is_rejected[node_index].any() else StopReason.IDENTICAL
                )
                node.stop_reason = stop_reason if is_excluded[node_index].all() else None
        return [searched.nodes]

    @override
    def expand_nodes(
        self, parents: NodeBatch, stopping: StoppingRules, release_parent_rows: Callable[[], None]
    ) -> NodeBatch | None:
        source_indices = parents.frontier.node_indices
        # Each node of the next level, with the index that its rows are at now.
        source_index_by_next_node: dict[TreeNode, int] = {}
        for node, source_index in source_indices.items():
            if node.split:
                source_index_by_next_node |= {
                    child: source_index for child in node.children if stopping.can_split(child)
                }
            elif not node.stop_reason:
                source_index_by_next_node[node] = source_index
        if not source_index_by_next_node:
            release_parent_rows()
            return None

        node_indices = {node: node_index for node_index, node in enumerate(source_index_by_next_node)}
        routing_plan = self._dataset.create_partition_plan(len(source_indices))
        plan_builder = PartitionPlanBuilder(
            routing_plan, node_indices, self._dataset.objective.compute_node_weight
        )
        for node, source_index in source_indices.items():
            if node in node_indices:
                routing_plan.forward_rows(source_index, node_indices[node])
            elif any(child in node_indices for child in node.children):
                plan_builder.add_training_split(node, source_index)
        next_node_source_indices = list(source_index_by_next_node.values())
        is_resampling = np.array([node in source_indices for node in source_index_by_next_node])
        self._is_constant = self._is_constant[next_node_source_indices]
        self._is_rejected = self._is_rejected[next_node_source_indices] & is_resampling[:, None]
        rows = self._dataset.partition_rows(parents.frontier.rows, routing_plan)
        release_parent_rows()
        return self._build_sampled_feature_histograms(node_indices, rows)

    def _build_sampled_feature_histograms(
        self, node_indices: dict[TreeNode, int], rows: RowPartition
    ) -> NodeBatch:
        """Draw a random feature subset for each node in `node_indices`, and return those nodes with their histograms
        of the drawn features.
        """
        level_node_indices = list(node_indices.values())
        self._is_sampled = np.zeros_like(self._is_constant)
        self._is_sampled[level_node_indices] = self._sample_features(
            (self._is_constant | self._is_rejected)[level_node_indices]
        )
        histogram = self._dataset.build_feature_histograms(rows, self._is_sampled)
        return NodeBatch(Frontier(node_indices, rows, histogram), list(node_indices))

    def _sample_features(self, is_excluded: Bools) -> Bools:
        """Return a boolean mask of shape (nodes, features) that selects a random `feature_sample` fraction of the
        features for each node, never one marked in `is_excluded`.
        """
        feature_count = is_excluded.shape[1] - (1 if self._parameters.by else 0)
        sampled_feature_count = self._parameters.count_sampled_features(feature_count)
        random_sort_keys = self._rng.random(is_excluded.shape) + is_excluded  # excluded features sort last
        return np.asarray(
            (random_sort_keys <= np.sort(random_sort_keys, axis=1)[:, sampled_feature_count - 1, None])
            & ~is_excluded
        )
