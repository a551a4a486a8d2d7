"""Tell copies, and tables of counts, from independent rows that coincide by chance.

A pattern is a distinct combination of values. Both tests rest on one fact: where independent rows coincide on all
the columns, others coincide on all but one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sqltree.engines.base import Engine
from sqltree.sources.source import Column
from sqltree.training.unit_inference.sample import MIN_SAMPLED_GROUPS, ColumnProfile, UsableRows
from sqltree.training.validation_unit import compile_value_hash

# Fewer patterns cannot fill folds, and nothing generalizes from them.
_MIN_DISTINCT_ROWS_TO_DETECT_DUPLICATES = 30
_MIN_REPEATED_FRACTION = 0.02  # of the patterns; fewer copies do not move a metric
# Possible patterns for each one that occurs, below which coincidences are expected.
_MIN_POSSIBLE_TO_OBSERVED_RATIO = 3
# More rows to a pattern, without a measured value, are a large sample of a small grid.
_MAX_MEAN_DUPLICATES_PER_ROW = 50
_MIN_MEASUREMENT_DISTINCT_COUNT = 100
# The share of the possible neighbors that occur, in a grid that chance fills.
_MIN_NEAR_DUPLICATE_SHARE_FOR_CHANCE = 0.75
_MAX_SMALL_TABLE_POSSIBLE_TO_OBSERVED_RATIO = 6
_MIN_EXPECTED_COINCIDENCES = 3
_MIN_NEAR_DUPLICATE_FRACTION = 0.1


@dataclass(frozen=True)
class PatternCounts:
    """Counts of patterns (distinct combinations of some columns' values), of which `fraction` were sampled.

    Attributes:
        squared_row_count: The sum over patterns of the square of their row count.
        singleton_count: The number of patterns with one row.
        merged_counts: For each column, the decrease in `pattern_count` when that column is ignored.
        hashed_columns: The columns by which patterns were sampled, whose `merged_counts` are too low.
    """

    fraction: float
    row_count: int
    squared_row_count: float
    pattern_count: int
    singleton_count: int
    merged_counts: dict[ColumnProfile, int]
    hashed_columns: tuple[ColumnProfile, ...]

    @property
    def rows_per_pattern(self) -> float:
        return self.row_count / max(self.pattern_count, 1)

    @property
    def design_effect(self) -> float:
        """Kish's design effect of duplicate rows: the size-weighted mean group size, capped at twice the unweighted
        mean.
        """
        return min(self.squared_row_count / self.row_count, 2 * self.rows_per_pattern)

    def is_measurement(self, profile: ColumnProfile) -> bool:
        """Return whether the column of `profile` has non-integer values, and alone distinguishes 90% of the distinct
        rows.
        """
        return profile.has_fractions and profile.distinct_count >= 0.9 * self.pattern_count


def count_patterns(
    engine: Engine, rows: UsableRows, profiles: Sequence[ColumnProfile], other_columns: Sequence[Column] = ()
) -> PatternCounts:
    """Count the distinct value combinations in the columns of `profiles` and `other_columns`, in one statement.

    The count is repeated without each column of `profiles`. A large source is sampled by hash.
    """
    dialect = rows.dialect
    hashed_columns = _choose_hashed_columns(rows, profiles)
    sample_fraction, predicates = 1.0, []
    if hashed_columns:
        sample_fraction = rows.sample_fraction
        hashed_values = (rows.compile_value(profile.column) for profile in hashed_columns)
        predicates = [dialect.build_sample_predicate(sample_fraction, *hashed_values)]
    value_expressions = [rows.compile_value(profile.column) for profile in profiles]
    if other_columns:
        value_expressions.append(
            compile_value_hash(dialect, [rows.compile_value(column) for column in other_columns])
        )
    # A pattern's hash is the sum of its values' hashes, so that a subtraction ignores one column.
    value_names = [f"value_{column_index}" for column_index in range(len(value_expressions))]
    hash_names = [f"hash_{column_index}" for column_index in range(len(value_expressions))]
    value_items = ", ".join(
        f"{value_sql} AS {column_alias}"
        for value_sql, column_alias in zip(value_expressions, value_names, strict=True)
    )
    hash_items = ", ".join(
        f"CAST({dialect.hash_values_twice(column_alias, str(column_index))} % {2**56} AS BIGINT) AS hash_{column_index}"
        for column_index, column_alias in enumerate(value_names)
    )
    # The patterns are repeated for each ignored column, since several DISTINCT aggregates are slow to plan.
    ignored_hash_cases = " ".join(f"WHEN {index} THEN hash_{index}" for index in range(len(profiles)))
    count_rows = engine.fetch_all(
        f"""SELECT count(DISTINCT pattern_hash - CASE ignored_index {ignored_hash_cases} END),
  sum(row_count), sum(row_count * row_count), count(*), count(CASE WHEN row_count = 1 THEN 1 END)
FROM (
  SELECT *, {" + ".join(hash_names)} AS pattern_hash FROM (
    SELECT {hash_items}, count(*) AS row_count
    FROM (SELECT {value_items} {rows.build_from_clause(*predicates)}) AS sampled
    GROUP BY {", ".join(value_names)}) AS patterns) AS hashed
CROSS JOIN (SELECT {dialect.build_series("0", str(len(profiles)))} AS ignored_index) AS ignored_columns
GROUP BY ignored_index ORDER BY ignored_index"""
    ) or [(0, 0, 0, 0, 0)] * len(profiles)
    _, row_count, squared_row_count, pattern_count, singleton_count = count_rows[0]
    merged_counts = {
        profile: pattern_count - remaining_count
        for profile, (remaining_count, *_) in zip(profiles, count_rows, strict=True)
    }
    return PatternCounts(
        sample_fraction,
        int(row_count),
        float(squared_row_count),
        pattern_count,
        singleton_count,
        merged_counts,
        hashed_columns,
    )


def _choose_hashed_columns(rows: UsableRows, profiles: Sequence[ColumnProfile]) -> tuple[ColumnProfile, ...]:
    """Return the fewest features whose joint hash gives a sample of at least `MIN_SAMPLED_GROUPS` possible values.

    The result is empty if the source is small or has too few possible value combinations.
    """
    if rows.sample_fraction == 1:
        return ()
    feature_profiles = [profile for profile in profiles if profile.column != rows.target]
    feature_profiles.sort(key=lambda profile: -profile.distinct_count)
    for column_count in range(1, len(feature_profiles) + 1):
        if (
            _count_possible_patterns(feature_profiles[:column_count]) * rows.sample_fraction
            >= MIN_SAMPLED_GROUPS
        ):
            return tuple(feature_profiles[:column_count])
    return ()


def _count_possible_patterns(profiles: Sequence[ColumnProfile]) -> float:
    """Return the number of possible value combinations: the product of the distinct counts of `profiles`."""
    return math.prod(float(max(profile.distinct_count, 1)) for profile in profiles)


def has_copies(counts: PatternCounts, target: Column | None) -> bool:
    """Return whether the repeated rows in `counts` are duplicates of one observation, and not equal by chance."""
    pattern_count = counts.pattern_count
    repeated_pattern_count = pattern_count - counts.singleton_count
    if (
        pattern_count < _MIN_DISTINCT_ROWS_TO_DETECT_DUPLICATES
        or repeated_pattern_count < _MIN_REPEATED_FRACTION * pattern_count
    ):
        return False
    if len(counts.merged_counts) > 1 and any(
        counts.is_measurement(profile) and profile.distinct_count >= _MIN_MEASUREMENT_DISTINCT_COUNT
        for profile in counts.merged_counts
        if profile.column != target
    ):
        return True
    if (
        counts.rows_per_pattern >= _MAX_MEAN_DUPLICATES_PER_ROW
        or _compute_possible_to_observed_ratio(counts) < _MIN_POSSIBLE_TO_OBSERVED_RATIO
    ):
        return False

    # Ignoring the column that tells most rows apart merges patterns in any table, so it is no evidence.
    near_duplicate_counts = {
        profile: merged_count
        for profile, merged_count in counts.merged_counts.items()
        if 1 < profile.distinct_count <= pattern_count - merged_count
    }
    has_most_combinations = any(
        near_duplicate_count
        >= _MIN_NEAR_DUPLICATE_SHARE_FOR_CHANCE * pattern_count * (1 - 1 / profile.distinct_count)
        for profile, near_duplicate_count in near_duplicate_counts.items()
    )
    # A sample of correlated columns has rare patterns too, and about as many neighbors as repeated patterns.
    is_natural_sample = counts.singleton_count >= 0.2 * pattern_count and repeated_pattern_count <= 2 * sum(
        near_duplicate_counts.values()
    )
    return not (has_most_combinations or is_natural_sample)


def _compute_possible_to_observed_ratio(pattern_counts: PatternCounts) -> float:
    """Return the ratio of the possible combinations of the columns' values to those that occur in `pattern_counts`.

    One column that the others determine is not counted, since a noise-free target is such a column.
    """
    profiles = sorted(
        pattern_counts.merged_counts, key=lambda profile: (-profile.distinct_count, not profile.has_fractions)
    )
    for profile in profiles[1:]:
        if not pattern_counts.merged_counts[profile] and not pattern_counts.is_measurement(profile):
            profiles.remove(profile)
            break
    return _count_possible_patterns(profiles) * pattern_counts.fraction / pattern_counts.pattern_count


def is_table_of_counts(counts: PatternCounts, target: Column | None) -> bool:
    """Return whether the rows look aggregated by a GROUP BY: nearly all distinct, although chance would repeat some."""
    pattern_count = counts.pattern_count
    repeated_row_count = counts.row_count - pattern_count
    profiles = [profile for profile in counts.merged_counts if profile.distinct_count > 1]
    if not pattern_count or repeated_row_count > 0.02 * pattern_count:
        return False
    if pattern_count < _MIN_DISTINCT_ROWS_TO_DETECT_DUPLICATES and counts.fraction == 1:
        has_measurement = any(
            counts.is_measurement(profile) for profile in profiles if target in (None, profile.column)
        )
        if (
            not has_measurement
            and _count_possible_patterns(profiles)
            <= _MAX_SMALL_TABLE_POSSIBLE_TO_OBSERVED_RATIO * pattern_count
        ):
            return True

    # A table of counts lists several outcomes for the same features. Without a target, any column may be one.
    outcome_profiles = [
        profile
        for profile in profiles
        if target in (None, profile.column) and profile not in counts.hashed_columns
    ]
    merged_counts = [counts.merged_counts[profile] for profile in outcome_profiles]
    if min(merged_counts, default=0) < _MIN_NEAR_DUPLICATE_FRACTION * pattern_count:
        return False
    expected_repeat_count = max(
        counts.merged_counts[profile] / profile.distinct_count for profile in outcome_profiles
    )
    return expected_repeat_count >= _MIN_EXPECTED_COINCIDENCES + 5 * repeated_row_count
