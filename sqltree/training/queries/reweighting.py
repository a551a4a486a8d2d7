"""The row weights of C5.0 boosting, which change after each tree. Each update creates a new temporary table."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.arrays import Floats
from sqltree.learn.dataset import RowPartition
from sqltree.learn.objectives import Objective, quantize_sql
from sqltree.learn.partition_plan import PartitionPlan
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.dataset import SqlDataset


class SqlReweightedDataset:
    """Training rows whose weights C5.0 boosting updates after each tree, kept in a temporary table.

    It implements `sqltree.learn.dataset.ReweightedDataset`, which documents the public methods. Rows are routed with
    their current weight as `stat_0` and their original weight as `stat_1`.
    """

    def __init__(self, temp_tables: TempTableScope, table: EncodedTable, objective: Objective) -> None:
        self._temp_tables, self._engine, self._dialect = (
            temp_tables,
            temp_tables.engine,
            temp_tables.engine.dialect,
        )
        self._table, self._objective, self._class_count = table, objective, objective.key_class_count
        self.dataset = SqlDataset(temp_tables, table, objective)
        weight_sql = (
            self._quantize_weight("weight") if table.is_weighted else self._dialect.cast("1", "DOUBLE")
        )
        self._weighted_sql = self._select_weights(table.relation_sql, weight_sql, weight_sql)
        self._weight_table: str | None = None
        self._leaf_rows = self._assign_all_rows(0)

    def scale_class_weights(self, factors: Floats) -> None:
        self._leaf_rows = self._assign_all_rows(0)
        self._replace_weights({"factor": factors[:, None]}, "stat_0 * factor", "stat_1 * factor")

    def aggregate_leaf_weights(self, plan: PartitionPlan, leaf_count: int) -> tuple[Floats, Floats]:
        if leaf_count > 1:
            root_rows = self._assign_all_rows(leaf_count)
            self._leaf_rows = self.dataset.route_to_leaves(root_rows, plan, [leaf_count], leaf_count)
        else:
            self._leaf_rows = self._assign_all_rows(0)
        node_keys, *weight_sums = self._engine.fetch_numpy(
            "SELECT node_key, sum(stat_0) AS current_weight, sum(stat_1) AS original_weight "
            f"FROM {self._leaf_rows.relation_sql} AS node_rows GROUP BY node_key"
        )
        current_weights, original_weights = (
            np.bincount(node_keys, sums, leaf_count * self._class_count)
            .astype(float)
            .reshape(leaf_count, -1)
            .T
            for sums in weight_sums
        )
        return current_weights, original_weights

    def update_weights(self, current_factors: Floats, original_factors: Floats) -> None:
        self._replace_weights(
            {"current_factor": current_factors, "original_factor": original_factors},
            "stat_0 * current_factor + stat_1 * original_factor",
            "stat_1",
        )

    def _replace_weights(self, factors: Mapping[str, Floats], current_sql: str, original_sql: str) -> None:
        """Replace the weight table, and `dataset`, with rows whose weights are `current_sql` and `original_sql`.

        Both expressions may read `factors`, which maps column names to arrays of shape (classes, leaves). A row gets
        the factor of its class and of the leaf to which it is currently assigned.
        """
        columns = {name: ("DOUBLE", values.T.ravel()) for name, values in factors.items()}
        factor_keys = np.arange(next(iter(factors.values())).size)
        factor_table = self._dialect.build_inline_table({"factor_key": ("INTEGER", factor_keys), **columns})
        table, _ = self._temp_tables.create_table(
            "reweighted",
            f"SELECT {self._table.word_columns}, node_key % {self._class_count} AS target, "
            f"{self._quantize_weight(f'({current_sql})')} AS weight, "
            f"{self._quantize_weight(original_sql)} AS original_weight\n"
            f"FROM {self._leaf_rows.relation_sql} AS node_rows JOIN {factor_table} AS factors ON node_key = factor_key",
        )
        self.dataset.release_rows(self._leaf_rows)
        if self._weight_table:
            self._temp_tables.drop_table(self._weight_table)
        self._weight_table = table
        self._weighted_sql = self._select_weights(table, "weight", "original_weight")
        reweighted_table = replace(self._table, relation_sql=table, is_weighted=True)
        self.dataset = SqlDataset(self._temp_tables, reweighted_table, self._objective)

    def _select_weights(self, table: str, current_sql: str, original_sql: str) -> str:
        """Return a subquery on `table` with the current weight `current_sql` as `stat_0`, and `original_sql` as
        `stat_1`.
        """
        return (
            f"(SELECT {self._table.word_columns}, target, {current_sql} AS stat_0, {original_sql} AS stat_1 "
            f"FROM {table} AS encoded)"
        )

    def _assign_all_rows(self, node_index: int) -> RowPartition:
        """Return a partition that puts every row, with its current and original weights, at the node `node_index`."""
        query = (
            f"SELECT {node_index * self._class_count} + target AS node_key, {self._table.word_columns}, stat_0, stat_1 "
            f"FROM {self._weighted_sql} AS weighted"
        )
        return RowPartition(f"({query})", ("stat_0", "stat_1"), node_index + 1, self._table.row_count)

    def _quantize_weight(self, weight_sql: str) -> str:
        return quantize_sql(weight_sql, self._objective.weight_step, self._dialect)
