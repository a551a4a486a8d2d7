"""The model's body, stored under one of the document's keys "tree", "ensemble" and "rule_set"."""

from typing import Any

from sqltree.model.ensemble import Aggregation, Ensemble, Link, ValidationHistory
from sqltree.model.model_data import ModelBody
from sqltree.model.rule_set import Rule, RuleSet
from sqltree.model.serialization.conditions import ConditionTableWriter, SplitConditions
from sqltree.model.serialization.nodes import read_leaves, read_tree, write_nodes
from sqltree.model.serialization.scalars import (
    check_condition,
    check_type,
    get_by_index,
    read_finite_floats,
    read_list,
    read_optional,
    read_string,
    write_weights,
)
from sqltree.model.split import Condition
from sqltree.model.tree import Tree

_STORED_LINKS = (Link.LOG, Link.LOGIT)


def write_body(body: ModelBody, condition_table: ConditionTableWriter) -> dict[str, object]:
    """Return `body` as a JSON object with the single key "tree", "ensemble" or "rule_set".

    The conditions of its splits are added to `condition_table`.
    """
    if isinstance(body, Tree):
        return {"tree": write_nodes(body.nodes, condition_table)}
    if isinstance(body, Ensemble):
        return {"ensemble": _write_ensemble(body, condition_table)}
    return {"rule_set": _write_rule_set(body, condition_table)}


def _write_ensemble(ensemble: Ensemble, condition_table: ConditionTableWriter) -> dict[str, object]:
    return {
        "combine": ensemble.aggregation,
        "root": write_nodes([ensemble.root], condition_table),
        "weights": ensemble.weights,
        "start": ensemble.base_score,
        **({"link": ensemble.link} if ensemble.link in _STORED_LINKS else {}),
        "held_out": ensemble.held_out and _write_validation_history(ensemble.held_out),
        "trees": [write_nodes(tree.nodes, condition_table) for tree in ensemble.trees],
    }


def _write_validation_history(history: ValidationHistory) -> dict[str, object]:
    return {"rows": history.row_source, "measure": history.metric_name, "errors": history.errors}


def _write_rule_set(rule_set: RuleSet, condition_table: ConditionTableWriter) -> dict[str, object]:
    return {
        "root": write_nodes([rule_set.root], condition_table),
        "tree_leaves": rule_set.source_leaf_count,
        "conditions": [
            [condition_table.add_split((condition,)) for condition in rule.conditions]
            for rule in rule_set.rules
        ],
        "covered": [write_weights(rule.covered_counts) for rule in rule_set.rules],
        "nodes": write_nodes(rule_set.nodes, condition_table),
    }


def read_body(
    document: dict[str, Any], condition_table: tuple[SplitConditions, ...], class_count: int
) -> ModelBody:
    """Return the tree, ensemble or rule set in the parsed JSON `document`.

    `condition_table` has the branch conditions of each split, to which nodes refer by index. `class_count` is 0 for
    regression.
    """
    if "ensemble" in document:
        return _read_ensemble(check_type(dict, document["ensemble"]), condition_table, class_count)
    if "rule_set" in document:
        return _read_rule_set(check_type(dict, document["rule_set"]), condition_table, class_count)
    return read_tree(document["tree"], condition_table, class_count)


def _read_ensemble(
    ensemble_json: dict[str, Any], condition_table: tuple[SplitConditions, ...], class_count: int
) -> Ensemble:
    aggregation = Aggregation(ensemble_json["combine"])
    weights = read_finite_floats(ensemble_json["weights"])
    base_score = read_finite_floats(ensemble_json["start"])
    is_additive = aggregation is Aggregation.SUM
    node_class_count = 0 if is_additive else class_count
    trees = read_list(
        lambda tree_json: read_tree(tree_json, condition_table, node_class_count), ensemble_json["trees"]
    )
    check_condition(trees, "an ensemble has no trees")
    check_condition(
        class_count or aggregation is not Aggregation.VOTE, "trees vote, though the target is a number"
    )
    score_count = 1 if class_count <= 2 else class_count
    check_condition(
        len(base_score) == (score_count if is_additive else 0), "the base scores do not match the target"
    )
    check_condition(not (is_additive and class_count == 1), "trees add up scores for a single class")
    if weights:
        has_valid_weights = min(weights) > 0 and max(weights) < 1e300
        check_condition(
            not is_additive and len(weights) == len(trees) and has_valid_weights,
            "the weights do not match the trees",
        )
    return Ensemble(
        trees,
        aggregation,
        root=read_leaves(ensemble_json["root"], class_count)[0],
        weights=weights,
        base_score=base_score,
        held_out=read_optional(_read_validation_history, ensemble_json["held_out"]),
        link=_read_link(ensemble_json.get("link"), aggregation, class_count),
    )


def _read_link(link_json: Any, aggregation: Aggregation, class_count: int) -> Link:
    """Return the ensemble's link function. `link_json` is None for one that follows from the target."""
    if link_json is not None:
        check_condition(
            link_json in _STORED_LINKS and aggregation is Aggregation.SUM and not class_count,
            f"the link {link_json!r:.40} does not match the ensemble",
        )
        return Link(link_json)
    if aggregation is not Aggregation.SUM or not class_count:
        return Link.IDENTITY
    return Link.LOGISTIC if class_count == 2 else Link.SOFTMAX


def _read_validation_history(history_json: Any) -> ValidationHistory:
    errors = read_finite_floats(check_type(dict, history_json)["errors"])
    check_condition(errors, "the held-out error is absent")
    return ValidationHistory(read_string(history_json["rows"]), read_string(history_json["measure"]), errors)


def _read_rule_set(
    rule_set_json: dict[str, Any], condition_table: tuple[SplitConditions, ...], class_count: int
) -> RuleSet:
    def get_condition(condition_index: Any) -> Condition:
        return get_by_index(condition_table, condition_index, "test")[0]

    check_condition(class_count, "there are rules, though the target is a number")
    rule_conditions = read_list(
        lambda condition_indices: read_list(get_condition, condition_indices), rule_set_json["conditions"]
    )
    nodes = read_leaves(rule_set_json["nodes"], class_count)
    covered_counts = read_list(read_finite_floats, rule_set_json["covered"])
    check_condition(
        len(rule_conditions) == len(nodes) == len(covered_counts), "the rules do not match their counts"
    )
    check_condition(
        all(rule_conditions[:-1]) and not rule_conditions[-1],
        "the last rule, and no other, must be the default",
    )
    for conditions, rule_class_counts in zip(rule_conditions, covered_counts, strict=True):
        features = {condition.feature for condition in conditions}
        check_condition(len(features) == len(conditions), "a rule tests a feature twice")
        check_condition(
            len(rule_class_counts) == class_count and min(rule_class_counts) >= 0,
            "the counts of a rule do not match the classes",
        )
    rules = tuple(map(Rule, rule_conditions, nodes, covered_counts, strict=True))
    return RuleSet(
        rules,
        read_leaves(rule_set_json["root"], class_count)[0],
        check_type(int, rule_set_json["tree_leaves"]),
    )
