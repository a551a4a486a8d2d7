"""The columns that a model takes from its structure, and its filters on cases and on nested rows."""

from collections.abc import Sequence
from dataclasses import replace

from sqltree.catalog.redaction import strip_comments
from sqltree.catalog.schema import MiningStructure
from sqltree.dmx.cases import read_structure_column
from sqltree.dmx.definitions import (
    MiningColumn,
    StructureDefinition,
    get_mining_column,
    read_structure_definition,
)
from sqltree.dmx.parsing.ast import StructureColumnReference
from sqltree.dmx.parsing.columns import check_nested_usages
from sqltree.dmx.parsing.tokenizer import Token, get_source_text
from sqltree.dmx.records import NestedTable
from sqltree.dmx.rewriting.query import QueryRewriter
from sqltree.dmx.rewriting.scope import ExpressionScope
from sqltree.dmx.stored_queries import reject_credentials
from sqltree.errors import SqltreeError


def select_columns(
    rewriter: QueryRewriter, structure: MiningStructure, references: Sequence[StructureColumnReference]
) -> Sequence[MiningColumn]:
    """Return the columns of `structure` that `references` name, or all of them if there are no `references`.

    A model with a nested table also gets the structure's KEY, by which nested rows are related to cases.
    """
    structure_columns = read_structure_definition(structure).columns
    columns = []
    for reference in references:
        column = get_mining_column(
            structure_columns, reference.name, f"the mining structure {structure.name!r}"
        )
        if column.nested_columns:
            column = _select_nested_columns(rewriter, column, reference)
        elif reference.nested_columns or reference.filter_group:
            raise SqltreeError(
                f"The column {column.name!r} is not a nested table, so it has no columns or FILTER."
            )
        columns.append(
            replace(
                column,
                name=reference.alias or column.name,
                usage=reference.usage,
                structure_column=column.name,
                flags=(*column.flags, *reference.flags),
            )
        )
    if any(column.nested_columns for column in columns):
        selected_names = {column.structure_column for column in columns}
        columns += [
            key for key in structure_columns if key.content_type == "KEY" and key.name not in selected_names
        ]
    return columns or structure_columns


def _select_nested_columns(
    rewriter: QueryRewriter, table: MiningColumn, reference: StructureColumnReference
) -> MiningColumn:
    """Return `table` with the filter of `reference`, and the columns that it leaves out ignored. The KEY is kept."""
    check_nested_usages(table.name, [reference.usage])
    flags_by_name = {}
    for nested in reference.nested_columns:
        if nested.alias or nested.nested_columns or nested.filter_group:
            raise SqltreeError(
                f"An alias, a list or a FILTER after the nested column {nested.name!r} is not supported."
            )
        column = get_mining_column(table.nested_columns, nested.name, f"the nested table {table.name!r}")
        flags_by_name[column.name] = nested.flags
    columns = tuple(
        replace(column, flags=(*column.flags, *flags_by_name.get(column.name, ())))
        if column.name in flags_by_name or column.content_type == "KEY" or not flags_by_name
        else replace(column, content_type="IGNORE", flags=())
        for column in table.nested_columns
    )
    filter_sql = None
    if reference.filter_group:
        filter_sql = _build_filter(
            rewriter, reference.filter_group, (), ExpressionScope(current_record=table.record_type)
        )
    return replace(table, nested_columns=columns, filter_sql=filter_sql)


def build_case_filter(
    rewriter: QueryRewriter,
    filter_group: Token,
    structure: StructureDefinition,
    model_columns: Sequence[MiningColumn],
) -> str:
    """Return the SQL of a model's FILTER on the columns of `structure`.

    A nested table there has only the rows that pass its own filter in `model_columns`.
    """
    nested_tables = {
        (column.structure_column or column.name).lower(): NestedTable(
            read_structure_column(column, rewriter.statement.dialect), column.record_type
        )
        for column in (*structure.columns, *model_columns)
        if column.nested_columns
    }
    column_names = [column.name for column in structure.columns]
    return _build_filter(rewriter, filter_group, column_names, ExpressionScope(nested_tables=nested_tables))


def _build_filter(
    rewriter: QueryRewriter, filter_group: Token, column_names: Sequence[str], scope: ExpressionScope
) -> str:
    dialect = rewriter.statement.dialect
    filter_sql = rewriter.rewrite_filter(filter_group, column_names, scope)
    reject_credentials(dialect, "The FILTER", f"WHERE {get_source_text([filter_group])}")
    return strip_comments(filter_sql, dialect)
