"""Fixtures shared by the catalog tests."""

import pytest

import sqltree
from tests.support.catalog import create_penguins_table


@pytest.fixture(scope="session")
def models():
    """Models of penguins.csv with fractional routing, with surrogate splits, and with a numeric target."""
    with sqltree.connect() as db:
        create_penguins_table(db)
        return {
            "fractional": db.train("p", "species", algorithm="c45", exclude=["id"]),
            "surrogates": db.train("p", "island", algorithm="cart", exclude=["id"]),
            "regression": db.train("p", "bill_length_mm", algorithm="cart", exclude=["id"]),
        }
