"""A trial, and the base class of the ways to compute trials' validation losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqltree.errors import SqltreeError
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.presets import resolve_ensemble_defaults
from sqltree.model.model_data import ModelData
from sqltree.training.prepared_source import PreparedSource
from sqltree.training.preprocessing.columns import check_feature_options
from sqltree.training.tuning.validation_rows import ValidationRows

type FractionCallback = Callable[[float], None]
"""Receives the completed fraction of some work, from 0 to 1."""

_MIN_SAMPLED_MINORITY_ROWS = 1000


@dataclass(eq=False)
class Trial:
    """One combination of options, and its result so far.

    Attributes:
        tuned_options: The options from the search space, without those that keep their default.
        parameters: What they and the user's other options resolve to.
        budget: The largest fraction of a full fit, in rows or trees, at which the trial was evaluated.
        loss: The mean validation loss at that budget.
        model: The model that `train` gives with these options, if evaluating the trial produced it.
    """

    tuned_options: dict[str, Any]
    parameters: TrainingParameters
    budget: float = 0.0
    loss: float = 0.0
    model: ModelData | None = None


class TrialEvaluator(ABC):
    """Computes the validation losses of trials on the rows of `prepared`, which it encodes and divides into folds."""

    def __init__(self, prepared: PreparedSource, parameters: TrainingParameters) -> None:
        self._prepared, self._temp_tables, self._target = prepared, prepared.temp_tables, prepared.target
        self._objective = prepared.encoder.target_encoding.objective
        self._rows = ValidationRows.from_table(prepared, prepared.encode_table(parameters), parameters)

    @property
    def metric_name(self) -> str:
        return self._objective.error_metric_name if self._target.is_regression else "Brier score"

    @property
    @abstractmethod
    def budgets(self) -> Sequence[float]:
        """The ascending fractions of a full fit after which poor trials stop. The last is 1."""

    @abstractmethod
    def compute_losses(
        self, trials: Sequence[Trial], budget: float, on_progress: FractionCallback
    ) -> dict[Trial, float]:
        """Return the mean validation loss of each of `trials`, when fitted with `budget`, one of `budgets`."""

    def get_stratum(self, trial: Trial) -> float:
        """Return a key that is equal for trials whose losses can be compared fairly at a budget below 1."""
        return 0.0

    def create_trial(self, tuned_options: dict[str, Any]) -> Trial:
        """Return the trial with `tuned_options`. Raise SqltreeError if they conflict, or give a model that cannot be
        tuned.
        """
        prepared, table = self._prepared, self._rows.table
        check_feature_options([mapper.feature for mapper in table.bin_mappers], tuned_options)
        options = {**prepared.options, **tuned_options}
        parameters, _ = prepared.resolve_options(options)
        if parameters.rules or parameters.winnow or parameters.ensemble == "vote":
            raise SqltreeError(
                "tune cannot validate rules, winnow, or c50's n_trees. Tune the tree without them, "
                "then add them to best_options in train."
            )
        if parameters.samples_rows_per_tree:
            total_weight = prepared.encoder.staged.training_weight
            parameters = resolve_ensemble_defaults(
                parameters, options, table.row_count, total_weight, len(table.bin_mappers)
            )
        # Trials are compared by their parameters, which a data frame in `validation` would not allow.
        return Trial(tuned_options, replace(parameters, validation=table.has_validation or None))

    def _sample_rows(self, row_count: float) -> ValidationRows:
        """Return a sample of `row_count` rows, or of more if it would have too few outside the largest class."""
        minority_fraction = 1 - self._prepared.encoder.target_encoding.majority_fraction
        return self._rows.sample_rows(
            max(row_count, _MIN_SAMPLED_MINORITY_ROWS / max(minority_fraction, 1e-9))
        )


def group_trials(trials: Iterable[Trial], varying_options: Collection[str]) -> list[list[Trial]]:
    """Return `trials` in groups, within which their parameters differ only in `varying_options`."""
    groups: list[list[Trial]] = []
    for trial in trials:
        varying_values = {name: getattr(trial.parameters, name) for name in varying_options}
        if group := next(
            (group for group in groups if replace(group[0].parameters, **varying_values) == trial.parameters),
            None,
        ):
            group.append(trial)
        else:
            groups.append([trial])
    return groups


def make_too_few_rows_error() -> SqltreeError:
    return SqltreeError("There are too few rows, or distinct keys, to validate trials on. Use train.")
