"""`sqltree sql`, its interactive shell, the notebook magic, and the bundled SQL scripts."""

import json
import re
import sys
from pathlib import Path

import duckdb
import pytest

from sqltree.cli.result_printer import ResultPrinter
from tests.support.cli import invoke_cli
from tests.support.markdown import extract_code_blocks
from tests.support.paths import ROOT

CREATE_MODEL = "CREATE MINING MODEL m PREDICT y USING id3 AS SELECT i AS x, i > 4 AS y FROM range(9) AS r(i)"
PREDICTION_QUERY = "SELECT y FROM m NATURAL PREDICTION JOIN (SELECT 7 AS x) AS t"


def invoke_sql_command(*arguments, stdin=None):
    return invoke_cli("sql", *arguments, stdin=stdin)


def test_statements_are_read_from_option_file_or_stdin(workdir):
    trained = invoke_sql_command("db.duckdb", "-c", CREATE_MODEL)
    assert (trained.stdout, trained.stderr.startswith("Saved 'm', version 1")) == ("", True)
    Path("ask.sql").write_text(PREDICTION_QUERY + ";\r\n", encoding="utf-16")
    for result in (
        invoke_sql_command("db.duckdb", "--format", "csv", "--read-only", "-c", PREDICTION_QUERY),
        invoke_sql_command("db.duckdb", "--format", "csv", "-f", "ask.sql"),
        invoke_sql_command("db.duckdb", "--format", "csv", stdin=PREDICTION_QUERY),
    ):
        assert (result.exit_code, result.stdout) == (0, "y\ntrue\n")


def test_output_formats_preserve_values():
    query = """SELECT 9007199254740993 AS a, NULL::INT AS a, '[bold]x,"y"' AS t, 'nan'::DOUBLE AS n, '=1+1' AS f"""
    assert json.loads(invoke_sql_command("--format", "json", "-c", query).stdout) == [
        {"a": 9007199254740993, "a_1": None, "t": '[bold]x,"y"', "n": None, "f": "=1+1"}
    ]
    assert (
        invoke_sql_command("--format", "csv", "-c", query).stdout
        == 'a,a_1,t,n,f\n9007199254740993,,"[bold]x,""y""",nan,\'=1+1\n'
    )
    assert invoke_sql_command("-c", query).stdout.splitlines()[2].split() == [
        "9007199254740993",
        "NULL",
        '[bold]x,"y"',
        "nan",
        "=1+1",
    ]
    assert json.loads(invoke_sql_command("--format", "json", "-c", "SELECT 1 WHERE false").stdout) == []


def test_table_reports_truncation_and_non_queries_print_rows():
    assert "the first 3 rows" in invoke_sql_command("--max-rows", 3, "-c", "FROM range(4)").stdout
    script = "CREATE TABLE t (a INT); INSERT INTO t VALUES (7) RETURNING a; SHOW TABLES"
    assert invoke_sql_command("--format", "csv", "-c", script).stdout == "a\n7\nname\nt\n"
    assert "library_version" in invoke_sql_command("-c", "PRAGMA version").stdout


def test_wide_table_prints_one_line_per_column(db, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    ResultPrinter(db, "table", 10).run_script("SELECT 1 AS a_rather_long_name, 2 AS and_another_long_one")
    printed = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
    assert re.search(r"a_rather_long_name +1 *\nand_another_long_one +2", printed)


def test_script_stops_at_first_error(workdir):
    result = invoke_sql_command(
        "db.duckdb", stdin="CREATE TABLE a (x INT);\nDROP MINING m;\nCREATE TABLE b (x INT)"
    )
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1) and "line 2, column 13" in result.stderr
    assert invoke_sql_command("db.duckdb", "--format", "csv", "-c", "SHOW TABLES").stdout == "name\na\n"
    assert "Run it with -f" in invoke_sql_command("script.sql").stderr
    assert "not UTF-8" in invoke_sql_command(stdin="SELECT 'é'".encode("latin-1")).stderr


def test_shell_reads_multiline_input_survives_errors_and_saves_history(db, tmp_path, monkeypatch, capsys):
    pytest.importorskip("prompt_toolkit")
    from prompt_toolkit.application import create_app_session
    from prompt_toolkit.input import create_pipe_input
    from prompt_toolkit.output import DummyOutput

    from sqltree.cli.shell import SqlShell

    monkeypatch.setenv("HOME", str(tmp_path))
    input_lines = [
        CREATE_MODEL.replace(" AS SELECT", "\rAS SELECT") + ";",
        "SELEC;",
        ".tree m@1",
        "CREATE TABLE sightings AS SELECT 1 AS wing_span;",
        ".tables",
        f".report m {tmp_path}/m.html",
        ".format csv",
        PREDICTION_QUERY + ";",
        ".quit",
    ]
    with create_pipe_input() as pipe_input, create_app_session(input=pipe_input, output=DummyOutput()):
        pipe_input.send_text("\r".join(input_lines) + "\r")
        SqlShell(ResultPrinter(db, "table", 10)).run_loop()
    printed = capsys.readouterr()
    assert "id3 classification tree" in printed.out and printed.out.endswith("y\ntrue\n")
    assert "Error: Syntax error" in printed.err
    assert re.search(r"main +sightings +table", printed.out) and "sqltree_catalog" not in printed.out
    assert "<html" in (tmp_path / "m.html").read_text("utf-8")
    assert PREDICTION_QUERY in (tmp_path / ".sqltree_history").read_text()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (".tab", [".tables"]),
        ("FROM sigh", ["sightings"]),
        ("FROM sightings AS s WHERE s.wing", ["wing_span", '"Wing Length"']),
        ("FROM sqltree.imp", ["sqltree.importance"]),
        ("retr", ["RETRAIN"]),
    ],
)
def test_shell_completes_commands_names_and_keywords(db, text, expected):
    from prompt_toolkit.document import Document

    from sqltree.cli.completion import SqlCompleter

    db.sql('CREATE TABLE sightings (wing_span INTEGER, "Wing Length" INTEGER)')
    completions = SqlCompleter(db, [".tables"]).get_completions(Document(text), None)
    assert [completion.text for completion in completions] == expected


def test_cell_magic_runs_statements_and_assigns_result(db, tmp_path, monkeypatch, capsys):
    interactive = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    from traitlets.config import Config

    shell = interactive.InteractiveShell(config=Config(HistoryManager={"enabled": False}), user_ns={"db": db})
    shell.run_line_magic("load_ext", "sqltree")
    assert shell.run_cell_magic("sqltree", "db", CREATE_MODEL) is None
    assert "Saved 'm'" in capsys.readouterr().out and db.load("m").n_leaves == 2
    assert shell.run_cell_magic("sqltree", "", PREDICTION_QUERY)["y"].tolist() == [True]
    shell.run_cell_magic("sqltree", "-> answer", PREDICTION_QUERY)
    assert shell.user_ns["answer"]["y"].tolist() == [True]
    with pytest.raises(interactive.UsageError, match="no mining model 'n'"):
        shell.run_cell_magic("sqltree", "", "DROP MINING MODEL n")


def test_short_form_script_saves_model_usable_from_plain_client(workdir):
    assert invoke_sql_command("p.duckdb", "-f", ROOT / "sql" / "short_form.sql").exit_code == 0
    with duckdb.connect("p.duckdb", read_only=True) as client:
        explained = client.execute((ROOT / "sql" / "any_client.sql").read_text("utf-8")).fetchall()
        [(correct_count,)] = client.sql(
            "SELECT sum(birds) FROM confusion WHERE actual = predicted"
        ).fetchall()
    assert sum(row_count for *_, row_count in explained) == 344 and correct_count > 100


def test_statement_given_as_database_argument_creates_no_file(workdir):
    assert "Give it with -c" in invoke_sql_command("SELECT 1").stderr and not (workdir / "SELECT 1").exists()


def test_analysis_services_example_beats_majority_class(workdir):
    result = invoke_sql_command("-f", "examples/analysis_services.sql")
    assert result.exit_code == 0, result.stderr
    assert "Read 344 cases into 'Penguin Survey', and held out 103." in result.stderr
    full_accuracy, field_accuracy = map(float, re.findall(r"^accuracy +(\S+)", result.stdout, re.MULTILINE))
    assert full_accuracy > field_accuracy > 152 / 344  # the fraction of the most frequent species


@pytest.mark.parametrize("page", ["mining-language.md", "catalog.md", "production.md"])
def test_documented_statements_exit_zero(workdir, page):
    blocks = extract_code_blocks(ROOT / "docs" / page, "sql")
    result = invoke_sql_command(stdin="\n".join(blocks))
    assert blocks and result.exit_code == 0, result.stderr
