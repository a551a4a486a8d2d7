"""The objectives for counts, amounts and quantiles, from training to scoring and evaluation."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import sqltree
from sqltree import Model, SqltreeError
from sqltree.compile.forms.selection import ScoringForm
from sqltree.compile.scoring_plan import plan_query
from sqltree.estimators import TreeRegressor
from tests.support.cli import run_command_line
from tests.support.engine_fixtures import create_table

SMALL_BOOSTING = {"algorithm": "boosting", "n_trees": 3, "max_depth": 2, "learning_rate": 0.5}
FEATURES = ["age", "region"]


def make_policies(row_count=400):
    """Return policies whose rate of `claims` per year is 2 where `age < 0`, and 0.3 elsewhere."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.normal(size=row_count).round(1),
            "region": rng.choice(["north", "south"], row_count),
            "years": rng.uniform(0.2, 2, row_count),
        }
    )
    rates = np.where(frame.age < 0, 2, 0.3)
    claims = rng.poisson(rates * frame.years)
    return frame.assign(claims=claims, paid=rng.gamma(2 * claims, 100), cost=rng.gamma(2, 100 * rates))


POLICIES = make_policies()
COUNTS = POLICIES[[*FEATURES, "years", "claims"]]


@pytest.fixture(scope="module")
def boosted_model():
    with sqltree.connect() as db:
        return db.train(COUNTS, "claims", exposure="years", **SMALL_BOOSTING)


def test_exposure_selects_poisson_regression_in_every_interface(train_frame):
    model = train_frame(
        COUNTS.astype({"claims": float}),
        "claims",
        algorithm="cart",
        exposure="years",
        max_depth=1,
        surrogates=0,
    )
    young = COUNTS[COUNTS.age < 0]
    prior_exposure = COUNTS.years.sum() / COUNTS.claims.sum()
    assert [feature.name for feature in model.features] == FEATURES
    assert model.root.row_count == len(COUNTS)
    assert model.predict_row({"age": -1})["prediction"] == pytest.approx(
        (young.claims.sum() + 1) / (young.years.sum() + prior_exposure)
    )


def test_command_line_takes_the_objective_options(tmp_path):
    COUNTS.to_csv(tmp_path / "counts.csv", index=False)
    result = run_command_line(
        f"train {tmp_path}/counts.csv --target claims --exposure years --tweedie-power 1.2 --max-depth 0"
    )
    assert "tweedie (power 1.2) regression tree for claims per years" in result.output


def test_expected_totals_sum_to_the_observed_total(db, boosted_model):
    tree = db.train(
        POLICIES, "paid", features=FEATURES, objective="tweedie", exposure="years", folds=2, max_depth=2
    )
    for model, target in ((boosted_model, "claims"), (tree, "paid")):
        scored = db.predict(model, POLICIES).df()
        assert scored.prediction.min() > 0 and scored.prediction.nunique() > 1
        assert scored.expected_total.sum() == pytest.approx(POLICIES[target].sum())


def test_rate_is_the_same_in_every_scoring_form(db, boosted_model):
    create_table(db, "t", COUNTS[FEATURES].reset_index())
    scored = db.predict(boosted_model, "t").df()
    assert "expected_total" not in scored
    db.save("frequency", boosted_model)
    queries = [
        f"SELECT {boosted_model.to_sql()} AS prediction FROM t",
        "SELECT frequency_prediction(t) AS prediction FROM t",
    ]
    for form in ScoringForm:
        plan = plan_query(Model.from_json(boosted_model.to_json()), db.engine.dialect, form=form)
        queries.append(plan.build_query("t", ["index"], plan.compile_outputs()))
    for query in queries:
        np.testing.assert_allclose(db.engine.fetch_df(query).prediction, scored.prediction)
    np.testing.assert_allclose(np.exp(db.explain(boosted_model, "t").df().score), scored.prediction)
    assert boosted_model.predict_row({**COUNTS.iloc[0], "years": 3}) == pytest.approx(
        {"prediction": scored.prediction[0], "expected_total": 3 * scored.prediction[0]}
    )


def test_estimator_predicts_totals():
    rows = COUNTS.drop(columns="claims")
    estimator = TreeRegressor(exposure="years", max_depth=0).fit(rows, COUNTS.claims)
    np.testing.assert_allclose(estimator.predict(rows), rows.years * COUNTS.claims.sum() / rows.years.sum())


@pytest.mark.parametrize(
    ("target", "options", "metric_name", "power"),
    [
        ("claims", {"exposure": "years", "algorithm": "forest", "n_trees": 2}, "poisson_deviance", 1),
        ("paid", {"exposure": "years", "tweedie_power": 1.3, **SMALL_BOOSTING}, "tweedie_deviance", 1.3),
        ("cost", {"objective": "gamma", "algorithm": "cart"}, "gamma_deviance", 2),
        ("cost", {"quantile": 0.8, **SMALL_BOOSTING}, "pinball_loss", None),
    ],
)
def test_loss_matches_scikit_learn_and_beats_a_constant(db, target, options, metric_name, power):
    create_table(db, "policies", POLICIES)
    model = db.train("policies", target, features=FEATURES, **{"max_depth": 2, **options})
    scored = db.predict(model, "policies").df()
    exposure = scored.years if "exposure" in options else np.ones(len(scored))

    def compute_loss(rates):
        if power is None:
            return metrics.mean_pinball_loss(scored[target], rates, alpha=0.8)
        deviance = metrics.mean_tweedie_deviance(
            scored[target] / exposure, rates, sample_weight=exposure, power=power
        )
        return deviance * exposure.mean()

    assert getattr(db.evaluate(model, "policies"), metric_name) == pytest.approx(
        compute_loss(scored.prediction)
    )
    assert compute_loss(scored.prediction) < 0.8 * compute_loss(np.full(len(scored), model.root.value))


def test_leaves_predict_exact_quantiles_despite_outliers(db):
    rows = POLICIES.assign(cost=POLICIES.cost.where(POLICIES.index % 25 > 0, 1e12))
    create_table(db, "policies", rows)
    model = db.train("policies", "cost", features=FEATURES, objective="absolute_error", folds=2, max_depth=2)
    leaves = db.predict(model, "policies").df().groupby("leaf")
    assert model.root.split.branches[0].feature.name == "age"
    assert model.root.value == pytest.approx(rows.cost.median())
    np.testing.assert_allclose(leaves.prediction.first(), leaves.cost.median())


def test_server_engine_fits_rates_and_quantiles(server_db):
    create_table(server_db, "policies", POLICIES)
    options = {"features": ["age"], "max_depth": 1, "key": False}
    rates = server_db.train(
        "policies", "paid", objective="tweedie", exposure="years", algorithm="boosting", n_trees=1, **options
    )
    assert server_db.evaluate(rates, "policies").bias == pytest.approx(0, abs=1e-6)
    medians = server_db.train("policies", "cost", objective="absolute_error", algorithm="cart", **options)
    assert medians.root.value == pytest.approx(POLICIES.cost.median())


def test_refresh_keeps_the_objective(db):
    options = {"features": FEATURES, "algorithm": "cart", "max_depth": 1, "surrogates": 0}
    new_rows = POLICIES.assign(claims=POLICIES.claims.where(POLICIES.age < 0, 0), cost=POLICIES.cost**2)
    young = new_rows[new_rows.age < 0]
    rates = db.refresh(db.train(POLICIES, "claims", exposure="years", **options), new_rows)
    assert rates.predict_row({"age": -1})["prediction"] == pytest.approx(
        young.claims.sum() / young.years.sum()
    )
    assert 0 < rates.predict_row({"age": 1})["prediction"] < 0.01
    quantiles = db.refresh(db.train(POLICIES, "cost", quantile=0.9, **options), new_rows)
    assert quantiles.root.value == pytest.approx(
        np.quantile(new_rows.cost, 0.9, method="averaged_inverted_cdf")
    )


@pytest.mark.parametrize(
    "options", [{"objective": "tweedie", "exposure": "years"}, {"quantile": 0.8}], ids=str
)
def test_model_is_independent_of_row_order_and_unit(db, options):
    original, shuffled, rescaled = (
        db.train(rows, "paid", features=FEATURES, row_sample=0.8, **options, **SMALL_BOOSTING)
        for rows in (
            POLICIES,
            POLICIES.sample(frac=1, random_state=0),
            POLICIES.assign(paid=POLICIES.paid * 1000),
        )
    )
    assert shuffled.body == original.body
    assert rescaled.body.conditions == original.body.conditions


def test_rows_without_exposure_are_left_out(db):
    rows = pd.concat([COUNTS, COUNTS[:2].assign(years=[0, None], claims=[0, 5])])
    model = db.train(rows, "claims", exposure="years", algorithm="cart", max_depth=0)
    assert model.rows_left_out == {"the exposure is NULL or 0": 2}
    assert db.evaluate(model, rows).bias == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"claims": -1}, {"objective": "poisson"}, "target 'claims' .* holds -1"),
        ({}, {"objective": "gamma"}, "target 'claims' .* holds 0"),
        ({"claims": 0}, {"objective": "tweedie"}, "'claims' is 0 in every row"),
        ({"years": -2}, {"exposure": "years"}, "exposure 'years' .* holds -2"),
        ({"years": 0}, {"exposure": "years"}, "holds 0 in a row where 'claims' is positive"),
        ({}, {"exposure": "region"}, "exposure 'region' is VARCHAR"),
        ({"claims": "a"}, {"objective": "poisson"}, "needs a numeric target"),
        ({}, {"objective": "poisson", "task": "classification"}, "is for regression"),
        ({}, {"objective": "quantile", "exposure": "years"}, "exposure has no meaning"),
        ({}, {"objective": "poisson", "algorithm": "chaid"}, "splits by its own loss"),
        ({}, {"quantile": 0.9, "algorithm": "forest"}, "A forest cannot take quantile"),
    ],
)
def test_invalid_input_is_refused_by_name(db, columns, options, message):
    with pytest.raises(SqltreeError, match=message):
        db.train(COUNTS[:30].assign(**columns), "claims", **options)
