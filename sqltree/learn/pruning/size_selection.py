"""prune="auto": the trade-off between a subtree's validation loss and its size."""

import math

import numpy as np

from sqltree.learn.arrays import Floats

# In multiples of one observation's loss, which is the scale of a chance improvement.
_LEAF_PENALTY = 0.25
_FIRST_SPLIT_PENALTY = 4.0  # cross-validation rarely improves on the root by this much on noise
_MIN_LOSS_TOLERANCE = 2.0
# In a smaller table, a real effect could not outweigh the first split's penalty.
_FULL_PENALTY_OBSERVATION_COUNT = 100

# Shrinkage makes spurious splits nearly harmless, so by chance some large subtree often has the lowest loss. A
# penalty for each doubling of the leaves removes those, and barely restrains a tree that needs hundreds of leaves.
_DOUBLING_PENALTY_STANDARD_ERRORS = 0.5
# Limits for a weak signal, as fractions of the best subtree's improvement on the root.
_MAX_DOUBLING_PENALTY_FRACTION = 0.05
_MAX_RELATIVE_TOLERANCE_FRACTION = 0.1
_MIN_LEAVES_BY_RELATIVE_TOLERANCE = 8  # a smaller tree is no easier to read
_MIN_KEPT_LEAF_FRACTION = 0.4  # of the best subtree, by the relative tolerance


def select_by_penalized_loss(
    losses: Floats,
    leaf_counts: Floats,
    validation_count: float,
    penalty_count: float,
    relative_tolerance: float,
    complexity_penalty: float,
) -> tuple[int, int]:
    """Return the indices of the shrinkage with the lowest penalized loss, and of the smallest subtree that comes
    within a tolerance of that loss.

    `losses` has the mean validation losses, with shape (shrinkage_count, subtree_count) and the largest subtree first.
    `validation_count` is the effective size of the validation rows, and the penalties on leaves fall with the
    effective sample size `penalty_count`. `relative_tolerance` is a fraction of the lowest loss. The
    penalties and tolerances grow with `complexity_penalty`.
    """
    multiplier = complexity_penalty / max(1 - complexity_penalty, 1e-12)
    min_loss = max(float(losses.min()), 0.0)
    improvement = float(losses[0, -1]) - min_loss
    doubling_penalty = min(
        _DOUBLING_PENALTY_STANDARD_ERRORS * min_loss / math.sqrt(penalty_count),
        _MAX_DOUBLING_PENALTY_FRACTION * improvement,
    )
    first_split_penalty = (
        _FIRST_SPLIT_PENALTY * min_loss / max(validation_count, _FULL_PENALTY_OBSERVATION_COUNT)
    )
    penalized_losses = (
        losses
        + _LEAF_PENALTY * min_loss / penalty_count * leaf_counts
        + multiplier * (first_split_penalty * (leaf_counts > 1) + doubling_penalty * np.log2(leaf_counts))
    )
    shrinkage_index = int(np.argmin(np.round(penalized_losses.min(axis=1) / (losses.max() or 1), 10)))

    penalized_losses = penalized_losses[shrinkage_index]
    best_index = int(np.argmax(penalized_losses <= penalized_losses.min() + 1e-9 * losses.max()))
    min_leaf_count = max(_MIN_LEAVES_BY_RELATIVE_TOLERANCE, _MIN_KEPT_LEAF_FRACTION * leaf_counts[best_index])
    tolerances = np.maximum(
        _MIN_LOSS_TOLERANCE * min_loss / validation_count,
        min(relative_tolerance * min_loss, _MAX_RELATIVE_TOLERANCE_FRACTION * improvement)
        * (leaf_counts >= min_leaf_count),
    )
    max_losses = penalized_losses.min() + multiplier * tolerances + 1e-9 * losses.max()
    return shrinkage_index, int(np.flatnonzero(penalized_losses <= max_losses)[-1])
