"""Output files never replace an input or an open database."""

from pathlib import Path

import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.cli import run_command_line
from tests.support.scoring_data import train_on_values

CSV_TEXT = "x,y\n1,a\n2,b\n"


@pytest.fixture
def database(tmp_path, monkeypatch):
    """The name of a database with the saved model `m`, and views of p.csv and rows.json."""
    monkeypatch.chdir(tmp_path)
    Path("p.csv").write_text(CSV_TEXT)
    Path("rows.json").write_text('[{"x": 1, "y": "a"}, {"x": 2, "y": "b"}]')
    with sqltree.connect("store.bin") as db:
        db.save("m", train_on_values(db, "(1, 'a'), (2, 'b')"))
        db.sql("CREATE VIEW csv_rows AS FROM read_csv(['p' || '*.csv'], nullstr = '*')")
        db.sql("CREATE VIEW json_rows AS FROM read_json('rows.json')")
    return "store.bin"


def test_commands_do_not_replace_file_behind_view(database):
    Path("csv_rows").mkdir()  # the view takes precedence over this path
    Path("csv_rows/part.csv").write_text(CSV_TEXT)
    for arguments in (
        "predict m csv_rows --out p.csv",
        "drift m json_rows --baseline 'FROM csv_rows' --out ./p.csv",
        """predict m "FROM read_csv('csv_rows')" --out csv_rows/part.csv""",
        "train json_rows --target y --out rows.json",
    ):
        assert "also an input" in run_command_line(f"{arguments} --db {database}", exit_code=1).output
    assert Path("p.csv").read_text() == CSV_TEXT
    run_command_line(f"predict m csv_rows --out rows.json --db {database}")
    assert "prediction" in Path("rows.json").read_text()


def test_export_does_not_replace_open_database_or_data_file(database):
    Path("link").symlink_to(database)
    with sqltree.connect(database) as db:
        db.sql("ATTACH 'attached.bin' AS attached")
        for name in (database, f"{database}.wal", "link", "attached.bin", "p.csv"):
            with pytest.raises(SqltreeError, match="would be lost"):
                db.sql(f"EXPORT OR REPLACE MINING MODEL m TO '{name}'")
    with sqltree.connect(database) as db:
        assert db.load("m").n_leaves == 2
