"""A saved model's functions on every engine, given inputs that differ from those of training."""

import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.catalog import fetch_rows
from tests.support.engine_fixtures import POSTGRES_MARKS, create_table

CODES = pd.DataFrame(
    {
        "id": range(60),
        "code": ["01", "02", "03"] * 20,
        "size": [1] * 30 + [5] * 30,
        "y": ["accept", "refer", "refer"] * 10 + ["accept", "decline", "decline"] * 10,
    }
)
# By dialect: queries for the prediction of each row of `t`, by the scalar function and by the table function.
PREDICTION_QUERIES = {
    "duckdb": ["SELECT m_prediction(t) FROM t", "SELECT prediction FROM m_predict('t')"],
    "postgres": [
        "SELECT sqltree_catalog.m_prediction(t) FROM t",
        "SELECT prediction FROM t, sqltree_catalog.m_predict(t)",
        "SELECT sqltree_catalog.m_prediction(s) FROM (SELECT * FROM t) AS s",
        "SELECT prediction FROM (SELECT * FROM t) AS s, sqltree_catalog.m_predict(s)",
    ],
    "spark": [
        "SELECT sqltree_catalog.m_prediction(code, size) FROM t",
        "SELECT prediction FROM t, LATERAL sqltree_catalog.m_predict(code, size)",
    ],
}
PROBABILITY_CALLS = {
    "duckdb": "m_probability(t, {})",
    "postgres": "sqltree_catalog.m_probability(t, {})",
    "spark": "sqltree_catalog.m_probability(code, size, {})",
}
on_postgres = pytest.mark.parametrize(
    "any_engine_db", [pytest.param("postgres", marks=POSTGRES_MARKS)], indirect=True
)


@pytest.fixture(scope="module")
def model():
    with sqltree.connect() as db:
        return db.train(CODES, "y", algorithm="cart", missing="learned", exclude=["id"], min_split=2)


def replace_view(db, select_list):
    db.sql("DROP VIEW IF EXISTS t")
    db.sql(f"CREATE VIEW t AS SELECT {select_list} FROM codes")


def fetch_predictions(db):
    """Return the result of each of the engine's `PREDICTION_QUERIES`, as a list of predictions."""
    queries = PREDICTION_QUERIES[db.engine.dialect.name]
    return [[prediction for (prediction,) in fetch_rows(db, f"{query} ORDER BY id")] for query in queries]


def test_functions_check_types_and_class_labels(any_engine_db, model):
    db, dialect = any_engine_db, any_engine_db.engine.dialect
    create_table(db, "codes", CODES)
    db.save("m", model)
    replace_view(db, "id, CAST(code AS INTEGER) AS code, size")
    for query in PREDICTION_QUERIES[dialect.name]:
        with pytest.raises(SqltreeError, match=r"'code' has the wrong type.* text values"):
            fetch_rows(db, query)

    # A NULL may have any type, and NaN is missing in a column that held integers.
    nan_sql = dialect.cast("'NaN'", "DOUBLE")
    for select_list in ("id, CAST(NULL AS INTEGER) AS code, size", f"id, code, {nan_sql} AS size"):
        replace_view(db, select_list)
        expected = db.predict(model, "t").df().sort_values("id")["prediction"].tolist()
        assert all(predictions == expected for predictions in fetch_predictions(db))

    with pytest.raises(SqltreeError, match=r"no class Declin in y\. Did you mean decline\?"):
        fetch_rows(db, f"SELECT {PROBABILITY_CALLS[dialect.name].format("'Declin'")} FROM t")


def test_declared_column_is_cast_as_in_training(db):
    create_table(db, "t", CODES.assign(code=CODES["code"].astype(int)))
    db.sql("""
        CREATE MINING MODEL m (code TEXT DISCRETE, size LONG CONTINUOUS, y TEXT DISCRETE PREDICT) USING id3;
        INSERT INTO m (code, size, y) SELECT code, size, y FROM t""")
    assert fetch_predictions(db) == [CODES["y"].tolist()] * 2


@on_postgres
def test_subquery_rows_may_change_types_within_a_session(any_engine_db, model):
    db = any_engine_db
    db.save("m", model)

    def predict(select_list):
        [(prediction,)] = fetch_rows(
            db, f"SELECT sqltree_catalog.m_prediction(s) FROM (SELECT {select_list}) AS s"
        )
        return prediction

    assert predict("'02' AS code, 1 AS size") == "refer"
    assert predict("4.5 AS size, '02' AS code, 'x' AS other") == "decline"
    assert predict("CAST('01' AS CHAR(4)) AS code, NULL::INTEGER AS size") == "accept"
    with pytest.raises(SqltreeError, match='no field "size"'):
        predict("CAST('01' AS CHAR(4)) AS code, 1 AS sise")
    db.drop("m")
    query = "SELECT proname FROM pg_proc WHERE pronamespace = 'sqltree_catalog'::regnamespace ORDER BY 1"
    assert fetch_rows(db, query) == [("await_activation",), ("await_planning",)]


@on_postgres
def test_real_column_of_subquery_is_not_rounded(any_engine_db):
    with sqltree.connect() as local_db:
        model = local_db.train(
            pd.DataFrame({"x": [0.0, 0.4] * 20, "y": ["low", "high"] * 20}), "y", algorithm="cart"
        )
    assert [bound.value for branch in model.root.split.branches if (bound := branch.high)] == [0.2]
    any_engine_db.save("m", model)
    query = "SELECT sqltree_catalog.m_prediction(s) FROM (SELECT CAST(0.2 AS REAL) AS x) AS s"
    assert fetch_rows(any_engine_db, query) == [("high",)]  # the nearest real is above 0.2


@on_postgres
def test_scalar_function_on_table_row_is_inlined(any_engine_db, model):
    create_table(any_engine_db, "t", CODES)
    any_engine_db.save("m", model)
    plan = str(fetch_rows(any_engine_db, "EXPLAIN VERBOSE SELECT sqltree_catalog.m_prediction(t) FROM t"))
    assert "CASE" in plan and "sqltree_catalog" not in plan
