"""Queries that sum the objective's statistics (such as class weights) per tree node, without per-feature histograms."""

from collections.abc import Sequence

import numpy as np

from sqltree.learn.arrays import Floats, sum_by_group
from sqltree.learn.dataset import Dataset, RowPartition
from sqltree.learn.partition_plan import build_prediction_plan
from sqltree.learn.tree_node import TreeNode


def aggregate_node_totals(dataset: Dataset, rows: RowPartition, node_count: int) -> Floats:
    """Return the objective's statistics (such as class weights) summed over the `rows` at each node.

    The result has shape (stat_count, node_count), with zeros for a node without rows.
    """
    node_statistics = dataset.aggregate_by_node(rows, dataset.create_partition_plan(0))
    node_totals = np.zeros((dataset.objective.stat_count, node_count))
    node_totals[:, node_statistics.node_indices] = node_statistics.stats
    return node_totals


def aggregate_training_rows(dataset: Dataset, folds: Sequence[int]) -> Floats:
    """Return the statistics summed over the rows outside each of `folds`, with shape (stat_count, len(folds))."""
    rows = dataset.select_rows(folds, inside=False)
    fold_totals = aggregate_node_totals(dataset, rows, len(folds))
    dataset.release_rows(rows)
    return fold_totals


def aggregate_validation_rows(
    dataset: Dataset, roots: Sequence[TreeNode], folds: Sequence[int]
) -> dict[TreeNode, Floats]:
    """Route the rows of fold `folds[i]` down the tree `roots[i]` as prediction does.

    Returns, for every node, the objective's statistics (such as class weights) summed over the rows that reach it.
    """
    nodes = [*roots, *(node for root in roots for node in root.iter_nodes() if node is not root)]
    validation_rows = dataset.select_rows(folds, inside=True)
    routing_plan = build_prediction_plan(nodes, dataset.bin_mappers, dataset.objective)
    node_statistics = dataset.aggregate_by_node(validation_rows, routing_plan)
    dataset.release_rows(validation_rows)
    node_totals = sum_by_group(node_statistics.node_indices, node_statistics.stats, len(nodes))
    # Any further columns are the plan's intermediate nodes.
    return dict(zip(nodes, node_totals.T, strict=False))
