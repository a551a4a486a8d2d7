"""The other libraries, each on its fastest path from a DuckDB table: float32 arrays encoded in SQL.

A boosting library grows one tree on squared error at learning rate 1. Its leaf values are then class
proportions, so it predicts each leaf's majority class, and its splits are those of Gini impurity. With more
than two classes LightGBM can only grow a tree for each class.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np

# Above this many categories a join encodes text faster than list_position does.
_MAX_LIST_SEARCH_SIZE = 500
# The values of ccp_alpha that the grid search tries, as multiples of the root's impurity.
_RELATIVE_ALPHAS = (0.03, 0.01, 0.003, 0.001, 0.0003, 0.0001, 0)

Predictor = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ExportedArrays:
    features: np.ndarray  # shape (row_count, feature_count)
    target: np.ndarray
    weight: np.ndarray | None
    categorical_indices: list[int]
    class_count: int  # 0 for regression


class ArrayExporter:
    """Fetches a relation as arrays, with text ordinal-encoded by the categories of the training relation."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, training_relation: str) -> None:
        self._connection = connection
        relation = connection.sql(f"FROM {training_relation}")
        self._types = dict(zip(relation.columns, map(str, relation.types), strict=True))
        text_columns = [name for name, sql_type in self._types.items() if sql_type == "VARCHAR"]
        category_lists = ", ".join(f"map_keys(histogram({name}))" for name in text_columns)
        [categories] = connection.sql(f"SELECT {category_lists} FROM {training_relation}").fetchall()
        self._categories = dict(zip(text_columns, categories, strict=True))

    def fetch_arrays(self, relation: str) -> ExportedArrays:
        select_items, joins = [], []
        for name, sql_type in self._types.items():
            value = f"{name} - DATE '1970-01-01'" if sql_type == "DATE" else name
            if name in self._categories:
                value = f"list_position(${name}, {name}) - 1"
                if len(self._categories[name]) > _MAX_LIST_SEARCH_SIZE:
                    value = f"{name}_code - 1"
                    joins.append(
                        f"LEFT JOIN unnest(${name}) WITH ORDINALITY AS {name}_codes({name}, {name}_code) "
                        f"USING ({name})"
                    )
            select_items.append(f"coalesce(({value})::FLOAT, 'NaN'::FLOAT) AS {name}")
        query = f"SELECT {', '.join(select_items)} FROM {relation} {' '.join(joins)}"
        columns = self._connection.execute(query, self._categories).fetchnumpy()
        feature_names = [name for name in self._types if name not in ("y", "w")]
        features = np.empty((len(columns["y"]), len(feature_names)), np.float32, order="F")
        for index, name in enumerate(feature_names):
            features[:, index] = columns.pop(name)
        categorical_indices = [index for index, name in enumerate(feature_names) if name in self._categories]
        class_count = len(self._categories.get("y", ()))
        return ExportedArrays(features, columns["y"], columns.get("w"), categorical_indices, class_count)


def _convert_to_predictions(scores: np.ndarray, class_count: int) -> np.ndarray:
    if class_count > 2:
        return scores.argmax(axis=1)
    return scores > 0.5 if class_count else scores


def fit_lightgbm_tree(arrays: ExportedArrays, max_depth: int, min_leaf: int) -> Predictor:
    import lightgbm

    class_count = arrays.class_count
    parameters = {
        "objective": "regression",
        "learning_rate": 1,
        "max_depth": max_depth,
        "num_leaves": min(2**max_depth, len(arrays.target) // min_leaf + 2),
        "min_data_in_leaf": min_leaf,
        "force_col_wise": True,  # skips a test of both layouts, which costs more than it saves on one tree
        "num_threads": os.cpu_count(),
        "verbose": -1,
    }
    if class_count > 2:
        parameters |= {"objective": "multiclass", "num_class": class_count}
    dataset = lightgbm.Dataset(
        arrays.features, arrays.target, weight=arrays.weight, categorical_feature=arrays.categorical_indices
    )
    booster = lightgbm.train(parameters, dataset, num_boost_round=1, keep_training_booster=True)
    return lambda features: _convert_to_predictions(booster.predict(features), class_count)


def fit_xgboost_tree(arrays: ExportedArrays, max_depth: int, min_leaf: int) -> Predictor:
    import xgboost

    class_count, feature_count = arrays.class_count, arrays.features.shape[1]
    feature_types = ["c" if index in arrays.categorical_indices else "q" for index in range(feature_count)]
    target = arrays.target if class_count <= 2 else np.eye(class_count)[arrays.target.astype(int)]
    dataset = xgboost.QuantileDMatrix(
        arrays.features, target, weight=arrays.weight, feature_types=feature_types, enable_categorical=True
    )
    parameters = {"eta": 1, "lambda": 0, "max_depth": max_depth, "min_child_weight": min_leaf}
    booster = xgboost.train(parameters, dataset, num_boost_round=1)
    return lambda features: _convert_to_predictions(booster.inplace_predict(features), class_count)


def fit_sklearn_tree(arrays: ExportedArrays, max_depth: int, min_leaf: int) -> Predictor:
    """Fit a tree that splits category codes as numbers, which is faster than one-hot encoding."""
    tree = _create_sklearn_tree(is_classification=arrays.class_count > 0)
    tree.set_params(max_depth=max_depth, min_samples_leaf=min_leaf)
    return tree.fit(arrays.features, arrays.target, sample_weight=arrays.weight).predict


def fit_sklearn_grid_search(arrays: ExportedArrays) -> Predictor:
    return tune_sklearn_tree(arrays.features, arrays.target, arrays.class_count > 0, job_count=-1).predict


def _create_sklearn_tree(is_classification: bool) -> Any:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    return (DecisionTreeClassifier if is_classification else DecisionTreeRegressor)(random_state=0)


def tune_sklearn_tree(
    features: np.ndarray,
    target: np.ndarray,
    is_classification: bool,
    scoring: Callable | None = None,
    job_count: int = 1,
    fold_count: int = 3,
    tunes_criterion: bool = False,
) -> Any:
    """Return the scikit-learn tree whose `ccp_alpha` wins a grid search on shuffled folds. With `tunes_criterion`, a
    classifier tries entropy as well as Gini impurity.
    """
    from joblib import parallel_config
    from sklearn.model_selection import GridSearchCV, KFold

    class_proportions = np.unique(target, return_counts=True)[1] / len(target)
    root_impurity = 1 - np.sum(class_proportions**2) if is_classification else np.var(target)
    grid: list[dict[str, list]] = [
        {"ccp_alpha": [float(root_impurity * alpha) for alpha in _RELATIVE_ALPHAS]}
    ]
    if tunes_criterion and is_classification:
        entropy = -float(class_proportions @ np.log2(class_proportions))
        grid.append({"criterion": ["entropy"], "ccp_alpha": [entropy * alpha for alpha in _RELATIVE_ALPHAS]})
    folds = KFold(fold_count, shuffle=True, random_state=0)
    tree = _create_sklearn_tree(is_classification)
    search = GridSearchCV(tree, grid, scoring=scoring, cv=folds, n_jobs=job_count)
    with parallel_config(
        "threading"
    ):  # the trees release the GIL, and threads count in this process's memory
        return search.fit(features, target).best_estimator_
