"""Record what the installed sqltree stores, as fixtures that every later version must open.

Run `python -m tests.compatibility.record_release DIRECTORY POSTGRES_URL` once for each release that changes a
stored format, with the URL of an empty database. Never record an existing directory again.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

import sqltree
from tests.support.engine_fixtures import create_table as create_table

# A column of every data type that a model can read. Each affects a target, and several have NULLs.
CUSTOMERS_SQL = """
SELECT *,
  CASE WHEN spend > 520 THEN 'high' WHEN spend > 380 THEN 'medium' ELSE 'low' END AS tier,
  spend + id * 53 % 90 > 480 AS renewed
FROM (
  SELECT *, CAST(round(
    coalesce(income, 40) * 2 + age + balance + 70 * is_member::INT + 90 * coalesce(region IN ('north', 'o''hare'), false)::INT
    + 50 * (joined > DATE '2021-06-01')::INT + 50 * (call_time > TIME '12:00')::INT + 60 * (score = -9)::INT
    + 50 * (seen > TIMESTAMP '2022-01-09')::INT + 50 * (paid > TIMESTAMPTZ '2022-03-09 00:00+00')::INT, 2) AS DOUBLE) AS spend
  FROM (
    SELECT id, CASE WHEN id % 11 > 0 THEN (id * 37 % 701) / 7 END AS income, CAST(18 + id * 13 % 61 AS INTEGER) AS age,
      CAST((id * 29 % 997) / 10 AS DECIMAL(8, 2)) AS balance, id * 7 % 3 = 0 AS is_member,
      ['north', 'south', 'o''hare', 'Zürich', NULL][1 + id * id % 23 % 5] AS region,
      ['small', 'medium', 'large'][1 + id * 5 % 17 % 3] AS plan_size,
      CASE WHEN id % 7 = 0 THEN -9 ELSE id * 3 % 50 END AS score,
      DATE '2021-01-01' + CAST(id * 41 % 365 AS INTEGER) AS joined, TIME '00:00' + to_minutes(id * 97 % 1439) AS call_time,
      TIMESTAMP '2022-01-01' + to_hours(id * 59 % 401) AS seen,
      TIMESTAMPTZ '2022-03-01 00:00+00' + to_hours(id * 83 % 409) AS paid,
      1 + id % 3 AS frequency
    FROM range(400) AS ids (id)))
"""
NON_FEATURES = ["id", "frequency", "spend", "tier", "renewed"]
PROFIT = {True: {"call": 5, "skip": 0}, False: {"call": -2, "skip": 0}}

# The target and the training options of each model.
MODELS = {
    **{name: ("tier", {"algorithm": name}) for name in ("auto", "cart", "c45", "c50", "assistant")},
    **{name: ("tier", {"algorithm": name, "max_depth": 3}) for name in ("id3", "cls")},
    "chaid": ("tier", {"algorithm": "chaid", "min_split": 40, "min_leaf": 15}),
    "auto_regression": ("spend", {}),
    "cart_cross_validated": ("spend", {"algorithm": "cart", "prune": "one_se"}),
    "rule_set": ("tier", {"algorithm": "c45", "rules": True}),
    "c50_boosted": ("renewed", {"algorithm": "c50", "n_trees": 3}),
    "forest": ("tier", {"algorithm": "forest", "n_trees": 3, "max_depth": 4}),
    "forest_regression": ("spend", {"algorithm": "forest", "n_trees": 3, "max_depth": 4}),
    "boosting_binary": ("renewed", {"algorithm": "boosting", "n_trees": 4, "early_stopping": 2}),
    "boosting_multiclass": ("tier", {"algorithm": "boosting", "n_trees": 2, "max_depth": 3}),
    "boosting_regression": ("spend", {"algorithm": "boosting", "n_trees": 4, "max_depth": 3}),
    "by_group": ("spend", {"by": "plan_size", "max_depth": 3}),
    "profit": (
        "renewed",
        {"algorithm": "cart", "profit": PROFIT, "priors": "balanced", "weight": "frequency"},
    ),
    "forced": ("renewed", {"guide": {"column": "age", "at": 30}, "max_depth": 3}),
    "special_and_ordinal": (
        "spend",
        {
            "algorithm": "cart",
            "cp": 0,
            "features": ["score", "plan_size"],
            "special": {"score": [-9]},
            "ordinal": {"plan_size": ["small", "medium", "large"]},
        },
    ),
}

MINING_SCRIPT = """
CREATE MINING STRUCTURE survey (
  id LONG KEY, tier TEXT DISCRETE, spend DOUBLE CONTINUOUS, region TEXT DISCRETE,
  income DOUBLE CONTINUOUS, age LONG DISCRETIZED (EQUAL_AREAS, 4)
) WITH HOLDOUT (30 PERCENT OR 1000 CASES) REPEATABLE (7);
ALTER MINING STRUCTURE survey ADD MINING MODEL two_targets (id, tier PREDICT_ONLY, spend PREDICT_ONLY, region, income, age)
  USING Microsoft_Decision_Trees (MINIMUM_SUPPORT = 20) WITH DRILLTHROUGH;
INSERT INTO MINING STRUCTURE survey (id, tier, spend, region, income, age)
  SELECT id, tier, spend, region, income, age FROM customers;
CREATE MINING MODEL short_form PREDICT renewed USING cart (max_depth = 2) AS SELECT renewed, income, region FROM customers;
CREATE MINING MODEL untrained (id LONG KEY, tier TEXT DISCRETE PREDICT, income DOUBLE CONTINUOUS) USING c45
"""
MINING_QUERY = """
SELECT t.id, Predict(tier) AS tier, Predict(spend) AS spend
FROM two_targets NATURAL PREDICTION JOIN (SELECT id, region, income, age FROM customers) AS t ORDER BY 1
"""
# By saved name, the model of each version.
SAVED_MODELS = {"tiers": ["c45", "cart"], "rules": ["rule_set"], "renewals": ["boosting_binary"]}


def train_model(db, target, options):
    excluded = [name for name in NON_FEATURES if name not in (target, options.get("weight"))]
    return db.train(
        "customers", target, **({} if "features" in options else {"exclude": excluded}), **options
    )


def predict_outputs(db, model):
    """Return the columns that `predict` adds to the table `customers`, in the order of `id`."""
    frame = db.predict(model, "customers", probabilities=bool(model.target.classes)).df()
    return frame.sort_values("id", ignore_index=True).loc[:, "prediction":]


def fill_catalog(db, models):
    for saved_name, versions in SAVED_MODELS.items():
        for name in versions:
            db.save(saved_name, models[name], replace=True)
    db.sql(MINING_SCRIPT)


def record_release(directory, postgres_url):
    (directory / "models").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        database = Path(temp_directory, "catalog.duckdb")
        with sqltree.connect(database) as db:
            db.sql(f"CREATE TABLE customers AS {CUSTOMERS_SQL}")
            db.sql(f"COPY customers TO '{directory}/customers.parquet'")
            models = {name: train_model(db, *definition) for name, definition in MODELS.items()}
            for name, model in models.items():
                (directory / "models" / f"{name}.json").write_text(model.to_json())
                predict_outputs(db, model).to_parquet(directory / "models" / f"{name}.parquet")
            fill_catalog(db, models)
            db.sql(MINING_QUERY).df().to_parquet(directory / "mining_query_duckdb.parquet")
            db.sql(f"EXPORT MINING MODEL two_targets TO '{directory}/exported_mining_model.json'")
        (directory / "catalog.duckdb.gz").write_bytes(gzip.compress(database.read_bytes(), mtime=0))

    with sqltree.connect(postgres_url) as db:
        create_table(db, "customers", pq.read_table(directory / "customers.parquet"))
        fill_catalog(db, models)
        db.sql(MINING_QUERY).df().to_parquet(directory / "mining_query_postgres.parquet")
    dump_command = ["pg_dump", "--no-owner", "--no-privileges", "--inserts", postgres_url]
    dump = subprocess.run(dump_command, check=True, capture_output=True).stdout
    (directory / "catalog.postgres.sql.gz").write_bytes(gzip.compress(dump, mtime=0))


if __name__ == "__main__":
    record_release(Path(sys.argv[1]), sys.argv[2])
