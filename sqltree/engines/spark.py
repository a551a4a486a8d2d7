"""The engine for Spark 4, using a classic SparkSession or a Spark Connect session."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import Any

import duckdb
from numpy.typing import NDArray
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import DataType as SparkDataType
from pyspark.sql.types import StringType
lazy import pandas as pd
lazy import pyarrow as pa

from sqltree.engines.base import FETCH_BATCH_SIZE, RelationInfo, ServerEngine
from sqltree.engines.temp_tables import make_unique_name
from sqltree.errors import EngineError
from sqltree.sql.dialects.spark import SPARK

_DUCKDB_TYPE_NAMES = {"INT": "INTEGER", "TIMESTAMP": "TIMESTAMP WITH TIME ZONE", "TIMESTAMP_NTZ": "TIMESTAMP"}
_TRAINING_SETTINGS = {
    "spark.sql.adaptive.enabled": "false",  # it runs each stage as a job to re-plan, which these queries do not need
    "spark.sql.autoBroadcastJoinThreshold": "10MB",  # every join is a lookup in a small table
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.groupByOrdinal": "true",
    "spark.sql.orderByOrdinal": "true",
}


class SparkEngine(ServerEngine):
    """Executes statements in the caller's SparkSession.

    Spark has no temporary tables, so each is emulated by a temporary view of a DataFrame materialized with
    `localCheckpoint`.
    """

    dialect = SPARK
    has_snapshots = False

    def __init__(self, session: SparkSession) -> None:
        super().__init__()
        self.session = session
        self._checkpoints: dict[str, DataFrame] = {}  # by temporary table name

    def close(self) -> None:
        """Do nothing, since the caller owns the session."""

    @contextmanager
    def _translate_errors(self, sql: str) -> Iterator[None]:
        try:
            yield
        except (PySparkException, Py4JError, ConnectionError) as error:
            message = str(error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else error)
            raise EngineError(re.split(r" SQLSTATE|\n\tat |\n\nJVM", message.strip())[0], sql) from error

    # Executing statements

    def _run_dataframe_action[T](self, sql: str, action: Callable[[DataFrame], T]) -> T:
        """Run `sql` on Spark, and return the result of calling `action`, such as `collect`, on its DataFrame."""

        def execute_statement(statement: str) -> T:
            with self._cancel_on_interrupt():
                return action(self.session.sql(statement))

        return self._run_statement(sql, execute_statement)

    @contextmanager
    def _cancel_on_interrupt(self) -> Iterator[None]:
        """Tag the jobs started in the `with` block and cancel them on Ctrl-C, which otherwise stops only Python."""
        session, job_tag = self.session, make_unique_name("job")
        cancel_jobs: Callable[[str], object]
        add_tag, cancel_jobs, remove_tag = session.addTag, session.interruptTag, session.removeTag
        if "_jsc" in vars(session):
            # A classic session's tags end with its Py4J connection, which Ctrl-C closes. The context's persist.
            spark_context = session.sparkContext
            add_tag, cancel_jobs, remove_tag = (
                spark_context.addJobTag,
                spark_context.cancelJobsWithTag,
                spark_context.removeJobTag,
            )
        add_tag(job_tag)
        try:
            yield
        except KeyboardInterrupt:
            cancel_jobs(job_tag)
            raise
        finally:
            remove_tag(job_tag)

    def fetch_all(self, sql: str) -> list[tuple[Any, ...]]:
        return [tuple(row) for row in self._run_dataframe_action(sql, lambda frame: frame.collect())]

    def fetch_numpy(self, sql: str) -> list[NDArray[Any]]:
        return [
            column.to_numpy()
            for column in self._run_dataframe_action(sql, lambda frame: frame.toArrow()).columns
        ]

    def fetch_df(self, sql: str) -> pd.DataFrame:
        arrow_table = self._run_dataframe_action(sql, lambda frame: frame.toArrow())
        pandas_frame: pd.DataFrame = arrow_table.to_pandas(date_as_object=False)
        return pandas_frame

    def fetch_batches(self, query: str) -> Iterator[list[tuple[Any, ...]]]:
        row_iterator = self._run_dataframe_action(query, lambda frame: frame.toLocalIterator())
        with self._translate_errors(query):
            while row_batch := [tuple(row) for row in islice(row_iterator, FETCH_BATCH_SIZE)]:
                yield row_batch

    def execute_in_transaction(self, statements: Sequence[str]) -> None:
        """Execute `statements` in order until one fails. Spark has no transactions, so nothing is rolled back."""
        for statement in statements:
            self.fetch_all(statement)

    # Inspecting SQL and the catalog

    def describe_query(self, query: str) -> list[tuple[str, str]]:
        with self._translate_errors(query):
            schema = self.session.sql(query).schema
        return [(schema_field.name, _convert_column_type(schema_field.dataType)) for schema_field in schema]

    def find_padded_columns(self, relation_sql: str) -> list[str]:
        query = f"SELECT * FROM {relation_sql} AS source_rows"
        with self._translate_errors(query):
            schema = self.session.sql(query).schema
        # A CHAR(n) column has the type STRING, and its declared type in its metadata.
        return [
            schema_field.name
            for schema_field in schema
            if schema_field.metadata.get("__CHAR_VARCHAR_TYPE_STRING", "").startswith("char")
        ]

    def list_relations(self) -> list[RelationInfo]:
        """Return the tables and views of the current schema, and the temporary views."""
        [(catalog,)] = self.fetch_all("SELECT current_catalog()")
        view_names = {relation_name for _, relation_name, *_ in self.fetch_all("SHOW VIEWS")}
        return [
            RelationInfo(catalog, schema, relation_name, is_table=relation_name not in view_names)
            for schema, relation_name, *_ in self.fetch_all("SHOW TABLES")
        ]

    def find_relation(self, parts: Sequence[str]) -> tuple[list[str], bool] | None:
        # The catalog API does not accept IDENTIFIER(...), which the dialect's quoting can produce.
        quoted_name = ".".join("`{}`".format(name_part.replace("`", "``")) for name_part in parts)
        with self._translate_errors(quoted_name):
            if not self.session.catalog.tableExists(quoted_name):
                return None
        table_properties = {row[:2] for row in self.fetch_all(f"DESCRIBE TABLE EXTENDED {quoted_name}")}
        return list(parts), bool(table_properties & {("Type", "MANAGED"), ("Type", "EXTERNAL")})

    # Data frames and temporary tables

    def register(self, name: str, frame: object) -> None:
        if not isinstance(frame, DataFrame):
            return super().register(name, frame)
        with self._translate_errors(name):
            frame.createTempView(name)

    def _upload_relation(self, name: str, relation: duckdb.DuckDBPyRelation) -> None:
        with self._translate_errors(name):
            arrow_table = _fetch_arrow_table(relation)
            spark_schema = from_arrow_schema(arrow_table.schema, prefer_timestamp_ntz=True)
            self.session.createDataFrame(arrow_table, spark_schema).createTempView(name)

    def create_temp_table(self, name: str, query: str) -> int:
        # CACHE TABLE would keep the lineage, and be invalidated when a table in it is dropped.
        def create_checkpoint(frame: DataFrame) -> int:
            checkpointed_frame = self._checkpoints[name] = frame.localCheckpoint(eager=False)
            checkpointed_frame.createTempView(name)
            return checkpointed_frame.count()  # this also materializes the checkpoint

        return self._run_dataframe_action(query, create_checkpoint)

    def drop_temp_table(self, name: str) -> None:
        with self._translate_errors(name):
            self.session.catalog.dropTempView(name)
            # Spark Connect frees a checkpoint with its last Python reference. A classic session would keep it
            # until the JVM's next garbage collection.
            checkpointed_frame = self._checkpoints.pop(name, None)
            if checkpointed_frame is not None and "_jdf" in vars(checkpointed_frame):
                checkpointed_frame._jdf.logicalPlan().rdd().unpersist(False)

    # Settings

    @contextmanager
    def apply_training_settings(self) -> Iterator[None]:
        """Inside the `with` block, apply each training setting that the server accepts.

        Databricks' serverless compute refuses to read or write most settings, and keeps their defaults.
        """
        settings = {**_TRAINING_SETTINGS, "spark.sql.shuffle.partitions": str(self._core_count)}
        with ExitStack() as exit_stack:
            for setting_name, setting_value in settings.items():
                with suppress(EngineError):
                    exit_stack.enter_context(self._override_settings({setting_name: setting_value}))
            yield

    @cached_property
    def _core_count(self) -> int:
        """The cluster's core count, measured as the partition count of `range`: Spark Connect has no API for it."""
        query = "SELECT max(partition_id) + 1 FROM (SELECT spark_partition_id() AS partition_id FROM range(10000))"
        [(core_count,)] = self.fetch_all(query)
        return int(core_count)

    def _read_settings(self, names: Iterable[str]) -> Sequence[str | None]:
        with self._translate_errors("SET"):
            return [self.session.conf.get(setting_name, None) for setting_name in names]

    def _write_settings(self, settings: Mapping[str, str | None]) -> None:
        with self._translate_errors("SET"):
            for setting_name, setting_value in settings.items():
                if setting_value is None:
                    self.session.conf.unset(setting_name)
                else:
                    self.session.conf.set(setting_name, setting_value)


def _fetch_arrow_table(relation: duckdb.DuckDBPyRelation) -> pa.Table:
    """Return the rows of `relation` with each INTERVAL as a duration, since Spark cannot read Arrow's calendar intervals."""
    is_interval = [column_type.id == "interval" for column_type in relation.types]
    select_list = ", ".join(
        f"epoch_us(#{position})" if has_intervals else f"#{position}"
        for position, has_intervals in enumerate(is_interval, 1)
    )
    columns = [
        column.cast(pa.duration("us")) if has_intervals else column
        for column, has_intervals in zip(
            pa.table(relation.select(select_list)).columns, is_interval, strict=True
        )
    ]
    return pa.table(columns, names=relation.columns)


def _convert_column_type(spark_type: SparkDataType) -> str:
    """Return DuckDB's name for `spark_type`."""
    spark_type_name = spark_type.simpleString().upper()
    if isinstance(spark_type, StringType) or spark_type_name.startswith(("CHAR(", "VARCHAR(")):
        return "VARCHAR"
    return _DUCKDB_TYPE_NAMES.get(spark_type_name, spark_type_name)
