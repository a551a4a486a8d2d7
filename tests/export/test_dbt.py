"""Exported dbt models, run by dbt and compared with the oracle."""

import os
import shutil
import subprocess

import duckdb
import pandas as pd
import pytest

from sqltree import SqltreeError
from sqltree.export.tables import bin_lookup
from tests.support.date_parts import build_date_part_model, compute_expected_predictions, make_date_table
from tests.support.export_models import TEXT_COLUMN, assert_matches_oracle, get_model, get_table


@pytest.mark.outside
def test_dbt_run_output_matches_oracle(tmp_path, monkeypatch):
    if not shutil.which("dbt"):
        pytest.skip("The test of dbt models needs dbt-duckdb's `dbt` on the PATH")
    seed_model_keys = [(TEXT_COLUMN, "cart"), ("order", "cart"), "fractional", "500 trees"]
    model_keys = [
        (TEXT_COLUMN, "cart"),
        "surrogates",
        "fractional",
        "rule set",
        "multiclass mean",
        "logistic",
        "regression",
        *seed_model_keys,
    ]
    # dbt's own DuckDB copies the results to Parquet, since it may be newer than the one that runs this test.
    names = [*(f"m{index}" for index in range(len(model_keys))), "date_parts"]
    copy_statements = "; ".join(f"COPY {name} TO '{name}.parquet'" for name in names)
    (tmp_path / "dbt_project.yml").write_text(
        f'name: scores\nprofile: scores\nmodels: {{+materialized: table}}\non-run-end: "{copy_statements}"'
    )
    (tmp_path / "profiles.yml").write_text(
        "scores: {target: t, outputs: {t: {type: duckdb, path: db.duckdb}}}"
    )
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "stg_rows.sql").write_text("SELECT * FROM t")
    (tmp_path / "seeds").mkdir()
    monkeypatch.setattr(bin_lookup, "_MAX_LITERAL_ROWS", 0)
    for index, model_key in enumerate(model_keys):
        if index < len(model_keys) - len(seed_model_keys):
            template = get_model(model_key).to_dbt("stg_rows", probabilities=model_key != "regression")
        else:
            seeds = get_model(model_key).to_dbt_seeds("stg_rows", probabilities=True)
            template = seeds.model
            for file_name, text in seeds.files.items():
                (tmp_path / "seeds" / file_name).write_bytes(text.encode())
        (tmp_path / "models" / f"m{index}.sql").write_bytes(template.encode())
    (tmp_path / "models" / "stg_dates.sql").write_text("SELECT * FROM dates")
    (tmp_path / "models" / "date_parts.sql").write_text(build_date_part_model().to_dbt("stg_dates"))
    table = get_table()
    with duckdb.connect(tmp_path / "db.duckdb") as connection:
        connection.from_arrow(table).create("t")
        connection.from_arrow(make_date_table()).create("dates")

    process = subprocess.run(
        ["dbt", "build", "--no-version-check"],
        cwd=tmp_path,
        env=os.environ | {"DO_NOT_TRACK": "1"},
        capture_output=True,
        text=True,
    )

    assert process.returncode == 0, process.stdout
    for index, model_key in enumerate(model_keys):
        scored = pd.read_parquet(tmp_path / f"m{index}.parquet").sort_values("id")
        assert list(scored)[: table.num_columns + 1] == [*table.column_names, "prediction"]
        assert_matches_oracle(scored, model_key)
    scored = pd.read_parquet(tmp_path / "date_parts.parquet").sort_values("id")
    assert scored.prediction.tolist() == compute_expected_predictions()


def test_dialect_without_star_exclude_gets_single_select():
    template = get_model("single leaf").to_dbt("loans", "postgres")
    assert template.startswith("SELECT\n  *,") and template.endswith("FROM {{ ref('loans') }}")


def test_ref_that_is_not_a_model_name_is_rejected():
    with pytest.raises(SqltreeError, match="name of a dbt model"):
        get_model("single leaf").to_dbt("ref('loans')")
