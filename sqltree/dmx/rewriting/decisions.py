"""The named arguments of `Predict` and `PredictProfit`, which choose decisions by a threshold or a profit matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sqltree.compile.decisions import DecisionRule, compile_decision, compile_expected_profit
from sqltree.dmx.parsing.clauses import parse_mapping, parse_value
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import Token, TokenType, get_source_text, split_tokens
from sqltree.dmx.rewriting.functions import PredictionCall, PredictionFunction
from sqltree.errors import SqltreeError
from sqltree.keywords import check_option_names
from sqltree.model.model_data import ModelData
from sqltree.model.schema import find_value_index
from sqltree.scoring.decision_options import DECISION_OPTIONS, SqlEntry, resolve_decision_rule

PROFIT_FUNCTION_NAME = "PREDICTPROFIT"


@dataclass(frozen=True)
class DecisionFunction:
    """A prediction function that gives the decision of `rule`, or the expected profit of that at `decision_index`."""

    rule: DecisionRule
    decision_index: int | None = None

    def __call__(self, call: PredictionCall) -> str:
        if self.decision_index is None:
            return call.plan.render_expression(compile_decision(call.plan, self.rule))
        profit = compile_expected_profit(call.plan, self.rule, self.decision_index)
        return f"({call.plan.render_expression(profit)})"


def is_decision_call(function_name: str, argument_stream: TokenStream) -> bool:
    """Return whether a call is PredictProfit, or Predict with a named argument next in `argument_stream`."""
    has_named_argument = argument_stream.next_key == "," and argument_stream.peek_key(2) == "="
    return function_name == PROFIT_FUNCTION_NAME or (function_name == "PREDICT" and has_named_argument)


def parse_decision_call(
    function_name: str,
    argument_stream: TokenStream,
    model: ModelData,
    rewrite_expression: Callable[[Sequence[Token]], str],
) -> PredictionFunction:
    """Parse the arguments after the target: PredictProfit's decision, then any `name = value` options.

    `rewrite_expression` returns the SQL of the tokens of a matrix entry.
    """
    decision = None
    if function_name == PROFIT_FUNCTION_NAME:
        argument_stream.expect_keys(",")
        decision = parse_value(argument_stream)
    options: dict[str, Any] = {}
    while argument_stream.accept_keys(","):
        name = argument_stream.read_name("an option").lower()
        check_option_names([name], (*DECISION_OPTIONS, "label"))
        if name in options:
            raise SqltreeError(f"The option {name} is given twice. Give it once.")
        argument_stream.expect_keys("=")
        is_matrix = name in ("profit", "loss")
        options[name] = (
            _parse_matrix(argument_stream, rewrite_expression) if is_matrix else parse_value(argument_stream)
        )
    argument_stream.expect_end("',' or ')'")
    rule = resolve_decision_rule(model, options, None, argument_stream.statement.dialect)
    if function_name != PROFIT_FUNCTION_NAME:
        return DecisionFunction(rule)
    return DecisionFunction(rule, find_value_index(decision, rule.target.decisions, "decision", "the matrix"))


def _parse_matrix(
    stream: TokenStream, rewrite_expression: Callable[[Sequence[Token]], str]
) -> dict[str, dict[str, float | SqlEntry]]:
    """Parse `{class: {decision: entry, ...}, ...}`, where an entry is a number or a SQL expression."""

    def parse_entry(entry_stream: TokenStream) -> float | SqlEntry:
        tokens = split_tokens(entry_stream.tokens[entry_stream.index :], ",")[0]
        if not tokens:
            raise entry_stream.make_syntax_error("a number or an expression")
        if len(tokens) == 1 and tokens[0].type is TokenType.STRING:
            raise SqltreeError(
                f"The matrix entry {get_source_text(tokens)} is text. Write a column or an expression without quotes."
            )
        if tokens[-1].type is TokenType.NUMBER and [token.key for token in tokens[:-1]] in ([], ["-"]):
            return float(parse_value(entry_stream))
        entry_stream.index += len(tokens)
        return SqlEntry(rewrite_expression(tokens))

    return parse_mapping(stream, lambda row_stream: parse_mapping(row_stream, parse_entry))
