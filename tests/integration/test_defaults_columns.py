"""The default treatment of dates, row numbers, the positive class, and rows in which every feature is NULL."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from sqltree import SqltreeError
from tests.support.interfaces import make_base_table


def make_weekend_table(seed, row_count=400, day_count=120):
    rng = np.random.default_rng(seed)
    seconds = rng.integers(0, day_count * 86_400, row_count)
    timestamps = pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, unit="s")
    is_positive = rng.random(row_count) < np.where(timestamps.day_of_week >= 5, 0.9, 0.1)
    return pd.DataFrame({"ts": timestamps, "x": rng.normal(size=row_count), "y": is_positive.astype(int)})


def list_feature_names(model):
    return [feature.name for feature in model.features]


def test_weekend_effect_is_one_split_on_day_of_week(db):
    model = db.train(make_weekend_table(seed=41), "y")
    assert model.root.split.feature.name == "day_of_week(ts)"
    assert {branch.values for branch in model.root.split.branches} == {(1, 2, 3, 4, 5), (6, 7)}
    assert model.n_leaves == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["ts", "hour(ts)", "day_of_week(ts)", "x"]),
        ({"date": "TS"}, ["hour(ts)", "day_of_week(ts)", "x"]),
        ({"algorithm": "cart"}, ["ts", "x"]),
        ({"algorithm": "cart", "date": "ts"}, ["x"]),
        ({"exclude": ["ts"], "date": "ts"}, ["x"]),
        ({"exclude": ["HOUR(ts)", "day_of_week(ts)"]}, ["ts", "x"]),
        ({"features": ["x", "month(ts)"], "algorithm": "cart"}, ["x", "month(ts)"]),
        ({"monotone": {"ts": 1}}, ["ts", "x"]),
    ],
    ids=str,
)
def test_options_select_date_parts_and_replay_keeps_them(db, options, expected):
    frame = make_weekend_table(seed=42, row_count=30)
    model = db.train(frame, "y", max_depth=0, **options)
    assert list_feature_names(model) == list_feature_names(db.replay(model, frame)) == expected


def test_interfaces_derive_date_parts_and_leave_out_row_number(train_frame):
    frame = make_weekend_table(seed=42, row_count=30).sort_values("y").assign(No=range(1, 31))
    model = train_frame(frame, "y", max_depth=0)
    assert list_feature_names(model) == ["ts", "hour(ts)", "day_of_week(ts)", "x"]


def test_monthly_snapshots_of_two_years_give_only_month(db):
    frame = pd.DataFrame(
        {"ts": pd.date_range("2023-01-01", periods=24, freq="MS").repeat(2), "y": [0, 1] * 24}
    )
    assert list_feature_names(db.train(frame, "y", max_depth=0)) == ["ts", "month(ts)"]


def test_date_part_can_be_forced(db):
    frame = make_weekend_table(seed=43, row_count=60)
    model = db.force(db.train(frame, "y", max_depth=1), frame, 0, "month(ts)", groups=[[1, 2]])
    assert model.root.split.feature.name == "month(ts)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"date": "ts"}, "date 'ts' is NULL in 1 of"),
        ({"date": "x"}, "date='x' needs a date, a timestamp.*DOUBLE"),
        ({"key": "y"}, "key='y' names the target"),
        ({"key": ["x", "ts"]}, "key must be the name of one column"),
        ({"weight_type": "sample"}, "weight_type has no meaning without weight"),
        ({"label": 2}, "class.*2"),
        ({"label": 1, "task": "regression"}, "label=1 needs a class target"),
    ],
    ids=str,
)
def test_invalid_option_is_named_in_error(db, options, message):
    frame = make_weekend_table(seed=44, row_count=20)
    frame.loc[3, "ts"] = None
    with pytest.raises(SqltreeError, match=message):
        db.train(frame, "y", **options)


@pytest.mark.parametrize("name", ["No", "编号"])
def test_row_number_of_sorted_rows_is_left_out(db, name):
    frame = make_base_table(seed=45, row_count=17).sort_values("y").assign(**{name: range(1, 18)})
    model = db.train(frame, "y", max_depth=1)
    assert list_feature_names(model) == list("abcde")
    assert "row number" in model.columns_left_out[name]


def test_row_number_of_filtered_rows_sorted_by_numeric_target_is_left_out(db):
    frame = make_base_table(seed=46, row_count=200).eval("y = a + 0.3 * b").sort_values("y")
    frame = frame.assign(position=range(200)).sample(frac=0.7, random_state=0)
    assert list(db.train(frame, "y", max_depth=0).columns_left_out) == ["position"]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT range AS x, 'c' || (range // 50) AS y FROM range(1000)",
        "SELECT range AS x, hash(range) % 100 AS noise, 'c' || (range // 50) AS y FROM range(1000)",
        "SELECT 2000 + range AS x, range % 3 AS z, range > 8 AS y FROM range(17)",
    ],
)
def test_integer_feature_with_distinct_values_stays(db, query):
    assert "x" in list_feature_names(db.train(query, "y", max_depth=0))


def test_unique_key_is_left_out_although_validation_rows_repeat_it(db):
    frame = make_base_table(seed=52, row_count=30).assign(name=[f"n{index}" for index in range(30)])
    assert list(db.train(frame, "y", validation=frame, max_depth=0).columns_left_out) == ["name"]


def make_loan_table(seed):
    frame = make_base_table(seed, row_count=600)
    return pd.DataFrame({"rate": frame.a, "status": np.where(frame.y == 1, "bad", "good")})


def test_monotone_constrains_label(db):
    model = db.train(make_loan_table(seed=47), "status", monotone={"rate": 1}, label="bad", max_depth=2)
    bad_rates = [leaf.estimate[0] for leaf in model.tree.leaves]
    assert bad_rates == sorted(bad_rates)
    assert bad_rates[-1] > bad_rates[0] + 0.15
    assert (model.label, model.options["monotone"]) == ("bad", {"rate": 1})


def test_replay_of_model_without_label_constrains_last_class(db):
    frame = make_loan_table(seed=49)
    model = db.train(frame, "status", monotone={"rate": -1}, label="good", max_depth=1)
    unlabeled = replace(model, label=None, options={"monotone": {"rate": -1}, "max_depth": 1})
    assert db.replay(unlabeled, frame).body == model.body


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_cart_separates_predictive_rows_with_no_feature(db, task):
    frame = make_base_table(seed=50, row_count=1000).assign(y=[1] * 400 + [0] * 600)
    frame.loc[:399, list("abcde")] = np.nan
    model = db.train(frame, "y", algorithm="cart", task=task)
    assert model.root.row_count == 1000
    assert db.predict(model, frame).df()["prediction"].tolist() == frame.y.tolist()


@pytest.mark.parametrize(("null_count", "expected_row_count"), [(1, 199), (20, 200)])
def test_cart_drops_rows_with_no_feature_only_if_they_cannot_fill_a_leaf(db, null_count, expected_row_count):
    frame = make_base_table(seed=51, row_count=200)
    frame.loc[: null_count - 1, list("abcde")] = np.nan
    model = db.train(frame, "y", algorithm="cart", max_depth=1, cp=0)
    assert model.root.row_count == expected_row_count
    assert not any("learned side" in note for note in model.notes)
