"""What every suite shares: the command's options, process isolation, timing and Markdown output."""

import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

# The size limits of the single tree that most suites grow.
TREE_LIMITS = {"max_depth": 8, "min_leaf": 100}
# A binary tree with no pruning and no surrogates, which is the tree that the peers grow.
UNPRUNED_CART = {"algorithm": "cart", "prune": "none", "missing": "learned", **TREE_LIMITS}

TableRow = Sequence[object]


@dataclass(frozen=True)
class BenchmarkOptions:
    """The command's options. An empty tuple selects each suite's defaults."""

    row_counts: tuple[int, ...]
    contender_names: tuple[str, ...]
    table_names: tuple[str, ...]
    repeat_count: int
    reference_directory: Path | None

    def includes_contender(self, name: str, by_default: bool = True) -> bool:
        return name in self.contender_names if self.contender_names else by_default

    def includes_table(self, *names: str) -> bool:
        """Return whether `--tables` is absent or lists any of `names`: a table's own, or its group's."""
        return not self.table_names or any(name in self.table_names for name in names)


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new interpreter, so that no memory or cache carries over."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_call[T](function: Callable[[], T], repeat_count: int = 1) -> tuple[float, T]:
    """Return the shortest time of `repeat_count` calls, in seconds, and the last call's result."""
    best_seconds = math.inf
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        best_seconds = min(best_seconds, time.perf_counter() - start)
    return best_seconds, result


def connect_duckdb(database: Path | str = ":memory:", read_only: bool = False) -> duckdb.DuckDBPyConnection:
    """Open a DuckDB connection that prints no progress bar into the results."""
    connection = duckdb.connect(database, read_only=read_only)
    connection.execute("SET enable_progress_bar = false")
    return connection


def attach_tables(connection: duckdb.DuckDBPyConnection, database: Path) -> None:
    """Make the tables of `database` readable as `data.train` and `data.test`."""
    connection.execute(f"ATTACH '{database}' AS data (READ_ONLY)")


def get_peak_gigabytes() -> float:
    """Return the peak resident memory of this process."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def print_table(title: str, header: Sequence[str], rows: Iterable[TableRow]) -> None:
    """Print a Markdown table, each row as soon as `rows` yields it."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def format_ratio(numerator: float, denominator: float | None) -> str:
    return f"{numerator / denominator:.2f}x" if denominator else ""
