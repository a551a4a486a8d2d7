"""The stability index of each feature, the alarm in `drifted`, and the training distributions that a model stores."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sqltree


def make_readings(row_count, seed, period_size=None):
    generator = np.random.default_rng(seed)
    temperature, load = generator.normal(60, 15, row_count), generator.exponential(1, row_count)
    site = generator.choice(["north", "south", "east"], row_count, p=[0.6, 0.3, 0.1])
    risk = (temperature - 60) / 15 + load - 1 + (site == "east") + generator.normal(size=row_count)
    return pd.DataFrame(
        {
            "temperature": np.where(generator.random(row_count) < 0.04, np.nan, temperature),
            "load": load,
            "site": site,
            "fails": risk > 0.5,
            "batch": np.arange(row_count) // (period_size or row_count),
        }
    )


TRAINING_ROWS = make_readings(2000, seed=0)


@pytest.fixture(scope="module")
def models():
    options_by_name = {
        "tree": {"prune": "none", "min_leaf": 4, "bins": 32},
        "forest": {"algorithm": "forest", "n_trees": 8, "min_leaf": 10, "bins": 32},
        "boosting": {"algorithm": "boosting", "n_trees": 4, "max_depth": 4, "folds": 4},
    }
    with sqltree.connect() as db:
        return {
            name: sqltree.Model.from_json(
                db.train(TRAINING_ROWS, "fails", exclude=["batch"], **options).to_json()
            )
            for name, options in options_by_name.items()
        }


@pytest.mark.parametrize("name", ["tree", "forest", "boosting"])
def test_change_of_unit_is_flagged_on_its_column_only(db, models, name):
    new_rows = make_readings(1020, seed=1, period_size=500)
    new_rows.loc[new_rows.batch > 0, "temperature"] = (new_rows.temperature - 32) / 1.8
    drift = db.drift(models[name], pd.concat([TRAINING_ROWS.assign(batch=-1), new_rows]), "batch").df()
    assert drift.rows.tolist() == [2000, 500, 500, 20]
    assert drift.drifted.fillna("").tolist() == ["", "", "temperature", "temperature"]
    assert drift.filter(like="psi_").iloc[0].tolist() == pytest.approx([0, 0, 0], abs=1e-9)
    assert drift.psi[:2].max() < 0.1 < 0.25 < drift.psi[2]


def test_stable_rows_raise_no_alarm_in_periods_of_any_size(db, models):
    new_rows = make_readings(12_000, seed=2)
    period_sizes = [1, 5, 15, 30, 60, 129] * 50
    new_rows["batch"] = np.repeat(np.arange(len(period_sizes)), period_sizes)
    drift = db.drift(models["tree"], new_rows, "batch").df()
    assert models["tree"].n_leaves > 200
    assert drift.drifted.isna().all()
    assert (drift[drift.rows >= 60].filter(like="psi") > 0.25).to_numpy().mean() < 0.01
    assert drift[drift.rows >= 60].psi.median() < 0.04


def test_overfitted_forest_has_stable_scores_on_its_own_and_on_new_rows(db):
    rows = TRAINING_ROWS.assign(
        fails=np.random.default_rng(0).random(2000) < 0.3, batch=np.arange(2000) // 800
    )
    forest = db.train(
        rows[:800], "fails", algorithm="forest", n_trees=12, features=["temperature", "load"], bins=64
    )
    assert db.drift(forest, rows, "batch").df().psi.max() < 0.1


def test_feature_psi_matches_its_definition(db, models):
    distribution = models["tree"].distributions.features["load"]
    new_rows = make_readings(3000, seed=3).assign(load=lambda rows: rows.load * 1.5)
    shares, reference_shares = (
        np.bincount(np.searchsorted(distribution.values, rows.load)) / len(rows)
        for rows in (new_rows, TRAINING_ROWS)
    )
    assert reference_shares.tolist() == pytest.approx([0.1] * 10, abs=0.035)
    expected_psi = ((shares - reference_shares) * np.log(shares / reference_shares)).sum()
    assert db.drift(models["tree"], new_rows).df().psi_load[0] == pytest.approx(expected_psi)


def test_new_category_and_new_nulls_are_flagged(db, models):
    new_rows = make_readings(400, seed=4)
    new_rows.loc[:99, ["site", "load"]] = "west", np.nan
    assert db.drift(models["forest"], new_rows).df().drifted[0] == "load, site"


def test_large_period_is_sampled_without_bias_and_small_one_is_not(db):
    query = "SELECT range % 4 AS x, range % 4 > 1 AS y, range < {1} AS is_small FROM range({0})"
    model = db.train(query.format(400, 0), "y", algorithm="cart", features=["x"])
    source = f"SELECT * REPLACE (CASE WHEN is_small THEN 0 ELSE x END AS x) FROM ({query.format(60_000, 40)})"
    drift = db.drift(model, source, "is_small").df()
    assert 0 < drift.psi_x[0] < 1e-3
    assert drift.drifted.fillna("").tolist() == ["", "x"]


def test_long_feature_names_give_distinct_columns(db, monkeypatch):
    monkeypatch.setattr(type(db.engine.dialect), "max_identifier_bytes", 20)
    db.engine.fetch_all(
        "CREATE TABLE t AS SELECT range % 2 AS a_long_feature_name_1, range // 2 % 2 AS a_long_feature_name_2, "
        "range % 4 = 3 AS y FROM range(40)"
    )
    columns = db.drift(db.train("t", "y", algorithm="id3"), "t").df().columns
    assert list(columns[-2:]) == ["psi_a_long_featu", "psi_a_long_featu_1"]


def test_baseline_and_refresh_replace_the_reference(db, models):
    tree, heavy_rows = models["tree"], TRAINING_ROWS.assign(load=TRAINING_ROWS.load + 1)
    released_tree = replace(tree, distributions=None)
    assert "psi_load" not in db.drift(released_tree, heavy_rows).df()
    for model, baseline in (
        (tree, heavy_rows),
        (released_tree, heavy_rows),
        (db.refresh(tree, heavy_rows), None),
    ):
        both_rows = pd.concat([heavy_rows, TRAINING_ROWS.assign(batch=1)])
        assert db.drift(model, both_rows, "batch", baseline=baseline).df().drifted.fillna("").tolist() == [
            "",
            "load",
        ]


def test_stored_distributions_are_small_and_validated(models):
    document = json.loads(models["forest"].to_json())
    assert len(json.dumps(document["distributions"])) < 1000
    document["distributions"]["features"]["load"]["values"][0] = "1); DROP TABLE t"
    with pytest.raises(sqltree.SqltreeError, match="damaged"):
        sqltree.Model.from_json(json.dumps(document))
