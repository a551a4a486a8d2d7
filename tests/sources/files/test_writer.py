"""Writing query results to files."""

from pathlib import Path

import pytest

from sqltree.sources.files.writer import write_query_to_file
from tests.support.files import read_columns

pytestmark = pytest.mark.usefixtures("workdir")
EXPECTED_COLUMNS = {"x": [1.5, 2.0], "y": ["a", "b"]}


@pytest.mark.parametrize("name", ["o.csv", "o.tsv.gz", "o.jsonl", "o.json", "o.parquet"])
def test_written_file_round_trips(db, name):
    write_query_to_file(db.engine, "FROM (VALUES (1.5::DOUBLE, 'a'), (2, 'b')) t(x, y)", name)
    assert read_columns(db, name) == EXPECTED_COLUMNS


def test_escaped_formulas_are_read_back_unchanged(db):
    values = ["+ve", "-ve", "=1+1", "'=1+1", "''@x", "'tis", "'-5", "-", "-1.5e-05", "-$3"]
    literals = ", ".join(map(db.engine.dialect.quote_string, values))
    write_query_to_file(db.engine, f'SELECT unnest([{literals}]) AS "=y"', "o.csv")
    assert Path("o.csv").read_text().split() == [
        "'=y", "'+ve", "'-ve", "'=1+1", "''=1+1", "'''@x", "'tis", "'-5", "-", "-1.5e-05", "-$3"
    ]  # fmt: skip
    assert read_columns(db, "o.csv") == {"=y": values}


def test_csv_output_is_identical_on_every_engine(any_engine_db):
    query = (
        f"SELECT 1 AS n, {any_engine_db.engine.dialect.cast('0.1', 'DOUBLE')} AS x, "
        "'=1+1' AS f, '-5' AS s, DATE '2020-04-03' AS d, 1 < 2 AS b"
    )
    write_query_to_file(any_engine_db.engine, query, "o.csv")
    assert Path("o.csv").read_text() == "n,x,f,s,d,b\n1,0.1,'=1+1,-5,2020-04-03,true\n"
