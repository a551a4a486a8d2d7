"""Reading patterns, directories, other encodings, JSON, workbooks and Parquet."""

import json
import tempfile
from datetime import date
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sqltree import SqltreeError
from sqltree.sources.files.options import File
from tests.support.files import read_checked_columns, read_columns, write_text_file

pytestmark = pytest.mark.usefixtures("workdir")
EXPECTED_COLUMNS = {"x": [1.5, 2.0], "y": ["a", "b"]}
APRIL_3, APRIL_14 = date(2020, 4, 3), date(2020, 4, 14)


def write_workbook(name="t.xlsx", **sheets):
    """Write a workbook with a sheet for each keyword, whose value is a list of rows. Return `name`."""
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


@pytest.mark.parametrize("row_count", [1, 30_000])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_option_is_required_and_copy_is_removed(db, workdir, monkeypatch, encoding, row_count):
    monkeypatch.setattr(tempfile, "tempdir", str(workdir))
    Path("t.csv").write_text("x,y\n" + "1,a\n" * row_count + "2,Zürich €\n", encoding=encoding)
    with pytest.raises(SqltreeError, match=f"not UTF-8.*encoding=.*{encoding}"):
        read_columns(db, "t.csv")
    assert read_columns(db, File("t.csv", encoding=encoding))["y"][-1] == "Zürich €"
    assert not list(workdir.glob("sqltree-*"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("t.csv", {"decimal": ";"}, "decimal must be '.' or ','"),
        ("t.csv", {"skip": -1}, "skip must be a whole number"),
        ("t.csv", {"delimiter": "ab"}, "one character"),
        ("t.csv", {"encoding": "ansi-ish"}, "no encoding 'ansi-ish'"),
        ("t.csv", {"text": "yy"}, "Did you mean 'y'"),
        ("t.csv", {"date_format": "dd/mm/yyyy"}, "such as '%d/%m/%Y'"),
        ("t.parquet", {"na": "?"}, "na does not apply"),
    ],
)
def test_invalid_file_option_is_reported(db, name, options, message):
    with pytest.raises(SqltreeError, match=message):
        read_columns(db, File(write_text_file("x,y\n1,a\n", name), **options))


def test_pattern_matches_columns_by_name_and_validates_every_file(db):
    write_text_file("x,y\n1.5,a\n", "part1.csv")
    write_text_file("y,x\nb,2\n", "part2.csv")
    assert read_columns(db, "part*.csv") == EXPECTED_COLUMNS
    write_text_file("x,y\n3,c\n4\n", "part3.csv")
    with pytest.raises(SqltreeError, match=r"Line 3 of .*part3\.csv"):
        read_columns(db, "part*.csv")


def test_directory_of_part_files_is_one_table(db):
    db.engine.fetch_all("COPY (FROM (VALUES (1.5, 'a'), (2, 'b')) t(x, y)) TO 't.parquet' (PARTITION_BY y)")
    assert read_columns(db, "t.parquet") == EXPECTED_COLUMNS


def test_path_is_not_treated_as_pattern_or_partition(db, workdir):
    (workdir / "x=9").mkdir()
    write_text_file("x,y\n1,other\n", "x=9/it's1.csv")
    assert read_columns(db, write_text_file("x,y\n2,named\n", "x=9/it's[1].csv")) == {
        "x": [2],
        "y": ["named"],
    }


def test_json_types_are_inferred_from_all_records(db):
    records = [{"x": 1, "y": "yes", "d": "03/04/2020", "tags": [1]}] * 25_000
    records += [{"y": "NA", "x": "NA", "d": "14/04/2020"}, {"x": 1.7, "late": "007"}]
    columns = read_checked_columns(
        db, write_text_file("".join(f"{json.dumps(record)}\n" for record in records), "t.jsonl")
    )
    assert {name: values[-3:] for name, values in columns.items()} == {
        "x": [1, None, 1.7],
        "y": ["yes", "NA", None],
        "d": [APRIL_3, APRIL_14, None],
        "tags": [[1], None, None],
        "late": [None, None, "007"],
    }
    with pytest.raises(SqltreeError, match=r"'t\.jsonl'.*line"):
        read_columns(db, write_text_file('{"x": 1}\n{"x": \n', "t.jsonl"))


def test_json_keys_differing_in_case_are_rejected(db):
    with pytest.raises(SqltreeError, match="'Age' in more than one letter case"):
        read_columns(db, write_text_file('{"age": 1}\n{"Age": 2}\n', "t.jsonl"))


def test_workbook_is_read_like_csv(db):
    rows = [
        ["Report"],
        [],
        ["x", "n", "zip", "day"],
        [1.137, 1, "007", APRIL_3],
        [],
        ["n/a", 2, 120, APRIL_14],
    ]
    expected = {"x": [1.137, None], "n": [1, 2], "zip": ["007", "120"], "day": [APRIL_3, APRIL_14]}
    assert repr(read_checked_columns(db, write_workbook(data=rows))) == repr(expected)
    with pytest.raises(SqltreeError, match=r"'notes', 'data'.*sheet="):
        read_columns(db, write_workbook(about=[["Read me"]], notes=[["a", "b"]], data=rows))
    assert read_columns(db, File("t.xlsx", sheet="data")) == expected


def test_merged_cells_repeat_their_value_except_in_title(db):
    book = openpyxl.Workbook()
    for row in [["Report"], ["region", "q1", "q2"], ["north", 1, 2], [None, 3], ["south", 4, 5]]:
        book.active.append([None, *row])
    for cell_range in ("B1:D1", "B3:B4", "C4:D4"):
        book.active.merge_cells(cell_range)
    book.save("t.xlsx")
    assert read_columns(db, "t.xlsx") == {
        "region": ["north", "north", "south"],
        "q1": [1, 3, 4],
        "q2": [2, 3, 5],
    }


def test_formula_without_saved_value_is_rejected_only_in_its_sheet(db):
    write_workbook(plain=[["x", "y"], [1, 2]], computed=[["x", "y"], [1, "=A2*2"]])
    assert read_columns(db, File("t.xlsx", sheet="plain")) == {"x": [1], "y": [2]}
    with pytest.raises(SqltreeError, match="formula in cell B2 of the sheet 'computed' has no saved value"):
        read_columns(db, File("t.xlsx", sheet="computed"))


def test_parquet_is_read_in_place_with_nan_as_null(db):
    pq.write_table(pa.table({"x": [1.0, float("nan"), 2.0] * 2, "y": ["a", "b", "a"] * 2}), "t.parquet")
    with db.trace() as statements:
        model = db.train("t.parquet", "y", algorithm="id3")
    assert db.predict(model, "t.parquet").df().prediction.tolist() == ["a", "b", "a"] * 2
    assert not [sql for sql in statements if "_source_" in sql]
