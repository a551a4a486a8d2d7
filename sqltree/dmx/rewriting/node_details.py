"""The columns of `.CONTENT` that the catalog does not store: each node's rules in PMML, and its score."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from sqltree.export.pmml.predicates import build_predicate, combine_predicates
from sqltree.model.model_data import ModelData
from sqltree.model.rule_set import RuleSet
from sqltree.model.tree import Tree
from sqltree.sql.dialects import EngineDialect


class _NodeDetails(NamedTuple):
    tree: int
    node: int
    node_rule: str | None
    marginal_rule: str | None
    score: float


_DETAIL_TYPES = ("INTEGER", "INTEGER", "VARCHAR", "VARCHAR", "DOUBLE")


def build_details_relation(models: Sequence[ModelData], dialect: EngineDialect) -> str:
    """Return a subquery with `target` and the fields of `_NodeDetails` for each node of `models`."""
    rows = [(model.target.name, *details) for model in models for details in _iter_model_details(model)]
    column_types = {"target": "VARCHAR"} | dict(zip(_NodeDetails._fields, _DETAIL_TYPES, strict=True))
    return dialect.build_inline_table(
        {
            name: (sql_type, [row[column_index] for row in rows])
            for column_index, (name, sql_type) in enumerate(column_types.items())
        }
    )


def _iter_model_details(model: ModelData) -> Iterator[_NodeDetails]:
    if isinstance(model.body, RuleSet):
        for rule in model.body.rules:
            rule_xml = _format_conjunction(list(map(build_predicate, rule.conditions)))
            yield _NodeDetails(0, rule.node.id, rule_xml, rule_xml, 0.0)
    for tree_index, tree in enumerate(model.trees):
        yield from _iter_tree_details(tree, tree_index, with_rules=model.has_single_leaf)


def _iter_tree_details(tree: Tree, tree_index: int, with_rules: bool) -> Iterator[_NodeDetails]:
    """Yield the details of each node. The score is its split's improvement, and for the root the tree's largest."""
    yield _NodeDetails(
        tree_index, 0, None, None, max((split.improvement for split in tree.splits), default=0.0)
    )
    for node in tree.nodes[1:]:
        path = tree.get_path(node) if with_rules else []
        predicates = [build_predicate(split.branches[branch_index]) for split, branch_index in path]
        rules = _format_conjunction(predicates), _format_conjunction(predicates[-1:])
        yield _NodeDetails(tree_index, node.id, *rules, node.split.improvement if node.split else 0.0)


def _format_conjunction(predicates: Sequence[Element]) -> str | None:
    return tostring(combine_predicates("and", predicates), encoding="unicode") if predicates else None
