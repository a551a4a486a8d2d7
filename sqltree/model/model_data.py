"""The complete result of training: the tree, ensemble or rule set, with its schema and metadata."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from numbers import Integral
from typing import Any

from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.model.calibration import IntervalCalibration
from sqltree.model.distributions import TrainingDistributions
from sqltree.model.ensemble import Ensemble
from sqltree.model.related import Related, RelatedDerivation, RelatedTable
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import Feature, FeatureType, InputColumn, Target, Value
from sqltree.model.split import InSet
from sqltree.model.tree import Node, Tree
from sqltree.model.validation_summary import ValidationSummary

# All three have the members root, nodes, leaves, trees, splits, conditions, used_features, depth,
# has_single_leaf, has_fractional_routing and map_conditions.
ModelBody = Tree | Ensemble | RuleSet


class NodeOutput(Enum):
    """The kind of prediction that a model's nodes store: class probabilities, a mean, or a boosting score increment."""

    PROBABILITIES = auto()  # one for each class
    MEAN = auto()  # of a regression target
    SCORE_INCREMENT = auto()  # the amount that a gradient-boosted tree adds to a score


@dataclass(frozen=True)
class CpTableRow:
    """One subtree in the cost-complexity pruning sequence, as in rpart's cp table. Errors are means over rows."""

    cp: float
    leaf_count: int
    training_error: float
    validation_error: float | None = None
    standard_error: float | None = None
    is_chosen: bool = False


@dataclass(frozen=True, repr=False)
class ModelData:
    """The data of a trained model. The subclass `sqltree.Model` adds the methods for users.

    Attributes:
        options: The training options that the user passed, converted to JSON types.
        rows_left_out: The number of rows excluded from training, by reason.
        columns_left_out: The reason for excluding each column that is not a feature, by column name.
        subtrees: The cost-complexity pruning sequence, if one was computed.
        notes: Messages from training for the user.
        label: The positive class, one of `target.classes`, or None if training had none.
        validation: How training validated, or None if the model's JSON does not record it.
        calibration: The held-out residuals from which prediction intervals derive, or None without any.
        distributions: The training rows' histograms for drift monitoring, or None if the JSON does not record them.
        related_sources: The source to read for a related table, by name, in place of its stored relation. It is not
            in the model's JSON.
        source: The table name, path or query that training read, if known. It is not in the model's JSON.
    """

    algorithm: str
    target: Target
    features: tuple[Feature, ...]
    body: ModelBody
    options: dict[str, Any] = field(default_factory=dict)
    rows_left_out: dict[str, int] = field(default_factory=dict)
    columns_left_out: dict[str, str] = field(default_factory=dict)
    subtrees: tuple[CpTableRow, ...] = ()
    notes: tuple[str, ...] = ()
    label: Value | None = None
    validation: ValidationSummary | None = None
    calibration: IntervalCalibration | None = None
    distributions: TrainingDistributions | None = None
    related_sources: Mapping[str, object] = field(default_factory=dict, compare=False)
    source: str | None = field(default=None, compare=False)

    @property
    def is_imported(self) -> bool:
        """Whether another library trained the model, so that it has no training options or exact row counts."""
        return self.algorithm in ("lightgbm", "xgboost")

    @property
    def exposure_name(self) -> str | None:
        """The column per unit of which the model predicts its target, or None if it predicts the target itself."""
        return self.options.get("exposure")

    @property
    def tree(self) -> Tree:
        """The model's only tree. Raises `SqltreeError` for an ensemble or a rule set."""
        if isinstance(self.body, RuleSet):
            raise SqltreeError("This needs a tree, and the model is a rule set. Train it without rules=True.")
        if isinstance(self.body, Ensemble):
            raise SqltreeError(
                f"This needs a single tree, and the {self.algorithm} model has {len(self.trees)}. "
                "Train one with algorithm='auto'."
            )
        return self.body

    @property
    def trees(self) -> tuple[Tree, ...]:
        """All the model's trees; empty for a rule set."""
        return self.body.trees

    @property
    def root(self) -> Node:
        """The node with the statistics of all training rows."""
        return self.body.root

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes of all trees, or one node per rule. Except in an ensemble, a node's index equals its id."""
        return self.body.nodes

    @property
    def has_single_leaf(self) -> bool:
        """Whether scoring assigns each row one node id, which is false only for an ensemble."""
        return self.body.has_single_leaf

    @property
    def n_leaves(self) -> int:
        """The number of leaves in all trees, or the number of rules including the default rule."""
        return len(self.body.leaves)

    @property
    def depth(self) -> int:
        """The depth of the deepest tree, or the largest number of conditions in a rule."""
        return self.body.depth

    @property
    def used_features(self) -> tuple[Feature, ...]:
        """The features that the model's SQL reads, in the order of `features`."""
        used_feature_set = self.body.used_features
        return tuple(feature for feature in self.features if feature in used_feature_set)

    @property
    def input_columns(self) -> tuple[InputColumn, ...]:
        """The source columns from which `features` are computed."""
        return list_source_columns(self.features)

    @property
    def used_input_columns(self) -> tuple[InputColumn, ...]:
        """The source columns that the model's SQL reads, which a scored source must have."""
        return list_source_columns(self.used_features)

    @property
    def related_derivations(self) -> list[RelatedDerivation]:
        """The aggregates of related rows that the model's SQL reads."""
        return list_related_derivations(self.used_features) if list_related_derivations(self.features) else []

    @property
    def related_tables(self) -> tuple[RelatedTable, ...]:
        """The related tables that the model's SQL reads."""
        return tuple(dict.fromkeys(derivation.table for derivation in self.related_derivations))

    @property
    def node_output(self) -> NodeOutput:
        """The kind of prediction that a node stores: the mean of a regression target, or class probabilities.

        For an ensemble this describes only `root`, because the nodes of boosted trees hold score increments.
        """
        return NodeOutput.MEAN if self.target.is_regression else NodeOutput.PROBABILITIES

    @property
    def node_classes(self) -> tuple[Value, ...]:
        """The class labels in the order of a node's `class_counts` and `estimate`; empty if nodes predict one number."""
        return self.target.classes if self.node_output is NodeOutput.PROBABILITIES else ()

    def may_have_had_nulls(self, feature: Feature) -> bool:
        """Return False if the model records that no training row lacked `feature`, and otherwise True."""
        distribution = self.distributions and self.distributions.features.get(feature.name)
        return not distribution or distribution.counts[0] > 0

    def get_prediction(self, node: Node) -> Value:
        """Return what `node` predicts: the label with the highest expected payoff, or else the node's numeric value."""
        if self.node_output is NodeOutput.PROBABILITIES:
            return self.target.decisions[self.target.choose_decision(node.estimate)]
        return node.value


@dataclass(frozen=True, repr=False)
class BoostedTreeData(ModelData):
    """One tree of a gradient-boosted ensemble, whose nodes hold score increments and not target values."""

    @property
    def node_output(self) -> NodeOutput:
        return NodeOutput.SCORE_INCREMENT


def list_related_derivations(features: Iterable[Feature]) -> list[RelatedDerivation]:
    """Return the derivations of those `features` that aggregate related rows."""
    return [feature.derivation for feature in features if isinstance(feature.derivation, RelatedDerivation)]


def list_source_columns(features: Iterable[Feature]) -> tuple[InputColumn, ...]:
    """Return the distinct columns that a source needs for `features`, including those that select related rows."""
    columns: list[InputColumn] = []
    for feature in features:
        derivation = feature.derivation
        columns += (
            derivation.table.case_columns
            if isinstance(derivation, RelatedDerivation)
            else feature.input_columns
        )
    return tuple(dict.fromkeys(columns))


def bind_related_sources[Data: ModelData](model: Data, sources: object, *other_models: ModelData) -> Data:
    """Return `model` reading its related tables from `sources`: {name: a source, or its declaration}, or None.

    As text, that is JSON or `name=source`. Raise `SqltreeError` for a name that neither `model` nor one of
    `other_models` was trained with.
    """
    if sources is None:
        return model
    if isinstance(sources, str) and (assignment := re.fullmatch(r"([^{=]+)=(.+)", sources, re.DOTALL)):
        sources = {assignment[1]: assignment[2]}
    elif isinstance(sources, str):
        with suppress(ValueError):
            sources = json.loads(sources)
    if not isinstance(sources, Mapping):
        raise SqltreeError(
            "related must map the name of each related table to a source, as in {'orders': 'orders'}."
        )
    models: list[ModelData] = [model, *other_models]
    table_names = {
        *(name for each in models for name in each.options.get("related", ())),
        *(derivation.table.name for derivation in list_related_derivations(model.features)),
    }
    bound_sources = dict(model.related_sources)
    for name, source in sources.items():
        if name not in table_names:
            raise make_not_found_error("related table", name, table_names, "the model")
        arguments = vars(source) if isinstance(source, Related) else source
        bound_sources[name] = arguments.get("source", name) if isinstance(arguments, dict) else source
    return replace(model, related_sources=bound_sources)


def check_no_related_tables(model: ModelData, operation: str) -> None:
    """Raise `SqltreeError` if `model` reads a related table, which `operation`, such as "to_sql", cannot join."""
    if tables := model.related_tables:
        raise SqltreeError(
            f"The model reads the related table {tables[0].name!r}, and {operation} cannot hold a join. Use predict, "
            "whose result has .sql and .to_view(), or to_dbt, or the table function of a saved model."
        )


def select_tree(model: ModelData, tree_index: int | None) -> ModelData:
    """Return a model whose body is the tree of `model` at the 0-based `tree_index`.

    If `tree_index` is None, return `model` itself, which must then be a single tree or a rule set.
    """
    body, tree_count = model.body, len(model.trees)
    if tree_index is None:
        if isinstance(body, Ensemble):
            raise SqltreeError(
                f"The {model.algorithm} model has {tree_count} trees. "
                f"Choose one with tree= (or --tree), from 0 to {tree_count - 1}."
            )
        return model
    if not isinstance(tree_index, Integral) or not 0 <= tree_index < tree_count:
        error_hint = (
            f"The model's trees are 0 to {tree_count - 1}." if tree_count > 1 else "The model is no ensemble."
        )
        raise SqltreeError(f"There is no tree {tree_index!r}. {error_hint}")
    single_tree_model = replace(model, body=model.trees[tree_index])
    if isinstance(body, Ensemble) and body.is_additive:
        return BoostedTreeData(**vars(single_tree_model))
    return single_tree_model


def get_positive_class(model: ModelData) -> int:
    """Return the index, in `model.target.classes`, of the positive class for metrics such as precision and lift.

    That is the class that the user chose in training (`model.label`). Without one, it is 1 or true if the classes are
    0 and 1 or booleans, and otherwise the rarest class.
    """
    return find_positive_class(model.target.classes, model.root.class_counts, model.label)


def find_positive_class(classes: Sequence[Value], class_counts: Sequence[float], label: Value | None) -> int:
    """Return the index in `classes` of `label`, or else of 1 if the classes are 0 and 1, or else of the rarest."""
    if label is not None:
        return classes.index(label)
    if set(classes) == {0, 1}:
        return classes.index(1)
    return min(reversed(range(len(classes))), key=class_counts.__getitem__)


def list_tested_values(model: ModelData) -> dict[Feature, set[Value]]:
    """Return, for each feature that `model` reads, the categories that its conditions name."""
    values_by_feature: dict[Feature, set[Value]] = {feature: set() for feature in model.used_features}
    if any(feature.feature_type is not FeatureType.NUMERIC for feature in values_by_feature):
        for condition in model.body.conditions:
            if isinstance(condition, InSet):
                values_by_feature[condition.feature].update(condition.values)
    return values_by_feature


def resolve_label(model: ModelData, label: object) -> Value | None:
    """Return the target class that equals `label` or has the same text, or None if `label` is None.

    Raise `SqltreeError` if there is no such class, or if `model` is a regression model.
    """
    if label is None:
        return None
    if model.target.is_regression:
        raise SqltreeError(
            f"label={label!r} names a class, but the model predicts the number {model.target.name!r}. "
            "Leave it out."
        )
    return model.target.classes[model.target.get_class_index(label)]


def compute_retained_sum(model: ModelData, node: Node, get_sum: Callable[[Node], float]) -> float:
    """Return an additive statistic, such as the row count, of the training rows that reached `node` but none of its
    children.

    `get_sum` returns the statistic of all rows at a node. The result is `get_sum(node)` minus its total over the
    children, or 0 if the two differ only by rounding error.
    """
    children_sum = math.fsum(get_sum(model.nodes[child_id]) for child_id in node.children)
    return 0.0 if math.isclose(get_sum(node), children_sum) else get_sum(node) - children_sum
