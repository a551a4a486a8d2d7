"""Changes to a table that must not change its tree, and the exactness of node counts under binning."""

from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import sqltree
from tests.support.strategies import generate_tables, make_settings

pytestmark = pytest.mark.slow

UNPRUNED_CART = {"algorithm": "cart", "prune": "none", "missing": "learned"}
ALGORITHM_OPTIONS = [
    {"algorithm": "id3"},
    {"algorithm": "c45"},
    {"algorithm": "cart", "min_leaf": 2, "min_split": 8},
    {**UNPRUNED_CART, "min_leaf": 4},
]

FEATURES = ["skewed", "mostly_zero", "huge", "price", "moment", "kind"]

# Skew, outliers, infinities, NaN, integers above 2**53, decimals, timestamps and rare categories.
EDGE_CASE_QUERY = """
    WITH draws AS (
        SELECT i, [hash(hash(i, k)) % 1000003 / 1000003 FOR k IN range(9)] AS u
        FROM range({rows}) AS numbers(i)
    )
    SELECT
        CASE i % 97 WHEN 0 THEN 'inf'::DOUBLE WHEN 1 THEN '-inf' WHEN 2 THEN 'nan' WHEN 3 THEN NULL
                    WHEN 4 THEN 1e300 ELSE exp(30 * u[1]) END AS skewed,
        CASE WHEN u[2] < 0.7 THEN 0 ELSE u[2] END::FLOAT AS mostly_zero,
        CASE WHEN i % 11 > 0 THEN 4611686018427387904 + (u[3] * 5000)::BIGINT END AS huge,
        (u[4] * 2000 - 1000)::DECIMAL(12, 3) AS price,
        TIMESTAMP '2020-01-01' + to_microseconds((u[5] * 1e13)::BIGINT) AS moment,
        CASE WHEN i % 13 > 0 THEN 'kind ' || (u[6] ** 3 * 40)::INTEGER END AS kind,
        0.1 + u[7] AS w,
        u[1] + u[2] + u[3] + u[4] + u[5] + (u[6] > 0.6)::INTEGER + u[8] AS amount,
        amount > 3.4 AS label
    FROM draws
"""


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as connection:
        connection.execute(f"CREATE TABLE small AS {EDGE_CASE_QUERY.format(rows=1500)}")
        # Two row groups, so that threads share the scan.
        connection.execute(f"CREATE TABLE large AS {EDGE_CASE_QUERY.format(rows=130_000)}")
        for table in ("small", "large"):
            connection.execute(f"CREATE TABLE reordered_{table} AS FROM {table} ORDER BY amount DESC")
        yield connection


@pytest.fixture
def db(connection):
    return sqltree.connect(connection)


def list_splits(model):
    return [
        node.split
        and (
            node.split.branches,
            node.split.missing_destination,
            [surrogate.branches for surrogate in node.split.surrogates],
        )
        for node in model.tree.nodes
    ]


def list_node_statistics(model):
    return [
        value for node in model.tree.nodes for value in (node.row_count, *node.class_counts, *node.estimate)
    ]


@pytest.mark.parametrize("criterion", ["gini", "entropy", "variance"])
def test_cart_matches_scikit_learn_without_ties(db, criterion):
    rng = np.random.default_rng(1)
    rows = pd.DataFrame(rng.normal(size=(1200, 4)).astype(np.float32), columns=list("abcd"))
    signal = rows.a + rows.b * rows.c + rng.normal(size=len(rows))
    is_regression = criterion == "variance"
    target, weights = signal if is_regression else np.digitize(signal, [-1, 1]), rng.uniform(1, 2, len(rows))
    reference = DecisionTreeRegressor() if is_regression else DecisionTreeClassifier(criterion=criterion)
    reference.set_params(max_depth=4, min_weight_fraction_leaf=30 / weights.sum()).fit(rows, target, weights)
    task = "regression" if is_regression else "classification"
    options = {"criterion": criterion, "max_depth": 4, "min_leaf": 30, "min_split": 2, "task": task}
    options["weight_type"] = "frequency"  # min_leaf is then in units of weight, as scikit-learn's limit is
    model = db.train(
        rows.assign(y=target, w=weights), "y", algorithm="cart", prune="none", weight="w", **options
    )

    test_rows = pd.DataFrame(rng.normal(size=(3000, 4)).astype(np.float32), columns=list("abcd"))
    scored = db.predict(model, test_rows).df()
    assert model.n_leaves == reference.get_n_leaves() > 10
    assert len(set(zip(scored.leaf, reference.apply(test_rows), strict=True))) == model.n_leaves
    assert scored.prediction.to_numpy() == approx(reference.predict(test_rows))


@pytest.mark.parametrize(
    ("table", "target", "options"),
    [
        ("small", "label", {"max_depth": 5}),
        ("small", "label", {"algorithm": "c45", "weight": "w", "max_depth": 3}),
        ("small", "amount", {"algorithm": "cart", "prune": "cv", "folds": 3, "max_depth": 3}),
        ("small", "label", {"algorithm": "chaid"}),
        ("small", "amount", {**UNPRUNED_CART, "bins": 16, "max_depth": 3}),
        ("large", "label", {"max_depth": 2}),
        ("large", "label", {"algorithm": "c45", "max_depth": 2}),
        ("large", "amount", {"algorithm": "cart", "weight": "w", "max_depth": 2}),
    ],
    ids=str,
)
def test_model_is_independent_of_row_order_and_thread_count(connection, db, table, target, options):
    documents = []
    for thread_count, source in ((4, f"reordered_{table}"), (1, table)):
        connection.execute(f"SET threads = {thread_count}; CREATE OR REPLACE TABLE t AS FROM {source}")
        model = db.train("t", target, features=FEATURES, **options)
        documents.append(model.to_json())
    assert model.n_leaves > 2
    assert documents[0] == documents[1]


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("small", {**UNPRUNED_CART, "bins": 16, "max_depth": 6}),
        ("small", {**UNPRUNED_CART, "bins": 7, "binning": "width", "max_depth": 6}),
        ("small", {"algorithm": "id3", "bins": 16, "max_depth": 3}),
        ("small", {"algorithm": "chaid"}),
        ("large", {**UNPRUNED_CART, "max_depth": 7}),
        ("large", {"algorithm": "cart", "prune": "none", "max_depth": 4}),
        ("large", {"max_depth": 5}),
    ],
    ids=str,
)
def test_binned_leaf_counts_match_exported_sql(connection, db, table, options):
    model = db.train(table, "label", features=FEATURES, **options)
    leaf_counts = connection.sql(
        f"SELECT {model.to_sql('leaf')}, count_if(NOT label), count_if(label) FROM {table} GROUP BY 1"
    ).fetchall()
    assert {leaf: tuple(counts) for leaf, *counts in leaf_counts} == {
        leaf.id: leaf.class_counts for leaf in model.tree.leaves
    }
    assert len(model.used_features) >= 3


@pytest.mark.parametrize("feature", ["skewed", "huge", "price", "moment"])
def test_binning_finds_step_at_any_feature_scale(connection, db, feature):
    step = f"{feature} > (SELECT quantile_disc({feature}, 0.37) FROM small)"
    source = f"SELECT {feature}, coalesce({step}, true) AS y FROM large"
    model = db.train(source, "y", **UNPRUNED_CART, max_depth=1)
    assert sum(min(leaf.class_counts) for leaf in model.tree.leaves) / model.tree.root.row_count < 0.01


@make_settings(20)
@given(
    generate_tables(max_rows=25),
    st.sampled_from([*ALGORITHM_OPTIONS, {**UNPRUNED_CART, "min_leaf": 1, "bins": 3}]),
)
def test_integer_weight_equals_repeated_rows(connection, table, options):
    db, weighted = sqltree.connect(connection), replace(table, is_weighted=True)
    weighted.records = [(*row[:-1], 1 + 2 * (index % 2)) for index, row in enumerate(table.records)]
    repeated = replace(
        table, is_weighted=False, records=[row for row in weighted.records for _ in range(row[-1])]
    )
    models = []
    for version in (weighted, repeated):
        version.create_table(connection)
        models.append(db.train("t", "y", **version.options, **options))
    assert list_splits(models[0]) == list_splits(models[1])
    assert list_node_statistics(models[0]) == approx(list_node_statistics(models[1]))


@pytest.mark.parametrize("options", [*ALGORITHM_OPTIONS, {"algorithm": "chaid"}], ids=str)
def test_large_target_offset_changes_no_split(db, options):
    original, shifted = (
        db.train(
            f"SELECT *, round(amount * 64) / 64 + {shift} AS y FROM small",
            "y",
            features=FEATURES,
            max_depth=2,
            **options,
        )
        for shift in (0, 1e9)
    )
    assert original.n_leaves > 3
    assert list_splits(shifted) == list_splits(original)
    for shifted_node, node in zip(shifted.tree.nodes, original.tree.nodes, strict=True):
        assert (shifted_node.estimate[0] - 1e9, shifted_node.variance) == approx(
            (node.estimate[0], node.variance), abs=1e-5
        )
