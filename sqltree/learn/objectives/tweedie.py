"""The objective and the boosting loss for counts and amounts: Poisson, gamma and Tweedie deviance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self, override

import numpy as np

from sqltree.learn.arrays import Floats, Ints, divide_or_zero
from sqltree.learn.objectives.base import NodeSummary
from sqltree.learn.objectives.boosting_losses import BoostingLoss, LossDerivatives, ScoreColumns
from sqltree.learn.objectives.numeric import NumericObjective
from sqltree.learn.objectives.quantization import compute_sum_bound, quantize_sql, round_significant
from sqltree.learn.regression_losses import TweedieDeviance
from sqltree.model.ensemble import Link
from sqltree.sql.dialects import Dialect

ZERO_RATE_FRACTION = 1e-3
"""The prediction for rows whose targets are all 0, relative to the mean rate. A prediction of 0 would have an infinite
deviance."""

_MAX_LOG_RATIO = 30  # of a boosted rate to the mean rate; keeps exp() within the range of every engine


@dataclass(frozen=True)
class Tweedie(NumericObjective):
    """Regression of a rate y per unit of exposure e, by `loss`. Without the column `exposure`, e is 1.

    The statistics are the sums of w, of w * e if there is an exposure, and of w * e times each of y, y² and the deviance
    of `mean` for y. The deviance of any other prediction follows from those.

    Attributes:
        mean: The rate of all the training rows.
        mean_exposure: Their exposure per unit of weight.
        rows_per_event: The row weight in which one positive target is expected; 0 if no target is 0.
        prior_exposure: The exposure at the rate `mean` that is added to each leaf, as in rpart.
        exposure_step, rate_step, square_step, deviance_step: The quantization steps. The first is None without exposure.
        squared_total_bound: An upper bound on the sum of w * (e * y)².
    """

    loss: TweedieDeviance
    mean: float
    mean_exposure: float
    rows_per_event: float = field()
    prior_exposure: float
    weight_step: float
    exposure_step: float | None
    rate_step: float
    square_step: float
    deviance_step: float
    squared_total_bound: float
    stat_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stat_count", len(self.quantization_steps))

    @property
    @override
    def error_metric_name(self) -> str:
        return self.loss.metric_name

    @property
    def exposure_sql(self) -> str:
        """SQL for a row's exposure."""
        return "exposure" if self.exposure_step else "1"

    @staticmethod
    def _get_exposure(stats: Floats) -> Floats:
        return np.asarray(stats[-4])  # the weight, if there is no exposure

    @override
    def compute_response(self, stats: Floats) -> Floats:
        """Return the observed rate of each node or bin (a column of `stats`)."""
        return divide_or_zero(stats[-3], self._get_exposure(stats))

    @override
    def compute_explained_loss(self, stats: Floats, node_response: Floats | float) -> Floats:
        return self._get_exposure(stats) * self.loss.compute_loss(self.compute_response(stats), node_response)

    @override
    def compute_impurity(self, stats: Floats) -> Floats:
        """Return the deviance about each group's own rate, or 0 where it is within the rounding error."""
        deviance = stats[-1] - self.compute_explained_loss(stats, self.mean)
        rounding_error = 64 * stats[0] * self.deviance_step + 1e-12 * stats[-1]
        return np.asarray(np.where((deviance > rounding_error) & (stats[-3] > 0), deviance, 0.0))

    @override
    def compute_row_variance(self, stats: Floats) -> Floats:
        """Return the exposure-weighted variance of the rows' rates."""
        mean_square = divide_or_zero(stats[-2], self._get_exposure(stats))
        return np.asarray(np.maximum(mean_square - self.compute_response(stats) ** 2, 0))

    @override
    def compute_dispersion(self, stats: Floats) -> Floats:
        """Return Pearson's statistic per row. The deviance per row is far below it if most targets are 0."""
        return divide_or_zero(
            self.compute_row_variance(stats) * self._get_exposure(stats),
            stats[0] * np.maximum(self.compute_response(stats), 0) ** self.loss.power,
        )

    @override
    def compute_category_order(self, stats: Floats, node_response: Floats, node_std: Floats) -> Floats:
        return np.round(divide_or_zero(self.compute_response(stats), node_response), 10)

    @override
    def compute_leaf_value(self, stats: Floats) -> Floats:
        rate = divide_or_zero(
            stats[-3] + self.prior_exposure * self.mean, self._get_exposure(stats) + self.prior_exposure
        )
        return np.where(rate > 0, rate, ZERO_RATE_FRACTION * self.mean)[None]

    @override
    def compute_risk(self, stats: Floats) -> Floats:
        if not self.prior_exposure:
            return self.compute_impurity(stats)
        return self.compute_validation_loss(self.compute_leaf_value(stats), stats)

    @override
    def compute_validation_loss(self, leaf_values: Floats, stats: Floats) -> Floats:
        return self.compute_impurity(stats) + self.compute_explained_loss(stats, leaf_values[0])

    @override
    def calibrate_leaf_values(self, leaf_values: Floats, leaf_stats: Floats) -> None:
        """Multiply all non-root `leaf_values` by one factor, in place, so that the predicted total is the observed."""
        exposures = self._get_exposure(leaf_stats)
        leaf_values[:, 1:] *= divide_or_zero(leaf_values[0, 0] * exposures.sum(), leaf_values[0] @ exposures)

    @property
    @override
    def quantization_steps(self) -> tuple[float, ...]:
        exposure_steps = (self.exposure_step,) if self.exposure_step else ()
        return (self.weight_step, *exposure_steps, self.rate_step, self.square_step, self.deviance_step)

    @override
    def compile_row_statistics(self, target_sql: str, weight_sql: str | None, dialect: Dialect) -> list[str]:
        quantized_weight_sql = weighted_exposure_sql = self._compile_weight(weight_sql, dialect)
        statistic_expressions = [quantized_weight_sql]
        if self.exposure_step:
            weighted_exposure_sql = f"{quantized_weight_sql} * exposure"
            statistic_expressions.append(quantize_sql(weighted_exposure_sql, self.exposure_step, dialect))
        deviance_sql = self.loss.compile_loss(target_sql, dialect.format_double(self.mean), dialect)
        return statistic_expressions + [
            quantize_sql(f"{weighted_exposure_sql} * {term_sql}", step, dialect)
            for term_sql, step in (
                (target_sql, self.rate_step),
                (f"{target_sql} * {target_sql}", self.square_step),
                (deviance_sql, self.deviance_step),
            )
        ]

    @override
    def summarize_nodes(self, stats: Floats, leaf_values: Sequence[Floats | None]) -> list[NodeSummary]:
        summaries = []
        for leaf_value, own_value, rate, variance in zip(
            leaf_values,
            self.compute_leaf_value(stats)[0],
            map(round_significant, self.compute_response(stats)),
            self.compute_row_variance(stats) * (self.compute_impurity(stats) > 0),
            strict=True,
        ):
            estimate = round_significant(own_value if leaf_value is None else leaf_value[0])
            observed_rate = None if rate == estimate else rate
            summaries.append(NodeSummary((estimate,), (), round_significant(variance, 9), observed_rate))
        return summaries

    @override
    def create_boosting_loss(self) -> BoostingLoss:
        exposure_unit = self.mean_exposure * max(self.rows_per_event, 1)
        loss_scale = exposure_unit * self.mean ** (2 - self.loss.power)
        squared_gradient_bound = self.squared_total_bound / (
            exposure_unit * self.mean
        ) ** 2 + compute_sum_bound(self.weight_step + self.deviance_step / loss_scale)
        return TweedieLoss(squared_gradient_bound, self, exposure_unit, loss_scale=loss_scale)

    @override
    def compile_target_rarity(self, stats: Floats, target_sql: str, dialect: Dialect) -> str:
        """Return SQL for the row's total relative to the mean total."""
        return f"{target_sql} * {self.exposure_sql} / {dialect.format_double(self.mean * self.mean_exposure)}"

    @override
    def scale_steps(self, factor: int) -> Self:
        return replace(
            self,
            weight_step=self.weight_step * factor,
            exposure_step=self.exposure_step and self.exposure_step * factor,
            rate_step=self.rate_step * factor,
            square_step=self.square_step * factor,
            deviance_step=self.deviance_step * factor,
        )

    @override
    def list_leaf_votes(self, leaf_values: Floats) -> tuple[Ints, Ints, Floats]:
        leaf_count = len(leaf_values)
        return np.arange(leaf_count), np.zeros(leaf_count, dtype=np.int64), leaf_values[:, 0]

    @override
    def compile_out_of_bag_error(self, votes_sql: str, target_sql: str, dialect: Dialect) -> tuple[str, str]:
        prediction_sql = f"vote_sum / {dialect.cast('vote_count', 'DOUBLE')}"
        return (
            votes_sql,
            f"{self.exposure_sql} * {self.loss.compile_loss(target_sql, prediction_sql, dialect)}",
        )

    @override
    def compute_out_of_bag_error_bound(self, max_vote: float) -> float:
        # The deviance is unbounded as a prediction nears 0, so this allows for many times that of the mean.
        return compute_sum_bound(self.deviance_step) / ZERO_RATE_FRACTION


@dataclass(frozen=True)
class TweedieLoss(BoostingLoss):
    """The deviance of `objective`, with the logarithm of the rate as the score.

    Rates are divided by their mean, so that the target's unit has no effect. Exposures are divided by `exposure_unit`,
    in which one positive target is expected, so that `l2` counts such events.
    """

    objective: Tweedie
    exposure_unit: float

    link = Link.LOG

    @property
    @override
    def metric_name(self) -> str:
        return self.objective.loss.metric_name

    @override
    def compute_base_scores(self, stats: Floats) -> Floats:
        return np.log(self.objective.compute_leaf_value(stats))

    @override
    def compute_max_increments(self, newton_steps: Floats) -> Floats:
        """Return the magnitude of the increment that minimizes each leaf's deviance.

        A Newton step is linear in the ratio of the observed to the predicted rate, so it overshoots if that is extreme.
        """
        power = self.objective.loss.power
        observed, predicted = np.maximum(
            [1 + (2 - power) * newton_steps, 1 - (power - 1) * newton_steps], 1e-9
        )
        return np.asarray(np.abs(np.log(observed / predicted)))

    @override
    def compile_totals(self, columns: ScoreColumns, dialect: Dialect) -> tuple[str, str]:
        objective = self.objective
        exposure_sql = f"{objective.exposure_sql} / {dialect.format_double(objective.mean_exposure)}"
        observed_sql = f"{exposure_sql} * {columns.target} / {dialect.format_double(objective.mean)}"
        # Gamma deviance measures relative errors, so each prediction counts as 1.
        if not objective.loss.allows_zero:
            return f"{observed_sql} / {columns.prediction}", exposure_sql
        return observed_sql, f"{exposure_sql} * {columns.prediction}"

    @override
    def compile_predictions(
        self,
        scores_query: str,
        columns: ScoreColumns,
        carried_columns: str,
        row_identity: str,
        dialect: Dialect,
    ) -> str:
        log_ratio_sql = f"{columns.score} - {dialect.format_double(math.log(self.objective.mean))}"
        ratio_sql = f"exp(greatest(least({log_ratio_sql}, {_MAX_LOG_RATIO}), -{_MAX_LOG_RATIO}))"
        return f"SELECT *, {ratio_sql} AS {columns.prediction} FROM ({scores_query}) AS raw_scores"

    @override
    def compile_derivatives(self, columns: ScoreColumns, dialect: Dialect) -> LossDerivatives:
        objective, predicted_sql = self.objective, columns.prediction
        power, format_double = objective.loss.power, dialect.format_double
        actual_sql = f"({columns.target} / {format_double(objective.mean)})"
        factor_sql = exposure_sql = f"({objective.exposure_sql} / {format_double(self.exposure_unit)})"
        if power > 1:
            factor_sql += f" * power({predicted_sql}, {format_double(1 - power)})"
        return LossDerivatives(
            loss=f"{exposure_sql} * {objective.loss.compile_loss(actual_sql, predicted_sql, dialect)}",
            negative_gradient=f"{factor_sql} * ({actual_sql} - {predicted_sql})",
            hessian=(
                f"{factor_sql} * ({format_double(power - 1)} * {actual_sql} "
                f"+ {format_double(2 - power)} * {predicted_sql})"
            ),
        )
