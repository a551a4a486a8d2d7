"""The document's keys "calibration" and "distributions": residual quantiles, and histograms of the training rows."""

from collections.abc import Sequence
from typing import Any

from sqltree.model.calibration import QUANTILE_LEVELS, IntervalCalibration
from sqltree.model.distributions import FeatureDistribution, ScoreDistribution, TrainingDistributions
from sqltree.model.schema import Feature, Target
from sqltree.model.serialization.scalars import (
    check_condition,
    check_keys,
    check_type,
    read_finite_float,
    read_finite_floats,
    read_list,
    read_optional,
    read_value,
    write_values,
    write_weights,
)


def write_calibration(calibration: IntervalCalibration) -> dict[str, object]:
    return {
        "sample_size": calibration.sample_size,
        "edges": calibration.edges,
        "quantiles": calibration.quantiles,
        "floor": calibration.floor,
        "relative": calibration.is_relative,
    }


def read_calibration(calibration_json: Any, target: Target) -> IntervalCalibration | None:
    """Return the calibration in `calibration_json`, or None for null. Raise ValueError if it is invalid."""
    if calibration_json is None:
        return None
    check_condition(target.is_regression, "a model with classes has residual quantiles")
    calibration = IntervalCalibration(
        sample_size=read_finite_float(check_type(dict, calibration_json)["sample_size"]),
        edges=_read_ascending_floats(calibration_json["edges"]),
        quantiles=read_list(_read_ascending_floats, calibration_json["quantiles"]),
        floor=read_optional(read_finite_float, calibration_json["floor"]),
        is_relative=check_type(bool, calibration_json["relative"]),
    )
    check_condition(
        list(map(len, calibration.quantiles)) == [len(QUANTILE_LEVELS)] * (len(calibration.edges) + 1),
        "the residual quantiles do not match their bins",
    )
    return calibration


def write_distributions(distributions: TrainingDistributions) -> dict[str, object]:
    score = distributions.score
    return {
        "features": {
            name: {"values": write_values(distribution.values), "counts": write_weights(distribution.counts)}
            for name, distribution in distributions.features.items()
        },
        "score": score
        and {
            "class": score.class_index,
            "edges": score.edges,
            "counts": write_weights(score.counts),
            "held_out_counts": write_weights(score.held_out_counts),
        },
    }


def read_distributions(
    distributions_json: Any, features: Sequence[Feature], target: Target
) -> TrainingDistributions | None:
    """Return the distributions in `distributions_json`, or None for null. Raise ValueError if they are invalid."""
    if distributions_json is None:
        return None
    features_json = check_type(dict, distributions_json)["features"]
    features_by_name = {feature.name: feature for feature in features}
    check_keys(features_json, features_by_name)
    return TrainingDistributions(
        {
            name: _read_feature_distribution(features_json[name], features_by_name[name])
            for name in features_json
        },
        read_optional(
            lambda score_json: _read_score_distribution(score_json, target), distributions_json["score"]
        ),
    )


def _read_feature_distribution(distribution_json: Any, feature: Feature) -> FeatureDistribution:
    values = read_list(
        lambda value_json: read_value(value_json, feature.data_type),
        check_type(dict, distribution_json)["values"],
    )
    return FeatureDistribution(values, _read_counts(distribution_json["counts"], len(values) + 2))


def _read_score_distribution(score_json: Any, target: Target) -> ScoreDistribution:
    class_index = check_type(int, check_type(dict, score_json)["class"])
    check_condition(0 <= class_index < max(len(target.classes), 1), "the score's class does not exist")
    edges, held_out_json = _read_ascending_floats(score_json["edges"]), score_json["held_out_counts"]
    return ScoreDistribution(
        class_index,
        edges,
        _read_counts(score_json["counts"], len(edges) + 1),
        () if held_out_json == [] else _read_counts(held_out_json, len(edges) + 1),
    )


def _read_counts(counts_json: Any, bucket_count: int) -> tuple[float, ...]:
    counts = read_finite_floats(counts_json)
    check_condition(
        len(counts) == bucket_count and min(counts) >= 0 and any(counts),
        "a distribution's counts do not match its buckets",
    )
    return counts


def _read_ascending_floats(json_list: Any) -> tuple[float, ...]:
    numbers = read_finite_floats(json_list)
    check_condition(list(numbers) == sorted(numbers), "edges or quantiles are not ascending")
    return numbers
