"""Installing a model on Spark, as functions in the catalog's schema."""

import re
from collections.abc import Callable, Sequence

from sqlglot import exp

from sqltree.catalog.schema import CATALOG_SCHEMA, ModelVersion
from sqltree.catalog.udf.base import (
    LABEL_PARAMETER,
    PROBABILITY_LIST,
    TABLE_FUNCTION_SUFFIX,
    TargetFunctions,
    UdfInstaller,
    list_scalar_suffixes,
    render_output,
)
from sqltree.catalog.udf.bounds import (
    BOUND_NAME_BY_SUFFIX,
    PREDICTION_PARAMETER,
    build_bound_sql,
    declare_bound_parameters,
)
from sqltree.catalog.views import View, make_broken_view_error, select_dependent_views
from sqltree.compile.forms.selection import ScoringForm
from sqltree.compile.naming import find_unused_prefix
from sqltree.compile.scoring_plan import ScoringPlan, plan_expressions, plan_query
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Feature, InputColumn
from sqltree.sources.coercion import SQL_TYPES
from sqltree.sql.builders import make_cast, make_column
from sqltree.sql.dialects import format_select_list
from sqltree.sql.features import compile_feature

# Spark casts arguments silently, so the type must preserve both fractions and the digits of large integers.
_PARAMETER_TYPES = SQL_TYPES | dict.fromkeys((DataType.INTEGER, DataType.DECIMAL), "DECIMAL(38, 18)")
# A VARIANT keeps the argument's type, where a STRING would turn the number 1 into text that is not the code '01'.
_CHECKED_PARAMETER_TYPES = _PARAMETER_TYPES | {DataType.TEXT: "VARIANT"}


class SparkUdfInstaller(UdfInstaller):
    """Installs SQL functions that have one parameter per input column."""

    def list_catalog_relations(self) -> list[str]:
        if not self.engine.fetch_all(f"SHOW SCHEMAS LIKE '{CATALOG_SCHEMA}'"):
            return []
        rows = self.engine.fetch_all(f"SHOW TABLES IN {CATALOG_SCHEMA}")
        return [name for _, name, is_temporary in rows if not is_temporary]

    def list_views(self) -> list[View]:
        views = []
        for (schema,) in self.engine.fetch_all("SHOW SCHEMAS"):
            if schema == CATALOG_SCHEMA:
                continue
            for _, name, is_temporary, *_ in self.engine.fetch_all(f"SHOW VIEWS IN {schema}"):
                if not is_temporary:
                    relation_sql = f"{schema}.{self.dialect.quote_identifier(name)}"
                    [(definition,)] = self.engine.fetch_all(f"SHOW CREATE TABLE {relation_sql}")
                    views.append(View(name, relation_sql, definition))
        return views

    def check_views(
        self,
        views: Sequence[View],
        model_version: ModelVersion,
        installed: ModelVersion,
        load_installed: Callable[[], ModelVersion],
    ) -> dict[str, str]:
        for view in select_dependent_views(views, self._list_reserved_names(installed)):
            if installed.targets != model_version.targets:
                raise make_broken_view_error(model_version, view.name, "The version has other targets.")
            for old_model, model in zip(
                load_installed().target_models, model_version.target_models, strict=True
            ):
                # Arguments are positional, so even another order of the same columns would give wrong predictions.
                if _get_signature(old_model) != _get_signature(model):
                    raise make_broken_view_error(
                        model_version,
                        view.name,
                        "The version has other input columns, or another target type.",
                    )
                for output_name in set(list_scalar_suffixes(old_model)) - set(list_scalar_suffixes(model)):
                    if re.search(rf"(?i){output_name}\b", view.definition):
                        raise make_broken_view_error(
                            model_version, view.name, f"The version has no output {output_name!r}."
                        )
        return {}

    def is_read_only(self) -> bool:
        return False

    def build_replace_statements(
        self, model_version: ModelVersion, installed: ModelVersion | None
    ) -> list[str]:
        definition_by_name = {}
        for functions in self._list_target_functions(model_version):
            # The model's arrays stay in the functions' text, since a lambda cannot contain a subquery.
            column_prefix = find_unused_prefix(column.name for column in functions.model.input_columns)
            query_plan = plan_query(functions.model, self.dialect, _resolve_parameter, column_prefix)
            for suffix, function_name in functions.names.items():
                definition_by_name[function_name] = self._build_definition(functions, suffix, query_plan)
        create_statements = [
            f"CREATE OR REPLACE FUNCTION {CATALOG_SCHEMA}.`{function_name}`{definition_sql}"
            for function_name, definition_sql in definition_by_name.items()
        ]
        drop_statements = [
            f"DROP FUNCTION IF EXISTS {CATALOG_SCHEMA}.`{function_name}`"
            for function_name in self._list_reserved_names(installed)
            if function_name not in definition_by_name
        ]
        return create_statements + drop_statements

    def _normalize_function_name(self, name: str) -> str:
        return re.sub(r"[^a-z0-9]", "_", name.lower())

    def _build_type_mismatch_predicate(
        self, functions: TargetFunctions, value_sql: str, data_type: DataType
    ) -> str | None:
        return f"schema_of_variant({value_sql}) NOT LIKE 'STRING%'" if data_type is DataType.TEXT else None

    def _build_definition(self, functions: TargetFunctions, suffix: str, query_plan: ScoringPlan) -> str:
        """Return the part of CREATE FUNCTION after the name that ends in `suffix`: the parameters and the body."""
        model, dialect = functions.model, self.dialect
        if suffix in BOUND_NAME_BY_SUFFIX:
            bound_sql = build_bound_sql(model, suffix, PREDICTION_PARAMETER, dialect)
            return f"({declare_bound_parameters(dialect)}) RETURN {bound_sql}"
        parameter_types = _CHECKED_PARAMETER_TYPES if functions.checks_input_types else _PARAMETER_TYPES
        # Unused columns are parameters too, so that retraining does not change the positions of arguments.
        parameter_list_sql = ", ".join(
            f"{self._read_parameter(column)} {dialect.get_type_name(parameter_types[column.data_type])}"
            for column in model.input_columns
        )

        if model.related_tables:  # Spark cannot correlate a function's parameters with an outer join
            message_sql = dialect.quote_string(
                f"The model reads the related table {model.related_tables[0].name}, which a function cannot join "
                "on Spark. Use a PREDICTION JOIN, or a view of predict."
            )
            error_sql = dialect.cast(dialect.build_error_call(message_sql), "DOUBLE")
            if suffix == TABLE_FUNCTION_SUFFIX:
                return f"({parameter_list_sql}) RETURNS TABLE RETURN SELECT {error_sql} AS prediction"
            return f"({parameter_list_sql}, {LABEL_PARAMETER} STRING DEFAULT NULL) RETURN {error_sql}"
        if suffix == TABLE_FUNCTION_SUFFIX:
            predicate_sql = self._add_type_checks(functions, "true", self._read_parameter)
            from_clause = query_plan.build_from_clause(f"(SELECT {predicate_sql} AS sqltree0)")
            query = f"SELECT {format_select_list(query_plan.output_sql)} FROM {from_clause} WHERE sqltree0"
            return f"({parameter_list_sql}) RETURNS TABLE RETURN {query}"
        uses_case = query_plan.form is ScoringForm.CASE
        scoring_plan = plan_expressions(model, dialect, _resolve_parameter) if uses_case else query_plan
        value_sql = render_output(scoring_plan, suffix)
        if suffix == "probability":
            parameter_list_sql += f", {LABEL_PARAMETER} STRING DEFAULT NULL"
            lookup_sql = self._build_label_lookup_sql(model, render_output(scoring_plan, PROBABILITY_LIST))
            value_sql = f"CASE WHEN {LABEL_PARAMETER} IS NULL THEN {value_sql} ELSE {lookup_sql} END"
        # A scalar function has no FROM clause, so each intermediate column becomes the parameter of a lambda.
        for projection in reversed(scoring_plan.projection_sql):
            for name, sql in projection.items():
                value_sql = f"transform(array({sql}), {name} -> {value_sql})[0]"
        return f"({parameter_list_sql}) RETURN {self._add_type_checks(functions, value_sql, self._read_parameter)}"

    def _read_parameter(self, column: InputColumn) -> str:
        return self.dialect.quote_identifier(column.name)


def _get_signature(model: ModelData) -> tuple[list[tuple[str, str]], str]:
    """Return the names and types of the parameters of the functions of `model`, and the type of its target."""
    parameters = [(column.name.lower(), _PARAMETER_TYPES[column.data_type]) for column in model.input_columns]
    return parameters, "DOUBLE" if model.target.is_regression else model.target.sql_type


def _resolve_parameter(feature: Feature) -> exp.Expr:
    """Return an expression that reads `feature` from the function's parameters, with a VARIANT as its string."""

    def read_column(column: InputColumn) -> exp.Expr:
        parameter = make_column(column.name)
        return make_cast(parameter, "VARCHAR") if column.data_type is DataType.TEXT else parameter

    return compile_feature(feature, read_column)
