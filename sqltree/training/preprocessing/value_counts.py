"""Fetch the distinct values of staged features with their weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sqltree.engines.base import Engine
from sqltree.learn.arrays import Floats
from sqltree.model.schema import DataType, Feature
from sqltree.training.preprocessing.staging import StagedRows, compile_weight_sum

FEATURE_BATCH_SIZE = 50  # features whose values one statement fetches

# The SQL type that stores every value of a data type exactly, where one type does.
EXACT_SQL_TYPES = {DataType.FLOAT: "DOUBLE", DataType.TEXT: "VARCHAR", DataType.BOOLEAN: "BOOLEAN"}


@dataclass(frozen=True)
class ValueCounts:
    """A feature's distinct non-NULL values in ascending order, and the total row weight of each."""

    values: NDArray[Any]
    weights: Floats


class ValueCounter:
    """Fetches each feature's distinct values and their total row weights from the database, many features per query."""

    def __init__(self, engine: Engine, staged: StagedRows, features: Sequence[Feature]) -> None:
        self._engine, self._staged, self._features = engine, staged, features
        self._cache: dict[int, ValueCounts] = {}

    def count_values_cached(self, feature_indices: Sequence[int], max_values: int) -> dict[int, ValueCounts]:
        """Return each feature's distinct values and their weights over all rows, by feature index, caching the
        results.

        A feature that is not yet cached is omitted if it has more than `max_values` distinct values.
        """
        uncached_indices = [
            feature_index for feature_index in feature_indices if feature_index not in self._cache
        ]
        self._cache |= self.count_values(uncached_indices, max_values)
        return {
            feature_index: self._cache[feature_index]
            for feature_index in feature_indices
            if feature_index in self._cache
        }

    def count_values(
        self, feature_indices: Sequence[int], max_values: int, sample_table: str | None = None
    ) -> dict[int, ValueCounts]:
        """Return each feature's distinct values and their weights, by feature index, over `sample_table` or else all
        rows.

        A feature with more than `max_values` distinct values is omitted.
        """
        indices_by_type, counts_by_feature = defaultdict(list), {}
        for feature_index in feature_indices:
            if sql_type := self._get_numpy_compatible_type(feature_index):
                indices_by_type[sql_type].append(feature_index)
            else:
                counts_by_feature[feature_index] = self._fetch_as_objects(
                    feature_index, max_values, sample_table
                )
        for sql_type, same_type_indices in indices_by_type.items():
            for batch_start in range(0, len(same_type_indices), FEATURE_BATCH_SIZE):
                batch_feature_indices = same_type_indices[batch_start : batch_start + FEATURE_BATCH_SIZE]
                counts_by_feature |= self._fetch_batch(
                    batch_feature_indices, sql_type, max_values, sample_table
                )
        return {
            feature_index: value_counts
            for feature_index, value_counts in counts_by_feature.items()
            if len(value_counts.values) <= max_values
        }

    def _get_numpy_compatible_type(self, feature_index: int) -> str | None:
        """Return the SQL type in which to fetch a feature, or None if a NumPy array might round its values."""
        data_type, statistics = (
            self._features[feature_index].data_type,
            self._staged.feature_statistics[feature_index],
        )
        fits_bigint = (
            data_type is DataType.INTEGER
            and statistics.minimum is not None
            and max(-statistics.minimum, statistics.maximum) < 2**63
        )
        return "BIGINT" if data_type.is_temporal or fits_bigint else EXACT_SQL_TYPES.get(data_type)

    def _fetch_as_objects(self, feature_index: int, max_values: int, sample_table: str | None) -> ValueCounts:
        """Fetch one feature's values as Python objects, such as decimals and integers wider than 64 bits."""
        relation_sql = self._group_by_value(feature_index, max_values, sample_table)
        value_weight_pairs = self._engine.fetch_all(
            f"SELECT value, total_weight FROM {relation_sql} AS value_counts ORDER BY value ASC NULLS LAST"
        )
        return ValueCounts(
            np.array([value for value, _ in value_weight_pairs], object),
            np.array([weight for _, weight in value_weight_pairs]),
        )

    def _fetch_batch(
        self, batch_feature_indices: Sequence[int], sql_type: str, max_values: int, sample_table: str | None
    ) -> dict[int, ValueCounts]:
        """Fetch in one statement the value counts of several features that can be cast to `sql_type`."""
        value_sql = self._engine.dialect.cast("value", sql_type)
        queries = (
            f"SELECT {feature_index} AS feature_index, {value_sql} AS value, total_weight "
            f"FROM {self._group_by_value(feature_index, max_values, sample_table)} AS value_counts"
            for feature_index in batch_feature_indices
        )
        feature_indices, values, weights = self._engine.fetch_numpy("\nUNION ALL ".join(queries))
        counts_by_feature = {}
        for feature_index in batch_feature_indices:
            result_row_indices = np.flatnonzero(feature_indices == feature_index)
            result_row_indices = result_row_indices[np.argsort(values[result_row_indices])]
            counts_by_feature[feature_index] = ValueCounts(
                values[result_row_indices], weights[result_row_indices]
            )
        return counts_by_feature

    def _group_by_value(self, feature_index: int, max_values: int, sample_table: str | None) -> str:
        """Return a subquery with the `value` and `total_weight` of up to `max_values` + 1 values of a feature."""
        staged, column = self._staged, f"feature_{feature_index}"
        value_sql = compile_group_value(column, self._features[feature_index].data_type)
        reads_dimension = not sample_table and feature_index in staged.dimensions_by_feature
        weight_sum = compile_weight_sum(self._engine.dialect, staged.is_weighted or reads_dimension)
        limit_clause = f" LIMIT {max_values + 1}" if max_values < staged.row_count else ""
        return (
            f"(SELECT {value_sql} AS value, {weight_sum} AS total_weight "
            f"FROM {sample_table or staged.single_feature_relations[feature_index]} AS staged "
            f"WHERE {column} IS NOT NULL GROUP BY {column}{limit_clause})"
        )


def compile_group_value(column: str, data_type: DataType) -> str:
    """Return SQL that selects the grouping column `column`, converting a float's -0.0 to 0.0."""
    return f"{column} + 0" if data_type is DataType.FLOAT else column
