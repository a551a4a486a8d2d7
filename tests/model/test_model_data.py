"""The members that Tree, Ensemble and RuleSet share, and the selection of one tree of an ensemble."""

from dataclasses import replace

import pytest

from sqltree.model.model_data import NodeOutput, select_tree
from tests.support.sample_models import (
    DAY,
    JOB,
    MODEL_BUILDERS,
    X,
    build_boosted_ensemble,
    build_rule_set,
    build_tree_with_all_fields,
    build_voting_ensemble,
)


@pytest.mark.parametrize(
    ("build_model", "expected_sizes", "has_single_leaf", "used_features"),
    [
        (build_tree_with_all_fields, {"trees": 1, "nodes": 5, "leaves": 3, "splits": 2}, True, {X, JOB, DAY}),
        (build_boosted_ensemble, {"trees": 2, "nodes": 6, "leaves": 4, "splits": 2}, False, {X, JOB}),
        (build_voting_ensemble, {"trees": 2, "nodes": 6, "leaves": 4, "splits": 2}, False, {X}),
        (build_rule_set, {"trees": 0, "nodes": 2, "leaves": 2, "splits": 0}, True, {X, JOB}),
    ],
)
def test_every_body_has_shared_members(build_model, expected_sizes, has_single_leaf, used_features):
    body = build_model().body
    members = {"trees": body.trees, "nodes": body.nodes, "leaves": body.leaves, "splits": body.splits}
    assert {name: len(items) for name, items in members.items()} == expected_sizes
    assert body.has_single_leaf is has_single_leaf
    assert body.used_features == used_features
    assert not body.has_fractional_routing


@pytest.mark.parametrize("build_model", MODEL_BUILDERS)
def test_map_conditions_transforms_every_condition(build_model):
    body = build_model().body
    renamed = replace(X, name="renamed")
    mapped = body.map_conditions(lambda condition: replace(condition, feature=renamed))
    candidate_features = {candidate.feature for node in mapped.nodes for candidate in node.candidates}
    assert mapped.used_features | candidate_features == {renamed}
    assert body.map_conditions(lambda condition: condition) == body


def test_selected_boosted_tree_keeps_target_and_predicts_increments():
    model = build_boosted_ensemble()
    selected = select_tree(model, 1)
    assert (selected.target, selected.tree) == (model.target, model.trees[1])
    assert (selected.node_output, selected.node_classes) == (NodeOutput.SCORE_INCREMENT, ())
    assert [selected.get_prediction(leaf) for leaf in selected.tree.leaves] == [-0.5, 0.25]


def test_selected_voting_tree_predicts_classes():
    selected = select_tree(build_voting_ensemble(), 0)
    assert (selected.node_output, selected.node_classes) == (NodeOutput.PROBABILITIES, ("a", "b"))
    assert selected.get_prediction(selected.root) == "a"
