"""A library-independent description of a gradient-boosted model, and its conversion to `ModelData`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sqltree.errors import SqltreeError
from sqltree.importers.splits import EncodedFeature, SplitRule, build_split, infer_data_type
from sqltree.model.ensemble import Aggregation, Ensemble, Link
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Target, Value
from sqltree.model.serialization.scalars import check_condition, get_by_index
from sqltree.model.tree import MAX_DEPTH, Node, Tree

_SQL_TYPES = {
    DataType.BOOLEAN: "BOOLEAN",
    DataType.INTEGER: "BIGINT",
    DataType.FLOAT: "DOUBLE",
    DataType.TEXT: "VARCHAR",
}


class BoosterLeaf(NamedTuple):
    """A leaf, with the amount that it adds to the raw score and the weight of its training rows."""

    value: float
    weight: float


class BoosterSplit(NamedTuple):
    """An internal node. `children` has the index, in the tree's list of nodes, of each branch of `rule`."""

    feature_index: int
    rule: SplitRule
    gain: float
    children: tuple[int, int]


type BoosterTree = list[BoosterLeaf | BoosterSplit]  # the root comes first


@dataclass(frozen=True)
class Booster:
    """A LightGBM or XGBoost model. Tree i adds to the raw score `i % len(base_score)`."""

    library: str
    objective: str
    link: Link
    features: list[EncodedFeature]
    trees: Sequence[BoosterTree]
    base_score: tuple[float, ...]
    notes: tuple[str, ...] = ()


def build_model(booster: Booster, target_name: str, classes: Sequence[Value]) -> ModelData:
    """Return `booster` as a model of the column `target_name`. The default `classes` are 0, 1 and so on."""
    if not booster.trees:
        raise SqltreeError("The model has no trees. Train it before importing it.")
    if classes and booster.link is Link.LOGIT:
        booster = replace(booster, link=Link.LOGISTIC)
    target = _build_target(booster, target_name, classes)
    trees = [_build_tree(tree, booster.features) for tree in booster.trees]
    link, base_score = booster.link, booster.base_score
    if link is Link.SOFTMAX and len(base_score) == 2:  # the log odds are the difference of the two scores
        link, base_score = Link.LOGISTIC, (base_score[1] - base_score[0],)
        trees[::2] = map(_negate_tree, trees[::2])
    return ModelData(
        algorithm=booster.library,
        target=target,
        features=tuple(encoded_feature.feature for encoded_feature in booster.features),
        body=Ensemble(
            tuple(trees),
            Aggregation.SUM,
            _estimate_root(trees, base_score, link),
            base_score=base_score,
            link=link,
        ),
        notes=(f"Imported with the objective {booster.objective}.", *booster.notes),
    )


def _build_target(booster: Booster, name: str, classes: Sequence[Value]) -> Target:
    class_count = {Link.LOGISTIC: 2, Link.SOFTMAX: len(booster.base_score)}.get(booster.link, 0)
    labels = tuple(classes or range(class_count))
    if not len(labels) == len(set(labels)) == class_count:
        expected_output = f"{class_count} distinct classes" if class_count else "a number"
        raise SqltreeError(
            f"The objective {booster.objective} predicts {expected_output}, and the classes are {list(labels)}."
        )
    data_type = infer_data_type(labels, "classes") if labels else DataType.FLOAT
    return Target(name, data_type, _SQL_TYPES[data_type], labels, decisions=labels)


def _build_tree(booster_tree: BoosterTree, features: list[EncodedFeature]) -> Tree:
    """Return `booster_tree` in depth-first order. An internal node's value is the weighted mean of its children's."""
    nodes: list[Node] = []

    def add_subtree(index: int, depth: int) -> Node:
        booster_node, node_id = get_by_index(booster_tree, index, "node"), len(nodes)
        check_condition(node_id < len(booster_tree), "a node has two parents")
        if isinstance(booster_node, BoosterLeaf):
            value, weight = booster_node
            check_condition(math.isfinite(value) and math.isfinite(weight), "a leaf is not a finite number")
            nodes.append(Node(node_id, max(weight, 0.0), (value,)))
            return nodes[node_id]
        if depth == MAX_DEPTH:
            raise SqltreeError(
                f"A tree is deeper than {MAX_DEPTH} levels. Train the model with max_depth={MAX_DEPTH} or less."
            )
        nodes.append(Node(node_id, 0.0, ()))  # reserves the id
        left, right = (add_subtree(child_index, depth + 1) for child_index in booster_node.children)
        weight = left.row_count + right.row_count
        right_fraction = right.row_count / weight if weight else 0.5
        feature = get_by_index(features, booster_node.feature_index, "feature")
        nodes[node_id] = Node(
            node_id,
            weight,
            (left.value + right_fraction * (right.value - left.value),),
            split=build_split(feature, booster_node.rule, booster_node.gain),
            children=(left.id, right.id),
        )
        return nodes[node_id]

    if not add_subtree(0, 0).row_count:  # a constant tree may have no count, and shares divide by it
        nodes[0] = replace(nodes[0], row_count=1.0)
    return Tree(tuple(nodes))


def _negate_tree(tree: Tree) -> Tree:
    return Tree(tuple(replace(node, estimate=(0.0 - node.value,)) for node in tree.nodes))


def _estimate_root(trees: Sequence[Tree], base_score: tuple[float, ...], link: Link) -> Node:
    """Return approximate statistics of the training rows, which neither library records, from the mean raw scores.

    They choose the default positive class and the resolution of drift's score bands, and affect no prediction.
    """
    scores, row_count = np.array(base_score), trees[0].root.row_count
    for tree_index, tree in enumerate(trees):
        scores[tree_index % len(scores)] += tree.root.value
    if link in (Link.IDENTITY, Link.LOG):
        mean = float(np.exp(scores[0]) if link is Link.LOG else scores[0])
    else:
        scores = scores if link is Link.SOFTMAX else np.append(0.0, scores)
        odds = np.exp(scores - scores.max())
        probabilities = odds / odds.sum()
        if link is not Link.LOGIT:
            return Node(
                0, row_count, tuple(probabilities.tolist()), tuple((row_count * probabilities).tolist())
            )
        mean = float(probabilities[1])
    score_variance = sum(
        leaf.row_count / tree.root.row_count * (leaf.value - tree.root.value) ** 2
        for tree in trees
        for leaf in tree.leaves
    )
    return Node(0, row_count, (mean,), variance=score_variance * (1 if link is Link.IDENTITY else mean**2))
