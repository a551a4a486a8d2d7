"""The partition plans that `PartitionPlanBuilder` derives from tree nodes."""

import numpy as np

from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.objectives import Classification
from sqltree.learn.partition_plan import PartitionPlan, PartitionPlanBuilder, build_prediction_plan
from sqltree.learn.tree_node import BinSplit, SurrogateSplit, TreeNode
from sqltree.model.schema import DataType, Feature, FeatureType
from sqltree.model.split import MissingPolicy

OBJECTIVE = Classification(2, 1.0)
# Bin 0 is missing, and the bins 1 to 3 are the categories.
BIN_MAPPERS = [
    BinMapper(Feature(name, DataType.INTEGER, FeatureType.CATEGORICAL), [10, 20, 30]) for name in "ab"
]


def make_split(feature_index):
    """Return a split that sends bin 1 to branch 0 and bin 2 to branch 1, and assigns no other bin."""
    return BinSplit(feature_index, 2, np.array([1, 2]), np.array([0, 1]))


def make_stump(**fields):
    children = [TreeNode(np.array([3.0, 0.0])), TreeNode(np.array([0.0, 1.0]))]
    return TreeNode(np.array([3.0, 1.0]), split=make_split(0), children=children, **fields)


def list_destinations(plan, node_index):
    """Return, for each bin, the fraction of a row at `node_index` that `plan` sends to each node."""
    [first_slot] = [lookup.first_slot for lookup in plan.lookups if lookup.node == node_index]
    transitions = list(zip(*plan.build_transitions(), strict=True))
    return [
        {node: high - low for start, stop, node, low, high, _ in transitions if start <= slot < stop}
        for slot in range(first_slot, first_slot + 4)
    ]


def test_training_split_drops_rows_of_unnumbered_children():
    root = make_stump()
    builder = PartitionPlanBuilder(
        PartitionPlan(BIN_MAPPERS), {root.children[1]: 0}, OBJECTIVE.compute_node_weight
    )
    builder.add_training_split(root, source=5)
    assert list_destinations(builder.plan, 5) == [{}, {}, {0: 1}, {}]


def test_prediction_plan_divides_fractional_rows_by_child_weight():
    root = make_stump(
        missing_destination=MissingPolicy.FRACTIONAL, unseen_destination=MissingPolicy.FRACTIONAL
    )
    plan = build_prediction_plan(list(root.iter_nodes()), BIN_MAPPERS, OBJECTIVE)
    assert list_destinations(plan, 0) == [{1: 0.75, 2: 0.25}, {1: 1}, {2: 1}, {1: 0.75, 2: 0.25}]


def test_prediction_plan_tries_surrogate_before_fallback():
    root = make_stump(
        missing_destination=0, unseen_destination=1, surrogates=[SurrogateSplit(make_split(1), 0.9, 0.5)]
    )
    plan = build_prediction_plan(list(root.iter_nodes()), BIN_MAPPERS, OBJECTIVE)
    assert [(lookup.node, lookup.feature) for lookup in plan.lookups] == [(0, 0), (3, 1)]
    assert list_destinations(plan, 0) == [{3: 1}, {1: 1}, {2: 1}, {3: 1}]
    assert list_destinations(plan, 3) == [{1: 1}, {1: 1}, {2: 1}, {2: 1}]
