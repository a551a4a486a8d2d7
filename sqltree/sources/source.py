"""`Source`: a SQL relation with typed columns, and the temporary views and files behind it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from sqltree.compile.naming import deduplicate_name
from sqltree.engines.base import Engine
from sqltree.errors import EngineError, SqltreeError, make_not_found_error
from sqltree.model.schema import DataType
from sqltree.sources.files.raw_text import RawTextCopies
from sqltree.sources.files.reader import FileScan
from sqltree.sources.files.text_columns import TextColumns
from sqltree.sources.frames.frame import Frame

_IDENTIFIER_PATTERN = r'(?:"(?:[^"]|"")+"|`(?:[^`]|``)+`|[\w$]+)'

# The keys are regular expressions for the type names that `Engine.describe_query` returns.
DATA_TYPES_BY_PATTERN = {
    r"FLOAT|DOUBLE": DataType.FLOAT,
    r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)": DataType.INTEGER,
    r"DECIMAL(\(\d+, ?-?\d+\))?": DataType.DECIMAL,
    r"BOOLEAN": DataType.BOOLEAN,
    r"VARCHAR|UUID|ENUM\(.*\)": DataType.TEXT,
    r"DATE": DataType.DATE,
    r"TIME": DataType.TIME,
    r"TIMESTAMP(_S|_MS)?": DataType.TIMESTAMP,
    r"TIMESTAMP_NS": DataType.TIMESTAMP_NS,
    r"TIMESTAMP WITH TIME ZONE": DataType.TIMESTAMP_TZ,
}


@dataclass(frozen=True)
class Column:
    """The name and SQL type of one column of a source."""

    name: str
    sql_type: str

    @property
    def data_type(self) -> DataType | None:
        """The `DataType` that corresponds to `sql_type`, or None if a tree cannot split on it (a list, for example)."""
        for type_name_pattern, data_type in DATA_TYPES_BY_PATTERN.items():
            if re.fullmatch(type_name_pattern, self.sql_type, re.DOTALL):
                return data_type
        return None


class LazyQuery:
    """A query, `sql`, that has not run yet. It can be the source of another operation on the same engine.

    `reads_temporary_data` means that it reads a data frame or other data that does not outlive this process.
    `frame` is set if it selects the columns and the row numbers of that data frame. `raw_text` is set if it
    selects the columns of a text file and those copies of them.
    """

    def __init__(
        self,
        engine: Engine,
        sql: str,
        reads_temporary_data: bool = False,
        frame: Frame | None = None,
        raw_text: RawTextCopies | None = None,
    ) -> None:
        self._sql = sql
        self._engine = engine
        self._reads_temporary_data = reads_temporary_data
        self._frame = frame
        self._raw_text = raw_text

    @property
    def sql(self) -> str:
        """The text of the query."""
        return self._raw_text.build_table_query(self._sql) if self._raw_text else self._sql


@dataclass(frozen=True)
class Source:
    """A table, view, query, file or data frame as a SQL relation, with its columns and any temporary view or file
    behind it.
    """

    sql: str  # a qualified name or a parenthesized query, with no alias
    description: str  # for messages, such as "the table 'loans'"
    columns: tuple[Column, ...]
    is_rescannable: bool  # a second scan is cheap and returns the same rows
    frame_view: str | None = None  # the name of the temporary view over a data frame
    file_scan: FileScan | None = None
    text_columns: TextColumns | None = None  # set for a file whose column types are inferred from text
    lazy_query: LazyQuery | None = None  # referenced so that its temporary data is not garbage collected
    frame: Frame | None = None  # the pandas, Polars or Arrow frame from which the rows come
    # In `sql` but not in `columns`: a row's position in `frame`, or the copies that `add_raw_text_copies` adds.
    hidden_columns: tuple[Column, ...] = ()
    # By SQL name, the exact names of the columns that differ only in letter case.
    original_names: Mapping[str, str] = field(default_factory=dict)
    name_parts: tuple[str, ...] | None = None  # the qualified name of a table or view
    # The sources that were joined to this one, and are released with it. Copies of a source share the list.
    dependencies: list[Source] = field(default_factory=list)

    @property
    def is_table(self) -> bool:
        """Whether the source is a database table, as opposed to a view, query, file or data frame."""
        return self.is_rescannable and not (self.file_scan or self.frame_view)

    @property
    def is_temporary(self) -> bool:
        """Whether `sql` reads data that does not outlive this process, and so cannot be stored in a view."""
        is_file_copy = self.file_scan and self.file_scan.remove_copy
        is_temporary_query = self.lazy_query and self.lazy_query._reads_temporary_data
        has_temporary_dependency = any(dependency.is_temporary for dependency in self.dependencies)
        return bool(self.frame_view or is_file_copy or is_temporary_query or has_temporary_dependency)

    def check_inferred_types(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return warning messages about a text file's skipped lines, and about uncertain type inference in the
        columns `names`.

        Raise SqltreeError instead if the type inferred for one of those columns is too ambiguous to use.
        """
        ambiguities_by_name = self.text_columns.ambiguities if self.text_columns else {}
        type_ambiguities = [
            ambiguities_by_name[column_name]
            for column_name in dict.fromkeys(names)
            if column_name in ambiguities_by_name
        ]
        for ambiguity in type_ambiguities:
            if ambiguity.is_fatal:
                raise SqltreeError(f"Cannot read {self.description}. {ambiguity.message}")
        file_warnings = self.file_scan.notes if self.file_scan else ()
        return (*file_warnings, *(ambiguity.message for ambiguity in type_ambiguities))

    def expose_hidden_columns(self) -> Source:
        """Return this source with its `hidden_columns` as the last of its `columns`."""
        return replace(self, columns=(*self.columns, *self.hidden_columns), hidden_columns=())

    def find_column(self, name: str) -> Column | None:
        """Return the column `name`, ignoring letter case and padding if there is no exact match, or None if it is absent.

        Raise SqltreeError if `name` matches several columns, and none exactly.
        """
        name = str(name)
        labeled_columns = [
            (self.original_names.get(column.name, column.name), column) for column in self.columns
        ]
        for label, column in labeled_columns:
            if name in (label, column.name):
                return column
        for label, column in labeled_columns:
            # Which of `t` and `T` has the suffix depends on their order, which may differ from that in training.
            if column.name in self.original_names and name == f"{label}_1":
                return column
        matches = {
            label: column
            for label, column in labeled_columns
            if label.strip().lower() == name.strip().lower()
        }
        if len(matches) > 1:
            raise SqltreeError(
                f"The name {name!r} matches the columns {' and '.join(map(repr, matches))} in {self.description}. "
                "Write one of them exactly."
            )
        return next(iter(matches.values()), None)

    def get_column(self, name: str) -> Column:
        """Return the column `name`, as `find_column` does. Raise SqltreeError if it is absent."""
        if column := self.find_column(name):
            return column
        raise make_not_found_error("column", name, (column.name for column in self.columns), self.description)

    def release_resources(self, engine: Engine) -> None:
        """Remove the temporary view of a data frame, or the converted copy of a file."""
        for dependency in self.dependencies:
            dependency.release_resources(engine)
        if self.frame_view:
            engine.unregister(self.frame_view)
        if self.file_scan and self.file_scan.remove_copy:
            self.file_scan.remove_copy()


def add_raw_text_copies(
    engine: Engine, source: Source, input_names: Iterable[str]
) -> tuple[Source, RawTextCopies | None]:
    """Return `source` with hidden copies of a text file's unparsed cells, and a description of those copies.

    `input_names` are the columns that the operation reads, if they exist. Any other source is returned with None.
    """
    if not (source.text_columns and source.text_columns.inferred_types):
        return source, None
    raw_text = RawTextCopies.create(
        engine,
        source.text_columns,
        [column.name for column in source.columns],
        {column.name for column in map(source.find_column, input_names) if column},
    )
    text_columns = raw_text.add_to_relation()
    hidden_columns = tuple(Column(alias, "VARCHAR") for alias in raw_text.aliases.values())
    return replace(
        source, sql=text_columns.sql, text_columns=text_columns, hidden_columns=hidden_columns
    ), raw_text


def split_qualified_name(name: str) -> list[str]:
    """Split `catalog.schema.table` into unquoted parts. Any other text is returned as a single part."""
    if not re.fullmatch(rf"\s*{_IDENTIFIER_PATTERN}(\s*\.\s*{_IDENTIFIER_PATTERN}){{0,2}}\s*", name):
        return [name]
    name_parts = re.findall(_IDENTIFIER_PATTERN, name)
    return [
        name_part[1:-1].replace(name_part[0] * 2, name_part[0]) if name_part[0] in '"`' else name_part
        for name_part in name_parts
    ]


def describe_source(engine: Engine, relation_sql: str, description: str, is_rescannable: bool) -> Source:
    """Look up the columns of the unaliased `relation_sql`, and return it as a `Source`.

    Duplicate column names get a numeric suffix. `description` names the source in error messages. `is_rescannable`
    says that a second scan is cheap and returns the same rows.
    """
    try:
        column_names_and_types = engine.describe_query(f"SELECT * FROM {relation_sql} AS source_rows")
    except EngineError as error:
        raise EngineError(f"Cannot read {description}: {error}", error.sql) from error
    columns = tuple(Column(column_name, sql_type) for column_name, sql_type in column_names_and_types)
    if len({column.name for column in columns}) < len(columns):  # DuckDB adds the suffixes itself
        used_names: set[str] = set()
        columns = tuple(replace(column, name=deduplicate_name(column.name, used_names)) for column in columns)
        column_list_sql = ", ".join(engine.dialect.quote_identifier(column.name) for column in columns)
        relation_sql = f"(SELECT * FROM {relation_sql} AS source_rows ({column_list_sql}))"
    return Source(relation_sql, description, columns, is_rescannable)


def build_replacing_select(
    engine: Engine, source: Source, replacement_sql_by_column: Mapping[str, str]
) -> str:
    """Return a SELECT of all the columns of `source`, some replaced by SQL expressions.

    `replacement_sql_by_column` maps a column's name to the expression to select in its place.
    """
    select_items = []
    for column in source.columns:
        quoted_column_name = engine.dialect.quote_identifier(column.name)
        is_replaced = column.name in replacement_sql_by_column
        select_items.append(
            f"{replacement_sql_by_column[column.name]} AS {quoted_column_name}"
            if is_replaced
            else quoted_column_name
        )
    return f"SELECT {', '.join(select_items)} FROM {source.sql} AS source_rows"
