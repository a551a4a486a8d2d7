"""The rules that decide whether a node is searched for a split (pre-pruning)."""

from collections.abc import Iterable
from dataclasses import dataclass

from sqltree.learn.arrays import WEIGHT_TOLERANCE
from sqltree.learn.dataset import Dataset
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.subsampling import is_level_subsample_too_small, is_node_too_small
from sqltree.learn.tree_node import TreeNode
from sqltree.model.tree import StopReason

# With prune="auto", a branch stops after this many consecutive insignificant splits, since pruning would
# remove whatever lies below them.
_MAX_CONSECUTIVE_INSIGNIFICANT_SPLITS = 4
_MAX_INSIGNIFICANT_SPLITS_FOR_LARGE_TABLE = 2


@dataclass(frozen=True)
class StoppingRules:
    """The stopping rules for one phase of growth.

    Attributes:
        objective: The configured objective, which defines a node's risk.
        is_subsample: Whether the nodes hold a subsample of the rows. If so, growth also pauses, without a
            stop reason, where the subsample is too small.
    """

    dataset: Dataset
    objective: Objective
    parameters: TrainingParameters
    is_subsample: bool = False

    def select_splittable_nodes(self, nodes: Iterable[TreeNode]) -> list[TreeNode]:
        """Return those of one level's `nodes` that should be searched for a split, setting `stop_reason` where a
        stopping rule applies.

        When growing on a row sample, returns [] if those nodes average too few sampled rows to choose splits
        reliably.
        """
        splittable_nodes = [node for node in nodes if self.can_split(node)]
        return (
            []
            if self.is_subsample and is_level_subsample_too_small(splittable_nodes, self.dataset)
            else splittable_nodes
        )

    def can_split(self, node: TreeNode) -> bool:
        """Return whether `node` should be searched for a split. If a stopping rule applies, record it in
        `node.stop_reason`.
        """
        node.stop_reason = node.stop_reason or self.find_stop_reason(node)
        if self.is_subsample and is_node_too_small(node, self.dataset, self.parameters):
            return False
        return node.stop_reason is None

    def find_stop_reason(self, node: TreeNode) -> StopReason | None:
        """Return the first stopping rule that applies to `node`, or None."""
        if node.forced_split:
            return None if node.forced_split.collects_candidates else node.forced_split.stop_reason
        parameters = node.parameters or self.parameters
        # The dataset's objective has the quantization steps with which `node.stats` were summed.
        if self.dataset.objective.is_pure(node.stats):
            return StopReason.PURE
        if node.depth >= parameters.max_depth:
            return StopReason.MAX_DEPTH
        node_weight = self.objective.compute_node_weight(node.stats)
        if node_weight < parameters.min_split - WEIGHT_TOLERANCE:
            return StopReason.MIN_SPLIT
        if node_weight < 2 * parameters.min_leaf - WEIGHT_TOLERANCE:
            return StopReason.MIN_LEAF
        if parameters.prunes_by_complexity:
            max_risk_reduction = min(float(self.objective.compute_risk(node.stats)), node.alpha_upper_bound)
            if max_risk_reduction <= node.ccp_alpha:
                return StopReason.CP
        max_insignificant_splits = (
            _MAX_INSIGNIFICANT_SPLITS_FOR_LARGE_TABLE
            if parameters.is_large
            else _MAX_CONSECUTIVE_INSIGNIFICANT_SPLITS
        )
        return StopReason.NO_GAIN if node.insignificant_split_count >= max_insignificant_splits else None
