"""Evaluate the trials of gradient boosting, at first for a fraction of their rounds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import override

from sqltree.learn.aggregation import aggregate_training_rows
from sqltree.learn.dataset import NO_FOLD
from sqltree.learn.ensembles.gradient_boosting import PER_TRIAL_OPTIONS, validate_boosting_trials
from sqltree.model.ensemble import Ensemble
from sqltree.training.pipeline import fit_model
from sqltree.training.queries.dataset import SqlDataset
from sqltree.training.queries.gradients import SqlScoreTable
from sqltree.training.queries.row_pool import try_create_pool
from sqltree.training.tuning.evaluator import (
    FractionCallback,
    Trial,
    TrialEvaluator,
    group_trials,
    make_too_few_rows_error,
)
from sqltree.training.tuning.validation_rows import ValidationRows

_LARGE_TABLE_MIN_OBSERVATIONS = 100_000
_SAMPLED_ROWS_PER_BUDGET = 200_000  # in a large table, a budget below 1 also gets that fraction of these rows
# Over the trials that share a scan. More would save no time, and a row pool serves only one trial.
_MAX_SCORES_PER_SCAN = 300_000


class BoostingEvaluator(TrialEvaluator):
    """Boosts one ensemble for each trial and validated fold, in shared scans.

    In a large table, a fit that stops early validates itself on enough rows, so the last trials are ordinary fits.
    """

    @property
    @override
    def metric_name(self) -> str:
        return self._objective.create_boosting_loss().metric_name

    @property
    @override
    def budgets(self) -> Sequence[float]:
        return (1 / 8, 1 / 3, 1) if self._is_large else (1 / 3, 1)

    @property
    def _is_large(self) -> bool:
        observation_count = self._prepared.encoder.staged.training_weight / self._prepared.unit.design_effect
        return min(observation_count, self._rows.table.row_count) > _LARGE_TABLE_MIN_OBSERVATIONS

    @override
    def get_stratum(self, trial: Trial) -> float:
        """Return the sum of the trial's steps, since a trial with larger ones leads early even if it ends worse."""
        return trial.parameters.learning_rate * (trial.parameters.n_trees or 1)

    @override
    def compute_losses(
        self, trials: Sequence[Trial], budget: float, on_progress: FractionCallback
    ) -> dict[Trial, float]:
        is_fit = self._is_large and budget == 1 and all(trial.parameters.early_stopping for trial in trials)
        rows = (
            self._sample_rows(budget * _SAMPLED_ROWS_PER_BUDGET)
            if self._is_large and budget < 1
            else self._rows
        )
        score_count = (
            self._objective.create_boosting_loss().score_count
            * len(rows.validated_folds)
            * rows.table.row_count
        )
        batch_size = 1 if is_fit else max(_MAX_SCORES_PER_SCAN // score_count, 1)
        losses: dict[Trial, float] = {}
        for group in group_trials(trials, PER_TRIAL_OPTIONS):
            for batch in batched(group, batch_size, strict=False):

                def report_batch(fraction: float, trial_count: int = len(batch)) -> None:
                    on_progress((len(losses) + fraction * trial_count) / len(trials))

                histories = (
                    [self._fit_trial(batch[0], report_batch)]
                    if is_fit
                    else self._boost_trials(batch, rows, budget, report_batch)
                )
                for trial, history in zip(batch, histories, strict=True):
                    if not history:
                        raise make_too_few_rows_error()
                    losses[trial] = min(history) if trial.parameters.early_stopping else history[-1]
        return losses

    def _fit_trial(self, trial: Trial, on_progress: FractionCallback) -> Sequence[float]:
        """Set `trial.model`, and return its validation loss after each round."""
        options = {**self._prepared.options, **trial.tuned_options}
        trial.model = fit_model(self._prepared, options, lambda stage, fraction: on_progress(fraction))
        ensemble = trial.model.body
        assert isinstance(ensemble, Ensemble)
        return ensemble.held_out.errors if ensemble.held_out else ()

    def _boost_trials(
        self, trials: Sequence[Trial], rows: ValidationRows, budget: float, on_progress: FractionCallback
    ) -> Sequence[Sequence[float]]:
        """Return each trial's loss on the folds of `rows` after each round, for the fraction `budget` of its rounds."""
        round_counts = [math.ceil(budget * (trial.parameters.n_trees or 1)) for trial in trials]
        parameter_sets = [
            replace(trial.parameters, n_trees=round_count)
            for trial, round_count in zip(trials, round_counts, strict=True)
        ]
        parameters = parameter_sets[0]
        dataset = SqlDataset(
            self._temp_tables, rows.table.exclude_validation_rows(), self._objective, rows.folds
        )
        target_stats = aggregate_training_rows(dataset, [NO_FOLD])[:, 0]
        score_table = SqlScoreTable(
            self._temp_tables,
            rows.table,
            self._objective,
            parameters,
            rows.folds,
            rows.validated_folds * len(trials),
            try_create_pool(
                self._temp_tables.engine.dialect, rows.table, self._objective, target_stats, parameters
            ),
        )
        histories = validate_boosting_trials(
            score_table,
            dataset,
            self._target,
            parameter_sets,
            target_stats,
            lambda round_index: on_progress(round_index / max(round_counts)),
        )
        score_table.drop_scores()
        return histories
