"""Finding the feature to which each of LightGBM's lists of pandas categories belongs.

LightGBM stores one list for each category column, in column order, without the columns' names. An ordered category
column looks like a numeric feature, and a column of integer codes like a category column.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from sqltree.errors import SqltreeError
from sqltree.importers.columns import DeclaredColumn
from sqltree.model.schema import Value


class TrainingRange(NamedTuple):
    """What LightGBM records of a feature: its smallest and largest value or code, both 0 if it is constant."""

    minimum: float
    maximum: float
    is_categorical: bool


def match_category_lists(
    category_lists: Sequence[Sequence[Value]],
    columns: Sequence[DeclaredColumn],
    ranges: Sequence[TrainingRange],
    used_indices: Collection[int],
) -> dict[int, Sequence[Value]]:
    """Return `category_lists` by feature index, in the order-preserving assignment that best fits `ranges`.

    Raise `SqltreeError` if none fits, or if equally good ones differ for a feature in `used_indices`.
    """
    if not category_lists:
        return {}
    scores = np.array(
        [
            [
                _score_match(categories, *feature, len(category_lists))
                for feature in zip(columns, ranges, strict=True)
            ]
            for categories in category_lists
        ]
    )
    # The best total score among the assignments that give each list to each feature.
    totals = _accumulate_scores(scores) + _accumulate_scores(scores[::-1, ::-1])[::-1, ::-1]
    totals -= np.maximum(scores, 0)
    if np.isinf(totals.max()):
        raise SqltreeError(
            f"The model was trained on {len(category_lists)} pandas category columns, and features= does not "
            "have them. Pass the training frame."
        )
    categories_by_index = {}
    for categories, list_totals in zip(category_lists, totals, strict=True):
        indices = np.flatnonzero(list_totals == totals.max()).tolist()
        if len(indices) == 1:
            categories_by_index[indices[0]] = categories
        elif not set(indices).isdisjoint(used_indices):
            names = ", ".join(repr(columns[index].name) for index in indices)
            raise SqltreeError(
                f"LightGBM does not record which of the columns {names} is a pandas category. "
                "Pass the training frame as features=."
            )
    return categories_by_index


def _score_match(
    categories: Sequence[Value], column: DeclaredColumn, training_range: TrainingRange, list_count: int
) -> float:
    """Return how well `categories` fit a feature, or minus infinity if they cannot be its values.

    A categorical feature outweighs the other evidence of all `list_count` lists.
    """
    if column.is_pandas_category is not None:
        return 0.0 if column.is_pandas_category else -np.inf
    minimum, maximum, is_categorical = training_range
    if not (
        minimum.is_integer() and maximum.is_integer() and minimum >= 0 and maximum < max(len(categories), 1)
    ):
        return -np.inf
    # This is a guess, so it is made only for text, where a wrong one fails with a type error at scoring.
    fills_range = maximum == len(categories) - 1 and isinstance(categories[0], str)
    return (list_count + 1) * is_categorical + fills_range


def _accumulate_scores(scores: np.ndarray) -> np.ndarray:
    """Return, for each list (row) and feature (column), the best total of `scores` up to and including that pair."""
    totals = scores.astype(float)
    for list_index in range(1, len(totals)):
        totals[list_index] += np.append(-np.inf, np.maximum.accumulate(totals[list_index - 1])[:-1])
    return totals
