"""Subset, multiway and per-value splits, compared with exhaustive search and closed forms."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import sqltree


def train_stump(frame, **options):
    defaults = {"algorithm": "cart", "prune": "none", "max_depth": 1, "min_leaf": 1}
    return sqltree.connect().train(frame, "y", **(defaults | options))


def compute_gini(class_counts):
    """Return the Gini impurity times the number of rows."""
    return class_counts.sum() - (class_counts**2).sum() / class_counts.sum()


def make_weighted_frame(counts):
    """Return one row for each cell of the (category, class) array `counts`, with the count in column n."""
    rows = [(f"v{x:04}", f"k{y}", n) for (x, y), n in np.ndenumerate(counts)]
    return pd.DataFrame(rows, columns=["x", "y", "n"])


@pytest.mark.parametrize("seed", range(4))
def test_subset_search_is_exact_and_heuristic_is_within_ten_percent(seed):
    counts = np.random.default_rng(seed).integers(1, 40, size=(11, 5))
    sides = (counts[list(side)].sum(axis=0) for size in range(1, 6) for side in combinations(range(11), size))
    total = counts.sum(axis=0)
    best_gain = max(compute_gini(total) - compute_gini(side) - compute_gini(total - side) for side in sides)
    frame = make_weighted_frame(counts)
    exact = train_stump(frame, weight="n").tree.root.split
    heuristic = train_stump(frame, weight="n", exact_subsets=2).tree.root.split
    assert exact.improvement == pytest.approx(best_gain)
    assert 0.9 * best_gain < heuristic.improvement < best_gain + 1e-9


def test_heuristic_recovers_true_subset_of_3000_categories_with_12_classes():
    rng = np.random.default_rng(0)
    in_true_subset = rng.random(3000) < 0.4
    counts = rng.integers(1, 5, size=(3000, 12)) + 30 * (in_true_subset[:, None] == (np.arange(12) < 6))
    split = train_stump(make_weighted_frame(counts), weight="n").tree.root.split
    sides = {frozenset(branch.values) for branch in split.branches}
    assert frozenset(f"v{x:04}" for x in np.flatnonzero(in_true_subset)) in sides


@pytest.mark.parametrize("is_categorical", [False, True])
def test_multiway_split_matches_exhaustive_search(is_categorical):
    rng = np.random.default_rng(1)
    x = np.repeat(np.arange(12), 3)
    y = rng.normal(size=12)[x] + 0.1 * rng.normal(size=36)
    means = y.reshape(12, 3).mean(axis=1)
    means = np.sort(means) if is_categorical else means
    best_gain = max(
        sum(
            3 * len(interval) * (interval.mean() - y.mean()) ** 2
            for interval in np.split(means, split_points)
        )
        for split_points in combinations(range(1, 12), 3)
    )
    model = train_stump(pd.DataFrame({"x": x.astype(str) if is_categorical else x, "y": y}), max_branches=4)
    assert (model.n_leaves, model.tree.root.split.improvement) == (4, pytest.approx(best_gain))


def test_equal_width_binning_gives_evenly_spaced_thresholds():
    x = np.array([0.0, 1, 2, 3, 4, 30, 55, 80, 100])
    model = train_stump(pd.DataFrame({"x": x, "y": x}), bins=4, binning="width", max_branches=4)
    assert [branch.high.value for branch in model.tree.root.split.branches[:-1]] == [25, 50, 75]


def test_ordinal_feature_splits_into_contiguous_ranges():
    frame = pd.DataFrame({"x": ["S", "M", "L", "XL"] * 5, "y": ["a", "b", "a", "a"] * 5})
    unordered = train_stump(frame)
    assert {branch.values for branch in unordered.tree.root.split.branches} == {("M",), ("L", "S", "XL")}
    ordered = train_stump(frame, ordinal={"x": ["S", "M", "L", "XL"]})
    assert {branch.values for branch in ordered.tree.root.split.branches} == {("S", "M"), ("L", "XL")}


def test_rare_categories_share_one_branch():
    frame = pd.DataFrame({"x": [*"ppppqqqq", "r", "s", "t"], "y": [*"aaaabbbb", *"aba"]})
    branches = train_stump(frame, algorithm="id3", min_category=2).tree.root.split.branches
    assert [branch.values for branch in branches] == [("p",), ("q",), ("r", "s", "t")]
    assert min(leaf.row_count for leaf in train_stump(frame, algorithm="id3", min_leaf=4).tree.leaves) == 4


def test_cls_splits_features_in_listed_order():
    frame = pd.DataFrame({"perfect": list("ppqq"), "useless": list("uvuv"), "y": list("aabb")})
    model = sqltree.connect().train(frame, "y", algorithm="cls", features=["useless", "perfect"])
    assert (model.tree.root.split.feature.name, model.n_leaves) == ("useless", 4)


def test_perfect_categorical_surrogate_routes_missing_value():
    frame = pd.DataFrame({"x": range(10), "proxy": list("pppqqqqqqq"), "y": list("aaabbbbbbb")})
    scored = sqltree.connect().predict(train_stump(frame), "SELECT NULL::INT AS x, 'p' AS proxy").df()
    assert scored["prediction"].tolist() == ["a"]


@pytest.mark.parametrize(
    ("x", "y", "options", "expected_reason"),
    [
        ([1, 2], "aa", {}, "pure"),
        ([1, 2], "ab", {"max_depth": 0}, "max_depth"),
        ([1, 2], "ab", {"min_split": 3}, "min_split"),
        ([1, 1, 1, 2], "aaab", {"min_leaf": 2, "min_split": 2}, "min_leaf"),
        ([1, 1], "ab", {}, "identical"),
        ([1, 1, 2, 2], "abab", {}, "no_gain"),
        ([1, 2], "ab", {"min_gain": 0.6}, "no_gain"),
    ],
)
def test_leaf_records_stop_reason(x, y, options, expected_reason):
    assert (
        train_stump(pd.DataFrame({"x": x, "y": list(y)}), **options).tree.root.stop_reason == expected_reason
    )


def test_k2_gain_equals_log_bayes_factor():
    # Under a uniform prior, aaabbb has probability 3! 3! / 7!, and each pure half 1/4.
    model = train_stump(pd.DataFrame({"x": [1, 1, 1, 2, 2, 2], "y": list("aaabbb")}), criterion="k2")
    assert model.tree.root.split.improvement == pytest.approx(np.log2(140 / 16))


@pytest.mark.parametrize(
    ("small_counts", "expected"),
    [
        ([[3, 3], [1, 5]], [(4, 8), (5, 15), (30, 10)]),  # together they reach min_leaf, and get a branch
        ([[1, 2], [0, 4]], [(6, 21), (30, 10)]),  # together they do not, and join the smaller branch
    ],
)
def test_categories_under_min_leaf_are_pooled(small_counts, expected):
    counts = np.array([small_counts[0], [30, 10], small_counts[1], [5, 15]])
    frame = make_weighted_frame(counts).query("n > 0")
    tree = train_stump(frame, algorithm="id3", criterion="gini", weight="n", min_leaf=10).tree
    assert sorted(child.class_counts for child in tree.get_children(tree.root)) == expected
    gain = compute_gini(counts.sum(axis=0)) - sum(compute_gini(np.array(branch)) for branch in expected)
    assert tree.root.split.improvement == pytest.approx(gain)


def test_validation_nulls_are_routed_fractionally_when_training_has_none():
    training = pd.DataFrame({"x": [0.0] * 30 + [1.0] * 10, "y": ["a"] * 30 + ["b"] * 10})
    options = {"algorithm": "c45", "prune": "reduced_error"}

    def count_leaves(null_count):
        validation = pd.DataFrame({"x": [1.0] + [None] * null_count, "y": ["b"] + ["a"] * null_count})
        return train_stump(training, validation=validation, **options).n_leaves

    # The split misclassifies a quarter of each NULL row. The root alone misclassifies one row.
    assert (count_leaves(2), count_leaves(8)) == (2, 1)
