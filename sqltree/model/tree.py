"""An immutable decision tree and its nodes."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from sqltree.model.schema import Feature
from sqltree.model.split import CandidateSplit, Condition, ConditionTransform, Split

# Training keeps a missing-value bitmask with one bit per level in a BIGINT. Every engine also accepts CASE
# expressions that nest this deep.
MAX_DEPTH = 60


class StopReason(StrEnum):
    """Why a leaf was not split. The values are stored in model files and catalogs."""

    PURE = "pure"
    MAX_DEPTH = "max_depth"
    MAX_LEAVES = "max_leaves"
    MIN_SPLIT = "min_split"
    MIN_LEAF = "min_leaf"
    IDENTICAL = "identical"  # no feature varies among the node's rows
    MONOTONE = "monotone"  # every split with a gain would violate a monotonic constraint
    SMALL_BRANCH = "small_branch"  # C4.5: each threshold leaves a branch below C4.5's own minimum size
    NO_GAIN = "no_gain"
    NOT_SIGNIFICANT = "not_significant"
    CP = "cp"
    COLLAPSED = "collapsed"  # C4.5: the subtree did not reduce the training errors
    PRUNED = "pruned"
    CUT = "cut"  # the user made the node a leaf
    NOT_GROWN = "not_grown"  # a child of a forced split that has not been grown yet


class RuledOutReason(StrEnum):
    """Why C4.5 could not choose a feature at a node. The values are stored in model files."""

    BELOW_AVERAGE_GAIN = "average_gain"
    MDL_PENALTY = "mdl_penalty"  # the gain does not exceed the cost of choosing a threshold or groups
    MONOTONE = "monotone"
    SMALL_BRANCH = "small_branch"
    CONSTANT = "constant"


type RuledOutFeatures = tuple[tuple[str, RuledOutReason], ...]  # (feature name, reason) pairs


@dataclass(frozen=True)
class Node:
    """A node of a tree, with the statistics of its training rows.

    Attributes:
        id: The node's index in `Tree.nodes`.
        row_count: The total weight of its training rows.
        estimate: The predicted class probabilities, after any priors or shrinkage. A regression node or a
            node of a boosted tree has a single number, which `value` returns.
        class_counts: The total weight of each class; empty if `estimate` is a single number.
        variance: The variance of a regression target.
        children: The ids of the children, in the order of `split.branches`.
        candidates: The competing splits, with the chosen one first.
        complexity: The complexity parameter (cp) at which pruning removes this node's split.
        mean: The observed mean of a regression target, if shrinkage made `estimate` differ from it.
        ruled_out: The features that C4.5's rules excluded from the choice of a split.
    """

    id: int
    row_count: float
    estimate: tuple[float, ...]
    class_counts: tuple[float, ...] = ()
    variance: float | None = None
    split: Split | None = None
    children: tuple[int, ...] = ()
    stop_reason: StopReason | None = None
    candidates: tuple[CandidateSplit, ...] = ()
    complexity: float | None = None
    mean: float | None = None
    ruled_out: RuledOutFeatures = ()

    @property
    def value(self) -> float:
        """The prediction of a regression node, or the score increment of a node of a boosted tree."""
        return self.estimate[0]

    @property
    def observed_mean(self) -> float:
        """The mean of a regression target over the node's training rows, before shrinkage."""
        return self.value if self.mean is None else self.mean

    @property
    def observed_estimate(self) -> list[float]:
        """The class proportions of the node's training rows, or their mean target, without priors or shrinkage."""
        if self.mean is not None:
            return [self.mean]
        total_weight = sum(self.class_counts)
        return (
            [class_weight / total_weight for class_weight in self.class_counts]
            if total_weight > 0
            else list(self.estimate)
        )

    @property
    def has_adjusted_estimate(self) -> bool:
        """Whether priors or shrinkage made the node's prediction differ from its observed class proportions or mean."""
        estimate_pairs = zip(self.observed_estimate, self.estimate, strict=True)
        return not all(
            abs(observed_value - predicted_value) < 1e-9 for observed_value, predicted_value in estimate_pairs
        )

    @property
    def standard_deviation(self) -> float | None:
        return None if self.variance is None else math.sqrt(max(self.variance, 0))

    def map_conditions(self, transform: ConditionTransform) -> Node:
        """Return a copy with `transform` applied to every condition of the split and the candidate splits."""
        candidates = tuple(
            replace(candidate_split, branches=tuple(map(transform, candidate_split.branches)))
            for candidate_split in self.candidates
        )
        return replace(self, split=self.split and self.split.map_conditions(transform), candidates=candidates)


@dataclass(frozen=True)
class Tree:
    """A decision tree. `nodes` is in depth-first preorder and indexed by node id, so the root has id 0."""

    nodes: tuple[Node, ...]

    @property
    def root(self) -> Node:
        return self.nodes[0]

    @property
    def trees(self) -> tuple[Tree, ...]:
        return (self,)

    @cached_property
    def leaves(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if not node.children)

    @property
    def splits(self) -> list[Split]:
        return [node.split for node in self.nodes if node.split]

    @property
    def conditions(self) -> list[Condition]:
        """Every condition that scoring tests, including those of surrogates."""
        return [arm.condition for split in self.splits for arm in split.build_case_arms() if arm.condition]

    @cached_property
    def used_features(self) -> set[Feature]:
        return {condition.feature for condition in self.conditions}

    @cached_property
    def parents(self) -> dict[int, int]:
        """A mapping from each node's id to its parent's id. The root is omitted."""
        return {child_id: node.id for node in self.nodes for child_id in node.children}

    @cached_property
    def depths(self) -> tuple[int, ...]:
        """The depth of each node, indexed by id. The root has depth 0."""
        depths = [0]
        for node in self.nodes[1:]:
            depths.append(depths[self.parents[node.id]] + 1)
        return tuple(depths)

    @property
    def depth(self) -> int:
        return max(self.depths)

    @property
    def has_single_leaf(self) -> bool:
        """Whether scoring assigns each row a single node id: always True for a tree, unlike an ensemble."""
        return True

    @cached_property
    def has_fractional_routing(self) -> bool:
        """Whether some split sends a missing or unseen value down every branch."""
        return any(split.has_fractional_routing for split in self.splits)

    def get_children(self, node: Node) -> list[Node]:
        return [self.nodes[child_id] for child_id in node.children]

    def get_subtree_ids(self, node: Node) -> range:
        """Return the ids of `node` and all its descendants, which are contiguous in depth-first order."""
        last_descendant = node
        while last_descendant.children:
            last_descendant = self.nodes[last_descendant.children[-1]]
        return range(node.id, last_descendant.id + 1)

    def get_path(self, node: Node) -> list[tuple[Split, int]]:
        """Return the splits from the root down to `node`, each with the index of the branch taken."""
        split_branch_pairs = []
        while node.id:
            parent = self.nodes[self.parents[node.id]]
            assert parent.split
            split_branch_pairs.append((parent.split, parent.children.index(node.id)))
            node = parent
        return split_branch_pairs[::-1]

    def compute_branch_fractions(self, node: Node) -> list[float]:
        """Return the fraction of training rows that went to each child of `node`. The fractions sum to 1.

        They weight the children's predictions for a row whose missing value sends it down every branch.
        """
        row_counts = [child.row_count for child in self.get_children(node)]
        total_row_count = sum(row_counts)
        return [
            row_count / total_row_count if total_row_count else 1 / len(row_counts)
            for row_count in row_counts
        ]

    def map_conditions(self, transform: ConditionTransform) -> Tree:
        """Return a copy with `transform` applied to every condition of every node."""
        return Tree(tuple(node.map_conditions(transform) for node in self.nodes))
