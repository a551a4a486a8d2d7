"""A table of dates at calendar boundaries, and hand-built models whose predictions reveal each date part."""

import datetime as dt
from functools import cache

import pyarrow as pa

from sqltree import Model
from sqltree.model.ensemble import Aggregation, Ensemble
from sqltree.model.schema import DataType, DatePart, FeatureType, InputColumn, Target, make_date_part_feature
from sqltree.model.split import InSet, Split, make_missing_condition
from sqltree.model.tree import Node, Tree

_COLUMNS = (
    InputColumn("Order Day", DataType.DATE),
    InputColumn("local_time", DataType.TIMESTAMP),
    InputColumn("instant", DataType.TIMESTAMP_TZ),
)
DATE_PART_FEATURES = tuple(
    make_date_part_feature(part, column, FeatureType.CATEGORICAL)
    for column in _COLUMNS
    for part in DatePart
    if part.applies_to(column.data_type)
)
_TARGET = Target("y", DataType.FLOAT, "DOUBLE")
_NULL_CODE = 24
_CODE_COUNT = 25


@cache
def _list_timestamps():
    """Return None, the first and last microsecond of each month in five years, and a week of hours around 1970."""
    month_starts = [
        dt.datetime(year, month, 1) for year in (1904, 1969, 2000, 2023, 2100) for month in range(1, 13)
    ]
    month_ends = [start - dt.timedelta(microseconds=1) for start in month_starts]
    hours = [dt.datetime(1969, 12, 28, 0, 20) + dt.timedelta(hours=7 * index) for index in range(24)]
    return [None, *month_starts, *month_ends, *hours]


def make_date_table():
    """Return an Arrow table with `id`, and each timestamp as a date, without a zone and in UTC."""
    timestamps = pa.array(_list_timestamps(), pa.timestamp("us"))
    return pa.table(
        {
            "id": range(len(timestamps)),
            "Order Day": [value and value.date() for value in _list_timestamps()],
            "local_time": timestamps,
            "instant": timestamps.cast(pa.timestamp("us", "UTC")),
        }
    )


def compute_date_parts(feature):
    """Return Python's value of `feature` for each row of `make_date_table`."""
    get_part = {
        DatePart.HOUR: lambda value: value.hour,
        DatePart.DAY_OF_WEEK: lambda value: value.isoweekday(),
        DatePart.MONTH: lambda value: value.month,
    }[feature.derivation.part]
    return [None if value is None else get_part(value) for value in _list_timestamps()]


def _build_identity_tree(feature, scale):
    """Return a tree that predicts `scale` times the value of `feature`, or of `_NULL_CODE` if that is NULL."""
    branches = (*(InSet(feature, (value,)) for value in range(_NULL_CODE)), make_missing_condition(feature))
    leaves = [Node(code + 1, 1, (float(code * scale),)) for code in range(_CODE_COUNT)]
    children = tuple(leaf.id for leaf in leaves)
    return Tree((Node(0, _CODE_COUNT, (0.0,), split=Split(branches, 0, 0), children=children), *leaves))


def build_date_part_model():
    """Return an ensemble whose prediction has one digit, in base `_CODE_COUNT`, for each of `DATE_PART_FEATURES`."""
    trees = tuple(
        _build_identity_tree(feature, _CODE_COUNT**index) for index, feature in enumerate(DATE_PART_FEATURES)
    )
    body = Ensemble(trees, Aggregation.SUM, Node(0, _CODE_COUNT, (0.0,)), base_score=(0.0,))
    return Model("boosting", _TARGET, DATE_PART_FEATURES, body)


def compute_expected_predictions():
    """Return the prediction of `build_date_part_model` for each row of `make_date_table`. The first row is NULL."""
    rows = zip(*map(compute_date_parts, DATE_PART_FEATURES), strict=True)
    return [
        sum((_NULL_CODE if value is None else value) * _CODE_COUNT**index for index, value in enumerate(row))
        for row in rows
    ]
