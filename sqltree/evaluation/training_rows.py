"""A model's metrics on its training rows, from its stored counts, and a test of whether evaluated rows are those."""

import math
from dataclasses import replace

import numpy as np

from sqltree.engines.base import Engine
from sqltree.evaluation.classification import ClassificationReport
from sqltree.evaluation.regression import RegressionReport
from sqltree.evaluation.result import Evaluation
from sqltree.learn.regression_losses import resolve_regression_loss
from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData, get_positive_class
from sqltree.model.schema import Value
from sqltree.scoring.feature_drift import count_feature_distributions, get_feature_distributions
from sqltree.scoring.scored_rows import ScoredRows, open_scored_rows

_SHARE_TOLERANCE = 1e-4  # of a histogram's bucket, since training quantizes the weights


def evaluate_training_counts(model: ModelData, label: Value | None) -> Evaluation | None:
    """Return the model's metrics on its training rows, computed from its leaves' counts without a query.

    Return None if the counts do not determine the metrics: for an ensemble, for a loss other than squared error, or
    if some training rows were divided among several branches or stopped at an internal node.
    `label` is the positive class, or None for the default.
    """
    model_body, target = model.body, model.target
    if not model.has_single_leaf or resolve_regression_loss(model.options):
        return None
    leaves = [leaf for leaf in model_body.leaves if leaf.row_count]
    leaf_weights = np.array([leaf.row_count for leaf in leaves], dtype=float)
    has_fractional_rows = model_body.has_fractional_routing and (leaf_weights % 1).any()
    if has_fractional_rows or not math.isclose(leaf_weights.sum(), model.root.row_count):
        return None
    weight_name, leaf_ids = get_node_weight_name(model), np.array([leaf.id for leaf in leaves])
    leaf_estimates = np.array([leaf.estimate for leaf in leaves])
    if target.is_regression:
        predictions = leaf_estimates[:, 0]
        leaf_means = np.array([leaf.observed_mean for leaf in leaves])
        leaf_variances = np.array([leaf.variance for leaf in leaves], dtype=float)
        mean_errors = predictions - leaf_means
        square_sums = leaf_weights * (leaf_variances + mean_errors**2)
        # Absolute errors and extreme values are known only for a leaf whose rows all have the same target.
        constant_actuals = np.where(leaf_variances > 0, math.nan, leaf_means)
        return RegressionReport(
            model=model,
            weight=weight_name,
            rows_left_out={},
            group_leaves=leaf_ids,
            group_weights=leaf_weights,
            predictions=predictions,
            error_sums=leaf_weights * mean_errors,
            absolute_sums=leaf_weights * abs(predictions - constant_actuals),
            square_sums=square_sums,
            min_actuals=constant_actuals,
            max_actuals=constant_actuals,
            exposure_sums=leaf_weights,
            loss_sums=square_sums,
        )
    return ClassificationReport(
        model=model,
        weight=weight_name,
        rows_left_out={},
        group_leaves=leaf_ids,
        group_weights=leaf_weights,
        classes=target.classes,
        label=target.classes[get_positive_class(model)] if label is None else label,
        counts=np.array([leaf.class_counts for leaf in leaves], dtype=float),
        probabilities=leaf_estimates,
        target=target,
    )


def get_node_weight_name(model: ModelData) -> str | None:
    """Return the weight column by which the model's nodes count rows, or None if each row counts once."""
    return model.validation.weight if model.validation else model.options.get("weight")


def matches_training_rows(engine: Engine, evaluation: Evaluation, data: object) -> bool:
    """Return whether `data`, the source of `evaluation`, has the weight, target and histograms of the training rows.

    Only if the weight and the target match is `data` read again.
    """
    model = evaluation.model
    if model.is_imported or not math.isclose(evaluation.rows, model.root.row_count, rel_tol=1e-6):
        return False
    return _has_training_target(evaluation) and _has_training_histograms(engine, evaluation, data)


def _has_training_target(evaluation: Evaluation) -> bool:
    """Return whether the evaluated rows have the model's mean target, or its class counts in each leaf or in total."""
    model, root = evaluation.model, evaluation.model.root
    if isinstance(evaluation, RegressionReport):
        mean_prediction = evaluation.predictions @ evaluation.group_weights / evaluation.rows
        tolerance = 1e-6 * (root.standard_deviation or abs(root.observed_mean))
        mean_exposure = evaluation.exposure_sums.sum() / evaluation.rows
        return math.isclose(
            (mean_prediction - evaluation.bias) / mean_exposure, root.observed_mean, abs_tol=tolerance
        )
    assert isinstance(evaluation, ClassificationReport)
    if evaluation.classes != model.target.classes:
        return False
    if evaluate_training_counts(model, None) is None:
        return np.allclose(evaluation.counts.sum(axis=0), root.class_counts, rtol=1e-6)
    leaf_counts = np.zeros((len(model.nodes), len(evaluation.classes)))
    np.add.at(leaf_counts, evaluation.group_leaves, evaluation.counts)
    return all(np.allclose(leaf_counts[leaf.id], leaf.class_counts, rtol=1e-6) for leaf in model.body.leaves)


def _has_training_histograms(engine: Engine, evaluation: Evaluation, data: object) -> bool:
    """Return False if a feature's histogram in the evaluated rows of `data` differs from that of all training rows."""
    model = evaluation.model
    stored_distributions = get_feature_distributions(model)
    # A single tree on a large table stores the histograms of a subsample.
    if not any(
        isinstance(model.body, Ensemble)
        or math.isclose(sum(distribution.counts), evaluation.rows, rel_tol=1e-6)
        for distribution in stored_distributions.values()
    ):
        return True
    with open_scored_rows(engine, model, data, evaluation.weight or False) as rows:
        evaluated_sql = (
            f"(SELECT * FROM {rows.source.sql} AS source_rows "
            f"WHERE {rows.target_sql} IS NOT NULL AND {rows.exposure_sql or 1} IS NOT NULL)"
        )
        evaluated_source = replace(rows.source, sql=evaluated_sql)
        distributions = count_feature_distributions(
            ScoredRows(engine, model, evaluated_source, evaluation.weight or False)
        )
    return all(
        np.allclose(
            np.divide(distributions[feature].counts, evaluation.rows),
            np.divide(stored.counts, sum(stored.counts)),
            atol=_SHARE_TOLERANCE,
        )
        for feature, stored in stored_distributions.items()
    )
