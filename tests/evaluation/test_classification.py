"""Classification metrics from grouped counts, checked against scikit-learn and hand-computed values."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy.stats import ks_2samp
from sklearn import metrics
from sklearn.calibration import calibration_curve

from sqltree import SqltreeError
from tests.support.evaluation_data import IMBALANCED_SQL, generate_rows, train_tree

THREE_CLASS_EDGES = (-0.5, 0.8)
MAILING_PROFIT = {1: {"mail": 19, "skip": 0}, 0: {"mail": -1, "skip": 0}}


def score_rows(db, model, frame, classes):
    """Return the scored rows and their probability matrix, which is 0 for the `classes` that the model lacks."""
    scored = db.predict(model, frame, probabilities=True).df()
    columns = [f"probability_{name}" for name in classes]
    return scored, scored.reindex(columns=columns, fill_value=0.0).to_numpy()


@pytest.mark.parametrize("class_edges", [(0.5,), THREE_CLASS_EDGES])
@pytest.mark.parametrize(("algorithm", "weight"), [("cart", None), ("cart", "w"), ("c45", "w")])
def test_metrics_match_scikit_learn(db, algorithm, class_edges, weight):
    model = train_tree(db, generate_rows(0, class_edges), max_depth=3, algorithm=algorithm, weight=weight)
    test_rows = generate_rows(1, class_edges)
    report = db.evaluate(model, test_rows, label="b")
    scored, probabilities = score_rows(db, model, test_rows, report.classes)
    y, predicted, weights = scored.y, scored.prediction, scored.w if weight else None
    weighted = {"sample_weight": weights}
    is_positive, positive_probability = y == "b", scored.probability_b
    auc_scores = probabilities if len(class_edges) > 1 else positive_probability
    recalls = metrics.recall_score(y, predicted, average=None, **weighted)
    expected = {
        "accuracy": metrics.accuracy_score(y, predicted, **weighted),
        "auc": metrics.roc_auc_score(y, auc_scores, multi_class="ovr", **weighted),
        "log_loss": metrics.log_loss(y, probabilities, **weighted),
        "brier": metrics.brier_score_loss(y, probabilities, pos_label="b", **weighted),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted, **weighted),
        "geometric_mean": recalls.prod() ** (1 / len(recalls)),
        "macro_f1": metrics.f1_score(y, predicted, average="macro", **weighted),
        "kappa": metrics.cohen_kappa_score(y, predicted, **weighted),
        "precision": metrics.precision_score(is_positive, predicted == "b", **weighted),
        "recall": recalls[1],
        "average_precision": metrics.average_precision_score(is_positive, positive_probability, **weighted),
        "observed_rate": np.average(is_positive, weights=weights),
        "predicted_rate": np.average(positive_probability, weights=weights),
    }
    summary = dict(report.summary().values)
    assert {name: summary[name] for name in expected} == approx(expected, rel=1e-9)
    assert report.f_score(2) == approx(metrics.fbeta_score(is_positive, predicted == "b", beta=2, **weighted))
    assert report.confusion.to_numpy() == approx(metrics.confusion_matrix(y, predicted, **weighted))
    assert list(report.per_class.recall) == approx(recalls)
    false_positive_rates, true_positive_rates, thresholds = metrics.roc_curve(
        is_positive, positive_probability, drop_intermediate=False, **weighted
    )
    assert report.roc.to_numpy() == approx(
        np.column_stack([thresholds, false_positive_rates, true_positive_rates])
    )
    if not weight:
        samples = positive_probability[is_positive], positive_probability[~is_positive]
        assert report.ks == approx(ks_2samp(*samples, method="asymp").statistic)
        curve = np.column_stack(
            calibration_curve(is_positive, positive_probability, n_bins=10, strategy="uniform")
        )
        assert report.calibration[["observed", "predicted"]].to_numpy() == approx(curve)


def test_absent_classes_unseen_classes_and_null_targets_are_reported(db):
    model = train_tree(db, generate_rows(0, THREE_CLASS_EDGES))
    test_rows = generate_rows(1, (*THREE_CLASS_EDGES, 1.8)).query("y != 'a'").reset_index(drop=True)
    test_rows.loc[:4, "y"] = None
    report = db.evaluate(model, test_rows)
    scored, probabilities = score_rows(db, model, test_rows[5:], "abcd")
    assert report.rows_left_out == {"no target": 5}
    assert report.accuracy == approx(metrics.accuracy_score(scored.y, scored.prediction))
    assert report.log_loss == approx(metrics.log_loss(scored.y, probabilities, labels=list("abcd")))
    aucs = [metrics.roc_auc_score(scored.y == name, probabilities[:, "abcd".index(name)]) for name in "bcd"]
    assert report.auc == approx(np.mean(aucs))
    assert report.confusion.loc["a"].sum() == report.confusion["d"].sum() == 0
    assert "no rows here: a." in str(report)
    assert "not seen in training: d." in str(report)
    assert math.isnan(db.evaluate(model, test_rows.query("y == 'b'")).auc)


def test_priors_reweight_metrics_but_not_observed_counts(db):
    model = db.train(IMBALANCED_SQL, "y", algorithm="cart", weight="n", priors="balanced")
    report = db.evaluate(model, IMBALANCED_SQL)
    assert report.accuracy == approx((98 / 188 + 10 / 12) / 2)
    assert (
        report.observed_accuracy
        == db.evaluate(model, IMBALANCED_SQL, priors="observed").accuracy
        == 108 / 200
    )
    assert db.evaluate(model, IMBALANCED_SQL, priors={0: 0.9, 1: 0.1}).accuracy == approx(
        0.9 * 98 / 188 + 1 / 12
    )
    assert report.confusion.values.tolist() == [[98, 90], [2, 10]]
    assert db.evaluate(model, IMBALANCED_SQL, weight=False).rows == 4


@pytest.mark.parametrize(
    ("train_options", "evaluate_options"),
    [({"profit": MAILING_PROFIT}, {}), ({}, {"profit": MAILING_PROFIT})],
)
def test_lift_and_profit_match_hand_computed_values(db, train_options, evaluate_options):
    model = db.train(IMBALANCED_SQL, "y", algorithm="cart", prune="none", weight="n", **train_options)
    report = db.evaluate(model, IMBALANCED_SQL, **evaluate_options)
    assert report.gini == approx(0.02 * 0.98 + 0.1 * 0.9)
    assert report.lift_at(0.1) == report.lift_at(0.1, by="profit") == approx(10 / 6)
    assert report.gain_at(0.75) == approx(11 / 12)  # half of the tied rows hold half of their positives
    assert list(report.lift.gain[[4, 9]]) == approx([10 / 12, 1])
    assert report.mean_profit == approx((10 * 19 - 90) / 200)
    assert report.decisions.values.tolist() == [[90, 98], [10, 2]]
    assert report.profit_curve()[["top", "profit"]].values.tolist() == [[0, 0], [0.5, 100], [1, 40]]


def test_loss_matrix_is_applied_to_model_predictions_unless_it_decides(db):
    model = db.train(IMBALANCED_SQL, "y", algorithm="cart", prune="none", weight="n")
    assert db.evaluate(model, IMBALANCED_SQL, loss={1: {0: 50}}, decide=True).mean_loss == approx(188 / 200)
    kept = db.evaluate(model, IMBALANCED_SQL, loss={1: {0: 50}})
    assert kept.mean_loss == approx(12 * 50 / 200)


def test_rank_error_is_mean_rank_distance_of_ordered_target(db):
    frame = generate_rows(0, THREE_CLASS_EDGES)
    model = train_tree(db, frame, max_depth=2, ordinal={"y": ["c", "b", "a"]})
    scored = db.predict(model, frame).df()
    expected = (scored.y.map(ord) - scored.prediction.map(ord)).abs().mean()
    assert db.evaluate(model, frame).rank_error == approx(expected)


@pytest.mark.parametrize(
    "target_sql", ["i > 1", "DATE '2024-01-01' + (i // 2)::INT", "(i // 2 / 10)::DECIMAL(3, 1)"]
)
def test_boolean_date_and_decimal_classes_are_matched(db, target_sql):
    query = f"SELECT i % 4 AS x, {target_sql} AS y FROM range(4) t(i)"
    report = db.evaluate(db.train(query, "y", algorithm="id3", task="classification"), query)
    assert report.confusion.values.tolist() == [[2, 0], [0, 2]]


def test_inapplicable_metric_is_named_in_error(db):
    report = db.evaluate(db.train(IMBALANCED_SQL, "y", weight="n"), IMBALANCED_SQL)
    assert not hasattr(report, "rmse")
    with pytest.raises(SqltreeError, match="no measure 'rmse' in a classification"):
        _ = report.rmse
    with pytest.raises(SqltreeError, match="needs a profit or loss matrix"):
        report.profit_curve()
