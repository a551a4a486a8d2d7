"""The HTML report, as far as it can be checked without a browser."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from sqltree import SqltreeError
from sqltree.evaluation.training_rows import evaluate_training_counts
from tests.support.cli import invoke_cli
from tests.support.report_pages import extract_page_data
from tests.support.sample_models import train_sample_model

PENGUINS = "examples/penguins.csv"
SMALL_CART = {"algorithm": "cart", "prune": "none", "max_depth": 3}


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("sex", SMALL_CART | {"weight": "year", "priors": "balanced", "loss": {"male": {"female": 3}}}),
        ("body_mass_g", {"max_depth": 2, "task": "regression"}),
        ("species", {"algorithm": "c45", "rules": True, "max_depth": 3}),
    ],
)
def test_metrics_from_leaf_counts_match_evaluation_of_training_rows(db, workdir, target, options):
    model = db.train(PENGUINS, target, **options)
    from_counts, from_rows = (
        evaluate_training_counts(model, None).get_metrics(),
        db.evaluate(model, PENGUINS).get_metrics(),
    )
    defined = {name: value for name, value in from_counts.items() if not math.isnan(value)}
    assert set(from_counts) - set(defined) <= {"mae", "max_error"}
    assert defined == pytest.approx({name: from_rows[name] for name in defined}, abs=1e-6)


def test_fractional_training_counts_give_no_accuracy_tab(db, workdir):
    html = db.train(PENGUINS, "species", algorithm="c45", max_depth=1).report().html
    assert "tab-accuracy" not in html and "make the report with test rows" in html


def test_page_contains_no_rows_or_source_text(db):
    rows = "SELECT i AS x, 'secret' || i AS name, i > 9 AS y FROM range(20) t(i)"
    model = db.train(rows, "y", exclude=["name"], prune="validation", validation=rows)
    assert "secret" not in db.report(model, rows).html


def test_page_size_is_bounded_for_500_trees(db, workdir):
    forest = db.train(PENGUINS, "body_mass_g", task="regression", algorithm="forest", n_trees=1, min_leaf=1)
    [tree] = forest.trees
    large_forest = replace(forest, body=replace(forest.body, trees=(tree,) * 500))
    html = large_forest.report().html
    tree_data = extract_page_data(html)["trees"]
    assert len(html) < 3e6 and "50 of 500 trees" in html
    assert len(tree_data) == 50 and len(tree_data[0]["nodes"]) <= 100 < len(tree.nodes)
    assert sum(node["leafCount"] for node in tree_data[0]["nodes"] if not node["children"]) == len(
        tree.leaves
    )
    [single_tree] = extract_page_data(large_forest.report(trees=[499]).html)["trees"]
    assert single_tree["title"].startswith("Tree 499") and len(single_tree["nodes"]) == len(tree.nodes)


@pytest.mark.parametrize("value", ["'only'", "0.0", "-1e30"])
def test_root_only_tree_renders_as_html_svg_and_dot(db, value):
    model = db.train(f"SELECT i AS x, {value} AS y FROM range(4) t(i)", "y")
    assert len(extract_page_data(model.report().html)["trees"][0]["nodes"]) == 1
    assert "4 rows" in model.to_svg() and "->" not in model.to_dot()


def test_report_command_picks_format_by_extension_and_rejects_invalid_options(workdir):
    model = train_sample_model("tree")
    Path("m.json").write_text(model.to_json())
    assert (
        invoke_cli(
            "report", "m.json", "--out", "r.html", "--table", "zoo.my birds", "--dialect", "spark"
        ).exit_code
        == 0
    )
    assert extract_page_data(Path("r.html").read_text("utf-8"))["query"]["table"] == "`zoo`.`my birds`"
    for name, expected in (("t.svg", model.to_svg(1)), ("t.dot", model.to_dot(1))):
        assert invoke_cli("report", "m.json", "--out", name, "--max-depth", "1").exit_code == 0
        assert Path(name).read_text("utf-8") == expected
    expected_errors = {
        "--out m.json": "End its name in .html, .svg or .dot",
        "m.json --out x.html": "Give --test",
        "--out x.svg --label Adelie": "--label has a meaning only for a page",
        "--out x.html --label Adele": "Did you mean 'Adelie'",
        "--out x.html --tree 1": "There is no tree 1",
        "--out x.html --dialect excel": "There is no dialect 'excel'",
        "--out nowhere/x.html": "does not exist",
    }
    for arguments, message in expected_errors.items():
        result = invoke_cli("report", "m.json", *arguments.split())
        assert result.exit_code == 1 and message in result.stderr
    assert not list(workdir.glob("x.*"))


def test_save_rejects_non_html_extension_and_unwritable_path(workdir):
    report = train_sample_model("tree").report()
    with pytest.raises(SqltreeError, match=r"must end in \.html, unlike 'penguins\.csv'"):
        report.save(PENGUINS)
    with pytest.raises(SqltreeError, match="Cannot write 'nowhere"):
        report.save("nowhere/r.html")
