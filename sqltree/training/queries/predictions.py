"""Queries for the predictions that a finished fit gives its encoded rows, held out or not.

Each has the columns that `fetch_prediction_samples` reads. `prediction` is a regression model's prediction, or the
probability of the positive class.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from sqltree.learn.objectives import Objective
from sqltree.learn.tree_node import TreeNode
from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData, get_positive_class
from sqltree.sql.dialects import EngineDialect
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.folds import FoldedRows
from sqltree.training.queries.leaf_assignment import EncodedRowPredicates, compile_leaf_assignment
from sqltree.training.queries.row_hashing import compile_target_position

_MIN_LARGE_LEAF_WEIGHT = 200


def build_prediction_query(
    table: EncodedTable,
    from_sql: str,
    prediction_sql: str,
    is_held_out_sql: str,
    weight_sql: str = "weight",
    row_hash_sql: str = "row_hash",
) -> str:
    """Return the query for the rows of the FROM clause `from_sql`, which has the target columns of `table`."""
    return (
        f"SELECT {is_held_out_sql} AS is_held_out, {prediction_sql} AS prediction, target, "
        f"{'exposure' if table.has_exposure else 1} AS exposure, {weight_sql} AS weight, "
        f"{row_hash_sql} AS row_hash\nFROM {from_sql}"
    )


def copy_large_leaf_estimates(root: TreeNode, objective: Objective) -> None:
    """If a holdout validated the tree `root`, give the large leaves of its `pruned_copy` their final estimates.

    A row hardly moves such an estimate, so its residual stays unbiased. But one outlier in the holdout can move it far,
    and the residuals must then be measured from where the model predicts.
    """
    if root.pruned_copy and root.pruned_copy.count_leaves() == root.count_leaves():
        for node, node_copy in zip(root.iter_nodes(), root.pruned_copy.iter_nodes(), strict=False):
            if objective.compute_node_weight(node_copy.stats) >= _MIN_LARGE_LEAF_WEIGHT:
                node_copy.stats, node_copy.leaf_value = node.stats, node.leaf_value


def build_fold_prediction_query(
    dialect: EngineDialect,
    table: EncodedTable,
    folds: FoldedRows,
    objective: Objective,
    roots_by_fold: Mapping[int, TreeNode],
) -> str:
    """Return the query for the validation rows of each fold in `roots_by_fold`, predicted by that regression tree."""
    nodes = [*root.iter_nodes() for root in roots_by_fold.values()]
    summaries = objective.summarize_nodes(
        np.array([node.stats for node in nodes]).T, [node.leaf_value for node in nodes]
    )
    values_sql = {
        node: dialect.format_computed_double(summary.estimate[0])
        for node, summary in zip(nodes, summaries, strict=True)
    }
    writer = EncodedRowPredicates(table)
    trees_sql = {
        folds.compile_predicate(str(fold), inside=True): compile_leaf_assignment(root, writer, values_sql.get)
        for fold, root in roots_by_fold.items()
    }
    when_clauses = "\n".join(f"WHEN {predicate} THEN {tree_sql}" for predicate, tree_sql in trees_sql.items())
    return build_prediction_query(
        table,
        f"{folds.relation_sql} AS folded WHERE {' OR '.join(trees_sql)}",
        f"CASE {when_clauses} END",
        "true",
        "weight" if folds.is_weighted else "1",
        _compile_row_hash(dialect, table),
    )


def build_vote_prediction_query(
    dialect: EngineDialect, table: EncodedTable, roots: Sequence[TreeNode], model: ModelData
) -> str:
    """Return the query for the training rows of `table`, predicted by the voting trees of `model`, grown at `roots`."""
    assert isinstance(model.body, Ensemble)
    class_index, writer = get_positive_class(model), EncodedRowPredicates(table)
    votes_sql = {
        node: dialect.format_computed_double(
            model.body.compute_score_terms(tree_index, model_node, model.target)[class_index]
        )
        for tree_index, (root, tree) in enumerate(zip(roots, model.trees, strict=True))
        for node, model_node in zip(root.iter_nodes(), tree.nodes, strict=True)
    }
    return build_prediction_query(
        table,
        f"{table.exclude_validation_rows().relation_sql} AS encoded",
        "\n+ ".join(compile_leaf_assignment(root, writer, votes_sql.get) for root in roots),
        "false",
        "weight" if table.is_weighted else "1",
        _compile_row_hash(dialect, table),
    )


def _compile_row_hash(dialect: EngineDialect, table: EncodedTable) -> str:
    return dialect.hash_values(table.word_columns, compile_target_position(dialect, table.target_range))
