"""The option `guide`: a tree of `ForcedSplit` instructions that the grower follows from the root down."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.model.schema import format_value
from sqltree.model.split import Bound
from sqltree.model.tree import MAX_DEPTH, StopReason

_FORCED_SPLIT_KEYS = ("column", "at", "groups", "branches", "then", "leaf")
_BRANCH_KEYS = (">", ">=", "<", "<=", "in", "others")


@dataclass(frozen=True)
class ForcedBranch:
    """One branch of a forced split.

    It takes the range from `low` to `high`, the listed `values` (in which None is NULL) and, if
    `is_default`, every value that no other branch names. Values are as the user wrote them: training
    converts them to the column's type.
    """

    low: Bound | None = None
    high: Bound | None = None
    values: tuple[Any, ...] = ()
    is_default: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return the branch as a JSON object of a user-specified split, such as `{"<=": 30}` or `{"in": ["car"]}`."""
        branch_json: dict[str, Any] = {}
        if lower_bound := self.low:
            branch_json[">=" if lower_bound.strict else ">"] = _convert_to_json(lower_bound.value)
        if upper_bound := self.high:
            branch_json["<" if upper_bound.strict else "<="] = _convert_to_json(upper_bound.value)
        if self.values:
            branch_json["in"] = [_convert_to_json(value) for value in self.values]
        if self.is_default:
            branch_json["others"] = True
        return branch_json


@dataclass(frozen=True)
class ForcedSplit:
    """An instruction to the grower for one node: split it on `column`, or make it a leaf.

    Attributes:
        column: The feature to split on; None for a leaf.
        branches: The branches of the split. If empty, the grower finds the best split on `column`.
        children: One instruction for each child, or a single one for all. None lets a child grow freely.
        stop_reason: The reason to record on a leaf.
        collects_candidates: Whether to compute a leaf's candidate splits, although none is applied.
    """

    column: str | None = None
    branches: tuple[ForcedBranch, ...] = ()
    children: tuple[ForcedSplit | None, ...] = (None,)
    stop_reason: StopReason | None = None
    collects_candidates: bool = False

    @property
    def columns(self) -> list[str]:
        """The columns of this split and of all forced splits below it."""
        return [split.column for split in self.iter_splits() if split.column is not None]

    @property
    def default_branch(self) -> int | None:
        """The index of the branch for the values that no other branch names, if there is one."""
        return next(
            (branch_index for branch_index, branch in enumerate(self.branches) if branch.is_default), None
        )

    def get_child(self, branch_index: int) -> ForcedSplit | None:
        """Return the forced split for the child at `branch_index`, or None if the learner chooses that child's split."""
        return self.children[branch_index % len(self.children)]

    def iter_splits(self) -> Iterator[ForcedSplit]:
        """Yield this forced split and all the forced splits below it, in preorder."""
        yield self
        for child in filter(None, self.children):
            yield from child.iter_splits()

    def to_dict(self) -> dict[str, Any]:
        """Return this forced split and its descendants as nested dicts, in the JSON form of the `guide` option."""
        if self.column is None:
            return {"leaf": True}
        split_json: dict[str, Any] = {"column": self.column}
        if self.branches:
            split_json["branches"] = [branch.to_dict() for branch in self.branches]
        if any(self.children):
            children = [child.to_dict() if child else {} for child in self.children]
            split_json["then"] = children if self.branches and len(children) > 1 else children[0]
        return split_json


def _convert_to_json(value: object) -> object:
    """Return `value` itself if JSON can represent it, and otherwise its text."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else format_value(value)
    return value if value is None or isinstance(value, str | int) else format_value(value)


def parse_guide(guide: object) -> ForcedSplit | None:
    """Parse the `guide` option (user-specified splits, as a mapping or a JSON string). Return None if it is empty."""
    if isinstance(guide, ForcedSplit):
        return guide
    if isinstance(guide, str):
        try:
            guide = json.loads(guide)
        except (ValueError, RecursionError) as error:
            raise SqltreeError(f"The option guide must be valid JSON ({error}), not {guide!r}.") from error
    return _parse_forced_split(guide, 0)


def _parse_forced_split(step_json: object, depth: int) -> ForcedSplit | None:
    """Parse the user's JSON object for one node at `depth`, and its descendants, into a `ForcedSplit`.

    Return None for an empty object. Raise `SqltreeError` if `step_json` is invalid.
    """
    step = _validate_mapping(
        step_json, _FORCED_SPLIT_KEYS, "a step of the guide", '{"column": "age", "at": 30}'
    )
    if not step:
        return None
    if step == {"leaf": True}:
        return ForcedSplit(stop_reason=StopReason.CUT)
    column = step.get("column")
    if not isinstance(column, str) or "leaf" in step:
        raise SqltreeError(
            f'A step of the guide must name a column or be {{"leaf": true}}, not {step_json!r}.'
        )
    if depth >= MAX_DEPTH:
        raise SqltreeError(f"The split on {column!r} would make the tree deeper than {MAX_DEPTH} levels.")
    branches, children = _parse_branches(step, column), step.get("then", {})
    if not _is_collection(children):
        return ForcedSplit(column, branches, (_parse_forced_split(children, depth + 1),))
    if "groups" in step and len(children) == len(branches) - 1:
        children = [*children, {}]  # for the implicit default branch
    if len(children) != len(branches) or not branches:
        raise SqltreeError(
            f"The split on {column!r} states {len(branches)} branches, but `then` lists {len(children)} steps. "
            "Give one for each branch, or a single step for all of them."
        )
    return ForcedSplit(column, branches, tuple(_parse_forced_split(child, depth + 1) for child in children))


def _parse_branches(step: Mapping[str, Any], column: str) -> tuple[ForcedBranch, ...]:
    """Parse the branches of a user-specified split on `column` from its JSON object `step`.

    They are given by one of the keys "at" (thresholds), "groups" (sets of values) and "branches". Return an empty
    tuple if `step` has none of these.
    """
    present_keys = [branching_key for branching_key in ("at", "groups", "branches") if branching_key in step]
    if not present_keys:
        return ()
    if len(present_keys) > 1:
        raise SqltreeError(
            f"The split on {column!r} has both {present_keys[0]} and {present_keys[1]}. Give one."
        )
    [branching_key] = present_keys
    branch_specs = _convert_to_tuple(step[branching_key])
    if not branch_specs or (
        branching_key == "at"
        and any(threshold is None or _is_collection(threshold) for threshold in branch_specs)
    ):
        raise SqltreeError(
            f"The split on {column!r} has {branching_key}={step[branching_key]!r}. Give one or more values."
        )
    if branching_key == "at":
        bounds = [None, *map(Bound, branch_specs), None]
        return tuple(ForcedBranch(low, high) for low, high in pairwise(bounds))
    if branching_key == "groups":
        group_branches = [
            ForcedBranch(values=_convert_to_tuple(group_values)) for group_values in branch_specs
        ]
        return (*group_branches, ForcedBranch(is_default=True))
    return tuple(map(_parse_branch, branch_specs))


def _parse_branch(branch_json: object) -> ForcedBranch:
    branch = _validate_mapping(
        branch_json, _BRANCH_KEYS, "a branch of the guide", '{"<=": 30} or {"in": ["car"]}'
    )
    lower_bounds = [
        Bound(branch[operator], operator == ">=") for operator in (">", ">=") if operator in branch
    ]
    upper_bounds = [
        Bound(branch[operator], operator == "<") for operator in ("<", "<=") if operator in branch
    ]
    if len(lower_bounds) > 1 or len(upper_bounds) > 1:
        raise SqltreeError(f"The branch {branch_json!r} has two bounds on one side. Keep one.")
    listed_values = _convert_to_tuple(branch.get("in", ()))
    return ForcedBranch(
        next(iter(lower_bounds), None),
        next(iter(upper_bounds), None),
        listed_values,
        bool(branch.get("others")),
    )


def _validate_mapping(
    json_value: object, allowed_keys: Sequence[str], description: str, example: str
) -> Mapping[str, Any]:
    """Return `json_value` if it is a mapping with only `allowed_keys`, and otherwise raise `SqltreeError`.

    The error message calls the value `description`, and shows `example` as a valid one.
    """
    if not isinstance(json_value, Mapping):
        raise SqltreeError(f"{description.capitalize()} must be like {example}, not {json_value!r}.")
    for key in json_value:
        if key not in allowed_keys:
            raise make_not_found_error("key", key, allowed_keys, description)
    return json_value


def _is_collection(value: object) -> bool:
    return isinstance(value, list | tuple | set | frozenset | range)


def _convert_to_tuple(value: Any) -> tuple[Any, ...]:
    """Return the items of a collection or NumPy array as a tuple, or a scalar as a tuple of one item."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(value) if _is_collection(value) else (value,)
