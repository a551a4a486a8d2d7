"""The confidence intervals of `compare`, against formulas computed from the rows' predictions."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import sqltree
from tests.support.engine_fixtures import create_table

NORMAL_QUANTILE = norm.ppf(0.975)


def generate_rows(seed, row_count=400):
    generator = np.random.default_rng(seed)
    a, b, noise = generator.normal(size=(3, row_count))
    amount = a + b + noise
    return pd.DataFrame({"a": a, "b": b, "amount": amount, "y": np.where(amount > 0.5, "yes", "no")})


@pytest.fixture(scope="module")
def models():
    """By target, a stump on `a` and a deeper tree on `a` and `b`."""
    with sqltree.connect() as db:
        return {
            target: {
                "stump": db.train(
                    generate_rows(0), target, algorithm="cart", features=["a"], max_depth=1, prune="none"
                ),
                "tree": db.train(
                    generate_rows(0),
                    target,
                    algorithm="cart",
                    features=["a", "b"],
                    max_depth=3,
                    min_leaf=40,
                    prune="none",
                ),
            }
            for target in ("y", "amount")
        }


def get_margin(comparison, metric):
    challenger = comparison.iloc[1]
    assert challenger[f"{metric}_difference"] == pytest.approx(challenger[metric] - comparison[metric][0])
    return (challenger[f"{metric}_difference_upper"] - challenger[f"{metric}_difference_lower"]) / 2


def compute_margin(differences):
    return NORMAL_QUANTILE * np.std(differences, ddof=1) / np.sqrt(len(differences))


def test_classification_intervals_match_delong_and_the_paired_mean(any_engine_db, db, models):
    rows = generate_rows(1)
    is_positive = (rows["y"] == "yes").to_numpy()
    create_table(any_engine_db, "t", pd.concat([rows, rows[:5].assign(y=None)]))
    comparison = any_engine_db.compare(models["y"], "t", label="yes")
    old, new = (db.predict(model, rows, label="yes").df() for model in models["y"].values())

    def compare_pairs(scored):
        scores = scored["probability"].to_numpy()
        return (1 + np.sign(scores[is_positive, None] - scores[~is_positive])) / 2

    def compute_losses(scored):
        return -np.log(
            np.where(is_positive, scored["probability"], 1 - scored["probability"]).clip(np.finfo(float).eps)
        )

    pair_gains = compare_pairs(new) - compare_pairs(old)
    delong_margin = np.hypot(compute_margin(pair_gains.mean(axis=0)), compute_margin(pair_gains.mean(axis=1)))
    hit_gains = 1.0 * (new["prediction"] == rows["y"]) - (old["prediction"] == rows["y"])
    assert get_margin(comparison, "auc") == pytest.approx(delong_margin, rel=0.005)
    assert get_margin(comparison, "accuracy") == pytest.approx(compute_margin(hit_gains))
    assert get_margin(comparison, "log_loss") == pytest.approx(
        compute_margin(compute_losses(new) - compute_losses(old))
    )


def test_regression_intervals_match_a_bootstrap(db, models):
    rows = generate_rows(1)
    comparison = db.compare(models["amount"], rows)
    old, new = (
        (db.predict(model, rows).df()["prediction"] - rows["amount"]).to_numpy()
        for model in models["amount"].values()
    )
    samples = np.random.default_rng(0).integers(len(rows), size=(2000, len(rows)))
    rmse_gains = np.sqrt((new[samples] ** 2).mean(axis=1)) - np.sqrt((old[samples] ** 2).mean(axis=1))
    assert get_margin(comparison, "rmse") == pytest.approx(NORMAL_QUANTILE * rmse_gains.std(), rel=0.05)
    assert get_margin(comparison, "mae") == pytest.approx(compute_margin(abs(new) - abs(old)))


def test_rows_of_one_key_and_scaled_weights_do_not_narrow_the_interval(db, models):
    rows = generate_rows(1).assign(customer=range(400))
    options = {"algorithm": "cart", "features": ["b"], "max_depth": 1, "key": "customer"}
    pair = {"stump": models["y"]["stump"], "keyed": db.train(rows, "y", **options)}
    create_table(db, "t", rows)
    expected = get_margin(db.compare(pair, "t"), "auc")
    assert get_margin(db.compare(pair, "FROM t, range(4)"), "auc") == pytest.approx(expected)
    assert get_margin(db.compare(pair, rows.assign(w=100), weight="w"), "auc") == pytest.approx(expected)


def test_equal_models_have_no_difference(db, models):
    comparison = db.compare({"a": models["y"]["tree"], "b": models["y"]["tree"]}, generate_rows(1))
    differences = comparison.filter(like="difference")
    assert differences.iloc[0].isna().all()
    assert (differences.iloc[1] == 0).all()


def test_quantile_models_get_an_interval_for_their_own_loss(db):
    options = {"algorithm": "cart", "quantile": 0.9, "features": ["a"]}
    stump = db.train(generate_rows(0), "amount", max_depth=1, **options)
    pair, rows = {"root": stump.cut(0), "stump": stump}, generate_rows(1)
    errors = (rows["amount"] - db.predict(model, rows).df()["prediction"] for model in pair.values())
    old, new = (np.maximum(0.9 * error, -0.1 * error) for error in errors)
    assert get_margin(db.compare(pair, rows), "pinball_loss") == pytest.approx(compute_margin(new - old))


def test_interval_reads_the_target_beside_a_name_in_another_letter_case(db, models):
    rows = generate_rows(1)
    with_twin = rows.assign(Y="no")[["Y", *rows]]
    pd.testing.assert_frame_equal(db.compare(models["y"], with_twin), db.compare(models["y"], rows))


def test_rows_of_one_class_keep_the_auc_columns_as_nan(db, models):
    challenger = db.compare(models["y"], generate_rows(1).query("y == 'no'")).iloc[1]
    assert np.isnan(challenger["auc_difference_lower"])
    assert np.isfinite(challenger["log_loss_difference_lower"])
