"""Models and catalogs that a release stored still open, predict the same and accept a new save.

record_release.py wrote the fixtures with the release itself: model JSON version 2 and catalog layout 1.
"""

import gzip
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import sqltree
from tests.compatibility.record_release import MINING_QUERY, MODELS, SAVED_MODELS, predict_outputs
from tests.support.engine_fixtures import POSTGRES_MARKS
from tests.support.servers import find_postgres_bin_directory

FIXTURES = Path(__file__).parent / "model_v2_catalog_v1"


def load_model(name):
    return sqltree.Model.from_json((FIXTURES / "models" / f"{name}.json").read_bytes())


def load_predictions(name):
    return pd.read_parquet(FIXTURES / "models" / f"{name}.parquet")


def assert_same_values(actual, expected):
    assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-12, atol=1e-12)


@pytest.fixture
def db_with_customers(db):
    db.sql(f"CREATE TABLE customers AS FROM '{FIXTURES}/customers.parquet'")
    return db


@pytest.fixture(params=["duckdb", pytest.param("postgres", marks=POSTGRES_MARKS)])
def engine_name(request):
    return request.param


@pytest.fixture
def released_database(engine_name, request, tmp_path):
    """The path or URL of a fresh copy of the released catalog."""
    if engine_name == "duckdb":
        database = tmp_path / "released.duckdb"
        database.write_bytes(gzip.decompress((FIXTURES / "catalog.duckdb.gz").read_bytes()))
    else:
        database = request.getfixturevalue("postgres_url")
        dump = gzip.decompress((FIXTURES / "catalog.postgres.sql.gz").read_bytes())
        command = [find_postgres_bin_directory() / "psql", "--set=ON_ERROR_STOP=1", database]
        subprocess.run(command, input=dump, check=True, stdout=subprocess.DEVNULL)
    return database


@pytest.fixture
def released_db(released_database):
    with sqltree.connect(released_database) as session:
        yield session


def call_saved_function(db, engine_name, saved_name):
    schema = "sqltree_catalog." if engine_name == "postgres" else ""
    query = f"SELECT {schema}{saved_name}_prediction(c) AS prediction FROM customers AS c ORDER BY id"
    return db.sql(query).df()["prediction"].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_released_model_predicts_the_same(db_with_customers, name):
    assert_same_values(predict_outputs(db_with_customers, load_model(name)), load_predictions(name))


@pytest.mark.parametrize("name", MODELS)
def test_released_model_is_written_back_with_every_key_and_value(name):
    """Only the version number changes, and the keys that version 3 adds are null."""
    stored = json.loads((FIXTURES / "models" / f"{name}.json").read_bytes())
    assert stored["version"] == 2
    features = [feature | {"derivation": None} for feature in stored["features"]]
    added_keys = dict.fromkeys(["label", "validation", "calibration", "distributions"])
    expected = stored | added_keys | {"version": 3, "features": features}
    assert json.loads(load_model(name).to_json()) == expected


def test_released_mining_model_file_imports_and_predicts_the_same(db_with_customers):
    db_with_customers.sql(f"IMPORT FROM '{FIXTURES}/exported_mining_model.json'")
    expected = pd.read_parquet(FIXTURES / "mining_query_duckdb.parquet")
    assert_same_values(db_with_customers.sql(MINING_QUERY).df(), expected)


def test_released_catalog_loads_every_version_and_predicts_the_same(released_db, engine_name):
    for saved_name, versions in SAVED_MODELS.items():
        for version, name in enumerate(versions, 1):
            model = released_db.load(saved_name, version=version)
            assert model == load_model(name)
            assert_same_values(predict_outputs(released_db, model), load_predictions(name))
        expected = load_predictions(versions[-1])["prediction"].tolist()
        assert call_saved_function(released_db, engine_name, saved_name) == expected
    expected = pd.read_parquet(FIXTURES / f"mining_query_{engine_name}.parquet")
    assert_same_values(released_db.sql(MINING_QUERY).df(), expected)


def test_released_catalog_accepts_a_new_version_and_a_drop(released_db, engine_name):
    assert released_db.save("tiers", load_model("chaid"), replace=True) == 3
    expected = load_predictions("chaid")["prediction"].tolist()
    assert call_saved_function(released_db, engine_name, "tiers") == expected
    assert released_db.load("tiers", version=1) == load_model("c45")
    released_db.drop("rules")
    assert set(released_db.list()["name"]) == {"tiers", "renewals", "two_targets", "short_form", "untrained"}


def get_layout(db):
    return db.engine.fetch_all("SELECT version FROM sqltree_catalog.format")[0][0]


KILL_IN_MIGRATION_SCRIPT = """
import logging, os, signal, sys, sqltree

class KillHandler(logging.Handler):
    def emit(self, record):
        if "CREATE OR REPLACE VIEW sqltree_catalog.format" in record.getMessage():
            os.kill(os.getpid(), signal.SIGKILL)

logging.getLogger("sqltree.sql").addHandler(KillHandler())
logging.getLogger("sqltree.sql").setLevel(logging.DEBUG)
sqltree.connect(sys.argv[1]).activate("tiers", 1)
"""


@pytest.mark.slow
def test_released_catalog_is_read_unchanged_and_survives_a_killed_migration(released_database, engine_name):
    original_bytes = released_database.read_bytes() if engine_name == "duckdb" else None
    with sqltree.connect(released_database, read_only=True) as db:
        listing = db.list(versions=True)
        assert db.load("tiers@previous") == load_model("c45")
    assert original_bytes is None or released_database.read_bytes() == original_bytes
    process = subprocess.run([sys.executable, "-c", KILL_IN_MIGRATION_SCRIPT, released_database])
    assert process.returncode == -signal.SIGKILL
    with sqltree.connect(released_database) as db:
        assert get_layout(db) == 1
        assert_frame_equal(db.list(versions=True), listing)
        db.sql(
            "CREATE VIEW current_models AS SELECT name, version FROM sqltree_catalog.models WHERE is_current"
        )
        with db.trace() as statements:
            db.activate("tiers", 1)
        assert get_layout(db) == 2
        assert engine_name != "duckdb" or statements.count("COMMIT") == 1
        assert call_saved_function(db, engine_name, "tiers") == load_predictions("c45")["prediction"].tolist()
        assert db.engine.fetch_all("SELECT version FROM current_models WHERE name = 'tiers'") == [(1,)]
        db.activate("tiers@previous")
        assert_frame_equal(db.list(versions=True), listing)


@pytest.mark.parametrize("engine_name", [pytest.param("postgres", marks=POSTGRES_MARKS)])
def test_concurrent_first_writes_migrate_once(released_database):
    def save_model(name):
        with sqltree.connect(released_database) as db:
            return db.save(name, load_model("chaid"), replace=True)

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(save_model, ["tiers", "tiers", "first", "second"])) == [1, 1, 3, 4]


def test_released_mining_definitions_train_again(released_db):
    released_db.sql(
        """
        ALTER MINING STRUCTURE survey ADD MINING MODEL added (id, tier PREDICT, income, age) USING cart;
        INSERT INTO MINING MODEL added;
        INSERT INTO untrained (id, tier, income) SELECT id, tier, income FROM customers;
        DELETE FROM short_form;
        INSERT INTO short_form
        """
    )
    holdout = released_db.sql("SELECT count(*) FROM two_targets.CASES WHERE IsTestCase()").df().iloc[0, 0]
    assert holdout == 120
    assert released_db.load("added").tree.nodes[0].row_count == 400 - holdout
    assert released_db.load("untrained").algorithm == "c45"
    assert released_db.load("short_form").depth == 2
