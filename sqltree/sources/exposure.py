"""Selection of a source's exposure column, by which a model's predicted rate is multiplied to predict its target."""

from sqltree.errors import SqltreeError
from sqltree.model.schema import DataType
from sqltree.sources.source import Column, Source
from sqltree.sql.dialects import Dialect


def get_exposure_column(source: Source, name: str) -> Column:
    """Return the column `name` of `source`. Raise `SqltreeError` if it is absent or not numeric."""
    column = source.get_column(name)
    if not (column.data_type and column.data_type.is_numeric):
        raise SqltreeError(
            f"The exposure {column.name!r} is {column.sql_type}. An exposure must be a number."
        )
    return column


def build_exposure_sql(column_sql: str, dialect: Dialect) -> str:
    """Return SQL for the exposure `column_sql` as a DOUBLE. NaN and 0 become NULL, so that the row is left out."""
    return f"nullif({dialect.normalize_value(dialect.cast(column_sql, 'DOUBLE'), DataType.FLOAT)}, 0)"
