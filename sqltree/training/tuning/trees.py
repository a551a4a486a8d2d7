"""Evaluate the trials of a single tree, at first on samples of the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import override

import numpy as np

from sqltree.learn.aggregation import aggregate_validation_rows
from sqltree.learn.arrays import Floats
from sqltree.learn.fit import grow_validated_trees, prune_grown_trees
from sqltree.learn.grower import PER_TREE_OPTIONS
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.pruning.tree_arrays import TreeArrays
from sqltree.learn.tree_node import TreeNode
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.dataset import SqlDataset
from sqltree.training.tuning.evaluator import (
    FractionCallback,
    Trial,
    TrialEvaluator,
    group_trials,
    make_too_few_rows_error,
)

# Trials that differ only in these options prune copies of one grown tree.
_PRUNING_OPTIONS = (
    "collapse",
    "complexity_penalty",
    "confidence",
    "cp",
    "global_pruning",
    "m",
    "max_depth",
    "min_split",
    "raising",
)
_MIN_SAMPLED_ROWS = 25_000  # a smaller sample saves little time, and favors smaller trees
_MAX_ROWS_PER_SCAN = 500_000  # over the trials that share it; more would only take memory


class TreeEvaluator(TrialEvaluator):
    """Fits each trial's tree outside each validated fold, pruning it as `train` would, and scores it on that fold."""

    @property
    @override
    def budgets(self) -> Sequence[float]:
        return [
            *(
                budget
                for budget in (1 / 32, 1 / 8)
                if budget * self._rows.table.row_count >= _MIN_SAMPLED_ROWS
            ),
            1,
        ]

    @override
    def compute_losses(
        self, trials: Sequence[Trial], budget: float, on_progress: FractionCallback
    ) -> dict[Trial, float]:
        rows = self._sample_rows(budget * self._rows.table.row_count)
        validation_dataset = SqlDataset(self._temp_tables, rows.table, self._objective, rows.folds)
        sums_by_trial = {trial: np.zeros(2) for trial in trials}
        completed_count = 0
        for fold in rows.validated_folds:
            training_table = rows.create_fold_table(fold, inside=False)
            for fitted_trees in self._iter_fitted_batches(training_table, trials):
                roots = [root for _, root, _ in fitted_trees]
                validation_stats = aggregate_validation_rows(validation_dataset, roots, [fold] * len(roots))
                for trial, root, objective in fitted_trees:
                    sums_by_trial[trial] += _sum_loss_and_weight(root, validation_stats, objective)
                completed_count += len(roots)
                on_progress(completed_count / (len(trials) * len(rows.validated_folds)))
            self._temp_tables.drop_table(training_table.relation_sql)
        if not all(weight for _, weight in sums_by_trial.values()):
            raise make_too_few_rows_error()
        return {trial: float(loss / weight) for trial, (loss, weight) in sums_by_trial.items()}

    def _iter_fitted_batches(
        self, table: EncodedTable, trials: Sequence[Trial]
    ) -> Iterator[list[tuple[Trial, TreeNode, Objective]]]:
        """Fit `trials` to `table`, and yield those that shared their scans, each with its root and objective."""
        if not table.row_count:
            raise make_too_few_rows_error()
        batch_size = max(_MAX_ROWS_PER_SCAN // table.row_count, 1)
        for scan_group in group_trials(trials, (*PER_TREE_OPTIONS, *_PRUNING_OPTIONS)):
            parameters = scan_group[0].parameters
            runner = self._prepared.create_runner(self._prepared.options, parameters)
            dataset = SqlDataset(
                self._temp_tables, table, self._objective, runner.assign_pruning_folds(table)
            )
            min_cp = min(trial.parameters.cp for trial in scan_group)
            for batch in batched(group_trials(scan_group, _PRUNING_OPTIONS), batch_size, strict=False):
                parameter_sets = [_relax_stopping_rules(tree_group, min_cp) for tree_group in batch]
                # Only prune="auto" winsorizes the target.
                objective = None if parameters.prune == "auto" else self._objective.unwinsorized
                grown_trees = grow_validated_trees(
                    dataset, self._target, parameter_sets, lambda depth: None, objective
                )
                yield [
                    (
                        trial,
                        prune_grown_trees(trees.copy_for_pruning(trial.parameters), trial.parameters)[0],
                        trees.objective,
                    )
                    for tree_group, trees in zip(batch, grown_trees, strict=True)
                    for trial in tree_group
                ]


def _relax_stopping_rules(trials: Sequence[Trial], cp: float) -> TrainingParameters:
    """Return the parameters, with `cp`, that grow a tree which contains the tree of each of `trials`."""
    return replace(
        trials[0].parameters,
        max_depth=max(trial.parameters.max_depth for trial in trials),
        min_split=min(trial.parameters.min_split for trial in trials),
        cp=cp,
    )


def _sum_loss_and_weight(
    root: TreeNode, validation_stats: dict[TreeNode, Floats], objective: Objective
) -> tuple[float, float]:
    """Return the total Brier score or squared error of the tree `root` on the rows that `validation_stats` sums at
    each node, and their total weight.
    """
    tree, objective = TreeArrays(root), objective.unwinsorized or objective
    estimates = objective.compute_leaf_value(tree.stats).copy()
    for node_index, node in enumerate(tree.nodes):
        if node.leaf_value is not None:
            estimates[:, node_index] = node.leaf_value
    predicted_stats = tree.subtract_children(tree.stack_stats(validation_stats))
    losses = objective.compute_scoring_loss(estimates[:, None], predicted_stats)
    return float(losses.sum()), objective.compute_node_weight(validation_stats[root])
