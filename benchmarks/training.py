"""Training time and memory of single trees: presets, pruning methods, the default learner and large tables."""

from collections.abc import Iterator
from typing import Any

from benchmarks import tables
from benchmarks.fitting import FitJob, FitResult, measure_fit
from benchmarks.harness import (
    TREE_LIMITS,
    UNPRUNED_CART,
    BenchmarkOptions,
    TableRow,
    format_ratio,
    print_table,
)

_PRESETS = ("auto", "cart", "c45", "c50", "id3", "cls", "assistant", "chaid")
_PRUNING_METHODS = {
    "c45": {"algorithm": "c45", **TREE_LIMITS},
    "cart": {"algorithm": "cart", **TREE_LIMITS},
    "cart-cv": {"algorithm": "cart", "prune": "cv", **TREE_LIMITS},
    "chaid": {"algorithm": "chaid"},
}
_RESULT_COLUMNS = ("Time", "Peak memory", "Test error", "Leaves")
_MAX_GRID_SEARCH_ROWS = 50_000


def _format_result(result: FitResult) -> TableRow:
    return (
        f"{result.seconds:.2f} s",
        f"{result.gigabytes:.2f} GB",
        f"{result.test_error:.4f}",
        result.leaf_count or "",
    )


def benchmark_presets(options: BenchmarkOptions) -> None:
    def measure_presets(row_count: int) -> Iterator[TableRow]:
        database = tables.get_generated_database("plain", row_count)
        lightgbm = measure_fit(FitJob(database, "lightgbm", TREE_LIMITS), options.repeat_count)
        for name in filter(options.includes_contender, _PRESETS):
            job = FitJob(database, "sqltree", {"algorithm": name, **TREE_LIMITS})
            result = measure_fit(job, options.repeat_count)
            yield name, *_format_result(result), format_ratio(lightgbm.seconds, result.seconds)

    for row_count in options.row_counts or (1_000_000,):
        title = f"Each preset with its own pruning, depth 8, {row_count:,} rows"
        print_table(title, ("Preset", *_RESULT_COLUMNS, "x LightGBM"), measure_presets(row_count))


def benchmark_pruning(options: BenchmarkOptions) -> None:
    """Compare each pruning method with the same preset unpruned, and with an unpruned CART as deep as that."""

    def measure_methods(row_count: int) -> Iterator[TableRow]:
        database = tables.get_generated_database("5% NULLs", row_count)

        def fit_tree(training_options: dict[str, Any]) -> FitResult:
            return measure_fit(FitJob(database, "sqltree", training_options), options.repeat_count)

        for name in filter(options.includes_contender, _PRUNING_METHODS):
            pruned = fit_tree(_PRUNING_METHODS[name])
            unpruned = pruned if name == "chaid" else fit_tree(_PRUNING_METHODS[name] | {"prune": "none"})
            unpruned_cart = fit_tree(UNPRUNED_CART | {"max_depth": unpruned.depth})
            baselines = (
                f"{baseline.seconds:.2f} s ({format_ratio(pruned.seconds, baseline.seconds)})"
                for baseline in (unpruned, unpruned_cart)
            )
            yield name, *_format_result(pruned), unpruned.depth, *baselines

    header = ("Method", *_RESULT_COLUMNS, "Depth unpruned", "Same preset unpruned", "Unpruned CART")
    for row_count in options.row_counts or (1_000_000,):
        title = f"The cost of pruning, {row_count:,} rows with 5% NULLs"
        print_table(title, header, measure_methods(row_count))


def benchmark_default_learner(options: BenchmarkOptions) -> None:
    """Compare a fit with no options with a scikit-learn grid search, or on large tables an unpruned CART."""

    def measure_sizes() -> Iterator[TableRow]:
        for row_count in options.row_counts or (5_000, 20_000, 50_000, 1_000_000, 10_000_000):
            database = tables.get_generated_database("plain", row_count)
            default = measure_fit(FitJob(database, "sqltree"), options.repeat_count)
            yield f"{row_count:,}", "sqltree", *_format_result(default), default.depth, ""
            baselines = {
                "sklearn-grid": FitJob(database, "sklearn-grid"),
                "unpruned": FitJob(database, "sqltree", UNPRUNED_CART | {"max_depth": default.depth}),
            }
            default_baseline = "sklearn-grid" if row_count <= _MAX_GRID_SEARCH_ROWS else "unpruned"
            for name, job in baselines.items():
                if options.includes_contender(name, by_default=name == default_baseline):
                    result = measure_fit(job, options.repeat_count)
                    time_ratio = format_ratio(default.seconds, result.seconds)
                    yield f"{row_count:,}", name, *_format_result(result), result.depth or "", time_ratio

    header = ("Rows", "Contender", *_RESULT_COLUMNS, "Depth", "sqltree's time over this")
    print_table("The default learner, with no options", header, measure_sizes())


def benchmark_memory(options: BenchmarkOptions) -> None:
    row_counts = options.row_counts or (10_000_000, 100_000_000)
    unpruned = {"prune": "none", **TREE_LIMITS}

    def measure_jobs() -> Iterator[TableRow]:
        if options.includes_table("Parquet"):
            for row_count in row_counts:
                job = FitJob(tables.get_parquet_database(row_count), "sqltree", unpruned, "parquet", "2GB")
                result = measure_fit(job, options.repeat_count)
                yield f"{row_count:,} rows of Parquet, memory_limit 2 GB", *_format_result(result)
        if options.includes_table("depth 16"):
            database = tables.get_generated_database("plain", row_counts[0])
            job = FitJob(database, "sqltree", unpruned | {"max_depth": 16}, traces_memory=True)
            description = f"{row_counts[0]:,} rows, depth 16: the driver alone, traced"
            yield description, *_format_result(measure_fit(job, 1))

    print_table("Bounded memory", ("Job", *_RESULT_COLUMNS), measure_jobs())
