"""The options `threshold`, `profit` and `loss` of `predict` and `evaluate`, resolved to a `DecisionRule`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sqlglot
from sqlglot import exp

from sqltree.compile.decisions import DecisionRule, Payoff
from sqltree.errors import SqltreeError
from sqltree.learn.cost_matrix import arrange_cost_matrix
from sqltree.learn.option_parsers import make_number_parser, parse_cost_matrix, parse_finite_number
from sqltree.model.model_data import ModelData, get_positive_class
from sqltree.sources.source import Source
from sqltree.sql.dialects import Dialect

DECISION_OPTIONS = ("threshold", "profit", "loss")
_OPERATOR_SYMBOLS: dict[type[exp.Expr], str] = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*"}


@dataclass(frozen=True)
class SqlEntry:
    """An entry of a profit or loss matrix that a mining statement wrote as a SQL expression."""

    sql: str


def resolve_decision_rule(
    model: ModelData, options: Mapping[str, Any], source: Source | None, dialect: Dialect
) -> DecisionRule:
    """Return the rule that `options` (`label`, `threshold`, `profit`, `loss`) define, by default the model's own.

    A matrix entry that is a string reads columns of `source`. Raise `SqltreeError` for an invalid option, or if
    `model` is a regression model.
    """
    target = model.target
    options = {name: value for name, value in options.items() if value is not None}
    if target.is_regression:
        raise SqltreeError(
            f"A threshold or a profit needs classes, but the model predicts the number {target.name!r}."
        )
    if "loss" in options and "profit" in options:
        raise SqltreeError("Give loss or profit, not both: a loss is a negative profit.")
    positive_index = (
        target.get_class_index(options["label"]) if "label" in options else get_positive_class(model)
    )
    rule = DecisionRule(target, target.payoff, positive_index)
    matrix_option = next((name for name in ("profit", "loss") if name in options), None)
    if matrix_option:
        rule = _apply_matrix(rule, matrix_option, options[matrix_option], source, dialect)
    if "threshold" not in options:
        return rule
    if not rule.target.decisions_are_classes:
        if matrix_option:
            raise SqltreeError(
                f"threshold chooses a class, but the decisions in {matrix_option} are not classes. Give only one of them."
            )
        rule = replace(rule, target=replace(target, decisions=target.classes, payoff=None), payoffs=None)
    return replace(rule, threshold=make_number_parser(0, 1)("threshold", options["threshold"]))


def _apply_matrix(
    rule: DecisionRule, option_name: str, option_value: Any, source: Source | None, dialect: Dialect
) -> DecisionRule:
    """Return `rule` with the decisions and payoffs of the option `option_name`, "profit" or "loss"."""
    column_names: dict[str, None] = {}

    def build_column_sql(name: str) -> str:
        assert source, "a mining statement passes each entry as a number or a SqlEntry"
        column = source.get_column(name)
        if not (column.data_type and column.data_type.is_numeric):
            raise SqltreeError(
                f"In {option_name}: the column {column.name!r} is {column.sql_type}. An entry must be a number."
            )
        source.check_inferred_types([column.name])
        column_names[column.name] = None
        return dialect.cast(dialect.quote_identifier(column.name), "DOUBLE")

    def parse_entry(option_name: str, entry: Any) -> Payoff:
        if isinstance(entry, SqlEntry):
            return entry.sql
        if not isinstance(entry, str):
            return parse_finite_number(option_name, entry)
        if source and source.find_column(entry):
            return build_column_sql(entry)
        try:
            return _build_arithmetic_sql(sqlglot.parse_one(entry), build_column_sql, dialect)
        except sqlglot.errors.SqlglotError:
            raise SqltreeError(
                f"In {option_name}: {entry!r} is not a column, or numbers and columns joined by + - * /."
            ) from None

    def convert_to_payoff(entry: Payoff) -> Payoff:
        if option_name == "profit":
            return entry
        return f"0 - ({entry})" if isinstance(entry, str) else 0.0 - entry

    decisions, entries = arrange_cost_matrix(
        rule.target, option_name, parse_cost_matrix(option_name, option_value, parse_entry)
    )
    payoffs = tuple(tuple(map(convert_to_payoff, class_entries)) for class_entries in entries)
    constants = tuple(
        tuple(payoff for payoff in class_payoffs if not isinstance(payoff, str)) for class_payoffs in payoffs
    )
    target = replace(rule.target, decisions=decisions, payoff=constants if constants == payoffs else None)
    return replace(rule, target=target, payoffs=payoffs, column_names=tuple(column_names))


def _build_arithmetic_sql(node: exp.Expr, build_column_sql: Callable[[str], str], dialect: Dialect) -> str:
    """Return the SQL of `node` in DOUBLE arithmetic. Raise `SqlglotError` unless it has only numbers, columns and
    the operators + - * /. A division by zero gives NULL.
    """

    def build_operand_sql(operand: exp.Expr) -> str:
        return _build_arithmetic_sql(operand, build_column_sql, dialect)

    match node:
        case exp.Literal(is_string=False):
            return dialect.format_double(float(node.name))
        case exp.Column(table=""):
            return build_column_sql(node.name)
        case exp.Paren():
            return build_operand_sql(node.this)
        case exp.Neg():
            return f"(0 - {build_operand_sql(node.this)})"
        case exp.Div():
            return f"({build_operand_sql(node.this)} / NULLIF({build_operand_sql(node.expression)}, 0))"
        case exp.Add() | exp.Sub() | exp.Mul():
            symbol = _OPERATOR_SYMBOLS[type(node)]
            return f"({build_operand_sql(node.this)} {symbol} {build_operand_sql(node.expression)})"
    raise sqlglot.errors.UnsupportedError(node.key)
