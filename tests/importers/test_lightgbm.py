"""Imported LightGBM models predict what LightGBM predicts."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sqltree import Model, SqltreeError
from tests.support.boosters import assert_same_predictions, make_training_rows, predict_values

FRAME, TARGET = make_training_rows()
PARAMETERS = {"verbose": -1, "n_jobs": 1, "min_child_samples": 5, "min_data_per_group": 5, "cat_smooth": 1}


def train_booster(target=TARGET, frame=FRAME, categorical_feature="auto", **parameters):
    dataset = lightgbm.Dataset(frame, target, categorical_feature=categorical_feature)
    return lightgbm.train(PARAMETERS | {"num_leaves": 12, "learning_rate": 0.7} | parameters, dataset, 3)


@pytest.mark.parametrize(
    ("parameters", "target"),
    [
        ({"objective": "regression"}, TARGET),
        ({"objective": "poisson", "zero_as_missing": True}, TARGET),
        ({"objective": "tweedie", "use_missing": False, "boosting": "dart", "skip_drop": 0}, TARGET),
        ({"objective": "cross_entropy"}, TARGET / 12),
        ({"objective": "binary", "sigmoid": 0.7}, TARGET > 4),
        ({"objective": "binary", "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.7}, TARGET > 4),
        ({"objective": "multiclass", "num_class": 2, "num_leaves": 4}, TARGET > 4),
        ({"objective": "regression", "min_child_samples": 300}, TARGET),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_booster_predicts_the_same_after_a_json_round_trip(db, parameters, target):
    booster = train_booster(target, **parameters)
    model = Model.from_json(Model.from_lightgbm(booster).to_json())
    unseen_rows = FRAME.assign(city=FRAME["city"].cat.rename_categories({"b": "new"}))
    unseen_rows["size"] = FRAME["size"].cat.rename_categories({"L": "XL"})
    assert_same_predictions(db, model, unseen_rows, booster.predict)


def test_classifier_keeps_its_classes_and_stops_at_the_best_iteration(db):
    labels = pd.cut(TARGET, [0, 4, 5.5, 20], labels=["low", "mid", "high"]).astype(str)
    classifier = lightgbm.LGBMClassifier(n_estimators=9, num_leaves=4, **PARAMETERS)
    callbacks = [lightgbm.early_stopping(2, verbose=False)]
    classifier.fit(FRAME, labels, eval_X=FRAME, eval_y=np.arange(400) % 3, callbacks=callbacks)
    model = Model.from_lightgbm(classifier)
    assert len(model.trees) == 3 * classifier.best_iteration_ < 27
    assert_same_predictions(db, model, FRAME, classifier.predict_proba)
    assert db.predict(model, FRAME).df()["prediction"].tolist() == classifier.predict(FRAME).tolist()


def test_saved_file_with_integer_codes_and_many_categories(db, tmp_path):
    codes = np.arange(400) % 72
    frame = pd.DataFrame(
        {"the code": codes, "name": pd.Categorical([f"n{code}" for code in np.arange(400) // 5])}
    )
    booster = train_booster(codes % 3 + np.arange(400) // 5 % 2, frame, [0, 1], min_data_in_bin=1)
    booster.save_model(tmp_path / "model.txt")
    model = Model.from_lightgbm(tmp_path / "model.txt", features=["name", "unused", "the code"])
    assert [feature.name for feature in model.used_features] == ["the code", "name"]
    frame["the code"] = [-1, np.nan, 500, *codes[3:]]
    assert_same_predictions(db, model, frame, booster.predict)
    assert not db.drift(model, frame, baseline=frame).df().filter(like="unseen_").size


def test_ambiguous_ordered_category_is_refused_until_the_frame_is_given(db):
    frame = pd.DataFrame({"a": FRAME["count"] % 4, "b": FRAME["store"].cat.as_ordered()})
    booster = train_booster(frame=frame)
    with pytest.raises(SqltreeError, match="which of the columns 'a', 'b' is a pandas category"):
        Model.from_lightgbm(booster)
    assert_allclose(
        predict_values(db, Model.from_lightgbm(booster, features=frame), frame), booster.predict(frame)
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"linear_tree": True}, "linear_tree"),
        ({"reg_sqrt": True}, "reg_sqrt"),
        ({"objective": "multiclassova", "num_class": 2}, "'multiclassova' cannot be imported"),
        ({"objective": "cross_entropy_lambda"}, "'cross_entropy_lambda' cannot be imported"),
    ],
)
def test_inexact_model_is_refused_by_name(parameters, message):
    with pytest.raises(SqltreeError, match=message):
        Model.from_lightgbm(train_booster(TARGET > 4, **parameters))


def test_tree_beyond_the_maximum_depth_is_refused():
    frame = pd.DataFrame(np.eye(70).repeat(5, axis=0)).add_prefix("x")
    with pytest.raises(SqltreeError, match="deeper than 60 levels"):
        Model.from_lightgbm(train_booster(np.arange(350) // 5, frame, num_leaves=70))


def test_invalid_arguments_are_refused(tmp_path):
    booster = train_booster()
    content = booster.model_to_string().encode()
    for model, options, message in [
        (lightgbm.LGBMRegressor(), {}, "not fitted"),
        (tmp_path / "absent.txt", {}, "Cannot read the model file"),
        (booster.dump_model(), {}, "This dict is not a model of LightGBM"),
        (content[:2000], {}, "damaged: the file is incomplete"),
        (content.replace(b"left_child=", b"left_child=0 "), {}, "damaged"),
        (booster, {"features": ["a"]}, "has 7 features"),
        (booster, {"classes": ["a", "b"]}, "predicts a number"),
    ]:
        with pytest.raises(SqltreeError, match=message):
            Model.from_lightgbm(model, **options)
