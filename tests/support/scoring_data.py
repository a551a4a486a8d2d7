"""Small data sets and models for the tests of prediction, explanation, drift and refitting."""

import numpy as np
import pandas as pd

import sqltree

AUTO, CART, C45, ID3 = ({"algorithm": name} for name in ("auto", "cart", "c45", "id3"))
FOREST, BOOSTING, C50_BOOSTING = ({"algorithm": name, "n_trees": 3} for name in ("forest", "boosting", "c50"))


def format_options_id(parameter):
    """Return the pytest id for a dict of training options, or None to keep the default id of other parameters."""
    return "-".join(map(str, parameter.values())) if isinstance(parameter, dict) else None


def generate_customers(row_count, seed):
    """Return rows with a numeric (`spend`), a binary (`bad`) and a three-class (`band`) target."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, row_count).astype(float),
            "channel": rng.choice(["web", "shop", "it's {post}"], row_count),
            "day": pd.Timestamp("2025-01-01") + pd.to_timedelta(rng.integers(0, 90, row_count), "D"),
        }
    )
    frame["income"] = (frame.age + rng.normal(0, 12, row_count)).round(1)
    frame["spend"] = (frame.age < 40) * 30 + (frame.channel == "web") * 20 + (frame.income > 60) * 12.0
    frame["spend"] += rng.normal(0, 6, row_count)
    frame["bad"] = (frame.spend > 25).astype(int)
    frame["band"] = pd.cut(frame.spend, [-99, 15, 35, 199], labels=["low", "mid", "top"]).astype(str)
    frame.loc[::11, "age"] = None
    return frame


TRAINING_ROWS = generate_customers(300, 1)
# The new rows have an unseen channel, and NULL in columns that had none in training.
NEW_ROWS = generate_customers(120, 2)
NEW_ROWS.loc[::7, "channel"] = "app"
NEW_ROWS.loc[::9, ["channel", "income"]] = None


def train_customer_model(db, target, source=TRAINING_ROWS, **options):
    options = {"features": ["age", "channel", "income"], "max_depth": 3, "min_leaf": 5} | options
    return db.train(source, target, **options)


_customer_models = {}


def get_customer_model(target, **options):
    """Return the result of `train_customer_model` on DuckDB, which is trained once for each `target` and `options`."""
    key = target, repr(options)
    if key not in _customer_models:
        with sqltree.connect() as db:
            _customer_models[key] = train_customer_model(db, target, **options)
    return _customer_models[key]


def train_three_leaf_tree(db):
    """Return a regression tree with root mean 20. Young rows have 10 (web 4, shop 16), and the others 40."""
    rows = [(20, "web", 4.0), (20, "shop", 16.0), (60, "web", 40.0)]
    frame = pd.DataFrame(rows * 2, columns=["age", "channel", "y"])
    return db.train(frame, "y", task="regression", prune="none")


def train_on_values(db, values_sql):
    """Return a fully grown tree for the (x, y) pairs of the VALUES list `values_sql`."""
    return db.train(f"FROM (VALUES {values_sql}) v(x, y)", "y", algorithm="id3")
