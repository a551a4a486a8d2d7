"""Installing a model on DuckDB, as macros in the schema `main`, which also holds the user's macros."""

from collections.abc import Callable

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
)
from sqltree.catalog.udf.related import build_scalar_error, join_related_tables
from sqltree.catalog.udf.storage import RelationStorage
from sqltree.catalog.views import View
from sqltree.compile.forms.selection import ScoringForm
from sqltree.compile.predicates import InputResolver
from sqltree.compile.scoring_plan import plan_expressions, plan_query
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.model.related import RelatedTable
from sqltree.model.schema import DataType, Feature, InputColumn
from sqltree.sources.coercion import get_type_family
from sqltree.sources.source import DATA_TYPES_BY_PATTERN
from sqltree.sql.builders import make_raw_sql, mark_normalized
from sqltree.sql.dialects import format_select_list
from sqltree.sql.dialects.duckdb import DUCKDB
from sqltree.sql.features import compile_feature

_TABLE_PARAMETER = "sqltree_source"
_CASES_ALIAS = "sqltree_input"
_INPUT_CTE = "sqltree_scored"
# The first parameter's name marks a macro as sqltree's. Unlike a comment, it survives EXPORT DATABASE.
_IS_OWN_MACRO_SQL = (
    f"coalesce(parameters[1], '') IN ('{ROW_PARAMETER}', '{_TABLE_PARAMETER}', '{PREDICTION_PARAMETER}')"
)


class DuckDBUdfInstaller(UdfInstaller):
    """Installs macros: the scalar ones take a row as a struct, and the table macro takes a table's name."""

    def list_catalog_relations(self) -> list[str]:
        where_clause = f"WHERE database_name = current_database() AND schema_name = '{CATALOG_SCHEMA}'"
        rows = self.engine.fetch_all(
            f"SELECT table_name FROM duckdb_tables() {where_clause} "
            f"UNION ALL SELECT view_name FROM duckdb_views() {where_clause}"
        )
        return [name for (name,) in rows]

    def list_views(self) -> list[View]:
        where_clause = (
            f"WHERE database_name IN (current_database(), 'temp') AND schema_name <> '{CATALOG_SCHEMA}'"
        )
        view_rows = self.engine.fetch_all(
            f"SELECT database_name, schema_name, view_name, sql FROM duckdb_views() {where_clause} AND NOT internal"
        )
        if not view_rows:
            return []
        macro_rows = self.engine.fetch_all(
            f"SELECT function_name, macro_definition FROM duckdb_functions() {where_clause} AND macro_definition IS NOT NULL "
            f"AND NOT {_IS_OWN_MACRO_SQL}"
        )
        return [
            *(
                View(name_parts[-1], DUCKDB.quote_qualified_name(name_parts), sql)
                for *name_parts, sql in view_rows
            ),
            *(View(name, None, definition) for name, definition in macro_rows),
        ]

    def is_read_only(self) -> bool:
        query = "SELECT readonly FROM duckdb_databases() WHERE database_name = current_database()"
        return self.engine.fetch_all(query) == [(True,)]

    def build_replace_statements(
        self, model_version: ModelVersion, installed: ModelVersion | None
    ) -> list[str]:
        reserved_names = self._list_reserved_names(installed)
        if model_version.target_models:
            reserved_names += self._list_reserved_names(model_version)
        names_sql = ", ".join(f"lower({DUCKDB.quote_string(name)})" for name in reserved_names) or "NULL"
        existing_functions = self.engine.fetch_all(
            "SELECT DISTINCT function_name, function_type = 'table_macro', "
            f"{_IS_OWN_MACRO_SQL} AND database_name = current_database() "
            "FROM duckdb_functions() WHERE database_name IN (current_database(), 'temp', 'system') "
            f"AND schema_name = 'main' AND lower(function_name) IN ({names_sql})"
        )
        user_function_names = {name.lower() for name, _, is_owned in existing_functions if not is_owned}
        statements = [
            f"DROP MACRO {'TABLE ' if is_table_macro else ''}main.{DUCKDB.quote_identifier(name)}"
            for name, is_table_macro, is_owned in existing_functions
            if is_owned
        ]
        for functions in self._list_target_functions(model_version):
            storage = RelationStorage(functions.object_prefix)
            builder = _MacroQueryBuilder(functions.model, storage)
            statements += storage.statements
            for suffix, name in functions.names.items():
                if name.lower() in user_function_names:
                    raise SqltreeError(
                        f"Cannot save the model {model_version.name!r}: the database has a function or macro "
                        f"{name!r} that is not this model's. Choose another name for the model, or drop that macro."
                    )
                definition_sql = self._build_definition(functions, suffix, builder)
                statements.append(f"CREATE MACRO main.{DUCKDB.quote_identifier(name)}{definition_sql}")
        return statements

    def _build_type_mismatch_predicate(
        self, functions: TargetFunctions, value_sql: str, data_type: DataType
    ) -> str:
        type_name_pattern = "|".join(
            pattern
            for pattern, matched_type in DATA_TYPES_BY_PATTERN.items()
            if get_type_family(matched_type) == get_type_family(data_type)
        )
        return f"NOT regexp_full_match(typeof({value_sql}), '(?s){type_name_pattern}')"

    def _build_definition(self, functions: TargetFunctions, suffix: str, builder: _MacroQueryBuilder) -> str:
        """Return the part of CREATE MACRO after the name that ends in `suffix`: each overload's parameters and body."""
        if suffix in BOUND_NAME_BY_SUFFIX:
            # A macro's argument is substituted at each use, so a lambda names it.
            bound_sql = build_bound_sql(functions.model, suffix, "sqltree_value", DUCKDB)
            return (
                f"({PREDICTION_PARAMETER}, {LEVEL_PARAMETER}) AS "
                f"list_transform([{DUCKDB.cast(PREDICTION_PARAMETER, 'DOUBLE')}], lambda sqltree_value: {bound_sql})[1]"
            )
        if suffix == TABLE_FUNCTION_SUFFIX:
            # The alias keeps a column from being read as the parameter of a related table of the same name.
            predicate_sql = self._add_type_checks(
                functions, "true", lambda column: f"{_CASES_ALIAS}.{_read_table_column(column)}"
            )
            parameters_sql = ", ".join(
                [_TABLE_PARAMETER, *map(_declare_parameter, functions.model.related_tables)]
            )
            return f"({parameters_sql}) AS TABLE {builder.build_table_query(predicate_sql)}"
        if functions.model.related_tables:
            error_sql = build_scalar_error(functions, DUCKDB)
            return f"({ROW_PARAMETER}, {LABEL_PARAMETER} := NULL) AS {error_sql}"

        def build_value_sql(output_name: str) -> str:
            return self._add_type_checks(functions, builder.build_row_value(output_name), _read_row_field)

        definition_sql = f"({ROW_PARAMETER}) AS {build_value_sql(suffix)}"
        if suffix == "probability":
            lookup_sql = self._build_label_lookup_sql(functions.model, build_value_sql(PROBABILITY_LIST))
            definition_sql += f", ({ROW_PARAMETER}, {LABEL_PARAMETER}) AS {lookup_sql}"
        return definition_sql


class _MacroQueryBuilder:
    """Builds the scoring queries that form the bodies of one model's DuckDB macros.

    The SQL of an ensemble or a large tree is stored as a string that `query()` parses at each use. As a parsed macro it
    would slow down the save, every checkpoint and every listing of functions.

    CREATE MACRO would still parse that string to validate it, but validation stops at the first parameter whose value
    it needs. So each such query has a reference to its parameter, with no effect, before the string.
    """

    def __init__(self, model: ModelData, storage: RelationStorage) -> None:
        self._model = model
        self._plan = plan_query(
            model,
            DUCKDB,
            _make_input_resolver(_read_table_column),
            "sqltree_macro_",
            allow_joins=True,
            storage=storage,
        )
        self._defers_parsing = (
            not model.has_single_leaf or self._plan.form is not ScoringForm.CASE or bool(model.related_tables)
        )

    def build_table_query(self, predicate_sql: str) -> str:
        """Return the table macro's body, which appends the model's outputs to the rows of its argument that satisfy
        `predicate_sql`.

        A column of the argument that has an output's name, such as an earlier `prediction`, gets the prefix `source_`.
        """
        scoring_plan, model = self._plan, self._model
        relations = {table.name: f"sqltree_table_{index}" for index, table in enumerate(model.related_tables)}
        cases_sql = join_related_tables(model, DUCKDB, _INPUT_CTE, relations) if relations else _INPUT_CTE
        internal_columns = [
            *(each.output_column.name for each in model.related_derivations),
            *scoring_plan.internal_columns,
        ]
        renames_sql = ", ".join(f"{name} AS source_{name}" for name in scoring_plan.output_names)
        query = (
            f"SELECT {DUCKDB.build_star_exclude(internal_columns)} RENAME ({renames_sql}), "
            f"{format_select_list(scoring_plan.output_sql)} FROM {scoring_plan.build_from_clause(cases_sql)}"
        )
        if self._defers_parsing:
            query = (
                f"SELECT * FROM query(left(typeof({_TABLE_PARAMETER}), 0) || {DUCKDB.quote_string(query)})"
            )
        input_query = f"SELECT * FROM query_table({_TABLE_PARAMETER}) AS {_CASES_ALIAS} WHERE {predicate_sql}"
        related_ctes = "".join(
            f", {relation} AS NOT MATERIALIZED (SELECT * FROM query_table({_read_table_parameter(name)}))"
            for name, relation in relations.items()
        )
        return f"WITH {_INPUT_CTE} AS ({input_query}){related_ctes} {query}"

    def build_row_value(self, output_name: str) -> str:
        """Return a parenthesized expression for the model's output `output_name` on the macro's row argument."""
        if not self._defers_parsing:
            scoring_plan = plan_expressions(self._model, DUCKDB, _make_input_resolver(_read_row_field))
            return f"({render_output(scoring_plan, output_name)})"
        field_sql_by_column = {
            _read_table_column(column): _read_row_field(column) for column in self._model.used_input_columns
        }
        row_query = f"SELECT {format_select_list(field_sql_by_column) or 1}"
        query_literal = DUCKDB.quote_string(
            f"SELECT {render_output(self._plan, output_name)} FROM {self._plan.build_from_clause(_INPUT_CTE)}"
        )
        return (
            f"(WITH {_INPUT_CTE} AS ({row_query}) "
            f"SELECT NULL FROM ({row_query}) WHERE false UNION ALL SELECT * FROM query({query_literal}))"
        )


def _declare_parameter(table: RelatedTable) -> str:
    """Return the table macro's optional parameter for a related `table`, whose default is the stored name."""
    default_sql = (
        DUCKDB.quote_string(DUCKDB.quote_qualified_name(table.relation)) if table.relation else "NULL"
    )
    return f"{DUCKDB.quote_identifier(table.name)} := {default_sql}"


def _read_table_parameter(name: str) -> str:
    """Return SQL for the parameter of the related table `name`, which fails if that is NULL."""
    message_sql = DUCKDB.quote_string(
        f"The model does not store the source of its related table. Add the argument {name} := 'a_table'."
    )
    return f"coalesce({DUCKDB.quote_identifier(name)}, {DUCKDB.build_error_call(message_sql)})"


def _read_row_field(column: InputColumn) -> str:
    return DUCKDB.extract_struct_field(ROW_PARAMETER, column.name)


def _read_table_column(column: InputColumn) -> str:
    return DUCKDB.quote_identifier(column.name)


def _make_input_resolver(read_column: Callable[[InputColumn], str]) -> InputResolver:
    """Return a function that compiles a feature over the SQL of `read_column`, with NaN mapped to NULL.

    A column that held integers in training can hold floats later. DuckDB 1.5 can run this SQL in a stored macro.
    """

    def resolve_input(feature: Feature) -> exp.Expr:
        if feature.derivation or not feature.data_type.is_numeric:
            return compile_feature(feature, lambda column: make_raw_sql(read_column(column)))
        value_sql = read_column(InputColumn(feature.name, feature.data_type))
        return mark_normalized(make_raw_sql(DUCKDB.normalize_float_in_macro(value_sql)))

    return resolve_input
