"""Draw a bounded hash sample of a source's usable rows, and profile its columns."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.model.schema import DataType
from sqltree.sources.source import Column, Source
from sqltree.sources.weights import build_weight_sql
from sqltree.sql.dialects import EngineDialect
from sqltree.training.preprocessing.columns import compile_training_value

MAX_HASHED_FLOATS = 3
MAX_PROFILED_COLUMNS = 48
MIN_SAMPLED_GROUPS = 100  # a hash sample with fewer distinct hash values does not represent its table

_MIN_SAMPLE_ROWS = 10_000
_MIN_LARGE_IDENTIFIER_VALUE = 500_000
_IDENTIFIER_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(id|key|uuid|guid|pk)($|[\W_]))|[a-z](Id|ID|Key)$")


@dataclass(frozen=True)
class UsableRows:
    """The rows of `source` that have a `target` and a positive finite `weight`, either of which may be None."""

    dialect: EngineDialect
    source: Source
    target: Column | None
    weight: Column | None
    row_count: int  # of all the source's rows

    @property
    def sample_fraction(self) -> float:
        """The fraction of the n rows to sample: max(`_MIN_SAMPLE_ROWS`, 10 * sqrt(n)) / n, and at most 1.

        10 * sqrt(n) random rows contain about 50 pairs with an equal key, even if each key has only two rows.
        """
        return min(max(_MIN_SAMPLE_ROWS, 10 * math.sqrt(self.row_count)) / max(self.row_count, 1), 1.0)

    def compile_value(self, column: Column) -> str:
        """Return SQL for the value of `column` in the representation that training uses. An unsupported type becomes
        text.
        """
        return compile_training_value(self.dialect, column.name, column.data_type or DataType.TEXT)

    def build_from_clause(self, *predicates: str) -> str:
        """Return the FROM and WHERE clauses that select the usable rows which satisfy `predicates`."""
        conditions = list(predicates)
        if self.target:
            conditions.append(f"{self.compile_value(self.target)} IS NOT NULL")
        if self.weight:
            weight_sql = build_weight_sql(self.weight, self.dialect)
            conditions.append(f"{weight_sql} > 0 AND {weight_sql} < {self.dialect.format_double(1e300)}")
        where_clause = f" WHERE {' AND '.join(conditions)}" if conditions else ""
        return f"FROM {self.source.sql} AS source_rows{where_clause}"


@dataclass(frozen=True)
class ColumnProfile:
    """The statistics of one column of a `RowSample`. `has_fractions` and later fields are set only for numeric
    values.
    """

    column: Column
    alias: str  # its name in the sample's table
    value_count: int  # rows in which it is not NULL
    distinct_count: int
    has_fractions: bool = False
    minimum: float = 0.0
    maximum: float = 0.0
    mean: float = 0.0
    standard_deviation: float = 0.0

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def is_ordered(self) -> bool:
        return self.column.data_type not in (DataType.TEXT, DataType.BOOLEAN)

    @property
    def is_numeric(self) -> bool:
        return bool(self.column.data_type and self.column.data_type.is_numeric)

    @property
    def is_uniform_integer(self) -> bool:
        """Whether the values are integers whose mean and standard deviation are near those of a uniform distribution."""
        value_range = self.maximum - self.minimum
        return (
            not self.has_fractions
            and abs(self.mean - self.minimum - value_range / 2) < 0.15 * value_range
            and self.standard_deviation > 0.23 * value_range
        )

    def resembles_identifier(self, entity_count: float) -> bool:
        """Return whether the column could be an ID of `entity_count` entities, and not a quantity.

        Text always qualifies. Integers qualify by the column's name, by being serial, or by being large and uniform.
        """
        if not self.is_numeric or self.has_fractions:
            return self.column.data_type is DataType.TEXT
        return bool(
            _IDENTIFIER_NAME_PATTERN.search(self.name)
            or self.maximum - self.minimum < 5 * entity_count
            or (self.is_uniform_integer and self.maximum > _MIN_LARGE_IDENTIFIER_VALUE)
        )


@dataclass(frozen=True)
class RowSample:
    """A temporary table of distinct sampled rows, with a `row_count` each, and its columns' profiles by name.

    Rows that agree on the hashed columns form a group, which is sampled whole with the probability `fraction`.
    """

    table: str
    fraction: float
    row_count: int
    distinct_row_count: int
    group_count: int
    profiles: dict[str, ColumnProfile]

    def is_row_identifier(self, profile: ColumnProfile) -> bool:
        """Return whether every row has its own value, and the values are not measurements with fractions."""
        return profile.distinct_count == self.row_count and not profile.has_fractions

    def is_continuous(self, profile: ColumnProfile) -> bool:
        """Return whether a column has fractional values that differ in nearly all rows, so that few rows can be
        duplicates.
        """
        return (
            profile.has_fractions
            and profile.distinct_count > 0.98 * profile.value_count
            and profile.value_count > self.row_count / 2
        )

    def estimate_rows_per_value(self, profile: ColumnProfile) -> float:
        """Return the mean number of rows of the whole source that share a value of the column."""
        rows_per_value = profile.value_count / max(profile.distinct_count, 1)
        group_size = self.row_count / max(self.group_count, 1)
        groups_per_value = rows_per_value / group_size
        if groups_per_value <= 1:
            return rows_per_value
        # This approximates the rate of a zero-truncated Poisson distribution from its mean.
        poisson_rate = groups_per_value - 1 / groups_per_value
        return rows_per_value + group_size * poisson_rate * (1 / self.fraction - 1)


def list_key_candidates(source: Source) -> list[str]:
    """Return the text and integer columns of `source` in which to look for a key, even if they are not features."""
    columns = [column for column in source.columns if column.data_type in (DataType.TEXT, DataType.INTEGER)]
    return [column.name for column in select_profiled_columns(columns)]


def select_profiled_columns(columns: Sequence[Column]) -> list[Column]:
    """Return at most `MAX_PROFILED_COLUMNS` of `columns`, preferring ID-like names, then the first, last and evenly
    spaced.
    """
    key_named_columns = [column for column in columns if _IDENTIFIER_NAME_PATTERN.search(column.name)]
    column_stride = max(len(columns) // 24, 1)
    columns_by_priority = dict.fromkeys(
        [*key_named_columns[:8], *columns[:12], *columns[-4:], *columns[::column_stride], *columns]
    )
    selected_columns = set(list(columns_by_priority)[:MAX_PROFILED_COLUMNS])
    return [column for column in columns if column in selected_columns]


def create_row_sample(temp_tables: TempTableScope, rows: UsableRows, columns: Sequence[Column]) -> RowSample:
    """Store a hash sample of `columns` of `rows` in a temporary table, which the caller drops, and profile each
    column.

    The first few float columns are hashed, which is cheapest, or all but the weight if the floats have too few
    distinct values. A source that is small or has few distinct rows is not sampled but read whole.
    """
    float_columns = [
        column
        for column in columns
        if column.data_type is DataType.FLOAT and column not in (rows.target, rows.weight)
    ]
    if rows.sample_fraction < 1:
        non_weight_columns = [column for column in columns if column != rows.weight]
        for hashed_columns in filter(None, (float_columns[:MAX_HASHED_FLOATS], non_weight_columns)):
            sample = _sample_rows(temp_tables, rows, columns, hashed_columns)
            if sample.group_count >= MIN_SAMPLED_GROUPS:
                return sample
            temp_tables.drop_table(sample.table)
    return _sample_rows(temp_tables, rows, columns, ())


def _sample_rows(
    temp_tables: TempTableScope, rows: UsableRows, columns: Sequence[Column], hashed_columns: Sequence[Column]
) -> RowSample:
    """Create and profile a temporary table of `columns`, sampled by the hash of `hashed_columns`, or whole if that is
    empty.
    """
    dialect = rows.dialect
    aliases = {column: f"value_{column_index}" for column_index, column in enumerate(columns)}
    sample_fraction, predicates, group_hashes = 1.0, [], []
    if hashed_columns:
        sample_fraction = rows.sample_fraction
        hashed_values = (rows.compile_value(column) for column in hashed_columns)
        predicates = [dialect.build_sample_predicate(sample_fraction, *hashed_values)]
        group_hashes = [dialect.hash_values(*map(aliases.__getitem__, hashed_columns))]
    value_select_list = ", ".join(
        f"{rows.compile_value(column)} AS {alias}" for column, alias in aliases.items()
    )
    alias_list = ", ".join(aliases.values())
    table, distinct_row_count = temp_tables.create_table(
        "unit_sample",
        f"SELECT {alias_list}, count(*) AS row_count "
        f"FROM (SELECT {value_select_list} {rows.build_from_clause(*predicates)}) AS sampled GROUP BY {alias_list}",
    )

    aggregates = {
        column: _list_profile_aggregates(dialect, column, alias) for column, alias in aliases.items()
    }
    select_list = ", ".join(
        aggregate for column_aggregates in aggregates.values() for aggregate in column_aggregates
    )
    [(row_count, *aggregate_values)] = temp_tables.engine.fetch_all(
        f"SELECT coalesce(sum(row_count), 0), {select_list} FROM {table}"
    )
    distinct_counts = _count_distinct_values(temp_tables.engine, table, [*aliases.values(), *group_hashes])
    group_count = distinct_counts.pop() if group_hashes else distinct_row_count
    profiles = {}
    for (column, column_aggregates), distinct_count in zip(aggregates.items(), distinct_counts, strict=True):
        (value_count, *statistics) = aggregate_values[: len(column_aggregates)]
        aggregate_values = aggregate_values[len(column_aggregates) :]
        numeric_statistics = [bool(statistics[0]), *statistics[1:]] if statistics and value_count else []
        profiles[column.name] = ColumnProfile(
            column, aliases[column], int(value_count or 0), distinct_count, *numeric_statistics
        )
    return RowSample(table, sample_fraction, int(row_count), distinct_row_count, group_count, profiles)


def _count_distinct_values(engine: Engine, table: str, expressions: Sequence[str]) -> list[int]:
    """Return the number of distinct non-NULL values of each of the SQL `expressions` in `table`.

    Each has its own SELECT: one SELECT with several DISTINCT aggregates is several times slower to plan.
    """
    query = " UNION ALL ".join(
        f"SELECT {index} AS expression_index, count(DISTINCT {expression}) AS distinct_count FROM {table}"
        for index, expression in enumerate(expressions)
    )
    return [distinct_count for _, distinct_count in sorted(engine.fetch_all(query))]


def _list_profile_aggregates(dialect: EngineDialect, column: Column, alias: str) -> list[str]:
    """Return SQL aggregates for the non-NULL count of the sampled column `alias`.

    A numeric column also gets its count of fractional values, minimum, maximum, mean and standard deviation.
    """
    aggregates = [f"sum(row_count) FILTER (WHERE {alias} IS NOT NULL)"]
    if column.data_type and column.data_type.is_numeric:
        number_sql = alias if column.data_type is DataType.FLOAT else dialect.cast(alias, "DOUBLE")
        is_bounded = f"abs({number_sql}) < 1e18"  # so that no function overflows
        aggregates += [
            f"count(CASE WHEN NOT {is_bounded} THEN 1 WHEN {number_sql} <> floor({number_sql}) THEN 1 END)",
            f"min({number_sql})",
            f"max({number_sql})",
            f"avg(CASE WHEN {is_bounded} THEN floor({number_sql}) END)",
            f"stddev_pop(CASE WHEN {is_bounded} THEN floor({number_sql}) END)",
        ]
    return aggregates
