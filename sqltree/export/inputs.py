"""How exported SQL reads a model's features from a source whose column types it cannot inspect."""

from collections import defaultdict

from sqlglot import exp

from sqltree.compile.predicates import InputResolver
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Feature
from sqltree.model.split import InSet
from sqltree.sql.builders import make_column, mark_normalized, normalize_for_case
from sqltree.sql.dialects import EMBEDDED_DIALECT, Dialect
from sqltree.sql.features import compile_feature

# The embedded engine's CSV reader gives the type BOOLEAN to a column of these words, in any letter case.
_BOOLEAN_BY_WORD = {"yes": True, "t": True, "true": True, "no": False, "f": False, "false": False}


def make_export_resolver(model: ModelData, dialect: Dialect, table: str | None = None) -> InputResolver:
    """Return a function that gives a feature's normalized value, for comparisons in the WHEN clauses of a CASE.

    It reads the columns by their training names, qualified by `table` if that is given. A text feature with values
    such as yes and no is not cast to text, so that it also matches a BOOLEAN column.
    """
    boolean_features = _find_boolean_word_features(model) if dialect is EMBEDDED_DIALECT else set()

    def resolve_input(feature: Feature) -> exp.Expr:
        value = compile_feature(feature, lambda column: make_column(column.name, table))
        if feature in boolean_features:
            return mark_normalized(value)
        return normalize_for_case(value, feature.data_type)

    return resolve_input


def _find_boolean_word_features(model: ModelData) -> set[Feature]:
    """Return the text features of `model` whose categories are one word for true, one for false, or both."""
    values_by_feature: defaultdict[Feature, set[object]] = defaultdict(set)
    for condition in model.body.conditions:
        if isinstance(condition, InSet) and condition.feature.data_type is DataType.TEXT:
            values_by_feature[condition.feature].update(condition.values)
    boolean_features = set()
    for feature, values in values_by_feature.items():
        booleans = {_BOOLEAN_BY_WORD.get(str(value).lower()) for value in values}
        if None not in booleans and len(booleans) == len(values):
            boolean_features.add(feature)
    return boolean_features
