"""A row-by-row scorer for sqltree's trees in plain Python, against which generated SQL is checked."""

import datetime as dt

from sqltree.model.schema import DataType
from sqltree.model.split import Interval, MissingPolicy


def _convert_to_python(value, data_type):
    """Convert a value stored in a model to the Python value that a row would hold."""
    if not data_type.is_temporal:
        return value
    if data_type is DataType.TIMESTAMP_TZ:
        return dt.datetime.fromisoformat(value).replace(tzinfo=dt.UTC)
    return {DataType.DATE: dt.date, DataType.TIME: dt.time}.get(data_type, dt.datetime).fromisoformat(value)


def evaluate_condition(condition, value):
    """Return whether `value`, which is None if missing, satisfies `condition`."""
    data_type = condition.feature.data_type
    if value is None:
        return condition.includes_missing
    if not isinstance(condition, Interval):
        return (
            value in [_convert_to_python(member, data_type) for member in condition.values]
        ) != condition.negated
    if value in condition.included_codes + condition.excluded_codes:
        return value in condition.included_codes

    def is_below(bound):
        threshold = _convert_to_python(bound.value, data_type)
        return value < threshold if bound.strict else value <= threshold

    return not (condition.low and is_below(condition.low)) and (
        not condition.high or is_below(condition.high)
    )


def find_branch(conditions, value):
    """Return the index of the only condition that `value` satisfies, or None."""
    matches = [index for index, condition in enumerate(conditions) if evaluate_condition(condition, value)]
    assert len(matches) <= 1, f"{value!r} satisfies several of {conditions}"
    return matches[0] if matches else None


def route_row(tree, values, node=None) -> dict[int, float]:
    """Return the fraction of a row that ends at each node id. `values` maps feature names to the row's values."""
    node = node or tree.root
    if not node.children:
        return {node.id: 1.0}
    split = node.split
    branches = (
        find_branch(candidate.branches, values[candidate.branches[0].feature.name])
        for candidate in (split, *split.surrogates)
    )
    fallback = split.missing_destination if values[split.feature.name] is None else split.unseen_destination
    destination = next((branch for branch in branches if branch is not None), fallback)
    children = [tree.nodes[child] for child in node.children]
    if destination is MissingPolicy.STOP_AT_NODE:
        return {node.id: 1.0}
    if destination is MissingPolicy.FRACTIONAL:
        return {
            node_id: fraction * child.row_count / sum(sibling.row_count for sibling in children)
            for child in children
            for node_id, fraction in route_row(tree, values, child).items()
        }
    return route_row(tree, values, children[destination])


def predict_row(tree, values) -> list[float]:
    """Return a row's class probabilities, or a list of its one predicted number."""
    fractions = route_row(tree, values).items()
    return [
        sum(fraction * tree.nodes[node_id].estimate[index] for node_id, fraction in fractions)
        for index in range(len(tree.root.estimate))
    ]
