"""The record of how training divided its rows between fitting and validation."""

from dataclasses import dataclass
from enum import StrEnum


class WeightType(StrEnum):
    """What the weight of a row means."""

    SAMPLE = "sample"  # the importance of one observation, which is never divided between folds
    FREQUENCY = "frequency"  # a number of independent observations


@dataclass(frozen=True)
class ValidationSummary:
    """How training weighted its rows and kept related rows together when it divided them for validation.

    Attributes:
        effective_sample_size: The number of independent, equally weighted rows that the training rows amount to.
        weight_type: Whether weights are sample weights or frequencies; None if there was no weight column.
        key: The column whose equal values shared a fold.
        groups_duplicates: Whether identical rows shared a fold.
        date: The column whose latest rows were the validation rows.
        weight: The weight column by which the nodes count rows. Refreshing a model can change it.
    """

    effective_sample_size: float
    weight_type: WeightType | None = None
    key: str | None = None
    groups_duplicates: bool = False
    date: str | None = None
    weight: str | None = None
