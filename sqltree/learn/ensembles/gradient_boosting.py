"""Second-order gradient boosting (Friedman 2001; Chen and Guestrin 2016).

The target's objective supplies the loss. Each round adds one tree per score, and those trees share their
scans. So do the trees of any further ensembles that are grown on folds, to choose the number of rounds.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from sqltree.learn.aggregation import aggregate_training_rows
from sqltree.learn.arrays import Floats
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.dataset import NO_FOLD, BoostingRound, Dataset, LeafValues, ScoreTable
from sqltree.learn.ensembles.leaf_steps import compute_score_increments
from sqltree.learn.expansion import RootRoutingExpansion
from sqltree.learn.groups import find_by_column_index, recompute_root_stats_from_children, split_into_groups
from sqltree.learn.grower import PER_TREE_OPTIONS, TreeGrower
from sqltree.learn.objectives import BoostingLoss
from sqltree.learn.objectives.quantization import round_significant
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.root_statistics import RootStatistics
from sqltree.learn.tree_builder import build_boosted_tree
from sqltree.learn.tree_node import TreeNode
from sqltree.model.ensemble import Aggregation, Ensemble, Link, ValidationHistory
from sqltree.model.schema import Target
from sqltree.model.tree import Tree

PER_TRIAL_OPTIONS = (*PER_TREE_OPTIONS, "early_stopping", "learning_rate", "n_trees")
"""The options in which tuning trials that share their scans may differ."""

_MIN_SAMPLED_ROWS_PER_LEAF = 20
# Over all the trees of a round. Above this, planning their CASE expressions is slower than moving the rows by joins.
_MAX_LEAVES_TO_ROUTE_FROM_ROOTS = 256


def fit_gradient_boosting(
    scores: ScoreTable,
    dataset: Dataset,
    target: Target,
    parameters: TrainingParameters,
    root_statistics: RootStatistics,
    on_round: Callable[[int], None],
) -> Ensemble:
    """Fit up to `n_trees` boosting rounds, calling `on_round` with the number of rounds completed.

    `scores` holds every row's running raw scores and computes the gradients. `dataset` has the same rows and folds,
    and sums the target itself, for the initial scores.
    """
    assert parameters.n_trees
    root = root_statistics.root
    if len(target.classes) == 1:  # log odds are undefined
        return Ensemble((Tree((root,)),), Aggregation.MEAN, root)
    boosting_loss, bin_mappers = dataset.objective.create_boosting_loss(), dataset.bin_mappers
    score_count = boosting_loss.score_count
    excluded_folds = [NO_FOLD, *scores.grown_folds[1:]]
    offset_roots, offsets = _initialize_scores(
        scores, dataset, excluded_folds, root_statistics.stats, parameters.by
    )
    group_offset_trees = [
        build_boosted_tree(node, bin_mappers, dataset.objective, offsets)
        for node in offset_roots[:score_count]
    ]

    trees: list[Tree] = []
    validation_losses: list[float] = []  # element i is the loss after i rounds
    for round_index in range(parameters.n_trees + 1):
        on_round(round_index)
        boosting_round = scores.prepare_round(
            round_index, _sample_features(bin_mappers, parameters, round_index)
        )
        validation_losses += boosting_round.compute_validation_losses(1)
        if _is_finished(validation_losses, round_index, parameters):
            boosting_round.dataset.release_rows(boosting_round.rows)
            break
        roots, leaf_values = _grow_round_trees(
            scores, boosting_loss, boosting_round, target, [parameters], score_count * len(excluded_folds)
        )
        round_dataset = boosting_round.dataset
        trees += [
            build_boosted_tree(node, round_dataset.bin_mappers, round_dataset.objective, leaf_values)
            for node in roots[:score_count]
        ]
        scores.add_trees(roots, leaf_values)

    validation_history = None
    if validation_losses:
        if parameters.early_stopping:
            best_round_count = max(int(np.argmin(validation_losses)), 1)
            trees = trees[: score_count * best_round_count]
        rounded_losses = tuple(round_significant(round_loss, 10) for round_loss in validation_losses[1:])
        validation_history = ValidationHistory("validation", boosting_loss.metric_name, rounded_losses)
    base_scores = boosting_loss.compute_base_scores(root_statistics.stats)
    if boosting_loss.link is Link.LOG:  # shrunk steps in the logarithm underestimate the total
        base_scores = np.array([scores.compute_balanced_base_score(len(group_offset_trees) + len(trees))])
    if target.priors:  # by Bayes' rule, other priors shift each class's log odds by a constant
        base_scores = boosting_loss.compute_base_scores(
            root_statistics.objective.cost_matrix.apply_priors(root_statistics.stats)
        )
    return Ensemble(
        (*group_offset_trees, *trees),
        Aggregation.SUM,
        root,
        base_score=tuple(base_scores.tolist()),
        held_out=validation_history,
        link=boosting_loss.link,
    )


def validate_boosting_trials(
    scores: ScoreTable,
    dataset: Dataset,
    target: Target,
    trials: Sequence[TrainingParameters],
    target_stats: Floats,
    on_round: Callable[[int], None],
) -> list[list[float]]:
    """Boost all `trials` in shared scans, and return the validation losses of each: element i after i + 1 rounds.

    `scores` has the same folds for each trial in turn. The trials may differ only in `PER_TRIAL_OPTIONS`.
    `target_stats` sums the target over all the rows of `dataset`.
    """
    _initialize_scores(scores, dataset, scores.grown_folds, target_stats, trials[0].by)
    boosting_loss = dataset.objective.create_boosting_loss()
    root_count = boosting_loss.score_count * len(scores.grown_folds)
    losses_by_trial: list[list[float]] = [[] for _ in trials]
    is_running = [True] * len(trials)
    for round_index in count():
        on_round(round_index)
        boosting_round = scores.prepare_round(
            round_index, _sample_features(dataset.bin_mappers, trials[0], round_index)
        )
        for trial_index, loss in enumerate(boosting_round.compute_validation_losses(len(trials))):
            if is_running[trial_index]:
                losses_by_trial[trial_index].append(loss)
                is_running[trial_index] = not _is_finished(
                    losses_by_trial[trial_index], round_index, trials[trial_index]
                )
        if not (any(is_running) and losses_by_trial[0]):
            boosting_round.dataset.release_rows(boosting_round.rows)
            break
        round_trials = [
            trial if is_trial_running else replace(trial, max_depth=0)
            for trial, is_trial_running in zip(trials, is_running, strict=True)
        ]
        scores.add_trees(
            *_grow_round_trees(
                scores, boosting_loss, boosting_round, target, round_trials, root_count // len(trials)
            )
        )
    return [losses[1:] for losses in losses_by_trial]


def _initialize_scores(
    scores: ScoreTable, dataset: Dataset, excluded_folds: Sequence[int], target_stats: Floats, by: str | None
) -> tuple[list[TreeNode], LeafValues]:
    """Start the scores of ensemble i from the mean of the rows outside `excluded_folds[i]`, or a drift in the target
    would look like overfitting. `target_stats` sums the target over all the rows.

    With `by`, also shift the scores to each group's mean, and return those trees' roots and score offsets.
    """
    boosting_loss = dataset.objective.create_boosting_loss()
    stats_by_fold = _aggregate_fold_totals(dataset, sorted({*excluded_folds} - {NO_FOLD}))
    base_stats = [stats_by_fold.get(fold, target_stats) for fold in excluded_folds]
    scores.initialize_scores([*boosting_loss.compute_base_scores(stats).tolist() for stats in base_stats])
    if not by:
        return [], {}
    roots, leaf_values = _grow_group_offset_trees(dataset, by, boosting_loss, excluded_folds, base_stats)
    scores.add_trees(roots, leaf_values)
    return roots, leaf_values


def _aggregate_fold_totals(dataset: Dataset, folds: Sequence[int]) -> dict[int, Floats]:
    """Return, for each of `folds` that has training rows, their summed target statistics."""
    if not folds:
        return {}
    return {
        fold: stats
        for fold, stats in zip(folds, aggregate_training_rows(dataset, folds).T, strict=True)
        if dataset.objective.compute_weight(stats) > 0
    }


def _sample_features(
    bin_mappers: Sequence[BinMapper], parameters: TrainingParameters, round_index: int
) -> list[int]:
    """Return the ascending indices of the features that the round `round_index` draws, and of the `by` column."""
    by_indices = [find_by_column_index(bin_mappers, parameters.by)] if parameters.by else []
    candidate_indices = [index for index in range(len(bin_mappers)) if index not in by_indices]
    if parameters.feature_sample:
        np.random.default_rng([parameters.seed, round_index]).shuffle(candidate_indices)
        del candidate_indices[parameters.count_sampled_features(len(candidate_indices)) :]
    return sorted(by_indices + candidate_indices)


def _is_finished(
    validation_losses: Sequence[float], round_index: int, parameters: TrainingParameters
) -> bool:
    """Return whether `n_trees` rounds are done, or the validation loss has not improved in the last `early_stopping`."""
    if round_index == parameters.n_trees:
        return True
    if not (parameters.early_stopping and validation_losses):
        return False
    return round_index - int(np.argmin(validation_losses)) >= parameters.early_stopping


def _grow_round_trees(
    scores: ScoreTable,
    loss: BoostingLoss,
    boosting_round: BoostingRound,
    target: Target,
    trials: Sequence[TrainingParameters],
    score_count: int,
) -> tuple[list[TreeNode], LeafValues]:
    """Grow `score_count` trees on one boosting round's gradients for each of `trials`. A fit is a single trial.

    Returns their roots, and each node's score increment with the learning rate applied.
    """
    dataset = boosting_round.dataset
    trials = [_adjust_for_sampling(trial, boosting_round.observation_weight) for trial in trials]
    parameters = max(trials, key=lambda trial: trial.max_depth)
    max_leaf_count = score_count * sum(
        min(2**trial.max_depth, 2 * (trial.max_leaves or math.inf)) for trial in trials
    )
    is_shallow = max_leaf_count <= _MAX_LEAVES_TO_ROUTE_FROM_ROOTS and not parameters.by
    grower = TreeGrower(
        dataset,
        target,
        parameters,
        [NO_FOLD] * score_count * len(trials),
        boosting_round.rows,
        expansion=RootRoutingExpansion(dataset, dataset.objective, parameters) if is_shallow else None,
        root_stats=boosting_round.root_stats,
        root_parameters=[trial for trial in trials for _ in range(score_count)],
    )
    grower.grow_trees()
    dataset.release_rows(boosting_round.rows)
    nodes = [*root.iter_nodes() for root in grower.roots]
    score_increments = compute_score_increments(nodes, grower, loss, scores)
    if parameters.by:
        for root in grower.roots:
            if root.children:
                recompute_root_stats_from_children(root, grower.objective)
    # Rounded before they are added to the scores, so that the stored model is compact and reproduces them exactly.
    return grower.roots, {
        node: round_significant(score_increment, 7)
        for node, score_increment in zip(nodes, score_increments.tolist(), strict=True)
    }


def _adjust_for_sampling(parameters: TrainingParameters, observation_weight: float) -> TrainingParameters:
    """Return `parameters` for a round's sample, in which `observation_weight` counts as one independent row."""
    if observation_weight <= parameters.observation_weight:
        return parameters
    min_leaf = max(parameters.min_leaf, _MIN_SAMPLED_ROWS_PER_LEAF * observation_weight)
    return replace(parameters, observation_weight=observation_weight, min_leaf=min_leaf)


def _grow_group_offset_trees(
    dataset: Dataset, column_name: str, loss: BoostingLoss, folds: Sequence[int], base_stats: Sequence[Floats]
) -> tuple[list[TreeNode], LeafValues]:
    """Build depth-1 trees that split on `column_name` and shift boosting's initial score to that of each value's own
    rows.

    There is one tree per fold and score (class, for softmax). `base_stats[i]` sums the target over the rows outside
    `folds[i]`. Returns the roots, and each node's score offset.
    """
    template_roots = [TreeNode(stats) for stats in base_stats]
    grouped_rows = split_into_groups(
        dataset, dataset.select_rows(folds, inside=False), template_roots, column_name
    )
    dataset.release_rows(grouped_rows.rows)
    roots: list[TreeNode] = []
    leaf_values: dict[TreeNode, float] = {}
    for template_root in template_roots:
        base_scores = loss.compute_base_scores(template_root.stats)
        score_offsets = [
            loss.compute_base_scores(group_node.stats) - base_scores for group_node in template_root.children
        ]
        for score_index in range(loss.score_count):
            root = replace(
                template_root, children=[replace(group_node) for group_node in template_root.children]
            )
            roots.append(root)
            leaf_values[root] = 0.0
            leaf_values |= {
                group_node: float(score_offset[score_index])
                for group_node, score_offset in zip(root.children, score_offsets, strict=True)
            }
    return roots, leaf_values
