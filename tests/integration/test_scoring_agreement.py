"""Property: for random frames and files, every way to score gives the same rows, and the source's columns are kept.

The environment variable SQLTREE_EXAMPLE_COUNT raises the number of examples for each source format.
"""

import csv
import os

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from sqltree import Model, connect
from tests.support.strategies import generate_tables, make_settings

SETTINGS = make_settings(int(os.environ.get("SQLTREE_EXAMPLE_COUNT", "2")))
TABLES = generate_tables(max_rows=24).filter(lambda table: len(table.records) > 5)
# In a CSV, sqltree reads an integer beyond BIGINT as text, and a saved macro refuses DuckDB's HUGEINT.
CSV_TABLES = TABLES.filter(lambda table: "HUGEINT" not in table.feature_types.values())
ALGORITHM_OPTIONS = st.sampled_from(
    [
        {"algorithm": "cart", "prune": "none"},
        {"algorithm": "auto", "prune": "none"},
        {"algorithm": "forest", "n_trees": 2},
        {"algorithm": "boosting", "n_trees": 2, "early_stopping": 0},
    ]
)
# Cells of a column that no model reads, which a typed reading would rewrite.
UNREAD_CELLS = ["250.10", "12E3", "12345678901234567.01", "007", "1"]

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.UnseenValuesWarning")


def create_arrow_table(db, table):
    """Store `table` as `t` with an unread column, and return its rows in descending order of `id`."""
    connection = db.engine.connection
    table.create_table(connection)
    connection.execute(
        f"CREATE OR REPLACE TABLE t AS SELECT *, {UNREAD_CELLS}[id % {len(UNREAD_CELLS)} + 1] AS unread FROM t"
    ).fetchall()
    return pa.table(connection.sql("FROM t ORDER BY id DESC"))


def check_routes_agree(db, source, table, options):
    """Train on `source`, check that every route predicts the same as the SQL on the table `t`, and return the result."""
    model = db.train(source, "y", **table.options, **options, min_leaf=1, max_depth=3)
    db.save("m", model)
    score_name = "prediction" if table.is_regression else "probability"
    sql_outputs = f"{model.to_sql()}, {model.to_sql(score_name)}"
    expected_labels, expected_scores = zip(
        *db.engine.fetch_all(f"SELECT {sql_outputs} FROM t ORDER BY id"), strict=True
    )
    result, loaded_result = (
        db.predict(each_model, source) for each_model in (model, Model.from_json(model.to_json()))
    )
    rows_by_route = {
        "predict": result.df().sort_values("id")[["prediction", score_name]].to_numpy(object),
        "json": db.engine.fetch_all(
            f"SELECT prediction, {score_name} FROM ({loaded_result.sql}) ORDER BY id"
        ),
        "table macro": db.engine.fetch_all(
            f"SELECT prediction, {score_name} FROM m_predict('t') ORDER BY id"
        ),
        "row macros": db.engine.fetch_all(f"SELECT m_prediction(t), m_{score_name}(t) FROM t ORDER BY id"),
    }
    for route_name, rows in rows_by_route.items():
        labels, scores = zip(*rows, strict=True)
        assert scores == pytest.approx(expected_scores, rel=1e-9), route_name
        assert table.is_regression or labels == expected_labels, route_name
    return result


@SETTINGS
@given(TABLES, ALGORITHM_OPTIONS, st.sampled_from(["arrow", "object", "category"]))
def test_routes_agree_on_pandas_frame(table, options, dtype_family):
    with connect() as db:
        arrow_table = create_arrow_table(db, table)
        frame = arrow_table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(
            [7, 7, *range(2, len(table.records))]
        )
        for name in table.feature_types if dtype_family != "arrow" else ():
            objects = pd.Series(arrow_table[name].to_pylist(), frame.index, object)
            frame[name] = objects.astype(dtype_family)
        scored = check_routes_agree(db, frame, table, options).df()
        assert_frame_equal(scored[frame.columns], frame)


@SETTINGS
@given(TABLES, ALGORITHM_OPTIONS, st.sampled_from(["arrow", "polars", "parquet"]))
def test_routes_agree_on_arrow_polars_and_parquet(tmp_path, table, options, source_format):
    input_path, output_path = tmp_path / "input.parquet", tmp_path / "output.parquet"
    output_path.unlink(missing_ok=True)
    with connect() as db:
        arrow_table = create_arrow_table(db, table)
        pq.write_table(arrow_table, input_path)
        source = {"arrow": arrow_table, "parquet": input_path, "polars": pl.from_arrow(arrow_table)}[
            source_format
        ]
        check_routes_agree(db, source, table, options).to_file(output_path)
        unread_columns = "id, y, w, unread"
        assert (
            db.engine.fetch_all(
                f"SELECT {unread_columns} FROM '{output_path}' EXCEPT SELECT {unread_columns} FROM t"
            )
            == []
        )


@SETTINGS
@given(CSV_TABLES, ALGORITHM_OPTIONS)
def test_routes_agree_on_csv_file(tmp_path, table, options):
    input_path, output_path = tmp_path / "input.csv", tmp_path / "output.csv"
    output_path.unlink(missing_ok=True)
    with connect() as db:
        create_arrow_table(db, table)
        db.engine.fetch_all(f"COPY t TO '{input_path}'")
        # DuckDB's sniffer takes a column that starts with "inf" for dates, and then for text.
        column_types = {
            name: "DOUBLE" for name, sql_type in table.feature_types.items() if sql_type == "DOUBLE"
        }
        db.engine.connection.execute(
            "CREATE OR REPLACE TABLE t AS FROM read_csv(?, types = ?)",
            [str(input_path), column_types | {"id": "INTEGER"}],
        ).fetchall()
        check_routes_agree(db, input_path, table, options).to_file(output_path, verbatim=True)
    with input_path.open(newline="") as input_file, output_path.open(newline="") as output_file:
        for input_row, output_row in zip(
            csv.DictReader(input_file), csv.DictReader(output_file), strict=True
        ):
            assert output_row["unread"] == input_row["unread"]
