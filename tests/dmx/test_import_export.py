"""EXPORT and IMPORT."""

import json

import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.dmx import (
    CREATE_PEOPLE,
    CREATE_TRAINED_STRUCTURE,
)


@pytest.fixture
def db(db):
    db.sql(CREATE_PEOPLE)
    return db


def test_export_and_import_copy_model_to_another_database(db, tmp_path):
    db.sql(f"{CREATE_TRAINED_STRUCTURE}; EXPORT MINING MODEL b TO '{tmp_path}/b.json'")
    assert "region" not in (tmp_path / "b.json").read_text()  # the filter is SQL, which is not exported
    with pytest.raises(SqltreeError, match="EXPORT OR REPLACE"):
        db.sql(f"EXPORT MINING MODEL a TO '{tmp_path}/b.json'")
    (tmp_path / "plain.json").write_text(db.load("a").to_json())
    with sqltree.connect() as other_db:
        other_db.sql(f"IMPORT FROM '{tmp_path}/b.json'; IMPORT FROM '{tmp_path}/plain.json'")
        assert (other_db.load("b"), other_db.load("plain")) == (db.load("b"), db.load("a"))
        with pytest.raises(SqltreeError, match="IMPORT OR REPLACE"):
            other_db.sql(f"IMPORT FROM '{tmp_path}/b.json'")
        assert "version 2" in other_db.sql(f"IMPORT OR REPLACE FROM '{tmp_path}/b.json'").message
        with pytest.raises(SqltreeError, match="no definition"):
            other_db.sql("SELECT * INTO c USING cart FROM b")
        with pytest.raises(SqltreeError, match="enable_external_access"):
            other_db.sql(f"SET enable_external_access = false; EXPORT MINING MODEL b TO '{tmp_path}/c.json'")


def test_import_rejects_damaged_or_newer_file_without_running_its_sql(db, tmp_path):
    path = tmp_path / "m.json"
    db.sql(f"CREATE MINING MODEL m PREDICT buys USING cart AS people; EXPORT MINING MODEL m TO '{path}'")
    text = path.read_text()
    document, sql = json.loads(text), "TEXT); DROP TABLE people; --"
    messages_by_content = {
        text[:300]: "Cannot import",
        "": "Cannot import",
        "[" * 100_000: "Cannot import",
        json.dumps(document | {"version": 2}): "version 2.*Upgrade",
        json.dumps(document | {"trees": [document["trees"][0] | {"version": 99}]}): "99",
        json.dumps(document | {"trees": []}): "damaged at 'trees'",
        json.dumps(document | {"edges": {"buys": [0, sql]}}): "damaged at 'edges'",
        text.replace('"VARCHAR"', json.dumps(sql)): "Cannot import",
    }
    for content, message in messages_by_content.items():
        path.write_text(content)
        with db.trace() as statements, pytest.raises(SqltreeError, match=message):
            db.sql(f"IMPORT OR REPLACE FROM '{path}'")
        assert not any("DROP" in statement for statement in statements)
    assert list(db.list()["version"]) == [1]
