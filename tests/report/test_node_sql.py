"""The SQL fragments of each drawn node select that node's training rows, on every engine."""

import pandas as pd
import pytest

import sqltree
from tests.support.engine_fixtures import WITHOUT_SPARK, create_table
from tests.support.report_pages import extract_page_data
from tests.support.scoring_data import TRAINING_ROWS

ROWS = TRAINING_ROWS.assign(band=TRAINING_ROWS.band.where(TRAINING_ROWS.index % 17 != 0))
FEATURES = ["age", "channel", "income"]


@pytest.fixture(scope="module")
def models():
    with sqltree.connect() as db:
        return [
            db.train(ROWS, "band", features=FEATURES, max_depth=2, **options)
            for options in (
                {"algorithm": "cart"},
                {"algorithm": "c45"},
                {"algorithm": "c45", "rules": True},
                {},
            )
        ]


def build_node_sums(page_data):
    """Return an aggregate for each node's row count, from the fragments that panel.js joins into its query."""
    query, nodes = page_data["query"], page_data["trees"][0]["nodes"]
    paths, sums = {0: []}, []
    for node_index, node in enumerate(nodes):
        path = [*paths[node_index], node]
        paths |= dict.fromkeys(node["children"], path)
        predicates = [
            "true",
            *query["trainingFilters"],
            *(step["predicate"] for step in path if "predicate" in step),
        ]
        if "ruleIndex" in node:
            predicates.append(f"{query['ruleIndex']} = {node['ruleIndex']}")
        fraction = " * ".join(step["fraction"] for step in path if "fraction" in step) or "1"
        sums.append(
            f"sum(CASE WHEN {' AND '.join(predicates)} THEN {fraction} ELSE 0 END) AS node_{node_index}"
        )
    return sums


def assert_node_counts_match(db, model):
    page_data = extract_page_data(model.report(table="customers", dialect=db.engine.dialect.name).html)
    from_sql = page_data["query"]["table"].join(page_data["query"]["tableWrapper"])
    [counts] = db.engine.fetch_all(f"SELECT {', '.join(build_node_sums(page_data))} FROM {from_sql}")
    expected = [float(dict(node["statistics"])["Rows"]) for node in page_data["trees"][0]["nodes"]]
    assert len(expected) >= 3
    assert list(map(float, counts)) == pytest.approx(expected, abs=0.006)


def test_node_sql_counts_the_training_rows_of_each_node(any_engine_db, models):
    create_table(any_engine_db, "customers", ROWS.drop(columns="day"))
    for model in models:
        assert_node_counts_match(any_engine_db, model)


@WITHOUT_SPARK
def test_node_sql_computes_the_aggregates_of_related_rows(any_engine_db):
    db, ids = any_engine_db, range(60)
    create_table(db, "customers", pd.DataFrame({"id": ids, "y": [index % 3 == 0 for index in ids]}))
    create_table(db, "orders", pd.DataFrame({"id": [index for index in ids for _ in range(index % 3)]}))
    model = db.train("customers", "y", related={"orders": sqltree.Related("orders", on="id")})
    assert model.related_derivations
    assert_node_counts_match(db, model)
