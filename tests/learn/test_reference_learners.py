"""On generated tables, the trained tree matches a row-by-row reference learner, and its SQL a row-by-row scorer."""

from collections import defaultdict
from dataclasses import replace
from fractions import Fraction

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import sqltree
from sqltree.model.split import MissingPolicy
from tests.support import oracle
from tests.support import reference_learners as reference
from tests.support.strategies import generate_tables, make_settings

pytestmark = pytest.mark.slow

MAX_DEPTHS = st.sampled_from([5, 3, 1])
MIN_LEAF_SIZES = st.sampled_from([1, 2, 4])
CRITERIA = st.sampled_from(["gini", "entropy"])


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET TimeZone = 'Asia/Kolkata'")
        yield connection


def train_unpruned(connection, table, **options):
    table.create_table(connection)
    return sqltree.connect(connection).train("t", "y", prune="none", **table.options, **options)


def get_impurity_function(table, criterion):
    if table.is_regression:
        return reference.compute_variance
    return {"gini": reference.compute_gini, "entropy": reference.compute_entropy}[criterion]


def assert_same_tree(model, expected, node=None):
    """Assert that both trees hold and partition the same rows. Return the (actual, expected) internal node pairs."""
    node = node or model.tree.root
    assert_node_matches_rows(model, node, expected.rows)
    assert len(node.children) == len(expected.children), f"node {node.id}"
    if not node.children:
        return []
    assert node.split.feature.name == expected.split.feature, f"node {node.id}"
    branch_pairs = set()  # (expected branch, actual branch)
    for value, expected_branch in expected.split.branch_by_value.items():
        branch = oracle.find_branch(node.split.branches, value)
        if value is None and branch is None:
            branch = node.split.missing_destination
        branch_pairs.add((expected_branch, branch))
    assert len(branch_pairs) == len({branch for _, branch in branch_pairs}) == len(node.children), (
        f"node {node.id}"
    )
    node_pairs = [(node, expected)]
    for expected_branch, branch in sorted(branch_pairs):
        child = model.tree.nodes[node.children[branch]]
        node_pairs += assert_same_tree(model, expected.children[expected_branch], child)
    return node_pairs


def assert_node_matches_rows(model, node, rows):
    assert node.row_count == approx(reference.sum_weights(rows), abs=1e-6), f"node {node.id}"
    if model.target.is_regression:
        expected = (reference.compute_mean(rows), reference.compute_variance(rows))
        assert (*node.estimate, node.variance) == approx(expected, abs=1e-6)
    else:
        weights = [reference.sum_class_weights(rows)[label] for label in model.target.classes]
        assert node.class_counts == approx(weights, abs=1e-6), f"node {node.id}"


def assert_sql_matches_oracle(connection, model, table):
    """Score the training rows, and their values in new combinations, with both the exported SQL and the oracle."""
    columns = zip(*table.records, strict=True)
    rotated_columns = (column[index:] + column[:index] for index, column in enumerate(columns))
    test_table = replace(table, records=table.records + list(zip(*rotated_columns, strict=True)))
    test_table.create_table(connection)
    model = sqltree.Model.from_json(model.to_json())
    outputs = [model.to_sql(), model.to_sql("leaf")]
    outputs += [model.to_sql("probability", label) for label in model.target.classes]
    scored = connection.sql(f"SELECT {', '.join(outputs)} FROM t ORDER BY id").fetchall()
    for row, (prediction, leaf, *probabilities) in zip(test_table.rows, scored, strict=True):
        fractions, expected = (
            oracle.route_row(model.tree, row.values),
            oracle.predict_row(model.tree, row.values),
        )
        if len(fractions) == 1:
            assert [leaf] == list(fractions)
        if table.is_regression:
            assert [prediction] == approx(expected)
        else:
            assert probabilities == approx(expected)
            best_class = next(index for index, value in enumerate(expected) if value > max(expected) - 1e-9)
            assert prediction == model.target.classes[best_class]


def assert_leaves_match_routed_rows(model, rows):
    rows_by_node = defaultdict(list)
    for row in rows:
        for node_id, fraction in oracle.route_row(model.tree, row.values).items():
            rows_by_node[node_id].append(row.scale_weight(fraction))
    for leaf in model.tree.leaves:
        assert_node_matches_rows(model, leaf, rows_by_node[leaf.id])


@make_settings(30)
@given(generate_tables(), MAX_DEPTHS)
def test_id3_matches_reference(connection, table, max_depth):
    model = train_unpruned(connection, table, algorithm="id3", max_depth=max_depth)
    impurity = get_impurity_function(table, "entropy")
    learner = reference.Id3(table.training_rows, table.is_numeric, impurity, max_depth=max_depth)
    assert_same_tree(model, learner.build_tree())
    assert_sql_matches_oracle(connection, model, table)
    assert_leaves_match_routed_rows(model, table.training_rows)


@make_settings(40)
@given(generate_tables(is_regression=False, max_rows=80), MAX_DEPTHS, MIN_LEAF_SIZES, st.booleans())
def test_c45_matches_reference(connection, table, max_depth, min_leaf, collapse):
    options = {"max_depth": max_depth, "min_leaf": min_leaf, "collapse": collapse}
    model = train_unpruned(connection, table, algorithm="c45", **options)
    learner = reference.J48(table.training_rows, table.is_numeric, reference.compute_entropy, **options)
    for node, expected in assert_same_tree(model, learner.build_tree()):
        assert node.candidates[0].scores["gain_ratio"] == approx(expected.split.score, abs=1e-6)
        if table.feature_types[expected.split.feature] in ("INTEGER", "UTINYINT", "DECIMAL(5,2)"):
            midpoint = sum(map(Fraction, expected.split.adjacent_values)) / 2
            values = reference.list_distinct_values(learner.rows, expected.split.feature)
            assert node.split.branches[0].high.value == max(value for value in values if value <= midpoint)
    assert_sql_matches_oracle(connection, model, table)
    assert_leaves_match_routed_rows(model, table.training_rows)


@make_settings(40)
@given(generate_tables(), MAX_DEPTHS, MIN_LEAF_SIZES, st.sampled_from([2, 9]), CRITERIA)
def test_cart_with_learned_missing_branch_matches_reference(
    connection, table, max_depth, min_leaf, min_split, criterion
):
    options = {"max_depth": max_depth, "min_leaf": min_leaf, "min_split": min_split}
    criterion_option = None if table.is_regression else criterion
    model = train_unpruned(
        connection, table, algorithm="cart", missing="learned", criterion=criterion_option, **options
    )
    impurity = get_impurity_function(table, criterion)
    learner = reference.LearnedMissingCart(table.training_rows, table.is_numeric, impurity, **options)
    for node, expected in assert_same_tree(model, learner.build_tree()):
        assert node.split.improvement == approx(expected.split.score)
    assert_sql_matches_oracle(connection, model, table)
    assert_leaves_match_routed_rows(model, table.training_rows)


@make_settings(40)
@given(generate_tables(), MAX_DEPTHS, MIN_LEAF_SIZES)
def test_cart_with_surrogates_matches_reference(connection, table, max_depth, min_leaf):
    options = {"max_depth": max_depth, "min_leaf": min_leaf, "min_split": 2}
    model = train_unpruned(connection, table, algorithm="cart", missing="surrogate", **options)
    learner = reference.Rpart(
        table.training_rows, table.is_numeric, get_impurity_function(table, "gini"), **options
    )
    scoring_matches_training = True
    for node, expected in assert_same_tree(model, learner.build_tree()):
        split, branch_rows = node.split, expected.split.partition_rows(expected.rows)
        assert split.improvement == approx(expected.split.score)
        split_pairs = zip((split, *split.surrogates), (expected.split, *expected.surrogates), strict=True)
        for actual_split, expected_split in split_pairs:
            assert actual_split.branches[0].feature.name == expected_split.feature
            assert {
                value: oracle.find_branch(actual_split.branches, value)
                for value in expected_split.branch_by_value
            } == expected_split.branch_by_value
        complete_weight = sum(map(reference.sum_weights, branch_rows))
        assert [surrogate.agreement for surrogate in split.surrogates] == approx(
            [surrogate.score / complete_weight for surrogate in expected.surrogates]
        )
        # As in rpart, the fallback in training is the branch with more non-missing rows, and in scoring more rows.
        majority = reference.find_heavier_branch([child.rows for child in expected.children])
        assert split.missing_destination == (MissingPolicy.STOP_AT_NODE if majority is None else majority)
        scoring_matches_training &= majority == reference.find_heavier_branch(branch_rows)
    assert_sql_matches_oracle(connection, model, table)
    if scoring_matches_training:
        assert_leaves_match_routed_rows(model, learner.rows)
