"""The SQL of a feature's value, given the SQL of its input columns. Training and scoring both use it."""

from collections.abc import Callable

from sqlglot import exp

from sqltree.model.related import RelatedDerivation
from sqltree.model.schema import Feature, InputColumn
from sqltree.sql.builders import make_dialect_call, make_raw_sql, render_sql
from sqltree.sql.dialects import Dialect


def compile_feature(feature: Feature, read_column: Callable[[InputColumn], exp.Expr]) -> exp.Expr:
    """Return the sqlglot expression for `feature`: its column with any text normalizations, a date part of it, or
    the column that holds an aggregate of related rows.

    `read_column` must return a new sqlglot expression that reads the given input column.
    """
    derivation = feature.derivation
    if derivation is None:
        value = read_column(InputColumn(feature.name, feature.data_type))
        if normalizations := feature.text_normalizations:
            return make_dialect_call(lambda dialect, sql: dialect.normalize_text(sql, normalizations), value)
        return value
    if isinstance(derivation, RelatedDerivation):
        return read_column(derivation.output_column)
    date_part, column = derivation.part, derivation.column
    return make_dialect_call(
        lambda dialect, sql: dialect.extract_date_part(date_part, sql, column.data_type), read_column(column)
    )


def build_feature_sql(feature: Feature, dialect: Dialect, read_column: Callable[[InputColumn], str]) -> str:
    """Return the SQL text, in `dialect`, for the value of `feature`. `read_column` returns the SQL of an input
    column.
    """
    return render_sql(compile_feature(feature, lambda column: make_raw_sql(read_column(column))), dialect)
