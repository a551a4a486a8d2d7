"""A model that is scored from tables gives the outputs of its CASE, on edge-case rows and on every engine."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from sqltree.compile.forms.selection import ScoringForm, choose_form
from sqltree.compile.scoring_plan import plan_query
from sqltree.model.schema import DataType, Feature, FeatureType
from sqltree.model.split import Bound, InSet, Interval, MissingPolicy, Split
from sqltree.model.tree import Node, Tree
from sqltree.scoring.predict import choose_source_form
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.sources.resolution import resolve_source
from sqltree.sql.dialects import DIALECTS, EngineDialect
from tests.support.engine_fixtures import create_table
from tests.support.export_models import TEXT_COLUMN, assert_matches_oracle, get_model, get_table


@pytest.fixture
def force_tables(monkeypatch):
    """A function that makes every model count as large."""
    return lambda: monkeypatch.setattr(EngineDialect, "max_case_size", 0)


def fetch_outputs(db, model, form, relation_sql="t"):
    plan = plan_query(model, db.engine.dialect, form=form)
    outputs = plan.compile_outputs(probabilities=not model.target.is_regression)
    return db.engine.fetch_df(plan.build_query(relation_sql, ["id"], outputs))


def get_feature(name):
    return next(feature for feature in get_model("regression").features if feature.name == name)


def build_stump(branches, destination, values):
    """Return a tree with one split, whose missing and unseen values go to `destination`."""
    leaves = [Node(node_id, 1, (value,)) for node_id, value in enumerate(values, 1)]
    split = Split(tuple(branches), destination, destination)
    return Tree(
        (Node(0, len(leaves), (0.0,), split=split, children=tuple(leaf.id for leaf in leaves)), *leaves)
    )


def build_boosted_model(trees):
    model = get_model("regression sum")
    return replace(model, body=replace(model.body, trees=tuple(trees)))


@pytest.fixture(scope="module")
def stump_ensemble():
    """Two groups of masks, with a lookup grid, infinite and strict thresholds, special codes and NOT IN."""
    single, double, text = map(get_feature, ["Größe", "order", TEXT_COLUMN])
    bounds = [(single, Bound(index / 2 - 3, strict=index % 3 == 0)) for index in range(30)]
    bounds += [(double, Bound(value, strict)) for value in (0.3, math.inf) for strict in (False, True)]
    branch_pairs = [
        (Interval(feature, high=bound), Interval(feature, low=bound)) for feature, bound in bounds
    ]
    branch_pairs += [
        (Interval(double), InSet(double, includes_missing=True)),
        (InSet(text, ("a", "", "Zürich 🌳")), InSet(text, ("a", "", "Zürich 🌳"), negated=True)),
        (
            Interval(double, high=Bound(1.0), excluded_codes=(0.0,)),
            Interval(double, low=Bound(1.0), included_codes=(0.0,)),
        ),
    ]
    return build_boosted_model(
        build_stump(branches, index % 2, (math.sin(index), math.cos(index)))
        for index, branches in enumerate(branch_pairs)
    )


def test_node_table_matches_oracle(any_engine_db):
    create_table(any_engine_db, "t", get_table().drop(["clock"]))
    for model_key in ("surrogates", "fractional vote", "rule set", (TEXT_COLUMN, "c45")):
        frame = fetch_outputs(any_engine_db, get_model(model_key), ScoringForm.NODE_TABLE)
        assert frame.id.tolist() == list(range(120))
        assert_matches_oracle(frame, model_key)


@pytest.mark.parametrize("form", [ScoringForm.LEAF_MASKS, ScoringForm.NODE_TABLE])
def test_table_form_matches_case_at_thresholds(db, stump_ensemble, form):
    create_table(db, "t", get_table())
    expected = fetch_outputs(db, stump_ensemble, ScoringForm.CASE)
    pd.testing.assert_frame_equal(fetch_outputs(db, stump_ensemble, form), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("model_key", "operation"), [("fractional", "explain"), ("logistic", "explain"), ("multiway", "drift")]
)
def test_operation_gives_same_result_from_tables(db, force_tables, model_key, operation):
    create_table(db, "t", get_table())
    case_result = getattr(db, operation)(get_model(model_key), "t")
    force_tables()
    table_result = getattr(db, operation)(get_model(model_key), "t")
    assert table_result.sql != case_result.sql
    pd.testing.assert_frame_equal(table_result.df(), case_result.df(), rtol=0, atol=1e-12)


def test_long_category_list_is_scored_from_tables_in_source_order(db):
    categories = [f"value {index}" for index in range(3000)]
    branches = [InSet(get_feature(TEXT_COLUMN), (category,)) for category in categories]
    model = replace(
        get_model("regression"), body=build_stump(branches, MissingPolicy.FRACTIONAL, range(3000))
    )
    assert choose_form(model, db.engine.dialect, allow_joins=True) is ScoringForm.NODE_TABLE
    assert choose_form(model, DIALECTS["mysql"], allow_joins=True) is ScoringForm.CASE
    db.engine.fetch_all("SET threads = 4")
    # The source has duplicates, a volatile column, a case-insensitive collation and an order of its own.
    source_sql = (
        "SELECT *, (IF(code % 7 = 0, 'VALUE ', 'value ') || code) COLLATE nocase AS "
        f"{db.engine.dialect.quote_identifier(TEXT_COLUMN)} "
        "FROM (SELECT range // 2 AS id, CAST(random() * 3100 AS INTEGER) AS code FROM range(10000)) ORDER BY id DESC"
    )
    frame = db.predict(model, source_sql).df()
    assert frame.id.tolist() == [index // 2 for index in reversed(range(10000))]
    is_listed = (frame.code < 3000) & (frame.code % 7 > 0)
    assert frame.leaf.tolist() == np.where(is_listed, frame.code + 1, 0).tolist()
    assert frame.prediction.tolist() == pytest.approx(np.where(is_listed, frame.code, 1499.5))


def test_node_table_orders_infinite_dates_and_years_bc(db):
    day = Feature("day", DataType.DATE, FeatureType.NUMERIC)
    dates = ["-infinity", "0100-01-01 (BC)", "0044-03-15 (BC)", "0050-01-01", "12000-01-01", "infinity"]
    bounds = [None, *map(Bound, dates[:-1]), None]
    branches = [Interval(day, low, high) for low, high in pairwise(bounds)]
    model = replace(get_model("regression"), features=(day,), body=build_stump(branches, 0, range(6)))
    rows_sql = ", ".join(f"({index}, DATE '{date}')" for index, date in enumerate(dates))
    frame = fetch_outputs(db, model, ScoringForm.NODE_TABLE, f"(FROM (VALUES {rows_sql}) AS dates (id, day))")
    assert frame.prediction.tolist() == list(range(6))


def test_aggregate_over_one_tree_stores_no_rows(db, force_tables, monkeypatch):
    feature = get_feature("order")
    branches = Interval(feature, high=Bound(9999.0)), Interval(feature, low=Bound(9999.0))
    model = replace(get_model("regression"), body=build_stump(branches, 0, (1.0, 2.0)))
    force_tables()
    # The rows take 100 MB, and their columns have names that the joins also use.
    source = resolve_source(
        db.engine,
        """SELECT CAST(range AS DOUBLE) AS "order", range AS row_id, 1 AS "target\n.*", repeat('x', 5000) || range AS leaf
        FROM range(20000)""",
    )
    monkeypatch.setattr(type(db.engine.dialect), "scoring_costs", None)
    rows = ScoredRows(db.engine, model, source)
    assert rows.plan.form is ScoringForm.NODE_TABLE
    db.engine.fetch_all("SET threads = 1; SET memory_limit = '60MB'; SET temp_directory = ''")
    assert db.engine.fetch_all(
        f'SELECT {rows.node_column}, max(row_id), sum("target\n.*"), max(len(leaf)) '
        f"FROM {rows.from_clause} GROUP BY 1 ORDER BY 1"
    ) == [(1, 9999, 10000, 5004), (2, 19999, 10000, 5005)]


def test_tracing_many_rows_through_long_category_lists_uses_case(db):
    categories = tuple(map(str, range(20_000)))
    branches = [InSet(get_feature(TEXT_COLUMN), categories[offset::2]) for offset in (0, 1)]
    model = replace(get_model("regression"), body=build_stump(branches, 0, (1.0, 2.0)))
    source = resolve_source(db.engine, "SELECT * FROM range(10000000)")
    assert choose_source_form(db.engine, model, source) is ScoringForm.NODE_TABLE
    assert choose_source_form(db.engine, model, source, traces_fallbacks=True) is ScoringForm.CASE


def test_sum_over_trees_does_not_depend_on_their_order(db, stump_ensemble):
    create_table(db, "t", get_table())
    # The first tree carries the base score.
    first_tree, *other_trees = stump_ensemble.trees
    models = stump_ensemble, build_boosted_model([first_tree, *reversed(other_trees)])
    frames = [fetch_outputs(db, model, ScoringForm.NODE_TABLE) for model in models]
    pd.testing.assert_frame_equal(*frames, check_exact=True)


def test_form_depends_on_estimated_row_count(db, force_tables, stump_ensemble):
    force_tables()
    sources = [resolve_source(db.engine, f"SELECT * FROM range({row_count})") for row_count in (1, 10**7)]
    forms = [
        choose_source_form(db.engine, model, source)
        for model in (stump_ensemble, get_model("surrogates"))
        for source in sources
    ]
    assert [form.name for form in forms] == ["NODE_TABLE", "LEAF_MASKS", "NODE_TABLE", "CASE"]


def test_many_rows_choose_the_case_unless_each_row_meets_long_lists():
    def choose_tree_form(depth, list_length):
        categories = tuple(f"value {index}" for index in range(list_length))
        feature, nodes = get_feature(TEXT_COLUMN), []
        split = Split((InSet(feature, categories), InSet(feature, categories, negated=True)), 0, 1)

        def add_subtree(remaining_depth):
            node_id = len(nodes)
            nodes.append(Node(node_id, 1, (0.0,)))
            if remaining_depth:
                children = add_subtree(remaining_depth - 1), add_subtree(remaining_depth - 1)
                nodes[node_id] = replace(nodes[node_id], split=split, children=children)
            return node_id

        add_subtree(depth)
        model = replace(get_model("regression"), body=Tree(tuple(nodes)))
        return choose_form(model, DIALECTS["duckdb"], allow_joins=True, estimate_row_count=lambda: 10**7)

    assert choose_tree_form(depth=8, list_length=40) is ScoringForm.CASE
    assert choose_tree_form(depth=3, list_length=1500) is ScoringForm.NODE_TABLE
