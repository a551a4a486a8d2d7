"""Compilation of the columns of `explain`: each row's rule, fallback, feature contributions and top reasons.

A feature's contribution is the change in the node value across its splits on the row's path. The baseline, which
is the value at the root, plus all the contributions equals the explained prediction, probability or raw score.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from sqltree.compile.case_expression import compile_node_mean, compile_node_position, is_terminal_node
from sqltree.compile.forms.selection import ScoringForm, choose_form
from sqltree.compile.missing_values import (
    FallbackTracer,
    compile_ensemble_fallback,
    group_splits_by_feature,
    make_null_text,
)
from sqltree.compile.outputs import get_node_model
from sqltree.compile.predicates import InputResolver, compile_class_predicate
from sqltree.compile.reasons import compile_top_feature_columns, rank_features
from sqltree.compile.scoring_plan import Projection, ScoringPlan, plan_query, plan_tables
from sqltree.compile.table_fallbacks import TableFallbackTracer
from sqltree.compile.tables.exit_table import ExitTable
from sqltree.compile.tables.routing import get_routing_table
from sqltree.model.attribution import compute_path_contributions
from sqltree.model.ensemble import Ensemble, Link
from sqltree.model.model_data import ModelData
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import DataType, Feature
from sqltree.model.tree import Node, Tree
from sqltree.sql.builders import (
    make_array_element,
    make_choice,
    make_column,
    make_double,
    make_double_array,
    make_literal,
)
from sqltree.sql.dialects import Dialect
from sqltree.sql.expressions import combine_terms, make_case


@dataclass(frozen=True)
class ExplanationOptions:
    """The class to explain, the number of top features to report per row, and the rule text of each node."""

    class_index: int | None  # None for each row's predicted class; 0 for regression
    reason_count: int  # of `reason_<rank>` columns
    rule_texts: Mapping[int, str]  # by node id


def compile_explanation(
    model: ModelData,
    dialect: Dialect,
    options: ExplanationOptions,
    resolve_input: InputResolver,
    prefix: str,
    estimate_row_count: Callable[[], int | None],
) -> tuple[ScoringPlan, Projection]:
    """Compile the SQL that explains each row's prediction by its rule, feature contributions and top reasons.

    Return a scoring plan that computes intermediate columns, whose names start with `prefix`, and the expression of
    each output column by name. `estimate_row_count` is as in `choose_form`.
    """
    body, target = model.body, model.target
    split_features = group_splits_by_feature(model.trees)
    features = [feature for feature in model.features if feature in split_features]
    has_contribution_sums = isinstance(body, Ensemble) or body.has_fractional_routing
    summed_classes = _list_summed_classes(model, options) if has_contribution_sums else []
    form = choose_form(
        model,
        dialect,
        allow_joins=True,
        extra_column_count=len(summed_classes) * len(features),
        # The CASE repeats a tree for each sum of contributions, so no number of rows repays it.
        estimate_row_count=(lambda: None) if has_contribution_sums else estimate_row_count,
        traces_fallbacks=isinstance(body, Tree),
    )
    scoring_plan, fallback_text = _plan_explanation(
        model, dialect, resolve_input, prefix, form, summed_classes, features
    )
    outputs = {"prediction": scoring_plan.compile_prediction()}
    if scoring_plan.has_leaf:
        outputs["leaf"] = scoring_plan.compile_leaf()
    if not target.is_regression:
        explained_class = None if options.class_index is None else target.classes[options.class_index]
        outputs["probability"] = scoring_plan.compile_probability(explained_class)
    if scoring_plan.has_leaf:
        rule_texts = [options.rule_texts.get(node.id) for node in get_node_model(model).nodes]
        outputs["rule"] = _compile_text_lookup(scoring_plan, rule_texts)
    if isinstance(body, RuleSet):
        return scoring_plan, outputs
    outputs["fallback"] = fallback_text
    if not has_contribution_sums:
        return scoring_plan, outputs | _compile_contribution_lookups(scoring_plan, options, features)

    projections: list[Projection] = []
    prediction_column = f"{prefix}prediction"
    if options.class_index is None:
        projections.append({prediction_column: outputs["prediction"]})
        outputs["prediction"] = make_column(prediction_column)
    baseline, contributions = _compile_contribution_sums(
        scoring_plan, options, features, prediction_column, prefix
    )
    baseline_column = f"{prefix}baseline"
    contribution_columns = {
        feature: f"{prefix}contribution_{feature_index}" for feature_index, feature in enumerate(features)
    }
    contribution_projection = {baseline_column: baseline} | dict(
        zip(contribution_columns.values(), contributions, strict=True)
    )
    if isinstance(body, Ensemble) and body.link is not Link.IDENTITY:
        outputs["score"] = combine_terms(exp.Add, [make_column(name) for name in contribution_projection])
    outputs["baseline"] = make_column(baseline_column)
    for feature, column_name in contribution_columns.items():
        outputs[f"contribution_{feature.name}"] = make_column(column_name)
    ranking_projections, reason_outputs = compile_top_feature_columns(
        model, contribution_columns, options.reason_count, prefix
    )
    return scoring_plan.append_projections(
        [*projections, contribution_projection, *ranking_projections]
    ), outputs | reason_outputs


def _list_summed_classes(model: ModelData, options: ExplanationOptions) -> Sequence[int]:
    """Return the indices of the classes whose contributions are summed. Those of two classes differ only in sign."""
    if options.class_index is not None:
        return [options.class_index]
    return [1] if len(model.target.classes) == 2 else range(len(model.target.classes))


def _plan_explanation(
    model: ModelData,
    dialect: Dialect,
    resolve_input: InputResolver,
    prefix: str,
    form: ScoringForm,
    summed_classes: Sequence[int],
    features: Sequence[Feature],
) -> tuple[ScoringPlan, exp.Expr]:
    """Return the scoring plan of an explanation, and SQL for the text of a row's fallback.

    A plan in a table form has a column for the contribution of each of `features` to each of `summed_classes`.
    """
    node_sums = (
        {} if form is ScoringForm.CASE else _compute_node_contributions(model, summed_classes, features)
    )
    if isinstance(model.body, Tree):
        tracer = (
            FallbackTracer(model, dialect, resolve_input, prefix)
            if form is ScoringForm.CASE
            else TableFallbackTracer(model, dialect, resolve_input, prefix, node_sums)
        )
        return tracer.plan, tracer.compile_fallback_text()
    if form is ScoringForm.CASE:
        plan = plan_query(model, dialect, resolve_input, prefix, with_leaf_columns=True, form=form)
    else:
        routing = get_routing_table(model)
        contributions = ExitTable(routing.compute_exit_columns(node_sums))
        plan = plan_tables(model, dialect, resolve_input, prefix, form, routing, contributions)
    return plan, compile_ensemble_fallback(model.trees, resolve_input)


def _compute_node_contributions(
    model: ModelData, class_indices: Sequence[int], features: Sequence[Feature]
) -> dict[str, NDArray[np.float64]]:
    """Return, by column name, the contribution of each of `features` to each class at each of the model's nodes."""
    columns = {}
    for class_index in class_indices:
        contributions_by_tree = [
            compute_path_contributions(tree, _make_value_getter(model, tree_index, class_index))
            for tree_index, tree in enumerate(model.trees)
        ]
        for feature_index, feature in enumerate(features):
            columns[_name_contribution_sum(class_index, feature_index)] = np.concatenate(
                [
                    contributions.get(feature, np.zeros(len(tree.nodes)))
                    for tree, contributions in zip(model.trees, contributions_by_tree, strict=True)
                ]
            )
    return columns


def _name_contribution_sum(class_index: int, feature_index: int) -> str:
    return f"contribution_sum_{class_index}_{feature_index}"


def _compile_contribution_lookups(
    plan: ScoringPlan, options: ExplanationOptions, features: Sequence[Feature]
) -> Projection:
    """Return SQL, by output name, for the root's value (baseline), each feature's contribution and the top features'
    names.

    The model must be a tree in which every row ends at one node. The outputs depend only on that node, so they are
    computed here for each node and looked up by the leaf id.
    """
    model, tree = plan.model, plan.model.tree
    class_indices = [
        model.target.choose_decision(node.estimate) if options.class_index is None else options.class_index
        for node in tree.nodes
    ]
    contributions_by_class = {
        class_index: compute_path_contributions(tree, _make_value_getter(model, 0, class_index))
        for class_index in set(class_indices)
    }
    node_contributions = [
        {feature: contributions_by_class[class_index][feature][node_id] for feature in features}
        for node_id, class_index in enumerate(class_indices)
    ]

    def compile_lookup(node_values: list[float]) -> exp.Expr:
        if len(set(node_values)) == 1:
            return make_double(node_values[0])
        return _compile_tree_value(plan, 0, node_values)

    outputs = {"baseline": compile_lookup([tree.root.estimate[index] for index in class_indices])}
    for feature in features:
        node_values = [contributions[feature] for contributions in node_contributions]
        outputs[f"contribution_{feature.name}"] = compile_lookup(node_values)
    feature_rankings = [rank_features(model, contributions) for contributions in node_contributions]
    for rank in range(options.reason_count):
        node_feature_names = [
            feature_names[rank] if rank < len(feature_names) else None for feature_names in feature_rankings
        ]
        outputs[f"reason_{rank + 1}"] = _compile_text_lookup(plan, node_feature_names)
    return outputs


def _compile_contribution_sums(
    plan: ScoringPlan,
    options: ExplanationOptions,
    features: Sequence[Feature],
    prediction_column: str,
    prefix: str,
) -> tuple[exp.Expr, list[exp.Expr]]:
    """Return SQL for the model's output before any split (the baseline), and for the contribution of each of
    `features`.

    This handles models in which a row can end at several nodes, such as ensembles. If `options.class_index` is None,
    the explained class is the one in the column `prediction_column`.
    """
    model, target = plan.model, plan.model.target

    def select_by_prediction(class_values: Sequence[exp.Expr]) -> exp.Expr:
        case_arms = [
            (compile_class_predicate(target, class_index, prediction_column), class_value)
            for class_index, class_value in enumerate(class_values[:-1])
        ]
        return make_case(case_arms, class_values[-1])

    class_indices = range(len(target.classes)) if options.class_index is None else [options.class_index]
    if len(class_indices) == 2:  # the contributions to the two classes differ only in sign
        contributions = [
            combine_terms(exp.Mul, [select_by_prediction([make_double(-1), make_double(1)]), contribution])
            for contribution in _compile_class_contributions(plan, 1, features, prefix)
        ]
    else:
        contributions_by_class = [
            _compile_class_contributions(plan, class_index, features, prefix) for class_index in class_indices
        ]
        contributions = [
            select_by_prediction(class_values) for class_values in zip(*contributions_by_class, strict=True)
        ]
    baseline = select_by_prediction(
        [make_double(_compute_baseline(model, class_index)) for class_index in class_indices]
    )
    return baseline, contributions


def _compile_class_contributions(
    plan: ScoringPlan, class_index: int, features: Sequence[Feature], prefix: str
) -> list[exp.Expr]:
    """Return one SQL expression for each of `features`: its contribution to class `class_index`, summed over all
    trees. The names of the columns of `plan` start with `prefix`.
    """
    if plan.form is not ScoringForm.CASE:
        return [
            make_column(prefix + _name_contribution_sum(class_index, index)) for index in range(len(features))
        ]
    terms_by_feature: dict[Feature, list[exp.Expr]] = {feature: [] for feature in features}
    for tree_index, tree in enumerate(plan.model.trees):
        get_value = _make_value_getter(plan.model, tree_index, class_index)
        for feature, node_values in compute_path_contributions(tree, get_value).items():
            if any(node_values):
                terms_by_feature[feature].append(_compile_tree_value(plan, tree_index, node_values))
    return [combine_terms(exp.Add, terms_by_feature[feature] or [make_double(0)]) for feature in features]


def _compile_tree_value(plan: ScoringPlan, tree_index: int, node_values: Sequence[float]) -> exp.Expr:
    """Return SQL for `node_values[id]`, where id is the node at which a row ends in the tree at `tree_index`.

    A row that goes down several branches gets the weighted mean over its nodes.
    """
    tree, leaf_column = plan.model.trees[tree_index], plan.leaf_columns.get(tree_index)
    if tree.has_fractional_routing or leaf_column is None:
        return compile_node_mean(tree, lambda node: node_values[node.id], plan.resolve_input, leaf_column)
    # One array constant is much faster to render and parse than one literal per node.
    end_node_values = [
        node_value if is_terminal_node(node) else 0.0
        for node, node_value in zip(tree.nodes, node_values, strict=True)
    ]
    return make_array_element(make_double_array(end_node_values), compile_node_position(leaf_column))


def _compile_text_lookup(plan: ScoringPlan, node_texts: Sequence[str | None]) -> exp.Expr:
    """Return a SQL expression for `node_texts[leaf id]`, reading the id from the leaf column of `plan`."""
    assert plan.leaf_column
    return make_choice([_make_text(text) for text in node_texts], compile_node_position(plan.leaf_column))


def _make_value_getter(model: ModelData, tree_index: int, class_index: int) -> Callable[[Node], float]:
    """Return a function that maps a node of the tree at `tree_index` to its value for the class `class_index`.

    The value is the node's estimate in a single tree, and its term of the raw score in an ensemble.
    """
    body = model.body
    if not isinstance(body, Ensemble):
        return lambda node: node.estimate[class_index]
    return lambda node: _get_class_score(
        body, body.compute_score_terms(tree_index, node, model.target), class_index
    )


def _get_class_score(ensemble: Ensemble, scores: Sequence[float], class_index: int) -> float:
    """Return the item of `scores` for the class at `class_index`.

    A binary logistic ensemble has a single score, the log odds of class 1, which is negated for class 0.
    """
    if ensemble.link is Link.LOGISTIC:
        return scores[0] if class_index else -scores[0]
    return scores[class_index]


def _compute_baseline(model: ModelData, class_index: int) -> float:
    """Return the model's output for class `class_index` before any split: the base score plus each root's value."""
    body = model.body
    base_score = (
        _get_class_score(body, body.initial_scores, class_index) if isinstance(body, Ensemble) else 0.0
    )
    return base_score + sum(
        _make_value_getter(model, tree_index, class_index)(tree.root)
        for tree_index, tree in enumerate(model.trees)
    )


def _make_text(text: str | None) -> exp.Expr:
    return make_null_text() if text is None else make_literal(text, DataType.TEXT)
