"""Methods of scoring a large table with one tree of depth 8. Each ends by counting the predictions."""

from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import numpy as np

from benchmarks import peers, tables
from benchmarks.harness import (
    TREE_LIMITS,
    UNPRUNED_CART,
    BenchmarkOptions,
    TableRow,
    attach_tables,
    connect_duckdb,
    format_ratio,
    get_peak_gigabytes,
    print_table,
    run_in_subprocess,
    time_call,
)

_METHODS = {
    "case": "The bare CASE",
    "predict": "db.predict, reading the prediction",
    "predict-all": "db.predict, reading prediction, leaf and probability",
    "join": "PREDICTION JOIN",
    "evaluate": "db.evaluate",
    "lightgbm": "Fetch, then LightGBM",
}

# The unpruned tree overfits, and so tests long lists of categories at most of its nodes.
TREE_OPTIONS = {"unpruned": UNPRUNED_CART, "default": TREE_LIMITS}


def benchmark_scoring(options: BenchmarkOptions) -> None:
    def measure_methods(row_count: int, tree_name: str) -> Iterator[TableRow]:
        database, seconds = tables.get_generated_database("plain", row_count), {}
        for method in filter(options.includes_contender, _METHODS):
            seconds[method], gigabytes = run_in_subprocess(
                _measure_method, database, method, tree_name, max(options.repeat_count, 2)
            )
            time_ratio = format_ratio(seconds[method], seconds.get("case"))
            yield _METHODS[method], f"{seconds[method]:.3f} s", f"{gigabytes:.2f} GB", time_ratio

    header = ("Method", "Time", "Peak memory", "Time over the CASE")
    for row_count in options.row_counts or (10_000_000,):
        for tree_name in filter(options.includes_table, TREE_OPTIONS):
            title = f"Scoring {row_count:,} rows with the {tree_name} tree"
            print_table(title, header, measure_methods(row_count, tree_name))


def _measure_method(database: Path, method: str, tree_name: str, repeat_count: int) -> tuple[float, float]:
    with connect_duckdb() as connection:
        attach_tables(connection, database)
        is_peer = method == "lightgbm"
        score_table = (
            _prepare_lightgbm(connection) if is_peer else _prepare_sqltree(connection, method, tree_name)
        )
        return time_call(score_table, repeat_count)[0], get_peak_gigabytes()


def _prepare_lightgbm(connection: duckdb.DuckDBPyConnection) -> Callable[[], object]:
    exporter = peers.ArrayExporter(connection, "data.test")
    predict = peers.fit_lightgbm_tree(exporter.fetch_arrays("data.test"), **TREE_LIMITS)
    return lambda: np.count_nonzero(predict(exporter.fetch_arrays("data.train").features))


def _prepare_sqltree(
    connection: duckdb.DuckDBPyConnection, method: str, tree_name: str
) -> Callable[[], object]:
    """Train on the small table, and return a function that scores the large one."""
    import sqltree

    db = sqltree.connect(connection)
    model = db.train("data.test", "y", **TREE_OPTIONS[tree_name])
    case_query = f"SELECT {model.to_sql()} AS prediction FROM data.train"
    join_query = "SELECT Predict(y) AS prediction FROM tree NATURAL PREDICTION JOIN data.train AS t"
    if method == "join":
        db.save("tree", model)

    def build_count_query(query: str, *aggregates: str) -> str:
        select_list = ", ".join(("prediction", "count(*)", *aggregates))
        return f"SELECT {select_list} FROM ({query}) GROUP BY prediction"

    return {
        "case": lambda: connection.sql(build_count_query(case_query)).df(),
        "predict": lambda: connection.sql(build_count_query(db.predict(model, "data.train").sql)).df(),
        "predict-all": lambda: connection.sql(
            build_count_query(db.predict(model, "data.train").sql, "sum(leaf)", "sum(probability)")
        ).df(),
        "join": lambda: db.sql(build_count_query(join_query)).df(),
        "evaluate": lambda: db.evaluate(model, "data.train").summary(),
    }[method]
