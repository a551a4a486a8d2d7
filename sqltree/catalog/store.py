"""Reading model versions and mining structures from the catalog."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sqltree.catalog.lru_cache import LRUCache
from sqltree.catalog.releases import select_version, warn_of_frozen_views
from sqltree.catalog.schema import (
    CATALOG_FORMAT,
    CATALOG_SCHEMA,
    RELATION_NAMES,
    VERSION_ALIASES,
    MiningStructure,
    ModelVersion,
    VersionSelector,
    build_layout_1_history,
    build_models_query,
    validate_object_name,
)
from sqltree.catalog.transaction import CatalogTransaction
from sqltree.catalog.udf.factory import create_udf_installer
from sqltree.catalog.version_rows import VERSION_COLUMNS, parse_json_object, parse_version_rows
from sqltree.catalog.views import View
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.model.model_data import ModelData
from sqltree.model.serialization.document import deserialize_model

_MAX_CACHED_VERSIONS = 16
_REFERENCE_PATTERN = re.compile(rf"(?i)(.+)@([0-9]{{1,9}}|{'|'.join(VERSION_ALIASES)})")
# The output columns of `Session.list` and SHOW MINING MODELS, with their types.
_LISTING_COLUMNS = {
    "name": "VARCHAR",
    "version": "INTEGER",
    "target": "VARCHAR",
    "algorithm": "VARCHAR",
    "rows": "DOUBLE",
    "leaves": "INTEGER",
    "depth": "INTEGER",
    "structure": "VARCHAR",
    "saved_at": "TIMESTAMP",
    "source": "VARCHAR",
    "is_active": "BOOLEAN",
    "comment": "VARCHAR",
    "evaluation": "VARCHAR",
}
_STRUCTURE_COLUMNS = "name, definition, source, cases, implicit, revision, id"


@dataclass
class _ReadCache:
    """The catalog contents that one operation has read so far. None means not read yet."""

    relation_names: tuple[str, ...] | None = None
    layout: int = CATALOG_FORMAT  # read together with `relation_names`
    views: list[View] | None = None
    versions: list[ModelVersion] | None = None  # newest first
    structures: list[MiningStructure] | None = None  # newest first


class Catalog:
    """Gives access to the saved models and mining structures (datasets that models share) in the engine's current
    database. Names are case-insensitive.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.udf_installer = create_udf_installer(engine)
        self._models_by_id = LRUCache(_MAX_CACHED_VERSIONS)  # never stale, as ids are not reused
        self._read_cache: _ReadCache | None = None

    @contextmanager
    def cache_reads(self) -> Iterator[_ReadCache]:
        """Cache catalog queries inside the `with` block, so that each table is read at most once, and yield the
        cache.

        This matters on Spark, where every statement is slow. Nested blocks share the cache of the outermost.
        """
        is_outermost = self._read_cache is None
        self._read_cache = self._read_cache or _ReadCache()
        try:
            yield self._read_cache
        finally:
            if is_outermost:
                self._read_cache = None

    def invalidate_cache(self) -> None:
        """Discard cached reads: after a write, or after a long operation during which others may have written."""
        if self._read_cache:
            self._read_cache = _ReadCache()

    @contextmanager
    def begin_transaction(self) -> Iterator[CatalogTransaction]:
        """Yield a `CatalogTransaction` that collects SQL statements, and execute them together if the `with` block
        raises no exception.
        """
        with self.cache_reads(), ExitStack() as lock_stack:
            transaction = CatalogTransaction(self, lock_stack)
            yield transaction
            try:
                transaction.execute_statements()
            finally:
                self.invalidate_cache()
        for name in transaction.replaced_model_names:
            warn_of_frozen_views(self, name)

    def list_relations(self) -> tuple[str, ...]:
        """Return the names of the catalog's tables and views that exist in the database.

        That is none or all of its layout's, unless a write was interrupted. Raise if the catalog's format is
        unsupported.
        """
        with self.cache_reads() as cache:
            if cache.relation_names is None:
                relation_names_in_schema = self.udf_installer.list_catalog_relations()
                existing_names = tuple(name for name in RELATION_NAMES if name in relation_names_in_schema)
                if existing_names:
                    cache.layout = self._read_layout(existing_names)
                cache.relation_names = existing_names
            return cache.relation_names

    def get_layout(self) -> int:
        """Return the catalog's format number, which is `CATALOG_FORMAT` if there is no catalog yet."""
        with self.cache_reads() as cache:
            self.list_relations()
            return cache.layout

    def list_views(self) -> list[View]:
        """Return the user's views, and the user's functions that a view may call."""
        with self.cache_reads() as cache:
            if cache.views is None:
                cache.views = self.udf_installer.list_views()
            return cache.views

    def _read_layout(self, existing_names: tuple[str, ...]) -> int:
        """Return the catalog's format number. Raise SqltreeError if it is too new, or if the schema is not a valid
        sqltree catalog.

        `existing_names` are the catalog tables and views that were found in the schema.
        """
        has_format_view = "format" in existing_names
        format_rows = (
            self.engine.fetch_all(f"SELECT * FROM {CATALOG_SCHEMA}.format") if has_format_view else []
        )
        if (
            len(format_rows) == 1
            and isinstance(format_rows[0][0], int)
            and format_rows[0][0] > CATALOG_FORMAT
        ):
            raise SqltreeError(
                f"The catalog in this database has format {format_rows[0][0]}, and this sqltree reads format "
                f"{CATALOG_FORMAT}. Upgrade sqltree."
            )
        layout = 1 if format_rows == [(1,)] else CATALOG_FORMAT
        expected_names = [
            name for name in RELATION_NAMES if layout > 1 or name != "history" or name in existing_names
        ]
        if list(existing_names) != expected_names[: len(existing_names)] or format_rows != [(layout,)]:
            raise SqltreeError(
                f"The schema {CATALOG_SCHEMA} is not a complete sqltree catalog, which has "
                f"{', '.join(RELATION_NAMES)}, and one row in format. Restore it, or drop the schema to start anew."
            )
        return layout

    def _build_models_relation(self) -> str | None:
        """Return SQL for the relation `models` in the columns of `CATALOG_FORMAT`, or None if it does not exist."""
        if "models" not in self.list_relations():
            return None
        if self.get_layout() == CATALOG_FORMAT:
            return f"{CATALOG_SCHEMA}.models"
        return f"({build_models_query(f'({build_layout_1_history(self.engine.dialect)})')}) AS models"

    def select_rows(self, select_list: str, table: str, where_clause: str = "") -> list[tuple[Any, ...]]:
        """Return the rows of a SELECT on the catalog's `table`, or no rows if that table does not exist."""
        if table not in self.list_relations():
            return []
        return self.engine.fetch_all(f"SELECT {select_list} FROM {CATALOG_SCHEMA}.{table} {where_clause}")

    def list_versions(self, name: str | None = None) -> list[ModelVersion]:
        """Return all saved versions of all models, or of the model `name`, newest first, without loading their trees."""
        with self.cache_reads() as cache:
            if cache.versions is None:
                models_sql = self._build_models_relation()
                rows = (
                    self.engine.fetch_all(f"SELECT {VERSION_COLUMNS} FROM {models_sql}") if models_sql else []
                )
                cache.versions = parse_version_rows(rows)
            return _filter_by_name(cache.versions, name)

    def list_current_versions(self) -> list[ModelVersion]:
        """Return the active version of each model, or the newest of a model that has none, sorted by name."""
        return _select_first(sorted(self.list_versions(), key=lambda version: not version.is_active))

    def list_model_names(self, structure: str | None = None) -> list[str]:
        """Return the sorted names of all models, or of those in the mining structure `structure`."""
        return [model.name for model in self.list_current_versions() if structure in (None, model.structure)]

    def find_version(
        self, name: str, version: VersionSelector = None, load_models: bool = True
    ) -> ModelVersion | None:
        """Return the given `version` of the model `name`, by default the active one, or None if there is none.

        If `load_models` is false, no model JSON is read, so a corrupt model can still be dropped or replaced. A model
        with no active version then gives its newest, and otherwise raises SqltreeError.
        """
        with self.cache_reads():
            model_version = select_version(self.list_versions(name), version)
            if not (model_version and model_version.is_trained and load_models):
                return model_version
            if version is None and not model_version.is_active:
                raise SqltreeError(
                    f"The mining model {model_version.name!r} has no active version. Activate one, or name one, as in "
                    f"{model_version.name}@{model_version.version}."
                )
            models = self._models_by_id.get_or_compute(
                model_version.id, partial(self._load_models, model_version)
            )
            return replace(model_version, target_models=models)

    def get_version(
        self, name: str, version: VersionSelector = None, load_models: bool = True
    ) -> ModelVersion:
        """Return the given `version` of the model `name`, as `find_version` does. Raise SqltreeError if there is none.

        If `load_models` is false, only the metadata is read, and `target_models` is empty.
        """
        validate_object_name(name, "mining model")
        if version not in (None, *VERSION_ALIASES) and (
            isinstance(version, bool) or not hasattr(version, "__index__")
        ):
            raise SqltreeError(f"A version is a whole number, 'latest' or 'previous', not {version!r}.")
        if model_version := self.find_version(name, version, load_models):
            return model_version
        if newest_version := self.find_version(name, "latest", load_models=False):
            missing_text = "previous version" if version == "previous" else f"version {version}"
            raise SqltreeError(
                f"The mining model {newest_version.name!r} has no {missing_text}. Its newest is {newest_version.version}."
            )
        raise make_not_found_error("mining model", name, self.list_model_names())

    def split_reference(self, reference: str, version: VersionSelector = None) -> tuple[str, VersionSelector]:
        """Return the name and version in `reference`, such as "risk@3", or else `reference` and `version`.

        A model whose own name has that form takes precedence.
        """
        match = (
            _REFERENCE_PATTERN.fullmatch(reference)
            if isinstance(reference, str) and version is None
            else None
        )
        if not match or self.list_versions(reference):
            return reference, version
        return match[1], int(match[2]) if match[2].isdigit() else match[2].lower()

    def _load_models(self, model_version: ModelVersion) -> tuple[ModelData, ...]:
        """Return the fitted model of each target of `model_version`, parsed from the catalog's JSON."""
        where_clause = f"WHERE id = {self.engine.dialect.quote_string(model_version.id)}"
        document_rows = sorted(self.select_rows("position, document", "versions", where_clause))
        try:
            return tuple(deserialize_model(model_json or "") for _, model_json in document_rows)
        except SqltreeError as error:
            raise SqltreeError(
                f"Cannot load version {model_version.version} of the model {model_version.name!r}. {error}"
            ) from error

    def list_structure_revisions(self, name: str | None = None) -> list[MiningStructure]:
        """Return the stored revisions of all mining structures, or of the one called `name`, newest first.

        Saving a structure deletes its older revision, so it has more than one only if a save was interrupted.
        """
        with self.cache_reads() as cache:
            if cache.structures is None:
                structures = map(_parse_structure, self.select_rows(_STRUCTURE_COLUMNS, "structures"))
                cache.structures = sorted(
                    structures, key=lambda structure: (-structure.revision, structure.id)
                )
            return _filter_by_name(cache.structures, name)

    def list_structures(self, name: str | None = None) -> list[MiningStructure]:
        """Return the newest revision of each structure, or of the structure `name`, sorted by name."""
        return _select_first(self.list_structure_revisions(name))

    def get_structure(self, name: str) -> MiningStructure:
        """Return the structure `name`. Raise SqltreeError if it does not exist."""
        if structures := self.list_structures(name):
            return structures[0]
        known_names = (structure.name for structure in self.list_structures())
        raise make_not_found_error("mining structure", name, known_names)

    def build_listing_query(self, all_versions: bool = False, name: str | None = None) -> str:
        """Return a query with a row for each target of each saved model, or of the model `name` (case-sensitive).

        Only the current version of each model is listed, unless `all_versions`.
        """
        dialect = self.engine.dialect
        if not (models_sql := self._build_models_relation()):
            null_columns = (
                f"{dialect.cast('NULL', sql_type)} AS {column_name}"
                for column_name, sql_type in _LISTING_COLUMNS.items()
            )
            return f"SELECT {', '.join(null_columns)} LIMIT 0"
        where_predicate = "TRUE" if all_versions else "precedence = 1"
        if name:
            where_predicate += f" AND name = {dialect.quote_string(name)}"
        return (
            f"SELECT {', '.join(_LISTING_COLUMNS)} FROM (SELECT *, is_current AS is_active, "
            "rank() OVER (PARTITION BY name ORDER BY is_current DESC, revision DESC) AS precedence "
            f"FROM {models_sql}) AS ranked WHERE {where_predicate} ORDER BY name ASC, revision ASC, position ASC"
        )


def _filter_by_name[Record: (ModelVersion, MiningStructure)](
    records: list[Record], name: str | None
) -> list[Record]:
    """Return the records called `name` in any letter case, or all records if `name` is None."""
    return [record for record in records if name is None or record.name.lower() == name.lower()]


def _select_first[Record: (ModelVersion, MiningStructure)](records: list[Record]) -> list[Record]:
    """Return the first of `records` with each name, sorted by name."""
    first_by_name = {record.name: record for record in reversed(records)}
    return [first_by_name[name] for name in sorted(first_by_name)]


def _parse_structure(structure_row: tuple[Any, ...]) -> MiningStructure:
    """Convert a row of the catalog's `structures` table to a `MiningStructure`, with no definition if it is damaged."""
    name, definition_json, source_text, cases_table_name, is_implicit, revision, save_id = structure_row
    definition = parse_json_object(definition_json)
    # The table name is later written into SQL unquoted.
    if cases_table_name is not None and not re.fullmatch(r"cases_[0-9a-f]+", cases_table_name):
        definition, cases_table_name = {}, None
    return MiningStructure(name, definition, source_text, cases_table_name, is_implicit, revision, save_id)
