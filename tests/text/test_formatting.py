"""The display format of conditions and numbers."""

import numpy as np
import pytest

from sqltree.model.schema import DataType, DatePart, Feature, FeatureType, InputColumn, make_date_part_feature
from sqltree.model.split import Bound, InSet, Interval
from sqltree.text.formatting import format_condition, format_fixed

X = Feature("x", DataType.INTEGER, FeatureType.NUMERIC)
FLOAT_X = Feature("x", DataType.FLOAT, FeatureType.NUMERIC)
JOB = Feature("job title", DataType.TEXT, FeatureType.CATEGORICAL)
HOUR, DAY, MONTH = (
    make_date_part_feature(part, InputColumn(name, DataType.TIMESTAMP), FeatureType.NUMERIC)
    for part, name in [(DatePart.HOUR, "at"), (DatePart.DAY_OF_WEEK, "at"), (DatePart.MONTH, "due date")]
)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (Interval(X, high=Bound(2.5, strict=True)), "x < 2.5"),
        (Interval(X, low=Bound(2, strict=True), includes_missing=True), "x >= 2 or NULL"),
        (Interval(X, Bound(0), Bound(9)), "0 < x <= 9"),
        (Interval(X, high=Bound(5), excluded_codes=(-9, -8)), "x <= 5 and x NOT IN (-9, -8)"),
        (Interval(X, Bound(5), includes_missing=True, included_codes=(-9,)), "(x > 5 or x = -9) or NULL"),
        (Interval(X), "x IS NOT NULL"),
        (InSet(X, includes_missing=True), "x IS NULL"),
        (InSet(X, negated=True), "x IS NOT NULL"),
        (InSet(JOB, ("chef's", "", "NULL")), "\"job title\" IN ('chef''s', '', 'NULL')"),
        (InSet(JOB, ("a\n\x1b[2J",), negated=True), "\"job title\" <> 'a\\n\\x1b[2J'"),
        (InSet(X, tuple(range(100)), negated=True), "x NOT IN (0, 1, 2, 3, 4, 5, 6, 7, ... 92 more)"),
        (InSet(JOB, tuple(letter * 30 for letter in "abc")), f"\"job title\" IN ('{'a' * 30}', ... 2 more)"),
        (InSet(DAY, (7, 6)), "day_of_week(at) IN (Sat, Sun)"),
        (Interval(DAY, Bound(5)), "day_of_week(at) IN (Sat, Sun)"),
        (InSet(DAY, (6, 7), negated=True, includes_missing=True), "day_of_week(at) IN (Mon to Fri) or NULL"),
        (InSet(DAY, tuple(range(1, 8)), negated=True, includes_missing=True), "day_of_week(at) IS NULL"),
        (Interval(DAY), "day_of_week(at) IS NOT NULL"),
        (InSet(HOUR, (0, 1, 2, 3, 22, 23)), "hour(at) IN (0 to 3, 22, 23)"),
        (Interval(HOUR, Bound(8), Bound(17)), "8 < hour(at) <= 17"),
        (InSet(MONTH, (12,)), 'month("due date") = Dec'),
    ],
)
def test_format_condition(condition, expected):
    assert format_condition(condition) == expected


def test_small_numbers_keep_four_significant_digits():
    assert [format_fixed(value) for value in (0.24675001, 0, 1.23456e-30)] == [
        "0.2468",
        "0.0000",
        "1.235e-30",
    ]


def test_shortened_threshold_partitions_float32_values_like_exact_one():
    generator = np.random.default_rng(0)
    for low, high in generator.uniform(1, 99, (300, 2)).round(2).astype(np.float32).tolist():
        threshold = (low + high) / 2
        _, operator, literal = format_condition(Interval(FLOAT_X, high=Bound(threshold, strict=True))).split()
        nearest = np.float32(threshold)
        assert len(literal) <= 10
        for value in (np.nextafter(nearest, np.float32(0)), nearest, np.nextafter(nearest, np.float32(100))):
            passes = value < np.float32(literal) if operator == "<" else value <= np.float32(literal)
            assert passes == (float(value) < threshold)


@pytest.mark.parametrize("threshold", [0.30000000000000004, 1234567.125, 2.0**60, 1e-300])
def test_double_threshold_keeps_full_precision(threshold):
    text = format_condition(Interval(FLOAT_X, high=Bound(threshold)))
    assert float(text.removeprefix("x <= ")) == threshold
