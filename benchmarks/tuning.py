"""The time of `tune` in default fits, and what it gains on test rows."""

import importlib
from pathlib import Path

from benchmarks import tables
from benchmarks.harness import (
    BenchmarkOptions,
    TableRow,
    connect_duckdb,
    format_ratio,
    print_table,
    run_in_subprocess,
    time_call,
)

_HEADER = ("Algorithm", "train", "tune", "In fits", "Test log loss, defaults", "Tuned", "Best options")


def benchmark_tuning(options: BenchmarkOptions) -> None:
    """Time 20 trials of each contender: auto, boosting and, if named, forest."""
    algorithms = [
        name
        for name in ("auto", "boosting", "forest")
        if options.includes_contender(name, by_default=name != "forest")
    ]
    for row_count in options.row_counts or (1_000_000,):
        database = tables.get_generated_database("plain", row_count)
        rows = (
            run_in_subprocess(_measure_tuning, database, algorithm, options.repeat_count)
            for algorithm in algorithms
        )
        print_table(f"20 trials against one fit with the defaults, {row_count:,} rows", _HEADER, rows)


def _measure_tuning(database: Path, algorithm: str, repeat_count: int) -> TableRow:
    import sqltree

    for module in ("pandas", "scipy.special", "sqlglot.dialects.duckdb"):
        importlib.import_module(module)
    with connect_duckdb(database, read_only=True) as connection:
        db = sqltree.connect(connection)
        fit_seconds, model = time_call(lambda: db.train("train", "y", algorithm=algorithm), repeat_count)
        tuning_seconds, search = time_call(lambda: db.tune("train", "y", algorithm=algorithm), repeat_count)
        losses = [f"{db.evaluate(fitted, 'test').log_loss:.4f}" for fitted in (model, search.model)]
    best_options = ", ".join(
        f"{name}={value}" for name, value in search.best_options.items() if name != "algorithm"
    )
    return (
        algorithm,
        f"{fit_seconds:.1f} s",
        f"{tuning_seconds:.1f} s",
        format_ratio(tuning_seconds, fit_seconds),
        *losses,
        best_options or "The defaults",
    )
