"""MODEL_EXISTENCE_ONLY columns, of which a model sees only whether they are NULL.

Training reads each as the boolean `column IS NOT NULL`. The trained conditions are then restated on the column itself.
"""

from dataclasses import replace

from sqltree.dmx.definitions import ModelDefinition
from sqltree.engines.base import Engine
from sqltree.model.distributions import FeatureDistribution
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Feature, FeatureType
from sqltree.model.split import Condition, InSet
from sqltree.sources.source import build_replacing_select, describe_source


def mask_values(engine: Engine, definition: ModelDefinition, query: str) -> tuple[str, dict[str, DataType]]:
    """Return `query` with each MODEL_EXISTENCE_ONLY column as a boolean, and their original types by name."""
    names = [column.name for column in definition.columns if column.is_existence_only]
    if not names:
        return query, {}
    source = describe_source(engine, f"({query})", "the cases", is_rescannable=False)
    masks = {name: f"({engine.dialect.quote_identifier(name)} IS NOT NULL)" for name in names}
    data_types = {name: source.get_column(name).data_type or DataType.TEXT for name in names}
    return build_replacing_select(engine, source, masks), data_types


def unmask_features(model: ModelData, data_types: dict[str, DataType]) -> ModelData:
    """Return `model` with its conditions on the booleans of `mask_values` as tests for NULL."""
    features = {
        name: Feature(name, data_type, FeatureType.CATEGORICAL) for name, data_type in data_types.items()
    }

    def unmask_condition(condition: Condition) -> Condition:
        if condition.feature.name not in features:
            return condition
        assert isinstance(condition, InSet)
        accepts_value, accepts_null = (
            (state in condition.values) != condition.negated for state in (True, False)
        )
        return InSet(features[condition.feature.name], negated=accepts_value, includes_missing=accepts_null)

    if not features:
        return model
    distributions = model.distributions
    if distributions:
        unmasked = {
            name: _unmask_distribution(item)
            for name, item in distributions.features.items()
            if name in features
        }
        distributions = replace(distributions, features=distributions.features | unmasked)
    return replace(
        model,
        distributions=distributions,
        features=tuple(features.get(feature.name, feature) for feature in model.features),
        body=model.body.map_conditions(unmask_condition),
    )


def _unmask_distribution(distribution: FeatureDistribution) -> FeatureDistribution:
    """Return the weights of NULL and of all other values, from the `distribution` of `column IS NOT NULL`."""
    weight_by_state = dict(zip(distribution.values, distribution.counts[1:], strict=False))
    return FeatureDistribution((), (weight_by_state.get(False, 0.0), weight_by_state.get(True, 0.0)))
