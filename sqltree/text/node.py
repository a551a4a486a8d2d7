"""Text for one node: its statistics, routing, surrogates and candidate splits."""

import math
from collections.abc import Iterator
from numbers import Integral

lazy import pandas as pd

from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData, NodeOutput
from sqltree.model.rule_set import Rule, RuleSet
from sqltree.model.schema import FeatureType
from sqltree.model.split import CandidateSplit, Destination, MissingPolicy, Split
from sqltree.model.tree import Node, StopReason
from sqltree.text.formatting import (
    drop_rounding_error,
    escape_control_characters,
    format_condition,
    format_conjunction,
    format_count,
    format_feature,
    format_fixed,
    format_label,
    format_list,
    format_model_branch,
    format_model_rule,
    format_percent,
    format_quantity,
    format_significant,
    format_table,
)
from sqltree.text.split_choice import format_choice_reason, has_chosen_candidate, list_ruled_out_features
from sqltree.text.tree_selection import select_displayed_tree

_MAX_LISTED_CLASSES = 6
_INTEGER_SCORE_NAMES = ("degrees_of_freedom",)

STOP_REASONS = {
    StopReason.PURE: "pure",
    StopReason.MAX_DEPTH: "at max_depth",
    StopReason.MAX_LEAVES: "at max_leaves",
    StopReason.MIN_SPLIT: "fewer rows than min_split",
    StopReason.MIN_LEAF: "any split breaks min_leaf",
    StopReason.SMALL_BRANCH: "any threshold leaves too few rows for C4.5",
    StopReason.MONOTONE: "any split that gains breaks monotone",
    StopReason.IDENTICAL: "no feature varies",
    StopReason.NO_GAIN: "no split gains enough",
    StopReason.NOT_SIGNIFICANT: "no split is significant",
    StopReason.CP: "no split saves cp",
    StopReason.COLLAPSED: "splits corrected no error",
    StopReason.PRUNED: "pruned",
    StopReason.CUT: "cut by hand",
    StopReason.NOT_GROWN: "not grown yet",
}

# Rows of formatted cells. The first row is the header; every column but the first holds numbers.
TextRows = list[list[str]]


def describe_node(model: ModelData, node_id: int, tree_index: int | None = None) -> str:
    """Return a multi-line description of the node or rule `node_id`. An ensemble needs a `tree_index`."""
    model = select_displayed_tree(model, tree_index)
    model_body, nodes = model.body, model.nodes
    if not isinstance(node_id, Integral) or not 0 <= node_id < len(nodes):
        raise SqltreeError(f"There is no node {node_id!r}. The model's nodes are 0 to {len(nodes) - 1}.")
    node = nodes[node_id]
    if isinstance(model_body, RuleSet):
        rule = model_body.rules[node_id]
        title = f"Rule {node.id}: {format_model_rule(model, rule, max_values=None)}"
        return "\n".join([title, *_iter_statistics_lines(model, node), format_rule_coverage(rule)])
    path_text = format_conjunction(
        format_model_branch(model, split, branch_index) for split, branch_index in model.tree.get_path(node)
    )
    lines = [f"Node {node.id}: {path_text or 'all rows'}", *_iter_statistics_lines(model, node)]
    if node.stop_reason:
        lines.append(format_stop_reason(node.stop_reason))
    if node.split:
        lines += ["", *_iter_routing_lines(model, node, node.split)]
    if node.candidates:
        title = "Candidate splits" + (", the chosen one first:" if has_chosen_candidate(node) else ":")
        lines += ["", title, _format_indented_table(build_candidate_rows(node))]
    if choice_reason := format_choice_reason(model, node):
        lines.append(choice_reason)
    if node.ruled_out:
        lines += ["", "Ruled out:", *(f"  {line}" for line in list_ruled_out_features(node))]
    return "\n".join(lines)


def _iter_statistics_lines(model: ModelData, node: Node) -> Iterator[str]:
    """Yield the node's row count and prediction, then its class distribution if it has one."""
    row_count_text = format_quantity(node.row_count, "row", "rows")
    if model.node_output is not NodeOutput.PROBABILITIES:
        value, mean = _get_displayed_values(model, node)
        if model.node_output is NodeOutput.SCORE_INCREMENT:
            yield f"{row_count_text}, step {format_fixed(value)}"
            return
        variance_text = "" if node.variance is None else f", variance {format_fixed(node.variance)}"
        prediction_text = f", predicts {format_fixed(value)}" if node.has_adjusted_estimate else ""
        yield f"{row_count_text}{prediction_text}, mean {format_fixed(mean)}{variance_text}"
        return
    yield f"{row_count_text}, predicts {format_label(model.get_prediction(node))}, {format_impurity(model, node)}"
    text_rows = [["class", "rows", "probability", "observed"]]
    for class_label, class_count, probability, observed_proportion in zip(
        model.target.classes, node.class_counts, node.estimate, node.observed_estimate, strict=True
    ):
        text_rows.append(
            [
                format_label(class_label),
                format_count(class_count),
                format_fixed(probability),
                format_fixed(observed_proportion),
            ]
        )
    yield _format_indented_table(text_rows if node.has_adjusted_estimate else [row[:3] for row in text_rows])
    if model.target.payoff:
        yield format_expected_payoffs(model, node)


def _get_displayed_values(model: ModelData, node: Node) -> tuple[float, float]:
    """Return the numeric prediction and the observed mean of `node`, each as 0 if it is only rounding error."""
    child_magnitudes = (abs(model.nodes[child_id].value) for child_id in node.children)
    scale = max((node.standard_deviation or 0, *child_magnitudes))
    return drop_rounding_error(node.value, scale), drop_rounding_error(node.observed_mean, scale)


def _iter_routing_lines(model: ModelData, node: Node, split: Split) -> Iterator[str]:
    """Yield the branches of `split`, its surrogates, and where it sends missing and unseen values."""
    yield "Branches:"
    for condition, child in zip(split.branches, model.tree.get_children(node), strict=True):
        class_counts_text = (
            f": {' / '.join(map(format_count, child.class_counts))}" if child.class_counts else ""
        )
        row_count_text = format_quantity(child.row_count, "row", "rows")
        yield f"  node {child.id}: {format_condition(condition, max_values=None)}  ({row_count_text}{class_counts_text})"
    if split.surrogates:
        yield "Surrogates, tried in order:"
        yield _format_indented_table(build_surrogate_rows(node, split))
    yield from iter_split_notes(node, split)


def _format_indented_table(rows: TextRows) -> str:
    return "  " + format_table(rows, right_aligned=range(1, len(rows[0]))).replace("\n", "\n  ")


def format_node_cells(model: ModelData, node: Node) -> dict[str, str]:
    """Return the formatted statistics of `node` for its row in the printed model, keyed by column header."""
    cells_by_header = {"rows": format_count(node.row_count)}
    if model.node_output is NodeOutput.SCORE_INCREMENT:
        return cells_by_header | {"step": format_significant(_get_displayed_values(model, node)[0])}
    if model.node_output is NodeOutput.MEAN:
        standard_deviation, (value, mean) = node.standard_deviation, _get_displayed_values(model, node)
        return cells_by_header | {
            "predicts": format_significant(value),
            "observed": format_significant(mean),
            "std dev": "" if standard_deviation is None else format_significant(standard_deviation),
        }
    target = model.target
    class_labels = [format_label(label) for label in target.classes]
    class_index = choose_displayed_class(model, node)
    class_prefix = (
        "" if target.decisions_are_classes or model.label is not None else f"{class_labels[class_index]} "
    )
    cells_by_header["predicts"] = format_label(model.get_prediction(node))
    cells_by_header[format_probability_header(model)] = class_prefix + format_percent(
        node.estimate[class_index]
    )
    cells_by_header["observed"] = format_percent(node.observed_estimate[class_index])
    if len(class_labels) <= _MAX_LISTED_CLASSES:
        cells_by_header[" / ".join(class_labels)] = " / ".join(map(format_count, node.class_counts))
    else:
        classes_by_count = sorted(
            zip(node.class_counts, class_labels, strict=True), key=lambda count_and_label: -count_and_label[0]
        )
        cells_by_header["classes"] = format_list(
            [
                f"{label} {format_count(class_count)}"
                for class_count, label in classes_by_count
                if class_count
            ],
            3,
        )
    if target.payoff:
        payoff_header, payoff_texts = _list_expected_payoffs(model, node)
        cells_by_header[payoff_header] = format_list(payoff_texts, _MAX_LISTED_CLASSES)
    return cells_by_header


def choose_displayed_class(model: ModelData, node: Node) -> int:
    """Return the index of the class whose probability is shown for `node`: the user's positive class, else the
    predicted class.
    """
    target = model.target
    return target.choose_class(node.estimate) if model.label is None else target.get_class_index(model.label)


def format_probability_header(model: ModelData) -> str:
    """Return the header of the printed probability column: "P(<class>)" if the user chose a positive class, else
    "probability".
    """
    return "probability" if model.label is None else f"P({format_label(model.label)})"


def _list_expected_payoffs(model: ModelData, node: Node) -> tuple[str, list[str]]:
    """Return the header "expected loss" or "expected profit", and a "<decision> <expected amount>" text per decision
    at `node`.
    """
    target = model.target
    is_loss = all(payoff <= 0 for class_payoffs in target.payoff or () for payoff in class_payoffs)
    payoffs = [
        drop_rounding_error(payoff, target.payoff_scale)
        for payoff in target.compute_expected_payoffs(node.estimate)
    ]
    payoff_texts = [
        f"{format_label(decision)} {format_significant(abs(payoff) if is_loss else payoff)}"
        for decision, payoff in zip(target.decisions, payoffs, strict=True)
    ]
    return f"expected {'loss' if is_loss else 'profit'}", payoff_texts


def format_expected_payoffs(model: ModelData, node: Node) -> str:
    """Return one line with the expected profit or loss of each decision at `node`."""
    header, payoff_texts = _list_expected_payoffs(model, node)
    return f"{header.capitalize()}: {', '.join(payoff_texts)}"


def format_impurity(model: ModelData, node: Node) -> str:
    """Return text with the entropy, in bits, and the Gini impurity of a classification `node`."""
    # Priors affect the split criteria, and shrinkage does not.
    class_proportions = node.estimate if model.target.priors else node.observed_estimate
    entropy = sum(
        proportion * math.log2(1 / proportion) for proportion in class_proportions if proportion > 0
    )
    gini = max(1 - sum(proportion**2 for proportion in class_proportions), 0)
    return f"entropy {entropy:.4f}, Gini {gini:.4f}"


def format_stop_reason(stop_reason: StopReason) -> str:
    return f"A leaf because: {STOP_REASONS[stop_reason]}"


def format_rule_coverage(rule: Rule) -> str:
    """Return a sentence with the number of training rows that match `rule`, regardless of earlier rules."""
    row_count_phrase = format_quantity(sum(rule.covered_counts), "row meets", "rows meet")
    return f"{row_count_phrase} this rule, with those that earlier rules decide."


def iter_split_notes(node: Node, split: Split) -> Iterator[str]:
    """Yield sentences on where `split` sends missing and unseen values, and the complexity parameter (cp) that prunes
    `node`.
    """

    def describe_destination(destination: Destination) -> str:
        if isinstance(destination, int):
            return f"goes to node {node.children[destination]}"
        if destination is MissingPolicy.FRACTIONAL:
            return "goes down every branch"
        return "takes this node's prediction"

    surrogate_qualifier = " that no surrogate places" if split.surrogates else ""
    if not split.has_missing_branch:
        yield f"A NULL{surrogate_qualifier} {describe_destination(split.missing_destination)}."
    if split.feature.feature_type is not FeatureType.NUMERIC:
        yield f"An unseen value{surrogate_qualifier} {describe_destination(split.unseen_destination)}."
    if node.complexity is not None:
        yield f"This split is kept. Pruning would remove it at cp {format_fixed(node.complexity)}."


def build_surrogate_rows(node: Node, split: Split) -> TextRows:
    """Return text cells for the surrogate splits, which route rows whose split feature is missing: a header, then one
    row each.

    A row has the condition for the first child of `node`, and the raw and adjusted agreement with `split`.
    """
    text_rows = [[f"to node {node.children[0]} if", "agreement", "adjusted"]]
    for surrogate in split.surrogates:
        agreement_texts = map(format_fixed, (surrogate.agreement, surrogate.adjusted_agreement))
        text_rows.append([format_condition(surrogate.branches[0]), *agreement_texts])
    return text_rows


def build_candidate_rows(node: Node, omits_log_p: bool = False) -> TextRows:
    """Return text cells for the splits that were considered at `node`: a header, then each split's condition and
    scores. `omits_log_p` leaves out the logarithm of the p-value, unless a p-value underflows to 0.
    """
    score_names = list(dict.fromkeys(*candidate_split.scores for candidate_split in node.candidates))
    if omits_log_p and all(candidate_split.scores.get("p") for candidate_split in node.candidates):
        score_names = [score_name for score_name in score_names if score_name != "log10_p"]
    text_rows = [["split", *map(escape_control_characters, score_names)]]
    for candidate_split in node.candidates:
        split_summary = _format_candidate(node, candidate_split)
        score_texts = {
            score_name: format_count(score) if score_name in _INTEGER_SCORE_NAMES else format_fixed(score)
            for score_name, score in candidate_split.scores.items()
        }
        text_rows.append([split_summary, *(score_texts.get(score_name, "") for score_name in score_names)])
    return text_rows


def _format_candidate(node: Node, candidate: CandidateSplit) -> str:
    """Return the first condition of a binary `candidate` of `node`, or else its number of branches or categories."""
    feature_name = format_feature(candidate.feature)
    if len(candidate.branches) != 2:
        return f"{feature_name} ({len(candidate.branches)} branches)"
    if node.split and node.split.feature == candidate.feature:
        return format_condition(node.split.branches[0], max_values=4)
    if (counts := candidate.category_counts) and counts[0]:
        return f"{feature_name} ({counts[0]:,} of {format_quantity(sum(counts), 'value', 'values')})"
    return format_condition(candidate.branches[0], max_values=4)


def format_candidate_frame(frame: pd.DataFrame) -> str:
    """Format the result of `build_candidate_frame` as a text table, with each split and any reason against it last."""
    if frame.empty:
        return "No feature can split this node."
    score_names = [name for name in frame.columns[2:] if name != "ruled_out"]
    text_rows = [["column", *score_names, "split"]]
    for row in frame.to_dict("records"):
        score_texts = ("" if math.isnan(row[name]) else format_fixed(row[name]) for name in score_names)
        split_texts = [row["split"]] if pd.notna(row["split"]) else []
        if pd.notna(row.get("ruled_out")):
            split_texts.append(f"(ruled out: {row['ruled_out']})")
        text_rows.append([escape_control_characters(row["column"]), *score_texts, " ".join(split_texts)])
    return format_table(text_rows, right_aligned=range(1, len(text_rows[0]) - 1))
