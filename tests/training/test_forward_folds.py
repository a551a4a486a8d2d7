"""The option `date`: the size or the rounds are chosen on later rows, and the model is fitted to all of them."""

import numpy as np
import pandas as pd
import pytest

from sqltree.training.queries import subsample
from tests.support.interfaces import make_base_table, make_customer_panel


def convert_to_dates(day_numbers):
    return pd.to_datetime(np.asarray(day_numbers) * 7, unit="D")  # weekly, so that no date part varies


def make_drifting_table(seed, row_count=1500):
    """Return 50 days of rows. `a` has a lasting effect, and each day has its own rate, which `level` reveals."""
    rng = np.random.default_rng([seed, 1])
    days = np.arange(row_count) % 50
    frame = make_base_table(seed, row_count)[["a", "b"]]
    frame = frame.assign(day=convert_to_dates(days), level=rng.normal(size=50)[days])
    rates = np.where(frame.a > 0, 0.7, 0.3) + rng.choice([-0.25, 0.25], 50)[days]
    return frame.assign(y=(rng.random(row_count) < rates).astype(int))


def test_later_rows_reject_splits_that_memorize_dates(db):
    frame = make_drifting_table(seed=910)
    shuffled = db.train(frame, "y", exclude=["day"], key=False)
    model = db.train(frame, "y", date="day", key=False)
    assert 2 <= len(model.tree.leaves) < len(shuffled.tree.leaves) / 2
    assert model.tree.root.row_count == len(frame)
    assert model.body == db.train(frame.sample(frac=1, random_state=0), "y", date="day", key=False).body


@pytest.mark.parametrize("prune", ["one_se", "validation", "reduced_error"])
def test_estimates_come_from_all_rows(db, prune):
    frame = make_drifting_table(seed=911, row_count=300)
    model = db.train(frame, "y", algorithm="cart", prune=prune, date="day", max_depth=3)
    assert sum(leaf.row_count for leaf in model.tree.leaves) == len(frame)


def test_subsampled_tree_is_grown_on_all_rows(db, monkeypatch):
    monkeypatch.setattr(subsample, "MIN_ROWS_TO_SUBSAMPLE", 1000)
    frame = make_base_table(seed=912, row_count=50_000)
    model = db.train(frame.assign(day=convert_to_dates(frame.index // 1000)), "y", date="day", max_depth=3)
    assert any("chosen on" in note for note in model.notes)
    assert {feature.name for feature in model.used_features} == {"a"}
    assert model.tree.root.row_count == len(frame)


def test_boosting_keeps_rounds_of_fit_to_all_rows(db):
    frame = make_drifting_table(seed=913, row_count=400)
    frame["y"] += frame.b > 1  # three classes
    options = {"algorithm": "boosting", "date": "day", "key": False, "max_depth": 2, "learning_rate": 0.9}
    stopped = db.train(frame, "y", n_trees=8, early_stopping=2, **options)
    round_count = int(np.argmin(stopped.body.held_out.errors)) + 1
    assert stopped.trees == db.train(frame, "y", n_trees=round_count, early_stopping=0, **options).trees


def test_key_with_date_validates_on_other_keys(db):
    frame = make_customer_panel(seed=914, month_count=4)
    model = db.train(frame.assign(month=convert_to_dates(frame.month)), "y", key="customer_id", date="month")
    assert len(model.tree.leaves) <= 8


@pytest.mark.parametrize(
    "options",
    [
        {"key": "customer_id", "date": "month"},
        {"weight": "w", "key": False, "target": "b"},
        {"key": "customer_id", "algorithm": "forest", "n_trees": 2, "row_sample": 0.5},
        {"key": "customer_id", "date": "month", "algorithm": "boosting", "n_trees": 1, "folds": 2},
        {"weight": "w", "key": False, "algorithm": "boosting", "n_trees": 1},
    ],
)
def test_draws_run_on_every_engine(any_engine_db, options):
    frame = make_customer_panel(seed=918, customer_count=40, month_count=3)
    frame = frame.assign(month=convert_to_dates(frame.month), w=1.5 + frame.index % 2)
    model = any_engine_db.train(frame, **{"target": "y", "features": ["a"], "max_depth": 1, **options})
    assert model.body.root.row_count == pytest.approx(240 if "weight" in options else 120)


def test_group_of_one_period_is_pruned(db):
    frame = make_base_table(seed=915)
    frame = frame.assign(day=convert_to_dates(frame.index % 2), region=frame.index % 2)
    model = db.train(frame, "y", by="region", date="day")
    assert 4 <= len(model.tree.leaves) <= 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"algorithm": "forest", "n_trees": 1}, "a forest has no size to choose"),
        ({"algorithm": "cart"}, "prune='cp' needs none"),
        ({"algorithm": "boosting", "n_trees": 1, "early_stopping": 0}, "early_stopping=0 needs none"),
        ({"validation": make_drifting_table(seed=916, row_count=100)}, "the validation source"),
        ({"date": "constant"}, "the same date"),
    ],
)
def test_note_explains_unused_date(db, options, cause):
    frame = make_drifting_table(seed=917, row_count=100)
    if "date" in options:
        frame["constant"] = frame.day[0]
    model = db.train(frame, "y", **{"date": "day", "max_depth": 1, **options})
    assert any("held no later rows out" in note and cause in note for note in model.notes)
