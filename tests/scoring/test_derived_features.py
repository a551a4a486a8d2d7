"""Date parts in scoring, explanations, drift, rules, the report and the estimators."""

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree.report.html.node_sql import build_branch_sql
from sqltree.sql.dialects import get_dialect
from tests.support.engine_fixtures import create_table

DAY_FEATURE = "day_of_week(Ordered At)"


def make_orders(seed, start):
    """Return 120 days of orders from the date `start`, of which those on a weekend are mostly late."""
    rng = np.random.default_rng(seed)
    ordered_at = pd.Timestamp(start) + pd.to_timedelta(rng.integers(0, 120 * 86400, 600), "s")
    is_late = rng.random(600) < np.where(ordered_at.day_of_week >= 5, 0.95, 0.05)
    return pd.DataFrame(
        {"Ordered At": ordered_at.as_unit("us"), "price": rng.normal(size=600), "late": is_late}
    )


ORDERS, LATER_ORDERS = make_orders(0, "2025-01-01"), make_orders(1, "2025-06-01")
LATER_ORDERS.loc[:29, "Ordered At"] = None


@pytest.fixture(scope="module")
def model():
    with sqltree.connect() as db:
        return db.train(ORDERS, "late", label=True, max_depth=1)


def test_date_part_is_printed_by_name(model):
    condition = 'day_of_week("Ordered At") IN (Sat, Sun)'
    assert condition in str(model)
    assert condition in list(model.rules().rule)
    assert condition in model.describe_node(0)
    assert model.importance().feature[0] == DAY_FEATURE


def test_queries_derive_date_part_from_its_column(any_engine_db, model):
    db, dialect = any_engine_db, any_engine_db.engine.dialect
    create_table(db, "orders", LATER_ORDERS)
    explained = db.explain(model, "orders").df()
    is_weekend = explained["Ordered At"].dt.day_of_week >= 5
    assert (explained.prediction == is_weekend).all()
    assert ((explained.reason_1 == DAY_FEATURE) == is_weekend).all()
    assert list(explained.baseline + explained[f"contribution_{DAY_FEATURE}"]) == pytest.approx(
        list(explained.probability)
    )
    assert explained.fallback.count() == 30

    leaf_sizes = explained.leaf.value_counts()
    for leaf, where in model.rules(dialect=dialect.name)[["leaf", "where"]].itertuples(index=False):
        node_predicate = build_branch_sql(model.tree, model.nodes[leaf], get_dialect(dialect.name))[
            "predicate"
        ]
        for predicate in (where, node_predicate):
            assert db.engine.fetch_all(f"SELECT count(*) FROM orders WHERE {predicate}") == [
                (leaf_sizes[leaf],)
            ]
    assert db.drift(model, "orders").df()["null_Ordered At"][0] == pytest.approx(0.05)
    assert [leaf.row_count for leaf in db.refresh(model, "orders").tree.leaves] == list(
        leaf_sizes.sort_index()
    )


def test_ensemble_with_date_parts_is_explained_and_compared_on_query(db, model):
    boosted = db.train(ORDERS, "late", algorithm="boosting", n_trees=2, max_depth=2, early_stopping=0)
    assert db.explain(boosted, ORDERS, label=True).df().reason_1.mode()[0] == DAY_FEATURE
    create_table(db, "orders", LATER_ORDERS)
    assert (db.compare({"tree": model, "boosted": boosted}, "SELECT * FROM orders").auc > 0.85).all()
    drift = db.drift(boosted, "orders", baseline=ORDERS).df()
    assert drift["null_Ordered At"][0] == pytest.approx(0.05)


def test_estimator_credits_date_part_to_its_column():
    estimator = sqltree.TreeClassifier(max_depth=1).fit(ORDERS.drop(columns="late"), ORDERS.late)
    assert list(estimator.feature_importances_) == [1, 0]
    assert estimator.score(LATER_ORDERS.drop(columns="late"), LATER_ORDERS.late) > 0.9
