"""Time beyond the fit itself: each interface, process startup, and compiling and saving a large tree."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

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

_INTERFACES = {
    "python": "db.train",
    "statement": "CREATE MINING MODEL",
    "estimator": "TreeClassifier",
    "command": "sqltree train, whole process",
}
# Programs that train on the Parquet file `path`.
_STARTUP_SCRIPTS = {
    "sklearn": "import pandas as pd; from sklearn.tree import DecisionTreeClassifier as Tree; "
    "rows = pd.read_parquet(path); Tree().fit(pd.get_dummies(rows.drop(columns='y')), rows.y)",
    **{
        name: f"import sqltree; sqltree.connect().train(path, 'y', algorithm={name!r})"
        for name in ("c45", "cart", "auto")
    },
}


def benchmark_interfaces(options: BenchmarkOptions) -> None:
    def measure_sizes() -> Iterator[TableRow]:
        for row_count in options.row_counts or (5_000, 1_000_000):
            path = tables.get_parquet_database(row_count).with_suffix(".parquet")
            times = [run_in_subprocess(_time_interface, interface, path) for interface in _INTERFACES]
            yield f"{row_count:,}", *(f"{seconds:.2f} s" for seconds in times)

    header = ("Rows", *_INTERFACES.values())
    print_table("The default learner through each interface", header, measure_sizes())


def _time_interface(interface: str, path: Path) -> float:
    import pandas as pd

    import sqltree

    if interface == "command":
        command = [sys.executable, "-m", "sqltree", "train", path, "--target", "y"]
        return time_call(lambda: subprocess.run(command, check=True, capture_output=True))[0]
    if interface == "estimator":
        frame, estimator = pd.read_parquet(path), sqltree.TreeClassifier()
        return time_call(lambda: estimator.fit(frame.drop(columns="y"), frame["y"]))[0]
    db = sqltree.connect()
    if interface == "statement":
        return time_call(lambda: db.sql(f"CREATE MINING MODEL m PREDICT y AS '{path}'"))[0]
    return time_call(lambda: db.train(path, "y"))[0]


def benchmark_startup(options: BenchmarkOptions) -> None:
    def measure_scripts(row_count: int) -> Iterator[TableRow]:
        path, seconds = tables.get_parquet_database(row_count).with_suffix(".parquet"), {}
        for name in filter(options.includes_contender, _STARTUP_SCRIPTS):
            command = [sys.executable, "-c", f"path = {str(path)!r}; {_STARTUP_SCRIPTS[name]}"]
            run_script = partial(subprocess.run, command, check=True)
            seconds[name], _ = time_call(run_script, max(options.repeat_count, 2))
            yield name, f"{seconds[name]:.2f} s", format_ratio(seconds[name], seconds.get("sklearn"))

    for row_count in options.row_counts or (5_000,):
        title = f"A whole process, imports included, on {row_count:,} rows of Parquet"
        print_table(title, ("Script", "Time", "Time over scikit-learn's"), measure_scripts(row_count))


def benchmark_large_tree(options: BenchmarkOptions) -> None:
    """Time each operation on a deep tree: plain (auto), with surrogates (cart) and with fractional rows (c45)."""

    def measure_presets(row_count: int) -> Iterator[TableRow]:
        database, min_leaf = tables.get_generated_database("plain", row_count), max(row_count // 10_000, 1)
        for name in filter(options.includes_contender, ("auto", "cart", "c45")):
            leaf_count, times = run_in_subprocess(_time_model_operations, database, name, min_leaf)
            yield name, leaf_count, *(f"{seconds:.2f} s" for seconds in times)

    operations = ("Train", "to_sql", "to_json", "from_json", "db.save", "db.load", "Its SQL on the test rows")
    for row_count in options.row_counts or (1_000_000,):
        title = f"Unpruned to depth 16, {row_count:,} rows"
        print_table(title, ("Preset", "Leaves", *operations), measure_presets(row_count))


def _time_model_operations(database: Path, algorithm: str, min_leaf: int) -> tuple[int, list[float]]:
    import sqltree

    with (
        tempfile.TemporaryDirectory() as directory,
        connect_duckdb(f"{directory}/models.duckdb") as connection,
    ):
        attach_tables(connection, database)
        db = sqltree.connect(connection)
        options = {"algorithm": algorithm, "prune": "none", "max_depth": 16, "min_leaf": min_leaf}
        train_seconds, model = time_call(lambda: db.train("data.train", "y", **options))
        compile_seconds, model_sql = time_call(model.to_sql)
        serialize_seconds, document = time_call(model.to_json)
        other_operations = (
            lambda: sqltree.Model.from_json(document),
            lambda: db.save("large", model),
            lambda: db.load("large"),
            lambda: connection.execute(f"SELECT max({model_sql}) FROM data.test").fetchall(),
        )
        other_seconds = [time_call(operation)[0] for operation in other_operations]
    return model.n_leaves, [train_seconds, compile_seconds, serialize_seconds, *other_seconds]
