"""Chooses the `RelationWriter` for an engine."""

from typing import Any

from sqltree.engines.base import Engine
from sqltree.engines.duckdb import DuckDBEngine
from sqltree.engines.writers.base import RelationWriter
from sqltree.engines.writers.duckdb import DuckDBWriter
from sqltree.engines.writers.postgres import PostgresWriter
lazy from sqltree.engines.writers.spark import SparkWriter


def create_writer(engine: Engine) -> RelationWriter[Any]:
    """Return the writer for the database of `engine`."""
    if isinstance(engine, DuckDBEngine):
        return DuckDBWriter(engine)
    if engine.dialect.name == "postgres":
        return PostgresWriter(engine)
    return SparkWriter(engine)  # type: ignore[arg-type]
