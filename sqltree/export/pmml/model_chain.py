"""The PMML MiningModel of an ensemble, or of a single tree with fractional routing."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

from sqltree.export.pmml.elements import make_element, make_field_ref
from sqltree.export.pmml.fields import ModelFields
from sqltree.export.pmml.fractional_routing import iter_stopping_fraction_fields
from sqltree.export.pmml.tree_model import build_tree_model
from sqltree.model.ensemble import Ensemble, Link
from sqltree.model.tree import Node, Tree

# Added to a class's score once for each later class, so that a scorer resolves a tie to the first, as sqltree does.
_TIE_BREAK_OFFSET = 1e-13


def build_model_chain(fields: ModelFields, ensemble: Ensemble) -> Element:
    """Return a PMML MiningModel that sums the trees of `ensemble` into raw scores and applies the link function.

    If the model is a single tree, the chain starts with a TreeModel that outputs the leaf id.
    """
    models, leaf_outputs = [], []
    score_names = [
        f"{fields.field_name_prefix}score_{index}" for index in range(len(ensemble.initial_scores))
    ]
    link_input_names = list(score_names)
    if isinstance(tree := fields.model.body, Tree):
        leaf_name = f"{fields.field_name_prefix}leaf"
        leaf_id_output = fields.make_output_field(leaf_name, "entityId", "string", is_intermediate=True)
        header_elements = [fields.build_mining_schema(), make_element("Output", leaf_id_output)]
        models.append(
            build_tree_model(
                tree,
                header_elements,
                "regression",
                lambda node: make_element("Node", id=node.id, score=0),
            )
        )
        leaf_outputs.append(
            fields.make_output_field("leaf", "transformedValue", "string", make_field_ref(leaf_name))
        )
        link_input_names.append(leaf_name)
    for score_index, score_name in enumerate(score_names):
        score_output = fields.make_output_field(score_name, "predictedValue", "double", is_intermediate=True)
        tree_models = [
            _build_score_term_model(fields, ensemble, tree_index, score_index)
            for tree_index in ensemble.iter_tree_indices(score_index)
        ]
        header_elements = [fields.build_mining_schema(), make_element("Output", score_output)]
        models.append(_build_mining_model("sum", "regression", header_elements, tree_models))
    header_elements = [
        fields.build_mining_schema(with_target=True, input_names=link_input_names),
        fields.build_output(leaf_outputs),
    ]
    models.append(_build_link_model(fields, ensemble, score_names, header_elements))
    return _build_mining_model(
        "modelChain", fields.function_name, [fields.build_mining_schema(with_target=True)], models
    )


def _build_score_term_model(
    fields: ModelFields, ensemble: Ensemble, tree_index: int, score_index: int
) -> Element:
    """Return a regression model for the amount that tree `tree_index` adds to raw score `score_index`."""

    def compute_term(node: Node) -> float:
        return ensemble.compute_score_terms(tree_index, node, fields.target)[score_index]

    tree, schema = ensemble.trees[tree_index], fields.build_mining_schema()
    if not tree.has_fractional_routing:
        return build_tree_model(
            tree, [schema], "regression", lambda node: make_element("Node", score=compute_term(node))
        )
    terminal_fields = iter_stopping_fraction_fields(tree, fields.get_tree_prefix(tree_index))
    regression_table = _build_regression_table(
        0, {name: compute_term(node) for node, name in terminal_fields}
    )
    return make_element("RegressionModel", schema, regression_table, functionName="regression")


def _build_link_model(
    fields: ModelFields, ensemble: Ensemble, score_names: list[str], header_elements: list[Element]
) -> Element:
    """Return a PMML RegressionModel that converts an ensemble's summed tree scores to its prediction.

    It adds the initial scores to the fields `score_names` and applies the link function. `header_elements` are
    its MiningSchema and Output.
    """
    classes = fields.target.classes
    intercepts_and_coefficients = [
        (intercept, {name: 1.0}) for intercept, name in zip(ensemble.initial_scores, score_names, strict=True)
    ]
    if not classes:
        table = _build_regression_table(*intercepts_and_coefficients[0])
        return make_element(
            "RegressionModel",
            *header_elements,
            table,
            functionName="regression",
            normalizationMethod={Link.LOG: "exp", Link.LOGIT: "logit"}.get(ensemble.link, "none"),
        )
    if ensemble.link is Link.LOGISTIC:  # a softmax in which the first class has the score 0
        intercepts_and_coefficients.insert(0, (0.0, {}))
    tables = [
        _build_regression_table(
            intercept + _TIE_BREAK_OFFSET * (len(classes) - 1 - class_index),
            coefficients,
            classes[class_index],
        )
        for class_index, (intercept, coefficients) in enumerate(intercepts_and_coefficients)
    ]
    normalization_method = "simplemax" if ensemble.link is Link.IDENTITY else "softmax"
    return make_element(
        "RegressionModel",
        *header_elements,
        *tables,
        functionName="classification",
        normalizationMethod=normalization_method,
    )


def _build_regression_table(
    intercept: float, coefficients: Mapping[str, float], class_label: object = None
) -> Element:
    """Return a `RegressionTable`. Whole numbers keep their ".0", without which JPMML truncates them to 32 bits."""
    predictors = [
        make_element("NumericPredictor", name=name, coefficient=repr(float(coefficient)))
        for name, coefficient in coefficients.items()
    ]
    return make_element(
        "RegressionTable", *predictors, intercept=repr(float(intercept)), targetCategory=class_label
    )


def _build_mining_model(
    combination_method: str, function_name: str, header_elements: list[Element], models: list[Element]
) -> Element:
    """Return a PMML MiningModel that combines `models` by `combination_method`, "sum" or "modelChain".

    `function_name` is "classification" or "regression". `header_elements`, such as the MiningSchema, precede the
    models.
    """
    segments = [
        make_element("Segment", make_element("True"), model, id=segment_id)
        for segment_id, model in enumerate(models, 1)
    ]
    segmentation = make_element("Segmentation", *segments, multipleModelMethod=combination_method)
    return make_element("MiningModel", *header_elements, segmentation, functionName=function_name)
