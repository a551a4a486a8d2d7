"""The input and output fields of a PMML model element."""

from collections.abc import Sequence
from functools import cached_property
from xml.etree.ElementTree import Element

from sqltree.compile.naming import deduplicate_name, find_unused_prefix
from sqltree.export.pmml.elements import get_pmml_type, make_apply, make_element, make_field_ref
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, format_value


class ModelFields:
    """Builds the `MiningSchema` and `Output` elements of `model`. No generated name collides with its columns."""

    def __init__(self, model: ModelData) -> None:
        self.model, self.target = model, model.target
        self.function_name = "regression" if model.target.is_regression else "classification"
        column_names = [model.target.name, *(feature.name for feature in model.features)]
        column_names += [column.name for column in model.input_columns]
        self._used_names = {name.lower() for name in column_names}
        self.field_name_prefix = find_unused_prefix(self._used_names)

    @cached_property
    def label_type(self) -> str:
        """The PMML data type of the prediction."""
        target = self.target
        if target.is_regression:
            return "double"
        if target.decisions_are_classes and target.data_type is DataType.INTEGER:
            return "integer" if all(abs(int(label)) < 2**31 for label in target.classes) else "string"
        if target.decisions_are_classes and target.data_type in (DataType.BOOLEAN, DataType.FLOAT):
            return get_pmml_type(target.data_type)
        return "string"

    def get_tree_prefix(self, tree_index: int) -> str:
        """Return the start of the names of the derived fields of the tree at `tree_index`."""
        return f"{self.field_name_prefix}{tree_index}_"

    def build_mining_schema(
        self, with_target: bool = False, input_names: Sequence[str] | None = None
    ) -> Element:
        """Return a PMML `MiningSchema` element that lists `input_names`, and also the target if `with_target`.

        `input_names` defaults to the columns that the model reads.
        """
        if input_names is None:
            input_names = [column.name for column in self.model.used_input_columns]
        mining_fields = [make_element("MiningField", name=name) for name in input_names]
        if with_target:
            mining_fields.insert(0, make_element("MiningField", name=self.target.name, usageType="target"))
        return make_element("MiningSchema", *mining_fields)

    def make_output_field(
        self,
        name: str,
        result_feature: str,
        pmml_type: str,
        expression: Element | None = None,
        *,
        class_label: object = None,
        is_intermediate: bool = False,
    ) -> Element:
        """Return a PMML `OutputField` that reports `result_feature`, such as "predictedValue" or "probability".

        `name` gets a suffix if it is already in use. `expression` computes a "transformedValue", `class_label`
        selects the class of a probability, and `is_intermediate` keeps the field out of the final results.
        """
        return make_element(
            "OutputField",
            *([] if expression is None else [expression]),
            name=deduplicate_name(name, self._used_names),
            optype="continuous" if pmml_type == "double" else "categorical",
            dataType=pmml_type,
            feature=result_feature,
            value=class_label,
            isFinalResult=False if is_intermediate else None,
        )

    def make_leaf_output(self) -> Element:
        return self.make_output_field("leaf", "entityId", "string")

    def build_output(self, leaf_outputs: Sequence[Element], class_outputs: Sequence[Element] = ()) -> Element:
        """Return the PMML `Output` element: the prediction, the leaf-id fields `leaf_outputs`, and any probabilities.

        `class_outputs`, if given, has a field for each class that replaces the probability the PMML engine would
        compute.
        """
        target = self.target
        output_fields = [
            self.make_output_field("prediction", "predictedValue", self.label_type),
            *leaf_outputs,
        ]
        if target.is_regression:
            return make_element("Output", *output_fields)
        class_probability_fields = class_outputs or [
            self.make_output_field(
                f"probability_{format_value(label)}", "probability", "double", class_label=label
            )
            for label in target.classes
        ]
        if self.model.label is not None:
            label_output = class_probability_fields[target.classes.index(self.model.label)]
            label_field_ref = make_field_ref(label_output.attrib["name"])
            probability_field = self.make_output_field(
                "probability", "transformedValue", "double", label_field_ref
            )
        elif class_outputs:
            probability_field = self.make_output_field("probability", "confidence", "double")
        elif target.decisions_are_classes:
            probability_field = self.make_output_field("probability", "probability", "double")
        else:
            max_probability_expression = make_apply(
                "max", *(make_field_ref(output.attrib["name"]) for output in class_probability_fields)
            )
            probability_field = self.make_output_field(
                "probability", "transformedValue", "double", max_probability_expression
            )
        return make_element("Output", *output_fields, *class_probability_fields, probability_field)
