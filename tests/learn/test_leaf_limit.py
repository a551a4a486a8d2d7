"""The option `max_leaves` for single trees."""

from itertools import product

import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(2101)
    frame = pd.DataFrame({"a": rng.integers(8, size=600), "b": rng.integers(8, size=600).astype(float)})
    frame["town"] = rng.choice(list("cdefghijk"), 600)
    frame["y"] = frame.a / 2 + (frame.b > 3) + frame.town.map(ord) % 9 + rng.normal(size=600)
    frame.loc[::17, "b"] = None
    return frame


@pytest.fixture(scope="module")
def class_frame(frame):
    return frame.assign(y=pd.qcut(frame.y, 3, labels=["low", "middle", "high"]).astype(str))


def list_subtree_errors(tree, node):
    """Return (leaf count, sum of squared errors) for every pruned subtree at `node`."""
    subtrees = [(1, node.variance * node.row_count)]
    if node.children:
        options_by_child = [list_subtree_errors(tree, child) for child in tree.get_children(node)]
        subtrees += [tuple(map(sum, zip(*choice, strict=True))) for choice in product(*options_by_child)]
    return subtrees


@pytest.mark.parametrize(
    "options",
    [{"algorithm": "cart", "max_depth": 4}, {"algorithm": "id3", "max_depth": 2, "max_branches": 3}],
)
def test_pruned_tree_has_lowest_error_of_all_subtrees(db, frame, options):
    options = {**options, "prune": "none", "missing": "learned"}
    frame = frame[frame.town < "g"]
    tree = db.train(frame, "y", **options).tree
    subtrees = list_subtree_errors(tree, tree.root)
    for max_leaves in (5, 7, 10):
        leaves = db.train(frame, "y", max_leaves=max_leaves, **options).tree.leaves
        expected_error = min(error for leaf_count, error in subtrees if leaf_count <= max_leaves)
        assert len(leaves) <= max_leaves < len(tree.leaves)
        assert sum(leaf.variance * leaf.row_count for leaf in leaves) == pytest.approx(expected_error)


@pytest.mark.parametrize("max_leaves", [2, 5])
@pytest.mark.parametrize("algorithm", ["auto", "cart", "c45", "c50", "id3", "cls", "assistant", "chaid"])
def test_every_preset_splits_within_limit(db, class_frame, algorithm, max_leaves):
    model = db.train(
        class_frame[["b", "town", "a", "y"]], "y", algorithm=algorithm, max_leaves=max_leaves, max_depth=3
    )
    assert 2 <= model.n_leaves <= max_leaves
    assert all(row.leaf_count == model.n_leaves for row in model.subtrees if row.is_chosen)


def test_weak_split_is_kept_for_interaction_below_it(db):
    rows = (
        "SELECT i % 2 AS a, i // 2 % 2 AS b, i // 4 % 3 AS c, (a <> b) <> (i = 0) AS y FROM range(240) t(i)"
    )
    model = db.train(rows, "y", algorithm="id3", max_leaves=4, features=["a", "b"])
    assert db.evaluate(model, rows).accuracy == pytest.approx(239 / 240)


def test_default_tree_stays_calibrated(any_engine_db, frame):
    model = any_engine_db.train(frame, "y", max_leaves=4, max_depth=3)
    leaves = model.tree.leaves
    assert len(leaves) == 4 and "max_leaves" in {leaf.stop_reason for leaf in leaves}
    assert sum(leaf.estimate[0] * leaf.row_count for leaf in leaves) == pytest.approx(frame.y.sum())


def test_limit_above_tree_size_changes_nothing(db, class_frame):
    model = db.train(class_frame, "y", algorithm="cart", max_depth=3)
    limited = db.train(class_frame, "y", algorithm="cart", max_depth=3, max_leaves=model.n_leaves)
    assert (limited.tree, limited.subtrees) == (model.tree, model.subtrees)


def test_limit_applies_to_each_group_and_spares_forced_splits(db, frame):
    assert db.train(frame, "y", algorithm="id3", by="town", max_leaves=2, max_depth=2).n_leaves == 18
    guide = {"column": "a", "at": [1, 3, 5]}
    assert db.train(frame, "y", guide=guide, max_leaves=3, max_depth=2).n_leaves == 4
