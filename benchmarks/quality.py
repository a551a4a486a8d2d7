"""Predictive quality with no options, by five-fold cross-validation on public data sets."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
lazy import pandas as pd

from benchmarks import peers
from benchmarks.datasets import FoldedDataset, Metrics, load_public_datasets, load_reference_datasets
from benchmarks.harness import BenchmarkOptions, print_table
lazy from sqltree.model.schema import format_value

_MIN_PROBABILITY = 1e-3  # a pure leaf's zero would make log loss infinite
_SKLEARN_CONTENDERS = ("sklearn", "sklearn-logloss")

ClassProbabilities = dict[object, np.ndarray]  # by class, a probability for each row; empty for regression
DatasetResults = list[tuple[FoldedDataset, dict[str, Metrics]]]  # with each contender's mean metrics


def benchmark_quality(options: BenchmarkOptions) -> None:
    """Compare sqltree with tuned scikit-learn trees. `--only` may also name any of sqltree's presets."""
    groups = {"reference": load_reference_datasets(options), "public": load_public_datasets(options)}
    for group, datasets in groups.items():
        results = [(dataset, _evaluate_contenders(options, dataset)) for dataset in datasets]
        print_metric(
            f"Accuracy (leaves), {group} tables", results, "accuracy", "{accuracy:.2%} ({leaves:.1f})"
        )
        print_metric(f"AUC / log loss, {group} tables", results, "auc", "{auc:.3f} / {log_loss:.3f}")
        print_metric(f"RMSE (leaves), {group} tables", results, "rmse", "{rmse:.5g} ({leaves:.1f})")


def _evaluate_contenders(options: BenchmarkOptions, dataset: FoldedDataset) -> dict[str, Metrics]:
    results = {}
    for name in options.contender_names or ("sqltree", *_SKLEARN_CONTENDERS):
        if name not in _SKLEARN_CONTENDERS:
            results[name] = average_metrics(evaluate_sqltree(dataset, None if name == "sqltree" else name))
        elif dataset.is_classification or name == "sklearn":
            scoring = _score_log_likelihood if name == "sklearn-logloss" else None
            results[name] = average_metrics(evaluate_sklearn(dataset, scoring=scoring))
    return results | dataset.recorded_metrics


def average_metrics(results: Iterable[Metrics]) -> Metrics:
    results = list(results)
    return {name: float(np.mean([metrics[name] for metrics in results])) for name in results[0]}


def evaluate_sqltree(dataset: FoldedDataset, algorithm: str | None) -> Iterator[Metrics]:
    """Yield the test metrics of each fold."""
    import sqltree

    task = "classification" if dataset.is_classification else "regression"
    with sqltree.connect() as db:
        for train, test in dataset.iter_splits():
            model = db.train(train, dataset.target, task=task, algorithm=algorithm)
            scored = db.predict(model, test, probabilities=dataset.is_classification).df()
            probabilities = {
                label: scored[f"probability_{format_value(label)}"].to_numpy()
                for label in model.target.classes
            }
            actual, predicted = scored[dataset.target].to_numpy(), scored.prediction.to_numpy()
            yield compute_metrics(actual, predicted, probabilities, model.n_leaves)


def evaluate_sklearn(dataset: FoldedDataset, **search_options: Any) -> Iterator[Metrics]:
    """Yield the test metrics of each fold, for a tree that `tune_sklearn_tree` tunes with `search_options`."""
    features = encode_one_hot(dataset.get_features())
    for train, test in dataset.iter_splits():
        train_features, test_features = (features.loc[rows.index].to_numpy() for rows in (train, test))
        tree = peers.tune_sklearn_tree(
            train_features, train[dataset.target].to_numpy(), dataset.is_classification, **search_options
        )
        probabilities = predict_probabilities(tree, test_features) if dataset.is_classification else {}
        actual = test[dataset.target].to_numpy()
        yield compute_metrics(actual, tree.predict(test_features), probabilities, tree.get_n_leaves())


def encode_one_hot(features: pd.DataFrame) -> pd.DataFrame:
    """One-hot encode the categorical columns, with a column for NULL."""
    return pd.get_dummies(features, dummy_na=True).astype(np.float32)


def compute_metrics(
    actual: np.ndarray, predicted: np.ndarray, probabilities: ClassProbabilities, leaf_count: int
) -> Metrics:
    """Return one fold's metrics. AUC is the mean over the classes of one against the rest."""
    from sklearn.metrics import roc_auc_score

    if not probabilities:
        return {"rmse": np.sqrt(np.mean((actual - predicted) ** 2)), "leaves": leaf_count}
    aucs = [
        roc_auc_score(actual == label, probabilities[label]) for label in probabilities if label in actual
    ]
    return {
        "accuracy": np.mean(actual == predicted),
        "auc": np.mean(aucs),
        "log_loss": _compute_log_loss(actual, probabilities),
        "leaves": leaf_count,
    }


def _compute_log_loss(actual: np.ndarray, probabilities: ClassProbabilities) -> float:
    likelihoods = sum(probability * (actual == label) for label, probability in probabilities.items())
    return -np.mean(np.log(np.maximum(likelihoods, _MIN_PROBABILITY)))


def predict_probabilities(classifier: Any, features: Any) -> ClassProbabilities:
    return dict(zip(classifier.classes_, classifier.predict_proba(features).T, strict=True))


def _score_log_likelihood(classifier: Any, features: np.ndarray, actual: np.ndarray) -> float:
    """Return minus the log loss. scikit-learn's own scorer fails on a fold that lacks a rare class."""
    return -_compute_log_loss(actual, predict_probabilities(classifier, features))


def print_metric(title: str, results: DatasetResults, metric_name: str, cell_format: str) -> None:
    """Print a table of the data sets and contenders that have `metric_name`, each cell in `cell_format`."""
    is_classification = metric_name != "rmse"
    rows = {dataset.name: row for dataset, row in results if dataset.is_classification == is_classification}
    if not rows:
        return
    contenders = [name for name, metrics in next(iter(rows.values())).items() if metric_name in metrics]
    if is_classification:
        rows["**Mean**"] = {
            name: _average_datasets([row[name] for row in rows.values()]) for name in contenders
        }
    cells = (
        (label, *(cell_format.format(**row[name]) for name in contenders)) for label, row in rows.items()
    )
    print_table(title, ("Table", *contenders), cells)


def _average_datasets(results: list[Metrics]) -> Metrics:
    """Return the geometric mean of the leaf counts, and the arithmetic mean of each other metric."""
    leaf_count = np.exp(np.mean([np.log(metrics["leaves"]) for metrics in results]))
    return average_metrics(results) | {"leaves": float(leaf_count)}
