-- The Analysis Services workflow, in DMX, on the Palmer penguins (see penguins.py for their source).
-- From the project's directory:
--   sqltree sql -f examples/analysis_services.sql

CREATE TABLE penguins AS
SELECT row_number() OVER () AS id, * FROM read_csv('examples/penguins.csv', nullstr = ['NA', '']);

-- 1. A structure declares the columns, and holds 30% of the cases out for testing.
CREATE MINING STRUCTURE [Penguin Survey] (
    [Bird]           LONG   KEY,
    [Species]        TEXT   DISCRETE,
    [Island]         TEXT   DISCRETE,
    [Bill Length]    DOUBLE CONTINUOUS,
    [Bill Depth]     DOUBLE CONTINUOUS,
    [Flipper Length] LONG   CONTINUOUS,
    [Body Mass]      LONG   DISCRETIZED (EQUAL_AREAS, 4),
    [Sex]            TEXT   DISCRETE
) WITH HOLDOUT (30 PERCENT OR 1000 CASES) REPEATABLE (7);

-- 2. Two models share it: one may take any measurement, the other needs no calipers.
ALTER MINING STRUCTURE [Penguin Survey] ADD MINING MODEL [Full Tree] (
    [Bird], [Species] PREDICT, [Island], [Bill Length], [Bill Depth], [Flipper Length], [Body Mass], [Sex]
) USING Microsoft_Decision_Trees (MINIMUM_SUPPORT = 5) WITH DRILLTHROUGH;

ALTER MINING STRUCTURE [Penguin Survey] ADD MINING MODEL [Field Tree] (
    [Bird], [Species] PREDICT, [Island], [Body Mass] AS [Weight]
) USING c45 (min_leaf = 10);

-- 3. One INSERT reads the cases and trains both. Columns are matched by position.
INSERT INTO MINING STRUCTURE [Penguin Survey] (
    [Bird], [Species], [Island], [Bill Length], [Bill Depth], [Flipper Length], [Body Mass], [Sex], SKIP
) OPENQUERY([Palmer Station], 'SELECT * FROM penguins');

-- 4. Browse a tree, and drill through to the held-out birds in one of its nodes.
SELECT NODE_UNIQUE_NAME, NODE_DESCRIPTION, NODE_SUPPORT FROM [Full Tree].CONTENT WHERE NODE_TYPE = 4;

SELECT FLATTENED NODE_CAPTION, NODE_DISTRIBUTION FROM [Field Tree].CONTENT WHERE PARENT_UNIQUE_NAME = 'Species:0';

SELECT TOP 5 [Bird], [Species], [Bill Length], [Flipper Length] FROM [Full Tree].CASES
WHERE IsInNode('Species:1') AND IsTestCase() ORDER BY [Bird];

-- 5. Evaluate both on the holdout, and by cross-validation on the training cases.
EVALUATE MINING MODEL [Full Tree];
EVALUATE MINING MODEL [Field Tree];

CALL SystemGetCrossValidationResults([Penguin Survey], [Full Tree], [Field Tree], 3, 0, 'Species');

-- 6. Predict for one bird, of which little is known...
SELECT FLATTENED PredictHistogram([Species])
FROM [Full Tree] NATURAL PREDICTION JOIN (SELECT 'Dream' AS [Island], 49.5 AS [Bill Length]) AS t;

-- ...and for a table whose columns have other names.
SELECT t.species AS [Actual], [Field Tree].[Species] AS [Predicted], count(*) AS [Birds]
FROM [Field Tree] PREDICTION JOIN OPENQUERY([Palmer Station], 'SELECT * FROM penguins') AS t
ON [Field Tree].[Island] = t.island AND [Field Tree].[Weight] = t.body_mass_g
GROUP BY ALL ORDER BY ALL;
