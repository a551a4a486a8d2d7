"""Compile a `PartitionPlan` to SQL that moves encoded rows from tree nodes to their children."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.objectives import Objective, quantize_sql
from sqltree.learn.partition_plan import PartitionPlan, SlotLookup, Transitions
from sqltree.sql.dialects import ColumnValues, InlineColumns
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.fragments import (
    UNIT_WEIGHT,
    compile_field_selector,
    compile_stat_items,
    name_stat_columns,
)


class PartitionQuery:
    """Builds the SQL that moves rows from tree nodes to their children, by the splits in `plan`.

    `input_stats` is the SQL of each row's statistics. One level takes two joins with constant tables: `splits` gives
    the bit field of each node's feature, from which the row computes a lookup index (`slot`), and `transitions` maps
    that index to the destination node.

    Attributes:
        node_count: An exclusive upper bound on the destination node indices.
        output_stats: SQL for the statistics of a row after it moves one level.
        tracks_missing: Whether rows get a column `missing_mask`, with a bit for each missing value that they met.
    """

    def __init__(
        self,
        engine: Engine,
        table: EncodedTable,
        objective: Objective,
        plan: PartitionPlan,
        input_stats: Sequence[str],
    ) -> None:
        self._engine, self._dialect, self._objective = engine, engine.dialect, objective
        self._word_columns, self._input_stats, self._is_direct = (
            table.word_columns,
            input_stats,
            plan.is_direct,
        )
        transitions = plan.build_transitions()
        self.node_count = int(transitions.node.max(initial=0)) + 1
        self.tracks_missing = bool(transitions.missing_bit.any())
        self._divides_rows = bool(transitions.start_fraction.any() or (transitions.stop_fraction < 1).any())
        self.output_stats = self._compile_divided_stats(input_stats)
        split_bit_fields = [table.fields[lookup.feature] for lookup in plan.lookups]
        field_columns, self._bin_sql = compile_field_selector(self._dialect, split_bit_fields)
        self._splits_sql = self._build_split_table(plan.lookups, field_columns)
        self._transitions_sql = self._build_transition_table(transitions)

    def build_step_query(self, relation_sql: str) -> str:
        """Return a query that moves each row of `relation_sql` one level down, from its node to that node's child."""
        return self._build_step(relation_sql, self.output_stats, self._splits_sql, self._transitions_sql)

    @contextmanager
    def open_traversal(self, relation_sql: str, where_clause: str = "") -> Iterator[str]:
        """Yield a WITH clause that defines `visits`: each row at its starting node and every node that it reaches.

        `where_clause` selects the starting rows from `relation_sql`. On an engine without fast recursive queries,
        the clause reads one temporary table per step, and these are dropped when the context ends.
        """
        # The starting rows must have the same column types as the rows of later steps.
        start_stats = [
            output_expression
            if output_expression == UNIT_WEIGHT
            else self._dialect.cast(expression, "DOUBLE")
            for expression, output_expression in zip(self._input_stats, self.output_stats, strict=True)
        ]
        mask_select_item = ", CAST(0 AS BIGINT) AS missing_mask" if self.tracks_missing else ""
        start_query = (
            f"SELECT node_key, {self._word_columns}{compile_stat_items(start_stats)}{mask_select_item} "
            f"FROM {relation_sql} AS node_rows{where_clause}"
        )
        step_stats = self._compile_divided_stats(name_stat_columns(self.output_stats))
        if self._dialect.has_fast_recursive_cte:
            step_query = self._build_step("visits", step_stats, "all_splits", "all_transitions")
            yield (
                f"WITH RECURSIVE all_splits AS MATERIALIZED {self._splits_sql},\n"
                f"all_transitions AS MATERIALIZED {self._transitions_sql},\n"
                f"visits AS (\n{start_query}\nUNION ALL\n{step_query})"
            )
            return
        with TempTableScope(self._engine) as temp_tables:
            level_relations = [f"({start_query})"]
            while True:
                step_query = self._build_step(
                    level_relations[-1], step_stats, self._splits_sql, self._transitions_sql
                )
                table, row_count = temp_tables.create_table("visits", step_query)
                level_relations.append(table)
                if not row_count:
                    break
            level_queries = (f"SELECT * FROM {relation} AS level_rows" for relation in level_relations)
            yield f"WITH visits AS ({' UNION ALL '.join(level_queries)})"

    def _build_split_table(self, lookups: Sequence[SlotLookup], field_columns: InlineColumns) -> str:
        """Return a constant SQL relation that describes each node's split, with one row per node and class.

        Rows join it on `split_key`, which is node index * class count + class index. `field_columns` locate the split
        feature's bits in the packed columns, and `lookups` give the offsets that turn a bin index into an index of
        the table of destination nodes.
        """
        columns: dict[str, tuple[str, ColumnValues]] = {
            **field_columns,
            "node_index": ("INTEGER", [lookup.node for lookup in lookups]),
            "first_slot": ("BIGINT", [lookup.first_slot for lookup in lookups]),
        }
        if not self._is_direct:
            columns["direct_bin_count"] = ("BIGINT", [lookup.direct_bin_count for lookup in lookups])
            columns["low_bin"] = ("BIGINT", [lookup.low_bin for lookup in lookups])
            columns["high_bin"] = ("BIGINT", [lookup.high_bin for lookup in lookups])
        class_count = self._objective.key_class_count
        repeated_nodes_sql = (
            f"(SELECT *, {self._dialect.build_series('0', str(class_count))} AS class_number "
            f"FROM {self._dialect.build_inline_table(columns)} AS nodes)"
        )
        nodes_by_class_sql = (
            f"(SELECT {', '.join(columns)}, CAST(class_number AS "
            f"INTEGER) AS class_index FROM {repeated_nodes_sql} AS nodes)"
        )
        return f"(SELECT *, node_index * {class_count} + class_index AS split_key FROM {nodes_by_class_sql} AS nodes)"

    def _build_transition_table(self, transitions: Transitions) -> str:
        """Return a constant relation that maps each `slot` (an index for a node and bin) to the child that its rows
        go to.

        The child is given as `destination_key`: its node index times the number of classes.
        """
        destination_keys = transitions.node * self._objective.key_class_count
        columns: dict[str, tuple[str, ColumnValues]] = {"destination_key": ("INTEGER", destination_keys)}
        if self._divides_rows:
            columns["start_fraction"] = ("DOUBLE", transitions.start_fraction)
            columns["stop_fraction"] = ("DOUBLE", transitions.stop_fraction)
        if self.tracks_missing:
            columns["missing_bit"] = ("BIGINT", transitions.missing_bit)
        slot_ranges = self._dialect.build_inline_table(
            {
                **columns,
                "start_slot": ("BIGINT", transitions.start_slot),
                "stop_slot": ("BIGINT", transitions.stop_slot),
            }
        )
        slot_series_sql = self._dialect.build_series("start_slot", "stop_slot")
        return f"(SELECT {slot_series_sql} AS slot, {', '.join(columns)} FROM {slot_ranges} AS slot_ranges)"

    def _compile_divided_stats(self, stat_expressions: Sequence[str]) -> Sequence[str]:
        """Return SQL for the share of each statistic that a row takes to one child when it is divided among several.

        If no split divides rows, return `stat_expressions` unchanged.
        """
        if not self._divides_rows:
            return stat_expressions
        # As differences of quantized cumulative fractions, the parts of a row sum to exactly its statistic.
        return [
            f"{quantize_sql(f'{expression} * stop_fraction', quantization_step, self._dialect)} - "
            f"{quantize_sql(f'{expression} * start_fraction', quantization_step, self._dialect)}"
            for expression, quantization_step in zip(
                stat_expressions, self._objective.quantization_steps, strict=True
            )
        ]

    def _build_step(
        self, relation_sql: str, stat_expressions: Sequence[str], splits_sql: str, transitions_sql: str
    ) -> str:
        from_clause = f"FROM {relation_sql} AS node_rows JOIN {splits_sql} AS splits ON node_key = split_key"
        lookup_offset_sql = self._bin_sql
        if not self._is_direct:
            from_clause = f"FROM (SELECT *, {self._bin_sql} AS bin_index {from_clause}) AS binned"
            lookup_offset_sql = (
                "CASE WHEN bin_index < direct_bin_count THEN bin_index "
                "ELSE direct_bin_count + least(greatest(bin_index, low_bin), high_bin) - low_bin END"
            )
        mask_select_item = ", missing_mask | missing_bit AS missing_mask" if self.tracks_missing else ""
        return (
            f"SELECT destination_key + class_index AS node_key, {self._word_columns}"
            f"{compile_stat_items(stat_expressions)}{mask_select_item}\n"
            f"FROM (SELECT *, first_slot + ({lookup_offset_sql}) AS row_slot {from_clause}) AS slotted\n"
            f"JOIN {transitions_sql} AS transitions ON row_slot = slot"
        )
