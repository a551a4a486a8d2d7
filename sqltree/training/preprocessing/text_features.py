"""Decide which columns of a text file are codes, and record the cleaning of text that scoring must repeat."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sqltree.engines.base import Engine
from sqltree.model.schema import DataType, Feature, TextNormalization
from sqltree.sources.coercion import parse_text_columns, replace_columns
from sqltree.sources.source import Source
from sqltree.training.preprocessing.columns import ColumnRoles


def parse_categorical_codes(engine: Engine, source: Source, options: Mapping[str, Any]) -> Source:
    """Return `source` with the columns of the option `categorical` read as text where numbers would lose categories.

    That is where a text file has two spellings of a number, such as 250.1 and 250.10, or words among numbers. The
    column names in `options` must be resolved. Any other source is returned unchanged.
    """
    if not (text_columns := source.text_columns):
        return source
    names = [name for name in options.get("categorical", ()) if name in text_columns.inferred_types]
    code_names = text_columns.find_merging_columns(engine, names) | {
        name for name in names if text_columns.inferred_types[name].unparsable_value is not None
    }
    return parse_text_columns(engine, source, dict.fromkeys(code_names, DataType.TEXT))


def normalize_text_columns(
    engine: Engine, source: Source, roles: ColumnRoles
) -> tuple[Source, list[Feature]]:
    """Return `source` without the padding of its CHAR(n) features and target, and the features of `roles`.

    Each feature gets the text normalizations that this function or the file's reader applies to some of its values.
    """
    names = [feature.name for feature in roles.features if feature.data_type is DataType.TEXT]
    if text_columns := source.text_columns:
        file_names = [name for name in names if name in text_columns.inferred_types]
        normalizations = text_columns.find_applied_normalizations(engine, file_names)
    else:
        dialect, padded_names = engine.dialect, engine.find_padded_columns(source.sql)
        normalizations = {name: (TextNormalization.TRIM,) for name in names if name in padded_names}
        replacements = {
            name: dialect.normalize_text(dialect.quote_identifier(name), column_normalizations)
            for name, column_normalizations in normalizations.items()
        }
        if roles.target.name in padded_names:
            replacements[roles.target.name] = f"RTRIM({dialect.quote_identifier(roles.target.name)})"
        source = replace_columns(engine, source, replacements)
    return source, [
        replace(feature, text_normalizations=normalizations.get(feature.name, ()))
        for feature in roles.features
    ]
