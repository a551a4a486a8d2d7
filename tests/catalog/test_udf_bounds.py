"""The saved functions that give the bounds of a prediction interval."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree import SqltreeError
from tests.support.catalog import fetch_rows
from tests.support.engine_fixtures import create_table

RANDOM = np.random.default_rng(0)
POINTS = pd.DataFrame({"id": range(400), "x": np.arange(400) % 4}).assign(
    y=lambda points: 10 * points.x + RANDOM.normal(0, 1 + 3 * points.x)
)


@pytest.fixture(scope="module")
def model():
    with sqltree.connect() as db:
        return db.train(POINTS, "y", features=["x"], max_depth=2)


def test_bounds_equal_those_of_predict_and_protect_a_view(any_engine_db, model):
    db, engine_name = any_engine_db, any_engine_db.engine.dialect.name
    create_table(db, "t", POINTS.head(4))
    db.save("m", model)
    prefix = "m" if engine_name == "duckdb" else "sqltree_catalog.m"
    prediction_sql = f"{prefix}_prediction({'x' if engine_name == 'spark' else 't'})"
    db.sql(f"""CREATE VIEW bounds AS SELECT id, {prefix}_lower({prediction_sql}, 0.8) AS low,
               {prefix}_upper({prediction_sql}, 0.8) AS high, {prefix}_lower(NULL, 0.9) AS unknown_low FROM t""")
    expected = db.predict(model, "t", interval=0.8).df().sort_values("id")
    _, lows, highs, unknown_lows = zip(*sorted(fetch_rows(db, "SELECT * FROM bounds")), strict=True)
    assert lows == pytest.approx(tuple(expected.prediction_lower))
    assert highs == pytest.approx(tuple(expected.prediction_upper))
    assert set(unknown_lows) == {None}
    with pytest.raises(SqltreeError, match=r"level must be one of 0\.5"):
        fetch_rows(db, f"SELECT {prefix}_upper(1, 0.7)")
    with pytest.raises(SqltreeError, match="bounds"):
        db.save("m", sqltree.Model.from_data(replace(model, calibration=None)), replace=True)
    db.sql("DROP VIEW bounds")
    db.drop("m")
    db.save("m", model)
