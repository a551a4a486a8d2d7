"""Reading LightGBM's text format, which `Booster.save_model` and `Booster.model_to_string` write."""

import json
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sqltree.errors import SqltreeError
from sqltree.importers.booster import Booster, BoosterLeaf, BoosterSplit, BoosterTree
from sqltree.importers.columns import FeatureColumns, resolve_columns
from sqltree.importers.pandas_categories import TrainingRange, match_category_lists
from sqltree.importers.splits import (
    CategoryRule,
    EncodedFeature,
    SplitRule,
    ThresholdRule,
    make_encoded_feature,
)
from sqltree.model.ensemble import Link
from sqltree.model.serialization.scalars import check_condition
from sqltree.model.split import Bound

_CUSTOM_OBJECTIVE = "custom"  # LightGBM then predicts the raw score
_IDENTITY_OBJECTIVES = (
    *("regression", "regression_l1", "huber", "fair", "quantile", "mape"),
    *("lambdarank", "rank_xendcg", _CUSTOM_OBJECTIVE),
)
_LINKS_BY_OBJECTIVE = {
    **dict.fromkeys(_IDENTITY_OBJECTIVES, Link.IDENTITY),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), Link.LOG),
    "cross_entropy": Link.LOGIT,
    "binary": Link.LOGISTIC,
    "multiclass": Link.SOFTMAX,
}

# The fields of a split's `decision_type`: two flags, and above them the kind of missing value.
_CATEGORICAL_FLAG, _DEFAULT_LEFT_FLAG = 1, 2
_NO_MISSING_TYPE, _ZERO_MISSING_TYPE = 0, 1
# LightGBM reads every number in this range as 0.
_ZERO_LIMIT = float(np.float32(1e-35))
_ZERO_RANGE = Bound(-_ZERO_LIMIT, strict=True), Bound(_ZERO_LIMIT)

type _Fields = Mapping[str, str]  # the `key=value` lines of the header or of one tree


def is_lightgbm_file(content: bytes) -> bool:
    return content.startswith((b"tree\n", b"tree\r\n"))


def read_lightgbm(content: bytes, features: FeatureColumns) -> Booster:
    """Return the model in the text file `content`. `features` names its input columns, if the model's names do not."""
    tree_text, end_marker, trailer = content.decode().replace("\r\n", "\n").partition("\nend of trees\n")
    check_condition(end_marker, "the file is incomplete")
    header, *tree_fields = (
        dict(re.findall(r"(?m)^(\w+)=?(.*)$", section)) for section in re.split(r"(?m)^Tree=\d+$", tree_text)
    )
    objective, *objective_parameters = header.get("objective", _CUSTOM_OBJECTIVE).split()
    link, score_count = _LINKS_BY_OBJECTIVE.get(objective), int(header["num_tree_per_iteration"])
    if link is None or (score_count > 1) != (link is Link.SOFTMAX):
        raise SqltreeError(
            f"LightGBM's objective {objective!r} cannot be imported"
            + (f" with {score_count} outputs." if link else f". Use one of {', '.join(_LINKS_BY_OBJECTIVE)}.")
        )
    if "sqrt" in objective_parameters:
        raise SqltreeError("A model with reg_sqrt=true cannot be imported: it squares the sum of its trees.")
    if any(fields.get("is_linear") == "1" for fields in tree_fields):
        raise SqltreeError("A model with linear_tree=true cannot be imported: its leaves are not constants.")
    leaf_scale = float(dict(parameter.split(":") for parameter in objective_parameters).get("sigmoid", 1))
    if "average_output" in header and tree_fields:  # a random forest
        leaf_scale /= len(tree_fields) // score_count
    trees = [_read_tree(fields, leaf_scale) for fields in tree_fields]
    encoded_features = _read_features(header, trailer, trees, features)
    return Booster("lightgbm", objective, link, encoded_features, trees, base_score=(0.0,) * score_count)


def _read_features(
    header: _Fields, trailer: str, trees: Sequence[BoosterTree], features: FeatureColumns
) -> list[EncodedFeature]:
    """Return the model's features. `trailer`, the text after the trees, has its parameters and pandas categories."""
    columns = resolve_columns(header["feature_names"].split(" "), features)
    declared_indices = "".join(re.findall(r"(?m)^\[categorical_feature: (.*)\]$", trailer)).split(",")
    ranges = [
        _parse_range(range_text, str(index) in declared_indices)
        for index, range_text in enumerate(header["feature_infos"].split())
    ]
    category_lists = json.loads("".join(re.findall(r"(?m)^pandas_categorical:(.*)$", trailer)) or "null")
    used_indices = {node.feature_index for tree in trees for node in tree if isinstance(node, BoosterSplit)}
    categories_by_index = match_category_lists(category_lists or (), columns, ranges, used_indices)
    return [
        make_encoded_feature(
            column.name, categories_by_index.get(index, column.categories), training_range.is_categorical
        )
        for index, (column, training_range) in enumerate(zip(columns, ranges, strict=True))
    ]


def _parse_range(range_text: str, is_declared_categorical: bool) -> TrainingRange:
    """Parse an item of `feature_infos`: "none", a numeric range such as "[0:9]", or codes such as "-1:2:0"."""
    if range_text == "none":
        return TrainingRange(0.0, 0.0, is_declared_categorical)
    values = list(map(float, range_text.strip("[]").split(":")))
    is_categorical = not range_text.startswith("[")
    return TrainingRange(0.0 if is_categorical else min(values), max(values), is_categorical)


def _read_tree(fields: _Fields, leaf_scale: float) -> BoosterTree:
    """Return a tree's splits followed by its leaves, whose values are multiplied by `leaf_scale`."""

    def read_numbers[T](key: str, parse_number: Callable[[str], T]) -> list[T]:
        return list(map(parse_number, fields.get(key, "").split()))

    split_count = int(fields["num_leaves"]) - 1
    word_offsets, words = read_numbers("cat_boundaries", int), read_numbers("cat_threshold", int)
    nodes: BoosterTree = []
    for feature_index, gain, threshold, decision_type, *children in zip(
        read_numbers("split_feature", int),
        read_numbers("split_gain", float),
        read_numbers("threshold", float),
        read_numbers("decision_type", int),
        read_numbers("left_child", int),
        read_numbers("right_child", int),
        strict=True,
    ):
        rule: SplitRule
        if decision_type & _CATEGORICAL_FLAG:  # the threshold is the index of a bit set of 32-bit words
            bit_set = np.array(words[word_offsets[int(threshold)] : word_offsets[int(threshold) + 1]], "<u4")
            codes = np.flatnonzero(np.unpackbits(bit_set.view(np.uint8), bitorder="little"))
            rule = CategoryRule(frozenset(codes.tolist()), missing_branch=1)
        else:
            rule = _make_threshold_rule(threshold, decision_type)
        # A negative child is the bitwise complement of a leaf's index.
        left, right = (child if child >= 0 else split_count + ~child for child in children)
        nodes.append(BoosterSplit(feature_index, rule, gain, (left, right)))
    leaves = zip(read_numbers("leaf_value", float), read_numbers("leaf_count", float) or [0.0], strict=True)
    return nodes + [BoosterLeaf(leaf_scale * value, row_count) for value, row_count in leaves]


def _make_threshold_rule(threshold: float, decision_type: int) -> ThresholdRule:
    """Return the rule of the split `x <= threshold`, with the treatment of missing values in `decision_type`."""
    bound = _ZERO_RANGE[threshold >= 0] if abs(threshold) <= _ZERO_LIMIT else Bound(threshold)
    missing_type = decision_type >> 2
    if missing_type == _NO_MISSING_TYPE:  # NaN is read as 0
        return ThresholdRule(bound, missing_branch=int(threshold < 0))
    default_branch = 0 if decision_type & _DEFAULT_LEFT_FLAG else 1
    return ThresholdRule(bound, default_branch, _ZERO_RANGE if missing_type == _ZERO_MISSING_TYPE else None)
