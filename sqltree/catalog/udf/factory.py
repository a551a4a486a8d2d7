"""Choosing the UDF installer for an engine."""

from sqltree.catalog.udf.base import UdfInstaller
from sqltree.catalog.udf.duckdb import DuckDBUdfInstaller
from sqltree.catalog.udf.postgres import PostgresUdfInstaller
from sqltree.catalog.udf.spark import SparkUdfInstaller
from sqltree.engines.base import Engine

_INSTALLERS_BY_DIALECT_NAME: dict[str, type[UdfInstaller]] = {
    "duckdb": DuckDBUdfInstaller,
    "postgres": PostgresUdfInstaller,
    "spark": SparkUdfInstaller,
}


def create_udf_installer(engine: Engine) -> UdfInstaller:
    """Return the installer for the database that `engine` is connected to."""
    return _INSTALLERS_BY_DIALECT_NAME[engine.dialect.name](engine)
