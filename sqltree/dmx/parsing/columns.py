"""Parsers for the column lists of structures, models and INSERT."""

from collections.abc import Sequence

from sqltree.dmx.definitions import SQL_TYPE_BY_DMX_TYPE, MiningColumn, StructureDefinition
from sqltree.dmx.parsing.ast import StructureColumnReference
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.errors import SqltreeError

_CONTENT_TYPES = ("KEY", "DISCRETE", "CONTINUOUS", "ORDERED", "CYCLICAL", "DISCRETIZED")
_DEFAULT_BUCKET_COUNT = 5
_MAX_BUCKET_COUNT = 1000
_COLUMN_FLAGS = ("MODEL_EXISTENCE_ONLY", "REGRESSOR", "NORMAL", "LOGNORMAL", "UNIFORM")
_UNSUPPORTED_COLUMN_FLAGS = {"RELATED": "RELATED TO", "TIME": "KEY TIME", "SEQUENCE": "KEY SEQUENCE"}


def parse_column_definitions(stream: TokenStream) -> tuple[MiningColumn, ...]:
    """Parse `(column, ...)`."""
    columns = stream.enter_group().read_comma_separated(_parse_column_definition)
    if any(column.nested_columns for column in columns) and not _list_keys(columns):
        raise SqltreeError(
            "A case with a nested table needs a KEY column. Declare the column that identifies it."
        )
    return columns


def _list_keys(columns: Sequence[MiningColumn]) -> list[MiningColumn]:
    return [column for column in columns if column.content_type == "KEY"]


def _parse_column_definition(stream: TokenStream) -> MiningColumn:
    """Parse `name type [flags] content_type [PREDICT | PREDICT_ONLY]`, or `name TABLE (columns)`."""
    name = stream.read_name("a column name")
    if stream.accept_keys("TABLE"):
        return _parse_nested_table(stream, name)
    dmx_type = stream.read_keyword(SQL_TYPE_BY_DMX_TYPE, "a type")
    leading_flags = _parse_flags(stream)
    content_type = stream.read_keyword(_CONTENT_TYPES, "a content type")
    if content_type == "CONTINUOUS" and dmx_type in ("TEXT", "BOOLEAN"):
        raise SqltreeError(f"The {dmx_type} column {name!r} cannot be CONTINUOUS. Declare it DISCRETE.")
    if content_type == "DISCRETIZED" and dmx_type not in ("LONG", "DOUBLE"):
        raise SqltreeError(f"The {dmx_type} column {name!r} cannot be DISCRETIZED: only LONG and DOUBLE can.")
    bucket_count = _parse_bucket_count(stream) if content_type == "DISCRETIZED" else None
    usage, flags = _parse_usage(stream)
    return MiningColumn(name, dmx_type, content_type, bucket_count, usage, flags=(*leading_flags, *flags))


def _parse_nested_table(stream: TokenStream, name: str) -> MiningColumn:
    """Parse what follows `name TABLE`."""
    leading_usage, _ = _parse_usage(stream)
    columns = stream.enter_group().read_comma_separated(_parse_column_definition)
    check_nested_usages(name, [leading_usage, _parse_usage(stream)[0], *(column.usage for column in columns)])
    keys = _list_keys(columns)
    if len(keys) != 1 or keys[0].dmx_type == "DATE":
        raise SqltreeError(
            f"The nested table {name!r} needs exactly one KEY column, of a type other than DATE."
        )
    for column in columns:
        if column.content_type in ("TABLE", "DISCRETIZED"):
            raise SqltreeError(
                f"A {column.content_type} column in a nested table is not supported: {column.name!r} in {name!r}."
            )
    return MiningColumn(name, "TABLE", "TABLE", nested_columns=columns)


def check_nested_usages(table_name: str, usages: Sequence[str | None]) -> None:
    """Raise SqltreeError if one of `usages`, those of a nested table and of its columns, makes it a target."""
    if any(usages):
        raise SqltreeError(
            f"The predictable nested table {table_name!r} is not supported. A nested table can only be an input."
        )


def parse_column_reference(stream: TokenStream) -> StructureColumnReference:
    """Parse `name [AS alias] [flags] [PREDICT | PREDICT_ONLY] [(nested columns)] [WITH FILTER (condition)]`."""
    name = stream.read_name("a column of the structure")
    alias = stream.read_name("an alias") if stream.accept_keys("AS") else None
    stream.accept_keys("TABLE")
    usage, flags = _parse_usage(stream)
    nested_columns: tuple[StructureColumnReference, ...] = ()
    if stream.matches_keys("("):
        nested_columns = stream.enter_group().read_comma_separated(parse_column_reference)
        check_nested_usages(
            name, [usage, _parse_usage(stream)[0], *(column.usage for column in nested_columns)]
        )
    filter_group = stream.read_group() if stream.accept_keys("WITH", "FILTER") else None
    return StructureColumnReference(name, alias, usage, flags, nested_columns, filter_group)


def parse_insert_columns(
    stream: TokenStream,
) -> tuple[tuple[str | None, ...], dict[str, tuple[str | None, ...]]]:
    """Parse INSERT's `(column, ...)`. Return the names, with None for SKIP, and those in each nested table."""
    nested_names = {}

    def parse_column(column_stream: TokenStream) -> str | None:
        name = _parse_name_or_skip(column_stream)
        if name and column_stream.matches_keys("("):
            nested_names[name] = column_stream.enter_group().read_comma_separated(_parse_name_or_skip)
        return name

    return stream.enter_group().read_comma_separated(parse_column), nested_names


def _parse_name_or_skip(stream: TokenStream) -> str | None:
    return None if stream.accept_keys("SKIP") else stream.read_name("a column name or SKIP")


def _parse_flags(stream: TokenStream) -> tuple[str, ...]:
    """Parse any modeling flags and distributions."""
    flags = []
    while True:
        if stream.accept_keys("NOT", "NULL") or stream.accept_keys("NOT_NULL"):
            flags.append("NOT NULL")
        elif stream.next_key in _COLUMN_FLAGS:
            flags.append(stream.read_keyword(_COLUMN_FLAGS))
        elif flag := _UNSUPPORTED_COLUMN_FLAGS.get(stream.next_key):
            raise stream.make_unsupported_error(flag, "Decision trees do not use it.")
        else:
            return tuple(flags)


def _parse_usage(stream: TokenStream) -> tuple[str | None, tuple[str, ...]]:
    """Parse an optional PREDICT or PREDICT_ONLY, and return it with the flags before and after it."""
    leading_flags = _parse_flags(stream)
    usage = (
        stream.read_keyword(("PREDICT", "PREDICT_ONLY")) if stream.next_key.startswith("PREDICT") else None
    )
    return usage, (*leading_flags, *_parse_flags(stream))


def _parse_bucket_count(stream: TokenStream) -> int:
    """Parse the optional `(method, bucket_count)` after DISCRETIZED, and return the bucket count or its default."""
    bucket_count = _DEFAULT_BUCKET_COUNT
    if not stream.matches_keys("("):
        return bucket_count
    argument_stream = stream.enter_group()
    if argument_stream.matches_keys("CLUSTERS"):
        raise argument_stream.make_unsupported_error("The discretization method CLUSTERS", "Use EQUAL_AREAS.")
    if not argument_stream.is_at_end:
        argument_stream.read_keyword(("AUTOMATIC", "EQUAL_AREAS"), "a method")
    if argument_stream.accept_keys(","):
        expected_description = f"a number of buckets from 2 to {_MAX_BUCKET_COUNT}"
        bucket_count = argument_stream.read_integer(expected_description, 2, _MAX_BUCKET_COUNT)
    argument_stream.expect_end("')'")
    return bucket_count


def parse_structure_definition(stream: TokenStream) -> StructureDefinition:
    """Parse `(columns) [WITH HOLDOUT (...)] [REPEATABLE (seed)]`."""
    columns = parse_column_definitions(stream)
    holdout_limits: dict[str, float] = {}
    if stream.accept_keys("WITH"):
        stream.expect_keys("HOLDOUT")
        holdout_limits = _parse_holdout_limits(stream.enter_group())
    seed = 0
    if stream.accept_keys("REPEATABLE"):
        argument_stream = stream.enter_group()
        seed = argument_stream.read_integer("an integer as the seed")
        argument_stream.expect_end("')'")
    holdout_case_count = int(holdout_limits["CASES"]) if "CASES" in holdout_limits else None
    return StructureDefinition(columns, holdout_limits.get("PERCENT"), holdout_case_count, seed)


def _parse_holdout_limits(stream: TokenStream) -> dict[str, float]:
    """Parse a test-set size: `n PERCENT`, `n CASES`, or both joined by OR. Return each `n`, keyed by its keyword."""
    limit_by_keyword: dict[str, float] = {}
    while not limit_by_keyword or (len(limit_by_keyword) == 1 and stream.accept_keys("OR")):
        if stream.peek_key(1) == "PERCENT":
            holdout_limit = stream.read_number("a percentage from 0 to 99", 0, 99)
        else:
            holdout_limit = stream.read_integer("an integer number of CASES, or a number of PERCENT")
        if stream.next_key in limit_by_keyword:
            raise stream.make_syntax_error("the other of PERCENT and CASES")
        limit_by_keyword[stream.read_keyword(("PERCENT", "CASES"))] = holdout_limit
    stream.expect_end("')'" if len(limit_by_keyword) > 1 else "OR or ')'")
    return limit_by_keyword
