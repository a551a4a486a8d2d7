"""Rule extraction, checked against the rules' own SQL and against directly computed error rates."""

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree.compile.case_expression import compile_rule
from sqltree.learn.pruning.pessimistic import compute_pessimistic_errors
from sqltree.learn.rules import extraction
from sqltree.sql.builders import render_sql
from sqltree.training.queries import rule_coverage
from tests.support.engine_fixtures import create_table


def make_mixed_frame(row_count, seed=0):
    """Return numeric, categorical, ordinal and date features, with NULLs, a special value and weights."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "a": rng.normal(size=row_count).round(2),
            "n": rng.integers(0, 30, row_count).astype(float),
            "c": rng.choice(list("pqrstu"), row_count),
            "size": rng.choice(["S", "M", "L"], row_count),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 90, row_count), "D"),
            "w": rng.choice([0.5, 1, 3], row_count),
        }
    )
    signal = frame.a + 1.5 * frame.c.isin(["p", "t"]) + (frame["size"] == "L") + (frame.day.dt.month == 2)
    frame["y"] = np.array(["low", "mid", "top"])[
        np.digitize(signal + 0.5 * rng.normal(size=row_count), [0.5, 1.8])
    ]
    frame.loc[(frame.y == "top") & (rng.random(row_count) < 0.3), "n"] = -9
    for name in ("a", "c"):
        frame.loc[rng.random(row_count) < 0.1, name] = None
    return frame


def make_two_conjunction_frame(row_count=400):
    """Return rows of y = (a AND b) OR (c AND d), for which a tree must replicate the subtree of one conjunction."""
    frame = pd.DataFrame((np.arange(row_count)[:, None] >> np.arange(4)) & 1 == 1, columns=list("abcd"))
    return frame.assign(y=frame.a & frame.b | frame.c & frame.d)


def assert_counts_match_sql(db, model, frame, weight=None):
    weights = frame[weight] if weight else pd.Series(1.0, frame.index)
    predicates = ", ".join(
        f"coalesce({render_sql(compile_rule(rule), db.engine.dialect)}, false)" for rule in model.body.rules
    )
    db.engine.register("checked", frame)
    matches = np.array(db.engine.fetch_all(f"SELECT {model.to_sql('leaf')}, {predicates} FROM checked"))
    db.engine.unregister("checked")
    for index, rule in enumerate(model.body.rules):
        for counts, row_mask in (
            (rule.node.class_counts, matches[:, 0] == index),
            (rule.covered_counts, matches[:, index + 1] == 1),
        ):
            assert counts == pytest.approx(
                [weights[row_mask & (frame.y == label)].sum() for label in model.target.classes]
            )


def test_replicated_subtree_becomes_one_rule(db):
    model = db.train(make_two_conjunction_frame(), "y", algorithm="c45", rules=True)
    assert model.body.source_leaf_count == 7
    actual_rules = {
        (
            "".join(sorted(condition.feature.name for condition in rule.conditions)),
            model.get_prediction(rule.node),
        )
        for rule in model.body.rules
    }
    assert actual_rules == {("ab", True), ("cd", True), ("", False)}
    assert model.to_sql().count("CASE") == 1


@pytest.mark.parametrize(
    "options",
    [
        {"special": {"n": [-9]}, "ordinal": {"size": ["S", "M", "L"]}},
        {"algorithm": "c45", "weight": "w"},
        {"algorithm": "c50", "winnow": True},
        {"algorithm": "cart", "cp": 0.003, "bins": 8, "min_category": 85},
        {"algorithm": "chaid", "min_leaf": 10, "min_split": 20},
        {"algorithm": "id3", "priors": "balanced"},
    ],
    ids=lambda options: options.get("algorithm", "auto"),
)
def test_rule_counts_match_sql(db, options):
    frame = make_mixed_frame(600)
    model = db.train(frame, "y", rules=True, **{"max_depth": 4} | options)
    assert 2 < model.n_leaves < model.body.source_leaf_count
    assert_counts_match_sql(db, model, frame, options.get("weight"))
    assert sqltree.Model.from_json(model.to_json()) == model


def test_dropping_any_condition_raises_pessimistic_error(db):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.random((800, 9)) < 0.5, columns=list("abcdefghi"))
    frame["y"] = (frame.a & frame.b & frame.c | frame.d & ~frame.e | frame.f & frame.g) ^ (
        rng.random(800) < 0.03
    )
    model = db.train(frame, "y", algorithm="id3", rules=True)

    def compute_error_rate(conditions, label):
        rows = frame[
            np.all([frame[condition.feature.name].isin(condition.values) for condition in conditions], axis=0)
        ]
        return compute_pessimistic_errors(
            np.float64(len(rows)), np.float64((rows.y != label).sum()), 0.25
        ) / len(rows)

    rates = []
    for rule in model.body.rules[:-1]:
        label = model.get_prediction(rule.node)
        rates.append(compute_error_rate(rule.conditions, label))
        for dropped in rule.conditions:
            assert (
                compute_error_rate(
                    [condition for condition in rule.conditions if condition is not dropped], label
                )
                > rates[-1]
            )
    assert len(rates) >= 3
    assert rates == sorted(rates)


def test_rules_ignore_batch_sizes_row_order_and_row_repetition(db, monkeypatch):
    frame = make_mixed_frame(500, 1).assign(w=lambda rows: (2 * rows.w).astype(int))
    options = {"algorithm": "id3", "max_depth": 6, "rules": True}
    expected = db.train(frame, "y", weight="w", weight_type="frequency", **options).body
    assert expected.source_leaf_count > 100
    monkeypatch.setattr(extraction, "_MAX_DROPPED_CONDITIONS_PER_SCAN", 1)
    monkeypatch.setattr(rule_coverage, "JOIN_BATCH_SIZE", 2)
    monkeypatch.setattr(rule_coverage, "_BITMASK_QUERY_BATCH_SIZE", 2)
    repeated = frame.loc[frame.index.repeat(frame.w)].drop(columns="w").sample(frac=1, random_state=0)
    assert db.train(repeated, "y", **options).body == expected


def test_statement_count_does_not_grow_with_rule_count(db):
    def count_statements(**options):
        with db.trace() as statements:
            model = db.train(make_mixed_frame(1500), "y", algorithm="id3", max_depth=7, **options)
        return len(statements), model.n_leaves

    (tree_statements, leaf_count), (rule_statements, _) = count_statements(), count_statements(rules=True)
    assert leaf_count > 200
    assert rule_statements - tree_statements <= 8


def test_rules_selected_on_sample_are_counted_on_all_rows(db, monkeypatch):
    frame, options = make_mixed_frame(2000), {"algorithm": "cart", "cp": 0, "max_depth": 5, "rules": True}
    unsampled = db.train(frame, "y", **options)
    monkeypatch.setattr(rule_coverage, "MAX_COVERAGE_PATTERNS", 600)
    model = db.train(frame, "y", **options)
    assert 2 < model.n_leaves <= unsampled.n_leaves
    assert db.evaluate(model, frame).accuracy > db.evaluate(unsampled, frame).accuracy - 0.05
    assert_counts_match_sql(db, model, frame)


def test_validation_rows_are_not_counted(db):
    frame = make_mixed_frame(400)
    model = db.train(
        frame, "y", algorithm="cart", validation=make_mixed_frame(200, 1), rules=True, max_depth=3
    )
    assert_counts_match_sql(db, model, frame)


def test_non_class_decision_keeps_its_rule(db):
    counts = {"sure": (2, 198), "unsure": (100, 100), "bad": (198, 2)}
    frame = pd.DataFrame(
        [(x, y, n) for x, pair in counts.items() for y, n in enumerate(pair)], columns=list("xyn")
    )
    loss = {0: {"accept": 10, "review": 2, "refuse": 0}, 1: {"accept": 0, "review": 2, "refuse": 10}}
    model = db.train(frame, "y", algorithm="id3", weight="n", loss=loss, rules=True)
    scored = db.predict(model, frame).df()
    assert dict(zip(scored.x, scored.prediction, strict=True)) == {
        "sure": "accept",
        "unsure": "review",
        "bad": "refuse",
    }


def test_tree_with_one_decision_gives_default_rule_and_note(db):
    frame = pd.DataFrame({"x": list("ppqq"), "y": list("abab"), "n": [990, 10, 700, 300]})
    model = db.train(frame, "y", weight="n", rules=True)
    assert (model.n_leaves, model.body.source_leaf_count) == (1, 2)
    assert "priors='balanced'" in model.notes[-1]
    assert db.train(frame, "y", weight="n", rules=True, priors="balanced").n_leaves == 2


def test_tree_above_max_leaves_is_pruned_first(db, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_LEAVES", 20)
    frame = make_mixed_frame(300)
    model = db.train(frame, "y", algorithm="id3", rules=True)
    assert 2 < model.n_leaves <= model.body.source_leaf_count <= 20
    assert "pruned to at most 20" in model.notes[-1]
    assert_counts_match_sql(db, model, frame)


@pytest.mark.parametrize(
    ("target", "options"),
    [("w", {"task": "regression"}), ("y", {"algorithm": "c50", "n_trees": 3}), ("y", {"by": "c"})],
)
def test_rules_option_rejects_regression_boosting_and_groups(db, target, options):
    with pytest.raises(sqltree.SqltreeError, match="rules"):
        db.train(make_mixed_frame(50), target, rules=True, **options)


def test_server_engine_matches_duckdb_rules_and_boosting(db, server_db, monkeypatch):
    # One below the row count: the sampling query runs, but keeps nearly every group on both engines.
    monkeypatch.setattr(rule_coverage, "MAX_COVERAGE_PATTERNS", 199)
    frame = make_mixed_frame(200)[["a", "c", "y"]]
    create_table(server_db, "cases", frame)
    for options in ({"rules": True}, {"n_trees": 2}):
        options |= {"algorithm": "c50", "max_depth": 2, "raising": False}
        assert server_db.train("cases", "y", **options).body == db.train(frame, "y", **options).body
