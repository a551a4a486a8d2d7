"""k-fold cross-validation of the whole training procedure, including its pruning."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

lazy import pandas as pd

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.evaluation.classification import ClassificationReport
from sqltree.evaluation.evaluate import evaluate_model
from sqltree.evaluation.folds import create_folds
from sqltree.evaluation.result import (
    Evaluation,
    UnknownMetricError,
    build_comparison_table,
    format_excluded_rows,
    format_metric,
    format_metric_name,
)
from sqltree.learn.parameters import parse_options
from sqltree.learn.regression_losses import OBJECTIVE_OPTIONS
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType
from sqltree.sources.resolution import open_source
from sqltree.sources.source import Source, describe_source
from sqltree.text.formatting import format_identifier, format_table
from sqltree.training.pipeline import train_model
from sqltree.training.preprocessing.columns import COLUMN_OPTIONS, assign_column_roles, resolve_column_names
from sqltree.training.preprocessing.frame_dtypes import apply_frame_dtypes
from sqltree.training.preprocessing.text_features import parse_categorical_codes
from sqltree.training.queries.row_splitter import make_rescannable
from sqltree.training.unit_inference import infer_validation_unit
from sqltree.training.validation_unit import ValidationUnit

_MAX_FOLDS = 100


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation:
    """The result of k-fold cross-validation: one evaluation per held-out fold, in `folds`.

    Each metric, such as `accuracy`, is also an attribute, whose value is the mean over the folds.
    """

    folds: list[Evaluation]
    notes: tuple[str, ...] = ()

    def by_fold(self) -> pd.DataFrame:
        """Return a data frame with one row per fold and one column per metric."""
        return build_comparison_table("fold", list(range(len(self.folds))), self.folds)

    def summary(self) -> pd.DataFrame:
        """Return each metric's mean (`value`) and standard deviation, over the folds in which it is not NaN."""
        metrics_by_fold = self.by_fold().drop(columns="fold")
        return pd.DataFrame(
            {
                "measure": metrics_by_fold.columns,
                "value": metrics_by_fold.mean().values,
                "std": metrics_by_fold.std().values,
            }
        )

    def __str__(self) -> str:
        model = self.folds[0].model
        title = (
            f"{len(self.folds)}-fold cross-validation of {model.algorithm} "
            f"for {format_identifier(model.target.name)}"
        )
        text_rows = [
            [
                format_metric_name(metric_name),
                format_metric(metric_name, mean),
                format_metric(metric_name, std),
            ]
            for metric_name, mean, std in self.summary().itertuples(index=False)
        ]
        table_text = format_table([["", "mean", "std"], *text_rows], right_aligned=[1, 2])
        method_notes = dict.fromkeys(*fold.get_method_notes() for fold in self.folds)
        rows_left_out = sum((Counter(fold.rows_left_out) for fold in self.folds), Counter[str]())
        notes = "\n".join([*self.notes, *method_notes, *format_excluded_rows(rows_left_out)])
        return "\n\n".join(filter(None, [title, table_text, notes]))

    def __repr__(self) -> str:
        metric_name = self.folds[0].loss_name if self.folds[0].model.target.is_regression else "accuracy"
        metric_mean = self._compute_mean_metrics()[metric_name]
        return f"<CrossValidation: {len(self.folds)} folds, {metric_name} {format_metric(metric_name, metric_mean)}>"

    def __getattr__(self, name: str) -> float:
        if name.startswith("_"):
            raise AttributeError(name)
        metric_means = self._compute_mean_metrics()
        if name not in metric_means:
            error = make_not_found_error("mean measure", name, metric_means)
            raise UnknownMetricError(f"{error} Each fold's own are in `folds`.")
        return metric_means[name]

    def _compute_mean_metrics(self) -> dict[str, float]:
        return {metric_name: float(mean) for metric_name, mean, _ in self.summary().itertuples(index=False)}


def cross_validate(
    engine: Engine,
    data: object,
    target: str,
    fold_count: int,
    options: Mapping[str, Any],
    wrap_model: Callable[[ModelData], ModelData],
    on_fold: Callable[[ModelData, Source], None] = lambda model, test_source: None,
) -> CrossValidation:
    """Train and evaluate `fold_count` models for the column `target`, each with one fold of `data` held out.

    `options` are those of `train`. Which rows must share a fold (by entity key, or as duplicates) is inferred once,
    for all fits. `wrap_model` converts each trained model to the public `Model` class, which this layer cannot
    import. `on_fold` is called with each model and its held-out rows.
    """
    if not (isinstance(fold_count, Integral) and 2 <= fold_count <= _MAX_FOLDS):
        raise SqltreeError(f"k must be a whole number of folds from 2 to {_MAX_FOLDS}, not {fold_count!r}.")
    train_options = {
        option_name: option_value for option_name, option_value in options.items() if option_value is not None
    }
    progress_callback = train_options.pop("progress", lambda stage, fraction: None)
    positive_class = train_options.get("label")
    evaluations = []
    with TempTableScope(engine) as temp_tables:
        with open_source(engine, data) as source:
            parsed_options = resolve_column_names(source, parse_options(train_options))
            source, parsed_options, _ = apply_frame_dtypes(engine, source, target, parsed_options)
            source = parse_categorical_codes(engine, source, parsed_options)
            # The folds are queries, which do not have the frame's dtypes.
            target = source.get_column(target).name
            train_options |= {name: parsed_options[name] for name in COLUMN_OPTIONS if name in parsed_options}
            column_roles = assign_column_roles(source, target, parsed_options)
            key_and_date_names = [column.name for column in (column_roles.key, column_roles.date) if column]
            source.check_inferred_types(column_roles.column_names + key_and_date_names)
            rescannable_source = make_rescannable(temp_tables, source)
            validation_unit = infer_validation_unit(
                temp_tables, rescannable_source, parsed_options, target, column_roles.feature_column_names
            )
            is_continuous = column_roles.target.data_type in (DataType.FLOAT, DataType.DECIMAL) or any(
                name in parsed_options for name in OBJECTIVE_OPTIONS
            )
            task = parsed_options.get("task", "regression" if is_continuous else "classification")
            folds = create_folds(
                temp_tables,
                rescannable_source,
                column_roles.target,
                validation_unit,
                fold_count,
                parsed_options,
                task == "classification",
            )
            temp_tables.drop_table(rescannable_source.sql)
        for index, fold in enumerate(folds):

            def report_progress(stage: str, fraction: float, index: int = index) -> None:
                progress_callback(f"fold {index + 1}: {stage}", (index + fraction) / fold_count)

            training_source, test_source = (
                replace(
                    describe_source(engine, f"({query})", "the query", False),
                    original_names=source.original_names,
                )
                for query in fold
            )
            model = wrap_model(
                train_model(engine, training_source, target, train_options, report_progress, validation_unit)
            )
            evaluation = evaluate_model(engine, model, test_source, label=positive_class)
            on_fold(model, test_source)
            evaluations.append(evaluation)
            # Later folds use the first fold's task and positive class, so that their metrics can be averaged.
            if isinstance(evaluation, ClassificationReport):
                train_options["task"], positive_class = "classification", evaluation.label
            else:
                train_options["task"] = "regression"
    return CrossValidation(evaluations, _describe_folds(validation_unit, parsed_options))


def _describe_folds(validation_unit: ValidationUnit, training_options: Mapping[str, Any]) -> tuple[str, ...]:
    """Return sentences that say whether the folds are divided by date or by entity key, and keep duplicate rows
    together.
    """
    notes = []
    if "date" in training_options:
        notes.append(f"Each fold tests on later values of {training_options['date']!r} than it trains on.")
    if validation_unit.key is not None and ("date" not in training_options or training_options.get("key")):
        notes.append(f"Each fold tests on values of {validation_unit.key!r} that it does not train on.")
    if validation_unit.duplicate_columns and "date" not in training_options:
        notes.append("The copies of a row share a fold.")
    return tuple(notes)
