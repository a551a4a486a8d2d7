"""The ON clause of a prediction join, which maps a model's columns to expressions over the source."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from sqltree.catalog.schema import ModelVersion
from sqltree.dmx.definitions import read_model_definition
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import Token, get_keys, get_output_sql, replace_output, split_tokens
from sqltree.dmx.rewriting.bindings import list_model_columns
from sqltree.dmx.rewriting.keywords import ON_TERMINATORS
from sqltree.errors import SqltreeError, make_not_found_error


@dataclass
class OnClause:
    """The mappings of ON. All keys are the lower-case names of the model's columns and nested tables."""

    column_sql: dict[str, str] = field(default_factory=dict)
    source_tables: dict[str, str] = field(default_factory=dict)  # the source's name for each nested table
    source_fields: dict[str, dict[str, str]] = field(default_factory=dict)  # and for that table's columns


def parse_on_clause(
    stream: TokenStream,
    model_version: ModelVersion,
    model_alias: str,
    rewrite_expression: Callable[[Sequence[Token]], None],
) -> OnClause:
    """Consume `ON model.column = expression AND model.table.column = source.table.column ...`, and remove it from the
    output.
    """
    start_index = stream.index
    if not stream.accept_keys("ON"):
        raise stream.make_syntax_error("ON, or NATURAL before PREDICTION JOIN")
    while not stream.is_at_end and not _is_at_end_of_clause(stream):
        stream.index += 1
    clause_tokens, on_clause = stream.get_tokens_since(start_index), OnClause()
    known_columns = list_model_columns(model_version)
    for equality_tokens in _split_conjuncts(clause_tokens[1:]):
        operands = split_tokens(equality_tokens, "=")
        if not _is_model_column(operands[0], model_alias):
            operands.reverse()
        if len(operands) != 2 or not _is_model_column(operands[0], model_alias) or not operands[1]:
            error_token = equality_tokens[0] if equality_tokens else stream.peek_token()
            raise stream.statement.make_syntax_error(f"{model_alias}.column = source.column", error_token)
        model_operand, source_operand = operands
        column_name, *field_names = (token.value for token in model_operand[2::2])
        if column_name.lower() not in map(str.lower, known_columns):
            raise make_not_found_error(
                "column", column_name, known_columns, f"the mining model {model_version.name!r}"
            )
        if field_names:
            if not _is_qualified_name(source_operand, (2, 3)):
                raise stream.statement.make_syntax_error("source.table.column", source_operand[0])
            _map_nested_column(on_clause, model_version, column_name, field_names[0], source_operand)
            continue
        _check_unmapped(column_name, on_clause.column_sql)
        rewrite_expression(source_operand)
        on_clause.column_sql[column_name.lower()] = f"({get_output_sql(source_operand)})"
    replace_output(clause_tokens, "")
    return on_clause


def _map_nested_column(
    on_clause: OnClause,
    model_version: ModelVersion,
    table_name: str,
    column_name: str,
    source_tokens: Sequence[Token],
) -> None:
    for column in read_model_definition(model_version).columns:
        if column.name.lower() == table_name.lower():
            column.record_type.get_field(column_name)  # raises if the nested table has no such column
    source_table_name, source_field_name = source_tokens[-3].value, source_tokens[-1].value
    if (
        on_clause.source_tables.setdefault(table_name.lower(), source_table_name).lower()
        != source_table_name.lower()
    ):
        raise SqltreeError(
            f"ON maps the nested table {table_name!r} to two tables of the source. Map it to one."
        )
    source_fields = on_clause.source_fields.setdefault(table_name.lower(), {})
    _check_unmapped(column_name, source_fields)
    source_fields[column_name.lower()] = source_field_name


def _check_unmapped(column_name: str, mapped_names: Collection[str]) -> None:
    if column_name.lower() in mapped_names:
        raise SqltreeError(f"ON maps the model's column {column_name!r} twice. Map it once.")


def _is_at_end_of_clause(stream: TokenStream) -> bool:
    """Return whether the next token ends an ON condition by starting another join or clause."""
    is_function_call = stream.next_key in ("LEFT", "RIGHT") and stream.peek_key(1) == "("
    is_field_name = stream.tokens[stream.index - 1].key == "."
    return stream.next_key in ON_TERMINATORS and not is_function_call and not is_field_name


def _split_conjuncts(tokens: Sequence[Token]) -> list[list[Token]]:
    """Split a condition at each AND, also inside parentheses that enclose a whole operand."""
    conjuncts = []
    for operand in split_tokens(tokens, "AND"):
        if len(operand) == 1 and operand[0].key == "(":
            conjuncts += _split_conjuncts(operand[0].children)
        else:
            conjuncts.append(operand)
    return conjuncts


def _is_qualified_name(tokens: Sequence[Token], part_counts: Collection[int]) -> bool:
    """Return whether `tokens` are names joined by dots, and their number is one of `part_counts`."""
    names = tokens[::2]
    has_dots = get_keys(tokens[1::2]) == ["."] * (len(names) - 1)
    return len(names) in part_counts and has_dots and all(token.is_name for token in names)


def _is_model_column(tokens: Sequence[Token], model_alias: str) -> bool:
    """Return whether `tokens` are exactly `model_alias.column` or `model_alias.table.column`."""
    return _is_qualified_name(tokens, (2, 3)) and tokens[0].value.lower() == model_alias.lower()
