"""Selection and validation of a source's weight column, for training, evaluation and monitoring."""

import math

from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType
from sqltree.sources.source import Column, Source
from sqltree.sql.dialects import Dialect


def resolve_weight_name(model: ModelData, source: Source, weight: object = None) -> str | None:
    """Return the name of the weight column in `source`, or None if rows are unweighted.

    `weight` is a column name, False for no weights, or None for the model's training weight if `source` has it.
    """
    if weight is False:
        return None
    if weight is not None:
        return source.get_column(str(weight)).name
    training_weight_name = model.options.get("weight")
    weight_column = source.find_column(training_weight_name) if training_weight_name else None
    return weight_column.name if weight_column else None


def get_weight_column(source: Source, name: str) -> Column:
    """Return the column `name` of `source`. Raise `SqltreeError` if it is absent or not numeric."""
    column = source.get_column(name)
    if not (column.data_type and column.data_type.is_numeric):
        raise SqltreeError(f"The weight {column.name!r} is {column.sql_type}. Weights must be numbers.")
    return column


def build_weight_sql(weight_column: Column, dialect: Dialect) -> str:
    """Return SQL for the weight as a DOUBLE. NULL and NaN become 0, so that the row is left out."""
    weight_sql = dialect.cast(dialect.quote_identifier(weight_column.name), "DOUBLE")
    return f"COALESCE({dialect.normalize_value(weight_sql, DataType.FLOAT)}, 0)"


def validate_weights(
    column_name: str,
    source_description: str,
    min_weight: float | None,
    max_weight: float | None,
    remedy: str = "",
) -> None:
    """Raise `SqltreeError` if the weight column `column_name` has a negative or infinite value.

    `min_weight` and `max_weight` are the column's precomputed aggregates, which are None if there are no rows.
    `remedy` is a sentence that is appended to the error message.
    """
    for weight in (min_weight, max_weight):
        if weight is not None and not 0 <= weight < math.inf:
            raise SqltreeError(
                f"The weight {column_name!r} in {source_description} holds {weight:g}. "
                f"Weights must be finite and not negative. {remedy}".rstrip()
            )
