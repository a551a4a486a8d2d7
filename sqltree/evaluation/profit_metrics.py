"""The metrics of a classifier's decisions under a profit or loss matrix."""

import math

import numpy as np
lazy import pandas as pd

from sqltree.errors import SqltreeError
from sqltree.evaluation.classification_counts import AdvantageGroups, ClassificationCounts
from sqltree.evaluation.ranking import Ranking, divide_or_nan
from sqltree.learn.arrays import Floats
from sqltree.model.schema import find_value_index
from sqltree.text.formatting import drop_rounding_error


class ProfitMetrics(ClassificationCounts):
    """Mean profit, mean loss and the profit curve, under a matrix of the payoff of each decision for each actual
    class.
    """

    @property
    def has_payoffs(self) -> bool:
        """Whether there is a profit or loss matrix, of numbers or of columns."""
        return self.target.payoff is not None or self.profit_sums is not None

    @property
    def mean_profit(self) -> float:
        if self.profit_sums is not None:
            known_weight = self._reweighted_counts[:, : len(self.target.classes)].sum()
            return float(divide_or_nan(self.profit_sums @ self._prior_factors, known_weight))
        mean_profit = self._average_over_known_classes(self._payoff.T[self._decision_indices])
        return drop_rounding_error(mean_profit, self.target.payoff_scale)

    @property
    def mean_loss(self) -> float:
        return 0.0 - self.mean_profit  # unary minus would turn 0.0 into -0.0

    def profit_curve(self, decision: object = None) -> pd.DataFrame:
        """Return a data frame of the total profit at each share `top` of the rows that get `decision`.

        Rows are ranked by the expected payoff of `decision` minus that of their best other decision, which the
        remaining rows get. The default decision is the one with the highest payoff for the positive class.
        """
        groups = self._get_advantage_groups(self._resolve_decision(decision))
        profits, alternative_profits, weights = (
            class_sums @ self._prior_factors
            for class_sums in (groups.profits, groups.alternative_profits, groups.counts)
        )
        ranking = Ranking.from_groups(groups.scores, profits - alternative_profits, weights)
        return pd.DataFrame(
            {
                "top": ranking.weight_shares,
                "rows": ranking.weight_shares * ranking.total_weight,
                "advantage": ranking.thresholds,
                "profit": alternative_profits.sum() + ranking.positives,
            }
        )

    @property
    def _payoff(self) -> Floats:
        """The profit of each decision (axis 1) for each training class (axis 0). Raises `SqltreeError` if there is no
        such matrix.
        """
        if self.target.payoff is None:
            raise SqltreeError(
                "This needs a profit or loss matrix. Give profit={actual class: {decision: value}} or "
                "loss=... to evaluate or to train."
            )
        return np.array(self.target.payoff)

    def _resolve_decision(self, decision: object = None) -> int:
        """Return the payoff matrix's column index for `decision`, by default for the one that pays most for the
        positive class.

        Raise `SqltreeError` if `decision` is unknown, or if there is no matrix with at least two decisions.
        """
        decisions = self.target.decisions
        if self.has_payoffs and len(decisions) < 2:
            raise SqltreeError(
                "Ranking by profit needs two decisions to choose between. Add one to the matrix."
            )
        if decision is None:
            class_index = self.target.get_class_index(self.label)
            if self.profit_sums is None:
                return int(self._payoff[class_index].argmax())
            return int(
                np.argmax([groups.profits[:, class_index].sum() for groups in self.advantage_bins or ()])
            )
        return find_value_index(decision, decisions, "decision", "the matrix")

    def _get_advantage_groups(self, decision_index: int) -> AdvantageGroups:
        """Return the rows, scored by the expected payoff of `decision_index` minus that of the best other decision."""
        if self.advantage_bins:
            return self.advantage_bins[decision_index]
        payoffs = np.pad(
            self._payoff, ((0, len(self.classes) - len(self._payoff)), (0, 0))
        )  # 0 for unseen classes
        expected_payoffs = self.probabilities @ payoffs
        other_payoffs = np.where(np.arange(payoffs.shape[1]) == decision_index, -math.inf, expected_payoffs)
        return AdvantageGroups(
            expected_payoffs[:, decision_index] - other_payoffs.max(axis=1),
            self.counts,
            self.counts * payoffs[:, decision_index],
            self.counts * payoffs.T[other_payoffs.argmax(axis=1)],
        )
