"""CALL SystemGetAccuracyResults, which measures trained models on their structure's cases."""

from dataclasses import replace

from sqltree.catalog.store import Catalog
from sqltree.dmx.cases import IS_TEST_COLUMN, build_model_cases_query
from sqltree.dmx.commands.evaluate import evaluate_target
from sqltree.dmx.commands.measures import MEASURE_COLUMN_TYPES, build_measure_rows, select_models
from sqltree.dmx.definitions import read_model_definition
from sqltree.dmx.parsing.ast import DataSet, MeasureAccuracy
from sqltree.dmx.result import StatementResult, make_table_result
from sqltree.dmx.saved_model import check_holdout_unseen
from sqltree.errors import SqltreeError

_CONDITION_BY_CASES = {
    DataSet.TRAINING_CASES: f"NOT {IS_TEST_COLUMN}",
    DataSet.TEST_CASES: IS_TEST_COLUMN,
    DataSet.TRAINING_CASES | DataSet.TEST_CASES: "true",
}


def measure_accuracy(catalog: Catalog, command: MeasureAccuracy) -> StatementResult:
    """Return a result row for each model that `command` selects and each measure, on the cases of its data set."""
    engine, structure = catalog.engine, catalog.get_structure(command.structure_name)
    condition_sql = _CONDITION_BY_CASES.get(command.data_set & ~DataSet.MODEL_FILTER)
    if condition_sql is None:
        raise SqltreeError(
            "The data set 4 has no cases. Add 1 for the training cases, or 2 for the test cases."
        )
    result_rows = []
    for listed_version, target_name in select_models(catalog, command, structure.name):
        model_version = catalog.get_version(listed_version.name)
        if DataSet.TEST_CASES in command.data_set:
            check_holdout_unseen(catalog, model_version)
        model, definition = model_version.get_target_model(target_name), read_model_definition(model_version)
        if DataSet.MODEL_FILTER not in command.data_set:
            definition = replace(definition, filter_sql=None)
        query = build_model_cases_query(definition, structure.cases_table, engine.dialect, condition_sql)
        if not engine.fetch_all(f"SELECT 1 FROM ({query}) AS cases LIMIT 1"):
            raise SqltreeError(
                f"The data set {command.data_set.value} has no cases for the mining model {model_version.name!r}. "
                "Test cases need a structure WITH HOLDOUT."
            )
        report = evaluate_target(engine, model, definition, query, command.threshold)
        all_cases_query = build_model_cases_query(definition, structure.cases_table, engine.dialect)
        result_rows += build_measure_rows(engine, command, model_version.name, 0, report, all_cases_query)
    return make_table_result(engine, MEASURE_COLUMN_TYPES, result_rows)
