"""The behaviour of `evaluate` and `compare` that does not depend on the task, and the `evaluate` command."""

import json

import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.cli import invoke_cli
from tests.support.evaluation_data import generate_rows, train_tree


@pytest.fixture(scope="module")
def model():
    with sqltree.connect() as db:
        return train_tree(db, generate_rows(0))


@pytest.mark.parametrize(
    ("class_edges", "columns"), [((0.5,), ["rows", "rate", "accuracy"]), (None, ["share", "mean", "rmse"])]
)
def test_leaf_statistics_on_training_rows_equal_training_statistics(db, class_edges, columns):
    frame = generate_rows(0, class_edges)
    leaves = db.evaluate(train_tree(db, frame, missing="learned"), frame).leaves
    for name in columns:
        assert list(leaves[name]) == pytest.approx(list(leaves[f"training_{name}"]))


def test_evaluation_scans_source_once_and_fetches_only_groups(db, model):
    db.engine.fetch_all("CREATE TABLE large AS SELECT sin(i) x, cos(i) leaf, 'a' y FROM range(50000) t(i)")
    with db.trace() as statements:
        assert db.evaluate(model, "large").rows == 50000
    [scan] = [statement for statement in statements if '"large"' in statement]
    assert len(db.engine.fetch_all(scan)) <= model.n_leaves


def test_compare_uses_same_rows_and_priors_for_every_model(db, model):
    frame = generate_rows(0)
    models = {"plain": model, "balanced": train_tree(db, frame, priors="balanced")}
    comparison = db.compare(models, frame).set_index("model")
    for name, compared_model in models.items():
        assert comparison.accuracy[name] == db.evaluate(compared_model, frame, priors="observed").accuracy
    volatile_query = "SELECT random() AS x, 0.0 AS leaf, if(random() < 0.5, 'a', 'b') AS y FROM range(5000)"
    comparison = db.compare({"first": models["plain"], "second": models["plain"]}, volatile_query)
    assert comparison.log_loss.nunique() == 1


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda frame: frame.drop(columns="y"), {}, "no column 'y'.*use predict"),
        (lambda frame: frame.assign(y=1), {}, "'y'.*BIGINT.*Cast it"),
        (lambda frame: frame.assign(y=None), {}, "no rows with a target"),
        (
            lambda frame: frame.assign(y=frame.index.astype(str)),
            {},
            "more than 100 values that were not seen",
        ),
        (lambda frame: frame.assign(w=frame.w - 1), {"weight": "w"}, "'w'.*-0.5"),
        (lambda frame: frame, {"weight": "y"}, "Weights must be numbers"),
        (lambda frame: frame, {"label": "z"}, "no class 'z'"),
        (lambda frame: frame, {"lable": "a"}, "Did you mean 'label'"),
    ],
)
def test_invalid_source_or_option_is_named_in_error(db, model, transform, options, message):
    frame = generate_rows(0)
    with pytest.raises(SqltreeError, match=message):
        db.evaluate(model, transform(frame), **options)


def test_evaluate_command_matches_python_api(db, workdir):
    penguins = "examples/penguins.csv"
    models = {
        f"{depth}.json": db.train(penguins, "species", algorithm="cart", max_depth=depth) for depth in (1, 2)
    }
    for name, model in models.items():
        (workdir / name).write_text(model.to_json())
    reports = [db.evaluate(model, penguins) for model in models.values()]

    def run_evaluate(*arguments, exit_code=0):
        result = invoke_cli("evaluate", *arguments)
        assert result.exit_code == exit_code, result.output
        return result.output

    assert run_evaluate("1.json", penguins) == f"{reports[0]}\n"
    json_rows = json.loads(run_evaluate(*models, penguins, "--json"))
    assert [row["auc"] for row in json_rows] == [report.auc for report in reports]
    leaf_counts = [str(model.n_leaves) for model in models.values()]
    assert run_evaluate(*models, penguins).split()[:5] == [*models, "leaves", *leaf_counts]
    assert json.loads(run_evaluate("2.json", penguins, "--table", "roc", "--json"))[0]["threshold"] is None
    assert run_evaluate("2.json", penguins, "--table", "confusion").split()[:2] == ["actual", "Adelie"]
    folds = db.cross_validate(penguins, "species", 2, algorithm="cart", max_depth=1)
    assert (
        run_evaluate(penguins, "--target", "species", "-k", "2", "--algorithm", "cart", "--max-depth", "1")
        == f"{folds}\n"
    )
    assert "--max-depth has a meaning only" in run_evaluate(
        "1.json", penguins, "--max-depth", "2", exit_code=1
    )
    assert "--key has a meaning only" in run_evaluate("1.json", penguins, "--key", "island", exit_code=1)
    assert "--unweighted has a meaning only" in run_evaluate(
        penguins, "--target", "sex", "--unweighted", exit_code=1
    )
    assert "about the class Gentoo" in run_evaluate("1.json", penguins, "--label", "Gentoo")
    assert "Give a MODEL" in run_evaluate(penguins, exit_code=1)
