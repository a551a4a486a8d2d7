"""CALL SystemGetCrossValidationResults, with the result columns and measures of Analysis Services."""

from collections.abc import Sequence
from dataclasses import replace

from sqltree.catalog.schema import MiningStructure
from sqltree.catalog.store import Catalog
from sqltree.dmx.cases import (
    CUMULATIVE_COUNT_COLUMN,
    IS_TEST_COLUMN,
    build_model_cases_query,
    get_structure_column_name,
    read_row_grouping_options,
    shuffle_cases,
)
from sqltree.dmx.commands.evaluate import evaluate_target
from sqltree.dmx.commands.measures import MEASURE_COLUMN_TYPES, build_measure_rows, select_models
from sqltree.dmx.commands.training import train_declared_models
from sqltree.dmx.definitions import (
    ModelDefinition,
    read_structure_definition,
    read_trainable_definition,
)
from sqltree.dmx.parsing.ast import CrossValidateModels
from sqltree.dmx.result import StatementResult, make_table_result
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError
from sqltree.evaluation.folds import Fold, create_folds
from sqltree.sources.source import Source, describe_source
from sqltree.training.unit_inference import infer_validation_unit


def cross_validate_models(catalog: Catalog, command: CrossValidateModels) -> StatementResult:
    """Cross-validate the models that `command` selects, and return a result row for each model, fold and metric.

    All models use the same folds of the structure's training rows.
    """
    engine, dialect = catalog.engine, catalog.engine.dialect
    structure = catalog.get_structure(command.structure_name)
    version_target_pairs = select_models(catalog, command, structure.name)
    result_rows = []
    with TempTableScope(engine) as temp_tables:
        seed = read_structure_definition(structure).seed + 1
        definitions = [read_trainable_definition(model_version) for model_version, _ in version_target_pairs]
        training_cases = _select_training_rows(temp_tables, structure, command, seed, definitions)
        for (model_version, target_name), declared_definition in zip(
            version_target_pairs, definitions, strict=True
        ):
            definition, folds = _create_model_folds(
                temp_tables, training_cases, declared_definition, target_name, command.fold_count, seed
            )
            all_cases_query = build_model_cases_query(definition, training_cases.sql, dialect)
            for fold_index, fold in enumerate(folds):
                training_query = build_model_cases_query(definition, f"({fold.training_sql})", dialect)
                test_query = build_model_cases_query(definition, f"({fold.test_sql})", dialect)
                fold_definition, [model] = train_declared_models(
                    engine, definition, training_query, [target_name]
                )
                report = evaluate_target(engine, model, fold_definition, test_query, command.threshold)
                result_rows += build_measure_rows(
                    engine, command, model_version.name, fold_index + 1, report, all_cases_query
                )
    return make_table_result(engine, MEASURE_COLUMN_TYPES, result_rows)


def _select_training_rows(
    temp_tables: TempTableScope,
    structure: MiningStructure,
    command: CrossValidateModels,
    seed: int,
    model_definitions: Sequence[ModelDefinition],
) -> Source:
    """Copy the training rows of `structure` to a temporary table for cross-validation, and return that table as a
    `Source`.

    If `command.max_cases` is set, at most that many rows are drawn by `seed`, keeping together the rows of one
    entity, such as a customer.
    """
    quote_identifier = temp_tables.engine.dialect.quote_identifier
    columns = read_structure_definition(structure).columns
    column_list = ", ".join(quote_identifier(column.name) for column in columns)
    query = f"SELECT {column_list} FROM {structure.cases_table} WHERE NOT {IS_TEST_COLUMN}"
    if command.max_cases:
        shuffled_rows = shuffle_cases(temp_tables, f"({query})", seed, model_definitions)
        query = (
            f"SELECT {column_list} FROM (SELECT *, {shuffled_rows.cumulative_row_count_sql} AS {CUMULATIVE_COUNT_COLUMN} "
            f"FROM {shuffled_rows.relation_sql} AS case_rows) AS shuffled_cases "
            f"WHERE {CUMULATIVE_COUNT_COLUMN} <= {command.max_cases}"
        )
    table_name, case_count = temp_tables.create_table("cases", query)
    if case_count < command.fold_count and not any(
        "weight" in model.using.parameters for model in model_definitions
    ):
        raise SqltreeError(
            f"{case_count} cases cannot fill {command.fold_count} folds. Ask for fewer folds or more cases."
        )
    return describe_source(temp_tables.engine, table_name, "the cases", is_rescannable=True)


def _create_model_folds(
    temp_tables: TempTableScope,
    cases: Source,
    definition: ModelDefinition,
    target_name: str,
    fold_count: int,
    seed: int,
) -> tuple[ModelDefinition, list[Fold]]:
    """Split the rows of `cases` into `fold_count` unstratified cross-validation folds, and return `(definition,
    folds)`.

    If the model has a weight column, the returned `definition` has its `weight_type` parameter set, so that all folds
    treat the weights alike.
    """
    fold_options = read_row_grouping_options(definition) | {"seed": seed}
    target_column = cases.get_column(get_structure_column_name(definition, target_name))
    validation_unit = infer_validation_unit(temp_tables, cases, fold_options, target_column.name)
    if validation_unit.weight_type:
        using_parameters = definition.using.parameters | {"weight_type": validation_unit.weight_type.value}
        definition = replace(definition, using=replace(definition.using, parameters=using_parameters))
    return definition, create_folds(
        temp_tables, cases, target_column, validation_unit, fold_count, fold_options, stratified=False
    )
