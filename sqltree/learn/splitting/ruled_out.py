"""Record the features that C4.5's rules excluded from a node's choice, each with the reason."""

import numpy as np

from sqltree.learn.arrays import Ints
from sqltree.learn.splitting.context import SplitContext
from sqltree.model.tree import RuledOutReason

_MAX_RECORDED_FEATURES = 20  # at one node, so that a wide table does not make a model large


def record_ruled_out_features(context: SplitContext, chosen_features: Ints) -> None:
    """Set `ruled_out` of each node in `context.records_competitors`, if the criterion is the gain ratio.

    `chosen_features` has each node's feature index. The reasons that say most about the data come first.
    """
    if context.parameters.criterion != "gain_ratio":
        return
    has_no_split = ~np.isfinite(context.gain)
    pair_mask_by_reason = {  # in order of precedence
        RuledOutReason.BELOW_AVERAGE_GAIN: context.has_below_average_gain,
        RuledOutReason.MDL_PENALTY: has_no_split
        & ((context.threshold_count > 0) | context.fails_mdl_penalty),
        RuledOutReason.MONOTONE: has_no_split & context.violates_monotone,
        RuledOutReason.SMALL_BRANCH: has_no_split & (context.count_assignable_bins() > 1),
        RuledOutReason.CONSTANT: has_no_split,
    }
    reasons = list(pair_mask_by_reason)
    masks = np.array(list(pair_mask_by_reason.values())).reshape(len(reasons), -1, context.feature_count)
    for node_index in np.flatnonzero(context.records_competitors).tolist():
        reason_indices = masks[:, node_index].argmax(axis=0)
        is_chosen = np.arange(context.feature_count) == chosen_features[node_index]
        feature_indices = np.flatnonzero(masks[:, node_index].any(axis=0) & ~is_chosen).tolist()
        recorded_indices = sorted(feature_indices, key=lambda index: reason_indices[index])[
            :_MAX_RECORDED_FEATURES
        ]
        context.nodes[node_index].ruled_out = tuple(
            (context.bin_mappers[index].feature.name, reasons[reason_indices[index]])
            for index in recorded_indices
        )
