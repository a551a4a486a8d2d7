"""Choose the learning algorithm from the training parameters, and connect it to the SQL datasets that it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.dataset import NO_FOLD
from sqltree.learn.ensembles.c50_boosting import fit_c50_boosting
from sqltree.learn.ensembles.forest import fit_forest
from sqltree.learn.ensembles.gradient_boosting import fit_gradient_boosting
from sqltree.learn.fit import FitResult, fit_tree
from sqltree.learn.notes import format_default_limit_notes, format_leakage_notes
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.presets import resolve_ensemble_defaults
from sqltree.learn.root_statistics import RootStatistics, compute_root_statistics
from sqltree.learn.rules.extraction import extract_rule_set
from sqltree.learn.winnowing import winnow_features
from sqltree.model.model_data import ModelData
from sqltree.model.schema import Target
from sqltree.model.tree import Tree
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.bootstrap import SqlBootstrapDataset
from sqltree.training.queries.dataset import SqlDataset
from sqltree.training.queries.folds import (
    VALIDATION_FOLD,
    FoldAssigner,
    FoldedRows,
    is_holdout_too_small,
    select_holdout,
)
from sqltree.training.queries.gradients import SqlScoreTable
from sqltree.training.queries.predictions import build_vote_prediction_query, copy_large_leaf_estimates
from sqltree.training.queries.reweighting import SqlReweightedDataset
from sqltree.training.queries.row_pool import try_create_pool
from sqltree.training.queries.row_sampling import create_sampling_table
from sqltree.training.queries.rule_coverage import SqlRuleCoverage
from sqltree.training.queries.subsample import SubsampledDataset

type ProgressCallback = Callable[[str, float], None]
"""Receives the name of the current stage and the completed fraction of the fit, from 0 to 1."""

_BOOSTING_FOLD_COUNT = 5  # each fold adds an ensemble to every round


def ignore_progress(stage: str, completed_fraction: float) -> None:
    """Do nothing: the `ProgressCallback` of a fit that reports no progress."""


@dataclass(frozen=True)
class SqlFitResult(FitResult):
    """A fit, with the function that gives the finished model's query of `sqltree.training.queries.predictions`.

    It is None for a single tree, unless that is a regression with held-out rows.
    """

    build_prediction_query: Callable[[ModelData], str] | None = None


@dataclass(frozen=True)
class AlgorithmRunner:
    """Fits the tree, rule set or ensemble that `parameters` select, by SQL queries on binned rows.

    `parameters` include the defaults, whereas `options` holds only the settings that the user gave explicitly.
    """

    temp_tables: TempTableScope
    objective: Objective
    target: Target
    parameters: TrainingParameters
    options: Mapping[str, Any]
    progress: ProgressCallback

    def fit_rows(self, rows: EncodedTable | SubsampledDataset) -> SqlFitResult:
        """Fit a tree, rule set, random forest, gradient boosting ensemble or C5.0 boosting ensemble to `rows`."""
        if isinstance(rows, SubsampledDataset):  # used only for a single tree
            fit_result = self._fit_single_tree(rows)
        elif self.parameters.samples_rows_per_tree:
            fit_result = self._fit_forest_or_boosting(rows)
        else:
            fit_result = self._fit_on_all_rows(rows)
        if self.parameters.date and not fit_result.validated_by_date:
            note = f"date={self.parameters.date!r} held no later rows out: {self._explain_unused_date()}."
            return replace(fit_result, notes=(*fit_result.notes, note))
        return fit_result

    def assign_pruning_folds(self, table: EncodedTable) -> FoldedRows | None:
        """Return the rows of `table` with the folds on which a single tree is pruned, or None if it needs none."""
        parameters = self.parameters
        if not parameters.uses_validation_rows:
            return None
        is_holdout = not (
            parameters.cross_validates or (parameters.prune == "auto" and is_holdout_too_small(table))
        )
        return self._create_fold_assigner(parameters.folds).assign_folds(table, is_holdout)

    def _fit_on_all_rows(self, table: EncodedTable) -> SqlFitResult:
        """Fit a tree, a rule set or a C5.0 boosted ensemble without subsampling, after any winnowing (feature
        selection).
        """
        target, parameters = self.target, self.parameters
        folds, winnowing_folds = self.assign_pruning_folds(table), None
        notes: tuple[str, ...] = ()
        if parameters.winnow:
            winnowing_folds = self._create_fold_assigner(2).assign_folds(table, is_holdout=True)
            table, notes = self._winnow_features(table, winnowing_folds)
        if parameters.ensemble:
            reweighted_dataset = SqlReweightedDataset(self.temp_tables, table, self.objective)
            boosting_result, roots = fit_c50_boosting(
                reweighted_dataset, target, parameters, self._report_depth
            )
            build_query = partial(build_vote_prediction_query, self.temp_tables.engine.dialect, table, roots)
            fit_result = SqlFitResult(**vars(boosting_result), build_prediction_query=build_query)
        else:
            dataset = SqlDataset(self.temp_tables, table, self.objective, folds)
            fit_result = self._fit_single_tree(dataset)
            if parameters.rules:
                fit_result = SqlFitResult(**vars(self._extract_rule_set(fit_result, dataset, table)))
        validated_by_date = any(
            folded_rows and folded_rows.forward_folds for folded_rows in (folds, winnowing_folds)
        )
        return replace(fit_result, notes=notes + fit_result.notes, validated_by_date=validated_by_date)

    def _fit_single_tree(self, dataset: SqlDataset) -> SqlFitResult:
        fit_result = SqlFitResult(**vars(fit_tree(dataset, self.target, self.parameters, self._report_depth)))
        assert isinstance(fit_result.body, Tree)
        notes = fit_result.notes + format_default_limit_notes(fit_result.body, self.parameters, self.options)
        if self.target.is_regression and fit_result.root and (roots_by_fold := fit_result.roots_by_fold):
            copy_large_leaf_estimates(fit_result.root, dataset.objective)
            fit_result = replace(
                fit_result,
                build_prediction_query=lambda _: dataset.build_fold_prediction_query(roots_by_fold),
            )
        return replace(fit_result, notes=notes, validated_by_date=dataset.forward_fold_count > 0)

    def _fit_forest_or_boosting(self, table: EncodedTable) -> SqlFitResult:
        """Fit a random forest or gradient boosting, both of which draw a sample of the rows for each tree."""
        temp_tables, objective, target = self.temp_tables, self.objective, self.target
        is_forest = self.parameters.ensemble == "forest"
        if is_forest:
            table = replace(table, has_date=False)
        dataset = SqlDataset(temp_tables, table.exclude_validation_rows(), objective)
        root_statistics = compute_root_statistics(dataset, target, self.parameters, table.source_stats)
        total_weight = root_statistics.root.row_count
        sampling_rows = create_sampling_table(
            temp_tables, table, objective, total_weight, self.parameters.seed
        )
        parameters = resolve_ensemble_defaults(
            self.parameters, self.options, sampling_rows.row_count, total_weight, len(table.bin_mappers)
        )
        if is_forest:
            bootstrap_dataset = SqlBootstrapDataset(temp_tables, sampling_rows, objective, parameters)
            forest = fit_forest(bootstrap_dataset, target, parameters, root_statistics, self._report_rounds)
            fit_result = SqlFitResult(
                forest,
                (),
                format_default_limit_notes(forest, parameters, self.options),
                build_prediction_query=bootstrap_dataset.build_prediction_query,
            )
        else:
            fit_result = self._fit_boosting(table, sampling_rows, parameters, root_statistics)
        return replace(
            fit_result,
            notes=format_leakage_notes(root_statistics.leaking_features, target) + fit_result.notes,
        )

    def _fit_boosting(
        self,
        table: EncodedTable,
        sampling_rows: EncodedTable,
        parameters: TrainingParameters,
        root_statistics: RootStatistics,
    ) -> SqlFitResult:
        """Fit a gradient boosting ensemble to `table`. `sampling_rows` has the same rows, with the random hash
        columns by which each round samples them.
        """
        folds, excluded_folds = self._choose_boosting_folds(sampling_rows, parameters)
        dataset = SqlDataset(self.temp_tables, table.exclude_validation_rows(), self.objective, folds)
        pool = try_create_pool(
            self.temp_tables.engine.dialect, sampling_rows, self.objective, root_statistics.stats, parameters
        )
        notes = (pool.describe_sampling(),) if pool else ()
        score_table = SqlScoreTable(
            self.temp_tables, sampling_rows, self.objective, parameters, folds, excluded_folds, pool
        )
        ensemble = fit_gradient_boosting(
            score_table, dataset, self.target, parameters, root_statistics, self._report_rounds
        )
        return SqlFitResult(
            ensemble,
            (),
            notes,
            validated_by_date=dataset.forward_fold_count > 0,
            build_prediction_query=score_table.build_prediction_query if ensemble.is_additive else None,
        )

    def _choose_boosting_folds(
        self, sampling_rows: EncodedTable, parameters: TrainingParameters
    ) -> tuple[FoldedRows | None, list[int]]:
        """Return the rows with their validation folds, or None without validation, and the fold that each boosted
        ensemble leaves out. The first ensemble becomes the model.

        With dates, or with grouped rows in a small table, the model is grown on all the rows (`NO_FOLD`), and one
        more ensemble per fold validates each round. Otherwise the model is grown without one holdout fold.
        """
        if not (parameters.early_stopping or sampling_rows.has_validation):
            return None, [NO_FOLD]
        is_holdout = parameters.is_large and not is_holdout_too_small(sampling_rows)
        fold_count = parameters.folds if is_holdout else self.options.get("folds", _BOOSTING_FOLD_COUNT)
        folds = self._create_fold_assigner(fold_count).assign_declared_folds(sampling_rows, is_holdout)
        if folds is None:
            is_held_out = self.temp_tables.engine.dialect.build_sample_predicate(
                1 / parameters.folds, "row_hash"
            )
            return select_holdout(sampling_rows, is_held_out), [VALIDATION_FOLD]
        if folds.forward_folds:
            return folds, [NO_FOLD, *range(folds.forward_folds.fold_count)]
        if is_holdout or sampling_rows.has_validation:
            return folds, [VALIDATION_FOLD]
        return folds, [NO_FOLD, *range(fold_count)]

    def _explain_unused_date(self) -> str:
        """Return why a fit with the option `date` was not validated on later rows."""
        parameters = self.parameters
        if parameters.validation is not None:
            return "the validation source takes their place"
        if parameters.ensemble == "forest":
            return "a forest has no size to choose, and its out-of-bag rows are of all dates"
        if parameters.ensemble == "boosting":
            if self.options.get("early_stopping") == 0:
                return "early_stopping=0 needs none"
        elif not (parameters.uses_validation_rows or parameters.winnow):
            return f"prune={parameters.prune!r} needs none"
        return "all the rows have the same date"

    def _winnow_features(
        self, table: EncodedTable, winnowing_folds: FoldedRows
    ) -> tuple[EncodedTable, tuple[str, ...]]:
        """Run C5.0's feature selection (winnowing), training on one of the two `winnowing_folds` and testing on the
        other.

        Return `table` with only the kept features, and a note that names the dropped ones.
        """

        def create_dataset(feature_indices: Sequence[int]) -> SqlDataset:
            return SqlDataset(
                self.temp_tables, table.select_features(feature_indices), self.objective, winnowing_folds
            )

        feature_names = [mapper.feature.name for mapper in table.bin_mappers]
        kept_indices = winnow_features(create_dataset, len(feature_names), self.target, self.parameters)
        dropped_names = ", ".join(
            repr(name) for index, name in enumerate(feature_names) if index not in kept_indices
        )
        return table.select_features(kept_indices), (f"Winnowing left out {dropped_names or 'no column'}.",)

    def _extract_rule_set(
        self, tree_result: FitResult, dataset: SqlDataset, table: EncodedTable
    ) -> FitResult:
        """Convert a fitted tree to a rule set, simplifying its rules on the training rows."""
        training_rows = dataset.select_rows(
            [VALIDATION_FOLD if table.has_validation else NO_FOLD], inside=False
        )
        create_coverage = partial(
            SqlRuleCoverage, self.temp_tables, table, training_rows, self.objective.stat_count
        )
        return extract_rule_set(tree_result, dataset, create_coverage, self.target, self.parameters)

    def _create_fold_assigner(self, fold_count: int) -> FoldAssigner:
        is_stratified = not self.target.is_regression
        return FoldAssigner(self.temp_tables, self.objective, fold_count, self.parameters.seed, is_stratified)

    def _report_rounds(self, completed_count: int) -> None:
        round_count = self.parameters.n_trees or 1
        self.progress(f"{completed_count} of {round_count} grown", 0.2 + 0.79 * completed_count / round_count)

    def _report_depth(self, depth: int) -> None:
        self.progress(f"growing level {depth}", 1 - 0.6 * 0.8**depth)
