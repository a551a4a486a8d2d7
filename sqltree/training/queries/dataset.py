"""`SqlDataset`: the learner's `Dataset` protocol, implemented by queries on an encoded table."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.dataset import NO_FOLD, NodeStatistics, RowPartition, Subsampler
from sqltree.learn.histogram import Histogram
from sqltree.learn.objectives import Objective
from sqltree.learn.partition_plan import NO_NODE, PartitionPlan
from sqltree.learn.tree_node import TreeNode
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.folds import FoldedRows
from sqltree.training.queries.fragments import (
    UNIT_WEIGHT,
    compile_stat_items,
    compile_stat_sums,
    name_stat_columns,
)
from sqltree.training.queries.histograms import HistogramBuilder, merge_class_groups
from sqltree.training.queries.leaf_assignment import (
    EncodedRowPredicates,
    compile_bin_assignment,
    compile_forest_assignment,
)
from sqltree.training.queries.partitioning import PartitionQuery
from sqltree.training.queries.predictions import build_fold_prediction_query

# Up to these sizes, rows are partitioned by a CASE, since planning two joins takes longer than running them.
_MAX_BRANCHES_FOR_CASE = 48
_MAX_ROWS_FOR_CASE = 100_000


class SqlDataset:
    """The training rows as the tree learner sees them: builds histograms and partitions rows by SQL queries on
    `table`.

    It implements `sqltree.learn.dataset.Dataset`, which documents the public methods. `folds` has the same rows with
    a fold for each, and is required for selecting any fold but `NO_FOLD`.
    """

    def __init__(
        self,
        temp_tables: TempTableScope,
        table: EncodedTable,
        objective: Objective,
        folds: FoldedRows | None = None,
    ) -> None:
        self.bin_mappers, self.objective = table.bin_mappers, objective
        self.subsampler: Subsampler | None = None
        self.forward_fold_count = folds.forward_folds.fold_count if folds and folds.forward_folds else 0
        self._temp_tables, self._engine, self._dialect = (
            temp_tables,
            temp_tables.engine,
            temp_tables.engine.dialect,
        )
        self._table, self._folds = table, folds
        self.predicate_writer = EncodedRowPredicates(table)
        self._histogram_builder = HistogramBuilder(temp_tables, table, objective)

    @property
    def encoded_table(self) -> EncodedTable:
        return self._table

    def build_fold_prediction_query(self, roots_by_fold: Mapping[int, TreeNode]) -> str:
        """Return the query for the validation rows of each fold in `roots_by_fold`, predicted by that tree."""
        assert self._folds
        return build_fold_prediction_query(
            self._dialect, self._table, self._folds, self.objective, roots_by_fold
        )

    def create_partition_plan(self, split_count: int) -> PartitionPlan:
        max_bin_count = max((mapper.bin_count for mapper in self.bin_mappers if mapper.is_ordered), default=0)
        return PartitionPlan(
            self.bin_mappers, is_direct=20 * split_count * max_bin_count < self._table.row_count
        )

    def select_rows(self, folds: Sequence[int], inside: bool) -> RowPartition:
        source: EncodedTable | FoldedRows = self._table
        if set(folds) != {NO_FOLD}:
            assert self._folds
            source = self._folds
        node_sql, filter_clause = self._compile_fold_filter(folds, inside)
        stat_expressions = self._compile_row_statistics(source.is_weighted)
        query = (
            f"SELECT {self.objective.compile_row_key(node_sql, 'target')} AS node_key, {self._table.word_columns}"
            f"{compile_stat_items(stat_expressions)} FROM {source.relation_sql} AS encoded{filter_clause}"
        )
        if not inside and (filter_clause or stat_expressions != [UNIT_WEIGHT]):
            # Training rows are scanned for every bundle of features, so they are computed only once.
            return self._materialize_rows(query, stat_expressions, len(folds))
        max_row_count = self._table.row_count * (1 if inside else len(folds))
        return RowPartition(f"({query})", name_stat_columns(stat_expressions), len(folds), max_row_count)

    def build_histograms(self, rows: RowPartition, node_count: int) -> Histogram:
        return self._histogram_builder.build_for_all_features(rows, node_count)

    def partition_rows(self, rows: RowPartition, plan: PartitionPlan) -> RowPartition:
        if (
            rows.row_count <= _MAX_ROWS_FOR_CASE
            and 0 < plan.branch_count <= _MAX_BRANCHES_FOR_CASE
            and not plan.has_missing_transitions
        ):
            return self._partition_by_case(rows, plan)
        query = self._compile_plan(plan, rows)
        return self._materialize_rows(
            query.build_step_query(rows.relation_sql), query.output_stats, query.node_count
        )

    def route_from_roots(
        self, rows: RowPartition, roots: Sequence[TreeNode], node_indices: Mapping[TreeNode, int]
    ) -> RowPartition:
        assert self.objective.key_class_count == 1
        node_sql = compile_forest_assignment(
            roots, "node_key", self.predicate_writer, lambda node: str(node_indices.get(node, NO_NODE))
        )
        columns = f"{self._table.word_columns}{compile_stat_items(rows.stat_expressions)}"
        routing_query = self._dialect.prevent_filter_pushdown(
            f"SELECT {node_sql} AS node_index, {columns} FROM {rows.relation_sql} AS root_rows"
        )
        query = f"SELECT node_index AS node_key, {columns} FROM ({routing_query}) AS routed WHERE node_index <> {NO_NODE}"
        compute_weight = self.objective.compute_node_weight
        row_fraction = sum(compute_weight(node.stats) for node in node_indices) / sum(
            compute_weight(root.stats) for root in roots
        )
        return RowPartition(
            f"({query})",
            rows.stat_expressions,
            len(node_indices),
            round(row_fraction * rows.row_count),
            is_routed_in_query=True,
        )

    def route_to_leaves(
        self, rows: RowPartition, plan: PartitionPlan, start_nodes: Sequence[int], node_count: int
    ) -> RowPartition:
        query, class_count = self._compile_plan(plan, rows), self.objective.key_class_count
        node_sql = self._dialect.integer_divide("node_key", class_count)
        start_nodes_sql = ", ".join(map(str, start_nodes))
        is_at_leaf = f"node_key < {node_count * class_count} AND {node_sql} NOT IN ({start_nodes_sql})"
        with query.open_traversal(
            rows.relation_sql, f" WHERE {node_sql} IN ({start_nodes_sql})"
        ) as with_clause:
            leaf_query = f"{with_clause}\nSELECT * FROM visits WHERE {is_at_leaf}"
            return self._materialize_rows(leaf_query, query.output_stats, node_count)

    def aggregate_by_node(self, rows: RowPartition, plan: PartitionPlan) -> NodeStatistics:
        query = self._compile_plan(plan, rows)
        mask_select_item = "missing_mask" if query.tracks_missing else "0 AS missing_mask"
        sums_sql = compile_stat_sums(name_stat_columns(query.output_stats))
        traversal_context = (
            query.open_traversal(rows.relation_sql)
            if plan.moves_rows
            else nullcontext(f"WITH visits AS (SELECT * FROM {rows.relation_sql} AS node_rows)")
        )
        with traversal_context as with_clause:
            node_keys, missing_bitmasks, *statistic_sums = self._engine.fetch_numpy(
                f"{with_clause}\nSELECT node_key, {mask_select_item}, {sums_sql} FROM visits GROUP BY 1, 2"
            )
        distinct_missing_bitmasks, mask_indices = np.unique(
            missing_bitmasks.astype(np.int64), return_inverse=True
        )
        node_mask_keys, stats = merge_class_groups(
            self.objective, node_keys, mask_indices, len(distinct_missing_bitmasks), statistic_sums
        )
        node_indices, mask_indices = np.divmod(node_mask_keys, max(len(distinct_missing_bitmasks), 1))
        return NodeStatistics(node_indices, distinct_missing_bitmasks[mask_indices], stats)

    def union_rows(self, rows: RowPartition, other_rows: RowPartition) -> RowPartition:
        return replace(
            rows,
            relation_sql=(
                f"(SELECT * FROM {rows.relation_sql} AS node_rows "
                f"UNION ALL SELECT * FROM {other_rows.relation_sql} AS other_rows)"
            ),
            row_count=rows.row_count + other_rows.row_count,
            temp_tables=rows.temp_tables + other_rows.temp_tables,
        )

    def release_rows(self, rows: RowPartition) -> None:
        for table in rows.temp_tables:
            self._temp_tables.drop_table(table)

    def _partition_by_case(self, rows: RowPartition, plan: PartitionPlan) -> RowPartition:
        """Move `rows` by one CASE over the splits of `plan`, which has no transitions for missing values."""
        destinations = list(map(plan.map_bins_to_destinations, range(len(plan.lookups))))
        node_count = max(int(nodes_by_bin.max(initial=0)) for nodes_by_bin in destinations) + 1
        class_count = self.objective.key_class_count
        when_clauses = "\n".join(
            f"WHEN node_key BETWEEN {lookup.node * class_count} AND {(lookup.node + 1) * class_count - 1} "
            f"THEN {compile_bin_assignment(self._table.fields[lookup.feature], nodes_by_bin)}"
            for lookup, nodes_by_bin in zip(plan.lookups, destinations, strict=True)
        )
        routing_query = self._dialect.prevent_filter_pushdown(
            f"SELECT *, CASE {when_clauses} END AS node_index FROM {rows.relation_sql} AS node_rows"
        )
        query = (
            f"SELECT node_index * {class_count} + node_key % {class_count} AS node_key, {self._table.word_columns}"
            f"{compile_stat_items(rows.stat_expressions)} FROM ({routing_query}) AS routed WHERE node_index <> {NO_NODE}"
        )
        return self._materialize_rows(query, rows.stat_expressions, node_count)

    def _compile_fold_filter(self, folds: Sequence[int], inside: bool) -> tuple[str, str]:
        """Return SQL for a row's index into `folds`, and the WHERE or JOIN clause that selects each fold's rows.

        Those are the fold's validation rows if `inside`, and otherwise its training rows.
        """
        if list(folds) == [NO_FOLD]:
            return "0", ""
        fold_table_sql = self._dialect.build_inline_table(
            {"tree_index": ("INTEGER", range(len(folds))), "validation_fold": ("INTEGER", folds)}
        )
        if set(folds) == {NO_FOLD}:
            return "tree_index", f" CROSS JOIN {fold_table_sql} AS trees"
        assert self._folds
        if len(folds) == 1:
            return "0", f" WHERE {self._folds.compile_predicate(str(folds[0]), inside)}"
        return (
            "tree_index",
            f" JOIN {fold_table_sql} AS trees ON {self._folds.compile_predicate('validation_fold', inside)}",
        )

    def _compile_row_statistics(self, is_weighted: bool) -> list[str]:
        """Return SQL for each term that a row adds to a node's sums, such as its weight and weighted target. They
        read the columns `target` and, if `is_weighted`, `weight`.
        """
        return self.objective.compile_row_statistics(
            "target", "weight" if is_weighted else None, self._dialect
        )

    def _compile_plan(self, plan: PartitionPlan, rows: RowPartition) -> PartitionQuery:
        return PartitionQuery(self._engine, self._table, self.objective, plan, rows.stat_expressions)

    def _materialize_rows(self, query: str, stat_expressions: Sequence[str], node_count: int) -> RowPartition:
        """Store the rows of `query` in a temporary table, and return them as a partition over `node_count` nodes.

        `stat_expressions` are the per-row statistics that `query` selects as `stat_0`, `stat_1`, and so on.
        """
        table, row_count = self._temp_tables.create_table("node_rows", query)
        return RowPartition(table, name_stat_columns(stat_expressions), node_count, row_count, (table,))
