"""Reading XGBoost's JSON and UBJSON formats, which `save_model` and `save_raw` write."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from sqltree.errors import SqltreeError
from sqltree.importers.booster import Booster, BoosterLeaf, BoosterSplit, BoosterTree
from sqltree.importers.columns import BOOLEAN_CATEGORIES, FeatureColumns, resolve_columns
from sqltree.importers.splits import CategoryRule, EncodedFeature, ThresholdRule, make_encoded_feature
from sqltree.importers.ubjson import parse_ubjson
from sqltree.model.ensemble import Link
from sqltree.model.schema import Value
from sqltree.model.split import Bound

_IDENTITY_OBJECTIVES = (
    *("reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
    *("reg:quantileerror", "binary:logitraw", "rank:ndcg", "rank:map", "rank:pairwise"),
)
_LINKS_BY_OBJECTIVE = {
    **dict.fromkeys(_IDENTITY_OBJECTIVES, Link.IDENTITY),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"), Link.LOG),
    "reg:logistic": Link.LOGIT,
    "binary:logistic": Link.LOGISTIC,
    **dict.fromkeys(("multi:softprob", "multi:softmax"), Link.SOFTMAX),
}
_CATEGORICAL_TYPE, _BOOLEAN_TYPE = "c", "i"  # items of `feature_types`
_UBJSON_START_PATTERN = re.compile(rb"\{[iUIlL]")

type _Json = Mapping[str, Any]


def is_xgboost_file(content: bytes) -> bool:
    return bool(_UBJSON_START_PATTERN.match(content) or re.match(rb'\s*\{\s*"learner"', content))


def read_xgboost(
    content: bytes, features: FeatureColumns, is_estimator: bool = False, missing_value: float = math.nan
) -> Booster:
    """Return the model in the file `content`. `features` names its input columns, if the model's names do not.

    Like XGBoost's own prediction, this stops at the best iteration only if `is_estimator`, or if a scikit-learn
    estimator saved the file. `missing_value` is the estimator's parameter `missing`.
    """
    learner = (parse_ubjson if _UBJSON_START_PATTERN.match(content) else json.loads)(content)["learner"]
    objective, parameters = learner["objective"]["name"], learner["learner_model_param"]
    booster_json = learner["gradient_booster"]
    if booster_json["name"] == "gblinear":
        raise SqltreeError("A model with booster='gblinear' cannot be imported: it has no trees.")
    if (link := _LINKS_BY_OBJECTIVE.get(objective)) is None:
        raise SqltreeError(
            f"XGBoost's objective {objective!r} cannot be imported. Use one of {', '.join(_LINKS_BY_OBJECTIVE)}."
        )
    if int(parameters.get("num_target", 1)) > 1:
        raise SqltreeError(
            f"A model with {parameters['num_target']} targets cannot be imported: train one each."
        )
    model_json = booster_json.get("gbtree", booster_json)["model"]
    trees_json, score_count = model_json["trees"], int(parameters["num_class"]) or 1
    if any(int(tree_json["tree_param"]["size_leaf_vector"]) > 1 for tree_json in trees_json):
        raise SqltreeError("A model with multi_strategy='multi_output_tree' cannot be imported.")

    notes = ["XGBoost records no row counts, so a node's rows are its cover: the sum of its hessians."]
    attributes = learner["attributes"]
    if "best_iteration" in attributes and (is_estimator or "scikit_learn" in attributes):
        trees_per_round = score_count * int(model_json["gbtree_model_param"]["num_parallel_tree"])
        trees_json = trees_json[: (int(attributes["best_iteration"]) + 1) * trees_per_round]
        notes.append(
            f"The trees after the best iteration, {int(attributes['best_iteration'])}, were dropped."
        )
    dart_weights = booster_json.get("weight_drop") or model_json.get("weight_drop") or [1.0] * len(trees_json)
    trees_by_score: list[list[BoosterTree]] = [[] for _ in range(score_count)]
    for tree_json, score_index, weight in zip(
        trees_json, model_json["tree_info"], dart_weights, strict=False
    ):
        trees_by_score[score_index].append(_read_tree(tree_json, float(np.float32(weight)), missing_value))
    return Booster(
        "xgboost",
        objective,
        link,
        _read_features(learner, model_json.get("cats", {}).get("enc", []), features),
        trees=[*round_trees for round_trees in zip(*trees_by_score, strict=True)],
        base_score=_read_base_score(parameters["base_score"], link, score_count),
        notes=tuple(notes),
    )


def _read_base_score(text: str, link: Link, score_count: int) -> tuple[float, ...]:
    """Return the initial raw scores. `text` has one number or a list, in the unit of the prediction unless `link` is a
    softmax.
    """
    values = _widen_float32([float(item) for item in text.strip("[]").split(",")])
    if link is Link.LOG:
        return (math.log(values[0]),)
    if link in (Link.LOGISTIC, Link.LOGIT):
        return (math.log(values[0] / (1 - values[0])),)
    return tuple(np.broadcast_to(values, score_count).tolist())


def _read_features(
    learner: _Json, encodings: Sequence[_Json], features: FeatureColumns
) -> list[EncodedFeature]:
    """Return the model's features. `encodings` has each one's pandas categories, or is empty if none were recorded."""
    feature_count = int(learner["learner_model_param"]["num_feature"])
    names = learner.get("feature_names") or [f"f{index}" for index in range(feature_count)]
    type_codes = learner.get("feature_types") or [""] * feature_count
    encoded_features = []
    for index, (column, type_code) in enumerate(
        zip(resolve_columns(names, features), type_codes, strict=True)
    ):
        categories = _read_categories(encodings[index]) if encodings else ()
        if type_code == _BOOLEAN_TYPE and column.is_pandas_category is None:
            categories = BOOLEAN_CATEGORIES
        encoded_features.append(
            make_encoded_feature(column.name, categories or column.categories, type_code == _CATEGORICAL_TYPE)
        )
    return encoded_features


def _read_categories(encoding: _Json) -> Sequence[Value]:
    """Return a feature's categories, which are a list of numbers, or the offsets of strings in a list of bytes."""
    if "offsets" not in encoding:
        return list(encoding["values"])
    text = bytes(byte & 0xFF for byte in encoding.get("utf8_bytes", encoding.get("values")))
    return [text[start:end].decode() for start, end in pairwise(encoding["offsets"])]


def _read_tree(tree_json: _Json, leaf_scale: float, missing_value: float) -> BoosterTree:
    """Return a tree's nodes, with the leaf values multiplied by `leaf_scale`."""
    values = _widen_float32(tree_json["split_conditions"])  # a split's threshold, or a leaf's value
    codes_by_node = {
        node_index: frozenset(tree_json["categories"][start : start + size])
        for node_index, start, size in zip(
            tree_json["categories_nodes"],
            tree_json["categories_segments"],
            tree_json["categories_sizes"],
            strict=True,
        )
    }
    missing_range = None
    if not math.isnan(missing_value):
        next_value = np.nextafter(np.float32(missing_value), np.float32(np.inf))
        missing_range = (
            _convert_float32_threshold(missing_value),
            _convert_float32_threshold(float(next_value)),
        )
    nodes: BoosterTree = []
    for index, (left, right) in enumerate(
        zip(tree_json["left_children"], tree_json["right_children"], strict=True)
    ):
        if left < 0:
            nodes.append(
                BoosterLeaf(leaf_scale * values[index], float(f"{tree_json['sum_hessian'][index]:.7g}"))
            )
            continue
        feature_index, gain = tree_json["split_indices"][index], float(tree_json["loss_changes"][index])
        default_branch = 0 if tree_json["default_left"][index] else 1
        if index in codes_by_node:  # the listed categories go right, which becomes branch 0
            codes = codes_by_node[index] - {missing_value}
            if default_branch and missing_value.is_integer():
                codes |= {int(missing_value)}
            nodes.append(
                BoosterSplit(feature_index, CategoryRule(codes, 1 - default_branch), gain, (right, left))
            )
        else:
            rule = ThresholdRule(_convert_float32_threshold(values[index]), default_branch, missing_range)
            nodes.append(BoosterSplit(feature_index, rule, gain, (left, right)))
    return nodes


def _convert_float32_threshold(threshold: float) -> Bound:
    """Return the bound that divides doubles as XGBoost's test `float32(x) < threshold` does.

    It is the midpoint between `threshold` and the float32 below it. The midpoint itself rounds to the even one.
    """
    upper = np.float32(threshold)
    midpoint = (float(np.nextafter(upper, np.float32(-np.inf))) + float(upper)) / 2
    return Bound(midpoint, strict=bool(np.float32(midpoint) == upper))


def _widen_float32(numbers: Sequence[float]) -> list[float]:
    """Return the exact values of the float32 `numbers`, of which JSON holds only the shortest decimal forms."""
    return list(np.array(numbers, np.float32).tolist())
