"""Compilation of an ensemble's raw scores, which are sums over its trees."""

from collections.abc import Mapping, Sequence

from sqlglot import exp

from sqltree.compile.case_expression import compile_node_mean
from sqltree.compile.predicates import InputResolver
from sqltree.compile.scores import ScoreCompiler, compute_dot_product
from sqltree.model.ensemble import Ensemble
from sqltree.model.schema import Target
from sqltree.sql.builders import disable_codegen, make_double
from sqltree.sql.expressions import combine_terms

_MAX_CODEGEN_LEAVES = 500


def make_inline_score_compiler(
    ensemble: Ensemble, target: Target, resolve_input: InputResolver
) -> ScoreCompiler:
    """Return a compiler of the ensemble's predictions and probabilities that repeats each tree's CASE expression
    inline.
    """
    return ScoreCompiler(
        target,
        ensemble.link,
        lambda weights: compile_weighted_score_sum(ensemble, target, weights, resolve_input, {}),
    )


def compile_weighted_score_sum(
    ensemble: Ensemble,
    target: Target,
    score_weights: Sequence[float],
    resolve_input: InputResolver,
    leaf_columns: Mapping[int, str],
) -> exp.Expr:
    """Return SQL for the dot product of `score_weights` and the ensemble's raw scores (its per-class sums over trees,
    or single sum).

    `leaf_columns` maps a tree's index to a column that already holds its leaf id. Other trees are compiled inline.
    """

    def compile_tree(tree_index: int) -> exp.Expr:
        return compile_node_mean(
            ensemble.trees[tree_index],
            lambda node: compute_dot_product(
                score_weights, ensemble.compute_score_terms(tree_index, node, target)
            ),
            resolve_input,
            leaf_columns.get(tree_index),
        )

    tree_indices = {
        *ensemble.iter_tree_indices(score_index) for score_index, weight in enumerate(score_weights) if weight
    }
    sum_terms = [compile_tree(tree_index) for tree_index in sorted(tree_indices)]
    base_score = compute_dot_product(score_weights, ensemble.initial_scores)
    if base_score or not sum_terms:
        sum_terms.insert(0, make_double(base_score))
    return disable_codegen_if_large(ensemble, combine_terms(exp.Add, sum_terms))


def disable_codegen_if_large(ensemble: Ensemble, expression: exp.Expr) -> exp.Expr:
    """Return `expression`, marked as too large for the engine's code generator if `ensemble` has many leaves."""
    leaf_count = sum(len(tree.leaves) for tree in ensemble.trees)
    return disable_codegen(expression) if leaf_count > _MAX_CODEGEN_LEAVES else expression
