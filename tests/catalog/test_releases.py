"""Staging, activating and dropping versions, and the views that depend on them."""

import json
import re
from pathlib import Path

import pytest

import sqltree
from sqltree import FrozenViewWarning, SqltreeError
from tests.support.cli import run_command_line
from tests.support.dmx import fetch_rows, fetch_scalar
from tests.support.engine_fixtures import SPARK_MARKS

ROWS = ", ".join(f"({x}, {x % 2}, '{'ab'[x >= 10]}')" for x in range(20))
CREATE_TABLE = f"CREATE TABLE t AS SELECT * FROM (VALUES {ROWS}) AS v (x, z, y)"


@pytest.fixture(scope="module")
def models():
    """Stumps by the number of rows of `t` that they predict as 'b'. The one with 10 reads `z`, and the others `x`."""
    with sqltree.connect() as db:
        db.sql(CREATE_TABLE)
        return {
            row_count: db.train(f"SELECT x, z, if({condition}, 'b', 'a') AS y FROM t", "y", algorithm="c45")
            for row_count, condition in {5: "x >= 15", 15: "x >= 5", 10: "z = 1"}.items()
        }


def build_call(db, relation="t"):
    """Return a query for the number of rows of `relation` that the functions of the model `m` predict as 'b'."""
    call = {
        "duckdb": "m_prediction(r)",
        "postgres": "sqltree_catalog.m_prediction(r)",
        "spark": "sqltree_catalog.m_prediction(x, z)",
    }
    return f"SELECT count(*) AS row_count FROM {relation} AS r WHERE {call[db.engine.dialect.name]} = 'b'"


def test_version_is_staged_promoted_rolled_back_and_dropped(any_engine_db, models):
    db = any_engine_db
    db.sql(CREATE_TABLE)
    db.save("m", models[5])
    db.sql(f"CREATE VIEW live AS {build_call(db)}")
    db.predict(models[5], "t").to_view("frozen")
    report = db.evaluate(models[15], "t")
    assert db.save("m", models[15], replace=True, activate=False, comment="it's new", evaluation=report) == 2
    assert fetch_scalar(db, "SELECT * FROM live") == 5
    with pytest.warns(FrozenViewWarning, match="'frozen' still predicts with version 1 of 'm'"):
        db.activate("m", 2)
    assert fetch_scalar(db, "SELECT * FROM live") == 15
    assert db.activate("m@previous") == 1
    assert (fetch_scalar(db, "SELECT * FROM live"), db.load("m")) == (5, models[5])
    listing = db.list(versions=True)
    assert list(listing["is_active"]) == [True, False]
    assert (listing["comment"][1], json.loads(listing["evaluation"][1])["accuracy"]) == ("it's new", 0.75)
    db.drop("m", 2)
    assert db.save("m", models[15], replace=True, activate=False) == 3  # a dropped number is not reused
    assert list(db.list()["version"]) == [1]


def test_activation_that_breaks_a_view_is_refused(any_engine_db, models):
    db = any_engine_db
    db.sql(CREATE_TABLE)
    db.save("m", models[5])
    if (
        db.engine.dialect.name == "spark"
    ):  # its functions take every input column, so the version must have others
        db.sql(f"CREATE VIEW narrow AS {build_call(db)}")
        models = models | {10: db.train("SELECT z, x, y FROM t", "y", algorithm="c45")}
    else:
        db.sql(f"CREATE VIEW narrow AS {build_call(db, '(SELECT x FROM t)')}")
    with pytest.raises(SqltreeError, match="the view 'narrow' would break"):
        db.save("m", models[10], replace=True)
    assert db.save("m", models[10], replace=True, activate=False) == 2
    with pytest.raises(SqltreeError, match="the view 'narrow' would break"):
        db.activate("m", 2)
    assert (fetch_scalar(db, "SELECT * FROM narrow"), db.load("m")) == (5, models[5])


def test_view_that_breaks_through_another_view_or_a_macro_is_found(db, models):
    db.sql(CREATE_TABLE)
    db.save("m", models[5])
    db.sql("""
        CREATE MACRO score(name) AS TABLE FROM m_predict(name);
        CREATE VIEW scored AS FROM score('t');
        CREATE VIEW leaves AS SELECT leaf FROM scored;
        CREATE TABLE gone AS FROM t; CREATE VIEW broken AS FROM m_predict('gone'); DROP TABLE gone""")
    db.save("m", models[10], replace=True)  # `broken` is not this version's fault
    with pytest.raises(SqltreeError, match="the view 'leaves' would break"):
        db.sql("CREATE OR REPLACE MINING MODEL m PREDICT y USING forest (n_trees = 2) AS t")


def test_model_without_an_active_version_has_no_functions(db, models):
    db.sql(CREATE_TABLE)
    db.save("m", models[5], activate=False)
    with pytest.raises(SqltreeError, match=r"no active version.*m@1"):
        db.load("m")
    with pytest.raises(SqltreeError, match="m_prediction"):
        db.sql(build_call(db))
    db.sql("ACTIVATE MINING MODEL m@latest")
    assert fetch_scalar(db, build_call(db)) == 5


def test_statements_stage_retrain_and_activate_on_a_condition(db):
    db.sql(f"{CREATE_TABLE}; CREATE MINING MODEL m PREDICT y USING c45 AS SELECT x, y FROM t")
    db.sql("CREATE VIEW joined AS WITH s AS (FROM t) SELECT Predict(y) FROM m NATURAL PREDICTION JOIN s")
    db.sql(
        "UPDATE t SET y = 'b' WHERE x >= 5; RETRAIN MINING MODEL m INACTIVE COMMENT 'nightly' EVALUATE ON t"
    )
    assert fetch_scalar(db, "SELECT value FROM sqltree.evaluate(m@2) WHERE measure = 'accuracy'") == 1
    condition = "(SELECT value FROM sqltree.evaluate(m@latest, t) WHERE measure = 'accuracy') >"
    assert db.sql(f"ACTIVATE MINING MODEL m@latest WHERE {condition} NULL").message.startswith("Did not")
    assert fetch_scalar(db, build_call(db)) == 10
    with pytest.warns(FrozenViewWarning, match="joined"):
        db.sql(f"ACTIVATE MINING MODEL m@latest WHERE {condition} 0.9")
    assert fetch_scalar(db, build_call(db)) == 15
    assert fetch_rows(db, "FROM sqltree.frozen_views()") == [("joined", "m", 1, False)]
    db.sql("DROP MINING MODEL m@1; DROP MINING MODEL IF EXISTS m@1; DELETE FROM m; INSERT INTO m")
    assert fetch_rows(db, "SELECT version, comment FROM sqltree_catalog.models ORDER BY 1") == [
        (2, "nightly"),
        (3, None),
    ]


def test_model_saved_from_python_is_retrained_with_its_options(db):
    db.sql(CREATE_TABLE)
    db.save("m", db.train("t", "y", algorithm="c45", features=["x"]))
    db.sql("UPDATE t SET y = 'b' WHERE x >= 5; RETRAIN MINING MODEL m")
    assert db.load("m@2") == db.train("t", "y", algorithm="c45", features=["x"])


def test_source_with_a_credential_is_neither_stored_nor_run_redacted(db):
    query = "SELECT * FROM t WHERE y <> 'password=hunter2'"
    db.sql(f"{CREATE_TABLE}; CREATE MINING MODEL short PREDICT y USING c45 AS t")
    db.sql(f"RETRAIN MINING MODEL short EVALUATE ON ({query}) AS {query}")
    db.save("saved", db.train(query, "y", algorithm="c45"))
    assert "hunter2" not in str(fetch_rows(db, "FROM sqltree_catalog.models, sqltree_catalog.history"))
    for name in ("short", "saved"):
        with pytest.raises(SqltreeError, match="no stored source"):
            db.sql(f"RETRAIN MINING MODEL {name}")


@pytest.mark.parametrize("any_engine_db", ["duckdb", pytest.param("spark", marks=SPARK_MARKS)], indirect=True)
def test_migration_that_stopped_without_a_transaction_is_completed(any_engine_db, models):
    db = any_engine_db
    db.save("m", models[5])
    db.sql("CREATE OR REPLACE VIEW sqltree_catalog.format AS SELECT 1 AS version")
    assert db.save("m", models[15], replace=True, activate=False) == 2
    assert list(db.list(versions=True)["is_active"]) == [True, False]
    assert fetch_scalar(db, "SELECT version FROM sqltree_catalog.format") == 2


def test_command_line_stages_activates_and_drops_a_version(workdir):
    train = "train examples/penguins.csv --target species --algorithm c45 --db d.duckdb --save m"
    sqltree.connect("d.duckdb").close()
    run_command_line(f"{train} --max-depth 1 --na NA")
    staged = run_command_line(
        f"{train} --max-depth 2 --replace --inactive --comment deeper --evaluate-on examples/penguins.csv"
    )
    assert "m@2" in staged.stderr
    assert "depth 1" in run_command_line("show m --db d.duckdb").stdout
    assert "difference" in run_command_line("evaluate m m@2 examples/penguins.csv --db d.duckdb").stdout
    run_command_line("activate m@2 --db d.duckdb")
    assert run_command_line("show m --db d.duckdb").stdout == staged.stdout
    assert "no stored source" in run_command_line("sql d.duckdb -c 'RETRAIN MINING MODEL m@1'", 1).stderr
    run_command_line("drop m@1 --db d.duckdb")
    [_, _, row] = run_command_line("list m --db d.duckdb").stdout.strip().splitlines()[:3]
    assert "deeper" in row and "accuracy" in row


def test_invalid_requests_name_the_cause(db, models):
    db.save("m", models[5])
    db.save("m@1", models[15])
    assert db.load("m@1") == models[15]  # a model's own name takes precedence
    for call, message in [
        (lambda: db.drop("m", 1), "is active"),
        (lambda: db.activate("m"), "Give the version"),
        (lambda: db.activate("m", 7), "no version 7"),
        (lambda: db.activate("m", "previous"), "no previous version"),
        (lambda: db.sql("ACTIVATE MINING MODEL m"), "expected a version"),
        (lambda: db.save("n", models[5], comment=3), "A comment is text"),
        (lambda: db.save("n", models[5], evaluation=0.9), "result of evaluate"),
    ]:
        with pytest.raises(SqltreeError, match=message):
            call()


def test_source_of_a_retraining_is_stored_for_the_next(db, tmp_path):
    path = tmp_path / "new rows.parquet"
    db.sql(f"{CREATE_TABLE}; COPY t TO '{path}'")
    db.save("m", db.train("t", "y", algorithm="c45", features=["x"]))
    db.sql(f"RETRAIN MINING MODEL m AS '{path}'; DROP TABLE t; RETRAIN MINING MODEL m COMMENT 'c' INACTIVE")
    assert db.load("m@3") == db.load("m")


def test_model_of_a_structure_is_retrained_on_new_cases(db):
    db.sql("""
        CREATE TABLE t AS SELECT i AS a, if(i < 20, 'u', 'v') AS b FROM range(40) AS r(i);
        CREATE MINING STRUCTURE s (x LONG CONTINUOUS, y TEXT DISCRETE) WITH HOLDOUT (25 PERCENT);
        ALTER MINING STRUCTURE s ADD MINING MODEL m (x, y PREDICT) USING c45;
        ALTER MINING STRUCTURE s ADD MINING MODEL other (x AS z, y PREDICT) USING c45;
        INSERT INTO s (x, y) t;
        INSERT INTO t SELECT a + 40, 'u' FROM t;
        RETRAIN MINING MODEL m COMMENT 'nightly'""")
    listing = db.list(versions=True)
    assert list(zip(listing["rows"], listing["is_active"], strict=True)) == [
        *[(30, False), (60, True)],
        *[(30, True), (60, False)],
    ]
    assert list(db.sql("FROM sqltree.compare(m, other@latest)").df()["rows"]) == [20, 20]

    db.sql("RETRAIN MINING MODEL m INACTIVE AS SELECT b, a FROM t WHERE a < 60; DROP MINING MODEL m@latest")
    assert fetch_scalar(db, "SELECT count(*) FROM s.CASES") == 60
    for statement in ("EVALUATE MINING MODEL m", "FROM sqltree.compare(other@latest, m)"):
        with pytest.raises(SqltreeError, match="may have trained on"):
            db.sql(statement)


def test_command_line_checks_the_name_first_and_reads_the_test_file_as_the_source(workdir):
    rows = "".join(f"{index if index % 9 else 'none'},{'ab'[index > 20]}\n" for index in range(40))
    Path("t.csv").write_text(f"x,y\n{rows}")
    sqltree.connect("d.duckdb").close()
    run_command_line(
        "train t.csv --target y --algorithm c45 --na none --db d.duckdb --save m --evaluate-on t.csv"
    )
    assert "--replace" in run_command_line("train absent.csv --target y --db d.duckdb --save M", 1).stderr
    listing = run_command_line("sql --db d.duckdb -c 'SHOW MINING MODELS'").stdout
    assert re.search(r"accuracy [\d.]+, auc [\d.]+ *\n", listing)


def test_activation_that_changes_the_label_under_a_view_is_refused(db):
    db.sql(f"""{CREATE_TABLE}; CREATE MINING MODEL m PREDICT y USING c45 (label = 'a') AS t;
               CREATE VIEW live AS SELECT probability FROM m_predict('t')""")
    with pytest.raises(SqltreeError, match=r"Version 2 of 'm'.*'live'.*label is None and not 'a'"):
        db.sql("CREATE OR REPLACE MINING MODEL m PREDICT y USING c45 AS t")


def test_message_of_a_save_has_the_notes_of_the_model(db):
    query = "SELECT i % 7 AS x, i % 2 AS refund, i % 2 = 1 AS y FROM range(200) AS r(i)"
    message = db.sql(f"CREATE MINING MODEL m PREDICT y AS {query}").message
    assert db.load("m").notes[0] in message
