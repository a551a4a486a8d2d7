"""Detect the features that identify rows, such as unique keys and row numbers, which predict nothing for new rows."""

import math
import re
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from sqltree.engines.base import Engine
from sqltree.model.schema import DataType, Feature, FeatureType
from sqltree.training.preprocessing.staging import StagedRows
from sqltree.training.preprocessing.value_counts import ValueCounter

UNIQUE_KEY_REASON = "a key: nearly every row has its own value"
ROW_NUMBER_REASON = "a row number: it counts the rows"

_KEY_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(id|key|uuid|guid|pk|rowid|rownames?))$|[a-z](Id|ID|Key)$|^Unnamed: 0$"
)
_MAX_FETCHED_KEY_VALUES = 20_000  # above this, a possible key's distinct values are counted in the database

_MIN_ROW_NUMBER_DENSITY = (
    0.4  # the fraction of its row numbers that a filtered or split table must still have
)
_MAX_COINCIDENCE_PROBABILITY = 0.01  # that random integers from the same range would all differ
_MAX_YEAR = 3000
_MIN_ROWS_FOR_ARBITRARY_START = (
    100  # fewer consecutive integers that start far from 1 may be months, as in 202401
)
_SAMPLE_ROWS = 5000
_MAX_SORTED_CLASSES = 5
_MAX_RANKED_FEATURES = 30
_RANK_TEST_BLOCK_COUNT = 10
_RANK_TEST_CRITICAL_VALUE = (
    33.7  # of chi-square with `_RANK_TEST_BLOCK_COUNT` - 1 degrees of freedom, at p = 0.0001
)


class RowIdentifierDetector:
    """Finds the features that only identify rows: unique keys and row numbers.

    Only the `features` at `feature_indices` are considered or compared.
    """

    def __init__(
        self, engine: Engine, staged: StagedRows, features: Sequence[Feature], feature_indices: Sequence[int]
    ) -> None:
        self._engine, self._staged, self._features = engine, staged, features
        self._feature_indices = feature_indices

    def find_identifiers(self, value_counter: ValueCounter, kept_names: Collection[str]) -> dict[int, str]:
        """Return the reason for excluding each row identifier, by feature index.

        Features in `kept_names` never qualify, and none does if no other feature would remain.
        """
        candidate_indices = [
            feature_index
            for feature_index in self._feature_indices
            if self._features[feature_index].name not in kept_names
            and not self._features[feature_index].derivation
        ]
        exclusion_reasons = dict.fromkeys(
            self._find_unique_keys(candidate_indices, value_counter), UNIQUE_KEY_REASON
        )
        row_number_indices = [
            feature_index
            for feature_index in candidate_indices
            if feature_index not in exclusion_reasons and self._resembles_row_number(feature_index)
        ]
        non_identifier_indices = [
            feature_index
            for feature_index in self._feature_indices
            if feature_index not in exclusion_reasons and feature_index not in row_number_indices
        ]
        if not non_identifier_indices:
            return exclusion_reasons if row_number_indices else {}
        return exclusion_reasons | {
            feature_index: ROW_NUMBER_REASON
            for feature_index in row_number_indices
            if not self._is_predictor(feature_index, non_identifier_indices)
        }

    def _find_unique_keys(self, feature_indices: Sequence[int], value_counter: ValueCounter) -> list[int]:
        """Return those of `feature_indices` whose distinct count is at least 95% of their non-NULL training rows,
        counted with any frequency weights.

        Text qualifies by its values alone. An integer can be unique and still be a quantity, so it must also be named
        like a key.
        """
        staged, features = self._staged, self._features
        text_indices = [
            feature_index
            for feature_index in feature_indices
            if features[feature_index].data_type is DataType.TEXT
        ]
        candidate_indices = text_indices + [
            feature_index
            for feature_index in feature_indices
            if features[feature_index].data_type is DataType.INTEGER
            and _KEY_NAME_PATTERN.search(features[feature_index].name)
        ]
        counts_training_rows = not (staged.is_weighted or staged.has_validation)
        value_counts_by_feature = value_counter.count_values_cached(
            text_indices if counts_training_rows else [], _MAX_FETCHED_KEY_VALUES
        )
        distinct_counts = {
            feature_index: len(counts.values) for feature_index, counts in value_counts_by_feature.items()
        }
        observation_counts = {
            feature_index: counts.weights.sum() for feature_index, counts in value_counts_by_feature.items()
        }
        if unfetched_indices := [
            feature_index
            for feature_index in candidate_indices
            if feature_index not in value_counts_by_feature
        ]:
            count_sql = "1" if staged.has_sample_weights else "greatest(weight, 1)"
            aggregates = ", ".join(
                f"count(DISTINCT feature_{feature_index}), "
                f"coalesce(sum({count_sql}) FILTER (WHERE feature_{feature_index} IS NOT NULL), 0)"
                for feature_index in unfetched_indices
            )
            [aggregate_values] = self._engine.fetch_all(
                f"SELECT {aggregates} FROM {staged.relation_sql} AS staged WHERE NOT is_validation"
            )
            distinct_counts |= zip(unfetched_indices, aggregate_values[::2], strict=True)
            observation_counts |= zip(unfetched_indices, aggregate_values[1::2], strict=True)
        return [
            feature_index
            for feature_index in sorted(candidate_indices)
            if distinct_counts[feature_index] >= max(0.95 * float(observation_counts[feature_index]), 4)
        ]

    def _resembles_row_number(self, feature_index: int) -> bool:
        """Return whether a feature resembles a row number: distinct integers that fill much of a range from 0 or 1.

        With at least `_MIN_ROWS_FOR_ARBITRARY_START` rows and a maximum above `_MAX_YEAR`, the range may start anywhere.
        """
        feature, statistics = self._features[feature_index], self._staged.feature_statistics[feature_index]
        if not feature.data_type.is_numeric or feature.feature_type is not FeatureType.NUMERIC:
            return False
        minimum, maximum = statistics.minimum, statistics.maximum
        if statistics.has_missing or not 0 <= minimum <= maximum < 2**53 or minimum % 1 or maximum % 1:
            return False
        row_count = self._staged.training_row_count
        has_offset = maximum > _MAX_YEAR and row_count >= _MIN_ROWS_FOR_ARBITRARY_START
        range_size = int(maximum - (minimum if has_offset else min(minimum, 1))) + 1
        if not _MIN_ROW_NUMBER_DENSITY * range_size <= row_count <= maximum - minimum + 1:
            return False
        log_permutation_count = math.lgamma(range_size + 1) - math.lgamma(range_size - row_count + 1)
        if log_permutation_count - row_count * math.log(range_size) > math.log(_MAX_COINCIDENCE_PROBABILITY):
            return False
        column = f"feature_{feature_index}"
        [(sampled_count, integer_count)] = self._engine.fetch_all(
            f"SELECT count(*), count(DISTINCT CASE WHEN {column} = floor({column}) THEN {column} END) "
            f"{self._build_sample_from_clause(feature_index)}"
        )
        return bool(sampled_count == integer_count > 0)

    def _is_predictor(self, feature_index: int, other_indices: Sequence[int]) -> bool:
        """Return whether the target depends on the row-number-like feature `feature_index` beyond what the table's
        sort order explains.

        In a sorted table, the features that predict the target vary with the row number too. So the target must vary
        with this feature while none of the features `other_indices` does, by a Kruskal-Wallis test over the feature's
        deciles.
        """
        other_columns = [f"feature_{other_index}" for other_index in other_indices[:_MAX_RANKED_FEATURES]]
        columns = ["target", *other_columns]
        rank_select_items = ", ".join(
            f"{self._engine.dialect.cast(f'rank() OVER (ORDER BY {column} ASC NULLS LAST)', 'DOUBLE')} AS {column}_rank"
            for column in columns
        )
        rank_sums_sql = ", ".join(
            f"sum({column}_rank), sum({column}_rank * {column}_rank)" for column in columns
        )
        decile_rows = self._engine.fetch_all(
            f"SELECT count(*), {rank_sums_sql} FROM (SELECT {rank_select_items}, "
            f"ntile({_RANK_TEST_BLOCK_COUNT}) OVER (ORDER BY feature_{feature_index} ASC NULLS LAST) AS block_number "
            f"{self._build_sample_from_clause(feature_index)}) AS ranked GROUP BY block_number ORDER BY block_number ASC"
        )
        decile_sums = np.array(decile_rows, dtype=float)
        row_counts, rank_sums, square_sums = decile_sums[:, :1], decile_sums[:, 1::2], decile_sums[:, 2::2]
        mean_term = rank_sums.sum(axis=0) ** 2 / row_counts.sum()
        between_block_squares = (rank_sums**2 / row_counts).sum(axis=0) - mean_term
        total_squares = square_sums.sum(axis=0) - mean_term
        is_associated = (
            row_counts.sum() - 1
        ) * between_block_squares > _RANK_TEST_CRITICAL_VALUE * total_squares
        return bool(
            is_associated[0] and not is_associated[1:].any() and not self._is_sorted_by_class(feature_index)
        )

    def _is_sorted_by_class(self, feature_index: int) -> bool:
        """Return whether the target has at most `_MAX_SORTED_CLASSES` values, whose ranges of the feature do not
        overlap.
        """
        class_ranges = self._engine.fetch_all(
            f"SELECT min(feature_{feature_index}), max(feature_{feature_index}) "
            f"{self._build_sample_from_clause(feature_index)} "
            f"GROUP BY target LIMIT {_MAX_SORTED_CLASSES + 1}"
        )
        return len(class_ranges) <= _MAX_SORTED_CLASSES and all(
            class_maximum < next_class_minimum
            for (_, class_maximum), (next_class_minimum, _) in pairwise(sorted(class_ranges))
        )

    def _build_sample_from_clause(self, feature_index: int) -> str:
        """Return the FROM and WHERE clauses of a sample of the training rows, drawn by the hash of one feature."""
        sample_fraction = _SAMPLE_ROWS / self._staged.training_row_count
        is_sampled = self._engine.dialect.build_sample_predicate(sample_fraction, f"feature_{feature_index}")
        return f"FROM {self._staged.relation_sql} AS staged WHERE NOT is_validation AND {is_sampled}"
