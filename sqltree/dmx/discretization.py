"""Equal-frequency buckets for DISCRETIZED columns.

A column's bucket edges are `[minimum, cut point, ..., cut point, maximum]`. A value belongs to the first
bucket whose upper edge is not less than it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from sqltree.engines.base import Engine
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType
from sqltree.model.split import Bound, Condition, Interval
from sqltree.sources.source import build_replacing_select, describe_source

type BucketEdges = Mapping[str, Sequence[float]]  # by column name


def compute_bucket_edges(engine: Engine, query: str, column_name: str, bucket_count: int) -> list[float]:
    """Return the edges of up to `bucket_count` equal-frequency buckets for the column `column_name` of `query`.

    The edges are `[minimum, cut point, ..., maximum]`, or empty if the column has no finite value.
    """
    dialect = engine.dialect
    quoted_column = dialect.quote_identifier(column_name)
    is_finite_sql = f"abs({dialect.cast(quoted_column, 'DOUBLE')}) < {dialect.format_double(math.inf)}"
    value_counts_query = (
        f"SELECT {quoted_column} AS column_value, count(*) AS row_count "
        f"FROM ({query}) AS cases WHERE {is_finite_sql} GROUP BY 1"
    )
    # The number of buckets that the rows up to and including each value fill completely.
    full_bucket_count_sql = dialect.integer_divide(
        f"CAST(sum(row_count) OVER (ORDER BY column_value ASC) AS BIGINT) * {bucket_count}",
        "CAST(sum(row_count) OVER () AS BIGINT)",
    )
    bucket_rows = sorted(
        engine.fetch_all(
            "SELECT full_buckets, min(column_value) FROM "
            f"(SELECT column_value, {full_bucket_count_sql} AS full_buckets FROM ({value_counts_query}) AS value_counts) "
            "AS cumulative_counts GROUP BY full_buckets"
        )
    )
    if not bucket_rows:
        return []
    _, column_minimum = bucket_rows[0]
    return [
        column_minimum,
        *(upper_edge for full_bucket_count, upper_edge in bucket_rows if full_bucket_count > 0),
    ]


def build_discretized_query(engine: Engine, query: str, bucket_edges: BucketEdges, target_name: str) -> str:
    """Return `query` with each column in `bucket_edges` replaced by a value that represents its bucket.

    That value is the bucket's midpoint for the column `target_name`, and its upper edge for any other column.
    """
    if not any(bucket_edges.values()):
        return query
    dialect = engine.dialect
    source = describe_source(engine, f"({query})", "the cases", is_rescannable=False)

    def format_number(number: float) -> str:
        return dialect.format_literal(number, DataType.FLOAT)

    bucket_sql_by_column = {}
    for column_name, edges in bucket_edges.items():
        if not edges:
            continue
        upper_edges = edges[1:]
        bucket_values = (
            [lower_edge / 2 + upper_edge / 2 for lower_edge, upper_edge in pairwise(edges)]
            if column_name == target_name
            else upper_edges
        )
        column = source.get_column(column_name)
        value_sql = dialect.normalize_value(
            dialect.quote_identifier(column.name), column.data_type or DataType.FLOAT
        )
        when_clauses = "".join(
            f" WHEN {value_sql} <= {format_number(edge)} THEN {format_number(bucket_value)}"
            for edge, bucket_value in zip(upper_edges[:-1], bucket_values[:-1], strict=True)
        )
        bucket_sql_by_column[column.name] = (
            f"CASE WHEN {value_sql} IS NULL THEN NULL{when_clauses} ELSE {format_number(bucket_values[-1])} END"
        )
    return build_replacing_select(engine, source, bucket_sql_by_column)


def snap_thresholds_to_edges(model: ModelData, bucket_edges: BucketEdges) -> ModelData:
    """Return `model` with each threshold on a discretized input lowered to the nearest bucket edge.

    The model was trained on the buckets' upper edges, so its thresholds lie between edges. Once on an edge, a
    threshold sends a raw value down the same branch that its bucket took in training.
    """

    def snap_condition(condition: Condition) -> Condition:
        edges = bucket_edges.get(condition.feature.name)
        if not (edges and isinstance(condition, Interval)):
            return condition
        return replace(
            condition, low=_snap_bound(condition.low, edges), high=_snap_bound(condition.high, edges)
        )

    return replace(model, body=model.body.map_conditions(snap_condition))


def _snap_bound(bound: Bound | None, edges: Sequence[float]) -> Bound | None:
    """Return the split threshold `bound` moved down to the largest bucket upper edge (`edges[1:]`) that is below it,
    or equal to it if `bound` is not strict.

    Return `bound` unchanged if it is None or there is no such edge.
    """
    if bound is None:
        return None
    threshold: Any = bound.value
    lower_edges = [edge for edge in edges[1:] if edge < threshold or (edge == threshold and not bound.strict)]
    return Bound(lower_edges[-1]) if lower_edges else bound
