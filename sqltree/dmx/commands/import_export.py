"""EXPORT and IMPORT. An exported file contains the trained models and bucket edges, but no source or other SQL."""

import json
import math
import os
from pathlib import Path

from sqltree.catalog.schema import ModelVersion
from sqltree.catalog.store import Catalog
from sqltree.dmx.cases import check_unique_names
from sqltree.dmx.commands.model_versions import save_model
from sqltree.dmx.definitions import ModelDefinition, read_model_definition
from sqltree.dmx.parsing.ast import ExportModel, ImportModel
from sqltree.dmx.rewriting.query import QueryRewriter
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.model.serialization.document import (
    MAX_DOCUMENT_BYTES,
    deserialize_model,
    parse_json,
    serialize_model,
)
from sqltree.sources.files.writer import write_atomically
from sqltree.sources.output_files import check_output_file

_FORMAT_NAME = "sqltree-mining-model"
_FORMAT_VERSION = 1


def export_model(catalog: Catalog, command: ExportModel) -> str:
    """Write a model version to a JSON file, and return the status message."""
    model_version = catalog.get_version(command.name, command.version)
    definition = read_model_definition(model_version)
    document = {
        "format": _FORMAT_NAME,
        "version": _FORMAT_VERSION,
        "name": model_version.name,
        "declared": definition.has_declared_types,
        "edges": definition.bucket_edges,
        "trees": [json.loads(serialize_model(model)) for model in model_version.get_trained_models()],
    }
    path = _resolve_local_path(catalog.engine, command.path)
    if os.path.lexists(path) and not (command.replace and os.path.isfile(path)):
        raise SqltreeError(
            f"{command.path!r} exists. Choose another name, or for a file use EXPORT OR REPLACE."
        )
    check_output_file(catalog.engine, command.path)
    with write_atomically(command.path) as temporary_path:
        temporary_path.write_text(json.dumps(document, separators=(",", ":")), encoding="utf-8")
    return f"Exported {model_version.name!r}, version {model_version.version}, to {command.path!r}."


def import_model(catalog: Catalog, command: ImportModel, rewriter: QueryRewriter) -> str:
    """Save the model from a file that EXPORT or `Model.to_json` wrote, and return the status message."""
    path = _resolve_local_path(catalog.engine, command.path)
    try:
        with path.open("rb") as file:
            # One byte beyond the limit is enough for the parser to reject an oversized file.
            model_version = _parse_model_file(file.read(MAX_DOCUMENT_BYTES + 1), command.name, path.stem)
    except OSError as error:
        raise SqltreeError(f"Cannot read {command.path!r}: {error.strerror}.") from error
    except SqltreeError as error:
        raise SqltreeError(f"Cannot import {command.path!r}. {error}") from error
    with catalog.begin_transaction() as transaction:
        remedy_text = "Use IMPORT OR REPLACE FROM, or IMPORT MINING MODEL another_name FROM."
        transaction.check_name_available(model_version.name, remedy_text, command.replace)
        return save_model(transaction, rewriter, model_version, command.replace, command.release)


def _resolve_local_path(engine: Engine, file_name: str) -> Path:
    """Return the path of `file_name` on this machine (never the server), or raise if file access is disabled."""
    if not engine.allows_file_access():
        raise SqltreeError(
            f"Cannot use the file {file_name!r}: this connection has enable_external_access off."
        )
    if not file_name or "\0" in file_name:
        raise SqltreeError(f"{file_name!r} is not a file name.")
    return Path(os.path.expanduser(file_name))


def _parse_model_file(content: bytes, model_name: str | None, file_stem: str) -> ModelVersion:
    """Validate `content`, the JSON of an exported model, and return the model.

    Its name is `model_name` if given, or else the name in the file, or else `file_stem`.
    """
    document = parse_json(content)
    if not (isinstance(document, dict) and document.get("format") == _FORMAT_NAME):
        model = deserialize_model(content)  # the format of `Model.to_json`
        return ModelVersion(model_name or file_stem, (model.target.name,), (model,))
    format_version, serialized_models, bucket_edges = (
        document.get("version"),
        document.get("trees"),
        document.get("edges"),
    )
    if isinstance(format_version, int) and format_version > _FORMAT_VERSION:
        raise SqltreeError(
            f"Its format is version {format_version}, and this sqltree reads {_FORMAT_VERSION}. Upgrade sqltree."
        )
    validity_by_key = {
        "version": format_version == _FORMAT_VERSION,
        "name": isinstance(document.get("name"), str),
        "declared": isinstance(document.get("declared"), bool),
        "trees": isinstance(serialized_models, list) and len(serialized_models) > 0,
        "edges": isinstance(bucket_edges, dict) and all(map(_is_edge_list, bucket_edges.values())),
    }
    for json_key, is_valid in validity_by_key.items():
        if not is_valid:
            raise SqltreeError(f"The file is damaged at {json_key!r}. Export the model again.")
    models = tuple(deserialize_model(json.dumps(serialized_model)) for serialized_model in document["trees"])
    target_names = tuple(model.target.name for model in models)
    check_unique_names(target_names)
    definition = ModelDefinition(has_declared_types=document["declared"], bucket_edges=document["edges"])
    return ModelVersion(model_name or document["name"], target_names, models, definition=definition.to_dict())


def _is_edge_list(json_value: object) -> bool:
    """Return whether `json_value` is a valid list of bucket edges: empty, or at least two finite numbers."""
    return (
        isinstance(json_value, list)
        and len(json_value) != 1
        and all(type(edge) in (int, float) and abs(edge) < math.inf for edge in json_value)
    )
