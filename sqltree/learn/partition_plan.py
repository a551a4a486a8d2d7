"""Plans that tell the database how to move rows from tree nodes to their children."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sqltree.learn.arrays import Floats, Ints, find_true_runs
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.objectives import Objective
from sqltree.learn.tree_node import NO_BRANCH, BinSplit, TreeNode
from sqltree.model.split import Destination, MissingPolicy

NO_NODE = -1  # as a destination: the rows are dropped


class SlotLookup(NamedTuple):
    """The formula that converts the bin of `feature`, for a row at `node`, to a *slot*: a key into the table of
    destinations.

    A bin below `direct_bin_count` has the slot `first_slot` + bin. Any other bin is clamped to the inclusive range
    from `low_bin` to `high_bin`, whose slots come next.
    """

    node: int
    feature: int
    direct_bin_count: int
    low_bin: int
    high_bin: int
    first_slot: int


class Transitions(NamedTuple):
    """The table of row destinations, as parallel arrays. Its key is a *slot*, which numbers a (source node, bin)
    pair.

    Each element sends the rows with a slot in [start_slot, stop_slot) to `node`. A row takes along the part of its
    weight between the cumulative fractions `start_fraction` and `stop_fraction`, and sets `missing_bit` in its
    missing-value bitmask.
    """

    start_slot: Ints
    stop_slot: Ints
    node: Ints
    start_fraction: Floats
    stop_fraction: Floats
    missing_bit: Ints


class _MissingTransition(NamedTuple):
    """A routing rule for missing values: send a fraction of each row's weight to `node`, and set `missing_bit` in its
    bitmask.

    It applies to the (source node, bin) pairs numbered from `start_slot` up to `stop_slot`.
    """

    start_slot: int
    stop_slot: int
    node: int
    start_fraction: float
    stop_fraction: float
    missing_bit: int


class PartitionPlan:
    """Where rows move from their current nodes, as two small tables that the database joins to the rows.

    `lookups` converts a row's node and bin to one integer key, its *slot*, and `build_transitions` maps slots to
    destination nodes. A row without a destination is dropped.
    """

    def __init__(self, bin_mappers: Sequence[BinMapper], is_direct: bool = False) -> None:
        """Create a row-routing table with no splits.

        If `is_direct`, the table has a key for every bin of a split's feature. Otherwise the bins beyond the
        outermost thresholds share keys: a smaller table, but more work per row.
        """
        self.is_direct = is_direct
        self.lookups: list[SlotLookup] = []
        self.branch_count = 0  # over all the splits
        self._bin_mappers = bin_mappers
        self._slot_count = 0
        self._slot_destinations: list[Ints] = []  # one array per lookup
        self._missing_transitions: list[_MissingTransition] = []
        # Cached by split, because subtree raising adds each split at many nodes.
        self._slot_layouts: dict[BinSplit, tuple[tuple[int, int, int], Ints]] = {}
        self._unassigned_runs: dict[BinSplit, list[tuple[int, int]]] = {}

    def add_split(
        self,
        node: int,
        split: BinSplit,
        child_nodes: Sequence[int],
        missing_nodes: Sequence[int] = (),
        unseen_node: int = NO_NODE,
        missing_fractions: Sequence[float] | None = None,
        missing_bit: int = 0,
        unseen_as_missing: bool = False,
    ) -> None:
        """Send the rows at the node index `node` that take branch i of `split` to `child_nodes[i]`.

        A row whose value is missing and has no branch goes to all of `missing_nodes`, and gets `missing_bit` set in
        its bitmask of splits with a missing value. Its weight is divided by `missing_fractions` if given, and is
        otherwise copied. Any other bin without a branch goes to `unseen_node` or, if `unseen_as_missing`, is treated
        as missing.
        """
        if split not in self._slot_layouts:
            self._slot_layouts[split] = self._compute_slot_layout(split)
        bin_limits, branch_by_slot = self._slot_layouts[split]
        first_slot = self._slot_count
        self.lookups.append(SlotLookup(node, split.feature_index, *bin_limits, first_slot))
        self._slot_count += len(branch_by_slot)
        self.branch_count += max(split.branch_count, 1)

        # NO_BRANCH selects the last element
        destination_by_slot = np.array([*child_nodes, unseen_node]).take(branch_by_slot)
        missing_slot_ranges = self._find_missing_value_ranges(split, branch_by_slot, unseen_as_missing)
        for run_start, run_stop in missing_slot_ranges:
            destination_by_slot[run_start:run_stop] = NO_NODE
        self._slot_destinations.append(destination_by_slot)

        stop_fraction = 0.0
        for missing_node_position, destination_node in enumerate(missing_nodes):
            start_fraction = stop_fraction if missing_fractions else 0.0
            if missing_fractions and missing_node_position + 1 < len(missing_nodes):
                stop_fraction = min(start_fraction + missing_fractions[missing_node_position], 1.0)
            else:
                stop_fraction = 1.0
            if destination_node != NO_NODE:
                self._missing_transitions += [
                    _MissingTransition(
                        first_slot + run_start,
                        first_slot + run_stop,
                        destination_node,
                        start_fraction,
                        stop_fraction,
                        missing_bit,
                    )
                    for run_start, run_stop in missing_slot_ranges
                ]

    def _compute_slot_layout(self, split: BinSplit) -> tuple[tuple[int, int, int], Ints]:
        """Return how the bins of `split` map to lookup keys (slots), and the branch of each key.

        The mapping is (direct_bin_count, low_bin, high_bin): bins below the first have a key each, and the others are
        clamped to [low_bin, high_bin].
        """
        bin_mapper = self._bin_mappers[split.feature_index]
        if self.is_direct or not split.range_branches:
            return (bin_mapper.bin_count, 0, 0), split.map_bins_to_branches(bin_mapper)
        first_regular_bin, range_ends = bin_mapper.first_regular_bin, split.range_ends
        bin_window = (
            (range_ends[0], range_ends[-1] + 1) if range_ends else (first_regular_bin, first_regular_bin)
        )
        return (first_regular_bin, *bin_window), split.map_bins_to_branches(bin_mapper, bin_window)

    def _find_missing_value_ranges(
        self, split: BinSplit, branch_by_slot: Ints, unseen_as_missing: bool
    ) -> list[tuple[int, int]]:
        """Return the half-open index ranges of `branch_by_slot` (the branch of each lookup key) that are routed as missing
        values.

        These are the missing bin if `split` gives it no branch and, if `unseen_as_missing`, every other unassigned
        bin.
        """
        # A transition that divides or marks rows slows the whole query, so a feature without NULLs gets none.
        has_missing = self._bin_mappers[split.feature_index].has_missing
        if not unseen_as_missing:
            return [(0, 1)] if has_missing and split.missing_branch == NO_BRANCH else []
        if split not in self._unassigned_runs:
            is_unassigned = branch_by_slot == NO_BRANCH
            is_unassigned[0] &= has_missing
            self._unassigned_runs[split] = find_true_runs(is_unassigned)
        return self._unassigned_runs[split]

    def forward_rows(self, source_node: int, destination_node: int) -> None:
        """Send all the rows at `source_node` to `destination_node`."""
        fewest_bins_feature_index = min(
            range(len(self._bin_mappers)),
            key=lambda feature_index: self._bin_mappers[feature_index].bin_count,
        )
        no_bins = np.zeros(0, dtype=np.int64)
        empty_split = BinSplit(fewest_bins_feature_index, 0, no_bins, no_bins)
        self.add_split(source_node, empty_split, [], [destination_node], unseen_node=destination_node)

    @property
    def moves_rows(self) -> bool:
        """Whether any bin of any added split has a destination node."""
        return bool(self._missing_transitions) or any(
            destinations.max() != NO_NODE for destinations in self._slot_destinations
        )

    @property
    def has_missing_transitions(self) -> bool:
        """Whether some missing values have destinations of their own, which may divide, copy or mark their rows."""
        return bool(self._missing_transitions)

    def map_bins_to_destinations(self, lookup_index: int) -> Ints:
        """Return the destination node of each bin at `lookups[lookup_index]`, without `has_missing_transitions`."""
        _, feature, direct_bin_count, low_bin, high_bin, _ = self.lookups[lookup_index]
        bin_mapper = self._bin_mappers[feature]
        slots = np.arange(bin_mapper.bin_count)
        slots[direct_bin_count:] = (
            direct_bin_count + slots[direct_bin_count:].clip(low_bin, high_bin) - low_bin
        )
        if not bin_mapper.has_missing:  # no row is in bin 0, which then needs no test of its own
            slots[0] = slots[1]
        return self._slot_destinations[lookup_index].take(slots)

    def build_transitions(self) -> Transitions:
        """Return the table that maps ranges of (node, bin) lookup keys to destination nodes, merging adjacent equal
        ranges.
        """
        destination_by_slot = np.concatenate([*self._slot_destinations, [NO_NODE]])
        run_start_slots = np.flatnonzero(np.diff(destination_by_slot, prepend=NO_NODE))
        routed_run_indices = np.flatnonzero(destination_by_slot[run_start_slots] != NO_NODE)
        transitions = Transitions(
            start_slot=run_start_slots[routed_run_indices],
            stop_slot=run_start_slots[routed_run_indices + 1],
            node=destination_by_slot[run_start_slots[routed_run_indices]],
            start_fraction=np.zeros(len(routed_run_indices)),
            stop_fraction=np.ones(len(routed_run_indices)),
            missing_bit=np.zeros(len(routed_run_indices), dtype=np.int64),
        )
        if not self._missing_transitions:
            return transitions
        missing_transition_columns = zip(*self._missing_transitions, strict=True)
        return Transitions._make(map(np.append, transitions, missing_transition_columns, strict=True))


class PartitionPlanBuilder:
    """Adds the splits of tree nodes to a `PartitionPlan`.

    `node_indices` numbers the destination nodes from 0; rows that would reach any other node are dropped.
    Higher indices serve as intermediate nodes between one surrogate split and the next. `compute_node_weight`
    converts a node's stats to its weight, in proportion to which fractional rows are divided.
    """

    def __init__(
        self,
        plan: PartitionPlan,
        node_indices: Mapping[TreeNode, int],
        compute_node_weight: Callable[[Floats], float],
    ) -> None:
        self.plan = plan
        self._node_indices = node_indices
        self._compute_node_weight = compute_node_weight
        self._next_intermediate_index = len(node_indices)

    def add_training_split(self, node: TreeNode, source: int, missing_node: int = NO_NODE) -> None:
        """Add a rule that routes the training rows at the node index `source` by the primary split of `node`.

        A missing value without a branch is divided among the children by weight if the node's policy is FRACTIONAL,
        and otherwise goes to the node index `missing_node`.
        """
        assert node.split
        child_indices = self._get_child_indices(node)
        if node.missing_destination is MissingPolicy.FRACTIONAL:
            child_fractions = self._compute_child_weight_fractions(node)
            self.plan.add_split(
                source, node.split, child_indices, child_indices, missing_fractions=child_fractions
            )
        else:
            self.plan.add_split(source, node.split, child_indices, [missing_node])

    def add_surrogate_splits(self, node: TreeNode, source_index: int) -> None:
        """Add rules that route the rows at node index `source_index`, which lack the split feature of `node`, to its
        children by its surrogate splits.

        Rows that no surrogate split assigns take the majority branch.
        """
        assert node.split
        splits = [surrogate.split for surrogate in node.surrogates] or [node.split]
        self._add_split_chain(node, source_index, splits, unseen=node.missing_destination)

    def add_prediction_split(self, node: TreeNode) -> None:
        """Add rules that route the rows at `node` as prediction does: by its split, then its surrogate splits, then
        its default destinations for missing and unseen values.
        """
        assert node.split
        splits = [node.split, *(surrogate.split for surrogate in node.surrogates)]
        self._add_split_chain(node, self._node_indices[node], splits, unseen=node.unseen_destination)

    def _add_split_chain(
        self, node: TreeNode, source_index: int, splits: Sequence[BinSplit], unseen: Destination
    ) -> None:
        """Route the rows at `source_index` to the children of `node` by the first of `splits` that assigns them a
        branch.

        A row that none assigns goes to `node.missing_destination` if its last value is missing, and otherwise to
        `unseen`.
        """
        child_indices = self._get_child_indices(node)
        for split in splits[:-1]:
            intermediate_index = self._next_intermediate_index
            self._next_intermediate_index += 1
            self.plan.add_split(
                source_index, split, child_indices, [intermediate_index], unseen_node=intermediate_index
            )
            source_index = intermediate_index
        if node.missing_destination is MissingPolicy.FRACTIONAL:
            self.plan.add_split(
                source_index,
                splits[-1],
                child_indices,
                child_indices,
                missing_fractions=self._compute_child_weight_fractions(node),
                unseen_as_missing=unseen is MissingPolicy.FRACTIONAL,
            )
        else:
            missing_node = (
                child_indices[node.missing_destination]
                if isinstance(node.missing_destination, int)
                else NO_NODE
            )
            unseen_node = child_indices[unseen] if isinstance(unseen, int) else NO_NODE
            self.plan.add_split(source_index, splits[-1], child_indices, [missing_node], unseen_node)

    def _get_child_indices(self, node: TreeNode) -> list[int]:
        return [self._node_indices.get(child, NO_NODE) for child in node.children]

    def _compute_child_weight_fractions(self, node: TreeNode) -> list[float]:
        """Return each child's fraction of the children's total weight."""
        child_weights = [self._compute_node_weight(child.stats) for child in node.children]
        total_weight = sum(child_weights)
        return [weight / total_weight for weight in child_weights]


def build_prediction_plan(
    nodes: Sequence[TreeNode], bin_mappers: Sequence[BinMapper], objective: Objective
) -> PartitionPlan:
    """Return the routing table that sends rows through the splits of `nodes` as prediction does; `nodes[i]` has index
    i.
    """
    plan_builder = PartitionPlanBuilder(
        PartitionPlan(bin_mappers),
        {node: node_index for node_index, node in enumerate(nodes)},
        lambda stats: float(objective.compute_weight(stats)),
    )
    for node in nodes:
        if node.split:
            plan_builder.add_prediction_split(node)
    return plan_builder.plan
