-- Train, evaluate and use a model with the short form. From the project's directory:
--   sqltree sql -f sql/short_form.sql

CREATE TABLE penguins AS FROM read_csv('examples/penguins.csv', nullstr = ['NA', '']);

CREATE MINING MODEL species_tree PREDICT species USING c45 (min_leaf = 5)
AS SELECT * EXCLUDE (year) FROM penguins WHERE year < 2009;

EVALUATE MINING MODEL species_tree ON SELECT * FROM penguins WHERE year = 2009;

-- The birds of 2009 that the tree is least sure of.
SELECT TOP 5 p.species AS actual, Predict(species) AS predicted, round(PredictProbability(species), 3) AS sure
FROM species_tree NATURAL PREDICTION JOIN penguins AS p
WHERE p.year = 2009
ORDER BY sure, actual, predicted;

-- A prediction join is part of ordinary SQL. This view holds the tree, and works in any DuckDB client.
CREATE VIEW confusion AS
SELECT p.species AS actual, Predict(species) AS predicted, count(*) AS birds
FROM species_tree NATURAL PREDICTION JOIN penguins AS p
WHERE p.year = 2009
GROUP BY ALL;

FROM confusion ORDER BY ALL;

SHOW MINING MODELS;
