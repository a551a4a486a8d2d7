"""The quantile of the target at each node of a tree, computed in the database."""

from sqltree.learn.objectives.quantile import (
    LEVEL_TOLERANCE,
    build_cumulative_fraction_query,
    build_quantile_query,
)
from sqltree.scoring.scored_rows import ScoredRows

_BUCKETS_PER_LEAF = 2000


def fetch_node_quantiles(scored_rows: ScoredRows, level: float) -> dict[int, float]:
    """Return the weighted quantile at `level` of the target of `scored_rows`, by the id of each node that has rows.

    Only the leaves' rows are sorted. Each leaf passes to its ancestors one value for each of `_BUCKETS_PER_LEAF` ranges
    of rank, so the rank of an internal node's quantile can be off by one such range. A leaf's is exact, because a range
    ends at `level`, and each is represented by its value nearest to it.
    """
    tree, dialect = scored_rows.model.tree, scored_rows.engine.dialect
    weight_sql = f"CAST({scored_rows.weight_sql} AS DECIMAL(38, 15))" if scored_rows.weight_sql else "1"
    rows_query = (
        f"SELECT * FROM (SELECT {scored_rows.node_column}, {dialect.cast(scored_rows.target_sql, 'DOUBLE')}, {weight_sql} "
        f"FROM {scored_rows.from_clause}) AS scored (node_index, value, weight) WHERE value IS NOT NULL AND weight > 0"
    )
    distance_sql = f"(cumulative_fraction - {dialect.format_double(level + LEVEL_TOLERANCE)})"
    buckets_query = (
        f"SELECT node_index AS end_index, CASE WHEN min({distance_sql}) > 0 THEN min(value) ELSE max(value) END AS value, "
        f"sum(weight) AS weight FROM ({build_cumulative_fraction_query(rows_query, dialect)}) AS ranked_rows "
        f"GROUP BY node_index, ceil({distance_sql} * {_BUCKETS_PER_LEAF})"
    )
    paths = {0: [0]}
    for node in tree.nodes[1:]:
        paths[node.id] = [*paths[tree.parents[node.id]], node.id]
    path_table = dialect.build_inline_table(
        {
            "path_end": ("INTEGER", [node_id for node_id, path in paths.items() for _ in path]),
            "node_index": ("INTEGER", [*path for path in paths.values()]),
        }
    )
    node_values_query = (
        f"SELECT node_index, value, weight FROM ({buckets_query}) AS buckets "
        f"JOIN {path_table} AS paths ON end_index = path_end"
    )
    return dict(scored_rows.engine.fetch_all(build_quantile_query(node_values_query, level, dialect)))
