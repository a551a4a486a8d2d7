"""Saving, loading and listing model versions, and validating the catalog."""

import json

import duckdb
import pytest

import sqltree
from sqltree import SqltreeError
from sqltree.catalog.schema import build_catalog_ddl
from sqltree.sql.dialects.duckdb import DUCKDB
from tests.support.catalog import create_penguins_table, fetch_rows, list_macro_names
from tests.support.paths import ROOT


def test_saved_model_round_trips_and_is_queryable(db):
    model = create_penguins_table(db).train("p", "species", algorithm="cart", max_depth=2, exclude=["id"])
    assert db.list().empty
    assert db.save("Birds", model) == 1
    assert db.load("birds") == model
    [(name, source, options)] = fetch_rows(db, "SELECT name, source, options FROM sqltree_catalog.models")
    assert (name, source, json.loads(options)["max_depth"]) == ("Birds", "p", 2)
    nodes = fetch_rows(db, "SELECT node, parent, rows, prediction FROM sqltree_catalog.nodes ORDER BY node")
    tree = model.tree
    assert nodes == [
        (node.id, tree.parents.get(node.id), node.row_count, model.get_prediction(node))
        for node in tree.nodes
    ]


def test_replace_is_explicit_and_keeps_previous_version(db, models):
    first, second = models["fractional"], models["regression"]
    create_penguins_table(db).save("m", first)
    with pytest.raises(SqltreeError, match=r"already a mining model 'm'.*replace=True"):
        db.save("M", second)
    assert db.save("M", second, replace=True) == 2
    assert (db.load("m"), db.load("m", version=1)) == (second, first)
    assert (list(db.list()["version"]), list(db.list(versions=True)["version"])) == ([2], [1, 2])
    assert list_macro_names(db) == {"m_predict", "m_prediction", "m_leaf"}
    with pytest.raises(SqltreeError, match=r"no version 3\. Its newest is 2"):
        db.load("m", version=3)
    db.drop("m")
    assert db.list(versions=True).empty and not list_macro_names(db)
    assert fetch_rows(db, "SELECT count(*) FROM sqltree_catalog.nodes") == [(0,)]
    with pytest.raises(SqltreeError, match="no mining model 'm'"):
        db.load("m")


def test_new_database_file_is_readable_by_duckdb_1_5(tmp_path, models):
    with (
        sqltree.connect(tmp_path / "new.duckdb") as db,
        duckdb.connect(tmp_path / "new.duckdb") as connection,
    ):
        db.save("m", models["regression"])
        db.sql("CHECKPOINT")
        [(tags,)] = connection.sql(
            "SELECT tags FROM duckdb_databases() WHERE database_name = 'new'"
        ).fetchall()
    assert tags["storage_version"].startswith("v1.")


def test_user_table_in_catalog_schema_is_not_modified(db, models):
    db.sql("CREATE SCHEMA sqltree_catalog; CREATE TABLE sqltree_catalog.models AS SELECT 7")
    with pytest.raises(SqltreeError, match="not a complete sqltree catalog"):
        db.save("m", models["fractional"])
    assert fetch_rows(db, "FROM sqltree_catalog.models") == [(7,)]


def test_newer_catalog_format_is_rejected(db, models):
    db.save("m", models["fractional"])
    db.sql("CREATE OR REPLACE VIEW sqltree_catalog.format AS SELECT 3 AS version")
    with pytest.raises(SqltreeError, match=r"format 3.*Upgrade"):
        db.load("m")


def test_corrupt_model_is_reported_and_can_be_dropped(db, models):
    db.save("m", models["fractional"])
    db.sql("UPDATE sqltree_catalog.versions SET document = left(document, 200)")
    with pytest.raises(SqltreeError, match="version 1 of the model 'm'"):
        db.load("m")
    db.drop("m")
    assert db.list().empty


@pytest.mark.parametrize("name", ["", " ", "a\0b", None, 3])
def test_invalid_model_name_is_rejected(db, models, name):
    with pytest.raises(SqltreeError, match="name of a mining model"):
        db.save(name, models["fractional"])


def test_published_ddl_matches_catalog(db, models):
    published_ddl = (ROOT / "sql" / "catalog.sql").read_text(encoding="utf-8")
    assert all(f"{statement};" in published_ddl for statement in build_catalog_ddl(DUCKDB).values())
    db.sql(published_ddl)
    assert db.save("m", models["regression"]) == 1
