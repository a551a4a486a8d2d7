import gc
import os
import shutil
import signal

import pytest
from xdist.scheduler import LoadGroupScheduling

from tests.support.paths import ROOT
from tests.support.session_reuse import SessionPool

pytest_plugins = ["tests.support.engine_fixtures", "tests.support.interfaces"]

WORKER_ENVIRONMENT = {
    # The workers already use every core. A test of parallel execution sets DuckDB's `threads` itself.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "SLURM_CPUS_ON_NODE": "1",  # DuckDB's default for `threads` on Linux
    # Both allocators keep freed memory. Otherwise each small statement maps and faults in its pages again.
    "DUCKDB_JE_MALLOC_CONF": "dirty_decay_ms:-1",
    "GLIBC_TUNABLES": (
        "glibc.malloc.tcache_count=4000:glibc.malloc.trim_threshold=0x40000000:glibc.malloc.mmap_threshold=0x2000000"
    ),
}


class FileScheduling(LoadGroupScheduling):
    """Runs each file's tests in one worker, which builds the module's fixtures once. An `xdist_group` takes precedence."""

    def _split_scope(self, nodeid):
        return super()._split_scope(nodeid).split("::")[0]


def pytest_xdist_make_scheduler(config, log):
    return FileScheduling(config, log)


def pytest_configure(config):
    if not config.option.markexpr and config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.option.markexpr = "not slow"
    os.environ |= WORKER_ENVIRONMENT
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each subprocess would compile sqltree again


def pytest_itemcollected(item):
    if item.path.is_relative_to(ROOT / "tests" / "integration"):
        item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # so that a full garbage collection skips the objects of the imported modules


def pytest_addoption(parser):
    parser.addoption(
        "--require-outside", action="store_true", help="Fail where an external program is absent."
    )
    parser.addoption(
        "--require-reference", action="store_true", help="Fail where ../shared/reference is absent."
    )
    parser.addoption("--repetitions", type=int, default=3, help="How often the leak test runs its workflow.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    for marker in ("outside", "reference"):
        if report.skipped and item.get_closest_marker(marker) and item.config.getoption(f"require_{marker}"):
            report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def session_pool():
    return SessionPool()


@pytest.fixture
def db(session_pool):
    """A session on an empty in-memory database. To close it or to use its driver, open your own instead."""
    with session_pool.open_session() as session:
        yield session


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """A temporary working directory that holds only a copy of examples/."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def sigint_handler():
    """Let SIGINT raise KeyboardInterrupt. A background job, as in CI, starts with it ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)
