"""What the report, the rules and the printed evaluation say is what the data holds."""

from dataclasses import replace

import pytest

import sqltree
from sqltree.evaluation.training_rows import matches_training_rows
from sqltree.report.html.source_sql import PLACEHOLDER_TABLE, build_source_sql
from sqltree.report.node_style import build_node_views
from sqltree.sql.dialects import get_dialect
from sqltree.text.formatting import format_fixed, format_for_range
from tests.support.report_pages import extract_page_data

CONTRACTS = """SELECT ['Monthly', 'One year', 'Two year'][1 + i % 3] AS contract, i % 50 AS tenure,
i % 3 = 0 AND i % 50 < 30 AS churned, (i % 3) * 7e9 + i / 7 AS price FROM range(300) t(i)"""


@pytest.fixture(scope="module")
def db():
    with sqltree.connect() as session:
        session.engine.fetch_all(f"CREATE TABLE contracts AS {CONTRACTS}")
        yield session


@pytest.fixture(scope="module")
def tree(db):
    return db.train("contracts", "churned", exclude=["price"], algorithm="cart")


@pytest.fixture(scope="module")
def regression_tree(db):
    return db.train("contracts", "price", features=["contract"], algorithm="cart")


def test_rules_name_the_values_that_a_segment_holds_and_sql_keeps_the_full_test(db, tree):
    rules = tree.rules()
    assert set(rules.rule) == {
        "contract IN ('One year', 'Two year')",
        "contract = 'Monthly' AND tenure < 29.5",
        "contract = 'Monthly' AND tenure >= 29.5",
    }
    new_row = "(SELECT 'Weekly' AS contract, NULL::INT AS tenure, NULL::BOOL AS churned)"
    assert sum(len(db.engine.fetch_all(f"FROM {new_row} WHERE {where}")) for where in rules["where"]) == 1
    assert "or NULL" not in str(tree)


def test_rules_name_null_where_training_had_it(db):
    rows = "SELECT nullif(tenure, 3) AS tenure, tenure < 20 AS y FROM contracts"
    assert "tenure <= 19 or NULL" in set(db.train(rows, "y").rules().rule)


def test_regression_card_names_the_prediction_and_the_observed_mean(regression_tree):
    sale = replace(
        regression_tree.root, split=None, children=(), estimate=(443471.0,), mean=839000.0, variance=0.0
    )
    [view] = build_node_views(replace(regression_tree, body=replace(regression_tree.body, nodes=(sale,))))
    assert (view.style.prediction, view.style.full_detail) == ("443,471", "predicted, mean 839,000 ± 0")


def test_numbers_have_separators_and_no_rounding_error(db, regression_tree):
    assert (format_fixed(7000548894.0), format_for_range(-1e-14, 10)) == ("7,000,548,894", "0.0")
    assert db.evaluate(regression_tree, "contracts").bias == 0


def test_card_and_panel_show_one_text_for_a_rate(tree):
    root = replace(
        tree.root, split=None, children=(), candidates=(), class_counts=(37.0, 6.0), row_count=43.0
    )
    [node] = extract_page_data(replace(tree, body=replace(tree.body, nodes=(root,))).report().html)["trees"][
        0
    ]["nodes"]
    assert node["rates"]["1"][1] == node["tables"][0]["rows"][2][2] == "14.0%"


def test_report_compares_gains_and_recognizes_the_training_rows(db, tree):
    html = db.report({"full": tree, "stump": tree.cut(0)}, "FROM contracts").html
    assert "hold 100.0% (full), 20.0% (stump)" in html and "Top 20% lift" in html
    assert "These 300 rows match the training rows" in html and "on test rows" not in html
    assert "Gini coefficient" in html and "Gini impurity" in html


def is_training_source(db, model, source):
    return matches_training_rows(db.engine, db.evaluate(model, source), source)


def test_other_rows_of_the_same_number_are_test_rows(db, tree, regression_tree):
    shifted_rows = "SELECT * REPLACE (tenure + 9 AS tenure, price + 1e6 AS price) FROM contracts"
    assert not is_training_source(db, tree, shifted_rows)
    assert not is_training_source(db, regression_tree, shifted_rows)
    assert is_training_source(db, regression_tree, "contracts")


@pytest.mark.parametrize(
    "options", [{"algorithm": "boosting", "weight": "w"}, {"algorithm": "forest", "task": "regression"}]
)
def test_ensemble_tells_balanced_and_separable_test_rows_from_its_training_rows(db, options):
    rows = "SELECT if(i < 200, i % 2, NULL) AS y, i % 2 * 9 + sin(i * {}) AS x, 1.5 + i % 3 AS w FROM range(210) t(i)"
    model = db.train(rows.format(1), "y", features=["x"], n_trees=3, **options)
    assert is_training_source(db, model, rows.format(1))
    assert not is_training_source(db, model, rows.format("i"))


def test_report_of_a_rate_shows_its_unit_and_its_deviance(db):
    rows = "SELECT contract, tenure / 10 AS years, (churned AND tenure > 0)::INT AS claims FROM contracts"
    html = db.report(db.train(rows, "claims", objective="poisson", exposure="years"), rows).html
    assert "predicted per years" in html and "Poisson deviance on training rows" in html
    assert any("years" in predicate for predicate in extract_page_data(html)["query"]["trainingFilters"])


def test_printed_evaluation_tells_the_two_ginis_apart(db, tree):
    evaluation = db.evaluate(tree.cut(2), "contracts")
    assert evaluation.gini_coefficient == 2 * evaluation.auc - 1
    assert "Gini impurity" in str(evaluation) and "gini_coefficient" in str(evaluation)


def test_node_sql_reads_the_training_table_also_after_a_save(db, tree):
    db.save("churn", tree)
    for model in (tree, tree.cut(0), db.load("churn")):
        assert extract_page_data(model.report().html)["query"]["table"] == "contracts"


@pytest.mark.parametrize(
    ("source_text", "expected"),
    [
        ("sales.orders", "sales.orders"),
        ("my orders", '"my orders"'),
        ("/home/ann/orders.csv", "'orders.csv'"),
        (
            "SELECT * FROM orders WHERE year < 2020",
            "(SELECT * FROM orders WHERE year < 2020) AS training_rows",
        ),
        ("SELECT * FROM orders WHERE name = 'Ann'", PLACEHOLDER_TABLE),
        ("s3://key:secret@bucket/orders.parquet", PLACEHOLDER_TABLE),
        (None, PLACEHOLDER_TABLE),
    ],
)
def test_node_sql_reads_the_source_unless_that_is_unknown_or_private(source_text, expected):
    assert build_source_sql(source_text, get_dialect("duckdb")) == expected
