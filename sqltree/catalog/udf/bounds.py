"""The SQL functions `m_lower` and `m_upper`, which give the bounds of the prediction interval around a prediction.

They take the prediction and not the row, so they evaluate no tree, and also serve a model that reads related tables.
"""

from sqltree.compile.intervals import BOUND_NAMES, compile_bounds_around
from sqltree.model.model_data import ModelData
from sqltree.sql.builders import render_sql
from sqltree.sql.dialects import EngineDialect

PREDICTION_PARAMETER = "sqltree_prediction"
LEVEL_PARAMETER = "sqltree_level"
BOUND_NAME_BY_SUFFIX = dict(zip(("lower", "upper"), BOUND_NAMES, strict=True))

_LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)


def build_bound_sql(model: ModelData, suffix: str, prediction_sql: str, dialect: EngineDialect) -> str:
    """Return the body of the function with `suffix`. It repeats `prediction_sql`, and fails for an unknown level."""
    when_clauses = []
    for level in _LEVELS:
        bound = compile_bounds_around(model, prediction_sql, level)[BOUND_NAME_BY_SUFFIX[suffix]]
        when_clauses.append(f"WHEN {dialect.format_double(level)} THEN {render_sql(bound, dialect)}")
    message_sql = dialect.quote_string(
        f"The level must be one of {', '.join(map(str, _LEVELS))}. For another, use a PREDICTION JOIN."
    )
    error_sql = dialect.build_error_call(f"concat({message_sql})")
    return f"CASE {dialect.cast(LEVEL_PARAMETER, 'DOUBLE')} {' '.join(when_clauses)} ELSE {error_sql} END"


def declare_bound_parameters(dialect: EngineDialect) -> str:
    """Return the parameter list of either function, with types."""
    return ", ".join(
        f"{name} {dialect.get_type_name('DOUBLE')}" for name in (PREDICTION_PARAMETER, LEVEL_PARAMETER)
    )
