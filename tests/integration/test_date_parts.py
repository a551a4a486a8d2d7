"""Models with date parts on the engines: `predict`, files, saved functions and prediction joins."""

import pytest

from sqltree import SqltreeError
from sqltree.model.schema import DataType, DatePart
from tests.support.catalog import fetch_rows
from tests.support.date_parts import build_date_part_model, compute_expected_predictions, make_date_table
from tests.support.engine_fixtures import WITHOUT_SPARK, create_table

MODEL = build_date_part_model()
EXPECTED = compute_expected_predictions()
NULL_PREDICTION = EXPECTED[0]
SET_TIME_ZONE = "SET TIME ZONE 'America/St_Johns'"
SAVED_FUNCTION_QUERIES = {
    "duckdb": [
        "SELECT m_prediction(t) FROM t ORDER BY id",
        "SELECT prediction FROM m_predict('t') ORDER BY id",
    ],
    "postgres": [
        "SELECT sqltree_catalog.m_prediction(t) FROM t ORDER BY id",
        "SELECT prediction FROM t, sqltree_catalog.m_predict(t) ORDER BY id",
    ],
    "spark": [
        "SELECT sqltree_catalog.m_prediction(`Order Day`, local_time, instant) FROM t ORDER BY id",
        "SELECT prediction FROM t, LATERAL sqltree_catalog.m_predict(`Order Day`, local_time, instant) ORDER BY id",
    ],
}
PREDICTION_JOINS = [
    "SELECT y FROM m NATURAL PREDICTION JOIN t ORDER BY id",
    """SELECT y FROM m PREDICTION JOIN (SELECT id, [Order Day] AS a, local_time AS b, instant AS c FROM t) AS s
       ON m.[order day] = s.a AND m.local_time = s.b AND m.instant = s.c ORDER BY id""",
]


def predict_in_order(db, source):
    return db.predict(MODEL, source).df().sort_values("id").prediction.tolist()


def test_every_route_computes_date_parts_whatever_the_time_zone(any_engine_db):
    db = any_engine_db
    create_table(db, "t", make_date_table())
    db.save("m", MODEL)
    db.engine.fetch_all(SET_TIME_ZONE)
    assert db.load("m") == MODEL
    assert predict_in_order(db, "t") == EXPECTED
    for query in SAVED_FUNCTION_QUERIES[db.engine.dialect.name]:
        assert [value for (value,) in fetch_rows(db, query)] == EXPECTED, query
    for query in PREDICTION_JOINS:
        assert db.sql(query).df().y.tolist() == EXPECTED, query


@WITHOUT_SPARK
def test_parts_of_infinite_dates_are_null(any_engine_db):
    query = """
        SELECT 0 AS id, CAST(x AS DATE) AS "Order Day", CAST(x AS TIMESTAMP) AS local_time,
            CAST(x AS TIMESTAMPTZ) AS instant
        FROM (VALUES ('infinity'), ('-infinity')) AS v (x)"""
    result = any_engine_db.predict(MODEL, query)
    assert (
        fetch_rows(any_engine_db, f"SELECT prediction FROM ({result.sql}) AS r") == [(NULL_PREDICTION,)] * 2
    )


@pytest.mark.parametrize("data_type", [DataType.TIMESTAMP, DataType.TIMESTAMP_NS])
def test_last_nanosecond_of_month_is_not_rounded_up(db, data_type):
    parts = ", ".join(db.engine.dialect.extract_date_part(part, "x", data_type) for part in DatePart)
    query = f"SELECT {parts} FROM (SELECT TIMESTAMP_NS '2024-03-31 23:59:59.999999999' AS x)"
    assert fetch_rows(db, query) == [(23, 7, 3)]


def test_csv_file_gives_same_predictions_as_table(db, tmp_path):
    create_table(db, "t", make_date_table())
    db.engine.fetch_all("SET TIME ZONE 'Etc/GMT+7'")
    db.sql(f"COPY t TO '{tmp_path}/t.csv' (DATEFORMAT '%d/%m/%Y')")
    db.save("m", MODEL)
    assert predict_in_order(db, tmp_path / "t.csv") == EXPECTED
    join = f"SELECT y FROM m NATURAL PREDICTION JOIN '{tmp_path}/t.csv' AS f ORDER BY id"
    assert db.sql(join).df().y.tolist() == EXPECTED


def test_untyped_null_and_omitted_inputs_are_missing(db):
    db.save("m", MODEL)
    nulls = """SELECT 0 AS id, NULL AS "Order Day", NULL AS local_time, NULL AS instant"""
    assert predict_in_order(db, nulls) == [NULL_PREDICTION]
    call = "SELECT m_prediction({'Order Day': NULL, 'local_time': NULL, 'instant': NULL})"
    assert fetch_rows(db, call) == [(NULL_PREDICTION,)]
    singleton = "SELECT y FROM m NATURAL PREDICTION JOIN (SELECT 1 AS other) AS s"
    assert db.sql(singleton).df().y.tolist() == [NULL_PREDICTION]


def test_singleton_converts_text_and_zoned_timestamp_to_local_time(db):
    db.save("m", MODEL)
    db.engine.fetch_all(SET_TIME_ZONE)
    values = ["TIMESTAMP '2024-03-31 23:00'", "'2024-03-31 23:00:00'", "TIMESTAMPTZ '2024-03-31 23:00:00'"]
    query = "SELECT y FROM m NATURAL PREDICTION JOIN (SELECT {} AS local_time) AS s"
    [prediction] = {db.sql(query.format(value)).df().y[0] for value in values}
    assert prediction != NULL_PREDICTION


def test_errors_name_the_input_column(db):
    create_table(db, "t", make_date_table())
    db.save("m", MODEL)
    with pytest.raises(SqltreeError, match="no column 'instant'"):
        db.predict(MODEL, "SELECT * EXCLUDE (instant) FROM t")
    with pytest.raises(
        SqltreeError, match=r"'local_time' .* is BIGINT, but the model was trained on timestamp"
    ):
        db.predict(MODEL, "SELECT * REPLACE (id AS local_time) FROM t")
    with pytest.raises(SqltreeError, match="no column 'Order Day'"):
        db.sql("SELECT y FROM m NATURAL PREDICTION JOIN (SELECT * EXCLUDE ([Order Day]) FROM t) AS s")
    assert db.sql("SELECT y FROM m PREDICTION JOIN t ON m.instant = t.instant").df().y.notna().all()
