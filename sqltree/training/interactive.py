"""Interactive tree growth: list candidate splits, force a split, regrow a subtree, or repeat a fit.

Each edit is an ordinary fit with forced splits (the option `guide`), from which the changed subtree is copied
into the model. The whole tree is regrown, so that pruning and shrinkage use validation rows as in any other fit.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.learn.bin_mapper import epoch_to_iso
from sqltree.learn.splitting.forced_bins import parse_feature_value
from sqltree.model.distributions import TrainingDistributions
from sqltree.model.forced_splits import ForcedSplit, parse_guide
from sqltree.model.model_data import ModelData, bind_related_sources
from sqltree.model.schema import DatePart, DatePartDerivation, FeatureType, Value, format_value
from sqltree.model.split import Interval, Split
from sqltree.model.tree import Node, StopReason, Tree
from sqltree.model.tree_editing import TreeEditor, make_leaf, replace_subtree
from sqltree.training.pipeline import train_model
from sqltree.training.preprocessing.target import has_conventional_positive_class
lazy from sqltree.scoring.refit import recount_nodes
lazy from sqltree.training.related.replay import declare_related_tables

_UNLIMITED_COMPETING_SPLITS = 2**31 - 1


def replay_training(
    engine: Engine, model: ModelData, source: object, options: Mapping[str, Any]
) -> ModelData:
    """Return a new model trained on `source` with the target, features and training options of `model`. The non-None
    values of `options` override the model's own.
    """
    if model.is_imported:
        raise SqltreeError(
            f"The model was imported from {model.algorithm}, so it has no training options to replay. "
            "Train it there and import it again, or train one here with algorithm='boosting'."
        )
    explicit_options = model.options | {name: value for name, value in options.items() if value is not None}
    if "related" in model.options:
        bound_model = bind_related_sources(model, options.get("related"))
        explicit_options["related"] = declare_related_tables(engine, bound_model) or None
    inherited_options: dict[str, Any] = {}  # options that reproduce what the model's own fit inferred
    if "task" not in explicit_options:
        inherited_options["task"] = "regression" if model.target.is_regression else "classification"
    if (
        model.options.get("monotone")
        and model.target.classes
        and not has_conventional_positive_class(model.target)
    ):
        # What a model without a label constrains.
        explicit_options.setdefault("label", model.target.classes[-1])
    if not (options.get("features") or options.get("exclude")):
        feature_names = [
            feature.name for feature in model.features if feature.name != explicit_options.get("by")
        ]
        guide = parse_guide(explicit_options.get("guide", {}))
        feature_names += guide.columns if guide else []
        excluded_parts = _list_excluded_date_parts(model, feature_names)
        inherited_options |= {"features": feature_names, "exclude": excluded_parts or None}
    retrained_model = train_model(engine, source, model.target.name, explicit_options | inherited_options)

    # An inherited option is stored only if it was also set explicitly.
    stored_options = {
        name: value
        for name, value in retrained_model.options.items()
        if name not in inherited_options or name in explicit_options
    }
    used_names = {feature.name for feature in retrained_model.features}
    if "exclude" in inherited_options and "exclude" in explicit_options:
        stored_options["exclude"] = [name for name in explicit_options["exclude"] if name not in used_names]
    still_excluded_columns = {
        name: reason for name, reason in model.columns_left_out.items() if name not in used_names
    }
    return replace(
        retrained_model,
        options=stored_options,
        columns_left_out=still_excluded_columns | retrained_model.columns_left_out,
    )


def _list_excluded_date_parts(model: ModelData, feature_names: Sequence[str]) -> list[str]:
    """Return the names of the derived date features (hour, weekday, month) that the option `exclude` of `model` lists
    and `feature_names` does not.
    """
    part_names = {
        DatePartDerivation(date_part, column).format_name()
        for column in model.input_columns
        for date_part in DatePart
    }
    listed_names = {name.lower() for name in feature_names}
    return [
        name
        for name in model.options.get("exclude", ())
        if name in part_names and name.lower() not in listed_names
    ]


def search_node(
    engine: Engine, model: ModelData, source: object, node_id: int, options: Mapping[str, Any]
) -> Node:
    """Return the node `node_id` as a leaf whose `candidates` are each feature's best split of its rows in `source`."""
    editor, leaf_instruction = TreeEditor(model, node_id), ForcedSplit(stop_reason=StopReason.NOT_GROWN)
    guide = editor.build_guide(replace(leaf_instruction, collects_candidates=True), off_path=leaf_instruction)
    retrained_model = _retrain_with_forced_splits(
        engine, model, source, guide, {**options, "competitors": _UNLIMITED_COMPETING_SPLITS}
    )
    return editor.find_matching_node(retrained_model).node


def force_split(
    engine: Engine,
    model: ModelData,
    source: object,
    node_id: int,
    split_options: Mapping[str, Any],
    grows_children: bool,
    options: Mapping[str, Any],
) -> ModelData:
    """Return a copy of `model` in which the node `node_id` is split as `split_options` specify.

    `split_options` has the key `column`, and optionally `at` (thresholds) or `groups` (categories). The new
    children are leaves unless `grows_children`.
    """
    editor = TreeEditor(model, node_id)
    specified_options = {key: value for key, value in split_options.items() if value is not None}
    forced_split = parse_guide({"column": None} | specified_options)
    assert forced_split
    retrained_model = _retrain_with_forced_splits(
        engine, model, source, editor.build_guide(forced_split), options
    )
    retrained_editor = editor.find_matching_node(retrained_model)
    if not (retrained_editor.forced_split and retrained_editor.node.split):
        reason = (
            "every row there falls on one side"
            if forced_split.branches
            else "it has no split that keeps min_leaf"
        )
        raise SqltreeError(
            f"The column {forced_split.column!r} cannot divide node {node_id} in this way: {reason}. "
            "The node's candidates show what can."
        )
    _check_branches_have_rows(forced_split, retrained_editor.node.split, node_id)
    if not grows_children:
        children = retrained_model.tree.get_children(retrained_editor.node)
        leaves = (make_leaf(child, StopReason.NOT_GROWN) if child.children else child for child in children)
        tree = replace_subtree(retrained_model.tree, retrained_editor.node, [retrained_editor.node, *leaves])
        retrained_model = _replace_tree(retrained_model, tree)
    return _copy_retrained_subtree(engine, model, source, editor, retrained_model)


def grow_subtree(
    engine: Engine, model: ModelData, source: object, node_id: int, options: Mapping[str, Any]
) -> ModelData:
    """Return a copy of `model` with the subtree at `node_id` regrown, keeping the splits forced within it."""
    editor = TreeEditor(model, node_id)
    guide = editor.build_guide(None if editor.node.stop_reason is StopReason.CUT else editor.forced_split)
    retrained_model = _retrain_with_forced_splits(engine, model, source, guide, options)
    return _copy_retrained_subtree(engine, model, source, editor, retrained_model)


def _retrain_with_forced_splits(
    engine: Engine, model: ModelData, source: object, guide: ForcedSplit | None, options: Mapping[str, Any]
) -> ModelData:
    if options.get("guide") is not None:
        raise SqltreeError("A step adds to the model's own guide. To give a whole one, use train or replay.")
    return replay_training(engine, model, source, {**options, "guide": guide or {}})


def _copy_retrained_subtree(
    engine: Engine, model: ModelData, source: object, editor: TreeEditor, retrained_model: ModelData
) -> ModelData:
    """Return `model` with the subtree at `editor.node` replaced by the matching subtree of `retrained_model`.

    Monotonic constraints make every subtree depend on the others, so with them all of `retrained_model` is returned.
    """
    if not editor.node.id or retrained_model.options.get("monotone"):
        return retrained_model
    if retrained_model.target != model.target or not set(model.used_features) <= set(
        retrained_model.features
    ):
        raise SqltreeError(
            f"A change at node {editor.node.id} needs the columns, classes and costs that the rest of the tree "
            "has. Replay the model with these rows and options first."
        )
    if not _have_same_statistics(model.root, retrained_model.root):
        raise SqltreeError(
            f"The model was grown on {model.root.row_count:,.0f} rows, and these {retrained_model.root.row_count:,.0f} "
            "are not the same. Give the rows that it was trained on, or replay it on these first."
        )
    new_node = editor.find_matching_node(retrained_model).node
    subtree_ids = retrained_model.tree.get_subtree_ids(new_node)
    tree = replace_subtree(
        model.tree, editor.node, retrained_model.tree.nodes[subtree_ids.start : subtree_ids.stop]
    )
    edited_model = _replace_tree(retrained_model, tree)
    if model.distributions and retrained_model.distributions:  # `retrained_model` may read fewer features
        distributions = model.distributions.features | retrained_model.distributions.features
        edited_model = replace(edited_model, distributions=TrainingDistributions(distributions))
    if _have_same_statistics(editor.node, new_node):
        return edited_model
    # Validation rows follow the fallback branches, and the two fits may have had different validation rows.
    return recount_nodes(engine, edited_model, source)


def _replace_tree(model: ModelData, tree: Tree) -> ModelData:
    """Return `model` with the body `tree`, without its cp table, and without its residuals if the splits differ."""
    has_same_splits = tree.conditions == model.tree.conditions
    return replace(model, body=tree, subtrees=(), calibration=model.calibration if has_same_splits else None)


def _have_same_statistics(first_node: Node, second_node: Node) -> bool:
    """Return whether two nodes have equal row counts, and equal class counts or target variances."""
    statistics_by_node = [
        (node.row_count, *(node.class_counts or [node.variance or 0.0])) for node in (first_node, second_node)
    ]
    return all(
        math.isclose(*statistic_pair, rel_tol=1e-9)
        for statistic_pair in zip(*statistics_by_node, strict=True)
    )


def _check_branches_have_rows(forced_split: ForcedSplit, split: Split, node_id: int) -> None:
    """Raise if a category or threshold of `forced_split` is absent from the fitted `split`.

    Training skips a category or range that has no rows. In a new edit, that is probably a typing error.
    """
    feature = split.feature

    def normalize_value(feature_value: Value) -> Value:
        return epoch_to_iso(parse_feature_value(feature_value, feature), feature.data_type)

    thresholds = {
        branch.high.value for branch in split.branches if isinstance(branch, Interval) and branch.high
    }
    categories = [
        feature_value
        for branch in split.branches
        if not isinstance(branch, Interval)
        for feature_value in branch.values
    ]
    for branch in forced_split.branches:
        if feature.feature_type is not FeatureType.NUMERIC:
            for feature_value in branch.values:
                if feature_value is not None and normalize_value(feature_value) not in categories:
                    location = f"{feature.name!r} at node {node_id}"
                    raise make_not_found_error(
                        "value", feature_value, map(format_value, categories), location
                    )
        elif branch.high and normalize_value(branch.high.value) not in thresholds:
            raise SqltreeError(
                f"The threshold {format_value(branch.high.value)} of {feature.name!r} would make a branch of "
                f"node {node_id} with no rows. Leave it out."
            )
