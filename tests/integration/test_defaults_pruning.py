"""The size and shrinkage that the default learner chooses: outliers, the target's unit, copies and weights."""

import numpy as np
import pandas as pd
import pytest

from tests.support.interfaces import compute_log_loss, make_base_table, make_customer_panel


def make_two_means(seed, row_count, outliers):
    """Return `y` with mean 200 where `a > 0` and 100 elsewhere, except for `outliers` in the first rows."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    y = np.where(frame.a > 0, 200, 100) + rng.normal(0, 10, row_count)
    y[: len(outliers)] = outliers
    return frame.assign(y=y)


def make_three_steps(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((300, 2)), columns=["a", "b"])
    return frame.assign(y=np.floor(3 * frame.a) + rng.normal(0, 0.3, len(frame)))


def list_splits(model):
    return [node.split and node.split.branches for node in model.tree.nodes]


def test_outlier_does_not_hide_split(db):
    frame = make_two_means(7001, 3000, [10_000])
    frame.loc[0, "b"] = 9  # at the end of a feature's range, one split isolates it
    tree = db.train(frame, "y").tree
    assert tree.root.split.feature.name == "a"
    assert [leaf.estimate[0] for leaf in tree.leaves] == pytest.approx([100, 200], abs=8)


@pytest.mark.parametrize(
    ("row_count", "outliers"), [(200, [10_000]), (600, [1e6, -1e9, 5e4, 5e4, 1e4]), (6000, [1e7, 1e7])]
)
def test_outliers_keep_split_and_observed_statistics(db, row_count, outliers):
    frame = make_two_means(7002, row_count, outliers)
    model = db.train(frame, "y")
    assert model.tree.root.split.feature.name == "a" and model.n_leaves <= 4
    scored = db.predict(model, frame).df()
    assert scored.prediction.mean() == pytest.approx(frame.y.mean())
    targets = scored.groupby("leaf").y
    assert {leaf.id: leaf.mean for leaf in model.tree.leaves} == pytest.approx(targets.mean().to_dict())
    assert model.tree.root.variance == pytest.approx(frame.y.var(ddof=0))


@pytest.mark.parametrize("sign", [1, -1])
def test_outliers_of_skewed_amount_do_not_move_segment_without_any(db, sign):
    rng = np.random.default_rng(7005)
    is_customer = rng.random(2000) < 0.5
    features = pd.DataFrame(rng.normal(size=(2000, 4)), columns=list("abcd"))
    spend = sign * is_customer * np.exp(5 + 0.4 * features.sum(axis=1) + rng.normal(size=2000))
    frame = features.assign(is_customer=is_customer, y=spend)
    scored = db.predict(db.train(frame, "y", max_depth=5), frame).df()
    assert abs(scored.prediction[~is_customer].mean()) < 0.02 * abs(spend.mean())
    assert scored.prediction.mean() == pytest.approx(spend.mean())


def test_extreme_values_that_features_explain_are_predicted(db):
    frame = make_two_means(7003, 1000, [10_000] * 12 + [20_000] * 12)
    frame["plan"] = ["large"] * 12 + ["largest"] * 12 + ["small"] * 976
    scored = db.predict(db.train(frame, "y"), frame).df()
    means = scored.groupby("plan")[["prediction", "y"]].mean()
    assert means.prediction.tolist() == pytest.approx(means.y.tolist(), rel=0.1)


def test_winsorized_tree_ignores_engine_row_order_and_unit(any_engine_db):
    frame = make_two_means(7004, 200, [10_000, -5000])
    model = any_engine_db.train(frame, "y", max_depth=2)
    rescaled = any_engine_db.train(frame.assign(y=0.37 * frame.y - 12).sort_values("b"), "y", max_depth=2)
    assert model.tree.root.split.feature.name == "a" and list_splits(rescaled) == list_splits(model)
    expected = [0.37 * leaf.estimate[0] - 12 for leaf in model.tree.leaves]
    assert [leaf.estimate[0] for leaf in rescaled.tree.leaves] == pytest.approx(expected)


@pytest.mark.parametrize(("seed", "scale", "shift"), [(7005, 2, 0), (7006, 1e-9, 0), (7007, 1.8, 1e6)])
def test_three_steps_ignore_scale_and_shift(db, seed, scale, shift):
    frame = make_three_steps(seed)
    model = db.train(frame, "y")
    assert 3 <= model.n_leaves <= 5
    assert list_splits(db.train(frame.assign(y=scale * frame.y + shift), "y")) == list_splits(model)


def test_copies_give_same_estimates_as_single_rows(db):
    frame = make_base_table(7008, 400)
    single, copied = (
        db.train(pd.concat([frame] * count), "y", validation=pd.concat([make_base_table(7009, 400)] * count))
        for count in (1, 4)
    )
    assert single.n_leaves == copied.n_leaves > 1
    for leaf, copied_leaf in zip(single.tree.leaves, copied.tree.leaves, strict=True):
        assert copied_leaf.estimate == pytest.approx(leaf.estimate)


def test_repeated_customers_give_small_calibrated_tree(db):
    model = db.train(make_customer_panel(7010), "y")
    assert 2 <= model.n_leaves <= 8
    assert compute_log_loss(model, make_customer_panel(7011, 4000, 1)) < 0.6
