"""For any distribution of a feature, the bins used in training agree with the thresholds in the model's SQL."""

import pytest

from sqltree.training.queries import subsample

DISTRIBUTIONS = {
    "normal": "z",
    "skewed": "round(exp(4 + 1.5 * z), 2)",
    "many_magnitudes": "exp(6 * z)",
    "two_tails": "CASE WHEN i % 1000 = 0 THEN 1e12 ELSE exp(4 * z) - exp(-4 * z) END",
    "clusters": "z + 1e9 * sign(z) * (i % 2)",
    "non_finite": "CASE i % 50 WHEN 0 THEN NULL WHEN 1 THEN 'nan'::DOUBLE WHEN 2 THEN '-inf'::DOUBLE ELSE z END",
    "decimal": "CAST(1000 * z AS DECIMAL(12, 2))",
    "integer": "CASE WHEN i % 9 > 0 THEN CAST(300 * z AS SMALLINT) END",
    "date": "DATE '2020-01-01' + CAST(300 * z AS INTEGER)",
    "float32": "CAST(z AS FLOAT)",
    "timestamp": "TIMESTAMP '2020-01-01' + to_seconds(CAST(1e7 * z AS BIGINT))",
}
LOGISTIC_ROWS = (
    "SELECT i, ln(u / (1 - u)) / 2 AS z "
    "FROM (SELECT i, (hash(i) % 999983 + 1) / 999984 AS u FROM range(56000) r(i))"
)


def assert_exact_counts(db, model):
    leaf_counts = db.engine.fetch_all(f"SELECT {model.to_sql('leaf')}, count(*) FROM t GROUP BY 1")
    assert dict(leaf_counts) == {leaf.id: leaf.row_count for leaf in model.tree.leaves}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_bins_are_balanced_and_match_thresholds(db, distribution):
    db.engine.fetch_all(
        f"CREATE TABLE t AS SELECT {DISTRIBUTIONS[distribution]} AS x, z AS y FROM ({LOGISTIC_ROWS})"
    )
    model = db.train("t", "y", prune="none", max_depth=6)
    assert model.n_leaves >= 50
    assert_exact_counts(db, model)


def test_subsampled_wide_table_has_exact_counts(db, monkeypatch):
    monkeypatch.setattr(subsample, "MIN_ROWS_TO_SUBSAMPLE", 5_000)
    noise_columns = ", ".join(f"CAST(hash(hash(i, {n})) % 1000 / 7 AS FLOAT) AS x{n}" for n in range(42))
    text_column = "CASE WHEN i % 11 > 0 THEN 'c' || i % 5 END AS c"
    db.engine.fetch_all(
        f"CREATE TABLE t AS SELECT {noise_columns}, {text_column}, z, z + i % 5 % 2 > 0.5 AS y FROM ({LOGISTIC_ROWS})"
    )
    model = db.train("t", "y", prune="none", max_depth=5)
    assert {"z", "c"} <= {feature.name for feature in model.used_features}
    assert_exact_counts(db, model)
