"""Fixtures for the export tests: a table of edge-case values, a model of every kind, and the oracle's outputs."""

import datetime as dt
import math
import random
from dataclasses import replace
from decimal import Decimal
from functools import cache

import pyarrow as pa
import pytest

import sqltree
from sqltree.model.ensemble import Aggregation, Ensemble, Link
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import format_value
from sqltree.model.split import Bound, Interval, MissingPolicy, Split
from sqltree.model.tree import Node, Tree
from tests.support import oracle
from tests.support.strategies import NUMERIC_VALUES

_TEXT_VALUES = [
    *(
        "",
        "NULL",
        "a",
        "A",
        "a ",
        "chef's aide",
        'say "hi"',
        "a\\b",
        "end\\",
        "\\'",
        "${x}",
        "{{x}}",
        "{% if %}",
    ),
    *("{# x #}", "100%s", "Zürich 🌳", "line\nbreak", "back\r\nslash", "$(x)", "--", "<&>", "{x:String}"),
]
TEXT_COLUMN = 'job "title"'
_SPECIAL_NAME_COLUMN = "it's `${x}` {{x}} \\"
# Column name: (Arrow type, the values to draw from)
FEATURE_COLUMNS = {
    "order": (pa.float64(), [*NUMERIC_VALUES["DOUBLE"], 0.15838287025480557, 5e-324]),
    "Größe": (pa.float32(), NUMERIC_VALUES["FLOAT"]),
    _SPECIAL_NAME_COLUMN: (pa.int32(), NUMERIC_VALUES["INTEGER"]),
    "big": (pa.int64(), NUMERIC_VALUES["BIGINT"]),
    "huge": (pa.decimal128(38, 0), [Decimal(value) for value in NUMERIC_VALUES["HUGEINT"]]),
    "price": (pa.decimal128(5, 2), NUMERIC_VALUES["DECIMAL(5,2)"]),
    "fine": (pa.decimal128(38, 20), NUMERIC_VALUES["DECIMAL(38,20)"]),
    "day": (pa.date32(), [*NUMERIC_VALUES["DATE"][:-1], dt.date(2200, 1, 1)]),
    "clock": (pa.time64("us"), NUMERIC_VALUES["TIME"]),
    "moment": (pa.timestamp("us"), NUMERIC_VALUES["TIMESTAMP"]),
    "instant": (pa.timestamp("us", "UTC"), NUMERIC_VALUES["TIMESTAMPTZ"]),
    "flag": (pa.bool_(), [False, True]),
    TEXT_COLUMN: (pa.string(), _TEXT_VALUES),
}
# The columns whose types every database and PMML scorer supports.
_PORTABLE_FEATURES = ("order", "Größe", _SPECIAL_NAME_COLUMN, "price", "flag", TEXT_COLUMN)
_TRAINING_ROW_COUNT = 100


@cache
def get_table():
    """Return the Arrow table to score. Its targets are `two` (binary), `three` (multiclass) and `amount`.

    Features are correlated through a latent variable, so that surrogate splits exist. The last ten rows have a
    category that does not occur in training.
    """
    rng = random.Random(7)
    columns = {name: [] for name in ["id", *FEATURE_COLUMNS, "two", "three", "amount"]}
    for row_index in range(_TRAINING_ROW_COUNT + 20):
        latent = rng.random()
        for name, (_, values) in FEATURE_COLUMNS.items():
            value = values[int(latent * len(values))] if rng.random() < 0.6 else rng.choice(values)
            columns[name].append(None if rng.random() < 0.15 else value)
        if row_index >= _TRAINING_ROW_COUNT + 10:
            columns[TEXT_COLUMN][-1] = "unseen"
        score = latent + rng.gauss(0, 0.15)
        columns["id"].append(row_index)
        columns["two"].append(score > 0.5)
        columns["three"].append(["it's ${x}", "a\\b", "{{x}}\r\n"][(score > 0.35) + (score > 0.65)])
        columns["amount"].append(score * 10 - 5)
    types = {name: arrow_type for name, (arrow_type, _) in FEATURE_COLUMNS.items()}
    return pa.table({name: pa.array(values, types.get(name)) for name, values in columns.items()})


@cache
def _get_session():
    return sqltree.connect()


@cache
def _train_model(target, features=_PORTABLE_FEATURES, **options):
    return _get_session().train(get_table()[:_TRAINING_ROW_COUNT], target, features=list(features), **options)


def _train_single_leaf_model(target, features=_PORTABLE_FEATURES):
    return _train_model(target, features, algorithm="cart", max_depth=0)


def _train_single_feature_model(column_name, algorithm):
    """Train on one column whose adjacent values have different classes, so that each gap gets a threshold."""
    arrow_type, values = FEATURE_COLUMNS[column_name]
    sorted_values = sorted(value for value in values if value == value)  # without NaN
    labels = [index % 3 - 2 for index in range(len(sorted_values))]
    table = pa.table({column_name: pa.array(sorted_values * 8, arrow_type), "y": labels * 8})
    options = {"task": "classification", "prune": "none", "min_leaf": 1, "min_split": 2, "bins": "exact"}
    return _get_session().train(table, "y", algorithm=algorithm, key=False, **options)


def _train_trees(target, tree_count, algorithm="cart", max_depth=2):
    """Return `tree_count` trees, each trained on a different pair of features."""
    feature_pairs = [(_PORTABLE_FEATURES[i % 6], _PORTABLE_FEATURES[(i + 2) % 6]) for i in range(tree_count)]
    return tuple(
        _train_model(target, pair, algorithm=algorithm, max_depth=max_depth).tree for pair in feature_pairs
    )


def _add_payoff_matrix(model, decisions=None):
    decisions = decisions or model.target.classes
    payoff = tuple(
        tuple((1.0 + actual if actual == decision else 0.0) - 0.3 for decision in range(len(decisions)))
        for actual in range(len(model.target.classes))
    )
    return replace(model, target=replace(model.target, decisions=decisions, payoff=payoff))


def _build_ensemble_model(target, aggregation, trees, **ensemble_fields):
    model = _train_single_leaf_model(target)
    return replace(model, body=Ensemble(tuple(trees), aggregation, model.root, **ensemble_fields))


def _build_boosted_model(target, base_score, trees=None):
    link = {"amount": Link.IDENTITY, "two": Link.LOGISTIC, "three": Link.SOFTMAX}[target]
    trees = trees or _train_trees("amount", 3)
    return _build_ensemble_model(target, Aggregation.SUM, trees, base_score=base_score, link=link)


def _iter_stumps(stump_count):
    feature = _train_single_leaf_model("two").features[3]
    for index in range(stump_count):
        bound = Bound(Decimal(index) / 40)
        split = Split((Interval(feature, high=bound), Interval(feature, low=bound)), index % 2, index % 2)
        yield Tree(
            (Node(0, 2, (0.0,), split=split, children=(1, 2)), Node(1, 1, (-0.01,)), Node(2, 1, (0.002,)))
        )


def _build_deep_model(missing_destination, depth=40):
    """Return a tree that exceeds SQLite's CASE nesting limit. Its longest path takes the THEN of every CASE."""
    model = _train_single_leaf_model("three", ("moment", "order"))
    timestamp_feature, float_feature = model.features
    nodes = []
    for level in range(depth + 1):
        estimate = (level / 50, 0.9 - level / 50, 0.1)
        nodes.append(Node(level, 2 * (depth - level) + 1, estimate, estimate))
    for level in reversed(range(depth)):
        if level % 4:
            feature, bound = float_feature, Bound(3 - level / 10)
        else:
            feature, bound = timestamp_feature, Bound(f"{2060 - level}-01-01")
        branches = (Interval(feature, high=bound), Interval(feature, low=bound))
        split = Split(branches, missing_destination, missing_destination)
        nodes.append(replace(nodes[level], id=len(nodes), row_count=2))
        nodes[level] = replace(nodes[level], split=split, children=(level + 1, len(nodes) - 1))
    return replace(model, body=Tree(tuple(nodes)))


_UNPRUNED = {"prune": "none", "max_depth": 3}
_MODEL_FACTORIES = {
    "default direction": lambda: _train_model("two", **_UNPRUNED),
    "surrogates": lambda: _train_model("three", algorithm="cart", **_UNPRUNED),
    "multiway": lambda: _train_model("three", algorithm="id3", max_depth=2),
    "regression": lambda: _train_model("amount", **_UNPRUNED),
    "single leaf": lambda: _train_single_leaf_model("two"),
    "decisions": lambda: _add_payoff_matrix(get_model("default direction"), ("wait", "call", "visit")),
    "fractional": lambda: _train_model("three", algorithm="c45", prune="none", max_depth=2, min_leaf=5),
    "binary fractional": lambda: _train_model("two", _PORTABLE_FEATURES[:4], algorithm="c45", **_UNPRUNED),
    "fractional with payoff": lambda: _add_payoff_matrix(
        _train_model("three", _PORTABLE_FEATURES[:4], algorithm="c45", max_depth=2)
    ),
    "rule set": lambda: _train_model("three", algorithm="c45", rules=True),
    "regression mean": lambda: _build_ensemble_model("amount", Aggregation.MEAN, _train_trees("amount", 3)),
    "binary mean": lambda: _build_ensemble_model("two", Aggregation.MEAN, _train_trees("two", 3)),
    "multiclass mean": lambda: _build_ensemble_model("three", Aggregation.MEAN, _train_trees("three", 3)),
    "tied vote": lambda: _build_ensemble_model("two", Aggregation.VOTE, _train_trees("two", 4)),
    "fractional vote": lambda: _build_ensemble_model(
        "three", Aggregation.VOTE, _train_trees("three", 3, "c45", 1), weights=(1, 1, 2)
    ),
    "regression sum": lambda: _build_boosted_model("amount", (0.5,)),
    "logistic": lambda: _build_boosted_model("two", (-0.2,)),
    "logistic with payoff": lambda: _add_payoff_matrix(get_model("logistic")),
    "softmax": lambda: _build_boosted_model("three", (0.1, -0.2, 0.3)),
    "softmax with payoff": lambda: _add_payoff_matrix(get_model("softmax"), ("wait", "call")),
    "saturated logistic": lambda: _build_boosted_model("two", (-900.0,)),
}
SMALL_MODEL_KEYS = list(_MODEL_FACTORIES)
_MODEL_FACTORIES |= {
    "deep": lambda: _build_deep_model(1),
    "deep fractional": lambda: _build_deep_model(MissingPolicy.FRACTIONAL, 20),
    "500 trees": lambda: _build_boosted_model("two", (0.1,), list(_iter_stumps(500))),
}


@cache
def get_model(model_key):
    """Return the model for a key of `_MODEL_FACTORIES`, or a one-feature tree for (column name, algorithm)."""
    if model_key in _MODEL_FACTORIES:
        return _MODEL_FACTORIES[model_key]()
    return _train_single_feature_model(*model_key)


def _predict_estimate(model, row):
    """Return the oracle's class probabilities for `row`, or a list of the one predicted number."""
    body, target = model.body, model.target
    if isinstance(body, Tree):
        return oracle.predict_row(body, row)
    if isinstance(body, RuleSet):
        return list(body.nodes[_predict_leaf(body, row)].estimate)
    if body.aggregation is Aggregation.SUM:
        leaf_values = [oracle.predict_row(tree, row)[0] for tree in body.trees]
        score_count = len(body.base_score)
        scores = [base + sum(leaf_values[index::score_count]) for index, base in enumerate(body.base_score)]
        if target.is_regression:
            return scores
        scores = [0.0, *scores] if score_count == 1 else scores
        exponentials = [math.exp(score - max(scores)) for score in scores]
        return [value / sum(exponentials) for value in exponentials]
    weights = body.weights or [1] * len(body.trees)
    totals = [0.0] * len(body.root.estimate)
    for tree, weight in zip(body.trees, weights, strict=True):
        for node_id, fraction in oracle.route_row(tree, row).items():
            estimate = tree.nodes[node_id].estimate
            if body.aggregation is Aggregation.VOTE:
                estimate = [
                    float(index == target.choose_decision(estimate)) for index in range(len(estimate))
                ]
            totals = [
                total + weight * fraction * value for total, value in zip(totals, estimate, strict=True)
            ]
    return [total / sum(weights) for total in totals]


def _predict_leaf(body, row):
    """Return the id of the first matching rule, or of the lowest common ancestor of the nodes that `row` reaches."""
    if isinstance(body, RuleSet):
        for rule in body.rules:
            if all(oracle.evaluate_condition(each, row[each.feature.name]) for each in rule.conditions):
                return rule.node.id
    ancestor_id, *other_ids = oracle.route_row(body, row)
    while not all(ancestor_id <= other_id < _find_subtree_end(body, ancestor_id) for other_id in other_ids):
        ancestor_id = body.parents[ancestor_id]
    return ancestor_id


def _find_subtree_end(tree, node_id):
    """Return one more than the largest id in the subtree of `node_id`. Ids are in preorder."""
    children = tree.nodes[node_id].children
    return _find_subtree_end(tree, children[-1]) if children else node_id + 1


@cache
def _get_rows():
    """Return the table as dictionaries, with None for NaN."""
    return [
        {name: value if value == value else None for name, value in row.items()}
        for row in get_table().to_pylist()
    ]


@cache
def compute_expected_outputs(model_key):
    """Return the oracle's values for each output of `predict`. A class's probability is keyed by its index."""
    model, columns = get_model(model_key), {}
    target = model.target
    for row in _get_rows():
        estimate = _predict_estimate(model, row)
        if target.is_regression:
            outputs = {"prediction": estimate[0]}
        else:
            decision = target.choose_decision(estimate)
            outputs = {
                "prediction": target.decisions[decision],
                "probability": estimate[decision] if target.decisions_are_classes else max(estimate),
                **dict(enumerate(estimate)),
            }
        if not isinstance(model.body, Ensemble):
            outputs["leaf"] = _predict_leaf(model.body, row)
        for name, value in outputs.items():
            columns.setdefault(name, []).append(value)
    return columns


def make_approx(values):
    """Return an object that equals `values`, within a small absolute tolerance if they are floats."""
    return pytest.approx(values, rel=0, abs=1e-12) if isinstance(values[0], float) else values


def assert_matches_oracle(scored_frame, model_key):
    """Assert that each output column of the pandas DataFrame `scored_frame` has the oracle's values."""
    classes = get_model(model_key).target.classes
    for output, expected in compute_expected_outputs(model_key).items():
        column_name = f"probability_{format_value(classes[output])}" if isinstance(output, int) else output
        actual = scored_frame[column_name].astype(int) if output == "leaf" else scored_frame[column_name]
        assert actual.tolist() == make_approx(expected), (model_key, output)
