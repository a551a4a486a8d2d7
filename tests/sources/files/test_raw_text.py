"""Passing a text file's cells through scoring and splitting as they were written."""

import json
from datetime import date
from pathlib import Path

import openpyxl
import pytest

import sqltree
from tests.support.files import write_text_file

pytestmark = pytest.mark.usefixtures("workdir")
LINES = [
    "x,code,lot,amount,born,phone,fare,note,day",
    "1.50,250.10,12E3,12345678901234567.01,13/04/65,+4412,7.25, a ,2020-04-03",
    "9,250.1,-1e-05,-2.50,14/04/65,5,13,NA,NA",
]


@pytest.fixture(scope="module")
def model():
    with sqltree.connect() as db:
        return db.train("SELECT range AS x, x > 5 AS y FROM range(12)", "y", algorithm="id3")


def test_csv_output_repeats_every_input_cell(db, model):
    path = write_text_file("\n".join(LINES))
    db.predict(model, path).to_file("predicted.csv")
    db.explain(model, db.predict(model, path)).to_file("explained.csv")
    for output_path in ("predicted.csv", "explained.csv"):
        output_rows = [line.split(",") for line in Path(output_path).read_text().splitlines()]
        assert [",".join(row[:9]) for row in output_rows] == LINES
        assert [row[9] for row in output_rows] == ["prediction", "false", "true"]


def test_unread_column_keeps_its_type_only_if_no_text_is_lost(db, model):
    result = db.predict(model, write_text_file("\n".join(LINES)))
    assert db.engine.fetch_all(result.sql)[0][:10] == (
        1.5, "250.10", "12E3", "12345678901234567.01", "13/04/65", "+4412", 7.25, " a ", date(2020, 4, 3), False
    )  # fmt: skip
    assert list(result.df()) == [*LINES[0].split(","), "prediction", "leaf", "probability"]


def test_model_input_in_local_format_is_written_in_standard_format(db, model):
    file = sqltree.File(write_text_file("x;z\n1.250;-\n"), decimal=",", na="-")
    db.predict(model, file).to_file("o.csv")
    assert Path("o.csv").read_text().splitlines()[1].startswith("1250,-,true")


def test_json_strings_and_workbook_numbers_keep_their_types(db, model):
    db.predict(model, write_text_file('{"x": 1, "id": "12", "n": 12}\n', "t.jsonl")).to_file("o.jsonl")
    assert json.loads(Path("o.jsonl").read_text()).items() >= {"id": "12", "n": 12}.items()
    book = openpyxl.Workbook()
    book.active.append(["x", "z"])
    book.active.append([1, 1.137])
    book.save("t.xlsx")
    assert db.predict(model, "t.xlsx").df().z.tolist() == [1.137]


def test_categorical_keeps_spellings_apart_also_after_split(db):
    lines = [f"{index},{('250.1,a', '250.10,b')[index % 2]}" for index in range(40)]
    path = write_text_file("\n".join(["id,code,y", *lines]))
    training_rows, test_rows = db.split(path)
    for source in (path, training_rows):
        model = db.train(source, "y", features=["code"], categorical=["code"], algorithm="id3")
        assert db.evaluate(model, test_rows).accuracy == 1
    test_rows.to_file("test.csv")
    assert set(Path("test.csv").read_text().splitlines()[1:]) < set(lines)
    assert test_rows.df().code.tolist() == [250.1] * 10


def test_missing_column_error_lists_only_columns_of_file(db, model):
    with pytest.raises(sqltree.SqltreeError, match=r"no column 'x'.*Choose from 'left', 'right'\.$"):
        db.predict(model, write_text_file("left,right\n1,2\n"))
