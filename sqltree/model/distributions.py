"""Histograms of a model's training rows, with which drift monitoring compares later rows."""

from dataclasses import dataclass

from sqltree.model.schema import Value


@dataclass(frozen=True)
class FeatureDistribution:
    """The weight of the training rows in each bucket of one feature.

    Attributes:
        values: For a numeric feature, the ascending, inclusive upper edge of each bucket but the last. For any other,
            the category of each bucket but the last, which holds all other categories.
        counts: The weight of the missing values, followed by that of each bucket.
    """

    values: tuple[Value, ...]
    counts: tuple[float, ...]


@dataclass(frozen=True)
class ScoreDistribution:
    """The weight of the training rows in each band of an ensemble's score.

    Attributes:
        class_index: The class whose probability is the score; 0 for regression, where the score is the prediction.
        edges: The ascending, exclusive upper edge of each band but the last.
        counts: The weight in each band, of the rows that fitted the ensemble.
        held_out_counts: The same for out-of-bag or validation rows, whose scores are less extreme; empty without any.
    """

    class_index: int
    edges: tuple[float, ...]
    counts: tuple[float, ...]
    held_out_counts: tuple[float, ...] = ()


@dataclass(frozen=True)
class TrainingDistributions:
    """The distribution of each feature that a model reads, by name, and for an ensemble that of its score."""

    features: dict[str, FeatureDistribution]
    score: ScoreDistribution | None = None
