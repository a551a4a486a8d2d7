"""Class priors and misclassification costs: the options `priors`, `loss` and `profit`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sqltree.errors import SqltreeError
from sqltree.learn.arrays import Floats, divide_or_zero
from sqltree.learn.parameters import TrainingParameters
from sqltree.model.schema import Target, Value, format_value


@dataclass(frozen=True, eq=False)
class CostMatrix:
    """A classification target's priors and losses, as arrays that apply to class counts.

    Attributes:
        prior_weights: Shape (classes,). Factors that rescale the training class counts to the priors.
        loss: Shape (classes, decisions). The loss of each decision for each actual class.
        split_weights: Shape (classes,). Factors applied to class counts before impurity is computed (rpart's
            "altered priors"), or None if the target has neither priors nor a loss matrix.
    """

    prior_weights: Floats
    loss: Floats
    split_weights: Floats | None

    @classmethod
    def from_target(cls, target: Target, root_counts: Floats) -> Self:
        """Build the matrix for `target`, given the weight of each class in all the training rows."""
        class_frequencies = divide_or_zero(root_counts, root_counts.sum())
        if target.priors is None:
            priors, prior_weights = class_frequencies, np.ones(len(root_counts))
        else:
            priors = np.array(target.priors)
            prior_weights = divide_or_zero(priors * (root_counts > 0), class_frequencies)
        payoff_matrix = np.eye(len(root_counts)) if target.payoff is None else np.array(target.payoff)
        # Regret ranks decisions as profit does, and is a loss that is 0 for the best decision.
        loss_matrix = payoff_matrix.max(axis=1, keepdims=True) - payoff_matrix
        altered_priors = priors * loss_matrix.sum(axis=1)
        split_weights = None
        if (target.priors or target.payoff) and altered_priors.any():
            normalized_priors = altered_priors * (root_counts > 0) / altered_priors.sum()
            split_weights = divide_or_zero(normalized_priors, class_frequencies)
        return cls(prior_weights, loss_matrix, split_weights)

    def apply_priors(self, class_counts: Floats) -> Floats:
        """Return `class_counts`, of shape (classes, ...), with each class multiplied by its prior over its training
        frequency.
        """
        return (class_counts.T * self.prior_weights).T

    def compute_probabilities(self, class_counts: Floats) -> Floats:
        """Return the class probabilities under the priors, in the shape (classes, ...) of `class_counts`."""
        weighted_counts = self.apply_priors(class_counts)
        return divide_or_zero(weighted_counts, weighted_counts.sum(axis=0))


def apply_costs(target: Target, parameters: TrainingParameters) -> Target:
    """Return `target` with the priors and payoff matrix from `parameters`, validated against its classes.

    An ordinal target without a matrix gets the absolute difference of class ranks as its loss.
    """
    target = replace(target, decisions=target.classes, priors=_normalize_priors(target, parameters.priors))
    if parameters.loss:
        return _apply_payoff_matrix(target, "loss", parameters.loss)
    if parameters.profit:
        return _apply_payoff_matrix(target, "profit", parameters.profit)
    if target.ordered:
        ranks = range(len(target.classes))
        return replace(target, payoff=tuple(tuple(0.0 - abs(i - j) for j in ranks) for i in ranks))
    return target


def _normalize_priors(target: Target, priors: Mapping[Any, float] | str | None) -> tuple[float, ...] | None:
    """Convert the option `priors` ("balanced", or a mapping by class) to probabilities in class order."""
    if priors is None:
        return None
    class_count = len(target.classes)
    if isinstance(priors, str):
        return (1 / class_count,) * class_count
    prior_by_class_index = {
        target.get_class_index(class_label): prior for class_label, prior in priors.items()
    }
    for class_index, class_label in enumerate(target.classes):
        if prior_by_class_index.get(class_index, 0) <= 0:
            raise SqltreeError(
                f"The priors give no positive share to the class {format_value(class_label)!r}. Name every class."
            )
    return tuple(
        prior_by_class_index[class_index] / sum(prior_by_class_index.values())
        for class_index in range(class_count)
    )


def _apply_payoff_matrix(
    target: Target, option_name: str, matrix: Mapping[Any, Mapping[Any, float]]
) -> Target:
    """Return `target` with the decisions and payoffs of the "loss" or "profit" option `matrix`."""
    decisions, entries = arrange_cost_matrix(target, option_name, matrix)
    payoff_matrix = np.array(entries) * (1 if option_name == "profit" else -1) + 0.0  # turns -0.0 into 0.0
    return replace(target, decisions=decisions, payoff=tuple(map(tuple, payoff_matrix.tolist())))


def arrange_cost_matrix[Entry](
    target: Target, option_name: str, matrix: Mapping[Any, Mapping[Any, Entry]]
) -> tuple[tuple[Value, ...], list[list[Entry | float]]]:
    """Return the decisions of the "loss" or "profit" option `matrix`, and its entries by actual class and decision.

    If every decision is a class, omitted cells default to a profit of 0 or to 0-1 loss. Otherwise the matrix
    defines its own decisions and must be complete.
    """
    row_by_class = {target.get_class_index(label): row for label, row in matrix.items()}
    class_indices = range(len(target.classes))
    try:
        entry_by_cell = {
            (class_index, target.get_class_index(decision)): entry
            for class_index, row in row_by_class.items()
            for decision, entry in row.items()
        }
    except SqltreeError as error:
        decisions = list(dict.fromkeys(*row for row in row_by_class.values()))
        is_complete = len(row_by_class) == len(class_indices) and all(
            len(row) == len(decisions) for row in row_by_class.values()
        )
        if len(decisions) < 2 or not is_complete:
            raise SqltreeError(
                f"In {option_name}: {error} For decisions that are not classes, give every one under every class."
            ) from error
        return tuple(map(format_value, decisions)), [
            [row_by_class[class_index][decision] for decision in decisions] for class_index in class_indices
        ]
    return target.classes, [
        [
            entry_by_cell.get((actual, decision), float(option_name == "loss" and actual != decision))
            for decision in class_indices
        ]
        for actual in class_indices
    ]
