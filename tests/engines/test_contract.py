"""Behavior that every engine must have. Each test runs on a real database."""

import numpy as np
import pyarrow as pa
import pytest

from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import EngineError, SqltreeError
from tests.support.engine_fixtures import POSTGRES_MARKS, SPARK_MARKS, WITHOUT_SPARK, create_table
from tests.support.engine_tables import (
    CLASSIFICATION_OPTIONS,
    TEXT_VALUES,
    assert_leaf_counts_match,
    list_temp_tables,
    make_mixed_type_table,
)

SMALL_CLASSIFICATION_OPTIONS = {"target": "label", "features": ["it's", "flag"], "max_depth": 2}
REGRESSION_OPTIONS = {"target": "amount", "features": ["order", "it's"]}


def make_postgres_case(case_id, base_options, **options):
    """Return a test case for PostgreSQL only, for SQL that another case covers on Spark, which is much slower."""
    return pytest.param("postgres", base_options | options, marks=POSTGRES_MARKS, id=f"postgres-{case_id}")


def make_server_cases(case_id, base_options, **options):
    """Return the same test case for PostgreSQL and for Spark."""
    spark_case = pytest.param("spark", base_options | options, marks=SPARK_MARKS, id=f"spark-{case_id}")
    return [make_postgres_case(case_id, base_options, **options), spark_case]


@pytest.mark.parametrize(
    ("server_db", "options"),
    [
        *make_server_cases("every data type", CLASSIFICATION_OPTIONS, algorithm="cart", max_depth=1),
        *make_server_cases(
            "weighted regression", REGRESSION_OPTIONS, algorithm="cart", weight="w", max_depth=2
        ),
        *(
            *make_server_cases(algorithm, SMALL_CLASSIFICATION_OPTIONS, algorithm=algorithm)
            for algorithm in ("c45", "cls", "assistant", "chaid")  # test_spark.py compares id3's trees
        ),
        *(
            make_postgres_case(f"full-depth {algorithm}", CLASSIFICATION_OPTIONS, algorithm=algorithm)
            for algorithm in ("cart", "c45", "c50", "id3", "cls", "assistant", "chaid")
        ),
        make_postgres_case("rules", CLASSIFICATION_OPTIONS, algorithm="c45", rules=True),
        make_postgres_case("c50 boosting", CLASSIFICATION_OPTIONS, algorithm="c50", n_trees=3),
        make_postgres_case("groups", CLASSIFICATION_OPTIONS, algorithm="cart", by="flag"),
        make_postgres_case("quantile bins", CLASSIFICATION_OPTIONS, algorithm="cart", bins=4),
        make_postgres_case(
            "equal-width bins", CLASSIFICATION_OPTIONS, algorithm="cart", bins=4, binning="width"
        ),
        make_postgres_case(
            "special values", CLASSIFICATION_OPTIONS, algorithm="cart", special={"large": [2**53]}
        ),
        make_postgres_case(
            "validation", CLASSIFICATION_OPTIONS, algorithm="cart", validation=make_mixed_type_table(150)
        ),
    ],
    indirect=["server_db"],
)
def test_every_engine_grows_same_tree(server_db, db, options):
    server_db.engine.fetch_all("SET TIME ZONE 'America/New_York'")
    expected = db.train(make_mixed_type_table(), **options)
    assert expected.n_leaves > 1
    assert server_db.train(make_mixed_type_table(), **options).body == expected.body
    assert not list_temp_tables(server_db)


@pytest.mark.parametrize(
    ("server_db", "options"),
    [
        *make_server_cases("auto", REGRESSION_OPTIONS, max_depth=2, folds=3),
        make_postgres_case("forest", REGRESSION_OPTIONS, algorithm="forest", n_trees=20, max_depth=3),
        make_postgres_case("boosting", REGRESSION_OPTIONS, algorithm="boosting", n_trees=10, max_depth=2),
    ],
    indirect=["server_db"],
)
def test_hash_sampled_models_are_as_accurate_as_on_duckdb(server_db, db, options):
    models = (session.train(make_mixed_type_table(), **options) for session in (db, server_db))
    duckdb_rmse, server_rmse = (db.evaluate(model, make_mixed_type_table(2000)).rmse for model in models)
    assert server_rmse < 1.03 * duckdb_rmse


@WITHOUT_SPARK
def test_packing_two_class_counts_in_one_sum_gives_same_tree(any_engine_db, db, monkeypatch):
    values = np.random.default_rng(3).integers(40, size=(4, 4000))
    table = pa.table({"a": values[0], "b": values[1], "c": values[2] % 5, "y": values.sum(axis=0) > 78})
    expected = db.train(table, "y", prune="none", max_depth=8)
    monkeypatch.setattr(type(any_engine_db.engine.dialect), "materialization_threshold", 1)
    with any_engine_db.trace() as statements:
        assert any_engine_db.train(table, "y", prune="none", max_depth=8).body == expected.body
    assert any("(node_key & 1)" in statement for statement in statements)


def test_encoding_wide_table_in_batches_gives_same_tree(any_engine_db, db, monkeypatch):
    values = np.random.default_rng(2).integers(300, size=(22, 700))  # seven columns fill one packed word
    columns = {f"c{index}": pa.array(column, mask=column < 9) for index, column in enumerate(values)}
    table = pa.table({**columns, "y": (values[[0, 8, 16, 21]] > 150).sum(axis=0) > 2})
    options = {"algorithm": "cart", "max_depth": 1, "prune": "none"}
    expected = db.train(table, "y", **options)
    for module in ("bit_packing", "packing_queries"):
        monkeypatch.setattr(f"sqltree.training.preprocessing.{module}.JOIN_BATCH_SIZE", 2)
    with any_engine_db.trace() as statements:
        assert any_engine_db.train(table, "y", **options).body == expected.body
    assert any("USING (row_id)" in statement for statement in statements)
    assert not list_temp_tables(any_engine_db)


def test_tree_grown_on_subsample_has_leaf_counts_of_full_table(server_db, db, monkeypatch):
    monkeypatch.setattr("sqltree.training.queries.subsample.MIN_ROWS_TO_SUBSAMPLE", 55_000)
    rng, row_count = np.random.default_rng(1), 60_000
    x, text_indices = np.exp(rng.normal(size=row_count)), rng.integers(len(TEXT_VALUES), size=row_count)
    y = np.log(x) + 2 * (text_indices % 2) + rng.normal(size=row_count) > 1
    texts = pa.array(np.array(TEXT_VALUES)[text_indices], mask=text_indices == 5)
    table = pa.table({"x": pa.array(x, mask=x > 9), "t": texts, "y": y})
    create_table(server_db, "large", table)
    with server_db.trace() as statements:
        model = server_db.train("LARGE", "y", algorithm="cart", missing="learned", prune="none", max_depth=2)
    assert any(" IN ('" in statement or " IN (E'" in statement for statement in statements), (
        "no subsample was drawn"
    )
    assert {feature.name for feature in model.used_features} == {"x", "t"}
    assert_leaf_counts_match(db, model, table)


def test_statement_text_is_executed_unchanged(any_engine_db):
    text = "FROM (SELECT CAST(1 AS DOUBLE) // 2)"
    query = f"SELECT '{text}' AS quoted -- it's\nFROM (SELECT 7 AS n) AS seven"
    with any_engine_db.trace() as statements:
        assert any_engine_db.engine.fetch_all(query) == [(text,)]
    assert statements == [query]


def test_duckdb_only_syntax_is_not_translated_for_servers(server_db):
    with pytest.raises(EngineError) as error:
        server_db.engine.fetch_all("SELECT 7 // 2")
    assert error.value.sql == "SELECT 7 // 2"


def test_temp_table_outlives_its_source_and_is_dropped_with_its_scope(any_engine_db):
    engine = any_engine_db.engine
    with pytest.raises(EngineError, match="missing_column"), TempTableScope(engine) as scope:
        query = f"SELECT {engine.dialect.build_series('0', '5')} AS n, random() AS r"
        first, row_count = scope.create_table("first", query)
        second, _ = scope.create_table("second", f"SELECT * FROM {first}")
        expected = engine.fetch_all(f"SELECT * FROM {first} ORDER BY n")
        scope.drop_table(first)
        assert row_count == 5 and engine.fetch_all(f"SELECT * FROM {second} ORDER BY n") == expected
        scope.create_table("third", f"SELECT missing_column FROM {second}")
    assert not list_temp_tables(any_engine_db)


def test_source_must_be_one_read_only_query(server_db):
    create_table(server_db, "kept", pa.table({"x": [1, 2], "y": ["a", "b"]}))
    for source in (
        "SELECT * FROM kept; DROP TABLE kept",
        "WITH a AS (DELETE FROM kept RETURNING *) SELECT * FROM a",
    ):
        with pytest.raises(SqltreeError, match="one SELECT"):
            server_db.train(source, "y")
    with pytest.raises(SqltreeError, match="Did you mean 'kept'"):
        server_db.train("kapt", "y")
    assert server_db.engine.fetch_all("SELECT count(*) FROM kept") == [(2,)]
