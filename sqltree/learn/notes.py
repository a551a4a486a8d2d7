"""The notes that tell the user about target leakage, and why a tree has fewer splits than the data would allow."""

from collections.abc import Collection, Iterable, Mapping

from sqltree.learn.arrays import Floats
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.tree_node import TreeNode
from sqltree.model.ensemble import Ensemble
from sqltree.model.schema import Target
from sqltree.model.tree import StopReason, Tree

# Some leaves of nearly every tree stop at a minimum size, and some leaves of a large forest at its depth. Those
# limits get a note only if the leaves that they stop hold more than these fractions of the rows.
_MIN_SIZE_LIMITED_FRACTION = 0.5
_MIN_FOREST_DEPTH_LIMITED_FRACTION = 0.05


def format_leakage_notes(leaking_features: Iterable[str], target: Target) -> tuple[str, ...]:
    """Return a warning of target leakage for each feature name in `leaking_features`."""
    return tuple(
        f"The column {name!r} alone gives {target.name!r} away. If it is not known before the outcome, exclude it."
        for name in leaking_features
    )


def format_unvalidated_group_notes(
    root: TreeNode, validation_stats: Mapping[TreeNode, Floats], parameters: TrainingParameters
) -> tuple[str, ...]:
    """Return a warning if the validation data has no rows for some values of the `by` column (the children of
    `root`), else ().
    """
    if not parameters.by or parameters.validation is None:
        return ()
    unvalidated_group_count = sum(not validation_stats[group_root].any() for group_root in root.children)
    if not unvalidated_group_count:
        return ()
    return (
        f"The validation rows lack {unvalidated_group_count} of the {len(root.children)} groups of {parameters.by!r}, which "
        "therefore have no splits. Add rows of those groups, or leave validation out.",
    )


def format_unsplit_root_notes(
    root: TreeNode,
    target: Target,
    parameters: TrainingParameters,
    objective: Objective,
    validates_on_later_rows: bool,
) -> tuple[str, ...]:
    """Return a note that explains why the tree is only a root, or no note if it has a split, is pure or was stopped
    by the user.

    `validates_on_later_rows` says that pruning validated on rows with later dates than the training rows.
    """
    if root.children:
        return ()
    rare_class_hint = ""
    if not target.is_regression and parameters.prune != "auto":
        rare_class_hint = "; if a class is rare, try priors='balanced', a loss matrix or algorithm='auto'"
    split_phrase = "split that monotone allows" if parameters.monotone else "split"
    size_remark = ""
    if parameters.weight or (parameters.uses_validation_rows and not parameters.cross_validates):
        size_remark = (
            f" (the rows that it is fitted to count as {objective.compute_node_weight(root.stats):.6g})"
        )
    cp_cause = f"no {split_phrase} cuts the error by cp={parameters.cp} of the root's. Lower cp"
    if not parameters.cp:
        cp_cause = f"no {split_phrase} lowers the training error. Pass prune='none' to see them"
    gain_cause = f"no {split_phrase} improves criterion={parameters.criterion!r}"
    if parameters.min_gain:
        gain_cause += f" by min_gain={parameters.min_gain}. Lower it"
    elif parameters.criterion == "gain_ratio":
        gain_cause += " by more than the penalty for choosing it. Try algorithm='auto'"
    later_rows_remark = f" on later rows by {parameters.date!r}" if validates_on_later_rows else ""
    cause_by_stop_reason = {
        StopReason.MIN_SPLIT: f"there are fewer rows than min_split={parameters.min_split}{size_remark}. Lower it",
        StopReason.MIN_LEAF: (
            f"no split leaves min_leaf={parameters.min_leaf} rows on each side{size_remark}. Lower it"
        ),
        StopReason.MAX_LEAVES: f"no split with a gain fits in max_leaves={parameters.max_leaves}. Raise it",
        StopReason.IDENTICAL: "no feature has two values that a split can separate",
        StopReason.NO_GAIN: gain_cause,
        StopReason.MONOTONE: "every split that gains would violate monotone. Check its directions",
        StopReason.SMALL_BRANCH: (
            "every threshold leaves one side below C4.5's own minimum, a tenth of the rows per class and at most "
            "25. Try algorithm='auto'"
        ),
        StopReason.NOT_SIGNIFICANT: f"no split is significant at alpha={parameters.alpha}. Raise it",
        StopReason.CP: cp_cause + rare_class_hint,
        StopReason.COLLAPSED: (
            f"no {split_phrase} changes a predicted class. Pass collapse=False and prune='none'{rare_class_hint}"
        ),
        StopReason.PRUNED: (
            f"prune='{parameters.prune}' found no {split_phrase} worth keeping{later_rows_remark}. "
            f"Pass prune='none' to see them{rare_class_hint}"
        ),
    }
    return (
        (f"The tree is only a root: {cause_by_stop_reason[root.stop_reason]}.",)
        if root.stop_reason in cause_by_stop_reason
        else ()
    )


def format_default_limit_notes(
    body: Tree | Ensemble, parameters: TrainingParameters, option_names: Collection[str]
) -> tuple[str, ...]:
    """Return a note for each default depth or size limit that stopped impure leaves. `option_names` are the options
    the user set.
    """
    leaves = body.leaves
    if len(leaves) == 1:  # `format_unsplit_root_notes` explains it
        return ()
    min_row_fraction_by_reason = {StopReason.MAX_DEPTH: _MIN_FOREST_DEPTH_LIMITED_FRACTION}
    if isinstance(body, Tree):
        min_row_fraction_by_reason = {StopReason.MAX_DEPTH: 0.0}
        if not {"min_split", "min_leaf"} & set(option_names):  # either may determine the other
            min_row_fraction_by_reason |= dict.fromkeys(
                (StopReason.MIN_SPLIT, StopReason.MIN_LEAF), _MIN_SIZE_LIMITED_FRACTION
            )
    total_weight, notes = sum(leaf.row_count for leaf in leaves), []
    for stop_reason, min_row_fraction in min_row_fraction_by_reason.items():
        stopped_leaf_weights = [leaf.row_count for leaf in leaves if leaf.stop_reason is stop_reason]
        if stop_reason.value in option_names or sum(stopped_leaf_weights) <= min_row_fraction * total_weight:
            continue
        stopped_row_fraction = sum(stopped_leaf_weights) / total_weight
        leaves_text = (
            "1 impure leaf"
            if len(stopped_leaf_weights) == 1
            else f"{len(stopped_leaf_weights):,} impure leaves"
        )
        fraction_text = f"{stopped_row_fraction:.0%}" if stopped_row_fraction >= 0.01 else "under 1%"
        notes.append(
            f"Growth stopped at the default {stop_reason.value}={getattr(parameters, stop_reason.value):g} in {leaves_text}, "
            f"with {fraction_text} of the rows."
        )
    return tuple(notes)
