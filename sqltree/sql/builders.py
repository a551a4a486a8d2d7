"""Constructors for dialect-independent sqlglot expressions, and `render_sql`, which converts one to SQL text.

A construct that differs between databases is an `exp.Var` holding a `DialectCall`, which `render_sql` evaluates.
Type names are DuckDB's, and array positions are 1-based.
"""

import re
from collections.abc import Callable, Sequence
from secrets import token_hex
from typing import NamedTuple

from sqlglot import exp
from sqlglot.generator import Generator

from sqltree.gc_tuning import raise_gc_threshold
from sqltree.model.schema import DataType, Value
from sqltree.sql.case_flattening import flatten_nested_cases
from sqltree.sql.dialects import Dialect

_IS_NORMALIZED_KEY = "is_normalized"
_RAW_VALUE_KEY = "raw_value"
_NEWLINE_PLACEHOLDER = token_hex(8)
_LINE_BREAK_BEFORE_THEN = re.compile(r"\n *(?=THEN )")


class DialectCall(NamedTuple):
    """A call that produces SQL text, deferred until the dialect is known.

    Rendering calls `write` with the dialect, then `constants`, then the SQL text of each operand expression.
    """

    write: Callable[..., str]
    constants: tuple[object, ...] = ()


# Rendering


@raise_gc_threshold()
def render_sql(node: exp.Expr, dialect: Dialect, pretty: bool = False) -> str:
    """Return the SQL text of `node`, indented if `pretty`. This mutates `node`, so do not use it again."""
    if dialect.max_case_depth:
        node = flatten_nested_cases(node, dialect.max_case_depth)
    generator = dialect.create_generator(pretty)
    _evaluate_dialect_calls(node, dialect, generator)
    if pretty:  # line breaks inside strings and identifiers are still sentinels here
        node = make_raw_sql(_LINE_BREAK_BEFORE_THEN.sub(" ", generator.sql(node)))
    return generator.generate(node, copy=False)


def _evaluate_dialect_calls(root: exp.Expr, dialect: Dialect, generator: Generator) -> None:
    """Replace, in place, each dialect-specific placeholder node (a `DialectCall`) under `root` with its SQL text."""
    stack = [root]
    while stack:
        node = stack.pop()
        if not isinstance(node, exp.Var):
            stack += node.iter_expressions()
        elif isinstance(dialect_call := node.args["this"], DialectCall):
            operands_sql = [
                _render_operand(operand_node, dialect, generator)
                for operand_node in node.args.get("expressions", ())
            ]
            if generator.pretty:
                # A newline in an operand is formatting. Any other is inside an identifier or a string, where
                # sqlglot's sentinel protects it from indentation.
                operands_sql = [operand.replace("\n", _NEWLINE_PLACEHOLDER) for operand in operands_sql]
                sql = dialect_call.write(dialect, *dialect_call.constants, *operands_sql)
                sql = sql.replace("\n", generator.SENTINEL_LINE_BREAK).replace(_NEWLINE_PLACEHOLDER, "\n")
            else:
                sql = dialect_call.write(dialect, *dialect_call.constants, *operands_sql)
            node.args = {"this": sql}


def _render_operand(node: exp.Expr, dialect: Dialect, generator: Generator) -> str:
    _evaluate_dialect_calls(node, dialect, generator)
    return str(node.args["this"]) if isinstance(node, exp.Var) else generator.sql(node)


def make_dialect_call(write_sql: Callable[[Dialect, str], str], operand: exp.Expr) -> exp.Expr:
    """Return a sqlglot node whose SQL text is produced at render time by `write_sql(dialect, SQL text of operand)`."""
    return exp.Var(this=DialectCall(write_sql), expressions=[operand])


def _make_variadic_call(write_sql: Callable[[Dialect, Sequence[str]], str], *operands: exp.Expr) -> exp.Expr:
    """Return a sqlglot node whose SQL text is produced at render time by `write_sql(dialect, SQL texts of operands)`."""
    return exp.Var(
        this=DialectCall(lambda dialect, *sql: write_sql(dialect, sql)), expressions=list(operands)
    )


def _make_constant_dialect_call[*Ts](write_sql: Callable[[Dialect, *Ts], str], *constants: *Ts) -> exp.Expr:
    """Return a sqlglot node whose SQL text is produced at render time by `write_sql(dialect, *constants)`.

    Pass a module-level function as `write_sql`, so that nodes with equal constants have equal `args`. The tree
    compiler relies on that to merge branches with the same result.
    """
    return exp.Var(this=DialectCall(write_sql, constants))


# Columns and literals


def make_raw_sql(sql: str) -> exp.Expr:
    """Return a node for `sql`, which is already in the target dialect and is rendered unchanged."""
    return exp.Var(this=sql)


def make_column(name: str, table: str | None = None) -> exp.Expr:
    """Return a quoted reference to the column `name`, qualified by `table` if that is given."""
    return _make_constant_dialect_call(_write_column, name, table)


def _write_column(dialect: Dialect, name: str, table: str | None) -> str:
    return dialect.quote_qualified_name((table, name)) if table else dialect.quote_identifier(name)


def make_literal(value: Value, data_type: DataType) -> exp.Expr:
    return _make_constant_dialect_call(_write_literal, value, data_type)


def _write_literal(dialect: Dialect, value: Value, data_type: DataType) -> str:
    return dialect.format_literal(value, data_type)


def make_double(value: float) -> exp.Expr:
    return _make_constant_dialect_call(_write_double, float(value))


def _write_double(dialect: Dialect, value: float) -> str:
    return dialect.format_double(value)


def make_double_array(values: Sequence[float]) -> exp.Expr:
    return _make_constant_dialect_call(_write_double_array, tuple(values))


def _write_double_array(dialect: Dialect, values: Sequence[float]) -> str:
    return dialect.format_double_array(values)


def make_integer(value: int) -> exp.Literal:
    return exp.Literal(this=str(value), is_string=False)


# Casts


def make_cast(value: exp.Expr, sql_type: str) -> exp.Expr:
    return make_dialect_call(lambda dialect, sql: dialect.cast(sql, sql_type), value)


def make_try_cast(value: exp.Expr, sql_type: str) -> exp.Expr:
    return make_dialect_call(lambda dialect, sql: dialect.try_cast(sql, sql_type), value)


def make_label_cast(label: exp.Expr, sql_type: str) -> exp.Expr:
    """Return a cast of the predicted class `label` to the target column's type `sql_type`.

    Only DuckDB, PostgreSQL and Spark render the cast. The other dialects leave `label` unchanged.
    """
    return make_dialect_call(lambda dialect, sql: dialect.cast_label(sql, sql_type), label)


# Predicates


def normalize_for_comparison(value: exp.Expr, data_type: DataType) -> exp.Expr:
    """Wrap `value` as both training and scoring compare it: NaN becomes NULL, and text is compared by bytes."""
    if _IS_NORMALIZED_KEY in value.meta:
        return value
    return make_dialect_call(lambda dialect, sql: dialect.normalize_value(sql, data_type), value)


def mark_normalized(expression: exp.Expr) -> exp.Expr:
    """Flag `expression`, in place, as needing no NaN-to-NULL or collation wrapper before a comparison, and return it."""
    expression.meta[_IS_NORMALIZED_KEY] = True
    return expression


def normalize_for_case(value: exp.Expr, data_type: DataType) -> exp.Expr:
    """Return `normalize_for_comparison(value, data_type)`, for use only in the WHEN clauses of a CASE.

    A comparison with the result reads `value` itself, so that the dialect can write a shorter predicate.
    """
    normalized_value = mark_normalized(normalize_for_comparison(value, data_type))
    normalized_value.meta[_RAW_VALUE_KEY] = value
    return normalized_value


def make_comparison(value: exp.Expr, operator: str, constant: Value, data_type: DataType) -> exp.Expr:
    """Return the predicate `value operator constant`, with `constant` written as a literal of `data_type`.

    The caller must already have applied `normalize_for_comparison` (NaN to NULL, binary collation) to `value`.
    """
    if raw_value := value.meta.get(_RAW_VALUE_KEY):
        return make_dialect_call(
            lambda dialect, sql: dialect.build_raw_comparison(sql, operator, constant, data_type), raw_value
        )
    return make_dialect_call(
        lambda dialect, sql: dialect.build_comparison(sql, operator, constant, data_type), value
    )


def make_in_predicate(
    value: exp.Expr, constants: Sequence[Value], data_type: DataType, negated: bool = False
) -> exp.Expr:
    """Return `value IN (constants)`, or NOT IN if `negated`.

    The caller must already have applied `normalize_for_comparison` (NaN to NULL, binary collation) to `value`.
    """
    if raw_value := value.meta.get(_RAW_VALUE_KEY):
        return make_dialect_call(
            lambda dialect, sql: dialect.build_raw_in_predicate(sql, constants, data_type, negated), raw_value
        )
    return make_dialect_call(
        lambda dialect, sql: dialect.build_in_predicate(sql, constants, data_type, negated), value
    )


def make_is_null(value: exp.Expr) -> exp.Expr:
    return make_dialect_call(lambda _, sql: f"{sql} IS NULL", value)


def make_boolean_predicate(boolean_expression: exp.Expr) -> exp.Expr:
    """Return `boolean_expression` in a form that is valid in WHERE or WHEN. SQL Server needs `= 1` appended."""
    return make_dialect_call(
        lambda dialect, sql: dialect.boolean_predicate_template.format(sql), boolean_expression
    )


def make_constant_predicate(value: bool) -> exp.Expr:
    """Return a predicate that evaluates to `value` on every row."""
    return make_boolean_predicate(make_literal(value, DataType.BOOLEAN))


# Arrays and selection among values


def make_array(elements: Sequence[exp.Expr]) -> exp.Expr:
    return _make_variadic_call(lambda dialect, sql: dialect.build_array(sql), *elements)


def make_array_element(array: exp.Expr, position: exp.Expr) -> exp.Expr:
    """Return the element of `array` at the 1-based `position`."""
    return _make_variadic_call(lambda dialect, sql: dialect.get_array_element(*sql), array, position)


def make_array_position(array: exp.Expr, value: exp.Expr) -> exp.Expr:
    """Return the 1-based position of `value` in `array`, which is NULL if it is absent."""
    return _make_variadic_call(
        lambda dialect, sql: dialect.array_position_template.format(*sql), array, value
    )


def make_choice(choices: Sequence[exp.Expr], position: exp.Expr) -> exp.Expr:
    """Return an expression that evaluates to the item of `choices` at the 1-based `position`."""
    if len(choices) == 1:
        return choices[0]
    return _make_variadic_call(lambda dialect, sql: dialect.build_choice(sql[1:], sql[0]), position, *choices)


def make_constant_lookup(values: Sequence[Value | None], data_type: DataType, position: exp.Expr) -> exp.Expr:
    """Return an expression that evaluates to the item of `values` at the 1-based `position`."""
    if len(values) == 1 and values[0] is not None:
        return make_literal(values[0], data_type)
    return make_dialect_call(
        lambda dialect, sql: dialect.build_constant_lookup(values, data_type, sql), position
    )


# Functions and arithmetic


def make_function_call(function_name: str, *arguments: exp.Expr) -> exp.Anonymous:
    """Return a call of a SQL function that has the same name in every dialect."""
    return exp.Anonymous(this=function_name, expressions=list(arguments))


def make_greatest(values: Sequence[exp.Expr]) -> exp.Expr:
    return _make_variadic_call(lambda dialect, sql: dialect.build_greatest(sql), *values)


def make_least(values: Sequence[exp.Expr]) -> exp.Expr:
    return _make_variadic_call(lambda dialect, sql: dialect.build_least(sql), *values)


def make_exp(exponent: exp.Expr) -> exp.Expr:
    return make_dialect_call(lambda dialect, sql: dialect.exp_template.format(sql), exponent)


def make_division(dividend: exp.Expr, divisor: exp.Expr) -> exp.Expr:
    """Return the quotient of two DOUBLE expressions."""
    return _make_variadic_call(lambda _, sql: f"(({sql[0]}) / ({sql[1]}))", dividend, divisor)


def make_remainder(dividend: exp.Expr, divisor: exp.Expr) -> exp.Expr:
    return _make_variadic_call(
        lambda dialect, sql: dialect.remainder_template.format(*sql), dividend, divisor
    )


def make_nearest_integer(value: exp.Expr) -> exp.Expr:
    """Round the DOUBLE `value` to a 64-bit integer."""
    return make_dialect_call(lambda dialect, sql: dialect.nearest_integer_template.format(sql), value)


def disable_codegen(expression: exp.Expr) -> exp.Expr:
    """Wrap a very large numeric expression so that the database does not compile it to a single method."""
    return make_dialect_call(lambda dialect, sql: dialect.disable_codegen_template.format(sql), expression)
