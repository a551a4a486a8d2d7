"""Class counts for C4.5's subtree raising: count the rows under arbitrary sequences of splits, in batches.

C4.5 divides a row with a missing value among the branches, in fractions that depend on counts which are not
known yet. So the query sends such a row down every branch at full weight, and sets a bit in the row's
*missing mask* for each split whose value is missing. The fractions are applied here, after the query.
A split's bit is its depth in the grown tree, which stays unique along a path when subtrees are raised.
"""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from sqltree.learn.arrays import Floats, Ints, sum_by_group
from sqltree.learn.dataset import NO_FOLD, Dataset, NodeStatistics
from sqltree.learn.partition_plan import NO_NODE, PartitionPlan
from sqltree.learn.tree_node import BinSplit, TreeNode
from sqltree.model.split import MissingPolicy


class _IncompleteCounts(NamedTuple):
    """The class weights of rows that have a missing value on the path to a split or at it, grouped by branch and
    bitmask.

    `branches` equals the split's branch count where the value is missing at this split. `missing_masks` has a bit for
    each earlier split whose value is missing. `stats` has shape (class_count, len(branches)).
    """

    branches: Ints
    missing_masks: Ints
    stats: Floats


@dataclass(eq=False, slots=True)
class _PathStep:
    """A trie node that caches the class counts of the split of `node`, applied to the rows that took `parent_branch`
    of `parent`.

    Sequences of splits with a common prefix share that prefix's counts. A step with an `excluded_branch` is a filter
    with a single output: the rows that have a value and do not take that branch.

    Once queried, `complete_counts`, of shape (branch_count, class_count), covers the rows with no missing value at
    any split so far, and `incomplete_counts` covers the other rows, if there are any.
    """

    node: TreeNode
    parent: _PathStep | None
    parent_branch: int
    excluded_branch: int | None = None
    children: dict[tuple[int, BinSplit | None, int | None], _PathStep] = field(default_factory=dict)
    complete_counts: Floats | None = None
    incomplete_counts: _IncompleteCounts | None = None

    def get_or_create_child(
        self, branch: int, node: TreeNode, excluded_branch: int | None = None
    ) -> _PathStep:
        """Return the trie child that applies the split of `node` to the rows on `branch` of this split, creating it
        if new.

        With `excluded_branch`, the child only filters: it passes the rows that have a value and take another branch.
        """
        child_key = branch, node.split, excluded_branch
        if (child := self.children.get(child_key)) is None:
            child = self.children[child_key] = _PathStep(node, self, branch, excluded_branch)
        return child


class TreePath(NamedTuple):
    """A sequence of splits and branches from the root, ending at `branch` of the split `last_step`.

    For each split on it, `missing_bits` has the split's bit index in a row's missing-value bitmask, and
    `missing_fractions` the fraction of a row with a missing value that follows the path.
    """

    last_step: _PathStep
    branch: int = 0
    missing_bits: tuple[int, ...] = ()
    missing_fractions: tuple[float, ...] = ()

    def append_branch(self, node: TreeNode, branch: int, missing_fraction: float) -> TreePath:
        """Return this path extended by `branch` of the split of `node`. A row with a missing value sends
        `missing_fraction` of its weight down that branch.
        """
        return TreePath(
            self.last_step.get_or_create_child(self.branch, node),
            branch,
            (*self.missing_bits, node.depth),
            (*self.missing_fractions, missing_fraction),
        )


class SubtreeCounts(NamedTuple):
    """The class weights at every branch of a subtree.

    `branch_counts` has shape (total branch count, class_count), in the order of `internal_nodes`.
    """

    internal_nodes: list[TreeNode]
    branch_counts: Floats

    def group_by_node(self) -> dict[TreeNode, Floats]:
        """Return, for each internal node, a view of its rows of `branch_counts`."""
        branch_offsets = accumulate((len(node.children) for node in self.internal_nodes), initial=0)
        return {
            node: self.branch_counts[start:stop]
            for node, (start, stop) in zip(self.internal_nodes, pairwise(branch_offsets), strict=True)
        }


class RaisingCounter:
    """Caches the class counts that C4.5 needs to replace a node by its largest child, and fetches uncached ones in
    batches.
    """

    def __init__(self, dataset: Dataset, root: TreeNode) -> None:
        self._dataset = dataset
        self._sentinel = _PathStep(root, None, 0)  # applies no split: its branch 0 has every row
        self._pending: dict[_PathStep, None] = {}  # an ordered set
        self.root_path = TreePath(self._sentinel)

    def request_counts(
        self, path: TreePath, node: TreeNode, branch: int, subtree: TreeNode
    ) -> SubtreeCounts | None:
        """Return the class counts that `subtree`, the child on `branch` of `node`, would have if it received all the
        rows of `node`.

        `path` leads from the root to `node`. If some counts are not cached, queues them for `fetch_pending_counts`
        and returns None.
        """
        # The branch's own rows follow their usual steps, whose counts the requests of all ancestors share.
        # Only the rows of the other branches need new steps.
        own_rows_step = path.last_step.get_or_create_child(path.branch, node)
        sibling_rows_step = path.last_step.get_or_create_child(path.branch, node, excluded_branch=branch)
        internal_nodes = [subtree]
        own_row_steps = [own_rows_step.get_or_create_child(branch, subtree)]
        sibling_row_steps = [sibling_rows_step.get_or_create_child(0, subtree)]
        # A breadth-first traversal: the three lists grow while they are iterated.
        for parent, own_row_step, sibling_row_step in zip(
            internal_nodes, own_row_steps, sibling_row_steps, strict=True
        ):
            for child_branch, child in enumerate(parent.children):
                if child.children:
                    internal_nodes.append(child)
                    own_row_steps.append(own_row_step.get_or_create_child(child_branch, child))
                    sibling_row_steps.append(sibling_row_step.get_or_create_child(child_branch, child))
        steps = own_row_steps + sibling_row_steps
        cached_counts = [step.complete_counts for step in steps if step.complete_counts is not None]
        if len(cached_counts) < len(steps):
            self._pending.update(dict.fromkeys(step for step in steps if step.complete_counts is None))
            return None
        subtree_counts = SubtreeCounts(
            internal_nodes,
            np.concatenate(cached_counts[: len(internal_nodes)])
            + np.concatenate(cached_counts[len(internal_nodes) :]),
        )
        if any(step.incomplete_counts for step in steps):
            _add_incomplete_counts(subtree_counts, own_row_steps, sibling_row_steps, path)
        return subtree_counts

    def fetch_pending_counts(self) -> None:
        """Query the dataset for all the class counts that were requested but not cached, and cache them."""
        # For each pending step and each of its ancestors, the branches whose rows a later step needs.
        continued_branches: dict[_PathStep, set[int]] = {step: set() for step in self._pending}
        stack = list(continued_branches)
        while stack:
            step = stack.pop()
            if step.parent and step.parent is not self._sentinel:
                if step.parent not in continued_branches:
                    stack.append(step.parent)
                continued_branches.setdefault(step.parent, set()).add(step.parent_branch)
        # A step has consecutive plan nodes: one for each branch and one for missing values. A filter has one.
        first_output_node_by_step: dict[_PathStep | None, int] = {self._sentinel: 0}
        output_node_count = 1
        for step in continued_branches:
            first_output_node_by_step[step] = output_node_count
            output_node_count += len(step.node.children) + 1 if step.excluded_branch is None else 1

        partition_plan = PartitionPlan(self._dataset.bin_mappers)
        for step, branches in continued_branches.items():
            input_node = first_output_node_by_step[step.parent] + step.parent_branch
            _add_step_to_plan(
                partition_plan,
                step,
                input_node,
                first_output_node_by_step[step],
                branches,
                step in self._pending,
            )
        training_rows = self._dataset.select_rows([NO_FOLD], inside=False)
        self._store_counts(
            self._dataset.aggregate_by_node(training_rows, partition_plan),
            first_output_node_by_step,
            output_node_count,
        )
        self._dataset.release_rows(training_rows)

    def _store_counts(
        self,
        node_statistics: NodeStatistics,
        first_output_node_by_step: dict[_PathStep | None, int],
        output_node_count: int,
    ) -> None:
        """Cache the queried class weights `node_statistics` in each split that awaits counts, and clear the pending
        set.

        The query numbers its output nodes from 0 to `output_node_count` - 1; `first_output_node_by_step` has the
        number of each split's first branch.
        """
        is_complete = node_statistics.missing_masks == 0
        complete_counts = np.zeros((output_node_count, len(node_statistics.stats)))
        complete_counts[node_statistics.node_indices[is_complete]] = node_statistics.stats.T[is_complete]
        output_node_indices = node_statistics.node_indices[~is_complete]
        missing_masks = node_statistics.missing_masks[~is_complete]
        stats = node_statistics.stats[:, ~is_complete]
        node_offsets = np.searchsorted(output_node_indices, np.arange(output_node_count + 1)).tolist()
        for step in self._pending:
            first_output_node = first_output_node_by_step[step]
            branch_count = len(step.node.children)
            missing_bit = 1 << step.node.depth
            step.complete_counts = complete_counts[first_output_node : first_output_node + branch_count]
            range_start = node_offsets[first_output_node]
            range_stop = node_offsets[first_output_node + branch_count + 1]
            if range_start < range_stop:
                branches = output_node_indices[range_start:range_stop] - first_output_node
                step_masks = missing_masks[range_start:range_stop]
                # Rows that are missing at this step also have copies in its branches, for later steps. Skip those.
                is_kept = (step_masks & missing_bit == 0) | (branches == branch_count)
                step.incomplete_counts = _IncompleteCounts(
                    branches[is_kept],
                    step_masks[is_kept] & ~missing_bit,
                    stats[:, range_start:range_stop][:, is_kept],
                )
        self._pending = {}


def _add_step_to_plan(
    plan: PartitionPlan,
    step: _PathStep,
    input_node: int,
    first_output_node: int,
    continued_branches: set[int],
    needs_counts: bool,
) -> None:
    """Add the split of `step` to the row-routing table `plan`: it sends the rows of `input_node` to nodes numbered
    from `first_output_node`.

    If `needs_counts`, every branch receives rows; otherwise only `continued_branches`, which lead to later splits.
    """
    split = step.node.split
    assert split
    branches = range(split.branch_count)
    unseen_as_missing = step.node.unseen_destination is MissingPolicy.FRACTIONAL
    if step.excluded_branch is not None:
        destination_nodes = [
            NO_NODE if branch == step.excluded_branch else first_output_node for branch in branches
        ]
        plan.add_split(
            input_node,
            split,
            destination_nodes,
            unseen_node=first_output_node,
            unseen_as_missing=unseen_as_missing,
        )
        return
    missing_nodes = [first_output_node + branch for branch in sorted(continued_branches)]
    if needs_counts:
        missing_nodes.append(first_output_node + split.branch_count)
    plan.add_split(
        input_node,
        split,
        [
            first_output_node + branch if needs_counts or branch in continued_branches else NO_NODE
            for branch in branches
        ],
        missing_nodes=missing_nodes,
        missing_bit=1 << step.node.depth,
        unseen_as_missing=unseen_as_missing,
    )


def _add_incomplete_counts(
    counts: SubtreeCounts, own_row_steps: list[_PathStep], sibling_row_steps: list[_PathStep], path: TreePath
) -> None:
    """Add to `counts`, in place, the fractional weights of the rows with missing values, for a subtree that replaces
    its parent.

    `own_row_steps` has the cached counts of the subtree's own rows, and `sibling_row_steps` those of its siblings'
    rows. Both are parallel to `counts.internal_nodes`, in which parents come first: a parent's counts determine its
    descendants' fractions. `path` leads to the node that the subtree replaces.
    """
    counts_by_node = counts.group_by_node()
    missing_bits_and_fractions_by_node = {
        counts.internal_nodes[0]: (path.missing_bits, path.missing_fractions)
    }
    for node, *steps in zip(counts.internal_nodes, own_row_steps, sibling_row_steps, strict=True):
        node_counts = counts_by_node[node]
        (missing_bits, missing_fractions) = missing_bits_and_fractions_by_node[node]
        branch_fractions = np.zeros(len(node_counts))  # never read if no incomplete rows reach this node
        if step_counts := [step.incomplete_counts for step in steps if step.incomplete_counts]:
            branches, missing_masks, stats = (
                np.concatenate(arrays, axis=-1) for arrays in zip(*step_counts, strict=True)
            )
            is_missing = missing_masks[:, None] >> np.array(missing_bits, dtype=np.int64) & 1
            row_fractions = np.where(is_missing, missing_fractions, 1.0).prod(axis=1)
            added_counts = sum_by_group(branches, stats * row_fractions, len(node_counts) + 1).T
            node_counts += added_counts[:-1]
            branch_fractions = node_counts.sum(axis=1) / node_counts.sum()
            # The rows that are missing at this split.
            node_counts += branch_fractions[:, None] * added_counts[-1]
        for child, branch_fraction in zip(node.children, branch_fractions.tolist(), strict=True):
            if child.children:
                missing_bits_and_fractions_by_node[child] = (
                    (*missing_bits, node.depth),
                    (*missing_fractions, branch_fraction),
                )
