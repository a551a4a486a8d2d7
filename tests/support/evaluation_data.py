"""Small data sets and models for the tests of evaluation, splits and cross-validation."""

import gc

import numpy as np
import pandas as pd

# Two groups `g` with 2% and 10% of class 1, as rows with the weight `n`.
IMBALANCED_SQL = "SELECT * FROM (VALUES ('p', 0, 98), ('p', 1, 2), ('q', 0, 90), ('q', 1, 10)) t(g, y, n)"
VISITS_SQL = """SELECT i AS id, i % 50 AS customer, DATE '2024-01-01' + (i // 10)::INT AS day, i % 7 AS x,
    if(i % 25 = 0, 'rare', 'common') AS y, 1 + i % 3 AS n FROM range(1000) t(i)"""


def generate_rows(seed, class_edges=(0.5,), row_count=400):
    """Return two features with NULLs, a weight `w` and a target `y`, which is numeric if `class_edges` is None.

    One feature is named `leaf`, to collide with a column of the evaluation query.
    """
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, row_count)).round(1)
    signal = x + z / 2 + rng.normal(0, 0.7, row_count)
    frame = pd.DataFrame({"x": x, "leaf": z}).mask(rng.random((row_count, 2)) < 0.15)
    y = np.array(list("abcd"))[np.digitize(signal, class_edges)] if class_edges else 1e9 + signal
    return frame.assign(y=y, w=rng.integers(1, 9, row_count) / 2)


def train_tree(db, frame, **options):
    return db.train(frame, "y", **{"algorithm": "cart", "features": ["x", "leaf"], "max_depth": 4, **options})


def list_temp_tables(db):
    """Return the names of the temporary tables that remain after garbage collection and the next API call."""
    gc.collect()
    with db.engine.lock_connection():
        return db.engine.fetch_all("SELECT table_name FROM duckdb_tables() WHERE temporary")
