"""Writing a lazy `Result` to a table, a view or a file."""

import csv
import re
from pathlib import Path

import pandas as pd
import pytest

from sqltree import SqltreeError
from tests.support.scoring_data import train_on_values

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.fixture
def model(db):
    return train_on_values(db, "(1, 'a'), (2, 'b')")


@pytest.mark.parametrize("source", ["t", "main.T", "FROM t WHERE x = 1", "outer_view", "FROM rows_of_t()"])
def test_replace_refuses_table_that_result_reads(db, model, source):
    db.engine.fetch_all("CREATE TABLE t AS FROM range(1, 3) r(x); CREATE MACRO rows_of_t() AS TABLE FROM t")
    db.engine.fetch_all("CREATE VIEW v AS FROM t WHERE x = 1; CREATE VIEW outer_view AS FROM v")
    with pytest.raises(SqltreeError, match=re.escape("reads 'memory.main.t'")):
        db.predict(model, source).to_table("memory.main.t", replace=True)
    assert db.engine.fetch_all("FROM t") == [(1,), (2,)]


def test_tables_and_views_are_replaced_only_on_request(db, model):
    db.engine.fetch_all(
        "CREATE TABLE t AS SELECT 1 AS x; CREATE SCHEMA scored; CREATE TABLE scored.t (old INT)"
    )
    with pytest.raises(SqltreeError, match="already exists"):
        db.predict(model, "t").to_table("scored.t")
    db.predict(model, "t").to_table("scored.t", replace=True)
    db.predict(model, "t").to_view("live view")
    with pytest.raises(SqltreeError, match="reads 'live view'"):
        db.predict(model, "live view").to_view("live view", replace=True)
    db.engine.fetch_all("UPDATE t SET x = 2")
    assert db.engine.fetch_all('SELECT s.prediction, v.prediction FROM scored.t s, "live view" v') == [
        ("a", "b")
    ]


def test_view_rejects_mistyped_column_of_empty_table(db, model):
    db.engine.fetch_all("CREATE TABLE later (x TEXT)")
    with pytest.raises(SqltreeError, match="'x' in the table 'later' is VARCHAR"):
        db.predict(model, "later").to_view("scored")


def test_failed_query_leaves_no_file(db, model, workdir):
    paths_before = set(workdir.iterdir())
    failing_query = "SELECT i AS x, if(i < 300000, 1, error('injected failure')) FROM range(400000) t(i)"
    with pytest.raises(SqltreeError, match="injected failure"):
        db.predict(model, failing_query).to_file("scored.csv")
    assert set(workdir.iterdir()) == paths_before


def test_csv_output_escapes_spreadsheet_formulas(db):
    texts = ["=1+1", "@SUM(A1)", "-2+3", "\tx", " +x", "-5", "-", "a=b"]
    frame = pd.DataFrame({"x": [-1] * len(texts), "=note": texts})
    result = db.predict(train_on_values(db, "(1, '=A1'), (2, 'b')"), frame)
    result.to_file("escaped.csv")
    result.to_file("raw.csv", verbatim=True)
    result.to_file("rows.parquet")
    escaped, raw = (
        list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("escaped.csv", "raw.csv")
    )
    assert [row["'=note"] for row in escaped] == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert (escaped[0]["x"], escaped[0]["prediction"]) == ("-1", "'=A1")
    assert [row["=note"] for row in raw] == pd.read_parquet("rows.parquet")["=note"].tolist() == texts
    with pytest.raises(SqltreeError, match="exists"):
        result.to_file("raw.csv")
