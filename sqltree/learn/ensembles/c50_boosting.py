"""C5.0's boosting: each iteration ("trial") grows a tree on rows reweighted toward the previous tree's errors.

The weight update is the one that Kuhn and Johnson describe (Applied Predictive Modeling, 2013, section 14.6).
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sqltree.learn.dataset import Dataset, ReweightedDataset
from sqltree.learn.fit import FitResult, fit_tree
from sqltree.learn.objectives.quantization import round_significant
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.partition_plan import PartitionPlan, build_prediction_plan
from sqltree.learn.tree_builder import build_tree
from sqltree.learn.tree_node import TreeNode
from sqltree.model.ensemble import Aggregation, Ensemble
from sqltree.model.schema import Target
from sqltree.model.split import MissingPolicy
from sqltree.model.tree import Tree

# Boosting stops when no more than this many rows are misclassified, because there is nothing to reweight.
_MIN_MISCLASSIFIED_ROWS = 0.1


def fit_c50_boosting(
    rows: ReweightedDataset, target: Target, parameters: TrainingParameters, on_depth: Callable[[int], None]
) -> tuple[FitResult, list[TreeNode]]:
    """Fit up to `n_trees` trees that vote with weights, calling `on_depth` with each depth that a tree reaches.

    Returns the fit, and the root of each tree.
    Priors are applied as row weights. A loss matrix is applied once, to the trees' mean probabilities.
    """
    leaf_weights, _ = rows.aggregate_leaf_weights(rows.dataset.create_partition_plan(0), 1)
    class_weights = leaf_weights[:, 0]
    objective = rows.dataset.objective.configure_for_training(target, class_weights)
    root = build_tree(TreeNode(class_weights), rows.dataset.bin_mappers, objective).root
    if target.priors:
        rows.scale_class_weights(objective.cost_matrix.prior_weights)
    cost_free_target = replace(target, priors=None, payoff=None, decisions=target.classes)

    max_trees = parameters.n_trees or 1
    trees: list[Tree] = []
    roots: list[TreeNode] = []
    vote_weights: list[float] = []
    notes: tuple[str, ...] = ()
    while len(trees) < max_trees:
        tree_fit = fit_tree(rows.dataset, cost_free_target, parameters, on_depth)
        assert tree_fit.root and isinstance(tree_fit.body, Tree)
        routing_plan = _build_leaf_routing_plan(tree_fit.root, rows.dataset)
        current_weights, original_weights = rows.aggregate_leaf_weights(
            routing_plan, len(tree_fit.body.leaves)
        )
        predicted_classes = [cost_free_target.choose_decision(leaf.estimate) for leaf in tree_fit.body.leaves]
        # Shape (classes, leaves).
        is_misclassified = np.arange(len(class_weights))[:, None] != predicted_classes
        misclassified_weight = float(current_weights[is_misclassified].sum())
        correct_weight = float(current_weights[~is_misclassified].sum())
        is_too_inaccurate = misclassified_weight >= correct_weight

        if not trees:
            notes = tree_fit.notes
        if not trees or not is_too_inaccurate:
            trees.append(tree_fit.body)
            roots.append(tree_fit.root)
            vote_weights.append(
                round_significant(math.log(max(correct_weight / (misclassified_weight + 0.5), 1.01)), 6)
            )
        if len(trees) == max_trees:
            break
        if is_too_inaccurate or misclassified_weight <= _MIN_MISCLASSIFIED_ROWS * min(root.row_count, 1):
            stop_explanation = (
                "was wrong on half the weight" if is_too_inaccurate else "made no mistakes to learn from"
            )
            notes += (f"Only {len(trees)} of {max_trees} trials were kept: the last one {stop_explanation}.",)
            break
        # Move weight from the correct rows to the misclassified ones, until those are halfway to holding half of it.
        transferred_weight = (correct_weight - misclassified_weight) / 4
        rows.update_weights(
            np.where(is_misclassified, 1, 1 - transferred_weight / correct_weight),
            np.where(is_misclassified, transferred_weight / original_weights[is_misclassified].sum(), 0.0),
        )
    aggregation_method = Aggregation.MEAN if target.payoff else Aggregation.VOTE
    return FitResult(Ensemble(tuple(trees), aggregation_method, root, tuple(vote_weights)), (), notes), roots


def _build_leaf_routing_plan(root: TreeNode, dataset: Dataset) -> PartitionPlan:
    """Return a routing table that sends each row to exactly one leaf. Leaves are numbered in pre-order, then `root`.

    Modifies the tree: where a missing or unseen value would be divided or stopped, it now takes the heaviest branch.
    """
    leaves = [node for node in root.iter_nodes() if not node.children]
    internal_nodes = [node for node in root.iter_nodes() if node.children]
    for node in internal_nodes:
        heaviest_branch = int(np.argmax([child.stats.sum() for child in node.children]))
        if isinstance(node.missing_destination, MissingPolicy):
            node.missing_destination = heaviest_branch
        if isinstance(node.unseen_destination, MissingPolicy):
            node.unseen_destination = heaviest_branch
    return build_prediction_plan([*leaves, *internal_nodes], dataset.bin_mappers, dataset.objective)
