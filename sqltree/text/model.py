"""Text for a whole model: its heading, one line per node or rule, footnotes, importance and the cp table."""

from collections.abc import Iterator

from sqltree.learn.regression_losses import resolve_regression_loss
from sqltree.model.attribution import compute_importances
from sqltree.model.ensemble import Aggregation, Ensemble, Link, ValidationHistory
from sqltree.model.model_data import ModelData, NodeOutput, select_tree
from sqltree.model.rule_set import RuleSet
from sqltree.model.tree import Tree
from sqltree.text.footnotes import iter_footnotes
from sqltree.text.formatting import (
    align_columns,
    drop_empty_columns,
    escape_control_characters,
    format_feature,
    format_fixed,
    format_identifier,
    format_label,
    format_model_branch,
    format_model_rule,
    format_percent,
    format_quantity,
    format_table,
)
from sqltree.text.node import STOP_REASONS, format_node_cells, format_probability_header
from sqltree.text.tree_selection import get_log_odds_class, select_displayed_tree

_NUMERIC_HEADERS = ("node", "rule", "rows", "observed", "std dev", "step")
_MAX_SUMMARY_FEATURES = 10


def describe_model(model: ModelData, tree_index: int | None = None) -> str:
    """Return the printed form of `model`: a heading, a table of its nodes or rules, and footnotes.

    For an ensemble, the table shows the tree at `tree_index`, or the feature importances if that is None.
    """
    if isinstance(model.body, Ensemble) and tree_index is None:
        table_text = describe_importance(model, _MAX_SUMMARY_FEATURES)
    else:
        table_text = "\n".join(
            "  ".join(row).rstrip() for row in build_outline(select_displayed_tree(model, tree_index))
        )
    sections = [format_heading(model, tree_index), table_text, "\n".join(iter_footnotes(model))]
    return "\n\n".join(filter(None, sections))


def format_heading(model: ModelData, tree_index: int | None) -> str:
    """Return the lines above a printed model: a summary, how its trees or rules combine, and a title for any
    `tree_index`.
    """
    lines = [format_headline(model), *iter_aggregation_notes(model)]
    if isinstance(model.body, Ensemble) and tree_index is not None:
        lines.append(format_tree_title(model, tree_index))
    return "\n".join(lines)


def format_headline(model: ModelData) -> str:
    """Return a one-line summary with the model's kind, target, size and number of training rows, if that is known."""
    target_text = " per ".join(map(format_identifier, filter(None, (model.target.name, model.exposure_name))))
    headline = f"{format_model_kind(model)} for {target_text}: {format_model_size(model)}"
    return (
        headline
        if model.is_imported
        else f"{headline}, {format_quantity(model.root.row_count, 'row', 'rows')}"
    )


def format_model_kind(model: ModelData) -> str:
    """Return the algorithm, task and structure, such as "cart classification tree"."""
    task = "regression" if model.target.is_regression else "classification"
    if loss := resolve_regression_loss(model.options):
        task = f"{loss.description} {task}"
    structure_name = {Ensemble: "ensemble", RuleSet: "rule set"}.get(type(model.body), "tree")
    return f"{escape_control_characters(model.algorithm)} {task} {structure_name}"


def format_model_size(model: ModelData) -> str:
    """Return the number of rules, or the numbers of trees and leaves and the depth."""
    if isinstance(model.body, RuleSet):
        return f"{format_quantity(model.n_leaves - 1, 'rule', 'rules')} and a default"
    size_text = f"{format_quantity(model.n_leaves, 'leaf', 'leaves')}, depth {model.depth}"
    if isinstance(model.body, Ensemble):
        return f"{format_quantity(len(model.trees), 'tree', 'trees')}, {size_text}"
    return size_text


def format_tree_title(model: ModelData, tree_index: int) -> str:
    """Return a title for an ensemble's tree at `tree_index`: its index, size, and weight or the score it adds to."""
    size_text = format_model_size(select_tree(model, tree_index))
    return f"Tree {tree_index}: {size_text}, {format_tree_role(model, tree_index)}"


def format_tree_role(model: ModelData, tree_index: int) -> str:
    """Return how an ensemble's tree at `tree_index` contributes, such as "adds to the prediction" or "2.0% of the
    vote".
    """
    ensemble = model.body
    assert isinstance(ensemble, Ensemble)
    if ensemble.is_additive:
        return f"adds to {_format_score_name(model, ensemble.link, tree_index)}"
    aggregation_name = "vote" if ensemble.aggregation is Aggregation.VOTE else "mean"
    return f"{format_percent(ensemble.normalized_weights[tree_index])} of the {aggregation_name}"


def _format_score_name(model: ModelData, link_function: Link, tree_index: int) -> str:
    """Return a phrase for what the boosted tree at `tree_index` adds to, such as "the prediction" or "the log odds of
    yes".
    """
    classes = model.target.classes
    if link_function is Link.IDENTITY:
        return "the prediction"
    if link_function in (Link.LOG, Link.LOGIT):
        return f"the {link_function} of the prediction"
    if link_function is Link.LOGISTIC:
        return f"the log odds of {format_label(classes[get_log_odds_class(model)])}"
    return f"the score of {format_label(classes[tree_index % len(classes)])}"


def iter_aggregation_notes(model: ModelData) -> Iterator[str]:
    """Yield sentences on how an ensemble's trees or a rule set's rules are combined, and any held-out error."""
    model_body = model.body
    if isinstance(model_body, RuleSet):
        yield (
            "The first rule that a row meets decides it, and only those rows are counted. "
            f"The rules come from a tree of {format_quantity(model_body.source_leaf_count, 'leaf', 'leaves')}."
        )
    if not isinstance(model_body, Ensemble):
        return
    if model_body.is_additive:
        score_name = (
            "the score of one class"
            if model_body.link is Link.SOFTMAX
            else _format_score_name(model, model_body.link, 0)
        )
        yield f"Each tree adds a step to {score_name}."
    elif model_body.aggregation is Aggregation.VOTE:
        yield "The trees vote, each by its weight."
    else:
        yield "The trees are averaged."
    if history := model_body.held_out:
        yield f"{format_history_name(history)}: {format_fixed(get_final_error(model, history))}."


def format_history_name(history: ValidationHistory) -> str:
    """Return a title for an ensemble's held-out error, such as "Validation log loss"."""
    return escape_control_characters(f"{history.row_source.capitalize()} {history.metric_name}")


def get_final_error(model: ModelData, validation_history: ValidationHistory) -> float:
    """Return the held-out error at the last round that `model` kept, ignoring rounds discarded by early stopping."""
    return validation_history.errors[: len(group_trees_by_round(model))][-1]


def group_trees_by_round(model: ModelData) -> list[tuple[Tree, ...]]:
    """Return an ensemble's trees grouped by boosting round: one tree per class for a softmax model, otherwise one
    tree.

    A boosted model trained separately for each value of a column (the option `by`) starts with trees that hold only
    the initial scores. Those trees are skipped.
    """
    assert isinstance(model.body, Ensemble)
    trees_per_round = len(model.body.base_score) or 1
    skipped_tree_count = trees_per_round if model.body.is_additive and model.options.get("by") else 0
    return [
        model.trees[first_tree_index : first_tree_index + trees_per_round]
        for first_tree_index in range(skipped_tree_count, len(model.trees), trees_per_round)
    ]


def build_outline(model: ModelData) -> list[list[str]]:
    """Return the aligned cells of a printed tree or rule set: a header row, then one row for each node."""
    model_body, nodes = model.body, model.nodes
    statistics_by_node = [format_node_cells(model, node) for node in nodes]
    if not any(node.has_adjusted_estimate for node in nodes):
        for node_cells in statistics_by_node:
            node_cells.pop("observed", None)
    if isinstance(model_body, RuleSet):  # rules vary greatly in length, so they are the last column
        headers = ["rule", "", *statistics_by_node[0], "if"]
        branch_texts = [""] * len(nodes)
        last_cells = [format_model_rule(model, rule) for rule in model_body.rules]
    else:
        headers = ["node", "", *statistics_by_node[0], "leaf because"]
        branch_texts = _draw_branches(model)
        last_cells = [STOP_REASONS[node.stop_reason] if node.stop_reason else "" for node in nodes]
    text_rows = [headers]
    for node, branch_text, node_cells, last_cell in zip(
        nodes, branch_texts, statistics_by_node, last_cells, strict=True
    ):
        text_rows.append([str(node.id), branch_text, *node_cells.values(), last_cell])
    is_regression = model.node_output is NodeOutput.MEAN
    numeric_headers = (*_NUMERIC_HEADERS, "predicts" if is_regression else format_probability_header(model))
    return align_columns(
        text_rows, [column_index for column_index, header in enumerate(headers) if header in numeric_headers]
    )


def _draw_branches(model: ModelData) -> list[str]:
    """Return each node's branch condition, prefixed with box-drawing lines that connect it to its parent."""
    lines_by_node_id, indents_by_node_id = {0: "all rows"}, {0: ""}
    for node in model.nodes:
        for branch_index, child_id in enumerate(node.children):
            assert node.split
            is_last_child = child_id == node.children[-1]
            lines_by_node_id[child_id] = (
                indents_by_node_id[node.id]
                + ("└─ " if is_last_child else "├─ ")
                + format_model_branch(model, node.split, branch_index)
            )
            indents_by_node_id[child_id] = indents_by_node_id[node.id] + ("   " if is_last_child else "│  ")
    return [lines_by_node_id[node.id] for node in model.nodes]


def describe_importance(model: ModelData, max_features: int | None = None) -> str:
    """Return a text table of feature importances. Features beyond `max_features` are summed in one row."""
    importances = compute_importances(model)
    feature_names = {feature.name: format_feature(feature) for feature in model.features}
    text_rows = [
        [feature_names[feature_name], format_fixed(importance), format_percent(importance_share)]
        for feature_name, importance, importance_share in importances[:max_features]
    ]
    if omitted_importances := importances[len(text_rows) :]:
        text_rows.append(
            [
                f"... {len(omitted_importances):,} more",
                "",
                format_percent(sum(omitted_importance.share for omitted_importance in omitted_importances)),
            ]
        )
    return format_table([["feature", "importance", "share"], *text_rows], right_aligned=(1, 2))


def describe_subtrees(model: ModelData) -> str:
    """Return the cost-complexity pruning sequence as a text table, or a sentence if the model has none."""
    if not model.subtrees:
        return "This model has no table of subtrees. Train with prune='cp', 'cv', 'one_se' or 'validation'."
    text_rows = build_cp_table(model, chosen_marker="<- chosen")
    return format_table(text_rows, right_aligned=range(len(text_rows[0])))


def build_cp_table(model: ModelData, chosen_marker: str) -> list[list[str]]:
    """Return the cost-complexity pruning table as text cells: a header row, then one row per subtree.

    The row of the subtree that pruning chose ends in `chosen_marker`.
    """
    text_rows = [["cp", "leaves", "training error", "validation error", "standard error", ""]]
    for subtree in model.subtrees:
        subtree_errors = (subtree.training_error, subtree.validation_error, subtree.standard_error)
        error_cells = ["" if error is None else format_fixed(error) for error in subtree_errors]
        marker_cell = chosen_marker if subtree.is_chosen else ""
        text_rows.append([format_fixed(subtree.cp), f"{subtree.leaf_count:,}", *error_cells, marker_cell])
    return drop_empty_columns(text_rows)
