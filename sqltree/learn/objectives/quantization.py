"""Quantization of row statistics, which makes floating-point sums exact.

Each row's contribution to a sum is rounded to a multiple of a power of two, the quantization step. The step
is large enough that no partial sum needs rounding. Addition and subtraction are then exact, so results do not
depend on row order or thread count.
"""

import math

from sqltree.sql.dialects import Dialect


def compute_quantization_step(max_sum: float) -> float:
    """Return the power of two to whose multiples values must be rounded so that double-precision sums up to `max_sum`
    are exact, with two spare bits.
    """
    # The factor 1.1 keeps round totals away from a power of two, where rounding in `max_sum` would decide the step.
    return 2.0 ** max(math.frexp(1.1 * max_sum)[1] - 51, -900)


def compute_quantization_steps(max_sum: float, row_count: int) -> tuple[float, float]:
    """Return two power-of-two rounding steps that make double-precision sums exact: one for values that sum to at
    most `max_sum`, and a finer one for the `row_count` remainders that the first rounding leaves.
    """
    coarse_step = compute_quantization_step(max_sum)
    return coarse_step, compute_quantization_step(coarse_step * 2 ** math.ceil(math.log2(row_count * 128)))


def compute_sum_bound(quantization_step: float) -> float:
    """Return 2**51 * `quantization_step`, an upper bound on any sum whose terms were rounded to that step in order to
    add exactly.
    """
    return 2**51 * quantization_step


def quantize_sql(value_sql: str, quantization_step: float, dialect: Dialect) -> str:
    """Return SQL that rounds the DOUBLE expression `value_sql` to a multiple of `quantization_step`, a power of two."""
    # Adding and then subtracting a number whose least significant bit is worth `quantization_step` performs the rounding.
    rounding_constant = dialect.format_double(1.5 * 2**52 * quantization_step)
    return f"(({value_sql} + {rounding_constant}) - {rounding_constant})"


def round_to_error(value: float, absolute_error: float) -> float:
    """Round `value` to the smallest power of ten that is at least `absolute_error`, dropping the digits that the
    error makes unreliable.
    """
    return round(float(value), -math.ceil(math.log10(absolute_error))) + 0.0


def round_significant(value: float, digits: int = 12) -> float:
    """Round `value` to `digits` significant decimal digits."""
    return float(f"{value:.{digits}g}")
