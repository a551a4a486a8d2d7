"""Scoring, evaluation, the catalog and DMX give the same results on PostgreSQL and Spark as on DuckDB."""

import json
import re
import subprocess

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from sqltree.evaluation import grouping
from tests.support.cli import invoke_cli
from tests.support.engine_fixtures import POSTGRES_MARKS, SPARK_MARKS, create_table
from tests.support.servers import PASSWORD, find_postgres_bin_directory

SPECIAL_TEXT = "it's a\\b ${x}"


def apply_marks(marks):
    """Return a decorator that applies all the pytest `marks` to a test."""

    def decorate_test(test):
        for mark in marks:
            test = mark(test)
        return test

    return decorate_test


def make_loans_frame():
    ids = np.arange(120)
    age, channel = 20.0 + ids * 7 % 50, np.array(["web", "shop", SPECIAL_TEXT])[ids % 3]
    status = np.where(ids % 11 == 0, "late", np.where((age < 40) & (channel != "web"), SPECIAL_TEXT, "good"))
    columns = {"id": ids, "Age": np.where(ids % 17 > 0, age, np.nan), "channel": channel, "status": status}
    return pd.DataFrame(columns | {"amount": age * 1.5 + ids % 7, "leaf": 1 + ids % 4})


@pytest.fixture(scope="module")
def reference_db():
    """A DuckDB session with the table `loans`, whose results the other engines must match."""
    with sqltree.connect() as db:
        create_table(db, "loans", make_loans_frame())
        yield db


@pytest.fixture(scope="module")
def models(reference_db):
    def train_model(target, **options):
        return reference_db.train("loans", target, features=["Age", "channel"], max_depth=2, **options)

    return {
        "tree": train_model("status", algorithm="cart"),
        "fractional": train_model("status", algorithm="c45"),
        "rules": train_model("status", algorithm="c45", rules=True),
        "forest": train_model("status", algorithm="forest", n_trees=3),
        "boosted": train_model("amount", algorithm="boosting", n_trees=3),
    }


@pytest.fixture
def db(server_db):
    create_table(server_db, "loans", make_loans_frame())
    return server_db


def fetch_rows(db, sql):
    """Run the DMX or SQL statement `sql`, and return its rows."""
    return db.engine.fetch_all(db.sql(sql).sql)


def assert_frames_match(first, second):
    """Compare two frames, ignoring dtypes, rounding errors and the letter case of column names."""
    first, second = (frame.rename(columns=str.lower).replace({None: np.nan}) for frame in (first, second))
    # Engines differ in whether an integer column with a NULL becomes floats.
    first, second = (
        frame.astype(dict.fromkeys(frame.select_dtypes(pd.Int32Dtype()), float)) for frame in (first, second)
    )
    pd.testing.assert_frame_equal(first, second, check_dtype=False, rtol=1e-9)


def test_predict_matches_duckdb(db, reference_db, models):
    lowercase_query = (
        f"select id, {db.engine.dialect.quote_identifier('Age')} as age, channel, leaf from loans"
    )
    for model in (models[name] for name in ("fractional", "rules", "forest", "boosted")):
        options = {"probabilities": not model.target.is_regression}
        scored = db.predict(model, lowercase_query, **options).df().sort_values("id", ignore_index=True)
        assert_frames_match(
            scored, reference_db.predict(model, "SELECT id, age, channel, leaf FROM loans", **options).df()
        )
    with pytest.raises(SqltreeError, match="no column 'Age'"):
        db.predict(models["tree"], "SELECT channel FROM loans")
    with pytest.raises(SqltreeError, match="'age' in the query is VARCHAR"):
        db.predict(models["tree"], "SELECT channel, channel AS age FROM loans")


def test_results_become_tables_views_and_files(db, models, tmp_path):
    db.predict(models["tree"], "loans").to_table("scored")
    result = db.predict(models["boosted"], "loans")
    with pytest.raises(SqltreeError, match="already exists"):
        result.to_table("scored")
    with pytest.raises(SqltreeError, match="would lose data"):
        result.to_table("loans", replace=True)
    result.to_table("scored", replace=True)
    result.to_view("live")
    result.to_file(tmp_path / "scored.csv")
    sums = fetch_rows(db, "SELECT sum(prediction) FROM scored UNION ALL SELECT sum(prediction) FROM live")
    assert [total for (total,) in sums] == pytest.approx(
        [pd.read_csv(tmp_path / "scored.csv").prediction.sum()] * 2
    )


def test_evaluate_matches_duckdb(db, reference_db, models, monkeypatch):
    options = {
        "weight": "leaf",
        "profit": {
            "good": {"lend": 1, "no": 0},
            "late": {"lend": -1, "no": 0},
            SPECIAL_TEXT: {"lend": -5, "no": 0},
        },
    }
    classifiers = {name: models[name] for name in ("tree", "fractional")}
    assert_frames_match(
        db.compare(classifiers, "SELECT * FROM loans"), reference_db.compare(classifiers, "loans")
    )
    expected = (
        reference_db.evaluate(models["forest"], "loans", **options),
        reference_db.evaluate(models["boosted"], "loans"),
    )
    monkeypatch.setattr(grouping, "MAX_FETCHED_GROUPS", 1)
    binned = db.evaluate(models["forest"], "loans", **options), db.evaluate(models["boosted"], "loans")
    for report, exact in zip(binned, expected, strict=True):
        assert report.binned and report.get_metrics() == pytest.approx(exact.get_metrics(), nan_ok=True)
    assert_frames_match(binned[0].profit_curve(), expected[0].profit_curve())


def test_split_and_cross_validate_match_duckdb(db, reference_db):
    def fetch_test_rows(session, **options):
        _, test = session.split("loans", **options)
        return test.df().sort_values("id", ignore_index=True)

    for options in ({"key": "id"}, {"date": "amount", "weight": "leaf"}, {"date": "id", "cutoff": 100}):
        assert_frames_match(fetch_test_rows(db, **options), fetch_test_rows(reference_db, **options))
    count_errors = (
        fetch_test_rows(db, stratify="status").status.value_counts()
        - make_loans_frame().status.value_counts() / 4
    )
    assert count_errors.abs().max() < 1
    weighted_query = "SELECT id, leaf * leaf * leaf AS n FROM loans"
    train, test = (
        part.df().n.sum() for part in db.split(weighted_query, weight="n", weight_type="frequency")
    )
    assert train + test == 3000 and 650 < test < 850
    folds = db.cross_validate("SELECT channel, status FROM loans", "status", k=2, algorithm="id3")
    assert [fold.rows for fold in folds.folds] == [60, 60] and "channel" in folds.folds[0].model.to_sql(
        "leaf"
    )


def test_catalog_saves_replaces_and_drops_model(db, models):
    assert db.list().empty
    assert db.save("Risk", models["forest"]) == 1
    with pytest.raises(SqltreeError, match="already a mining model 'Risk'"):
        db.save("risk", models["boosted"])
    assert db.save("risk", models["boosted"], replace=True) == 2
    other_db = sqltree.Session(db.engine)
    assert (other_db.load("RISK"), other_db.load("risk", version=1)) == (models["boosted"], models["forest"])
    assert other_db.list(versions=True)[["name", "version"]].values.tolist() == [["Risk", 1], ["Risk", 2]]
    db.drop("risk")
    assert (
        fetch_rows(db, "SELECT id FROM sqltree_catalog.nodes UNION ALL SELECT id FROM sqltree_catalog.models")
        == []
    )


PREDICTION_QUERIES = """\
SELECT FLATTENED *, PredictNodeId(status) a, PredictHistogram(status) h FROM one NATURAL PREDICTION JOIN loans ORDER BY id
SELECT *, PredictProbability(status, L.status) AS own FROM M NATURAL PREDICTION JOIN Loans AS L ORDER BY id
SELECT FLATTENED TOP 3 id, PredictHistogram([Status]) AS h FROM m NATURAL PREDICTION JOIN [LOANS] ORDER BY [age] NULLS LAST, id
select status, count(*) n from m prediction join (select * from loans) t on m.age = t.[Age] + 1 and m.channel = t.channel \
group by status order by n
SELECT PredictProbability(status, 'good') AS p FROM m NATURAL PREDICTION JOIN (SELECT 25 AS age) AS t
SELECT FLATTENED * FROM m.CONTENT""".splitlines()


def test_prediction_queries_match_duckdb(db, reference_db, models):
    for session in (db, reference_db):
        session.save("m", models["forest"], replace=True)
        session.save("one", models["fractional"], replace=True)
    for query in PREDICTION_QUERIES:
        assert_frames_match(db.sql(query).df(), reference_db.sql(query).df())


DMX_WORKFLOW = """
CREATE MINING STRUCTURE [My Loans] (Id LONG KEY, Years DOUBLE DISCRETIZED (EQUAL_AREAS, 3), Status TEXT DISCRETE)
WITH HOLDOUT (25 PERCENT);
ALTER MINING STRUCTURE [My Loans] ADD MINING MODEL [My Tree] (Id, Years, Status PREDICT) USING id3 WITH DRILLTHROUGH,
    FILTER (Id >= 0);
INSERT INTO [My Loans] (Id, Years, SKIP, Status, SKIP, SKIP) loans
"""


def test_dmx_structure_workflow_runs(db, tmp_path):
    assert "Read 120 cases into 'My Loans', and held out 30." in db.sql(DMX_WORKFLOW).message
    cases = db.sql(
        "SELECT * FROM [My Tree].CASES WHERE IsTrainingCase() AND IsInNode('Status:1') AND Id >= 0"
    ).df()
    assert (list(cases), len(cases)) == (
        ["Id", "Years", "Status"],
        db.load("my tree").tree.nodes[1].row_count,
    )
    assert dict(fetch_rows(db, "EVALUATE MINING MODEL [My Tree]"))["rows"] == 30
    assert fetch_rows(db, "SHOW MINING STRUCTURES") == [
        ("My Loans", "Id, Years, Status", "My Tree", True, "loans")
    ]
    db.sql(f"EXPORT MINING MODEL [My Tree] TO '{tmp_path}/tree.json'; DROP MINING STRUCTURE [My Loans]")
    assert db.list().empty and not any(
        name.startswith("cases") for name in db._catalog.udf_installer.list_catalog_relations()
    )
    assert json.loads((tmp_path / "tree.json").read_text())["name"] == "My Tree"


def fetch_expected_outputs(reference_db, model):
    """Return the prediction, its probability and the probability of `good`, as the columns a, b and c."""
    scored = reference_db.predict(model, "loans", probabilities=True).df()
    return scored[["prediction", "probability", "probability_good"]].set_axis(["a", "b", "c"], axis=1)


@apply_marks(POSTGRES_MARKS)
def test_psql_predicts_with_saved_model(postgres_url, reference_db, models):
    def run_psql(query):
        command = [
            find_postgres_bin_directory() / "psql",
            postgres_url,
            "-XAtc",
            f"SELECT json_agg(q) FROM ({query}) AS q",
        ]
        return pd.DataFrame(json.loads(subprocess.check_output(command)))

    with sqltree.connect(postgres_url) as db:
        create_table(db, "loans", make_loans_frame())
        db.save("Risk", models["tree"])
        db.sql("""CREATE VIEW scored AS SELECT sqltree_catalog.risk_prediction(l) AS a,
                  sqltree_catalog.risk_probability(l) AS b, sqltree_catalog.risk_probability(l, 'good') AS c
                  FROM loans AS l ORDER BY id""")
        for name in ("fractional", "rules", "forest"):  # the view follows each replacement
            db.save("risk", models[name], replace=True)
            assert_frames_match(
                run_psql("SELECT * FROM scored"), fetch_expected_outputs(reference_db, models[name])
            )
            lateral_query = (
                "SELECT prediction AS a, probability AS b "
                "FROM loans AS l, sqltree_catalog.risk_predict(l) ORDER BY id"
            )
            assert_frames_match(
                run_psql(lateral_query), fetch_expected_outputs(reference_db, models[name])[["a", "b"]]
            )
        with pytest.raises(SqltreeError, match="no class ugly"):
            fetch_rows(db, "SELECT sqltree_catalog.risk_probability(l, 'ugly') FROM loans AS l")
        with pytest.raises(SqltreeError, match=r"depends? on it"):  # the prediction's type would change
            db.save("risk", models["boosted"], replace=True)
        assert db.load("risk") == models["forest"]
        with pytest.raises(SqltreeError, match="longer than the 63 bytes"):
            db.save("r" * 60, models["tree"])
        db.sql("DROP VIEW scored; DROP MINING MODEL risk")
        assert fetch_rows(db, "SELECT proname FROM pg_proc WHERE proname LIKE 'risk%'") == []


@apply_marks(POSTGRES_MARKS)
def test_cli_stores_no_password_on_postgres(postgres_url):
    with sqltree.connect(postgres_url) as db:
        create_table(db, "loans", make_loans_frame())
        script = f"""
            CREATE MINING MODEL m PREDICT status USING id3 AS
            SELECT leaf, status FROM loans WHERE channel <> '{postgres_url}' /* {PASSWORD} */ AND true;
            SELECT count(*) FROM m NATURAL PREDICTION JOIN loans GROUP BY Predict(status);
            CREATE MINING MODEL n (x LONG DISCRETE, y BOOLEAN DISCRETE PREDICT) USING id3;
            INSERT INTO n (x, y) (SELECT id > 60, id / 61 FROM loans);
            CALL SystemGetCrossValidationResults(n_Structure, 2, 0, 'y');
            SELECT 1 AS n, 2 AS n, y FROM n NATURAL PREDICTION JOIN (SELECT 1 AS x) AS t"""
        result = invoke_cli("sql", postgres_url, "-c", script)
        assert result.exit_code == 0, result.output
        assert re.search(r"Pass +60\n(?s:.*)\n *1 +2 +true\n", result.stdout)
        with pytest.raises(SqltreeError, match=r"1\.5 is not a whole number"):
            db.sql("DELETE FROM n; INSERT INTO n (x, y) (SELECT 1.5, true)")
    dump = subprocess.check_output([find_postgres_bin_directory() / "pg_dump", postgres_url], text=True)
    assert "channel <> '...'" in dump and PASSWORD not in dump


@apply_marks(SPARK_MARKS)
def test_plain_spark_sql_predicts_with_saved_model(spark, reference_db, models):
    db = sqltree.connect(spark)
    create_table(db, "loans", make_loans_frame())
    db.save("My Risk", models["forest"])
    client, prefix = spark.newSession(), "sqltree_catalog.my_risk"
    scored = client.sql(f"""
        SELECT {prefix}_prediction(age, channel) AS a, s.probability AS b, {prefix}_probability(age, channel, 'good') AS c
        FROM loans, LATERAL {prefix}_predict(channel => channel, age => age) AS s ORDER BY id""")
    assert_frames_match(
        pd.DataFrame(scored.collect(), columns=scored.columns),
        fetch_expected_outputs(reference_db, models["forest"]),
    )
    with pytest.raises(SqltreeError, match="also be one of the model 'My Risk'"):
        db.save("my-risk", models["tree"])


@apply_marks(SPARK_MARKS)
def test_interrupted_save_on_spark_loses_nothing(spark, models):
    db = sqltree.connect(spark)
    db.save("m", models["boosted"])
    with pytest.raises(KeyboardInterrupt), db._catalog.begin_transaction() as transaction:
        transaction.save_version(db._catalog.get_version("m"), replace_existing=True)
        insert_nodes, insert_history, insert_version, *_ = transaction.build_statements()
        db.engine.fetch_all(insert_nodes)
        db.engine.fetch_all(insert_history)
        raise KeyboardInterrupt
    assert "versions" in insert_version and list(db.list(versions=True)["version"]) == [1]
    assert db.save("m", models["boosted"], replace=True) == 2
    node_count = sum(len(tree.nodes) for tree in models["boosted"].trees)
    assert fetch_rows(db, "SELECT count(*) FROM m.CONTENT") == [(1 + node_count,)]
