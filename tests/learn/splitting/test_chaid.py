"""CHAID's test statistics compared with SciPy's, and its merges with a naive implementation of Kass's method."""

import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from sqltree.learn.objectives import Classification, SquaredError
from sqltree.learn.splitting.significance import (
    SignificanceStatistic,
    compute_log_bonferroni_multiplier,
    create_significance_test,
)
from sqltree.training.interactive import search_node

MISSING = "~"  # stands for NULL in a group, and sorts after every category


def make_weighted_frame(counts_by_category):
    """Return one row for each category and class, with the count in column n."""
    rows = [(x, y, n) for x, counts in counts_by_category.items() for y, n in enumerate(counts)]
    return pd.DataFrame(rows, columns=["x", "y", "n"])


def train_chaid(db, frame, **options):
    defaults = {"min_split": 2, "min_leaf": 1, "max_depth": 1, "weight": "n" if "n" in frame else None}
    return db.train(frame, "y", algorithm="chaid", **(defaults | options))


def find_best_candidate(db, frame, **options):
    """Return the root's best candidate split with its categories, which the model itself only counts."""
    return search_node(db.engine, train_chaid(db, frame, **options), frame, 0, {}).candidates[0]


def list_groups(candidate):
    return sorted(
        sorted([*branch.values, MISSING] if branch.includes_missing else branch.values)
        for branch in candidate.branches
    )


def test_bonferroni_adjustment_rejects_split_with_significant_raw_p_value(db):
    frame = make_weighted_frame({"a": (27, 13), "b": (18, 22), "c": (18, 22)})
    root = train_chaid(db, frame).tree.root
    candidate = find_best_candidate(db, frame)
    assert list_groups(candidate) == [["a"], ["b", "c"]]
    assert (round(candidate.scores["raw_p"], 3), round(candidate.scores["p"], 3)) == (0.020, 0.060)
    assert root.stop_reason == "not_significant"
    assert train_chaid(db, frame, bonferroni=False).n_leaves == 2


def test_chi_square_matches_scipy(db):
    counts = {"a": (50, 10, 5), "b": (10, 50, 9), "c": (7, 12, 60)}
    scores = find_best_candidate(db, make_weighted_frame(counts), task="classification").scores
    expected = stats.chi2_contingency(list(counts.values()), correction=False)
    assert (scores["chi_square"], scores["raw_p"]) == pytest.approx((expected.statistic, expected.pvalue))


def test_f_statistic_matches_scipy(db):
    rng = np.random.default_rng(0)
    x = rng.choice(list("abcd"), 400)
    frame = pd.DataFrame({"x": x, "y": rng.normal(size=400) + (x == "a") - (x == "d")})
    best = find_best_candidate(db, frame)
    assert list_groups(best) == [["a"], ["b", "c"], ["d"]]
    expected = stats.f_oneway(*(frame.y[frame.x.isin(group)] for group in list_groups(best)))
    assert (best.scores["f"], best.scores["raw_p"]) == pytest.approx((expected.statistic, expected.pvalue))


def test_chi_square_log_p_value_matches_closed_form_in_far_tail():
    test, x = create_significance_test(Classification(2, 1.0)), np.array([1400.0, 5e6])
    one_dof, four_dof = (
        test.compute_log_p_value(SignificanceStatistic(x, np.full(2, dof))) for dof in (1.0, 4.0)
    )
    assert one_dof == pytest.approx(math.log(2) + special.log_ndtr(-np.sqrt(x)), rel=1e-12)
    assert four_dof == pytest.approx(np.log1p(x / 2) - x / 2, rel=1e-12)


def test_f_log_p_value_matches_closed_form_in_far_tail():
    test, x = create_significance_test(SquaredError(0.0, 1.0, (1.0,), (1.0,))), np.array([1400.0, 5e6])
    two_dof, four_dof = (
        test.compute_log_p_value(SignificanceStatistic(x, np.full(2, dof), 1e6)) for dof in (2.0, 4.0)
    )
    assert two_dof == pytest.approx(-5e5 * np.log1p(2 * x / 1e6), rel=1e-9)
    z = 1e6 / (1e6 + 4 * x)
    assert four_dof == pytest.approx(5e5 * np.log(z) + np.log1p(5e5 * (1 - z)), rel=1e-9)


@pytest.mark.parametrize("class_count", [2, 3])
def test_pair_similarity_corresponds_to_scipy_p_value(class_count):
    test = create_significance_test(Classification(class_count, 1.0))
    counts = np.array([[30.0, 12, 7], [18, 25, 9]])[:, :class_count]
    p_value = stats.chi2_contingency(counts, correction=False).pvalue
    [similarity] = test.compute_similarity(counts[0, :, None], counts[1, :, None])
    assert similarity == pytest.approx(test.convert_to_similarity(p_value))


def test_features_are_ranked_when_p_values_underflow(db):
    rows = [(a, b, y, 1e6 * (3 if a == y else 2) * (3 if b == y else 1)) for a, b, y in np.ndindex(2, 2, 2)]
    root = train_chaid(db, pd.DataFrame(rows, columns=["weak", "strong", "y", "n"])).tree.root
    assert [candidate.feature.name for candidate in root.candidates] == ["strong", "weak"]
    assert all(-math.inf < candidate.scores["log10_p"] < -1e5 for candidate in root.candidates)


def test_ordinal_categories_merge_only_if_adjacent_and_null_merges_with_any(db):
    frame = make_weighted_frame({"low": (80, 20), "mid": (20, 80), "high": (81, 19), None: (21, 79)})
    assert list_groups(find_best_candidate(db, frame)) == [["high", "low"], ["mid", MISSING]]
    ordered = find_best_candidate(db, frame, ordinal={"x": ["low", "mid", "high"]})
    assert list_groups(ordered) == [["high"], ["low"], ["mid", MISSING]]
    assert ordered.scores["p"] == pytest.approx(5 * ordered.scores["raw_p"], rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("is_ordered", "has_floating", "expected"), [(False, False, 25), (True, False, 6), (True, True, 12)]
)
def test_bonferroni_multiplier_counts_groupings(is_ordered, has_floating, expected):
    log_multiplier = compute_log_bonferroni_multiplier(5, 3, is_ordered, has_floating, is_exhaustive=False)
    assert math.exp(log_multiplier) == pytest.approx(expected)


def iter_naive_merge_steps(counts, is_ordered):
    """Yield (groups, their p-value, the highest p-value of a pair) before each merge, down to two groups."""

    def compute_p_value(groups):
        table = np.array([sum(counts[name] for name in group) for group in groups])
        return stats.chi2_contingency(table, correction=False).pvalue

    groups = [[name] for name in counts]
    while True:
        pairs = [(i, j) for i, j in combinations(range(len(groups)), 2) if not is_ordered or j == i + 1]
        i, j = max(pairs, key=lambda pair: compute_p_value([groups[index] for index in pair]))
        yield sorted(map(sorted, groups)), compute_p_value(groups), compute_p_value([groups[i], groups[j]])
        if len(groups) == 2:
            return
        groups[i] = groups[i] + groups.pop(j)


@pytest.mark.parametrize("seed", range(8))
def test_merges_match_naive_implementation(db, seed):
    rng = np.random.default_rng(seed)
    counts = {name: rng.integers(20, 70, size=2 + seed % 2) for name in "abcdefgh"}
    frame, is_ordered = make_weighted_frame(counts), seed >= 4
    steps = list(iter_naive_merge_steps(counts, is_ordered))
    options = {"task": "classification", "ordinal": ["x"] if is_ordered else None}
    expected = next((groups for groups, _, pair_p_value in steps if pair_p_value <= 0.05), steps[-1][0])
    assert list_groups(find_best_candidate(db, frame, **options)) == expected
    expected_exhaustive = min(steps, key=lambda step: step[1])[0]
    assert list_groups(find_best_candidate(db, frame, exhaustive=True, **options)) == expected_exhaustive


def test_defaults_bin_numeric_features_and_use_spss_limits(db):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.normal(size=6000), "z": rng.integers(300, size=6000).astype(str)})
    frame["y"] = rng.random(6000) < special.expit(2 * frame.x + 2 * (frame.z.str[-1] == "7"))
    frame.loc[::13, "x"] = None
    model = db.train(frame, "y", algorithm="chaid")
    assert 2 < len(model.tree.root.children) <= 11 and model.depth <= 3
    assert min(leaf.row_count for leaf in model.tree.leaves) >= 50
    scored_counts = db.predict(model, frame).df()["leaf"].value_counts().to_dict()
    assert scored_counts == {leaf.id: leaf.row_count for leaf in model.tree.leaves}


@pytest.mark.parametrize("is_regression", [False, True])
def test_skipping_high_cardinality_features_changes_no_split_or_competitor(db, is_regression):
    rng = np.random.default_rng(2)
    cardinalities = {"a": 70, "b": 3, "c": 25, "d": 4, "e": 40, "f": 2, "g": 6}
    values = pd.DataFrame({name: rng.integers(size, size=5000) for name, size in cardinalities.items()})
    signal = values.b + values.d / 2 + (values.f == 0) * (values.e % 2) * 2 + rng.normal(size=5000) * 2
    frame = values.astype(str).assign(y=signal if is_regression else signal > 2)
    # With as many competitors as features, no feature can be skipped.
    full_tree = train_chaid(db, frame, max_depth=4, min_leaf=20, competitors=len(cardinalities)).tree
    assert any(node.candidates[0].feature.name == "e" for node in full_tree.nodes[1:] if node.children)
    for competitors in (0, 2):
        tree = train_chaid(db, frame, max_depth=4, min_leaf=20, competitors=competitors).tree
        for node, full_node in zip(tree.nodes, full_tree.nodes, strict=True):
            candidate_count = competitors + 1 if full_node.children else competitors
            assert node.candidates == full_node.candidates[:candidate_count]
