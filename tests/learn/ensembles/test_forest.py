"""Random forests: bootstrap samples, feature subsampling and the out-of-bag error."""

import numpy as np
import pytest

from sqltree import Model
from sqltree.training.queries import bootstrap
from tests.support.ensemble_data import make_frame, predict_frame


def test_duplicate_rows_are_sampled_independently(db):
    rows = "SELECT i % 2 AS x, i % 2 = 0 AS y FROM range(400) AS t(i)"
    model = db.train(rows, "y", algorithm="forest", n_trees=200, max_depth=0)
    counts = np.array([tree.root.class_counts for tree in model.trees])
    assert counts.mean() == pytest.approx(200, rel=0.02)
    assert counts.var(axis=0) == pytest.approx([200, 200], rel=0.35)
    assert abs(np.corrcoef(counts[1:, 0], counts[:-1, 0])[0, 1]) < 0.25


def test_each_node_samples_features_and_resamples_constant_ones(db):
    rows = make_frame("binary").assign(flat=1, level="same")
    model = db.train(rows, "y", algorithm="forest", n_trees=16, max_depth=2, feature_sample=0.01)
    assert {tree.root.split.feature.name for tree in model.trees} == {"x", "z", "word", "region"}
    assert any(len({node.split.feature for node in tree.nodes if node.split}) == 3 for tree in model.trees)
    greedy = db.train(rows, "y", algorithm="forest", n_trees=16, max_depth=1, feature_sample=1)
    assert {tree.root.split.feature.name for tree in greedy.trees} == {"x"}


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_out_of_bag_error_uses_trees_that_omitted_each_row(db, task, monkeypatch):
    """With one unique feature, each sampled row gets its own leaf, which reveals the bootstrap sample."""
    monkeypatch.setattr(bootstrap, "_MAX_VALUES_PER_LEVEL", 200)
    rows = make_frame("regression", 30).assign(x=np.arange(30.0))[["x", "y"]]
    if task == "binary":  # each row has its own class, so every out-of-bag prediction is wrong
        rows["y"] = [f"class {index}" for index in range(30)]
    model = db.train(rows, "y", algorithm="forest", n_trees=5, min_split=0)
    if task == "binary":
        assert model.body.held_out.errors == (1,)
        return
    tree_predictions = np.array(
        [predict_frame(db, Model("cart", model.target, model.features, tree), rows) for tree in model.trees]
    )
    out_of_bag = np.ma.array(
        tree_predictions, mask=np.isclose(tree_predictions, rows.y.to_numpy(), rtol=0, atol=1e-9)
    )
    assert model.body.held_out.errors[0] == pytest.approx(
        ((out_of_bag.mean(axis=0) - rows.y.to_numpy()) ** 2).mean()
    )


def test_out_of_bag_error_estimates_test_error(db):
    model = db.train(make_frame("multiclass", 600), "y", algorithm="forest", n_trees=20, min_leaf=12)
    error = 1 - db.evaluate(model, make_frame("multiclass", 2000, seed=1)).accuracy
    assert error < 0.3
    assert model.body.held_out.errors[0] == pytest.approx(error, abs=0.05)
