"""The regression losses other than squared error, as the options `objective`, `exposure`, `tweedie_power` and
`quantile` select them. Training and evaluation share these definitions.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sqltree.errors import SqltreeError
from sqltree.learn.arrays import Floats
from sqltree.learn.option_parsers import make_choice_parser, make_number_parser
from sqltree.sql.dialects import Dialect

OBJECTIVE_OPTIONS = ("objective", "exposure", "tweedie_power", "quantile")
"""The options that select a loss. Each implies regression."""

parse_objective = make_choice_parser(
    "squared_error", "absolute_error", "quantile", "poisson", "gamma", "tweedie"
)
parse_tweedie_power = make_number_parser(1, 2)
parse_quantile = make_number_parser(0.001, 0.999)

# For each option, the objectives that take it. The first option that is set implies its first objective.
_OBJECTIVES_BY_OPTION = {
    "tweedie_power": ("tweedie",),
    "quantile": ("quantile",),
    "exposure": ("poisson", "gamma", "tweedie"),
}
_DEFAULT_TWEEDIE_POWER, _DEFAULT_QUANTILE = 1.5, 0.5
_MIN_MEAN = 1e-100  # replaces 0 in logarithms and negative powers


@dataclass(frozen=True)
class TweedieDeviance:
    """The deviance of a distribution whose variance is proportional to its mean to the `power`: 1 for Poisson, 2 for
    gamma, and in between for a Poisson sum of gamma amounts (Jørgensen 1987). `objective` is the option's value.
    """

    objective: str
    power: float

    @property
    def metric_name(self) -> str:
        return f"{self.objective} deviance"

    @property
    def description(self) -> str:
        """The kind of regression, for a model's headline."""
        return f"tweedie (power {self.power:g})" if self.objective == "tweedie" else self.objective

    @property
    def allows_zero(self) -> bool:
        """Whether a target may be 0. It may never be negative."""
        return self.power < 2

    def compute_loss(self, actual: Floats, predicted: Floats | float) -> Floats:
        """Return the deviance per unit of exposure of predicting the rate `predicted` for the rate `actual`."""
        power, predicted = self.power, np.maximum(predicted, _MIN_MEAN)
        ratio = np.maximum(actual, 0) / predicted
        if power == 1:
            half_deviance = ratio * np.log(np.maximum(ratio, _MIN_MEAN)) - ratio + 1
        elif power == 2:
            half_deviance = ratio - 1 - np.log(np.maximum(ratio, _MIN_MEAN))
        else:
            half_deviance = (ratio - 1 - (ratio ** (2 - power) - 1) / (2 - power)) / (power - 1)
        return np.asarray(2 * half_deviance * predicted ** (2 - power))

    def compile_loss(self, actual_sql: str, predicted_sql: str, dialect: Dialect) -> str:
        """Return SQL for `compute_loss`, given two DOUBLE expressions."""
        min_mean_sql = dialect.format_double(_MIN_MEAN)
        predicted_sql = f"greatest({predicted_sql}, {min_mean_sql})"
        ratio_sql = f"({actual_sql} / {predicted_sql})"
        log_ratio_sql = f"ln(greatest({ratio_sql}, {min_mean_sql}))"
        if self.power == 1:
            return f"(2 * ({actual_sql} * ({log_ratio_sql} - 1) + {predicted_sql}))"
        if self.power == 2:
            return f"(2 * ({ratio_sql} - 1 - {log_ratio_sql}))"
        exponent_sql, factor_sql = map(dialect.format_double, (2 - self.power, 2 / (self.power - 1)))
        return (
            f"({factor_sql} * ({ratio_sql} - 1 - (power({ratio_sql}, {exponent_sql}) - 1) / {exponent_sql}) "
            f"* power({predicted_sql}, {exponent_sql}))"
        )


@dataclass(frozen=True)
class PinballLoss:
    """The loss that the quantile at `level` minimizes (Koenker and Bassett 1978), times `factor`."""

    metric_name: str
    level: float
    factor: float = 1.0

    @property
    def description(self) -> str:
        """The kind of regression, for a model's headline."""
        return "median" if self.level == 0.5 else f"{self.level:g}-quantile"

    def compute_loss(self, actual: Floats, predicted: Floats) -> Floats:
        """Return the loss of predicting `predicted` for `actual`."""
        residual = actual - predicted
        return np.asarray(self.factor * np.maximum(self.level * residual, (self.level - 1) * residual))

    def compile_loss(self, actual_sql: str, predicted_sql: str, dialect: Dialect) -> str:
        """Return SQL for `compute_loss`, given two DOUBLE expressions."""
        positive_slope_sql, negative_slope_sql = (
            dialect.format_double(self.factor * slope) for slope in (self.level, self.level - 1)
        )
        return (
            f"(({actual_sql} - {predicted_sql}) * CASE WHEN {actual_sql} > {predicted_sql} "
            f"THEN {positive_slope_sql} ELSE {negative_slope_sql} END)"
        )


type RegressionLoss = TweedieDeviance | PinballLoss


def resolve_regression_loss(options: Mapping[str, Any]) -> RegressionLoss | None:
    """Return the loss that the training `options` select, or None for squared error and for classification.

    An option that is None is not set. Raise `SqltreeError` for one that the objective does not take.
    """
    option_names = [name for name in _OBJECTIVES_BY_OPTION if options.get(name) is not None]
    implied_objective = _OBJECTIVES_BY_OPTION[option_names[0]][0] if option_names else "squared_error"
    objective = parse_objective("objective", options.get("objective") or implied_objective)
    for name in option_names:
        if objective not in _OBJECTIVES_BY_OPTION[name]:
            raise SqltreeError(
                f"The option {name} has no meaning with objective={objective!r}. Leave it out, or set objective to "
                f"{' or '.join(map(repr, _OBJECTIVES_BY_OPTION[name]))}."
            )
    match objective:
        case "poisson" | "gamma":
            return TweedieDeviance(objective, 1.0 if objective == "poisson" else 2.0)
        case "tweedie":
            power = parse_tweedie_power(
                "tweedie_power", options.get("tweedie_power") or _DEFAULT_TWEEDIE_POWER
            )
            return TweedieDeviance(objective, float(power))
        case "absolute_error":
            return PinballLoss("mae", 0.5, factor=2.0)
        case "quantile":
            return PinballLoss(
                "pinball loss", parse_quantile("quantile", options.get("quantile") or _DEFAULT_QUANTILE)
            )
    return None
