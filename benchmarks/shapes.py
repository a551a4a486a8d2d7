"""One unpruned tree on every shape of table, against LightGBM, scikit-learn and XGBoost."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import public_tables, tables
from benchmarks.fitting import FitJob, FitResult, measure_fit
from benchmarks.harness import TREE_LIMITS, BenchmarkOptions, TableRow, format_ratio, print_table

_PEERS = ("lightgbm", "sklearn", "xgboost")
_RESULT_COLUMNS = ("Table", "Seconds", "Peak GB", "Test error")


@dataclass(frozen=True)
class ShapeCase:
    get_database: Callable[[], Path]
    source_type: str = "table"
    tree_limits: dict[str, Any] = field(default_factory=TREE_LIMITS.copy)
    sqltree_options: dict[str, Any] = field(default_factory=dict)
    includes_sklearn: bool = True  # it would take minutes on the largest tables


def _list_cases(row_count: int) -> dict[str, ShapeCase]:
    def make_plain_case(plain_row_count: int, **fields: Any) -> ShapeCase:
        return ShapeCase(partial(tables.get_generated_database, "plain", plain_row_count), **fields)

    cart = {"algorithm": "cart"}
    cases = {
        "plain x10": make_plain_case(10 * row_count, includes_sklearn=False),
        "plain x10 cart": make_plain_case(10 * row_count, sqltree_options=cart, includes_sklearn=False),
        "plain": make_plain_case(row_count),
        "plain cart": make_plain_case(row_count, sqltree_options=cart, includes_sklearn=False),
        "plain /10": make_plain_case(row_count // 10),
        "plain /1000": make_plain_case(max(row_count // 1000, 1000)),
    }
    for name, shape in tables.SHAPES.items():
        if name not in ("plain", "5% NULLs"):
            get_database = partial(tables.get_generated_database, name, row_count)
            cases[name] = ShapeCase(get_database, includes_sklearn=not shape.noise_column_count)
    return cases | {
        "depth 16": make_plain_case(row_count, tree_limits=TREE_LIMITS | {"max_depth": 16}),
        "Parquet": ShapeCase(partial(tables.get_parquet_database, row_count), "parquet"),
        "view over a join": ShapeCase(partial(tables.get_joined_database, row_count)),
        "pandas": make_plain_case(row_count, source_type="pandas"),
        "flights": ShapeCase(public_tables.get_flights_database),
        "departures": ShapeCase(public_tables.get_departures_database),
        "TPC-H": ShapeCase(public_tables.get_tpch_database),
    }


def benchmark_shapes(options: BenchmarkOptions) -> None:
    for row_count in options.row_counts or (1_000_000,):
        cases = _list_cases(row_count)
        print_table(
            f"One tree, {row_count:,} rows unless named: sqltree / LightGBM",
            (*_RESULT_COLUMNS, "x LightGBM", "x scikit-learn", "x XGBoost"),
            ((name, *_measure_case(cases[name], options)) for name in filter(options.includes_table, cases)),
        )


def _measure_case(case: ShapeCase, options: BenchmarkOptions) -> TableRow:
    sqltree_options = {"prune": "none", **case.tree_limits, **case.sqltree_options}
    job = FitJob(case.get_database(), "sqltree", sqltree_options, case.source_type)
    result = measure_fit(job, options.repeat_count)
    runs_by_default = {"lightgbm": True, "sklearn": case.includes_sklearn, "xgboost": False}
    peer_results = {
        peer: measure_fit(
            replace(job, library=peer, options=case.tree_limits),
            1 if peer == "sklearn" else options.repeat_count,
        )
        for peer in _PEERS
        if options.includes_contender(peer, runs_by_default[peer])
    }
    shown_results = [result, peer_results["lightgbm"]] if "lightgbm" in peer_results else [result]
    speedups = (
        format_ratio(peer_results[peer].seconds, result.seconds) if peer in peer_results else ""
        for peer in _PEERS
    )
    return *format_results(shown_results), *speedups


def benchmark_subsampling(options: BenchmarkOptions) -> None:
    """Measure the test error that choosing splits on a subsample costs. `bins=255` turns subsampling off."""
    databases = {
        "departures": public_tables.get_departures_database,
        "delays": partial(public_tables.get_departures_database, is_regression=True),
        "TPC-H": public_tables.get_tpch_database,
        "plain": partial(tables.get_generated_database, "plain", 1_000_000),
    }

    def measure_tables() -> Iterator[TableRow]:
        for name in filter(options.includes_table, databases):
            jobs = (
                FitJob(databases[name](), "sqltree", {"prune": "none", **TREE_LIMITS, "bins": bins})
                for bins in ("auto", 255)
            )
            yield name, *format_results([measure_fit(job, options.repeat_count) for job in jobs])

    print_table("With subsampling / on all rows", _RESULT_COLUMNS, measure_tables())


def format_results(results: list[FitResult]) -> TableRow:
    return (
        " / ".join(f"{result.seconds:.2f}" for result in results),
        " / ".join(f"{result.gigabytes:.2f}" for result in results),
        " / ".join(f"{result.test_error:.4f}" for result in results),
    )
