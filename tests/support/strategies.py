"""A Hypothesis strategy for small tables with edge-case column names, types and values."""

import datetime as dt
import math
import random
from dataclasses import dataclass
from decimal import Decimal

import duckdb
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from tests.support.reference_learners import Row

COLUMN_NAMES = [
    "x",
    "order",
    'job "title"',
    "a b",
    "it's",
    "a.b",
    "Größe",
    "node",
    "count",
    "rowid",
    "{0}",
    "$1",
    "a;--",
    "key",
]
_TIMESTAMPS = [
    dt.datetime(1960, 1, 1),
    dt.datetime(2020, 1, 1),
    dt.datetime(2020, 1, 1, 0, 0, 0, 1),
    dt.datetime(2020, 1, 1, 12),
    dt.datetime(2020, 1, 2),
    dt.datetime(2038, 6, 1, 23, 59, 59),
]

# By SQL type. Adjacent values are as close as the type allows, or evenly spaced, so that some equal a threshold.
NUMERIC_VALUES = {
    "DOUBLE": [
        -math.inf,
        -1e300,
        -0.1,
        0.0,
        0.3,
        0.30000000000000004,
        1.0,
        2.0,
        3.0,
        1.7e308,
        math.inf,
        math.nan,
    ],
    "FLOAT": [-2.5, 0.10000000149011612, 0.10000000894069672, 1.0, 2.0, 3.0, 10.100000381469727, math.nan],
    "INTEGER": [-(2**31), -3, -1, 0, 1, 2, 3, 4, 10, 2**31 - 1],
    "UTINYINT": [0, 1, 2, 3, 254, 255],
    "BIGINT": [-(2**63), 0, 2**53, 2**53 + 1, 2**53 + 2, 2**63 - 2, 2**63 - 1],
    "HUGEINT": [-(10**30), 1, 2, 10**30, 10**30 + 1],
    "DECIMAL(5,2)": [Decimal(text) for text in ("-999.99", "-0.01", "0", "10.1", "10.2", "10.3", "10.31")],
    "DECIMAL(38,20)": [Decimal(text) for text in ("-1", "0.1", "0.10000000000000000001", "0.5", "1e17")],
    "DATE": [
        dt.date(1900, 1, 1),
        dt.date(2020, 2, 28),
        dt.date(2020, 2, 29),
        dt.date(2020, 3, 1),
        dt.date(2999, 1, 1),
    ],
    "TIME": [dt.time(0), dt.time(9), dt.time(9, 0, 0, 1), dt.time(12, 30), dt.time(23, 59, 59)],
    "TIMESTAMP": _TIMESTAMPS,
    "TIMESTAMP_NS": _TIMESTAMPS,
    "TIMESTAMPTZ": [timestamp.replace(tzinfo=dt.UTC) for timestamp in _TIMESTAMPS],
}
CATEGORICAL_VALUES = {
    "VARCHAR": ["", "NULL", "a", "A", "a ", "chef's aide", "a\\b", "x,y", "{{z}}", "Zürich", "line\nbreak"],
    "BOOLEAN": [False, True],
    "ENUM('high', 'low', 'mid')": ["high", "low", "mid"],
    "UUID": [f"00000000-0000-0000-0000-00000000000{digit}" for digit in "12a"],
}
_CLASS_TARGETS = [
    ("VARCHAR", ["no", "yes"]),
    ("VARCHAR", ["", "B", "a", "it's"]),
    ("BOOLEAN", [False, True]),
    ("INTEGER", [-1, 2, 10]),
]
_NUMERIC_TARGETS = [("DOUBLE", [-2.5, 0.0, 0.25, 1.0, 7.0, 40.0]), ("INTEGER", [0, 1, 2, 3, 10])]


def make_settings(example_count):
    """Return Hypothesis settings that run `example_count` reproducible examples, without shrinking."""
    return settings(
        max_examples=example_count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a table generated from a seed shrinks slowly and little
        suppress_health_check=list(HealthCheck),
    )


def quote_identifier(name):
    return '"' + name.replace('"', '""') + '"'


def format_literal(value):
    """Return `value` as a SQL string literal, which DuckDB casts to the column's type, or NULL."""
    return "NULL" if value is None else "'" + str(value).replace("'", "''") + "'"


@dataclass
class GeneratedTable:
    """A training table. Each record holds the feature values, then the target and then the weight."""

    feature_types: dict[str, str]
    target_type: str
    is_regression: bool
    records: list[tuple]
    is_weighted: bool

    @property
    def is_numeric(self):
        """For each feature name, whether its values are ordered."""
        return {name: sql_type in NUMERIC_VALUES for name, sql_type in self.feature_types.items()}

    @property
    def rows(self):
        """Every record as a `Row`, with NaN read as missing."""
        return [
            Row(
                dict(zip(self.feature_types, (_replace_nan(value, None) for value in values), strict=True)),
                target,
                weight,
            )
            for *values, target, weight in self.records
        ]

    @property
    def training_rows(self):
        return [row for row in self.rows if row.target is not None and row.weight]

    @property
    def options(self):
        """The training options that select this table's features, task and weight."""
        task = "regression" if self.is_regression else "classification"
        return {
            "features": list(self.feature_types),
            "task": task,
            "weight": "w" if self.is_weighted else None,
            "weight_type": "frequency" if self.is_weighted else None,
        }

    def create_table(self, connection: duckdb.DuckDBPyConnection):
        """Store the records as the table `t`, with an `id`, the features, the target `y` and the weight `w`."""
        columns = {"id": "INTEGER", **self.feature_types, "y": self.target_type, "w": "INTEGER"}
        definitions = ", ".join(f"{quote_identifier(name)} {sql_type}" for name, sql_type in columns.items())
        values = ", ".join(
            f"({', '.join(map(format_literal, (index, *record)))})"
            for index, record in enumerate(self.records)
        )
        connection.execute(f"CREATE OR REPLACE TABLE t ({definitions}); INSERT INTO t VALUES {values}")


def _replace_nan(value, replacement):
    return replacement if isinstance(value, float) and math.isnan(value) else value


@st.composite
def generate_tables(draw, is_regression=None, max_rows=40):
    """Generate a `GeneratedTable` from a shape and a seed that Hypothesis draws.

    A row's values correlate with one latent rank, so that useful splits and surrogates exist.
    """
    if is_regression is None:
        is_regression = draw(st.booleans())
    target_type, target_values = draw(st.sampled_from(_NUMERIC_TARGETS if is_regression else _CLASS_TARGETS))
    sql_types = (
        st.sampled_from([*NUMERIC_VALUES])
        | st.sampled_from([*CATEGORICAL_VALUES])
        | st.sampled_from(["DOUBLE", "VARCHAR"])
    )
    names = draw(st.lists(st.sampled_from(COLUMN_NAMES), min_size=1, max_size=4, unique=True))
    feature_types = {name: draw(sql_types) for name in names}
    missing_rates = [draw(st.sampled_from([0, 0.1, 0.3])) for _ in names]
    is_weighted, row_count = draw(st.booleans()), draw(st.integers(2, max_rows))
    rng = random.Random(draw(st.integers(0, 2**32)))

    def sample_value(domain, rank, missing_rate):
        if rng.random() < missing_rate:
            return None
        return domain[int(rank * len(domain))] if rng.random() < 0.6 else rng.choice(domain)

    domains = [
        NUMERIC_VALUES.get(sql_type)
        or rng.sample(CATEGORICAL_VALUES[sql_type], len(CATEGORICAL_VALUES[sql_type]))[:5]
        for sql_type in feature_types.values()
    ]
    records = []
    for index in range(row_count):
        rank = rng.random()
        is_complete = index == 0  # guarantees one usable training row
        values = [
            sample_value(domain, rank, 0 if is_complete else missing_rate)
            for domain, missing_rate in zip(domains, missing_rates, strict=True)
        ]
        if is_complete:
            values = [_replace_nan(value, 0.0) for value in values]
        weight = rng.choice([1, 1, 1, 2, 3, 5, 1 if is_complete else 0]) if is_weighted else 1
        records.append((*values, sample_value(target_values, rank, 0 if is_complete else 0.03), weight))
    return GeneratedTable(feature_types, target_type, is_regression, records, is_weighted)
