"""The losses of gradient boosting, each with its link function, base scores and derivatives in SQL."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, override

import numpy as np

from sqltree.learn.arrays import Floats
from sqltree.learn.objectives.quantization import compute_quantization_step, quantize_sql
from sqltree.model.ensemble import Link
from sqltree.sql.dialects import Dialect

# Log odds are clipped to this magnitude, which keeps exp() and ln() within the range of every engine.
_MAX_LOG_ODDS = 30


class ScoreColumns(NamedTuple):
    """SQL for the columns of boosting's score table, which has one row per training row and score.

    Attributes:
        target: The target value, or the class index.
        score_index: Which of the training row's scores this is; for softmax, the class that it stands for.
        score: The base score plus the leaf values of the trees so far.
        prediction: The probability or rate that the score implies, added by `BoostingLoss.compile_predictions`.
    """

    target: str
    score_index: str
    score: str
    prediction: str


class LossDerivatives(NamedTuple):
    """SQL for one row's unweighted loss and its derivatives by the score. `hessian` is None if it is always 1."""

    loss: str
    negative_gradient: str
    hessian: str | None


@dataclass(frozen=True)
class BoostingLoss(ABC):
    """A twice-differentiable loss on raw scores.

    Attributes:
        squared_gradient_bound: An upper bound on the weighted sum of squared gradients at the base scores,
            from which the quantization steps of gradients and losses are derived.
        loss_scale: The factor that converts the loss of `compile_derivatives` to the target's units.
        quantile_level: If set, a leaf's step is this quantile of its residuals, and not Newton's step.
    """

    squared_gradient_bound: float
    loss_scale: float = field(default=1.0, kw_only=True)
    quantile_level: float | None = field(default=None, kw_only=True)

    link: ClassVar[Link]
    """The function that converts scores to predictions."""

    @property
    def metric_name(self) -> str:
        """The name under which the validation loss is reported."""
        return "mean squared error" if self.link is Link.IDENTITY else "log loss"

    @property
    def score_count(self) -> int:
        """The number of scores per row, which is the number of trees per boosting round."""
        return 1

    @abstractmethod
    def compute_base_scores(self, stats: Floats) -> Floats:
        """Return the initial raw scores (the mean target, or log odds) that minimize the loss, given the rows' summed
        target statistics `stats`.
        """

    def compute_max_increments(self, newton_steps: Floats) -> Floats:
        """Return the largest magnitude that the increment of each leaf may have, given its Newton step."""
        return np.full_like(newton_steps, np.inf)

    def compile_totals(self, columns: ScoreColumns, dialect: Dialect) -> tuple[str, str]:
        """Return SQL for one row's observed and predicted total, relative to the mean. Only a log link has them."""
        raise NotImplementedError

    def compile_predictions(
        self,
        scores_query: str,
        columns: ScoreColumns,
        carried_columns: str,
        row_identity: str,
        dialect: Dialect,
    ) -> str:
        """Return the SELECT `scores_query` with a column added for the probability or rate that each raw score implies,
        or unchanged if this loss needs none.

        `carried_columns` lists all the query's columns, and `row_identity` the columns that identify a training row.
        Both are comma-separated.
        """
        return scores_query

    @abstractmethod
    def compile_derivatives(self, columns: ScoreColumns, dialect: Dialect) -> LossDerivatives:
        """Return SQL for one row's loss, negative gradient and hessian, over the target, score and prediction in
        `columns`.
        """


@dataclass(frozen=True)
class SquaredErrorLoss(BoostingLoss):
    """Squared error, for a numeric target. `compute_mean` converts target sums to the mean target."""

    compute_mean: Callable[[Floats], float]

    link = Link.IDENTITY

    @override
    def compute_base_scores(self, stats: Floats) -> Floats:
        return np.array([self.compute_mean(stats)])

    @override
    def compile_derivatives(self, columns: ScoreColumns, dialect: Dialect) -> LossDerivatives:
        """Return SQL for one row's loss, (target - score)², and negative gradient, target - score. The hessian is
        None, meaning 1.
        """
        residual_sql = f"({columns.target} - {columns.score})"
        return LossDerivatives(f"{residual_sql} * {residual_sql}", residual_sql, None)


@dataclass(frozen=True)
class LogisticLoss(BoostingLoss):
    """Log loss for two classes. The one score is the log odds of the second class."""

    link = Link.LOGISTIC

    @override
    def compute_base_scores(self, stats: Floats) -> Floats:
        log_counts = _compute_log_counts(stats)
        return np.asarray(log_counts[1:] - log_counts[0])

    @override
    def compile_predictions(
        self,
        scores_query: str,
        columns: ScoreColumns,
        carried_columns: str,
        row_identity: str,
        dialect: Dialect,
    ) -> str:
        inverse_odds_sql = f"exp(-greatest(least({columns.score}, {_MAX_LOG_ODDS}), -{_MAX_LOG_ODDS}))"
        return f"SELECT *, 1 / (1 + {inverse_odds_sql}) AS {columns.prediction} FROM ({scores_query}) AS raw_scores"

    @override
    def compile_derivatives(self, columns: ScoreColumns, dialect: Dialect) -> LossDerivatives:
        target_column, probability_column = columns.target, columns.prediction
        likelihood_sql = (
            f"CASE WHEN {target_column} = 1 THEN {probability_column} ELSE 1 - {probability_column} END"
        )
        return LossDerivatives(
            loss=_compile_log_loss(likelihood_sql, dialect),
            negative_gradient=f"({target_column} - {probability_column})",
            hessian=f"{probability_column} * (1 - {probability_column})",
        )


@dataclass(frozen=True)
class SoftmaxLoss(BoostingLoss):
    """Multinomial log loss, with one score per class."""

    class_count: int

    link = Link.SOFTMAX

    @property
    @override
    def score_count(self) -> int:
        return self.class_count

    @override
    def compute_base_scores(self, stats: Floats) -> Floats:
        return np.asarray(_compute_log_counts(stats) - np.log(stats.sum()))

    @override
    def compile_predictions(
        self,
        scores_query: str,
        columns: ScoreColumns,
        carried_columns: str,
        row_identity: str,
        dialect: Dialect,
    ) -> str:
        score_column, window_clause = columns.score, f"OVER (PARTITION BY {row_identity})"
        odds_sql = f"exp(greatest({score_column} - max({score_column}) {window_clause}, -{_MAX_LOG_ODDS}))"
        quantized_odds_sql = quantize_sql(odds_sql, compute_quantization_step(self.class_count), dialect)
        return (
            f"SELECT {carried_columns}, odds / sum(odds) {window_clause} AS {columns.prediction}\n"
            f"FROM (SELECT *, {quantized_odds_sql} AS odds FROM ({scores_query}) AS raw_scores) AS class_odds"
        )

    @override
    def compile_derivatives(self, columns: ScoreColumns, dialect: Dialect) -> LossDerivatives:
        probability_column = columns.prediction
        is_actual_class_sql = f"{columns.target} = {columns.score_index}"
        # All scores are updated at once, so each takes a shorter step: the factor K / (K - 1) of Friedman (2001).
        hessian_factor = dialect.format_double(self.class_count / (self.class_count - 1))
        return LossDerivatives(
            loss=f"CASE WHEN {is_actual_class_sql} THEN {_compile_log_loss(probability_column, dialect)} ELSE 0 END",
            negative_gradient=f"(CASE WHEN {is_actual_class_sql} THEN 1 ELSE 0 END - {probability_column})",
            hessian=f"{probability_column} * (1 - {probability_column}) * {hessian_factor}",
        )


def _compute_log_counts(class_counts: Floats) -> Floats:
    """Return the logarithm of each class count, counting an absent class as at most half a row."""
    absent_class_pseudo_count = min(class_counts[class_counts > 0].min(), 1) / 2
    return np.log(np.where(class_counts > 0, class_counts, absent_class_pseudo_count))


def _compile_log_loss(probability_sql: str, dialect: Dialect) -> str:
    return f"-ln(greatest({probability_sql}, {dialect.format_double(math.exp(-_MAX_LOG_ODDS))}))"
