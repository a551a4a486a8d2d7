"""Conversion of the learner's mutable nodes, which use bin indices, to the model's immutable `Tree`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sqltree.learn.bin_mapper import BinMapper, epoch_to_iso
from sqltree.learn.objectives import Objective
from sqltree.learn.objectives.quantization import round_significant
from sqltree.learn.tree_node import BinSplit, TreeNode
from sqltree.model.schema import FeatureType
from sqltree.model.split import CandidateSplit, Condition, Split, Surrogate
from sqltree.model.tree import Node, Tree


def build_tree(root: TreeNode, bin_mappers: Sequence[BinMapper], objective: Objective) -> Tree:
    """Convert the mutable tree at `root` to the model's immutable `Tree`, with node ids in pre-order.

    `objective` must come from `configure_for_training`.
    """
    node_ids = {node: node_id for node_id, node in enumerate(root.iter_nodes())}
    node_stats = np.array([node.stats for node in node_ids]).T
    node_weights = objective.compute_weight(node_stats).tolist()
    node_summaries = objective.summarize_nodes(node_stats, [node.leaf_value for node in node_ids])

    def build_node(node: TreeNode, node_id: int) -> Node:
        node_summary = node_summaries[node_id]
        effective_alpha = node.effective_alpha if node.children else None
        return Node(
            id=node_id,
            row_count=objective.round_weight(node_weights[node_id]),
            estimate=node_summary.estimate,
            class_counts=node_summary.class_counts,
            variance=node_summary.variance,
            mean=node_summary.observed_mean,
            split=_build_split(node, bin_mappers),
            children=tuple(node_ids[child] for child in node.children),
            stop_reason=None if node.children else node.stop_reason,
            candidates=_build_candidates(node, bin_mappers),
            ruled_out=node.ruled_out,
            complexity=None if effective_alpha is None else round_significant(effective_alpha),
        )

    return Tree(tuple(build_node(node, node_id) for node, node_id in node_ids.items()))


def build_boosted_tree(
    root: TreeNode,
    bin_mappers: Sequence[BinMapper],
    objective: Objective,
    leaf_values: Mapping[TreeNode, float],
) -> Tree:
    """Return a gradient boosting tree, whose nodes store their score increment from `leaf_values`."""
    node_ids = {node: node_id for node_id, node in enumerate(root.iter_nodes())}
    return Tree(
        tuple(
            Node(
                id=node_id,
                row_count=objective.round_weight(float(objective.compute_weight(node.stats))),
                estimate=(leaf_values[node],),
                split=_build_split(node, bin_mappers),
                children=tuple(node_ids[child] for child in node.children),
                stop_reason=None if node.children else node.stop_reason,
            )
            for node, node_id in node_ids.items()
        )
    )


def _build_conditions(split: BinSplit, bin_mappers: Sequence[BinMapper]) -> tuple[Condition, ...]:
    return split.build_conditions(bin_mappers[split.feature_index])


def _build_candidates(node: TreeNode, bin_mappers: Sequence[BinMapper]) -> tuple[CandidateSplit, ...]:
    """Return the competing splits of `node`, without values from the training rows unless the user is listing them."""
    if node.forced_split and node.forced_split.collects_candidates:
        return tuple(
            CandidateSplit(_build_conditions(split, bin_mappers), scores) for split, scores in node.candidates
        )
    return tuple(
        CandidateSplit(
            _build_conditions(_shorten_observed_thresholds(split, bin_mappers), bin_mappers), scores
        ).omit_categories()
        for split, scores in node.candidates
    )


def _shorten_observed_thresholds(split: BinSplit, bin_mappers: Sequence[BinMapper]) -> BinSplit:
    """Return `split` with each threshold that is a training row's value, as in C4.5, replaced by the shortest one that
    divides the training rows in the same way.
    """
    mapper = bin_mappers[split.feature_index]
    first_bin, data_type = mapper.first_regular_bin, mapper.feature.data_type
    thresholds = tuple(
        mapper.compute_threshold(last_bin, last_bin + 1, "shortest")[1]
        if threshold and threshold.value == epoch_to_iso(mapper.values[last_bin - first_bin], data_type)
        else threshold
        for last_bin, threshold in zip(split.range_ends, split.thresholds, strict=True)
    )
    return replace(split, thresholds=thresholds)


def _build_split(node: TreeNode, bin_mappers: Sequence[BinMapper]) -> Split | None:
    if node.split is None:
        return None
    mapper = bin_mappers[node.split.feature_index]
    # Intervals cover every number, so a numeric feature's only possible unseen values are its special values.
    covers_all_values = mapper.feature.feature_type is FeatureType.NUMERIC and not mapper.special_values
    surrogates = tuple(
        Surrogate(
            _build_conditions(split, bin_mappers),
            round_significant(agreement),
            round_significant(adjusted_agreement),
        )
        for split, agreement, adjusted_agreement in node.surrogates
    )
    return Split(
        _build_conditions(node.split, bin_mappers),
        node.missing_destination,
        node.missing_destination if covers_all_values else node.unseen_destination,
        surrogates,
        round_significant(node.improvement),
    )
