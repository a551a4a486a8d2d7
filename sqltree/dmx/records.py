"""Nested tables, which are arrays of records in SQL."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from sqltree.errors import make_not_found_error
from sqltree.model.schema import DataType
from sqltree.sources.coercion import SQL_TYPES
from sqltree.sql.dialects import EngineDialect


@dataclass(frozen=True)
class RecordType:
    """The columns of a nested table. Its SQL type is not enough, because JSONB does not list them."""

    fields: Mapping[str, str]  # SQL types, by name
    synonyms: Mapping[str, str] = field(default_factory=dict)  # field names, by another name
    has_only_synonyms: bool = False  # if set, a field cannot be found by its own name

    @classmethod
    def from_data_types(cls, data_types: Mapping[str, DataType | None]) -> Self:
        """Return the type with fields of `data_types`, where None stands for a type that is read as text."""
        sql_types = SQL_TYPES | {DataType.INTEGER: "BIGINT"}
        return cls({name: sql_types[data_type or DataType.TEXT] for name, data_type in data_types.items()})

    @property
    def field_by_name(self) -> dict[str, str]:
        """The field that each name refers to."""
        return {name: name for name in self.fields if not self.has_only_synonyms} | dict(self.synonyms)

    def rename_fields(self, source_names: Mapping[str, str]) -> RecordType:
        """Return this type with only the fields `source_names.values()`, each found under its key."""
        synonyms = {name: self.get_field(source_name) for name, source_name in source_names.items()}
        return RecordType(self.fields, synonyms, has_only_synonyms=True)

    def find_field(self, name: str) -> str | None:
        """Return the exact name of the field that is called `name` in any letter case, or None if there is none."""
        matches = (
            field_name for key, field_name in self.field_by_name.items() if key.lower() == name.lower()
        )
        return next(matches, None)

    def get_field(self, name: str) -> str:
        """Return the exact name of the field `name`. Raise SqltreeError if there is none."""
        if field_name := self.find_field(name):
            return field_name
        raise make_not_found_error("column", name, self.field_by_name, "the nested table")

    def read_field(self, field_name: str, dialect: EngineDialect) -> str:
        """Return SQL for the field `field_name` of the current record of a filter or sort."""
        return dialect.read_record_field(dialect.quote_identifier(field_name), self.fields[field_name])

    def read_fields(self, dialect: EngineDialect) -> dict[str, str]:
        """Return SQL for each field of the current record, by quoted name."""
        return {dialect.quote_identifier(name): self.read_field(name, dialect) for name in self.fields}


@dataclass(frozen=True)
class NestedTable:
    """A SQL expression whose value is an array of records. NULL stands for an empty array."""

    sql: str
    record_type: RecordType

    def filter_records(self, condition_sql: str, dialect: EngineDialect) -> NestedTable:
        """Return the records that meet `condition_sql`."""
        fields = self.record_type.read_fields(dialect)
        return NestedTable(dialect.select_records(self.sql, fields, condition_sql), self.record_type)

    def build_exists_predicate(self, dialect: EngineDialect) -> str:
        """Return a predicate that is true if there is a record, and otherwise false."""
        return f"(coalesce({dialect.count_records(self.sql)}, 0) > 0)"

    def extract_field(self, position_sql: str, field_name: str, dialect: EngineDialect) -> str:
        """Return SQL for a field of the record at the 1-based `position_sql`, which is NULL if there is none."""
        type_name = dialect.get_type_name(self.record_type.fields[field_name])
        return dialect.extract_record_field(
            self.sql, position_sql, dialect.quote_identifier(field_name), type_name
        )


class NestedQuery(str):
    """The text of a query, with the type of each of its nested tables in `record_types`, by lower-case name."""

    record_types: Mapping[str, RecordType]


def find_source_record_type(source_text: str, column_name: str) -> RecordType | None:
    """Return the type of the nested table `column_name` of a source, if the statement that made it knew the type."""
    return source_text.record_types.get(column_name.lower()) if isinstance(source_text, NestedQuery) else None
