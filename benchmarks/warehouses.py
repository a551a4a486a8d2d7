"""One tree on PostgreSQL and on Spark, and boosting on PostgreSQL, against what their users would run otherwise.

The servers are those of the tests: a temporary PostgreSQL cluster with default settings, and Spark in local mode.
"""

import importlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

import sqltree
from benchmarks import peers, tables
from benchmarks.boosting import compute_log_loss
from benchmarks.ensembles import BOOSTING_OPTIONS, train_lightgbm_booster
from benchmarks.harness import (
    TREE_LIMITS,
    UNPRUNED_CART,
    BenchmarkOptions,
    TableRow,
    connect_duckdb,
    format_ratio,
    get_peak_gigabytes,
    print_table,
    run_in_subprocess,
    time_call,
)
from tests.support.servers import run_postgres_cluster, run_spark_session

_BIN_COUNT = 255  # sqltree's default on a large table
_SPARK_SETTINGS = {"spark.driver.memory": "4g", "spark.ui.retainedStages": "100000"}
_POSTGRES_PEERS = {"sklearn": peers.fit_sklearn_tree, "lightgbm": peers.fit_lightgbm_tree}

Categories = dict[str, Any]  # by text column, an Arrow array of its distinct values


def benchmark_warehouses(options: BenchmarkOptions) -> None:
    title = "one tree of depth 8, at least 100 rows per leaf"
    row_counts = options.row_counts or (1_000_000, 3_000_000)
    first_columns, last_columns = ("Table", "Contender", "Time"), ("Test error", "sqltree's speed against it")
    if options.includes_table("postgres"):
        rows = (*_measure_postgres(options, row_count) for row_count in row_counts)
        print_table(
            f"PostgreSQL: {title}; and 100 boosted trees of depth 6, with their log loss as the test error",
            (*first_columns, "Of which fetching", *last_columns),
            rows,
        )
    if options.includes_table("spark"):
        databases = {row_count: tables.get_generated_database("plain", row_count) for row_count in row_counts}
        header = (*first_columns, "Sent to the driver", "Python's peak", *last_columns)
        print_table(f"Spark: {title}", header, run_in_subprocess(_measure_spark, options, databases))


def _measure_postgres(options: BenchmarkOptions, row_count: int) -> Iterator[TableRow]:
    import psycopg

    for module in ("adbc_driver_postgresql.dbapi", "lightgbm", "sklearn.tree"):  # imports are not timed
        importlib.import_module(module)
    with (
        connect_duckdb(tables.get_generated_database("plain", row_count), read_only=True) as local,
        run_postgres_cluster() as server_url,
        psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection,
    ):
        _copy_to_postgres(local, connection, "train")
        db, label = sqltree.connect(connection), f"{row_count:,} x 20"
        sqltree_seconds, model = time_call(
            partial(db.train, "train", "y", **UNPRUNED_CART), options.repeat_count
        )
        [(test_error,)] = local.sql(f"SELECT avg(({model.to_sql()} <> y)::INTEGER) FROM test").fetchall()
        yield label, "sqltree", f"{sqltree_seconds:.1f} s", "", f"{test_error:.4f}", ""
        fetch_table = partial(_fetch_arrays, f"{server_url}/postgres")
        fetch_seconds, (train, categories) = time_call(fetch_table, options.repeat_count)
        test, _ = _convert_to_arrays(local.table("test").to_arrow_table(), categories)
        for name in filter(options.includes_contender, _POSTGRES_PEERS):
            fit_tree = partial(_POSTGRES_PEERS[name], train, **TREE_LIMITS)
            fit_seconds, predict = time_call(fit_tree, options.repeat_count)
            test_error, seconds = np.mean(predict(test.features) != test.target), fetch_seconds + fit_seconds
            speed = format_ratio(seconds, sqltree_seconds)
            yield label, name, f"{seconds:.1f} s", f"{fetch_seconds:.1f} s", f"{test_error:.4f}", speed
        if options.includes_contender("boosting"):
            sqltree_seconds, log_loss = _measure_sqltree_boosting(db, local)
            yield label, "sqltree's boosting", f"{sqltree_seconds:.1f} s", "", f"{log_loss:.4f}", ""
            fit_booster = partial(train_lightgbm_booster, train, BOOSTING_OPTIONS["max_depth"])
            fit_seconds, booster = time_call(fit_booster)
            log_loss = compute_log_loss(test.target > 0, booster.predict(test.features))
            name, seconds = "lightgbm's boosting", fetch_seconds + fit_seconds
            speed = format_ratio(seconds, sqltree_seconds)
            yield label, name, f"{seconds:.1f} s", f"{fetch_seconds:.1f} s", f"{log_loss:.4f}", speed


def _measure_sqltree_boosting(db: sqltree.Session, local: duckdb.DuckDBPyConnection) -> tuple[float, float]:
    """Return the seconds of one boosting fit on the table `train` of `db`, and its log loss on `test` of `local`."""
    seconds, model = time_call(partial(db.train, "train", "y", **BOOSTING_OPTIONS))
    positive_class = model.target.classes[1]
    scored = sqltree.connect(local).predict(model, "test", label=positive_class).df()
    return seconds, compute_log_loss(scored["y"] == positive_class, scored["probability"])


def _copy_to_postgres(local: duckdb.DuckDBPyConnection, connection: Any, name: str) -> None:
    table = local.table(name)
    columns = ", ".join(map("{} {}".format, table.columns, table.types, strict=True))
    connection.execute(f"CREATE TABLE {name} ({columns.replace('DOUBLE', 'FLOAT8')})")
    with tempfile.TemporaryDirectory() as directory:
        table.write_csv(f"{directory}/rows.csv", header=False)
        with (
            open(f"{directory}/rows.csv", "rb") as file,
            connection.cursor().copy(f"COPY {name} FROM STDIN CSV") as copy,
        ):
            while block := file.read(2**20):
                copy.write(block)
    connection.execute(f"VACUUM ANALYZE {name}")
    connection.execute("CHECKPOINT")


def _fetch_arrays(url: str) -> tuple[peers.ExportedArrays, Categories]:
    """Fetch `train` through ADBC, which reads binary COPY into Arrow several times as fast as psycopg does."""
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(url) as connection, connection.cursor() as cursor:
        cursor.execute("SELECT * FROM train")
        return _convert_to_arrays(cursor.fetch_arrow_table(), {})


def _convert_to_arrays(table: Any, categories: Categories) -> tuple[peers.ExportedArrays, Categories]:
    """Ordinal-encode an Arrow table's text by `categories`, or by its own values if that is empty."""
    import pyarrow.compute as pc

    names = table.column_names
    categories = categories or {
        name: pc.unique(table[name]) for name in names if table[name].type == "string"
    }
    matrix = np.empty((len(table), table.num_columns), np.float32, order="F")
    for index, name in enumerate(names):
        matrix[:, index] = pc.index_in(table[name], categories[name]) if name in categories else table[name]
    categorical_indices = [index for index, name in enumerate(names[:-1]) if name in categories]
    arrays = peers.ExportedArrays(
        matrix[:, :-1], matrix[:, -1], None, categorical_indices, len(categories["y"])
    )
    return arrays, categories


def _measure_spark(options: BenchmarkOptions, databases: dict[int, Path]) -> list[TableRow]:
    """Time sqltree and MLlib on one Parquet table in one session, after a fit of each has warmed up the JVM."""
    rows: list[TableRow] = []
    with tempfile.TemporaryDirectory() as directory, run_spark_session("local[*]", _SPARK_SETTINGS) as spark:
        db = sqltree.connect(spark)
        for row_count, database in databases.items():
            train_path, test_path = (
                run_in_subprocess(_write_parquet, database, name, f"{directory}/{name}_{row_count}")
                for name in ("train", "test")
            )
            table_name, label = f"train_{row_count}", f"{row_count:,} x 20"
            train = spark.catalog.createTable(table_name, train_path, "parquet")
            test = spark.read.parquet(test_path)
            if not rows:
                db.train(test, "y", **UNPRUNED_CART)
                if options.includes_contender("mllib"):
                    _fit_mllib(test)
            fit_sqltree = partial(db.train, table_name, "y", **UNPRUNED_CART)
            sqltree_seconds, result_size, model = _measure_jobs(spark, fit_sqltree, options.repeat_count)
            [(test_error,)] = test.selectExpr(f"avg(int({model.to_sql(dialect='spark')} <> y))").collect()
            memory = f"{get_peak_gigabytes():.2f} GB"
            rows.append(
                (label, "sqltree", f"{sqltree_seconds:.1f} s", result_size, memory, f"{test_error:.4f}", "")
            )
            if options.includes_contender("mllib"):
                seconds, result_size, pipeline = _measure_jobs(
                    spark, partial(_fit_mllib, train), options.repeat_count
                )
                [(test_error,)] = (
                    pipeline.transform(test).selectExpr("avg(int(prediction <> y_code))").collect()
                )
                speed = format_ratio(seconds, sqltree_seconds)
                rows.append((label, "mllib", f"{seconds:.1f} s", result_size, "", f"{test_error:.4f}", speed))
    return rows


def _write_parquet(database: Path, table: str, path: str) -> str:
    with connect_duckdb(database, read_only=True) as local:
        local.table(table).write_parquet(path)
    return path


def _measure_jobs(spark: Any, function: Callable[[], Any], repeat_count: int) -> tuple[float, str, Any]:
    """Return the seconds that `function` takes, the size of its tasks' results, and its own result."""
    context = spark.sparkContext

    def count_result_bytes() -> int:
        context._jsc.sc().listenerBus().waitUntilEmpty()
        no_quantiles = context._gateway.new_array(context._jvm.double, 0)
        any_status = context._jvm.java.util.ArrayList()
        stages = context._jsc.sc().statusStore().stageList(None, False, False, no_quantiles, any_status)
        return sum(stages.apply(index).resultSize() for index in range(stages.size()))

    bytes_before = count_result_bytes()
    seconds, result = time_call(function, repeat_count)
    return seconds, f"{(count_result_bytes() - bytes_before) / repeat_count / 1e6:.1f} MB", result


def _fit_mllib(table: Any) -> Any:
    from pyspark.ml import Pipeline
    from pyspark.ml.classification import DecisionTreeClassifier
    from pyspark.ml.feature import StringIndexer, VectorAssembler

    text_columns = [name for name, sql_type in table.dtypes if sql_type == "string"]
    input_columns = [
        f"{name}_code" if name in text_columns else name for name in table.columns if name != "y"
    ]
    stages = [
        StringIndexer(inputCols=text_columns, outputCols=[f"{name}_code" for name in text_columns]),
        VectorAssembler(inputCols=input_columns, outputCol="features"),
        DecisionTreeClassifier(
            labelCol="y_code",
            maxDepth=TREE_LIMITS["max_depth"],
            minInstancesPerNode=TREE_LIMITS["min_leaf"],
            maxBins=_BIN_COUNT,
        ),
    ]
    return Pipeline(stages=stages).fit(table)
