"""Keeping credentials out of the catalog."""

import pytest

from sqltree import SqltreeError
from sqltree.catalog.redaction import redact_credentials
from sqltree.sql.dialects.duckdb import DUCKDB
from tests.support.catalog import create_penguins_table, fetch_rows


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("https://ann:s3cret@example.org/a.csv?sig=s3cret", "https://example.org/a.csv"),
        ("'s3://bucket/a.parquet?s3_secret_access_key=s3cret'", "'...'"),
        ("FROM postgres_scan('s3cret', 'public', 't') WHERE a = 'b'", "FROM postgres_scan('...', '...', '...') WHERE a = 'b'"),
        ("SELECT * FROM f($$host=db password=s3cret$$)", "SELECT * FROM f('...')"),
        ("SELECT * FROM f(api_key => E's3cret')", "SELECT * FROM f(api_key => '...')"),
        ("SELECT decrypt(a, lower('s3cret')) /* s3cret */ FROM t -- s3cret", "SELECT decrypt(a, lower('...')) FROM t"),
        ("SELECT strftime(day, '%Y') FROM 'sales.csv' WHERE state = 'NY'", None),
        ("old -- sales.csv", None),
        ("md:db?motherduck_token=s3cret", "md:db"),
        ("FROM 'md:db?t=s3cret'", "FROM '...'"),
        ("FROM f(key := 's3cret', auth = 's3cret', pin => 1234)", "FROM f(key := '...', auth = '...', pin => '...')"),
        ("FROM f(password := 's3' || 'cret')", "FROM f(password := '...' || '...')"),
        ("f('s3cret', \"s3cret\", true)", "f('...', '...', true)"),
        ("FROM t, db.api.f({'a': lower('s3cret')}) WHERE a = 'b'", "FROM t, db.api.f({'...': lower('...')}) WHERE a = 'b'"),
        ("FROM t JOIN u ON t.a = 'b', \"f\"('s3cret')", "FROM t JOIN u ON t.a = 'b', \"f\"('...')"),
        ("FROM (f('s3cret') JOIN LATERAL g(t.\"a\", 's3cret') ON true)",
         "FROM (f('...') JOIN LATERAL g(t.\"a\", '...') ON true)"),
        ("WITH a AS (SELECT DISTINCT x FROM f('s3cret')) FROM a", "WITH a AS (SELECT DISTINCT x FROM f('...')) FROM a"),
        ("SELECT * FROM ROWS FROM (f(1), g(2)) WITH ORDINALITY, h(3)",
         "SELECT * FROM ROWS FROM (f('...'), g('...')) WITH ORDINALITY, h('...')"),
        ("SELECT f(auth := 's3' || 'cret', 'b') FROM t", "SELECT f(auth := '...' || '...', 'b') FROM t"),
        ("FROM t WHERE password = 's3' || 'cr' || 'et'", "FROM t WHERE password = '...' || '...' || '...'"),
        ("FROM read_csv('a.csv', key := 's3cret.csv')", "FROM read_csv('a.csv', key := '...')"),
        ("FROM read_csv('https://example.org/a.csv?s3cret')", "FROM read_csv('...')"),
        ("FROM read_parquet(['a.parquet', 'data/*.parquet']), range(10) AS r(\"i\")", None),
        ("SELECT a, round(b, 2), extract(day FROM f('x')) FROM (VALUES (1, 2), (3, 4)) t(a, b) ORDER BY a, g(1)", None),
        ("FROM t WHERE a IS DISTINCT FROM lower('x') AND b IN (1, 2) USING SAMPLE reservoir(10)", None),
    ],
)  # fmt: skip
def test_source_is_stored_without_credentials(source, expected):
    assert redact_credentials(source, DUCKDB) == (expected or source)


@pytest.mark.parametrize(
    "address",
    [
        "md:db?motherduck_token=s3cret",
        "s3://bucket/a.parquet?region=eu&key=s3cret",
        "mysql://ann:s3@cret@localhost/db",
        "postgres:host=localhost password='s3 cret' dbname=db",
        "Server=localhost;Pwd=s3cret;",
    ],
)
def test_error_message_omits_the_credentials_of_a_connection_string(address):
    message = str(SqltreeError(f"Cannot open {address!r}: the cause."))
    assert "cret" not in message and message.startswith("Cannot open") and message.endswith(": the cause.")


def test_table_function_arguments_are_not_stored(db):
    create_penguins_table(db).sql("CREATE MACRO fetch_rows(auth) AS TABLE SELECT island, species FROM p")
    query = "SELECT * FROM fetch_rows(auth := 's3' || 'cret')"
    db.sql(f"CREATE MINING MODEL m PREDICT species USING id3 AS {query}")
    db.save("n", db.train(query, "species", algorithm="id3"))
    stored = str(fetch_rows(db, "FROM sqltree_catalog.versions"))
    assert "fetch_rows(auth := '...' || '...')" in stored and "cret'" not in stored
    with pytest.raises(SqltreeError, match="no stored source"):
        db.sql("DELETE FROM m; INSERT INTO m")


def test_query_with_credential_is_not_stored_for_retraining(db):
    query = "SELECT island, species FROM p WHERE island <> 'password=s3cret'"
    create_penguins_table(db).sql(f"""
        CREATE MINING MODEL m PREDICT species USING id3 AS {query};
        CREATE MINING STRUCTURE s (island TEXT DISCRETE, species TEXT DISCRETE); INSERT INTO s {query}""")
    with pytest.raises(SqltreeError, match="FILTER would be kept"):
        db.sql(
            "ALTER MINING STRUCTURE s ADD MINING MODEL n (island, species PREDICT) USING id3, FILTER (island <> 'pwd=s3cret')"
        )
    with pytest.raises(SqltreeError, match="no stored source"):
        db.sql("DELETE FROM m; INSERT INTO m")
    db.sql(f"INSERT INTO m {query}")
    db.save("n", db.train(query, "species", algorithm="id3"))
    stored = str(
        fetch_rows(db, "FROM sqltree_catalog.versions") + fetch_rows(db, "FROM sqltree_catalog.structures")
    )
    assert stored.count("island <> '...'") == 4 and "s3cret" not in stored


def test_sources_in_a_parameter_or_in_shape_do_not_leak(db):
    db.sql("""
        CREATE TABLE t AS SELECT i AS id, i % 2 AS y FROM range(8) AS r(i);
        CREATE MACRO fetch_rows(auth) AS TABLE SELECT id, 'k' AS k FROM t;
        CREATE MINING STRUCTURE s (id LONG KEY, y LONG DISCRETE, n TABLE (k TEXT KEY));
        INSERT INTO s SHAPE {t} APPEND ({OPENQUERY(dw, 'FROM fetch_rows(''s3cret'')')} RELATE id TO id) AS n""")
    assert "s3cret" not in str(fetch_rows(db, "FROM sqltree_catalog.structures"))
    related = "{'n': {'source': 'FROM fetch_rows(''s3cret'')', 'on': 'id'}}"
    with pytest.raises(SqltreeError, match="related table 'n' would be kept"):
        db.sql(f"CREATE MINING MODEL m PREDICT y USING auto (related = {related}) AS t")
