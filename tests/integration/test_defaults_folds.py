"""Default fits on weighted, copied and repeated rows: no draw inside a fit divides a validation unit."""

import numpy as np
import pandas as pd
import pytest

from sqltree.training.queries import folds, subsample
from tests.support.interfaces import compute_log_loss, make_base_table, make_customer_panel

NEW_ROWS = make_base_table(seed=900, row_count=4000)


def make_survey_table(seed, row_count=1500):
    weights = np.random.default_rng([seed, 1]).integers(500, 3001, row_count)
    return make_base_table(seed, row_count).assign(w=weights)


def make_class_weighted_table(seed):
    frame = make_base_table(seed)
    return frame.assign(w=1 + 2 * frame.y)


def make_copied_noise(seed):
    """Return 300 rows with a random target, each stored four times."""
    frame = make_base_table(seed, 300).assign(y=np.random.default_rng([seed, 1]).integers(0, 2, 300))
    return pd.concat([frame] * 4, ignore_index=True)


def make_store_table(seed):
    """Return 200 stores of 100 rows, in which only the store determines P(y = 1)."""
    rng = np.random.default_rng([seed, 1])
    store_rates, store_indices = rng.choice([0.15, 0.6], 200), np.arange(20_000) % 200
    frame = make_base_table(seed, 20_000)[["a", "b"]].assign(
        store_id=[f"s{index}" for index in store_indices]
    )
    return frame.assign(y=(rng.random(20_000) < store_rates[store_indices]).astype(int))


@pytest.mark.parametrize(
    ("make_table", "max_log_loss"),
    [(make_survey_table, 0.59), (make_class_weighted_table, 0.72)],  # tripled odds alone cost 0.68
)
def test_sample_weights_give_small_tree(db, make_table, max_log_loss):
    model = db.train(make_table(seed=901), "y", weight="w")
    assert 2 <= len(model.tree.leaves) <= 8
    assert compute_log_loss(model, NEW_ROWS) < max_log_loss


def test_copies_of_noise_give_root(db):
    assert len(db.train(make_copied_noise(seed=902), "y").tree.leaves) == 1


@pytest.mark.parametrize("excluded", [["month"], ["month", "customer_id"]], ids=["kept", "excluded"])
def test_repeated_customers_give_small_tree(db, excluded):
    model = db.train(make_customer_panel(seed=903), "y", exclude=excluded)
    assert len(model.tree.leaves) <= 8
    assert "customer_id" not in {feature.name for feature in model.features}
    assert compute_log_loss(model, NEW_ROWS) < 0.62


def test_store_effect_is_learned(db):
    model = db.train(make_store_table(seed=904), "y", max_depth=2)
    assert "store_id" in {feature.name for feature in model.used_features}


def test_interfaces_infer_the_same_validation_unit(train_frame):
    frame = make_customer_panel(seed=903, customer_count=100)
    model = train_frame(frame, "y", exclude=["month"], max_depth=0)
    assert (model.validation.key, [feature.name for feature in model.features]) == (
        "customer_id",
        list("abcde"),
    )


@pytest.mark.parametrize(
    ("frame", "options", "min_error"),
    [
        (make_survey_table(seed=905, row_count=600), {"weight": "w"}, 0.24),  # the best error rate is 0.3
        (make_copied_noise(seed=905), {}, 0.4),
        (make_customer_panel(seed=905), {"exclude": ["month"]}, 0.24),
    ],
    ids=["survey", "copies", "customers"],
)
def test_out_of_bag_error_is_not_optimistic(db, frame, options, min_error):
    model = db.train(frame, "y", algorithm="forest", n_trees=8, max_depth=8, **options)
    assert model.body.held_out.errors[0] > min_error


@pytest.mark.parametrize(
    ("frame", "options", "min_loss"),
    [
        (make_survey_table(seed=906), {"weight": "w", "folds": 3}, 0.5),  # the best log loss is 0.56
        (make_copied_noise(seed=906), {}, 0.66),
        (make_customer_panel(seed=906), {"exclude": ["month"], "row_sample": 0.8}, 0.5),
    ],
    ids=["survey", "copies", "customers"],
)
def test_boosting_validation_loss_is_not_optimistic(db, frame, options, min_loss):
    model = db.train(frame, "y", algorithm="boosting", n_trees=5, learning_rate=0.5, **options)
    assert min(model.body.held_out.errors) > min_loss


def test_default_boosting_stops_before_memorizing_customers(db):
    model = db.train(
        make_customer_panel(seed=919, month_count=4),
        "y",
        exclude=["month"],
        algorithm="boosting",
        max_depth=3,
        learning_rate=0.3,
    )
    assert len(model.trees) < 20
    assert compute_log_loss(model, NEW_ROWS) < 0.62


@pytest.mark.parametrize("algorithm", ["forest", "boosting"])
def test_ensemble_learns_store_effect(db, algorithm):
    options = {"feature_sample": 1} if algorithm == "forest" else {"learning_rate": 0.6}
    model = db.train(make_store_table(seed=920), "y", algorithm=algorithm, n_trees=3, max_depth=1, **options)
    # The best error rate is 0.28 and the best log loss 0.55; without the store they are 0.38 and 0.66.
    assert model.body.held_out.errors[-1] == pytest.approx(0.28 if algorithm == "forest" else 0.55, abs=0.04)


def test_coincident_rows_with_sample_weights_fall_independently(db):
    frame = make_base_table(seed=907)
    frame = frame[["y"]].assign(a=frame.a > 0, b=frame.b > 0, w=1.5 + frame.y)
    assert "a" in {feature.name for feature in db.train(frame, "y", weight="w").used_features}


@pytest.mark.parametrize("options", [{}, {"algorithm": "forest", "n_trees": 2, "max_depth": 3}])
def test_target_unit_changes_no_draw(db, options):
    frame = make_base_table(seed=908, row_count=200)
    frame = frame.assign(y=frame.a + frame.pop("b"))
    celsius, fahrenheit = (
        db.train(rows, "y", **options) for rows in (frame, frame.assign(y=1.8 * frame.y + 32))
    )
    assert [node.row_count for node in celsius.body.nodes] == [
        node.row_count for node in fahrenheit.body.nodes
    ]


@pytest.mark.parametrize("is_subsampled", [False, True])
def test_large_table_keeps_key_in_one_fold(db, monkeypatch, is_subsampled):
    monkeypatch.setattr(folds, "_MAX_ROWS_TO_SORT", 1000)
    monkeypatch.setattr(folds, "_MIN_ROW_GROUPS_TO_HASH", 1000)
    if is_subsampled:
        monkeypatch.setattr(subsample, "MIN_ROWS_TO_SUBSAMPLE", 1000)
    frame = make_customer_panel(seed=909, customer_count=10_000, month_count=3).drop(columns="month")
    model = db.train(frame, "y", key="customer_id", max_depth=8)
    assert any("chosen on" in note for note in model.notes) == is_subsampled
    assert 2 <= len(model.tree.leaves) <= 8
    assert model.tree.root.row_count == len(frame)
