"""Random cases and events, and a naive calculation of each aggregate for one case."""

import math
from datetime import datetime, timedelta

import numpy as np
import pandas as pd

from sqltree import Aggregate
from sqltree.sources.related import add_output_columns
from sqltree.sources.resolution import open_source

START = datetime(1969, 12, 20)  # times before and after 1970 have different signs

UNTIMED_AGGREGATES = [
    Aggregate("count"),
    Aggregate("exists", where=("kind", "it's")),
    Aggregate("count", where=("flag", True)),
    Aggregate("count_distinct", "kind"),
    Aggregate("sum", "amount"),
    Aggregate("mean", "amount"),
    Aggregate("mean", "flag"),
    Aggregate("min", "amount"),
    Aggregate("max", "amount", where=("kind", "a")),
    Aggregate("max", "kind"),
]
TIMED_AGGREGATES = [
    *UNTIMED_AGGREGATES,
    *(Aggregate(each.function, each.column, each.where, window=3) for each in UNTIMED_AGGREGATES),
    Aggregate("count", window=1),
    Aggregate("max", "amount", window=7),
    Aggregate("count_distinct", "kind", window=1),
    Aggregate("last", "amount"),
    Aggregate("last", "kind"),
    Aggregate("last", "flag"),
    Aggregate("since_first"),
    Aggregate("since_last"),
    Aggregate("since_last", where=("kind", "a")),
]


def make_cases_and_events(seed, case_step, event_step):
    """Return frames of cases and events whose times are multiples of `case_step` and `event_step`, so that many tie.

    A step is a timedelta, or 1 for integer periods. Every column has NULLs, and some keys are only in one frame.
    """
    generator = np.random.default_rng(seed)

    def draw(values, count):
        return pd.Series(
            [
                None if generator.random() < 0.08 else values[generator.integers(len(values))]
                for _ in range(count)
            ]
        )

    def draw_times(step, count):
        if step == 1:
            return draw(range(-10, 15), count).astype("Int64")
        return pd.to_datetime(
            draw([START + step * index for index in range(timedelta(days=25) // step)], count)
        )

    cases = pd.DataFrame(
        {
            "id": range(80),
            "shop": draw(["x", "X"], 80),
            "customer": draw(range(5), 80).astype("Int64"),
            "as_of": draw_times(case_step, 80),
            "y": generator.random(80),
        }
    )
    events = pd.DataFrame(
        {
            "shop": draw(["x", "X"], 300),
            "buyer": draw(range(1, 6), 300).astype("Int64"),
            "at": draw_times(event_step, 300),
            "kind": draw(["a", "A", "it's"], 300),
            "amount": draw([0.1, 19.99, -3.5, 250.0, 1e6, math.inf], 300),
            "flag": draw([True, False], 300).astype("boolean"),
        }
    )
    return cases, events


def compute_naively(aggregate, rows, cutoff, unit):
    """Return `aggregate` of the `rows` (dicts) of one key that are before `cutoff`.

    `unit` is the length of a day or period, or None if the rows have no time.
    """
    if unit:
        rows = [row for row in rows if None not in (row["at"], cutoff) and row["at"] < cutoff]
    if aggregate.window:
        rows = [row for row in rows if row["at"] >= cutoff - aggregate.window * unit]
    if aggregate.where:
        rows = [row for row in rows if row[aggregate.where[0]] == aggregate.where[1]]
    if aggregate.function == "last":
        rows = [row for row in rows if row["at"] == max(other["at"] for other in rows)]
    values = [row[aggregate.column] for row in rows if aggregate.column and row[aggregate.column] is not None]
    finite_values = [value for value in values if value != math.inf]
    return {
        "count": lambda: len(rows),
        "exists": lambda: bool(rows),
        "count_distinct": lambda: len(set(values)),
        "sum": lambda: math.fsum(finite_values),
        "mean": lambda: math.fsum(finite_values) / len(finite_values) if finite_values else None,
        "min": lambda: min(values, default=None),
        "max": lambda: max(values, default=None),
        "last": lambda: max(values, default=None),
        "since_first": lambda: max(((cutoff - row["at"]) / unit for row in rows), default=None),
        "since_last": lambda: min(((cutoff - row["at"]) / unit for row in rows), default=None),
    }[aggregate.function]()


def list_records(frame):
    """Return the rows of `frame` as dicts, with None for every missing value."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def fetch_features(db, model, cases, events):
    """Return the value of every related feature of `model`, used or not, for each of `cases` in the order of `id`."""
    derivations = [feature.derivation for feature in model.features if feature.name.endswith(")")]
    select_list = ", ".join(derivation.output_column.name for derivation in derivations)
    with open_source(db.engine, cases) as case_source, open_source(db.engine, events) as event_source:
        source = add_output_columns(db.engine, case_source, derivations, {"events": event_source.sql})
        return db.engine.fetch_all(f"SELECT {select_list} FROM {source.sql} AS features ORDER BY id")
