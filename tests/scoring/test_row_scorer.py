"""`Model.predict_row`, compared with the oracle and with `Session.predict`."""

import datetime as dt
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.date_parts import build_date_part_model, compute_expected_predictions, make_date_table
from tests.support.export_models import (
    FEATURE_COLUMNS,
    SMALL_MODEL_KEYS,
    compute_expected_outputs,
    get_model,
    get_table,
    make_approx,
)

ORDERS = pd.DataFrame(
    {
        "age": [20, 60] * 40,
        "Channel": ["web", "web", "shop", "shop"] * 20,
        "due": [dt.date(2020, 1, 1), dt.date(2020, 2, 1), dt.date(2020, 2, 1), dt.date(2020, 2, 1)] * 20,
    }
)


@pytest.fixture(scope="module")
def model():
    with sqltree.connect() as db:
        return db.train(ORDERS, "due", algorithm="cart", task="classification")


@pytest.mark.parametrize(
    "model_key",
    [*SMALL_MODEL_KEYS, "deep", "deep fractional", *((name, "cart") for name in FEATURE_COLUMNS)],
    ids=str,
)
def test_outputs_match_oracle(model_key):
    model = get_model(model_key)
    outputs = [model.predict_row(row) for row in get_table().to_pylist()]
    expected_outputs = compute_expected_outputs(model_key)
    assert outputs[0].keys() == {name for name in expected_outputs if isinstance(name, str)}
    for name in outputs[0]:
        assert [output[name] for output in outputs] == make_approx(expected_outputs[name])


def test_date_parts_match_oracle():
    model = sqltree.Model.from_data(build_date_part_model())
    predictions = [model.predict_row(row)["prediction"] for row in make_date_table().to_pylist()]
    assert predictions == compute_expected_predictions()


def test_outputs_have_the_types_of_predict(db, model):
    labeled_model = replace(model, label=model.target.classes[0])
    rows = db.engine.fetch_all(
        f"SELECT prediction, leaf, probability FROM ({db.predict(labeled_model, "SELECT 60 AS age, 'web' AS channel").sql})"
    )
    assert [tuple(labeled_model.predict_row({"age": 60, "channel": "web", "other": []}).values())] == rows


def test_equivalent_python_values_give_one_result(model):
    for ages in (
        [60, 60.0, Decimal(60), np.int8(60), np.float32(60), math.inf, 10**50],
        [None, math.nan, pd.NA],
    ):
        outputs = [model.predict_row({"age": age, "Channel": "web"}) for age in ages]
        assert all(output == outputs[0] for output in outputs)
    assert model.predict_row(ORDERS.iloc[0])["prediction"] == dt.date(2020, 1, 1)


def test_iso_string_equals_its_timestamp():
    model = get_model(("instant", "cart"))
    for instant in get_table()["instant"].drop_null().unique().to_pylist():
        local_text = instant.astimezone(dt.timezone(dt.timedelta(hours=5))).isoformat()
        assert model.predict_row({"instant": local_text}) == model.predict_row({"instant": instant})
    with pytest.raises(SqltreeError, match="with a time zone"):
        model.predict_row({"instant": dt.datetime(2020, 1, 1)})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"agee": 20, "Channel": "web"}, "no column 'age' in the row. Did you mean 'agee'"),
        ({"age": "20", "Channel": "web"}, r"'age' is '20' \(str\).*Pass a number"),
        ({"age": True, "Channel": "web"}, "Pass a number"),
        ({"age": [20], "Channel": "web"}, "Pass a number"),
        ({"age": 20, "Channel": 1}, "trained on text values"),
        ({"age": 20, "Channel": "\ud800"}, "Pass a string"),
        ([20, "web"], "not a list"),
        (ORDERS, "not a DataFrame"),
    ],
)
def test_invalid_row_is_rejected(model, row, message):
    with pytest.raises(SqltreeError, match=message):
        model.predict_row(row)


def test_threads_share_a_model_that_can_still_be_copied(model):
    model = pickle.loads(pickle.dumps(model))  # not compiled yet
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(model.predict_row, ORDERS.to_dict("records") * 5))
    assert [output["prediction"] for output in outputs] == ORDERS["due"].tolist() * 5
    assert pickle.loads(pickle.dumps(model)) == sqltree.Model.from_data(model) == model
