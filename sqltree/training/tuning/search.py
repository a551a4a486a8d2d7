"""Successive halving (Jamieson and Talwalkar 2016) over a random sample of the search space, and the refit."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

lazy import pandas as pd

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.gc_tuning import raise_gc_threshold
from sqltree.learn.objectives.quantization import round_significant
from sqltree.learn.option_parsers import make_number_parser
from sqltree.model.model_data import ModelData
from sqltree.text.formatting import format_table
from sqltree.training.algorithms import ProgressCallback
from sqltree.training.pipeline import fit_model, train_model
from sqltree.training.preparation import prepare_source
from sqltree.training.tuning.boosting import BoostingEvaluator
from sqltree.training.tuning.evaluator import Trial, TrialEvaluator
from sqltree.training.tuning.forests import ForestEvaluator
from sqltree.training.tuning.space import SearchSpace, build_default_space, iter_combinations, parse_space
from sqltree.training.tuning.trees import TreeEvaluator

_DEFAULT_TRIAL_COUNT, _MAX_TRIAL_COUNT = 20, 1000
_REDUCTION_FACTOR = 4  # one trial in this many continues to the next budget
_SEARCH_START, _SEARCH_END = 0.05, 0.9  # as fractions of the progress bar


@dataclass(frozen=True, repr=False, eq=False)
class Search[M: ModelData]:
    """The result of tuning.

    Attributes:
        model: The model that `train` gives with `best_options`.
        best_options: The options that the user set, and those of the best trial.
        metric: The name of the validation loss.
        trial_rows: The rows of `trials`, as dictionaries.
    """

    model: M
    best_options: dict[str, Any]
    metric: str
    trial_rows: list[dict[str, Any]]

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial, best first: its number (0 has the defaults), its options, its validation `loss`, and
        its `budget`, the fraction of a full fit after which it stopped.
        """
        return pd.DataFrame(self.trial_rows)

    def __str__(self) -> str:
        header = list(self.trial_rows[0])
        text_rows = [[_format_cell(value) for value in row.values()] for row in self.trial_rows]
        title = f"{len(text_rows)} trials by {self.metric}, best first. Trial 0 has the defaults."
        return f"{title}\n\n{format_table([header, *text_rows], right_aligned=range(len(header)))}"

    def __repr__(self) -> str:
        return f"<Search: {len(self.trial_rows)} trials, best {self.metric} {self.trial_rows[0]['loss']:.4g}>"


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.5g}" if isinstance(value, float) else str(value)


@raise_gc_threshold()
def tune_model(
    engine: Engine,
    source: object,
    target_name: str,
    options: Mapping[str, Any],
    space: object,
    trial_count: object,
    progress: ProgressCallback,
) -> Search[ModelData]:
    """Search `space` with at most `trial_count` trials for the options that best predict `target_name` in `source`.

    `options` are those of `train_model`, and apply to every trial. None selects the default `space` or `trial_count`.
    """
    parse_trial_count = make_number_parser(1, _MAX_TRIAL_COUNT, integer=True)
    max_trial_count = (
        _DEFAULT_TRIAL_COUNT if trial_count is None else parse_trial_count("n_trials", trial_count)
    )
    parsed_space = None if space is None else parse_space(space, options)

    def report_refit(stage: str, fraction: float) -> None:
        progress("refitting the best trial", _SEARCH_END + (0.99 - _SEARCH_END) * fraction)

    with prepare_source(
        engine,
        source,
        target_name,
        options,
        lambda stage, fraction: progress(stage, _SEARCH_START * fraction),
    ) as prepared:
        if len(prepared.target.classes) == 1:
            raise SqltreeError(
                f"{prepared.original_target_name!r} has only one class, so there is nothing to tune."
            )
        parameters, _ = prepared.resolve_options(prepared.options)
        evaluator_class = {"boosting": BoostingEvaluator, "forest": ForestEvaluator}.get(
            parameters.ensemble, TreeEvaluator
        )
        evaluator = evaluator_class(prepared, parameters)
        default_trial = evaluator.create_trial({})
        search_space = parsed_space or build_default_space(default_trial.parameters, prepared.options)
        trials = _draw_trials(evaluator, default_trial, search_space, max_trial_count)
        _run_successive_halving(evaluator, trials, progress)

        # The defaults win a tie.
        ranked_trials = sorted(trials, key=lambda trial: (-trial.budget, trial.loss))
        best_trial = ranked_trials[0]
        model, refit_options = best_trial.model, {**prepared.options, **best_trial.tuned_options}
        if model is None and prepared.is_prepared_for(refit_options):
            model = fit_model(prepared, refit_options, report_refit)
    best_options = {
        name: value for name, value in options.items() if value is not None
    } | best_trial.tuned_options
    model = model or train_model(engine, source, target_name, best_options, report_refit)
    progress("done", 1.0)
    trial_rows = [
        {
            "trial": trials.index(trial),
            **{name: getattr(trial.parameters, name) for name in search_space},
            "loss": trial.loss,
            "budget": round(float(trial.budget), 4),
        }
        for trial in ranked_trials
    ]
    return Search(model, best_options, evaluator.metric_name, trial_rows)


def _draw_trials(
    evaluator: TrialEvaluator, default_trial: Trial, space: SearchSpace, max_count: int
) -> list[Trial]:
    """Return `default_trial`, then random combinations from `space` that differ from it and from each other."""
    trials = [default_trial]
    for tuned_options in iter_combinations(space, default_trial.parameters.seed):
        if len(trials) == max_count:
            break
        trial = evaluator.create_trial(tuned_options)
        if trial.parameters.bins != default_trial.parameters.bins:
            raise SqltreeError(
                f"criterion={trial.parameters.criterion!r} cannot be tuned: it changes how the rows are encoded, "
                "which is done once. Give it outside space."
            )
        if all(trial.parameters != other_trial.parameters for other_trial in trials):
            trials.append(trial)
    return trials


def _run_successive_halving(
    evaluator: TrialEvaluator, trials: Sequence[Trial], progress: ProgressCallback
) -> None:
    """Set each trial's `loss` at the last `budget` that it reaches. `trials[0]` is evaluated only at the full budget."""
    default_trial, *candidates = trials
    budgets = evaluator.budgets
    for budget_index, budget in enumerate(budgets):
        if budget == 1:
            candidates = [default_trial, *candidates]
        elif len(candidates) <= 1:
            continue
        stage = f"{len(candidates)} trials at {budget:.0%} of a fit"

        def report_progress(fraction: float, stage: str = stage, budget_index: int = budget_index) -> None:
            progress(
                stage,
                _SEARCH_START + (_SEARCH_END - _SEARCH_START) * (budget_index + fraction) / len(budgets),
            )

        report_progress(0.0)
        for trial, loss in evaluator.compute_losses(candidates, budget, report_progress).items():
            trial.budget, trial.loss = budget, round_significant(loss, 9)
        candidates = _select_survivors(evaluator, candidates, budget_index == 0)


def _select_survivors(evaluator: TrialEvaluator, trials: Sequence[Trial], keeps_strata: bool) -> list[Trial]:
    """Return the best of `trials`, where the best of every stratum ranks before the second best of any.

    With `keeps_strata`, no stratum is eliminated.
    """
    counts_by_stratum = Counter[float]()
    rank_in_stratum = {}
    for trial in sorted(trials, key=lambda trial: trial.loss):
        stratum = evaluator.get_stratum(trial)
        rank_in_stratum[trial] = counts_by_stratum[stratum]
        counts_by_stratum[stratum] += 1
    survivor_count = max(
        math.floor(len(trials) / _REDUCTION_FACTOR + 0.5), len(counts_by_stratum) if keeps_strata else 1
    )
    return sorted(rank_in_stratum, key=rank_in_stratum.__getitem__)[:survivor_count]
