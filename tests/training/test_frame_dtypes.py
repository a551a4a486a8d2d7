"""How the dtypes and the exact column names of a data frame decide a fit."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from sqltree import SqltreeError, TreeClassifier

NUMBERS = np.arange(120)
LABELS = np.where(NUMBERS < 60, "low", "high")


def get_feature_types(model):
    return {feature.name: (feature.data_type, feature.feature_type) for feature in model.features}


def make_typed_frame():
    shuffled_numbers = NUMBERS * 7 % 120
    return pd.DataFrame(
        {
            "code": pd.Categorical(NUMBERS % 3),
            "size": pd.Categorical.from_codes(NUMBERS % 2, ["small", "large"], ordered=True),
            "band": pd.cut(shuffled_numbers, [-1, 5, 20, 200]),
            "charges": [" " if number < 3 else f"{number}.5" for number in shuffled_numbers],
            "postcode": [["01", "02", ""][number % 3] for number in NUMBERS],
            "wait": pd.to_timedelta(NUMBERS // 4, unit="h"),
            "y": np.where(NUMBERS == 0, np.nan, 1 + NUMBERS // 40),
        }
    )


def test_dtypes_decide_feature_types_and_task_on_every_engine(any_engine_db):
    db, frame = any_engine_db, make_typed_frame()
    model = db.train(frame, "y", algorithm="cart", prune="none", max_depth=2)
    assert get_feature_types(model) == {
        "code": ("integer", "categorical"),
        "size": ("text", "ordinal"),
        "band": ("text", "ordinal"),
        "charges": ("float", "numeric"),
        "postcode": ("text", "categorical"),
        "wait": ("float", "numeric"),
    }
    assert model.options["ordinal"]["band"] == ["(-1, 5]", "(5, 20]", "(20, 200]"]
    assert model.target.classes == (1, 2, 3)
    assert db.predict(model, frame[50:]).df().eval("prediction == y").all()


def test_dtypes_reach_splits_folds_validation_and_estimators(db):
    frame = make_typed_frame()
    options = {"algorithm": "cart", "max_depth": 1, "prune": "none", "surrogates": 0}
    training_rows, test_rows = db.split(frame)
    models = [
        db.train(training_rows, "y", validation=test_rows, algorithm="cart", max_depth=1),
        db.cross_validate(frame, "y", k=2, **options).folds[0].model,
        TreeClassifier(**options).fit(frame.drop(columns="y")[1:], frame.y[1:]).model_,
    ]
    expected_types = get_feature_types(db.train(frame, "y", **options))
    for model in models:
        assert (get_feature_types(model), model.target.classes) == (expected_types, (1, 2, 3))


def test_options_take_precedence_over_dtypes(db):
    frame = make_typed_frame()
    model = db.train(
        frame,
        "y",
        categorical=["size", "charges"],
        ordinal=["code"],
        exclude=["band"],
        task="regression",
        prune="none",
        max_depth=1,
    )
    feature_types = get_feature_types(model)
    assert (feature_types["size"], feature_types["charges"]) == (("text", "categorical"),) * 2
    assert feature_types["code"] == ("integer", "numeric")
    assert model.options["ordinal"] == {"code": []}


def test_classes_one_and_two_stored_as_floats_are_classes(db):
    model = db.train(pl.DataFrame({"x": NUMBERS, "y": 1.0 + NUMBERS // 60}), "y", max_depth=1)
    assert model.target.classes == (1, 2)


def test_object_column_is_typed_from_every_value(db):
    values = pd.Series([number % 2 for number in range(5000)], dtype=object)
    values[[1001, 2002, 4999]] = 0.4
    frame = pd.DataFrame({"x": values, "y": values == 0.4})
    model = db.train(frame, "y", algorithm="id3")
    assert db.evaluate(model, frame).accuracy == 1

    frame.loc[4999, "x"] = "unknown"
    with pytest.raises(SqltreeError, match=r"'x'.*'unknown'"):
        db.predict(model, frame)
    text_model = db.train(frame, "y", algorithm="id3")
    assert db.evaluate(text_model, frame).accuracy == db.evaluate(text_model, frame[:9]).accuracy == 1


def test_numbers_taken_as_categories_get_a_note(db):
    frame = pd.DataFrame({"x": [*(NUMBERS[1:] // 4), "unknown"], "y": LABELS})
    assert "'x' were taken as categories, because 1 of its values" in db.train(frame, "y").notes[0]


def test_names_that_differ_in_case_are_distinct(db):
    frame = pd.DataFrame({"ab": NUMBERS % 3, "AB": LABELS, "x": NUMBERS // 10, "X": NUMBERS % 5})
    model = db.train(frame, "AB", exclude=["X"], max_depth=1, prune="none")
    assert (model.target.name, model.target.classes) == ("AB", ("high", "low"))
    assert db.evaluate(model, frame.iloc[:, ::-1]).accuracy == 1

    model = db.train(frame.iloc[:, ::-1], "AB", max_depth=1, prune="none")
    scored = db.predict(model, frame).df()
    assert list(scored.columns[:4]) == list(frame.columns)
    assert (scored.prediction == LABELS).all()
    with pytest.raises(SqltreeError, match="'ab' and 'AB'"):
        db.train(frame, "Ab")
    estimator = TreeClassifier(exclude=["X"], max_depth=1).fit(frame[["x", "X"]], LABELS)
    assert estimator.feature_importances_.tolist() == [1, 0]


def test_target_is_not_read_as_the_feature_whose_name_differs_in_case(db):
    frame = pd.DataFrame({"t": [0, 1], "T": [5, 6]})
    with pytest.raises(SqltreeError, match="no column 't' in the data frame, only the target 'T'"):
        db.predict(db.train(frame, "T", algorithm="id3"), frame[["T"]])


def test_values_without_an_arrow_type_keep_their_meaning(db):
    pairs_by_column = {
        "mixed_numbers": [Decimal("1.5"), 2.5],
        "wide_decimal": [Decimal.from_float(0.1), Decimal(2)],
        "big_endian": np.array([1, 2], ">i4"),
        "mixed_dates": [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 12)],
        "y": ["a", "b"],
    }
    model = db.train(pd.DataFrame(pairs_by_column), "y", algorithm="cart")
    assert [feature.data_type for feature in model.features] == ["float", "float", "float", "timestamp"]
    wide_integers = pl.DataFrame({"x": pl.Series([2**70, 2**70 + 1], dtype=pl.Int128), "y": ["a", "b"]})
    assert db.train(wide_integers, "y", algorithm="id3").n_leaves == 2
