"""Forests, boosted trees, C5.0 votes, rule sets and per-group models work in every interface that a tree does."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn import metrics

import sqltree
from sqltree import SqltreeError
from sqltree.evaluation import grouping, regression_queries, score_bins
from tests.support.engine_fixtures import create_table

MODEL_OPTIONS = {
    "forest": {"algorithm": "forest", "n_trees": 4},
    "boosting": {"algorithm": "boosting", "n_trees": 4},
    "vote": {"algorithm": "c50", "n_trees": 3},
    "rules": {"algorithm": "c45", "rules": True},
    "by": {"algorithm": "cart", "by": "g"},
    "fractional": {"algorithm": "c45"},
}
PROFIT = {
    "a": {"yes": 3, "no": 0, "ask": 1},
    "b": {"yes": -1, "no": 0, "ask": 0},
    "c": {"yes": -4, "no": 0, "ask": -1},
}


def generate_rows(seed, row_count=400):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, row_count))
    amount = x + z / 2 + rng.normal(0, 0.5, row_count)
    frame = pd.DataFrame({"x": x, "z": z}).mask(rng.random((row_count, 2)) < 0.1)
    y = np.array(list("abc"))[np.digitize(amount, (-0.5, 0.8))]
    return frame.assign(
        g=rng.choice(["n", "s"], row_count), y=y, amount=1e9 + amount, w=rng.integers(0, 4, row_count)
    )


@pytest.fixture(scope="module")
def db():
    """A session with the tables `training_rows` and `t`, and a saved model of each type."""
    with sqltree.connect() as session:
        create_table(session, "training_rows", generate_rows(0))
        create_table(session, "t", generate_rows(1))
        for name, options in MODEL_OPTIONS.items():
            model = session.train("training_rows", "y", exclude=["amount", "w"], max_depth=3, **options)
            session.save(name, model)
        regressor = session.train(
            "training_rows", "amount", features=["x", "z"], max_depth=3, **MODEL_OPTIONS["boosting"]
        )
        session.save("regressor", regressor)
        yield session


def fetch_rows(db, statement):
    return db.engine.fetch_all(db.sql(statement).sql)


@pytest.mark.parametrize("name", MODEL_OPTIONS)
def test_every_scoring_interface_gives_same_outputs(db, name):
    model, join = db.load(name), f"[{name}] NATURAL PREDICTION JOIN t"
    scored = db.predict(model, "t", probabilities=True).df()
    assert ("leaf" in scored) == (name in ("rules", "by", "fractional"))
    assert scored.prediction.nunique() == 3
    for query in (
        f"SELECT {model.to_sql()}, {model.to_sql('probability', 'b')} FROM t",
        f"SELECT {name}_prediction(t), {name}_probability(t, 'b') FROM t",
        f"SELECT y, PredictProbability(y, 'b') FROM {join}",
    ):
        labels, probabilities = zip(*fetch_rows(db, query), strict=True)
        assert list(labels) == list(scored.prediction)
        assert list(probabilities) == approx(list(scored.probability_b))
    expected = db.predict(model, "t").df()
    for query in (
        f"FROM {name}_predict('t')",
        f"FROM {join}",
        f"SELECT * FROM {join} WHERE Predict(y) IS NOT NULL",
    ):
        pd.testing.assert_frame_equal(db.sql(query).df(), expected)
    histograms = db.sql(f"SELECT FLATTENED PredictHistogram(y) FROM {join}").df()
    assert list(histograms["$PROBABILITY"][::3]) == approx(list(scored.probability))
    node_count = sum(len(tree.nodes) for tree in model.trees) or model.n_leaves
    [(name_count, top_level_count, reported_child_count)] = fetch_rows(
        db,
        f"""SELECT count(DISTINCT NODE_UNIQUE_NAME), count_if(PARENT_UNIQUE_NAME = 'model'),
        max(CHILDREN_CARDINALITY) FILTER (NODE_TYPE = 1) FROM [{name}].CONTENT""",
    )
    assert (name_count, top_level_count) == (1 + node_count, reported_child_count)


@pytest.mark.parametrize("name", ["forest", "boosting", "rules"])
def test_each_tree_is_compiled_once_for_any_number_of_outputs(db, name):
    model, join = db.load(name), f"{name} NATURAL PREDICTION JOIN t"
    reference_count = db.predict(model, "t").sql.count('"x"')
    assert db.predict(model, "t", probabilities=True).sql.count('"x"') == reference_count
    functions = "" if name == "rules" else ", PredictProbability(y, 'a'), PredictHistogram(y), Predict(y)"
    assert db.sql(f"SELECT *{functions} FROM {join}").sql.count('"x"') == reference_count


def test_leaf_statistics_are_rejected_for_ensemble_and_available_for_rule_set(db):
    for function in ("PredictNodeId", "PredictSupport"):
        with pytest.raises(SqltreeError, match="no one leaf"):
            db.sql(f"SELECT {function}(y) FROM forest NATURAL PREDICTION JOIN t")
    with pytest.raises(SqltreeError, match="no statistics by leaf"):
        _ = db.evaluate(db.load("forest"), "t").leaves
    assert db.evaluate(db.load("rules"), "training_rows").leaves.eval("rows == training_rows").all()


@pytest.mark.parametrize("max_groups", [grouping.MAX_FETCHED_GROUPS, 1])
@pytest.mark.parametrize("name", ["boosting", "vote", "fractional"])
def test_exact_and_binned_classification_metrics_match_scikit_learn(db, name, max_groups, monkeypatch):
    source = "SELECT * REPLACE (CASE WHEN z > 2 THEN NULL WHEN z < -2 THEN 'new' ELSE y END AS y) FROM t"
    model, options = db.load(name), {"weight": "w", "label": "a", "profit": PROFIT}
    exact = db.evaluate(model, source, **options)
    monkeypatch.setattr(grouping, "MAX_FETCHED_GROUPS", max_groups)
    report = db.evaluate(model, source, **options)
    scored = db.predict(model, source, probabilities=True).df().dropna(subset="y")
    probabilities, weighted = scored.filter(like="probability_").assign(new=0.0), {"sample_weight": scored.w}
    assert bool(report.binned) == (max_groups == 1) == ("ranked together" in str(report))
    assert report.rows_left_out == exact.rows_left_out != {}
    assert report.accuracy == approx(metrics.accuracy_score(scored.y, scored.prediction, **weighted))
    assert report.log_loss == approx(metrics.log_loss(scored.y, probabilities, **weighted))
    assert report.brier == approx(metrics.brier_score_loss(scored.y, probabilities, **weighted))
    expected_auc = metrics.roc_auc_score(scored.y, probabilities, multi_class="ovr", **weighted)
    assert report.auc == approx(expected_auc, abs=1e-3)
    assert report.mean_profit == approx(exact.mean_profit)
    assert report.profit_curve().profit.max() == approx(exact.profit_curve().profit.max(), rel=0.01)


def test_binned_regression_metrics_match_scikit_learn(db, monkeypatch):
    monkeypatch.setattr(grouping, "MAX_FETCHED_GROUPS", 1)
    monkeypatch.setattr(regression_queries, "_PREDICTION_BIN_COUNT", 4)
    model = db.load("regressor")
    report, scored = db.evaluate(model, "t"), db.predict(model, "t").df()
    actual, predicted = scored.amount, scored.prediction
    assert len(report.predictions) <= 5 < predicted.nunique()
    assert report.r2 == approx(metrics.r2_score(actual, predicted))
    assert report.mae == approx(metrics.mean_absolute_error(actual, predicted))
    assert report.max_error == approx(metrics.max_error(actual, predicted))


def test_fetched_group_count_is_independent_of_row_count(db, monkeypatch):
    monkeypatch.setattr(grouping, "MAX_FETCHED_GROUPS", 50)
    monkeypatch.setattr(score_bins, "_MAX_SCORE_BINS", 16)
    source = (
        "SELECT sin(i) * 2 AS x, cos(i * 7) * 2 AS z, 'n' AS g, ['a', 'b', 'c'][1 + i % 3] AS y "
        "FROM range(5000) r(i)"
    )
    report = db.evaluate(db.load("boosting"), source)
    assert report.rows == 5000
    assert len(report.counts) <= 9
    assert len(report.roc) <= 18


def test_dmx_trains_and_cross_validates_forest_and_rule_set(db):
    db.sql("""
        CREATE MINING STRUCTURE s (x DOUBLE DISCRETIZED, z DOUBLE DISCRETIZED, y TEXT DISCRETE);
        ALTER MINING STRUCTURE s ADD MINING MODEL f (x, z, y PREDICT) USING forest (n_trees = 2, max_depth = 2);
        ALTER MINING STRUCTURE s ADD MINING MODEL r (x, z, y PREDICT) USING c50 (rules = true, max_depth = 2);
        INSERT INTO s training_rows""")
    [(edges,)] = fetch_rows(db, "SELECT quantile_disc(x, [0.2, 0.4, 0.6, 0.8]) FROM training_rows")
    bucket_sql = " + ".join(f"(x > {edge:.17e})::INT" for edge in edges)
    for name in ("f", "r"):  # thresholds are on bucket edges, so all the rows of a bucket get the same score
        query = f"""
            SELECT max(n) FROM (SELECT count(DISTINCT PredictProbability(y, 'a')) AS n
            FROM {name} NATURAL PREDICTION JOIN (SELECT x, 0 AS z FROM training_rows WHERE x IS NOT NULL)
            GROUP BY {bucket_sql})"""
        assert fetch_rows(db, query) == [(1,)]
    results = db.sql("CALL SystemGetCrossValidationResults(s, f, 2, 0, 'y')").df()
    assert results.Value[results.Measure == "Pass"].sum() > 200


def test_estimators_support_forest_and_rule_set(db):
    features, training_rows = ["x", "z", "g"], generate_rows(0)
    X, y, new_rows = training_rows[features], training_rows.y, generate_rows(1)[features]
    forest = sqltree.TreeClassifier(max_depth=2, **MODEL_OPTIONS["forest"]).fit(X, y)
    scored = db.predict(forest.model_, new_rows, probabilities=True).df()
    assert list(forest.predict(new_rows)) == list(scored.prediction)
    assert forest.predict_proba(new_rows) == approx(scored.filter(like="probability_").to_numpy())
    assert forest.apply(new_rows).shape == (400, 4)
    assert forest.feature_importances_.argmax() == 0
    rule_set = sqltree.TreeClassifier(max_depth=2, **MODEL_OPTIONS["rules"]).fit(X, y)
    assert list(rule_set.apply(new_rows)) == list(db.predict(rule_set.model_, new_rows).df().leaf)
