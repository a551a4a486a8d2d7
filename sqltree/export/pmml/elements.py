"""Constructors for PMML's XML elements, and conversion of data types and values to PMML."""

import math
import re
import sys
from decimal import Decimal
from xml.etree.ElementTree import Element

from sqltree.errors import SqltreeError
from sqltree.model.schema import DataType, Feature, Value, format_value

_INVALID_XML_CHARACTER_PATTERN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_FINITE_TEMPORAL_PATTERN = re.compile(r"\d{4}-\d\d-\d\d( [\d:.]+)?|\d\d:[\d:.]+")
_PMML_TYPES = {
    DataType.BOOLEAN: "boolean",
    DataType.TEXT: "string",
    DataType.DATE: "date",
    DataType.TIME: "time",
}


def make_element(tag: str, *children: Element, text: str | None = None, **attributes: object) -> Element:
    """Return an XML element. Attribute values are converted to text, and those that are None are omitted."""
    attribute_texts = {
        name: format_value(attribute_value)
        for name, attribute_value in attributes.items()
        if attribute_value is not None
    }
    for attribute_value in attribute_texts.values():
        if _INVALID_XML_CHARACTER_PATTERN.search(attribute_value):
            raise make_export_error(
                f"XML has no way to write the control character in {attribute_value!r}", "Remove it"
            )
    element = Element(tag, attribute_texts)
    element.extend(children)
    element.text = text
    return element


def make_apply(function: str, *arguments: Element) -> Element:
    """Return an `Apply` element, which calls PMML's built-in `function`."""
    return make_element("Apply", *arguments, function=function)


def make_field_ref(name: str) -> Element:
    return make_element("FieldRef", field=name)


def make_constant(text: str, pmml_type: str) -> Element:
    return make_element("Constant", text=text, dataType=pmml_type)


def make_double_constant(value: float) -> Element:
    return make_constant(format_value(value), "double")


def make_export_error(reason: str, remedy: str) -> SqltreeError:
    """Return the error for a model that PMML cannot represent exactly."""
    return SqltreeError(
        f"The model cannot be written exactly as PMML: {reason}. {remedy} and train again, or export SQL."
    )


def get_pmml_type(data_type: DataType) -> str:
    """Return PMML's `dataType` name for `data_type`.

    Integers become doubles, since a PMML engine's integers may have only 32 bits.
    """
    return "double" if data_type.is_numeric else _PMML_TYPES.get(data_type, "dateTime")


def _count_digits(value: Decimal) -> int:
    """Return the number of significant digits, counting the zeros at the end of an integer."""
    return max(len(value.normalize().as_tuple().digits), value.adjusted() + 1)


def format_compared_value(value: Value, feature: Feature) -> str:
    """Return the PMML text of a threshold or category of `feature`. Raise `SqltreeError` if it would be inexact."""
    if isinstance(value, float) and math.isinf(value):
        return "INF" if value > 0 else "-INF"
    if isinstance(value, int | Decimal) and _count_digits(Decimal(value)) > sys.float_info.dig:
        raise make_export_error(
            f"scorers compare {feature.name!r} as a double, which cannot tell {value} from its neighbours",
            "Cast the column to DOUBLE",
        )
    if not feature.data_type.is_temporal:
        return format_value(value)
    if not _FINITE_TEMPORAL_PATTERN.fullmatch(str(value)):
        raise make_export_error(
            f"it has no {feature.data_type} {value!r}", f"Take such values out of {feature.name!r}"
        )
    date_or_time_text, _, time_of_day = str(value).partition(" ")
    if feature.data_type in (DataType.DATE, DataType.TIME):
        return date_or_time_text
    return f"{date_or_time_text}T{time_of_day or '00:00:00'}"
