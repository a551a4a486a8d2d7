"""Replacing tables and views: the destination, the inputs, the grants, and failures."""

import duckdb
import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.scoring_data import train_on_values


def list_relation_names(db):
    return sorted(relation.name for relation in db.engine.list_relations())


def assert_refused(db, query, name="t", message="reads"):
    with pytest.raises(SqltreeError, match=message):
        db.sql(query).to_table(name, replace=True)


def test_replacement_spares_inputs_and_survives_failure(any_engine_db):
    db = any_engine_db
    db.sql(
        "CREATE TABLE t AS SELECT 1 AS x; CREATE VIEW v AS SELECT x FROM t; CREATE VIEW w AS SELECT x FROM v"
    )
    assert_refused(db, "SELECT x FROM w WHERE false")
    assert_refused(db, "SELECT count(*) AS x FROM t")
    assert_refused(db, "SELECT 2 AS x", "v", "'v' is a view")
    assert_refused(db, "SELECT CAST(concat('a', 1) AS INT) AS x", message="a1")
    with pytest.raises(SqltreeError, match="reads 'v'"):
        db.sql("SELECT x FROM w").to_view("v", replace=True)
    assert db.engine.fetch_all("SELECT x FROM w") == [(1,)]
    db.sql("DROP VIEW w")
    db.sql("SELECT 3 AS y").to_view("v", replace=True)
    db.sql("SELECT y AS t FROM v").to_table("t", replace=True)
    assert db.engine.fetch_all("SELECT t FROM t") == [(3,)]
    assert list_relation_names(db) == ["t", "v"]


# DuckDB


def test_table_behind_macro_or_dynamic_query_is_not_replaced(db):
    db.save("m", train_on_values(db, "(1, 'a'), (2, 'b')"))
    db.sql("CREATE TABLE t AS SELECT 1 AS x; CREATE MACRO top() AS (SELECT max(x) FROM t)")
    for query in ("FROM m_predict('main.t')", "FROM query('FROM ' || 'T')", "SELECT top()"):
        assert_refused(db, query)
    assert db.engine.fetch_all("SELECT x, current_setting('enable_optimizer') FROM t") == [(1, True)]


def test_table_function_with_unknown_inputs_is_refused(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS x")
    assert_refused(
        db, "FROM json_execute_serialized_sql(json_serialize_sql('FROM t'))", message="Cannot determine"
    )


def test_destination_follows_search_path(db):
    db.sql(
        """ATTACH ':memory:' AS other; CREATE SCHEMA other."s.1"; CREATE TABLE other."s.1".t AS SELECT 1 AS x"""
    )
    db.sql("""CREATE TABLE t AS SELECT 2 AS x; SET search_path = 'memory.main,other."s.1"'""")
    for name in ("other.t", '"S.1".T', 'other."s.1".t'):
        assert_refused(db, 'FROM other."s.1".t', name)
    db.sql('FROM other."s.1".t').to_table("t", replace=True)
    assert db.engine.fetch_all("FROM memory.main.t") == [(1,)]


def test_view_is_not_rebound_to_table_of_its_own_schema(db):
    db.sql("CREATE TABLE t AS SELECT 1 AS x; CREATE SCHEMA s; CREATE TABLE s.t AS SELECT 2 AS x")
    with pytest.raises(SqltreeError, match="Qualify the source"):
        db.sql("FROM t").to_view("s.v")
    db.sql("FROM main.t").to_view("s.v")
    assert db.engine.fetch_all("FROM s.v") == [(1,)]


def test_inputs_are_found_with_locked_configuration_in_transaction():
    with duckdb.connect() as connection:
        connection.execute("SET lock_configuration = true; BEGIN; CREATE TABLE t AS SELECT 1 AS x").fetchall()
        db = sqltree.connect(connection)
        assert_refused(db, "FROM t WHERE x > 5")
        db.predict(train_on_values(db, "(1, 'a'), (2, 'b')"), pd.DataFrame({"x": [2]})).to_table(
            "t", replace=True
        )
        assert connection.execute("SELECT prediction FROM t").fetchall() == [("b",)]


# Servers


@pytest.mark.outside
@pytest.mark.xdist_group("postgres")
def test_postgres_replaces_only_in_first_schema_and_sees_reads_of_functions(postgres_url):
    with sqltree.connect(f"{postgres_url}?options=-csearch_path%3Dpublic,later") as db:
        db.sql("CREATE SCHEMA later; CREATE TABLE later.t AS SELECT 1 AS x")
        db.sql("SELECT 2 AS x").to_table("t", replace=True)
        db.engine.fetch_all(
            "CREATE FUNCTION top(name text) RETURNS int LANGUAGE plpgsql AS "
            "$$ DECLARE x int; BEGIN EXECUTE 'SELECT max(x) FROM ' || name INTO x; RETURN x; END $$"
        )
        assert_refused(db, "SELECT top('t')")
        db.sql("SELECT top('later.t') + 2 AS x").to_table("t", replace=True)
        assert db.engine.fetch_all("SELECT a.x, b.x FROM later.t AS a, public.t AS b") == [(1, 3)]


@pytest.mark.outside
@pytest.mark.xdist_group("postgres")
def test_postgres_replacement_keeps_access_rules(postgres_url):
    access_query = """
        SELECT relname, relowner, ARRAY(SELECT unnest(relacl)::text ORDER BY 1), reloptions, relrowsecurity,
          ARRAY(SELECT attacl::text FROM pg_attribute WHERE attrelid = pg_class.oid AND attname = 'x'),
          ARRAY(SELECT concat(policyname, roles, cmd, qual) FROM pg_policies WHERE tablename = relname)
        FROM pg_class WHERE relname IN ('t', 'v') ORDER BY 1"""
    with sqltree.connect(postgres_url) as db:
        db.engine.fetch_all("""
            CREATE TABLE t AS SELECT 1 AS x; CREATE VIEW v WITH (security_invoker) AS SELECT 1 AS x;
            ALTER TABLE t OWNER TO pg_monitor; GRANT SELECT ON t, v TO pg_read_all_stats WITH GRANT OPTION;
            GRANT UPDATE (x) ON t TO PUBLIC; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
            CREATE POLICY positive ON t FOR SELECT USING (x > 0);
            ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC""")
        expected_rules = db.engine.fetch_all(access_query)
        db.sql("SELECT 'a' AS note, 2 AS x").to_table("t", replace=True)
        db.sql("SELECT 'a' AS note, 2 AS x").to_view("v", replace=True)
        assert_refused(db, "SELECT 3 AS y", message='column "x" does not exist')  # the policy needs it
        assert db.engine.fetch_all(access_query) == expected_rules
        assert db.engine.fetch_all("SELECT * FROM t, v") == [("a", 2, "a", 2)]
        assert list_relation_names(db) == ["t", "v"]


@pytest.mark.outside
@pytest.mark.xdist_group("spark")
def test_spark_replaces_qualified_table_but_not_temporary_view_or_input_files(spark, monkeypatch):
    db = sqltree.connect(spark)
    db.sql(
        "CREATE SCHEMA s; CREATE TABLE s.t AS SELECT 1 AS x; USE s; CREATE TEMPORARY VIEW t AS SELECT 2 AS x"
    )
    db.sql("SELECT x FROM t").to_table("spark_catalog.s.t", replace=True)
    db.sql("SELECT x + 1 AS x FROM t").to_table("t", replace=True)
    assert_refused(db, f"SELECT * FROM parquet.`{spark.table('s.t').inputFiles()[0]}`")
    fetch_all = db.engine.fetch_all

    def fail_final_rename(sql):
        return fetch_all("SELECT raise_error('injected')" if "_staged` RENAME" in sql else sql)

    monkeypatch.setattr(db.engine, "fetch_all", fail_final_rename)
    assert_refused(db, "SELECT 4 AS x", message="injected")
    assert fetch_all("SELECT a.x, b.x FROM s.t AS a, t AS b") == [(3, 2)]
    assert list_relation_names(db) == ["t", "t"]
