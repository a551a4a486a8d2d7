"""Models exported as tables and a query, executed on each real database and compared with the oracle."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sqlglot

from sqltree.export.tables import bin_lookup, query
from sqltree.sql.dialects import DIALECTS, get_dialect
from tests.support.date_parts import build_date_part_model, compute_expected_predictions, make_date_table
from tests.support.export_databases import (
    DATABASE_PARAMS,
    UNSUPPORTED_COLUMNS,
    open_duckdb,
    open_mysql,
    open_sqlite,
)
from tests.support.export_models import (
    FEATURE_COLUMNS,
    SMALL_MODEL_KEYS,
    compute_expected_outputs,
    get_model,
    get_table,
    make_approx,
)

REPRESENTATIVE_MODEL_KEYS = ["surrogates", "fractional vote", "softmax", "single leaf"]


def run_script(fetch_rows, script):
    """Execute `script`, and return the rows of its query, sorted by their first column."""
    for statement in script.statements:
        fetch_rows(statement)
    return sorted(map(tuple, fetch_rows(script.query)), key=lambda row: row[0])


def assert_scripts_match_oracle(request, dialect_name, open_database, model_keys):
    table = get_table().drop_columns(UNSUPPORTED_COLUMNS.get(dialect_name, []))
    with open_database(request, table) as fetch_rows:
        for model_key in model_keys:
            model, expected = get_model(model_key), compute_expected_outputs(model_key)
            script = model.to_sql_script("t", dialect_name, probabilities=not model.target.is_regression)
            columns = list(zip(*run_script(fetch_rows, script), strict=True))
            outputs = [name for name in ("prediction", "leaf", "probability") if name in expected]
            outputs += range(len(model.target.classes))
            for output, actual in zip(outputs, columns[table.num_columns :], strict=True):
                assert list(actual) == make_approx(expected[output]), (model_key, output)


@pytest.mark.parametrize("database_opener", [param for param in DATABASE_PARAMS if param.id != "spark"])
def test_every_data_type_is_binned_exactly_by_joins(request, database_opener, monkeypatch):
    monkeypatch.setattr(bin_lookup, "_MAX_LITERAL_ROWS", 0)
    columns = [
        name for name in FEATURE_COLUMNS if name not in UNSUPPORTED_COLUMNS.get(database_opener[0], [])
    ]
    assert_scripts_match_oracle(request, *database_opener, [(name, "cart") for name in columns])


@pytest.mark.parametrize("database_opener", DATABASE_PARAMS)
def test_every_model_kind_matches_oracle(request, database_opener, monkeypatch):
    """SQLite, which plans fastest, runs every model. The deeper paths continue over several SELECTs."""
    monkeypatch.setattr(query, "_MAX_STEPS_PER_SELECT", 4)
    model_keys = {"sqlite": [*SMALL_MODEL_KEYS, "deep", "deep fractional"], "spark": ["fractional vote"]}
    assert_scripts_match_oracle(
        request, *database_opener, model_keys.get(database_opener[0], REPRESENTATIVE_MODEL_KEYS)
    )


def test_date_parts_are_derived_in_query(request):
    with open_sqlite(request, make_date_table()) as fetch_rows:
        rows = run_script(fetch_rows, build_date_part_model().to_sql_script("t", "sqlite"))
    assert [row[-1] for row in rows] == compute_expected_predictions()


@pytest.mark.outside
@pytest.mark.xdist_group("mysql")
@pytest.mark.usefixtures("mysql_server")
def test_default_forest_on_mysql_matches_predict_and_keeps_duplicate_rows(request, db):
    rng, row_count = np.random.default_rng(0), 300
    values = rng.normal(size=(row_count, 4))
    frame = pd.DataFrame(np.where(rng.random(values.shape) < 0.1, np.nan, values)).add_prefix("x")
    frame["store"] = [f"store {index}" for index in rng.integers(20, size=row_count)]
    frame["y"] = np.where(values[:, 0] + values[:, 1] + rng.normal(size=row_count) > 0, "yes", "no")
    model = db.train(frame, "y", algorithm="forest")
    table = pa.Table.from_pandas(frame.reset_index(names="id")).take([0, *range(50)])
    expected = db.predict(model, table).df()
    script = model.to_sql_script("t", "mysql")

    with open_mysql(request, table) as fetch_rows:
        *_, predictions, probabilities = zip(*run_script(fetch_rows, script), strict=True)

    assert list(predictions) == expected.prediction.tolist()
    assert list(probabilities) == make_approx(expected.probability.tolist())
    assert len(script.query) < 20_000


def test_script_can_be_repeated_beside_another_model_in_its_schema(request):
    scripts = [get_model(key).to_sql_script("main.t", schema="Models") for key in ("logistic", "binary mean")]
    with open_duckdb(request, get_table()) as fetch_rows:
        fetch_rows("CREATE SCHEMA models")
        rows = fetch_rows(str(scripts[0]))
        assert sorted(fetch_rows(str(scripts[1]))) != sorted(rows)
        for sql in (scripts[0].query, str(scripts[0])):
            assert [row[-2] for row in sorted(fetch_rows(sql))] == [row[-2] for row in sorted(rows)]
        assert fetch_rows("SELECT table_name FROM duckdb_tables() WHERE schema_name = 'main'") == [("t",)]


@pytest.mark.parametrize("dialect_name", ["sqlserver", "snowflake", "bigquery", "trino"])
def test_script_for_unavailable_database_parses_and_is_within_its_limits(dialect_name):
    script = get_model("500 trees").to_sql_script("t", dialect_name)
    sqlglot.parse_one(script.query, get_dialect(dialect_name).sqlglot_name)
    assert len(script.query) < 5_000
    assert max(statement.count("\n(") for statement in script.statements) <= 1000
    sqlglot.parse_one(script.statements[2], get_dialect(dialect_name).sqlglot_name)


@pytest.mark.parametrize("dialect_name", DIALECTS)
def test_dbt_model_refers_to_each_seed(dialect_name):
    seeds = get_model("logistic").to_dbt_seeds("loans", dialect_name)
    refs = set(re.findall(r"\{\{ ref\('(\w+)'\) }}", seeds.model)) - {"loans"}
    assert set(seeds.files) == {f"{ref}.{extension}" for ref in refs for extension in ("csv", "yml")}


def test_words_for_true_and_false_match_boolean_column(request, db):
    model = db.train(pa.table({"x": ["Yes", "No"] * 8, "y": ["a", "b"] * 8}), "y", algorithm="id3")
    with open_duckdb(request, pa.table({"x": [False, True]})) as fetch_rows:
        assert [row[1] for row in run_script(fetch_rows, model.to_sql_script("t"))] == ["b", "a"]
