"""Behavior that random forests and gradient boosting share."""

import duckdb
import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree import Model, SqltreeError
from tests.support.engine_fixtures import create_table
from tests.support.ensemble_data import BOOSTING, FOREST, compute_loss, make_frame, predict_frame

FOR_EACH_ENSEMBLE = pytest.mark.parametrize("options", [FOREST, BOOSTING], ids=["forest", "boosting"])


@FOR_EACH_ENSEMBLE
def test_monotonic_constraint_holds_for_ensemble(db, options):
    model = db.train(
        make_frame("regression"), "y", exclude=["word"], monotone={"x": 1}, **options | {"max_depth": 4}
    )
    for region in ("north", "west"):
        curve = predict_frame(
            db, model, pd.DataFrame({"x": np.linspace(-3, 3, 99), "z": 0.0, "region": region})
        )
        assert (np.diff(curve) >= 0).all()
    assert curve[-1] > curve[0]


@pytest.mark.parametrize(("options", "task"), [(FOREST, "regression"), (BOOSTING, "multiclass")])
def test_model_depends_on_seed_but_not_row_order_or_threads(options, task):
    rows, options = make_frame(task), options | {"row_sample": 0.8, "n_trees": 2, "max_depth": 2}

    def train_body(rows, threads, seed):
        with duckdb.connect(config={"threads": threads}) as connection:
            return sqltree.connect(connection).train(rows, "y", seed=seed, **options).body

    assert (
        train_body(rows, 1, 5)
        == train_body(rows.sample(frac=1, random_state=0), 4, 5)
        != train_body(rows, 1, 6)
    )


@FOR_EACH_ENSEMBLE
def test_frequency_weight_is_sampled_as_repeated_rows(db, options):
    weighted = make_frame("binary", 60).assign(n=np.arange(60) % 4 + 1)
    repeated = weighted.loc[weighted.index.repeat(weighted.n)].drop(columns="n")
    options = options | {"row_sample": 0.5, "max_depth": 2}
    expected = db.train(repeated, "y", key=False, **options)
    assert db.train(weighted, "y", weight="n", weight_type="frequency", **options).body == expected.body


@FOR_EACH_ENSEMBLE
@pytest.mark.parametrize("values", [["a"], [2.5, 2.5], ["a", "b"]], ids=str)
def test_ensemble_trains_on_constant_feature(db, options, values):
    rows = pd.DataFrame({"x": 1, "y": values})
    model = Model.from_json(db.train(rows, "y", **options | {"row_sample": 0.1}).to_json())
    assert set(predict_frame(db, model, rows)) <= set(values)


@FOR_EACH_ENSEMBLE
def test_ensemble_by_group_starts_from_group_means(db, options):
    rows = make_frame("regression")
    rows.loc[rows.region == "west", "y"] *= 1e4
    model = db.train(rows, "y", by="region", **options)
    assert {tree.root.split.feature.name for tree in model.trees} == {"region"}
    residuals = (rows.y - predict_frame(db, model, rows)).groupby(rows.region)
    assert (
        residuals.apply(lambda residual: np.sqrt(np.mean(residual**2))) < 0.8 * rows.groupby("region").y.std()
    ).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_trees": 5}, "n_trees has no meaning with algorithm='auto'.*'forest'"),
        ({"algorithm": "forest", "learning_rate": 0.1}, "learning_rate has no meaning.*'boosting'"),
        ({"algorithm": "forest", "prune": "cv"}, "prune has no meaning with algorithm='forest'"),
        ({"algorithm": "forest", "criterion": "chi_square"}, "gini, entropy or variance"),
        ({"algorithm": "boosting", "missing": "surrogate"}, "missing has no meaning"),
        ({"algorithm": "boosting", "n_trees": 0}, "from 1 to 5000"),
        ({"by": "y"}, "names the target"),
        ({"by": "regoin"}, "region"),
        ({"by": "id"}, "1,001 groups"),
    ],
)
def test_invalid_options_are_rejected(db, options, message):
    with pytest.raises(SqltreeError, match=message):
        db.train(make_frame("binary", 1001).assign(id=np.arange(1001)), "y", **options)


def test_ensembles_train_on_server_engines(server_db):
    create_table(server_db, "sales", make_frame("multiclass", 200))
    options = {"n_trees": 1, "max_depth": 1, "validation": "sales"}
    boosted = server_db.train("sales", "y", by="region", **BOOSTING | options)
    assert boosted.body.held_out.errors[-1] == pytest.approx(compute_loss(server_db, boosted, "sales"))
    forest = server_db.train("sales", "y", **FOREST | {"n_trees": 20, "max_depth": 2, "feature_sample": 1})
    assert 0.1 < forest.body.held_out.errors[0] < 0.55
