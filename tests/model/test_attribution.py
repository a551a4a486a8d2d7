"""Feature importance."""

import pytest

from sqltree import Model
from sqltree.model.split import Split, Surrogate
from sqltree.model.tree import Node, Tree
from tests.support.sample_models import (
    BINARY_TARGET,
    DAY,
    JOB,
    X,
    make_balanced_leaf,
    make_threshold_branches,
    train_sample_model,
)


def test_importance_credits_splits_and_surrogates():
    day_branches = make_threshold_branches(DAY, "2020-01-01")
    root_split = Split(
        make_threshold_branches(X, 5), 0, 0, (Surrogate(day_branches, 0.9, 0.5),), improvement=4
    )
    nodes = (
        Node(0, 6, (0.5, 0.5), (3, 3), split=root_split, children=(1, 4)),
        Node(1, 4, (0.5, 0.5), (2, 2), split=Split(day_branches, 0, 0, improvement=4), children=(2, 3)),
        *map(make_balanced_leaf, (2, 3, 4)),
    )
    table = Model("cart", BINARY_TARGET, (X, DAY, JOB), Tree(nodes)).importance()
    assert table.values.tolist() == [[DAY.name, 6, 0.6], [X.name, 4, 0.4], [JOB.name, 0, 0]]


@pytest.mark.parametrize(("name", "divisor"), [("forest", 3), ("boosting", 1)])
def test_importance_is_averaged_in_forest_and_summed_in_boosting(name, divisor):
    model = train_sample_model(name)
    total = sum(node.split.improvement for tree in model.trees for node in tree.nodes if node.split)
    assert model.importance()["importance"].sum() == pytest.approx(total / divisor)


def test_rule_set_importance_counts_rows_of_rules_that_test_feature():
    model = train_sample_model("rules")
    rules, top = model.rules(), model.importance().iloc[0]
    assert top["importance"] == rules["rows"][rules["rule"].str.contains(top["feature"])].sum()
