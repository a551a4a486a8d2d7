"""One fit from source to model: prepare the source, run the chosen algorithm, and assemble the model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sqltree.engines.base import Engine
from sqltree.gc_tuning import raise_gc_threshold
from sqltree.learn.fit import FitResult
from sqltree.learn.objectives.quantization import round_significant
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.regression_losses import PinballLoss
from sqltree.model.model_data import ModelData, get_positive_class
from sqltree.model.schema import Target
from sqltree.model.validation_summary import ValidationSummary
from sqltree.scoring.refit import refit_estimates
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.training.algorithms import ProgressCallback, ignore_progress
from sqltree.training.monitoring import add_monitoring_data
from sqltree.training.preparation import prepare_source
from sqltree.training.prepared_source import PreparedSource
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.preprocessing.sample_weights import WeightConverter
from sqltree.training.preprocessing.target import is_task_declared
from sqltree.training.queries.subsample import SubsampledDataset
from sqltree.training.stored_options import select_stored_options
from sqltree.training.validation_unit import ValidationUnit


@raise_gc_threshold()
def train_model(
    engine: Engine,
    source: object,
    target_name: str,
    options: Mapping[str, Any],
    progress: ProgressCallback = ignore_progress,
    unit: ValidationUnit | None = None,
) -> ModelData:
    """Return a model that predicts the column `target_name` of `source`: a table, query, file or data frame.

    `options` are the keyword arguments of `Session.train`. `unit` says which rows must share a fold, and is inferred
    from the rows if it is None. Temporary tables are dropped and the engine's settings are restored before this
    returns or raises.
    """
    with prepare_source(engine, source, target_name, options, progress, unit) as prepared:
        model_data = fit_model(prepared, prepared.options, progress)
    progress("done", 1.0)
    return model_data


def fit_model(prepared: PreparedSource, options: Mapping[str, Any], progress: ProgressCallback) -> ModelData:
    """Return a model fitted to `prepared` with the parsed `options`."""
    parameters, parameter_notes = prepared.resolve_options(options)
    encoded_rows = prepared.encode_rows(parameters)
    fit_result = prepared.create_runner(options, parameters, progress).fit_rows(encoded_rows)

    encoder, target, model_body = prepared.encoder, prepared.target, fit_result.body
    if encoder.staged.weight_scale != 1:
        model_body = WeightConverter(
            encoder.staged.weight_scale, encoder.target_encoding.objective.weight_step
        ).convert_body(model_body)
    used_names = {target.name, *(feature.name for feature in model_body.used_features)}
    stored_options = select_stored_options(options, {*used_names, *prepared.declared_ordinal_names})
    if fit_result.forced_splits:
        stored_options["guide"] = fit_result.forced_splits.to_dict()
    model = ModelData(
        algorithm=parameters.algorithm,
        target=replace(target, name=prepared.original_target_name),
        features=tuple(encoding.bin_mapper.feature for encoding in encoder.encodings.values()),
        body=model_body,
        options=stored_options,
        rows_left_out=encoder.staged.excluded_row_counts,
        columns_left_out=prepared.excluded_columns,
        subtrees=fit_result.subtrees,
        notes=(
            *prepared.notes,
            *parameter_notes,
            *_list_automatic_choices(target, options, encoded_rows),
            *fit_result.notes,
        ),
        label=prepared.positive_class,
        related_sources={name: related.source for name, related in options.get("related", {}).items()},
        validation=_summarize_validation(prepared.unit, parameters, fit_result),
    )
    table = encoded_rows.encoded_table if isinstance(encoded_rows, SubsampledDataset) else encoded_rows
    model = add_monitoring_data(
        prepared.temp_tables.engine, model, fit_result, table, parameters.observation_weight
    )
    loss = parameters.regression_loss
    if isinstance(loss, PinballLoss) and model.has_single_leaf and not parameters.monotone:
        # The tree was grown on binned targets.
        scored_rows = ScoredRows(
            prepared.temp_tables.engine,
            replace(model, target=target),
            prepared.training_rows,
            expand_fractional_rows=True,
        )
        return replace(model, body=refit_estimates(scored_rows))
    if model.label is None and not target.decisions_are_classes:
        # An action has no probability of its own, so `probability` is that of the positive class.
        return replace(model, label=target.classes[get_positive_class(model)])
    return model


def _summarize_validation(
    validation_unit: ValidationUnit, parameters: TrainingParameters, fit_result: FitResult
) -> ValidationSummary:
    """Return the record of how the fit was validated: its effective sample size, weight type, and key, date and
    weight columns.

    The counts in `fit_result` must be in the rescaled training weights, not the user's.
    """
    return ValidationSummary(
        effective_sample_size=round_significant(
            fit_result.body.root.row_count / validation_unit.design_effect, 9
        ),
        weight_type=validation_unit.weight_type,
        key=validation_unit.key,
        groups_duplicates=bool(validation_unit.duplicate_columns),
        date=parameters.date if fit_result.validated_by_date else None,
        weight=parameters.weight,
    )


def _list_automatic_choices(
    target: Target, options: Mapping[str, Any], encoded_rows: EncodedTable | SubsampledDataset
) -> list[str]:
    """Return a note for the user if a numeric target was treated as classes, and one if rows were subsampled."""
    notes = []
    if target.data_type.is_numeric and len(target.classes) > 2 and not is_task_declared(target.name, options):
        notes.append(
            f"The few whole numbers in {target.name!r} were taken as classes. "
            "For a quantity, pass task='regression'."
        )
    if isinstance(encoded_rows, SubsampledDataset):
        notes.append(
            f"The upper splits were chosen on {encoded_rows.sample_fraction:.0%} of the rows; all counts are exact. "
            "bins=255 searches every row."
        )
    return notes
