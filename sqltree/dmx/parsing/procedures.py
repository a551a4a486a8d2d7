"""Parsers for the arguments of the stored procedures that measure a structure's models."""

from sqltree.dmx.parsing import ast, clauses
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import TokenType

_MAX_FOLD_COUNT = 256


def parse_cross_validation(arguments: TokenStream) -> ast.CrossValidateModels:
    """Parse `structure, [model, ...] fold_count, max_cases, 'target' [, state [, threshold]]`."""
    structure_name, model_names = _parse_models(arguments, "the number of folds")
    fold_count = arguments.read_integer(f"a number of folds from 2 to {_MAX_FOLD_COUNT}", 2, _MAX_FOLD_COUNT)
    arguments.expect_keys(",")
    max_cases = arguments.read_integer("the maximum number of cases, or 0 for all")
    target_name, state, threshold = _parse_target(arguments)
    return ast.CrossValidateModels(
        structure_name, model_names, target_name, state, threshold, fold_count, max_cases
    )


def parse_accuracy(arguments: TokenStream) -> ast.MeasureAccuracy:
    """Parse `structure, [model, ...] data_set, 'target' [, state [, threshold]]`."""
    structure_name, model_names = _parse_models(arguments, "the data set")
    data_set = ast.DataSet(arguments.read_integer("a data set from 1 to 7", 1, 7))
    target_name, state, threshold = _parse_target(arguments)
    return ast.MeasureAccuracy(structure_name, model_names, target_name, state, threshold, data_set)


def _parse_models(arguments: TokenStream, number_description: str) -> tuple[str, tuple[str, ...]]:
    """Parse the structure and the models before the first number, which `number_description` names in errors."""
    structure_name = clauses.parse_string_or_name(arguments, "the name of a mining structure")
    arguments.expect_keys(",")
    model_names = []
    while not arguments.matches_type(TokenType.NUMBER):
        if not arguments.accept_keys("NULL"):
            model_names.append(
                clauses.parse_string_or_name(arguments, f"a mining model or {number_description}")
            )
        arguments.expect_keys(",")
    return structure_name, tuple(model_names)


def _parse_target(arguments: TokenStream) -> tuple[str, object, float | None]:
    """Parse the last arguments, `, 'target' [, state [, threshold]]`."""
    arguments.expect_keys(",")
    target_name = arguments.read_string("the target")
    state = clauses.parse_value(arguments) if arguments.accept_keys(",") else None
    threshold = None
    if arguments.accept_keys(",") and not arguments.accept_keys("NULL"):
        threshold = arguments.read_number("a probability from 0 to 1", 0, 1)
    arguments.expect_end("')'")
    return target_name, state, threshold
