"""A model's results as relations: the table functions of the mining language."""

import pandas as pd
import pytest

import sqltree
from sqltree.dmx.table_functions import TABLE_FUNCTIONS
from tests.support.dmx import CREATE_PEOPLE, CREATE_TRAINED_STRUCTURE, fetch_rows, fetch_scalar


@pytest.fixture(scope="module")
def db():
    with sqltree.connect() as session:
        session.sql(f"{CREATE_PEOPLE}; {CREATE_TRAINED_STRUCTURE}")
        session.sql(
            "CREATE MINING MODEL risk PREDICT buys USING id3 (max_depth = 1, exclude = ['id']) AS people"
        )
        session.sql(
            "CREATE OR REPLACE MINING MODEL risk PREDICT buys USING c45 (max_depth = 2, exclude = ['id']) AS people"
        )
        yield session


@pytest.mark.parametrize(
    ("call", "compute_expected"),
    [
        (
            "evaluate(risk, people, label = 'no')",
            lambda db, model: db.evaluate(model, "people", label="no").summary(),
        ),
        ("lift(risk, (FROM people))", lambda db, model: db.evaluate(model, "people").lift),
        ("importance(risk@latest)", lambda db, model: model.importance()),
        ("rules(risk@1, label = 'no')", lambda db, model: db.load("risk", 1).rules("no")),
        ("explain(risk, people, reasons = 1)", lambda db, model: db.explain(model, "people", reasons=1).df()),
        ("drift(risk VERSION 2, people, region)", lambda db, model: db.drift(model, "people", "region").df()),
        (
            "cross_validate(risk, k = 2)",
            lambda db, model: db.cross_validate(
                "people", "buys", 2, algorithm="c45", max_depth=2, exclude=["id"]
            ).by_fold(),
        ),
    ],
)
def test_table_function_returns_the_rows_of_the_python_api(db, call, compute_expected):
    actual = db.sql(f"SELECT * FROM sqltree.{call}").df()
    pd.testing.assert_frame_equal(actual, compute_expected(db, db.load("risk")), check_dtype=False)


def test_results_can_be_filtered_joined_and_stored(db):
    db.sql("""
        CREATE TABLE gains AS WITH recent AS (FROM people WHERE id > 100)
        SELECT measure, new.value - old.value AS gain
        FROM sqltree.evaluate(risk, recent) AS new JOIN sqltree.evaluate(risk@1, recent) old USING (measure)
        WHERE measure IN ('rows', 'accuracy')""")
    gains = dict(fetch_rows(db, "FROM gains"))
    assert gains["rows"] == 0
    assert gains["accuracy"] > 0


def test_confusion_matrix_has_a_row_for_each_pair_of_classes(db):
    expected = fetch_rows(
        db,
        "SELECT p.buys, risk.buys, count(*) FROM risk NATURAL PREDICTION JOIN people AS p GROUP BY ALL ORDER BY ALL",
    )
    assert (
        fetch_rows(
            db,
            "SELECT actual, predicted, rows FROM sqltree.confusion(risk, people) WHERE rows > 0 ORDER BY ALL",
        )
        == expected
    )


def test_declared_model_uses_its_holdout_and_declared_types(db):
    assert fetch_rows(db, "FROM sqltree.evaluate(a)") == fetch_rows(db, "EVALUATE MINING MODEL a")
    assert fetch_scalar(db, "SELECT sum(rows) FROM sqltree.cross_validate(a, k = 2)") == 240
    assert fetch_rows(
        db, "SELECT prediction FROM sqltree.explain(a, (SELECT '25' AS age, '1' AS region))"
    ) == [("yes",)]


def test_content_of_a_numbered_version(db):
    node_count = len(db.load("risk", 1).nodes)
    assert fetch_scalar(db, "SELECT count(*) FROM risk@1.CONTENT") == node_count + 1


def test_schema_named_sqltree_is_an_ordinary_schema(db):
    assert (
        fetch_scalar(db, "CREATE SCHEMA sqltree; CREATE TABLE sqltree.rules AS SELECT 7; FROM sqltree.rules")
        == 7
    )


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("FROM sqltree.evalute(risk, people)", "Did you mean 'sqltree.evaluate'"),
        ("FROM sqltree.explain(risk)", r"needs the arguments \(model, source\)"),
        ("FROM sqltree.importance(risk, people)", "expected option = value"),
        ("FROM sqltree.explain(risk, people, reason = 1)", "Did you mean 'reasons'"),
        ("FROM sqltree.rules(risk, lable = 'no')", "Did you mean 'label'"),
        ("EVALUATE MINING MODEL risk USING (lable = 'no') ON people", "Did you mean 'label'"),
        ("FROM sqltree.evaluate(risk)", "no held-out cases"),
        ("FROM sqltree.confusion(b)", "needs classes"),
        ("CREATE VIEW stale AS FROM sqltree.evaluate(risk, people)", "Store them in a table"),
    ],
)
def test_invalid_call_names_the_cause(db, statement, message):
    with pytest.raises(sqltree.SqltreeError, match=message):
        db.sql(statement)


def test_computed_rows_cannot_become_a_view(db):
    with pytest.raises(sqltree.SqltreeError, match="Store them in a table"):
        db.sql("FROM sqltree.lift(risk, people)").to_view("stale")


SPARK_FUNCTION_NAMES = (
    "sqltree.rules",
    "sqltree.explain",
)  # a constant and a lazy relation, since Spark is slow


def test_functions_of_a_model_run_on_a_server(server_db):
    rows = ", ".join(f"({index}, '{'ab'[index > 20]}')" for index in range(40))
    server_db.sql(f"CREATE TABLE t AS SELECT * FROM (VALUES {rows}) AS v (x, y)")
    server_db.sql("CREATE MINING MODEL m PREDICT y USING c45 AS t")
    is_spark = server_db.engine.dialect.name == "spark"
    for name, function in TABLE_FUNCTIONS.items():
        if "model" in function.parameters and not (is_spark and name not in SPARK_FUNCTION_NAMES):
            arguments = [
                {"model": "m", "source": "t", "period": "y"}[parameter] for parameter in function.parameters
            ]
            arguments += ["k = 2"] if name == "sqltree.cross_validate" else []
            assert len(server_db.sql(f"SELECT * FROM {name}({', '.join(arguments)})").df()), name


def test_score_method_applies_only_to_a_discrete_target(db):
    db.sql(
        "CREATE MINING MODEL both_tasks PREDICT income, region USING cart (SCORE_METHOD = 1, max_depth = 1) "
        "EVALUATE ON people AS people"
    )
    criteria = [db.load("both_tasks", target=name).options.get("criterion") for name in ("income", "region")]
    assert criteria == [None, "entropy"]
    assert "rmse" in dict(fetch_rows(db, "FROM sqltree.evaluate(both_tasks, target = 'income')"))


def test_targets_with_different_buckets_are_not_compared(db):
    db.sql("""
        CREATE MINING MODEL buckets (age LONG CONTINUOUS, income DOUBLE DISCRETIZED PREDICT) USING c45 (max_depth = 1);
        INSERT INTO buckets people;
        RETRAIN MINING MODEL buckets AS FROM people WHERE income > 50""")
    with pytest.raises(sqltree.SqltreeError, match="different buckets"):
        db.sql("FROM sqltree.compare(buckets@1, buckets@2, people)")
