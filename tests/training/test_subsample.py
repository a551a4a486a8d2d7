"""Training on large tables: subsampling and batched histograms, with their size thresholds lowered."""

import duckdb
import pytest

import sqltree
from sqltree.learn import frontier
from sqltree.training.queries import subsample

CREATE_TABLE_SQL = """
CREATE TABLE t AS SELECT
  CASE WHEN hash(i, 1) % 20 > 0 THEN u END AS a, u + hash(hash(i, 2)) % 1000 / 3000 AS b,
  CAST(hash(hash(i, 3)) % 9 AS INT) AS n,
  CASE WHEN i % 3000 = 0 THEN 'rare' || i WHEN i % 17 > 0 THEN 'c' || i % 7 END AS c,
  u + (i % 7 < 2)::INT / 2 + hash(hash(i, 4)) % 1000 / 1000 + (n = 4)::INT / 3 AS amount, amount > 1.1 AS y,
  CASE WHEN u > 0.6 THEN 1 END AS mark, 1 + i % 3 AS w, CASE WHEN i = 7 THEN 1000 ELSE 1 END AS uneven
FROM (SELECT i, hash(hash(i, 5)) % 100000 / 100000 AS u FROM range(60000) r(i))
"""


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as connection:
        connection.execute(CREATE_TABLE_SQL)
        yield connection


@pytest.fixture(autouse=True)
def lower_subsampling_threshold(monkeypatch):
    monkeypatch.setattr(subsample, "MIN_ROWS_TO_SUBSAMPLE", 5_000)


def fit_model(connection, source="t", target="y", **options):
    """Return the trained model, and whether it was subsampled."""
    db = sqltree.connect(connection)
    options = {"features": ["a", "b", "n", "c"], "max_depth": 5, "min_leaf": 20, **options}
    model = db.train(source, target, **options)
    return model, any("chosen on" in note for note in model.notes)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target": "amount", "prune": "none"},
        {"prune": "none", "max_depth": 3, "special": {"n": [4]}},
        {"prune": "none", "special": {"n": [4, 0]}, "features": ["n", "b", "mark"]},
        {"prune": "none", "ordinal": {"n": [4, 0, 1, 2, 3, 5, 6, 7, 8]}},
        {"prune": "none", "weight": "w"},
        {"algorithm": "cart", "prune": "none"},
        {"algorithm": "cart", "cp": 0.001},
    ],
)
def test_subsampled_fit_has_exact_counts_and_similar_error(connection, options):
    unsampled, was_sampled = fit_model(connection, bins=255, **options)
    assert not was_sampled
    model, was_sampled = fit_model(connection, **options)
    assert was_sampled and model.depth >= 3
    weight_sum = f"sum({options.get('weight', 1)})"
    leaf_counts = connection.execute(
        f"SELECT {model.to_sql('leaf')}, {weight_sum} FROM t GROUP BY 1"
    ).fetchall()
    assert dict(leaf_counts) == {leaf.id: leaf.row_count for leaf in model.tree.leaves}
    assert min(leaf.row_count for leaf in model.tree.leaves) >= 20

    def compute_squared_error(model):
        loss = f"(({model.to_sql()})::DOUBLE - {model.target.name}::DOUBLE) ** 2"
        return connection.execute(f"SELECT avg({loss}) FROM t").fetchall()[0][0]

    assert compute_squared_error(model) < 1.02 * compute_squared_error(unsampled)


@pytest.mark.parametrize("options", [{}, {"target": "amount", "weight": "w"}])
def test_validation_within_subsample_saves_a_pass_and_keeps_counts_exact(connection, monkeypatch, options):
    def train_and_count_encodings():
        db = sqltree.connect(connection)
        with db.trace() as statements:
            model = db.train("t", **{"target": "y", "features": ["a", "b", "c"], "max_depth": 5, **options})
        return model, sum("_encoded_" in statement.split("\n")[0][:60] for statement in statements)

    expected, expected_encoding_count = train_and_count_encodings()
    monkeypatch.setattr(subsample, "_MIN_VALIDATION_OBSERVATIONS", 1000)
    monkeypatch.setattr(subsample, "_MIN_VALIDATION_MINORITY_OBSERVATIONS", 100)
    model, encoding_count = train_and_count_encodings()
    assert encoding_count < expected_encoding_count
    assert model.tree.root.split.feature == expected.tree.root.split.feature and model.depth >= 3
    leaf_counts = connection.execute(
        f"SELECT {model.to_sql('leaf')}, sum({options.get('weight', 1)}) FROM t GROUP BY 1"
    ).fetchall()
    assert dict(leaf_counts) == {leaf.id: leaf.row_count for leaf in model.tree.leaves}


def test_model_is_independent_of_row_order(connection):
    assert fit_model(connection)[0] == fit_model(connection, "SELECT * FROM t ORDER BY b DESC")[0]


def test_exact_bins_duplicate_rows_and_uneven_weights_disable_subsampling(connection):
    stump_options = {"prune": "none", "max_depth": 1}
    assert not fit_model(connection, bins="exact", **stump_options)[1]
    assert not fit_model(
        connection, "SELECT * REPLACE (round(a, 1) AS a, round(b, 1) AS b) FROM t", **stump_options
    )[1]
    assert not fit_model(connection, weight="uneven", **stump_options)[1]


@pytest.mark.parametrize("algorithm", ["auto", "cart", "c45"])
def test_batched_histograms_give_same_model(connection, monkeypatch, algorithm):
    def train_and_count_statements():
        db = sqltree.connect(connection)
        with db.trace() as statements:
            model = db.train(
                "FROM t LIMIT 1500", "y", features=["a", "b", "c"], algorithm=algorithm, max_depth=4
            )
        return model, len(statements)

    unbatched, unbatched_statement_count = train_and_count_statements()
    monkeypatch.setattr(frontier, "_MAX_HISTOGRAM_VALUES_PER_FETCH", 4000)
    monkeypatch.setattr(frontier, "_MAX_HISTOGRAM_VALUES_PER_SEARCH", 1000)
    batched, batched_statement_count = train_and_count_statements()
    assert batched == unbatched and batched_statement_count > unbatched_statement_count


@pytest.mark.parametrize("fetch", ["df", "pl", "to_arrow_table"])
def test_large_frame_is_not_copied_and_gives_same_tree_as_table(connection, fetch):
    connection.execute(
        "CREATE OR REPLACE TABLE doubled AS SELECT * REPLACE (if(n = 3, 'NaN', a) AS a, b + j AS b) "
        "FROM t, range(2) r(j)"
    )
    frame = getattr(connection.sql("FROM doubled"), fetch)()
    db = sqltree.connect(connection)
    with db.trace() as statements:
        model = db.train(frame, "y", features=["a", "b", "n", "c"], max_depth=2, bins=255)
    assert model.tree == fit_model(connection, "doubled", max_depth=2, bins=255, min_leaf=1)[0].tree
    assert not any("_source_" in statement for statement in statements)
