"""The stored form of model and structure definitions, which existing catalogs depend on."""

import json

import pytest

from sqltree.dmx.definitions import MiningColumn, ModelDefinition, StructureDefinition, UsingClause
from sqltree.dmx.stored_queries import add_missing_subquery_aliases
from sqltree.sql.dialects import EMBEDDED_DIALECT

COLUMN = MiningColumn("years", "LONG", "DISCRETIZED", bucket_count=2, usage="PREDICT", structure_column="age")
COLUMN_JSON = """{"name": "years", "type": "LONG", "content": "DISCRETIZED", "buckets": 2, "usage": "PREDICT",
                  "origin": "age"}"""


def test_structure_definition_uses_released_keys():
    definition = StructureDefinition((COLUMN,), holdout_percent=30, holdout_case_count=50, seed=7)
    stored = json.loads(
        f'{{"columns": [{COLUMN_JSON}], "holdout_percent": 30, "holdout_cases": 50, "seed": 7}}'
    )
    assert definition.to_dict() == stored
    assert StructureDefinition.from_dict(stored) == definition


@pytest.mark.parametrize("flag", ["drillthrough", "query_withheld", "declared"])
def test_model_definition_uses_released_keys(flag):
    definition = ModelDefinition(
        UsingClause("cart", {"max_depth": 2}),
        (COLUMN,),
        allows_drillthrough=flag == "drillthrough",
        filter_sql="(age > 0)",
        source_query="people",
        is_query_withheld=flag == "query_withheld",
        has_declared_types=flag == "declared",
        bucket_edges={"years": [1, 2, 3]},
    )
    stored = json.loads(f"""{{
        "using": {{"algorithm": "cart", "parameters": {{"max_depth": 2}}}}, "columns": [{COLUMN_JSON}],
        "drillthrough": false, "filter": "(age > 0)", "query": "people", "query_withheld": false,
        "declared": false, "edges": {{"years": [1, 2, 3]}}}}""") | {flag: True}
    assert definition.to_dict() == stored
    assert ModelDefinition.from_dict(stored) == definition


@pytest.mark.parametrize(
    ("stored_query", "expected"),
    [
        ("SELECT * FROM (SELECT 1)", "SELECT * FROM (SELECT 1) AS source_rows"),
        (
            'SELECT "a" AS "b" FROM (\nSELECT * FROM (SELECT 1 AS a)\n)',
            'SELECT "a" AS "b" FROM (\nSELECT * FROM (SELECT 1 AS a) AS source_rows\n) AS source_rows',
        ),
    ],
)
def test_stored_query_gets_missing_subquery_aliases(stored_query, expected):
    assert add_missing_subquery_aliases(stored_query, EMBEDDED_DIALECT) == expected


@pytest.mark.parametrize(
    "stored_query",
    [
        '"people"',
        "a;b.csv",
        "SELECT * FROM (SELECT 1) AS t",
        "SELECT * FROM t WHERE a IS DISTINCT FROM (1)",
        "SELECT a.x FROM (a JOIN (SELECT 1) AS b ON true)",
    ],
)
def test_stored_query_that_needs_no_alias_is_unchanged(stored_query):
    assert add_missing_subquery_aliases(stored_query, EMBEDDED_DIALECT) == stored_query
