"""Build the histograms of encoded rows: GROUP BY node, class and bin, then unpack the groups in NumPy."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.arrays import Bools, Floats, Ints
from sqltree.learn.dataset import RowPartition
from sqltree.learn.histogram import Histogram, sum_histogram_cells
from sqltree.learn.objectives import Classification, Objective
from sqltree.training.preprocessing.bit_packing import BitField, EncodedTable, FeatureBundle
from sqltree.training.queries.fragments import (
    UNIT_WEIGHT,
    compile_field_selector,
    compile_stat_sums,
    name_stat_columns,
)

_BUNDLE_BATCH_SIZE = 100
_MIN_NODES_TO_PACK_CLASSES = 32
_PACKED_COUNT_LIMIT = 2**26  # two counts below this fit one double exactly
# A GROUP BY that serves several bundles is slower for each row, but each one takes about a millisecond to plan.
_MAX_WORDS_FOR_ONE_GROUP_BY = 45_000  # over all the rows
_MAX_ROWS_TO_GROUP_BY_WORD = 150_000


class _BinGroups(NamedTuple):
    """GROUP BY results as parallel arrays, in which a pair of node key and bin may occur more than once.

    A node key is node index * class count + class index. `global_bins` index the concatenated bins of all features.
    """

    node_keys: Ints
    global_bins: Ints
    sums: Sequence[Floats]  # one array per statistic


class HistogramBuilder:
    """Builds histograms of the statistics of `objective` for rows that have the bit layout of `table`."""

    def __init__(self, temp_tables: TempTableScope, table: EncodedTable, objective: Objective) -> None:
        self._temp_tables, self._engine, self._dialect = (
            temp_tables,
            temp_tables.engine,
            temp_tables.engine.dialect,
        )
        self._table, self._objective, self._class_count = table, objective, objective.key_class_count
        self._feature_offsets = np.cumsum([0, *(mapper.bin_count for mapper in table.bin_mappers)])

    def build_for_all_features(self, rows: RowPartition, node_count: int) -> Histogram:
        """Return the histograms of all features at the nodes whose index is below `node_count`."""
        key_count = node_count * self._class_count
        where_clause = f" WHERE node_key < {key_count}" if node_count < rows.node_count else ""
        relative_cost = rows.row_count * len(self._table.bundles) / self._dialect.materialization_threshold
        can_pack_classes = (
            self._class_count == 2
            and rows.stat_expressions == (UNIT_WEIGHT,)
            and rows.row_count < _PACKED_COUNT_LIMIT
        )
        if can_pack_classes and node_count >= _MIN_NODES_TO_PACK_CLASSES and relative_cost > 0.25:
            return self._build_with_packed_classes(rows, node_count, where_clause)
        filter_query = f"SELECT * FROM {rows.relation_sql} AS node_rows{where_clause}"
        if relative_cost > 1 and (where_clause or rows.is_routed_in_query):
            # A copy is filtered once instead of for each bundle, and unlike a CTE, parallel workers can read it.
            table, row_count = self._temp_tables.create_table("filtered_rows", filter_query)
            copied_rows = RowPartition(table, name_stat_columns(rows.stat_expressions), node_count, row_count)
            histogram = self.build_for_all_features(copied_rows, node_count)
            self._temp_tables.drop_table(table)
            return histogram
        if where_clause:
            rows = replace(rows, relation_sql=f"({filter_query})")
        return self._build_histogram(self._fetch_groups(rows, key_count))

    def build_for_selected_features(self, rows: RowPartition, feature_mask: Bools) -> Histogram:
        """Return the histogram of feature f at node i wherever `feature_mask[i, f]` is True.

        One GROUP BY aggregates the first selected feature of every node, another the second, and so on.
        """
        dialect = self._dialect
        node_indices, feature_indices = np.nonzero(feature_mask)
        feature_ranks = np.arange(len(node_indices)) - np.searchsorted(node_indices, node_indices)
        feature_by_rank = np.zeros((feature_ranks.max() + 1, len(feature_mask)), dtype=np.int64)
        feature_by_rank[feature_ranks, node_indices] = feature_indices
        queries = []
        for feature_rank in range(len(feature_by_rank)):
            bit_fields = [
                self._table.fields[feature_index]
                for feature_index in feature_indices[feature_ranks == feature_rank].tolist()
            ]
            columns, bin_sql = compile_field_selector(dialect, bit_fields)
            field_table = dialect.build_inline_table(
                {"node_index": ("INTEGER", node_indices[feature_ranks == feature_rank]), **columns}
            )
            bin_type = "UTINYINT" if max(bit_field.bit_count for bit_field in bit_fields) <= 8 else "INTEGER"
            queries.append(
                f"SELECT {feature_rank} AS feature_rank, node_key, {dialect.cast(bin_sql, bin_type)} AS bin_index, "
                f"{compile_stat_sums(rows.stat_expressions)}\n"
                f"FROM {rows.relation_sql} AS node_rows JOIN {field_table} AS bit_fields "
                f"ON {dialect.integer_divide('node_key', self._class_count)} = node_index GROUP BY 2, 3"
            )
        group_ranks, node_keys, bin_indices, *statistic_sums = self._engine.fetch_numpy(
            "\nUNION ALL ".join(queries)
        )
        global_bins = (
            self._feature_offsets[feature_by_rank[group_ranks, node_keys // self._class_count]] + bin_indices
        )
        return self._build_histogram(_BinGroups(node_keys, global_bins, statistic_sums))

    def _build_with_packed_classes(self, rows: RowPartition, node_count: int, where_clause: str) -> Histogram:
        """Return the histograms of unweighted two-class `rows`, summing both class counts in one number, with the
        second in its high bits.

        That halves the number of groups, and in a GROUP BY a group costs about ten times as much as a row.
        """
        packed_count_sql = self._dialect.cast(f"1 + (node_key & 1) * {_PACKED_COUNT_LIMIT - 1}", "DOUBLE")
        table, row_count = self._temp_tables.create_table(
            "packed_classes",
            f"SELECT {self._dialect.integer_divide('node_key', 2)} AS node_key, {self._table.word_columns}, "
            f"{packed_count_sql} AS stat_0 FROM {rows.relation_sql} AS node_rows{where_clause}",
        )
        bin_groups = self._fetch_groups(RowPartition(table, ("stat_0",), node_count, row_count), node_count)
        self._temp_tables.drop_table(table)
        node_bin_keys, [packed_counts] = sum_histogram_cells(
            Classification(1, 1.0),
            bin_groups.node_keys * self._feature_offsets[-1] + bin_groups.global_bins,
            bin_groups.sums,
        )
        second_class_counts = np.floor(packed_counts / _PACKED_COUNT_LIMIT)
        stats = np.array([packed_counts - second_class_counts * _PACKED_COUNT_LIMIT, second_class_counts])
        return Histogram(self._objective, self._feature_offsets, node_bin_keys, stats)

    def _build_histogram(self, bin_groups: _BinGroups) -> Histogram:
        total_bin_count = int(self._feature_offsets[-1])
        node_bin_keys, stats = merge_class_groups(
            self._objective, bin_groups.node_keys, bin_groups.global_bins, total_bin_count, bin_groups.sums
        )
        return Histogram(self._objective, self._feature_offsets, node_bin_keys, stats)

    def _fetch_groups(self, rows: RowPartition, key_count: int) -> _BinGroups:
        """Return the summed statistics of `rows` by node, class and bin, for every feature. `key_count` is the number
        of (node, class) pairs.

        The database groups by bundles (several features packed into one bit field), which are then unpacked per
        feature.
        """
        bundles, group_arrays = self._table.bundles, []
        for batch_start in range(0, len(bundles), _BUNDLE_BATCH_SIZE):
            bundle_batch = bundles[batch_start : batch_start + _BUNDLE_BATCH_SIZE]
            bundle_indices, node_keys, bundle_values, *sums = self._fetch_bundle_groups(
                rows, key_count, [bundle.field for bundle in bundle_batch]
            )
            for position_in_bundle in range(max(len(bundle.feature_indices) for bundle in bundle_batch)):
                feature_bin_offsets, bit_offsets, field_bitmasks = np.array(
                    [self._locate_feature(bundle, position_in_bundle) for bundle in bundle_batch], np.int32
                ).T
                if position_in_bundle:  # keep only the groups of bundles that have a feature at this position
                    kept_group_indices = np.flatnonzero((field_bitmasks > 0).take(bundle_indices))
                    bundle_indices, node_keys, bundle_values, *sums = (
                        column.take(kept_group_indices)
                        for column in (bundle_indices, node_keys, bundle_values, *sums)
                    )
                bin_indices = bundle_values >> bit_offsets.take(bundle_indices) & field_bitmasks.take(
                    bundle_indices
                )
                group_arrays.append(
                    (node_keys, bin_indices + feature_bin_offsets.take(bundle_indices), *sums)
                )
        node_keys, global_bins, *sums = (np.concatenate(column) for column in zip(*group_arrays, strict=True))
        return _BinGroups(node_keys, global_bins, sums)

    def _fetch_bundle_groups(
        self, rows: RowPartition, key_count: int, bit_fields: Sequence[BitField]
    ) -> list[NDArray[Any]]:
        """Sum the statistics of `rows` by node, class and the value of each of the bundles' `bit_fields`.

        Returns the columns: the index into `bit_fields`, the node key (node index * class count + class index, below
        `key_count`), the bundle's value, and the sums.
        """
        word_count = bit_fields[-1].word_index - bit_fields[0].word_index + 1
        if not self._dialect.has_cheap_joins or rows.row_count * word_count > _MAX_WORDS_FOR_ONE_GROUP_BY:
            return self._engine.fetch_numpy(self._build_group_query(rows, key_count, bit_fields))
        # One key holds the bundle's index and its value, since a GROUP BY on fewer keys is faster.
        value_bits = max(bit_field.bit_count for bit_field in bit_fields)
        field_table, value_sql = self._cache_field_table(
            bit_fields, range(0, len(bit_fields) << value_bits, 2**value_bits)
        )
        bundle_keys, node_keys, *sums = self._engine.fetch_numpy(
            f"SELECT {value_sql} | field_key AS bundle_key, node_key, {compile_stat_sums(rows.stat_expressions)}\n"
            f"FROM {rows.relation_sql} AS node_rows CROSS JOIN {field_table} AS bit_fields GROUP BY 1, 2"
        )
        return [bundle_keys >> value_bits, node_keys, bundle_keys & 2**value_bits - 1, *sums]

    def _build_group_query(self, rows: RowPartition, key_count: int, bit_fields: Sequence[BitField]) -> str:
        """Return a query for the columns of `_fetch_bundle_groups`, with a GROUP BY for each word or each bundle."""
        dialect, sums_sql = self._dialect, compile_stat_sums(rows.stat_expressions)
        relation_sql, with_clause = rows.relation_sql, ""
        if rows.is_routed_in_query:  # the rows are then routed once, instead of once for each GROUP BY
            relation_sql, with_clause = "routed_rows", f"WITH routed_rows AS {rows.relation_sql}\n"
        # With a narrow type, DuckDB aggregates in an array indexed by group, which pays only if rows fill it.
        is_dense = rows.row_count > 400 * key_count

        def choose_value_type(bit_field: BitField) -> str:
            return "UTINYINT" if is_dense and bit_field.bit_count <= 8 else "INTEGER"

        if not dialect.has_cheap_joins or rows.row_count > _MAX_ROWS_TO_GROUP_BY_WORD:
            values_sql = [dialect.cast(field.value_sql, choose_value_type(field)) for field in bit_fields]
            return with_clause + dialect.build_histogram_query(relation_sql, "node_key", values_sql, sums_sql)
        queries, first_index = [], 0
        for (_, value_type), field_group in groupby(
            bit_fields, lambda field: (field.word_index, choose_value_type(field))
        ):
            word_fields = list(field_group)
            field_table, value_sql = self._cache_field_table(
                word_fields, range(first_index, first_index + len(word_fields))
            )
            queries.append(
                f"SELECT field_key, node_key, {dialect.cast(value_sql, value_type)} AS bundle_value, {sums_sql}\n"
                f"FROM {relation_sql} AS node_rows CROSS JOIN {field_table} AS bit_fields GROUP BY 1, 2, 3"
            )
            first_index += len(word_fields)
        return with_clause + "\nUNION ALL ".join(queries)

    def _cache_field_table(self, bit_fields: Sequence[BitField], field_keys: range) -> tuple[str, str]:
        """Return a table with a row and a `field_key` for each of `bit_fields`, and SQL for the joined field's value."""
        columns, value_sql = compile_field_selector(self._dialect, bit_fields)
        subquery = self._dialect.build_inline_table({"field_key": ("INTEGER", field_keys), **columns})
        return self._temp_tables.cache_constant_table("bit_fields", subquery), value_sql

    def _locate_feature(self, bundle: FeatureBundle, position_in_bundle: int) -> tuple[int, int, int]:
        """Return the bin offset, bit shift and bitmask of one feature of `bundle`, a bit field of several features.

        The offset is the index of the feature's first bin among all features' bins. All three are 0 if the bundle has
        no feature at `position_in_bundle`.
        """
        if position_in_bundle >= len(bundle.feature_indices):
            return 0, 0, 0
        feature_index = bundle.feature_indices[position_in_bundle]
        bit_field = self._table.fields[feature_index]
        return self._feature_offsets[feature_index], bit_field.shift - bundle.field.shift, bit_field.mask


def merge_class_groups(
    objective: Objective, node_keys: Ints, subkeys: Ints, subkey_count: int, sums: Sequence[Floats]
) -> tuple[Ints, Floats]:
    """Pivot per-class GROUP BY results into one vector of statistics for each (node, subkey) pair.

    A node key is node index * class count + class index. A subkey, such as a bin index, is below `subkey_count`.
    `sums` has one array per statistic. Returns the ascending keys, node index * `subkey_count` + subkey, and their
    statistics, of shape (stat_count, key count).
    """
    class_count = objective.key_class_count
    node_indices, class_indices = np.divmod(np.arange(int(node_keys.max(initial=0)) + 1), class_count)
    keys = (node_indices * subkey_count * class_count + class_indices).take(node_keys)
    keys += np.multiply(subkeys, class_count, dtype=np.int64)
    return sum_histogram_cells(objective, keys, objective.unpack_sums(sums))
