"""Writing test files, reading sources back, and detecting changes to a directory."""

from pathlib import Path

from sqltree.sources.resolution import open_source


def write_text_file(text, name="t.csv"):
    """Write `text` to the file `name` as UTF-8, keeping its line endings, and return `name`."""
    Path(name).write_text(text, encoding="utf-8", newline="")
    return name


def read_columns(db, user_source):
    """Return the values of `user_source` as a list for each column name."""
    with open_source(db.engine, user_source) as source:
        rows = db.engine.fetch_all(f"SELECT * FROM {source.sql} AS source_rows")
        return {column.name: [row[index] for row in rows] for index, column in enumerate(source.columns)}


def snapshot_directory(directory):
    """Return the bytes of each file under `directory` by path, with None for each subdirectory."""
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


def read_checked_columns(db, user_source):
    """Return the source's columns, after checking that none has a fatal type ambiguity."""
    with open_source(db.engine, user_source) as source:
        source.check_inferred_types(column.name for column in source.columns)
    return read_columns(db, user_source)
