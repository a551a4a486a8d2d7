"""The fetched groups of a classifier's scored rows, and the `ClassificationReport` that is built from them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sqltree.compile.decisions import DecisionRule
from sqltree.errors import SqltreeError
from sqltree.evaluation.classification import ClassificationReport
from sqltree.model.model_data import get_positive_class
from sqltree.model.schema import Value
from sqltree.scoring.scored_rows import ScoredRows

MAX_UNSEEN_CLASSES = 100


class ClassGroup(NamedTuple):
    """Rows with the same leaf, decision, actual class and predicted probabilities."""

    leaf: int
    decision_index: int  # 0 if the probabilities determine the decision under the target's payoff matrix
    profit_sum: float  # 0 unless payoffs depend on the row
    class_index: int  # the number of the model's classes for a class that is not among them
    class_value: Any
    weight: float
    probabilities: Sequence[float]


def collect_unseen_classes(scored_rows: ScoredRows, unseen_values: Iterable[Any]) -> list[Value]:
    """Return the distinct non-NULL `unseen_values`, which are target values not seen in training, sorted.

    Raise `SqltreeError` if there are more than `MAX_UNSEEN_CLASSES`.
    """
    unseen_classes, target = (
        sorted({target_value for target_value in unseen_values if target_value is not None}),
        scored_rows.model.target,
    )
    if len(unseen_classes) > MAX_UNSEEN_CLASSES:
        raise SqltreeError(
            f"The column {target.name!r} in {scored_rows.source.description} holds more than {MAX_UNSEEN_CLASSES} values "
            f"that were not seen in training, such as {unseen_classes[0]!r}; the model's classes are like "
            f"{target.classes[0]!r}. Recode the column in a query."
        )
    return unseen_classes


def find_class_column(class_group: ClassGroup, classes: Sequence[Value], training_class_count: int) -> int:
    """Return the index of the actual class of `class_group` in `classes`.

    `classes` has the `training_class_count` classes of the model, then those that were not seen in training.
    """
    return (
        class_group.class_index
        if class_group.class_index < training_class_count
        else classes.index(class_group.class_value, training_class_count)
    )


def build_class_report(
    scored_rows: ScoredRows,
    rule: DecisionRule,
    class_groups: Sequence[ClassGroup],
    rows_left_out: dict[str, int],
) -> ClassificationReport:
    """Return a classification report that sums the weights of `class_groups` for each distinct leaf, decision and
    probability vector.

    `rows_left_out` has the number of excluded rows by reason.
    """
    training_class_count = len(rule.target.classes)
    unseen_classes = collect_unseen_classes(
        scored_rows,
        (
            class_group.class_value
            for class_group in class_groups
            if class_group.class_index == training_class_count
        ),
    )
    classes = (*scored_rows.model.target.classes, *unseen_classes)
    group_keys = np.array(
        [(group.leaf, group.decision_index, *group.probabilities) for group in class_groups], dtype=float
    )
    unique_keys, key_indices = np.unique(group_keys, axis=0, return_inverse=True)
    probabilities, class_counts = np.zeros((2, len(unique_keys), len(classes)))
    probabilities[:, :training_class_count] = unique_keys[:, 2:]
    class_indices = np.array(
        [find_class_column(class_group, classes, training_class_count) for class_group in class_groups]
    )
    np.add.at(
        class_counts,
        (key_indices.ravel(), class_indices),
        [class_group.weight for class_group in class_groups],
    )
    profit_sums = np.bincount(
        class_indices, [float(group.profit_sum or 0) for group in class_groups], len(classes)
    )
    return ClassificationReport(
        model=scored_rows.model,
        weight=scored_rows.weight_name,
        rows_left_out=rows_left_out,
        group_leaves=unique_keys[:, 0].astype(np.int64),
        group_weights=class_counts.sum(axis=1),
        classes=classes,
        label=classes[get_positive_class(scored_rows.model)],
        counts=class_counts,
        probabilities=probabilities,
        target=rule.target,
        threshold=rule.threshold,
        group_decisions=None if rule.is_defined_by_target else unique_keys[:, 1].astype(np.intp),
        profit_sums=profit_sums if rule.has_row_payoffs else None,
    )
