"""Thresholds and profit matrices at scoring time give the decisions that the probabilities imply."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree.evaluation import grouping
from sqltree.sql.dialects import EngineDialect
from tests.support.cli import invoke_cli
from tests.support.engine_fixtures import POSTGRES_MARKS, SPARK_MARKS, create_table
from tests.support.scoring_data import BOOSTING, C45, FOREST, NEW_ROWS, get_customer_model

ROWS = NEW_ROWS.drop(columns="day").assign(id=range(len(NEW_ROWS)), amount=NEW_ROWS.spend.abs() * 10)
ROWS.loc[::10, "amount"] = None
LOANS = {
    0: {"accept": "0.4 * amount", "review": "amount / 4 - 5", "reject": 0},
    1: {"accept": "-amount", "review": -25, "reject": 0},
}
LOANS_SQL = "{0: {accept: 0.4 * amount, review: t.amount / 4 - 5, reject: 0}, 1: {accept: -amount, review: -25, reject: 0}}"
MAILING = {0: {"mail": -1, "skip": 0}, 1: {"mail": 7, "skip": 0}}


@pytest.fixture(scope="module")
def models():
    return {
        "tree": get_customer_model("bad"),
        "fractional": get_customer_model("bad", **C45),
        "boosting": get_customer_model("bad", learning_rate=0.6, **BOOSTING),
        "multiclass": get_customer_model("band", **FOREST),
        "mailing": get_customer_model("bad", profit=MAILING),
        "regression": get_customer_model("spend", max_depth=0),
    }


def compute_loan_payoffs(rows, is_bad):
    """Return the payoffs of LOANS by decision, where `is_bad` is each row's class or probability."""
    return pd.DataFrame(
        {
            "accept": (1 - is_bad) * 0.4 * rows.amount - is_bad * rows.amount,
            "review": (1 - is_bad) * (rows.amount / 4 - 5) - is_bad * 25,
            "reject": 0.0,
        }
    )


def assert_loan_decisions(db, model, source):
    scored = db.predict(model, source, profit=LOANS, expected_profit=True).df()
    assert scored.prediction.isna().equals(scored.amount.isna())
    scored = scored.dropna(subset="amount")
    expected_profits = compute_loan_payoffs(scored, scored.probability)
    np.testing.assert_allclose(scored.filter(like="expected_profit_"), expected_profits, atol=1e-9)
    assert scored.prediction.tolist() == expected_profits.idxmax(axis=1).tolist()
    assert scored.prediction.nunique() > 1
    evaluation = db.evaluate(model, source, profit=LOANS)
    payoffs = compute_loan_payoffs(scored, scored.bad)
    assert evaluation.mean_profit == pytest.approx(
        np.mean([payoffs.at[cell] for cell in scored.prediction.items()])
    )
    assert evaluation.decisions["accept"].sum() == (scored.prediction == "accept").sum()
    assert evaluation.rows_left_out == {"NULL in the matrix": 12}
    curve = evaluation.profit_curve().set_index("advantage").profit
    other_decisions = expected_profits.drop(columns="reject").idxmax(axis=1)
    assert curve.iloc[0] == pytest.approx(sum(payoffs.at[cell] for cell in other_decisions.items()))
    assert curve[curve.index > 0].iloc[-1] == pytest.approx(evaluation.mean_profit * len(scored))
    assert evaluation.profit_curve("accept").profit.iloc[-1] == pytest.approx(payoffs.accept.sum())


@pytest.mark.parametrize("uses_tables", [False, True])
@pytest.mark.parametrize("name", ["tree", "fractional", "boosting"])
def test_matrix_with_columns_decides_alike_in_predict_and_evaluate(
    db, models, monkeypatch, name, uses_tables
):
    if uses_tables:
        monkeypatch.setattr(EngineDialect, "max_case_size", 0)
        monkeypatch.setattr(grouping, "MAX_FETCHED_GROUPS", 1)
    assert_loan_decisions(db, models[name], ROWS)
    scored = db.predict(models[name], ROWS, loss={1: {0: 9}}).df()
    assert scored.prediction.tolist() == (scored.probability > 0.1).astype(int).tolist()
    assert (
        db.evaluate(models[name], ROWS, loss={1: {0: 9}}, decide=True).accuracy
        == (scored.prediction == scored.bad).mean()
    )


def test_threshold_predicts_the_label_or_the_most_probable_other_class(any_engine_db, models):
    db, model = any_engine_db, models["multiclass"]
    create_table(db, "customers", ROWS)
    scored = db.predict(model, "customers", label="mid", threshold=0.4, probabilities=True).df()
    other_classes = np.where(scored.probability_low >= scored.probability_top, "low", "top")
    assert (
        scored.prediction.tolist() == np.where(scored.probability_mid >= 0.4, "mid", other_classes).tolist()
    )
    assert scored.prediction.nunique() == 3
    confusion = db.evaluate(model, "customers", label="mid", threshold=0.4).confusion
    assert confusion.values.tolist() == pd.crosstab(scored.band, scored.prediction).values.tolist()
    assert_loan_decisions(db, models["tree"], "customers")


def test_probability_equal_to_the_threshold_reaches_it(db, models):
    probabilities = db.predict(models["tree"], ROWS, label=1).df().probability
    threshold = sorted(set(probabilities))[1]
    scored = db.predict(models["tree"], ROWS, threshold=threshold).df()
    assert scored.prediction.tolist() == (probabilities >= threshold).astype(int).tolist()


def test_model_trained_with_actions_gives_the_probability_of_the_positive_class(db, models):
    scored = db.predict(models["mailing"], ROWS, probabilities=True, expected_profit=True).df()
    assert scored.probability.equals(scored.probability_1)
    np.testing.assert_allclose(scored.expected_profit_mail, 8 * scored.probability - 1)
    assert set(db.predict(models["mailing"], ROWS, threshold=0.5).df().prediction) == {0, 1}


@pytest.mark.parametrize(
    ("any_engine_db", "name"),
    [
        ("duckdb", "tree"),
        ("duckdb", "boosting"),
        pytest.param("postgres", "tree", marks=POSTGRES_MARKS),
        pytest.param("spark", "tree", marks=SPARK_MARKS),
    ],
    indirect=["any_engine_db"],
)
def test_prediction_join_matches_predict(any_engine_db, models, name):
    db, model = any_engine_db, models[name]
    create_table(db, "customers", ROWS)
    db.save("risk", model)
    joined = db.sql(
        f"SELECT Predict(bad, profit = {LOANS_SQL}) AS decision, Predict(bad, threshold = 0.2, label = 1) AS flagged, "
        f"2 * PredictProfit(bad, 'review', profit = {LOANS_SQL}) AS doubled "
        "FROM risk NATURAL PREDICTION JOIN customers AS t WHERE amount > 0 ORDER BY id"
    ).df()
    scored = db.predict(model, "customers", profit=LOANS, expected_profit=True).df()
    scored = scored.dropna(subset="amount").sort_values("id")
    assert joined.decision.tolist() == scored.prediction.tolist()
    assert joined.flagged.tolist() == (scored.probability >= 0.2).astype(int).tolist()
    np.testing.assert_allclose(joined.doubled, 2 * scored.expected_profit_review)


def test_command_line_takes_a_matrix_and_a_threshold(db, models, workdir):
    ROWS.to_csv("rows.csv", index=False)
    (workdir / "model.json").write_text(models["tree"].to_json())
    output = invoke_cli(
        "predict", "model.json", "rows.csv", "--profit", json.dumps(LOANS), "--expected-profit"
    ).stdout
    expected = db.predict(models["tree"], ROWS, profit=LOANS, expected_profit=True).df()
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(output)).expected_profit_accept, expected.expected_profit_accept
    )
    output = invoke_cli("evaluate", "model.json", "rows.csv", "--threshold", "0", "--json").stdout
    assert {"measure": "recall", "value": 1.0} in json.loads(output)


def test_compare_keeps_the_columns_that_the_matrix_reads(db, models):
    create_table(db, "customers", ROWS)
    comparison = db.compare(
        {"a": models["tree"], "b": models["boosting"]}, "SELECT * FROM customers", profit=LOANS
    )
    assert comparison.mean_profit[0] == pytest.approx(
        db.evaluate(models["tree"], ROWS, profit=LOANS).mean_profit
    )
    complete = db.compare({"a": models["tree"], "b": models["boosting"]}, "FROM customers WHERE amount >= 0")
    assert comparison.auc_difference_lower[1] == pytest.approx(complete.auc_difference_lower[1])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tree", {"profit": LOANS, "expected_profit": True}),
        ("boosting", {"loss": {1: {0: "amount / 50"}}, "label": 0}),
        ("fractional", {"profit": MAILING}),
        ("multiclass", {"threshold": 0.4, "label": "mid", "probabilities": True}),
        ("mailing", {"expected_profit": True}),
        ("mailing", {"threshold": 0.2}),
    ],
)
def test_predict_row_decides_as_predict_does(db, models, name, options):
    rows = ROWS.head(21)
    expected = db.predict(models[name], rows, **options).df().drop(columns=list(rows))
    outputs = pd.DataFrame([models[name].predict_row(row, **options) for row in rows.to_dict("records")])
    pd.testing.assert_frame_equal(outputs, expected.astype(outputs.dtypes))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tree", {"threshold": 30}, "from 0 to 1"),
        ("tree", {"threshold": 0.5, "profit": MAILING}, "threshold chooses a class"),
        ("tree", {"expected_profit": True}, "needs a profit or loss matrix"),
        ("tree", {"loss": {1: {0: "amont"}}}, "Did you mean 'amount'"),
        ("tree", {"loss": {1: {0: "channel"}}}, "must be a number"),
        ("tree", {"loss": {1: {0: "(SELECT 1)"}}}, "is not a column"),
        ("tree", {"loss": {1: {0: ""}}}, "is not a column"),
        ("regression", {"threshold": 0.5}, "needs classes"),
    ],
)
def test_invalid_decision_option_names_the_cause(db, models, name, options, message):
    with pytest.raises(sqltree.SqltreeError, match=message):
        db.predict(models[name], ROWS, **options)


def test_profit_curve_resolves_small_amounts_beside_a_huge_one_and_refuses_infinity(db, models):
    huge_rows, infinite_rows = (
        ROWS.assign(amount=ROWS.amount.mask(ROWS.id == 1, amount)) for amount in (1e12, np.inf)
    )
    assert len(db.evaluate(models["tree"], huge_rows, profit=LOANS).profit_curve()) > 50
    with pytest.raises(sqltree.SqltreeError, match="matrix is infinite"):
        db.evaluate(models["tree"], infinite_rows, profit=LOANS)
