"""Leaf masks as one join for each feature, and one for each tree's value."""

import math

import numpy as np

from sqltree.compile.forms.context import FormContext, build_bin_sql
from sqltree.compile.forms.row_join import (
    RowJoin,
    build_exact_sum,
    declare_probe_side,
    declare_range,
    join_categories,
    make_row_join,
    read_lookup_table,
)
from sqltree.compile.tables.caching import cache_per_object
from sqltree.compile.tables.feature_bins import FeatureBins
from sqltree.compile.tables.leaf_masks import MaskLayout, find_mask_layout, get_leaf_masks
from sqltree.compile.tables.storage import ModelTable
from sqltree.sql.dialects import InlineColumns
from sqltree.sql.lookup_grid import BinLookupGrid

_MIN_GRID_BOUNDS = 8  # fewer are searched faster by a CASE


def build_mask_join(context: FormContext) -> RowJoin:
    """Return the join that finds each row's leaves by their masks, and sums the columns of `context.exits` over them."""
    routing, prefix, sums = context.routing, context.prefix, context.exits.sums
    layout = find_mask_layout(routing)
    assert layout and not context.exits.minimums
    exit_count, tree_indices = len(routing.exit_nodes), range(layout.trees_per_group)
    # The last row has the value of a tree that only fills the last group.
    padded_exits_query = (
        f"SELECT exit_index, {', '.join(sums)} FROM {context.read_relation(context.exits.table)}\n"
        f"UNION ALL SELECT {exit_count}{', 0' * len(sums)}"
    )
    exit_joins = "".join(
        f"\nJOIN {prefix}exits AS exits_{index} ON exits_{index}.exit_index = exit_{index}"
        for index in tree_indices
    )
    results = []
    for name, values in sums.items():
        term_sql = " + ".join(f"exits_{index}.{name}" for index in tree_indices)
        if layout.group_count > 1:
            term_sql = build_exact_sum(term_sql, np.abs(values).max(), len(routing.roots), context.dialect)
        results.append(f"{term_sql} AS {name}")
    return make_row_join(
        context,
        f"WITH {prefix}exits AS MATERIALIZED (SELECT {declare_range('exit_index', 0, exit_count)} AS exit_index, "
        f"{', '.join(sums)} FROM ({padded_exits_query}))\n"
        f"SELECT row_id, {', '.join(results)} FROM ({_build_exits_query(context, layout)}){exit_joins}"
        + ("\nGROUP BY row_id" if layout.group_count > 1 else ""),
    )


def _build_exits_query(context: FormContext, layout: MaskLayout) -> str:
    """Return a query with a row for each source row and group of trees, which has the exit `exit_<j>` of each tree."""
    leaf_masks, group_count = get_leaf_masks(context.routing, layout), layout.group_count
    mask_joins = "".join(
        f"\nJOIN {read_lookup_table(context, table)} AS {table.name} "
        f"ON {table.name}.mask_key = bin_{index} * {group_count} + group_index"
        for index, table in enumerate(leaf_masks.masks)
    )
    words_sql = ", ".join(
        " & ".join(f"{table.name}.mask_{index}" for table in leaf_masks.masks) + f" AS word_{index}"
        for index in range(layout.word_count)
    )
    words_query = (
        f"SELECT row_id, group_index, {words_sql}\nFROM (SELECT *, CAST(unnest(range({group_count})) AS INTEGER) "
        f"AS group_index FROM {declare_probe_side(_build_bins_query(context))}){mask_joins}"
    )
    exits_sql = []
    for tree_index in range(layout.trees_per_group):
        word_index, slot = divmod(tree_index, layout.trees_per_word)
        mask_sql = f"word_{word_index}"
        if layout.trees_per_word > 1:
            mask_sql = f"(({mask_sql} >> {slot * layout.tree_bits}) & {2**layout.tree_bits - 1})"
        # The bits below the one that is set count its index. The top bit's index fits a BIGINT after the subtraction.
        bit_index_sql = f"bit_count(CAST({mask_sql} - 1 AS BIGINT))"
        exits_sql.append(f"first_exit_{tree_index} + {bit_index_sql} AS exit_{tree_index}")
    return (
        f"SELECT row_id, {', '.join(exits_sql)} FROM ({words_query})\n"
        f"JOIN {read_lookup_table(context, leaf_masks.groups)} ON tree_group = group_index"
    )


def _build_bins_query(context: FormContext) -> str:
    """Return a query for `row_id` and the column `bin_<i>` of each feature."""
    dialect = context.dialect
    from_clause, positions_sql = join_categories(context)
    bins_sql = []
    for index, bins in enumerate(context.routing.feature_bins):
        value_sql = f"input_{index}"
        if grid_tables := _build_grid_tables(bins, index):
            grid, cells, edges = grid_tables
            # The position ignores NULL, so that every row has a cell.
            position_sql = grid.compile_position(value_sql, -math.inf, math.inf, dialect)
            cell_sql = declare_range("cell", 0, grid.last_cell - grid.first_cell)
            from_clause += (
                f"\nJOIN (SELECT {cell_sql} AS cell, edge_index, edge FROM (SELECT cell, edge_index, "
                f"{dialect.get_array_element(context.read_array(edges, 'edge'), 'edge_index + 1')} AS edge "
                f"FROM {context.read_relation(cells)})) AS grid_{index} "
                f"ON grid_{index}.cell = {dialect.round_to_integer(position_sql)} - ({grid.first_cell})"
            )
            is_above_sql = f"{dialect.cast(value_sql, 'DOUBLE')} > grid_{index}.edge"
            bin_sql = (
                f"COALESCE(grid_{index}.edge_index + CAST({is_above_sql} AS INTEGER), {bins.missing_bin})"
            )
        else:
            bin_sql = build_bin_sql(bins, value_sql, positions_sql[index], dialect, str(bins.missing_bin))
        bins_sql.append(f"{bin_sql} AS bin_{index}")
    return f"SELECT row_id, {', '.join(bins_sql)} FROM {from_clause}"


@cache_per_object
def _build_grid_tables(
    bins: FeatureBins, feature_index: int
) -> tuple[BinLookupGrid, ModelTable, ModelTable] | None:
    """Return a feature's lookup grid, the nearest edge's index for each cell, and the edges; or None if it has no grid."""
    if bins.double_thresholds is None or len(bins.bounds) < _MIN_GRID_BOUNDS:
        return None
    edges = bins.double_thresholds.tolist()
    if not (grid := BinLookupGrid.from_edges(edges, -math.inf, math.inf)):
        return None
    edge_indices = grid.find_nearest_edges(edges)
    cell_columns: InlineColumns = {
        "cell": ("INTEGER", range(len(edge_indices))),
        "edge_index": ("INTEGER", edge_indices),
    }
    return (
        grid,
        ModelTable(f"cells_{feature_index}", cell_columns),
        ModelTable(f"edges_{feature_index}", {"edge": ("DOUBLE", edges)}),
    )
