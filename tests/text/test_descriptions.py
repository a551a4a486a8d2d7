"""The printed model, and the output of `describe_node` and `describe_subtrees`."""

import re
from dataclasses import replace

import pytest
from rich.cells import cell_len

from sqltree import SqltreeError
from sqltree.model.tree import StopReason, Tree
from sqltree.text.node import STOP_REASONS
from tests.support.cli import invoke_cli
from tests.support.paths import PENGUINS
from tests.support.sample_models import train_sample_model

UNPRUNED_CART = {"algorithm": "cart", "min_leaf": 1, "prune": "none"}


def train_on_values(db, values_sql, columns="x, y", **options):
    return db.train(f"FROM (VALUES {values_sql}) v({columns})", "y", **options)


def collapse_spaces(printable):
    return re.sub(" +", " ", str(printable))


def test_every_stop_reason_has_text():
    assert set(STOP_REASONS) == set(StopReason)


def test_printed_tree_shows_counts_stop_reasons_and_null_branch(db):
    rows = "(1, 'a'), (2, 'a'), (NULL, 'a'), (8, 'b'), (9, 'b'), (10, 'b'), (11, 'b'), (12, NULL)"
    text = collapse_spaces(train_on_values(db, rows, **UNPRUNED_CART, missing="learned"))
    assert text.startswith("cart classification tree for y: 2 leaves, depth 1, 7 rows\n")
    assert re.search(r"1 ├─ x <=? 5 or NULL 3 a 100.0% 3 / 0 pure\n 2 └─ x >=? 5 4 b 100.0% 0 / 4 pure", text)
    assert "Numeric features: x\n1 row left out" in text


def test_observed_rates_are_shown_beside_prior_adjusted_probabilities(db):
    rows = "('p', 0, 98), ('p', 1, 2), ('q', 0, 90), ('q', 1, 10)"
    options = UNPRUNED_CART | {"weight": "n", "priors": "balanced", "task": "classification"}
    text = collapse_spaces(train_on_values(db, rows, "x, y, n", **options))
    assert "probability observed" in text
    assert "x = 'q' 100 1 63.5% 10.0% 90 / 10" in text.replace(" or NULL", "")


def test_leaf_shows_expected_profit_of_each_decision(db):
    profit = {"good": {"A1": 1050, "A2": 360}, "poor": {"A1": -750, "A2": -90}}
    rows = "(1, 'good', 7), (1, 'poor', 3)"
    model = train_on_values(db, rows, "x, y, n", **UNPRUNED_CART, weight="n", profit=profit)
    assert "10 A1 30.0% 7 / 3 A1 510, A2 225" in collapse_spaces(model)
    assert "Expected profit: A1 510, A2 225" in model.describe_node(0)


def test_node_description_shows_impurity_and_split_scores(db):
    rows = "('sun', 'yes', 2), ('sun', 'no', 3), ('cloud', 'yes', 4), ('rain', 'yes', 3), ('rain', 'no', 2)"
    model = train_on_values(db, rows, "x, y, n", algorithm="c45", weight="n", prune="none")
    text = collapse_spaces(model.describe_node(0))
    assert "14 rows, predicts yes, entropy 0.9403, Gini 0.4592" in text
    assert all(score in text.split("x (3 branches)")[1] for score in ("0.2467", "1.5774", "0.1564"))
    assert "A NULL goes down every branch." in text
    with pytest.raises(SqltreeError, match=r"no node -1\. The model's nodes are 0 to"):
        model.describe_node(-1)


def test_regression_node_shows_observed_mean_beside_shrunk_prediction(db):
    model = train_on_values(db, "(1, 1.0), (1, 3.0), (2, 10.5), (2, 10.5)", **UNPRUNED_CART)
    assert "predicts std dev" in collapse_spaces(model)
    assert "2 rows, mean 2.0000, variance 1.0000" in model.describe_node(1)
    root, left, right = model.tree.nodes
    shrunk = replace(model, body=Tree((root, replace(left, estimate=(2.5,), mean=2.0), right)))
    assert "predicts observed std dev" in collapse_spaces(shrunk)
    assert "2 rows, predicts 2.5000, mean 2.0000" in shrunk.describe_node(1)


def test_cp_table_marks_chosen_subtree(db):
    model = db.train(PENGUINS, "species", algorithm="cart", prune="one_se")
    header, *lines = model.describe_subtrees().splitlines()
    assert collapse_spaces(header).strip() == "cp leaves training error validation error standard error"
    assert [int(line.split()[1]) for line in lines if line.endswith("chosen")] == [model.n_leaves]
    assert "no table of subtrees" in replace(model, subtrees=()).describe_subtrees()


def test_control_characters_in_user_data_are_escaped(db):
    rows = "('a\x1b[2J', 'p\x07'), ('b\r', 'q\u202e')"
    model = replace(train_on_values(db, rows, '"x\x1b", y', algorithm="id3"), notes=("\x9b",))
    assert (str(model) + model.describe_node(0) + model.describe_node(1)).replace("\n", "").isprintable()


@pytest.mark.parametrize("algorithm", ["auto", "cart", "c45"])
def test_float32_threshold_prints_with_float32_precision(db, algorithm):
    rows = "(10.1::FLOAT, 'a'), (10.1::FLOAT, 'a'), (10.3::FLOAT, 'b'), (10.3::FLOAT, 'b')"
    model = train_on_values(db, rows, **UNPRUNED_CART | {"algorithm": algorithm})
    assert re.findall(r"x [<>]=? (\S+)", str(model)) in (["10.1"] * 2, ["10.2"] * 2)


def test_columns_stay_aligned_with_wide_characters(db):
    lines = str(train_on_values(db, "('北京市', 'a'), ('Oslo', 'b')", algorithm="id3")).splitlines()
    assert len({cell_len(line) for line in lines if line.endswith("pure")}) == 1


def test_ensemble_prints_summary_or_selected_tree():
    forest, boosting = train_sample_model("forest"), train_sample_model("boosting")
    assert f"Out of bag error rate: {forest.body.held_out.errors[0]:.4f}" in str(forest)
    assert forest.importance()["feature"][0] in str(forest).split("share\n")[1].splitlines()[0]
    assert "Tree 4: " in boosting.describe(4) and "adds to the score of Chinstrap" in boosting.describe(4)
    assert f"step {boosting.trees[4].nodes[1].value:.4f}" in boosting.describe_node(1, tree=4)
    with pytest.raises(SqltreeError, match=r"no tree 3\. The model's trees are 0 to 2"):
        forest.describe(3)


def test_rule_set_prints_in_order_and_ends_with_default_rule():
    model = train_sample_model("rules")
    lines = str(model).split("\n\n")[1].splitlines()[1:]
    assert [line.split("  ")[-1].strip() for line in lines] == list(model.rules()["rule"])
    assert lines[-1].endswith("otherwise")
    output = invoke_cli("show", "-", "--rules", "--node", "0", stdin=model.to_json()).stdout
    assert output.startswith("Rule 0: ") and f"[{model.n_leaves - 1}] OTHERWISE" in output
