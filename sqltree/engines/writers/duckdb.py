"""Writing tables and views in DuckDB, whose query plans name the tables and files that they read."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlglot import TokenType

from sqltree.engines.duckdb import DuckDBEngine
from sqltree.engines.writers.base import (
    Destination,
    RelationWriter,
    make_input_error,
    make_unknown_inputs_error,
)
from sqltree.errors import EngineError, SqltreeError

# Table functions whose first argument is a path, a glob pattern or a list of those.
_FILE_READER_PATTERN = (
    r"read_(csv|json|ndjson|parquet|text|blob|xlsx)\w*|parquet_\w+|(delta|iceberg)_scan|st_read"
)
# Table functions that read neither a table nor a file.
_GENERATOR_PATTERN = (
    r"range|generate_series|unnest|repeat\w*|glob|json_(each|tree)|\w*(arrow|pandas)_scan|(duckdb|pragma)_\w+"
)
_NAME_PART_PATTERN = r'"(?:[^"]|"")*"|[^".,]+'


class DuckDBWriter(RelationWriter[DuckDBEngine]):
    """Writes with CREATE OR REPLACE, which is atomic. DuckDB has no grants."""

    def list_database_files(self) -> list[str]:
        database_rows = self._engine.fetch_all("SELECT path FROM duckdb_databases() WHERE path IS NOT NULL")
        return [path + suffix for (path,) in database_rows for suffix in ("", ".wal")]

    def list_input_files(self, query: str) -> list[str]:
        scans = self._list_scans(query)
        _check_table_functions(scans)
        if not any(
            re.fullmatch(_FILE_READER_PATTERN, scan.get("Function", ""), re.IGNORECASE) for scan in scans
        ):
            return []
        try:
            [(_, bound_sql)] = self._explain_query(query, "SQL")
        except EngineError as error:
            raise make_unknown_inputs_error(str(error)) from error
        return [
            path
            for pattern in self._iter_file_patterns(bound_sql)
            if "://" not in pattern.removeprefix("file://")
            for suffix in ("", "/**")  # a reader also accepts a directory
            for (path,) in self._engine.fetch_all(
                f"FROM glob({self._engine.dialect.quote_string(pattern + suffix)})"
            )
        ]

    def _qualify_name(self, name_parts: Sequence[str]) -> list[str]:
        [(catalog, schema, search_path)] = self._engine.fetch_all(
            "SELECT current_database(), current_schema(), current_setting('search_path')"
        )
        if len(name_parts) != 2:
            return [catalog, schema, *name_parts][-3:]
        # The qualifier is a catalog or a schema, and the search path supplies the other.
        qualifier, name = name_parts[0].lower(), name_parts[1]
        path_entries = [
            (catalog.lower(), *_split_name(entry))[-2:]
            for entry in re.findall(rf"(?:{_NAME_PART_PATTERN}|\.)+", search_path)
        ]
        schemas = self._engine.fetch_all(
            "SELECT lower(database_name), lower(schema_name) FROM duckdb_schemas()"
        )
        as_schema = next(
            (entry for entry in path_entries if entry[1] == qualifier), (catalog.lower(), qualifier)
        )
        if all(catalog_name != qualifier for catalog_name, _ in schemas):
            return [*as_schema, name]
        if as_schema in schemas:
            raise SqltreeError(
                f"{name_parts[0]!r} is both a database and a schema. Write database.schema.{name}."
            )
        return [*next((entry for entry in path_entries if entry[0] == qualifier), (qualifier, "main")), name]

    def _find_relation_type(self, destination: Destination) -> str | None:
        for relation in self._engine.list_relations():
            if _fold_case(relation[:3]) == _fold_case(destination.parts):
                return "TABLE" if relation.is_table else "VIEW"
        return None

    def _create_relation(self, destination: Destination, query: str) -> None:
        if destination.relation_type == "VIEW":
            self._write_view("CREATE", destination, query)
        else:
            super()._create_relation(destination, query)

    def _replace_relation(self, destination: Destination, query: str) -> None:
        if destination.relation_type == "VIEW":
            self._write_view("CREATE OR REPLACE", destination, query)
            return
        scans = self._list_scans(query)
        _check_table_functions(scans)
        table_names = _get_table_names(scans)
        if self._engine.is_configuration_locked():  # the optimizer may have removed a scan
            table_names |= {_split_name(name) for name in self._engine.list_referenced_tables(query)}
        if any(_fold_case(destination.parts[-len(name) :]) == name for name in table_names):
            raise make_input_error(destination.name)
        self._engine.fetch_all(f"CREATE OR REPLACE TABLE {self._quote_name(destination)} AS\n{query}")

    def _write_view(self, create_keywords: str, destination: Destination, query: str) -> None:
        """Run `create_keywords` VIEW, and roll it back unless the view reads the same tables as `query`.

        A view resolves names in its own schema first, where they can mean another table or the view itself.
        """
        view_name = self._quote_name(destination)
        is_in_current_schema = _fold_case(destination.parts) == _fold_case(
            self._qualify_name(destination.parts[-1:])
        )
        table_names = None if is_in_current_schema else _get_table_names(self._list_scans(query))
        with self._engine.open_atomic_block():
            self._engine.fetch_all(f"{create_keywords} VIEW {view_name} AS\n{query}")
            try:
                self._engine.describe_query(f"FROM {view_name}")
            except EngineError as error:
                if "infinite recursion" in str(error):
                    raise make_input_error(destination.name) from error
                raise
            if table_names is not None and table_names != _get_table_names(
                self._list_scans(f"FROM {view_name}")
            ):
                raise SqltreeError(
                    f"The view {destination.name!r} would read a table of its own schema in place of the source. "
                    "Qualify the source's name with its schema."
                )

    # Query plans

    def _list_scans(self, query: str) -> list[dict[str, Any]]:
        """Return the details of each operator in the plan of `query` that scans a table or a table function."""
        operators = [
            operator for _, plan in self._explain_query(query, "FORMAT json") for operator in json.loads(plan)
        ]
        for operator in operators:
            operators += operator["children"]
        return [
            operator["extra_info"]
            for operator in operators
            if operator["extra_info"].keys() & {"Table", "Function"}
        ]

    def _explain_query(self, query: str, explain_option: str) -> list[tuple[Any, ...]]:
        self._engine.describe_query(query)  # unlike EXPLAIN, this fails without aborting a transaction
        with self._disable_optimizer():
            return self._engine.fetch_all(f"EXPLAIN ({explain_option})\n{query}")

    @contextmanager
    def _disable_optimizer(self) -> Iterator[None]:
        """Stop this connection, if its configuration is unlocked, from removing scans that statistics can answer."""
        [(is_enabled,)] = self._engine.fetch_all("SELECT current_setting('enable_optimizer')")
        if not is_enabled or self._engine.is_configuration_locked():
            yield
            return
        try:
            self._engine.fetch_all("SET SESSION enable_optimizer = false")
            yield
        finally:
            self._engine.fetch_all("RESET SESSION enable_optimizer")

    def _iter_file_patterns(self, bound_sql: str) -> Iterator[str]:
        """Yield the strings in the first argument of each file reader in `bound_sql`, the output of EXPLAIN (SQL)."""
        tokens = iter(self._engine.dialect.tokenize_sql(bound_sql))
        for token in tokens:
            if token.token_type is TokenType.STRING or not re.fullmatch(_FILE_READER_PATTERN, token.text):
                continue
            depth = 0
            for argument_token in tokens:
                token_type = argument_token.token_type
                depth += token_type in (TokenType.L_PAREN, TokenType.L_BRACKET)
                depth -= token_type in (TokenType.R_PAREN, TokenType.R_BRACKET)
                if depth <= 0 or (depth == 1 and token_type is TokenType.COMMA):
                    break
                if token_type is TokenType.STRING:
                    yield argument_token.text


def _check_table_functions(scans: Sequence[dict[str, Any]]) -> None:
    """Raise SqltreeError if one of `scans` calls a table function whose inputs the plan does not show."""
    for scan in scans:
        if "Table" not in scan and not re.fullmatch(
            f"{_FILE_READER_PATTERN}|{_GENERATOR_PATTERN}", scan["Function"], re.IGNORECASE
        ):
            raise make_unknown_inputs_error(f"it calls {scan['Function'].lower()}")


def _get_table_names(scans: Sequence[dict[str, Any]]) -> set[tuple[str, ...]]:
    return {_split_name(scan["Table"]) for scan in scans if "Table" in scan}


def _split_name(qualified_name: str) -> tuple[str, ...]:
    """Return the unquoted, lower-case components of `qualified_name`, as DuckDB prints it."""
    return _fold_case(
        [
            part[1:-1].replace('""', '"') if part.startswith('"') else part
            for part in re.findall(_NAME_PART_PATTERN, qualified_name)
        ]
    )


def _fold_case(name_parts: Sequence[str]) -> tuple[str, ...]:
    return tuple(part.lower() for part in name_parts)
