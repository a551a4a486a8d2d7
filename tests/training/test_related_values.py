"""Each aggregate of related rows equals a naive calculation for one case at a time."""

from datetime import timedelta

import pandas as pd
import pytest

from sqltree import Aggregate, Related
from tests.support.related import (
    TIMED_AGGREGATES,
    UNTIMED_AGGREGATES,
    compute_naively,
    fetch_features,
    list_records,
    make_cases_and_events,
)

DAY, QUARTER_DAY = timedelta(days=1), timedelta(hours=6)


def train_stump(db, cases, events, aggregates, time="at"):
    related = Related(events, {"shop": "shop", "customer": "buyer"}, time, aggregates)
    return db.train(
        cases.dropna(subset="as_of"),
        "y",
        date="as_of",
        features=["id"],
        related={"events": related},
        algorithm="cart",
        max_depth=0,
    )


def assert_matches_naive_values(db, cases, events, aggregates, unit, get_cutoff=lambda date: date):
    model = train_stump(db, cases, events, aggregates, "at" if unit else False)
    event_rows = list_records(events)
    for case, actual in zip(list_records(cases), fetch_features(db, model, cases, events), strict=True):
        key = (case["shop"], case["customer"])
        rows = [row for row in event_rows if None not in key and (row["shop"], row["buyer"]) == key]
        cutoff = None if case["as_of"] is None else get_cutoff(case["as_of"])
        expected = [compute_naively(aggregate, rows, cutoff, unit) for aggregate in aggregates]
        expected = [
            pytest.approx(value, rel=1e-12) if isinstance(value, float) else value for value in expected
        ]
        assert list(actual) == expected, case


def convert_to_dates(times):
    return times.astype("timestamp[us][pyarrow]").astype("date32[pyarrow]")


def test_timestamps_match_naive_values_on_every_engine(any_engine_db):
    cases, events = make_cases_and_events(0, QUARTER_DAY, QUARTER_DAY)
    assert_matches_naive_values(any_engine_db, cases, events, TIMED_AGGREGATES, DAY)


def test_rows_without_times_match_naive_values_on_every_engine(any_engine_db):
    cases, events = make_cases_and_events(1, DAY, DAY)
    assert_matches_naive_values(any_engine_db, cases, events, UNTIMED_AGGREGATES, None)


def test_integer_periods_match_naive_values(db):
    assert_matches_naive_values(db, *make_cases_and_events(2, 1, 1), TIMED_AGGREGATES, 1)


def test_case_date_means_its_midnight(db):
    cases, events = make_cases_and_events(3, DAY, QUARTER_DAY)
    cases["as_of"] = convert_to_dates(cases["as_of"])
    assert_matches_naive_values(db, cases, events, TIMED_AGGREGATES, DAY, pd.Timestamp)


def test_row_without_time_of_day_is_visible_after_its_day(db):
    cases, events = make_cases_and_events(4, QUARTER_DAY, DAY)
    assert_matches_naive_values(db, cases, events, TIMED_AGGREGATES, DAY, pd.Timestamp.normalize)


def test_rows_at_or_after_the_date_change_nothing(db):
    cases, events = make_cases_and_events(5, DAY, QUARTER_DAY)
    cases["as_of"] = cutoff = cases["as_of"].median()
    changed_events = pd.concat([events, events[events["at"] >= cutoff].assign(amount=1e25, kind="new")])
    model, changed_model = (
        train_stump(db, cases, each, TIMED_AGGREGATES) for each in (events, changed_events)
    )
    assert changed_model.features == model.features
    assert fetch_features(db, model, cases, changed_events) == fetch_features(db, model, cases, events)


def test_zoned_times_are_compared_in_the_training_time_zone(any_engine_db):
    db = any_engine_db
    cases, events = make_cases_and_events(6, DAY, QUARTER_DAY)
    zoned_events = events.assign(at=events["at"].dt.tz_localize("Asia/Tokyo"))
    aggregates = [Aggregate("count"), Aggregate("since_last")]
    expected = fetch_features(db, train_stump(db, cases, events, aggregates), cases, events)
    [(time_zone,)] = db.engine.fetch_all(f"SELECT {db.engine.dialect.time_zone_sql}")
    db.engine.fetch_all("SET TIME ZONE 'Asia/Tokyo'")
    try:
        model = train_stump(db, cases, zoned_events, aggregates)
    finally:
        db.engine.fetch_all(f"SET TIME ZONE '{time_zone}'")
    assert fetch_features(db, model, cases, zoned_events) == expected
