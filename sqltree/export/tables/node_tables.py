"""The tables that route a row through a model's trees, derived from its `RoutingTable`.

`roots` and `routes` lead to a `target_id`. One that is not negative is a `state_id` of `routes`, which tests the bin of
`feature_id`. A negative one is a row of `exits`, which holds the scores.
"""

from collections import defaultdict

from sqltree.compile.tables.node_scores import compute_node_scores
from sqltree.compile.tables.routing import RoutingTable
from sqltree.export.tables.table import ExportTable
from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData
from sqltree.model.schema import Value

_NO_FEATURE = -1
_TARGET_COLUMN_TYPES = {"target_id": "INTEGER", "feature_id": "INTEGER"}


def build_node_tables(model: ModelData, routing: RoutingTable) -> list[ExportTable]:
    """Return the tables `roots`, `routes` and `exits` of `model`, whose routing table is `routing`."""
    state_features: list[int] = routing.state_features.tolist()

    def describe_target(target: int) -> tuple[int, int]:
        return target, state_features[target] if target >= 0 else _NO_FEATURE

    exit_scores = routing.compute_exit_values(compute_node_scores(model))
    exit_rows = [
        (~exit_index, node_index, *scores)
        for exit_index, (node_index, scores) in enumerate(
            zip(routing.exit_nodes.tolist(), exit_scores.tolist(), strict=True)
        )
    ]
    roots = routing.roots.tolist()
    if isinstance(model.body, Ensemble):  # its initial scores are one more tree, with a single leaf
        roots.append(~len(exit_rows))
        exit_rows.append((roots[-1], 0, *map(float, model.body.initial_scores)))
    score_types = {f"score_{index}": "DOUBLE" for index in range(exit_scores.shape[1])}

    # A route to an exit with forks becomes several rows, so that the join multiplies the source row.
    forks_by_target = defaultdict[int, list[tuple[int, float]]](list)
    for exit_index, target, fraction in zip(
        routing.fork_exits.tolist(),
        routing.fork_targets.tolist(),
        routing.fork_fractions.tolist(),
        strict=True,
    ):
        forks_by_target[~exit_index].append((target, fraction))
    route_types = dict.fromkeys(("state_id", "low_bin_id", "high_bin_id"), "INTEGER") | _TARGET_COLUMN_TYPES
    if forks_by_target:
        route_types["fraction"] = "DOUBLE"
    route_columns = (
        routing.route_states,
        routing.route_low_bins,
        routing.route_high_bins,
        routing.route_targets,
    )
    route_rows: list[tuple[Value, ...]] = [
        (*bin_range, *describe_target(target), fraction)[: len(route_types)]
        for *bin_range, route_target in zip(*(column.tolist() for column in route_columns), strict=True)
        for target, fraction in [(route_target, 1.0), *forks_by_target.get(route_target, ())]
    ]
    return [
        ExportTable("roots", _TARGET_COLUMN_TYPES, list(map(describe_target, roots))),
        ExportTable("routes", route_types, route_rows, ("state_id", "high_bin_id")),
        ExportTable(
            "exits", {"target_id": "INTEGER", "node_id": "INTEGER"} | score_types, exit_rows, ("target_id",)
        ),
    ]
