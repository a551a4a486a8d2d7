"""Singleton queries: a SELECT of constants as the source of a PREDICTION JOIN, which may omit inputs."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches

from sqltree.catalog.schema import ModelVersion
from sqltree.dmx.parsing.ast import SourceClause
from sqltree.dmx.parsing.tokenizer import get_keys, iter_tokens
from sqltree.dmx.rewriting.bindings import list_model_columns
from sqltree.errors import SqltreeError

_MIN_ABBREVIATION_LENGTH = 3


def is_singleton_query(source: SourceClause) -> bool:
    """Return whether `source` is a SELECT without FROM, which DMX calls a singleton query."""
    tokens = source.tokens[0].children if source.form == "parenthesized" else []
    keys = get_keys(tokens)
    # A parenthesized operand of UNION is a whole query, but the FROM of a nested table does not count.
    tested_keys = get_keys(list(iter_tokens(tokens))) if "UNION" in keys else keys
    return keys[:1] == ["SELECT"] and "FROM" not in tested_keys


def check_singleton_columns(model_version: ModelVersion, column_names: Sequence[str]) -> None:
    """Raise SqltreeError if one of a singleton query's `column_names` is unknown to the model and resembles an input
    that the query omits. Any other unknown column, such as a scenario's name, passes through.
    """
    input_names = [column.name for model in model_version.target_models for column in model.input_columns]
    input_names += [table.name for model in model_version.target_models for table in model.related_tables]
    known_names = list_model_columns(model_version)
    check_misspelled_columns(
        column_names, known_names, input_names, f"the mining model {model_version.name!r}"
    )


def check_misspelled_columns(
    column_names: Collection[str],
    known_names: Collection[str],
    input_names: Collection[str],
    owner_description: str,
) -> None:
    """Raise SqltreeError if one of `column_names` is not among `known_names`, and resembles an omitted input."""
    given_names = {name.lower() for name in column_names}
    omitted_inputs = {name.lower(): name for name in input_names if name.lower() not in given_names}
    for column_name in column_names:
        if column_name.lower() not in map(str.lower, known_names) and (
            similar_names := _find_similar_names(column_name.lower(), list(omitted_inputs))
        ):
            input_name = omitted_inputs[similar_names[0]]
            raise SqltreeError(
                f"There is no column {column_name!r} in {owner_description}. Did you mean "
                f"{input_name!r}? If not, give {input_name!r} too, as NULL if it is missing."
            )


def _find_similar_names(name: str, candidates: Sequence[str]) -> list[str]:
    """Return the `candidates` that are spelled almost as `name`, or else those that start with it or that start it."""
    return get_close_matches(name, candidates) or [
        candidate
        for candidate in candidates
        if min(len(name), len(candidate)) >= _MIN_ABBREVIATION_LENGTH
        and (candidate.startswith(name) or name.startswith(candidate))
    ]
