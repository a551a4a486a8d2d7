"""The columns of `predict`, and the coercion of its inputs."""

import math
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sqltree import SqltreeError
from tests.support.scoring_data import train_on_values

pytestmark = pytest.mark.usefixtures("workdir")


def fetch_predictions(db, model, source):
    return db.predict(model, source).df().prediction.tolist()


@pytest.mark.parametrize(
    ("sql_type", "first", "second"),
    [
        ("BOOLEAN", "true", "false"),
        ("UTINYINT", "200", "7"),
        ("HUGEINT", str(2**100), str(2**100 + 1)),
        ("DECIMAL(5,2)", "1.50", "-2.25"),
        ("FLOAT", "0.1", "0.2"),
        ("DATE", "2020-02-29", "1960-01-01"),
        ("TIME", "01:02:03", "04:05:06.5"),
        ("TIMESTAMP_MS", "2020-01-01 00:00:00.001", "2020-01-01"),
        ("TIMESTAMP WITH TIME ZONE", "2020-01-01 00:00:00+02", "2020-01-01 00:00:00+00"),
        ("UUID", "00000000-0000-0000-0000-000000000001", "00000000-0000-0000-0000-000000000002"),
    ],
)
def test_prediction_has_target_type_after_json_round_trip(db, sql_type, first, second):
    values_sql = f"(VALUES (1, '{first}'), (2, '{second}')) v(x, y)"
    db.engine.fetch_all(f"CREATE TABLE t AS SELECT x, CAST(y AS {sql_type}) AS y FROM {values_sql}")
    model = db.train("t", "y", algorithm="id3", task="classification")
    result = db.predict(model.from_json(model.to_json()), "t")
    query = f"SELECT DISTINCT typeof(prediction), prediction = y FROM ({result.sql})"
    assert db.engine.fetch_all(query) == [(sql_type, True)]


def test_output_columns_follow_source_columns_with_unique_names(db):
    classifier = train_on_values(db, "(1, 'a'), (2, 'A')")
    scored = db.predict(classifier, "SELECT 1 AS X, 'mine' AS leaf", probabilities=True).df()
    assert list(scored)[:5] == ["X", "leaf", "prediction", "leaf_1", "probability"]
    assert scored.iloc[0].tolist() == [1, "mine", "a", 1, 1.0, 0.0, 1.0]
    regressor = train_on_values(db, "(1, 0.5), (2, 1.5)")
    assert list(db.predict(regressor, "SELECT 1 AS x").df()) == ["x", "prediction", "leaf"]


@pytest.mark.parametrize(
    ("values_sql", "csv_values", "expected"),
    [
        ("('1.50', 'a'), ('2', 'b'), ('X', 'c'), ('X', 'c')", ["1.50", "2"], ["a", "b"]),
        ("('TRUE', 'a'), ('maybe', 'b'), ('maybe', 'b')", ["TRUE"], ["a"]),
        ("(true, 'a'), (false, 'b')", ["yes", "no"], ["a", "b"]),
        ("(7, 'a'), (90, 'b')", ["007", "090"], ["a", "b"]),
        ("(1, 'a'), (2, 'a'), (NULL, 'b')", ["NA", ""], ["b", "b"]),
    ],
)
def test_csv_is_parsed_with_model_types(db, values_sql, csv_values, expected):
    Path("new.csv").write_text("x,other\n" + "".join(f"{value},0\n" for value in csv_values))
    assert fetch_predictions(db, train_on_values(db, values_sql), "new.csv") == expected


def test_unparsable_csv_value_is_named_in_error(db):
    Path("new.csv").write_text("x,other\n1,0\ntall,0\n")
    with pytest.raises(SqltreeError, match="'x' holds 'tall'"):
        db.predict(train_on_values(db, "(1, 'a'), (2, 'b')"), "new.csv")


@pytest.mark.parametrize("sql_type", ["DOUBLE", "INTEGER", "DECIMAL(4,1)"])
def test_nan_in_parquet_is_missing(db, sql_type):
    model = train_on_values(db, f"(1::{sql_type}, 'low'), (9::{sql_type}, 'high'), (NULL, 'missing')")
    pq.write_table(pa.table({"x": [1.0, math.nan, 2.0]}), "new.parquet")
    assert fetch_predictions(db, model, "new.parquet") == ["low", "missing", "low"]
    assert db.engine.fetch_all(f"SELECT max(x) FROM ({db.predict(model, 'new.parquet').sql})") == [(2.0,)]


@pytest.mark.parametrize("literal", ["'web'", "1.5", "true", "DATE '2020-01-01'"])
def test_all_null_column_can_have_any_type(db, literal):
    model = train_on_values(db, f"({literal}, 'a'), ({literal}, 'a'), (NULL, 'missing')")
    frames = [pd.DataFrame({"x": [None]}), pd.DataFrame({"x": [math.nan]}), pa.table({"x": [math.nan]})]
    for source in [*frames, pa.table({"x": [None]}), "SELECT NULL AS x", "SELECT NULL::TEXT AS x"]:
        assert fetch_predictions(db, model, source) == ["missing"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("SELECT 1 AS xx", "no column 'x'.*Did you mean 'xx'"),
        ("SELECT '1' AS x", "'x' in the query is VARCHAR"),
    ],
)
def test_absent_or_mistyped_input_is_named_in_error(db, source, message):
    with pytest.raises(SqltreeError, match=message):
        db.predict(train_on_values(db, "(1, 'a'), (2, 'b')"), source)
