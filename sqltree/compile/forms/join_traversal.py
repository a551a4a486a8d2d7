"""The node table as one join for each step of all rows, for an engine with vectorized joins."""

from sqltree.compile.forms.context import FormContext, build_keys_sql
from sqltree.compile.forms.row_join import (
    CARRIED_COLUMNS_SQL,
    RowJoin,
    aggregate_exits,
    declare_probe_side,
    declare_range,
    join_categories,
    make_row_join,
)
from sqltree.compile.tables.node_table import get_node_table

# An iteration copies its rows, which costs as much as several steps. But only an iteration drops finished rows.
_STEPS_PER_ITERATION = 4
_MAX_FIRST_STEPS = 24  # each step builds its own hash table
_MAX_SINGLE_PATH_STEPS = 64  # a recursive query stores every row, so one tree avoids it up to this depth


def build_join_traversal(context: FormContext) -> RowJoin:
    """Return the join that routes each row from every root through the node table, and aggregates its exits.

    A chain of joins takes most rows to their exits, and a recursive query continues with the others.
    """
    prefix, dialect = context.prefix, context.dialect
    node_table = get_node_table(context.routing)
    from_clause, positions_sql = join_categories(context)
    inputs_sql = [f"input_{index}" for index in range(len(positions_sql))]
    keys_query = (
        f"SELECT {CARRIED_COLUMNS_SQL}, {build_keys_sql(context, inputs_sql, positions_sql)} AS row_keys "
        f"FROM {from_clause}"
    )
    path_columns = CARRIED_COLUMNS_SQL + (", weight" if node_table.forks else "")

    def build_steps(query: str, step_count: int) -> str:
        for _ in range(step_count):
            query = (
                f"SELECT {path_columns}, row_keys, "
                "left_target + right_offset * CAST(row_keys[key_position] > threshold AS INTEGER) AS target\n"
                f"FROM ({query}) JOIN {prefix}nodes ON node = target"
            )
        return f"SELECT {path_columns}, target FROM ({query})"

    keys_sql = declare_probe_side(f"SELECT * FROM {prefix}keys", "row_index")
    # A cross join gives each batch of rows one tree, whose nodes then stay in the processor's cache.
    roots_query = (
        f"SELECT *, {dialect.format_double(1.0)} AS weight FROM {keys_sql}\n"
        f"CROSS JOIN {dialect.build_inline_table({'target': ('INTEGER', node_table.roots)})}"
    )
    first_step_count = min(node_table.typical_step_count, _MAX_FIRST_STEPS)
    has_one_root = len(node_table.roots) == 1
    max_chain_length = _MAX_SINGLE_PATH_STEPS if has_one_root else first_step_count + _STEPS_PER_ITERATION
    is_chain = not node_table.forks and node_table.max_step_count <= max_chain_length
    if is_chain:
        paths_query = build_steps(roots_query, node_table.max_step_count)
    else:
        unfinished_query = "SELECT * FROM " + declare_probe_side(
            f"SELECT * FROM {prefix}paths JOIN {prefix}keys USING (row_id) WHERE target >= 0"
        )
        iteration_query = build_steps(unfinished_query, _STEPS_PER_ITERATION)
        if node_table.forks:
            iteration_query += (
                f"\nUNION ALL SELECT row_id, weight * fraction, fork_target FROM {prefix}paths "
                f"JOIN {context.read_relation(node_table.forks)} ON fork_exit = ~target"
            )
        paths_query = f"{build_steps(roots_query, first_step_count)}\nUNION ALL ({iteration_query})"
    return make_row_join(
        context,
        f"WITH RECURSIVE {prefix}keys AS ({keys_query}),\n"
        f"{prefix}nodes AS MATERIALIZED ({_build_nodes_query(context)}),\n"
        f"{prefix}paths AS ({paths_query})\n"
        + aggregate_exits(context, f"(SELECT * FROM {prefix}paths WHERE target < 0)", "~target"),
        carries_columns=is_chain and has_one_root,
    )


def _build_nodes_query(context: FormContext) -> str:
    """Return a query for the nodes. An exit is a node that leads to itself, so that an inner join keeps a finished row."""
    nodes, dialect = get_node_table(context.routing).nodes, context.dialect
    exit_count, node_count = len(context.routing.exit_nodes), len(nodes.columns["node"][1])
    all_nodes_sql = (
        f"(SELECT node, key_position, threshold, left_target, right_target FROM {context.read_relation(nodes)}\n"
        "UNION ALL SELECT node, 1, 0, node, node "
        f"FROM (SELECT CAST({dialect.build_series(str(-exit_count), '0')} AS INTEGER) AS node))"
    )
    node_sql, left_sql, right_sql = (
        declare_range(name, -exit_count, node_count - 1) for name in ("node", "left_target", "right_target")
    )
    return (
        f"SELECT {node_sql} AS node, CAST(key_position AS BIGINT) AS key_position, threshold, {left_sql} AS left_target, "
        f"{right_sql} - {left_sql} AS right_offset FROM {all_nodes_sql}"
    )
