"""The JSON format of models: round trips, limits, and rejection of corrupt documents."""

import copy
import json
import math
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import pytest
from sqlglot import TokenType, tokenize

from sqltree import Model, SqltreeError
from sqltree.model.ensemble import Link
from sqltree.model.model_data import ModelData
from sqltree.model.schema import (
    DataType,
    DatePart,
    Feature,
    FeatureType,
    InputColumn,
    Target,
    make_date_part_feature,
)
from sqltree.model.serialization.document import (
    MAX_BRACKET_NESTING_DEPTH,
    MAX_DOCUMENT_BYTES,
    deserialize_model,
    serialize_model,
)
from sqltree.model.split import Split
from sqltree.model.tree import MAX_DEPTH, Node, StopReason, Tree
from sqltree.model.validation_summary import ValidationSummary, WeightType
from tests.support.paths import PENGUINS
from tests.support.sample_models import (
    BINARY_TARGET,
    MODEL_BUILDERS,
    X,
    build_boosted_ensemble,
    build_stump,
    build_tree_with_all_fields,
    build_voting_ensemble,
    make_balanced_leaf,
    make_threshold_branches,
)

DELETE = object()


def iter_json_paths(item, prefix=()):
    """Yield the path, as a tuple of keys and indices, of every value nested in `item`."""
    children = item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ()
    for key, child in children:
        yield (*prefix, key)
        yield from iter_json_paths(child, (*prefix, key))


def corrupt_document(document, path, value):
    """Return `document` as JSON with the item at `path` replaced by `value`, or removed if that is `DELETE`."""
    document = parent = copy.deepcopy(document)
    for key in path[:-1]:
        parent = parent[key]
    if value is DELETE:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return json.dumps(document)


def build_version_3_stump():
    """Return a stump on a date part, with a label and a validation summary."""
    column = InputColumn("ordered_at", DataType.TIMESTAMP_TZ)
    hour, month = (
        make_date_part_feature(part, column, FeatureType.NUMERIC) for part in (DatePart.HOUR, DatePart.MONTH)
    )
    summary = ValidationSummary(3.5, WeightType.SAMPLE, "customer", True, "ordered_at", "w")
    stump = build_stump(make_threshold_branches(hour, 8))
    return replace(stump, features=(hour, month, X), label="b", validation=summary)


def test_round_trip_keeps_observed_mean_of_regression_leaf():
    root = Node(0, 2.5, (0.1,), variance=0.0, mean=0.0, stop_reason=StopReason.PURE)
    model = ModelData("auto", Target("y", DataType.FLOAT, "DOUBLE"), (), Tree((root,)))
    assert deserialize_model(serialize_model(model)) == model


@pytest.mark.parametrize("build_model", [*MODEL_BUILDERS, build_version_3_stump])
def test_model_round_trips_through_strict_json(build_model):
    model = build_model()
    text = serialize_model(model)
    assert deserialize_model(text) == deserialize_model(text.encode()) == model
    assert "Infinity" not in text


@pytest.mark.parametrize(
    ("target", "options", "expected_link"),
    [
        ("sex", {"algorithm": "boosting"}, Link.LOGISTIC),
        ("species", {"algorithm": "boosting"}, Link.SOFTMAX),
        ("bill_depth_mm", {"algorithm": "boosting"}, Link.IDENTITY),
        ("species", {"algorithm": "forest"}, Link.IDENTITY),
    ],
)
def test_link_is_inferred_when_reading(db, target, options, expected_link):
    model = db.train(PENGUINS, target, n_trees=1, max_depth=1, **options)
    assert model.body.link is Model.from_json(model.to_json()).body.link is expected_link


@pytest.mark.parametrize(
    ("data_type", "value"),
    [
        (DataType.FLOAT, 0.30000000000000004),
        (DataType.FLOAT, 5e-324),
        (DataType.FLOAT, -math.inf),
        (DataType.FLOAT, 3.0),
        (DataType.INTEGER, 2**127 - 1),
        (DataType.INTEGER, 0),
        (DataType.DECIMAL, Decimal("0.10000000000000000001")),
        (DataType.DECIMAL, Decimal("-1.50")),
        (DataType.BOOLEAN, False),
        (DataType.TEXT, "a\0\\'\n😀"),
        (DataType.TIMESTAMP_NS, "2020-01-02 03:04:05.123456789"),
        (DataType.DATE, "-infinity"),
    ],
)
def test_round_trip_keeps_type_and_precision_of_threshold(data_type, value):
    stump = build_stump(make_threshold_branches(Feature("x", data_type, FeatureType.NUMERIC), value))
    model = deserialize_model(serialize_model(stump))
    assert repr(model.tree.root.split.branches[0].high.value) == repr(value)


@pytest.mark.parametrize("build_model", MODEL_BUILDERS)
def test_any_single_corruption_is_rejected_or_gives_usable_model(build_model):
    document = json.loads(serialize_model(build_model()))
    replacements = (DELETE, None, True, -1, 99, "x'\"); DROP t", "\ud800", [], [[]], {}, {"float": "nan"})
    rejected_count = 0
    for path in iter_json_paths(document):
        is_body_path = path[0] in ("values", "tests", "ensemble", "rule_set")
        if build_model is not build_tree_with_all_fields and not is_body_path:
            continue
        for value in replacements:
            try:
                model = Model.from_json(corrupt_document(document, path, value))
            except SqltreeError:
                rejected_count += 1
                continue
            output = str(model) + model.to_json()
            if isinstance(model.body, Tree):
                output += model.describe_node(0) + model.describe_subtrees()
            assert TokenType.DROP not in {token.token_type for token in tokenize(model.to_sql(), "duckdb")}
            output.encode()
    assert rejected_count > 400


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("version",), 4, "format version 4.*Upgrade"),
        (("format",), "other", "not a sqltree model"),
        (("target", "sql_type"), "INTEGER) FROM secrets --", "not a type that a target can have"),
        (("target", "sql_type"), "VARCHAR\n", "not a type that a target can have"),
        (("tree", "next", 0), None, "belongs to no split"),
        (("tree", "next", 4), [0, 0, 0, 1.0], "a node is absent"),
        (("tree", "next", 4), DELETE, "'next' does not match the nodes"),
        (("tree", "next", 0, 1), 2, "no branch number 2"),
        (("tests", 0, 0), -1, "no feature number -1"),
        (("tests", 0, 2, 0, "<="), "1 OR true", "type float"),
        (("tree", "counts", 2), DELETE, "'counts' does not match"),
        (("tree", "counts", 2), {"float": "inf"}, "not a finite number"),
        (("tree", "rows", 2), math.nan, "NaN is not a JSON number"),
    ],
)
def test_error_message_identifies_corruption(path, value, message):
    document = json.loads(serialize_model(build_tree_with_all_fields()))
    with pytest.raises(SqltreeError, match=message):
        deserialize_model(corrupt_document(document, path, value))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("label",), "c", "the label 'c' is not a class"),
        (("label",), 1, "type str"),
        (("label",), DELETE, "'label' is absent"),
        (("validation", "effective_sample_size"), 0, "not positive"),
        (("validation", "effective_sample_size"), True, "not a finite number"),
        (("validation", "weight_type"), "auto", "not a valid WeightType"),
        (("validation", "key"), 7, "type str"),
        (("features", 0, "derivation"), DELETE, "'derivation' is absent"),
        (("features", 0, "derivation"), "hour(x)", "type dict"),
        (("features", 0, "derivation", "type"), "sql", "not a type of derivation"),
        (("features", 0, "derivation", "zone"), "CET", "the key 'zone' is unknown"),
        (("features", 0, "derivation", "part"), "HOUR FROM x); --", "not a valid DatePart"),
        (("features", 0, "derivation", "part"), "month", "does not match its derivation"),
        (("features", 0, "kind"), "float", "does not match its derivation"),
        (("features", 0, "derivation", "column", "kind"), "date", "a date column has no hour"),
        (("features", 1, "derivation", "column", "kind"), "text", "a text column has no month"),
        (("features", 1, "derivation", "column", "kind"), "date", "an input column has two types"),
        (("features", 2, "name"), "ordered_at", "an input column has two types"),
    ],
)
def test_invalid_label_validation_or_derivation_is_rejected(path, value, message):
    document = json.loads(serialize_model(build_version_3_stump()))
    with pytest.raises(SqltreeError, match=message):
        deserialize_model(corrupt_document(document, path, value))


def test_label_false_survives_round_trip():
    target = Target("y", DataType.BOOLEAN, "BOOLEAN", (False, True), decisions=(False, True))
    model = replace(build_version_3_stump(), target=target, label=False)
    assert deserialize_model(serialize_model(model)).label is False


@pytest.mark.parametrize(
    "text", ["", '{"format": "sqltree-m', "[" * 100_000, b"\xff\x00\xfe", "[]", None], ids=range(6)
)
def test_non_model_input_is_rejected(text):
    with pytest.raises(SqltreeError, match="not a sqltree model"):
        deserialize_model(text)


def test_document_size_is_limited():
    with pytest.raises(SqltreeError, match="at most 100,000,000"):
        deserialize_model(bytes(MAX_DOCUMENT_BYTES + 1))


def test_json_nesting_is_limited():
    def serialize_with_nesting(depth):
        options = {'"[[\\': "[" * 500}  # brackets inside strings do not count
        for _ in range(depth - 2):
            options = {"then": options}
        return serialize_model(replace(build_voting_ensemble(), options=options))

    assert deserialize_model(serialize_with_nesting(MAX_BRACKET_NESTING_DEPTH)).algorithm == "c50"
    with pytest.raises(SqltreeError, match="nests more than 200"):
        deserialize_model(serialize_with_nesting(MAX_BRACKET_NESTING_DEPTH + 1))


def test_tree_depth_is_limited():
    def serialize_chain(depth):
        nodes = []
        for level in range(depth):
            node_id, split = 2 * level, Split(make_threshold_branches(X, level), 0, 0)
            children = (node_id + 1, node_id + 2)
            inner = replace(make_balanced_leaf(node_id), split=split, children=children, stop_reason=None)
            nodes += [inner, make_balanced_leaf(node_id + 1)]
        tree = Tree((*nodes, make_balanced_leaf(2 * depth)))
        return serialize_model(ModelData("cart", BINARY_TARGET, (X,), tree))

    assert deserialize_model(serialize_chain(MAX_DEPTH)).depth == MAX_DEPTH
    with pytest.raises(SqltreeError, match="deeper than"):
        deserialize_model(serialize_chain(MAX_DEPTH + 1))


def test_identical_split_conditions_are_stored_once():
    model = build_boosted_ensemble()
    text = serialize_model(replace(model, body=replace(model.body, trees=model.trees * 250)))
    assert len(json.loads(text)["tests"]) == 2
    assert len(text) < 500 * 100


def test_stored_version_2_model_still_scores(db):
    """Never regenerate penguins_v2.json: it represents the models that users have saved."""
    model = Model.from_json((Path(__file__).parent / "penguins_v2.json").read_bytes())
    scored = db.predict(model, PENGUINS).df()
    counts = scored.groupby(["leaf", "species"]).size().unstack(fill_value=0)
    expected_counts = {leaf.id: leaf.class_counts for leaf in model.tree.leaves}
    assert {leaf_id: tuple(row) for leaf_id, row in counts.iterrows()} == expected_counts
    assert (scored.prediction == scored.species).mean() > 0.9
