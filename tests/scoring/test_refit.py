"""`refresh`, which recomputes a model's counts and predictions and keeps its splits."""

import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.scoring_data import (
    C45,
    CART,
    ID3,
    NEW_ROWS,
    TRAINING_ROWS,
    format_options_id,
    get_customer_model,
    train_three_leaf_tree,
)


@pytest.mark.parametrize(
    "options",
    [CART, C45, ID3, {"rules": True}, {"by": "channel", "features": ["age"]}],
    ids=format_options_id,
)
def test_refresh_on_training_rows_reproduces_counts(db, options):
    model = get_customer_model("bad", **options)
    refreshed = db.refresh(model, TRAINING_ROWS)
    for original_node, refreshed_node in zip(model.body.nodes, refreshed.body.nodes, strict=True):
        assert refreshed_node.class_counts == pytest.approx(original_node.class_counts)
    if options.get("rules"):
        expected = [rule.covered_counts for rule in model.body.rules]
        assert [rule.covered_counts for rule in refreshed.body.rules] == expected


def test_refresh_applies_training_weight_and_priors(db):
    rows = [("p", 0, 98), ("p", 1, 2), ("q", 0, 90), ("q", 1, 10)]
    frame = pd.DataFrame(rows, columns=["x", "y", "n"])
    model = db.train(frame, "y", weight="n", priors="balanced", prune="none")
    assert db.refresh(model, frame).to_sql("probability", 1) == model.to_sql("probability", 1)


def test_refresh_keeps_splits_and_value_of_empty_leaf(db):
    model = train_three_leaf_tree(db)
    rows = [(20, "web", 1.0), (22, "web", 3.0), (70, "shop", 11.0), (70, "web", None)]
    refreshed = db.refresh(model, pd.DataFrame(rows, columns=["age", "channel", "y"]))
    assert refreshed.to_sql("leaf") == model.to_sql("leaf")
    assert sorted((leaf.row_count, leaf.value) for leaf in refreshed.tree.leaves) == [
        (0, 16),
        (1, 11),
        (2, 2),
    ]
    assert (refreshed.root.estimate, refreshed.root.variance) == ((5,), pytest.approx(56 / 3))
    assert refreshed.rows_left_out == {"the target is NULL": 1}
    assert sqltree.Model.from_json(refreshed.to_json()) == refreshed
    assert "got no rows" in str(refreshed)


def test_fractional_tree_with_empty_nodes_scores_and_prints(db):
    refreshed = db.refresh(get_customer_model("band", **C45), TRAINING_ROWS.dropna()[:1])
    scored = db.predict(refreshed, NEW_ROWS, probabilities=True).df()
    assert scored.filter(like="probability_").sum(axis=1).tolist() == pytest.approx([1] * len(NEW_ROWS))
    assert (refreshed.rules().rows.sum(), str(refreshed).count("got no rows")) == (1, 1)


@pytest.mark.parametrize(
    ("target", "options", "rows", "message"),
    [
        ("band", CART, NEW_ROWS.assign(band="huge"), "'huge', a class"),
        ("band", CART, TRAINING_ROWS[:0], "nothing to learn"),
        ("bad", {"algorithm": "forest", "n_trees": 1, "max_depth": 1}, NEW_ROWS, "cannot be refreshed"),
        ("bad", {"monotone": {"age": -1}, "prune": "none", "max_depth": 1}, NEW_ROWS, "monotone"),
    ],
)
def test_unsupported_model_or_rows_raise_error(db, target, options, rows, message):
    model = get_customer_model(target, **options)
    with pytest.raises(SqltreeError, match=message):
        db.refresh(model, rows)
