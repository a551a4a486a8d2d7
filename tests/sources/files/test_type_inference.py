"""Inferring the type of each text column in a file."""

from datetime import date, datetime, time

import pandas as pd
import pytest

from sqltree import SqltreeError
from tests.support.files import read_checked_columns, read_columns, write_text_file

pytestmark = pytest.mark.usefixtures("workdir")
APRIL_3, APRIL_14 = date(2020, 4, 3), date(2020, 4, 14)
# More rows than the sample for type inference.
NUMERIC_LINES = "".join(f"{number},a\n" for number in range(1500))


def test_each_value_format_is_parsed(db):
    cases = [
        (["1", "NA", "?"], [1, None, None]),
        (["2.5", "#DIV/0!", "NaN"], [2.5, None, None]),
        (["1e3", ".", "-Infinity"], [1000.0, None, float("-inf")]),
        (["NA", "?", "DE"], ["NA", "?", "DE"]),
        (["yes", "no", ""], ["yes", "no", None]),
        (["T", "F", "F"], ["T", "F", "F"]),
        (["True", " false", "NA"], [True, False, None]),
        (["1", "#2", "'3'"], ["1", "#2", "'3'"]),
        (["007", "120", "5"], ["007", "120", "5"]),
        (["038.9", "250.1", "401"], ["038.9", "250.1", "401"]),
        (["0x20", "1_000", "5"], ["0x20", "1_000", "5"]),
        (["123456789012345678901", "1", "2"], ["123456789012345678901", "1", "2"]),
        (['a,"b"\nc', "Zu\u0308rich", "\u00a0b "], ['a,"b"\nc', "Zürich", "b"]),
        (["3,750", "900", "#DIV/0!"], [3750, 900, None]),  # other columns show that the point marks decimals
        (["$1,200.50", "-$3", "4"], [1200.5, -3.0, 4.0]),
        (["13.5%", "7%", ""], [0.135, 0.07, None]),
        (["$5", "€5", "£5"], ["$5", "€5", "£5"]),
        (["2020-04-03", "2020/4/14", "NA"], [APRIL_3, APRIL_14, None]),
        (["03/04/2020", "14/04/2020", ""], [APRIL_3, APRIL_14, None]),
        (["4/3/2020", "4/14/2020", ""], [APRIL_3, APRIL_14, None]),
        (["03.04.2020", "14.04.2020", ""], [APRIL_3, APRIL_14, None]),
        (["3 Apr 2020", "14 APR 2020", ""], [APRIL_3, APRIL_14, None]),
        (["May 3, 2020", "", ""], [date(2020, 5, 3), None, None]),
        (["4/14/2020 1:30 PM", "4/3/2020", ""], [datetime(2020, 4, 14, 13, 30), datetime(2020, 4, 3), None]),
        (["2020-04-03T10:00", "2020-04-14", ""], [datetime(2020, 4, 3, 10), datetime(2020, 4, 14), None]),
        (["9:30", "10:00:05", ""], [time(9, 30), time(10, 0, 5), None]),
        (["1.2.10", "1.3.11", "2.1.12"], ["1.2.10", "1.3.11", "2.1.12"]),
    ]
    pd.DataFrame({2000 + index: cells for index, (cells, _) in enumerate(cases)}).to_csv("t.csv", index=False)
    assert list(map(repr, read_checked_columns(db, "t.csv").values())) == [
        repr(values) for _, values in cases
    ]


def test_european_number_formats(db):
    text = "a;b;c;d\n1.234,5;3.750;1\u00a0234;2,50 €\n2;900;5;1,125 €\n"
    assert repr(read_checked_columns(db, write_text_file(text))) == repr(
        {"a": [1234.5, 2.0], "b": [3750, 900], "c": [1234, 5], "d": [2.5, 1.125]}
    )


@pytest.mark.parametrize(
    ("last_cell", "value"), [("1.7", 1.7), ("007", "007"), (" 7 ", 7), ("NA", None), ('"1,234.5"', 1234.5)]
)
def test_last_row_affects_inferred_type(db, last_cell, value):
    for first_cell in ("1", "NA"):
        assert (
            read_columns(db, write_text_file(f"x,y\n{first_cell},a\n{NUMERIC_LINES}{last_cell},b\n"))["x"][-1]
            == value
        )


def test_rows_after_sample_resolve_date_order_and_empty_column(db):
    columns = read_checked_columns(db, write_text_file("d,z\n" + "03/04/2020,\n" * 1500 + "14/04/2020,2.5\n"))
    assert (columns["d"][0], columns["z"][-1]) == (APRIL_3, 2.5)


def test_ambiguous_column_fails_only_when_used(db):
    name = write_text_file(
        "x,day,size,y\n"
        + "".join(f"{n},03/04/2020,{n % 3}{'+' if n % 3 == 2 else ''},{n > 5}\n" for n in range(12))
    )
    for operation in (
        lambda: db.train(name, "y"),
        lambda: db.cross_validate(name, "y"),
        lambda: db.split(name),
    ):
        with pytest.raises(SqltreeError, match=r"'day'.*date_format"):
            operation()
    model = db.train(name, "y", exclude=["day"], algorithm="id3")
    assert "'size' was read as text, since '2+'" in model.notes[0]
    assert db.evaluate(model, name).accuracy == 1


def test_note_quotes_no_long_value(db):
    text = "phone,y\n555123,a\n555124,b\nann@example.com,a\n"
    [note] = [note for note in db.train(write_text_file(text), "y").notes if "read as text" in note]
    assert "ann@" not in note


def test_view_matches_replaced_file_by_name_and_rejects_bad_values(db):
    model = db.train("SELECT range AS x, x > 5 AS y FROM range(12)", "y", algorithm="id3")
    db.predict(model, write_text_file("x,z\n1,9\n")).to_view("live")
    write_text_file("z,x\n1,9\n")
    assert db.engine.fetch_all("SELECT prediction FROM live") == [(True,)]
    write_text_file("z,x\n1,nine\n")
    with pytest.raises(SqltreeError, match="nine"):
        db.engine.fetch_all("SELECT prediction FROM live")
