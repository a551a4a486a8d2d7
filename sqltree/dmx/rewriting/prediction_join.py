"""Rewrites what follows PREDICTION JOIN, and binds the model's inputs to that source."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sqltree.catalog.schema import ModelVersion
from sqltree.dmx.definitions import read_model_definition
from sqltree.dmx.nested_tables import list_nested_columns, list_nested_tables
from sqltree.dmx.parsing.ast import SourceClause
from sqltree.dmx.parsing.clauses import parse_source
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import Token, get_output_sql, get_source_text, replace_output, wrap_output
from sqltree.dmx.records import NestedTable
from sqltree.dmx.rewriting.bindings import ModelBinding
from sqltree.dmx.rewriting.derived_inputs import (
    bind_nested_inputs,
    bind_related_inputs,
    resolve_nested_inputs,
)
from sqltree.dmx.rewriting.file_columns import build_passthrough_relation
from sqltree.dmx.rewriting.flattening import RecordArrayColumns
from sqltree.dmx.rewriting.keywords import NON_TABLE_KEYWORDS, parse_alias
from sqltree.dmx.rewriting.omitted_inputs import OmittedInputs
from sqltree.dmx.rewriting.on_clause import OnClause, parse_on_clause
from sqltree.dmx.rewriting.placeholders import Placeholders
from sqltree.dmx.rewriting.relations import Cte, prepend_ctes, resolve_table_name
from sqltree.dmx.rewriting.shape import NestedSourceBuilder
from sqltree.dmx.rewriting.singleton import check_singleton_columns, is_singleton_query
from sqltree.engines.base import Engine
from sqltree.errors import EngineError, SqltreeError
from sqltree.model.related import RelatedDerivation
from sqltree.model.schema import InputColumn, list_input_columns
from sqltree.sources.coercion import build_typed_null, coerce_input_types
from sqltree.sources.files.options import is_file_name
from sqltree.sources.resolution import resolve_source
from sqltree.sources.source import Source, describe_source
from sqltree.sql.dialects import format_select_list


@dataclass(frozen=True)
class PredictionJoinRewriter:
    """Replaces a prediction join with its source, which the model's functions then read."""

    engine: Engine
    placeholders: Placeholders
    record_arrays: RecordArrayColumns
    ctes: Sequence[Cte]
    rewrite_expression: Callable[[Sequence[Token]], None]  # rewrites ordinary SQL inside a model reference
    rewrite_source: Callable[[SourceClause], None]

    def rewrite_join(
        self, stream: TokenStream, model_version: ModelVersion, model_alias: str, is_natural: bool
    ) -> ModelBinding:
        """Consume and rewrite `source [alias] [(column aliases)] [ON ...]`, and return the model bound to that source.

        `is_natural` means that columns are matched by name, without ON.
        """
        if stream.next_key in NON_TABLE_KEYWORDS:
            raise stream.make_syntax_error("a table, a (query) or OPENQUERY")
        default_alias = f"source_{stream.index}"
        source = parse_source(stream)
        self.rewrite_source(source)
        alias_start_index = stream.index
        source_alias = parse_alias(stream) or (
            resolve_table_name(self.engine, source.name_tokens)[-1]
            if source.form == "table"
            else default_alias
        )
        for token in stream.get_tokens_since(alias_start_index):
            token.output = ""  # the alias is written again below, quoted
        column_aliases = [stream.read_group()] if stream.matches_keys("(") else []
        self.rewrite_expression(column_aliases)
        on_clause = (
            None
            if is_natural
            else parse_on_clause(stream, model_version, model_alias, self.rewrite_expression)
        )
        table_names = (
            set(map(str.lower, on_clause.source_tables.values()))
            if on_clause
            else _list_nested_names(model_version)
        )
        NestedSourceBuilder(self.engine, self.record_arrays, self.ctes).rewrite_sub_selects(
            source, table_names
        )
        if source.form == "file" and is_file_name(source.string_value):
            description = self._rewrite_file_source(model_version, source, None if column_aliases else stream)
        elif source.form == "table":
            description = f"the table {get_source_text(source.tokens)!r}"
        else:
            description = "the source of the PREDICTION JOIN"
        wrap_output(source.tokens, suffix=f" AS {self.engine.dialect.quote_identifier(source_alias)}")
        binding = ModelBinding(
            self.engine,
            model_version,
            self.placeholders,
            model_alias,
            source_alias,
            source_tokens=source.tokens + column_aliases,
            is_singleton=is_singleton_query(source),
        )
        self._bind_inputs(binding, on_clause, description)
        return binding

    def _bind_inputs(self, binding: ModelBinding, on_clause: OnClause | None, description: str) -> None:
        """Describe the source of `binding`, and adapt its models to the inputs that the source gives."""
        dialect, flat_inputs = self.engine.dialect, _list_flat_inputs(binding.model_version)
        binding.input_source = source = self._describe_source(binding, "*", description)
        nested_inputs = {}
        if source:
            binding.source_columns = [column.name for column in source.columns]
            binding.nested_tables = {
                name: NestedTable(dialect.quote_qualified_name([binding.source_alias, name]), record_type)
                for name in binding.source_columns
                if (record_type := self.record_arrays.find_record_type(name))
            }
            nested_inputs = resolve_nested_inputs(binding, source, on_clause)
        elif on_clause.source_tables if on_clause else _list_nested_names(binding.model_version):
            self._describe_query(binding, "*", description)  # raises the database's error
        given_names = None  # unless inputs may be omitted
        if on_clause:
            given_names = set(on_clause.column_sql)
            null_inputs = {
                column.name.lower(): build_typed_null(column.data_type, dialect) for column in flat_inputs
            }
            binding.on_mapping = null_inputs | on_clause.column_sql
            columns = {dialect.quote_identifier(name): sql for name, sql in binding.on_mapping.items()}
            binding.input_source = self._describe_source(
                binding, format_select_list(columns) or "1", description
            )
        elif binding.is_singleton and binding.source_columns is not None:
            check_singleton_columns(binding.model_version, binding.source_columns)
            given_names = set(map(str.lower, binding.source_columns))
        if given_names is not None:
            omitted_columns = {column.name.lower() for column in flat_inputs} - given_names
            self._omit_inputs(binding, omitted_columns, nested_inputs)
        bind_nested_inputs(binding, nested_inputs)
        for model in binding.model_version.target_models:
            if set(model.related_tables) - set(list_nested_tables(model)):
                bind_related_inputs(binding, model, self.ctes)

    def _omit_inputs(
        self, binding: ModelBinding, column_names: set[str], tables: dict[str, NestedTable]
    ) -> None:
        """Adapt the models of `binding` to a source that omits `column_names`, and any nested table not in `tables`."""
        version = binding.model_version
        nested_columns = frozenset(
            (table.name.lower(), column.name.lower())
            for model in version.target_models
            for table in list_nested_tables(model)
            for column in list_nested_columns(model, table)
            if (given_table := tables.get(table.name.lower()))
            and not given_table.record_type.find_field(column.name)
        )
        omitted = OmittedInputs(
            frozenset(column_names | (_list_nested_names(version) - tables.keys())), nested_columns
        )
        if omitted.columns or omitted.nested_columns:
            # The id is part of the SQL cache's keys.
            adapted_id = f"{version.id} without {sorted(omitted.columns)} {sorted(nested_columns)}"
            binding.model_version = self.placeholders.sql_cache.get_or_compute(
                adapted_id,
                lambda: replace(
                    version,
                    target_models=tuple(map(omitted.adapt_model, version.target_models)),
                    id=adapted_id,
                ),
            )

    def _describe_query(self, binding: ModelBinding, select_list: str, description: str) -> Source:
        query = prepend_ctes(self.ctes, f"SELECT {select_list} FROM {get_output_sql(binding.source_tokens)}")
        return describe_source(self.engine, f"({query})", description, is_rescannable=False)

    def _describe_source(self, binding: ModelBinding, select_list: str, description: str) -> Source | None:
        """Return `select_list` over the source of `binding`, or None if that cannot run on its own.

        A correlated source cannot. Any real error is reported when the whole statement is checked.
        """
        with suppress(EngineError):
            return self._describe_query(binding, select_list, description)
        return None

    def _rewrite_file_source(
        self, model_version: ModelVersion, source_clause: SourceClause, stream: TokenStream | None
    ) -> str:
        """Replace the file path in `source_clause` with SQL that reads the file in the model's input types.

        `stream` has the tokens of the SELECT, or is None if that renames the file's columns. Return the file's
        description for error messages. Raise if the file cannot be read without converting it first.
        """
        source = resolve_source(self.engine, source_clause.string_value)
        for model in model_version.target_models:
            if all(source.find_column(column.name) for column in model.used_input_columns):
                source = coerce_input_types(self.engine, model, source)
        if source.is_temporary:
            source.release_resources(self.engine)
            raise SqltreeError(
                f"A PREDICTION JOIN reads a file in place, and {source.description} must be converted first. "
                "Use predict, or save it as UTF-8 CSV or Parquet."
            )
        input_names = {
            name.lower()
            for model in model_version.target_models
            for name in (*(column.name for column in model.used_input_columns), model.target.name)
        }
        relation_sql = (
            build_passthrough_relation(self.engine, source, stream, input_names) if stream else source.sql
        )
        replace_output(source_clause.tokens, relation_sql)
        return source.description


def _list_flat_inputs(model_version: ModelVersion) -> tuple[InputColumn, ...]:
    """Return the columns of a case on which the splits of `model_version` depend directly."""
    return list_input_columns(
        feature
        for model in model_version.target_models
        for feature in model.used_features
        if not isinstance(feature.derivation, RelatedDerivation)
    )


def _list_nested_names(model_version: ModelVersion) -> set[str]:
    """Return the lower-case names of the nested tables of `model_version`."""
    trained_names = {
        table.name.lower() for model in model_version.target_models for table in list_nested_tables(model)
    }
    return trained_names | {
        table.name.lower() for table in read_model_definition(model_version).nested_tables
    }
