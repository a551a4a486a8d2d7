"""Trace the columns and conditions of a chain of SELECTs to the tables that it joins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sqlglot import exp
from sqlglot.errors import OptimizeError
lazy from sqlglot.optimizer.qualify import qualify

from sqltree.engines.base import Engine, RelationInfo
from sqltree.engines.temp_tables import make_unique_name
from sqltree.sources.source import Column
from sqltree.training.preprocessing.star_query import find_catalog_entry, list_joined_relations

# The syntax of an expression that always gives the same value for the same rows.
_DETERMINISTIC_NODE_TYPES = {
    *(exp.Column, exp.Identifier, exp.Literal, exp.Null, exp.Boolean, exp.Paren),
    *(exp.Neg, exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.DPipe),
    *(exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Is, exp.In, exp.Between, exp.Like),
    *(exp.Not, exp.And, exp.Or, exp.Case, exp.If, exp.Coalesce, exp.Nullif),
    *(exp.Cast, exp.TryCast, exp.DataType, exp.DataTypeParam),
    *(exp.Abs, exp.Round, exp.Ln, exp.Sqrt, exp.Lower, exp.Upper, exp.Year, exp.Month),
}

type _Definitions = dict[str, exp.Expr]  # by lowercase column name


@dataclass(frozen=True)
class JoinedTable:
    """One occurrence of a table in a chain of SELECTs.

    Attributes:
        alias: A generated name that is unique to this occurrence.
        written_alias: The name by which the SELECT at `select_index` in the chain refers to it.
    """

    table_sql: str
    columns: tuple[Column, ...]
    alias: str
    written_alias: str
    select_index: int


@dataclass
class Lineage:
    """What a chain of SELECTs computes, as expressions whose columns are qualified by the aliases of `tables`.

    An expression is absent or None unless it is deterministic and reads only those tables.

    Attributes:
        columns: The result's columns, by lowercase name.
        tables: The joined relations from left to right, with None for one that is not a table.
        join_conditions: The condition of each of `tables` but the first.
        filters: The WHERE clauses.
    """

    columns: _Definitions = field(default_factory=dict)
    tables: list[JoinedTable | None] = field(default_factory=list)
    join_conditions: list[exp.Expr | None] = field(default_factory=list)
    filters: list[exp.Expr | None] = field(default_factory=list)


def trace_lineage(
    engine: Engine,
    catalog: Sequence[RelationInfo],
    selects: Sequence[exp.Select],
    output_names: Sequence[str],
    select_index: int = 0,
) -> Lineage:
    """Return the lineage of `selects[select_index]`, whose columns the database names `output_names`.

    `selects` are those of a `SelectChain`, and `catalog` lists the tables. Raise `SqlglotError` or `EngineError` if a
    name cannot be resolved with certainty.
    """
    dialect, select, lineage = engine.dialect, selects[select_index].copy(), Lineage()
    definitions_by_alias: dict[str, _Definitions] = {}
    schema: dict[str, object] = {}
    for index, relation in enumerate(list_joined_relations(select)):
        described_columns = engine.describe_query(f"SELECT * FROM {relation.sql(dialect.sqlglot_name)}")
        names = [name for name, _ in described_columns]
        written_alias = relation.alias_or_name or f"unnamed_subquery_{index}"
        if written_alias.lower() in definitions_by_alias or len({*map(str.lower, names)}) < len(names):
            raise OptimizeError(
                f"The relation {written_alias!r} or one of its columns has an ambiguous name."
            )
        definitions: _Definitions = {}
        if index == 0 and select_index + 1 < len(selects):
            lineage = trace_lineage(engine, catalog, selects, names, select_index + 1)
            definitions = lineage.columns
        elif (entry := find_catalog_entry(relation, catalog)) and entry.is_table:
            table_sql, alias = dialect.quote_qualified_name(entry[:3]), make_unique_name("table")
            columns = tuple(Column(*column) for column in described_columns)
            lineage.tables.append(JoinedTable(table_sql, columns, alias, written_alias, select_index))
            definitions = {name.lower(): exp.column(name, alias, quoted=True) for name in names}
        else:
            lineage.tables.append(None)
        definitions_by_alias[written_alias.lower()] = definitions
        schema[f"relation_{index}"] = {exp.to_identifier(name, quoted=True): "UNKNOWN" for name in names}
        relation.replace(exp.table_(f"relation_{index}", alias=exp.to_identifier(written_alias, quoted=True)))

    _qualify_columns(select, dialect.sqlglot_name, schema)
    if not _has_output_names(select, output_names):
        raise OptimizeError("The select list does not match the columns that the database reports.")
    lineage.columns = {
        name.lower(): expression
        for name, item in zip(output_names, select.expressions, strict=True)
        if (expression := _substitute_definitions(item.unalias(), definitions_by_alias))
    }
    lineage.join_conditions += [
        _substitute_definitions(join.args.get("on") or exp.true(), definitions_by_alias)
        for join in select.args["joins"]
    ]
    if where_clause := select.args.get("where"):
        lineage.filters.append(_substitute_definitions(where_clause.this, definitions_by_alias))
    return lineage


def list_table_aliases(expression: exp.Expr) -> set[str]:
    """Return the aliases of the tables that the traced `expression` reads."""
    return {column.table for column in expression.find_all(exp.Column)}


def _qualify_columns(select: exp.Select, dialect_name: str, schema: dict[str, object]) -> None:
    """Expand each `*` and USING of `select` in place, and qualify its columns by the tables of `schema`."""
    for subquery in [node for node in select.find_all(exp.Select) if node is not select]:
        subquery.replace(exp.Placeholder())  # it reads tables outside `schema`
    for written_call in select.find_all(exp.Coalesce):
        written_call.meta["is_written"] = True
    qualify(
        select, dialect=dialect_name, schema=schema, expand_alias_refs=False, validate_qualify_columns=False
    )
    # sqlglot writes a column of USING as a COALESCE, which in an inner or left join is its first argument.
    for call in list(select.find_all(exp.Coalesce)):
        if "is_written" not in call.meta:
            call.replace(call.this)


def _has_output_names(select: exp.Select, output_names: Sequence[str]) -> bool:
    """Return whether the items of the qualified `select` correspond one to one to the database's `output_names`.

    The database adds a suffix to a repeated name, and names an unaliased expression differently from sqlglot.
    """
    return len(select.expressions) == len(output_names) and all(
        item.alias_or_name.lower() in (name.lower(), name.lower().rpartition("_")[0])
        or not isinstance(item.unalias(), exp.Column)
        for item, name in zip(select.expressions, output_names, strict=True)
    )


def _substitute_definitions(
    expression: exp.Expr, definitions_by_alias: Mapping[str, _Definitions]
) -> exp.Expr | None:
    """Return `expression` with each column replaced by its definition, or None if one has none or `expression` is not
    known to be deterministic.
    """
    result = exp.Paren(this=expression.copy())
    if any(type(node) not in _DETERMINISTIC_NODE_TYPES for node in result.walk()):
        return None
    # sqlglot would write `a NOT IN (1) < b` as `NOT a IN (1) < b`, which the database groups differently.
    if any(isinstance(negation.parent, exp.Predicate) for negation in result.find_all(exp.Not)):
        return None
    for column in list(result.find_all(exp.Column)):
        definition = definitions_by_alias.get(column.table.lower(), {}).get(column.name.lower())
        if column.db or not definition:
            return None
        column.replace(definition.copy())
    return result
