"""CALL SystemGetCrossValidationResults."""

import math

import pytest

from tests.support.dmx import (
    CREATE_PEOPLE,
    CREATE_TRAINED_STRUCTURE,
    fetch_scalar,
)


@pytest.fixture
def db(db):
    db.sql(CREATE_PEOPLE)
    return db


def test_cross_validation_reports_each_fold(db):
    db.sql(CREATE_TRAINED_STRUCTURE)

    def cross_validate_structure(arguments):
        frame = db.sql(f"CALL SystemGetCrossValidationResults(s, {arguments})").df()
        return frame.pivot(
            index=["ModelName", "PartitionSize", "PartitionIndex"], columns="Measure", values="Value"
        )

    without_state, with_state = (
        cross_validate_structure("3, 0, 'buys'"),
        cross_validate_structure("[a], 3, 0, 'buys', 'yes'"),
    )
    assert list(without_state["Pass"] + without_state["Fail"]) == [80] * 3
    assert list(without_state["Pass"]) == list(with_state["True Positive"] + with_state["True Negative"])
    positive_count = fetch_scalar(db, "SELECT count(*) FROM a.CASES WHERE IsTrainingCase() AND buys = 'yes'")
    assert (with_state["True Positive"] + with_state["False Negative"]).sum() == positive_count
    assert without_state["Pass"].sum() > positive_count and (without_state["Log Score"] < 0).all()
    with_threshold = cross_validate_structure("a, 2, 100, 'buys', 'yes', 1")
    assert list(with_threshold["True Negative"] + with_threshold["False Negative"]) == [50, 50]
    assert list(cross_validate_structure("2, 0, 'income'")) == [
        "Mean Absolute Error",
        "Root Mean Square Error",
    ]
    assert list(db.list()["version"]) == [1, 1]


def test_cross_validation_tests_on_unseen_rows(db):
    db.sql("""CREATE MINING MODEL m (y TEXT DISCRETE PREDICT, x LONG DISCRETE) USING cart (priors = 'balanced', max_depth = 0);
              INSERT INTO m (y, x) VALUES ('a', 1), ('a', 1), ('b', 2), ('b', 2);
              CREATE MINING MODEL n (y DOUBLE CONTINUOUS PREDICT, x LONG DISCRETE) USING cart;
              INSERT INTO n (y, x) VALUES (0, 1), (3, 2), (9, 3)""")
    frame = db.sql("CALL SystemGetCrossValidationResults(n_Structure, 3, 0, 'y')").df()
    assert sorted(frame["Value"][frame["Measure"] == "Mean Absolute Error"]) == [1.5, 6, 7.5]
    frame = db.sql("CALL SystemGetCrossValidationResults(m_Structure, 4, 0, 'y')").df()
    for measure, value in {"Log Score": math.log(0.5), "Lift": 0, "Root Mean Square Error": 0.5}.items():
        assert list(frame["Value"][frame["Measure"] == measure]) == pytest.approx([value] * 4)
