"""The search space: which options can be tuned, their default candidates, and the trials drawn from them."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sqltree.errors import SqltreeError
from sqltree.keywords import check_option_names
from sqltree.learn.parameters import OPTIONS, TrainingParameters, parse_options

type SearchSpace = dict[str, list[Any]]
"""The parsed candidate values of each option. None stands for the option's default."""

_FIXED_OPTIONS_BY_REASON = {
    "it changes how the rows are encoded, which is done once": (
        "algorithm task related features exclude categorical ordinal special by guide bins binning min_category"
    ),
    "it changes the validation rows, which all trials share": "key date folds validation seed",
    "it changes the loss, by which the trials are compared": (
        "objective exposure tweedie_power quantile label weight weight_type priors loss profit"
    ),
}


def parse_space(space: object, options: Mapping[str, Any]) -> SearchSpace:
    """Return `space`, a mapping from option names to lists of values, with each value parsed.

    Raise SqltreeError if it is malformed, or has an option that cannot be tuned or that `options` already sets.
    """
    if not (isinstance(space, Mapping) and space):
        raise SqltreeError(
            f"space must map options to lists, such as {{'max_depth': [3, 6]}}, not {space!r}."
        )
    check_option_names([str(name) for name in space], OPTIONS)
    parsed_space = {}
    for name, values in space.items():
        for reason, fixed_names in _FIXED_OPTIONS_BY_REASON.items():
            if name in fixed_names.split():
                raise SqltreeError(
                    f"The option {name} cannot be tuned: {reason}. Give it one value, outside space."
                )
        if options.get(name) is not None:
            raise SqltreeError(f"The option {name} is both set and in space. Give only one.")
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        parsed_space[name] = [parse_options({name: value}).get(name) for value in values] if is_list else []
        if not parsed_space[name]:
            raise SqltreeError(f"space needs a list of at least one value for {name}, not {values!r}.")
    return parsed_space


def build_default_space(parameters: TrainingParameters, options: Mapping[str, Any]) -> SearchSpace:
    """Return the space for a model whose defaults resolve to `parameters`, without what the user's `options` set."""
    space: SearchSpace
    if parameters.ensemble == "boosting":
        space = _build_boosting_space(parameters)
    elif parameters.ensemble == "forest":
        space = {
            "feature_sample": [None, 0.15, 0.35, 0.6, 0.9],
            "min_leaf": _scale_min_leaf(parameters, 3, 10, 30),
        }
    else:
        space = _build_tree_space(parameters)
    if "max_leaves" in options:  # which takes the place of a limit on depth
        space.pop("max_depth", None)
    return {name: values for name, values in space.items() if name not in options}


def _build_boosting_space(parameters: TrainingParameters) -> SearchSpace:
    """Return the candidates for gradient boosting. A large table rarely gains from more regularization."""
    if parameters.effective_sample_size > 100_000:
        return {
            "learning_rate": [0.1, 0.2, 0.3],
            "max_depth": [4, 5, 6, 7],
            "min_leaf": _scale_min_leaf(parameters, 10),
        }
    return {
        "learning_rate": [0.03, 0.06, 0.1, 0.2],
        "max_depth": [2, 3, 4, 6],
        "min_leaf": _scale_min_leaf(parameters, 4),
        "l2": [None, round(20 * parameters.l2)],
        "feature_sample": [None, 0.5],
    }


def _build_tree_space(parameters: TrainingParameters) -> SearchSpace:
    if parameters.tests_significance:
        return {
            "max_depth": [2, 3, 4, 6],
            "min_leaf": [10, 25, 50],
            "min_split": [20, 100],
            "alpha": [0.01, 0.05, 0.2],
        }
    space: SearchSpace = {"min_leaf": _scale_min_leaf(parameters, 5, 25), "max_depth": [None, 4, 8]}
    if parameters.criterion in ("gini", "entropy"):
        space["criterion"] = ["gini", "entropy"]
    if parameters.prune == "auto":
        space |= {"max_depth": [None, 8], "complexity_penalty": [0.05, 0.25, 0.5]}
    elif parameters.prunes_by_complexity:
        space["cp"] = [0.0001, 0.001, 0.003, 0.01, 0.03]
    elif parameters.prune == "pessimistic":
        space["confidence"] = [0.01, 0.1, 0.25, 0.5]
    elif parameters.prune == "minimum_error":
        space["m"] = [None, 10, 100]
    return space


def _scale_min_leaf(parameters: TrainingParameters, *factors: int) -> list[int | None]:
    """Return the default `min_leaf`, and its multiples by `factors`. Each counts at least one observation."""
    min_leaf = max(parameters.min_leaf, parameters.observation_weight)
    return [None, *(round(factor * min_leaf) for factor in factors)]


def iter_combinations(space: SearchSpace, seed: int) -> Iterator[dict[str, Any]]:
    """Yield every combination of the values in `space` once, in an order that depends only on `seed` and the values.
    Options that keep their default are omitted.
    """
    rng, combination_count = random.Random(seed), math.prod(map(len, space.values()))
    drawn_indices: set[tuple[int, ...]] = set()
    names = sorted(space)
    while len(drawn_indices) < combination_count:
        value_indices = tuple(rng.randrange(len(space[name])) for name in names)
        if value_indices not in drawn_indices:
            drawn_indices.add(value_indices)
            values = (space[name][index] for name, index in zip(names, value_indices, strict=True))
            yield {name: value for name, value in zip(names, values, strict=True) if value is not None}
