"""Rewrites the expressions of a SELECT: prediction functions, target names and [bracketed] names become SQL."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from sqltree.dmx.parsing.clauses import parse_value
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import (
    KEYWORDS_BEFORE_OPERAND,
    Statement,
    Token,
    TokenType,
    get_keys,
    get_output_sql,
    replace_output,
    retokenize_as_list,
    split_tokens,
)
from sqltree.dmx.rewriting.bindings import ModelBinding
from sqltree.dmx.rewriting.decisions import PROFIT_FUNCTION_NAME, is_decision_call, parse_decision_call
from sqltree.dmx.rewriting.functions import (
    FUNCTIONS_WITH_CLASS_ARGUMENT,
    PREDICTION_FUNCTIONS,
    STATE_FUNCTIONS,
    PredictionFunction,
    State,
    StateExpression,
    build_histogram,
    build_prediction,
    build_zero,
    get_histogram_type,
)
from sqltree.dmx.rewriting.nested_select import NestedSelectRewriter
from sqltree.dmx.rewriting.scope import ExpressionScope, RewrittenSpan, is_operand_position
from sqltree.errors import SqltreeError

# The table in which each function that belongs to one has a meaning.
_TABLE_BY_FUNCTION = dict.fromkeys(
    ("ISINNODE", "ISTRAININGCASE", "ISTESTCASE", "STRUCTURECOLUMN"), ".CASES"
) | {"ISDESCENDANT": ".CONTENT"}
# These make no difference, because no model trains on the missing state.
_NULL_FLAGS = ("INCLUDE_NULL", "EXCLUDE_NULL")
_NESTED_TARGET_FLAGS = ("INCLUDE_STATISTICS", "INCLUDE_NODE_ID", "INCLUSIVE", "EXCLUSIVE", "INPUT_ONLY")
# fmt: off
_RESERVED_WORDS = KEYWORDS_BEFORE_OPERAND | {
    "FROM", "NULL", "TRUE", "FALSE", "END", "ORDER", "GROUP", "LIMIT", "AS",
}
# fmt: on
_KEYWORDS_BEFORE_COLUMN_LIST = ("EXCLUDE", "RENAME", "USING")
_LIST_SYNTAX_PATTERN = re.compile(r",|\sfor\s+\w+\s+in\s", re.IGNORECASE)  # as in [a, b] or [x for x in y]


def _is_subquery(tokens: Sequence[Token]) -> bool:
    keys = get_keys(tokens)
    return "SELECT" in keys or keys[:1] in (["FROM"], ["WITH"])


@dataclass
class ExpressionRewriter:
    """Replaces the DMX constructs among the tokens of an expression with SQL."""

    statement: Statement
    # Takes tokens and outer bindings.
    rewrite_subquery: Callable[[list[Token], tuple[ModelBinding, ...]], None]
    known_columns: dict[str, str] = field(default_factory=dict)  # exact names, by lower-case name
    # lower-case names of a structure's or model's columns
    declared_columns: set[str] = field(default_factory=set)
    rewritten_spans: dict[Token, RewrittenSpan] = field(default_factory=dict)  # by first token

    def rewrite_tokens(self, tokens: Sequence[Token], expression_scope: ExpressionScope) -> None:
        """Replace the prediction functions, target names and [bracketed] names in `tokens` with SQL, in place.

        Nested tokens are included. `expression_scope` holds the models that the expression can refer to.
        """
        nested_selects = NestedSelectRewriter(self.statement, self.rewrite_tokens, self.rewritten_spans)
        token_index = 0
        while token_index < len(tokens):
            token = tokens[token_index]
            preceding_tokens, upcoming_tokens = (
                tokens[max(token_index - 3, 0) : token_index],
                tokens[token_index : token_index + 3],
            )
            if not expression_scope.is_empty and is_operand_position(preceding_tokens):
                consumed_token_count = nested_selects.rewrite_operand(
                    upcoming_tokens, expression_scope
                ) or self._rewrite_prediction(upcoming_tokens, expression_scope)
                if consumed_token_count:
                    token_index += consumed_token_count
                    continue
            if token.type is TokenType.BRACKETED_NAME:
                self._rewrite_brackets(token, preceding_tokens, expression_scope)
            elif token.type is TokenType.GROUP:
                self._rewrite_group(
                    token, preceding_tokens[-1].key if preceding_tokens else "", expression_scope
                )
            elif self._is_column_needing_quotes(preceding_tokens, upcoming_tokens):
                token.output = self._quote_column(token)
            token_index += 1

    def _is_column_needing_quotes(
        self, preceding_tokens: Sequence[Token], upcoming_tokens: Sequence[Token]
    ) -> bool:
        """Return whether `upcoming_tokens[0]` is an unquoted reference to a declared column of a mining model or
        structure, on a database that lower-cases unquoted names.

        Such a name must be quoted to keep its letter case. `preceding_tokens` are the tokens just before it.
        """
        name_token = upcoming_tokens[0]
        return (
            self.statement.dialect.folds_unquoted_names
            and name_token.type is TokenType.WORD
            and name_token.value.lower() in self.declared_columns
            and name_token.key not in _RESERVED_WORDS
            and (is_operand_position(preceding_tokens) or preceding_tokens[-1].key == ".")
            # Not a function name, a table qualifier or the type of a literal.
            and not any(
                token.key in ("(", ".") or token.type is TokenType.STRING for token in upcoming_tokens[1:2]
            )
        )

    def _quote_column(self, token: Token) -> str:
        """Return the column name in `token` as a quoted identifier.

        Where quoted names are case-sensitive, it takes the letter case of the matching column in `known_columns`.
        """
        dialect, name = self.statement.dialect, token.value
        if dialect.folds_unquoted_names:
            name = self.known_columns.get(name.lower(), name)
        return dialect.quote_identifier(name)

    def _rewrite_group(
        self, group_token: Token, previous_keyword: str, expression_scope: ExpressionScope
    ) -> None:
        if _is_subquery(group_token.children):
            self.rewrite_subquery(group_token.children, expression_scope.visible_bindings)
            return
        if previous_keyword in _KEYWORDS_BEFORE_COLUMN_LIST:
            expression_scope = replace(expression_scope, resolves_bare_targets=False)
        arguments = split_tokens(group_token.children, "FROM", "FOR")  # as in substring(text FROM 2 FOR 3)
        if previous_keyword == "EXTRACT":
            arguments = arguments[1:]  # the first is a date part, not a column
        for argument_tokens in arguments:
            self.rewrite_tokens(argument_tokens, expression_scope)

    def _rewrite_brackets(
        self, token: Token, preceding_tokens: Sequence[Token], expression_scope: ExpressionScope
    ) -> None:
        """Rewrite the `[text]` in `token`, in place, as a list literal if it looks like one and names no column, or
        else as a quoted identifier.
        """
        may_be_list = is_operand_position(preceding_tokens) and token.value.lower() not in self.known_columns
        if may_be_list and _LIST_SYNTAX_PATTERN.search(token.value):
            list_group = retokenize_as_list(token, self.statement.dialect)
            self.rewrite_tokens([list_group], expression_scope)
            token.output = get_output_sql([list_group]) if list_group.closing_bracket else token.text
        else:
            token.output = self._quote_column(token)

    def _rewrite_prediction(self, upcoming_tokens: Sequence[Token], expression_scope: ExpressionScope) -> int:
        """Replace a DMX function call, `model.target` or bare target name at the start of `upcoming_tokens` with the
        SQL that computes it, in place.

        Return the number of tokens replaced, which is 0 if there is none of these. `expression_scope` holds the
        models that it can refer to.
        """
        name_token, *following_tokens = upcoming_tokens
        if not name_token.is_name:
            return 0
        next_token_text = following_tokens[0].key if following_tokens else ""
        if next_token_text == "(":
            return 2 if self._rewrite_call(name_token, following_tokens[0], expression_scope) else 0
        if next_token_text == ".":
            bindings = [
                binding
                for binding in expression_scope.visible_bindings
                if binding.is_model_qualifier(name_token.value)
            ]
            if not (bindings and len(following_tokens) == 2 and following_tokens[1].is_name):
                return 0
            self._replace_with_function(
                upcoming_tokens, bindings[0], build_prediction, following_tokens[1].value
            )
            return 3
        # A struct key, a prefix alias or a named argument.
        is_key_or_alias = next_token_text in (":", ":=", "=>")
        # As in DATE '2020-01-01'.
        is_literal_type = bool(following_tokens) and following_tokens[0].type is TokenType.STRING
        if (
            is_key_or_alias
            or is_literal_type
            or name_token.key in _RESERVED_WORDS
            or name_token.value.lower() in expression_scope.shadowed_names
            or not expression_scope.resolves_bare_targets
            or not any(binding.has_target(name_token.value) for binding in expression_scope.bindings)
        ):
            return 0
        self._replace_with_function(
            [name_token],
            expression_scope.resolve_binding(None, name_token.value),
            build_prediction,
            name_token.value,
        )
        return 1

    def _replace_with_function(
        self,
        tokens: Sequence[Token],
        model_binding: ModelBinding,
        prediction_function: PredictionFunction,
        target_name: str,
        class_label: State = None,
    ) -> None:
        """Replace `tokens`, in place, with the SQL of `prediction_function` for `target_name`, and record the
        replacement in `rewritten_spans`.

        `model_binding` supplies the model and its inputs. `class_label` is the call's optional second argument.
        """
        replace_output(
            tokens, model_binding.build_function_sql(prediction_function, target_name, class_label)
        )
        target = model_binding.model_version.get_target_model(target_name).target
        self.rewritten_spans[tokens[0]] = RewrittenSpan(
            last_token=tokens[-1],
            column_name=target.name if prediction_function is build_prediction else None,
            record_type=get_histogram_type(target) if prediction_function is build_histogram else None,
        )

    def _rewrite_call(
        self, name_token: Token, argument_group: Token, expression_scope: ExpressionScope
    ) -> bool:
        """Replace the call `name_token(...)` with SQL if it is a DMX function, such as Predict. Return whether it
        was.
        """
        function_name = name_token.key
        table_function = next(
            (
                table.functions[function_name]
                for table in expression_scope.tables
                if function_name in table.functions
            ),
            None,
        )
        if not table_function and function_name not in (*PREDICTION_FUNCTIONS, PROFIT_FUNCTION_NAME):
            if function_name in _TABLE_BY_FUNCTION:
                raise SqltreeError(
                    f"{name_token.text} has a meaning only in a SELECT from a model's {_TABLE_BY_FUNCTION[function_name]}."
                )
            return False
        argument_stream = TokenStream(self.statement, [argument_group]).enter_group()
        if table_function:
            value = table_function(argument_stream)
            argument_stream.expect_end("')'")
            sql, record_type = (value, None) if isinstance(value, str) else (value.sql, value.record_type)
            replace_output([name_token, argument_group], sql)
            self.rewritten_spans[name_token] = RewrittenSpan(argument_group, record_type=record_type)
            return True
        if not expression_scope.visible_bindings:
            raise SqltreeError(
                f"{name_token.text} needs a PREDICTION JOIN. Join the model to (SELECT * FROM its .CASES)."
            )
        model_alias, target_name = None, argument_stream.read_name("a predictable column")
        if argument_stream.accept_keys("."):
            model_alias, target_name = target_name, argument_stream.read_name("a predictable column")
        for argument_keyword in get_keys(argument_stream.tokens[argument_stream.index :]):
            if argument_keyword in _NESTED_TARGET_FLAGS:
                raise argument_stream.make_unsupported_error(f"The flag {argument_keyword}", "Leave it out.")
        if argument_stream.next_key == "," and argument_stream.peek_key(1) in _NULL_FLAGS:
            argument_stream.index += 2
        model_binding = expression_scope.resolve_binding(model_alias, target_name)
        if is_decision_call(name_token.key, argument_stream):
            prediction_function = parse_decision_call(
                name_token.key,
                argument_stream,
                model_binding.model_version.get_target_model(target_name),
                lambda tokens: self._rewrite_argument(tokens, expression_scope),
            )
        else:
            prediction_function = PREDICTION_FUNCTIONS[name_token.key]
        takes_class_label = prediction_function in FUNCTIONS_WITH_CLASS_ARGUMENT
        if prediction_function in STATE_FUNCTIONS and argument_stream.accept_keys(",", "NULL"):
            prediction_function = build_zero
        class_argument = (
            self._parse_class_label_argument(argument_stream, expression_scope)
            if takes_class_label and argument_stream.accept_keys(",")
            else None
        )
        argument_stream.expect_end("',' or ')'" if takes_class_label else "')'")
        self._replace_with_function(
            [name_token, argument_group], model_binding, prediction_function, target_name, class_argument
        )
        return True

    def _parse_class_label_argument(
        self, argument_stream: TokenStream, expression_scope: ExpressionScope
    ) -> State:
        """Parse the class-label argument of a call such as `PredictProbability(y, 'yes')`.

        Return a literal's value, or a `StateExpression` with the rewritten SQL of any other expression.
        """
        tokens = split_tokens(argument_stream.tokens[argument_stream.index :], ",")[0]
        if not tokens:
            raise argument_stream.make_syntax_error("a state")
        first_token = tokens[0]
        if len(tokens) == 1 and (
            first_token.type in (TokenType.STRING, TokenType.NUMBER) or first_token.key in ("TRUE", "FALSE")
        ):
            class_label: str | float = parse_value(argument_stream)
            argument_stream.expect_end("')'")
            return class_label
        argument_stream.index += len(tokens)
        argument_stream.expect_end("')'")
        return StateExpression(self._rewrite_argument(tokens, expression_scope))

    def _rewrite_argument(self, tokens: Sequence[Token], expression_scope: ExpressionScope) -> str:
        """Rewrite the `tokens` of a function's argument in place, and return their SQL in parentheses."""
        self.rewrite_tokens(tokens, expression_scope)
        return f"({get_output_sql(tokens)})"
