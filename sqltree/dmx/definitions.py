"""Definitions of mining models and mining structures, and their JSON form in the catalog.

The keys that `to_dict` writes are a released format. They are independent of the field names and must not
change.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from sqltree.catalog.schema import MiningStructure, ModelVersion
from sqltree.dmx.records import RecordType
from sqltree.errors import SqltreeError, make_not_found_error

# The SQL type (by DuckDB's name) of each DMX column type.
SQL_TYPE_BY_DMX_TYPE = {
    "LONG": "BIGINT",
    "DOUBLE": "DOUBLE",
    "TEXT": "VARCHAR",
    "BOOLEAN": "BOOLEAN",
    "DATE": "TIMESTAMP",
}


@dataclass(frozen=True)
class MiningColumn:
    """A declared column of a mining structure or model, such as `age LONG CONTINUOUS PREDICT`."""

    name: str
    dmx_type: str  # a key of SQL_TYPE_BY_DMX_TYPE, or TABLE
    # KEY, DISCRETE, CONTINUOUS, ORDERED, CYCLICAL, DISCRETIZED or TABLE; IGNORE for a nested column that a model omits
    content_type: str
    bucket_count: int | None = None  # set only for a DISCRETIZED column
    usage: str | None = None  # PREDICT or PREDICT_ONLY for a target
    structure_column: str | None = None  # the structure's column that a model's column reads, if not `name`
    flags: tuple[str, ...] = ()  # such as NOT NULL or REGRESSOR
    nested_columns: tuple[MiningColumn, ...] = ()  # of a TABLE
    filter_sql: str | None = None  # selects the rows of a TABLE that a model trains on

    @property
    def record_type(self) -> RecordType:
        """The type of the rows of a TABLE."""
        return RecordType(
            {column.name: SQL_TYPE_BY_DMX_TYPE[column.dmx_type] for column in self.nested_columns}
        )

    @property
    def nested_key(self) -> MiningColumn:
        """The KEY column of a TABLE."""
        return next(column for column in self.nested_columns if column.content_type == "KEY")

    @property
    def is_existence_only(self) -> bool:
        """Whether a model sees only if this column, which is not a KEY or a TABLE, is NULL."""
        return "MODEL_EXISTENCE_ONLY" in self.flags and self.content_type not in ("KEY", "TABLE")

    def to_dict(self) -> dict[str, Any]:
        optional_items = {
            "flags": list(self.flags),
            "columns": [column.to_dict() for column in self.nested_columns],
            "filter": self.filter_sql,
        }
        return {
            "name": self.name,
            "type": self.dmx_type,
            "content": self.content_type,
            "buckets": self.bucket_count,
            "usage": self.usage,
            "origin": self.structure_column,
        } | {key: value for key, value in optional_items.items() if value}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            name=stored["name"],
            dmx_type=stored["type"],
            content_type=stored["content"],
            bucket_count=stored.get("buckets"),
            usage=stored.get("usage"),
            structure_column=stored.get("origin"),
            flags=tuple(stored.get("flags", ())),
            nested_columns=tuple(map(cls.from_dict, stored.get("columns", ()))),
            filter_sql=stored.get("filter"),
        )


@dataclass(frozen=True)
class SourceBinding:
    """Where INSERT read a structure's cases. The keys of both mappings are the names of the structure's columns."""

    query: str | None  # a query, table name, file path or SHAPE; None if it seemed to hold a credential
    source_columns: dict[str, str]
    # For each TABLE, the source's nested table, in which the declared columns are synonyms.
    record_types: dict[str, RecordType] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        tables = {
            name: {"types": dict(record_type.fields), "columns": dict(record_type.synonyms)}
            for name, record_type in self.record_types.items()
        }
        return {"query": self.query, "columns": self.source_columns, "tables": tables}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        record_types = {
            name: RecordType(table["types"]).rename_fields(table["columns"])
            for name, table in stored["tables"].items()
        }
        return cls(stored["query"], stored["columns"], record_types)


@dataclass(frozen=True)
class StructureDefinition:
    """The columns of a mining structure (a dataset that models share) and the size of its held-out test set.

    If both `holdout_percent` and `holdout_case_count` are set, the one that holds out fewer rows applies.
    """

    columns: tuple[MiningColumn, ...]
    holdout_percent: float | None = None
    holdout_case_count: int | None = None
    seed: int = 0
    binding: SourceBinding | None = None  # of the last INSERT

    def to_dict(self) -> dict[str, Any]:
        return {
            "columns": [column.to_dict() for column in self.columns],
            "holdout_percent": self.holdout_percent,
            "holdout_cases": self.holdout_case_count,
            "seed": self.seed,
        } | ({"binding": self.binding.to_dict()} if self.binding else {})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            columns=tuple(map(MiningColumn.from_dict, stored["columns"])),
            holdout_percent=stored.get("holdout_percent"),
            holdout_case_count=stored.get("holdout_cases"),
            seed=stored.get("seed", 0),
            binding=SourceBinding.from_dict(stored["binding"]) if "binding" in stored else None,
        )


@dataclass(frozen=True)
class UsingClause:
    """`USING algorithm (name = value, ...)`. The parameter names are in lower case."""

    algorithm: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelDefinition:
    """The algorithm, parameters and training data of a mining model, stored so that it can be retrained.

    A model with declared columns has `columns`. A short-form model (`CREATE MINING MODEL ... AS query`) has a
    `source_query` instead.
    """

    using: UsingClause = field(default_factory=UsingClause)
    columns: tuple[MiningColumn, ...] = ()
    allows_drillthrough: bool = False  # whether `model.CASES` may be queried
    filter_sql: str | None = None  # a predicate on the structure's columns
    source_query: str | None = None  # a query, a table name or a file path
    is_query_withheld: bool = False  # `source_query` was not stored because it contained a credential
    has_declared_types: bool = False  # if so, inputs are cast to the declared types before scoring
    bucket_edges: dict[str, list[float]] = field(default_factory=dict)  # by DISCRETIZED column, once trained

    @property
    def target_names(self) -> tuple[str, ...]:
        """The names of the columns marked PREDICT or PREDICT_ONLY."""
        return tuple(column.name for column in self.columns if column.usage)

    @property
    def key_columns(self) -> list[MiningColumn]:
        return [column for column in self.columns if column.content_type == "KEY"]

    @property
    def nested_tables(self) -> list[MiningColumn]:
        return [column for column in self.columns if column.nested_columns]

    def to_dict(self) -> dict[str, Any]:
        return {
            "using": {"algorithm": self.using.algorithm, "parameters": self.using.parameters},
            "columns": [column.to_dict() for column in self.columns],
            "drillthrough": self.allows_drillthrough,
            "filter": self.filter_sql,
            "query": self.source_query,
            "query_withheld": self.is_query_withheld,
            "declared": self.has_declared_types,
            "edges": self.bucket_edges,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            using=UsingClause(stored["using"].get("algorithm"), stored["using"].get("parameters", {})),
            columns=tuple(map(MiningColumn.from_dict, stored["columns"])),
            allows_drillthrough=stored.get("drillthrough", False),
            filter_sql=stored.get("filter"),
            source_query=stored.get("query"),
            is_query_withheld=stored.get("query_withheld", False),
            has_declared_types=stored.get("declared", False),
            bucket_edges=stored.get("edges", {}),
        )


def read_model_definition(model_version: ModelVersion) -> ModelDefinition:
    """Return the stored definition of `model_version`, or an empty one if it was saved without any."""
    if model_version.definition is None:
        return ModelDefinition()
    with _translate_damage("model", model_version.name):
        return ModelDefinition.from_dict(model_version.definition)


def read_structure_definition(structure: MiningStructure) -> StructureDefinition:
    """Return the stored definition of `structure`. Raise SqltreeError if it is damaged."""
    with _translate_damage("structure", structure.name):
        return StructureDefinition.from_dict(structure.definition)


@contextmanager
def _translate_damage(object_type: str, name: str) -> Iterator[None]:
    """Re-raise the errors of reading a malformed definition as a SqltreeError that names the object."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise SqltreeError(
            f"The mining {object_type} {name!r} is damaged. Restore it, or DROP MINING {object_type.upper()}."
        ) from error


def read_trainable_definition(model_version: ModelVersion) -> ModelDefinition:
    """Return the stored algorithm, parameters and columns of `model_version`, for retraining it.

    Raise SqltreeError if it has no training source (a mining structure or a query), as for an imported model.
    """
    definition = read_model_definition(model_version)
    has_source = definition.source_query or definition.is_query_withheld or model_version.structure
    if not (model_version.definition and has_source):
        raise SqltreeError(
            f"The mining model {model_version.name!r} was saved or imported already trained, so there is no "
            "definition to train again. Use CREATE OR REPLACE MINING MODEL, or DROP MINING MODEL."
        )
    return definition


def get_mining_column(columns: Sequence[MiningColumn], name: str, owner_description: str) -> MiningColumn:
    """Return the one of `columns` called `name`, ignoring case, or raise `SqltreeError`.

    `owner_description`, such as "the model", says in the error message where the column was looked up.
    """
    for column in columns:
        if column.name.lower() == name.lower():
            return column
    raise make_not_found_error("column", name, (column.name for column in columns), owner_description)
