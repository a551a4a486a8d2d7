"""Carrying a text file's cells through a query, so that they can be output as they were written."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Self

from sqltree.compile.naming import find_unused_prefix
from sqltree.engines.base import Engine
from sqltree.sources.files.text_columns import TextColumns
from sqltree.sql.dialects import EMBEDDED_DIALECT


@dataclass(frozen=True)
class RawTextCopies:
    """Extra columns that hold the unparsed text of `text_columns`, and the queries that select one or the other.

    Each `query` argument selects both the parsed columns and the copies. No result includes the copies.
    """

    text_columns: TextColumns
    aliases: dict[str, str]  # by column name: the name of its copy
    raw_in_tables: Collection[str]  # the columns that are text in every output, since parsing would lose some
    raw_in_csv: Collection[str]  # the columns that a CSV output has as written

    @classmethod
    def create(
        cls,
        engine: Engine,
        text_columns: TextColumns,
        column_names: Iterable[str],
        input_names: Collection[str],
    ) -> Self:
        """Return copies of `text_columns`, with names that are not among `column_names`.

        `input_names` are the columns that the operation reads. They keep their types in a table, and are written to a
        CSV in a locale-independent format.
        """
        names, prefix = list(text_columns.inferred_types), find_unused_prefix(column_names, "raw_text_")
        unread_names = [name for name in names if name not in input_names]
        return cls(
            text_columns,
            {name: f"{prefix}{column_index}" for column_index, name in enumerate(names)},
            text_columns.find_rewritten_columns(engine, unread_names),
            {*unread_names, *filter(text_columns.is_readable_without_options, names)},
        )

    def ignore_copy(self, name: str) -> Self:
        """Return an instance that never selects the copy of the column `name`, because the query changes its values."""
        inferred_types = {
            key: value for key, value in self.text_columns.inferred_types.items() if key != name
        }
        return replace(
            self,
            text_columns=replace(self.text_columns, inferred_types=inferred_types),
            raw_in_csv=set(self.raw_in_csv) - {name},
        )

    def add_to_relation(self) -> TextColumns:
        """Return `text_columns` over a relation that has the copies as its last columns."""
        quote = EMBEDDED_DIALECT.quote_identifier
        select_list = ", ".join(f"{quote(name)} AS {alias}" for name, alias in self.aliases.items())
        return replace(
            self.text_columns, raw_sql=f"(SELECT *, {select_list} FROM {self.text_columns.raw_sql})"
        )

    def build_table_query(self, query: str) -> str:
        """Return the rows of `query` for a data frame, a table or a typed file format."""
        return self._select_raw_text(query, self.raw_in_tables)

    def build_csv_query(self, query: str) -> str:
        """Return the rows of `query` for a CSV file."""
        return self._select_raw_text(query, self.raw_in_csv)

    def build_text_columns(self, query: str) -> TextColumns:
        """Return the rows of `query` as the input of another operation, which parses them as it would the file."""
        raw_query = self._select_raw_text(query, self.text_columns.inferred_types)
        return replace(self.text_columns, raw_sql=f"({raw_query})")

    def _select_raw_text(self, query: str, raw_names: Collection[str]) -> str:
        """Return `query` without the copies, and with each of the columns `raw_names` replaced by its copy."""
        replace_list = ", ".join(
            f"{alias} AS {EMBEDDED_DIALECT.quote_identifier(name)}"
            for name, alias in self.aliases.items()
            if name in raw_names
        )
        replace_clause = f" REPLACE ({replace_list})" if replace_list else ""
        return f"SELECT * EXCLUDE ({', '.join(self.aliases.values())}){replace_clause} FROM (\n{query}\n)"
