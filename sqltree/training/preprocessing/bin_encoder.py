"""Choose each feature's bins, and build the SQL that maps a staged value to its bin index. Bin 0 is missing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError
from sqltree.learn.bin_mapper import BinMapper, epoch_to_iso
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.splitting.forced_bins import collect_forced_thresholds
from sqltree.model.schema import DataType, Feature, FeatureType, Value, find_value_index, format_value
from sqltree.training.preprocessing.binning import (
    add_forced_edges,
    compute_equal_width_edges,
    compute_quantile_edges,
)
from sqltree.training.preprocessing.feature_encoding import (
    MULTIPLIER,
    EdgeSearchCompiler,
    FeatureEncoding,
    choose_storage_type,
)
from sqltree.training.preprocessing.quantile_sample import create_quantile_sample
from sqltree.training.preprocessing.staging import StagedRows
from sqltree.training.preprocessing.value_counts import (
    FEATURE_BATCH_SIZE,
    ValueCounter,
    ValueCounts,
    compile_group_value,
)

MAX_EXACT_ROWS = 50_000  # up to this many rows, bins="auto" gives every distinct value its own bin
AUTO_BIN_COUNT = 255  # together with the missing bin, this fits one byte
MAX_CATEGORIES = 1_000_000
_MAX_INLINE_VALUES = 1000  # above this, the lookup table of an unbinned feature is built in the database


class BinEncoder:
    """Chooses each feature's bins by the binning options of `parameters`, and builds the SQL that maps values to
    bins.
    """

    def __init__(
        self,
        temp_tables: TempTableScope,
        staged: StagedRows,
        features: Sequence[Feature],
        value_counter: ValueCounter,
        parameters: TrainingParameters,
    ) -> None:
        self._temp_tables, self._engine, self._dialect = (
            temp_tables,
            temp_tables.engine,
            temp_tables.engine.dialect,
        )
        self._staged, self._features, self._parameters = staged, features, parameters
        self._value_counter = value_counter
        self._sample_table: str | None = None
        self._max_bins: int | None = None  # None gives every distinct value its own bin
        if isinstance(parameters.bins, int):
            self._max_bins = parameters.bins
        elif parameters.bins == "auto" and staged.row_count > MAX_EXACT_ROWS:
            self._max_bins = AUTO_BIN_COUNT

    def encode_features(self, feature_indices: Sequence[int]) -> dict[int, FeatureEncoding]:
        """Return the bins and the binning SQL of each of `feature_indices`, by feature index."""
        encodings: dict[int, FeatureEncoding] = {}
        for batch_start in range(0, len(feature_indices), FEATURE_BATCH_SIZE):
            batch_feature_indices = feature_indices[batch_start : batch_start + FEATURE_BATCH_SIZE]
            value_counts = self._fetch_value_counts(batch_feature_indices)
            for feature_index in batch_feature_indices:
                encoding = self._encode_feature(feature_index, value_counts.get(feature_index))
                has_missing = self._staged.feature_statistics[feature_index].has_missing
                encodings[feature_index] = replace(
                    encoding, bin_mapper=replace(encoding.bin_mapper, has_missing=has_missing)
                )
        return encodings

    def _fetch_value_counts(self, feature_indices: Sequence[int]) -> dict[int, ValueCounts]:
        """Return the distinct values, with their row weights, from which to choose the bins of `feature_indices`, by
        feature index.

        Quantile bins of a large table use a sample. A feature is omitted if its bins need no counts, or if it has too
        many values to fetch.
        """
        value_counter, row_count = self._value_counter, self._staged.row_count
        numeric_indices = [
            feature_index
            for feature_index in feature_indices
            if self._features[feature_index].feature_type is FeatureType.NUMERIC
        ]
        counts_by_feature = value_counter.count_values_cached(
            [feature_index for feature_index in feature_indices if feature_index not in numeric_indices],
            MAX_CATEGORIES,
        )
        if not self._max_bins:
            return counts_by_feature | value_counter.count_values_cached(numeric_indices, _MAX_INLINE_VALUES)
        numeric_indices = [
            feature_index
            for feature_index in numeric_indices
            if not self._is_small_integer_range(feature_index)
        ]
        if not numeric_indices or self._parameters.binning == "width":
            return counts_by_feature
        if row_count > MAX_EXACT_ROWS:
            counts_by_feature |= value_counter.count_values(
                numeric_indices, row_count, self._get_sample_table()
            )
            # A feature with few values is recounted on all rows, since the sample may lack some of them.
            numeric_indices = [
                feature_index
                for feature_index in numeric_indices
                if len(counts_by_feature[feature_index].values) <= 2 * self._max_bins
            ]
        return counts_by_feature | value_counter.count_values(numeric_indices, row_count)

    def _get_sample_table(self) -> str:
        """Return the name of a table with a hash sample of the numeric features, creating it on first use."""
        if self._sample_table is None:
            data_types = {
                f"feature_{feature_index}": feature.data_type
                for feature_index, feature in enumerate(self._features)
                if feature.feature_type is FeatureType.NUMERIC
                and not self._is_small_integer_range(feature_index)
            }
            self._sample_table = create_quantile_sample(self._temp_tables, self._staged, data_types)
        return self._sample_table

    def _encode_feature(self, feature_index: int, value_counts: ValueCounts | None) -> FeatureEncoding:
        feature = self._features[feature_index]
        if feature.feature_type is not FeatureType.NUMERIC:
            return self._encode_categories(feature_index, value_counts)
        special_values = self._get_special_values(feature)
        encoding = self._encode_numeric(feature_index, value_counts, special_values)
        if not special_values:
            return encoding
        special_when_clauses = " ".join(
            f"WHEN feature_{feature_index} = {self._format_number(special_value)} THEN {bin_index} * {MULTIPLIER}"
            for bin_index, special_value in enumerate(special_values, 1)
        )
        return replace(encoding, sql_template=f"CASE {special_when_clauses} ELSE {encoding.sql_template} END")

    def _get_special_values(self, feature: Feature) -> tuple[Value, ...]:
        """Return the values that the option `special` gives bins of their own, in the feature's number type."""
        special_values = (self._parameters.special or {}).get(feature.name, ())
        if feature.data_type is DataType.FLOAT:
            return special_values
        return tuple(
            int(special_value) if special_value.is_integer() else Decimal(repr(special_value))
            for special_value in special_values
        )

    def _encode_categories(self, feature_index: int, value_counts: ValueCounts | None) -> FeatureEncoding:
        """Return the bins and binning SQL of a categorical or ordinal feature: one bin per category, except that
        unordered categories with less weight than `min_category` share one.

        Raise `SqltreeError` if `value_counts` is None, which means that there are too many categories.
        """
        feature, parameters = self._features[feature_index], self._parameters
        if value_counts is None:
            raise SqltreeError(
                f"The column {feature.name!r} has more than {MAX_CATEGORIES:,} categories. "
                "Exclude it, or group them."
            )
        categories, pooled_categories = value_counts.values.tolist(), []
        min_weight = 0 if feature.name == parameters.by else parameters.min_category
        if declared_order := (parameters.ordinal or {}).get(feature.name):
            categories = sort_by_declared_order(feature.name, feature.data_type, categories, declared_order)
        elif (
            feature.feature_type is FeatureType.CATEGORICAL
            and (is_rare := value_counts.weights < min_weight).sum() > 1
        ):
            categories, pooled_categories = (
                value_counts.values[~is_rare].tolist(),
                value_counts.values[is_rare].tolist(),
            )
        return self._encode_by_inline_table(
            BinMapper(feature, categories, pooled_categories=tuple(pooled_categories))
        )

    def _encode_numeric(
        self, feature_index: int, value_counts: ValueCounts | None, special_values: tuple[Value, ...]
    ) -> FeatureEncoding:
        """Return the bins and binning SQL of a numeric feature. `value_counts` has its distinct values, or is None if
        they were not fetched.

        A bin index is reserved for each of `special_values` (codes such as -999), but the SQL does not map values to
        those bins.
        """
        feature, max_bins = self._features[feature_index], self._max_bins
        if max_bins and self._parameters.binning == "width":
            minimum, maximum = self._fetch_finite_range(feature_index, special_values)
            edges = [] if minimum is None else compute_equal_width_edges(minimum, maximum, max_bins)
            return self._encode_by_edges(feature_index, edges, special_values)
        if max_bins and self._is_small_integer_range(feature_index):
            return self._encode_by_offset(feature_index)
        if value_counts:
            distinct_values, value_weights = value_counts.values.tolist(), value_counts.weights
            if special_values:
                regular_value_indices = [
                    value_index
                    for value_index, value in enumerate(distinct_values)
                    if value not in special_values
                ]
                distinct_values, value_weights = (
                    [distinct_values[value_index] for value_index in regular_value_indices],
                    value_weights[regular_value_indices],
                )
            if max_bins and len(distinct_values) > max_bins - len(special_values):
                bin_count = max(max_bins - len(special_values), 2)
                edges = compute_quantile_edges(distinct_values, value_weights, bin_count, feature.data_type)
                return self._encode_by_edges(feature_index, edges, special_values)
            if not special_values:
                return self._encode_by_inline_table(BinMapper(feature, distinct_values))
        return self._encode_by_rank_table(feature_index, special_values)

    def _is_small_integer_range(self, feature_index: int) -> bool:
        """Return whether a feature can have one bin for every integer between its minimum and maximum."""
        feature, statistics = self._features[feature_index], self._staged.feature_statistics[feature_index]
        if (
            feature.data_type is not DataType.INTEGER
            or self._staged.row_count <= MAX_EXACT_ROWS
            or statistics.minimum is None
            or self._get_special_values(feature)
        ):
            return False
        return bool(
            statistics.maximum - statistics.minimum < (self._max_bins or 0)
            and abs(statistics.minimum) < 2**62
            and self._parameters.threshold != "observed"
        )

    def _fetch_finite_range(self, feature_index: int, special_values: tuple[Value, ...]) -> tuple[Any, Any]:
        """Return a feature's minimum and maximum, ignoring infinities and `special_values`."""
        column = f"feature_{feature_index}"
        predicate = self._compile_regular_predicate(column, special_values)
        statistics = self._staged.feature_statistics[feature_index]
        if isinstance(statistics.minimum, float) or isinstance(statistics.maximum, float):
            predicate += f" AND abs({column}) < {self._format_number(math.inf)}"
        [(minimum, maximum)] = self._engine.fetch_all(
            f"SELECT min({column}), max({column}) "
            f"FROM {self._staged.single_feature_relations[feature_index]} AS staged WHERE {predicate}"
        )
        return minimum, maximum

    def _encode_by_offset(self, feature_index: int) -> FeatureEncoding:
        """Compute an integer feature's bin by subtracting its minimum, which needs no value counts or join."""
        statistics = self._staged.feature_statistics[feature_index]
        bin_sql = f"CAST(feature_{feature_index} AS BIGINT) - ({statistics.minimum - 1})"
        bin_sql = f"coalesce({bin_sql}, 0)" if statistics.has_missing else f"({bin_sql})"
        mapper = BinMapper(self._features[feature_index], range(statistics.minimum, statistics.maximum + 1))
        return FeatureEncoding(mapper, f"{bin_sql} * {MULTIPLIER}")

    def _encode_by_inline_table(self, mapper: BinMapper) -> FeatureEncoding:
        """Return an encoding that finds a row's bin by joining a constant table of all the values of `mapper`."""
        values = [*mapper.values, *mapper.pooled_categories]
        bin_indices = [min(value_number, mapper.bin_count - 1) for value_number in range(1, len(values) + 1)]
        lookup_sql = self._dialect.build_inline_table(
            {
                "value": (choose_storage_type(mapper.feature.data_type, values), [*values, None]),
                "bin_index": ("BIGINT", [*bin_indices, 0]),
            }
        )
        return FeatureEncoding(mapper, lookup_sql=lookup_sql)

    def _encode_by_rank_table(self, feature_index: int, special_values: tuple[Value, ...]) -> FeatureEncoding:
        """Return an encoding with one bin per distinct numeric value, looked up in a new temporary table of their
        ranks.

        The bins start after those reserved for `special_values`.
        """
        feature, column = self._features[feature_index], f"feature_{feature_index}"
        is_regular = self._compile_regular_predicate(column, special_values)
        rank_sql = f"{len(special_values)} + row_number() OVER (PARTITION BY {is_regular} ORDER BY {column} ASC NULLS LAST)"
        table, _ = self._temp_tables.create_table(
            "value_ranks",
            f"SELECT {compile_group_value(column, feature.data_type)} AS value, "
            f"CASE WHEN {is_regular} THEN {rank_sql} ELSE 0 END AS bin_index FROM (SELECT DISTINCT {column} "
            f"FROM {self._staged.single_feature_relations[feature_index]} AS staged) AS distinct_values",
        )
        sorted_value_rows = self._engine.fetch_all(
            f"SELECT value FROM {table} WHERE bin_index > 0 ORDER BY bin_index ASC"
        )
        mapper = BinMapper(feature, [value for (value,) in sorted_value_rows], special_values=special_values)
        return FeatureEncoding(
            mapper, lookup_sql=self._dialect.build_lookup_relation(table, ("value", "bin_index"))
        )

    def _encode_by_edges(
        self, feature_index: int, edges: list[Any], special_values: tuple[Value, ...]
    ) -> FeatureEncoding:
        """Return an encoding that bins a numeric feature by `edges`, after the bins reserved for `special_values`."""
        feature, column = self._features[feature_index], f"feature_{feature_index}"
        statistics = self._staged.feature_statistics[feature_index]
        forced_thresholds = collect_forced_thresholds(self._parameters.guide, feature)
        relation_sql = self._staged.single_feature_relations[feature_index]
        edges = add_forced_edges(self._engine, relation_sql, column, edges, forced_thresholds)
        mapper = BinMapper(feature, edges, is_binned=True, special_values=special_values)
        return EdgeSearchCompiler(self._dialect, feature_index, statistics).compile_encoding(mapper, edges)

    def _compile_regular_predicate(self, column: str, special_values: tuple[Value, ...]) -> str:
        """Return a predicate that `column` is neither NULL nor one of `special_values`."""
        inequalities = (f"{column} <> {self._format_number(value)}" for value in special_values)
        return " AND ".join([f"{column} IS NOT NULL", *inequalities])

    def _format_number(self, value: Value) -> str:
        return self._dialect.format_literal(value, DataType.FLOAT)


def sort_by_declared_order(
    column_name: str, data_type: DataType, values: Sequence[Any], order: Sequence[Any]
) -> list[Any]:
    """Return a column's distinct `values` sorted by their position in the user's `order`.

    Dates and times in `values` are integers since 1970. Raise `SqltreeError` if `order` omits a value.
    """

    def find_rank(value: Any) -> int:
        display_value = epoch_to_iso(value, data_type)
        try:
            return find_value_index(display_value, order, "value", "")
        except SqltreeError:
            raise SqltreeError(
                f"The order given for {column_name!r} leaves out its value {format_value(display_value)!r}."
            ) from None

    return sorted(values, key=find_rank)
