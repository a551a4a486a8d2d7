"""The aggregates of a related table that are worth screening, and the windows that suit its times."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest

from sqltree.compile.related.rows import MICROSECONDS_PER_SECOND
from sqltree.model.related import SECONDS_PER_DAY, AggregateFunction, RelatedDerivation, RowFilter
from sqltree.model.schema import DataType
from sqltree.training.related.profile import ColumnProfile, TableProfile
from sqltree.training.related.tables import has_identifier_name, has_time_name, is_iso_date

_MIN_VALUES_FOR_UNIQUENESS = 30
_MIN_EXPECTED_COLLISIONS = 5  # among random integers of a column's range, for unique ones to be identifiers
_MAX_CODE_COUNT = 8  # an integer column with more values is only a quantity
_MAX_LAST_CATEGORIES = 100
_MAX_FILTER_VALUES = 20
_MAX_SEPARATE_CATEGORIES = 3  # the other frequent values of a column share one turn
_MIN_FILTER_ROWS = 10
_MIN_FILTER_SHARE = 0.01  # in a column of more than `_MAX_FILTER_VALUES` values

_MAX_WINDOWS = 6
_SHORT_WINDOWS = (60, 600, 3600, 3 * 3600, SECONDS_PER_DAY)
_MIN_ROWS_PER_SHORT_WINDOW = 0.5
_DAY_WINDOWS = (7, 30, 90, 365, 1095)
_MONTH_WINDOWS = (31, 92, 184, 366, 731, 1096)  # in days, with the same number of monthly rows in any month
_PERIOD_WINDOWS = {
    "year": (1, 2, 3, 5, 10),
    "season": (1, 2, 3, 5, 10),
    "quarter": (1, 2, 4, 8, 12),
    "month": (1, 2, 3, 6, 12, 24),
}

# The aggregates of one column or category, the most useful first.
type CandidateGroup = list[RelatedDerivation]


def select_candidates(profiles: Sequence[TableProfile], max_count: int) -> list[RelatedDerivation]:
    """Return at most `max_count` aggregates of the tables of `profiles`.

    The tables take turns. Each gives its counts and elapsed times first, and then its columns take turns.
    """
    table_groups = []
    for profile in profiles:
        generator = _CandidateGenerator(profile)
        column_groups = chain(*map(generator.iter_column_groups, profile.columns.values()))
        table_groups.append([*generator.list_counts(None), *_interleave_groups(column_groups)])
    return _interleave_groups(table_groups)[:max_count]


def _interleave_groups(groups: Iterable[CandidateGroup]) -> CandidateGroup:
    """Return the first candidate of each of `groups`, then the second of each, and so on."""
    return list(filter(None, chain(*zip_longest(*groups))))


def choose_windows(profile: TableProfile) -> list[int]:
    """Return ascending window lengths, in seconds or periods, that suit the span and density of the table's rows."""
    timeline = profile.table.timeline
    if not timeline:
        return []
    span, time_count = profile.measure_times()
    if timeline.has_periods:
        windows = _PERIOD_WINDOWS.get(timeline.unit_name) or [
            factor * 10**exponent for exponent in range(12) for factor in (1, 3)
        ]
        return [window for window in windows if window == 1 or window <= span / 2][-_MAX_WINDOWS:]
    span //= MICROSECONDS_PER_SECOND
    resolution = max(span / max(time_count, 1) / 2, SECONDS_PER_DAY if timeline.is_daily else 0)
    if timeline.is_daily and resolution >= 14 * SECONDS_PER_DAY:
        windows = [day_count * SECONDS_PER_DAY for day_count in _MONTH_WINDOWS]
    else:
        min_window = (
            min(_MIN_ROWS_PER_SHORT_WINDOW * profile.count_keys() / profile.row_count, 1 / 100) * span
        )
        windows = [window for window in _SHORT_WINDOWS if window >= min_window]
        windows += [day_count * SECONDS_PER_DAY for day_count in _DAY_WINDOWS]
    windows = [window for window in windows if resolution <= window <= span * 0.6]
    if len(windows) <= _MAX_WINDOWS:
        return windows
    return [windows[round(index * (len(windows) - 1) / (_MAX_WINDOWS - 1))] for index in range(_MAX_WINDOWS)]


class _CandidateGenerator:
    """Lists the candidates of the table of `profile`."""

    def __init__(self, profile: TableProfile) -> None:
        self._profile, self._has_times = profile, profile.table.timeline is not None
        self._derive = partial(RelatedDerivation, profile.table)
        windows = choose_windows(profile)
        # Every other window comes first, so that a truncated list has short and long ones.
        self._windows = [*reversed(windows[::-2]), *windows[-2::-2]]
        # Extremes and distinct counts need a sort for each window.
        self._middle_windows = windows[(len(windows) - 1) // 2 :][:1]

    def list_counts(self, row_filter: RowFilter | None) -> CandidateGroup:
        """Return the counts of the rows that pass `row_filter`, and the times since the first and last of them."""
        count = self._derive(AggregateFunction.COUNT, filter=row_filter)
        if not self._has_times:
            return [count]
        return [
            count,
            replace(count, function=AggregateFunction.SINCE_LAST),
            *(replace(count, window=window) for window in self._windows),
            *([] if row_filter else [replace(count, function=AggregateFunction.SINCE_FIRST)]),
        ]

    def iter_column_groups(self, profile: ColumnProfile) -> Iterator[CandidateGroup]:
        """Yield the candidates of one column: as a quantity, as categories, and for each frequent category."""
        column, data_type = profile.column, profile.column.data_type
        is_number = data_type.is_numeric
        if (
            not profile.value_count
            or is_iso_date(profile.maximum)
            or (is_number and has_time_name(column.name))
        ):
            return
        if _identifies_rows(profile):
            return
        is_label = data_type is DataType.TEXT or (is_number and has_identifier_name(column.name))
        is_code = data_type is DataType.INTEGER and 2 < profile.distinct_count <= _MAX_CODE_COUNT
        if profile.distinct_count > 1:
            yield (
                self._list_label_aggregates(profile) if is_label else self._list_quantity_aggregates(profile)
            )
        if is_label or is_code or profile.distinct_count == 1:
            groups = list(map(self.list_counts, self._list_filters(profile)))
            yield from groups[:_MAX_SEPARATE_CATEGORIES]
            yield _interleave_groups(groups[_MAX_SEPARATE_CATEGORIES:])

    def _list_quantity_aggregates(self, profile: ColumnProfile) -> CandidateGroup:
        derive = partial(self._derive, column=profile.column)
        sums = [
            derive(function, window=window, scale=profile.scale)
            for window in (None, *self._windows)
            for function in (AggregateFunction.MEAN, AggregateFunction.SUM)
        ]
        extremes = [
            derive(function, window=window)
            for window in (None, *self._middle_windows)
            for function in (AggregateFunction.MAX, AggregateFunction.MIN)
            if profile.distinct_count > 2
        ]
        last_values = [derive(AggregateFunction.LAST)] if self._has_times else []
        return [*sums[:4], *last_values, *sums[4:6], *extremes[:2], *sums[6:], *extremes[2:]]

    def _list_label_aggregates(self, profile: ColumnProfile) -> CandidateGroup:
        derive = partial(self._derive, column=profile.column)
        candidates = [
            derive(AggregateFunction.COUNT_DISTINCT, window=window)
            for window in (None, *self._middle_windows)
        ]
        is_categorical = profile.column.data_type is DataType.TEXT
        if self._has_times and is_categorical and profile.distinct_count <= _MAX_LAST_CATEGORIES:
            candidates.insert(1, derive(AggregateFunction.LAST))
        return candidates

    def _list_filters(self, profile: ColumnProfile) -> list[RowFilter]:
        """Return a filter for each frequent value of the column, unless every row has it."""
        row_count, column = self._profile.sample_row_count, profile.column
        min_share = _MIN_FILTER_SHARE if profile.distinct_count > _MAX_FILTER_VALUES else 0
        return [
            RowFilter(column, bool(value) if column.data_type is DataType.BOOLEAN else value)
            for value, count in self._profile.count_frequent_values(column, _MAX_FILTER_VALUES).items()
            if max(_MIN_FILTER_ROWS, min_share * row_count) <= count < row_count
        ]


def _identifies_rows(profile: ColumnProfile) -> bool:
    """Return whether the column is text that hardly repeats, or unique integers that are no measurements."""
    value_count, data_type = profile.value_count, profile.column.data_type
    if value_count < _MIN_VALUES_FOR_UNIQUENESS or profile.distinct_count < 0.98 * value_count:
        return False
    if data_type is DataType.TEXT or has_identifier_name(profile.column.name):
        return True
    if not (isinstance(profile.minimum, int) and isinstance(profile.maximum, int)):
        return False
    expected_collisions = value_count**2 / 2 / (profile.maximum - profile.minimum + 1)
    return profile.distinct_count == value_count and expected_collisions >= _MIN_EXPECTED_COLLISIONS
