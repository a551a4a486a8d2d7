"""The grouped class counts and probabilities from which all classification metrics are computed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sqltree.evaluation.ranking import divide_or_nan
from sqltree.evaluation.result import Evaluation
from sqltree.learn.arrays import Floats
from sqltree.model.schema import Target, Value

MIN_PROBABILITY = float(np.finfo(float).eps)  # log loss clips probabilities to at least this


@dataclass(frozen=True)
class ScoreGroups:
    """Class counts for groups of rows with the same score, such as a class probability."""

    scores: Floats  # (group_count,)
    counts: Floats  # (group_count, class_count)


@dataclass(frozen=True)
class AdvantageGroups(ScoreGroups):
    """Rows scored by a decision's expected payoff minus that of their best other decision, with the actual profits.

    The profits are weighted sums in the shape of `counts`, and are 0 for a class that was not seen in training.
    """

    profits: Floats  # if the rows get the decision
    alternative_profits: Floats  # if they get their best other decision


@dataclass(frozen=True)
class ClassLossSums:
    """Weighted sums of per-row losses, each of shape (class_count,) and indexed by the rows' actual class."""

    log_loss: Floats  # of -ln(probability of the actual class)
    actual_class_squares: Floats  # of (1 - probability of the actual class)²
    other_class_squares: Floats  # of the squared probabilities of all other classes


@dataclass(frozen=True)
class BinnedScoreStatistics:
    """Exact loss sums and class counts in narrow score bins, for a classifier with too many distinct scores to fetch.

    The database computes them, because they cannot be derived from the mean probabilities that are fetched instead.
    """

    loss_sums: ClassLossSums
    by_probability: list[ScoreGroups]  # one per class


@dataclass(frozen=True, repr=False, eq=False)
class ClassificationCounts(Evaluation):
    """The weight of each actual class, and the predicted probabilities, in each group of rows with the same leaf and
    scores.
    """

    classes: tuple[Value, ...]  # the model's classes, then any unseen ones, which have probability 0
    label: Value  # the positive class for precision, recall, lift and the curves
    counts: Floats  # (group_count, class_count)
    probabilities: Floats  # (group_count, class_count)
    target: Target  # the model's target, with the priors and payoff matrix of this evaluation
    binned: BinnedScoreStatistics | None = None
    threshold: float | None = None  # the probability from which the positive class was predicted
    # (group_count,) indices into `target.decisions`, unless `target.choose_decision` gives them
    group_decisions: NDArray[np.intp] | None = None
    profit_sums: Floats | None = None  # (class_count,) by actual class, if payoffs depend on the row
    # One per decision, if the database had to compute them: payoffs depend on the row, or scores are binned.
    advantage_bins: list[AdvantageGroups] | None = None

    @cached_property
    def _positive_index(self) -> int:
        return self.classes.index(self.label)

    @cached_property
    def _prior_factors(self) -> Floats:
        """One weight multiplier per class, which makes the evaluated class totals proportional to the class priors.

        It is 1 if there are no priors, and for a class that has no rows or was not seen in training.
        """
        class_weight_factors = np.ones(len(self.classes))
        if self.target.priors is not None:
            class_totals = self.counts.sum(axis=0)[: len(self.target.priors)]
            present_class_indices = np.flatnonzero(class_totals)
            priors = np.array(self.target.priors)[present_class_indices]
            if priors.any():
                class_weight_factors[present_class_indices] = (
                    priors / priors.sum() * class_totals.sum() / class_totals[present_class_indices]
                )
        return class_weight_factors

    @cached_property
    def _reweighted_counts(self) -> Floats:
        """The class counts of each group of rows, rescaled so that the class totals are proportional to the priors."""
        return self.counts * self._prior_factors

    @cached_property
    def _predicted_classes(self) -> NDArray[np.intp]:
        """The predicted class index for each group of equally scored rows.

        It is the decision or, if the decisions are actions other than the classes, the model's own predicted class.
        """
        if self.target.decisions_are_classes:
            return self._decision_indices
        return self._apply_to_probabilities(self.model.target.choose_class)

    @cached_property
    def _decision_indices(self) -> NDArray[np.intp]:
        """The index in `target.decisions` of the decision for each group of equally scored rows."""
        if self.group_decisions is not None:
            return self.group_decisions
        return self._apply_to_probabilities(self.target.choose_decision)

    def restore_model_predictions(self) -> Self:
        """Return a copy whose decisions are the model's own, so that `target.payoff` only gives their profit.

        Return this object if a threshold or columns chose the decisions, or if the matrix has other decisions.
        """
        if self.group_decisions is not None or self.target.decisions != self.model.target.decisions:
            return self
        return replace(self, group_decisions=self._apply_to_probabilities(self.model.target.choose_decision))

    def _apply_to_probabilities(self, choose_index: Callable[[list[float]], int]) -> NDArray[np.intp]:
        """Return `choose_index` of the training classes' probabilities, for each group of equally scored rows."""
        return np.array(list(map(choose_index, self.probabilities[:, : len(self.target.classes)].tolist())))

    def _average_over_known_classes(self, values_by_group_and_class: NDArray[Any]) -> float:
        """Return the mean over rows of `values_by_group_and_class`, with the classes reweighted to their priors.

        The array has one row per group of equally scored rows, and one column per training class. Rows of other
        classes are ignored.
        """
        weights = self._reweighted_counts[:, : len(self.target.classes)]
        return float(divide_or_nan((weights * values_by_group_and_class).sum(), weights.sum()))
