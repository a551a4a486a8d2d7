"""The rules of single databases: on the server where the tests have one, and otherwise on the text of the SQL."""

import datetime as dt
import re
from dataclasses import replace

import pytest
import sqlglot
from sqlglot import exp
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from sqltree import Model, SqltreeError
from sqltree.model.schema import (
    DataType,
    DatePart,
    Feature,
    FeatureType,
    InputColumn,
    Target,
    make_date_part_feature,
)
from sqltree.model.split import Bound, InSet, Interval, Split
from sqltree.model.tree import Node, Tree
from sqltree.sql.dialects import DIALECTS, get_dialect
from tests.support.export_models import get_model

UUIDS = ("0a1b2c3d-0000-4000-8000-00000000000a", "0a1b2c3d-0000-4000-8000-00000000000b")


def build_stump(branches, classes=("no", "yes")):
    """Return a model with one split into two `branches`. A missing or unseen value goes to the first, leaf 1."""
    estimates = [tuple(float(index == leaf) for index in range(len(classes))) for leaf in (0, 1)]
    leaves = [Node(index + 1, 1, estimate, estimate) for index, estimate in enumerate(estimates)]
    root = replace(leaves[0], id=0, split=Split(branches, 0, 0), children=(1, 2))
    target = Target("y", DataType.TEXT, "VARCHAR", classes, decisions=classes)
    return Model("cart", target, (branches[0].feature,), Tree((root, *leaves)))


def build_threshold_stump(threshold, data_type=DataType.FLOAT, name="x", **options):
    feature, bound = Feature(name, data_type, FeatureType.NUMERIC), Bound(threshold)
    return build_stump((Interval(feature, high=bound), Interval(feature, low=bound)), **options)


def build_category_stump(*categories):
    feature = Feature("x", DataType.TEXT, FeatureType.CATEGORICAL)
    return build_stump((InSet(feature, ("other",)), InSet(feature, categories)))


@pytest.mark.parametrize(
    ("dialect_name", "predicate"),
    [
        ("duckdb", """"x" > 17.6::DOUBLE AND "x" IS DISTINCT FROM 'NaN'::DOUBLE"""),
        ("postgres", """NULLIF("x", 'NaN'::FLOAT8) > 17.6"""),
        ("spark", "NANVL(`x`, NULL) > 17.6"),
        ("sqlite", "`x` > 17.6"),
        ("clickhouse", '"x" > 17.6'),
        ("mysql", "`x` > 17.6"),
        ("sqlserver", "[x] > 17.6e0"),
        ("snowflake", """NULLIF("X", 'NaN'::DOUBLE) > '17.6'::DOUBLE"""),
        ("bigquery", "`x` > 17.6"),
        ("trino", '"x" > 17.6e0'),
    ],
)
def test_float_threshold_has_only_the_casts_and_nan_test_that_dialect_needs(dialect_name, predicate):
    sql = build_threshold_stump(17.6).to_sql(dialect=dialect_name)
    assert sql.startswith(f"CASE WHEN {predicate} THEN ")


def test_pretty_printing_keeps_then_on_the_line_of_its_when():
    sql = build_threshold_stump(3, DataType.INTEGER, "a_long_name_" * 8).to_sql(pretty=True)
    assert sql.splitlines() == [
        "CASE",
        f"""  WHEN "{"a_long_name_" * 8}" > 3 THEN 'yes'""",
        "  ELSE 'no'",
        "END",
    ]


@pytest.mark.outside
@pytest.mark.xdist_group("mysql")
def test_mysql_zoned_timestamp_ignores_session_zone_in_repeated_hour(mysql_cursor):
    """The session's zone moves from UTC-4 to UTC-5 at 06:00 UTC, so its hour from 01:00 occurs twice."""
    transition_seconds = dt.datetime(2021, 11, 7, 6, tzinfo=dt.UTC).timestamp()
    for statement in [
        "INSERT INTO mysql.time_zone VALUES (1, 'N')",
        "INSERT INTO mysql.time_zone_name VALUES ('Eastern', 1)",
        "INSERT INTO mysql.time_zone_transition_type VALUES (1, 0, -14400, 1, 'EDT'), (1, 1, -18000, 0, 'EST')",
        f"INSERT INTO mysql.time_zone_transition VALUES (1, 0, 0), (1, {transition_seconds}, 1)",
        "CREATE TABLE t (id INTEGER, x TIMESTAMP(6))",
        "SET time_zone = '+00:00'",
        "INSERT INTO t VALUES (1, '2021-11-07 05:30'), (2, '2021-11-07 05:30:00.000001'), (3, '2021-11-07 06:15')",
        "SET time_zone = 'Eastern'",
    ]:
        mysql_cursor.execute(statement)
    hour = make_date_part_feature(
        DatePart.HOUR, InputColumn("x", DataType.TIMESTAMP_TZ), FeatureType.CATEGORICAL
    )
    models = [
        build_threshold_stump("2021-11-07 05:30:00", DataType.TIMESTAMP_TZ),
        build_stump((InSet(hour, (5,)), InSet(hour, (6,)))),
    ]
    select_list = ", ".join(model.to_sql("leaf", dialect="mysql") for model in models)
    mysql_cursor.execute(f"SELECT {select_list} FROM t ORDER BY id")
    assert mysql_cursor.fetchall() == ((1, 1), (2, 1), (2, 2))


@pytest.mark.outside
@pytest.mark.xdist_group("spark")
def test_spark_export_ignores_char_padding_and_collation(spark):
    spark.sql("CREATE TABLE padded (id INT, x CHAR(5)) USING parquet")
    spark.sql("INSERT INTO padded VALUES (1, 'ab'), (2, 'AB')")
    select_list = ", ".join(
        build_category_stump(*categories).to_sql("leaf", dialect="spark")
        for categories in (["ab"], ["ab", "c"])
    )
    for source in ("padded", "(SELECT id, RTRIM(x) COLLATE UTF8_LCASE AS x FROM padded)"):
        assert spark.sql(f"SELECT {select_list} FROM {source} ORDER BY id").collect() == [(2, 2), (1, 1)]
    script = build_category_stump("ab", *"cdefghijklm").to_sql_script("padded", dialect="spark")
    for statement in script.statements:
        spark.sql(statement)
    assert sorted((row.id, row.leaf) for row in spark.sql(script.query).collect()) == [(1, 2), (2, 1)]


@pytest.mark.parametrize(
    ("name", "stored_name"),
    [
        ("bill_length_mm", "BILL_LENGTH_MM"),
        ("Age", "AGE"),
        ("order", "ORDER"),
        ("bill length", "bill length"),
    ],
)
def test_snowflake_names_resolve_to_columns_created_without_quotes(name, stored_name):
    template = build_threshold_stump(1.5, name=name).to_dbt("rows", "snowflake")
    query = sqlglot.parse_one(template.replace("{{ ref('rows') }}", "t"), "snowflake")
    query = normalize_identifiers(query, "snowflake")
    assert {column.name for column in query.find_all(exp.Column) if "SQLTREE" not in column.name} == {
        stored_name
    }
    assert query.named_selects[-3:] == ["PREDICTION", "LEAF", "PROBABILITY"]


@pytest.mark.parametrize("uuid_count", [1, 2])
@pytest.mark.parametrize(("dialect_name", "conversion"), [("sqlserver", "LOWER("), ("trino", "AS VARCHAR)")])
def test_only_uuid_column_is_converted_to_lowercase_text(dialect_name, conversion, uuid_count):
    model = build_category_stump(*UUIDS[:uuid_count])
    assert conversion in model.to_sql(dialect=dialect_name)
    assert conversion in model.rules(dialect=dialect_name).set_index("leaf")["where"][2]
    for categories in (["a"], [UUIDS[0].upper()]):
        assert conversion not in build_category_stump(*categories).to_sql(dialect=dialect_name)


def list_dbt_columns(model, dialect_name):
    template = model.to_dbt("rows", dialect_name, probabilities=True)
    query = sqlglot.parse_one(
        template.replace("{{ ref('rows') }}", "t"), get_dialect(dialect_name).sqlglot_name
    )
    return query.named_selects[1:]


@pytest.mark.parametrize("dialect_name", DIALECTS)
def test_dbt_column_names_are_distinct_from_each_other_and_from_inputs(dialect_name):
    classes = ("Yes", "yes", "yes ", "é" * 200 + "a", "é" * 200 + "b")
    names = list_dbt_columns(build_threshold_stump(1.5, name="Leaf", classes=classes), dialect_name)
    max_bytes = {"postgres": 63, "mysql": 64, "sqlserver": 128, "snowflake": 255, "bigquery": 300}
    stored_names = {name.lower().encode()[: max_bytes.get(dialect_name)] for name in ["Leaf", *names]}
    assert len(stored_names) == 4 + len(classes)
    assert dialect_name not in ("mysql", "sqlserver") or not any(name.endswith(" ") for name in names)


@pytest.mark.parametrize(
    ("dialect_name", "suffixes"),
    [
        ("duckdb", ["<=50K.", ">50K.", "-1", "1"]),
        ("spark", ["lt_eq_50K", ">50K.", "-1", "1"]),
        ("bigquery", ["lt_eq_50K", "gt_50K", "minus_1", "1"]),
    ],
)
def test_dbt_column_name_is_spelled_out_only_where_it_is_invalid(dialect_name, suffixes):
    model = build_threshold_stump(1.5, classes=("<=50K.", ">50K.", "-1", "1"))
    assert list_dbt_columns(model, dialect_name)[3:] == [f"probability_{suffix}" for suffix in suffixes]


@pytest.mark.parametrize(
    ("dialect_name", "categories", "limit"),
    [
        ("bigquery", ["a" * 1_000_000], "BigQuery is 1,000,000 (the maximum query length"),
        ("trino", ["a" * 1_000_000], "Trino is 1,000,000 (the default of query.max-length"),
        ("clickhouse", ["é" * 131_072], "ClickHouse is 262,144 (the default of max_query_size"),
        ("sqlserver", ["a"] * 33_000, "SQL Server is 65,535 (error 8632"),
    ],
    ids=["bigquery", "trino", "clickhouse", "sqlserver"],
)
def test_model_beyond_size_limit_is_refused_with_limit_and_alternative(dialect_name, categories, limit):
    model = build_category_stump(*categories)
    with pytest.raises(SqltreeError, match=f"{re.escape(limit)}.*to_sql_script or to_dbt_seeds"):
        model.to_sql(dialect=dialect_name)
    assert model.to_sql(dialect=dialect_name, check_limits=False).startswith("CASE")


def test_expression_too_large_for_one_jvm_method_is_refused_for_trino():
    model = get_model("500 trees")
    for export_model in (lambda: model.to_sql(dialect="trino"), lambda: model.to_dbt("rows", "trino")):
        with pytest.raises(SqltreeError, match="64 KB method limit"):
            export_model()
    assert build_category_stump(*map(str, range(2000))).to_sql(dialect="trino")  # a long list is one set
