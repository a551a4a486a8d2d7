"""The PMML TreeModel element."""

from collections.abc import Callable
from xml.etree.ElementTree import Element

from sqltree.export.pmml.elements import make_element
from sqltree.export.pmml.predicates import build_branch_predicates
from sqltree.model.tree import Node, Tree


def build_tree_model(
    tree: Tree,
    header_elements: list[Element],
    function_name: str,
    make_node_element: Callable[[Node], Element],
) -> Element:
    """Return the PMML TreeModel element for `tree`. `function_name` is "classification" or "regression".

    `header_elements`, such as the MiningSchema, precede the root. `make_node_element` returns a node's element
    without its predicate or children.
    """

    def build_subtree(node: Node, predicate: Element) -> Element:
        element = make_node_element(node)
        element.insert(0, predicate)
        if split := node.split:
            children = map(
                build_subtree, tree.get_children(node), build_branch_predicates(split), strict=True
            )
            element.extend(list(children))
        return element

    return make_element(
        "TreeModel",
        *header_elements,
        build_subtree(tree.root, make_element("True")),
        functionName=function_name,
        missingValueStrategy="none",
        noTrueChildStrategy="returnLastPrediction",
    )
