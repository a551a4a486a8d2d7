"""The node table: a routing table in which each step compares one number of the row with one threshold.

A state with several routes becomes a balanced binary search, so a step costs the same for any length of category list.
"""

import math

import numpy as np
from numpy.typing import NDArray

from sqltree.compile.tables.caching import cache_per_object
from sqltree.compile.tables.feature_bins import FeatureBins
from sqltree.compile.tables.routing import Indices, RoutingTable
from sqltree.compile.tables.storage import ModelTable
from sqltree.sql.dialects import InlineColumns


class NodeTable:
    """The tables that route a row by its *keys*, an array of DOUBLE.

    A feature's key is its value if it has `double_thresholds`, and otherwise its bin. A missing value is NaN, which
    exceeds every threshold, or else minus infinity, which exceeds none. As in `routing`, a negative target is the exit
    `~target`. Any other is a `node` here.

    Attributes:
        keys: The index of each key's feature, and whether a missing value is minus infinity there.
        nodes: A row goes to `right_target` if its key at the 1-based `key_position` exceeds `threshold`, and otherwise
            to `left_target`.
        forks: A row at the exit `fork_exit` also continues to `fork_target`, with `fraction` of its weight. It is None
            if there are no forks.
        fork_offsets: The forks of the exit `i` are the rows from `fork_offsets[i]` to before `fork_offsets[i + 1]`.
        max_step_count: The number of nodes on the longest path from a root to an exit.
        typical_step_count: The median over the exits of the shortest path there.
    """

    def __init__(self, routing: RoutingTable) -> None:
        first_routes = np.flatnonzero(routing.route_low_bins == 0)
        last_routes = np.append(first_routes[1:], len(routing.route_states)) - 1
        # The last route is that of missing values. If they go where the lowest values go, it needs no comparison.
        missing_bins = routing.route_high_bins[last_routes]
        is_missing_low = (
            (routing.route_low_bins[last_routes] == missing_bins)
            & (routing.route_targets[last_routes] == routing.route_targets[first_routes])
            & (last_routes - first_routes > 1)
        )
        search = _BinarySearch(routing, first_routes, last_routes - is_missing_low)

        key_codes, state_keys = np.unique(2 * routing.state_features + is_missing_low, return_inverse=True)
        self.keys = [(key_code // 2, bool(key_code % 2)) for key_code in key_codes.tolist()]
        node_states = routing.route_states[search.node_routes]
        max_keys = [_compute_max_keys(bins) for bins in routing.feature_bins]
        bin_offsets = np.cumsum([0, *map(len, max_keys)])[routing.state_features[node_states]]
        thresholds = np.concatenate(max_keys)[bin_offsets + routing.route_high_bins[search.node_routes]]
        self.roots = search.convert_targets(routing.roots)
        self.nodes = ModelTable(
            "nodes",
            {
                "node": ("INTEGER", range(len(node_states))),
                "key_position": ("INTEGER", state_keys[node_states] + 1),
                "threshold": ("DOUBLE", thresholds),
                "left_target": ("INTEGER", search.child_targets[0]),
                "right_target": ("INTEGER", search.child_targets[1]),
            },
        )
        fork_columns: InlineColumns = {
            "fork_exit": ("INTEGER", routing.fork_exits),
            "fork_target": ("INTEGER", search.convert_targets(routing.fork_targets)),
            "fraction": ("DOUBLE", routing.fork_fractions),
        }
        self.forks = ModelTable("forks", fork_columns) if len(routing.fork_exits) else None
        fork_offsets = np.searchsorted(routing.fork_exits, np.arange(len(routing.exit_nodes) + 1))
        self.fork_offsets = ModelTable("fork_offsets", {"fork_offset": ("INTEGER", fork_offsets)})
        self.max_step_count = routing.compute_longest_path(search.route_depths, fork_length=0)
        self.typical_step_count = _compute_median_depth(
            self.roots, search.child_targets, len(routing.exit_nodes)
        )


class _BinarySearch:
    """A balanced search among the routes of each state, from its item of `first_routes` to that of `last_routes`.

    Each of those routes but the last has a node, which separates it from the next.

    Attributes:
        node_routes: The route of each node.
        child_targets: The nodes' left targets and right targets, as two rows.
        route_depths: The number of nodes that a search passes to find each route.
    """

    def __init__(self, routing: RoutingTable, first_routes: Indices, last_routes: Indices) -> None:
        has_node = np.arange(len(routing.route_states)) < last_routes[routing.route_states]
        self.node_routes, route_nodes = np.flatnonzero(has_node), np.cumsum(has_node) - 1
        self._state_nodes = route_nodes[(first_routes + last_routes) // 2]
        self.child_targets = np.zeros((2, len(self.node_routes)), dtype=np.int64)
        self.route_depths = np.zeros(len(has_node), dtype=np.int64)
        route_targets = self.convert_targets(routing.route_targets)
        route_ranges, depth = np.stack([first_routes, last_routes]), 0
        while route_ranges.size:
            depth += 1
            middle_routes = route_ranges.sum(axis=0) // 2
            halves = [(route_ranges[0], middle_routes), (middle_routes + 1, route_ranges[1])]
            for side, (first, last) in enumerate(halves):
                is_found = first == last
                self.child_targets[side, route_nodes[middle_routes]] = np.where(
                    is_found, route_targets[first], route_nodes[(first + last) // 2]
                )
                self.route_depths[first[is_found]] = depth
            route_ranges = np.concatenate(halves, axis=1)
            route_ranges = route_ranges[:, route_ranges[0] < route_ranges[1]]

    def convert_targets(self, targets: Indices) -> Indices:
        """Return `targets` with each state replaced by its first node."""
        return np.where(targets < 0, targets, self._state_nodes[np.maximum(targets, 0)])


def _compute_median_depth(roots: Indices, child_targets: Indices, exit_count: int) -> int:
    """Return the median, over the exits that `child_targets` lead to, of the fewest steps from one of `roots`."""
    # A negative index counts from the end, where the exits are.
    depths = np.full(child_targets.shape[1] + exit_count, -1)
    targets, depth = roots, 0
    while targets.size:
        depths[targets] = depth
        targets = np.unique(child_targets[:, targets[targets >= 0]])
        targets, depth = targets[depths[targets] < 0], depth + 1
    exit_depths = depths[-exit_count:]
    return int(np.median(exit_depths[exit_depths >= 0]))


@cache_per_object
def get_node_table(routing: RoutingTable) -> NodeTable:
    """Return the node table of `routing`, which must have at least one state."""
    return NodeTable(routing)


@cache_per_object
def get_category_table(bins: FeatureBins, feature_index: int) -> ModelTable:
    """Return the bin of each category of a text feature, in ascending order of both."""
    return ModelTable(
        f"categories_{feature_index}",
        {"category": ("VARCHAR", bins.values), "bin": ("INTEGER", range(1, len(bins.values) + 1))},
    )


def _compute_max_keys(bins: FeatureBins) -> NDArray[np.float64]:
    """Return the largest key in each bin before the missing bin."""
    if bins.double_thresholds is None:
        return np.arange(bins.missing_bin, dtype=np.float64)
    return np.append(bins.double_thresholds, math.inf)
