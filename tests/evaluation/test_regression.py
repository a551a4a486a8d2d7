"""Regression metrics from grouped sums, checked against scikit-learn."""

import numpy as np
import pytest
from pytest import approx
from sklearn import metrics

from tests.support.evaluation_data import generate_rows, train_tree


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("missing", ["surrogate", "fractional"])
def test_metrics_match_scikit_learn_for_target_with_large_offset(db, missing, weight):
    model = train_tree(db, generate_rows(0, None), missing=missing)
    test_rows = generate_rows(1, None)
    report = db.evaluate(model, test_rows, weight=weight)
    scored = db.predict(model, test_rows).df()
    actual, predicted, weights = scored.y, scored.prediction, scored.w if weight else None
    assert report.rmse == approx(metrics.root_mean_squared_error(actual, predicted, sample_weight=weights))
    assert report.mae == approx(metrics.mean_absolute_error(actual, predicted, sample_weight=weights))
    assert report.r2 == approx(metrics.r2_score(actual, predicted, sample_weight=weights))
    assert report.max_error == approx(metrics.max_error(actual, predicted))
    assert report.bias == approx(np.average(predicted - actual, weights=weights))
    assert "rmse" in str(report)


def test_lift_row_counts_are_exact_for_huge_target(db):
    query = "SELECT i % 50 AS x, 1e16 + i % 50 * 1e3 AS y FROM range(240) t(i)"
    lift = db.evaluate(db.train(query, "y", max_depth=1), query).lift
    assert lift["rows"].iloc[-1] == 240
