"""The unit of sample weights has no effect on a fit, and counts over a few categories are frequencies."""

import numpy as np
import pandas as pd
import pytest

import sqltree
from tests.support.interfaces import make_base_table, train_with_session

# Class, sex, age, and the numbers who died and who survived.
TITANIC_COUNTS = [
    ("1st", "male", "child", 0, 5),
    ("2nd", "male", "child", 0, 11),
    ("3rd", "male", "child", 35, 13),
    ("1st", "female", "child", 0, 1),
    ("2nd", "female", "child", 0, 13),
    ("3rd", "female", "child", 17, 14),
    ("1st", "male", "adult", 118, 57),
    ("2nd", "male", "adult", 154, 14),
    ("3rd", "male", "adult", 387, 75),
    ("crew", "male", "adult", 670, 192),
    ("1st", "female", "adult", 4, 140),
    ("2nd", "female", "adult", 13, 80),
    ("3rd", "female", "adult", 89, 76),
    ("crew", "female", "adult", 3, 20),
]
SMALL_MODEL_OPTIONS = [
    {"max_depth": 2},
    {"algorithm": "c45", "rules": True, "max_depth": 2},
    {"algorithm": "forest", "n_trees": 2, "max_depth": 2},
    {"algorithm": "boosting", "n_trees": 2, "max_depth": 2},
]


def assert_same_model(model, expected, weight_ratio):
    assert model.body.conditions == expected.body.conditions != []
    for node, expected_node in zip(model.nodes, expected.nodes, strict=True):
        assert node.estimate == pytest.approx(expected_node.estimate)
        assert node.row_count == pytest.approx(expected_node.row_count * weight_ratio)


def test_equal_weights_that_sum_to_one_give_unweighted_tree(db):
    frame = make_base_table(seed=31, row_count=500)
    model = db.train(frame.assign(w=1 / 500), "y", weight="w", max_depth=2)
    assert_same_model(model, db.train(frame, "y", max_depth=2), model.root.row_count / 500)
    assert model.validation.effective_sample_size == 500


@pytest.mark.parametrize("options", SMALL_MODEL_OPTIONS, ids=str)
def test_unit_of_sample_weights_changes_only_counts(db, options):
    frame = make_base_table(seed=32, row_count=300).eval("y = y == 1 or b > 0.5")
    weights = np.random.default_rng(32).integers(500, 3000, len(frame))
    expected = db.train(frame.assign(w=weights), "y", weight="w", **options)
    model = db.train(frame.assign(w=weights / weights.sum()), "y", weight="w", **options)
    assert_same_model(model, expected, 1 / weights.sum())
    assert expected.root.row_count == weights.sum()
    assert model.validation.effective_sample_size == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert sqltree.Model.from_json(model.to_json()) == model


@pytest.fixture(scope="module")
def titanic():
    """The table of counts `n`, and the default model of the rows that they stand for."""
    counts = pd.DataFrame(TITANIC_COUNTS, columns=["class", "sex", "age", "no", "yes"])
    counts = counts.melt(["class", "sex", "age"], var_name="survived", value_name="n").query("n > 0")
    rows = counts.loc[counts.index.repeat(counts.n)].drop(columns="n")
    assert (len(counts), len(rows)) == (24, 2201)
    return counts, train_with_session(rows, "survived")


def test_titanic_counts_give_tree_of_its_rows(train_frame, titanic):
    counts, expected = titanic
    model = train_frame(counts, "survived", weight="n")
    assert_same_model(model, expected, 1)
    assert model.validation.weight_type == "frequency"


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_unit_of_sample_weights_does_not_decide_which_text_is_a_key(db, scale):
    frame = make_base_table(seed=33, row_count=100)
    frame = frame.assign(name=frame.b.astype(str), region=list("nsew") * 25, w=scale * (1 + frame.c.abs()))
    assert list(db.train(frame, "y", weight="w", max_depth=0).columns_left_out) == ["name"]
