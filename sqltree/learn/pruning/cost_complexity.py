"""Cost-complexity pruning (Breiman et al. 1984), in its exact form and in rpart's approximation.

The pruned subtree at a given *alpha* minimizes `risk + alpha * leaf_count`. Risk is a total over rows: by default
the misclassified weight, or the sum of squared errors. A split's *effective alpha* is the alpha from which it
is pruned. rpart's *cp* is alpha divided by the root's risk.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sqltree.learn.arrays import Floats
from sqltree.learn.objectives import Objective
from sqltree.learn.objectives.quantization import round_significant
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.pruning.tree_arrays import TreeArrays
from sqltree.learn.tree_node import TreeNode
from sqltree.model.model_data import CpTableRow
from sqltree.model.tree import StopReason

_MAX_ALPHA = 1e300  # prunes every split except the forced ones, whose effective alpha is infinite
_SAME_CLASS_GAIN_FACTOR = 0.4  # multiplies the gain of a split whose children all predict one class


class _SubtreeSummary(NamedTuple):
    """The cost-complexity alpha at which a node's split is pruned, with the risk and split count of its subtree at
    just below that alpha.
    """

    effective_alpha: float
    risk: float
    split_count: int


def compute_effective_alphas(root: TreeNode, objective: Objective) -> None:
    """Set each split's `effective_alpha`, the cost-complexity alpha at which it is pruned, as rpart does.

    Splits at or below `root.ccp_alpha` are pruned in place. rpart compares a node only with its direct children, so
    its values can differ from Breiman's.
    """
    tree = TreeArrays(root)
    risk_by_node = tree.map_to_nodes(objective.compute_risk(tree.stats))
    min_alpha = root.ccp_alpha + 1e-12 * risk_by_node[root]

    def summarize_subtree(node: TreeNode, upper_bound: float) -> _SubtreeSummary:
        """Set the effective alphas under `node`, prune the splits at or below the minimum, and return the subtree's
        summary.

        `upper_bound` is rpart's limit on the effective alpha of `node`.
        """
        risk = risk_by_node[node]
        if node.is_forced:
            for child in node.children:
                summarize_subtree(child, math.inf)
            return _SubtreeSummary(math.inf, risk, 0)
        if node.children and min(risk, upper_bound) > min_alpha:
            first_child, *other_children = node.children
            first_summary = summarize_subtree(first_child, min(risk, upper_bound) - min_alpha)
            sibling_alpha_bound = risk
            if len(other_children) == 1:  # in a binary split, the first child's result bounds the second's
                sibling_alpha_bound = max(
                    (risk - first_summary.risk) / (first_summary.split_count + 1),
                    risk - risk_by_node[first_child],
                )
            other_summaries = [
                summarize_subtree(child, min(sibling_alpha_bound, upper_bound) - min_alpha)
                for child in other_children
            ]
            summary = _combine_child_summaries(
                risk, [first_summary, *other_summaries], [risk_by_node[child] for child in node.children]
            )
            node.effective_alpha = summary.effective_alpha
            if summary.effective_alpha > min_alpha:
                return summary
        if node.children:
            node.make_leaf(StopReason.CP)
        return _SubtreeSummary(min_alpha, risk, 0)

    summarize_subtree(root, math.inf)
    _clip_alphas_to_parents(root)


def _combine_child_summaries(
    node_risk: float, children: Sequence[_SubtreeSummary], child_leaf_risks: Sequence[float]
) -> _SubtreeSummary:
    """Return the cost-complexity alpha at which a node is pruned, and its subtree's risk and split count, given the
    same for its `children`.

    `node_risk` and `child_leaf_risks` are the training errors of those nodes as leaves. A child that would be pruned
    before the node counts as a leaf. Children are examined in ascending order of alpha, and on a tie the last child
    first.
    """
    subtree_risk = sum(child.risk for child in children)
    split_count = len(children) - 1 + sum(child.split_count for child in children)
    for child_index in sorted(
        range(len(children)), key=lambda child_index: (children[child_index].effective_alpha, -child_index)
    ):
        if (node_risk - subtree_risk) / split_count <= children[child_index].effective_alpha:
            break
        subtree_risk += child_leaf_risks[child_index] - children[child_index].risk
        split_count -= children[child_index].split_count
    return _SubtreeSummary((node_risk - subtree_risk) / split_count, subtree_risk, split_count)


def compute_pruning_gains(tree: TreeArrays, objective: Objective) -> Floats:
    """Return the bias-corrected gain of each node's split, reduced if the split changes no predicted class."""
    gains = np.maximum([node.adjusted_gain for node in tree.nodes], 0.0)
    class_indices = objective.predict_classes(objective.compute_leaf_value(tree.stats))
    if class_indices is not None:
        predicted_class_by_node = dict(zip(tree.nodes, class_indices.tolist(), strict=True))
        predicts_one_class = [
            len({predicted_class_by_node[child] for child in node.children}) == 1 for node in tree.nodes
        ]
        gains[predicts_one_class] *= _SAME_CLASS_GAIN_FACTOR
    return np.asarray(gains)


def compute_weakest_link_alphas(tree: TreeArrays, gains: Floats) -> None:
    """Set every unforced split's `effective_alpha` by Breiman's exact weakest-link pruning.

    `gains`, of shape (node_count,), is the risk or impurity that each node's split removes. A split's effective
    alpha is the highest gain per added leaf of any subtree rooted at it, limited to its parent's effective alpha.
    """
    # For each node, the groups of splits under it that are pruned together: (alpha, total gain, added leaves).
    split_groups_by_node: dict[TreeNode, list[tuple[float, float, int]]] = {}
    for node, total_gain in zip(reversed(tree.nodes), reversed(gains.tolist()), strict=True):
        if node.children and not node.is_forced:
            split_groups = sorted(*split_groups_by_node.pop(child, ()) for child in node.children)
            added_leaf_count = len(node.children) - 1
            while split_groups and split_groups[-1][0] > total_gain / added_leaf_count:
                _, group_gain, group_leaf_count = split_groups.pop()
                total_gain, added_leaf_count = total_gain + group_gain, added_leaf_count + group_leaf_count
            node.effective_alpha = total_gain / added_leaf_count
            split_groups_by_node[node] = [*split_groups, (node.effective_alpha, total_gain, added_leaf_count)]
    _clip_alphas_to_parents(tree.root)


def _clip_alphas_to_parents(root: TreeNode) -> None:
    """Limit each split's effective alpha to its parent's, since pruning the parent removes it too."""
    for node in root.iter_nodes():
        for child in node.children:
            if child.effective_alpha is not None and node.effective_alpha is not None:
                child.effective_alpha = min(child.effective_alpha, node.effective_alpha)


def compute_pruning_path(tree: TreeArrays) -> Floats:
    """Return the ascending alphas at which the pruned subtree changes, starting with the root's `ccp_alpha`."""
    alphas = np.unique([tree.root.ccp_alpha, *tree.effective_alphas[np.isfinite(tree.effective_alphas)]])
    # Not equal to the next up to rounding.
    is_distinct = np.append(np.diff(alphas) > 1e-12 * alphas[1:], True)
    return np.asarray(alphas[is_distinct])


def compute_fold_alphas(alphas: Floats, root: TreeNode, fold_root: TreeNode, objective: Objective) -> Floats:
    """Convert the main tree's pruning path `alphas` to the cost-complexity alphas at which to prune a
    cross-validation tree.

    Each is the geometric mean of two consecutive alphas, scaled by the weight of `fold_root` relative to `root`. With
    a single holdout, `fold_root` is `root`, and `alphas` is returned as it is.
    """
    if fold_root is root:
        return alphas
    weight_ratio = max(
        float(objective.compute_weight(fold_root.stats) / objective.compute_weight(root.stats)), 1e-9
    )
    return np.asarray(np.append(np.sqrt(alphas[:-1]) * np.sqrt(alphas[1:]), _MAX_ALPHA) * weight_ratio)


def prune_at_alpha(root: TreeNode, alpha: float, root_risk: float | None = None) -> None:
    """Prune in place the splits whose `effective_alpha` (the cost-complexity alpha at which each is pruned) is at
    most `alpha`.

    Each `effective_alpha` is then divided by `root_risk`, which makes it rpart's cp value, or cleared if `root_risk`
    is None.
    """
    for node in root.iter_nodes():
        if node.children and node.effective_alpha is not None:
            if node.effective_alpha <= alpha:
                node.make_leaf(StopReason.PRUNED)
            node.effective_alpha = None if root_risk is None else node.effective_alpha / root_risk


def build_cp_table(
    cp_values: Floats,
    leaf_counts: Floats,
    training_errors: Floats,
    validation_errors: Floats | None,
    standard_errors: Floats | None,
    chosen_index: int,
) -> tuple[CpTableRow, ...]:
    """Return rpart's cp table, smallest subtree first, from arrays in ascending order of cp."""

    def get_rounded(values: Floats | None, subtree_index: int) -> float | None:
        return None if values is None else round_significant(values[subtree_index], 10)

    return tuple(
        CpTableRow(
            cp=round_significant(cp_values[subtree_index], 10),
            leaf_count=round(leaf_counts[subtree_index]),
            training_error=round_significant(training_errors[subtree_index], 10),
            validation_error=get_rounded(validation_errors, subtree_index),
            standard_error=get_rounded(standard_errors, subtree_index),
            is_chosen=subtree_index == chosen_index,
        )
        for subtree_index in reversed(range(len(cp_values)))
    )


def prune_by_cost_complexity(
    root: TreeNode,
    fold_roots: Sequence[TreeNode],
    validation_stats: dict[TreeNode, Floats],
    objective: Objective,
    parameters: TrainingParameters,
) -> tuple[CpTableRow, ...]:
    """Prune `root` to the smallest subtree with the lowest validation error, and return the cp table.

    `fold_roots` are the trees that were validated, and `validation_stats` has the held-out statistics at each of
    their nodes. With prune="one_se", the error may exceed the lowest by one standard error. Without validation
    rows, the largest subtree is kept. Call `compute_effective_alphas` on every tree first.
    """
    tree = TreeArrays(root)
    alphas = compute_pruning_path(tree)
    node_risks, total_weight = objective.compute_risk(tree.stats), float(objective.compute_weight(root.stats))
    training_errors = np.maximum(tree.sum_over_subtrees(alphas, node_risks), 0) / total_weight
    chosen_index, validation_errors, standard_errors = 0, None, None
    if any(objective.compute_weight(validation_stats[fold_root]) > 0 for fold_root in fold_roots):
        fold_alphas = {
            fold_root: compute_fold_alphas(alphas, root, fold_root, objective) for fold_root in fold_roots
        }
        validation_errors, standard_errors = _compute_validation_errors(
            fold_alphas, validation_stats, objective, parameters.observation_weight
        )
        chosen_index = int(np.flatnonzero(validation_errors <= validation_errors.min() * (1 + 1e-9))[-1])
        if parameters.prune == "one_se" and standard_errors is not None:
            max_error = validation_errors[chosen_index] + standard_errors[chosen_index]
            chosen_index = int(np.flatnonzero(validation_errors <= max_error * (1 + 1e-9))[-1])
        for fold_root, alphas_of_fold in fold_alphas.items():
            fold_root.pruned_copy = TreeArrays(fold_root).copy_pruned_tree(alphas_of_fold[chosen_index])
    root_risk = float(node_risks[0]) or 1.0
    cp_table = build_cp_table(
        alphas / root_risk,
        tree.count_leaves(alphas),
        training_errors,
        validation_errors,
        standard_errors,
        chosen_index,
    )
    prune_at_alpha(root, alphas[chosen_index], root_risk)
    return cp_table


def _compute_validation_errors(
    fold_alphas: dict[TreeNode, Floats],
    validation_stats: dict[TreeNode, Floats],
    objective: Objective,
    observation_weight: float,
) -> tuple[Floats, Floats | None]:
    """Return the mean validation loss per row at each cost-complexity alpha, over all folds, and its standard error.

    `fold_alphas` maps each fold's root to its alphas. The standard error comes from the rows' squared losses if the
    objective has them, or else from the variation between folds; with one fold it is then None. `observation_weight`
    is the row weight that counts as one sample.
    """
    fold_losses, squared_losses = [], []
    for fold_root, alphas in fold_alphas.items():
        tree = TreeArrays(fold_root)
        leaf_values = objective.compute_leaf_value(tree.stats)
        reaching_stats = tree.stack_stats(validation_stats)
        stopping_stats = tree.subtract_children(reaching_stats)
        leaf_loss, internal_loss = (
            objective.compute_validation_loss(leaf_values, node_stats)
            for node_stats in (reaching_stats, stopping_stats)
        )
        fold_losses.append(tree.sum_over_subtrees(alphas, leaf_loss, internal_loss))
        leaf_squared_losses = objective.compute_squared_validation_loss(leaf_values, reaching_stats)
        internal_squared_losses = objective.compute_squared_validation_loss(leaf_values, stopping_stats)
        if leaf_squared_losses is not None and internal_squared_losses is not None:
            squared_losses.append(
                tree.sum_over_subtrees(alphas, leaf_squared_losses, internal_squared_losses)
            )
    fold_weights = [float(objective.compute_weight(validation_stats[fold_root])) for fold_root in fold_alphas]
    total_weight, fold_count = sum(fold_weights), len(fold_weights)
    mean_losses = np.maximum(np.sum(fold_losses, axis=0), 0) / total_weight
    if squared_losses:
        loss_variance = np.maximum(np.sum(squared_losses, axis=0) / total_weight - mean_losses**2, 0)
        return mean_losses, np.sqrt(loss_variance * observation_weight / total_weight)
    if fold_count == 1:
        return mean_losses, None
    fold_residuals = np.array(fold_losses) - np.outer(fold_weights, mean_losses)
    return mean_losses, np.sqrt(
        (fold_residuals**2).sum(axis=0) * fold_count / (fold_count - 1)
    ) / total_weight
