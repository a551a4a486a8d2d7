"""The SQL that sqltree writes around a user's query must be valid on every engine.

PostgreSQL 15 requires an alias on each subquery and has no type DOUBLE. Spark has no VARCHAR without a length.
"""

import pandas as pd
import pytest

import sqltree
from tests.support.dmx import fetch_rows, fetch_scalar
from tests.support.engine_fixtures import POSTGRES_MARKS, WITHOUT_SPARK, create_table

QUERY = "SELECT x, y FROM points"


def create_points(db):
    create_table(
        db, "points", pd.DataFrame({"x": [float(x) for x in range(40)], "y": ["a"] * 20 + ["b"] * 20})
    )


def test_wrapped_sources_need_no_alias(any_engine_db):
    db = any_engine_db
    create_points(db)
    db.sql(f"CREATE MINING MODEL m PREDICT y USING id3 AS ({QUERY}); DELETE FROM m")
    db.sql(f"INSERT INTO m (x, y) OPENQUERY(here, '{QUERY}'); SELECT * INTO n USING id3 FROM m")
    assert dict(fetch_rows(db, f"EVALUATE MINING MODEL n ON ({QUERY})"))["accuracy"] == 1
    assert len(fetch_rows(db, f"SELECT * FROM n NATURAL PREDICTION JOIN ({QUERY})")) == 40
    assert len(fetch_rows(db, "SELECT FLATTENED PredictHistogram(y) FROM n")) == 2
    assert fetch_scalar(db, "SELECT max(NODE_SUPPORT) FROM n.CONTENT") == 40


@WITHOUT_SPARK  # test_engine_parity.py and test_defaults_holdouts.py run these commands there
def test_structure_commands_use_portable_sql(any_engine_db):
    db = any_engine_db
    create_points(db)
    db.sql(f"""
        CREATE MINING STRUCTURE s (x LONG DISCRETIZED (EQUAL_AREAS, 4), y TEXT DISCRETE) WITH HOLDOUT (25 PERCENT);
        ALTER MINING STRUCTURE s ADD MINING MODEL m (x, y PREDICT) USING id3 WITH DRILLTHROUGH, FILTER (x >= 0);
        INSERT INTO s (x, y) ({QUERY})""")
    assert fetch_scalar(db, "SELECT count(*) FROM m.CASES WHERE IsTestCase()") == 10
    assert dict(fetch_rows(db, "EVALUATE MINING MODEL m"))["rows"] == 10
    assert fetch_rows(db, "SHOW MINING STRUCTURES")[0][:3] == ("s", "x, y", "m")
    with pytest.raises(sqltree.SqltreeError, match="no state 'c'"):
        db.sql("CALL SystemGetCrossValidationResults(s, 2, 20, 'y', 'c')")


@pytest.mark.parametrize("any_engine_db", [pytest.param("postgres", marks=POSTGRES_MARKS)], indirect=True)
def test_query_stored_without_alias_still_trains(any_engine_db, monkeypatch):
    db = any_engine_db
    create_points(db)
    with monkeypatch.context() as patch:  # store the query as earlier releases did
        patch.setattr(
            "sqltree.dmx.stored_queries.strip_comments",
            lambda query, dialect: f"SELECT * FROM ({QUERY})",
        )
        db.sql(f"CREATE MINING MODEL m PREDICT y USING id3 AS ({QUERY})")
    db.sql("SELECT * INTO n USING id3 FROM m; DELETE FROM m; INSERT INTO m")
    assert db.load("m").n_leaves == db.load("n").n_leaves == 2
