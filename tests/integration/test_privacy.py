"""A model, its report, its exports and its catalog rows hold no value of a column that prediction does not read."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree.learn.presets import PRESETS

PRIVATE_VALUE_PATTERN = re.compile(r"private\.example|4\d{3}098765")
SINGLE_TREE_ALGORITHMS = [name for name, preset in PRESETS.items() if "ensemble" not in preset]


def make_customers(address_count, row_count):
    """Return rows whose class depends only on `age`, with `address_count` distinct values of `email` and `phone`."""
    generator = np.random.default_rng(0)
    age, address_index = generator.choice([20, 30, 60, 70], row_count), np.arange(row_count) % address_count
    return pd.DataFrame(
        {
            "age": age,
            "email": [f"user{index}@private.example" for index in address_index],
            "phone": 4_400_098_765 + 1_000_000 * address_index,
            "senior": age > 45,
        }
    )


def list_outputs(db, model):
    """Return every text in which `model` is stored or shown."""
    db.save("m", model)
    tables = db.sql("SELECT table_name FROM duckdb_tables() WHERE schema_name = 'sqltree_catalog'").df()
    return [
        str(pickle.dumps(model)),
        model.to_pmml(),
        model.report()._repr_html_(),
        model.describe_node(0),
        *(db.sql(f"FROM sqltree_catalog.{name}").df().to_csv() for name in tables["table_name"]),
    ]


@pytest.mark.parametrize(
    ("options", "address_count", "row_count"),
    [
        *(({"algorithm": name}, 200, 600) for name in SINGLE_TREE_ALGORITHMS),
        ({"algorithm": "c50", "rules": True}, 200, 600),
        ({"algorithm": "boosting", "n_trees": 2}, 200, 600),
        ({"algorithm": "cart"}, 30, 600),
        ({"algorithm": "cart", "min_split": 2, "min_leaf": 1}, 12, 12),
    ],
    ids=str,
)
def test_json_holds_no_value_of_an_unread_column(db, options, address_count, row_count):
    model = db.train(make_customers(address_count, row_count), "senior", **options)
    assert "email" not in [feature.name for feature in model.used_features]
    assert not PRIVATE_VALUE_PATTERN.search(model.to_json())


def test_json_holds_no_value_of_an_unread_ordered_category(db):
    customers = make_customers(200, 600).astype({"email": pd.CategoricalDtype(ordered=True)})
    assert not PRIVATE_VALUE_PATTERN.search(db.train(customers, "senior", algorithm="cart").to_json())


def test_report_exports_and_catalog_hold_no_value_of_an_unread_column(db):
    model = db.train(make_customers(200, 200), "senior", algorithm="cart")
    assert not any(map(PRIVATE_VALUE_PATTERN.search, list_outputs(db, model)))


def test_competing_split_keeps_category_counts_and_candidates_lists_the_categories(db):
    customers = make_customers(200, 600)
    model = sqltree.Model.from_json(db.train(customers, "senior", algorithm="cart").to_json())
    [candidate] = [candidate for candidate in model.root.candidates if candidate.feature.name == "email"]
    assert sum(candidate.category_counts) == 200
    assert f"email ({candidate.category_counts[0]} of 200 values)" in model.describe_node(0)
    assert db.candidates(model, customers).set_index("column")["split"]["email"].count("@") == 200
