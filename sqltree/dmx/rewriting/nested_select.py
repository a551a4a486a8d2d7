"""Rewrites the operations on a nested table: a sub-select, EXISTS, TopCount and BottomCount."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import (
    Statement,
    Token,
    get_keys,
    get_output_sql,
    get_source_text,
    replace_output,
    split_tokens,
)
from sqltree.dmx.records import NestedTable, RecordType
from sqltree.dmx.rewriting.scope import ExpressionScope, RewrittenSpan
from sqltree.errors import SqltreeError

_RANKING_FUNCTIONS = ("TOPCOUNT", "BOTTOMCOUNT")
_TABLE_FUNCTIONS = (*_RANKING_FUNCTIONS, "PREDICTHISTOGRAM", "STRUCTURECOLUMN")
_CLAUSE_KEYWORDS = ("FROM", "WHERE", "ORDER")
_MAX_RECORD_COUNT = 2**31 - 1


@dataclass
class NestedSelectRewriter:
    """Replaces the operations on nested tables with SQL on arrays of records.

    `rewrite_tokens` rewrites any expression in place, and records the DMX functions in `rewritten_spans`.
    """

    statement: Statement
    rewrite_tokens: Callable[[Sequence[Token], ExpressionScope], None]
    rewritten_spans: dict[Token, RewrittenSpan]

    def rewrite_operand(self, tokens: Sequence[Token], scope: ExpressionScope) -> int:
        """Replace an operation, or a field of the current record, at the start of `tokens`.

        Return the number of tokens replaced, which is 0 if there is neither.
        """
        dialect, keys = self.statement.dialect, get_keys(tokens[:2])
        if scope.current_record and (reference := _match_field(tokens, scope.current_record)):
            field_name, token_count = reference
            replace_output(tokens[:token_count], scope.current_record.read_field(field_name, dialect))
            return token_count
        if keys[0] == "(" and (table := self._read_select(tokens[0], scope)):
            return self._replace_tokens(tokens[:1], table.sql, table.record_type)
        if keys[1:] != ["("]:
            return 0
        if keys[0] in _RANKING_FUNCTIONS:
            table = self._read_ranking(tokens[0], tokens[1], scope)
            return self._replace_tokens(tokens[:2], table.sql, table.record_type)
        if keys[0] == "EXISTS" and (
            table := self._read_select(tokens[1], scope) or self._read_table(tokens[1].children, scope)
        ):
            return self._replace_tokens(tokens[:2], table.build_exists_predicate(dialect))
        return 0

    def _replace_tokens(
        self, tokens: Sequence[Token], sql: str, record_type: RecordType | None = None
    ) -> int:
        replace_output(tokens, sql)
        self.rewritten_spans[tokens[0]] = RewrittenSpan(tokens[-1], record_type=record_type)
        return len(tokens)

    def _build_sql(self, tokens: Sequence[Token], scope: ExpressionScope) -> str:
        self.rewrite_tokens(tokens, scope)
        return f"({get_output_sql(tokens)})"

    def _read_table(self, tokens: Sequence[Token], scope: ExpressionScope) -> NestedTable | None:
        """Return the nested table that `tokens` denote. Return None, changing nothing, for any other table."""
        keys = get_keys(tokens)
        if keys == ["("]:
            return self._read_select(tokens[0], scope)
        if keys[1:] == ["("] and keys[0] in _TABLE_FUNCTIONS:
            self.rewrite_tokens(tokens, scope)
            span = self.rewritten_spans.get(tokens[0])
            if not (span and span.record_type):
                raise SqltreeError(f"{get_source_text(tokens)} is not a nested table.")
            return NestedTable(get_output_sql(tokens), span.record_type)
        return scope.nested_tables.get("".join(token.value for token in tokens).lower())

    def _read_ranking(self, name_token: Token, argument_group: Token, scope: ExpressionScope) -> NestedTable:
        """Return the result of `TopCount(table, rank, count)` or of BottomCount."""
        arguments = split_tokens(argument_group.children, ",")
        table = self._read_table(arguments[0], scope) if len(arguments) == 3 and all(arguments) else None
        if table is None:
            raise SqltreeError(
                f"{name_token.text} takes a nested table, a rank and a count, as in "
                f"{name_token.text}(PredictHistogram(c), $PROBABILITY, 3)."
            )
        count_stream = TokenStream(self.statement, arguments[2], argument_group.closing_bracket)
        record_count = count_stream.read_integer("a number of rows", 0, _MAX_RECORD_COUNT)
        count_stream.expect_end("')'")
        return self._sort_table(table, arguments[1], name_token.key == "TOPCOUNT", record_count, scope)

    def _sort_table(
        self,
        table: NestedTable,
        key_tokens: Sequence[Token],
        is_descending: bool,
        limit: int,
        scope: ExpressionScope,
    ) -> NestedTable:
        key_sql = self._build_sql(key_tokens, replace(scope, current_record=table.record_type))
        return replace(
            table, sql=self.statement.dialect.sort_records(table.sql, key_sql, is_descending, limit)
        )

    def _read_select(self, group: Token, scope: ExpressionScope) -> NestedTable | None:
        """Return the result of `(SELECT [TOP n] items FROM table [WHERE condition] [ORDER BY key])`.

        Return None, changing nothing, unless `group` is a SELECT from a nested table.
        """
        keys = get_keys(group.children)
        clause_keys = [key for key in keys if key in _CLAUSE_KEYWORDS]
        if keys[:1] != ["SELECT"] or clause_keys[:1] != ["FROM"]:
            return None
        select_tokens, table_tokens, *other_clauses = split_tokens(group.children[1:], *_CLAUSE_KEYWORDS)
        if not (table := self._read_table(table_tokens, scope)):
            return None
        if clause_keys[1:] not in ([], ["WHERE"], ["ORDER"], ["WHERE", "ORDER"]) or not all(other_clauses):
            raise self.statement.make_syntax_error("one WHERE condition and one ORDER BY at most", group)
        clauses = dict(zip(clause_keys[1:], other_clauses, strict=True))
        dialect, record_scope = self.statement.dialect, replace(scope, current_record=table.record_type)
        if "WHERE" in clauses:
            table = table.filter_records(self._build_sql(clauses["WHERE"], record_scope), dialect)
        select_stream, limit = (
            TokenStream(self.statement, select_tokens, group.closing_bracket),
            _MAX_RECORD_COUNT,
        )
        select_stream.accept_keys("FLATTENED")
        if select_stream.accept_keys("TOP"):
            limit = select_stream.read_integer("a number of rows", 0, _MAX_RECORD_COUNT)
        if order_tokens := clauses.get("ORDER"):
            direction = order_tokens[-1].key
            key_tokens = order_tokens[1:-1] if direction in ("ASC", "DESC") else order_tokens[1:]
            if order_tokens[0].key != "BY" or "," in get_keys(key_tokens):
                raise self.statement.make_syntax_error("BY and one sort key", order_tokens[0])
            table = self._sort_table(table, key_tokens, direction == "DESC", limit, scope)
        elif limit < _MAX_RECORD_COUNT:
            table = replace(table, sql=dialect.sort_records(table.sql, "0.0", False, limit))
        return self._project_table(table, split_tokens(select_stream.read_remaining(), ","), record_scope)

    def _project_table(
        self, table: NestedTable, select_items: Sequence[list[Token]], scope: ExpressionScope
    ) -> NestedTable:
        """Return `table` with the columns `select_items`. An item that is not a column is computed as a DOUBLE."""
        dialect, record_type = self.statement.dialect, table.record_type
        if list(map(get_keys, select_items)) == [["*"]]:
            return table
        sql_by_field, field_types = {}, {}
        for tokens in select_items:
            if not tokens:
                raise SqltreeError("A SELECT from a nested table has an empty item. Remove the extra comma.")
            has_alias = len(tokens) > 2 and tokens[-2].key == "AS"
            expression = tokens[:-2] if has_alias else tokens
            reference = _match_field(expression, record_type)
            if reference and reference[1] == len(expression):
                field_name = reference[0]
                is_synonym = expression[0].value.lower() in map(str.lower, record_type.synonyms)
                name = expression[0].value if is_synonym else field_name
                sql, sql_type = record_type.read_field(field_name, dialect), record_type.fields[field_name]
            else:
                name = get_source_text(expression)
                sql, sql_type = dialect.cast(self._build_sql(expression, scope), "DOUBLE"), "DOUBLE"
            name = tokens[-1].value if has_alias else name
            sql_by_field[dialect.quote_identifier(name)], field_types[name] = sql, sql_type
        return NestedTable(dialect.select_records(table.sql, sql_by_field), RecordType(field_types))


def _match_field(tokens: Sequence[Token], record_type: RecordType) -> tuple[str, int] | None:
    """Return the field of `record_type` that the start of `tokens` names, and the number of tokens in that name."""
    keys = get_keys(tokens[:2])
    if keys[0] == "$" and len(tokens) > 1:
        return record_type.get_field(f"${tokens[1].value}"), 2
    if keys == ["STRUCTURECOLUMN", "("] and len(tokens[1].children) == 1:
        field_name = record_type.find_field(tokens[1].children[0].value)
        return (field_name, 2) if field_name else None
    if (
        tokens[0].is_name
        and keys[1:] not in (["("], ["."])
        and (field_name := record_type.find_field(tokens[0].value))
    ):
        return field_name, 1
    return None
