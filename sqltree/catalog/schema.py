"""The catalog's tables and views, and the records stored in them. sql/catalog.sql has DuckDB's DDL.

Table and column names are a released format. Rows are never updated: they are inserted, or deleted by the
`id` of the save that wrote them. Spark supports no more than that, and an interrupted save then loses nothing
even without a transaction.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.model.model_data import ModelData
from sqltree.sql.dialects import EngineDialect

CATALOG_FORMAT = 2
CATALOG_SCHEMA = "sqltree_catalog"
RELATION_NAMES = ("format", "nodes", "structures", "versions", "history", "models")  # in order of creation
# The newest version, and the one that was active before the active one.
VERSION_ALIASES = ("latest", "previous")

type VersionSelector = int | str | None  # a number, one of `VERSION_ALIASES`, or None for the active version

# The fields and types of a record in `nodes.distribution`, named as in Analysis Services' NODE_DISTRIBUTION.
DISTRIBUTION_FIELDS = {
    "ATTRIBUTE_VALUE": "VARCHAR",
    "SUPPORT": "DOUBLE",
    "PROBABILITY": "DOUBLE",
    "VARIANCE": "DOUBLE",
}


def build_models_query(history_sql: str) -> str:
    """Return the query of the view `models`, over the relation `history_sql`."""
    return f"""\
SELECT v.*, coalesce(h.activation = max(h.activation) OVER (PARTITION BY v.name), FALSE) AS is_current,
    h.comment, h.evaluation, h.activated_at, h.activation
FROM {CATALOG_SCHEMA}.versions AS v LEFT JOIN (
    SELECT id, max(comment) AS comment, max(evaluation) AS evaluation,
        max(logged_at) FILTER (WHERE action = 'activate') AS activated_at,
        max(sequence) FILTER (WHERE action = 'activate') AS activation
    FROM {history_sql} AS events GROUP BY id
) AS h ON h.id = v.id"""


def build_layout_1_history(dialect: EngineDialect) -> str:
    """Return a query for the `history` of a layout 1 catalog, which lacks that table: every save was an activation."""
    null_sql = dialect.cast("NULL", "VARCHAR")
    return (
        f"SELECT name, revision AS sequence, 'activate' AS action, version, saved_at AS logged_at, {null_sql} AS comment, "
        f"{null_sql} AS evaluation, id FROM (SELECT * FROM {CATALOG_SCHEMA}.versions WHERE position = 0) AS saves"
    )


def quote_distribution_fields(dialect: EngineDialect) -> dict[str, str]:
    """Return the SQL type of each field in a record of a node's target distribution, by quoted field name."""
    return {dialect.quote_identifier(name): sql_type for name, sql_type in DISTRIBUTION_FIELDS.items()}


def build_catalog_ddl(dialect: EngineDialect) -> dict[str, str]:
    """Return the CREATE statement of each catalog table and view, by name and in order of creation."""
    text_type, double_type, timestamp_type = map(dialect.get_type_name, ("VARCHAR", "DOUBLE", "TIMESTAMP"))
    create_statements = (
        f"""\
-- The version of this layout. sqltree refuses a catalog that is newer than it knows.
CREATE VIEW {CATALOG_SCHEMA}.format AS SELECT {CATALOG_FORMAT} AS version""",
        f"""\
-- A row for each node of each tree, or each rule of a rule set. In a prediction, `leaf` is a node.
CREATE TABLE {CATALOG_SCHEMA}.nodes (
    model {text_type} NOT NULL,
    version INTEGER NOT NULL,
    target {text_type} NOT NULL,
    tree INTEGER,                   -- counted from 0 in an ensemble, and otherwise NULL
    node INTEGER NOT NULL,          -- the root is 0
    parent INTEGER,
    depth INTEGER NOT NULL,
    children INTEGER NOT NULL,
    test {text_type},                      -- the condition of the branch from the parent
    path {text_type},                      -- all conditions from the root; NULL in an ensemble
    rows {double_type} NOT NULL,
    prediction {text_type} NOT NULL,       -- in boosting, what the node adds to a score
    distribution {dialect.get_record_array_type(quote_distribution_fields(dialect))},
    leaf_because {text_type},
    id {text_type} NOT NULL{dialect.build_table_suffix("id")}""",
        f"""\
-- A row for each mining structure.
CREATE TABLE {CATALOG_SCHEMA}.structures (
    name {text_type} NOT NULL,
    revision INTEGER NOT NULL,      -- increases with every change
    definition {text_type} NOT NULL,       -- JSON
    source {text_type},
    cases {text_type},                     -- the table in this schema that holds its rows, once it is trained
    implicit BOOLEAN NOT NULL,      -- made by CREATE MINING MODEL, and dropped with its last model
    id {text_type} NOT NULL{dialect.build_table_suffix("id", "name, revision")}""",
        f"""\
-- A row for each target of each version of each model.
CREATE TABLE {CATALOG_SCHEMA}.versions (
    name {text_type} NOT NULL,
    version INTEGER NOT NULL,
    revision INTEGER NOT NULL,      -- increases with every save, trained or not
    target {text_type} NOT NULL,
    position INTEGER NOT NULL,      -- the index of the target
    algorithm {text_type},                 -- this and the next five are NULL until the model is trained
    options {text_type},                   -- JSON
    rows {double_type},
    leaves INTEGER,
    depth INTEGER,
    document {text_type},                  -- the model, as Model.to_json writes it
    source {text_type},                    -- the table, file or query that it was trained on, without credentials
    structure {text_type},
    saved_at {timestamp_type} NOT NULL,    -- in UTC
    definition {text_type},                -- JSON: what a mining statement declared
    id {text_type} NOT NULL{dialect.build_table_suffix("id", "name, revision, position")}""",
        f"""\
-- A row for each save, activation and drop of a version. A model's last activation decides its active version.
CREATE TABLE {CATALOG_SCHEMA}.history (
    name {text_type} NOT NULL,
    sequence INTEGER NOT NULL,      -- increases with every row of the model
    action {text_type} NOT NULL,           -- 'save', 'activate' or 'drop'
    version INTEGER NOT NULL,
    logged_at {timestamp_type} NOT NULL,   -- in UTC
    comment {text_type},
    evaluation {text_type},                -- JSON: the metrics that were saved with the version
    id {text_type} NOT NULL{dialect.build_table_suffix("id", "name, sequence")}""",
        f"""\
-- The rows of `versions` with their history. `is_current` marks the active version of each model.
CREATE VIEW {CATALOG_SCHEMA}.models AS
{build_models_query(f"{CATALOG_SCHEMA}.history")}""",
    )
    return dict(zip(RELATION_NAMES, create_statements, strict=True))


def build_upgrade_statements(
    dialect: EngineDialect, existing_names: Collection[str], layout: int
) -> list[str]:
    """Return the statements that complete a catalog which has the relations `existing_names` and the format number
    `layout`, and migrate it to `CATALOG_FORMAT`.

    The format number changes last and every statement can be repeated, so on an engine without transactions the next
    write completes an interrupted migration.
    """
    ddl = build_catalog_ddl(dialect)
    statements = [] if existing_names else [f"CREATE SCHEMA IF NOT EXISTS {CATALOG_SCHEMA}"]
    statements += [sql for name, sql in ddl.items() if name not in existing_names]
    if layout < CATALOG_FORMAT:
        statements.append(
            f"INSERT INTO {CATALOG_SCHEMA}.history {build_layout_1_history(dialect)} "
            f"WHERE id NOT IN (SELECT id FROM {CATALOG_SCHEMA}.history)"
        )
        statements += [
            ddl[name].replace("CREATE VIEW", "CREATE OR REPLACE VIEW") for name in ("models", "format")
        ]
    return statements


@dataclass(frozen=True)
class Release:
    """Whether a version becomes active when it is saved, and what is recorded with it."""

    activate: bool = True
    comment: str | None = None
    evaluation: dict[str, float | None] | None = None  # metrics by name

    def __post_init__(self) -> None:
        if not isinstance(self.activate, bool):
            raise SqltreeError(f"activate is True or False, not {self.activate!r}.")
        if self.comment is not None and (not isinstance(self.comment, str) or "\0" in self.comment):
            raise SqltreeError(f"A comment is text without NUL characters, not {self.comment!r}.")


DEFAULT_RELEASE = Release()


@dataclass(frozen=True)
class ModelVersion:
    """One saved version of a named mining model, which has a separate fitted model for each target."""

    name: str
    targets: tuple[str, ...]
    target_models: tuple[ModelData, ...] = ()  # in the order of `targets`; empty if untrained or not loaded
    source: str | None = None  # the table name, path or query that it was trained on
    structure: str | None = None  # the name of its mining structure
    definition: dict[str, Any] | None = None  # the JSON form of what a DMX statement declared
    # The catalog sets the remaining fields.
    version: int = 0
    revision: int = 0  # unlike `version`, this also increases when an untrained version is replaced
    is_trained: bool = False
    id: str = ""  # unique to one save
    evaluation: dict[str, float | None] | None = None  # the metrics that were saved with it, by name
    is_active: bool = False
    activation: int = 0  # the `sequence` in `history` of its last activation, or 0 if it was never active

    def get_trained_models(self) -> tuple[ModelData, ...]:
        """Return the model of each target. Raise SqltreeError if this version is not trained."""
        if not self.target_models:
            raise SqltreeError(f"The mining model {self.name!r} is not trained. Train it with INSERT INTO.")
        return self.target_models

    def get_target_model(self, target: str | None = None) -> ModelData:
        """Return the fitted model that predicts the column `target`, ignoring case, or raise SqltreeError.

        `target` may be None if this version has only one target.
        """
        models = self.get_trained_models()
        if target is None:
            if len(models) > 1:
                raise SqltreeError(
                    f"The mining model {self.name!r} has a tree for each of "
                    f"{', '.join(map(repr, self.targets))}. Name one as the target."
                )
            return models[0]
        for model in models:
            if model.target.name.lower() == str(target).lower():
                return model
        raise make_not_found_error(
            "predictable column", target, self.targets, f"the mining model {self.name!r}"
        )


@dataclass(frozen=True)
class MiningStructure:
    """A DMX mining structure: column definitions and training rows ("cases") that several models can share."""

    name: str
    definition: dict[str, Any]  # the JSON form of its columns and holdout settings
    source: str | None = None  # the table name, path or query from which the cases were read
    cases_table_name: str | None = None  # unqualified; None until the structure is trained
    is_implicit: bool = False  # created by CREATE MINING MODEL, and dropped with its last model
    # The catalog sets the remaining fields.
    revision: int = 0
    id: str = ""

    @property
    def cases_table(self) -> str:
        """The qualified name of the table with the structure's training and test rows. Raises SqltreeError if none
        are loaded.
        """
        if self.cases_table_name is None:
            raise SqltreeError(f"The mining structure {self.name!r} has no cases. Train it with INSERT INTO.")
        return f"{CATALOG_SCHEMA}.{self.cases_table_name}"


def validate_object_name(name: object, object_type: str) -> None:
    """Raise SqltreeError unless `name` is a printable, non-blank string. `object_type`, such as "mining model", is
    used in the message.
    """
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise SqltreeError(
            f"The name of a {object_type} must be printable text that is not blank, not {name!r}."
        )
