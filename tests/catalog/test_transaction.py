"""Atomicity of saves under rollback, failure and process termination."""

import signal
import subprocess
import sys

import duckdb
import pytest

import sqltree
from sqltree import SqltreeError
from sqltree.catalog.schema import build_catalog_ddl
from sqltree.sql.dialects.duckdb import DUCKDB
from tests.support.catalog import create_penguins_table, fetch_rows, list_macro_names


def test_save_joins_callers_transaction(models):
    connection = duckdb.connect()
    db = sqltree.connect(connection)
    connection.execute("BEGIN")
    db.save("m", models["fractional"])
    connection.execute("ROLLBACK")
    assert db.list().empty and not list_macro_names(db)
    connection.execute("BEGIN")
    db.save("m", models["fractional"])
    with pytest.raises(SqltreeError, match="already"):  # a rejected save does not abort the transaction
        db.save("m", models["regression"])
    connection.execute("COMMIT; BEGIN")
    db.save("m", models["regression"], replace=True)
    assert db.load("m") == models["regression"]
    connection.execute("ROLLBACK")
    db.save("m", models["surrogates"], replace=True)
    assert (db.load("m", 1), db.load("m", 2)) == (models["fractional"], models["surrogates"])


@pytest.mark.parametrize("in_transaction", [False, True])
def test_failed_save_keeps_previous_model(db, models, in_transaction):
    create_penguins_table(db).save("m", models["fractional"])
    before = fetch_rows(db, "FROM m_predict('p')")
    db.sql("ALTER TABLE sqltree_catalog.nodes DROP COLUMN leaf_because")
    if in_transaction:
        db.sql("BEGIN")
    with pytest.raises(SqltreeError, match="leaf_because"):
        db.save("m", models["regression"], replace=True)
    if in_transaction:
        db.sql("COMMIT")
    assert db.load("m") == models["fractional"] and fetch_rows(db, "FROM m_predict('p')") == before


KILL_AT_STATEMENT_SCRIPT = """
import logging, os, signal, sys, sqltree

class KillHandler(logging.Handler):
    def emit(self, record):
        if sys.argv[2] in record.getMessage():
            os.kill(os.getpid(), signal.SIGKILL)

logging.getLogger("sqltree.sql").addHandler(KillHandler())
logging.getLogger("sqltree.sql").setLevel(logging.DEBUG)
sqltree.connect(sys.argv[1]).sql("CREATE OR REPLACE MINING MODEL m PREDICT sex USING id3 (max_depth = 1) AS FROM p")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "fatal_statement", ["GROUP BY", "INSERT INTO sqltree_catalog.versions", "CREATE MACRO"]
)
def test_killed_training_or_save_keeps_previous_model(tmp_path, models, fatal_statement):
    path = tmp_path / "birds.duckdb"
    with sqltree.connect(path) as db:
        create_penguins_table(db).save("m", models["fractional"])
        before = fetch_rows(db, "FROM m_predict('p')")
    assert (
        subprocess.run([sys.executable, "-c", KILL_AT_STATEMENT_SCRIPT, path, fatal_statement]).returncode
        == -signal.SIGKILL
    )
    with sqltree.connect(path) as db:
        assert list(db.list(versions=True)["version"]) == [1]
        assert db.load("m") == models["fractional"] and fetch_rows(db, "FROM m_predict('p')") == before


def test_interrupted_first_save_is_completed_by_next_save(db, models):
    db.sql("CREATE SCHEMA sqltree_catalog")
    for statement in list(build_catalog_ddl(DUCKDB).values())[
        :2
    ]:  # Spark has no transactions, and can stop here
        db.sql(statement)
    assert db.list().empty and db.save("m", models["regression"]) == 1
    assert fetch_rows(db, "SELECT name, is_current FROM sqltree_catalog.models") == [("m", True)]
