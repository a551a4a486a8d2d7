"""The quantile of the residuals at each leaf of a boosting round's trees."""

from collections.abc import Callable, Sequence

from sqltree.engines.base import Engine
from sqltree.learn.objectives.quantile import build_quantile_query
from sqltree.learn.tree_node import TreeNode
from sqltree.training.queries.leaf_assignment import EncodedRowPredicates, compile_forest_assignment

# A larger leaf is sampled until about this many rows lie on the rarer side of its quantile. Each round draws anew, and
# takes a short step, so the sampling errors average out.
_SAMPLED_TAIL_ROWS = 300


def fetch_residual_quantiles(
    engine: Engine,
    score_table: str,
    predicates: EncodedRowPredicates,
    roots: Sequence[TreeNode],
    level: float,
    count_rows: Callable[[TreeNode], float],
    round_index: int,
) -> dict[TreeNode, float]:
    """Return the weighted quantile at `level` of target - score, for each node under `roots` at which training rows of
    `score_table` end. `count_rows` estimates the number of that table's rows at a node.
    """
    dialect, nodes = engine.dialect, [*root.iter_nodes() for root in roots]
    node_indices = {node: str(node_index) for node_index, node in enumerate(nodes)}
    sample_size = _SAMPLED_TAIL_ROWS / min(level, 1 - level)
    sample_fractions = [sample_size / max(count_rows(node), sample_size) for node in nodes]
    limit_table = dialect.build_inline_table(
        {
            "sampled_index": ("INTEGER", range(len(nodes))),
            "max_hash": ("DOUBLE", [fraction * dialect.hash_range for fraction in sample_fractions]),
        }
    )
    assigned_query = dialect.prevent_inlining(
        f"SELECT {compile_forest_assignment(roots, 'root_index', predicates, node_indices.__getitem__)} AS node_index, "
        f"target - score AS value, weight, row_hash FROM {score_table} WHERE NOT is_validation AND weight > 0"
    )
    round_hash = dialect.cast(dialect.hash_values_twice("row_hash", str(round_index), "1"), "DOUBLE")
    rows_query = (
        f"SELECT node_index, value, weight FROM ({assigned_query}) AS assigned "
        f"JOIN {limit_table} AS limits ON node_index = sampled_index WHERE {round_hash} <= max_hash"
    )
    quantile_rows = engine.fetch_all(build_quantile_query(rows_query, level, dialect))
    return {nodes[node_index]: quantile for node_index, quantile in quantile_rows}
