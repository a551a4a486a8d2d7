"""The document's "features" list. An item's "derivation" is null for a column, or an object such as

    {"type": "date_part", "part": "day_of_week", "column": {"name": "ordered_at", "kind": "timestamp"}}

A derivation holds names and enumerated values, and never SQL. A text feature may have the key "normalizations", a
list of "trim" and "nfc".
"""

from typing import Any

from sqltree.model.model_data import list_related_derivations
from sqltree.model.related import RelatedDerivation
from sqltree.model.schema import (
    DataType,
    DatePart,
    DatePartDerivation,
    Derivation,
    Feature,
    FeatureType,
    TextNormalization,
    list_input_columns,
)
from sqltree.model.serialization.related import (
    RELATED_TYPE,
    read_input_column,
    read_related_derivation,
    write_input_column,
    write_related_derivation,
)
from sqltree.model.serialization.scalars import (
    check_condition,
    check_keys,
    check_type,
    read_list,
    read_optional,
    read_string,
)

_DATE_PART_TYPE = "date_part"


def write_feature(feature: Feature) -> dict[str, object]:
    return {
        "name": feature.name,
        "kind": feature.data_type,
        "role": feature.feature_type,
        "derivation": feature.derivation and _write_derivation(feature.derivation),
        **({"normalizations": list(feature.text_normalizations)} if feature.text_normalizations else {}),
    }


def _write_derivation(derivation: Derivation) -> dict[str, object]:
    if isinstance(derivation, RelatedDerivation):
        return write_related_derivation(derivation)
    return {"type": _DATE_PART_TYPE, "part": derivation.part, "column": write_input_column(derivation.column)}


def read_features(features_json: Any) -> tuple[Feature, ...]:
    """Parse the JSON list `features_json`. Raise ValueError if names collide or an input column has two types."""
    features = read_list(_read_feature, features_json)
    check_condition(len({feature.name for feature in features}) == len(features), "two features share a name")
    column_names = [column.name for column in list_input_columns(features)]
    check_condition(len(set(column_names)) == len(column_names), "an input column has two types")
    check_condition(
        {feature.name for feature in features if feature.derivation}.isdisjoint(column_names),
        "a derived feature has the name of an input column",
    )
    tables = {derivation.table for derivation in list_related_derivations(features)}
    check_condition(len({table.name for table in tables}) == len(tables), "two related tables share a name")
    return features


def _read_feature(feature_json: Any) -> Feature:
    name, data_type = read_string(check_type(dict, feature_json)["name"]), DataType(feature_json["kind"])
    derivation = read_optional(_read_derivation, feature_json["derivation"])
    check_condition(
        derivation is None or (name, data_type) == (derivation.format_name(), derivation.data_type),
        f"the name or type of the feature {name!r:.40} does not match its derivation",
    )
    normalizations = read_list(TextNormalization, feature_json.get("normalizations", []))
    check_condition(
        not normalizations
        or (data_type is DataType.TEXT and len(set(normalizations)) == len(normalizations)),
        f"the feature {name!r:.40} has invalid normalizations",
    )
    return Feature(name, data_type, FeatureType(feature_json["role"]), derivation, normalizations)


def _read_derivation(derivation_json: Any) -> Derivation:
    derivation_type = check_type(dict, derivation_json)["type"]
    if derivation_type == RELATED_TYPE:
        return read_related_derivation(derivation_json)
    check_condition(
        derivation_type == _DATE_PART_TYPE, f"{derivation_type!r:.40} is not a type of derivation"
    )
    check_keys(derivation_json, ("type", "part", "column"))
    date_part, column = DatePart(derivation_json["part"]), read_input_column(derivation_json["column"])
    check_condition(date_part.applies_to(column.data_type), f"a {column.data_type} column has no {date_part}")
    return DatePartDerivation(date_part, column)
