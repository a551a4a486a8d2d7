"""scikit-learn estimators. They fit in a private in-memory database, and predict by running the model's SQL."""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from sqlglot import exp

from sqltree.compile.forms.selection import choose_form
from sqltree.compile.intervals import DEFAULT_INTERVAL, compile_interval_bounds
from sqltree.compile.naming import deduplicate_name, find_unused_prefix
from sqltree.compile.scoring_plan import (
    ScoringPlan,
    plan_leaf_query,
    plan_prediction_query,
    plan_query,
)
from sqltree.errors import SqltreeError
from sqltree.keywords import check_option_names
from sqltree.learn.parameters import OPTIONS, parse_options
from sqltree.learn.presets import resolve_parameters
from sqltree.model.attribution import compute_importances
from sqltree.model.model_data import bind_related_sources, list_source_columns
from sqltree.model.validation_summary import WeightType
from sqltree.scoring.predict import get_column_names, make_source_resolver
from sqltree.scoring.unseen_values import warn_of_unseen_values
from sqltree.session import connect
from sqltree.sources.coercion import coerce_input_types
from sqltree.sources.frames.frame import assign_sql_names
from sqltree.sources.related import attach_related_features
from sqltree.sources.resolution import open_source
from sqltree.sql.builders import make_integer
from sqltree.trained_model import Model

_HYPERPARAMETER_NAMES = [name for name in OPTIONS if name != "task"]

# scikit-learn reads an estimator's parameters from its signature. None selects the algorithm's default.
_INIT_SIGNATURE = Signature(
    [
        Parameter("self", Parameter.POSITIONAL_OR_KEYWORD),
        *(Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in _HYPERPARAMETER_NAMES),
    ]
)


class InvalidInputError(SqltreeError, ValueError):
    """Raised for invalid data or parameters. It is also a ValueError, which scikit-learn's tools expect."""


def _check_parameter_names(options: dict[str, Any]) -> None:
    try:
        check_option_names(options, _HYPERPARAMETER_NAMES)
    except SqltreeError as error:
        raise InvalidInputError(str(error)) from None


class _BaseTreeEstimator(BaseEstimator):  # type: ignore[misc]
    """The parameters, input conversion, training and scoring that the classifier and the regressor share."""

    model_: Model

    def __init__(self, **options: Any) -> None:
        _check_parameter_names(options)
        for name in _HYPERPARAMETER_NAMES:
            setattr(self, name, options.get(name))

    __init__.__signature__ = _INIT_SIGNATURE  # type: ignore[attr-defined]

    def set_params(self, **options: Any) -> Self:
        """Set the parameters `options`, and return self."""
        _check_parameter_names(options)
        super().set_params(**options)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def apply(self, X: Any) -> NDArray[np.intp]:
        """Return each row's leaf id, with shape (n_samples,), or (n_samples, n_trees) for an ensemble."""
        leaf_ids_by_tree = self._fetch_outputs(X, plan_leaf_query, ScoringPlan.compile_tree_leaves)
        leaf_ids = leaf_ids_by_tree[0] if self.model_.has_single_leaf else np.column_stack(leaf_ids_by_tree)
        return leaf_ids.astype(np.intp)

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """Each input column's fraction of the model's total feature importance, with shape (n_features_in_,).

        A derived feature's importance is divided equally among the input columns from which it is computed.
        """
        check_is_fitted(self, "model_")
        importance_by_feature = {
            name: importance_share for name, _, importance_share in compute_importances(self.model_)
        }
        importance_by_column = dict.fromkeys(assign_sql_names(self._column_names), 0.0)
        for feature in self.model_.features:
            input_columns = list_source_columns([feature])
            for input_column in input_columns:
                importance_by_column[input_column.name] += importance_by_feature[feature.name] / len(
                    input_columns
                )
        return np.array(list(importance_by_column.values()))

    def _fit_model(self, X: Any, y: Any, targets: NDArray[Any], sample_weight: Any, task: str) -> Self:
        """Train on `X` and `targets` in a private in-memory database, store the model in `model_`, and return self.

        `targets` holds the validated values of `y`, which supplies only the target column's name. `task` is
        "classification" or "regression". Raise `InvalidInputError` for invalid data or options.
        """
        training_frame = self._convert_to_frame(X, reset=True)
        check_consistent_length(training_frame, targets)
        training_options = self.get_params() | {"task": task}
        series_name = getattr(y, "name", None)
        preferred_target_name = series_name if isinstance(series_name, str) and series_name else "target"
        target_name = _add_column(training_frame, preferred_target_name, pd.Series(targets).infer_objects())
        self._has_sample_weight = sample_weight is not None
        if sample_weight is None and not training_options["weight"]:
            if training_options["weight_type"] == WeightType.FREQUENCY:
                sample_weight = 1.0  # identical rows are then independent, as the units of one weight are
            elif training_options["weight_type"] in ("auto", WeightType.SAMPLE):
                training_options["weight_type"] = None
        if sample_weight is not None:
            if training_options["weight"]:
                raise InvalidInputError(
                    f"Give sample_weight or weight={training_options['weight']!r}, not both."
                )
            row_weights = _validate_sample_weight(sample_weight, len(training_frame))
            training_options["weight"] = _add_column(training_frame, "sample_weight", row_weights)
        try:
            # scikit-learn's checks set any `alpha` as if it were a penalty. Here it is CHAID's significance level.
            training_parameters = resolve_parameters(
                parse_options(training_options | {"alpha": None}), task == "regression"
            )
            if not training_parameters.tests_significance:
                training_options["alpha"] = None
            with connect() as db:
                self.model_ = db.train(training_frame, target_name, **training_options)
        except SqltreeError as error:
            raise InvalidInputError(str(error)) from error
        return self

    def _convert_to_frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """Validate `X` and return it as a new data frame. With `reset`, record its feature names and count.

        A data frame keeps its column types and string names. Other columns are named x0, x1 and so on.
        """
        if hasattr(X, "columns") and not isinstance(X, pd.DataFrame):
            X = X.to_pandas()
        if not isinstance(X, pd.DataFrame):
            if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
                # Keeps NumPy from converting the numbers in mixed rows to text.
                X = np.asarray(X, dtype=object)
            X = check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return pd.DataFrame(X).set_axis(self._column_names, axis=1).reset_index(drop=True)

    @property
    def _column_names(self) -> list[str]:
        """The names of the input columns: `feature_names_in_`, or else x0, x1 and so on."""
        default_names = [f"x{column_index}" for column_index in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", default_names))

    def _fetch_outputs(
        self,
        X: Any,
        make_plan: Callable[..., ScoringPlan],
        compile_outputs: Callable[[ScoringPlan], Sequence[exp.Expr]],
    ) -> list[NDArray[Any]]:
        """Score the rows of `X` with one SQL query, and return each selected column as an array of shape
        (n_samples,).

        `make_plan` compiles the fitted model to a `ScoringPlan` (its SQL expressions and the intermediate columns
        that they read). `compile_outputs` takes that object and returns the expressions to select, such as the
        prediction.
        """
        check_is_fitted(self, "model_")
        input_frame = self._convert_to_frame(X, reset=False)
        with connect() as db, open_source(db.engine, input_frame, with_row_numbers=True) as frame_source:
            coerced_source = coerce_input_types(db.engine, self.model_, frame_source.expose_hidden_columns())
            warn_of_unseen_values(db.engine, self.model_, coerced_source)
            # A pickle holds the related sources in the parameter `related`, and not in the model.
            bound_model = bind_related_sources(self.model_, self.get_params()["related"] or None)
            coerced_source = attach_related_features(db.engine, bound_model, coerced_source)
            alias_prefix = find_unused_prefix(get_column_names(coerced_source))
            dialect = db.engine.dialect
            form = choose_form(
                self.model_, dialect, allow_joins=True, estimate_row_count=lambda: len(input_frame)
            )
            scoring_plan = make_plan(
                self.model_, dialect, make_source_resolver(coerced_source), alias_prefix, form=form
            )
            select_list = ", ".join(
                f"{scoring_plan.render_expression(output_expression)} AS {alias_prefix}output_{output_index}"
                for output_index, output_expression in enumerate(compile_outputs(scoring_plan))
            )
            row_numbers, *outputs = db.engine.fetch_numpy(
                f"SELECT {coerced_source.columns[-1].name}, {select_list} "
                f"FROM {scoring_plan.build_from_clause(coerced_source.sql)}"
            )
        row_order = np.argsort(row_numbers, kind="stable")
        return [output[row_order] for output in outputs]

    def _fetch_predictions(self, X: Any) -> NDArray[Any]:
        return self._fetch_outputs(
            X, plan_prediction_query, lambda scoring_plan: [scoring_plan.compile_prediction()]
        )[0]


class TreeClassifier(ClassifierMixin, _BaseTreeEstimator):  # type: ignore[misc]
    """A classification tree, rule set or ensemble. Its parameters are the options of `train`; `fit` sets `model_`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the rows of `X` and the class labels `y`, and return self.

        The estimator's parameter `weight_type` selects how `sample_weight` is interpreted, for example as frequency
        weights (counts of repeated rows) or as sampling weights.
        """
        labels = _validate_targets(y, self)
        self.classes_ = _find_classes(labels)
        return self._fit_model(X, y, labels, sample_weight, "classification")

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each row's predicted class, with shape (n_samples,).

        If the option `loss` or `profit` defines decisions other than the classes, such as "approve" and "reject",
        return each row's best decision instead.
        """
        predictions = self._fetch_predictions(X)
        if self.model_.target.decisions_are_classes:
            return predictions.astype(self.classes_.dtype)
        return predictions

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the class probabilities, with shape (n_samples, n_classes), in the order of `classes_`."""

        def compile_probabilities(plan: ScoringPlan) -> list[exp.Expr]:
            model_classes = plan.model.target.classes  # lacks any class whose rows all have weight 0
            return [
                plan.compile_probability(class_label) if class_label in model_classes else make_integer(0)
                for class_label in self.classes_
            ]

        return np.column_stack(self._fetch_outputs(X, plan_query, compile_probabilities)).astype(float)


class TreeRegressor(RegressorMixin, _BaseTreeEstimator):  # type: ignore[misc]
    """A regression tree or ensemble. Its parameters are the options of `train`; `fit` sets `model_`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the rows of `X` and the numeric targets `y`, and return self.

        The estimator's parameter `weight_type` selects how `sample_weight` is interpreted, for example as frequency
        weights (counts of repeated rows) or as sampling weights.
        """
        return self._fit_model(X, y, _validate_targets(y, self).astype(float), sample_weight, "regression")

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Return the predicted values, with shape (n_samples,).

        With the parameter `exposure`, they are the rates times that column of `X`, and so are comparable with `y`.
        """
        predictions = self._fetch_predictions(X)
        if exposure_name := self.model_.exposure_name:
            input_frame = self._convert_to_frame(X, reset=False).set_axis(
                assign_sql_names(self._column_names), axis=1
            )
            return np.asarray(predictions * input_frame[exposure_name].to_numpy(float, na_value=np.nan))
        return predictions

    def predict_interval(self, X: Any, interval: float = DEFAULT_INTERVAL) -> NDArray[np.float64]:
        """Return the lower and upper bound of each row's prediction interval of the level `interval`, with shape
        (n_samples, 2). A fit that held no rows out needs `calibrate` first.
        """
        bounds = self._fetch_outputs(
            X, plan_query, lambda plan: list(compile_interval_bounds(plan, interval).values())
        )
        return np.column_stack(bounds).astype(float)

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Calibrate the prediction intervals on new rows, or on exactly the training rows, and return self.

        A model that was fitted with `sample_weight` needs it here too.
        """
        check_is_fitted(self, "model_")
        frame, targets = self._convert_to_frame(X, reset=False), _validate_targets(y, self).astype(float)
        check_consistent_length(frame, targets)
        frame[self.model_.target.name] = targets
        if sample_weight is None and self._has_sample_weight:
            # Without their weights, the training rows would be taken for new rows, and give too narrow intervals.
            raise InvalidInputError("The model was fitted with sample_weight, so calibrate needs it too.")
        weight_name = None
        if self.model_.options.get("weight") and not self.get_params()["weight"]:
            sample_weight = 1.0 if sample_weight is None else sample_weight
        if sample_weight is not None:
            row_weights = _validate_sample_weight(sample_weight, len(frame))
            weight_name = _add_column(frame, "sample_weight", row_weights)
        with connect() as db:
            self.model_ = db.calibrate(
                self.model_, frame, weight=weight_name, related=self.get_params()["related"] or None
            )
        return self


def _validate_targets(y: Any, estimator: _BaseTreeEstimator) -> NDArray[Any]:
    """Return `y` as a one-dimensional array. Raise `InvalidInputError` if it is None or has missing values."""
    if y is None:
        raise InvalidInputError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    targets = np.asarray(column_or_1d(y, warn=True))
    if pd.isna(targets).any():
        raise InvalidInputError(
            "Input y contains NaN or NULL. Drop those rows, or use Session.train, which does."
        )
    return np.asarray(check_array(targets, ensure_2d=False, dtype=None, input_name="y"))


def _find_classes(labels: NDArray[Any]) -> NDArray[Any]:
    """Return the sorted distinct `labels`, after scikit-learn's check that they are valid class labels."""
    if not isinstance(labels[0], str):
        check_classification_targets(labels)
        return np.unique(labels)
    # Both calls above would sort every row's string. Any string is a valid label, so only their number is checked.
    classes = np.array(sorted(set(labels.tolist())), dtype=labels.dtype)
    check_classification_targets(np.arange(len(labels)) % len(classes))
    return classes


def _validate_sample_weight(sample_weight: Any, row_count: int) -> NDArray[np.float64]:
    """Return `sample_weight` as an array of shape (row_count,). Raise `InvalidInputError` if all are zero."""
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    weights = np.asarray(check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight"))
    if weights.shape != (row_count,):
        raise InvalidInputError(f"sample_weight has the shape {weights.shape}, but X has {row_count} rows.")
    if not weights.any():
        raise InvalidInputError("Every sample weight is zero. At least one must be above zero.")
    return weights


def _add_column(frame: pd.DataFrame, name: str, column_values: Any) -> str:
    """Add `column_values` to `frame` in place as the column `name`, and return the name used.

    The name gets a numeric suffix if `frame` already has such a column, ignoring letter case.
    """
    name = deduplicate_name(name, set(map(str.lower, assign_sql_names(list(frame.columns)))))
    frame[name] = column_values
    return name
