"""`RoutingTable`: a model's splits or rules as a state machine over bin indices, from which all its tables derive."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from sqltree.compile.tables.caching import cache_per_object
from sqltree.compile.tables.feature_bins import FeatureBins
from sqltree.gc_tuning import raise_gc_threshold
from sqltree.model.model_data import ModelBody, ModelData
from sqltree.model.rule_set import RuleSet
from sqltree.model.split import Condition, Destination, MissingPolicy, Split, make_missing_condition
from sqltree.model.tree import Node, Tree

type Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class RoutingTable:
    """The routing of rows through all the trees or rules of a model.

    A *state* reads the bin of one feature, and its *routes* map each range of bins to a *target*. A target that is not
    negative is another state, with a smaller index. A negative target is the *exit* `~target`, where the row gets a
    value. A split is one state, plus one for each surrogate.

    A split that sends a row down every branch has an exit whose value sums the leaves among its children. That exit's
    *forks* continue to the other children, each with a fraction of the row's weight.

    Attributes:
        roots: The first target of each tree.
        tree_state_offsets: The first state of each tree, and then the number of states. Likewise `tree_exit_offsets`.
        state_features: For each state, an index into `feature_bins`.
        route_states: Ascending. Each state has two or more routes, whose inclusive ranges ascend and cover all bins.
        exit_nodes: For each exit, an index into the model's `nodes`. The smallest that a row reaches is its leaf.
        fork_exits: Ascending.
        term_exits: With `term_nodes` and `term_fractions`, the terms of each exit's value, a weighted sum over nodes.
        fallback_exits: If fallbacks are traced, a row for each split with two exits that have no value and one fork. A
            row of data that matches no branch passes the first if its value is missing, and otherwise the second.
    """

    feature_bins: tuple[FeatureBins, ...]
    roots: Indices
    tree_state_offsets: Indices
    tree_exit_offsets: Indices
    state_features: Indices
    route_states: Indices
    route_low_bins: Indices
    route_high_bins: Indices
    route_targets: Indices
    exit_nodes: Indices
    fork_exits: Indices
    fork_targets: Indices
    fork_fractions: NDArray[np.float64]
    term_exits: Indices
    term_nodes: Indices
    term_fractions: NDArray[np.float64]
    fallback_exits: Indices

    @cached_property
    def max_step_count(self) -> int:
        """The largest number of states on a path from a root to an exit without further forks."""
        return self.compute_longest_path(np.ones(len(self.route_states), dtype=np.int64), fork_length=0)

    def compute_longest_path(self, route_lengths: Indices, fork_length: int) -> int:
        """Return the length of the longest path from a root, given the length of each route and of any fork."""
        state_count = len(self.state_features)
        # The lengths of the paths from each target. A negative index counts from the end, where the exits are.
        lengths = np.zeros(state_count + len(self.exit_nodes), dtype=np.int64)
        edge_starts = np.concatenate([self.route_states, ~self.fork_exits])
        edge_targets = np.concatenate([self.route_targets, self.fork_targets])
        edge_lengths = np.concatenate([route_lengths, np.full(len(self.fork_exits), fork_length)])
        while (
            is_longer := (candidates := lengths[edge_targets] + edge_lengths) > lengths[edge_starts]
        ).any():
            np.maximum.at(lengths, edge_starts[is_longer], candidates[is_longer])
        return int(lengths.max(initial=0))

    def compute_exit_values(self, node_values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Convert `node_values`, of shape (node count, k), to the exits' values, of shape (exit count, k)."""
        exit_values = np.zeros((len(self.exit_nodes), node_values.shape[1]))
        np.add.at(exit_values, self.term_exits, node_values[self.term_nodes] * self.term_fractions[:, None])
        return exit_values

    def compute_exit_columns(
        self, node_columns: Mapping[str, NDArray[np.float64]]
    ) -> dict[str, NDArray[np.float64]]:
        """Convert each of `node_columns`, which has a value for each node, to a value for each exit."""
        return {
            name: self.compute_exit_values(values[:, None])[:, 0] for name, values in node_columns.items()
        }


def get_routing_table(model: ModelData, traces_fallbacks: bool = False) -> RoutingTable:
    """Return the routing table of `model`, which is built at the first call for its body.

    With `traces_fallbacks`, it has `fallback_exits`.
    """
    return _build_routing_table(model.body, traces_fallbacks)


@cache_per_object
@raise_gc_threshold()
def _build_routing_table(body: ModelBody, traces_fallbacks: bool) -> RoutingTable:
    builder = _RoutingBuilder(traces_fallbacks)
    roots, first_node_index = [], 0
    if isinstance(body, RuleSet):
        roots.append(builder.add_rule_set(body))
    for tree in body.trees:
        roots.append(builder.add_tree(tree, first_node_index))
        first_node_index += len(tree.nodes)
    return builder.build_table(roots)


@dataclass
class _RoutingBuilder:
    """Collects states, exits and forks. A state has ordered *arms*, each a condition and a target, and a default."""

    traces_fallbacks: bool
    fallback_exits: list[int] = field(default_factory=list)
    first_states: list[int] = field(default_factory=list)  # by tree
    first_exits: list[int] = field(default_factory=list)
    default_targets: list[int] = field(default_factory=list)  # by state
    arm_conditions: list[Condition] = field(default_factory=list)
    arm_states: list[int] = field(default_factory=list)
    arm_targets: list[int] = field(default_factory=list)
    exit_nodes: list[int] = field(default_factory=list)
    forks: list[tuple[int, int, float]] = field(default_factory=list)  # exit, target, fraction
    terms: list[tuple[int, int, float]] = field(default_factory=list)  # exit, node index, fraction

    def add_tree(self, tree: Tree, first_node_index: int) -> int:
        """Add the states of `tree`, whose root is at `first_node_index` among the model's nodes. Return its target."""
        self.first_states.append(len(self.default_targets))
        self.first_exits.append(len(self.exit_nodes))
        node_targets = [0] * len(tree.nodes)
        for node in reversed(tree.nodes):
            if node.split is None:
                node_targets[node.id] = self._add_exit(first_node_index + node.id)
                continue
            targets: dict[Destination, int] = dict(enumerate(map(node_targets.__getitem__, node.children)))
            arms = node.split.build_case_arms()
            for arm in arms:
                if arm.destination is MissingPolicy.STOP_AT_NODE and arm.destination not in targets:
                    targets[arm.destination] = self._add_exit(first_node_index + node.id)
                elif arm.destination not in targets:
                    targets[arm.destination] = self._add_fork(
                        tree, node, first_node_index, targets.__getitem__
                    )
            arm_targets = [(arm.condition, targets[arm.destination]) for arm in arms if arm.condition]
            default_target = targets[arms[-1].destination]
            if self.traces_fallbacks:
                node_targets[node.id] = self._add_traced_states(
                    node.split, first_node_index + node.id, arm_targets, default_target
                )
            else:
                node_targets[node.id] = self._add_states(arm_targets, default_target)
        return node_targets[0]

    def add_rule_set(self, rule_set: RuleSet) -> int:
        """Add one state for each condition of `rule_set`, and return the first target."""
        next_rule_target = 0  # the default rule has no condition that can fail
        for rule in reversed(rule_set.rules):
            target = self._add_exit(rule.node.id)
            for condition in reversed(rule.conditions):
                target = self._add_states([(condition, target)], next_rule_target)
            next_rule_target = target
        return next_rule_target

    def _add_exit(self, node_index: int) -> int:
        exit_index = len(self.exit_nodes)
        self.exit_nodes.append(node_index)
        self.terms.append((exit_index, node_index, 1.0))
        return ~exit_index

    def _add_fork(
        self, tree: Tree, node: Node, first_node_index: int, get_branch_target: Callable[[int], int]
    ) -> int:
        """Add the exit of the rows that go to every child of `node`, and return its target."""
        exit_index = len(self.exit_nodes)
        self.exit_nodes.append(first_node_index + node.id)
        for branch_index, fraction in enumerate(tree.compute_branch_fractions(node)):
            if (target := get_branch_target(branch_index)) < 0:
                self.terms.append((exit_index, self.exit_nodes[~target], fraction))
            else:
                self.forks.append((exit_index, target, fraction))
        return ~exit_index

    def _add_states(self, arms: Sequence[tuple[Condition, int]], default_target: int) -> int:
        """Add one state for each run of `arms` on the same feature, and return the first.

        A row goes to the target of its first matching arm, or else to `default_target`.
        """
        runs = [list(run) for _, run in groupby(arms, key=lambda arm: arm[0].feature.name)]
        for run in reversed(runs):
            state = len(self.default_targets)
            self.default_targets.append(default_target)
            for condition, target in run:
                self.arm_conditions.append(condition)
                self.arm_states.append(state)
                self.arm_targets.append(target)
            default_target = state
        return default_target

    def _add_traced_states(
        self, split: Split, node_index: int, arms: Sequence[tuple[Condition, int]], default_target: int
    ) -> int:
        """Add the states of `split` as `_add_states` does, with two fallback exits after the arms of its branches."""
        branch_count, is_missing = len(split.branches), make_missing_condition(split.feature)
        fallback_state = self._add_states(
            arms[branch_count:] or [(is_missing, default_target)], default_target
        )
        null_exit, unseen_exit = len(self.exit_nodes), len(self.exit_nodes) + 1
        self.exit_nodes += [node_index, node_index]
        self.fallback_exits += [null_exit, unseen_exit]
        self.forks += [(null_exit, fallback_state, 1.0), (unseen_exit, fallback_state, 1.0)]
        return self._add_states([*arms[:branch_count], (is_missing, ~null_exit)], ~unseen_exit)

    def build_table(self, roots: Sequence[int]) -> RoutingTable:
        arms_by_feature: dict[str, list[int]] = {}
        for arm_index, condition in enumerate(self.arm_conditions):
            arms_by_feature.setdefault(condition.feature.name, []).append(arm_index)
        arm_states = np.array(self.arm_states, dtype=np.int64)
        state_features = np.zeros(len(self.default_targets), dtype=np.int64)
        feature_bins: list[FeatureBins] = []
        range_arms: list[int] = []
        range_starts: list[int] = []
        range_stops: list[int] = []
        for feature_index, arm_indices in enumerate(arms_by_feature.values()):
            conditions = [self.arm_conditions[arm_index] for arm_index in arm_indices]
            feature_bins.append(bins := FeatureBins.from_conditions(conditions))
            state_features[arm_states[arm_indices]] = feature_index
            for arm_index, condition in zip(arm_indices, conditions, strict=True):
                starts, stops = bins.find_bin_ranges(condition)
                range_arms += [arm_index] * len(starts)
                range_starts += starts
                range_stops += stops
        missing_bins = np.array([bins.missing_bin for bins in feature_bins], dtype=np.int64)[state_features]
        ranges = np.array([range_arms, range_starts, range_stops], dtype=np.int64)
        return RoutingTable(
            tuple(feature_bins),
            np.array(roots, dtype=np.int64),
            np.array([*self.first_states, len(self.default_targets)], dtype=np.int64),
            np.array([*self.first_exits, len(self.exit_nodes)], dtype=np.int64),
            state_features,
            *self._build_routes(arm_states, missing_bins, ranges),
            np.array(self.exit_nodes, dtype=np.int64),
            *_convert_to_columns(self.forks),
            *_convert_to_columns(self.terms),
            np.array(self.fallback_exits, dtype=np.int64).reshape(-1, 2),
        )

    def _build_routes(
        self, arm_states: Indices, missing_bins: Indices, ranges: Indices
    ) -> tuple[Indices, Indices, Indices, Indices]:
        """Return the routes' states, lowest bins, highest bins and targets.

        `missing_bins` has each state's last bin. `ranges` has three rows: the arm, start and exclusive stop of each range
        of bins that satisfies an arm's condition.
        """
        range_arms, range_starts, range_stops = ranges
        # Number the bins of all states consecutively, and divide them into segments at every end of a range.
        state_offsets = np.concatenate([[0], np.cumsum(missing_bins + 1)])
        range_offsets = state_offsets[arm_states[range_arms]]
        range_ends = np.stack([range_starts, range_stops]) + range_offsets
        boundaries = np.sort(np.concatenate([state_offsets, state_offsets[1:] - 1, *range_ends]))
        boundaries = boundaries[np.diff(boundaries, prepend=-1) > 0]
        first_segments, stop_segments = np.searchsorted(boundaries, range_ends)
        states = np.searchsorted(state_offsets, boundaries[:-1], side="right") - 1
        low_bins = boundaries[:-1] - state_offsets[states]

        # A segment takes the first arm that covers it. The defaults are numbered after all arms.
        first_arms = len(arm_states) + states
        segment_counts = np.maximum(stop_segments - first_segments, 0)
        segments = (stop_segments - np.cumsum(segment_counts)).repeat(segment_counts)
        np.minimum.at(first_arms, segments + np.arange(len(segments)), range_arms.repeat(segment_counts))
        targets = np.array(self.arm_targets + self.default_targets, dtype=np.int64)[first_arms]

        starts_route = (low_bins == 0) | (targets != np.roll(targets, 1))
        has_one_route = np.bincount(states[starts_route], minlength=len(missing_bins)) == 1
        starts_route |= has_one_route[states] & (low_bins == missing_bins[states])
        states, low_bins, targets = states[starts_route], low_bins[starts_route], targets[starts_route]
        next_low_bins = np.roll(low_bins, -1)
        return states, low_bins, np.where(next_low_bins, next_low_bins - 1, missing_bins[states]), targets


def _convert_to_columns(
    rows: Sequence[tuple[int, int, float]],
) -> tuple[Indices, Indices, NDArray[np.float64]]:
    columns = np.array(rows, dtype=np.float64).reshape(-1, 3).T
    return columns[0].astype(np.int64), columns[1].astype(np.int64), columns[2]
