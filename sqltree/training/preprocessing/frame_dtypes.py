"""Derive column types and training options from the dtypes of a data frame."""

from collections.abc import Mapping
from typing import Any

from sqltree.engines.base import Engine
from sqltree.model.schema import DataType
from sqltree.sources.coercion import cast_frame_columns, replace_columns
from sqltree.sources.frames.frame import Frame
from sqltree.sources.source import Column, Source

_PROBE_ROW_COUNT = 1000  # a text column is searched in full only if these first rows are mostly numbers
_MAX_NON_NUMBER_FRACTION = 0.1
_MAX_CODE_COUNT = 20  # with more distinct numbers than this, a text column is probably a quantity


def apply_frame_dtypes(
    engine: Engine, source: Source, target_name: str, options: Mapping[str, Any]
) -> tuple[Source, dict[str, Any], list[str]]:
    """Return `source` and `options` as the dtypes of a data frame imply, and notes for the user.

    A categorical dtype declares a categorical or ordinal column. A timedelta becomes seconds, text with only numbers
    and blanks becomes numeric, and a target of integers that pandas stores as floats becomes an integer. The column
    names in `options` must be resolved. Explicit options take precedence, and any other source is returned unchanged.
    """
    options, notes, frame = dict(options), list[str](), source.frame
    if not frame:
        return source, options, notes
    target = source.get_column(target_name)
    declared_names = {*options.get("categorical", ()), *options.get("ordinal", ())}
    numeric_types = {}
    for column in _list_fit_columns(source, frame, target, options):
        name, categories = column.name, frame.get_categories(column.name)
        if (label := source.original_names.get(name, name)) != name and column != target:
            notes.append(
                f"SQL cannot tell the column {label!r} from another by name, so it is called {name!r}."
            )
        if column.sql_type.startswith("INTERVAL"):
            numeric_types[name] = DataType.FLOAT
            notes.append(f"The timedelta {name!r} is measured in seconds.")
        elif name in declared_names:
            continue
        elif categories:
            options |= _declare_categories(column, *categories, options)
        elif column.data_type is DataType.TEXT and _is_mostly_numbers(frame, name):
            is_numeric, note = _inspect_number_texts(frame, name)
            numeric_types |= {name: DataType.FLOAT} if is_numeric else {}
            notes += [note] if note else []
    source = cast_frame_columns(engine, source, numeric_types)
    if target.name in frame.table.column_names and frame.has_upcast_integers(target.name):
        integer_sql = engine.dialect.cast(engine.dialect.quote_identifier(target.name), "BIGINT")
        source = replace_columns(engine, source, {target.name: integer_sql})
    return source, options, notes


def _list_fit_columns(
    source: Source, frame: Frame, target: Column, options: Mapping[str, Any]
) -> list[Column]:
    """Return the columns of `source` that come from `frame` and that `options` make a feature or the `target`."""
    frame_names = set(frame.table.column_names)
    feature_names = set(options.get("features", frame_names)) - {
        *options.get("exclude", ()),
        *(options.get(option) for option in ("weight", "exposure", "key", "date", "by")),
    }
    fit_names = frame_names & {*feature_names, target.name}
    return [column for column in source.columns if column.name in fit_names]


def _declare_categories(
    column: Column, categories: list[Any], is_ordered: bool, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the option `ordinal` or `categorical`, extended with `column`, whose dtype has `categories`."""
    name, data_type = column.name, column.data_type
    if not data_type or name in options.get("special", ()):
        return {}
    if is_ordered:
        has_own_order = data_type is not DataType.TEXT and categories == sorted(categories)
        return {"ordinal": {**options.get("ordinal", {}), name: () if has_own_order else tuple(categories)}}
    if data_type is DataType.TEXT or name in options.get("monotone", ()):
        return {}
    return {"categorical": (*options.get("categorical", ()), name)}


def _is_mostly_numbers(frame: Frame, name: str) -> bool:
    probed_count = min(frame.table.num_rows, _PROBE_ROW_COUNT)
    return len(frame.list_non_numbers(name, probed_count)) <= _MAX_NON_NUMBER_FRACTION * probed_count


def _inspect_number_texts(frame: Frame, name: str) -> tuple[bool, str | None]:
    """Return whether the text column `name` is numeric, and any note on that decision.

    It is numeric if only blanks kept pandas from reading it as numbers. Text without blanks may be a deliberate code.
    """
    texts, non_number_count = frame.list_distinct_texts(name), len(frame.list_non_numbers(name))
    if "" in texts and len(texts) > 1 and not non_number_count:
        return True, f"The text in {name!r} was read as numbers, with blanks as NULL."
    if len(texts) <= _MAX_CODE_COUNT:
        return False, None
    cause = f"{non_number_count:,} of its values are not numbers" if non_number_count else "its dtype is text"
    return False, (
        f"The numbers in {name!r} were taken as categories, because {cause}. "
        "For a quantity, convert it with pd.to_numeric(..., errors='coerce')."
    )
