"""Poisson trees against R's rpart, which runs here on tables that R ships."""

import io
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.outside


def predict_with_rpart(table_expression, formula, cp):
    """Return the rows of the R expression `table_expression`, with a column `rpart_prediction`."""
    if not shutil.which("Rscript"):
        pytest.skip("The comparison with rpart needs `Rscript` on the PATH")
    script = f"""
        library(rpart)
        rows <- {table_expression}
        rows$rpart_prediction <- predict(rpart({formula}, rows, method = "poisson", cp = {cp}, xval = 0))
        write.csv(rows, row.names = FALSE)
    """
    result = subprocess.run(["Rscript", "-"], input=script, capture_output=True, text=True, check=True)
    return pd.read_csv(io.StringIO(result.stdout))


@pytest.mark.parametrize(
    ("table_expression", "formula", "target", "options"),
    [
        ("solder.balance", "skips ~ .", "skips", {"cp": 0.01}),
        ("na.omit(stagec)", "cbind(pgtime, pgstat) ~ .", "pgstat", {"cp": 0.01, "exposure": "pgtime"}),
        ("quakes", "stations ~ .", "stations", {"cp": 0.001}),
    ],
    ids=["solder", "stagec", "quakes"],
)
def test_cart_predicts_the_rates_of_rpart(db, table_expression, formula, target, options):
    rows = predict_with_rpart(table_expression, formula, options["cp"])
    expected_rates = rows.pop("rpart_prediction")
    model = db.train(rows, target, algorithm="cart", objective="poisson", **options)
    assert expected_rates.nunique() > 5
    np.testing.assert_allclose(db.predict(model, rows).df().prediction, expected_rates, rtol=1e-9)
