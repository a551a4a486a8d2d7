"""The documentation's code runs, its generated parts are current, and its links resolve."""

import re
import runpy
import shlex

import duckdb
import pytest
from click.testing import CliRunner

from sqltree.cli import main
from tests.support.markdown import extract_code_blocks
from tests.support.paths import ROOT

README, CONTRIBUTING = ROOT / "README.md", ROOT / "CONTRIBUTING.md"
PAGES = [README, CONTRIBUTING, *sorted((ROOT / "docs").glob("*.md"))]


def list_links(page):
    """Return the file and the anchor, which may be empty, of each link within the project."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8"))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page == README else pytest.mark.slow)
        for page in PAGES
        if extract_code_blocks(page, "python")
    ],
)
def test_python_blocks_run(page, workdir):
    namespace = {"__name__": "__main__"}
    for block in extract_code_blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.slow
def test_guide_commands_exit_zero(workdir):
    [block] = extract_code_blocks(ROOT / "docs" / "guide.md", "sh")
    for line in block.strip().splitlines():
        result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output


def test_readme_shows_the_output_of_its_first_command(workdir):
    command = extract_code_blocks(README, "sh")[0].split("bin/sqltree")[1]
    expected = extract_code_blocks(README, "text")[0].lstrip("\n")
    assert CliRunner().invoke(main, shlex.split(command)).stdout == expected


def test_generated_files_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs" / "regenerate.py"))["generate_files"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run python docs/regenerate.py"


def test_tiny_fit_statements_run_and_classify_every_row():
    with duckdb.connect() as connection:
        for statement in connection.extract_statements((ROOT / "sql" / "tiny_fit.sql").read_text("utf-8")):
            rows = connection.execute(statement).fetchall()
    assert [play == prediction for *_, play, prediction in rows] == [True] * 14


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    broken_links = [
        (path, anchor)
        for path, anchor in list_links(page)
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    assert set(PAGES) - {path for path, _ in list_links(README)} == {README}


def test_contributing_page_names_existing_code():
    references = re.findall(
        r"\[`([\w.]+)`\]\((sqltree/[\w/]+\.py)\)", CONTRIBUTING.read_text(encoding="utf-8")
    )
    assert len(references) > 10
    for name, path in references:
        source = (ROOT / path).read_text(encoding="utf-8")
        for part in name.split("."):
            assert re.search(rf"(def|class) {part}\b|^{part}\b", source, re.MULTILINE), (name, path)
