"""Errors for unknown keyword arguments and options, which name sqltree's option for another library's."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from types import FunctionType

from sqltree.errors import SqltreeError, make_not_found_error

# By sqltree's option, the names that scikit-learn, LightGBM, XGBoost, rpart and pandas have for it or for its purpose.
# A name that is listed twice gets the first option that the callee accepts.
_FOREIGN_NAMES_BY_OPTION = {
    "algorithm": "boosting_type booster",
    "bins": "max_bin max_bins",
    "categorical": "categorical_feature categorical_features cat_features enable_categorical",
    "competitors": "maxcompete",
    "cp": "ccp_alpha",
    "delimiter": "sep",
    "early_stopping": "early_stopping_rounds early_stopping_round n_iter_no_change",
    "exposure": "offset base_margin init_score",
    "feature_sample": "max_features feature_fraction feature_fraction_bynode colsample_bytree colsample_bynode mtry",
    "folds": "xval",
    "key": "groups",
    "l2": "l2_regularization lambda_l2 reg_lambda",
    "label": "pos_label",
    "learning_rate": "eta shrinkage_rate",
    "max_depth": "maxdepth",
    "max_leaves": "num_leaves max_leaf_nodes",
    "min_category": "min_data_per_group",
    "min_gain": "min_impurity_decrease min_gain_to_split min_split_gain gamma",
    "min_leaf": (
        "min_samples_leaf min_data_in_leaf min_child_samples min_child_weight min_sum_hessian_in_leaf "
        "min_weight_fraction_leaf minbucket"
    ),
    "min_split": "min_samples_split minsplit",
    "monotone": "monotonic_cst monotone_constraints",
    "n_trees": "n_estimators num_iterations num_boost_round num_round num_trees max_iter nrounds ntree",
    "objective": "loss_function family",
    "priors": "class_weight is_unbalance scale_pos_weight",
    "probabilities": "proba predict_proba",
    "quantile": "quantile_alpha tau",
    "replace": "if_exists overwrite",
    "row_sample": "subsample bagging_fraction max_samples",
    "seed": "random_state random_seed",
    "sheet": "sheet_name",
    "surrogates": "maxsurrogate",
    "test": "test_size train_size",
    "tweedie_power": "tweedie_variance_power var_power power",
    "validation": "eval_set valid_sets validation_fraction",
    "weight": "sample_weight weights",
}


def find_equivalent_option(name: str, valid_names: Collection[str]) -> str | None:
    """Return the one of `valid_names` that serves the purpose of another library's option `name`, or None."""
    for option_name, foreign_names in _FOREIGN_NAMES_BY_OPTION.items():
        if option_name in valid_names and name in foreign_names.split():
            return option_name
    return None


def check_option_names(
    names: Collection[str], valid_names: Collection[str], option_type: str = "option", container: str = ""
) -> None:
    """Raise SqltreeError for the first of `names` that is not in `valid_names`, and name the option to use instead.

    The message calls it an `option_type`, such as "split option", in `container`, such as "predict".
    """
    for name in names:
        if name in valid_names:
            continue
        if equivalent_option := find_equivalent_option(name, valid_names):
            not_found_error = make_not_found_error(option_type, name, (), container)
            raise SqltreeError(f"{not_found_error} sqltree's option for that is {equivalent_option!r}.")
        raise make_not_found_error(option_type, name, valid_names, container)


def check_keywords[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` so that an unknown keyword argument raises SqltreeError, unless it takes `**options`."""
    # inspect.signature would evaluate the annotations, and with them the lazy imports.
    code = inspect.unwrap(function).__code__
    if code.co_flags & inspect.CO_VARKEYWORDS:
        return function
    parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    keyword_names = [name for name in parameter_names if name not in ("self", "cls")]
    function_name = function.__qualname__.removesuffix(".__init__")

    @wraps(function)
    def call_with_checked_keywords(*args: P.args, **kwargs: P.kwargs) -> T:
        check_option_names(kwargs, keyword_names, container=function_name)
        return function(*args, **kwargs)

    return call_with_checked_keywords


class KeywordChecked:
    """A base class that applies `check_keywords` to the public methods of each subclass."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, member in list(vars(cls).items()):
            if name.startswith("_"):
                continue
            if isinstance(member, FunctionType):
                setattr(cls, name, check_keywords(member))
            elif isinstance(member, classmethod):
                setattr(cls, name, classmethod(check_keywords(member.__func__)))
