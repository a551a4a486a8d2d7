"""The metrics of a classifier, in two mixins: of its predicted labels, and of its probabilities."""

import math
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from sqltree.errors import SqltreeError
from sqltree.evaluation.classification_counts import (
    MIN_PROBABILITY,
    ClassificationCounts,
    ClassLossSums,
    ScoreGroups,
)
from sqltree.evaluation.ranking import Ranking, divide_or_nan
from sqltree.learn.arrays import Floats
from sqltree.model.schema import Value


class LabelMetrics(ClassificationCounts):
    """The metrics that compare the predicted class with the actual class."""

    @property
    def confusion(self) -> pd.DataFrame:
        """Observed row counts, by actual class (index) and predicted class (columns)."""
        return self._build_crosstab(self._predicted_classes, self.classes, "predicted")

    @property
    def decisions(self) -> pd.DataFrame:
        """Observed row counts, by actual class (index) and the action chosen under the payoff matrix (columns)."""
        return self._build_crosstab(self._decision_indices, self.target.decisions, "decision")

    @property
    def accuracy(self) -> float:
        return float(self._confusion_matrix.trace() / self._confusion_matrix.sum())

    @property
    def error_rate(self) -> float:
        return 1 - self.accuracy

    @property
    def observed_accuracy(self) -> float:
        """Accuracy without reweighting the classes to their priors."""
        return float(self._correct_counts.sum() / self.rows)

    @property
    def precision(self) -> float:
        return float(self._precisions[self._positive_index])

    @property
    def recall(self) -> float:
        return float(self._recalls[self._positive_index])

    def f_score(self, beta: float = 1.0) -> float:
        """Return the F-beta score of the positive class, in which recall counts `beta` times as much as precision."""
        if not (isinstance(beta, Real) and 0 <= beta < math.inf):
            raise SqltreeError(f"beta must be a number of at least 0, not {beta!r}.")
        return float(self._compute_f_scores(beta)[self._positive_index])

    @property
    def f1(self) -> float:
        return self.f_score()

    @property
    def macro_f1(self) -> float:
        return float(np.nanmean(self._compute_f_scores(1)))

    @property
    def balanced_accuracy(self) -> float:
        return float(np.nanmean(self._recalls))

    @property
    def geometric_mean(self) -> float:
        """The geometric mean of the recalls of the classes present."""
        recalls = self._recalls[~np.isnan(self._recalls)]
        return float(np.exp(np.log(recalls).mean())) if recalls.all() else 0.0

    @property
    def kappa(self) -> float:
        """Cohen's kappa."""
        confusion_matrix = self._confusion_matrix
        chance_agreement = (
            confusion_matrix.sum(axis=0) @ confusion_matrix.sum(axis=1) / confusion_matrix.sum() ** 2
        )
        return float(divide_or_nan(self.accuracy - chance_agreement, 1 - chance_agreement))

    @property
    def rank_error(self) -> float:
        """The mean distance in rank between the actual and the predicted class of an ordered target."""
        if not self.target.ordered:
            raise SqltreeError(
                f"rank_error needs an ordered target. Train with ordinal=[{self.target.name!r}]."
            )
        ranks = np.arange(len(self.target.classes))
        return self._average_over_known_classes(np.abs(self._predicted_classes[:, None] - ranks))

    @cached_property
    def _confusion_matrix(self) -> Floats:
        """The weight of each actual class (axis 0) and predicted class (axis 1), rescaled to the priors."""
        return _sum_by_outcome(self._reweighted_counts, self._predicted_classes, len(self.classes))

    @property
    def _correct_counts(self) -> Floats:
        """The weight of the correctly classified rows in each group of equally scored rows, not rescaled to the
        priors.
        """
        return np.take_along_axis(self.counts, self._predicted_classes[:, None], axis=1)[:, 0]

    @property
    def _precisions(self) -> Floats:
        return np.asarray(
            divide_or_nan(self._confusion_matrix.diagonal(), self._confusion_matrix.sum(axis=0))
        )

    @property
    def _recalls(self) -> Floats:
        return np.asarray(
            divide_or_nan(self._confusion_matrix.diagonal(), self._confusion_matrix.sum(axis=1))
        )

    def _compute_f_scores(self, beta: float) -> Floats:
        confusion_matrix = self._confusion_matrix
        f_score_denominators = beta**2 * confusion_matrix.sum(axis=1) + confusion_matrix.sum(axis=0)
        return np.asarray(divide_or_nan((1 + beta**2) * confusion_matrix.diagonal(), f_score_denominators))

    def _build_crosstab(
        self, outcome_indices: NDArray[np.intp], outcomes: Sequence[Value], axis_name: str
    ) -> pd.DataFrame:
        """Return a data frame of row counts by actual class (index) and outcome (columns, titled `axis_name`).

        An outcome is a predicted class or a decision. `outcome_indices` gives the index into `outcomes` for each
        group of equally scored rows.
        """
        counts = _sum_by_outcome(self.counts, outcome_indices, len(outcomes))
        return pd.DataFrame(
            counts if self.weight else counts.astype(np.int64),
            index=pd.Index(self.classes, name="actual"),
            columns=pd.Index(tuple(outcomes), name=axis_name),
        )


def _sum_by_outcome(
    group_class_counts: Floats, outcome_indices: NDArray[np.intp], outcome_count: int
) -> Floats:
    """Return the total weight of each actual class (axis 0) for each outcome, a predicted class or a decision (axis
    1).

    `group_class_counts` has shape (group_count, class_count). `outcome_indices` has the outcome of each group of
    rows.
    """
    return np.array(
        [np.bincount(outcome_indices, class_counts, outcome_count) for class_counts in group_class_counts.T]
    )


class ProbabilityMetrics(ClassificationCounts):
    """The metrics of the predicted probabilities: ranking quality, losses and calibration."""

    @property
    def auc(self) -> float:
        """The area under the ROC curve. With more than two classes, the mean one-vs-rest AUC of those present."""
        if len(self.classes) == 2 or np.isnan(self._aucs).all():
            return float(self._aucs[self._positive_index])
        return float(np.nanmean(self._aucs))

    @property
    def ks(self) -> float:
        """The Kolmogorov-Smirnov distance between the predicted probabilities of the positive class's rows and of the
        rest.
        """
        return self._rankings[self._positive_index].ks

    @property
    def average_precision(self) -> float:
        return self._rankings[self._positive_index].average_precision

    @property
    def roc(self) -> pd.DataFrame:
        """The ROC curve of the positive class, with one point per distinct probability."""
        ranking = self._rankings[self._positive_index]
        return pd.DataFrame(
            {
                "threshold": ranking.thresholds,
                "false_positive_rate": ranking.false_positive_rates,
                "true_positive_rate": ranking.true_positive_rates,
            }
        )

    @cached_property
    def loss_sums(self) -> ClassLossSums:
        """The weighted sums of log loss and squared probability errors by actual class, before reweighting to the
        priors.
        """
        if self.binned:
            return self.binned.loss_sums
        probabilities = self.probabilities
        log_losses = -np.log(probabilities.clip(MIN_PROBABILITY, 1))
        other_class_squares = (probabilities**2).sum(axis=1, keepdims=True) - probabilities**2
        loss_matrices = (log_losses, (1 - probabilities) ** 2, other_class_squares)
        return ClassLossSums(*((self.counts * loss_matrix).sum(axis=0) for loss_matrix in loss_matrices))

    @property
    def log_loss(self) -> float:
        """The mean log loss in nats. A probability of 0 is clipped to machine epsilon, a loss of about 36."""
        return self._average_class_sums(self.loss_sums.log_loss) + 0.0  # adding 0.0 turns -0.0 into 0.0

    @property
    def brier(self) -> float:
        """The mean squared error of the probabilities, summed over the classes, and halved for two classes."""
        squared_error_sums = self.loss_sums.actual_class_squares + self.loss_sums.other_class_squares
        return self._average_class_sums(squared_error_sums) / (2 if len(self.classes) <= 2 else 1)

    @property
    def gini_coefficient(self) -> float:
        """2 AUC - 1, which credit scoring calls the Gini coefficient or the accuracy ratio."""
        return 2 * self.auc - 1

    @property
    def gini(self) -> float:
        """The Gini impurity of the evaluated rows within each leaf, averaged over rows."""
        leaf_counts = np.array(
            [self._sum_by_node(class_counts) for class_counts in self._reweighted_counts.T]
        )
        return float(
            1 - np.nansum(divide_or_nan(leaf_counts**2, leaf_counts.sum(axis=0))) / leaf_counts.sum()
        )

    @property
    def observed_rate(self) -> float:
        """The weighted share of the rows whose actual class is the positive class."""
        return float(self.counts[:, self._positive_index].sum() / self.rows)

    @property
    def predicted_rate(self) -> float:
        """The mean predicted probability of the positive class."""
        return float(self.probabilities[:, self._positive_index] @ self.group_weights / self.rows)

    @property
    def calibration(self) -> pd.DataFrame:
        """The positive class's predicted and observed rate in 10 equal-width probability bins, omitting empty ones."""
        return self.calibration_in(10)

    def calibration_in(self, bins: int) -> pd.DataFrame:
        """Return the positive class's predicted and observed rate in `bins` equal-width probability bins, omitting
        empty ones.
        """
        if not (isinstance(bins, Integral) and bins > 0):
            raise SqltreeError(f"bins must be a whole number of at least 1, not {bins!r}.")
        score_groups = self._get_probability_groups(self._positive_index)
        reweighted_counts = score_groups.counts * self._prior_factors
        group_weights = reweighted_counts.sum(axis=1)
        bin_edges = np.linspace(0, 1, bins + 1)
        used_bin_indices, group_bin_indices = np.unique(
            np.searchsorted(bin_edges[1:-1], score_groups.scores), return_inverse=True
        )
        bin_weights = np.bincount(group_bin_indices, group_weights)
        return pd.DataFrame(
            {
                "low": bin_edges[used_bin_indices],
                "high": bin_edges[used_bin_indices + 1],
                "rows": bin_weights,
                "predicted": divide_or_nan(
                    np.bincount(group_bin_indices, score_groups.scores * group_weights), bin_weights
                ),
                "observed": divide_or_nan(
                    np.bincount(group_bin_indices, reweighted_counts[:, self._positive_index]), bin_weights
                ),
            }
        )

    @cached_property
    def _rankings(self) -> list[Ranking]:
        """For each class, the cumulative one-vs-rest counts by descending predicted probability, which give its ROC
        curve.
        """
        return [
            self._rank_groups(self._get_probability_groups(class_index), class_index)
            for class_index in range(len(self.classes))
        ]

    @cached_property
    def _aucs(self) -> Floats:
        return np.array([ranking.auc for ranking in self._rankings])

    def _get_probability_groups(self, class_index: int) -> ScoreGroups:
        if self.binned:
            return self.binned.by_probability[class_index]
        return ScoreGroups(self.probabilities[:, class_index], self.counts)

    def _rank_groups(self, score_groups: ScoreGroups, positive_class_index: int) -> Ranking:
        reweighted_counts = score_groups.counts * self._prior_factors
        return Ranking.from_groups(
            score_groups.scores, reweighted_counts[:, positive_class_index], reweighted_counts.sum(axis=1)
        )

    def _average_class_sums(self, loss_sums_by_class: Floats) -> float:
        """Return the mean loss per row, given the loss summed over each actual class, with the classes reweighted to
        their priors.
        """
        return float(loss_sums_by_class @ self._prior_factors / self._reweighted_counts.sum())
