"""Find the key of repeated entities: a column whose rows with one value are near-copies of one another.

A column's persistence within a candidate key is a rank statistic, 0 for independent values and 1 for constant
ones. It compares each key's first row with another row of that key and with a row of the adjacent key. Rows with
adjacent values of a quantity are as similar as rows with equal values, so a quantity scores 0.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched

from sqltree.engines.base import Engine
from sqltree.model.schema import DataType
from sqltree.sources.source import Column
from sqltree.sql.dialects import EngineDialect
from sqltree.training.unit_inference.sample import ColumnProfile, RowSample
from sqltree.training.validation_unit import compile_value_hash

MAX_ROWS_PER_KEY = 1000

_MAX_KEY_CANDIDATES = 8
_MIN_REPEATED_KEYS = 20
_MAX_SHORT_PANEL_ROWS_PER_KEY = 15  # per key. With more, a key's own effect can be learned, as a store's
_MAX_PANEL_ROWS_PER_KEY = 60
_MIN_SIGN_TEST_COMPARISONS = 5
_MIN_Z_SCORE = 2.5
_HIGH_SIMILARITY_THRESHOLD = 0.8
_MIN_WITHIN_KEY_SIMILARITY_FOR_CONSTANT = 0.97
_CATEGORY_NAME_PATTERN = re.compile(r"zip|post|city|store|shop|product|sku", re.IGNORECASE)
_COMMON_TARGET_NAMES = ("y", "class", "label", "target", "species")  # the rows of a class are similar too


@dataclass(frozen=True)
class _Candidate:
    """A column that may be an entity key. `persistences` scores how constant each other column is among rows with an
    equal key, from 0 (independent) to 1 (constant).
    """

    profile: ColumnProfile
    may_be_identifier: bool
    rows_per_key: float
    persistences: dict[ColumnProfile, float]
    target: Column | None

    @property
    def mean_persistence(self) -> float:
        return sum(self.persistences.values()) / max(len(self.persistences), 1)

    def has_near_copies(self) -> bool:
        """Return whether rows with the same value of this column are similar enough to be observations of one entity.

        A category that determines only a few other columns, as a zip code determines the city, does not qualify.
        """
        # A quantity stands in for a missing identifier only where rows are constant.
        if not self.may_be_identifier:
            constant_persistences = {
                profile: persistence if persistence >= _MIN_WITHIN_KEY_SIMILARITY_FOR_CONSTANT else 0.0
                for profile, persistence in self.persistences.items()
            }
            strict_candidate = replace(self, persistences=constant_persistences)
            return (
                strict_candidate._are_most_columns_similar_within_key()
                or strict_candidate._has_memorizable_target()
            )
        return (
            self._are_most_columns_similar_within_key()
            or self._has_memorizable_target()
            or self._is_short_panel()
        )

    def _are_most_columns_similar_within_key(self) -> bool:
        min_mean_persistence = 0.55 if self.rows_per_key <= _MAX_PANEL_ROWS_PER_KEY else 0.7
        return self.mean_persistence >= min_mean_persistence and self._count_columns_similar_within_key() >= 3

    def _has_memorizable_target(self) -> bool:
        """Return whether the target is nearly constant within a key value, and numeric features could identify that
        value.
        """
        min_distinct_count = min(self.profile.distinct_count / 2, 50)
        measurement_persistence_sum = sum(
            persistence
            for profile, persistence in self.persistences.items()
            if profile.is_numeric
            and profile.column != self.target
            and profile.distinct_count >= min_distinct_count
        )
        # Without a target, any column with two or three values may be one, or one of several measurements.
        has_constant_target = (self.target is None and measurement_persistence_sum >= 2.5) or any(
            persistence >= _HIGH_SIMILARITY_THRESHOLD
            for profile, persistence in self.persistences.items()
            if (profile.column == self.target if self.target else profile.distinct_count <= 3)
        )
        return (
            has_constant_target
            and measurement_persistence_sum >= 0.7
            and self.rows_per_key <= _MAX_PANEL_ROWS_PER_KEY
        )

    def _is_short_panel(self) -> bool:
        """Return whether the rows look like a few repeated measurements per entity: few rows share a key value, and
        at least 3 columns are correlated among those rows.
        """
        if self.rows_per_key > _MAX_SHORT_PANEL_ROWS_PER_KEY or _CATEGORY_NAME_PATTERN.search(
            self.profile.name
        ):
            return False
        # Text that the key determines may be the levels of one hierarchy, such as a city and a state.
        hierarchy_level_count = sum(
            not profile.is_ordered and persistence >= _MIN_WITHIN_KEY_SIMILARITY_FOR_CONSTANT
            for profile, persistence in self.persistences.items()
        )
        total_persistence = sum(self.persistences.values()) - max(hierarchy_level_count - 1, 0)
        return (
            total_persistence >= min(max(0.3 * len(self.persistences), 1.8), 4)
            and self._count_columns_similar_within_key() >= 3
        )

    def _count_columns_similar_within_key(self) -> int:
        return sum(persistence > 0 for persistence in self.persistences.values())


def is_identifier(sample: RowSample, profile: ColumnProfile) -> bool:
    """Return whether the column of `profile` resembles an ID, given its estimated distinct count in the whole source."""
    estimated_distinct_count = (
        profile.value_count / sample.fraction / max(sample.estimate_rows_per_value(profile), 1)
    )
    return profile.resembles_identifier(estimated_distinct_count)


def may_be_identifier(sample: RowSample, profile: ColumnProfile) -> bool:
    """Return whether the column of `profile` resembles an ID, or holds uniformly distributed integers."""
    return profile.is_uniform_integer or is_identifier(sample, profile)


def find_key(
    engine: Engine,
    sample: RowSample,
    candidates: Sequence[ColumnProfile],
    compared_profiles: Sequence[ColumnProfile],
    target: Column | None,
) -> ColumnProfile | None:
    """Return the entity key among `candidates`: the column within whose values `compared_profiles` vary least, or
    None.

    An ID column is preferred to a numeric quantity that is constant within an entity.
    """
    candidates = [profile for profile in candidates if _may_be_key(sample, profile)]
    candidates.sort(key=lambda profile: (not is_identifier(sample, profile), -profile.distinct_count))
    candidates = candidates[:_MAX_KEY_CANDIDATES]
    if not candidates or not compared_profiles:
        return None
    accepted_candidates = []
    query = _build_comparison_query(engine.dialect, sample.table, candidates, compared_profiles, target)
    for candidate_index, key_count, *sign_test_counts in engine.fetch_all(query):
        profile = candidates[candidate_index]
        counts_by_column = batched(sign_test_counts, 4, strict=True)
        persistences = {
            compared_profile: _compute_within_key_similarity(*counts)
            for compared_profile, counts in zip(compared_profiles, counts_by_column, strict=True)
            if compared_profile != profile and sum(counts[:2]) >= _MIN_SIGN_TEST_COMPARISONS
        }
        key_candidate = _Candidate(
            profile,
            may_be_identifier(sample, profile),
            sample.estimate_rows_per_value(profile),
            persistences,
            target,
        )
        if key_count >= _MIN_REPEATED_KEYS and key_candidate.has_near_copies():
            accepted_candidates.append(key_candidate)
    # The sort is stable, so candidates of about the same persistence stay in the order of their distinct counts.
    accepted_candidates.sort(
        key=lambda accepted_candidate: (
            not is_identifier(sample, accepted_candidate.profile),
            not accepted_candidate.may_be_identifier,
            -round(accepted_candidate.mean_persistence, 1),
        )
    )
    return accepted_candidates[0].profile if accepted_candidates else None


def find_aliases(
    engine: Engine, sample: RowSample, key: ColumnProfile, features: Sequence[ColumnProfile]
) -> list[str]:
    """Return the names of the identifiers among `features` that correspond to `key` one to one, or nearly."""
    similar_profiles = [
        profile
        for profile in features
        if profile != key
        and max(0.9 * key.distinct_count, _MIN_REPEATED_KEYS) <= profile.distinct_count <= key.distinct_count
        and is_identifier(sample, profile)
    ]
    if not similar_profiles:
        return []
    pair_counts_sql = ", ".join(
        f"count(DISTINCT {compile_value_hash(engine.dialect, [key.alias, profile.alias])})"
        for profile in similar_profiles
    )
    [distinct_pair_counts] = engine.fetch_all(
        f"SELECT {pair_counts_sql} FROM {sample.table} WHERE {key.alias} IS NOT NULL"
    )
    return [
        profile.name
        for profile, distinct_pair_count in zip(similar_profiles, distinct_pair_counts, strict=True)
        if distinct_pair_count <= 1.05 * key.distinct_count
    ]


def _may_be_key(sample: RowSample, profile: ColumnProfile) -> bool:
    """Return whether the text or numeric column of `profile` has enough distinct and repeated values to be an entity
    key.
    """
    repeat_count = profile.value_count - profile.distinct_count
    return (
        (profile.is_numeric or profile.column.data_type is DataType.TEXT)
        and profile.name.lower() not in _COMMON_TARGET_NAMES
        and min(profile.distinct_count, repeat_count) >= _MIN_REPEATED_KEYS
        and (not profile.has_fractions or repeat_count >= profile.distinct_count / 2)
        and 1.05 <= sample.estimate_rows_per_value(profile) <= MAX_ROWS_PER_KEY
    )


def _compute_within_key_similarity(
    same_nearer_count: int, same_farther_count: int, adjacent_nearer_count: int, adjacent_farther_count: int
) -> float:
    """Return how constant a column is among rows with an equal key, from 0 (independent) to 1 (constant), by two sign
    tests.

    The first two counts compare a row of the same key with one of the next lower key. The other two compare the latter
    with a random row: if it is nearly always nearer, the column is a function of the key's value, and gives 0.
    """
    same_sign_sum, same_count = same_nearer_count - same_farther_count, same_nearer_count + same_farther_count
    adjacent_count = adjacent_nearer_count + adjacent_farther_count
    if (
        same_sign_sum < _MIN_Z_SCORE * math.sqrt(same_count)
        or adjacent_nearer_count - adjacent_farther_count > _HIGH_SIMILARITY_THRESHOLD * adjacent_count
    ):
        return 0.0
    return same_sign_sum / same_count


def _build_comparison_query(
    dialect: EngineDialect,
    table: str,
    candidates: Sequence[ColumnProfile],
    compared_profiles: Sequence[ColumnProfile],
    target: Column | None,
) -> str:
    """Return a query with one row per candidate key: its index, its number of repeated values, and sign test results.

    Each of `compared_profiles` adds the counts of two sign tests, as `_compute_within_key_similarity` takes them.
    Duplicate rows count once.
    """
    profiles = list(dict.fromkeys([*candidates, *compared_profiles]))
    aliases = ", ".join(profile.alias for profile in profiles)
    # The target is ordered and not hashed, so that its scale has no effect.
    row_hash = compile_value_hash(
        dialect, [profile.alias for profile in profiles if profile.column != target]
    )
    order_by_sql = ", ".join(
        [
            f"{row_hash} ASC",
            *(f"{profile.alias} ASC NULLS LAST" for profile in compared_profiles if profile.column == target),
        ]
    )
    neighbors_sql = "\n  UNION ALL ".join(
        f"SELECT {profile_index} AS candidate, row_index, lead(row_index) OVER keyed AS same_index, "
        f"lag(row_index) OVER keyed AS adjacent_index, "
        f"{key_alias} = lead({key_alias}) OVER keyed AND {key_alias} <> lag({key_alias}) OVER keyed AS is_first "
        f"FROM numbered WHERE {key_alias} IS NOT NULL WINDOW keyed AS (ORDER BY {key_alias} ASC, row_index ASC)"
        for profile_index, key_alias in enumerate(profile.alias for profile in candidates)
    )
    numeric_value_select_list = ", ".join(
        f"{_compile_numeric_value(dialect, profile)} AS point_{profile_index}"
        for profile_index, profile in enumerate(compared_profiles)
    )
    distance_items, aggregates = [], []
    for profile_index, profile in enumerate(compared_profiles):
        distance_template = "abs({} - {})" if profile.is_ordered else "CAST({} <> {} AS INTEGER)"
        distance_items += [
            distance_template.format(f"head.point_{profile_index}", f"{row_alias}.point_{profile_index}")
            + f" AS {row_alias}_{profile_index}"
            for row_alias in ("same", "adjacent", "remote")
        ]
        aggregates += [
            f"count(CASE WHEN {first}_{profile_index} {operator} {second}_{profile_index} THEN 1 END)"
            for first, second in (("same", "adjacent"), ("adjacent", "remote"))
            for operator in "<>"
        ]
    key_select_list = ", ".join(profile.alias for profile in candidates)
    return f"""WITH numbered AS (
  SELECT {key_select_list}, {numeric_value_select_list}, row_number() OVER (ORDER BY {order_by_sql}) AS row_index
  FROM (SELECT DISTINCT {aliases} FROM {table}) AS patterns),
neighbors AS (
  {neighbors_sql})
SELECT candidate, count(*), {", ".join(aggregates)} FROM (
  SELECT candidate, {", ".join(distance_items)}
  FROM neighbors JOIN numbered AS head ON head.row_index = neighbors.row_index
  JOIN numbered AS same ON same.row_index = same_index
  JOIN numbered AS adjacent ON adjacent.row_index = adjacent_index
  JOIN numbered AS remote ON remote.row_index = neighbors.row_index + 1
  WHERE is_first) AS comparisons
GROUP BY candidate ORDER BY candidate ASC"""


def _compile_numeric_value(dialect: EngineDialect, profile: ColumnProfile) -> str:
    """Return SQL for a column's value as a number that is never NULL: a DOUBLE if it is ordered, and else a hash."""
    if not profile.is_ordered:
        return dialect.hash_values(profile.alias)
    # greatest turns NULL into the lower bound, and the bounds keep differences finite.
    return f"least(greatest({dialect.cast(profile.alias, 'DOUBLE')}, -1e300), 1e300)"
