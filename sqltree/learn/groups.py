"""The option `by`: one model per value of a column.

The groups' trees are subtrees of one root that splits on the column, so they share every scan.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sqltree.learn.aggregation import aggregate_node_totals
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.dataset import Dataset, RowPartition
from sqltree.learn.objectives import Objective
from sqltree.learn.tree_node import NO_BRANCH, BinSplit, TreeNode


class GroupedRows(NamedTuple):
    """Training rows assigned to one node per tree and value (group) of the `by` column.

    Attributes:
        rows: The rows, with those of `nodes[i]` at node i.
        nodes: One node for each (tree, group) pair, including pairs without rows.
        groups: For each group, its root in each tree that has rows of it.
    """

    rows: RowPartition
    nodes: list[TreeNode]
    groups: list[list[TreeNode]]


def find_by_column_index(bin_mappers: Sequence[BinMapper], column_name: str) -> int:
    """Return the index in `bin_mappers` of the feature named `column_name`, the column whose values each get their
    own subtree.
    """
    return [mapper.feature.name for mapper in bin_mappers].index(column_name)


def split_into_groups(
    dataset: Dataset, rows: RowPartition, roots: Sequence[TreeNode], column_name: str
) -> GroupedRows:
    """Split each of `roots` in place, with one child of depth 0 for each value of `column_name` among its rows.

    `rows` has the rows of `roots[i]` at node i; its temporary tables are dropped. Returns the rows reassigned to the
    children.
    """
    feature_index = find_by_column_index(dataset.bin_mappers, column_name)
    bin_count = dataset.bin_mappers[feature_index].bin_count
    bin_indices = np.arange(bin_count)
    routing_plan = dataset.create_partition_plan(len(roots))
    for root_index in range(len(roots)):
        routing_plan.add_split(
            root_index,
            BinSplit(feature_index, bin_count, bin_indices, bin_indices),
            (root_index * bin_count + bin_indices).tolist(),
        )
    grouped_rows = dataset.partition_rows(rows, routing_plan)
    dataset.release_rows(rows)
    group_nodes = [
        TreeNode(stats) for stats in aggregate_node_totals(dataset, grouped_rows, len(roots) * bin_count).T
    ]

    roots_by_group: list[list[TreeNode]] = [[] for _ in bin_indices]
    branch_order = [*range(1, bin_count), 0]  # NULL comes last, as in any split with one branch per value
    for root_index, root in enumerate(roots):
        node_by_bin = group_nodes[root_index * bin_count : (root_index + 1) * bin_count]
        present_bins = [
            bin_index
            for bin_index in branch_order
            if dataset.objective.compute_weight(node_by_bin[bin_index].stats) > 0
        ]
        if not present_bins:
            continue
        root.split = BinSplit(
            feature_index, len(present_bins), np.sort(present_bins), np.argsort(present_bins)
        )
        root.children = [node_by_bin[bin_index] for bin_index in present_bins]
        if root.split.missing_branch != NO_BRANCH:
            root.missing_destination = root.split.missing_branch
        for bin_index in present_bins:
            roots_by_group[bin_index].append(node_by_bin[bin_index])
    return GroupedRows(
        grouped_rows, group_nodes, [group_roots for group_roots in roots_by_group if group_roots]
    )


def recompute_root_stats_from_children(root: TreeNode, objective: Objective) -> None:
    """Recompute in place `root.stats` as the sum of its children's, and `root.improvement` as the gain of that split.

    For a root with one child per value of the `by` column, to whose statistics pruning may have added validation
    rows.
    """
    group_stats = np.array([child.stats for child in root.children]).T
    root.stats = group_stats.sum(axis=1)
    root_response = objective.compute_response(root.stats)
    gain = (
        objective.compute_split_cost(root.stats, root_response)
        - objective.compute_split_cost(group_stats, root_response).sum()
    )
    root.improvement = max(float(gain), 0.0)
