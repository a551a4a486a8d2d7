"""One fit, timed from the table to the model. Imports and the test error are not timed."""

import gc
import importlib
import time
import tracemalloc
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import duckdb
import numpy as np

from benchmarks import peers
from benchmarks.harness import connect_duckdb, get_peak_gigabytes, run_in_subprocess, time_call

# Each peer's training function, and the modules to import before the timer starts.
_PEERS = {
    "lightgbm": (peers.fit_lightgbm_tree, ["lightgbm"]),
    "xgboost": (peers.fit_xgboost_tree, ["xgboost"]),
    "sklearn": (peers.fit_sklearn_tree, ["sklearn.tree"]),
    "sklearn-grid": (peers.fit_sklearn_grid_search, ["sklearn.tree", "sklearn.model_selection"]),
}


@dataclass(frozen=True)
class FitJob:
    """A fit of `library` ("sqltree" or a peer) on the training rows of `database`."""

    database: Path
    library: str
    options: dict[str, Any] = field(default_factory=dict)
    source_type: Literal["table", "parquet", "pandas"] = "table"
    memory_limit: str | None = None
    traces_memory: bool = False  # report the memory of Python and NumPy alone, which slows the fit


@dataclass(frozen=True)
class FitResult:
    seconds: float
    gigabytes: float
    test_error: float  # the misclassification rate, or the RMSE
    leaf_count: int | None = None
    depth: int | None = None


def measure_fit(job: FitJob, repeat_count: int) -> FitResult:
    """Return the fastest of `repeat_count` fits, each in a process of its own."""
    results = (run_in_subprocess(_run_job, job) for _ in range(repeat_count))
    return min(results, key=lambda result: result.seconds)


def _run_job(job: FitJob) -> FitResult:
    importlib.import_module("pandas")
    with connect_duckdb(job.database, read_only=True) as connection:
        if job.memory_limit:
            connection.execute(f"SET memory_limit = '{job.memory_limit}'")
        source = "train"
        if job.source_type == "parquet":
            source = str(job.database.with_suffix(".parquet"))
        elif job.source_type == "pandas":
            source = connection.table("train").df()
        if job.library == "sqltree":
            return _fit_sqltree(job, connection, source)
        return _fit_peer(job, connection, source)


def _fit_sqltree(job: FitJob, connection: duckdb.DuckDBPyConnection, source: object) -> FitResult:
    import sqltree

    for module in ("scipy.special", "sqlglot.dialects.duckdb"):
        importlib.import_module(module)
    weight = "w" if "w" in connection.table("test").columns else None
    db = sqltree.connect(connection)
    if job.traces_memory:
        tracemalloc.start()
    gc.collect()  # so that the fit does not pay for the imports' garbage
    seconds, model = time_call(lambda: db.train(source, "y", weight=weight, **job.options))
    gigabytes = tracemalloc.get_traced_memory()[1] / 1e9 if job.traces_memory else get_peak_gigabytes()
    tracemalloc.stop()
    error_sql = "avg((p <> y)::INTEGER)" if model.target.classes else "sqrt(avg((p - y) ** 2))"
    [(test_error,)] = connection.sql(
        f"SELECT {error_sql} FROM (SELECT {model.to_sql()} AS p, y FROM test)"
    ).fetchall()
    return FitResult(seconds, gigabytes, test_error, model.n_leaves, model.depth)


def _fit_peer(job: FitJob, connection: duckdb.DuckDBPyConnection, source: object) -> FitResult:
    fit_model, modules = _PEERS[job.library]
    for module in modules:
        importlib.import_module(module)
    gc.collect()  # so that the fit does not pay for the imports' garbage
    start = time.perf_counter()
    if job.source_type == "pandas":
        connection.register("frame", source)
    relation = {"table": "train", "pandas": "frame"}.get(job.source_type) or f"'{source}'"
    exporter = peers.ArrayExporter(connection, relation)
    predict = fit_model(exporter.fetch_arrays(relation), **job.options)
    seconds, gigabytes = time.perf_counter() - start, get_peak_gigabytes()
    test = exporter.fetch_arrays("test")
    residuals = predict(test.features) - test.target
    test_error = np.mean(residuals != 0) if test.class_count else np.sqrt(np.mean(residuals**2))
    return FitResult(seconds, gigabytes, float(test_error))
