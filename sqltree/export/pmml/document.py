"""The PMML document: its data dictionary, and a TreeModel, a RuleSetModel or a MiningModel that sums trees."""

from functools import partial
from xml.etree.ElementTree import Element, indent, tostring

from sqltree.export.pmml.derivations import iter_feature_fields
from sqltree.export.pmml.elements import get_pmml_type, make_element, make_export_error
from sqltree.export.pmml.fields import ModelFields
from sqltree.export.pmml.fractional_routing import iter_derived_fields
from sqltree.export.pmml.model_chain import build_model_chain
from sqltree.export.pmml.predicates import build_predicate, combine_predicates
from sqltree.export.pmml.tree_model import build_tree_model
from sqltree.model.ensemble import Aggregation, Ensemble
from sqltree.model.model_data import ModelData, check_no_related_tables
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import InputColumn, Target, format_value
from sqltree.model.tree import Node, Tree


def export_pmml(model: ModelData) -> str:
    """Return `model` as a PMML 4.4 document. Raise `SqltreeError` if PMML cannot represent it exactly."""
    check_no_related_tables(model, "PMML")
    fields = ModelFields(model)
    data_fields = [
        _build_target_field(model.target, fields.label_type),
        *map(_build_input_field, model.used_input_columns),
    ]
    derived_fields = list(iter_feature_fields(model.used_features))
    for tree_index, tree in enumerate(model.trees):
        if tree.has_fractional_routing:
            derived_fields += iter_derived_fields(tree, fields.get_tree_prefix(tree_index))
    document = make_element(
        "PMML",
        make_element("Header", make_element("Application", name="sqltree"), description=model.algorithm),
        make_element("DataDictionary", *data_fields, numberOfFields=len(data_fields)),
        *([make_element("TransformationDictionary", *derived_fields)] if derived_fields else []),
        _build_model_element(fields),
        xmlns="http://www.dmg.org/PMML-4_4",
        version="4.4",
    )
    indent(document, " ")
    # An XML parser would read an unescaped carriage return as a line feed.
    xml_text = tostring(document, encoding="unicode").replace("\r", "&#13;")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{xml_text}'


def _build_target_field(target: Target, pmml_type: str) -> Element:
    label_elements = [
        make_element("Value", value=label) for label in dict.fromkeys(target.classes + target.decisions)
    ]
    optype = "categorical" if label_elements else "continuous"
    return make_element("DataField", *label_elements, name=target.name, optype=optype, dataType=pmml_type)


def _build_input_field(column: InputColumn) -> Element:
    """Return the `DataField` for `column`. It lists no valid values, since the splits route unseen categories."""
    data_type = column.data_type
    missing_values = [make_element("Value", value="NaN", property="missing")] if data_type.is_numeric else []
    return make_element(
        "DataField",
        *missing_values,
        name=column.name,
        optype="continuous" if data_type.is_numeric or data_type.is_temporal else "categorical",
        dataType=get_pmml_type(data_type),
    )


def _build_model_element(fields: ModelFields) -> Element:
    """Return the document's RuleSetModel, TreeModel or MiningModel element."""
    body = fields.model.body
    if isinstance(body, RuleSet):
        return _build_rule_set_model(fields, body)
    if isinstance(body, Tree) and not body.has_fractional_routing:
        header_elements = [
            fields.build_mining_schema(with_target=True),
            fields.build_output([fields.make_leaf_output()]),
        ]
        return build_tree_model(
            body, header_elements, fields.function_name, partial(_build_scored_node, fields)
        )
    if fields.target.payoff is not None:
        raise make_export_error(
            "PMML predicts the most probable class wherever it combines leaves, and the model decides by "
            "a loss or profit matrix",
            "Leave the matrix out",
        )
    ensemble = body if isinstance(body, Ensemble) else Ensemble((body,), Aggregation.MEAN, body.root)
    return build_model_chain(fields, ensemble)


def _build_scored_node(fields: ModelFields, node: Node, tag: str = "Node") -> Element:
    """Return an element with the id, prediction, row count and class distribution of `node`."""
    distribution = [
        make_element("ScoreDistribution", value=label, recordCount=class_count, probability=probability)
        for label, class_count, probability in zip(
            fields.target.classes, node.class_counts, node.estimate, strict=False
        )
    ]
    prediction = fields.model.get_prediction(node)
    return make_element(tag, *distribution, id=node.id, score=prediction, recordCount=node.row_count)


def _build_rule_set_model(fields: ModelFields, rule_set: RuleSet) -> Element:
    target, leaf_output, rule_elements = fields.target, fields.make_leaf_output(), []
    for rule in rule_set.rules:
        class_probabilities = rule.node.estimate
        confidence = (
            class_probabilities[target.choose_decision(class_probabilities)]
            if target.decisions_are_classes
            else max(class_probabilities)
        )
        rule_element = _build_scored_node(fields, rule.node, "SimpleRule")
        rule_element.insert(
            0, combine_predicates("and", [build_predicate(condition) for condition in rule.conditions])
        )
        rule_element.set("confidence", format_value(confidence))
        rule_elements.append(rule_element)
    class_outputs = [
        _build_rule_probability_output(fields, rule_set, class_index, leaf_output.attrib["name"])
        for class_index in range(len(target.classes))
    ]
    return make_element(
        "RuleSetModel",
        fields.build_mining_schema(with_target=True),
        fields.build_output([leaf_output], class_outputs),
        make_element("RuleSet", make_element("RuleSelectionMethod", criterion="firstHit"), *rule_elements),
        functionName=fields.function_name,
    )


def _build_rule_probability_output(
    fields: ModelFields, rule_set: RuleSet, class_index: int, rule_id_field: str
) -> Element:
    """Return an `OutputField` for the probability of class `class_index`, looked up by the id of the rule that
    fired.

    `rule_id_field` names the field with that id. The lookup is needed because PMML engines report only a rule's
    confidence.
    """
    rows = [
        make_element(
            "row",
            make_element("rule", text=str(node.id)),
            make_element("p", text=format_value(node.estimate[class_index])),
        )
        for node in rule_set.nodes
    ]
    lookup_element = make_element(
        "MapValues",
        make_element("FieldColumnPair", field=rule_id_field, column="rule"),
        make_element("InlineTable", *rows),
        outputColumn="p",
        dataType="double",
    )
    name = f"probability_{format_value(fields.target.classes[class_index])}"
    return fields.make_output_field(name, "transformedValue", "double", lookup_element)
