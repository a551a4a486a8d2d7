"""`Model.rules`. Each rule is checked by running its `where` predicate."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sqltree import Model, SqltreeError
from sqltree.learn.presets import PRESETS
from sqltree.model.schema import DataType, Feature, FeatureType
from sqltree.model.split import Bound, Interval, MissingPolicy, Split, Surrogate, negate_condition
from sqltree.model.tree import Node, Tree
from tests.support.paths import PENGUINS
from tests.support.sample_models import BINARY_TARGET, train_sample_model

CATEGORIES = ["a", "it's", "NULL", "", "x,y"]
X = Feature("x", DataType.INTEGER, FeatureType.NUMERIC)
Z = Feature("z", DataType.INTEGER, FeatureType.NUMERIC)
SPECIAL_CODES = (-9, 3, 99)
PROBE_GRID = pd.DataFrame(
    [(x, z) for x in [None, -10, -9, -8, 1, 2, 3, 4, 5, 6, 98, 99, 100] for z in [None, 0, 1]],
    columns=["x", "z"],
    dtype="Int64",
)
RARE_CLASS_SQL = "SELECT * FROM (VALUES ('p', 0, 98), ('p', 1, 2), ('q', 0, 90), ('q', 1, 10)) t(g, y, n)"


def generate_table(seed, row_count, categories, null_rate):
    """Return random features of five types, with the class column `y` and the numeric column `amount`."""
    generator = np.random.default_rng(seed)
    x = generator.integers(0, 40, row_count) / 4
    word = generator.choice(categories, row_count)
    day = generator.integers(0, 9, row_count)
    flag = generator.random(row_count) < 0.5
    signal = (
        np.sin(x) + np.isin(word, categories[:2]) + (day > 4) * flag + generator.normal(0, 0.3, row_count)
    )
    table = pd.DataFrame(
        {
            "x": x,
            "near x": pd.array((x + generator.normal(0, 1, row_count)).round(), dtype="Int64"),
            'the "word"': word,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, unit="D"),
            "flag": pd.array(flag, dtype="boolean"),
        }
    )
    table = table.mask(generator.random(table.shape) < null_rate)
    return table.assign(y=np.digitize(signal, [0, 1]), amount=signal)


def build_two_split_model(root_split, child_split):
    """Return a tree with `child_split` below the first branch of `root_split`."""
    nodes = (
        Node(0, 10, (0.5, 0.5), (5, 5), split=root_split, children=(1, 4)),
        Node(1, 6, (0.5, 0.5), (3, 3), split=child_split, children=(2, 3)),
        Node(2, 3, (1, 0), (3, 0)),
        Node(3, 3, (0, 1), (0, 3)),
        Node(4, 3, (2 / 3, 1 / 3), (2, 1)),
    )
    unused_feature = Feature("unused", DataType.TEXT, FeatureType.CATEGORICAL)
    return Model("cart", BINARY_TARGET, (X, Z, unused_feature), Tree(nodes))


def make_branches(feature, threshold, strict=False, left_codes=None):
    """Return the two branches at `threshold`. Of `SPECIAL_CODES`, the first takes `left_codes` if given."""
    left = Interval(feature, high=Bound(threshold, strict))
    if left_codes is not None:
        left = left.assign_special_codes(SPECIAL_CODES, left_codes)
    return left, replace(negate_condition(left)[0], includes_missing=False)


def assert_predicates_select_own_leaves(db, model, table):
    """Assert that each row of `table` satisfies only the predicate of its own leaf, and return the rules."""
    rules = model.rules()
    cases = ", ".join(f"CASE WHEN {rule.where} THEN {rule.leaf} END" for rule in rules.itertuples())
    db.engine.register("probes", table)
    results = db.engine.fetch_all(f"SELECT {model.to_sql('leaf')}, [{cases}] FROM probes")
    assert len(results) == len(table)
    for leaf_id, matched_ids in results:
        assert [node_id for node_id in matched_ids if node_id is not None] == [leaf_id]
    return rules


@pytest.mark.parametrize(
    ("null_rate", "options"),
    [(0.15, {"algorithm": name}) for name, preset in PRESETS.items() if not preset.get("ensemble")]
    + [(0, {"algorithm": name}) for name in ("auto", "id3", "chaid")]
    + [(0.15, {"algorithm": "cart", "cp": 0, "ordinal": {'the "word"': CATEGORIES}})],
)
def test_each_row_satisfies_only_predicate_of_its_leaf(db, options, null_rate):
    training = generate_table(1, 250, CATEGORIES, null_rate).drop(columns="amount")
    model = db.train(training, "y", max_depth=3, min_leaf=3, min_split=6, **options)
    rules = assert_predicates_select_own_leaves(db, model, generate_table(2, 600, [*CATEGORIES, "new"], 0.3))
    assert (rules.kind == "leaf").sum() == model.n_leaves > 2
    assert rules.rows.sum() == pytest.approx(model.tree.root.row_count)


@pytest.mark.parametrize("name", ["boosting", "rules"])
def test_predicates_select_reported_row_counts(db, name):
    db.sql(f"CREATE TABLE penguins AS FROM read_csv('{PENGUINS}', nullstr = ['', 'NA'])")
    model = train_sample_model(name)
    rules = model.rules()
    row_counts = [
        db.engine.fetch_all(f"SELECT count(*) FROM penguins WHERE {predicate}")[0][0]
        for predicate in rules["where"]
    ]
    assert row_counts == list(rules["rows"])
    assert sum(row_counts) == 344 * (len(model.trees) or 1)


def test_conditions_on_one_column_are_merged_with_explicit_null(db):
    model = build_two_split_model(
        Split(make_branches(X, 5), 0, 0), Split(make_branches(X, 2, strict=True), 1, 1)
    )
    rules = assert_predicates_select_own_leaves(db, model, PROBE_GRID)
    assert list(rules.rule) == ["x < 2", "2 <= x <= 5 or NULL", "x > 5"]


@pytest.mark.parametrize("root_codes", [(), (-9,), (99,), (-9, 3, 99)])
@pytest.mark.parametrize("child_codes", [(), (3,), (-9, 99)])
def test_special_codes_ignore_thresholds(db, root_codes, child_codes):
    root_split = Split(make_branches(X, 5, left_codes=root_codes), 0, 1)
    child_split = Split(make_branches(X, 2, left_codes=child_codes), 1, 0)
    assert_predicates_select_own_leaves(db, build_two_split_model(root_split, child_split), PROBE_GRID)


def test_rows_that_stop_at_inner_node_have_rule_and_count(db):
    policy, surrogate = MissingPolicy.STOP_AT_NODE, Surrogate(make_branches(Z, 0), 0.9, 0.5)
    root_split = Split(make_branches(X, 5), policy, policy, (surrogate,))
    model = build_two_split_model(root_split, Split(make_branches(Z, 0), 0, 0))
    last_rule = assert_predicates_select_own_leaves(db, model, PROBE_GRID).iloc[-1]
    assert (last_rule.leaf, last_rule.kind, last_rule.rule) == (0, "stay", "x IS NULL by surrogates")
    assert (last_rule.rows, last_rule.label, last_rule.rate) == (1, "b", 1)


def test_rates_are_observed_and_have_wilson_intervals(db):
    model = db.train(RARE_CLASS_SQL, "y", algorithm="cart", weight="n", priors="balanced")
    rules = model.rules(confidence=0.9).query("rows > 0").sort_values("rate")
    assert list(rules.rate) == pytest.approx([0.02, 0.1])
    assert list(rules.lift) == pytest.approx([1 / 3, 5 / 3])
    for rule, positive_count in zip(rules.itertuples(), (2, 10), strict=True):
        expected_interval = stats.binomtest(positive_count, 100).proportion_ci(0.9, "wilson")
        assert (rule.low, rule.high) == pytest.approx(expected_interval)
    assert sorted(model.rules(label=0).rate.dropna()) == pytest.approx([0.9, 0.98])


@pytest.mark.parametrize("algorithm", ["auto", "cart"])
def test_means_are_observed_and_have_t_intervals(db, algorithm):
    table = generate_table(3, 200, CATEGORIES, 0).drop(columns="y")
    model = db.train(table, "amount", algorithm=algorithm, max_depth=2)
    amounts_by_leaf = db.predict(model, table).df().groupby("leaf").amount
    for rule in model.rules().itertuples():
        amounts = amounts_by_leaf.get_group(rule.leaf)
        assert (rule.rows, rule.mean) == pytest.approx((len(amounts), amounts.mean()))
        assert (rule.low, rule.high) == pytest.approx(stats.ttest_1samp(amounts, 0).confidence_interval())


def test_root_only_tree_has_one_rule(db):
    model = db.train(RARE_CLASS_SQL, "y", weight="n", max_depth=0)
    assert model.rules()[["rule", "where", "lift"]].values.tolist() == [["all rows", "TRUE", 1]]
    assert list(model.importance().share) == [0]


def test_invalid_label_and_confidence_are_rejected(db):
    model = db.train(RARE_CLASS_SQL, "y", weight="n", max_depth=0)
    with pytest.raises(SqltreeError, match="no class 7"):
        model.rules(label=7)
    with pytest.raises(SqltreeError, match=r"confidence.*95"):
        model.rules(confidence=95)


def test_rule_lists_the_frequent_categories_and_not_the_pooled_ones(db):
    rows = """SELECT if(i < 400, 'rare' || i, 'c' || i % 3) AS code, i % 2 AS x, if(i < 400, 'r', 'k' || i % 2) AS y
    FROM range(1000) t(i)"""
    model = db.train(rows, "y", rules=True, prune="none", key=False, min_category=2)
    assert model.rules()["rule"].str.contains("code IN ('c0', 'c1', 'c2')", regex=False).any()
