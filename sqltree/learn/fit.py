"""The fit of a single tree: grow it, prune it, and convert it to the model's form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, product

from sqltree.learn.aggregation import aggregate_validation_rows
from sqltree.learn.arrays import Floats
from sqltree.learn.dataset import NO_FOLD, Dataset
from sqltree.learn.groups import recompute_root_stats_from_children
from sqltree.learn.grower import TreeGrower, assign_ccp_alphas
from sqltree.learn.leaf_limit import prune_to_max_leaves
from sqltree.learn.notes import (
    format_leakage_notes,
    format_unsplit_root_notes,
    format_unvalidated_group_notes,
)
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.pruning.bottom_up import collapse_subtrees, prune_by_minimum_error, prune_by_reduced_error
from sqltree.learn.pruning.cost_complexity import (
    compute_effective_alphas,
    prune_at_alpha,
    prune_by_cost_complexity,
)
from sqltree.learn.pruning.pessimistic import prune_by_pessimistic_error
from sqltree.learn.pruning.shrinkage import (
    compute_alphas_from_gain,
    predicts_outliers,
    select_subtree_and_shrinkage,
)
from sqltree.learn.root_statistics import compute_root_statistics
from sqltree.learn.splitting.forced import (
    attach_forced_splits,
    collect_applied_splits,
    describe_skipped_splits,
)
from sqltree.learn.splitting.monotonic import clip_estimates_to_bounds, get_monotonic_directions
from sqltree.learn.stopping import StoppingRules
from sqltree.learn.tree_builder import build_tree
from sqltree.learn.tree_node import TreeNode
from sqltree.model.forced_splits import ForcedSplit
from sqltree.model.model_data import CpTableRow, ModelBody
from sqltree.model.schema import Target
from sqltree.model.tree import StopReason

# Up to this many rows, a holdout only chooses the size, and the model is a second tree that is grown on all the rows.
_MAX_ROWS_TO_REFIT = 20_000


@dataclass(frozen=True)
class FitResult:
    """The outcome of a fit.

    Attributes:
        body: The tree, ensemble or rule set.
        subtrees: The cost-complexity table, if pruning produced one.
        notes: Warnings and remarks for the user.
        root: For a single tree, its mutable form, whose splits refer to bin indices.
        forced_splits: The part of the `guide` option that could be applied.
        validated_by_date: Whether later rows, by the option `date`, chose the size, the rounds or the features.
        roots_by_fold: For each validation fold of a single tree, the pruned tree that was grown without it.
    """

    body: ModelBody
    subtrees: tuple[CpTableRow, ...]
    notes: tuple[str, ...]
    root: TreeNode | None = None
    forced_splits: ForcedSplit | None = None
    validated_by_date: bool = False
    roots_by_fold: Mapping[int, TreeNode] = field(default_factory=dict)


@dataclass(frozen=True)
class GrownTrees:
    """The unpruned trees of one model, with the statistics of their validation rows.

    Attributes:
        objective: The configured objective with which the trees were grown.
        root: The root of the tree that becomes the model.
        roots_by_group: A list for each value of the `by` column (one list without `by`): the root to prune, then its
            cross-validation roots.
        validation_stats: The statistics of the held-out rows at each node of the validated trees.
        leaking_features: The names of features that alone nearly determine the target.
    """

    dataset: Dataset
    objective: Objective
    root: TreeNode
    roots_by_group: list[list[TreeNode]]
    validation_stats: dict[TreeNode, Floats]
    leaking_features: list[str]

    def copy_for_pruning(self, parameters: TrainingParameters) -> GrownTrees:
        """Return a copy of the trees as `parameters` would grow them. These may differ from the parameters of growth
        in the options of pruning, and in a stricter `max_depth`, `min_split` or `cp`.
        """
        stopping_rules = StoppingRules(self.dataset, self.objective, parameters)
        copies: dict[TreeNode, TreeNode] = {}

        def copy_subtree(node: TreeNode) -> TreeNode:
            if node not in copies:
                node_copy = copies[node] = replace(node, parameters=None)
                is_group_split = parameters.by and node is self.root
                if (
                    node.split
                    and not is_group_split
                    and (stop_reason := stopping_rules.find_stop_reason(node_copy))
                ):
                    node_copy.make_leaf(stop_reason)
                node_copy.children = [copy_subtree(child) for child in node_copy.children]
            return copies[node]

        roots_by_group = [[copy_subtree(root) for root in group_roots] for group_roots in self.roots_by_group]
        for group_roots in roots_by_group:
            assign_ccp_alphas(group_roots, self.objective, parameters)
        root = copy_subtree(self.root)
        validation_stats = {
            copies[node]: stats for node, stats in self.validation_stats.items() if node in copies
        }
        return replace(self, root=root, roots_by_group=roots_by_group, validation_stats=validation_stats)


def fit_tree(
    dataset: Dataset, target: Target, parameters: TrainingParameters, on_depth: Callable[[int], None]
) -> FitResult:
    """Grow and prune one tree, calling `on_depth` with each depth that growth reaches."""
    [grown_trees] = grow_validated_trees(dataset, target, [parameters], on_depth)
    root, cp_table = prune_grown_trees(grown_trees, parameters)
    objective, validation_stats = grown_trees.objective, grown_trees.validation_stats
    validates_on_later_rows = bool(validation_stats and dataset.forward_fold_count)

    applied_splits = collect_applied_splits(root)
    leaking_features = grown_trees.leaking_features
    if parameters.by:  # the grower has searched only within groups
        leaking_features = compute_root_statistics(dataset, target, parameters).leaking_features
    notes = (
        *format_leakage_notes(leaking_features, target),
        *describe_skipped_splits(parameters.guide, applied_splits),
        *format_unvalidated_group_notes(root, validation_stats, parameters),
        *format_unsplit_root_notes(root, target, parameters, objective, validates_on_later_rows),
    )
    tree = build_tree(root, dataset.bin_mappers, objective)
    return FitResult(
        tree,
        cp_table,
        notes,
        root,
        applied_splits,
        roots_by_fold=_get_pruned_fold_roots(grown_trees, parameters),
    )


def _get_pruned_fold_roots(trees: GrownTrees, parameters: TrainingParameters) -> dict[int, TreeNode]:
    """Return the pruned tree of each validation fold of `trees`, after `prune_grown_trees`."""

    def get_pruned_root(root: TreeNode) -> TreeNode:
        if root.pruned_copy:
            prune_to_max_leaves(root.pruned_copy, trees.objective, parameters.max_leaves)
        return root.pruned_copy or root

    _, validation_folds = _choose_folds(parameters, trees.dataset.forward_fold_count)
    # `validation_stats` starts with the roots, in the order of their folds.
    return {
        fold: replace(root, children=list(map(get_pruned_root, root.children)))
        if parameters.by
        else get_pruned_root(root)
        for fold, root in zip(validation_folds, trees.validation_stats, strict=False)
        if trees.objective.compute_node_weight(root.stats) > 0
    }


def grow_validated_trees(
    dataset: Dataset,
    target: Target,
    parameter_sets: Sequence[TrainingParameters],
    on_depth: Callable[[int], None],
    objective: Objective | None = None,
) -> list[GrownTrees]:
    """Grow, for each of `parameter_sets`, a model's tree and any cross-validation trees, and validate them.

    The sets may differ only in `PER_TREE_OPTIONS`. `objective`, if given, replaces `dataset.objective` for scoring
    splits. It must use the same summed statistics, and already have its criterion and costs set.
    """
    deepest_parameters = max(parameter_sets, key=lambda parameters: parameters.max_depth)
    excluded_folds, validation_folds = _choose_folds(deepest_parameters, dataset.forward_fold_count)
    tree_specs = list(product(excluded_folds, parameter_sets))
    growers = []
    # Trees share their scans, except that a subsampled dataset grows one at a time.
    for batch in batched(tree_specs, 1 if dataset.subsampler else len(tree_specs), strict=True):
        folds, root_parameters = zip(*batch, strict=True)
        grower = TreeGrower(
            dataset, target, deepest_parameters, folds, objective=objective, root_parameters=root_parameters
        )
        attach_forced_splits(grower.roots, deepest_parameters.guide, dataset.bin_mappers)
        grower.grow_trees(on_depth)
        growers.append(grower)
    grower, *fold_growers = growers
    objective, fold_roots = grower.objective, [*fold_grower.roots for fold_grower in fold_growers]
    roots = [*grower.roots, *fold_roots]

    validation_stats: dict[TreeNode, Floats] = {}
    if root_folds := [fold for fold in validation_folds for _ in parameter_sets]:
        validation_stats = aggregate_validation_rows(dataset, roots[-len(root_folds) :], root_folds)
    results = []
    for root, parameters in zip(roots, parameter_sets, strict=False):
        roots_by_group = [
            [group_root for group_root in (*group_roots, *fold_roots) if group_root.parameters is parameters]
            for group_roots in grower.groups
        ]
        if any(
            predicts_outliers(group_roots, validation_stats, objective, parameters.observation_weight)
            for group_roots in roots_by_group
        ):
            results += grow_validated_trees(dataset, target, [parameters], on_depth, objective.unwinsorized)
        else:
            results.append(
                GrownTrees(
                    dataset, objective, root, roots_by_group, validation_stats, grower.leaking_features
                )
            )
    return results


def prune_grown_trees(
    trees: GrownTrees, parameters: TrainingParameters
) -> tuple[TreeNode, tuple[CpTableRow, ...]]:
    """Prune `trees` in place, and return the model's root with its final estimates, and its cost-complexity table
    (or ()).
    """
    dataset, objective = trees.dataset, trees.objective
    root, cp_table = _prune_trees(trees, parameters)
    for group_root in root.children if parameters.by else [root]:
        prune_to_max_leaves(group_root, objective, parameters.max_leaves)
    if parameters.max_leaves and any(
        row.is_chosen and row.leaf_count > root.count_leaves() for row in cp_table
    ):
        cp_table = ()  # the tree is not one of the table's nested subtrees
    if dataset.forward_fold_count and trees.root in trees.validation_stats:
        # The splits are final, but all the rows give the estimates.
        for node, stats in aggregate_validation_rows(dataset, [root], [NO_FOLD]).items():
            node.stats = stats
    if parameters.by:
        recompute_root_stats_from_children(root, objective)
    if parameters.monotone:
        clip_estimates_to_bounds(root, get_monotonic_directions(parameters, dataset.bin_mappers), objective)
    return root, cp_table


def _choose_folds(parameters: TrainingParameters, forward_fold_count: int) -> tuple[list[int], list[int]]:
    """Return (the fold that each tree to grow excludes, the validation folds).

    With k validation folds, the last k trees are each validated on the fold that they exclude. NO_FOLD excludes no
    row.
    """
    if not parameters.uses_validation_rows:
        return [NO_FOLD], []
    # Reduced-error pruning judges the very splits that it keeps, so it cannot choose for a tree on all the rows.
    if parameters.prune != "reduced_error" and (forward_fold_count or parameters.cross_validates):
        folds = list(range(forward_fold_count or parameters.folds))
        return [NO_FOLD, *folds], folds
    training_weight = parameters.effective_sample_size * parameters.observation_weight
    if parameters.prune == "auto" and parameters.validation is None and training_weight <= _MAX_ROWS_TO_REFIT:
        return [NO_FOLD, 0], [0]
    return [0], [0]


def _prune_trees(
    trees: GrownTrees, parameters: TrainingParameters
) -> tuple[TreeNode, tuple[CpTableRow, ...]]:
    """Prune the model's tree, `trees.root`, and return its root and its cost-complexity table (or ())."""
    objective = trees.objective
    for group_root in (*group_roots for group_roots in trees.roots_by_group):
        if parameters.collapse:
            collapse_subtrees(group_root, objective)
        if parameters.prunes_by_complexity:
            compute_effective_alphas(group_root, objective)
        elif parameters.prune == "auto":
            compute_alphas_from_gain(group_root, objective, parameters.observation_weight)
    if parameters.prune == "pessimistic":
        return prune_by_pessimistic_error(trees.root, trees.dataset, objective, parameters), ()
    cp_tables = [_prune_group_tree(trees, group_roots, parameters) for group_roots in trees.roots_by_group]
    return trees.root, (() if parameters.by else cp_tables[0])


def _prune_group_tree(
    trees: GrownTrees, group_roots: list[TreeNode], parameters: TrainingParameters
) -> tuple[CpTableRow, ...]:
    """Prune the tree `group_roots[0]` of `trees` in place, and return its cost-complexity table, or () if the method
    has none. The other `group_roots` are its cross-validation trees.
    """
    objective, validation_stats, root = trees.objective, trees.validation_stats, group_roots[0]
    validated_roots = [group_root for group_root in group_roots if group_root in validation_stats]
    if parameters.prunes_by_complexity:
        return prune_by_cost_complexity(root, validated_roots, validation_stats, objective, parameters)
    if parameters.prune == "auto":
        root_impurity = float(objective.compute_impurity(root.stats)) or 1.0
        has_validation_rows = any(validation_stats[fold_root].any() for fold_root in validated_roots)
        if has_validation_rows or (validated_roots and parameters.validation is not None):
            return select_subtree_and_shrinkage(
                root, validated_roots, validation_stats, objective, parameters, root_impurity
            )
        _prune_insignificant_splits(root, root_impurity)
    if parameters.prune == "reduced_error":
        prune_by_reduced_error(root, validation_stats, objective)
    elif parameters.prune == "minimum_error":
        prune_by_minimum_error(root, objective, parameters.m, parameters.observation_weight)
    return ()


def _prune_insignificant_splits(root: TreeNode, root_impurity: float) -> None:
    """Prune in place the splits under `root` whose gain noise could explain; the fallback for a tree without
    validation rows.
    """
    for node in root.iter_nodes():
        if any(child.insignificant_split_count for child in node.children):
            node.make_leaf(StopReason.PRUNED)
    prune_at_alpha(root, 0.0, root_impurity)
