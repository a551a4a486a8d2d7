"""The interface of a model's tables, such as `.CONTENT`, in a FROM clause."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.records import NestedTable, RecordType
from sqltree.sql.dialects import EngineDialect

# Consumes the arguments of a call, and returns its SQL.
type ModelTableFunction = Callable[[TokenStream], str | NestedTable]


@dataclass
class ModelTable(ABC):
    """A table that a model or structure provides, with the DMX functions that a SELECT from it can call."""

    alias: str
    dialect: EngineDialect
    # The SQL of the columns that functions read and that `*` must not return, by name.
    hidden_columns: dict[str, str] = field(default_factory=dict, init=False)

    @property
    @abstractmethod
    def column_names(self) -> list[str]:
        """The names of the columns, as they are written in quotes."""

    @property
    @abstractmethod
    def functions(self) -> Mapping[str, ModelTableFunction]:
        """The DMX functions of this table, by upper-case name."""

    @property
    def record_types(self) -> Mapping[str, RecordType]:
        """The type of each column that is a nested table, by name."""
        return {}

    @property
    def nested_tables(self) -> dict[str, NestedTable]:
        """The columns that are nested tables, by name."""
        return {
            name: NestedTable(self.qualify_column(name), type_) for name, type_ in self.record_types.items()
        }

    @abstractmethod
    def build_query(self) -> str:
        """Return the table's query. Call this after all functions, which determine `hidden_columns`."""

    def qualify_column(self, name: str) -> str:
        """Return SQL that reads this table's column `name`."""
        return self.dialect.quote_qualified_name([self.alias, name])

    def add_hidden_column(self, name: str, sql: str) -> str:
        """Make the query select `sql` as the hidden column `name`, and return SQL that reads that column."""
        self.hidden_columns[name] = sql
        return self.qualify_column(name)
