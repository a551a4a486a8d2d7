"""Infer the task from the target column, and build its class encoding and training objective."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.learn.bin_mapper import epoch_to_iso
from sqltree.learn.objectives import Classification, Objective, SquaredError, compute_quantization_step
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.regression_losses import OBJECTIVE_OPTIONS, PinballLoss, TweedieDeviance
from sqltree.model.schema import DataType, Target
from sqltree.sources.source import Column
from sqltree.training.preprocessing.bin_encoder import sort_by_declared_order
from sqltree.training.preprocessing.feature_encoding import choose_storage_type
from sqltree.training.preprocessing.outliers import winsorize_objective
from sqltree.training.preprocessing.regression_objectives import (
    create_quantile_objective,
    create_tweedie_objective,
)
from sqltree.training.preprocessing.staging import StagedRows, compile_weight_sum
from sqltree.training.preprocessing.value_counts import compile_group_value

MAX_CLASSES = 1000
_MAX_INFERRED_INTEGER_CLASSES = 20
_QUARTILE_SAMPLE_ROWS = 10_000
_UNSEEN_CLASS_INDEX = -1


@dataclass(frozen=True)
class TargetEncoding:
    """The model's target and training objective.

    Attributes:
        target_range: The minimum and maximum of a numeric target. The other attributes are for classes.
        class_lookup_sql: A relation that maps each target `value` to its `class_index`.
        majority_fraction: The largest class's fraction of the training rows' weight.
        class_row_counts: The number of training rows of each class; empty if the rows are weighted.
    """

    target: Target
    objective: Objective
    class_lookup_sql: str | None = None
    majority_fraction: float = 0.0
    class_row_counts: tuple[float, ...] = ()
    target_range: tuple[float, float] | None = None


def is_task_declared(target_name: str, options: Mapping[str, Any]) -> bool:
    """Return whether `options` set `task`, or imply classification by making the target categorical or ordinal."""
    return "task" in options or target_name in (*options.get("categorical", ()), *options.get("ordinal", ()))


def has_conventional_positive_class(target: Target) -> bool:
    """Return whether the last class is the positive one by convention: 1, true, or an ordinal target's highest class."""
    return target.ordered or target.classes == (0, 1)


def infer_is_regression(
    engine: Engine, column: Column, target_sql: str, relation_sql: str, options: Mapping[str, Any]
) -> bool:
    """Return whether to fit the target `column` by regression. `target_sql` is its value in `relation_sql`.

    Unless `options` decide, a numeric target means regression, except if it has only the values 0 and 1,
    1 and 2, or -1 and 1, or is an integer with two values or a few closely spaced ones.
    """
    assert column.data_type
    for option_name in OBJECTIVE_OPTIONS:
        if option_name in options:
            if not column.data_type.is_numeric:
                raise SqltreeError(
                    f"{option_name}={options[option_name]!r} needs a numeric target, and {column.name!r} is "
                    f"{column.sql_type}. Leave it out, or cast the target."
                )
            if not is_task_declared(column.name, options):
                return True
    if options.get("task") == "regression" and not column.data_type.is_numeric:
        raise SqltreeError(
            f"task='regression' needs a numeric target, and {column.name!r} is {column.sql_type}."
        )
    if is_task_declared(column.name, options) or not column.data_type.is_numeric:
        return bool(options.get("task") == "regression")
    if options.get("criterion") in ("variance", "f_test"):
        return True
    from_clause = f"FROM {relation_sql} AS selected"
    [(minimum, maximum)] = engine.fetch_all(f"SELECT min({target_sql}), max({target_sql}) {from_clause}")
    if minimum is None:
        return False
    if column.data_type is not DataType.INTEGER:
        has_class_range = (minimum, maximum) in ((0, 0), (0, 1), (1, 1), (1, 2), (-1, 1))
        other_value_query = f"SELECT 1 {from_clause} WHERE {target_sql} NOT IN ({minimum}, {maximum}) LIMIT 1"
        return not has_class_range or bool(engine.fetch_all(other_value_query))
    if maximum - minimum < 2:
        return False
    [(distinct_count,)] = engine.fetch_all(
        f"SELECT count(*) FROM (SELECT DISTINCT {target_sql} {from_clause} WHERE {target_sql} IS NOT NULL "
        f"LIMIT {_MAX_INFERRED_INTEGER_CLASSES + 1}) AS distinct_targets"
    )
    is_sparse = maximum - minimum >= 2 * distinct_count
    return bool(distinct_count > 2 and (distinct_count > _MAX_INFERRED_INTEGER_CLASSES or is_sparse))


def encode_classification_target(
    engine: Engine, staged: StagedRows, column: Column, class_order: tuple[Any, ...] | None
) -> TargetEncoding:
    """Query the classes of the target `column`, and return its classification objective and the SQL that maps each
    value to a class index.

    Classes are indexed in `class_order`, or else in ascending order. Raise `SqltreeError` if there are too many.
    """
    data_type = column.data_type
    assert data_type
    training_filter = "NOT is_validation" if staged.has_validation else None
    class_rows = engine.fetch_all(
        f"SELECT * FROM (SELECT {compile_group_value('target', data_type)} AS value, "
        f"{compile_weight_sum(engine.dialect, staged.is_weighted)} AS total_weight, "
        f"{compile_weight_sum(engine.dialect, staged.is_weighted, training_filter)} AS training_weight, "
        f"bool_and(is_validation) AS is_validation_only FROM {staged.relation_sql} AS staged "
        f"GROUP BY target LIMIT {MAX_CLASSES + 1}) AS classes ORDER BY value ASC"
    )
    _check_class_count(len(class_rows), staged, column, data_type)
    classes = [target_value for target_value, *_, is_validation_only in class_rows if not is_validation_only]
    if class_order:
        classes = sort_by_declared_order(column.name, data_type, classes, class_order)
    # Every subtree misclassifies a class that only validation rows have, so those rows are marked and skipped.
    unseen_classes = [
        target_value for target_value, *_, is_validation_only in class_rows if is_validation_only
    ]
    total_weight = sum(weight for _, weight, _, _ in class_rows)
    class_weights = {
        target_value: training_weight or 0.0 for target_value, _, training_weight, _ in class_rows
    }
    if not any(class_weights.values()):
        raise SqltreeError("The weights are all but 0. Scale them up, or pass weight_type='sample'.")

    target_values = classes + unseen_classes
    class_indices = [*range(len(classes)), *(_UNSEEN_CLASS_INDEX for _ in unseen_classes)]
    sql_type = "VARCHAR" if column.sql_type.startswith("ENUM") else column.sql_type
    class_labels = tuple(epoch_to_iso(target_value, data_type) for target_value in classes)
    return TargetEncoding(
        target=Target(column.name, data_type, sql_type, class_labels, class_order is not None),
        objective=Classification(len(classes), compute_quantization_step(total_weight)),
        class_lookup_sql=engine.dialect.build_inline_table(
            {
                "value": (choose_storage_type(data_type, target_values), target_values),
                "class_index": ("INTEGER", class_indices),
            }
        ),
        majority_fraction=max(class_weights.values()) / sum(class_weights.values()),
        class_row_counts=()
        if staged.is_weighted
        else tuple(class_weights[target_value] for target_value in classes),
    )


def _check_class_count(class_count: int, staged: StagedRows, column: Column, data_type: DataType) -> None:
    """Raise if the target has more than `MAX_CLASSES` values, or appears to be continuous."""
    if class_count > MAX_CLASSES:
        remedy = (
            "Pass task='regression'" if data_type.is_numeric else "Group its values, or choose another target"
        )
        raise SqltreeError(f"The target {column.name!r} has more than {MAX_CLASSES:,} classes. {remedy}.")
    has_frequency_weights = staged.is_weighted and not staged.has_sample_weights
    is_fractional = data_type in (DataType.FLOAT, DataType.DECIMAL)
    if is_fractional and class_count > max(100, staged.row_count / 2) and not has_frequency_weights:
        raise SqltreeError(
            f"The target {column.name!r} is continuous: {class_count:,} values in {staged.row_count:,} rows, too "
            "many for classes. Pass task='regression' (with algorithm auto or cart), or group its values."
        )


def encode_regression_target(
    engine: Engine, staged: StagedRows, column: Column, parameters: TrainingParameters
) -> TargetEncoding:
    """Return the objective that `parameters` select for the numeric target `column`, and its value range.

    Raise `SqltreeError` if a value exceeds 1e100 in magnitude.
    """
    assert column.data_type
    target_sql = engine.dialect.cast("target", "DOUBLE")
    [(minimum, maximum)] = engine.fetch_all(
        f"SELECT min({target_sql}), max({target_sql}) FROM {staged.relation_sql} AS staged"
    )
    if max(-minimum, maximum) > 1e100:
        extreme_value = minimum if -minimum > maximum else maximum
        raise SqltreeError(
            f"The target {column.name!r} holds {extreme_value}, which has no usable square. Filter such rows out."
        )
    objective: Objective
    match parameters.regression_loss:
        case TweedieDeviance() as loss:
            # Hierarchical shrinkage and the averaging of an ensemble take the place of rpart's prior.
            has_rpart_prior = loss.power == 1 and not parameters.ensemble and parameters.prune != "auto"
            objective = create_tweedie_objective(engine, staged, column.name, loss, has_rpart_prior)
        case PinballLoss() as loss:
            objective = create_quantile_objective(engine, staged, loss)
        case None:
            objective = _create_squared_error_objective(engine, staged, minimum)
            if parameters.prune == "auto":
                objective = winsorize_objective(engine, staged, objective, parameters.observation_weight)
    target = Target(column.name, column.data_type, column.sql_type)
    return TargetEncoding(target, objective, target_range=(minimum, maximum))


def _create_squared_error_objective(engine: Engine, staged: StagedRows, minimum: float) -> SquaredError:
    """Return the objective of least squares for a target whose lowest value is `minimum`.

    It centers the target near its median, and rounds the summed terms to fixed steps so that sums do not depend on
    row order.
    """
    dialect, from_clause = engine.dialect, f"FROM {staged.relation_sql} AS staged"
    target_sql = dialect.cast("target", "DOUBLE")
    # The center only has to lie among the bulk of the values, so the quartiles of a hash sample are enough.
    is_sampled = dialect.build_sample_predicate(_QUARTILE_SAMPLE_ROWS / staged.row_count, "target")
    sample_query = f"SELECT DISTINCT {target_sql} AS target {from_clause} WHERE {is_sampled}"
    aggregates = (
        f"percentile_disc({quantile_level}) WITHIN GROUP (ORDER BY target ASC)"
        for quantile_level in (0.25, 0.5, 0.75)
    )
    [quartiles] = engine.fetch_all(f"SELECT {', '.join(aggregates)} FROM ({sample_query}) AS sampled_targets")
    lower_quartile, center, upper_quartile = (
        minimum if quartile is None else quartile for quartile in quartiles
    )

    deviation_sql = f"({target_sql} - {dialect.format_double(float(center))})"
    [(total_weight, absolute_sum, square_sum)] = engine.fetch_all(
        f"SELECT {dialect.cast('sum(weight)', 'DOUBLE')}, sum(weight * abs({deviation_sql})), "
        f"sum(weight * {deviation_sql} * {deviation_sql}) {from_clause}"
    )
    sum_quantization_steps, square_quantization_steps = (
        [compute_quantization_step(absolute_sum)],
        [compute_quantization_step(square_sum)],
    )
    is_step_coarse = square_quantization_steps[0] > 1e-7 * (upper_quartile - lower_quartile) ** 2
    if staged.row_count <= 10_000 or is_step_coarse:
        # A second sum recovers the rounding error of the first, which is under half a step per row.
        for quantization_steps in (sum_quantization_steps, square_quantization_steps):
            quantization_steps.append(
                compute_quantization_step(
                    quantization_steps[0] * 2 ** math.ceil(math.log2(staged.row_count * 128))
                )
            )
    return SquaredError(
        center + 0.0,
        compute_quantization_step(total_weight),
        tuple(sum_quantization_steps),
        tuple(square_quantization_steps),
    )
