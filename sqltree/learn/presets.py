"""The named algorithms, as presets of `TrainingParameters`, and the rules for combining them with the user's options.

No other module knows the algorithms' names. Throughout, `options` holds only what the user has set, as
returned by `parse_options`.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.learn.parameter_checks import (
    CLASSIFICATION_PRUNING_METHODS,
    CLASSIFICATION_TO_REGRESSION_CRITERION,
    check_parameters,
    format_setting,
)
from sqltree.learn.parameters import COST_COMPLEXITY_METHODS, SIGNIFICANCE_CRITERIA, TrainingParameters
from sqltree.model.tree import MAX_DEPTH

# The internal settings of the presets that do not reproduce a published program.
_SQLTREE_PRESET_SETTINGS = {
    "threshold": "central",
    "correct_selection_bias": True,
    "drops_keys": True,
    "derives_date_parts": True,
    "discounts_clustered_rows": True,
}

PRESETS: dict[str, dict[str, Any]] = {
    "auto": {
        "prune": "auto",
        "max_depth": 30,
        "exact_subsets": 10,
        **_SQLTREE_PRESET_SETTINGS,
    },
    "cart": {
        "missing": "surrogate",
        "threshold": "midpoint",
        "balances_ties": False,
        "min_split": 20,
        "min_leaf": 7,
        "max_depth": 30,
        "prune": "cp",
        "cp": 0.01,
    },
    "c45": {
        "criterion": "gain_ratio",
        "splits": "per_value",
        "missing": "fractional",
        "threshold": "observed",
        "min_leaf": 2,
        "prune": "pessimistic",
        "collapse": True,
    },
    "c50": {
        "criterion": "gain_ratio",
        "splits": "merged",
        "missing": "fractional",
        "threshold": "observed",
        "min_leaf": 2,
        "prune": "pessimistic",
        "collapse": True,
        "global_pruning": True,
    },
    "id3": {"criterion": "entropy", "splits": "per_value", "missing": "branch"},
    "cls": {"criterion": "entropy", "splits": "per_value", "missing": "branch", "in_column_order": True},
    "assistant": {"criterion": "entropy", "missing": "fractional", "prune": "minimum_error"},
    "chaid": {
        "criterion": "chi_square",
        "max_branches": None,
        "bins": 10,
        "max_depth": 3,
        "min_split": 100,
        "min_leaf": 50,
    },
    "forest": {
        "ensemble": "forest",
        "n_trees": 100,
        "max_depth": 30,
        "exact_subsets": 6,
        **_SQLTREE_PRESET_SETTINGS,
    },
    "boosting": {
        "ensemble": "boosting",
        "n_trees": 100,
        "max_depth": 5,
        "bins": 255,
        **_SQLTREE_PRESET_SETTINGS,
    },
}

# Limits from which the defaults that depend on the table are derived.
_FOREST_MAX_SAMPLE_ROWS = 100_000
_FOREST_MAX_LEAVES_PER_TREE = 1000
_FOREST_MIN_EVENTS_PER_LEAF = 5  # at the mean rate of a count or amount that is often 0
_EARLY_STOPPING_MIN_ROWS = 10_000  # a smaller table cannot spare validation rows
_FOREST_GINI_MAX_CLASSES = 30
_CROSS_VALIDATION_MAX_ROWS = 4000
# Cross-validation of more rows is too slow, whatever their effective number.
_LARGE_TABLE_ROW_THRESHOLD = 1_000_000

# For each option that has an effect only in some configurations: the parameter it depends on, and that one's values.
_OPTION_REQUIREMENTS = {
    "cp": ("prune", (*COST_COMPLEXITY_METHODS, "none")),
    "complexity_penalty": ("prune", ("auto",)),
    "confidence": ("prune", ("pessimistic",)),
    "global_pruning": ("prune", ("pessimistic",)),
    "raising": ("prune", ("pessimistic",)),
    "m": ("prune", ("minimum_error",)),
    "folds": ("prune", ("auto", "cv", "one_se", "validation", "reduced_error")),
    "validation": ("prune", ("validation", "reduced_error", "auto")),
    "surrogates": ("missing", ("surrogate",)),
    "alpha": ("criterion", SIGNIFICANCE_CRITERIA),
    "alpha_merge": ("criterion", SIGNIFICANCE_CRITERIA),
    "bonferroni": ("criterion", SIGNIFICANCE_CRITERIA),
    "exhaustive": ("criterion", SIGNIFICANCE_CRITERIA),
    "n_trees": ("algorithm", ("forest", "boosting", "c50")),
    "row_sample": ("algorithm", ("forest", "boosting")),
    "feature_sample": ("algorithm", ("forest", "boosting")),
    "learning_rate": ("algorithm", ("boosting",)),
    "l2": ("algorithm", ("boosting",)),
    "early_stopping": ("algorithm", ("boosting",)),
}
# The trees of a forest and of gradient boosting are binary and unpruned, and learn a branch for NULL.
_SINGLE_TREE_OPTIONS = ("splits", "max_branches", "missing", "prune", "cp", "collapse", "competitors")


def resolve_parameters(options: Mapping[str, Any], is_regression: bool) -> TrainingParameters:
    """Return the algorithm's preset, adapted to the task and overridden by `options`.

    Raises `SqltreeError` if the options conflict with each other or with the task.
    """
    algorithm = options.get("algorithm", TrainingParameters.algorithm).lower()
    if algorithm not in PRESETS:
        raise make_not_found_error("algorithm", algorithm, PRESETS)
    preset = {
        "criterion": TrainingParameters.criterion,
        "prune": TrainingParameters.prune,
        **PRESETS[algorithm],
    }
    if is_regression:
        preset["criterion"] = CLASSIFICATION_TO_REGRESSION_CRITERION.get(
            preset["criterion"], preset["criterion"]
        )
        preset["collapse"] = False
        if preset["prune"] in CLASSIFICATION_PRUNING_METHODS:
            preset["prune"] = "none"
    _adapt_preset_to_options(preset, algorithm, options)
    parameters = TrainingParameters(**{**preset, **options, "algorithm": algorithm})
    _check_options_have_effect(parameters, options)
    check_parameters(parameters, options, is_regression)
    if parameters.max_leaves and (parameters.max_branches or math.inf) > parameters.max_leaves:
        parameters = replace(parameters, max_branches=parameters.max_leaves)
    if parameters.by:  # the split into groups takes one level
        return replace(parameters, max_depth=min(parameters.max_depth, MAX_DEPTH - 1))
    return parameters


def _adapt_preset_to_options(preset: dict[str, Any], algorithm: str, options: Mapping[str, Any]) -> None:
    """Modify the algorithm's default settings `preset` in place to agree with the user's `options`; for example,
    passing `cp` selects prune="cp".
    """
    if algorithm == "cart":  # rpart derives each of min_split and min_leaf from the other
        if "min_leaf" in options:
            preset["min_split"] = (3 if options["min_leaf"] > 1 else 2) * options["min_leaf"]
        elif "min_split" in options:
            preset["min_leaf"] = round(options["min_split"] / 3)
    if algorithm == "c50" and options.get("n_trees", 1) > 1:
        preset["ensemble"] = "vote"

    if algorithm in ("forest", "boosting"):
        _check_ensemble_options(algorithm, options)
        if "max_leaves" in options:
            preset["max_depth"] = 30
    elif "validation" in options and preset["prune"] != "auto":
        preset["prune"] = "validation"
    elif "cp" in options and preset["prune"] not in COST_COMPLEXITY_METHODS:
        preset["prune"] = "cp"
    if options.get("prune") in ("validation", "reduced_error"):
        preset["folds"] = 3

    if preset.get("missing") == "branch" and options.get("max_leaves") == 2:
        preset["missing"] = "learned"  # a branch for NULL would be a third leaf
    if preset.get("missing") == "surrogate":
        has_two_way_splits = TrainingParameters(**{**preset, **options}).has_binary_splits
        if not has_two_way_splits or options.get("special") or options.get("monotone"):
            preset["missing"] = "learned"
    if options.get("criterion") in SIGNIFICANCE_CRITERIA:
        preset |= {"max_branches": None, "missing": "learned", "splits": "grouped", "bins": 10}
    elif "criterion" in options and preset.get("max_branches", 2) is None:
        preset["max_branches"] = 2


def resolve_auto_defaults(
    parameters: TrainingParameters,
    options: Mapping[str, Any],
    row_count: int,
    class_count: int,
    majority_fraction: float,
) -> TrainingParameters:
    """Return `parameters` with the criterion and validation scheme that "auto" chooses for this table.

    `row_count` counts the training rows, and `majority_fraction` is the largest class's fraction of their weight.
    `parameters.effective_sample_size` must be set.
    """
    # Gini impurity overrates splits that isolate a few rows of a rare class. It also splits off one large class per
    # level, so that more classes than levels would end at max_depth.
    prefers_entropy = {
        "auto": majority_fraction >= 0.9 or class_count > 2,
        "forest": class_count > _FOREST_GINI_MAX_CLASSES,
    }
    if prefers_entropy.get(parameters.algorithm) and "criterion" not in options:
        parameters = replace(parameters, criterion="entropy")
    if parameters.prune != "auto":
        return parameters
    sample_size = parameters.effective_sample_size
    # A small table gains from extra folds.
    fold_count = options.get("folds", 10 if sample_size <= 1000 else 5)
    is_large_table = (
        min(row_count, sample_size) > _CROSS_VALIDATION_MAX_ROWS or row_count > _LARGE_TABLE_ROW_THRESHOLD
    )
    # A large table can have small `by` groups, which a single holdout would validate badly or contain entirely.
    return replace(parameters, folds=fold_count, is_large=is_large_table and not parameters.by)


def resolve_ensemble_defaults(
    parameters: TrainingParameters,
    options: Mapping[str, Any],
    row_count: int,
    total_weight: float,
    feature_count: int,
) -> TrainingParameters:
    """Return `parameters` with the defaults of a forest or of gradient boosting that depend on the table's size."""
    defaults: dict[str, Any]
    sample_size, observation_weight = parameters.effective_sample_size, parameters.observation_weight
    if parameters.ensemble == "boosting":
        is_large_table = sample_size > _EARLY_STOPPING_MIN_ROWS or row_count > _LARGE_TABLE_ROW_THRESHOLD
        stops_early = (
            max(row_count, sample_size) > _EARLY_STOPPING_MIN_ROWS
            or parameters.has_clustered_rows  # without validation rows, boosting memorizes the entities
            or any(option_name in options for option_name in ("validation", "folds", "date"))
        )
        defaults = {
            "is_large": is_large_table,
            "early_stopping": 10 if stops_early else 0,
            "min_leaf": min(max(sample_size // 100, 1), 20) * observation_weight,
            "l2": parameters.l2 * observation_weight,
        }
        # The few largest amounts of a gamma target would get leaves of their own.
        is_leaf_wise = parameters.regression_loss is not None and parameters.objective != "gamma"
        if is_leaf_wise and not options.keys() & {"max_depth", "max_leaves"}:
            # Rare events and the tails of a target concentrate in a few segments, which leaf-wise growth divides more finely.
            defaults |= {"max_depth": 12, "max_leaves": 31}
    else:
        is_regression = parameters.criterion == "variance"
        row_sample_fraction = parameters.row_sample or min(_FOREST_MAX_SAMPLE_ROWS / row_count, 1)
        if parameters.by:
            feature_count -= 1
        feature_count = max(feature_count, 1)
        sampled_feature_count = feature_count / 2 if is_regression else feature_count**0.5
        defaults = {
            "row_sample": row_sample_fraction,
            "feature_sample": max(sampled_feature_count, 1) / feature_count,
            "min_leaf": max(
                row_sample_fraction * total_weight // _FOREST_MAX_LEAVES_PER_TREE,
                observation_weight,
                min(_FOREST_MIN_EVENTS_PER_LEAF * parameters.rows_per_event, total_weight / 20) // 1,
            ),
            # This halves the number of leaves at no cost in accuracy.
            "min_split": 4 * observation_weight if is_regression else 0,
        }
    return replace(
        parameters,
        **{
            option_name: default_value
            for option_name, default_value in defaults.items()
            if option_name not in options
        },
    )


def _check_ensemble_options(algorithm: str, options: Mapping[str, Any]) -> None:
    """Raise SqltreeError if one of `options` does not apply to `algorithm`, which is "forest" or "boosting"."""
    unsupported_options = ("folds", "validation") if algorithm == "forest" else ("criterion", "exact_subsets")
    for option_name in (*_SINGLE_TREE_OPTIONS, *unsupported_options):
        if option_name in options and (option_name, options[option_name]) != ("prune", "none"):
            raise SqltreeError(
                f"The option {option_name} has no meaning with algorithm={algorithm!r}. Leave it out."
            )
    if options.get("criterion", "gini") not in ("gini", "entropy", "variance"):
        raise SqltreeError(
            f"A forest's criterion is gini, entropy or variance, not {options['criterion']!r}."
        )
    if "folds" in options and options.get("early_stopping") == 0:
        raise SqltreeError("folds has no meaning with early_stopping=0, which holds no rows out.")


def _check_options_have_effect(parameters: TrainingParameters, options: Mapping[str, Any]) -> None:
    """Raise SqltreeError if the user set one of `options` that has no effect with `parameters`, such as `l2` in a
    forest.
    """
    for option_name, (prerequisite_option, prerequisite_values) in _OPTION_REQUIREMENTS.items():
        has_other_use = (option_name == "confidence" and parameters.rules) or (
            option_name in ("folds", "validation") and parameters.ensemble == "boosting"
        )
        if (
            option_name in options
            and getattr(parameters, prerequisite_option) not in prerequisite_values
            and not has_other_use
        ):
            allowed_values_text = " or ".join(
                repr(required_value) for required_value in prerequisite_values if required_value != "none"
            )
            raise SqltreeError(
                f"The option {option_name} has no meaning with {format_setting(parameters, prerequisite_option)}. "
                f"Leave it out, or set {prerequisite_option} to {allowed_values_text}."
            )
