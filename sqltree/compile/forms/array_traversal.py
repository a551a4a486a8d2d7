"""The node table as a loop over constant arrays, which runs once for each row.

It needs no join, so the rows keep their order, and the expressions also work in a correlated subquery.
"""

import json
import math
from abc import ABC, abstractmethod

from sqlglot import exp

from sqltree.compile.forms.context import FormContext, build_keys_sql
from sqltree.compile.tables.feature_bins import FeatureBins
from sqltree.compile.tables.node_table import get_category_table, get_node_table
from sqltree.compile.tables.storage import ModelTable
from sqltree.sql.builders import make_raw_sql
from sqltree.sql.dialects.engine_dialect import TraversalStyle


def compile_array_traversal(context: FormContext) -> list[dict[str, exp.Expr]]:
    """Return successive select lists, by column name, of which the last has the columns of `context.exits`."""
    uses_lambdas = context.dialect.traversal_style is TraversalStyle.LAMBDAS
    traversal = _LambdaTraversal(context) if uses_lambdas else _SubqueryTraversal(context)
    return [
        {name: make_raw_sql(sql) for name, sql in projection.items()}
        for projection in traversal.build_projections()
    ]


class _ArrayTraversal(ABC):
    """Builds the projections that compute a row's results. A subclass writes the loops."""

    def __init__(self, context: FormContext) -> None:
        self._context, self._dialect, self._prefix = context, context.dialect, context.prefix
        self._node_table = get_node_table(context.routing)
        self._roots_sql = self._dialect.build_constant_array("INTEGER", self._node_table.roots)

    def build_projections(self) -> list[dict[str, str]]:
        context, dialect, prefix = self._context, self._dialect, self._prefix
        values_sql = [f"({value_sql})" for value_sql in context.render_inputs()]
        positions_sql = [
            self._find_position(bins, index, values_sql[index]) if bins.values else None
            for index, bins in enumerate(context.routing.feature_bins)
        ]
        keys_sql = build_keys_sql(context, values_sql, positions_sql)
        results = {
            prefix + name: dialect.cast(
                dialect.get_array_element(f"{prefix}results", str(position)),
                context.exits.table.columns[name][0],
            )
            for position, name in enumerate(context.exits.column_names, 1)
        }
        return [
            {f"{prefix}keys": keys_sql},
            {f"{prefix}results": self._build_results(f"{prefix}keys")},
            results,
        ]

    def _look_up(self, table: ModelTable, column_name: str, position_sql: str) -> str:
        """Return SQL for the value of a column of `table` in the row at the 1-based `position_sql`."""
        return self._dialect.get_array_element(self._context.read_array(table, column_name), position_sql)

    def _build_step(self, keys_sql: str, node_sql: str) -> str:
        """Return SQL for the target to which the node `node_sql` sends a row with the array `keys_sql`."""
        key_position, threshold, left_target, right_target = (
            self._look_up(self._node_table.nodes, name, f"{node_sql} + 1")
            for name in ("key_position", "threshold", "left_target", "right_target")
        )
        key_sql = self._dialect.get_array_element(keys_sql, key_position)
        return f"CASE WHEN {key_sql} > {threshold} THEN {right_target} ELSE {left_target} END"

    def _build_fork_range(self, target_sql: str) -> tuple[str, str]:
        """Return SQL for the first and last 1-based positions of the forks of the negative `target_sql`."""
        start_sql, stop_sql = (
            self._look_up(self._node_table.fork_offsets, "fork_offset", f"{offset} - {target_sql}")
            for offset in (0, 1)
        )
        return f"{start_sql} + 1", stop_sql

    @abstractmethod
    def _find_position(self, bins: FeatureBins, feature_index: int, value_sql: str) -> str:
        """Return SQL for the 1-based position of `value_sql` among the categories of `bins`, or NULL."""

    @abstractmethod
    def _build_results(self, keys_sql: str) -> str:
        """Return SQL for a DOUBLE array of a row's results, in the order of `context.exits.column_names`."""


class _SubqueryTraversal(_ArrayTraversal):
    """Loops in a correlated recursive subquery."""

    def _find_position(self, bins: FeatureBins, feature_index: int, value_sql: str) -> str:
        # An array of text has no random access, but the keys of a JSONB object are found by binary search.
        positions = {category: position for position, category in enumerate(bins.values, 1)}
        positions_sql = (
            f"CAST({self._dialect.quote_string(json.dumps(positions, ensure_ascii=False))} AS JSONB)"
        )
        return f"CAST({positions_sql} -> ({value_sql}) AS INTEGER)"

    def _build_results(self, keys_sql: str) -> str:
        exits, forks = self._context.exits, self._node_table.forks
        step_query = f"SELECT {self._build_step(keys_sql, 'paths.target')}, paths.weight"
        if forks:
            first_sql, last_sql = self._build_fork_range("paths.target")
            step_query = (
                f"SELECT steps.* FROM paths, LATERAL ({step_query} WHERE paths.target >= 0\n"
                f"UNION ALL SELECT {self._look_up(forks, 'fork_target', 'fork')}, "
                f"paths.weight * {self._look_up(forks, 'fraction', 'fork')}\n"
                f"FROM generate_series({first_sql}, {last_sql}) AS fork WHERE paths.target < 0) AS steps"
            )
        else:
            step_query += " FROM paths WHERE paths.target >= 0"
        aggregates = [
            *(f"min({self._look_up(exits.table, name, '-target')})" for name in exits.minimums),
            *(f"sum(weight * {self._look_up(exits.table, name, '-target')})" for name in exits.sums),
        ]
        return (
            "(WITH RECURSIVE paths (target, weight) AS (\n"
            f"SELECT unnest({self._roots_sql}), {self._dialect.format_double(1.0)}\nUNION ALL {step_query})\n"
            f"SELECT {self._dialect.build_array(aggregates)} FROM paths WHERE target < 0)"
        )


class _LambdaTraversal(_ArrayTraversal):
    """Loops with higher-order functions. A lambda's parameters have the plan's prefix, since they hide columns."""

    def _find_position(self, bins: FeatureBins, feature_index: int, value_sql: str) -> str:
        categories, value, position, stride = self._name_parameters("categories value position stride")
        strides_sql = ", ".join(str(1 << bit) for bit in reversed(range(len(bins.values).bit_length())))
        search_sql = (
            f"aggregate(array({strides_sql}), 0, ({position}, {stride}) -> "
            f"IF(get({categories}, {position} + {stride} - 1) <= {value}, {position} + {stride}, {position}), "
            f"{position} -> IF(get({categories}, {position} - 1) = {value}, {position}, NULL))"
        )
        categories_sql = self._context.read_array(get_category_table(bins, feature_index), "category")
        return _bind(categories, categories_sql, _bind(value, value_sql, search_sql))

    def _build_results(self, keys_sql: str) -> str:
        exits, routing, forks = self._context.exits, self._context.routing, self._node_table.forks
        keys, paths, path, root, total = self._name_parameters("row_keys paths path root total")
        target_sql = root if forks else self._build_descent(keys, root)
        paths_sql = f"transform({self._roots_sql}, {root} -> {_make_path(target_sql, '1D', 'true')})"
        if forks:
            [round_index] = self._name_parameters("round")
            round_count = 1 + routing.compute_longest_path(0 * routing.route_states, fork_length=1)
            paths_sql = (
                f"aggregate(sequence(1, {round_count}), {paths_sql}, ({paths}, {round_index}) -> flatten(transform({paths}, "
                f"{path} -> IF({path}.is_open, {self._build_fork_step(forks, keys, path)}, array({path})))))"
            )
        values_sql = {
            name: self._look_up(exits.table, name, f"-{path}.target") for name in exits.column_names
        }
        aggregates = [
            *(f"array_min(transform({paths}, {path} -> {values_sql[name]}))" for name in exits.minimums),
            *(
                f"aggregate({paths}, 0D, ({total}, {path}) -> {total} + {path}.weight * {values_sql[name]})"
                for name in exits.sums
            ),
        ]
        return _bind(keys, keys_sql, _bind(paths, paths_sql, self._dialect.build_array(aggregates)))

    def _build_descent(self, keys: str, target_sql: str) -> str:
        """Return SQL for the first negative target that a row reaches from `target_sql`."""
        # A loop cannot end early. Two nested loops shorten the iterations after the exit to a square root.
        range_sql = self._dialect.build_constant_array(
            "INTEGER", range(math.isqrt(self._node_table.max_step_count) + 1)
        )
        outer_node, outer_index, node, index = self._name_parameters("outer_node outer_index node index")
        inner_loop_sql = (
            f"aggregate({range_sql}, {outer_node}, ({node}, {index}) -> "
            f"IF({node} < 0, {node}, {self._build_step(keys, node)}))"
        )
        return (
            f"aggregate({range_sql}, {target_sql}, ({outer_node}, {outer_index}) -> "
            f"IF({outer_node} < 0, {outer_node}, {inner_loop_sql}))"
        )

    def _build_fork_step(self, forks: ModelTable, keys: str, path: str) -> str:
        """Return SQL for an array of paths: `path` closed at its next exit, and an open path for each fork there."""
        target, fork = self._name_parameters("target fork")
        first_sql, last_sql = self._build_fork_range(target)
        forked_path_sql = _make_path(
            self._look_up(forks, "fork_target", f"{fork} - 1"),
            f"{path}.weight * {self._look_up(forks, 'fraction', f'{fork} - 1')}",
            "true",
        )
        # A sequence cannot be empty, so its first item stands for the closed path.
        offset, closed_path_sql = (
            self._name_parameters("offset")[0],
            _make_path(target, f"{path}.weight", "false"),
        )
        return _bind(
            target,
            self._build_descent(keys, f"{path}.target"),
            f"transform(sequence({first_sql}, {last_sql} + 1), ({fork}, {offset}) -> "
            f"IF({offset} = 0, {closed_path_sql}, {forked_path_sql}))",
        )

    def _name_parameters(self, names: str) -> list[str]:
        return [self._prefix + name for name in names.split()]


def _bind(name: str, value_sql: str, body_sql: str) -> str:
    """Return SQL for `body_sql`, in which `name` is `value_sql`, evaluated once."""
    return f"transform(array({value_sql}), {name} -> {body_sql})[0]"


def _make_path(target_sql: str, weight_sql: str, is_open_sql: str) -> str:
    return f"named_struct('target', {target_sql}, 'weight', {weight_sql}, 'is_open', {is_open_sql})"
