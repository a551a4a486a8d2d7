"""Scoring with forests, boosted models and large trees, through each interface and against each peer."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from benchmarks import peers, public_tables, tables
from benchmarks.ensembles import BOOSTING_OPTIONS, fit_lightgbm_boosting
from benchmarks.harness import (
    BenchmarkOptions,
    TableRow,
    attach_tables,
    connect_duckdb,
    format_ratio,
    print_table,
    time_call,
)
lazy import sqltree

_CONTENDERS = {
    "lightgbm": "Fetch, then LightGBM",
    "sklearn": "Fetch, then scikit-learn",
    "case": "The bare CASE of the prediction, with to_sql",
    "predict": "db.predict",
    "join": "PREDICTION JOIN; the first call loads the model",
    "function": "Saved table function",
    "estimator": "TreeClassifier.predict_proba, on a data frame",
    "command": "sqltree predict to Parquet, whole process",
    "row": "model.predict_row",
}
_INTERFACES = ("predict", "join", "function", "estimator", "command")
# To bound the suite's time, each table omits two interfaces unless `--only` names them.
_OMITTED_INTERFACES = {"generated": ("join", "estimator"), "flights": ("function", "command")}
_MAX_REPEATED_SECONDS = 5  # a slower call is not repeated
_ROW_CALL_COUNT = 200


@dataclass(frozen=True)
class _Workload:
    """A number of rows to score, and the contenders to time. The first contender is the baseline."""

    row_count: int
    contenders: tuple[str, ...]
    slow_contenders: tuple[str, ...] = ()  # those of `contenders` that run only if `--only` names them


@dataclass(frozen=True)
class _ModelJob:
    """A model to train, and the workloads to score with it."""

    training_options: dict[str, Any]
    training_row_count: int
    workloads: tuple[_Workload, ...]


_LARGE_TREE_OPTIONS = {"prune": "none", "key": False}
_LARGE_TREE_WORKLOADS = (_Workload(200_000, ("case", *_INTERFACES)),)
_JOBS = {
    "forest": _ModelJob(
        {"algorithm": "forest"},
        7_000,
        (
            _Workload(1, ("case", *_INTERFACES, "row"), slow_contenders=("case",)),
            _Workload(200_000, ("sklearn", *_INTERFACES)),
        ),
    ),
    "boosting": _ModelJob(BOOSTING_OPTIONS, 20_000, (_Workload(1_000_000, ("lightgbm", *_INTERFACES)),)),
    "default-boosting": _ModelJob({"algorithm": "boosting"}, 7_000, (_Workload(1, ("predict", "row")),)),
    "cart": _ModelJob(
        {"algorithm": "cart", "min_leaf": 15, **_LARGE_TREE_OPTIONS}, 200_000, _LARGE_TREE_WORKLOADS
    ),
    "c45": _ModelJob(
        {"algorithm": "c45", "min_leaf": 75, **_LARGE_TREE_OPTIONS}, 200_000, _LARGE_TREE_WORKLOADS
    ),
    "small-tree": _ModelJob(
        {}, 7_000, (_Workload(1, ("case", *_INTERFACES, "row")), _Workload(1_000_000, ("case", *_INTERFACES)))
    ),
}
_DATABASES: dict[str, Callable[[], Path]] = {
    "generated": lambda: tables.get_generated_database("plain", 1_000_000),
    "flights": public_tables.get_flights_database,
}


def benchmark_large_models(options: BenchmarkOptions) -> None:
    """Time each job on each table. `--tables` selects among both, and `--rows` caps every row count."""
    table_names, job_names = (
        [name for name in names if name in options.table_names] or list(names)
        for names in (_DATABASES, _JOBS)
    )
    for table_name, job_name in itertools.product(table_names, job_names):
        with tempfile.TemporaryDirectory() as directory:
            _run_job(options, table_name, job_name, Path(directory) / "models.duckdb")


def _run_job(options: BenchmarkOptions, table_name: str, job_name: str, database: Path) -> None:
    """Train and save a job's model in the new file `database`, and print a table for each of its workloads."""
    job, max_row_count = _JOBS[job_name], min(options.row_counts, default=sys.maxsize)
    training_row_count = min(job.training_row_count, max_row_count)
    workloads = [
        replace(workload, row_count=min(workload.row_count, max_row_count)) for workload in job.workloads
    ]
    with connect_duckdb(database) as connection:
        attach_tables(connection, _DATABASES[table_name]())
        connection.execute(
            f"CREATE TABLE training AS FROM data.train ORDER BY hash(rowid) LIMIT {training_row_count}"
        )
        for workload in workloads:
            _create_scored_table(connection, workload.row_count)
        db = sqltree.connect(connection)
        training_seconds, model = time_call(lambda: db.train("training", "y", **job.training_options))
        save_seconds, _ = time_call(lambda: db.save("m", model))
    print(
        f"\n## {job_name} on {training_row_count:,} rows of {table_name}: {model.n_leaves:,} leaves, trained in "
        f"{training_seconds:.1f} s, saved in {save_seconds:.2f} s ({format_ratio(save_seconds, training_seconds)})"
    )
    header = ("Contender", "First call", "Second call", "Speed of the first", "Speed of the faster")
    for workload in workloads:
        omitted_contenders = (*_OMITTED_INTERFACES[table_name], *workload.slow_contenders)
        contenders = [
            name
            for name in workload.contenders
            if options.includes_contender(name, name not in omitted_contenders)
        ]
        rows = _measure_workload(contenders, database, model.to_json(), workload, options.repeat_count)
        print_table(f"Rows to score: {workload.row_count:,}", header, rows)


def _create_scored_table(connection: duckdb.DuckDBPyConnection, row_count: int) -> None:
    """Create the table `rows_<row_count>` from `data.train`, which is repeated if it is too short."""
    [(source_row_count,)] = connection.execute("SELECT count(*) FROM data.train").fetchall()
    copies_sql = " UNION ALL ".join(["FROM data.train"] * -(-row_count // source_row_count))
    connection.execute(f"CREATE TABLE rows_{row_count} AS FROM ({copies_sql}) LIMIT {row_count}")


def _measure_workload(
    contenders: list[str], database: Path, model_json: str, workload: _Workload, repeat_count: int
) -> Iterator[TableRow]:
    """Yield a row for each contender. Each gets a new connection and model, so that no cache carries over."""
    baseline_times: list[float] = []
    for contender in contenders:
        with connect_duckdb(database, read_only=True) as connection:
            score_rows = _prepare_contender(contender, connection, database, model_json, workload.row_count)
            times = [time_call(score_rows)[0]]
            if contender == "row":
                times.append(float(np.mean([time_call(score_rows)[0] for _ in range(_ROW_CALL_COUNT)])))
            elif times[0] < _MAX_REPEATED_SECONDS and contender != "command":
                times.append(time_call(score_rows, repeat_count)[0])
        if contender == workload.contenders[0]:
            baseline_times = times
        time_texts = [
            f"{seconds:.2f} s" if seconds > 0.1 else f"{seconds * 1000:.2f} ms" for seconds in times
        ]
        speeds = ["", ""]
        if baseline_times:
            speeds = [
                format_ratio(baseline_times[0], times[0]),
                format_ratio(min(baseline_times), min(times)),
            ]
        yield _CONTENDERS[contender], time_texts[0], "".join(time_texts[1:]), *speeds


def _prepare_contender(
    contender: str,
    connection: duckdb.DuckDBPyConnection,
    database: Path,
    model_json: str,
    row_count: int,
) -> Callable[[], object]:
    """Return a function that scores `row_count` rows. A query's result is aggregated, so that no rows are fetched."""
    db, table = sqltree.connect(connection), f"rows_{row_count}"

    def build_summary(query: str) -> str:
        return f"SELECT prediction, count(*), sum(probability) FROM ({query}) GROUP BY prediction"

    match contender:
        case "join":
            return lambda: db.sql(build_summary(f"SELECT m.* FROM m NATURAL PREDICTION JOIN {table}")).df()
        case "function":
            return lambda: connection.sql(build_summary(f"FROM m_predict('{table}')")).fetchall()
        case "command":
            output_path = database.with_name(f"{table}.parquet")
            command = [
                sys.executable,
                "-m",
                "sqltree",
                "predict",
                "m",
                table,
                "--db",
                database,
                "--out",
                output_path,
            ]
            return lambda: subprocess.run(command, check=True, capture_output=True)
    model = sqltree.Model.from_json(model_json)
    match contender:
        case "lightgbm" | "sklearn":
            exporter = peers.ArrayExporter(connection, "training")
            arrays = exporter.fetch_arrays("training")
            predict = (
                fit_lightgbm_boosting(arrays)
                if contender == "lightgbm"
                else _fit_similar_forest(arrays, model)
            )
            return lambda: predict(exporter.fetch_arrays(table).features)
        case "case":
            return lambda: connection.sql(
                f"SELECT {model.to_sql()}, count(*) FROM {table} GROUP BY 1"
            ).fetchall()
        case "predict" if row_count == 1:
            return lambda: db.predict(model, table).df()
        case "predict":
            return lambda: connection.sql(build_summary(db.predict(model, table).sql)).fetchall()
        case "estimator":
            sample = connection.sql("FROM training LIMIT 200").df()
            estimator = sqltree.TreeClassifier(max_depth=1).fit(sample.drop(columns="y"), sample["y"])
            estimator.model_ = model  # instead of training it again
            frame = connection.sql(f"SELECT * EXCLUDE (y) FROM {table}").df()
            return lambda: estimator.predict_proba(frame)
    rows = itertools.cycle(
        connection.sql(f"FROM training LIMIT {_ROW_CALL_COUNT}").to_arrow_table().to_pylist()
    )
    return lambda: model.predict_row(next(rows))


def _fit_similar_forest(arrays: peers.ExportedArrays, model: sqltree.Model) -> peers.Predictor:
    """Fit a scikit-learn forest with as many trees and leaves as `model`, which predicts on every core."""
    from sklearn.ensemble import RandomForestClassifier

    tree_count = len(model.trees)
    forest = RandomForestClassifier(
        tree_count, max_leaf_nodes=max(model.n_leaves // tree_count, 2), n_jobs=-1, random_state=0
    )
    return forest.fit(arrays.features, arrays.target).predict_proba
