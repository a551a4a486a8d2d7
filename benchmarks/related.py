"""Features from related tables: accuracy on later cases against hand-written features, and time against event count."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb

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
from benchmarks.related_schemas import SCHEMAS, Schema

_CASE_COUNT = 100_000
# By name, the number of keys among which the cases and the events are divided.
_KEY_COUNTS = {"customers": 25_000, "hot-keys": 10}
_MEMORY_LIMIT = "2GB"


def benchmark_related(options: BenchmarkOptions) -> None:
    if schema_names := list(filter(options.includes_table, SCHEMAS)):
        header = ("Task", "Metric", "Cases alone", "LightGBM, by hand", "related=", "Over LightGBM", "Time")
        rows = (run_in_subprocess(_compare_accuracy, name) for name in schema_names)
        print_table("Boosting with related tables, tested on later cases", header, rows)

    def measure_scaling(shape_name: str) -> Iterator[TableRow]:
        first_seconds = None
        for event_count in options.row_counts or (1_000_000, 10_000_000):
            with tempfile.TemporaryDirectory() as directory:
                database = Path(directory, "events.duckdb")
                run_in_subprocess(_generate_events, database, event_count, _KEY_COUNTS[shape_name])
                seconds, scoring_seconds, gigabytes = run_in_subprocess(_time_training, database)
            first_seconds = first_seconds or seconds
            time_ratio = format_ratio(seconds, first_seconds)
            yield (
                f"{event_count:,}",
                f"{seconds:.1f} s",
                time_ratio,
                f"{scoring_seconds:.1f} s",
                f"{gigabytes:.1f} GB",
            )

    for shape_name in filter(options.includes_table, _KEY_COUNTS):
        print_table(
            f"{_CASE_COUNT:,} cases of {_KEY_COUNTS[shape_name]:,} keys, with a memory limit of {_MEMORY_LIMIT}",
            ("Events", "Training", "Over the first", "Scoring", "Peak memory"),
            measure_scaling(shape_name),
        )


def _compare_accuracy(schema_name: str) -> TableRow:
    import sqltree

    schema, connection = SCHEMAS[schema_name], connect_duckdb()
    schema.load_tables(connection)
    db, metric_name = sqltree.connect(connection), "rmse" if schema.is_regression else "auc"

    def evaluate_boosting(**options: object) -> float:
        training_query = "SELECT * EXCLUDE (is_test) FROM cases WHERE NOT is_test"
        model = db.train(
            training_query, "y", algorithm="boosting", date="as_of", exclude=[schema.key_name], **options
        )
        return getattr(db.evaluate(model, "SELECT * FROM cases WHERE is_test"), metric_name)

    related = {name: sqltree.Related(*arguments) for name, arguments in schema.related.items()}
    seconds, score = time_call(lambda: evaluate_boosting(related=related))
    peer_score = _evaluate_lightgbm(connection, schema)
    scores = (f"{value:.4f}" for value in (evaluate_boosting(), peer_score, score))
    return schema_name, metric_name.upper(), *scores, f"{score / peer_score:.3f}x", f"{seconds:.0f} s"


def _evaluate_lightgbm(connection: duckdb.DuckDBPyConnection, schema: Schema) -> float:
    """Return LightGBM's test score on the table `by_hand`, with its round count chosen on the latest training cases."""
    import lightgbm
    from sklearn.metrics import roc_auc_score, root_mean_squared_error

    frame = connection.table("by_hand").df()
    target, is_test, dates = frame.pop("y").astype(float), frame.pop("is_test"), frame.pop("as_of")
    features = frame.drop(columns=schema.key_name)
    features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
    is_early = dates <= dates[~is_test].quantile(0.8)
    is_validation = ~is_test & ~is_early
    parameters = {"objective": "regression" if schema.is_regression else "binary", "verbose": -1}
    round_count = lightgbm.train(
        parameters,
        lightgbm.Dataset(features[is_early], target[is_early]),
        1000,
        [lightgbm.Dataset(features[is_validation], target[is_validation])],
        callbacks=[lightgbm.early_stopping(20, verbose=False)],
    ).best_iteration
    booster = lightgbm.train(parameters, lightgbm.Dataset(features[~is_test], target[~is_test]), round_count)
    compute_score = root_mean_squared_error if schema.is_regression else roc_auc_score
    return compute_score(target[is_test], booster.predict(features[is_test]))


def _generate_events(database: Path, event_count: int, key_count: int) -> None:
    """Create two years of `orders`, and `cases` whose target depends on a key's rate of orders and of returns."""
    with connect_duckdb(database) as connection:
        connection.execute(f"""
            CREATE MACRO draw(i, seed) AS hash(hash(i, seed)) % 1000000007 / 1000000007;
            CREATE TABLE orders AS
            SELECT i AS order_id, floor({key_count} * draw(i, 1) ** 1.5)::INT AS customer_id,
                   TIMESTAMP '2024-01-01' + to_seconds(floor(730 * 86400 * draw(i, 2))) AS ordered_at,
                   round(100 * draw(i, 3) ** 2, 2) AS amount, 1 + floor(20 * draw(i, 4))::INT AS quantity,
                   floor(5000 * draw(i, 5))::INT AS product_id,
                   CASE WHEN draw(i, 6) < 0.4 * draw(customer_id, 7) THEN 'returned'
                        WHEN draw(i, 6) < 0.8 THEN 'delivered' ELSE 'collected' END AS status
            FROM range({event_count}) AS events(i);
            CREATE TABLE cases AS
            SELECT (i % {key_count})::INT AS customer_id,
                   TIMESTAMP '2025-01-01' + to_seconds(floor(365 * 86400 * draw(i, 8))) AS as_of,
                   18 + floor(60 * draw(i, 9))::INT AS age,
                   2 * draw(i, 10) < customer_id / {key_count} + draw(customer_id, 7) AS y
            FROM range({_CASE_COUNT}) AS cases(i)""")


def _time_training(database: Path) -> tuple[float, float, float]:
    """Return the seconds to train a default tree and to score the cases with it, and the peak gigabytes."""
    import sqltree

    connection = connect_duckdb(database)
    connection.execute(f"SET memory_limit = '{_MEMORY_LIMIT}'")
    db = sqltree.connect(connection)
    related = {"orders": sqltree.Related("orders", on="customer_id", time="ordered_at")}
    seconds, model = time_call(lambda: db.train("cases", "y", date="as_of", related=related))
    scoring_seconds, _ = time_call(lambda: db.predict(model, "cases").to_table("scores"))
    return seconds, scoring_seconds, get_peak_gigabytes()
