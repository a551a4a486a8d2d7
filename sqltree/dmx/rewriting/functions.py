"""The DMX prediction functions, such as Predict and PredictProbability, as SQL expressions.

Each `build_*` function takes the model's scoring plan and the call's optional state, which is DMX's term for a
class of the target, and returns the SQL of the call.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import mul

from sqlglot import exp

from sqltree.compile.intervals import BOUND_NAMES, DEFAULT_INTERVAL, compile_interval_bounds
from sqltree.compile.outputs import compile_class_list, compile_class_position, get_node_model
from sqltree.compile.scoring_plan import ScoringPlan
from sqltree.dmx.records import RecordType
from sqltree.dmx.rewriting.node_names import build_node_name
from sqltree.errors import SqltreeError
from sqltree.model.schema import DataType, Target
from sqltree.model.tree import Node
from sqltree.sql.builders import (
    make_array,
    make_array_element,
    make_cast,
    make_constant_lookup,
    make_double,
    make_raw_sql,
)
from sqltree.sql.dialects import EngineDialect


@dataclass(frozen=True)
class StateExpression:
    """A class-label argument of a prediction function that is not a literal. `sql` gives the label for each row."""

    sql: str


type State = str | float | StateExpression | None


@dataclass(frozen=True)
class PredictionCall:
    """The inputs for compiling a prediction function such as PredictProbability.

    `plan` generates the scoring SQL of the target's model. `state` is the call's optional class-label argument.
    `bucket_edges` are those of a DISCRETIZED target.
    """

    plan: ScoringPlan
    dialect: EngineDialect
    state: State = None
    bucket_edges: Sequence[float] = ()

    @property
    def target(self) -> Target:
        return self.plan.model.target


type PredictionFunction = Callable[[PredictionCall], str]


def build_prediction(call: PredictionCall) -> str:
    """Return SQL for Predict: the predicted class or number."""
    return call.plan.render_expression(call.plan.compile_prediction())


def build_leaf_id(call: PredictionCall) -> str:
    """Return SQL for the integer id of the row's leaf or rule."""
    return call.plan.render_expression(call.plan.compile_leaf())


def build_leaf_name(call: PredictionCall) -> str:
    """Return SQL for PredictNodeId: the name of the row's leaf or rule, in the form "target:node_id"."""
    return build_node_name(call.dialect.quote_string(call.target.name), build_leaf_id(call))


def build_probability(call: PredictionCall) -> str:
    """Return SQL for PredictProbability: the probability of the class `call.state`, or else of the predicted class."""
    if isinstance(call.state, StateExpression) and not call.target.is_regression:
        return _build_value_for_class_sql(call, call.plan.compile_probability_list())
    return call.plan.render_expression(call.plan.compile_probability(call.state))


def build_adjusted_probability(call: PredictionCall) -> str:
    """Return SQL for PredictAdjustedProbability, of the class `call.state` or else of the predicted class."""
    if call.target.is_regression:
        return build_probability(call)  # raises
    adjusted_probabilities = _compile_adjusted_probabilities(call)
    if isinstance(call.state, str | int | float):
        position = exp.Literal.number(call.target.get_class_index(call.state) + 1)
        return call.plan.render_expression(make_array_element(adjusted_probabilities, position))
    return _build_value_for_class_sql(call, adjusted_probabilities)


def _compile_adjusted_probabilities(call: PredictionCall) -> exp.Expr:
    """Return an array of each class's probability times 1 minus its probability at the root, which favours rare classes."""
    factors = [1 - probability for probability in call.plan.model.root.estimate]
    if call.plan.has_leaf and not call.plan.leaf_column:
        return call.plan.compile_class_values(
            lambda node: list(map(mul, node.estimate, factors, strict=True))
        )
    return make_array(
        [
            exp.Mul(this=exp.Paren(this=probability), expression=make_double(factor))
            for probability, factor in zip(call.plan.compile_class_probabilities(), factors, strict=True)
        ]
    )


def build_range_min(call: PredictionCall) -> str:
    """Return SQL for RangeMin: the lower edge of the predicted bucket."""
    return _build_bucket_value_sql(call, lambda lower_edge, upper_edge: lower_edge)


def build_range_mid(call: PredictionCall) -> str:
    """Return SQL for RangeMid: the midpoint of the predicted bucket."""
    return _build_bucket_value_sql(call, lambda lower_edge, upper_edge: lower_edge / 2 + upper_edge / 2)


def build_range_max(call: PredictionCall) -> str:
    """Return SQL for RangeMax: the upper edge of the predicted bucket."""
    return _build_bucket_value_sql(call, lambda lower_edge, upper_edge: upper_edge)


def _build_bucket_value_sql(call: PredictionCall, get_value: Callable[[float, float], float]) -> str:
    """Return SQL for `get_value(lower edge, upper edge)` of the predicted bucket. Each class is a bucket's midpoint."""
    edges = call.bucket_edges
    if not edges:
        raise SqltreeError(
            f"RangeMin, RangeMid and RangeMax describe a predicted bucket, and {call.target.name!r} is not DISCRETIZED."
        )
    upper_indices = [
        bisect_left(edges, float(midpoint), 1, len(edges) - 1) for midpoint in call.target.classes
    ]
    values = [float(get_value(edges[index - 1], edges[index])) for index in upper_indices]
    class_position = compile_class_position(call.target, make_raw_sql(build_prediction(call)))
    return call.plan.render_expression(make_constant_lookup(values, DataType.FLOAT, class_position))


def build_probability_output(call: PredictionCall) -> str:
    """Return SQL for the output column `probability`: the probability of the positive class if the model has one, or
    else of the predicted class.
    """
    return call.plan.render_expression(call.plan.compile_output("probability"))


def build_support(call: PredictionCall) -> str:
    """Return SQL for PredictSupport: a count of training rows in the node that the scored row reaches.

    It counts the rows of the class `call.state`, or else of the predicted class. If the model predicts no class, as
    in regression, it counts all the node's rows.
    """
    target = call.target
    if call.state is None and (target.is_regression or not target.decisions_are_classes):
        return _build_node_statistic_sql(call, lambda node: node.row_count)
    if target.is_regression:
        raise SqltreeError(f"{target.name!r} is a number and has no states. Leave the state out.")
    if isinstance(call.state, str | int | float):
        class_index = target.get_class_index(call.state)
        return _build_node_statistic_sql(call, lambda node: node.class_counts[class_index])
    return _build_value_for_class_sql(call, call.plan.compile_class_values(lambda node: node.class_counts))


def build_zero(call: PredictionCall) -> str:
    """Return SQL for 0, which is the probability and the support of the missing state: no model trains on it."""
    return call.dialect.format_double(0)


def build_variance(call: PredictionCall) -> str:
    """Return SQL for PredictVariance: the variance of the target among the training rows in the row's node.

    It is 0 for classes, as in Analysis Services.
    """
    if not call.target.is_regression:
        return build_zero(call)
    if not get_node_model(call.plan.model).has_fractional_routing:
        return _build_node_statistic_sql(call, lambda node: node.variance or 0)
    # The variance of a mixture of nodes is E[variance + mean²] - E[mean]². Centering avoids cancellation.
    root_mean = call.plan.model.root.value
    second_moment_sql = _build_node_statistic_sql(
        call, lambda node: (node.variance or 0) + (node.value - root_mean) ** 2
    )
    centered_mean_sql = f"{build_prediction(call)} - {call.dialect.format_double(root_mean)}"
    return f"greatest({second_moment_sql} - pow({centered_mean_sql}, 2), 0)"


def build_standard_deviation(call: PredictionCall) -> str:
    """Return SQL for PredictStdev: the square root of PredictVariance."""
    return f"sqrt({build_variance(call)})"


def build_lower_bound(call: PredictionCall) -> str:
    """Return SQL for PredictLower: the lower bound of the prediction interval of the level `call.state`."""
    return _build_bound_sql(call, BOUND_NAMES[0])


def build_upper_bound(call: PredictionCall) -> str:
    """Return SQL for PredictUpper: the upper bound of the prediction interval of the level `call.state`."""
    return _build_bound_sql(call, BOUND_NAMES[1])


def _build_bound_sql(call: PredictionCall, bound_name: str) -> str:
    level = call.state.sql if isinstance(call.state, StateExpression) else call.state
    bounds = compile_interval_bounds(call.plan, DEFAULT_INTERVAL if level is None else level)
    return call.plan.render_expression(bounds[bound_name])


def get_histogram_type(target: Target) -> RecordType:
    """Return the type of a record of PredictHistogram, in which the target's name is a synonym of `value`."""
    statistic_names = [
        "$SUPPORT",
        "$PROBABILITY",
        *["$VARIANCE"] * target.is_regression,
        "$ADJUSTEDPROBABILITY",
    ]
    value_type = "DOUBLE" if target.is_regression else target.sql_type
    return RecordType(
        {"value": value_type} | dict.fromkeys(statistic_names, "DOUBLE"), {target.name: "value"}
    )


def build_histogram(call: PredictionCall) -> str:
    """Return SQL for PredictHistogram: an array with a record for each class, the most probable first.

    A regression target has one record. In an ensemble a row has no single node, so the support and the
    variance are NULL.
    """
    scoring_plan, target, dialect = call.plan, call.target, call.dialect
    record_count = len(target.classes) or 1

    def make_null_array() -> exp.Expr:
        return make_array([make_cast(exp.Null(), "DOUBLE") for _ in range(record_count)])

    def make_singleton_array(function: PredictionFunction) -> exp.Expr:
        return make_array([make_raw_sql(function(call))])

    if target.is_regression:
        field_arrays = [
            make_singleton_array(build_prediction),
            make_singleton_array(build_support) if scoring_plan.has_leaf else make_null_array(),
            make_array([make_double(1)]),
            make_singleton_array(build_variance) if scoring_plan.has_leaf else make_null_array(),
            make_array([make_double(1)]),
        ]
    else:
        field_arrays = [
            compile_class_list(target),
            scoring_plan.compile_class_values(lambda node: node.class_counts)
            if scoring_plan.has_leaf
            else make_null_array(),
            scoring_plan.compile_probability_list(),
            _compile_adjusted_probabilities(call),
        ]
    array_sql_by_field = {
        dialect.quote_identifier(field_name): scoring_plan.render_expression(field_array)
        for field_name, field_array in zip(get_histogram_type(target).fields, field_arrays, strict=True)
    }
    return dialect.build_sorted_record_array(
        array_sql_by_field, dialect.quote_identifier("$PROBABILITY"), record_count
    )


def _build_node_statistic_sql(call: PredictionCall, get_node_statistic: Callable[[Node], float]) -> str:
    """Return SQL for the statistic `get_node_statistic(node)` of the tree node in which a scored row ends.

    If a missing value sends the row down several branches, it is the weighted mean over the nodes reached.
    """
    return call.plan.render_expression(call.plan.compile_expected_value(get_node_statistic))


def _build_value_for_class_sql(call: PredictionCall, class_array: exp.Expr) -> str:
    """Return SQL that picks one class's element from `class_array`, which has an element for each class.

    The class is the per-row expression `call.state` if there is one, or else the predicted class.
    """
    label_sql = call.state.sql if isinstance(call.state, StateExpression) else build_prediction(call)
    class_position = compile_class_position(call.target, make_raw_sql(label_sql))
    return call.plan.render_expression(make_array_element(class_array, class_position))


PREDICTION_FUNCTIONS: dict[str, PredictionFunction] = {
    "PREDICT": build_prediction,
    "PREDICTPROBABILITY": build_probability,
    "PREDICTADJUSTEDPROBABILITY": build_adjusted_probability,
    "PREDICTSUPPORT": build_support,
    "PREDICTHISTOGRAM": build_histogram,
    "PREDICTNODEID": build_leaf_name,
    "PREDICTLOWER": build_lower_bound,
    "PREDICTUPPER": build_upper_bound,
    "PREDICTVARIANCE": build_variance,
    "PREDICTSTDEV": build_standard_deviation,
    "RANGEMIN": build_range_min,
    "RANGEMID": build_range_mid,
    "RANGEMAX": build_range_max,
}
STATE_FUNCTIONS = (build_probability, build_adjusted_probability, build_support)
FUNCTIONS_WITH_CLASS_ARGUMENT = (*STATE_FUNCTIONS, build_lower_bound, build_upper_bound)
# The function that computes each output column of `Session.predict`.
FUNCTION_BY_OUTPUT_NAME: dict[str, PredictionFunction] = {
    "prediction": build_prediction,
    "leaf": build_leaf_id,
    "probability": build_probability_output,
}
