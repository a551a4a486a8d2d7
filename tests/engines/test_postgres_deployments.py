"""PostgreSQL as it is deployed: read-only sessions, PgBouncer, a standby, long fits and concurrent saves."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from sqltree.evaluation import grouping
from tests.support.engine_fixtures import POSTGRES_MARKS, create_table
from tests.support.servers import find_pgbouncer, run_pgbouncer, run_postgres_cluster, wait_until

pytestmark = POSTGRES_MARKS
TREE_OPTIONS = {"target": "y", "features": ["x", "kind"], "algorithm": "cart", "max_depth": 2}
BOOSTING_OPTIONS = TREE_OPTIONS | {"algorithm": "boosting", "n_trees": 3}
TEMP_TABLE_QUERY = "SELECT relname FROM pg_class WHERE relpersistence <> 'p'"
CHANGED_SETTINGS_QUERY = "SELECT name, setting FROM pg_settings WHERE setting <> boot_val"


def make_points_frame():
    ids = np.arange(200)
    x = ids * 37 % 101
    return pd.DataFrame(
        {"id": ids, "x": x, "kind": np.where(ids % 3, "a", "b"), "y": (x > 50) ^ (ids % 9 == 0)}
    )


def replace_server(database_url, server_url):
    """Return the URL of the database of `database_url` on the server `server_url`."""
    return f"{server_url}/{database_url.rpartition('/')[2]}"


@pytest.fixture(scope="module")
def models():
    with sqltree.connect() as db:
        return {
            "tree": db.train(make_points_frame(), **TREE_OPTIONS),
            "boosted": db.train(make_points_frame(), **BOOSTING_OPTIONS),
            "regression": db.train(make_points_frame(), **BOOSTING_OPTIONS | {"target": "id"}),
        }


@pytest.fixture
def owner_db(postgres_url):
    """A direct session of the database's owner, in which the table `points` has been created."""
    with sqltree.connect(postgres_url) as session:
        create_table(session, "points", make_points_frame())
        yield session


@pytest.fixture(scope="module")
def pgbouncer_server(postgres_server):
    if not find_pgbouncer():
        pytest.skip("The pooler's tests need PgBouncer: apt-get install pgbouncer")
    with run_pgbouncer(postgres_server) as server_url:
        yield server_url


@pytest.fixture
def pooled_url(pgbouncer_server, postgres_url, owner_db):
    """The database's URL at PgBouncer, which has opened both of its server connections."""
    import psycopg

    url = replace_server(postgres_url, pgbouncer_server)
    with psycopg.connect(url) as first, psycopg.connect(url) as second:
        first.execute("SELECT 1")
        second.execute("SELECT 1")
    return url


def test_read_only_session_commits_no_write_of_a_view(postgres_url, owner_db, models):
    owner_db.engine.fetch_all("""
        CREATE TABLE audit (id serial);
        CREATE FUNCTION record_read() RETURNS int LANGUAGE sql AS 'INSERT INTO audit DEFAULT VALUES RETURNING id';
        CREATE VIEW audited AS SELECT * FROM points WHERE record_read() > 0""")
    with sqltree.connect(postgres_url, read_only=True) as db:
        for read_view in (
            lambda: db.train("audited", **TREE_OPTIONS),
            lambda: db.split("audited"),
            lambda: db.evaluate(models["boosted"], "audited"),
            lambda: db.compare({"a": models["tree"], "b": models["boosted"]}, "audited"),
            lambda: db.predict(models["tree"], "audited").df(),
            lambda: db.sql("SELECT * FROM audited; SELECT 1"),
            lambda: db.sql("SET default_transaction_read_only = off; DELETE FROM points"),
            lambda: db.sql("BEGIN READ WRITE; DELETE FROM points"),
        ):
            with pytest.raises(SqltreeError, match="read-only"):
                read_view()
        db.sql("COMMIT; SELECT lo_create(0); SELECT 1")  # PostgreSQL 15 allows it in a read-only transaction
    assert owner_db.engine.fetch_all(
        "SELECT is_called, (SELECT count(*) FROM pg_largeobject_metadata) FROM audit_id_seq"
    ) == [(False, 0)]


def test_read_only_split_is_a_snapshot_even_for_a_read_only_role(postgres_url, owner_db):
    url = f"{postgres_url}?options=-cdefault_transaction_read_only%3Don"
    with sqltree.connect(url, read_only=True) as db:
        train, test = db.split("points")
        owner_db.sql("DELETE FROM points")
        assert db.evaluate(db.train(train, **TREE_OPTIONS), test).rows == 50


@pytest.mark.parametrize("client", ["url", "read-only url", "connection"])
def test_pooled_session_keeps_its_results_and_leaves_nothing_to_other_clients(pooled_url, owner_db, client):
    import psycopg

    with (
        psycopg.connect(pooled_url, autocommit=True) as other_client,
        psycopg.connect(pooled_url) as connection,
        sqltree.connect(connection if client == "connection" else pooled_url, "read-only" in client) as db,
    ):
        settings = other_client.execute(CHANGED_SETTINGS_QUERY).fetchall()

        def assert_pool_is_clean():
            connection.commit()
            assert not owner_db.engine.fetch_all(TEMP_TABLE_QUERY)
            for _ in range(2):
                assert other_client.execute(CHANGED_SETTINGS_QUERY, prepare=False).fetchall() == settings

        for source in ("points", "SELECT * FROM points", make_points_frame()):
            train, test = db.split(source, stratify="y")
            assert_pool_is_clean()
            model = db.train(train, **TREE_OPTIONS)
            scored = db.predict(model, test)
            assert_pool_is_clean()
            assert sorted([*train.df().id, *scored.df().id]) == list(range(200))
            assert db.evaluate(model, test).rows == 50
        scored_frame = db.predict(model, make_points_frame())
        assert_pool_is_clean()
        assert len(scored_frame.df()) == 200
        if "read-only" not in client:
            scored.to_table("scored")
            db.save("m", model)
            assert db.load("m") == model and len(db.sql("TABLE scored").df()) == 50
        assert_pool_is_clean()


def test_pooled_split_refuses_a_source_that_changed(pooled_url, owner_db):
    with sqltree.connect(pooled_url) as db:
        train, _ = db.split("points")
        owner_db.sql("UPDATE points SET x = x")  # moves the rows without changing them
        assert len(train.df()) == 150
        owner_db.sql("UPDATE points SET x = -1 WHERE id = 7")
        with pytest.raises(SqltreeError, match=r"changed since it was split.*pooler"):
            train.df()


def test_standby_scores_and_names_what_needs_the_primary(
    postgres_server, postgres_url, owner_db, models, monkeypatch
):
    def score(db):
        for model in models.values():
            yield db.predict(model, "points").df()
            yield db.explain(model, "points").df()
            yield db.drift(model, "points", "kind", baseline="points").df()
            yield pd.DataFrame([db.evaluate(model, "points").get_metrics()])
        yield db.compare({name: models[name] for name in ("tree", "boosted")}, "SELECT * FROM points")
        yield db.sql("SELECT Predict(y) FROM m NATURAL PREDICTION JOIN points").df()
        with monkeypatch.context() as patch:
            patch.setattr(grouping, "MAX_FETCHED_GROUPS", 1)
            for name in ("boosted", "regression"):
                yield pd.DataFrame([db.evaluate(models[name], "points").get_metrics()])

    with run_postgres_cluster(postgres_server, fsync="off") as standby_server:
        owner_db.save("m", models["tree"])
        expected_frames = list(score(owner_db))
        for read_only in (True, False):
            with sqltree.connect(replace_server(postgres_url, standby_server), read_only) as db:
                wait_until(lambda: len(db.list()))
                assert db.load("m") == models["tree"]
                for frame, expected in zip(score(db), expected_frames, strict=True):
                    pd.testing.assert_frame_equal(frame, expected)
                for write in (
                    lambda: db.train("points", **TREE_OPTIONS),
                    lambda: db.split("points"),
                    lambda: db.predict(models["tree"], make_points_frame()),
                    lambda: db.predict(models["tree"], "points").to_table("scored"),
                ):
                    with pytest.raises(SqltreeError, match=r"primary server.*standby"):
                        write()
                with pytest.raises(SqltreeError, match="read-only"):
                    db.save("n", models["tree"])


@pytest.mark.parametrize("client", ["url", "read-only url", "connection"])
def test_lock_count_does_not_grow_with_boosting_rounds(postgres_url, owner_db, client):
    import psycopg

    lock_counts = []

    def count_locks(stage, done):
        [(lock_count,)] = owner_db.engine.fetch_all("SELECT count(*) FROM pg_locks")
        lock_counts.append(lock_count)

    options = BOOSTING_OPTIONS | {"n_trees": 30, "early_stopping": 0}
    with (
        psycopg.connect(postgres_url) as connection,
        sqltree.connect(connection if client == "connection" else postgres_url, "read-only" in client) as db,
    ):
        model = db.train("points", progress=count_locks, **options)
        assert not db.engine.fetch_all(TEMP_TABLE_QUERY)
    assert len(model.trees) == 30 and len(lock_counts) > 30
    assert lock_counts[-2] <= lock_counts[-15] + 5  # the last is counted after the tables are dropped


def test_reused_tables_give_same_model(owner_db, monkeypatch):
    from sqltree.engines import postgres_tables

    monkeypatch.setattr("sqltree.engines.postgres._MIN_ROWS_FOR_PARALLEL_SCAN", 0)
    expected = owner_db.train("points", **BOOSTING_OPTIONS)
    monkeypatch.setattr(postgres_tables, "_MAX_DROP_COUNTS", {"TEMPORARY": 0, "UNLOGGED": 0})
    with owner_db.trace() as statements:
        assert owner_db.train("points", **BOOSTING_OPTIONS).body == expected.body
    assert any("RENAME TO" in statement for statement in statements)
    assert not owner_db.engine.fetch_all(TEMP_TABLE_QUERY)


@pytest.mark.parametrize("search_path", ["pg_catalog, public", "pg_temp, public", "''"])
def test_large_fit_runs_with_any_search_path(owner_db, monkeypatch, search_path):
    monkeypatch.setattr("sqltree.engines.postgres._MIN_ROWS_FOR_PARALLEL_SCAN", 0)
    owner_db.sql(f"SET search_path = {search_path}")
    assert owner_db.train("public.points", **TREE_OPTIONS).n_leaves > 1


def test_concurrent_saves_each_get_a_version(postgres_url, owner_db, models):
    import psycopg

    def save_model(name, replace):
        with sqltree.connect(postgres_url) as db:
            return db.save(name, models["boosted"], replace)

    def count_waiting_connections():
        return len(owner_db.engine.fetch_all("SELECT 1 FROM pg_locks WHERE NOT granted"))

    with ThreadPoolExecutor(4) as executor, psycopg.connect(postgres_url) as connection:
        sqltree.connect(connection).save("m", models["tree"])  # creates the catalog, and is not yet committed
        *saves, duplicate_save = (
            executor.submit(save_model, *arguments)
            for arguments in (("other", False), ("M", True), ("m", True), ("m", False))
        )
        wait_until(lambda: count_waiting_connections() == 4)
        connection.commit()
        assert sorted(save.result() for save in saves) == [1, 2, 3]
        with pytest.raises(SqltreeError, match="already a mining model 'm'"):
            duplicate_save.result()
        sqltree.connect(connection).drop("m")  # an open transaction does not block a save under another name
        assert save_model("other", replace=True) == 2
