"""The functions, rowsets, flags and script syntax that a script from Analysis Services uses."""

import re
from xml.etree.ElementTree import fromstring

import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.dmx import COLUMN_LIST, CREATE_PEOPLE, CREATE_TRAINED_STRUCTURE, fetch_rows, fetch_scalar
from tests.support.engine_fixtures import create_table

JOIN = "a NATURAL PREDICTION JOIN people AS t"


@pytest.fixture(scope="module")
def db():
    with sqltree.connect() as session:
        session.sql(f"{CREATE_PEOPLE}; {CREATE_TRAINED_STRUCTURE}")
        yield session


def average_leaves(tree, node, region):
    """Return the estimate under `node` for a row with `region` and an unknown age."""
    if not node.split:
        return node.estimate
    children = tree.get_children(node)
    if node.split.feature.name == "region":
        [child] = [
            child
            for child, branch in zip(children, node.split.branches, strict=True)
            if region in branch.values
        ]
        return average_leaves(tree, child, region)
    return sum(
        pd.Series(average_leaves(tree, child, region)) * child.row_count / node.row_count
        for child in children
    )


def test_omitted_input_averages_branches_by_training_rows(db):
    tree = db.load("a").tree
    expected = [pytest.approx(average_leaves(tree, tree.root, region)[1]) for region in range(4)]
    query = "SELECT PredictProbability(buys, 'yes') FROM a "
    batch = fetch_rows(db, query + "PREDICTION JOIN people t ON a.region = t.region WHERE id < 4 ORDER BY id")
    assert [probability for (probability,) in batch] == expected
    assert fetch_scalar(db, query + "NATURAL PREDICTION JOIN (SELECT 2 AS region) t") == expected[2]
    assert fetch_scalar(db, query + "NATURAL PREDICTION JOIN (SELECT 1 AS id) t") == pytest.approx(
        tree.root.estimate[1]
    )


def test_omitted_input_follows_the_null_branch_that_training_saw(db):
    db.sql(
        """CREATE MINING MODEL gaps PREDICT buys USING auto (prune = none)
           AS SELECT CASE WHEN buys = 'no' THEN age END AS age, buys FROM people"""
    )
    query = "SELECT gaps.* FROM gaps NATURAL PREDICTION JOIN (SELECT {}) t"
    assert fetch_rows(db, query.format("1 AS x")) == fetch_rows(db, query.format("NULL::INT AS age"))


@pytest.mark.parametrize(
    "using", ["boosting (n_trees = 4, max_depth = 2)", "forest (n_trees = 3, max_depth = 2)"]
)
def test_ensemble_without_inputs_predicts_about_the_mean(db, using):
    db.sql(
        f"CREATE OR REPLACE MINING MODEL many PREDICT y USING {using} AS SELECT age, age * age AS y FROM people"
    )
    prediction = fetch_scalar(db, "SELECT y FROM many NATURAL PREDICTION JOIN (SELECT 1 AS x) t")
    assert prediction == pytest.approx(fetch_scalar(db, "SELECT avg(age * age) FROM people"), rel=0.06)


def test_content_has_rules_and_scores(db):
    tree = db.load("a").tree
    query = "SELECT NODE_NAME, NODE_RULE, MARGINAL_RULE, MSOLAP_NODE_SCORE FROM a.CONTENT WHERE IsDescendant('buys:0')"
    rows = fetch_rows(db, query)
    assert [row[0] for row in rows] == [f"buys:{node.id}" for node in tree.nodes[1:]]
    for (_, node_rule, marginal_rule, score), node in zip(rows, tree.nodes[1:], strict=True):
        features = [split.feature.name for split, _ in tree.get_path(node)]
        assert set(re.findall(r'field="(\w+)"', node_rule)) == set(features)
        assert set(re.findall(r'field="(\w+)"', marginal_rule)) == {features[-1]}
        assert fromstring(node_rule).tag.endswith("Predicate") and (score > 0) == bool(node.split)
    descendant_count = fetch_scalar(db, "SELECT count(*) FROM a.CONTENT WHERE IsDescendant('buys:1')")
    assert descendant_count == tree.root.children[1] - 2


def test_nested_results_and_rowsets_on_every_engine(any_engine_db):
    db = any_engine_db
    create_table(
        db, "points", pd.DataFrame({"x": [float(x) for x in range(40)], "y": ["a"] * 30 + ["b"] * 10})
    )
    db.sql("""CREATE MINING MODEL m (x DOUBLE CONTINUOUS, y TEXT DISCRETE PREDICT) USING cart (prune = none) WITH DRILLTHROUGH;
              INSERT INTO m (x, y) points""")
    frame = db.sql("""
        SELECT FLATTENED MSOLAP_NODE_SCORE > 0 AS splits,
               (SELECT ATTRIBUTE_NAME, [SUPPORT], VALUETYPE FROM NODE_DISTRIBUTION WHERE ATTRIBUTE_VALUE = 'b') AS t
        FROM m.CONTENT WHERE IsDescendant('model') AND NODE_TYPE = 2""").df()
    assert frame.to_dict("records") == [
        {"splits": True, "t.ATTRIBUTE_NAME": "y", "t.SUPPORT": 10, "t.VALUETYPE": 4}
    ]
    query = """
        SELECT FLATTENED (SELECT $Probability FROM PredictHistogram(y) WHERE y = 'b'), PredictAdjustedProbability(y, 'b'),
               (SELECT y, $AdjustedProbability * 100 AS percent FROM BottomCount(PredictHistogram(y), $Support, 1))
        FROM m PREDICTION JOIN OPENQUERY(d, 'SELECT TOP 1 y AS z FROM points') AS t ON m.y = t.z"""
    assert fetch_rows(db, query) == [(0.25, 0.1875, "b", 18.75)]
    query = "SELECT DISTINCT x, RangeMin(x), RangeMax(x) FROM m WHERE x > 0"
    assert fetch_rows(db, query) == [(19.5, 0, 39)]
    query = """SELECT c.COLUMN_NAME, SERVICE_NAME FROM $system.DMSCHEMA_MINING_COLUMNS c
               JOIN $SYSTEM.DMSCHEMA_MINING_MODELS m ON m.MODEL_NAME = c.MODEL_NAME WHERE IS_PREDICTABLE"""
    assert fetch_rows(db, query) == [("y", "cart")]
    assert fetch_scalar(db, "SELECT count(*) FROM $system.DMSCHEMA_MINING_MODEL_CONTENT") == 4


@pytest.mark.parametrize(
    ("mining_sql", "equivalent_sql"),
    [
        (f"SELECT FLATTENED (SELECT buys FROM TopCount(PredictHistogram(buys), $Probability, 1)) FROM {JOIN}",
         f"SELECT buys FROM {JOIN}"),
        (f"SELECT FLATTENED (SELECT $Probability FROM PredictHistogram(buys) WHERE buys = t.buys) FROM {JOIN}",
         f"SELECT PredictProbability(buys, t.buys) FROM {JOIN}"),
        (f"SELECT Predict(buys, INCLUDE_NULL), PredictSupport(buys, EXCLUDE_NULL), PredictProbability(buys, NULL), "
         f"PredictStdev(buys) FROM {JOIN}", f"SELECT buys, PredictSupport(buys), 0, 0 FROM {JOIN}"),
        ("SELECT *, StructureColumn('income') FROM a.CASES WHERE StructureColumn('Income') > 99 ORDER BY id",
         "SELECT id, age, region, buys, income FROM people WHERE income > 99"),
        ("SELECT DISTINCT region FROM a ORDER BY 1", "VALUES (0), (1), (2), (3), (NULL)"),
        ("SELECT DISTINCT a.[Buys] FROM a ORDER BY 1", "VALUES ('no'), ('yes'), (NULL)"),
        ("SELECT count(*) FROM $system.DMSCHEMA_MINING_SERVICES WHERE SERVICE_NAME LIKE 'Microsoft%'", "VALUES (1)"),
        (f"SELECT TOP (2) id\n  // isn't read; at all\n  // 2\nFROM {JOIN} ORDER BY id DESC", "VALUES (149), (149)"),
        ("SELECT 1\nGO\n// next\nSELECT 2 AS\ngo\ngo\n", "VALUES (2)"),
        ("SELECT 8\n// x,\ngo\nFROM (SELECT 2 x, 3\ngo\n)", "VALUES (4, 3)"),
    ],
)  # fmt: skip
def test_query_matches_its_equivalent(db, mining_sql, equivalent_sql):
    assert fetch_rows(db, mining_sql) == fetch_rows(db, equivalent_sql)


def test_range_functions_give_bucket_edges(db):
    db.sql("""CREATE MINING MODEL bands (age LONG CONTINUOUS, years LONG DISCRETIZED (EQUAL_AREAS, 3) PREDICT)
              USING cart (prune = none);
              INSERT INTO bands (age, years) SELECT age, age AS years FROM people""")
    buckets = fetch_rows(
        db, "SELECT DISTINCT RangeMin(years), years, RangeMax(years) FROM bands WHERE years > 0 ORDER BY 1"
    )
    assert buckets == [(20, 28, 36), (36, 44.5, 53), (53, 61, 69)]
    query = """SELECT RangeMin(years), RangeMid(years), RangeMax(years), max(age)
               FROM bands NATURAL PREDICTION JOIN people GROUP BY ALL ORDER BY 1"""
    assert fetch_rows(db, query) == [(*bucket, bucket[2]) for bucket in buckets]


def test_accuracy_results_measure_the_selected_cases(db):
    def get_measures(arguments):
        frame = db.sql(f"CALL SystemGetAccuracyResults(s, {arguments})").df()
        return dict(zip(frame.Measure, frame.Value, strict=True)) | {"size": frame.PartitionSize[0]}

    holdout = dict(fetch_rows(db, "EVALUATE MINING MODEL a"))
    assert get_measures("a, 2, 'buys'")["Pass"] == pytest.approx(holdout["accuracy"] * 60)
    true_positives = fetch_scalar(db, f"SELECT count(*) FROM {JOIN} WHERE buys = 'yes' AND t.buys = 'yes'")
    assert get_measures("3, 'buys', 'yes', 0.5")["True Positive"] == true_positives
    assert [get_measures(f"b, {data_set}, 'income'")["size"] for data_set in (1, 7)] == [240, 75]


def test_structure_is_reprocessed_from_its_stored_source(db):
    db.sql("""
        CREATE TABLE growing AS FROM people LIMIT 100;
        CREATE MINING STRUCTURE g (years LONG CONTINUOUS, y TEXT DISCRETE);
        ALTER MINING STRUCTURE g ADD MINING MODEL g1 (years, y PREDICT) USING id3 (max_depth = 1);
        INSERT INTO g (SKIP, years, SKIP, SKIP, y) growing;
        INSERT INTO growing FROM people LIMIT 20;
        INSERT INTO MINING STRUCTURE g;
        DELETE FROM MINING STRUCTURE g.CASES""")
    assert db.load("g1").root.row_count == 120
    with pytest.raises(SqltreeError, match="has no cases"):
        db.sql("FROM g.CASES")
    db.sql("DELETE FROM g1.CONTENT")
    with pytest.raises(SqltreeError, match="is not trained"):
        db.sql("FROM g1")
    db.sql("INSERT INTO growing FROM people LIMIT 5; INSERT INTO g1")
    assert db.load("g1").root.row_count == 125


def test_pasted_defaults_and_hints_are_accepted(db):
    message = db.sql("""
        CREATE MINING MODEL hints (age LONG NORMAL REGRESSOR CONTINUOUS, income DOUBLE NOT NULL CONTINUOUS PREDICT)
        USING Microsoft_Decision_Trees (COMPLEXITY_PENALTY=0.5, MAXIMUM_INPUT_ATTRIBUTES=255, MAXIMUM_OUTPUT_ATTRIBUTES=255,
            MINIMUM_SUPPORT=10, SCORE_METHOD=4, SPLIT_METHOD=3, FORCE_REGRESSOR=)""").message
    assert "REGRESSOR on 'age' has no effect" in message and "MAXIMUM" not in message
    with pytest.raises(SqltreeError, match="'income' is NOT NULL"):
        db.sql("INSERT INTO hints SELECT age, nullif(income, 0) AS income FROM people")
    assert "Saved" in db.sql("INSERT INTO hints people").message


def test_model_existence_only_hides_values(db):
    db.sql("""
        CREATE VIEW sparse AS SELECT CASE WHEN id % 4 > 0 THEN age END AS x, id % 4 > 0 AND age > 30 AS y FROM people;
        CREATE MINING MODEL presence (x LONG MODEL_EXISTENCE_ONLY CONTINUOUS, y BOOLEAN DISCRETE PREDICT)
        USING cart (prune = none);
        INSERT INTO presence sparse""")
    model = db.load("presence")
    frame = db.predict(model, "sparse").df()
    assert model.n_leaves == 2 and list(frame.prediction) == list(frame.x.notna())
    assert model.distributions.features["x"].counts == (75, 225)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT PredictAssociation(items, 3) FROM x NATURAL PREDICTION JOIN people", "PredictAssociation is not supported"),
        ("SELECT Cluster() FROM a", "Cluster is not supported"),
        ("UPDATE a.CONTENT SET NODE_CAPTION = 'x'", "UPDATE of a model's .CONTENT is not supported"),
        ("SELECT * FROM a.SAMPLE_CASES", "SAMPLE_CASES is not supported"),
        ("SELECT * FROM $system.DBSCHEMA_CATALOGS", "$system.dbschema_catalogs is not supported"),
        (f"INSERT INTO s.COLUMN_VALUES {COLUMN_LIST} people", "COLUMN_VALUES is not supported"),
        ("CALL SystemGetClusterAccuracyResults(s, 2)", "SystemGetClusterAccuracyResults is not supported"),
        ("CREATE SESSION MINING MODEL x (k LONG KEY) USING cart", "CREATE SESSION is not supported"),
        ("CREATE MINING STRUCTURE x (k DATE KEY TIME)", "KEY TIME is not supported"),
        (f"SELECT Predict(buys, INCLUDE_STATISTICS) FROM {JOIN}", "INCLUDE_STATISTICS is not supported"),
        (f"SELECT RangeMin(buys) FROM {JOIN}", "'buys' is not DISCRETIZED"),
        (f"SELECT TopCount(PredictHistogram(buys), $Suport, 1) FROM {JOIN}", "Did you mean '$SUPPORT'"),
        ("SELECT DISTINCT age, region FROM a", "states of one column"),
        ("SELECT DISTINCT id FROM a", "keeps no states of 'id'"),
        ("SELECT * FROM a.CONTENT WHERE IsDescendant('buys:99')", "no node 'buys:99'"),
        ("CALL SystemGetAccuracyResults(s, 4, 'buys')", "data set 4 has no cases"),
    ],
)  # fmt: skip
def test_unsupported_form_is_refused_by_name(db, sql, message):
    with pytest.raises(SqltreeError, match=re.escape(message)):
        db.sql(sql)
