"""`ExportTable`, the rows and column types of one table of an exported model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqltree.model.schema import Value


@dataclass(frozen=True)
class ExportTable:
    """One table of an exported model. Its `rows` have no NULL.

    Attributes:
        name: Unique among the tables of a model.
        column_types: DuckDB's type name for each column, by a name that needs no quotes in any dialect.
        index_columns: The columns by which the query looks up rows, if an index speeds that up.
    """

    name: str
    column_types: Mapping[str, str]
    rows: Sequence[tuple[Value, ...]]
    index_columns: tuple[str, ...] = ()
