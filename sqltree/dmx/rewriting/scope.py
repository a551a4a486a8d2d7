"""The models, tables and nested tables that an expression can refer to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sqltree.dmx.parsing.tokenizer import KEYWORDS_BEFORE_OPERAND, Token, TokenType, get_keys
from sqltree.dmx.records import NestedTable, RecordType
from sqltree.dmx.rewriting.bindings import ModelBinding
from sqltree.dmx.rewriting.model_table import ModelTable
from sqltree.errors import SqltreeError, make_not_found_error


@dataclass(frozen=True)
class ExpressionScope:
    """The models that an expression can refer to: those of its own SELECT and those of enclosing queries.

    An unqualified target name refers only to the models of its own SELECT, which are in `bindings`.
    """

    bindings: tuple[ModelBinding, ...] = ()  # in the FROM clause of the expression's own SELECT
    outer_bindings: tuple[ModelBinding, ...] = ()  # of enclosing queries
    tables: tuple[ModelTable, ...] = ()  # in the same FROM clause as `bindings`
    # By lower-case `column` and `alias.column`.
    nested_tables: Mapping[str, NestedTable] = field(default_factory=dict)
    current_record: RecordType | None = None  # set inside a SELECT from a nested table
    # Lower-case select aliases, which take precedence in ORDER BY.
    shadowed_names: frozenset[str] = frozenset()
    resolves_bare_targets: bool = True  # False in a list of column names, such as EXCLUDE (...)

    @property
    def visible_bindings(self) -> tuple[ModelBinding, ...]:
        return (*self.bindings, *self.outer_bindings)

    @property
    def is_empty(self) -> bool:
        """Whether the expression is ordinary SQL, in which no DMX function has a meaning."""
        return not (self.visible_bindings or self.tables or self.nested_tables or self.current_record)

    def resolve_binding(self, model_alias: str | None, target_name: str) -> ModelBinding:
        """Return the model that predicts `target_name`, preferring the innermost query's.

        If `model_alias` is given, only models with that alias are considered. If none predicts the target, return the
        first of them, which reports the unknown target when it is used. Raise if two in one FROM clause predict it.
        """
        candidate_bindings = [
            binding
            for binding in self.visible_bindings
            if model_alias is None or binding.model_alias.lower() == model_alias.lower()
        ]
        if not candidate_bindings:
            aliases = (binding.model_alias for binding in self.visible_bindings)
            raise make_not_found_error("mining model", model_alias, aliases, "this query")
        matching_bindings = [binding for binding in candidate_bindings if binding.has_target(target_name)]
        same_select_bindings = [binding for binding in matching_bindings if binding in self.bindings]
        if len(same_select_bindings) > 1:
            first_binding, second_binding, *_ = same_select_bindings
            raise SqltreeError(
                f"Both {first_binding.model_alias!r} and {second_binding.model_alias!r} predict {target_name!r}. "
                "Write the model's name before it."
            )
        return (matching_bindings or candidate_bindings)[0]


@dataclass(frozen=True)
class RewrittenSpan:
    """Describes a sequence of tokens that was replaced by the SQL of a DMX function."""

    last_token: Token
    column_name: str | None = None  # the default name of a select item that consists of this span
    record_type: RecordType | None = None  # set if it is a nested table


def is_operand_position(preceding_tokens: Sequence[Token]) -> bool:
    """Return whether the token after `preceding_tokens` begins a value, as opposed to an alias, type or field name."""
    last_keys = get_keys(preceding_tokens[-3:])
    if not preceding_tokens or last_keys == ["DISTINCT", "ON", "("]:
        return True
    if preceding_tokens[-1].type is TokenType.SYMBOL:
        return last_keys[-1] not in (".", "::", "$")
    return last_keys[-1] in KEYWORDS_BEFORE_OPERAND or last_keys[-2:] == ["DISTINCT", "FROM"]
