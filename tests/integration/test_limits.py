"""Input beyond a limit in docs/limits.md is rejected before a tree is grown, with a message that gives the limit."""

import re
from pathlib import Path

import pytest

from sqltree import SqltreeError
from tests.support.cli import run_command_line
from tests.support.paths import ROOT

LIMITS_PAGE = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
WIDE_QUERY = "SELECT 1 AS y, " + ", ".join(f"1 AS c{index}" for index in range(2001))


def build_query(row_count, x="i % 7", y="i % 2"):
    return f"SELECT {x} AS x, i % 5 AS z, {y} AS y FROM range({row_count}) AS numbers(i)"


def get_documented_limit(row_label):
    """Return the second cell of the one table row in docs/limits.md whose first cell is `row_label`."""
    [cell] = re.findall(rf"^\| {re.escape(row_label)} \| ([^|]+) \|$", LIMITS_PAGE, re.MULTILINE)
    return cell


def contains_token(text, token):
    """Return whether `token` is a whole word or number in `text`, ignoring thousands separators."""
    return token.replace(",", "") in re.findall(r"\w+", re.sub(r"(?<=\d),(?=\d)", "", text))


@pytest.mark.parametrize(
    ("row_label", "source", "options", "limit", "remedy"),
    [
        ("Features in a fit", WIDE_QUERY, {}, "2,000", "features="),
        ("Classes", build_query(5000, y="'c' || i % 1001"), {}, "1,000", "Group its values"),
        ("Classes", build_query(5000, y="sin(i)"), {"task": "classification"}, "1,000", "task='regression'"),
        (
            "Classes",
            build_query(500, y="sin(i)"),
            {"task": "classification"},
            "continuous",
            "task='regression'",
        ),
        (
            "Categories in a column",
            build_query(1_000_001, x="i"),
            {"categorical": ["x"]},
            "1,000,000",
            "Exclude it",
        ),
        ("Groups of `by`", build_query(5000, x="i % 1001"), {"by": "x"}, "1,000", "'x'"),
        ("`max_depth`", build_query(9), {"max_depth": 61}, "60", "max_depth"),
        ("`bins`", build_query(9), {"bins": 4097}, "4,096", "bins"),
        ("`n_trees`", build_query(9), {"algorithm": "forest", "n_trees": 5001}, "5,000", "n_trees"),
        ("Folds", build_query(9), {"folds": 101}, "100", "folds"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_fit_beyond_documented_limit_is_rejected(db, row_label, source, options, limit, remedy):
    stages = []
    with pytest.raises(SqltreeError) as error:
        db.train(source, "y", progress=lambda stage, fraction: stages.append(stage), **options)
    assert contains_token(str(error.value), limit)
    assert remedy in str(error.value)
    assert contains_token(get_documented_limit(row_label), limit)
    assert not [stage for stage in stages if "growing" in stage]


def test_oversized_or_deeply_nested_model_file_is_rejected(workdir):
    with open("large.json", "wb") as file:
        file.truncate(10**10)  # a sparse file, too large to read into memory
    assert "100,000,000" in run_command_line("show large.json", 1).stderr
    Path("deep.json").write_text("[" * 100_000 + "]" * 100_000)
    assert contains_token(run_command_line("show deep.json", 1).stderr, "200")


def test_overlong_csv_line_is_reported(db, workdir):
    Path("t.csv").write_text("x,y\n" + "1,a\n" * 200 + f"2,{'b' * 3_000_000}\n")
    with pytest.raises(SqltreeError, match="longer than 2 MB"):
        db.train("t.csv", "y")
