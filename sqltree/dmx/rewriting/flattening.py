"""SELECT FLATTENED, which unnests an array of records into a row for each record and a column for each field."""

from collections.abc import Sequence

from sqltree.dmx.parsing.tokenizer import Token, wrap_output
from sqltree.dmx.records import NestedQuery, NestedTable, RecordType
from sqltree.dmx.rewriting.content import DISTRIBUTION_COLUMN, DISTRIBUTION_TYPE
from sqltree.sql.dialects import EngineDialect


class RecordArrayColumns:
    """Tracks by name which columns of one statement are arrays of records."""

    def __init__(self, dialect: EngineDialect) -> None:
        self._dialect = dialect
        self._type_by_column: dict[bytes, RecordType] = {}
        self._aliases: set[str] = set()
        self.register_column(DISTRIBUTION_COLUMN, DISTRIBUTION_TYPE)

    def _normalize_name(self, column_name: str) -> bytes:
        """Return `column_name` in lower case, truncated as the database truncates identifiers."""
        return column_name.lower().encode()[: self._dialect.max_identifier_bytes]

    def register_column(self, column_name: str, record_type: RecordType, is_alias: bool = False) -> None:
        """Record that `column_name` is an array of records. An alias prefixes the names of its flattened fields."""
        self._type_by_column[self._normalize_name(column_name)] = record_type
        if is_alias:
            self._aliases.add(column_name.lower())

    def find_record_type(self, column_name: str) -> RecordType | None:
        """Return the type that is registered for `column_name`, or None for any other column."""
        return self._type_by_column.get(self._normalize_name(column_name))

    def attach_record_types(self, query: str) -> str:
        """Return `query` with the types of the statement's nested tables, for a command that reads them."""
        nested_query = NestedQuery(query)
        nested_query.record_types = {
            name.decode(errors="ignore"): record_type for name, record_type in self._type_by_column.items()
        }
        return nested_query

    def flatten_select(self, tokens: Sequence[Token], column_names: Sequence[str]) -> None:
        """Wrap the SELECT in `tokens`, in place, in a query that unnests its arrays of records to one row per record.

        `column_names` are the SELECT's result columns. Nothing changes if none is registered as an array of records.
        """
        dialect = self._dialect
        used_names = set(map(str.lower, column_names))
        positional_aliases = [f"column_{column_index}" for column_index in range(len(column_names))]
        select_items, array_length_sqls = [], []
        for alias, column_name in zip(positional_aliases, column_names, strict=True):
            record_type = self.find_record_type(column_name)
            if record_type is None:
                select_items.append(f"{alias} AS {dialect.quote_identifier(column_name)}")
                continue
            array_length_sqls.append(dialect.count_records(alias))
            for field_name in record_type.fields:
                needs_prefix = column_name.lower() in self._aliases or field_name.lower() in used_names
                output_name = f"{column_name}.{field_name}" if needs_prefix else field_name
                used_names.add(output_name.lower())
                value_sql = NestedTable(alias, record_type).extract_field(
                    "record_position", field_name, dialect
                )
                select_items.append(f"{value_sql} AS {dialect.quote_identifier(output_name)}")
        if not array_length_sqls:
            return
        # At least one position, so that a row with an empty array is kept, with NULL fields.
        position_series_sql = dialect.build_series("1", f"(greatest({', '.join(array_length_sqls)}, 1) + 1)")
        wrap_output(
            tokens,
            f"SELECT {', '.join(select_items)} FROM (SELECT *, {position_series_sql} AS record_position FROM (",
            f") AS nested_rows ({', '.join(positional_aliases)})) AS flattened_rows",
        )
