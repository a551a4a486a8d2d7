"""The `sqltree export` command."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from sqltree.cli import main
from tests.support.export_models import get_model


def run_export(arguments):
    """Run `sqltree export` on a saved tree, with the space-separated `arguments`."""
    Path("m.json").write_text(get_model("surrogates").to_json())
    return CliRunner().invoke(main, ["export", "m.json", *arguments.split()], catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "export_model"),
    [
        (
            "--dialect spark --output leaf --out m.sql",
            lambda model: model.to_sql("leaf", None, "spark", True),
        ),
        ("--ref loans --probabilities --out m.sql", lambda model: model.to_dbt("loans", probabilities=True)),
        (
            "--source a.loans --schema b --dialect mysql --no-check-limits --out m.sql",
            lambda model: str(model.to_sql_script("a.loans", "mysql", schema="b")),
        ),
        ("--out m.pmml", lambda model: model.to_pmml()),
    ],
)
def test_output_file_equals_result_of_model_method(workdir, arguments, export_model):
    assert run_export(arguments).exit_code == 0
    assert Path(arguments.split()[-1]).read_bytes().decode() == export_model(get_model("surrogates")) + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--format dbt", "needs --ref"),
        ("--format pmml --dialect spark", "--dialect has a meaning only with --format sql or script"),
        ("--probabilities", "only with --format script or dbt"),
        ("--format script", "needs --source"),
        ("--seeds examples", "needs --ref"),
        ("--source (FROM)", "source must be a name"),
    ],
)
def test_incompatible_options_are_rejected(workdir, arguments, message):
    result = run_export(arguments)
    assert result.exit_code != 0 and message in result.stderr


def test_seeds_are_written_to_their_directory(workdir):
    Path("seeds").mkdir()
    result = run_export("--ref loans --seeds seeds")
    seeds = get_model("surrogates").to_dbt_seeds("loans")
    assert result.stdout_bytes.decode() == seeds.model + "\n"
    assert {path.name: path.read_bytes().decode() for path in Path("seeds").iterdir()} == seeds.files


def test_constant_prediction_is_explained_on_stderr(workdir, db):
    source = "SELECT i % 2 AS x, if(i % 10 = 0, 'bad', 'good') AS y FROM range(200) t(i)"
    Path("rare.json").write_text(db.train(source, "y", algorithm="id3").to_json())
    result = CliRunner().invoke(main, ["export", "rare.json"])
    assert result.stdout == "'good'\n" and "Every leaf predicts 'good'" in result.stderr
    assert not run_export("").stderr
