"""Forests and boosting against scikit-learn, LightGBM and JoinBoost: speed, and quality on the reference folds."""

import importlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers, tables
from benchmarks.datasets import FoldedDataset, Metrics, load_reference_datasets
from benchmarks.fitting import FitJob, FitResult, measure_fit
from benchmarks.harness import (
    BenchmarkOptions,
    TableRow,
    attach_tables,
    connect_duckdb,
    format_ratio,
    get_peak_gigabytes,
    print_table,
    run_in_subprocess,
)
from benchmarks.quality import (
    average_metrics,
    compute_metrics,
    encode_one_hot,
    evaluate_sqltree,
    predict_probabilities,
    print_metric,
)

_FOREST = {"algorithm": "forest", "n_trees": 50, "max_depth": 8, "min_leaf": 100}
BOOSTING_OPTIONS = {
    "algorithm": "boosting",
    "n_trees": 100,
    "max_depth": 6,
    "min_leaf": 20,
    "early_stopping": 0,
}
_DEFAULT_BOOTSTRAP_SIZE = 100_000  # sqltree's, in rows per tree
_HEADER = ("Contender", "Time", "Peak memory", "Test error", "Speed")


def benchmark_ensemble_speed(options: BenchmarkOptions) -> None:
    """Time each contender: sklearn, sklearn-sampled, forest, forest-full, joinboost, lightgbm and boosting."""
    for row_count in options.row_counts or (1_000_000,):
        database = tables.get_generated_database("plain", row_count)
        fit_sqltree = partial(_measure_sqltree, database, options.repeat_count)
        fit_peer = partial(run_in_subprocess, _measure_peer, database)
        fit_sampled_forest = partial(_fit_sklearn_forest, max_samples=min(_DEFAULT_BOOTSTRAP_SIZE, row_count))
        forests = {
            "sklearn": partial(fit_peer, _fit_sklearn_forest),
            "sklearn-sampled": partial(fit_peer, fit_sampled_forest),
            "forest": partial(fit_sqltree, _FOREST),
            "forest-full": partial(fit_sqltree, _FOREST | {"row_sample": 1}),
        }
        title = (
            f"A forest of 50 trees of depth 8, {row_count:,} rows; forest and sklearn-sampled draw at most "
            f"{_DEFAULT_BOOTSTRAP_SIZE:,} rows per tree, and the others a full bootstrap"
        )
        print_table(title, _HEADER, _measure_contenders(options, forests))
        boosters = {
            "joinboost": partial(run_in_subprocess, _measure_joinboost, database),
            "lightgbm": partial(fit_peer, fit_lightgbm_boosting),
            "boosting": partial(fit_sqltree, BOOSTING_OPTIONS),
        }
        title = f"100 boosted trees of depth 6, {row_count:,} rows; JoinBoost's time is 100 times that of one tree"
        print_table(title, _HEADER, _measure_contenders(options, boosters))


def _measure_contenders(
    options: BenchmarkOptions, contenders: dict[str, Callable[[], FitResult]]
) -> Iterator[TableRow]:
    """Yield a row for each contender. Its speed is the first contender's time over its own."""
    baseline_name, seconds = next(iter(contenders)), {}
    for name in filter(options.includes_contender, contenders):
        result = contenders[name]()
        seconds[name] = result.seconds
        test_error = "" if np.isnan(result.test_error) else f"{result.test_error:.4f}"
        speed = format_ratio(seconds[baseline_name], result.seconds) if baseline_name in seconds else ""
        yield name, f"{result.seconds:.1f} s", f"{result.gigabytes:.2f} GB", test_error, speed


def _measure_sqltree(database: Path, repeat_count: int, training_options: dict[str, Any]) -> FitResult:
    return measure_fit(FitJob(database, "sqltree", training_options), repeat_count)


def _fit_sklearn_forest(arrays: peers.ExportedArrays, max_samples: int | None = None) -> peers.Predictor:
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(
        _FOREST["n_trees"],
        max_depth=_FOREST["max_depth"],
        min_samples_leaf=_FOREST["min_leaf"],
        max_samples=max_samples,
        n_jobs=-1,
        random_state=0,
    )
    return forest.fit(arrays.features, arrays.target).predict


def fit_lightgbm_boosting(arrays: peers.ExportedArrays) -> peers.Predictor:
    booster = train_lightgbm_booster(arrays, BOOSTING_OPTIONS["max_depth"])
    return lambda features: booster.predict(features) > 0.5


def train_lightgbm_booster(arrays: peers.ExportedArrays, max_depth: int) -> Any:
    import lightgbm

    parameters = {
        "objective": "binary",
        "max_depth": max_depth,
        "num_leaves": 2**max_depth,
        "min_data_in_leaf": BOOSTING_OPTIONS["min_leaf"],
        "num_threads": os.cpu_count(),
        "verbose": -1,
    }
    dataset = lightgbm.Dataset(arrays.features, arrays.target, categorical_feature=arrays.categorical_indices)
    return lightgbm.train(parameters, dataset, BOOSTING_OPTIONS["n_trees"])


def _measure_peer(database: Path, fit_model: Callable[[peers.ExportedArrays], peers.Predictor]) -> FitResult:
    for module in ("sklearn.ensemble", "lightgbm"):
        importlib.import_module(module)
    with connect_duckdb(database, read_only=True) as connection:
        start = time.perf_counter()
        exporter = peers.ArrayExporter(connection, "train")
        predict = fit_model(exporter.fetch_arrays("train"))
        seconds, gigabytes = time.perf_counter() - start, get_peak_gigabytes()
        test = exporter.fetch_arrays("test")
    return FitResult(seconds, gigabytes, float(np.mean(predict(test.features) != test.target)))


def _measure_joinboost(database: Path) -> FitResult:
    """Time one tree and extrapolate. JoinBoost has only squared error, so the class is encoded as 0 or 1.

    Its table is copied into memory before the timer starts.
    """
    from joinboost.app import GradientBoosting
    from joinboost.joingraph import JoinGraph

    with connect_duckdb() as connection:
        attach_tables(connection, database)
        connection.execute(
            "CREATE TABLE train AS SELECT * REPLACE (CAST(y = 'class 1' AS DOUBLE) AS y) FROM data.train"
        )
        connection.execute("DETACH data")
        features = [name for name in connection.table("train").columns if name != "y"]
        text_features = [name for name in features if name.startswith("text")]
        start = time.perf_counter()
        graph = JoinGraph(connection)
        graph.add_relation(
            "train", [name for name in features if name not in text_features], "y", text_features
        )
        depth = BOOSTING_OPTIONS["max_depth"]
        GradientBoosting(max_leaves=2**depth, learning_rate=0.1, max_depth=depth).fit(graph)
        return FitResult(
            (time.perf_counter() - start) * BOOSTING_OPTIONS["n_trees"], get_peak_gigabytes(), np.nan
        )


def benchmark_ensemble_quality(options: BenchmarkOptions) -> None:
    """Cross-validate each contender with its defaults: forest, sklearn, boosting and lightgbm."""
    names = list(filter(options.includes_contender, ("forest", "sklearn", "boosting", "lightgbm")))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        pending = [
            (dataset, {name: pool.submit(_cross_validate, dataset, name) for name in names})
            for dataset in load_reference_datasets(options)
        ]
        results = [
            (dataset, {name: future.result() for name, future in futures.items()})
            for dataset, futures in pending
        ]
    print_metric("Accuracy of ensembles, reference tables", results, "accuracy", "{accuracy:.2%}")
    print_metric("AUC / log loss of ensembles", results, "auc", "{auc:.3f} / {log_loss:.3f}")
    print_metric("RMSE of ensembles", results, "rmse", "{rmse:.4g}")


def _cross_validate(dataset: FoldedDataset, name: str) -> Metrics:
    evaluate_folds = evaluate_sqltree if name in ("forest", "boosting") else _evaluate_peer
    return average_metrics(evaluate_folds(dataset, name))


def _evaluate_peer(dataset: FoldedDataset, library: str) -> Iterator[Metrics]:
    """Yield each fold's metrics. scikit-learn gets categories one-hot encoded, and LightGBM natively."""
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    features = dataset.get_features()
    if library == "sklearn":
        features = encode_one_hot(features)
        estimator_class = RandomForestClassifier if dataset.is_classification else RandomForestRegressor
        estimator = estimator_class(random_state=0)
    else:
        features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
        estimator = (LGBMClassifier if dataset.is_classification else LGBMRegressor)(n_jobs=1, verbose=-1)
    for train, test in dataset.iter_splits():
        estimator.fit(features.loc[train.index], train[dataset.target].to_numpy())
        test_features, actual = features.loc[test.index], test[dataset.target].to_numpy()
        probabilities = predict_probabilities(estimator, test_features) if dataset.is_classification else {}
        yield compute_metrics(actual, estimator.predict(test_features), probabilities, leaf_count=1)
