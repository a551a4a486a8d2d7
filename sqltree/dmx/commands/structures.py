"""Reads a source into a mining structure's cases, for INSERT INTO and RETRAIN."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from sqltree.catalog.schema import MiningStructure, ModelVersion
from sqltree.catalog.store import Catalog
from sqltree.catalog.transaction import CatalogTransaction
from sqltree.dmx import case_loading
from sqltree.dmx.cases import IS_TEST_COLUMN
from sqltree.dmx.definitions import read_structure_definition, read_trainable_definition
from sqltree.dmx.parsing import ast
from sqltree.dmx.parsing.clauses import parse_source
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import get_source_text, tokenize_statement
from sqltree.dmx.rewriting.query import QueryRewriter
from sqltree.dmx.stored_queries import sanitize_query
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError
from sqltree.sources.resolution import open_source

_SHAPE_PREFIX = "SHAPE {"


class LoadedCases(NamedTuple):
    """The new cases of a structure, in the temporary `table`, and the `transaction` that will store them."""

    transaction: CatalogTransaction
    table: str
    source_text: str | None  # as it was typed
    message: str


def list_structure_models(catalog: Catalog, structure: MiningStructure) -> list[ModelVersion]:
    """Return the current version of each model of `structure`, without its trees."""
    return [version for version in catalog.list_current_versions() if version.structure == structure.name]


@contextmanager
def load_cases(
    catalog: Catalog,
    rewriter: QueryRewriter,
    structure: MiningStructure,
    command: ast.InsertInto | ast.RetrainModel,
    model_version: ModelVersion | None,
) -> Iterator[LoadedCases]:
    """Read the source of `command`, or else the stored one, and yield its rows as the new cases of `structure`.

    They are stored when the block ends. The holdout is new, so the block must save a new version of each trained model.
    `model_version` is the model that `command` names, if any.
    """
    engine, definition = catalog.engine, read_structure_definition(structure)
    if command.source:
        resolved_source = _resolve_source(rewriter, command.source)
        source_text = get_source_text(command.source.tokens)
    elif definition.binding and definition.binding.query:
        resolved_source = definition.binding.query
        source_text = structure.source or resolved_source
    else:
        raise SqltreeError(
            f"The mining structure {structure.name!r} has no stored source: none is kept whose SQL could hold a "
            "password, key or token, such as a table function's arguments. Give one with RETRAIN ... AS, or to INSERT"
            f"{' after DELETE FROM MINING STRUCTURE' if structure.cases_table_name else ''}."
        )
    query = _compile_source(catalog, rewriter, resolved_source)
    insert = command if isinstance(command, ast.InsertInto) and command.source else None
    with TempTableScope(engine) as temp_tables, catalog.begin_transaction() as transaction:
        with open_source(engine, query) as source:
            binding = case_loading.bind_source(insert, structure, model_version, source, query)
            model_definitions = list(
                map(read_trainable_definition, list_structure_models(catalog, structure))
            )
            table = case_loading.create_cases_table(
                temp_tables, definition, source, binding, model_definitions
            )
        binding = replace(binding, query=sanitize_query(engine.dialect, resolved_source))
        transaction.save_structure(
            replace(structure, source=source_text, definition=replace(definition, binding=binding).to_dict()),
            f"SELECT * FROM {table}",
        )
        [(case_count, test_case_count)] = engine.fetch_all(
            f"SELECT count(*), count(*) FILTER (WHERE {IS_TEST_COLUMN}) FROM {table}"
        )
        message = f"Read {case_count:,} cases into {structure.name!r}, and held out {test_case_count:,}."
        yield LoadedCases(transaction, table, source_text, message)


def _resolve_source(rewriter: QueryRewriter, source: ast.SourceClause) -> str:
    """Return `source` as a table name, a path, a query in ordinary SQL, or a SHAPE of those.

    The SQL of a SHAPE is not stored, since it would fix the column types and file formats that its sources have now.
    """
    if not source.shape:
        return rewriter.rewrite_source(source)
    dialect = rewriter.statement.dialect
    quote = dialect.quote_identifier

    def format_part(part: ast.SourceClause) -> str:
        text = rewriter.rewrite_source(part)
        return dialect.quote_string(text) if part.form == "file" and text == part.string_value else text

    children = []
    for child in source.shape.children:
        relations = ", ".join(f"{quote(parent)} TO {quote(column)}" for parent, column in child.relations)
        children.append(f"({{{format_part(child.source)}}} RELATE {relations}) AS {quote(child.name)}")
    return f"{_SHAPE_PREFIX}{format_part(source.shape.parent)}}} APPEND {', '.join(children)}"


def _compile_source(catalog: Catalog, rewriter: QueryRewriter, resolved_source: str) -> str:
    """Return a result of `_resolve_source` as a table name, a path or a query."""
    if not resolved_source.startswith(_SHAPE_PREFIX):
        return resolved_source
    statement = tokenize_statement(resolved_source, catalog.engine.dialect, allow_bracketed_names=False)
    shape = parse_source(TokenStream(statement, statement.tokens))
    return QueryRewriter(catalog, rewriter.placeholders, statement).rewrite_source(shape)
