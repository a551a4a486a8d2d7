"""A staged and binned source, and the training parameters that depend on its rows."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.presets import resolve_auto_defaults, resolve_parameters
from sqltree.model.schema import Target, Value, format_value
from sqltree.sources.source import Source
from sqltree.training.algorithms import AlgorithmRunner, ProgressCallback, ignore_progress
from sqltree.training.preprocessing.all_missing_rows import are_all_missing_rows_predictive
from sqltree.training.preprocessing.bit_packing import EncodedTable, RowEncoder
from sqltree.training.preprocessing.staging import StagedRows
from sqltree.training.preprocessing.target import (
    has_conventional_positive_class,
)
from sqltree.training.queries.row_pool import try_encode_sample
from sqltree.training.queries.subsample import SubsampledDataset, try_subsample
from sqltree.training.validation_unit import ValidationUnit


@dataclass
class PreparedSource:
    """A staged source with its bins, to which any number of models can be fitted.

    Attributes:
        options: The parsed options, with the source's exact column names and what a data frame's dtypes imply.
        target: The target, with its priors and costs.
        original_target_name: The target's name in the user's file or data frame.
        declared_ordinal_names: The columns that the user listed in the option `ordinal`.
        excluded_columns: The reason for each column that is not a feature.
        notes: Remarks for the user about how the source was read.
        snapshot_scope: Holds the snapshot in which the source was staged, until rows are first encoded.
        training_rows: The training rows with their original values and column names.
    """

    temp_tables: TempTableScope
    encoder: RowEncoder
    unit: ValidationUnit
    options: Mapping[str, Any]
    target: Target
    positive_class: Value | None
    original_target_name: str
    declared_ordinal_names: tuple[str, ...]
    excluded_columns: dict[str, str]
    notes: tuple[str, ...]
    snapshot_scope: ExitStack
    training_rows: Source
    _tables_by_sampling: dict[int | None, EncodedTable] = field(default_factory=dict)

    def resolve_options(self, options: Mapping[str, Any]) -> tuple[TrainingParameters, tuple[str, ...]]:
        """Return the parameters that the parsed `options` give for these rows, and notes for the user about them."""
        staged_rows, target = self.encoder.staged, self.target
        parameters = resolve_auto_defaults(
            adjust_for_clustered_rows(
                resolve_parameters(options, target.is_regression), self.unit, staged_rows
            ),
            options,
            staged_rows.training_row_count,
            len(target.classes),
            self.encoder.target_encoding.majority_fraction,
        )
        parameters = replace(parameters, rows_per_event=self.encoder.target_encoding.objective.rows_per_event)
        parameters = _orient_monotonic_constraints(parameters, target, self.positive_class)
        return _choose_missing_policy(
            self.temp_tables.engine, staged_rows, parameters, options, target.is_regression
        )

    def is_prepared_for(self, options: Mapping[str, Any]) -> bool:
        """Return whether `options`, which select the same columns and bins as `self.options`, also give the same
        staged rows and target encoding.
        """
        is_regression = self.target.is_regression
        expected, actual = (
            (get_min_all_missing_weight(parameters), is_regression and parameters.prune == "auto")
            for parameters in (
                resolve_parameters(options, is_regression),
                resolve_parameters(self.options, is_regression),
            )
        )
        return expected == actual

    def encode_rows(self, parameters: TrainingParameters) -> EncodedTable | SubsampledDataset:
        """Return the rows that a fit with `parameters` needs: a subsample for a single tree, or else `encode_table`'s."""
        subsample = try_subsample(self.temp_tables, self.encoder, parameters)
        encoded_rows = subsample or self.encode_table(parameters)
        self.snapshot_scope.close()
        return encoded_rows

    def encode_table(self, parameters: TrainingParameters) -> EncodedTable:
        """Return all the rows, or the weighted sample that boosting with `parameters` needs. Each is encoded once."""
        sampled_round_count = parameters.n_trees if parameters.samples_by_gradient else None
        tables = self._tables_by_sampling
        if sampled_round_count not in tables and (
            sample := try_encode_sample(self.temp_tables, self.encoder, parameters)
        ):
            tables[sampled_round_count] = sample
        if sampled_round_count not in tables and None not in tables:
            tables[None] = self.encoder.encode_all_rows()
        # DuckDB keeps no statistics of tables made in an open transaction, and the histogram queries need them.
        self.snapshot_scope.close()
        return tables.get(sampled_round_count) or tables[None]

    def create_runner(
        self,
        options: Mapping[str, Any],
        parameters: TrainingParameters,
        progress: ProgressCallback = ignore_progress,
    ) -> AlgorithmRunner:
        """Return the runner of a fit with the parsed `options`, which resolve to `parameters`."""
        objective = self.encoder.target_encoding.objective
        return AlgorithmRunner(self.temp_tables, objective, self.target, parameters, options, progress)


def get_min_all_missing_weight(parameters: TrainingParameters) -> float:
    """Return the total weight below which the rows with every feature NULL are dropped.

    rpart drops every such row. Here they are dropped only if they cannot fill a leaf.
    """
    return parameters.min_leaf if parameters.missing == "surrogate" else 0


def adjust_for_clustered_rows(
    parameters: TrainingParameters, validation_unit: ValidationUnit, staged_rows: StagedRows
) -> TrainingParameters:
    """Return a copy of `parameters` that accounts for correlated rows (duplicates, or rows of one entity), as
    `validation_unit` describes them.

    It sets `has_clustered_rows`, `observation_weight` (the row weight that carries as much information as one
    independent row) and `effective_sample_size`.
    """
    observation_weight = validation_unit.design_effect if parameters.discounts_clustered_rows else 1.0
    return replace(
        parameters,
        has_clustered_rows=validation_unit.has_clustered_rows,
        observation_weight=observation_weight,
        effective_sample_size=staged_rows.training_weight / observation_weight,
    )


def _choose_missing_policy(
    engine: Engine,
    staged_rows: StagedRows,
    parameters: TrainingParameters,
    options: Mapping[str, Any],
    is_regression: bool,
) -> tuple[TrainingParameters, tuple[str, ...]]:
    """Return `parameters` and any notes for the user, after switching a default `missing="surrogate"` to "learned" if
    the rows with all features NULL predict the target.

    No surrogate split can route such rows.
    """
    if (
        parameters.missing != "surrogate"
        or "missing" in options
        or "surrogates" in options
        or not are_all_missing_rows_predictive(engine, staged_rows, is_regression, parameters.cp)
    ):
        return parameters, ()
    note = (
        "The rows in which every feature is NULL differ from the others, and no surrogate can route them, "
        "so NULL takes a learned side. missing='surrogate' sends them with the majority."
    )
    return replace(parameters, missing="learned"), (note,)


def _orient_monotonic_constraints(
    parameters: TrainingParameters, target: Target, positive_class: Value | None
) -> TrainingParameters:
    """Return `parameters` with the `monotone` directions negated if `positive_class` is the first of two classes,
    since the learner constrains the probability of the last.

    With constraints, raise `SqltreeError` if there are more than two classes, or if `positive_class` is None and
    neither class is positive by convention.
    """
    classes = target.classes
    if not parameters.monotone or len(classes) < 2:
        return parameters
    if len(classes) > 2:
        raise SqltreeError(f"monotone needs a number or two classes, and {target.name!r} has {len(classes)}.")
    if positive_class is None and not has_conventional_positive_class(target):
        first_class, second_class = map(format_value, classes)
        raise SqltreeError(
            f"monotone constrains the probability of one class, and {target.name!r} has the classes {first_class!r} and "
            f"{second_class!r}. Name that class with label={first_class!r} or label={second_class!r}."
        )
    if positive_class != classes[0]:
        return parameters
    return replace(parameters, monotone={name: -direction for name, direction in parameters.monotone.items()})
