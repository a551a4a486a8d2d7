"""Opening the database and loading the models that a command's arguments name."""

from collections.abc import Callable
from pathlib import Path

import click

from sqltree.engines.factory import is_server_url
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.importers.lightgbm import is_lightgbm_file
from sqltree.importers.xgboost import is_xgboost_file
from sqltree.model.serialization.document import MAX_DOCUMENT_BYTES, check_document_size
from sqltree.session import Session, connect
from sqltree.trained_model import Model


def open_session(database: str | None, writable: bool = False, create: bool = False) -> Session:
    """Return a session on the file or URL `database`, or on an in-memory database if it is None.

    The session is read-only unless `writable` or `create`. A missing file is an error unless `create`.
    """
    if database is None or database == ":memory:":
        return connect()
    if not (create or is_server_url(database)) and not Path(database).expanduser().is_file():
        raise make_not_found_error("database file", database, _list_sibling_files(database))
    return connect(database, read_only=not (writable or create))


def load_model(name: str, db: Session, database: str | None) -> Model:
    """Return the model in the file `name` (`-` is stdin), or else the one saved as `name` in `db`.

    `database` is the value of --db, without which there are no saved models.
    """
    if is_server_url(name):
        raise SqltreeError("A server's address is not a model. Give it with --db, and name a saved model.")
    model_path, is_stdin = Path(name).expanduser(), name == "-"
    if is_stdin or model_path.is_file():
        try:
            if not is_stdin:
                check_document_size(model_path.stat().st_size)
            with click.open_file(name if is_stdin else str(model_path), "rb") as model_file:
                content = model_file.read(MAX_DOCUMENT_BYTES + 1)  # one more byte triggers the size error
            check_document_size(len(content))
            return (find_importer(content) or Model.from_json)(content)
        except SqltreeError as error:
            raise SqltreeError(f"Cannot load {name!r}. {error}") from error
    if database is None or model_path.suffix.lower() == ".json":
        database_hint = "" if model_path.suffix else " For a saved model, give --db."
        raise SqltreeError(
            f"{make_not_found_error('model file', name, _list_sibling_files(name))}{database_hint}"
        )
    return db.load(name)


def find_importer(content: bytes) -> Callable[..., Model] | None:
    """Return `Model.from_lightgbm` or `Model.from_xgboost` if the file `content` has that library's format."""
    if is_lightgbm_file(content):
        return Model.from_lightgbm
    return Model.from_xgboost if is_xgboost_file(content) else None


def _list_sibling_files(missing_path_text: str) -> list[str]:
    """Return the sorted paths with the same directory and extension (by default .json) as `missing_path_text`.

    They are the candidates for a "Did you mean" suggestion.
    """
    missing_path = Path(missing_path_text)
    return sorted(
        str(sibling_path)
        for sibling_path in missing_path.parent.glob("*")
        if sibling_path.suffix == (missing_path.suffix or ".json")
    )
