"""The query that adds the aggregates of related rows to each case."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sqltree.compile.related.aggregator import KeyAggregator
from sqltree.compile.related.rows import ColumnReader, RelatedRows
from sqltree.compile.related.timeline import TimelineAggregator
from sqltree.model.related import AggregateFunction, RelatedDerivation, RelatedTable
from sqltree.sql.dialects import EngineDialect
from sqltree.sql.dialects.engine_dialect import TraversalStyle, format_select_list

CASES_NAME = "sqltree_cases"
_ROW_ID_NAME = "sqltree_case_number"
_VALUES_FOR_NO_ROWS = {
    AggregateFunction.EXISTS: "FALSE",
    AggregateFunction.COUNT: "0",
    AggregateFunction.COUNT_DISTINCT: "0",
    AggregateFunction.SUM: "0",
}


@dataclass(frozen=True)
class RelatedJoin:
    """The clauses of a query that joins each case, in the relation `CASES_NAME`, to its aggregates.

    `values_sql` has the SQL of each derivation's value, by the name of its output column.
    """

    with_clause: str
    star_sql: str
    from_clause: str
    order_clause: str
    values_sql: dict[str, str]

    def build_query(self, added_columns: Mapping[str, str] | None = None) -> str:
        """Return a query for the cases' columns and `added_columns`, by default the derivations' output columns."""
        return (
            f"{self.with_clause}\nSELECT {self.star_sql},\n  {format_select_list(added_columns or self.values_sql)}\n"
            f"{self.from_clause}{self.order_clause}"
        )


def group_by_table(derivations: Iterable[RelatedDerivation]) -> dict[RelatedTable, list[RelatedDerivation]]:
    """Return the `derivations` of each table, in order."""
    derivations_by_table: dict[RelatedTable, list[RelatedDerivation]] = {}
    for derivation in derivations:
        derivations_by_table.setdefault(derivation.table, []).append(derivation)
    return derivations_by_table


def plan_related_join(
    dialect: EngineDialect,
    derivations: Iterable[RelatedDerivation],
    cases_sql: str,
    relations: Mapping[str, str],
    read_case_column: ColumnReader | None = None,
) -> RelatedJoin:
    """Return the join that computes `derivations` for each row of the unaliased `cases_sql`.

    `relations` has the unaliased SQL of each related table, by name. `read_case_column` returns the quoted name of a
    case's column, by default the one that it had in training.
    """
    read_column = read_case_column or (lambda column: dialect.quote_identifier(column.name))
    row_id_sql, star_sql, order_clause = "", f"{CASES_NAME}.*", ""
    if dialect.traversal_style is TraversalStyle.JOINS:  # its users expect the order of the source's rows
        row_id_sql, order_clause = f", {dialect.row_id_sql} AS {_ROW_ID_NAME}", f"\nORDER BY {_ROW_ID_NAME}"
        star_sql = f"{CASES_NAME}.{dialect.build_star_exclude([_ROW_ID_NAME])}"
    queries = {CASES_NAME: f"SELECT *{row_id_sql} FROM {cases_sql} AS source_rows"}
    from_clause, values_sql = f"FROM {CASES_NAME}", {}
    for index, (table, table_derivations) in enumerate(group_by_table(derivations).items()):
        value_columns = (column for derivation in table_derivations for column in derivation.value_columns)
        rows = RelatedRows(dialect, table, relations[table.name], value_columns)
        lookups_name, aggregates_name = f"sqltree_lookups_{index}", f"sqltree_aggregates_{index}"
        aggregator_class = TimelineAggregator if table.timeline else KeyAggregator
        queries[lookups_name] = rows.build_lookup_query(CASES_NAME, read_column)
        queries[aggregates_name] = aggregator_class(rows, table_derivations, lookups_name).build_query()
        case_values_sql = rows.compile_case_values(lambda column: f"{CASES_NAME}.{read_column(column)}")
        from_clause += f"\nLEFT JOIN {aggregates_name} ON " + " AND ".join(
            f"{aggregates_name}.{name} = {value_sql}" for name, value_sql in case_values_sql.items()
        )
        for derivation in table_derivations:
            name = derivation.output_column.name
            value_sql, default_sql = f"{aggregates_name}.{name}", _VALUES_FOR_NO_ROWS.get(derivation.function)
            values_sql[name] = f"COALESCE({value_sql}, {default_sql})" if default_sql else value_sql
    with_clause = "WITH " + ",\n".join(f"{name} AS (\n{query}\n)" for name, query in queries.items())
    return RelatedJoin(with_clause, star_sql, from_clause, order_clause, values_sql)
