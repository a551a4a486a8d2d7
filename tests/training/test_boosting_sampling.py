"""Gradient boosting on a large table: the encoded sample, the pool and each round's draw. The limits are scaled down."""

import duckdb
import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree.learn.objectives import PackedSecondOrderLoss, SecondOrderLoss
from sqltree.sql.dialects import get_dialect
from sqltree.training.queries import row_pool
from tests.support.engine_fixtures import create_table
from tests.support.ensemble_data import compute_loss

OPTIONS = {
    "algorithm": "boosting",
    "n_trees": 4,
    "max_depth": 2,
    "learning_rate": 0.5,
    "early_stopping": 0,
    "key": False,
}
ROW_COUNT = 24_000


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(row_pool, "_MAX_ROUND_ROW_COUNT", 1600)
    monkeypatch.setattr(row_pool, "_MIN_ROUNDS_PER_DRAW", 2)
    monkeypatch.setattr(row_pool, "_MAX_WEIGHT_ERROR", 0.05)


def make_rows(task, row_count=ROW_COUNT, seed=0):
    rng = np.random.default_rng(seed)
    x, z, noise = rng.normal(size=(3, row_count))
    region = rng.choice(list("abcd"), row_count)
    response = 1.5 * x + (z > 0) + (region == "b") + rng.logistic(size=row_count)
    y = {
        "regression": response,
        "rare": (response > 6).astype(int),
        "multiclass": np.array(["low", "middle", "high"])[np.digitize(response, [0, 2])],
    }[task]
    return pd.DataFrame({"x": x, "z": z, "noise": noise, "region": region, "y": y})


@pytest.mark.parametrize("task", ["regression", "rare", "multiclass"])
def test_sampled_fit_is_nearly_as_good_as_full_fit(db, task):
    rows, test_rows = make_rows(task), make_rows(task, 10_000, seed=1)
    options = OPTIONS | {"learning_rate": 0.25 if task == "rare" else 0.5}
    sampled, full = (db.train(rows, "y", row_sample=row_sample, **options) for row_sample in (None, 1))
    assert "row_sample=1 uses every row" in sampled.notes[-1]
    assert not any("row_sample" in note for note in full.notes)
    assert (sampled.root, sampled.body.base_score) == (full.root, full.body.base_score)
    assert sampled.trees[-1].root.row_count == pytest.approx(ROW_COUNT, rel=0.2)
    assert compute_loss(db, sampled, test_rows) < 1.03 * compute_loss(db, full, test_rows)


def test_model_is_independent_of_row_order_threads_and_target_unit():
    rows = make_rows("regression")

    def train_model(frame, thread_count, seed=0):
        with duckdb.connect(config={"threads": thread_count}) as connection:
            return sqltree.connect(connection).train(frame, "y", seed=seed, **OPTIONS | {"n_trees": 3})

    model = train_model(rows, 1)
    assert train_model(rows.sample(frac=1, random_state=0), 4).to_json() == model.to_json()
    assert train_model(rows, 1, seed=1).trees != model.trees
    scaled_model = train_model(rows.assign(y=1000 * rows.y), 1)
    assert [leaf.value for leaf in scaled_model.trees[-1].leaves] == pytest.approx(
        [1000 * leaf.value for leaf in model.trees[-1].leaves], rel=1e-3
    )


def test_no_table_grows_with_the_source(db, monkeypatch):
    row_counts, create_temp_table = [], db.engine.create_temp_table

    def record_row_count(name, query):
        row_counts.append(create_temp_table(name, query))
        return row_counts[-1]

    create_table(db, "customers", make_rows("rare", 200_000))
    monkeypatch.setattr(db.engine, "create_temp_table", record_row_count)
    db.train("customers", "y", **OPTIONS | {"n_trees": 2})
    assert max(row_counts) < 25_000  # the largest is the profiling sample, of 20,000 rows


def test_validation_loss_continues_across_draws_of_the_pool(db):
    validation = make_rows("regression", 300, seed=2)
    model = db.train(make_rows("regression"), "y", validation=validation, **OPTIONS)
    errors = model.body.held_out.errors
    assert errors == pytest.approx(sorted(errors, reverse=True), rel=0.02)
    assert errors[-1] == pytest.approx(compute_loss(db, model, validation))


def test_many_identical_rows_keep_their_weight(db):
    rows = make_rows("regression")
    rows.loc[: ROW_COUNT // 3] = [5.0, 5.0, 0.0, "a", -20.0]
    model = db.train(rows, "y", **OPTIONS | {"n_trees": 1, "learning_rate": 1})
    assert model.predict_row(rows.iloc[0].to_dict())["prediction"] == pytest.approx(-20, abs=0.5)
    assert min(model.trees[0].leaves, key=lambda leaf: leaf.value).row_count == pytest.approx(
        ROW_COUNT / 3, rel=0.1
    )


def test_packed_sums_unpack_to_the_three_statistics():
    rng = np.random.default_rng(0)
    weight, hessian, uniform = 1 + rng.random(1000), rng.random(1000), rng.random(1000)
    rows = pd.DataFrame({"w": weight, "g": rng.normal(-1, 1, 1000), "h": hessian, "u": uniform})
    objective = PackedSecondOrderLoss.from_totals(
        SecondOrderLoss(1, 1, 1, 1, 1), rows.w.sum(), rows.g.abs().sum(), rows.h.sum()
    )
    packed_sql = objective.compile_packed_statistics("w", "g", "h", "u", get_dialect("duckdb"))
    [(packed_sum,)] = duckdb.sql(f"SELECT sum({packed_sql}) FROM rows").fetchall()
    assert np.ravel(objective.unpack_sums([np.array([packed_sum])])) == pytest.approx(
        rows[["w", "g", "h"]].sum(), rel=1e-3
    )


def test_sampled_fit_on_server(server_db):
    create_table(server_db, "customers", make_rows("regression", 20_000))
    model = server_db.train("customers", "y", **OPTIONS | {"n_trees": 1, "learning_rate": 1})
    assert model.notes[-1].startswith("Each tree was grown on")
    assert model.trees[0].root.row_count == pytest.approx(20_000, rel=0.1)
    assert compute_loss(server_db, model, make_rows("regression", 500, seed=1)) < 4.9
