"""Evaluate the trials of a random forest, at first with a fraction of their trees."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import override

from sqltree.learn.ensembles.forest import fit_forest
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.root_statistics import compute_root_statistics
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.bootstrap import SqlBootstrapDataset
from sqltree.training.queries.dataset import SqlDataset
from sqltree.training.tuning.evaluator import FractionCallback, Trial, TrialEvaluator, make_too_few_rows_error


class ForestEvaluator(TrialEvaluator):
    """Scores each trial's forest on its out-of-bag rows or, with the option `date`, on later rows. A forest's trees
    already fill each scan, so trials share none.
    """

    @property
    @override
    def budgets(self) -> Sequence[float]:
        return (1 / 4, 1)

    @cached_property
    def _fold_tables(self) -> list[tuple[EncodedTable, EncodedTable | None]]:
        """The training rows of each forest of a trial, with its validation rows, or None for the out-of-bag rows."""
        rows = self._rows
        if not rows.folds.forward_folds:
            return [(rows.table, None)]
        table_pairs = [
            (rows.create_fold_table(fold, inside=False), rows.create_fold_table(fold, inside=True))
            for fold in rows.validated_folds
        ]
        return [
            (training, validation)
            for training, validation in table_pairs
            if training.row_count and validation.row_count
        ]

    @override
    def compute_losses(
        self, trials: Sequence[Trial], budget: float, on_progress: FractionCallback
    ) -> dict[Trial, float]:
        losses = {}
        for trial_index, trial in enumerate(trials):
            on_progress(trial_index / len(trials))
            parameters = replace(
                trial.parameters, n_trees=math.ceil(budget * (trial.parameters.n_trees or 1))
            )
            fold_losses = [
                loss
                for tables in self._fold_tables
                if (loss := self._compute_forest_loss(parameters, *tables)) is not None
            ]
            if not fold_losses:
                raise make_too_few_rows_error()
            losses[trial] = sum(fold_losses) / len(fold_losses)
        return losses

    def _compute_forest_loss(
        self,
        parameters: TrainingParameters,
        training_rows: EncodedTable,
        validation_rows: EncodedTable | None,
    ) -> float | None:
        """Fit a forest, and return its mean loss, or None if it predicts no row that it was not trained on."""
        temp_tables, objective, target = self._temp_tables, self._objective, self._target
        root_statistics = compute_root_statistics(
            SqlDataset(temp_tables, training_rows, objective), target, parameters
        )
        dataset = SqlBootstrapDataset(temp_tables, training_rows, objective, parameters, validation_rows)
        fit_forest(dataset, target, parameters, root_statistics, lambda tree_count: None)
        if target.is_regression:
            return dataset.compute_out_of_bag_error()
        return dataset.compute_out_of_bag_brier_score(root_statistics.objective.cost_matrix.prior_weights)
