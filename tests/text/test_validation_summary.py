"""The weight type, key, date and effective sample size in the printed model, its intervals and `refresh`."""

import numpy as np
import pandas as pd
import pytest

import sqltree
from tests.support.interfaces import make_base_table, make_customer_panel

BASE = make_base_table(0, 400)
SURVEY = BASE.assign(w=np.random.default_rng(0).integers(500, 3000, len(BASE)))
STUMP = {"max_depth": 1, "prune": "none"}


def compute_kish_size(weights):
    return weights.sum() ** 2 / (weights**2).sum()


def compute_interval_widths(model):
    rules = model.rules()
    return list(rules.high - rules.low)


def test_independent_unweighted_rows_print_no_validation_footnote(db):
    assert str(db.train(BASE, "y", **STUMP)).endswith("Numeric features: a, b, c, d, e")


def test_model_and_report_state_weight_type_key_and_date(db):
    survey_model = db.train(SURVEY, "y", weight="w", **STUMP)
    sample_size = f"{compute_kish_size(SURVEY.w):.0f}"
    assert f"Effective sample size: {sample_size}" in str(survey_model)
    panel = make_customer_panel(0, 100, 4)
    panel = panel.assign(as_of=pd.Timestamp("2025-01-01") + pd.to_timedelta(panel.pop("month"), "D"))
    for model, expected_lines in [
        (survey_model, ["Weight: w (sample weights", "Effective sample size"]),
        (
            db.train(SURVEY, "y", weight="w", weight_type="frequency", **STUMP),
            ["Weight: w (frequency weights"],
        ),
        (
            db.train(panel, "y", key="customer_id", date="as_of", max_depth=1),
            ["Key: customer_id", "Date: as_of"],
        ),
        (db.train(pd.concat([BASE] * 2), "y", **STUMP), ["Duplicate rows share a fold"]),
    ]:
        text, html = str(model), model.report().html
        assert all(line in text and line in html for line in expected_lines), text


@pytest.mark.parametrize("target", ["y", "b"])
def test_weight_scale_and_copies_do_not_narrow_intervals(db, target):
    options = {"guide": {"column": "a", "at": 0}, **STUMP}
    expected = pytest.approx(compute_interval_widths(db.train(BASE, target, **options)))
    for weight in (1 / 400, 1000.5):
        assert (
            compute_interval_widths(db.train(BASE.assign(w=weight), target, weight="w", **options))
            == expected
        )
    assert compute_interval_widths(db.train(pd.concat([BASE] * 4), target, **options)) == expected


def test_refresh_describes_weights_of_new_rows(any_engine_db):
    db = any_engine_db
    model = db.train(SURVEY, "y", weight="w", **STUMP)
    new_rows = SURVEY[:200].assign(other=lambda frame: frame.w**2 / 7)
    refreshed = db.refresh(model, new_rows)
    assert sqltree.Model.from_json(refreshed.to_json()) == refreshed
    assert refreshed.validation.effective_sample_size == pytest.approx(compute_kish_size(new_rows.w))
    reweighted = db.refresh(model, new_rows, weight="other")
    assert reweighted.validation.effective_sample_size == pytest.approx(compute_kish_size(new_rows.other))
    assert "Weight: other (sample weights" in str(reweighted)
    unweighted = db.refresh(model, new_rows, weight=False).validation
    assert (unweighted.weight_type, unweighted.effective_sample_size) == (None, 200)


def test_refresh_keeps_key_while_new_rows_have_several_entities(db):
    panel = make_customer_panel(0, 100, 4)
    model = db.train(panel, "y", key="customer_id", **STUMP)
    assert db.refresh(model, panel).validation == model.validation
    half = db.refresh(model, panel[:200]).validation
    assert (half.key, half.effective_sample_size) == ("customer_id", pytest.approx(50))
    assert db.refresh(model, panel[:4]).validation.key is None
