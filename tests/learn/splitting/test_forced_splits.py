"""Forced splits, cut nodes and replay, checked against row counts computed directly from the data."""

import shlex
from datetime import date

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import sqltree
from sqltree import SqltreeError
from sqltree.cli import main
from sqltree.training.preprocessing import bin_encoder
from tests.support.markdown import extract_code_blocks
from tests.support.paths import ROOT

PRESETS = ["auto", "c50", "id3", "chaid", "assistant"]
SMALL_TREE = {"min_leaf": 5, "min_split": 10, "max_depth": 3}


@pytest.fixture(scope="module")
def loans():
    rng, row_count = np.random.default_rng(5), 400
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, row_count),
            "income": rng.normal(50, 15, row_count).round(2),
            "product": rng.choice(["car", "van", "bike", "boat"], row_count),
            "noise": rng.choice(["p", "q"], row_count),
            "opened": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, row_count), "D"),
        }
    )
    risk = 2.5 * (frame.age < 35) + 2 * (frame.income < 45) + (frame["product"] == "bike") - 2.5
    frame["bad"] = (rng.random(row_count) < 1 / (1 + np.exp(-2 * risk))).astype(int)
    frame.loc[::13, "income"] = None
    return frame


@pytest.fixture(scope="module")
def db():
    with sqltree.connect() as session:
        yield session


@pytest.fixture(scope="module")
def stump(db, loans):
    return db.train(loans, "bad", algorithm="cart", max_depth=1)


@pytest.fixture(scope="module")
def cart_model(db, loans):
    return db.train(loans, "bad", algorithm="cart", **SMALL_TREE)


def list_split_features(model):
    return [node.split and node.split.feature.name for node in model.tree.nodes]


def list_child_weights(model, node=0):
    return [child.row_count for child in model.tree.get_children(model.tree.nodes[node])]


def test_forced_split_is_applied_and_replayed(db):
    rows = [("car", 20, 1), ("car", 50, 0), ("van", 22, 1), ("van", 55, 0)]
    original_rows = pd.DataFrame(rows, columns=["product", "age", "y"])
    model = db.train(original_rows, "y", prune="none")
    assert list_split_features(model) == ["age", None, None]
    forced = db.force(model, original_rows, 0, "product")
    assert list_split_features(forced) == ["product", "age", None, None, "age", None, None]
    assert list_split_features(model) == ["age", None, None]

    new_rows = original_rows.assign(age=[60, 70, 61, 75])
    replayed = db.replay(sqltree.Model.from_json(forced.to_json()), new_rows)
    assert list_split_features(replayed) == list_split_features(forced)
    assert db.predict(replayed, new_rows).df().prediction.tolist() == [1, 0, 1, 0]
    assert db.train(new_rows, "y", prune="none", guide=forced.guide).to_sql() == replayed.to_sql()


@pytest.mark.parametrize(
    "options",
    [{"algorithm": name} for name in PRESETS]
    + [{"algorithm": "cart", "prune": prune} for prune in ("cv", "reduced_error")],
    ids=lambda options: "-".join(options.values()),
)
def test_forced_splits_without_gain_override_pruning_and_limits(db, loans, options):
    guide = {"column": "noise", "then": {"column": "age", "at": 70, "then": [{}, {"leaf": True}]}}
    model = db.train(loans, "bad", guide=guide, **SMALL_TREE, **options)
    assert model.tree.root.split.feature.name == "noise"
    for child in model.tree.get_children(model.tree.root):
        _, high_branch = model.tree.get_children(child)
        assert (child.split.branches[0].high.value, high_branch.stop_reason) == (70, "cut")
    shallow = db.train(loans, "bad", guide=guide, **SMALL_TREE | {"max_depth": 0}, **options)
    assert list_split_features(shallow) == ["noise", "age", None, None, "age", None, None]


@pytest.mark.parametrize("algorithm", ["auto", "cart", "c45"])
def test_forced_split_changes_only_its_subtree(db, loans, algorithm):
    model = db.train(loans, "bad", algorithm=algorithm, **SMALL_TREE)
    node = model.tree.root.children[0]
    forced = db.force(model, loans, node, "noise", grow=False)
    assert [list_split_features(forced)[node], *list_split_features(forced)[node + 1 : node + 3]] == [
        "noise",
        None,
        None,
    ]
    assert sum(list_child_weights(forced, node)) == pytest.approx(model.tree.nodes[node].row_count)
    before, after = (db.predict(version, loans.dropna()).df() for version in (model, forced))
    is_other_branch = before.leaf >= model.tree.root.children[1]
    assert 0 < is_other_branch.sum() < len(before)
    assert before.probability[is_other_branch].tolist() == after.probability[is_other_branch].tolist()
    assert sqltree.Model.from_json(forced.to_json()) == forced


def test_best_candidate_is_chosen_split_and_others_can_be_forced(db, loans, cart_model):
    candidates = db.candidates(cart_model, loans)
    assert sorted(candidates.column) == sorted(loans.columns[:-1])
    assert candidates.column[0] == list_split_features(cart_model)[0]
    assert candidates.gain.is_monotonic_decreasing
    forced = db.force(cart_model, loans, 0, candidates.column[2])
    assert forced.tree.root.split.improvement == pytest.approx(candidates.gain[2] * len(loans))
    leaf = max(cart_model.tree.leaves, key=lambda node: node.row_count)
    assert len(db.candidates(cart_model, loans, leaf.id)) > 1


def test_cut_node_stays_leaf_until_grown_explicitly(db, loans, cart_model):
    node = next(node for node in cart_model.tree.nodes[1:] if node.children)
    cut = cart_model.cut(node.id)
    assert cut.n_leaves < cart_model.n_leaves
    assert cut.tree.nodes[node.id].class_counts == node.class_counts
    assert db.grow(cut, loans).to_sql() == db.replay(cut, loans).to_sql() == cut.to_sql()
    assert db.grow(cut, loans, node.id).to_sql() == cart_model.to_sql()


def test_force_then_grow_equals_force_with_growth(db, loans):
    model = db.train(loans, "bad", **SMALL_TREE)
    ungrown = db.force(model, loans, 0, "product", groups=[["car", "van"]], grow=False)
    assert (
        list_child_weights(ungrown)
        == loans["product"].isin(["bike", "boat"]).value_counts().sort_index().tolist()
    )
    assert ungrown.n_leaves == 2
    assert db.grow(ungrown, loans) == db.force(model, loans, 0, "product", groups=[["car", "van"]])


@pytest.mark.parametrize("sql_type", ["FLOAT", "DECIMAL(9, 3)", "INTEGER"])
def test_forced_thresholds_are_exact_on_binned_feature(db, monkeypatch, sql_type):
    monkeypatch.setattr(bin_encoder, "MAX_EXACT_ROWS", 1000)
    query = f"SELECT CAST(i * 1.37 AS {sql_type}) AS x, i % 3 = 0 AS y FROM range(6000) AS t(i)"
    for operator, branches in {
        "<=": [{"<=": 1234.5}, {">": 1234.5, "<=": 1240}, {">": 1240}],
        "<": [{"<": 137}, {">=": 137}],
    }.items():
        model = db.train(query, "y", max_depth=0, prune="none", guide={"column": "x", "branches": branches})
        thresholds = [branch[operator] for branch in branches[:-1]]
        counts = ", ".join(f"count(*) FILTER (x {operator} {threshold})" for threshold in thresholds)
        assert np.cumsum(list_child_weights(model)).tolist() == [
            *db.engine.fetch_all(f"SELECT {counts} FROM ({query})")[0],
            6000,
        ]
        assert [branch.high.value for branch in model.tree.root.split.branches[:-1]] == thresholds
        assert db.predict(model, query).df().leaf.value_counts().sort_index().tolist() == list_child_weights(
            model
        )


def test_dates_ordinals_nulls_and_special_values_can_be_forced(db, loans):
    def force_root_split(column, frame=loans, **split):
        root = db.train(frame, "bad", max_depth=0, prune="none", **split.pop("options", {}))
        return db.force(root, frame, 0, column, **split)

    assert (
        list_child_weights(force_root_split("opened", at=date(2024, 3, 1)))[0]
        == (loans.opened <= "2024-03-01").sum()
    )
    order = {"ordinal": {"product": ["bike", "car", "van", "boat"]}}
    assert (
        list_child_weights(force_root_split("product", at="car", options=order))[0]
        == loans["product"].isin(["bike", "car"]).sum()
    )
    assert list_child_weights(force_root_split("INCOME", groups=[[None]]))[0] == loans.income.isna().sum()
    with_special_values = loans.assign(age=loans.age.where(loans.age < 75, -9))
    special = {"special": {"age": [-9]}}
    assert (
        list_child_weights(force_root_split("age", with_special_values, groups=[[-9]], options=special))[0]
        == (loans.age >= 75).sum()
    )


def test_null_takes_lower_impurity_side_of_forced_threshold(db):
    for label, expected_weights in (("a", [3, 4]), ("b", [2, 5])):
        frame = pd.DataFrame({"x": [1, 2, None, 8, 9, 10, 11], "y": ["a", "a", label, *"bbbb"]})
        assert (
            list_child_weights(db.train(frame, "y", prune="none", guide={"column": "x", "at": 3}))
            == expected_weights
        )


def test_replay_drops_empty_branches_and_adds_note(db, loans):
    guide = {
        "column": "age",
        "at": [30, 60],
        "then": [{"column": "noise"}, {"column": "product"}, {"leaf": True}],
    }
    model = db.train(loans, "bad", guide=guide, **SMALL_TREE)
    replayed = db.replay(model, loans[loans.age > 30].assign(extra=loans.bad))
    assert replayed.guide == {
        "column": "age",
        "branches": [{"<=": 60}, {">": 60}],
        "then": [{"column": "product"}, {"leaf": True}],
    }
    assert replayed.features == model.features
    assert any("'noise'" in note for note in replayed.notes)


def test_excluded_column_can_be_forced(db, loans):
    model = db.train(loans, "bad", exclude=["noise"], **SMALL_TREE | {"max_depth": 2})
    forced = db.force(model, loans, 1, "noise", grow=False)
    assert list_split_features(forced)[1] == "noise"
    assert "noise" in list_split_features(db.train(loans, "bad", **forced.options))


@pytest.mark.parametrize(
    ("node", "column", "split", "message"),
    [
        (99, "age", {}, "no node 99"),
        (0, "agee", {}, "Did you mean 'age'"),
        (0, "bad", {}, "target 'bad'"),
        (0, "age", {"at": 500}, "one side"),
        (0, "age", {"at": [30, 500]}, "threshold 500"),
        (0, "age", {"at": [50, 30]}, "ascending"),
        (0, "age", {"at": "old"}, "'old' is not one"),
        (0, "age", {"at": float("nan")}, "'nan' is not one"),
        (0, "age", {"groups": [[20]]}, "categorical"),
        (0, "age", {"at": 30, "groups": [[20]]}, "Give one"),
        (0, "age", {"at": [30, 50]}, "missing='learned'"),
        (0, "product", {"at": "car"}, "no order"),
        (0, "product", {"groups": [["car", "vann"]]}, "Did you mean 'van'"),
        (0, "product", {"groups": [["car"], ["car"]]}, "another branch"),
        (1, "noise", {"rows": 300}, "replay it"),
    ],
)
def test_invalid_forced_split_raises_specific_error(db, loans, stump, node, column, split, message):
    split = dict(split)
    with pytest.raises(SqltreeError, match=message):
        db.force(stump, loans[: split.pop("rows", None)], node, column, **split)


@pytest.mark.parametrize(
    "guide",
    [
        "{",
        "age",
        {"colum": "age"},
        {"at": 3},
        {"column": "age", "then": [{}, {}]},
        {"column": "age", "at": []},
    ],
)
def test_malformed_guide_raises_error(db, loans, guide):
    with pytest.raises(SqltreeError, match=r"guide|split on 'age'"):
        db.train(loans, "bad", guide=guide)


@pytest.mark.parametrize("options", [{"algorithm": "forest", "n_trees": 2}, {"rules": True}, {"by": "noise"}])
def test_editing_requires_single_tree_but_replay_does_not(db, loans, options):
    model = db.train(loans, "bad", max_depth=1, **options)
    with pytest.raises(SqltreeError, match="single tree"):
        model.cut(0)
    assert db.replay(model, loans).to_sql() == model.to_sql()


def test_edited_tree_has_no_residuals_of_another_tree_and_keeps_its_distributions(db, loans):
    options = {"features": ["age", "income"], "task": "regression", "folds": 2}
    model = db.train(loans, "bad", max_depth=2, **options)
    assert model.calibration
    assert db.force(model, loans, 0, "age", at=35, grow=False).calibration is None

    regrown_model = db.grow(model, loans, 1, max_depth=1)
    assert [feature.name for feature in regrown_model.used_features] == ["age", "income"]
    assert regrown_model.distributions.features.keys() == {"age", "income"}
    assert regrown_model.calibration is None


def test_unseen_category_takes_default_branch(db, loans):
    guide = {"column": "product", "groups": [["car", "van", "bike"]]}
    model = db.train(loans, "bad", max_depth=0, prune="none", guide=guide)
    assert db.predict(model, "SELECT 'tram' AS product").df().leaf.tolist() == [2]


@pytest.mark.slow
def test_documented_commands_and_python_give_same_tree(workdir):
    page = ROOT / "docs" / "interactive.md"
    for line in extract_code_blocks(page, "sh")[0].strip().splitlines():
        result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    namespace = {}
    exec(extract_code_blocks(page, "python")[0], namespace)
    assert sqltree.Model.from_json((workdir / "model.json").read_text()).tree == namespace["model"].tree
