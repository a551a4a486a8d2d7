"""The tree walker that compiles a tree under training to a CASE expression."""

import numpy as np

from sqltree.learn.tree_node import BinSplit, TreeNode
from sqltree.training.queries.leaf_assignment import compile_leaf_assignment


class StubPredicates:
    """Tests branch b of a node at depth d as `x<d> = b`."""

    def order_branches(self, node):
        return list(range(len(node.children)))

    def compile_predicate(self, node, branch):
        return f"x{node.depth} = {branch}"


def make_node(depth, *children):
    no_bins = np.zeros(0, dtype=np.int64)
    split = BinSplit(0, len(children), no_bins, no_bins) if children else None
    return TreeNode(np.zeros(2), depth=depth, split=split, children=list(children))


def compile_balanced_tree(*leaf_values):
    leaves = [make_node(2) for _ in leaf_values]
    root = make_node(0, make_node(1, *leaves[:2]), make_node(1, *leaves[2:]))
    return compile_leaf_assignment(root, StubPredicates(), dict(zip(leaves, leaf_values, strict=True)).get)


def test_last_branch_extends_parent_case():
    assert compile_balanced_tree("1", "2", "3", "4") == (
        "CASE WHEN x0 = 0 THEN CASE WHEN x1 = 0 THEN 1 ELSE 2 END WHEN x1 = 0 THEN 3 ELSE 4 END"
    )


def test_split_with_equal_results_is_omitted():
    assert compile_balanced_tree("1", "1", "2", "2") == "CASE WHEN x0 = 0 THEN 1 ELSE 2 END"
    assert compile_balanced_tree("1", "2", "1", "2") == "CASE WHEN x1 = 0 THEN 1 ELSE 2 END"


def test_leaves_without_value_need_no_predicate():
    assert compile_balanced_tree(None, "1", "2", None) == "CASE WHEN x0 = 0 THEN 1 ELSE 2 END"
    assert compile_balanced_tree(None, None, "3", None) == "3"
