"""The warning about a column whose values are mostly not the model's categories or classes."""

import numpy as np
import pandas as pd
import pytest

from sqltree import UnseenValuesWarning, connect

pytestmark = pytest.mark.filterwarnings("error::sqltree.UnseenValuesWarning")

NUMBERS = np.arange(240)
FRAME = pd.DataFrame(
    {
        "member": np.where(NUMBERS % 2, "Yes", "No"),
        "plan": (NUMBERS // 2 % 2 + 1).astype(str),
        "store": [f"store {number % 60}" for number in NUMBERS],
        "y": np.where(NUMBERS % 4 == 3, "Stay", "Leave"),
    }
)


@pytest.fixture(scope="module")
def model():
    with connect() as db:
        return db.train(FRAME, "y", algorithm="id3", exclude=["store"])


def test_prediction_warns_when_it_is_materialized_on_every_engine(any_engine_db, model):
    result = any_engine_db.predict(model, FRAME.assign(member=FRAME.member.str.upper()))
    with pytest.warns(UnseenValuesWarning, match="'member'.*'NO', 'YES'.*'No', 'Yes'") as caught_warnings:
        result.df()
    assert [warning.filename for warning in caught_warnings] == [__file__]


@pytest.mark.parametrize(
    ("name", "values"),
    [("plan", FRAME.plan + ".0"), ("member", FRAME.member.str[0]), ("y", FRAME.y.str.lower())],
    ids=["number_format", "abbreviation", "target"],
)
def test_evaluation_names_the_column(db, model, name, values):
    with pytest.warns(UnseenValuesWarning, match=f"column '{name}'"):
        evaluation = db.evaluate(model, FRAME.assign(**{name: values}))
    [message] = evaluation.warnings
    assert message in evaluation.get_notes()


def test_few_rows_and_occasional_new_values_give_no_warning(db, model):
    db.predict(model, FRAME[:1].assign(member="Maybe")).df()
    db.predict(model, FRAME.assign(member=FRAME.member.where(NUMBERS > 60, "Maybe"))).df()
    sorted_rows = "SELECT IF(i < 10000, 'Maybe', 'Yes') AS member, '1' AS plan FROM range(25000) t(i)"
    db.predict(model, sorted_rows).to_table("scores")


@pytest.mark.parametrize(
    "options",
    [{"features": ["store"], "algorithm": "id3"}, {"exclude": ["store"], "algorithm": "c45", "rules": True}],
)
def test_high_cardinality_column_and_rule_set_give_no_warning(db, options):
    model = db.train(FRAME, "y", **options)
    assert model.used_features
    db.evaluate(model, FRAME.assign(store="new " + FRAME.store))
