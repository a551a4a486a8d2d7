"""The options `priors`, `loss` and `profit`, and the rejection of conflicting options."""

import pandas as pd
import pytest

import sqltree

IMBALANCED = pd.DataFrame({"x": list("ppqq"), "y": ["good", "bad"] * 2, "n": [98, 2, 90, 10]})


def test_leaf_chooses_decision_with_highest_expected_profit():
    sales = pd.DataFrame({"x": [1, 1], "y": ["good", "poor"], "n": [7, 3]})
    profit = {"good": {"A1": 1050, "A2": 360}, "poor": {"A1": -750, "A2": -90}}
    db = sqltree.connect()
    model = db.train(sales, "y", algorithm="cart", weight="n", profit=profit)
    assert model.target.compute_expected_payoffs(model.tree.root.estimate) == pytest.approx((510, 225))
    assert set(db.predict(model, sales).df()["prediction"]) == {"A1"}
    assert "510" in str(model) and "225" in str(model)


@pytest.mark.parametrize("algorithm", ["cart", "c45", "id3", "chaid", "assistant"])
def test_priors_change_probabilities_but_not_counts(algorithm):
    model = sqltree.connect().train(IMBALANCED, "y", algorithm=algorithm, weight="n", priors="balanced")
    leaves = {leaf.class_counts: leaf for leaf in model.tree.leaves}
    assert leaves[10, 90].estimate[0] == pytest.approx((10 / 12) / (10 / 12 + 90 / 188))
    assert (model.get_prediction(leaves[10, 90]), model.get_prediction(leaves[2, 98])) == ("bad", "good")


def test_fractional_row_is_decided_from_averaged_probabilities():
    profit = {"bad": {"lend": -15, "refuse": 0}, "good": {"lend": 1, "refuse": 0}}
    db = sqltree.connect()
    for loss_on_bad, expected_for_null in ((-15, "lend"), (-16, "refuse")):  # P(bad) is 0.06 for NULL
        profit["bad"]["lend"] = loss_on_bad
        model = db.train(IMBALANCED, "y", algorithm="c45", weight="n", profit=profit, prune="none")
        scored = db.predict(model, pd.DataFrame({"x": ["p", "q", None]})).df()
        assert scored["prediction"].tolist() == ["lend", "refuse", expected_for_null]


def test_ordinal_target_predicts_median_class():
    table = pd.DataFrame({"x": 1, "y": ["low", "mid", "high"], "n": [4, 2, 5]})
    db = sqltree.connect()
    nominal = db.train(table, "y", algorithm="cart", weight="n")
    ordered = db.train(table, "y", algorithm="cart", weight="n", ordinal={"y": ["low", "mid", "high"]})
    assert [model.get_prediction(model.tree.root) for model in (nominal, ordered)] == ["high", "mid"]
    assert ordered.target.classes == ("low", "mid", "high")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": {"bad": 1}}, "no positive share to the class 'good'"),
        ({"priors": {"bad": 1, "god": 1}}, "no class 'god'.*Did you mean 'good'"),
        ({"loss": {"bda": {"good": 4}}}, "no class 'bda'"),
        ({"loss": {"bad": {"god": 4}, "good": {"bad": 1}}}, "no class 'god'"),
        ({"loss": {"bad": {"good": 1}}, "profit": {"bad": {"bad": 1}}}, "loss or profit"),
        ({"criterion": "variance"}, "needs a numeric target"),
        ({"algorithm": "chaid", "missing": "fractional"}, "floating category"),
        ({"algorithm": "c45", "missing": "surrogate"}, "needs binary splits"),
        ({"algorithm": "cart", "confidence": 0.1}, "confidence has no meaning with prune='cp'"),
        ({"algorithm": "id3", "alpha": 0.1}, "alpha has no meaning"),
        ({"binning": "width"}, "needs a number of bins"),
        ({"ordinal": {"x": ["p"]}}, "leaves out its value 'q'"),
        ({"monotone": {"x": 1}}, "not a numeric or ordinal feature"),
    ],
)
def test_invalid_options_are_rejected_by_name(options, message):
    with pytest.raises(sqltree.SqltreeError, match=message):
        sqltree.connect().train(IMBALANCED, "y", weight="n", **options)
