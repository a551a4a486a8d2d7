"""The commands that create, train, empty and drop mining models and structures."""

import re

import pytest

from sqltree import SqltreeError
from tests.support.dmx import (
    COLUMN_DEFINITIONS,
    COLUMN_LIST,
    CREATE_PEOPLE,
    CREATE_TRAINED_STRUCTURE,
    fetch_rows,
    fetch_scalar,
)


@pytest.fixture
def db(db):
    db.sql(CREATE_PEOPLE)
    return db


def count_catalog_tables(db):
    return fetch_scalar(db, "SELECT count(*) FROM duckdb_tables() WHERE table_name <> 'people'")


def test_short_form_equals_train(db):
    db.sql("""CREATE MINING MODEL m PREDICT Buys USING C45 (min_leaf = 5, exclude = [id, income], raising = false,
              categorical = ('region'), loss = {'yes': {'no': 3, 'yes': 0}, 'no': {'yes': 1, 'no': 0}}) AS people""")
    loss = {"yes": {"no": 3, "yes": 0}, "no": {"yes": 1, "no": 0}}
    options = {
        "min_leaf": 5,
        "exclude": ["id", "income"],
        "raising": False,
        "categorical": ["region"],
        "loss": loss,
    }
    assert db.load("m") == db.train("people", "buys", algorithm="c45", **options)


def test_or_replace_adds_version_only_on_success(db):
    create = "MINING MODEL m PREDICT buys USING cart (max_depth = {}) AS FROM people"
    db.sql("CREATE " + create.format(0))
    with pytest.raises(SqltreeError, match="CREATE OR REPLACE"):
        db.sql("CREATE " + create.format(1))
    db.sql("CREATE OR REPLACE " + create.format(2))
    with pytest.raises(SqltreeError):
        db.sql("CREATE OR REPLACE " + create.format(3) + " WHERE false")
    assert (
        fetch_rows(db, "SHOW MINING MODEL m")[0][:2] == ("m", 1)
        and len(fetch_rows(db, "SHOW MINING MODEL m")) == 2
    )
    query = "SELECT count(DISTINCT buys) FROM m {} NATURAL PREDICTION JOIN people"
    assert (fetch_scalar(db, query.format("VERSION 1")), fetch_scalar(db, query.format(""))) == (1, 2)
    assert fetch_rows(
        db, "SELECT buys, PredictNodeId(buys) FROM m VERSION 1 NATURAL PREDICTION JOIN people GROUP BY buys"
    )


def test_short_form_model_can_be_copied_emptied_and_retrained(db):
    db.sql(
        "CREATE MINING MODEL m PREDICT buys USING cart (max_depth = 1) AS SELECT age, region, buys FROM people"
    )
    db.sql("SELECT * INTO n USING id3 (max_depth = 1) FROM m; DELETE FROM m")
    db.sql("INSERT INTO m (SKIP, years, buys) (SELECT id, age, buys FROM people LIMIT 100)")
    assert (db.load("n").algorithm, db.load("n").depth) == ("id3", 1)
    assert ([feature.name for feature in db.load("m").features], db.load("m").tree.root.row_count) == (
        ["years"],
        100,
    )


def test_insert_maps_by_position_and_requires_untrained_model(db):
    db.sql(f"CREATE MINING MODEL m ({COLUMN_DEFINITIONS} PREDICT) USING cart (max_depth = 2)")
    with pytest.raises(SqltreeError, match="not trained"):
        db.sql("SELECT buys FROM m")
    insert = "INSERT INTO m (buys, SKIP, income, region, age, id) (SELECT buys, 0, income, region, age, id FROM people)"
    db.sql(insert)
    expected = db.train(
        "people", "buys", algorithm="cart", max_depth=2, exclude=["id"], categorical=["region"]
    )
    assert db.load("m").tree == expected.tree
    with pytest.raises(SqltreeError, match="DELETE FROM"):
        db.sql(insert)
    db.sql("DELETE FROM m")
    with pytest.raises(SqltreeError, match="m_predict"):
        db.sql("FROM m_predict('people')")
    db.sql(f"INSERT INTO MINING MODEL m {COLUMN_LIST} OPENQUERY(anything, 'FROM people LIMIT 90')")
    assert [db.load("m", version).tree.root.row_count for version in (1, 2)] == [300, 90]
    db.sql("DROP MINING MODEL m; DROP MINING MODEL IF EXISTS m")
    assert fetch_rows(db, "SHOW MINING STRUCTURES") == [] and count_catalog_tables(db) == 4


def test_each_target_has_tree_and_predict_only_is_not_input(db):
    columns = COLUMN_DEFINITIONS.replace("DOUBLE CONTINUOUS", "DOUBLE CONTINUOUS PREDICT_ONLY")
    db.sql(
        f"CREATE MINING MODEL m ({columns} PREDICT) USING cart (SCORE_METHOD = 1, max_depth = 2); "
        f"INSERT INTO m {COLUMN_LIST} people"
    )
    inputs = {
        target: {feature.name for feature in db.load("m", target=target).features}
        for target in ("income", "buys")
    }
    assert inputs == {"income": {"age", "region", "buys"}, "buys": {"age", "region"}}
    with pytest.raises(SqltreeError, match="a tree for each of 'income', 'buys'"):
        db.load("m")
    joined = fetch_rows(db, "SELECT income, buys FROM m NATURAL PREDICTION JOIN people")
    assert joined == fetch_rows(db, "SELECT m_income_prediction(p), m_buys_prediction(p) FROM people p")
    assert "buys_probability" in db.sql("FROM m NATURAL PREDICTION JOIN people").df()
    assert fetch_scalar(db, "SELECT count(*) = count(DISTINCT NODE_UNIQUE_NAME) FROM m.CONTENT")
    assert set(db.sql("EVALUATE MINING MODEL m ON people").df()["target"]) == {"income", "buys"}


def test_declared_types_apply_to_training_prediction_and_evaluation(db):
    db.sql("""
        CREATE VIEW v AS SELECT region, (DATE '2020-01-01' + age::INT)::TEXT AS day, age % 3 AS size,
                                (age < 40 OR region = 1)::INT AS flag FROM people;
        CREATE MINING MODEL m (region TEXT CYCLICAL, day DATE CONTINUOUS, size TEXT ORDERED,
                               flag BOOLEAN DISCRETE PREDICT) USING cart (min_leaf = 1);
        INSERT INTO m (region, day, size, flag) v""")
    feature_types = [(feature.data_type, feature.feature_type) for feature in db.load("m").features]
    assert feature_types == [("text", "categorical"), ("timestamp", "numeric"), ("text", "ordinal")]
    query = "SELECT PredictProbability(flag, {}) FROM m NATURAL PREDICTION JOIN v"
    assert (
        fetch_rows(db, query.format(1))
        == fetch_rows(db, query.format("true"))
        == fetch_rows(db, "SELECT flag FROM v")
    )
    assert fetch_scalar(db, "SELECT bool_and(m.flag = v.flag) FROM m NATURAL PREDICTION JOIN v")
    assert dict(fetch_rows(db, "EVALUATE MINING MODEL m ON v"))["accuracy"] == 1


@pytest.mark.parametrize(
    "algorithm", ["cart (min_leaf = 1, cp = 0)", "c45 (prune = none)", "id3", "chaid (min_leaf = 5)"]
)
def test_discretized_input_splits_only_at_bucket_edges(db, algorithm):
    db.sql(f"""
        CREATE VIEW v AS SELECT i * i / 8 AS x, i // 50 AS y FROM range(1, 301) AS r(i);
        CREATE MINING MODEL m (x DOUBLE DISCRETIZED, y LONG DISCRETE PREDICT) USING {algorithm};
        INSERT INTO m (x, y) v""")
    sizes = fetch_rows(db, """SELECT count(*), any_value(NODE_SUPPORT) FROM m NATURAL PREDICTION JOIN v
                        JOIN m.CONTENT ON NODE_UNIQUE_NAME = PredictNodeId(y) GROUP BY NODE_UNIQUE_NAME""")  # fmt: skip
    assert sizes == [(60, 60)] * 5


def test_discretized_target_predicts_bucket_midpoint(db, tmp_path):
    db.sql(f"""
        CREATE VIEW v AS SELECT i AS x, i AS y FROM range(1, 101) AS r(i);
        CREATE MINING MODEL m (x LONG CONTINUOUS, y LONG DISCRETIZED (EQUAL_AREAS, 2) PREDICT) USING cart;
        INSERT INTO m (x, y) v; EXPORT MINING MODEL m TO '{tmp_path}/m'; IMPORT MINING MODEL n FROM '{tmp_path}/m'""")
    assert fetch_rows(db, "SELECT DISTINCT y FROM m NATURAL PREDICTION JOIN v ORDER BY 1") == [(25.5,), (75,)]
    assert dict(fetch_rows(db, "EVALUATE MINING MODEL n ON v"))["accuracy"] == 1


@pytest.mark.parametrize(
    ("limits", "test_count"),
    [("30 PERCENT", 90), ("7 CASES", 7), ("30 PERCENT OR 50 CASES", 50), ("99 CASES OR 10 PERCENT", 30)],
)
def test_smaller_holdout_limit_applies(db, limits, test_count):
    db.sql(
        f"CREATE MINING STRUCTURE s ({COLUMN_DEFINITIONS}) WITH HOLDOUT ({limits}); INSERT INTO s {COLUMN_LIST} people"
    )
    assert fetch_scalar(db, "SELECT count(*) FROM s.CASES WHERE IsTestCase()") == test_count
    assert fetch_scalar(db, "SELECT count(*) FROM s.CASES WHERE IsTrainingCase()") == 300 - test_count


def test_holdout_depends_on_seed_not_row_order(db):
    def compute_test_fractions(seed, order):
        db.sql(f"""DROP MINING STRUCTURE IF EXISTS s;
            CREATE MINING STRUCTURE s (buys TEXT DISCRETE, age LONG DISCRETE) WITH HOLDOUT (50 PERCENT) REPEATABLE ({seed});
            INSERT INTO s (buys, age) (SELECT buys, age // 10 FROM people ORDER BY id {order})""")
        return fetch_rows(
            db, "SELECT *, avg(IsTestCase()::INT) FROM s.CASES GROUP BY ALL HAVING count(*) > 20 ORDER BY ALL"
        )

    fractions = compute_test_fractions(1, "ASC")
    assert fractions == compute_test_fractions(1, "DESC") != compute_test_fractions(2, "ASC")
    assert all(0.2 < fraction < 0.8 for *_, fraction in fractions)  # identical rows fall on both sides


def test_structure_trains_models_on_training_cases(db):
    db.sql(CREATE_TRAINED_STRUCTURE)
    assert db.load("a").tree.root.row_count == 240
    assert db.load("b").tree.root.row_count == fetch_scalar(
        db, "SELECT count(*) FROM s.CASES WHERE IsTrainingCase() AND region = 0"
    )
    for select in ("*", "b.*", "* EXCLUDE (income), income", "* EXCLUDE income, income"):
        assert list(db.sql(f"SELECT {select} FROM b.CASES WHERE IsTestCase()").df()) == ["years", "income"]
    for node, support in fetch_rows(db, "SELECT NODE_UNIQUE_NAME, NODE_SUPPORT FROM a.CONTENT"):
        assert (
            fetch_scalar(db, f"SELECT count(*) FROM a.CASES WHERE IsInNode('{node}') AND IsTrainingCase()")
            == support
        )
    accuracy = fetch_scalar(db, """SELECT avg((a.buys = t.buys)::INT)
                          FROM a NATURAL PREDICTION JOIN (SELECT * FROM a.CASES WHERE IsTestCase()) AS t""")  # fmt: skip
    metrics = dict(fetch_rows(db, "EVALUATE MINING MODEL a"))
    assert (metrics["rows"], metrics["accuracy"]) == (60, pytest.approx(accuracy))
    assert dict(
        fetch_rows(db, "EVALUATE MINING MODEL b ON SELECT age AS years, income FROM people")
    ) == pytest.approx(db.evaluate(db.load("b"), "SELECT age AS years, income FROM people").get_metrics())


def test_structure_can_be_extended_emptied_reloaded_and_dropped(db):
    db.sql(CREATE_TRAINED_STRUCTURE)
    with pytest.raises(SqltreeError, match="DELETE FROM MINING STRUCTURE"):
        db.sql(f"INSERT INTO s {COLUMN_LIST} people")
    db.sql(
        "ALTER MINING STRUCTURE s ADD MINING MODEL c (age, buys PREDICT) USING id3 (max_depth = 1); INSERT INTO c"
    )
    db.sql("SELECT * INTO d USING cart (max_depth = 0) FROM b")
    assert [db.load(name).tree.root.row_count for name in "cd"] == [240, db.load("b").tree.root.row_count]
    assert fetch_rows(db, "SHOW MINING STRUCTURES") == [
        ("s", COLUMN_LIST[1:-1], "a, b, c, d", True, "people")
    ]
    db.sql("DELETE FROM MINING STRUCTURE s")
    assert db.list()["leaves"].isna().all() and count_catalog_tables(db) == 4
    with pytest.raises(SqltreeError, match="Cannot train the mining model 'b'"):  # its filter leaves no rows
        db.sql(f"INSERT INTO s {COLUMN_LIST} (FROM people WHERE region > 0)")
    assert db.list()["leaves"].isna().all() and count_catalog_tables(db) == 4
    db.sql(f"INSERT INTO MINING STRUCTURE s {COLUMN_LIST} people")
    assert list(db.list()["version"]) == [2] * 4
    with pytest.raises(SqltreeError, match="no held-out cases"):
        db.sql("EVALUATE MINING MODEL a VERSION 1")
    db.sql("DROP MINING STRUCTURE s")
    assert db.list(versions=True).empty and count_catalog_tables(db) == 4


def test_model_trains_on_predictions_of_another_model(db):
    db.sql(f"""{CREATE_TRAINED_STRUCTURE}; CREATE MINING MODEL echo PREDICT buys USING id3
               AS OPENQUERY(here, 'SELECT age, region, Predict(buys) FROM a NATURAL PREDICTION JOIN people')""")
    predictions = fetch_rows(db, "SELECT buys FROM echo NATURAL PREDICTION JOIN people")
    assert len(set(predictions)) == 2 and predictions == fetch_rows(
        db, "SELECT buys FROM a NATURAL PREDICTION JOIN people"
    )


def test_rollback_undoes_commands(db):
    db.sql(f"BEGIN; {CREATE_TRAINED_STRUCTURE}; SELECT buys FROM a; ROLLBACK")
    assert db.list().empty and count_catalog_tables(db) == 0


def test_microsoft_decision_trees_parameters_map_to_options(db):
    def train_with_parameters(parameters):
        db.sql(f"""CREATE OR REPLACE MINING MODEL m ({COLUMN_DEFINITIONS} PREDICT)
                   USING Microsoft_Decision_Trees ({parameters});
                   INSERT INTO m {COLUMN_LIST} people""")
        return db.load("m")

    default = train_with_parameters("max_depth = 0")
    assert (default.algorithm, default.options["min_leaf"]) == ("auto", 10)
    assert min(leaf.row_count for leaf in train_with_parameters("MINIMUM_SUPPORT = 80").tree.leaves) >= 80
    assert (
        train_with_parameters("COMPLEXITY_PENALTY = 1, max_depth = 2").n_leaves
        < train_with_parameters("COMPLEXITY_PENALTY = 0, max_depth = 2").n_leaves
    )
    assert [
        max(
            len(node.children)
            for node in train_with_parameters(f"SPLIT_METHOD = {n}, max_depth = 2").tree.nodes
        )
        for n in (1, 2)
    ] == [
        2,
        4,
    ]
    assert (
        train_with_parameters("SCORE_METHOD = 1, SPLIT_METHOD = 3, max_depth = 0").options["criterion"]
        == "entropy"
    )
    assert train_with_parameters("SCORE_METHOD = 4, max_depth = 0").options["criterion"] == "dirichlet"


def test_special_characters_in_names_and_values_are_escaped(db, tmp_path):
    name = "a]'\"; DROP TABLE people; --"
    bracketed, quoted, text = f"[{name.replace(']', ']]')}]", name.replace('"', '""'), name.replace("'", "''")
    target = bracketed.replace("[a", "[y, a")
    db.sql(f"""
        CREATE TABLE "t {quoted}" AS SELECT if(age < 40, '{text}', '') AS "{quoted}", "{quoted}" || 'x' AS y FROM people;
        CREATE MINING MODEL {bracketed} ({bracketed} TEXT DISCRETE, {target} TEXT DISCRETE PREDICT) USING c45
        WITH DRILLTHROUGH;
        INSERT INTO {bracketed} ("{quoted}", {target}) "t {quoted}";
        EXPORT MINING MODEL "{quoted}" TO '{tmp_path}/m.json'""")
    query = f"""SELECT {target}, PredictProbability({target}, '{text}x') FROM {bracketed}
                NATURAL PREDICTION JOIN (SELECT '{text}' AS {bracketed}) AS t"""
    assert fetch_rows(db, query) == [(name + "x", 1)]
    db.sql(f'CREATE VIEW v AS FROM "t {quoted}"')
    assert fetch_scalar(db, f"""SELECT bool_and(prediction = y) FROM "{quoted}_predict"('v')""")
    assert fetch_scalar(db, f"SELECT DISTINCT MODEL_NAME FROM {bracketed}.CONTENT") == name
    assert fetch_scalar(db, f"SELECT count(*) FROM {bracketed}.CASES WHERE IsInNode('y, {text}:0')") == 300
    db.sql(f"DROP MINING MODEL {bracketed}; IMPORT FROM '{tmp_path}/m.json'")
    assert (
        fetch_rows(db, query) == [(name + "x", 1)] and fetch_scalar(db, "SELECT count(*) FROM people") == 300
    )


CREATE_MODEL_USING = "CREATE MINING MODEL m (x LONG CONTINUOUS, y TEXT DISCRETE PREDICT) USING "


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (CREATE_MODEL_USING + "Microsoft_Clustering", "Microsoft_Clustering is not supported"),
        (CREATE_MODEL_USING + "c46", "no algorithm 'c46'. Did you mean 'c45'"),
        (CREATE_MODEL_USING + "cart (FORCE_REGRESSOR = 'x')", "FORCE_REGRESSOR is not supported"),
        (CREATE_MODEL_USING + "cart (SCORE_METHOD = 2)", "SCORE_METHOD cannot be 2"),
        (CREATE_MODEL_USING + "cart (SPLIT_METHOD = 9)", "SPLIT_METHOD cannot be 9"),
        (CREATE_MODEL_USING + "cart (MINIMUM_SUPORT = 9)", "Did you mean 'MINIMUM_SUPPORT'"),
        (CREATE_MODEL_USING + "cart (MINIMUM_SUPPORT = 9, min_leaf = 2)", "so does another parameter"),
        (CREATE_MODEL_USING + "cart (max_depth = -1)", "max_depth must be"),
        (CREATE_MODEL_USING + "cart (alpha = 0.1)", "alpha has no meaning"),
        (CREATE_MODEL_USING + "cart (exclude = x)", "exclude is not allowed"),
        (CREATE_MODEL_USING + "cart WITH FILTER (z > 1)", "FILTER does not fit"),
        (
            CREATE_MODEL_USING + "cart; INSERT INTO m (x, y) people",
            "INSERT lists 2 columns, and the table 'people' has 5",
        ),
        (CREATE_MODEL_USING + "cart; INSERT INTO m (x, z) (SELECT 1, 2)", "no column 'z'"),
        (CREATE_MODEL_USING + "cart; INSERT INTO m (x, SKIP) (SELECT 1, 2)", "no values for the column 'y'"),
        (CREATE_MODEL_USING + "cart; INSERT INTO m (x, y) (SELECT 1.5, 2)", "1.5 is not a whole number"),
        (CREATE_MODEL_USING + "cart; INSERT INTO m (x, y) SHAPE {SELECT 1}", "expected APPEND"),
        (
            CREATE_MODEL_USING + "cart; INSERT INTO m (x, y) OPENQUERY(d, 'DROP TABLE people')",
            "must be one SELECT",
        ),
        ("CREATE MINING MODEL m (p TABLE (q TEXT KEY)) USING cart", "needs a KEY column"),
        ("CREATE MINING MODEL m (x LONG DISCRETIZED (CLUSTERS, 3)) USING cart", "CLUSTERS is not supported"),
        ("CREATE MINING MODEL m (x TEXT CONTINUOUS) USING cart", "'x' cannot be CONTINUOUS"),
        ("CREATE MINING MODEL m (x LONG KEY) USING cart", "predicts nothing"),
        ("CREATE MINING STRUCTURE s (x LONG KEY, X TEXT DISCRETE)", "'X' is named twice"),
        ("ALTER MINING STRUCTURE s ADD MINING MODEL m USING cart", "no mining structure 's'"),
        ("CREATE MINING MODEL m PREDICT bys AS people", "no column 'bys'"),
        ("IMPORT FROM 'no such file'", "Cannot read 'no such file'"),
        (
            CREATE_TRAINED_STRUCTURE + "; CALL SystemGetCrossValidationResults(s, 2, 0, 'buys', 'maybe')",
            "no state 'maybe'",
        ),
    ],
)
def test_invalid_command_error_names_cause(db, sql, message):
    with pytest.raises(SqltreeError, match=re.escape(message)):
        db.sql(sql)


def test_insert_or_delete_is_refused_if_name_is_both_table_and_model(db):
    db.sql("CREATE MINING MODEL people PREDICT buys USING id3 (max_depth = 0) AS people")
    row_count = fetch_scalar(db, "SELECT count(*) FROM people")
    for keywords, source in (("DELETE FROM", ""), ("INSERT INTO", "SELECT * FROM people")):
        with pytest.raises(
            SqltreeError, match=f"{keywords} MINING MODEL People, .* {keywords} <schema>.People"
        ):
            db.sql(f"{keywords} People {source}")
    db.sql("DELETE FROM MINING MODEL people")
    assert fetch_scalar(db, "SELECT count(*) FROM people") == row_count
    db.sql("DELETE FROM main.people")
    assert fetch_scalar(db, "SELECT count(*) FROM people") == 0


@pytest.mark.parametrize(
    "damage", ["definition = '{'", "definition = '{\"columns\": 1}'", "cases = 'people'"]
)
def test_damaged_structure_can_be_listed_and_dropped(db, damage):
    db.sql("CREATE MINING STRUCTURE a (k LONG KEY); CREATE MINING STRUCTURE b (k LONG KEY, y TEXT DISCRETE)")
    db.sql("ALTER MINING STRUCTURE b ADD MINING MODEL m (k, y PREDICT) USING id3")
    db.sql(f"UPDATE sqltree_catalog.structures SET {damage} WHERE name = 'a'")
    db.sql("UPDATE sqltree_catalog.versions SET definition = '{'")
    assert db.sql("SHOW MINING STRUCTURES").df()["columns"].tolist() == ["(damaged)", "k, y"]
    with pytest.raises(SqltreeError, match="structure 'a' is damaged"):
        db.sql("INSERT INTO a (k) SELECT 1")
    with pytest.raises(SqltreeError, match="model 'm' is damaged"):
        db.sql("INSERT INTO m (k, y) SELECT 1, 'a'")
    db.sql("DROP MINING STRUCTURE a; DROP MINING MODEL m")
    assert db.sql("SHOW MINING STRUCTURES").df()["name"].tolist() == ["b"]
