"""Installing a model on PostgreSQL, as functions in the catalog's schema.

A SQL function cannot read a field of an anonymous record, such as a subquery's row, and a PL/pgSQL function is not
inlined. So each public function chooses, when the query is planned, between internal functions that read a row of
a named type and one that first converts a record.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from sqlglot import exp

from sqltree.catalog.schema import CATALOG_SCHEMA, ModelVersion
from sqltree.catalog.udf.base import (
    LABEL_PARAMETER,
    PROBABILITY_LIST,
    ROW_PARAMETER,
    TABLE_FUNCTION_SUFFIX,
    TargetFunctions,
    UdfInstaller,
    render_output,
)
from sqltree.catalog.udf.bounds import (
    BOUND_NAME_BY_SUFFIX,
    LEVEL_PARAMETER,
    PREDICTION_PARAMETER,
    build_bound_sql,
    declare_bound_parameters,
)
from sqltree.catalog.udf.postgres_gate import GATE_DDL, GATE_FUNCTION
from sqltree.catalog.udf.related import build_scalar_error, build_unnamed_table_error, join_related_tables
from sqltree.catalog.udf.storage import PostgresArrayStorage
from sqltree.catalog.views import FROZEN_ALIAS_PREFIX, View, select_dependent_views
from sqltree.compile.forms.selection import ScoringForm, choose_form
from sqltree.compile.outputs import get_output_names
from sqltree.compile.scoring_plan import ScoringPlan, plan_expressions, plan_query
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Feature, InputColumn
from sqltree.sources.coercion import SQL_TYPES, get_type_family
from sqltree.sql.builders import make_raw_sql, mark_normalized
from sqltree.sql.dialects import format_select_list
from sqltree.sql.dialects.postgres import POSTGRES
from sqltree.sql.features import compile_feature

_SCHEMA_OID_QUERY = f"SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = '{CATALOG_SCHEMA}'"
_ROW_PARAMETER_SQL = f"{ROW_PARAMETER} anyelement"
# A function cannot know how many rows a query scores. Tables are quicker to plan, and a CASE can be faster for each row.
_ASSUMED_ROW_COUNT = 2000
_JOINED_ALIAS = "sqltree_joined"  # of the converted row with its aggregates of related rows
_INPUTS_COLUMN = "sqltree_inputs"  # holds the converted row
# The planner inlines a LANGUAGE sql function that is neither STRICT nor VOLATILE.
_INLINED_FUNCTION_OPTIONS = "LANGUAGE sql STABLE PARALLEL SAFE"
# The types of a converted row's fields, each of which holds every value of its type family.
_FIELD_TYPES = {data_type: POSTGRES.get_type_name(sql_type) for data_type, sql_type in SQL_TYPES.items()} | {
    DataType.INTEGER: "NUMERIC",
    DataType.DECIMAL: "NUMERIC",
    DataType.DATE: "TIMESTAMP",
}
# Gives the name that `get_type_family` has for the type of $1, or 'record'. COALESCE gives a domain's base type.
_TYPE_FAMILY_QUERY = f"""SELECT CASE
WHEN typcategory IN ('S', 'E') OR typname = 'uuid' THEN '{DataType.TEXT}'
WHEN typcategory = 'N' THEN '{get_type_family(DataType.FLOAT)}'
WHEN typcategory = 'B' THEN '{DataType.BOOLEAN}'
WHEN typname IN ('date', 'timestamp') THEN '{get_type_family(DataType.DATE)}'
WHEN typname = 'timestamptz' THEN '{DataType.TIMESTAMP_TZ}'
ELSE CAST(typname AS TEXT) END
FROM pg_catalog.pg_type WHERE oid = pg_typeof(COALESCE($1, NULL))"""
# pg_get_viewdef would wait for locks on the tables of every view. Only a materialized view's query needs it.
_VIEWS_QUERY = f"""SELECT relname, CASE WHEN relkind = 'm' AND dependencies LIKE '%function %'
THEN '(' || rtrim(pg_get_viewdef(c.oid), ';') || ')' ELSE CAST(CAST(c.oid AS regclass) AS TEXT) END,
concat(dependencies, ARRAY(SELECT (regexp_matches(CAST(ev_action AS TEXT), '{FROZEN_ALIAS_PREFIX}[a-z0-9]+', 'g'))[1]))
FROM pg_catalog.pg_class AS c JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace
JOIN pg_catalog.pg_rewrite AS r ON ev_class = c.oid AND rulename = '_RETURN',
LATERAL (SELECT string_agg(pg_describe_object(refclassid, refobjid, 0), ' ') AS dependencies FROM pg_catalog.pg_depend
WHERE classid = CAST('pg_catalog.pg_rewrite' AS regclass) AND objid = r.oid) AS d
WHERE nspname NOT IN ('pg_catalog', 'information_schema', '{CATALOG_SCHEMA}') AND NOT pg_is_other_temp_schema(n.oid)
UNION ALL SELECT proname, NULL, prosrc FROM pg_catalog.pg_proc
WHERE prosrc ILIKE '%{CATALOG_SCHEMA}%' AND pronamespace NOT IN ({_SCHEMA_OID_QUERY})"""
_REAL_FIELD_HEADER = "000002bc00000004"  # in a record's binary form: the OID and the length of a `real`


class _Overload(NamedTuple):
    """One signature of a public function, and the query that implements it."""

    name: str
    parameters: str
    return_type: str
    query: str


def _iter_gated_statements(overload: _Overload, model_name: str) -> Iterator[str]:
    """Yield DDL for `overload` as two functions of one name. The public one passes the gate of the model `model_name`,
    and only then calls the one that has the query, whose first parameter is a BOOLEAN.
    """
    name_sql = f"{CATALOG_SCHEMA}.{POSTGRES.quote_identifier(overload.name)}"
    gate_sql = f"{GATE_FUNCTION}({POSTGRES.quote_string(model_name)})"
    arguments_sql = ", ".join(parameter.split()[0] for parameter in overload.parameters.split(","))
    if overload.return_type.startswith("TABLE"):
        public_query = f"SELECT * FROM {name_sql}({gate_sql}, {arguments_sql})"
    else:  # the planner would read a scalar function's body before it evaluates the arguments
        public_query = f"SELECT CASE WHEN {gate_sql} THEN {name_sql}(true, {arguments_sql}) END"
    for signature, query in (
        (f"{name_sql}(sqltree_gate BOOLEAN, {overload.parameters})", overload.query),
        (f"{name_sql}({overload.parameters})", public_query),
    ):
        yield _build_create_function(signature, overload.return_type, query)
        # The next activation compares its return type with this comment.
        yield f"COMMENT ON FUNCTION {signature} IS {POSTGRES.quote_string(overload.return_type)}"


class PostgresUdfInstaller(UdfInstaller):
    """Installs SQL functions that take a row of any table, view or subquery as their argument."""

    # Levenshtein distance needs an extension. This counts the characters that only one of the strings has.
    distance_template = (
        "length(translate({0}, {1}, '') || translate({1}, {0}, '')) + abs(length({0}) - length({1}))"
    )
    setup_ddl = GATE_DDL

    def list_catalog_relations(self) -> list[str]:
        query = f"SELECT relname FROM pg_catalog.pg_class WHERE relnamespace IN ({_SCHEMA_OID_QUERY}) AND relkind <> 'c'"
        return [name for (name,) in self.engine.fetch_all(query)]

    def list_views(self) -> list[View]:
        return [View(*row) for row in self.engine.fetch_all(_VIEWS_QUERY)]

    def is_read_only(self) -> bool:
        return self.engine.fetch_all("SELECT current_setting('transaction_read_only')") == [("on",)]

    def build_replace_statements(
        self, model_version: ModelVersion, installed: ModelVersion | None
    ) -> list[str]:
        new_functions: set[tuple[str, str]] = set()  # names with return types
        create_statements: list[str] = []
        for functions in self._list_target_functions(model_version):
            storage = PostgresArrayStorage(functions.object_prefix)
            query_plan = plan_query(
                functions.model,
                POSTGRES,
                partial(
                    _resolve_field, _JOINED_ALIAS if functions.model.related_tables else f"({_INPUTS_COLUMN})"
                ),
                "sqltree_function_",
                storage=storage,
                form=choose_form(functions.model, POSTGRES, estimate_row_count=lambda: _ASSUMED_ROW_COUNT),
            )
            create_statements += storage.statements
            create_statements += self._iter_input_statements(functions)
            create_statements += self._iter_output_statements(functions, query_plan)
            for overload in self._iter_overloads(functions, query_plan):
                new_functions.add((overload.name, overload.return_type))
                create_statements += _iter_gated_statements(overload, model_version.name)
        drop_statements = self._build_drop_statements(installed, new_functions) if installed else []
        return drop_statements + create_statements

    def _build_drop_statements(
        self, installed: ModelVersion, new_functions: set[tuple[str, str]]
    ) -> list[str]:
        """Return DDL that drops the public functions of `installed`.

        A function whose name and return type are in `new_functions` is kept, so dependent views and grants survive.
        """
        reserved_names = self._list_reserved_names(installed)
        dropped_functions = [
            (name, signature)
            for name, return_type, signature in self._list_functions()
            if name in reserved_names and (name, return_type) not in new_functions
        ]
        views = self.list_views() if dropped_functions else []
        for name, _ in dropped_functions:
            if dependents := select_dependent_views(views, [f"{CATALOG_SCHEMA}.{name}"]):
                raise SqltreeError(
                    f"Cannot drop the function {name} of {installed.name!r}, or change its type: the view "
                    f"{dependents[0].name!r} depends on it. Change or drop the view first."
                )
        return [f"DROP FUNCTION {signature}" for _, signature in dropped_functions]

    def build_cleanup_statements(self, prefixes: tuple[str, ...]) -> list[str]:
        type_rows = self.engine.fetch_all(
            f"SELECT relname FROM pg_catalog.pg_class WHERE relnamespace IN ({_SCHEMA_OID_QUERY}) AND relkind = 'c'"
        )
        return [
            *(
                f"DROP FUNCTION {signature}"
                for name, _, signature in self._list_functions()
                if name.startswith(prefixes)
            ),
            *(f"DROP TYPE {CATALOG_SCHEMA}.{name}" for (name,) in type_rows if name.startswith(prefixes)),
            *super().build_cleanup_statements(prefixes),
        ]

    def _list_functions(self) -> list[tuple[str, str | None, str]]:
        """Return the name, the comment and the signature of each function in the catalog's schema."""
        return self.engine.fetch_all(
            "SELECT proname, obj_description(oid, 'pg_proc'), CAST(CAST(oid AS regprocedure) AS TEXT) "
            f"FROM pg_catalog.pg_proc WHERE pronamespace IN ({_SCHEMA_OID_QUERY})"
        )

    def _normalize_function_name(self, name: str) -> str:
        return name.lower()  # so that callers need no quotes

    def _build_type_mismatch_predicate(
        self, functions: TargetFunctions, value_sql: str, data_type: DataType
    ) -> str:
        return f"{_build_type_family_sql(functions, value_sql)} <> '{get_type_family(data_type)}'"

    def _iter_input_statements(self, functions: TargetFunctions) -> Iterator[str]:
        """Yield DDL for the composite type of the model's inputs, and for the functions that convert a row to it."""
        get_name, columns = partial(_get_internal_name, functions), functions.model.used_input_columns
        input_type = get_name("inputs")
        fields_sql = (
            f"{POSTGRES.quote_identifier(column.name)} {_FIELD_TYPES[column.data_type]}" for column in columns
        )
        yield f"CREATE TYPE {input_type} AS ({', '.join(fields_sql)})"
        yield _build_create_function(
            f"{get_name('type_family')}(anyelement)",
            "TEXT",
            _TYPE_FAMILY_QUERY,
            "LANGUAGE sql IMMUTABLE PARALLEL SAFE",
        )
        inputs_sql = self._add_type_checks(
            functions,
            f"CAST(ROW({', '.join(map(_read_row_field, columns))}) AS {input_type})",
            _read_row_field,
        )
        yield _build_create_function(
            f"{get_name('convert_row')}({_ROW_PARAMETER_SQL})", input_type, f"SELECT {inputs_sql}"
        )
        # PL/pgSQL caches a record's field types for the session and rejects other types later, so JSON is preferred.
        # The fields are read directly for an error message, or where JSON would round a `real` or pad a CHAR(n).
        json_predicates = [
            f"position(decode('{_REAL_FIELD_HEADER}', 'hex') IN record_send({ROW_PARAMETER})) = 0",
            *map(_build_json_field_predicate, columns),
        ]
        yield _build_create_function(
            f"{get_name('convert_record')}({_ROW_PARAMETER_SQL})",
            input_type,
            f"DECLARE fields JSONB := to_jsonb({ROW_PARAMETER}); BEGIN IF {' AND '.join(json_predicates)} "
            f"THEN RETURN jsonb_populate_record(CAST(NULL AS {input_type}), fields); END IF; "
            f"RETURN {inputs_sql}; END",
            "LANGUAGE plpgsql STABLE PARALLEL SAFE SET extra_float_digits = 1",
        )

    def _iter_output_statements(self, functions: TargetFunctions, query_plan: ScoringPlan) -> Iterator[str]:
        """Yield DDL for an internal function for each output, which takes a row of a named type, and each bound."""
        model = functions.model
        return_types = _get_output_types(model)
        if not model.target.is_regression:
            return_types[PROBABILITY_LIST] = "FLOAT8[]"
        inline_plan = plan_expressions(model, POSTGRES, partial(_resolve_field, ROW_PARAMETER))
        for output_name, return_type in return_types.items():
            options_sql = _INLINED_FUNCTION_OPTIONS
            if model.related_tables:
                query = _build_failing_query(build_scalar_error(functions, POSTGRES), [return_type])
            elif query_plan.form is ScoringForm.CASE:
                value_sql = render_output(inline_plan, output_name)
                query = f"SELECT {self._add_type_checks(functions, value_sql, _read_row_field)}"
            else:
                options_sql += " SET jit = off"  # the query cannot be inlined, so each call would compile it
                from_clause = _build_from_clause(query_plan, _build_internal_call(functions, "convert_row"))
                query = f"SELECT {render_output(query_plan, output_name)} FROM {from_clause}"
            signature = f"{_get_internal_name(functions, output_name)}({_ROW_PARAMETER_SQL})"
            yield _build_create_function(signature, return_type, query, options_sql)
        for suffix in BOUND_NAME_BY_SUFFIX if model.calibration else ():
            signature = f"{_get_internal_name(functions, suffix)}({declare_bound_parameters(POSTGRES)})"
            query = f"SELECT {build_bound_sql(model, suffix, PREDICTION_PARAMETER, POSTGRES)}"
            yield _build_create_function(signature, "FLOAT8", query)

    def _iter_overloads(self, functions: TargetFunctions, query_plan: ScoringPlan) -> Iterator[_Overload]:
        """Yield the overloads of the public functions. The probability has a second one that takes a class label."""
        model, output_types = functions.model, _get_output_types(functions.model)
        is_record_sql = f"{_build_type_family_sql(functions, ROW_PARAMETER)} = 'record'"
        record_inputs_sql = _build_internal_call(functions, "convert_record")

        def build_call(output_name: str) -> str:
            return (
                f"CASE WHEN {is_record_sql} THEN {_build_internal_call(functions, output_name, record_inputs_sql)} "
                f"ELSE {_build_internal_call(functions, output_name)} END"
            )

        for output_name, return_type in output_types.items():
            yield _Overload(
                functions.names[output_name],
                _ROW_PARAMETER_SQL,
                return_type,
                f"SELECT {build_call(output_name)}",
            )
        if "probability" in output_types:
            yield _Overload(
                functions.names["probability"],
                f"{_ROW_PARAMETER_SQL}, {LABEL_PARAMETER} anycompatible",
                output_types["probability"],
                f"SELECT {self._build_label_lookup_sql(model, build_call(PROBABILITY_LIST))}",
            )
        for suffix in BOUND_NAME_BY_SUFFIX if model.calibration else ():
            call_sql = _build_internal_call(functions, suffix, f"{PREDICTION_PARAMETER}, {LEVEL_PARAMETER}")
            yield _Overload(
                functions.names[suffix], declare_bound_parameters(POSTGRES), "FLOAT8", f"SELECT {call_sql}"
            )
        inputs_sql = (
            f"CASE WHEN {is_record_sql} THEN {record_inputs_sql} "
            f"ELSE {_build_internal_call(functions, 'convert_row')} END"
        )
        if error_sql := build_unnamed_table_error(model, POSTGRES):
            table_query = _build_failing_query(error_sql, output_types.values())
        else:
            from_clause = _build_from_clause(query_plan, inputs_sql)
            table_query = f"SELECT {format_select_list(query_plan.output_sql)} FROM {from_clause}"
        yield _Overload(
            functions.names[TABLE_FUNCTION_SUFFIX],
            _ROW_PARAMETER_SQL,
            f"TABLE ({', '.join(f'{name} {sql_type}' for name, sql_type in output_types.items())})",
            table_query,
        )


def _get_internal_name(functions: TargetFunctions, suffix: str) -> str:
    return f"{CATALOG_SCHEMA}.{functions.object_prefix}_{suffix}"


def _build_internal_call(functions: TargetFunctions, suffix: str, argument_sql: str = ROW_PARAMETER) -> str:
    return f"{_get_internal_name(functions, suffix)}({argument_sql})"


def _build_from_clause(query_plan: ScoringPlan, inputs_sql: str) -> str:
    """Return a one-row FROM clause with the columns of `query_plan`, for the converted row `inputs_sql`."""
    row_sql, model = f"(SELECT {inputs_sql} AS {_INPUTS_COLUMN} OFFSET 0)", query_plan.model
    if not model.related_tables:
        return query_plan.build_from_clause(row_sql)
    key_columns = {key for table in model.related_tables for key in table.case_keys}
    fields_sql = {}
    for column in model.used_input_columns:
        name_sql = POSTGRES.quote_identifier(column.name)
        field_sql = f"({_INPUTS_COLUMN}).{name_sql}"
        # An index on an integer key does not serve a comparison with a NUMERIC.
        is_integer_key = column in key_columns and column.data_type is DataType.INTEGER
        fields_sql[name_sql] = POSTGRES.cast(field_sql, "BIGINT") if is_integer_key else field_sql
    cases_sql = f"(SELECT {format_select_list(fields_sql)} FROM {row_sql} AS converted_row)"
    return query_plan.build_from_clause(join_related_tables(model, POSTGRES, cases_sql), _JOINED_ALIAS)


def _build_failing_query(error_sql: str, column_types: Iterable[str]) -> str:
    """Return a query with columns of `column_types` that raises the error of `error_sql`."""
    return (
        f"SELECT {', '.join(f'CAST(NULL AS {sql_type})' for sql_type in column_types)} WHERE {error_sql} > 0"
    )


def _build_create_function(
    signature: str, return_type: str, body: str, options_sql: str = _INLINED_FUNCTION_OPTIONS
) -> str:
    return f"CREATE OR REPLACE FUNCTION {signature} RETURNS {return_type} {options_sql} AS {POSTGRES.quote_string(body)}"


def _build_type_family_sql(functions: TargetFunctions, value_sql: str) -> str:
    """Return SQL for the type family of `value_sql`. Its argument is a typed NULL, so the planner folds the call."""
    return _build_internal_call(functions, "type_family", f"CASE WHEN false THEN {value_sql} END")


def _build_json_field_predicate(column: InputColumn) -> str:
    """Return a predicate that the JSONB variable `fields` has `column` and, for text, that it is an unpadded string."""
    key_sql = POSTGRES.quote_string(column.name)
    if column.data_type is not DataType.TEXT:
        return f"fields ? {key_sql}"
    return (
        f"jsonb_typeof(fields -> {key_sql}) IN ('string', 'null') "
        f"AND coalesce(fields ->> {key_sql}, '') NOT LIKE '% '"
    )


def _read_row_field(column: InputColumn) -> str:
    return f"{ROW_PARAMETER}.{POSTGRES.quote_identifier(column.name)}"


def _resolve_field(row_sql: str, feature: Feature) -> exp.Expr:
    """Return an expression that reads `feature` from the composite value `row_sql`."""
    if feature.data_type in (DataType.INTEGER, DataType.DECIMAL) and not feature.derivation:
        # The column may have become a float since training, and so hold NaN.
        value_sql = f"{row_sql}.{POSTGRES.quote_identifier(feature.name)}"
        return mark_normalized(
            make_raw_sql(f"CASE WHEN CAST({value_sql} AS FLOAT8) <> 'nan' THEN {value_sql} END")
        )
    return compile_feature(
        feature, lambda column: make_raw_sql(f"{row_sql}.{POSTGRES.quote_identifier(column.name)}")
    )


def _get_output_types(model: ModelData) -> dict[str, str]:
    """Return the PostgreSQL type of each output that `model` has, by output name."""
    target = model.target
    if target.is_regression:
        prediction_type = "DOUBLE"
    elif target.decisions_are_classes:
        prediction_type = target.sql_type
    else:
        prediction_type = "VARCHAR"
    sql_types = {"prediction": prediction_type, "leaf": "INTEGER", "probability": "DOUBLE"}
    return {name: POSTGRES.get_type_name(sql_types[name]) for name in get_output_names(model)}
