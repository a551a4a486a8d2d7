"""The scoring plan, from which every interface builds the SQL that applies a model to rows.

A plan adds internal columns (normalized inputs, leaf ids, raw scores) to the source, and has output expressions that
read those columns. The `plan_*` functions choose what is precomputed, and in which form.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from sqlglot import exp

from sqltree.compile.case_expression import compile_node_id
from sqltree.compile.ensemble import compile_weighted_score_sum, disable_codegen_if_large
from sqltree.compile.forms.array_traversal import compile_array_traversal
from sqltree.compile.forms.context import FormContext
from sqltree.compile.forms.join_traversal import build_join_traversal
from sqltree.compile.forms.mask_join import build_mask_join
from sqltree.compile.forms.row_join import RowJoin
from sqltree.compile.forms.selection import ScoringForm, choose_form
from sqltree.compile.intervals import compile_interval_bounds
from sqltree.compile.naming import INTERNAL_PREFIX, assign_output_names
from sqltree.compile.output_compiler import OutputCompiler
from sqltree.compile.predicates import InputResolver, resolve_by_name
from sqltree.compile.scores import make_column_score_compiler
from sqltree.compile.tables.exit_table import ExitTable
from sqltree.compile.tables.node_scores import (
    LEAF_COLUMN,
    get_score_table,
    list_score_names,
    list_summed_scores,
)
from sqltree.compile.tables.routing import RoutingTable, get_routing_table
from sqltree.compile.tables.storage import INLINE_STORAGE, TableStorage
from sqltree.model.ensemble import Aggregation, Ensemble
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Feature
from sqltree.sql.builders import (
    make_column,
    make_double,
    mark_normalized,
    normalize_for_comparison,
    render_sql,
)
from sqltree.sql.dialects import Dialect, EngineDialect, format_select_list
from sqltree.sql.dialects.engine_dialect import TraversalStyle

# PostgreSQL allows 1,664 columns in a select list, including the source's own.
_MAX_LEAF_COLUMNS = 800
_MAX_INPUT_COLUMNS = 100

type Projection = dict[str, exp.Expr]  # the expression of each added column, by its unquoted name


@dataclass(frozen=True)
class ScoringPlan(OutputCompiler):
    """Builds a model's scoring SQL in one dialect: intermediate columns, and output expressions that read them.

    `row_join`, if there is one, adds its columns first. Each of `projections` is then a select list, which can read the
    inputs and all earlier columns. The `compile_*` methods return expressions that are valid after the last projection.
    Rendering mutates a node, so the projections are rendered once and cached as text.
    """

    dialect: Dialect
    projections: Sequence[Projection] = ()
    row_join: RowJoin | None = None
    form: ScoringForm = ScoringForm.CASE

    def append_projections(self, projections: Sequence[Projection]) -> Self:
        """Return a copy of this plan with the intermediate columns `projections` added last.

        Render only the copy or the original: they share sqlglot nodes, which rendering mutates.
        """
        return replace(self, projections=[*self.projections, *projections])

    def render_expression(self, node: exp.Expr) -> str:
        """Return the SQL of `node` in the plan's dialect."""
        return render_sql(node, self.dialect)

    def render_outputs(self, probabilities: bool = False, interval: float | None = None) -> dict[str, str]:
        """Return the SQL text of each column that `predict` adds, by name. `probabilities` adds one column per class,
        and `interval` the bounds of the prediction interval of that level.
        """
        outputs = self.compile_outputs(probabilities)
        if interval is not None:
            outputs |= compile_interval_bounds(self, interval)
        return {name: self.render_expression(node) for name, node in outputs.items()}

    @cached_property
    def output_sql(self) -> dict[str, str]:
        """The SQL text of each default scoring output (prediction and, where they apply, leaf and probability), by
        name.
        """
        return self.render_outputs()

    @cached_property
    def projection_sql(self) -> list[dict[str, str]]:
        """The intermediate columns as SQL text: for each successive select list, a dict from quoted name to
        expression.
        """
        return [
            {
                self.dialect.quote_identifier(name): self.render_expression(node)
                for name, node in projection.items()
            }
            for projection in self.projections
        ]

    @property
    def internal_columns(self) -> list[str]:
        """The quoted names of the intermediate columns, such as leaf ids and raw scores, that scoring adds to the
        source.
        """
        joined_columns = self.row_join.added_columns if self.row_join else []
        return [
            *map(self.dialect.quote_identifier, joined_columns),
            *(*projection for projection in self.projection_sql),
        ]

    def build_wrapper(self, alias: str, keeps_order: bool = True) -> tuple[str, str]:
        """Return the SQL before and after a table or subquery that makes a FROM item with the intermediate columns.

        The inputs' expressions can refer to the relation by the quoted name `alias`. A query that aggregates the rows
        saves time and memory by clearing `keeps_order`.
        """
        opening_sql, closing_sql = _require_engine(self.dialect).build_projection_wrapper(
            self.projection_sql, alias
        )
        join_opening_sql, join_closing_sql = (
            self.row_join.build_wrapper(alias, keeps_order) if self.row_join else ("", "")
        )
        return opening_sql + join_opening_sql, join_closing_sql + closing_sql

    def build_from_clause(
        self, relation_sql: str, alias: str = "sqltree_rows", keeps_order: bool = True
    ) -> str:
        """Return a FROM item, named `alias`, with the columns of the table or subquery `relation_sql` and the
        intermediate columns.
        """
        opening_sql, closing_sql = self.build_wrapper(alias, keeps_order)
        return f"{opening_sql}{relation_sql}{closing_sql}"

    def build_query(self, relation_sql: str, column_names: Sequence[str], outputs: Projection) -> str:
        """Return a SELECT of the columns `column_names` of `relation_sql`, followed by `outputs`.

        An output that has the name of one of those columns gets a numeric suffix.
        """
        rendered_outputs = [(name, self.render_expression(node)) for name, node in outputs.items()]
        output_columns = assign_output_names(column_names, rendered_outputs, _require_engine(self.dialect))
        source_columns = ", ".join(map(self.dialect.quote_identifier, column_names))
        return (
            f"SELECT {source_columns},\n  {format_select_list(output_columns)}\n"
            f"FROM {self.build_from_clause(relation_sql)}"
        )


def plan_expressions(
    model: ModelData, dialect: Dialect, resolve_input: InputResolver = resolve_by_name
) -> ScoringPlan:
    """Return a `ScoringPlan` without intermediate columns, so that each output is one self-contained SQL expression."""
    return ScoringPlan(model, resolve_input, dialect)


def plan_normalized_inputs(
    model: ModelData, dialect: Dialect, resolve_input: InputResolver, prefix: str
) -> ScoringPlan:
    """Return a `ScoringPlan` that precomputes derived features, and float features with NaN as NULL, once per row.

    This avoids repeating that work at every split. The added columns' names start with `prefix`.
    """
    features = [
        feature
        for feature in model.used_features
        if feature.derivation or feature.text_normalizations or feature.data_type is DataType.FLOAT
    ]
    column_names = {
        feature: f"{prefix}input_{feature_index}"
        for feature_index, feature in enumerate(features[:_MAX_INPUT_COLUMNS])
    }
    projection = {
        column_name: normalize_for_comparison(resolve_input(feature), feature.data_type)
        for feature, column_name in column_names.items()
    }

    def resolve_normalized_input(feature: Feature) -> exp.Expr:
        if feature in column_names:
            return mark_normalized(make_column(column_names[feature]))
        return resolve_input(feature)

    return ScoringPlan(model, resolve_normalized_input, dialect, [projection] if projection else [])


def plan_query(
    model: ModelData,
    dialect: Dialect,
    resolve_input: InputResolver = resolve_by_name,
    prefix: str = INTERNAL_PREFIX,
    with_leaf_columns: bool = False,
    *,
    allow_joins: bool = False,
    storage: TableStorage = INLINE_STORAGE,
    form: ScoringForm | None = None,
) -> ScoringPlan:
    """Return a `ScoringPlan` (a builder of scoring SQL) that evaluates each tree once per row, in intermediate
    columns.

    Those columns' names start with `prefix`. `with_leaf_columns` gives each tree in a CASE a leaf id column,
    which it otherwise has only if trees vote or are averaged over more than two classes. A caller that sets
    `allow_joins` must use `build_wrapper` and not `projection_sql`. `storage` gives the SQL of a large model's tables.
    `form` overrides the result of `choose_form`.
    """
    form = form or choose_form(model, dialect, allow_joins)
    if form is not ScoringForm.CASE:
        return plan_tables(
            model, dialect, resolve_input, prefix, form, get_routing_table(model), storage=storage
        )
    plan = plan_normalized_inputs(model, dialect, resolve_input, prefix)
    if isinstance(model.body, Ensemble):
        plan = _precompute_scores(plan, model.body, prefix, with_leaf_columns)
    else:
        leaf_column = f"{prefix}leaf"
        plan = plan.append_projections([{leaf_column: plan.compile_leaf()}])
        plan = replace(plan, leaf_columns={0: leaf_column})
    return replace(plan, resolve_input=resolve_input)


def plan_prediction_query(
    model: ModelData, dialect: Dialect, resolve_input: InputResolver, prefix: str, *, form: ScoringForm
) -> ScoringPlan:
    """Return the cheapest `ScoringPlan` in `form` for a query that selects only the prediction.

    The names of its intermediate columns start with `prefix`.
    """
    if not model.has_single_leaf or form is not ScoringForm.CASE:
        return plan_query(model, dialect, resolve_input, prefix, form=form)
    # Without a leaf column, a subtree whose leaves all predict the same value folds into a constant.
    return plan_normalized_inputs(model, dialect, resolve_input, prefix)


def plan_leaf_query(
    model: ModelData, dialect: Dialect, resolve_input: InputResolver, prefix: str, *, form: ScoringForm
) -> ScoringPlan:
    """Return the cheapest `ScoringPlan` for a query that selects only `compile_tree_leaves`.

    The names of its intermediate columns start with `prefix`. An ensemble's leaves need a CASE, whatever `form` is.
    """
    if model.has_single_leaf:
        return plan_prediction_query(model, dialect, resolve_input, prefix, form=form)
    return plan_normalized_inputs(model, dialect, resolve_input, prefix)


def plan_tables(
    model: ModelData,
    dialect: Dialect,
    resolve_input: InputResolver,
    prefix: str,
    form: ScoringForm,
    routing: RoutingTable,
    extra_columns: ExitTable | None = None,
    storage: TableStorage = INLINE_STORAGE,
) -> ScoringPlan:
    """Return a `ScoringPlan` that follows `routing`, a routing table of `model`, in a `form` other than CASE.

    It adds a column for each raw score, the leaf, and each of `extra_columns`, with `prefix` before their names.
    """
    exits = get_score_table(model, routing)
    if extra_columns:
        exits = exits.merge_columns(extra_columns)
    context = FormContext(routing, exits, _require_engine(dialect), storage, resolve_input, prefix)
    plan = ScoringPlan(model, resolve_input, dialect, form=form)
    if form is ScoringForm.LEAF_MASKS:
        plan = replace(plan, row_join=build_mask_join(context))
    elif context.dialect.traversal_style is TraversalStyle.JOINS:
        plan = replace(plan, row_join=build_join_traversal(context))
    else:
        plan = plan.append_projections(compile_array_traversal(context))
    leaf_columns = {0: prefix + LEAF_COLUMN} if model.has_single_leaf else {}
    return _read_score_columns(replace(plan, leaf_columns=leaf_columns), prefix)


def _precompute_scores(
    plan: ScoringPlan, ensemble: Ensemble, prefix: str, with_leaf_columns: bool
) -> ScoringPlan:
    """Return a copy of `plan` that computes the ensemble's raw scores as intermediate columns named with `prefix`.

    Each tree's leaf id gets a column too if `with_leaf_columns`, or if each tree adds to more than two scores.
    """
    target, score_count = plan.model.target, len(ensemble.initial_scores)
    trees_share_scores = score_count > 2 and ensemble.aggregation is not Aggregation.SUM
    projections: list[Projection] = []
    leaf_columns: dict[int, str] = {}
    if ensemble.trees and (with_leaf_columns or trees_share_scores):
        trees = ensemble.trees[:_MAX_LEAF_COLUMNS]
        leaf_columns = {index: f"{prefix}leaf_{index}" for index in range(len(trees))}
        leaf_ids = [compile_node_id(tree, plan.resolve_input) for tree in trees]
        leaf_ids[0] = disable_codegen_if_large(ensemble, leaf_ids[0])
        projections.append(dict(zip(leaf_columns.values(), leaf_ids, strict=True)))

    def compile_score(score_index: int) -> exp.Expr:
        one_hot_weights = [float(index == score_index) for index in range(score_count)]
        return compile_weighted_score_sum(ensemble, target, one_hot_weights, plan.resolve_input, leaf_columns)

    projections.append(
        {prefix + name: compile_score(index) for index, name in list_summed_scores(plan.model).items()}
    )
    return _read_score_columns(
        replace(plan.append_projections(projections), leaf_columns=leaf_columns), prefix
    )


def _read_score_columns(plan: ScoringPlan, prefix: str) -> ScoringPlan:
    """Return a copy of `plan` whose outputs read its columns of `list_summed_scores`, named with `prefix`."""
    model = plan.model
    score_columns = [prefix + name for name in list_score_names(model)]
    score_compiler = make_column_score_compiler(model, score_columns)
    if 0 not in list_summed_scores(model):
        complement = exp.Sub(this=make_double(1), expression=score_compiler.compile_probability(1))
        plan = plan.append_projections([{score_columns[0]: complement}])
    return replace(plan, precomputed_scores=score_compiler)


def _require_engine(dialect: Dialect) -> EngineDialect:
    assert isinstance(dialect, EngineDialect), "an export-only dialect cannot build whole queries"
    return dialect
