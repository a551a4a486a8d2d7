"""Score rules by their pessimistic error, and select the subset of an ordered rule list with the lowest cost."""

from dataclasses import dataclass

import numpy as np

from sqltree.learn.arrays import Bools, Floats, Ints, Segments, divide_or_zero, sum_by_group
from sqltree.learn.cost_matrix import CostMatrix
from sqltree.learn.pruning.pessimistic import compute_pessimistic_errors
from sqltree.learn.rules.predicates import RuleOverlaps

_CONDITION_PENALTY = 0.5  # the errors that a rule must prevent for each of its conditions
_MAX_DEFAULT_DECISION_CANDIDATES = 3
_REMOVAL_BATCH_DIVISOR = 20  # one elimination step removes at most the remaining rule count divided by this


class RuleLoss:
    """The pessimistic loss of a rule's decision under the class priors and the loss matrix.

    A row's *loss* is what the decision costs on it. Its *benefit* is what the decision saves compared with the
    mean of the other decisions. Both are in units of the mean loss of a misclassification, so without priors or
    a loss matrix they are the misclassified and the correctly classified weight.

    *Outcomes* are arrays of shape (3, ...) that hold total weight, loss and benefit. They add across row groups.
    """

    def __init__(self, costs: CostMatrix, confidence: float, observation_weight: float) -> None:
        self._confidence, self._observation_weight = confidence, observation_weight
        mean_loss = costs.loss[costs.loss > 0].mean() if costs.loss.any() else 1.0
        # Shape (class_count, decision_count).
        self._loss = costs.loss / mean_loss * costs.prior_weights[:, None]
        alternative_count = max(self._loss.shape[1] - 1, 1)
        alternative_loss = (self._loss.sum(axis=1, keepdims=True) - self._loss) / alternative_count
        self._benefit = np.maximum(alternative_loss - self._loss, 0)

    def compute_outcomes(self, stats: Floats, decisions: Ints) -> Floats:
        """Return the total weight, loss and benefit, with shape (3, n), of applying `decisions[i]` to row group i.

        `stats` has the groups' class weights, with shape (class_count, n). Benefit is the loss saved against the mean
        of the other decisions.
        """
        loss = (stats * self._loss[:, decisions]).sum(axis=0)
        benefit = (stats * self._benefit[:, decisions]).sum(axis=0)
        return np.array([stats.sum(axis=0), loss, benefit])

    def compute_error_rate(self, outcomes: Floats) -> Floats:
        """Return each rule's pessimistic error rate: the upper confidence limit of loss / (loss + benefit), or 1
        without rows.

        `outcomes` stacks the row weight, the loss incurred and the loss avoided (benefit) along axis 0.
        """
        weight, loss, benefit = outcomes
        pessimistic_errors = compute_pessimistic_errors(
            weight, weight * divide_or_zero(loss, loss + benefit), self._confidence, self._observation_weight
        )
        return np.where(weight > 0, divide_or_zero(pessimistic_errors, weight), 1.0)

    def compute_pessimistic_loss(self, outcomes: Floats) -> Floats:
        """Return each rule's total loss at the upper confidence limit of its error rate.

        `outcomes` stacks the row weight, the loss incurred and the loss avoided along axis 0.
        """
        _, loss, benefit = outcomes
        return np.asarray(self.compute_error_rate(outcomes) * (loss + benefit))


@dataclass(frozen=True)
class _RuleMatches:
    """A sparse table of which rules each group of rows matches: group `group_indices[i]` matches rule
    `rule_indices[i]`.

    The pairs are sorted by group and then rule, and `stats` has each group's class weights. The last rule is the
    default, which every group matches.
    """

    group_indices: Ints
    rule_indices: Ints
    stats: Floats

    @classmethod
    def from_overlaps(cls, overlaps: RuleOverlaps, default_index: int) -> _RuleMatches:
        all_groups = np.arange(overlaps.stats.shape[1])
        group_indices = np.concatenate([overlaps.group_indices, all_groups])
        rule_indices = np.concatenate([overlaps.rule_indices, np.full(len(all_groups), default_index)])
        sort_order = np.lexsort((rule_indices, group_indices))
        return cls(group_indices[sort_order], rule_indices[sort_order], overlaps.stats)

    def filter_rules(self, is_kept: Bools) -> _RuleMatches:
        """Return the matches of the rules that `is_kept` marks. Rule indices do not change."""
        kept_match_indices = np.flatnonzero(is_kept[self.rule_indices])
        return _RuleMatches(
            self.group_indices[kept_match_indices], self.rule_indices[kept_match_indices], self.stats
        )

    def aggregate_by_first_two_matches(self, rule_count: int) -> tuple[Ints, Ints, Floats]:
        """Group the rows by their first and second matching rules; the second decides if the first is removed.

        Returns the two rule indices of each distinct pair, and the class weights (class_count, pair_count).
        """
        row_group_ranges = Segments(self.group_indices)
        first_matches = self.rule_indices[row_group_ranges.starts]
        second_matches = self.rule_indices[
            np.minimum(row_group_ranges.starts + 1, row_group_ranges.last_indices)
        ]
        pair_keys, pair_indices = np.unique(first_matches * rule_count + second_matches, return_inverse=True)
        return (
            pair_keys // rule_count,
            pair_keys % rule_count,
            sum_by_group(pair_indices, self.stats, len(pair_keys)),
        )


def select_rules(
    overlaps: RuleOverlaps, decisions: Ints, condition_counts: Ints, rule_loss: RuleLoss
) -> list[int]:
    """Return the ascending indices of the rules to keep: the subset with the lowest pessimistic loss plus a penalty
    per condition, found greedily.

    `overlaps` says which rows match which rules, and `decisions` has what each rule predicts. The default rule makes
    the rules with the same decision redundant, so the most frequent decisions are each tried as the default.
    """
    rule_matches = _RuleMatches.from_overlaps(overlaps, len(decisions))
    rule_penalties = np.append(_CONDITION_PENALTY * condition_counts, 0)
    distinct_decisions, decision_counts = np.unique(decisions, return_counts=True)
    default_decisions = distinct_decisions[
        np.argsort(-decision_counts, kind="stable")[:_MAX_DEFAULT_DECISION_CANDIDATES]
    ]
    _, kept_rules = min(
        _eliminate_rules(rule_matches, np.append(decisions, default_decision), rule_penalties, rule_loss)
        for default_decision in default_decisions
    )
    return kept_rules


def _eliminate_rules(
    matches: _RuleMatches, decisions: Ints, penalties: Floats, rule_loss: RuleLoss
) -> tuple[float, list[int]]:
    """Remove rules by backward elimination until each one lowers the loss by more than its penalty.

    The last item of `decisions` and `penalties` is the default rule's. Returns the final list's pessimistic loss
    plus penalties, and the indices of its rules without the default.
    """
    rule_count = len(decisions)
    is_kept = np.ones(rule_count, dtype=bool)
    while True:
        first_matches, second_matches, stats = matches.aggregate_by_first_two_matches(rule_count)
        rule_outcomes = sum_by_group(
            first_matches, rule_loss.compute_outcomes(stats, decisions[first_matches]), rule_count
        )
        rule_losses = rule_loss.compute_pessimistic_loss(rule_outcomes)
        second_match_outcomes = rule_outcomes[:, second_matches] + rule_loss.compute_outcomes(
            stats, decisions[second_matches]
        )
        second_match_added_losses = (
            rule_loss.compute_pessimistic_loss(second_match_outcomes) - rule_losses[second_matches]
        )
        removal_costs = (
            np.bincount(first_matches, second_match_added_losses, rule_count) - rule_losses - penalties
        )[:-1].round(6)
        removable_rules = np.flatnonzero(is_kept[:-1] & (removal_costs <= 0))
        if not len(removable_rules):
            total_cost = round(float(rule_losses.sum() + penalties[is_kept].sum()), 6)
            return total_cost, np.flatnonzero(is_kept[:-1]).tolist()
        # On a tie the later rule is removed first, because rules are in ascending order of error rate.
        removable_rules = removable_rules[np.lexsort((-removable_rules, removal_costs[removable_rules]))]
        batch_size = max(is_kept.sum() // _REMOVAL_BATCH_DIVISOR, 1)
        is_kept[_select_independent_rules(removable_rules[:batch_size], first_matches, second_matches)] = (
            False
        )
        matches = matches.filter_rules(is_kept)


def _select_independent_rules(removable_rules: Ints, first_matches: Ints, second_matches: Ints) -> list[int]:
    """Greedily select `removable_rules` that can be removed together: no two are the first and second matching rule
    of the same row.

    `first_matches` and `second_matches` have those two rule indices for each group of rows.
    """
    selected_rules: list[int] = []
    conflicting_rules: set[int] = set()
    for rule_index in removable_rules.tolist():
        if rule_index not in conflicting_rules:
            selected_rules.append(rule_index)
            conflicting_rules.update(second_matches[first_matches == rule_index].tolist())
            conflicting_rules.update(first_matches[second_matches == rule_index].tolist())
    return selected_rules
