"""Apply the user's forced splits (the option `guide`) during growth, in place of the split search's choice."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.learn.arrays import Floats, Ints, sum_by_group
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.forced_bins import BinAssignment, assign_bins_to_branches
from sqltree.learn.tree_node import NO_BRANCH, NO_FEATURE, TreeNode
from sqltree.model.forced_splits import ForcedBranch, ForcedSplit


def attach_forced_splits(
    roots: Sequence[TreeNode], root_split: ForcedSplit | None, bin_mappers: Sequence[BinMapper]
) -> None:
    """Set `root_split` as the forced split of every root, and validate it with all its descendants.

    An invalid column or branch raises SqltreeError, whether or not any row would reach it.
    """
    for root in roots:
        root.forced_split = root_split
    for split in root_split.iter_splits() if root_split else ():
        if split.column is not None:
            mapper = bin_mappers[_find_feature_index(split.column, bin_mappers)]
            if split.branches:
                assign_bins_to_branches(split.branches, mapper)


def _find_feature_index(column: str, bin_mappers: Sequence[BinMapper]) -> int:
    """Return the index of the feature named `column`, ignoring case unless one name matches exactly."""
    feature_names = [mapper.feature.name for mapper in bin_mappers]
    matching_indices = [index for index, name in enumerate(feature_names) if name.lower() == column.lower()]
    if not matching_indices:
        raise make_not_found_error("column", column, feature_names, "the features that the guide may split")
    return feature_names.index(column) if column in feature_names else matching_indices[0]


def apply_forced_split(context: SplitContext, node_index: int) -> int:
    """Store in `context` the split that the user forced at a node. Return its feature index, or NO_FEATURE if none
    applies.

    Call it after the split search, whose best split is used if the user named only a column. Branches without rows
    are dropped; if one branch remains, the forced split of that branch is applied instead. `node.forced_split` is
    replaced by the split as it was applied.
    """
    node = context.nodes[node_index]
    while node.forced_split and node.forced_split.column is not None:
        feature_index = _find_feature_index(node.forced_split.column, context.bin_mappers)
        mapper = context.bin_mappers[feature_index]
        pair_index = node_index * context.feature_count + feature_index
        forced_split = replace(node.forced_split, column=mapper.feature.name)
        if forced_split.branches:
            forced_split = _add_missing_branch(context, pair_index, forced_split)
            bin_assignment, kept_branches = _assign_node_bins(context, pair_index, forced_split)
            if len(kept_branches) < 2:
                node.forced_split = forced_split.get_child(kept_branches[0]) if kept_branches else None
                continue
            _store_partition(context, pair_index, bin_assignment, kept_branches)
            forced_split = _keep_branches(forced_split, bin_assignment, kept_branches)
        # C4.5 sets the gain to -inf if it is below the threshold penalty, but the best threshold is still stored.
        elif not (np.isfinite(context.gain[pair_index]) or context.threshold_count[pair_index]):
            node.forced_split = None
            continue
        node.forced_split = forced_split
        _update_gain_and_scores(context, pair_index)
        return feature_index
    return NO_FEATURE


def _add_missing_branch(context: SplitContext, pair_index: int, forced_split: ForcedSplit) -> ForcedSplit:
    """Return `forced_split` with a last branch for NULL, if missing='branch' and the node has NULLs that no branch
    takes.

    `pair_index` is the split's node_index * feature_count + feature_index.
    """
    has_missing = context.histogram.entry_bin[context.segment_starts[pair_index]] == 0
    has_null_branch = any(None in branch.values for branch in forced_split.branches)
    if context.parameters.missing != "branch" or not has_missing or has_null_branch:
        return forced_split
    shared_child = forced_split.children[0] if len(forced_split.children) == 1 else None
    return replace(
        forced_split,
        branches=(*forced_split.branches, ForcedBranch(values=(None,))),
        children=(*map(forced_split.get_child, range(len(forced_split.branches))), shared_child),
    )


def _assign_node_bins(
    context: SplitContext, pair_index: int, forced_split: ForcedSplit
) -> tuple[BinAssignment, list[int]]:
    """Assign a branch to each non-empty bin of the (node, feature) pair `pair_index`, even if `forced_split` omits
    the bin.

    The bin of missing values is left out unless the `missing` option gives it a branch. Returns the assignment and
    the ascending indices of the branches that have rows.
    """
    mapper = context.bin_mappers[pair_index % context.feature_count]
    histogram_slice = context.get_histogram_slice(pair_index)
    non_empty_bins = context.histogram.entry_bin[histogram_slice]
    bin_stats = context.histogram.stats[:, histogram_slice]
    bin_assignment = assign_bins_to_branches(forced_split.branches, mapper)
    bin_branches, branch_count = bin_assignment.bin_branches, len(forced_split.branches)
    is_unassigned = (bin_branches[non_empty_bins] == NO_BRANCH) & context.is_assignable_entry[histogram_slice]
    for bin_offset in np.flatnonzero(is_unassigned).tolist():
        # The modulo sends NO_BRANCH to an extra column, which is dropped.
        branch_stats = sum_by_group(
            bin_branches[non_empty_bins] % (branch_count + 1), bin_stats, branch_count + 1
        )[:, :-1]
        branch_weights, bin_index = context.objective.compute_weight(branch_stats), non_empty_bins[bin_offset]
        if forced_split.default_branch is not None and (
            bin_index > 0 or np.count_nonzero(branch_weights) < 2
        ):
            bin_branches[bin_index] = forced_split.default_branch
        elif bin_index < mapper.first_regular_bin:
            bin_branches[bin_index] = _find_best_branch(
                context, pair_index, branch_stats, bin_stats[:, [bin_offset]]
            )
        else:  # unlisted categories go to the heaviest branch, as they do in scoring
            bin_branches[
                non_empty_bins[(bin_branches[non_empty_bins] == NO_BRANCH) & (non_empty_bins > 0)]
            ] = branch_weights.argmax()
            break
    return bin_assignment, sorted(set(bin_branches[non_empty_bins].tolist()) - {NO_BRANCH})


def _find_best_branch(context: SplitContext, pair_index: int, branch_stats: Floats, bin_stats: Floats) -> int:
    """Return the index of the non-empty branch whose impurity rises least when the rows of one more bin are added to
    it.

    `branch_stats` has shape (stat_count, branch_count), and `bin_stats` has shape (stat_count, 1). `pair_index` is
    node_index * feature_count + feature_index.
    """
    objective, node_index = context.objective, pair_index // context.feature_count
    node_response = context.node_response[node_index]
    cost_before = objective.compute_split_cost(branch_stats, node_response)
    cost_after = objective.compute_split_cost(branch_stats + bin_stats, node_response)
    cost_increase = np.where(objective.compute_weight(branch_stats) > 0, cost_after - cost_before, np.inf)
    return int(np.argmax(cost_increase <= cost_increase.min() + context.gain_tolerance[node_index]))


def _store_partition(
    context: SplitContext, pair_index: int, assignment: BinAssignment, kept_branches: list[int]
) -> None:
    """Store in `context` the user's `assignment` of bins to `kept_branches` as the split of the (node, feature) pair
    `pair_index`.

    Raises SqltreeError if the split conflicts with surrogate splits or a monotonic constraint.
    """
    parameters, feature_index = context.parameters, pair_index % context.feature_count
    mapper, histogram_slice = context.bin_mappers[feature_index], context.get_histogram_slice(pair_index)
    feature_name = mapper.feature.name
    is_monotonic = feature_name in (parameters.monotone or {})
    uses_surrogates = parameters.missing == "surrogate"
    if len(kept_branches) > 2 and (uses_surrogates or is_monotonic):
        error_hint = "pass missing='learned'" if uses_surrogates else "drop its monotone constraint"
        raise SqltreeError(
            f"The split on {feature_name!r} has {len(kept_branches)} branches, and these options allow two. "
            f"Force one split below another, or {error_hint}."
        )
    split = assignment.build_split(feature_index, mapper, kept_branches, parameters.threshold)
    listed_regular_branches = split.listed_branches[split.listed_bins >= mapper.first_regular_bin]
    if is_monotonic and len(set(listed_regular_branches.tolist())) > 1:
        raise SqltreeError(f"The groups of {feature_name!r} must follow its order, since it is monotone.")
    bin_branches = split.map_bins_to_branches(mapper)[context.histogram.entry_bin[histogram_slice]]
    # The scores describe another split.
    if not _is_same_partition(context.entry_branch[histogram_slice], bin_branches):
        for score_values in context.scores.values():
            score_values[pair_index] = np.nan
    context.forced_splits[pair_index] = split
    context.entry_branch[histogram_slice] = bin_branches


def _is_same_partition(first_branches: Ints, second_branches: Ints) -> bool:
    """Return whether two arrays of branch indices are equal up to a renumbering of the branches."""
    branch_pairs = set(zip(first_branches.tolist(), second_branches.tolist(), strict=True))
    return len(branch_pairs) == len(set(first_branches.tolist())) == len(set(second_branches.tolist()))


def _keep_branches(
    forced_split: ForcedSplit, assignment: BinAssignment, kept_branches: list[int]
) -> ForcedSplit:
    """Return `forced_split` with only `kept_branches`, their intervals extended to cover the dropped ones."""
    branches = {branch_index: forced_split.branches[branch_index] for branch_index in kept_branches}
    interval_branches = [
        interval.branch for interval in assignment.intervals if interval.branch in kept_branches
    ]
    for interval_index, branch_index in enumerate(interval_branches):
        low = forced_split.branches[interval_branches[interval_index - 1]].high if interval_index else None
        high = (
            forced_split.branches[branch_index].high if interval_index + 1 < len(interval_branches) else None
        )
        branches[branch_index] = replace(
            forced_split.branches[branch_index], low=low, high=high, is_default=len(interval_branches) == 1
        )
    return replace(
        forced_split,
        branches=tuple(branches.values()),
        children=tuple(map(forced_split.get_child, kept_branches)),
    )


def _update_gain_and_scores(context: SplitContext, pair_index: int) -> None:
    """Recompute `context.gain` for the split that is stored for the (node, feature) pair `pair_index`.

    If any of that split's `context.scores` is not finite, set "gain" to the gain per row and the others to NaN.
    """
    branch_stats, _ = context.compute_branch_stats(np.array([pair_index]))
    context.gain[pair_index] = max(context.compute_partition_gain(pair_index, branch_stats[:, :-1]), 0.0)
    if not all(np.isfinite(score_values[pair_index]) for score_values in context.scores.values()):
        gain_per_row = context.gain[pair_index] / context.node_weight[pair_index // context.feature_count]
        for score_name, score_values in context.scores.items():
            score_values[pair_index] = gain_per_row if score_name == "gain" else np.nan


def collect_applied_splits(node: TreeNode) -> ForcedSplit | None:
    """Return the tree of user-forced splits that training applied at `node` and below, or None if `node` has none."""
    if not (node.forced_split and node.forced_split.branches):
        return node.forced_split
    return replace(node.forced_split, children=tuple(map(collect_applied_splits, node.children)))


def describe_skipped_splits(
    requested_splits: ForcedSplit | None, applied_splits: ForcedSplit | None
) -> list[str]:
    """Return a message for each column on which training applied fewer forced splits than the user requested."""
    requested_columns = requested_splits.columns if requested_splits else []
    requested_counts = Counter(map(str.lower, requested_columns))
    applied_counts = Counter(map(str.lower, applied_splits.columns if applied_splits else []))
    return [
        f"A forced split on {column_name!r} does not divide these rows, and was left out."
        for column_name in dict.fromkeys(requested_columns)
        if applied_counts[column_name.lower()] < requested_counts[column_name.lower()]
    ]
