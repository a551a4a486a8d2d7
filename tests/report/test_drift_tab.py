"""The report's Drift tab."""

import pytest

from sqltree import SqltreeError
from tests.support.scoring_data import CART, NEW_ROWS, get_customer_model


def test_drift_tab_names_the_shifted_column_and_needs_no_target(db):
    model = get_customer_model("bad", **CART)
    rows = NEW_ROWS.drop(columns="bad").assign(
        batch="<b>$x$", age=NEW_ROWS.age.where(NEW_ROWS.day < "2025-03-01", 999)
    )
    html = db.report(
        model, rows.assign(bad=NEW_ROWS.bad.where(NEW_ROWS.day < "2025-03-01")), period="day"
    ).html
    assert "</svg>Actual</li>" in html and "</svg>Predicted</li>" in html  # the last period has no labels yet
    assert "age has shifted in 1 of 3 periods: 2025-03." in html
    text_period_html = db.report(model, rows, period="batch").html
    assert "&lt;b&gt;$x$" in text_period_html
    assert "<b>$x$" not in text_period_html
    with pytest.raises(SqltreeError, match="needs period"):
        db.report(model, rows, every="week")
