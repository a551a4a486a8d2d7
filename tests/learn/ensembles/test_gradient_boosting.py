"""Gradient boosting: leaf values, validation loss, early stopping and priors."""

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeRegressor

from sqltree import Model
from sqltree.learn.ensembles import gradient_boosting
from tests.support.ensemble_data import BOOSTING, compute_loss, make_frame


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_validation_loss_matches_sql_scoring(db, task):
    validation = make_frame(task, seed=1)
    validation.loc[::7, "x"] = np.nan  # x is never NULL in training
    validation.loc[::5, "word"] = "unseen"
    model = db.train(
        make_frame(task), "y", validation=validation, early_stopping=0, row_sample=0.7, **BOOSTING
    )
    assert model.body.held_out.errors[-1] == pytest.approx(
        compute_loss(db, Model.from_json(model.to_json()), validation)
    )
    assert model.root.row_count == 300


def test_splits_and_leaf_values_match_newton_step(db):
    rows = make_frame("binary")[["x", "y"]]
    model = db.train(rows, "y", **BOOSTING | {"max_depth": 1, "l2": 3, "min_leaf": 1, "bins": "exact"})
    x, y = rows.x.to_numpy(), rows.y.to_numpy()
    score = np.full(len(y), np.log(y.mean() / (1 - y.mean())))
    for tree in model.trees:
        probability = 1 / (1 + np.exp(-score))

        def compute_leaf_value(mask, probability=probability):
            return (y - probability)[mask].sum() / ((probability * (1 - probability))[mask].sum() + 3)

        def compute_gain(mask, probability=probability):
            return compute_leaf_value(mask) * (y - probability)[mask].sum()

        is_left = max(
            (x <= value for value in np.unique(x)[:-1]),
            key=lambda is_left: compute_gain(is_left) + compute_gain(~is_left),
        )
        assert [leaf.row_count for leaf in tree.leaves] == [is_left.sum(), (~is_left).sum()]
        assert [leaf.value for leaf in tree.leaves] == pytest.approx(
            [compute_leaf_value(is_left) / 2, compute_leaf_value(~is_left) / 2]
        )
        score += np.where(is_left, compute_leaf_value(is_left), compute_leaf_value(~is_left)) / 2
    assert len(model.trees) == 2


def test_early_stopping_keeps_best_round(db):
    options = {
        "n_trees": 50,
        "learning_rate": 1,
        "min_leaf": 1,
        "max_depth": 3,
        "early_stopping": 2,
        "folds": 3,
    }
    model = db.train(make_frame("regression"), "y", **BOOSTING | options)
    errors = model.body.held_out.errors
    assert len(model.trees) == np.argmin(errors) + 1 == len(errors) - 2
    assert 170 < model.trees[0].root.row_count < 230


def test_priors_shift_base_score_by_bayes_rule(db):
    rows = make_frame("binary")
    unweighted, balanced = (db.train(rows, "y", priors=priors, **BOOSTING) for priors in (None, "balanced"))
    assert (balanced.trees, balanced.body.base_score) == (unweighted.trees, pytest.approx((0,)))


def test_routing_in_the_histogram_query_grows_the_same_trees_as_joins(db, monkeypatch):
    rows, options = make_frame("multiclass"), BOOSTING | {"max_depth": 4}
    with db.trace() as statements:
        model = db.train(rows, "y", **options)
    assert not [statement for statement in statements if "CREATE" in statement and "node_rows_" in statement]
    monkeypatch.setattr(gradient_boosting, "_MAX_LEAVES_TO_ROUTE_FROM_ROOTS", 0)
    assert db.train(rows, "y", **options).to_json() == model.to_json()


def test_feature_sample_draws_other_features_in_each_round(db):
    rows = make_frame("regression")
    model = db.train(
        rows, "y", validation=rows, early_stopping=0, feature_sample=0.01, **BOOSTING | {"n_trees": 6}
    )
    feature_names = [{node.split.feature.name for node in tree.nodes if node.split} for tree in model.trees]
    assert max(map(len, feature_names)) == 1 < len(set().union(*feature_names))
    assert model.body.held_out.errors[-1] == pytest.approx(compute_loss(db, model, rows))


def test_max_leaves_matches_best_first_growth(db):
    rng = np.random.default_rng(3)
    features = pd.DataFrame(rng.normal(size=(400, 1)).round(2), columns=["x"])
    y = np.exp(features.x) + rng.normal(size=400) / 4
    options = {"n_trees": 1, "learning_rate": 1, "l2": 0.001, "min_leaf": 5, "bins": "exact"}
    model = db.train(features.assign(y=y), "y", algorithm="boosting", max_leaves=9, **options)
    expected = DecisionTreeRegressor(max_leaf_nodes=9, min_samples_leaf=5).fit(features, y)
    assert model.trees[0].depth == expected.get_depth() > 3
    assert db.predict(model, features).df().prediction.tolist() == pytest.approx(
        expected.predict(features), abs=0.01
    )


def test_max_leaves_limits_a_forest(db):
    forest = db.train(make_frame("regression"), "y", algorithm="forest", n_trees=3, max_leaves=5)
    assert [len(tree.leaves) for tree in forest.trees] == [5, 5, 5]


def test_weak_effect_of_many_categories_is_used_and_noise_is_not(db):
    rng = np.random.default_rng(11)
    store, noise = rng.integers(200, size=(2, 4000))
    y = rng.normal(0, 0.2, 200)[store] + rng.normal(size=4000)
    rows = pd.DataFrame({"store": store.astype(str), "noise": noise.astype(str), "y": y})
    model = db.train(rows, "y", algorithm="boosting", n_trees=3, max_depth=1, key=False)
    assert [tree.root.split.feature.name for tree in model.trees] == ["store"] * 3
    assert db.train(rows.drop(columns="store"), "y", algorithm="boosting", n_trees=1).n_leaves == 1
