"""Attribution of a model to its features: global importance, and contributions to each prediction."""

from collections.abc import Callable
from typing import NamedTuple

lazy import pandas as pd

from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import Feature
from sqltree.model.tree import Node, Tree


class FeatureImportance(NamedTuple):
    """A feature's name, its importance, and its fraction of the total importance."""

    feature: str
    importance: float
    share: float


def compute_importances(model: ModelData) -> list[FeatureImportance]:
    """Return the importance of every feature of `model`, in descending order.

    A split adds its improvement to its own feature, and its improvement times the adjusted agreement to the
    feature of each surrogate. Trees that are averaged or vote count by their normalized weight. In a rule
    set, importance is the weight of the training rows whose first matching rule tests the feature.
    """
    body = model.body
    importances = dict.fromkeys((feature.name for feature in model.features), 0.0)
    if isinstance(body, RuleSet):
        importances |= {
            feature.name: tested_row_weight
            for feature, tested_row_weight in body.compute_feature_usage().items()
        }
    for tree_index, tree in enumerate(model.trees):
        tree_weight = (
            body.normalized_weights[tree_index] if isinstance(body, Ensemble) and not body.is_additive else 1
        )
        for split in tree.splits:
            improvement = tree_weight * split.improvement
            importances[split.feature.name] += improvement
            for surrogate in split.surrogates:
                importances[surrogate.branches[0].feature.name] += improvement * surrogate.adjusted_agreement
    total_importance = sum(importances.values()) or 1.0
    sorted_importances = sorted(importances.items(), key=lambda name_and_importance: -name_and_importance[1])
    return [
        FeatureImportance(feature_name, importance, importance / total_importance)
        for feature_name, importance in sorted_importances
    ]


def build_importance_table(model: ModelData) -> pd.DataFrame:
    """Return the feature importances as a data frame with the columns feature, importance and share."""
    return pd.DataFrame(compute_importances(model), columns=["feature", "importance", "share"])


def compute_path_contributions(
    tree: Tree, get_node_value: Callable[[Node], float]
) -> dict[Feature, list[float]]:
    """Return each feature's contribution to the value of each node, indexed by node id (Saabas 2014).

    `get_node_value` returns a node's prediction. A contribution is the total change in that prediction across the
    splits on the feature between the root and the node, so a node's contributions sum to its prediction minus the
    root's.
    """
    node_values = [get_node_value(node) for node in tree.nodes]
    contributions = {split.feature: [0.0] * len(node_values) for split in tree.splits}
    for node in tree.nodes:
        for child_id in node.children:
            assert node.split
            for node_contributions in contributions.values():
                node_contributions[child_id] = node_contributions[node.id]
            contributions[node.split.feature][child_id] += node_values[child_id] - node_values[node.id]
    return contributions
