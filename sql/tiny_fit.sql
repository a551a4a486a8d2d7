-- Every statement of db.train("weather", target="play", algorithm="id3"), on Quinlan's table.
-- Written by docs/regenerate.py, which breaks long lines and drops the random part of table names.

CREATE TABLE weather AS FROM (VALUES
  ('sunny', 85, false, 'no'), ('sunny', 90, true, 'no'), ('overcast', 86, false, 'yes'),
  ('rain', 96, false, 'yes'), ('rain', 80, false, 'yes'), ('rain', 70, true, 'no'),
  ('overcast', 65, true, 'yes'), ('sunny', 95, false, 'no'), ('sunny', 70, false, 'yes'),
  ('rain', 80, false, 'yes'), ('sunny', 70, true, 'yes'), ('overcast', 90, true, 'yes'),
  ('overcast', 75, false, 'yes'), ('rain', 91, true, 'no')
) AS days(outlook, humidity, windy, play);

-- The fit.

SELECT database_name, schema_name, table_name, true
FROM duckdb_tables()
UNION ALL SELECT database_name, schema_name, view_name, false
FROM duckdb_views() WHERE NOT internal;

BEGIN;

SELECT count(*), count(column_3), count(column_0), count("column_1"), count(column_2)
FROM (SELECT "outlook" AS column_0, "humidity" AS column_1, "windy" AS column_2, "play" AS column_3, false AS
    is_validation
FROM "weather" AS source_rows) AS selected;

SELECT count(*), NULL, NULL, min("column_1"), max("column_1"), NULL, NULL
FROM (SELECT "outlook" AS column_0, "humidity" AS column_1, "windy" AS column_2, "play" AS column_3, false AS
    is_validation
FROM "weather" AS source_rows) AS selected;

SELECT *
FROM (SELECT target AS value, CAST(count(*) AS DOUBLE) AS total_weight, CAST(count(*) AS DOUBLE) AS
    training_weight, bool_and(is_validation) AS is_validation_only
FROM (SELECT CAST("column_0" AS TEXT) COLLATE "binary" AS feature_0, "column_1" AS feature_1, "column_2" AS
    feature_2, CAST("column_3" AS TEXT) COLLATE "binary" AS target, 1 AS weight, is_validation
FROM (SELECT "outlook" AS column_0, "humidity" AS column_1, "windy" AS column_2, "play" AS column_3, false AS
    is_validation
FROM "weather" AS source_rows) AS selected) AS staged GROUP BY target LIMIT 1001) AS classes ORDER BY value
    ASC;

SELECT 0 AS feature_index, CAST(value AS TEXT) AS value, total_weight
FROM (SELECT feature_0 AS value, CAST(count(*) AS DOUBLE) AS total_weight
FROM (SELECT CAST("column_0" AS TEXT) COLLATE "binary" AS feature_0, 1 AS weight
FROM (SELECT "outlook" AS column_0, "play" AS column_3, false AS is_validation
FROM "weather" AS source_rows) AS selected) AS staged WHERE feature_0 IS NOT NULL GROUP BY feature_0) AS
    value_counts;

SELECT 2 AS feature_index, CAST(value AS BOOLEAN) AS value, total_weight
FROM (SELECT feature_2 AS value, CAST(count(*) AS DOUBLE) AS total_weight
FROM (SELECT "column_2" AS feature_2, 1 AS weight
FROM (SELECT "windy" AS column_2, "play" AS column_3, false AS is_validation
FROM "weather" AS source_rows) AS selected) AS staged WHERE feature_2 IS NOT NULL GROUP BY feature_2) AS
    value_counts;

SELECT 1 AS feature_index, CAST(value AS BIGINT) AS value, total_weight
FROM (SELECT feature_1 AS value, CAST(count(*) AS DOUBLE) AS total_weight
FROM (SELECT "column_1" AS feature_1, 1 AS weight
FROM (SELECT "humidity" AS column_1, "play" AS column_3, false AS is_validation
FROM "weather" AS source_rows) AS selected) AS staged WHERE feature_1 IS NOT NULL GROUP BY feature_1) AS
    value_counts;

SELECT current_setting('perfect_ht_threshold');

CREATE TEMPORARY TABLE sqltree_encoded_0 AS
SELECT (lookup_0.shifted_bin) | (lookup_1.shifted_bin) | (lookup_2.shifted_bin) AS word_0,
  classes.class_index AS target
FROM (SELECT *
FROM (SELECT CAST("column_0" AS TEXT) COLLATE "binary" AS feature_0, "column_1" AS feature_1, "column_2" AS
    feature_2, CAST("column_3" AS TEXT) COLLATE "binary" AS target, 1 AS weight, is_validation
FROM (SELECT "outlook" AS column_0, "humidity" AS column_1, "windy" AS column_2, "play" AS column_3, false AS
    is_validation
FROM "weather" AS source_rows) AS selected) AS staged) AS binned
JOIN (SELECT *, bin_index * CAST(16 AS BIGINT) AS shifted_bin
FROM (SELECT CAST(unnest(CAST(CAST(value AS JSON) AS VARCHAR[])) AS VARCHAR) AS value,
    CAST(unnest(CAST(bin_index AS BIGINT[])) AS BIGINT) AS bin_index
FROM (VALUES ('["overcast", "rain", "sunny", null]', '[1,2,3,0]')) AS literals (value, bin_index)) AS bins) AS
    lookup_0 ON feature_0 = lookup_0.value
JOIN (SELECT *, bin_index * CAST(1 AS BIGINT) AS shifted_bin
FROM (SELECT CAST(unnest(CAST(value AS BIGINT[])) AS BIGINT) AS value, CAST(unnest(CAST(bin_index AS
    BIGINT[])) AS BIGINT) AS bin_index
FROM (VALUES ('[65,70,75,80,85,86,90,91,95,96,NULL]', '[1,2,3,4,5,6,7,8,9,10,0]')) AS literals (value,
    bin_index)) AS bins) AS lookup_1 ON feature_1 = lookup_1.value
JOIN (SELECT *, bin_index * CAST(64 AS BIGINT) AS shifted_bin
FROM (SELECT CAST(unnest(CAST(value AS BOOLEAN[])) AS BOOLEAN) AS value, CAST(unnest(CAST(bin_index AS
    BIGINT[])) AS BIGINT) AS bin_index
FROM (VALUES ('[False,True,NULL]', '[1,2,0]')) AS literals (value, bin_index)) AS bins) AS lookup_2 ON
    feature_2 = lookup_2.value
JOIN (SELECT CAST(unnest(CAST(CAST(value AS JSON) AS VARCHAR[])) AS VARCHAR) AS value,
    CAST(unnest(CAST(class_index AS INTEGER[])) AS INTEGER) AS class_index
FROM (VALUES ('["no", "yes"]', '[0,1]')) AS literals (value, class_index)) AS classes ON target =
    classes.value;

COMMIT;

WITH visits AS (SELECT *
FROM (SELECT 0 * 2 + target AS node_key, word_0
FROM sqltree_encoded_0 AS encoded) AS node_rows)
SELECT node_key, 0 AS missing_mask, count(*) AS sum_0
FROM visits GROUP BY 1, 2;

CREATE TEMPORARY TABLE sqltree_bit_fields_1 AS
SELECT *
FROM (SELECT CAST(unnest(range(field_key, 256, 256)) AS INTEGER) AS field_key, CAST(unnest(string_split(shift,
    ',')) AS BIGINT) AS shift, CAST(unnest(string_split(mask_0, ',')) AS BIGINT) AS mask_0
FROM (VALUES (0, '0', '255')) AS literals (field_key, shift, mask_0)) AS bit_fields;

SELECT (((word_0 & mask_0)) >> shift) | field_key AS bundle_key, node_key, count(*) AS sum_0
FROM (SELECT 0 * 2 + target AS node_key, word_0
FROM sqltree_encoded_0 AS encoded) AS node_rows CROSS
JOIN sqltree_bit_fields_1 AS bit_fields GROUP BY 1, 2;

CREATE TEMPORARY TABLE sqltree_node_rows_2 AS
SELECT node_index * 2 + node_key % 2 AS node_key, word_0
FROM (SELECT *, CASE WHEN node_key BETWEEN 0 AND 1 THEN CASE WHEN word_0 & 48 < 32 THEN 0 WHEN word_0 & 48 >=
    48 THEN 1 ELSE 2 END END AS node_index
FROM (SELECT 0 * 2 + target AS node_key, word_0
FROM sqltree_encoded_0 AS encoded) AS node_rows OFFSET 0) AS routed WHERE node_index <> -1;

SELECT (((word_0 & mask_0)) >> shift) | field_key AS bundle_key, node_key, count(*) AS sum_0
FROM (SELECT *
FROM sqltree_node_rows_2 AS node_rows WHERE node_key < 4) AS node_rows CROSS
JOIN sqltree_bit_fields_1 AS bit_fields GROUP BY 1, 2;

DROP TABLE IF EXISTS sqltree_node_rows_2;

SELECT 0 AS bundle, node_key, ((word_0 >> 4) & 3) AS code, CAST(count(*) AS DOUBLE) AS bin_weight
FROM (SELECT *, 0 AS node_key
FROM sqltree_encoded_0 AS encoded) AS binned GROUP BY 2, 3
UNION ALL SELECT 1 AS bundle, node_key, ((word_0 >> 0) & 15) AS code, CAST(count(*) AS DOUBLE) AS bin_weight
FROM (SELECT *, 0 AS node_key
FROM sqltree_encoded_0 AS encoded) AS binned GROUP BY 2, 3
UNION ALL SELECT 2 AS bundle, node_key, ((word_0 >> 6) & 3) AS code, CAST(count(*) AS DOUBLE) AS bin_weight
FROM (SELECT *, 0 AS node_key
FROM sqltree_encoded_0 AS encoded) AS binned GROUP BY 2, 3;

DROP TABLE IF EXISTS sqltree_encoded_0;

DROP TABLE IF EXISTS sqltree_bit_fields_1;

-- id3 classification tree for play: 5 leaves, depth 2, 14 rows
--
-- node                           rows  predicts  probability  no / yes  leaf because
--    0  all rows                   14  yes             64.3%  5 / 9
--    1  ├─ outlook = 'overcast'     4  yes            100.0%  0 / 4     pure
--    2  ├─ outlook = 'rain'         5  yes             60.0%  2 / 3
--    3  │  ├─ windy = false         3  yes            100.0%  0 / 3     pure
--    4  │  └─ windy = true          2  no             100.0%  2 / 0     pure
--    5  └─ outlook = 'sunny'        5  no              60.0%  3 / 2
--    6     ├─ humidity <= 80        2  yes            100.0%  0 / 2     pure
--    7     └─ humidity > 80         3  no             100.0%  3 / 0     pure
--
-- Categorical features: outlook, windy
-- Numeric features: humidity

SELECT *, CASE
  WHEN CAST("outlook" AS TEXT) COLLATE "binary" = 'rain' THEN CASE WHEN "windy" = TRUE THEN 'no' ELSE 'yes' END
  WHEN CAST("outlook" AS TEXT) COLLATE "binary" = 'sunny' THEN CASE WHEN "humidity" <= 80 THEN 'yes' ELSE 'no' END
  ELSE 'yes'
END AS prediction
FROM weather;
