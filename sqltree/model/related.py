"""Related tables: how a user declares one, and the aggregates of its rows that a model stores as features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from hashlib import sha256
from typing import Literal

from sqltree.keywords import check_keywords
from sqltree.model.schema import DataType, InputColumn, Value, format_value

SECONDS_PER_DAY = 86_400
OUTPUT_COLUMN_PREFIX = "sqltree_related_"
MAX_WINDOW = 10**12  # seconds or periods, so that no bound of a window overflows a BIGINT
MAX_SCALE = 250

_SECONDS_BY_UNIT = {"day": SECONDS_PER_DAY, "hour": 3600, "minute": 60, "second": 1}


@dataclass(frozen=True)
class Aggregate:
    """One feature to derive from a related table: `function`, such as "sum", of its `column`.

    `where` is a (column, value) pair that selects rows by equality. `window` limits the rows to that many days, or
    integer periods, before the case's date.
    """

    function: str
    column: str | None = None
    where: tuple[str, Value] | None = None
    window: float | None = None


@dataclass(frozen=True)
class Related:
    """A `source` with any number of rows for each case, from which training derives features.

    Attributes:
        on: The join column, a list of them, or a mapping from the case's columns to those of `source`.
        time: The column that dates each row. A case sees only the rows before its own date. False declares that
            every row is known in advance.
        aggregates: Exactly the features to derive. By default, candidates are generated and screened.
    """

    source: object
    on: str | Sequence[str] | Mapping[str, str]
    time: str | Literal[False] | None = None
    aggregates: Sequence[Aggregate] | None = None


for _declaration in (Aggregate, Related):
    _declaration.__init__ = check_keywords(_declaration.__init__)  # type: ignore[method-assign, assignment]


class AggregateFunction(StrEnum):
    """A function of the related rows that a case sees. It ignores NULL values."""

    EXISTS = "exists"
    COUNT = "count"
    COUNT_DISTINCT = "count_distinct"
    SUM = "sum"  # 0 for no rows
    MEAN = "mean"
    MIN = "min"
    MAX = "max"
    LAST = "last"  # the value in the latest row; of tied rows, the greatest value
    SINCE_FIRST = "since_first"  # the days or periods from the earliest row to the case's date
    SINCE_LAST = "since_last"


_FUNCTIONS_OF_TIME = (AggregateFunction.SINCE_FIRST, AggregateFunction.SINCE_LAST)
_FUNCTIONS_WITHOUT_COLUMN = (AggregateFunction.EXISTS, AggregateFunction.COUNT, *_FUNCTIONS_OF_TIME)
SUMMING_FUNCTIONS = (AggregateFunction.SUM, AggregateFunction.MEAN)


@dataclass(frozen=True)
class Timeline:
    """How the `time` of a related row is compared with the `date` of a case.

    Attributes:
        is_daily: Whether `time` has no time of day. A row is then visible only after its day has ended.
        time_zone: If only one of the two columns has a time zone, the zone of the other one's local times.
    """

    date: InputColumn
    time: InputColumn
    is_daily: bool = False
    time_zone: str | None = None

    @property
    def has_periods(self) -> bool:
        """Whether both columns hold integer periods, such as years."""
        return self.time.data_type is DataType.INTEGER

    @property
    def unit_name(self) -> str:
        """The unit of elapsed time, in the singular."""
        if not self.has_periods:
            return "day"
        column_name = self.time.name.lower()
        return next(
            (unit for unit in ("year", "season", "quarter", "month", "week", "day") if unit in column_name),
            "period",
        )

    def format_window(self, window: int) -> str:
        """Return text such as `last 30 days` for a `window` of that many seconds or periods."""
        unit, length = self.unit_name, 1
        if not self.has_periods:
            unit, length = next(item for item in _SECONDS_BY_UNIT.items() if window % item[1] == 0)
        return f"last {unit}" if window == length else f"last {window // length} {unit}s"


@dataclass(frozen=True)
class RelatedTable:
    """A related table as training resolved it. Its columns `keys` equal the columns `case_keys` of a case.

    `relation` is the qualified name of the table or view that training read, or None for any other source.
    """

    name: str
    relation: tuple[str, ...] | None
    case_keys: tuple[InputColumn, ...]
    keys: tuple[InputColumn, ...]
    timeline: Timeline | None = None

    @property
    def case_columns(self) -> tuple[InputColumn, ...]:
        """The columns of a case that select its related rows."""
        return (*self.case_keys, self.timeline.date) if self.timeline else self.case_keys


@dataclass(frozen=True)
class RowFilter:
    """Selects the related rows whose `column` equals `value`."""

    column: InputColumn
    value: Value


@dataclass(frozen=True)
class RelatedDerivation:
    """The definition of a derived feature: `function` of the rows of `table` that belong to a case.

    Attributes:
        window: If set, only the rows at most this many seconds or periods before the case's date count.
        scale: The decimal places to which a sum or mean rounds each value, so that it adds integers exactly.
    """

    table: RelatedTable
    function: AggregateFunction
    column: InputColumn | None = None
    filter: RowFilter | None = None
    window: int | None = None
    scale: int = 0

    @property
    def data_type(self) -> DataType:
        """The type of the derived values."""
        function, timeline = self.function, self.table.timeline
        if function is AggregateFunction.EXISTS:
            return DataType.BOOLEAN
        if function in (AggregateFunction.COUNT, AggregateFunction.COUNT_DISTINCT):
            return DataType.INTEGER
        if function in _FUNCTIONS_OF_TIME:
            is_integral = timeline and (timeline.has_periods or timeline.is_daily)
            return DataType.INTEGER if is_integral else DataType.FLOAT
        assert self.column
        if function in SUMMING_FUNCTIONS or self.column.data_type is DataType.DECIMAL:
            return DataType.FLOAT
        return self.column.data_type

    @cached_property
    def output_column(self) -> InputColumn:
        """The column that holds the derived values. Its name is generated, as a feature's can be too long for SQL."""
        digest = sha256(self.format_name().encode()).hexdigest()
        return InputColumn(OUTPUT_COLUMN_PREFIX + digest[:16], self.data_type)

    @property
    def input_columns(self) -> tuple[InputColumn, ...]:
        return (self.output_column,)

    @property
    def value_columns(self) -> tuple[InputColumn, ...]:
        """The columns of the related table that are aggregated or filtered."""
        return tuple(filter(None, (self.column, self.filter.column if self.filter else None)))

    def format_name(self, format_column: Callable[[str], str] = str) -> str:
        """Return a name such as `sum(orders.amount, last 30 days)`, with `format_column` applied to each identifier."""
        function_name, timeline = str(self.function), self.table.timeline
        argument = format_column(self.table.name)
        if self.column:
            argument += f".{format_column(self.column.name)}"
        if self.filter:
            value = self.filter.value
            literal = (
                "'{}'".format(value.replace("'", "''")) if isinstance(value, str) else format_value(value)
            )
            argument += f" where {format_column(self.filter.column.name)} = {literal}"
        if timeline and self.window:
            argument += f", {timeline.format_window(self.window)}"
        if timeline and self.function in _FUNCTIONS_OF_TIME:
            function_name = f"{timeline.unit_name}s_{function_name}"
        return f"{function_name}({argument})"

    def find_error(self) -> str | None:
        """Return the reason why this derivation cannot be computed, or None if it is valid."""
        function, column = self.function, self.column
        reads_latest_row = function is AggregateFunction.LAST or function in _FUNCTIONS_OF_TIME
        if (column is None) != (function in _FUNCTIONS_WITHOUT_COLUMN):
            return f"{function} {'takes no' if column else 'needs a'} column"
        if function in SUMMING_FUNCTIONS and column:
            if not (column.data_type.is_numeric or column.data_type is DataType.BOOLEAN):
                return f"{function} needs a numeric column, and {column.name!r} is {column.data_type}"
            if abs(self.scale) > MAX_SCALE:
                return f"the scale {self.scale} is out of range"
        if not self.table.timeline and (reads_latest_row or self.window is not None):
            return f"{function if reads_latest_row else 'a window'} needs the table's time column"
        if self.window is not None and (reads_latest_row or not 0 < self.window <= MAX_WINDOW):
            return f"{function} takes no window" if reads_latest_row else "the window is out of range"
        if self.filter and function is AggregateFunction.LAST:
            return "last takes no filter"
        return None
