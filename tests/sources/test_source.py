"""Resolving tables, views, queries, files, frames and results as sources."""

import gzip

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from sqltree import SqltreeError, connect
from sqltree.sources.source import split_qualified_name
from tests.support.files import read_columns, write_text_file

pytestmark = pytest.mark.usefixtures("workdir")


def test_every_source_type_gives_same_rows(db, workdir):
    data = {"x": [1, 2], "y": ["a", "b"]}
    db.engine.fetch_all(
        "CREATE SCHEMA s; CREATE TABLE s.\"my t\" AS FROM (VALUES (1, 'a'), (2, 'b')) v(x, y)"
    )
    db.engine.fetch_all('CREATE VIEW "odd.csv" AS FROM s."my t"')
    pd.DataFrame(data).to_parquet("t.parquet")
    (workdir / "t.csv.gz").write_bytes(gzip.compress(b"x,y\n1,a\n2,b\n"))
    frames = [pd.DataFrame(data), pl.DataFrame(data), pa.table(data)]
    for user_source in [
        's."my t"',
        "odd.csv",
        'select * from "odd.csv"; -- all',
        workdir / "t.parquet",
        "t.csv.gz",
        *frames,
    ]:
        assert read_columns(db, user_source) == data, user_source
    assert len(db.engine.list_relations()) == 2


@pytest.mark.parametrize(
    ("user_source", "message"),
    [
        ("lons", "no table or view 'lons'. Did you mean 'loans'"),
        ("examples/pinguins.csv", "Did you mean 'examples.penguins.csv'"),
        ("SELECT 1; DROP TABLE loans", "one SELECT"),
        ("DROP TABLE loans", "no table or view"),
        ("SELECT nothing FROM loans", "Cannot read the query.*nothing"),
        ("empty.csv", "'empty.csv' is empty"),
        ("book.xlsx", "'book.xlsx'.*not a readable workbook"),
        ("book.xls", "format of 'book.xls'"),
        ("postgresql://me:secret@localhost/bank", "^A server's address is not a source"),
        ("fake.parquet", "Cannot read the file 'fake.parquet'"),
        (42, "Cannot read this int as a source"),
        (None, "The source is None"),
    ],
)
def test_invalid_source_is_reported_without_side_effects(db, user_source, message):
    db.engine.fetch_all("CREATE TABLE loans AS SELECT 1 AS x")
    for name, text in {"empty.csv": "", "book.xlsx": "PK", "book.xls": "x", "fake.parquet": "x,y"}.items():
        write_text_file(text, name)
    with pytest.raises(SqltreeError, match=message):
        read_columns(db, user_source)
    assert db.engine.fetch_all("FROM loans") == [(1,)]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("db.main.order", ["db", "main", "order"]),
        ('main."a;b.""c"""', ["main", 'a;b."c"']),
        ("my table", ["my table"]),
        ("t; DROP TABLE t", ["t; DROP TABLE t"]),
    ],
)
def test_qualified_name_is_split_like_sql(name, parts):
    assert split_qualified_name(name) == parts


def test_result_is_source_only_in_its_own_session(db):
    frame = pd.DataFrame({"x": [1, 2], "y": ["a", "b"]})
    model = db.train(frame, "y", algorithm="id3")
    rescored = db.predict(model, db.predict(model, frame))
    assert rescored.df().prediction_1.tolist() == ["a", "b"]
    with pytest.raises(SqltreeError, match="outlive"):
        rescored.to_view("v")
    with connect() as other_db, pytest.raises(SqltreeError, match="another session"):
        other_db.predict(model, rescored)


@pytest.mark.filterwarnings("error")
def test_polars_lazy_frame_is_accepted_and_pandas_series_is_rejected(db):
    frame = pl.DataFrame({"x": range(40), "y": ["a"] * 20 + ["b"] * 20})
    model = db.train(frame.lazy(), "y")
    assert db.predict(model, frame.lazy()).df().prediction.tolist() == frame["y"].to_list()
    with pytest.raises(SqltreeError, match=r"Series|data frame"):
        db.predict(model, pd.Series(range(40), name="z"))
