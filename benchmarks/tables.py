"""Generated tables. Each is a cached DuckDB file with the tables `train` and `test`, whose target is `y`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import duckdb
import numpy as np

from benchmarks.harness import connect_duckdb, run_in_subprocess

_CACHE_ROOT = Path(os.environ.get("SQLTREE_BENCHMARK_DATA", Path.home() / ".cache" / "sqltree-benchmarks"))
_CACHE_DIRECTORY = _CACHE_ROOT / "v1"
_TEST_ROW_COUNT = 200_000
_CHUNK_ROW_COUNT = 250_000
_INTEGER_CARDINALITIES = (5, 30, 250, 2000)
_TEXT_CARDINALITIES = (2, 4, 10, 25, 60, 200)

DatabaseBuilder = Callable[[duckdb.DuckDBPyConnection], None]


@dataclass(frozen=True)
class TableShape:
    """By default: 6 normal doubles, 4 skewed amounts, 4 integers, 6 text columns and two noisy classes."""

    class_count: int = 2  # 0 for regression
    null_fraction: float = 0.0
    noise_column_count: int = 0
    weak_column_count: int = 0  # further columns that each have a small effect
    signal_offset: float = 0.0
    max_cardinality: int = _TEXT_CARDINALITIES[-1]
    has_heavy_tails: bool = False
    has_weights: bool = False
    order_by: str = ""


SHAPES = {
    "plain": TableShape(),
    "5% NULLs": TableShape(null_fraction=0.05),
    "30% NULLs": TableShape(null_fraction=0.3),
    "500 columns": TableShape(noise_column_count=480),
    "10k categories": TableShape(max_cardinality=10_000),
    "26 classes": TableShape(class_count=26),
    "regression": TableShape(class_count=0),
    "weights": TableShape(has_weights=True),
    "heavy tails": TableShape(has_heavy_tails=True),
    "sorted by feature": TableShape(order_by="x0"),
    "sorted by class": TableShape(order_by="y"),
}


BOOSTING_SHAPES = {
    "0.5% target": TableShape(signal_offset=-5.95),
    "200 weak features": TableShape(weak_column_count=180),
}


def get_generated_database(shape_name: str, row_count: int) -> Path:
    stem = f"{shape_name.replace(' ', '-').replace('%', '').replace('.', '')}-{row_count}"
    return get_cached_database(
        stem, partial(_create_tables, (SHAPES | BOOSTING_SHAPES)[shape_name], row_count)
    )


def get_joined_database(row_count: int) -> Path:
    """Return the plain shape, with `train` a view that joins two tables of half the columns each."""
    return get_cached_database(f"joined-{row_count}", partial(_create_joined_tables, row_count))


def get_parquet_database(row_count: int) -> Path:
    """Return the plain shape, with the training rows in a Parquet file of the same stem."""
    stem = f"parquet-{row_count}"
    parquet_path = _CACHE_DIRECTORY / f"{stem}.parquet"
    return get_cached_database(stem, partial(_create_parquet_tables, row_count, parquet_path))


def get_cached_database(stem: str, build: DatabaseBuilder) -> Path:
    """Return the path of a cached DuckDB file, which `build` fills if it does not exist yet."""
    path = _CACHE_DIRECTORY / f"{stem}.duckdb"
    if not path.exists():
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_suffix(f".{os.getpid()}.partial")
        run_in_subprocess(_build_database, partial_path, build)
        partial_path.rename(path)
    return path


def _build_database(path: Path, build: DatabaseBuilder) -> None:
    with connect_duckdb(path) as connection:
        build(connection)


def _generate_columns(shape: TableShape, row_count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    x, log_amount = rng.normal(size=(6, row_count)), rng.normal(size=(4, row_count))
    count = [rng.integers(size, size=row_count, dtype=np.int32) for size in _INTEGER_CARDINALITIES]
    cardinalities = (*_TEXT_CARDINALITIES[:-1], shape.max_cardinality)
    text = [(size * rng.random(row_count) ** 2).astype(np.int32) for size in cardinalities]
    signal = (
        1.2 * x[0]
        - 0.9 * x[1] * (x[2] > 0)
        + 0.7 * np.abs(x[3])
        + 0.8 * (log_amount[0] > 0.5)
        - 0.5 * log_amount[1] * (text[0] == 0)
        + 0.9 * (count[1] < 10) * (text[2] % 2)
        + 0.0004 * count[3]
        + 0.7 * np.sin(7 * text[3])
        + 0.5 * np.sin(3 * text[5])
        - 1.3
    )
    if shape.weak_column_count:
        weak = rng.standard_normal((shape.weak_column_count, row_count), dtype=np.float32)
        signal = (signal + weak.sum(axis=0)) / 8
    response = signal + shape.signal_offset + 0.8 * rng.logistic(size=row_count)
    amount = np.round(np.exp(4 + 1.5 * log_amount), 2)
    if shape.has_heavy_tails:
        x = np.where(rng.random(x.shape) < 0.001, 1e12, np.sinh(4 * x))
        amount = np.exp(6 * log_amount)
    noise = rng.standard_normal((shape.noise_column_count, row_count), dtype=np.float32)
    groups = {"x": x, "amount": amount, "count": count, "text": text, "extra": noise}
    if shape.weak_column_count:
        groups["weak"] = weak
    columns = {
        f"{name}{index}": values for name, group in groups.items() for index, values in enumerate(group)
    }
    if shape.null_fraction:
        columns = {
            name: np.ma.array(values, mask=rng.random(row_count) < shape.null_fraction)
            for name, values in columns.items()
        }
    if shape.has_weights:
        columns["w"] = rng.integers(1, 6, size=row_count, dtype=np.int32)
    classes = np.digitize(response, (np.arange(1, shape.class_count) - shape.class_count / 2) * 0.3)
    return {**columns, "y": classes if shape.class_count else response}


def _generate_rows(
    connection: duckdb.DuckDBPyConnection, shape: TableShape, row_count: int, seed: int
) -> duckdb.DuckDBPyRelation:
    """Return a relation that generates the rows as it is read, which it can be once."""
    import pyarrow as pa

    def generate_chunk(start: int) -> pa.RecordBatch:
        rng = np.random.default_rng([seed, start])
        columns = _generate_columns(shape, min(_CHUNK_ROW_COUNT, row_count - start), rng)
        return pa.record_batch({name: pa.array(values) for name, values in columns.items()})

    chunks = map(generate_chunk, range(0, row_count, _CHUNK_ROW_COUNT))
    connection.register("chunks", pa.RecordBatchReader.from_batches(generate_chunk(0).schema, chunks))
    text_columns = [f"'value ' || text{index} AS text{index}" for index in range(len(_TEXT_CARDINALITIES))]
    if shape.class_count:
        text_columns.append("'class ' || y AS y")
    return connection.sql(f"SELECT * REPLACE ({', '.join(text_columns)}) FROM chunks")


def _create_tables(shape: TableShape, row_count: int, connection: duckdb.DuckDBPyConnection) -> None:
    test_row_count = _TEST_ROW_COUNT // 4 if shape.noise_column_count else _TEST_ROW_COUNT
    _generate_rows(connection, shape, row_count, seed=0).to_table("train")
    _generate_rows(connection, shape, test_row_count, seed=1).to_table("test")
    if shape.order_by:
        connection.execute(f"CREATE OR REPLACE TABLE train AS FROM train ORDER BY {shape.order_by}")


def _create_joined_tables(row_count: int, connection: duckdb.DuckDBPyConnection) -> None:
    _create_tables(TableShape(), row_count, connection)
    connection.execute("""
        CREATE TABLE measures AS SELECT rowid AS id, COLUMNS('^(x|amount)') FROM train;
        CREATE TABLE labels AS SELECT rowid AS id, COLUMNS('^(count|text|y)') FROM train ORDER BY hash(rowid);
        DROP TABLE train;
        CREATE VIEW train AS SELECT * EXCLUDE (id) FROM measures JOIN labels USING (id)
    """)


def _create_parquet_tables(row_count: int, path: Path, connection: duckdb.DuckDBPyConnection) -> None:
    _generate_rows(connection, TableShape(), row_count, seed=0).write_parquet(str(path))
    _generate_rows(connection, TableShape(), _TEST_ROW_COUNT, seed=1).to_table("test")
