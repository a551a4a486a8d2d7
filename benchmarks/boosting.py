"""Gradient boosting against LightGBM on tables of every size, from the table to the model, with the held-out loss."""

import importlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import peers, public_tables, tables
from benchmarks.ensembles import BOOSTING_OPTIONS, train_lightgbm_booster
from benchmarks.harness import (
    BenchmarkOptions,
    TableRow,
    connect_duckdb,
    format_ratio,
    get_peak_gigabytes,
    print_table,
    run_in_subprocess,
    time_call,
)

_DEFAULT_MAX_DEPTH = 5  # sqltree's
_PEER_SAMPLE_ROW_COUNT = 1_000_000


@dataclass(frozen=True)
class _Case:
    get_database: Callable[[], Path]
    contender_names: tuple[str, ...] = ("lightgbm", "boosting")
    uses_defaults: bool = False
    reads_parquet: bool = False  # with DuckDB's memory_limit at 2 GB


class _Result(NamedTuple):
    seconds: float
    gigabytes: float
    log_loss: float


def _list_cases(row_count: int) -> dict[str, _Case]:
    def make_case(shape_name: str, shape_row_count: int, **fields: Any) -> _Case:
        return _Case(partial(tables.get_generated_database, shape_name, shape_row_count), **fields)

    def make_parquet_case(parquet_row_count: int) -> _Case:
        return _Case(
            partial(tables.get_parquet_database, parquet_row_count), ("boosting",), reads_parquet=True
        )

    return {
        "plain x10": make_case(
            "plain", 10 * row_count, contender_names=("lightgbm", "lightgbm-sample", "boosting")
        ),
        "plain": make_case("plain", row_count),
        "0.5% target x3": make_case("0.5% target", 3 * row_count),
        "200 weak features": make_case("200 weak features", row_count),
        "departures": _Case(public_tables.get_departures_database),
        "Parquet x10": make_parquet_case(10 * row_count),
        "Parquet x100": make_parquet_case(100 * row_count),
        "1000 rows": make_case("plain", 1000, uses_defaults=True),
        "10000 rows": make_case("plain", 10_000, uses_defaults=True),
    }


def benchmark_boosting(options: BenchmarkOptions) -> None:
    """Time each contender: lightgbm, lightgbm-sample (on a sample drawn in SQL) and boosting."""
    for row_count in options.row_counts or (1_000_000,):
        cases = _list_cases(row_count)
        print_table(
            f"100 boosted trees of depth 6 (on small tables, the defaults), {row_count:,} rows unless named",
            ("Table", "Contender", "Seconds", "Peak GB", "Log loss", "x LightGBM"),
            (*_measure_case(name, cases[name], options) for name in filter(options.includes_table, cases)),
        )


def _measure_case(name: str, case: _Case, options: BenchmarkOptions) -> Iterator[TableRow]:
    contenders = {
        "lightgbm": _measure_lightgbm,
        "lightgbm-sample": partial(_measure_lightgbm, sample_row_count=_PEER_SAMPLE_ROW_COUNT),
        "boosting": _measure_sqltree,
    }
    database, lightgbm_seconds = case.get_database(), None
    for contender_name in filter(options.includes_contender, case.contender_names):
        measure = contenders[contender_name]
        seconds, gigabytes, log_loss = min(
            run_in_subprocess(measure, database, case) for _ in range(options.repeat_count)
        )
        if contender_name == "lightgbm":
            lightgbm_seconds = seconds
        speed = format_ratio(lightgbm_seconds, seconds) if lightgbm_seconds else ""
        yield name, contender_name, f"{seconds:.1f}", f"{gigabytes:.2f}", f"{log_loss:.5f}", speed


def _measure_sqltree(database: Path, case: _Case) -> _Result:
    import sqltree

    for module in ("pandas", "scipy.special", "sqlglot.dialects.duckdb"):
        importlib.import_module(module)
    with connect_duckdb(database, read_only=True) as connection:
        source: object = "train"
        if case.reads_parquet:
            connection.execute("SET memory_limit = '2GB'")
            source = database.with_suffix(".parquet")
        db = sqltree.connect(connection)
        training_options = {"algorithm": "boosting"} if case.uses_defaults else BOOSTING_OPTIONS
        seconds, model = time_call(lambda: db.train(source, "y", **training_options))
        gigabytes, label = get_peak_gigabytes(), model.target.classes[1]
        scored = db.predict(model, "test", label=label).df()
    return _Result(seconds, gigabytes, compute_log_loss(scored["y"] == label, scored["probability"]))


def _measure_lightgbm(database: Path, case: _Case, sample_row_count: int | None = None) -> _Result:
    importlib.import_module("lightgbm")
    max_depth = _DEFAULT_MAX_DEPTH if case.uses_defaults else BOOSTING_OPTIONS["max_depth"]
    with connect_duckdb(database, read_only=True) as connection:
        start, relation = time.perf_counter(), "train"
        if sample_row_count:
            [(row_count,)] = connection.sql("SELECT count(*) FROM train").fetchall()
            percentage, relation = min(100 * sample_row_count / row_count, 100), "sampled"
            connection.execute(
                f"CREATE TEMP TABLE sampled AS FROM train USING SAMPLE {percentage}% (bernoulli, 0)"
            )
        exporter = peers.ArrayExporter(connection, relation)
        booster = train_lightgbm_booster(exporter.fetch_arrays(relation), max_depth)
        seconds, gigabytes = time.perf_counter() - start, get_peak_gigabytes()
        test = exporter.fetch_arrays("test")
    return _Result(seconds, gigabytes, compute_log_loss(test.target > 0, booster.predict(test.features)))


def compute_log_loss(is_positive: np.ndarray, probability: np.ndarray) -> float:
    return float(-np.mean(np.log(np.where(is_positive, probability, 1 - probability))))
