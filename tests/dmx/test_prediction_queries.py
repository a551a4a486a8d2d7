"""Queries that refer to a model, and ordinary SQL in a database that has models."""

import math
import re

import pytest

import sqltree
from sqltree import SqltreeError
from sqltree.dmx.errors import ScriptSyntaxError
from sqltree.dmx.parsing import tokenizer
from sqltree.errors import EngineError
from tests.support.dmx import fetch_rows

SETUP_SCRIPT = """
CREATE TABLE loans AS
SELECT i AS id, CASE WHEN i % 17 > 0 THEN 20 + i % 50 END AS age, ['web', 'shop', 'phone'][1 + i % 3] AS channel,
       CASE WHEN (i % 50 < 20 AND i % 3 > 0) <> (i % 11 = 0) THEN 'bad' ELSE 'good' END AS status,
       (i % 50) * 1.5::DOUBLE + 40 * (i % 3 = 0)::INT + i % 7 AS amount
FROM range(600) AS r(i);
CREATE MINING MODEL risk PREDICT status USING cart AS SELECT age, channel, status FROM loans;
CREATE MINING MODEL blend PREDICT status USING c45 AS SELECT age, channel, status FROM loans;
CREATE MINING MODEL size PREDICT amount USING cart AS SELECT age, channel, amount FROM loans;
"""
JOIN = "risk NATURAL PREDICTION JOIN loans"


@pytest.fixture(scope="module")
def db():
    with sqltree.connect() as session:
        session.sql(SETUP_SCRIPT)
        for name in ("risk", "blend"):
            scored = session.predict(session.load(name), "loans", probabilities=True)
            scored.to_table(f"by_{name}")
        yield session


@pytest.mark.parametrize(
    ("mining_sql", "plain_sql"),
    [
        (f"SELECT id, Predict(status) FROM {JOIN}", "SELECT id, prediction FROM by_risk"),
        (f"select ID, [STATUS], risk.status, loans.status from {JOIN.lower()}",
         "SELECT id, prediction, prediction, status FROM by_risk"),
        (f"SELECT * FROM {JOIN}", "SELECT COLUMNS(lambda c: c NOT LIKE 'probability_%') FROM by_risk"),
        (f"FROM {JOIN} AS a SELECT a.id, risk.*", "SELECT id, prediction, leaf, probability FROM by_risk"),
        (f"SELECT a.*, 1 FROM {JOIN} a", "SELECT *, 1 FROM loans"),
        (f"SELECT * EXCLUDE (status, leaf) FROM {JOIN}",
         "SELECT id, age, channel, amount, prediction, probability FROM by_risk"),
        (f"SELECT TOP 7 id, PredictProbability(status, 'bad') p FROM {JOIN} AS a "
         "WHERE PredictProbability(status, 'bad') > 0.2 ORDER BY p DESC, id -- the worst",
         "SELECT id, probability_bad p FROM by_risk WHERE p > 0.2 ORDER BY p DESC, id LIMIT 7"),
        (f"SELECT id, PredictProbability(status, a.status) FROM {JOIN} a",
         "SELECT id, if(status = 'bad', probability_bad, probability_good) FROM by_risk"),
        (f"SELECT PredictProbability(status, Predict(status)) FROM {JOIN}", "SELECT probability FROM by_risk"),
        (f"// DMX's comment; with marks\nSELECT TOP 2 id // 2 FROM (FROM {JOIN}) ORDER BY id DESC", "VALUES (299), (299)"),
        (f"SELECT status, count(*) FROM {JOIN} GROUP BY status HAVING status <> 'x' ORDER BY status",
         "SELECT prediction, count(*) FROM by_risk GROUP BY 1 ORDER BY 1"),
        (f"SELECT -id AS status FROM {JOIN} ORDER BY status", "SELECT -id FROM loans ORDER BY 1"),
        ("WITH young AS (FROM loans WHERE age < 30), s AS (SELECT id, Predict(status) FROM risk NATURAL "
         "PREDICTION JOIN young) SELECT id, status FROM s", "SELECT id, prediction FROM by_risk WHERE age < 30"),
        (f"SELECT a.id, status, b.age FROM {JOIN} a JOIN loans b ON b.id = a.id + 1 AND status = 'bad' ORDER BY 1",
         "SELECT a.id, prediction, b.age FROM by_risk a JOIN loans b ON b.id = a.id + 1 AND prediction = 'bad' "
         "ORDER BY 1"),
        (f"SELECT id FROM loans WHERE id IN (SELECT id FROM {JOIN} WHERE status = 'bad') ORDER BY id",
         "SELECT id FROM by_risk WHERE prediction = 'bad'"),
        (f"SELECT (SELECT count(*) FROM loans WHERE status = 'bad' AND id < a.id) FROM {JOIN} a WHERE id = 9",
         "SELECT count(*) FROM loans WHERE status = 'bad' AND id < 9"),
        (f"SELECT TOP 2 id FROM {JOIN} ORDER BY id DESC UNION ALL SELECT 0", "VALUES (599), (598), (0)"),
        (f"SELECT risk.status, blend.status FROM {JOIN} a JOIN blend NATURAL PREDICTION JOIN loans b USING (id) "
         "ORDER BY id", "SELECT a.prediction, b.prediction FROM by_risk a JOIN by_blend b USING (id) ORDER BY id"),
        ("SELECT Predict(r.status) FROM risk AS r PREDICTION JOIN (SELECT age * 12 AS months, channel AS c FROM "
         "loans) t ON r.age = t.months // 12 AND (t.c = [r].[channel]) WHERE true", "SELECT prediction FROM by_risk"),
        ("SELECT status FROM risk NATURAL PREDICTION JOIN OPENQUERY([x], 'SELECT * FROM [loans] WHERE channel = "
         "''web'';') AS t", "SELECT prediction FROM by_risk WHERE channel = 'web'"),
        (f"SELECT {{status: status}}, [status, 'x'][1], [1, 2][2], 'status', list_transform([3], lambda x: x) FROM {JOIN}",
         "SELECT {status: prediction}, prediction, 2, 'status', [3] FROM by_risk"),
        ("SELECT PredictProbability(status), PredictNodeId(status) FROM blend NATURAL PREDICTION JOIN loans",
         "SELECT probability, 'status:' || leaf FROM by_blend"),
        ("SELECT (SELECT status FROM risk NATURAL PREDICTION JOIN (SELECT o.age, o.channel) AS t) FROM loans o "
         "ORDER BY id", "SELECT prediction FROM by_risk"),
    ],
)  # fmt: skip
def test_prediction_query_matches_predict(db, mining_sql, plain_sql):
    expected = db.engine.fetch_all(plain_sql)
    assert expected and fetch_rows(db, mining_sql) == expected


def test_rewritten_query_contains_only_case_expression(db):
    case_sql = db.load("risk").to_sql()
    rewritten = db.sql(f"SELECT Predict(status) FROM {JOIN}").sql.replace('"loans".', "")
    assert " ".join(rewritten.split()) == f'SELECT {case_sql} AS "status" FROM "loans" AS "loans"'


def test_unaliased_columns_are_named_after_target_or_source_text(db):
    frame = db.sql(f"SELECT id, Predict([status]), PredictSupport(status) + 1, status s FROM {JOIN}").df()
    assert list(frame.columns) == ["id", "status", "PredictSupport(status) + 1", "s"]


def test_names_with_punctuation_and_functions_with_keyword_arguments(db):
    db.sql('CREATE TEMP VIEW "a (b)" AS SELECT *, id AS "net, (USD)", id AS "reason for it" FROM loans')
    query = """SELECT [net, (USD)] + [reason for it], trim(both 'bg' FROM status), status GLOB status
               FROM risk NATURAL PREDICTION JOIN [a (b)], (SELECT min([reason for it]) FROM [a (b)])"""
    assert fetch_rows(db, query) == fetch_rows(db, "SELECT 2 * id, trim(prediction, 'bg'), true FROM by_risk")


def test_update_accepts_prediction_join(db):
    db.sql(f"""CREATE TEMP TABLE marked AS SELECT id, '' AS status FROM loans;
               UPDATE marked SET status = Predict(status) FROM {JOIN} AS a WHERE a.id = marked.id""")
    assert fetch_rows(db, "FROM marked") == fetch_rows(db, "SELECT id, prediction FROM by_risk")


def test_insert_and_create_view_accept_prediction_join(db):
    db.sql(f"""
        CREATE TEMP TABLE kept (id INT PRIMARY KEY, status TEXT);
        INSERT INTO kept (id, status) SELECT id, status FROM {JOIN} WHERE true ON CONFLICT DO UPDATE SET status = '';
        CREATE TEMP VIEW seen (id, status) AS SELECT id, Predict(status) FROM {JOIN}""")
    assert (
        fetch_rows(db, "FROM kept ORDER BY id")
        == fetch_rows(db, "FROM seen")
        == fetch_rows(db, "SELECT id, prediction FROM by_risk")
    )


@pytest.mark.parametrize("name", ["risk", "blend"])
def test_histogram_lists_classes_by_descending_probability(db, name):
    query = f"""
        SELECT PredictHistogram(status), status, PredictSupport(status), PredictProbability(status, 'bad'),
               PredictSupport(status, 'bad') FROM {name} NATURAL PREDICTION JOIN loans"""
    for histogram, prediction, support, bad_probability, bad_support in fetch_rows(db, query):
        by_value = {state["value"]: (state["$PROBABILITY"], state["$SUPPORT"]) for state in histogram}
        assert (histogram[0]["value"], histogram[0]["$SUPPORT"]) == (prediction, pytest.approx(support))
        assert by_value["bad"] == pytest.approx((bad_probability, bad_support))
        assert by_value["good"][0] == pytest.approx(1 - bad_probability)


def test_support_and_variance_match_training_rows_in_node(db):
    node_statistics = fetch_rows(db, """
        SELECT PredictSupport(amount), PredictVariance(amount), PredictStdev(amount), count(*), var_pop(t.amount)
        FROM size NATURAL PREDICTION JOIN loans t GROUP BY ALL""")  # fmt: skip
    assert len(node_statistics) > 2
    for support, variance, deviation, count, observed in node_statistics:
        assert (support, variance, deviation) == pytest.approx((count, observed, math.sqrt(observed)))


def test_row_routed_fractionally_to_all_leaves_has_total_variance(db):
    db.sql(
        "CREATE MINING MODEL mixed PREDICT amount USING cart (missing = fractional) AS SELECT age, amount FROM loans"
    )
    [(variance,)] = fetch_rows(
        db, "SELECT PredictVariance(amount) FROM mixed NATURAL PREDICTION JOIN (SELECT 1) t"
    )
    assert [(pytest.approx(variance),)] == fetch_rows(db, "SELECT var_pop(amount) FROM loans")


def test_flattened_unnests_states_after_top(db):
    frame = db.sql(f"SELECT FLATTENED TOP 3 id, PredictHistogram(status) FROM {JOIN} ORDER BY id DESC").df()
    assert list(frame.columns) == ["id", "value", "$SUPPORT", "$PROBABILITY", "$ADJUSTEDPROBABILITY"]
    assert list(frame["id"]) == [599, 599, 598, 598, 597, 597]


def test_natural_join_may_omit_inputs_only_in_singleton(db):
    expected = fetch_rows(
        db, "SELECT DISTINCT probability FROM by_blend WHERE age IS NULL AND channel = 'shop'"
    )
    query = "SELECT PredictProbability(status) FROM blend "
    assert fetch_rows(db, query + "NATURAL PREDICTION JOIN (SELECT 'shop' AS channel) AS t") == expected
    assert (
        fetch_rows(db, query + "PREDICTION JOIN (SELECT 'shop' AS c) AS t ON blend.channel = t.c") == expected
    )
    with pytest.raises(SqltreeError, match="no column 'age'"):
        db.sql(query + "NATURAL PREDICTION JOIN (SELECT channel FROM loans) AS t")


@pytest.mark.parametrize(
    ("select_list", "expected_name"),
    [
        ("30 AS agee, 'web' AS channel", "age"),
        ("30 AS [Age In Years]", "age"),
        ("'web' AS chanel", "channel"),
    ],
)
def test_singleton_query_rejects_misspelled_input(db, select_list, expected_name):
    with pytest.raises(SqltreeError, match=f"Did you mean '{expected_name}'"):
        db.sql(f"SELECT * FROM risk NATURAL PREDICTION JOIN (SELECT {select_list}) AS t")


def test_singleton_query_passes_other_columns_through(db):
    query = "SELECT scenario, ages FROM risk NATURAL PREDICTION JOIN (SELECT 'a' AS scenario, 30 AS age, 2 AS ages)"
    assert fetch_rows(db, query) == [("a", 2)]


def test_nan_is_missing_in_column_trained_as_integer(db):
    query = "SELECT blend.* FROM blend NATURAL PREDICTION JOIN (SELECT {}::DOUBLE AS age, channel FROM loans)"
    assert (
        fetch_rows(db, query.format("'nan'"))
        == fetch_rows(db, query.format("NULL"))
        != fetch_rows(db, query.format(99))
    )


def test_model_without_source_predicts_from_root(db):
    [(good_fraction,)] = fetch_rows(db, "SELECT avg((status = 'good')::INT) FROM loans")
    assert fetch_rows(db, "SELECT status, PredictProbability(status) FROM risk") == [
        ("good", pytest.approx(good_fraction))
    ]
    assert fetch_rows(db, "FROM risk") == [("good", 0, pytest.approx(good_fraction))]


def test_content_describes_tree(db):
    tree = db.load("risk").tree
    model, *nodes = db.sql("SELECT * FROM risk.CONTENT").df().itertuples()
    assert (model.NODE_TYPE, model.CHILDREN_CARDINALITY, model.NODE_SUPPORT) == (1, 1, 600)
    assert (nodes[0].NODE_TYPE, nodes[0].PARENT_UNIQUE_NAME) == (2, model.NODE_UNIQUE_NAME)
    for row, node in list(zip(nodes, tree.nodes, strict=True))[1:]:
        parent = nodes[tree.parents[node.id]]
        assert (parent.NODE_UNIQUE_NAME, 3 if node.children else 4) == (row.PARENT_UNIQUE_NAME, row.NODE_TYPE)
        assert (
            node.row_count / 600,
            node.row_count / parent.NODE_SUPPORT,
        ) == (row.NODE_PROBABILITY, row.MARGINAL_PROBABILITY)
        assert row.NODE_CAPTION in row.NODE_DESCRIPTION
        assert tuple(state["SUPPORT"] for state in row.NODE_DISTRIBUTION) == node.class_counts
    assert fetch_rows(db, "SELECT count(*) FROM size.CONTENT WHERE NODE_TYPE = 25") == [(1,)]
    assert len(db.sql("SELECT FLATTENED * FROM risk.CONTENT").df()) == 1 + 2 * len(nodes)
    joined = f"""SELECT count(*), any_value(NODE_SUPPORT) FROM {JOIN} JOIN risk.CONTENT c
                 ON c.NODE_UNIQUE_NAME = PredictNodeId(status) GROUP BY NODE_UNIQUE_NAME"""
    assert all(count == support for count, support in fetch_rows(db, joined))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 AS prediction, 'risk NATURAL PREDICTION JOIN x; --' /* ; /* risk.CONTENT */ ; */, $$;$$, e'\\';'",
        "SELECT prediction.id FROM loans prediction JOIN loans b ON b.id = prediction.id ORDER BY 1",
        "SELECT a.id FROM by_risk a JOIN loans b ON b.id = a.id AND b.status = prediction JOIN range(1) ON true ORDER BY 1",
        "WITH prediction AS (SELECT 1 x) SELECT * FROM prediction JOIN prediction b USING (x)",
        "WITH risk AS (SELECT 1 x) FROM risk",
        "SELECT [id, age], [id], [id, ']'::TEXT = ';'], [[1], [2]][1], [x for x in [id]] FROM loans",
        "SELECT extract(year FROM risk), 1 IS DISTINCT FROM size FROM (SELECT DATE '2020-01-01' risk, 1 size)",
        "SELECT t.content, t.cases, top, flattened FROM (SELECT 1 AS content, 2 cases, 3 top, 4 flattened) t",
        "DESCRIBE loans",
    ],
)
def test_ordinary_sql_reaches_engine_unchanged(db, sql):
    with db.trace() as statements:
        db.sql(sql).df()
    assert statements[-1] == sql


def test_source_columns_keep_their_names(db):
    frame = db.sql(
        "SELECT * FROM risk NATURAL PREDICTION JOIN (SELECT age, channel, 7 AS Leaf, 8 AS prediction FROM loans)"
    ).df()
    assert list(frame)[2:] == ["Leaf", "prediction", "prediction_1", "leaf_1", "probability"]
    assert set(frame.prediction) == {8} and set(frame.prediction_1) == {"good", "bad"}


def test_token_count_and_nesting_depth_are_limited(db, monkeypatch):
    def build_nested_query(depth):
        return f"SELECT {'(' * depth}Predict(status){')' * (depth - 1)} FROM {JOIN}".replace(
            "(Predict", "Predict", 1
        )

    assert len(fetch_rows(db, build_nested_query(tokenizer.MAX_BRACKET_NESTING_DEPTH))) == 600
    with pytest.raises(SqltreeError, match="nested more than 150 deep"):
        db.sql(build_nested_query(1_000_000))
    monkeypatch.setattr(tokenizer, "MAX_TOKENS_PER_STATEMENT", 50)
    assert fetch_rows(db, "SELECT 1;" * 30) == [(1,)]
    with pytest.raises(SqltreeError, match="more than 50 tokens"):
        db.sql("SELECT 1" + ", 1" * 30)


def test_table_takes_precedence_over_model_of_same_name():
    with sqltree.connect() as db:
        db.sql(
            SETUP_SCRIPT
            + "CREATE TABLE risk (a INT); INSERT INTO main.risk (a) VALUES (1), (2); DELETE FROM risk WHERE a = 1"
        )
        db.sql("CREATE SCHEMA size; CREATE TABLE size.content AS SELECT 3")
        assert fetch_rows(db, "SELECT * FROM risk, size.content") == [(2, 3)]
        assert db.sql("DELETE FROM risk RETURNING a").df()["a"].tolist() == [2]
        assert db.load("risk").n_leaves > 1


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE MINING MODEL m\n  PREDICT status USNG c45", "line 2, column 18: expected USING or AS, but found 'USNG'"),
        ("SELECT 1;\nDROP MINING m", "line 2, column 13: expected MODEL or STRUCTURE"),
        ("CREATE MINING MODEL m (a LONG KEY, b STRING)", "line 1, column 38: expected a type (LONG,"),
        ("CREATE MINING MODEL m (a LONG KEY", "expected the '(' at line 1, column 23 to close"),
        (f"SELECT 'é', Predict(status)\nFROM {JOIN}\nWHERE id > ORDER BY 1", "line 3, column 12: expected an expression"),
        ("CREATE MINING MODEL m PREDICT status AS\nSELECT * FROM loans a b", "line 2, column 23: expected an operator"),
        ("SELECT 1;\n SELEC 2", "Syntax error at line 2, column"),
        ("SELECT 'open", "line 1, column 8: expected this quote"),
        ("SELECT status FROM risk PREDICTION JOIN loans", "column 46: expected ON, or NATURAL"),
        ("SELECT status FROM risk NATURAL PREDICTION loans", "column 44: expected JOIN"),
        ("SELECT status FROM risk PREDICTION JOIN loans t ON risk.age > t.age", "expected risk.column = source.column"),
        (f"SELECT Predict() FROM {JOIN}", "column 16: expected a predictable column"),
        ("SELECT * FROM rsik NATURAL PREDICTION JOIN loans", "no mining model 'rsik'. Did you mean 'risk'?"),
        ("SELECT * FROM rsik PREDICTION JOIN loans ON rsik.a = 1", "no mining model 'rsik'"),
        ("SELECT * FROM rsik.CONTENT", "no mining model 'rsik'"),
        ("SELECT status FROM risk NATURAL PREDICTION JOIN lones", "lones"),
        (f"SELECT Predict(staus) FROM {JOIN}", "no predictable column 'staus' in the mining model 'risk'"),
        (f"SELECT agee FROM {JOIN}", "agee"),
        ("SELECT status FROM risk PREDICTION JOIN loans t ON risk.agee = t.age", "no column 'agee'"),
        (f"SELECT PredictProbability(status, 'ugly') FROM {JOIN}", "no class 'ugly'"),
        (f"SELECT PredictProbability(status, 1) FROM {JOIN}", "no class 1"),
        ("SELECT status FROM risk NATURAL JOIN loans", "expected PREDICTION, but found 'JOIN'"),
        (f"SELECT IsTestCase() FROM {JOIN}", "only in a SELECT from a model's .CASES"),
        (f"SELECT status FROM {JOIN} a, blend NATURAL PREDICTION JOIN loans b", "Both 'risk' and 'blend'"),
        ("SELECT status FROM risk NATURAL PREDICTION JOIN (SELECT 'old' AS age, channel FROM loans)", "'age'"),
        ("SELECT * FROM risk.CASES", "WITH DRILLTHROUGH"),
        ("SELECT 1; SELECT nope", "In the statement at line 1, column 11"),
        ("SELECT error('boom'); SELECT 1", "boom"),
        (" ; -- nothing", "no statement"),
    ],
)  # fmt: skip
def test_error_reports_position_and_cause(db, sql, message):
    with pytest.raises(SqltreeError, match=re.escape(message)):
        db.sql(sql)


@pytest.mark.parametrize("invalid_sql", ["DROP MINING m", "SELECT 1 +"])
def test_syntax_error_in_script_reports_position_once(db, invalid_sql):
    with pytest.raises(ScriptSyntaxError, match=r"^Syntax error at line 2"):
        db.sql(f"SELECT 1;\n{invalid_sql}")


def test_syntax_error_from_database_keeps_rejected_sql(db):
    with pytest.raises(EngineError) as raised:
        db.sql("SELECT 1 +")
    assert raised.value.sql == "SELECT 1 +"
