"""The inputs of a prediction join that are aggregates: of the source's nested tables, or of related tables."""

from collections.abc import Sequence

from sqltree.dmx.nested_tables import (
    build_attribute_sql,
    find_nested_derivation,
    list_nested_columns,
    list_nested_tables,
    resolve_record_type,
)
from sqltree.dmx.parsing.tokenizer import get_output_sql, replace_output
from sqltree.dmx.records import NestedTable
from sqltree.dmx.rewriting.bindings import ModelBinding
from sqltree.dmx.rewriting.on_clause import OnClause
from sqltree.dmx.rewriting.relations import Cte, prepend_ctes
from sqltree.dmx.rewriting.singleton import check_misspelled_columns
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.model.related import RelatedTable
from sqltree.sources.coercion import build_typed_null
from sqltree.sources.related import attach_related_features
from sqltree.sources.source import Source, describe_source
from sqltree.sql.dialects import format_select_list


def resolve_nested_inputs(
    binding: ModelBinding, source: Source, on_clause: OnClause | None
) -> dict[str, NestedTable]:
    """Return the nested tables that `source` gives the model, by the lower-case names that the model has for them.

    The fields of each go by the model's names too. Raise SqltreeError if one is absent and may not be omitted.
    """
    tables = {}
    for model in binding.model_version.target_models:
        for table in list_nested_tables(model):
            name = table.name.lower()
            if on_clause and name in on_clause.column_sql:
                raise SqltreeError(
                    f"ON maps the nested table {table.name!r} by its columns. "
                    f"Write {binding.model_alias}.{table.name}.column = source.table.column."
                )
            source_name = on_clause.source_tables.get(name) if on_clause else table.name
            is_required = on_clause or (not binding.is_singleton and table in model.related_tables)
            if source_name and (is_required or source.find_column(source_name)):
                tables[name] = _resolve_nested_input(binding, model, table, source, source_name, on_clause)
    return tables


def _resolve_nested_input(
    binding: ModelBinding,
    model: ModelData,
    table: RelatedTable,
    source: Source,
    name: str,
    on_clause: OnClause | None,
) -> NestedTable:
    column, fields = source.get_column(name), list_nested_columns(model, table)
    known_table = binding.nested_tables.get(column.name)
    record_type = resolve_record_type(column, known_table.record_type if known_table else None, fields)
    if on_clause:
        record_type = record_type.rename_fields(on_clause.source_fields[table.name.lower()])
    elif binding.is_singleton:
        derivations = filter(None, map(find_nested_derivation, model.features))
        input_names = {
            column.name
            for derivation in derivations
            if derivation.table == table
            for column in derivation.value_columns
        }
        check_misspelled_columns(
            record_type.fields, input_names, input_names, f"the nested table {table.name!r}"
        )
    else:
        for field in fields:
            record_type.get_field(field.name)  # raises if the source omits it
    return NestedTable(
        binding.engine.dialect.quote_qualified_name([binding.source_alias, column.name]), record_type
    )


def bind_nested_inputs(binding: ModelBinding, tables: dict[str, NestedTable]) -> None:
    """Give `binding` the SQL of each attribute of a nested table. `tables` are by lower-case name."""
    dialect = binding.engine.dialect
    for model in binding.model_version.target_models:
        for derivation in filter(None, map(find_nested_derivation, model.used_features)):
            table, column = tables.get(derivation.table.name.lower()), derivation.column
            is_known = table and (column is None or table.record_type.find_field(column.name))
            binding.derived_sql[derivation.output_column.name] = (
                build_attribute_sql(derivation, table, dialect)
                if table and is_known
                else build_typed_null(derivation.data_type, dialect)
            )


def bind_related_inputs(binding: ModelBinding, model: ModelData, ctes: Sequence[Cte]) -> None:
    """Wrap the source of `binding`, in place, so that it has the aggregates of related rows that `model` reads."""
    engine, quote = binding.engine, binding.engine.dialect.quote_identifier
    if binding.source_columns is None or binding.input_source is None:
        raise SqltreeError(
            f"The mining model {binding.model_version.name!r} reads related tables, so its source cannot refer to an "
            "outer query."
        )
    if shadowed_names := {table.name.lower() for table in model.related_tables} & {
        *map(str.lower, binding.nested_tables)
    }:
        raise SqltreeError(
            f"The model reads the related table {min(shadowed_names)!r} itself. Leave it out of SHAPE."
        )
    # The source's own columns are renamed, since ON can give their names to other values.
    alias, column_names = (
        quote(binding.source_alias),
        [*map(quote, binding.source_columns), *binding.related_columns],
    )
    own_columns = {f"sqltree_source_{index}": name for index, name in enumerate(column_names)}
    case_columns = {
        quote(column.name): binding.build_input_sql(column)
        for table in model.related_tables
        for column in table.case_columns
        if column in table.case_keys or binding.input_source.find_column(column.name)
    }
    if binding.input_source.find_column(model.target.name):
        case_columns[quote(model.target.name)] = "0"  # labelled rows are not scored as of now
    select_list = format_select_list(
        {name: f"{alias}.{column}" for name, column in own_columns.items()} | case_columns
    )
    query = prepend_ctes(ctes, f"SELECT {select_list} FROM {get_output_sql(binding.source_tokens)}")
    source = describe_source(engine, f"({query})", binding.input_source.description, is_rescannable=False)
    prefix = binding.placeholders.make_column_prefix()
    added_columns = {
        quote(f"{prefix}{index}"): derivation.output_column.name
        for index, derivation in enumerate(model.related_derivations)
    }
    binding.related_columns += added_columns
    binding.derived_sql |= {output_name: f"{alias}.{name}" for name, output_name in added_columns.items()}
    select_list = format_select_list({column: name for name, column in own_columns.items()} | added_columns)
    relation_sql = attach_related_features(engine, model, source).sql
    replace_output(binding.source_tokens, f"(SELECT {select_list} FROM {relation_sql} AS cases) AS {alias}")
