-- The catalog that sqltree creates in DuckDB at the first save. A test keeps this copy true.

CREATE SCHEMA IF NOT EXISTS sqltree_catalog;

-- The version of this layout. sqltree refuses a catalog that is newer than it knows.
CREATE VIEW sqltree_catalog.format AS SELECT 2 AS version;

-- A row for each node of each tree, or each rule of a rule set. In a prediction, `leaf` is a node.
CREATE TABLE sqltree_catalog.nodes (
    model TEXT NOT NULL,
    version INTEGER NOT NULL,
    target TEXT NOT NULL,
    tree INTEGER,                   -- counted from 0 in an ensemble, and otherwise NULL
    node INTEGER NOT NULL,          -- the root is 0
    parent INTEGER,
    depth INTEGER NOT NULL,
    children INTEGER NOT NULL,
    test TEXT,                      -- the condition of the branch from the parent
    path TEXT,                      -- all conditions from the root; NULL in an ensemble
    rows DOUBLE NOT NULL,
    prediction TEXT NOT NULL,       -- in boosting, what the node adds to a score
    distribution STRUCT("ATTRIBUTE_VALUE" VARCHAR, "SUPPORT" DOUBLE, "PROBABILITY" DOUBLE, "VARIANCE" DOUBLE)[],
    leaf_because TEXT,
    id TEXT NOT NULL
);

-- A row for each mining structure.
CREATE TABLE sqltree_catalog.structures (
    name TEXT NOT NULL,
    revision INTEGER NOT NULL,      -- increases with every change
    definition TEXT NOT NULL,       -- JSON
    source TEXT,
    cases TEXT,                     -- the table in this schema that holds its rows, once it is trained
    implicit BOOLEAN NOT NULL,      -- made by CREATE MINING MODEL, and dropped with its last model
    id TEXT NOT NULL,
    PRIMARY KEY (name, revision)
);

-- A row for each target of each version of each model.
CREATE TABLE sqltree_catalog.versions (
    name TEXT NOT NULL,
    version INTEGER NOT NULL,
    revision INTEGER NOT NULL,      -- increases with every save, trained or not
    target TEXT NOT NULL,
    position INTEGER NOT NULL,      -- the index of the target
    algorithm TEXT,                 -- this and the next five are NULL until the model is trained
    options TEXT,                   -- JSON
    rows DOUBLE,
    leaves INTEGER,
    depth INTEGER,
    document TEXT,                  -- the model, as Model.to_json writes it
    source TEXT,                    -- the table, file or query that it was trained on, without credentials
    structure TEXT,
    saved_at TIMESTAMP NOT NULL,    -- in UTC
    definition TEXT,                -- JSON: what a mining statement declared
    id TEXT NOT NULL,
    PRIMARY KEY (name, revision, position)
);

-- A row for each save, activation and drop of a version. A model's last activation decides its active version.
CREATE TABLE sqltree_catalog.history (
    name TEXT NOT NULL,
    sequence INTEGER NOT NULL,      -- increases with every row of the model
    action TEXT NOT NULL,           -- 'save', 'activate' or 'drop'
    version INTEGER NOT NULL,
    logged_at TIMESTAMP NOT NULL,   -- in UTC
    comment TEXT,
    evaluation TEXT,                -- JSON: the metrics that were saved with the version
    id TEXT NOT NULL,
    PRIMARY KEY (name, sequence)
);

-- The rows of `versions` with their history. `is_current` marks the active version of each model.
CREATE VIEW sqltree_catalog.models AS
SELECT v.*, coalesce(h.activation = max(h.activation) OVER (PARTITION BY v.name), FALSE) AS is_current,
    h.comment, h.evaluation, h.activated_at, h.activation
FROM sqltree_catalog.versions AS v LEFT JOIN (
    SELECT id, max(comment) AS comment, max(evaluation) AS evaluation,
        max(logged_at) FILTER (WHERE action = 'activate') AS activated_at,
        max(sequence) FILTER (WHERE action = 'activate') AS activation
    FROM sqltree_catalog.history AS events GROUP BY id
) AS h ON h.id = v.id;
