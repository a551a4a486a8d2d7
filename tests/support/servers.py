"""Database servers for the tests, bound to loopback: a PostgreSQL cluster, its standby, PgBouncer, MySQL and Spark."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from glob import glob
from pathlib import Path
from secrets import token_hex
from urllib.parse import urlsplit

PASSWORD = token_hex(8)
SERVER_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL and PgBouncer refuse to run as root


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def find_postgres_bin_directory():
    """Return the directory that contains initdb, or None. Debian does not put it on the PATH."""
    initdb_path = shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return initdb_path and Path(initdb_path).resolve().parent


def find_pgbouncer():
    """Return the path of PgBouncer, or None. Debian puts it in a directory that only root has on the PATH."""
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def wait_until(predicate, timeout=60):
    """Poll until `predicate()` is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"{predicate} was not true within {timeout} s"
        time.sleep(0.02)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def build_postgres_url(port):
    return f"postgresql://owner:{PASSWORD}@127.0.0.1:{port}"


@contextmanager
def open_server_directory(text_by_file_name):
    """Yield a temporary directory that `SERVER_USER` owns, with the files `text_by_file_name`."""
    with tempfile.TemporaryDirectory(prefix="sqltree-server-") as directory:
        for file_name, text in text_by_file_name.items():
            Path(directory, file_name).write_text(text)
        if SERVER_USER:
            for path in (directory, *Path(directory).iterdir()):
                shutil.chown(path, SERVER_USER)
        yield directory


@contextmanager
def run_postgres_cluster(primary_url=None, **settings):
    """Start a temporary cluster with the server `settings`, and yield its URL without a database name.

    With `primary_url`, it is a streaming standby of that cluster.
    """
    port = find_free_port()
    settings = {"listen_addresses": "127.0.0.1", "port": port, "unix_socket_directories": "''", **settings}
    with open_server_directory({"password": PASSWORD}) as directory:

        def run_program(program, *arguments):
            command = [find_postgres_bin_directory() / program, "-D", "data", *arguments]
            subprocess.run(command, user=SERVER_USER, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        if primary_url:
            run_program(
                "pg_basebackup", "-d", primary_url, "--write-recovery-conf", "--checkpoint=fast", "-N"
            )
        else:
            authentication = ("-U", "owner", "--pwfile=password", "--auth=scram-sha-256")
            run_program("initdb", *authentication, "-E", "UTF8", "--no-locale", "-N")
        options = " ".join(f"-c {name}={value}" for name, value in settings.items())
        run_program("pg_ctl", "start", "--wait", "-l", "log", "-o", options)
        try:
            yield build_postgres_url(port)
        finally:
            run_program("pg_ctl", "stop", "--wait", "-m", "immediate")


@contextmanager
def run_pgbouncer(server_url):
    """Start PgBouncer in transaction pooling before `server_url`, and yield its URL without a database name.

    Each database has up to two server connections, which transactions use in turn.
    """
    port = find_free_port()
    configuration = f"""\
[databases]
* = host=127.0.0.1 port={urlsplit(server_url).port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
"""
    with open_server_directory(
        {"pgbouncer.ini": configuration, "users": f'"owner" "{PASSWORD}"\n'}
    ) as directory:
        command = [find_pgbouncer(), "--quiet", "pgbouncer.ini"]
        with subprocess.Popen(command, user=SERVER_USER, cwd=directory) as process:
            try:
                wait_until(lambda: is_listening(port))
                yield build_postgres_url(port)
            finally:
                process.kill()


@contextmanager
def run_mysql_server():
    """Start a temporary MySQL server that listens only on a Unix socket, and yield the path of that socket."""
    with tempfile.TemporaryDirectory(prefix="sqltree-mysql-") as directory:
        socket_path = Path(directory, "socket")
        command = [
            Path(shutil.which("mysqld")).resolve(),  # it finds its plugins and messages beside the real path
            "--no-defaults",
            *(["--user=root"] if os.geteuid() == 0 else []),
            f"--datadir={directory}/data",
            f"--log-error={directory}/log",
            *("--skip-log-bin", "--performance-schema=OFF", "--innodb-doublewrite=OFF"),
            *("--innodb-flush-method=nosync", "--innodb-file-per-table=OFF", "--innodb-redo-log-capacity=8M"),
        ]
        subprocess.run([*command, "--initialize-insecure"], check=True)
        with subprocess.Popen(
            [*command, "--skip-networking", "--mysqlx=OFF", f"--socket={socket_path}"]
        ) as process:
            try:
                wait_until(socket_path.exists)
                yield str(socket_path)
            finally:
                process.kill()


@contextmanager
def run_spark_session(master, settings):
    """Start Spark with the master URL `master` and the configuration `settings`, and yield its SparkSession."""
    import pyspark
    from pyspark.sql import SparkSession

    with tempfile.TemporaryDirectory(prefix="sqltree-spark-") as directory:
        # Executors write their logs under SPARK_HOME, so it must be writable.
        for subdirectory in ("bin", "jars", "python"):
            Path(directory, subdirectory).symlink_to(Path(pyspark.__file__).parent / subdirectory)
        os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_HOME": directory}
        default_settings = {
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.log.level": "OFF",
            "spark.sql.warehouse.dir": f"{directory}/warehouse",
        }
        session = SparkSession.builder.master(master).config(map=default_settings | settings).getOrCreate()
        try:
            yield session
        finally:
            session.stop()
