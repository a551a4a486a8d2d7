"""A training table with every data type, and helpers shared by the tests of the engines."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa

TEXT_VALUES = [
    "it's",
    'a "b"',
    "back\\slash",
    "${x}",
    "{{x}}",
    "a",
    "A",
    "a ",
    "",
    "NULL",
    "é😀",
    "1 // 2",
    "%s",
]
CLASSIFICATION_OPTIONS = {"target": "label", "exclude": ["amount", "w"]}


def make_mixed_type_table(row_count=400):
    """Return an Arrow table with a feature of each data type, weights `w`, and targets `amount` and `label`.

    Every feature has NULLs and affects both targets.
    """
    rng = np.random.default_rng(0)
    value_indices = rng.integers(len(TEXT_VALUES), size=(9, row_count))
    midnight = dt.datetime(2021, 3, 14)  # daylight saving time starts in New York two hours later
    features = {
        "Mixed Case": (pa.float32(), lambda n: n / 10),
        "order": (pa.float64(), lambda n: [np.nan, -0.0, 0.0, np.inf][n] if n < 4 else n / 7),
        "price": (pa.decimal128(30, 20), lambda n: Decimal("0.1") + Decimal(n) / 10**20),
        "large": (pa.int64(), lambda n: 2**53 + n),
        "it's": (pa.string(), lambda n: TEXT_VALUES[n]),
        "flag": (pa.bool_(), lambda n: n > 6),
        "day": (pa.date32(), lambda n: dt.date(1969, 12, 25) + dt.timedelta(n)),
        "clock": (pa.timestamp("us"), lambda n: midnight + dt.timedelta(minutes=20 * n, microseconds=n)),
        "instant": (pa.timestamp("us", "UTC"), lambda n: midnight + dt.timedelta(hours=n)),
    }
    columns = {
        name: pa.array([None if rng.random() < 0.08 else get_value(int(n)) for n in indices], arrow_type)
        for (name, (arrow_type, get_value)), indices in zip(features.items(), value_indices, strict=True)
    }
    amount = (value_indices > 6).sum(axis=0) + rng.normal(size=row_count) / 2
    label = [TEXT_VALUES[index] for index in np.digitize(amount, [3.5, 5])]
    return pa.table(
        {**columns, "w": rng.integers(1, 9, size=row_count) / 4, "amount": amount, "label": label}
    )


def list_temp_tables(db):
    """Return the names of the temporary tables and views that sqltree has left in the session `db`."""
    return [relation.name for relation in db.engine.list_relations() if relation.name.startswith("sqltree_")]


def assert_leaf_counts_match(db, model, source):
    """Assert that scoring `source` sends to each leaf as many rows as training counted. Return those counts."""
    leaf_counts = db.predict(model, source).df().leaf.value_counts().to_dict()
    assert leaf_counts == {leaf: model.tree.nodes[leaf].row_count for leaf in leaf_counts}
    return leaf_counts
