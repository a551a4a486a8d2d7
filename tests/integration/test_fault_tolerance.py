"""Behavior under real signals, locks, resource limits and concurrent writers.

No data may be lost, no temporary object may remain, and each error message must give a remedy.
"""

import logging
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Barrier, Timer

import duckdb
import pytest

import sqltree
from sqltree import SqltreeError
from sqltree.engines.base import logger
from sqltree.training.queries import subsample
from tests.support.cli import run_command_line
from tests.support.files import snapshot_directory
from tests.support.loans import LOAN_FEATURES, create_loans_table, snapshot_database

resource = pytest.importorskip("resource", reason="needs POSIX signals and limits")
pytestmark = pytest.mark.usefixtures("workdir")
SMALL_TREE_OPTIONS = {"features": LOAN_FEATURES, "algorithm": "c45", "max_depth": 2}


@pytest.fixture
def connection(workdir):
    with duckdb.connect("bank.duckdb") as connection:
        create_loans_table(connection)
        yield connection


@pytest.fixture(scope="module")
def models():
    """Models of the table `loans` with depths 1 and 2."""
    with duckdb.connect() as connection:
        create_loans_table(connection)
        db = sqltree.connect(connection)
        return [db.train("loans", "status", **SMALL_TREE_OPTIONS | {"max_depth": depth}) for depth in (1, 2)]


@contextmanager
def call_after_each_statement(action):
    """Inside the block, call `action(statement_number)` after each SQL statement, counting from 1."""

    class CallbackHandler(logging.Handler):
        statement_count = 0

        def emit(self, record):
            self.statement_count += 1
            action(self.statement_count)

    handler, previous_level = CallbackHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def count_statements(db, action):
    with db.trace() as statements:
        action()
    return len(statements)


def start_python(script, **options):
    return subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], text=True, **options)


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: inside the block, the kernel rejects writes beyond `max_bytes` of any file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_interrupt_after_any_statement_leaves_connection_clean(connection, sigint_handler):
    db, before = sqltree.connect(connection), snapshot_database(connection)

    def train_and_evaluate():
        db.evaluate(db.train("FROM loans", "status", **SMALL_TREE_OPTIONS), "loans")

    for trigger_number in range(1, count_statements(db, train_and_evaluate) + 1):

        def send_interrupt(statement_number, trigger_number=trigger_number):
            if statement_number == trigger_number:
                signal.raise_signal(signal.SIGINT)

        with pytest.raises(KeyboardInterrupt), call_after_each_statement(send_interrupt):
            train_and_evaluate()
        assert snapshot_database(connection) == before, trigger_number


def test_interrupt_cancels_long_running_query(connection, sigint_handler):
    db, before = sqltree.connect(connection), snapshot_database(connection)
    endless_query = "SELECT range AS x, range % 2 AS y FROM range(100_000_000_000_000) WHERE hash(range) = 7"
    interrupt_timer = Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    timeout_timer = Timer(20, connection.interrupt)  # prevents a hang if the test fails
    with pytest.raises(KeyboardInterrupt):
        timeout_timer.start()
        interrupt_timer.start()
        db.train(endless_query, "y")
    assert timeout_timer.is_alive()
    timeout_timer.cancel()
    assert snapshot_database(connection) == before
    assert db.train("loans", "status", **SMALL_TREE_OPTIONS).n_leaves > 1


def test_kill_during_save_leaves_old_or_new_model(connection, models):
    db = sqltree.connect(connection)
    old_model, new_model = models
    db.save("risk", old_model)
    Path("new.json").write_text(new_model.to_json())
    connection.close()
    # Each forked child saves into its own copy, and is killed one write statement later than the previous child.
    script = """
        import itertools, logging, os, shutil, sqltree
        model = sqltree.Model.from_json(open("new.json").read())
        with sqltree.connect() as db:  # triggers the lazy imports once, before forking
            db.save("risk", model)
        for kill_at in itertools.count(1):
            path = shutil.copy("bank.duckdb", f"copy{kill_at:02}.duckdb")
            if not os.fork():
                counter, logger = itertools.count(1), logging.getLogger("sqltree.sql")
                logger.setLevel(logging.DEBUG)
                logger.addFilter(lambda record: not record.getMessage().startswith("SELECT"))
                logger.addFilter(lambda record: next(counter) == kill_at and os.kill(os.getpid(), 9))
                sqltree.connect(path).save("risk", model, replace=True)
                os._exit(0)
            if os.wait()[1] != 9:
                break
    """
    assert start_python(script).wait() == 0
    loaded = []
    for path in sorted(Path().glob("copy*.duckdb")):
        with sqltree.connect(path) as db:
            loaded.append(db.load("risk"))
            macro_counts = db.engine.fetch_all(
                "SELECT count(DISTINCT leaf), count(*) FROM risk_predict('loans')"
            )
            assert macro_counts == [(loaded[-1].n_leaves, 400)]
    assert loaded == [old_model] * loaded.count(old_model) + [new_model] * loaded.count(new_model)
    assert loaded.count(old_model) > 3 and loaded.count(new_model) > 1


@pytest.mark.parametrize(
    "line",
    [
        "train examples/penguins.csv --target sex --algorithm id3 --max-depth 1 --out m.json",
        "predict m.json loans.csv --out old.csv",
        "predict m.json loans.csv --out new.parquet",
    ],
)
def test_full_disk_keeps_existing_output_file(workdir, models, line):
    Path("m.json").write_text(models[1].to_json())
    Path("loans.csv").write_text("income,channel\n" + "".join(f"{income},web\n" for income in range(400)))
    Path("old.csv").write_text("kept\n")
    before = snapshot_directory(workdir)
    with limit_file_size(1000):
        message = run_command_line(line, 1).stderr
    assert "disk" in message and line.split()[-1] in message
    assert snapshot_directory(workdir) == before


def test_full_disk_during_save_keeps_saved_model(connection, models):
    db = sqltree.connect(connection)
    old_model, new_model = models
    db.save("risk", old_model)
    with limit_file_size(1000), pytest.raises(SqltreeError, match="disk"):
        db.save("risk", new_model, replace=True)
    connection.close()
    with sqltree.connect("bank.duckdb") as db:
        assert db.load("risk") == old_model


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [("temp_directory = ''", "memory_limit"), ("max_temp_directory_size = '256KB'", "disk.*temp_directory")],
)
def test_memory_and_spill_limits_are_reported(connection, setting, remedy):
    connection.execute(f"CHECKPOINT; SET threads = 1; SET memory_limit = '10MB'; SET {setting}")
    db, before = sqltree.connect(connection), snapshot_database(connection)
    with pytest.raises(SqltreeError, match=remedy):
        db.train("SELECT hash(range) AS x, sin(range) AS z, range % 2 AS y FROM range(5_000_000)", "y")
    assert snapshot_database(connection) == before
    connection.close()
    assert not list(Path().glob("*.tmp/*"))


def test_database_locked_by_another_process_is_reported(connection):
    connection.close()
    script = "import duckdb; held = duckdb.connect('bank.duckdb'); print(flush=True); input()"
    line = "train loans --db bank.duckdb --target status --algorithm cart --max-depth 0"
    with start_python(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_holder:
        lock_holder.stdout.readline()
        message = run_command_line(line, 1).stderr
        lock_holder.communicate("\n")
    assert "'bank.duckdb'" in message and "another process. Close it" in message
    assert "400 rows" in run_command_line(line).stdout


def test_concurrent_fits_do_not_interfere(connection):
    before, barrier = snapshot_database(connection), Barrier(2, timeout=60)

    def fit_model(target, progress=None):
        with sqltree.connect("bank.duckdb") as db:
            return db.train("loans", target, algorithm="id3", max_depth=2, progress=progress)

    def wait_for_other_fit(stage, completed_fraction):
        if stage in ("reading", "encoding", "growing level 0"):
            barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(fit_model, ["status", "channel"], [wait_for_other_fit] * 2))
    assert models == [fit_model("status"), fit_model("channel")]
    assert snapshot_database(connection) == before


def test_fit_sees_one_snapshot_of_concurrently_modified_table(connection):
    db, other_connection = sqltree.connect(connection), connection.cursor()
    other_connection.execute("CREATE TABLE original AS FROM loans")

    def train_model():
        return db.train("loans", "status", **SMALL_TREE_OPTIONS | {"max_depth": 1})

    def modify_table():
        other_connection.execute(
            "UPDATE loans SET income = income + 70, channel = 'app' WHERE income % 2 = 0"
        )
        other_connection.execute("INSERT INTO loans SELECT * REPLACE (NULL AS income) FROM original LIMIT 99")

    with db.trace() as statements:
        earlier = train_model()
    last_read = max(number for number, sql in enumerate(statements, 1) if "loans" in sql)
    modify_table()
    later, models = train_model(), []
    for trigger_number in range(1, last_read + 1):
        other_connection.execute("DELETE FROM loans; INSERT INTO loans FROM original")
        with call_after_each_statement(
            lambda statement_number, trigger_number=trigger_number: (
                statement_number == trigger_number and modify_table()
            )
        ):
            models.append(train_model())
    assert models[0] == later != earlier == models[-1]
    assert all(model in (earlier, later) for model in models)


def test_subsampled_fit_sees_one_snapshot_or_fails(connection, monkeypatch):
    monkeypatch.setattr(subsample, "MIN_ROWS_TO_SUBSAMPLE", 5_000)
    db, other_connection = sqltree.connect(connection), connection.cursor()
    other_connection.execute(
        "CREATE TABLE many AS SELECT sin(range) AS x, x > cos(range * 7) AS y FROM range(60_000)"
    )

    def train_model():
        return db.train("many", "y", max_depth=2)

    def flip_labels():  # calling it twice restores the table
        other_connection.execute("UPDATE many SET y = NOT y WHERE x > 0.9")

    with db.trace() as statements:
        earlier = train_model()
    last_read = max(number for number, sql in enumerate(statements) if '"many"' in sql)
    recount_start = max(number for number, sql in enumerate(statements) if sql == "BEGIN")
    with call_after_each_statement(lambda statement_number: statement_number == last_read and flip_labels()):
        assert train_model() == earlier
    flip_labels()
    with (
        pytest.raises(SqltreeError, match="changed"),
        call_after_each_statement(
            lambda statement_number: statement_number == recount_start and flip_labels()
        ),
    ):
        train_model()


@pytest.mark.parametrize("change", ["n = -3", "n = 300", "x = x - 50", "x = NULL", "x = 'NaN'", "c = 'new'"])
def test_subsampled_fit_fails_on_value_written_after_binning(connection, monkeypatch, change):
    monkeypatch.setattr(subsample, "MIN_ROWS_TO_SUBSAMPLE", 5_000)
    db, other_connection = sqltree.connect(connection), connection.cursor()
    other_connection.execute(
        "CREATE TABLE many AS SELECT sin(range) AS x, range % 9 AS n, 'c' || range % 5 AS c, "
        "x > cos(range * 7) AS y FROM range(60_000)"
    )

    def update_after_encoding(statement_number):
        if "COMMIT" in statements and statements.index("COMMIT") + 1 == statement_number:
            other_connection.execute(f"UPDATE many SET {change} WHERE n = 1")

    with (
        pytest.raises(SqltreeError, match="changed"),
        db.trace() as statements,
        call_after_each_statement(update_after_encoding),
    ):
        db.train("many", "y", max_depth=3)


@pytest.mark.parametrize("name", ["loans.parquet", "loans.csv"])
def test_file_replaced_during_fit_is_reported(connection, name):
    connection.execute(f"COPY loans TO '{name}'; COPY (FROM loans LIMIT 50) TO 'new_{name}'")
    before = snapshot_database(connection)

    def replace_file(stage, completed_fraction):
        if stage == "encoding":
            os.replace(f"new_{name}", name)

    with pytest.raises(SqltreeError, match=f"changed the file '{name}'.*Try again"):
        sqltree.connect(connection).train(name, "status", progress=replace_file, **SMALL_TREE_OPTIONS)
    assert snapshot_database(connection) == before


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ragged.csv", b"income,status\n" + b"1,true\n" * 30_000 + b"2,true,x\n"),
        ("quote.csv", b'income,status\n1,"true\n2,false\n'),
        ("latin.csv", b"income,status\n" + b"1,true\n" * 30_000 + b"2,\xe9\n"),
        ("dirty.csv", b"income,status\n" + b"".join(b"%d,true\n" % n for n in range(2000)) + b"x,true\n"),
        ("cut.jsonl", b'{"income": 1, "status": true}\n' * 30_000 + b'{"income'),
        ("fake.parquet", b"income,status\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_does_not_abort_open_transaction(connection, models, name, content):
    Path(name).write_bytes(content)
    db = sqltree.connect(connection)
    connection.execute("BEGIN; INSERT INTO loans FROM loans")
    for operation in (lambda: db.train(name, "status"), lambda: db.evaluate(models[0], name)):
        with pytest.raises(SqltreeError, match=f"{name}|'x'"):
            operation()
    connection.execute("COMMIT")
    assert connection.sql("SELECT count(*) FROM loans").fetchall() == [(800,)]
