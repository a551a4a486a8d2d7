"""The reason why the split search chose no split for a node."""

import numpy as np

from sqltree.learn.arrays import Bools
from sqltree.learn.splitting.context import SplitContext
from sqltree.model.tree import StopReason


def determine_stop_reasons(context: SplitContext) -> list[StopReason]:
    """Return, for each node of `context`, the stop reason that applies if `find_best_splits` chose no split."""

    def mark_nodes(node_feature_mask: Bools) -> Bools:
        return np.asarray(node_feature_mask.reshape(-1, context.feature_count).any(axis=1))

    has_valid_split = np.isfinite(context.gain) | (context.threshold_count > 0) | context.fails_mdl_penalty
    no_gain_reason = (
        StopReason.NOT_SIGNIFICANT if context.parameters.tests_significance else StopReason.NO_GAIN
    )
    node_mask_by_reason = {  # in order of precedence
        StopReason.MONOTONE: mark_nodes(context.violates_monotone),
        no_gain_reason: mark_nodes(has_valid_split),
        StopReason.SMALL_BRANCH: mark_nodes(context.fails_c45_min_weight),
        StopReason.MIN_LEAF: mark_nodes(context.count_assignable_bins() > 1),
        StopReason.IDENTICAL: np.full(len(context.nodes), True),
    }
    stop_reasons = list(node_mask_by_reason)
    return [
        stop_reasons[reason_index]
        for reason_index in np.argmax(list(node_mask_by_reason.values()), axis=0).tolist()
    ]
