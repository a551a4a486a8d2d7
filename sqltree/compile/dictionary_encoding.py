"""Dictionary encoding of text features whose splits have long IN lists.

The query maps each row's category to an integer code once. Each split then reads the character at that code
from a string of 0s and 1s, instead of searching its own list of categories.
"""

from collections import Counter
from dataclasses import dataclass

from sqlglot import exp

from sqltree.compile.predicates import InputResolver, compile_condition
from sqltree.model.schema import DataType, Feature, Value
from sqltree.model.split import Condition, InSet, make_missing_condition
from sqltree.model.tree import Tree
from sqltree.sql.builders import (
    make_array,
    make_array_position,
    make_cast,
    make_column,
    make_function_call,
    make_integer,
    make_literal,
    normalize_for_comparison,
)
from sqltree.sql.expressions import combine_terms, make_case

_MAX_UNENCODED_IN_LIST_LENGTH = 6  # an IN list of this length costs no more than a SUBSTRING call


@dataclass(frozen=True)
class DictionaryEncoding:
    """The integer codes of one text feature: 1 for NULL, 2 for an unlisted value, and from 3 for `categories`."""

    column_name: str  # of the column that holds the code
    feature: Feature
    categories: tuple[Value, ...]

    def compile_code(self, resolve_input: InputResolver) -> exp.Expr:
        """Return SQL for a row's category code: 1 for NULL, 2 for an unlisted value, and 3 plus its index in
        `categories`.
        """
        categories = make_array([make_literal(category, DataType.TEXT) for category in self.categories])
        feature_value = normalize_for_comparison(resolve_input(self.feature), DataType.TEXT)
        category_position = exp.Coalesce(
            this=make_array_position(categories, feature_value), expressions=[make_integer(0)]
        )
        category_code = combine_terms(exp.Add, [category_position, make_integer(2)])
        is_null = compile_condition(make_missing_condition(self.feature), resolve_input)
        return make_cast(make_case([(is_null, make_integer(1))], category_code), "INTEGER")

    def compile_encoded_condition(self, condition: Condition, resolve_input: InputResolver) -> exp.Expr:
        """Return a SQL predicate for `condition`. A long IN list becomes a bitmap lookup by the row's category code."""
        if not isinstance(condition, InSet) or len(condition.values) <= _MAX_UNENCODED_IN_LIST_LENGTH:
            return compile_condition(condition, resolve_input)
        listed_categories, is_negated = set(condition.values), condition.negated
        matches_by_code = [
            condition.includes_missing,
            is_negated,
            *((category in listed_categories) != is_negated for category in self.categories),
        ]
        bitmap = make_literal("".join("1" if match else "0" for match in matches_by_code), DataType.TEXT)
        match_bit = make_function_call("SUBSTRING", bitmap, make_column(self.column_name), make_integer(1))
        return exp.EQ(this=match_bit, expression=make_literal("1", DataType.TEXT))


def choose_dictionary_encodings(tree: Tree, column_prefix: str) -> dict[Feature, DictionaryEncoding]:
    """Return an integer encoding for each text feature of `tree` that is cheaper to test by integer code than by IN
    lists.

    A feature qualifies if the long IN lists on the average training row's path have more items, in total, than it has
    categories. The code columns' names start with `column_prefix`.
    """
    categories_by_feature: dict[Feature, dict[Value, None]] = {}
    comparison_counts = Counter[Feature]()
    for node in tree.nodes:
        for branch in node.split.branches if node.split else ():
            if isinstance(branch, InSet) and branch.feature.data_type is DataType.TEXT:
                categories_by_feature.setdefault(branch.feature, {}).update(dict.fromkeys(branch.values))
                if len(branch.values) > _MAX_UNENCODED_IN_LIST_LENGTH:
                    comparison_counts[branch.feature] += round(node.row_count) * len(branch.values)
    return {
        feature: DictionaryEncoding(
            f"{column_prefix}code_{feature_index}", feature, tuple(feature_categories)
        )
        for feature_index, (feature, feature_categories) in enumerate(categories_by_feature.items())
        if comparison_counts[feature] > tree.root.row_count * len(feature_categories)
    }
