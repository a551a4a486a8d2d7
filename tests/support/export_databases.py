"""The real databases on which the tests execute exported SQL."""

import datetime as dt
import json
import math
import sqlite3
import sys
from contextlib import closing, contextmanager
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sqltree
from sqltree.sql.dialects import get_dialect
from tests.support.engine_fixtures import MYSQL_MARKS, POSTGRES_MARKS, SPARK_MARKS, create_table

TIME_ZONE = "Asia/Kathmandu"
UNSUPPORTED_COLUMNS = {"sqlite": ["huge", "fine"], "spark": ["clock"], "mysql": ["instant"]}
_MYSQL_TYPES = {
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.string(): "VARCHAR(100)",
    pa.large_string(): "TEXT",
    pa.date32(): "DATE",
    pa.time64("us"): "TIME(6)",
    pa.timestamp("us"): "DATETIME(6)",
    pa.timestamp("us", "UTC"): "TIMESTAMP(6)",  # holds only the years 1970 to 2038
}

# Each of these loads an Arrow table as `t`, and yields a function that executes SQL unchanged and returns its rows.


@contextmanager
def open_duckdb(request, table):
    with duckdb.connect() as connection:
        connection.from_arrow(table).create("t")
        connection.execute(f"SET TimeZone = '{TIME_ZONE}'")
        yield lambda sql: connection.execute(sql).fetchall()


@contextmanager
def open_sqlite(request, table):
    def convert_value(value, row_id):
        """Store temporal values as ISO text, varying the separator and the offset's format with `row_id`."""
        if isinstance(value, dt.datetime):
            local = value.astimezone(dt.timezone(dt.timedelta(hours=row_id % 3))) if value.tzinfo else value
            text = local.isoformat(" T"[row_id % 2])
            return text.removesuffix(":00") if value.tzinfo and row_id % 4 == 0 else text
        if isinstance(value, Decimal):
            return float(value)
        return value.isoformat() if isinstance(value, dt.date | dt.time) else value

    columns = [
        f"{get_dialect('sqlite').quote_identifier(name)} COLLATE NOCASE" for name in table.column_names
    ]
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE t ({', '.join(columns)})")
        rows = [[convert_value(value, row["id"]) for value in row.values()] for row in table.to_pylist()]
        connection.executemany(f"INSERT INTO t VALUES ({', '.join('?' * len(columns))})", rows)
        yield lambda sql: connection.execute(sql).fetchall()


@contextmanager
def open_clickhouse(request, table):
    chdb_session = pytest.importorskip("chdb.session", reason="ClickHouse's tests need chdb")
    path = request.getfixturevalue("tmp_path") / "t.parquet"
    select_list = "*"
    if "clock" in table.column_names:
        table = table.set_column(table.column_names.index("clock"), "clock", table["clock"].cast(pa.string()))
        select_list = "* REPLACE (CAST(clock AS Nullable(Time64(6))) AS clock)"
    pq.write_table(table, path)
    with chdb_session.Session() as session:
        session.query("SET enable_time_time64_type = 1, output_format_json_quote_64bit_integers = 0")
        source = f"file({get_dialect('clickhouse').quote_string(str(path))})"
        session.query(f"CREATE TEMPORARY TABLE t AS SELECT {select_list} FROM {source}")
        session.query(
            f"SET session_timezone = '{TIME_ZONE}', max_query_size = 9999999, max_ast_elements = 999999"
        )
        yield lambda sql: list(map(json.loads, session.query(sql, "JSONCompactEachRow").bytes().splitlines()))


@contextmanager
def open_mysql(request, table):
    def convert_value(value):
        """Replace the floats that MySQL cannot store: NaN by NULL, and infinity by the largest double."""
        if isinstance(value, float) and not math.isfinite(value):
            return None if math.isnan(value) else math.copysign(sys.float_info.max, value)
        return value

    def fetch_rows(sql):
        cursor.execute(sql)
        return cursor.fetchall()

    def get_type_name(arrow_type):
        if pa.types.is_decimal(arrow_type):
            return f"DECIMAL({arrow_type.precision}, {arrow_type.scale})"
        return _MYSQL_TYPES.get(arrow_type, arrow_type)

    cursor, quote_identifier = request.getfixturevalue("mysql_cursor"), get_dialect("mysql").quote_identifier
    columns = [f"{quote_identifier(field.name)} {get_type_name(field.type)}" for field in table.schema]
    cursor.execute(f"CREATE TABLE t ({', '.join(columns)})")
    cursor.execute("SET time_zone = '+00:00'")
    rows = [list(map(convert_value, row.values())) for row in table.to_pylist()]
    cursor.executemany(f"INSERT INTO t VALUES ({', '.join(['%s'] * len(columns))})", rows)
    cursor.execute("SET time_zone = '+05:45', sql_mode = CONCAT(@@sql_mode, ',NO_BACKSLASH_ESCAPES')")
    yield fetch_rows


@contextmanager
def open_postgres(request, table):
    with sqltree.connect(request.getfixturevalue("postgres_url")) as db:
        create_table(db, "t", table)
        for setting in (f"TimeZone = '{TIME_ZONE}'", "jit = off", "standard_conforming_strings = off"):
            db.engine.connection.execute(f"SET {setting}")
        yield (
            lambda sql: cursor.fetchall() if (cursor := db.engine.connection.execute(sql)).description else []
        )


@contextmanager
def open_spark(request, table):
    spark = request.getfixturevalue("spark")
    path = request.getfixturevalue("tmp_path") / "t.parquet"
    pq.write_table(table, path)
    spark.read.parquet(str(path)).createTempView("t")
    spark.conf.set("spark.sql.session.timeZone", TIME_ZONE)
    yield lambda sql: spark.sql(sql).collect()


# Each is the name of a dialect, and the `open_*` function for its database.
DATABASE_PARAMS = [
    pytest.param(("duckdb", open_duckdb), id="duckdb"),
    pytest.param(("sqlite", open_sqlite), id="sqlite"),
    pytest.param(("clickhouse", open_clickhouse), id="clickhouse", marks=pytest.mark.outside),
    pytest.param(("mysql", open_mysql), id="mysql", marks=MYSQL_MARKS),
    pytest.param(("postgres", open_postgres), id="postgres", marks=POSTGRES_MARKS),
    pytest.param(("spark", open_spark), id="spark", marks=SPARK_MARKS),
]
