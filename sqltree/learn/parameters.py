"""The declaration of every training option, shared by the Python API, the CLI, DMX statements and the estimators."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from sqltree.keywords import check_option_names
from sqltree.learn.option_parsers import (
    OptionParser,
    make_choice_parser,
    make_number_parser,
    parse_bins,
    parse_boolean,
    parse_cost_matrix,
    parse_key,
    parse_label,
    parse_list,
    parse_monotonic_constraints,
    parse_ordinal_columns,
    parse_priors,
    parse_special_values,
    parse_string,
)
from sqltree.learn.regression_losses import (
    RegressionLoss,
    parse_objective,
    parse_quantile,
    parse_tweedie_power,
    resolve_regression_loss,
)
from sqltree.learn.related_option import parse_related
from sqltree.model.forced_splits import ForcedSplit, parse_guide
from sqltree.model.related import Related
from sqltree.model.tree import MAX_DEPTH

MAX_TREES = 5000
SIGNIFICANCE_CRITERIA = ("chi_square", "f_test")  # the values of `criterion` that select CHAID's search
COST_COMPLEXITY_METHODS = ("cp", "cv", "one_se", "validation")  # the values of `prune` that follow rpart


def _declare_option(default: Any, parse_value: OptionParser, help_text: str) -> Any:
    """Return a dataclass field that users can set, with its parser and help text as metadata."""
    is_list = parse_value in (parse_list, parse_ordinal_columns)
    return field(default=default, metadata={"parse": parse_value, "help": help_text, "is_list": is_list})


@dataclass(frozen=True)
class TrainingParameters:
    """All the settings of one fit. A preset overrides the defaults here, and the user's options override both."""

    # Task and columns
    algorithm: str = _declare_option("auto", parse_string, "The preset that the other options start from.")
    task: str | None = _declare_option(
        None,
        make_choice_parser("classification", "regression"),
        "classification or regression; inferred from the target.",
    )
    objective: str | None = _declare_option(
        None,
        parse_objective,
        "A numeric target's loss: squared_error (the default), absolute_error, quantile, poisson, gamma or tweedie.",
    )
    exposure: str | None = _declare_option(
        None,
        parse_string,
        "With poisson, gamma or tweedie: a column such as years insured, per unit of which the target is predicted.",
    )
    tweedie_power: float | None = _declare_option(
        None, parse_tweedie_power, "With objective=tweedie: from 1 (poisson) to 2 (gamma); by default 1.5."
    )
    quantile: float | None = _declare_option(
        None, parse_quantile, "With objective=quantile: the level to predict, such as 0.9; by default 0.5."
    )
    features: tuple[str, ...] | None = _declare_option(
        None, parse_list, "The input columns; by default all others."
    )
    exclude: tuple[str, ...] = _declare_option((), parse_list, "Columns to leave out.")
    categorical: tuple[str, ...] = _declare_option(
        (), parse_list, "Columns to treat as categorical, even if they are numeric."
    )
    ordinal: dict[str, tuple[Any, ...]] | None = _declare_option(
        None,
        parse_ordinal_columns,
        "Ordered features or target: {column: [lowest, ..., highest]}, or names to use their own order.",
    )
    special: dict[str, tuple[float, ...]] | None = _declare_option(
        None,
        parse_special_values,
        "Sentinel values of numeric columns, such as -9 for no record: {column: [code, ...]}.",
    )
    monotone: dict[str, int] | None = _declare_option(
        None,
        parse_monotonic_constraints,
        "Monotonic constraints, {column: 1 or -1}: the prediction, or the probability of label, only rises or falls.",
    )
    label: Any = _declare_option(
        None, parse_label, "The positive class, to which probability, monotone, reasons and reports refer."
    )
    weight: str | None = _declare_option(None, parse_string, "A column of row weights.")
    weight_type: str = _declare_option(
        "auto",
        make_choice_parser("auto", "sample", "frequency"),
        "sample: a row is one observation, whatever its weight. frequency: 3 counts as the row three times.",
    )
    key: str | bool | None = _declare_option(
        None,
        parse_key,
        "A column that identifies an entity, whose rows share a fold. Detected by default; false disables that.",
    )
    date: str | None = _declare_option(
        None,
        parse_string,
        "A column of dates, timestamps or integer periods: validate on later rows, then fit on all.",
    )
    related: dict[str, Related] | None = _declare_option(
        None,
        parse_related,
        "Tables with many rows for a case, to derive features from: {name: {source, on, time}}.",
    )
    by: str | None = _declare_option(
        None, parse_string, "A column: each of its values gets a model of its own."
    )
    guide: ForcedSplit | None = _declare_option(
        None,
        lambda _, guide: parse_guide(guide),
        'Splits to force and branches to cut, such as {"column": "age", "at": 30}.',
    )

    # Split search
    criterion: str = _declare_option(
        "gini",
        make_choice_parser(
            "gini", "entropy", "gain_ratio", "k2", "dirichlet", "variance", "chi_square", "f_test"
        ),
        "gini, entropy, gain_ratio, k2, dirichlet or chi_square for classes; variance, gain_ratio or f_test for numbers.",
    )
    splits: str = _declare_option(
        "grouped",
        make_choice_parser("grouped", "per_value", "merged"),
        "Categories are grouped into branches, get one per_value, or are merged while the gain ratio rises.",
    )
    max_branches: int | None = _declare_option(
        2, make_number_parser(2, 1000, integer=True), "The maximum number of branches of a grouped split."
    )
    missing: str = _declare_option(
        "learned",
        make_choice_parser("learned", "branch", "fractional", "surrogate"),
        "NULL takes a learned side, its own branch, every branch (fractional) or a surrogate split.",
    )
    surrogates: int = _declare_option(
        5, make_number_parser(0, 100, integer=True), "The maximum number of surrogates of a split."
    )
    bins: int | str = _declare_option(
        "auto", parse_bins, "Thresholds to try: auto, exact, or a number of bins."
    )
    binning: str = _declare_option(
        "quantile", make_choice_parser("quantile", "width"), "Bins of equal count (quantile) or width."
    )
    exact_subsets: int | None = _declare_option(
        None,
        make_number_parser(2, 26, integer=True),
        "With three or more classes, try every subset of up to this many categories.",
    )
    min_category: float = _declare_option(
        0, make_number_parser(0), "Categories with fewer rows than this are pooled into one."
    )

    # Stopping rules
    max_depth: int = _declare_option(
        MAX_DEPTH, make_number_parser(0, MAX_DEPTH, integer=True), "The maximum depth; the root is at 0."
    )
    max_leaves: int | None = _declare_option(
        None,
        make_number_parser(2, integer=True),
        "The maximum number of leaves in a tree; the best splits are kept.",
    )
    min_leaf: float = _declare_option(1, make_number_parser(0), "The minimum number of rows in a leaf.")
    min_split: float = _declare_option(
        0, make_number_parser(0), "The minimum number of rows in a node that is split."
    )
    min_gain: float = _declare_option(
        0, make_number_parser(0), "The minimum impurity decrease of a split, per row of the node."
    )
    alpha: float = _declare_option(
        0.05, make_number_parser(0, 1), "CHAID: the maximum adjusted p-value at which a node is split."
    )
    alpha_merge: float = _declare_option(
        0.05, make_number_parser(0, 1), "CHAID: groups merge while their p-value is above this."
    )
    bonferroni: bool = _declare_option(
        True, parse_boolean, "CHAID: adjust p-values for the groupings that were possible."
    )
    exhaustive: bool = _declare_option(
        False, parse_boolean, "CHAID: merge down to two groups and keep the best stage."
    )

    # Pruning and validation
    prune: str = _declare_option(
        "none",
        make_choice_parser(
            "none",
            "auto",
            "pessimistic",
            "cp",
            "cv",
            "one_se",
            "validation",
            "reduced_error",
            "minimum_error",
        ),
        "none, auto, pessimistic, cp, cv, one_se, validation, reduced_error or minimum_error.",
    )
    cp: float = _declare_option(
        0,
        make_number_parser(0, 1),
        "The fraction of the root's error by which each split must reduce the error.",
    )
    complexity_penalty: float = _declare_option(
        0.5, make_number_parser(0, 1), "With prune=auto: a higher value gives fewer splits."
    )
    confidence: float = _declare_option(
        0.25, make_number_parser(1e-6, 0.5), "Pessimistic pruning: a lower value prunes more."
    )
    raising: bool = _declare_option(
        True,
        parse_boolean,
        "Pessimistic pruning: subtree raising, in which a node's largest branch may replace it.",
    )
    collapse: bool = _declare_option(
        False, parse_boolean, "Remove subtrees that correct no training error, as C4.5 does."
    )
    global_pruning: bool = _declare_option(
        False,
        parse_boolean,
        "Pessimistic pruning: then prune further, within one standard error, as C5.0 does.",
    )
    winnow: bool = _declare_option(
        False, parse_boolean, "First leave out the columns that a trial on half the rows finds useless."
    )
    rules: bool = _declare_option(
        False, parse_boolean, "Turn the tree into a short, ordered list of simplified rules."
    )
    m: float | None = _declare_option(
        None, make_number_parser(0), "Minimum-error pruning: the weight of the prior, in rows."
    )
    folds: int = _declare_option(
        10,
        make_number_parser(2, 100, integer=True),
        "The number of cross-validation folds; a holdout is one of them.",
    )
    validation: object = _declare_option(
        None, lambda _, source: source, "A source of held-out rows to prune on."
    )

    # Ensembles
    n_trees: int | None = _declare_option(
        None,
        make_number_parser(1, MAX_TREES, integer=True),
        "The number of a forest's trees, of boosting rounds, or of c50's trials.",
    )
    row_sample: float | None = _declare_option(
        None,
        make_number_parser(1e-6, 1),
        "Forests and boosting: the share of the rows that is drawn for each tree; 1 turns sampling off.",
    )
    feature_sample: float | None = _declare_option(
        None,
        make_number_parser(1e-6, 1),
        "The share of the features that is drawn for each node of a forest, or each round of boosting.",
    )
    learning_rate: float = _declare_option(
        0.1, make_number_parser(1e-6, 1), "Boosting: the factor that scales each tree's leaf values."
    )
    l2: float = _declare_option(
        1, make_number_parser(1e-3), "Boosting: the L2 regularization of the leaf values."
    )
    early_stopping: int | None = _declare_option(
        None,
        make_number_parser(0, integer=True),
        "Boosting: stop after this many rounds with no gain on held-out rows; 0 holds no rows out.",
    )

    # Costs, reporting and randomness
    priors: dict[Any, float] | str | None = _declare_option(
        None, parse_priors, "Class priors: {class: probability}, or balanced."
    )
    loss: dict[Any, dict[Any, float]] | None = _declare_option(
        None, parse_cost_matrix, "A loss matrix: {actual class: {decision: loss}}."
    )
    profit: dict[Any, dict[Any, float]] | None = _declare_option(
        None, parse_cost_matrix, "A profit matrix: {actual class: {decision: profit}}."
    )
    competitors: int = _declare_option(
        5, make_number_parser(0, integer=True), "The number of competing splits that each node records."
    )
    seed: int = _declare_option(
        0,
        make_number_parser(0, 2**31 - 1, integer=True),
        "The random seed of the folds and of an ensemble's samples.",
    )

    # Internal settings, which presets choose and users cannot set.
    ensemble: str = ""  # "forest", "boosting", "vote" (C5.0 boosting), or "" for a single tree
    # Where a threshold lies between two adjacent values: at the "shortest" decimal, the shortest in the
    # "central" half of the interval, the "midpoint" (rpart), or an "observed" value (C4.5).
    threshold: str = "shortest"
    in_column_order: bool = False  # split on the first usable column instead of the best one (CLS)
    correct_selection_bias: bool = False  # penalize the gain of features with many categories
    drops_keys: bool = False  # leave out columns that are unique identifiers
    derives_date_parts: bool = False  # add the hour, day of week and month of each date column as features
    discounts_clustered_rows: bool = False  # copies and an entity's rows count as fewer observations
    balances_ties: bool = True  # of tied thresholds take the most balanced, not the lowest as rpart does

    # Internal settings that depend on the training rows.
    is_large: bool = False  # the table is large enough for one holdout to replace cross-validation
    has_clustered_rows: bool = False  # rows share a key or are duplicates, and so are not independent
    effective_sample_size: float = 0.0  # the total weight of the training rows over `observation_weight`
    # The weight of one independent observation, such as 4 if each row is stored four times. It is 1 in the
    # classical presets, which count rows as the original programs do.
    observation_weight: float = 1.0
    rows_per_event: float = 0.0  # see `Objective.rows_per_event`

    @property
    def regression_loss(self) -> RegressionLoss | None:
        """The loss that `objective` and its options select, or None for squared error and for classification."""
        return resolve_regression_loss(vars(self))

    @property
    def samples_rows_per_tree(self) -> bool:
        """Whether each tree is grown on its own sample of the rows, as in forests and gradient boosting."""
        return self.ensemble in ("forest", "boosting")

    def count_sampled_features(self, feature_count: int) -> int:
        """Return how many of `feature_count` features `feature_sample` draws, which is at least one."""
        return max(int((self.feature_sample or 1) * feature_count + 1e-9), 1)

    @property
    def samples_by_gradient(self) -> bool:
        """Whether gradient boosting may sample a large table by gradient. Small groups of `by` would get no rows."""
        return self.ensemble == "boosting" and self.row_sample is None and not self.by

    @property
    def tests_significance(self) -> bool:
        """Whether splits are chosen by a significance test (CHAID) instead of by impurity."""
        return self.criterion in SIGNIFICANCE_CRITERIA

    @property
    def has_binary_splits(self) -> bool:
        """Whether every split has two branches and is chosen by impurity instead of by a significance test."""
        return self.splits == "grouped" and self.max_branches == 2 and not self.tests_significance

    @property
    def prunes_by_complexity(self) -> bool:
        """Whether the tree is pruned by rpart's cost-complexity method."""
        return self.prune in COST_COMPLEXITY_METHODS

    @property
    def cross_validates(self) -> bool:
        """Whether pruning grows one additional tree per fold."""
        return self.prune in ("cv", "one_se") or (
            self.prune == "auto" and not self.is_large and self.validation is None
        )

    @property
    def uses_validation_rows(self) -> bool:
        """Whether pruning needs rows that the tree was not grown on: folds, a holdout or a `validation` source."""
        return self.cross_validates or self.prune in ("auto", "validation", "reduced_error")


OPTIONS = {option.name: option for option in fields(TrainingParameters) if option.metadata}
"""The fields that users can set, by name."""


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with each value parsed to canonical form, omitting those that are None. Raises SqltreeError
    for an unknown name or invalid value.
    """
    check_option_names(options, OPTIONS)
    return {
        option_name: OPTIONS[option_name].metadata["parse"](option_name, option_value)
        for option_name, option_value in options.items()
        if option_value is not None
    }
