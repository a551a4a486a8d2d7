"""Statistics of all the training rows, for fits whose own roots hold only a sample or a group of them."""

from dataclasses import dataclass, replace

from sqltree.learn.arrays import Floats
from sqltree.learn.dataset import NO_FOLD, Dataset
from sqltree.learn.grower import TreeGrower
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.tree_builder import build_tree
from sqltree.learn.tree_node import TreeNode
from sqltree.model.schema import Target
from sqltree.model.tree import Node


@dataclass(frozen=True)
class RootStatistics:
    """A summary of all the training rows.

    Attributes:
        stats: The objective's sums over the rows.
        root: The model node, without a split, that describes the rows.
        objective: The objective, configured with the criterion and with costs based on `stats`.
        leaking_features: The names of features that alone nearly determine the target.
    """

    stats: Floats
    root: Node
    objective: Objective
    leaking_features: list[str]


def compute_root_statistics(
    dataset: Dataset, target: Target, parameters: TrainingParameters, source_stats: Floats | None = None
) -> RootStatistics:
    """Return the summed target statistics of all rows of `dataset`, and the features that leak the target, by growing
    a tree of depth 1.

    If `dataset` is a sample, `source_stats` are the exact statistics, which replace its estimates.
    """
    grower = TreeGrower(dataset, target, replace(parameters, by=None, max_depth=1, prune="none"), [NO_FOLD])
    grower.grow_trees()
    root_stats = grower.roots[0].stats if source_stats is None else source_stats
    objective = dataset.objective.configure_for_training(target, root_stats, parameters.criterion)
    root = build_tree(TreeNode(root_stats), dataset.bin_mappers, objective).root
    leaking_features = [
        feature_name for feature_name in grower.leaking_features if feature_name != parameters.by
    ]
    return RootStatistics(root_stats, root, objective, leaking_features)
