"""A source's rows with a model's outputs, the target and the weight, for queries that aggregate them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from sqlglot import exp

from sqltree.compile.forms.selection import ScoringForm
from sqltree.compile.missing_values import FallbackTracer, group_splits_by_feature
from sqltree.compile.naming import find_unused_prefix
from sqltree.compile.predicates import compile_class_predicate
from sqltree.compile.scoring_plan import plan_query
from sqltree.compile.table_fallbacks import TableFallbackTracer
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.model.schema import FeatureType
from sqltree.model.tree import Tree
from sqltree.model.validation_summary import WeightType
from sqltree.scoring.predict import choose_source_form, get_column_names, make_source_resolver
from sqltree.sources.exposure import build_exposure_sql, get_exposure_column
from sqltree.sources.related import open_model_inputs
from sqltree.sources.resolution import open_source
from sqltree.sources.source import Source
from sqltree.sources.weights import build_weight_sql, get_weight_column, resolve_weight_name, validate_weights


class ScoredRows:
    """SQL fragments for aggregating a model's outputs, the target and the weight over the rows of `source`.

    Construction runs no query. `source` must have the model's input types. `weight` is a column name, False for no
    weights, or None for the training weight column if present. With `expand_fractional_rows`, a row that goes down
    several branches becomes one row per node where it ends, weighted by its fraction there. With `trace_fallbacks`, a
    single tree with a categorical split gets a `tracer`, which compiles SQL about its unseen values.

    `plan` compiles the model's outputs over `from_clause`, the aliased FROM item. `node_column` holds the id of the
    row's node, and is None for an ensemble. `weight_name` is the weight column of `source`, or None.
    """

    def __init__(
        self,
        engine: Engine,
        model: ModelData,
        source: Source,
        weight: object = None,
        *,
        expand_fractional_rows: bool = False,
        trace_fallbacks: bool = False,
    ) -> None:
        self.engine, self.model, self.source = engine, model, source
        self.weight_name = resolve_weight_name(model, source, weight)
        self.resolve_input = make_source_resolver(source)
        helper_column_prefix = find_unused_prefix(get_column_names(source))
        is_tree = isinstance(model.body, Tree)
        needs_row_expansion = expand_fractional_rows and is_tree and model.body.has_fractional_routing
        plan_arguments = (model, engine.dialect, self.resolve_input, helper_column_prefix)
        # Only a categorical split has unseen values to trace.
        trace_fallbacks &= is_tree and any(
            feature.feature_type is not FeatureType.NUMERIC
            for feature in group_splits_by_feature(model.trees)
        )
        form = choose_source_form(engine, model, source, trace_fallbacks)
        self.tracer: FallbackTracer | TableFallbackTracer | None = None
        if needs_row_expansion or trace_fallbacks:
            # Only the CASE can compute a row's fraction at each node.
            uses_case = needs_row_expansion or form is ScoringForm.CASE
            self.tracer = (
                FallbackTracer(*plan_arguments, traces_numeric_nulls=False)
                if uses_case
                else TableFallbackTracer(*plan_arguments, {})
            )
        self.plan = self.tracer.plan if self.tracer else plan_query(*plan_arguments, form=form)
        self.from_clause = self.plan.build_from_clause(source.sql, keeps_order=False)
        self.node_column = self.plan.leaf_column
        self._fraction_column: str | None = None
        if isinstance(self.tracer, FallbackTracer) and needs_row_expansion:
            self._expand_fractional_rows(self.tracer, helper_column_prefix)

    @property
    def has_outputs_by_leaf(self) -> bool:
        """Whether the leaf id determines a row's prediction; false for ensembles, and for trees that divide a row
        among branches.
        """
        return self.model.has_single_leaf and not self.model.body.has_fractional_routing

    @cached_property
    def target_sql(self) -> str:
        """SQL for the source's target column, normalized for comparison with the model's classes or predictions.

        Raises `SqltreeError` if the column's type is incompatible with the training target's.
        """
        target = self.model.target
        target_column = self.source.get_column(target.name)
        data_type = target_column.data_type
        if not data_type or not (
            data_type == target.data_type or (data_type.is_numeric and target.data_type.is_numeric)
        ):
            raise SqltreeError(
                f"The target {target_column.name!r} in {self.source.description} is {target_column.sql_type}, but the model "
                f"was trained on {target.sql_type}. Cast it in a query."
            )
        dialect = self.engine.dialect
        return dialect.normalize_value(dialect.quote_identifier(target_column.name), data_type)

    @cached_property
    def exposure_sql(self) -> str | None:
        """SQL for the exposure by which a predicted rate is multiplied to predict the target, or None if the model has
        none. It is NULL in a row that must be left out.
        """
        if not self.model.exposure_name:
            return None
        dialect, column = self.engine.dialect, get_exposure_column(self.source, self.model.exposure_name)
        return build_exposure_sql(dialect.quote_identifier(column.name), dialect)

    @cached_property
    def weight_sql(self) -> str | None:
        """SQL for a row's weight, times its fraction if it is divided among several nodes. None if every row counts
        once.
        """
        weight_factors = [
            factor_sql for factor_sql in (self.source_weight_sql, self._fraction_column) if factor_sql
        ]
        return " * ".join(weight_factors) or None

    @property
    def has_frequency_weights(self) -> bool:
        """Whether a weight is known to count rows: there is none, or it is the model's own column of frequencies."""
        summary = self.model.validation
        if not self.weight_name:
            return True
        return bool(
            summary
            and summary.weight_type is WeightType.FREQUENCY
            and self.weight_name.lower() == str(summary.weight).lower()
        )

    def build_expected_target_sql(self) -> str:
        """Return SQL for a regression model's prediction of the target column: the rate times any exposure."""
        prediction_sql = self.plan.render_expression(self.plan.compile_prediction())
        return f"({prediction_sql}) * {self.exposure_sql}" if self.exposure_sql else prediction_sql

    def check_weights(self) -> None:
        """Scan the weight column, if any, and raise `SqltreeError` for a negative or infinite weight."""
        if self.weight_name:
            weight_sql = self.source_weight_sql
            [(min_weight, max_weight)] = self.engine.fetch_all(
                f"SELECT MIN({weight_sql}), MAX({weight_sql}) FROM {self.source.sql} AS source_rows"
            )
            validate_weights(
                self.weight_name,
                self.source.description,
                min_weight,
                max_weight,
                remedy="Correct the weights in a query, or pass weight=False.",
            )

    def compile_is_class(self, class_index: int) -> exp.Expr:
        """Return a predicate that is true where the target column holds the class at `class_index`."""
        target = self.model.target
        return compile_class_predicate(target, class_index, target.name, self.resolve_input)

    def build_weighted_count(self, value_sql: str | None = None) -> str:
        """Return an aggregate for the total weight of the rows, or of those where `value_sql` is not NULL."""
        if not self.weight_sql:
            return self.engine.dialect.cast(f"COUNT({value_sql or '*'})", "DOUBLE")
        if value_sql is None:
            return f"SUM({self.weight_sql})"
        return f"SUM(CASE WHEN {value_sql} IS NULL THEN 0 ELSE {self.weight_sql} END)"

    def build_square_weight_sum(self) -> str:
        """Return an aggregate for the sum of the squared weights of the source's rows."""
        return (
            self.build_weighted_sum(self.source_weight_sql)
            if self.source_weight_sql
            else self.build_weighted_count()
        )

    def build_row_count(self) -> str:
        """Return an aggregate for the number of source rows, ignoring the weight column."""
        return f"SUM({self._fraction_column})" if self._fraction_column else "COUNT(*)"

    def build_weighted_sum(self, value_sql: str) -> str:
        """Return an aggregate for the weighted sum of `value_sql`, which is 0 if every value is NULL."""
        weighted_value_sql = f"{self.weight_sql} * ({value_sql})" if self.weight_sql else value_sql
        return f"COALESCE(SUM({weighted_value_sql}), 0)"

    @property
    def source_weight_sql(self) -> str | None:
        """SQL for a row's weight in `source`, or None if every row counts once."""
        if not self.weight_name:
            return None
        return build_weight_sql(get_weight_column(self.source, self.weight_name), self.engine.dialect)

    def _expand_fractional_rows(self, fallback_tracer: FallbackTracer, helper_column_prefix: str) -> None:
        """Update `from_clause` so that a row that is divided among several branches appears once per node where part
        of it ends.

        Columns for that node's id and the row's fraction there are added, with names that start with
        `helper_column_prefix`.
        """
        dialect = self.engine.dialect
        key_column, node_column, fraction_column = (
            f"{helper_column_prefix}leaf_key",
            f"{helper_column_prefix}node",
            f"{helper_column_prefix}fraction",
        )
        leaf_ids, node_ids = zip(*fallback_tracer.list_end_node_pairs(), strict=True)
        node_pairs_table = dialect.build_inline_table(
            {key_column: ("INTEGER", leaf_ids), node_column: ("INTEGER", node_ids)}
        )
        joined_relation = (
            f"(SELECT * FROM {self.from_clause} JOIN {node_pairs_table} AS pairs "
            f"ON {self.plan.leaf_column} = {key_column})"
        )
        fraction_sql = self.plan.render_expression(fallback_tracer.compile_row_fraction(node_column))
        relation_with_fraction = dialect.add_projections(
            joined_relation, [{dialect.quote_identifier(fraction_column): fraction_sql}]
        )
        self.from_clause = (
            f"(SELECT * FROM {relation_with_fraction} WHERE {fraction_column} > 0) AS expanded_rows"
        )
        self.node_column, self._fraction_column = node_column, fraction_column


@contextmanager
def open_scored_rows(
    engine: Engine,
    model: ModelData,
    data: object,
    weight: str | bool | None,
    *,
    with_target: bool = True,
    expand_fractional_rows: bool = False,
) -> Iterator[ScoredRows]:
    """Open `data` with the input types and related features of `model`, validate its weights, and yield its `ScoredRows`."""
    with (
        open_source(engine, data) as raw_source,
        engine.open_operation_scope(),
        open_model_inputs(engine, model, raw_source, with_target) as source,
    ):
        scored_rows = ScoredRows(engine, model, source, weight, expand_fractional_rows=expand_fractional_rows)
        scored_rows.check_weights()
        yield scored_rows
