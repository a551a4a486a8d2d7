"""PostgreSQL's encodings, output formats, extreme values and widest tables, and SQL that must arrive unchanged."""

import datetime as dt

import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.engine_fixtures import POSTGRES_MARKS
from tests.support.engine_tables import assert_leaf_counts_match, list_temp_tables

pytestmark = POSTGRES_MARKS


@pytest.fixture
def db(postgres_url):
    with sqltree.connect(postgres_url) as session:
        yield session


def assert_model_is_exact(db, source, **options):
    """Train on `source`, and assert that the model, saved and loaded, predicts `y` in every row. Return it."""
    model = db.train(source, "y", **options)
    db.save("m", model, replace=True)
    assert db.load("m") == model
    scored = db.predict(model, source).df()
    assert scored.prediction.tolist() == scored.y.tolist()
    assert db.evaluate(model, source).accuracy == 1
    return model


def test_sql_ascii_database_is_read_as_utf8(db, postgres_url):
    import psycopg

    url = f"{postgres_url}_ascii"
    db.sql(f"CREATE DATABASE {url.rpartition('/')[2]} ENCODING 'SQL_ASCII' TEMPLATE template0")
    with sqltree.connect(url) as url_db, psycopg.connect(url, autocommit=True) as connection:
        url_db.sql("""CREATE TABLE words AS SELECT (ARRAY['é😀', 'b'])[n % 2 + 1] AS "clé",
                      (ARRAY['ü', 'x'])[n % 2 + 1] AS y FROM generate_series(1, 20) AS n""")
        for session in (url_db, sqltree.connect(connection)):
            assert assert_model_is_exact(session, "words", algorithm="id3").target.classes == ("x", "ü")
        assert connection.info.parameter_status("client_encoding") == "SQL_ASCII"
        url_db.sql(r"""UPDATE words SET y = E'\xe9' WHERE y = 'x'""")
        with pytest.raises(SqltreeError, match=r"0xe9.*convert_from"):
            url_db.train("words", "y")


def test_date_style_applies_to_input_and_is_restored(db):
    db.sql("SET DateStyle = German; SET IntervalStyle = iso_8601")
    source = """SELECT timestamptz '02.01.2020 10:00+00' + n % 2 * interval '40 days' AS instant,
                interval '1 day' AS delay, date '02.01.2020' + n % 2 AS y FROM generate_series(0, 19) AS n"""
    assert assert_model_is_exact(db, source, algorithm="id3").target.classes == ("2020-01-02", "2020-01-03")
    assert db.engine.fetch_all(source)[0][:2] == (dt.datetime(2020, 1, 2, 10, tzinfo=dt.UTC), dt.timedelta(1))
    assert db.engine.fetch_all("SHOW DateStyle") == [("German, DMY",)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algorithm": "id3"},
        {"algorithm": "c45"},
        {"algorithm": "cart"},
        {"algorithm": "cart", "bins": 6},
        {"algorithm": "cart", "bins": 4, "binning": "width"},
    ],
    ids=str,
)
def test_infinite_numeric_is_a_value(db, options):
    source = """SELECT CASE n % 3 WHEN 0 THEN '-Infinity' WHEN 1 THEN 'Infinity' ELSE n % 8 + 0.5 END AS x,
                (n % 3)::text AS y FROM generate_series(1, 72) AS n"""
    model = db.train(source, "y", **options)
    assert model.n_leaves >= 3 and sqltree.Model.from_json(model.to_json()) == model
    assert_leaf_counts_match(db, model, source)


@pytest.mark.parametrize("sql_type", ["date", "timestamp", "timestamptz"])
def test_dates_outside_pythons_range_are_learned_and_written(db, sql_type, tmp_path):
    values = "'0044-03-15 BC', '0002-06-01 BC', '0001-06-01 BC', '2020-01-01', '12000-01-01'"
    source = f"""SELECT (ARRAY[{values}])[n % 5 + 1]::{sql_type} AS x, (n % 5)::text AS y
                 FROM generate_series(0, 99) AS n"""
    model = assert_model_is_exact(db, source, algorithm="cart")
    assert len(db.drift(model, source, "x").df()) == 5
    db.predict(model, source).to_file(tmp_path / "scored.parquet")
    with sqltree.connect() as local_db:
        assert local_db.evaluate(model, tmp_path / "scored.parquet").accuracy == 1
    assert_model_is_exact(db, f"SELECT y AS x, x AS y FROM ({source}) AS swapped", algorithm="id3")


def test_table_too_wide_for_doubles_is_trained_on(db, postgres_url):
    select_list = ", ".join(f"(n % {2 + (index == 1100)})::real AS c{index}" for index in range(1200))
    db.sql(f"CREATE TABLE wide AS SELECT {select_list}, n % 3 = 0 AS y FROM generate_series(1, 30) AS n")
    with sqltree.connect(postgres_url, read_only=True) as reader_db:
        model = reader_db.train("wide", "y", algorithm="cart", max_depth=1, prune="none", key=False)
        assert [feature.name for feature in model.used_features if feature.name == "c1100"] == ["c1100"]
        assert sorted(assert_leaf_counts_match(reader_db, model, "wide").values()) == [10, 20]
        train, test = reader_db.split("wide", key="c1100", test=0.5)
        assert len(train.df()) + len(test.df()) == 30
        del train, test
        reader_db.list()  # drops the split's tables
        assert not list_temp_tables(reader_db)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT EXTRACT(DAY FROM (SELECT date '2020-01-01' + n)) AS x, y FROM points",
        "SELECT n AS merge, n AS update, n AS into, points.delete, abs(delete), y FROM points",
        "WITH merge AS (SELECT delete FROM points), insert (update) AS (VALUES (1)) SELECT n, y FROM points, insert",
        "SELECT a.n, a.y FROM (points AS a JOIN (SELECT 1) AS b ON true)",
    ],
)
def test_users_query_arrives_unchanged(db, query):
    db.sql(
        "CREATE TABLE points AS SELECT n % 2 AS n, 1 AS delete, n % 2 = 0 AS y FROM generate_series(1, 20) AS n"
    )
    for run_query in (
        lambda: db.train(query, "y", algorithm="id3"),
        lambda: db.sql(query).df(),
        lambda: db.sql(f"CREATE MINING MODEL m PREDICT y USING id3 AS {query}"),
        lambda: db.sql("DELETE FROM m; INSERT INTO m"),
    ):
        with db.trace() as statements:
            run_query()
        assert any(f"{query}\n)" in statement for statement in statements)


def test_statements_that_write_are_not_queries(db):
    for statement in (
        "WITH a AS (SELECT 1) DELETE FROM t",
        "WITH a AS (SELECT 1), b AS NOT MATERIALIZED (UPDATE t SET x = 1 RETURNING x) SELECT * FROM b",
        "WITH a AS (DELETE FROM t RETURNING x) SELECT * FROM a",
        "WITH a AS (SELECT 1) MERGE INTO t USING a ON true WHEN MATCHED THEN DELETE",
        "SELECT 1 INTO t",
        "SELECT * FROM t FOR NO KEY UPDATE",
    ):
        assert not db.engine.is_query(statement), statement
