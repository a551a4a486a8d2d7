"""Explanations, drift and refreshing on a large table, relative to scoring it with the same model."""

from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb

from benchmarks import tables
from benchmarks.harness import (
    BenchmarkOptions,
    TableRow,
    attach_tables,
    connect_duckdb,
    format_ratio,
    print_table,
    run_in_subprocess,
    time_call,
)
from benchmarks.scoring import TREE_OPTIONS

_OPERATIONS = {
    "predict": "db.predict",
    "explain": "db.explain",
    "drift": "db.drift over 24 months, with labels",
    "refresh": "db.refresh",
}


def benchmark_monitoring(options: BenchmarkOptions) -> None:
    def measure_operations(row_count: int, tree_name: str) -> Iterator[TableRow]:
        names = list(filter(options.includes_contender, _OPERATIONS))
        database = tables.get_generated_database("plain", row_count)
        seconds = run_in_subprocess(
            _time_operations, database, tree_name, names, max(options.repeat_count, 2)
        )
        for name in names:
            time_ratio = format_ratio(seconds[name], seconds.get("predict"))
            yield _OPERATIONS[name], f"{seconds[name]:.3f} s", time_ratio

    header = ("Operation", "Time", "Time over scoring")
    for row_count in options.row_counts or (10_000_000,):
        for tree_name in filter(options.includes_table, TREE_OPTIONS):
            title = f"Monitoring {row_count:,} rows with the {tree_name} tree"
            print_table(title, header, measure_operations(row_count, tree_name))


def _time_operations(database: Path, tree_name: str, names: list[str], repeat_count: int) -> dict[str, float]:
    with connect_duckdb() as connection:
        attach_tables(connection, database)
        operations = _prepare_operations(connection, tree_name)
        return {name: time_call(operations[name], repeat_count)[0] for name in names}


def _prepare_operations(
    connection: duckdb.DuckDBPyConnection, tree_name: str
) -> dict[str, Callable[[], object]]:
    import sqltree

    db = sqltree.connect(connection)
    model = db.train("data.test", "y", **TREE_OPTIONS[tree_name])
    source_column_count = len(connection.table("data.train").columns)
    dated_query = "SELECT *, DATE '2024-01-01' + CAST(rowid % 730 AS INTEGER) AS day FROM data.train"

    def aggregate_outputs(query: str) -> object:
        """Compute every column that `query` adds. Storing them would add the same time to each operation."""
        relation = connection.sql(query)
        outputs = list(zip(relation.columns, relation.types, strict=True))[source_column_count:]
        aggregates = (
            f'{"count" if sql_type == "VARCHAR" else "sum"}("{name}")' for name, sql_type in outputs
        )
        return relation.aggregate(", ".join(aggregates)).fetchall()

    return {
        "predict": lambda: aggregate_outputs(db.predict(model, "data.train").sql),
        "explain": lambda: aggregate_outputs(db.explain(model, "data.train").sql),
        "drift": lambda: db.drift(model, dated_query, "day").df(),
        "refresh": lambda: db.refresh(model, "data.train"),
    }
