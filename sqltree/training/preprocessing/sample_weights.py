"""Rescale sample weights to sum to their effective sample size, and convert a fitted model back to the user's units.

The learner reads every sum of weights as a number of observations. Rescaling makes that true of sample weights,
whatever their unit.
"""

from dataclasses import dataclass, replace

from sqltree.engines.base import Engine
from sqltree.learn.objectives.quantization import compute_quantization_step, quantize_sql, round_significant
from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelBody
from sqltree.model.rule_set import Rule, RuleSet
from sqltree.model.tree import Node, Tree

_MIN_RELATIVE_WEIGHT = 1e-100  # PostgreSQL raises an error if a product underflows


def compute_weight_scale(
    engine: Engine, weight_sql: str, from_clause: str, row_count: int, max_weight: float
) -> tuple[float, float]:
    """Return the divisor that makes the weights sum to Kish's effective sample size, and that size.

    The size is sum(w)^2 / sum(w^2) over the `row_count` rows of `from_clause`, whose positive weights `weight_sql`
    are at most `max_weight`. The sums are quantized, so that the result does not depend on row order.
    """
    dialect, quantization_step = engine.dialect, compute_quantization_step(row_count)
    relative_weight_sql = (
        f"greatest({weight_sql} / {dialect.format_double(max_weight)}, "
        f"{dialect.format_double(_MIN_RELATIVE_WEIGHT)})"
    )
    [(weight_sum, squared_weight_sum)] = engine.fetch_all(
        f"SELECT sum({quantize_sql('relative_weight', quantization_step, dialect)}), "
        f"sum({quantize_sql('relative_weight * relative_weight', quantization_step, dialect)}) "
        f"FROM (SELECT {relative_weight_sql} AS relative_weight {from_clause}) AS weights"
    )
    return max_weight * squared_weight_sum / weight_sum, weight_sum * weight_sum / squared_weight_sum


@dataclass(frozen=True)
class WeightConverter:
    """Converts a model's counts from rescaled training weights to the user's weights, by multiplying them by `scale`.

    `step` is the quantization step of a rescaled weight, which bounds the counts' rounding error.
    """

    scale: float
    step: float

    def convert_body(self, body: ModelBody) -> ModelBody:
        """Return a copy of the tree, rule set or ensemble `body`, with its row counts and split improvements
        multiplied by `scale`.
        """
        if isinstance(body, Ensemble):
            trees = tuple(map(self._convert_tree, body.trees))
            return replace(body, trees=trees, root=self._convert_node(body.root))
        if isinstance(body, RuleSet):
            rules = tuple(map(self._convert_rule, body.rules))
            return replace(body, rules=rules, root=self._convert_node(body.root))
        return self._convert_tree(body)

    def _convert_tree(self, tree: Tree) -> Tree:
        return Tree(tuple(map(self._convert_node, tree.nodes)))

    def _convert_rule(self, rule: Rule) -> Rule:
        covered_counts = tuple(map(self._convert_count, rule.covered_counts))
        return replace(rule, node=self._convert_node(rule.node), covered_counts=covered_counts)

    def _convert_node(self, node: Node) -> Node:
        split = node.split
        return replace(
            node,
            row_count=self._convert_count(node.row_count),
            class_counts=tuple(map(self._convert_count, node.class_counts)),
            split=split and replace(split, improvement=round_significant(split.improvement * self.scale)),
        )

    def _convert_count(self, staged_count: float) -> float:
        """Return `staged_count` times `scale`, rounded to a non-zero integer if it is within quantization error of
        one.
        """
        converted_count = staged_count * self.scale
        max_rounding_error = self.step * (1000 * self.scale + 10 * converted_count)
        nearest_integer = float(round(converted_count))
        return (
            nearest_integer
            if nearest_integer and abs(converted_count - nearest_integer) <= max_rounding_error
            else round_significant(converted_count)
        )
