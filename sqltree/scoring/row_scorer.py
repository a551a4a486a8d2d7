"""`predict_row`: scoring one mapping of Python values with a prepared SQL statement."""

import datetime as dt
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
from sqlglot import exp
lazy import pandas as pd

from sqltree.compile.decisions import (
    DecisionRule,
    compile_decision_position,
    compile_expected_profits,
    compile_has_null_payoff,
)
from sqltree.compile.intervals import compile_interval_bounds
from sqltree.compile.naming import INTERNAL_PREFIX
from sqltree.compile.outputs import EXPECTED_TOTAL
from sqltree.compile.scoring_plan import ScoringPlan, plan_query
from sqltree.engines.prepared_statement import PreparedStatement
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.model.model_data import ModelData, check_no_related_tables
from sqltree.model.schema import DataType, Feature, InputColumn, Target, Value, format_value
from sqltree.sql.builders import make_integer, make_raw_sql
from sqltree.sql.dialects import format_select_list
from sqltree.sql.dialects.bound_row import BOUND_ROW
from sqltree.sql.expressions import make_case
from sqltree.sql.features import compile_feature
lazy from sqltree.scoring.decision_options import resolve_decision_rule
lazy from sqltree.sources.source import Column, Source

_TIMESTAMP_DESCRIPTION = "a date, datetime or ISO 8601 string without a time zone"
_EXPECTED_VALUE_DESCRIPTIONS = {
    **dict.fromkeys((DataType.FLOAT, DataType.INTEGER, DataType.DECIMAL), "a number"),
    **dict.fromkeys((DataType.DATE, DataType.TIMESTAMP, DataType.TIMESTAMP_NS), _TIMESTAMP_DESCRIPTION),
    DataType.BOOLEAN: "True or False",
    DataType.TEXT: "a string",
    DataType.TIME: "a time or ISO 8601 string without a time zone",
    DataType.TIMESTAMP_TZ: "a datetime or ISO 8601 string with a time zone",
}


class RowOutputs(NamedTuple):
    """The options of `predict_row` that select its SQL. The first four are as in `Session.predict`.

    `rule` is None without a decision option or `expected_profit`. `decides` says that it chooses the prediction.
    """

    probabilities: bool
    label: Value | None
    expected_profit: bool
    interval: float | None
    rule: DecisionRule | None
    decides: bool


def resolve_row_rule(
    model: ModelData, row: Mapping[str, object], options: Mapping[str, object]
) -> DecisionRule:
    """Return the decision rule of `options`, in which an entry of a matrix can name any key of `row`."""
    columns = tuple(Column(str(name), "DOUBLE") for name in _convert_to_dict(row))
    return resolve_decision_rule(
        model, options, Source("", "the row", columns, is_rescannable=False), BOUND_ROW
    )


class RowScorer:
    """Scores single rows with the SQL of one model's `outputs`, which is compiled once. It is thread-safe."""

    def __init__(self, model: ModelData, outputs: RowOutputs) -> None:
        check_no_related_tables(model, "predict_row")
        if outputs.label is not None:
            model = replace(model, label=outputs.label)
        self._target = outputs.rule.target if outputs.rule and outputs.decides else model.target
        self._reads_booleans_as_numbers, self._exposure_name = model.is_imported, model.exposure_name
        columns = list(model.used_input_columns)
        if outputs.interval is not None and model.exposure_name:
            columns.append(InputColumn(model.exposure_name, DataType.FLOAT))
        payoff_columns = (
            [InputColumn(name, DataType.FLOAT) for name in outputs.rule.column_names] if outputs.rule else []
        )
        self._parameter_names = {
            column: f"input_{index}" for index, column in enumerate(dict.fromkeys(columns + payoff_columns))
        }
        scoring_plan = plan_query(
            _replace_labels_with_indices(model), BOUND_ROW, self._resolve_parameter, INTERNAL_PREFIX
        )
        output_sql = {
            name: scoring_plan.render_expression(expression)
            for name, expression in _compile_outputs(scoring_plan, model.target, outputs).items()
        }
        self._output_names = list(output_sql)
        payoff_sql_by_name = {
            BOUND_ROW.quote_identifier(column.name): f":{self._parameter_names[column]}"
            for column in payoff_columns
        }
        relation_sql = f"(SELECT {format_select_list(payoff_sql_by_name) or 1})"
        for projection in scoring_plan.projection_sql:
            # OFFSET stops SQLite from flattening the subquery, which would repeat each expression at every use.
            relation_sql = (
                f"(SELECT *, {format_select_list(projection)} FROM {relation_sql} LIMIT 1 OFFSET 0)"
            )
        self._statement = PreparedStatement(f"SELECT {', '.join(output_sql.values())} FROM {relation_sql}")

    def _resolve_parameter(self, feature: Feature) -> exp.Expr:
        return compile_feature(feature, lambda column: make_raw_sql(f":{self._parameter_names[column]}"))

    def predict(self, row: Mapping[str, object]) -> dict[str, Any]:
        """Return the outputs of `predict` for `row`, by name. Raise SqltreeError for an absent or mistyped input."""
        values_by_name = _convert_to_dict(row)
        parameters = {
            parameter_name: _encode_input(
                _get_input(values_by_name, column.name), column, self._reads_booleans_as_numbers
            )
            for column, parameter_name in self._parameter_names.items()
        }
        outputs = dict(zip(self._output_names, self._statement.fetch_row(parameters), strict=True))
        if not self._target.is_regression and outputs["prediction"] is not None:
            outputs["prediction"] = _decode_prediction(self._target, outputs["prediction"])
        elif self._exposure_name and self._exposure_name.lower() in (
            str(name).lower() for name in values_by_name
        ):
            exposure_column = InputColumn(self._exposure_name, DataType.FLOAT)
            exposure = _encode_input(_get_input(values_by_name, exposure_column.name), exposure_column, False)
            outputs[EXPECTED_TOTAL] = None if exposure is None else outputs["prediction"] * float(exposure)
        return outputs


def _convert_to_dict(row: Mapping[str, object]) -> dict[str, object]:
    if not hasattr(row, "keys") or getattr(row, "ndim", 1) != 1:
        raise SqltreeError(
            f"predict_row takes a mapping from column names to values, not a {type(row).__name__}. "
            "Use db.predict for several rows."
        )
    return dict(row)


def _compile_outputs(plan: ScoringPlan, target: Target, outputs: RowOutputs) -> dict[str, exp.Expr]:
    """Return the expression of each of `outputs` by name. `plan` has indices in place of the labels of `target`."""
    expressions = plan.compile_outputs()
    if outputs.probabilities:
        names = [*expressions, *(f"probability_{format_value(label)}" for label in target.classes)]
        expressions = dict(zip(names, plan.compile_outputs(probabilities=True).values(), strict=True))
    if outputs.interval is not None:
        expressions |= compile_interval_bounds(plan, outputs.interval)
    if (rule := outputs.rule) is None:
        return expressions
    if outputs.decides:
        decision_index: exp.Expr = exp.Sub(
            this=compile_decision_position(plan, rule), expression=make_integer(1)
        )
        if rule.has_row_payoffs and rule.threshold is None:
            decision_index = make_case([(compile_has_null_payoff(rule), exp.Null())], decision_index)
        expressions["prediction"] = decision_index
        expressions["probability"] = plan.compile_probability(plan.model.target.classes[rule.positive_index])
    return expressions | (compile_expected_profits(plan, rule) if outputs.expected_profit else {})


def _replace_labels_with_indices(model: ModelData) -> ModelData:
    """Return `model` predicting an index into its `target.decisions`, since SQLite lacks most types of label."""
    target = model.target
    if target.is_regression:
        return model
    decisions = tuple(range(len(target.decisions)))
    # Classes that are not the decisions must stay distinct from them.
    class_offset = 0 if target.decisions_are_classes else len(decisions)
    classes = tuple(range(class_offset, class_offset + len(target.classes)))
    return replace(
        model,
        target=replace(target, data_type=DataType.INTEGER, classes=classes, decisions=decisions),
        label=None if model.label is None else classes[target.get_class_index(model.label)],
    )


def _decode_prediction(target: Target, decision_index: int) -> object:
    """Return the label at `decision_index` of `target.decisions`, as the Python type of the target's column."""
    label = target.decisions[decision_index]
    if not (target.decisions_are_classes and target.data_type.is_temporal):
        return label
    with suppress(ValueError):  # a label that Python cannot represent, such as 'infinity', stays a string
        if target.data_type is DataType.TIME:
            return dt.time.fromisoformat(str(label))
        if target.data_type is DataType.DATE:
            return dt.date.fromisoformat(str(label))
        timestamp = dt.datetime.fromisoformat(str(label))
        return timestamp.replace(tzinfo=dt.UTC) if target.data_type is DataType.TIMESTAMP_TZ else timestamp
    return label


def _get_input(values_by_name: Mapping[str, object], name: str) -> object:
    """Return the value of the key `name`, ignoring letter case if there is no exact match. Raise if it is absent."""
    if name in values_by_name:
        return values_by_name[name]
    for key, value in values_by_name.items():
        if str(key).lower() == name.lower():
            return value
    not_found_error = make_not_found_error("column", name, map(str, values_by_name), "the row")
    raise SqltreeError(f"{not_found_error} The model reads it: pass None for a missing value.")


def _encode_input(value: Any, column: InputColumn, reads_booleans_as_numbers: bool) -> Value | None:
    """Return the statement's parameter for `value` of `column`. Raise SqltreeError if its type is incompatible."""
    if _is_missing(value):
        return None
    if reads_booleans_as_numbers and column.data_type.is_numeric and isinstance(value, bool | np.bool_):
        value = int(value)
    try:
        return BOUND_ROW.encode_value(_convert_input(value, column.data_type), column.data_type)
    except TypeError, ValueError, OverflowError:
        raise SqltreeError(
            f"The column {column.name!r} is {value!r} ({type(value).__name__}), but the model was trained on "
            f"{column.data_type} values. Pass {_EXPECTED_VALUE_DESCRIPTIONS[column.data_type]}, or None."
        ) from None


def _is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, NaT or pandas' NA. Built-in types do not import pandas."""
    if isinstance(value, Decimal):
        return value.is_nan()
    if isinstance(value, str | Real | dt.date | dt.time):
        return bool(value != value)
    return value is None or pd.isna(value) is True


def _convert_input(value: Any, data_type: DataType) -> Value:
    """Return `value` in the form that a model stores for `data_type`. Raise TypeError or ValueError if it has none."""
    if data_type.is_temporal:
        return _format_temporal(value, data_type)
    if isinstance(value, dt.timedelta | np.timedelta64):
        value = pd.Timedelta(value) / pd.Timedelta(seconds=1)
    if isinstance(value, bool | np.bool_):
        if data_type is DataType.BOOLEAN:
            return bool(value)
    elif data_type.is_numeric and isinstance(value, Real | Decimal):
        if isinstance(value, Decimal):
            return value
        return int(value) if isinstance(value, Integral) else float(value)
    elif data_type is DataType.TEXT and isinstance(value, str):
        return value.encode().decode()  # raises for a lone surrogate
    elif data_type is DataType.TEXT and isinstance(value, UUID | pd.Interval):
        return str(value)
    raise TypeError


def _format_temporal(value: Any, data_type: DataType) -> str:
    """Return `value` as an ISO 8601 string, in UTC if `data_type` has a time zone."""
    if isinstance(value, str):
        value = (dt.time if data_type is DataType.TIME else dt.datetime).fromisoformat(value)
    elif isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    has_time_zone = getattr(value, "tzinfo", None) is not None
    expected_type = dt.time if data_type is DataType.TIME else dt.date
    if not isinstance(value, expected_type) or has_time_zone != (data_type is DataType.TIMESTAMP_TZ):
        raise TypeError
    if has_time_zone and isinstance(value, dt.datetime):
        value = value.astimezone(dt.UTC).replace(tzinfo=None)
    return str(value.isoformat())
