"""A saved model's macros on DuckDB."""

import math
import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sqltree
from sqltree import SqltreeError
from sqltree.compile.scoring_plan import ScoringPlan
from sqltree.sql.dialects.duckdb import DuckDBDialect
from tests.support.catalog import create_penguins_table, fetch_rows, fetch_with_client, list_macro_names
from tests.support.date_parts import build_date_part_model, make_date_table
from tests.support.engine_fixtures import create_table


@pytest.fixture(scope="module")
def database_path(tmp_path_factory, models):
    """A DuckDB file with the table `p` and each of `models` saved under its key."""
    path = tmp_path_factory.mktemp("catalog") / "birds.duckdb"
    with sqltree.connect(path) as db:
        create_penguins_table(db)
        for name, model in models.items():
            db.save(name, model)
    return path


def build_plain_sql_queries(name, model):
    """Return queries that score `p` without sqltree: by table macro, by scalar macros and by exported SQL."""
    return [
        f"SELECT prediction, leaf FROM {name}_predict('p') ORDER BY id",
        f"SELECT {name}_prediction(p) AS prediction, {name}_leaf(p) AS leaf FROM p ORDER BY id",
        f"SELECT {model.to_sql()} AS prediction, {model.to_sql('leaf')} AS leaf FROM p ORDER BY id",
    ]


def fetch_predictions(db, model):
    """Return the prediction and leaf that `db.predict` gives for each row of `p`."""
    rows = fetch_rows(db, f"SELECT prediction, leaf FROM ({db.predict(model, 'p').sql}) ORDER BY id")
    assert len(set(rows)) > 2
    return rows


def test_macros_exported_sql_and_prediction_join_match_predict(database_path, models):
    with sqltree.connect(database_path, read_only=True) as db:
        for name, model in models.items():
            joined = db.sql(
                f"SELECT prediction, leaf FROM (FROM {name} NATURAL PREDICTION JOIN p) ORDER BY id"
            )
            expected = fetch_predictions(db, model)
            for query in [*build_plain_sql_queries(name, model), joined.sql]:
                assert fetch_rows(db, query) == expected


def test_duckdb_client_matches_predict(database_path, models):
    with sqltree.connect(database_path, read_only=True) as db:
        for name, model in models.items():
            expected = fetch_predictions(db, model)
            for query in build_plain_sql_queries(name, model):
                assert fetch_with_client(database_path, query) == expected


def test_duckdb_client_computes_date_parts(tmp_path):
    ensemble, path, cases = build_date_part_model(), tmp_path / "dates.duckdb", {}
    with sqltree.connect(path) as db:
        create_table(db, "p", make_date_table())
        for name, tree in (("day", ensemble.trees[0]), ("zoned", ensemble.trees[-1])):
            model = replace(ensemble, body=tree)
            db.save(name, model)
            cases |= dict.fromkeys(build_plain_sql_queries(name, model), fetch_predictions(db, model))
    for query, expected in cases.items():
        assert fetch_with_client(path, query) == expected


def test_read_only_database_rejects_drop(database_path):
    with sqltree.connect(database_path, read_only=True) as db, pytest.raises(SqltreeError, match="read-only"):
        db.drop("fractional")


@pytest.mark.parametrize("name", ["fractional", "surrogates"])
@pytest.mark.parametrize("max_case_size", [1000, 0])
def test_probability_macro_accepts_class_label(db, models, name, max_case_size, monkeypatch):
    monkeypatch.setattr(DuckDBDialect, "max_case_size", max_case_size)
    model = models[name]
    create_penguins_table(db).save("m", model)
    expected = fetch_rows(db, f"SELECT id, {model.to_sql()}, {model.to_sql('leaf')} FROM p ORDER BY id")
    assert fetch_rows(db, "SELECT id, m_prediction(p), m_leaf(p) FROM p ORDER BY id") == expected
    assert fetch_rows(db, "SELECT id, prediction, leaf FROM m_predict('p') ORDER BY id") == expected
    assert fetch_rows(db, "FROM m_predict(p) ORDER BY id") == fetch_rows(
        db, "FROM m_predict(['p']) ORDER BY id"
    )
    assert fetch_rows(db, "SELECT DISTINCT typeof(m_leaf(p)), typeof(m_probability(p)) FROM p") == [
        ("INTEGER", "DOUBLE")
    ]
    for label in (None, *model.target.classes):
        call = "m_probability(p)" if label is None else f"m_probability(p, '{label}')"
        query = (
            f"SELECT max(abs({call} - {model.to_sql('probability', label)})), count({call}) = count(*) FROM p"
        )
        assert fetch_rows(db, query) == [(pytest.approx(0, abs=1e-12), True)]
    with pytest.raises(SqltreeError, match="no class Emperor"):
        fetch_rows(db, "SELECT m_probability(p, 'Emperor') FROM p")


@pytest.mark.parametrize("max_case_size", [1000, 0])
def test_probability_column_belongs_to_label_of_model(db, models, max_case_size, monkeypatch):
    monkeypatch.setattr(DuckDBDialect, "max_case_size", max_case_size)
    model = models["surrogates"]
    label = model.target.classes[1]
    create_penguins_table(db).save("m", replace(model, label=label))
    expected = fetch_rows(db, f"SELECT {model.to_sql('probability', label)} FROM p ORDER BY id")
    for query in (
        "SELECT m_probability(p) FROM p",
        "SELECT probability FROM m_predict('p')",
        "SELECT probability FROM (FROM m NATURAL PREDICTION JOIN p)",
    ):
        assert fetch_rows(db, db.sql(f"{query} ORDER BY id").sql) == expected
    join = db.sql(
        f"SELECT PredictProbability({model.target.name}) FROM m NATURAL PREDICTION JOIN p ORDER BY id"
    )
    of_predicted_class = fetch_rows(db, f"SELECT {model.to_sql('probability')} FROM p ORDER BY id")
    assert fetch_rows(db, join.sql) == of_predicted_class != expected


def test_large_model_sql_is_not_parsed_on_save(db, models, monkeypatch):
    monkeypatch.setattr(DuckDBDialect, "max_case_size", 0)
    monkeypatch.setattr(ScoringPlan, "build_from_clause", lambda self, relation_sql: "(no SQL")
    create_penguins_table(db).save("m", models["fractional"])
    for query in ("FROM m_predict('p')", "SELECT m_leaf(p) FROM p"):
        with pytest.raises(SqltreeError, match="Parser Error"):
            fetch_rows(db, query)


def test_macros_treat_parquet_nan_as_null_without_calling_if(db, tmp_path):
    columns = {"x": [1.0, 2.0, 8.0, 9.0, None, None, 9.5], "y": list("aabbbbb")}
    db.save(
        "m",
        db.train(
            pa.table(columns), "y", algorithm="cart", missing="learned", prune="none", min_leaf=1, min_split=2
        ),
    )
    pq.write_table(pa.table({"x": [1.0, math.nan, 2.0]}), tmp_path / "new.parquet")
    db.sql(f"CREATE VIEW v AS FROM '{tmp_path / 'new.parquet'}'")
    for query in ("SELECT prediction FROM m_predict('v')", "SELECT m_prediction(v) FROM v"):
        assert fetch_rows(db, query) == [("a",), ("b",), ("a",)]
    stored = fetch_rows(
        db, "SELECT macro_definition FROM duckdb_functions() WHERE starts_with(function_name, 'm_')"
    )
    assert not re.search(r'\bif"?\(', str(stored), re.IGNORECASE)


@pytest.mark.parametrize(
    "user_macro",
    ["MACRO m_predict(t) AS TABLE SELECT 7", "MACRO M_LEAF(x) AS 7", "TEMP MACRO m_prediction(x) AS 7"],
)
def test_user_macro_is_never_overwritten(db, models, user_macro):
    db.sql(f"CREATE {user_macro}")
    before = list_macro_names(db)
    with pytest.raises(SqltreeError, match="not this model's"):
        db.save("m", models["fractional"], replace=True)
    assert list_macro_names(db) == before and db.list().empty


def test_table_macro_renames_earlier_outputs(db, models):
    create_penguins_table(db).save("m", models["surrogates"])
    db.sql("CREATE TABLE scored AS SELECT *, 'stale' AS Prediction, -1 AS leaf FROM p")
    query = "SELECT prediction, leaf, source_prediction, source_leaf FROM m_predict('scored') ORDER BY id"
    expected = [(*outputs, "stale", -1) for outputs in fetch_predictions(db, models["surrogates"])]
    assert fetch_rows(db, query) == expected


def test_imported_database_replaces_and_drops_its_macros(database_path, models, tmp_path):
    with sqltree.connect(database_path, read_only=True) as db:
        db.sql(f"EXPORT DATABASE '{tmp_path / 'export'}'")
    with sqltree.connect() as db:
        db.sql(f"IMPORT DATABASE '{tmp_path / 'export'}'")
        db.save("fractional", models["regression"], replace=True)
        for name in models:
            db.drop(name)
        assert list_macro_names(db) == set()


def test_macro_replaced_by_user_is_not_dropped(db, models):
    db.save("m", models["fractional"])
    db.sql("CREATE OR REPLACE MACRO m_leaf(x) AS 7")
    with pytest.raises(SqltreeError, match="'m_leaf'"):
        db.save("m", models["regression"], replace=True)
    db.drop("m")
    assert fetch_rows(db, "SELECT m_leaf(0)") == [(7,)]
