"""Drift statistics, checked against hand-computed values and the output of `predict`."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from sqltree import SqltreeError
from tests.support.scoring_data import (
    AUTO,
    BOOSTING,
    C45,
    CART,
    ID3,
    NEW_ROWS,
    TRAINING_ROWS,
    format_options_id,
    get_customer_model,
)


def test_psi_needs_no_target_and_is_finite_for_empty_leaf(db):
    model = db.train(pd.DataFrame({"x": [0, 1] * 50, "y": ["a", "b"] * 50}), "y")
    new_rows = pd.DataFrame({"x": [0] * 80 + [1] * 20 + [0] * 7, "month": ["may"] * 100 + ["sep"] * 7})
    drift = db.drift(model, new_rows, "month").df()
    empty_leaf_psi = 0.5 * math.log(2) + (1e-4 - 0.5) * math.log(2e-4)
    assert drift.psi.tolist() == [pytest.approx(0.416, abs=5e-4), pytest.approx(empty_leaf_psi)]
    assert "actual" not in drift
    leaves = db.drift(model, new_rows, "month", by_leaf=True).df()
    assert leaves.rows.tolist() == [80, 20, 7, 0]
    assert leaves.groupby("period").psi.sum().tolist() == pytest.approx(drift.psi.tolist())


@pytest.mark.parametrize(
    "options",
    [CART, C45, ID3, {"rules": True}, {"by": "channel", "features": ["age"]}],
    ids=format_options_id,
)
def test_training_rows_have_no_drift(db, options):
    model = get_customer_model("bad", **options)
    [drift] = db.drift(model, TRAINING_ROWS).df().to_dict("records")
    assert (drift["rows"], drift["psi"], drift.get("unseen_channel", 0)) == pytest.approx(
        (300, 0, 0), abs=1e-9
    )


@pytest.mark.parametrize(
    ("target", "options"),
    [("bad", CART), ("bad", C45), ("spend", AUTO), ("bad", BOOSTING)],
    ids=format_options_id,
)
def test_monthly_statistics_match_scored_rows(db, target, options):
    is_ensemble = "n_trees" in options
    model = get_customer_model(target, **options, guide=None if is_ensemble else {"column": "channel"})
    rows = NEW_ROWS.assign(**{target: NEW_ROWS[target].where(NEW_ROWS.index % 5 > 0)})
    drift = db.drift(model, rows, "day", baseline=TRAINING_ROWS if is_ensemble else None).df()
    scored = db.predict(model, rows, probabilities=target == "bad").df()
    score = scored.probability_1 if target == "bad" else scored.prediction
    expected = {
        "predicted": score,
        "actual": rows[target],
        "expected": score.where(rows[target].notna()),
        "null_age": rows.age.isna(),
        "null_channel": rows.channel.isna(),
        "unseen_channel": rows.channel == "app",
    }
    assert [str(period)[:10] for period in drift.period] == ["2025-01-01", "2025-02-01", "2025-03-01"]
    for name, values in expected.items():
        assert drift[name].tolist() == pytest.approx(values.groupby(rows.day.dt.month).mean().tolist()), name
    metric_name = "auc" if target == "bad" else "rmse"
    evaluations = [db.evaluate(model, month_rows) for _, month_rows in rows.groupby(rows.day.dt.month)]
    expected_metrics = [getattr(evaluation, metric_name) for evaluation in evaluations]
    assert drift[metric_name].tolist() == pytest.approx(expected_metrics, abs=4e-3)


def test_ensemble_psi_uses_score_bins_of_baseline(db):
    model = get_customer_model("spend", algorithm="forest", n_trees=5)
    with pytest.raises(SqltreeError, match="baseline"):
        db.drift(replace(model, distributions=None), NEW_ROWS)
    assert db.drift(model, TRAINING_ROWS, baseline=TRAINING_ROWS).df().psi[0] == pytest.approx(0)
    bins = db.drift(model, NEW_ROWS, baseline=TRAINING_ROWS, by_leaf=True).df()
    assert len(bins) > 5
    for rows, shares in ((TRAINING_ROWS, bins.baseline_share), (NEW_ROWS, bins.share)):
        counts, _ = np.histogram(db.predict(model, rows).df().prediction, [-np.inf, *bins.low[1:], np.inf])
        assert shares.tolist() == pytest.approx((counts / len(rows)).tolist())


def test_expected_rate_uses_weights_and_is_corrected_for_priors(db):
    rows = [("p", 0, 98), ("p", 1, 2), ("q", 0, 90), ("q", 1, 10)]
    frame = pd.DataFrame(rows, columns=["x", "y", "n"])
    model = db.train(frame, "y", weight="n", priors="balanced", prune="none")
    leaves = db.drift(model, frame, by_leaf=True).df().sort_values("actual")
    assert [*leaves.actual, *leaves.expected] == pytest.approx([0.02, 0.1] * 2)
    assert db.drift(model, frame, weight=False).df().rows[0] == 4
    with pytest.raises(SqltreeError, match="holds -"):
        db.drift(model, frame.assign(n=-frame.n))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": "days"}, "Did you mean 'day'"),
        ({"period": "day", "every": "months"}, "Did you mean 'month'"),
        ({"period": "channel", "every": "week"}, "needs dates"),
        ({"baseline": TRAINING_ROWS[:0]}, "no rows to compare"),
    ],
)
def test_invalid_option_is_named_in_error(db, options, message):
    model = get_customer_model("band", **CART)
    with pytest.raises(SqltreeError, match=message):
        db.drift(model, NEW_ROWS, **options)


def test_swapped_arguments_raise_usage_error(db):
    model = get_customer_model("band", **CART)
    with pytest.raises(SqltreeError, match="Model first"):
        db.drift(NEW_ROWS, model)
