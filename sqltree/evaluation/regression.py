"""`RegressionReport`, the result of evaluating a regression model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sqltree.errors import make_not_found_error
from sqltree.evaluation.ranking import Ranking
from sqltree.evaluation.result import Evaluation, format_metric_table
from sqltree.learn.arrays import Floats
from sqltree.learn.regression_losses import resolve_regression_loss
from sqltree.model.tree import Node
from sqltree.text.formatting import drop_rounding_error, format_identifier


@dataclass(frozen=True)
class BinnedErrorStatistics:
    """The exact maximum error and within-bin sum of squares, for a regression with too many distinct predictions to
    fetch.

    The database computes them while it merges the predictions into bins, since the bins' means cannot give them.
    """

    max_error: float
    within_group_squares: float  # the sum of squared deviations of the actual values from their groups' means


@dataclass(frozen=True)
class IntervalSums:
    """The weight of the rows whose prediction interval of `level` holds the target, and the weighted sum of widths."""

    level: float
    covered_weight: float
    width_sum: float


@dataclass(frozen=True, repr=False, eq=False)
class RegressionReport(Evaluation):
    """A regression model's metrics on a set of rows. `print` shows the main ones, and each is an attribute.

    An error is the prediction minus the actual value. The arrays have one element per group of rows with the same
    leaf and prediction. Sums are weighted. With an exposure, the prediction here is the rate times the row's exposure.
    """

    predictions: Floats
    error_sums: Floats
    absolute_sums: Floats  # of the absolute errors
    square_sums: Floats  # of the squared errors
    min_actuals: Floats
    max_actuals: Floats
    exposure_sums: Floats  # equal to `group_weights` without an exposure
    loss_sums: Floats  # of the loss that the model's objective minimizes
    binned: BinnedErrorStatistics | None = field(default=None, kw_only=True)
    intervals: IntervalSums | None = field(default=None, kw_only=True)

    @property
    def coverage(self) -> float:
        """The fraction of the rows whose prediction interval holds the target, or NaN without intervals."""
        return self.intervals.covered_weight / self.rows if self.intervals else math.nan

    @property
    def interval_width(self) -> float:
        """The mean width of the prediction intervals, or NaN without any."""
        return self.intervals.width_sum / self.rows if self.intervals else math.nan

    @property
    def deviance(self) -> float:
        """The mean per row of the loss that the model was trained on, such as Poisson deviance or pinball loss."""
        return float(self.loss_sums.sum() / self.rows)

    @property
    def loss_name(self) -> str:
        """The name of the metric that measures the model's objective, such as "poisson_deviance" or "rmse"."""
        loss = resolve_regression_loss(self.model.options)
        return loss.metric_name.replace(" ", "_") if loss else "rmse"

    @property
    def mse(self) -> float:
        return float(self.square_sums.sum() / self.rows)

    @property
    def rmse(self) -> float:
        return math.sqrt(self.mse)

    @property
    def mae(self) -> float:
        return float(self.absolute_sums.sum() / self.rows)

    @property
    def bias(self) -> float:
        """The mean of the prediction minus the actual value."""
        scale = float(abs(self.predictions).max()) / 100 + self.rmse
        return drop_rounding_error(float(self.error_sums.sum() / self.rows), scale)

    @property
    def max_error(self) -> float:
        if self.binned:
            return self.binned.max_error
        return float(
            np.maximum(self.max_actuals - self.predictions, self.predictions - self.min_actuals).max()
        )

    @property
    def r2(self) -> float:
        # scikit-learn's convention for a constant target
        if self.min_actuals.min() == self.max_actuals.max():
            return float(self.mse == 0)
        # The total sum of squares is derived from the errors, since sums of the squared target would cancel.
        if self.binned:
            within_group_squares = self.binned.within_group_squares
        else:
            within_group_squares = compute_within_group_squares(
                self.square_sums, self.error_sums, self.group_weights
            )
        group_actual_means = self.predictions - self.predictions[0] - self.error_sums / self.group_weights
        between_group_squares = (
            self.group_weights
            @ (group_actual_means - np.average(group_actual_means, weights=self.group_weights)) ** 2
        )
        return float(1 - self.square_sums.sum() / (within_group_squares + between_group_squares))

    def get_metrics(self) -> dict[str, float]:
        return {
            "rows": self.rows,
            **({} if self.loss_name == "rmse" else {self.loss_name: self.deviance}),
            "rmse": self.rmse,
            "r2": self.r2,
            "mae": self.mae,
            "mse": self.mse,
            "bias": self.bias,
            "max_error": self.max_error,
            **({"coverage": self.coverage, "interval_width": self.interval_width} if self.intervals else {}),
        }

    def get_method_notes(self) -> list[str]:
        notes = super().get_method_notes()
        if exposure_name := self.model.exposure_name:
            notes.append(
                f"Each predicted rate is multiplied by the row's {format_identifier(exposure_name)}."
            )
        if self.intervals:
            notes.append(
                f"Coverage and width are those of the {100 * self.intervals.level:g}% prediction intervals."
            )
        return notes

    @property
    def _actual_sums(self) -> Floats:
        return self.predictions * self.group_weights - self.error_sums

    def _rank_rows(self, by: str) -> Ranking:
        if by != "prediction":
            raise make_not_found_error("ranking", by, ["prediction"], "a regression model")
        return Ranking.from_groups(self.predictions, self._actual_sums, self.group_weights)

    def _compute_leaf_columns(self, nodes: list[Node]) -> dict[str, Any]:
        mean_exposures = self._compute_node_means(self.exposure_sums, nodes)
        return {
            "training_mean": [node.observed_mean for node in nodes],
            "mean": self._compute_node_means(self._actual_sums, nodes) / mean_exposures,
            # A node's variance is that of its rows' rates, which does not determine the errors of their totals.
            "training_rmse": [
                math.nan if self.model.exposure_name else _compute_training_rmse(node) for node in nodes
            ],
            "rmse": np.sqrt(self._compute_node_means(self.square_sums, nodes)),
        }

    def _format_tables(self) -> Iterator[str]:
        yield format_metric_table(self._printed_lift[["top", "rows", "mean"]])


def compute_within_group_squares(square_sums: Floats, sums: Floats, weights: Floats) -> float:
    """Return the weighted sum of squared deviations of values from their group's mean, over all groups.

    Each array has one element per group: the weighted sum of squared values, the weighted sum of values, and the
    total weight.
    """
    return float(np.maximum(square_sums - sums**2 / weights, 0).sum())


def _compute_training_rmse(node: Node) -> float:
    if node.variance is None:
        return math.nan
    return math.sqrt(max(node.variance, 0) + (node.value - node.observed_mean) ** 2)
