"""The names and types of an imported model's input columns, from the model itself and the argument `features`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

lazy import pandas as pd

from sqltree.errors import SqltreeError
from sqltree.model.schema import Value

# The argument `features`: the column names in training order, or a data frame such as the training frame.
type FeatureColumns = Sequence[str] | pd.DataFrame | None

BOOLEAN_CATEGORIES = (False, True)


class DeclaredColumn(NamedTuple):
    """An input column. If the user passed a data frame, `categories` has the values of a category or boolean column."""

    name: str
    categories: tuple[Value, ...] = ()
    is_pandas_category: bool | None = None  # None if the user passed no data frame


def resolve_columns(model_names: Sequence[str], features: FeatureColumns) -> list[DeclaredColumn]:
    """Return one column for each of the model's features, which the library calls `model_names`.

    The columns of `features` are matched by name if they include all those names, and otherwise by position.
    """
    if features is None:
        columns = [DeclaredColumn(name) for name in model_names]
    elif isinstance(features, pd.DataFrame):
        columns = [_describe_frame_column(str(name), values) for name, values in features.items()]
    elif isinstance(features, str) or not hasattr(features, "__iter__"):
        raise SqltreeError(f"features must be a list of column names or a pandas frame, not {features!r}.")
    else:
        columns = [DeclaredColumn(str(name)) for name in features]
    # LightGBM replaces the white space in a name with underscores.
    columns_by_name = {re.sub(r"\s", "_", column.name): column for column in columns}
    columns_by_name |= {column.name: column for column in columns}
    if columns_by_name.keys() >= set(model_names):
        columns = [columns_by_name[name] for name in model_names]
    distinct_count = len({column.name for column in columns})
    if not len(columns) == distinct_count == len(model_names):
        raise SqltreeError(
            f"The model has {len(model_names)} features, and there are {len(columns)} column names, "
            f"{distinct_count} of them distinct. Pass features= with one name for each, in training order."
        )
    return columns


def _describe_frame_column(name: str, values: pd.Series) -> DeclaredColumn:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return DeclaredColumn(name, tuple(values.cat.categories.tolist()), is_pandas_category=True)
    categories = BOOLEAN_CATEGORIES if pd.api.types.is_bool_dtype(values) else ()
    return DeclaredColumn(name, categories, is_pandas_category=False)
