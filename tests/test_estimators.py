import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_sample_weight_equivalence_on_dense_data,
    parametrize_with_checks,
)

from sqltree import SqltreeError, TreeClassifier, TreeRegressor
from sqltree.learn.parameters import OPTIONS
from tests.support.interfaces import make_base_table


@pytest.mark.slow
@parametrize_with_checks([TreeClassifier(max_depth=2), TreeRegressor(max_depth=2)])
def test_estimator_passes_scikit_learn_check(estimator, check):
    # This check defines a weight as a repeated row, which is the meaning of weight_type="frequency" only.
    if check.func is check_sample_weight_equivalence_on_dense_data:
        estimator = clone(estimator).set_params(weight_type="frequency")
    check(estimator)


def test_frequency_weights_equal_repeated_rows():
    frame = make_base_table(0, 200)
    X, y, counts = frame.drop(columns="y"), frame.y, np.arange(200) % 3 + 1
    repeated = frame.index.repeat(counts)
    weighted_tree = TreeClassifier(weight_type="frequency", max_depth=3).fit(X, y, counts)
    repeated_tree = clone(weighted_tree).fit(X.loc[repeated], y[repeated])
    assert weighted_tree.model_.to_sql("probability") == repeated_tree.model_.to_sql("probability")


def test_weight_type_is_accepted_without_sample_weight():
    assert TreeRegressor(weight_type="sample").fit([[0], [1]], [0, 1]).model_.validation.weight is None


@pytest.fixture
def penguins(workdir):
    frame = pd.read_csv("examples/penguins.csv").sample(frac=1, random_state=0)
    return frame.drop(columns="species"), frame.species


def test_parameters_are_training_options():
    assert set(clone(TreeClassifier(min_leaf=3)).get_params()) == set(OPTIONS) - {"task"}
    with pytest.raises(SqltreeError, match="max_dept"):
        TreeRegressor(max_dept=2)
    with pytest.raises(SqltreeError, match=r"max_depth.*-1"):
        TreeRegressor(max_depth=-1).fit([[0], [1]], [0, 1])


def test_pickled_estimator_matches_session_on_frame_with_text_and_nulls(db, penguins):
    X, y = penguins
    tree = pickle.loads(pickle.dumps(TreeClassifier(algorithm="c45", max_depth=3).fit(X, y)))
    model = db.train(X.assign(species=y), "species", algorithm="c45", max_depth=3)
    scored = db.predict(model, X, probabilities=True).df()
    assert tree.model_.to_sql() == model.to_sql()
    assert list(X.columns) == list(tree.feature_names_in_)
    assert list(tree.predict(X)) == list(tree.predict(pl.from_pandas(X))) == list(scored.prediction)
    assert list(tree.apply(X)) == list(scored.leaf)
    assert (tree.predict_proba(X) == scored.filter(like="probability_").to_numpy()).all()
    assert tree.feature_importances_.sum() == pytest.approx(1)
    all_null_row = pd.DataFrame(np.nan, index=[0], columns=X.columns)
    assert tree.predict_proba(all_null_row)[0] == pytest.approx(y.value_counts(normalize=True).sort_index())


def test_grid_search_tunes_estimator_in_pipeline(penguins):
    X, y = penguins
    pipeline = make_pipeline(StandardScaler(), TreeClassifier(algorithm="cart"))
    search = GridSearchCV(pipeline, {"treeclassifier__max_depth": [0, 2]}, cv=2, scoring="neg_log_loss")
    assert search.fit(X.select_dtypes("number"), y).best_params_ == {"treeclassifier__max_depth": 2}


def test_fixed_threshold_classifier_decides_as_predict_does(db, penguins):
    X, y = penguins[0], penguins[1].where(penguins[1] == "Chinstrap", "other")
    tree = TreeClassifier(algorithm="cart", max_depth=1)
    wrapper = FixedThresholdClassifier(tree, threshold=0.6, pos_label="Chinstrap").fit(X, y)
    scored = db.predict(wrapper.estimator_.model_, X, threshold=0.6, label="Chinstrap").df()
    assert list(wrapper.predict(X)) == list(scored.prediction) != list(wrapper.estimator_.predict(X))


def test_calibrate_cross_validates_weighted_training_rows():
    X, y, weights = np.arange(60.0).reshape(-1, 1), np.sin(np.arange(60) ** 2), np.arange(60) % 3 + 0.5
    tree = TreeRegressor(algorithm="id3", max_depth=4).fit(X, y, weights)
    with pytest.raises(SqltreeError, match="needs it too"):
        tree.calibrate(X, y)
    lower, upper = tree.calibrate(X, y, weights).predict_interval(X).T
    assert (upper - lower).mean() > 2  # the target's range, since it is noise


def test_mixed_lists_keep_numeric_values_and_added_columns_get_unique_names():
    tree = TreeRegressor(algorithm="id3").fit([[9, "a"], [10, "a"], [100, "a"]], [1, 1, 5])
    assert list(tree.predict([[11, "b"], [99, "a"]])) == [1, 5]
    X = pd.DataFrame({"Target": [1, 2], "sample_weight": [0, 0]})
    assert list(TreeClassifier(algorithm="id3").fit(X, ["a", "b"], [2, 3]).predict(X)) == ["a", "b"]
    assert list(X.columns) == ["Target", "sample_weight"]


@pytest.mark.parametrize("dtype", [object, str])
def test_text_classes_are_sorted_and_keep_their_type(dtype):
    y = np.array([f"é{index % 25}" for index in range(100)], dtype=dtype)
    X = np.arange(100).reshape(-1, 1)
    tree = TreeClassifier(max_depth=1).fit(X, y)
    assert list(tree.classes_) == list(np.unique(y))
    assert tree.classes_.dtype == tree.predict(X).dtype == y.dtype
    with pytest.warns(UserWarning, match="unique classes"):
        tree.fit(X[:30], y[:30])


def test_normalized_weights_and_names_differing_only_in_case_are_accepted():
    X = pd.DataFrame({"a": 0, "A": range(40)})
    tree = TreeClassifier(algorithm="cart").fit(X, X.A > 20, np.full(40, 1 / 40))
    assert tree.score(X, X.A > 20) == 1
    assert list(tree.feature_importances_) == [0, 1]


def test_scikit_learn_is_optional():
    script = (
        "import sys; sys.modules.update(sklearn=None, pandas=None); import sqltree; sqltree.TreeClassifier"
    )
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "SqltreeError: sqltree.TreeClassifier needs scikit-learn" in error
