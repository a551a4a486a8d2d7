"""Writing to the catalog."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from functools import partial
from secrets import token_hex
from typing import Any

lazy import pyarrow as pa

from sqltree.catalog.node_rows import build_node_rows
from sqltree.catalog.redaction import redact_credentials
from sqltree.catalog.releases import read_history
from sqltree.catalog.schema import (
    CATALOG_SCHEMA,
    DEFAULT_RELEASE,
    MiningStructure,
    ModelVersion,
    Release,
    VersionSelector,
    build_layout_1_history,
    build_upgrade_statements,
    quote_distribution_fields,
    validate_object_name,
)
from sqltree.catalog.udf.base import get_version_prefix
from sqltree.catalog.version_rows import build_history_row, build_version_rows
from sqltree.catalog.views import make_broken_view_error
from sqltree.engines.temp_tables import make_unique_name
from sqltree.errors import EngineError, SqltreeError
from sqltree.gc_tuning import raise_gc_threshold
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType
from sqltree.sql.dialects.engine_dialect import InlineColumns
lazy from sqltree.catalog.store import Catalog

# The other columns of `build_node_rows` are text.
_NUMERIC_NODE_COLUMNS = {
    "tree": "INTEGER",
    "node": "INTEGER",
    "parent": "INTEGER",
    "depth": "INTEGER",
    "children": "INTEGER",
    "rows": "DOUBLE",
}
_ARROW_TYPES = {"INTEGER": "int32", "DOUBLE": "float64", "VARCHAR": "large_string"}


def _generate_save_id() -> str:
    return f"s{token_hex(12)}"  # starts with a letter, because Spark infers the type of a partition value


class CatalogTransaction:
    """Validates changes to the catalog and collects their SQL statements, without executing any.

    Validation sees the catalog as it was before the transaction, and a rejected change needs no rollback.
    Inserts precede deletes, and a row in `versions` or `structures` follows everything that it refers to, so
    on an engine without transactions an interruption at any statement loses nothing. `exit_stack` holds the locks
    on the changed names and the uploaded rows, and must stay open until the statements have run.
    """

    def __init__(self, catalog: Catalog, exit_stack: ExitStack) -> None:
        if catalog.udf_installer.is_read_only():
            raise SqltreeError("The database is read-only. Open it for writing to change its models.")
        self.engine = catalog.engine
        self._catalog = catalog
        self._exit_stack = exit_stack
        self._dialect = catalog.engine.dialect
        self._insert_statements: list[str] = []
        self._udf_statements: list[str] = []
        # The new version and a view's name, by a query that must still run with that version's functions.
        self._view_by_probe: dict[str, tuple[ModelVersion, str]] = {}
        self._delete_statements: list[str] = []
        self.save_ids: list[str] = []  # of the versions that it saves
        self.replaced_model_names: list[str] = []  # the models that get another active version

    def build_statements(self) -> list[str]:
        """Return the collected statements in order, after any that create or migrate the catalog."""
        catalog = self._catalog
        statements = build_upgrade_statements(self._dialect, catalog.list_relations(), catalog.get_layout())
        if statements:
            statements += catalog.udf_installer.setup_ddl
        return [
            *statements,
            *self._insert_statements,
            *self._udf_statements,
            *self._view_by_probe,
            *self._delete_statements,
        ]

    def execute_statements(self) -> None:
        """Execute the result of `build_statements` in one transaction."""
        try:
            self.engine.execute_in_transaction(self.build_statements())
        except EngineError as error:
            if version_and_view := self._view_by_probe.get(error.sql):
                raise make_broken_view_error(*version_and_view, str(error)) from error
            raise

    def check_name_available(self, name: str, remedy_text: str, replace_existing: bool = False) -> None:
        """Raise SqltreeError if `name` is not a valid model name, or is in use and `replace_existing` is false.

        `remedy_text` is the last sentence of the message for a name that is in use.
        """
        validate_object_name(name, "mining model")
        if not replace_existing and (existing_version := self._catalog.find_version(name, load_models=False)):
            raise SqltreeError(f"There is already a mining model {existing_version.name!r}. {remedy_text}")

    @raise_gc_threshold()
    def save_version(
        self, model_version: ModelVersion, replace_existing: bool, release: Release = DEFAULT_RELEASE
    ) -> int:
        """Queue statements that save `model_version` as its model's newest version, and return the version number.

        Raise SqltreeError if the model exists and `replace_existing` is false. `release` says whether it becomes the
        active version. An untrained version that it replaces is deleted, and its number is reused.
        """
        self._lock_name(model_version.name, "mining model")
        remedy_text = "Pass replace=True, which keeps it as an earlier version."
        self.check_name_available(model_version.name, remedy_text, replace_existing)
        saved_versions = self._catalog.list_versions(model_version.name)
        name = saved_versions[0].name if saved_versions else model_version.name
        deleted_versions = [saved for saved in saved_versions if release.activate and not saved.is_trained]
        last_sequence, last_dropped_number = read_history(self._catalog, name)
        kept_numbers = (saved.version for saved in saved_versions if saved not in deleted_versions)
        model_version = replace(
            model_version,
            name=name,
            version=max([last_dropped_number, *kept_numbers]) + 1,
            revision=max((saved.revision for saved in saved_versions), default=0) + 1,
            id=_generate_save_id(),
            activation=last_sequence + 2,
        )
        self.save_ids.append(model_version.id)
        history_rows = [build_history_row(model_version, "save", last_sequence + 1, release)]
        if release.activate:
            history_rows.append(build_history_row(model_version, "activate", model_version.activation))
            self._install_version(model_version)
            if saved_versions and saved_versions[0].structure != model_version.structure:
                self._drop_implicit_structure(saved_versions[0])
        self._delete_rows("versions", (deleted.id for deleted in deleted_versions))
        for model in model_version.target_models:
            self._insert_nodes(model_version, model)
        self._insert_rows("history", history_rows)
        self._insert_rows(
            "versions", build_version_rows(model_version, self._redact_source(model_version.source))
        )
        return model_version.version

    def activate_version(self, name: str, version: VersionSelector) -> ModelVersion:
        """Queue statements that make `version` the active version of the model `name`, and return that version."""
        self._lock_name(name, "mining model")
        model_version = self._catalog.get_version(name, version)
        model_version.get_trained_models()  # raises if it is untrained
        last_sequence, _ = read_history(self._catalog, model_version.name)
        model_version = replace(model_version, activation=last_sequence + 1)
        self._install_version(model_version)
        self._insert_rows("history", [build_history_row(model_version, "activate", model_version.activation)])
        return model_version

    def drop_version(self, name: str, version: VersionSelector) -> ModelVersion:
        """Queue statements that delete the inactive `version` of the model `name`, and return that version."""
        self._lock_name(name, "mining model")
        model_version = self._catalog.get_version(name, version, load_models=False)
        if model_version.is_active:
            raise SqltreeError(
                f"Version {model_version.version} of the mining model {model_version.name!r} is active. Activate another "
                "first, or drop the whole model."
            )
        last_sequence, _ = read_history(self._catalog, model_version.name)
        self._insert_rows("history", [build_history_row(model_version, "drop", last_sequence + 1)])
        self._delete_rows("versions", [model_version.id])
        self._delete_rows("nodes", [model_version.id])
        self._drop_scoring_objects([model_version])
        return model_version

    def drop_model(self, name: str) -> None:
        """Queue statements that delete all versions of the model `name`, with their nodes, history and SQL functions."""
        self._lock_name(name, "mining model")
        current_version = self._catalog.get_version(name, load_models=False)
        saved_versions = self._catalog.list_versions(name)
        self._replace_udfs(current_version)  # no model is loaded, so nothing is installed
        self._delete_rows("versions", (saved_version.id for saved_version in saved_versions))
        self._drop_scoring_objects(saved_versions)
        # Selected by name, because an interrupted save can leave rows that have none in `versions`.
        for table, name_column in (("nodes", "model"), ("history", "name")):
            where_clause = f"WHERE {name_column} = {self._format_literal(current_version.name)}"
            id_rows = self._catalog.select_rows("DISTINCT id", table, where_clause)
            self._delete_rows(
                table, {*(save_id for (save_id,) in id_rows), *(saved.id for saved in saved_versions)}
            )
        for saved_version in {saved.structure: saved for saved in saved_versions}.values():
            self._drop_implicit_structure(saved_version)

    def save_structure(self, structure: MiningStructure, cases_query: str | None = None) -> None:
        """Queue statements that store `structure`, replacing any of the same name.

        The rows of `cases_query` are copied to a table as its data. Without `cases_query`, it is stored with no data.
        """
        self._lock_name(structure.name, "mining structure")
        cases_table_name = None
        if cases_query:
            cases_table_name = f"cases_{token_hex(8)}"
            self._insert_statements.append(
                f"CREATE TABLE {CATALOG_SCHEMA}.{cases_table_name}{self._dialect.table_properties_sql} AS {cases_query}"
            )
        structure_row = {
            "name": structure.name,
            "definition": structure.definition,
            "source": self._redact_source(structure.source),
            "cases": cases_table_name,
            "implicit": structure.is_implicit,
            "revision": 1
            + sum(
                saved_structure.revision for saved_structure in self._catalog.list_structures(structure.name)
            ),
            "id": _generate_save_id(),
        }
        self._insert_rows("structures", [structure_row])
        self.drop_structure(structure.name)  # deletes only the revisions that are already stored

    def drop_structure(self, name: str) -> None:
        """Queue statements that delete the stored revisions of the mining structure `name`, and their data tables."""
        structure_revisions = self._catalog.list_structure_revisions(name)
        self._delete_rows("structures", (structure_revision.id for structure_revision in structure_revisions))
        self._delete_statements += [
            f"DROP TABLE IF EXISTS {structure_revision.cases_table}"
            for structure_revision in structure_revisions
            if structure_revision.cases_table_name
        ]

    def _lock_name(self, name: str, object_type: str) -> None:
        """Validate `name`, and wait for other connections that are changing it, or upgrading the catalog."""
        validate_object_name(name, object_type)
        is_locked = self._acquire_lock(f"{CATALOG_SCHEMA} {object_type} {name.lower()}")
        # Reading the view `format` here would deadlock with a migration, which replaces it.
        if is_locked and "history" not in self._catalog.udf_installer.list_catalog_relations():
            self._acquire_lock(CATALOG_SCHEMA)

    def _acquire_lock(self, key: str) -> bool:
        """Wait for the lock `key`, and return False if the database has no such locks."""
        if is_locked := self._exit_stack.enter_context(self._catalog.engine.hold_lock(key)):
            self._catalog.invalidate_cache()
        return is_locked

    def _drop_implicit_structure(self, model_version: ModelVersion) -> None:
        """Drop the mining structure of `model_version` if CREATE MINING MODEL created it and no other model uses it."""
        if not model_version.structure:
            return
        for structure in self._catalog.list_structures(model_version.structure):
            if structure.is_implicit and {*self._catalog.list_model_names(structure.name)} <= {
                model_version.name
            }:
                self.drop_structure(structure.name)

    def _install_version(self, model_version: ModelVersion) -> None:
        """Queue statements that make the model's SQL functions apply `model_version`, unless that breaks a view."""
        catalog, installer = self._catalog, self._catalog.udf_installer
        installed_version = self._replace_udfs(model_version)
        if installed_version and model_version.target_models:
            self.replaced_model_names.append(model_version.name)
            views, load_installed = catalog.list_views(), partial(catalog.get_version, model_version.name)
            installer.check_labels(views, model_version, load_installed)
            view_by_probe = installer.check_views(views, model_version, installed_version, load_installed)
            self._view_by_probe |= {probe: (model_version, name) for probe, name in view_by_probe.items()}
        # The objects of the outgoing version stay, so that a query which is using them does not fail.
        self._drop_scoring_objects(
            [
                saved_version
                for saved_version in catalog.list_versions(model_version.name)
                if not saved_version.is_active and saved_version.id != model_version.id
            ]
        )

    def _drop_scoring_objects(self, model_versions: Sequence[ModelVersion]) -> None:
        """Queue statements that drop the internal objects which the SQL functions of `model_versions` used."""
        if prefixes := tuple(map(get_version_prefix, model_versions)):
            self._delete_statements += self._catalog.udf_installer.build_cleanup_statements(prefixes)

    def _replace_udfs(self, model_version: ModelVersion) -> ModelVersion | None:
        """Queue DDL for the SQL functions of `model_version`, and return the version whose functions they replace."""
        other_versions = {
            current_version.name: current_version
            for current_version in self._catalog.list_current_versions()
            if current_version.is_trained and current_version.is_active
        }
        installed_version = other_versions.pop(model_version.name, None)
        installer = self._catalog.udf_installer
        if model_version.target_models:
            installer.check_function_names(model_version, list(other_versions.values()))
        self._udf_statements += installer.build_replace_statements(model_version, installed_version)
        return installed_version

    def _insert_nodes(self, model_version: ModelVersion, model: ModelData) -> None:
        """Queue an INSERT of the nodes of `model`, one target's model in `model_version`, into the catalog's `nodes`
        table.
        """
        dialect = self._dialect
        node_rows = build_node_rows(model)
        nodes_relation = self._upload_columns(
            {
                column_name: (
                    _NUMERIC_NODE_COLUMNS.get(column_name, "VARCHAR"),
                    [node_row[column_name] for node_row in node_rows],
                )
                for column_name in node_rows[0]
            }
        )
        sql_by_column = {column_name: column_name for column_name in node_rows[0]} | {
            "distribution": dialect.parse_record_array("distribution", quote_distribution_fields(dialect)),
            "model": self._format_literal(model_version.name),
            "version": self._format_literal(model_version.version),
            "target": self._format_literal(model.target.name),
            "id": self._format_literal(model_version.id),
        }
        self._insert_statements.append(
            f"INSERT INTO {CATALOG_SCHEMA}.nodes ({', '.join(sql_by_column)}) "
            f"SELECT {', '.join(sql_by_column.values())} FROM {nodes_relation} AS new_nodes"
        )

    def _upload_columns(self, columns: InlineColumns) -> str:
        """Return a relation of the constant `columns` that lasts until the statements have run.

        A registered Arrow table is several times faster than literals, which the database must parse.
        """
        engine = self._catalog.engine
        if not engine.can_create_temp_tables():
            return self._dialect.build_inline_table(columns)
        arrays = {
            name: pa.array(values, _ARROW_TYPES[sql_type]) for name, (sql_type, values) in columns.items()
        }
        view_name = make_unique_name("nodes")
        engine.register(view_name, pa.table(arrays))
        self._exit_stack.callback(engine.unregister, view_name)
        return view_name

    def _insert_rows(self, table: str, rows: Sequence[Mapping[str, object]]) -> None:
        values_sql = ", ".join(f"({', '.join(map(self._format_literal, row.values()))})" for row in rows)
        self._insert_statements.append(
            f"INSERT INTO {CATALOG_SCHEMA}.{table} ({', '.join(rows[0])}) VALUES {values_sql}"
        )

    def _delete_rows(self, table: str, save_ids: Iterable[str]) -> None:
        if id_literals := [self._dialect.quote_string(save_id) for save_id in save_ids]:
            qualified_name = f"{CATALOG_SCHEMA}.{table}"
            # `history` may not exist until the migration has run.
            query = (
                build_layout_1_history(self._dialect)
                if table == "history"
                else f"SELECT * FROM {qualified_name}"
            )
            column_count = len(self._catalog.engine.describe_query(query))
            self._delete_statements += self._dialect.build_delete_statements(
                qualified_name, column_count, "id", id_literals
            )

    def _redact_source(self, source: str | None) -> str | None:
        return source and redact_credentials(source, self._dialect)

    def _format_literal(self, value: Any) -> str:
        """Return a SQL literal for None, a string, number, boolean or datetime, or for a dict as JSON text."""
        if value is None:
            return "NULL"
        if isinstance(value, datetime):
            return self._dialect.format_literal(str(value), DataType.TIMESTAMP)
        return self._dialect.format_literal(
            json.dumps(value) if isinstance(value, dict) else value, DataType.TEXT
        )
