"""`tune`: its losses, shared scans, early stopping, validation units and refit, in each interface."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sqltree import Model, SqltreeError, connect
from sqltree.training.tuning import boosting, trees
from tests.support.cli import run_command_line
from tests.support.engine_fixtures import create_table

BOOSTING = {"algorithm": "boosting", "n_trees": 2}


def make_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(20, size=(2, row_count))
    return pd.DataFrame({"a": a, "b": b, "y": (a > 9) * 2.0 + (b > 4) + rng.normal(0, 0.5, row_count)})


ROWS, VALIDATION_ROWS = make_rows(200), make_rows(100, seed=1)


@pytest.fixture(scope="module")
def db():
    with connect() as session:
        yield session


def compute_squared_error(db, model):
    return db.evaluate(model, VALIDATION_ROWS).rmse ** 2


def test_trials_that_share_a_tree_have_the_losses_of_separate_fits(db):
    space = {"max_depth": [1, None], "min_leaf": [None, 60]}
    search = db.tune(ROWS, "y", validation=VALIDATION_ROWS, space=space)
    assert len(search.trials) == 4
    for trial in search.trials.itertuples():
        model = db.train(
            ROWS, "y", validation=VALIDATION_ROWS, max_depth=trial.max_depth, min_leaf=trial.min_leaf
        )
        assert trial.loss == pytest.approx(compute_squared_error(db, model))


def test_boosting_trials_in_shared_scans_have_the_losses_of_separate_fits(db, monkeypatch):
    monkeypatch.setattr(boosting.BoostingEvaluator, "budgets", (1,))
    options = {**BOOSTING, "validation": VALIDATION_ROWS}
    search = db.tune(
        ROWS, "y", space={"max_depth": [1], "learning_rate": [0.9], "min_leaf": [2, 99]}, **options
    )
    for trial in search.trials.to_dict("records"):
        model = db.train(
            ROWS, "y", **options, **{name: trial[name] for name in ("max_depth", "learning_rate", "min_leaf")}
        )
        assert trial["loss"] == pytest.approx(compute_squared_error(db, model))


def test_poor_trials_stop_early_but_not_the_defaults_or_a_whole_learning_rate(db):
    fractions = []
    space = {"learning_rate": [0.01, 0.5], "max_depth": [1, 2]}
    search = db.tune(
        ROWS, "y", space=space, progress=lambda stage, fraction: fractions.append(fraction), **BOOSTING
    )
    finished = search.trials.query("budget == 1")
    assert list(zip(finished.learning_rate, finished.max_depth, strict=True)) == [
        (0.5, 2),
        (0.1, 5),
        (0.01, 2),
    ]
    assert len(search.trials) == 5
    assert search.best_options == {**BOOSTING, "learning_rate": 0.5, "max_depth": 2}
    assert search.model.to_json() == db.train(ROWS, "y", **search.best_options).to_json()
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_large_table_keeps_the_last_boosting_trial_as_the_model(db, monkeypatch):
    monkeypatch.setattr(boosting, "_LARGE_TABLE_MIN_OBSERVATIONS", 100)
    search = db.tune(ROWS, "y", space={"learning_rate": [0.5]}, early_stopping=2, **BOOSTING)
    assert search.best_options["learning_rate"] == 0.5
    assert search.model.to_json() == db.train(ROWS, "y", **search.best_options).to_json()


def test_halving_on_sampled_rows_is_independent_of_row_order(db, monkeypatch):
    monkeypatch.setattr(trees, "_MIN_SAMPLED_ROWS", 1000)
    rows, options = make_rows(10_100), {"algorithm": "cart", "key": False, "space": {"max_depth": [0, 1, 2]}}
    search, reversed_search = (db.tune(frame, "y", **options) for frame in (rows, rows[::-1]))
    assert search.trials.equals(reversed_search.trials)
    assert search.trials.budget.tolist() == [1, 1, 0.125, 0.125]
    assert search.trials.max_depth.tolist() == [30, 2, 1, 0]


@pytest.mark.parametrize(
    "options", [{"algorithm": "id3", "categorical": ["x"]}, {"algorithm": "forest", "n_trees": 4}]
)
def test_rows_of_one_key_do_not_validate_each_other(db, options):
    rng = np.random.default_rng(2)
    customers = pd.DataFrame({"customer": range(40), "x": rng.permutation(40), "y": rng.random(40) < 0.5})
    rows = customers.loc[customers.index.repeat(8)]
    search = db.tune(rows, "y", key="customer", n_trials=1, **options)
    assert search.trials.loss.item() > 0.4  # memorizing the customers would give about 0


@pytest.mark.parametrize("options", [{"algorithm": "cart"}, BOOSTING, {"algorithm": "forest", "n_trees": 2}])
def test_date_validates_on_later_rows(db, options):
    rows = ROWS.assign(day=np.arange(200) // 100, y=ROWS.y + 100 * (np.arange(200) // 100))
    assert db.tune(rows, "y", date="day", n_trials=1, **options).trials.loss.item() == pytest.approx(
        100**2, rel=0.02
    )


def test_loss_is_weighted(db):
    rows = pd.DataFrame({"x": 0, "y": np.arange(400) % 2 == 0, "w": [9.5, 0.5] * 200})
    search = db.tune(rows, "y", weight="w", weight_type="sample", algorithm="cart", n_trials=1)
    assert search.trials.loss.item() == pytest.approx(2 * 0.95 * 0.05, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {"bins": [8, 16]}}, "bins cannot be tuned: it changes how the rows are encoded"),
        ({"space": {"criterion": ["f_test"]}}, "'f_test' cannot be tuned"),
        ({"space": {"seed": [1, 2]}}, "it changes the validation rows"),
        ({"space": {"related": [{}]}}, "related cannot be tuned"),
        ({"space": {"monotone": [{"c": 1}]}}, "monotone names 'c'"),
        ({"space": {"eta": [0.1]}}, "'learning_rate'"),
        ({"space": {"max_depth": 3}}, "needs a list"),
        ({"space": {"max_depth": [-1]}}, "max_depth must be a whole number"),
        ({"space": {"max_depth": [3]}, "max_depth": 2}, "both set and in space"),
        ({"space": {"l2": [3]}}, "l2 has no meaning"),
        ({"n_trials": 0}, "n_trials must be a whole number"),
    ],
)
def test_invalid_search_is_rejected(db, arguments, message):
    with pytest.raises(SqltreeError, match=message):
        db.tune(ROWS, "y", **arguments)


def test_command_prints_trials_and_writes_best_model(workdir):
    ROWS.to_csv("rows.csv", index=False)
    result = run_command_line(
        "tune rows.csv --target y --algorithm cart --space max-depth=1,default --out m.json"
    )
    assert "2 trials by mean squared error" in result.stdout
    assert Model.from_json(Path("m.json").read_text()).depth == 2


def test_statement_saves_best_model_and_returns_trials(any_engine_db):
    db = any_engine_db
    create_table(db, "tuning_rows", ROWS)
    result = db.sql(
        "TUNE OR REPLACE MINING MODEL tuned PREDICT y USING cart (cp = 0, max_depth = 2, missing = 'learned') "
        "SPACE (min_leaf = (100, NULL), prune = (cp)) TRIALS 2 AS tuning_rows"
    )
    assert result.df()[["trial", "min_leaf", "prune"]].to_numpy().tolist() == [[0, 7, "cp"], [1, 100, "cp"]]
    assert db.load("tuned").n_leaves == 4
    db.drop("tuned")


def test_insert_retrains_with_the_tuned_options(db):
    create_table(db, "tuning_rows", ROWS)
    db.sql(
        "TUNE MINING MODEL boosted PREDICT y USING boosting (n_trees = 1, max_depth = 1) "
        "SPACE (learning_rate = (0.9)) AS tuning_rows; DELETE FROM boosted; INSERT INTO boosted"
    )
    assert db.load("boosted").options["learning_rate"] == 0.9
