"""The production workflows: the nightly script, scoring during activations, and the dbt project."""

import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import sqltree
from sqltree.compile.forms.selection import ScoringForm
from tests.support.dmx import fetch_rows, fetch_scalar
from tests.support.engine_fixtures import POSTGRES_MARKS, WITHOUT_SPARK
from tests.support.paths import ROOT

ON_POSTGRES = pytest.mark.parametrize(
    "any_engine_db", [pytest.param("postgres", marks=POSTGRES_MARKS)], indirect=True
)


@WITHOUT_SPARK
def test_nightly_script_promotes_only_a_better_challenger(any_engine_db):
    db, script = any_engine_db, (ROOT / "examples" / "nightly.sql").read_text("utf-8")
    db.sql("""
        CREATE TABLE loans AS SELECT id, id % 7 AS a, id % 11 AS b, CASE WHEN id % 7 < 3 THEN 'bad' ELSE 'good' END AS risk
        FROM generate_series(1, 300) AS ids (id);
        CREATE VIEW training_loans AS SELECT a, b, risk FROM loans WHERE id <= 200;
        CREATE VIEW recent_loans AS SELECT a, b, risk FROM loans WHERE id > 200;
        CREATE MINING MODEL risk PREDICT risk USING c45 AS training_loans""")
    db.sql(script)
    assert list(db.list()["version"]) == [1]
    db.sql("UPDATE loans SET risk = CASE WHEN b < 5 THEN 'bad' ELSE 'good' END")
    db.sql(script)
    assert list(db.list()["version"]) == [3]
    assert fetch_rows(db, "SELECT version, auc, auc_gain > 0 FROM risk_contests ORDER BY 1") == [
        (2, 1, False),
        (3, 1, True),
    ]
    db.sql("ACTIVATE MINING MODEL risk@previous")
    assert list(db.list()["version"]) == [1]


@ON_POSTGRES
@pytest.mark.parametrize("form", [ScoringForm.CASE, ScoringForm.NODE_TABLE])
def test_other_clients_see_one_version_throughout_promotions_and_rollbacks(
    any_engine_db, postgres_url, form, monkeypatch
):
    import psycopg

    monkeypatch.setattr("sqltree.catalog.udf.postgres.choose_form", lambda *arguments, **options: form)
    db, is_finished = any_engine_db, threading.Event()
    db.sql("""
        CREATE TABLE t AS SELECT x, x > 10 AS high, x > 30 AS higher FROM generate_series(1, 40) AS x;
        CREATE MINING MODEL m PREDICT y USING c45 AS SELECT x, high AS y FROM t;
        RETRAIN MINING MODEL m AS SELECT x, higher AS y FROM t""")
    query = """
        SELECT sum(sqltree_catalog.m_prediction(r)::int), sum(sqltree_catalog.m_probability(r, true)), sum(p.prediction::int)
        FROM {} AS r, sqltree_catalog.m_predict(r) AS p"""

    def score_until_finished(relation, is_prepared):
        results = Counter()
        with psycopg.connect(postgres_url, autocommit=True) as client:
            while not is_finished.is_set():
                results[
                    tuple(map(round, client.execute(query.format(relation), prepare=is_prepared).fetchone()))
                ] += 1
        return results

    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(score_until_finished, "t", False),
            pool.submit(score_until_finished, "(SELECT x + 0 AS x FROM t)", True),
        ]
        try:
            for _ in range(8):
                db.sql("ACTIVATE MINING MODEL m@previous")
        finally:
            is_finished.set()
    for future in futures:
        assert future.result().keys() == {(10, 10, 10), (30, 30, 30)}, future.result()


@ON_POSTGRES
def test_open_transactions_do_not_block_each_other(any_engine_db, postgres_url):
    import psycopg

    db = any_engine_db
    db.sql("""
        CREATE TABLE t AS SELECT x FROM generate_series(1, 40) AS x;
        CREATE MINING MODEL m PREDICT y USING c45 AS SELECT x, x > 10 AS y FROM t;
        RETRAIN MINING MODEL m INACTIVE AS SELECT x, x > 30 AS y FROM t;
        SET statement_timeout = '20s'""")
    query = "SELECT sum(sqltree_catalog.m_prediction(t)::int) FROM t"
    with psycopg.connect(postgres_url, options="-c statement_timeout=20s") as client:
        db.sql("BEGIN; ACTIVATE MINING MODEL m@2")
        assert client.execute(query).fetchall() == [(30,)]
        db.sql("COMMIT")  # while the client's transaction is still open
        assert fetch_scalar(db, query) == 10


@pytest.mark.outside
def test_dbt_project_activates_only_a_better_model_and_scores(workdir):
    if not shutil.which("dbt"):
        pytest.skip("The test of the dbt project needs dbt-duckdb's `dbt` on the PATH")
    project_directory = workdir / "examples" / "dbt"
    with sqltree.connect(project_directory / "credit.duckdb") as db:
        db.save(
            "risk",
            db.train(
                "examples/german_credit.csv", "risk", algorithm="id3", features=["housing"], label="bad"
            ),
        )
    # dbt has an environment of its own, which finds sqltree and its libraries after dbt's pinned ones.
    (workdir / "sitecustomize.py").write_text(f"import sys; sys.path += {[str(ROOT), *sys.path]!r}")
    for _ in range(2):
        process = subprocess.run(
            ["dbt", "build", "--no-version-check"],
            cwd=project_directory,
            env=os.environ | {"PYTHONPATH": str(workdir)},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stdout
    with sqltree.connect(project_directory / "credit.duckdb", read_only=True) as db:
        assert fetch_rows(db, "SELECT version, is_active FROM risk_versions") == [
            (1, False),
            (2, True),
            (3, False),
        ]
        expected = db.predict(db.load("risk"), "FROM loans ORDER BY loan_id").df()["probability"]
        assert list(db.sql("FROM scored_loans ORDER BY loan_id").df()["probability"]) == pytest.approx(
            list(expected)
        )
