"""The distribution of each feature that a model reads, in a source, over the buckets of its training distribution."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from sqltree.compile.naming import find_unused_prefix
from sqltree.compile.predicates import compile_condition
from sqltree.learn.reference_histograms import BUCKET_COUNT, MAX_CATEGORY_BUCKETS, round_counts
from sqltree.model.distributions import FeatureDistribution, TrainingDistributions
from sqltree.model.model_data import ModelData, list_tested_values
from sqltree.model.schema import Feature, FeatureType, Value
from sqltree.model.split import Bound, InSet, Interval, make_missing_condition
from sqltree.scoring.predict import get_column_names
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.scoring.stability_index import UNMERGED_POSITION, build_sample_size_sql, compute_positions
from sqltree.sql.builders import make_array, make_integer, render_sql
from sqltree.sql.expressions import make_case

type FeatureDistributions = dict[Feature, FeatureDistribution]

_SAMPLE_ROWS = 50_000  # over all periods
_MIN_PERIOD_SAMPLE_ROWS = 2500


def get_feature_distributions(model: ModelData) -> FeatureDistributions:
    """Return the stored training distribution of each feature that `model` reads. An imported model has none."""
    stored = model.distributions.features if model.distributions else {}
    return {feature: stored[feature.name] for feature in model.used_features if feature.name in stored}


def count_feature_distributions(rows: ScoredRows) -> FeatureDistributions:
    """Query the distribution in `rows` of each feature that their model reads.

    The buckets are those of its training distribution, or without one those that its splits define.
    """
    distributions = get_feature_distributions(rows.model) or _derive_buckets_from_splits(rows.model)
    if not distributions:
        return {}
    counts = [[0.0] * (len(distribution.values) + 2) for distribution in distributions.values()]
    counts_query = _build_counts_query(rows, distributions, "0", f"{rows.source.sql} AS source_rows")
    for _, variable, bucket, weight, _ in rows.engine.fetch_all(counts_query):
        counts[variable - 1][bucket] = weight
    return {
        feature: replace(distribution, counts=round_counts(feature_counts))
        for (feature, distribution), feature_counts in zip(distributions.items(), counts, strict=True)
    }


def recount_distributions(rows: ScoredRows) -> TrainingDistributions:
    """Return the distributions to store in a tree that was refitted to `rows`."""
    distributions = count_feature_distributions(rows)
    return TrainingDistributions(
        {feature.name: distribution for feature, distribution in distributions.items()}
    )


def build_sampled_counts_query(
    rows: ScoredRows, distributions: FeatureDistributions, period_sql: str, periods_table: str
) -> str:
    """Return a query for the weight in each `period`, `variable` and `bucket`, where features are variables from 1.

    A large period is sampled by row number, since a hash of the values would take all copies of a row or none.
    `periods_table` has the `row_count` of each `period`.
    """
    dialect, prefix = rows.engine.dialect, find_unused_prefix(get_column_names(rows.source))
    sample_size_sql = (
        f"GREATEST({_SAMPLE_ROWS} / {dialect.cast('COUNT(*) OVER ()', 'DOUBLE')}, {_MIN_PERIOD_SAMPLE_ROWS})"
    )
    fractions_query = (
        f"SELECT period AS {prefix}sampled_period, {sample_size_sql} / row_count AS {prefix}fraction "
        f"FROM {periods_table}"
    )
    uniform_sql = (
        f"{dialect.hash_values(f'{prefix}row_id')} / {dialect.format_double(float(dialect.hash_range))}"
    )
    # The first filter drops most rows before their period is computed, which costs as much as scoring a small tree.
    from_clause = (
        f"(SELECT *, {period_sql} AS {prefix}period "
        f"FROM (SELECT *, {dialect.row_id_sql} AS {prefix}row_id FROM {rows.source.sql} AS source_rows) AS numbered_rows\n"
        f"WHERE {uniform_sql} <= (SELECT MAX({prefix}fraction) FROM ({fractions_query}) AS fractions)) AS candidate_rows\n"
        f"LEFT JOIN ({fractions_query}) AS fractions ON {prefix}period = {prefix}sampled_period\n"
        f"WHERE {uniform_sql} <= COALESCE({prefix}fraction, 1)"
    )
    return _build_counts_query(rows, distributions, f"{prefix}period", from_clause)


def build_feature_shares_query(
    rows: ScoredRows, distributions: FeatureDistributions, counts_table: str, reference_size: float
) -> str:
    """Return a relation for `build_psi_query`, from `counts_table`, the result of `build_sampled_counts_query`."""
    bucket_rows = [
        (
            variable,
            bucket,
            position,
            sum(position >= 0 for position in positions),
            count / sum(distribution.counts),
        )
        for variable, (feature, distribution) in enumerate(distributions.items(), 1)
        for positions in [_compute_bucket_positions(feature, distribution)]
        for bucket, (position, count) in enumerate(zip(positions, distribution.counts, strict=True))
    ]
    variables, buckets, bucket_positions, bucket_counts, shares = zip(*bucket_rows, strict=True)
    buckets_sql = rows.engine.dialect.build_inline_table(
        {
            "variable": ("INTEGER", variables),
            "bucket": ("INTEGER", buckets),
            "bucket_position": ("DOUBLE", bucket_positions),
            "bucket_count": ("INTEGER", bucket_counts),
            "reference_share": ("DOUBLE", shares),
        }
    )
    sample_size_sql = build_sample_size_sql(rows, "SUM(total_weight)", "SUM(square_weight)", reference_size)
    return (
        "SELECT periods.period, sample_size, buckets.*, COALESCE(total_weight, 0) / period_weight AS share\n"
        f"FROM (SELECT period, SUM(total_weight) AS period_weight, {sample_size_sql} AS sample_size "
        f"FROM {counts_table} WHERE variable = 1 AND total_weight > 0 GROUP BY period) AS periods\n"
        f"CROSS JOIN {buckets_sql} AS buckets\n"
        f"LEFT JOIN {counts_table} AS counts ON counts.variable = buckets.variable AND counts.bucket = buckets.bucket "
        "AND counts.period IS NOT DISTINCT FROM periods.period"
    )


def _compute_bucket_positions(feature: Feature, distribution: FeatureDistribution) -> list[float]:
    """Return the position by which each bucket is merged. Missing values and unlisted categories are never merged."""
    if feature.feature_type is FeatureType.NUMERIC:
        return [UNMERGED_POSITION, *compute_positions(distribution.counts[1:])]
    category_positions = compute_positions(distribution.counts[1:-1]) if distribution.values else []
    return [UNMERGED_POSITION, *category_positions, UNMERGED_POSITION]


def _build_counts_query(
    rows: ScoredRows, distributions: FeatureDistributions, period_sql: str, from_clause: str
) -> str:
    """Return a query for the sum of the weights, and of their squares, by `period`, `variable` and `bucket`."""
    dialect = rows.engine.dialect
    bucket_cases = []
    for feature, distribution in distributions.items():
        conditions = [
            Interval(feature, high=Bound(value))
            if feature.feature_type is FeatureType.NUMERIC
            else InSet(feature, (value,))
            for value in distribution.values
        ]
        arms = [
            (compile_condition(condition, rows.resolve_input), make_integer(bucket))
            for bucket, condition in enumerate([make_missing_condition(feature), *conditions])
        ]
        bucket_cases.append(make_case(arms, make_integer(len(arms))))
    buckets_query = dialect.prevent_inlining(
        f"SELECT {period_sql}, {dialect.cast(rows.source_weight_sql or '1', 'DOUBLE')}, "
        f"{render_sql(make_array(bucket_cases), dialect)}\nFROM {from_clause}"
    )
    variables_sql = dialect.build_inline_table({"variable": ("INTEGER", range(1, len(distributions) + 1))})
    return (
        f"SELECT period, variable, {dialect.get_array_element('buckets', 'variable')} AS bucket, "
        "SUM(weight) AS total_weight, SUM(weight * weight) AS square_weight\n"
        f"FROM ({buckets_query}) AS bucketed (period, weight, buckets) CROSS JOIN {variables_sql} AS variables "
        "GROUP BY 1, 2, 3"
    )


def _derive_buckets_from_splits(model: ModelData) -> FeatureDistributions:
    """Return, without counts, buckets between some of each feature's thresholds, or for some of its categories."""
    thresholds: defaultdict[Feature, set[Value]] = defaultdict(set)
    for condition in model.body.conditions:
        if isinstance(condition, Interval):
            thresholds[condition.feature].update(
                bound.value for bound in (condition.low, condition.high) if bound
            )
    distributions = {}
    for feature, categories in list_tested_values(model).items():
        is_numeric = feature.feature_type is FeatureType.NUMERIC
        values = sorted(thresholds[feature] if is_numeric else categories)
        value_count = min(len(values), BUCKET_COUNT - 1 if is_numeric else MAX_CATEGORY_BUCKETS)
        indices = ((np.arange(value_count) + 0.5) * len(values) // max(value_count, 1)).astype(int)
        distributions[feature] = FeatureDistribution(tuple(values[index] for index in indices), ())
    return distributions
