"""Saved functions and prediction joins for a model that is scored from tables, on every engine."""

from secrets import token_hex

import pytest

import sqltree
from sqltree.compile.forms.selection import ScoringForm, choose_form
from sqltree.sql.dialects import EngineDialect
from tests.support.catalog import fetch_rows, fetch_with_client
from tests.support.engine_fixtures import POSTGRES_MARKS, WITHOUT_SPARK, create_table
from tests.support.export_models import compute_expected_outputs, get_model, get_table, make_approx

# By dialect: queries over `t` for the prediction, and then for the probability by default and of the second class.
FUNCTION_QUERIES = {
    "duckdb": [
        "SELECT prediction, probability FROM m_predict('t')",
        "SELECT m_prediction(t) AS a, m_probability(t) AS b, m_probability(t, {label}) AS c FROM t",
    ],
    "postgres": [
        "SELECT prediction, probability FROM t, sqltree_catalog.m_predict(t)",
        "SELECT sqltree_catalog.m_prediction(t), sqltree_catalog.m_probability(t), "
        "sqltree_catalog.m_probability(t, {label}) FROM t",
        "SELECT sqltree_catalog.m_prediction(s) FROM (SELECT * FROM t) AS s",
    ],
    "spark": [
        "SELECT prediction, probability FROM t, LATERAL sqltree_catalog.m_predict({columns})",
        "SELECT sqltree_catalog.m_prediction({columns}), sqltree_catalog.m_probability({columns}), "
        "sqltree_catalog.m_probability({columns}, {label}) FROM t",
    ],
}
JOIN_QUERIES = [
    "SELECT Predict(three), PredictProbability(three), PredictProbability(three, {label}) "
    "FROM m NATURAL PREDICTION JOIN t",
    "SELECT prediction, probability FROM (SELECT * FROM m NATURAL PREDICTION JOIN t) AS scored",
]


@pytest.fixture(autouse=True)
def store_every_model_as_tables(monkeypatch):
    for dialect_class in (EngineDialect, *EngineDialect.__subclasses__()):
        monkeypatch.setattr(dialect_class, "max_case_size", 0)
        monkeypatch.setattr(dialect_class, "scoring_costs", None)
    monkeypatch.setattr("sqltree.catalog.udf.storage._MAX_INLINE_VALUES", 0)


def create_scored_table(db):
    """Create `t` with the edge-case rows, and without the columns that some engine cannot store."""
    create_table(db, "t", get_table().drop(["clock", "huge", "fine"]))


def list_scoring_tables(db):
    """Return the names of the objects that hold models' data: tables on DuckDB, and functions on PostgreSQL."""
    query = {"duckdb": "SELECT table_name FROM duckdb_tables()", "postgres": "SELECT proname FROM pg_proc"}
    return {name for (name,) in fetch_rows(db, query[db.engine.dialect.name]) if name.startswith("scoring_")}


def assert_queries_match_oracle(fetch, queries, model_key, dialect):
    model, expected = get_model(model_key), compute_expected_outputs(model_key)
    label = dialect.quote_string(model.target.classes[1])
    columns = ", ".join(dialect.quote_identifier(column.name) for column in model.input_columns)
    for query in queries:
        rows = fetch(f"{query.format(label=label, columns=columns)} ORDER BY id")
        for output, values in zip(("prediction", "probability", 1), zip(*rows, strict=True), strict=False):
            assert list(values) == make_approx(expected[output]), (query, output)


def test_functions_and_joins_match_oracle(any_engine_db):
    db, dialect = any_engine_db, any_engine_db.engine.dialect
    create_scored_table(db)
    assert choose_form(get_model("fractional"), dialect, allow_joins=True) is not ScoringForm.CASE
    db.save("m", get_model("fractional"))
    queries = FUNCTION_QUERIES[dialect.name] + JOIN_QUERIES
    assert_queries_match_oracle(
        lambda query: fetch_rows(db, db.sql(query).sql), queries, "fractional", dialect
    )


def test_duckdb_client_reads_the_tables(tmp_path):
    path = tmp_path / "models.duckdb"
    with sqltree.connect(path) as db:
        create_scored_table(db)
        db.save("m", get_model("softmax"))
        assert list_scoring_tables(db)
    queries, dialect = FUNCTION_QUERIES["duckdb"], db.engine.dialect
    assert_queries_match_oracle(lambda query: fetch_with_client(path, query), queries, "softmax", dialect)


def test_attached_database_is_found_on_the_search_path(db, tmp_path):
    with sqltree.connect(tmp_path / "other.duckdb") as other_db:
        other_db.save("m", get_model("regression"))
    create_scored_table(db)
    db.sql(
        f"ATTACH '{tmp_path / 'other.duckdb'}' AS models; SET search_path = 'main,models.main,models.sqltree_catalog'"
    )
    query = "WITH few AS (FROM t WHERE id < 5) SELECT prediction FROM m_predict('few')"
    expected = compute_expected_outputs("regression")["prediction"][:5]
    assert [prediction for (prediction,) in fetch_rows(db, query)] == make_approx(expected)


def test_join_with_two_targets_maps_columns(db):
    db.sql("""
        CREATE TABLE t AS SELECT range AS id, range % 10 AS x, if(x < 5, 'a', 'b') AS y, if(x < 2, 'c', 'd') AS z
        FROM range(100);
        CREATE MINING MODEL m (x LONG CONTINUOUS, y TEXT DISCRETE PREDICT_ONLY, z TEXT DISCRETE PREDICT_ONLY) USING cart;
        INSERT INTO m (x, y, z) SELECT x, y, z FROM t""")
    query = (
        "SELECT Predict(y), Predict(z), s.* FROM m PREDICTION JOIN (SELECT id FROM t) AS s ON m.x = s.id % 10"
    )
    assert fetch_rows(db, db.sql(query).sql) == fetch_rows(db, "SELECT y, z, id FROM t")


@WITHOUT_SPARK
def test_tables_last_until_second_replacement_or_drop(any_engine_db):
    db, tables_by_save = any_engine_db, []
    for _ in range(3):
        db.save("m", get_model("regression"), replace=True)
        tables_by_save.append(list_scoring_tables(db))
    first_tables, second_tables, third_tables = tables_by_save
    assert first_tables and first_tables < second_tables
    assert third_tables & second_tables == second_tables - first_tables
    db.drop("m")
    assert not list_scoring_tables(db)


@pytest.mark.parametrize("any_engine_db", [pytest.param("postgres", marks=POSTGRES_MARKS)], indirect=True)
def test_schema_usage_is_enough_to_predict(any_engine_db):
    db, role = any_engine_db, f"reader_{token_hex(4)}"
    create_scored_table(db)
    db.save("m", get_model("softmax"))
    db.engine.connection.execute(
        f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA sqltree_catalog TO {role}; GRANT SELECT ON t TO {role}"
    )
    with db.engine.connection.transaction():
        db.engine.connection.execute(f"SET TRANSACTION READ ONLY; SET LOCAL ROLE {role}")
        assert_queries_match_oracle(
            lambda query: db.engine.connection.execute(query).fetchall(),
            FUNCTION_QUERIES["postgres"],
            "softmax",
            db.engine.dialect,
        )
