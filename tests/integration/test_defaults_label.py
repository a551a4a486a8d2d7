"""The positive class: `label` in training, and its effect on monotone constraints, scoring and display."""

import io
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.cli import run_command_line
from tests.support.engine_fixtures import create_table


def make_loans(seed, row_count=1500):
    """Return loans whose probability of the status "bad", the first class, rises with `rate`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"rate": rng.uniform(5, 25, row_count), "income": rng.normal(size=row_count)})
    log_odds = 0.12 * (frame.rate - 15) - 0.4 * frame.income - 1
    return frame.assign(status=np.where(rng.random(row_count) < 1 / (1 + np.exp(-log_odds)), "bad", "good"))


LOANS = make_loans(0, 400)
RATE_GRID = pd.DataFrame({"rate": np.linspace(5, 25, 41), "income": 0.0})


@pytest.fixture(scope="module")
def model():
    """A tree whose label, "good", is not the rarest class, which is the default for rates."""
    with sqltree.connect() as db:
        return db.train(LOANS, "status", label="good", algorithm="cart", prune="none", max_depth=2)


@pytest.fixture(scope="module")
def unconstrained_auc():
    with sqltree.connect() as db:
        return db.evaluate(db.train(make_loans(101), "status"), make_loans(102, 5000)).auc


def test_monotone_constrains_label(db, unconstrained_auc):
    model = db.train(make_loans(101), "status", monotone={"rate": 1}, label="bad")
    probabilities = db.predict(model, RATE_GRID).df().probability
    assert probabilities.is_monotonic_increasing
    assert probabilities.iloc[-1] - probabilities.iloc[0] > 0.15
    assert db.evaluate(model, make_loans(102, 5000)).auc > unconstrained_auc - 0.02
    assert "Monotone: the probability of bad never falls as rate rises" in str(model)
    assert not model.notes


def test_interfaces_pass_monotone_and_label(train_frame):
    model = train_frame(LOANS, "status", monotone={"rate": 1}, label="bad", max_depth=0)
    assert (model.label, model.options["monotone"]) == ("bad", {"rate": 1})


def test_note_names_constraint_that_prevents_every_split(db):
    model = db.train(LOANS, "status", features=["rate"], monotone={"rate": -1}, label="bad", min_leaf=100)
    [note] = model.notes
    assert model.n_leaves == 1
    assert "monotone" in note
    assert "min_leaf" not in note


def test_monotone_on_text_classes_requires_label(train_frame):
    with pytest.raises(SqltreeError, match="label='bad' or label='good'"):
        train_frame(LOANS, "status", monotone={"rate": 1})


def test_monotone_on_zero_and_one_refers_to_one_and_sets_no_label(db):
    model = db.train(
        LOANS.assign(status=(LOANS.status == "good").astype(int)),
        "status",
        monotone={"rate": -1},
        max_depth=2,
    )
    assert "Monotone: the probability of 1 never rises as rate rises" in str(model)
    assert db.predict(model, RATE_GRID).df().probability.min() >= 0.5


def test_label_selects_probability_in_every_scoring_form(any_engine_db, model):
    db = any_engine_db
    create_table(db, "loans", LOANS)
    scored = db.predict(model, "loans", probabilities=True).df()
    assert scored.probability.equals(scored.probability_good)
    assert set(scored.prediction) == {"bad", "good"}
    expression = model.to_sql("probability", dialect=db.engine.dialect.name)
    [(total,)] = db.engine.fetch_all(f"SELECT sum({expression}) FROM loans")
    assert total == pytest.approx(scored.probability_good.sum())
    overridden = db.predict(model, "loans", probabilities=True, label="bad").df()
    assert overridden.probability.equals(overridden.probability_bad)


def test_label_selects_probability_in_saved_functions_and_dbt(db, model):
    create_table(db, "loans", LOANS)
    db.save("risk", model)
    for relation in (
        "risk_predict('loans')",
        f"({model.to_dbt('loans').replace("{{ ref('loans') }}", 'loans')})",
    ):
        [(mean,)] = db.engine.fetch_all(f"SELECT avg(probability) FROM {relation}")
        assert mean == pytest.approx((LOANS.status == "good").mean())


def test_label_is_default_class_of_explanations_and_metrics(db, model):
    good_rate = (LOANS.status == "good").mean()
    pd.testing.assert_frame_equal(db.explain(model, LOANS).df(), db.explain(model, LOANS, label="good").df())
    assert db.drift(model, LOANS).df().actual[0] == pytest.approx(good_rate)
    assert db.evaluate(model, LOANS).label == db.refresh(model, LOANS).label == "good"
    assert set(model.rules().label) == {"good"}
    comparison = db.compare({"unlabelled": replace(model, label=None), "labelled": model}, LOANS)
    assert set(comparison.recall) == {db.evaluate(model, LOANS).recall}


def test_printed_tree_and_report_show_label(model):
    text, html = str(model), model.report().html
    assert "Positive class: good" in text
    assert "P(good)" in text
    for node in model.nodes:
        assert re.search(rf"^ *{node.id} .* {node.estimate[1]:.1%}", text, re.MULTILINE)
        assert f"good {node.estimate[1]:.1%}" in model.to_dot()
    assert "Rate of good" in html
    assert " selected>good</option>" in html


def test_false_is_a_label_and_rules_use_label_with_three_classes(db):
    model = db.train(LOANS.assign(status=LOANS.status == "good"), "status", label=False, max_depth=0)
    assert db.predict(model, RATE_GRID).df().probability[0] == pytest.approx((LOANS.status == "bad").mean())
    bands = pd.cut(LOANS.rate, 3, labels=["low", "mid", "top"]).astype(str)
    assert set(db.train(LOANS.assign(status=bands), "status", label="mid", prune="none").rules().label) == {
        "mid"
    }


def test_boosted_steps_are_log_odds_of_label(db):
    model = db.train(
        LOANS, "status", label="bad", algorithm="boosting", n_trees=1, max_depth=1, early_stopping=0
    )
    assert "log odds of bad" in model.describe(tree=0)
    explained = db.explain(model, LOANS).df().sort_values("rate")
    low_step, high_step = model.rules().step
    assert high_step - low_step == pytest.approx(explained.score.iloc[-1] - explained.score.iloc[0])
    assert high_step > 0
    assert f"step {high_step:.4f}" in model.describe_node(2, tree=0)


def test_predict_rejects_unknown_label(db, model):
    with pytest.raises(SqltreeError, match="'good'"):
        db.predict(model, LOANS, label="god")
    with pytest.raises(SqltreeError, match="predicts the number"):
        db.predict(db.train(LOANS, "rate", max_depth=0), LOANS, label="bad")


def test_commands_take_label(workdir):
    LOANS.assign(status=(LOANS.status == "bad").astype(int)).to_csv("loans.csv", index=False)
    run_command_line("train loans.csv --target status --label 0 --max-depth 1 --out model.json")
    for flag, column in [("", "probability_0"), ("--label 1", "probability_1")]:
        output = run_command_line(f"predict model.json loans.csv --probabilities {flag}").stdout
        scored = pd.read_csv(io.StringIO(output))
        assert scored.probability.equals(scored[column])
