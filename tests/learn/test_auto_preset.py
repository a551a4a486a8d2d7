"""The default algorithm, "auto": pruning, shrinkage, selection bias, special values and monotonic constraints."""

import numpy as np
import pandas as pd
import pytest

import sqltree


def make_loans(row_count, seed, base=-4.3):
    """Return a frame whose boolean `y` depends on `score` and `region`, with the log log_odds `base` at baseline."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"score": rng.normal(size=row_count), "noise": rng.normal(size=row_count)})
    frame["region"] = rng.choice(list("nsew"), row_count)
    log_odds = base + 1.6 * (frame.score < -0.8) + 0.9 * (frame.region == "w")
    frame["y"] = rng.random(row_count) < 1 / (1 + np.exp(-log_odds))
    return frame


@pytest.mark.parametrize("row_count", [3000, 30000])
def test_rare_class_keeps_splits_and_calibrated_mean(db, row_count):
    frame = make_loans(row_count, 0, base=-4.8)
    model = db.train(frame, "y")
    assert 0.015 < frame.y.mean() < 0.03
    assert model.tree.root.split.feature.name == "score" and model.n_leaves <= 8
    scored = db.predict(model, frame, probabilities=True).df()
    assert scored["probability_true"].mean() == pytest.approx(frame.y.mean(), rel=1e-6)
    assert scored["leaf"].value_counts().to_dict() == {leaf.id: leaf.row_count for leaf in model.tree.leaves}


def test_shrinkage_preserves_regression_mean(db):
    frame = make_loans(600, 1).assign(y=lambda rows: np.exp(rows.score + rows.noise)).drop(columns="noise")
    model = db.train(frame, "y")
    scored = db.predict(model, frame).df()
    assert scored.prediction.mean() == pytest.approx(frame.y.mean())
    assert scored.groupby("leaf").y.mean().to_dict() == pytest.approx(
        {leaf.id: leaf.mean for leaf in model.tree.leaves}
    )


@pytest.mark.parametrize("is_regression", [False, True])
def test_random_target_gives_few_leaves(db, is_regression):
    leaf_counts = []
    for seed, row_count in enumerate([200, 200, 800, 800, 6000]):
        rng = np.random.default_rng(seed)
        y = rng.normal(size=row_count)
        frame = make_loans(row_count, seed + 10).assign(
            town=rng.integers(60, size=row_count).astype(str), y=y if is_regression else y > 0
        )
        leaf_counts.append(db.train(frame, "y").n_leaves)
    assert np.median(leaf_counts) == 1 and max(leaf_counts) <= 4


def test_selection_bias_correction_rejects_high_cardinality_noise(db):
    frame = make_loans(1000, 2, base=-1).assign(
        town=np.random.default_rng(3).integers(300, size=1000).astype(str)
    )
    assert db.train(frame, "y", algorithm="cart", max_depth=1).tree.root.split.feature.name == "town"
    assert "town" not in {feature.name for feature in db.train(frame, "y").used_features}


def test_keys_and_unsupported_types_are_excluded_and_reported(db):
    query = "SELECT 'k' || i AS code, i AS loan_id, i * 7 AS income, [i] AS tags, i < 40 AS y FROM range(100) t(i)"
    model = db.train(query, "y")
    assert set(model.columns_left_out) == {"code", "loan_id", "tags"}
    assert [feature.name for feature in model.features] == ["income"]
    assert [feature.name for feature in db.train(query, "y", features=["loan_id", "income"]).features] == [
        "loan_id",
        "income",
    ]


def test_target_leakage_is_reported(db):
    frame = make_loans(500, 4, base=-1)
    assert not db.train(frame, "y", max_depth=2).notes
    [note] = db.train(frame.assign(written_off=frame.y * (1 + frame.noise**2)), "y", max_depth=2).notes
    assert "'written_off'" in note


def test_special_values_are_split_independently_of_order(db):
    score = [-9, -8, 500, 600, 700, 800]
    frame = pd.DataFrame({"score": score * 10, "y": ["good", "bad", "bad", "bad", "good", "good"] * 10})
    model = db.train(frame, "y", special={"score": [-9, -8]})
    assert model.n_leaves == 2 < db.train(frame, "y").n_leaves
    for stored in (model, sqltree.Model.from_json(model.to_json())):
        scored = db.predict(stored, pd.DataFrame({"score": [*score, -10]})).df()
        assert scored.prediction.tolist() == [*frame.y[:6], "bad"]


@pytest.mark.parametrize(
    ("row_count", "direction", "is_regression"), [(800, 1, True), (800, -1, False), (9000, 1, False)]
)
def test_monotonic_constraints_hold_on_grid(db, row_count, direction, is_regression):
    rng = np.random.default_rng(5)
    frame = pd.DataFrame({"x": rng.uniform(0, 10, row_count), "z": rng.uniform(0, 1, row_count)})
    y = (
        direction * (frame.x / 4 - 1 + np.sin(2 * frame.x))
        + 2 * frame.z
        - 1
        + 0.3 * rng.normal(size=row_count)
    )
    grid = "SELECT x / 10 AS x, z / 10 AS z FROM range(101) a(x), range(11) b(z)"

    def compute_increments(**options):
        model = db.train(frame.assign(y=y if is_regression else y > 0), "y", max_depth=5, **options)
        scored = db.predict(model, grid, probabilities=not is_regression).df().sort_values(["z", "x"])
        return (
            direction
            * scored.groupby("z")["prediction" if is_regression else "probability_true"].diff().dropna()
        )

    constrained = compute_increments(monotone={"x": direction})
    assert constrained.min() >= 0 and constrained.max() > 0 > compute_increments().min()


def test_higher_complexity_penalty_gives_fewer_leaves(db):
    frame = make_loans(2000, 6, base=-1)
    leaf_counts = [
        db.train(frame, "y", complexity_penalty=penalty, max_depth=3).n_leaves for penalty in (0, 0.5, 1)
    ]
    assert leaf_counts[0] >= leaf_counts[1] > leaf_counts[2] == 1


@pytest.mark.parametrize("row_count", [1500, 60000])
def test_random_target_with_duplicate_rows_gives_few_leaves(db, row_count):
    leaf_counts = []
    for seed in range(5):
        frame = pd.DataFrame(
            np.random.default_rng(seed).integers(3, size=(row_count, 4)).astype(str), columns=list("abcy")
        )
        leaf_counts.append(db.train(frame, "y").n_leaves)
    assert np.median(leaf_counts) <= 2 and max(leaf_counts) <= 6


def test_shrinkage_preserves_significant_difference(db):
    frame = make_loans(1000, 7).assign(y=lambda rows: (rows.score > -0.7) ^ (np.arange(1000) % 16 == 0))
    tree = db.train(frame, "y").tree
    assert len(tree.root.children) == 2
    for child in tree.get_children(tree.root):
        assert child.estimate[1] == pytest.approx(child.class_counts[1] / child.row_count, abs=0.01)
