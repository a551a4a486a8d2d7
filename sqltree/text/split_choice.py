"""Why a node's split was chosen over its competing splits, and why C4.5 ruled features out, as sentences or a table."""

from typing import Any

lazy import pandas as pd

from sqltree.model.model_data import ModelData
from sqltree.model.tree import Node, RuledOutReason
from sqltree.model.tree_editing import TreeEditor
from sqltree.text.formatting import escape_control_characters, format_condition

# By the score that ranks the splits, in order of precedence: the sign that makes higher better, and the sentence.
_CRITERIA = {
    "log10_p": (-1, "it has the lowest p-value, after the Bonferroni adjustment"),
    "gain_ratio": (1, "it has the highest gain ratio among the splits with at least the average gain"),
    "merit": (
        1,
        "it has the highest merit, which is the gain corrected for the feature's number of possible splits",
    ),
    "gain": (1, "it has the highest gain"),
}
_RULED_OUT_TEXTS = {
    RuledOutReason.BELOW_AVERAGE_GAIN: "its gain is below the average",
    RuledOutReason.MDL_PENALTY: "its gain does not exceed the penalty for choosing among its possible splits",
    RuledOutReason.MONOTONE: "any split that gains breaks monotone",
    RuledOutReason.SMALL_BRANCH: "no split gives two branches enough rows",
    RuledOutReason.CONSTANT: "it does not vary here",
}


def list_ruled_out_features(node: Node) -> list[str]:
    """Return a line such as "age: it does not vary here" for each feature that C4.5 could not choose at `node`."""
    return [
        f"{escape_control_characters(name)}: {_RULED_OUT_TEXTS[reason]}" for name, reason in node.ruled_out
    ]


def has_chosen_candidate(node: Node) -> bool:
    """Return whether the first of the candidate splits of `node` is the one that was applied."""
    return bool(node.split and node.candidates and node.candidates[0].feature == node.split.feature)


def format_choice_reason(model: ModelData, node: Node) -> str:
    """Return a sentence on why `node` has its split, or "" if it records no chosen candidate."""
    return f"Chosen because {_find_reason(model, node)}." if has_chosen_candidate(node) else ""


def _find_reason(model: ModelData, node: Node) -> str:
    if model.has_single_leaf and model.options.get("guide") and not model.options.get("by"):
        forced_split = TreeEditor(model, node.id).forced_split
        if forced_split and forced_split.column is not None:
            return "it was forced by hand"
    if model.algorithm == "cls":
        return "it is the first column that can split the node"
    chosen, *competitors = node.candidates
    if chosen.scores.get("gain") == 0:
        return "no split gains anything at once, and this one lets the next split gain"
    for score_name, (sign, reason) in _CRITERIA.items():
        if score_name not in chosen.scores:
            continue
        chosen_score = sign * chosen.scores[score_name]
        is_outranked = any(
            sign * competitor.scores[score_name] > chosen_score + 1e-6 * abs(chosen_score)
            for competitor in competitors
            if score_name in competitor.scores
        )
        if is_outranked and score_name != "gain_ratio":
            return f"each split with a better {score_name} is below a minimum gain"
        return reason
    return "it ranks first"


def build_candidate_frame(node: Node) -> pd.DataFrame:
    """Return a data frame with one row per candidate split of `node`: its feature (`column`), conditions (`split`), and
    each score. If C4.5 ruled features out, each has a row with the reason in `ruled_out`.
    """
    rows_by_name: dict[str, dict[str, Any]] = {
        candidate.feature.name: {
            "column": candidate.feature.name,
            "split": " | ".join(format_condition(branch, max_values=None) for branch in candidate.branches),
            **candidate.scores,
        }
        for candidate in node.candidates
    }
    for name, reason in node.ruled_out:
        rows_by_name.setdefault(name, {"column": name, "split": None})["ruled_out"] = _RULED_OUT_TEXTS[reason]
    return pd.DataFrame(list(rows_by_name.values()), columns=None if rows_by_name else ["column", "split"])
