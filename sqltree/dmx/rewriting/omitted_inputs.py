"""The model that scores a source which omits some inputs.

An omitted input is unknown, not NULL. So a split on it that has no rule for NULL averages its branches by their
training rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sqltree.dmx.nested_tables import find_nested_derivation
from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData
from sqltree.model.schema import Feature
from sqltree.model.split import InSet, Interval, MissingPolicy, Split
from sqltree.model.tree import Tree


@dataclass(frozen=True)
class OmittedInputs:
    """The lower-case names of the omitted `columns` and nested tables, and the omitted (table, column) pairs."""

    columns: frozenset[str]
    nested_columns: frozenset[tuple[str, str]] = frozenset()

    def includes_feature(self, feature: Feature) -> bool:
        """Return whether the value of `feature` is unknown."""
        if derivation := find_nested_derivation(feature):
            table_name, column = derivation.table.name.lower(), derivation.column
            is_column_omitted = (
                column is not None and (table_name, column.name.lower()) in self.nested_columns
            )
            return table_name in self.columns or is_column_omitted
        return any(column.name.lower() in self.columns for column in feature.input_columns)

    def adapt_model(self, model: ModelData) -> ModelData:
        """Return `model` with its splits on omitted inputs averaged. A rule set reads them as NULL."""
        if not any(map(self.includes_feature, model.used_features)):
            return model
        return _map_splits(model, lambda split: self._adapt_split(split, model))

    def _adapt_split(self, split: Split, model: ModelData) -> Split:
        if not self.includes_feature(split.feature):
            return split
        if split.has_missing_branch and (derivation := find_nested_derivation(split.feature)):
            # In a nested table, NULL means that the row is absent, which is known if the table itself is given.
            exists_derivation = (derivation.table, derivation.filter, None)
            exists_feature = next(
                (
                    feature
                    for feature in model.features
                    if (other := find_nested_derivation(feature))
                    and (other.table, other.filter, other.column) == exists_derivation
                ),
                None,
            )
            if exists_feature:
                return _average_branches(_split_on_existence(split, exists_feature))
            branches = tuple(replace(branch, includes_missing=False) for branch in split.branches)
            return _average_branches(replace(split, branches=branches))
        has_known_surrogate = model.may_have_had_nulls(split.feature) and any(
            not self.includes_feature(surrogate.branches[0].feature) for surrogate in split.surrogates
        )
        return split if split.has_missing_branch or has_known_surrogate else _average_branches(split)


def _average_branches(split: Split) -> Split:
    fractional = MissingPolicy.FRACTIONAL
    return replace(split, missing_destination=fractional, unseen_destination=fractional, surrogates=())


def _split_on_existence(split: Split, exists_feature: Feature) -> Split:
    """Return `split`, which tests a value in a nested row, as a test of whether that row exists.

    An existing row matches a branch only if no other branch accepts a value.
    """
    accepts_value = [
        isinstance(branch, Interval) or bool(branch.values) or branch.negated for branch in split.branches
    ]
    branches = (
        InSet(
            exists_feature,
            (False,) * branch.includes_missing + (True,) * (accepts and sum(accepts_value) == 1),
        )
        for branch, accepts in zip(split.branches, accepts_value, strict=True)
    )
    return replace(split, branches=tuple(branches))


def _map_splits(model: ModelData, transform: Callable[[Split], Split]) -> ModelData:
    trees = tuple(
        Tree(tuple(replace(node, split=transform(node.split)) if node.split else node for node in tree.nodes))
        for tree in model.trees
    )
    if isinstance(model.body, Ensemble):
        return replace(model, body=replace(model.body, trees=trees))
    return replace(model, body=trees[0]) if trees else model
