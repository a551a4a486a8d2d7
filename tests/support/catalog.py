"""Helpers for tests of the catalog on DuckDB."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.paths import PENGUINS


def create_penguins_table(db):
    """Create the table `p` from penguins.csv, with an added `id` column, and return `db`."""
    reader_sql = f"read_csv('{PENGUINS}', nullstr = ['NA', ''])"
    db.sql(f"CREATE TABLE p AS SELECT row_number() OVER () AS id, * FROM {reader_sql}")
    return db


def fetch_rows(db, sql):
    return db.engine.fetch_all(sql)


def fetch_with_client(database_path, query):
    """Run `query` in the client from the `test` extra (duckdb-cli). SQLTREE_TEST_CLIENT selects another version."""
    client = os.environ.get("SQLTREE_TEST_CLIENT") or Path(sys.executable).with_name("duckdb")
    output = subprocess.check_output([client, "-readonly", "-json", database_path, query])
    return [tuple(row.values()) for row in json.loads(output)]


def list_macro_names(db):
    """Return the set of names of all user-defined macros."""
    rows = fetch_rows(db, "SELECT function_name FROM duckdb_functions() WHERE NOT internal")
    return {name for (name,) in rows}
