"""Edge cases that users report as bugs in other tree libraries, each on the smallest table that reproduces it."""

import math
from decimal import Decimal

import numpy as np
import pytest
from pytest import approx

import sqltree
from sqltree.model.tree import MAX_DEPTH
from tests.support.strategies import format_literal

UNPRUNED = {"prune": "none", "min_leaf": 1}
UNPRUNED_CART = {**UNPRUNED, "algorithm": "cart", "missing": "learned"}
ALGORITHMS = ["auto", "id3", "c45", "cart"]


@pytest.fixture(scope="module")
def db():
    with sqltree.connect() as session:
        yield session


@pytest.fixture
def fit_rows(db):
    """Return a function that stores rows as the table `t`, trains on it, and round-trips the model through JSON."""

    def fit_rows(columns, rows, target="y", **options):
        values = ", ".join(f"({', '.join(map(format_literal, row))})" for row in rows)
        db.engine.fetch_all(f"CREATE OR REPLACE TABLE t ({columns}); INSERT INTO t VALUES {values}")
        return sqltree.Model.from_json(db.train("t", target, **options).to_json())

    return fit_rows


@pytest.fixture
def score_values(db):
    """Return a function that evaluates a model's exported SQL on a list of values of the column `x`."""

    def score_values(model, sql_type, values, *output):
        rows = ", ".join(f"({format_literal(value)}::{sql_type})" for value in values)
        query = f"SELECT {model.to_sql(*output)} FROM (VALUES {rows}) t(x)"
        return [prediction for (prediction,) in db.engine.fetch_all(query)]

    return score_values


@pytest.mark.parametrize("sign", [1, -1])
def test_learned_missing_branch_survives_serialization(fit_rows, score_values, sign):
    rows = [(sign, "a"), (2 * sign, "a"), (None, "a"), *((sign * x, "b") for x in (8, 9, 10, 11))]
    model = fit_rows("x DOUBLE, y TEXT", rows, **UNPRUNED)
    assert model.n_leaves == 2
    assert score_values(model, "DOUBLE", [None, math.nan, sign, 9 * sign]) == list("aaab")


def test_split_on_missingness_is_written_as_is_null(fit_rows, score_values):
    model = fit_rows("x INTEGER, y TEXT", [(1, "a"), (2, "a"), (None, "b"), (None, "b")], **UNPRUNED)
    assert "x IS NULL" in str(model)
    assert "x IS NULL" in str(model.rules())
    assert '"x" IS NULL' in model.to_sql()
    assert score_values(model, "INTEGER", [None, -(10**9), 10**9]) == list("baa")


def test_c45_fractional_routing_agrees_across_interfaces(db, fit_rows, score_values):
    rows = [(1, "a", 6), (1, "b", 4), (2, "b", 8)]
    model = fit_rows("x INTEGER, y TEXT, n INTEGER", rows, algorithm="c45", weight="n", **UNPRUNED)
    assert score_values(model, "INTEGER", [1, 2, None], "probability", "a") == approx([0.6, 0, 1 / 3])
    assert score_values(model, "INTEGER", [1, None]) == ["a", "b"]
    [row] = db.predict(model, "SELECT NULL::INTEGER AS x", probabilities=True).df().itertuples()
    assert (row.prediction, row.probability, row.probability_a) == ("b", approx(2 / 3), approx(1 / 3))
    db.save("m", model)
    db.sql("CREATE TABLE unknown AS SELECT NULL::INTEGER AS x, 'b' AS y")
    for query in (
        "SELECT m_prediction(u), m_probability(u, 'a') FROM unknown AS u",
        "SELECT Predict(y), PredictProbability(y, 'a') FROM m NATURAL PREDICTION JOIN unknown",
    ):
        assert db.sql(query).df().iloc[0].tolist() == ["b", approx(1 / 3)]
    assert db.evaluate(model, "unknown").log_loss == approx(-math.log(2 / 3))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_null_target_is_reported_and_unseen_null_input_is_scored(fit_rows, score_values, algorithm):
    rows = [(1, "a"), (2, "a"), (3, "a"), (9, "b"), (5, None)]
    model = fit_rows("x INTEGER, y TEXT", rows, algorithm=algorithm, **UNPRUNED)
    assert model.tree.root.row_count == 4
    assert "1 row left out" in str(model)
    assert score_values(model, "INTEGER", [None, 9]) == ["a", "b"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("sql_type", ["DOUBLE", "FLOAT", "DECIMAL(5,2)"])
def test_sql_matches_stored_threshold_in_every_precision(fit_rows, score_values, algorithm, sql_type):
    model = fit_rows(f"x {sql_type}, y TEXT", [(10.1, "a"), (10.3, "b")], algorithm=algorithm, **UNPRUNED)
    assert score_values(model, sql_type, [10.1, 10.3]) == ["a", "b"]
    bound = next(branch.high for branch in model.tree.root.split.branches if branch.high)
    if sql_type.startswith("DECIMAL"):
        probes = [Decimal(cents) / 100 for cents in range(1009, 1032)]
    else:
        points = np.array([bound.value, 10.2], np.float64 if sql_type == "DOUBLE" else np.float32)
        probes = np.concatenate([np.nextafter(points, -99), points, np.nextafter(points, 99)]).tolist()
    expected_below = [probe < bound.value if bound.strict else probe <= bound.value for probe in probes]
    assert score_values(model, sql_type, probes) == ["a" if is_below else "b" for is_below in expected_below]


@pytest.mark.parametrize("algorithm", ["auto", "id3", "cart", "c45"])
@pytest.mark.parametrize("low", [0.3, 0.15838287025480557, -0.1, 0.0, 1e300])
def test_adjacent_doubles_are_separated(fit_rows, score_values, algorithm, low):
    high = math.nextafter(low, math.inf)
    model = fit_rows("x DOUBLE, y TEXT", [(low, "a"), (high, "b")], algorithm=algorithm, **UNPRUNED)
    assert score_values(model, "DOUBLE", [low, high]) == ["a", "b"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_unseen_category_is_scored_and_its_fallback_is_reported(db, fit_rows, score_values, algorithm):
    model = fit_rows(
        "x TEXT, y TEXT", [("web", "a"), ("web", "a"), ("shop", "b")], algorithm=algorithm, **UNPRUNED
    )
    assert score_values(model, "TEXT", ["app", "web", "shop"]) == list("aab")
    assert "An unseen value" in model.describe_node(0)
    assert db.explain(model, "SELECT 'app' AS x").df().fallback[0] == "x is unseen"


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_category_absent_from_one_node_is_scored(db, fit_rows, algorithm):
    rows = [
        (0, "web", "a", 20),
        (0, "shop", "b", 10),
        (1, "web", "c", 30),
        (1, "shop", "c", 30),
        (1, "app", "c", 2),
    ]
    model = fit_rows(
        "z INTEGER, x TEXT, y TEXT, n INTEGER", rows, algorithm=algorithm, weight="n", **UNPRUNED
    )
    assert model.tree.root.split.feature.name == "z"
    assert db.predict(model, "SELECT 0 AS z, 'app' AS x").df().prediction[0] == "a"


@pytest.mark.parametrize("options", [{"algorithm": "id3"}, UNPRUNED_CART, UNPRUNED], ids=str)
def test_punctuation_and_na_like_strings_are_distinct_categories(db, fit_rows, options):
    values = ["chef's aide", "x,y", "", None, "NA", "NULL", "a\\b", "{{z}}", "${z}", "Zürich"]
    rows = [(value, f"{value!r}") for value in values] * 2
    model = fit_rows('"job ""title""" TEXT, "order" TEXT', rows, "order", **options)
    scored = db.predict(model, "t").df()
    assert model.n_leaves == 10
    assert list(scored.prediction) == list(scored.order)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_training_and_scoring_agree_under_nocase_collation(db, fit_rows, algorithm):
    rows = [("UK", "a"), ("uk", "b"), ("FR", "c")] * 3
    model = fit_rows("x TEXT COLLATE NOCASE, y TEXT", rows, algorithm=algorithm, **UNPRUNED)
    leaf_counts = db.predict(model, "t").df().leaf.value_counts().to_dict()
    assert leaf_counts == {leaf.id: leaf.row_count for leaf in model.tree.leaves}
    assert model.n_leaves > 1


def test_tree_at_max_depth_can_be_scored(db):
    source = "SELECT range AS x, range % 2 = 0 AS y FROM range(1200)"
    model = sqltree.Model.from_json(db.train(source, "y", algorithm="id3").to_json())
    assert model.depth == MAX_DEPTH
    assert "at max_depth" in str(model)
    assert db.predict(model, source).df().leaf.nunique() == model.n_leaves


def test_text_key_is_excluded_but_unique_number_is_kept(db):
    source = (
        "SELECT 'customer ' || range AS id, 1000 + range * 7.31 AS income, range > 120 AS y FROM range(300)"
    )
    model = db.train(source, "y")
    assert [feature.name for feature in model.used_features] == ["income"]
    assert "Column left out: id" in str(model)


def test_integer_codes_can_be_declared_categorical(fit_rows):
    model = fit_rows(
        "x INTEGER, y TEXT", [(1, "a"), (2, "b"), (3, "a"), (4, "b")], categorical=["x"], **UNPRUNED
    )
    assert model.n_leaves == 2
    assert {branch.values for branch in model.tree.root.split.branches} == {(1, 3), (2, 4)}
    assert "Categorical features: x" in str(model)


RARE_CLASS_TABLE = (
    "x TEXT, y INTEGER, n INTEGER",
    [("old", 0, 990), ("old", 1, 10), ("new", 0, 900), ("new", 1, 100)],
)


def test_split_on_rare_class_is_not_pruned(fit_rows, score_values):
    model = fit_rows(*RARE_CLASS_TABLE, weight="n")
    assert score_values(model, "TEXT", ["old", "new"], "probability", 1) == approx([0.01, 0.1], abs=0.005)


@pytest.mark.parametrize("algorithm", ["c45", "cart"])
def test_single_leaf_from_classical_preset_has_note_with_remedy(fit_rows, algorithm):
    model = fit_rows(*RARE_CLASS_TABLE, weight="n", algorithm=algorithm)
    assert model.n_leaves == 1
    assert any("priors" in note or "auto" in note for note in model.notes)


def test_empty_table_raises_error(db):
    with pytest.raises(sqltree.SqltreeError, match=r"nothing to learn.*no rows"):
        db.train("SELECT 1 AS x, 'a' AS y LIMIT 0", "y")


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "chaid"])
def test_single_class_gives_constant_prediction(db, fit_rows, algorithm):
    model = fit_rows("x INTEGER, y TEXT", [(1, "a"), (2, "a")], algorithm=algorithm)
    assert model.tree.root.stop_reason == "pure"
    assert db.engine.fetch_all(f"SELECT {model.to_sql()}, {model.to_sql('probability')}") == [("a", 1)]


def test_balanced_priors_still_report_observed_rates(fit_rows, score_values):
    rows = [("p", 0, 98), ("p", 1, 2), ("q", 0, 90), ("q", 1, 10)]
    model = fit_rows("x TEXT, y INTEGER, n INTEGER", rows, weight="n", algorithm="cart", priors="balanced")
    assert score_values(model, "TEXT", "pq") == [0, 1]
    assert score_values(model, "TEXT", "q", "probability", 1) == approx([(10 / 12) / (10 / 12 + 90 / 188)])
    assert sorted(leaf.class_counts for leaf in model.tree.leaves) == [(90, 10), (98, 2)]
    assert all(text in str(model) for text in ("observed", "98.0%", "10.0%"))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_ties_resolve_to_first_column_and_first_class(fit_rows, db, algorithm):
    rows = [(1, 1, "b"), (1, 1, "a"), (2, 2, "c"), (2, 2, "c")] * 5
    models = [
        fit_rows("z INTEGER, x INTEGER, y TEXT", ordered_rows, algorithm=algorithm, **UNPRUNED)
        for ordered_rows in (rows, rows[::-1])
    ]
    assert models[0].to_json() == models[1].to_json()
    assert models[0].tree.root.split.feature.name == "z"
    assert db.predict(models[0], "SELECT 1 AS z, 1 AS x").df().prediction[0] == "a"


def test_special_values_are_excluded_from_numeric_order(fit_rows, score_values):
    rows = [(-9, "good"), (-8, "bad"), (500, "bad"), (600, "bad"), (700, "good"), (800, "good")]
    model = fit_rows("x INTEGER, y TEXT", rows, special={"x": [-9, -8]}, **UNPRUNED)
    assert score_values(model, "INTEGER", [-9, -8, 500, 800, -20, 0]) == [
        "good",
        "bad",
        "bad",
        "good",
        "bad",
        "bad",
    ]
