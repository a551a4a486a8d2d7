"""The growth loop: trees are grown one level at a time, and several trees share each scan of the rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sqltree.errors import SqltreeError
from sqltree.learn.aggregation import aggregate_node_totals
from sqltree.learn.arrays import Floats
from sqltree.learn.children import create_children
from sqltree.learn.dataset import Dataset, RowPartition, Subsampler
from sqltree.learn.expansion import AllFeaturesExpansion, ExpansionStrategy, NodeBatch
from sqltree.learn.groups import split_into_groups
from sqltree.learn.leaf_limit import limit_growth
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.forced import apply_forced_split
from sqltree.learn.splitting.lookahead import remove_redundant_splits
from sqltree.learn.splitting.ruled_out import record_ruled_out_features
from sqltree.learn.splitting.selection_bias import compute_null_gain_threshold
from sqltree.learn.splitting.splitter import find_best_splits, find_leaking_features, record_competing_splits
from sqltree.learn.splitting.stop_reasons import determine_stop_reasons
from sqltree.learn.stopping import StoppingRules
from sqltree.learn.subsampling import route_all_rows
from sqltree.learn.tree_node import NO_FEATURE, TreeNode
from sqltree.model.schema import Target

# With prune="auto", a split is insignificant if noise could explain its gain, or if the gain is below this
# fraction of the root's impurity.
_MIN_SIGNIFICANT_GAIN_FRACTION = 1e-4
# Above this many training rows, competing splits are recorded only at nodes with at least this fraction of them.
_MAX_ROWS_TO_RECORD_ALL_COMPETING_SPLITS = 50_000
_MIN_ROW_FRACTION_TO_RECORD_COMPETING_SPLITS = 0.01

PER_TREE_OPTIONS = ("max_depth", "max_leaves", "min_gain", "min_leaf", "min_split")
"""The options in which trees that share their scans may differ. The grower's own `max_depth` must be the greatest."""


class TreeGrower:
    """Grows one unpruned tree per element of `folds`: tree i on the rows outside fold `folds[i]`.

    An ensemble instead passes its own `rows`, with those of tree i at node i. It may also pass an `objective`
    that is already configured, another `expansion` strategy than `AllFeaturesExpansion`, and the `root_stats` of
    `rows`, with a column per tree.

    In tuning, tree i has its own `root_parameters[i]`, which may differ from `parameters` in `PER_TREE_OPTIONS`.

    Attributes:
        objective: The objective, configured with the criterion and costs.
        roots: The root of each tree. Without `rows`, the first becomes the model and the others serve
            pruning.
        groups: For each value of the `by` column, its subtree's root in each tree. Without `by`, just
            `[roots]`.
        leaking_features: The names of features that alone nearly determine the target at the first root.
    """

    def __init__(
        self,
        dataset: Dataset,
        target: Target,
        parameters: TrainingParameters,
        folds: Sequence[int],
        rows: RowPartition | None = None,
        *,
        objective: Objective | None = None,
        expansion: ExpansionStrategy | None = None,
        root_stats: Floats | None = None,
        root_parameters: Sequence[TrainingParameters] = (),
    ) -> None:
        self.dataset, self.parameters, self._folds = dataset, parameters, folds
        is_ensemble = rows is not None
        if dataset.subsampler:
            [fold], placeholder_root = folds, TreeNode(np.zeros(0))
            self._rows = dataset.subsampler.select_subsample(fold)
            root_stats = dataset.subsampler.aggregate_by_leaf(fold, placeholder_root, [placeholder_root])
        else:
            self._rows = dataset.select_rows(folds, inside=False) if rows is None else rows
            if root_stats is None:
                root_stats = aggregate_node_totals(dataset, self._rows, len(folds))
        self.roots = [TreeNode(stats) for stats in root_stats.T]
        self._start_nodes, self.groups = self.roots, [self.roots]
        if parameters.by:
            self._rows, self._start_nodes, self.groups = split_into_groups(
                dataset, self._rows, self.roots, parameters.by
            )
        for root, tree_parameters in zip(self.roots, root_parameters, strict=False):
            for node in root.iter_nodes():
                node.parameters = tree_parameters

        first_root = self.roots[0]
        self._training_weight = dataset.objective.compute_node_weight(first_root.stats)
        if not self._training_weight and not is_ensemble:
            raise SqltreeError(
                f"Too few rows to hold some out for prune={parameters.prune!r}. Use prune='none'."
            )
        self.objective = objective or dataset.objective.configure_for_training(
            target, first_root.stats, parameters.criterion
        )
        self.leaking_features: list[str] = []

        self._expansion = expansion or AllFeaturesExpansion(dataset, self.objective, parameters)
        self._stopping = StoppingRules(dataset, self.objective, parameters)
        self._sample_fraction = 1.0  # the fraction of the training rows that the nodes currently hold
        self._deepest_level = 0
        self._lookahead_nodes: list[TreeNode] = []
        self._min_significant_gain = _MIN_SIGNIFICANT_GAIN_FRACTION * min(
            (float(self.objective.compute_impurity(group_roots[0].stats)) for group_roots in self.groups),
            default=0.0,
        )
        # The nodes of the final model at which competing splits may be recorded.
        self._competing_split_nodes = set() if is_ensemble else {first_root, *first_root.children}

    def grow_trees(self, on_depth: Callable[[int], None] = lambda depth: None) -> None:
        """Grow all the trees in place under `roots`, calling `on_depth` with the greatest depth searched so far."""
        _raise_mmap_threshold()
        nodes: list[TreeNode] = self._start_nodes
        rows: RowPartition | None = self._rows
        if self.dataset.subsampler:
            nodes, rows = self._grow_on_subsample(self.dataset.subsampler, on_depth)
        for group_roots in self.groups:
            assign_ccp_alphas(group_roots, self.objective, self.parameters)
        if rows is not None:
            self._grow_levels(nodes, rows, on_depth)
        remove_redundant_splits(self._lookahead_nodes, self.objective)

    def _grow_on_subsample(
        self, subsampler: Subsampler, on_depth: Callable[[int], None]
    ) -> tuple[list[TreeNode], RowPartition | None]:
        """Grow the levels near the root on a row sample, then replace every node's statistics with those of all its
        rows.

        Returns the leaves that may still be split, and all their rows (None if there is no such leaf).
        """
        [root], max_depth = self.roots, self.parameters.max_depth
        alpha_per_row = _compute_alpha_per_row(root, self.objective, self.parameters)
        full_table_stats, root.stats = root.stats, aggregate_node_totals(self.dataset, self._rows, 1)[:, 0]
        root.ccp_alpha = alpha_per_row * self.objective.compute_node_weight(root.stats)
        self._set_sample_fraction(subsampler.sample_fraction)
        self._grow_levels(self.roots, self._rows, on_depth)
        self._set_sample_fraction(1.0)

        leaves = [node for node in root.iter_nodes() if not node.split]
        splittable_leaves = [leaf for leaf in leaves if leaf.depth < max_depth]
        leaf_rows = route_all_rows(self.dataset, self._folds[0], root, full_table_stats, splittable_leaves)
        for leaf in leaves:
            leaf.candidates, leaf.ruled_out = [], ()
            leaf.stop_reason = self._stopping.find_stop_reason(leaf) if leaf.depth == max_depth else None
        return splittable_leaves, leaf_rows

    def _set_sample_fraction(self, sample_fraction: float) -> None:
        self._sample_fraction = sample_fraction
        self._stopping = replace(self._stopping, is_subsample=sample_fraction < 1)

    def _grow_levels(
        self, nodes: list[TreeNode], rows: RowPartition, on_depth: Callable[[int], None]
    ) -> None:
        """Grow subtrees under `nodes` in place, one level at a time. In `rows`, the rows of `nodes[i]` are at node i.

        A level too wide for memory is divided into batches, each of which is grown to its leaves before the next.
        `on_depth` is called with the greatest depth searched so far.
        """
        pending_batches: list[NodeBatch] = []  # searched nodes that await expansion
        if first_batch := self._expansion.start_growth(nodes, rows, self._stopping):
            pending_batches += reversed(self._search_level(first_batch, on_depth))
        while pending_batches:
            parents = pending_batches.pop()
            is_last_batch = not pending_batches or pending_batches[-1].frontier is not parents.frontier
            release_rows = partial(self.dataset.release_rows, parents.frontier.rows)
            if child_batch := self._expansion.expand_nodes(
                parents, self._stopping, release_rows if is_last_batch else lambda: None
            ):
                pending_batches += reversed(self._search_level(child_batch, on_depth))

    def _search_level(self, level: NodeBatch, on_depth: Callable[[int], None]) -> list[NodeBatch]:
        """Choose splits for the nodes of `level`, and return the batches of nodes whose rows move to the next level.
        If there is none, drop the level's temporary row tables.
        """
        for context in self._iter_split_contexts(level):
            self._deepest_level = max(self._deepest_level, context.nodes[0].depth)
            on_depth(self._deepest_level)
            self._expansion.prepare_search(context)
            self._split_nodes(context)
            self._expansion.record_search(level.frontier, context)
        for start_node in self._start_nodes:
            limit_growth(start_node, start_node.parameters or self.parameters)
        parent_batches = self._expansion.select_parents(level)
        if not parent_batches:
            self.dataset.release_rows(level.frontier.rows)
        return [NodeBatch(level.frontier, parents) for parents in parent_batches]

    def _iter_split_contexts(self, level: NodeBatch) -> Iterator[SplitContext]:
        """Yield a search context for each cache-sized block of the nodes of `level` that have the same parameters."""
        dataset = self.dataset
        nodes_by_parameters: dict[int, list[TreeNode]] = {}
        for node in level.nodes:
            nodes_by_parameters.setdefault(id(node.parameters), []).append(node)
        for nodes in nodes_by_parameters.values():
            for node_block, histogram in level.frontier.iter_blocks(nodes):
                parameters = node_block[0].parameters or self.parameters
                context = SplitContext(node_block, histogram, dataset.bin_mappers, self.objective, parameters)
                if dataset.subsampler and self._stopping.is_subsample:
                    # Selection bias toward high-cardinality features is much stronger in a subsample than in all rows.
                    context.parameters = replace(parameters, correct_selection_bias=True)
                    context.observation_weight = dataset.subsampler.observation_weight
                yield context

    def _split_nodes(self, context: SplitContext) -> None:
        """Give each node of `context` either a split and children, or a stop reason."""
        self._mark_nodes_recording_competing_splits(context)
        chosen_features, adjusted_gains = find_best_splits(context, self._training_weight)
        if context.nodes[0] is self.roots[0] and self._competing_split_nodes:
            self.leaking_features = find_leaking_features(context)
        min_significant_gains = self._compute_min_significant_gains(context)
        if self._stopping.is_subsample:  # an insignificant split is deferred until all the rows are available
            pair_indices = np.arange(len(chosen_features)) * context.feature_count + chosen_features
            corrected_gains = context.gain[pair_indices] - context.selection_bias[pair_indices]
            chosen_features[corrected_gains < min_significant_gains] = NO_FEATURE
        for node_index, node in enumerate(context.nodes):
            if node.forced_split:
                # Clears `forced_split` if it cannot be applied.
                forced_feature = apply_forced_split(context, node_index)
                node.stop_reason = (
                    node.forced_split.stop_reason
                    if node.forced_split
                    else self._stopping.find_stop_reason(node)
                )
                if node.forced_split or node.stop_reason:
                    chosen_features[node_index] = forced_feature

        split_node_indices = np.flatnonzero(chosen_features != NO_FEATURE)
        if len(split_node_indices):
            pair_indices = split_node_indices * context.feature_count + chosen_features[split_node_indices]
            create_children(context, pair_indices, self._stopping.is_subsample)
        if len(split_node_indices) < len(context.nodes):
            for node, stop_reason in zip(context.nodes, determine_stop_reasons(context), strict=True):
                if not (node.split or node.stop_reason):
                    node.stop_reason = stop_reason
        for node_index, node in enumerate(context.nodes):
            _propagate_gain_history(node, min_significant_gains[node_index])
            if node.split and context.is_lookahead[node_index]:
                self._record_lookahead_split(node)
            if context.records_competitors[node_index]:
                self._competing_split_nodes.update(node.children)
        if context.records_competitors.any():
            record_competing_splits(context, chosen_features, adjusted_gains)
            record_ruled_out_features(context, chosen_features)

    def _compute_min_significant_gains(self, context: SplitContext) -> Floats:
        """Return the bias-corrected gain below which each node's split is insignificant; -inf unless prune="auto"."""
        if self.parameters.prune != "auto":
            return np.full(len(context.nodes), -np.inf)
        min_gain = self._min_significant_gain * self._sample_fraction
        return np.maximum(compute_null_gain_threshold(context), min_gain)

    def _mark_nodes_recording_competing_splits(self, context: SplitContext) -> None:
        """Set `context.records_competitors`: which nodes store their runner-up splits in the model.

        These are the final tree's nodes, except small ones in a large table.
        """
        min_weight = 0.0
        if self._training_weight > _MAX_ROWS_TO_RECORD_ALL_COMPETING_SPLITS:
            min_weight = (
                _MIN_ROW_FRACTION_TO_RECORD_COMPETING_SPLITS * self._sample_fraction * self._training_weight
            )
        context.records_competitors[:] = [
            node in self._competing_split_nodes and bool(node.forced_split or weight >= min_weight)
            for node, weight in zip(context.nodes, context.node_weight.tolist(), strict=True)
        ]

    def _record_lookahead_split(self, node: TreeNode) -> None:
        """Remember `node`, split without gain in case deeper splits gain (as in XOR), so that the split can be undone
        later.

        Also sets each child's `lookahead_width`, the product of the branch counts of such consecutive splits above
        it.
        """
        self._lookahead_nodes.append(node)
        for child in node.children:
            child.lookahead_width = node.lookahead_width * len(node.children)


def _propagate_gain_history(node: TreeNode, min_significant_gain: float) -> None:
    """Pass to the children of `node` its moving average of each feature's gain, and the count of consecutive splits
    above them that are not forced and whose bias-corrected gain is below `min_significant_gain`.
    """
    is_insignificant = node.adjusted_gain < min_significant_gain and not node.is_forced
    for child in node.children:
        child.ancestor_gain = node.ancestor_gain
        child.insignificant_split_count = node.insignificant_split_count + 1 if is_insignificant else 0


def assign_ccp_alphas(
    roots: Sequence[TreeNode], objective: Objective, parameters: TrainingParameters
) -> None:
    """Set `ccp_alpha` in every node under `roots`, which are a model's root and then its cross-validation roots."""
    alpha_per_row = _compute_alpha_per_row(roots[0], objective, parameters)
    for root in roots:
        ccp_alpha = alpha_per_row * objective.compute_node_weight(root.stats)
        for node in root.iter_nodes():
            node.ccp_alpha, node.alpha_upper_bound = ccp_alpha, math.inf


def _compute_alpha_per_row(root: TreeNode, objective: Objective, parameters: TrainingParameters) -> float:
    """Return the training-loss reduction that a split must achieve per unit of row weight: `cp` * loss at `root`
    / weight at `root`.

    Returns 0 without cost-complexity pruning.
    """
    if not (parameters.prunes_by_complexity and parameters.cp):
        return 0.0
    root_risk = float(objective.compute_risk(root.stats))
    return parameters.cp * root_risk / objective.compute_node_weight(root.stats)


def _raise_mmap_threshold() -> None:
    """Make glibc reuse freed memory for large arrays instead of mapping new pages for each.

    Freeing a block raises glibc's dynamic mmap threshold to that block's size, up to 32 MiB; see mallopt(3).
    """
    np.empty(2**25 - 2**20, dtype=np.uint8)
