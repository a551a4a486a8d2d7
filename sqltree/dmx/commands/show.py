"""SHOW MINING MODELS, SHOW MINING MODEL and SHOW MINING STRUCTURES."""

from sqltree.catalog.schema import MiningStructure
from sqltree.catalog.store import Catalog
from sqltree.dmx.definitions import read_structure_definition
from sqltree.dmx.parsing.ast import ShowModels
from sqltree.dmx.result import StatementResult, make_table_result
from sqltree.errors import SqltreeError

_STRUCTURE_COLUMN_TYPES = {
    "name": "VARCHAR",
    "columns": "VARCHAR",
    "models": "VARCHAR",
    "is_trained": "BOOLEAN",
    "source": "VARCHAR",
}


class ModelListing(StatementResult):
    """The rows of SHOW MINING MODELS or MODEL, whose last column is the saved evaluation as JSON."""


def show_models(catalog: Catalog, command: ShowModels) -> StatementResult:
    """Return a listing of every model's current version, or of all the versions of the model `command.name`."""
    if command.name is None:
        return ModelListing(catalog.engine, catalog.build_listing_query())
    stored_name = catalog.get_version(command.name, load_models=False).name
    return ModelListing(catalog.engine, catalog.build_listing_query(True, stored_name))


def show_structures(catalog: Catalog) -> StatementResult:
    """Return a row for each mining structure, with the names of its columns and models."""
    rows = [
        (
            structure.name,
            _format_column_names(structure),
            ", ".join(catalog.list_model_names(structure.name)),
            structure.cases_table_name is not None,
            structure.source,
        )
        for structure in catalog.list_structures()
    ]
    return make_table_result(catalog.engine, _STRUCTURE_COLUMN_TYPES, rows)


def _format_column_names(structure: MiningStructure) -> str:
    try:
        return ", ".join(column.name for column in read_structure_definition(structure).columns)
    except SqltreeError:
        return "(damaged)"
