"""Comparisons with the output of J48, Id3, rpart and the CHAID package, recorded in ../shared/reference."""

import json
import re
from functools import cache

import pytest

import sqltree
from sqltree.model.split import Interval
from tests.support.paths import ROOT

REFERENCE_DIRECTORY = ROOT.parent / "shared" / "reference"
HAS_REFERENCE = REFERENCE_DIRECTORY.is_dir()
INDEX = json.loads((REFERENCE_DIRECTORY / "index.json").read_text(encoding="utf-8")) if HAS_REFERENCE else {}

# Each test is skipped separately: a module-level skip has no marker, so CI could not turn it into a failure.
pytestmark = [
    pytest.mark.reference,
    pytest.mark.skipif(not HAS_REFERENCE, reason="the recorded trees in ../shared/reference are absent"),
]


@cache
def load_recorded_results(name):
    return json.loads((REFERENCE_DIRECTORY / "expected" / f"{name}.json").read_text(encoding="utf-8"))


def list_recorded_cases(*keys):
    """Return each (dataset name, key) pair that has a recorded result. A key names a program and its settings."""
    return [(name, key) for name in INDEX for key in keys if key in load_recorded_results(name)]


def train_and_predict(name, **options):
    path = REFERENCE_DIRECTORY / "data" / f"{name}.parquet"
    with sqltree.connect() as db:
        model = db.train(path, INDEX[name]["target"], task=INDEX[name]["task"], exclude=["fold"], **options)
        return model, db.predict(model, path).df()["prediction"].tolist()


def parse_j48_leaves(tree):
    """Return each non-empty leaf of J48's printed `tree` as (conditions on its path, class, weight)."""
    path, leaves = [], []
    for line in tree.splitlines():
        if match := re.match(r"((?:\|   )*)(\w+) (=|<=|>) (.+?)(?:: (.+) \(([\d.]+)(?:/[\d.]+)?\))?$", line):
            indent, feature, operator, value, label, weight = match.groups()
            path[len(indent) // 4 :] = [
                (feature, operator, value if operator == "=" else round(float(value), 5))
            ]
            if label and float(weight):
                leaves.append((tuple(path), label, float(weight)))
    return sorted(leaves)


def convert_to_j48_condition(condition):
    if not isinstance(condition, Interval):
        return condition.feature.name, "=", condition.values[0]
    bound = condition.high or condition.low
    return condition.feature.name, "<=" if condition.high else ">", round(float(bound.value), 5)


@pytest.mark.parametrize(("name", "key"), list_recorded_cases("j48", "j48_unpruned"))
def test_c45_matches_j48_leaves_and_predictions(name, key):
    model, predictions = train_and_predict(
        name, algorithm="c45", prune="none" if key == "j48_unpruned" else None
    )
    tree = model.tree
    actual = sorted(
        (
            tuple(convert_to_j48_condition(split.branches[branch]) for split, branch in tree.get_path(leaf)),
            model.get_prediction(leaf),
            leaf.row_count,
        )
        for leaf in tree.leaves
        if leaf.row_count >= 0.005
    )
    expected = parse_j48_leaves(load_recorded_results(name)[key]["tree"])
    assert [leaf[:2] for leaf in actual] == [leaf[:2] for leaf in expected]
    assert [leaf[2] for leaf in actual] == pytest.approx([leaf[2] for leaf in expected], abs=0.0051)
    assert predictions == load_recorded_results(name)[key]["predictions"]


@pytest.mark.parametrize(("name", "key"), list_recorded_cases("id3"))
def test_id3_matches_weka_predictions(name, key):
    assert train_and_predict(name, algorithm="id3")[1] == load_recorded_results(name)[key]["predictions"]


def get_rpart_options(record):
    classes = record.get("classes")
    if "prior" in record:
        return {"priors": dict(zip(classes, record["prior"], strict=True))}
    if "loss" in record:
        rows = (dict(zip(classes, row, strict=True)) for row in record["loss"])
        return {"loss": dict(zip(classes, rows, strict=True))}
    return {}


@pytest.mark.parametrize(("name", "key"), list_recorded_cases("rpart", "rpart_prior", "rpart_loss"))
def test_cart_matches_rpart_tree_and_predictions(name, key):
    record = load_recorded_results(name)[key]
    model, predictions = train_and_predict(name, algorithm="cart", **get_rpart_options(record))
    assert predictions == (
        pytest.approx(record["predictions"]) if model.target.is_regression else record["predictions"]
    )
    assert model.tree.root.row_count == record["rows_used"]
    assert [row.leaf_count - 1 for row in model.subtrees] == [row["nsplit"] for row in record["cptable"]]
    assert [row.cp for row in model.subtrees] == pytest.approx([row["CP"] for row in record["cptable"]])
    relative_errors = [row.training_error / model.subtrees[0].training_error for row in model.subtrees]
    assert relative_errors == pytest.approx([row["rel_error"] for row in record["cptable"]])

    expected = {node["id"]: node for node in record["nodes"]}
    stack, is_identical = [(model.tree.root, 1)], True
    while stack:
        node, rpart_id = stack.pop()
        rpart_node = expected[rpart_id]
        assert node.row_count == rpart_node["n"]
        assert bool(node.split) == ("split" in rpart_node)
        if not node.split:
            continue
        if node.split.feature.name != rpart_node["split"]["feature"]:
            assert node.split.feature.name in rpart_node["tied_with"]
            is_identical = False
            continue
        # rpart discards a categorical surrogate that misroutes fewer than two rows; sqltree keeps it.
        known_weight = sum(child.row_count for child in model.tree.get_children(node))
        shared_surrogates = [
            surrogate
            for surrogate in node.split.surrogates
            if surrogate.branches[0].feature.name
            in {rpart_surrogate["feature"] for rpart_surrogate in rpart_node["surrogates"]}
        ]
        for extra in set(node.split.surrogates) - set(shared_surrogates):
            assert not isinstance(extra.branches[0], Interval), (rpart_id, extra, known_weight)
            is_identical = False
        rpart_surrogates = rpart_node["surrogates"][: len(shared_surrogates)]
        assert [surrogate.branches[0].feature.name for surrogate in shared_surrogates] == [
            surrogate["feature"] for surrogate in rpart_surrogates
        ]
        assert [surrogate.adjusted_agreement for surrogate in shared_surrogates] == pytest.approx(
            [surrogate["adj"] for surrogate in rpart_surrogates]
        )
        assert len(node.split.surrogates) >= len(rpart_node["surrogates"])
        for actual, rpart_split in zip(
            (node.split, *shared_surrogates), (rpart_node["split"], *rpart_surrogates), strict=True
        ):
            left = actual.branches[0]
            if isinstance(left, Interval):
                assert (left.high or left.low).value == pytest.approx(rpart_split["threshold"])
                assert ("<" if left.high else ">=") == rpart_split["left"]
            else:
                assert sorted(left.values) == sorted(rpart_split["left"])
        stack += zip(model.tree.get_children(node), (2 * rpart_id, 2 * rpart_id + 1), strict=True)
    if is_identical:
        importance = model.importance().query("importance > 0").set_index("feature")["importance"].to_dict()
        assert importance == pytest.approx(record["variable_importance"])


@pytest.mark.parametrize(("name", "key"), list_recorded_cases("chaid"))
def test_chaid_root_split_matches_chaid_package(name, key):
    model, _ = train_and_predict(
        name, algorithm="chaid", bonferroni=False, min_split=31, min_leaf=10, max_depth=1
    )
    expected = load_recorded_results(name)[key]["nodes"][0]["split"]
    actual = model.tree.root.candidates[0]
    groups = [
        sorted([*branch.values, "<missing>"] if branch.includes_missing else branch.values)
        for branch in model.tree.root.split.branches
    ]
    assert (actual.feature.name, sorted(groups)) == (
        expected["feature"],
        sorted(map(sorted, expected["groups"])),
    )
    assert actual.scores["chi_square"] == pytest.approx(expected["chi2"])
    assert actual.scores["degrees_of_freedom"] == expected["dof"]
