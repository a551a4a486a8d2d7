"""The index, dtypes and column names of a data frame in the results of `predict`, `explain` and `split`."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

from sqltree import SqltreeError, connect

ROW_COUNT = 40


def make_frame():
    """Return shuffled rows in which `x` determines `y`, beside columns of many dtypes."""
    numbers = np.arange(ROW_COUNT)
    repeated_values_by_column = {
        "nullable": pd.array([2**60 + 1, None], "Int64"),
        "flag": pd.array([True, None], "boolean"),
        "half": np.array([0.5, np.nan], "float16"),
        "unsigned": np.array([1, 2**64 - 1], "uint64"),
        "money": [Decimal("250.10"), None],
        "mixed": [1, "unknown"],
        "wide": [2**70, None],
        "code": pd.Categorical([3, 1], categories=[3, 2, 1]),
        "band": pd.cut([1, 9], 2),
        "wait": pd.to_timedelta(["1 day 00:00:01.5", None]),
        "zoned": pd.to_datetime([1, None], utc=True).tz_convert("Asia/Tokyo"),
        "day": [datetime.date(2020, 1, 1), None],
        "month": pd.period_range("2020", periods=2, freq="M"),
        "tags": [["a"], []],
        "record": [{"a": 1}, {"b": "c"}],
        "small": np.array([0, 255], "uint8"),
        "id": [uuid.UUID(int=1), None],
        "empty": [None, None],
        7: pd.arrays.SparseArray([0, 1]),
    }
    frame = pd.DataFrame(repeated_values_by_column).take(numbers % 2).reset_index(drop=True)
    return frame.assign(x=numbers, y=np.where(numbers < 20, "low", "high")).sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def model():
    with connect() as db:
        return db.train(make_frame()[::-1], "y", features=["x"])


def test_prediction_of_split_keeps_index_and_dtypes_on_every_engine(any_engine_db, model):
    db, frame = any_engine_db, make_frame()
    _, test_rows = db.split(frame)
    scored = db.predict(model, test_rows).df()
    assert_frame_equal(scored.iloc[:, : frame.shape[1]], frame[frame.index.isin(scored.index)])
    assert len(scored) == 10
    assert (scored.prediction == frame.y[scored.index]).all()


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["a", "b"] * 20, name="x"),
        pd.MultiIndex.from_product([range(20, 0, -1), ["b", "a"]], names=["store", None]),
    ],
    ids=["duplicate", "multi_level"],
)
def test_results_keep_any_index(db, model, index):
    frame = make_frame().set_axis(index)
    for result in (db.predict(model, frame), db.explain(model, frame)):
        scored = result.df()
        assert_frame_equal(scored.iloc[:, : frame.shape[1]], frame)
        assert frame.assign(p=scored["prediction"]).eval("p == y").all()
    parts = pd.concat(part.df() for part in db.split(frame))
    assert_frame_equal(parts.iloc[np.argsort(parts.x.to_numpy())], frame.iloc[np.argsort(frame.x.to_numpy())])


def test_row_numbers_are_hidden_and_unread_columns_keep_their_sql_type(db, model, tmp_path):
    frame = make_frame()[["wait", "money", "x"]]
    result = db.predict(model, frame)
    expected_names = [*frame.columns, "prediction", "leaf", "probability"]
    result.to_table("scores")
    result.to_file(tmp_path / "scores.parquet")
    assert [name for name, _ in db.engine.describe_query(result.sql)] == expected_names
    assert list(pd.read_parquet(tmp_path / "scores.parquet").columns) == expected_names
    assert db.engine.describe_query("FROM scores")[:2] == [("wait", "INTERVAL"), ("money", "DECIMAL(5,2)")]


def test_result_ignores_later_edits_of_the_frame(db, model):
    frame = make_frame()[["x", "y"]]
    expected, result = frame.copy(), db.predict(model, frame)
    frame.loc[:, "x"] = 0
    assert_frame_equal(result.df()[["x", "y"]], expected, check_column_type=False)
    assert (result.df().prediction == expected.y).all()


def test_split_divides_frequency_weights_and_keeps_their_dtype(db):
    frame = pd.DataFrame({"n": pd.array([300, 500], "Int32"), "y": ["a", "b"]}, index=["second", "first"])
    training_rows, test_rows = (part.df() for part in db.split(frame, weight="n", weight_type="frequency"))
    assert_frame_equal(training_rows[["n"]] + test_rows[["n"]], frame[["n"]])


@pytest.mark.parametrize("convert", [pa.table, pl.DataFrame, lambda columns: pa.table(columns).to_reader()])
def test_arrow_and_polars_values_come_back_exactly(db, model, convert):
    columns = {"x": [30, 1], "id": [2**60 + 1, None], "money": [Decimal("0.10"), None], "X": [True, None]}
    scored = db.predict(model, convert(columns)).df()
    assert scored[list(columns)].to_dict("list") == columns
    assert scored.prediction.tolist() == ["high", "low"]


def test_failed_source_leaves_no_view(db, model):
    for frame in (pd.DataFrame({"z": [1]}), pd.DataFrame(), pd.DataFrame({"x": ["\ud800"]}, dtype=object)):
        with pytest.raises(SqltreeError):
            db.predict(model, frame)
    assert db.engine.list_relations() == []
