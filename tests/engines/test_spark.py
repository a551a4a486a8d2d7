"""The Spark engine: the caller's session, interrupts, and Spark Connect with separate executors."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

import sqltree
from sqltree import SqltreeError
from sqltree.catalog.schema import build_catalog_ddl
from sqltree.sql.dialects.spark import SPARK
from tests.support.engine_fixtures import SMALL_SPARK_SETTINGS, SPARK_MARKS
from tests.support.engine_tables import (
    TEXT_VALUES,
    assert_leaf_counts_match,
    list_temp_tables,
    make_mixed_type_table,
)
from tests.support.paths import ROOT
from tests.support.servers import find_free_port, run_spark_session

pytestmark = SPARK_MARKS
STUMP_OPTIONS = {"target": "label", "features": ["flag", "it's"], "algorithm": "id3", "max_depth": 1}
ENDLESS_QUERY = "SELECT id AS x, id % 2 AS y FROM range(0, 1000000000000000, 1, 1) WHERE xxhash64(id) = 0"


def assert_ctrl_c_cancels_fit(db, spark_context):
    """Send SIGINT once a fit's job is running, and assert that the job is cancelled and leaves no tables."""
    get_active_job_ids = spark_context.statusTracker().getActiveJobsIds

    def interrupt_running_job():
        while not get_active_job_ids():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_running_job, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        db.train(ENDLESS_QUERY, "y")
    # This query needs the core that the cancelled job occupied.
    assert db.engine.fetch_all("SELECT count(*) FROM range(3)") == [(3,)]
    assert not list_temp_tables(db)


def test_fit_on_dataframe_leaves_session_unchanged(spark, db):
    frame = spark.createDataFrame(make_mixed_type_table().select(["label", "flag", "it's"]))
    settings, spark_db = spark.sql("SET").collect(), sqltree.connect(spark)
    assert (
        spark_db.train(frame, **STUMP_OPTIONS).body == db.train(make_mixed_type_table(), **STUMP_OPTIONS).body
    )
    with pytest.raises(SqltreeError, match="a bad row") as error:
        spark_db.train(frame.selectExpr("label", "string(raise_error('a bad row')) AS x"), "label")
    assert "org.apache" not in str(error.value)
    assert spark.sql("SET").collect() == settings and not list_temp_tables(spark_db)
    assert spark.sparkContext._jsc.getPersistentRDDs().isEmpty()


@pytest.mark.parametrize("escaped_string_literals", ["false", "true"])
def test_text_is_quoted_whatever_escaped_string_literals_is(spark, escaped_string_literals):
    spark.conf.set("spark.sql.parser.escapedStringLiterals", escaped_string_literals)
    texts = [*TEXT_VALUES, "'", "\\", "\\'", "a\nb\t\0", "$${x}", "\\u0041"]
    row = spark.sql(f"SELECT {', '.join(map(SPARK.quote_string, texts))}").first()
    assert list(row) == texts
    name = SPARK.quote_identifier("a${x}")
    assert spark.sql(f"SELECT {name} FROM (SELECT 1 AS {name})").columns == ["a${x}"]


def test_fit_survives_refused_setting_and_ignores_collation(spark, monkeypatch):
    from sqltree.engines.spark import _TRAINING_SETTINGS

    # Spark refuses to change a static setting, as Databricks' serverless compute refuses most others.
    monkeypatch.setitem(_TRAINING_SETTINGS, "spark.sql.warehouse.dir", "elsewhere")
    spark.conf.set("spark.sql.parser.escapedStringLiterals", "true")
    settings, db = spark.sql("SET").collect(), sqltree.connect(spark)
    source = "SELECT concat(chr(92), chr(65 + id % 2 * 32)) COLLATE UTF8_LCASE AS x, id % 2 = 0 AS y FROM range(20)"
    model = db.train(source, "y", algorithm="id3")
    assert list(assert_leaf_counts_match(db, model, source).values()) == [10, 10]
    assert "COLLATE UTF8_BINARY" in model.to_sql(dialect="spark")  # on Databricks, a cast is not enough
    assert spark.sql("SET").collect() == settings


def test_released_catalog_is_changed_by_statements_that_delta_supports(spark, db):
    spark.sql("CREATE SCHEMA sqltree_catalog")
    for statement in build_catalog_ddl(SPARK).values():
        assert "USING" not in statement
        spark.sql(statement.replace("PARTITIONED BY", "USING parquet PARTITIONED BY"))
    spark.conf.set("spark.sql.sources.partitionOverwriteMode", "dynamic")
    spark.conf.set("spark.sql.parser.escapedStringLiterals", "true")
    model, spark_db = db.train(make_mixed_type_table(), **STUMP_OPTIONS), sqltree.connect(spark)
    with spark_db.trace() as statements:
        spark_db.save("kept", model)
        spark_db.save("dropped", model)
        spark_db.drop("dropped")
    assert not re.search(r"USING parquet|ALTER TABLE|DELETE FROM|TRUNCATE", "\n".join(statements))
    assert list(spark_db.list()["name"]) == ["kept"] and spark_db.load("kept") == model
    assert spark_db.engine.fetch_all("SELECT DISTINCT model FROM sqltree_catalog.nodes") == [("kept",)]


def test_ctrl_c_cancels_job_and_leaves_session_usable(spark):
    assert_ctrl_c_cancels_fit(sqltree.connect(spark), spark.sparkContext)


def check_fit_on_cluster():
    """Train, predict and interrupt through Spark Connect on a local cluster of two executors."""
    from pyspark.sql.connect.session import SparkSession

    port = find_free_port()
    settings = SMALL_SPARK_SETTINGS | {
        "spark.executor.extraJavaOptions": SMALL_SPARK_SETTINGS["spark.driver.extraJavaOptions"],
        "spark.executor.memory": "512m",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.scheduler.maxRegisteredResourcesWaitingTime": "600s",
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
    }
    with (
        run_spark_session("local-cluster[2,1,512]", settings) as cluster,
        SparkSession.builder.remote(f"sc://127.0.0.1:{port}").create() as remote,
    ):
        db = sqltree.connect(remote)
        frame = remote.createDataFrame(make_mixed_type_table().select(["label", "flag", "it's"])).repartition(
            4
        )
        model = db.train(frame, **STUMP_OPTIONS)
        assert model.body == sqltree.connect().train(make_mixed_type_table(), **STUMP_OPTIONS).body
        assert_leaf_counts_match(db, model, frame)
        executors = cluster.sparkContext._jsc.sc().statusStore().executorList(True)
        assert sum(executors.apply(index).completedTasks() > 0 for index in range(executors.size())) == 2
        assert_ctrl_c_cancels_fit(db, cluster.sparkContext)


@pytest.mark.xdist_group("cluster")  # it starts its own Spark, so another worker can run it
@pytest.mark.usefixtures("spark_installed")
def test_two_executors_grow_same_tree_through_spark_connect(tmp_path):
    # A process can have only one SparkContext, and the other tests share the one in this process.
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, __file__], cwd=tmp_path, env=environment, check=True, timeout=600)


if __name__ == "__main__":
    check_fit_on_cluster()
