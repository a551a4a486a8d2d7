"""Writing tables and views in Spark, which has no transactions."""

import re
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from sqltree.engines.spark import SparkEngine
from sqltree.engines.temp_tables import make_unique_name
from sqltree.engines.writers.base import Destination, RelationWriter, make_input_error
from sqltree.errors import EngineError

_ATOMIC_REPLACE_PROVIDERS = ("delta", "iceberg")


class SparkWriter(RelationWriter[SparkEngine]):
    """Replaces a relation in place where Spark can, which keeps its grants, and otherwise by renaming tables."""

    def _qualify_name(self, name_parts: Sequence[str]) -> list[str]:
        if len(name_parts) > 1:
            return list(name_parts)
        # A lookup of the bare name would find a temporary view first.
        [(catalog, schema)] = self._engine.fetch_all("SELECT current_catalog(), current_schema()")
        return [catalog, schema, *name_parts]

    def _find_relation_type(self, destination: Destination) -> str | None:
        if self._engine.find_relation(destination.parts) is None:
            return None
        return "VIEW" if self._describe_relation(destination).get("Type") == "VIEW" else "TABLE"

    def _replace_relation(self, destination: Destination, query: str) -> None:
        name, properties = self._quote_name(destination), self._describe_relation(destination)
        if self._is_named_in_plan(query, destination) or self._reads_directory(
            query, properties.get("Location")
        ):
            raise make_input_error(destination.name)
        provider = properties.get("Provider", "").lower()
        if destination.relation_type == "VIEW":
            self._engine.fetch_all(f"ALTER VIEW {name} AS\n{query}")
        elif provider in _ATOMIC_REPLACE_PROVIDERS:
            self._engine.fetch_all(f"CREATE OR REPLACE TABLE {name} USING {provider} AS\n{query}")
        else:
            self._swap_table(destination, query)

    def _swap_table(self, destination: Destination, query: str) -> None:
        """Replace the table `destination`, and drop the old one only once the new one has its name."""
        backup = destination._replace(parts=[*destination.parts[:-1], make_unique_name("backup")])
        with self._stage_relation(destination, query) as staged:
            try:
                self._rename_table(destination, backup)
                self._rename_table(staged, destination)
            except BaseException:
                if self._engine.find_relation(destination.parts) is None:
                    self._rename_table(backup, destination)
                raise
        self._engine.fetch_all(f"DROP TABLE {self._quote_name(backup)}")

    def _rename_table(self, table: Destination, renamed_table: Destination) -> None:
        # Spark rejects a catalog
        new_name = self._engine.dialect.quote_qualified_name(renamed_table.parts[-2:])
        self._engine.fetch_all(f"ALTER TABLE {self._quote_name(table)} RENAME TO {new_name}")

    def _describe_relation(self, destination: Destination) -> dict[str, str]:
        """Return the properties of `destination`, such as "Type" and "Location". They follow its columns' rows."""
        property_rows = self._engine.fetch_all(f"DESCRIBE TABLE EXTENDED {self._quote_name(destination)}")
        return {property_name: value for property_name, value, _ in property_rows}

    def _is_named_in_plan(self, query: str, destination: Destination) -> bool:
        """Return whether the analyzed plan of `query`, which qualifies every table and view, names `destination`."""
        explain_sql = f"EXPLAIN EXTENDED SELECT * FROM (\n{query}\n)"
        plan = "\n".join(text for (text,) in self._engine.fetch_all(explain_sql))
        if not plan.startswith("== Parsed Logical Plan =="):  # EXPLAIN returns an error as rows of text
            raise EngineError(plan, explain_sql)
        name_pattern = re.escape(".".join(destination.parts[-2:]))
        return bool(re.search(rf"(?<!\w){name_pattern}(?![\w#])", plan.replace("`", ""), re.IGNORECASE))

    def _reads_directory(self, query: str, directory_uri: str | None) -> bool:
        """Return whether `query` reads a file under `directory_uri` by its path."""
        return directory_uri is not None and any(
            unquote(urlsplit(file_uri).path).startswith(f"{unquote(urlsplit(directory_uri).path)}/")
            for file_uri in self._engine.session.sql(query).inputFiles()
        )
