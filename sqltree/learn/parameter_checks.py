"""Refuse resolved training parameters that conflict with each other or with the task."""

from collections.abc import Mapping
from typing import Any

from sqltree.errors import SqltreeError
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.regression_losses import OBJECTIVE_OPTIONS, PinballLoss

# For each classification criterion, its counterpart for a numeric target.
CLASSIFICATION_TO_REGRESSION_CRITERION = {
    "gini": "variance",
    "entropy": "variance",
    "k2": "variance",
    "dirichlet": "variance",
    "chi_square": "f_test",
}
CLASSIFICATION_PRUNING_METHODS = ("pessimistic", "minimum_error")


def check_parameters(parameters: TrainingParameters, options: Mapping[str, Any], is_regression: bool) -> None:
    """Raise SqltreeError if `parameters` cannot train a model for the task. `options` holds those that the user set."""
    _check_objective(parameters, is_regression)
    _check_settings_match_task(parameters, is_regression)
    _check_option_conflicts(parameters, options, is_regression)


def format_setting(parameters: TrainingParameters, option_name: str) -> str:
    """Return the option `option_name` with its value in `parameters`, for an error message."""
    return f"{option_name}={getattr(parameters, option_name)!r}"


def _check_objective(parameters: TrainingParameters, is_regression: bool) -> None:
    """Raise SqltreeError if `objective` or one of its options is set for a class target, or for an algorithm that
    cannot minimize its loss.
    """
    option_names = [name for name in OBJECTIVE_OPTIONS if getattr(parameters, name) is not None]
    if not option_names:
        return
    setting, loss = format_setting(parameters, option_names[0]), parameters.regression_loss
    if not is_regression:
        raise SqltreeError(
            f"{setting} is for regression, and the target is declared to have classes. Leave it out."
        )
    if loss and parameters.criterion != "variance":
        raise SqltreeError(
            f"{setting} splits by its own loss, so it cannot take {format_setting(parameters, 'criterion')}. "
            "Use algorithm 'auto', 'cart' or 'boosting', without criterion."
        )
    if isinstance(loss, PinballLoss) and parameters.ensemble == "forest":
        raise SqltreeError(
            f"A forest cannot take {setting}, because the mean of its small leaves' quantiles is not a quantile. "
            "Use algorithm='boosting' or a single tree."
        )


def _check_settings_match_task(parameters: TrainingParameters, is_regression: bool) -> None:
    """Raise SqltreeError for classification settings with a numeric target, or a regression criterion with a class
    target.
    """
    criterion_setting = format_setting(parameters, "criterion")
    if not is_regression:
        if parameters.criterion in CLASSIFICATION_TO_REGRESSION_CRITERION.values():
            raise SqltreeError(f"{criterion_setting} needs a numeric target, and this one has classes.")
        return
    classification_settings = [
        option_name
        for option_name in ("priors", "loss", "profit", "collapse", "rules", "winnow")
        if getattr(parameters, option_name)
    ]
    if parameters.label is not None:
        classification_settings.append(format_setting(parameters, "label"))
    if parameters.criterion in CLASSIFICATION_TO_REGRESSION_CRITERION:
        classification_settings.append(criterion_setting)
    if parameters.prune in CLASSIFICATION_PRUNING_METHODS:
        classification_settings.append(format_setting(parameters, "prune"))
    if classification_settings:
        raise SqltreeError(
            f"{' and '.join(classification_settings)} needs a class target, and this one is a number. "
            "Leave it out, or pass task='classification'."
        )


def _check_option_conflicts(
    parameters: TrainingParameters, options: Mapping[str, Any], is_regression: bool
) -> None:
    """Raise SqltreeError if `parameters` combine incompatible settings, such as both `loss` and `profit`. `options`
    holds those that the user set.
    """
    criterion_setting = format_setting(parameters, "criterion")
    missing_setting = format_setting(parameters, "missing")
    if options.get("weight_type", "auto") != "auto" and not parameters.weight:
        raise SqltreeError("The option weight_type has no meaning without weight. Name the weight column.")
    if parameters.loss and parameters.profit:
        raise SqltreeError("Give loss or profit, not both: a loss is a negative profit.")
    if parameters.missing == "surrogate" and not parameters.has_binary_splits:
        raise SqltreeError(
            "missing='surrogate' needs binary splits: splits='grouped', max_branches=2 and an impurity criterion."
        )
    if parameters.tests_significance:
        if parameters.missing != "learned":
            raise SqltreeError(
                f"{criterion_setting} treats NULL as a floating category, so it cannot take {missing_setting}."
            )
        if parameters.splits == "per_value":
            raise SqltreeError(
                f"{criterion_setting} merges categories, so it cannot take splits='per_value'."
            )
        if "min_gain" in options:
            raise SqltreeError(f"min_gain has no meaning with {criterion_setting}. Use alpha.")
    if parameters.binning == "width" and not isinstance(parameters.bins, int):
        raise SqltreeError("binning='width' needs a number of bins.")
    if "folds" in options and "validation" in options:
        raise SqltreeError("Give folds or validation, not both.")
    if options.get("raising") and parameters.missing != "fractional":
        raise SqltreeError(f"raising needs missing='fractional', not {missing_setting}.")
    if (parameters.special or parameters.monotone) and not (
        parameters.has_binary_splits and parameters.missing == "learned"
    ):
        raise SqltreeError(
            "special and monotone need binary splits and missing='learned', as algorithm='auto' has."
        )
    if parameters.splits == "merged":
        if is_regression:
            raise SqltreeError(
                "splits='merged', as algorithm='c50' has, needs a class target, and this one is a number. "
                "Use algorithm='auto', or pass task='classification'."
            )
        if parameters.criterion != "gain_ratio":
            raise SqltreeError(f"splits='merged' needs criterion='gain_ratio', not {criterion_setting}.")
    if parameters.rules and (parameters.ensemble or parameters.monotone or parameters.by):
        raise SqltreeError(
            "rules=True simplifies one unconstrained tree, so it cannot take n_trees, by or monotone."
        )
    if parameters.winnow and (parameters.samples_rows_per_tree or parameters.by or "validation" in options):
        raise SqltreeError("winnow is for one tree or c50's trials, without by or validation.")
    if parameters.ensemble == "vote" and (parameters.uses_validation_rows or parameters.by):
        raise SqltreeError("c50's trials cannot take by, or a prune setting that holds rows out.")
    if parameters.guide and (parameters.ensemble or parameters.by or parameters.rules or parameters.winnow):
        raise SqltreeError(
            "guide applies to a single tree, so it cannot be combined with an ensemble, by, rules or winnow."
        )
