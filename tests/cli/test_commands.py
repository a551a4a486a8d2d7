"""The train, predict, show and export commands, their shared flags, and error reporting."""

import io
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import duckdb
import pandas as pd
import pytest

from sqltree import Model, connect
from sqltree.cli import main
from sqltree.learn.parameters import OPTIONS
from tests.support.cli import run_command_line
from tests.support.files import snapshot_directory
from tests.support.paths import PENGUINS

TRAIN_COMMAND = "train examples/penguins.csv --target species --algorithm cart"


@pytest.fixture(scope="module")
def model():
    with connect() as db:
        return db.train(PENGUINS, "species", algorithm="cart")


@pytest.fixture(autouse=True)
def write_model_file(workdir, model):
    Path("m.json").write_text(model.to_json())


@pytest.fixture(scope="module")
def database_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "birds.duckdb"
    with connect(path) as db:
        db.engine.fetch_all(f"CREATE TABLE birds AS FROM '{PENGUINS}'")
    return path


@pytest.fixture
def database(workdir, database_template):
    shutil.copy(database_template, workdir)


def test_train_prints_and_writes_same_model_as_library(model):
    result = run_command_line(f"{TRAIN_COMMAND} --out new.json --sql")
    assert (result.stdout, result.stderr) == (f"{model}\n\n{model.to_sql(pretty=True)}\n", "")
    assert Model.from_json(Path("new.json").read_text()) == model


def test_every_training_option_has_flag():
    usage = run_command_line("train --help").stdout
    assert [name for name in OPTIONS if f"--{name.replace('_', '-')} " not in usage] == []


def test_no_command_declares_flag_twice():
    commands = [*main.commands.values(), *main.commands["guide"].commands.values()]
    for command in commands:
        flags = [flag for parameter in command.params for flag in parameter.opts]
        assert len(flags) == len(set(flags)), command.name


def test_flags_accept_lists_and_json_mappings():
    priors = '{"Adelie": 0.2, "Chinstrap": 0.5, "Gentoo": 0.3}'
    run_command_line(
        f"{TRAIN_COMMAND} --features sex --features year --categorical '[\"year\"]' "
        f"--priors '{priors}' --max-depth 0 --out m.json"
    )
    model = Model.from_json(Path("m.json").read_text())
    assert {feature.name: feature.feature_type for feature in model.features} == {
        "sex": "categorical",
        "year": "categorical",
    }
    assert model.target.priors == pytest.approx((0.2, 0.5, 0.3))


@pytest.mark.parametrize(("flag", "has_rules"), [("--rules", True), ("--rules false", False)])
def test_boolean_flag_value_is_optional(workdir, flag, has_rules):
    command = (
        f"train examples/penguins.csv --target species --algorithm c45 --max-depth 1 {flag} --out m.json"
    )
    run_command_line(command)
    assert (not Model.from_json(Path("m.json").read_text(encoding="utf-8")).trees) == has_rules


def test_trace_goes_to_stderr(model):
    result = run_command_line(f"{TRAIN_COMMAND} --trace")
    assert "GROUP BY" in result.stderr
    assert result.stdout == f"{model}\n"


def test_predict_and_export_agree(db):
    printed = pd.read_csv(io.StringIO(run_command_line("predict m.json examples/penguins.csv").stdout))
    for name in ("out.csv", "out.tsv", "out.csv.gz", "out.parquet"):
        run_command_line(f"predict m.json examples/penguins.csv --out {name}")
        assert db.engine.fetch_df(f"FROM '{name}'").prediction.tolist() == printed.prediction.tolist()
    query = f"SELECT {run_command_line('export m.json').stdout} AS p FROM 'examples/penguins.csv'"
    assert db.engine.fetch_df(query).p.tolist() == printed.prediction.tolist()
    assert len(printed) == 344


def test_file_flags_control_parsing(model):
    birds = pd.read_csv("examples/penguins.csv").convert_dtypes().replace("Dream", "Rêve")
    birds.to_csv("birds.dat", sep=":", decimal=",", na_rep="-", encoding="cp1252", index=False)
    flags = "--delimiter : --na - --encoding cp1252"
    run_command_line(f"train birds.dat --target species --algorithm cart --out new.json {flags}")
    assert run_command_line("show new.json").stdout.split() == str(model).replace("Dream", "Rêve").split()
    assert run_command_line(f"predict new.json birds.dat {flags}").stdout.count("Rêve") == 124
    assert (
        run_command_line(f"evaluate new.json birds.dat {flags}").stdout
        == run_command_line("evaluate m.json examples/penguins.csv").stdout
    )


@pytest.mark.outside
@pytest.mark.xdist_group("postgres")
def test_server_url_password_is_never_printed(postgres_url):
    url, password = postgres_url, urlsplit(postgres_url).password
    with connect(url) as db:
        db.engine.fetch_all("CREATE TABLE t AS SELECT i AS x, i > 5 AS y FROM generate_series(1, 9) AS i")
    results = [
        run_command_line(f"train t --db {url} --target y --algorithm id3 --out m.json --save m --trace"),
        run_command_line(f"predict m 'SELECT * FROM t WHERE x = 9' --db {url}"),
        run_command_line(f"train tt --db {url} --target y", 1),
        run_command_line(f"train {url} --target y", 1),
        run_command_line(f"predict m examples/penguins.csv --db {url}", 1),
        run_command_line(f"show {url}", 1),
    ]
    assert results[1].stdout == "x,y,prediction,leaf,probability\n9,true,true,2,1.0\n"
    assert "Only DuckDB reads files" in results[4].stderr
    assert password not in "".join(result.output for result in results) + Path("m.json").read_text()


def test_show_prints_requested_sections(model):
    assert run_command_line("show m.json").stdout == f"{model}\n"
    assert (
        run_command_line("show m.json --node 1 --subtrees").stdout
        == f"{model.describe_node(1)}\n\n{model.describe_subtrees()}\n"
    )
    assert run_command_line("show m.json --rules").stdout.count(" THEN ") == model.n_leaves
    assert (
        run_command_line("show m.json --importance")
        .stdout.splitlines()[1]
        .startswith(model.importance().feature[0])
    )


@pytest.mark.usefixtures("database")
def test_commands_save_and_load_catalog_model():
    train_command = (
        "train birds --db birds.duckdb --target species --algorithm cart --max-depth 2 --save kinds"
    )
    printed_tree = run_command_line(train_command).stdout
    assert "kinds" in run_command_line(train_command, 1).stderr
    assert run_command_line("show kinds --db birds.duckdb").stdout == printed_tree
    run_command_line(f"{train_command} --replace --max-depth 1")
    run_command_line("export kinds --db birds.duckdb --out kinds.json")
    assert Model.from_json(Path("kinds.json").read_text()).depth == 1
    run_command_line("predict kinds birds --db birds.duckdb --table scored")
    with connect("birds.duckdb") as db:
        assert db.engine.fetch_all("SELECT count(prediction) FROM scored") == [(344,)]


@pytest.mark.usefixtures("database")
def test_reading_needs_no_write_lock():
    with duckdb.connect("birds.duckdb", read_only=True):
        assert (
            "344 rows"
            in run_command_line("train birds --db birds.duckdb --target species --max-depth 0").stdout
        )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train birds --db bird.duckdb --target species --save m", "Did you mean 'birds.duckdb'"),
        ("train examples/penguins.csv --target specie --out m.json", "Did you mean 'species'"),
        (f"{TRAIN_COMMAND} --max-depth deep", "max_depth must be a whole number"),
        ("train birds --db birds.duckdb --target species --na x", "SOURCE is not one"),
        (f"{TRAIN_COMMAND} --save m", "needs --db"),
        (f"{TRAIN_COMMAND} --out examples/penguins.csv", "also an input"),
        (f"{TRAIN_COMMAND} --out birds.duckdb", "is a data file"),
        (f"{TRAIN_COMMAND} --out nowhere/m.json", "does not exist"),
        ("predict m.json 'examples/p*.csv' --out examples/penguins.csv", "also an input"),
        ("predict m.json \"FROM 'examples/penguins.csv'\" --out ./examples/penguins.csv", "also an input"),
        ("predict m.json birds --db birds.duckdb --table birds --replace", "would lose data"),
        ("predict m.json examples/penguins.csv --out out.xlsx", "format of 'out.xlsx'"),
        ("predict m.json \"SELECT *, error('late') FROM 'examples/penguins.csv'\" --out out.csv", "late"),
        ("show n.json", "Did you mean 'm.json'"),
        ("show examples/penguins.csv", "not a sqltree model"),
        ("show m.json --node 99", "no node 99"),
        ("export m.json --out m.json", "also an input"),
        ("export m.json --output probability --label Gento", "Did you mean 'Gentoo'"),
    ],
)
@pytest.mark.usefixtures("database")
def test_user_error_prints_one_message_and_changes_no_file(workdir, line, message):
    before = snapshot_directory(workdir)
    result = run_command_line(line, 1)
    assert (result.stdout, result.stderr.count("Error: ", 0, 8)) == ("", 1)
    assert message in result.stderr
    assert snapshot_directory(workdir) == before


def test_closed_stdout_pipe_prints_no_error():
    query = "SELECT p.* FROM 'examples/penguins.csv' p, range(50)"
    command = [sys.executable, "-m", "sqltree", "predict", "m.json", query]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"species,")
        process.stdout.close()
        assert process.stderr.read() == b""


def test_importing_cli_does_not_load_shell_library():
    script = "import sys, sqltree.cli; sys.exit('prompt_toolkit' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
