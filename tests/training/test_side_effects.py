"""Training leaves the user's database unchanged, and fetches only aggregates from it."""

import duckdb
import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.loans import LOAN_FEATURES, LOANS_QUERY, create_loans_table, snapshot_database

INVALID_CALLS = [
    ("loan", "status", {}, "'loan'.*Did you mean 'loans'"),
    ("loans", "statsu", {}, "'statsu'.*Did you mean 'status'"),
    ("loans", "status", {"exclude": ["incme"]}, "'incme'.*Did you mean 'income'"),
    ("loans", "status", {"features": ["chanel"]}, "'chanel'.*Did you mean 'channel'"),
    ("loans", "status", {"weight": "sined"}, "'sined'.*Did you mean 'signed'"),
    ("loans", "status", {"maxdepth": 3}, "'maxdepth'.*option for that is 'max_depth'"),
    ("loans", "status", {"algorithm": "c4.5"}, "'c4.5'.*Did you mean 'c45'"),
    ("loans", "status", {"weight": "signed"}, "(?=.*'signed').*negative"),
    ("loans", "status", {"weight": "channel"}, "'channel'"),
    ("loans", "blank", {}, "(?=.*'blank').*NULL"),
    ("nothing", "status", {}, "(?=.*'nothing').*(empty|no rows)"),
    ("SELECT incme, status FROM loans", "status", {}, "incme"),
    ("DELETE FROM loans", "status", {}, "DELETE FROM loans"),
]


@pytest.fixture
def connection():
    with duckdb.connect() as connection:
        create_loans_table(connection)
        yield connection


@pytest.mark.parametrize("algorithm", [None, "id3", "c45", "cart", "chaid"])
def test_training_leaves_database_unchanged(connection, algorithm):
    connection.execute(
        f"INSERT INTO loans {LOANS_QUERY.format(row_count=60_000)}; SET perfect_ht_threshold = 5"
    )
    before = snapshot_database(connection)
    with sqltree.connect(connection) as db:
        assert (
            db.train("loans", "status", features=LOAN_FEATURES, algorithm=algorithm, max_depth=2).n_leaves > 1
        )
    assert snapshot_database(connection) == before


def test_query_and_frame_sources_leave_database_unchanged(connection):
    before, db = snapshot_database(connection), sqltree.connect(connection)
    for source in ("SELECT * FROM loans", connection.table("loans").df()):
        model = db.train(source, "status", features=LOAN_FEATURES, algorithm="cart", max_depth=2)
        assert len(db.predict(model, source).df()) == 400
        with pytest.raises(SqltreeError):
            db.train(source, "status", weight="signed")
    assert snapshot_database(connection) == before


def test_open_transaction_is_visible_and_not_committed(connection):
    before = snapshot_database(connection)
    connection.execute("BEGIN; INSERT INTO loans FROM loans")
    assert (
        sqltree.connect(connection)
        .train("loans", "status", features=LOAN_FEATURES, max_depth=1)
        .tree.root.row_count
        == 800
    )
    connection.execute("ROLLBACK")
    assert snapshot_database(connection) == before


@pytest.mark.parametrize(
    ("source", "target", "options", "message"), INVALID_CALLS, ids=[case[3] for case in INVALID_CALLS]
)
def test_invalid_argument_is_reported_without_aborting_transaction(
    connection, source, target, options, message
):
    connection.execute("BEGIN; INSERT INTO loans FROM loans")
    before = snapshot_database(connection)
    with pytest.raises(SqltreeError, match=message):
        sqltree.connect(connection).train(source, target, **options)
    connection.execute("COMMIT")
    assert snapshot_database(connection) == before


def test_interrupt_at_any_stage_leaves_database_unchanged(connection):
    db, before, stages = sqltree.connect(connection), snapshot_database(connection), []
    options = {"features": LOAN_FEATURES, "algorithm": "c45", "max_depth": 2}
    db.train(
        "FROM loans", "status", progress=lambda stage, fraction: stages.append((stage, fraction)), **options
    )
    assert len(stages) > 2
    for interrupt_point in stages:

        def raise_interrupt(stage, fraction, interrupt_point=interrupt_point):
            if (stage, fraction) == interrupt_point:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            db.train("FROM loans", "status", progress=raise_interrupt, **options)
        assert snapshot_database(connection) == before


def test_read_only_database_trains_and_predicts(tmp_path):
    path = tmp_path / "bank.duckdb"
    with duckdb.connect(path) as connection:
        create_loans_table(connection)
    before = path.read_bytes()
    with sqltree.connect(path, read_only=True) as db:
        model = db.train("loans", "status", features=LOAN_FEATURES, max_depth=3)
        scored = db.predict(model, "loans").df()
    assert (scored.prediction == scored.status).mean() > 0.8
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_python_variable_is_not_resolved_as_table(connection):
    applications = pd.DataFrame({"income": [1, 2], "status": [True, False]})
    db = sqltree.connect(connection)
    assert db.train(applications, "status").tree.root.row_count == 2
    with pytest.raises(SqltreeError, match="no table or view 'applications'"):
        db.train("applications", "status")


def test_volatile_source_gives_consistent_counts(connection):
    connection.execute(
        "CREATE VIEW volatile_rows AS SELECT x, x + random() > 1 AS y FROM (SELECT random() AS x FROM range(2000))"
    )
    model = sqltree.connect(connection).train("volatile_rows", "y", algorithm="id3", max_depth=4)
    assert model.n_leaves > 4
    assert [sum(leaf.class_counts[index] for leaf in model.tree.leaves) for index in (0, 1)] == list(
        model.tree.root.class_counts
    )
    assert all(min(leaf.class_counts) >= 0 for leaf in model.tree.leaves)


@pytest.mark.parametrize("algorithm", [None, "c45", "cart"])
def test_only_aggregates_are_fetched(connection, algorithm):
    """Run a fit's statements again, and count the values in their results."""
    row_count = 200_000
    connection.execute(
        f"CREATE TABLE many AS SELECT *, sin(row_number() OVER ()) AS x FROM ({LOANS_QUERY.format(row_count=row_count)})"
    )
    db = sqltree.connect(connection)
    with db.trace() as statements:
        db.train("many", "status", features=[*LOAN_FEATURES, "x"], algorithm=algorithm, max_depth=2)
    results = [connection.execute(statement).fetchall() for statement in statements]
    value_counts = [
        sum(max(len(cell) if isinstance(cell, list) else 1 for cell in row) for row in result)
        for result in results
    ]
    assert any("GROUP BY" in statement for statement in statements)
    assert sum(value_counts) < row_count / 4
