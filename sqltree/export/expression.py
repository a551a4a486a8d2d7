"""Export of a model as one SQL expression."""

from sqltree.compile.intervals import BOUND_NAMES, DEFAULT_INTERVAL, compile_interval_bounds
from sqltree.compile.scoring_plan import plan_expressions
from sqltree.errors import SqltreeError
from sqltree.export.inputs import make_export_resolver
from sqltree.export.limits import check_size_limits
from sqltree.model.model_data import ModelData, check_no_related_tables, resolve_label
from sqltree.sql.builders import render_sql
from sqltree.sql.dialects import Dialect


def export_expression(
    model: ModelData,
    output: str,
    label: object,
    interval: float | None,
    dialect: Dialect,
    pretty: bool,
    check_limits: bool,
) -> str:
    """Return a SQL expression for the `output` of `model`, indented if `pretty`. `label` is the class of a probability.

    `interval` is the level of a bound, by default 0.9.
    With `check_limits`, raise `SqltreeError` if the expression is too large for the database.
    """
    check_no_related_tables(model, "to_sql")
    scoring_plan = plan_expressions(model, dialect, make_export_resolver(model, dialect))
    if output in BOUND_NAMES:
        resolve_label(model, label)
        expression = compile_interval_bounds(
            scoring_plan, DEFAULT_INTERVAL if interval is None else interval
        )[output]
    elif interval is None:
        expression = scoring_plan.compile_output(output, label)
    else:
        raise SqltreeError(
            f"interval={interval!r} has a meaning only with output={' or '.join(map(repr, BOUND_NAMES))}."
        )
    expression_sql = render_sql(expression, dialect, pretty)
    if check_limits:
        check_size_limits(expression_sql, [expression_sql], dialect)
    return expression_sql
