"""The sources that have nested tables: SHAPE, and a sub-select in the select list of a singleton query."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from sqltree.dmx.parsing.ast import ShapeClause, SourceClause
from sqltree.dmx.parsing.tokenizer import get_keys, get_output_sql, replace_output, split_tokens
from sqltree.dmx.records import RecordType
from sqltree.dmx.rewriting.flattening import RecordArrayColumns
from sqltree.dmx.rewriting.relations import Cte, prepend_ctes
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.sources.files.options import is_file_name
from sqltree.sources.resolution import open_source
from sqltree.sources.source import Source, describe_source
from sqltree.sql.dialects import format_select_list


@dataclass(frozen=True)
class NestedSourceBuilder:
    """Builds the SQL that collects child rows into arrays of records, and registers those in `record_arrays`."""

    engine: Engine
    record_arrays: RecordArrayColumns
    ctes: Sequence[Cte]

    def build_shape(self, shape: ShapeClause, resolve_source: Callable[[SourceClause], str]) -> str:
        """Return a subquery with the parent's rows and a column for each child of `shape`.

        `resolve_source` returns a source as a table name, a path or a query.
        """
        quote = self.engine.dialect.quote_identifier
        parent = self._open_source(resolve_source(shape.parent))
        nested_columns, joins_sql = {}, ""
        for index, child_clause in enumerate(shape.children):
            if parent.find_column(child_clause.name) or quote(child_clause.name) in nested_columns:
                raise SqltreeError(
                    f"SHAPE has two columns named {child_clause.name!r}. Rename the nested table."
                )
            child, alias = self._open_source(resolve_source(child_clause.source)), f"child_{index}"
            keys, conditions = {}, []
            for key_index, (parent_name, child_name) in enumerate(child_clause.relations):
                keys[f"sqltree_key_{key_index}"] = quote(child.get_column(child_name).name)
                conditions.append(
                    f"parent.{quote(parent.get_column(parent_name).name)} = {alias}.sqltree_key_{key_index}"
                )
            select_list = format_select_list(
                keys | {"records": self._aggregate_rows(child, child_clause.name)}
            )
            joins_sql += (
                f"\nLEFT JOIN (SELECT {select_list} FROM {child.sql} AS child_rows GROUP BY {', '.join(keys.values())}) "
                f"AS {alias} ON {' AND '.join(conditions)}"
            )
            nested_columns[quote(child_clause.name)] = f"{alias}.records"
        return (
            f"(SELECT parent.*, {format_select_list(nested_columns)} FROM {parent.sql} AS parent{joins_sql})"
        )

    def rewrite_sub_selects(self, source: SourceClause, table_names: Collection[str]) -> None:
        """Make each item `(SELECT ...) AS name` of the query `source` a nested table, if `name` is one of the
        lower-case `table_names`.
        """
        if source.form != "parenthesized":
            return
        for item in split_tokens(source.tokens[0].children, "SELECT", ",", "FROM", "UNION"):
            is_sub_select = get_keys(item[:-1]) in (["("], ["(", "AS"]) and "SELECT" in get_keys(
                item[0].children
            )
            if is_sub_select and item[-1].value.lower() in table_names:
                rows_sql = f"({prepend_ctes(self.ctes, get_output_sql(item[0].children))})"
                rows = describe_source(self.engine, rows_sql, f"the nested table {item[-1].value!r}", False)
                aggregate_sql = self._aggregate_rows(rows, item[-1].value)
                replace_output(item[:1], f"(SELECT {aggregate_sql} FROM {rows.sql} AS child_rows)")

    def _open_source(self, source_text: str) -> Source:
        with open_source(self.engine, source_text) as source:
            if source.is_temporary and is_file_name(source_text):
                raise SqltreeError(
                    f"SHAPE reads {source.description} in place. Save it as UTF-8 CSV or Parquet."
                )
            source.check_inferred_types(column.name for column in source.columns)
            return source

    def _aggregate_rows(self, rows: Source, table_name: str) -> str:
        """Return an aggregate that collects `rows` into an array, and register its type as that of `table_name`."""
        dialect = self.engine.dialect
        record_type = RecordType.from_data_types({column.name: column.data_type for column in rows.columns})
        self.record_arrays.register_column(table_name, record_type)
        return dialect.aggregate_records(
            {
                dialect.quote_identifier(name): dialect.cast(dialect.quote_identifier(name), sql_type)
                for name, sql_type in record_type.fields.items()
            }
        )
