"""Small models of every kind, built by hand or trained, for the tests of `model`, `text` and `report`."""

import math
from dataclasses import replace
from functools import cache

import sqltree
from sqltree.model.ensemble import Aggregation, Ensemble, Link, ValidationHistory
from sqltree.model.model_data import CpTableRow, ModelData
from sqltree.model.rule_set import Rule, RuleSet
from sqltree.model.schema import DataType, Feature, FeatureType, Target
from sqltree.model.split import Bound, CandidateSplit, InSet, Interval, MissingPolicy, Split, Surrogate
from sqltree.model.tree import Node, StopReason, Tree
from tests.support.paths import PENGUINS

X = Feature("x", DataType.FLOAT, FeatureType.NUMERIC)
JOB = Feature('job "title"', DataType.TEXT, FeatureType.CATEGORICAL)
DAY = Feature("day", DataType.DATE, FeatureType.NUMERIC)
BINARY_TARGET = Target("y", DataType.TEXT, "VARCHAR", ("a", "b"), decisions=("a", "b"))

# Values that are markup in HTML, XML, DOT, Jinja or Rich, or are not ASCII.
MARKUP_VALUES = ["</script><b>", 'say "\\N"', "&amp; &", "]]>{{7*7}}", "[red]x", "北京市", "Zürich"]


def make_threshold_branches(feature, threshold, strict=False):
    """Return the conditions below and above `threshold`."""
    bound = Bound(threshold, strict)
    return Interval(feature, high=bound), Interval(feature, low=bound)


def make_balanced_leaf(node_id):
    """Return a leaf with one row of each class of `BINARY_TARGET`."""
    return Node(node_id, 2, (0.5, 0.5), (1, 1), stop_reason=StopReason.IDENTICAL)


def build_stump(branches):
    """Return a classification tree with one split, whose conditions are `branches`."""
    root = Node(0, 4, (0.5, 0.5), (2, 2), split=Split(branches, 0, 1), children=(1, 2))
    tree = Tree((root, make_balanced_leaf(1), make_balanced_leaf(2)))
    return ModelData("cart", BINARY_TARGET, (branches[0].feature,), tree)


def build_tree_with_all_fields():
    """Return a tree with special codes, a surrogate, a candidate split, payoffs and all metadata."""
    job_branches = InSet(JOB, ("chef's", "")), InSet(JOB, ("chef's", ""), negated=True, includes_missing=True)
    below, above = make_threshold_branches(X, 0.1 + 0.2)
    root_branches = replace(below, excluded_codes=(-9.0,)), replace(above, included_codes=(-9.0,))
    surrogate = Surrogate(make_threshold_branches(DAY, "2020-02-29", strict=True), 0.9, 0.5)
    root = Node(
        0,
        6,
        (0.5, 0.5),
        (3, 3),
        split=Split(root_branches, 1, 1, (surrogate,), 1.5),
        children=(1, 4),
        candidates=(CandidateSplit(job_branches, {"gain": 0.25, "log10_p": -math.inf}),),
        complexity=0.2,
    )
    inner_split = Split(job_branches, 1, MissingPolicy.STOP_AT_NODE)
    inner = Node(1, 4, (0.5, 0.5), (2, 2), split=inner_split, children=(2, 3))
    payoff = ((5.0, 0.0), (-1.0, 0.0))
    return ModelData(
        algorithm="cart",
        target=replace(BINARY_TARGET, priors=(0.3, 0.7), decisions=("mail", "skip"), payoff=payoff),
        features=(X, JOB, DAY),
        body=Tree((root, inner, *map(make_balanced_leaf, (2, 3, 4)))),
        options={"exclude": ["id"]},
        rows_left_out={"NULL target": 1},
        columns_left_out={"id": "a key"},
        subtrees=(CpTableRow(0.2, 1, 0.5), CpTableRow(0.0, 3, 0.1, 0.2, 0.01, True)),
        notes=("Zürich",),
    )


def build_boosted_ensemble():
    """Return a binary classifier of two gradient-boosted stumps."""
    job_branches = InSet(JOB, ("a", "b"), includes_missing=True), InSet(JOB, ("c",))
    leaves = Node(1, 1, (-0.5,)), Node(2, 3, (0.25,))
    trees = tuple(
        Tree((Node(0, 4, (0.0,), split=Split(branches, 0, 1), children=(1, 2)), *leaves))
        for branches in (job_branches, make_threshold_branches(X, 1.5)[::-1])
    )
    history = ValidationHistory("validation", "log loss", (0.6, 0.5))
    root = make_balanced_leaf(0)
    body = Ensemble(trees, Aggregation.SUM, root, base_score=(0.1,), held_out=history, link=Link.LOGISTIC)
    return ModelData("boosting", BINARY_TARGET, (X, JOB), body)


def build_voting_ensemble():
    """Return two identical stumps that vote with different weights."""
    stump = build_stump(make_threshold_branches(X, 1.5))
    body = Ensemble((stump.tree,) * 2, Aggregation.VOTE, make_balanced_leaf(0), (2.0, 1.0))
    return replace(stump, algorithm="c50", body=body)


def build_rule_set():
    """Return a rule set with one rule of two conditions, and the default rule."""
    conditions = make_threshold_branches(X, 1.5)[0], InSet(JOB, ("a",))
    rules = Rule(conditions, make_balanced_leaf(0), (1.0, 1.0)), Rule((), make_balanced_leaf(1), (2.0, 2.0))
    return ModelData("c50", BINARY_TARGET, (X, JOB), RuleSet(rules, make_balanced_leaf(0), 3))


MODEL_BUILDERS = [build_tree_with_all_fields, build_boosted_ensemble, build_voting_ensemble, build_rule_set]

_PENGUIN_OPTIONS = {
    "tree": {"algorithm": "cart", "max_depth": 3, "prune": "none"},
    "forest": {"algorithm": "forest", "n_trees": 3, "max_depth": 3},
    "boosting": {"algorithm": "boosting", "n_trees": 2, "max_depth": 2},
    "rules": {"algorithm": "c45", "rules": True},
}


@cache
def train_sample_model(name):
    """Return a model of penguin species ("tree", "forest", "boosting" or "rules"), or the model "markup".

    "markup" has `MARKUP_VALUES` and a control character as its categories and classes.
    """
    with sqltree.connect() as db:
        if name == "markup":
            rows = ", ".join(f"('{value}', '{value}')" for value in [*MARKUP_VALUES, "bell\x07"])
            return db.train(f'FROM (VALUES {rows}) v("<x>", "&y")', "&y", algorithm="id3")
        return db.train(PENGUINS, "species", **_PENGUIN_OPTIONS[name])
