"""prune="auto": select a subtree and a hierarchical shrinkage together, by squared error or Brier score.

Hierarchical shrinkage estimates a node from its own rows plus `shrinkage` pseudo-counts drawn from its parent's
shrunk estimate. That estimate does not depend on pruning below the node, so one pass over the validation
statistics scores every pair of subtree and shrinkage.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sqltree.learn.arrays import Floats, Ints, divide_or_zero
from sqltree.learn.leaf_limit import prune_to_max_leaves
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.pruning.cost_complexity import (
    build_cp_table,
    compute_fold_alphas,
    compute_pruning_gains,
    compute_pruning_path,
    compute_weakest_link_alphas,
    prune_at_alpha,
)
from sqltree.learn.pruning.size_selection import select_by_penalized_loss
from sqltree.learn.pruning.tree_arrays import TreeArrays
from sqltree.learn.tree_node import TreeNode
from sqltree.model.model_data import CpTableRow
from sqltree.model.tree import StopReason

_SHRINKAGE_PSEUDO_COUNTS: Floats = np.exp2(np.arange(-2.0, 9.0))  # pseudo-counts, from 0.25 to 256
# In descending order, so that a tie selects the strongest shrinkage.
_EXCESS_SHRINKAGE_PSEUDO_COUNTS: Floats = np.array([1e30, *np.exp2(np.arange(16.0, -3.0, -2.0)), 0.0])
_MIN_EXPLAINED_OUTLIER_VARIANCE_FRACTION = 0.3
_MAX_CANDIDATE_SUBTREES = 200
_HALF_SHRINKAGE_CHI_SQUARE = 50  # a node with this chi-square against its parent is shrunk half as much
# A split whose smallest branch has this many observations counts for half its gain.
_SMALL_BRANCH_PSEUDO_COUNT = 3


class ValidatedTree(NamedTuple):
    """A tree, the ascending cost-complexity `alphas` at which to evaluate it, and the target `stats` of the
    evaluation rows at each node.
    """

    tree: TreeArrays
    alphas: Floats
    stats: Floats


def compute_alphas_from_gain(root: TreeNode, objective: Objective, observation_weight: float) -> None:
    """Set each split's `effective_alpha` by weakest-link pruning on its bias-corrected gain; prune splits whose alpha
    is 0.

    The gain is discounted if a branch is small, since shrinkage undoes most of such a split. `observation_weight` is
    the row weight that counts as one sample.
    """
    tree = TreeArrays(root)
    observation_counts = objective.compute_weight(tree.stats) / observation_weight
    smallest_branch_counts = observation_counts.copy()
    np.minimum.at(smallest_branch_counts, tree.parent_indices, observation_counts)
    discounts = smallest_branch_counts / (smallest_branch_counts + _SMALL_BRANCH_PSEUDO_COUNT)
    compute_weakest_link_alphas(tree, compute_pruning_gains(tree, objective) * discounts)
    for node in root.iter_nodes():
        if node.children and not node.effective_alpha:
            node.make_leaf(StopReason.PRUNED)


def select_subtree_and_shrinkage(
    root: TreeNode,
    fold_roots: Sequence[TreeNode],
    validation_stats: dict[TreeNode, Floats],
    objective: Objective,
    parameters: TrainingParameters,
    root_impurity: float,
) -> tuple[CpTableRow, ...]:
    """Choose the subtree and the shrinkage toward parent estimates by validation loss, apply both, and return the cp
    table.

    `root` is pruned in place, and its nodes' `leaf_value` is set. `fold_roots` are the trees that were validated
    (`root` itself with a single holdout), and `validation_stats` has the held-out statistics at each of their nodes.
    Every split must have its `effective_alpha`; alphas are divided by `root_impurity` to give cp values.
    """
    observation_weight, uses_holdout = parameters.observation_weight, root in fold_roots
    tree, alphas, fold_trees = _list_candidate_subtrees(root, fold_roots, validation_stats, objective)
    validation_losses = _compute_validation_losses(fold_trees, objective, observation_weight)
    leaf_counts, validation_weight = tree.count_leaves(alphas), _sum_validation_weight(fold_trees, objective)
    shrinkage_index, chosen_index = select_by_penalized_loss(
        validation_losses,
        leaf_counts,
        validation_weight / observation_weight,
        # A holdout that judges the model's own splits overfits more than one that only chooses an alpha.
        (validation_weight if uses_holdout else objective.compute_node_weight(root.stats))
        / observation_weight,
        objective.relative_loss_tolerance,
        parameters.complexity_penalty,
    )
    shrinkage = _SHRINKAGE_PSEUDO_COUNTS[shrinkage_index]
    validation_errors = validation_losses[shrinkage_index]

    [training_losses] = _compute_subtree_losses(
        ValidatedTree(tree, alphas, tree.stats), np.array([shrinkage]), objective, observation_weight
    )
    training_errors = training_losses / objective.compute_weight(root.stats)
    cp_table = build_cp_table(
        alphas / root_impurity, leaf_counts, training_errors, validation_errors, None, chosen_index
    )
    excess_shrinkage = _select_excess_shrinkage(fold_trees, chosen_index, objective)
    for fold_tree, fold_alphas, _ in fold_trees:
        fold_values = _compute_leaf_values(
            fold_tree, objective, shrinkage, excess_shrinkage, observation_weight
        )
        fold_tree.root.pruned_copy = fold_tree.copy_pruned_tree(fold_alphas[chosen_index], fold_values)
    prune_at_alpha(root, alphas[chosen_index], root_impurity)
    prune_to_max_leaves(root, objective, parameters.max_leaves)  # before the leaf values are calibrated
    if uses_holdout and parameters.validation is None:  # the holdout is part of the user's training rows
        for node in root.iter_nodes():
            node.stats = node.stats + validation_stats[node]
    tree = TreeArrays(root)
    leaf_values = _compute_leaf_values(tree, objective, shrinkage, excess_shrinkage, observation_weight)
    for node_index, node in enumerate(tree.nodes[1:], start=1):
        node.leaf_value = leaf_values[:, node_index]
    return cp_table


def _list_candidate_subtrees(
    root: TreeNode,
    fold_roots: Sequence[TreeNode],
    validation_stats: dict[TreeNode, Floats],
    objective: Objective,
) -> tuple[TreeArrays, Floats, list[ValidatedTree]]:
    """Return the main tree as arrays, the cost-complexity alphas of the pruned subtrees to compare, and each fold's
    tree with its matching alphas and validation statistics.
    """
    tree = TreeArrays(root)
    path_alphas = compute_pruning_path(tree)
    candidate_indices = _select_candidate_subtrees(len(path_alphas))
    fold_trees = []
    for fold_root in fold_roots:
        fold_tree = tree if fold_root is root else TreeArrays(fold_root)
        fold_alphas = compute_fold_alphas(path_alphas, root, fold_root, objective)[candidate_indices]
        fold_trees.append(ValidatedTree(fold_tree, fold_alphas, fold_tree.stack_stats(validation_stats)))
    return tree, path_alphas[candidate_indices], fold_trees


def _select_candidate_subtrees(subtree_count: int) -> Ints:
    """Return at most `_MAX_CANDIDATE_SUBTREES` indices into a pruning path, where index 0 is the largest subtree.

    They are spaced geometrically: every small subtree, and ever fewer of the large ones.
    """
    if subtree_count <= _MAX_CANDIDATE_SUBTREES:
        return np.arange(subtree_count)
    return np.unique(
        subtree_count - np.geomspace(1, subtree_count, _MAX_CANDIDATE_SUBTREES).round().astype(np.int64)
    )


def _sum_validation_weight(folds: Sequence[ValidatedTree], objective: Objective) -> float:
    return max(sum(objective.compute_node_weight(fold.stats[:, 0]) for fold in folds), 1e-300)


def _compute_validation_losses(
    folds: Sequence[ValidatedTree], objective: Objective, observation_weight: float
) -> Floats:
    """Return the mean loss per validation row of all `folds`, with shape (shrinkage_count, subtree_count)."""
    losses = [
        _compute_subtree_losses(fold, _SHRINKAGE_PSEUDO_COUNTS, objective, observation_weight)
        for fold in folds
    ]
    return np.asarray(np.sum(losses, axis=0) / _sum_validation_weight(folds, objective))


def _compute_subtree_losses(
    fold: ValidatedTree, shrinkages: Floats, objective: Objective, observation_weight: float
) -> Floats:
    """Return the total loss on the rows of `fold`, for each shrinkage pseudo-count and each pruning alpha.

    The result has shape (len(shrinkages), len(fold.alphas)). `observation_weight` is the row weight that counts as
    one sample.
    """
    tree, alphas, stats = fold
    shrunk_estimates = _compute_shrunk_estimates(tree, objective, shrinkages, observation_weight)
    leaf_losses = objective.compute_scoring_loss(shrunk_estimates, stats)
    internal_losses = objective.compute_scoring_loss(shrunk_estimates, tree.subtract_children(stats))
    return tree.sum_over_subtrees(alphas, leaf_losses, internal_losses)


def predicts_outliers(
    roots: Sequence[TreeNode],
    validation_stats: dict[TreeNode, Floats],
    objective: Objective,
    observation_weight: float,
) -> bool:
    """Return whether the target outliers that `objective` clips (winsorizes) are predictable from the features, and
    so should be kept.

    They are if a pruned form of `roots[0]` explains, on the validation rows, much of the variance that clipping
    removes. `roots` are the grown trees of one model, and `validation_stats` has the held-out statistics at the nodes
    of those that were validated. Sets the trees' pruning alphas, and prunes their zero-gain splits, in place.
    """
    unwinsorized_objective = objective.unwinsorized
    fold_roots = [root for root in roots if root in validation_stats]
    if not (unwinsorized_objective and fold_roots):
        return False
    for root in roots:
        compute_alphas_from_gain(root, objective, observation_weight)
    _, _, fold_trees = _list_candidate_subtrees(roots[0], fold_roots, validation_stats, objective)
    loss_improvements, target_variances = [], []
    for scoring_objective in (unwinsorized_objective, objective):
        losses = _compute_validation_losses(fold_trees, scoring_objective, observation_weight)
        loss_improvements.append(losses[0, -1] - losses.min())
        # With one holdout, all the outliers can be among the training rows or among the validation rows.
        target_variances.append(
            max(losses[0, -1], float(scoring_objective.compute_row_variance(roots[0].stats)))
        )
    explained_variance = loss_improvements[0] - loss_improvements[1]
    outlier_variance = target_variances[0] - target_variances[1]
    return bool(explained_variance > _MIN_EXPLAINED_OUTLIER_VARIANCE_FRACTION * outlier_variance > 0)


def _compute_winsorization_excess(
    stats: Floats, winsorized_objective: Objective, unwinsorized_objective: Objective
) -> Floats:
    """Return, for each node in `stats`, the mean of the original target minus the mean of the winsorized target."""
    return unwinsorized_objective.compute_response(stats) - winsorized_objective.compute_response(stats)


def _select_excess_shrinkage(
    folds: Sequence[ValidatedTree], subtree_index: int, objective: Objective
) -> float:
    """Return the shrinkage pseudo-count that best predicts the excess (original minus winsorized target) of the
    validation rows.

    It is about 0 if the subtree at `subtree_index` predicts where the outliers fall. If not, it is so large that all
    the leaves get the same excess per unit of `Objective.compute_excess_scale`.
    """
    if not (unwinsorized_objective := objective.unwinsorized):
        return 0.0
    losses = np.zeros(len(_EXCESS_SHRINKAGE_PSEUDO_COUNTS))
    for tree, alphas, stats in folds:
        excess_estimates = _compute_shrunk_excess(
            tree, objective, unwinsorized_objective, _EXCESS_SHRINKAGE_PSEUDO_COUNTS
        )
        observed_excess = _compute_winsorization_excess(stats, objective, unwinsorized_objective)
        # The squared error, without the term that does not depend on the estimates.
        leaf_losses = (
            objective.compute_weight(stats) * excess_estimates * (excess_estimates - 2 * observed_excess)
        )
        losses += tree.sum_over_subtrees(alphas, leaf_losses)[:, subtree_index]
    return float(
        _EXCESS_SHRINKAGE_PSEUDO_COUNTS[np.argmax(losses <= losses.min() + 1e-9 * np.abs(losses).max())]
    )


def _compute_shrunk_excess(
    tree: TreeArrays, objective: Objective, unwinsorized_objective: Objective, shrinkages: Floats
) -> Floats:
    """Return the amount that winsorizing removes from each node's mean target, shrunk toward the parent's amount.

    The amounts are compared per unit of `Objective.compute_excess_scale`.
    `shrinkages` are pseudo-counts, and the result has shape (len(shrinkages), node_count).
    """
    winsorization_excess = _compute_winsorization_excess(tree.stats, objective, unwinsorized_objective)
    parent_fractions = divide_or_zero(
        shrinkages[:, None], shrinkages[:, None] + objective.compute_weight(tree.stats)
    )
    excess_scale = objective.compute_excess_scale(tree.stats)
    excess_rates = winsorization_excess / excess_scale
    return np.asarray(_shrink_toward_parents(tree, excess_rates[None], parent_fractions)[0] * excess_scale)


def _compute_shrunk_estimates(
    tree: TreeArrays, objective: Objective, shrinkages: Floats, observation_weight: float
) -> Floats:
    """Return each node's prediction shrunk toward its parent's, for each pseudo-count in `shrinkages`.

    The shape is (output_count, len(shrinkages), node_count). The outputs are the class probabilities, or the single
    mean of a numeric target.
    """
    parent_indices, raw_estimates = tree.parent_indices, objective.compute_leaf_value(tree.stats)
    observation_counts = objective.compute_weight(tree.stats) / observation_weight
    # A node that differs significantly from its parent is shrunk less, or more splits would be needed to undo it.
    squared_distances = ((raw_estimates - raw_estimates[:, parent_indices]) ** 2).sum(axis=0)
    parent_variances = np.maximum(objective.compute_row_variance(tree.stats)[parent_indices], 1e-150)
    chi_square = divide_or_zero(observation_counts * squared_distances, parent_variances)
    shrinkage_damping = 1 / (1 + (np.minimum(chi_square, 1e9) / _HALF_SHRINKAGE_CHI_SQUARE) ** 2)
    parent_fractions = shrinkage_damping * shrinkages[:, None] / (shrinkages[:, None] + observation_counts)
    return _shrink_toward_parents(tree, raw_estimates, parent_fractions)


def _shrink_toward_parents(tree: TreeArrays, raw_estimates: Floats, parent_fractions: Floats) -> Floats:
    """Return each node's estimate moved toward its parent's shrunk estimate by `parent_fractions` of the distance,
    from the root down.

    `raw_estimates` has shape (output_count, node_count) and `parent_fractions` (shrinkage_count, node_count). The
    result has shape (output_count, shrinkage_count, node_count).
    """
    depths = np.array([node.depth for node in tree.nodes]) - tree.root.depth
    estimates = np.repeat(raw_estimates[:, None], len(parent_fractions), axis=1)
    for depth in range(1, depths.max() + 1):
        node_indices = np.flatnonzero(depths == depth)
        estimates[..., node_indices] += parent_fractions[:, node_indices] * (
            estimates[..., tree.parent_indices[node_indices]] - estimates[..., node_indices]
        )
    return estimates


def _compute_leaf_values(
    tree: TreeArrays,
    objective: Objective,
    shrinkage: float,
    excess_shrinkage: float,
    observation_weight: float,
) -> Floats:
    """Return each node's estimate shrunk toward its parent's, calibrated to the mean of the
    training rows.

    `shrinkage` is the pseudo-count for the estimate, and `excess_shrinkage` the one for the part of the target that
    winsorizing removed.
    """
    estimates = _compute_shrunk_estimates(tree, objective, np.array([shrinkage]), observation_weight)[:, 0]
    if unwinsorized_objective := objective.unwinsorized:
        estimates += _compute_shrunk_excess(
            tree, objective, unwinsorized_objective, np.array([excess_shrinkage])
        )
    if tree.root.children:
        objective.calibrate_leaf_values(estimates, tree.subtract_children(tree.stats))
    return estimates
