"""Translates a USING clause into the options of `Session.train`."""

from collections.abc import Sequence
from typing import Any

from sqltree.dmx.definitions import MiningColumn, UsingClause
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.keywords import check_option_names
from sqltree.learn.parameters import OPTIONS, parse_options
from sqltree.learn.presets import PRESETS

_MICROSOFT_TREES_ALGORITHM = "microsoft_decision_trees"
_DEFAULT_MINIMUM_SUPPORT = 10

# For each enumerated parameter of Analysis Services, the options that its numeric codes stand for.
_OPTIONS_BY_PARAMETER_CODE: dict[str, dict[float, dict[str, Any]]] = {
    "split_method": {1: {"splits": "grouped", "max_branches": 2}, 2: {"splits": "per_value"}, 3: {}},
    "score_method": {1: {"criterion": "entropy"}, 3: {"criterion": "k2"}, 4: {"criterion": "dirichlet"}},
}
_PARAMETER_CODE_DESCRIPTIONS = {
    "split_method": "1 (binary), 2 (a branch for each value) or 3 (the algorithm's choice)",
    "score_method": "1 (entropy), 3 (K2) or 4 (Bayesian Dirichlet)",
}
_ATTRIBUTE_LIMITS = ("maximum_input_attributes", "maximum_output_attributes")


def translate_using_clause(using: UsingClause) -> dict[str, Any]:
    """Return the validated training options for the algorithm and parameters of `using`."""
    options: dict[str, Any] = {}
    for parameter_name, parameter_value in using.parameters.items():
        for option_name, option_value in _translate_parameter(parameter_name, parameter_value).items():
            if option_name in options:
                raise SqltreeError(
                    f"{parameter_name.upper()} sets {option_name}, and so does another parameter. Give only one."
                )
            options[option_name] = option_value
    algorithm = (using.algorithm or "").lower()
    if algorithm == _MICROSOFT_TREES_ALGORITHM:
        options = {"min_leaf": _DEFAULT_MINIMUM_SUPPORT} | options | {"algorithm": "auto"}
    elif algorithm in PRESETS:
        options["algorithm"] = algorithm
    elif algorithm.startswith("microsoft_"):
        raise SqltreeError(
            f"The algorithm {using.algorithm} is not supported. Use Microsoft_Decision_Trees or one of "
            f"{', '.join(PRESETS)}."
        )
    elif algorithm:
        raise make_not_found_error("algorithm", using.algorithm, [*PRESETS, "Microsoft_Decision_Trees"])
    parse_options(options)  # raises for an invalid value
    return options


def list_ignored_hints(columns: Sequence[MiningColumn], using: UsingClause) -> list[str]:
    """Return a note for each flag of `columns`, and each limit of `using` that they exceed, that has no effect."""
    notes = [
        f"{flag} on {column.name!r} has no effect: a leaf predicts a constant, and splits assume no distribution."
        for table in columns
        for column in (table, *table.nested_columns)
        for flag in column.flags
        if flag not in ("NOT NULL", "MODEL_EXISTENCE_ONLY")
    ]
    target_count = sum(column.usage is not None for column in columns)
    input_count = sum(column.content_type not in ("KEY", "TABLE") for column in columns) - 1
    for name, count in zip(_ATTRIBUTE_LIMITS, (input_count, target_count), strict=True):
        if 0 < using.parameters.get(name, 0) < count:
            notes.append(f"{name.upper()} drops no column: all {count} are used.")
    return notes


def _translate_parameter(parameter_name: str, parameter_value: Any) -> dict[str, Any]:
    """Return the `Session.train` options that one parameter of a USING clause stands for, or raise SqltreeError if it
    is invalid.

    `parameter_name` is in lower case. A name that is already a training option is returned unchanged, with
    `parameter_value`.
    """
    if parameter_name == "force_regressor":
        if parameter_value:  # its default is empty
            raise SqltreeError(
                "The parameter FORCE_REGRESSOR is not supported. A leaf predicts its mean and holds no regression formula."
            )
        return {}
    if parameter_name in _ATTRIBUTE_LIMITS:
        if type(parameter_value) is not int or parameter_value < 0:
            raise SqltreeError(
                f"{parameter_name.upper()} is an integer, or 0 for no limit, not {parameter_value!r}."
            )
        return {}
    if parameter_name == "algorithm":
        raise SqltreeError("The algorithm is not a parameter. Name it after USING.")
    is_number = type(parameter_value) in (int, float)  # excludes bool
    if parameter_name in _OPTIONS_BY_PARAMETER_CODE:
        if not is_number or parameter_value not in _OPTIONS_BY_PARAMETER_CODE[parameter_name]:
            raise SqltreeError(
                f"{parameter_name.upper()} cannot be {parameter_value!r}. Use {_PARAMETER_CODE_DESCRIPTIONS[parameter_name]}."
            )
        return _OPTIONS_BY_PARAMETER_CODE[parameter_name][parameter_value]
    if parameter_name == "minimum_support":
        if not is_number or parameter_value < 1:
            raise SqltreeError(f"MINIMUM_SUPPORT is a number of rows, at least 1, not {parameter_value!r}.")
        return {"min_leaf": parameter_value}
    check_option_names(
        [parameter_name], [*OPTIONS, "MINIMUM_SUPPORT", "SPLIT_METHOD", "SCORE_METHOD"], "parameter"
    )
    return {parameter_name: parameter_value}
