"""PMML derived fields for C4.5's fractional routing, which sends a row with a missing value down every branch.

Each node has a field `at_<id>`, the fraction of the row that reaches it. A split node also has `turn_<id>`, the
row's destination code, and, if a row can stop there, `stays_<id>`, the fraction that does. PMML's own
`weightedConfidence` strategy is not used, since scorers reject it or apply it to one level only.
"""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from sqltree.compile.case_expression import is_terminal_node
from sqltree.export.pmml.elements import make_apply, make_double_constant, make_element, make_field_ref
from sqltree.export.pmml.predicates import build_condition_expression
from sqltree.model.split import Destination, MissingPolicy, Split
from sqltree.model.tree import Node, Tree

_DESTINATION_CODE_BY_MISSING_POLICY = {
    MissingPolicy.FRACTIONAL: -1,
    MissingPolicy.STOP_AT_NODE: -2,
}  # a branch's code is its index


def iter_stopping_fraction_fields(tree: Tree, field_name_prefix: str) -> Iterator[tuple[Node, str]]:
    """Yield `(node, field name)` for each leaf of `tree`, and for each split node at which a row can stop.

    The named PMML field holds the fraction of the row's weight that ends at that node.
    """
    for node in tree.nodes:
        if node.split is None:
            yield node, f"{field_name_prefix}at_{node.id}"
        elif is_terminal_node(node):
            yield node, f"{field_name_prefix}stays_{node.id}"


def iter_derived_fields(tree: Tree, field_name_prefix: str) -> Iterator[Element]:
    """Yield the PMML `DerivedField` elements that compute the fraction of a row that reaches each node of `tree`.

    They are in dependency order, and their names start with `field_name_prefix`.
    """

    def make_derived_field(name: str, expression: Element) -> Element:
        return make_element(
            "DerivedField", expression, name=field_name_prefix + name, optype="continuous", dataType="double"
        )

    yield make_derived_field("at_0", make_double_constant(1))
    for node in tree.nodes:
        if split := node.split:
            yield make_derived_field(f"turn_{node.id}", _build_destination_expression(split))
            branches = zip(node.children, tree.compute_branch_fractions(node), strict=True)
            for branch_index, (child_id, branch_fraction) in enumerate(branches):
                expression = _build_fraction_expression(
                    node, branch_index, branch_fraction, field_name_prefix
                )
                yield make_derived_field(f"at_{child_id}", expression)
            if is_terminal_node(node):
                expression = _build_fraction_expression(
                    node, MissingPolicy.STOP_AT_NODE, 0, field_name_prefix
                )
                yield make_derived_field(f"stays_{node.id}", expression)


def _get_destination_code(destination: Destination) -> int:
    return (
        _DESTINATION_CODE_BY_MISSING_POLICY[destination]
        if isinstance(destination, MissingPolicy)
        else destination
    )


def _build_fraction_expression(
    node: Node, destination: Destination, branch_fraction: float, field_name_prefix: str
) -> Element:
    """Return a PMML expression for the fraction of a row's weight that goes from `node` to `destination`.

    Of the weight at `node`, that is all if the split selects `destination`, `branch_fraction` if the row is divided
    among the branches because its value is missing, and otherwise none.
    """

    def build_destination_test(expected_destination: Destination) -> Element:
        destination_code = make_double_constant(_get_destination_code(expected_destination))
        return make_apply("equal", make_field_ref(f"{field_name_prefix}turn_{node.id}"), destination_code)

    fractional_routing_test = build_destination_test(MissingPolicy.FRACTIONAL)
    fallback_factor = make_apply(
        "if", fractional_routing_test, make_double_constant(branch_fraction), make_double_constant(0)
    )
    weight_factor = make_apply(
        "if", build_destination_test(destination), make_double_constant(1), fallback_factor
    )
    return make_apply("*", make_field_ref(f"{field_name_prefix}at_{node.id}"), weight_factor)


def _build_destination_expression(split: Split) -> Element:
    """Return a PMML expression for the index of the branch to which `split` sends the row.

    It is -1 if the row is divided among all branches, and -2 if the row stops at the node.
    """
    *case_arms, default_arm = split.build_case_arms()
    tests_and_codes = [
        (build_condition_expression(arm.condition), _get_destination_code(arm.destination))
        for arm in case_arms
        if arm.condition
    ]
    default_code = _get_destination_code(default_arm.destination)
    expression = make_double_constant(default_code)
    if not split.surrogates:  # the arms are disjoint, and may be too many to nest, so they are summed
        code_offset_terms = (
            make_apply(
                "if",
                condition_expression,
                make_double_constant(destination_code - default_code),
                make_double_constant(0),
            )
            for condition_expression, destination_code in tests_and_codes
        )
        return make_apply("sum", expression, *code_offset_terms)
    for condition_expression, destination_code in reversed(tests_and_codes):
        expression = make_apply(
            "if", condition_expression, make_double_constant(destination_code), expression
        )
    return expression
