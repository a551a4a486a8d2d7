"""Fixtures that give a session on each engine.

`any_engine_db` runs a test on DuckDB, PostgreSQL and Spark. `server_db` runs it on the last two.
"""

import shutil
from secrets import token_hex

import pytest

from sqltree.engines.factory import open_engine
from sqltree.engines.temp_tables import make_unique_name
from sqltree.session import Session
from tests.support.servers import (
    find_postgres_bin_directory,
    run_mysql_server,
    run_postgres_cluster,
    run_spark_session,
)

# An xdist group runs in one worker, so that only one server of each kind is started.
POSTGRES_MARKS = [pytest.mark.outside, pytest.mark.xdist_group("postgres")]
MYSQL_MARKS = [pytest.mark.outside, pytest.mark.xdist_group("mysql")]
SPARK_MARKS = [pytest.mark.outside, pytest.mark.xdist_group("spark")]
SERVER_ENGINE_PARAMS = [
    pytest.param("postgres", marks=POSTGRES_MARKS),
    pytest.param("spark", marks=SPARK_MARKS),
]
# For a test of `any_engine_db` that does not apply to Spark, or whose SQL another test already runs there.
WITHOUT_SPARK = pytest.mark.parametrize(
    "any_engine_db", ["duckdb", pytest.param("postgres", marks=POSTGRES_MARKS)], indirect=True
)
SMALL_SPARK_SETTINGS = {
    "spark.sql.shuffle.partitions": "1",
    # On small tables, Spark's code generation and the JVM's optimizing compiler cost more than they save.
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.buffer.pageSize": "1m",
    # Without that compiler the code cache defaults to 48 MB, of which two small fits fill 30.
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:+UseSerialGC",
}


@pytest.fixture(scope="session")
def postgres_server():
    """The URL of the shared PostgreSQL cluster, without a database name."""
    pytest.importorskip("psycopg", reason="PostgreSQL's tests need the extra `postgres`")
    if not find_postgres_bin_directory():
        pytest.skip("PostgreSQL's tests need its server: apt-get install postgresql")
    with run_postgres_cluster(fsync="off") as server_url:
        yield server_url


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of a new, empty PostgreSQL database."""
    name = f"test_{token_hex(4)}"
    with Session(open_engine(f"{postgres_server}/postgres")) as db:
        db.engine.fetch_all(f"CREATE DATABASE {name}")
        yield f"{postgres_server}/{name}"
        db.engine.fetch_all(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="session")
def mysql_server():
    """The socket path of the shared MySQL server."""
    pytest.importorskip("pymysql", reason="MySQL's tests need the extra `test-outside`")
    if not shutil.which("mysqld"):
        pytest.skip("MySQL's tests need `mysqld` on the PATH, such as conda-forge's mysql-server")
    with run_mysql_server() as socket_path:
        yield socket_path


@pytest.fixture
def mysql_cursor(mysql_server):
    """A cursor on a new, empty MySQL database."""
    import pymysql

    with pymysql.connect(unix_socket=mysql_server, user="root", autocommit=True) as connection:
        cursor, name = connection.cursor(), f"test_{token_hex(4)}"
        cursor.execute(f"CREATE DATABASE {name}")
        connection.select_db(name)
        yield cursor


@pytest.fixture(scope="session")
def spark_installed():
    pytest.importorskip("pyspark", reason="Spark's tests need the extra `spark`")
    if not shutil.which("java"):
        pytest.skip("Spark's tests need Java 17 or later")


@pytest.fixture(scope="session")
def spark_server(spark_installed):
    with run_spark_session("local[1]", SMALL_SPARK_SETTINGS) as session:
        yield session


@pytest.fixture
def spark(spark_server):
    """A SparkSession with its own settings and temporary views. Its schemas, tables and views are dropped afterwards."""
    session = spark_server.newSession()
    yield session
    for (schema,) in session.sql("SHOW SCHEMAS").collect():
        if schema != "default":
            session.sql(f"DROP SCHEMA `{schema}` CASCADE")
    for relation_type in ("VIEW", "TABLE"):
        for _, name, *_ in spark_server.sql(f"SHOW {relation_type}S").collect():
            spark_server.sql(f"DROP {relation_type} `{name}`")


def _open_session(request):
    """Return a session on the engine named by `request.param`."""
    fixture_name = {"postgres": "postgres_url", "spark": "spark"}.get(request.param)
    return Session(open_engine(fixture_name and request.getfixturevalue(fixture_name)))


@pytest.fixture(params=["duckdb", *SERVER_ENGINE_PARAMS])
def any_engine_db(request):
    with _open_session(request) as session:
        yield session


@pytest.fixture(params=SERVER_ENGINE_PARAMS)
def server_db(request):
    with _open_session(request) as session:
        yield session


def create_table(db, name, frame):
    """Create the permanent table `name` in the session `db` from a pandas or Arrow `frame`."""
    view_name = make_unique_name("frame")
    db.engine.register(view_name, frame)
    db.engine.fetch_all(f"CREATE TABLE {name} AS SELECT * FROM {view_name}")
    db.engine.unregister(view_name)
