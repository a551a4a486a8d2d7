"""Parses a select list, and rewrites `*` in a SELECT from a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from sqltree.dmx.parsing.tokenizer import (
    Token,
    TokenType,
    get_keys,
    iter_tokens,
    replace_output,
    split_tokens,
    wrap_output,
)
from sqltree.dmx.rewriting.from_clause import FromClauseRewriter
from sqltree.dmx.rewriting.keywords import CLAUSE_KEYWORDS
from sqltree.dmx.rewriting.scope import is_operand_position
from sqltree.errors import SqltreeError
from sqltree.sql.dialects import format_select_list


@dataclass(frozen=True)
class SelectItem:
    """One comma-separated item of a select list."""

    tokens: list[Token]
    expression: list[Token]  # the tokens without the alias
    alias: str | None = None

    @property
    def is_star(self) -> bool:
        """Whether the item starts with `*` or `table.*`."""
        return self.tokens[0].key == "*" or get_keys(self.tokens[1:3]) == [".", "*"]

    @property
    def star_qualifier(self) -> str | None:
        """For a star item, the lower-case table name before `.*`, or None for a bare `*`."""
        return None if self.tokens[0].key == "*" else self.tokens[0].value.lower()

    @property
    def star_tokens(self) -> list[Token]:
        """For a star item, the tokens of `*` or `table.*`, without modifiers such as EXCLUDE."""
        return self.tokens[:1] if self.star_qualifier is None else self.tokens[:3]


def parse_select_list(tokens: list[Token]) -> list[SelectItem]:
    """Return the items after SELECT among the `tokens` of one query, or none if it has no SELECT."""
    token_keys = get_keys(tokens)
    if "SELECT" not in token_keys:
        return []
    select_list_start = token_keys.index("SELECT") + 1
    if token_keys[select_list_start : select_list_start + 2] == ["DISTINCT", "ON"]:
        select_list_start += 3
    elif token_keys[select_list_start : select_list_start + 1] in (["DISTINCT"], ["ALL"]):
        select_list_start += 1
    clause_start_indices = (
        token_index
        for token_index in range(select_list_start, len(token_keys))
        if (token_keys[token_index] == "FROM" or token_keys[token_index] in CLAUSE_KEYWORDS)
        and token_keys[token_index - 1] not in (".", "AS", "DISTINCT", "WITHIN")
    )
    select_list_end = next(clause_start_indices, len(token_keys))
    return [
        _parse_select_item(item_tokens)
        for item_tokens in split_tokens(tokens[select_list_start:select_list_end], ",")
        if item_tokens
    ]


def _parse_select_item(tokens: list[Token]) -> SelectItem:
    """Separate an item's expression from an alias written as `alias: x`, `x AS alias` or `x alias`."""
    if len(tokens) == 1:
        return SelectItem(tokens, tokens)
    if tokens[1].key == ":":
        return SelectItem(tokens, tokens[2:], tokens[0].value)
    penultimate_token, last_token = tokens[-2:]
    if penultimate_token.key == "AS" and (last_token.is_name or last_token.type is TokenType.STRING):
        return SelectItem(tokens, tokens[:-2], last_token.value)
    continues_expression = (
        is_operand_position(tokens[:-1])
        or penultimate_token.key in (".", "::", "IS", "OVER", "COLLATE")
        or last_token.key in ("END", "NULL", "TRUE", "FALSE")
    )
    if last_token.is_name and not continues_expression:
        return SelectItem(tokens, tokens[:-1], last_token.value)
    return SelectItem(tokens, tokens)


@dataclass(frozen=True)
class _TableWithHiddenColumns:
    """A FROM item with internal columns that `*` must not return. The column names are SQL identifiers."""

    alias: str
    hidden_columns: list[str]
    visible_columns: list[str]


class StarRewriter:
    """Makes `*` return the source's columns and then the model's outputs, and `model.*` only the outputs.

    Neither returns the internal columns that are added to a source for DMX functions to read.
    """

    def __init__(
        self, from_clause: FromClauseRewriter, items: Sequence[SelectItem], has_implicit_star: bool
    ) -> None:
        """Prepare to rewrite each `*` among the select `items` of a query whose FROM clause is `from_clause`.

        `has_implicit_star` is True for a query with no select list, such as DuckDB's `FROM t`.
        """
        self._from_clause = from_clause
        self._dialect = from_clause.catalog.engine.dialect
        self._items = items
        self._star_items = [item for item in items if item.is_star]
        self._has_bare_star = has_implicit_star or any(
            star.star_qualifier is None for star in self._star_items
        )
        # Without an EXCLUDE keyword, `*` has to be expanded to a column list, which is known for one table only.
        self._can_hide_columns = (
            bool(self._dialect.star_exclude_keyword)
            or from_clause.table_count == 1
            or not self._has_bare_star
        )

    def configure_bindings(self) -> None:
        """For each model in the FROM clause, set whether its source gains the model's output columns (for a bare `*`)
        and hidden columns with a large model's precomputed scores.

        Call this before rewriting any prediction function, whose SQL depends on these flags.
        """
        token_keys = [
            token.key
            for select_item in self._items
            if not select_item.is_star
            for token in iter_tokens(select_item.tokens)
        ]
        # Hidden columns would show through an implicit `*`, COLUMNS(...) or a `table.*` inside an expression.
        exposes_all_columns = not self._items or "COLUMNS" in token_keys or (".", "*") in pairwise(token_keys)
        for binding in self._from_clause.bindings:
            binding.adds_output_columns = self._has_bare_star and bool(binding.source_tokens)
            binding.precomputes_scores = (
                binding.has_large_model
                and binding.source_columns is not None
                and self._can_hide_columns
                and not exposes_all_columns
            )

    def rewrite_stars(self) -> None:
        """Expand `model.*`, add the models' columns to their sources, and make each other `*` omit internal columns.

        Call this after rewriting all prediction functions, which determine the internal columns.
        """
        bindings = self._from_clause.bindings
        table_star_items = []
        for star_item in self._star_items:
            qualifier = star_item.star_qualifier
            matching_bindings = [
                binding for binding in bindings if qualifier and binding.is_model_qualifier(qualifier)
            ]
            if matching_bindings:
                replace_output(
                    star_item.star_tokens, format_select_list(matching_bindings[0].build_output_columns())
                )
            else:
                table_star_items.append(star_item)
        for binding in bindings:
            binding.wrap_source()
        tables_with_hidden_columns = self._list_tables_with_hidden_columns()
        for star_item in table_star_items:
            if tables_in_star := [
                table
                for table in tables_with_hidden_columns
                if star_item.star_qualifier in (None, table.alias.lower())
            ]:
                self._hide_columns(star_item, tables_in_star)

    def _list_tables_with_hidden_columns(self) -> list[_TableWithHiddenColumns]:
        tables = [
            _TableWithHiddenColumns(binding.source_alias, binding.hidden_columns, binding.visible_columns)
            for binding in self._from_clause.bindings
            if binding.hidden_columns
        ]
        for table in self._from_clause.tables:
            if table.hidden_columns:
                visible_columns = [self._dialect.quote_identifier(name) for name in table.column_names]
                tables.append(
                    _TableWithHiddenColumns(table.alias, list(table.hidden_columns), visible_columns)
                )
        return tables

    def _hide_columns(self, star_item: SelectItem, tables: Sequence[_TableWithHiddenColumns]) -> None:
        """Rewrite the `*` of `star_item`, in place, to omit the internal columns of `tables`: with an EXCLUDE clause
        if the database has one, or else by listing the other columns.
        """
        exclude_keyword = self._dialect.star_exclude_keyword
        if not exclude_keyword:
            table = tables[0]
            if not self._can_hide_columns and star_item.star_qualifier is None:
                raise SqltreeError(
                    f"In a join, * would include internal columns. Write {table.alias}.* instead."
                )
            quoted_alias = self._dialect.quote_identifier(table.alias)
            replace_output(
                star_item.star_tokens,
                ", ".join(f"{quoted_alias}.{column_name}" for column_name in table.visible_columns),
            )
            return
        hidden_columns_sql = ", ".join(*table.hidden_columns for table in tables)
        modifier_tokens = star_item.tokens[len(star_item.star_tokens) :]
        if len(modifier_tokens) < 2 or modifier_tokens[0].key != exclude_keyword:
            wrap_output(star_item.star_tokens, suffix=f" {exclude_keyword} ({hidden_columns_sql})")
        elif modifier_tokens[1].key == "(":  # * EXCLUDE (a, b)
            modifier_tokens[1].output += f"{hidden_columns_sql}, "
        else:  # * EXCLUDE a
            wrap_output(modifier_tokens[1:2], f"({hidden_columns_sql}, ", ")")
