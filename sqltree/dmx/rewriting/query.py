"""Rewrites a statement that refers to mining models into ordinary SQL, by editing its tokens in place."""

from collections.abc import Sequence
from dataclasses import replace

from sqltree.catalog.store import Catalog
from sqltree.catalog.views import make_frozen_alias
from sqltree.dmx.parsing.ast import SourceClause
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import (
    Statement,
    Token,
    TokenType,
    get_keys,
    get_output_sql,
    get_source_text,
    iter_tokens,
    replace_output,
    split_tokens,
    tokenize_statement,
    wrap_output,
)
from sqltree.dmx.records import NestedTable
from sqltree.dmx.rewriting.bindings import ModelBinding, list_model_columns
from sqltree.dmx.rewriting.expressions import ExpressionRewriter
from sqltree.dmx.rewriting.flattening import RecordArrayColumns
from sqltree.dmx.rewriting.from_clause import FromClauseRewriter
from sqltree.dmx.rewriting.modifiers import remove_modifiers
from sqltree.dmx.rewriting.placeholders import Placeholders
from sqltree.dmx.rewriting.relations import Cte, prepend_ctes, resolve_table_name
from sqltree.dmx.rewriting.scope import ExpressionScope
from sqltree.dmx.rewriting.select_list import SelectItem, StarRewriter, parse_select_list
from sqltree.dmx.rewriting.shape import NestedSourceBuilder
from sqltree.dmx.rewriting.syntax_check import check_output_syntax
from sqltree.errors import SqltreeError
from sqltree.sources.files.options import is_file_name


class QueryRewriter:
    """Translates the DMX in one statement's queries, data sources and FILTER conditions into ordinary SQL."""

    def __init__(self, catalog: Catalog, placeholders: Placeholders, statement: Statement) -> None:
        self.placeholders = placeholders
        self.statement = statement
        self.has_found_model = False  # whether any query rewritten so far refers to a model
        self.constant_functions: list[str] = []  # the table functions replaced by their rows so far
        self.frozen_aliases: set[str] = set()  # mark a view as holding the model versions read so far
        self._catalog = catalog
        self._engine = catalog.engine
        self._record_arrays = RecordArrayColumns(statement.dialect)

    def check_syntax(self, tokens: Sequence[Token], sql_prefix: str = "") -> bool:
        """Have the database parse `sql_prefix` followed by the rewritten SQL of `tokens`, and return whether that is a
        query.

        Raise `EngineSyntaxError` if it does not parse.
        """
        return check_output_syntax(self._engine, self.statement, tokens, sql_prefix)

    def rewrite_filter(self, filter_group: Token, column_names: Sequence[str], scope: ExpressionScope) -> str:
        """Return the SQL of `filter_group`, a parenthesized FILTER condition on `column_names` and what `scope` has."""
        if not filter_group.children:
            raise self.statement.make_syntax_error("a condition", filter_group.closing_bracket)
        rewriter = self._create_expression_rewriter((), declared_columns=column_names)
        rewriter.rewrite_tokens([filter_group], scope)
        self.check_syntax([filter_group], "SELECT ")
        return self.placeholders.expand_sql(get_output_sql([filter_group]))

    def rewrite_source(self, source: SourceClause, ctes: Sequence[Cte] = ()) -> str:
        """Translate a command's `source` clause, and return it as a file path, a table name or a query in ordinary
        SQL. The source can read `ctes`, the common table expressions in scope.
        """
        if source.form == "file" and is_file_name(source.string_value):
            return source.string_value
        self._rewrite_source_tokens(source, ctes)
        if source.form in ("parenthesized", "openquery", "shape"):
            wrap_output(source.tokens, suffix=" AS source_rows")
        select_prefix = "" if source.form == "query" else "SELECT * FROM "
        self.check_syntax(source.tokens, select_prefix)
        if source.form == "table" and not ctes:
            return ".".join(token.output for token in source.name_tokens)
        query = prepend_ctes(ctes, select_prefix + get_output_sql(source.tokens))
        return self._record_arrays.attach_record_types(self.placeholders.expand_sql(query))

    def rewrite_query(
        self, tokens: list[Token], ctes: Sequence[Cte] = (), outer_bindings: tuple[ModelBinding, ...] = ()
    ) -> None:
        """Translate the DMX in `tokens`, a statement or subquery, into ordinary SQL, in place.

        `ctes` and `outer_bindings` are the common table expressions and the models of the enclosing queries.
        """
        tokens, ctes = self._rewrite_ctes(tokens, ctes, outer_bindings)
        select_token_lists = split_tokens(tokens, "UNION", "EXCEPT", "INTERSECT")
        for select_tokens in select_token_lists:
            self._rewrite_select(
                select_tokens, ctes, outer_bindings, is_set_operand=len(select_token_lists) > 1
            )

    def _create_expression_rewriter(
        self, ctes: Sequence[Cte], known_columns: Sequence[str] = (), declared_columns: Sequence[str] = ()
    ) -> ExpressionRewriter:
        return ExpressionRewriter(
            self.statement,
            rewrite_subquery=lambda tokens, outer_bindings: self.rewrite_query(tokens, ctes, outer_bindings),
            known_columns={name.lower(): name for name in (*known_columns, *declared_columns)},
            declared_columns=set(map(str.lower, declared_columns)),
        )

    def _rewrite_source_tokens(self, source: SourceClause, ctes: Sequence[Cte]) -> None:
        if source.form == "openquery":
            self._rewrite_openquery(source)
        elif source.shape:
            builder = NestedSourceBuilder(self._engine, self._record_arrays, ctes)
            shape_sql = builder.build_shape(source.shape, lambda part: self.rewrite_source(part, ctes))
            replace_output(source.tokens, shape_sql)
        elif source.form == "table":
            name_parts = resolve_table_name(self._engine, source.name_tokens)
            for token, name in zip(source.name_tokens, name_parts, strict=True):
                token.output = self.statement.dialect.quote_identifier(name)
        else:
            self.rewrite_query(source.tokens, ctes)

    def _rewrite_openquery(self, source: SourceClause) -> None:
        """Replace `OPENQUERY(data_source, 'query')` with the rewritten query in parentheses."""
        query, dialect = source.string_value, self.statement.dialect
        statement = tokenize_statement(query, dialect)
        if not statement.tokens or tokenize_statement(query, dialect, statement.next_start).tokens:
            raise SqltreeError(f"OPENQUERY takes one SELECT, not {query[:80]!r}.")
        rewriter = QueryRewriter(self._catalog, self.placeholders, statement)
        rewriter.has_found_model = True  # so that TOP is translated, as in any other mining query
        try:
            rewriter.rewrite_query(statement.tokens)
            sql = get_output_sql(statement.tokens)
            rewriter.check_syntax(statement.tokens)
            self._engine.check_query(sql)
        except SqltreeError as error:
            position_text = self.statement.format_position(source.tokens[0])
            raise SqltreeError(f"In the OPENQUERY at {position_text}: {error}") from error
        self.constant_functions += rewriter.constant_functions
        self.frozen_aliases |= rewriter.frozen_aliases
        replace_output(source.tokens, f"({sql})")

    def _rewrite_ctes(
        self, tokens: list[Token], outer_ctes: Sequence[Cte], outer_bindings: tuple[ModelBinding, ...]
    ) -> tuple[list[Token], list[Cte]]:
        """Translate the DMX in any WITH clause of `tokens` into SQL, in place. Return the tokens outside that clause,
        and its CTEs appended to `outer_ctes`.

        `outer_bindings` are the models of the enclosing queries.
        """
        token_keys, ctes = get_keys(tokens), list(outer_ctes)
        if "WITH" not in token_keys:
            return tokens, ctes
        with_index = token_keys.index("WITH")
        if "SELECT" in token_keys[:with_index] or "FROM" in token_keys[:with_index]:  # as in WITH ORDINALITY
            return tokens, ctes
        is_recursive = token_keys[with_index + 1 : with_index + 2] == ["RECURSIVE"]
        cte_start_index = with_clause_end = with_index + (2 if is_recursive else 1)
        for token_index in range(cte_start_index + 2, len(tokens)):
            if (
                token_index > cte_start_index
                and token_keys[token_index] == "("
                and token_keys[token_index - 1] in ("AS", "MATERIALIZED")
            ):
                cte = Cte(
                    tokens[cte_start_index].value, tokens[cte_start_index : token_index + 1], is_recursive
                )
                self._create_expression_rewriter(ctes).rewrite_tokens(
                    tokens[cte_start_index:token_index], ExpressionScope()
                )
                self.rewrite_query(
                    tokens[token_index].children, [*ctes, cte] if is_recursive else ctes, outer_bindings
                )
                ctes.append(cte)
                cte_start_index, with_clause_end = token_index + 2, token_index + 1
                if token_keys[with_clause_end : with_clause_end + 1] != [","]:
                    break
        return tokens[:with_index] + tokens[with_clause_end:], ctes

    def _rewrite_select(
        self,
        tokens: list[Token],
        ctes: Sequence[Cte],
        outer_bindings: tuple[ModelBinding, ...],
        is_set_operand: bool,
    ) -> None:
        """Translate the DMX in one SELECT, and in any statement around it such as INSERT, into SQL, in place.

        `outer_bindings` are the models of the enclosing queries. `is_set_operand` says that the SELECT is an operand
        of UNION, EXCEPT or INTERSECT.
        """
        token_keys = get_keys(tokens)
        query_start, query_end = _find_query_range(token_keys)
        is_select = (
            "SELECT" in token_keys
            or token_keys[:1] == ["FROM"]
            or token_keys[query_start - 1 : query_start] == ["AS"]
        )
        expression_rewriter = self._create_expression_rewriter(ctes)
        expression_rewriter.rewrite_tokens(tokens[query_end:], ExpressionScope())
        query_tokens = tokens[query_start:query_end]
        from_clause = FromClauseRewriter(
            self._catalog,
            self.placeholders,
            self._record_arrays,
            ctes,
            rewrite_expression=lambda expression_tokens: expression_rewriter.rewrite_tokens(
                expression_tokens, ExpressionScope()
            ),
            rewrite_source=lambda source: self._rewrite_source_tokens(source, ctes),
            resolve_source=lambda source: self.rewrite_source(source, ctes),
        )
        from_clause.rewrite_models(TokenStream(self.statement, query_tokens), is_select)
        self.constant_functions += from_clause.constant_functions
        self.frozen_aliases.update(map(make_frozen_alias, from_clause.version_ids))
        # The SET clause of an UPDATE precedes FROM, and can call prediction functions.
        expression_rewriter.rewrite_tokens(
            tokens[:query_start], ExpressionScope(outer_bindings=(*from_clause.bindings, *outer_bindings))
        )
        if from_clause.model_tokens:
            self.has_found_model = True
        else:
            expression_rewriter.rewrite_tokens(query_tokens, ExpressionScope(outer_bindings=outer_bindings))
        if not self.has_found_model:
            return
        self._rewrite_table_names(from_clause.table_tokens)
        select_modifiers = remove_modifiers(self.statement, query_tokens)
        if from_clause.model_tokens:
            handled_tokens = {*from_clause.model_tokens, *from_clause.table_tokens, *select_modifiers.tokens}
            remaining_tokens = [token for token in query_tokens if token not in handled_tokens]
            self._rewrite_model_expressions(remaining_tokens, from_clause, outer_bindings, is_select)
            from_clause.rewrite_model_tables()
        if select_modifiers.top_row_count is not None:
            if "LIMIT" in token_keys:
                raise SqltreeError("A SELECT takes TOP or LIMIT, not both. Leave one out.")
            wrap_output(query_tokens, suffix=f" LIMIT {select_modifiers.top_row_count}")
            if is_set_operand:
                wrap_output(query_tokens, "(", ")")
        if select_modifiers.is_flattened:
            self.check_syntax(query_tokens)
            columns = self._engine.describe_query(prepend_ctes(ctes, get_output_sql(query_tokens)))
            self._record_arrays.flatten_select(query_tokens, [name for name, _ in columns])

    def _rewrite_table_names(self, table_tokens: Sequence[Token]) -> None:
        """Rewrite each [bracketed] name in `table_tokens` as a quoted identifier, and leave the others as typed."""
        for token in table_tokens:
            if token.type is TokenType.BRACKETED_NAME:
                name = resolve_table_name(self._engine, [token])[0]
                token.output = self.statement.dialect.quote_identifier(name)
            else:
                token.output = token.text

    def _rewrite_model_expressions(
        self,
        tokens: list[Token],
        from_clause: FromClauseRewriter,
        outer_bindings: tuple[ModelBinding, ...],
        is_select: bool,
    ) -> None:
        """Translate the DMX in the select list and other expressions of a query that reads a model into SQL, in
        place.

        `tokens` omit the table and model references, which `from_clause` holds. `outer_bindings` are the models of
        the enclosing queries, and `is_select` is False in an UPDATE or DELETE.
        """
        bindings, tables, token_keys = from_clause.bindings, from_clause.tables, get_keys(tokens)
        known_columns = [*list_model_columns(binding.model_version) for binding in bindings]
        known_columns += [*(binding.source_columns or ()) for binding in bindings]
        expression_rewriter = self._create_expression_rewriter(
            from_clause.ctes, known_columns, [*table.column_names for table in tables]
        )
        select_items = parse_select_list(tokens)
        star_rewriter = StarRewriter(
            from_clause, select_items, has_implicit_star=is_select and not select_items
        )
        star_rewriter.configure_bindings()
        expression_scope = ExpressionScope(
            tuple(bindings), outer_bindings, tuple(tables), _list_nested_tables(from_clause)
        )
        order_by_index = _find_keys(token_keys, ["ORDER", "BY"])
        select_aliases = frozenset(
            select_item.alias.lower() for select_item in select_items if select_item.alias
        )
        expression_rewriter.rewrite_tokens(tokens[:order_by_index], expression_scope)
        expression_rewriter.rewrite_tokens(
            tokens[order_by_index:], replace(expression_scope, shadowed_names=select_aliases)
        )
        for select_item in select_items:
            if select_item.expression and not select_item.is_star:
                self._name_select_item(select_item, expression_rewriter)
        star_rewriter.rewrite_stars()

    def _name_select_item(self, select_item: SelectItem, expression_rewriter: ExpressionRewriter) -> None:
        """Give `select_item` an alias if it contains a prediction or other DMX function and has none.

        The alias is the target's name for a plain prediction, and otherwise the item's text as typed. If the item is
        an array of records, also register its alias for SELECT FLATTENED.
        """
        expression_tokens, alias = select_item.expression, select_item.alias
        rewritten_span = expression_rewriter.rewritten_spans.get(select_item.tokens[0])
        if rewritten_span and rewritten_span.last_token is not expression_tokens[-1]:
            rewritten_span = None  # it is only the beginning of the item
        if alias is None and any(
            token in expression_rewriter.rewritten_spans for token in iter_tokens(select_item.tokens)
        ):
            alias = (
                rewritten_span.column_name
                if rewritten_span and rewritten_span.column_name
                else get_source_text(select_item.tokens)
            )
            wrap_output(select_item.tokens, suffix=f" AS {self.statement.dialect.quote_identifier(alias)}")
        record_type = None
        if rewritten_span:
            record_type = rewritten_span.record_type
        elif expression_tokens[-1].is_name and all(token.key == "." for token in expression_tokens[1::2]):
            # Of a plain column.
            record_type = self._record_arrays.find_record_type(expression_tokens[-1].value)
        if alias and record_type:
            self._record_arrays.register_column(alias, record_type, is_alias=select_item.alias is not None)


def _list_nested_tables(from_clause: FromClauseRewriter) -> dict[str, NestedTable]:
    """Return the nested tables of the items of `from_clause`, by lower-case `column` and `alias.column`."""
    tables_by_alias = {binding.source_alias: binding.nested_tables for binding in from_clause.bindings}
    tables_by_alias |= {table.alias: table.nested_tables for table in from_clause.tables}
    return {
        key.lower(): nested_table
        for alias, nested_tables in tables_by_alias.items()
        for name, nested_table in nested_tables.items()
        for key in (name, f"{alias}.{name}")
    }


def _find_query_range(token_keys: list[str]) -> tuple[int, int]:
    """Return the `[start, end)` index range of a statement's query, from its first SELECT or FROM up to any RETURNING
    or ON CONFLICT.
    """
    start_index = _find_keys(token_keys, ["SELECT"], ["FROM"])
    return start_index, start_index + _find_keys(token_keys[start_index:], ["RETURNING"], ["ON", "CONFLICT"])


def _find_keys(token_keys: list[str], *key_sequences: list[str]) -> int:
    """Return the first index at which `token_keys` continues with one of `key_sequences`, or else its length."""
    matching_indices = (
        index
        for index in range(len(token_keys))
        if any(token_keys[index : index + len(keys)] == keys for keys in key_sequences)
    )
    return next(matching_indices, len(token_keys))
