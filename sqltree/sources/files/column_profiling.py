"""Querying a file's text columns for the formats that their values match, from which their types are inferred.

A type is inferred from the first rows and then verified against all rows.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress, pairwise

from sqltree.engines.base import Engine
from sqltree.errors import make_not_found_error
from sqltree.sources.files.options import File
from sqltree.sources.files.text_columns import TextColumns, build_cell_sql, replace_columns_sql
from sqltree.sources.files.type_inference import (
    InferredType,
    TextProfile,
    TypeInferrer,
    ValueGroup,
)
from sqltree.sources.files.value_formats import (
    BASE_FORMATS,
    COMMA_FLOAT,
    NA_VALUES,
    POINT_FLOAT,
    RESEMBLES_DATE,
    UNAMBIGUOUS_FORMATS,
    ValueFormat,
    build_na_to_null_sql,
)
from sqltree.sql.dialects import EMBEDDED_DIALECT

_INFERENCE_SAMPLE_ROW_COUNT = 1000


def infer_column_types(
    engine: Engine, file: File, raw_sql: str, names: Sequence[str], delimiter: str = ","
) -> TextColumns:
    """Infer the types of the text columns `names` of the relation `raw_sql`, using the options of `file`.

    A semicolon `delimiter` makes the comma the default decimal mark.
    """
    cell_sql_by_column = {name: build_cell_sql(name, file.na) for name in names if file.na}
    cells_sql = replace_columns_sql(raw_sql, cell_sql_by_column)
    forced_text_names = _resolve_text_option(file, names)
    inferrer = TypeInferrer(file, default_decimal_mark="," if delimiter == ";" else ".")
    detected_types = _infer_and_verify_types(
        engine, inferrer, cells_sql, [name for name in names if name not in forced_text_names]
    )
    inferred_types = {name: detected_types.get(name, InferredType()) for name in names}
    return TextColumns(raw_sql, inferred_types, tuple(file.na))


def is_data_row(engine: Engine, text_columns: TextColumns, fields: Mapping[str, str]) -> bool:
    """Return whether `fields`, a header's text by column name, could be one more row of `text_columns`.

    That is so if each field of a typed column is a number or has that column's format. With no typed column, each field
    must occur in its column. Consecutive integers, such as years, are taken to be names.
    """
    typed_fields = {
        name: (text.strip(), value_format)
        for name, text in fields.items()
        if (value_format := text_columns.inferred_types[name].value_format)
    }
    if not typed_fields:
        occurrence_tests = ", ".join(
            f"bool_or({EMBEDDED_DIALECT.quote_identifier(name)} = {EMBEDDED_DIALECT.quote_string(text)})"
            for name, text in fields.items()
        )
        return all(engine.fetch_all(f"SELECT {occurrence_tests} FROM {text_columns.raw_sql}")[0])
    integers = [int(text) for text in fields.values() if text.isdecimal()]
    if len(integers) >= max(len(typed_fields), 2) and all(
        second == first + 1 for first, second in pairwise(integers)
    ):
        return False
    field_tests = [
        " OR ".join(
            field_format.build_match_sql(EMBEDDED_DIALECT.quote_string(text))
            for field_format in (value_format, POINT_FLOAT)
        )
        for text, value_format in typed_fields.values()
        if text not in NA_VALUES
    ]
    return bool(field_tests) and all(engine.fetch_all(f"SELECT {test}") == [(True,)] for test in field_tests)


def _resolve_text_option(file: File, names: Sequence[str]) -> set[str]:
    """Return the columns among `names` that the option `file.text` forces to remain text, ignoring case.

    Raise SqltreeError if the option lists a column that is not in `names`.
    """
    names_by_lowercase = {name.lower(): name for name in names}
    for name in file.text:
        if name.lower() not in names_by_lowercase:
            raise make_not_found_error("column", name, names, f"the file {file.name!r}")
    return {names_by_lowercase[name.lower()] for name in file.text}


def _infer_and_verify_types(
    engine: Engine, inferrer: TypeInferrer, raw_sql: str, names: Sequence[str]
) -> dict[str, InferredType]:
    """Return the inferred type of each of the text columns `names` in the relation `raw_sql`.

    Types are inferred from the first rows. A column whose type cannot be confirmed cheaply is inferred again from all
    rows.
    """
    sample_sql = f"(FROM {raw_sql} LIMIT {_INFERENCE_SAMPLE_ROW_COUNT})"
    profiles = _profile_columns(engine, inferrer, sample_sql, names)
    inferrer = inferrer.detect_decimal_marks(profiles)
    inferred_types = {name: inferrer.infer_type(name, profile) for name, profile in profiles.items()}
    if not names or engine.fetch_all(f"SELECT count(*) FROM {sample_sql}") != [
        (_INFERENCE_SAMPLE_ROW_COUNT,)
    ]:
        return inferred_types
    # Text needs no verification, unless it is one value, which may be the NA marker of a numeric column.
    confirmed_names = {
        name
        for name, inferred_type in inferred_types.items()
        if inferred_type.value_format is None
        and not inferred_type.ambiguity
        and profiles[name].distinct_count > 1
    }
    confirmed_names |= _verify_common_formats(engine, raw_sql, inferred_types)
    if unconfirmed_names := [name for name in names if name not in confirmed_names]:
        profiles |= _profile_columns(engine, inferrer, raw_sql, unconfirmed_names)
        inferrer = inferrer.detect_decimal_marks(profiles)
        inferred_types |= {name: inferrer.infer_type(name, profiles[name]) for name in unconfirmed_names}
    return inferred_types


def _verify_common_formats(
    engine: Engine, raw_sql: str, inferred_types: Mapping[str, InferredType]
) -> set[str]:
    """Return the names of the text columns of `raw_sql` in which every row matches the format in `inferred_types`.

    Only plain number, boolean and ISO date formats are checked, which is far cheaper than testing all formats.
    """
    check_sql_by_column = {}
    for name, inferred_type in inferred_types.items():
        value_format = inferred_type.value_format
        if value_format and value_format in (*UNAMBIGUOUS_FORMATS, POINT_FLOAT, COMMA_FLOAT):
            cell_sql = EMBEDDED_DIALECT.quote_identifier(name)
            is_valid_sql = f"{cell_sql} IS NULL OR {value_format.build_match_sql(cell_sql)}"
            if not inferred_type.is_clean:
                is_valid_sql = (
                    f"CASE WHEN {is_valid_sql} OR {build_na_to_null_sql(cell_sql)} IS NULL THEN true "
                    f"ELSE {value_format.build_match_sql(f'trim({cell_sql})')} END"
                )
            check_sql_by_column[name] = f"bool_and({is_valid_sql})"
    if not check_sql_by_column:
        return set()
    [check_results] = engine.fetch_all(f"SELECT {', '.join(check_sql_by_column.values())} FROM {raw_sql}")
    return set(compress(check_sql_by_column, check_results))


def _profile_columns(
    engine: Engine, inferrer: TypeInferrer, relation_sql: str, names: Sequence[str]
) -> dict[str, TextProfile]:
    """Return, for each of the text columns `names`, its distinct values grouped by the formats that they match.

    Planning the tests for all date formats takes longer than reading a small file, so they run in a second query, on
    only the columns that contain something like a date.
    """
    first_pass_formats = (*BASE_FORMATS, RESEMBLES_DATE, *inferrer.user_date_formats)
    profiles = _fetch_profiles(engine, first_pass_formats, relation_sql, names)
    date_like_column_names = [
        name for name, profile in profiles.items() if profile.count_matches(RESEMBLES_DATE)
    ]
    return profiles | _fetch_profiles(
        engine, (*BASE_FORMATS, *inferrer.date_formats), relation_sql, date_like_column_names
    )


def _fetch_profiles(
    engine: Engine, formats: Sequence[ValueFormat], relation_sql: str, names: Sequence[str]
) -> dict[str, TextProfile]:
    """Return, for each of the text columns `names`, its distinct values grouped by which of `formats` they match.

    One query on `relation_sql` covers all the columns.
    """
    if not names:
        return {}
    column_list = ", ".join(map(EMBEDDED_DIALECT.quote_identifier, names))
    cells_query = (
        f"SELECT DISTINCT unnest(range({len(names)})) AS column_index, unnest([{column_list}]) AS cell "
        f"FROM {relation_sql}"
    )
    values_query = (
        f"SELECT column_index, cell, {build_na_to_null_sql('cell')} AS trimmed FROM ({cells_query})"
    )
    match_list = ", ".join(value_format.build_match_sql("trimmed") for value_format in formats)
    value_groups_by_column, padded_or_na_column_indices = defaultdict(list), set()
    for column_index, format_match_flags, distinct_count, example, is_clean in engine.fetch_all(
        f"SELECT column_index, CASE WHEN trimmed IS NOT NULL THEN [{match_list}] END, count(DISTINCT trimmed), "
        f"min(trimmed), bool_and(cell IS NOT DISTINCT FROM trimmed) FROM ({values_query}) GROUP BY ALL"
    ):
        if distinct_count:
            matched_formats = frozenset(compress(formats, format_match_flags))
            value_groups_by_column[column_index].append(ValueGroup(matched_formats, distinct_count, example))
        if not is_clean:
            padded_or_na_column_indices.add(column_index)
    return {
        name: TextProfile(value_groups_by_column[index], index not in padded_or_na_column_indices)
        for index, name in enumerate(names)
    }
