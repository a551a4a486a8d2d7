"""Subsampling of large tables: choose the splits near the root on a row sample, then route all rows down them in one
pass.

Every node's final statistics are those of all its rows. Growth resumes on all rows wherever the sample became too
small or met a stopping rule, so the sample decides only which split a large node takes.
"""

from collections.abc import Sequence

import numpy as np

from sqltree.learn.aggregation import aggregate_node_totals
from sqltree.learn.arrays import Floats
from sqltree.learn.dataset import Dataset, RowPartition, make_source_changed_error
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.tree_node import TreeNode

# The loss in accuracy grows with the number of splits that the subsample decides, whatever their sizes. So
# the first two limits apply to the mean over a level's nodes. All three count independent observations.
_MIN_MEAN_SAMPLED_ROWS_PER_NODE = 1500
_MIN_MEAN_MINORITY_CLASS_ROWS = 200
_MIN_SAMPLED_ROWS_PER_NODE = 100


def supports_subsampling(parameters: TrainingParameters) -> bool:
    """Return whether `parameters` allow choosing the splits near the root from a row sample instead of the full
    table.

    A value that the sample lacks must have a child to go to, and the criterion must not depend on the row count.
    """
    needs_all_rows = (
        parameters.by
        or parameters.ensemble
        or parameters.guide
        or parameters.rules
        or parameters.winnow
        or parameters.n_trees
        or parameters.cross_validates
    )
    return (
        parameters.criterion in ("gini", "entropy", "variance")
        and parameters.missing in ("learned", "surrogate")
        and parameters.has_binary_splits
        and parameters.bins == "auto"
        and not needs_all_rows
    )


def can_finish_on_subsample(parameters: TrainingParameters, subsample_row_count: float) -> bool:
    """Return whether a sample of `subsample_row_count` rows is large enough to choose every split down to
    `max_depth`.

    Always False for a pruned tree, because a branch that pruning would stop is continued on all rows.
    """
    is_pruned = parameters.uses_validation_rows or parameters.prunes_by_complexity
    return (
        not is_pruned and _MIN_MEAN_SAMPLED_ROWS_PER_NODE * 2**parameters.max_depth <= 2 * subsample_row_count
    )


def is_node_too_small(node: TreeNode, dataset: Dataset, parameters: TrainingParameters) -> bool:
    """Return whether `node` has too few subsampled rows to choose its split."""
    assert dataset.subsampler
    # min_leaf is enforced on the subsample, so that it holds for all rows. The factor 3 leaves a choice of splits.
    min_weight = max(
        _MIN_SAMPLED_ROWS_PER_NODE * dataset.subsampler.observation_weight, 3 * parameters.min_leaf
    )
    return dataset.objective.compute_node_weight(node.stats) < min_weight


def is_level_subsample_too_small(nodes: Sequence[TreeNode], dataset: Dataset) -> bool:
    """Return whether the splittable `nodes` of one level have, on average, too few subsampled rows."""
    assert dataset.subsampler
    if not nodes:
        return True
    stats_in_observations = np.array([node.stats for node in nodes]).T / dataset.subsampler.observation_weight
    minority_class_counts = dataset.objective.compute_minority_weight(stats_in_observations)
    if minority_class_counts is not None and minority_class_counts.mean() < _MIN_MEAN_MINORITY_CLASS_ROWS:
        return True
    return bool(
        dataset.objective.compute_weight(stats_in_observations).mean() < _MIN_MEAN_SAMPLED_ROWS_PER_NODE
    )


def route_all_rows(
    dataset: Dataset, fold: int, root: TreeNode, root_stats: Floats, splittable_leaves: list[TreeNode]
) -> RowPartition | None:
    """Route all rows outside `fold` down a tree grown on a row sample, and replace every node's statistics and
    rescale its gain in place.

    Raises SqltreeError if the rows do not sum to `root_stats`, because the source has changed. Returns the rows of
    `splittable_leaves[i]` assigned to node i, or None if that list is empty.
    """
    subsampler, objective = dataset.subsampler, dataset.objective
    assert subsampler
    nodes, splittable_leaf_set = list(root.iter_nodes()), set(splittable_leaves)
    final_leaves = [node for node in nodes if not node.split and node not in splittable_leaf_set]
    leaf_stats: dict[TreeNode, Floats] = {}
    leaf_rows = None
    with subsampler.open_snapshot(fold, root_stats):
        if final_leaves:
            leaf_stats |= zip(
                final_leaves, subsampler.aggregate_by_leaf(fold, root, final_leaves).T, strict=True
            )
        if splittable_leaves:
            leaf_rows = subsampler.select_leaf_rows(fold, root, splittable_leaves)
    if leaf_rows is not None:
        leaf_stats |= zip(
            splittable_leaves,
            aggregate_node_totals(dataset, leaf_rows, len(splittable_leaves)).T,
            strict=True,
        )
    for node in reversed(nodes):
        full_table_stats = node.children[0].stats + node.children[1].stats if node.split else leaf_stats[node]
        full_to_sample_weight_ratio = objective.compute_node_weight(full_table_stats) / (
            objective.compute_node_weight(node.stats) or 1
        )
        node.stats = full_table_stats
        node.improvement *= full_to_sample_weight_ratio
        node.adjusted_gain *= full_to_sample_weight_ratio
    if not np.array_equal(root.stats, root_stats):
        raise make_source_changed_error()
    return leaf_rows
