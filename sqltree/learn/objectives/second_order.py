"""The objectives of one tree in gradient boosting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray

from sqltree.learn.arrays import Floats
from sqltree.learn.objectives.numeric import NumericObjective
from sqltree.sql.dialects import Dialect

_WEIGHT_BITS, _HESSIAN_BITS, _GRADIENT_BITS = 20, 21, 22  # the 64th bit is the gradient's sign
_GRADIENT_SHIFT = _WEIGHT_BITS + _HESSIAN_BITS


@dataclass(frozen=True)
class SecondOrderLoss(NumericObjective):
    """The second-order approximation of a boosting loss around the current scores (Chen and Guestrin 2016).

    The statistics are the weight, the sum G of negative gradients and the sum H of hessians. The optimal leaf
    value is G / (H + l2), and it lowers the loss by half of G² / (H + l2).

    Attributes:
        weight_step, gradient_step, hessian_step: The quantization steps of the three statistics.
        l2: The L2 regularization of leaf values.
        dispersion: The expected G² / H of a leaf fitted to noise: the sum of squared gradients divided by H.
    """

    weight_step: float
    gradient_step: float
    hessian_step: float
    l2: float
    dispersion: float
    stat_count: int = field(default=3, init=False)

    @override
    def compute_response(self, stats: Floats) -> Floats:
        """Return the optimal leaf value before the learning rate: summed negative gradients / (summed hessians +
        `l2`).
        """
        return np.asarray(stats[1] / (stats[2] + self.l2))

    @override
    def compute_explained_loss(self, stats: Floats, node_response: Floats) -> Floats:
        """Return G² / (H + l2), where G and H are the summed gradients and hessians in `stats`.

        `node_response` is unused, because the parent's term cancels in every gain.
        """
        return np.asarray(stats[1] * self.compute_response(stats))

    @override
    def compute_impurity(self, stats: Floats) -> Floats:
        """Return a stand-in for impurity: the row weight times `dispersion`, the expected gain of a leaf fitted to
        noise.

        It only scales tolerances and selection-bias penalties, because gradient sums do not determine the loss
        itself.
        """
        return np.asarray(stats[0] * self.dispersion)

    @override
    def compute_bin_deviations(self, stats: Floats, node_response: Floats) -> tuple[Floats, Floats]:
        regularized_hessian = stats[2] + self.l2
        deviations = (stats[1] - node_response * stats[2]) ** 2 / regularized_hessian
        return deviations, stats[2] / regularized_hessian

    @property
    @override
    def quantization_steps(self) -> tuple[float, ...]:
        return (self.weight_step, self.gradient_step, self.hessian_step)


@dataclass(frozen=True)
class PackedSecondOrderLoss(SecondOrderLoss):
    """A `SecondOrderLoss` whose three statistics are whole numbers of steps in one BIGINT, so that a GROUP BY computes
    one sum instead of three (Shi and others 2022).

    From the lowest bit, it holds the weight, the hessian and the signed gradient. Each step is chosen so that the
    expected total fills half of its field, which is safe for a sample of up to 250,000 rows.
    """

    @classmethod
    def from_totals(
        cls, objective: SecondOrderLoss, weight: float, absolute_gradient: float, hessian: float
    ) -> Self:
        """Return `objective` with the steps for rows that have at most these expected totals."""
        return cls(
            weight_step=_compute_step(weight, _WEIGHT_BITS),
            gradient_step=_compute_step(absolute_gradient, _GRADIENT_BITS),
            hessian_step=_compute_step(hessian, _HESSIAN_BITS),
            l2=objective.l2,
            dispersion=objective.dispersion,
        )

    def compile_packed_statistics(
        self, weight_sql: str, gradient_sql: str, hessian_sql: str, uniform_sql: str, dialect: Dialect
    ) -> str:
        """Return SQL for one row's packed statistics. `uniform_sql`, random in [0, 1), makes their rounding unbiased."""

        def compile_units(value_sql: str, step: float) -> str:
            return f"CAST(floor({value_sql} / {dialect.format_double(step)} + {uniform_sql}) AS BIGINT)"

        return (
            f"greatest({compile_units(weight_sql, self.weight_step)}, 1)"  # a histogram omits bins without weight
            f" + {compile_units(hessian_sql, self.hessian_step)} * {2**_WEIGHT_BITS}"
            f" + {compile_units(gradient_sql, self.gradient_step)} * {2**_GRADIENT_SHIFT}"
        )

    def compile_gradient_units(self, packed_sql: str) -> str:
        """Return SQL for the gradient in `packed_sql`, in multiples of `gradient_step`."""
        return f"({packed_sql} >> {_GRADIENT_SHIFT})"

    @override
    def unpack_sums(self, sums: Sequence[NDArray[Any]]) -> Sequence[Floats]:
        [packed_sums] = sums
        return (
            (packed_sums & 2**_WEIGHT_BITS - 1) * self.weight_step,
            (packed_sums >> _GRADIENT_SHIFT) * self.gradient_step,
            (packed_sums >> _WEIGHT_BITS & 2**_HESSIAN_BITS - 1) * self.hessian_step,
        )


def _compute_step(total: float, bit_count: int) -> float:
    """Return the step with which `total` fills half of `bit_count` bits. It has 28 significant bits, so that its
    multiples are exact doubles.
    """
    mantissa, exponent = math.frexp(total or 1.0)
    return math.ldexp(round(mantissa * 2**28), exponent - 28 - (bit_count - 1))
