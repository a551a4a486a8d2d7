"""The result rows of SystemGetCrossValidationResults and SystemGetAccuracyResults, as Analysis Services names them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sqltree.catalog.schema import ModelVersion
from sqltree.catalog.store import Catalog
from sqltree.dmx.parsing.ast import AccuracyCall
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.evaluation.classification import ClassificationReport
from sqltree.evaluation.result import Evaluation
from sqltree.model.schema import find_value_index, format_value

MEASURE_COLUMN_TYPES = {
    "ModelName": "VARCHAR",
    "AttributeName": "VARCHAR",
    "AttributeState": "VARCHAR",
    "PartitionIndex": "INTEGER",
    "PartitionSize": "BIGINT",
    "Test": "VARCHAR",
    "Measure": "VARCHAR",
    "Value": "DOUBLE",
}


class _Measure(NamedTuple):
    """One metric of one partition of the cases: the result columns Test, Measure and Value."""

    test_type: str
    name: str
    value: float


def build_measure_rows(
    engine: Engine,
    command: AccuracyCall,
    model_name: str,
    partition_index: int,
    report: Evaluation,
    all_cases_query: str,
) -> list[tuple[Any, ...]]:
    """Return a result row for each measure of `report`, which evaluates one partition of `all_cases_query`."""
    positive_class = _resolve_positive_class(engine, command, report, all_cases_query)
    partition = (model_name, report.model.target.name, positive_class, partition_index, round(report.rows))
    return [(*partition, *measure) for measure in _iter_measures(report, positive_class, command.threshold)]


def select_models(
    catalog: Catalog, command: AccuracyCall, structure_name: str
) -> list[tuple[ModelVersion, str]]:
    """Return `(model version, target name)` for each model of the structure that `command` measures.

    These are the models that it lists, or else all that predict its target. Raise if there are none.
    """
    structure_description = f"the mining structure {structure_name!r}"
    known_names = catalog.list_model_names(structure_name)
    for name in command.model_names:
        if name.lower() not in map(str.lower, known_names):
            raise make_not_found_error("mining model", name, known_names, structure_description)
    model_versions = [
        catalog.get_version(name, load_models=False) for name in command.model_names or known_names
    ]
    version_target_pairs = []
    for model_version in model_versions:
        matching_targets = [
            name for name in model_version.targets if name.lower() == command.target_name.lower()
        ]
        if command.model_names and not matching_targets:
            raise make_not_found_error(
                "predictable column",
                command.target_name,
                model_version.targets,
                f"the mining model {model_version.name!r}",
            )
        version_target_pairs += [(model_version, name) for name in matching_targets]
    if not version_target_pairs:
        target_names = (*model_version.targets for model_version in model_versions)
        raise make_not_found_error(
            "predictable column", command.target_name, target_names, structure_description
        )
    return version_target_pairs


def _resolve_positive_class(
    engine: Engine, command: AccuracyCall, report: Evaluation, all_cases_query: str
) -> str | None:
    """Return the label of the positive class that `command` names, as text, or None if it names none.

    Raise SqltreeError if that class occurs neither in `report`, one partition's evaluation, nor in
    `all_cases_query`, the rows of all partitions.
    """
    target = report.model.target
    if target.is_regression and (command.state is not None or command.threshold is not None):
        raise SqltreeError(f"{target.name!r} is a number, so it takes no state or threshold. Leave them out.")
    if command.state is None or not isinstance(report, ClassificationReport):
        return None
    try:
        class_index = find_value_index(command.state, report.classes, "state", f"the target {target.name!r}")
    except SqltreeError:
        dialect, class_label = engine.dialect, format_value(command.state)
        class_predicate = (
            f"{dialect.cast(dialect.quote_identifier(target.name), 'VARCHAR')} "
            f"= {dialect.quote_string(class_label)}"
        )
        if not engine.fetch_all(
            f"SELECT 1 FROM ({all_cases_query}) AS all_cases WHERE {class_predicate} LIMIT 1"
        ):
            raise
        return class_label
    return format_value(report.classes[class_index])


def _iter_measures(
    report: Evaluation, positive_class: str | None, threshold: float | None
) -> Iterator[_Measure]:
    if isinstance(report, ClassificationReport):
        yield from _iter_confusion_measures(report, positive_class, threshold or 0)
        yield from _iter_likelihood_measures(report)
    else:
        yield _Measure("Estimation", "Root Mean Square Error", report.rmse)
        yield _Measure("Estimation", "Mean Absolute Error", report.mae)


def _iter_confusion_measures(
    report: ClassificationReport, positive_class: str | None, threshold: float
) -> Iterator[_Measure]:
    """Yield the confusion counts for `positive_class`, or the correct and incorrect counts if it is None.

    The most probable class counts as predicted only if its probability exceeds `threshold`.
    """
    class_counts, probabilities = report.counts, report.probabilities  # both have shape (row groups, classes)
    is_most_probable = np.eye(len(report.classes), dtype=bool)[probabilities.argmax(axis=1)]
    is_predicted = is_most_probable & (probabilities > threshold)
    if positive_class is None:
        correct_count = float(class_counts[is_predicted].sum())
        yield _Measure("Classification", "Pass", correct_count)
        yield _Measure("Classification", "Fail", report.rows - correct_count)
        return
    is_positive_class = np.array([format_value(label) == positive_class for label in report.classes])
    predicts_positive = is_predicted[:, is_positive_class].any(axis=1)
    predicted_positive_counts, predicted_negative_counts = (
        class_counts[predicts_positive],
        class_counts[~predicts_positive],
    )
    yield _Measure(
        "Classification", "True Positive", float(predicted_positive_counts[:, is_positive_class].sum())
    )
    yield _Measure(
        "Classification", "False Positive", float(predicted_positive_counts[:, ~is_positive_class].sum())
    )
    yield _Measure(
        "Classification", "True Negative", float(predicted_negative_counts[:, ~is_positive_class].sum())
    )
    yield _Measure(
        "Classification", "False Negative", float(predicted_negative_counts[:, is_positive_class].sum())
    )


def _iter_likelihood_measures(report: ClassificationReport) -> Iterator[_Measure]:
    """Yield three metrics of `report`: the mean log-likelihood, its gain over predicting the root node's class
    probabilities for every row, and the RMSE of the probabilities.
    """
    report_without_priors = replace(report, target=replace(report.target, priors=None))
    root_probabilities = np.zeros_like(report.probabilities)
    root_probabilities[:, : len(report.model.target.classes)] = report.model.root.estimate
    baseline_report = replace(report_without_priors, probabilities=root_probabilities, binned=None)
    mean_squared_error = report.loss_sums.actual_class_squares.sum() / report.rows
    yield _Measure("Likelihood", "Log Score", -report_without_priors.log_loss)
    yield _Measure("Likelihood", "Lift", baseline_report.log_loss - report_without_priors.log_loss)
    yield _Measure("Likelihood", "Root Mean Square Error", math.sqrt(mean_squared_error))
