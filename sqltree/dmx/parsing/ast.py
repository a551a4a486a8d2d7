"""Syntax nodes of the mining commands. Queries have none: they are rewritten as tokens."""

from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any, Literal

from sqltree.catalog.schema import VersionSelector
from sqltree.dmx.definitions import MiningColumn, StructureDefinition, UsingClause
from sqltree.dmx.parsing.tokenizer import Token

type MiningObjectType = Literal["MODEL", "STRUCTURE"]


@dataclass(frozen=True)
class SourceClause:
    """A source of rows as written: a table, a table function, a file, a query, OPENQUERY or SHAPE."""

    form: Literal["table", "function", "file", "parenthesized", "query", "openquery", "shape"]
    tokens: list[Token]
    string_value: str = ""  # the path of a file, or the query inside OPENQUERY
    shape: ShapeClause | None = None

    @property
    def name_tokens(self) -> list[Token]:
        """The parts of a table's qualified name, without the dots."""
        return self.tokens[::2]


@dataclass(frozen=True)
class ShapeChild:
    """`({source} RELATE parent_column TO child_column, ...) AS name`."""

    source: SourceClause
    relations: tuple[tuple[str, str], ...]
    name: str


@dataclass(frozen=True)
class ShapeClause:
    """`SHAPE {parent} APPEND child, ...`, which gives each row of `parent` a nested table for each child."""

    parent: SourceClause
    children: tuple[ShapeChild, ...]


@dataclass(frozen=True)
class ModelWithClause:
    """`WITH DRILLTHROUGH, FILTER (condition)`. Both parts are optional."""

    allows_drillthrough: bool = False
    filter_group: Token | None = None  # the condition with its parentheses


@dataclass(frozen=True)
class StructureColumnReference:
    """`column [AS alias] [flags] [PREDICT | PREDICT_ONLY]` in the column list of ADD MINING MODEL.

    A nested table continues with `[(columns)] [WITH FILTER (condition)]`.
    """

    name: str
    alias: str | None
    usage: str | None
    flags: tuple[str, ...] = ()
    nested_columns: tuple[StructureColumnReference, ...] = ()
    filter_group: Token | None = None


@dataclass(frozen=True)
class ReleaseClause:
    """`[INACTIVE] [COMMENT 'text'] [EVALUATE ON source]`, in a command that saves a trained version."""

    activate: bool
    comment: str | None
    test_source: SourceClause | None


DEFAULT_RELEASE_CLAUSE = ReleaseClause(activate=True, comment=None, test_source=None)


@dataclass(frozen=True)
class CreateShortFormModel:
    """`CREATE [OR REPLACE] MINING MODEL name PREDICT targets [USING ...] [release clause] AS source`."""

    name: str
    replace: bool
    target_names: tuple[str, ...]
    using: UsingClause
    release: ReleaseClause
    source: SourceClause


@dataclass(frozen=True)
class TuneModel:
    """`TUNE [OR REPLACE] MINING MODEL name PREDICT target [USING ...] [SPACE (...)] [TRIALS n] [release clause] AS
    source`.
    """

    name: str
    replace: bool
    target_name: str
    using: UsingClause
    space: dict[str, Any] | None
    trial_count: int | None
    release: ReleaseClause
    source: SourceClause


@dataclass(frozen=True)
class CreateModel:
    """`CREATE [OR REPLACE] MINING MODEL name (columns) USING ... [WITH ...]`."""

    name: str
    replace: bool
    columns: tuple[MiningColumn, ...]
    using: UsingClause
    with_clause: ModelWithClause


@dataclass(frozen=True)
class CreateStructure:
    """`CREATE MINING STRUCTURE name (columns) [WITH HOLDOUT (...)] [REPEATABLE (seed)]`."""

    name: str
    definition: StructureDefinition


@dataclass(frozen=True)
class AddModel:
    """`ALTER MINING STRUCTURE structure_name ADD MINING MODEL name [(columns)] USING ... [WITH ...]`."""

    structure_name: str
    name: str
    columns: tuple[StructureColumnReference, ...]
    using: UsingClause
    with_clause: ModelWithClause


@dataclass(frozen=True)
class CopyModel:
    """`SELECT * INTO name USING ... [WITH ...] FROM original_name`."""

    name: str
    original_name: str
    using: UsingClause
    with_clause: ModelWithClause


@dataclass(frozen=True)
class InsertInto:
    """`INSERT INTO [MINING MODEL | MINING STRUCTURE] name [(columns)] [source]`, which trains models."""

    object_type: MiningObjectType
    name: str
    column_names: tuple[str | None, ...]  # None stands for SKIP
    source: SourceClause | None
    nested_column_names: dict[str, tuple[str | None, ...]] = field(default_factory=dict)  # by nested table


@dataclass(frozen=True)
class DeleteFrom:
    """`DELETE FROM [MINING MODEL | MINING STRUCTURE] name`, which resets a model, or a structure's models, to
    untrained.
    """

    object_type: MiningObjectType
    name: str
    keeps_models: bool = False  # `structure.CASES` deletes only the cases


@dataclass(frozen=True)
class DropObject:
    """`DROP MINING {MODEL | STRUCTURE} [IF EXISTS] name`."""

    object_type: MiningObjectType
    name: str
    if_exists: bool


@dataclass(frozen=True)
class DropVersion:
    """`DROP MINING MODEL [IF EXISTS] name@version`."""

    name: str
    version: VersionSelector
    if_exists: bool


@dataclass(frozen=True)
class ActivateVersion:
    """`ACTIVATE MINING MODEL name@version [WHERE condition]`."""

    name: str
    version: VersionSelector
    condition: list[Token]  # empty if there is none


@dataclass(frozen=True)
class RetrainModel:
    """`RETRAIN MINING MODEL name[@version] [release clause] [AS source]`."""

    name: str
    version: VersionSelector
    release: ReleaseClause
    source: SourceClause | None


@dataclass(frozen=True)
class ShowModels:
    """`SHOW MINING MODELS`, or `SHOW MINING MODEL name` for the versions of one model."""

    name: str | None = None


@dataclass(frozen=True)
class ShowStructures:
    """`SHOW MINING STRUCTURES`."""


@dataclass(frozen=True)
class ExportModel:
    """`EXPORT [OR REPLACE] MINING MODEL name [VERSION version] TO 'path'`."""

    name: str
    version: VersionSelector
    path: str
    replace: bool


@dataclass(frozen=True)
class ImportModel:
    """`IMPORT [OR REPLACE] [MINING MODEL name] FROM 'path' [release clause]`."""

    path: str
    name: str | None
    replace: bool
    release: ReleaseClause


@dataclass(frozen=True)
class EvaluateModel:
    """`EVALUATE MINING MODEL name [VERSION version] [USING (option = value, ...)] [ON source]`."""

    name: str
    version: VersionSelector
    options: dict[str, Any]
    source: SourceClause | None


@dataclass(frozen=True)
class _MeasuredModels:
    """The arguments that both stored procedures have."""

    structure_name: str
    model_names: tuple[str, ...]  # empty for all the structure's models
    target_name: str
    state: object  # the positive class
    threshold: float | None


@dataclass(frozen=True)
class CrossValidateModels(_MeasuredModels):
    """`CALL SystemGetCrossValidationResults(...)`, which cross-validates a structure's models."""

    fold_count: int
    max_cases: int  # 0 for no limit


class DataSet(IntFlag):
    """The argument of SystemGetAccuracyResults that selects cases."""

    TRAINING_CASES = 1
    TEST_CASES = 2
    MODEL_FILTER = 4


@dataclass(frozen=True)
class MeasureAccuracy(_MeasuredModels):
    """`CALL SystemGetAccuracyResults(...)`, which measures a structure's trained models."""

    data_set: DataSet


type AccuracyCall = CrossValidateModels | MeasureAccuracy
# The commands whose result is rows, and those whose result is a status message.
type RowCommand = ShowModels | ShowStructures | EvaluateModel | TuneModel | AccuracyCall
type MessageCommand = (
    CreateShortFormModel
    | CreateModel
    | CreateStructure
    | AddModel
    | CopyModel
    | DropObject
    | InsertInto
    | DeleteFrom
    | ActivateVersion
    | DropVersion
    | RetrainModel
    | ExportModel
    | ImportModel
)
type Command = RowCommand | MessageCommand
