"""Export of a model as a dbt model, which is a SELECT statement in a Jinja template."""

import re
from collections.abc import Mapping

from sqltree.compile.forms.selection import ScoringForm
from sqltree.compile.scoring_plan import plan_expressions, plan_query
from sqltree.errors import SqltreeError
from sqltree.export.column_names import name_output_columns
from sqltree.export.dbt_related import DbtJoin
from sqltree.export.inputs import make_export_resolver
from sqltree.export.limits import check_size_limits
from sqltree.model.model_data import ModelData
from sqltree.sql.dialects import ColumnExpressions, Dialect

# Jinja interprets {{, {% and {#, and converts a carriage return to a line feed.
_JINJA_SPECIAL_CHARACTER_PATTERN = re.compile(r"\{(?=[{%#\r])|\r")


def export_dbt_model(
    model: ModelData,
    ref: str,
    dialect: Dialect,
    probabilities: bool,
    interval: float | None,
    check_limits: bool,
    related: Mapping[str, str] | None = None,
) -> str:
    """Return a dbt model that appends the predictions of `model` to the dbt model, seed or snapshot `ref`.

    With `probabilities`, it also has one probability column per class, and with `interval` the bounds of that level.
    With `check_limits`, raise `SqltreeError` if the SQL is too large for the database. `related` is as in `DbtJoin`.
    """
    related_join = DbtJoin(model, ref, related, dialect) if model.related_tables else None
    source_relation, ctes = format_ref(ref), []
    resolve_input = make_export_resolver(model, dialect)
    # A plan with intermediate columns needs `* EXCLUDE` to keep them out of the result.
    if dialect.star_exclude_keyword:
        # A table of categories would see the padding of a CHAR(n) column, whose type an export cannot know.
        form = ScoringForm.CASE if dialect.keeps_char_padding else None
        scoring_plan = plan_query(model, dialect, resolve_input, form=form)
        related_names = list(related_join.join.values_sql) if related_join else []
        star_sql = dialect.build_star_exclude([*related_names, *scoring_plan.internal_columns])
        if related_join:
            source_relation = "sqltree_joined"
            ctes.append(f"{source_relation} AS (\n{escape_jinja(related_join.join.build_query())}\n)")
    else:
        resolve_input = related_join.resolve_input if related_join else resolve_input
        scoring_plan, star_sql = plan_expressions(model, dialect, resolve_input), "*"

    for step_number, intermediate_columns in enumerate(scoring_plan.projection_sql, 1):
        cte_name = f"sqltree_step_{step_number}"
        ctes.append(f"{cte_name} AS (\n{_build_select('*', intermediate_columns, source_relation)}\n)")
        source_relation = cte_name
    output_columns = name_output_columns(model, scoring_plan.render_outputs(probabilities, interval), dialect)
    final_select = _build_select(star_sql, output_columns, source_relation)
    query = f"WITH {', '.join(ctes)}\n{final_select}" if ctes else final_select
    if related_join:
        query = query if ctes else escape_jinja(related_join.join.build_query(output_columns))
        query = related_join.insert_refs(query, format_ref)
    if check_limits:
        check_size_limits(query, output_columns.values(), dialect)
    return query


def format_ref(ref: str) -> str:
    """Return the Jinja expression for the dbt model or seed `ref`. Raise `SqltreeError` if that is not a valid name."""
    if not (isinstance(ref, str) and re.fullmatch(r"\w[\w.-]*", ref)):
        raise SqltreeError(f"ref must be the name of a dbt model, such as 'stg_loans', not {ref!r}.")
    return f"{{{{ ref('{ref}') }}}}"


def escape_jinja(sql: str) -> str:
    """Return a Jinja template that renders as exactly `sql`."""
    return _JINJA_SPECIAL_CHARACTER_PATTERN.sub(lambda match: f"{{{{ {match[0]!r} }}}}", sql)


def _build_select(star_sql: str, added_columns: ColumnExpressions, source_relation: str) -> str:
    """Return a SELECT of `star_sql` (`*`, with any EXCLUDE) and `added_columns` from `source_relation`.

    Jinja syntax in the select list is escaped.
    """
    select_list = ",\n  ".join(
        [
            star_sql,
            *(f"{expression_sql} AS {column_name}" for column_name, expression_sql in added_columns.items()),
        ]
    )
    return f"SELECT\n  {escape_jinja(select_list)}\nFROM {source_relation}"
