"""Pruning methods, checked against the errors of the model's own SQL on training and validation rows."""

import numpy as np
import pandas as pd
import pytest

from sqltree.learn.pruning.pessimistic import compute_pessimistic_errors


def make_noisy_frame(row_count, seed, is_regression=False):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=row_count), "c": rng.choice(list("pqrstu"), row_count)})
    frame["b"] = frame.a + rng.normal(size=row_count)
    signal = frame.a + frame.c.isin(["p", "t"]) + rng.normal(size=row_count)
    frame["y"] = signal if is_regression else np.where(signal > 0.3, "yes", "no")
    frame.loc[rng.random(row_count) < 0.1, "a"] = None
    frame.loc[rng.random(row_count) < 0.1, "c"] = None
    return frame


def compute_mean_error(db, model, frame):
    scored = db.predict(model, frame).df()
    if model.target.is_regression:
        return ((scored.y - scored.prediction) ** 2).mean()
    return (scored.y != scored.prediction).mean()


def test_pessimistic_error_rates_match_quinlan():
    weights = np.array([6.0, 9.0, 1.0])
    assert (compute_pessimistic_errors(weights, np.zeros(3), 0.25) / weights).round(3).tolist() == [
        0.206,
        0.143,
        0.750,
    ]


@pytest.mark.parametrize("is_regression", [False, True])
def test_cp_table_errors_match_scored_errors(db, is_regression):
    training, validation = make_noisy_frame(400, 0, is_regression), make_noisy_frame(300, 1, is_regression)
    options = {"algorithm": "cart", "max_depth": 4}
    model = db.train(training, "y", validation=validation, cp=0.003, **options)
    chosen = next(row for row in model.subtrees if row.is_chosen)
    assert chosen.leaf_count == model.n_leaves < model.subtrees[-1].leaf_count
    assert chosen.validation_error == min(row.validation_error for row in model.subtrees)
    for row in model.subtrees[1:5]:
        subtree = db.train(training, "y", cp=row.cp * 1.0001, **options)
        assert subtree.n_leaves == row.leaf_count
        assert row.validation_error == pytest.approx(compute_mean_error(db, subtree, validation))
        assert row.training_error == pytest.approx(compute_mean_error(db, subtree, training))


@pytest.mark.parametrize("is_regression", [False, True])
def test_one_se_selects_smallest_subtree_within_one_standard_error(db, is_regression):
    training = make_noisy_frame(800, 2, is_regression)
    cv_model, one_se_model = (
        db.train(training, "y", algorithm="cart", prune=method, cp=0, folds=5, max_depth=5)
        for method in ("cv", "one_se")
    )
    best_row = next(row for row in cv_model.subtrees if row.is_chosen)
    rows_within_one_se = [
        row
        for row in cv_model.subtrees
        if row.validation_error <= best_row.validation_error + best_row.standard_error
    ]
    assert (
        1
        < one_se_model.n_leaves
        == rows_within_one_se[0].leaf_count
        <= cv_model.n_leaves
        < cv_model.subtrees[-1].leaf_count
    )
    assert best_row.validation_error == pytest.approx(
        compute_mean_error(db, cv_model, make_noisy_frame(4000, 3, is_regression)), rel=0.15
    )


def test_cross_validation_applies_loss_matrix_as_actual_by_predicted(db):
    loss = {"no": {"yes": 4}, "yes": {"no": 1}}
    root = db.train(
        make_noisy_frame(600, 4), "y", algorithm="cart", prune="cv", loss=loss, max_depth=1
    ).subtrees[0]
    assert root.validation_error == pytest.approx(root.training_error)


def test_folds_treat_weights_as_repeated_rows(db):
    weighted_frame = pd.DataFrame({"x": list("ppqqrr"), "y": list("ababab"), "n": [90, 10, 20, 80, 52, 48]})
    repeated_frame = weighted_frame.loc[weighted_frame.index.repeat(weighted_frame.n), ["x", "y"]]
    weighted_model = db.train(weighted_frame, "y", algorithm="cart", prune="cv", weight="n")
    assert weighted_model.subtrees == db.train(repeated_frame, "y", algorithm="cart", prune="cv").subtrees
    assert weighted_model.n_leaves == 2


@pytest.mark.parametrize("algorithm", ["id3", "cart", "c45"])
def test_reduced_error_pruning_lowers_validation_error(db, algorithm):
    training, validation = make_noisy_frame(300, 5), make_noisy_frame(300, 6)
    options = {"algorithm": algorithm, "min_leaf": 2, "max_depth": 5}
    full = db.train(training, "y", prune="none", **options)
    pruned = db.train(training, "y", prune="reduced_error", validation=validation, **options)
    assert 1 < pruned.n_leaves < full.n_leaves
    assert compute_mean_error(db, pruned, validation) < compute_mean_error(db, full, validation)
    assert (
        db.train(training, "y", prune="reduced_error", **options | {"max_depth": 1}).tree.root.row_count
        == 200
    )


@pytest.mark.parametrize(
    ("counts", "expected_leaves"), [((3, 2, 1, 0), 1), ((6, 1, 5, 2), 1), ((4, 1, 1, 2), 2)]
)
def test_minimum_error_pruning_uses_laplace_estimate(db, counts, expected_leaves):
    # (3, 2) and (1, 0): the split expects 5/6 * 3/7 + 1/6 * 1/3 = 0.413, and the leaf 3/8.
    frame = pd.DataFrame({"x": list("ppqq"), "y": list("abab"), "n": counts})
    assert db.train(frame, "y", algorithm="assistant", weight="n", prune="none").n_leaves == 2
    assert db.train(frame, "y", algorithm="assistant", weight="n").n_leaves == expected_leaves


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "c45"},
        {"algorithm": "cart", "prune": "cv", "cp": 0, "min_leaf": 2},
        {"algorithm": "chaid"},
    ],
)
def test_statement_count_grows_with_depth_not_node_count(db, options):
    with db.trace() as statements:
        db.train(make_noisy_frame(3000, 7), "y", max_depth=7, **options)
    assert len(statements) < 30 + 9 * 7


def test_leaf_counts_after_raising_match_scored_counts(db):
    rng = np.random.default_rng(0)
    training = pd.DataFrame(rng.normal(size=(500, 3)).round(1), columns=list("abc"))
    training["y"] = training.a * training.b + training.c + 0.5 * rng.normal(size=500) > 0
    raised, unraised = (
        db.train(training, "y", algorithm="c45", raising=raising) for raising in (True, False)
    )
    assert raised.tree != unraised.tree
    scored = db.predict(raised, training).df()["leaf"].value_counts().to_dict()
    assert scored == {leaf.id: leaf.row_count for leaf in raised.tree.leaves}


@pytest.mark.parametrize(("seed", "raising_changes_tree"), [(4, True), (27, False)])
def test_raising_within_groups_conserves_weight_of_null_rows(db, seed, raising_changes_tree):
    query = (
        f"SELECT CASE WHEN hash(i, {seed}) % 5 > 0 THEN hash(hash(i + {seed} * 999)) % 20 END::INT AS a, "
        f"(hash(hash(hash(i + {seed} * 999))) % 50)::INT AS b, 'g' || i % 2 AS g, "
        f"((coalesce(a, 10) / 20 + b / 50 + hash(i * 7 + {seed}) % 100 / 200) * 2)::INT % 3 AS y "
        "FROM range(120) r(i)"
    )
    options = {"algorithm": "c45", "by": "g", "task": "classification"}
    tree = db.train(query, "y", **options).tree
    assert (tree != db.train(query, "y", raising=False, **options).tree) == raising_changes_tree
    assert any(leaf.row_count % 1 for leaf in tree.leaves), "no NULL row was divided among branches"
    assert sum(leaf.row_count for leaf in tree.leaves) == pytest.approx(120)
    for node in tree.nodes:
        if node.children:
            assert sum(child.row_count for child in tree.get_children(node)) == pytest.approx(node.row_count)


def test_pessimistic_errors_count_independent_observations():
    weights, errors = np.array([6.0, 16.0]), np.array([0.0, 1.0])
    expected = 4 * compute_pessimistic_errors(weights, errors, 0.25)
    assert compute_pessimistic_errors(4 * weights, 4 * errors, 0.25, 4) == pytest.approx(expected)
