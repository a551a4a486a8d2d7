"""Imported XGBoost models predict what XGBoost predicts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sqltree import Model, SqltreeError
from tests.support.boosters import assert_same_predictions, make_training_rows, predict_values

xgboost = pytest.importorskip("xgboost", reason="XGBoost's tests need xgboost-cpu")
pytestmark = pytest.mark.outside

FRAME, TARGET = make_training_rows()
CLASS_INDICES = (TARGET > 4).astype(int) + (TARGET > 5.5)
PARAMETERS = {"n_jobs": 1, "max_depth": 3, "learning_rate": 0.7, "max_cat_to_onehot": 1}


def make_matrix(frame, target=None):
    return xgboost.DMatrix(frame, target, enable_categorical=True, nthread=1)


def train_booster(target=TARGET, frame=FRAME, **parameters):
    return xgboost.train(PARAMETERS | parameters, make_matrix(frame, target), 3)


@pytest.mark.parametrize(
    ("parameters", "target"),
    [
        ({"objective": "reg:squarederror", "max_depth": 4}, TARGET),
        ({"objective": "reg:gamma", "rate_drop": 0.9}, TARGET),
        ({"objective": "reg:logistic"}, TARGET / 12),
        ({"objective": "binary:logistic"}, TARGET > 4),
        ({"objective": "multi:softprob", "num_class": 2}, TARGET > 5),
        (
            {
                "objective": "multi:softprob",
                "num_class": 3,
                "num_parallel_tree": 2,
                "subsample": 0.5,
                "max_depth": 1,
            },
            CLASS_INDICES,
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_booster_predicts_the_same_after_a_json_round_trip(db, parameters, target):
    booster = train_booster(target, **parameters)
    model = Model.from_json(Model.from_xgboost(booster).to_json())
    assert_same_predictions(db, model, FRAME, lambda rows: booster.predict(make_matrix(rows)))


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_estimator_and_its_file_stop_at_the_best_iteration_and_its_booster_does_not(db, tmp_path, suffix):
    regressor = xgboost.XGBRegressor(early_stopping_rounds=2, enable_categorical=True, **PARAMETERS)
    regressor.fit(FRAME, TARGET, eval_set=[(FRAME, TARGET[::-1])], verbose=False)
    regressor.save_model(tmp_path / f"model.{suffix}")
    model = Model.from_xgboost(tmp_path / f"model.{suffix}")
    assert len(model.trees) == len(Model.from_xgboost(regressor).trees) == regressor.best_iteration + 1
    assert len(Model.from_xgboost(regressor.get_booster()).trees) == len(model.trees) + 2
    assert_allclose(predict_values(db, model, FRAME), regressor.predict(FRAME), rtol=1e-6)


@pytest.mark.parametrize("missing_value", [0, 2])
def test_array_with_integer_codes_and_a_missing_value_marker(db, missing_value):
    frame = FRAME[["sparse", "count"]].assign(code=FRAME["store"].cat.codes)
    regressor = xgboost.XGBRegressor(
        n_estimators=4,
        missing=missing_value,
        feature_types=["q", "q", "c"],
        enable_categorical=True,
        **PARAMETERS,
    )
    regressor.fit(frame.to_numpy(), TARGET + 2 * (frame["count"] == missing_value))
    frame["code"] = [-1, np.nan, 500, *frame["code"][3:]]
    model = Model.from_xgboost(regressor, features=frame.columns)
    assert_same_predictions(db, model, frame, lambda rows: regressor.predict(rows.to_numpy()))


def test_integer_decimal_float_and_double_columns_are_rounded_to_float32(db):
    values = np.tile(2**24 + np.arange(-4, 12), 5)
    frame = pd.DataFrame({"large": values, "small": np.repeat([0.1, 0.2, 0.3, 0.7, 1.1], 16)})
    booster = train_booster(values % 5 + 3 * frame["small"], frame, max_depth=5)
    model, expected = Model.from_xgboost(booster), booster.predict(make_matrix(frame))
    db.sql("CREATE TABLE t (large BIGINT, small DOUBLE)")
    db.sql(f"INSERT INTO t VALUES {', '.join(map(str, frame.itertuples(index=False, name=None)))}")
    for large_type, small_type in [
        ("BIGINT", "DECIMAL(9, 2)"),
        ("DECIMAL(20, 1)", "FLOAT"),
        ("FLOAT", "DOUBLE"),
    ]:
        query = f"SELECT large::{large_type} AS large, small::{small_type} AS small FROM t"
        assert_allclose(predict_values(db, model, query), expected, rtol=1e-6)
        assert_allclose(
            db.sql(f"SELECT {model.to_sql()} FROM ({query})").df().iloc[:, 0], expected, rtol=1e-6
        )


@pytest.mark.parametrize(
    ("parameters", "target", "message"),
    [
        ({"booster": "gblinear"}, TARGET, "gblinear"),
        ({"objective": "binary:hinge"}, TARGET > 4, "'binary:hinge' cannot be imported"),
        ({}, np.column_stack([TARGET, TARGET]), "2 targets"),
        (
            {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"},
            CLASS_INDICES,
            "multi_output_tree",
        ),
    ],
    ids=["gblinear", "hinge", "targets", "vector leaves"],
)
def test_inexact_model_is_refused_by_name(parameters, target, message):
    booster = xgboost.train({"n_jobs": 1} | parameters, make_matrix(FRAME[["x"]], target), 1)
    with pytest.raises(SqltreeError, match=message):
        Model.from_xgboost(booster)


def test_truncated_file_is_refused():
    content = bytes(train_booster().save_raw("ubj"))
    for length in range(2, len(content), 97):
        with pytest.raises(SqltreeError, match="The XGBoost model is damaged"):
            Model.from_xgboost(content[:length])
