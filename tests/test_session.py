"""One connection shared by sqltree, its caller's own queries, and several threads."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pandas as pd
import pytest

import sqltree
from tests.support.engine_fixtures import WITHOUT_SPARK
from tests.support.paths import ROOT
from tests.support.scoring_data import train_on_values

THREAD_COUNT = 3
VALUES_SQL = "(1, 'a'), (2, 'b')"


@pytest.fixture
def connection():
    with duckdb.connect() as connection:
        yield connection


def count_temporary_relations(connection):
    return (
        connection.sql("FROM duckdb_tables() UNION ALL BY NAME FROM duckdb_views()")
        .filter("temporary AND NOT internal")
        .shape[0]
    )


def test_discarded_results_do_not_disturb_callers_query(connection):
    db = sqltree.connect(connection)
    results = [
        db.split("FROM range(40) t(x)"),
        db.predict(train_on_values(db, VALUES_SQL), pd.DataFrame({"x": [1]})),
    ]
    connection.execute("FROM range(200000)")
    row_count = len(connection.fetchmany(1000))
    del results, db
    gc.collect()
    assert row_count + len(connection.fetchall()) == 200_000
    assert count_temporary_relations(connection) == 2
    sqltree.connect(connection).list()
    assert count_temporary_relations(connection) == 0


@WITHOUT_SPARK
def test_each_thread_gets_its_own_results(any_engine_db):
    db = any_engine_db
    model = db.train(pd.DataFrame({"x": [1, 2], "y": ["a", "b"]}), "y", algorithm="id3")

    def run_calls(index):
        assert db.save(f"m{index}", model) == 1
        assert db.load(f"m{index}").to_json() == model.to_json()
        scored = db.predict(model, pd.DataFrame({"x": [2], "thread": [index]}))
        scored.to_table(f"scored{index}")
        return [*scored.df()["thread"], *db.sql(f"SELECT thread FROM scored{index}").df()["thread"]]

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        assert list(pool.map(run_calls, range(THREAD_COUNT))) == [[0, 0], [1, 1], [2, 2]]


def test_repeated_workflow_in_threads_leaks_nothing(connection, pytestconfig):
    """Run the README's workflow `--repetitions` times, after a run that warms the caches."""
    connection.read_csv(ROOT / "examples/penguins.csv", na_values=["", "NA"]).create("penguins")
    shared_db = sqltree.connect(connection)

    def run_workflow(index):
        db = shared_db if index % 2 else sqltree.connect(connection)
        train, test = db.split("penguins")
        model = db.train(train, "species")
        return db.evaluate(model, test).accuracy, tuple(db.predict(model, test).df()["prediction"])

    def run_and_measure(repetition_count):
        """Return the distinct outputs, DuckDB's memory in bytes, and the number of Python's memory blocks."""
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            outputs = set(pool.map(run_workflow, range(repetition_count)))
        gc.collect()
        [[database_bytes]] = (
            shared_db.sql("SELECT sum(memory_usage_bytes) FROM duckdb_memory()").df().to_numpy()
        )
        assert count_temporary_relations(connection) == 0
        return outputs, database_bytes, sys.getallocatedblocks()

    expected_outputs, initial_bytes, initial_block_count = run_and_measure(1)
    outputs, final_bytes, final_block_count = run_and_measure(pytestconfig.getoption("repetitions"))
    assert len(outputs | expected_outputs) == 1
    assert final_bytes <= initial_bytes + 2**20
    assert final_block_count <= initial_block_count + 5000
