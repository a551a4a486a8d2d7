"""One tree on a star join, against joining, fetching and LightGBM."""

from collections.abc import Iterator
from functools import partial

import duckdb
import numpy as np

from benchmarks import public_tables, tables
from benchmarks.fitting import FitJob, measure_fit
from benchmarks.harness import TREE_LIMITS, BenchmarkOptions, TableRow, format_ratio, print_table
from benchmarks.shapes import format_results

_DIMENSION_ROW_COUNTS = {"store": 1_000, "promotion": 10_000, "product": 50_000, "customer": 200_000}
_TEST_ROW_COUNT = 200_000
_CHUNK_ROW_COUNT = 1_000_000
_INTEGER_CARDINALITIES = (5, 30, 250)
_TEXT_CARDINALITIES = (4, 25, 100)


def benchmark_star_joins(options: BenchmarkOptions) -> None:
    databases = {
        f"{row_count:,} facts": (
            "generated",
            partial(tables.get_cached_database, f"star-{row_count}", partial(_create_star, row_count)),
        )
        for row_count in options.row_counts or (10_000_000,)
    } | {"TPC-H": ("TPC-H", public_tables.get_tpch_snowflake_database)}

    def measure_databases() -> Iterator[TableRow]:
        for name, (group, get_database) in databases.items():
            if not options.includes_table(group):
                continue
            jobs = [FitJob(get_database(), "sqltree", {"prune": "none", **TREE_LIMITS})]
            if options.includes_contender("lightgbm"):
                jobs.append(FitJob(get_database(), "lightgbm", TREE_LIMITS))
            results = [measure_fit(job, options.repeat_count) for job in jobs]
            yield name, *format_results(results), format_ratio(results[-1].seconds, results[0].seconds)

    header = ("Schema", "Seconds", "Peak GB", "Test error", "x LightGBM")
    print_table("One tree on a view of a star join: sqltree / LightGBM", header, measure_databases())


def _generate_features(
    prefix: str, row_count: int, rng: np.random.Generator
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return 12 columns whose names start with `prefix`, and each row's effect on the target.

    They are 4 normal doubles, 2 skewed amounts, 3 integers, and the codes of 3 text columns.
    """
    x, log_amount = rng.normal(size=(4, row_count)), rng.normal(size=(2, row_count))
    count = [rng.integers(size, size=row_count, dtype=np.int32) for size in _INTEGER_CARDINALITIES]
    text = [(size * rng.random(row_count) ** 2).astype(np.int32) for size in _TEXT_CARDINALITIES]
    groups = {"x": x, "amount": np.round(np.exp(4 + 1.5 * log_amount), 2), "count": count, "text": text}
    columns = {
        f"{prefix}_{name}{index}": values
        for name, group in groups.items()
        for index, values in enumerate(group)
    }
    effect = (
        0.7 * x[0]
        - 0.5 * x[1] * (text[0] == 0)
        + 0.6 * (log_amount[0] > 0.5) * (count[1] < 10)
        + 0.4 * np.sin(7 * text[1])
    )
    return columns, effect - effect.mean()


def _select_columns(
    connection: duckdb.DuckDBPyConnection, columns: dict[str, np.ndarray]
) -> duckdb.DuckDBPyRelation:
    """Return a relation of `columns`, with the text columns' and the target's codes as text."""
    import pyarrow as pa

    select_items = [
        f"'value ' || {name} AS {name}" if "_text" in name or name == "y" else name for name in columns
    ]
    return connection.from_arrow(pa.table(columns)).select(", ".join(select_items))


def _create_star(row_count: int, connection: duckdb.DuckDBPyConnection) -> None:
    """Create `row_count` facts and 4 dimensions with 12 features each, their join as the view `train`, and `test`."""
    rng, effects = np.random.default_rng(0), {}
    for name, dimension_row_count in _DIMENSION_ROW_COUNTS.items():
        columns, effects[name] = _generate_features(name, dimension_row_count, rng)
        _select_columns(
            connection, {f"{name}_id": np.arange(dimension_row_count, dtype=np.int32), **columns}
        ).to_table(name)

    def generate_facts(fact_count: int) -> duckdb.DuckDBPyRelation:
        columns, signal = _generate_features("sale", fact_count, rng)
        for name, effect in effects.items():
            columns[f"{name}_id"] = keys = rng.integers(len(effect), size=fact_count, dtype=np.int32)
            signal += effect[keys]
        return _select_columns(
            connection, {**columns, "y": (signal + 0.8 * rng.logistic(size=fact_count) > 0).astype(np.int32)}
        )

    generate_facts(_TEST_ROW_COUNT).to_table("test_sale")
    connection.execute("CREATE TABLE sale AS FROM test_sale LIMIT 0")
    for start in range(0, row_count, _CHUNK_ROW_COUNT):
        generate_facts(min(_CHUNK_ROW_COUNT, row_count - start)).insert_into("sale")
    keys_sql = ", ".join(f"{name}_id" for name in effects)
    joins_sql = " ".join(f"JOIN {name} USING ({name}_id)" for name in effects)
    for relation, fact_table in (("VIEW train", "sale"), ("TABLE test", "test_sale")):
        connection.execute(
            f"CREATE {relation} AS SELECT * EXCLUDE ({keys_sql}) FROM {fact_table} {joins_sql}"
        )
