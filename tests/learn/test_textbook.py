"""Quinlan's worked examples (C4.5: Programs for Machine Learning; Induction of Decision Trees)."""

import pandas as pd
import pytest
from pytest import approx

from tests.support import oracle

C45_EXAMPLE = pd.DataFrame(
    {
        "a1": list("AAAAABBBBCCCCC"),
        "a2": [70, 90, 85, 95, 70, 90, 78, 65, 75, 80, 70, 80, 80, 96],
        "a3": [flag == "t" for flag in "ttffftftfttfff"],
        "class": list("12221111122111"),
    }
)
C45_EXAMPLE_WITH_NULL = C45_EXAMPLE.assign(a1=C45_EXAMPLE.a1.where(C45_EXAMPLE.index != 5))
WEATHER = pd.DataFrame(
    [
        ("sunny", "hot", "high", "weak", "no"),
        ("sunny", "hot", "high", "strong", "no"),
        ("overcast", "hot", "high", "weak", "yes"),
        ("rain", "mild", "high", "weak", "yes"),
        ("rain", "cool", "normal", "weak", "yes"),
        ("rain", "cool", "normal", "strong", "no"),
        ("overcast", "cool", "normal", "strong", "yes"),
        ("sunny", "mild", "high", "weak", "no"),
        ("sunny", "cool", "normal", "weak", "yes"),
        ("rain", "mild", "normal", "weak", "yes"),
        ("sunny", "mild", "normal", "strong", "yes"),
        ("overcast", "mild", "high", "strong", "yes"),
        ("overcast", "hot", "normal", "weak", "yes"),
        ("rain", "mild", "high", "strong", "no"),
    ],
    columns=["outlook", "temperature", "humidity", "wind", "play"],
)


def approx_four_decimals(expected):
    return approx(expected, abs=0.00005)


def get_root_gains(model):
    return {candidate.feature.name: candidate.scores["gain"] for candidate in model.tree.root.candidates}


def find_node(model, **feature_values):
    """Return the node that `feature_values` reach, asserting that the tree tests the features in that order."""
    node = model.tree.root
    for name, value in feature_values.items():
        assert node.split.feature.name == name
        node = model.tree.get_children(node)[oracle.find_branch(node.split.branches, value)]
    return node


def test_information_gains_match_c45_example(db):
    model = db.train(C45_EXAMPLE, "class", algorithm="id3")
    assert get_root_gains(model) == approx_four_decimals({"a1": 0.2467, "a2": 0.1022, "a3": 0.0481})
    [low, _] = next(
        candidate.branches for candidate in model.tree.root.candidates if candidate.feature.name == "a2"
    )
    assert oracle.evaluate_condition(low, 80) and not oracle.evaluate_condition(low, 85)
    assert "entropy 0.9403" in model.describe_node(0)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [(C45_EXAMPLE, (0.2467, 1.5774, 0.1564)), (C45_EXAMPLE_WITH_NULL, (0.1990, 1.8092, 0.1100))],
)
def test_gain_ratio_matches_c45_example(db, rows, expected):
    chosen = db.train(rows, "class", algorithm="c45", prune="none").tree.root.candidates[0]
    assert chosen.feature.name == "a1"
    assert [
        chosen.scores[name] for name in ("gain", "split_information", "gain_ratio")
    ] == approx_four_decimals(expected)


@pytest.mark.parametrize("prune", ["none", None])
def test_tree_matches_c45_example(db, prune):
    model = db.train(C45_EXAMPLE, "class", algorithm="c45", prune=prune)
    assert model.n_leaves == 5
    assert find_node(model, a1="A").split.branches[0].high.value == 75
    assert find_node(model, a1="A", a2=70).class_counts == (2, 0)
    assert find_node(model, a1="A", a2=85).class_counts == (0, 3)
    assert find_node(model, a1="B").class_counts == (4, 0)
    assert find_node(model, a1="C", a3=True).class_counts == (0, 2)
    assert find_node(model, a1="C", a3=False).class_counts == (3, 0)


def test_row_with_missing_value_is_divided_among_branches(db):
    model = db.train(C45_EXAMPLE_WITH_NULL, "class", algorithm="c45", prune="none")
    assert model.n_leaves == 5
    assert find_node(model, a1="A", a2=70).class_counts == approx_four_decimals((2, 0))
    assert find_node(model, a1="A", a2=90).class_counts == approx_four_decimals((5 / 13, 3))
    assert find_node(model, a1="B").class_counts == approx_four_decimals((3 + 3 / 13, 0))
    assert find_node(model, a1="C", a3=False).class_counts == approx_four_decimals((3, 0))
    assert find_node(model, a1="C", a3=True).class_counts == approx_four_decimals((5 / 13, 2))
    scored = db.predict(model, C45_EXAMPLE_WITH_NULL[5:6], probabilities=True).df()
    assert scored.probability_1[5] == approx(5 / 13 * 5 / 44 + 3 / 13 + 5 / 13 * 5 / 31)


def test_id3_tree_matches_weather_example(db):
    model = db.train(WEATHER, "play", algorithm="id3")
    expected = {"outlook": 0.2467, "temperature": 0.0292, "humidity": 0.1518, "wind": 0.0481}
    assert get_root_gains(model) == approx_four_decimals(expected)
    assert model.n_leaves == 5
    assert find_node(model, outlook="sunny", humidity="high").class_counts == (3, 0)
    assert find_node(model, outlook="overcast").class_counts == (0, 4)
    assert find_node(model, outlook="rain", wind="strong").class_counts == (2, 0)
    assert list(db.predict(model, WEATHER).df().prediction) == list(WEATHER.play)
