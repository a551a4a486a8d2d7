"""The mutable tree that growth and pruning work on, whose splits refer to bin indices.

`tree_builder.py` converts it to the immutable `sqltree.model.tree.Tree`, whose splits refer to feature
values.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sqltree.learn.arrays import Floats, Ints
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.parameters import TrainingParameters
from sqltree.model.forced_splits import ForcedSplit
from sqltree.model.schema import FeatureType
from sqltree.model.split import Bound, Condition, Destination, InSet, Interval, MissingPolicy
from sqltree.model.tree import RuledOutFeatures, StopReason

NO_BRANCH = -1  # the branch index of a bin that a split does not assign
NO_FEATURE = -1  # the feature index of a node for which no split was chosen


@dataclass(frozen=True, eq=False)
class BinSplit:
    """An assignment of one feature's bins to the branches of a node.

    Attributes:
        listed_bins, listed_branches: The bins that are assigned individually, in ascending order, and the
            branch of each. These are categories, the missing bin and special bins.
        range_branches: The branch of each range of an ordered feature's regular bins, from lowest to highest.
        range_ends: The last bin of each range except the highest.
        thresholds: The threshold after each range except the highest; None for an ordinal feature.
    """

    feature_index: int
    branch_count: int
    listed_bins: Ints
    listed_branches: Ints
    range_branches: tuple[int, ...] = ()
    range_ends: tuple[int, ...] = ()
    thresholds: tuple[Bound | None, ...] = ()

    @property
    def missing_branch(self) -> int:
        """The index of the branch that takes missing values, or NO_BRANCH if this split assigns them none."""
        return (
            int(self.listed_branches[0]) if len(self.listed_bins) and self.listed_bins[0] == 0 else NO_BRANCH
        )

    def map_bins_to_branches(self, bin_mapper: BinMapper, bin_window: tuple[int, int] | None = None) -> Ints:
        """Return the branch index, or NO_BRANCH, of each bin of the split's feature.

        `bin_window` is an inclusive range of value bins that spans all the split's thresholds. If it is given, the
        result omits the bins outside it, except those of missing and special values.
        """
        run_lengths = [bin_mapper.bin_count]
        if self.range_branches:
            low_bin, high_bin = bin_window or (bin_mapper.first_regular_bin, bin_mapper.bin_count - 1)
            range_sizes = (
                range_end - previous_range_end
                for previous_range_end, range_end in pairwise((low_bin - 1, *self.range_ends, high_bin))
            )
            run_lengths = [bin_mapper.first_regular_bin, *range_sizes]
        branch_by_bin = np.array([NO_BRANCH, *self.range_branches]).repeat(np.array(run_lengths))
        branch_by_bin[self.listed_bins] = self.listed_branches
        return branch_by_bin

    def keep_branches(self, kept_branches: list[int]) -> BinSplit:
        """Return this categorical split with only the ascending `kept_branches`, renumbered from 0."""
        is_kept = np.isin(self.listed_branches, kept_branches)
        return replace(
            self,
            branch_count=len(kept_branches),
            listed_bins=self.listed_bins[is_kept],
            listed_branches=np.searchsorted(kept_branches, self.listed_branches[is_kept]),
        )

    def build_conditions(self, bin_mapper: BinMapper) -> tuple[Condition, ...]:
        """Return the condition on feature values that selects each branch."""
        feature, all_special_values = bin_mapper.feature, bin_mapper.special_values
        missing_branch = self.missing_branch
        branch_bins: list[list[int]] = [[] for _ in range(self.branch_count)]
        for bin_index, branch_index in zip(
            self.listed_bins.tolist(), self.listed_branches.tolist(), strict=True
        ):
            if bin_index:
                branch_bins[branch_index].append(bin_index)
        conditions: list[Condition] = []
        for branch_index, bin_indices in enumerate(branch_bins):
            includes_missing = branch_index == missing_branch
            branch_special_values = (
                tuple(all_special_values[bin_index - 1] for bin_index in bin_indices)
                if all_special_values
                else ()
            )
            if branch_index not in self.range_branches:
                conditions.append(
                    InSet(
                        feature,
                        branch_special_values or bin_mapper.get_bin_values(bin_indices),
                        False,
                        includes_missing,
                    )
                )
                continue
            range_index = self.range_branches.index(branch_index)
            if feature.feature_type is FeatureType.ORDINAL:
                range_boundaries = (0, *self.range_ends, bin_mapper.bin_count - 1)
                ordinal_values = bin_mapper.get_bin_values(
                    range(range_boundaries[range_index] + 1, range_boundaries[range_index + 1] + 1)
                )
                conditions.append(InSet(feature, ordinal_values, False, includes_missing))
            else:
                lower_bound, upper_bound = (None, *self.thresholds, None)[range_index : range_index + 2]
                interval = Interval(feature, lower_bound, upper_bound, includes_missing)
                conditions.append(
                    interval.assign_special_codes(all_special_values, branch_special_values)
                    if all_special_values
                    else interval
                )
        return tuple(conditions)


def build_bin_splits(
    feature_indices: Sequence[int],
    bin_mappers: Sequence[BinMapper],
    bin_counts: Ints,
    bins: Ints,
    branches: Ints,
    threshold_rule: str,
) -> list[BinSplit]:
    """Build several splits at once from the branch that each non-empty bin was assigned.

    Split i is on feature `feature_indices[i]`, has the mapper `bin_mappers[i]`, and takes the next `bin_counts[i]`
    elements of `bins` (ascending) and of `branches` (NO_BRANCH where unassigned).
    """
    if not feature_indices:
        return []
    split_indices = np.arange(len(feature_indices) + 1)
    owner_split_indices = split_indices[:-1].repeat(bin_counts)  # the split that each element belongs to
    branch_counts = (np.maximum.reduceat(branches, np.cumsum(bin_counts) - bin_counts) + 1).tolist()
    listed_bin_limits = [
        bin_mapper.first_regular_bin if bin_mapper.is_ordered else bin_mapper.bin_count
        for bin_mapper in bin_mappers
    ]
    is_individually_assigned = bins < np.repeat(listed_bin_limits, bin_counts)
    is_assigned = branches != NO_BRANCH

    listed_indices = np.flatnonzero(is_assigned & is_individually_assigned)
    listed_bins, listed_branches = bins[listed_indices], branches[listed_indices]
    listed_starts = owner_split_indices[listed_indices].searchsorted(split_indices).tolist()

    range_bin_indices = np.flatnonzero(is_assigned & ~is_individually_assigned)
    bins = bins[range_bin_indices]
    branches = branches[range_bin_indices]
    owner_split_indices = owner_split_indices[range_bin_indices]
    range_last_indices = np.flatnonzero(
        (np.diff(owner_split_indices, append=-1) != 0) | (np.diff(branches, append=-1) != 0)
    )
    range_starts = owner_split_indices[range_last_indices].searchsorted(split_indices).tolist()
    range_branches = branches[range_last_indices].tolist()
    # Each range's last non-empty bin, paired with the next range's first.
    adjacent_bins = list(
        zip(
            bins[range_last_indices].tolist(),
            bins.take(range_last_indices + 1, mode="clip").tolist(),
            strict=True,
        )
    )

    splits = []
    for split_index, (feature_index, bin_mapper) in enumerate(zip(feature_indices, bin_mappers, strict=True)):
        listed_slice = slice(*listed_starts[split_index : split_index + 2])
        range_slice = slice(*range_starts[split_index : split_index + 2])
        range_boundaries = [
            bin_mapper.compute_threshold(*bin_pair, threshold_rule)
            for bin_pair in adjacent_bins[range_slice][:-1]
        ]
        range_ends, thresholds = zip(*range_boundaries, strict=True) if range_boundaries else ((), ())
        splits.append(
            BinSplit(
                feature_index,
                branch_counts[split_index],
                listed_bins[listed_slice],
                listed_branches[listed_slice],
                tuple(range_branches[range_slice]),
                range_ends,
                thresholds,
            )
        )
    return splits


class SurrogateSplit(NamedTuple):
    """A split on another feature that routes the rows whose primary feature is missing (rpart).

    `agreement` is the fraction of rows that it sends the same way as the primary split. `adjusted_agreement`
    is the fraction of the majority rule's errors that it avoids.
    """

    split: BinSplit
    agreement: float
    adjusted_agreement: float


@dataclass(eq=False)
class TreeNode:
    """A node of a tree that is being grown or pruned. Nodes compare and hash by identity.

    Attributes:
        stats: The objective's sums over the node's rows, of shape (stat_count,).
        missing_destination, unseen_destination: Where prediction sends a missing value, and a value absent from the
            node's training rows.
        improvement: The reduction in impurity that `split` achieves.
        adjusted_gain: `improvement` minus the penalty for selection bias.
        ancestor_gain: For each feature, a moving average of its relative gain along the path from the root.
        insignificant_split_count: How many consecutive splits directly above this node look like noise.
        lookahead_width: The product of the branch counts of the consecutive lookahead splits directly above.
        candidates: The best splits that were considered, each with its scores by name.
        ruled_out: The features that C4.5's rules excluded from the choice, each with the reason.
        effective_alpha: The complexity parameter at which pruning makes this node a leaf.
        leaf_value: The prediction, where shrinkage or a constraint overrides that of the node's own rows.
        ccp_alpha: The reduction in risk that each split in this tree must achieve.
        alpha_upper_bound: rpart's upper bound on the effective alpha of any split in this subtree.
        response_bounds: The range to which monotonic constraints confine the response.
        forced_split: The user's instruction for this node, which overrides stopping rules and pruning.
        parameters: The parameters of this node's tree, if it is grown with others that have different ones.
        pruned_copy: At a validated root, the tree as pruning chose it, with estimates from its training rows alone.
    """

    stats: Floats
    depth: int = 0
    split: BinSplit | None = None
    children: list[TreeNode] = field(default_factory=list)
    missing_destination: Destination = MissingPolicy.STOP_AT_NODE
    unseen_destination: Destination = MissingPolicy.STOP_AT_NODE
    surrogates: list[SurrogateSplit] = field(default_factory=list)
    improvement: float = 0.0
    adjusted_gain: float = 0.0
    ancestor_gain: Floats | None = None
    insignificant_split_count: int = 0
    lookahead_width: int = 1
    candidates: list[tuple[BinSplit, dict[str, float]]] = field(default_factory=list)
    ruled_out: RuledOutFeatures = ()
    stop_reason: StopReason | None = None
    effective_alpha: float | None = None
    leaf_value: Floats | None = None
    ccp_alpha: float = 0.0
    alpha_upper_bound: float = math.inf
    response_bounds: tuple[float, float] = (-math.inf, math.inf)
    forced_split: ForcedSplit | None = None
    parameters: TrainingParameters | None = None
    pruned_copy: TreeNode | None = None

    @property
    def is_forced(self) -> bool:
        """Whether the user prescribed this node's split column, which protects the split from pruning."""
        return self.forced_split is not None and self.forced_split.column is not None

    def iter_nodes(self) -> Iterator[TreeNode]:
        """Yield the nodes of this subtree in depth-first pre-order."""
        stack: list[TreeNode] = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += node.children[::-1]

    def count_leaves(self) -> int:
        """Return the number of leaves in this subtree."""
        return sum(not node.children for node in self.iter_nodes())

    def make_leaf(self, stop_reason: StopReason) -> None:
        """Remove this node's split and descendants, unless the split is forced."""
        if not self.is_forced:
            self.split, self.children, self.surrogates, self.stop_reason = None, [], [], stop_reason
