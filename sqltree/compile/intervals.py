"""The expressions for the bounds of a regression model's prediction interval."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from sqlglot import exp

from sqltree.compile.output_compiler import OutputCompiler
from sqltree.errors import SqltreeError
from sqltree.model.calibration import IntervalCalibration, check_interval_level
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Feature, FeatureType
from sqltree.sql.builders import (
    make_dialect_call,
    make_double,
    make_greatest,
    make_is_null,
    make_least,
    make_raw_sql,
    normalize_for_comparison,
)
from sqltree.sql.expressions import combine_terms, make_case

BOUND_NAMES = ("prediction_lower", "prediction_upper")
DEFAULT_INTERVAL = 0.9

_EXPECTED_COLUMN = "sqltree_expected"


def get_calibration(model: ModelData) -> IntervalCalibration:
    """Return the residual quantiles of `model`. Raise `SqltreeError`, naming the remedy, if it has none."""
    if not model.target.is_regression:
        raise SqltreeError(
            f"An interval needs a number, and the model predicts the class {model.target.name!r}. "
            "Ask for the probabilities instead."
        )
    if not model.calibration:
        rows_description = (
            "rows that it was not trained on" if model.is_imported else "its training rows or newer ones"
        )
        raise SqltreeError(
            "The model has no held-out residuals, from which an interval is computed. Add them with "
            f"model = db.calibrate(model, source), "
            f"`sqltree calibrate` or an estimator's calibrate(X, y), giving {rows_description}."
        )
    return model.calibration


def compile_interval_bounds(compiler: OutputCompiler, level: object) -> dict[str, exp.Expr]:
    """Return the expression of each of `BOUND_NAMES`, for the interval that holds the fraction `level` of targets.

    The bounds of a model with an exposure are those of the row's total, and read that column.
    """
    model, bounds = compiler.model, _list_bounds(compiler.model, level)

    def compile_bound(bound: _Bound) -> exp.Expr:
        if not compiler.precomputed_scores and _has_bounds_by_node(model):
            return compiler.compile_expected_value(lambda node: bound.compute_value(node.value))
        if compiler.precomputed_scores or compiler.leaf_column:
            return bound.compile_value(partial(_compile_expected_target, compiler), bool(model.exposure_name))
        # The bound reads the prediction once per bin, so a subquery names the model's own SQL.
        expected_column = make_dialect_call(
            lambda _, sql: f"(SELECT {sql} AS {_EXPECTED_COLUMN}) AS sqltree_row",
            _compile_expected_target(compiler),
        )
        value = bound.compile_value(lambda: make_raw_sql(_EXPECTED_COLUMN), bool(model.exposure_name))
        return exp.Paren(this=exp.Select(expressions=[value], from_=exp.From(this=expected_column)))

    return dict(zip(BOUND_NAMES, map(compile_bound, bounds), strict=True))


def compile_bounds_around(model: ModelData, expected_sql: str, level: float) -> dict[str, exp.Expr]:
    """Return the expression of each of `BOUND_NAMES` for the expected target `expected_sql`, which each repeats."""
    return {
        name: bound.compile_value(partial(make_raw_sql, expected_sql), is_nullable=True)
        for name, bound in zip(BOUND_NAMES, _list_bounds(model, level), strict=True)
    }


def _list_bounds(model: ModelData, level: object) -> list[_Bound]:
    """Return the lower and the upper bound of the interval of `level`."""
    level, calibration = check_interval_level(level), get_calibration(model)
    residuals_by_bound = zip(*calibration.compute_residual_bounds(level), strict=True)
    return [
        _Bound(calibration, residuals, is_lower)
        for residuals, is_lower in zip(residuals_by_bound, (True, False), strict=True)
    ]


def _has_bounds_by_node(model: ModelData) -> bool:
    """Return whether the node at which a row ends determines its bounds."""
    return model.has_single_leaf and not model.body.has_fractional_routing and not model.exposure_name


def _compile_expected_target(compiler: OutputCompiler) -> exp.Expr:
    """Return the prediction, times the row's exposure if the model has one."""
    if not (exposure_name := compiler.model.exposure_name):
        return compiler.compile_prediction()
    exposure = compiler.resolve_input(Feature(exposure_name, DataType.FLOAT, FeatureType.NUMERIC))
    return combine_terms(
        exp.Mul, [compiler.compile_prediction(), normalize_for_comparison(exposure, DataType.FLOAT)]
    )


class _Bound:
    """One bound of an interval as a function of the expected target. `residuals` has a value for each bin."""

    def __init__(
        self, calibration: IntervalCalibration, residuals: tuple[float, ...], is_lower: bool
    ) -> None:
        self._edges, self._floor, self._is_lower = calibration.edges, calibration.floor, is_lower
        self._is_relative = calibration.is_relative
        self._terms = [residual + 1 if self._is_relative else residual for residual in residuals]

    def compute_value(self, expected: float) -> float:
        """Return the bound for the constant `expected`, as the SQL of `compile_value` does."""
        term = self._terms[bisect_left(self._edges, expected)]
        base = expected if self._floor is None else max(expected, self._floor)
        value = base * term if self._is_relative else base + term
        return max(min(value, expected), 0.0) if self._is_lower and self._floor is not None else value

    def compile_value(self, make_expected: Callable[[], exp.Expr], is_nullable: bool) -> exp.Expr:
        """Return the bound for the expression that `make_expected` builds, which can be NULL if `is_nullable`."""
        *terms, last_term = map(make_double, self._terms)
        term = make_case(
            [
                (exp.LTE(this=make_expected(), expression=make_double(edge)), bin_term)
                for edge, bin_term in zip(self._edges, terms, strict=True)
            ],
            last_term,
        )
        base = (
            make_expected()
            if self._floor is None
            else make_greatest([make_expected(), make_double(self._floor)])
        )
        value = combine_terms(exp.Mul if self._is_relative else exp.Add, [base, term])
        if self._is_lower and self._floor is not None:
            value = make_greatest([make_least([value, make_expected()]), make_double(0)])
        if is_nullable:  # GREATEST ignores NULL in most databases
            return make_case([(exp.Not(this=make_is_null(exp.Paren(this=make_expected()))), value)], None)
        return exp.Paren(this=value)
