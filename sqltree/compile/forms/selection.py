"""The choice of the form in which a model is scored."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from sqltree.compile.tables.caching import cache_per_object
from sqltree.compile.tables.leaf_masks import find_mask_layout
from sqltree.compile.tables.routing import get_routing_table
from sqltree.model.model_data import ModelBody, ModelData
from sqltree.model.split import InSet
from sqltree.sql.dialects import Dialect, EngineDialect
from sqltree.sql.dialects.engine_dialect import ScoringCosts, TraversalStyle

_LISTED_VALUES_PER_CONDITION = 8  # a category list of this length takes as long to plan as one comparison
_SCANNED_VALUES_PER_CONDITION = 2.5  # and one of this length as long to evaluate, for the rows that reach it
_FRACTIONAL_REPEATS = 8  # of a condition, in the sums over branches for each class and output
_BRANCH_MICROSECONDS = 0.01  # for each row and branch of a multiway CASE
_ROW_OVERHEAD_STEPS = 25  # preparing a row for the node table costs as much as this many steps
# Tracing fallbacks multiplies the time to plan a CASE, and the time for a row in the node table, by these factors.
_TRACED_PLANNING_FACTOR, _TRACED_STEP_FACTOR = 4, 2
_MAX_MASK_WORDS = 1_000_000  # in all tables; each is up to 20 characters of SQL
_MAX_MASK_FEATURES = 60  # a tree needs an AND for each feature, and a step of a node table costs 10 or more
_MIN_MASK_ROWS = 5000  # with fewer, planning the joins takes longer than they save
_MAX_SCORE_COLUMNS = 800  # PostgreSQL allows 1,664 columns in a select list, including the source's own


class ScoringForm(Enum):
    """The kind of SQL that scores a model."""

    CASE = auto()  # nested CASE expressions, which grow with the model
    NODE_TABLE = auto()  # a loop over a table of binary comparisons, for any model
    LEAF_MASKS = auto()  # joins to the leaves that each bin allows, for many small trees


class _ModelSize(NamedTuple):
    condition_count: int
    scanned_value_count: float  # about how many values are in the category lists that one row meets
    written_condition_count: float  # the total in the SQL, which can repeat conditions
    max_branch_count: int
    step_count: int  # the most conditions that one row meets in all trees or rules


def choose_form(
    model: ModelData,
    dialect: Dialect,
    allow_joins: bool = False,
    extra_column_count: int = 0,
    estimate_row_count: Callable[[], int | None] = lambda: None,
    traces_fallbacks: bool = False,
) -> ScoringForm:
    """Return the fastest form for `model` in `dialect`. Without `allow_joins`, it consists of projections only.

    `extra_column_count` is the number of sums over nodes that the query needs besides the raw scores.
    `estimate_row_count` returns the number of rows to score, if that is known. It is called only for a large model.
    `traces_fallbacks` says that the query also finds the splits of a tree at which a row matches no branch.
    """
    if (
        not isinstance(dialect, EngineDialect)
        or (dialect.traversal_style is TraversalStyle.JOINS and not allow_joins)
        or len(model.root.estimate) + extra_column_count > _MAX_SCORE_COLUMNS
        or _measure_size(model.body).written_condition_count <= dialect.max_case_size
    ):
        return ScoringForm.CASE
    row_count = estimate_row_count()
    has_many_rows = row_count is None or row_count >= _MIN_MASK_ROWS
    if dialect.traversal_style is TraversalStyle.JOINS and has_many_rows and _suits_leaf_masks(model):
        return ScoringForm.LEAF_MASKS
    costs = dialect.scoring_costs
    if row_count and costs and _is_case_faster(model.body, row_count, costs, traces_fallbacks):
        return ScoringForm.CASE
    return ScoringForm.NODE_TABLE


def _suits_leaf_masks(model: ModelData) -> bool:
    """Return whether `model` is an ensemble whose leaf masks are small, and faster than its node table."""
    if model.has_single_leaf:
        return False
    routing = get_routing_table(model)
    if not (layout := find_mask_layout(routing)):
        return False
    word_count = layout.word_count * layout.group_count
    return (
        word_count * sum(bins.missing_bin + 1 for bins in routing.feature_bins) <= _MAX_MASK_WORDS
        and len(routing.feature_bins) <= _MAX_MASK_FEATURES
    )


def _is_case_faster(body: ModelBody, row_count: int, costs: ScoringCosts, traces_fallbacks: bool) -> bool:
    """Return whether `row_count` rows repay the time to plan the CASE of `body`, compared with its node table."""
    size = _measure_size(body)
    planning_time = costs.case_planning * size.written_condition_count
    case_row_time = costs.case_condition * size.condition_count + _BRANCH_MICROSECONDS * size.max_branch_count
    table_row_time = costs.table_step * (size.step_count + _ROW_OVERHEAD_STEPS)
    if traces_fallbacks:  # a traced CASE has dictionary encodings in place of long category lists
        planning_time *= _TRACED_PLANNING_FACTOR
        table_row_time *= _TRACED_STEP_FACTOR
    else:
        case_row_time += costs.case_condition * size.scanned_value_count / _SCANNED_VALUES_PER_CONDITION
    return row_count * (table_row_time - case_row_time) > planning_time


@cache_per_object
def _measure_size(body: ModelBody) -> _ModelSize:
    conditions = body.conditions
    listed_value_count = sum(
        len(condition.values) for condition in conditions if isinstance(condition, InSet)
    )
    step_count = sum(tree.depth for tree in body.trees) or len(conditions)
    return _ModelSize(
        len(conditions),
        step_count * listed_value_count / max(len(conditions), 1),
        (len(conditions) + listed_value_count / _LISTED_VALUES_PER_CONDITION)
        * (_FRACTIONAL_REPEATS if body.has_fractional_routing else 1),
        max((len(split.branches) for split in body.splits), default=0),
        step_count,
    )
