"""The top level of a model's JSON document: format version, limits, schema and metadata.

Documents are untrusted input. A model that `deserialize_model` returns can be printed and compiled, and
contains no text that would reach SQL unquoted.
"""

import json
import re
from array import array
from itertools import accumulate
from typing import Any, NoReturn

from sqltree.errors import SqltreeError
from sqltree.gc_tuning import raise_gc_threshold
from sqltree.model.model_data import CpTableRow, ModelData
from sqltree.model.schema import DataType, Target, Value
from sqltree.model.serialization.bodies import read_body, write_body
from sqltree.model.serialization.conditions import ConditionTableWriter, read_condition_table
from sqltree.model.serialization.features import read_features, write_feature
from sqltree.model.serialization.monitoring import (
    read_calibration,
    read_distributions,
    write_calibration,
    write_distributions,
)
from sqltree.model.serialization.scalars import (
    check_condition,
    check_type,
    read_finite_float,
    read_finite_floats,
    read_list,
    read_number,
    read_optional,
    read_string,
    read_value,
    write_value,
    write_values,
)
from sqltree.model.validation_summary import ValidationSummary, WeightType

FORMAT_NAME = "sqltree-model"
FORMAT_VERSION = 3
MAX_DOCUMENT_BYTES = 100_000_000
MAX_BRACKET_NESTING_DEPTH = 200

# The target's SQL type is written unquoted into a CAST, so only these types are accepted.
_SQL_TYPE_PATTERN = re.compile(
    r"FLOAT|DOUBLE|U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)|DECIMAL(\([0-9]{1,2}, ?[0-9]{1,2}\))?|BOOLEAN|"
    r"VARCHAR|UUID|DATE|TIME|TIMESTAMP(_S|_MS|_NS| WITH TIME ZONE)?"
)
# Translates an opening bracket to the signed byte +1 and a closing bracket to -1.
_BRACKETS_TO_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[{]}"'))


@raise_gc_threshold()
def serialize_model(model: ModelData) -> str:
    """Return `model` as compact, strict JSON. Raise `SqltreeError` if it exceeds `MAX_DOCUMENT_BYTES`."""
    condition_table = ConditionTableWriter(model.features)
    body = write_body(model.body, condition_table)
    document = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "algorithm": model.algorithm,
        "options": model.options,
        "target": _write_target(model.target),
        "label": write_value(model.label),
        "features": [write_feature(feature) for feature in model.features],
        "validation": model.validation and _write_validation_summary(model.validation),
        "calibration": model.calibration and write_calibration(model.calibration),
        "distributions": model.distributions and write_distributions(model.distributions),
        "rows_left_out": model.rows_left_out,
        "columns_left_out": model.columns_left_out,
        "notes": model.notes,
        "subtrees": [_write_cp_table_row(row) for row in model.subtrees],
        "values": condition_table.values,
        "tests": condition_table.entries,
        **body,
    }
    json_text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    if len(json_text) > MAX_DOCUMENT_BYTES:
        raise SqltreeError(
            f"The model takes {len(json_text):,} bytes, and the most that can be saved is {MAX_DOCUMENT_BYTES:,}. "
            "Train it with fewer trees or a higher min_leaf."
        )
    return json_text


def _write_target(target: Target) -> dict[str, object]:
    return {
        "name": target.name,
        "kind": target.data_type,
        "sql_type": target.sql_type,
        "classes": write_values(target.classes),
        "ordered": target.ordered,
        "priors": target.priors,
        "decisions": write_values(target.decisions),
        "payoff": target.payoff,
    }


def _write_validation_summary(summary: ValidationSummary) -> dict[str, object]:
    return {
        "effective_sample_size": summary.effective_sample_size,
        "weight_type": summary.weight_type,
        "key": summary.key,
        "groups_duplicates": summary.groups_duplicates,
        "date": summary.date,
        "weight": summary.weight,
    }


def _write_cp_table_row(row: CpTableRow) -> dict[str, object]:
    return {
        "cp": write_value(row.cp),
        "leaves": row.leaf_count,
        "training_error": write_value(row.training_error),
        "validation_error": write_value(row.validation_error),
        "standard_error": write_value(row.standard_error),
        "chosen": row.is_chosen,
    }


def check_document_size(byte_count: int) -> None:
    """Raise `SqltreeError` if a document of `byte_count` bytes is too large to be a model."""
    if byte_count > MAX_DOCUMENT_BYTES:
        raise SqltreeError(
            f"This is not a sqltree model: it has {byte_count:,} bytes, "
            f"and a model has at most {MAX_DOCUMENT_BYTES:,}."
        )


def parse_json(text: str | bytes) -> Any:
    """Parse `text` as strict JSON. Raise `SqltreeError` if it is invalid, too large or too deeply nested."""
    try:
        check_document_size(len(text))
        if _exceeds_nesting_limit(text.encode() if isinstance(text, str) else text):
            raise SqltreeError(
                f"This is not a sqltree model: it nests more than {MAX_BRACKET_NESTING_DEPTH} levels deep."
            )
        return json.loads(text, parse_constant=_reject_constant)
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise SqltreeError(f"This is not a sqltree model: it is not valid JSON ({error}).") from error


def _exceeds_nesting_limit(text: bytes) -> bool:
    """Return whether the brackets outside the JSON strings of `text` nest deeper than `MAX_BRACKET_NESTING_DEPTH`."""
    text_without_escapes = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    structural_bytes = text_without_escapes.translate(_BRACKETS_TO_DEPTH_CHANGES, _NON_STRUCTURAL_BYTES)
    depth_changes = re.sub(b'"[^"]*"?', b"", structural_bytes.replace(b'""', b""))
    return MAX_BRACKET_NESTING_DEPTH + 1 in accumulate(array("b", depth_changes))


def _reject_constant(token: str) -> NoReturn:
    raise ValueError(f"{token} is not a JSON number")


@raise_gc_threshold()
def deserialize_model(text: str | bytes) -> ModelData:
    """Return the model in the JSON `text`. Raise `SqltreeError` unless it is a valid model of version 2 or 3."""
    document = parse_json(text)
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise SqltreeError(f"This JSON is not a sqltree model: its 'format' is not {FORMAT_NAME!r}.")
    version = document.get("version")
    if version not in (2, FORMAT_VERSION):
        raise SqltreeError(
            f"The model has format version {version!r:.20}, and this sqltree reads versions 2 and "
            f"{FORMAT_VERSION}. Upgrade sqltree, or train the model again."
        )
    try:
        return _read_model(_upgrade_version_2(document) if version == 2 else document)
    except (KeyError, ValueError, OverflowError, RecursionError) as error:
        reason = f"{error} is absent" if isinstance(error, KeyError) else str(error)[:200]
        raise SqltreeError(f"The model is damaged: {reason}. Restore it, or train it again.") from error


def _upgrade_version_2(document: dict[str, Any]) -> dict[str, Any]:
    """Return the version 2 `document` with null for each key that version 3 adds."""
    features = read_list(
        lambda feature_json: check_type(dict, feature_json) | {"derivation": None}, document["features"]
    )
    return document | {"label": None, "features": list(features), "validation": None}


def _read_model(document: dict[str, Any]) -> ModelData:
    target = _read_target(check_type(dict, document["target"]))
    features = read_features(document["features"])
    condition_table = read_condition_table(document["tests"], features, document["values"])
    # Rejects options that could not be serialized again: infinite numbers and unpaired surrogates.
    json.dumps(document["options"], allow_nan=False, ensure_ascii=False).encode()
    return ModelData(
        algorithm=read_string(document["algorithm"]),
        target=target,
        features=features,
        body=read_body(document, condition_table, len(target.classes)),
        options=check_type(dict, document["options"]),
        rows_left_out={
            read_string(reason): check_type(int, row_count)
            for reason, row_count in check_type(dict, document["rows_left_out"]).items()
        },
        columns_left_out={
            read_string(column_name): read_string(reason)
            for column_name, reason in check_type(dict, document["columns_left_out"]).items()
        },
        subtrees=read_list(_read_cp_table_row, document["subtrees"]),
        notes=read_list(read_string, document["notes"]),
        label=read_optional(lambda label_json: _read_label(label_json, target), document["label"]),
        validation=read_optional(_read_validation_summary, document["validation"]),
        calibration=read_calibration(document.get("calibration"), target),
        distributions=read_distributions(document.get("distributions"), features, target),
    )


def _read_target(target_json: dict[str, Any]) -> Target:
    data_type, sql_type = DataType(target_json["kind"]), read_string(target_json["sql_type"])
    check_condition(
        _SQL_TYPE_PATTERN.fullmatch(sql_type), f"{sql_type!r:.40} is not a type that a target can have"
    )
    classes = read_list(lambda value: read_value(value, data_type), target_json["classes"])
    decision_type = data_type if target_json["decisions"] == target_json["classes"] else DataType.TEXT
    decisions = read_list(lambda value: read_value(value, decision_type), target_json["decisions"])
    priors = read_optional(read_finite_floats, target_json["priors"])
    payoff = read_optional(
        lambda payoff_rows: read_list(read_finite_floats, payoff_rows), target_json["payoff"]
    )
    check_condition(len(set(classes)) == len(classes), "a class is listed twice")
    check_condition(priors is None or len(priors) == len(classes), "the priors do not match the classes")
    if payoff is None:
        check_condition(
            decisions == classes, "the decisions are not the classes, and there is no payoff matrix"
        )
    else:
        has_valid_shape = [len(row) for row in payoff] == [len(decisions)] * len(classes)
        check_condition(
            classes and decisions and has_valid_shape,
            "the payoff matrix does not match the classes and decisions",
        )
    is_ordered = check_type(bool, target_json["ordered"])
    return Target(
        read_string(target_json["name"]), data_type, sql_type, classes, is_ordered, priors, decisions, payoff
    )


def _read_label(label_json: Any, target: Target) -> Value:
    label = read_value(label_json, target.data_type)
    check_condition(label in target.classes, f"the label {label!r:.40} is not a class")
    return target.classes[target.classes.index(label)]


def _read_validation_summary(summary_json: Any) -> ValidationSummary:
    effective_sample_size = read_finite_float(check_type(dict, summary_json)["effective_sample_size"])
    check_condition(effective_sample_size > 0, "the effective sample size is not positive")
    return ValidationSummary(
        effective_sample_size=effective_sample_size,
        weight_type=read_optional(WeightType, summary_json["weight_type"]),
        key=read_optional(read_string, summary_json["key"]),
        groups_duplicates=check_type(bool, summary_json["groups_duplicates"]),
        date=read_optional(read_string, summary_json["date"]),
        weight=read_optional(read_string, summary_json["weight"]),
    )


def _read_cp_table_row(row_json: Any) -> CpTableRow:
    return CpTableRow(
        cp=read_number(check_type(dict, row_json)["cp"]),
        leaf_count=check_type(int, row_json["leaves"]),
        training_error=read_number(row_json["training_error"]),
        validation_error=read_optional(read_number, row_json["validation_error"]),
        standard_error=read_optional(read_number, row_json["standard_error"]),
        is_chosen=check_type(bool, row_json["chosen"]),
    )
