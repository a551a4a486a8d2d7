"""Names for the output columns of an exported query, which are distinct and valid in a table of its database."""

import re
from collections.abc import Mapping

from sqltree.compile.naming import assign_output_names
from sqltree.model.model_data import ModelData
from sqltree.sql.dialects import Dialect

# Classes such as <=50K and >50K differ only in these symbols, so they are spelled out.
_SYMBOL_NAMES = str.maketrans({"<": " lt ", ">": " gt ", "=": " eq ", "+": " plus "})


def name_output_columns(model: ModelData, outputs_sql: Mapping[str, str], dialect: Dialect) -> dict[str, str]:
    """Return `outputs_sql`, the SQL of each output by name, with quoted names that `dialect` accepts as columns.

    A name that equals an earlier one or an input column of `model`, ignoring case, gets a numeric suffix.
    """
    input_names = [column.name for feature in model.features for column in feature.input_columns]
    outputs = [(_sanitize_column_name(name, dialect), sql) for name, sql in outputs_sql.items()]
    return assign_output_names(input_names, outputs, dialect)


def _sanitize_column_name(name: str, dialect: Dialect) -> str:
    """Return `name` if `dialect` accepts it, and otherwise its ASCII letters and digits, joined by underscores."""
    if not re.search(dialect.invalid_column_name_pattern, name):
        return name
    spelled_name = name.replace("_-", " minus ").translate(_SYMBOL_NAMES)
    return "_".join(re.findall(r"[A-Za-z0-9]+", spelled_name))
