"""Profile and stage the features of a star join's dimensions, once for each key instead of once for each fact."""

from collections.abc import Sequence
from typing import NamedTuple

from sqltree.model.schema import Feature
from sqltree.training.preprocessing.column_statistics import ColumnStatistics
from sqltree.training.preprocessing.selected_rows import SelectedRows
from sqltree.training.preprocessing.star_tables import DimensionTable


class StagedDimension(NamedTuple):
    """A table with one row for each value of the staged rows' `key_column`, which determines some of their features.

    It has that key, those features, and the total `weight` of the staged rows with the key.
    """

    table: str
    key_column: str


class DimensionStager:
    """Stages those of `features` that a dimension of the `selected` rows determines.

    `fact_features` are the other features by index, which are all of them unless the source is a star join.
    """

    def __init__(self, selected: SelectedRows, features: Sequence[Feature]) -> None:
        self._selected = selected
        self.fact_features: dict[int, Feature] = {}
        self._features_by_dimension: dict[DimensionTable, dict[int, Feature]] = {}
        for feature_index, feature in enumerate(features):
            if dimension := selected.find_dimension(feature):
                self._features_by_dimension.setdefault(dimension, {})[feature_index] = feature
            else:
                self.fact_features[feature_index] = feature

    @property
    def key_columns(self) -> list[str]:
        """The names of the selected rows' keys to the dimensions that have features."""
        return [dimension.key_column for dimension in self._features_by_dimension]

    def profile_features(self) -> dict[int, ColumnStatistics]:
        """Return the statistics of the dimensions' features, by feature index."""
        statistics_by_index: dict[int, ColumnStatistics] = {}
        for dimension, features in self._features_by_dimension.items():
            relation_sql = self._selected.select_dimension_features(dimension, features.values())
            *_, statistics = self._selected.create_profiler(relation_sql, features.values()).profile_columns(
                "*"
            )
            statistics_by_index |= zip(features, statistics, strict=True)
        return statistics_by_index

    def create_tables(
        self, feature_select_items: Sequence[str], staged_sql: str | None, weight_sum_sql: str
    ) -> dict[int, StagedDimension]:
        """Store each dimension's items of `feature_select_items`, and return the tables by feature index.

        A key's weight is the aggregate `weight_sum_sql` of its rows in `staged_sql`. That is None if every selected row
        is staged with a weight of 1.
        """
        dimensions_by_feature: dict[int, StagedDimension] = {}
        for dimension, features in self._features_by_dimension.items():
            key_column, weight_sql, weight_join = dimension.key_column, "fact_count", ""
            if staged_sql:
                weight_sql = "key_weight"
                weight_join = (
                    f" JOIN (SELECT {key_column}, {weight_sum_sql} AS key_weight "
                    f"FROM {staged_sql} AS staged GROUP BY 1) AS key_weights USING ({key_column})"
                )
            table, _ = self._selected.temp_tables.create_table(
                "staged_dimension",
                f"SELECT {key_column}, {', '.join(feature_select_items[index] for index in features)}, "
                f"{weight_sql} AS weight "
                f"FROM {self._selected.select_dimension_features(dimension, features.values())} AS selected{weight_join}",
            )
            dimensions_by_feature |= dict.fromkeys(features, StagedDimension(table, key_column))
        return dimensions_by_feature
