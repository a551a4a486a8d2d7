"""The outputs that a model supports, and SQL for the list of its target's classes."""

from sqlglot import exp

from sqltree.compile.case_expression import NodeModel
from sqltree.errors import SqltreeError
from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Target
from sqltree.sql.builders import (
    make_array,
    make_array_position,
    make_cast,
    make_label_cast,
    make_literal,
    make_try_cast,
)

OUTPUT_NAMES = ("prediction", "probability", "leaf")
EXPECTED_TOTAL = "expected_total"  # the predicted rate times the exposure, for rows that have one


def get_output_names(model: ModelData) -> tuple[str, ...]:
    """Return the names of the columns that scoring adds, in order. Regression has no probability, an ensemble no leaf."""
    names = ["prediction"]
    if model.has_single_leaf:
        names.append("leaf")
    if not model.target.is_regression:
        names.append("probability")
    return tuple(names)


def get_node_model(model: ModelData) -> NodeModel:
    """Return the model's tree or rule set. Raise `SqltreeError` for an ensemble, where a row has no single node."""
    if isinstance(model.body, Ensemble):
        raise SqltreeError(
            f"A row ends at a leaf in each of the {model.algorithm} model's {len(model.trees)} trees, so it has "
            "no one leaf. Ask for the prediction or a probability."
        )
    return model.body


def get_decision_type(target: Target) -> DataType:
    """Return the type of `target.decisions`, which are classes or else the names of actions."""
    return target.data_type if target.decisions_are_classes else DataType.TEXT


def cast_decision(decision: exp.Expr, target: Target) -> exp.Expr:
    """Return `decision`, one of `target.decisions`, in the SQL type of the target column if it is a class."""
    is_text = not target.decisions_are_classes or target.sql_type == "VARCHAR"
    return decision if is_text else make_label_cast(decision, target.sql_type)


def compile_class_list(target: Target) -> exp.Expr:
    """Return a SQL array of the target's classes, in the target's SQL type."""
    return make_array(
        [
            make_cast(make_literal(class_label, target.data_type), target.sql_type)
            for class_label in target.classes
        ]
    )


def compile_class_position(target: Target, label: exp.Expr) -> exp.Expr:
    """Return SQL for the 1-based position of `label` among the target's classes, which is NULL if it is not a class."""
    return make_array_position(compile_class_list(target), make_try_cast(label, target.sql_type))
