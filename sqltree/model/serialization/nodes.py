"""Nodes in columnar form: one JSON list per field, in depth-first order. Columns without data are omitted.

The column "next" holds a leaf's stop reason, or a split as
`[test index, missing destination, unseen destination, improvement, surrogate, ...]`. Child ids are not
stored: they follow from the node order and each split's number of branches.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any

from sqltree.model.serialization.conditions import ConditionTableWriter, SplitConditions
from sqltree.model.serialization.scalars import (
    check_condition,
    check_type,
    get_by_index,
    read_finite_float,
    read_finite_floats,
    read_list,
    read_number,
    read_optional,
    read_string,
    write_value,
    write_values,
    write_weights,
)
from sqltree.model.split import CandidateSplit, Destination, MissingPolicy, Split, Surrogate
from sqltree.model.tree import MAX_DEPTH, Node, RuledOutFeatures, RuledOutReason, StopReason, Tree


def write_nodes(nodes: Sequence[Node], condition_table: ConditionTableWriter) -> dict[str, object]:
    """Return `nodes` as a JSON object with one list per field, and add the conditions of their splits to
    `condition_table`.
    """
    columns: dict[str, object] = {
        "rows": write_weights(node.row_count for node in nodes),
        "next": [
            _write_split(node.split, condition_table) if node.split else node.stop_reason for node in nodes
        ],
    }
    if nodes[0].class_counts:
        columns["counts"] = write_weights(*node.class_counts for node in nodes)
    if any(node.estimate != _normalize_counts(node.class_counts) for node in nodes):
        columns["estimate"] = [*node.estimate for node in nodes]
    optional_columns = {
        "variance": [node.variance for node in nodes],
        "mean": [node.mean for node in nodes],
        "complexity": [node.complexity for node in nodes],
    }
    for column_name, column_values in optional_columns.items():
        if column_values.count(None) < len(column_values):
            columns[column_name] = write_values(column_values)
    if any(node.candidates for node in nodes):
        # A candidate is [test index, index of its list of score names in "scores", score, ...]. If it omits its
        # categories, the first item is [test index, category count of each branch, ...].
        score_name_lists: dict[tuple[str, ...], int] = {}
        columns["candidates"] = [
            [
                (
                    _write_candidate_conditions(candidate_split, condition_table),
                    score_name_lists.setdefault(tuple(candidate_split.scores), len(score_name_lists)),
                    *map(write_value, candidate_split.scores.values()),
                )
                for candidate_split in node.candidates
            ]
            for node in nodes
        ]
        columns["scores"] = list(score_name_lists)
    if any(node.ruled_out for node in nodes):
        columns["ruled_out"] = [dict(node.ruled_out) for node in nodes]  # reasons by feature name
    return columns


def _write_candidate_conditions(candidate: CandidateSplit, condition_table: ConditionTableWriter) -> object:
    conditions_index = condition_table.add_split(candidate.branches)
    return (conditions_index, *candidate.category_counts) if candidate.category_counts else conditions_index


def _normalize_counts(class_counts: tuple[float, ...]) -> tuple[float, ...]:
    total_weight = sum(class_counts) or 1.0
    return tuple([class_weight / total_weight for class_weight in class_counts])


def _write_split(split: Split, condition_table: ConditionTableWriter) -> list[object]:
    return [
        condition_table.add_split(split.branches),
        _write_destination(split.missing_destination),
        _write_destination(split.unseen_destination),
        write_value(split.improvement),
        *(
            (condition_table.add_split(surrogate.branches), surrogate.agreement, surrogate.adjusted_agreement)
            for surrogate in split.surrogates
        ),
    ]


def _write_destination(destination: Destination) -> int | str:
    return destination.value if isinstance(destination, MissingPolicy) else destination


def read_tree(nodes_json: Any, condition_table: tuple[SplitConditions, ...], class_count: int) -> Tree:
    """Return the tree stored in `nodes_json`, a JSON object with one list per node field.

    `condition_table` has the branch conditions of each split, to which nodes refer by index. `class_count` is 0 if
    each node predicts one number.
    """
    return Tree(_read_nodes(check_type(dict, nodes_json), condition_table, class_count, is_tree=True))


def read_leaves(nodes_json: Any, class_count: int) -> tuple[Node, ...]:
    """Return leaves that belong to no tree, such as a rule set's, from `nodes_json`, a JSON object with one list per
    field.

    `class_count` is 0 if each leaf predicts one number.
    """
    return _read_nodes(check_type(dict, nodes_json), (), class_count, is_tree=False)


def _read_nodes(
    columns: dict[str, Any], condition_table: tuple[SplitConditions, ...], class_count: int, is_tree: bool
) -> tuple[Node, ...]:
    row_counts = read_finite_floats(columns["rows"])
    check_condition(row_counts, "a node is absent")
    check_condition(min(row_counts) >= 0, "a node has a negative number of rows")
    node_count = len(row_counts)

    def get_column(name: str) -> list[Any]:
        column_values = check_type(list, columns.get(name, [None] * node_count))
        check_condition(len(column_values) == node_count, f"the column {name!r} does not match the nodes")
        return column_values

    def read_matrix(name: str, width: int) -> list[tuple[float, ...]]:
        """Return the flat list of numbers in the JSON column `name` as one tuple of length `width` for each node."""
        flat_values = read_finite_floats(columns.get(name, []))
        check_condition(
            len(flat_values) == width * node_count,
            f"the column {name!r} does not match the nodes and the target",
        )
        return list(batched(flat_values, width, strict=True)) if width else [()] * node_count

    class_counts = read_matrix("counts", class_count)
    if class_count and "estimate" not in columns:
        estimates = list(map(_normalize_counts, class_counts))
    else:
        estimates = read_matrix("estimate", class_count or 1)
    if class_count:
        are_probabilities_valid = min(map(min, estimates)) >= -1e-6 and max(map(max, estimates)) <= 1 + 1e-6
        check_condition(are_probabilities_valid, "a probability is not between 0 and 1")
        check_condition("mean" not in columns, "a node has a mean, though the target has classes")

    score_name_lists = read_list(lambda names: read_list(read_string, names), columns.get("scores", []))

    def read_candidate(candidate_json: Any) -> CandidateSplit:
        conditions_json, score_names_index, *scores = check_type(list, candidate_json)
        conditions_index, *counts = conditions_json if type(conditions_json) is list else [conditions_json]
        branches = get_by_index(condition_table, conditions_index, "test")
        check_condition(len(counts) in (0, len(branches)), "the category counts do not match the branches")
        score_names = get_by_index(score_name_lists, score_names_index, "list of scores")
        return CandidateSplit(
            branches,
            dict(zip(score_names, map(read_number, scores), strict=True)),
            tuple(check_type(int, count) for count in counts),
        )

    splits = [
        _read_split(field_json, condition_table) if type(field_json) is list else None
        for field_json in get_column("next")
    ]
    variances = [read_optional(read_number, field_json) for field_json in get_column("variance")]
    children = _compute_child_ids(splits) if is_tree else [()] * node_count
    stop_reasons = [
        None if type(field_json) is list else read_optional(StopReason, field_json)
        for field_json in get_column("next")
    ]
    candidates = [
        read_list(read_candidate, candidates_json) if candidates_json else ()
        for candidates_json in get_column("candidates")
    ]
    complexities = [read_optional(read_number, field_json) for field_json in get_column("complexity")]
    means = [read_optional(read_finite_float, field_json) for field_json in get_column("mean")]
    ruled_out_features = list(map(_read_ruled_out, get_column("ruled_out")))
    return tuple(
        Node(
            id=node_id,
            row_count=row_counts[node_id],
            estimate=estimates[node_id],
            class_counts=class_counts[node_id],
            variance=variances[node_id],
            split=splits[node_id],
            children=children[node_id],
            stop_reason=stop_reasons[node_id],
            candidates=candidates[node_id],
            complexity=complexities[node_id],
            mean=means[node_id],
            ruled_out=ruled_out_features[node_id],
        )
        for node_id in range(node_count)
    )


def _read_ruled_out(reasons_json: Any) -> RuledOutFeatures:
    if reasons_json is None:
        return ()
    return tuple((name, RuledOutReason(reason)) for name, reason in check_type(dict, reasons_json).items())


def _read_split(split_json: list[Any], condition_table: tuple[SplitConditions, ...]) -> Split:
    conditions_index, missing_destination, unseen_destination, improvement, *surrogate_items = split_json
    branches = get_by_index(condition_table, conditions_index, "test")
    surrogates = []
    for surrogate_json in surrogate_items:
        conditions_index, *agreements = check_type(list, surrogate_json)
        agreement, adjusted_agreement = read_finite_floats(agreements)
        surrogate_branches = get_by_index(condition_table, conditions_index, "test")
        check_condition(len(surrogate_branches) == len(branches), "a surrogate does not fit its split")
        surrogates.append(Surrogate(surrogate_branches, agreement, adjusted_agreement))
    return Split(
        branches,
        _read_destination(missing_destination, branches),
        _read_destination(unseen_destination, branches),
        tuple(surrogates),
        read_number(improvement),
    )


def _read_destination(destination_json: Any, branches: SplitConditions) -> Destination:
    if isinstance(destination_json, str):
        return MissingPolicy(destination_json)
    get_by_index(branches, destination_json, "branch")  # validates the index
    return int(destination_json)


def _compute_child_ids(splits: Sequence[Split | None]) -> list[tuple[int, ...]]:
    """Return each node's child ids, given each node's split (None for a leaf) in depth-first order."""
    child_ids: list[list[int]] = [[] for _ in splits]
    # For each branch that has no node yet: its parent's list of children, and its depth.
    stack: list[tuple[list[int], int]] = [([], 0)]
    for node_id, split in enumerate(splits):
        check_condition(stack, "a node belongs to no split")
        sibling_ids, depth = stack.pop()
        sibling_ids.append(node_id)
        if split:
            check_condition(depth < MAX_DEPTH, f"the tree is deeper than {MAX_DEPTH} levels")
            stack += [(child_ids[node_id], depth + 1)] * len(split.branches)
            check_condition(len(stack) < len(splits), "a node is absent")
    check_condition(not stack, "a node is absent")
    return list(map(tuple, child_ids))
