"""Parse a source as a chain of nested SELECTs over joins, with its views inlined.

The SQL that runs is the user's own text with a few insertions. sqlglot's syntax tree only locates them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import sqlglot
from sqlglot import TokenType, exp

from sqltree.engines.base import Engine, RelationInfo
from sqltree.errors import EngineError

type _TextEdit = tuple[int, int, str]  # start offset, stop offset, replacement

_SELECT_CLAUSES = {"expressions", "from_", "joins", "where"}
_JOIN_CLAUSES = {"this", "kind", "side", "on", "using"}
_TABLE_CLAUSES = {"this", "db", "catalog", "alias"}


@dataclass(frozen=True)
class SelectChain:
    """A parenthesized query `sql`, and its `selects` from the outermost inward.

    Each SELECT is the first relation in the FROM clause of the one before. None of them groups, limits or reorders
    rows, and none reads a column by position, so a further select item changes no other column.
    """

    sql: str
    selects: tuple[exp.Select, ...]

    def add_select_items(self, engine: Engine, items_by_select: Sequence[Sequence[str]]) -> str:
        """Return `sql` with the items `items_by_select[i]` at the start of the select list of `selects[i]`."""
        tokens = engine.dialect.tokenize_sql(self.sql)
        offsets = [token.end + 1 for token in tokens if token.token_type is TokenType.SELECT]
        return _apply_edits(
            self.sql,
            (
                (offset, offset, "".join(f" {item}, " for item in items))
                for offset, items in zip(offsets, items_by_select, strict=False)
            ),
        )


def parse_select_chain(engine: Engine, relation_sql: str, catalog: Sequence[RelationInfo]) -> SelectChain:
    """Return the chain of SELECTs that gives the rows of `relation_sql`. `catalog` lists the tables and views.

    Raise `SqlglotError` or `EngineError` if a query cannot be parsed or bound.
    """
    sql = _complete_from_first_queries(engine, f"(SELECT * FROM {relation_sql} AS source_rows)")
    while True:
        selects, relation = [], sqlglot.parse_one(sql, engine.dialect.sqlglot_name)
        while select := _extract_supported_select(relation):
            selects.append(select)
            relation = list_joined_relations(select)[0]
        view = find_catalog_entry(relation, catalog)
        if not view or view.is_table or not (view_query := _fetch_view_query(engine, view, catalog)):
            return SelectChain(sql, tuple(selects))
        alias_sql = "" if relation.alias else f" AS {engine.dialect.quote_identifier(relation.name)}"
        sql = _apply_edits(sql, [_replace_table_name(relation, f"({view_query}){alias_sql}")])


def list_joined_relations(select: exp.Select) -> list[exp.Expr]:
    """Return the relations in the FROM clause of `select`, from left to right."""
    return [clause.this for clause in (select.args["from_"], *(select.args.get("joins") or ()))]


def find_catalog_entry(relation: exp.Expr, catalog: Sequence[RelationInfo]) -> RelationInfo | None:
    """Return the table or view of `catalog` that `relation` reads whole, or None unless exactly one matches its name."""
    if not (
        isinstance(relation, exp.Table)
        and isinstance(relation.this, exp.Identifier)
        and _has_only_clauses(relation, _TABLE_CLAUSES)
        and not relation.alias_column_names
    ):
        return None
    matches = _match_table_name(relation, catalog)
    return matches[0] if len(matches) == 1 else None


def _match_table_name(table: exp.Table, catalog: Sequence[RelationInfo]) -> list[RelationInfo]:
    """Return the entries of `catalog` that the name of `table` may refer to, under any search path."""
    name_parts = [part.name.lower() for part in table.parts]
    return [
        entry
        for entry in catalog
        for catalog_name, schema, name in [map(str.lower, entry[:3])]
        if name_parts in ([name], [schema, name], [catalog_name, name], [catalog_name, schema, name])
    ]


def _extract_supported_select(relation: exp.Expr) -> exp.Select | None:
    """Return the SELECT of the subquery `relation` with its joins in one list, if it may be part of a `SelectChain`."""
    if not isinstance(relation, exp.Subquery):
        return None
    if relation.alias_column_names or not _has_only_clauses(relation, {"this", "alias"}):
        return None
    select = relation.this
    if not isinstance(select, exp.Select):
        return _extract_supported_select(select)
    if not select.args.get("from_") or not _has_only_clauses(select, _SELECT_CLAUSES):
        return None
    _flatten_joins(select)
    has_plain_joins = all(
        _has_only_clauses(join, _JOIN_CLAUSES)
        and join.kind in ("", "INNER", "OUTER", "CROSS")
        and join.side in ("", "LEFT")
        for join in select.args["joins"]
    )
    # A subquery in the select list would precede the next SELECT of the chain in the text.
    has_subquery_item = any(item.find(exp.Select) for item in select.expressions)
    return select if has_plain_joins and not has_subquery_item and not _reads_whole_rows(select) else None


def _reads_whole_rows(select: exp.Select) -> bool:
    """Return whether an expression of `select` may change if its first relation, a subquery, gains a column.

    That holds for `COLUMNS(...)`, `#1`, a `*` inside an expression, and the subquery's alias as a value.
    """
    relation = list_joined_relations(select)[0]
    if not isinstance(relation, exp.Subquery):
        return False
    for node in select.walk(prune=lambda node: node is relation):
        if isinstance(node, exp.Star):
            item = node.parent if isinstance(node.parent, exp.Column) else node
            if item.parent is not select and not isinstance(node.parent, exp.Count):
                return True
        elif isinstance(node, (exp.Columns, exp.PositionalColumn)) or (
            isinstance(node, exp.Column) and not node.table and node.name.lower() == relation.alias.lower()
        ):
            return True
    return False


def _flatten_joins(select: exp.Select) -> None:
    """Rewrite `FROM ((a JOIN b) JOIN c)`, the form in which a view is stored, as `FROM a JOIN b JOIN c`."""
    relation, joins = select.args["from_"].this, select.args.get("joins") or []
    while True:
        joins = [*(relation.args.pop("joins", None) or ()), *joins]
        is_parenthesized_join = (
            isinstance(relation, exp.Subquery)
            and _has_only_clauses(relation, {"this"})
            and isinstance(relation.this, (exp.Table, exp.Subquery))
        )
        if not is_parenthesized_join:
            break
        relation = relation.this
    select.args["from_"].set("this", relation)
    select.set("joins", joins)


def _fetch_view_query(engine: Engine, view: RelationInfo, catalog: Sequence[RelationInfo]) -> str | None:
    """Return a query that equals `view` under any search path, or None if its meaning outside the view is uncertain."""
    dialect = engine.dialect
    if not (query := engine.fetch_view_query(view)):
        return None
    syntax_tree, edits = sqlglot.parse_one(query, dialect.sqlglot_name), []
    if syntax_tree.find(exp.With):  # its names hide those of tables
        return None
    for table in syntax_tree.find_all(exp.Table):
        matches = _match_table_name(table, catalog)
        if len(matches) > 1:
            return None
        edits += [_replace_table_name(table, dialect.quote_qualified_name(entry[:3])) for entry in matches]
    query = _apply_edits(query, edits)
    try:
        view_columns, query_columns = (
            engine.describe_query(f"SELECT * FROM {relation_sql} AS view_rows")
            for relation_sql in (dialect.quote_qualified_name(view[:3]), f"({query})")
        )
    except EngineError:  # the query of a registered data frame does not bind outside its view
        return None
    return query if view_columns == query_columns else None


def _complete_from_first_queries(engine: Engine, sql: str) -> str:
    """Return `sql` with `SELECT *` before each subquery that starts with FROM."""
    return _apply_edits(
        sql,
        (
            (token.start, token.start, "SELECT * ")
            for previous_token, token in pairwise(engine.dialect.tokenize_sql(sql))
            if (previous_token.token_type, token.token_type) == (TokenType.L_PAREN, TokenType.FROM)
        ),
    )


def _has_only_clauses(node: exp.Expr, clause_names: set[str]) -> bool:
    return {name for name, value in node.args.items() if value} <= clause_names


def _replace_table_name(table: exp.Expr, replacement_sql: str) -> _TextEdit:
    """Return the edit that replaces the qualified name of `table` in the text from which it was parsed."""
    assert isinstance(table, exp.Table)
    return table.parts[0].meta["start"], table.parts[-1].meta["end"] + 1, replacement_sql


def _apply_edits(sql: str, edits: Iterable[_TextEdit]) -> str:
    for start, stop, replacement in sorted(edits, reverse=True):
        sql = f"{sql[:start]}{replacement}{sql[stop:]}"
    return sql
