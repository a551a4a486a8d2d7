"""`name.CASES`: the stored training and test rows of a mining structure or of one of its models."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqltree.catalog.schema import MiningStructure
from sqltree.catalog.store import Catalog
from sqltree.compile.outputs import get_node_model
from sqltree.dmx.cases import IS_TEST_COLUMN, build_model_cases_query
from sqltree.dmx.definitions import (
    ModelDefinition,
    get_mining_column,
    read_model_definition,
    read_structure_definition,
)
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.records import NestedTable, RecordType
from sqltree.dmx.rewriting.bindings import ModelBinding
from sqltree.dmx.rewriting.derived_inputs import bind_nested_inputs
from sqltree.dmx.rewriting.functions import build_leaf_id
from sqltree.dmx.rewriting.model_table import ModelTable, ModelTableFunction
from sqltree.dmx.rewriting.node_names import MODEL_NODE_NAME, read_node_name, resolve_subtree
from sqltree.dmx.rewriting.placeholders import Placeholders
from sqltree.errors import SqltreeError, make_not_found_error


@dataclass
class CasesTable(ModelTable):
    """The cases of `structure` that pass the filter of `definition`, in its columns."""

    structure: MiningStructure
    definition: ModelDefinition
    model_binding: ModelBinding | None = None  # None for a structure's own cases

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.definition.columns]

    @property
    def record_types(self) -> Mapping[str, RecordType]:
        return {table.name: table.record_type for table in self.definition.nested_tables}

    @property
    def functions(self) -> Mapping[str, ModelTableFunction]:
        return {
            "ISTESTCASE": lambda _: self._read_test_flag(),
            "ISTRAININGCASE": lambda _: f"(NOT {self._read_test_flag()})",
            "ISINNODE": self._build_in_node_predicate,
            "STRUCTURECOLUMN": self._read_structure_column,
        }

    def build_query(self) -> str:
        return build_model_cases_query(
            self.definition, self.structure.cases_table, self.dialect, extra_columns=self.hidden_columns
        )

    def _read_test_flag(self) -> str:
        return self.add_hidden_column(IS_TEST_COLUMN, IS_TEST_COLUMN)

    def _read_structure_column(self, arguments: TokenStream) -> str | NestedTable:
        """Return SQL for `StructureColumn('name')`, a column of the structure that the model need not have."""
        columns = read_structure_definition(self.structure).columns
        column = get_mining_column(
            columns, arguments.read_string("a column"), f"the mining structure {self.structure.name!r}"
        )
        sql = self.add_hidden_column(
            f"sqltree_column_{columns.index(column)}", self.dialect.quote_identifier(column.name)
        )
        return NestedTable(sql, column.record_type) if column.nested_columns else sql

    def _build_in_node_predicate(self, arguments: TokenStream) -> str:
        """Return SQL for `IsInNode(name)`: whether a case passes through that node."""
        node_name = read_node_name(arguments)
        if self.model_binding is None:
            raise SqltreeError("IsInNode needs the cases of a mining model, not those of a structure.")
        if node_name == MODEL_NODE_NAME:
            return "(true)"
        for model in self.model_binding.model_version.get_trained_models():
            get_node_model(model)  # raises for an ensemble
        subtree = resolve_subtree(self.model_binding.model_version, node_name)
        leaf_id_sql = self.model_binding.build_function_sql(build_leaf_id, subtree.target_name)
        return f"({leaf_id_sql} BETWEEN {subtree.node_ids[0]} AND {subtree.node_ids[-1]})"


def bind_cases(catalog: Catalog, placeholders: Placeholders, name: str, alias: str) -> CasesTable:
    """Return the cases of the mining model or structure `name`. A model must allow drillthrough."""
    dialect = catalog.engine.dialect
    if not (model_version := catalog.find_version(name)):
        if not catalog.list_structures(name):
            known_names = [
                *catalog.list_model_names(),
                *(structure.name for structure in catalog.list_structures()),
            ]
            raise make_not_found_error("mining model or structure", name, known_names)
        structure = catalog.get_structure(name)
        return CasesTable(
            alias, dialect, structure, ModelDefinition(columns=read_structure_definition(structure).columns)
        )
    definition = read_model_definition(model_version)
    if not (definition.allows_drillthrough and model_version.structure):
        raise SqltreeError(
            f"The mining model {model_version.name!r} does not show its cases. Declare its columns and "
            "create it WITH DRILLTHROUGH."
        )
    binding = ModelBinding(catalog.engine, model_version, placeholders, alias, alias)
    table = CasesTable(alias, dialect, catalog.get_structure(model_version.structure), definition, binding)
    bind_nested_inputs(
        binding, {name.lower(): nested_table for name, nested_table in table.nested_tables.items()}
    )
    return table
