"""Default results that depend on the split search: noise columns, ties, close values, XOR and stop reasons."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from sqltree.training.queries.bootstrap import SqlBootstrapDataset
from tests.support.interfaces import compute_log_loss, make_base_table


def add_noise_column(frame, seed, value_count=1000):
    codes = np.random.default_rng(seed).integers(value_count, size=len(frame))
    return frame.assign(noise=[f"v{code}" for code in codes])


def make_factorial_frame(columns, repeat_count=1):
    """Return every combination of 0 and 1 in `columns`, `repeat_count` times."""
    return pd.DataFrame(list(product([0, 1], repeat=len(columns))) * repeat_count, columns=list(columns))


def get_importance_fractions(model):
    table = model.importance()
    return dict(zip(table.iloc[:, 0], table.iloc[:, -1], strict=True))


@pytest.mark.parametrize("algorithm", ["forest", "boosting"])
def test_ensemble_ignores_high_cardinality_noise(db, algorithm):
    model = db.train(
        add_noise_column(make_base_table(71), 72), "y", algorithm=algorithm, n_trees=6, max_depth=3
    )
    importance = get_importance_fractions(model)
    assert max(importance, key=importance.get) == "a"
    assert importance.get("noise", 0) < 0.02
    assert compute_log_loss(model, add_noise_column(make_base_table(73), 74)) < 0.61


@pytest.mark.parametrize("options", [{}, {"priors": "balanced"}, {"criterion": "entropy"}])
def test_forest_samples_again_after_rejecting_noise(db, options):
    frame = add_noise_column(make_base_table(75)[["a", "y"]], 76, 300)
    model = db.train(frame, "y", algorithm="forest", n_trees=8, max_depth=1, **options)
    assert {tree.root.split.feature.name for tree in model.trees} == {"a"}


def test_forest_keeps_high_cardinality_effect_in_small_nodes(db):
    rng = np.random.default_rng(77)
    stores = rng.integers(100, size=3000)
    frame = pd.DataFrame(
        {"store": stores.astype(str), "y": rng.normal(size=100)[stores] + rng.normal(size=3000)}
    )
    model = db.train(frame, "y", algorithm="forest", n_trees=2, max_depth=3)
    assert [len(tree.leaves) for tree in model.trees] == [8, 8]


def test_forest_releases_parent_rows_before_building_histograms(db, monkeypatch):
    events = []

    def record_calls(name):
        method = getattr(SqlBootstrapDataset, name)
        monkeypatch.setattr(SqlBootstrapDataset, name, lambda *args: events.append(name) or method(*args))

    for name in ("partition_rows", "release_rows", "build_feature_histograms"):
        record_calls(name)
    db.train(make_base_table(78, 100), "y", algorithm="forest", n_trees=2, max_depth=2)
    assert events[1:4] == ["partition_rows", "release_rows", "build_feature_histograms"]


def test_tied_thresholds_give_one_leaf_per_class(db):
    frame = pd.DataFrame({"x": np.arange(5000), "y": np.arange(5000) // 50})
    # Without pruning there is no holdout, so that the ties under Gini impurity are exact.
    model = db.train(frame, "y", task="classification", criterion="gini", prune="none")
    assert [leaf.stop_reason for leaf in model.tree.leaves] == ["pure"] * 100


def test_default_tree_has_one_leaf_per_class(db):
    frame = pd.DataFrame({"x": np.arange(5000), "y": np.arange(5000) // 50})
    assert db.train(frame, "y", task="classification").n_leaves == 100


@pytest.mark.parametrize("algorithm", ["c45", "c50"])
def test_c45_separates_close_latitudes(db, algorithm):
    frame = pd.DataFrame({"latitude": 40.7 + 5e-6 * np.arange(200), "y": np.arange(200) >= 77})
    model = db.train(frame, "y", algorithm=algorithm)
    assert [leaf.class_counts for leaf in model.tree.leaves] == [(77, 0), (0, 123)]


def test_c45_separates_two_close_values_among_distant_ones(db):
    latitudes = np.array([*range(10, 70, 2), *[41.0, 41.000005] * 100])
    model = db.train(pd.DataFrame({"latitude": latitudes, "y": latitudes > 41}), "y", algorithm="c45")
    assert [leaf.stop_reason for leaf in model.tree.leaves] == ["pure", "pure"]


@pytest.mark.parametrize("options", [{"algorithm": "id3"}, {"prune": "none"}])
def test_balanced_xor_is_fitted_without_irrelevant_splits(db, options):
    frame = make_factorial_frame("mnab", 3).eval("y = a != b")
    model = db.train(frame, "y", **options)
    assert [(leaf.row_count, leaf.stop_reason) for leaf in model.tree.leaves] == [(12, "pure")] * 4


@pytest.mark.parametrize("algorithm", ["cart", "c45"])
def test_checkerboard_is_fitted_without_pruning(db, algorithm):
    frame = pd.DataFrame(product(range(10), repeat=2), columns=["a", "b"]).eval("y = (a < 5) != (b < 5)")
    model = db.train(frame, "y", algorithm=algorithm, prune="none")
    assert [leaf.stop_reason for leaf in model.tree.leaves] == ["pure"] * 4


def test_parity_of_four_columns_is_fitted(db):
    frame = make_factorial_frame("abcd").eval("y = (a + b + c + d) % 2")
    assert db.evaluate(db.train(frame, "y", algorithm="id3"), frame).accuracy == 1


def test_lookahead_is_bounded_and_leaves_no_useless_split(db, monkeypatch):
    monkeypatch.setattr("sqltree.learn.splitting.lookahead._MAX_LOOKAHEAD_LEAF_COUNT", 4)
    for frame in (make_factorial_frame("abcy"), make_factorial_frame("abcd").eval("y = (a + b + c + d) % 2")):
        [root] = db.train(frame, "y", algorithm="id3").tree.nodes
        assert root.stop_reason == "no_gain"


@pytest.mark.parametrize(("label", "direction"), [("bad", 1), ("good", -1)])
def test_monotone_constrains_label(db, label, direction):
    frame = pd.DataFrame({"rate": [1.5, 2.5] * 20, "y": ["good", "bad"] * 20})
    options = {"label": label, "prune": "none"}
    assert db.train(frame, "y", monotone={"rate": direction}, **options).n_leaves == 2
    blocked = db.train(frame, "y", monotone={"rate": -direction}, **options)
    assert blocked.tree.root.stop_reason == "monotone"


@pytest.mark.parametrize(
    ("x", "y", "algorithm", "expected_reason"),
    [
        ([0] * 197 + [1] * 3, "a" * 197 + "b" * 3, "c45", "small_branch"),
        ([0] * 199 + [1], "a" * 199 + "b", "c45", "min_leaf"),
        ([1.0, None] * 20, "ab" * 20, "c45", "identical"),
        (list("pqrst") * 8, "ab" * 20, "c50", "no_gain"),
    ],
    ids=["small_branch", "min_leaf", "identical", "no_gain"],
)
def test_stop_reason_is_the_cause(db, x, y, algorithm, expected_reason):
    model = db.train(pd.DataFrame({"x": x, "y": list(y)}), "y", algorithm=algorithm)
    assert model.tree.root.stop_reason == expected_reason


def test_copies_do_not_outweigh_selection_bias(db):
    frame = add_noise_column(make_base_table(79, 400), 80, 100)
    model = db.train(pd.concat([frame] * 4), "y", prune="none", max_depth=1)
    assert model.tree.root.split.feature.name == "a"


def test_tied_features_are_decided_by_margin(db):
    positions = np.arange(60.0)
    frame = pd.DataFrame(
        {"narrow": positions / 2, "wide": positions / 2 + 40 * (positions >= 30), "y": positions >= 30}
    )
    assert db.train(frame, "y").tree.root.split.feature.name == "wide"


@pytest.mark.parametrize("is_regression", [False, True])
def test_sharp_step_in_tail_of_feature_with_outlier_keeps_its_threshold(db, is_regression):
    rng = np.random.default_rng(2103)
    frame = pd.DataFrame({"amount": rng.permutation(600) + 0.5, "noise": rng.choice(list("abc"), 600)})
    frame.loc[frame.amount.idxmin(), "amount"] = -1e12
    y = frame.amount > 570
    model = db.train(frame.assign(y=10.0 * y if is_regression else y), "y")
    assert sorted(leaf.row_count for leaf in model.tree.leaves) == [30, 570]


def test_threshold_on_smooth_effect_varies_less_than_greedy_one(db):
    left_counts = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = rng.random(150)
        frame = pd.DataFrame({"x": x, "y": 3 * x + rng.normal(size=150)})
        trees = (
            db.train(frame, "y", max_depth=1, **options).tree
            for options in ({"folds": 2, "complexity_penalty": 0}, {"prune": "none"})
        )
        left_counts.append([tree.leaves[0].row_count for tree in trees])
    averaged_spread, greedy_spread = np.std(left_counts, axis=0)
    assert averaged_spread < 0.8 * greedy_spread
