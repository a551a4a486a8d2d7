"""Prediction intervals: their coverage on new rows, their calibration, and their agreement in every interface."""

import json
import sqlite3

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from sqltree.estimators import TreeRegressor
from sqltree.learn.residual_quantiles import PredictionSample, calibrate_intervals
from tests.support.cli import run_command_line
from tests.support.markdown import extract_code_blocks
from tests.support.paths import ROOT

BOUNDS = ["prediction_lower", "prediction_upper"]


def make_orders(row_count, seed):
    """Return rows whose `spend` is skewed, and in the upper `tier` ten times as high and as variable."""
    generator = np.random.default_rng(seed)
    tier, years = generator.integers(0, 2, row_count), generator.choice([1.0, 8.0], row_count)
    return pd.DataFrame(
        {
            "tier": tier,
            "region": generator.choice(["east", "west"], row_count),
            "years": years,
            "spend": generator.lognormal(0, 0.8, row_count) * (1 + 9 * tier),
            "visits": generator.poisson(years * (10 + 20 * tier)),
        }
    )


TRAINING_ROWS, NEW_ROWS = make_orders(2500, seed=0), make_orders(4000, seed=1)
OPTIONS_BY_NAME = {
    "tree": {"folds": 2},
    "groups": {"by": "region", "folds": 2, "features": ["tier"]},
    "forest": {"algorithm": "forest", "n_trees": 8, "feature_sample": 1},
    "boosting": {"algorithm": "boosting", "n_trees": 3, "learning_rate": 0.8, "max_depth": 1, "folds": 2},
    "quantile": {"objective": "quantile", "quantile": 0.98, "folds": 2},
    "exposure": {"target": "visits", "objective": "poisson", "exposure": "years", "folds": 2},
}


@pytest.fixture(scope="module")
def models():
    with sqltree.connect() as db:
        return {
            name: db.train(TRAINING_ROWS, **{"target": "spend", "features": ["tier", "region"]} | options)
            for name, options in OPTIONS_BY_NAME.items()
        }


@pytest.mark.parametrize("name", OPTIONS_BY_NAME)
def test_interval_covers_new_rows_in_each_tier(db, models, name):
    model = sqltree.Model.from_json(models[name].to_json())
    scored = db.predict(model, NEW_ROWS, interval=0.8).df()
    lower, upper = scored.prediction_lower, scored.prediction_upper
    is_covered = scored[model.target.name].between(lower, upper)
    assert is_covered.groupby(scored.tier).mean().tolist() == pytest.approx([0.8, 0.8], abs=0.045)
    assert scored.get("expected_total", scored.prediction).between(lower, upper).all()
    assert lower.min() >= 0
    report = db.evaluate(model, NEW_ROWS, interval=0.8)
    assert (report.coverage, report.interval_width) == pytest.approx(
        (is_covered.mean(), (upper - lower).mean())
    )


@pytest.mark.parametrize("name", ["tree", "boosting", "exposure"])
def test_every_interface_gives_the_same_bounds(db, models, name):
    model, rows = models[name], NEW_ROWS.drop_duplicates(["tier", "years"]).sort_values("spend")
    expected = pytest.approx(db.predict(model, rows, interval=0.8).df()[BOUNDS].to_numpy())
    assert (
        np.array(
            [[model.predict_row(row, interval=0.8)[bound] for bound in BOUNDS] for _, row in rows.iterrows()]
        )
        == expected
    )
    db.predict(model, rows).to_table("scored")
    db.sql(f"CREATE TABLE orders AS SELECT {', '.join(rows)} FROM scored")
    db.save("m", model)
    target = model.target.name
    queries = [
        f"SELECT {', '.join(model.to_sql(bound, interval=0.8) for bound in BOUNDS)} FROM orders",
        model.to_dbt("orders", interval=0.8).replace("{{ ref('orders') }}", "orders"),
        str(model.to_sql_script("orders", interval=0.8)).removesuffix(";"),
        f"SELECT PredictLower({target}, 0.8), PredictUpper({target}, 0.8) FROM m NATURAL PREDICTION JOIN orders AS o",
    ]
    for query in queries:
        order_sql = "o.spend" if "PREDICTION JOIN" in query else "spend"
        assert db.sql(f"{query} ORDER BY {order_sql}").df().iloc[:, -2:].to_numpy(float) == expected
    connection = sqlite3.connect(":memory:")
    rows.to_sql("orders", connection)
    bounds_sql = ", ".join(model.to_sql(bound, dialect="sqlite", interval=0.8) for bound in BOUNDS)
    assert np.array(connection.execute(f"SELECT {bounds_sql} FROM orders").fetchall()) == expected
    connection.close()


def test_calibrate_cross_validates_training_rows_and_scores_new_ones(db):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(700, 2)), columns=["x", "y"])
    model = db.train(noise[:300], "y", prune="none", max_depth=6, bins=64)
    with pytest.raises(SqltreeError, match=r"db\.calibrate\(model, source\)"):
        db.predict(model, noise, interval=0.9)
    assert "coverage" not in db.evaluate(model, noise).get_metrics()
    for source in (noise[:300], noise[300:500]):
        assert db.evaluate(db.calibrate(model, source), noise[500:]).coverage == pytest.approx(0.9, abs=0.055)


def test_estimator_calibrates_and_gives_bounds():
    regressor = TreeRegressor(algorithm="cart").fit(TRAINING_ROWS[["tier"]], TRAINING_ROWS.spend)
    bounds = regressor.calibrate(NEW_ROWS[["tier"]], NEW_ROWS.spend).predict_interval(NEW_ROWS[["tier"]], 0.5)
    assert NEW_ROWS.spend.between(*bounds.T).mean() == pytest.approx(0.5, abs=0.02)


def make_sample(predictions, targets):
    return PredictionSample(predictions, targets, np.ones(len(targets)), np.ones(len(targets)))


@pytest.mark.parametrize("level", [0.01, 0.5, 0.93, 0.999, 0.9999])
def test_any_level_has_the_quantiles_of_the_residuals(level):
    generator = np.random.default_rng(0)
    predictions = generator.normal(size=100_000)
    calibration = calibrate_intervals(
        make_sample(predictions, predictions + generator.logistic(size=100_000)), False
    )
    [(lower, upper)] = calibration.compute_residual_bounds(level)
    assert upper - lower == pytest.approx(2 * np.log((1 + level) / (1 - level)), rel=0.1)


def test_frequent_zeros_give_a_lower_bound_of_zero_and_keep_the_level():
    generator = np.random.default_rng(0)
    targets = generator.exponential(size=5000) * (generator.random(5000) < 0.4)
    [(lower, upper)] = calibrate_intervals(
        make_sample(np.full(5000, 0.4), targets), True
    ).compute_residual_bounds(0.9)
    assert (lower, np.mean(targets <= 0.4 * (1 + upper))) == pytest.approx((-1, 0.9), abs=0.002)


def test_edited_model_loses_its_calibration(db, models):
    assert models["tree"].cut(0).calibration is db.refresh(models["tree"], NEW_ROWS).calibration is None


def test_invalid_input_is_named_in_error(db, models):
    model, classifier = models["tree"], db.train(NEW_ROWS[:50], "region", algorithm="cart", max_depth=0)
    document = json.loads(model.to_json())
    document["calibration"]["edges"].append(1e9)
    calls_by_message = {
        "between 0 and 1, such as 0.9, not 90": lambda: db.predict(model, NEW_ROWS, interval=90),
        "not True": lambda: model.predict_row({"tier": 1}, interval=True),
        "predicts the class 'region'": lambda: db.evaluate(classifier, NEW_ROWS, interval=0.9),
        "at least 10 rows": lambda: db.calibrate(model, NEW_ROWS[:9]),
        "infinite": lambda: db.calibrate(model, NEW_ROWS.assign(spend=np.inf)),
        "'years'": lambda: db.predict(models["exposure"], NEW_ROWS[["tier", "region"]], interval=0.9),
        "only with output='prediction_lower'": lambda: model.to_sql(interval=0.9),
        "do not match their bins": lambda: sqltree.Model.from_json(json.dumps(document)),
    }
    for message, call in calls_by_message.items():
        with pytest.raises(SqltreeError, match=message):
            call()


@pytest.mark.slow
def test_documented_commands_write_bounds(workdir):
    [block] = extract_code_blocks(ROOT / "docs" / "intervals.md", "sh")
    outputs = [run_command_line(line).output for line in block.strip().splitlines()]
    assert list(pd.read_csv("ranges.csv"))[-2:] == BOUNDS
    assert "80% prediction intervals" in outputs[3]
