"""The last step of a fit: record the residual quantiles for intervals, and the training distributions for drift."""

from dataclasses import replace
from itertools import batched

import numpy as np

from sqltree.engines.base import Engine
from sqltree.learn.reference_histograms import choose_score_edges, round_counts, summarize_feature
from sqltree.learn.residual_quantiles import PredictionSample, calibrate_intervals
from sqltree.model.distributions import FeatureDistribution, ScoreDistribution, TrainingDistributions
from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData, get_positive_class, list_tested_values
from sqltree.scoring.prediction_sample import fetch_prediction_samples
from sqltree.training.algorithms import SqlFitResult
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.preprocessing.staging import compile_weight_sum

_FEATURE_BATCH_SIZE = 100  # per query
# A row is out of bag for about a third of the trees, so its share of their votes moves in steps of about three trees.
_MIN_TREES_PER_BAND = 5
_MAX_PROBABILITY_STEP = 0.4


def add_monitoring_data(
    engine: Engine, model: ModelData, fit_result: SqlFitResult, table: EncodedTable, observation_weight: float
) -> ModelData:
    """Return `model` with its `distributions` and, if it is a regression with held-out rows, its `calibration`.

    `table` has the rows on which `fit_result` was fitted. `observation_weight` is the weight of one independent row.
    """
    calibration, score_distribution = None, None
    if fit_result.build_prediction_query:
        training_sample, held_out_sample = fetch_prediction_samples(
            engine, fit_result.build_prediction_query(model), observation_weight
        )
        if table.target_range:
            calibration = calibrate_intervals(held_out_sample, is_non_negative=table.target_range[0] >= 0)
        if len(training_sample.counts):
            score_distribution = _summarize_scores(model, training_sample, held_out_sample)
    distributions = TrainingDistributions(
        _fetch_feature_distributions(engine, model, table), score_distribution
    )
    return replace(model, calibration=calibration, distributions=distributions)


def _summarize_scores(
    model: ModelData, training_sample: PredictionSample, held_out_sample: PredictionSample
) -> ScoreDistribution:
    largest_sample = max(training_sample, held_out_sample, key=lambda sample: sample.counts.sum())
    is_vote_share = (
        isinstance(model.body, Ensemble) and not model.body.is_additive and not model.target.is_regression
    )
    min_step = min(_MIN_TREES_PER_BAND / len(model.trees), _MAX_PROBABILITY_STEP) if is_vote_share else 0.0
    edges = choose_score_edges(largest_sample.predictions, largest_sample.counts, min_step)

    def count_by_band(sample: PredictionSample) -> tuple[float, ...]:
        band_indices = np.searchsorted(edges, sample.predictions, side="right")
        return round_counts(np.bincount(band_indices, sample.counts, len(edges) + 1).tolist())

    return ScoreDistribution(
        0 if model.target.is_regression else get_positive_class(model),
        edges,
        count_by_band(training_sample),
        count_by_band(held_out_sample) if len(held_out_sample.counts) else (),
    )


def _fetch_feature_distributions(
    engine: Engine, model: ModelData, table: EncodedTable
) -> dict[str, FeatureDistribution]:
    """Query the histogram of each feature that `model` reads, and reduce it to a few buckets.

    Only categories that the model's splits already name are listed.
    """
    tested_values = list_tested_values(model)
    feature_indices = [
        index for index, mapper in enumerate(table.bin_mappers) if mapper.feature in tested_values
    ]
    weight_sql = compile_weight_sum(engine.dialect, table.is_weighted)
    root_sql = f"(SELECT *, 0 AS node_key FROM {table.exclude_validation_rows().relation_sql} AS encoded)"
    distributions = {}
    for batch in batched(feature_indices, _FEATURE_BATCH_SIZE, strict=False):
        bins_sql = [table.fields[index].value_sql for index in batch]
        row_positions, _, row_bins, row_weights = engine.fetch_numpy(
            engine.dialect.build_histogram_query(
                root_sql, "node_key", bins_sql, f"{weight_sql} AS bin_weight"
            )
        )
        for position, index in enumerate(batch):
            mapper, is_feature = table.bin_mappers[index], row_positions == position
            bin_weights = np.bincount(
                row_bins[is_feature].astype(np.int64), row_weights[is_feature], mapper.bin_count
            )
            distributions[mapper.feature.name] = summarize_feature(
                mapper, bin_weights, tested_values[mapper.feature]
            )
    return distributions
