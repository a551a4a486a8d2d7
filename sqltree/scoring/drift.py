"""Drift monitoring: the population stability index (PSI), NULL and unseen rates, and actual against expected values.

The result is one lazy query. It scans the source once for the model's outputs, and once for a sample of its features.
"""

from dataclasses import dataclass
from itertools import batched

import numpy as np

from sqltree.compile.naming import assign_output_names
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.model.model_data import ModelData, get_positive_class, resolve_label
from sqltree.model.schema import DataType, DatePart, DatePartDerivation, Feature
from sqltree.scoring.drift_statistics import DriftStatistics
from sqltree.scoring.feature_drift import (
    FeatureDistributions,
    build_feature_shares_query,
    build_sampled_counts_query,
    count_feature_distributions,
    get_feature_distributions,
)
from sqltree.scoring.predict import build_lazy_result
from sqltree.scoring.psi_buckets import PsiBuckets, compute_baseline_buckets, get_training_buckets
from sqltree.scoring.scored_rows import ScoredRows, open_scored_rows
from sqltree.scoring.stability_index import (
    build_psi_query,
    build_psi_term_sql,
    build_sample_size_sql,
    compute_positions,
)
from sqltree.sources.coercion import coerce_input_types
from sqltree.sources.related import attach_related_features
from sqltree.sources.result import Result
from sqltree.sources.source import Source
from sqltree.sql.dialects import ColumnValues

PERIOD_UNITS = ("day", "week", "month", "quarter", "year")

_MAX_FUNCTION_ARGUMENTS = 90  # PostgreSQL allows 100
_AUC_QUERY = """SELECT period, SUM(positives * (negatives_so_far - negatives / 2))
  / NULLIF(SUM(positives) * SUM(negatives), 0) AS auc
FROM (SELECT *, SUM(negatives) OVER (PARTITION BY period ORDER BY score_rank ASC) AS negatives_so_far FROM (
  SELECT period, score_rank, SUM(actual_sum) AS positives, SUM(labelled_weight - actual_sum) AS negatives
  FROM sqltree_sums GROUP BY period, score_rank) AS ranks) AS cumulative GROUP BY period"""


@dataclass(frozen=True)
class DriftOptions:
    """How drift monitoring divides rows into periods, and which baseline, class and weights it uses."""

    period: str | None  # the column that assigns each row to a period
    every: str | None  # one of PERIOD_UNITS, to which a date in `period` is truncated
    baseline: object  # the source of the reference distribution; None for the training counts
    label: object  # the class whose probability and rate are reported
    weight: str | bool | None
    by_leaf: bool  # one output row per period and bucket, instead of one per period


def compute_drift(engine: Engine, model: ModelData, data: object, options: DriftOptions) -> Result:
    """Return a lazy query for the drift statistics of `data`, such as the population stability index and NULL rates.

    The reference data `options.baseline`, if given, is scanned immediately.
    """
    class_index = 0 if model.target.is_regression else get_positive_class(model)
    if resolve_label(model, options.label) is not None:
        class_index = model.target.get_class_index(options.label)

    def build_query(source: Source) -> str:
        has_target = any(column.name.lower() == model.target.name.lower() for column in source.columns)
        source = coerce_input_types(engine, model, source, with_target=has_target)
        source = attach_related_features(engine, model, source)
        period_sql = _build_period_sql(engine, source, options)
        psi_buckets, distributions = _get_reference(engine, model, options, class_index)
        scored_rows = ScoredRows(
            engine, model, source, options.weight, expand_fractional_rows=True, trace_fallbacks=True
        )
        scored_rows.check_weights()
        builder = _DriftQueryBuilder(
            scored_rows, psi_buckets, DriftStatistics(scored_rows, class_index, has_target), period_sql
        )
        if options.by_leaf:
            return builder.build_bucket_query()
        return builder.build_period_query(distributions, options.period)

    return build_lazy_result(engine, model, data, build_query)


def _get_reference(
    engine: Engine, model: ModelData, options: DriftOptions, class_index: int
) -> tuple[PsiBuckets, FeatureDistributions]:
    """Return the distributions of the model's outputs and of its features, in training or in `options.baseline`."""
    if options.baseline is None:
        return get_training_buckets(model), get_feature_distributions(model)
    with open_scored_rows(
        engine, model, options.baseline, options.weight, with_target=False, expand_fractional_rows=True
    ) as baseline_rows:
        buckets = compute_baseline_buckets(baseline_rows, class_index)
        return buckets, count_feature_distributions(baseline_rows)


def _build_period_sql(engine: Engine, source: Source, options: DriftOptions) -> str | None:
    """Return SQL for a row's monitoring period: the column `options.period`, with a date truncated to
    `options.every`.

    The default is a month. Return None if no period column is given.
    """
    if options.every is not None and options.every not in PERIOD_UNITS:
        raise make_not_found_error("length of period", options.every, PERIOD_UNITS)
    if options.period is None:
        if options.every:
            raise SqltreeError(
                f"every={options.every!r} needs period, the column that holds each row's date."
            )
        return None
    period_column = source.get_column(options.period)
    column_sql = engine.dialect.quote_identifier(period_column.name)
    if (
        period_column.data_type
        and period_column.data_type.is_temporal
        and period_column.data_type is not DataType.TIME
    ):
        return f"CAST(DATE_TRUNC('{options.every or 'month'}', CAST({column_sql} AS TIMESTAMP)) AS DATE)"
    if options.every:
        raise SqltreeError(
            f"every={options.every!r} needs dates, and {period_column.name!r} is {period_column.sql_type}. "
            "Leave it out to take each value as a period."
        )
    return column_sql


def _is_calendar_feature(feature: Feature, period_name: str | None) -> bool:
    """Return whether `feature` changes from one period to the next in any table: a date, a month or the period itself."""
    reads_period = any(column.name.lower() == (period_name or "").lower() for column in feature.input_columns)
    is_month = (
        isinstance(feature.derivation, DatePartDerivation) and feature.derivation.part is DatePart.MONTH
    )
    return feature.data_type.is_temporal or is_month or reads_period


class _DriftQueryBuilder:
    """Builds the query that computes the population stability index and other drift statistics for each period.

    It sums the rows by period and bucket (a tree node, or a band of an ensemble's score), left-joins the sums to all
    pairs of period and bucket so that empty buckets appear, and computes the statistics by period.
    """

    def __init__(
        self, rows: ScoredRows, psi_buckets: PsiBuckets, statistics: DriftStatistics, period_sql: str | None
    ) -> None:
        self._rows, self._buckets, self._statistics = rows, psi_buckets, statistics
        self._dialect = rows.engine.dialect
        self._period_sql = period_sql or "CAST(0 AS INTEGER)"
        self._period_output = {"period": "totals.period"} if period_sql else {}
        self._ctes = {
            "sqltree_sums": self._build_sums_query(),
            "sqltree_periods": self._build_periods_query(),
            "sqltree_buckets": self._build_period_buckets_query(),
        }

    def build_bucket_query(self) -> str:
        """Return the query with a row for each period and leaf or, for an ensemble, score band."""
        outputs = (
            {"leaf": "bucket"} if self._rows.node_column else {"band": "bucket", "low": "low", "high": "high"}
        )
        outputs |= {
            "rows": "total_weight",
            "share": "share",
            "baseline_share": "reference_share",
            "psi": build_psi_term_sql(),
        }
        outputs |= self._build_statistics_sql("{}")
        return self._build_select(
            outputs, "sqltree_buckets AS totals", "totals.period ASC NULLS LAST, bucket ASC"
        )

    def build_period_query(self, distributions: FeatureDistributions, period_name: str | None) -> str:
        """Return the query with a row for each period. `distributions` are the references of the features' indices."""
        statistics_sql = self._build_statistics_sql("SUM({})")
        aliases = {name: f"statistic_{index}" for index, name in enumerate(statistics_sql)}
        statistic_items = ",\n  ".join(f"{sql} AS {aliases[name]}" for name, sql in statistics_sql.items())
        relations = {
            "totals": f"SELECT period, SUM(total_weight) AS total_weight, {statistic_items}\n"
            "FROM sqltree_buckets GROUP BY period",
            "indices": self._build_indices_query(distributions, period_name),
        }
        outputs = {"rows": "total_weight", "psi": "psi_0"}
        if distributions:
            outputs["drifted"] = "drifted"
        for name, alias in aliases.items():
            outputs[name] = alias
            if name == "expected" and self._statistics.rank_sql:
                outputs["auc"], relations["areas"] = "auc", _AUC_QUERY
        outputs |= {
            f"psi_{feature.name}": f"psi_{variable}" for variable, feature in enumerate(distributions, 1)
        }
        from_clause = f"({relations.pop('totals')}) AS totals" + "".join(
            f"\nLEFT JOIN ({query}) AS {alias} ON {alias}.period IS NOT DISTINCT FROM totals.period"
            for alias, query in relations.items()
        )
        return self._build_select(outputs, from_clause, "totals.period ASC NULLS LAST")

    def _build_select(self, outputs: dict[str, str], from_clause: str, order_sql: str) -> str:
        ctes_sql = ",\n".join(f"{name} AS ({query})" for name, query in self._ctes.items())
        columns = assign_output_names((), (self._period_output | outputs).items(), self._dialect)
        select_list = ",\n  ".join(f"{sql} AS {name}" for name, sql in columns.items())
        return f"WITH {ctes_sql}\nSELECT {select_list}\nFROM {from_clause}\nORDER BY {order_sql}"

    def _build_statistics_sql(self, sum_template: str) -> dict[str, str]:
        """Return the SQL of each statistic by name, with `sum_template` around each of its sums."""
        return {
            name: template.format(
                sum_template.format(numerator)
                + (f" / NULLIF({sum_template.format(denominator)}, 0)" if denominator else "")
            )
            for name, (numerator, denominator, template) in self._statistics.statistics.items()
        }

    def _build_indices_query(self, distributions: FeatureDistributions, period_name: str | None) -> str:
        """Return a query for each period's `psi_0` of the model's buckets, `psi_<i>` of its i-th feature, and `drifted`."""
        share_relations = ["sqltree_buckets"]
        if distributions:
            self._ctes["sqltree_counts"] = build_sampled_counts_query(
                self._rows, distributions, self._period_sql, "sqltree_periods"
            )
            shares_query = build_feature_shares_query(
                self._rows, distributions, "sqltree_counts", self._buckets.sample_size
            )
            share_relations.append(f"({shares_query}) AS feature_shares")
        names_sql = [
            f"MAX(CASE WHEN variable = {variable} AND is_shifted THEN {self._dialect.quote_string(feature.name)} END)"
            for variable, feature in enumerate(distributions, 1)
            if not _is_calendar_feature(feature, period_name)
        ]
        drifted_sql = self._dialect.cast("NULL", "VARCHAR")
        for batch in batched(names_sql, _MAX_FUNCTION_ARGUMENTS, strict=False):
            drifted_sql = f"NULLIF(CONCAT_WS(', ', {drifted_sql}, {', '.join(batch)}), '')"
        psi_items = ", ".join(
            f"MAX(CASE WHEN variable = {variable} THEN psi END) AS psi_{variable}"
            for variable in range(len(distributions) + 1)
        )
        return (
            f"SELECT period, {psi_items},\n  {drifted_sql} AS drifted\n"
            f"FROM ({build_psi_query(share_relations)}) AS variables GROUP BY period"
        )

    def _build_sums_query(self) -> str:
        """Return a query for the sums by period, bucket and, for the AUC, `score_rank`."""
        bucket_sql = self._rows.node_column or self._buckets.build_band_sql(self._rows.plan)
        sum_items = ",\n  ".join(f"{sql} AS {alias}" for alias, sql in self._statistics.sums.items())
        return (
            f"SELECT {self._period_sql} AS period, CAST({bucket_sql} AS INTEGER) AS bucket, "
            f"{self._statistics.rank_sql or 'CAST(0 AS INTEGER)'} AS score_rank,\n"
            f"  {sum_items}\nFROM {self._rows.from_clause}\nGROUP BY 1, 2, 3"
        )

    def _build_periods_query(self) -> str:
        sample_size_sql = build_sample_size_sql(
            self._rows, "SUM(total_weight)", "SUM(square_weight)", self._buckets.sample_size
        )
        return (
            f"SELECT period, SUM(total_weight) AS period_weight, SUM(row_count) AS row_count, {sample_size_sql} AS sample_size "
            "FROM sqltree_sums GROUP BY period HAVING SUM(total_weight) > 0"
        )

    def _build_period_buckets_query(self) -> str:
        """Return a query with one row per period and bucket (tree node or score band).

        Each row has the bucket's share of the period's weight, its reference share, and the weighted sums from which
        the drift statistics are computed, which are 0 for an empty bucket.
        """
        bucket_columns = self._list_bucket_columns()
        sum_items = ", ".join(f"COALESCE(sums.{alias}, 0) AS {alias}" for alias in self._statistics.sums)
        merged_items = ", ".join(f"SUM({alias}) AS {alias}" for alias in self._statistics.sums)
        reference_sql = "training_share"
        if "training_excess" in bucket_columns:
            # An ensemble scores its own rows more extremely than others, and a period can hold both. So the reference
            # is the mixture of the two distributions that is nearest to the period's, by least squares.
            held_out_fraction_sql = (
                "SUM((training_share - share) * training_excess) OVER (PARTITION BY period) "
                "/ (SUM(training_excess * training_excess) OVER (PARTITION BY period) + 1e-12)"
            )
            reference_sql = f"GREATEST(training_share - training_excess * LEAST(GREATEST({held_out_fraction_sql}, 0), 1), 0)"
        return (
            f"SELECT *, 0 AS variable, {len(self._buckets.reference_shares)} AS bucket_count, "
            f"{reference_sql} AS reference_share FROM (\n"
            "SELECT periods.period, sample_size, buckets.*, "
            f"COALESCE(sums.total_weight, 0) / period_weight AS share, {sum_items}\n"
            f"FROM sqltree_periods AS periods CROSS JOIN {self._dialect.build_inline_table(bucket_columns)} AS buckets\n"
            f"LEFT JOIN (SELECT period, bucket, {merged_items} FROM sqltree_sums GROUP BY period, bucket) AS sums "
            "ON sums.bucket = buckets.bucket AND sums.period IS NOT DISTINCT FROM periods.period) AS shares"
        )

    def _list_bucket_columns(self) -> dict[str, tuple[str, ColumnValues]]:
        """Return the constant table of the buckets, in ascending order of their prediction."""
        shares, edges = self._buckets.reference_shares, self._buckets.edges
        buckets = list(shares)
        columns: dict[str, tuple[str, ColumnValues]]
        if self._rows.node_column:
            estimates = {node_id: self._statistics.compute_node_estimate(node_id) for node_id in shares}
            buckets.sort(key=estimates.__getitem__)
            columns = {"estimate": ("DOUBLE", [estimates[node_id] for node_id in buckets])}
        else:
            columns = {"low": ("DOUBLE", [None, *edges]), "high": ("DOUBLE", [*edges, None])}
        training_shares = [shares[bucket] for bucket in buckets]
        if held_out_shares := self._buckets.held_out_shares:
            columns["training_excess"] = ("DOUBLE", np.subtract(training_shares, held_out_shares))
        return columns | {
            "bucket": ("INTEGER", buckets),
            "training_share": ("DOUBLE", training_shares),
            "bucket_position": ("DOUBLE", compute_positions(training_shares)),
        }
