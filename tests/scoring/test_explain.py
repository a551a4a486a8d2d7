"""Explanations, checked against hand-computed values and the output of `predict`."""

import numpy as np
import pandas as pd
import pytest

from sqltree import SqltreeError
from tests.support.scoring_data import (
    AUTO,
    BOOSTING,
    C45,
    C50_BOOSTING,
    CART,
    FOREST,
    NEW_ROWS,
    TRAINING_ROWS,
    format_options_id,
    get_customer_model,
    train_three_leaf_tree,
)


def get_contributions(frame):
    return frame.filter(like="contribution_").rename(columns=lambda name: name.removeprefix("contribution_"))


def test_explanation_matches_hand_computed_values(db):
    model = train_three_leaf_tree(db)
    rows = pd.DataFrame({"age": [20, 25, 70, None, 20], "channel": ["web", "shop", "app", "web", "app"]})
    explained = db.explain(model, rows).df()
    assert explained.baseline.tolist() == [20] * 5
    assert get_contributions(explained)[:3].to_numpy().tolist() == [[-10, -6], [-10, 6], [20, 0]]
    assert explained.fallback.fillna("").tolist() == ["", "", "", "age is NULL", "channel is unseen"]
    assert explained.reason_1.tolist() == ["age"] * 5
    assert explained.reason_2.fillna("").tolist() == ["channel", "channel", "", "channel", "channel"]
    assert explained.rule.tolist() == model.rules().set_index("leaf").rule[explained.leaf].tolist()


def test_fractional_row_gets_mean_contribution_of_its_paths(db):
    rows = [(1, "p", "a", 6), (1, "q", "b", 4), (2, "p", "b", 16), (2, "q", "b", 4)]
    frame = pd.DataFrame(rows, columns=["x", "c", "y", "n"])
    model = db.train(frame, "y", algorithm="c45", weight="n", guide={"column": "x"})
    [row] = db.explain(model, "SELECT CAST(NULL AS INTEGER) AS x, 'p' AS c", label="a").df().itertuples()
    assert (row.baseline, row.contribution_x, row.contribution_c) == pytest.approx((0.2, 0, 0.4 / 3))
    assert (row.fallback, row.reason_1, pd.isna(row.reason_2)) == ("x is NULL", "c", True)


@pytest.mark.parametrize(
    ("target", "options"),
    [("bad", options) for options in (C45, BOOSTING, C50_BOOSTING)]
    + [("band", options) for options in (CART, FOREST, BOOSTING)]
    + [("spend", options) for options in (AUTO, FOREST)],
    ids=format_options_id,
)
def test_contributions_sum_to_output_and_order_reasons(db, target, options):
    model = get_customer_model(target, **options)
    explained, scored = db.explain(model, NEW_ROWS).df(), db.predict(model, NEW_ROWS).df()
    pd.testing.assert_frame_equal(explained[scored.columns], scored)
    contributions = get_contributions(explained)
    output = next(name for name in ("score", "probability", "prediction") if name in explained)
    assert (explained.baseline + contributions.sum(axis=1)).tolist() == pytest.approx(
        explained[output].tolist()
    )
    if target == "bad" and output == "score":
        assert (1 / (1 + np.exp(-explained.score))).tolist() == pytest.approx(explained.probability.tolist())
    ranked_values = contributions.abs() if target == "spend" else contributions
    for row, reasons in zip(
        ranked_values.to_dict("records"), explained.filter(like="reason_").to_numpy(), strict=True
    ):
        min_contribution = max(1e-9, 0.05 * max(map(abs, row.values())))
        expected = sorted((value for value in row.values() if value > min_contribution), reverse=True)
        assert [row[name] for name in reasons if isinstance(name, str)] == pytest.approx(expected)


def test_surrogate_split_is_fallback_but_learned_null_branch_is_not(db):
    rows = TRAINING_ROWS[TRAINING_ROWS.age.isna()]
    cart, auto = (get_customer_model("bad", **options, guide={"column": "age"}) for options in (CART, AUTO))
    assert db.predict(cart, rows).df().leaf.nunique() > 1
    assert set(db.explain(cart, rows).df().fallback) == {"age is NULL"}
    assert "age is NULL" not in set(db.explain(auto, rows).df().fallback)


def test_rule_set_is_explained_by_matching_rule(db):
    model = get_customer_model("bad", rules=True)
    explained = db.explain(model, NEW_ROWS).df()
    assert explained.rule.tolist() == model.rules().set_index("leaf").rule[explained.leaf].tolist()
    with pytest.raises(SqltreeError, match="rule set"):
        db.explain(model, NEW_ROWS, reasons=2)


def test_single_node_tree_explains_source_with_colliding_column_names(db):
    rows = TRAINING_ROWS.assign(rule=1, sqltree_leaf=2, leaf=3)[:2]
    explained = db.explain(get_customer_model("bad", max_depth=0), rows, label=1).df()
    assert (explained.rule.tolist(), explained.rule_1.tolist()) == ([1, 1], ["all rows"] * 2)
    assert explained.baseline.tolist() == pytest.approx([TRAINING_ROWS.bad.mean()] * 2)


def test_dictionary_encoded_categories_reach_same_leaf_as_predict(db):
    def build_towns_query(town_count):
        town = f"CASE WHEN i % 50 > 0 THEN 'town ' || i % {town_count} END"
        return f"SELECT {town} AS town, (i % {town_count} * 37) % 101 AS y FROM range(600) AS t(i)"

    model = db.train(build_towns_query(61), "y", max_depth=3, prune="none")
    source = build_towns_query(71)
    result = db.explain(model, source)
    assert "SUBSTRING" in result.sql
    explained = result.df()
    assert explained.leaf.tolist() == db.predict(model, source).df().leaf.tolist()
    is_unseen = explained.town.str[5:].astype(float) >= 61
    assert (explained.fallback == "town is unseen").tolist() == is_unseen.tolist()
    assert db.drift(model, source).df().unseen_town[0] == pytest.approx(is_unseen.mean())


@pytest.mark.parametrize(
    ("options", "message"), [({"label": "tops"}, "Did you mean 'top'"), ({"reasons": -1}, "reasons must")]
)
def test_invalid_option_is_named_in_error(db, options, message):
    model = get_customer_model("band", **CART)
    with pytest.raises(SqltreeError, match=message):
        db.explain(model, NEW_ROWS, **options)
