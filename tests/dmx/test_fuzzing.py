"""Randomly mutated statements must raise no exception other than SqltreeError."""

import os
import random
import re

import pytest

from sqltree import SqltreeError

pytestmark = pytest.mark.slow

SETUP_SCRIPT = """
CREATE TABLE t AS SELECT i AS k, i % 7 AS x, ['a', 'b'][1 + (i % 7 > 3)::INT] AS y FROM range(30) AS r(i);
CREATE MINING STRUCTURE s (k LONG KEY, x LONG CONTINUOUS, y TEXT DISCRETE) WITH HOLDOUT (20 PERCENT);
ALTER MINING STRUCTURE s ADD MINING MODEL m (k, x, y PREDICT) USING id3 WITH DRILLTHROUGH;
INSERT INTO s (k, x, y) t;
ALTER MINING STRUCTURE s ADD MINING MODEL waiting (x PREDICT, y) USING id3;
CREATE MINING MODEL u (x LONG DISCRETIZED, y TEXT DISCRETE PREDICT) USING id3;
EXPORT MINING MODEL m TO 'f'
"""
VALID_STATEMENTS = """\
CREATE OR REPLACE MINING MODEL n PREDICT y, x USING id3 (max_depth = 1, exclude = ['k']) AS SELECT * FROM t
CREATE MINING MODEL n (k LONG KEY, x DOUBLE DISCRETIZED (EQUAL_AREAS, 3), y TEXT DISCRETE PREDICT) USING id3
CREATE MINING STRUCTURE n (k LONG KEY, y TEXT ORDERED) WITH HOLDOUT (30 PERCENT OR 9 CASES) REPEATABLE (1)
ALTER MINING STRUCTURE s ADD MINING MODEL n (x AS z, y PREDICT) USING id3 WITH DRILLTHROUGH, FILTER ([x] > 1)
INSERT INTO MINING MODEL u (SKIP, x, y) OPENQUERY(d, 'SELECT * FROM t')
INSERT INTO waiting
SELECT * INTO n USING id3 (MINIMUM_SUPPORT = 2, priors = {'a': 0.5, 'b': 0.5}) FROM m
SELECT FLATTENED TOP 2 a.k, PredictHistogram([y]) FROM m NATURAL PREDICTION JOIN t AS a WHERE y = 'a' ORDER BY k
SELECT *, m.*, PredictProbability(m.y, 'a') p FROM m VERSION 1 PREDICTION JOIN (SELECT 4 AS z) AS a ON m.x = a.z
WITH c AS (FROM t) SELECT PredictSupport(y, c.y), [x, k] FROM m NATURAL PREDICTION JOIN c UNION SELECT 1, [2]
SELECT * EXCLUDE (k) FROM m.CASES AS c WHERE IsInNode('y:1') AND IsTestCase()
SELECT DISTINCT NODE_CAPTION FROM m.CONTENT
SELECT Predict(y), PredictNodeId(y) FROM m
DELETE FROM MINING STRUCTURE s
DROP MINING MODEL IF EXISTS m
EXPORT OR REPLACE MINING MODEL m TO 'g'
IMPORT MINING MODEL n FROM 'f'
EVALUATE MINING MODEL m ON (FROM t)
SHOW MINING MODEL m
CALL SystemGetCrossValidationResults(s, m, 2, 10, 'y', 'a', 0.5)
""".splitlines()
MALFORMED_TOKENS = [
    "'",
    '"',
    '""',
    "''",
    "[",
    "]",
    "[]",
    "[ ]",
    "()",
    "/*",
    "--",
    "$$",
    "1e999",
    "9" * 30,
    "-",
    "é",
    "\0",
    "NULL",
]


def split_tokens(statement):
    return re.findall(r"'[^']*'|\[\w+]|\d\.\d|\w+|\S", statement)


VALID_TOKENS = sorted({token for statement in VALID_STATEMENTS for token in split_tokens(statement)})


def mutate_statement(generator):
    """Return a random valid statement with up to three random deletions, replacements or insertions."""
    tokens = split_tokens(generator.choice(VALID_STATEMENTS))
    for _ in range(generator.choice([1, 1, 2, 3])):
        index = generator.randrange(len(tokens) + 1)
        replacement = generator.choice(
            generator.choice([VALID_TOKENS, VALID_TOKENS, MALFORMED_TOKENS, tokens or MALFORMED_TOKENS])
        )
        removed_count, inserted = generator.choice(
            [(1, []), (1, [replacement]), (1, [replacement]), (0, [replacement]), (3, []), (99, [])]
        )
        tokens[index : index + removed_count] = inserted
    return " ".join(tokens)


@pytest.fixture
def run_and_roll_back(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    db.sql(SETUP_SCRIPT)

    def run_statement(statement):
        db.sql("BEGIN")
        try:
            db.sql(statement).df()
        finally:
            db.sql("ROLLBACK")

    return run_statement


def test_unmutated_statements_are_valid(run_and_roll_back):
    for statement in VALID_STATEMENTS:
        run_and_roll_back(" ".join(split_tokens(statement)))


def test_mutated_statements_raise_only_sqltree_errors(run_and_roll_back):
    accepted_count = 0
    for seed in range(int(os.environ.get("SQLTREE_STATEMENTS", 200))):
        statement = mutate_statement(random.Random(seed))
        try:
            run_and_roll_back(statement)
            accepted_count += 1
        except SqltreeError:
            pass
        except Exception as error:
            raise AssertionError(statement) from error
    assert accepted_count > 10


@pytest.mark.parametrize("text", ["SELECT " + "(" * 5000, "SELECT '\ud800'", None, b"SELECT 1"], ids=range(4))
def test_unreadable_script_is_rejected(db, text):
    with pytest.raises(SqltreeError):
        db.sql(text)
