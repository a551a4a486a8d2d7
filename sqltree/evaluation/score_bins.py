"""Queries that count rows in narrow bins of a score, for the curves of a classifier with too many scores to fetch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.evaluation.classification_counts import AdvantageGroups, ScoreGroups
from sqltree.learn.arrays import Floats

_MAX_CURVE_ELEMENTS = 2**22  # in the count arrays of all the classes' curves together
_MIN_SCORE_BINS = 16
_MAX_SCORE_BINS = 2**14


@dataclass(frozen=True)
class ScoreBinner:
    """Bins the rows of the aliased relation `relation_sql`, which has the columns `class_index` and `total_weight`.

    `class_count` includes the classes that were not seen in training, whose rows all have the first such index.
    """

    engine: Engine
    relation_sql: str
    class_count: int

    def bin_by_probability(self, probability_column: str) -> ScoreGroups:
        """Return the rows in bins of the log odds, which separate the small probabilities of a rare class."""
        clipped_sql = f"least(greatest({probability_column}, 1e-12), 1 - 1e-12)"
        return ScoreGroups(*self._fetch_bins(probability_column, f"ln({clipped_sql} / (1 - {clipped_sql}))"))

    def bin_by_advantage(
        self, probability_columns: Sequence[str], payoffs_sql: Sequence[Sequence[str]]
    ) -> list[AdvantageGroups]:
        """Return, for each decision, the rows in bins of its expected payoff minus that of their best other decision.

        `payoffs_sql` is indexed `[actual class][decision]`.
        """
        expected_payoffs, actual_payoffs = [], []
        for class_payoffs in zip(*payoffs_sql, strict=True):
            terms = map("{} * {}".format, probability_columns, class_payoffs, strict=True)
            expected_payoffs.append(f"({' + '.join(terms)})")
            class_arms = " ".join(f"WHEN {index} THEN {payoff}" for index, payoff in enumerate(class_payoffs))
            actual_payoffs.append(f"CASE class_index {class_arms} ELSE 0 END")
        advantage_bins = []
        for decision_index, expected_payoff in enumerate(expected_payoffs):
            other_indices = [index for index in range(len(expected_payoffs)) if index != decision_index]
            best_other_sql = self.engine.dialect.build_greatest(
                [expected_payoffs[index] for index in other_indices]
            )
            other_arms = " ".join(
                f"WHEN {expected_payoffs[index]} THEN {actual_payoffs[index]}" for index in other_indices
            )
            advantage_sql = f"({expected_payoff} - {best_other_sql})"
            profits_sql = [actual_payoffs[decision_index], f"CASE {best_other_sql} {other_arms} END"]
            # On a logarithmic scale, one huge amount does not put all other rows in one bin.
            binning_sql = f"sign({advantage_sql}) * ln(1 + abs({advantage_sql}))"
            advantage_bins.append(AdvantageGroups(*self._fetch_bins(advantage_sql, binning_sql, profits_sql)))
        return advantage_bins

    def _fetch_bins(self, score_sql: str, binning_sql: str, values_sql: Sequence[str] = ()) -> list[Floats]:
        """Return the mean of `score_sql` in equal-width bins of `binning_sql`, a monotonic transform of it. 0 is an edge.

        The class counts follow, and then the weighted sums of each of `values_sql`, of shape (bin_count, class_count).
        """
        bin_count = min(max(_MAX_CURVE_ELEMENTS // self.class_count**2, _MIN_SCORE_BINS), _MAX_SCORE_BINS)
        [(min_value, max_value)] = self.engine.fetch_all(
            f"SELECT min({binning_sql}), max({binning_sql}) FROM {self.relation_sql}"
        )
        if not math.isfinite(max_value - min_value):
            raise SqltreeError(
                "An entry of the matrix is infinite in some row. Filter such rows out in a query."
            )
        # The second term keeps the bin indices small if the scores differ only by rounding.
        value_range = max(max_value - min_value, abs(max_value) / bin_count) or 1.0
        bins_per_unit_sql = self.engine.dialect.format_double(bin_count / float(value_range))
        sums_sql = ", ".join(
            f"sum(total_weight * {sql}) AS sum_{index}"
            for index, sql in enumerate([score_sql, "1", *values_sql])
        )
        bin_keys, class_indices, *sums = self.engine.fetch_numpy(
            f"SELECT floor({binning_sql} * {bins_per_unit_sql}) AS bin_key, class_index, {sums_sql} "
            f"FROM {self.relation_sql} GROUP BY 1, 2"
        )
        unique_keys, bin_indices = np.unique(bin_keys, return_inverse=True)
        class_sums = np.zeros((len(sums), len(unique_keys), self.class_count))
        class_sums[:, bin_indices, class_indices.astype(np.int64)] = sums
        score_sums, counts, *value_sums = class_sums
        return [score_sums.sum(axis=1) / counts.sum(axis=1), counts, *value_sums]
