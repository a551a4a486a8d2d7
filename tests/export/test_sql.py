"""Exported SQL, executed on each real database and compared with the oracle row by row."""

import math
import re
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlglot
from sqlglot import exp

import sqltree
from sqltree import SqltreeError
from sqltree.compile.ensemble import disable_codegen_if_large
from sqltree.compile.scoring_plan import plan_query
from sqltree.sql.builders import make_column, render_sql
from sqltree.sql.dialects import format_select_list, get_dialect
from sqltree.sql.features import compile_feature
from tests.support.date_parts import (
    DATE_PART_FEATURES,
    build_date_part_model,
    compute_date_parts,
    compute_expected_predictions,
    make_date_table,
)
from tests.support.export_databases import DATABASE_PARAMS, UNSUPPORTED_COLUMNS
from tests.support.export_models import (
    FEATURE_COLUMNS,
    SMALL_MODEL_KEYS,
    TEXT_COLUMN,
    compute_expected_outputs,
    get_model,
    get_table,
    make_approx,
)

SECOND_CLASS = 1  # the key of the second class's probability in `compute_expected_outputs`


class ScoringDatabase:
    """A database that holds the test table as `t`, with assertions on the SQL exported for its dialect."""

    def __init__(self, dialect_name, fetch_rows):
        self.dialect_name, self._fetch_rows = dialect_name, fetch_rows

    def assert_expression_values(self, cases, source="t"):
        """Check `cases`, which maps a label to (SQL expression, its expected value on each row of `source`)."""
        select_list = ", ".join(f"{sql} AS c{index}" for index, (sql, _) in enumerate(cases.values()))
        columns = zip(*self._fetch_rows(f"SELECT {select_list} FROM {source} ORDER BY id"), strict=True)
        for (label, (_, expected)), actual in zip(cases.items(), columns, strict=True):
            assert list(actual) == make_approx(expected), label

    def assert_models_match_oracle(
        self, model_keys, outputs=("prediction", "leaf", "probability", SECOND_CLASS), pretty=False
    ):
        """Check `to_sql` of each model, for those of `outputs` that the model has."""
        cases = {}
        for model_key in model_keys:
            model, expected = get_model(model_key), compute_expected_outputs(model_key)
            for output in expected.keys() & set(outputs):
                name, label = (
                    ("probability", model.target.classes[1]) if output == SECOND_CLASS else (output, None)
                )
                cases[model_key, output] = (
                    model.to_sql(name, label, self.dialect_name, pretty),
                    expected[output],
                )
        self.assert_expression_values(cases)

    def assert_query_plan_matches_oracle(self, model_key):
        """Check the scoring form that evaluates each tree once, in nested projections."""
        dialect = get_dialect(self.dialect_name)
        plan, source = plan_query(get_model(model_key), dialect), "t"
        for projection in plan.projection_sql:
            source = f"(SELECT *, {format_select_list(projection)} FROM {source}) AS projected"
        probabilities = (render_sql(node, dialect) for node in plan.compile_class_probabilities())
        output_sql = plan.output_sql | dict(enumerate(probabilities))
        cases = {
            key: (output_sql[key], values) for key, values in compute_expected_outputs(model_key).items()
        }
        self.assert_expression_values(cases, source)

    def select_models(self, model_keys, spark_model_keys):
        """Return `model_keys`, or the shorter list on Spark, which takes seconds to plan each model."""
        return spark_model_keys if self.dialect_name == "spark" else model_keys


@pytest.fixture(params=DATABASE_PARAMS)
def database_opener(request):
    """The name of a dialect, and the `open_*` function for its database."""
    return request.param


@pytest.fixture
def database(request, database_opener):
    dialect_name, open_database = database_opener
    table = get_table().drop_columns(UNSUPPORTED_COLUMNS.get(dialect_name, []))
    with open_database(request, table) as fetch_rows:
        yield ScoringDatabase(dialect_name, fetch_rows)


def test_every_data_type_is_compared_exactly(database):
    columns = [
        name for name in FEATURE_COLUMNS if name not in UNSUPPORTED_COLUMNS.get(database.dialect_name, [])
    ]
    model_keys = [(name, algorithm) for name in columns for algorithm in ("cart", "c45")]
    assert all(get_model(model_key).n_leaves > 1 for model_key in model_keys)
    database.assert_models_match_oracle(model_keys, outputs=["leaf"])


def test_date_parts_match_python(request, database_opener):
    dialect_name, open_database = database_opener
    table, cases = make_date_table(), {}
    if "instant" in UNSUPPORTED_COLUMNS.get(dialect_name, []):
        table = table.drop_columns("instant")
    else:
        cases["model"] = build_date_part_model().to_sql(dialect=dialect_name), compute_expected_predictions()
    for feature in DATE_PART_FEATURES:
        if feature.derivation.column.name in table.column_names:
            value = compile_feature(feature, lambda column: make_column(column.name))
            cases[feature.name] = render_sql(value, get_dialect(dialect_name)), compute_date_parts(feature)
    with open_database(request, table) as fetch_rows:
        ScoringDatabase(dialect_name, fetch_rows).assert_expression_values(cases)


def test_every_model_kind_matches_oracle(database):
    spark_model_keys = ["surrogates", "binary fractional", "tied vote", "softmax"]
    database.assert_models_match_oracle(database.select_models(SMALL_MODEL_KEYS, spark_model_keys))


def test_pretty_printing_preserves_identifiers_and_strings(database):
    database.assert_models_match_oracle([(TEXT_COLUMN, "cart"), "softmax"], ["prediction"], pretty=True)


def test_deep_trees_and_large_ensembles_stay_within_database_limits(database):
    model_keys = database.select_models(["deep", "deep fractional", "500 trees"], ["deep", "500 trees"])
    outputs = (
        ["prediction", "leaf"] if database.dialect_name == "spark" else ["prediction", "leaf", SECOND_CLASS]
    )
    database.assert_models_match_oracle(model_keys, outputs)


def test_query_plan_with_projections_matches_oracle(database):
    model_keys = ["fractional", "rule set", "binary mean", "fractional vote", "softmax"]
    for model_key in database.select_models(model_keys, ["multiclass mean"]):
        database.assert_query_plan_matches_oracle(model_key)


def test_rule_where_clause_selects_rows_of_its_leaf(database):
    cases = {}
    for model_key in database.select_models(["surrogates", "rule set", "single leaf"], ["default direction"]):
        for rule in get_model(model_key).rules(dialect=database.dialect_name).itertuples():
            expected = [int(leaf == rule.leaf) for leaf in compute_expected_outputs(model_key)["leaf"]]
            cases[model_key, rule.leaf] = f"CASE WHEN {rule.where} THEN 1 ELSE 0 END", expected
    database.assert_expression_values(cases)


@pytest.mark.outside
@pytest.mark.xdist_group("spark")
def test_spark_skips_whole_stage_codegen_for_large_ensemble(spark):
    spark.conf.set("spark.sql.codegen.wholeStage", "true")
    spark.conf.set("spark.sql.codegen.factoryMode", "FALLBACK")

    def uses_whole_stage_codegen(model_key):
        expression = disable_codegen_if_large(get_model(model_key).body, make_column("id"))
        query = spark.sql(f"SELECT {render_sql(expression, get_dialect('spark'))} FROM range(3)")
        return query._jdf.queryExecution().executedPlan().toString().startswith("*")

    assert uses_whole_stage_codegen("logistic")
    assert not uses_whole_stage_codegen("500 trees")


def test_duckdb_treats_nan_as_missing_despite_parquet_statistics(tmp_path):
    """The statistics ignore NaN, so here they imply that every value is below the first threshold."""
    model = get_model(("Größe", "c45"))
    table = pa.table({"Größe": [-3.0, math.nan, -2.9]})
    pq.write_table(table, tmp_path / "t.parquet")
    with sqltree.connect() as db:
        path_sql = db.engine.dialect.quote_string(str(tmp_path / "t.parquet"))
        db.engine.fetch_all(f"CREATE VIEW v AS FROM read_parquet({path_sql})")
        leaves = db.predict(model, table).df().leaf.tolist()
        assert leaves[0] == leaves[2] != leaves[1]
        assert db.predict(model, "v").df().leaf.tolist() == leaves
        assert [leaf for (leaf,) in db.engine.fetch_all(f"SELECT {model.to_sql('leaf')} FROM v")] == leaves


@pytest.mark.parametrize("dialect_name", ["sqlserver", "snowflake", "bigquery", "trino"])
def test_sql_for_unavailable_databases_parses_and_preserves_column_names(dialect_name):
    single_feature_keys = [(column, "c45") for column in ("instant", "big", "fine")]
    model_keys = ["single leaf", "softmax", "default direction", *single_feature_keys]
    for model in [*map(get_model, model_keys), build_date_part_model()]:
        sql = model.to_sql(dialect=dialect_name)
        parsed = sqlglot.parse_one(sql, get_dialect(dialect_name).sqlglot_name)
        column_names = {column.name.lower() for column in parsed.find_all(exp.Column)}
        assert column_names == {column.name.lower() for column in model.used_input_columns}


@pytest.mark.parametrize("model_key", ["deep", "deep fractional", "surrogates"])
def test_sql_server_export_respects_case_depth_limit_and_has_no_boolean_literal(model_key):
    model = get_model(model_key)
    sql = ", ".join(model.to_sql(output, dialect="sqlserver") for output in ("prediction", "probability"))
    depths = accumulate(1 if word == "CASE" else -1 for word in re.findall(r"\b(?:CASE|END)\b", sql))
    assert 1 < max(depths) < 10  # the limit is 10, and COALESCE counts as one level
    assert not re.search("TRUE|FALSE", sql)


def test_sibling_leaves_with_equal_python_hashes_are_not_merged(db):
    """In CPython, hash(-1) == hash(-2)."""
    model = db.train("FROM (VALUES (1, -1), (2, -2)) v(x, y)", "y", algorithm="id3", task="classification")
    assert db.engine.fetch_all(f"SELECT {model.to_sql()} FROM (VALUES (1), (2)) v(x)") == [(-1,), (-2,)]


def test_leaf_output_of_ensemble_is_rejected():
    with pytest.raises(SqltreeError, match="no one leaf"):
        get_model("regression mean").to_sql("leaf")
