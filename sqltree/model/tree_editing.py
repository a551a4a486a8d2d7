"""Edits to one node of a trained tree. Each is recorded in the option `guide`, so that training reproduces it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from sqltree.errors import SqltreeError
from sqltree.model.forced_splits import ForcedBranch, ForcedSplit, parse_guide
from sqltree.model.model_data import ModelData
from sqltree.model.schema import Value
from sqltree.model.split import Condition, Interval
from sqltree.model.tree import MAX_DEPTH, Node, StopReason, Tree


def make_leaf(node: Node, stop_reason: StopReason) -> Node:
    """Return a copy of `node` without its split and children."""
    return replace(node, split=None, children=(), stop_reason=stop_reason, complexity=None)


def replace_subtree(tree: Tree, node: Node, new_nodes: Sequence[Node]) -> Tree:
    """Return `tree` with the subtree at `node` replaced by `new_nodes`, which are in depth-first order.

    All nodes are renumbered, so that each id again equals the node's index.
    """
    removed_ids = tree.get_subtree_ids(node)
    id_shift = len(new_nodes) - len(removed_ids)
    kept_id_map = {node_id: node_id for node_id in range(removed_ids.start + 1)}
    kept_id_map |= {node_id: node_id + id_shift for node_id in range(removed_ids.stop, len(tree.nodes))}
    new_id_map = {new_node.id: node.id + new_node_index for new_node_index, new_node in enumerate(new_nodes)}
    return Tree(
        (
            *_renumber_nodes(tree.nodes[: removed_ids.start], kept_id_map),
            *_renumber_nodes(new_nodes, new_id_map),
            *_renumber_nodes(tree.nodes[removed_ids.stop :], kept_id_map),
        )
    )


def _renumber_nodes(nodes: Sequence[Node], id_map: Mapping[int, int]) -> list[Node]:
    return [
        replace(node, id=id_map[node.id], children=tuple(id_map[child_id] for child_id in node.children))
        for node in nodes
    ]


class TreeEditor:
    """Edits one node of a single-tree model, and records the edit as a forced split in the `guide` option.

    Attributes:
        node: The node being edited.
        forced_split: The split that the model's `guide` option already forces at that node, if any.
    """

    def __init__(self, model: ModelData, node_id: object) -> None:
        if not isinstance(model.body, Tree) or model.options.get("by"):
            model_description = (
                "a tree for each group" if model.options.get("by") else "a rule set or an ensemble"
            )
            raise SqltreeError(f"Only a single tree can be edited, and this model is {model_description}.")
        self._model, self._tree = model, model.body
        node_count = len(self._tree.nodes)
        if (
            isinstance(node_id, bool)
            or not isinstance(node_id, Integral)
            or not 0 <= int(node_id) < node_count
        ):
            raise SqltreeError(
                f"There is no node {node_id!r}. The tree's nodes are numbered 0 to {node_count - 1}."
            )
        self.node = self._tree.nodes[int(node_id)]
        self._path: list[tuple[ForcedSplit, int]] = []  # each ancestor's split, and the branch taken
        self.forced_split = parse_guide(model.options.get("guide", {}))
        for split, branch_index in self._tree.get_path(self.node):
            ancestor_split = self._make_explicit_split(split.branches, self.forced_split)
            self._path.append((ancestor_split, branch_index))
            self.forced_split = ancestor_split.get_child(branch_index)

    def build_guide(
        self, instruction: ForcedSplit | None, off_path: ForcedSplit | None = None
    ) -> ForcedSplit | None:
        """Return the model's tree of user-specified splits, with the forced split or leaf `instruction` at the edited
        node.

        The splits of the node's ancestors become forced too, because they identify the node. If `off_path` is given,
        it is forced at every sibling of the node and of its ancestors.
        """
        if instruction and instruction.column is not None and len(self._path) >= MAX_DEPTH:
            raise SqltreeError(f"Node {self.node.id} is {MAX_DEPTH} levels down, and a tree goes no deeper.")
        for ancestor_split, path_branch_index in reversed(self._path):
            children = [
                off_path or ancestor_split.get_child(branch_index)
                for branch_index in range(len(ancestor_split.branches))
            ]
            children[path_branch_index] = instruction
            instruction = replace(ancestor_split, children=tuple(children))
        return instruction

    def cut_node(self) -> ModelData:
        """Return a copy of the model in which the edited node is a leaf."""
        guide = self.build_guide(ForcedSplit(stop_reason=StopReason.CUT))
        assert guide
        return replace(
            self._model,
            body=replace_subtree(self._tree, self.node, [make_leaf(self.node, StopReason.CUT)]),
            options=self._model.options | {"guide": guide.to_dict()},
            calibration=None,  # its residuals are those of the larger tree
            subtrees=(),
        )

    def find_matching_node(self, refitted_model: ModelData) -> TreeEditor:
        """Return an editor for the node of `refitted_model` that is reached by the same branches as the edited node.

        Raise `SqltreeError` if a split on that path has another column or number of branches in `refitted_model`.
        """
        node = refitted_model.tree.root
        for ancestor_split, branch_index in self._path:
            is_same_column = (
                node.split and node.split.feature.name.lower() == str(ancestor_split.column).lower()
            )
            if not is_same_column or len(node.children) != len(ancestor_split.branches):
                raise SqltreeError(
                    f"These rows do not fill the split on {ancestor_split.column!r} above node {self.node.id}. "
                    "Give the rows that the model was trained on, or replay it on these first."
                )
            node = refitted_model.tree.nodes[node.children[branch_index]]
        return TreeEditor(refitted_model, node.id)

    def _make_explicit_split(
        self, conditions: Sequence[Condition], existing_split: ForcedSplit | None
    ) -> ForcedSplit:
        """Return a forced split with one explicit branch for each of a trained split's `conditions`.

        `existing_split` is the split already forced at that node, if any. If it is on the same column, its
        instructions for the children are kept where they still apply.
        """
        column = conditions[0].feature.name
        if existing_split and (existing_split.column or "").lower() != column.lower():
            existing_split = None
        if existing_split and len(existing_split.branches) == len(conditions):
            return existing_split
        special_codes = self._model.options.get("special", {}).get(column, ())
        branches = tuple(_make_forced_branch(condition, special_codes) for condition in conditions)
        children = (
            existing_split.children if existing_split and len(existing_split.children) == 1 else (None,)
        )
        return ForcedSplit(column, branches, children)


def _make_forced_branch(condition: Condition, special_codes: Sequence[Value]) -> ForcedBranch:
    """Convert a trained split's branch `condition` to a `ForcedBranch` that accepts the same values.

    `special_codes` are the feature's sentinel values, such as -9 for "refused". Those that satisfy `condition` are
    listed explicitly in the result.
    """
    missing_values = (None,) if condition.includes_missing else ()
    if not isinstance(condition, Interval):
        return ForcedBranch(values=condition.values + missing_values)
    codes_in_range = [
        special_code
        for special_code in special_codes
        if condition.is_within_bounds(special_code) and special_code not in condition.excluded_codes
    ]
    values = (*condition.included_codes, *codes_in_range, *missing_values)
    return ForcedBranch(
        condition.low, condition.high, values, is_default=not (condition.low or condition.high)
    )
