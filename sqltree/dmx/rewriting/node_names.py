"""The NODE_UNIQUE_NAME of a node: `target:node`, or in an ensemble `target:tree:node`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqltree.catalog.schema import ModelVersion
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import TokenType
from sqltree.errors import SqltreeError
from sqltree.model.tree import Node

MODEL_NODE_NAME = "model"  # of the row that describes the whole model


class Subtree(NamedTuple):
    """A node and its descendants. The name of each is `name_prefix` followed by its id."""

    target_name: str
    name_prefix: str
    node_ids: range


def build_node_name(*parts_sql: str) -> str:
    """Return SQL for a NODE_UNIQUE_NAME from the target name, the tree index (ensembles only) and the node id."""
    return f"concat_ws(':', {', '.join(parts_sql)})"


def read_node_name(arguments: TokenStream) -> str:
    """Consume and return the argument of IsInNode or IsDescendant."""
    return arguments.read_token("a node's name", TokenType.STRING, TokenType.NUMBER).value


def resolve_subtree(model_version: ModelVersion, node_name: str) -> Subtree:
    """Return the subtree of the node `node_name`, or raise SqltreeError. With one tree, the node's id is enough."""
    trees = list(_iter_trees(model_version))
    prefix, separator, node_id = node_name.rpartition(":")
    for target_name, name_prefix, nodes in trees:
        is_match = name_prefix.lower() == f"{prefix.lower()}:" if separator else len(trees) == 1
        if is_match and node_id in map(str, range(len(nodes))):
            # Nodes are numbered in depth-first order, so the ids of a subtree form a range.
            last_descendant = nodes[int(node_id)]
            while last_descendant.children:
                last_descendant = nodes[last_descendant.children[-1]]
            return Subtree(target_name, name_prefix, range(int(node_id), last_descendant.id + 1))
    raise SqltreeError(
        f"There is no node {node_name!r} in the mining model {model_version.name!r}. Give a NODE_UNIQUE_NAME from "
        f"its .CONTENT, such as {model_version.targets[0] + ':0'!r}."
    )


def _iter_trees(model_version: ModelVersion) -> Iterator[tuple[str, str, Sequence[Node]]]:
    """Yield the target's name, the prefix of the node names and the nodes of each tree or rule set."""
    for model in model_version.get_trained_models():
        target_name = model.target.name
        if model.has_single_leaf:
            yield target_name, f"{target_name}:", model.nodes
        else:
            for tree_index, tree in enumerate(model.trees):
                yield target_name, f"{target_name}:{tree_index}:", tree.nodes
