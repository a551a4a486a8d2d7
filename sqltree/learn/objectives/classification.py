"""The objective for a categorical target, with the impurity criteria for class counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np
lazy from scipy.special import gammaln

from sqltree.learn.arrays import WEIGHT_TOLERANCE, Floats, Ints, compute_x_log_x, divide_or_zero
from sqltree.learn.cost_matrix import CostMatrix
from sqltree.learn.objectives.base import NodeSummary, Objective
from sqltree.learn.objectives.boosting_losses import BoostingLoss, LogisticLoss, SoftmaxLoss
from sqltree.learn.objectives.quantization import compute_sum_bound
from sqltree.model.schema import Target
from sqltree.sql.dialects import Dialect

_CALIBRATION_ITERATIONS = 200


@dataclass(frozen=True)
class Classification(Objective):
    """The objective for a categorical target. `stats[c]` is the total weight of the rows of class c.

    `criterion` and `costs` are set by `configure_for_training`.
    """

    stat_count: int
    weight_step: float
    criterion: str = "gini"
    costs: CostMatrix | None = None

    significance_test = "chi_square"
    supports_c45_corrections = True
    relative_loss_tolerance = 0.0

    @property
    @override
    def error_metric_name(self) -> str:
        return "error rate"

    @override
    def configure_for_training(self, target: Target, root_stats: Floats, criterion: str = "gini") -> Self:
        return replace(self, criterion=criterion, costs=CostMatrix.from_target(target, root_stats))

    @override
    def compute_weight(self, stats: Floats) -> Floats:
        return np.asarray(stats[0] + stats[1] if len(stats) == 2 else stats.sum(axis=0))

    @override
    def compute_node_weight(self, stats: Floats) -> float:
        return float(sum(stats.tolist()))

    @override
    def compute_response(self, stats: Floats) -> Floats:
        """Return the fraction of the row weight that is in the last class, for each node or bin (a column of
        `stats`).
        """
        return divide_or_zero(stats[-1], self.compute_weight(stats))

    @override
    def is_pure(self, stats: Floats) -> bool:
        class_weights: list[float] = stats.tolist()
        total_weight = sum(class_weights)
        return total_weight - max(class_weights) <= WEIGHT_TOLERANCE * min(total_weight, 1)

    @override
    def count_present_classes(self, stats: Floats) -> Ints:
        return np.asarray((stats > 0).sum(axis=0))

    @override
    def compute_minority_weight(self, stats: Floats) -> Floats:
        return np.asarray(self.compute_weight(stats) - stats.max(axis=0))

    @property
    @override
    def is_in_bits(self) -> bool:
        return self.criterion in ("entropy", "gain_ratio", "k2", "dirichlet")

    @property
    @override
    def has_scalar_response(self) -> bool:
        return self.stat_count <= 2

    @override
    def apply_class_weights(self, stats: Floats) -> Floats:
        if self.costs is None or self.costs.split_weights is None:
            return stats
        return stats * self.costs.split_weights.reshape(-1, *[1] * (stats.ndim - 1))

    @override
    def compute_impurity(self, stats: Floats) -> Floats:
        """Return the impurity of each column of class weights in `stats`, summed over rows: Gini, entropy or Bayesian
        code length, as `criterion` selects.
        """
        stats = self.apply_class_weights(stats)
        if self.criterion in ("k2", "dirichlet"):
            return _compute_code_length(stats, 1 if self.criterion == "k2" else 1 / len(stats))
        total_weight = self.compute_weight(stats)
        if self.is_in_bits:
            return np.asarray(compute_x_log_x(total_weight) - compute_x_log_x(stats).sum(axis=0))
        if len(stats) == 2:
            return divide_or_zero(2 * stats[0] * stats[1], total_weight)
        return np.asarray(
            total_weight - divide_or_zero(np.einsum("i...,i...->...", stats, stats), total_weight)
        )

    @override
    def compute_split_cost(self, stats: Floats, node_response: Floats) -> Floats:
        return self.compute_impurity(stats)

    @override
    def compute_gain_tolerance(self, stats: Floats) -> Floats:
        rounding_error = 1e-14 * self.apply_class_weights(stats).sum(axis=0)
        return np.asarray(1e-10 * self.compute_impurity(stats) + rounding_error)

    @override
    def compute_gain_scale(self, impurity: Floats, weight: Floats) -> Floats:
        return np.ones(len(weight))

    @override
    def compute_branch_order(self, stats: Floats) -> Floats:
        stats = self.apply_class_weights(stats)
        return divide_or_zero(np.tensordot(np.arange(len(stats)), stats, axes=1), stats.sum(axis=0))

    @override
    def compute_category_order(self, stats: Floats, node_response: Floats, node_std: Floats) -> Floats:
        """Return each category's sort key for the subset search: the fraction of its weight that is in the first
        class.
        """
        return np.asarray(np.round(stats[0] / stats.sum(axis=0), 12))

    @property
    @override
    def cost_matrix(self) -> CostMatrix:
        assert self.costs, "configure_for_training has not been called"
        return self.costs

    @override
    def compute_leaf_value(self, stats: Floats) -> Floats:
        return self.cost_matrix.compute_probabilities(stats)

    @override
    def predict_classes(self, leaf_values: Floats) -> Ints:
        return np.asarray(leaf_values.argmax(axis=0))

    @override
    def compute_risk(self, stats: Floats) -> Floats:
        costs = self.cost_matrix
        return np.asarray(((stats.T * costs.prior_weights) @ costs.loss).min(axis=-1))

    @override
    def compute_row_variance(self, stats: Floats) -> Floats:
        return np.asarray(1 - (self.compute_leaf_value(stats) ** 2).sum(axis=0))

    @override
    def compute_validation_loss(self, leaf_values: Floats, stats: Floats) -> Floats:
        return np.asarray((stats.T * self._compute_row_losses(leaf_values)).sum(axis=-1))

    @override
    def compute_squared_validation_loss(self, leaf_values: Floats, stats: Floats) -> Floats:
        return np.asarray((stats.T * self._compute_row_losses(leaf_values) ** 2).sum(axis=-1))

    def _compute_row_losses(self, leaf_values: Floats) -> Floats:
        """Return the loss on one row of each actual class when each leaf takes the decision of lowest expected loss,
        with shape (leaves, classes).

        `leaf_values` are the leaves' class probabilities, of shape (classes, leaves).
        """
        costs = self.cost_matrix
        expected_loss = leaf_values.T @ costs.loss
        is_cheapest = expected_loss <= expected_loss.min(axis=-1, keepdims=True) + 1e-9 * costs.loss.max()
        return np.asarray(costs.prior_weights * costs.loss.T[np.argmax(is_cheapest, axis=-1)])

    @override
    def compute_scoring_loss(self, leaf_values: Floats, stats: Floats) -> Floats:
        weighted_counts = self.cost_matrix.apply_priors(stats)[:, None]
        return np.asarray(
            (weighted_counts * (1 - 2 * leaf_values + (leaf_values**2).sum(axis=0))).sum(axis=0)
        )

    @override
    def calibrate_leaf_values(self, leaf_values: Floats, leaf_stats: Floats) -> None:
        """Rescale the class probabilities `leaf_values` in place so that their mean over the training rows equals the
        root's.

        The root is column 0, and `leaf_stats` has the class weights that each node predicts. Uses iterative
        proportional fitting.
        """
        root_probabilities = leaf_values[:, :1].copy()
        leaf_weights = self.cost_matrix.prior_weights @ leaf_stats
        for _ in range(_CALIBRATION_ITERATIONS):
            mean_prediction = leaf_values @ leaf_weights / leaf_weights.sum()
            leaf_values[:, 1:] *= root_probabilities / np.maximum(mean_prediction, 1e-300)[:, None]
            leaf_values /= leaf_values.sum(axis=0)

    @property
    @override
    def key_class_count(self) -> int:
        return self.stat_count

    @property
    @override
    def quantization_steps(self) -> tuple[float, ...]:
        return (self.weight_step,)

    @override
    def compile_row_key(self, node_sql: str, target_sql: str) -> str:
        return f"{node_sql} * {self.stat_count} + {target_sql}"

    @override
    def compile_known_target_predicate(self, target_sql: str) -> str:
        return f"{target_sql} >= 0"  # a class that is absent from training is encoded as -1

    @override
    def compile_row_statistics(self, target_sql: str, weight_sql: str | None, dialect: Dialect) -> list[str]:
        """Return SQL for a row's weight, its only statistic: the query groups by class, which gives the class
        weights.
        """
        return [self._compile_weight(weight_sql, dialect)]

    @override
    def summarize_nodes(self, stats: Floats, leaf_values: Sequence[Floats | None]) -> list[NodeSummary]:
        class_counts = [
            tuple(map(self.round_weight, node_class_counts)) for node_class_counts in stats.clip(0).T.tolist()
        ]
        observed_probabilities = self.compute_leaf_value(np.array(class_counts).T).T.tolist()
        return [
            NodeSummary(
                tuple(node_probabilities if leaf_value is None else leaf_value.tolist()), node_class_counts
            )
            for node_class_counts, node_probabilities, leaf_value in zip(
                class_counts, observed_probabilities, leaf_values, strict=True
            )
        ]

    @override
    def create_boosting_loss(self) -> BoostingLoss:
        weight_bound = compute_sum_bound(self.weight_step)  # no row's gradient exceeds 1 in magnitude
        if self.stat_count == 2:
            return LogisticLoss(weight_bound)
        return SoftmaxLoss(weight_bound, self.stat_count)

    @override
    def compile_target_rarity(self, stats: Floats, target_sql: str, dialect: Dialect) -> str:
        """Return SQL for the weight of an average class over that of the row's class."""
        when_clauses = " ".join(
            f"WHEN {class_index} THEN {dialect.format_double(float(stats.mean() / class_weight))}"
            for class_index, class_weight in enumerate(stats)
            if class_weight > 0
        )
        return f"CASE {target_sql} {when_clauses} ELSE 1 END"

    @override
    def scale_steps(self, factor: int) -> Self:
        return replace(self, weight_step=self.weight_step * factor)

    @override
    def list_leaf_votes(self, leaf_values: Floats) -> tuple[Ints, Ints, Floats]:
        leaf_indices, class_indices = np.nonzero(leaf_values)
        return leaf_indices, class_indices, leaf_values[leaf_indices, class_indices]

    @override
    def compile_out_of_bag_error(self, votes_sql: str, target_sql: str, dialect: Dialect) -> tuple[str, str]:
        rank_sql = "row_number() OVER (PARTITION BY voted_row_id ORDER BY vote_sum DESC, class_index ASC)"
        ranked_votes_sql = f"(SELECT *, {rank_sql} AS vote_rank FROM {votes_sql} AS class_votes)"
        return (
            f"(SELECT * FROM {ranked_votes_sql} AS ranked_votes WHERE vote_rank = 1)",
            f"CASE WHEN class_index = {target_sql} THEN 0 ELSE 1 END",
        )

    @override
    def compute_out_of_bag_error_bound(self, max_vote: float) -> float:
        return compute_sum_bound(self.weight_step)


def _compute_code_length(class_counts: Floats, pseudo_count: float) -> Floats:
    """Return -log2 of the marginal likelihood of `class_counts` under a Dirichlet prior of `pseudo_count` per class."""
    prior_total = pseudo_count * len(class_counts)
    code_length_in_nats = (
        gammaln(class_counts.sum(axis=0) + prior_total)
        - gammaln(prior_total)
        - (gammaln(class_counts + pseudo_count) - gammaln(pseudo_count)).sum(axis=0)
    )
    return np.asarray(code_length_in_nats / np.log(2))
