"""C5.0's winnowing: feature selection by growing a tree on half the rows and validating it on the other half."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from sqltree.learn.aggregation import aggregate_validation_rows
from sqltree.learn.dataset import Dataset
from sqltree.learn.grower import TreeGrower
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.pruning.pessimistic import prune_by_pessimistic_error
from sqltree.learn.pruning.tree_arrays import TreeArrays
from sqltree.learn.tree_node import TreeNode
from sqltree.model.schema import Target


def winnow_features(
    create_dataset: Callable[[Sequence[int]], Dataset],
    feature_count: int,
    target: Target,
    parameters: TrainingParameters,
) -> list[int]:
    """Return the indices of the features to keep.

    A feature is dropped if the tree does not use it, or has a lower validation error without the splits on
    it. If a tree on the remaining features is worse than the first by more than one standard error, all
    features are kept.

    `create_dataset` takes feature indices, and returns the rows in two folds with only those features.
    """
    parameters = replace(parameters, prune="pessimistic", raising=False, global_pruning=False, ensemble="")
    all_features = list(range(feature_count))
    full_tree = _ValidatedTree(create_dataset(all_features), target, parameters)
    full_tree_error = full_tree.compute_error()
    useful_features = [
        feature_index
        for feature_index in full_tree.list_used_features()
        if full_tree.compute_error(without_feature=feature_index) >= full_tree_error * (1 - 1e-9)
    ]
    if len(useful_features) in (0, feature_count):
        return all_features
    reduced_tree_error = _ValidatedTree(create_dataset(useful_features), target, parameters).compute_error()
    standard_error = math.sqrt(full_tree_error * parameters.observation_weight)
    return all_features if reduced_tree_error > full_tree_error + standard_error else useful_features


class _ValidatedTree:
    """A pruned tree that is trained without validation fold 0 and scored on that fold, with losses divided by the
    largest misclassification cost.
    """

    def __init__(self, dataset: Dataset, target: Target, parameters: TrainingParameters) -> None:
        grower = TreeGrower(dataset, target, parameters, [0])
        grower.grow_trees()
        objective = grower.objective
        self._root = prune_by_pessimistic_error(grower.roots[0], dataset, objective, parameters)

        tree_arrays = TreeArrays(self._root)
        max_loss = float(objective.cost_matrix.loss.max()) or 1.0
        leaf_values = objective.compute_leaf_value(tree_arrays.stats)
        validation_stats = tree_arrays.stack_stats(aggregate_validation_rows(dataset, [self._root], [0]))
        # By node: the loss on all the rows that reach it, and on those that stop there although it has a split.
        self._loss_as_leaf, self._loss_of_stopped_rows = (
            tree_arrays.map_to_nodes(objective.compute_validation_loss(leaf_values, stats) / max_loss)
            for stats in (validation_stats, tree_arrays.subtract_children(validation_stats))
        )

    def list_used_features(self) -> list[int]:
        return sorted({node.split.feature_index for node in self._root.iter_nodes() if node.split})

    def compute_error(self, without_feature: int | None = None) -> float:
        """Return the validation loss, treating each node that splits on `without_feature` as a leaf."""

        def compute_subtree_loss(node: TreeNode) -> float:
            if node.split is None or node.split.feature_index == without_feature:
                return self._loss_as_leaf[node]
            return self._loss_of_stopped_rows[node] + sum(map(compute_subtree_loss, node.children))

        return compute_subtree_loss(self._root)
