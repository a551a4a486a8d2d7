"""C4.5's pessimistic pruning as J48 implements it (Quinlan 1993), and C5.0's global pruning after it.

Each node stays a subtree, becomes a leaf, or is replaced by its largest child's subtree (*subtree raising*).
Raising needs that subtree's class counts on all the node's rows, which takes a query. To batch those queries,
each pass over the tree assumes no raising where counts are missing, and then fetches all missing counts
together. The first pass with no missing counts gives the result.
"""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from sqltree.learn.arrays import WEIGHT_TOLERANCE, Floats
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.dataset import Dataset
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.pruning.cost_complexity import compute_weakest_link_alphas
from sqltree.learn.pruning.subtree_raising import RaisingCounter, SubtreeCounts, TreePath
from sqltree.learn.pruning.tree_arrays import TreeArrays
from sqltree.learn.tree_node import BinSplit, TreeNode
from sqltree.model.split import MissingPolicy
from sqltree.model.tree import StopReason

# The simpler tree is kept unless it has this many more estimated errors.
_MAX_EXTRA_ERRORS_FOR_SIMPLER_TREE = 0.1 + WEIGHT_TOLERANCE


def compute_pessimistic_errors(
    weights: Floats, errors: Floats, confidence: float, observation_weight: float = 1.0
) -> Floats:
    """Return C4.5's estimated error count of leaves that have total row `weights` and misclassified weights `errors`.

    The estimate is the weight times the upper limit of the error rate at significance level `confidence`. The limit
    is exact for 0 errors, is Wilson's with a continuity correction from 1 error, and is interpolated in between. The
    sample size is `weights / observation_weight`.
    """
    weights, errors = weights / observation_weight, errors / observation_weight
    sample_size, error_count = np.maximum(weights, 1e-100), np.maximum(errors, 1)
    z_score = NormalDist().inv_cdf(1 - confidence)
    error_rate = np.minimum((error_count + 0.5) / sample_size, 1)
    confidence_margin = z_score * np.sqrt(
        error_rate * (1 - error_rate) / sample_size + z_score * z_score / (4 * sample_size * sample_size)
    )
    wilson_error_limit = (
        sample_size
        * (error_rate + z_score * z_score / (2 * sample_size) + confidence_margin)
        / (1 + z_score * z_score / sample_size)
    )
    error_limit = np.where(
        error_count + 0.5 >= sample_size, np.maximum(sample_size, error_count), wilson_error_limit
    )
    zero_error_limit = sample_size * (1 - confidence ** (1 / sample_size))
    estimated_errors = zero_error_limit + np.minimum(errors, 1) * (error_limit - zero_error_limit)
    return np.where(weights > 0, estimated_errors * observation_weight, 0.0)


def prune_by_pessimistic_error(
    root: TreeNode, dataset: Dataset, objective: Objective, parameters: TrainingParameters
) -> TreeNode:
    """Apply C4.5's pessimistic pruning, and return the new root. The result may share nodes with `root`, so do not
    reuse `root`.

    With the option `by` (one model per group of rows), the root keeps its split into groups, and each child is pruned
    separately.
    """
    uses_subtree_raising = parameters.raising and parameters.missing == "fractional"
    if uses_subtree_raising:
        _add_empty_branches(root.children if parameters.by else [root], dataset.bin_mappers)
    raising_counter = RaisingCounter(dataset, root)
    pruner = _PessimisticPruner(
        root, objective, parameters, raising_counter if uses_subtree_raising else None
    )
    while (pruned_root := pruner.run_pass(raising_counter.root_path)) is None:
        raising_counter.fetch_pending_counts()
    for model_root in pruned_root.children if parameters.by else [pruned_root]:
        _drop_empty_branches(model_root)
        if parameters.global_pruning:
            _apply_global_pruning(model_root, objective, parameters.observation_weight)
    return pruned_root


class _RaisedSubtree(NamedTuple):
    """The estimated errors and the class counts of a subtree when it receives all the rows of its parent."""

    errors: float
    counts: SubtreeCounts


class _PessimisticPruner:
    """C4.5's pessimistic pruning, done on copies of the nodes so that it can be rerun once more class counts are
    fetched.

    `counter` supplies the counts for subtree raising (replacing a node by its largest child); None disables raising.
    """

    def __init__(
        self,
        root: TreeNode,
        objective: Objective,
        parameters: TrainingParameters,
        counter: RaisingCounter | None,
    ) -> None:
        self._root = root
        self._objective = objective
        self._parameters = parameters
        self._counter = counter
        self._cache_miss_count = 0  # the raising decisions of this pass whose counts were not fetched yet
        self._final_results: dict[TreeNode, TreeNode] = {}  # pruned subtrees that had no cache miss
        self._raised: dict[tuple[TreeNode, TreeNode], _RaisedSubtree] = {}  # by (node, subtree raised to it)
        self._raised_copies: dict[tuple[TreeNode, TreeNode], TreeNode] = {}
        self._weights: dict[TreeNode, float] = {}
        # Of an input node as a leaf; of a pruned copy, its leaves' sum.
        self._errors: dict[TreeNode, float] = {}
        self._cache_weights_and_errors(root)

    def run_pass(self, root_path: TreePath) -> TreeNode | None:
        """Return a pruned copy of the tree, or None if subtree raising needs class counts that have not been fetched
        yet.
        """
        self._cache_miss_count = 0
        pruned_root = self._prune_subtree(self._root, root_path)
        return None if self._cache_miss_count else pruned_root

    def _prune_subtree(self, node: TreeNode, path: TreePath) -> TreeNode:
        """Return the subtree at `node` after pessimistic pruning, without changing `node`. `path` is the splits and
        branches from the root to `node`.
        """
        if not node.children:
            return node
        if node in self._final_results:
            return self._final_results[node]
        initial_cache_miss_count = self._cache_miss_count
        child_weights = [self._weights[child] for child in node.children]
        total_weight, is_group_split = sum(child_weights), self._parameters.by and node is self._root
        # A group's root shares its depth, and so its missing-value bit, with the split into groups.
        # That split never divides a row, so it must not scale the rows that have the bit.
        missing_fractions = [1.0 if is_group_split else weight / total_weight for weight in child_weights]
        pruned_node = copy(node)
        pruned_node.children = [
            self._prune_subtree(child, path.append_branch(node, branch, missing_fractions[branch]))
            if child.children
            else child
            for branch, child in enumerate(node.children)
        ]
        self._errors[pruned_node] = sum(self._errors[child] for child in pruned_node.children)
        if not (node.is_forced or is_group_split):
            pruned_node = self._select_replacement(
                node, pruned_node, _find_largest_branch(child_weights), path
            )
        if self._cache_miss_count == initial_cache_miss_count:
            self._final_results[node] = pruned_node
        return pruned_node

    def _select_replacement(
        self, node: TreeNode, subtree: TreeNode, largest_branch: int, path: TreePath
    ) -> TreeNode:
        """Return whichever replacement for `node` has the fewest estimated errors, preferring the simpler within a
        margin.

        The choices are a leaf, the child on `largest_branch` given all the node's rows, and `subtree` (`node` with
        pruned children).
        """
        leaf_errors, subtree_errors = self._errors[node], self._errors[subtree]
        largest_child = subtree.children[largest_branch]
        raised_errors = self._estimate_raised_errors(node, largest_branch, largest_child, path)
        error_margin = _MAX_EXTRA_ERRORS_FOR_SIMPLER_TREE * self._parameters.observation_weight
        if leaf_errors <= min(subtree_errors, raised_errors) + error_margin:
            subtree.make_leaf(StopReason.PRUNED)
            self._errors[subtree] = leaf_errors
        elif raised_errors <= subtree_errors + error_margin:
            cache_key = node, largest_child
            if cache_key not in self._raised_copies:
                branch_counts = self._raised[cache_key].counts.group_by_node()
                self._raised_copies[cache_key] = _copy_with_counts(largest_child, node.stats, branch_counts)
                self._cache_weights_and_errors(self._raised_copies[cache_key])
            return self._prune_subtree(self._raised_copies[cache_key], path)
        return subtree

    def _estimate_raised_errors(
        self, node: TreeNode, branch: int, subtree: TreeNode, path: TreePath
    ) -> float:
        """Return the pessimistic error count of `subtree`, the child on `branch`, if it replaced `node` and took all
        its rows.

        `path` leads from the root to `node`. Returns inf if subtree raising is off, `subtree` is a leaf, or the class
        counts have not been fetched yet.
        """
        if not (self._counter and subtree.children):
            return math.inf
        if (node, subtree) not in self._raised:
            if (counts := self._counter.request_counts(path, node, branch, subtree)) is None:
                self._cache_miss_count += 1
                return math.inf
            is_leaf = [not child.children for parent in counts.internal_nodes for child in parent.children]
            estimated_errors = float(self._estimate_leaf_errors(counts.branch_counts[is_leaf].T).sum())
            self._raised[node, subtree] = _RaisedSubtree(estimated_errors, counts)
        return self._raised[node, subtree].errors

    def _cache_weights_and_errors(self, subtree: TreeNode) -> None:
        nodes = list(dict.fromkeys(subtree.iter_nodes()))  # empty branches share one leaf
        stats = np.array([node.stats for node in nodes]).T
        self._weights.update(zip(nodes, stats.sum(axis=0).tolist(), strict=True))
        self._errors.update(zip(nodes, self._estimate_leaf_errors(stats).tolist(), strict=True))

    def _estimate_leaf_errors(self, stats: Floats) -> Floats:
        """Return the pessimistic error count of leaves with class weights of shape (class_count, leaf_count)."""
        class_weights = self._objective.apply_class_weights(stats)
        weights = class_weights.sum(axis=0)
        errors = np.maximum(weights - class_weights.max(axis=0), 0)
        return compute_pessimistic_errors(
            weights, errors, self._parameters.confidence, self._parameters.observation_weight
        )


def _find_largest_branch(weights: Sequence[float]) -> int:
    """Return the index of the largest weight. On a tie, J48 takes the last."""
    largest_branch = 0
    for branch, weight in enumerate(weights):
        if weight >= weights[largest_branch] - WEIGHT_TOLERANCE:
            largest_branch = branch
    return largest_branch


def _copy_with_counts(node: TreeNode, stats: Floats, branch_counts: dict[TreeNode, Floats]) -> TreeNode:
    """Return a copy of the subtree at `node` with new class weights: `stats` at its root, and `branch_counts` at the
    descendants.

    `branch_counts` maps each internal node to an array of shape (branch_count, class_count).
    """
    if not node.children:
        return TreeNode(stats, stop_reason=StopReason.PRUNED)
    node_copy = copy(node)
    node_copy.stats = stats
    node_copy.candidates, node_copy.ruled_out = [], ()  # the competing splits were scored on other rows
    node_copy.children = list(node.children)
    for branch in np.flatnonzero(branch_counts[node].any(axis=1)).tolist():
        node_copy.children[branch] = _copy_with_counts(
            node.children[branch], branch_counts[node][branch], branch_counts
        )
    return node_copy


def _has_branch_per_value(node: TreeNode) -> bool:
    """Return whether `node` has C4.5's split with one branch per category, recognized by how it routes missing and
    unseen values.
    """
    return (
        node.missing_destination is MissingPolicy.FRACTIONAL
        and node.unseen_destination is MissingPolicy.STOP_AT_NODE
        and not node.is_forced
    )


def _add_empty_branches(roots: Sequence[TreeNode], bin_mappers: Sequence[BinMapper]) -> None:
    """Give each one-branch-per-category split an empty leaf for every absent category, in place.

    Subtree raising can bring rows of those categories to the split.
    """
    empty_leaf = TreeNode(np.zeros_like(roots[0].stats))
    for node in [*root.iter_nodes() for root in roots]:
        split = node.split
        # A split that pools small categories gets no new branches: a new category stops at its node.
        if split and _has_branch_per_value(node) and split.branch_count == len(split.listed_bins):
            bins = np.arange(1, bin_mappers[split.feature_index].bin_count)
            children_by_bin = dict(zip(split.listed_bins.tolist(), node.children, strict=True))
            node.children = [children_by_bin.get(bin_index, empty_leaf) for bin_index in bins.tolist()]
            node.split = BinSplit(split.feature_index, len(bins), bins, bins - 1)


def _drop_empty_branches(root: TreeNode) -> None:
    """Remove, in place, the empty leaves of one-branch-per-category splits; this changes no prediction."""
    for node in root.iter_nodes():
        if node.split and _has_branch_per_value(node):
            kept_branches = np.flatnonzero(np.any([child.stats for child in node.children], axis=1)).tolist()
            if len(kept_branches) < len(node.children):
                node.split = node.split.keep_branches(kept_branches)
                node.children = [node.children[branch] for branch in kept_branches]


def _apply_global_pruning(root: TreeNode, objective: Objective, observation_weight: float) -> None:
    """Prune in place the subtrees that prevent the fewest errors per leaf, while the training errors rise by at most
    one standard error (C5.0).

    `observation_weight` is the row weight that counts as one sample.
    """
    tree = TreeArrays(root)
    class_weights = objective.apply_class_weights(tree.stats)
    node_errors = class_weights.sum(axis=0) - class_weights.max(axis=0)
    error_reductions = tree.compute_risk_reduction(node_errors)
    compute_weakest_link_alphas(tree, error_reductions)
    tree_errors = float(node_errors[[not node.children for node in tree.nodes]].sum())
    total_weight = float(class_weights[:, 0].sum())
    error_variance = observation_weight * max(tree_errors * (1 - tree_errors / total_weight), 0)
    remaining_allowed_errors = math.sqrt(error_variance) + 1e-9 * total_weight
    for node, added_errors in _iter_weakest_links(tree, error_reductions):
        remaining_allowed_errors -= added_errors
        if remaining_allowed_errors < 0:
            break
        node.make_leaf(StopReason.PRUNED)
    for node in tree.nodes:
        node.effective_alpha = None


def _iter_weakest_links(tree: TreeArrays, error_reductions: Floats) -> Iterator[tuple[TreeNode, float]]:
    """Yield the nodes in weakest-link pruning order, each with the training errors that pruning it adds.

    Ties are common, because errors are whole rows. The node with the lowest weight then comes first.
    """
    alphas = tree.effective_alphas
    # For each node, the highest ancestor that is pruned at the same alpha.
    pruning_root_indices = np.arange(len(tree.nodes))
    for node_index, parent_index in enumerate(tree.parent_indices.tolist()):
        if alphas[node_index] == alphas[parent_index]:
            pruning_root_indices[node_index] = pruning_root_indices[parent_index]
    added_errors = np.bincount(
        pruning_root_indices, error_reductions * np.isfinite(alphas), len(pruning_root_indices)
    )
    for node_index in np.lexsort((tree.stats.sum(axis=0).round(6), alphas)).tolist():
        if pruning_root_indices[node_index] == node_index and math.isfinite(alphas[node_index]):
            yield tree.nodes[node_index], float(added_errors[node_index])
