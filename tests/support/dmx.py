"""A sample table, a mining structure on it, and query helpers for the tests of mining statements."""

CREATE_PEOPLE = """
CREATE TABLE people AS
SELECT i AS id, 20 + i * 7 % 50 AS age, i % 4 AS region, (i * 13 % 101) * 1.25::DOUBLE AS income,
       CASE WHEN (age < 40 OR region % 2 = 1) <> (i % 10 = 3) THEN 'yes' ELSE 'no' END AS buys
FROM range(300) AS r(i)
"""
COLUMN_DEFINITIONS = (
    "id LONG KEY, age LONG CONTINUOUS, region LONG DISCRETE, income DOUBLE CONTINUOUS, buys TEXT DISCRETE"
)
COLUMN_LIST = "(id, age, region, income, buys)"
CREATE_TRAINED_STRUCTURE = f"""
CREATE MINING STRUCTURE s ({COLUMN_DEFINITIONS}) WITH HOLDOUT (20 PERCENT);
ALTER MINING STRUCTURE s ADD MINING MODEL a (id, age, region, buys PREDICT) USING cart (max_depth = 2) WITH DRILLTHROUGH;
ALTER MINING STRUCTURE s ADD MINING MODEL b (age AS years, income PREDICT) USING cart (max_depth = 1)
    WITH DRILLTHROUGH, FILTER ([region] = 0);
INSERT INTO s {COLUMN_LIST} people
"""


def fetch_rows(db, script):
    """Run `script` and return the rows of its last query as tuples."""
    return db.engine.fetch_all(db.sql(script).sql)


def fetch_scalar(db, script):
    """Run `script` and return the only value that its last query returns."""
    [(value,)] = fetch_rows(db, script)
    return value
