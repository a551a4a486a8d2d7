"""Scoring and evaluating with an ensemble, which gives nearly every row a distinct score."""

import tracemalloc
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tables
from benchmarks.harness import (
    BenchmarkOptions,
    TableRow,
    connect_duckdb,
    get_peak_gigabytes,
    print_table,
    run_in_subprocess,
    time_call,
)

_METHODS = {
    "prediction": "db.predict, reading the prediction",
    "outputs": "db.predict, reading every output",
    "evaluate": "db.evaluate",
    "fetch": "db.predict, fetch, then scikit-learn's AUC",
}


def benchmark_evaluation(options: BenchmarkOptions) -> None:
    def measure_methods() -> Iterator[TableRow]:
        document = run_in_subprocess(_train_model_json, tables.get_generated_database("plain", 20_000))
        for row_count in options.row_counts or (200_000, 2_000_000):
            database = tables.get_generated_database("plain", row_count)
            for method in filter(options.includes_contender, _METHODS):
                measurements = run_in_subprocess(_measure_method, database, document, method)
                yield f"{row_count:,}", _METHODS[method], *measurements

    header = ("Rows", "Method", "Time", "Python's peak", "Peak memory", "AUC")
    print_table("Scoring and evaluating with 30 boosted trees of depth 5", header, measure_methods())


def _train_model_json(database: Path) -> str:
    import sqltree

    with sqltree.connect(database, read_only=True) as db:
        return db.train("train", "y", algorithm="boosting", n_trees=30, max_depth=5).to_json()


def _measure_method(database: Path, document: str, method: str) -> TableRow:
    from sklearn.metrics import roc_auc_score

    import sqltree

    connection = connect_duckdb(database, read_only=True)
    db, model = sqltree.connect(connection), sqltree.Model.from_json(document)

    def run_method() -> str:
        """Return the formatted AUC, or "" for a method that computes none."""
        if method == "evaluate":
            return f"{db.evaluate(model, 'train').auc:.6f}"
        query = db.predict(model, "train", probabilities=True).sql
        if method == "fetch":
            label = model.target.classes[1]
            scored = connection.sql(f'SELECT y, "probability_{label}" AS p FROM ({query})').df()
            return f"{roc_auc_score(scored.y == label, scored.p):.6f}"
        sums = ", sum(COLUMNS('^probability'))" if method == "outputs" else ""
        connection.sql(f"SELECT prediction, count(*){sums} FROM ({query}) GROUP BY prediction").fetchall()
        return ""

    seconds, auc = time_call(run_method)
    gigabytes = get_peak_gigabytes()
    tracemalloc.start()  # it slows Python, so it has a run of its own
    run_method()
    python_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    return f"{seconds:.2f} s", f"{python_megabytes:.0f} MB", f"{gigabytes:.2f} GB", auc
