"""A forest or a boosted model: several trees, and how their outputs are aggregated.

For every aggregation, a row's scores are `initial_scores` plus the `compute_score_terms` of the node that
the row reaches in each tree. `link` then maps the scores to class probabilities or a numeric prediction.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from sqltree.model.schema import Feature, Target
from sqltree.model.split import Condition, ConditionTransform, Split
from sqltree.model.tree import Node, Tree


class Aggregation(StrEnum):
    """How an ensemble combines the outputs of its trees."""

    MEAN = "mean"  # the weighted mean of the trees' estimates
    VOTE = "vote"  # each tree adds its weight to the class that it predicts
    SUM = "sum"  # gradient boosting: tree i adds its node's value to score i % len(base_score)


class Link(StrEnum):
    """The function that maps an ensemble's scores to its prediction."""

    IDENTITY = "identity"  # the scores already are the class probabilities or the numeric prediction
    LOGISTIC = "logistic"  # one score: the log odds of the second class
    SOFTMAX = "softmax"  # one score for each class
    LOG = "log"  # one score: the logarithm of the numeric prediction
    LOGIT = "logit"  # one score: the log odds of a numeric prediction between 0 and 1


@dataclass(frozen=True)
class ValidationHistory:
    """An ensemble's error on rows that its trees were not fitted to.

    Attributes:
        row_source: "out of bag" or "validation".
        metric_name: The name of the loss, such as "error rate" or "log loss".
        errors: The metric after each boosting round, or a single value for the finished ensemble.
    """

    row_source: str
    metric_name: str
    errors: tuple[float, ...]


@dataclass(frozen=True)
class Ensemble:
    """Several trees whose outputs are aggregated into one prediction.

    Attributes:
        root: A leaf with the statistics of all training rows, like the root of a single tree.
        weights: The weight of each tree in a MEAN or VOTE; empty for equal weights.
        base_score: The scores to which the trees of a SUM add; empty for the other aggregations. The nodes
            of a SUM have no class counts, and their `value` is the increment.
        held_out: The out-of-bag or validation error, if training measured one.
        link: LOGISTIC or SOFTMAX for a SUM that predicts classes, and otherwise IDENTITY. A SUM that predicts a
            number can also have LOG or, if imported, LOGIT.
    """

    trees: tuple[Tree, ...]
    aggregation: Aggregation
    root: Node
    weights: tuple[float, ...] = ()
    base_score: tuple[float, ...] = ()
    held_out: ValidationHistory | None = None
    link: Link = Link.IDENTITY

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes of all trees, concatenated. Ids are unique only within a tree."""
        return tuple(*tree.nodes for tree in self.trees)

    @cached_property
    def leaves(self) -> tuple[Node, ...]:
        return tuple(*tree.leaves for tree in self.trees)

    @property
    def splits(self) -> list[Split]:
        return [*tree.splits for tree in self.trees]

    @property
    def conditions(self) -> list[Condition]:
        return [*tree.conditions for tree in self.trees]

    @cached_property
    def used_features(self) -> set[Feature]:
        return {*tree.used_features for tree in self.trees}

    @property
    def depth(self) -> int:
        """The depth of the deepest tree."""
        return max((tree.depth for tree in self.trees), default=0)

    @property
    def has_single_leaf(self) -> bool:
        """Whether scoring assigns each row a single leaf id: always False, because a row reaches one leaf per tree."""
        return False

    @property
    def has_fractional_routing(self) -> bool:
        return any(tree.has_fractional_routing for tree in self.trees)

    @property
    def is_additive(self) -> bool:
        """Whether the trees add increments to `base_score`, as in gradient boosting."""
        return self.aggregation is Aggregation.SUM

    @property
    def initial_scores(self) -> tuple[float, ...]:
        """The scores before any tree contributes: `base_score` in gradient boosting, and zeros if trees average or
        vote.
        """
        return self.base_score or (0.0,) * len(self.root.estimate)

    @cached_property
    def normalized_weights(self) -> tuple[float, ...]:
        """The weight of each tree in an ensemble that averages or votes, scaled to sum to 1."""
        weights = self.weights or (1.0,) * len(self.trees)
        total_weight = sum(weights)
        return tuple(weight / total_weight for weight in weights)

    def iter_tree_indices(self, score_index: int) -> Iterator[int]:
        """Iterate over the indices of the trees that add to the raw score (one per class, or a single one) at
        `score_index`.

        In multiclass gradient boosting these are the trees of one class. Otherwise they are all the trees.
        """
        tree_index_stride = len(self.base_score) or 1
        return iter(range(score_index % tree_index_stride, len(self.trees), tree_index_stride))

    def compute_score_terms(self, tree_index: int, node: Node, target: Target) -> tuple[float, ...]:
        """Return the amount that `node`, of the tree at `tree_index`, adds to each raw score (one per class, or a
        single one).

        That is its leaf value in gradient boosting, its prediction times the tree's weight if trees are averaged, or
        the tree's weight for the predicted class if trees vote.
        """
        score_indices = range(len(self.initial_scores))
        if self.is_additive:
            tree_score_index = tree_index % len(score_indices)
            return tuple(
                node.value if score_index == tree_score_index else 0.0 for score_index in score_indices
            )
        tree_weight = self.normalized_weights[tree_index]
        if self.aggregation is Aggregation.MEAN:
            return tuple(tree_weight * node_prediction for node_prediction in node.estimate)
        class_index = target.choose_class(node.estimate)
        return tuple(tree_weight if score_index == class_index else 0.0 for score_index in score_indices)

    def map_conditions(self, transform: ConditionTransform) -> Ensemble:
        """Return a copy with `transform` applied to every condition of every tree."""
        return replace(self, trees=tuple(tree.map_conditions(transform) for tree in self.trees))
