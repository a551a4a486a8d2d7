"""The SQL fragments from which the report's script assembles the query for a node's rows.

Each node stores only the predicate of its own branch, and the script joins those on the node's path. The
page's size therefore stays linear in the number of nodes.
"""

from collections.abc import Iterator

from sqlglot import exp

from sqltree.compile.case_expression import compile_first_match
from sqltree.compile.predicates import compile_branch_predicate, compile_condition
from sqltree.compile.related.query import plan_related_join
from sqltree.evaluation.training_rows import get_node_weight_name
from sqltree.model.ensemble import Ensemble
from sqltree.model.exclusion_reasons import ALL_FEATURES_NULL
from sqltree.model.model_data import ModelData
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import DataType, Feature, FeatureType
from sqltree.model.split import InSet, MissingPolicy
from sqltree.model.tree import Node, Tree
from sqltree.sql.builders import make_double, make_integer, render_sql
from sqltree.sql.dialects import Dialect, EngineDialect
from sqltree.sql.expressions import combine_terms, make_case
from sqltree.text.formatting import format_identifier

_TABLE_MARKER = "\0"  # no identifier or literal can contain it


def build_shared_sql(model: ModelData, table_sql: str, dialect: Dialect) -> dict[str, object]:
    """Return the JSON object with the fragments that the queries of all nodes share.

    Its keys are "table" (the FROM item `table_sql`), "tableWrapper" (the SQL before and after it),
    "trainingFilters" (predicates that exclude the rows that
    training excluded), "ruleIndex" (a rule set's expression for a row's rule) and "note" (a caveat to show).
    """
    rule_index_sql = None
    if isinstance(model.body, RuleSet):
        rule_index = compile_first_match(model.body, lambda node: make_integer(node.id))
        rule_index_sql = _render_operand(rule_index, dialect)
    return {
        "table": table_sql,
        "tableWrapper": _build_table_wrapper(model, dialect),
        "trainingFilters": [
            _render_operand(predicate, dialect) for predicate in _iter_training_filters(model)
        ],
        "ruleIndex": rule_index_sql,
        "note": _format_caveat(model, dialect),
    }


def build_branch_sql(tree: Tree, node: Node, dialect: Dialect) -> dict[str, str]:
    """Return the JSON properties with the SQL for the branch from `node`'s parent to `node`.

    "predicate" selects the parent's rows that take the branch. If the parent's split routes NULLs
    fractionally, "fraction" is an expression for the part of each row's weight that does.
    """
    parent = tree.nodes[tree.parents[node.id]]
    split, branch_index = parent.split, parent.children.index(node.id)
    assert split
    predicate = compile_branch_predicate(split, [branch_index, MissingPolicy.FRACTIONAL])
    fragments = {"predicate": _render_operand(predicate, dialect)}
    if split.has_fractional_routing:
        branch_fraction = make_double(tree.compute_branch_fractions(parent)[branch_index])
        fraction_expression = make_case(
            [(compile_condition(split.branches[branch_index]), make_integer(1))], branch_fraction
        )
        fragments["fraction"] = render_sql(fraction_expression, dialect)
    return fragments


def _build_table_wrapper(model: ModelData, dialect: Dialect) -> list[str]:
    """Return the SQL before and after a FROM item that adds the model's aggregates of related rows to it."""
    if not (model.related_derivations and isinstance(dialect, EngineDialect)):
        return ["", ""]
    relations = {
        table.name: dialect.quote_qualified_name(table.relation) if table.relation else f"<your_{table.name}>"
        for table in model.related_tables
    }
    join = plan_related_join(
        dialect, model.related_derivations, f"(SELECT * FROM {_TABLE_MARKER})", relations
    )
    return f"({join.build_query()}) AS cases".split(_TABLE_MARKER, 1)


def _render_operand(expression: exp.Expr, dialect: Dialect) -> str:
    """Return the SQL of `expression`, parenthesized if it is an OR, so that it can be joined with AND."""
    return render_sql(exp.Paren(this=expression) if isinstance(expression, exp.Or) else expression, dialect)


def _iter_training_filters(model: ModelData) -> Iterator[exp.Expr]:
    """Yield predicates that reject the rows that training excluded; none if it excluded no rows."""
    if not model.rows_left_out:
        return
    target_column = Feature(model.target.name, model.target.data_type, FeatureType.CATEGORICAL)
    yield _compile_is_known(target_column)
    for column_name in filter(None, (get_node_weight_name(model), model.exposure_name)):
        column = Feature(column_name, DataType.INTEGER, FeatureType.NUMERIC)
        yield compile_condition(InSet(column, (0,), negated=True))
    if ALL_FEATURES_NULL in model.rows_left_out:
        yield combine_terms(exp.Or, [_compile_is_known(feature) for feature in model.features])


def _compile_is_known(column: Feature) -> exp.Expr:
    """Return the predicate that `column` is neither NULL nor NaN."""
    return compile_condition(InSet(column, negated=True))


def _format_caveat(model: ModelData, dialect: Dialect) -> str:
    """Return a sentence on why a node's query can fail, or return another row count than the node shows, or ""."""
    if model.related_derivations and not isinstance(dialect, EngineDialect):
        return "The table must have the aggregates of related rows, which cannot be written in this dialect."
    if isinstance(model.body, Ensemble):
        return "Each tree may have sampled or reweighted the training rows, so its own count can differ."
    weight_name = get_node_weight_name(model)
    return f"Each row counts as its {format_identifier(weight_name)}." if weight_name else ""
