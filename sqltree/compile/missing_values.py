"""SQL that detects fallbacks: rows whose NULL or unseen value matches no branch of a split.

Such a row is routed by a surrogate split, a default branch or fractionally, or stops at the node.
"""

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from sqltree.compile.case_expression import compile_node_id, is_terminal_node
from sqltree.compile.dictionary_encoding import choose_dictionary_encodings
from sqltree.compile.predicates import (
    InputResolver,
    compile_branch_predicate,
    compile_condition,
    compile_indicator,
)
from sqltree.compile.scoring_plan import Projection, plan_normalized_inputs
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Feature, FeatureType
from sqltree.model.split import Condition, InSet, MissingPolicy, Split, make_missing_condition
from sqltree.model.tree import Node, Tree
from sqltree.sql.builders import make_cast, make_choice, make_column, make_double, make_integer, make_literal
from sqltree.sql.dialects import Dialect
from sqltree.sql.expressions import combine_terms, make_case


class FallbackTracer:
    """Builds a tree's scoring SQL (`plan`) so that it also records the first split at which a row matches no branch.

    That happens for a NULL or an unseen category. An intermediate column holds the leaf id of a row that matches a
    branch at every split. For any other row it holds a negative code: -(2i + 1) if split feature i was NULL, and -(2i
    + 2) if it was unseen. Only those rows are routed again, by the missing-value rules, to find their leaf.

    Without `traces_numeric_nulls`, a NULL that a numeric split sends to a fixed branch is not recorded, which is faster.
    """

    def __init__(
        self,
        model: ModelData,
        dialect: Dialect,
        resolve_input: InputResolver,
        prefix: str,
        traces_numeric_nulls: bool = True,
    ) -> None:
        self._traces_numeric_nulls = traces_numeric_nulls
        input_plan = plan_normalized_inputs(model, dialect, resolve_input, prefix)
        self._tree, self._resolve_input = model.tree, input_plan.resolve_input
        self._leaf_or_fallback_column, leaf_column = f"{prefix}trace", f"{prefix}leaf"
        self._split_features = list(group_splits_by_feature(model.trees))
        self._encodings = choose_dictionary_encodings(self._tree, prefix)

        input_projection: Projection = {**projection for projection in input_plan.projections}
        for encoding in self._encodings.values():
            input_projection[encoding.column_name] = encoding.compile_code(self._resolve_input)
        fallback_leaf_id = compile_node_id(self._tree, self._resolve_input)
        leaf_id_expression = make_case(
            [(self._compile_has_fallback(), fallback_leaf_id)], make_column(self._leaf_or_fallback_column)
        )
        projections = [input_projection] if input_projection else []
        projections += [
            {self._leaf_or_fallback_column: self._compile_leaf_id_or_fallback_code(self._tree.root)},
            {leaf_column: leaf_id_expression},
        ]
        self.plan = replace(input_plan, projections=projections, leaf_columns={0: leaf_column})

    def compile_fallback_text(self) -> exp.Expr:
        """Return SQL for a text, such as 'age is NULL', that says why a row first matched no branch; NULL for other
        rows.
        """
        fallback_texts = [*make_fallback_texts(feature) for feature in self._split_features]
        if not fallback_texts:
            return make_null_text()
        selected_text = make_choice(fallback_texts, exp.Neg(this=make_column(self._leaf_or_fallback_column)))
        return make_case([(self._compile_has_fallback(), selected_text)], None)

    def compile_unseen_indicator(self, feature: Feature, node_column: str) -> exp.Expr:
        """Return SQL that is 1 if a row's category of `feature` has no branch at a split on its path, and NULL
        otherwise.

        `node_column` names the column that holds the id of the node where the row ends.
        """
        case_arms = []
        # A split's categories are a subset of its ancestors', so the deepest split on the path is enough.
        for node in reversed(self._tree.nodes):
            if node.split and node.split.feature == feature:
                subtree_ids = self._tree.get_subtree_ids(node)
                is_in_subtree = exp.Between(
                    this=make_column(node_column),
                    low=make_integer(subtree_ids[0]),
                    high=make_integer(subtree_ids[-1]),
                )
                is_unseen = self._compile_condition(make_unseen_condition(feature, [node.split]))
                case_arms.append((is_in_subtree, compile_indicator(is_unseen)))
        return make_case([(self._compile_has_fallback(), make_case(case_arms, None))], None)

    def list_end_node_pairs(self) -> list[tuple[int, int]]:
        """Return `(node id, end node id)` pairs that list where a row assigned to each node can end.

        A node that sends missing values down every branch is paired with each node of its subtree where a row can
        end. Any other node where a row can end is paired with itself.
        """
        tree, node_id_pairs = self._tree, []
        for node in tree.nodes:
            is_fractional = node.split and node.split.has_fractional_routing
            node_ids = tree.get_subtree_ids(node) if is_fractional else [node.id]
            node_id_pairs += [
                (node.id, node_id) for node_id in node_ids if is_terminal_node(tree.nodes[node_id])
            ]
        return node_id_pairs

    def compile_row_fraction(self, node_column: str) -> exp.Expr:
        """Return SQL for the fraction of a row's weight that ends at the node whose id is in `node_column`.

        It is below 1 only if a missing value sends the row down several branches. The node must be the row's own leaf
        or, for such a row, a possible end node in the subtree where it was first divided.
        """
        tree, resolve_input = self._tree, self._resolve_input

        def compile_subtree(node: Node) -> exp.Expr:
            split = node.split
            if split is None:
                return make_double(1)
            case_arms: list[tuple[exp.Expr, exp.Expr]] = []
            if is_terminal_node(node):
                is_this_node = exp.EQ(this=make_column(node_column), expression=make_integer(node.id))
                stops_at_node = compile_branch_predicate(split, [MissingPolicy.STOP_AT_NODE], resolve_input)
                case_arms.append((is_this_node, make_case([(stops_at_node, make_double(1))], make_double(0))))
            branches = zip(tree.get_children(node), tree.compute_branch_fractions(node), strict=True)
            for branch_index, (child, branch_fraction) in enumerate(branches):
                subtree_fraction = compile_subtree(child)
                if split.has_fractional_routing:
                    matches_branch = compile_condition(split.branches[branch_index], resolve_input)
                    branch_factor = make_case(
                        [(matches_branch, make_double(1))], make_double(branch_fraction)
                    )
                    subtree_fraction = combine_terms(exp.Mul, [branch_factor, subtree_fraction])
                enters_branch = compile_branch_predicate(
                    split, [branch_index, MissingPolicy.FRACTIONAL], resolve_input
                )
                # Ids are in depth-first order.
                last_descendant_id = make_integer(tree.get_subtree_ids(child)[-1])
                is_in_subtree = exp.LTE(this=make_column(node_column), expression=last_descendant_id)
                case_arms.append(
                    (is_in_subtree, make_case([(enters_branch, subtree_fraction)], make_double(0)))
                )
            return make_case(case_arms[:-1], case_arms[-1][1])

        return make_case([(self._compile_has_fallback(), compile_subtree(tree.root))], make_double(1))

    def _compile_leaf_id_or_fallback_code(self, node: Node) -> exp.Expr:
        """Return SQL that routes a row down from `node` to its leaf id.

        A row that matches no branch of a split gets a negative code, which identifies the feature and whether it was
        NULL or unseen.
        """
        if node.split is None:
            return make_integer(node.id)
        feature, missing_branch = node.split.feature, node.split.missing_destination
        is_plain_threshold = (
            feature.feature_type is FeatureType.NUMERIC
            and len(node.children) == 2
            and not node.split.surrogates
        )
        if (
            not self._traces_numeric_nulls
            and is_plain_threshold
            and isinstance(missing_branch, int)
            and node.split.unseen_destination == missing_branch
        ):
            subtrees = list(map(self._compile_leaf_id_or_fallback_code, self._tree.get_children(node)))
            takes_other_branch = compile_branch_predicate(
                node.split, [1 - missing_branch], self._resolve_input
            )
            return make_case([(takes_other_branch, subtrees[1 - missing_branch])], subtrees[missing_branch])
        case_arms = [
            (self._compile_condition(branch), self._compile_leaf_id_or_fallback_code(child))
            for branch, child in zip(node.split.branches, self._tree.get_children(node), strict=True)
        ]
        null_code = -2 * self._split_features.index(feature) - 1
        is_null = compile_condition(make_missing_condition(feature), self._resolve_input)
        return make_case([*case_arms, (is_null, make_integer(null_code))], make_integer(null_code - 1))

    def _compile_condition(self, condition: Condition) -> exp.Expr:
        if encoding := self._encodings.get(condition.feature):
            return encoding.compile_encoded_condition(condition, self._resolve_input)
        return compile_condition(condition, self._resolve_input)

    def _compile_has_fallback(self) -> exp.Expr:
        return exp.LT(this=make_column(self._leaf_or_fallback_column), expression=make_integer(0))


def group_splits_by_feature(trees: Sequence[Tree]) -> dict[Feature, list[Split]]:
    """Return the splits of `trees` by their primary feature, in order of first use."""
    splits: dict[Feature, list[Split]] = {}
    for split in (node.split for tree in trees for node in tree.nodes if node.split):
        splits.setdefault(split.feature, []).append(split)
    return splits


def make_unseen_condition(feature: Feature, splits: Sequence[Split]) -> InSet:
    """Return the condition that `feature` has a category that no branch of `splits` accepts."""
    branches = [branch for split in splits for branch in split.branches if isinstance(branch, InSet)]
    if any(branch.negated for branch in branches):  # a NOT IN accepts every other category
        return InSet(feature)
    categories = dict.fromkeys(*branch.values for branch in branches)
    return InSet(feature, tuple(categories), negated=True)


def compile_ensemble_fallback(trees: Sequence[Tree], resolve_input: InputResolver) -> exp.Expr:
    """Return SQL for a text, such as 'age is NULL', naming a row's first feature whose value matches no branch in any
    of `trees`.

    The text is NULL if there is no such feature. A value that only some trees lack is not reported, because nearly
    every row has one.
    """
    case_arms = []
    for feature, splits in group_splits_by_feature(trees).items():
        null_text, unseen_text = make_fallback_texts(feature)
        if not any(branch.includes_missing for split in splits for branch in split.branches):
            case_arms.append((compile_condition(make_missing_condition(feature), resolve_input), null_text))
        if feature.feature_type is not FeatureType.NUMERIC:
            case_arms.append(
                (compile_condition(make_unseen_condition(feature, splits), resolve_input), unseen_text)
            )
    return make_case(case_arms, make_null_text())


def make_null_text() -> exp.Expr:
    """Return a NULL of type VARCHAR."""
    return make_cast(exp.Null(), "VARCHAR")


def make_fallback_texts(feature: Feature) -> list[exp.Expr]:
    """Return the texts which say that `feature` is NULL, and that it is unseen."""
    return [make_literal(f"{feature.name} is {cause}", DataType.TEXT) for cause in ("NULL", "unseen")]
