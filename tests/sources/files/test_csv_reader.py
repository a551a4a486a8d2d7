"""Detecting a CSV file's layout, and reporting malformed lines with the option that handles them."""

from datetime import date

import pytest

from sqltree import SqltreeError
from sqltree.sources.files.options import File
from tests.support.files import read_checked_columns, read_columns, write_text_file

pytestmark = pytest.mark.usefixtures("workdir")
EXPECTED_COLUMNS = {"x": [1.5, 2.0], "y": ["a", "b"]}
APRIL_3, APRIL_14 = date(2020, 4, 3), date(2020, 4, 14)
# More rows than the sample for type inference.
NUMERIC_LINES = "".join(f"{number},a\n" for number in range(1500))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffx;y\r\n1,5;a\r\n2;b\r\n",
        "x\ty\r1.5\ta\r2\tb",
        "\nx,y\n1.5,a\n\n  \n,\n2,b\n\n",
        "My report\nx,y\n1.5,a\n2,b\n",
        "My report,\n,\nx,y\n1.5,a\n2,b\n",
        '"Sales,\nby shop";\nsep=;\n\nx;y\n1,5;a\n2;b\n',
        "x,y\r\n1.5,a\n2,b\r",
        '\ufeff"x";y\n1,5;a\n  \n2;b\n',
        ' x , y ,\n 1.5 , a ,\n2, "b",\n',
    ],
)
def test_csv_layout_variants_give_same_columns(db, text):
    assert read_columns(db, write_text_file(text)) == EXPECTED_COLUMNS


def test_unquoted_na_is_missing_only_where_text_is_quoted(db):
    r_text = '"x","y"\n1,"yes"\nNA,NA\n3,"NA"\n4,""\n'
    assert read_columns(db, write_text_file(r_text)) == {"x": [1, None, 3, 4], "y": ["yes", None, "NA", None]}
    assert read_columns(db, write_text_file("x,y\n1,DE\n2,NA\n"))["y"] == ["DE", "NA"]


def test_mixed_line_endings_do_not_hide_surplus_field(db):
    with pytest.raises(SqltreeError, match=r"Line 3.*more fields"):
        read_columns(db, write_text_file("x,y\r\n1,a\n2,b,c\r\n"))


def test_comma_in_title_does_not_hide_semicolon_delimiter(db):
    assert read_columns(db, write_text_file("Sales, 2020\nx;z\n1,5;2,5\n2,5;3,5\n")) == {
        "x": [1.5, 2.5],
        "z": [2.5, 3.5],
    }


@pytest.mark.parametrize(
    ("text", "message", "options", "last_value"),
    [
        ("x,y\n03/04/2020,a\n", "'03/04/2020'.*order of day", {"date_format": "%d/%m/%Y"}, APRIL_3),
        ("x,y\n20-04-03,a\n", "'20-04-03'.*order of day", {"date_format": "%y-%m-%d"}, APRIL_3),
        ("x;y\n1.137;a\n", "'1.137'.*decimals or thousands", {"decimal": ","}, 1137),
        ('x,y\n"1,137",a\n', "'1,137'.*decimals or thousands", {"decimal": ","}, 1.137),
        (f"x,y\n{NUMERIC_LINES}unknown,a\n", "'x' holds 'unknown'", {"na": "unknown"}, None),
        ("x,y\n" + "-,a\n" * 1000 + NUMERIC_LINES, "'x' holds '-'", {"na": "-"}, 1499),
        (f"x,y\n{NUMERIC_LINES}A7,a\n", "'x' holds 'A7'", {"text": ["X"]}, "A7"),
        (f"x,y\n{NUMERIC_LINES}2,y,z\n", "Line 1502, '2,y,z', has more", {"ragged": "skip"}, 1499),
        ("x,y\n1,a\n2,b,c\n", "Line 3, '2,b,c', has more", {"ragged": "skip"}, 1),
        ("x,y\n1,a\n2\n", "Line 3, '2', has fewer", {"ragged": "skip"}, 1),
        ("x,y\n1,a\n2,b\nTotal,\n", "starts with 'Total'", {"totals": "skip"}, 2),
        ("made,today\nx,y,z\n1,a,\n2,b,\n", "Line 2", {"skip": 1}, 2),
        ("1.5,a\n2.5,b\n", "Line 1, '1.5,a', .*no header", {"names": ["x", "y"]}, 2.5),
        ("p,e\nq,f\np,e\n", "no header", {"names": ["y", "x"]}, "e"),
        ("x,2020\na,5\n", "no header", {"skip": 0}, "a"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_error_names_cause_and_resolving_option(db, text, message, options, last_value):
    [option] = options
    with pytest.raises(SqltreeError, match=rf"'t\.csv'.*{message}.*{option}=.*--{option.replace('_', '-')}"):
        read_checked_columns(db, write_text_file(text))
    assert read_checked_columns(db, File("t.csv", **options))["x"][-1] == last_value


def test_ragged_pad_accepts_only_short_lines(db):
    assert read_columns(db, File(write_text_file("x,y\n1,a\n2\n"), ragged="pad")) == {
        "x": [1, 2],
        "y": ["a", None],
    }
    with pytest.raises(SqltreeError, match=r"Line 3.*more fields"):
        read_columns(db, File(write_text_file("x,y\n1\n2,b,c\n"), ragged="pad"))


def test_stray_quote_is_reported_even_with_ragged_skip(db):
    with pytest.raises(SqltreeError, match=r"Line 2.*stray quote"):
        read_columns(db, File(write_text_file('a,b\n1,"x\n2,y\n3,z\n'), ragged="skip"))
