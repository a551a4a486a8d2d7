"""Bindings of the models in a FROM clause to the SQL that supplies their inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sqlglot import exp

from sqltree.catalog.schema import ModelVersion
from sqltree.compile.forms.selection import ScoringForm, choose_form
from sqltree.compile.naming import assign_output_names, find_unused_prefix
from sqltree.compile.outputs import get_output_names
from sqltree.compile.predicates import InputResolver
from sqltree.compile.scoring_plan import ScoringPlan, plan_expressions, plan_query
from sqltree.dmx.definitions import read_model_definition
from sqltree.dmx.parsing.tokenizer import Token, wrap_output
from sqltree.dmx.records import NestedTable
from sqltree.dmx.rewriting.functions import (
    FUNCTION_BY_OUTPUT_NAME,
    PredictionCall,
    PredictionFunction,
    State,
)
from sqltree.dmx.rewriting.placeholders import Placeholders
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, InputColumn, list_input_columns
from sqltree.model.tree import Tree
from sqltree.scoring.predict import choose_source_form
from sqltree.sources.coercion import build_typed_null, cast_input_value, coerce_input_types
from sqltree.sources.source import Source
from sqltree.sql.builders import make_raw_sql
from sqltree.sql.dialects import format_select_list
from sqltree.sql.features import compile_feature


def prune_to_root(model: ModelData) -> ModelData:
    """Return `model` reduced to its root node, which predicts a constant and reads no input."""
    return replace(
        model,
        body=Tree((replace(model.root, split=None, children=()),)),
        options=model.options | {"exposure": None},
    )


def list_model_columns(model_version: ModelVersion) -> list[str]:
    """Return the names of all columns that the model knows: targets, and declared, input and excluded columns.

    A name may occur more than once.
    """
    column_names = [
        *model_version.targets,
        *(column.name for column in read_model_definition(model_version).columns),
    ]
    for model in model_version.target_models:
        column_names += [*(column.name for column in model.input_columns), *model.columns_left_out]
        column_names += [table.name for table in model.related_tables]
        column_names += [model.exposure_name] if model.exposure_name else []
    return column_names


def _make_input_resolver(sql_by_input_column: Mapping[str, str]) -> InputResolver:
    """Return a function that compiles a model feature to a SQL expression, reading each input column as
    `sql_by_input_column[name]`.
    """

    def read_column(column: InputColumn) -> exp.Expr:
        if column.name not in sql_by_input_column:
            raise SqltreeError(
                f"An interval needs the exposure {column.name!r}. Add it to the source, and to any ON."
            )
        return make_raw_sql(sql_by_input_column[column.name])

    return lambda feature: compile_feature(feature, read_column)


@dataclass(eq=False)
class ModelBinding:
    """A model in a FROM clause, paired with the rows that it scores. It builds the SQL of calls such as `Predict(y)`."""

    engine: Engine
    model_version: ModelVersion
    placeholders: Placeholders
    model_alias: str  # qualifies the model's columns in the query
    source_alias: str  # qualifies the source's columns
    source_tokens: list[Token] = field(default_factory=list)  # empty unless there is a PREDICTION JOIN
    # These two are None if the source cannot be described on its own, as when it is a correlated subquery.
    source_columns: list[str] | None = None
    input_source: Source | None = None  # has the source's columns, or the model's columns that ON maps
    on_mapping: dict[str, str] | None = None  # the SQL that ON gives each model column, by lower-case name
    is_singleton: bool = False  # the source is a SELECT of constants, which may omit inputs
    nested_tables: dict[str, NestedTable] = field(default_factory=dict)  # of the source, by column name
    # Of aggregates, by the name of their output column.
    derived_sql: dict[str, str] = field(default_factory=dict)
    # quoted; the aggregates that were added to the source
    related_columns: list[str] = field(default_factory=list)
    # These two are set by `StarRewriter`.
    adds_output_columns: bool = False  # the query has a bare `*`, which includes the model's outputs
    precomputes_scores: bool = False  # a large model's scores are added to the source as hidden columns
    visible_columns: list[str] = field(default_factory=list)  # quoted names for `*`; set by `wrap_source`
    _has_calls: bool = False  # whether the SELECT calls a function of this model
    _query_plans: dict[str, ScoringPlan] = field(default_factory=dict)  # by target name
    _input_sql: dict[str, dict[str, str]] = field(default_factory=dict)  # by target name, then column name

    @property
    def has_large_model(self) -> bool:
        return any(map(self._is_large, self.model_version.target_models))

    def _is_large(self, model: ModelData) -> bool:
        """Return whether the functions of a SELECT should share one evaluation of `model`, instead of inlining it."""
        form = choose_form(model, self.engine.dialect, allow_joins=True)
        return not model.has_single_leaf or form is not ScoringForm.CASE

    @property
    def hidden_columns(self) -> list[str]:
        """The quoted names of the internal columns that functions read and `*` must not return: aggregates of related
        rows, and a large model's precomputed scores.
        """
        related_columns = self.related_columns if self._has_calls else []
        score_plans = self._query_plans.values() if self.precomputes_scores else ()
        return [*related_columns, *(*plan.internal_columns for plan in score_plans)]

    def has_target(self, column_name: str) -> bool:
        """Return whether the model predicts `column_name`, ignoring case."""
        return column_name.lower() in map(str.lower, self.model_version.targets)

    def is_model_qualifier(self, qualifier: str) -> bool:
        """Return whether `qualifier.column` means a column of the model, and not one of its source."""
        return (
            qualifier.lower() == self.model_alias.lower() and qualifier.lower() != self.source_alias.lower()
        )

    def build_function_sql(
        self, prediction_function: PredictionFunction, target_name: str, class_label: State = None
    ) -> str:
        """Return placeholder SQL for a call of `prediction_function`, such as PredictProbability, on the target
        `target_name`.

        The placeholder is a constant of the same type, which `Placeholders.expand_sql` later replaces with the
        model's real SQL. `class_label` is the call's optional second argument.
        """
        model, dialect = self.model_version.get_target_model(target_name), self.engine.dialect
        sql_by_input_column, self._has_calls = self._get_input_sql(model), True
        reads_precomputed_scores = self.precomputes_scores and self._is_large(model)
        query_plan = self._get_query_plan(model) if reads_precomputed_scores else None

        def compile_call() -> str:
            scoring_plan = query_plan or plan_expressions(
                model, dialect, _make_input_resolver(sql_by_input_column)
            )
            return prediction_function(self._make_call(scoring_plan, class_label))

        cache_key = (
            self.model_version.id,
            model.target.name,
            prediction_function,
            repr(class_label),  # unlike equality, distinguishes 1, 1.0 and TRUE
            tuple(sql_by_input_column.items()),
            query_plan.internal_columns[0] if query_plan else None,
        )
        call_sql = self.placeholders.sql_cache.get_or_compute(cache_key, compile_call)
        # A tree whose leaves all agree compiles to a bare constant, which GROUP BY rejects without coalesce.
        if not any(column_sql in call_sql for column_sql in sql_by_input_column.values()):
            call_sql = f"coalesce({call_sql})"
        return self.placeholders.defer_sql(
            call_sql, f"coalesce({self._build_constant_sql(prediction_function, model, class_label)})"
        )

    def build_output_columns(self, use_projections: bool = False) -> dict[str, str]:
        """Return the SQL of each of the model's output columns, such as `prediction`, by quoted column name.

        Each is a placeholder constant that is replaced with the model's real SQL before execution. With several
        targets, each name is prefixed with its target's. With `use_projections`, the SQL reads intermediate columns
        added to the source, instead of evaluating the model inline.
        """
        sql_by_output_name: dict[str, str] = {}
        for model in self.model_version.get_trained_models():
            target_prefix = f"{model.target.name}_" if len(self.model_version.targets) > 1 else ""
            for output_name in get_output_names(model):
                prediction_function = FUNCTION_BY_OUTPUT_NAME[output_name]
                if use_projections:
                    sql = self._get_query_plan(model).output_sql[output_name]
                    constant_sql = self._build_constant_sql(prediction_function, model)
                    sql_by_output_name[target_prefix + output_name] = self.placeholders.defer_sql(
                        sql, constant_sql
                    )
                else:
                    sql_by_output_name[target_prefix + output_name] = self.build_function_sql(
                        prediction_function, model.target.name
                    )
        return assign_output_names(self.source_columns or (), sql_by_output_name.items(), self.engine.dialect)

    def wrap_source(self) -> None:
        """Wrap the source of the PREDICTION JOIN, in place, in a subquery that adds the model's output columns (for
        `SELECT *`) and a large model's precomputed scores.

        Nothing changes if the SELECT needs neither.
        """
        dialect = self.engine.dialect
        quoted_alias = dialect.quote_identifier(self.source_alias)
        if self.source_columns is None:
            if self.adds_output_columns:
                select_list = format_select_list(self.build_output_columns())
                wrap_output(self.source_tokens, f"(SELECT *, {select_list} FROM ", f") AS {quoted_alias}")
            return
        output_columns = self.build_output_columns(use_projections=True) if self.adds_output_columns else {}
        if not (self._query_plans or self.related_columns):
            return
        for scoring_plan in self._query_plans.values():
            constant_projection = dict.fromkeys(scoring_plan.internal_columns, "0")
            opening_sql, closing_sql = map(
                self.placeholders.defer_sql,
                scoring_plan.build_wrapper(quoted_alias),
                dialect.build_projection_wrapper([constant_projection], quoted_alias),
                strict=True,
            )
            wrap_output(self.source_tokens, f"{opening_sql}(SELECT * FROM ", f"){closing_sql}")
        source_columns = [dialect.quote_identifier(column_name) for column_name in self.source_columns]
        self.visible_columns = [*source_columns, *output_columns]
        output_select_items = [f"{sql} AS {column_name}" for column_name, sql in output_columns.items()]
        select_list = ", ".join([*source_columns, *output_select_items, *self.hidden_columns])
        wrap_output(self.source_tokens, f"(SELECT {select_list} FROM ", f") AS {quoted_alias}")

    def _build_constant_sql(
        self, prediction_function: PredictionFunction, model: ModelData, class_label: State = None
    ) -> str:
        """Return a constant with the SQL type of a call of `prediction_function`, to stand in for that call while a
        query is validated.

        It is the call's value on the root node of `model` alone. `class_label` is the call's optional second
        argument.
        """
        root_plan = plan_expressions(prune_to_root(model), self.engine.dialect)
        return prediction_function(self._make_call(root_plan, class_label))

    def _make_call(self, scoring_plan: ScoringPlan, class_label: State) -> PredictionCall:
        bucket_edges = read_model_definition(self.model_version).bucket_edges.get(
            scoring_plan.model.target.name, ()
        )
        return PredictionCall(scoring_plan, self.engine.dialect, class_label, bucket_edges)

    def _get_query_plan(self, model: ModelData) -> ScoringPlan:
        """Return the `ScoringPlan` of `model`: the SQL of its outputs and of the intermediate columns that they read,
        over this binding's source. It is built on first use.
        """
        target_name = model.target.name
        if target_name not in self._query_plans:
            sql_by_input_column = self._get_input_sql(model)
            column_prefix = find_unused_prefix(
                self.source_columns or (), self.placeholders.make_column_prefix()
            )
            form = choose_source_form(self.engine, model, self.input_source) if self.input_source else None
            self._query_plans[target_name] = self.placeholders.sql_cache.get_or_compute(
                (self.model_version.id, target_name, column_prefix, form, tuple(sql_by_input_column.items())),
                lambda: plan_query(
                    model,
                    self.engine.dialect,
                    _make_input_resolver(sql_by_input_column),
                    column_prefix,
                    allow_joins=True,
                    form=form,
                ),
            )
        return self._query_plans[target_name]

    def _get_input_sql(self, model: ModelData) -> dict[str, str]:
        """Return the SQL of each column that `model` reads, by name. The first call checks the source's types."""
        target_name = model.target.name
        if target_name not in self._input_sql:
            self._input_sql[target_name] = {
                column.name: self.derived_sql.get(column.name) or self.build_input_sql(column)
                for column in list_input_columns(model.used_features)
            }
            if (exposure := model.exposure_name) and self._supplies_input(exposure):
                self._input_sql[target_name].setdefault(
                    exposure, self.build_input_sql(InputColumn(exposure, DataType.FLOAT))
                )
            # A declared column accepts whatever can be cast to its type, as it did in training.
            allows_casts = self.is_singleton or read_model_definition(self.model_version).has_declared_types
            if self.input_source and not allows_casts:
                coerce_input_types(self.engine, model, self.input_source)  # raises for a mismatch
        return self._input_sql[target_name]

    def _supplies_input(self, name: str) -> bool:
        """Return whether ON, or without ON the source, has the model's column `name`."""
        column_names = self.source_columns if self.on_mapping is None else self.on_mapping
        return name.lower() in map(str.lower, column_names or ())

    def build_input_sql(self, model_input: InputColumn) -> str:
        """Return SQL for the value of `model_input`, cast to its training type if the source's type is known."""
        dialect, input_name = self.engine.dialect, model_input.name
        quote_identifier = dialect.quote_identifier
        if self.is_singleton and self.source_columns is not None and not self._supplies_input(input_name):
            return build_typed_null(model_input.data_type, dialect)
        if self.on_mapping is not None and input_name.lower() not in self.on_mapping:
            raise SqltreeError(
                f"The model {self.model_version.name!r} finds related rows by {input_name!r}, which ON does not map. "
                f"Add {quote_identifier(self.model_alias)}.{quote_identifier(input_name)} = ... to ON."
            )
        source_column = self.input_source.get_column(input_name) if self.input_source else None
        if self.on_mapping is None:
            column_name = source_column.name if source_column else input_name
            value_sql = f"{quote_identifier(self.source_alias)}.{quote_identifier(column_name)}"
        else:
            value_sql = self.on_mapping[input_name.lower()]
        return (
            cast_input_value(value_sql, source_column.data_type, model_input.data_type, dialect)
            if source_column
            else value_sql
        )
