"""`rank_features`: each column's association with the target, from one histogram query."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import pandas as pd

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.keywords import check_option_names
from sqltree.learn.arrays import Floats, Ints, sum_by_group
from sqltree.learn.dataset import NO_FOLD
from sqltree.learn.feature_ranking import BinnedTarget, assign_bins, pool_non_monotonic_bins
from sqltree.learn.option_parsers import make_number_parser, parse_boolean
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.splitter import (
    MIN_ROWS_TO_DETECT_LEAKAGE,
    find_best_splits,
    find_leaking_features,
)
from sqltree.learn.tree_node import TreeNode, build_bin_splits
from sqltree.model.model_data import find_positive_class
from sqltree.model.schema import format_value
from sqltree.text.formatting import format_condition
from sqltree.training.preparation import prepare_source
from sqltree.training.prepared_source import PreparedSource
from sqltree.training.queries.dataset import SqlDataset

SOURCE_OPTIONS = (
    "task",
    "features",
    "exclude",
    "categorical",
    "ordinal",
    "special",
    "label",
    "weight",
    "weight_type",
    "key",
    "date",
    "related",
)
"""The training options that `rank_features` accepts with the same meaning."""

_DEFAULT_BIN_COUNT = 10
# By default, a category is pooled if it is below both this many observations and this fraction of them.
_MIN_CATEGORY_OBSERVATIONS = 20
_MIN_CATEGORY_FRACTION = 0.02
_LEAKAGE_MIN_AUC = 0.95
# Screening drops a related aggregate that is redundant, however strong. It is worth its saving only for more cases.
_MAX_UNSCREENED_CASES = 100_000

type Row = dict[str, Any]


def rank_features(
    engine: Engine, source: object, target_name: str, options: Mapping[str, Any]
) -> pd.DataFrame:
    """Return a row for each feature of `source`, in descending order of association with the column `target_name`; or
    with the option `by_bin`, a row for each of their bins.
    """
    check_option_names(
        options, (*SOURCE_OPTIONS, "bins", "monotone", "min_category", "by_bin"), container="rank_features"
    )
    options = {name: value for name, value in options.items() if value is not None}
    max_bins = int(make_number_parser(2, 255, integer=True)("bins", options.pop("bins", _DEFAULT_BIN_COUNT)))
    by_bin = parse_boolean("by_bin", options.pop("by_bin", False))
    min_category = options.pop("min_category", None)
    if min_category is not None:
        min_category = make_number_parser(0)("min_category", min_category)
    monotone = options.get("monotone", False)
    is_all_monotonic = str(monotone).lower() == "true"
    if str(monotone).lower() in ("true", "false"):
        options.pop("monotone", None)

    with prepare_source(
        engine, source, target_name, options | {"prune": "none"}, max_unscreened_cases=_MAX_UNSCREENED_CASES
    ) as prepared:
        ranker = _FeatureRanker(prepared, _search_root(prepared), max_bins, min_category, is_all_monotonic)
    summaries = sorted(
        ranker.iter_summaries(), key=lambda summary: -round(summary.row[ranker.score_columns[1]], 12)
    )
    if by_bin:
        return pd.DataFrame([*ranker.iter_bin_rows(summary) for summary in summaries])
    excluded_rows = [
        {"feature": name, "left_out": reason} for name, reason in prepared.excluded_columns.items()
    ]
    column_types = {
        "feature": "str",
        **dict.fromkeys(ranker.score_columns, "float64"),
        "null_rate": "float64",
    }
    column_types |= {"leak": "boolean", "bins": "Int64", "left_out": "str"}
    rows = [*(summary.row for summary in summaries), *excluded_rows]
    return pd.DataFrame(rows, columns=list(column_types)).astype(column_types)


def _search_root(prepared: PreparedSource) -> SplitContext:
    """Return the histogram of all the rows, with each feature's best split. Raise SqltreeError if the target is
    constant.
    """
    parameters, _ = prepared.resolve_options({**prepared.options, "monotone": None})
    objective = prepared.encoder.target_encoding.objective
    dataset = SqlDataset(prepared.temp_tables, prepared.encode_table(parameters), objective)
    histogram = dataset.build_histograms(dataset.select_rows([NO_FOLD], inside=False), 1)
    root = TreeNode(histogram.compute_node_totals(1)[:, 0])
    if objective.is_pure(root.stats):
        raise SqltreeError(
            f"The target {prepared.target.name!r} has only one value, so no feature can be ranked."
        )
    objective = objective.configure_for_training(prepared.target, root.stats, parameters.criterion)
    context = SplitContext([root], histogram, dataset.bin_mappers, objective, parameters)
    find_best_splits(context, float(context.node_weight[0]))
    return context


@dataclass(frozen=True)
class _FeatureSummary:
    """One feature's `row` of the ranking, and its `binnings`: for each compared class index (None for a numeric
    target), the bin of each histogram entry and the target's sums by bin.
    """

    feature_index: int
    row: Row
    binnings: dict[int | None, tuple[Ints, BinnedTarget]]


class _FeatureRanker:
    """Bins and scores the features in `context`, the root of `prepared`.

    With more than two classes and no `label`, each class is compared with the rest, and the scores are averaged with
    the classes' frequencies as weights.
    """

    def __init__(
        self,
        prepared: PreparedSource,
        context: SplitContext,
        max_bins: int,
        min_category: float | None,
        is_all_monotonic: bool,
    ) -> None:
        self._context, self._target, self._max_bins = context, prepared.target, max_bins
        self._weight_scale = prepared.encoder.staged.weight_scale
        self._total_weight = float(context.node_weight[0])
        self._default_directions = (1, -1) if is_all_monotonic else ()
        self._declared_directions: Mapping[str, int] = prepared.options.get("monotone", {})
        self._min_category_weight = (
            min(
                _MIN_CATEGORY_OBSERVATIONS * context.observation_weight,
                _MIN_CATEGORY_FRACTION * self._total_weight,
            )
            if min_category is None
            else min_category
        )
        classes = self._target.classes
        self.score_columns = ["information_value", "adjusted_information_value", "auc"]
        self._class_indices: list[int | None] = [*range(len(classes))]
        if self._target.is_regression:
            self.score_columns, self._class_indices = ["r_squared", "adjusted_r_squared"], [None]
        elif len(classes) == 2 or prepared.positive_class is not None:
            class_counts = context.node_stats[:, 0].tolist()
            self._class_indices = [find_positive_class(classes, class_counts, prepared.positive_class)]
        elif self._declared_directions:
            raise SqltreeError(
                f"A direction in monotone refers to one class, and {self._target.name!r} has {len(classes)}. "
                "Name it with label, or pass monotone=True."
            )

    def iter_summaries(self) -> Iterator[_FeatureSummary]:
        """Yield the bins and scores of each feature, in column order."""
        context, histogram = self._context, self._context.histogram
        leaking_names = find_leaking_features(context)
        can_detect_leakage = self._total_weight / context.observation_weight >= MIN_ROWS_TO_DETECT_LEAKAGE
        for feature_index, mapper in enumerate(context.bin_mappers):
            binnings = {index: self._bin_feature(feature_index, index) for index in self._class_indices}
            targets = [target for _, target in binnings.values()]
            if self._target.is_regression:
                r_squared = targets[0].compute_r_squared()
                scores, adjusted_auc = [r_squared, r_squared * targets[0].compute_reliability()], 0.0
            else:
                class_weights = [target.sums.sum() for target in targets]
                *scores, adjusted_auc = np.average(
                    list(map(_score_class, targets)), 0, class_weights
                ).tolist()
            entries = context.get_histogram_slice(feature_index)
            null_weight = histogram.entry_weight[entries][histogram.entry_bin[entries] == 0].sum()
            row = {
                "feature": mapper.feature.name,
                **dict(zip(self.score_columns, scores, strict=True)),
                "null_rate": null_weight / self._total_weight,
                "leak": mapper.feature.name in leaking_names
                or (can_detect_leakage and adjusted_auc >= _LEAKAGE_MIN_AUC),
                "bins": max(len(target.weights) for target in targets),
            }
            yield _FeatureSummary(feature_index, row, binnings)

    def _bin_feature(self, feature_index: int, class_index: int | None) -> tuple[Ints, BinnedTarget]:
        """Return the bin of each of a feature's histogram entries, and the sums by bin of the indicator of
        `class_index`, or of the centered numeric target.
        """
        context, histogram = self._context, self._context.histogram
        mapper, entries = context.bin_mappers[feature_index], context.get_histogram_slice(feature_index)
        entry_bins, weights = histogram.entry_bin[entries], histogram.entry_weight[entries]
        if class_index is None:
            sums = weights * context.objective.compute_response(histogram.stats[:, entries])
            total_deviance = float(context.node_impurity[0])
        else:
            sums = histogram.stats[class_index, entries]
            total_deviance = float(sums.sum() * (1 - sums.sum() / self._total_weight))

        def sum_by_bin(bins: Ints) -> Floats:
            return sum_by_group(bins, [weights, sums], int(bins.max()) + 1)

        bins = assign_bins(mapper, entry_bins, weights, self._max_bins, self._min_category_weight)
        declared_direction = self._declared_directions.get(mapper.feature.name)
        directions = (declared_direction,) if declared_direction else self._default_directions
        if directions and mapper.is_ordered and entry_bins[-1] >= mapper.first_regular_bin:
            bin_weights, bin_sums = sum_by_bin(bins)
            bins = pool_non_monotonic_bins(bin_weights, bin_sums, bins[-1] + 1, directions)[bins]
        bin_weights, bin_sums = sum_by_bin(bins)
        return bins, BinnedTarget(bin_weights, bin_sums, total_deviance, context.observation_weight)

    def iter_bin_rows(self, summary: _FeatureSummary) -> Iterator[Row]:
        """Yield a row for each bin of `summary`, and for each compared class."""
        context, feature_index = self._context, summary.feature_index
        mapper, entries = context.bin_mappers[feature_index], context.get_histogram_slice(feature_index)
        for class_index, (bins, target) in summary.binnings.items():
            [split] = build_bin_splits(
                [feature_index],
                [mapper],
                np.array([len(bins)]),
                context.histogram.entry_bin[entries],
                bins,
                "shortest",
            )
            columns: dict[str, Any] = {"rows": target.weights * self._weight_scale}
            if class_index is None:
                bin_stats = sum_by_group(bins, context.histogram.stats[:, entries], len(target.weights))
                summaries = context.objective.summarize_nodes(bin_stats, [None] * len(target.weights))
                columns["mean"] = [bin_summary.estimate[0] for bin_summary in summaries]
            else:
                evidence, information = target.compute_evidence()
                columns |= {
                    "label": [format_value(self._target.classes[class_index])] * len(evidence),
                    "positives": target.sums * self._weight_scale,
                    "rate": target.means,
                    "weight_of_evidence": evidence,
                    "information_value": information,
                }
            for bin_index, condition in enumerate(split.build_conditions(mapper)):
                yield {
                    "feature": mapper.feature.name,
                    "bin": bin_index + 1,
                    "condition": format_condition(condition, max_values=None),
                    **{name: values[bin_index] for name, values in columns.items()},
                }


def _score_class(target: BinnedTarget) -> list[float]:
    """Return the information value, the same adjusted for chance, the AUC, and the same adjusted for chance."""
    information_value, auc = float(target.compute_evidence()[1].sum()), target.compute_auc()
    reliability = target.compute_reliability()
    return [information_value, information_value * reliability, auc, 0.5 + (auc - 0.5) * reliability]
