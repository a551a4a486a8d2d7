"""The behavior shared by all objectives whose leaves predict one number."""

from abc import abstractmethod
from typing import Self, override

import numpy as np

from sqltree.learn.arrays import Floats, Ints, divide_or_zero
from sqltree.learn.objectives.base import Objective
from sqltree.model.schema import Target


class NumericObjective(Objective):
    """An objective whose leaves predict one number, and whose impurity is a deviance. `stats[0]` is the weight.

    A subclass defines its statistics, `compute_response`, `compute_impurity` and `compute_explained_loss`.
    The validation losses here are quadratic in the leaf value; override them for a loss that is not.
    """

    significance_test = "f"
    supports_c45_corrections = False
    relative_loss_tolerance = 0.03  # the last half of the leaves only refines the steps of a smooth effect

    @property
    @override
    def error_metric_name(self) -> str:
        return "mean squared error"

    @abstractmethod
    def compute_explained_loss(self, stats: Floats, node_response: Floats) -> Floats:
        """Return the reduction in loss when each branch (a column of `stats`) predicts its own optimal value instead
        of `node_response`, its parent's prediction.
        """

    @override
    def configure_for_training(self, target: Target, root_stats: Floats, criterion: str = "gini") -> Self:
        return self

    @override
    def compute_weight(self, stats: Floats) -> Floats:
        return np.asarray(stats[0])

    @override
    def compute_node_weight(self, stats: Floats) -> float:
        return float(stats[0])

    @override
    def is_pure(self, stats: Floats) -> bool:
        return bool(self.compute_impurity(stats) == 0)

    @override
    def count_present_classes(self, stats: Floats) -> Ints:
        """Return 2 for each group: like two classes, a numeric target gives a split one degree of freedom."""
        return np.full(stats.shape[1:], 2)

    @override
    def compute_minority_weight(self, stats: Floats) -> None:
        return None

    @property
    @override
    def is_in_bits(self) -> bool:
        return False

    @property
    @override
    def has_scalar_response(self) -> bool:
        return True

    @override
    def apply_class_weights(self, stats: Floats) -> Floats:
        return stats

    @override
    def compute_split_cost(self, stats: Floats, node_response: Floats) -> Floats:
        # The omitted term is the deviance about the node's response, which would dominate the rounding error.
        return -self.compute_explained_loss(stats, node_response)

    @override
    def compute_gain_tolerance(self, stats: Floats) -> Floats:
        return np.asarray(1e-10 * self.compute_impurity(stats))

    @override
    def compute_gain_scale(self, impurity: Floats, weight: Floats) -> Floats:
        """Return each node's target variance, `impurity` / `weight`, which scales gain tolerances to the target's
        units.
        """
        return impurity / weight

    @override
    def compute_branch_order(self, stats: Floats) -> Floats:
        return self.compute_response(stats)

    @override
    def compute_category_order(self, stats: Floats, node_response: Floats, node_std: Floats) -> Floats:
        """Return each category's sort key: (its mean response - `node_response`) / `node_std`."""
        return np.round(divide_or_zero(self.compute_response(stats) - node_response, node_std), 10)

    @override
    def compute_leaf_value(self, stats: Floats) -> Floats:
        return self.compute_response(stats)[None]

    @override
    def predict_classes(self, leaf_values: Floats) -> None:
        return None

    @override
    def compute_risk(self, stats: Floats) -> Floats:
        return self.compute_impurity(stats)

    @override
    def compute_row_variance(self, stats: Floats) -> Floats:
        return divide_or_zero(self.compute_impurity(stats), self.compute_weight(stats))

    @override
    def compute_validation_loss(self, leaf_values: Floats, stats: Floats) -> Floats:
        mean_residual = self.compute_response(stats) - leaf_values[0]
        return np.asarray(self.compute_impurity(stats) + stats[0] * mean_residual**2)

    @override
    def compute_squared_validation_loss(self, leaf_values: Floats, stats: Floats) -> None:
        return None  # it would need the sums of the target's third and fourth powers

    @override
    def compute_scoring_loss(self, leaf_values: Floats, stats: Floats) -> Floats:
        return self.compute_validation_loss(leaf_values, stats)

    @override
    def calibrate_leaf_values(self, leaf_values: Floats, leaf_stats: Floats) -> None:
        """Add one constant to all non-root `leaf_values`, in place, so that the mean prediction equals the root's
        (column 0).
        """
        leaf_values[:, 1:] += leaf_values[:, :1] - np.average(leaf_values[0], weights=leaf_stats[0])

    @property
    @override
    def key_class_count(self) -> int:
        return 1

    @override
    def compile_row_key(self, node_sql: str, target_sql: str) -> str:
        return node_sql

    @override
    def compile_known_target_predicate(self, target_sql: str) -> None:
        return None
