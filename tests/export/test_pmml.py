"""Exported PMML, scored by JPMML-Evaluator and compared with the oracle."""

import datetime as dt
import shutil
from dataclasses import replace
from decimal import Decimal

import lightgbm
import pandas as pd
import pyarrow as pa
import pytest

from sqltree import Model, SqltreeError
from sqltree.model.split import MissingPolicy
from sqltree.model.tree import Tree
from tests.support.boosters import add_boundary_rows, make_training_rows
from tests.support.date_parts import build_date_part_model, compute_expected_predictions, make_date_table
from tests.support.export_models import (
    FEATURE_COLUMNS,
    SMALL_MODEL_KEYS,
    TEXT_COLUMN,
    assert_matches_oracle,
    compute_expected_outputs,
    get_model,
    get_table,
    make_approx,
)

EXPORT_ERRORS_BY_MODEL_KEY = {
    "fractional with payoff": "loss or profit matrix",
    "logistic with payoff": "loss or profit matrix",
    "softmax with payoff": "loss or profit matrix",
    ("big", "c45"): "'big' as a double, which cannot tell",
    ("huge", "c45"): "'huge' as a double, which cannot tell",
    ("fine", "c45"): "0.10000000000000000001 from its neighbours",
}


def convert_input_value(value):
    """Convert a Python value to a type that JPMML accepts."""
    if isinstance(value, dt.datetime):
        value = value.replace(tzinfo=None)
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    return float(value) if isinstance(value, Decimal) else value


@pytest.fixture(scope="module")
def score_with_jpmml():
    """A function that exports a model as PMML and returns JPMML's outputs for an Arrow `table`, by default the test table."""
    jpmml = pytest.importorskip("jpmml_evaluator", reason="PMML's tests need jpmml-evaluator")
    pytest.importorskip("py4j", reason="PMML's tests need py4j")
    if not shutil.which("java"):
        pytest.skip("PMML's tests need Java")
    from jpmml_evaluator.py4j import Py4JBackend

    def score_model(model, table=None):
        table = table or get_table()
        evaluator = jpmml.LoadingModelEvaluatorBuilder(backend).loadString(model.to_pmml()).build()
        names = [column.name for column in model.used_input_columns] or ["id"]
        columns = {name: map(convert_input_value, table[name].to_pylist()) for name in names}
        scored, errors = evaluator.evaluateAll(
            pd.DataFrame(columns, dtype=object), nan_as_missing=False, error_col=None, parallelism=1
        )
        assert errors is None
        return scored

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")  # for faster startup
        backend = Py4JBackend()
    yield score_model
    Py4JBackend.destroyGateway()


@pytest.mark.outside
def test_jpmml_output_matches_oracle(score_with_jpmml):
    single_feature_keys = [
        *((column, "c45") for column in FEATURE_COLUMNS),
        (TEXT_COLUMN, "cart"),
        ("order", "cart"),
    ]
    for model_key in [*SMALL_MODEL_KEYS, "deep", *single_feature_keys]:
        if model_key not in EXPORT_ERRORS_BY_MODEL_KEY:
            assert_matches_oracle(score_with_jpmml(get_model(model_key)), model_key)


@pytest.mark.outside
def test_jpmml_computes_date_parts(score_with_jpmml, db):
    model, table = build_date_part_model(), make_date_table()
    assert score_with_jpmml(model, table).prediction.tolist() == compute_expected_predictions()
    root, *leaves = model.trees[-1].nodes
    fractional_root = replace(root, split=replace(root.split, unseen_destination=MissingPolicy.FRACTIONAL))
    for tree in (model.trees[0], Tree((fractional_root, *leaves))):
        tree_model = replace(model, body=tree)
        expected = db.predict(tree_model, table).df().prediction.tolist()
        assert score_with_jpmml(tree_model, table).prediction.tolist() == expected


@pytest.mark.outside
@pytest.mark.parametrize("model_key", ["default direction", "decisions", "rule set", "logistic"])
def test_probability_output_belongs_to_label(score_with_jpmml, model_key):
    model = get_model(model_key)
    scored = score_with_jpmml(replace(model, label=model.target.classes[0]))
    assert scored.probability.tolist() == make_approx(compute_expected_outputs(model_key)[0])


@pytest.mark.outside
def test_jpmml_trims_text_that_was_padded_in_training(score_with_jpmml, db, tmp_path):
    path = tmp_path / "padded.csv"
    path.write_text("n, sector, y\n" + "1, Private, a\n1, State, b\n1, , c\n" * 8)
    model = db.train(path, "y", min_leaf=1, prune="none")
    scored = score_with_jpmml(model, pa.table({"sector": [" Private", "State ", " ", None]}))
    assert scored["prediction"].tolist() == ["a", "b", "c", "c"]


@pytest.mark.outside
def test_output_field_is_renamed_when_column_has_same_name(score_with_jpmml, db):
    model = db.train(get_table().rename_columns({"two": "prediction"}), "prediction", features=["order"])
    assert {"prediction", "prediction_1", "leaf"} <= set(score_with_jpmml(model))


@pytest.mark.parametrize(
    ("model_key", "tag"),
    [("surrogates", "TreeModel"), ("rule set", "RuleSetModel"), ("regression sum", "MiningModel")],
)
def test_model_kind_determines_pmml_model_element(model_key, tag):
    assert get_model(model_key).to_pmml().endswith(f"</{tag}>\n</PMML>")


@pytest.mark.parametrize("model_key", EXPORT_ERRORS_BY_MODEL_KEY, ids=str)
def test_model_without_exact_pmml_form_is_rejected(model_key):
    with pytest.raises(SqltreeError, match=EXPORT_ERRORS_BY_MODEL_KEY[model_key]):
        get_model(model_key).to_pmml()


def test_category_with_invalid_xml_character_is_rejected(db):
    model = db.train("FROM (VALUES ('a', 'p'), (chr(7), 'q')) v(x, y)", "y", algorithm="id3")
    with pytest.raises(SqltreeError, match="control character"):
        model.to_pmml()


@pytest.mark.outside
@pytest.mark.parametrize("objective", ["poisson", "cross_entropy"])
def test_jpmml_output_of_an_imported_model_matches_lightgbm(score_with_jpmml, objective):
    frame, target = make_training_rows()
    parameters = {
        "n_estimators": 3,
        "min_child_samples": 5,
        "zero_as_missing": True,
        "n_jobs": 1,
        "verbose": -1,
    }
    regressor = lightgbm.LGBMRegressor(objective=objective, **parameters).fit(frame, target / 12)
    model = Model.from_lightgbm(regressor, features=frame)
    rows = add_boundary_rows(frame, model)
    scored = score_with_jpmml(model, pa.Table.from_pandas(rows))
    assert scored["target"].tolist() == pytest.approx(regressor.predict(rows), rel=1e-12)
