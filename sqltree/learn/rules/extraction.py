"""Build a rule set from a tree: make a rule of each leaf, generalize it, sort by error rate, and select a subset."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sqltree.learn.arrays import Floats, Ints, sum_by_group
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.dataset import Dataset
from sqltree.learn.fit import FitResult
from sqltree.learn.leaf_limit import prune_to_max_leaves
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.rules.predicates import (
    WORD_BITS,
    BinCondition,
    FailedConditionCounts,
    RuleCoverage,
    RuleMask,
    iter_leaf_paths,
    merge_conditions,
    pack_conditions,
)
from sqltree.learn.rules.selection import RuleLoss, select_rules
from sqltree.learn.tree_builder import build_tree
from sqltree.learn.tree_node import TreeNode
from sqltree.model.rule_set import Rule, RuleSet
from sqltree.model.schema import Target
from sqltree.model.tree import Node

MAX_LEAVES = 2000  # every row is tested against every leaf's rule
# One scan counts the rows that fail up to this many conditions of a rule, which is enough to drop that many.
_MAX_DROPPED_CONDITIONS_PER_SCAN = 3
_DEFAULT_RULE_MASK = RuleMask(0, 0)  # has no conditions, so it matches every row

type RuleCoverageFactory = Callable[[Sequence[Sequence[BinCondition]]], RuleCoverage]


def extract_rule_set(
    fit_result: FitResult,
    dataset: Dataset,
    create_coverage: RuleCoverageFactory,
    target: Target,
    parameters: TrainingParameters,
) -> FitResult:
    """Convert the classification tree of `fit_result` to an ordered rule list, and return it as a new FitResult.

    `create_coverage` takes groups of up to 63 conditions, and returns an object that counts the training rows that
    satisfy them. A tree with more than `MAX_LEAVES` leaves is first pruned in place.
    """
    root, notes = fit_result.root, fit_result.notes
    assert root
    objective = dataset.objective.configure_for_training(target, root.stats)
    if (leaf_count := root.count_leaves()) > MAX_LEAVES:
        prune_to_max_leaves(root, objective, MAX_LEAVES)
        notes += (
            f"The tree had {leaf_count:,} leaves, and was pruned to at most {MAX_LEAVES:,} for the rules.",
        )

    def choose_decision(leaf: TreeNode) -> int:
        probabilities = (
            objective.compute_leaf_value(leaf.stats) if leaf.leaf_value is None else leaf.leaf_value
        )
        return target.choose_decision(probabilities.tolist())

    leaf_decisions, leaf_paths = zip(
        *iter_leaf_paths(root, dataset.bin_mappers, choose_decision), strict=True
    )
    rules: list[list[BinCondition]]
    if len(set(leaf_decisions)) == 1:
        rules, first_match_stats, all_match_stats = [[]], root.stats[:, None], root.stats[:, None]
    else:
        rule_loss = RuleLoss(objective.cost_matrix, parameters.confidence, parameters.observation_weight)
        rules, first_match_stats, all_match_stats = _simplify_rules(
            leaf_paths, np.array(leaf_decisions), create_coverage, rule_loss
        )
    rule_set = _build_rule_set(
        rules, first_match_stats, all_match_stats, dataset.bin_mappers, objective, root.count_leaves()
    )
    if len(rules) == 1 and leaf_count > 1:
        notes += (
            "No rule does better than the default. If a class is rare, try priors='balanced' or a loss matrix.",
        )
    return FitResult(rule_set, (), notes)


def _simplify_rules(
    paths: Sequence[Sequence[BinCondition]],
    decisions: Ints,
    create_coverage: RuleCoverageFactory,
    rule_loss: RuleLoss,
) -> tuple[list[list[BinCondition]], Floats, Floats]:
    """Generalize, sort and select the rules of the leaf `paths`, and append a default rule with no conditions.

    Returns each rule's conditions, the class weights of the rows that match it first, and those of all the rows
    that match it. Both arrays have shape (class_count, rule_count).
    """
    condition_groups, rule_masks = pack_conditions(paths)
    rule_coverage = create_coverage(condition_groups)
    rule_masks, error_rates = _generalize_rules(rule_masks, decisions, rule_coverage, rule_loss)
    rules = [
        _filter_conditions(path, rule_mask, condition_groups)
        for path, rule_mask in zip(paths, rule_masks, strict=True)
    ]
    sorted_rule_indices = _sort_distinct_rules(rules, error_rates)
    condition_counts = np.array([len(rules[rule_index]) for rule_index in sorted_rule_indices])
    rule_overlaps = rule_coverage.count_overlaps(
        [rule_masks[rule_index] for rule_index in sorted_rule_indices]
    )
    selected_indices = [
        sorted_rule_indices[rank]
        for rank in select_rules(rule_overlaps, decisions[sorted_rule_indices], condition_counts, rule_loss)
    ]

    final_masks = [*(rule_masks[rule_index] for rule_index in selected_indices), _DEFAULT_RULE_MASK]
    match_counts = rule_coverage.count_failed_conditions(final_masks, 0)
    all_match_stats = sum_by_group(match_counts.rule_indices, match_counts.stats, len(final_masks))
    return (
        [*(rules[rule_index] for rule_index in selected_indices), []],
        rule_coverage.count_first_matches(final_masks),
        all_match_stats,
    )


def _generalize_rules(
    rules: Sequence[RuleMask], decisions: Ints, coverage: RuleCoverage, rule_loss: RuleLoss
) -> tuple[list[RuleMask], Floats]:
    """Drop conditions from each rule, one at a time, while its pessimistic error rate does not rise.

    Returns the shortened rules and their error rates.
    """
    condition_group_indices, condition_bits = np.array(rules, dtype=np.int64).T
    error_rates = np.ones(len(rules))
    active_rule_indices = np.arange(len(rules))
    while len(active_rule_indices):
        rule_masks = list(
            map(
                RuleMask,
                condition_group_indices[active_rule_indices].tolist(),
                condition_bits[active_rule_indices].tolist(),
                strict=True,
            )
        )
        failure_counts = coverage.count_failed_conditions(rule_masks, _MAX_DROPPED_CONDITIONS_PER_SCAN)
        weight_loss_benefit = rule_loss.compute_outcomes(
            failure_counts.stats, decisions[active_rule_indices][failure_counts.rule_indices]
        )
        for _ in range(_MAX_DROPPED_CONDITIONS_PER_SCAN):
            dropped_condition_bits, error_rates[active_rule_indices] = _find_conditions_to_drop(
                condition_bits[active_rule_indices], failure_counts, weight_loss_benefit, rule_loss
            )
            condition_bits[active_rule_indices] ^= dropped_condition_bits
        active_rule_indices = active_rule_indices[dropped_condition_bits > 0]
    return list(
        map(RuleMask, condition_group_indices.tolist(), condition_bits.tolist(), strict=True)
    ), error_rates


def _find_conditions_to_drop(
    condition_bits: Ints, failure_counts: FailedConditionCounts, outcomes: Floats, rule_loss: RuleLoss
) -> tuple[Ints, Floats]:
    """Choose the condition that each rule should drop. Return it as a one-bit mask (0 for none), with the rule's
    resulting error rate.

    `condition_bits` is a bitmask of each rule's remaining conditions. `failure_counts` groups rows by the conditions
    that they fail, and `outcomes` has each group's row weight, loss incurred and loss avoided.
    """
    rule_indices, rule_count = failure_counts.rule_indices, len(condition_bits)
    failed_condition_bits = failure_counts.failed_bits & condition_bits[rule_indices]
    is_match = failed_condition_bits == 0
    current_outcomes = sum_by_group(rule_indices[is_match], outcomes[:, is_match], rule_count)
    # Dropping a condition adds the rows that fail only that condition.
    fails_one_condition = np.bitwise_count(failed_condition_bits) == 1
    rule_condition_keys = rule_indices[fails_one_condition] * WORD_BITS + np.log2(
        failed_condition_bits[fails_one_condition]
    ).round().astype(np.int64)
    added_outcomes = sum_by_group(
        rule_condition_keys, outcomes[:, fails_one_condition], rule_count * WORD_BITS
    ).reshape(-1, rule_count, WORD_BITS)
    has_condition = condition_bits[:, None] >> np.arange(WORD_BITS) & 1 == 1
    error_rates_after_drop = np.where(
        has_condition, rule_loss.compute_error_rate(current_outcomes[:, :, None] + added_outcomes), np.inf
    )
    best_error_rates = error_rates_after_drop.min(axis=1)
    current_error_rates = rule_loss.compute_error_rate(current_outcomes)
    # A rule keeps its last condition, or it would be a default rule.
    should_drop = (best_error_rates <= current_error_rates + 1e-12) & (np.bitwise_count(condition_bits) > 1)
    return np.where(should_drop, 1 << error_rates_after_drop.argmin(axis=1), 0), np.where(
        should_drop, best_error_rates, current_error_rates
    )


def _filter_conditions(
    path: Sequence[BinCondition], mask: RuleMask, condition_groups: Sequence[Sequence[BinCondition]]
) -> list[BinCondition]:
    """Return the conditions of `path` that `mask` keeps, in path order.

    Bit i of `mask.bits` stands for `condition_groups[mask.word_index][i]`.
    """
    remaining_conditions = {
        condition
        for bit_index, condition in enumerate(condition_groups[mask.word_index])
        if mask.bits >> bit_index & 1
    }
    return [condition for condition in path if condition in remaining_conditions]


def _sort_distinct_rules(rules: Sequence[Sequence[BinCondition]], error_rates: Floats) -> list[int]:
    """Return the rule indices by ascending error rate, omitting any rule with the same conditions as an earlier one."""
    first_indices: dict[frozenset[BinCondition], int] = {}
    for rule_index in np.argsort(error_rates.round(12), kind="stable").tolist():
        first_indices.setdefault(frozenset(rules[rule_index]), rule_index)
    return list(first_indices.values())


def _build_rule_set(
    rules: Sequence[Sequence[BinCondition]],
    first_match_stats: Floats,
    all_match_stats: Floats,
    bin_mappers: Sequence[BinMapper],
    objective: Objective,
    source_leaf_count: int,
) -> RuleSet:
    """Convert `rules`, the last of which is the default, from conditions on bins to the model's immutable RuleSet.

    Column i of `first_match_stats` has the class weights of the rows whose first match is rule i, and of
    `all_match_stats` those of all the rows that match rule i.
    """

    def build_leaf(stats: Floats) -> Node:
        return build_tree(TreeNode(stats), bin_mappers, objective).root

    root = build_leaf(all_match_stats[:, -1])  # the default rule covers every row
    model_rules = []
    for rule_index, conditions in enumerate(rules):
        leaf = replace(build_leaf(first_match_stats[:, rule_index]), id=rule_index)
        if not leaf.row_count:  # a default rule that no row reached
            leaf = replace(leaf, estimate=root.estimate)
        covered_counts = build_leaf(all_match_stats[:, rule_index]).class_counts
        model_rules.append(Rule(merge_conditions(conditions, bin_mappers), leaf, covered_counts))
    return RuleSet(tuple(model_rules), root, source_leaf_count)
