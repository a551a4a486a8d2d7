"""An imported model is saved, scored, explained, monitored, shown and exported like a trained one."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sqltree import Model, SqltreeError
from tests.support.boosters import add_boundary_rows, make_training_rows, predict_values
from tests.support.cli import run_command_line
from tests.support.engine_fixtures import create_table

FRAME, TARGET = make_training_rows()
PARAMETERS = {"n_estimators": 3, "num_leaves": 12, "min_child_samples": 5, "verbose": -1, "n_jobs": 1}


@pytest.fixture(scope="module")
def regressor():
    return lightgbm.LGBMRegressor(objective="poisson", zero_as_missing=True, **PARAMETERS).fit(FRAME, TARGET)


@pytest.fixture(scope="module")
def model(regressor):
    return Model.from_lightgbm(regressor, "claims", features=FRAME)


def test_saved_model_and_exported_sql_predict_the_same_on_every_engine(any_engine_db, regressor, model):
    db, rows = any_engine_db, add_boundary_rows(FRAME, model)
    create_table(
        db, "imported_rows", rows.astype({"city": object, "store": int, "size": str}).reset_index(names="id")
    )
    db.save("imported", model, replace=True)
    assert db.load("imported") == model
    expression = model.to_sql(dialect=db.engine.dialect.name)
    scored = (
        db.predict(model, f"SELECT *, {expression} AS exported FROM imported_rows").df().sort_values("id")
    )
    assert_allclose(scored[["prediction", "exported"]].T, [regressor.predict(rows)] * 2, rtol=1e-12)


def test_model_is_explained_evaluated_and_monitored(db, regressor, model):
    rows, expected = FRAME.assign(claims=TARGET), regressor.predict(FRAME)
    explained = db.explain(model, rows).df()
    assert_allclose(
        np.exp(explained["baseline"] + explained.filter(like="contribution_").sum(axis=1)), expected
    )
    assert db.evaluate(model, rows).rmse == pytest.approx(np.sqrt(np.mean((expected - TARGET) ** 2)))
    [drift] = db.drift(model, rows, baseline=rows).df().itertuples()
    assert (drift.psi, drift.predicted, drift.unseen_size) == pytest.approx((0, expected.mean(), 0))


def test_model_is_printed_and_reported_with_lightgbm_gains(regressor, model):
    assert str(model).startswith("lightgbm regression ensemble for claims: 3 trees, 36 leaves")
    assert "adds to the log of the prediction" in model.describe(tree=0)
    assert "Training rows</" not in model.report()._repr_html_()
    importance = model.importance().set_index("feature")["importance"]
    assert_allclose(importance[FRAME.columns], regressor.booster_.feature_importance("gain"), rtol=1e-5)


def test_operations_that_train_are_refused(db, model):
    for operation, message in [(db.replay, "imported from lightgbm"), (db.refresh, "import it again")]:
        with pytest.raises(SqltreeError, match=message):
            operation(model, FRAME)


def test_commands_read_a_saved_file_and_boolean_columns(db, workdir):
    classifier = lightgbm.LGBMClassifier(**PARAMETERS).fit(FRAME, TARGET > 5)
    classifier.booster_.save_model("model.txt")
    FRAME.assign(large=TARGET > 5).to_csv("rows.csv", index=False)
    run_command_line("predict model.txt rows.csv --probabilities --out scored.csv")
    assert_allclose(
        db.sql("SELECT probability_1 FROM 'scored.csv'").df().T, classifier.predict_proba(FRAME).T[1:]
    )
    row_outputs = Model.from_lightgbm(classifier).predict_row(FRAME.iloc[0])
    assert row_outputs["probability"] == pytest.approx(classifier.predict_proba(FRAME[:1]).max())
    run_command_line("import model.txt --target large --out model.json")
    imported_model = Model.from_json((workdir / "model.json").read_bytes())
    assert db.evaluate(imported_model, "rows.csv").accuracy == pytest.approx(
        classifier.score(FRAME, TARGET > 5)
    )
    assert_allclose(predict_values(db, imported_model, FRAME), classifier.predict_proba(FRAME))


def test_boolean_column_read_as_a_number_stays_boolean_in_the_result(db):
    features = pd.DataFrame({"is_large": TARGET > 5})
    model = Model.from_lightgbm(lightgbm.LGBMRegressor(**PARAMETERS).fit(features, TARGET))
    create_table(db, "amounts", features)
    scored = db.predict(model, "amounts").df()
    assert scored.is_large.dtype == bool
    assert scored.groupby("is_large").prediction.first().is_monotonic_increasing
    assert scored.prediction.nunique() == 2
